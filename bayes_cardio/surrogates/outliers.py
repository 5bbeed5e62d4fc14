"""Suspicious values, which may mark failed runs. They stay in the fit, and are reported."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio.errors import collect_warnings, format_list
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.surrogates.basis import Basis, Columns
from bayes_cardio.surrogates.basis.legendre import Legendre
from bayes_cardio.surrogates.linear.posterior import Posterior
from bayes_cardio.surrogates.linear.rvm import RVM
from bayes_cardio.surrogates.noise import IndependentNoise
from bayes_cardio.surrogates.preparation import choose_degree, fit_on_basis
from bayes_cardio.surrogates.result import Fit
from bayes_cardio.surrogates.training import TrainingData

# These constants are heuristics that were not fitted. docs/mathematics.md describes the rules.
FAILURE_CODES = 0, -1  # the values that scripts write for a failed run
MIN_OUTLIER_ROWS = 12  # with fewer rows, a failed run cannot be identified
MAX_FAILED_FRACTION = 0.1  # of the rows, for each output; twice that for all outputs together
MIN_SUSPECT_RESIDUAL = 0.5  # times the output's SD; a smaller residual does not justify a refit
MIN_FAILURE_DEVIATION = 0.2  # times the output's SD, from the refit and from the nearest rows
MIN_FAILURE_Z_SCORE = 10  # in predictive SDs of the fit to the other rows
NEIGHBOUR_COUNT = 2  # a run that agrees with one of its nearest neighbours has not failed
# A squared residual is suspect if it exceeds these multiples of other squared residuals.
MIN_RATIO_TO_MEAN = 6  # the largest, to the mean of all
MIN_RATIO_TO_REMAINDER = 15  # to the mean of the smaller ones
MIN_RATIO_TO_NEXT = 2.5  # to the next smaller one

OUTLIERS_RETAINED = FindingType(
    "outliers_retained",
    Severity.WARNING,
    "Output {output!r} is {outliers}, far from the prediction of the other rows. Such values are "
    "kept. With them, the output's mean is {mean:.4g}, its SD {sd:.3g} and the fit's error about "
    "{error:.2g}; with the predictions in their place, {mean_without:.4g}, {sd_without:.3g} and "
    "{error_without:.2g}. If they mark failed runs, list them in failed_values, or make them NaN.",
)

# Fits the rows that are not suspect.
type Refit = Callable[[TrainingData], Fit]


def find_expansion_outliers(
    training: TrainingData, basis: Basis, posteriors: Sequence[Posterior]
) -> list[Finding]:
    """Run `find_outliers` on the residuals of `posteriors`, one for each output."""
    x = training.x.values
    varying = training.varying_outputs
    residuals = training.y.values[:, varying]
    noise_sds = np.array([posteriors[output].noise_sd for output in varying])
    # If the norm of all residuals is below that of one failed run, they need not be computed.
    residual_norms = noise_sds / training.scale[varying] * np.sqrt(len(x))
    may_have_outliers = (residual_norms > MIN_SUSPECT_RESIDUAL / 2).any()
    if not (may_have_outliers and _can_detect_outliers(training, basis)):
        return []
    coefficients = np.array([posteriors[output].mean for output in varying]).T
    for rows in iterate_row_blocks(len(x), len(coefficients)):
        residuals[rows] -= basis.design(x[rows]) @ coefficients
    return find_outliers(training, basis, residuals)


def find_outliers(
    training: TrainingData, basis: Basis, residuals: Array, refit: Refit | None = None
) -> list[Finding]:
    """Refit without the suspect values, and describe those that are far from the refit.

    Args:
        training: The rows to check.
        basis: The basis of the fit.
        residuals: Of shape (row, varying output), in the user's units.
        refit: By default the RVM on `basis`, or on polynomials whose degree is selected again.

    Returns:
        A warning for each output that has outliers.
    """
    refit = refit or partial(_fit_rvm, basis)
    findings = []
    for has_value, outputs, complete in training.patterns:
        if _can_detect_outliers(complete, basis):
            is_member = np.isin(training.varying_outputs, outputs)
            pattern_residuals = residuals[np.ix_(has_value, is_member)]
            findings += _check_rows(complete, pattern_residuals, refit, np.flatnonzero(has_value))
    return findings


def _check_rows(
    training: TrainingData, residuals: Array, refit: Refit, row_indices: Array
) -> list[Finding]:
    """Check rows without NaN. `row_indices` gives their indices among all rows of the fit."""
    is_suspect = _find_suspect_values(training, residuals)
    if not is_suspect.any():
        return []
    is_valid_row = ~is_suspect.any(axis=1)
    has_suspects = is_suspect.any(axis=0)
    outputs = training.varying_outputs[has_suspects]
    valid = training.standardise_subset(is_valid_row, outputs)
    if not len(valid.varying_outputs):
        return []
    with collect_warnings():
        fit = refit(valid)
    suspect_rows = np.flatnonzero(~is_valid_row)
    prediction = fit.predict(training.x.select_rows(suspect_rows))
    neighbours = _find_neighbours(training.x.values, is_valid_row)

    findings = []
    for index in valid.varying_outputs:
        y = training.y.values[:, outputs[index]]
        mean = prediction["estimate"].values[:, index]
        sd = prediction["sd"].values[:, index]
        is_outlier = _confirm_outliers(y[suspect_rows], mean, sd, y[is_valid_row], neighbours)
        if not is_outlier.any():
            continue
        rows = suspect_rows[is_outlier]
        replaced = y.copy()
        replaced[rows] = mean[is_outlier]
        descriptions = (f"{y[row]:.6g} in {training.format_row_name(row)}" for row in rows)
        finding = OUTLIERS_RETAINED.create(
            output=valid.y.names[index],
            row_indices=row_indices[rows].tolist(),
            output_values=y[rows].tolist(),
            outliers=format_list(descriptions, 5, str),
            mean=float(y.mean()),
            sd=float(y.std()),
            error=float(np.sqrt(np.square(residuals[:, has_suspects][:, index]).mean())),
            mean_without=float(replaced.mean()),
            sd_without=float(replaced.std()),
            error_without=float(fit.relative_error[index] * valid.scale[index]),
        )
        findings.append(finding)
    return findings


def _fit_rvm(basis: Basis, training: TrainingData) -> Fit:
    if isinstance(basis, Legendre):
        linear_basis = basis.with_degree(1).relearned(training.x.values)
        basis = choose_degree(training, linear_basis, RVM()).basis
    return fit_on_basis(training, basis, RVM(), seed=0)


def _find_suspect_values(training: TrainingData, residuals: Array) -> Array:
    """Return a mask, of shape (row, varying output), of the few values that justify a refit.

    A value is suspect if its residual is an outlier, or if it is one of the `FAILURE_CODES`, which
    a flexible fit can interpolate.
    """
    is_suspect = _is_failure_code(training.y.values[:, training.varying_outputs])
    is_suspect &= is_suspect.mean(axis=0) <= MAX_FAILED_FRACTION
    if training.noise is IndependentNoise:  # under the other models, large residuals are expected
        is_large = abs(residuals) > MIN_SUSPECT_RESIDUAL * training.scale[training.varying_outputs]
        for output in np.flatnonzero(is_large.any(axis=0)):
            is_separated = _find_separated_squares(residuals[:, output] ** 2)
            is_suspect[:, output] |= is_large[:, output] & is_separated
    return is_suspect & (is_suspect.any(axis=1).mean() <= 2 * MAX_FAILED_FRACTION)


def _find_neighbours(x: Array, is_valid_row: Array) -> Array:
    """Return each other row's nearest valid rows, as indices into ``x[is_valid_row]``."""
    from scipy.spatial import KDTree

    scaled = x / np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 1)
    _, indices = KDTree(scaled[is_valid_row]).query(scaled[~is_valid_row], NEIGHBOUR_COUNT)
    return indices


