"""Infer the role of each row of a table: title, header, units, data or summary statistic."""

import re
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, groupby, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_cardio._utils.arrays import Array
from bayes_cardio.errors import BayesCardioError, format_list, require
from bayes_cardio.io.files import FilePath
from bayes_cardio.tables.columns import (
    MISSING_VALUE,
    UNIT_PATTERN,
    is_label_name,
    is_number,
    is_quantity,
    parse_number,
    unescape_formula,
)
from bayes_cardio.tables.lines import Rows

# All these thresholds are heuristics that were not fitted.
MAX_UNIT_LENGTH = 24  # characters in a cell of the row of units
MAX_LABEL_LENGTH = 39  # characters in the label of a summary row
MIN_SUMMARISED_ROWS = 3  # with fewer, a run equals a statistic of the others by chance too often
MAX_UNLABELLED_ROWS = 8  # the longest block of unlabelled summary rows that is searched for
MAX_MATCH_PROBABILITY = 1e-4  # unlabelled rows are summaries if a chance match is less likely
MIN_DISTINCTIVE_DIGITS = 3  # a value with fewer significant digits is a round number
RANGE_TO_TOLERANCE_RATIO = 30  # a value's rounding error is at most its column's range over this
RELATIVE_TOLERANCE = 1e-12  # for the floating-point error of a statistic

_UNIT = re.compile(rf"-|%|units?|[\[(].*[\])]|{UNIT_PATTERN}", re.I)
_TIME_NAME = re.compile(r"(?:t|time|step)(?:[\W_].*)?", re.I)

# The labels of each statistic. The first match counts, so "std err" must precede "std".
_STATISTIC_PATTERNS = {
    "standard_error": r"sem?|s\.e\.(?:m\.)?|(?:std\.?|standard) ?err(?:or)?",
    "sd": r"sd|s\.d|std|(?:std?\.?|standard)[ _]?dev(?:iation|\.?[sp])?",
    "variance": r"var(?:iance)?",
    "mean": r"mean|average|avg",
    "sum": r"(?:sub)?totals?|sum",
    "median": r"median|^50%$",
    "lower_quartile": r"^(?:q1|25%)$",
    "upper_quartile": r"^(?:q3|75%)$",
    "min": r"min(?:imum)?",
    "max": r"max(?:imum)?",
    "range": r"range",
    "count": r"^n$|count",
    "other": (  # recognised, but never computed
        r"^[\d.]+%$|cv|iqr|ci|mode|skew(?:ness)?|kurt(?:osis)?|percentile|quartile|unique|^top$|freq"
    ),
}
_WORD_TEMPLATE = r"(?i)(?<![^\W_])(?:{})(?![^\W_])"
_STATISTIC_LABEL = re.compile(_WORD_TEMPLATE.format("|".join(_STATISTIC_PATTERNS.values())))
# Unlike "max", "N" or "50%", these labels hardly ever name a run.
_SUMMARY_LABEL = re.compile(
    r"(?:grand |overall |sub)?(?:totals?|sum|mean|average|avg|median|sd|sem|std|variance"
    r"|(?:std?\.?|standard)[ _]?(?:dev(?:iation)?|err(?:or)?))\.?(?: ?(?:±.*|\(.*\)))?:?",
    re.I,
)


@dataclass(frozen=True)
class Layout:
    """The structure of a table, as inferred from its first rows.

    Attributes:
        names: The name of each column.
        header: The header's cells as written, or an empty list if the file has no header.
        first_line: The line number of the first data row.
        numeric_indices: The indices of the columns that mostly hold numbers, in increasing order.
        sample_rows: The first data rows.
        units: The units in a row below the header, by column name.
    """

    names: list[str]
    header: list[str]
    first_line: int
    numeric_indices: list[int]
    sample_rows: list[list[str]]
    units: dict[str, str]


class _Body(NamedTuple):
    """The shape of the data rows, before the header is known."""

    numeric_lines: list[int]  # the line numbers of the rows with a number
    first_line: int  # of the first row with numbers in most of the numeric columns
    numeric_indices: set[int]
    width: int  # the most common number of cells
    label_patterns: set[str]  # the first cells of typical rows, with their digits masked


class _Header(NamedTuple):
    cells: list[str]
    last_line: int  # the data rows follow this line
    unit_cells: list[str]


