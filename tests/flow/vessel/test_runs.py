import numpy as np
import pytest

import bayes_cardio as bc
from bayes_cardio.flow.vessel.runs import join_runs
from benchmarks import vessel_networks as networks
from tests.assertions import expect_error


def replace_values(run, name, face, values):
    run = run.copy(deep=True)
    run[name].loc[{"face": face}] = values
    return run


def test_join_runs_ignores_face_order_layout_and_walls(run):
    expected = join_runs([run, run], None, None)
    other_run = run.reindex(face=["wall", *run.face.values[::-1]], fill_value=0.0).transpose()
    actual = join_runs([other_run, other_run.roll(face=2, roll_coords=True)], None, None)
    assert (actual.inlet, actual.outlets) == ("INFLOW", expected.outlets[::-1])
    np.testing.assert_array_equal(actual.flow, expected.flow[:, [0, 4, 3, 2, 1]])


def test_join_runs_drops_prescribed_inlet_pressure(run):
    prescribed_run = run.assign_coords(prescribed=run.face == "INFLOW")
    assert not join_runs([run, prescribed_run], None, None).has_inlet_pressure


@pytest.mark.parametrize(
    ("make_runs", "names"),
    [
        (lambda run: [], ["bc.flow.read"]),
        (lambda run: [run.flow], ["Dataset"]),
        (lambda run: [run.isel(step=slice(10))], [10, 20]),
        (lambda run: [run, run.drop_sel(face="RCR_2")], ["RCR_2", "faces"]),
        (lambda run: [run.isel(face=[0, 1, 1])], ["face", "name"]),
        (lambda run: [run.isel(face=[0, 1])], ["INFLOW", "balance"]),
        (lambda run: [run.isel(face=[0])], ["outlets", 200]),
        (lambda run: [run.drop_isel(step=50)], ["time", "step"]),
        (lambda run: [run, run.drop_vars("time")], ["time_step", "coordinate"]),
        (
            lambda run: [r.drop_vars("time") for r in (run, run.thin(step=2))],
            ["time_step", "cycle"],
        ),
        (lambda run: [replace_values(run, "flow", "RCR_1", np.inf)], ["flow", "finite"]),
        (lambda run: [replace_values(run, "pressure", "RCR_1", np.nan)], ["RCR_1", "pressure"]),
        (lambda run: [run.assign(flow=0 * run.flow + run.flow.mean("step"))], ["inflow", "steady"]),
        (lambda run: [run.assign(flow=-run.flow)], ["--inlet", "RCR_0"]),
        (
            lambda run: [replace_values(run, "flow", "INFLOW", -run.flow[:, 0])],
            ["inlet", "QHistRCR"],
        ),
        (lambda run: [run.assign(pressure=0 * run.pressure)], ["pressure", "column"]),
        (lambda run: [run.isel(face=[0] + [1] * 201).drop_vars("face")], [201, 200]),
    ],
)
def test_condense_rejects_invalid_runs(run, make_runs, names):
    with expect_error(*names):
        bc.flow.condense(make_runs(run))


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"inlet": "aorta"}, ["inlet", "aorta"]),
        ({"inlet": "RCR_0"}, ["inlet", "RCR_0", "sign"]),
        ({"noise": "white"}, ["noise", "'white'"]),
        ({"time_step": 0.02}, ["time_step", 0.02, 0.009]),
        ({"time_step": -1}, ["time_step", -1, "positive"]),
    ],
)
def test_condense_rejects_invalid_options(run, options, names):
    with expect_error(*names):
        bc.flow.condense(run, **options)


@pytest.mark.parametrize("flow_fractions", [[0.5, 0.5], [0.5, 0.3, 0.2], [1.0]])
@pytest.mark.parametrize("inlet", [None, "1"])
def test_condense_rejects_history_without_inlet(tmp_path, run, flow_fractions, inlet):
    histories = {
        "PHistRCR.dat.400": run.pressure.values[:, 1 : len(flow_fractions) + 1],
        "QHistRCR.dat.400": -run.flow.values[:, :1] * flow_fractions,
    }
    for name, values in histories.items():
        np.savetxt(tmp_path / name, values, header=str(len(values)), comments="")
    with expect_error("inlet", "QHistRCR", "all_results-flows.txt"):
        bc.flow.condense([tmp_path / name for name in histories], inlet=inlet)


@pytest.mark.parametrize(("first_step", "interval"), [(0, 1), (2000, 10)])
def test_time_step_overrides_step_numbers(run, model, first_step, interval):
    numbered_run = run.assign_coords(
        time=("step", first_step + interval * np.arange(run.sizes["step"]))
    )
    trunk = bc.flow.condense(numbered_run, time_step=0.009).branches.isel(branch=-1)
    expected = model["vessels"][0]["zero_d_element_values"]["L"]
    assert trunk["inertance"] == pytest.approx(expected, rel=1e-4)


def test_time_step_applies_only_to_untimed_runs(run):
    joined = join_runs([run, run.thin(step=2).drop_vars("time")], None, 0.018)
    np.testing.assert_allclose(joined.time_steps, [0.009, 0.018])


@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("pressure", 1 / 1333.22),
        ("pressure", 0.1),
        ("pressure", 7.5),
        ("flow", 0.06),
        ("time", 1e3),
    ],
    ids=["mmHg", "Pa", "mmHg for kPa", "L/min", "ms"],
)
def test_condense_rejects_mixed_units(run, held_out_model, name, factor):
    other_run = networks.solve_network(held_out_model, steps=100)
    with expect_error("units", 1, 2):
        bc.flow.condense([run, other_run.assign({name: other_run[name] * factor})])


def test_condense_rejects_mixed_units_without_inlet_pressure(run):
    run = run.assign_coords(prescribed=run.face == "INFLOW")
    with expect_error("units"):
        bc.flow.condense([run, run.assign(pressure=run.pressure / 1333.22)])


def test_join_runs_accepts_exercise_and_near_zero_outlet_pressure(run, model):
    rest = bc.flow.Conditions.read(model)
    inflow = bc.flow.Inflow(rest.inflow.time / 2, rest.inflow.flow * 4)
    extreme_conditions = [
        bc.flow.Conditions(inflow, rest.scaled(np.full((4, 3), 0.3)).outlets),
        bc.flow.Conditions(rest.inflow, dict.fromkeys(rest.outlets, bc.flow.Resistance(0.1))),
    ]
    runs = [
        networks.solve_network(model | {"boundary_conditions": conditions.to_svzerod()})
        for conditions in extreme_conditions
    ]
    assert join_runs([run, *runs], None, None).run_count == 3
