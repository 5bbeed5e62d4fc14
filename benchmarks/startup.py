"""The time to a first NUTS fit in a new process: ``python -m benchmarks.startup [CHECKOUT ...]``.

Each CHECKOUT is another version's working tree, which is timed alternately with this one. Their
sampling efficiency on the aorta is then compared too, which takes half an hour for each.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

import numpy as np

from benchmarks import CHECKOUT
from benchmarks.markdown import print_table
from benchmarks.measurement import time_call
from benchmarks.problems import load_aorta

REPEAT_COUNT = 3
# The timed fits differ in size from the warm-up, so that compiling for each size would show.
WARM_UP_INPUT_COUNT = 2
TIMED_INPUT_COUNTS = (3, 4, 5)

SMALL_FIT_SCRIPT = """
import numpy as np, bayes_cardio as bc
x = np.random.default_rng(0).uniform(size=(60, {input_count}))
bc.fit(x, x[:, 0] + x[:, 1] ** 2 + 0.05 * np.sin(99 * x[:, 0]), "nuts", 2)
"""
EFFICIENCY_SCRIPT = """
import sys, time, numpy as np, bayes_cardio as bc
x, y = np.load(sys.argv[1]).values()
def measure_ess(output):
    start = time.process_time()
    fit = bc.fit(x, y[:, output], "nuts", {degree}, noise="independent", seed=output)
    return fit.diagnostics.ess.item(), time.process_time() - start
bc.fit(x, y[:, 0], bc.NUTS(draws=10, tune=10, retries=0), {degree})  # compile before timing
ess, seconds = np.sum([measure_ess(output) for output in range(y.shape[1])], axis=0)
print(ess / seconds)
"""


def run_python(checkout: Path, *arguments: str) -> str:
    """Run Python in `checkout`, so that it imports that version, and return its standard output."""
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=checkout, check=True, capture_output=True, text=True).stdout


def time_imports(checkout: Path) -> float:
    return time_call(lambda: run_python(checkout, "-c", "import pymc, nutpie, arviz"))


def time_small_fit(checkout: Path, input_count: int) -> float:
    script = SMALL_FIT_SCRIPT.format(input_count=input_count)
    return time_call(lambda: run_python(checkout, "-c", script))


def time_demo(checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as directory:
        arguments = ["-m", "bayes_cardio.cli", "demo", "--out", directory]
        return time_call(lambda: run_python(checkout, *arguments))


def measure_efficiency(checkout: Path, degree: int) -> float:
    """Return the sum of the outlets' minimum bulk ESS, divided by their total CPU seconds.

    All outlets are sampled, since the few that need retries dominate the time.
    """
    problem = load_aorta(degree, seed=0)
    with tempfile.TemporaryDirectory() as directory:
        data_path = Path(directory, "aorta.npz")
        np.savez(data_path, x=problem.x, y=problem.y)
        script = EFFICIENCY_SCRIPT.format(degree=degree)
        return float(run_python(checkout, "-c", script, str(data_path)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="*", type=Path)
    checkouts = [CHECKOUT, *parser.parse_args().checkouts]
    for checkout in checkouts:
        time_small_fit(checkout, WARM_UP_INPUT_COUNT)

    input_counts = cycle(TIMED_INPUT_COUNTS)
    timers: dict[str, Callable[[Path], float]] = {
        "`import pymc, nutpie, arviz`, s": time_imports,
        "A small NUTS fit, s": lambda checkout: time_small_fit(checkout, next(input_counts)),
        "`bayes-cardio demo`, s": time_demo,
    }
    rows = []
    for name, time_task in timers.items():
        seconds = [[time_task(checkout) for checkout in checkouts] for _ in range(REPEAT_COUNT)]
        rows.append([name, *np.median(seconds, axis=0)])
    if len(checkouts) > 1:
        for degree in (1, 2):
            rates = [measure_efficiency(checkout, degree) for checkout in checkouts]
            rows.append([f"Aorta at degree {degree}: minimum bulk ESS per CPU second", *rates])
    print_table("Medians", ["", *(checkout.name for checkout in checkouts)], rows)


if __name__ == "__main__":
    main()
