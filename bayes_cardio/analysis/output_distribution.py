"""The output distribution of each function draw, and its statistics.

The estimate is cheap, so its distribution comes from a large sample. A function draw is evaluated
only at the first rows of that sample, the common rows. Pairing the order statistics of the two
there gives a monotone map, in which most of the sampling error of those rows cancels. Quantiles and
exceedance probabilities are inverses under one map, so they agree, even at jumps and atoms.

A GP is overconfident next to a jump or a peak, so its held-out errors correct the distribution.
The correction vanishes for an accurate fit, and has the sampling error of the runs' own
distribution for a useless one. It acts on probabilities, so it preserves bounds, atoms and gaps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio.core.predictive import compute_midpoint_probabilities, create_probability_grid
from bayes_cardio.surrogates.result import EnsembleFit

# These affect only the sampling error of the common rows. They are heuristics that were not fitted.
RANK_WINDOW_WIDTH = 2.0  # over which a knot's shift is averaged, in SDs of a quantile's rank
MAX_RANK_CHANGE = 2  # by that averaging, which would otherwise blur a jump or an atom

NODE_COUNT = 32  # quantiles that represent each held-out predictive
GRID = create_probability_grid(257)  # at which the correction is computed

PERCENTS = np.r_[0.1, 0.2, 0.5, 1:100, 99.5, 99.8, 99.9]  # of `output_percentile`

# From an output's index, its `QuantileMap` and the draws' maps, the corrected maps.
type MapCorrection = Callable[[int, QuantileMap, Array], Array]


class KnotEstimator:
    """Estimates a function draw's quantiles at some `ranks` of the common rows.

    Args:
        estimates: The model's estimates at the common rows, over (row, output).
        max_knot_count: The maximum number of ranks. They are densest in the tails.
    """

    def __init__(self, estimates: Array, max_knot_count: int) -> None:
        self.row_count = len(estimates)
        probabilities = create_probability_grid(max_knot_count)
        self.ranks = np.unique(np.rint(probabilities * (self.row_count - 1)).astype(int))
        self._sorted = sort_outputs(estimates)
        self.knots = self._sorted[:, self.ranks]

        positions = (np.arange(self.row_count) + 0.5) / self.row_count
        centres = positions[self.ranks]
        widths = RANK_WINDOW_WIDTH * np.sqrt(centres * (1 - centres) / self.row_count)
        weights = np.exp(-0.5 * np.square((positions[:, None] - centres) / widths))
        weights[weights < np.finfo(float).eps] = 0  # subnormal numbers are slow
        self._weights = weights / weights.sum(axis=0)

    def map_knots(self, draws: Array) -> Array:
        """Convert `draws`, (draw, row, output), to quantiles over (draw, output, knot)."""
        values = sort_outputs(draws)
        lower = values[..., np.maximum(self.ranks - MAX_RANK_CHANGE, 0)]
        upper = values[..., np.minimum(self.ranks + MAX_RANK_CHANGE, self.row_count - 1)]
        values -= self._sorted
        shifts = (values.reshape(-1, self.row_count) @ self._weights).reshape(lower.shape)
        return np.sort(np.clip(self.knots + shifts, lower, upper))


@dataclass(frozen=True)
class QuantileMap:
    """Piecewise linear maps of one output's sample. `mapped` holds their values, (map, knot).

    Attributes:
        sample: The estimates in ascending order, (row,).
        knots: Values of `sample` in ascending order, from its minimum to its maximum.
        probabilities: The probability of which each knot is the quantile.
    """

    sample: Array
    knots: Array
    probabilities: Array

    @classmethod
    def from_knots(cls, sample: Array, knots: Array, nominal_probabilities: Array) -> Self:
        """Locate the inner `knots` in `sample`, with ties at their `nominal_probabilities`."""
        max_rank = len(sample) - 1
        first_ranks = sample.searchsorted(knots, "left")
        last_ranks = sample.searchsorted(knots, "right") - 1
        ranks = np.clip(nominal_probabilities * max_rank, first_ranks, last_ranks)
        return cls(
            sample,
            np.concatenate([sample[:1], knots, sample[-1:]]),
            np.concatenate([[0], ranks / max_rank, [1]]),
        )

    def extend_maps(self, inner: Array) -> Array:
        """Extend the values at the `inner` knots to the outer two, with their neighbours' shift."""
        lowest = inner[:, :1] - self.knots[1] + self.knots[0]
        highest = inner[:, -1:] - self.knots[-2] + self.knots[-1]
        return np.hstack(
            [np.minimum(lowest, inner[:, :1]), inner, np.maximum(highest, inner[:, -1:])]
        )

    def compute_quantiles(self, mapped: Array, probabilities: Array) -> Array:
        """Compute quantiles, (map, probability). `probabilities` may differ between the maps."""
        cells = self.probabilities[1:-1].searchsorted(probabilities, "right")
        values = compute_sample_quantiles(self.sample, probabilities)
        start = self.knots[cells]
        end = self.knots[cells + 1]
        fractions = np.where(
            end > start,
            _compute_fractions(values, start, end),
            _compute_fractions(probabilities, *self.probabilities[np.array([cells, cells + 1])]),
        )
        lower, upper = _select_cells(mapped, cells)
        shifts = (1 - fractions) * (lower - start) + fractions * (upper - end)
        return np.clip(values + shifts, lower, upper)

    def compute_exceedance(self, mapped: Array, thresholds: Array) -> Array:
        """Compute the probabilities above `thresholds`, (map, threshold). NaN stays NaN."""
        if len(mapped) == 1:  # which may have very many thresholds
            counts = mapped[0].searchsorted(thresholds, "right")[None]
        else:
            counts = (mapped[:, None] <= thresholds[:, None]).sum(axis=-1)
        cells = np.clip(counts - 1, 0, len(self.knots) - 2)
        start = self.knots[cells]
        end = self.knots[cells + 1]
        lower, upper = _select_cells(mapped, cells)
        fractions = _compute_fractions(thresholds, lower, upper)
        shifts = (1 - fractions) * (lower - start) + fractions * (upper - end)
        preimages = np.clip(thresholds - shifts, start, end)
        cdf = np.where(
            end > start,
            self.sample.searchsorted(preimages, "right") / len(self.sample),
            (1 - fractions) * self.probabilities[cells] + fractions * self.probabilities[cells + 1],
        )
        cdf[counts == 0] = 0
        cdf[counts == len(self.knots)] = 1
        return np.where(np.isnan(thresholds), np.nan, 1 - cdf)


