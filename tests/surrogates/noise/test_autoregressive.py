import numpy as np
import pytest
import statsmodels.api as sm
from scipy import signal, stats

import bayes_cardio as bc
from tests.problems import MAX_Z_SCORE, create_quadratic_data


def create_problem(row_count, run_count):
    """Create interleaved runs whose noise has SD 0.2 and correlation 0.8."""
    x, y = create_quadratic_data(row_count, 0.0)
    innovations = np.random.default_rng(1).normal(0, 0.2, (row_count // run_count, run_count))
    innovations[1:] *= 0.6
    noise = signal.lfilter([1], [1, -0.8], innovations, axis=0).ravel()
    return x, y[:, 0] + noise, np.arange(row_count) % run_count


def compute_dense_correlation(correlation, groups):
    step = np.arange(len(groups)) // (groups.max() + 1)
    return correlation ** np.abs(step[:, None] - step) * (groups[:, None] == groups)


def test_ar1_least_squares_matches_dense_gls():
    x, y, groups = create_problem(120, 3)
    fit = bc.fit(x, y, "ols", 2, groups=groups, noise="ar1")
    sigma = compute_dense_correlation(fit.autocorrelation.item(), groups)
    reference = sm.GLS(y, fit.basis.design(x), sigma).fit()
    np.testing.assert_allclose(fit.coefficients.estimate[0], reference.params)
    np.testing.assert_allclose(fit.covariance(), reference.cov_params())
    assert fit.noise_sd.item() ** 2 == pytest.approx(reference.scale)


@pytest.mark.parametrize("method", ["ols", "rvm", "nuts"])
def test_ar1_recovers_parameters_from_many_row_blocks(method):
    row_count = 200_000
    x, y, groups = create_problem(row_count, 4)
    fit = bc.fit(x, y, method, 2, groups=groups, noise="ar1")
    correlation_tolerance = MAX_Z_SCORE * 0.6 / row_count**0.5 + 1e-3
    assert fit.autocorrelation.item() == pytest.approx(0.8, abs=correlation_tolerance)
    sd_tolerance = MAX_Z_SCORE * (1.64 / 0.72 / row_count) ** 0.5
    assert fit.noise_sd.item() == pytest.approx(0.2, rel=sd_tolerance)


def test_ar1_log_likelihood_sums_to_joint_density():
    x, y, groups = create_problem(60, 2)
    fit = bc.fit(x, y, "ols", 2, groups=groups, noise="ar1")
    tree = fit.to_datatree().isel(chain=0, draw=0, output=0)
    mean = fit.basis.design(x) @ tree.posterior.coefficient.values
    correlation = compute_dense_correlation(fit.autocorrelation.item(), groups)
    joint = stats.multivariate_normal(mean, tree.posterior.noise_sd.item() ** 2 * correlation)
    assert tree.log_likelihood.y.sum() == pytest.approx(joint.logpdf(y))
