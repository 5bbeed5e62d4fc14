"""Regressors from inputs to an embedding's coordinates, each built on `bc.fit`.

`DirectRegressor` fits the inputs as they are. `LatentRegressor` and `TwoStepRegressor` take inputs
that an `InputScaling` has standardised.

The latent inputs are those of a small tanh network in which the outputs are nearly quadratic. The
quadratic is linear in its coefficients, so they are solved for inside the loss (variable
projection), and L-BFGS optimises only the network's weights. Its arrays are over (unit, row), in
float32.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from numba import njit
from scipy.optimize import minimize

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.random_streams import create_rng
from bayes_cardio.core.labels import Table
from bayes_cardio.core.model import Domain
from bayes_cardio.errors import BayesCardioError
from bayes_cardio.io.serialization import declare_keys
from bayes_cardio.surrogates.result import Coupling, EnsembleFit, Fit

# The number of components that the direct regressor fits. Each constant bounds the root mean square
# of the omitted components. They are heuristics that were not fitted.
INITIAL_TRUNCATION = 0.03  # of the curves' SD, before the regression error is known
MAX_TRUNCATION_RATIO = 1 / 3  # of the regression error, to which truncation then adds 5%
NEGLIGIBLE_TRUNCATION = 1e-4  # of the curves' SD; no components are added below it

# The direct regressor is the default for few inputs, or for curves of low rank. The limits are
# heuristics that were not fitted.
MAX_DIRECT_INPUTS = 6
MAX_DIRECT_RANK = 6
RANK_TOLERANCE = 0.02  # of the curves' SD, excluding noise
MAX_RANK_ROWS = 1000  # bounds the cost of the SVD
NOISE_THRESHOLD = 2.858  # times the median singular value (Gavish and Donoho 2014)

# Prevents rounding from selecting a log scale, as it would for an input with only two levels.
MIN_SKEWNESS_REDUCTION = 1e-6

type Fitter = Callable[[pd.DataFrame, pd.DataFrame], Fit]
# Maps inputs over (row, input) and residual factors over (draw, row, component) to coordinates
# over (draw, row, component).
type DrawEvaluator = Callable[[Array, Array], Array]

# Chosen on simulated training sets, separate from the benchmark's test set, for outputs whose
# variances sum to one.
HIDDEN_WIDTHS = (32, 24, 24)
WEIGHT_PRECISION = 3e-3  # of the network's weights: the L2 penalty
COEFFICIENT_PRECISION = 1e-5  # per row; it also keeps the float32 normal equations solvable
INITIAL_GAIN = 0.8  # the SD of a layer's initial weights, times the square root of its fan-in

# Optimisation and early stopping. These are heuristics that were not fitted.
LBFGS_MEMORY = 20  # correction pairs
VALIDATION_INTERVAL = 20  # steps; each of the first such steps is validated too
MAX_ERROR_RATIO = 1.1  # of the held-out error to its minimum, above which a network is overfitted
MAX_OVERFITTED_STEPS = 100  # beyond twice the step count of the last acceptable network


class CoordinatePrediction(NamedTuple):
    """Predicted coordinates, and their errors.

    Attributes:
        estimate: The coordinates, over (row, component).
        model_errors: Their change for one SD of each independent source of error that varies from
            row to row, over (source, row, component).
        residual_sd: The SD of the errors that the last fits leave, over (row, component).
    """

    estimate: Array
    model_errors: Array
    residual_sd: Array

    @classmethod
    def from_moments(cls, estimate: Array, sd: Array) -> Self:
        """Create a prediction whose error is all residual."""
        return cls(estimate, np.empty((0, *sd.shape)), sd)

    def compute_error_mixing(self, coordinates: Array) -> Array:
        """Compute the matrix that correlates errors as those from the true `coordinates` are.

        It multiplies independent errors from the right, and keeps each one's mean variance.
        """
        sd = self.residual_sd
        coupling = Coupling.from_errors((coordinates - self.estimate) / np.where(sd, sd, np.inf))
        rms_sd = np.sqrt(np.mean(sd[:, coupling.outputs] ** 2, axis=0))
        mixing = np.eye(sd.shape[1])
        block = np.ix_(coupling.outputs, coupling.outputs)
        mixing[block] = coupling.mix_scores(np.diag(1 / rms_sd)) * rms_sd
        return mixing


@dataclass(frozen=True, eq=False)
class DirectRegressor:
    """Fits whose concatenated outputs are the coordinates."""

    fits: Sequence[Fit]
    networks: ClassVar[Sequence[NeuralNetwork]] = ()

    @classmethod
    def fit(cls, y: Array, fitter: Callable[..., Fit], can_truncate: bool) -> Self:
        """Fit the leading coordinates, until the rest are small relative to the regression error.

        Args:
            y: The coordinates, over (row, component).
            fitter: Fits a table of outputs, with `output_bounds`, to the training inputs.
            can_truncate: If False, every coordinate is fitted.
        """
        coordinates = _create_frame(y, "component")
        sd = y.std(axis=0)
        total_sd = np.linalg.norm(sd)
        required_count = len(sd)
        if can_truncate:
            required_count = _count_components(sd, INITIAL_TRUNCATION * total_sd)

        fits: list[Fit] = []
        rmse = np.empty(0)
        while len(rmse) < required_count:
            batch = slice(len(rmse), required_count)
            fits.append(_fit_unbounded(fitter, coordinates.iloc[:, batch]))
            rmse = np.r_[rmse, fits[-1].relative_error.values * sd[batch]]
            tolerance = max(
                MAX_TRUNCATION_RATIO * np.linalg.norm(rmse), NEGLIGIBLE_TRUNCATION * total_sd
            )
            required_count = _count_components(sd, tolerance)
        return cls(fits)

    @property
    def rmse(self) -> Array:
        """The root mean square error of each coordinate."""
        return np.hstack([fit.relative_error.values * fit.y.std(axis=0) for fit in self.fits])

    def predict(self, x: Array) -> CoordinatePrediction:
        """Predict the coordinates at `x`, over (row, input). All the error is residual."""
        moments = np.dstack([_predict_moments(fit, x) for fit in self.fits])
        return CoordinatePrediction.from_moments(*moments)

    def predict_held_out(self) -> tuple[Array, CoordinatePrediction]:
        """Predict the training rows that all fits use. Returns their indices and the prediction."""
        moments = np.dstack([_predict_held_out_moments(fit) for fit in self.fits])
        rows = np.flatnonzero(~np.isnan(moments).any(axis=(0, 2)))
        return rows, CoordinatePrediction.from_moments(*moments[:, rows])

    def predict_mean(self, x: Array) -> Array:
        """Compute only the `estimate` of `predict`."""
        return np.hstack([fit.estimates(Table(x, fit.inputs, True)) for fit in self.fits])

    def draw_functions(
        self, error_scales: Array, error_mixing: Array, rng: np.random.Generator
    ) -> DrawEvaluator:
        """Draw a function from the fits' posteriors for each of `error_scales`.

        The scales themselves are not applied, because the fits have sized their own errors.
        `Fit.draw_functions` would correlate only the components within one fit.
        """
        output_functions = [
            fit.draw_output(output, len(error_scales), rng)
            for fit in self.fits
            for output in range(fit.y.shape[1])
        ]
        noise_sd = np.hstack([fit.noise_sd.values for fit in self.fits])

        def evaluate_draws(x: Array, residual_factors: Array) -> Array:
            estimate = self.predict_mean(x)
            functions = np.stack([function(x).T for function in output_functions], axis=-1)
            errors = functions - estimate + noise_sd * residual_factors
            return estimate + errors @ error_mixing

        return evaluate_draws


def is_direct_suitable(input_count: int, curves: Array) -> bool:
    """Return whether inputs are few, or `curves` over (row, time) are of low rank plus noise."""
    if input_count <= MAX_DIRECT_INPUTS:
        return True
    singular_values = np.linalg.svd(curves[:MAX_RANK_ROWS] - curves.mean(axis=0), compute_uv=False)
    signal_count = np.count_nonzero(singular_values > NOISE_THRESHOLD * np.median(singular_values))
    signal = singular_values[: max(1, signal_count)]
    return _count_components(signal, RANK_TOLERANCE * np.linalg.norm(signal)) <= MAX_DIRECT_RANK


@declare_keys(is_logarithmic="logged", mean="mean", sd="sd")
@dataclass(frozen=True, eq=False)
class InputScaling:
    """Z-scores of the inputs, on a log scale for each positive input that this makes less skewed.

    A categorical input becomes one indicator column for each category but its first, and a fixed
    input is omitted.
    """

    is_logarithmic: Array
    mean: Array
    sd: Array

    @classmethod
    def fit(cls, x: Array, domain: Domain) -> Self:
        """Estimate the scaling from the training inputs `x`, over (row, input)."""
        x, _ = _encode_indicators(x, domain)
        is_positive = (x > 0).all(axis=0)
        is_varying = np.ptp(x, axis=0) > 0
        log_x = np.log(np.where(is_positive, x, 1))
        is_less_skewed = _compute_skewness(log_x) < _compute_skewness(x) - MIN_SKEWNESS_REDUCTION
        is_logarithmic = is_positive & is_varying & is_less_skewed
        values = np.where(is_logarithmic, log_x, x)
        sd = np.where(is_varying, values.std(axis=0), np.inf)
        return cls(is_logarithmic, values.mean(axis=0), sd)

    def standardise_inputs(self, x: Array, domain: Domain) -> Array:
        """Map inputs over (row, input) to z-scores over (row, numeric input or indicator)."""
        x, numeric_names = _encode_indicators(x, domain)
        is_invalid = self.is_logarithmic & (x <= 0)
        if is_invalid.any():
            row, column = np.argwhere(is_invalid)[0]
            raise BayesCardioError(
                f"{numeric_names[column]} must be positive, because the emulator was trained on "
                f"its logarithm; got {x[row, column]:g} in row {row}. Pass a positive value, or "
                "train on runs whose range includes this value."
            )
        return (np.log(x, out=x.astype(float), where=self.is_logarithmic) - self.mean) / self.sd


class _ErrorSourceRegressor(ABC):
    """A regressor whose draws are its estimate plus a random multiple of each source of error."""

    @abstractmethod
    def predict(self, x: Array) -> CoordinatePrediction:
        """Predict the coordinates at the standardised inputs `x`, over (row, input)."""

    def predict_mean(self, x: Array) -> Array:
        """Return only the `estimate` of `predict`."""
        return self.predict(x).estimate

    def draw_functions(
        self, error_scales: Array, error_mixing: Array, rng: np.random.Generator
    ) -> DrawEvaluator:
        """Draw a function for each of `error_scales`, the factors on the model errors."""
        seed = int(rng.integers(2**63))

        def evaluate_draws(x: Array, residual_factors: Array) -> Array:
            estimate, model_errors, residual_sd = self.predict(x)
            # The same weights in every call, so that each draw is one function.
            normals = create_rng(seed).standard_normal((len(error_scales), len(model_errors)))
            model_draws = np.tensordot(error_scales[:, None] * normals, model_errors, 1)
            return estimate + model_draws + (residual_sd * residual_factors) @ error_mixing

        return evaluate_draws


@dataclass(frozen=True, eq=False)
class LatentRegressor(_ErrorSourceRegressor):
    """An ensemble of fits, each on the latent inputs of its own neural network."""

    networks: Sequence[NeuralNetwork]
    fits: Sequence[Fit]

    @classmethod
    def fit(cls, networks: Sequence[NeuralNetwork], x: Array, y: Array, fitter: Fitter) -> Self:
        """Regress the coordinates `y` on each trained network's latents of the inputs `x`."""
        coordinates = _create_frame(y, "component")
        fits = [
            fitter(_create_frame(network.compute_latents(x), "latent"), coordinates)
            for network in networks
        ]
        return cls(networks, fits)

    def predict(self, x: Array) -> CoordinatePrediction:
        """Average the members. Their deviations from the mean are the model errors."""
        member_moments = [
            _predict_moments(fit, network.compute_latents(x))
            for network, fit in zip(self.networks, self.fits, strict=True)
        ]
        means, sds = np.stack(member_moments, axis=1)
        estimate = means.mean(axis=0)
        deviations = (means - estimate) / np.sqrt(len(means) - 1)
        residual_sd = np.sqrt((sds**2).mean(axis=0))
        return CoordinatePrediction(estimate, deviations, residual_sd)


