"""Parse what a simulator returns, run by run, and stack the runs over rows.

A worker process imports this module, so pandas and xarray are imported only where they are needed.
"""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from math import isfinite
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio.errors import BayesCardioError, format_list, require

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

# The names of a simulator's only output, if it has no name.
UNNAMED_NUMBER = "y0"
UNNAMED_CURVE = "y"

# The dimensions of the stacked outputs.
ROW = "row"
TIME = "time"
FRAME = "frame"

LAYOUT_MISMATCH = "its outputs differ in shape, names or times from the other runs'"


class Curve(NamedTuple):
    """An output over time. Checkpoints store it as a list, so the field order must not change."""

    time: Array
    values: Array


type Outputs = dict[str, float | Curve]
type Outcome = Outputs | str  # a run's outputs, or the cause of its failure


def is_loaded_instance(value: object, module_name: str, class_name: str) -> bool:
    """Whether `value` is an instance of a library's class, without importing that library."""
    # A library that has not been imported has no instances.
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def parse_run(returned: Any) -> Outputs:
    """Parse a number, a curve, or a dict of numbers and curves."""
    if isinstance(returned, float):
        return {UNNAMED_NUMBER: float(returned)}
    if is_loaded_instance(returned, "xarray", "DataArray") and returned.ndim == 1:
        returned = returned.to_series()
    is_series = is_loaded_instance(returned, "pandas", "Series")
    has_names = is_series and not _is_time_index(returned.index)
    if has_names or isinstance(returned, Mapping):
        require(len(returned), "The simulator returned no output.")
        return {
            str(name): np.nan if value is None else _parse_value(value)
            for name, value in returned.items()
        }
    value = _parse_value(returned)
    return {UNNAMED_CURVE if isinstance(value, Curve) else UNNAMED_NUMBER: value}


def parse_batch(returned: Any, x: pd.DataFrame) -> list[Outputs]:
    """Parse what a vectorised simulator returned for the rows of `x`, in their order."""
    if is_loaded_instance(returned, "xarray", "DataArray") and returned.ndim == 2:
        returned = _convert_to_pandas(returned)
    is_frame = is_loaded_instance(returned, "pandas", "DataFrame")
    has_names = is_frame and not _is_time_index(returned.columns)
    if not (has_names or isinstance(returned, Mapping)):
        name = getattr(returned, "name", None) or UNNAMED_NUMBER
        returned = {UNNAMED_CURVE if np.ndim(returned) > 1 else name: returned}
    arrays = {str(name): values for name, values in returned.items()}
    frame_shapes = {np.shape(values)[1:] for values in arrays.values()}
    if np.ndim(arrays.get(TIME, 0)) == 1 and np.shape(arrays[TIME]) in frame_shapes:
        arrays[TIME] = np.tile(arrays[TIME], (len(x), 1))  # one grid for all rows
    columns = [_split_rows(values, x) for values in arrays.values()]
    return [dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=True)]


def get_failure(outcome: Outcome) -> str:
    """Return the cause of a run's failure, or an empty string."""
    if isinstance(outcome, str):
        return outcome
    names = [name for name, value in outcome.items() if not _is_finite(value)]
    return f"{format_list(names, 5)} is NaN or infinite" if names else ""


def has_values(outcome: Outcome) -> bool:
    """Whether at least one output of a run is complete."""
    return not isinstance(outcome, str) and any(map(_is_finite, outcome.values()))


def list_output_names(outputs: Outputs) -> list[str]:
    """Return the names in the stacked result. Raise if one would collide with a dimension."""
    require(
        ROW not in outputs,
        f"The simulator returned an output named {ROW!r}, which labels the runs. Rename it.",
    )
    has_curves = any(isinstance(value, Curve) for value in outputs.values())
    require(
        not has_curves or not isinstance(outputs.get(TIME), float),
        f"The simulator returned a number named {TIME!r}, which is the grid of its curves. "
        "Rename it.",
    )
    return list(_apply_time_grid(outputs))


class AllRunsFailedError(BayesCardioError):
    """No run of a design has an output. Its argument lists the cause for each."""

    def __str__(self) -> str:
        return f"Every run failed. The first: {self.args[0][0]}"


