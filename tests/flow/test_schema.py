import copy
import json
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import svzerod
from hypothesis import given
from hypothesis import strategies as st

import bayes_cardio as bc
from bayes_cardio.flow import Conditions, Coronary, Inflow, Network, Waveform, schema
from benchmarks import vessel_networks as networks
from tests.assertions import expect_error

ARCH = json.loads(files("bayes_cardio.data").joinpath("aorta.json").read_text())
POINTS = "number_of_time_pts_per_cardiac_cycle"


def edit_arch(change):
    model = copy.deepcopy(ARCH)
    change(model)
    return model


def get_inflow(model):
    return model["boundary_conditions"][0]["bc_values"]


def get_diastolic(model):
    return Network(model, ["diastolic"], "cgs").function({})["diastolic"]


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (
            lambda model: model["boundary_conditions"].append(
                model["boundary_conditions"][1] | {"bc_name": "x"}
            ),
            ["RCR", "'x'", "connected"],
        ),
        (
            lambda model: model["vessels"].append(
                model["vessels"][2] | {"vessel_name": "x", "vessel_id": 9}
            ),
            ["BloodVessel", "'x'", "connected"],
        ),
        (lambda model: model.pop("vessels"), ["'after_ascending'", "vessel_id", 0]),
        (lambda model: [model.pop("vessels"), model.pop("junctions")], ["'inlet'", "connected"]),
        (lambda model: model["vessels"][3].update(vessel_name="carotid"), [2, "'carotid'", "name"]),
        (
            lambda model: model["vessels"][3].update(vessel_id=4),
            ["'subclavian_artery'", "'carotid_artery'", "vessel_id"],
        ),
        (lambda model: model["vessels"][3].pop("boundary_conditions"), ["'carotid'", "connected"]),
        (lambda model: model["boundary_conditions"].pop(), ["'thoracic'", "'descending'"]),
        (
            lambda model: model["junctions"][0]["outlet_vessels"].append(3),
            ["'carotid_artery'", "'after_ascending'", "'after_arch'"],
        ),
        (
            lambda model: model["junctions"][0].pop("inlet_vessels"),
            ["'after_ascending'", "inlet_vessels"],
        ),
        (lambda model: get_inflow(model)["t"].pop(), ["'inlet'", 180, 181]),
        (lambda model: get_inflow(model)["t"].reverse(), ["FLOW", "'inlet'", "times"]),
        (lambda model: get_inflow(model).update(Q=5), ["Q", "'inlet'", "list", 5]),
        (lambda model: model["simulation_parameters"].update({POINTS: 180.5}), [POINTS, 180.5]),
        (
            lambda model: model["simulation_parameters"].update(cardiac_period=1),
            ["cardiac_period", "inlet", 0.9],
        ),
        (
            lambda model: model["vessels"][0]["zero_d_element_values"].update(R=1),
            ["'ascending'", "'R'"],
        ),
        (
            lambda model: model["boundary_conditions"][1].update(bc_type="rcr"),
            ["'brachiocephalic'", "'rcr'"],
        ),
        (
            lambda model: model["vessels"][0].update(zero_d_element_type="BloodVesselViscoelastic"),
            ["'ascending'", "'BloodVesselViscoelastic'", "version", "3."],
        ),
        (
            lambda model: model["junctions"][0].update(
                junction_type="BloodVesselJunction",
                junction_values={"R_poiseuille": [1], "L": [0, 0], "stenosis_coefficient": [0, 0]},
            ),
            ["R_poiseuille", "'after_ascending'", 2, [1]],
        ),
    ],
)
def test_schema_rejects_invalid_model_before_solver_call(monkeypatch, change, names):
    monkeypatch.delattr(svzerod, "Solver")
    with expect_error(*names):
        Network(edit_arch(change))


def test_schema_suggests_similar_block_type():
    with expect_error() as raised:
        Network(edit_arch(lambda model: model["boundary_conditions"][1].update(bc_type="rcr")))
    # Once as the suggestion, and once among the valid types.
    assert str(raised.value).count("'RCR'") == 2


def list_locations(value):
    """Yield every (container, key) in a JSON value, with only the first items of each list."""
    keys = list(value) if isinstance(value, dict) else range(min(len(value), 7))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from list_locations(value[key])


@given(st.data())
def test_schema_parses_or_rejects_damaged_model(data):
    model = copy.deepcopy(ARCH)
    container, key = data.draw(st.sampled_from(list(list_locations(model))))
    container[key] = data.draw(st.sampled_from([None, "arch", 0, -1, 2, 1.5, [], [[]], {}, True]))
    if data.draw(st.booleans()):
        del container[key]
    try:
        Network(model, ["*.pressure"])
    except bc.BayesCardioError as error:
        assert "svZeroDSolver" in str(error)  # noqa: PT017