@dataclass(frozen=True, eq=False)
class TwoStepRegressor(_ErrorSourceRegressor):
    """The published chain of fits, in which each may take the predictions of earlier ones.

    From Mansi, Passerini and Comaniciu (eds.), Artificial Intelligence for Computational
    Modeling of the Heart, section 4.2.
    """

    fits: Sequence[Fit]
    networks: ClassVar[Sequence[NeuralNetwork]] = ()

    @classmethod
    def fit(
        cls, x: Array, y: Array, features: Mapping[str, Array], is_chained: bool, fitter: Fitter
    ) -> Self:
        """Fit any `features`, then the coordinates from the inputs and the predicted features.

        Args:
            x: Standardised inputs, over (row, input).
            y: The coordinates, over (row, component).
            features: A value for each row by name, with NaN where the feature is undefined.
            is_chained: Whether each coordinate also takes the predictions of the earlier ones.
            fitter: Fits a table of outputs to a table of inputs.
        """
        predictors = _create_frame(x, "parameter")
        fits = []
        for name, values in features.items():
            is_defined = ~np.isnan(values)
            feature = pd.DataFrame({name: values[is_defined]})
            fits.append(fitter(_create_frame(x[is_defined], "parameter"), feature))
            predictors[name] = _predict_moments(fits[-1], x)[0]

        coordinates = _create_frame(y, "component")
        batches = [[name] for name in coordinates] if is_chained else [list(coordinates)]
        for names in batches:
            fits.append(fitter(predictors, coordinates[names]))
            predictors[names] = _predict_moments(fits[-1], predictors.to_numpy())[0]
        return cls(fits)

    def predict(self, x: Array) -> CoordinatePrediction:
        """Evaluate the chain, and again with each intermediate prediction perturbed by one SD.

        Later fits were trained on predictions, so their noise already includes the earlier fits'
        noise. They lack the uncertainty of the earlier coefficients, so that is the SD used.
        """
        row_count, input_count = x.shape
        last_fit = self.fits[-1]
        intermediates = [fit.outputs[0] for fit in self.fits if fit.outputs[0] in last_fit.inputs]
        # Pass 0 is unperturbed, and pass i + 1 perturbs intermediate i.
        pass_count = 1 + len(intermediates)
        predictors = np.tile(x, (pass_count, 1, 1))  # (pass, row, predictor)
        coordinate_means = []
        coordinate_sds = []
        for fit in self.fits:
            # A fit takes either the inputs alone, or all predictors so far. The passes that perturb
            # none of its predictors equal pass 0.
            predictor_count = len(fit.inputs)
            distinct_count = 1 + predictor_count - input_count
            fit_inputs = predictors[:distinct_count, :, :predictor_count]
            moments = _predict_moments(fit, fit_inputs.reshape(-1, predictor_count))
            means, sds = moments.reshape(2, distinct_count, row_count, -1)
            unperturbed_means = np.repeat(means[:1], pass_count - distinct_count, axis=0)
            means = np.concatenate([means, unperturbed_means])
            if fit.outputs[0].startswith("component"):
                coordinate_means.append(means)
                coordinate_sds.append(sds[0])
            if fit.outputs[0] in intermediates:
                column = predictors.shape[2]
                coefficient_sd = np.sqrt(np.maximum(sds[0] ** 2 - fit.noise_sd.to_numpy() ** 2, 0))
                perturbed = means.copy()
                perturbed[1 + column - input_count] += coefficient_sd
                # Composed polynomials extrapolate badly, so clip to the training range.
                training_values = last_fit.x[:, column]
                clipped = np.clip(perturbed, training_values.min(), training_values.max())
                predictors = np.dstack([predictors, clipped])

        estimates = np.dstack(coordinate_means)
        residual_sd = np.hstack(coordinate_sds)
        return CoordinatePrediction(estimates[0], estimates[1:] - estimates[0], residual_sd)


