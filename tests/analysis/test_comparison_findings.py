import json

import numpy as np
import pytest
import xarray as xr

from bayes_cardio.analysis.comparison import assess_comparison
from bayes_cardio.findings import Severity
from tests.assertions import get_codes

PASSING_SCORES = {
    "rmse": 0.1,
    "coverage": 0.9,
    "edge_coverage": 0.9,
    "converged": True,
    "pareto_k": 0.2,
    "prediction_sd_ratio": 1.0,
}


def create_comparison(**advi_scores):
    """Build a comparison on two outputs, in which NUTS is the reference and passes all checks."""
    variables = {}
    for name, value in PASSING_SCORES.items():
        rows = [np.broadcast_to(advi_scores.get(name, value), 2), [value, value]]
        variables[name] = ("fit", "output"), np.array(rows)
    coords = {"fit": ["advi", "nuts"], "output": ["pressure", "flow"]}
    return xr.Dataset(variables, coords, {"prob": 0.9, "reference": "nuts", "rows": 1000})


def test_assess_comparison_passes_fits_with_nominal_coverage():
    findings = assess_comparison(create_comparison())
    assert get_codes(findings) == ["intervals_agree", "held_out_scores", "held_out_scores"]
    assert {finding.severity for finding in findings} == {Severity.INFO}


@pytest.mark.parametrize(
    ("scores", "code", "severity", "expected_values"),
    [
        ({"rmse": 0.6, "coverage": 0.5}, "inaccurate_fit", "ERROR", {"is_undercovered": True}),
        ({"rmse": [0.1, 0.6]}, "inaccurate_output", "WARNING", {"output": "flow"}),
        ({"coverage": 0.7}, "undercoverage", "WARNING", {"coverage": 0.7}),
        ({"edge_coverage": 0.7}, "regional_undercoverage", "WARNING", {"edge_coverage": 0.7}),
        ({"converged": [True, False]}, "fit_not_converged", "ERROR", {"failed_count": 1}),
        ({"pareto_k": [0.2, 0.9]}, "high_pareto_k", "WARNING", {"pareto_k": 0.9}),
        ({"prediction_sd_ratio": 0.5}, "intervals_too_narrow", "WARNING", {}),
        ({"prediction_sd_ratio": 2.0}, "intervals_too_wide", "WARNING", {}),
    ],
)
def test_assess_comparison_lists_failed_check_first(scores, code, severity, expected_values):
    failed, *passed = assess_comparison(create_comparison(**scores))
    record = json.loads(json.dumps(failed.to_dict()))
    assert (record["code"], record["severity"]) == (code, severity)
    assert record["values"].items() >= {"fit": "advi", **expected_values}.items()
    assert {finding.severity for finding in passed} == {Severity.INFO}
