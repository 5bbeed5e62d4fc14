"""Findings: the records that make up a verdict. They become text only when they are shown."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Self


class Severity(IntEnum):
    """How much a finding limits trust in a result."""

    INFO = 0
    WARNING = 1  # the result may be biased
    ERROR = 2  # the result should not be used until the cause is removed


@dataclass(frozen=True)
class Finding:
    """One statement of a verdict. `str` gives its message.

    Attributes:
        code: A stable identifier, such as "not_converged".
        severity: INFO, WARNING or ERROR.
        values: The numbers and names in the message.
    """

    code: str
    severity: Severity
    values: Mapping[str, Any]
    template: str = field(repr=False, compare=False)

    @classmethod
    def from_text(cls, message: str, severity: Severity = Severity.INFO) -> Self:
        """Wrap plain text in a finding with the generic code "message"."""
        return cls("message", severity, {"message": message}, "{message}")

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuild a finding from the result of `to_dict`, with its message as it was stored."""
        template = stored["message"].replace("{", "{{").replace("}", "}}")
        return cls(stored["code"], Severity[stored["severity"]], stored["values"], template)

    def to_dict(self) -> dict[str, Any]:
        """Convert to a JSON-compatible dict of `code`, `severity`, `values` and `message`."""
        return {
            "code": self.code,
            "severity": self.severity.name,
            "values": dict(self.values),
            "message": str(self),
        }

    def __str__(self) -> str:
        return self.template.format_map(self.values)


class FindingType(NamedTuple):
    """The code, severity and `str.format` template that findings of one kind share."""

    code: str
    severity: Severity
    template: str

    def create(self, **values: Any) -> Finding:
        """Create a finding whose `values` fill the template's fields."""
        return Finding(self.code, self.severity, values, self.template)


def sort_findings(findings: Iterable[Finding | str]) -> list[Finding]:
    """Sort findings stably by decreasing severity, and drop duplicate messages."""
    by_message: dict[str, Finding] = {}
    for item in findings:
        finding = Finding.from_text(item) if isinstance(item, str) else item
        by_message.setdefault(str(finding), finding)
    return sorted(by_message.values(), key=lambda finding: -finding.severity)


def merge_findings(verdict: Iterable[Finding | str], recorded: Sequence[Finding]) -> list[Finding]:
    """Merge two lists. Within a severity, recorded warnings come first and recorded INFO last."""
    warnings = [finding for finding in recorded if finding.severity > Severity.INFO]
    return sort_findings([*warnings, *verdict, *recorded])


_recorders: ContextVar[tuple[list[Finding], ...]] = ContextVar("recorders", default=())


@contextmanager
def record_findings() -> Iterator[list[Finding]]:
    """Yield a list that receives every finding and warning of the block. Blocks may be nested."""
    findings: list[Finding] = []
    token = _recorders.set((*_recorders.get(), findings))
    try:
        yield findings
    finally:
        _recorders.reset(token)


def add_finding(finding: Finding) -> None:
    """Add `finding` to each verdict that is being recorded."""
    for findings in _recorders.get():
        findings.append(finding)


def get_recorded_findings() -> list[Finding]:
    """Return the findings of the outermost `record_findings` block so far."""
    return list(next(iter(_recorders.get()), ()))
