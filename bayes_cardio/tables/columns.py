"""Parse a table's cells, and classify its columns as numbers, categories or row labels.

A number may have a decimal point or a decimal comma.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from bayes_cardio.errors import BayesCardioError, format_list

MAX_INTEGER_LENGTH = 18  # characters; a longer integer may overflow int64, so it is read as text

# Fortran writes 1.5D+03, and omits the letter of a three-digit exponent: 1.50000-100.
FORTRAN_EXPONENT = re.compile(r"(?<=\.\d{5})(?=[+-]\d{3}\b)|(?<=\d)[dD](?=[+-]\d)")
FORMULA_ERROR = re.compile(r"#[a-z/0]+[!?]|#n/a", re.I)
MISSING_VALUE = re.compile(r"|[+-]?nan|n/?a|null|none|[-?]|#[a-z/0]+[!?]?", re.I)
UNIT_PATTERN = (
    r"(?:(?:[mckµμun]?(?:s|m|l|g|pa|v)|sec|min|mmhg|dyne?s?|hz|bpm|1)\^?[-\d²³]*+[/*·. ]?)+"
)

_THOUSANDS_SEPARATORS = {".": ",", ",": "."}  # by decimal mark
_MANTISSA = r"(?:\d+|[1-9]\d{{0,2}}(?:[{separator} '’]\d{{3}})+|(?=[{mark}]\d))(?:[{mark}]\d*)?"
_NUMBER_BY_MARK = {
    mark: re.compile(
        rf"[+-]?(?:{_MANTISSA.format(mark=mark, separator=separator)}(?:e[+-]?\d+)?|inf|infinity)",
        re.I,
    )
    for mark, separator in _THOUSANDS_SEPARATORS.items()
}
_TYPOGRAPHY_TO_ASCII = str.maketrans("−–．\u00a0\u202f\u2009", "--.   ")
_AMOUNT = r"[+−-]?[.,]?\d[\d.,]*+(?:e[+-]?\d+)?+"
# Text that is intended as a number: 3 mm, 0.5x, ~2, 1.2 ± 0.1, 1/2, or a formula. Not 01.02.2024.
_QUANTITY = re.compile(
    rf"(?!\d+[.,]\d+[.,]\d+$)[~≈<>≤≥×*$€£']?=? ?{_AMOUNT}"
    rf"(?:\s*[%x×*?°€]|\s+\D\S*|(?=[^\W\d]){UNIT_PATTERN}|-?fold|\s*(?:±|\+/?-)\s*{_AMOUNT}"
    r"|/\d\d?)?|=.+",
    re.I,
)
# 2b and x1 are labels, except in a column that also holds 0.5b or x0.5.
_AFFIXED_NUMBER = re.compile(r"[xo]?\d*[.,]?\d+[^\W\d_]{0,6}", re.I)
_FORMULA_PREFIX = re.compile(r"'*[=+\-@\t\r]")

type _Candidates = dict[str, float]  # a cell's possible values, by decimal mark

# The limits within which a text column counts as categorical. Heuristics that were not fitted.
MAX_CATEGORY_COUNT = 12
MAX_WORDS_PER_CATEGORY = 4

# Patterns over the headings that `_normalise_heading` returns.
_ID_WORD = r"(?:id|uid|uuid|no|nr|num|number|nummer|index|idx|#)"
# Labels that may repeat: one patient or seed can be the source of several rows.
_SOURCE_WORD = r"(?:run|sim|simulation|job|trial|patient|subject|animal|cell|replicate|rep|seed)"
# Labels that identify a single row.
_ITEM_WORD = r"(?:case|sample|row|record|experiment|specimen|obs|observation|serial|label|name)"
_SOURCE_NAME = re.compile(rf"(?:random |rng )?{_SOURCE_WORD}(?: ?(?:{_ID_WORD}|name|label))?")
_ITEM_NAME = re.compile(rf"{_ITEM_WORD}(?: ?{_ID_WORD}| name| label)?|{_ID_WORD}|.+ id|id .+")
# These also name quantities, as in "Reynolds number", so their values must number the rows.
_COUNTER_NAME = re.compile(
    rf".+ {_ID_WORD}|unnamed: 0|i|(?:{_SOURCE_WORD}|{_ITEM_WORD})s"
    r"|iter|iteration|design|(?:design )?point|scenario|config|model|test|exp|(?:run|std) order"
)
_REMARK_NAME = re.compile(
    r"(?:.+ )?(?:notes?|comments?|remarks?|description|date|timestamp|file|filename|path|folder)"
)
_DATE_OR_FILE = re.compile(
    r"\d{1,4}[-/. ](?:\d\d?|[a-z]{3,9})[-/. ]\d{2,4}\b.*|[a-z]{3,9}\.? \d\d?,? \d{4}"
    r"|\d{4}-\d\d|\d\d?:\d\d.*|.*\w\.[a-z][a-z\d]{1,4}|(?:[a-z]:|\.*)[/\\].+",
    re.I,
)


def parse_number(cell: str) -> _Candidates:
    """Return the value of `cell` under each decimal mark, "." or ",", that makes it a number."""
    cell = FORTRAN_EXPONENT.sub("e", cell.translate(_TYPOGRAPHY_TO_ASCII))
    return {
        mark: float(re.sub(f"[{separator} '’]", "", cell).replace(",", "."))
        for mark, separator in _THOUSANDS_SEPARATORS.items()
        if _NUMBER_BY_MARK[mark].fullmatch(cell)
    }


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number in any format that `read` accepts."""
    return bool(_NUMBER_BY_MARK["."].fullmatch(cell) or parse_number(cell))


