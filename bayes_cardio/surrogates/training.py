"""The training rows of a fit: validated and standardised once, and compressed for each basis.

A row in which every output is NaN is a failed run, and is excluded with a warning. Any other NaN
is a missing value: each output is fitted to the rows in which it has a value.

Replicates are repeated runs of one design point. A row's error is the lack of fit at its design
point, which replicates share, plus pure error, which they do not. The regression is therefore of
each design point's mean, with the weight ``1 / (ρ + (1 - ρ) / replicate_count)``, where the
intraclass correlation ρ is the shared fraction of the variance.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.random_streams import create_rng
from bayes_cardio.core.labels import (
    Table,
    create_unknown_name_error,
    encode_groups,
    parse_training_data,
)
from bayes_cardio.distributions.designs import MAX_ROUNDING_ERROR, Levels
from bayes_cardio.distributions.marginals import encode_one_hot
from bayes_cardio.errors import BayesCardioError, format_list, require, warn
from bayes_cardio.findings import Finding
from bayes_cardio.surrogates.basis import Basis
from bayes_cardio.surrogates.basis.aliasing import find_undetermined_terms
from bayes_cardio.surrogates.basis.legendre import Legendre
from bayes_cardio.surrogates.linear import Method
from bayes_cardio.surrogates.linear.compression import (
    NOISE_FLOOR,
    ROUNDING_TOLERANCE,
    CompressedRegression,
    TermFactors,
    compress_regression,
)
from bayes_cardio.surrogates.linear.ols import EPSILON
from bayes_cardio.surrogates.linear.posterior import ClosedFormPosterior, Posterior
from bayes_cardio.surrogates.methods import resolve_noise_model
from bayes_cardio.surrogates.missing import (
    describe_missing_values,
    drop_failed_rows,
    group_equal_columns,
)
from bayes_cardio.surrogates.noise import IndependentNoise, Noise, TrainingRows

MIN_OUTPUT_SCALE = 1e-150  # below it, the squares of an output approach floating-point underflow
MIN_VALUE_COUNT = 2  # of an output, to estimate its mean and its scale
OUTPUT_ROUNDING_ERROR = 5e-4  # relative; that of 4 significant digits
LACK_OF_FIT_SIGNIFICANCE = 0.05  # the conventional level for the F-test

# Replicates. These are heuristics that were not fitted.
MIN_POINTS_PER_ACTIVE_TERM = 3  # for the F-test to be informative with more terms than points
MAX_WEIGHT_ITERATIONS = 4
MAX_OUTPUT_SLOPE = 10  # the RMS change of an output over that of the inputs, each over its range
LOG_WEIGHT_TOLERANCE = 0.05  # the range of the changes in the log weights at convergence

# The numbers that mark a failed value: in any output, or by output name.
type FailedValues = float | Iterable[float] | Mapping[str, float | Iterable[float]] | None
# From the weight of each design point to the regression of their means.
type RegressionBuilder = Callable[[Array], CompressedRegression]


class Regressions(NamedTuple):
    """The compressed regressions of the varying outputs.

    Attributes:
        parts: The outputs in order: neighbours share a part if they have the same whitened rows.
        noise: The noise model, with its estimated parameters.
        weights: Of shape (design point, output), if any output is fitted to design-point means.
            It is zero where an output has no value.
    """

    parts: list[CompressedRegression]
    noise: Noise
    weights: Array | None = None


class Pattern(NamedTuple):
    """Outputs that have values in the same rows.

    Attributes:
        rows: The mask of those rows, of shape (row,).
        outputs: The indices of the outputs among all columns of `y`.
        training: Those rows and outputs. It has no NaN, and keeps each output's shift and scale.
    """

    rows: Array
    outputs: Array
    training: TrainingData


@dataclass(frozen=True)
class Replicates:
    """The rows, summarised by design point."""

    first_rows: Array  # (design point,), the index of its first row that is not a rounded copy
    counts: Array  # (design point,)
    means: Array  # (design point, output), NaN where the output has no value
    pure_error: Array  # (output,), the sum of squares about those means

    @classmethod
    def from_rows(cls, point_indices: Array, y: Array) -> Self:
        """Summarise the standardised `y`, given each row's design-point index, counted from 0."""
        _, first_rows, counts = np.unique(point_indices, return_index=True, return_counts=True)
        means = np.full((len(first_rows), y.shape[1]), np.nan)
        for output, column in enumerate(y.T):
            has_value = ~np.isnan(column)
            sums = np.bincount(point_indices, np.where(has_value, column, 0))
            value_counts = np.bincount(point_indices, has_value)
            np.divide(sums, value_counts, out=means[:, output], where=value_counts > 0)
        pure_error = np.nansum(np.square(y - means[point_indices]), axis=0)
        return cls(first_rows, counts, means, pure_error)

    def remove_rounding_error(self, original_rows: Array, y: Array, max_errors: Array) -> Self:
        """Represent each design point by its original row, where rounded copies add nothing.

        Args:
            original_rows: The index of each row's most precise version, (row,).
            y: The standardised outputs, (row, output).
            max_errors: The largest SD of the pure error that rounding explains, (output,).
        """
        first_rows = original_rows[self.first_rows]
        is_rounding = self.pure_error <= self.dof * max_errors**2
        means = np.where(is_rounding & ~np.isnan(y[first_rows]), y[first_rows], self.means)
        pure_error = np.where(is_rounding, 0, self.pure_error)
        return replace(self, first_rows=first_rows, means=means, pure_error=pure_error)

    @property
    def dof(self) -> int:
        """The degrees of freedom of the pure error."""
        return int(self.counts.sum()) - len(self.counts)

    @property
    def are_identical(self) -> bool:
        """Whether all replicates of a design point have the same outputs, to the noise floor."""
        return bool((self.pure_error <= self.dof * NOISE_FLOOR**2).all())

    def build_independent_regression(
        self, output: int, build_regression: RegressionBuilder, method: Method, is_exhaustive: bool
    ) -> CompressedRegression | None:
        """Return the ordinary regression of all rows, or None if the F-test shows lack of fit.

        A fit with as many terms as design points always passes the test. That counts only if the
        design `is_exhaustive`, so that new rows repeat its points.
        """
        mean_regression = build_regression(self.counts)
        row_regression = replace(
            mean_regression,
            row_count=mean_regression.row_count + self.dof,
            residual_sum_of_squares=self.pure_error[[output]],
        )
        (posterior,) = method.solve(row_regression)
        point_count = len(self.counts)
        is_sparse = MIN_POINTS_PER_ACTIVE_TERM * len(posterior.active_terms) <= point_count
        if not (is_exhaustive or posterior.term_count < point_count or is_sparse):
            return None
        lack_of_fit_dof = point_count - posterior.factor.shape[1]
        if lack_of_fit_dof <= 0:
            return row_regression
        pure_variance = max(self.pure_error[output] / self.dof, NOISE_FLOOR**2)
        lack_of_fit = _sum_squared_residuals(mean_regression, posterior)
        f_statistic = lack_of_fit / lack_of_fit_dof / pure_variance
        p_value = special.fdtrc(lack_of_fit_dof, self.dof, f_statistic)
        return row_regression if p_value > LACK_OF_FIT_SIGNIFICANCE else None

    def estimate_weights(
        self, output: int, build_regression: RegressionBuilder, method: Method
    ) -> Array:
        """Return the weight of each design point, with ρ estimated by the method of moments."""
        pure_variance = self.pure_error[output] / self.dof
        weights = np.ones(len(self.counts))
        if not pure_variance:
            return weights
        for _ in range(MAX_WEIGHT_ITERATIONS):
            (posterior,) = method.solve(build_regression(weights))
            excess_variance = posterior.noise_sd**2 - pure_variance * np.mean(weights / self.counts)
            shared_variance = max(excess_variance / weights.mean(), 0)
            correlation = shared_variance / (shared_variance + pure_variance)
            previous_weights = weights
            weights = 1 / (correlation + (1 - correlation) / self.counts)
            if np.ptp(np.log(weights / previous_weights)) < LOG_WEIGHT_TOLERANCE:
                break
        return weights


