"""The measurements of an inverse problem, and the frames of the model that they depend on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr
from scipy import linalg

from bayes_cardio._utils.arrays import Array
from bayes_cardio.calibration.noise import (
    CANDIDATES,
    INDEPENDENT,
    NoiseModel,
    NoiseNames,
    split_noise_names,
)
from bayes_cardio.calibration.parsing import (
    Readings,
    parse_noise_covariance,
    parse_noise_sds,
    parse_readings,
)
from bayes_cardio.core.model import Model
from bayes_cardio.errors import format_list, require

# These constants are heuristics that were not fitted.
MAX_OBSERVED_VALUES = 20_000
MIN_VALUES_TO_INFER_NOISE = 3
MIN_CURVE_TIMES = 12  # with fewer, "auto" takes an array for unrelated numbers
MIN_CURVE_AUTOCORRELATION = 0.3  # between the model's adjacent frames; likewise
MAX_SHIFT_FRACTION = 0.03  # of the observed time span
MIN_SHIFT_STEPS = 1.25  # of the model's grid in that bound; a coarser one interpolates too poorly
MAX_PERIODIC_GAP = 0.02  # of a curve's range, beyond two steps, between its last and first frames


class ObservedOutput(NamedTuple):
    """One output's measurements in order of time, and the model's frames around those times.

    Attributes:
        values: In the model's units, (value,).
        time: (value,). It is 0 for a scalar output, whose values are repeated readings.
        noise_sd: (value,), or None if it is inferred.
        candidates: The noise models among which the evidence selects.
        frame_indices: Into the model's output, (frame,). A periodic curve's wrap around.
        frame_times: (frame,), ascending.
        max_shift: The bound of a shift in time, or 0 if no candidate has one.
        has_time: False for a scalar output.
    """

    values: Array
    time: Array
    noise_sd: Array | None
    candidates: tuple[NoiseModel, ...]
    frame_indices: Array
    frame_times: Array
    max_shift: float
    has_time: bool

    @classmethod
    def from_readings(
        cls, readings: Readings, noise_sd: Array | None, noise_name: str, template: xr.DataArray
    ) -> Self:
        """Sort the `readings`, and drop NaN. `template` holds outputs of the model."""
        values = readings.values[readings.order]
        if noise_sd is not None:
            noise_sd = noise_sd[readings.order]
        time = np.zeros(len(values)) if readings.time is None else readings.time[readings.order]
        time_count = len(np.unique(time))
        curves = template.values.reshape(template.sizes["row"], -1)
        curves = curves[np.isfinite(curves).all(axis=1)]
        candidates = CANDIDATES[noise_name]
        is_curve = time_count >= MIN_CURVE_TIMES and _is_smooth(curves)
        if (noise_name == "auto" and not is_curve) or (
            noise_name == "correlated" and time_count < MIN_VALUES_TO_INFER_NOISE
        ):
            candidates = (INDEPENDENT,)
        has_time = readings.time is not None
        grid = template["time"].to_numpy().astype(float) if has_time else np.zeros(1)
        max_shift = MAX_SHIFT_FRACTION * np.ptp(time)
        if max_shift * (len(grid) - 1) < MIN_SHIFT_STEPS * np.ptp(grid):
            candidates = tuple(model for model in candidates if not model.has_shift)
        if not any(model.has_shift for model in candidates):
            max_shift = 0.0
        indices, frame_times = _select_frames(grid, curves, time, max_shift)
        return cls(values, time, noise_sd, candidates, indices, frame_times, max_shift, has_time)

    @property
    def is_lognormal(self) -> bool:
        return self.candidates == CANDIDATES["lognormal"]


@dataclass(frozen=True, eq=False)
class Observations:
    """The measurements by output. The dimensions `value` and `frame` concatenate the outputs.

    Attributes:
        outputs: By name.
        whitening: The inverse Cholesky factor of `noise_covariance`, or else an empty matrix.
    """

    outputs: Mapping[str, ObservedOutput]
    whitening: Array

    @classmethod
    def from_arguments(
        cls,
        observed: Any,
        noise_sd: Any,
        noise: NoiseNames,
        noise_covariance: Any,
        template: xr.Dataset,
        model: Model,
    ) -> Self:
        """Parse the arguments of `calibrate`. `template` holds outputs of the `model`."""
        readings = parse_readings(observed, template, model)
        value_count = sum(len(item.order) for item in readings.values())
        require(
            0 < value_count <= MAX_OBSERVED_VALUES,
            f"observed must hold from 1 to {MAX_OBSERVED_VALUES:,} values that are not NaN; got "
            f"{value_count:,}.",
        )
        noise_names = split_noise_names(noise, readings)
        whitening = np.empty((0, 0))
        sds = parse_noise_sds(noise_sd, readings, template, model)
        if noise_covariance is not None:
            sds, factor = parse_noise_covariance(noise_covariance, readings)
            whitening = linalg.solve_triangular(factor, np.eye(len(factor)), lower=True).copy()
            noise_names = dict.fromkeys(readings, "independent")
        outputs = {
            name: ObservedOutput.from_readings(item, sds[name], noise_names[name], template[name])
            for name, item in readings.items()
            if len(item.order)
        }
        observations = cls(outputs, whitening)
        observations._check_noise(noise)
        for name, output in outputs.items():
            if output.has_time:
                model.check_observed_curve(name, output.time, output.values)
        return observations

    @cached_property
    def value_slices(self) -> dict[str, slice]:
        return self._create_slices(len(output.values) for output in self.outputs.values())

    @cached_property
    def frame_slices(self) -> dict[str, slice]:
        return self._create_slices(len(output.frame_times) for output in self.outputs.values())

    @cached_property
    def pooled_outputs(self) -> list[str]:
        """The outputs that share an inferred noise SD, since each has too few values of its own."""
        return [
            name
            for name, output in self.outputs.items()
            if output.noise_sd is None and len(output.values) < MIN_VALUES_TO_INFER_NOISE
        ]

    @property
    def selectable_outputs(self) -> list[str]:
        """The outputs whose noise model the evidence selects."""
        return [name for name, output in self.outputs.items() if len(output.candidates) > 1]

    @cached_property
    def values(self) -> Array:
        return np.hstack([output.values for output in self.outputs.values()])

    @cached_property
    def transformed_values(self) -> Array:
        """The `values`, with the logarithms of those that have lognormal noise."""
        return np.log(self.values, out=self.values.copy(), where=self._is_lognormal_value)

    @property
    def log_jacobians(self) -> Array:
        """Each value's term in the log Jacobian of the logarithms, or of the `whitening`."""
        if self.whitening.size:
            return np.log(self.whitening.diagonal())
        return np.where(self._is_lognormal_value, -self.transformed_values, 0)

    @cached_property
    def is_lognormal_frame(self) -> Array:
        outputs = self.outputs.values()
        return np.hstack([np.full(len(item.frame_times), item.is_lognormal) for item in outputs])

    @property
    def labels(self) -> list[str]:
        return [
            f"{name} at time {time:g}" if output.has_time else name
            for name, output in self.outputs.items()
            for time in output.time
        ]

    def invert_transform(self, values: Array) -> Array:
        """Map `values`, (row, value), from the scale of `transformed_values` to the data's."""
        return np.exp(values, out=values.copy(), where=self._is_lognormal_value)

    def select_frames(self, outputs: xr.Dataset) -> Array:
        """Select the frames of a model's `outputs` that are required, over (row, frame)."""
        blocks = [
            outputs[name].values.reshape(outputs.sizes["row"], -1)[:, output.frame_indices]
            for name, output in self.outputs.items()
        ]
        return np.hstack(blocks, dtype=float)

    def interpolate_variances(self, variances: Array) -> Array:
        """Give each value the variance of the next frame, from (..., frame) to (..., value)."""
        return variances[..., self._next_frames]

    def create_dataset(self, values: Array, dims: tuple[str, ...] = ()) -> xr.Dataset:
        """Split `values`, over (*dims, value), into a variable for each output."""
        curve_count = sum(output.has_time for output in self.outputs.values())
        variables = {}
        for name, output in self.outputs.items():
            coords = {f"{name}_reading": np.arange(len(output.values))}
            if output.has_time:
                coords = {"time" if curve_count == 1 else f"{name}_time": output.time}
            block = values[..., self.value_slices[name]]
            variables[name] = xr.DataArray(block, coords, (*dims, *coords))
        return xr.Dataset(variables)

    @cached_property
    def _is_lognormal_value(self) -> Array:
        return self.is_lognormal_frame[self._next_frames]

    @cached_property
    def _next_frames(self) -> Array:
        blocks = [
            self.frame_slices[name].start + output.frame_times[:-1].searchsorted(output.time)
            for name, output in self.outputs.items()
        ]
        return np.hstack(blocks)

    def _create_slices(self, sizes: Iterable[int]) -> dict[str, slice]:
        slices = starmap(slice, pairwise(accumulate(sizes, initial=0)))
        return dict(zip(self.outputs, slices, strict=True))

    def _check_noise(self, noise: NoiseNames) -> None:
        for name, output in self.outputs.items():
            require(
                not output.is_lognormal or output.values.min() > 0,
                f'noise="lognormal" requires positive values; the observed {name} has '
                f"{output.values.min():g}. Use another noise model for it.",
            )
        pooled = [self.outputs[name] for name in self.pooled_outputs]
        pooled_count = sum(len(output.values) for output in pooled)
        require(
            not pooled or pooled_count >= MIN_VALUES_TO_INFER_NOISE,
            f"noise_sd=None requires at least {MIN_VALUES_TO_INFER_NOISE} observed values; got "
            f"{pooled_count}, of {format_list(self.pooled_outputs)}. Pass noise_sd.",
        )
        require(
            len({output.is_lognormal for output in pooled}) < 2,
            f"{format_list(self.pooled_outputs)} would share one inferred noise SD, but only some "
            "have lognormal noise. Pass noise_sd.",
        )
        uncorrelated = [
            name
            for name, output in self.outputs.items()
            if output.candidates != CANDIDATES["correlated"]
        ]
        if isinstance(noise, Mapping):
            invalid = [name for name in uncorrelated if noise.get(name) == "correlated"]
        else:  # it then applies to the curves among the outputs
            is_unused = noise == "correlated" and len(uncorrelated) == len(self.outputs)
            invalid = uncorrelated if is_unused else []
        require(
            not invalid,
            f'noise="correlated" requires a curve with at least {MIN_VALUES_TO_INFER_NOISE} '
            f"observed times; got {format_list(invalid)}. For errors that are correlated between "
            "outputs, pass noise_covariance.",
        )


