"""Predictive distributions, each vectorised over an array of predictions."""

import math
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
from numba import njit
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.random_streams import create_rng

MAX_TAIL_PROBABILITY = 0.1  # of the intervals that always contain their estimate
MIN_CRPS_DOF = 1 + 1e-6  # the terms of Student's t CRPS have no limit at one degree of freedom

# Heuristics that were not fitted.
CRPS_QUANTILE_COUNT = 100  # quantiles that approximate a distribution without a closed-form CRPS
MAX_NEWTON_ITERATIONS = 60  # for one quantile of a mixture
NEWTON_STEP_TOLERANCE = 1e-3  # relative to the mixture's SD
NEWTON_RESIDUAL_TOLERANCE = 1e-3  # on the sum of the components' CDFs
BRACKET_TOLERANCE = 1e-4  # relative to the mixture's SD


class Predictive(Protocol):
    """Marginal predictive distributions. All arrays have one shape, such as (row,)."""

    @property
    def mean(self) -> Array:
        """The point estimate."""

    @property
    def sd(self) -> Array:
        """The standard deviation."""

    def quantile(self, probability: float) -> Array:
        """Compute the quantile at `probability`."""

    def add_variance(self, variance: Array) -> Self:
        """Return the distribution with an independent error of this `variance` added."""

    def log_density(self, y: Array) -> Array:
        """Compute the log density at `y`."""

    def crps(self, y: Array) -> Array:
        """Compute the continuous ranked probability score (Gneiting and Raftery 2007) at `y`.

        It is in the units of `y`.
        """


@dataclass(frozen=True)
class Normal:
    """Normal distributions."""

    mean: Array
    sd: Array

    def add_variance(self, variance: Array) -> Self:
        return replace(self, sd=np.sqrt(self.sd**2 + variance))

    def quantile(self, probability: float) -> Array:
        return self.mean + self.sd * special.ndtri(probability)

    def cdf(self, y: Array) -> Array:
        return special.ndtr((y - self.mean) / self.sd)

    def log_density(self, y: Array) -> Array:
        return compute_normal_log_density(y - self.mean, self.sd)

    def crps(self, y: Array) -> Array:
        return _compute_folded_normal_mean(y - self.mean, self.sd) - self.sd / np.sqrt(np.pi)


@dataclass(frozen=True)
class StudentT:
    """Student's t distributions.

    Attributes:
        mean: The location.
        sd: The standard deviation or, if `classical`, the scale.
        dof: The degrees of freedom.
        classical: Whether `sd` is the scale, as the standard error of least squares is.
    """

    mean: Array
    sd: Array
    dof: Array | float
    classical: bool = True

    @property
    def scale(self) -> Array:
        return self.sd if self.classical else self.sd * np.sqrt(1 - 2 / self.dof)

    def add_variance(self, variance: Array) -> Self:
        return replace(self, sd=np.sqrt(self.sd**2 + variance))

    def quantile(self, probability: float) -> Array:
        return self.mean + self.scale * special.stdtrit(self.dof, probability)

    def cdf(self, y: Array) -> Array:
        return special.stdtr(self.dof, (y - self.mean) / self.scale)

    def log_density(self, y: Array) -> Array:
        dof = self.dof
        z = (y - self.mean) / self.scale
        log_normaliser = np.log(self.scale * np.sqrt(dof)) + special.betaln(0.5, dof / 2)
        return -(dof + 1) / 2 * np.log1p(z**2 / dof) - log_normaliser

    def crps(self, y: Array) -> Array:
        # The closed form of Jordan, Krüger and Lerch (2019).
        dof = np.maximum(self.dof, MIN_CRPS_DOF)
        z = (y - self.mean) / self.scale
        density = np.exp(StudentT(self.mean, self.scale, dof).log_density(y)) * self.scale
        beta_ratio = np.exp(special.betaln(0.5, dof - 0.5) - 2 * special.betaln(0.5, dof / 2))
        tail_term = 2 * (density * (dof + z**2) - np.sqrt(dof) * beta_ratio) / (dof - 1)
        return self.scale * (z * (2 * special.stdtr(dof, z) - 1) + tail_term)


