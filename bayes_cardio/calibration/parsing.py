"""Parse the measurements that `calibrate` takes: `observed`, `noise_sd` and `noise_covariance`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.linalg import lapack

from bayes_cardio._utils.arrays import Array
from bayes_cardio.core.labels import SAMPLE_DIMS, convert_to_numbers, create_unknown_name_error
from bayes_cardio.core.model import Model
from bayes_cardio.core.units import (
    get_conversion_factor,
    get_unit,
    is_unit,
    require_conversion_factor,
    split_unit,
)
from bayes_cardio.errors import BayesCardioError, format_list, require

# These constants are heuristics that were not fitted.
TIME_TOLERANCE = 1e-6  # relative to the model's time span
MIN_TIME_EXTENT = 0.05  # relative to the model's last time, if that has no declared unit
MAX_COVARIANCE_SIZE = 2000  # each evaluation of the likelihood costs its square
SYMMETRY_TOLERANCE = 1e-6  # of a correlation


class Readings(NamedTuple):
    """One output's values as they were passed, with any NaN. A scalar output has no `time`."""

    values: Array
    time: Array | None = None

    @property
    def order(self) -> Array:
        """The indices of the values that were measured, in order of time."""
        order = np.arange(len(self.values)) if self.time is None else self.time.argsort(stable=True)
        return order[~np.isnan(self.values[order])]


def parse_readings(observed: Any, template: xr.Dataset, model: Model) -> dict[str, Readings]:
    """Parse `observed` by output. `template` holds outputs of the `model`."""
    arguments = _split_by_output(observed, template, "observed")
    for name in SAMPLE_DIMS:
        require(
            name not in arguments,
            f"An observed output cannot be named {name!r}, which labels the draws. Rename it.",
        )
    return {
        name: _parse_output(argument, template[name], model) for name, argument in arguments.items()
    }


def parse_noise_sds(
    noise_sd: Any, readings: Mapping[str, Readings], template: xr.Dataset, model: Model
) -> dict[str, Array | None]:
    """Return the SD of each of an output's `readings`, or None if it is to be inferred."""
    arguments = dict.fromkeys(readings, noise_sd)
    if noise_sd is not None and not np.isscalar(noise_sd):
        arguments = _split_by_output(noise_sd, template[[*readings]], "noise_sd")
    measured = {name: item for name, item in readings.items() if len(item.order)}
    missing = [name for name in measured if name not in arguments]
    require(
        not missing,
        f"noise_sd lacks {format_list(missing)}. Pass a value for each observed output, or None "
        "to infer it.",
    )
    sds: dict[str, Array | None] = dict.fromkeys(readings)
    for name, item in measured.items():
        if arguments[name] is not None:
            aligned = _align_noise_sd(arguments[name], item, template[name], model)
            sds[name] = _parse_noise_sd(aligned, item, name)
    return sds


def parse_noise_covariance(
    covariance: Any, readings: Mapping[str, Readings]
) -> tuple[dict[str, Array | None], Array]:
    """Return the SDs of the `readings`, and the Cholesky factor for their values in `order`."""
    sizes = [len(item.values) for item in readings.values()]
    size = sum(sizes)
    require(
        size <= MAX_COVARIANCE_SIZE,
        f"noise_covariance takes up to {MAX_COVARIANCE_SIZE:,} observed values; got {size:,}. Use "
        'noise="correlated".',
    )
    if isinstance(covariance, pd.DataFrame) and pd.api.types.is_string_dtype(covariance.columns):
        names = list(readings)
        require(
            size == len(names) and {*names} <= {*covariance.index} & {*covariance.columns},
            f"A labelled noise_covariance must have a row and a column for each of the outputs "
            f"{format_list(names)}, with one value each; got {format_list(covariance.columns)}.",
        )
        covariance = covariance.loc[names, names]
    matrix = convert_to_numbers(covariance, "noise_covariance")
    require(
        matrix.shape == (size, size),
        f"noise_covariance must have a row and a column for each of the {size} values in observed; "
        f"got shape {matrix.shape}.",
    )
    starts = np.cumsum([0, *sizes[:-1]])
    order = np.hstack(
        [start + item.order for start, item in zip(starts, readings.values(), strict=True)]
    )
    sds = np.sqrt(abs(matrix.diagonal()))
    matrix = matrix[np.ix_(order, order)]
    require(np.isfinite(matrix).all(), "noise_covariance must be finite; got NaN or infinity.")
    require(
        (abs(matrix - matrix.T) <= SYMMETRY_TOLERANCE * np.outer(sds[order], sds[order])).all(),
        "noise_covariance must be symmetric and positive definite; it differs from its transpose "
        f"by up to {abs(matrix - matrix.T).max():.3g}.",
    )
    factor, status = lapack.dpotrf(matrix, lower=True)
    if status:
        raise BayesCardioError(
            "noise_covariance must be positive definite; its smallest eigenvalue is "
            f"{np.linalg.eigvalsh(matrix)[0]:.3g}. Check it, or add a variance to its diagonal."
        )
    return dict(zip(readings, np.split(sds, starts[1:]), strict=True)), factor


