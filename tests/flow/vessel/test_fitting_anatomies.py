"""Vessels learned from 3D simulations."""

from dataclasses import replace

import numpy as np
import pytest

import bayes_cardio as bc
from benchmarks import anatomies
from tests.assertions import expect_warnings


def test_condense_fits_aorta_within_one_mmhg(shared):
    vessel = bc.flow.condense(shared / "aorta-five-faces" / "caps.csv")
    assert vessel.validation.attrs["rmse"] < 0.7
    assert any(term.startswith("kinetic") for term in vessel.fit.terms)
    assert vessel.to_datatree()["posterior"].to_dataset().to_dataarray().min() >= 0
    cycle = vessel.simulate(vessel.plan().conditions)
    assert np.isfinite(cycle.to_dataarray()).all()


def test_pulmonary_vessel_predicts_doubled_flow(shared):
    scores = anatomies.score_vessel(anatomies.condense_runs("0080_0001")[0], "0080_1001")
    assert scores["flow"] < min(10, scores["flow without"] / 2)
    assert scores["pressure"] < scores["pressure without"] / 2


def test_pulmonary_vessel_accepts_uniform_outlet_pressure(shared):
    original = bc.flow.Conditions.read(anatomies.DATA / "0080_0001.json")
    conditions = replace(original, outlets=dict.fromkeys(original.outlets, bc.flow.Pressure(1e4)))
    cycle = anatomies.condense_runs("0080_0001")[0].simulate(conditions).drop_sel(face="inflow")
    np.testing.assert_allclose(cycle.pressure, 1e4, rtol=1e-6)
    assert abs(cycle.flow).max() < original.inflow.flow.max() / 2


@pytest.mark.parametrize("name", ["0154_0001", "0107_0001", "0185_0001"])
def test_aortic_and_coronary_vessels_reproduce_their_runs(shared, name):
    scores = anatomies.score_vessel(anatomies.condense_runs(name)[0], name)
    assert scores["flow"] < scores["flow without"] / 2


def test_simulate_warns_of_reversed_inlet_flow(shared):
    # These conditions prescribe the flow at every face but the inlet.
    with expect_warnings("reversed_inlet_flow") as findings:
        cycle = anatomies.condense_runs("0164_0001")[0].simulate(anatomies.DATA / "0164_0001.json")
    assert findings[0].values["inlet"] == "inflow"
    run = anatomies.read_run("0164_0001")
    np.testing.assert_allclose(anatomies.interpolate_to_run(cycle, run).flow, run.flow, atol=0.02)
