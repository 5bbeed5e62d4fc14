import numpy as np
import pytest
from scipy import stats

import bayes_cardio as bc
from tests.problems import MAX_Z_SCORE, assert_same_mean, create_quadratic_data

pytestmark = pytest.mark.slow_file


def assert_covariance(fit, mean, covariance):
    draws = fit.draws().coefficient.values[:, :, 0]
    assert_same_mean(draws, mean)
    centred = draws - mean
    assert_same_mean(centred[..., None] * centred[..., None, :], covariance)


def test_flat_prior_reproduces_least_squares():
    x, y = create_quadratic_data(22)
    ols = bc.fit(x, y[:, 0], "ols", 2)
    flat = bc.fit(x, y[:, 0], bc.NUTS(bc.Flat()), 2)
    dof = 22 - 6
    covariance = ols.covariance().values * dof / (dof - 2)
    assert_covariance(flat, ols.coefficients.estimate.values[0], covariance)
    assert_same_mean(flat.draws().noise_sd.values ** -2, ols.noise_sd.item() ** -2)
    exact = ols.predict(x)
    sampled = flat.predict(x)
    # A quantile's error from 400 effective draws is at most that of an empirical one.
    assert (abs(sampled.upper - exact.upper) < MAX_Z_SCORE * 2.2 / 20 * exact.sd / 2).all()


def test_fixed_scales_reproduce_rvm():
    x, y = create_quadratic_data()
    rvm = bc.fit(x, y[:, 0], "rvm", 3)
    fixed = bc.fit(x, y[:, 0], bc.NUTS(bc.FixedScales()), 3)
    assert_covariance(fixed, rvm.coefficients.estimate.values[0], rvm.covariance().values)


@pytest.mark.parametrize(
    ("prior", "variable", "distribution"),
    [
        (bc.Horseshoe(0.5), "global_scale", stats.halfcauchy(0, 0.5)),
        (bc.Horseshoe(), "noise_sd", stats.halfnorm(0, create_quadratic_data()[1][:, 0].std())),
        (bc.GammaARD(2, 3), "scale", stats.gengamma(2, -2, scale=3**0.5)),
        (bc.RegularisedHorseshoe(), "slab_variance", stats.invgamma(2, scale=8)),
        (bc.SharedHorseshoe(), "relevance", stats.halfcauchy()),
    ],
)
def test_prior_draws_follow_documented_distributions(prior, variable, distribution):
    x, y = create_quadratic_data()
    tree = bc.prior_predictive(x, y, 2, prior=prior)
    draws = tree.prior[variable].values.reshape(500, -1)[:, 0]
    assert stats.kstest(draws, distribution.cdf).pvalue > 1e-6
    mean_offset = tree.prior_predictive.y.mean("row") - y.mean(axis=0)
    z_scores = mean_offset / tree.prior.noise_sd * 60**0.5
    assert stats.kstest(z_scores.values.ravel(), "norm").pvalue > 1e-6


def test_regularised_horseshoe_slab_bounds_scales():
    fit = bc.fit(*create_quadratic_data(), bc.NUTS(bc.RegularisedHorseshoe(slab_scale=0.3)), 2)
    draws = fit.draws()
    assert (draws.scale**2 < draws.slab_variance).all()


def test_shared_horseshoe_improves_outputs_with_same_terms():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (508, 8))
    y = x[:, :2] @ rng.choice([-1, 1], (2, 12)) + rng.normal(0, 0.1, (508, 12))
    options = {"inputs": [(-1, 1)] * 8, "degree": 1}
    shared = bc.fit(x[:8], y[:8], bc.NUTS(bc.SharedHorseshoe(), target_accept=0.95), **options)
    relevance = shared.draws().relevance.median(["chain", "draw", "output"]).values
    assert relevance[:2].min() > 3 * relevance[2:].max()
    fits = {"rvm": bc.fit(x[:8], y[:8], **options), "shared": shared}
    error = bc.compare(fits, x[8:], y[8:]).rmse.mean("output")
    assert error.sel(fit="shared") < error.sel(fit="rvm")