def sort_outputs(values: Array) -> Array:
    """Transpose `values`, (..., row, output), to (..., output, row), and sort each output."""
    sorted_values = np.array(values.mT, order="C")
    sorted_values.sort()
    return sorted_values


def compute_sample_quantiles(sorted_values: Array, probabilities: Array) -> Array:
    """Interpolate the last axis of `sorted_values`, and replace it by those of `probabilities`."""
    max_rank = sorted_values.shape[-1] - 1
    positions = probabilities * max_rank
    ranks = positions.astype(int)
    lower = sorted_values[..., ranks]
    upper = sorted_values[..., np.minimum(ranks + 1, max_rank)]
    return lower + (positions - ranks) * (upper - lower)


def _select_cells(mapped: Array, cells: Array) -> tuple[Array, Array]:
    """Return each map's values at the start and the end of `cells`."""
    maps = np.arange(len(mapped))[:, None]
    return mapped[maps, cells], mapped[maps, cells + 1]


def _compute_fractions(values: Array, start: Array, end: Array) -> Array:
    """Compute the position of `values` from `start`, 0, to `end`, 1. It is 0 if they coincide."""
    return np.clip((values - start) / np.where(end > start, end - start, np.inf), 0, 1)


def correct_maps(
    fit: EnsembleFit,
    output: int,
    quantile_map: QuantileMap,
    mapped: Array,
    rng: np.random.Generator,
) -> Array:
    """Correct the function draws' maps of one output, `mapped` over (draw, knot)."""
    surrogate = fit.ensemble.surrogates[output]
    y = surrogate.y
    rmse = surrogate.relative_error * y.std()
    if not rmse > 0:
        return mapped
    nodes = compute_midpoint_probabilities(NODE_COUNT)[:, None]
    predictions = np.clip(
        surrogate.create_held_out_predictive().quantile(nodes), *fit.get_bounds(output)
    )
    # The function draws already hold the error that is due to noise.
    function_fraction = max(1 - (surrogate.noise_sd / rmse) ** 2, 0)
    if surrogate.is_binary:
        predictions = 1.0 * (predictions > surrogate.threshold)
        function_fraction = 1

    relative_errors = np.sqrt(function_fraction) * abs(y - predictions.mean(axis=0)) / y.std()
    errors = draw_mass_errors(relative_errors[y.argsort()], len(mapped), rng)
    ranks = _compute_ranks(quantile_map, mapped, np.vstack([y, predictions]))
    differences, unexpected_fraction = compare_contributions(ranks[0], ranks[1:])
    # Both errors stem from the same residuals, so the bootstrap adds only its excess variance.
    bootstrap_errors = (rng.dirichlet(np.ones(len(y)), len(mapped)) - 1 / len(y)) @ differences
    excess_fraction = _compute_excess_fraction(bootstrap_errors.var(axis=0), errors.var(axis=0))
    excess_fraction *= np.maximum(function_fraction, unexpected_fraction)
    errors += np.sqrt(excess_fraction) * bootstrap_errors

    bias = unexpected_fraction * differences.mean(axis=0)
    true_probabilities = np.sort(np.clip(GRID + bias + errors - np.median(errors, axis=0), 0, 1))
    probabilities = [np.interp(quantile_map.probabilities, cdf, GRID) for cdf in true_probabilities]
    corrected = quantile_map.compute_quantiles(mapped, np.array(probabilities))
    # The runs say nothing of values beyond their range, so no quantile moves further out there.
    return np.clip(corrected, np.minimum(mapped, y.min()), np.maximum(mapped, y.max()))


