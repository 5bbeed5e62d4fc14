"""Heteroscedastic and Student-t noise."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

import bayes_cardio as bc
from bayes_cardio.surrogates.noise import weighted
from tests.problems import MAX_Z_SCORE

METHODS = [("ols", 2), ("rvm", "auto"), ("gp", 2), ("gp", "auto"), ("auto", "auto")]


def compute_trend(x):
    return 1 + 2 * x[:, 0] - x[:, 0] * x[:, 1]


def compute_noise_sd(x):
    return 0.1 * np.exp(1.5 * x[:, 1])


def create_problem(row_count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (row_count, 2))
    return x, rng.normal(compute_trend(x), compute_noise_sd(x))


@pytest.mark.parametrize(("method", "degree"), METHODS)
def test_heteroscedastic_intervals_follow_noise_sd(method, degree):
    x, y = create_problem(400)
    fit = bc.fit(x, y, method, degree, noise="varying")
    x_new = np.array([[0, -0.8], [0, 0.8]])
    # The log SD has the variance (1 + z²) / 2n at z SDs, and interval scaling adds as much.
    ratio = fit.predict(x_new).sd.values[:, 0] / compute_noise_sd(x_new)
    assert (abs(np.log(ratio)) < MAX_Z_SCORE * np.sqrt(5 / 800)).all()


def test_heteroscedastic_ols_matches_weighted_least_squares():
    x, y = create_problem(100)
    fit = bc.fit(x, y, "ols", 2, noise="varying")
    weights = np.exp(-x @ fit.noise.variance_slope[0] - fit.noise.variance_offset[0])
    capped_weights = np.minimum(weights, 2 / np.median(1 / weights))
    reference = sm.WLS(
        y, fit.basis.design(x), capped_weights / np.mean(capped_weights / weights)
    ).fit()
    np.testing.assert_allclose(fit.coefficients.estimate[0], reference.params)
    np.testing.assert_allclose(fit.covariance(), reference.cov_params())
    lower = reference.get_prediction(fit.basis.design(x), weights=weights).conf_int(True, 0.1)[:, 0]
    np.testing.assert_allclose(fit.predict(x).lower[:, 0], lower)


def test_log_variance_slopes_match_gamma_regression(monkeypatch):
    monkeypatch.setattr(weighted, "SLOPE_PRIOR_SD", 1e6)
    x, y = create_problem(200)
    squared_errors = (y - compute_trend(x)) ** 2
    features = x - x.mean(axis=0)
    reference = sm.GLM(
        squared_errors, sm.add_constant(x), sm.families.Gamma(sm.families.links.Log())
    ).fit()
    slopes = weighted.fit_log_variance_slopes(features, squared_errors[None])[0][0]
    np.testing.assert_allclose(slopes, reference.params[1:], atol=1e-3)


def test_heteroscedastic_outputs_with_opposite_trends_have_separate_slopes():
    x, y = create_problem(300)
    opposite_y = np.random.default_rng(1).normal(compute_trend(x), compute_noise_sd(-x))
    fit = bc.fit(x, np.c_[y, opposite_y, np.ones(300)], "rvm", 2, noise="varying")
    assert fit.noise.variance_slope[0, 1] > 2
    assert fit.noise.variance_slope[1, 1] < -2
    assert not fit.noise.variance_slope[2].any()


def test_fit_student_t_matches_scipy():
    errors = np.random.default_rng(0).standard_t(5, 4000)
    dof, variance, log_bayes_factor = weighted.fit_student_t(errors**2)
    assert abs(np.log(dof / stats.t.fit(errors, floc=0)[0])) < np.diff(np.log(weighted.DOF_GRID))[0]
    reference = stats.t(*stats.t.fit(errors, f0=dof, floc=0))
    assert variance == pytest.approx(reference.var(), rel=1e-3)
    assert log_bayes_factor > 0


@pytest.mark.parametrize(("method", "degree"), METHODS)
def test_student_noise_downweights_outliers(method, degree):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (100, 2))
    y = rng.normal(compute_trend(x), 0.01) + np.r_[3, -2, 4, np.zeros(97)]
    fit = bc.fit(x, y, method, degree, noise="student")
    x_new = rng.uniform(-1, 1, (200, 2))
    errors = fit.predict(x_new).estimate[:, 0] - compute_trend(x_new)
    assert np.std(errors) < 0.01  # 0.13 by least squares


@pytest.mark.parametrize("noise", ["varying", "student"])
def test_weighted_noise_determines_draws_and_likelihood_after_load(noise, tmp_path):
    x, y = create_problem(300)
    x = {"a": x[:, 0], "b": x[:, 1], "valve": np.resize(["open", "shut", "gone"], 300)}
    bc.fit(x, y, "ols", 2, noise=noise).save(tmp_path / "fit.nc")
    fit = bc.load(tmp_path / "fit.nc")
    assert fit.noise.name == noise
    tree = fit.to_datatree()
    predicted = fit.predict(x)
    is_below = tree["posterior_predictive"]["y"] < predicted.lower.values
    tail_fraction = is_below.mean(["chain", "draw"])
    assert abs(tail_fraction - 0.05).max() < MAX_Z_SCORE * np.sqrt(0.05 / 4000)
    density = np.log(np.exp(tree["log_likelihood"]["y"]).mean(["chain", "draw"])).mean()
    assert density == pytest.approx(bc.compare({"fit": fit}, x, y).log_score.item(), abs=0.01)


def test_heteroscedastic_intervals_do_not_narrow_with_replicates():
    x, y = create_problem(60)
    original = bc.fit(x, y, "ols", 2, noise="varying")
    replicated = bc.fit(np.tile(x, (4, 1)), np.tile(y, 4), "ols", 2, noise="varying")
    np.testing.assert_allclose(replicated.predict(x).sd, original.predict(x).sd, rtol=1e-6)
