"""In-place BLAS and LAPACK routines for Numba, which wraps only the general, copying ones.

The routines are linked by name, since a function that holds a raw address cannot be cached.
Matrices are C-ordered and triangles are upper, which LAPACK reads as Fortran-ordered and lower.
Fortran takes every argument by address, so scalars are passed as pointers into small arrays.
"""

from typing import Any

import numpy as np
from llvmlite import binding
from numba import njit, types
from numba.extending import get_cython_function_address

from bayes_cardio._utils.arrays import Array

FLAG_L = np.frombuffer(b"L", np.uint8)  # "lower triangle" or "left side"
FLAG_N = np.frombuffer(b"N", np.uint8)  # "not transposed" or "non-unit diagonal"
UNIT_SCALAR = np.ones(1)  # BLAS's alpha and beta
ZERO_SCALAR = np.zeros(1)
QR_BLOCK_SIZE = 16  # columns per block reflector in dtpqrt; a heuristic that was not fitted

# Numba options for functions that only compiled code calls, which then compile faster.
NO_WRAPPER_OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
compile_kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


def _link_routine(library: str, name: str, argument_count: int) -> Any:
    """Register SciPy's build of a routine as a symbol that compiled code can call."""
    symbol = f"bayes_cardio_{name}"
    binding.add_symbol(symbol, get_cython_function_address(f"scipy.linalg.cython_{library}", name))
    return types.ExternalFunction(symbol, types.void(*[types.voidptr] * argument_count))


_lauum = _link_routine("lapack", "dlauum", 5)
_potrf = _link_routine("lapack", "dpotrf", 5)
_tpqrt = _link_routine("lapack", "dtpqrt", 12)
_trtri = _link_routine("lapack", "dtrtri", 6)
_gemm = _link_routine("blas", "dgemm", 13)
_syrk = _link_routine("blas", "dsyrk", 10)
_trmm = _link_routine("blas", "dtrmm", 11)


@compile_kernel
def factorise_cholesky(matrix: Array) -> bool:
    """Overwrite the upper triangle of `matrix`, (n, n), with U such that ``UᵀU = matrix``.

    Returns:
        False if the matrix is not numerically positive definite.
    """
    integers = np.array([len(matrix), 0], np.int32)
    n = integers.ctypes
    status = integers[1:].ctypes
    _potrf(FLAG_L.ctypes, n, matrix.ctypes, n, status)
    return integers[1] == 0


@compile_kernel
def invert_triangle(triangle: Array) -> None:
    """Overwrite an upper triangle, (n, n), with its inverse."""
    integers = np.array([len(triangle), 0], np.int32)
    n = integers.ctypes
    status = integers[1:].ctypes
    _trtri(FLAG_L.ctypes, FLAG_N.ctypes, n, triangle.ctypes, n, status)


@compile_kernel
def multiply_by_transpose(triangle: Array) -> None:
    """Overwrite an upper triangle U, (n, n), with the upper triangle of ``U @ U.T``."""
    integers = np.array([len(triangle), 0], np.int32)
    n = integers.ctypes
    status = integers[1:].ctypes
    _lauum(FLAG_L.ctypes, n, triangle.ctypes, n, status)


@compile_kernel
def add_gram(matrix: Array, total: Array) -> None:
    """Add the Gram matrix of `matrix`, (k, n), to the upper triangle of `total`, (n, n)."""
    integers = np.array([len(total), len(matrix)], np.int32)
    n = integers.ctypes
    k = integers[1:].ctypes
    alpha = beta = UNIT_SCALAR.ctypes
    _syrk(FLAG_L.ctypes, FLAG_N.ctypes, n, k, alpha, matrix.ctypes, n, beta, total.ctypes, n)


@compile_kernel
def multiply_leading_columns(left: Array, right: Array, out: Array) -> None:
    """Write ``left @ right[:, :m]`` to `out`, (n, m), without copying that slice of `right`."""
    integers = np.array([out.shape[1], len(out), len(right), right.shape[1]], np.int32)
    m = integers.ctypes
    n = integers[1:].ctypes
    k = integers[2:].ctypes
    stride = integers[3:].ctypes
    trans = FLAG_N.ctypes
    alpha = UNIT_SCALAR.ctypes
    beta = ZERO_SCALAR.ctypes
    _gemm(trans, trans, m, n, k, alpha, right.ctypes, stride, left.ctypes, k, beta, out.ctypes, m)


@compile_kernel
def multiply_by_triangle(matrix: Array, triangle: Array) -> None:
    """Overwrite `matrix`, (n, m), with ``matrix @ triangle`` for an upper triangle, (m, m)."""
    integers = np.array([len(triangle), len(matrix)], np.int32)
    m = integers.ctypes
    n = integers[1:].ctypes
    side = uplo = FLAG_L.ctypes
    trans = diag = FLAG_N.ctypes
    _trmm(side, uplo, trans, diag, m, n, UNIT_SCALAR.ctypes, triangle.ctypes, m, matrix.ctypes, m)


@compile_kernel
def factorise_cholesky_by_qr(matrix: Array, triangle: Array) -> None:
    """Compute U such that ``UᵀU = I + matrix @ matrix.T`` by QR, without forming the product.

    Args:
        matrix: (n, m). It is overwritten.
        triangle: (n, n). It receives U.
    """
    size = len(matrix)
    block_size = min(size, QR_BLOCK_SIZE)
    integers = np.array([matrix.shape[1], size, 0, block_size, 0], np.int32)
    m = integers.ctypes
    n = integers[1:].ctypes
    zero = integers[2:].ctypes
    nb = integers[3:].ctypes
    status = integers[4:].ctypes
    lower = np.eye(size)
    workspace = np.empty((2, size * block_size))
    reflectors = workspace.ctypes
    work = workspace[1].ctypes
    _tpqrt(m, n, zero, nb, lower.ctypes, n, matrix.ctypes, m, reflectors, nb, work, status)
    for i in range(size):
        for j in range(size):
            triangle[i, j] = lower[j, i]
