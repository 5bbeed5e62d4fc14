"""Print results as Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

MISSING = "–"

type Record = dict[str, Any]  # one row of a table, by column heading


def print_table(title: str, headings: Iterable[object], rows: Iterable[Iterable[object]]) -> None:
    """Print each row as soon as it is computed, with floats to three significant digits."""
    headings = list(headings)
    print(f"\n{title}\n")
    print(_format_row(headings))
    print("|---" * len(headings) + "|")
    for row in rows:
        print(_format_row(row), flush=True)


def print_records(title: str, records: Sequence[Mapping[str, object]]) -> None:
    """Print `records`, whose keys are the column headings and must be in the same order."""
    print_table(title, records[0], (record.values() for record in records))


def print_frame(title: str, frame: pd.DataFrame) -> None:
    """Print `frame`, with `title` also as the heading of its index."""
    print_table(title, [title, *frame.columns], frame.itertuples())


def _format_row(values: Iterable[object]) -> str:
    return f"| {' | '.join(map(_format_cell, values))} |"


def _format_cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    if pd.isna(value):
        return MISSING
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
