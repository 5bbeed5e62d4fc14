"""The timing and the coverage test that the benchmarks share."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import joblib
import numpy as np
import xarray as xr


def time_call(call: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    """Return the seconds that `call` takes on `clock`."""
    start = clock()
    call()
    return clock() - start


def map_in_parallel[Result](
    function: Callable[..., Result], arguments: Iterable[Sequence[object]]
) -> list[Result]:
    """Call `function` with each of `arguments`, in a process for each core."""
    return joblib.Parallel(-1)(joblib.delayed(function)(*values) for values in arguments)


def is_within(values: Any, lower: Any, upper: Any) -> Any:
    """Return whether each of `values` lies in its interval, broadcast by NumPy or xarray."""
    return (lower <= values) & (values <= upper)


def is_covered(values: np.ndarray, predicted: xr.Dataset) -> np.ndarray:
    """Return whether each of `values` lies in its interval from `Model.predict`, by position."""
    return is_within(values, predicted.lower.values, predicted.upper.values)
