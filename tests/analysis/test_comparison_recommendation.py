import numpy as np
import pytest
import xarray as xr

from bayes_cardio.analysis.comparison import recommend_fit


def create_comparison(**changes):
    scores = {
        "rmse": [0.1, 0.1, 0.1],
        "crps": [0.06, 0.051, 0.05],
        "coverage": [0.9, 0.9, 0.9],
        "seconds": [0.001, 0.01, 5],
        "converged": [True, True, True],
        "coefficient_sd_ratio": [1, 1, 1],
    }
    variables = {
        name: (("fit", "output"), np.c_[values]) for name, values in (scores | changes).items()
    }
    return xr.Dataset(
        variables, {"fit": ["ols", "rvm", "nuts"]}, {"prob": 0.9, "reference": "nuts"}
    )


@pytest.mark.parametrize(
    ("changes", "code", "values"),
    [
        ({}, "fastest_fit_recommended", {"fit": "rvm", "coefficient_fit": "rvm"}),
        # As when the RVM had to be compiled.
        ({"seconds": [0.001, 13, 5]}, "fastest_fit_recommended", {"fit": "rvm"}),
        (
            {"coefficient_sd_ratio": [1, 0.3, 1]},
            "fastest_fit_recommended",
            {"fit": "rvm", "coefficient_fit": "nuts"},
        ),
        ({"coverage": [0.9, 0.6, 0.9]}, "best_fit_recommended", {"fit": "nuts"}),
        (
            {"coverage": [0.9, 0.6, 0.9], "converged": [True, True, False]},
            "best_fit_recommended",
            {"fit": "ols"},
        ),
        ({"coverage": [0.5, 0.5, 0.5]}, "no_valid_intervals", {"fit": "nuts"}),
        ({"rmse": [0.9, 0.9, 0.9]}, "no_accurate_fit", {"error_percent": 90}),
    ],
)
def test_recommend_fit_selects_by_accuracy_coverage_and_cost(changes, code, values):
    finding = recommend_fit(create_comparison(**changes), ["ols", "rvm", "nuts"])
    assert finding.code == code
    assert finding.values.items() >= values.items()
