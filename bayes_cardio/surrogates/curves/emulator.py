"""A fitted emulator: a `Model` whose outputs are curves, and the distribution of its errors.

Regression and truncation each have a predicted variance, but their modes are those of all curves.
Where a feature moves, as a front does, the error of one curve lies mostly at that feature. So a
fraction of the variance is modelled as a random shift in time.

Neither error changes the amplitude of all curves together, which is uncertain too: n runs determine
the slope of true on predicted deviations from the mean curve to the relative error over √n. That
random gain adds 1/n to the variance, but much of the uncertainty in an SD over the inputs.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr
from scipy import optimize, special

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio._utils.parallel import limit_blas_threads
from bayes_cardio._utils.random_streams import create_rng
from bayes_cardio.core.labels import Table
from bayes_cardio.core.model import Block, Domain, Model, draw_random_fields
from bayes_cardio.core.predictive import StudentT
from bayes_cardio.distributions.marginals import decode_marginal, encode_marginal
from bayes_cardio.io import storage
from bayes_cardio.io.files import FilePath
from bayes_cardio.io.serialization import declare_keys, decode_record, encode_record
from bayes_cardio.surrogates.basis import Basis
from bayes_cardio.surrogates.curves.embeddings import Embedding, LocallyLinear, PrincipalComponents
from bayes_cardio.surrogates.curves.regressors import (
    CoordinatePrediction,
    DirectRegressor,
    InputScaling,
    LatentRegressor,
    NeuralNetwork,
    Regressor,
    TwoStepRegressor,
)
from bayes_cardio.surrogates.curves.traces import (
    align_traces,
    check_time_grid,
    get_run_labels,
    get_times,
    parse_traces,
)
from bayes_cardio.surrogates.result import Fit

# Fitting the error model. These are heuristics that were not fitted.
MAX_ERROR_SAMPLES = 50_000  # ample for four parameters
MIN_RELATIVE_VARIANCE = 1e-12  # of the mean; a frame below it is constant, and is excluded
WEIGHT_BOUNDS = (1e-3, 1e3)
DOF_BOUNDS = (3, 100)  # below three degrees of freedom, the SD says little about the band
INITIAL_DOF = 5
# A shift does not grow with the distance from the runs. The rest keeps over 0.3 of its SD.
SHIFT_FRACTION_BOUNDS = (0, 0.9)

ROWS_PER_BATCH = 512  # bounds the memory of a prediction; a heuristic that was not fitted
MIN_RELATIVE_SD = 1e-12  # of a curve's largest, so that a constant frame has a valid distribution


class CurveMoments(NamedTuple):
    """Predicted curves with their unweighted errors. Each field is over (row, time).

    Attributes:
        estimate: The curves.
        model_variance: The variance of the model errors.
        residual_variance: The variance of the residual errors and of truncation.
        slope: The change in each curve for a unit shift in time.
        deviation: Each curve's difference from the mean training curve.
    """

    estimate: Array
    model_variance: Array
    residual_variance: Array
    slope: Array
    deviation: Array


@declare_keys(
    model_weight="model",
    residual_weight="residual",
    dof="dof",
    shift_fraction="shift_fraction",
    shift_sd="shift_sd",
    gain_sd="gain_sd",
)
@dataclass(frozen=True)
class ErrorModel:
    """Student-t errors, with a variance that is a weighted sum of two predicted variances.

    The defaults use the predicted variances unchanged, with nearly normal tails.

    Attributes:
        model_weight: The factor on the model variance.
        residual_weight: The factor on the residual variance.
        dof: The degrees of freedom.
        shift_fraction: The fraction of the weighted variance that a shift in time replaces.
        shift_sd: The SD of that shift, which keeps the mean variance of the held-out curves.
        gain_sd: The SD of a factor on the deviations of all curves. `fit` leaves it at 0.
    """

    model_weight: float = 1.0
    residual_weight: float = 1.0
    dof: float = 1e6
    shift_fraction: float = 0.0
    shift_sd: float = 0.0
    gain_sd: float = 0.0

    @classmethod
    def fit(
        cls, errors: Array, moments: CurveMoments, rng: np.random.Generator, fits_weights: bool
    ) -> ErrorModel:
        """Estimate the parameters by penalised maximum likelihood.

        Args:
            errors: The errors on held-out curves, over (row, time).
            moments: The predictions of those curves.
            rng: Selects a subsample of the frames.
            fits_weights: If False, the weights and `dof` keep their defaults.
        """
        curve_count = len(errors)
        variances = np.array([moments.model_variance, moments.residual_variance])
        is_varying = variances[1] > MIN_RELATIVE_VARIANCE * variances[1].mean()
        indices = rng.permutation(np.flatnonzero(is_varying))[:MAX_ERROR_SAMPLES]
        squared_errors = errors.ravel()[indices] ** 2
        mean_square_slope = np.mean(moments.slope**2) or np.inf  # flat curves cannot shift
        shifted = np.multiply.outer(
            variances.mean(axis=(1, 2)), moments.slope**2 / mean_square_slope
        )
        # Over (unshifted or shifted, model or residual, sample).
        terms = np.reshape([variances, shifted], (2, 2, -1))[..., indices]

        def create_model(parameters: Array) -> ErrorModel:
            shift_fraction, *log_values = parameters
            return replace(cls(*np.exp(log_values).tolist()), shift_fraction=float(shift_fraction))

        def compute_loss(parameters: Array) -> float:
            model = create_model(parameters)
            dof = model.dof
            weights = np.array([model.model_weight, model.residual_weight])
            fractions = np.array([1 - model.shift_fraction, model.shift_fraction])
            # The squared scale of the Student-t, times its degrees of freedom.
            dispersion = fractions @ (weights @ terms) * (dof - 2)
            losses = np.log(dispersion) / 2 + (dof + 1) / 2 * np.log1p(squared_errors / dispersion)
            # Each curve counts as one observation, and few curves cannot identify both weights.
            log_ratio = np.log(model.model_weight / model.residual_weight)
            return losses.mean() + special.betaln(0.5, dof / 2) + log_ratio**2 / (2 * curve_count)

        bounds = [SHIFT_FRACTION_BOUNDS if moments.slope.any() else (0, 0)]
        initial = [np.mean(bounds)]
        if fits_weights:
            initial += [*np.log([1, 1, INITIAL_DOF])]
            bounds += [*np.log([WEIGHT_BOUNDS, WEIGHT_BOUNDS, DOF_BOUNDS])]
        model = create_model(optimize.minimize(compute_loss, initial, bounds=bounds).x)
        shift_variance = model.shift_fraction * model._weight_variances(moments).mean()
        return replace(model, shift_sd=float(np.sqrt(shift_variance / mean_square_slope)))

    def compute_variance(self, moments: CurveMoments) -> Array:
        """Compute the predictive variance, over (row, time)."""
        unshifted = (1 - self.shift_fraction) * self._weight_variances(moments)
        shift_variance = (self.shift_sd * moments.slope) ** 2
        return unshifted + shift_variance + (self.gain_sd * moments.deviation) ** 2

    def shift_draws(self, draws: Array, estimate: Array, slope: Array, scores: Array) -> Array:
        """Replace `shift_fraction` of the variance of `draws` by shifts in time.

        Args:
            draws: Curves with the weighted variance, over (draw, row, time).
            estimate: The predicted curves, over (row, time).
            slope: Their change for a unit shift, over (row, time).
            scores: The shifts, with unit variance, over (draw, row, 1).
        """
        errors = np.sqrt(1 - self.shift_fraction) * (draws - estimate)
        return estimate + errors + self.shift_sd * scores * slope

    def draw_tail_factors(self, count: int, rng: np.random.Generator) -> Array:
        """Draw `count` factors that turn normal draws into Student-t draws of the same variance."""
        return np.sqrt((self.dof - 2) / rng.chisquare(self.dof, count))

    def _weight_variances(self, moments: CurveMoments) -> Array:
        model_variance = self.model_weight * moments.model_variance
        return model_variance + self.residual_weight * moments.residual_variance


class _CurveBlock(NamedTuple):
    """Some rows' predicted curves, and their change for one SD of each source of error."""

    rows: slice
    estimate: Array  # (row, time)
    model_errors: Array  # (source, row, time)
    residual_errors: Array  # (source, row, time)


