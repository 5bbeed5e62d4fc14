"""A complete study: accuracy against Monte Carlo, time against OpenTURNS, and coverage.

    python -m benchmarks.study [memory] [network] [peer] [indices] [coverage] [--cache DIR]
                               [--designs COUNT]

The 5,000 runs of svZeroDSolver take half an hour on one core. `--cache` is their checkpoint.
"""

import argparse
import resource
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

import bayes_cardio as bc
from benchmarks import FIVE_OUTLETS, simulators
from benchmarks.markdown import Record, print_records
from benchmarks.measurement import is_covered, is_within

if TYPE_CHECKING:
    from benchmarks.study_peer import Predictor

OUTPUTS = ["systolic", "diastolic", "mean_pressure", "*.flow_share", "pressure"]
TRAINING_RUN_COUNT = 256
DESIGN_SEEDS = range(3)
REFERENCE_RUN_COUNT = 5000
REFERENCE_SEED = 2027
TAIL_PROBABILITIES = (0.05, 0.95)
EXCEEDANCE_PROBABILITY = 0.01
PRESSURE_THRESHOLD = 150  # mmHg, in the timed analyses

# The bootstrap that estimates the error of plain Monte Carlo.
RESAMPLE_COUNT = 2000
RESAMPLE_SIZE = 500
ERROR_HEADINGS = ["Mean, SDs", "SD, SDs", "5%, SDs", "95%, SDs", "1% exceedance"]

COVERAGE_DESIGN_COUNT = 50
COVERAGE_REFERENCE_ROWS = 2**20
COVERAGE_HEADINGS = {
    "output_mean": "Mean",
    "output_sd": "SD",
    "output_quantile": "95%",
    "exceedance": "1% exceedance",
}


class Runs(NamedTuple):
    inputs: dict[str, Any]
    x: pd.DataFrame
    y: xr.Dataset


def run_network(checkpoint: Path, design_seed: int | None) -> Runs:
    """Run the network on a Sobol design, or without a `design_seed` on the Monte Carlo sample."""
    network = bc.flow.Network(FIVE_OUTLETS, OUTPUTS, units="cgs")
    inputs = network.inputs("RCR_*", sigma=0.3)
    if design_seed is None:
        rng = np.random.default_rng(REFERENCE_SEED)
        x = pd.DataFrame(
            {
                name: distribution.rvs(REFERENCE_RUN_COUNT, random_state=rng)
                for name, distribution in inputs.items()
            }
        )
    else:
        x = bc.design(inputs, TRAINING_RUN_COUNT, seed=design_seed)
    y = bc.run(network, x, checkpoint, workers=-1)
    assert isinstance(y, xr.Dataset)
    return Runs(inputs, x, y)


def compute_waveform_error(estimate: np.ndarray, expected: np.ndarray) -> float:
    """Return the RMSE over (row, time), relative to the RMS of the frames' SDs."""
    return np.sqrt(np.mean((estimate - expected) ** 2) / expected.var(axis=0).mean())


def score_statistics(training: Runs, reference: Runs) -> Record:
    """Return the errors under `ERROR_HEADINGS`, from propagating the reference's own inputs."""
    systolic = reference.y["systolic"].values
    sd = systolic.std()
    threshold = np.quantile(systolic, 1 - EXCEEDANCE_PROBABILITY)
    fit = bc.fit(training.x, training.y[["systolic"]], inputs=training.inputs)
    statistics = bc.propagate(fit, reference.x, TAIL_PROBABILITIES, {"systolic": threshold})
    statistics = statistics.squeeze("output")
    errors = [
        (statistics.output_mean.item() - systolic.mean()) / sd,
        statistics.output_sd.item() / sd - 1,
        *(statistics.output_quantile.values - np.quantile(systolic, TAIL_PROBABILITIES)) / sd,
        statistics.exceedance.item() - np.mean(systolic > threshold),
    ]
    return dict(zip(ERROR_HEADINGS, errors, strict=True))