def test_schema_accepts_integer_written_as_float():
    model = edit_arch(lambda model: model["simulation_parameters"].update({POINTS: 181.0}))
    assert get_diastolic(model) == get_diastolic(ARCH)


@pytest.mark.parametrize("start", [0.1, 0.9, -0.25])
def test_schema_wraps_inflow_with_any_start_time(start):
    model = edit_arch(
        lambda model: get_inflow(model).update(t=[t + start for t in get_inflow(model)["t"]])
    )
    assert get_diastolic(model) == pytest.approx(79.4, abs=0.05)
    shifted = Network(model, ["pressure"]).function({})["pressure"]
    original = Network(ARCH, ["pressure"]).function({})["pressure"]
    np.testing.assert_allclose(shifted, np.roll(original, round(start / 0.005)), rtol=1e-4)


def test_parameters_include_junction_values_and_exclude_comments(shared):
    model = json.loads((shared / "hearts/junction-values.json").read_text())
    model["vessels"][0]["zero_d_element_values"]["_comment"] = 7
    network = Network(model, ["mean_pressure", "J0.mean_pressure", "J0.mean_flow"])
    names = network.matching("*.R_poiseuille")
    assert [network.parameters[name] for name in names] == [300, 300, 300, 100, 200]
    assert not [name for name in network.parameters if "_comment" in name]
    # Two resistances in parallel, of 1000 and 1500, over pressures of 50 and 200.
    junction_pressure = (5 + 50 / 1000 + 200 / 1500) / (1 / 1000 + 1 / 1500)
    y = bc.run(network, pd.DataFrame({"J0.branch1_seg0.R_poiseuille": [600.0]})).iloc[0]
    np.testing.assert_allclose(y, [junction_pressure + 1500, junction_pressure, 5], rtol=1e-6)


def create_coronary_conditions():
    time = np.linspace(0, 0.7, 71)
    intramyocardial_pressure = Waveform(
        np.arange(71) * 0.01, 1000 * np.sin(np.pi * time / 0.7) ** 2
    )
    assert intramyocardial_pressure.period != 0.7
    inflow = Inflow(time, 2 + np.sin(2 * np.pi * time / 0.7))
    return Conditions(
        inflow, {"OUT": Coronary(1e3, 2e3, 3e3, 1e-6, 1e-5, intramyocardial_pressure)}
    )


@pytest.mark.parametrize("declared_period", [-1, 1.0])
def test_saved_model_runs_when_periods_differ_by_rounding(shared, tmp_path, declared_period):
    model = json.loads((shared / "hearts/coronary-outlet.json").read_text())
    model["simulation_parameters"] = {
        "number_of_cardiac_cycles": 5,
        POINTS: 71,
        "cardiac_period": declared_period,
    }
    conditions = create_coronary_conditions()
    Conditions(conditions.inflow, conditions.outlets, model=Conditions.read(model).model).save(
        tmp_path / "model.json"
    )
    table = svzerod.simulate(str(tmp_path / "model.json"))
    assert table.pressure_out[:-1].mean() == pytest.approx(2 * 6e3, rel=1e-3)


def test_exported_model_runs_when_periods_differ_by_rounding():
    vessel = bc.flow.condense(networks.solve_network(networks.create_random_tree(1, seed=0)))
    conditions = create_coronary_conditions()
    exported = vessel.export(Conditions(conditions.inflow, {"RCR_0": conditions.outlets["OUT"]}))
    pressure = svzerod.simulate(exported.model).groupby("name").y.mean().filter(regex="^pr.*RCR_0")
    assert pressure.item() == pytest.approx(2 * 6e3, rel=0.01)
    assert exported.solver_difference < 1e-3


def test_schema_connections_match_solver(shared):
    for path in (shared / "hearts").glob("*.json"):
        model = schema.SolverModel.parse(path)
        settings = {"output_variable_based": True, "output_mean_only": True, schema.CYCLE_COUNT: 2}
        settings["use_cycle_to_cycle_error"] = False
        names = svzerod.simulate(model.replace_settings(settings))["name"]
        flows = [name.removeprefix("flow:") for name in names if name.startswith("flow:")]
        assert model.nodes == flows


def test_schema_treats_coupling_block_as_condition():
    model = copy.deepcopy(ARCH)
    inflow = model["boundary_conditions"].pop(0)["bc_values"]
    del model["vessels"][0]["boundary_conditions"]
    coupling = {"name": "3D", "type": "FLOW", "location": "inlet", "connected_block": "ascending"}
    model["external_solver_coupling_blocks"] = [coupling | {"values": inflow}]
    assert get_diastolic(model) == pytest.approx(get_diastolic(ARCH))
