import copy
import json
from pathlib import Path

import arviz_stats
import numpy as np
import pytest
import xarray as xr

import bayes_cardio as bc
from bayes_cardio.flow import RCR, Conditions, Coronary, Inflow, Pressure, Resistance, Waveform
from benchmarks import vessel_networks as networks
from tests.assertions import expect_error

VERSION_1_PATH = Path(__file__).parents[2] / "fixtures" / "vessel-v1.nc"


@pytest.fixture(scope="module")
def conditions(held_out_model):
    return Conditions.read(held_out_model)


def assert_cycles_close(actual, expected, tolerance):
    """Compare flows and pressures, to `tolerance` times the expected SD."""
    for quantity in ("flow", "pressure"):
        atol = tolerance * expected[quantity].std().item()
        np.testing.assert_allclose(actual[quantity], expected[quantity], atol=atol)


def scale_inflow(conditions, time_factor=1, flow_factor=1):
    inflow = Inflow(conditions.inflow.time * time_factor, conditions.inflow.flow * flow_factor)
    return Conditions(inflow, conditions.outlets)


def replace_outlets(conditions, outlets):
    return Conditions(conditions.inflow, {**conditions.outlets, **outlets})


def test_simulate_matches_solver(vessel, held_out_model, held_out_cycle):
    cycle = vessel.simulate(held_out_model)
    assert_cycles_close(cycle, held_out_cycle, 1e-5)
    for quantity in ("flow", "pressure"):
        assert cycle[quantity].dims == ("step", "face")
        assert (cycle[f"{quantity}_lower"] <= held_out_cycle[quantity]).all()
        assert (cycle[f"{quantity}_upper"] >= held_out_cycle[quantity]).all()
    np.testing.assert_allclose(cycle["time"], held_out_cycle["time"], atol=1e-9)


def test_simulate_handles_new_heart_rate_and_resistance_outlet(vessel, held_out_model, conditions):
    exercise = scale_inflow(conditions, time_factor=0.7, flow_factor=1.6)
    exercise = replace_outlets(exercise, {"RCR_1": Resistance(9000.0, 4000.0)})
    model = held_out_model | {"boundary_conditions": exercise.to_svzerod()}
    expected = networks.solve_periodic_cycle(model, 40, 70)
    assert vessel.simulate(exercise).sizes["step"] == 140
    cycle = vessel.simulate(exercise, steps=70)
    assert max(score.error for score in networks.score_cycle(cycle, expected)) < 1e-5


def test_simulate_matches_solver_for_coronary_and_pressure_outlets(
    vessel, held_out_model, conditions
):
    time = np.linspace(0, 0.9, 40)
    waveform = Waveform(time, 1.5e5 * np.sin(np.pi * time / 0.9) ** 4)
    outlet_sets = [
        {"RCR_0": Coronary(3e3, 5e3, 2e3, 1e-5, 8e-5, waveform, 4e3)},
        {"RCR_1": Coronary(3e3, 5e3, 2e3, 1e-5, 8e-5, 0.0), "RCR_2": Pressure(waveform)},
        dict.fromkeys(conditions.outlets, Pressure(1e4)),
    ]
    for outlets in outlet_sets:
        entries = replace_outlets(conditions, outlets).to_svzerod()
        model = held_out_model | {"boundary_conditions": entries}
        assert_cycles_close(
            vessel.simulate(model), networks.solve_periodic_cycle(model, 150, 100), 2e-4
        )


def test_under_accepts_coronary_parameters_as_inputs(tmp_path, vessel, conditions):
    def make_conditions(microvascular):
        waveform = Waveform([0, 0.3, 0.9], [0, 1e5, 0])
        coronary = Coronary(3e3, microvascular, 2e3, 1e-5, 8e-5, waveform)
        return replace_outlets(conditions, {"RCR_0": coronary})

    vessel.under(make_conditions(5e3), ["RCR_0.Ra2"], steps=60).save(tmp_path / "model.nc")
    model = bc.load(tmp_path / "model.nc")
    expected = vessel.simulate(make_conditions(9e3), steps=60)
    flow, _ = model.estimates(model.domain.table({"RCR_0.Ra2": [9e3, 1e3]}))[0]
    np.testing.assert_allclose(flow, expected.flow, atol=1e-5)