def draw_mass_errors(relative_errors: Array, count: int, rng: np.random.Generator) -> Array:
    """Draw errors of the distribution function at `GRID`, over (draw, probability).

    With n runs alone, the mass between two quantiles follows a Dirichlet process of concentration
    n. A surrogate is a control variate, which scales that error by its relative error there.

    Args:
        relative_errors: Each run's held-out error over the output's SD, in the order of the values.
        count: The number of draws.
        rng: The source of the draws.
    """
    run_count = len(relative_errors)
    masses = np.diff(GRID)
    cumulative_squares = np.r_[0, np.square(np.minimum(relative_errors, 1)).cumsum()]
    cell_squares = np.diff(
        np.interp(GRID * run_count, np.arange(run_count + 1), cumulative_squares)
    )
    scales = np.sqrt(np.maximum(cell_squares, 0) / (run_count * masses))
    changes = scales * (rng.dirichlet(run_count * masses, count) - masses)
    errors = np.cumulative_sum(changes, axis=1, include_initial=True)
    return errors - GRID * errors[:, -1:]  # the total mass stays 1


def compare_contributions(run_ranks: Array, predicted_ranks: Array) -> tuple[Array, Array]:
    """Compare what each run and its held-out predictive add to the distribution function.

    The mean difference estimates the model's bias, as in prediction-powered inference.

    Args:
        run_ranks: The model's distribution function at the runs' values, (run,).
        predicted_ranks: That at equally probable values of the predictives, (node, run).

    Returns:
        The differences at `GRID`, (run, probability), and the fraction of their variance that the
        predictives do not explain, (probability,).
    """
    run_count = len(run_ranks)

    def compute_contributions(ranks: Array) -> Array:
        # A run's mass is spread over a range of 1 / run_count, or less at either end. With a step
        # instead, a run at a quantile would move it by that much, however small its error.
        ranks = np.clip(ranks, GRID[1], GRID[-2])[:, None]
        widths = np.minimum(1 / run_count, 2 * np.minimum(ranks, 1 - ranks))
        return np.clip((GRID - ranks) / widths + 0.5, 0, 1)

    observed = compute_contributions(run_ranks)
    differences = np.zeros(observed.shape)
    total_variance = np.zeros(len(GRID))
    for ranks in predicted_ranks:
        node_differences = observed - compute_contributions(ranks)
        differences += node_differences / len(predicted_ranks)
        total_variance += np.square(node_differences).sum(axis=0) / len(predicted_ranks)
    variance = np.square(differences).sum(axis=0)
    return differences, _compute_excess_fraction(variance, total_variance - variance)