@dataclass(frozen=True)
class Clipped:
    """A distribution whose mass beyond the bounds `low` and `high` lies on them.

    `sd` and the density inside the bounds remain those of `unclipped`.
    """

    unclipped: Predictive
    low: float
    high: float

    @property
    def mean(self) -> Array:
        return np.clip(self.unclipped.mean, self.low, self.high)

    @property
    def sd(self) -> Array:
        return np.minimum(self.unclipped.sd, (self.high - self.low) / 2)  # Popoviciu's inequality

    def add_variance(self, variance: Array) -> Self:
        return replace(self, unclipped=self.unclipped.add_variance(variance))

    def quantile(self, probability: float) -> Array:
        return np.clip(self.unclipped.quantile(probability), self.low, self.high)

    def log_density(self, y: Array) -> Array:
        return np.where((self.low <= y) & (y <= self.high), self.unclipped.log_density(y), -np.inf)

    def crps(self, y: Array) -> Array:
        return compute_crps_from_quantiles(self, y)


@dataclass(frozen=True)
class Bernoulli:
    """Distributions on 0 and 1. `mean` is the probability of 1."""

    mean: Array

    @property
    def sd(self) -> Array:
        return np.sqrt(self.mean * (1 - self.mean))

    def add_variance(self, variance: Array) -> Self:
        return self  # the probability fixes the variance

    def quantile(self, probability: float) -> Array:
        return extend_to_estimate(1.0 * (probability > 1 - self.mean), probability, self.mean)

    def log_density(self, y: Array) -> Array:
        return np.log(np.where(y > 0.5, self.mean, 1 - self.mean))

    def crps(self, y: Array) -> Array:
        return (y - self.mean) ** 2  # the Brier score


class Empirical:
    """The empirical distribution of draws.

    Args:
        values: Draws along the last axis. They are sorted in place.
        mean: A point estimate to report instead of the mean of the draws.
    """

    def __init__(self, values: Array, mean: Array | None = None) -> None:
        values.sort(axis=-1)  # several times faster than selecting each quantile
        self.values = values
        self.mean = values.mean(axis=-1) if mean is None else mean

    @property
    def sd(self) -> Array:
        return self.values.std(axis=-1)

    def add_variance(self, variance: Array) -> Self:
        errors = _create_normal_errors(variance, self.values.shape[-1])
        return type(self)(self.values + errors, self.mean)

    def quantile(self, probability: float) -> Array:
        rank, fraction = divmod(probability * (self.values.shape[-1] - 1), 1)
        neighbours = self.values[..., int(rank) : int(rank) + 2]
        return neighbours[..., 0] + fraction * (neighbours[..., -1] - neighbours[..., 0])

    def log_density(self, y: Array) -> Array:
        """Compute the log density of the normal with this mean and SD; NaN if the SD is zero."""
        sd = self.sd
        return compute_normal_log_density(y - self.mean, np.where(sd > 0, sd, np.nan))

    def crps(self, y: Array) -> Array:
        # E|X - y| - E|X - X'| / 2, where the second term is linear in the sorted draws.
        draw_count = self.values.shape[-1]
        rank_weights = 2 * np.arange(draw_count) - draw_count + 1
        half_pair_distance = self.values @ rank_weights / draw_count**2
        return abs(self.values - y[..., None]).mean(axis=-1) - half_pair_distance


