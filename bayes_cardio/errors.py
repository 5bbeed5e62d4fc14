"""The package's exception and warning types, and the functions that raise them."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf
from numbers import Integral
from pathlib import Path

from bayes_cardio.findings import Finding, add_finding

_collected_warnings: ContextVar[list[Finding] | None] = ContextVar("warnings", default=None)


class BayesCardioError(ValueError):
    """An invalid argument or file. The message names the cause and the remedy."""


class BayesCardioWarning(UserWarning):
    """A result was returned, but needs the user's attention."""

    @property
    def finding(self) -> Finding:
        """The warning as a `Finding`, whose `code` is stable between releases."""
        return self.args[0]


def warn(finding: Finding) -> None:
    """Issue a warning at the user's call site, and add it to any verdict being recorded."""
    collected_warnings = _collected_warnings.get()
    if collected_warnings is not None:
        collected_warnings.append(finding)
        return
    add_finding(finding)
    warnings.warn(BayesCardioWarning(finding), skip_file_prefixes=(str(Path(__file__).parent),))


@contextmanager
def collect_warnings() -> Iterator[list[Finding]]:
    """Yield a list that receives this thread's warnings, so that a worker can return them.

    The warnings are not issued until they are passed to `warn` outside the block.
    """
    findings: list[Finding] = []
    token = _collected_warnings.set(findings)
    try:
        yield findings
    finally:
        _collected_warnings.reset(token)


def require(condition: object, message: str) -> None:
    """Raise a `BayesCardioError` with `message` unless `condition` is true."""
    if not condition:
        raise BayesCardioError(message)


def check_integer(name: str, value: object, min_value: int, max_value: int | None = None) -> None:
    """Reject the argument `name` unless `value` is an integer within the inclusive bounds."""
    upper_bound = inf if max_value is None else max_value
    if isinstance(value, Integral) and min_value <= int(value) <= upper_bound:
        return
    if max_value is None:
        bounds = f"of at least {min_value}"
    else:
        bounds = f"from {min_value} to {max_value:,}"
    raise BayesCardioError(f"{name} must be an integer {bounds}; got {value!r}.")


def format_list(
    items: Iterable[object], max_count: int = 20, format_item: Callable[[object], str] = repr
) -> str:
    """Join the first `max_count` of `items` with commas, and mark any others by an ellipsis."""
    texts = [format_item(item) for item in items]
    if len(texts) > max_count:
        texts[max_count:] = ["…"]
    return ", ".join(texts)
