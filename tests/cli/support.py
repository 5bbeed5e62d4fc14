"""Run the command line in this process, and inspect what it printed."""

import io
import re
import shlex
from collections import Counter
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest

from bayes_cardio.cli import main
from bayes_cardio.findings import Finding
from tests.report.support import capture_findings, filter_findings, read_page, replace_figures


class CommandResult(NamedTuple):
    """A command's standard output and error, and the findings that it printed to each."""

    out: str
    err: str
    findings: list[Finding]
    stderr_findings: list[Finding]

    @property
    def verdict(self):
        """The finding of each bullet on standard output."""
        by_message = {str(finding): finding for finding in self.findings}
        bullets = re.findall("^- (.*)", self.out, re.MULTILINE)
        return [by_message.get(bullet, Finding.from_text(bullet)) for bullet in bullets]

    @property
    def report_path(self):
        """The path on the last line of standard output."""
        return Path(self.out.splitlines()[-1].partition(": ")[2])


def run_command(*arguments, status=0, draw=False):
    """Run `bayes-cardio` and check its exit status. Its figures are blank unless `draw` is set."""
    with (
        nullcontext() if draw else replace_figures(),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        capture_findings() as findings,
        pytest.raises(SystemExit) as exit_info,
    ):
        main([str(argument) for argument in arguments])
    out, err = stdout.getvalue(), stderr.getvalue()
    assert exit_info.value.code == status, err
    return CommandResult(out, err, filter_findings(findings, out), filter_findings(findings, err))


def assert_error(result, *names):
    """Fail unless the error has each of `names` as a whole word, as often as it is listed."""
    error = result.err.rpartition("Error: ")[2]
    for name, count in Counter(map(str, names)).items():
        matches = re.findall(rf"(?<!\w){re.escape(name)}(?!\w)", error)
        assert len(matches) >= count, f"Expected {count} × {name!r} in: {error}"


def read_arguments(report_path):
    """Return the arguments of the command line that a report records."""
    return shlex.split(re.search("<dd>bayes-cardio (.*)</dd>", read_page(report_path))[1])
