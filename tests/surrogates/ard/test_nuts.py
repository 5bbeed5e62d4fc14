"""NUTS against quadrature for the noise parameters, and against the GP for the Decay prior."""

import numpy as np
import pytest
from scipy import special, stats

import bayes_cardio as bc
from bayes_cardio.analysis.comparison import assess_comparison
from tests.assertions import get_finding
from tests.problems import assert_same_mean

pytestmark = pytest.mark.slow_file

ROW_COUNT = 40
X = np.sin(np.arange(ROW_COUNT))[:, None]
Z = (X[:, 0] - X.mean()) / X.std()


def compute_ar1_log_density(errors, sd, correlation):
    innovations = errors[..., 1:] - correlation * errors[..., :-1]
    conditional = stats.norm.logpdf(innovations, 0, sd * np.sqrt(1 - correlation**2)).sum(axis=-1)
    return conditional + stats.norm.logpdf(errors[..., :1], 0, sd)[..., 0]


def compute_varying_log_density(errors, sd, slope):
    relative_variance = np.exp(slope * X[:, 0]) / np.exp(slope * X[:, 0]).mean()
    prior = stats.norm.logpdf(slope * X.std(), 0, 0.4)
    return stats.norm.logpdf(errors, 0, sd * relative_variance**0.5).sum(axis=-1) + prior


def compute_student_log_density(errors, sd, dof):
    density = stats.t.logpdf(errors, dof, 0, sd * np.sqrt(1 - 2 / dof)).sum(axis=-1)
    return density + stats.expon.logpdf(dof, 3, 10) + np.log(dof - 3)  # the grid is logarithmic


def compute_horseshoe_log_prior(coefficients):
    """Integrate out the scale, a product of two half-Cauchy variables, up to a constant.

    Its logarithm u has a density proportional to u / sinh(u).
    """
    log_scales = np.linspace(-20, 20, 400)[:, None]  # an even count avoids 0 / 0
    conditional = stats.norm.logpdf(coefficients, 0, np.exp(log_scales))
    return special.logsumexp(conditional, axis=0, b=log_scales / np.sinh(log_scales))


@pytest.mark.parametrize(
    ("noise", "name", "compute_log_density", "grid"),
    [
        ("ar1", "autocorrelation", compute_ar1_log_density, np.linspace(-0.6, 0.95, 24)),
        ("varying", "variance_slope", compute_varying_log_density, np.linspace(-2.5, 2.5, 24)),
        ("student", "noise_dof", compute_student_log_density, 3 + np.geomspace(0.01, 120, 24)),
    ],
)
def test_noise_posterior_matches_quadrature(noise, name, compute_log_density, grid, tmp_path):
    y = 2 * X[:, 0] + np.random.default_rng(1).standard_t(4, ROW_COUNT) * 0.3 * np.exp(Z / 4)
    bc.fit(X, y, "nuts", 1, noise=noise).save(tmp_path / "fit.nc")
    fit = bc.load(tmp_path / "fit.nc")
    assert not fit.notes
    # The intercept, the slope, the noise SD and the parameter, each on a grid.
    intercept, slope = np.meshgrid(*np.linspace([-0.5, 1.5], [0.5, 2.5], 21).T)
    errors = y - intercept.reshape(-1, 1) - slope.reshape(-1, 1) * X[:, 0]
    sds = np.linspace(0.15, 1.0, 26)[:, None, None]
    slope_per_coefficient = 2 * 3**0.5 / np.ptp(X)
    log_prior = compute_horseshoe_log_prior(slope.ravel() / slope_per_coefficient / y.std())
    log_prior = log_prior + stats.norm.logpdf(sds[..., 0], 0, y.std())
    log_posterior = [compute_log_density(errors, sds, value) + log_prior for value in grid]
    posterior = special.softmax(log_posterior)
    draws = fit.draws().isel(output=0)
    assert_same_mean(draws[name].values.reshape(4, -1), posterior.sum(axis=(1, 2)) @ grid)
    assert_same_mean(draws.noise_sd.values, posterior.sum(axis=(0, 2)) @ sds.ravel())
    slope_draws = draws.coefficient.values[..., 1] * slope_per_coefficient
    assert_same_mean(slope_draws, posterior.sum(axis=(0, 1)) @ slope.ravel())
    assert getattr(fit.noise, name).item() == pytest.approx(draws[name].mean())

    predicted = fit.predict(X)
    simulated = fit.to_datatree()["posterior_predictive"]["y"]
    tail_fraction = (simulated < predicted.lower.values).mean(["row", "output"]).values
    interval_error = tail_fraction.std() / 1000**0.5  # the intervals use 1,000 draws
    assert_same_mean(tail_fraction, 0.05, interval_error)


def test_fit_reports_fixed_noise_parameters():
    y = 2 * X[:, 0] + np.random.default_rng(0).normal(0, 0.3, ROW_COUNT)
    fit = bc.fit(X, y, bc.NUTS(bc.FixedScales()), 1, noise="ar1")
    finding = get_finding(fit.findings, "noise_parameters_fixed")
    assert "autocorrelation" in finding.values["parameters"]
    assert fit.notes[0] == str(finding)
    assert str(finding) in repr(fit)


def test_decay_prior_agrees_with_gp():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (200, 2))
    y = np.exp(x[:, 0]) * (2 + x[:, 1]) + rng.normal(0, 0.1, 200)
    methods = {"gp": "gp", "nuts": bc.NUTS(prior=bc.Decay())}
    fits = {name: bc.fit(x[:100], y[:100], method, degree=3) for name, method in methods.items()}
    assert fits["nuts"].draws().input_decay.dims == ("chain", "draw", "output", "input")
    comparison = bc.compare(fits, x[100:], y[100:]).sel(fit="gp")
    assert comparison.difference.item() == ""
    assert comparison.mean_shift < 0.2
    assert 0.9 < comparison.prediction_sd_ratio < 1.05
    assert 0.85 < comparison.coefficient_sd_ratio < 1.1
    fits["gp"] = bc.fit(x[:100], y[:100], "gp")
    comparison = bc.compare(fits, x[100:], y[100:])
    finding = get_finding(assess_comparison(comparison), "different_models")
    assert "GP" in finding.values["difference"]
    assert str(finding) in comparison.attrs["verdict"]


@pytest.mark.parametrize("seed", [0, 4])
def test_student_noise_converges_with_uncertain_dof(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (50, 3))
    y = x[:, 0] + x[:, 1] ** 2 + 0.1 * rng.standard_t(3, 50)
    assert bc.fit(x, y, "nuts", 2, noise="student").converged
