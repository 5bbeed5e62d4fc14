"""The compiled likelihood, which the importance weights and the sampler's density share.

A model's frames are interpolated at the observed times, less any shift. A Kalman filter then turns
the residuals into independent innovations, in linear time. Its state is a Matérn process and that
process's scaled derivative (Hartikainen and Särkkä 2010). The gradient is by reverse accumulation.

The density is here too, since Numba's cache does not notice changes of a callee in another file.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import carray, cfunc

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.lapack import compile_kernel
from bayes_cardio.sampling.nuts import (
    CALLBACK_SIGNATURE,
    create_unpacker,
    view_packed_data,
    write_density_result,
)

STUDENT_DOF = 4.0  # the customary value for robust inference (Lange, Little and Taylor 1989)
NORMAL_CONSTANT = -math.log(2 * math.pi) / 2
STUDENT_CONSTANT = (
    math.lgamma((STUDENT_DOF + 1) / 2)
    - math.lgamma(STUDENT_DOF / 2)
    - math.log(STUDENT_DOF * math.pi) / 2
)

SHIFT_LINEAR_WEIGHT = 0.15  # the rest is cubic, which concentrates a shift's prior near zero
REPEAT_TOLERANCE = 1e-11  # relative

# The columns of `Terms.outputs`. The last four index the parameters, and are ABSENT if unused.
FIRST_FRAME, FRAME_STOP, FIRST_VALUE, VALUE_STOP, IS_SMOOTH, SD, AMPLITUDE, TIMESCALE, SHIFT = (
    range(9)
)
ABSENT = -1  # selects a trailing parameter that is always zero

# The rows of the tape, which holds the forward pass for each observed value. The state's predicted
# covariance is stored as its reduction from the stationary one.
RESIDUAL, INNOVATION, VARIANCE, FRAME, FRACTION, SLOPE, DECAY = range(7)
MEAN_0, MEAN_1, REDUCTION_00, REDUCTION_01, REDUCTION_11 = range(7, 12)
TAPE_ROW_COUNT = 12


class Terms(NamedTuple):
    """A likelihood as float arrays, so that it can be packed for the sampler."""

    outputs: Array  # (output, column)
    priors: Array  # (parameter, 2): the arguments of `convert_score`
    frame_times: Array  # (frame,)
    times: Array  # (value,), ascending within each output
    observed: Array  # (value,)
    variances: Array  # (value,): of the white noise that is not inferred
    is_student: Array  # (value,)
    whitening: Array  # (value, value): the inverse Cholesky factor of a covariance; or (0, 0)


class Surrogate(NamedTuple):
    """The arrays of a `LocalGP`, and a linear classifier of the runs that fail."""

    is_bounded: Array
    metric: Array
    centres: Array
    weights: Array
    slopes: Array
    components: Array
    offset: Array
    success_logits: Array  # (input + 1,): the slopes and then the intercept; or empty
    constant: Array  # (1,): added to the log density


# The likelihood


@compile_kernel
def convert_score(score: float, median: float, scale: float) -> tuple[float, float]:
    """Return a parameter and its derivative: lognormal, or within ±`scale` if `median` is 0."""
    if median == 0:
        fraction = math.tanh(score)
        cubic = (1 - SHIFT_LINEAR_WEIGHT) * fraction**2
        value = scale * fraction * (SHIFT_LINEAR_WEIGHT + cubic)
        return value, scale * (SHIFT_LINEAR_WEIGHT + 3 * cubic) * (1 - fraction**2)
    value = median * math.exp(scale * score)
    return value, scale * value


@compile_kernel
def compute_log_likelihood(
    frames: Array, scores: Array, terms: Terms, score_gradient: Array
) -> tuple[float, Array]:
    """Return the log likelihood and its gradient in `frames`; add that in the noise `scores`."""
    tape = np.empty((TAPE_ROW_COUNT, len(terms.times)))
    parameters = _convert_scores(scores, terms.priors)
    _compute_innovations(frames, parameters, terms.variances, terms, tape)

    value = 0.0
    residual_gradient = np.empty(len(terms.times))
    variance_gradient = np.empty(len(terms.times))
    is_student = terms.is_student
    variance = precision = log_sd = 0.0
    for i in range(len(is_student)):
        if not _is_repeated(tape[VARIANCE, i], variance):
            variance = tape[VARIANCE, i]
            precision = 1 / variance
            log_sd = math.log(variance) / 2
        ratio = tape[INNOVATION, i] * precision
        square = ratio * tape[INNOVATION, i]
        log_density, weight = _evaluate_innovation(square, is_student[i])
        value += log_density - log_sd
        residual_gradient[i] = -weight * ratio
        variance_gradient[i] = (weight * square - 1) * precision / 2

    gradient = np.zeros(len(parameters))
    for output in terms.outputs:
        if output[AMPLITUDE] != ABSENT:
            _reverse_filter(
                output,
                parameters,
                terms.times,
                tape,
                residual_gradient,
                variance_gradient,
                gradient,
            )
        total = variance_gradient[int(output[FIRST_VALUE]) : int(output[VALUE_STOP])].sum()
        gradient[int(output[SD])] += 2 * parameters[int(output[SD])] * total
    if len(terms.whitening):
        residual_gradient = residual_gradient @ terms.whitening
    frame_gradient = np.zeros(len(frames))
    _reverse_interpolation(terms.outputs, tape, residual_gradient, frame_gradient, gradient)
    for i in range(len(scores)):
        derivative = convert_score(scores[i], terms.priors[i, 0], terms.priors[i, 1])[1]
        score_gradient[i] += gradient[i] * derivative
    return value, frame_gradient


@compile_kernel
def filter_rows(frames: Array, scores: Array, variances: Array, terms: Terms) -> Array:
    """Return the residuals, the innovations and their variances, over (3, row, draw, value).

    Args:
        frames: (row, draw, frame).
        scores: Of the noise parameters, (row, parameter).
        variances: In place of `terms.variances`, (row, value).
        terms: The likelihood.
    """
    result = np.empty((3, len(frames), frames.shape[1], len(terms.times)))
    tape = np.empty((TAPE_ROW_COUNT, len(terms.times)))
    for row in range(len(frames)):
        parameters = _convert_scores(scores[row], terms.priors)
        for draw in range(frames.shape[1]):
            _compute_innovations(frames[row, draw], parameters, variances[row], terms, tape)
            for quantity in (RESIDUAL, INNOVATION, VARIANCE):
                for i in range(len(terms.times)):
                    result[quantity, row, draw, i] = tape[quantity, i]
    return result


@compile_kernel
def marginalise_errors(
    standardised: Array, variances: Array, loadings: Array, is_student: Array
) -> Array:
    """Integrate over standard normal error sources, by recursive least squares.

    Args:
        standardised: The innovations over their SDs, (row, value). They are overwritten by those
            that are conditioned on the sources' posterior, given the earlier values.
        variances: Of the innovations, (row, value).
        loadings: The effect of each source on `standardised`, (row, value, source).
        is_student: (value,).

    Returns:
        The log density of each value given the earlier ones, (row, value).
    """
    log_densities = np.empty(standardised.shape)
    source_count = loadings.shape[2]
    gain = np.empty(source_count)
    for row in range(len(standardised)):
        mean = np.zeros(source_count)
        reduction = np.zeros((source_count, source_count))  # of the sources' prior covariance
        for i, loading in enumerate(loadings[row]):
            error = standardised[row, i]
            inflation = 1.0
            for j in range(source_count):
                total = loading[j]
                for k in range(source_count):
                    total -= reduction[j, k] * loading[k]
                gain[j] = total
                error -= loading[j] * mean[j]
                inflation += loading[j] * total
            standardised[row, i] = error / math.sqrt(inflation)
            log_density, weight = _evaluate_innovation(error**2 / inflation, is_student[i])
            log_densities[row, i] = log_density - math.log(variances[row, i] * inflation) / 2
            for j in range(source_count):
                step = min(weight, 1.0) * gain[j] / inflation  # an outlier tells little
                mean[j] += step * error
                for k in range(source_count):
                    reduction[j, k] += step * gain[k]
    return log_densities


@compile_kernel
def invert_whitening(standardised: Array, scores: Array, variances: Array, terms: Terms) -> None:
    """Overwrite standardised innovations, (row, value), with the residuals that have them."""
    tape = np.empty((TAPE_ROW_COUNT, len(terms.times)))
    for row in range(len(standardised)):
        parameters = _convert_scores(scores[row], terms.priors)
        for output in terms.outputs:
            _filter_output(
                output, parameters, terms.times, standardised[row], variances[row], tape, True
            )


@compile_kernel
def _convert_scores(scores: Array, priors: Array) -> Array:
    parameters = np.zeros(len(scores) + 1)
    for i in range(len(scores)):
        parameters[i] = convert_score(scores[i], priors[i, 0], priors[i, 1])[0]
    return parameters


@compile_kernel
def _is_repeated(value: float, previous: float) -> bool:
    """Test whether a function's last result can be reused, as on a uniform grid."""
    return abs(value - previous) <= REPEAT_TOLERANCE * previous


