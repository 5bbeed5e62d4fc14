"""A calibration in ArviZ and in the report, its exact counterpart, and their comparison."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import bayes_cardio as bc
from tests.assertions import expect_error, get_finding
from tests.calibration.support import assert_moments, compute_normal_posterior

PRIORS = {"a": stats.norm(), "dose": 2, "b": stats.norm()}
OBSERVED = {"sum": [1.0, 1.2], "difference": 0.2}
SLOPES = np.array([[1, 1], [1, 1], [1, -1]])
VALUES = [1.0, 1.2, 0.2]


def simulate(x):
    return {"sum": (x.a + x.b) * x.dose / 2, "difference": x.a - x.b}


def calibrate(noise_sd=0.3, **options):
    return bc.calibrate(
        bc.Simulator(simulate, vectorised=True), OBSERVED, noise_sd, PRIORS, **options
    )


@pytest.fixture(scope="module")
def results():
    return {"default": calibrate(), "exact": calibrate(method="smc", draws=500)}


@pytest.mark.parametrize("name", ["default", "exact"])
def test_calibrate_matches_closed_form_and_its_evidence(results, name):
    covariance = 0.3**2 * np.eye(3)
    assert results[name].converged
    assert_moments(
        results[name].posterior, *compute_normal_posterior(SLOPES, VALUES, covariance), 0.03
    )
    expected = stats.multivariate_normal(cov=covariance + SLOPES @ SLOPES.T).logpdf(VALUES)
    assert results[name].log_evidence == pytest.approx(expected, abs=0.25)


def test_smc_resolves_very_narrow_likelihood():
    simulator = bc.Simulator(lambda x: x.a, vectorised=True)
    result = bc.calibrate(simulator, 0.5, 1e-5, {"a": stats.norm()}, method="smc", draws=300)
    assert_moments(result.posterior, [0.5], [1e-5], tolerance=0.03)
    assert result.log_evidence == pytest.approx(stats.norm.logpdf(0.5), abs=0.5)


def test_smc_stops_at_budget():
    with expect_error("smc", "runs=6,000"):
        calibrate(method="smc", runs=6000)


def test_fixed_input_reaches_later_propagation(results, tmp_path):
    results["default"].save(tmp_path / "calibration.nc")
    loaded = bc.load(tmp_path / "calibration.nc")
    assert list(loaded.posterior) == ["a", "b"]
    assert loaded.most_probable["dose"] == 2
    assert loaded.log_evidence == results["default"].log_evidence
    propagated = bc.propagate(bc.Simulator(lambda x: x.dose + x.a, vectorised=True), loaded)
    assert propagated.output_mean.item() == pytest.approx(
        2 + loaded.posterior.a.mean().item(), abs=0.01
    )


@pytest.mark.parametrize("name", ["default", "exact"])
def test_log_densities_match_scipy(results, name):
    tree = results[name].to_datatree()
    draws = np.stack([tree.posterior.a, tree.posterior.b], axis=-1)
    expected = stats.norm.logpdf(VALUES, draws @ SLOPES.T, 0.3)
    np.testing.assert_allclose(tree.log_likelihood.observed, expected, atol=0.01)
    np.testing.assert_allclose(tree.log_prior.a, stats.norm.logpdf(tree.posterior.a), atol=1e-6)
    # The kinetic energy has a variance of 1. That would be 3 for the energies of other draws.
    potential = (
        -tree.log_likelihood.observed.sum("observation") - tree.log_prior.a - tree.log_prior.b
    )
    assert (tree.sample_stats.energy - potential).var("draw").median() < 2


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_arviz_checks_accept_calibration(results):
    tree = results["default"].to_datatree()
    assert az.loo(tree).n_data_points == 3
    assert list(az.psense_summary(tree).index) == ["a", "b"]
    assert list(az.plot_ppc_dist(tree, num_samples=2).viz["plot"]) == list(OBSERVED)
    assert az.plot_energy(tree).viz["figure"].item().axes
    plt.close("all")
    assert tree.sample_stats.importance_weight.mean() == pytest.approx(1, abs=0.05)


def test_converged_finding_counts_validated_draws(results):
    values = get_finding(results["default"].findings, "converged").values
    assert values["checked_count"] == 150
    assert values["sampling_error"] < 0.02


def test_compare_sets_calibrations_side_by_side(results):
    comparison = bc.compare(
        {"exact": results["exact"], "default": results["default"], "wide": calibrate(0.9)}
    )
    assert comparison.attrs["reference"] == "exact"
    assert "default agrees with exact" in comparison.attrs["verdict"]
    assert any(line.startswith("wide differs") for line in bc.verdict(comparison))
    evidences = [
        stats.multivariate_normal(cov=sd**2 * np.eye(3) + SLOPES @ SLOPES.T).logpdf(VALUES)
        for sd in (0.9, 0.3)
    ]
    actual = bc.summarise(comparison).loc["wide", "a"].log_bayes_factor
    assert actual == pytest.approx(evidences[0] - evidences[1], abs=0.25)
    with expect_error("x_test"):
        bc.compare(results, [[0]], [0])
