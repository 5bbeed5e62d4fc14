"""The local GP: a surrogate of a model's frames that is accurate where they match the data.

It is a Gaussian process with the kernel ``1 / (1 + |M(v - v')|²)``, plus a trend. All frames share
the kernel, so one pass over the runs gives their values and gradients, which makes it quick to
sample. The full matrix M is fitted, since a posterior is narrow along combinations of inputs.

It models the principal components of the whitened residuals, so it is most accurate in the
directions that the likelihood weighs most.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import optimize, special
from scipy.linalg import blas, lapack

from bayes_cardio._utils.arrays import Array

# These three gave the lowest errors, among a few values each, on the next round's draws: for four
# patients of each problem in benchmarks/inverse_problems.py, and for a closed loop of 32 inputs.
METRIC_PRIOR_SD = 1.0  # of each element of M, times the number of inputs
QUADRATIC_TREND_SD = 0.2  # of a quadratic term's prior, relative to a linear term's
MAX_OBJECTIVE_EVALUATIONS = 12

# These constants are heuristics that were not fitted.
MAX_TRAINING_RUNS = 900
MAX_COMPONENTS = 40
MIN_COMPONENT_SD = 1e-3  # in units of the noise
MAX_UNEXPLAINED_FRACTION = 0.9  # of a component's variance, for the GP to model it
FULL_WEIGHT_QUANTILE = 1 / 3  # of the misfit; runs beyond it get a larger nugget
METRIC_SCALING = 10  # makes the optimiser's steps smaller in M than in the logarithms
INITIAL_LOGS = (-8.0, -3.0)  # of the nugget and of the trend
SHORT_SCALES = (1.0, 3.0)  # of the metric, as further starts
MAX_OSCILLATING_INPUTS = 4  # with more, the runs could not resolve such scales
LOG_NUGGET_BOUNDS = (-20.0, 2.0)
LOG_TREND_BOUNDS = (-12.0, 4.0)
MIN_INITIAL_LOG_NUGGET = -12.0  # the optimiser stalls at a nugget that is too small to matter
CONSTANT_VARIANCE = 10.0  # of the constant term's prior, relative to the kernel's
RELATIVE_JITTER = 1e-14  # exceeds the rounding errors of the kernel, at which repeated runs fail
OUTLIER_THRESHOLD = 10.0  # times the median of the squared standardised leave-one-out errors


class Hyperparameters(NamedTuple):
    metric: Array  # M, over (input, input)
    log_nugget: float
    log_trend: float

    @classmethod
    def from_vector(cls, vector: Array) -> Self:
        input_count = round((len(vector) - 2) ** 0.5)
        return cls(vector[:-2].reshape(input_count, input_count) / METRIC_SCALING, *vector[-2:])

    def to_vector(self) -> Array:
        return np.r_[METRIC_SCALING * self.metric.ravel(), self.log_nugget, self.log_trend]


@dataclass(frozen=True)
class LocalGP:
    """Predicts frames as ``offset + (kernel @ weights + [v, v²] @ slopes) @ components``."""

    is_bounded: Array  # (input,): whether the coordinate v is a probability, not a normal score
    hyperparameters: Hyperparameters
    centres: Array  # (run, input), multiplied by M
    weights: Array  # (run, component)
    slopes: Array  # (2 × input, component)
    components: Array  # (component, frame)
    offset: Array  # (frame,)
    loo_errors: Array  # (run, component): the leave-one-out errors
    run_indices: Array  # of the training runs, in ascending order of their misfit

    @classmethod
    def fit(
        cls,
        scores: Array,
        frames: Array,
        whitened: Array,
        misfit: Array,
        is_bounded: Array,
        warm_start: Self | None,
        min_misfit_scale: float = 0,
    ) -> Self:
        """Fit the runs of lowest `misfit`.

        Args:
            scores: The runs' inputs, (run, input).
            frames: Their outputs, (run, frame).
            whitened: Their whitened residuals, (run, value).
            misfit: Their chi-squared up to a constant, (run,). It is infinite for a failed run.
            is_bounded: (input,).
            warm_start: An earlier fit, whose hyperparameters start the search.
            min_misfit_scale: Runs within this of the best `misfit` have about equal weights.
        """
        order = misfit.argsort()[: min(MAX_TRAINING_RUNS, np.isfinite(misfit).sum())]
        v = compute_coordinates(scores[order], is_bounded)
        excess = misfit[order] - misfit.min()
        misfit_scale = max(np.quantile(excess, FULL_WEIGHT_QUANTILE), min_misfit_scale) or 1
        noise = 1 + (excess / misfit_scale) ** 2
        offset = np.average(frames[order], axis=0, weights=1 / noise)
        centred = whitened[order] - np.average(whitened[order], axis=0, weights=1 / noise)
        y, components = _find_components(centred, frames[order] - offset, noise)

        if warm_start:
            start = warm_start.hyperparameters
        else:
            metric = 0.3 * np.eye(len(is_bounded)) / np.sqrt(len(is_bounded))
            start = _maximise_evidence(v, y, noise, Hyperparameters(metric, *INITIAL_LOGS))
        start = start._replace(log_nugget=max(start.log_nugget, MIN_INITIAL_LOG_NUGGET))
        optimum = _maximise_evidence(v, y, _inflate_outlier_noise(v, y, noise, start), start)

        inverse = _invert_covariance(v, _inflate_outlier_noise(v, y, noise, optimum), optimum)[0]
        weights = inverse @ y
        loo_errors = weights / inverse.diagonal()[:, None]
        # A component that is mostly noise is predicted better by its mean.
        is_noise = (1 / noise) @ (loo_errors**2 - MAX_UNEXPLAINED_FRACTION * y**2) > 0
        weights[:, is_noise] = 0
        loo_errors[:, is_noise] = y[:, is_noise]
        scaled_trend = _compute_trend_features(v) * _compute_trend_sds(v) ** 2
        slopes = np.exp(optimum.log_trend) * scaled_trend.T @ weights
        offset = offset + CONSTANT_VARIANCE * weights.sum(axis=0) @ components
        centres = v @ optimum.metric.T
        return cls(
            is_bounded, optimum, centres, weights, slopes, components, offset, loo_errors, order
        )

    def predict(self, scores: Array) -> Array:
        """Predict the frames, over (row, frame). Any scores after the inputs' are ignored."""
        v = compute_coordinates(scores, self.is_bounded)
        y = _evaluate_kernel(v @ self.hyperparameters.metric.T, self.centres) @ self.weights
        y += _compute_trend_features(v) @ self.slopes
        return self.offset + y @ self.components