def score_waveform(training: Runs, reference: Runs) -> Record:
    expected = reference.y["pressure"].values
    emulator = bc.emulate(training.x, training.y["pressure"], inputs=training.inputs)
    predicted = emulator.predict(reference.x)
    return {
        "Waveform, SDs": compute_waveform_error(predicted.estimate.values, expected),
        "Waveform coverage": is_covered(expected, predicted).mean(),
    }


def estimate_monte_carlo_errors(systolic: np.ndarray) -> np.ndarray:
    """Return √n times the standard errors of n Monte Carlo runs, for `ERROR_HEADINGS`."""
    resamples = np.random.default_rng(0).choice(systolic, (RESAMPLE_COUNT, RESAMPLE_SIZE))
    statistics = [
        resamples.mean(axis=1),
        resamples.std(axis=1),
        *np.quantile(resamples, TAIL_PROBABILITIES, axis=1),
    ]
    errors = np.std(statistics, axis=1) * np.sqrt(RESAMPLE_SIZE) / systolic.std()
    exceedance_error = np.sqrt(EXCEEDANCE_PROBABILITY * (1 - EXCEEDANCE_PROBABILITY))
    return np.append(errors, exceedance_error)


def report_network(checkpoint: Path) -> None:
    reference = run_network(checkpoint, design_seed=None)
    records = []
    for seed in DESIGN_SEEDS:
        training = run_network(checkpoint, seed)
        scores = score_statistics(training, reference) | score_waveform(training, reference)
        records.append({"Seed": seed} | scores)
    print_records("Errors against Monte Carlo", records)

    our_errors = np.square(pd.DataFrame(records)[ERROR_HEADINGS]).mean() ** 0.5
    run_counts = (estimate_monte_carlo_errors(reference.y["systolic"].values) / our_errors) ** 2
    print_records("Monte Carlo runs with the same RMS error", [run_counts.to_dict()])


