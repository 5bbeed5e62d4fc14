"""The population solver against Myokit: accuracy, speed and memory.

    python -m benchmarks.ap_solver courtemanche-1998.mmt

The model file is ``c/courtemanche-1998.mmt`` of github.com/myokit/models. Myokit needs a C
compiler and SUNDIALS (Debian's ``libsundials-dev``).
"""

import argparse
import json
import time
import tracemalloc
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import joblib
import myokit
import numpy as np
import pandas as pd
import xarray as xr

import bayes_cardio as bc
from bayes_cardio.ap.courtemanche import BASELINE, INITIAL_STATE
from benchmarks.ap_common import DATA, load_cells
from benchmarks.markdown import print_frame

REFERENCE_CELL_COUNT = 1525
PROTOCOL_CELL_COUNT = 40
LARGE_CELL_COUNT = 100_000
REPEAT_COUNT = 3
UPSTROKE_END = 20  # ms; voltage errors against the reference cells are measured from here on

# Myokit's names for `bc.ap.PARAMETERS`, in the same order.
MYOKIT_VARIABLES = (
    *("ina.gNa", "ik1.gK1", "ito.gto", "ikr.gKr", "iks.gKs", "ical.gCaL", "ib.gbCa", "ib.gbNa"),
    *("inak.INaK_max", "inaca.INaCa_max", "ipca.IpCa_max", "ikur.gKur_base"),
)
PROTOCOLS: dict[str, dict[str, Any]] = {
    "late, short and strong": {"start": 137.3, "width": 0.2, "amplitude": -250, "duration": 600},
    "long and weak": {"start": 0, "width": 300, "amplitude": -1.5, "duration": 700},
    "below threshold": {"amplitude": -8, "duration": 100},
    "hyperpolarising": {"amplitude": 6, "width": 20, "duration": 300},
    "3 Hz, 10 beats": {"beats": 10, "cycle_length": 333, "record": 2},
    "5 Hz, 6 beats": {"beats": 6, "cycle_length": 200, "record": 6},
    "0.2 Hz, 3 beats": {"beats": 3, "cycle_length": 5000, "duration": 600},
    "1 Hz, 30 beats": {"beats": 30, "duration": 600},
}

# Myokit's tolerances, as (absolute, relative).
SCANNED_TOLERANCES = list(
    product((1e-8, 1e-7, 1e-6, 1e-5, 1e-4), (1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3))
)
TIGHT_TOLERANCES = (1e-7, 1e-5)
REFERENCE_TOLERANCES = (1e-10, 1e-10)

MEDIAN_HEADING = "Median cell, mV"
WORST_HEADING = "Worst cell, mV"
TIME_HEADING = "µs per cell"

type Tolerances = tuple[float, float]
type Traces = np.ndarray | xr.DataArray  # in mV, over (cell, time)


class MyokitSolver:
    """Myokit's simulation of the model at `model_path`, which is compiled on construction."""

    def __init__(self, model_path: Path, protocol: bc.ap.Protocol) -> None:
        model = myokit.load_model(str(model_path))
        model.get("stimulus.I_stim").set_rhs(f"engine.pace * {protocol.amplitude}")
        potassium = model.get("potassium.Ki")  # as in the paper, the stimulus carries no ion
        potassium.set_rhs(potassium.rhs().code().replace("stimulus.I_stim", "0"))
        model.set_initial_values(INITIAL_STATE.tolist())
        stimuli = myokit.Protocol()
        for beat in range(protocol.beats):
            stimuli.schedule(1, beat * protocol.cycle_length + protocol.start, protocol.width)
        self._simulation = myokit.Simulation(model, stimuli)
        recording_start = (protocol.beats - protocol.record) * protocol.cycle_length
        self._times = protocol.frames() + recording_start

    def solve_cells(self, scales: np.ndarray, tolerances: Tolerances) -> np.ndarray:
        """Return the traces of the cells with the scale factors `scales` (cell, parameter)."""
        simulation = self._simulation
        simulation.set_tolerance(*tolerances)
        parameters = scales * list(BASELINE.values())
        traces = np.empty((len(scales), len(self._times)), np.float32)
        for trace, values in zip(traces, parameters, strict=True):
            simulation.reset()
            for variable, value in zip(MYOKIT_VARIABLES, values, strict=True):
                simulation.set_constant(variable, value)
            log = simulation.run(self._times[-1] + 1e-6, log=["membrane.V"], log_times=self._times)
            trace[:] = log["membrane.V"]
        return traces


def summarise_voltage_errors(difference: xr.DataArray) -> dict[str, float]:
    """Return the median and the maximum over cells of each cell's largest absolute error."""
    errors = abs(difference).max("time")
    return {MEDIAN_HEADING: float(errors.median()), WORST_HEADING: float(errors.max())}


def compute_errors(traces: np.ndarray, reference: xr.DataArray) -> dict[str, float]:
    actual = bc.ap.features(traces, reference.time)
    expected = bc.ap.features(reference, reference.time)[["apd20", "apd40", "apd60"]]
    duration_error = float(abs(actual - expected).to_dataarray().max())
    difference = (reference - traces).sel(time=slice(UPSTROKE_END, None))
    return summarise_voltage_errors(difference) | {"Worst duration, ms": duration_error}


