"""The posterior of one output's coefficients and noise SD, in closed form or as draws."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio.core.predictive import Empirical, Normal, NormalMixture, Predictive, StudentT
from bayes_cardio.surrogates.linear.compression import CompressedRegression

# Bounds the component count of a sampled fit's predictive mixture. A heuristic that was not fitted.
MAX_MIXTURE_COMPONENTS = 1000
# Marks the sampler statistics that are the log density of a prior. Checkpoints store it.
LOG_PRIOR_PREFIX = "log_prior."

type Posterior = ClosedFormPosterior | SampledPosterior


@dataclass(frozen=True)
class ClosedFormPosterior:
    """Normal coefficients with covariance ``noise_sd² factor factorᵀ``; Student-t for OLS."""

    term_count: int
    active_terms: Array  # (active term,), the indices of the terms that are not pruned
    active_mean: Array  # (active term,)
    factor: Array  # (active term, rank)
    noise_sd: float
    dof: float = np.inf  # of the noise estimate

    @classmethod
    def from_compressed(
        cls,
        data: CompressedRegression,
        output: int,
        active_terms: Array,
        mean: Array,
        factor: Array,
        noise_sd: float,
        dof: float = np.inf,
    ) -> Self:
        """Restore the constant and the column scales that compression removed.

        Args:
            data: The compressed regression.
            output: The index of the output in `data`.
            active_terms: Indices into the columns of `data.root`.
            mean: The posterior mean of those columns' weights, (active term,).
            factor: The root of their covariance divided by `noise_sd`, (active term, rank).
            noise_sd: In units of the standardised output.
            dof: The degrees of freedom of `noise_sd`.
        """
        scale = data.column_scale[active_terms]
        term_mean = mean / scale
        term_factor = factor / scale[:, None]
        if not data.mean_variance:
            return cls(data.term_count, active_terms, term_mean, term_factor, noise_sd, dof)

        column_mean = data.column_mean[active_terms]
        size = len(active_terms) + 1
        indices = np.zeros(size, dtype=int)
        indices[1:] = active_terms + 1
        full_mean = np.empty(size)
        full_mean[0] = data.output_mean[output] - column_mean @ mean
        full_mean[1:] = term_mean
        full_factor = np.zeros((size, factor.shape[1] + 1))
        full_factor[0, 0] = data.mean_variance**0.5
        full_factor[0, 1:] = -column_mean @ factor
        full_factor[1:, 1:] = term_factor
        return cls(data.term_count + 1, indices, full_mean, full_factor, noise_sd, dof)

    @property
    def mean(self) -> Array:
        """Each coefficient's mean, (term,)."""
        return self._scatter_terms(self.active_mean)

    @property
    def sd(self) -> Array:
        """Each coefficient's SD, or its Student-t scale, (term,)."""
        return self._scatter_terms(self.noise_sd * np.linalg.norm(self.factor, axis=1))

    def rescale_output(self, shift: float, scale: float) -> Self:
        """Return the posterior for the output ``shift + scale * y``."""
        mean = scale * self.active_mean
        mean[:1] += shift
        noise_sd = scale * self.noise_sd
        return type(self)(self.term_count, self.active_terms, mean, self.factor, noise_sd, self.dof)

    def add_covariance(self, root: Array, rng: np.random.Generator) -> Self:
        """Add independent errors with the covariance ``root rootᵀ``. Only draws use `rng`."""
        terms = np.union1d(self.active_terms, np.flatnonzero(root.any(axis=1)))
        factor = np.hstack([self._scatter_terms(self.factor.T).T, root / self.noise_sd])
        return replace(self, active_terms=terms, active_mean=self.mean[terms], factor=factor[terms])

    def compute_half_widths(self, prob: float) -> Array:
        """Return the half-width of each central credible interval of mass `prob`, (term,)."""
        return self.sd * special.stdtrit(self.dof, (1 + prob) / 2)

    def compute_active_covariance(self) -> Array:
        """Return the covariance of the coefficients, (active term, active term)."""
        return self.noise_sd**2 * (self.factor @ self.factor.T)

    def compute_covariance(self) -> Array:
        """Return the covariance of the coefficients, (term, term), with zeros for pruned terms."""
        return self._scatter_terms(self._scatter_terms(self.compute_active_covariance()).T)

    def compute_predictive(self, design: Array, noise: bool = True) -> Predictive:
        """Return the predictive distribution at the rows of `design`, (row, term).

        With `noise` it is that of new observations, and otherwise that of the function.
        """
        if len(self.active_terms) != self.term_count:
            design = design[:, self.active_terms]
        root = design @ self.factor
        sd = self.noise_sd * np.sqrt(noise + np.einsum("ij,ij->i", root, root))
        mean = design @ self.active_mean
        if self.dof == np.inf:
            return Normal(mean, sd)
        return StudentT(mean, sd, self.dof)

    def draw_coefficients(self, rng: np.random.Generator, count: int) -> Array:
        """Return `count` independent draws, (draw, term)."""
        return self.sample(rng, (1, count)).coefficient[0]

    def sample(self, rng: np.random.Generator, shape: tuple[int, int]) -> SampledPosterior:
        """Return independent draws, in the `shape` (chain, draw)."""
        noise_sd = np.full(shape, self.noise_sd)
        if self.dof < np.inf:
            noise_sd *= np.sqrt(self.dof / rng.chisquare(self.dof, shape))
        deviations = rng.standard_normal((*shape, self.factor.shape[1])) @ self.factor.T
        coefficient = self._scatter_terms(self.active_mean + noise_sd[..., None] * deviations)
        return SampledPosterior(coefficient, noise_sd)

    def _scatter_terms(self, active_values: Array) -> Array:
        """Expand (..., active term) to (..., term) with zeros."""
        values = np.zeros((*active_values.shape[:-1], self.term_count))
        values[..., self.active_terms] = active_values
        return values