def _split_by_output(argument: Any, template: xr.Dataset, argument_name: str) -> dict[str, Any]:
    names = [*map(str, template)]
    if isinstance(argument, pd.DataFrame) and len(argument) > 1 and {*argument} <= {*names}:
        argument = dict(argument.items())  # a row for each reading, or for each time
    if isinstance(argument, pd.DataFrame | xr.DataArray | xr.Dataset):
        argument = _convert_to_series(argument.squeeze())  # one row of a run's results
    is_series = isinstance(argument, pd.Series)
    has_text_index = is_series and not pd.api.types.is_numeric_dtype(argument.index)
    if has_text_index or isinstance(argument, Mapping):
        by_name = {str(name): value for name, value in argument.items()}
        if len(names) == len(by_name) == 1 and names[0] in ("y", "y0"):  # an unnamed output
            return {names[0]: by_name.popitem()[1]}
        for name in by_name:
            if name not in names:
                raise create_unknown_name_error(name, names, "output")
        return by_name
    if len(names) == 1:
        return {names[0]: argument}
    values = convert_to_numbers(argument, argument_name).ravel()
    require(
        len(values) == len(names),
        f"{argument_name} must have a value for each of the outputs {format_list(names)}; got "
        f"{len(values)} values. Pass a dict by name.",
    )
    return dict(zip(names, values, strict=True))


def _parse_output(argument: Any, template: xr.DataArray, model: Model) -> Readings:
    """Parse one output's measurements. Repeated recordings of a curve are concatenated."""
    name = str(template.name)
    argument = _convert_to_series(argument)
    values = convert_to_numbers(argument, f"The observed {name}")
    if isinstance(argument, pd.DataFrame):  # a column for each recording
        values = values.T
        argument = argument.iloc[:, 0]
    require(not np.isinf(values).any(), f"The observed {name} is infinite. Pass finite values.")
    unit = get_unit(argument)
    expected_unit = model.unit(name)
    require(
        unit is None or expected_unit is None or get_conversion_factor(unit, expected_unit) == 1,
        f"The observed {name} is in {unit}, and the model's in {expected_unit}. Convert it, and "
        "its noise_sd.",
    )
    if template.ndim == 1:
        has_times = isinstance(argument, pd.Series) and str(argument.index.name).startswith("time")
        require(not has_times, f"{name} is a number, not a curve, so it takes no time. Remove it.")
        return Readings(values.ravel())
    grid = template["time"].to_numpy()
    recordings = np.atleast_2d(values.squeeze())
    time = _get_times(argument, grid, model.unit("time"), name)
    if time is None:
        require(
            recordings.shape[1:] == grid.shape,
            f"{name} has {len(grid)} frames; got {recordings.shape[-1]} observed values. Pass a "
            "Series over time, or NaN for each frame that was not measured.",
        )
        time = grid.astype(float)
    tolerance = TIME_TOLERANCE * np.ptp(grid)
    require(
        grid.min() - tolerance <= time.min() and time.max() <= grid.max() + tolerance,
        f"{name} was observed from time {time.min():g} to {time.max():g}, and the model's times "
        f"range from {grid[0]:g} to {grid[-1]:g}. Check the units, or omit the other times.",
    )
    return Readings(values.ravel(), np.resize(time, values.size))