@compile_kernel
def _evaluate_innovation(square: float, is_student: float) -> tuple[float, float]:
    """Return the log density at a standardised `square`, and its weight, which is 1 if normal."""
    if is_student:
        log_kernel = -(STUDENT_DOF + 1) / 2 * math.log1p(square / STUDENT_DOF)
        return STUDENT_CONSTANT + log_kernel, (STUDENT_DOF + 1) / (STUDENT_DOF + square)
    return NORMAL_CONSTANT - square / 2, 1.0


@compile_kernel
def _compute_innovations(
    frames: Array, parameters: Array, variances: Array, terms: Terms, tape: Array
) -> None:
    outputs, _, frame_times, times, observed, _, _, whitening = terms
    for output in outputs:
        frame = int(output[FIRST_FRAME])
        last_frame = int(output[FRAME_STOP]) - 1
        shift = parameters[int(output[SHIFT])]
        for i in range(int(output[FIRST_VALUE]), int(output[VALUE_STOP])):
            value = frames[frame]
            fraction = slope = 0.0
            if frame < last_frame:  # beyond the first or the last frame, this extrapolates
                time = times[i] - shift
                while frame + 1 < last_frame and frame_times[frame + 1] <= time:
                    frame += 1
                inverse_step = 1 / (frame_times[frame + 1] - frame_times[frame])
                slope = (frames[frame + 1] - frames[frame]) * inverse_step
                fraction = (time - frame_times[frame]) * inverse_step
                value = frames[frame] + (time - frame_times[frame]) * slope
            tape[FRAME, i] = frame
            tape[FRACTION, i] = fraction
            tape[SLOPE, i] = slope
            tape[RESIDUAL, i] = value - observed[i]
    residuals = whitening @ tape[RESIDUAL] if len(whitening) else tape[RESIDUAL]
    for output in outputs:
        _filter_output(output, parameters, times, residuals, variances, tape, False)


