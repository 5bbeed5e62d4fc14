"""The map from inputs to the frames that the data depend on, and the error of that map."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio.calibration.observations import Observations
from bayes_cardio.core.model import Model
from bayes_cardio.findings import Finding
from bayes_cardio.simulators.outputs import AllRunsFailedError
from bayes_cardio.simulators.runner import Runner, summarise_runs
from bayes_cardio.surrogates.result import Fit

# These constants are heuristics that were not fitted.
MIN_BLOCK_ROWS = 256  # evaluated by a fitted model at once
MAX_ERROR_SOURCES = 32  # the likelihood's cost grows with their square
ERROR_ROW_COUNT = 16  # at which function draws estimate the errors' correlations
ERROR_DRAW_COUNT = 64
SD_ROW_COUNT = 32  # at which a costly predictive SD is evaluated, and then regressed
SD_RIDGE = 1.0  # of that regression, on standardised inputs


class ModelError(NamedTuple):
    """A normal error of the frames, with correlations ``factorᵀ factor`` off the diagonal.

    Attributes:
        sd: (frame,), or (row, frame) if it varies with the inputs.
        factor: The loadings of independent standard normal sources, (source, frame).
    """

    sd: Array
    factor: Array

    @classmethod
    def create_zero(cls, frame_count: int) -> Self:
        return cls(np.zeros(frame_count), np.empty((0, frame_count)))

    @classmethod
    def from_samples(cls, errors: Array) -> Self:
        """Estimate it from `errors`, (row, frame), with Ledoit and Wolf's (2004) shrinkage."""
        from sklearn.covariance import ledoit_wolf_shrinkage

        sd = np.sqrt(np.square(errors).mean(axis=0))
        standardised = errors / np.where(sd > 0, sd, np.inf)
        shrinkage = ledoit_wolf_shrinkage(standardised, assume_centered=True)
        root = np.sqrt((1 - shrinkage) / len(errors)) * standardised
        if len(sd) <= MAX_ERROR_SOURCES:  # repeated readings then share all of a frame's error
            root = np.vstack([root, np.sqrt(shrinkage) * np.eye(len(sd))])
        _, singular_values, axes = np.linalg.svd(root, full_matrices=False)
        return cls(sd, (singular_values[:, None] * axes)[:MAX_ERROR_SOURCES])

    @property
    def independent_variance(self) -> Array:
        """The variance that the sources leave."""
        return self.sd**2 * np.maximum(1 - np.square(self.factor).sum(axis=0), 0)


class Outputs(NamedTuple):
    """A model's frames over (row, frame), in logs if lognormal. A failed run's are all NaN.

    Attributes:
        frames: The estimates.
        sd: That of their error; None for a simulator's own runs.
        factor: The `ModelError.factor` of that error, if it is not the model's typical one.
    """

    frames: Array
    sd: Array | None = None
    factor: Array | None = None

    @classmethod
    def from_frames(cls, observations: Observations, frames: Array, sd: Array | None) -> Self:
        """Transform `frames` and `sd`, which are in the model's units."""
        is_lognormal = observations.is_lognormal_frame
        with np.errstate(all="ignore"):
            if sd is not None:
                sd = np.where(is_lognormal, sd / frames, sd)
            frames = np.where(is_lognormal, np.log(frames), frames)
        frames[~np.isfinite(frames).all(axis=1)] = np.nan
        return cls(frames, sd)

    @property
    def has_failed(self) -> Array:
        return np.isnan(self.frames[:, 0])

    def select_rows(self, rows: Array | slice) -> Self:
        return self._replace(
            frames=self.frames[rows], sd=None if self.sd is None else self.sd[rows]
        )

    def append_rows(self, other: Self) -> Self:
        sd = None if self.sd is None or other.sd is None else np.vstack([self.sd, other.sd])
        return type(self)(np.vstack([self.frames, other.frames]), sd)

    def get_error(self, typical_error: ModelError) -> ModelError:
        """Return the rows' own error, or `typical_error` for what they lack."""
        return ModelError(
            typical_error.sd if self.sd is None else self.sd,
            typical_error.factor if self.factor is None else self.factor,
        )


class ForwardModel(ABC):
    """A simulator, or a fitted model with an error of its own."""

    model: Model
    is_surrogate = False  # if so, evaluations are not counted as runs
    run_count = 0  # of a simulator, so far

    def list_findings(self) -> list[Finding]:
        """List the runs so far that failed or warned."""
        return []

    @abstractmethod
    def evaluate_dataset(self, x: pd.DataFrame) -> xr.Dataset:
        """Evaluate each output over (row,) or (row, time), with NaN for a failed run."""

    @abstractmethod
    def evaluate_outputs(
        self, x: pd.DataFrame, observations: Observations, dataset: xr.Dataset | None = None
    ) -> Outputs:
        """Evaluate the frames that `observations` require. `dataset` may already hold the runs."""

    def estimate_error_factor(
        self, x: pd.DataFrame, observations: Observations, rng: np.random.Generator
    ) -> Array:
        """Estimate `ModelError.factor` near the rows `x`."""
        return np.empty((0, len(observations.is_lognormal_frame)))