@dataclass(frozen=True)
class NormalMixture:
    """An equally weighted mixture of normals, with one component for each posterior draw.

    Attributes:
        mean: The mean of the mixture, (row,).
        sd: The standard deviation of the mixture, (row,).
        offsets: Each component's mean less `mean`, (row, draw).
        noise_sd: Each component's standard deviation, (row, draw) or (1, draw).
    """

    mean: Array
    sd: Array
    offsets: Array
    noise_sd: Array

    @property
    def _draw_count(self) -> int:
        return self.offsets.shape[1]

    def add_variance(self, variance: Array) -> Self:
        offsets = self.offsets + _create_normal_errors(variance, self._draw_count)
        return replace(self, sd=np.sqrt(self.sd**2 + variance), offsets=offsets)

    def quantile(self, probability: float) -> Array:
        initial = self.sd * special.ndtri(probability)
        return self.mean + _invert_mixture_cdf(
            self.offsets, self.noise_sd, probability, initial, self.sd
        )

    def log_density(self, y: Array) -> Array:
        errors = (y - self.mean)[:, None] - self.offsets
        # If the noise is small, few components reach y, so each is at least as wide as the kernel
        # of a kernel density estimate, with the bandwidth of Scott's rule.
        bandwidth = self.offsets.std(axis=1, keepdims=True) * self._draw_count**-0.2
        log_densities = compute_normal_log_density(errors, np.maximum(self.noise_sd, bandwidth))
        return special.logsumexp(log_densities, axis=1) - np.log(self._draw_count)

    def crps(self, y: Array) -> Array:
        # E|X - y| - E|X - X'| / 2, with X' from the component half the sample away.
        errors = (y - self.mean)[:, None] - self.offsets
        absolute_errors = _compute_folded_normal_mean(errors, self.noise_sd)
        paired_draws = np.roll(np.arange(self._draw_count), self._draw_count // 2)
        pair_distances = _compute_folded_normal_mean(
            self.offsets - self.offsets[:, paired_draws],
            np.hypot(self.noise_sd, self.noise_sd[:, paired_draws]),
        )
        return (absolute_errors - pair_distances / 2).mean(axis=1)


def compute_normal_log_density(error: Array, sd: Array | float) -> Array:
    """Compute the log density of `error` under a normal distribution with mean 0 and this `sd`."""
    return -0.5 * np.square(error / sd) - np.log(sd * np.sqrt(2 * np.pi))


def compute_crps_from_quantiles(predictive: Predictive, y: Array) -> Array:
    """Approximate the CRPS at `y` of a distribution that has no closed form for it."""
    probabilities = compute_midpoint_probabilities(CRPS_QUANTILE_COUNT)
    quantiles = [predictive.quantile(probability) for probability in probabilities]
    return Empirical(np.stack(quantiles, axis=-1)).crps(y)


def extend_to_estimate(quantile: Array, probability: float, estimate: Array) -> Array:
    """Move a tail's `quantile` outward where needed, so that intervals contain the `estimate`."""
    if probability <= MAX_TAIL_PROBABILITY:
        return np.minimum(quantile, estimate)
    if probability >= 1 - MAX_TAIL_PROBABILITY:
        return np.maximum(quantile, estimate)
    return quantile


def _compute_folded_normal_mean(mean: Array, sd: Array) -> Array:
    """Compute E|X| for a normal X."""
    z = mean / sd
    return mean * special.erf(z / np.sqrt(2)) + sd * np.sqrt(2 / np.pi) * np.exp(-0.5 * z**2)


def create_probability_grid(count: int) -> Array:
    """Create probabilities from 0 to 1, spaced in proportion to their binomial SD."""
    return np.sin(np.linspace(0, np.pi / 2, count)) ** 2


def compute_midpoint_probabilities(count: int) -> Array:
    """Compute the midpoints of `count` equal parts of [0, 1]."""
    return (np.arange(count) + 0.5) / count


def _create_normal_errors(variance: Array, count: int) -> Array:
    """Create `count` stratified normal errors for each `variance`, in a fixed shuffled order."""
    scores = create_rng(0).permutation(special.ndtri(compute_midpoint_probabilities(count)))
    return np.sqrt(variance)[..., None] * scores


@njit(cache=True, nogil=True, error_model="numpy")
def _invert_mixture_cdf(
    offsets: Array, noise_sd: Array, probability: float, initial: Array, sd: Array
) -> Array:
    """Find each row's quantile by Newton's method, bisecting if a step would leave the bracket."""
    quantiles = initial.copy()
    inverse_scales = 1 / (np.sqrt(2.0) * noise_sd)
    for row in range(len(initial)):
        row_inverse_scales = inverse_scales[row % len(noise_sd)]
        # Cantelli's inequality brackets any quantile.
        low = -2 * sd[row] * np.sqrt((1 - probability) / probability)
        high = 2 * sd[row] * np.sqrt(probability / (1 - probability))
        for _ in range(MAX_NEWTON_ITERATIONS):
            value = quantiles[row]
            residual = -probability * len(row_inverse_scales)
            density = 0.0
            for draw, inverse_scale in enumerate(row_inverse_scales):
                z = (value - offsets[row, draw]) * inverse_scale
                residual += 0.5 * math.erfc(-z)
                density += inverse_scale * math.exp(-z * z) / math.sqrt(math.pi)
            if residual > 0:
                high = value
            else:
                low = value
            proposal = value - residual / density
            quantiles[row] = proposal if low <= proposal <= high else (low + high) / 2
            # With little noise, a short step may only mean that one narrow component is near, so
            # the residual must be small too.
            is_short_step = abs(quantiles[row] - value) < NEWTON_STEP_TOLERANCE * sd[row]
            if is_short_step and abs(residual) < NEWTON_RESIDUAL_TOLERANCE:
                break
            if high - low < BRACKET_TOLERANCE * sd[row]:
                break
    return quantiles
