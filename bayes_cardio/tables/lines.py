"""Read the lines of a text file or an xlsx workbook, and split them into cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from io import StringIO
from itertools import chain
from pathlib import Path
from typing import Any, TextIO
from zipfile import BadZipFile, ZipFile

from bayes_cardio.errors import BayesCardioError, require, warn
from bayes_cardio.findings import FindingType, Severity
from bayes_cardio.io.files import FilePath, expand_path
from bayes_cardio.tables.columns import is_quantity, parse_number

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
SHEET_SAMPLE_ROW_COUNT = 50  # the leading rows in which a sheet must have a number; a heuristic
UNCOMPUTED_FORMULA = "=?"  # the text of a formula whose result was never saved

MULTIPLE_SHEETS = FindingType(
    "multiple_sheets",
    Severity.WARNING,
    "{path} has several sheets of numbers. Only the first, {sheet!r}, was read.",
)

# Bare delimiters, a code fence, Excel's delimiter hint, or a comment (but not #N/A or #12).
_NO_CONTENT = re.compile(r'[\s,;"]*+$|```|sep=|#+(?:\s|$)')

# Both are keyed by line number, so that an error can name the line.
type Lines = dict[int, str]
type Rows = dict[int, list[str]]
type _Sheet = list[tuple[Any, ...]]  # rows of openpyxl's cells


def read_lines(path: FilePath) -> Lines:
    """Read the non-blank lines of a file. A workbook's rows become tab-separated lines."""
    try:
        with _open_as_text(expand_path(path)) as file:
            lines = {n: line for n, line in enumerate(file, start=1) if not line.isspace()}
    except OSError as error:
        raise BayesCardioError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (UnicodeDecodeError, BadZipFile, KeyError) as error:
        raise BayesCardioError(
            f"{path} is neither UTF-8 text nor an xlsx workbook. Save it as CSV UTF-8 or as xlsx."
        ) from error
    require(lines, f"{path} is empty. Check that the run or the export finished.")
    return lines


def select_content_lines(lines: Lines) -> Iterator[tuple[int, str]]:
    """Yield (line number, text) for the lines that are not comments, markup or bare delimiters."""
    return ((number, line) for number, line in lines.items() if not _NO_CONTENT.match(line))


def split_cells(lines: Lines, delimiter: str, strict: bool = False) -> Rows:
    """Split lines into stripped cells.

    Args:
        lines: The lines, by line number.
        delimiter: The character between cells. A space stands for any run of spaces and tabs.
        strict: Whether malformed quoting raises a `csv.Error`.

    Returns:
        The rows, by the number of their first line. A quoted cell may span lines.
    """
    texts: Iterable[str] = lines.values()
    if delimiter == " ":
        texts = (line.replace("\t", " ").strip() + "\n" for line in texts)
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line_numbers = list(lines)
    rows = {}
    row_start = 0
    try:
        for cells in reader:
            rows[line_numbers[row_start]] = [cell.strip() for cell in cells]
            row_start = reader.line_num
    except csv.Error as error:
        raise csv.Error(f"line {line_numbers[row_start]}: {error}") from error
    return rows


def find_delimiter(sample: Lines) -> str:
    """Find the first delimiter that splits a number off at least a third of the lines with digits.

    The candidates are a tab, a semicolon and a comma, and the fallback is a space.
    """
    lines_with_digits = {number: line for number, line in sample.items() if re.search(r"\d", line)}
    candidates = "\t;" if _has_decimal_commas(sample) else "\t;,"
    for delimiter in candidates:
        rows = split_cells(lines_with_digits, delimiter).values()
        split_count = sum(len(row) > 1 and any(map(is_quantity, row)) for row in rows)
        if split_count and 3 * split_count >= len(rows):
            return delimiter
    return " "


def _has_decimal_commas(sample: Lines) -> bool:
    """Return whether all commas lie within numbers, and some line shows that they do not delimit.

    A line shows that if it has no comma, or has several whitespace-separated tokens.
    """
    token_rows = [line.split() for line in sample.values()]
    comma_tokens = (token for token in chain(*token_rows) if "," in token)
    if not all("," in parse_number(token) for token in comma_tokens):
        return False
    return any(len(tokens) > 1 or "," not in tokens[0] for tokens in token_rows)


def _open_as_text(path: Path) -> TextIO:
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return StringIO(_convert_workbook_to_text(path))
    return path.open(encoding="utf-8-sig")


def _convert_workbook_to_text(path: Path) -> str:
    """Convert the first sheet that has numbers to tab-separated text."""
    sheets = _read_workbook(path)
    numeric_sheet_names = [
        name
        for name, rows in sheets.items()
        if any(map(is_quantity, chain(*rows[:SHEET_SAMPLE_ROW_COUNT])))
    ]
    sheet_name = next(iter(numeric_sheet_names or sheets))
    if len(numeric_sheet_names) > 1:
        warn(MULTIPLE_SHEETS.create(path=str(path), sheet=sheet_name))

    rows = sheets[sheet_name]
    width = max(map(len, rows), default=0)
    buffer = StringIO()
    writer = csv.writer(buffer, delimiter="\t", lineterminator="\n")
    writer.writerows(row + [""] * (width - len(row)) for row in rows)
    return buffer.getvalue()


def _read_workbook(path: Path) -> dict[str, list[list[str]]]:
    """Read the text of every cell, by sheet name."""
    result_sheets = _load_sheets(path, data_only=True)
    formula_sheets = _load_sheets(path, data_only=False)
    with ZipFile(path) as archive:
        needs_calculation = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
    return {
        name: _format_sheet(result_sheets[name], formula_sheets[name], needs_calculation)
        for name in result_sheets
    }


def _load_sheets(path: Path, data_only: bool) -> dict[str, _Sheet]:
    from openpyxl import load_workbook  # slow to import, and most tables are text

    with closing(load_workbook(path, read_only=True, data_only=data_only)) as workbook:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some writers record an incorrect size
        return {sheet.title: list(sheet.rows) for sheet in workbook.worksheets}


def _format_sheet(results: _Sheet, formulas: _Sheet, needs_calculation: bool) -> list[list[str]]:
    """Format each cell's saved result, or `UNCOMPUTED_FORMULA` for a formula without one."""
    rows = [list(zip(*row_pair, strict=True)) for row_pair in zip(results, formulas, strict=True)]
    # XlsxWriter saves 0 as the result of every formula.
    has_placeholder_results = needs_calculation and not any(
        result.value for result, formula in chain(*rows) if formula.data_type == "f"
    )

    def format_cell(result: Any, formula: Any) -> str:
        is_unsaved = result.value is None and result.data_type == "n"  # unlike the empty string
        if formula.data_type == "f" and (is_unsaved or has_placeholder_results):
            return UNCOMPUTED_FORMULA
        if result.value is None:
            return ""
        return " ".join(str(result.value).split())

    return [[format_cell(result, formula) for result, formula in row] for row in rows]