def _can_detect_outliers(training: TrainingData, basis: Basis) -> bool:
    """Return whether the rows are enough separate runs, on a basis that fits any subset of them."""
    has_separate_runs = not training.noise.is_temporal and len(training.x) >= MIN_OUTLIER_ROWS
    return has_separate_runs and isinstance(basis, Legendre | Columns)


def _is_failure_code(values: Array) -> Array:
    return np.isin(values, FAILURE_CODES)


def _find_separated_squares(squares: Array) -> Array:
    """Return a mask of the few largest `squares`, if a wide gap separates them from the others."""
    is_separated = np.zeros(len(squares), dtype=bool)
    if not squares.max() > MIN_RATIO_TO_MEAN * squares.mean():
        return is_separated
    max_count = max(1, int(MAX_FAILED_FRACTION * len(squares)))
    ascending = np.sort(squares)
    descending = ascending[::-1]
    largest = descending[:max_count]
    next_largest = descending[1 : max_count + 1]
    remainder_sums = ascending.cumsum()[::-1][1 : max_count + 1]
    remainder_means = remainder_sums / (len(squares) - 1 - np.arange(max_count))
    has_gap = largest > MIN_RATIO_TO_REMAINDER * remainder_means
    has_gap &= largest > MIN_RATIO_TO_NEXT * next_largest
    if has_gap.any():
        is_separated = squares >= largest[has_gap][-1]
    return is_separated


def _confirm_outliers(
    values: Array, mean: Array, sd: Array, valid_values: Array, neighbours: Array
) -> Array:
    """Return a mask of the `values` that are far from both the prediction and their neighbours."""
    output_sd = valid_values.std()
    min_deviation = MIN_FAILURE_DEVIATION * output_sd
    # A fit may miss a real extreme, but by less than its own distance from the mean.
    extreme_tolerance = np.maximum(abs(mean - valid_values.mean()), output_sd)
    tolerance = np.where(_is_failure_code(values), min_deviation, extreme_tolerance)
    is_mispredicted = abs(values - mean) > np.maximum(MIN_FAILURE_Z_SCORE * sd, tolerance)
    is_isolated = abs(values[:, None] - valid_values[neighbours]).min(axis=1) > min_deviation
    # A bound that the trend crosses, as in max(0, trend), is a real value.
    is_clipped = (mean < values) & (values < valid_values.min())
    is_clipped |= (mean > values) & (values > valid_values.max())
    is_real = is_clipped & _is_failure_code(values)
    is_real |= np.isin(values, valid_values)  # a level of a discrete output
    return is_mispredicted & is_isolated & ~is_real
