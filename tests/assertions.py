"""Assertions on findings and errors that do not depend on their wording."""

from contextlib import contextmanager

import pytest

import bayes_cardio as bc


def get_codes(findings):
    return [finding.code for finding in findings]


def get_finding(findings, code):
    """Return the first finding with this code, and fail if there is none."""
    assert code in get_codes(findings)
    return next(finding for finding in findings if finding.code == code)


@contextmanager
def expect_warnings(*codes):
    """Fail unless the block warns with exactly these codes. Yields the list of their findings."""
    findings = []
    with pytest.warns(bc.BayesCardioWarning) as recorded:
        yield findings
    findings += [
        item.message.finding for item in recorded if item.category is bc.BayesCardioWarning
    ]
    assert set(get_codes(findings)) == set(codes)


@contextmanager
def expect_error(*names, error_type=bc.BayesCardioError):
    """Fail unless the block raises an error that names each parameter, value or file in `names`."""
    with pytest.raises(error_type) as raised:
        yield raised
    for name in names:
        assert str(name) in str(raised.value)
