"""The `Decay` prior on a finite basis, against dense formulas."""

import numpy as np
from scipy import optimize, stats

import bayes_cardio as bc
from bayes_cardio.surrogates.gp import method
from bayes_cardio.surrogates.gp.method import Hyperparameters


def test_log_prior_gradient_matches_finite_differences():
    def compute_log_prior(vector):
        return method.compute_log_prior(Hyperparameters.from_vector(vector))

    vector = np.random.default_rng(0).normal(size=9)
    expected = optimize.approx_fprime(vector, lambda point: compute_log_prior(point)[0])
    np.testing.assert_allclose(compute_log_prior(vector)[1], expected, atol=1e-5)


def test_finite_basis_gp_matches_dense_posterior_mode():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (40, 2))
    y = np.exp(x[:, 0]) * (2 + x[:, 1]) + rng.normal(0, 0.1, 40)
    fit = bc.fit(x, y, "gp", degree=3)
    degrees = fit.basis.indices[1:]
    contrasts = np.linalg.svd(np.ones((1, 40)))[2][1:]  # they project out the constant
    design = contrasts @ fit.basis.design(x)[:, 1:]
    target = contrasts @ y / y.std()

    def compute_covariances(vector):
        """Return the prior variances of the coefficients, and the marginal covariance."""
        parameters = Hyperparameters.from_vector(vector)
        factors = np.exp(parameters.log_relevance + parameters.log_interaction)
        factors = factors * parameters.decay ** (degrees - 1.0)
        factors = np.where(degrees, factors * np.maximum(degrees, 1.0) ** parameters.shape, 1)
        variances = factors.prod(axis=1) / np.exp(parameters.log_interaction)
        return variances, design * variances @ design.T + parameters.noise_variance * np.eye(39)

    def compute_loss(vector):
        _, covariance = compute_covariances(vector)
        log_prior, _ = method.compute_log_prior(Hyperparameters.from_vector(vector))
        return -stats.multivariate_normal(cov=covariance).logpdf(target) - log_prior

    start = method.create_start(2).vector
    variances, covariance = compute_covariances(optimize.minimize(compute_loss, start).x)
    gain = np.linalg.solve(covariance, design * variances).T
    expected_sd = y.std() * np.sqrt(variances - (gain * (design * variances).T).sum(axis=1))
    coefficients = fit.coefficients.isel(output=0, term=slice(1, None))
    assert (abs(coefficients.estimate - y.std() * gain @ target) < 0.1 * expected_sd).all()
    np.testing.assert_allclose(coefficients.sd, expected_sd, rtol=0.1)