@compile_kernel
def _reverse_interpolation(
    outputs: Array, tape: Array, residual_gradient: Array, frame_gradient: Array, gradient: Array
) -> None:
    """Add the gradient in the frames to `frame_gradient`, and that in each shift to `gradient`."""
    for output in outputs:
        shift_gradient = 0.0
        for i in range(int(output[FIRST_VALUE]), int(output[VALUE_STOP])):
            frame = int(tape[FRAME, i])
            frame_gradient[frame] += (1 - tape[FRACTION, i]) * residual_gradient[i]
            if tape[FRACTION, i]:
                frame_gradient[frame + 1] += tape[FRACTION, i] * residual_gradient[i]
            shift_gradient -= tape[SLOPE, i] * residual_gradient[i]
        gradient[int(output[SHIFT])] += shift_gradient


@compile_kernel
def _compute_transition(
    step: float, decay: float, is_smooth: float
) -> tuple[float, float, float, float]:
    """Return the state's transition matrix by rows, for Matérn 3/2 or else 1/2."""
    if is_smooth:
        return decay * (1 + step), decay * step, -decay * step, decay * (1 - step)
    return decay, 0.0, 0.0, 0.0


@compile_kernel
def _transform_symmetric(
    a: float, b: float, c: float, d: float, s00: float, s01: float, s11: float
) -> tuple[float, float, float]:
    """Return the upper triangle of ``A S Aᵀ``, where A is ``[[a, b], [c, d]]``."""
    first = a * s00 + b * s01
    second = a * s01 + b * s11
    last = c * (c * s00 + d * s01) + d * (c * s01 + d * s11)
    return a * first + b * second, c * first + d * second, last


