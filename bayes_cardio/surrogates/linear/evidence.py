"""The evidence (marginal likelihood) of the ARD scales and the noise, and exact coefficient draws.

With ``M = root · diag(scale) / noise_sd``, the primal form factorises ``I + MᵀM``, (term, term),
and the dual form ``I + MMᵀ``, (row, row). Both stay well scaled as scales tend to zero.

The functions share these arguments:

    columns  (term, root row)  the transposed Gram root
    gram     (term, term)      ``columns @ columns.T``
    target   (root row,)       the compressed output
    ratio    (term,)           ``scale / noise_sd``

The whitened functions start from uncompressed rows, of which there are at least as many as terms.
Row i becomes ``row_weight[i] row[i] - lag_weight[i] row[previous[i]]``, which covers weighted and
AR(1) noise. `data` is (term + 1, row), with the output last.
"""

import numpy as np

from bayes_cardio._utils import lapack
from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.lapack import compile_kernel

# These thresholds guard against rounding error and overflow. They are heuristics, not fitted.
# A squared Cholesky pivot below this fraction of its diagonal entry has too few significant digits.
MIN_RELATIVE_PIVOT = 1e-11
# Above this squared norm of `target / noise_sd`, the posterior mean is refined iteratively.
REFINEMENT_THRESHOLD = 1e8
REFINEMENT_STEP_COUNT = 3
# Above this squared norm of `ratio`, the log evidence is -inf.
MAX_SQUARED_RATIO = 1e100


@compile_kernel
def compute_log_evidence(
    log_scale: Array,
    log_noise: float,
    columns: Array,
    gram: Array,
    target: Array,
    residual_sum_of_squares: float,
    row_count: float,
) -> tuple[float, Array, float]:
    """Return one output's log evidence, and its gradients in `log_scale` and `log_noise`."""
    ratio = np.exp(log_scale - log_noise)
    noise_sd = np.exp(log_noise)
    scale_gradient = np.zeros(len(ratio))
    if not _compute_dot(ratio, ratio) < MAX_SQUARED_RATIO:
        return -np.inf, scale_gradient, 0.0
    factor = _factorise_system(columns, gram, ratio)
    weights, residual = _compute_posterior_mean(columns, ratio, factor, target / noise_sd)
    # Use the residual, since yᵀy / noise_sd² less the explained part cancels at small noise.
    misfit = _compute_dot(residual, residual) + residual_sum_of_squares / noise_sd**2
    value = (
        -0.5 * (misfit + _compute_dot(weights, weights) + row_count * np.log(2 * np.pi))
        - row_count * log_noise
    )
    for i in range(len(factor)):
        value -= np.log(abs(factor[i, i]))

    lapack.invert_triangle(factor)
    is_dual = _is_dual_cheaper(*columns.shape)
    if is_dual:
        scaled = _scale_columns(columns, ratio)
        lapack.multiply_by_triangle(scaled, factor)
        factor = scaled
    noise_gradient = misfit - row_count
    for term in range(len(ratio)):
        row = factor[term] if is_dual else factor[term, term:]
        term_dof = _compute_dot(row, row) if is_dual else 1 - _compute_dot(row, row)
        scale_gradient[term] = weights[term] ** 2 - term_dof
        noise_gradient += term_dof
    return value, scale_gradient, noise_gradient


@compile_kernel
def draw_coefficients(
    scale: Array, noise_sd: Array, normal: Array, columns: Array, gram: Array, target: Array
) -> Array:
    """Draw the coefficients exactly, given each draw of the scales and the noise.

    Args:
        scale: The prior SDs, (draw, term).
        noise_sd: (draw,).
        normal: Standard normal variates, (draw, term + root row).

    Returns:
        The coefficients, (draw, term).
    """
    coefficients = np.empty(scale.shape)
    term_count = len(columns)
    for draw in range(len(scale)):
        ratio = scale[draw] / noise_sd[draw]
        perturbation = normal[draw, :term_count].copy()
        factor = _factorise_system(columns, gram, ratio)
        scaled_target = target / noise_sd[draw]
        if _is_dual_cheaper(*columns.shape):  # Bhattacharya, Chakraborty and Mallick 2016
            scaled_target -= np.dot(ratio * perturbation, columns) + normal[draw, term_count:]
        else:
            perturbation = _solve_upper(factor, perturbation)
        weights = _compute_posterior_mean(columns, ratio, factor, scaled_target)[0]
        for term in range(term_count):
            coefficients[draw, term] = scale[draw, term] * (weights[term] + perturbation[term])
    return coefficients


@compile_kernel
def compute_whitened_log_evidence(
    log_scale: Array,
    log_noise: float,
    row_weight: Array,
    lag_weight: Array,
    data: Array,
    previous: Array,
) -> tuple[float, Array, float, Array, Array]:
    """Return the log evidence of the whitened rows, and its gradients in the first 4 arguments."""
    columns, gram, target = _whiten_rows(row_weight, lag_weight, data, previous)
    value, scale_gradient, noise_gradient = compute_log_evidence(
        log_scale, log_noise, columns, gram, target, 0.0, float(len(row_weight))
    )
    row_gradient = np.zeros(len(row_weight))
    lag_gradient = np.zeros(len(row_weight))
    if not np.isfinite(value):
        return value, scale_gradient, noise_gradient, row_gradient, lag_gradient

    ratio = np.exp(log_scale - log_noise)
    noise_sd = np.exp(log_noise)
    root = _factorise_system(columns, gram, ratio)
    weights, residual = _compute_posterior_mean(columns, ratio, root, target / noise_sd)
    lapack.invert_triangle(root)
    for term, weight in enumerate(ratio):
        for j in range(len(ratio)):
            root[term, j] *= weight
    influence = np.dot(root, np.dot(root.T, columns))
    for column in range(len(data)):
        is_term = column < len(ratio)
        weight = ratio[column] * weights[column] if is_term else -1 / noise_sd
        for row, previous_row in enumerate(previous):
            entry_gradient = weight * residual[row] - (influence[column, row] if is_term else 0.0)
            row_gradient[row] += entry_gradient * data[column, row]
            lag_gradient[row] -= entry_gradient * data[column, previous_row]
    return value, scale_gradient, noise_gradient, row_gradient, lag_gradient


