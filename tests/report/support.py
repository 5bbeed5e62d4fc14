"""Replace a report's figures, and identify the findings in its text without their wording."""

import html
import importlib
import inspect
import pkgutil
import re
from annotationlib import Format
from contextlib import contextmanager
from functools import cache

import pytest
from matplotlib.figure import Figure

import bayes_cardio.report
from bayes_cardio.findings import FindingType, record_findings


@contextmanager
def replace_figures():
    """Make each function of `bayes_cardio.report` that returns a `Figure` return a blank one.

    Drawing takes most of a report's time. The page and all its files are still written.
    """
    with pytest.MonkeyPatch.context() as patch:
        for module, name in _list_figure_functions():
            patch.setattr(module, name, lambda *_, **__: Figure(figsize=(0.1, 0.1)))
        yield


@cache
def _list_figure_functions():
    functions = []
    for info in pkgutil.walk_packages(bayes_cardio.report.__path__, "bayes_cardio.report."):
        module = importlib.import_module(info.name)
        for name, function in inspect.getmembers(module, inspect.isfunction):
            signature = inspect.signature(function, annotation_format=Format.STRING)
            if signature.return_annotation == "Figure":
                functions.append((module, name))
    return functions


@contextmanager
def capture_findings():
    """Yield a list that receives every finding of the block, even one that is stored as text."""
    findings = []
    create = FindingType.create

    def create_and_capture(self, **values):
        findings.append(create(self, **values))
        return findings[-1]

    with pytest.MonkeyPatch.context() as patch, record_findings() as recorded:
        patch.setattr(FindingType, "create", create_and_capture)
        yield findings
    findings += recorded  # includes those of worker processes


def filter_findings(findings, text):
    """Return the findings whose messages occur in `text`, in the order of the text."""
    by_message = {str(finding): finding for finding in findings if str(finding) in text}
    return [by_message[message] for message in sorted(by_message, key=text.index)]


def read_page(path):
    """Return a report's HTML, unescaped and without image data, in which any word may occur."""
    return html.unescape(re.sub(r'base64,[^"]*', "", path.read_text()))


def parse_integers(text):
    return [int(digits) for digits in re.findall(r"\d+", text)]
