"""The condensed vessel against svZeroDSolver: ``python -m benchmarks.vessel [PART ...]``.

The parts are accuracy, limits, methods, planning and speed.
"""

import argparse
import timeit
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import svzerod
import xarray as xr

import bayes_cardio as bc
from benchmarks import FIVE_OUTLETS, SHARED_DATA, anatomies
from benchmarks import vessel_networks as networks
from benchmarks.markdown import print_table
from benchmarks.vessel_networks import NetworkModel, Score

TEN_OUTLETS = SHARED_DATA / "networks" / "ten-outlets.json"
RIGID_MODELS: dict[str, Callable[[], NetworkModel]] = {
    "five-outlets": partial(networks.load_network, FIVE_OUTLETS),
    "ten-outlets": partial(networks.load_network, TEN_OUTLETS),
    "random, 20 outlets": partial(networks.create_random_tree, 20, seed=201),
    "random, 8 outlets, stenosis": partial(networks.create_random_tree, 8, seed=202, stenosis=60),
}
COMPLIANT_MODELS: dict[str, Callable[[], NetworkModel]] = {
    "five-outlets, compliant": partial(networks.load_network, FIVE_OUTLETS, rigid=False),
    "ten-outlets, compliant": partial(networks.load_network, TEN_OUTLETS, rigid=False),
}
MODELS = RIGID_MODELS | COMPLIANT_MODELS

OUTLET_SEED = 2016
TRAINING_RUN_COUNTS = (1, 3)
TEST_MODEL_COUNT = 5
REFERENCE_CYCLE_COUNT = 60
SUBSAMPLED_REFERENCE_CYCLE_COUNT = 20  # for runs with several solver steps per saved step
FULL_PRECISION = 17  # significant digits

# For its timing, svZeroDSolver gets the fastest settings that reach the periodic state.
SOLVER_TOLERANCES = (1e-8, 1e-4, 1e-2, 1.0)
MAX_CYCLE_COUNT = 30
MAX_PERIODIC_ERROR = 0.01  # RMSE relative to the SD, for the worst face and quantity
TIMING_REPEAT_COUNT = 7

SCORE_HEADINGS = ["Flow error, %", "Inlet pressure error, %", "Coverage", "Width / error"]


class Case(NamedTuple):
    """One network under random outlet parameters: runs for training, and models for testing."""

    training_runs: list[xr.Dataset]
    test_models: list[NetworkModel]
    test_cycles: list[xr.Dataset]  # the solver's periodic solution of each test model

    def round_digits(self, digits: int = 5) -> Case:
        return Case(
            [networks.round_run(run, digits) for run in self.training_runs],
            self.test_models,
            [networks.round_run(cycle, digits) for cycle in self.test_cycles],
        )


@cache
def create_case(name: str, output_interval: int = 1) -> Case:
    """Solve `MODELS[name]`, with `output_interval` solver steps for each saved step."""
    model = MODELS[name]()
    rng = np.random.default_rng(OUTLET_SEED)
    training_models = [networks.vary_outlets(model, rng) for _ in range(max(TRAINING_RUN_COUNTS))]
    test_models = [networks.vary_outlets(model, rng) for _ in range(TEST_MODEL_COUNT)]
    settings = {"steps": networks.STEPS * output_interval, "output_interval": output_interval}
    cycles = REFERENCE_CYCLE_COUNT if output_interval == 1 else SUBSAMPLED_REFERENCE_CYCLE_COUNT
    return Case(
        [networks.solve_network(variant, **settings) for variant in training_models],
        test_models,
        [networks.solve_periodic_cycle(variant, cycles, **settings) for variant in test_models],
    )


def score_vessel(vessel: bc.flow.Vessel, case: Case) -> list[str]:
    """Format the `SCORE_HEADINGS` of `vessel` on the test models of `case`."""
    scores = [
        networks.score_cycle(vessel.simulate(model), cycle)
        for model, cycle in zip(case.test_models, case.test_cycles, strict=True)
    ]
    flow_error, flow_coverage, flow_width = summarise_scores([score.flow for score in scores])
    pressure_error, pressure_coverage, pressure_width = summarise_scores(
        [score.pressure for score in scores]
    )
    return [
        f"{100 * flow_error:.2g}",
        f"{100 * pressure_error:.2g}",
        f"{flow_coverage:.2f} / {pressure_coverage:.2f}",
        f"{flow_width:.1f} / {pressure_width:.1f}",
    ]


