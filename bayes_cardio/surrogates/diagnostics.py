"""Checks of the training data for faults that would bias a fit without any other symptom.

They detect a design that does not match the declared inputs, and an output passed as an input.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.random_streams import create_rng
from bayes_cardio.core.labels import Table, parse_input_table
from bayes_cardio.distributions.designs import Levels
from bayes_cardio.distributions.marginals import Categories, Marginal
from bayes_cardio.errors import format_list, warn
from bayes_cardio.findings import FindingType, Severity
from bayes_cardio.surrogates.basis import Basis
from bayes_cardio.surrogates.basis.legendre import Legendre, Truncation
from bayes_cardio.surrogates.linear.rvm import RVM
from bayes_cardio.surrogates.preparation import prepare_training
from bayes_cardio.surrogates.training import TrainingData

# Unless a comment gives a reason, these constants are heuristics that were not fitted.

# The design against the declared inputs.
COVERAGE_SIGNIFICANCE = 1e-5  # the probability of a warning for rows from the declared distribution
MAX_UNCOVERED_MASS = 0.25  # outside the range of the rows; three Gauss points leave 0.23
MAX_KS_DISTANCE = 0.2  # the Kolmogorov-Smirnov distance
MAX_COVERAGE_ROWS = 5000
KS_QUANTILE_COUNT = 64  # at which that distance is evaluated
MAX_REPORTED_ALIAS_DEGREE = 2

# An output among the inputs.
MAX_LEAKAGE_ROWS = 500
MAX_LEAKAGE_TERMS = 500
LEAKAGE_DEGREES = 4, 3, 2  # the first that has at most that many terms is used, or else 1
MAX_EDGE_COLUMNS = 30  # checked at each end of the table, where outputs are usually placed
MIN_LEAKAGE_DESIGN_POINTS = 12
MAX_DETERMINED_RESIDUAL = 0.2  # the residual SD over the column's SD

_MISMATCH = (
    "The rows of input {input!r} range from {min_value:.4g} to {max_value:.4g}, and do not match "
    "its distribution, {distribution}: "
)
_MISMATCH_REMEDY = " Check its parameters and units, or run a design from bc.design."
DISTRIBUTION_NOT_COVERED = FindingType(
    "distribution_not_covered",
    Severity.WARNING,
    _MISMATCH
    + "{uncovered_mass:.0%} of its mass lies outside that range, where the fit extrapolates."
    + _MISMATCH_REMEDY,
)
DISTRIBUTION_MISMATCH = FindingType(
    "distribution_mismatch",
    Severity.WARNING,
    _MISMATCH
    + "the two cumulative distribution functions differ by up to {ks_distance:.2f}."
    + _MISMATCH_REMEDY,
)
ALIASED_TERMS = FindingType(
    "aliased_terms",
    Severity.WARNING,
    "The design aliases {terms} with other terms, as when inputs are varied one at a time or a "
    "category was never run. Their coefficients are set to zero, so the error at new combinations "
    "of inputs is unknown. Add runs from bc.design.",
)


def check_design(training: TrainingData, basis: Basis, degree: int | str) -> None:
    """Warn if the rows do not cover the declared inputs, or alias terms of up to `degree`."""
    if not isinstance(basis, Legendre):
        return
    check_input_coverage(training.x.values, basis.names, basis.maps)
    max_degree = MAX_REPORTED_ALIAS_DEGREE
    if not isinstance(degree, str):
        max_degree = min(degree, max_degree)
    if terms := list_aliased_terms(basis, max_degree):
        warn(ALIASED_TERMS.create(terms=format_list(terms, max_count=6, format_item=str)))


def list_aliased_terms(basis: Legendre, max_degree: int) -> list[str]:
    """Return the labels of the terms of up to `max_degree` that the design aliases with others."""
    terms = [term for term in basis.aliased if sum(basis.factors.get_degrees(term)) <= max_degree]
    return [basis.format_term(term) for term in sorted(terms)]


def check_input_coverage(
    x: Array,
    names: Sequence[str],
    marginals: Iterable[Marginal | None],
    checks_coverage_only: bool = False,
) -> None:
    """Warn about each declared input whose rows do not cover or do not follow its distribution.

    Args:
        x: Inputs of shape (row, input).
        names: The name of each input.
        marginals: The distribution of each input. Undeclared and categorical ones are skipped.
        checks_coverage_only: Whether to skip the test of the Kolmogorov-Smirnov distance.
    """
    declared = {
        index: marginal
        for index, marginal in enumerate(marginals)
        if marginal and marginal.is_declared and not isinstance(marginal, Categories)
    }
    if not declared:
        return
    sample = x
    if len(x) > MAX_COVERAGE_ROWS:
        # At random, because every k-th row of a Sobol sequence or a grid omits part of the range.
        sample = create_rng(0).choice(x, MAX_COVERAGE_ROWS, replace=False)
    row_count = len(sample)
    # The Dvoretzky-Kiefer-Wolfowitz bound.
    critical_distance = np.sqrt(np.log(2 / COVERAGE_SIGNIFICANCE) / (2 * row_count))

    for index, marginal in declared.items():
        covered_mass, ks_distance = _compare_with_marginal(sample[:, index], marginal)
        if (
            covered_mass < 1 - MAX_UNCOVERED_MASS
            and special.betainc(row_count - 1, 2, covered_mass) < COVERAGE_SIGNIFICANCE
        ):
            finding_type = DISTRIBUTION_NOT_COVERED
        elif not checks_coverage_only and ks_distance > max(MAX_KS_DISTANCE, critical_distance):
            finding_type = DISTRIBUTION_MISMATCH
        else:
            continue
        finding = finding_type.create(
            input=names[index],
            min_value=float(x[:, index].min()),
            max_value=float(x[:, index].max()),
            distribution=str(marginal),
            uncovered_mass=1 - covered_mass,
            ks_distance=ks_distance,
        )
        warn(finding)


def find_determined_column(x: pd.DataFrame) -> tuple[str, float] | None:
    """Find the last column of `x` that is a function of the others, and so probably an output.

    Columns with few levels are skipped, because a design sets those.

    Returns:
        Its name and its residual SD over its SD, or None if there is no such column.
    """
    table = parse_input_table(x)
    table = table.select_rows(create_rng(0).permutation(len(table))[:MAX_LEAKAGE_ROWS])
    levels = Levels(table.values)
    column_count = len(table.names)
    point_count = levels.design_point_count
    if column_count < 2 or point_count < MIN_LEAKAGE_DESIGN_POINTS:
        return None
    columns = np.arange(column_count)
    is_at_edge = (columns < MAX_EDGE_COLUMNS) | (columns >= column_count - MAX_EDGE_COLUMNS)
    is_continuous = levels.counts > point_count / 2
    for column in np.flatnonzero(is_at_edge & is_continuous)[::-1]:
        predictors = table.select_columns(np.delete(columns, column))
        target = table.select_columns(columns[[column]])
        degree = _choose_leakage_degree(predictors)
        training, basis = prepare_training(predictors, target, RVM(), degree)
        for posterior in training.compute_posteriors(basis, RVM()):
            is_sparse = 2 * len(posterior.active_terms) <= point_count
            if posterior.noise_sd < MAX_DETERMINED_RESIDUAL and is_sparse:
                return table.names[column], posterior.noise_sd
    return None


def _compare_with_marginal(values: Array, marginal: Marginal) -> tuple[float, float]:
    """Return the mass of `marginal` within the range of `values`, and their KS distance."""
    values = np.sort(values)
    quantiles = values[np.arange(KS_QUANTILE_COUNT + 1) * (len(values) - 1) // KS_QUANTILE_COUNT]
    # The left limit and the value at each quantile, so that a grid's levels count as a match.
    points = np.stack([np.nextafter(quantiles, -np.inf), quantiles])
    left_cdf, cdf = marginal.cdf(points)
    left_empirical, empirical = values.searchsorted(points, "right") / len(values)
    distance = np.maximum(left_empirical - cdf, left_cdf - empirical).max()
    return float(cdf[-1] - left_cdf[0]), float(distance)


def _choose_leakage_degree(predictors: Table) -> int:
    basis = Legendre.learn(predictors.values, predictors.names, 1, inputs=predictors.categories)
    for degree in LEAKAGE_DEGREES:
        if Truncation(degree).count_terms(basis.factors) <= MAX_LEAKAGE_TERMS:
            return degree
    return 1
