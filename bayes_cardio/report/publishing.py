"""Render sections of text, tables and figures as one self-contained HTML page."""

import base64
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import singledispatch
from importlib.metadata import version
from pathlib import Path
from typing import Self

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from bayes_cardio import tables
from bayes_cardio.findings import Finding, FindingType, Severity, sort_findings
from bayes_cardio.io.files import REPORT_WRITER, FilePath, OutputDirectory, write_bytes
from bayes_cardio.report import style
from bayes_cardio.report.formatting import flatten_index, format_table, format_value

PAGE_FILE = "report.html"
LIBRARIES = ("bayes_cardio", "numpy", "scipy", "numba", "xarray", "pymc", "nutpie", "arviz")
MAX_FILE_STEM_LENGTH = 60  # characters of a heading that are kept in its file's name

NO_REPORT_BUILDER = FindingType(
    "no_report_builder", Severity.INFO, "There is no detailed report for a {kind}."
)

type FileContents = dict[str, pd.DataFrame | bytes]


@dataclass(frozen=True)
class Section:
    """One part of a report. All of it is shown as text, never as markup.

    The key of a table or figure is its heading, and names its file: "Held-out error" is written to
    ``held-out-error.csv``.

    Attributes:
        title: The section's heading.
        text: Paragraphs, separated by blank lines.
        tables: The tables by heading.
        figures: The figures by heading. A figure's label (`Figure.set_label`) is its caption.
    """

    title: str
    text: str = ""
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    figures: Mapping[str, Figure] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    """The content of one page. The fields are the arguments of `publish`."""

    title: str
    verdict: Sequence[Finding | str]
    sections: Sequence[Section]
    settings: Mapping[str, object]
    summary: pd.DataFrame | None = None

    @classmethod
    def from_reports(cls, title: str, reports: Mapping[str, Report]) -> Self:
        """Concatenate `reports`. If there are several, each name prefixes its sections."""
        verdict: list[Finding | str] = []
        sections: list[Section] = []
        settings: dict[str, object] = {}
        for name, report in reports.items():
            prefix = f"{name}: " if len(reports) > 1 else ""
            verdict += report.verdict
            sections += [replace(item, title=prefix + item.title) for item in report.sections]
            settings |= {prefix + key: value for key, value in report.settings.items()}
        summaries = [report.summary for report in reports.values() if report.summary is not None]
        summary = pd.concat(summaries) if summaries else None
        return cls(title, sort_findings(verdict), sections, settings, summary)

    def write_page(
        self, directory: OutputDirectory, extra_settings: Mapping[str, object] | None = None
    ) -> Path:
        """Write the page and its files as the report of `directory`'s writer. See `publish`."""
        directory = directory.to_report_directory()
        directory.check_writable()
        # Everything is rendered before anything is written, so a failure keeps the old report.
        files: FileContents = {}
        page = self._render_page(directory, files, {**(extra_settings or {}), **self.settings})
        page_name = directory.find_available_name(PAGE_FILE)
        files[page_name] = page.encode(errors="backslashreplace")  # a path may not be valid Unicode

        stale_paths = [path for path in directory.list_owned_files() if path.name not in files]
        for name, content in files.items():
            if isinstance(content, pd.DataFrame):
                tables.write(content, directory / name)
            else:
                write_bytes(content, directory / name)
        for path in stale_paths:
            path.unlink()
        return directory.path / page_name

    def _render_page(
        self, directory: OutputDirectory, files: FileContents, settings: Mapping[str, object]
    ) -> str:
        versions = {"Python": platform.python_version()}
        versions |= {library: version(library) for library in LIBRARIES}
        return _load_template().render(
            title=self.title,
            verdict=sort_findings(self.verdict),
            summary=None if self.summary is None else format_table(self.summary),
            sections=[_render_section(section, directory, files) for section in self.sections],
            settings={name: _format_setting(value) for name, value in settings.items()},
            versions=versions,
            timestamp=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        )


@singledispatch
def build_report(result: object) -> Report:
    """Build the report of a stored result, or a generic page if its class has no builder.

    A module in `builders` registers a builder with ``@build_report.register``.
    """
    kind = type(result).__name__
    return Report(kind, [repr(result), NO_REPORT_BUILDER.create(kind=kind)], [], {})


def publish(
    directory: FilePath,
    title: str,
    verdict: Sequence[Finding | str],
    sections: Sequence[Section],
    settings: Mapping[str, object],
    *,
    summary: pd.DataFrame | None = None,
) -> Path:
    """Write ``report.html``, a CSV file for each table and a PNG file for each figure.

    The files of an earlier report are replaced or deleted, unless another command wrote that
    report. Any other file, or one that was edited since, is kept, and the new file takes a
    numbered name such as ``report-2.html``.

    Args:
        directory: The output directory, which is created if necessary.
        title: The page's heading.
        verdict: The findings or sentences that open the page, which are sorted by severity.
        sections: The body of the page.
        settings: Values by name, which end the page together with the library versions.
        summary: A small table to show below the verdict.

    Returns:
        The path of the page.
    """
    report = Report(title, verdict, sections, settings, summary)
    return report.write_page(OutputDirectory(directory, REPORT_WRITER))


def find_latest_page(directory: Path) -> Path:
    """Return the newest unedited page of any command's report, or else the default path."""
    owned_paths = OutputDirectory(directory, REPORT_WRITER).list_owned_files()
    pages = [path for path in owned_paths if path.suffix == ".html"]
    return max(pages, key=lambda path: path.stat().st_mtime, default=directory / PAGE_FILE)


def _render_section(
    section: Section, directory: OutputDirectory, files: FileContents
) -> dict[str, object]:
    """Return the template variables of `section`, and add its tables and images to `files`."""

    def add_file(heading: str, suffix: str, content: pd.DataFrame | bytes) -> str:
        stem = "-".join(re.findall(r"\w+", heading.lower()))[:MAX_FILE_STEM_LENGTH] or "untitled"
        name = directory.find_available_name(stem + suffix, files)
        files[name] = content
        return name

    rendered_figures = []
    for heading, figure in section.figures.items():
        image = style.encode_png(figure)
        add_file(heading, ".png", image)
        rendered_figures.append((heading, figure.get_label(), base64.b64encode(image).decode()))
    rendered_tables = []
    for heading, table in section.tables.items():
        file_name = add_file(heading, ".csv", flatten_index(table))
        rendered_tables.append((heading, file_name, format_table(table)))
    return {
        "title": section.title,
        "paragraphs": [text for text in section.text.split("\n\n") if text.strip()],
        "figures": rendered_figures,
        "tables": rendered_tables,
    }


def _format_setting(value: object) -> str:
    """Format a setting without rounding, so that it can be typed again."""
    return f"{value:.12g}" if isinstance(value, float) else format_value(value)


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bayes_cardio.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("report.html.jinja")
