"""Heteroscedastic and Student-t noise, which are fitted by iteratively reweighting the rows."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

import numpy as np
from scipy import special

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio.core.predictive import Predictive, StudentT
from bayes_cardio.io.serialization import declare_keys
from bayes_cardio.sampling import Tensor
from bayes_cardio.surrogates.linear import Method
from bayes_cardio.surrogates.linear.compression import NOISE_FLOOR, CompressedRegression
from bayes_cardio.surrogates.noise import NOISES, IndependentNoise, Noise, TrainingRows

# All of these are heuristics that were not fitted.

# Reweighting.
LARGE_PROBLEM_COST = 1e9  # rows × terms², above which fewer rounds are run
LOG_WEIGHT_TOLERANCE = 0.1  # it has converged when no log weight changes by more
MIN_LEVERAGE_COMPLEMENT = 0.1  # bounds 1 - leverage below, or a few rows would set the noise
MAX_ITERATIONS = 30  # of Newton's method for the slopes, and of EM for the Student-t scale

# Selection.
MIN_LOG_BAYES_FACTOR = 5.0  # against independent noise, in the mean over outputs
MIN_SELECTION_RMSE = 10 * NOISE_FLOOR  # an output with a smaller error counts as noise-free

# Heteroscedastic noise.
MIN_COMPONENT_COUNT = 4  # principal components that are retained whatever their variance
MIN_COMPONENT_VARIANCE = 0.2  # of any further component, relative to the mean variance
SINGULAR_VARIANCE = 1e-12  # a component with less variance is rounding error
SLOPE_PRIOR_SD = 0.4  # of the log variance's slope along a component
SLOPE_TOLERANCE = 1e-3  # of the L1 norm of a Newton step
LOG_VARIANCE_RANGE = -10, 4  # relative to the mean variance; it bounds extrapolation
MAX_RELATIVE_WEIGHT = 2.0  # of a row, relative to the median row

# Student-t noise.
MIN_DOF = 3.0
DOF_GRID = np.geomspace(MIN_DOF, 100, 16)
MEAN_EXCESS_DOF = 10.0  # of the exponential prior on the degrees of freedom above MIN_DOF
MAX_VARIANCE_RATIO = 1e3  # of the predictive variance to the noise's, in the predictive's dof


@dataclass(frozen=True, eq=False)
class WeightedNoise(Noise):
    """Independent errors with row weights. A weight is the mean variance over the row's variance.

    Attributes:
        max_rounds: The maximum number of reweighting rounds.
        max_rounds_if_large: The same, for a large problem.
    """

    max_rounds: ClassVar[int] = 5
    max_rounds_if_large: ClassVar[int] = 1

    @classmethod
    @abstractmethod
    def estimate_parameters(
        cls, covariates: Array, squared_errors: Array
    ) -> tuple[Self, Array, float]:
        """Fit the noise model to the errors of one round.

        Args:
            covariates: The inputs, (row, covariate).
            squared_errors: (output, row), of the standardised outputs.

        Returns:
            The noise; the weights, (output, row); and the log Bayes factor against independent
            noise, in the mean over outputs.
        """

    @abstractmethod
    def get_sampler_data(self, covariates: Array, weights: Array, output: int) -> Array | None:
        """Return the argument of `get_likelihood_data` for one `output` with these row `weights`.

        None fixes the noise parameters at their estimates.
        """

    @classmethod
    def whiten_rows(
        cls, rows: TrainingRows, method: Method
    ) -> tuple[Self, list[CompressedRegression]]:
        if not rows.output_count:
            return cls.stack_outputs([]), []
        covariates = rows.get_covariates()
        is_large = len(covariates) * rows.term_count**2 > LARGE_PROBLEM_COST
        compute_squared_errors = partial(compute_squared_loo_errors, rows, method)
        noise, weights = cls.estimate_weights(
            covariates, compute_squared_errors, rows.output_count, is_large
        )
        regressions = []
        for output, output_weights in enumerate(weights):
            output_rows = rows.select_output(output)
            regression = output_rows.compress_weighted(output_weights)
            sampler_data = noise.get_sampler_data(covariates, output_weights, output)
            regressions.append(output_rows.attach_rows(regression, cls, method, sampler_data))
        return noise, regressions

    @classmethod
    def estimate_weights(
        cls,
        covariates: Array,
        compute_squared_errors: Callable[[Array], Array],
        output_count: int,
        is_large: bool = False,
    ) -> tuple[Self, Array]:
        weights = np.ones((output_count, len(covariates)))
        for _ in range(cls.max_rounds_if_large if is_large else cls.max_rounds):
            previous_weights = weights
            squared_errors = compute_squared_errors(weights) + NOISE_FLOOR**2
            noise, weights, _ = cls.estimate_parameters(covariates, squared_errors)
            if abs(np.log(weights / previous_weights)).max() < LOG_WEIGHT_TOLERANCE:
                break
        return noise, weights


@declare_keys(variance_slope="variance_slope", variance_offset="variance_offset")
@dataclass(frozen=True, eq=False)
class HeteroscedasticNoise(WeightedNoise):
    """The log of the variance, relative to the mean variance, is linear in the inputs.

    The outputs share the slopes, unless separate slopes have the greater marginal likelihood.
    """

    variance_slope: Array  # (output, covariate)
    variance_offset: Array  # (output,)

    name = "varying"
    label = "varying"
    is_auto_candidate = True
    reported_variables = ("variance_slope", "variance_offset")
    top_level_variables = ("component_slope",)
    variable_dimensions: ClassVar = {"variance_slope": "covariate"}

    @classmethod
    def estimate_parameters(
        cls, covariates: Array, squared_errors: Array
    ) -> tuple[Self, Array, float]:
        projection = compute_principal_components(covariates)
        features = (covariates - covariates.mean(axis=0)) @ projection
        component_slopes, log_bayes_factor = fit_log_variance_slopes(features, squared_errors)
        slope = component_slopes @ projection.T
        offset = -special.logsumexp(slope @ covariates.T, 1, b=1 / len(covariates))
        noise = cls(slope, offset)

        # A simulator's least noisy rows still have misfit, so they must not dominate the fit.
        variance = noise.compute_relative_sd(covariates) ** 2
        min_variance = np.median(variance, 1, keepdims=True) / MAX_RELATIVE_WEIGHT
        weights = 1 / np.maximum(variance, min_variance)
        return noise, weights / (weights * variance).mean(axis=1, keepdims=True), log_bayes_factor

    def get_sampler_data(self, covariates: Array, weights: Array, output: int) -> Array | None:
        """Return the covariates, or None if the outputs share slopes that one cannot sample."""
        slope = self.variance_slope
        has_shared_slopes = len(slope) > 1 and not np.ptp(slope, axis=0).any()
        return None if has_shared_slopes else covariates

    @classmethod
    def get_likelihood_data(cls, sampler_data: Array) -> dict[str, Array]:
        components = compute_principal_components(sampler_data)
        return {"covariates": sampler_data, "components": components}

    @classmethod
    def add_parameters(cls, data: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        import pymc as pm
        import pytensor.tensor as pt

        components = data["components"]
        component_slope = pm.Normal("component_slope", 0, SLOPE_PRIOR_SD, shape=components.shape[1])
        slope = pm.Deterministic("variance_slope", (components * component_slope).sum(axis=1))
        trend = (data["covariates"] * slope).sum(axis=1)
        offset = pm.Deterministic("variance_offset", pt.log(trend.shape[0]) - pt.logsumexp(trend))
        return -(trend + offset) / 2, 0.0

    def compute_relative_sd(self, covariates: Array) -> Array:
        log_variance = self.variance_slope @ covariates.T + self.variance_offset[..., None]
        return np.exp(np.clip(log_variance, *LOG_VARIANCE_RANGE) / 2)


@declare_keys(noise_dof="noise_dof")
@dataclass(frozen=True, eq=False)
class StudentNoise(WeightedNoise):
    """Student-t errors with `noise_dof` degrees of freedom, which down-weight outliers."""

    noise_dof: Array  # (output,)

    name = "student"
    label = "Student-t"
    is_auto_candidate = True
    max_error_growth = 0.05
    neutral_value = DOF_GRID[-1]
    reported_variables = ("noise_dof",)
    top_level_variables = ("excess_dof",)
    max_rounds = 15
    max_rounds_if_large = 4

    @classmethod
    def estimate_parameters(
        cls, covariates: Array, squared_errors: Array
    ) -> tuple[Self, Array, float]:
        dof, variance, log_bayes_factors = np.transpose([*map(fit_student_t, squared_errors)])
        weights = (dof + 1) / (dof - 2 + squared_errors.T / variance)
        return cls(dof), weights.T, log_bayes_factors.mean()

    def get_sampler_data(self, covariates: Array, weights: Array, output: int) -> Array:
        """Recover the squared errors from `weights`, in units of the Student-t's squared scale."""
        dof = self.noise_dof[output]
        return dof * ((dof + 1) / (dof - 2) / weights - 1)

    @classmethod
    def get_likelihood_data(cls, sampler_data: Array) -> dict[str, Array]:
        return {"scaled_squares": sampler_data}

    @classmethod
    def add_parameters(cls, data: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Add the Student-t as a scale mixture: each row has a gamma-distributed precision."""
        import pymc as pm
        import pytensor.tensor as pt

        excess_dof = pm.Exponential("excess_dof", 1 / MEAN_EXCESS_DOF)
        dof = pm.Deterministic("noise_dof", MIN_DOF + excess_dof)
        # To avoid a funnel, each log precision is standardised by its conditional mode and SD,
        # given `dof` and the closed form's errors.
        standardised = pm.Flat("weight_step", shape=data["previous"].shape)
        sd = pt.sqrt(2 / (dof + 1))
        mode = pt.log((dof + 1) / (dof - 2)) - pt.log1p(data["scaled_squares"] / dof)
        log_precision = mode + sd * standardised
        log_density = pm.logp(pm.Gamma.dist(dof / 2, dof / 2 - 1), pt.exp(log_precision))
        pm.Potential("weights", (log_density + log_precision + pt.log(sd)).sum())
        return log_precision / 2, 0.0

    def add_to_predictive(self, function: Predictive, sd: float, covariates: Array) -> Predictive:
        # The sum is close to a Student-t whose tails are lighter by the noise's variance fraction.
        variance = function.sd**2 + sd**2
        dof = 2 + (self.noise_dof - 2) * np.minimum(variance / sd**2, MAX_VARIANCE_RATIO)
        return StudentT(function.mean, np.sqrt(variance), dof, classical=False)

    def draw_errors(self, rng: np.random.Generator, sd: Array, groups: Array) -> Array:
        dof = self.noise_dof[..., None]
        return sd * np.sqrt(1 - 2 / dof) * rng.standard_t(dof, sd.shape)

    def compute_log_likelihood(self, errors: Array, sd: Array, groups: Array) -> Array:
        distribution = StudentT(np.zeros(1), sd, self.noise_dof[..., None], classical=False)
        return distribution.log_density(errors)

    def _compute_mixture_sd(self, covariates: Array, draw_shape: tuple[int, ...]) -> Array:
        # Multiples of the golden ratio stay equidistributed when the draws are thinned.
        multiples = np.arange(1, np.prod(draw_shape) + 1) * (1 + 5**0.5) / 2
        chi_squared = special.chdtri(self.noise_dof, (multiples % 1).reshape(draw_shape))
        return np.sqrt((self.noise_dof - 2) / chi_squared)[..., None]


def select_noise_model(
    covariates: Array, squared_errors: Array, output_fraction: float = 1.0
) -> type[Noise]:
    """Select the candidate with the greatest Bayes factor, or else independent noise.

    Args:
        covariates: The inputs, (row, covariate).
        squared_errors: Held-out errors of the standardised outputs, (output, row).
        output_fraction: The fraction of all outputs that these are. The others count as zero in
            the mean log Bayes factor.
    """
    is_noisy = np.sqrt(squared_errors.mean(axis=1)) > MIN_SELECTION_RMSE
    if not is_noisy.any():
        return IndependentNoise
    squared_errors = squared_errors[is_noisy] + NOISE_FLOOR**2
    scores: dict[type[Noise], float] = {IndependentNoise: MIN_LOG_BAYES_FACTOR}
    for model in NOISES.values():
        if model.is_auto_candidate and issubclass(model, WeightedNoise):
            _, _, log_bayes_factor = model.estimate_parameters(covariates, squared_errors)
            scores[model] = output_fraction * log_bayes_factor
    return max(scores, key=scores.__getitem__)


def compute_squared_loo_errors(rows: TrainingRows, method: Method, weights: Array) -> Array:
    """Return the squared leave-one-out errors of fits with these `weights`, both (output, row)."""
    posteriors = [
        method.solve(rows.select_output(output).compress_weighted(output_weights))[0]
        for output, output_weights in enumerate(weights)
    ]
    squared_errors = np.empty(weights.shape)
    for block in iterate_row_blocks(weights.shape[1], rows.column_count):
        design, y = np.hsplit(rows.read_rows(block), [rows.term_count])
        for output, posterior in enumerate(posteriors):
            function = posterior.compute_predictive(design, noise=False)
            leverage = weights[output, block] * (function.sd / posterior.noise_sd) ** 2
            residuals = y[:, output] - function.mean
            errors = residuals / np.maximum(1 - leverage, MIN_LEVERAGE_COMPLEMENT)
            squared_errors[output, block] = errors**2
    return squared_errors


def compute_principal_components(covariates: Array) -> Array:
    """Compute the projection of centred `covariates` onto their leading principal components.

    Args:
        covariates: (row, covariate). They are standardised first.

    Returns:
        The projection, (covariate, component). It gives each component unit variance.
    """
    sd = covariates.std(axis=0)
    sd[np.ptp(covariates, axis=0) == 0] = np.inf
    standardised = (covariates - covariates.mean(axis=0)) / sd
    variances, vectors = np.linalg.eigh(standardised.T @ standardised / len(standardised))
    min_variance = min(MIN_COMPONENT_VARIANCE, variances[-MIN_COMPONENT_COUNT:][0])
    is_retained = variances >= max(min_variance, SINGULAR_VARIANCE)
    return vectors[:, is_retained] / np.sqrt(variances[is_retained]) / sd[:, None]


def fit_log_variance_slopes(features: Array, squared_errors: Array) -> tuple[Array, float]:
    """Regress the log variance on `features`, with shared slopes if their evidence is greater.

    Args:
        features: Centred regressors, (row, feature).
        squared_errors: (output, row).

    Returns:
        The slopes, (output, feature), and the log Bayes factor against a constant variance, in the
        mean over outputs.
    """
    fits = [_fit_gamma_regression(features, output_errors) for output_errors in squared_errors]
    slopes, log_bayes_factors = map(np.array, zip(*fits, strict=True))
    log_bayes_factor = float(log_bayes_factors.mean())
    if len(squared_errors) == 1:
        return slopes, log_bayes_factor

    # The outputs' errors are often strongly correlated, so their mean counts as one output's.
    detrended = squared_errors * np.exp(-features @ slopes.mean(axis=0))
    pooled_errors = (squared_errors / detrended.mean(axis=1)[:, None]).mean(axis=0)
    shared_slopes, _ = _fit_gamma_regression(features, pooled_errors)
    shared_log_likelihoods = [
        _compute_profile_likelihood(features, output_errors / output_errors.mean(), shared_slopes)
        for output_errors in squared_errors
    ]
    if np.mean(shared_log_likelihoods) > log_bayes_factor:
        slopes = np.tile(shared_slopes, (len(squared_errors), 1))
    return slopes, log_bayes_factor


def fit_student_t(squared_errors: Array) -> tuple[float, float, float]:
    """Fit a centred Student-t to `squared_errors`, (row,), by expectation-maximisation.

    Returns:
        The maximum-likelihood degrees of freedom on `DOF_GRID`, the variance, and the log Bayes
        factor against a normal distribution under a uniform prior on that grid.
    """
    row_count = len(squared_errors)
    dof = DOF_GRID[:, None]
    squared_scale = np.full(dof.shape, np.median(squared_errors))
    for _ in range(MAX_ITERATIONS):
        weights = (dof + 1) / (dof + squared_errors / squared_scale)
        squared_scale = (weights @ squared_errors / weights.sum(axis=1))[:, None]

    misfit = (DOF_GRID + 1) / 2 * np.log1p(squared_errors / (dof * squared_scale)).sum(axis=1)
    log_normaliser = np.log(DOF_GRID * squared_scale[:, 0]) / 2 + special.betaln(0.5, DOF_GRID / 2)
    log_likelihood = -misfit - row_count * log_normaliser
    normal_log_likelihood = -row_count / 2 * np.log(2 * np.pi * np.e * squared_errors.mean())
    log_ratios = log_likelihood - normal_log_likelihood
    log_bayes_factor = special.logsumexp(log_ratios, b=1 / len(DOF_GRID))
    best = log_likelihood.argmax()
    variance = squared_scale[best, 0] * DOF_GRID[best] / (DOF_GRID[best] - 2)
    return DOF_GRID[best], variance, log_bayes_factor


def _fit_gamma_regression(features: Array, squared_errors: Array) -> tuple[Array, float]:
    """Return the slopes by Newton's method, and the log Bayes factor by Laplace's approximation."""
    row_count = len(squared_errors)
    squared_errors = squared_errors / squared_errors.mean()
    prior_variance = SLOPE_PRIOR_SD**2

    def compute_log_posterior(slopes: Array) -> float:
        log_likelihood = _compute_profile_likelihood(features, squared_errors, slopes)
        return log_likelihood - slopes @ slopes / prior_variance / 2

    slopes = np.zeros(features.shape[1])
    for _ in range(MAX_ITERATIONS):
        weights = special.softmax(np.log(squared_errors) - features @ slopes)
        centre = weights @ features
        hessian = row_count / 2 * (features - centre).T * weights @ (features - centre)
        hessian += np.eye(len(slopes)) / prior_variance
        step = np.linalg.solve(hessian, row_count / 2 * centre - slopes / prior_variance)
        log_posterior = compute_log_posterior(slopes)
        while (
            abs(step).sum() > SLOPE_TOLERANCE
            and compute_log_posterior(slopes + step) < log_posterior
        ):
            step /= 2
        slopes += step
        if abs(step).sum() <= SLOPE_TOLERANCE:
            break
    log_determinant = np.linalg.slogdet(hessian * prior_variance)[1]
    return slopes, compute_log_posterior(slopes) - log_determinant / 2


def _compute_profile_likelihood(features: Array, squared_errors: Array, slopes: Array) -> float:
    """Return the log likelihood at the optimal intercept. It is zero for a constant variance.

    `squared_errors` must have a mean of one.
    """
    exponents = -features @ slopes
    max_exponent = exponents.max()
    intercept = max_exponent + np.log(np.mean(squared_errors * np.exp(exponents - max_exponent)))
    return -len(squared_errors) * intercept / 2
