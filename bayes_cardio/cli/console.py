"""Print results to the terminal. User text is never interpreted as markup or escape codes."""

import io
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from bayes_cardio.findings import (
    Finding,
    FindingType,
    Severity,
    get_recorded_findings,
    merge_findings,
)

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from bayes_cardio.io.files import OutputDirectory
    from bayes_cardio.report.publishing import Report
    from bayes_cardio.workflows.calibration import CalibrationResult
    from bayes_cardio.workflows.fits import FitResult
    from bayes_cardio.workflows.study import StudyResult

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
STDERR_PROGRESS_CODES = {"run_resumed", "study_fitting_started", "emulator_fitting_started"}
UNWRAPPED_WIDTH = 10_000  # columns, for a table in a file or pipe
MAX_PRINTED_INDICES = 40  # rows of Sobol indices; a heuristic that was not fitted

FITS_NOT_REPORTED = FindingType(
    "fits_not_reported", Severity.INFO, "Left from an earlier run, and not in this report: {files}."
)


def configure_encoding() -> None:
    """Write UTF-8 to files and pipes, and escape characters that a terminal cannot encode."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def print_result(*lines: object) -> None:
    """Print each of `lines` to standard output, unwrapped so that a path can be copied."""
    for line in lines:
        print(_sanitise_text(line), flush=True)


def print_warning(message: object) -> None:
    """Print a warning, error or status message to standard error."""
    print(_sanitise_text(message), file=sys.stderr, flush=True)


def print_progress(finding: Finding) -> None:
    """Print a workflow's progress."""
    if finding.code in STDERR_PROGRESS_CODES:
        print_warning(finding)
    else:
        print_result(finding)


def print_bullets(items: Iterable[Finding | str]) -> None:
    """Print `items` as a bulleted list."""
    print_result(*(f"- {item}" for item in items))


def print_table(table: pd.DataFrame, title: str = "") -> None:
    """Print `table`, with its index unless that only numbers the rows."""
    from rich import box
    from rich.console import Console, JustifyMethod
    from rich.table import Table

    from bayes_cardio.report.formatting import format_table

    formatted = format_table(table)
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading, is_numeric in zip(formatted.headings, formatted.is_numeric, strict=True):
        justify: JustifyMethod = "right" if is_numeric else "left"
        grid.add_column(_sanitise_text(heading), justify=justify, overflow="fold")
    for row in formatted.rows:
        grid.add_row(*map(_sanitise_text, row))
    if title:
        print_result("", title)
    width = None if sys.stdout.isatty() else UNWRAPPED_WIDTH
    Console(markup=False, emoji=False, highlight=False, width=width).print(grid)


def present_report(
    report: Report,
    directory: OutputDirectory,
    settings: Mapping[str, object],
    paths: Mapping[str, object],
    tables: Mapping[str, pd.DataFrame] | None = None,
) -> None:
    """Write `report`, and print its verdict, its summary, `tables` by title and `paths` by label.

    The verdict gains every warning and finding that the command has recorded.
    """
    report = replace(report, verdict=merge_findings(report.verdict, get_recorded_findings()))
    page = report.write_page(directory, settings)
    print_bullets(report.verdict)
    if report.summary is not None:
        print_table(report.summary, "Summary")
    for title, table in (tables or {}).items():
        print_table(table, title)
    print_result(*(f"{label}: {path}" for label, path in paths.items()), f"Report: {page}")


def present_fits(result: FitResult) -> None:
    """Print the scores and the verdict of a fitting workflow, and then write its report."""
    from bayes_cardio.report.builders import write_fits_report
    from bayes_cardio.report.builders.fits import build_summary, build_verdict
    from bayes_cardio.workflows.fits import list_netcdf_files

    directory, scored = result
    print_result("", *scored.metadata.notes)
    print_table(build_summary(scored), f"Means over outputs, {scored.scored_on}")
    if scored.study is None:
        indices, findings = scored.sensitivity
        if indices:
            last_name = list(indices)[-1]
            _print_sobol_indices(last_name, indices[last_name])
        print_result(*findings, "")
    print_bullets(build_verdict(scored))
    if unreported_paths := list_netcdf_files(directory.path, scored.fits):
        file_names = ", ".join(path.name for path in unreported_paths)
        print_result("", FITS_NOT_REPORTED.create(files=file_names))
    print_result("", f"Report: {write_fits_report(directory, [scored]).resolve()}")


def present_study(
    result: StudyResult, settings: Mapping[str, object], paths: Mapping[str, object]
) -> None:
    """Write and print the report of a study or a propagation, with further `paths` by label."""
    from bayes_cardio.report.builders.propagation import build_propagation_report
    from bayes_cardio.workflows.study import STATISTICS_DIRECTORY

    paths = {**paths, "Statistics and their draws": result.directory.path / STATISTICS_DIRECTORY}
    present_report(build_propagation_report(result), result.directory, settings, paths)


def present_calibration(
    result: CalibrationResult, prob: float, settings: Mapping[str, object]
) -> None:
    """Write and print the report of a calibration, with intervals of probability `prob`."""
    from bayes_cardio.report.builders.models import build_calibration_report, build_prediction_table
    from bayes_cardio.workflows.calibration import CALIBRATION_FILE

    calibration = result.calibration
    tables = {}
    predictions = build_prediction_table(calibration, prob)
    if predictions.index.get_level_values("time").isna().all():
        tables["Data"] = predictions.droplevel("time")
    paths = {"Draws": result.directory.path / CALIBRATION_FILE}
    if result.model_path is not None:
        paths["The most probable model"] = result.model_path
    report = build_calibration_report(calibration, result.title, prob)
    present_report(report, result.directory, settings, paths, tables)


def _print_sobol_indices(fit_name: str, indices: xr.Dataset) -> None:
    from bayes_cardio.report.formatting import format_fit_name

    if indices["total"].size > MAX_PRINTED_INDICES:
        print_result("The Sobol indices are in the report.")
        return
    cells = indices.to_dataframe(["output", "input"]).map("{:.3f}".format)
    for kind in ("first", "total"):
        cells[kind] += " (" + cells[f"{kind}_lower"] + " to " + cells[f"{kind}_upper"] + ")"
    prob = indices.attrs["prob"]
    title = f"Sobol indices by {format_fit_name(fit_name)}, with {prob:.0%} credible intervals"
    print_table(cells[["first", "total"]], title)
    print_result(f"The inputs are {indices.attrs['distribution']}.")


def _sanitise_text(text: object) -> str:
    return CONTROL_CHARACTERS.sub("?", str(text))
