"""The compiled log posterior density of the GP's hyperparameters, with its gradient.

The covariance is built in blocks of rows, each with the columns up to its diagonal. Arrays over
rows are padded to a whole number of blocks, so that the inner loops vectorise without a remainder.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import carray, cfunc

from bayes_cardio._utils import lapack
from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.lapack import compile_kernel
from bayes_cardio.sampling.nuts import (
    CALLBACK_SIGNATURE,
    create_unpacker,
    view_packed_data,
    write_density_result,
)
from bayes_cardio.surrogates.gp.kernel import (
    CONSTANT_VARIANCE,
    COORDINATE,
    CURVATURE,
    DECAY,
    GROUP,
    GROWTH,
    INTERACTION,
    JITTER,
    LENGTH,
    MAX_RATE,
    NOISE,
    POWER,
    RELEVANCE,
    ROUGHNESS,
    SHAPE,
    SHRINKAGE,
    THRICE,
    TWICE,
    WARP_DERIVATIVE,
    Kernel,
    add_input_kernel,
    compute_coordinates,
    compute_matern_factor,
    correlate_scores,
    create_kernel,
    fill_polynomials,
    split_vector,
    warp_positions,
)
from bayes_cardio.surrogates.linear.compression import NOISE_FLOOR

BLOCK_ROWS = 16  # four vector registers of doubles


class DensityData(NamedTuple):
    """The data of `compute_log_posterior`. All are arrays of floats, as nutpie's callback needs."""

    positions: Array  # (input, padded row)
    contrasts: Array  # (input, polynomial, padded row); zero where polynomials go
    recurrence: Array  # (input, 2, degree)
    degree_counts: Array  # (input,)
    decay_powers: Array  # (input, polynomial)
    linked: Array  # (row,), the output after its link at the power 0
    bound_count: Array  # (1,), of the link
    weights: Array  # (row,), the relative noise precisions
    groups: Array  # (row,)
    prior_mean: Array  # these three are the fields of a `Hyperprior`
    prior_sd: Array
    prior_gains: Array


class _Features(NamedTuple):
    """The polynomials, in the layouts that BLAS multiplies fastest, and the rough coordinates."""

    polynomials: Array  # (input, polynomial, padded row)
    scaled: Array  # (input, padded row, polynomial), times their prior variances
    stacked: Array  # (input, padded row, 2 × polynomial): values, then derivatives by curvature
    coordinates: Array


@compile_kernel
def compute_log_posterior(scores: Array, data: DensityData) -> tuple[float, Array]:
    """Compute the log density of the hyperparameters' `scores`, and its gradient.

    The value omits a constant and the Jacobian of `data.linked`. It is -inf if the covariance is
    not numerically positive definite.
    """
    vector = correlate_scores(scores, data.prior_gains)
    for j in range(len(vector)):
        vector[j] = data.prior_mean[j] + data.prior_sd[j] * vector[j]
    gradient = np.zeros(len(vector))
    kernel = create_kernel(vector, data.decay_powers, data.degree_counts)
    value = _compute_log_likelihood(kernel, data, gradient)
    for j in range(len(vector)):
        gradient[j] *= data.prior_sd[j]
    gradient = correlate_scores(gradient, data.prior_gains)
    for j in range(len(vector)):
        value -= scores[j] ** 2 / 2
        gradient[j] -= scores[j]
    return value, gradient


@cache
def compile_callback() -> Any:
    """Compile `compute_log_posterior` as nutpie's callback. Its data is a packed `DensityData`."""
    return cfunc(CALLBACK_SIGNATURE, cache=True)(_evaluate_packed_density)


_unpack_fields = create_unpacker([2, 3, 3, 1, 2, 1, 1, 1, 1, 1, 1, 1])


def _evaluate_packed_density(size: int, scores: Any, gradient: Any, value: Any, packed: Any) -> int:
    data = DensityData(*_unpack_fields(view_packed_data(packed)))
    return write_density_result(compute_log_posterior(carray(scores, size), data), value, gradient)


