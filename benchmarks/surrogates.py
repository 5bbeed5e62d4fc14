"""The default surrogate against a GP and sparse polynomial chaos: error, coverage and time.

    python -m benchmarks.surrogates [tuned] [also] [unseen] [cardiac] [speed] [growth] [--cache DIR]

The peers' errors take most of an hour to compute. `--cache` stores them.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import joblib
import numpy as np
import pandas as pd
from scipy.stats import gmean
from threadpoolctl import threadpool_limits

import bayes_cardio as bc
from benchmarks import functions
from benchmarks.functions import ALSO_TUNED, CARDIAC_TRAINING_ROWS, HELD_OUT, TUNED
from benchmarks.markdown import Record, print_frame, print_records
from benchmarks.measurement import is_covered, is_within, map_in_parallel, time_call
from benchmarks.surrogate_peers import PEERS, compute_cardiac_gp_errors, compute_peer_errors

SEEDS = range(3)
ROWS_PER_INPUT = (10, 30)
RELATIVE_NOISES = (0.0, 0.03)
CARDIAC_SEED = 0

MIN_ERROR_RATIO = 0.01  # a floor, so that near-exact fits do not dominate the geometric mean
MIN_SCORED_INDEX = 0.01  # the coverage of smaller total indices is not counted
GROWTH_SIZES = ((300, 1), (3000, 1), (150, 25), (150, 250))  # rows, outputs


def measure_default(
    name: str, rows_per_input: int, relative_noise: float, seed: int
) -> dict[str, float]:
    """Score the default surrogate on the case that `functions.sample_case` gives."""
    case = functions.sample_case(name, rows_per_input, relative_noise, seed)
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        fit = bc.fit(case.x, case.y, inputs=case.inputs)
    predicted = fit.predict(case.x_test)
    covers_row = is_covered(case.y_test, predicted)

    indices = bc.sobol(fit).isel(output=0)
    total, variance = functions.compute_reference_indices(name)
    covers_index = is_within(total, indices.total_lower.values, indices.total_upper.values)
    covers_variance = indices.output_variance_lower <= variance <= indices.output_variance_upper
    return {
        "ours": case.compute_error(predicted.estimate.values)[0],
        "coverage": covers_row.mean(),
        "edge coverage": covers_row[select_edge_rows(name, case.x_test)].mean(),
        "index coverage": covers_index[total > MIN_SCORED_INDEX].mean(),
        "variance coverage": float(covers_variance),
        "warnings": len(caught_warnings),
    }


def select_edge_rows(name: str, x: np.ndarray) -> np.ndarray:
    """Return the indices of the tenth of the rows that lie furthest in any input's tail."""
    marginals = functions.load_function(name).inputs
    probabilities = np.column_stack(
        [marginal.cdf(column) for marginal, column in zip(marginals, x.T, strict=True)]
    )
    distances = abs(probabilities - 0.5).max(axis=1)
    return distances.argsort()[-len(x) // 10 :]


def report_accuracy(title: str, names: Sequence[str], memory: joblib.Memory) -> None:
    """Print a row for each function, size and noise level, and a summary for each noise level.

    Errors and their ratio to the better peer's are geometric means over the seeds.
    """
    settings = list(product(names, ROWS_PER_INPUT, RELATIVE_NOISES, SEEDS))
    index = pd.MultiIndex.from_tuples(settings, names=["function", "rows", "noise", "seed"])
    our_scores = pd.DataFrame(map_in_parallel(measure_default, settings), index)
    peer_errors = pd.DataFrame(map_in_parallel(memory.cache(compute_peer_errors), settings), index)
    by_seed = pd.concat([our_scores, peer_errors], axis=1)
    by_seed["ratio"] = np.maximum(our_scores["ours"] / peer_errors.min(axis=1), MIN_ERROR_RATIO)

    aggregations = dict.fromkeys(["ours", *PEERS, "ratio"], gmean)
    aggregations |= dict.fromkeys(our_scores.columns.drop("ours"), "mean")
    by_case = by_seed.groupby(["function", "rows", "noise"], sort=False).agg(aggregations)
    print_frame(title, by_case)

    records = []
    for noise, cases in by_case.groupby("noise"):
        seeds = by_seed.xs(noise, level="noise")
        records.append(
            {
                "Noise": noise,
                "Ratio": gmean(cases["ratio"]),
                "Worst case": cases["ratio"].max(),
                "Worst seed": seeds["ratio"].max(),
                "Median coverage": cases["coverage"].median(),
                "Lowest case": cases["coverage"].min(),
                "Lowest seed": seeds["coverage"].min(),
                "Edge coverage": cases["edge coverage"].median(),
                "Index coverage": cases["index coverage"].mean(),
                "Variance coverage": cases["variance coverage"].mean(),
            }
        )
    print_records(f"{title}: summary", records)


def report_cardiac(memory: joblib.Memory) -> None:
    settings = [(name, CARDIAC_SEED) for name in CARDIAC_TRAINING_ROWS]
    all_peer_errors = map_in_parallel(memory.cache(compute_cardiac_gp_errors), settings)
    records: list[Record] = []
    for name, peer_errors in zip(CARDIAC_TRAINING_ROWS, all_peer_errors, strict=True):
        case = functions.load_cardiac_case(name, CARDIAC_SEED)
        fit = bc.fit(case.x, case.y)
        predicted = fit.predict(case.x_test)
        errors = case.compute_error(predicted.estimate.values)
        records.append(
            {
                "Data set": name,
                "Our error": gmean(errors),
                "The GP peer's": gmean(peer_errors),
                "Ratio": gmean(errors / peer_errors),
                "Worst output": (errors / peer_errors).max(),
                "90% coverage": is_covered(case.y_test, predicted).mean(),
                "Seconds": fit.seconds,
            }
        )
    print_records("Cardiac data sets", records)
    mean_ratio = gmean([record["Ratio"] for record in records])
    print(f"\nThe geometric mean of the ratios is {mean_ratio:.3f}.")


def time_methods(case: functions.Case) -> dict[str, float]:
    """Return each method's CPU seconds on one thread. A peer also predicts one row."""
    case = case._replace(x_test=case.x_test[:1])
    calls: dict[str, Callable[[], object]] = {
        "ours": partial(bc.fit, case.x, case.y, inputs=case.inputs)
    }
    for peer, predict in PEERS.items():
        calls[peer] = partial(predict, case, output=0, wide_search=False)
    with threadpool_limits(1):
        return {name: time_call(call, time.process_time) for name, call in calls.items()}


def report_speed() -> None:
    warm_up = functions.sample_case("Ishigami", 10, relative_noise=0.0, seed=0)
    bc.fit(warm_up.x, warm_up.y)  # compile before timing
    records = {}
    for name, rows_per_input in product(TUNED, ROWS_PER_INPUT):
        case = functions.sample_case(name, rows_per_input, relative_noise=0.0, seed=0)
        records[name, rows_per_input] = time_methods(case)
    seconds = pd.DataFrame(records).T
    seconds["ratio to the peers' sum"] = seconds["ours"] / seconds[list(PEERS)].sum(axis=1)
    seconds.loc[("geometric mean", ""), :] = gmean(seconds)
    print_frame("CPU seconds", seconds)


def time_piston_fits(row_count: int, output_count: int) -> Record:
    """Time fits of the Piston function times a random power law for each output, with 1% noise."""
    function, inputs, _ = functions.load_function("Piston")
    rng = np.random.default_rng(0)
    x = bc.design(inputs, row_count).to_numpy()
    powers = rng.normal(0, 0.3, (x.shape[1], output_count))
    y = function(x)[:, None] * np.exp(np.log(x / x.mean(axis=0)) @ powers)
    y = rng.normal(y, 0.01 * y.std(axis=0))
    return {
        "Rows": row_count,
        "Outputs": output_count,
        "RVM, s": bc.fit(x, y, "rvm", inputs=inputs).seconds,
        "`auto`, s": bc.fit(x, y, "auto", inputs=inputs).seconds,
    }


def report_growth() -> None:
    """Time typical sizes, and ten times as many rows or outputs."""
    time_piston_fits(50, 1)  # compile before timing
    print_records("Growth", [time_piston_fits(*size) for size in GROWTH_SIZES])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default, all")
    parser.add_argument("--cache", help="a directory for the peers' errors")
    arguments = parser.parse_args()
    memory = joblib.Memory(arguments.cache, verbose=0)
    parts: dict[str, Callable[[], None]] = {
        "tuned": partial(report_accuracy, "Tuning functions", TUNED, memory),
        "also": partial(report_accuracy, "Further tuning functions", ALSO_TUNED, memory),
        "unseen": partial(report_accuracy, "Held-out functions", HELD_OUT, memory),
        "cardiac": partial(report_cardiac, memory),
        "speed": report_speed,
        "growth": report_growth,
    }
    for name in arguments.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