@dataclass(frozen=True)
class SampledPosterior:
    """Draws over (chain, draw), with any hyperparameters and sampler statistics by name."""

    coefficient: Array  # (chain, draw, term)
    noise: Array  # (chain, draw), the noise SD
    scales: dict[str, Array] = field(default_factory=dict)  # prior and noise hyperparameters
    statistics: dict[str, Array] = field(default_factory=dict)
    diagnostics: dict[str, Array] = field(default_factory=dict)  # scalars

    @classmethod
    def from_compressed(
        cls,
        data: CompressedRegression,
        weights: Array,
        intercept: Array,
        noise_sd: Array,
        scales: dict[str, Array],
        statistics: dict[str, Array],
    ) -> Self:
        """Restore the constant and the column scales that compression removed.

        Args:
            data: The compressed regression of one output.
            weights: The weights of the columns of `data.root`, (chain, draw, term).
            intercept: The constant for the centred columns, (chain, draw).
            noise_sd: In units of the standardised output, (chain, draw).
            scales: The hyperparameters' draws.
            statistics: The sampler's statistics.
        """
        coefficient = weights / data.column_scale
        if data.mean_variance:
            coefficient = np.dstack([intercept - weights @ data.column_mean, coefficient])
        return cls(coefficient, noise_sd, scales, statistics)

    @property
    def active_terms(self) -> Array:
        """The indices of the terms that are nonzero in some draw."""
        return np.flatnonzero(self._pooled_draws.any(axis=0))

    @cached_property
    def mean(self) -> Array:
        """Each coefficient's mean, (term,)."""
        return self._pooled_draws.mean(axis=0)

    @property
    def sd(self) -> Array:
        """Each coefficient's SD, (term,)."""
        return self._pooled_draws.std(axis=0)

    @property
    def noise_sd(self) -> float:
        """The root mean square of the noise SD's draws."""
        return float(np.sqrt(np.square(self.noise).mean()))

    @property
    def dof(self) -> float:
        """Infinite, since the covariance is that of the draws and requires no correction."""
        return np.inf

    @property
    def log_priors(self) -> dict[str, Array]:
        """The log density of each top-level prior, (chain, draw), by variable name."""
        return {
            name.removeprefix(LOG_PRIOR_PREFIX): values
            for name, values in self.statistics.items()
            if name.startswith(LOG_PRIOR_PREFIX)
        }

    def rescale_output(self, shift: float, scale: float) -> Self:
        """Return the posterior for the output ``shift + scale * y``. `scales` stay standardised."""
        coefficient = scale * self.coefficient
        coefficient[..., 0] += shift
        return replace(self, coefficient=coefficient, noise=scale * self.noise)

    def add_covariance(self, root: Array, rng: np.random.Generator) -> Self:
        """Add independent normal errors with the covariance ``root rootᵀ`` to the coefficients."""
        errors = rng.standard_normal((*self.noise.shape, root.shape[1])) @ root.T
        return replace(self, coefficient=self.coefficient + errors)

    def thin_draws(self, step: int) -> Self:
        """Return every `step`-th draw of each chain, without the sampler's statistics."""
        scales = {name: values[:, ::step] for name, values in self.scales.items()}
        return type(self)(self.coefficient[:, ::step], self.noise[:, ::step], scales)

    def pad_variables(self, template: SampledPosterior) -> Self:
        """Return these draws with zeros for the scales and statistics that `template` has."""
        scales = {name: np.zeros_like(values) for name, values in template.scales.items()}
        statistics = {name: np.zeros_like(values) for name, values in template.statistics.items()}
        return replace(self, scales=scales, statistics=statistics)

    def stack_variables(self) -> Array:
        """Return the coefficients, noise SD and hyperparameters as (chain, draw, variable)."""
        return np.dstack([self.coefficient, self.noise, *self.scales.values()])

    def compute_half_widths(self, prob: float) -> Array:
        """Return the half-width of each central credible interval of mass `prob`, (term,)."""
        lower, upper = np.quantile(self._pooled_draws, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
        return (upper - lower) / 2

    def compute_covariance(self) -> Array:
        """Return the covariance of the coefficients, (term, term)."""
        return self._covariance_root @ self._covariance_root.T

    def compute_predictive(self, design: Array, noise: bool | Array = True) -> Predictive:
        """Return the predictive distribution at the rows of `design`, (row, term).

        Its mean and SD come from all draws. Its shape comes from a thinned subset, which is shifted
        and scaled to match them.

        Args:
            design: The design matrix.
            noise: Whether to add the noise; or its relative SD, (row,) or (chain, draw, row).
        """
        thinning = slice(None, None, math.ceil(self.noise.size / MAX_MIXTURE_COMPONENTS))
        coefficient = self._pooled_draws[thinning]
        function_sd = np.linalg.norm(design @ self._covariance_root, axis=1)
        offsets = design @ (coefficient - coefficient.mean(axis=0)).T
        thinned_sd = np.sqrt(np.einsum("ij,ij->i", offsets, offsets) / len(coefficient))
        offsets *= (function_sd / np.where(thinned_sd > 0, thinned_sd, 1))[:, None]
        mean = design @ self.mean
        if not np.any(noise):
            return Empirical(mean[:, None] + offsets)

        noise_draws = (self.noise[..., None] * noise).reshape(self.noise.size, -1).T
        noise_sd = np.sqrt(np.square(noise_draws).mean(axis=1))
        correction = self.noise_sd / np.sqrt(np.square(self.noise.ravel()[thinning]).mean())
        component_sds = np.ascontiguousarray(noise_draws[:, thinning] * correction)
        return NormalMixture(mean, np.hypot(function_sd, noise_sd), offsets, component_sds)

    def draw_coefficients(self, rng: np.random.Generator, count: int) -> Array:
        """Return `count` of the draws, (draw, term). None repeats until all have been used."""
        return self._pooled_draws[np.resize(rng.permutation(len(self._pooled_draws)), count)]

    def sample(self, rng: np.random.Generator, shape: tuple[int, int]) -> Self:
        """Return the existing draws. Only a closed form uses `rng` and `shape`."""
        return self

    @property
    def _pooled_draws(self) -> Array:
        return self.coefficient.reshape(-1, self.coefficient.shape[-1])

    @cached_property
    def _covariance_root(self) -> Array:
        centred = self._pooled_draws - self.mean
        return np.linalg.qr(centred / np.sqrt(len(centred)), mode="r").T
