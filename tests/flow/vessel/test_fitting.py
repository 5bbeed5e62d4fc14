from dataclasses import replace

import numpy as np
import pytest
import svzerod

import bayes_cardio as bc
from bayes_cardio.flow.vessel.equations import GeneralisedAlpha, Smooth
from benchmarks import vessel_networks as networks
from tests.assertions import expect_error

RANDOM_TREES = {
    "twenty": {"outlets": 20, "seed": 7},
    "stenosis": {"outlets": 6, "seed": 8, "stenosis": 60},
}


def add_pressure_noise(run, sd=30):
    noise = np.random.default_rng(0).normal(0, sd, run.flow.shape)
    return run.assign(pressure=run.pressure + noise)


def convert_to_stage_pressure(run):
    """Interpolate as svSolver prints: two thirds of the way from the previous step."""
    previous = run.pressure.roll(step=1, roll_coords=False)
    return run.assign(pressure=previous + (run.pressure - previous) * 2 / 3)


@pytest.mark.parametrize("name", ["five-outlets", "ten-outlets", *RANDOM_TREES])
def test_condense_matches_solver_under_held_out_conditions(shared, name):
    if name in RANDOM_TREES:
        model = networks.create_random_tree(**RANDOM_TREES[name])
    else:
        model = networks.load_network(shared / "networks" / f"{name}.json")
    rng = np.random.default_rng(0)
    run = networks.solve_network(networks.vary_outlets(model, rng))
    held_out_model = networks.vary_outlets(model, rng)
    expected = networks.solve_periodic_cycle(held_out_model, cycles=30)
    for digit_count, max_error in ((17, 1e-5), (5, 1e-3)):
        vessel = bc.flow.condense(networks.round_run(run, digit_count))
        for score in networks.score_cycle(vessel.simulate(held_out_model, draws=200), expected):
            assert score.error < max_error
            assert score.coverage > 0.8
            assert score.width < 1e-2


@pytest.mark.parametrize(
    "options",
    [
        {"method": "ols"},
        {"noise": "independent"},
        {"method": bc.NUTS(draws=300, tune=300, min_ess=50)},
    ],
    ids=["ols", "rvm", "nuts"],
)
def test_condense_gives_passive_accurate_draws(run, held_out_model, held_out_cycle, options):
    vessel = bc.flow.condense(add_pressure_noise(run), **options)
    assert vessel.to_datatree()["posterior"].to_dataset().to_dataarray().min() >= 0
    flow, _ = networks.score_cycle(vessel.simulate(held_out_model), held_out_cycle)
    assert flow.error < 0.01
    assert flow.coverage > 0.8


def test_condense_detects_spectral_radius(model):
    vessel = bc.flow.condense(networks.solve_network(model, steps=100, rho_infty=0.2))
    expected = networks.solve_periodic_cycle(model, steps=100, rho_infty=0.2)
    assert networks.score_cycle(vessel.simulate(model), expected).pressure.error < 1e-5


def test_condense_treats_subsampled_run_as_smooth(model, held_out_model):
    settings = {"steps": 800, "output_interval": 4}
    vessel = bc.flow.condense(networks.solve_network(model, cycles=2, **settings))
    expected = networks.solve_periodic_cycle(held_out_model, 12, **settings)
    scores = networks.score_cycle(vessel.simulate(held_out_model), expected)
    assert vessel.scheme == Smooth()
    assert min(score.coverage for score in scores) > 0.8


def test_condense_predicts_flows_without_inlet_pressure(run, held_out_model, held_out_cycle):
    vessel = bc.flow.condense(run.assign_coords(prescribed=run.face == "INFLOW"))
    cycle = vessel.simulate(held_out_model)
    assert networks.score_cycle(cycle, held_out_cycle).flow.error < 1e-5
    assert cycle["pressure_upper"].sel(face="INFLOW").isnull().all()


@pytest.mark.parametrize("is_variable_based", [True, False])
def test_condense_reads_solver_csv(
    tmp_path, model, held_out_model, held_out_cycle, is_variable_based
):
    config = networks.configure_run(
        model, 4, 100, output_all_cycles=False, output_variable_based=is_variable_based
    )
    svzerod.simulate(config).to_csv(tmp_path / "run.csv", index=False)
    cycle = bc.flow.condense(tmp_path / "run.csv").simulate(held_out_model, draws=0)
    np.testing.assert_allclose(np.sort(cycle["flow"]), np.sort(held_out_cycle["flow"]), atol=1e-2)


@pytest.mark.parametrize("steps", [slice(None), slice(-101, None), slice(-100, None)])
def test_untimed_vessel_accepts_only_its_own_inflow(run, held_out_model, held_out_cycle, steps):
    vessel = bc.flow.condense(run.isel(step=steps).drop_vars("time"))
    cycle = vessel.simulate(held_out_model)
    assert max(score.error for score in networks.score_cycle(cycle, held_out_cycle)) < 1e-5
    np.testing.assert_allclose(cycle["time"], held_out_cycle["time"], atol=1e-9)
    outlets = bc.flow.Conditions.read(held_out_model).outlets
    with expect_error("time_step"):
        vessel.simulate(bc.flow.Conditions(bc.flow.Inflow([0, 0.5, 1], [0, 90, 0]), outlets))