def test_simulate_matches_conditions_by_name(tmp_path, vessel, held_out_model, conditions):
    reversed_model = copy.deepcopy(held_out_model)
    reversed_model["boundary_conditions"].reverse()
    path = tmp_path / "model.json"
    path.write_text(json.dumps(reversed_model))
    expected = vessel.simulate(held_out_model)
    for source in (path, str(path), conditions):
        xr.testing.assert_identical(vessel.simulate(source), expected)
    estimate = vessel.simulate(held_out_model, draws=0)
    xr.testing.assert_equal(estimate, expected[["flow", "pressure"]])


def test_to_datatree_draws_agree_with_bands(vessel, held_out_model):
    tree = vessel.to_datatree(held_out_model, seed=3)
    cycle = vessel.simulate(held_out_model, 0.5, seed=3)
    draws = tree["predictions"]["flow"]
    assert draws.dims == ("chain", "draw", "step", "face")
    is_covered = (cycle.flow_lower <= draws) & (draws <= cycle.flow_upper)
    assert is_covered.mean() == pytest.approx(0.5, abs=5 * np.sqrt(0.25 / 1000))
    assert len(arviz_stats.summary(tree, var_names="inertance", kind="stats")) == 7


def test_branches_match_model(vessel, model):
    branches = vessel.branches
    assert branches.sizes["branch"] == len(model["vessels"])
    assert (branches["support"] == 1).all()
    trunk = branches.isel(branch=-1)
    assert trunk["feeds"].all()
    expected_inertance = model["vessels"][0]["zero_d_element_values"]["L"]
    assert trunk["inertance"] == pytest.approx(expected_inertance, 1e-4)


@pytest.mark.parametrize(
    ("modify_conditions", "names"),
    [
        (lambda valid: Conditions(valid.inflow, {"renal": Resistance(1)}), ["RCR_0", "renal"]),
        (lambda valid: scale_inflow(valid, time_factor=1e3), ["period", 900, "time_step"]),
        (lambda valid: scale_inflow(valid, time_factor=9), ["cycle", 8.1]),
        (lambda valid: scale_inflow(valid, flow_factor=20), ["inflow", 19.9]),
        (lambda valid: valid.scaled(np.full((4, 3), 1 / 1333.22)), ["resistance", 1333.22]),
        (lambda valid: 3, ["svZeroDSolver", "JSON"]),
    ],
)
def test_simulate_rejects_unsupported_conditions(vessel, conditions, modify_conditions, names):
    with expect_error(*names):
        vessel.simulate(modify_conditions(conditions))


@pytest.mark.parametrize(
    "options", [{"prob": 90}, {"draws": 1}, {"draws": 5000}, {"seed": -1}, {"steps": 2}]
)
def test_simulate_rejects_invalid_options(vessel, held_out_model, options):
    with expect_error(*options, *options.values()):
        vessel.simulate(held_out_model, **options)


def test_save_preserves_simulation_and_plan(tmp_path, vessel, held_out_model):
    vessel.save(tmp_path / "vessel.nc")
    loaded = bc.load(tmp_path / "vessel.nc")
    xr.testing.assert_identical(loaded.simulate(held_out_model), vessel.simulate(held_out_model))
    xr.testing.assert_identical(loaded.fit.coefficients, vessel.fit.coefficients)
    assert loaded.describe() == vessel.describe()
    assert loaded.plan().factors.equals(vessel.plan().factors)


def test_load_preserves_version_1_predictions():
    outlets = {"RCR_0": RCR(500, 2e-4, 5000), "RCR_1": Resistance(6000)}
    conditions = Conditions(Inflow([0, 0.3, 0.6, 0.9], [10, 200, 0, 10]), outlets)
    result = bc.load(VERSION_1_PATH).simulate(conditions, steps=30).isel(step=12)
    np.testing.assert_allclose(result["flow"], [-160, 112.92771, 47.072293], rtol=1e-6)
    np.testing.assert_allclose(result["pressure"], [284276.01, 282954.33, 282433.76], rtol=1e-6)
