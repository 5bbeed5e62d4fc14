import copy

import numpy as np
import pytest

import bayes_cardio as bc
from benchmarks import vessel_networks as networks
from tests.assertions import expect_error


@pytest.fixture(scope="module")
def fontan_model():
    """A tree in which one outlet's branch is reversed, to carry a second inflow."""
    model = networks.create_random_tree(4, seed=3)
    branch = next(
        v for v in model["vessels"] if v.get("boundary_conditions") == {"outlet": "RCR_3"}
    )
    branch["boundary_conditions"] = {"inlet": "svc"}
    junction = next(j for j in model["junctions"] if branch["vessel_id"] in j["outlet_vessels"])
    junction["outlet_vessels"].remove(branch["vessel_id"])
    junction["inlet_vessels"].append(branch["vessel_id"])
    time = np.linspace(0, 0.9, 100)
    values = {"t": time.tolist(), "Q": (25 + 15 * np.cos(4 * np.pi * time / 0.9)).tolist()}
    model["boundary_conditions"][-1] = {"bc_name": "svc", "bc_type": "FLOW", "bc_values": values}
    return model


@pytest.fixture(scope="module")
def fontan_vessel(fontan_model):
    return bc.flow.condense(networks.solve_network(fontan_model, steps=100))


def test_simulate_matches_solver_with_two_inlets(tmp_path, fontan_model, fontan_vessel):
    assert fontan_vessel.inlets == ("INFLOW", "svc")
    assert fontan_vessel.outlets == ("RCR_0", "RCR_1", "RCR_2")
    new_model = networks.vary_outlets(fontan_model, np.random.default_rng(0))
    waveform = new_model["boundary_conditions"][-1]["bc_values"]
    waveform["Q"] = [2 * flow - 10 for flow in waveform["Q"]]
    fontan_vessel.save(tmp_path / "vessel.nc")
    cycle = bc.load(tmp_path / "vessel.nc").simulate(new_model)
    reference = networks.solve_periodic_cycle(new_model, steps=100)
    for quantity in ("flow", "pressure"):
        expected = reference[quantity]
        np.testing.assert_allclose(cycle[quantity], expected, atol=1e-4 * expected.std().item())

    assert fontan_vessel.plan().conditions.inflows.keys() == {"INFLOW", "svc"}
    flow_model = fontan_vessel.under(new_model, ["RCR_0.Rd"], ["svc.mean_flow"])
    assert flow_model.predict({"RCR_0.Rd": [5e3]}).estimate.item() == pytest.approx(40, rel=1e-3)


def test_export_keeps_both_inlets(fontan_model, fontan_vessel):
    actual = networks.solve_periodic_cycle(fontan_vessel.export(fontan_model).model, steps=100)
    expected = networks.solve_periodic_cycle(fontan_model, steps=100)
    assert abs(actual.flow - expected.flow).max() < 1e-2


def test_simulate_requires_flow_at_each_inlet(fontan_model, fontan_vessel):
    model = copy.deepcopy(fontan_model)
    model["boundary_conditions"][-1] |= {"bc_type": "RESISTANCE", "bc_values": {"R": 5e3}}
    with expect_error("svc", "FLOW"):
        fontan_vessel.simulate(model)
