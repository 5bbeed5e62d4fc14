"""Condensed vessels against 81 3D simulations: ``python -m benchmarks.anatomies``.

Every second geometry, in the order of their numbers, was used to tune the vessel's priors. The
others are held out, and reported separately.
"""

import time
import warnings
from functools import cache

import numpy as np
import pandas as pd
import xarray as xr

import bayes_cardio as bc
from bayes_cardio.flow.vessel.outlets import Cycle
from benchmarks import BARYE_PER_MMHG, SHARED_DATA
from benchmarks.markdown import print_table
from benchmarks.measurement import is_within

DATA = SHARED_DATA / "anatomies"

# A run is scored only if its outlet conditions reproduce its pressures to this fraction of the SD.
MAX_OUTLET_MISFIT = 0.035
MAX_RIGID_IMBALANCE = 0.1  # of the inflow's SD; a larger mass imbalance implies compliant walls
LOW_COVERAGE = 0.7  # runs below this coverage are listed by name
BASELINE_STEP_COUNT = 1000

# A run's name is the number of its geometry, and a suffix for its physiological state.
REST = "_0001"
LOWEST_EXERCISE = "_2001"
HIGHER_EXERCISE = ("_3001", "_4001")
FONTANS = ("0063", "0075", "0076")

ERROR_COLUMNS = ["flow", "pressure", "flow without", "pressure without"]
SCORE_HEADINGS = ["Flow error, %", "Pressure error, mmHg", "No vessel", "Coverage", "Width / error"]


@cache
def read_index() -> pd.DataFrame:
    """Read the table of runs, and add each run's `geometry`, `split` and `is_scored`."""
    runs = pd.read_csv(DATA / "index.csv", index_col=0, dtype={"run": str})
    numbers = runs.index.str[:4]
    is_tuning = numbers.isin(numbers.unique()[::2])
    return runs.assign(
        geometry=numbers + runs.outlets.map("/{}".format),
        split=np.where(is_tuning, "tuning", "held out"),
        is_scored=runs.outlet_misfit < MAX_OUTLET_MISFIT,
    )


def list_pairs() -> list[tuple[str, str]]:
    """Pair each run at rest with each other run of its geometry."""
    runs = read_index()
    return [
        (training_run, test_run)
        for training_run in runs.index[runs.index.str.endswith(REST)]
        for test_run in runs.index[runs.geometry == runs.geometry[training_run]]
        if test_run != training_run
    ]


@cache
def read_run(name: str) -> xr.Dataset:
    """Read a run's pressure and flow over (step, face), with the signs of its file."""
    table = pd.read_csv(DATA / f"{name}.csv")
    pressure = table.filter(regex="^P_")
    flow = table.filter(regex="^Q_")
    faces = [column.removeprefix("Q_") for column in flow]
    return xr.Dataset(
        {"pressure": (("step", "face"), pressure), "flow": (("step", "face"), flow)},
        {"face": faces, "time": ("step", table.time)},
    )


@cache
def condense_runs(*names: str) -> tuple[bc.flow.Vessel, float]:
    """Condense the runs with default settings, and return the vessel and the seconds taken."""
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=bc.BayesCardioWarning):
        vessel = bc.flow.condense([DATA / f"{name}.csv" for name in names], progress=False)
    return vessel, time.perf_counter() - start


def interpolate_to_run(cycle: xr.Dataset, run: xr.Dataset) -> xr.Dataset:
    """Interpolate a periodic `cycle` to the times of `run`."""
    period = cycle.time.values[1] * cycle.sizes["step"]
    endpoint = cycle.isel(step=[0]).assign_coords(time=("step", [period]))
    closed_cycle = xr.concat([cycle, endpoint], "step")
    return closed_cycle.swap_dims(step="time").drop_vars("step").interp(time=run.time.variable)