type Regressor = DirectRegressor | LatentRegressor | TwoStepRegressor


def _predict_moments(fit: Fit, x: Array) -> Array:
    """Compute the predictive mean and SD, (2, row, output), without the quantiles of `predict`."""
    moments = np.empty((2, len(x), len(fit.outputs)))
    for rows, output, predictive in fit.predictives(x):
        moments[:, rows, output] = predictive.mean, predictive.sd
    return moments


def _predict_held_out_moments(fit: Fit) -> Array:
    """Compute `_predict_moments` of each training row from the others; NaN for an unused row.

    A fit on a finite basis has no such closed form, so it predicts from all rows.
    """
    if not isinstance(fit, EnsembleFit):
        return _predict_moments(fit, fit.x)
    moments = np.full((2, *fit.y.shape), np.nan)
    for output, surrogate in enumerate(fit.ensemble.surrogates):
        predictive = surrogate.create_held_out_predictive()
        moments[:, surrogate.rows, output] = predictive.mean, predictive.sd
    return moments


def _fit_unbounded(fitter: Callable[..., Fit], coordinates: pd.DataFrame) -> Fit:
    """Fit `coordinates` without bounds, since their range depends on the embedding's scale."""
    fit = fitter(coordinates, output_bounds=dict.fromkeys(coordinates.columns, (None, None)))
    return replace(fit, output_bounds={})


