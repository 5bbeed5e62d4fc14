"""Problems and assertions that several tests of surrogates share."""

import _thread
import threading
from contextlib import contextmanager
from itertools import starmap

import numpy as np
import pytest


def create_dense_quadratic_data():
    """Return 400 rows of two outputs on different scales, with six large coefficients each."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (400, 2))
    y = 1 + 2 * x[:, 0] - x[:, 1] + 3 * x[:, 0] * x[:, 1] + x[:, 0] ** 2 - 2 * x[:, 1] ** 2
    return x, np.column_stack([y, -1e3 * y]) + rng.normal(0, [0.1, 300], (400, 2))


@contextmanager
def expect_interruption(module, function_name, monkeypatch):
    """Send Ctrl-C soon after the block calls this function, and fail if that call completes."""
    function = getattr(module, function_name)
    results = []
    timer = threading.Timer(0.3, _thread.interrupt_main)

    def call_with_timer(*arguments):
        timer.start()
        # No bytecode runs between the return and the append, so a late Ctrl-C cannot skip it.
        results.extend(starmap(function, [arguments]))
        return results[-1]

    monkeypatch.setattr(module, function_name, call_with_timer)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        timer.cancel()
    assert not results
