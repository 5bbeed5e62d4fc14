"""The scikit-learn estimator."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import bayes_cardio as bc
from tests.problems import create_quadratic_data


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")  # the array API check
def test_regressor_passes_estimator_checks():
    assert any(result["status"] == "passed" for result in check_estimator(bc.Regressor()))


def test_regressor_supports_grid_search_in_pipeline():
    pipeline = make_pipeline(StandardScaler(), bc.Regressor("ols"))
    search = GridSearchCV(pipeline, {"regressor__degree": [1, 2, 7]}).fit(*create_quadratic_data())
    assert search.best_params_ == {"regressor__degree": 2}


def test_regressor_matches_fit_with_named_inputs():
    x, y = create_quadratic_data()
    x = pd.DataFrame(x, columns=["a", "b"])
    inputs = {"b": (-1, 1)}
    _, sd = bc.Regressor(inputs=inputs).fit(x, y[:, 0]).predict(x, return_std=True)
    np.testing.assert_array_equal(sd, bc.fit(x, y[:, 0], inputs=inputs).predict(x).sd[:, 0])