@dataclass(frozen=True, eq=False, repr=False)
class Emulator(Model):
    """A surrogate for curves as a function of inputs, with credible bands. `emulate` creates it.

    It is a `Model` over (`row_dim`, time). All its error is attributed to the function, so `noise`
    has no effect.

    Attributes:
        time: The time of each frame, or None if the training curves had none.
        embedding: The map between curves and coordinates.
        left_out: One SD of each mode that the embedding truncates, over (mode, time).
        mean_curve: The mean of the training curves, over time.
        span: Orthonormal directions in which the training curves vary, over (axis, time).
        error_mixing: Maps independent errors of the components to correlated ones, over (source,
            component).
        settings: The options of `emulate`, with their defaults resolved.
        unsure_above: The SD, as a root mean square over frames, above which a row is `unsure`.
        seconds: The duration of fitting.
        row_dim: The name of the row dimension in results.
        input_dim: The name of the input dimension in ArviZ's groups.
        quantity: The name of the curves in ArviZ's groups.
        output_units: The declared units of "curve" and "time".
        default_units: The units that `quantity` implies where none are declared. They are not
            stored.
    """

    trained_on: Domain
    time: Array | None
    scaling: InputScaling | None
    embedding: Embedding
    regressor: Regressor
    left_out: Array
    mean_curve: Array
    span: Array
    error_mixing: Array
    settings: Mapping[str, Any]
    bands: ErrorModel = field(default_factory=ErrorModel)
    unsure_above: float = np.inf
    seconds: float = 0.0
    row_dim: str = "row"
    input_dim: str = "input"
    quantity: str = "y"
    output_units: Mapping[str, str] = field(default_factory=dict)
    default_units: Mapping[str, str] = field(default_factory=dict)
    stored_kind = "emulator"

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return f"<Emulator of {self.frames} frames from {len(self.parameters)} inputs: {settings}>"

    @property
    def domain(self) -> Domain:
        return self.trained_on

    @property
    def axes(self) -> dict[str, Array]:
        return {"time": np.arange(self.frames) if self.time is None else self.time}

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the inputs."""
        return self.domain.names

    @property
    def frames(self) -> int:
        """The number of frames in a curve."""
        return self.left_out.shape[1]

    @property
    def fits(self) -> Sequence[Fit]:
        """The inner results of `bc.fit`: of the components, of each network, or of each step."""
        return self.regressor.fits

    def unit(self, name: str) -> str | None:
        """Return the unit of "time", or for any other `name` that of the curve; None if unknown."""
        units = {**self.default_units, **self.output_units}
        return units.get("time" if name == "time" else "curve")

    def predict(self, parameters: Any, prob: float = 0.9, noise: bool = True) -> xr.Dataset:
        """Predict curves with pointwise credible bands.

        Args:
            parameters: The inputs, over (row, input). Named columns are matched by name.
            prob: The probability of the equal-tailed band.
            noise: Has no effect.

        Returns:
            The variables of `Model.predict`, and `unsure`. That marks the rows that are
            `extrapolated`, or whose band is over three times as wide as is typical.
        """
        prediction = super().predict(parameters, prob)
        rms_sd = np.sqrt(np.square(prediction["sd"].values).mean(axis=1))
        return prediction.assign(unsure=prediction["extrapolated"] | (rms_sd > self.unsure_above))

    def predictives(self, x: Any, noise: bool = True) -> Iterator[Block]:
        x = self.parse_inputs(x).values
        for rows in iterate_row_blocks(len(x), self.frames, min_rows=ROWS_PER_BATCH):
            moments = self.predict_moments(x[rows])
            sd = np.sqrt(self.bands.compute_variance(moments))
            sd = np.maximum(sd, MIN_RELATIVE_SD * sd.max(axis=1, keepdims=True))
            yield rows, ..., StudentT(moments.estimate, sd, self.bands.dof, classical=False)

    def estimates(self, x: Table) -> Array:
        with limit_blas_threads():
            coordinates = [
                self.regressor.predict_mean(self._standardise_inputs(block))
                for block in self._iterate_input_blocks(x.values)
            ]
            return self.embedding.decode(np.vstack(coordinates))

    def moments(self, x: Array) -> tuple[Array, Array, Array]:
        """Compute the predictive moments, before `bands` weights and shifts the variances.

        Args:
            x: Validated inputs, over (row, input).

        Returns:
            The estimate, the model variance and the residual variance, each over (row, time).
        """
        return self.predict_moments(x)[:3]

    def predict_moments(self, x: Array) -> CurveMoments:
        """Compute all that `bands` requires, at validated inputs `x` over (row, input)."""
        batches = [self.decode_moments(prediction) for _, prediction in self._predict_batches(x)]
        return CurveMoments(*np.hstack(batches))

    def decode_moments(self, prediction: CoordinatePrediction) -> CurveMoments:
        """Convert a `prediction` of the coordinates to the moments of its curves."""
        estimate, model_variance, residual_variance = (
            np.empty((len(prediction.estimate), self.frames)) for _ in range(3)
        )
        for block in self._decode_errors(prediction):
            estimate[block.rows] = block.estimate
            model_variance[block.rows] = _sum_squares(block.model_errors)
            residual_variance[block.rows] = _sum_squares(block.residual_errors)
        residual_variance += (self.left_out**2).sum(axis=0)
        slope = self._compute_slope(estimate)
        deviation = estimate - self.mean_curve
        return CurveMoments(estimate, model_variance, residual_variance, slope, deviation)

    def draw_functions(self, count: int, rng: np.random.Generator) -> Callable[[Table], Array]:
        tail_factors = self.bands.draw_tail_factors(count, rng)
        is_linear = isinstance(self.embedding, PrincipalComponents)
        if is_linear:
            evaluate_regression = self._draw_scaled_coordinates(tail_factors, rng)
        else:
            evaluate_regression = self._draw_linearised_curves(tail_factors, rng)
        mode_count = len(self.left_out)
        evaluate_fields = draw_random_fields(self.domain, count, mode_count, rng)
        evaluate_shifts = draw_random_fields(self.domain, count, 1, rng)
        gains = self.bands.gain_sd * tail_factors * rng.standard_normal(count)
        residual_scales = np.sqrt(self.bands.residual_weight) * tail_factors[:, None, None]

        def evaluate_draws(x: Table) -> Array:
            regression_draws = evaluate_regression(x.values)
            curves = np.empty((count, len(x), self.frames))
            estimate = self.estimates(x)
            for rows in iterate_row_blocks(len(x), count * max(self.frames, mode_count)):
                mode_amplitudes = residual_scales * evaluate_fields(x.values[rows])
                block = mode_amplitudes.reshape(-1, mode_count) @ self.left_out
                values = regression_draws[:, rows].reshape(-1, regression_draws.shape[2])
                block += self.embedding.decode(values) if is_linear else values
                curves[:, rows] = self.bands.shift_draws(
                    block.reshape(count, -1, self.frames),
                    estimate[rows],
                    self._compute_slope(estimate[rows]),
                    tail_factors[:, None, None] * evaluate_shifts(x.values[rows]),
                )
                curves[:, rows] += np.multiply.outer(gains, estimate[rows] - self.mean_curve)
            return curves

        return evaluate_draws

    def draw_coordinates(self, count: int, rng: np.random.Generator) -> Callable[[Array], Array]:
        """Draw functions from the inputs to the embedding's coordinates.

        They have the whole regression error, without the shifts and the gain of `bands`.

        Args:
            count: The number of draws.
            rng: The source of randomness.

        Returns:
            A function from validated inputs over (row, input) to (draw, row, component).
        """
        return self._draw_scaled_coordinates(self.bands.draw_tail_factors(count, rng), rng)

    def to_datatree(
        self, parameters: Any, traces: Any = None, draws: int = 100, seed: int = 0
    ) -> xr.DataTree:
        """Draw whole curves in ArviZ's layout, as `Model.to_datatree` does.

        Args:
            parameters: The inputs, over (row, input).
            traces: Any observed curves, over (row, time).
            draws: The number of draws in each of the four chains.
            seed: The same seed gives the same draws.

        Returns:
            The groups `posterior_predictive`, `constant_data` and, with `traces`, `observed_data`.
        """
        return super().to_datatree(parameters, traces, draws, seed)

    def matching(self, parameters: Any, traces: Any) -> xr.DataArray:
        """Align observed curves with their inputs, and check that they lie on this time grid.

        Args:
            parameters: The inputs, over (row, input).
            traces: The curves, over (row, time).

        Returns:
            `traces` in the order of the rows of `parameters`.
        """
        x = self.parse_inputs(parameters)
        traces = align_traces(x, parse_traces(traces, row_dim=self.row_dim))
        check_time_grid(traces, self.frames, self.time)
        return traces

    def parse_inputs(self, x: Any, argument_name: str = "The table of inputs") -> Table:
        table = self.domain.table(x, argument_name)
        labels = get_run_labels(x)
        return table if labels is None else replace(table, labels=labels)

    def parse_observed(self, x: Table, y: Any, argument_name: str = "y") -> Array:
        return self.matching(x, y).to_numpy()

    def get_coords(self, x: Table) -> dict[str, Any]:
        coords = {self.row_dim: np.arange(len(x))} | x.get_coords(self.row_dim)
        return coords if self.time is None else coords | self.axes

    def save(self, path: FilePath) -> None:
        """Write one netCDF file to `path`, without pickle, for `bc.load`."""
        root = xr.Dataset(
            {
                "left_out": (("left_out_source", "time"), self.left_out),
                "mean_curve": ("time", self.mean_curve),
                "span": (("span_axis", "time"), self.span),
                "error_mixing": (("error_source", "coordinate"), self.error_mixing),
            },
            {} if self.time is None else {"time": self.time},
            {"emulator": json.dumps(self._build_metadata())},
        )
        domain_arrays = {"low": self.domain.low, "high": self.domain.high}
        if self.domain.rows is not None:
            domain_arrays["rows"] = self.domain.rows
        groups: dict[str, Any] = {
            "/": root,
            "scaling": storage.pack_records(self.scaling or {}, domain_arrays),
            "embedding": storage.pack_records(self.embedding),
        }
        for index, network in enumerate(self.regressor.networks):
            groups[f"network{index}"] = storage.pack_records(network)
        for index, fit in enumerate(self.fits):
            groups[f"fit{index}"] = fit.to_stored()
        storage.write_result(xr.DataTree.from_dict(groups), path, self.stored_kind)

    @classmethod
    def from_stored(cls, tree: xr.DataTree, basis: Basis | None = None) -> Self:
        """Rebuild an emulator from the contents of its file. Users call `bc.load`."""
        metadata = json.loads(tree.attrs["emulator"])
        settings = metadata["settings"]
        scaling = None
        if settings["variant"] != "direct":
            scaling = storage.unpack_record(InputScaling, tree["scaling"])
        embedding_class: type[Embedding] = PrincipalComponents
        if settings["embedding"] == "lle":
            embedding_class = LocallyLinear
        return cls(
            trained_on=_read_domain(tree.children["scaling"], metadata),
            time=get_times(tree.dataset),
            scaling=scaling,
            embedding=storage.unpack_record(embedding_class, tree["embedding"]),
            regressor=_read_regressor(tree, settings["variant"], metadata["fits"]),
            left_out=tree["left_out"].to_numpy(),
            mean_curve=tree["mean_curve"].to_numpy(),
            span=tree["span"].to_numpy(),
            error_mixing=tree["error_mixing"].to_numpy(),
            settings=settings,
            bands=decode_record(ErrorModel, metadata["bands"]),
            unsure_above=metadata["unsure_above"],
            seconds=metadata["seconds"],
            row_dim=metadata["names"]["row_dim"],
            input_dim=metadata["names"]["input_dim"],
            quantity=metadata["names"]["quantity"],
            output_units=metadata["output_units"],
            default_units=metadata["default_units"],
        )

    def _build_metadata(self) -> dict[str, Any]:
        domain = self.domain
        return {
            "parameters": domain.names,
            "marginals": {
                name: encode_marginal(marginal) for name, marginal in domain.marginals.items()
            },
            "seen": {name: codes.tolist() for name, codes in domain.observed_levels.items()},
            "bands": encode_record(self.bands),
            "unsure_above": self.unsure_above,
            "settings": dict(self.settings),
            "seconds": self.seconds,
            "fits": len(self.fits),
            "names": {
                "row_dim": self.row_dim,
                "input_dim": self.input_dim,
                "quantity": self.quantity,
            },
            "output_units": dict(self.output_units),
        }

    def _draw_scaled_coordinates(
        self, tail_factors: Array, rng: np.random.Generator
    ) -> Callable[[Array], Array]:
        """Draw coordinates as `draw_coordinates` does, with one draw for each of `tail_factors`."""
        model_scales = np.sqrt(self.bands.model_weight) * tail_factors
        residual_scales = np.sqrt(self.bands.residual_weight) * tail_factors[:, None, None]
        evaluate_regressor = self.regressor.draw_functions(model_scales, self.error_mixing, rng)
        evaluate_fields = draw_random_fields(
            self.domain, len(tail_factors), self.settings["components"], rng
        )

        def evaluate_block(x: Array) -> Array:
            return evaluate_regressor(
                self._standardise_inputs(x), residual_scales * evaluate_fields(x)
            )

        def evaluate_draws(x: Array) -> Array:
            with limit_blas_threads():
                return np.hstack([evaluate_block(block) for block in self._iterate_input_blocks(x)])

        return evaluate_draws

    def _draw_linearised_curves(
        self, tail_factors: Array, rng: np.random.Generator
    ) -> Callable[[Array], Array]:
        """Draw curves over (draw, row, time) as linear combinations of the decoded errors.

        For a nonlinear embedding the bands describe these sums, not decoded draws of coordinates.
        """
        seed = int(rng.integers(2**63))
        model_scale, residual_scale = np.sqrt([self.bands.model_weight, self.bands.residual_weight])

        def evaluate_draws(x: Array) -> Array:
            curves = np.empty((len(tail_factors), len(x), self.frames))
            for batch, prediction in self._predict_batches(x):
                for rows, estimate, *sources in self._decode_errors(prediction):
                    errors = np.vstack([model_scale * sources[0], residual_scale * sources[1]])
                    # The same weights at every row, so that each draw is one function.
                    normals = create_rng(seed).standard_normal((len(tail_factors), len(errors)))
                    weights = tail_factors[:, None] * normals
                    curves[:, batch][:, rows] = estimate + np.tensordot(weights, errors, 1)
            return curves

        return evaluate_draws

    def _compute_slope(self, curves: Array) -> Array:
        """Differentiate `curves`, over (row, time), within `span`.

        A shift then keeps each linear constraint of the training curves, such as a fixed initial
        value or periodicity.
        """
        return np.gradient(curves, self.axes["time"], axis=1) @ self.span.T @ self.span

    def _standardise_inputs(self, x: Array) -> Array:
        return x if self.scaling is None else self.scaling.standardise_inputs(x, self.domain)

    def _iterate_input_blocks(self, x: Array) -> Iterator[Array]:
        for rows in iterate_row_blocks(len(x), self.settings["components"] ** 2):
            yield x[rows]

    def _predict_batches(self, x: Array) -> Iterator[tuple[slice, CoordinatePrediction]]:
        x = self._standardise_inputs(x)
        with limit_blas_threads():
            for start in range(0, len(x), ROWS_PER_BATCH):
                batch = slice(start, start + ROWS_PER_BATCH)
                yield batch, self.regressor.predict(x[batch])

    def _decode_errors(self, prediction: CoordinatePrediction) -> Iterator[_CurveBlock]:
        """Propagate each source of error to the curve, by decoding a perturbation of one SD."""
        estimate, model_errors, residual_sd = prediction
        residual_errors = self.error_mixing[:, None, :] * residual_sd.T[:, :, None]
        zero_error = np.zeros_like(residual_errors[:1])
        points = estimate + np.concatenate([zero_error, model_errors, residual_errors])
        point_count, row_count, component_count = points.shape
        for rows in iterate_row_blocks(row_count, point_count * self.frames):
            curves = self.embedding.decode(points[:, rows].reshape(-1, component_count))
            curves = curves.reshape(point_count, -1, self.frames)
            errors = curves[1:] - curves[0]
            yield _CurveBlock(rows, curves[0], *np.split(errors, [len(model_errors)]))


def _sum_squares(errors: Array) -> Array:
    """Sum the squares of `errors`, over (source, row, time), across the sources."""
    return np.einsum("srt,srt->rt", errors, errors)


def _read_domain(group: xr.DataTree, metadata: Mapping[str, Any]) -> Domain:
    return Domain(
        tuple(metadata["parameters"]),
        group["low"].to_numpy(),
        group["high"].to_numpy(),
        {name: decode_marginal(marginal) for name, marginal in metadata["marginals"].items()},
        {name: np.array(codes) for name, codes in metadata["seen"].items()},
        group["rows"].to_numpy() if "rows" in group else None,
    )


def _read_regressor(tree: xr.DataTree, variant: str, fit_count: int) -> Regressor:
    fits = [Fit.from_stored(tree.children[f"fit{index}"]) for index in range(fit_count)]
    if variant == "direct":
        return DirectRegressor(fits)
    if variant == "learned":
        networks = [
            storage.unpack_record(NeuralNetwork, tree[f"network{index}"])
            for index in range(fit_count)
        ]
        return LatentRegressor(networks, fits)
    return TwoStepRegressor(fits)
