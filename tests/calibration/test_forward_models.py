"""The error of a fitted model, and the randomness of a simulator, in the likelihood."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_cardio as bc
from tests.assertions import expect_error, get_finding
from tests.calibration.support import (
    assert_moments,
    compute_grid_posterior,
    compute_normal_posterior,
    get_priors,
)


@pytest.mark.parametrize("signs", [np.ones(10), (-1) ** np.arange(10)], ids=["equal", "opposite"])
def test_calibrate_counts_error_that_outputs_share_once(signs):
    x = bc.design(get_priors(1), 2048)
    error = np.random.default_rng(0).normal(0, 0.3, (2048, 1))
    y = pd.DataFrame(x.to_numpy() + error * signs).add_prefix("y")
    observed = 0.5 + 0.2 * signs
    result = bc.calibrate(bc.fit(x, y, "ols", 1, inputs=get_priors(1)), observed, 0.1)
    covariance = 0.3**2 * np.outer(signs, signs) + 0.1**2 * np.eye(10)
    expected = compute_normal_posterior(np.ones((10, 1)), observed, covariance)
    assert_moments(result.posterior, *expected, tolerance=0.15)


@pytest.fixture(scope="module")
def exponential_fit():
    x = bc.design({"a": (0, 1)}, 128)
    y = np.exp(4 * x.a + np.random.default_rng(0).normal(0, 0.1, 128))
    return bc.fit(x, y, inputs={"a": (0, 1)})


@pytest.mark.parametrize("a", [0.1, 0.9])
def test_calibrate_varies_fit_error_with_inputs(exponential_fit, a):
    result = bc.calibrate(exponential_fit, np.exp(4 * a), 0.01)
    grid = np.linspace(0, 1, 2001)
    predicted = exponential_fit.predict({"a": grid}).squeeze()
    log_density = stats.norm.logpdf(np.exp(4 * a), predicted.estimate, np.hypot(predicted.sd, 0.01))
    assert result.converged
    assert_moments(result.posterior, *compute_grid_posterior(grid, log_density), tolerance=0.02)
    # The noise's SD of 10% is known to 6% from 128 rows.
    assert_moments(result.posterior, [a], [0.025], tolerance=0.8)
    assert result.posterior.a.std() == pytest.approx(0.025, rel=0.35)


def test_calibrate_shares_fit_error_between_repeated_readings():
    x = bc.design(get_priors(1), 2048)
    y = x.a + np.random.default_rng(0).normal(0, 0.4, 2048)
    result = bc.calibrate(bc.fit(x, y, "ols", 1, inputs=get_priors(1)), [0.5] * 9, 0.3)
    expected = compute_normal_posterior(np.eye(1), [0.5], [[0.4**2 + 0.3**2 / 9]])
    assert_moments(result.posterior, *expected, tolerance=0.1)


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_calibrate_counts_randomness_of_simulator(has_checkpoint, tmp_path):
    def simulate(row):
        seed = np.float64(row["a"]).view(np.uint64)
        return row["a"] + np.random.default_rng(seed).normal(0, 0.3)

    result = bc.calibrate(
        simulate, 0.5, 0.1, get_priors(1), checkpoint=tmp_path if has_checkpoint else None
    )
    assert result.converged
    assert 0.08 < get_finding(result.findings, "simulator_random").values["sd"] < 0.7
    # 150 runs determine that SD to 6%.
    expected = compute_normal_posterior(np.eye(1), [0.5], [[0.3**2 + 0.1**2]])
    assert_moments(result.posterior, *expected, tolerance=0.25)


def test_calibrate_counts_roughness_of_simulator():
    simulator = bc.Simulator(lambda x: x.a + 0.1 * np.sin(1e4 * x.a), vectorised=True)
    result = bc.calibrate(simulator, 0, 0.1, get_priors(1))
    expected = compute_normal_posterior(np.eye(1), [0], [[0.1**2 + 0.1**2 / 2]])
    assert_moments(result.posterior, *expected, tolerance=0.08)


@pytest.mark.parametrize("relate", [np.positive, np.square])
def test_calibrate_rejects_box_prior_for_dependent_rows(relate):
    a, error = np.random.default_rng(0).normal(size=(2, 200))
    x = pd.DataFrame({"a": a, "b": relate(a) + 0.2 * error})
    with expect_error("'a'", "'b'", "inputs="):
        bc.calibrate(bc.fit(x, x.a + x.b, "ols", 1), 0.5, 0.1)
