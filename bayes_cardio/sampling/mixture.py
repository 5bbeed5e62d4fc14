"""A mixture of multivariate Student-t distributions, as a proposal that is fitted to draws."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, special

from bayes_cardio._utils.arrays import Array

# These constants are heuristics that were not fitted.
DOF = 8.0
MAX_COMPONENTS = 6
DRAWS_PER_DIMENSION = 30  # that each component requires
REGULARISATION = 1e-4  # added to each component's covariance, relative to that of the draws
MAX_EM_ITERATIONS = 30
MIN_VARIANCE = 1e-18  # keeps identical draws from giving a singular covariance
BRIDGE_ITERATIONS = 100

type LogDensity = Callable[[Array], Array]  # from (row, coordinate) to (row,)


class Mixture(NamedTuple):
    weights: Array  # (component,)
    means: Array  # (component, coordinate)
    factors: Array  # (component, coordinate, coordinate): the scale matrices' Cholesky factors

    @classmethod
    def from_moments(cls, mean: Array, covariance: Array) -> Self:
        """Create a single component."""
        variances, axes = np.linalg.eigh(covariance)
        root = axes * np.sqrt(np.maximum(variances, MIN_VARIANCE))
        triangle = np.linalg.qr(root.T, mode="r").T
        return cls(np.ones(1), mean[None], (triangle * np.sign(triangle.diagonal()))[None])

    @classmethod
    def from_draws(cls, draws: Array, rng: np.random.Generator) -> Self:
        """Fit `draws`, (draw, coordinate), with as many components as they can determine."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.mixture import GaussianMixture

        single = cls.from_moments(draws.mean(axis=0), np.atleast_2d(np.cov(draws.T)))
        distinct_count = len(np.unique(draws[:, 0]))
        count = min(distinct_count // (DRAWS_PER_DIMENSION * draws.shape[1]), MAX_COMPONENTS)
        if count < 2:
            return single
        _, (mean,), (factor,) = single
        model = GaussianMixture(
            count,
            reg_covar=REGULARISATION,
            max_iter=MAX_EM_ITERATIONS,
            random_state=int(rng.integers(2**32)),
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(linalg.solve_triangular(factor, (draws - mean).T, lower=True).T)
        factors = factor @ np.linalg.cholesky(model.covariances_)
        return cls(model.weights_, mean + model.means_ @ factor.T, factors)

    @classmethod
    def from_parts(cls, parts: Sequence[Self], weights: Sequence[float]) -> Self:
        """Mix the mixtures `parts` in proportion to `weights`."""
        scaled = np.hstack([w * part.weights for part, w in zip(parts, weights, strict=True)])
        means = np.vstack([part.means for part in parts])
        return cls(scaled / scaled.sum(), means, np.vstack([part.factors for part in parts]))

    def draw_points(self, count: int, rng: np.random.Generator) -> Array:
        """Draw independent points, over (row, coordinate)."""
        components = rng.choice(len(self.weights), count, p=self.weights)
        points = rng.standard_normal((count, self.means.shape[1]))
        points *= np.sqrt(DOF / rng.chisquare(DOF, count))[:, None]
        for index, (mean, factor) in enumerate(zip(self.means, self.factors, strict=True)):
            points[components == index] = mean + points[components == index] @ factor.T
        return points

    def compute_log_density(self, points: Array) -> Array:
        return special.logsumexp(self.compute_log_terms(points), axis=0)

    def compute_log_terms(self, points: Array) -> Array:
        """Compute the log of each component's weight times its density, over (component, row)."""
        size = points.shape[1]
        constant = math.lgamma((DOF + size) / 2) - math.lgamma(DOF / 2)
        constant -= size * math.log(DOF * math.pi) / 2
        terms = []
        for weight, mean, factor in zip(*self, strict=True):
            standardised = linalg.solve_triangular(factor, (points - mean).T, lower=True)
            log_kernel = -(DOF + size) / 2 * np.log1p(np.square(standardised).sum(axis=0) / DOF)
            terms.append(math.log(weight) - np.log(factor.diagonal()).sum() + log_kernel)
        return constant + np.array(terms)


def estimate_log_normaliser(target_ratios: Array, proposal_ratios: Array) -> float:
    """Estimate the log integral of a density by bridge sampling (Meng and Wong 1996).

    Args:
        target_ratios: The log of the density over a proposal's, at draws from the density.
        proposal_ratios: The same at draws from the proposal.
    """
    log_count_ratio = math.log(len(target_ratios) / len(proposal_ratios))
    estimate = float(np.median(target_ratios))
    for _ in range(BRIDGE_ITERATIONS):
        numerator = special.expit(proposal_ratios - estimate + log_count_ratio).sum()
        denominator = special.expit(estimate - target_ratios - log_count_ratio).sum()
        estimate += float(np.log(numerator / denominator + np.finfo(float).tiny))
    return estimate