def find_layout(rows: Rows, comments: Rows, source: FilePath) -> Layout:
    """Find the header and the first data row among titles, units and comments.

    Args:
        rows: The first rows of the file, by line number.
        comments: The comment lines that precede them, split into cells.
        source: The name of the file in error messages.
    """
    rows = _drop_summaries_above_header(rows)
    body = _find_body(rows, source)
    header = _find_header(rows, comments, body, source)
    data_rows = {number: row for number, row in rows.items() if number > header.last_line}
    sample_rows = list(data_rows.values())

    column_count = max(map(_count_used_cells, [header.cells, *sample_rows]))
    headings = [unescape_formula(cell) for cell in header.cells] or [""] * body.width
    names = [
        heading or f"column_{number}"
        for number, heading in enumerate(headings[:column_count], start=1)
    ]
    duplicates = [name for name, count in Counter(names).items() if count > 1]
    require(
        not duplicates,
        f"{source}, line {header.last_line}: more than one column is named "
        f"{format_list(duplicates)}. Rename them.",
    )
    first_line = min(data_rows, default=header.last_line + 1)
    named_units = zip(names, header.unit_cells, strict=False)
    units = {name: cell.strip("[]()") for name, cell in named_units if cell}
    return Layout(names, header.cells, first_line, sorted(body.numeric_indices), sample_rows, units)


@np.errstate(over="ignore", invalid="ignore")  # the values of a diverged run match no statistic
def find_summary_lines(table: pd.DataFrame, source: FilePath) -> list[int]:
    """Return the line numbers of the rows of `table` that hold statistics of its other rows."""
    text_table = table.select_dtypes(exclude="number")
    columns = [
        pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
        for _, column in table.items()
        if not isinstance(column.dtype, pd.StringDtype)
    ]
    labels = _find_statistic_labels(text_table)
    is_summary = _find_labelled_summaries(columns, labels, table.index, source)
    if is_summary.any():
        _check_rows_below_summaries(text_table, is_summary, source)
        columns = [column[~is_summary] for column in columns]

    other_lines = table.index[~is_summary]
    row_count = len(other_lines)
    trailing_count = _count_trailing_summaries(columns, row_count)
    leading_count = _count_trailing_summaries([column[::-1] for column in columns], row_count)
    unlabelled_lines = [*other_lines[:leading_count], *other_lines[row_count - trailing_count :]]
    return sorted([*table.index[is_summary], *unlabelled_lines])


def is_statistic_label(cell: str) -> bool:
    """Return whether `cell` names a statistic, and so could label a summary row."""
    return len(cell) <= MAX_LABEL_LENGTH and bool(_STATISTIC_LABEL.search(cell))


def is_summary_label(cell: str) -> bool:
    """Return whether `cell` is a label such as Mean or SD, which hardly ever names a run."""
    return bool(_SUMMARY_LABEL.fullmatch(cell))


def create_ragged_row_error(
    source: FilePath, line_number: int, row: list[str], reference: str, names: list[str]
) -> BayesCardioError:
    """Create the error for a row whose length differs from that of `names`.

    `reference` is the clause that introduces the expected length, such as "the table has".
    """
    return BayesCardioError(
        f"{source}, line {line_number} has {len(row)} values, but {reference} {len(names)} "
        "columns. Give every row one value for each column, and quote text that contains the "
        "delimiter."
    )


# The header


def _drop_summaries_above_header(rows: Rows) -> Rows:
    """Drop rows such as ``Mean,1.5,2`` above the header, which look like the first data row."""
    summary_width = 0
    for line_number, row in rows.items():
        cells = [cell for cell in row if cell]
        if any(map(is_number, cells)):
            if not is_statistic_label(cells[0]):
                break
            summary_width = max(summary_width, len(cells))
        elif summary_width and len(cells) >= max(summary_width - 1, 2):
            return {number: row for number, row in rows.items() if number >= line_number}
    return rows