@compile_kernel
def _compute_log_likelihood(kernel: Kernel, data: DensityData, gradient: Array) -> float:
    """Return the log marginal likelihood, and write its `gradient` by the hyperparameters."""
    row_count = len(data.linked)
    y, y_derivative, value, power_gradient = _transform_output(data, kernel.power)
    features = _compute_features(kernel, data)
    total = _sum_kernels(kernel, features, row_count)

    matrix = np.zeros((row_count, row_count))
    for row in range(row_count):
        for column in range(row + 1):
            shared = kernel.group_variance * (data.groups[row] == data.groups[column])
            matrix[column, row] = CONSTANT_VARIANCE + total[row, column] + shared
        matrix[row, row] += kernel.noise_variance / data.weights[row] + JITTER * matrix[row, row]
    if not lapack.factorise_cholesky(matrix):
        return -np.inf
    lapack.invert_triangle(matrix)
    whitened = np.dot(y, matrix)
    dual_weights = np.dot(matrix, whitened)
    for row in range(row_count):
        value += np.log(matrix[row, row]) - whitened[row] ** 2 / 2
        power_gradient -= dual_weights[row] * y_derivative[row]
    lapack.multiply_by_transpose(matrix)

    # The gradient by R's lower triangle, times 1 + c R, replaces R.
    noise_gradient = group_gradient = scale_gradient = 0.0
    for row in range(row_count):
        for column in range(row + 1):
            adjoint = dual_weights[row] * dual_weights[column] - matrix[column, row]
            if column == row:
                adjoint /= 2
                noise_gradient += adjoint / data.weights[row]
            group_gradient += adjoint * (data.groups[row] == data.groups[column])
            scale_gradient += adjoint * total[row, column]
            total[row, column] = adjoint * (1 + kernel.interaction * total[row, column])
        for column in range(row + 1, total.shape[1]):
            total[row, column] = 0.0
    _add_kernel_gradient(kernel, features, data.decay_powers, total, gradient)

    blocks, scalars = split_vector(gradient)
    # R is a function of each c k_i, divided by c.
    scalars[INTERACTION] = -scale_gradient
    for i in range(blocks.shape[1]):
        scalars[INTERACTION] += blocks[RELEVANCE, i]
    scalars[NOISE] = 2 * noise_gradient * (kernel.noise_variance - NOISE_FLOOR**2)
    scalars[GROUP] = 2 * group_gradient * kernel.group_variance
    scalars[POWER] = power_gradient
    return value


@compile_kernel
def _transform_output(data: DensityData, power: float) -> tuple[Array, Array, float, float]:
    """Raise the output to `power` as its `Link` does, and standardise it.

    Returns:
        The values, their derivative, the log Jacobian and its derivative. Both derivatives are
        with respect to the logit of `power`.
    """
    count = len(data.linked)
    y = np.empty(count)
    derivative = np.empty(count)
    log_jacobian = jacobian_derivative = mean = mean_derivative = 0.0
    for row in range(count):
        t = data.linked[row]
        if data.bound_count[0] == 0:
            y[row] = t
            slope = 1.0
            log_slope_derivative = 0.0
        elif data.bound_count[0] == 1:
            y[row] = np.expm1(power * t) / power
            slope = np.exp(power * t)
            log_slope_derivative = t
        else:
            y[row] = 2 * np.tanh(power * t / 2) / power
            slope = 1 / np.cosh(power * t / 2) ** 2
            log_slope_derivative = -t * np.tanh(power * t / 2)
        derivative[row] = (t * slope - y[row]) * (1 - power)
        log_jacobian += np.log(slope)
        jacobian_derivative += log_slope_derivative * power * (1 - power)
        mean += y[row] / count
        mean_derivative += derivative[row] / count

    variance = covariance = 0.0
    for row in range(count):
        variance += (y[row] - mean) ** 2 / count
        covariance += (y[row] - mean) * derivative[row] / count
    sd = np.sqrt(variance)
    log_sd_derivative = covariance / variance
    for row in range(count):
        y[row] = (y[row] - mean) / sd
        derivative[row] = (derivative[row] - mean_derivative) / sd - y[row] * log_sd_derivative
    log_jacobian -= count * np.log(sd)
    return y, derivative, log_jacobian, jacobian_derivative - count * log_sd_derivative


@compile_kernel
def _compute_features(kernel: Kernel, data: DensityData) -> _Features:
    warped, warp_derivatives = warp_positions(data.positions, kernel.curvature)
    polynomials = data.contrasts.copy()
    fill_polynomials(warped, data.recurrence, data.degree_counts, polynomials)
    input_count, polynomial_count, row_count = polynomials.shape
    scaled = np.zeros((input_count, row_count, polynomial_count))
    stacked = np.zeros((input_count, row_count, 2 * polynomial_count))
    for i in range(input_count):
        for j in range(polynomial_count):
            for row in range(row_count):
                stacked[i, row, j] = polynomials[i, j, row]
                scaled[i, row, j] = polynomials[i, j, row] * kernel.variances[i, j]
        derivatives = stacked[i, :, polynomial_count:]
        for j in range(int(data.degree_counts[i])):  # the derivative of the recurrence
            scale = 1 / data.recurrence[i, 1, j]
            for row in range(row_count):
                derivative = warp_derivatives[i, row]
                if j >= 1:
                    derivative *= polynomials[i, j - 1, row]
                    offset = warped[i, row] - data.recurrence[i, 0, j]
                    derivative += offset * derivatives[row, j - 1]
                if j >= 2:
                    derivative -= data.recurrence[i, 1, j - 1] * derivatives[row, j - 2]
                derivatives[row, j] = scale * derivative
    coordinates = compute_coordinates(warped, warp_derivatives, kernel.rates)
    return _Features(polynomials, scaled, stacked, coordinates)


@compile_kernel
def _compute_polynomial_part(
    features: _Features, i: int, start: int, stop: int, buffer: Array
) -> Array:
    """Compute that part of input `i`'s kernel for the rows of one block, in `buffer`."""
    width = start + BLOCK_ROWS
    part = buffer[: (stop - start) * width].reshape(stop - start, width)
    lapack.multiply_leading_columns(features.scaled[i, start:stop], features.polynomials[i], part)
    return part