def _compute_ranks(quantile_map: QuantileMap, mapped: Array, values: Array) -> Array:
    """Compute the median distribution function at `values`. An atom has the middle of its step."""
    median_map = np.median(mapped, axis=0, keepdims=True)
    exceedances = [
        quantile_map.compute_exceedance(median_map, thresholds.ravel())
        for thresholds in (values, np.nextafter(values, -np.inf))
    ]
    return 1 - np.mean(exceedances, axis=0).reshape(values.shape)


def _compute_excess_fraction(variance: Array, explained_variance: Array) -> Array:
    return np.clip(variance - explained_variance, 0, variance) / np.where(variance, variance, 1)


class Statistics(NamedTuple):
    """Arrays over (..., output). Probabilities or thresholds precede the outputs."""

    mean: Array
    sd: Array
    quantile: Array
    exceedance: Array


class Summary(NamedTuple):
    """The posterior medians, their `percentiles` at `PERCENTS`, and the posterior draws."""

    estimates: Statistics
    percentiles: Array
    draws: Statistics


class Support(NamedTuple):
    """The values that each output can take. All fields lie over (output,)."""

    low: Array
    high: Array
    is_binary: Array


class DrawEffects(NamedTuple):
    """The function draws at the common rows, relative to the estimate there.

    Attributes:
        mean_shift: Over (draw, output).
        variance_shift: Over (draw, output).
        mapped: The result of `KnotEstimator.map_knots`.
    """

    mean_shift: Array
    variance_shift: Array
    mapped: Array


class OutputSample(NamedTuple):
    """Outputs on independent samples of the inputs, which have equal sizes.

    Attributes:
        values: Over (sequence, row, output).
        weights: The importance weights, over (sequence, row).
        plain_row_count: The number of leading rows of a sequence that follow the inputs'
            distribution without weights. The others sample its tails, for the moments alone.
    """

    values: Array
    weights: Array
    plain_row_count: int

    def compute_standard_errors(self, probabilities: Array, thresholds: Array) -> Statistics:
        """Compute the sampling error of the pooled statistics, from the sequences' spread."""
        by_sequence = []
        for values, weights in zip(self.values, self.weights, strict=True):
            mean, variance = compute_moments(values, weights)
            plain_values = values[: self.plain_row_count]
            quantiles = compute_sample_quantiles(sort_outputs(plain_values), probabilities).T
            exceedance = (plain_values > thresholds[:, None]).mean(axis=1)
            by_sequence.append((mean, np.sqrt(variance), quantiles, exceedance))
        sequence_count = len(by_sequence)
        errors = Statistics._make(
            np.std(replicates, axis=0) / np.sqrt(max(sequence_count - 1, 1))
            for replicates in zip(*by_sequence, strict=True)
        )
        if sequence_count == 1:
            return errors
        # A threshold that no row exceeded may still be exceeded.
        min_error = 1 / (sequence_count * self.plain_row_count)
        return errors._replace(exceedance=np.maximum(errors.exceedance, min_error))