def stack_outcomes(outcomes: Sequence[Outcome]) -> tuple[xr.Dataset, dict[int, str], Array]:
    """Stack the outputs over `row`, with NaN for what failed.

    Curves lie over (row, time) if most runs share one grid. Otherwise they lie over (row, frame),
    padded with NaN, and the coordinate ``NAME_time`` holds each run's own times.

    Returns:
        The outputs; by row index, why a run lacks any of them; and a mask of the runs that have at
        least one.
    """
    import xarray as xr

    if not any(map(has_values, outcomes)):
        raise AllRunsFailedError([*map(get_failure, outcomes)])
    runs, has_common_grid = _select_consistent_runs(outcomes)
    fullest = max(runs.values(), key=len)  # sets the order of the outputs
    names = dict.fromkeys(name for outputs in (fullest, *runs.values()) for name in outputs)
    columns = {name: _select_column(runs, name) for name in names}
    curves_by_name = {name: _select_curves(column) for name, column in columns.items()}
    lengths = (len(curve.time) for curves in curves_by_name.values() for curve in curves.values())
    frame_count = max(lengths, default=0)

    variables: dict[str, Any] = {}
    coordinates: dict[str, Any] = {}
    is_complete = np.ones(len(outcomes), bool)
    has_output = np.zeros(len(outcomes), bool)
    for name, column in columns.items():
        curves = curves_by_name[name]
        if not curves:
            values = np.full(len(outcomes), np.nan)
            values[list(column)] = list(column.values())
            is_finite = np.isfinite(values)
            variables[name] = ROW, values
        else:
            values, is_finite = _pad_curves(curves, "values", len(outcomes), frame_count)
            variables[name] = (ROW, TIME if has_common_grid else FRAME), values
            if has_common_grid:
                coordinates.setdefault(TIME, next(iter(curves.values())).time)
            else:
                times = _pad_curves(curves, "time", len(outcomes), frame_count)[0]
                coordinates[f"{name}_{TIME}"] = (ROW, FRAME), times
        values[np.isinf(values)] = np.nan
        is_complete &= is_finite
        has_output |= is_finite

    failed_indices = np.flatnonzero(~is_complete).tolist()
    failures = {index: get_failure(outcomes[index]) or LAYOUT_MISMATCH for index in failed_indices}
    return xr.Dataset(variables, coordinates), failures, has_output


def list_ragged_curves(y: xr.Dataset) -> list[str]:
    """Return the names of the curves that have no common time grid."""
    return [str(name) for name, values in y.items() if FRAME in values.dims]


def _select_consistent_runs(outcomes: Sequence[Outcome]) -> tuple[dict[int, Outputs], bool]:
    """Select the outputs that have the majority's names and times, or all if there is no majority.

    A run that has every output of the majority also keeps any further numbers.

    Returns:
        The outputs by row index, and whether all their curves share a time grid.
    """
    runs = {
        index: _apply_time_grid(outcome) if TIME in outcome else outcome
        for index, outcome in enumerate(outcomes)
        if not isinstance(outcome, str)
    }
    layouts = {index: _get_layout(outputs) for index, outputs in runs.items()}
    layout, run_count = Counter(layouts.values()).most_common(1)[0]
    if 2 * run_count <= len(runs):
        return runs, False
    for index in [index for index in runs if layouts[index] != layout]:
        names = {name for name, _ in layouts[index] & layout}
        if layouts[index] > layout:
            names |= {name for name, grid in layouts[index] if grid is None}
        runs[index] = {name: value for name, value in runs[index].items() if name in names}
    grids = {grid for _, grid in layout if grid is not None}
    return runs, len(grids) <= 1


def _select_column(runs: Mapping[int, Outputs], name: str) -> dict[int, float | Curve]:
    return {index: outputs[name] for index, outputs in runs.items() if name in outputs}


def _select_curves(column: Mapping[int, float | Curve]) -> dict[int, Curve]:
    return {index: value for index, value in column.items() if isinstance(value, Curve)}


def _pad_curves(
    curves: Mapping[int, Curve], field: str, row_count: int, frame_count: int
) -> tuple[Array, Array]:
    """Pad one field of the curves to (row, frame). Also return which rows are complete."""
    padded = np.full((row_count, frame_count), np.nan)
    lengths = np.full(row_count, -1)
    for index, curve in curves.items():
        lengths[index] = len(curve.time)
        padded[index, : len(curve.time)] = getattr(curve, field)
    return padded, np.isfinite(padded).sum(axis=1) == lengths