def draw_whitened_coefficients(
    scale: Array,
    noise_sd: Array,
    normal: Array,
    row_weight: Array,
    lag_weight: Array,
    data: Array,
    previous: Array,
) -> Array:
    """Draw as `draw_coefficients` does, with `row_weight` and `lag_weight` over (draw, row)."""
    coefficients = np.empty(scale.shape)
    for index in range(len(scale)):
        draw = slice(index, index + 1)
        regression = _whiten_rows(row_weight[index], lag_weight[index], data, previous)
        coefficients[draw] = draw_coefficients(
            scale[draw], noise_sd[draw], normal[draw], *regression
        )
    return coefficients


@compile_kernel
def _whiten_rows(
    row_weight: Array, lag_weight: Array, data: Array, previous: Array
) -> tuple[Array, Array, Array]:
    """Return `columns`, `gram` and `target`."""
    whitened = np.empty(data.shape)
    for column in range(len(data)):
        for row, previous_row in enumerate(previous):
            whitened[column, row] = row_weight[row] * data[column, row]
            whitened[column, row] -= lag_weight[row] * data[column, previous_row]
    return whitened[:-1], np.dot(whitened[:-1], whitened[:-1].T), whitened[-1]


@compile_kernel
def _factorise_system(columns: Array, gram: Array, ratio: Array) -> Array:
    """Return the upper triangle U with ``UᵀU = I + MᵀM``, or ``I + MMᵀ`` in the dual form."""
    is_dual = _is_dual_cheaper(*columns.shape)
    size = columns.shape[1] if is_dual else len(ratio)
    factor = np.zeros((size, size))
    diagonal = np.empty(size)
    if is_dual:
        lapack.add_gram(_scale_columns(columns, ratio), factor)
    else:
        for i in range(size):
            factor_row, gram_row, column_ratio = factor[i, i:], gram[i, i:], ratio[i:]
            for j in range(size - i):
                factor_row[j] = ratio[i] * gram_row[j] * column_ratio[j]
    for i in range(size):
        diagonal[i] = factor[i, i] = factor[i, i] + 1
    is_accurate = lapack.factorise_cholesky(factor)
    for i in range(size):
        is_accurate &= factor[i, i] ** 2 > MIN_RELATIVE_PIVOT * diagonal[i]
    if not is_accurate:  # QR is slower, but does not square the condition number
        scaled = _scale_columns(columns, ratio)
        lapack.factorise_cholesky_by_qr(scaled.T.copy() if is_dual else scaled, factor)
    return factor


@compile_kernel
def _compute_posterior_mean(
    columns: Array, ratio: Array, factor: Array, scaled_target: Array
) -> tuple[Array, Array]:
    """Return the posterior mean in units of the scales, and the residual in units of the noise."""
    if _is_dual_cheaper(*columns.shape):
        residual = _solve_cholesky(factor, scaled_target)
        return ratio * np.dot(columns, residual), residual
    weights = np.zeros(len(ratio))
    residual = scaled_target
    # At small noise the normal equations lose digits, and iterative refinement recovers them.
    has_small_noise = _compute_dot(scaled_target, scaled_target) > REFINEMENT_THRESHOLD
    for _ in range(REFINEMENT_STEP_COUNT if has_small_noise else 1):
        weights += _solve_cholesky(factor, ratio * np.dot(columns, residual) - weights)
        residual = scaled_target - np.dot(ratio * weights, columns)
    return weights, residual


@compile_kernel
def _is_dual_cheaper(term_count: int, root_row_count: int) -> bool:
    """Return whether the dual form takes fewer operations than the primal form."""
    return 6 * root_row_count**2 * term_count + 2 * root_row_count**3 < 2 * term_count**3


@compile_kernel
def _scale_columns(columns: Array, ratio: Array) -> Array:
    scaled = np.empty(columns.shape)
    for term, weight in enumerate(ratio):
        for row in range(columns.shape[1]):
            scaled[term, row] = weight * columns[term, row]
    return scaled


@compile_kernel
def _solve_cholesky(factor: Array, values: Array) -> Array:
    """Return ``(UᵀU)⁻¹ values``, by forward and then back substitution."""
    solution = values.copy()
    for i in range(len(values)):
        pivot = solution[i] = solution[i] / factor[i, i]
        unsolved = solution[i + 1 :]
        row = factor[i, i + 1 :]
        for j in range(len(unsolved)):
            unsolved[j] -= pivot * row[j]
    return _solve_upper(factor, solution)


@compile_kernel
def _solve_upper(factor: Array, values: Array) -> Array:
    """Return ``U⁻¹ values``."""
    solution = values.copy()
    for i in range(len(values) - 1, -1, -1):
        remainder = values[i] - _compute_dot(factor[i, i + 1 :], solution[i + 1 :])
        solution[i] = remainder / factor[i, i]
    return solution


@compile_kernel
def _compute_dot(left: Array, right: Array) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total