def simulate_without_vessel(name: str) -> xr.Dataset:
    """Solve the baseline: a run's outlets in parallel, so that all faces have one pressure."""
    conditions = bc.flow.Conditions.read(DATA / f"{name}.json")
    step_count = BASELINE_STEP_COUNT
    times = np.arange(step_count) * conditions.period / step_count
    cycle = Cycle(times, 2j * np.pi * np.fft.rfftfreq(step_count, times[1]))

    # Each outlet obeys P = Z Q + E in every harmonic, and the outward flows sum to zero.
    loads = {
        face: outlet.compute_thevenin_equivalent(cycle, {})
        for face, outlet in conditions.outlets.items()
    }
    flows = {face: -cycle.compute_harmonics(inflow) for face, inflow in conditions.inflows.items()}
    source_flow = sum(source / impedance for impedance, source in loads.values())
    admittance = sum(1 / impedance for impedance, _ in loads.values())
    pressure = (source_flow - sum(flows.values())) / admittance
    for face, (impedance, source) in loads.items():
        flows[face] = (pressure - source) / impedance

    dims = ("face", "step")
    return xr.Dataset(
        {
            "flow": (dims, np.fft.irfft(list(flows.values()), step_count)),
            "pressure": (dims, np.fft.irfft([pressure] * len(flows), step_count)),
        },
        {"face": list(flows), "step": range(step_count), "time": ("step", times)},
    )


def score_vessel(vessel: bc.flow.Vessel, name: str) -> dict[str, float]:
    """Score `vessel` against the run `name`, under that run's boundary conditions.

    Returns:
        `flow`, the RMSE at the outlets in % of their SD, and `pressure`, the RMSE at the inlets in
        mmHg. Each is also a prefix: of `without`, the baseline's RMSE; of `coverage`; and of
        `width`, the intervals' mean width divided by the RMSE.
    """
    run = read_run(name)
    with warnings.catch_warnings(action="ignore", category=bc.BayesCardioWarning):
        cycle = interpolate_to_run(vessel.simulate(DATA / f"{name}.json"), run)
    baseline = interpolate_to_run(simulate_without_vessel(name), run)
    is_inlet = run.flow.mean("step") < 0
    scores = {}
    for quantity, faces in (("flow", run.face[~is_inlet]), ("pressure", run.face[is_inlet])):
        expected = run[quantity].sel(face=faces)
        predicted = cycle.sel(face=faces)
        lower = predicted[f"{quantity}_lower"]
        upper = predicted[f"{quantity}_upper"]
        scale = expected.std("step") / 100 if quantity == "flow" else BARYE_PER_MMHG
        error = _compute_error(predicted[quantity], expected, scale)
        scores[f"{quantity} without"] = _compute_error(baseline[quantity], expected, scale)
        scores[quantity] = error
        scores[f"{quantity} coverage"] = float(is_within(expected, lower, upper).mean())
        scores[f"{quantity} width"] = float(((upper - lower) / scale).mean()) / error
    return scores


def _compute_error(
    actual: xr.DataArray, expected: xr.DataArray, scale: xr.DataArray | float
) -> float:
    """Return the RMSE over steps divided by `scale`, averaged over the faces of `expected`."""
    rmse = np.sqrt(((actual - expected) ** 2).mean("step"))
    return float((rmse / scale).mean())


def summarise_scores(scores: pd.DataFrame, geometric: bool = False) -> list[str]:
    """Format the `SCORE_HEADINGS` as medians; with `geometric`, the errors as geometric means."""
    medians = scores.median()
    errors = np.exp(np.log(scores[ERROR_COLUMNS]).mean()) if geometric else medians
    return [
        f"{errors['flow']:.2f}",
        f"{errors['pressure']:.3f}",
        f"{errors['flow without']:.1f} / {errors['pressure without']:.2f}",
        f"{medians['flow coverage']:.2f} / {medians['pressure coverage']:.2f}",
        f"{medians['flow width']:.1f} / {medians['pressure width']:.1f}",
    ]


