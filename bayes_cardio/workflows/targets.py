"""Read calibration targets: a table with a value in each row, and optionally an SD, unit and time.

Every row, column and unit is used, reported as unused, or rejected by name.
"""

import csv
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import special

from bayes_cardio import tables
from bayes_cardio.calibration.noise import NoiseNames, split_noise_names
from bayes_cardio.core.units import (
    get_conversion_factor,
    is_unit,
    require_conversion_factor,
    split_unit,
)
from bayes_cardio.errors import BayesCardioError, format_list, require, warn
from bayes_cardio.findings import FindingType, Severity, add_finding
from bayes_cardio.io.files import FilePath, expand_path
from bayes_cardio.tables.columns import (
    are_integers,
    find_decimal_marks,
    read_column,
    unescape_formula,
)
from bayes_cardio.tables.lines import (
    Rows,
    find_delimiter,
    read_lines,
    select_content_lines,
    split_cells,
)

# The accepted headings of each column, in lower case and without spaces, dots and underscores.
HEADINGS = {
    "output": ("output", "quantity", "target", "name", "feature"),
    "face": ("face", "outlet", "location", "vessel", "block", "site"),
    "value": ("value", "observed"),
    "sd": ("sd", "std", "stdev", "stddev", "standarddeviation", "sigma", "noisesd"),
    "unit": ("unit", "units"),
    "time": ("time", "t"),
}
COMMENT_HEADINGS = (
    *("note", "notes", "comment", "comments", "remark", "remarks"),
    *("source", "reference", "description"),
)
CLINICAL_NAMES = {
    "systolic_pressure": "systolic",
    "diastolic_pressure": "diastolic",
    "mean": "mean_pressure",
    "flow": "mean_flow",
    "share": "flow_share",
    "flow_split": "flow_share",
}
NUMBER_WITH_UNIT = re.compile(r"([^a-zµμ%]*\d(?:e[+-]?\d+)?)\s*([a-zµμ%].*)", re.IGNORECASE)

# Heuristics that were not fitted.
MIN_AGREEMENT_P_VALUE = 1e-3  # of the χ² test; below it, repeated readings contradict their SDs
MAX_PREAMBLE_LINES = 80  # bounds the search for the header

TEXT_UNUSED = FindingType(
    "targets_text_unused", Severity.INFO, "Read as comments, and not used, in {path}: {parts}."
)
READINGS_DISAGREE = FindingType(
    "readings_disagree",
    Severity.WARNING,
    "The {count} readings of {output} differ by more than their SDs allow (χ² = {misfit:.3g}). "
    "Check lines {lines} of {path}.",
)


class Quantity(NamedTuple):
    """A number and its unit. The unit is None if the table specifies no units."""

    number: float
    unit: str | None


class Measurement(NamedTuple):
    """One row of the table."""

    line: int
    output: str
    value: Quantity
    sd: Quantity | None
    time: float  # NaN for a scalar output


class _Column(NamedTuple):
    heading: str
    cells: list[str]
    unit: str | None


