"""Parse users' curves (traces) into one validated layout: a DataArray over (row, time)."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_cardio import tables
from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio.core.labels import Table, get_row_labels, pair_rows
from bayes_cardio.errors import BayesCardioError, require

# Two time grids match if they differ by less than the shortest step over this. A heuristic.
TIME_TOLERANCE_DIVISOR = 10


def parse_traces(
    traces: Any, time: Any = None, row_dim: str = "row", allow_nan: bool = False
) -> xr.DataArray:
    """Validate `traces` and label them, without copying floating-point values.

    Args:
        traces: A DataArray, DataFrame or array over (row, time), or a single trace.
        time: The time of each frame. By default, a DataArray's coordinate or a DataFrame's column
            names.
        row_dim: The name of the result's first dimension.
        allow_nan: Whether `traces` may contain NaN.

    Returns:
        The traces over (`row_dim`, time). A dimension with unknown labels has no coordinate.
    """
    row_labels = get_run_labels(traces)
    traces = drop_label_columns(traces)
    attrs = {}
    if isinstance(traces, xr.DataArray) and traces.ndim:
        _check_shared_time_grid(traces)
        if "time" in traces.dims:
            traces = traces.transpose(..., "time")
        attrs = traces.attrs
    values = np.atleast_2d(_convert_to_floats(traces, "traces"))
    _check_values(values, allow_nan)

    coords: dict[str, Any] = {}
    if row_labels is not None:
        coords[row_dim] = row_labels
    if time is None:
        time = _get_frame_labels(traces)
    if time is not None:
        coords["time"] = _parse_times(time, values.shape[1])
    return xr.DataArray(values, dims=(row_dim, "time"), coords=coords, attrs=attrs)


def align_traces(x: Table, traces: xr.DataArray) -> xr.DataArray:
    """Return `traces`, over (row, time), in the order of the rows of the inputs `x`."""
    require(
        len(x) == len(traces),
        f"The table of inputs has {len(x)} rows, but there are {len(traces)} traces of "
        f"{traces.sizes['time']} frames. Pass one trace for each row.",
    )
    return pair_rows(len(x), x.labels, traces, ("The table of inputs", "the traces"))


def check_time_grid(traces: xr.DataArray, frame_count: int, expected_time: Array | None) -> None:
    """Raise unless `traces` have `frame_count` frames, at `expected_time` if both have times."""
    time = get_times(traces)
    is_same_grid = traces.sizes["time"] == frame_count
    if is_same_grid and time is not None and expected_time is not None:
        tolerance = np.diff(expected_time).min() / TIME_TOLERANCE_DIVISOR
        is_same_grid = np.abs(time - expected_time).max() < tolerance
    require(
        is_same_grid,
        f"The time grid of `traces` ({traces.sizes['time']} frames) differs from the model's "
        f"({frame_count} frames). Use the same sampling, or interpolate with "
        "`traces.interp(time=...)`.",
    )


def get_times(traces: xr.DataArray | xr.Dataset) -> Array | None:
    """Return the time of each frame, or None if `traces` have no time coordinate."""
    return traces["time"].to_numpy() if "time" in traces.coords else None


def get_time_axis(*traces: xr.DataArray | xr.Dataset) -> Array:
    """Return the first time coordinate among `traces`, or else the frame indices.

    The result may have no unit, so it suits only uses that need none.
    """
    for time in map(get_times, traces):
        if time is not None:
            return time
    return np.arange(traces[0].sizes["time"])


def get_run_labels(table: Any) -> pd.Index | None:
    """Return the labels of a table's rows, if it has any: its index, or else a column of ids."""
    if getattr(table, "ndim", 0) != 2:
        return None
    labels = get_row_labels(table)
    if labels is None:
        return None
    if isinstance(table, pd.DataFrame) and labels.equals(pd.RangeIndex(len(table))):
        id_columns = [name for name in tables.label_columns(table) if table[name].is_unique]
        if id_columns:
            labels = pd.Index(table[id_columns[0]])
    return labels.to_flat_index().rename(None)


def drop_label_columns(table: Any) -> Any:
    """Drop run numbers and ids, which are neither inputs nor frames, from a DataFrame or dict."""
    if isinstance(table, dict):
        frame = pd.DataFrame({name: pd.Series(np.ravel(table[name])) for name in table})
        label_names = tables.label_columns(frame)
        return {name: values for name, values in table.items() if name not in label_names}
    if isinstance(table, pd.DataFrame) and (label_names := tables.label_columns(table)):
        return table.drop(columns=label_names)
    return table


def _check_shared_time_grid(traces: xr.DataArray) -> None:
    for name, coordinate in traces.coords.items():
        require(
            not (coordinate.ndim == 2 and str(name).endswith("_time")),
            f"The curves must share one time grid, but {name!r} differs between runs. Interpolate "
            "them to one grid.",
        )


def _check_values(values: Array, allow_nan: bool) -> None:
    require(
        values.ndim == 2 and len(values) >= 1 and values.shape[1] >= 2,
        f"The traces must have a row for each run and at least 2 frames; got shape {values.shape}.",
    )
    for rows in iterate_row_blocks(*values.shape):
        is_invalid = np.isinf(values[rows]) if allow_nan else ~np.isfinite(values[rows])
        if is_invalid.any():
            row, frame = np.argwhere(is_invalid)[0]
            raise BayesCardioError(
                f"The trace in row {rows.start + row} is missing or infinite at frame {frame}. "
                "Remove that run, or impute the value."
            )


def _get_frame_labels(traces: Any) -> Array | None:
    """Return the labels along the last axis of a DataArray or DataFrame, if they may be times."""
    if isinstance(traces, xr.DataArray) and traces.dims[-1] in traces.coords:
        return traces[traces.dims[-1]].to_numpy()
    if isinstance(traces, pd.DataFrame) and not isinstance(traces.columns, pd.RangeIndex):
        labels = pd.to_numeric(traces.columns, errors="coerce").to_numpy()
        if not np.isnan(labels).all():
            return labels
    return None


def _parse_times(time: Any, frame_count: int) -> Array:
    if np.asarray(time).dtype.kind == "m":
        time = np.asarray(time) / np.timedelta64(1, "ms")
    time = _convert_to_floats(time, "times").astype(float)
    require(
        time.shape == (frame_count,),
        f"There are {time.size} times for traces of {frame_count} frames. Pass a time for each "
        "frame, and a row for each trace.",
    )
    require(
        np.isfinite(time).all() and (np.diff(time) > 0).all(),
        "The times of the frames must be finite and strictly increasing. Sort them, and remove "
        "duplicates and any column that is not a frame.",
    )
    return time


def _convert_to_floats(data: Any, description: str) -> Array:
    try:
        values = np.asarray(data)
        return values if values.dtype in (np.float32, np.float64) else values.astype(float)
    except (TypeError, ValueError) as error:
        raise BayesCardioError(
            f"The {description} are not a numeric array. Pass numbers, in rows of equal length."
        ) from error
