"""Single-precision arithmetic that LLVM can vectorise across cells.

A call to the C library's `exp` or `log` prevents a loop from being vectorised, so both are
implemented here as polynomials, accurate to about 1e-6.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit

from bayes_cardio.io.caches import add_cache_key, hash_packages

LANE_COUNT = 32  # cells that are integrated together, one in each SIMD lane

# "nnan" and "ninf" are omitted, because the step-size control must detect a failed step. "reassoc"
# is added for inlined formulas only, because it would cancel the kernel's compensated sums.
FAST_MATH_FLAGS = {"contract", "arcp", "nsz", "afn"}

type Function = Callable[..., Any]


def compile_float32(function: Function) -> Function:
    """Compile `function` for inlining, with its float literals in single precision.

    Numba types a literal as a double, and one double promotes a whole expression. Global constants
    are not converted, so they must be `np.float32` already.
    """
    code = function.__code__
    constants = tuple(
        np.float32(value) if isinstance(value, float) else value for value in code.co_consts
    )
    function.__code__ = code.replace(co_consts=constants)
    flags = FAST_MATH_FLAGS | {"reassoc"}
    return njit(function, fastmath=flags, error_model="numpy", forceinline=True)


def compile_kernel(*inlined_functions: Function) -> Callable[[Function], Function]:
    """Return a decorator that compiles a function to release the GIL, and caches it on disk.

    Numba invalidates its cache only when the function's own file changes. So the cache key
    includes a hash of the packages that define `inlined_functions`.
    """
    package_names = [function.__module__.rpartition(".")[0] for function in inlined_functions]
    key = hash_packages(*(sys.modules[name] for name in package_names))

    def compile_function(function: Function) -> Function:
        function = add_cache_key(key)(function)
        return njit(function, nogil=True, cache=True, fastmath=FAST_MATH_FLAGS, error_model="numpy")

    return compile_function


@compile_float32
def exp(x: float) -> float:
    """Return the exponential of `x` clipped to about ±60, so neither infinite nor denormal."""
    exponent = min(max(x * 1.442695041, -86.0), 86.0)  # to base 2
    power = np.rint(exponent)
    r = exponent - power
    series = 0.055508930 + r * (0.009671698 + r * 0.001321867)
    series = 1.0 + r * (0.693146856 + r * (0.240222380 + r * series))
    return series * np.int32((np.int32(power) + 127) << 23).view(np.float32)


@compile_float32
def log(x: float) -> Any:
    """Return the natural logarithm of a positive `x`."""
    bits = np.float32(x).view(np.int32)
    power = np.int32((bits - 0x3F3504F3) >> 23)  # leaves a mantissa between √½ and √2
    mantissa = np.int32(bits - (power << 23)).view(np.float32)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    series = 2.0 + s * s * (2.0 / 3.0 + s * s * (2.0 / 5.0 + s * s * (2.0 / 7.0)))
    return s * series + np.float32(power) * 0.693147181


@compile_float32
def sigmoid(x: float) -> float:
    """Return `1 / (1 + exp(-x))`."""
    return 1.0 / (1.0 + exp(-x))


@compile_float32
def linoid(x: float) -> float:
    """Return `x / (1 - exp(-x))`, by its Taylor series near the removable singularity at zero."""
    series = 1.0 + x * (0.5 + x * (1.0 / 12.0 - x * x * (1.0 / 720.0)))
    closed_form = x / (1.0 - exp(-x))
    return series if abs(x) < 0.3 else closed_form
