"""The RVM against its peers in time, held-out error and coverage: ``python -m benchmarks.rvm``."""

import multiprocessing
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import openturns as ot
from scipy.stats import gmean
from threadpoolctl import threadpool_limits

import bayes_cardio as bc
from benchmarks.markdown import MISSING, Record, print_records
from benchmarks.peers import PEERS, Peer, Predictor, prepare_rows
from benchmarks.problems import HELD_OUT, PROBLEMS, Problem

SEEDS = range(9)
MIN_TOTAL_SECONDS = 0.2  # a shorter fit is repeated for this long
MAX_SECONDS_FOR_THREADS = 1  # a slower peer is timed on one thread only
MAX_SECONDS_TO_REPEAT = 12  # a peer gets no further seeds after a slower fit
TIMEOUT = 60  # seconds for one peer on the first seed

# The peers' thresholds depend on the outputs' scale. Each entry gives the outputs' shift and scale.
SCALINGS: dict[str, Callable[[np.ndarray], tuple[Any, Any]]] = {
    "raw": lambda y: (0.0, 1.0),
    "standardised": lambda y: (y.mean(axis=0), y.std(axis=0)),
    "× 100": lambda y: (y.mean(axis=0), y.std(axis=0) / 100),
    "× 10⁴": lambda y: (y.mean(axis=0), y.std(axis=0) / 1e4),
}
MAX_ERROR_RATIO = 1.03  # a peer gets the fastest scaling within this factor of its lowest error


class Result(NamedTuple):
    """The time and the held-out scores of one fit. A peer has no coverage."""

    seconds: float
    error: float
    coverage: float = np.nan


class Comparison(NamedTuple):
    """The results on one problem by seed, without the peers that timed out on the first seed."""

    our_results: list[Result]
    peer_results: dict[str, list[Result]]
    peer_scalings: dict[str, str]

    def compute_speed_up(self, peer: str) -> float:
        peer_seconds = compute_medians(self.peer_results[peer]).seconds
        return peer_seconds / compute_medians(self.our_results).seconds

    def compute_error_ratio(self, peer: str) -> float:
        """Return our median error relative to the peer's, on the seeds that it completed."""
        peer_results = self.peer_results[peer]
        our_results = self.our_results[: len(peer_results)]
        return compute_medians(our_results).error / compute_medians(peer_results).error


def compute_medians(results: list[Result]) -> Result:
    return Result(*np.median(results, axis=0).tolist())


def time_repeated_call[Value](call: Callable[[], Value]) -> tuple[float, Value]:
    """Repeat `call` for `MIN_TOTAL_SECONDS`, and return its median time and its last value."""
    seconds: list[float] = []
    while sum(seconds) < MIN_TOTAL_SECONDS:
        start = time.perf_counter()
        value = call()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds)), value


def measure_rvm(problem: Problem) -> Result:
    call = partial(bc.fit, problem.x, problem.y, degree=problem.degree, inputs=problem.inputs)
    seconds, fit = time_repeated_call(call)
    predicted = fit.predict(problem.x_test)
    error = problem.compute_error(predicted.estimate.values)
    coverage = problem.compute_coverage(predicted.lower.values, predicted.upper.values)
    return Result(seconds, error, coverage)


def measure_peer(peer: Peer, problem: Problem, scaling: str) -> Result:
    train = prepare_rows(problem, problem.x)
    test = prepare_rows(problem, problem.x_test)
    shift, scale = SCALINGS[scaling](problem.y)
    outputs = np.ascontiguousarray(((problem.y - shift) / scale).T)

    def time_fits(thread_count: int | None) -> tuple[float, list[Predictor]]:
        ot.TBB.SetThreadsNumber(thread_count)
        with threadpool_limits(thread_count):
            return time_repeated_call(lambda: [peer(train, y) for y in outputs])

    # Threads slow most of the peers down, so each gets the faster of one thread and all.
    seconds, predictors = time_fits(1)
    if seconds < MAX_SECONDS_FOR_THREADS:
        threaded_seconds, predictors = time_fits(os.cpu_count())
        seconds = min(seconds, threaded_seconds)
    estimate = shift + scale * np.column_stack([predict(test) for predict in predictors])
    return Result(seconds, problem.compute_error(estimate))