@dataclass(frozen=True)
class TrainingData:
    """Validated rows, with the shift and scale that standardise each output.

    Attributes:
        x: The inputs.
        y: The outputs, in the user's units, with NaN for a missing value.
        groups: Each row's group index, if the rows are grouped.
        noise: The class of the noise model.
        has_constant: Whether the basis has a constant term, so that the outputs are centred.
        shift: Of shape (output,).
        scale: Of shape (output,).
        varying_outputs: The indices of the outputs that vary by more than rounding error.
        findings: The warnings about the excluded rows and the missing values.
    """

    x: Table
    y: Table
    groups: Array | None
    noise: type[Noise]
    has_constant: bool
    shift: Array
    scale: Array
    varying_outputs: Array
    findings: tuple[Finding, ...] = ()

    @classmethod
    def from_rows(
        cls,
        x: Any,
        y: Any,
        groups: Any = None,
        noise: str | None = None,
        has_constant: bool = True,
        failed_values: FailedValues = None,
        reports_missing: bool = True,
    ) -> Self:
        """Validate the arguments of `fit`, and exclude the rows in which every output is NaN.

        `reports_missing` is False for a subset of rows whose NaN have been reported already.
        """
        x, y = parse_training_data(x, y)
        y = mask_failed_values(y, failed_values)
        if groups is not None:
            groups = encode_groups(groups, x)
        noise_class = resolve_noise_model(noise)
        is_missing = np.isnan(y.values)
        require(
            not (noise_class.is_temporal and is_missing.any()),
            f"noise={noise!r} requires every time step, but y contains NaN. Fill the gaps, or "
            "split the run into groups.",
        )
        is_failed = is_missing.all(axis=1)
        x, findings = drop_failed_rows(x, is_failed)
        if is_failed.any():
            y = y.select_rows(~is_failed)
            if groups is not None:
                groups = pd.factorize(groups[~is_failed])[0]
        scaling = _compute_scaling(y, has_constant)
        findings = [*findings, *describe_missing_values(x, y)] if reports_missing else []
        for finding in findings:
            warn(finding)
        return cls(x, y, groups, noise_class, has_constant, *scaling, tuple(findings))

    @cached_property
    def has_value(self) -> Array:
        """The mask of the values that are not NaN, of shape (row, output)."""
        return ~np.isnan(self.y.values)

    @cached_property
    def is_complete(self) -> bool:
        """Whether every output has a value in every row."""
        return bool(self.has_value.all())

    @property
    def value_counts(self) -> Array:
        """The number of values of each varying output."""
        if self.is_complete:
            return np.full(len(self.varying_outputs), len(self.x))
        return self.has_value.sum(axis=0)[self.varying_outputs]

    @property
    def patterns(self) -> list[Pattern]:
        """The outputs, grouped by the rows in which they have values. Complete data are one."""
        if self.is_complete:  # not cached, because that would be a reference cycle
            return [Pattern(np.ones(len(self.x), dtype=bool), np.arange(len(self.y.names)), self)]
        return self._incomplete_patterns

    @cached_property
    def _incomplete_patterns(self) -> list[Pattern]:
        return [self.select_outputs(outputs) for outputs in group_equal_columns(self.has_value)]

    @property
    def standardised(self) -> Array:
        """The standardised varying outputs, of shape (row, output), with NaN where `y` has it."""
        return (self.y.values - self.shift)[:, self.varying_outputs] / self.scale[
            self.varying_outputs
        ]

    @property
    def covariates(self) -> Array:
        """The inputs on which the noise may depend, with categories one-hot encoded."""
        return encode_one_hot(self.x.values, self.x.names, self.x.categories)

    @cached_property
    def levels(self) -> Levels:
        """The distinct values of the inputs."""
        return Levels(self.x.values)

    @cached_property
    def replicates(self) -> Replicates | None:
        """The rows by design point, if any point repeats. Time steps are never replicates."""
        if self.noise.is_temporal or self.levels.design_point_indices is None:
            return None
        y = self.standardised
        replicates = Replicates.from_rows(self.levels.design_point_indices, y)
        if self.levels.original_rows is None:
            return replicates
        max_errors = self._bound_rounding_errors()
        return replicates.remove_rounding_error(self.levels.original_rows, y, max_errors)

    @property
    def has_identical_replicates(self) -> bool:
        """Whether design points repeat, always with the same outputs."""
        return self.replicates is not None and self.replicates.are_identical

    def select_rows(self, rows: Array) -> Self:
        """Return a subset of the rows, with the shift and scale of all rows."""
        groups = None if self.groups is None else self.groups[rows]
        return replace(self, x=self.x.select_rows(rows), y=self.y.select_rows(rows), groups=groups)

    def select_outputs(self, outputs: Sequence[int] | Array) -> Pattern:
        """Return the columns of `y` at the indices `outputs`, in the rows where all have values."""
        outputs = np.asarray(outputs)
        rows = self.has_value[:, outputs].all(axis=1)
        training = replace(
            self,
            x=self.x.select_rows(rows),
            y=self.y.select_columns(outputs).select_rows(rows),
            groups=None if self.groups is None else pd.factorize(self.groups[rows])[0],
            shift=self.shift[outputs],
            scale=self.scale[outputs],
            varying_outputs=np.flatnonzero(np.isin(outputs, self.varying_outputs)),
        )
        return Pattern(rows, outputs, training)

    def standardise_subset(self, rows: Array, outputs: Array | None = None) -> Self:
        """Return a subset of the rows, and optionally of the outputs, with its own scaling.

        It keeps all `rows`, even those in which none of the `outputs` has a value.
        """
        subset = self.select_rows(rows)
        y = subset.y if outputs is None else subset.y.select_columns(outputs)
        groups = None if subset.groups is None else pd.factorize(subset.groups)[0]
        scaling = _compute_scaling(y, self.has_constant)
        return type(self)(subset.x, y, groups, self.noise, self.has_constant, *scaling)

    def is_exhaustive(self, basis: Basis) -> bool:
        """Return whether the rows contain every combination of the inputs' few levels."""
        if isinstance(basis, Legendre):
            return self.levels.is_full_factorial(basis.is_discrete)
        return self.levels.is_full_factorial(np.zeros(len(self.x.names), dtype=bool))

    def format_row_name(self, row: int) -> str:
        """Name the row at index `row` by its label, if it has one."""
        labels = self.y.labels if self.x.labels is None else self.x.labels
        if labels is None:
            return f"row {row} (from 0)"
        return f"{labels.name or 'row'} {labels[row]}"

    def compute_posteriors(self, basis: Basis, method: Method) -> list[ClosedFormPosterior]:
        """Return the closed-form posterior of each standardised varying output."""
        parts = self.compress_rows(basis, method).parts
        posteriors = [posterior for part in parts for posterior in method.solve(part)]
        return self.add_undetermined_variance(posteriors, basis)

    def add_undetermined_variance[Kind: Posterior](
        self, posteriors: Sequence[Kind], basis: Basis, seed: int = 0
    ) -> list[Kind]:
        """Add the prior of the terms that `compress_rows` excluded for lack of an output's values.

        Args:
            posteriors: One for each standardised varying output.
            basis: The basis of the posteriors.
            seed: The seed of the prior's draws, for sampled posteriors.
        """
        results: list[Any] = list(posteriors)
        if self.is_complete:
            return results
        rng = create_rng(seed)
        for pattern, indices in self._list_varying_patterns():
            terms = find_undetermined_terms(basis, self.x.values, pattern.training.levels)
            if terms.mask.any():
                root = terms.compute_prior_factor()
                for index in indices:
                    results[index] = results[index].add_covariance(root, rng)
        return results

    def compress_rows(self, basis: Basis, method: Method) -> Regressions:
        """Compress the rows on `basis`. `method` estimates the parameters of the noise model."""
        if not self.is_complete and len(self.varying_outputs):
            return self._compress_patterns(basis, method)
        rows = self.apply_basis(basis)
        if self.replicates is not None and len(self.varying_outputs):
            regressions = self._compress_replicates(basis, method, self.replicates)
            if self.noise is IndependentNoise:
                return regressions
            if regressions.weights is not None:
                # Replicates share their error, so each design point counts as one row.
                weights = regressions.weights.mean(axis=1)
                rows = self._apply_basis_to_means(basis, self.replicates, weights)
        noise, parts = self.noise.whiten_rows(rows, method)
        return Regressions(parts, noise)

    def apply_basis(self, basis: Basis) -> TrainingRows:
        """Return the rows on `basis`. Their design matrix is evaluated lazily, in blocks.

        The rows must be complete. Otherwise, call this on each of the `patterns`.
        """
        return TrainingRows(
            partial(_build_augmented_block, basis, self.x.values, self.standardised),
            partial(_compress_gram_root, basis, len(self.x)),
            np.zeros(len(self.x)) if self.groups is None else self.groups,
            lambda: self.covariates,
            len(basis.terms),
            len(self.varying_outputs),
        )

    def to_fit_fields(self) -> dict[str, Any]:
        """Return the fields of a `Fit` that describe these rows, with copies of the values."""
        return {
            "inputs": self.x.names,
            "outputs": self.y.names,
            "x": self.x.values.copy(),
            "y": self.y.values.copy(),
            "groups": self.groups,
        }

    def compute_rounding_error(self, output: int) -> float:
        """Return the noise SD of a constant output."""
        return max(self.scale[output], 4 * EPSILON * (abs(self.shift[output]) or 1))

    def create_constant_posterior(self, output: int, term_count: int) -> ClosedFormPosterior:
        """Return the posterior of a constant output, whose noise is its rounding error."""
        active_count = int(self.has_constant)
        mean = np.full(active_count, self.shift[output])
        factor = np.eye(active_count) / np.sqrt(self.has_value[:, output].sum())
        noise_sd = self.compute_rounding_error(output)
        return ClosedFormPosterior(term_count, np.arange(active_count), mean, factor, noise_sd)

    def _bound_rounding_errors(self) -> Array:
        """Bound each standardised output's change in a copy, by rounding it or its inputs."""
        x = self.x.values
        input_ranges = np.ptp(x, axis=0)
        input_errors = abs(x - self.levels.merged_x) / np.where(input_ranges > 0, input_ranges, 1)
        input_error = np.sqrt(np.square(input_errors[input_errors > 0]).mean())
        y = self.y.values[:, self.varying_outputs]
        output_ranges = np.fmax.reduce(y) - np.fmin.reduce(y)
        errors = OUTPUT_ROUNDING_ERROR * np.fmax.reduce(abs(y))
        errors += MAX_OUTPUT_SLOPE * input_error * output_ranges
        errors = np.fmin(errors, MAX_ROUNDING_ERROR * output_ranges)
        return errors / self.scale[self.varying_outputs]

    def _list_varying_patterns(self) -> list[tuple[Pattern, Array]]:
        """Return each pattern that has varying outputs, with their indices in `varying_outputs`."""
        return [
            (pattern, np.flatnonzero(np.isin(self.varying_outputs, pattern.outputs)))
            for pattern in self.patterns
            if len(pattern.training.varying_outputs)
        ]

    def _compress_patterns(self, basis: Basis, method: Method) -> Regressions:
        """Compress the rows of each pattern once, and restore the order of the outputs."""
        patterns = self._list_varying_patterns()
        require(
            len(patterns) == 1 or not method.is_joint,
            "A prior that the outputs share requires values in the same rows, but y has NaN in "
            f"{format_list(np.array(self.y.names)[~self.has_value.all(axis=0)].tolist())}. Use "
            "bc.Horseshoe(), or fit those outputs separately.",
        )
        parts: dict[int, CompressedRegression] = {}  # by the index of the first output
        noises: dict[int, Noise] = {}
        pattern_weights = []
        for pattern, indices in patterns:
            training = pattern.training
            row_noun = f"values of {training.y.names[training.varying_outputs[0]]!r}"
            method.closed_form.check_size(len(training.x), len(basis.terms), 0, row_noun)
            regressions = training.compress_rows(basis, method)
            terms = find_undetermined_terms(basis, self.x.values, training.levels)
            is_excluded = terms.mask[int(self.has_constant) :]
            pattern_parts = [part.exclude_terms(is_excluded) for part in regressions.parts]
            parts |= _split_consecutive_outputs(pattern_parts, indices.tolist())
            for position, index in enumerate(indices.tolist()):
                noises[index] = regressions.noise.select_output(position)
            pattern_weights.append(regressions.weights)
        return Regressions(
            [parts[index] for index in sorted(parts)],
            self.noise.stack_outputs([noises[index] for index in sorted(noises)]),
            self._merge_weights(pattern_weights),
        )

    def _merge_weights(self, pattern_weights: list[Array | None]) -> Array | None:
        """Combine the `Regressions.weights` of the varying patterns over all design points."""
        point_indices = self.levels.design_point_indices
        if point_indices is None or all(weights is None for weights in pattern_weights):
            return None
        merged = np.zeros((self.levels.design_point_count, len(self.varying_outputs)))
        patterns = self._list_varying_patterns()
        for (pattern, indices), weights in zip(patterns, pattern_weights, strict=True):
            points = point_indices[pattern.rows]
            replicates = pattern.training.replicates
            if weights is None or replicates is None:
                merged[:, indices] = np.bincount(points, minlength=len(merged))[:, None]
            else:
                merged[np.ix_(points[replicates.first_rows], indices)] = weights
        return merged

    def _apply_basis_to_means(
        self, basis: Basis, replicates: Replicates, weights: Array
    ) -> TrainingRows:
        """Return one row for each design point: its mean, scaled by the root of its weight."""
        points = self.select_rows(replicates.first_rows)

        def build_weighted_block(rows: slice | Array) -> Array:
            block = _build_augmented_block(basis, points.x.values, replicates.means, rows)
            return block * np.sqrt(weights[rows, None])

        return points.apply_basis(basis)._replace(read_rows=build_weighted_block)

    def _compress_replicates(
        self, basis: Basis, method: Method, replicates: Replicates
    ) -> Regressions:
        """Compress replicated rows under independent noise, testing each output for lack of fit."""
        x = self.x.values[replicates.first_rows]
        means = replicates.means
        is_exhaustive = self.is_exhaustive(basis)
        if not is_exhaustive:
            method.closed_form.check_size(len(x), len(basis.terms), 0, "distinct design points")
            if replicates.are_identical:
                regression = _build_regression(basis, x, means)
                return Regressions([regression], IndependentNoise(), np.ones(means.shape))

        parts = []
        weights = replicates.counts[:, None] * np.ones(means.shape)
        has_shared_error = False
        for output in range(means.shape[1]):
            build = partial(_build_regression, basis, x, means[:, [output]])
            part = replicates.build_independent_regression(output, build, method, is_exhaustive)
            if part is None:
                has_shared_error = True
                weights[:, output] = replicates.estimate_weights(output, build, method)
                part = build(weights[:, output])
            parts.append(part)
        return Regressions(parts, IndependentNoise(), weights if has_shared_error else None)


