import json
from importlib.resources import files

import numpy as np
import pytest
import svzerod

from bayes_cardio.flow import RCR, Conditions, Inflow, Pressure, Resistance, condense
from bayes_cardio.flow.vessel.conditions import infer_conditions
from benchmarks import anatomies
from benchmarks import vessel_networks as networks
from tests.assertions import expect_error, expect_warnings

INFLOW = {"bc_name": "in", "bc_type": "FLOW", "bc_values": {"t": [0, 0.5, 1], "Q": [1, 3, 1]}}


def make_outlet(bc_type="RCR", **values):
    return {"bc_name": "left", "bc_type": bc_type, "bc_values": values}


def test_save_round_trips(tmp_path):
    outlets = {"a": RCR(1, 2, 3, 4), "b": Resistance(5, 6)}
    Conditions(Inflow([0, 1, 2], [1, 4, 1]), outlets, "root").save(tmp_path / "c.json")
    loaded = Conditions.read(tmp_path / "c.json")
    assert (loaded.outlets, loaded.inlet, loaded.inflow.period) == (outlets, "root", 2)


def test_read_accepts_byte_order_mark_and_constant_waveforms(tmp_path):
    entries = [INFLOW, make_outlet(t=[0, 1], Rp=[1, 1], C=[2], Rd=3, _note="a comment")]
    (tmp_path / "c.json").write_text(json.dumps({"boundary_conditions": entries}), "utf-8-sig")
    assert Conditions.read(tmp_path / "c.json").outlets == {"left": RCR(1, 2, 3, 0)}


@pytest.mark.parametrize(
    ("entries", "names"),
    [
        ([make_outlet(Rp=1, C=1, Rd=1)], ["FLOW", 0]),
        ([INFLOW, make_outlet("PRESSURE", t=[0, 2], P=[1, 2])], ["left", "period", 2, 1]),
        ([INFLOW, make_outlet("PRESSURE", P=[1, 2])], ["'t'"]),
        ([INFLOW, INFLOW], ["bc_name"]),
        ([INFLOW, make_outlet("ClosedLoopRCR")], ["left", "ClosedLoopRCR"]),
        ([INFLOW, make_outlet(Rp=1, C=1, Rd=1, PD=9)], ["left", "RCR", "'PD'"]),
        ([INFLOW, make_outlet("RESISTANCE", R=1, P_d=9)], ["'P_d'"]),
        ([INFLOW, make_outlet("RESISTANCE", R=1, C=2)], ["'C'"]),
        ([INFLOW, make_outlet(Rp=1, C=1)], ["'Rd'"]),
        ([INFLOW, make_outlet(Rp=1, C=-1, Rd=1)], ["capacitance", -1]),
        ([INFLOW, make_outlet(Rp="1", C=1, Rd=1)], ["proximal", "'1'"]),
        ([INFLOW, make_outlet("RESISTANCE", R=[1, 2])], ["resistance", [1, 2]]),
        ([INFLOW, make_outlet("RESISTANCE", R=0)], ["resistance", 0, "positive"]),
        (None, ["boundary_conditions"]),
    ],
)
def test_read_rejects_invalid_conditions(entries, names):
    with expect_error(*names):
        Conditions.read({"boundary_conditions": entries})


def test_read_rejects_missing_file(tmp_path):
    with expect_error("absent.json"):
        Conditions.read(tmp_path / "absent.json")


@pytest.mark.parametrize("start_time", [0.2, -0.3, 1.8])
def test_save_wraps_inflow_with_nonzero_start_time(tmp_path, vessel, model, start_time):
    shifted_model = json.loads(json.dumps(networks.configure_run(model, 1)))
    waveform = shifted_model["boundary_conditions"][0]["bc_values"]
    waveform["t"] = [time + start_time for time in waveform["t"]]
    with expect_warnings("nonzero_start_time") as findings:
        conditions = Conditions.read(shifted_model)
    assert findings[0].values["start_time"] == start_time
    conditions.save(tmp_path / "model.json")
    expected = networks.solve_periodic_cycle(
        json.loads((tmp_path / "model.json").read_text()), steps=100
    )
    np.testing.assert_allclose(vessel.simulate(conditions, draws=0).flow, expected.flow, atol=1e-3)


