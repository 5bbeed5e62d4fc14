"""`bc.calibrate` with its defaults, on the errors of real measurements and on a whole circulation.

python -m benchmarks.measurements [waveforms] [recordings] [frames] [heart]
"""

import argparse
import time
from typing import NamedTuple

import joblib
import numpy as np

import bayes_cardio as bc
from bayes_cardio.errors import collect_warnings
from benchmarks import SHARED_DATA
from benchmarks import waveform_problems as problems
from benchmarks.markdown import print_records
from benchmarks.measurement import is_within

WAVEFORM_SEEDS = range(100, 200)  # the method was developed on the first three seeds
FRAME_COUNTS = (500, 1500, 5000)
HEART_OUTPUTS = ["systolic", "diastolic", "mean_flow"]
HEART_PRIOR_SIGMA = 0.3
HEART_RELATIVE_SD = 0.03
HEART_SEEDS = (100,)  # each takes about ten minutes


class WaveformResult(NamedTuple):
    is_covered: np.ndarray  # by the 90% interval, for each input
    width_ratios: np.ndarray  # to the exact posterior's under white noise
    has_converged: bool
    matches: bool
    run_count: int
    seconds: float


def check_waveform(kind: str, seed: int) -> WaveformResult:
    inputs, pressure = problems.draw_waveform(kind, seed)
    start = time.process_time()
    with collect_warnings():
        result = problems.calibrate_waveform(pressure, seed=seed)
    seconds = time.process_time() - start
    draws = np.log(result.posterior[list(inputs.index)].to_dataframe().to_numpy())
    is_covered = is_within(np.log(inputs.to_numpy()), *np.quantile(draws, [0.05, 0.95], axis=0))
    ratios = draws.std(axis=0) / problems.compute_exact_log_sds(inputs)
    return WaveformResult(
        is_covered, ratios, result.converged, result.matches, result.runs, seconds
    )


def report_waveforms() -> None:
    for kind in problems.ERROR_KINDS:
        tasks = (joblib.delayed(check_waveform)(kind, seed) for seed in WAVEFORM_SEEDS)
        results = WaveformResult(*map(np.array, zip(*joblib.Parallel(-1)(tasks), strict=True)))
        record = {
            "Coverage": results.is_covered.mean(),
            "Lowest for one input": results.is_covered.mean(axis=0).min(),
            "Mean width over white noise's exact": results.width_ratios.mean(),
            "Converged": results.has_converged.sum(),
            "Matches": results.matches.sum(),
            "Median runs": np.median(results.run_count),
            "Median CPU, s": np.median(results.seconds),
        }
        print_records(f"90% intervals with {kind}, over {len(WAVEFORM_SEEDS)} data sets", [record])


def compute_recording_spread(noise: str, **options: int) -> dict[str, float]:
    """Return the SD of each input's four estimates, over their mean posterior SD."""
    with collect_warnings():
        summaries = [
            bc.calibrate(
                *problems.load_recording(number),
                None,
                problems.RECORDING_PRIORS,
                noise=noise,
                **options,
            ).summary()
            for number in range(1, 5)
        ]
    estimates = np.array([summary["estimate"][list(problems.MEDIANS)] for summary in summaries])
    sds = np.array([summary["sd"][list(problems.MEDIANS)] for summary in summaries])
    return dict(
        zip(problems.MEDIANS, estimates.std(axis=0, ddof=1) / sds.mean(axis=0), strict=True)
    )


def report_recordings() -> None:
    names = ("independent", "correlated", "auto")
    records = [{"Noise": name, **compute_recording_spread(name)} for name in names]
    print_records("The spread of four recordings' estimates, in posterior SDs", records)


def report_frames() -> None:
    check_waveform("AR(1) noise", 0)  # compile before timing
    records = []
    for frame_count in FRAME_COUNTS:
        _, pressure = problems.draw_waveform("AR(1) noise", 0, frame_count)
        start = time.process_time()
        result = problems.calibrate_waveform(pressure)
        seconds = time.process_time() - start
        records.append({"Frames": frame_count, "Runs": result.runs, "CPU, s": seconds})
    print_records("A curve with AR(1) noise", records)


def check_heart(seed: int) -> dict[str, object]:
    """Calibrate every parameter of a closed loop, to a patient who is drawn from the priors."""
    network = bc.flow.Network(SHARED_DATA / "hearts" / "closed-loop.json", HEART_OUTPUTS, "mmHg")
    priors = network.inputs("*", HEART_PRIOR_SIGMA)
    patient = bc.design(priors, 2, seed=seed).iloc[:1]
    with collect_warnings():
        outputs = bc.run(network, patient).iloc[0]
        sd = HEART_RELATIVE_SD * outputs
        observed = outputs + np.random.default_rng(seed).normal(0, sd)
        result = bc.calibrate(network, observed, sd, priors, seed=seed)
    summary = result.summary()
    return {
        "Seed": seed,
        "Inputs": len(priors),
        "Converged": result.converged,
        "Runs": result.runs,
        "Relative ESS": result.effective_share,
        "Inputs in their 90% intervals": is_within(
            patient.iloc[0], summary.lower, summary.upper
        ).sum(),
        "Verdict": result.verdict[0],
    }


def report_heart() -> None:
    print_records(
        "A closed loop", joblib.Parallel(-1)(map(joblib.delayed(check_heart), HEART_SEEDS))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default, all")
    parts = {
        "waveforms": report_waveforms,
        "recordings": report_recordings,
        "frames": report_frames,
        "heart": report_heart,
    }
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