def measure_solver(
    solve: Callable[[np.ndarray], Traces],
    scales: np.ndarray,
    reference: xr.DataArray,
    repeat_count: int = REPEAT_COUNT,
) -> dict[str, float]:
    """Return the errors of `solve`, and its shortest time per cell after a warm-up call."""
    solve(scales[:2])
    seconds = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        traces = solve(scales)
        seconds.append(time.perf_counter() - start)
    errors = compute_errors(np.asarray(traces), reference)
    return errors | {TIME_HEADING: 1e6 * min(seconds) / len(scales)}


def scan_tolerances(
    solver: MyokitSolver, scales: np.ndarray, reference: xr.DataArray
) -> pd.DataFrame:
    """Measure Myokit at each of `SCANNED_TOLERANCES` at which it solves every cell."""
    records = {}
    for tolerances in SCANNED_TOLERANCES:
        solve = partial(solver.solve_cells, tolerances=tolerances)
        with suppress(myokit.SimulationError), warnings.catch_warnings(action="ignore"):
            records[tolerances] = measure_solver(solve, scales, reference, repeat_count=1)
    return pd.DataFrame(records).T


def format_tolerances(tolerances: Tolerances) -> str:
    absolute, relative = tolerances
    return f"{absolute:.0e}, {relative:.0e}"


def report_solvers(model_path: Path, cell_count: int) -> None:
    """Compare our default with Myokit at its fastest tolerances that are as accurate."""
    scales, reference = load_cells("reference", "train", "test")
    scales = scales[:cell_count]
    reference = reference[:cell_count]
    our_record = measure_solver(partial(bc.ap.simulate, workers=1), scales, reference)
    solver = MyokitSolver(model_path, bc.ap.Protocol())
    scan = scan_tolerances(solver, scales, reference)

    selected_tolerances = {"tight": TIGHT_TOLERANCES}
    for statistic, heading in (("median", MEDIAN_HEADING), ("worst", WORST_HEADING)):
        matching_times = scan.loc[scan[heading] <= our_record[heading], TIME_HEADING]
        if not matching_times.empty:
            selected_tolerances[f"fastest with our {statistic} error"] = matching_times.idxmin()
    records = {"`bc.ap.simulate`, one core": our_record}
    for name, tolerances in selected_tolerances.items():
        solve = partial(solver.solve_cells, tolerances=tolerances)
        label = f"Myokit, {name} ({format_tolerances(tolerances)})"
        records[label] = measure_solver(solve, scales, reference)

    table = pd.DataFrame(records).T
    table["Time relative to ours"] = table[TIME_HEADING] / our_record[TIME_HEADING]
    print_frame("Solver", table)
    scan.index = [format_tolerances(tolerances) for tolerances in scan.index]
    print_frame("Myokit's tolerances, absolute and relative", scan)


def report_protocols(model_path: Path, cell_count: int, reference_path: Path | None) -> None:
    """Compare with Myokit under each of `PROTOCOLS`, and save its traces to `reference_path`."""
    scales = bc.ap.population(cell_count, seed=5).to_numpy()
    references: dict[str, Any] = {}
    records = {}
    for name, settings in PROTOCOLS.items():
        solver = MyokitSolver(model_path, bc.ap.Protocol(**settings))
        references[name] = solver.solve_cells(scales, REFERENCE_TOLERANCES)
        with warnings.catch_warnings(action="ignore", category=bc.BayesCardioWarning):
            traces = bc.ap.simulate(scales, **settings)
        records[name] = summarise_voltage_errors(traces - references[name])
    if reference_path:
        protocols = json.dumps(PROTOCOLS)
        np.savez_compressed(reference_path, scales=scales, protocols=protocols, **references)
    print_frame("Protocol", pd.DataFrame(records).T)


def report_pacing() -> None:
    expected = pd.read_csv(DATA / "crn_paced_1hz.csv")["APD90_ms"].to_numpy()
    traces = bc.ap.simulate(np.ones(len(BASELINE)), beats=20, record=20)
    actual = bc.ap.features(traces)["apd90"][0]
    print(f"Twenty beats at 1 Hz: every APD90 within {abs(actual - expected).max():.2f} ms.")


def report_population(cell_count: int) -> None:
    """Print the time on all cores, and the peak memory relative to that of the result."""
    scales = bc.ap.population(cell_count)
    tracemalloc.start()
    start = time.perf_counter()
    traces = bc.ap.simulate(scales)
    seconds = time.perf_counter() - start
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(
        f"{cell_count:,} cells on {joblib.cpu_count()} cores: {seconds:.2f} s, and at most "
        f"{peak_bytes / traces.nbytes:.2f} times the {traces.nbytes / 1e6:.0f} MB of their traces."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="Myokit's file of the model")
    parser.add_argument(
        "--cells", type=int, default=REFERENCE_CELL_COUNT, help="a lower count shortens every part"
    )
    parser.add_argument("--save", type=Path, help="a file for Myokit's traces of the protocols")
    arguments = parser.parse_args()
    cell_count = arguments.cells
    report_solvers(arguments.model, cell_count)
    report_protocols(arguments.model, min(cell_count, PROTOCOL_CELL_COUNT), arguments.save)
    report_pacing()
    report_population(LARGE_CELL_COUNT if cell_count >= REFERENCE_CELL_COUNT else cell_count)


if __name__ == "__main__":
    main()