def summarise_by_split(scores: pd.DataFrame, label: str, geometric: bool) -> list[list[object]]:
    """Return a table row for all `scores`, and one each for the tuning and the held-out runs."""
    splits = read_index().split[scores.index.get_level_values(0)].to_numpy()
    subsets = {
        "all": scores,
        "tuning": scores[splits == "tuning"],
        "held out": scores[splits == "held out"],
    }
    return [
        [label, split, len(subset), *summarise_scores(subset, geometric)]
        for split, subset in subsets.items()
    ]


def report_training_conditions() -> None:
    """Score each vessel on the run that it was trained on."""
    runs = read_index()
    vessels = {}
    seconds = {}
    for name in runs.index:
        vessels[name], seconds[name] = condense_runs(name)
    names_with_conditions = [name for name in runs.index if (DATA / f"{name}.json").exists()]
    all_scores = pd.DataFrame(
        {name: score_vessel(vessels[name], name) for name in names_with_conditions}
    ).T
    scores = all_scores[runs.is_scored[all_scores.index]]

    rows = summarise_by_split(scores, "All anatomies", geometric=False)
    for anatomy, subset in scores.groupby(runs.anatomy):
        rows.append([anatomy, "all", len(subset), *summarise_scores(subset)])
    headings = ["Runs", "Split", "Count", *SCORE_HEADINGS]
    print_table("Under the training conditions: medians", headings, rows)
    print(f"\n{len(vessels)} condensed, within {max(seconds.values()):.0f} s each.")
    print(f"{len(all_scores)} simulated.")
    print("Flagged as unreliable:", *(name for name, vessel in vessels.items() if vessel.warning))
    for quantity in ("flow", "pressure"):
        names = scores.index[scores[f"{quantity} coverage"] < LOW_COVERAGE]
        print(f"Coverage of {quantity} under {LOW_COVERAGE:.0%}:", *names)


def report_higher_flows() -> None:
    """Score each vessel that was trained at rest on the other runs of its geometry."""
    scores_by_pair = {}
    for training_run, test_run in list_pairs():
        vessel, _ = condense_runs(training_run)
        scores_by_pair[training_run, test_run] = score_vessel(vessel, test_run)
    scores = pd.DataFrame(scores_by_pair).T
    training_runs = read_index().loc[scores.index.get_level_values(0)]
    is_lung = (training_runs.anatomy == "Pulmonary").to_numpy()
    is_compliant = (training_runs.imbalance > MAX_RIGID_IMBALANCE).to_numpy()

    compliant_cells = summarise_scores(scores[is_compliant], geometric=True)
    rows = [
        *summarise_by_split(scores[~is_lung & ~is_compliant], "Aortas and Fontans", geometric=True),
        *summarise_by_split(scores[is_lung], "Lungs", geometric=True),
        ["Compliant aorta", "all", is_compliant.sum(), *compliant_cells],
    ]
    headings = ["Pairs", "Split", "Count", *SCORE_HEADINGS]
    print_table("From rest to higher flows: geometric means", headings, rows)
    print(f"\n{scores.round(2).to_string()}")


def report_second_run() -> None:
    """Score the Fontans at their two highest flows, after training on one run and on two."""
    rows = []
    for training_states in ([REST], [REST, LOWEST_EXERCISE]):
        scores = []
        for geometry in FONTANS:
            vessel, _ = condense_runs(*(geometry + state for state in training_states))
            scores += [score_vessel(vessel, geometry + state) for state in HIGHER_EXERCISE]
        rows.append([len(training_states), *summarise_scores(pd.DataFrame(scores), geometric=True)])
    print_table("Fontans: geometric means", ["Runs", *SCORE_HEADINGS], rows)


def main() -> None:
    report_training_conditions()
    report_higher_flows()
    report_second_run()


if __name__ == "__main__":
    main()