def is_quantity(cell: str) -> bool:
    """Return whether `cell` is a number, or is intended as one, such as ``3 mm`` or ``~2``."""
    return is_number(cell) or bool(_QUANTITY.fullmatch(cell))


def are_integers(cells: Sequence[str]) -> bool:
    """Return whether every cell consists of digits, with an optional minus sign."""
    return all(cell.removeprefix("-").isdecimal() for cell in cells)


def are_zero_padded(cells: Sequence[str]) -> bool:
    """Return whether the cells are labels such as 001, whose leading zeros must be preserved."""
    width = len(cells[0])
    is_fixed_width = width > 1 and all(len(cell) == width and cell.isdecimal() for cell in cells)
    return is_fixed_width and any(cell[0] == "0" for cell in cells)


def find_decimal_marks(cells: Sequence[str]) -> set[str]:
    """Return the marks, "." or ",", that can only be a decimal mark in at least one cell."""
    text = "".join(cells)
    return {
        mark
        for mark in _THOUSANDS_SEPARATORS
        if mark in text and any(_needs_decimal_mark(cell, mark) for cell in cells)
    }


def read_column(cells: Sequence[str], decimal_marks: set[str]) -> pd.Series:
    """Convert the cells of one column to the type that they are intended to have.

    Args:
        cells: The stripped text of each cell.
        decimal_marks: The decimal marks that the column may use.

    Returns:
        Integers, floats or strings. A numeric column with cells that cannot be parsed has the
        object dtype, and those cells remain text.
    """
    if are_integers(cells):
        if max(map(len, cells)) > MAX_INTEGER_LENGTH:
            return pd.Series(cells, dtype="string")
        return pd.Series(list(map(int, cells)))
    if decimal_marks == {"."} and "_" not in "".join(cells):  # float() reads the label 1_2 as 12
        with suppress(ValueError):
            return pd.Series(list(map(float, cells)))

    counts = Counter(cells)  # labels repeat, so each distinct cell is parsed once
    candidates = {cell: parse_number(cell) for cell in counts}
    present_counts = {cell: n for cell, n in counts.items() if not MISSING_VALUE.fullmatch(cell)}
    if not present_counts and any(map(FORMULA_ERROR.fullmatch, counts)):
        return pd.Series(cells, dtype=object)  # as NaN, they would look like an empty column
    if not _is_numeric_column(present_counts, candidates):
        texts = {cell: unescape_formula(cell) or None for cell in counts}
        return pd.Series([texts[cell] for cell in cells], dtype="string")

    values = _resolve_candidates(candidates, decimal_marks)
    column = pd.Series([values[cell] for cell in cells], dtype=object)
    has_unparsed_cells = any(isinstance(value, str) for value in values.values())
    return column if has_unparsed_cells else column.astype(float)


def escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula (CSV injection)."""
    is_formula = isinstance(cell, str) and _FORMULA_PREFIX.match(cell) and not is_number(cell)
    return f"'{cell}" if is_formula else cell


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `escape_formula` adds."""
    return cell.removeprefix("'") if _FORMULA_PREFIX.match(cell) else cell


def _needs_decimal_mark(cell: str, mark: str) -> bool:
    return mark in cell and list(parse_number(cell)) == [mark]


def _is_numeric_column(counts: dict[str, int], candidates: dict[str, _Candidates]) -> bool:
    """Return whether quantities make up half of the cells, or most of the distinct cells."""
    quantities = {cell for cell in counts if candidates[cell] or _QUANTITY.fullmatch(cell)}
    affixed_numbers = set(filter(_AFFIXED_NUMBER.fullmatch, counts))
    if any("." in cell or "," in cell for cell in affixed_numbers):
        quantities |= affixed_numbers
    quantity_count = sum(counts[cell] for cell in quantities)
    return 2 * quantity_count >= sum(counts.values()) or 2 * len(quantities) > len(counts)


def _resolve_candidates(
    candidates: dict[str, _Candidates], decimal_marks: set[str]
) -> dict[str, float | str]:
    """Return each cell's value: a number, NaN if it is missing, or else the cell's own text.

    An ambiguous cell such as 1,234 is parsed only if other cells show that its comma is a decimal
    mark, or that the column uses thousands separators.
    """
    unambiguous_text = "".join(cell for cell, by_mark in candidates.items() if len(by_mark) == 1)
    uses_thousands_separators = "." in unambiguous_text and "," in unambiguous_text
    values: dict[str, float | str] = {}
    for cell, by_mark in candidates.items():
        numbers = set(by_mark.values())
        if len(numbers) > 1:
            numbers = {
                by_mark[mark] for mark in decimal_marks if mark in cell or uses_thousands_separators
            }
        if len(numbers) == 1:
            values[cell] = numbers.pop()
        elif MISSING_VALUE.fullmatch(cell):
            values[cell] = np.nan
        else:
            values[cell] = cell
    return values


def numeric_columns(table: pd.DataFrame) -> list[str]:
    """List the columns that are intended as numbers, even if some of their cells are mistyped.

    Args:
        table: A table from `read`.

    Returns:
        The column names, without those of `label_columns` and of empty columns.
    """
    label_names = label_columns(table)
    return [
        str(name)
        for name, column in table.items()
        if not isinstance(column.dtype, pd.StringDtype)
        and any(map(pd.notna, column))
        and name not in label_names
    ]


def category_columns(table: pd.DataFrame) -> list[str]:
    """List the text columns with a few repeated values, such as a type of valve.

    Args:
        table: A table from `read`.

    Returns:
        The column names. Row labels, dates, file names, notes and columns with a single value are
        not categories.
    """
    label_names = label_columns(table)
    return [
        str(name)
        for name, column in table.items()
        if isinstance(column.dtype, pd.StringDtype)
        and name not in label_names
        and not _REMARK_NAME.fullmatch(_normalise_heading(str(name)))
        and _has_category_values(column)
    ]


def label_columns(table: pd.DataFrame) -> list[str]:
    """List the columns of run numbers and identifiers, such as `run`, `Cell ID` or `case_no`.

    Both the name and the values must look like labels, since an input can also take 1, 2, 3.

    Args:
        table: A table from `read`.

    Returns:
        The column names.
    """
    return [
        name
        for name, column in table.items()
        if isinstance(name, str) and _is_label_column(name, column)
    ]


