"""The default surrogate's 90% prediction intervals at 8, 12 and 24 runs.

    python -m benchmarks.few_runs [--development] [--save FILE] [--baseline FILE]

To compare two versions, run one with `--save`, and pass that file to the other as `--baseline`.
"""

import argparse
import time
from itertools import product

import numpy as np
import pandas as pd
from scipy.stats import gmean

import bayes_cardio as bc
from bayes_cardio.errors import collect_warnings
from benchmarks import functions
from benchmarks.markdown import Record, print_frame
from benchmarks.measurement import is_covered, map_in_parallel

# The hyperpriors were chosen on these, and on four development functions of `emulator_study`.
DEVELOPMENT = (
    *("Borehole", "Piston", "Ishigami", "Franke1"),
    *("Flood", "CantileverBeam2D", "LimNonPoly", "UndampedOscillator"),
)
HELD_OUT = (
    *functions.HELD_OUT,
    *("SobolLevitan", "RSSpeedReducerShaft", "DetteExp", "McLainS2", "Friedman6D", "Forrester1D"),
)
ROW_COUNTS = (8, 12, 24)
SEEDS = range(5)
TEST_ROW_COUNT = 500
PROBABILITY = 0.9
RATIO_BOUNDS = 0.1, 10  # so that one runaway fit does not dominate a geometric mean


def measure_case(name: str, row_count: int, seed: int) -> Record:
    """Fit a Sobol design, and score it at random rows. Scores are relative to the output's SD."""
    function, inputs, _ = functions.load_function(name)
    x = bc.design(inputs, row_count, seed=seed).to_numpy()
    x_test = functions.draw_random_rows(name, TEST_ROW_COUNT, np.random.default_rng(seed))
    y_test = function(x_test)
    start = time.process_time()
    with collect_warnings():
        fit = bc.fit(x, function(x), inputs=inputs)
    seconds = time.process_time() - start
    predicted = fit.predict(x_test, PROBABILITY).isel(output=0)
    lower = predicted.lower.values
    upper = predicted.upper.values
    excess = np.maximum(lower - y_test, 0) + np.maximum(y_test - upper, 0)
    interval_scores = upper - lower + 2 / (1 - PROBABILITY) * excess  # Gneiting and Raftery 2007
    return {
        "function": name,
        "rows": row_count,
        "seed": seed,
        "coverage": is_covered(y_test, predicted).mean(),
        "error": np.sqrt(np.mean((predicted.estimate.values - y_test) ** 2)) / y_test.std(),
        "interval score": interval_scores.mean() / y_test.std(),
        "CPU seconds": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--save")
    parser.add_argument("--baseline")
    arguments = parser.parse_args()
    cases = product(DEVELOPMENT if arguments.development else HELD_OUT, ROW_COUNTS, SEEDS)
    index = ["function", "rows", "seed"]
    results = pd.DataFrame(map_in_parallel(measure_case, cases)).set_index(index)
    if arguments.save:
        results.to_csv(arguments.save)
    means = dict.fromkeys(results, gmean) | {"coverage": "mean"}
    if arguments.baseline:
        baseline = pd.read_csv(arguments.baseline, index_col=index)
        results["baseline coverage"] = baseline.coverage
        for name in ("error", "interval score"):
            results[f"{name} ratio"] = (results[name] / baseline[name]).clip(*RATIO_BOUNDS)
        means = dict.fromkeys(results, gmean) | {"coverage": "mean", "baseline coverage": "mean"}
    for level in ("function", "rows"):
        print_frame(level, results.groupby(level, sort=False).agg(means))


if __name__ == "__main__":
    main()
