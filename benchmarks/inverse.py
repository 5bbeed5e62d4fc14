"""`bc.calibrate` against reference posteriors, and against emcee, SMC and PyVBMC.

    python -m benchmarks.inverse [accuracy] [samplers] [vbmc] [patients] [shapes] [modes]
        [--cache DIR]

The references are sampled on the simulator itself, which takes half an hour. `--cache` stores them.
"""

import argparse
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product, starmap
from typing import NamedTuple

import joblib
import numpy as np

import bayes_cardio as bc
from bayes_cardio.errors import collect_warnings
from benchmarks import samplers
from benchmarks.inverse_problems import MULTIMODAL_SHAPES, PROBLEMS, SHAPES, Quadrature
from benchmarks.markdown import print_records, print_table
from benchmarks.measurement import is_within

SEEDS = range(5)  # as patients, these are the ones on which the method was developed
MODE_SEEDS = range(100, 110)
HELD_OUT_PATIENTS = range(100, 200)

# The accuracy that a peer must reach, in the units of `Errors`.
MAX_MEAN_ERROR = 0.2
MAX_SD_ERROR = 0.15

ERROR_HEADINGS = ("Error in a mean, SDs", "Relative error in an SD")
PEERS = {"emcee": samplers.iterate_emcee_budgets, "SMC": samplers.iterate_smc_budgets}


class Errors(NamedTuple):
    """The largest errors over the inputs, each relative to the reference's SD."""

    mean: float
    sd: float


def compute_errors(draws: np.ndarray, reference: np.ndarray) -> Errors:
    """Compare `draws` with `reference`, both over (draw, input)."""
    reference_sd = reference.std(axis=0)
    mean_errors = abs(draws.mean(axis=0) - reference.mean(axis=0)) / reference_sd
    sd_errors = abs(draws.std(axis=0) / reference_sd - 1)
    return Errors(max(mean_errors), max(sd_errors))


def get_reference(memory: joblib.Memory, name: str, patient: int) -> np.ndarray:
    """Return the reference draws from `memory`, after sampling them if it has none."""
    draws = memory.cache(samplers.sample_reference)(name, patient)
    if name == "trace":
        return memory.cache(samplers.extend_reference)(name, patient, draws)
    return draws


def calibrate_patient(name: str, patient: int) -> tuple[bc.Calibration, np.ndarray, float]:
    """Return the calibration, its draws as normal scores, and the CPU seconds taken."""
    problem = PROBLEMS[name]()
    _, observed = problem.draw_patient(patient)
    start = time.process_time()
    calibration = problem.calibrate(observed, seed=patient)
    draws = problem.compute_scores(calibration)
    return calibration, draws, time.process_time() - start


def report_accuracy(memory: joblib.Memory) -> None:
    def create_row(name: str, patient: int) -> Iterable[object]:
        calibration, draws, seconds = calibrate_patient(name, patient)
        errors = compute_errors(draws, get_reference(memory, name, patient))
        diagnostics = (calibration.runs, calibration.converged, calibration.effective_share)
        return name, patient, *diagnostics, *errors, seconds

    headings = [
        "Problem",
        "Patient",
        "Runs",
        "Converged",
        "Relative ESS",
        *ERROR_HEADINGS,
        "CPU, s",
    ]
    print_table("Largest errors", headings, starmap(create_row, product(PROBLEMS, SEEDS)))


def report_samplers(memory: joblib.Memory) -> None:
    """Find the smallest budget at which each peer is accurate on patient 0."""

    def create_row(name: str, peer: str) -> Iterable[object]:
        for draws, run_count in PEERS[peer](name, 0):
            errors = compute_errors(draws, get_reference(memory, name, 0))
            is_accurate = errors.mean <= MAX_MEAN_ERROR and errors.sd <= MAX_SD_ERROR
            row = (name, peer, run_count, is_accurate, *errors)
            if is_accurate:
                break
        return row

    headings = ["Problem", "Peer", "Runs", "Accurate", *ERROR_HEADINGS]
    rows = starmap(create_row, product(PROBLEMS, PEERS))
    print_table("The smallest sufficient budget, on patient 0", headings, rows)