def numbers(
    table: pd.DataFrame, columns: Iterable[str] | None = None, gaps: bool = False
) -> pd.DataFrame:
    """Convert columns to finite floats.

    A missing column is an error. So is a missing value or text, named by its file and line.

    Args:
        table: A table from `read`.
        columns: The names of the columns. By default, those of `numeric_columns`.
        gaps: Whether to return NaN for a missing value instead of raising an error.

    Returns:
        The columns, with the table's index and any ``attrs["units"]``.
    """
    source = table.attrs.get("source", "The table")
    names = numeric_columns(table) if columns is None else list(columns)
    missing_names = [name for name in names if name not in table]
    if missing_names:
        raise BayesCardioError(
            f"{source} has no column {format_list(missing_names)}. Its columns are "
            f"{format_list(table.columns)}."
        )

    selection = table[names]
    for name in selection.select_dtypes(exclude="number"):
        selection = selection.assign(**{name: [_convert_cell(cell) for cell in selection[name]]})
    values = selection.to_numpy(float)
    is_invalid = ~np.isfinite(values)
    if gaps:
        is_invalid &= table[names].notna().to_numpy()
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        cause = _describe_invalid_cell(table[names[column]].iloc[row])
        raise BayesCardioError(
            f"{source}, line {table.index[row]}, column {names[column]!r}: {cause}"
        )

    result = pd.DataFrame(values, index=table.index, columns=names, copy=False)
    if "units" in table.attrs:
        result.attrs["units"] = table.attrs["units"]
    return result


def select_columns(
    table: pd.DataFrame, names: Iterable[str], text_names: Collection[str]
) -> pd.DataFrame:
    """Convert the columns `names` as `numbers` does, but leave those in `text_names` as text."""
    names = list(names)
    text_columns = [name for name in names if name in text_names and name in table]
    number_columns = [name for name in names if name not in text_columns]
    return numbers(table, number_columns).join(table[text_columns])[names]


def is_label_name(name: str) -> bool:
    """Return whether `name` is a usual heading for row labels."""
    heading = _normalise_heading(name)
    return bool(_SOURCE_NAME.fullmatch(heading) or _ITEM_NAME.fullmatch(heading))


def _normalise_heading(name: str) -> str:
    """Convert `CellID`, `cell_id` and `Cell-Id.` alike to "cell id"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z#])|[\s_.-]+", " ", name).lower().strip()


def _is_label_column(name: str, column: pd.Series) -> bool:
    heading = _normalise_heading(name)
    if not is_label_name(name):
        return bool(_COUNTER_NAME.fullmatch(heading)) and _is_row_counter(column)
    cells = column.dropna()
    values = pd.to_numeric(cells, errors="coerce")
    if (values.dropna() % 1 != 0).any():  # ID is also an inner diameter
        return False
    if cells.is_unique:
        return True
    is_binary = values.isin([0, 1]).all()
    return bool(_SOURCE_NAME.fullmatch(heading)) and not is_binary


def _is_row_counter(column: pd.Series) -> bool:
    """Return whether the values number the rows from 0 or 1, in any order."""
    values = sorted(pd.to_numeric(column, errors="coerce").dropna())
    if len(values) <= 1:
        return False
    return any(values == list(range(start, start + len(column))) for start in (0, 1))


def _has_category_values(column: pd.Series) -> bool:
    counts = column.value_counts()
    repeated_row_count = counts[counts > 1].sum()
    return (
        2 <= len(counts) <= MAX_CATEGORY_COUNT
        and 2 * repeated_row_count > len(column)
        and all(len(text.split()) <= MAX_WORDS_PER_CATEGORY for text in counts.index)
        and not any(map(_DATE_OR_FILE.fullmatch, counts.index))
    )


def _convert_cell(cell: Any) -> float:
    """Return the cell's number, or NaN if it is missing, ambiguous or not a number."""
    if not isinstance(cell, str):
        return cell if pd.notna(cell) else np.nan
    candidates = set(parse_number(cell).values())
    return candidates.pop() if len(candidates) == 1 else np.nan


def _describe_invalid_cell(cell: Any) -> str:
    if not isinstance(cell, str):
        defect = "missing or NaN" if pd.isna(cell) else "infinite"
        return f"the value is {defect}. Correct it or remove the row."
    if cell.startswith("="):
        return (
            "the formula has no saved result. Open the file in a spreadsheet and save it again, "
            "or enter the numbers."
        )
    if FORMULA_ERROR.fullmatch(cell):
        return f"the formula failed with {cell}. Correct it or remove the column."
    if candidates := parse_number(cell):
        alternatives = " or ".join(f"{value:g}" for value in candidates.values())
        return (
            f"{cell!r} could be {alternatives}. "
            "Save the table with commas between cells, decimal points and no thousands separators."
        )
    return f"{cell[:40]!r} is not a number. Write the number alone, or remove the row."