def test_save_writes_whole_model_that_solver_runs(shared, tmp_path):
    model = networks.configure_run(
        networks.load_network(shared / "networks" / "five-outlets.json"), 2, 40
    )
    Conditions.read(model).save(tmp_path / "saved.json")
    actual = svzerod.simulate(json.loads((tmp_path / "saved.json").read_text()))
    np.testing.assert_array_equal(actual["y"], svzerod.simulate(model)["y"])


def test_save_warns_of_model_that_cannot_run(tmp_path):
    conditions = Conditions.read(files("bayes_cardio.data") / "aorta.json")
    outlets = {name: conditions.outlets[name] for name in ("carotid", "descending")}
    with expect_warnings("saved_model_fails") as findings:
        Conditions(conditions.inflow, outlets, "inlet", model=conditions.model).save(tmp_path / "m")
    assert "'brachiocephalic'" in findings[0].values["cause"]


def test_read_matches_solver_for_constant_inflow(shared):
    model = json.loads((shared / "hearts/coronary-outlet.json").read_text())
    expected = Conditions.read(model).outlets
    inflow, outlet = (condition["bc_values"] for condition in model["boundary_conditions"])
    outlet.update(closed_loop_outlet=False, t=[0.0, 0.8])
    inflow.update(Q=[2.5], t=[0.0])
    conditions = Conditions.read(model)
    assert conditions.outlets == expected
    assert conditions.period == svzerod.simulate(model).time.iloc[200] == 0.8
    np.testing.assert_array_equal(conditions.inflow.flow, 2.5)


@pytest.mark.parametrize("name", ["right.Rd", "left.rd", "Rd"])
def test_with_parameters_rejects_unknown_name(name):
    conditions = Conditions(Inflow([0, 1], [1, 1]), {"left": RCR(1, 2, 3)})
    assert conditions.with_parameters({"left.Rd": 5}).outlets == {"left": RCR(1, 2, 5)}
    with expect_error(repr(name), "'left.Rd'"):
        conditions.with_parameters({name: 5})


def test_table_accepts_only_rcr_and_resistance_outlets():
    inflow = Inflow([0, 1], [1, 1])
    outlets = {"a": RCR(1, 2, 3, 4), "b": Resistance(5, 6)}
    table = Conditions(inflow, outlets).table(["b", "a"])
    np.testing.assert_array_equal(table.T, [[0, 0, 5, 6], [1, 2, 3, 4]])
    with expect_error("renal", "PRESSURE"):
        Conditions(inflow, {"renal": Pressure(1.0)}).table(["renal"])


def test_infer_conditions_recovers_outlets_and_inflow(model):
    original = Conditions.read(model)
    inflow = original.inflow
    outlets = {**original.outlets, "RCR_2": Resistance(9000.0, 4000.0)}
    entries = Conditions(inflow, outlets).to_svzerod()
    run = networks.solve_network(model | {"boundary_conditions": entries}, steps=100)
    inferred = infer_conditions(condense(run))
    for name, outlet in outlets.items():
        assert type(inferred.outlets[name]) is type(outlet)
        assert inferred.outlets[name].values == pytest.approx(outlet.values, rel=1e-6)
    np.testing.assert_allclose(inferred.inflow.at(inflow.time), inflow.flow, atol=2)


@pytest.mark.parametrize("name", ["0066_0001", "0073_0001", "0158_0001"])
def test_infer_conditions_recovers_period_of_initially_flat_inflow(shared, name):
    inferred = infer_conditions(anatomies.condense_runs(name)[0])
    expected = Conditions.read(anatomies.DATA / f"{name}.json")
    assert inferred.period == pytest.approx(expected.period, rel=1e-4)