def _find_components(whitened: Array, frames: Array, noise: Array) -> tuple[Array, Array]:
    """Return the principal coordinates of the centred runs, and the map from them to `frames`."""
    weighted = whitened / noise[:, None]
    left, singular_values, axes = np.linalg.svd(weighted, full_matrices=False)
    is_significant = singular_values > MIN_COMPONENT_SD * np.linalg.norm(1 / noise)
    count = np.clip(is_significant.sum(), 1, MAX_COMPONENTS)
    regression = left[:, :count].T / noise / (singular_values[:count, None] + np.finfo(float).tiny)
    return whitened @ axes[:count].T, regression @ frames


def compute_coordinates(scores: Array, is_bounded: Array) -> Array:
    """Compute v, which has unit prior variance and is linear in a normal or a uniform input."""
    scores = scores[:, : len(is_bounded)]
    return np.where(is_bounded, np.sqrt(12) * (special.ndtr(scores) - 0.5), scores)


def _evaluate_kernel(left: Array, right: Array) -> Array:
    # One matrix product gives the denominator, several times faster than pairwise distances.
    left = np.c_[left, 1 + np.square(left).sum(axis=1), np.ones(len(left))]
    right = np.c_[-2 * right, np.ones(len(right)), np.square(right).sum(axis=1)]
    denominator = left @ right.T
    return np.reciprocal(denominator, out=denominator)


def _compute_trend_features(v: Array) -> Array:
    return np.hstack([v, v**2])


def _compute_trend_sds(v: Array) -> Array:
    """Compute the prior SDs of the trend's coefficients, relative to a linear term's."""
    return np.repeat([1, QUADRATIC_TREND_SD], v.shape[1])


