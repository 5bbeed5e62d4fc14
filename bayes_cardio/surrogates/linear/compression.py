"""Reduce a regression to a square root of its Gram matrix, so that its size is bounded in rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from scipy.linalg import blas, lapack

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio.surrogates.basis.legendre import Term

if TYPE_CHECKING:
    from bayes_cardio.surrogates.noise import Noise

# The lower bound of the noise SD, relative to the output's SD. Without one, noise-free data have
# an unbounded marginal likelihood. The value is a heuristic that was not fitted.
NOISE_FLOOR = 1e-5
# An SD below this fraction of the mean is rounding error.
ROUNDING_TOLERANCE = 1e-12
# A Cholesky factor with this reciprocal condition number still has eight significant digits.
MIN_RECIPROCAL_CONDITION = 1e-4
# Block sizes: rows per column in a block of rows, and LAPACK's QR panel. Heuristics, not fitted.
MIN_BLOCK_ROWS_PER_COLUMN = 3
QR_PANEL_WIDTH = 16


class TermFactors(NamedTuple):
    """The (input, degree) pairs of each polynomial term, and the input count."""

    terms: tuple[Term, ...]
    input_count: int


class NoiseRows(NamedTuple):
    """One output's rows before whitening, for a method that samples the noise parameters."""

    model: type[Noise]
    columns: Array  # (row, term + 1): the design matrix and the output
    sampler_data: Array  # the argument of `model.get_likelihood_data`


@dataclass(frozen=True)
class CompressedRegression:
    """A regression on centred columns and standardised outputs, with the constant projected out.

    For any weights, the residual sum of squares of an output is
    ``|target - root @ weights|² + residual_sum_of_squares``. Given the weights, the constant is
    normal with mean ``output_mean - column_mean @ weights`` and variance
    ``noise_sd² * mean_variance``.
    """

    row_count: int  # less one if a constant was projected out
    root: Array  # (root row, term), in Fortran order; rootᵀroot is the columns' Gram matrix
    target: Array  # (output, root row)
    residual_sum_of_squares: Array  # (output,), the part outside the span of the root's rows
    column_mean: Array  # (term,)
    output_mean: Array  # (output,)
    mean_variance: float  # zero without a constant
    column_scale: Array  # (term,), the divisor of each column
    squared_norms: Array  # (term,), of the root's columns
    family: Array  # (term,), the degree less one; all zero for a basis without degrees
    term_factors: TermFactors | None = None
    noise_rows: NoiseRows | None = None

    @property
    def term_count(self) -> int:
        return self.root.shape[1]

    def select_output(self, index: int) -> Self:
        """Return the regression of the output at `index` alone."""
        return self.select_outputs(slice(index, index + 1))

    def select_outputs(self, selection: slice) -> Self:
        """Return the regression of some outputs. It shares the root of this one."""
        return replace(
            self,
            target=self.target[selection],
            residual_sum_of_squares=self.residual_sum_of_squares[selection],
            output_mean=self.output_mean[selection],
        )

    def exclude_terms(self, is_excluded: Array) -> Self:
        """Zero the columns in the mask `is_excluded`, (term,), so that no method uses them."""
        if not is_excluded.any():
            return self
        return replace(
            self,
            root=np.asfortranarray(self.root * ~is_excluded),
            column_mean=self.column_mean * ~is_excluded,
            squared_norms=self.squared_norms * ~is_excluded,
        )

    def triangularise_root(self) -> Self:
        """Return the equivalent regression whose root has no more rows than terms."""
        if len(self.root) <= self.term_count:
            return self
        orthogonal, triangle = np.linalg.qr(self.root)
        target = self.target @ orthogonal
        residual = self.target - target @ orthogonal.T
        return replace(
            self,
            root=np.asfortranarray(triangle),
            target=target,
            residual_sum_of_squares=self.residual_sum_of_squares + np.square(residual).sum(axis=1),
        )