@dataclass
class SimulatorForwardModel(ForwardModel):
    model: Model
    runner: Runner
    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def evaluate_dataset(self, x: pd.DataFrame) -> xr.Dataset:
        run_numbers = pd.RangeIndex(self.run_count, self.run_count + len(x))
        self.run_count += len(x)
        results = self.runner.run_design(x.set_axis(run_numbers))
        results.check_common_grid()
        self.failures += results.format_rows(results.errors)
        self.warnings += results.format_rows(results.warnings)
        return results.y

    def evaluate_outputs(
        self, x: pd.DataFrame, observations: Observations, dataset: xr.Dataset | None = None
    ) -> Outputs:
        try:
            frames = observations.select_frames(dataset or self.evaluate_dataset(x))
        except AllRunsFailedError as error:
            causes = enumerate(error.args[0], self.run_count - len(x))
            self.failures += [f"row {number}: {cause}" for number, cause in causes]
            frames = np.full((len(x), len(observations.is_lognormal_frame)), np.nan)
        return Outputs.from_frames(observations, frames, None)

    def list_findings(self) -> list[Finding]:
        return summarise_runs(self.run_count, self.failures, self.warnings)


@dataclass
class SurrogateForwardModel(ForwardModel):
    model: Model

    is_surrogate = True

    def evaluate_dataset(self, x: pd.DataFrame) -> xr.Dataset:
        return create_output_dataset(self.model, self.model.estimates(self.model.parse_inputs(x)))

    def evaluate_outputs(
        self, x: pd.DataFrame, observations: Observations, dataset: xr.Dataset | None = None
    ) -> Outputs:
        row_size = prod(map(len, self.model.axes.values()))
        blocks = [x[rows] for rows in iterate_row_blocks(len(x), row_size, MIN_BLOCK_ROWS)]
        frames = np.vstack([observations.select_frames(self.evaluate_dataset(b)) for b in blocks])
        if self.model.vectorised or len(x) <= SD_ROW_COUNT:
            sd = np.vstack([self._compute_sd(block, observations) for block in blocks])
        else:
            sd = self._regress_sd(x, observations)
        return Outputs.from_frames(observations, frames, sd)

    def estimate_error_factor(
        self, x: pd.DataFrame, observations: Observations, rng: np.random.Generator
    ) -> Array:
        """Use a fit's errors at its training rows, or another model's function draws at `x`."""
        model = self.model
        if isinstance(model, Fit):
            errors = self._select_frames(np.nan_to_num(model.compute_error_scores()), observations)
            if len(errors) < 2:
                return super().estimate_error_factor(x, observations, rng)
            return ModelError.from_samples(errors).factor
        table = model.parse_inputs(x.iloc[rng.permutation(len(x))[:ERROR_ROW_COUNT]])
        deviations = model.draw_functions(ERROR_DRAW_COUNT, rng)(table) - model.estimates(table)
        # Each row is standardised, so that extrapolated rows do not dominate the correlations.
        sd = np.sqrt(np.square(deviations).mean(axis=0))
        standardised = np.concatenate(deviations / np.where(sd > 0, sd, np.inf))
        return ModelError.from_samples(self._select_frames(standardised, observations)).factor

    def _select_frames(self, values: Array, observations: Observations) -> Array:
        return observations.select_frames(create_output_dataset(self.model, values))

    def _compute_sd(self, x: pd.DataFrame, observations: Observations) -> Array:
        """Compute the predictive SD, with any noise of the model, over (row, frame)."""
        sd = np.empty((len(x), *map(len, self.model.axes.values())))
        for rows, outputs, predictive in self.model.predictives(x):
            sd[rows, outputs] = predictive.sd
        return self._select_frames(sd, observations)

    def _regress_sd(self, x: pd.DataFrame, observations: Observations) -> Array:
        """Approximate `_compute_sd` by a log-linear function, which is fitted at a few rows."""
        from sklearn.linear_model import Ridge
        from sklearn.preprocessing import scale

        rows = np.linspace(0, len(x) - 1, SD_ROW_COUNT).astype(int)
        log_sd = np.log(self._compute_sd(x.iloc[rows], observations) + np.finfo(float).tiny)
        standardised = scale(x.to_numpy(float))
        predicted = Ridge(SD_RIDGE).fit(standardised[rows], log_sd).predict(standardised)
        return np.exp(predicted).reshape(len(x), -1)


def create_output_dataset(model: Model, values: Array) -> xr.Dataset:
    """Split `values`, over (row, *model.axes), into variables over (row,) or (row, time).

    An axis with text labels besides `output` qualifies the variables' names, as "label.output".
    """
    axes = model.axes
    array = xr.DataArray(values, dict(axes), ("row", *axes))
    if "output" not in axes:
        return array.to_dataset(name=model.quantity)
    other_dims = [dim for dim in axes if dim != "output"]
    qualifier_dims = [dim for dim in other_dims if isinstance(axes[dim][0], str)]
    if not qualifier_dims:
        return array.to_dataset("output")
    array = array.stack(qualified_output=(*qualifier_dims, "output"))
    array = array.rename({dim: "time" for dim in other_dims if dim not in qualifier_dims})
    keys = array.indexes["qualified_output"]
    return xr.Dataset({".".join(key): array.sel(qualified_output=key, drop=True) for key in keys})
