"""The steps of a fit on a finite basis: validate the rows, select the model, and solve it.

The degree is selected by cross-validation on the training rows. The marginal likelihood would be
cheaper, but it does not detect oscillation between sparse rows, which high degrees show on skewed
inputs.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio._utils.parallel import propagate_interrupts, select_blas_threads
from bayes_cardio._utils.random_streams import create_rng
from bayes_cardio.core.labels import Table, parse_input_table, parse_table, select_named_columns
from bayes_cardio.distributions.marginals import (
    Inputs,
    Interval,
    ScipyMarginal,
    TabulatedMarginal,
    get_declared_marginals,
)
from bayes_cardio.errors import BayesCardioError, require, warn
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.io.serialization import decode_record, encode_record
from bayes_cardio.surrogates.basis import Basis, Columns
from bayes_cardio.surrogates.basis.aliasing import remove_undetermined_terms
from bayes_cardio.surrogates.basis.families import Polynomials
from bayes_cardio.surrogates.basis.legendre import MAX_TERMS, Legendre
from bayes_cardio.surrogates.linear import Method, TooFewRowsError, format_method_name
from bayes_cardio.surrogates.linear.compression import NOISE_FLOOR
from bayes_cardio.surrogates.linear.posterior import (
    ClosedFormPosterior,
    Posterior,
    SampledPosterior,
)
from bayes_cardio.surrogates.linear.rvm import RVM
from bayes_cardio.surrogates.noise import IndependentNoise, Noise
from bayes_cardio.surrogates.noise.weighted import compute_squared_loo_errors, select_noise_model
from bayes_cardio.surrogates.result import Fit
from bayes_cardio.surrogates.splits import FOLD_COUNT, create_selection_masks
from bayes_cardio.surrogates.training import MIN_VALUE_COUNT, FailedValues, TrainingData

DEGREE_SEARCH_TRUNCATED = FindingType(
    "degree_search_truncated",
    Severity.WARNING,
    'degree="auto" skipped degree {degree}, which has too many terms for {method} on these rows, '
    "and the lower degrees leave over {error_threshold:.0%} of the output's SD unexplained. "
    "Unless that is noise, use the RVM with an explicit degree and q_norm.",
)
NOISE_PARAMETERS_FIXED = FindingType(
    "noise_parameters_fixed",
    Severity.INFO,
    "The parameters of the {label} noise were held fixed at their closed-form estimates: "
    "{parameters}. NUTS samples them only for small regressions with more rows than terms, whose "
    "outputs share neither the noise model nor the prior.",
)

type Degree = int | Literal["auto"]

# These constants are heuristics that were not fitted. docs/mathematics.md describes the search.
MAX_SEARCH_DEGREE = 30
MAX_SEARCH_ROWS = 20_000  # enough to tell whether a degree reduces the error
MAX_MULTIPLICATIONS = 5e11  # to compress all rows at one degree
# Times the cube root of the row count. The RVM's time grows as the cube of its active terms.
MAX_ACTIVE_TERM_FACTOR = 40
MIN_LOG_ERROR_GAIN = 0.02  # in the log mean squared error, for a higher degree to be selected
# Odd and even functions skip degrees, so the search looks further ahead while the basis is small.
SMALL_BASIS_TERMS = 500
SMALL_BASIS_LOOKAHEAD = 3
LARGE_BASIS_LOOKAHEAD = 2
# Thresholds on the RMSE over the output's SD.
ACCEPTABLE_ERROR = 0.02  # below it, polynomials of the CDF are not tried
POOR_FIT_ERROR = 0.1  # above it, terms that could not be tried may explain the error
MIN_CDF_ERROR_RATIO = 1.5  # by which polynomials of the CDF must reduce the RMSE to be selected
# The spacing of an input's tail is measured over one row in 30, and at most 8 rows.
ROWS_PER_TAIL_ROW = 30
MAX_TAIL_ROWS = 8


def prepare_training(
    x: Any,
    y: Any,
    method: Method,
    degree: Degree = "auto",
    q_norm: float = 1.0,
    interaction: int | None = None,
    inputs: Inputs = None,
    groups: Any = None,
    noise: str | None = None,
    basis: Basis | None = None,
    failed_values: FailedValues = None,
    reports_missing: bool = True,
) -> tuple[TrainingData, Basis]:
    """Validate the arguments of `fit`, which documents them, and of `TrainingData.from_rows`.

    Returns:
        The training rows, and `basis` or else the polynomials of the specified or selected degree.
    """
    create_training = partial(
        TrainingData.from_rows,
        y=y,
        groups=groups,
        noise=noise,
        failed_values=failed_values,
        reports_missing=reports_missing,
    )
    if basis is not None:
        require(
            isinstance(basis, Basis),
            "basis must have `terms`, `constant` and `design(x)`; "
            f"got an object of type {type(basis).__name__}.",
        )
        require(
            degree == "auto" and q_norm == 1 and interaction is None and inputs is None,
            "degree, q_norm, interaction and inputs describe the default basis. "
            "Omit them when you pass basis=.",
        )
        table = parse_fit_inputs(x, basis=basis)
        training = create_training(table, has_constant=bool(basis.constant))
        _check_basis(basis, training)
        if isinstance(basis, Legendre):
            basis = remove_undetermined_terms(basis, training.levels)
        return training, basis

    training = create_training(parse_fit_inputs(x, inputs))
    names = training.x.names
    marginals = dict(zip(names, get_declared_marginals(inputs, names), strict=True))
    marginals |= training.x.categories
    initial_degree = 1 if degree == "auto" else degree
    polynomials = Legendre.learn(
        training.x.values, names, initial_degree, q_norm, interaction, marginals
    )
    if degree == "auto":
        return training, choose_basis(training, polynomials, method)
    return training, remove_undetermined_terms(polynomials, training.levels)


def parse_fit_inputs(x: Any, inputs: Inputs = None, basis: Basis | None = None) -> Table:
    """Parse `x`, with the categories that `inputs` or `basis` declares, or those of its text."""
    if basis is None:
        return parse_input_table(x, inputs)
    if isinstance(basis, Legendre) and basis.categories:
        table = select_named_columns(x, basis.names, "x", categories=basis.categories)
        return replace(table, categories=basis.categories)
    return parse_table(x, "x")


def choose_basis(training: TrainingData, linear_basis: Legendre, method: Method) -> Legendre:
    """Return the basis of the best degree, and warn if the search had to skip a low degree."""
    with propagate_interrupts():
        choice = choose_degree(training, linear_basis, method)
    if choice.skipped_degree:
        finding = DEGREE_SEARCH_TRUNCATED.create(
            degree=choice.skipped_degree,
            method=format_method_name(method.name),
            error_threshold=POOR_FIT_ERROR,
        )
        warn(finding)
    return choice.basis


def choose_noise(training: TrainingData, basis: Basis) -> type[Noise]:
    """Return the noise model that the RVM's leave-one-out errors favour.

    A weighted model trades away accuracy at some rows, so it is rejected if it raises those errors
    by much. If outputs have values in different rows, each pattern selects a model, and the one
    that is selected for the most values is returned.
    """
    value_counts: Counter[type[Noise]] = Counter()
    for pattern in training.patterns:
        if value_count := int(pattern.training.value_counts.sum()):
            value_counts[_choose_pattern_noise(pattern.training, basis)] += value_count
    return max(value_counts, key=value_counts.__getitem__, default=IndependentNoise)


def _choose_pattern_noise(training: TrainingData, basis: Basis) -> type[Noise]:
    output_count = len(training.varying_outputs)
    covariates = training.covariates
    compute_squares = partial(compute_squared_loo_errors, training.apply_basis(basis), RVM())
    with select_blas_threads(len(training.x), len(basis.terms)):
        unweighted_squares = compute_squares(np.ones((output_count, len(training.x))))
        noise_class = select_noise_model(covariates, unweighted_squares)
        if noise_class is IndependentNoise:
            return noise_class
        _, weights = noise_class.estimate_weights(covariates, compute_squares, output_count)
        weighted_squares = compute_squares(weights)
    weighted_error = weighted_squares.mean(axis=1) + NOISE_FLOOR**2
    unweighted_error = unweighted_squares.mean(axis=1) + NOISE_FLOOR**2
    log_error_growth = np.log(weighted_error / unweighted_error).mean() / 2
    return noise_class if log_error_growth < noise_class.max_error_growth else IndependentNoise


def fit_on_basis(
    training: TrainingData, basis: Basis, method: Method, seed: int, progress: bool | None = None
) -> Fit:
    """Fit `training` on the terms of `basis`, and warn if `method` does not converge."""
    row_count = len(training.x)
    term_count = len(basis.terms)
    method.check_size(row_count, term_count, len(training.varying_outputs))
    with select_blas_threads(row_count, term_count):
        regressions = training.compress_rows(basis, method)
        posteriors = method.compute_posteriors(regressions.parts, seed, progress)
        posteriors = training.add_undetermined_variance(posteriors, basis, seed)
    noise, findings = _update_noise_from_draws(regressions.noise, posteriors)
    fit = Fit(
        options=method,
        basis=basis,
        **training.to_fit_fields(),
        noise=noise.expand_outputs(training.varying_outputs, len(training.y.names)),
        posteriors=_convert_to_user_units(posteriors, training, term_count, method, seed),
        seed=seed,
        findings=findings,
    )
    if not fit.converged:
        warn(method.assess_convergence(fit.diagnostics))
    return fit


def _check_basis(basis: Basis, training: TrainingData) -> None:
    terms = basis.terms
    require(
        0 < len(terms) <= MAX_TERMS,
        f"basis must have from 1 to {MAX_TERMS:,} terms; got {len(terms):,}.",
    )
    require(
        len(set(terms)) == len(terms),
        "basis.terms contains a duplicate label. Give each term a unique label.",
    )
    if isinstance(basis, Legendre | Columns):
        expected_names = tuple(map(str, basis.names))
        actual_names = training.x.names
        is_permuted = expected_names != actual_names and set(expected_names) == set(actual_names)
        if len(expected_names) != len(actual_names) or is_permuted:
            raise BayesCardioError(
                f"basis expects the inputs {expected_names}; x has {actual_names}. Pass the "
                "columns in the order of the basis."
            )


def _update_noise_from_draws(
    noise: Noise, posteriors: Sequence[Posterior]
) -> tuple[Noise, tuple[Finding, ...]]:
    """Set the noise parameters to their posterior means, or report that they were not sampled."""
    output_draws = [
        posterior.scales for posterior in posteriors if isinstance(posterior, SampledPosterior)
    ]
    parameter_names = encode_record(noise).keys()
    if not output_draws or not parameter_names:
        return noise, ()
    if not parameter_names <= output_draws[0].keys():
        finding = NOISE_PARAMETERS_FIXED.create(
            noise=noise.name, label=noise.label, parameters=", ".join(parameter_names)
        )
        return noise, (finding,)
    output_noises = []
    for draws in output_draws:
        means = {name: draws[name].mean(axis=(0, 1)) for name in parameter_names}
        output_noises.append(decode_record(type(noise), means))
    return noise.stack_outputs(output_noises), ()


def _convert_to_user_units(
    posteriors: Sequence[Posterior],
    training: TrainingData,
    term_count: int,
    method: Method,
    seed: int,
) -> tuple[Posterior, ...]:
    """Rescale the `posteriors` of the varying outputs, and add those of the constant outputs."""
    by_output = dict(zip(training.varying_outputs.tolist(), posteriors, strict=True))
    converted: list[Posterior] = []
    for output, (shift, scale) in enumerate(zip(training.shift, training.scale, strict=True)):
        if output in by_output:
            converted.append(by_output[output].rescale_output(shift, scale))
        else:
            constant = training.create_constant_posterior(output, term_count)
            converted.append(method.convert_posterior(posteriors, constant, seed))
    return tuple(converted)


class DegreeChoice(NamedTuple):
    """The result of the search.

    Attributes:
        basis: The basis of the selected degree.
        log_error: The log mean squared error of the standardised outputs, averaged over them.
        skipped_degree: A low degree that had too many terms to be tried, if the fit is poor.
    """

    basis: Legendre
    log_error: float = -np.inf
    skipped_degree: int | None = None


class _Fold(NamedTuple):
    train: TrainingData
    test: TrainingData
    basis: Legendre


class _DegreeScore(NamedTuple):
    log_error: float
    active_term_count: float  # the mean over folds and outputs


def choose_degree(training: TrainingData, linear_basis: Legendre, method: Method) -> DegreeChoice:
    """Raise the degree of `linear_basis` to that with the lowest cross-validated error.

    A function that saturates in an input's tail is poorly approximated by any polynomial of that
    input. If the error is large, polynomials of the CDF, which are also orthonormal, are tried.
    """
    choice = _search_degrees(training, linear_basis, method)
    tailed_inputs = _find_tailed_inputs(linear_basis)
    if choice.log_error < 2 * np.log(ACCEPTABLE_ERROR) or not tailed_inputs:
        return choice
    families = tuple(
        Polynomials.from_cdf(family.marginal) if index in tailed_inputs else family
        for index, family in enumerate(linear_basis.families)
    )
    cdf_choice = _search_degrees(training, replace(linear_basis, families=families), method)
    if cdf_choice.log_error < choice.log_error - 2 * np.log(MIN_CDF_ERROR_RATIO):
        return cdf_choice
    return choice


def _find_tailed_inputs(basis: Legendre) -> list[int]:
    """Return the indices of the declared inputs whose polynomials may oscillate in a thin tail."""
    return [
        index
        for index, family in enumerate(basis.families)
        if isinstance(family, Polynomials)
        and isinstance(family.marginal, ScipyMarginal | TabulatedMarginal)
        and family.variable != "cdf"
    ]


def _search_degrees(training: TrainingData, linear_basis: Legendre, method: Method) -> DegreeChoice:
    """Raise the degree until the next two or three degrees do not reduce the error."""
    linear_basis = remove_undetermined_terms(linear_basis, training.levels, require_stability=True)
    row_count = len(training.x)
    if (
        row_count < FOLD_COUNT
        or not any(linear_basis.factors.max_orders)
        or not len(training.varying_outputs)
    ):
        return DegreeChoice(linear_basis)
    if row_count > MAX_SEARCH_ROWS and not training.noise.is_temporal:
        rows = create_rng(0).choice(row_count, MAX_SEARCH_ROWS, replace=False)
        training = training.select_rows(np.sort(rows))
    folds = _create_folds(training, linear_basis)
    min_value_count = min(int(fold.train.value_counts.min()) for fold in folds)
    if not training.is_complete:
        folds = _select_scorable_outputs(folds)
        if not len(folds[0].train.varying_outputs):
            return DegreeChoice(linear_basis)
    extrapolation_x = _create_extrapolation_points(training.x.values, linear_basis)

    best = DegreeChoice(linear_basis, np.inf)
    previous_term_count = 0
    for degree in range(1, MAX_SEARCH_DEGREE + 1):
        candidate = linear_basis.with_degree(degree)
        term_count = candidate.truncation.count_terms(linear_basis.factors)
        if _has_search_converged(best, degree, term_count):
            break
        if term_count == previous_term_count and linear_basis.truncation.q_norm == 1:
            break  # the grid supports no further terms
        previous_term_count = term_count

        score = None
        if _is_affordable(method, degree, term_count, row_count, min_value_count):
            with select_blas_threads(len(training.x), term_count):
                score = _score_degree(folds, degree, extrapolation_x, method.closed_form)
        if score is None:
            is_low_degree = 2 <= degree <= (2 if method.has_flat_prior else 3)
            is_poor_fit = best.log_error > 2 * np.log(POOR_FIT_ERROR)
            return best._replace(skipped_degree=degree if is_low_degree and is_poor_fit else None)
        if score.log_error < best.log_error - MIN_LOG_ERROR_GAIN:
            best = DegreeChoice(candidate, score.log_error)
        max_active_terms = MAX_ACTIVE_TERM_FACTOR * row_count ** (1 / 3)
        if not method.has_flat_prior and score.active_term_count > max_active_terms:
            break
    return best


def _has_search_converged(best: DegreeChoice, degree: int, term_count: int) -> bool:
    """Return whether `degree` is past the lookahead, or the best error is at the noise floor."""
    lookahead = SMALL_BASIS_LOOKAHEAD if term_count < SMALL_BASIS_TERMS else LARGE_BASIS_LOOKAHEAD
    is_at_noise_floor = best.log_error < 2 * np.log(2 * NOISE_FLOOR)
    return degree > best.basis.truncation.degree + lookahead or is_at_noise_floor


def _is_affordable(
    method: Method, degree: int, term_count: int, row_count: int, min_value_count: int
) -> bool:
    """Return whether `method` can fit `term_count` terms within the limits on size and time."""
    max_term_count = method.max_auto_terms
    if method.has_flat_prior:
        max_term_count = min(max_term_count, min_value_count - 1)
    elif degree <= 2 and not method.is_sampled:
        # Pairwise interactions matter too often to be skipped, and the RVM can afford them.
        max_term_count = MAX_TERMS
    multiplications = row_count * term_count * min(row_count, term_count)
    return term_count <= max_term_count and multiplications <= MAX_MULTIPLICATIONS


def _create_folds(training: TrainingData, linear_basis: Legendre) -> list[_Fold]:
    folds = []
    for is_held_out in create_selection_masks(training, linear_basis):
        train = training.select_rows(~is_held_out)
        basis = remove_undetermined_terms(
            linear_basis.relearned(train.x.values), train.levels, require_stability=True
        )
        folds.append(_Fold(train, training.select_rows(is_held_out), basis))
    return folds


def _select_scorable_outputs(folds: list[_Fold]) -> list[_Fold]:
    """Keep the outputs that every fold can fit, and that have a held-out value."""
    can_fit = np.min([fold.train.value_counts for fold in folds], axis=0) >= MIN_VALUE_COUNT
    can_score = np.any([fold.test.value_counts for fold in folds], axis=0)
    outputs = folds[0].train.varying_outputs[can_fit & can_score]
    return [
        fold._replace(
            train=replace(fold.train, varying_outputs=outputs),
            test=replace(fold.test, varying_outputs=outputs),
        )
        for fold in folds
    ]


def _score_degree(
    folds: list[_Fold], degree: int, extrapolation_x: Array, method: Method
) -> _DegreeScore | None:
    """Cross-validate one degree. Return None if least squares has too few rows for it."""
    squared_errors = []
    active_term_counts = []
    for fold in folds:
        basis = fold.basis.with_degree(degree)
        try:
            parts = fold.train.compress_rows(basis, method).parts
        except TooFewRowsError:
            return None
        # These omit the prior variance of undetermined terms, which would mask the held-out error.
        posteriors = [posterior for part in parts for posterior in method.solve(part)]
        squared_errors.append(_sum_squared_errors(fold, basis, posteriors, extrapolation_x))
        active_term_counts += [len(posterior.active_terms) for posterior in posteriors]
    mean_squares = np.sum(squared_errors, axis=0) / sum(fold.test.value_counts for fold in folds)
    log_error = np.log(mean_squares + NOISE_FLOOR**2).mean()
    return _DegreeScore(log_error, float(np.mean(active_term_counts)))


def _sum_squared_errors(
    fold: _Fold, basis: Legendre, posteriors: list[ClosedFormPosterior], extrapolation_x: Array
) -> Array:
    """Return each standardised output's held-out sum of squared errors, plus a tail penalty.

    The held-out rows are too few to show the error beyond the most extreme row. So the function's
    variance at `extrapolation_x` is added, at the rate at which a new row would fall there.
    """
    x = fold.test.x.values
    y = fold.test.standardised
    coefficients = np.array([posterior.mean for posterior in posteriors]).T
    extrapolation_design = basis.design(extrapolation_x)
    totals = np.empty(len(posteriors))
    for output, posterior in enumerate(posteriors):
        predictive = posterior.compute_predictive(extrapolation_design)
        totals[output] = np.sum(predictive.sd**2 - posterior.noise_sd**2)
    test_counts = fold.test.value_counts
    totals *= test_counts / (test_counts + fold.train.value_counts)
    for rows in iterate_row_blocks(len(x), len(coefficients)):
        totals += np.nansum(np.square(basis.design(x[rows]) @ coefficients - y[rows]), axis=0)
    if _find_tailed_inputs(basis):
        # The basis is orthonormal, so both sums integrate over the declared tails too. A fit with
        # more variance than the rows have puts the excess where no row can check it.
        totals += test_counts * np.array([np.sum(posterior.sd**2) for posterior in posteriors])
        totals *= np.maximum(np.square(coefficients[1:]).sum(axis=0), 1) ** 2
    return totals


def _create_extrapolation_points(x: Array, basis: Legendre) -> Array:
    """Return the extreme rows of each undeclared input, moved outwards by its tail's spacing."""
    centre = np.median(x, axis=0)
    tail_row_count = min(MAX_TAIL_ROWS, 1 + len(x) // ROWS_PER_TAIL_ROW)
    is_undeclared = np.array(
        [isinstance(marginal, Interval) and not marginal.is_declared for marginal in basis.maps]
    )
    points = []
    for index in np.flatnonzero(is_undeclared):
        column = x[:, index]
        order = np.argsort(column)
        for outer, inner in (order[[0, tail_row_count]], order[[-1, -1 - tail_row_count]]):
            step = (column[outer] - column[inner]) / ((column[outer] - centre[index]) or 1)
            points.append(x[outer] + step * (x[outer] - centre) * is_undeclared)
    return np.reshape(points, (-1, x.shape[1]))
