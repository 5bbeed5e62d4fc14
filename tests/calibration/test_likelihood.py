from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats

from bayes_cardio.calibration.density import Density, compute_log_prior
from bayes_cardio.calibration.forward_models import ModelError
from bayes_cardio.calibration.likelihood import Likelihood
from bayes_cardio.calibration.local_gp import LocalGP
from bayes_cardio.calibration.noise import CANDIDATES, INDEPENDENT
from bayes_cardio.calibration.observations import Observations

GRID = np.linspace(0, 2, 161) ** 1.5
MODEL = SimpleNamespace(unit=lambda name: None, check_observed_curve=lambda *arguments: None)
NORMAL_MODELS = [model for model in CANDIDATES["auto"] if not model.is_student]


def simulate(scores):
    """Return a curve that is not periodic, and a number."""
    curve = 3 + GRID + np.sin(2 * GRID + scores[:, :1]) + 0.3 * scores[:, 1:2]
    variables = {"curve": (("row", "time"), curve), "peak": ("row", curve.max(axis=1))}
    return xr.Dataset(variables, {"time": GRID})


def create_likelihood(rng, noise_model, noise_sd, noise="auto", covariance=None):
    """Observe the curve at 15 unsorted times, one of them twice, and the number three times."""
    time = rng.uniform(0.2, 2.6, 14)[[*range(14), 0]]
    observed = {"curve": pd.Series(rng.uniform(3, 6, 15), time), "peak": rng.uniform(5, 7, 3)}
    template = simulate(rng.normal(size=(8, 2)))
    observations = Observations.from_arguments(
        observed, noise_sd, noise, covariance, template, MODEL
    )
    likelihood = Likelihood.from_prior_frames(observations, observations.select_frames(template))
    return likelihood.replace_noise_models({"curve": noise_model} if noise_model else {}), observed


def compute_moments(likelihood, frames, scores, noise_sd):
    """Return the dense mean and covariance of the sorted values, and their map from the frames."""
    pairs = zip(likelihood.parameters, scores, strict=True)
    values = {(item.output, item.kind): item.convert_scores([z]).item() for item, z in pairs}
    curve = likelihood.observations.outputs["curve"]
    time = curve.time - values.get(("curve", "time_shift"), 0)
    columns = [np.interp(time, curve.frame_times, row) for row in np.eye(len(curve.frame_times))]
    interpolation = linalg.block_diag(np.transpose(columns), np.ones((3, 1)))
    sds = [values.get((name, "noise_sd"), noise_sd) for name in ("curve", "peak")]
    covariance = np.diag(np.repeat(sds, [15, 3]) ** 2)
    if likelihood.noise_models["curve"].kernel:
        lag = abs(time - time[:, None]) / values["curve", "correlation_time"]
        kernel = np.exp(-lag)
        if likelihood.noise_models["curve"].is_smooth:
            kernel = (1 + 3**0.5 * lag) * np.exp(-(3**0.5) * lag)
        covariance[:15, :15] += values["curve", "correlated_sd"] ** 2 * kernel
    return interpolation @ frames, covariance, interpolation


def draw_point(rng, likelihood):
    frames = likelihood.observations.select_frames(simulate(rng.normal(size=(1, 2))))
    return frames, rng.uniform(-0.5, 1, len(likelihood.parameters))


@given(st.integers(0, 10**6), st.sampled_from(NORMAL_MODELS), st.sampled_from([None, 0.4]))
def test_likelihood_matches_dense_normal(seed, noise_model, noise_sd):
    rng = np.random.default_rng(seed)
    likelihood, _ = create_likelihood(rng, noise_model, noise_sd)
    frames, scores = draw_point(rng, likelihood)
    factor = rng.normal(size=(3, frames.shape[1]))
    error = ModelError(rng.uniform(0, 1, frames.shape), factor / np.linalg.norm(factor, axis=0))
    mean, covariance, interpolation = compute_moments(likelihood, frames[0], scores, noise_sd)
    loadings = (error.sd * error.factor) @ interpolation.T
    normal = stats.multivariate_normal(mean, covariance + loadings.T @ loadings)
    actual = likelihood.compute_log_density(frames, scores, error).item()
    assert actual == pytest.approx(normal.logpdf(likelihood.observations.values), rel=1e-4)


@pytest.mark.parametrize("noise", ["student", "lognormal"])
def test_likelihood_matches_scipy_distribution(noise):
    rng = np.random.default_rng(0)
    likelihood, _ = create_likelihood(rng, None, 0.2, noise)
    frames, scores = draw_point(rng, likelihood)
    mean, _, _ = compute_moments(likelihood, frames[0], scores, 0.2)
    expected = stats.t(4, mean, 0.2) if noise == "student" else stats.lognorm(0.2, 0, np.exp(mean))
    residuals = likelihood.compute_residuals(frames, scores, ModelError.create_zero(frames.size))
    values = likelihood.observations.values
    np.testing.assert_allclose(residuals.log_densities[0], expected.logpdf(values))


