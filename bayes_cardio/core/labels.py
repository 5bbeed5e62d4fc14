"""Labelled data: parse the user's tables, align rows and columns by label, and label results."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayes_cardio._utils.arrays import Array, check_memory_limit
from bayes_cardio.distributions.marginals import (
    Categories,
    Inputs,
    encode_categories,
    find_categories,
    get_declared_marginals,
    get_fixed_values,
)
from bayes_cardio.errors import BayesCardioError, format_list, require

# Dimension names that identify the orientation of a two-dimensional DataArray.
COLUMN_DIMS = ("input", "output", "face", "time")
ROW_DIMS = ("row", "step", "cell")

SAMPLE_DIMS = ("chain", "draw")
CHAIN_COUNT = 4  # independent draws are split into chains, since ArviZ's diagnostics need several
MAX_ARRAY_SIZE = 1e9  # values in one array of a result: 8 GB
FIXED_VALUE_TOLERANCE = 1e-6  # relative; covers rounding to float32


@dataclass(frozen=True)
class Table:
    """Validated numeric data with named columns.

    Attributes:
        values: Finite floats over (row, column), or NaN where `parse_table` allowed it.
            Categorical columns hold codes.
        names: The names of the columns.
        has_names: False if the names were generated, as x0, x1 and so on.
        argument_name: The name of the data in error messages.
        labels: The labels of the rows, if the data had any.
        categories: The levels of each categorical column, by name.
        integer_names: The columns that a simulator receives as integers.
    """

    values: Array
    names: tuple[str, ...]
    has_names: bool
    argument_name: str = "x"
    labels: pd.Index | None = None
    categories: Mapping[str, Categories] = field(default_factory=dict)
    integer_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.values)

    def get_coords(self, dim: str) -> dict[str, Array]:
        """Return the row labels as the coordinate `dim`, unless they are the default index."""
        if self.labels is None or _is_default_index(self.labels):
            return {}
        return {dim: self.labels.to_flat_index().to_numpy()}

    def select_rows(self, index: Array | slice) -> Self:
        """Return the rows at `index`, with their labels."""
        labels = None if self.labels is None else self.labels[index]
        return replace(self, values=self.values[index], labels=labels)

    def select_columns(self, indices: Array) -> Self:
        """Return the columns at `indices`, with their names and categories."""
        names = tuple(self.names[index] for index in indices)
        categories = {name: levels for name, levels in self.categories.items() if name in names}
        return replace(self, values=self.values[:, indices], names=names, categories=categories)

    def get_column_values(self, names: Sequence[str]) -> Array:
        """Return the values of the columns `names`. Unnamed columns are matched by position."""
        if not self.has_names:
            require(
                len(self.names) == len(names),
                f"{self.argument_name} has {len(self.names)} columns; expected {len(names)}: "
                f"{format_list(names)}. Pass one row per case and one column for each.",
            )
            return self.values
        missing_names = [name for name in names if name not in self.names]
        require(
            not missing_names,
            f"{self.argument_name} lacks the columns {format_list(missing_names)}; it has "
            f"{format_list(self.names)}. Columns are matched by name.",
        )
        return self.values[:, [self.names.index(name) for name in names]]


# Parsing


def parse_table(
    data: Any, prefix: str, argument_name: str | None = None, allow_nan: bool = False
) -> Table:
    """Validate numeric data, and convert it to a `Table`.

    Args:
        data: An array, list, dict, or pandas or xarray object, over (row, column) or (row,).
        prefix: The prefix of the names that are generated for unnamed columns.
        argument_name: The name of `data` in error messages. By default it is `prefix`.
        allow_nan: Whether NaN is allowed.
    """
    if isinstance(data, Table):
        return data
    argument_name = argument_name or prefix
    data = _convert_mapping_to_frame(data, argument_name)
    row_labels = get_row_labels(data)
    data, column_names = _split_column_names(data)
    values = _convert_to_floats(data, column_names, argument_name)
    if values.ndim == 1:
        values = values[:, None]
    require(
        values.ndim == 2 and values.size,
        f"{argument_name} has shape {values.shape}. Pass one row per case and one column per "
        "variable.",
    )

    names = column_names or _generate_names(prefix, values.shape[1])
    if len(set(names)) < len(names):
        duplicate = next(name for name, count in Counter(names).items() if count > 1)
        raise BayesCardioError(
            f"{argument_name} has several columns named {duplicate!r}. Rename them."
        )
    is_invalid = np.isinf(values) if allow_nan else ~np.isfinite(values)
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        raise BayesCardioError(
            f"{argument_name} has {values[row, column]} in row {row} (from 0), column "
            f"{names[column]!r}. Remove or replace values that are NaN or infinite."
        )
    return Table(values, names, column_names is not None, argument_name, row_labels)


def parse_input_table(
    data: Any, inputs: Inputs = None, require_repeated_text: bool = True
) -> Table:
    """Parse the argument `x` as `parse_table` does, and encode its categorical columns.

    Args:
        data: The inputs, (row, input). A column of text is categorical.
        inputs: The declared distributions. A column with `Categories` is categorical too. That of
            a fixed input must hold its number, and is appended if a table lacks it.
        require_repeated_text: Whether to reject text whose values rarely repeat, as row labels.
    """
    if isinstance(data, Table):
        return data
    data = _convert_mapping_to_frame(data, "x")
    if isinstance(inputs, Mapping) and _declares_every_column(inputs, data):
        data = add_fixed_columns(data, get_fixed_values(inputs))
    if not (_has_declared_categories(inputs) or _has_text(data)):
        return _apply_fixed_values(parse_table(data, "x"), inputs)

    frame, names = _create_named_frame(data)
    marginals = get_declared_marginals(inputs, names)
    categories = {}
    for (_, column), name, marginal in zip(frame.items(), names, marginals, strict=True):
        if marginal is None:
            marginal = find_categories(column, name, require_repeated_text)
        if isinstance(marginal, Categories):
            categories[name] = marginal
    table = parse_table(_encode_columns(frame, names, categories), "x")
    return _apply_fixed_values(replace(table, categories=categories), inputs)


def add_fixed_columns(
    data: Any, fixed_values: Mapping[str, float], argument_name: str = "x"
) -> Any:
    """Append a constant column for each of `fixed_values` that a table with named columns lacks."""
    if not fixed_values:
        return data
    data = _convert_mapping_to_frame(data, argument_name)
    if not isinstance(data, pd.DataFrame) or _is_default_index(data.columns):
        return data
    names = set(map(str, data.columns))
    return data.assign(**{name: value for name, value in fixed_values.items() if name not in names})


def select_named_columns(
    data: Any,
    names: Sequence[str],
    prefix: str,
    argument_name: str | None = None,
    categories: Mapping[str, Categories] | None = None,
    allow_nan: bool = False,
) -> Table:
    """Parse the columns `names` of `data`, whose other columns may hold anything.

    Args:
        data: A table as for `parse_table`, or a single row.
        names: The columns to select. If these names were generated, any table of the same width
            is matched by position.
        prefix: The prefix of generated names.
        argument_name: The name of `data` in error messages. By default it is `prefix`.
        categories: The levels of each categorical column. A numeric array is taken to hold their
            codes already, as a fit's `x` does.
        allow_nan: Whether NaN is allowed.
    """
    if isinstance(data, Table) and data.names == tuple(names):
        return data
    argument_name = argument_name or prefix
    data = _expand_single_row(_convert_mapping_to_frame(data, argument_name), names)
    if isinstance(data, pd.DataFrame) and set(names) <= set(map(str, data.columns)):
        data = data.rename(columns=str)[list(names)]
    if categories and (isinstance(data, pd.DataFrame | pd.Series) or _has_text(data)):
        frame, frame_names = _create_named_frame(data)
        if set(frame_names).isdisjoint(names):
            frame_names = tuple(names)
        data = _encode_columns(frame, frame_names, categories)

    table = parse_table(data, prefix, argument_name, allow_nan)
    has_generated_names = tuple(names) == _generate_names(prefix, len(names))
    if has_generated_names and set(names).isdisjoint(table.names):
        table = replace(table, has_names=False)
    return replace(table, values=table.get_column_values(names), names=tuple(names), has_names=True)


def parse_training_data(x: Any, y: Any) -> tuple[Table, Table]:
    """Parse inputs and outputs, and align their rows. The outputs of failed runs may be NaN."""
    inputs = parse_input_table(x)
    outputs = parse_table(align_rows(inputs, y, "y"), "y", allow_nan=True)
    _check_row_count(len(inputs), outputs, ("x", "y"))
    return inputs, outputs


def parse_observed_outputs(
    x: Table, y: Any, names: Sequence[str], argument_name: str = "y", allow_nan: bool = False
) -> Table:
    """Parse the columns `names` of `y`, and align its rows with those of `x`."""
    y = align_rows(x, y, argument_name)
    outputs = select_named_columns(y, names, "y", argument_name, allow_nan=allow_nan)
    _check_row_count(len(x), outputs, (x.argument_name, argument_name))
    return outputs


def convert_to_frame(x: Any) -> pd.DataFrame:
    """Convert inputs to a DataFrame with a fit's column names, and unchanged values and labels."""
    frame, names = _create_named_frame(_convert_mapping_to_frame(x, "x"))
    require(len(set(names)) == len(names), "x has several columns of one name. Rename them.")
    return frame.set_axis(names, axis=1)