class Summariser(NamedTuple):
    """Combines the estimate's `sample` with the effects of function draws.

    Attributes:
        sample: The estimate's values.
        support: The bounds that all statistics keep to.
        probabilities: Of the quantiles.
        thresholds: Of the exceedances, over (level, output).
    """

    sample: OutputSample
    support: Support
    probabilities: Array
    thresholds: Array

    def summarise_draws(
        self,
        estimator: KnotEstimator,
        effects: DrawEffects,
        correct_maps: MapCorrection | None,
        rng: np.random.Generator,
    ) -> Summary:
        """Compute each draw's statistics, with sampling error, and their medians.

        The median of quantile functions is the inverse of the median of distribution functions, so
        the estimates describe one distribution. Means over the draws would not.
        """
        values, weights, plain_row_count = self.sample
        draw_count, output_count = effects.mean_shift.shape
        mean, variance = compute_moments(values.reshape(-1, output_count), weights.ravel())
        means = mean + effects.mean_shift
        variances = variance + effects.variance_shift
        sorted_values = sort_outputs(values[:, :plain_row_count].reshape(-1, output_count))
        nominal_probabilities = estimator.ranks / (estimator.row_count - 1)

        by_output = []
        for output, knots in enumerate(estimator.knots):
            quantile_map = QuantileMap.from_knots(
                sorted_values[output], knots, nominal_probabilities
            )
            mapped = self._restrict_values(
                quantile_map.extend_maps(effects.mapped[:, output]), output
            )
            if correct_maps:
                corrected = correct_maps(output, quantile_map, mapped)
                shifts = _compute_moment_shifts(quantile_map, mapped, corrected)
                means[:, output] += shifts[0]
                variances[:, output] += shifts[1]
                mapped = corrected
            by_output.append(self._evaluate_maps(quantile_map, mapped, output))
        percentiles, quantiles, exceedances = (
            np.stack(arrays, axis=-1) for arrays in zip(*by_output, strict=True)
        )

        sds = np.sqrt(np.maximum(variances, 0))
        estimates = Statistics(
            np.median(means, axis=0), np.median(sds, axis=0), quantiles[0], exceedances[0]
        )
        errors = self.sample.compute_standard_errors(self.probabilities, self.thresholds)
        t_scores = rng.standard_t(max(len(values) - 1, 1), draw_count)
        draws = Statistics._make(
            statistic + np.multiply.outer(t_scores, error)
            for statistic, error in zip(
                (means, sds, quantiles[1:], exceedances[1:]), errors, strict=True
            )
        )
        return Summary(self._clip_statistics(estimates), percentiles, self._clip_statistics(draws))

    def _evaluate_maps(
        self, quantile_map: QuantileMap, mapped: Array, output: int
    ) -> tuple[Array, Array, Array]:
        """Return the median map's percentiles, and the quantiles and exceedances of all maps.

        The median map precedes the draws'.
        """
        median_map = np.sort(mapped, axis=0)[None, len(mapped) // 2]  # a mean would leave an atom
        mapped = np.vstack([median_map, mapped])
        thresholds = self.thresholds[:, output]
        if self.support.is_binary[output]:
            thresholds = np.floor(thresholds) + 0.5  # where `_restrict_values` rounds
        percentiles = quantile_map.compute_quantiles(median_map, PERCENTS / 100)[0]
        return (
            self._restrict_values(percentiles, output),
            quantile_map.compute_quantiles(mapped, self.probabilities),
            quantile_map.compute_exceedance(mapped, thresholds),
        )

    def _restrict_values(self, values: Array, outputs: int | slice) -> Array:
        low, high, is_binary = (field[outputs] for field in self.support)
        values = np.clip(values, low, high)
        return np.where(is_binary, values.round(), values) if is_binary.any() else values

    def _clip_statistics(self, statistics: Statistics) -> Statistics:
        low, high, _ = self.support
        min_exceedance = self.thresholds < low
        max_exceedance = self.thresholds < high
        return Statistics(
            np.clip(statistics.mean, low, high),
            np.clip(statistics.sd, 0, (high - low) / 2),
            self._restrict_values(statistics.quantile, slice(None)),
            np.clip(statistics.exceedance, min_exceedance, max_exceedance),
        )


def compute_moments(values: Array, weights: Array) -> tuple[Array, Array]:
    """Compute the mean and variance of `values`, (..., row, output), with `weights`, (row,)."""
    weights = weights / weights.sum()
    origin = values[..., 0, :]  # makes the result exact for a constant output
    deviations = values - origin[..., None, :]
    mean = weights @ deviations
    deviations -= mean[..., None, :]
    return origin + mean, weights @ np.square(deviations, out=deviations)


def _compute_moment_shifts(quantile_map: QuantileMap, mapped: Array, corrected: Array) -> Array:
    """Compute the changes of the mean and the variance from `mapped` to `corrected`, (2, draw)."""
    inner = quantile_map.probabilities[1:-1]  # the outer knots are a large sample's extremes
    weights = np.diff(np.r_[0, (inner[:-1] + inner[1:]) / 2, 1])
    before, after = (compute_moments(values[:, 1:-1].T, weights) for values in (mapped, corrected))
    return np.subtract(after, before)