def summarise_scores(scores: Sequence[Score]) -> tuple[float, float, float]:
    """Return the worst error, the worst coverage, and the ratio of total width to total error."""
    errors, coverages, widths = zip(*scores, strict=True)
    return max(errors), min(coverages), sum(widths) / sum(errors)


def iterate_run_counts(label: str, case: Case) -> Iterator[list[object]]:
    """Yield a table row for each of `TRAINING_RUN_COUNTS`."""
    for run_count in TRAINING_RUN_COUNTS:
        vessel = bc.flow.condense(case.training_runs[:run_count])
        yield [label, run_count, *score_vessel(vessel, case)]


def report_accuracy() -> None:
    def iterate_rows() -> Iterator[list[object]]:
        for name in RIGID_MODELS:
            yield from iterate_run_counts(name, create_case(name).round_digits())

    headings = ["Network", "Runs", *SCORE_HEADINGS]
    print_table("Rigid networks, rounded to five digits", headings, iterate_rows())


def report_limits() -> None:
    """Score compliant walls, subsampled runs, and a large tree."""

    def iterate_rows() -> Iterator[list[object]]:
        for name in COMPLIANT_MODELS:
            yield from iterate_run_counts(name, create_case(name))
        subsampled_case = create_case("five-outlets", output_interval=4)
        yield from iterate_run_counts("five-outlets, every 4th step saved", subsampled_case)

        model = networks.create_random_tree(100, seed=203)
        rng = np.random.default_rng(OUTLET_SEED)
        run = networks.round_run(networks.solve_network(networks.vary_outlets(model, rng)))
        test_model = networks.vary_outlets(model, rng)
        case = Case([run], [test_model], [networks.solve_periodic_cycle(test_model)])
        yield ["random, 100 outlets, five digits", 1, *score_vessel(bc.flow.condense(run), case)]

    print_table("Harder cases", ["Network", "Runs", *SCORE_HEADINGS], iterate_rows())


def compare_methods(name: str, digits: int) -> Iterator[list[object]]:
    """Yield each method's scores from one run, and its uncertainty relative to that of NUTS."""
    case = create_case(name).round_digits(digits)
    vessels = {
        method: bc.flow.condense(case.training_runs[0], method) for method in ("nuts", "rvm", "ols")
    }
    widths = {}
    sds = {}
    for method, vessel in vessels.items():
        cycle = vessel.simulate(case.test_models[0])
        widths[method] = networks.score_cycle(cycle, case.test_cycles[0]).flow.width
        sds[method] = vessel.fit.coefficients["sd"].values[0]
    for method, vessel in vessels.items():
        width_ratio = widths[method] / widths["nuts"]
        is_active = sds[method] > 0
        sd_ratio = np.median((sds[method] / sds["nuts"])[is_active])
        ratios = [f"{width_ratio:.2f}", f"{sd_ratio:.2f}"]
        yield [name, method.upper(), *score_vessel(vessel, case), *ratios]


def report_methods() -> None:
    def iterate_rows() -> Iterator[list[object]]:
        yield from compare_methods("five-outlets", digits=5)
        yield from compare_methods("five-outlets, compliant", FULL_PRECISION)

    headings = ["Network", "Method", *SCORE_HEADINGS, "Width / NUTS", "Coefficient SD / NUTS"]
    print_table("Methods, from one run", headings, iterate_rows())


