"""Read a table of unknown delimiter, decimal mark and header, and write spreadsheet-safe CSV."""

import csv
from contextlib import suppress
from itertools import islice, takewhile
from os import PathLike
from typing import IO, Any

import numpy as np
import pandas as pd

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio.errors import BayesCardioError, require
from bayes_cardio.io.files import FilePath, write_atomically
from bayes_cardio.tables.columns import (
    FORTRAN_EXPONENT,
    are_integers,
    are_zero_padded,
    escape_formula,
    find_decimal_marks,
    read_column,
)
from bayes_cardio.tables.layout import (
    Layout,
    create_ragged_row_error,
    find_layout,
    find_summary_lines,
    is_statistic_label,
    is_summary_label,
)
from bayes_cardio.tables.lines import (
    Lines,
    Rows,
    find_delimiter,
    read_lines,
    select_content_lines,
    split_cells,
)

SAMPLE_LINE_COUNT = 80  # the leading lines that determine the delimiter and layout; a heuristic
BLOCK_SIZE_DIVISOR = 32  # shrinks the fast path's blocks, since a block may be parsed twice
MAX_EXACT_INTEGER = 2**53  # float64 cannot represent every integer beyond this


def read(path: FilePath) -> pd.DataFrame:
    """Read a table from UTF-8 text or an xlsx workbook.

    Cells may be separated by commas, semicolons, tabs or spaces, and may have decimal commas.
    Titles, comments, empty rows and summary rows, such as a mean or an SD, are skipped. Without a
    header, columns are named ``column_1``, ``column_2`` and so on.

    Args:
        path: The file to read.

    Returns:
        The table, whose index, ``line``, is each row's line number in the file. A row of units
        is in ``attrs["units"]``. Text stays text and missing values are NaN: pass the table to
        `numbers` for the columns that must be numeric.
    """
    return parse_lines(read_lines(path), path)


def write(table: pd.DataFrame, target: FilePath | IO[str]) -> None:
    """Write a table as CSV.

    Text that a spreadsheet would run as a formula gets a leading apostrophe, which `read` removes.

    Args:
        table: The table. Its index is written unless it only numbers the rows or lines.
        target: A text stream, or a path that is replaced atomically.
    """
    is_row_counter = table.index.names in ([None], ["line"]) and table.index.dtype.kind in "iu"
    if not is_row_counter:
        table = table.reset_index(allow_duplicates=True)
    table = table.apply(_escape_column).rename(columns=escape_formula)
    if isinstance(target, str | PathLike):
        with write_atomically(target) as temporary_path:
            table.to_csv(temporary_path, index=False)
    else:
        table.to_csv(target, index=False, lineterminator="\n")


def parse_lines(lines: Lines, source: FilePath) -> pd.DataFrame:
    """Parse `lines` into a table as `read` does. `source` names them in error messages."""
    sample = dict(islice(select_content_lines(lines), SAMPLE_LINE_COUNT))
    preamble = takewhile(lambda number: number not in sample, lines)
    comments = {number: lines[number][1:] for number in preamble if lines[number].startswith("#")}
    try:
        delimiter = find_delimiter(sample)
        layout = find_layout(
            split_cells(sample, delimiter), split_cells(comments, delimiter), source
        )
        table = _parse_body(lines, delimiter, layout, source)
        summary_lines = set(find_summary_lines(table, source))
        if summary_lines:  # parse again, since their labels affect the columns' types
            lines = {number: line for number, line in lines.items() if number not in summary_lines}
            table = _parse_body(lines, delimiter, layout, source)
    except csv.Error as error:
        raise BayesCardioError(f"{source}, {error}. Check its quotation marks.") from error

    table = table.rename_axis("line")
    table.attrs = {"source": str(source), "header": bool(layout.header)}
    if layout.units:
        table.attrs["units"] = layout.units
    return table


def _parse_body(lines: Lines, delimiter: str, layout: Layout, source: FilePath) -> pd.DataFrame:
    table = _parse_numeric_body(lines, delimiter, layout)
    if table is not None:
        return table
    body = {n: line for n, line in select_content_lines(lines) if n >= layout.first_line}
    rows = _select_data_rows(split_cells(body, delimiter, strict=True), delimiter, layout, source)
    return _parse_rows(rows, delimiter, layout)