def _count_components(sd: Array, tolerance: float | np.floating) -> int:
    """Count the leading components that are needed for the norm of the rest to meet `tolerance`."""
    tail_norms = np.sqrt(np.cumsum(sd[::-1] ** 2))
    return max(1, int(np.sum(tail_norms > tolerance)))


def _create_frame(values: Array, prefix: str) -> pd.DataFrame:
    return pd.DataFrame(values, columns=[f"{prefix}{i + 1}" for i in range(values.shape[1])])


def _encode_indicators(x: Array, domain: Domain) -> tuple[Array, list[str]]:
    """Return the numeric inputs followed by the categories' indicators, and the numeric names."""
    columns = dict(zip(domain.names, x.T, strict=True))
    numeric_names = [name for name in domain.unfixed_names if name not in domain.categories]
    numeric_columns = [columns[name] for name in numeric_names]
    indicators = [
        columns[name][:, None] == categories.codes[1:]
        for name, categories in domain.categories.items()
    ]
    return np.column_stack(numeric_columns + indicators).astype(float), numeric_names


def _compute_skewness(x: Array) -> Array:
    """Compute the absolute skewness of each column, which is 0 for a constant."""
    centred = x - x.mean(axis=0)
    sd = centred.std(axis=0)
    return np.abs(((centred / np.where(sd > 0, sd, 1)) ** 3).mean(axis=0))