@compile_kernel
def _compute_rate(output: Array, parameters: Array) -> float:
    return (math.sqrt(3) if output[IS_SMOOTH] else 1.0) / parameters[int(output[TIMESCALE])]


@compile_kernel
def _filter_output(
    output: Array,
    parameters: Array,
    times: Array,
    residuals: Array,
    variances: Array,
    tape: Array,
    is_inverse: bool,
) -> None:
    """Filter one output. If `is_inverse`, `residuals` enter as standardised innovations."""
    start = int(output[FIRST_VALUE])
    stop = int(output[VALUE_STOP])
    white_variance = parameters[int(output[SD])] ** 2
    if output[AMPLITUDE] == ABSENT:
        for i in range(start, stop):
            tape[VARIANCE, i] = variances[i] + white_variance
            if is_inverse:
                residuals[i] *= math.sqrt(tape[VARIANCE, i])
            tape[INNOVATION, i] = residuals[i]
        return

    stationary_variance = parameters[int(output[AMPLITUDE])] ** 2
    rate = _compute_rate(output, parameters)
    is_smooth = output[IS_SMOOTH]
    mean_0 = mean_1 = r00 = r01 = r11 = step = 0.0
    decay = 1.0
    for i in range(start, stop):
        next_step = rate * (times[i] - times[max(i - 1, start)])
        if not _is_repeated(next_step, step):
            step = next_step
            decay = math.exp(-step)
        tape[DECAY, i] = decay
        a, b, c, d = _compute_transition(step, decay, is_smooth)
        mean_0, mean_1 = a * mean_0 + b * mean_1, c * mean_0 + d * mean_1
        r00, r01, r11 = _transform_symmetric(a, b, c, d, r00, r01, r11)
        tape[MEAN_0, i] = mean_0
        tape[MEAN_1, i] = mean_1
        tape[REDUCTION_00, i] = r00
        tape[REDUCTION_01, i] = r01
        tape[REDUCTION_11, i] = r11

        covariance_0 = stationary_variance - r00
        covariance_1 = -r01
        variance = covariance_0 + variances[i] + white_variance
        if is_inverse:
            residuals[i] = mean_0 + residuals[i] * math.sqrt(variance)
        innovation = residuals[i] - mean_0
        tape[INNOVATION, i] = innovation
        tape[VARIANCE, i] = variance

        precision = 1 / variance
        gain_0 = covariance_0 * precision
        gain_1 = covariance_1 * precision
        mean_0 += gain_0 * innovation
        mean_1 += gain_1 * innovation
        r00 += gain_0 * covariance_0
        r01 += gain_0 * covariance_1
        r11 += gain_1 * covariance_1


@compile_kernel
def _reverse_filter(
    output: Array,
    parameters: Array,
    times: Array,
    tape: Array,
    residual_gradient: Array,
    variance_gradient: Array,
    gradient: Array,
) -> None:
    """Add each value's effect through later ones to its gradients; the kernel's to `gradient`."""
    start = int(output[FIRST_VALUE])
    amplitude = parameters[int(output[AMPLITUDE])]
    rate = _compute_rate(output, parameters)
    stationary_gradient = log_rate_gradient = 0.0
    m0 = m1 = s00 = s01 = s11 = 0.0  # the adjoints of the state's mean and reduction
    for i in range(int(output[VALUE_STOP]) - 1, start - 1, -1):
        r00 = tape[REDUCTION_00, i]
        r01 = tape[REDUCTION_01, i]
        precision = 1 / tape[VARIANCE, i]
        gain_0 = (amplitude**2 - r00) * precision
        gain_1 = -r01 * precision
        ratio = tape[INNOVATION, i] * precision
        mean_effect = m0 * gain_0 + m1 * gain_1
        effect_0 = s00 * gain_0 + s01 * gain_1
        effect_1 = s01 * gain_0 + s11 * gain_1
        residual_gradient[i] += mean_effect
        variance_gradient[i] -= mean_effect * ratio + gain_0 * effect_0 + gain_1 * effect_1
        covariance_gradient = m0 * ratio + 2 * effect_0 + variance_gradient[i]
        stationary_gradient += covariance_gradient
        m0 -= residual_gradient[i]
        s00 -= covariance_gradient
        s01 -= m1 * ratio / 2 + effect_1

        # The transition's derivative in the step is the process's drift matrix times itself.
        step = rate * (times[i] - times[max(i - 1, start)])
        if output[IS_SMOOTH]:
            r11 = tape[REDUCTION_11, i]
            drift = m0 * tape[MEAN_1, i] - m1 * (tape[MEAN_0, i] + 2 * tape[MEAN_1, i])
            drift += 2 * (s00 * r01 + s01 * (r11 - r00 - 2 * r01) - s11 * (r01 + 2 * r11))
        else:
            drift = -m0 * tape[MEAN_0, i] - 2 * s00 * r00
        log_rate_gradient += step * drift
        a, b, c, d = _compute_transition(step, tape[DECAY, i], output[IS_SMOOTH])
        m0, m1 = a * m0 + c * m1, b * m0 + d * m1
        s00, s01, s11 = _transform_symmetric(a, c, b, d, s00, s01, s11)
    gradient[int(output[AMPLITUDE])] += 2 * amplitude * stationary_gradient
    gradient[int(output[TIMESCALE])] -= log_rate_gradient / parameters[int(output[TIMESCALE])]


