import numpy as np
import pytest
from scipy import stats

import bayes_cardio as bc
from tests.assertions import expect_warnings

INPUTS = dict.fromkeys("ab", stats.norm())


def test_propagate_warns_if_sd_conflicts_with_runs():
    x = bc.design(INPUTS, 64)
    y = np.sign(x.a) + np.tanh(3 * x.b)
    overfitted = bc.fit(x, y, "ols", 8, inputs=INPUTS)
    with expect_warnings("moments_conflict") as findings:
        result = bc.propagate(overfitted, draws=20)
    (moments,) = findings[0].values["moments"].values()
    assert moments["run_sd"] == pytest.approx(y.std())
    assert moments["sd"] == result.output_sd.item() > 2 * y.std()
    assert result.attrs["warnings"] == str(findings[0])


def test_propagate_compares_moments_only_under_distribution_of_runs():
    x = bc.design(INPUTS, 256)
    fit = bc.fit(x, x.a + x.b, "ols", 1, inputs=INPUTS)
    result = bc.propagate(fit, {"a": (0.5, 0.6), "b": (0, 0.1)}, draws=20)
    assert "warnings" not in result.attrs


@pytest.mark.parametrize("correlation", [-0.8, 0.8])
def test_propagate_reports_dependent_rows_before_declared_marginals(correlation):
    inputs = dict.fromkeys("abc", stats.norm())
    x = bc.design(inputs, 512)
    x["b"] = correlation * x.a + np.sqrt(1 - correlation**2) * x.b
    fit = bc.fit(x, x.sum(axis=1), "ols", 1, inputs=inputs)
    with expect_warnings("declared_inputs_dependent", "run_moments") as findings:
        result = bc.propagate(fit, draws=20)
    assert findings[0].code == "declared_inputs_dependent"
    assert next(iter(result.attrs.values())).startswith(str(findings[0]))
    expected_sd = pytest.approx(np.sqrt(3 + 2 * correlation), rel=0.02)
    assert [moments["run_sd"] for moments in findings[1].values["moments"].values()] == [
        expected_sd
    ]
    assert bc.propagate(fit, x, draws=20).output_sd.item() == expected_sd
    assert "warnings" not in bc.propagate(fit, inputs, draws=20).attrs
