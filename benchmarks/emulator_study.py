"""The default surrogate against the 32 emulators of Rumsey and colleagues (arXiv 2512.09060).

    python -m benchmarks.emulator_study [development] [held-out]

It needs ../shared/data/emulator-study. The published errors are medians over other designs, so the
ranks are approximate.
"""

import argparse
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import gmean

import bayes_cardio as bc
from bayes_cardio.errors import collect_warnings
from benchmarks.markdown import Record, print_frame
from benchmarks.measurement import is_covered, map_in_parallel

DIRECTORY = Path(__file__).parents[2] / "shared" / "data" / "emulator-study"
TRAINING_ROW_COUNT = 500
NOISE_VARIANCE_RATIOS = (0.0, 0.1)
LEADER = "rgasp"  # RobustGaSP
MIN_ERROR_RATIO = 0.01  # a floor, so that near-exact fits do not dominate the geometric mean
MIN_ROUGH_ERROR = 0.1  # a function is rough if the leader errs by this much without noise
NEGLIGIBLE_ERROR = 1e-4


def list_functions(half: str) -> list[str]:
    """List every other function in sorted order. Only the development half guided any choice."""
    names = sorted(pd.read_csv(DIRECTORY / "published.csv").function.unique())
    return names[::2] if half == "development" else names[1::2]


def measure_function(name: str, noise_variance_ratio: float) -> Record:
    """Fit the default to one function, and score it against the noise-free test rows."""
    with np.load(DIRECTORY / "functions.npz") as data:
        x, x_test = np.split((data[f"{name}_x"] + 0.5) / 2**16, [TRAINING_ROW_COUNT])
        y, y_test = np.split(data[f"{name}_y"], [TRAINING_ROW_COUNT])
        noise_sd = np.sqrt(noise_variance_ratio * data[f"{name}_y"].var())
    y = np.random.default_rng(0).normal(y, noise_sd)
    start = time.process_time()
    with collect_warnings():
        fit = bc.fit(x, y, inputs=[(0, 1)] * x.shape[1])
    seconds = time.process_time() - start
    predicted = fit.predict(x_test, noise=False).isel(output=0)
    error = np.sqrt(np.mean((predicted.estimate.values - y_test) ** 2)) / y_test.std()

    published = pd.read_csv(DIRECTORY / "published.csv")
    errors = published[published.function == name].pivot_table(
        "error", "noise_variance_ratio", "method"
    )
    return {
        "noise": noise_variance_ratio,
        "error": error,
        "ratio": max(error / errors.loc[noise_variance_ratio, LEADER], MIN_ERROR_RATIO),
        "rank": 1 + int((errors.loc[noise_variance_ratio] < error).sum()),
        "coverage": is_covered(y_test, predicted).mean(),
        "rough": errors.loc[0.0, LEADER] >= MIN_ROUGH_ERROR,
        "CPU seconds": seconds,
    }


def summarise_results(results: pd.DataFrame) -> pd.Series:
    """Summarise the functions at one noise level."""
    summary = {
        "mean rank": results["rank"].mean(),
        "ratio": gmean(results.ratio),
        "worst ratio": results.ratio[results.error > NEGLIGIBLE_ERROR].max(),
        "median coverage": results.coverage.median(),
        "median coverage, rough": results.coverage[results.rough].median(),
        "CPU seconds": gmean(results["CPU seconds"]),
    }
    return pd.Series(summary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("halves", nargs="*", choices=["development", "held-out"])
    frames = {}
    for half in parser.parse_args().halves or ["development", "held-out"]:
        cases = [*product(list_functions(half), NOISE_VARIANCE_RATIOS)]
        names = [name for name, _ in cases]
        frames[half] = pd.DataFrame(map_in_parallel(measure_function, cases), names)
        print_frame(half, frames[half])
    frames["all"] = pd.concat(frames.values())
    for title, frame in frames.items():
        print_frame(f"{title}, by noise", frame.groupby("noise").apply(summarise_results))


if __name__ == "__main__":
    main()
