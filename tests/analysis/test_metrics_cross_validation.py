import joblib
import numpy as np
import pytest
import xarray as xr
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import bayes_cardio as bc
from bayes_cardio.errors import collect_warnings
from tests.assertions import expect_warnings, get_codes
from tests.problems import create_quadratic_data


@pytest.fixture(scope="module")
def default_result():
    return bc.cross_validate(*create_quadratic_data())


def test_cross_validate_matches_scikit_learn_with_groups():
    x, y = create_quadratic_data()
    groups = np.array(list("abcdef") * 10)
    result = bc.cross_validate(x, y, "ols", folds=3, groups=groups, degree=1)
    expected = cross_val_predict(LinearRegression(), x, y, cv=PredefinedSplit(result.fold))
    np.testing.assert_allclose(result.estimate, expected)
    assert len(set(zip(groups, result.fold.values, strict=True))) == 6


def test_cross_validate_excludes_held_out_row_from_scaling_and_selection(default_result):
    x, y = create_quadratic_data()
    perturbed_row, *other_rows = np.flatnonzero(default_result.fold == 0)
    x[perturbed_row] = 100
    y[perturbed_row] = -100
    with collect_warnings() as findings:
        perturbed = bc.cross_validate(x, y)
    assert set(get_codes(findings)) <= {"outliers_retained"}
    xr.testing.assert_equal(perturbed.estimate[other_rows], default_result.estimate[other_rows])


def test_cross_validate_holds_out_blocks_for_ar1_noise():
    result = bc.cross_validate(*create_quadratic_data(), degree=2, noise="ar1")
    np.testing.assert_array_equal(result.fold, np.arange(60) // 12)


def test_cross_validate_on_workers_matches_serial_and_forwards_warnings(default_result):
    with joblib.parallel_config(backend="threading", n_jobs=2):
        xr.testing.assert_equal(bc.cross_validate(*create_quadratic_data()), default_result)
        with expect_warnings("rvm_step_limit"):
            bc.cross_validate(*create_quadratic_data(), bc.RVM(max_steps=1), degree=3)


def test_learning_curve_matches_full_fit_at_largest_size():
    x, y = create_quadratic_data()
    x_test, y_test = create_quadratic_data(200, seed=1)
    curve = bc.learning_curve(x, y, x_test, y_test, sizes=[6, 12, 60], repeats=3, degree=2)
    full_rmse = bc.compare({"ols": bc.fit(x, y, "ols", 2)}, x_test, y_test).rmse.values
    np.testing.assert_allclose(curve.rmse.sel(fit="ols", size=60), full_rmse.repeat(3, axis=0))
    assert curve.rmse.sel(size=6).notnull().all(["repeat", "output"]).values.tolist() == [0, 1]
    assert curve.rmse.sel(size=12).mean() > curve.rmse.sel(size=60).mean()


def test_cross_validate_fold_equals_direct_fit():
    x, y = create_quadratic_data()
    result = bc.cross_validate(x, np.exp(y))
    for fold in range(5):
        is_test = (result.fold == fold).values
        expected = bc.fit(x[~is_test], np.exp(y[~is_test])).predict(x[is_test])
        xr.testing.assert_equal(result.upper[is_test], expected.upper)