@dataclass(frozen=True)
class Targets:
    """The measurements of one table, in the table's own units."""

    path: Path
    measurements: Sequence[Measurement]
    time_unit: str | None

    @classmethod
    def has_header(cls, path: FilePath) -> bool:
        """Return whether the table at `path` has an output column and a value column."""
        rows, _ = _read_rows(expand_path(path))
        return _find_header_line(rows) is not None

    @classmethod
    def read(cls, path: FilePath, is_clinical: bool = False, normalise_names: bool = False) -> Self:
        """Read the table at `path`.

        Args:
            is_clinical: Require an SD and a unit for each value. Implies `normalise_names`.
            normalise_names: Accept spellings such as "APD90" and "Systolic pressure".
        """
        path = expand_path(path)
        rows, delimiter = _read_rows(path)
        lines, columns = _parse_columns(path, rows)
        require(not is_clinical or "sd" in columns, _format_missing_column(path, "sd"))
        quantities = _parse_quantities(path, lines, columns, delimiter)
        values = quantities["value"]
        if "unit" in columns:
            values = [
                _apply_unit(f"{path}, line {line}", value, unit)
                for line, value, unit in zip(lines, values, columns["unit"].cells, strict=True)
            ]
        has_units = any(value.unit is not None for value in values)
        require(has_units or not is_clinical, _format_missing_column(path, "unit"))
        times = quantities.get("time", [Quantity(np.nan, None)] * len(lines))
        time_unit = _get_time_unit(path, times)

        measurements = []
        for index, line in enumerate(lines):
            output = unescape_formula(columns["output"].cells[index])
            require(output, f"{path}, line {line} names no output. Name one, or remove the line.")
            if is_clinical or normalise_names:
                output = _normalise_name(output)
            if "face" in columns and (face := columns["face"].cells[index]):
                output = f"{face}.{output}"
            value = values[index]
            if has_units and value.unit is None:
                value = value._replace(unit="")
            sd = quantities["sd"][index] if "sd" in quantities else None
            if sd is not None:
                require(
                    sd.number > 0,
                    f"{path}, line {line}: the SD must be positive; got {sd.number:g}.",
                )
            measurements.append(Measurement(line, output, value, sd, times[index].number))
        return cls(path, measurements, time_unit)

    @property
    def outputs(self) -> list[str]:
        """The distinct output names, in the table's order."""
        return list(dict.fromkeys(measurement.output for measurement in self.measurements))

    def to_arguments(
        self, get_unit: Callable[[str], str | None], noise: NoiseNames = "auto"
    ) -> dict[str, Any]:
        """Convert to the `observed` and `noise_sd` arguments of `calibrate`.

        Args:
            get_unit: Returns the model's unit of an output, to which its values are converted.
            noise: That of `calibrate`. For lognormal noise, each SD is taken relative to its value.
        """
        rows = [
            self._convert_measurement(measurement, get_unit(measurement.output))
            for measurement in self.measurements
        ]
        table = pd.DataFrame(rows, columns=["line", "output", "value", "sd", "time"])
        table["precision"] = table["sd"] ** -2
        is_lognormal = table["output"].map(split_noise_names(noise, self.outputs)) == "lognormal"
        table["sd"] = table["sd"].mask(is_lognormal, table["sd"] / abs(table["value"]))
        observed = {}
        noise_sd = {}
        for output, readings in table.groupby("output", sort=False):
            is_scalar = readings["time"].isna().all()
            collect = self._collect_readings if is_scalar else self._collect_curve
            observed[output], noise_sd[output] = collect(str(output), readings)
        return {"observed": observed, "noise_sd": noise_sd if table["sd"].notna().all() else None}

    def _convert_measurement(
        self, measurement: Measurement, unit: str | None
    ) -> tuple[int, str, float, float, float]:
        """Return the fields of `measurement` as numbers in `unit`. A missing SD becomes NaN."""
        line, output, value, sd, time = measurement
        location = f"{self.path}, line {line}"

        def get_factor(source_unit: str | None) -> float:
            if source_unit is None:
                return 1
            if unit is not None:
                return require_conversion_factor(source_unit, unit, location)
            require(
                get_conversion_factor(source_unit, "") == 1,
                f"{location}: the unit {source_unit!r} cannot be applied, since the model declares "
                f"none for {output}. Declare it ([units] in a study file, or units= in Python), "
                "or give the value in the model's own unit and remove the unit.",
            )
            return 1

        converted_value = value.number * get_factor(value.unit)
        require(
            not output.endswith("flow_share") or abs(converted_value) <= 1,
            f"{location}: a flow share must be at most 1; got {value.number:g}. Is its unit %?",
        )
        if sd is None:
            converted_sd = np.nan
        elif sd.unit == "%" and get_conversion_factor("%", value.unit or unit or "") is None:
            converted_sd = abs(converted_value) * sd.number / 100  # relative to the value
        else:
            converted_sd = sd.number * get_factor(sd.unit or value.unit)
        return line, output, converted_value, converted_sd, time

    def _collect_curve(self, output: str, readings: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
        """Return the values and the SDs, indexed by time."""
        untimed_lines = readings["line"][readings["time"].isna()]
        if not untimed_lines.empty:
            raise BayesCardioError(
                f"{self.path}, line {untimed_lines.iloc[0]} has no time, unlike the other rows of "
                f"{output}."
            )
        index_name = f"time ({self.time_unit})" if self.time_unit else "time"
        curve = readings.set_index("time").rename_axis(index_name)
        return curve["value"], curve["sd"]

    def _collect_readings(self, output: str, readings: pd.DataFrame) -> tuple[Any, Any]:
        """Return the values and the SDs, as numbers if there is one reading."""
        values = readings["value"].to_numpy()
        sds = readings["sd"].to_numpy()
        if len(values) == 1:
            return values.item(), sds.item()
        weights = readings["precision"].to_numpy()
        misfit = float(weights @ (values - weights @ values / weights.sum()) ** 2)
        if special.chdtrc(len(values) - 1, misfit) < MIN_AGREEMENT_P_VALUE:
            lines = format_list(readings["line"])
            warn(
                READINGS_DISAGREE.create(
                    count=len(values),
                    output=output,
                    misfit=misfit,
                    lines=lines,
                    path=str(self.path),
                )
            )
        return values, sds


def _read_rows(path: Path) -> tuple[Rows, str]:
    """Return each line's cells, and the delimiter. `tables.read` would drop a row named "mean"."""
    lines = dict(select_content_lines(read_lines(path)))
    try:
        delimiter = find_delimiter(lines)
        return split_cells(lines, delimiter, strict=True), delimiter
    except csv.Error as error:
        raise BayesCardioError(f"{path}, {error}. Check its quotation marks.") from error


def _classify_heading(heading: str) -> tuple[str | None, str | None]:
    """Return the key in `HEADINGS` (or "comment", or None), and any unit in the heading."""
    for name, unit in ((heading, None), split_unit(heading)):
        spelling = re.sub(r"[\s._]", "", name).casefold()
        for key, spellings in {**HEADINGS, "comment": COMMENT_HEADINGS}.items():
            if spelling in spellings:
                return key, unit
    return None, None


def _find_header_line(rows: Rows) -> int | None:
    for line, cells in rows.items():
        if {"output", "value"} <= {_classify_heading(cell)[0] for cell in cells}:
            return line
        if line > MAX_PREAMBLE_LINES:
            break
    return None


def _format_missing_column(path: Path, key: str) -> str:
    return (
        f"{path} has no column {key!r}. Expected a row for each measurement, below the header: "
        "output, value, sd, unit."
    )


def _parse_columns(path: Path, rows: Rows) -> tuple[list[int], dict[str, _Column]]:
    """Return the line numbers of the measurements, and the columns by their key in `HEADINGS`."""
    header_line = _find_header_line(rows)
    if header_line is None:
        keys = {_classify_heading(cell)[0] for cells in rows.values() for cell in cells}
        missing_key = "value" if "output" in keys else "output"
        raise BayesCardioError(_format_missing_column(path, missing_key))
    column_count = max(map(len, rows.values()))
    padded_rows = {line: cells + [""] * (column_count - len(cells)) for line, cells in rows.items()}
    lines = [line for line in rows if line > header_line]
    unit_row = [""] * column_count
    if lines and all(is_unit(cell.strip("[]()")) for cell in padded_rows[lines[0]] if cell):
        unit_row = [cell.strip("[]()") for cell in padded_rows[lines.pop(0)]]
    require(lines, f"{path} has no rows below its header. Add a row for each measurement.")

    columns: dict[str, _Column] = {}
    unused_parts = [f"line {line}" for line in rows if line < header_line]
    for index, heading in enumerate(padded_rows[header_line]):
        cells = [padded_rows[line][index] for line in lines]
        key, unit = _classify_heading(heading)
        if key == "comment":
            unused_parts.append(f"column {heading!r}")
        elif key is None:
            is_row_number = index == 0 and not heading and are_integers(cells)  # as pandas writes
            require(
                is_row_number or not any(cells),
                f"{path}: column {heading or index + 1!r} is none of {format_list(HEADINGS)}, so "
                "it would be ignored. Rename it, remove it, or give it the heading 'note'.",
            )
        elif key in columns:
            raise BayesCardioError(
                f"{path}: the columns {columns[key].heading!r} and {heading!r} both give the "
                f"{key}. Keep one."
            )
        else:
            columns[key] = _Column(heading, cells, unit or unit_row[index] or None)
    if unused_parts:
        add_finding(TEXT_UNUSED.create(path=str(path), parts=", ".join(unused_parts)))
    return lines, columns


def _parse_quantities(
    path: Path, lines: list[int], columns: Mapping[str, _Column], delimiter: str
) -> dict[str, list[Quantity]]:
    """Parse the numeric columns, with the units in their cells or headings."""
    cells_by_key = {
        key: [_split_number_and_unit(cell) for cell in column.cells]
        for key, column in columns.items()
        if key in ("value", "sd", "time")
    }
    number_texts = [text for cells in cells_by_key.values() for text, _ in cells]
    decimal_marks = find_decimal_marks(number_texts) or {"," if delimiter == ";" else "."}
    quantities = {}
    for key, cells in cells_by_key.items():
        heading, _, column_unit = columns[key]
        column = read_column([text for text, _ in cells], decimal_marks)
        table = column.set_axis(lines).to_frame(heading)
        table.attrs["source"] = str(path)
        numbers = tables.numbers(table, [heading], gaps=key == "time")[heading]
        quantities[key] = [
            _apply_unit(f"{path}, line {line}", Quantity(number, cell_unit), column_unit)
            for line, number, (_, cell_unit) in zip(lines, numbers, cells, strict=True)
        ]
    return quantities


def _split_number_and_unit(cell: str) -> tuple[str, str | None]:
    """Split a cell such as ``65%``. The unit is None if the cell ends in no known one."""
    match = NUMBER_WITH_UNIT.fullmatch(cell)
    if match and is_unit(match[2]):
        return match[1], match[2]
    return cell, None


def _apply_unit(location: str, quantity: Quantity, unit: str | None) -> Quantity:
    """Give `quantity` the `unit` of its row or column. Raises if that contradicts its own."""
    if quantity.unit is None:
        return quantity._replace(unit=unit)
    require(
        not unit or get_conversion_factor(quantity.unit, unit) == 1,
        f"{location} has two units for one number, {quantity.unit!r} and {unit!r}. Keep one.",
    )
    return quantity


def _get_time_unit(path: Path, times: Sequence[Quantity]) -> str | None:
    units = {time.unit for time in times if not np.isnan(time.number)}
    require(
        len(units) <= 1,
        f"{path} has times in {format_list(sorted(map(str, units)))}. Use one unit.",
    )
    return next(iter(units), None)


def _normalise_name(name: str) -> str:
    """Convert "left.Systolic pressure" to "left.systolic". The face keeps its case."""
    face, dot, quantity = name.rpartition(".")
    quantity = "_".join(quantity.casefold().split())
    return face + dot + CLINICAL_NAMES.get(quantity, quantity)