def _apply_time_grid(outputs: Outputs) -> Outputs:
    """Use an array named `time` as the grid of the other curves of its length."""
    grid = outputs.get(TIME)
    if not isinstance(grid, Curve):
        return outputs
    return {
        name: Curve(grid.values, value.values)
        if isinstance(value, Curve) and len(value.values) == len(grid.values)
        else value
        for name, value in outputs.items()
        if name != TIME
    }


def _is_time_index(labels: pd.Index) -> bool:
    from pandas.api.types import is_numeric_dtype

    return is_numeric_dtype(labels)


def _is_finite(value: float | Curve) -> bool:
    return bool(np.isfinite(value.values).all()) if isinstance(value, Curve) else isfinite(value)


def _get_layout(outputs: Outputs) -> frozenset[tuple[str, int | None]]:
    """Return the names, each with a hash of its times. Single precision ignores rounding."""
    return frozenset(
        (name, hash(value.time.astype(np.float32).tobytes()) if isinstance(value, Curve) else None)
        for name, value in outputs.items()
    )


def _convert_to_floats(value: Any) -> Array:
    try:
        if value is None or np.iscomplexobj(value):
            raise TypeError(f"it returned {value!r:.40}")
        return np.array(value, dtype=float)  # a copy, since a solver may reuse its buffer
    except (TypeError, ValueError) as error:
        raise BayesCardioError(f"The simulator must return numbers: {error}.") from error


def _convert_to_pandas(values: xr.DataArray) -> Any:
    return (values.T if values.dims[:1] == (TIME,) else values).to_pandas()


def _get_times(labels: pd.Index | None, frame_count: int) -> Array:
    if labels is not None and _is_time_index(labels):
        return np.array(labels)
    return np.arange(frame_count)


def _parse_value(value: Any) -> float | Curve:
    if isinstance(value, float):
        return float(value)
    if is_loaded_instance(value, "xarray", "DataArray") and value.ndim == 1:
        value = value.to_series()
    values = _convert_to_floats(value)
    require(
        values.ndim < 2 and values.size,
        f"The simulator returned an array of shape {values.shape}. Return a number, a 1-D curve, "
        "or a dict of those.",
    )
    if values.size == 1:
        return values.item()
    labels = value.index if is_loaded_instance(value, "pandas", "Series") else None
    return Curve(_get_times(labels, len(values)), values)


def _split_rows(column: Any, x: pd.DataFrame) -> list[float] | list[Curve]:
    if is_loaded_instance(column, "xarray", "DataArray") and column.ndim in (1, 2):
        column = _convert_to_pandas(column)
    values = _convert_to_floats(column)
    require(
        values.ndim in (1, 2) and len(values) == len(x),
        f"The simulator returned an array of shape {values.shape} for {len(x)} rows. Return a "
        "number or a curve for each row.",
    )
    if any(is_loaded_instance(column, "pandas", name) for name in ("Series", "DataFrame")):
        values = values[_align_rows(column.index, x)]
    if values.size == len(x):
        return values.ravel().tolist()
    time = _get_times(getattr(column, "columns", None), values.shape[1])
    return [Curve(time, row) for row in values]


def _align_rows(labels: pd.Index, x: pd.DataFrame) -> Array | slice:
    """Return the index of each row of `x` among the returned `labels`.

    They may be the rows' own labels, their positions after ``reset_index``, or an input's values
    after ``set_index`` or ``groupby``. Other labels carry no information on the order.
    """
    import pandas as pd

    if labels.equals(x.index):
        return slice(None)
    is_input = set(labels.names) <= set(x.columns)
    candidates = [x.set_index(labels.names).index] if is_input else [x.index, pd.RangeIndex(len(x))]
    for expected in candidates:
        if labels.equals(expected):
            return slice(None)
        if labels.is_unique and expected.is_unique and expected.isin(labels).all():
            return labels.get_indexer(expected)
    require(
        not is_input,
        f"The simulator labelled its rows by {format_list(labels.names)}, which does not identify "
        "them. Return them with the index of the DataFrame that it was given.",
    )
    return slice(None)