def report_vbmc(memory: joblib.Memory) -> None:
    """Give PyVBMC as many runs as `bc.calibrate` used on the trace of patient 0."""
    calibrate_patient("features", 0)  # compile before timing
    calibration, draws, seconds = calibrate_patient("trace", 0)
    errors = compute_errors(draws, get_reference(memory, "trace", 0))

    start = time.process_time()
    peer_draws, peer_run_count = samplers.run_vbmc("trace", 0, calibration.runs)
    peer_seconds = time.process_time() - start
    peer_errors = compute_errors(peer_draws, get_reference(memory, "trace", 0))
    rows = [
        ["bayes_cardio", calibration.runs, *errors, seconds],
        ["PyVBMC", peer_run_count, *peer_errors, peer_seconds],
    ]
    print_table("The trace", ["Method", "Runs", *ERROR_HEADINGS, "CPU, s"], rows)


def check_patient(name: str, patient: int) -> tuple[np.ndarray, bool, int]:
    """Return whether each input's 90% interval covers it, `converged`, and the run count."""
    calibration, draws, _ = calibrate_patient(name, patient)
    true_scores, _ = PROBLEMS[name]().draw_patient(patient)
    lower, upper = np.quantile(draws, [0.05, 0.95], axis=0)
    return is_within(true_scores, lower, upper), calibration.converged, calibration.runs


def report_patients() -> None:
    records = []
    for name in ("outlets", "features"):
        tasks = (joblib.delayed(check_patient)(name, patient) for patient in HELD_OUT_PATIENTS)
        is_covered, has_converged, run_counts = zip(*joblib.Parallel(-1)(tasks), strict=True)
        coverage_by_input = np.mean(is_covered, axis=0)
        records.append(
            {
                "Problem": name,
                "Coverage": np.mean(is_covered),
                "Lowest for one input": coverage_by_input.min(),
                "Highest": coverage_by_input.max(),
                "Converged": sum(has_converged),
                "Median runs": np.median(run_counts),
                "Maximum runs": max(run_counts),
            }
        )
    print_records(f"90% intervals over {len(HELD_OUT_PATIENTS)} patients", records)


def report_shapes() -> None:
    def create_row(name: str, seed: int) -> Iterable[object]:
        with collect_warnings():
            calibration = SHAPES[name].calibrate(seed=seed)
        draws = calibration.posterior.to_dataframe().to_numpy()
        errors = compute_errors(draws, Quadrature.from_shape(SHAPES[name]).sample_draws())
        return name, seed, calibration.runs, calibration.converged, *errors

    headings = ["Shape", "Seed", "Runs", "Converged", *ERROR_HEADINGS]
    rows = starmap(create_row, product(("banana", "ring"), SEEDS))
    print_table("Non-Gaussian posteriors", headings, rows)


def check_modes(name: str) -> dict[str, object]:
    """Compare the modes' masses and the log evidence with quadrature, over `MODE_SEEDS`."""
    shape = MULTIMODAL_SHAPES[name]
    quadrature = Quadrature.from_shape(shape)
    with collect_warnings():
        calibrations = [shape.calibrate(seed=seed) for seed in MODE_SEEDS]
    converged = [calibration for calibration in calibrations if calibration.converged]
    fractions = [
        quadrature.count_mode_fractions(item.posterior.to_dataframe().to_numpy())
        for item in converged
    ]
    mass_errors = [abs(row - quadrature.mode_masses).max() for row in fractions]
    evidence_errors = [abs(item.log_evidence - quadrature.log_evidence) for item in converged]
    return {
        "Posterior": name,
        "Masses": ", ".join(f"{mass:.2f}" for mass in quadrature.mode_masses),
        "Converged": len(converged),
        "Error in a mass": max(mass_errors, default=np.nan),
        "Error in the log evidence": max(evidence_errors, default=np.nan),
        "Median runs": np.median([calibration.runs for calibration in calibrations]),
    }


def report_modes() -> None:
    records = joblib.Parallel(-1)(map(joblib.delayed(check_modes), MULTIMODAL_SHAPES))
    print_records(f"The largest errors among {len(MODE_SEEDS)} seeds", records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default, all")
    parser.add_argument("--cache", help="a directory for the reference draws")
    arguments = parser.parse_args()
    memory = joblib.Memory(arguments.cache, verbose=0)
    parts: dict[str, Callable[[], None]] = {
        "accuracy": partial(report_accuracy, memory),
        "samplers": partial(report_samplers, memory),
        "vbmc": partial(report_vbmc, memory),
        "patients": report_patients,
        "shapes": report_shapes,
        "modes": report_modes,
    }
    for name in arguments.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