def compare_second_runs(name: str) -> list[str]:
    """Return a table row with the flow error for each choice of a second training run."""
    model = MODELS[name]()
    case = create_case(name)
    first_run = networks.round_run(networks.solve_network(model), digits=4)
    proposed_conditions = bc.flow.condense(first_run).plan(model).conditions.to_svzerod()
    proposed_run = networks.solve_network(model | {"boundary_conditions": proposed_conditions})
    row = [name]
    for second_run in (first_run, case.training_runs[0], proposed_run):
        vessel = bc.flow.condense([first_run, networks.round_run(second_run, digits=4)])
        flow_error, *_ = score_vessel(vessel, case)
        row.append(flow_error)
    return row


def report_planning() -> None:
    names = ["five-outlets", "ten-outlets", "random, 8 outlets, stenosis"]
    headings = ["Network", "Same outlets again", "Varied at random", "Proposed"]
    print_table("Flow error, %, by the second run", headings, map(compare_second_runs, names))


def find_min_cycle_count(
    model: NetworkModel, reference: xr.Dataset, tolerance: float
) -> int | None:
    """Return the fewest cycles that end within `MAX_PERIODIC_ERROR` of `reference`, or None."""
    for cycle_count in range(1, MAX_CYCLE_COUNT + 1):
        cycle = networks.solve_periodic_cycle(model, cycle_count, absolute_tolerance=tolerance)
        errors = ((cycle - reference) ** 2).mean("step") ** 0.5 / reference.std("step")
        if errors.to_dataarray().max() < MAX_PERIODIC_ERROR:
            return cycle_count
    return None


def measure_milliseconds(call: Callable[[], object]) -> float:
    """Return the shortest time of `call`, after a warm-up."""
    call()
    return 1e3 * min(timeit.repeat(call, number=1, repeat=TIMING_REPEAT_COUNT))


def run_solver(model: NetworkModel) -> None:
    """Run svZeroDSolver without building its table of results, which favours it."""
    svzerod.Solver(model).run()


def time_solver(model: NetworkModel) -> tuple[float, int]:
    """Return svZeroDSolver's milliseconds and cycle count at its fastest tolerance."""
    reference = networks.solve_periodic_cycle(model, REFERENCE_CYCLE_COUNT)
    timings = []
    for tolerance in SOLVER_TOLERANCES:
        if cycle_count := find_min_cycle_count(model, reference, tolerance):
            configured_model = networks.configure_run(
                model, cycle_count, absolute_tolerance=tolerance, output_all_cycles=False
            )
            milliseconds = measure_milliseconds(partial(run_solver, configured_model))
            timings.append((milliseconds, cycle_count))
    return min(timings)


def compare_speed(name: str) -> list[object]:
    """Return a table row for one of `MODELS`, or for the exported network of a 3D anatomy."""
    run: xr.Dataset | Path
    if name in MODELS:
        model = MODELS[name]()
        run = networks.solve_network(model)
        vessel = bc.flow.condense(run)
    else:
        run = anatomies.DATA / f"{name}.csv"
        vessel = bc.flow.condense(run)
        model = vessel.export(anatomies.DATA / f"{name}.json").model

    solver_time, cycle_count = time_solver(model)
    simulate = partial(vessel.simulate, model, steps=networks.STEPS)
    default_time = measure_milliseconds(simulate)
    estimate_time = measure_milliseconds(partial(simulate, draws=0))
    condense_seconds = timeit.timeit(partial(bc.flow.condense, run), number=1)
    return [
        name,
        f"{solver_time:.1f}",
        cycle_count,
        f"{default_time:.0f}",
        f"{solver_time / default_time:.2f}",
        f"{estimate_time:.2f}",
        f"{solver_time / estimate_time:.1f}",
        f"{condense_seconds:.1f}",
    ]


def report_speed() -> None:
    names = ["five-outlets", "ten-outlets", "random, 20 outlets", "0154_0001", "0080_0001"]
    headings = [
        *("Network", "svZeroDSolver, ms", "Its cycles", "With intervals, ms", "Speed-up"),
        *("`draws=0`, ms", "Speed-up", "Condense, s"),
    ]
    print_table("Speed", headings, map(compare_speed, names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default, all")
    parts = {
        "accuracy": report_accuracy,
        "limits": report_limits,
        "methods": report_methods,
        "planning": report_planning,
        "speed": report_speed,
    }
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
