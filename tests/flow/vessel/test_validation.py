from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

import bayes_cardio as bc
from benchmarks import vessel_networks as networks
from tests.assertions import expect_warnings, get_codes


def test_validation_prefers_ar1_noise_unless_error_rises(shared, run):
    innovations = np.random.default_rng(0).normal(0, 20, run.flow.shape)
    noise = lfilter([1], [1, -0.95], innovations, axis=0)
    fit = bc.flow.condense(run.assign(pressure=run.pressure + noise)).fit
    assert fit.autocorrelation.item() > 0.9
    compliant_model = networks.load_network(shared / "networks" / "five-outlets.json", rigid=False)
    compliant_vessel = bc.flow.condense(networks.solve_network(compliant_model))
    assert compliant_vessel.validation.attrs["noise"] == "independent"


def test_validation_reports_what_was_held_out(model, run, vessel):
    validation = bc.flow.condense([run, networks.solve_network(model, steps=100)]).validation
    assert validation.held_out == "whole runs"
    np.testing.assert_array_equal(validation["fold"], validation["run"])

    assert vessel.validation.held_out == "blocks of time"
    assert {"vessel_validated", "single_run_validation"} <= set(get_codes(vessel.findings))
    folds = vessel.validation["fold"].values
    np.testing.assert_array_equal(folds[:100], folds[100:200])


def test_unreliable_vessel_warns_on_every_use(tmp_path, run, model):
    unrelated_run = networks.solve_network(networks.create_random_tree(4, seed=12), steps=100)
    with expect_warnings("large_vessel_error") as findings:
        vessel = bc.flow.condense([run, unrelated_run])
    assert (vessel.validation["rmse"] / vessel.validation["sd"]).mean() > 0.1
    vessel.save(tmp_path / "vessel.nc")
    loaded = bc.load(tmp_path / "vessel.nc")
    assert loaded.describe()[0] == loaded.warning == str(findings[0])
    assert "vessel_validated" not in get_codes(loaded.findings)
    for method in (loaded.simulate, loaded.plan, loaded.to_datatree):
        with expect_warnings("large_vessel_error"):
            method(model)


@pytest.mark.parametrize("percent", [91, 370])
def test_findings_lead_with_large_error_in_fixed_notation(vessel, percent):
    rmse = percent / 100 * vessel.validation["sd"]
    total_rmse = float(np.sqrt((rmse**2).mean()))
    validation = vessel.validation.assign(rmse=rmse).assign_attrs(rmse=total_rmse)
    finding = replace(vessel, validation=validation).findings[0]
    assert finding.code == "large_vessel_error"
    assert f"{percent}%" in str(finding)


def test_reliability_check_detects_single_inaccurate_outlet():
    run = networks.solve_network(networks.create_random_tree(6, seed=8, stenosis=300), steps=100)
    drop = run.pressure[:, 0] - run.pressure[:, 1:]
    face = drop.std("step").idxmin().item()
    noise = np.random.default_rng(0).normal(0, drop.sel(face=face).std(), run.sizes["step"])
    run.pressure.loc[{"face": face}] += 0.8 * noise
    with expect_warnings("large_outlet_error") as findings:
        bc.flow.condense(run)
    assert findings[0].values["outlets"] == face


def test_reliability_check_detects_flow_imbalance(run):
    noise = np.random.default_rng(0).normal(0, 0.15 * run.flow[:, 0].std(), run.sizes["step"])
    unbalanced_run = run.copy(deep=True)
    unbalanced_run.flow[:, 0] += noise
    with expect_warnings("large_flow_imbalance") as findings:
        assert not bc.flow.condense(unbalanced_run).walls.any()
    assert 0.1 < findings[0].values["imbalance"] < 0.2
