"""Format numbers and tables as text, identically for the terminal and the report."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_cardio.surrogates.linear import format_method_name

# Between these magnitudes a number is shown as an integer. The first rounds to 100.
MIN_INTEGER_MAGNITUDE = 99.95
MAX_INTEGER_MAGNITUDE = 1e6
MAX_FOUR_DIGIT_VALUE = 1.1  # ratios and R-hat differ between 1 and this


class FormattedTable(NamedTuple):
    """A table as text. `is_numeric` has an entry for each column."""

    headings: list[str]
    rows: list[list[str]]
    is_numeric: list[bool]


def format_fit_name(name: object) -> str:
    """Return "RVM" for "rvm" and so on, and any other fit's name unchanged."""
    return format_method_name(str(name))


def format_value(value: object) -> str:
    """Format `value` for display, to at least 3 significant digits. CSV files keep every digit."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return ", ".join(map(format_value, value))
    if value is None or pd.isna(value) is True:
        return "–"
    if isinstance(value, float | np.floating):
        return _format_float(float(value))
    return str(value)


def format_table(table: pd.DataFrame) -> FormattedTable:
    """Format each cell of `table`, with its index as `flatten_index` gives it."""
    table = flatten_index(table)
    return FormattedTable(
        [str(name) for name in table.columns],
        [list(map(format_value, row)) for row in table.itertuples(index=False)],
        [pd.api.types.is_numeric_dtype(dtype) for dtype in table.dtypes],
    )


def flatten_index(table: pd.DataFrame) -> pd.DataFrame:
    """Move the index to the leading columns, unless it only numbers the rows."""
    if table.index.names == [None] and pd.api.types.is_integer_dtype(table.index):
        return table
    names = [name or "name" for name in table.index.names]
    return table.reset_index(names=names, allow_duplicates=True)


def _format_float(value: float) -> str:
    if value == 0:  # of either sign
        return "0"
    if MIN_INTEGER_MAGNITUDE <= abs(value) < MAX_INTEGER_MAGNITUDE:
        return f"{value:,.0f}"
    if 1 <= value < MAX_FOUR_DIGIT_VALUE:
        return f"{value:.3f}"
    return f"{value:#.3g}"