def mask_failed_values(y: Table, failed_values: FailedValues) -> Table:
    """Return `y` with NaN in place of each value that marks a failure.

    Args:
        y: The outputs.
        failed_values: A number or several that mark a failed value in any output, or a mapping
            from output name to them. They are compared exactly. None marks nothing.
    """
    if failed_values is None:
        return y
    if not isinstance(failed_values, Mapping):
        is_failed = np.isin(y.values, _parse_failed_values(failed_values, "failed_values"))
    else:
        is_failed = np.zeros(y.values.shape, dtype=bool)
        for name, entry in failed_values.items():
            if str(name) not in y.names:
                cause = create_unknown_name_error(name, y.names, "output")
                raise BayesCardioError(f"failed_values: {cause}")
            output = y.names.index(str(name))
            markers = _parse_failed_values(entry, f"failed_values[{name!r}]")
            is_failed[:, output] = np.isin(y.values[:, output], markers)
    return replace(y, values=np.where(is_failed, np.nan, y.values))


def _parse_failed_values(entry: Any, argument_name: str) -> list[float]:
    is_collection = np.iterable(entry) and not isinstance(entry, str | bytes | Mapping)
    markers = list(entry) if is_collection else [entry]
    require(
        all(isinstance(marker, Real) and not isinstance(marker, bool) for marker in markers),
        f"{argument_name} must be a number or a list of numbers, such as [-999]; got {entry!r}.",
    )
    return [float(marker) for marker in markers]