def analyse_runs(training: Runs, **options: Any) -> Predictor:
    """Fit both surrogates with `options`, and compute their statistics and Sobol indices."""
    inputs, x, y = training
    fit = bc.fit(x, y[["systolic"]], inputs=inputs, **options)
    emulator = bc.emulate(x, y["pressure"], inputs=inputs, **options)
    for model in (fit, emulator):
        bc.propagate(model, thresholds=PRESSURE_THRESHOLD)
        bc.sobol(model)

    def predict(x_test: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        return fit.predict(x_test).estimate.values[:, 0], emulator.predict(x_test).estimate.values

    return predict


def report_peer(checkpoint: Path) -> None:
    from benchmarks import study_peer  # only this part needs OpenTURNS

    reference = run_network(checkpoint, design_seed=None)
    training = run_network(checkpoint, design_seed=0)
    expected_systolic = reference.y["systolic"].values
    analyses: dict[str, Callable[[], Predictor]] = {
        "bayes_cardio, first call": partial(analyse_runs, training),
        "bayes_cardio": partial(analyse_runs, training),
        'method="gp"': partial(analyse_runs, training, method="gp"),
        'method="rvm"': partial(analyse_runs, training, method="rvm"),
        **study_peer.list_analyses(*training, PRESSURE_THRESHOLD),
    }
    records = []
    for name, analyse in analyses.items():
        start = time.perf_counter()
        cpu_start = time.process_time()
        predict = analyse()
        seconds = time.perf_counter() - start
        cpu_seconds = time.process_time() - cpu_start
        systolic, waveforms = predict(reference.x)
        records.append(
            {
                "Analysis": name,
                "Seconds": seconds,
                "CPU, s": cpu_seconds,
                "Systolic error": np.std(systolic - expected_systolic) / expected_systolic.std(),
                "Waveform error": compute_waveform_error(waveforms, reference.y["pressure"].values),
            }
        )
    print_records("From finished runs to all results", records)


def report_indices() -> None:
    inputs = simulators.PRODUCT_INPUTS
    total, overall_total = simulators.compute_product_indices()
    records = []
    for run_count in (64, 128):
        x = bc.design(inputs, run_count)
        indices = bc.sobol(bc.emulate(x, simulators.evaluate_product(x), inputs=inputs))
        records.append(
            {
                "Runs": run_count,
                "Largest error over time": abs(indices.total - total).max().item(),
                "Largest overall error": abs(indices.overall_total - overall_total).max().item(),
                "Coverage": is_within(total, indices.total_lower, indices.total_upper)
                .mean()
                .item(),
            }
        )
    print_records("Total indices against their analytic values", records)


def propagate_case(case: simulators.CoverageCase, threshold: float, seed: int) -> xr.Dataset:
    """Fit a surrogate on the design with `seed`, and return its output statistics."""
    x = bc.design(case.inputs, case.run_count, seed=seed)
    model: bc.Model
    with warnings.catch_warnings(action="ignore"):
        y = case.function(x)
        if y.ndim > 1:
            model = bc.emulate(x, y, inputs=case.inputs)
        else:
            model = bc.fit(x, y, case.method, inputs=case.inputs)
        return bc.propagate(model, probabilities=[0.95], thresholds=threshold, seed=seed)


def measure_coverage(case: simulators.CoverageCase, design_count: int) -> Record:
    x = bc.design(case.inputs, COVERAGE_REFERENCE_ROWS, seed=design_count)  # a new seed
    y = np.asarray(case.function(x))
    if y.ndim > 1:
        y = y[:, -1]
    threshold = np.quantile(y, 1 - EXCEEDANCE_PROBABILITY)
    expected = pd.Series(
        [y.mean(), y.std(), np.quantile(y, 0.95), EXCEEDANCE_PROBABILITY], list(COVERAGE_HEADINGS)
    )

    def get_limits(statistics: xr.Dataset, suffix: str) -> pd.Series:
        """Select one end of each interval, at a curve's last frame."""
        return pd.Series(
            {name: statistics[name + suffix].values.flat[-1] for name in COVERAGE_HEADINGS}
        )

    checks = []
    widths = []
    for seed in range(design_count):
        statistics = propagate_case(case, threshold, seed)
        lower = get_limits(statistics, "_lower")
        upper = get_limits(statistics, "_upper")
        checks.append(is_within(expected, lower, upper))
        widths.append((upper - lower)["output_quantile"] / expected["output_sd"])
    coverage = pd.DataFrame(checks).mean().rename(COVERAGE_HEADINGS)
    return coverage.to_dict() | {"Width at 95%, SDs": np.median(widths)}


def report_coverage(design_count: int) -> None:
    records = [
        {"Case": name, "Runs": case.run_count} | measure_coverage(case, design_count)
        for name, case in simulators.COVERAGE_CASES.items()
    ]
    print_records(f"Coverage of 90% intervals, over {design_count} designs", records)


def report_memory() -> None:
    """Measure a study of a long curve. The peak is the process's, so this part must run first."""
    inputs = dict.fromkeys("abcde", stats.lognorm(0.3))
    times = np.linspace(0, 1, 2000)

    def simulate_curve(row: dict[str, float]) -> np.ndarray:
        return row["a"] * np.exp(-times / row["b"]) + row["c"] * np.sin(row["d"] * times) / row["e"]

    start = time.perf_counter()
    x = bc.design(inputs, TRAINING_RUN_COUNT)
    y = bc.run(simulate_curve, x)
    emulator = bc.emulate(x, y, inputs=inputs)
    bc.propagate(emulator, thresholds=2)
    bc.sobol(emulator)
    seconds = time.perf_counter() - start
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # from kB, on Linux
    print_records(f"{len(times):,} frames", [{"Seconds": seconds, "Peak GB": peak_gigabytes}])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default, all")
    parser.add_argument("--cache", type=Path, default=Path("results/benchmark-runs"))
    parser.add_argument("--designs", type=int, default=COVERAGE_DESIGN_COUNT, help="for coverage")
    arguments = parser.parse_args()
    parts: dict[str, Callable[[], None]] = {
        "memory": report_memory,
        "network": partial(report_network, arguments.cache),
        "peer": partial(report_peer, arguments.cache),
        "indices": report_indices,
        "coverage": partial(report_coverage, arguments.designs),
    }
    for name in arguments.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