@declare_keys(widths="widths", weights="weights")
@dataclass(frozen=True, eq=False)
class NeuralNetwork:
    """A fully connected tanh network.

    Attributes:
        widths: The number of units in each layer, from the inputs to the latents.
        weights: The biases and weights of all layers, in one vector.
    """

    widths: Array
    weights: Array

    @classmethod
    def create_random(cls, input_count: int, latent_count: int, rng: np.random.Generator) -> Self:
        """Create an untrained network with normal weights."""
        widths = np.array([input_count, *HIDDEN_WIDTHS, latent_count])
        layers = [
            rng.normal(0, INITIAL_GAIN / np.sqrt(fan_in + 1), fan_out * (fan_in + 1))
            for fan_in, fan_out in pairwise(widths)
        ]
        return cls(widths, np.concatenate(layers))

    def compute_latents(self, x: Array) -> Array:
        """Map inputs over (row, input) to latents in (-1, 1), over (row, latent)."""
        return _compute_activations(_split_layers(self.weights, self.widths), x.T)[-1].T


class ProjectedLoss:
    """Half the penalised squared error of the optimal quadratic in a network's latents.

    Args:
        x: Standardised inputs, over (row, input).
        y: Targets, over (row, output).
        widths: The network's layer widths.
    """

    def __init__(self, x: Array, y: Array, widths: Array) -> None:
        self.x = np.ascontiguousarray(x.T, np.float32)
        self.y = np.ascontiguousarray(y.T, np.float32)
        self.widths = widths
        term_count = (widths[-1] + 1) * (widths[-1] + 2) // 2
        self.precision = np.full(term_count, COEFFICIENT_PRECISION * len(x), np.float32)

    def __call__(self, weights: Array) -> tuple[float, Array]:
        """Return the loss at the network's `weights`, and its gradient."""
        layers = _split_layers(weights.astype(np.float32), self.widths)
        activations = _compute_activations(layers, self.x)
        design = _build_quadratic_design(activations[-1])
        coefficients = self._solve_coefficients(design)
        residual = coefficients.T @ design - self.y

        # The coefficients are at their optimum, so their dependence on the weights has no gradient.
        adjoint = _backpropagate_quadratic(coefficients @ residual, activations[-1])
        gradient = WEIGHT_PRECISION * weights
        layer_gradients = _split_layers(gradient, self.widths)
        for depth in reversed(range(len(layers))):
            adjoint *= 1 - activations[depth + 1] ** 2
            layer_gradients[depth][:, 0] += adjoint.sum(axis=1)
            layer_gradients[depth][:, 1:] += adjoint @ activations[depth].T
            adjoint = layers[depth][:, 1:].T @ adjoint
        penalty = WEIGHT_PRECISION * weights @ weights + (self.precision @ coefficients**2).sum()
        return (np.square(residual).sum(dtype=float) + penalty) / 2, gradient

    def compute_held_out_error(self, weights: Array, x: Array, y: Array) -> float:
        """Compute the mean error norm at other rows. If squared, outliers would dominate."""
        layers = _split_layers(weights.astype(np.float32), self.widths)
        training_latents = _compute_activations(layers, self.x)[-1]
        coefficients = self._solve_coefficients(_build_quadratic_design(training_latents))
        design = _build_quadratic_design(_compute_activations(layers, x.T.astype(np.float32))[-1])
        return np.linalg.norm(design.T @ coefficients - y, axis=1).mean()

    def _solve_coefficients(self, design: Array) -> Array:
        return np.linalg.solve(design @ design.T + np.diag(self.precision), design @ self.y.T)