def _compute_scaling(y: Table, has_constant: bool) -> tuple[Array, Array, Array]:
    """Return the `shift`, `scale` and `varying_outputs` of `TrainingData`, ignoring NaN."""
    require(len(y) > 1, "A fit requires at least two rows; got one sample.")
    is_missing = np.isnan(y.values)
    values = y.values
    counts = np.full(len(y.names), len(y))
    if is_missing.any():
        values = np.where(is_missing, 0, values)
        counts -= is_missing.sum(axis=0)
    sparsest = counts.argmin()
    require(
        counts[sparsest] >= MIN_VALUE_COUNT,
        f"Output {y.names[sparsest]!r} has a value in {counts[sparsest]} of {len(y):,} rows, and "
        f"NaN in the others. A fit requires at least {MIN_VALUE_COUNT}. Omit it from y, or add "
        "runs.",
    )
    shift = values.sum(axis=0) / counts * has_constant
    centred = values - shift
    centred[is_missing] = 0
    scale = np.sqrt(np.einsum("ij,ij->j", centred, centred) / counts)
    require(
        np.isfinite(scale).all() and not centred[:, scale < MIN_OUTPUT_SCALE].any(),
        "The squares of y overflow or underflow in double precision. Change its units.",
    )
    return shift, scale, np.flatnonzero(scale > ROUNDING_TOLERANCE * np.abs(shift))