def test_condense_is_invariant_to_units(run, held_out_model):
    pressure_factor = 1 / 1333.22  # to mmHg
    flow_factor = 1e-3  # to litres
    time_factor = 1e3  # to ms
    resistance_factor = pressure_factor / flow_factor
    capacitance_factor = time_factor * flow_factor / pressure_factor
    cgs_run = add_pressure_noise(run)
    converted_run = cgs_run.drop_vars("time").assign(
        pressure=lambda run: run.pressure * pressure_factor, flow=lambda run: run.flow * flow_factor
    )
    cgs = bc.flow.Conditions.read(held_out_model)
    factors = np.tile([resistance_factor, capacitance_factor, resistance_factor], (4, 1))
    inflow = bc.flow.Inflow(cgs.inflow.time * time_factor, cgs.inflow.flow * flow_factor)
    conditions = bc.flow.Conditions(inflow, cgs.scaled(factors).outlets)

    actual = bc.flow.condense(converted_run, time_step=9.0).simulate(conditions)
    expected = bc.flow.condense(cgs_run).simulate(cgs)
    np.testing.assert_allclose(actual["flow"] / flow_factor, expected["flow"], atol=1e-3)
    np.testing.assert_allclose(
        actual["pressure_upper"] / pressure_factor, expected["pressure_upper"], rtol=1e-4
    )


def test_condense_detects_stage_pressures(model, run, held_out_model, held_out_cycle):
    stage_run = convert_to_stage_pressure(run).isel(step=slice(1, None))
    vessel = bc.flow.condense(networks.round_run(stage_run))
    assert vessel.scheme == GeneralisedAlpha(has_stage_pressure=True)
    resistances = [branch["zero_d_element_values"]["R_poiseuille"] for branch in model["vessels"]]
    np.testing.assert_allclose(np.sort(vessel.branches.resistance), np.sort(resistances), rtol=0.1)
    expected = convert_to_stage_pressure(held_out_cycle)
    for score in networks.score_cycle(vessel.simulate(held_out_model), expected):
        assert score.error < 2e-4
        assert score.coverage > 0.85


def test_condense_takes_scheme_of_noisy_run_from_file_format(tmp_path, run):
    run = convert_to_stage_pressure(add_pressure_noise(run, sd=300)).isel(step=slice(1, None))
    paths = {"pressure": tmp_path / "PGeneral", "flow": tmp_path / "QGeneral"}
    for quantity, path in paths.items():
        np.savetxt(path, run[quantity], header="2 3 4 5 6", comments="")
    vessel = bc.flow.condense(list(paths.values()), time_step=0.009)
    assert vessel.scheme == GeneralisedAlpha(has_stage_pressure=True)
    assert bc.flow.condense(run).scheme == Smooth()


def test_condense_joins_coarse_cycles_of_different_periods(model):
    def simulate_cycle(period, peak_flow, step_count, seed):
        time = np.linspace(0, period, 2001)
        inflow = bc.flow.Inflow(time, 20 + peak_flow * np.sin(np.pi * time / period) ** 6)
        outlets = bc.flow.Conditions.read(
            networks.vary_outlets(model, np.random.default_rng(seed))
        ).outlets
        conditions = bc.flow.Conditions(inflow, outlets)
        cycle = networks.solve_periodic_cycle(
            model | {"boundary_conditions": conditions.to_svzerod()}, 20, 500
        )
        return conditions, cycle.thin(step=500 // step_count)

    _, first_run = simulate_cycle(0.9, 200, 20, seed=0)
    _, second_run = simulate_cycle(0.6, 300, 25, seed=1)
    vessel = bc.flow.condense([first_run, second_run])
    assert vessel.schemes == (Smooth(), Smooth())
    conditions, expected = simulate_cycle(0.75, 250, 100, seed=2)
    assert vessel.simulate(conditions).sizes["step"] == 124  # four to each of the shorter steps
    for score in networks.score_cycle(vessel.simulate(conditions, steps=100), expected):
        assert score.error < 2e-3


def test_condense_extrapolates_inlet_kinetic_energy(model, run):
    def subtract_kinetic_energy(cycle):
        energy = 0.1 * cycle.flow.sel(face="INFLOW", drop=True) ** 2
        return cycle.assign(pressure=cycle.pressure - energy.where(cycle.face == "INFLOW", 0))

    rest = bc.flow.Conditions.read(model)
    exercise = replace(rest, inflow=bc.flow.Inflow(rest.inflow.time, 2 * rest.inflow.flow))
    reference = networks.solve_periodic_cycle(
        model | {"boundary_conditions": exercise.to_svzerod()}, steps=100
    )
    cycle = bc.flow.condense(subtract_kinetic_energy(run)).simulate(exercise)
    error = networks.score_cycle(cycle, subtract_kinetic_energy(reference)).pressure.error
    effect_size = networks.score_cycle(cycle, reference).pressure.error
    assert error < effect_size / 10


@pytest.mark.parametrize("name", ["five-outlets", "ten-outlets"])
def test_condense_recovers_wall_compliance(shared, name):
    model = networks.load_network(shared / "networks" / f"{name}.json", rigid=False)
    rng = np.random.default_rng(0)
    runs = [networks.solve_network(networks.vary_outlets(model, rng), cycles=3) for _ in range(3)]
    vessel = bc.flow.condense(runs)
    total_compliance = sum(branch["zero_d_element_values"]["C"] for branch in model["vessels"])
    assert vessel.walls.sum() == pytest.approx(total_compliance, rel=0.05)
    held_out_model = networks.vary_outlets(model, rng)
    flow, _ = networks.score_cycle(
        vessel.simulate(held_out_model), networks.solve_periodic_cycle(held_out_model)
    )
    assert flow.error < 0.01
    assert flow.coverage > 0.8