def _parse_numeric_body(lines: Lines, delimiter: str, layout: Layout) -> pd.DataFrame | None:
    """Parse a body of plain numbers quickly with `numpy.loadtxt`, or return None for any other."""
    width = len(layout.names)
    sample_columns = list(zip(*layout.sample_rows, strict=False))[:width]  # of the shortest row
    if delimiter == ";" or len(sample_columns) < width or "" in layout.header[:width]:
        return None

    start = sum(1 for _ in takewhile(lambda number: number < layout.first_line, lines))
    texts = list(lines.values())[start:]
    separator = None if delimiter == " " else delimiter
    values = np.empty((len(texts), width))
    for rows in iterate_row_blocks(len(texts), BLOCK_SIZE_DIVISOR * width):
        block = _parse_numeric_block(texts[rows], separator)
        if block is None or block.shape[1] != width:
            return None
        values[rows] = block
    line_numbers = np.fromiter(lines, int)[start:]
    table = pd.DataFrame(values, index=line_numbers, columns=layout.names, copy=False)

    for index, (name, cells) in enumerate(zip(layout.names, sample_columns, strict=True)):
        if are_zero_padded(cells):
            labels = [text.split(separator, index + 1)[index].strip() for text in texts]
            table[name] = pd.array(labels, dtype="string")
        elif are_integers(cells):
            if not (table[name].abs() < MAX_EXACT_INTEGER).all():
                return None
            if (table[name] % 1 == 0).all():
                table[name] = table[name].astype(np.int64)
    return table


def _parse_numeric_block(texts: list[str], separator: str | None) -> Array | None:
    """Parse lines as they are, or else with Fortran's exponents converted. None if both fail."""
    if separator and texts[0].rstrip("\n").endswith(separator):
        texts = [text.rstrip(separator + "\n") for text in texts]
    converted_texts = (FORTRAN_EXPONENT.sub("e", text) for text in texts)
    for block in (texts, converted_texts):
        with suppress(ValueError):
            return np.loadtxt(block, delimiter=separator, comments=None, ndmin=2)
    return None


def _select_data_rows(rows: Rows, delimiter: str, layout: Layout, source: FilePath) -> Rows:
    """Drop repeated headers and ragged summary rows, and fit the other rows to the table's width.

    A ragged row is an error, unless it is too short and its label may name a statistic.
    """
    width = len(layout.names)
    min_width = width if delimiter == " " else layout.numeric_indices[-1] + 1
    data_rows = {}
    for line_number, row in rows.items():
        if row == layout.header:
            continue
        has_extra_cells = any(row[width:])
        if has_extra_cells or len(row) < min_width:
            label = next(filter(None, row), "")
            if is_summary_label(label):
                continue
            if has_extra_cells or not is_statistic_label(label):
                raise create_ragged_row_error(
                    source, line_number, row, "the table has", layout.names
                )
        data_rows[line_number] = row if len(row) == width else (row + [""] * width)[:width]
    require(data_rows, f"{source} has no rows below its header. Check that the export finished.")
    return data_rows


def _parse_rows(rows: Rows, delimiter: str, layout: Layout) -> pd.DataFrame:
    """Convert rows of equal width to typed columns, omitting empty columns without a heading."""
    cells_by_name = dict(zip(layout.names, zip(*rows.values(), strict=True), strict=True))
    column_marks = {name: find_decimal_marks(cells) for name, cells in cells_by_name.items()}
    default_mark = "," if delimiter == ";" else "."
    table_marks = set().union(*column_marks.values()) or {default_mark}

    columns: dict[str, Any] = {}
    for index, (name, cells) in enumerate(cells_by_name.items()):
        heading = layout.header[index] if layout.header else None
        is_row_index = index == 0 and heading == "" and all(cells)  # as pandas and R write it
        if is_row_index or are_zero_padded(cells):
            columns[name] = pd.array(cells, dtype="string")
        elif heading or any(cells):
            columns[name] = read_column(cells, column_marks[name] or table_marks)
    return pd.DataFrame(columns).set_axis(list(rows))


def _escape_column(column: pd.Series) -> pd.Series:
    return column if column.dtype.kind in "biuf" else column.map(escape_formula)