def _split_consecutive_outputs(
    parts: list[CompressedRegression], indices: list[int]
) -> dict[int, CompressedRegression]:
    """Split `parts` wherever their outputs' `indices` skip one, and key them by the first index."""
    pieces = {}
    offset = 0
    for part in parts:
        part_indices = indices[offset : offset + len(part.target)]
        offset += len(part.target)
        for _, run in groupby(enumerate(part_indices), lambda item: item[1] - item[0]):
            (start, first_index), *others = run
            pieces[first_index] = part.select_outputs(slice(start, start + 1 + len(others)))
    return pieces


def _sum_squared_residuals(
    regression: CompressedRegression, posterior: ClosedFormPosterior
) -> float:
    coefficients = np.zeros(0)
    if regression.term_count:
        coefficients = posterior.mean[-regression.term_count :] * regression.column_scale
    return float(np.square(regression.target[0] - regression.root @ coefficients).sum())


def _build_regression(
    basis: Basis, x: Array, y: Array, weights: Array | None = None
) -> CompressedRegression:
    rows = TrainingRows(
        partial(_build_augmented_block, basis, x, y),
        partial(_compress_gram_root, basis, len(x)),
        np.zeros(len(x)),
        lambda: x,
        len(basis.terms),
        y.shape[1],
    )
    return rows.compress_weighted(weights)


