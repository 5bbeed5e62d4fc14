"""The density of the hyperparameters, and the samplers that explore it."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import bayes_cardio as bc
from bayes_cardio.surrogates.gp.inference import Density
from bayes_cardio.surrogates.gp.kernel import Hyperprior, name_hyperparameters
from bayes_cardio.surrogates.gp.transforms import Link, fit_link
from tests.assertions import expect_error
from tests.problems import assert_same_mean
from tests.surrogates.gp.support import compute_covariance, compute_noise_covariance, create_process

LINK_BOUNDS = [None, (0, np.inf), (-np.inf, 1), (0, 1)]


def create_density(seed, bounds):
    """Return a density of a fraction, a process with its rows, and that process's scores."""
    process, y, _ = create_process(seed)
    y = special.expit(y)
    link = fit_link(y, *bounds) if bounds else Link()
    density = Density.from_rows(process.space, process.x, y, process.groups, link, True)
    density = replace(density, weights=process.weights)
    return density, process, density.prior.to_scores(process.vector)


@given(st.integers(0, 1000), st.sampled_from(LINK_BOUNDS))
def test_density_matches_normal_density_with_jacobian(seed, bounds):
    density, process, scores = create_density(seed, bounds)
    w, above, below = (
        density.link.apply(density.y + step, process.kernel.power) for step in (0, 1e-6, -1e-6)
    )
    covariance = compute_covariance(process, process.x) + compute_noise_covariance(process)
    expected = stats.multivariate_normal(cov=covariance).logpdf((w - w.mean()) / w.std())
    expected += np.log(abs(above - below) / 2e-6 / w.std()).sum() - scores @ scores / 2
    actual = density(scores)[0] + density.log_link_jacobian - len(w) / 2 * np.log(2 * np.pi)
    assert actual == pytest.approx(expected, rel=1e-5)


@given(st.integers(0, 1000), st.sampled_from(LINK_BOUNDS))
def test_density_gradient_matches_finite_differences(seed, bounds):
    density, _, scores = create_density(seed, bounds)
    expected = optimize.approx_fprime(scores, lambda point: density(point)[0], 1e-7)
    np.testing.assert_allclose(density(scores)[1], expected, rtol=1e-3, atol=1e-2)


def test_hyperprior_has_declared_covariance():
    prior = Hyperprior.from_curvature(np.zeros(3))
    root = np.array([prior.to_vector(score) - prior.mean for score in np.eye(len(prior.mean))])
    roughness = name_hyperparameters(root)["log_roughness"]
    np.testing.assert_allclose(roughness.T @ roughness, 5**2 + 1.5**2 * np.eye(3))


@pytest.fixture(scope="module")
def exact_fit():
    x = bc.design([(0, 1)], 6)
    y = np.exp(x.x0) + np.random.default_rng(0).normal(0, 0.2, 6)
    return bc.fit(x, y, bc.GP(inference="nuts"), inputs=[(0, 1)])


def test_nuts_matches_importance_sampling_from_prior(exact_fit):
    assert exact_fit.converged
    surrogate = exact_fit.ensemble.surrogates[0]
    process = surrogate.processes[0]
    link = surrogate.transform.link
    density = Density.from_rows(process.space, process.x, surrogate.y, process.groups, link, True)
    scores = np.random.default_rng(0).normal(size=(20_000, len(process.vector)))
    weights = special.softmax([density(point)[0] + point @ point / 2 for point in scores])
    vectors = np.array([density.prior.to_vector(point) for point in scores])
    is_free = density.prior.sd > 0
    expected = weights @ vectors[:, is_free]
    error = np.sqrt(weights**2 @ (vectors[:, is_free] - expected) ** 2)
    assert_same_mean(surrogate.chains.vectors[..., is_free], expected, error)


def test_default_intervals_match_exact_ones(exact_fit):
    x_new = np.linspace(0.05, 0.95, 19)

    def compute_widths(fit):
        prediction = fit.predict(x_new)
        return prediction.upper.values - prediction.lower.values

    fits = [bc.fit(exact_fit.x, exact_fit.y, inputs=[(0, 1)], seed=seed) for seed in range(8)]
    log_ratios = [np.log(compute_widths(fit) / compute_widths(exact_fit)).mean() for fit in fits]
    assert abs(np.mean(log_ratios)) < np.log(1.15) + 3 * stats.sem(log_ratios)


def test_nuts_rejects_too_many_rows():
    x = np.linspace(0, 1, 501)
    with expect_error("inference", "500", "501"):
        bc.fit(x, np.sin(x), bc.GP(inference="nuts"))


def test_gp_rejects_unknown_inference():
    with expect_error("inference", "'mcmc'"):
        bc.GP(inference="mcmc")