def _convert_to_series(argument: Any) -> Any:
    if isinstance(argument, pd.DataFrame) and argument.shape[1] == 1:
        return argument.iloc[:, 0]
    if isinstance(argument, xr.DataArray) and argument.ndim == 1:
        return argument.to_series()
    return argument


def _get_times(argument: Any, grid: Array, grid_unit: str | None, name: str) -> Array | None:
    """Return a Series' times in the unit of the model's `grid`, or None for a positional index."""
    if not isinstance(argument, pd.Series) or argument.index.name == "line":  # from `tables.read`
        return None
    index = argument.index
    if (
        isinstance(index, pd.RangeIndex)
        and index.name is None
        and index.equals(pd.RangeIndex(len(index)))
    ):
        is_ambiguous = len(index) == len(grid) and grid[0] <= 0 and index[-1] <= grid[-1]
        require(
            not is_ambiguous or np.allclose(grid, index),
            f"The index of {name} is 0, 1, 2, …, which could be its times or its frames. Name the "
            'index "time", or pass an array (.to_numpy()) with a value for each frame.',
        )
        return None
    time = convert_to_numbers(index, f"The times of {name}")
    unit = split_unit(str(index.name))[1]
    if unit is None or not is_unit(unit):
        return time
    if grid_unit is not None:
        return time * require_conversion_factor(unit, grid_unit, f"The times of {name}")
    # Units of time differ by a factor of 60 or more, so a similar extent implies the same unit.
    require(
        time.max() >= MIN_TIME_EXTENT * grid[-1],
        f"The times of {name} reach {time.max():g} {unit}, and the model's reach {grid[-1]:g} in a "
        'unit that it does not declare. Declare the unit of "time" ([units] in a study file, or '
        "units= in Python).",
    )
    return time


def _align_noise_sd(sd: Any, observed: Readings, template: xr.DataArray, model: Model) -> Any:
    """Reorder a Series of noise SDs over time to match the `observed` values."""
    sd = _convert_to_series(sd)
    if observed.time is None or not isinstance(sd, pd.Series):
        return sd
    name = f"noise_sd of {template.name}"
    grid = template["time"].to_numpy()
    time = _get_times(sd, grid, model.unit("time"), name)
    if time is None or np.array_equal(time, observed.time):
        return sd
    by_time = pd.Series(sd.to_numpy(), time).sort_index()
    require(by_time.index.is_unique, f"The {name} repeats a time. Order it as the observed values.")
    aligned = by_time.reindex(
        observed.time, method="nearest", tolerance=TIME_TOLERANCE * np.ptp(grid)
    )
    missing_times = aligned.index[aligned.isna() & ~np.isnan(observed.values)]
    if len(missing_times):
        raise BayesCardioError(
            f"The {name} has no value at time {missing_times[0]:g}, which was observed."
        )
    return aligned


def _parse_noise_sd(argument: Any, readings: Readings, name: str) -> Array:
    sd = convert_to_numbers(argument, f"The noise_sd of {name}").ravel()
    count = len(readings.values)
    time_count = count if readings.time is None else len(np.unique(readings.time))
    is_per_frame = (
        len(sd) == time_count
        and (  # of repeated recordings
            readings.time is None
            or np.array_equal(np.resize(readings.time[:time_count], count), readings.time)
        )
    )
    require(
        len(sd) in (1, count) or is_per_frame,
        f"The noise_sd of {name} must be one number, or one for each of its {count} values; got "
        f"{len(sd)}.",
    )
    sd = np.resize(sd, count)
    used = sd[readings.order]
    require(
        ((used > 0) & np.isfinite(used)).all(),
        f"The noise_sd of {name} must be positive and finite; got {used.min():g}.",
    )
    return sd