def compress_regression(
    matrix: Array,
    row_count: int,
    output_count: int,
    has_constant: bool,
    degrees: Array | None,
    term_factors: TermFactors | None = None,
) -> CompressedRegression:
    """Project the constant out of a Gram root of ``[design, outputs]``.

    Args:
        matrix: The Gram root, (root row, term + output). It is overwritten.
        row_count: The row count of the original data.
        output_count: The number of trailing columns that are outputs.
        has_constant: Whether the first column is the constant term.
        degrees: Each term's polynomial degree, (term,). If None, the columns may have any units,
            so they are scaled to unit variance.
        term_factors: The factors of the non-constant polynomial terms.

    Returns:
        The regression on the non-constant terms.
    """
    matrix = np.asfortranarray(matrix)
    first_term = int(has_constant)
    centred = matrix[:, first_term:]
    term_count = centred.shape[1] - output_count
    means = np.zeros(centred.shape[1])
    mean_variance = 0.0
    if has_constant:
        constant = matrix[:, 0]
        mean_variance = 1 / (constant @ constant)
        means = mean_variance * (constant @ centred)
        centred = blas.dger(-1.0, constant, means, a=centred, overwrite_a=True)

    root = centred[:, :term_count]
    column_mean = means[:term_count]
    squared_norms = np.einsum("ij,ij->j", root, root)
    is_constant = squared_norms <= row_count * np.square(ROUNDING_TOLERANCE * column_mean)
    if is_constant.any():
        root[:, is_constant] = 0.0
        squared_norms[is_constant] = 0.0

    scale = np.ones(term_count)
    if degrees is None:
        scale[~is_constant] = np.sqrt(squared_norms[~is_constant] / row_count)
        root /= scale
        family = np.zeros(term_count, dtype=int)
    else:
        family = degrees[first_term:] - 1
    return CompressedRegression(
        row_count=row_count - has_constant,
        root=root,
        target=centred[:, term_count:].T,
        residual_sum_of_squares=np.zeros(output_count),
        column_mean=column_mean / scale,
        output_mean=means[term_count:],
        mean_variance=mean_variance,
        column_scale=scale,
        squared_norms=squared_norms / scale**2,
        family=family,
        term_factors=term_factors,
    )


def split_outputs(parts: Iterable[CompressedRegression]) -> list[CompressedRegression]:
    """Return a triangular regression for each output of `parts`, in order."""
    outputs: list[CompressedRegression] = []
    for part in parts:
        triangular = part.triangularise_root()
        outputs += map(triangular.select_output, range(len(part.target)))
    return outputs


def compute_gram_root(
    read_rows: Callable[[slice], Array], row_count: int, column_count: int
) -> Array:
    """Compute R with ``RᵀR = AᵀA`` by Cholesky or QR, reading A one block of rows at a time.

    Args:
        read_rows: Returns a slice of the rows of A.
        row_count: The row count of A.
        column_count: The column count of A.

    Returns:
        The upper triangle R, or A itself if it fits in one block.
    """
    min_rows = MIN_BLOCK_ROWS_PER_COLUMN * column_count
    slices = list(iterate_row_blocks(row_count, column_count, min_rows=min_rows))
    if len(slices) <= 1:
        return read_rows(slice(0, row_count))
    blocks = map(read_rows, slices)
    first_block = next(blocks)
    gram = blas.dsyrk(1.0, first_block, trans=1)
    # The normal equations are faster than Householder QR, but square the condition number. So
    # check it on the first block, and again on the total.
    if _factorise_if_well_conditioned(gram) is None:
        return _factorise_by_qr(chain([first_block], blocks), column_count)
    for block in blocks:
        gram = blas.dsyrk(1.0, block, beta=1.0, c=gram, trans=1, overwrite_c=True)
    factor = _factorise_if_well_conditioned(gram)
    if factor is None:
        return _factorise_by_qr(map(read_rows, slices), column_count)
    return factor


def _factorise_if_well_conditioned(gram: Array) -> Array | None:
    norms = np.sqrt(np.diag(gram))
    if not norms.all():
        return None
    factor, error_code = lapack.dpotrf(gram / np.outer(norms, norms))
    if error_code or not lapack.dtrcon(factor)[0] > MIN_RECIPROCAL_CONDITION:
        return None
    return factor * norms


def _factorise_by_qr(blocks: Iterator[Array], column_count: int) -> Array:
    triangle = np.zeros((column_count, column_count), order="F")
    panel_width = min(column_count, QR_PANEL_WIDTH)
    for block in blocks:
        triangle = lapack.dtpqrt(0, panel_width, triangle, block, overwrite_a=True)[0]
    return triangle