def _invert_covariance(
    v: Array, noise: Array, hyperparameters: Hyperparameters
) -> tuple[Array, float, Array]:
    """Return the inverse of the runs' covariance, its log determinant, and the kernel matrix."""
    metric, log_nugget, log_trend = hyperparameters
    centres = v @ metric.T
    kernel = _evaluate_kernel(centres, centres)
    trend = np.exp(log_trend / 2) * _compute_trend_features(v) * _compute_trend_sds(v)
    covariance = blas.dsyrk(
        1.0, trend, beta=1.0, c=kernel.T + CONSTANT_VARIANCE, lower=True, overwrite_c=True
    )
    covariance[np.diag_indices(len(v))] += np.exp(log_nugget) * noise
    covariance[np.diag_indices(len(v))] *= 1 + RELATIVE_JITTER * (
        1 + np.square(centres).sum(axis=1)
    )
    factor = lapack.dpotrf(covariance, lower=True, overwrite_a=True)[0]
    log_determinant = 2 * np.log(factor.diagonal()).sum()
    lower = lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
    inverse = np.add(lower.T, lower, order="C")
    inverse[np.diag_indices(len(v))] /= 2
    return inverse, log_determinant, kernel


def _inflate_outlier_noise(
    v: Array, y: Array, noise: Array, hyperparameters: Hyperparameters
) -> Array:
    """Raise `noise` at runs with outlying leave-one-out errors, as beyond a discontinuity."""
    inverse = _invert_covariance(v, noise, hyperparameters)[0]
    variance = 1 / inverse.diagonal()
    squared_errors = np.square(inverse @ y).sum(axis=1) * variance
    ratios = squared_errors / (OUTLIER_THRESHOLD * np.median(squared_errors) or 1)
    return noise + np.maximum(ratios - 1, 0) * variance / np.exp(hyperparameters.log_nugget)


def _maximise_evidence(v: Array, y: Array, noise: Array, start: Hyperparameters) -> Hyperparameters:
    """Maximise the marginal likelihood, with one amplitude so that large components dominate."""
    trend = _compute_trend_features(v) * _compute_trend_sds(v)
    metric_sd = METRIC_PRIOR_SD / v.shape[1]

    def compute_loss(vector: Array) -> tuple[float, Array]:
        hyperparameters = Hyperparameters.from_vector(vector)
        metric, log_nugget, log_trend = hyperparameters
        inverse, log_determinant, kernel = _invert_covariance(v, noise, hyperparameters)
        weights = inverse @ y
        square = np.vdot(y, weights) + np.finfo(float).tiny
        penalty = np.square(metric / metric_sd).sum()
        value = len(v) * np.log(square) + log_determinant + penalty
        # The two large matrices are overwritten, since allocation costs more than the arithmetic.
        adjoint = blas.dgemm(-len(v) / square, weights, weights.T, 1, inverse.T, overwrite_c=True).T
        kernel *= kernel
        kernel *= adjoint
        laplacian = v.T @ kernel @ v - (v.T * kernel.sum(axis=1)) @ v
        metric_gradient = 4 * metric @ laplacian + 2 * metric / metric_sd**2
        nugget_gradient = np.exp(log_nugget) * adjoint.diagonal() @ noise
        trend_gradient = np.exp(log_trend) * np.vdot(adjoint @ trend, trend)
        gradient = np.r_[metric_gradient.ravel() / METRIC_SCALING, nugget_gradient, trend_gradient]
        return value / 2, gradient / 2

    # From too long a length scale, the optimiser would take an oscillating output for noise.
    starts = [start.to_vector()]
    if v.shape[1] <= MAX_OSCILLATING_INPUTS:
        identity = np.eye(v.shape[1])
        starts += [
            Hyperparameters(scale * identity, *INITIAL_LOGS).to_vector() for scale in SHORT_SCALES
        ]
    result = optimize.minimize(
        compute_loss,
        min(starts, key=lambda vector: compute_loss(vector)[0]) if len(starts) > 1 else starts[0],
        jac=True,
        method="L-BFGS-B",
        bounds=[(None, None)] * start.metric.size + [LOG_NUGGET_BOUNDS, LOG_TREND_BOUNDS],
        options={"maxfun": MAX_OBJECTIVE_EVALUATIONS},
    )
    return Hyperparameters.from_vector(result.x)