def select_scaling(peer: Peer, problem: Problem) -> tuple[str, Result] | None:
    """Select a peer's scaling by its test error, and return it with its result.

    The peer runs in a child process, since its compiled code cannot be interrupted. The return
    value is None if the first scaling exceeds `TIMEOUT`.
    """
    results = {}
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for scaling in SCALINGS:
            task = pool.apply_async(measure_peer, (peer, problem, scaling))
            try:
                results[scaling] = task.get(TIMEOUT)
            except multiprocessing.TimeoutError:
                break
    if not results:
        return None
    max_error = MAX_ERROR_RATIO * min(result.error for result in results.values())
    candidates = [(name, result) for name, result in results.items() if result.error <= max_error]
    return min(candidates, key=lambda candidate: candidate[1].seconds, default=None)


def compare_methods(problems: list[Problem]) -> Comparison:
    """Measure the RVM and its peers on `problems`, which differ only in their seed."""
    first_problem, *other_problems = problems
    bc.fit(first_problem.x, first_problem.y, degree=1)  # compile before timing
    peer_results = {}
    peer_scalings = {}
    for name, peer in PEERS.items():
        if selection := select_scaling(peer, first_problem):
            peer_scalings[name], first_result = selection
            peer_results[name] = [first_result]

    our_results = [measure_rvm(first_problem)]
    for problem in other_problems:
        our_results.append(measure_rvm(problem))
        for name, results in peer_results.items():
            if results[-1].seconds < MAX_SECONDS_TO_REPEAT:
                results.append(measure_peer(PEERS[name], problem, peer_scalings[name]))
    return Comparison(our_results, peer_results, peer_scalings)


def summarise_times(comparison: Comparison) -> Record:
    record: Record = {"Ours": 1e3 * compute_medians(comparison.our_results).seconds}
    for peer in PEERS:
        results = comparison.peer_results.get(peer)
        record[peer] = 1e3 * compute_medians(results).seconds if results else f"over {TIMEOUT} s"
    speed_ups = map(comparison.compute_speed_up, comparison.peer_results)
    return record | {"Speed-up over the fastest peer": min(speed_ups)}


def summarise_errors(comparison: Comparison) -> Record:
    our_medians = compute_medians(comparison.our_results)
    record: Record = {"Ours": our_medians.error}
    for peer in PEERS:
        results = comparison.peer_results.get(peer)
        record[peer] = compute_medians(results).error if results else MISSING
    error_ratios = map(comparison.compute_error_ratio, comparison.peer_results)
    record["Ratio to the best peer's"] = max(error_ratios)
    return record | {"Our 90% coverage": our_medians.coverage}


def summarise_scalings(comparison: Comparison) -> Record:
    return {peer: comparison.peer_scalings.get(peer, MISSING) for peer in PEERS}


def main() -> None:
    comparisons = {
        name: compare_methods([create_problem(seed) for seed in SEEDS])
        for name, create_problem in (PROBLEMS | HELD_OUT).items()
    }
    tables = {
        "Time to fit, ms": summarise_times,
        "Held-out RMSE, relative to the output's SD": summarise_errors,
        "The scaling of each peer's outputs": summarise_scalings,
    }
    for title, summarise in tables.items():
        records = [
            {"Problem": name} | summarise(comparison) for name, comparison in comparisons.items()
        ]
        print_records(title, records)
    speed_ups = [
        comparison.compute_speed_up("fastrvm")
        for comparison in comparisons.values()
        if "fastrvm" in comparison.peer_results
    ]
    print(
        f"\nGeometric mean speed-up over fastrvm, on the {len(speed_ups)} problems that it "
        f"finished: {gmean(speed_ups):.1f}×"
    )


if __name__ == "__main__":
    main()