def train_trial_and_final(
    initial: NeuralNetwork, x: Array, y: Array, is_held_out: Array, max_steps: int
) -> tuple[NeuralNetwork, NeuralNetwork]:
    """Train with early stopping, then continue on all rows for as many steps again.

    Args:
        initial: The network to start from.
        x: Standardised inputs, over (row, input).
        y: Targets, over (row, output).
        is_held_out: Marks the validation rows.
        max_steps: The limit on the L-BFGS steps of both stages together.

    Returns:
        The trial network, which was not trained on the held-out rows, and the final network.
    """
    trial, step_count = train_with_early_stopping(initial, x, y, is_held_out, max_steps // 2)
    return trial, _train_network(trial, x, y, step_count)


def train_with_early_stopping(
    initial: NeuralNetwork, x: Array, y: Array, is_held_out: Array, max_steps: int
) -> tuple[NeuralNetwork, int]:
    """Train until the held-out error rises. The arguments are as for `train_trial_and_final`.

    Returns:
        The last network whose held-out error was near the minimum, and its number of steps.
    """
    x_training, y_training = x[~is_held_out], y[~is_held_out]
    x_held_out, y_held_out = x[is_held_out], y[is_held_out]
    loss = ProjectedLoss(x_training, y_training, initial.widths)
    min_error = loss.compute_held_out_error(initial.weights, x_held_out, y_held_out)
    accepted_weights = initial.weights
    accepted_step = 0
    step = 0

    def validate_step(weights: Array) -> None:
        nonlocal min_error, accepted_weights, accepted_step, step
        step += 1
        if step > VALIDATION_INTERVAL and step % VALIDATION_INTERVAL:
            return
        error = loss.compute_held_out_error(weights, x_held_out, y_held_out)
        min_error = min(min_error, error)
        if error <= MAX_ERROR_RATIO * min_error:
            accepted_weights = weights.copy()
            accepted_step = step
        elif step > 2 * accepted_step + MAX_OVERFITTED_STEPS:
            raise StopIteration

    _train_network(initial, x_training, y_training, max_steps, validate_step)
    return NeuralNetwork(initial.widths, accepted_weights), accepted_step


def _train_network(
    initial: NeuralNetwork,
    x: Array,
    y: Array,
    max_steps: int,
    callback: Callable[[Array], None] | None = None,
) -> NeuralNetwork:
    """Take up to `max_steps` L-BFGS steps. `callback` follows each, and may raise StopIteration."""
    options: dict[str, Any] = {"maxiter": max_steps, "maxcor": LBFGS_MEMORY, "ftol": 0, "gtol": 0}
    loss = ProjectedLoss(x, y, initial.widths)
    result = minimize(
        loss, initial.weights, jac=True, method="L-BFGS-B", callback=callback, options=options
    )
    return NeuralNetwork(initial.widths, result.x)


def _split_layers(weights: Array, widths: Array) -> list[Array]:
    """Return a view of `weights` for each layer, of shape (fan-out, 1 + fan-in), bias first."""
    layers = []
    for fan_in, fan_out in pairwise(widths.tolist()):
        size = fan_out * (fan_in + 1)
        layers.append(weights[:size].reshape(fan_out, -1))
        weights = weights[size:]
    return layers


def _compute_activations(layers: list[Array], x: Array) -> list[Array]:
    activations = [x]
    for layer in layers:
        preactivation = layer[:, 1:] @ activations[-1]
        preactivation += layer[:, :1]
        activations.append(np.tanh(preactivation, out=preactivation))
    return activations


@njit(cache=True, nogil=True)
def _build_quadratic_design(latents: Array) -> Array:
    """Build the constant, each latent, and each product of two latents, over (term, row)."""
    latent_count, row_count = latents.shape
    design = np.empty(((latent_count + 1) * (latent_count + 2) // 2, row_count), latents.dtype)
    design[0] = 1
    term = 1 + latent_count
    for i in range(latent_count):
        for row in range(row_count):
            design[1 + i, row] = latents[i, row]
        for j in range(i, latent_count):
            for row in range(row_count):
                design[term, row] = latents[i, row] * latents[j, row]
            term += 1
    return design


@njit(cache=True, nogil=True)
def _backpropagate_quadratic(adjoint: Array, latents: Array) -> Array:
    """Convert a gradient with respect to the quadratic design to one with respect to `latents`."""
    latent_count, row_count = latents.shape
    gradient = adjoint[1 : 1 + latent_count].copy()
    term = 1 + latent_count
    for i in range(latent_count):
        for j in range(i, latent_count):
            for row in range(row_count):
                gradient[i, row] += adjoint[term, row] * latents[j, row]
            for row in range(row_count):
                gradient[j, row] += adjoint[term, row] * latents[i, row]
            term += 1
    return gradient
