"""The GP's predictive distributions in the user's units, and the limits on their extrapolation.

A polynomial kernel can diverge in a corner of the inputs or in a tail, and the inverse of a
logarithm amplifies that. The smaller the held-out error, the further a prediction may go.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio.core.predictive import (
    Empirical,
    Normal,
    StudentT,
    compute_crps_from_quantiles,
    compute_midpoint_probabilities,
    extend_to_estimate,
)
from bayes_cardio.surrogates.gp.transforms import MAX_LOG_MAGNITUDE, MIN_POWER, Transform
from bayes_cardio.surrogates.linear.compression import NOISE_FLOOR

BISECTION_COUNT = 8  # for a mixture's quantile; interpolation then leaves about 1e-4 of an SD
CRPS_VALUE_COUNT = 400  # quantiles of the components that stand for a mixture in its CRPS

# The limits lie 1 + (ACCURATE_ERROR / held-out error)² SDs beyond the runs' values. This was chosen
# so that a cell's peak voltage stays in range, and an exponential that is fitted well does not.
ACCURATE_ERROR = 0.02
MIN_EXTREME = 3.0  # in SDs; a few runs do not show how far the output goes
# Over the root of the held-out error in a logarithm, this is its ceiling's margin. It was set on
# `TUNED` of benchmarks/functions.py.
CEILING_MARGIN = 0.7


@dataclass(frozen=True)
class Transformed:
    """The distribution of ``transform.invert(z)``, over (row,) or (process, row).

    Attributes:
        standardised: The distribution of z.
        transform: The output's transform.
        mean: The point estimate to report, (row,).
    """

    standardised: Normal | StudentT
    transform: Transform
    mean: Array

    @property
    def sd(self) -> Array:
        """It is exact at the power 1, and that of a lognormal with this `mean` at the power 0."""
        link = self.transform.link
        skew = np.maximum(1 - self.transform.power, MIN_POWER) if link.bound_count else MIN_POWER
        log_sd = skew * self.transform.scale * self.standardised.sd
        relative_sd = np.sqrt(np.expm1(np.minimum(log_sd**2, MAX_LOG_MAGNITUDE))) / skew
        return link.compute_slope(self.mean, self.transform.power) * relative_sd

    def add_variance(self, variance: Array) -> Self:
        standardised_variance = variance / self.transform.compute_slope(self.mean) ** 2
        return replace(self, standardised=self.standardised.add_variance(standardised_variance))

    def quantile(self, probability: Any) -> Array:
        return self.transform.invert(
            self.standardised.quantile(self._orient_probability(probability))
        )

    def cdf(self, y: Array) -> Array:
        return self._orient_probability(self.standardised.cdf(self.transform.apply(y)))

    def log_density(self, y: Array) -> Array:
        log_slope = np.log(self.transform.compute_slope(y))
        return self.standardised.log_density(self.transform.apply(y)) - log_slope

    def crps(self, y: Array) -> Array:
        if self.transform.link.bound_count:
            return compute_crps_from_quantiles(self, y)
        return self.transform.scale * self.standardised.crps(self.transform.apply(y))

    def _orient_probability(self, probability: Any) -> Any:
        return probability if self.transform.link.direction > 0 else 1 - probability


@dataclass(frozen=True)
class Mixture:
    """An equally weighted mixture over the processes of `components`, (process, row).

    Its quantiles keep to `low` and `high`, (row,), since the inverse of a logarithm would turn a
    wide component into an absurd one.
    """

    components: Transformed
    low: Array | float = -np.inf
    high: Array | float = np.inf

    @property
    def mean(self) -> Array:
        return self.components.mean

    @cached_property
    def sd(self) -> Array:
        """The RMS distance from `mean` of the points at ±1 SD of each standardised component."""
        standardised = self.components.standardised
        points = standardised.mean + np.array([-standardised.sd, standardised.sd])
        distances = self._clip_values(self.components.transform.invert(points)) - self.mean
        rounding_error = np.spacing(abs(self.mean))
        distances = distances.reshape(-1, len(self.mean))
        rms = np.hypot.reduce(distances, axis=0) / np.sqrt(len(distances))  # squares may overflow
        return np.maximum(rms, rounding_error)

    def add_variance(self, variance: Array) -> Self:
        return replace(self, components=self.components.add_variance(variance))

    def cdf(self, y: Array) -> Array:
        return self.components.cdf(y).mean(axis=0)

    def quantile(self, probability: float) -> Array:
        """Bisect between the components' quantiles, on a scale that tames an outlying one."""
        distances = self._clip_values(self.components.quantile(probability)) - self.mean
        scale = np.maximum(np.median(abs(distances), axis=0), np.spacing(abs(self.mean)))
        ends = np.arcsinh([distances.min(axis=0) / scale, distances.max(axis=0) / scale])

        def compute_excess(position: Array) -> Array:
            return self.cdf(self.mean + scale * np.sinh(position)) - probability

        excesses = np.array([compute_excess(end) for end in ends])
        rows = np.arange(len(scale))
        for _ in range(BISECTION_COUNT):
            middle = ends.mean(axis=0)
            excess = compute_excess(middle)
            side = (excess >= 0).astype(int)
            ends[side, rows] = middle
            excesses[side, rows] = excess
        rise = excesses[1] - excesses[0]
        fraction = np.clip(-excesses[0] / np.where(rise > 0, rise, np.inf), 0, 1)
        quantile = self.mean + scale * np.sinh(ends[0] + fraction * (ends[1] - ends[0]))
        return extend_to_estimate(quantile, probability, self.mean)

    def log_density(self, y: Array) -> Array:
        log_densities = self.components.log_density(y)
        return special.logsumexp(log_densities, axis=0) - np.log(len(log_densities))

    def crps(self, y: Array) -> Array:
        process_count = len(self.components.standardised.mean)
        stratum_count = -(-CRPS_VALUE_COUNT // process_count)
        probabilities = compute_midpoint_probabilities(stratum_count * process_count)
        strata = probabilities.reshape(stratum_count, process_count, 1)
        values = self._clip_values(np.vstack([*map(self.components.quantile, strata)]))
        return Empirical(values.T).crps(y)

    def _clip_values(self, values: Array) -> Array:
        return np.clip(values, self.low, self.high)


class Limits(NamedTuple):
    """Each field is standardised, and lies over (process, 1).

    Attributes:
        lower: The lower limit within the inputs' training range.
        upper: The upper limit there.
        ceiling: The upper limit of a logarithm, which holds everywhere.
    """

    lower: Array
    upper: Array
    ceiling: Array

    @classmethod
    def from_process_count(cls, count: int) -> Self:
        """Create infinite limits."""
        infinite = np.full((count, 1), np.inf)
        return cls(-infinite, infinite, infinite)

    @classmethod
    def from_values(cls, z: Array, error: float, transform: Transform) -> Self:
        """Create the limits of the standardised values `z`, (process, row), with this RMS error."""
        error += NOISE_FLOOR
        margin = 1 + (ACCURATE_ERROR / error) ** 2
        highest = z.max(axis=1, keepdims=True)
        lower = np.minimum(z.min(axis=1, keepdims=True), -MIN_EXTREME) - margin
        upper = np.maximum(highest, MIN_EXTREME) + margin
        if transform.link.bound_count != 1:
            return cls(lower, upper, np.full(upper.shape, np.inf))
        skew = np.maximum(1 - transform.power, MIN_POWER)
        log_margin = CEILING_MARGIN / np.sqrt(error * transform.scale)
        return cls(lower, upper, highest + log_margin / skew / transform.scale)

    def clip_values(self, z: Array, processes: int | slice | Array, extrapolation: Array) -> Array:
        """Limit the values `z`, (..., row), of some `processes`.

        `extrapolation`, (row,), is the result of `FeatureSpace.measure_extrapolation`.
        """
        growth = _compute_growth(extrapolation)
        upper = np.minimum(growth * self.upper[processes], self.ceiling[processes])
        return np.clip(z, growth * self.lower[processes], upper)

    def compute_interval_limits(self, extrapolation: Array) -> Array:
        """Compute the limits of credible intervals, (2, process, row).

        Unlike that of a prediction, their ceiling rises with `extrapolation`.
        """
        growth = _compute_growth(extrapolation)
        return growth * np.array([self.lower, np.minimum(self.upper, self.ceiling)])


def _compute_growth(extrapolation: Array) -> Array:
    """Return the factor on the limits at which a line that spans them would still stay inside."""
    return 1 + 2 * extrapolation
