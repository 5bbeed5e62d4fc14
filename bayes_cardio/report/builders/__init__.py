"""Build the report of a directory of results.

Each module of this package builds the `Report` of one kind of result. The builder of a result that
can be stored registers itself with `publishing.build_report`, so this module lists no kinds.
"""

import pkgutil
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import pandas as pd

from bayes_cardio.errors import require
from bayes_cardio.flow.studies import Study
from bayes_cardio.io.files import REPORT_WRITER, FilePath, OutputDirectory
from bayes_cardio.report.builders.fits import build_fits_report
from bayes_cardio.report.publishing import Report, build_report, find_latest_page
from bayes_cardio.surrogates.result import Fit
from bayes_cardio.workflows.fits import (
    SCORES_FILE,
    ScoredFits,
    list_netcdf_files,
    load_saved_results,
    load_scored_fits,
    save_flow_study,
    score_saved_fits,
)


def build(directory: FilePath, test: pd.DataFrame | None = None) -> Path:
    """Write ``report.html`` for the results in a directory.

    Args:
        directory: A command's ``--out``, or a directory of results that `save` wrote.
        test: Held-out rows to score the fits on, with both the input and the output columns.

    Returns:
        The path of the page.
    """
    return write_directory_report(OutputDirectory(directory, REPORT_WRITER), test)


def save_study(study: Study, directory: FilePath, title: str = "Flow from pressure") -> Path:
    """Write the files of ``flow fit``, including its report, for a study made in Python.

    Raises if that would overwrite a fit that was saved in another way.

    Args:
        study: A result of `flow.study`.
        directory: The output directory, which is created if necessary.
        title: The page's heading.

    Returns:
        The path of the page.
    """
    result = save_flow_study(study, directory, title)
    return write_fits_report(result.directory, [result.scored])


def write_directory_report(directory: OutputDirectory, test: pd.DataFrame | None) -> Path:
    """Do the work of `build`, without modifying the input files that `directory` names."""
    path = directory.path
    require(path.is_dir(), f"There is no directory {path}. Pass the --out of a fitting command.")
    if (path / SCORES_FILE).is_file():
        return write_fits_report(directory, [load_scored_fits(path, test)])

    results, load_errors = load_saved_results(path)
    fits = {name: result for name, result in results.items() if isinstance(result, Fit)}
    if fits:
        groups = score_saved_fits(fits, f"Fits in {path.resolve().name}", test)
        return write_fits_report(directory, groups, load_errors)

    page = find_latest_page(path)
    if _is_up_to_date(page):
        return page  # its command scored the model on data that the directory does not hold
    remedy = " ".join(load_errors) or "Save one as NAME.nc."
    require(results, f"{path} holds no saved fit. {remedy}")
    _import_builders()
    reports = {name: build_report(result) for name, result in results.items()}
    return Report.from_reports(f"Models in {path.resolve().name}", reports).write_page(directory)


def write_fits_report(
    directory: OutputDirectory, groups: Sequence[ScoredFits], load_errors: Sequence[str] = ()
) -> Path:
    """Write one page with a set of sections for each of `groups`, and return its path."""
    reports = {", ".join(group.fits): build_fits_report(group) for group in groups}
    reported_names = [name for group in groups for name in group.fits]
    settings = {}
    if unreported_paths := list_netcdf_files(directory.path, reported_names):
        file_names = ", ".join(path.name for path in unreported_paths)
        settings["Not in this report"] = " ".join([f"{file_names}.", *load_errors])
    return Report.from_reports(groups[0].metadata.title, reports).write_page(directory, settings)


def _is_up_to_date(page: Path) -> bool:
    if not page.is_file():
        return False
    page_time = page.stat().st_mtime
    return all(path.stat().st_mtime <= page_time for path in list_netcdf_files(page.parent))


def _import_builders() -> None:
    """Import every module of this package, which registers its builders."""
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        import_module(module.name)
