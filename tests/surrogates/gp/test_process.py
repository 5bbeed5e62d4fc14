"""The GP at fixed hyperparameters, against dense formulas."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bayes_cardio as bc
from bayes_cardio.surrogates.gp.features import FeatureSpace
from bayes_cardio.surrogates.gp.kernel import warp_positions
from tests.problems import MAX_Z_SCORE
from tests.surrogates.gp.support import (
    ROW_COUNT,
    compute_covariance,
    compute_noise_covariance,
    create_process,
)


def compute_posterior(process, y, x_new):
    covariance = compute_covariance(process, np.vstack([process.x, x_new]))
    (training, cross), (_, new) = (
        np.hsplit(rows, [len(y)]) for rows in np.vsplit(covariance, [len(y)])
    )
    gain = np.linalg.solve(training + compute_noise_covariance(process), cross).T
    return gain @ y, new - gain @ cross


@given(st.integers(0, 1000))
def test_predict_matches_dense_posterior(seed):
    process, y, x_new = create_process(seed)
    mean, variance = process.predict(x_new, y[:, None])
    expected_mean, expected_covariance = compute_posterior(process, y, x_new)
    np.testing.assert_allclose(mean[:, 0], expected_mean, atol=1e-5)
    np.testing.assert_allclose(variance, np.diag(expected_covariance), rtol=1e-5)
    np.testing.assert_allclose(process.predict_mean(x_new, y[:, None]), mean)


@given(st.integers(0, 1000))
def test_predict_held_out_matches_refit_without_group(seed):
    process, y, _ = create_process(seed)
    errors, variance = process.predict_held_out(y[:, None])
    covariance = compute_covariance(process, process.x)
    noisy = covariance + compute_noise_covariance(process)
    for row in range(ROW_COUNT):
        others = process.groups != process.groups[row]
        gain = np.linalg.solve(noisy[np.ix_(others, others)], covariance[others, row])
        expected = y[row] - gain @ y[others], covariance[row, row] - gain @ covariance[others, row]
        np.testing.assert_allclose((errors[row, 0], variance[row]), expected, rtol=1e-5, atol=1e-5)


def test_draw_functions_match_dense_posterior():
    process, y, x_new = create_process(0)
    expected_mean, expected_covariance = compute_posterior(process, y, x_new)
    rng = np.random.default_rng(0)
    # Each call samples its own terms, so the calls are the independent replicates.
    errors = np.array([process.draw_functions(y, 50, 1, rng)(x_new) for _ in range(150)])
    errors -= expected_mean[:, None]
    for moments, expected in (
        (errors.mean(axis=2), 0),
        (errors @ errors.mT / 50, expected_covariance),
    ):
        assert (abs(moments.mean(axis=0) - expected) < MAX_Z_SCORE * stats.sem(moments)).all()


def test_draw_functions_keep_small_variance_of_rough_part():
    x = np.linspace(0, 1, 100)[:, None]
    space = FeatureSpace(bc.Legendre.learn(x, "a", 1), x)
    vector = np.array([0, -3, 0, 0, -2, 0, 0, -20, -20, 0, 20, -20], dtype=float)
    process = replace(create_process(0)[0], space=space, vector=vector, x=x)
    process = replace(process, weights=np.ones(100), groups=np.arange(100))
    midpoints = (x[1:] + x[:-1]) / 2
    _, expected = process.predict(midpoints, np.zeros((100, 1)))
    assert expected.mean() < 1e-6
    rng = np.random.default_rng(0)
    draws = [process.draw_functions(np.zeros(100), 50, 1, rng)(midpoints) for _ in range(40)]
    ratios = np.square(draws).mean(axis=(1, 2)) / expected.mean()
    assert abs(ratios.mean() - 1) < MAX_Z_SCORE * stats.sem(ratios)
    assert ratios.min() > 0.25


def test_warp_includes_logarithm():
    positions = (np.geomspace(2, 50, 9)[None] - 2) / 48
    warped, _ = warp_positions(positions, np.log([25.0]))
    np.testing.assert_allclose(warped[0], np.linspace(0, 1, 9), atol=1e-12)
