import re

import numpy as np
import pytest
import statsmodels.api as sm

import bayes_cardio as bc
from bayes_cardio.surrogates.linear import TooFewRowsError
from tests.assertions import expect_error
from tests.problems import create_quadratic_data

NIST_DEGREES = {"Norris": 1, "Pontius": 2, "Filip": 10, "Longley": 1} | {
    f"Wampler{i}": 5 for i in range(1, 6)
}


def test_ols_matches_statsmodels():
    x, y = create_quadratic_data()
    x_new, _ = create_quadratic_data(7, seed=1)
    fit = bc.fit(x, y, "ols", 3)
    reference = sm.OLS(y[:, 1], fit.basis.design(x)).fit()
    np.testing.assert_allclose(fit.coefficients.estimate[1], reference.params, rtol=1e-10)
    np.testing.assert_allclose(fit.coefficients.sd[1], reference.bse, rtol=1e-10)
    np.testing.assert_allclose(fit.covariance("y1"), reference.cov_params(), rtol=1e-8)
    interval = reference.get_prediction(fit.basis.design(x_new)).conf_int(obs=True, alpha=0.2)
    predicted = fit.predict(x_new, prob=0.8).sel(output="y1")
    np.testing.assert_allclose(np.c_[predicted.lower, predicted.upper], interval, rtol=1e-10)


@pytest.mark.parametrize("name", [*NIST_DEGREES, "NoInt1", "NoInt2"])
def test_ols_matches_nist_certified_residual_sd(shared, name):
    path = shared / "nist" / f"{name}.dat"
    certified = float(re.search(r"Standard Deviation +([\d.]\S*)", path.read_text())[1])
    y, x = np.hsplit(np.loadtxt(path, skiprows=60), [1])
    if name in NIST_DEGREES:
        fit = bc.fit(x, y, "ols", NIST_DEGREES[name])
    else:
        fit = bc.fit(x, y, "ols", basis=bc.Columns(["x0"], constant=False))
    assert fit.noise_sd.item() == pytest.approx(certified, rel=1e-10, abs=1e-14 * y.std())


@pytest.mark.parametrize("column_sd", [1.0, 1e-6], ids=["cholesky", "qr"])
def test_ols_on_row_blocks_matches_dense_solution(column_sd):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60_000, 1)) + column_sd * rng.normal(size=(60_000, 40))
    y = x[:, 0] + rng.normal(size=len(x))
    fit = bc.fit(x, y, "ols", 1)
    expected, rss, *_ = np.linalg.lstsq(fit.basis.design(x), y)
    assert np.all(abs(fit.coefficients.estimate[0] - expected) < 1e-5 * fit.coefficients.sd[0])
    assert fit.noise_sd.item() == pytest.approx(np.sqrt(rss[0] / (len(x) - 41)), rel=1e-9)


def test_ols_predictions_ignore_duplicate_columns():
    x, y = create_quadratic_data()
    duplicated_x = x[:, [0, 1, 1]]
    expected = bc.fit(x, y, "ols", 2).predict(x)
    actual = bc.fit(duplicated_x, y, "ols", 2).predict(duplicated_x)
    np.testing.assert_allclose(actual.upper, expected.upper, rtol=1e-9)


def test_ols_with_too_few_rows_recommends_rvm():
    with expect_error(6, "rvm", error_type=TooFewRowsError):
        bc.fit(*create_quadratic_data(6), "ols", 2)