def convert_to_numbers(values: Any, argument_name: str) -> Array:
    """Copy `values` to a float array, or raise an error that names the argument."""
    try:
        return np.array(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise BayesCardioError(f"{argument_name} must be numbers; got {values!r:.60}.") from error


def check_probability(prob: float) -> None:
    """Reject the argument `prob` unless it is a number strictly between 0 and 1."""
    require(
        isinstance(prob, Real) and 0 < prob < 1,
        f"prob must lie between 0 and 1, such as 0.9; got {prob!r}.",
    )


def encode_groups(groups: Any, x: Table) -> Array:
    """Convert the argument `groups` to an integer code for each row of `x`."""
    require(
        np.ndim(groups) == 1 and len(groups) == len(x),
        f"groups must hold one label for each of the {len(x)} rows.",
    )
    codes, _ = pd.factorize(np.asarray(align_rows(x, groups, "groups")))
    require((codes >= 0).all(), f"groups has no label in row {codes.argmin()}. Label every row.")
    return codes


# Row alignment


def get_row_labels(data: Any) -> pd.Index | None:
    """Return the row labels of a DataFrame, Series or DataArray, or None if there are none."""
    if isinstance(data, xr.DataArray) and data.ndim:
        return data.indexes.get(_move_rows_first(data).dims[0])
    if isinstance(data, pd.DataFrame | pd.Series):
        return data.index
    return None


def align_rows(table: Table, data: Any, argument_name: str) -> Any:
    """Reorder the rows of `data` to match those of `table`, by the rule of `pair_rows`."""
    data = _convert_mapping_to_frame(data, argument_name)
    if get_row_labels(data) is None and not isinstance(data, xr.DataArray):
        return data
    if isinstance(data, pd.Series) and len(table) == 1 < len(data):
        return data  # one row of a DataFrame
    return pair_rows(len(table), table.labels, data, (table.argument_name, argument_name))


def pair_rows(
    row_count: int,
    labels: pd.Index | None,
    data: Any,
    argument_names: tuple[str, str] = ("x", "y"),
) -> Any:
    """Reorder the rows of `data` to match a reference table. Every function pairs rows this way.

    Rows are paired by label if both sides have labels, and labels that disagree are rejected. An
    array is paired by position. So is a default index 0, 1, 2, …, unless the other side's labels
    look like the same index, shuffled or with another row dropped.

    Args:
        row_count: The number of rows of the reference.
        labels: The row labels of the reference, if it has any.
        data: The object to reorder.
        argument_names: The names of the reference and of `data` in error messages.
    """
    if isinstance(data, xr.DataArray):
        data = _move_rows_first(data)
    _check_row_count(row_count, data, argument_names)
    data_labels = get_row_labels(data)
    if labels is None or data_labels is None:
        return data
    if labels.equals(data_labels) or _are_ordered_line_numbers(labels, data_labels):
        return data
    order = _find_row_order(labels, data_labels, argument_names)
    if order is None:
        return data
    return data[order] if isinstance(data, xr.DataArray) else data.iloc[order]


# Name matching


def match_names(
    patterns: str | Iterable[str],
    known_names: Collection[str],
    noun: str,
    pattern_candidates: Collection[str] | None = None,
) -> list[str]:
    """Resolve names and glob patterns, and reject any that matches nothing.

    Args:
        patterns: Exact names, or patterns with ``*`` or ``?``.
        known_names: The valid names.
        noun: What a name denotes, such as "output", for error messages.
        pattern_candidates: The names that a pattern may match. By default, all `known_names`.

    Returns:
        The matching names, without duplicates, in the order of `patterns`.
    """
    if isinstance(patterns, str):
        patterns = [patterns]
    candidates = known_names if pattern_candidates is None else pattern_candidates
    names: list[str] = []
    for pattern in map(str, patterns):
        if pattern in known_names:
            names.append(pattern)
            continue
        matches = [name for name in candidates if fnmatchcase(name, pattern)]
        if not matches:
            raise create_unknown_name_error(pattern, known_names, noun)
        names += matches
    require(names, f"No {noun} is named. Choose from {format_list(known_names)}.")
    return list(dict.fromkeys(names))


def create_unknown_name_error(
    name: object, known_names: Collection[str], noun: str
) -> BayesCardioError:
    """Create the error for a `name` that is not in `known_names`, with the closest match."""
    by_folded_name = {known_name.casefold(): known_name for known_name in known_names}
    closest = get_close_matches(str(name).casefold(), by_folded_name, 1)
    suggestion = f" Did you mean {by_folded_name[closest[0]]!r}?" if closest else ""
    return BayesCardioError(
        f"There is no {noun} {name!r}.{suggestion} Choose from {format_list(known_names)}."
    )


# Labelled results


def create_draws_dataset(
    variables: Mapping[str, tuple[Sequence[Any], Array]], labels: Mapping[str, Any]
) -> xr.Dataset:
    """Create an ArviZ group of draws.

    Args:
        variables: (dims, values) by name, where the values are over (chain, draw, *dims).
        labels: The coordinates of any of the dimensions.
    """
    arrays = {name: ((*SAMPLE_DIMS, *dims), values) for name, (dims, values) in variables.items()}
    return assign_labels(xr.Dataset(arrays), labels)


def assign_labels(group: xr.Dataset, labels: Mapping[str, Any]) -> xr.Dataset:
    """Give every dimension of `group` a coordinate: its entry in `labels`, or else its indices."""
    coords = {dim: labels.get(str(dim), np.arange(size)) for dim, size in group.sizes.items()}
    return group.assign_coords(coords)


def check_array_size(value_count: float) -> None:
    """Reject a float64 array that would exceed `MAX_ARRAY_SIZE` or the available memory."""
    byte_count = 8 * value_count
    require(
        value_count <= MAX_ARRAY_SIZE,
        f"Each array of this result needs {byte_count / 1e9:,.0f} GB, and the limit is "
        f"{8 * MAX_ARRAY_SIZE / 1e9:.0f} GB. Request fewer draws or rows at a time.",
    )
    check_memory_limit(byte_count, "One array of this result", "Request fewer draws or rows.")


# Private helpers


def _generate_names(prefix: str, count: int) -> tuple[str, ...]:
    return tuple(f"{prefix}{index}" for index in range(count))


def _is_default_index(index: pd.Index) -> bool:
    return index.equals(pd.RangeIndex(len(index)))


def _has_declared_categories(inputs: Inputs) -> bool:
    entries: Any = inputs.values() if isinstance(inputs, Mapping) else inputs
    return bool(np.iterable(entries)) and any(isinstance(entry, Categories) for entry in entries)


def _declares_every_column(inputs: Mapping[Any, Any], data: Any) -> bool:
    """Return whether `inputs` names all columns, so that no other name in it is a misspelt one."""
    return isinstance(data, pd.DataFrame) and set(map(str, data.columns)) <= set(map(str, inputs))


def _apply_fixed_values(table: Table, inputs: Inputs) -> Table:
    """Check that each fixed input's column holds its number, and remove any rounding error."""
    if not np.iterable(inputs):
        return table
    if not isinstance(inputs, Mapping):
        inputs = dict(zip(table.names, get_declared_marginals(inputs, table.names), strict=True))
    fixed_values = get_fixed_values(inputs)
    if not fixed_values:
        return table
    values = table.values.copy()
    for name, column in zip(table.names, values.T, strict=True):
        if name not in fixed_values:
            continue
        expected = fixed_values[name]
        is_equal = np.isclose(column, expected, rtol=FIXED_VALUE_TOLERANCE, atol=0)
        row = is_equal.argmin()
        require(
            is_equal.all(),
            f"Input {name!r} is fixed at {expected:.15g}, but x has {column[row]:.15g} in row "
            f"{row} (from 0). Correct the number, or give the input bounds or a distribution. To "
            "hold an input that the runs vary, pass the number to `propagate` or `sobol`.",
        )
        column[:] = expected
    return replace(table, values=values)


def _has_text(data: Any) -> bool:
    if isinstance(data, pd.DataFrame):
        return not all(map(pd.api.types.is_numeric_dtype, data.dtypes))
    if isinstance(data, list):
        first_row = np.array(data[:1], dtype=object)
        return any(isinstance(cell, str) for cell in first_row.flat)
    dtype = getattr(data, "dtype", None)
    return getattr(dtype, "kind", "f") in "OUT"


def _move_rows_first(data: xr.DataArray) -> xr.DataArray:
    """Transpose a matrix if its dimension names show that the rows come second."""
    if data.ndim != 2 or data.dims[0] in ROW_DIMS:
        return data
    first_dim, second_dim = data.dims
    if second_dim in ROW_DIMS:
        return data.T
    # "time" alone is ambiguous: it labels the columns of curves, but the rows of a time series.
    if first_dim in COLUMN_DIMS and first_dim != "time":
        return data.T
    return data


def _expand_single_row(data: Any, names: Sequence[str]) -> Any:
    """Convert a vector with one value for each of several `names` to a table of one row."""
    if len(names) <= 1:
        return data
    if isinstance(data, pd.Series) and set(names) <= set(map(str, data.index)):
        return data.to_frame().T.reset_index(drop=True)
    if isinstance(data, np.ndarray | list) and len(data) == len(names) and np.isscalar(data[0]):
        return [data]
    return data


def _convert_mapping_to_frame(data: Any, argument_name: str) -> Any:
    """Convert a Dataset or a dict of columns to a DataFrame, and return other data unchanged."""
    if isinstance(data, xr.Dataset):
        curve_names = [name for name, variable in data.items() if variable.ndim != 1]
        require(
            not curve_names,
            f"{argument_name} must have one number per row, but {format_list(curve_names)} has "
            "another shape. Select the other variables with [[...]], and pass each curve to "
            "bc.emulate.",
        )
        return data.to_dataframe()[list(data)]
    if not isinstance(data, dict):
        return data
    try:
        return pd.DataFrame(data)
    except ValueError as error:
        raise BayesCardioError(
            f"{argument_name} must hold columns of equal length: {error}"
        ) from error


def _create_named_frame(data: Any) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """Return inputs as a DataFrame, and the names that `parse_table` would give its columns."""
    if isinstance(data, xr.DataArray):
        data = _move_rows_first(data).to_pandas()
    frame = pd.DataFrame(data).infer_objects()
    _, names = _split_column_names(frame)
    return frame, names or _generate_names("x", frame.shape[1])


def _encode_columns(
    frame: pd.DataFrame, names: Sequence[str], categories: Mapping[str, Categories]
) -> pd.DataFrame:
    """Return a copy of `frame`, whose columns have these `names`, with codes for categories."""
    frame = frame.copy()
    for index, name in enumerate(names[: frame.shape[1]]):
        if name in categories:
            frame.isetitem(index, encode_categories(frame.iloc[:, index], categories[name], name))
    return frame


def _split_column_names(data: Any) -> tuple[Any, tuple[str, ...] | None]:
    """Return the data with its rows first, and its column names or None."""
    if isinstance(data, np.ndarray):
        return data, None
    if isinstance(data, xr.DataArray) and data.ndim == 2:
        data = _move_rows_first(data)
        columns = data.indexes.get(data.dims[1])
        return data.values, None if columns is None else tuple(map(str, columns))
    if isinstance(data, pd.DataFrame) and not _is_default_index(data.columns):
        return data, tuple(map(str, data.columns))
    if isinstance(data, pd.Series | xr.DataArray) and data.name is not None:
        return data, (str(data.name),)
    return data, None


def _convert_to_floats(data: Any, names: Sequence[str] | None, argument_name: str) -> Array:
    try:
        values = np.ma.filled(data.astype(float), np.nan) if np.ma.isMA(data) else np.asarray(data)
        if values.dtype.kind in "cmM":  # complex, timedelta or datetime
            raise TypeError(f"its type is {values.dtype}")
        # The rounding of sums depends on memory order, and a sampler amplifies the last digit.
        return values.astype(float, order="C", copy=False)
    except (TypeError, ValueError) as error:
        subject = argument_name
        if isinstance(data, pd.DataFrame) and names:
            is_text = ~data.dtypes.map(pd.api.types.is_numeric_dtype).to_numpy(dtype=bool)
            if is_text.any():
                subject = f"Column {names[is_text.argmax()]!r} of {argument_name}"
        raise BayesCardioError(f"{subject} must hold real numbers only: {error}.") from error


def _check_row_count(row_count: int, data: Any, argument_names: tuple[str, str]) -> None:
    reference_name, data_name = argument_names
    require(
        len(data) == row_count,
        f"{reference_name} has {row_count} rows and {data_name} has {len(data)}. Pass one row of "
        "each per case.",
    )


def _are_ordered_line_numbers(left: pd.Index, right: pd.Index) -> bool:
    """Return whether an index only holds a file's line numbers, and the rows are in file order."""
    if "line" not in (left.name, right.name):
        return False
    if left.name != right.name:
        return left.is_monotonic_increasing and right.is_monotonic_increasing
    return left.equals(right + (left[0] - right[0]))


def _find_row_order(
    left: pd.Index, right: pd.Index, argument_names: tuple[str, str]
) -> Array | None:
    """Return the index in `right` of each label of `left`, or None to pair rows by position."""
    has_default_index = _is_default_index(left) or _is_default_index(right)
    left = left.to_flat_index()
    right = right.to_flat_index()
    dtype_kinds = {left.dtype.kind, right.dtype.kind}
    if len(dtype_kinds) == 2 and "O" in dtype_kinds:  # as when one side was read from a file
        left = left.astype(str)
        right = right.astype(str)
    if left.equals(right):
        return None

    left_name, right_name = argument_names
    is_shared = left.isin(right)
    if is_shared.all():
        if not has_default_index and left.is_unique and right.is_unique:
            return right.get_indexer(left)
        cause = f"{left_name} and {right_name} have the same row labels in different orders"
    elif has_default_index and not _has_different_row_dropped(left, right):
        return None
    else:
        label = left[~is_shared].tolist()[0]
        cause = f"{left_name} has a row labelled {label!r}, and {right_name} has none"
    raise BayesCardioError(
        f"{cause}. Select the same labels from both, as with .loc, or pass an array "
        "(.to_numpy()) if the rows are already paired by position."
    )


def _has_different_row_dropped(left: pd.Index, right: pd.Index) -> bool:
    """Return whether each index could be their union less one row, as 0, 1, 2 and 0, 2, 3 are."""
    if len(left) <= 1 or left.name != right.name:
        return False
    return len(left.union(right, sort=False)) == len(left) + 1