def _find_body(rows: Rows, source: FilePath) -> _Body:
    has_numbers = any(map(is_number, chain(*rows.values())))
    is_value = is_number if has_numbers else is_quantity
    value_indices = {}
    for line_number, row in rows.items():
        if indices := {index for index, cell in enumerate(row) if is_value(cell)}:
            value_indices[line_number] = indices
    numeric_lines = list(value_indices)
    require(
        numeric_lines,
        f"{source} has no rows of numbers. Check that the run or the export finished.",
    )

    # Titles may contain numbers too, so only the later half of the rows counts as typical.
    typical_lines = numeric_lines[len(numeric_lines) // 2 :]
    value_counts = Counter(chain.from_iterable(value_indices[line] for line in typical_lines))
    numeric_indices = {
        index for index, count in value_counts.items() if 2 * count >= len(typical_lines)
    } or set(value_counts)
    data_lines = (
        line
        for line, indices in value_indices.items()
        if 2 * len(indices & numeric_indices) > len(numeric_indices)
    )
    return _Body(
        numeric_lines=numeric_lines,
        first_line=next(data_lines, numeric_lines[0]),
        numeric_indices=numeric_indices,
        width=Counter(len(rows[line]) for line in typical_lines).most_common(1)[0][0],
        label_patterns={_mask_digits(rows[line][0]) for line in typical_lines} - {""},
    )


def _find_header(rows: Rows, comments: Rows, body: _Body, source: FilePath) -> _Header:
    first_line = body.first_line
    preamble = {number: row for number, row in rows.items() if number < first_line}
    candidates = [number for number, row in preamble.items() if _can_be_header(row, body)]
    if candidates:
        # Among equal scores, the row nearest to the data wins.
        header_line = max(candidates, key=lambda line: (*_score_header(rows[line], body), line))
        return _attach_units(preamble, header_line)

    later_rows = [rows[line] for line in body.numeric_lines if line > first_line]
    if _is_numeric_header(rows[first_line], later_rows, source):
        return _Header(rows[first_line], first_line, [])

    if preamble:
        last_line = max(preamble)
        is_title = sum(map(bool, preamble[last_line])) <= 1
        if not is_title:
            raise create_ragged_row_error(
                source, first_line, rows[first_line], f"line {last_line} names", preamble[last_line]
            )

    # numpy.savetxt writes its header as a comment.
    comment_line = max((number for number in comments if number < first_line), default=0)
    comment = comments.get(comment_line, [])
    return _Header(comment if len(comment) == body.width else [], first_line - 1, [])


def _can_be_header(row: list[str], body: _Body) -> bool:
    """Return whether `row` spans the numeric columns, names most of them, and is not a title."""
    if len(row) <= max(body.numeric_indices):
        return False
    # The first column is exempt, since a column of row labels often has no heading.
    unnamed_count = sum(not row[index] for index in body.numeric_indices if index > 0)
    return 2 * unnamed_count < len(body.numeric_indices) and any(row[1:] or row)


def _score_header(row: list[str], body: _Body) -> tuple[int, ...]:
    """Score a candidate header. A row with a run's label, or with quantities, is a failed run."""
    names = {cell for cell in row if not MISSING_VALUE.fullmatch(cell) and not is_number(cell)}
    return (
        not any(row[body.width :]),
        not _is_unit_row(row),
        len(names),
        _mask_digits(row[0]) not in body.label_patterns,
        -sum(map(is_quantity, row)),
    )


def _attach_units(preamble: Rows, header_line: int) -> _Header:
    """Return the header at `header_line`, with the last of any rows of units directly below it."""
    header = _Header(preamble[header_line], header_line, [])
    for line_number, row in preamble.items():
        if line_number <= header_line:
            continue
        if not _is_unit_row(row):
            break
        header = _Header(header.cells, line_number, row)
    return header


def _is_unit_row(row: list[str]) -> bool:
    cells = [cell for cell in row if cell]
    return bool(cells) and all(
        len(cell) <= MAX_UNIT_LENGTH and _UNIT.fullmatch(cell) for cell in cells
    )


def _is_numeric_header(row: list[str], later_rows: list[list[str]], source: FilePath) -> bool:
    """Return whether `row` is a header such as ``cell,0,0.5,1`` or pandas' default ``0,1,2``."""
    if not later_rows:
        return False
    is_default_header = len(row) > 1 and row == [str(index) for index in range(len(row))]
    if is_default_header or row[:2] == ["", "0"]:
        return True

    label = row[0]
    later_labels = [later_row[0] for later_row in later_rows]
    if is_number(label) or (label and MISSING_VALUE.fullmatch(label)):
        return False
    if _mask_digits(label) in set(map(_mask_digits, later_labels)):  # as r0 above r1
        return False
    is_above_numbers = label and all(map(is_number, later_labels))
    if is_above_numbers or is_label_name(label) or _TIME_NAME.fullmatch(label):
        return True

    # A header of times or doses increases, and lies far outside the range of the values below it.
    values = {index: _parse_value(cell) for index, cell in enumerate(row) if is_number(cell)}
    if any(earlier >= later for earlier, later in pairwise(values.values())):
        return False
    outlier_count = sum(_is_outlier(value, later_rows, index) for index, value in values.items())
    require(
        outlier_count == 0 or 2 * outlier_count > len(values) >= 3,
        f"{source}: the row that starts with {label!r} could be the header or a run. Add a header "
        "above it, or, if it is the header, name its first column 'id'.",
    )
    return outlier_count > 0


def _is_outlier(value: float, rows: list[list[str]], column_index: int) -> bool:
    cells = [row[column_index] for row in rows if column_index < len(row)]
    column = [_parse_value(cell) for cell in cells if is_number(cell)]
    low = min(column, default=value)
    high = max(column, default=value)
    margin = max(high - low, abs(low), abs(high))
    return not low - margin <= value <= high + margin


def _count_used_cells(row: list[str]) -> int:
    """Count the cells up to the last one that is not empty."""
    return max((number for number, cell in enumerate(row, start=1) if cell), default=0)


def _mask_digits(label: str) -> str:
    return re.sub(r"\d+", "0", label)


def _parse_value(cell: str) -> float:
    return next(iter(parse_number(cell).values()))


# Summary rows


def _find_statistic_labels(text_table: pd.DataFrame) -> dict[int, str]:
    """Find the first cell of each row that names a statistic, and is not a category like Y or N."""
    labels: dict[int, str] = {}
    for _, column in text_table.items():
        cells = column.tolist()
        rare_cells = (
            cell for cell, count in Counter(cells).items() if count == 1 or 3 * count < len(cells)
        )
        names = {cell for cell in rare_cells if isinstance(cell, str) and is_statistic_label(cell)}
        repeats_previous = column.eq(column.shift()).fillna(False)
        names -= set(column[repeats_previous])
        for row, cell in enumerate(cells):
            if cell in names:
                labels.setdefault(row, cell)
    return labels


def _find_labelled_summaries(
    columns: list[Array], labels: dict[int, str], line_numbers: pd.Index, source: FilePath
) -> Array:
    """Mark each block of labelled rows in which some row equals the statistic that it names."""
    row_count = len(line_numbers)
    is_summary = np.zeros(row_count, bool)
    if len(labels) in (0, row_count):
        return is_summary
    run_rows = [row for row in range(row_count) if row not in labels]
    blocks = [list(rows) for _, rows in groupby(range(row_count), lambda row: row in labels)]
    label_counts = Counter(labels.values())

    for index, block in enumerate(blocks):
        if block[0] not in labels:
            continue
        # A block summarises the runs before or after it or, at either end, all the runs.
        is_last = index == len(blocks) - 1
        groups = blocks[max(index - 1, 0) : index] + blocks[index + 1 : index + 2]
        if is_last or index == 0:
            groups.append(run_rows)
        if any(_matches_label(labels[row], columns, row, rows) for row in block for rows in groups):
            is_summary[block] = True
            continue

        likely_rows = [
            row for row in block if is_summary_label(labels[row]) and label_counts[labels[row]] == 1
        ]
        is_footer = is_last and likely_rows == block
        if likely_rows and not is_footer and len(run_rows) > 2 * MIN_SUMMARISED_ROWS:
            row = likely_rows[0]
            raise BayesCardioError(
                f"{source}, line {line_numbers[row]} is labelled {labels[row]!r}, but its "
                "values do not show whether it is a summary or a run. Remove the row, or rename it."
            )
        # Final rows with such labels are summaries that are rounded or out of date.
        while is_last and block and block[-1] in likely_rows:
            is_summary[block.pop()] = True
    return is_summary


def _matches_label(label: str, columns: list[Array], row: int, run_rows: list[int]) -> bool:
    """Return whether each value in `row` is the statistic of `run_rows` that `label` names."""
    statistic = next(
        name
        for name, pattern in _STATISTIC_PATTERNS.items()
        if re.search(_WORD_TEMPLATE.format(pattern), label)
    )
    is_centre_point = True  # the centre point of a design equals the mean too, but is a run
    for column in columns:
        value = column[row]
        if not np.isfinite(value):
            continue
        sample = _select_finite(column[run_rows])
        if statistic not in _find_matching_statistics(value, sample):
            return False
        is_centre_point = is_centre_point and _is_midrange(value, sample)
    return not is_centre_point


def _check_rows_below_summaries(
    text_table: pd.DataFrame, is_summary: Array, source: FilePath
) -> None:
    """Reject an unfamiliar label below the last summary row, which may be an unknown statistic."""
    last_summary = np.flatnonzero(is_summary)[-1]
    if is_summary[-1] or is_summary[: last_summary + 1].all():
        return
    stems = text_table.iloc[:, 0].map(lambda cell: re.sub(r"[\d.]+|nan|<NA>", "", str(cell)))
    later_stems = stems.iloc[last_summary + 1 :]
    unfamiliar_stems = later_stems[~later_stems.isin(stems.iloc[:last_summary])]
    if len(unfamiliar_stems):
        raise BayesCardioError(
            f"{source}, line {unfamiliar_stems.index[0]} follows summary rows, and could be "
            "another summary or a run. Remove the summary rows."
        )


def _count_trailing_summaries(columns: list[Array], row_count: int) -> int:
    """Count the final rows that match statistics of the others too closely to do so by chance."""
    max_count = min(MAX_UNLABELLED_ROWS, row_count - MIN_SUMMARISED_ROWS)
    for summary_count in range(max_count, 0, -1):
        run_count = row_count - summary_count
        probability = 1.0
        for row in range(run_count, row_count):
            probability *= _estimate_match_probability(columns, row, run_count)
            if probability == np.inf:
                break
        if probability < MAX_MATCH_PROBABILITY:
            return summary_count
    return 0


def _estimate_match_probability(columns: list[Array], row: int, run_count: int) -> float:
    """Estimate the probability that a run matches one statistic in all columns, as `row` does.

    The statistic is that of the first `run_count` rows. The result is infinite if `row` matches
    none.
    """
    probability = 1.0
    statistics = set(_STATISTIC_PATTERNS)
    has_values = False
    for column in columns:
        value = column[row]
        if not np.isfinite(value):
            continue
        has_values = True
        sample = _select_finite(column[:run_count])
        statistics &= _find_matching_statistics(value, sample)
        if not statistics:
            return np.inf
        sd = sample.std()
        if sd and _is_distinctive(value, sample):
            probability *= 2 * _estimate_rounding_error(value, sample) / sd
    return probability if has_values else np.inf


def _find_matching_statistics(value: float, sample: Array) -> set[str]:
    """Return the names of the statistics of `sample` that equal `value` up to its rounding."""
    if len(sample) < MIN_SUMMARISED_ROWS:
        return set()
    tolerance = _estimate_rounding_error(value, sample)
    return {name for name, exact in _compute_statistics(sample) if abs(value - exact) <= tolerance}


def _compute_statistics(sample: Array) -> list[tuple[str, float]]:
    """Compute (name, value) for each statistic, once for each of its usual definitions.

    Every table needs this up to 16 times, so the statistics share one sort and one sum of squares.
    """
    count = len(sample)
    total = sample.sum()
    mean = total / count
    sum_of_squares = np.square(sample - mean).sum()
    sample_variance = sum_of_squares / (count - 1)
    population_variance = sum_of_squares / count
    ordered = np.sort(sample)
    return [
        ("standard_error", np.sqrt(sample_variance) / count**0.5),
        ("sd", np.sqrt(sample_variance)),
        ("sd", np.sqrt(population_variance)),
        ("variance", sample_variance),
        ("variance", population_variance),
        ("mean", mean),
        ("sum", total),
        ("median", _interpolate_quantile(ordered, 0.5)),
        ("lower_quartile", _interpolate_quantile(ordered, 0.25)),
        ("upper_quartile", _interpolate_quantile(ordered, 0.75)),
        ("min", ordered[0]),
        ("max", ordered[-1]),
        ("range", ordered[-1] - ordered[0]),
        ("count", count),
    ]


def _interpolate_quantile(ordered: Array, probability: float) -> float:
    """Compute `numpy.quantile` of sorted values for ``probability < 1``, without its overhead."""
    rank, fraction = divmod(probability * (len(ordered) - 1), 1)
    lower, upper = ordered[int(rank) : int(rank) + 2]
    return lower + fraction * (upper - lower)


def _is_distinctive(value: float, sample: Array) -> bool:
    """Return False for extremes, centres, repeats and round numbers, which designs often hold."""
    digit_count = len(_convert_to_decimal(value).normalize().as_tuple().digits)
    distance_to_extreme = min(abs(value - sample.min()), abs(value - sample.max()))
    return (
        digit_count >= MIN_DISTINCTIVE_DIGITS
        and distance_to_extreme > _estimate_rounding_error(value, sample)
        and not _is_midrange(value, sample)
        and value not in sample
    )


def _is_midrange(value: float, sample: Array) -> bool:
    midrange = (sample.min() + sample.max()) / 2
    return abs(value - midrange) <= _estimate_rounding_error(value, sample)


def _estimate_rounding_error(value: float, sample: Array) -> float:
    """Return half a unit in the last digit, capped since parsing drops zeros, as of 1.0000."""
    last_digit_unit = 10.0 ** int(_convert_to_decimal(value).as_tuple().exponent)
    max_error = np.ptp(sample) / RANGE_TO_TOLERANCE_RATIO
    return min(last_digit_unit / 2, max_error) + RELATIVE_TOLERANCE * abs(value)


def _convert_to_decimal(value: float) -> Decimal:
    return Decimal(f"{value:.15g}")


def _select_finite(values: Array) -> Array:
    return values[np.isfinite(values)]