@compile_kernel
def _sum_kernels(kernel: Kernel, features: _Features, row_count: int) -> Array:
    """Return R, (row, padded row). Only its lower triangle is complete."""
    input_count, padded_count, _ = features.scaled.shape
    coordinates = features.coordinates
    total = np.zeros((row_count, padded_count))
    buffer = np.zeros(BLOCK_ROWS * padded_count)
    for start in range(0, row_count, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, row_count)
        for i in range(input_count):
            part = _compute_polynomial_part(features, i, start, stop, buffer)
            add_input_kernel(total[start:stop], part, kernel, i, coordinates, start, coordinates)
    return total


@compile_kernel
def _add_kernel_gradient(
    kernel: Kernel, features: _Features, decay_powers: Array, adjoint: Array, gradient: Array
) -> None:
    """Add the kernels' part of `gradient`. `adjoint` over 1 + c k_i is the gradient by k_i."""
    blocks, scalars = split_vector(gradient)
    input_count, padded_count, polynomial_count = features.scaled.shape
    buffer = np.zeros(BLOCK_ROWS * padded_count)
    log_variance_gradient = np.zeros((input_count, polynomial_count))
    for start in range(0, len(adjoint), BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, len(adjoint))
        width = start + BLOCK_ROWS
        for i in range(input_count):
            part = _compute_polynomial_part(features, i, start, stop, buffer)
            _add_rough_gradient(
                kernel, features.coordinates, i, start, adjoint[start:stop], part, blocks, scalars
            )
            sums = np.dot(part, features.stacked[i, :width])
            curvature_gradient = 0.0
            for row in range(stop - start):
                for j in range(polynomial_count):
                    scaled = features.scaled[i, start + row, j]
                    derivative = features.stacked[i, start + row, polynomial_count + j]
                    log_variance_gradient[i, j] += scaled * sums[row, j]
                    curvature_gradient += kernel.variances[i, j] * derivative * sums[row, j]
                    curvature_gradient += scaled * sums[row, polynomial_count + j]
            blocks[CURVATURE, i] += curvature_gradient

    for i in range(input_count):
        blocks[RELEVANCE, i] = blocks[ROUGHNESS, i]
        for j in range(polynomial_count):
            term = log_variance_gradient[i, j]
            power = max(decay_powers[i, j], 0.0)
            blocks[RELEVANCE, i] += term
            blocks[DECAY, i] += term * power * (1 - kernel.decay[i])
            scalars[SHAPE] += term * np.log(1 + power)


@compile_kernel
def _add_rough_gradient(
    kernel: Kernel,
    coordinates: Array,
    i: int,
    first_row: int,
    adjoint: Array,
    part: Array,
    blocks: Array,
    scalars: Array,
) -> None:
    """Add one block's gradient by the rough part, and replace `part` with the gradient by k_i."""
    p = kernel.quadratic
    q = kernel.cubic
    variance_sum = rate_sum = curvature_sum = quadratic_sum = cubic_sum = 0.0
    for row in range(len(part)):
        coordinate = coordinates[i, COORDINATE, first_row + row]
        growth = kernel.rough_variances[i] * coordinates[i, GROWTH, first_row + row]
        shrinkage = kernel.rough_variances[i] * coordinates[i, SHRINKAGE, first_row + row]
        warp_derivative = coordinates[i, WARP_DERIVATIVE, first_row + row]
        for column in range(part.shape[1]):
            offset = coordinate - coordinates[i, COORDINATE, column]
            r = abs(offset)
            envelope = min(
                shrinkage * coordinates[i, GROWTH, column],
                growth * coordinates[i, SHRINKAGE, column],
            )
            rough_part = envelope * compute_matern_factor(r, kernel)
            value = part[row, column] + rough_part
            weight = adjoint[row, column] / (1 + kernel.interaction * value)
            part[row, column] = weight
            # The weighted derivative of the rough part with respect to `offset`.
            slope = weight * envelope * offset * (2 * p - 1 + r * (3 * q - p - r * q))
            variance_sum += weight * rough_part
            rate_sum += slope * offset
            curvature_sum += slope * (warp_derivative - coordinates[i, WARP_DERIVATIVE, column])
            quadratic_sum += weight * envelope * r * r
            cubic_sum += weight * envelope * r * r * r

    blocks[ROUGHNESS, i] += variance_sum
    blocks[LENGTH, i] -= rate_sum * (1 - kernel.rates[i] / MAX_RATE)
    blocks[CURVATURE, i] += curvature_sum
    first_weight, second_weight, third_weight = kernel.order_weights
    scalars[TWICE] += (p * quadratic_sum + q * cubic_sum) * first_weight
    second_fraction = second_weight / (second_weight + third_weight)
    scalars[THRICE] += q * (quadratic_sum + cubic_sum) * second_fraction
