import bayes_cardio as bc
from benchmarks import vessel_networks as networks


def test_bands_cover_truth_for_underdetermined_vessel(model, held_out_model, held_out_cycle):
    # With one time constant and coarse rounding, the outlets' flows are nearly proportional.
    vessel = bc.flow.condense(networks.round_run(networks.solve_network(model, steps=100), 3))
    flow, pressure = networks.score_cycle(vessel.simulate(held_out_model), held_out_cycle)
    assert flow.error > 1e-3
    assert min(flow.coverage, pressure.coverage) > 0.8


def test_plan_reduces_error_more_than_repeated_run(model, held_out_model, held_out_cycle):
    def solve_model(conditions):
        entries = conditions.to_svzerod()
        return networks.round_run(
            networks.solve_network(model | {"boundary_conditions": entries}, 4, 100), 4
        )

    def compute_flow_error(vessel):
        return networks.score_cycle(
            vessel.simulate(held_out_model, draws=50), held_out_cycle
        ).flow.error

    first_run = solve_model(bc.flow.Conditions.read(model))
    plan = bc.flow.condense(first_run).plan(model)
    planned_vessel = bc.flow.condense([first_run, solve_model(plan.conditions)])
    repeated_vessel = bc.flow.condense([first_run, first_run])
    assert plan.bits > 2 * plan.repeat_bits
    assert compute_flow_error(planned_vessel) < compute_flow_error(repeated_vessel) / 3
    assert planned_vessel.plan(model).uncertainty.mean() < plan.uncertainty.mean() / 2