# The posterior density under the local GP

# The ranks of the fields of `Surrogate`, and then of `Terms`.
_unpack_fields = create_unpacker([1, 2, 2, 2, 2, 2, 1, 1, 1, 2, 2, 1, 1, 1, 1, 1, 2])


@cache
def compile_callback() -> Any:
    return cfunc(CALLBACK_SIGNATURE, cache=True)(_evaluate_packed_density)


def _evaluate_packed_density(size: int, point: Any, gradient: Any, value: Any, packed: Any) -> int:
    data = _unpack_fields(view_packed_data(packed))
    result = compute_log_density(carray(point, size), Surrogate(*data[:9]), Terms(*data[9:]))
    return write_density_result(result, value, gradient)


@compile_kernel
def compute_log_densities(points: Array, surrogate: Surrogate, terms: Terms) -> Array:
    values = np.empty(len(points))
    for row in range(len(points)):
        values[row] = compute_log_density(points[row], surrogate, terms)[0]
    return values


@compile_kernel
def compute_log_density(point: Array, surrogate: Surrogate, terms: Terms) -> tuple[float, Array]:
    is_bounded, metric, centres, weights, slopes, components, offset, logits, constant = surrogate
    input_count = len(is_bounded)
    features = np.empty(2 * input_count)  # of the trend: v, and then its square
    jacobian = np.ones(input_count)
    for i in range(input_count):
        features[i] = point[i]
        if is_bounded[i]:
            features[i] = math.sqrt(3) * math.erf(point[i] / math.sqrt(2))
            jacobian[i] = math.sqrt(6 / math.pi) * math.exp(-(point[i] ** 2) / 2)
        features[input_count + i] = features[i] ** 2
    centre = metric @ features[:input_count]
    kernel = np.empty(len(centres))
    for run in range(len(centres)):
        denominator = 1.0
        for i in range(input_count):
            denominator += (centre[i] - centres[run, i]) ** 2
        kernel[run] = 1 / denominator
    frames = offset + (kernel @ weights + features @ slopes) @ components

    gradient = np.zeros(len(point))
    value, frame_gradient = compute_log_likelihood(
        frames, point[input_count:], terms, gradient[input_count:]
    )
    component_gradient = components @ frame_gradient
    kernel_gradient = weights @ component_gradient
    total = 0.0
    for run in range(len(centres)):
        kernel_gradient[run] *= 2 * kernel[run] ** 2
        total += kernel_gradient[run]
    centre_gradient = kernel_gradient @ centres
    for i in range(input_count):
        centre_gradient[i] -= total * centre[i]
    v_gradient = centre_gradient @ metric
    trend_gradient = slopes @ component_gradient
    for i in range(input_count):
        trend_slope = trend_gradient[i] + 2 * features[i] * trend_gradient[input_count + i]
        gradient[i] = (v_gradient[i] + trend_slope) * jacobian[i]

    if len(logits):
        logit = logits[-1]
        for i in range(input_count):
            logit += logits[i] * point[i]
        value -= np.logaddexp(0, -logit)
        for i in range(input_count):
            gradient[i] += logits[i] / (1 + math.exp(logit))
    for i in range(len(point)):
        value += NORMAL_CONSTANT - point[i] ** 2 / 2
        gradient[i] -= point[i]
    return value + constant[0], gradient
