import numpy as np

from bayes_cardio.sampling.hmc import run_short_chain
from tests.problems import assert_same_mean

SD = np.array([1, 0.5, 1e-3])


def compute_normal_density(point):
    return -np.square(point / SD).sum() / 2, -point / SD**2


def compute_half_normal_density(point):
    value, gradient = compute_normal_density(point)
    return (value if point[0] > -0.01 else -np.inf), gradient


def draw_chains(log_density):
    rngs = np.random.default_rng(0).spawn(4)
    return np.array([run_short_chain(log_density, np.zeros(3), 400, rng)[50:] for rng in rngs])


def test_short_chain_matches_badly_scaled_normal():
    assert_same_mean((draw_chains(compute_normal_density) / SD) ** 2, 1)


def test_short_chain_stays_within_support():
    draws = draw_chains(compute_half_normal_density)[..., 0]
    assert draws.min() > -0.01
    assert draws.max() > 1
