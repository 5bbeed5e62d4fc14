"""The detection of failed runs whose outputs are finite."""

import re

import numpy as np
import pytest

import bayes_cardio as bc
from bayes_cardio.errors import collect_warnings
from benchmarks.problems import CIRCUIT_BOUNDS, evaluate_circuit
from tests.assertions import expect_warnings


def create_labelled_runs():
    inputs = {"radius": (0.8, 1.2), "flow": (60, 100), "visc": (0.5, 1.5)}
    x = bc.design(inputs, 128).set_axis([f"r{i}" for i in range(128)])
    return x, (x.flow * x.visc / x.radius**4).rename("dp")


@pytest.mark.parametrize("function", [bc.fit, bc.cross_validate])
def test_outlier_check_accepts_valid_runs(function):
    with collect_warnings() as findings:
        function(*create_labelled_runs())
    assert findings == []


@pytest.mark.parametrize("function", [bc.fit, bc.cross_validate])
@pytest.mark.parametrize("failed_value", [0, -9999, -1, 1e30, 700])
def test_outlier_check_reports_row_label(function, failed_value):
    x, y = create_labelled_runs()
    y["r57"] = failed_value
    with expect_warnings("outliers_retained") as findings:
        function(x, y)
    assert findings[0].values["output"] == "dp"
    assert findings[0].values["row_indices"] == [57]
    assert "r57" in str(findings[0])


def test_outlier_check_reports_array_indices():
    x = bc.design(CIRCUIT_BOUNDS, 128).to_numpy()
    y = evaluate_circuit(x)
    y[[5, 90]] = 0
    with expect_warnings("outliers_retained") as findings:
        bc.fit(x, y, "ols")
    assert findings[0].values["row_indices"] == [5, 90]
    assert findings[0].values["output_values"] == [0, 0]
    assert re.search(r"\b5\b.*\b90\b", str(findings[0]))


def test_outlier_check_accepts_real_zero():
    x = np.linspace(0, 1, 50)
    assert bc.fit(x, np.sin(2 * x)).noise_sd < 1e-4


@pytest.mark.parametrize("method", ["auto", "rvm"])
def test_outlier_is_kept_and_named_first_with_its_effect(method):
    x = bc.design(CIRCUIT_BOUNDS, 64).to_numpy()
    valid = evaluate_circuit(x)
    y = np.where(np.arange(64) == 17, -99, valid)
    with expect_warnings("outliers_retained") as findings:
        fit = bc.fit(x, y, method)
    (finding,) = findings
    assert len(fit.x) == 64
    assert fit.notes[0] == str(finding)
    assert finding.values["sd"] == pytest.approx(y.std())
    assert finding.values["sd_without"] == pytest.approx(valid.std(), rel=0.01)
    assert finding.values["error"] > 10 * finding.values["error_without"]


def test_failed_values_are_missing():
    x = bc.design(CIRCUIT_BOUNDS, 32).to_numpy()
    y = np.where(np.arange(32) == 17, -99, evaluate_circuit(x))
    with expect_warnings("nan_rows_excluded"):
        fit = bc.fit(x, y, failed_values=-99)
    expected = bc.fit(x[y != -99], y[y != -99])
    np.testing.assert_array_equal(fit.estimate(x, 0), expected.estimate(x, 0))