def _is_smooth(curves: Array) -> bool:
    """Return whether adjacent frames of `curves`, (row, frame), are alike, as in a time series."""
    centred = curves - curves.mean(axis=1, keepdims=True)
    covariance = np.sum(centred[:, 1:] * centred[:, :-1])
    return bool(covariance >= MIN_CURVE_AUTOCORRELATION * np.square(centred).sum())


def _select_frames(
    grid: Array, curves: Array, time: Array, max_shift: float
) -> tuple[Array, Array]:
    """Return the indices and the times of the frames that surround each of `time`, if shifted."""
    indices = np.argsort(grid, kind="stable")
    grid = grid[indices]
    if max_shift and (count := _count_period_frames(curves[:, indices])):
        period = grid[count - 1] - grid[0] + grid[-1] - grid[-2]
        indices = np.r_[indices[:count], indices, indices[-count:]]
        grid = np.r_[grid[:count] - period, grid, grid[-count:] + period]
    starts = np.maximum(grid.searchsorted(time - max_shift, "right") - 1, 0)
    stops = np.minimum(grid.searchsorted(time + max_shift) + 1, len(grid))
    depth = np.bincount(starts, minlength=len(grid) + 1) - np.bincount(
        stops, minlength=len(grid) + 1
    )
    is_required = depth.cumsum()[:-1] > 0
    return indices[is_required], grid[is_required]


def _count_period_frames(curves: Array) -> int:
    """Count the frames of one period if `curves`, (row, frame), are periodic; else return 0."""
    gap, first_step, last_step = (
        abs(curves[:, left] - curves[:, right]).sum() for left, right in ((0, -1), (1, 0), (-1, -2))
    )
    if gap > 2 * max(first_step, last_step) + MAX_PERIODIC_GAP * np.ptp(curves, axis=1).sum():
        return 0
    repeats_first_frame = gap < last_step / 4
    return curves.shape[1] - int(repeats_first_frame)