def test_likelihood_takes_covariance_in_order_of_observed():
    rng = np.random.default_rng(0)
    covariance = np.cov(rng.normal(size=(18, 40)))
    likelihood, observed = create_likelihood(rng, None, None, covariance=covariance)
    outputs = simulate(np.zeros((1, 2)))
    mean = np.r_[np.interp(observed["curve"].index, GRID, outputs.curve[0]), [outputs.peak[0]] * 3]
    frames = likelihood.observations.select_frames(outputs)
    actual = likelihood.compute_log_density(frames, [], ModelError.create_zero(frames.size))
    expected = stats.multivariate_normal(mean, covariance).logpdf(np.hstack([*observed.values()]))
    assert actual.item() == pytest.approx(expected)


@pytest.mark.parametrize("noise_model", NORMAL_MODELS[-2:], ids=str)
def test_draw_replicates_has_likelihood_covariance(noise_model):
    rng = np.random.default_rng(0)
    likelihood, _ = create_likelihood(rng, noise_model, 0.05)
    frames, scores = draw_point(rng, likelihood)
    error = ModelError(np.full(frames.size, 0.1), np.ones(frames.shape))
    mean, covariance, _ = compute_moments(likelihood, frames[0], scores, 0.05)
    count = 20_000
    replicates = likelihood.draw_replicates(
        frames.repeat(count, axis=0), np.tile(scores, (count, 1)), error, rng
    )
    whitened = np.linalg.solve(np.linalg.cholesky(covariance + 0.1**2), (replicates - mean).T)
    assert abs(whitened @ whitened.T / count - np.eye(18)).max() < 6 * np.sqrt(2 / count)


def create_density(rng, likelihood, success_logits=()):
    scores = rng.normal(size=(30, 2))
    frames = likelihood.observations.select_frames(simulate(scores))
    error = ModelError.create_zero(frames.shape[1])
    whitened = likelihood.whiten(frames, np.zeros(len(likelihood.parameters)), error)
    misfit = np.square(whitened).sum(axis=1)
    gp = LocalGP.fit(scores, frames, whitened, misfit, rng.random(2) < 0.5, warm_start=None)
    return Density(gp, likelihood, error, np.array(success_logits))


@given(
    st.integers(0, 10**6),
    st.sampled_from([*CANDIDATES["auto"], None]),
    st.sampled_from([None, 0.4]),
    st.sampled_from([(), (1.0, -2.0, 0.5)]),
)
def test_density_matches_likelihood_and_its_gradient(seed, noise_model, noise_sd, logits):
    rng = np.random.default_rng(seed)
    if noise_model:
        likelihood, _ = create_likelihood(rng, noise_model, noise_sd)
    else:
        likelihood, _ = create_likelihood(rng, None, None, covariance=np.eye(18) + 0.5)
    density = create_density(rng, likelihood, logits)
    points = rng.uniform(-0.5, 1, (4, 2 + len(likelihood.parameters)))
    frames = density.gp.predict(points)
    expected = likelihood.compute_log_density(frames, points[:, 2:], density.error)
    if logits:
        expected += stats.logistic.logcdf(points[:, :2] @ logits[:2] + logits[2])
    np.testing.assert_allclose(
        density.evaluate_rows(points), expected + compute_log_prior(points), 1e-5
    )

    steps = 1e-4 * np.eye(points.shape[1])
    differences = density.evaluate_rows(points[0] + steps) - density.evaluate_rows(
        points[0] - steps
    )
    gradient = density.evaluate_with_gradient(points[0])[1]
    np.testing.assert_allclose(gradient, differences / 2e-4, atol=1e-2 * (1 + abs(gradient).max()))


def test_add_errors_equals_added_covariance():
    rng = np.random.default_rng(0)
    likelihood, _ = create_likelihood(rng, INDEPENDENT, 0.4)
    density = create_density(rng, likelihood)
    factor = rng.normal(size=(3, len(density.error.sd)))
    sd = np.linalg.norm(factor, axis=0)
    points = rng.normal(size=(5, 2))
    frames = density.gp.predict(points)
    expected = likelihood.compute_log_density(frames, [], ModelError(sd, factor / sd))
    actual = density.add_errors(factor, np.empty(0)).evaluate_rows(points) - compute_log_prior(
        points
    )
    np.testing.assert_allclose(np.diff(actual), np.diff(expected), atol=1e-5)