def _build_augmented_block(basis: Basis, x: Array, y: Array, rows: slice | Array) -> Array:
    """Return the `rows` of the matrix ``[design, y]``."""
    block_x = x[rows]
    term_count = len(basis.terms)
    block = np.empty((len(block_x), term_count + y.shape[1]), order="F")
    _write_design(basis, block_x, block[:, :term_count])
    block[:, term_count:] = y[rows]
    return block


def _compress_gram_root(basis: Basis, row_count: int, root: Array) -> CompressedRegression:
    """Return the regression whose matrix ``[design, y]`` has the Gram root `root`."""
    output_count = root.shape[1] - len(basis.terms)
    has_constant = bool(basis.constant)
    if not isinstance(basis, Legendre):
        return compress_regression(root, row_count, output_count, has_constant, None)
    factors = TermFactors(basis.products_by_degree[int(has_constant) :], len(basis.names))
    return compress_regression(root, row_count, output_count, has_constant, basis.degrees, factors)


def _write_design(basis: Basis, x: Array, out: Array) -> None:
    """Fill `out` with the design matrix at `x`, and validate that of a custom basis."""
    if isinstance(basis, Legendre):
        basis.design(x, out)
        return
    design = np.asarray(basis.design(x), dtype=float)
    if design.shape != out.shape:
        raise BayesCardioError(
            f"basis.design returned shape {design.shape}; expected {out.shape} for {len(x)} rows "
            f"and {out.shape[1]} terms. Give basis.terms one label for each column."
        )
    require(
        np.isfinite(design).all(),
        "basis.design returned NaN or infinite values; expected finite ones. Check its domain.",
    )
    require(
        not basis.constant or (design[:, 0] == 1).all(),
        "basis.constant is True, but the first column of basis.design is not all ones.",
    )
    out[:] = design
