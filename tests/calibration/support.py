"""Linear problems with closed-form posteriors, and assertions to their Monte Carlo error."""

import arviz as az
import numpy as np
from scipy import stats

import bayes_cardio as bc

NORMAL_PRIORS = dict.fromkeys("abc", stats.norm())


def create_linear_simulator(slopes):
    """Return a curve simulator that is linear in the inputs a, b, …; `slopes` is (frame, input)."""
    return bc.Simulator(lambda x: x.to_numpy() @ slopes.T, vectorised=True)


def get_priors(count):
    return dict(list(NORMAL_PRIORS.items())[:count])


def compute_normal_posterior(slopes, observed, covariance):
    precision = np.linalg.inv(covariance)
    posterior_covariance = np.linalg.inv(np.eye(slopes.shape[1]) + slopes.T @ precision @ slopes)
    mean = posterior_covariance @ slopes.T @ precision @ observed
    return mean, np.sqrt(posterior_covariance.diagonal())


def compute_grid_posterior(grid, log_density):
    """Return the mean and the SD of one input, as lists."""
    weights = np.exp(log_density - log_density.max())
    mean = np.average(grid, weights=weights)
    return [mean], [np.average((grid - mean) ** 2, weights=weights) ** 0.5]


def assert_moments(posterior, mean, sd, tolerance=0.0):
    """Assert each mean and SD to six Monte Carlo errors plus `tolerance`, which is in SDs."""
    for name, expected_mean, expected_sd in zip(posterior, mean, sd, strict=True):
        draws = posterior[[name]]
        mean_error = az.mcse(draws, method="mean")[name].item()
        sd_error = az.mcse(draws, method="sd")[name].item()
        assert abs(draws[name].mean() - expected_mean) < 6 * mean_error + tolerance * expected_sd
        assert abs(draws[name].std() - expected_sd) < 6 * sd_error + tolerance * expected_sd
