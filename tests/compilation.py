"""Share compilation between xdist workers, which would otherwise each compile the same code.

The workers divide `WARM_UPS` between them, and load the rest from Numba's and PyTensor's disk
caches. A worker that finds no warm-up left starts its tests at once.
"""

import fcntl
import warnings
from contextlib import contextmanager

import numpy as np
import pytest

import bayes_cardio as bc
from bayes_cardio.errors import collect_warnings
from bayes_cardio.sampling import compilation
from tests.problems import create_quadratic_data


def compile_rvm_and_nuts():
    x, y = create_quadratic_data()
    bc.fit(x, y[:, 0], "nuts", 2).predict(x)


def compile_cell_model():
    bc.ap.features(bc.ap.simulate(np.ones((1, 12))))


def compile_gp():
    x, y = create_quadratic_data()
    bc.fit(x, y[:, 0], "gp").predict(x)


def compile_calibration():
    x, y = create_quadratic_data()
    fit = bc.fit(x, x + y / 10, "rvm", 2)
    bc.calibrate(fit, np.zeros(2), noise_sd=0.1)


# Longest first. The later ones use the RVM, which is in the cache by the time they start.
WARM_UPS = (compile_rvm_and_nuts, compile_cell_model, compile_gp, compile_calibration)


def run_unclaimed_warm_ups(shared_directory):
    for warm_up in WARM_UPS:
        try:
            (shared_directory / warm_up.__name__).touch(exist_ok=False)
        except FileExistsError:
            continue
        try:
            with collect_warnings():
                warm_up()
        except Exception as error:  # raising would fail every test of this worker
            warnings.warn(f"{warm_up.__name__} failed: {error!r}", stacklevel=1)


@contextmanager
def lock_density_compilation(shared_directory):
    """Make a worker wait for a density that another is compiling, and then load it from disk."""
    load_wrappers = compilation._load_wrappers

    def load_with_lock(key, is_cacheable):
        with (shared_directory / f"density-{key}.lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            return load_wrappers(key, is_cacheable)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(compilation, "_load_wrappers", load_with_lock)
        yield
