"""Posteriors with several modes, a region of failed runs, or mass far outside the prior's bulk."""

import numpy as np
import pytest
from scipy import special, stats

import bayes_cardio as bc
from benchmarks.inverse_problems import MULTIMODAL_SHAPES
from tests.assertions import expect_warnings, get_codes, get_finding
from tests.calibration.support import assert_moments, compute_grid_posterior, get_priors

GRID = np.linspace(-8, 8, 32001)


def assert_fraction(indicator, expected, ess=1000):
    assert abs(float(indicator.mean()) - expected) < 5 * np.sqrt(expected * (1 - expected) / ess)


@pytest.mark.parametrize(
    ("function", "observed", "sd", "prior"),
    [
        (np.square, 1, 0.05, stats.norm(1.2)),
        (lambda a: a + 3 * np.exp(-(((a + 1) / 0.15) ** 2)), 1.9, 0.1, stats.norm()),
        (lambda a: np.sin(2.5 * a), 0.5, 0.08, stats.norm()),
    ],
    ids=["square", "bump", "sine"],
)
def test_calibrate_weighs_modes(function, observed, sd, prior):
    result = bc.calibrate(lambda row: function(row["a"]), observed, sd, {"a": prior})
    log_density = stats.norm.logpdf(observed, function(GRID), sd) + prior.logpdf(GRID)
    assert result.converged
    assert_fraction(result.posterior.a < 0, special.softmax(log_density)[GRID < 0].sum())
    expected = special.logsumexp(log_density) + np.log(GRID[1] - GRID[0])
    assert result.log_evidence == pytest.approx(expected, abs=0.15)
    assert "modes_weighed" in get_codes(result.findings)


def test_calibrate_reports_masses_of_four_modes():
    result = MULTIMODAL_SHAPES["four corners"].calibrate()
    # A root's mass is the prior's density there, since the slopes are equal.
    a_masses = special.softmax(stats.norm.logpdf([1.3, -0.7]))
    b_masses = special.softmax(stats.norm.logpdf(np.array([1, -1]) * 1.4**0.5 - 0.2))
    expected = np.sort(np.outer(a_masses, b_masses), axis=None)[::-1]
    actual = get_finding(result.findings, "modes_weighed").values["masses"]
    np.testing.assert_allclose(actual, expected, atol=0.05)


def test_calibrate_reports_more_modes_than_it_can_weigh():
    with pytest.warns(bc.BayesCardioWarning):
        result = bc.calibrate(
            lambda row: np.sin(row["a"]), 0, 0.05, {"a": (0, 50)}, runs=400, draws=200
        )
    assert not result.converged


def test_calibrate_joins_phase_across_its_bounds():
    time = np.linspace(0, 5, 10)
    result = bc.calibrate(
        lambda row: np.sin(time + row["phase"]), np.sin(time), 0.1, {"phase": (0, 2 * np.pi)}
    )
    assert result.converged
    assert_fraction(result.posterior.phase < np.pi, 0.5)


@pytest.mark.parametrize(
    "has_failed",
    [lambda a: a > 0.4, lambda a: np.sin(60 * a) > 0.4],
    ids=["boundary", "patches"],
)
def test_calibrate_excludes_inputs_that_fail(has_failed):
    def simulate(row):
        return 1 / 0 if has_failed(row["a"]) else row["a"]

    result = bc.calibrate(simulate, 0.5, 0.3, get_priors(1))
    assert result.converged
    assert result.runs < 1200
    assert not has_failed(result.posterior.a).any()
    assert "ZeroDivisionError" in get_finding(result.findings, "runs_failed").values["causes"]
    log_density = stats.norm.logpdf(0.5, GRID, 0.3) + stats.norm.logpdf(GRID)
    log_density[has_failed(GRID)] = -np.inf
    assert_moments(result.posterior, *compute_grid_posterior(GRID, log_density))
    expected = special.logsumexp(log_density) + np.log(GRID[1] - GRID[0])
    assert result.log_evidence == pytest.approx(expected, abs=0.2)


@pytest.mark.parametrize(
    ("prior", "score"),
    [(stats.norm(), 12), (stats.Normal(mu=0, sigma=1), -12)],
    ids=["frozen", "tabulated"],
)
def test_calibrate_reaches_far_tail_of_prior(prior, score):
    with expect_warnings("prior_conflict"):
        result = bc.calibrate(lambda row: row["a"], score, 0.1, {"a": prior})
    assert_moments(result.posterior, [score / 1.01], [0.1 / 1.01**0.5])


def test_calibrate_finds_blocked_channel_under_default_prior():
    cell = bc.ap.Cell(sampling=10)
    trace = bc.ap.simulate({"gCaL": 0.05}, sampling=10)[0].to_series()
    with expect_warnings("prior_conflict"):
        result = bc.calibrate(cell, trace, 0.1, cell.inputs("gCaL"), noise="independent", draws=300)
    assert result.posterior.gCaL.mean() == pytest.approx(0.05, rel=0.05)


def test_calibrate_treats_tabulated_normal_as_unbounded():
    slopes = np.random.default_rng(0).normal(size=(4, 8))
    simulator = bc.Simulator(lambda x: x.to_numpy() @ slopes.T, vectorised=True)
    priors = {f"p{index}": stats.Normal(mu=0, sigma=1) for index in range(8)}
    result = bc.calibrate(simulator, [1, 0, -1, 2], 0.1, priors)
    assert result.converged
    assert result.runs < 300
