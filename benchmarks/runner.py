"""The overhead of `bc.run` against another checkout's: ``python -m benchmarks.runner CHECKOUT``.

Each figure is the minimum of several calls, in processes that alternate between the checkouts.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import CHECKOUT, FIVE_OUTLETS
from benchmarks.markdown import print_table

PROCESS_COUNT = 3

# Takes an svZeroDSolver model's path, and prints each case's seconds per run for three calls.
SCRIPT = """
import inspect, json, sys, tempfile, time
import numpy as np
import bayes_cardio as bc

x = bc.design({"a": (0, 1), "b": (0, 1)}, 4096)
grid = np.linspace(0, 1, 100)
network = bc.flow.Network(sys.argv[1], units="cgs")

def compute_number(row):
    return row["a"] + row["b"]

def compute_curve(row):
    return row["a"] * grid

cases = {
    "A number": (compute_number, x, {}),
    "A number, with a checkpoint": (compute_number, x, {"checkpoint": True}),
    "A curve": (compute_curve, x, {}),
    "A curve, with a checkpoint": (compute_curve, x, {"checkpoint": True}),
    "A number, vectorised": (bc.Simulator(compute_number, vectorised=True), x, {}),
    "A number, on 2 workers": (compute_number, x, {"workers": 2}),
    "svZeroDSolver, 5 outlets": (network, bc.design(network.inputs("RCR_*"), 2), {}),
}
if "timeout" in inspect.signature(bc.run).parameters:  # an earlier checkout may lack it
    cases["A number, with a timeout"] = (compute_number, x, {"timeout": 60})
seconds = {}
for name, (simulator, rows, options) in cases.items():
    for _ in range(3):
        with tempfile.TemporaryDirectory() as directory:
            checkpoint = {"checkpoint": directory} if "checkpoint" in options else {}
            start = time.perf_counter()
            bc.run(simulator, rows, **options | checkpoint)
            seconds.setdefault(name, []).append((time.perf_counter() - start) / len(rows))
print(json.dumps(seconds))
"""

type Timings = dict[str, list[float]]  # the output of `SCRIPT`


def measure_checkout(checkout: Path) -> Timings:
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    command = [sys.executable, "-c", SCRIPT, str(FIVE_OUTLETS)]
    return json.loads(subprocess.check_output(command, cwd=checkout, env=environment))


def get_min_microseconds(processes: list[Timings], case: str) -> float:
    """Return the shortest time of `case` in any process, or NaN if the checkout lacks the case."""
    seconds = [value for timings in processes for value in timings.get(case, [])]
    return 1e6 * min(seconds, default=math.nan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the working tree of the baseline")
    baseline = parser.parse_args().checkout.resolve()
    current_timings = []
    baseline_timings = []
    for _ in range(PROCESS_COUNT):
        current_timings.append(measure_checkout(CHECKOUT))
        baseline_timings.append(measure_checkout(baseline))

    rows = []
    for case in current_timings[0]:
        current_time = get_min_microseconds(current_timings, case)
        baseline_time = get_min_microseconds(baseline_timings, case)
        rows.append([case, current_time, baseline_time, current_time / baseline_time])
    print_table("Microseconds per run", ["Simulator", "This checkout", "Baseline", "Ratio"], rows)


if __name__ == "__main__":
    main()
