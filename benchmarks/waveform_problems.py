"""A three-element Windkessel, with the errors that measured pressure waveforms have."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import signal, stats

import bayes_cardio as bc
from benchmarks import SHARED_DATA

PERIOD = 0.8  # s
EJECTION_TIME = 0.3  # s
PEAK_FLOW = 370  # mL/s
PRIOR_SIGMA = 0.3
MEDIANS = {"Rp": 0.05, "Rd": 1.0, "C": 1.5}  # mmHg, mL and s
PRIORS = {name: stats.lognorm(PRIOR_SIGMA, scale=median) for name, median in MEDIANS.items()}

NOISE_SD = 1.0  # mmHg
AUTOCORRELATION = 0.95
RIPPLE_AMPLITUDE = 1.5  # mmHg
RIPPLE_HARMONICS = (6, 12)
MAX_SHIFT = 0.02  # of the period
INERTANCE = 5e-4  # mmHg s²/mL

RECORDING_FRAME_COUNT = 400
RECORDING_PRIORS = {  # mmHg, mL and s
    "Rp": stats.lognorm(1, scale=0.1),
    "Rd": stats.lognorm(1, scale=1.0),
    "C": stats.lognorm(1, scale=1.0),
    "initial_pressure": stats.norm(90, 20),
}


def simulate_pressure(
    x: pd.DataFrame, frame_count: int = 200, shift: float = 0, inertance: float = 0
) -> pd.DataFrame:
    """Compute the periodic pressure under a half-sine inflow, over (row, time), by harmonics."""
    time = np.arange(frame_count) * PERIOD / frame_count
    phase = (time - shift) % PERIOD / EJECTION_TIME
    flow = PEAK_FLOW * np.sin(np.pi * np.minimum(phase, 1))
    slope = PEAK_FLOW * np.pi / EJECTION_TIME * np.cos(np.pi * phase) * (phase < 1)
    frequency = 2j * np.pi * np.fft.rfftfreq(frame_count, time[1])
    rp, rd, c = (x[name].to_numpy()[:, None] for name in MEDIANS)
    impedance = rp + rd / (1 + frequency * rd * c)
    pressure = np.fft.irfft(impedance * np.fft.rfft(flow), frame_count) + inertance * slope
    return pd.DataFrame(pressure, x.index, time)


def draw_autoregressive_noise(
    rng: np.random.Generator, count: int, autocorrelation: float = AUTOCORRELATION
) -> np.ndarray:
    """Draw a stationary AR(1) series of unit variance."""
    innovations = rng.normal(size=count)
    innovations[1:] *= np.sqrt(1 - autocorrelation**2)
    return signal.lfilter([1], [1, -autocorrelation], innovations)


def _draw_ripple(rng: np.random.Generator, count: int) -> np.ndarray:
    phase = rng.uniform(*RIPPLE_HARMONICS) * np.arange(count) / count + rng.random()
    return RIPPLE_AMPLITUDE * np.sin(2 * np.pi * phase)


ERROR_KINDS = ("white noise", "AR(1) noise", "a ripple", "a shift", "a missing inertance")


def draw_waveform(kind: str, seed: int, frame_count: int = 200) -> tuple[pd.Series, np.ndarray]:
    """Draw inputs from the priors, and their pressure with errors of one of `ERROR_KINDS`."""
    rng = np.random.default_rng([seed, ERROR_KINDS.index(kind)])
    inputs = pd.Series(MEDIANS) * np.exp(rng.normal(0, PRIOR_SIGMA, len(MEDIANS)))
    shift = rng.uniform(-MAX_SHIFT, MAX_SHIFT) * PERIOD if kind == "a shift" else 0
    inertance = INERTANCE if kind == "a missing inertance" else 0
    pressure = simulate_pressure(inputs.to_frame().T, frame_count, shift, inertance).to_numpy()[0]
    if kind == "AR(1) noise":
        return inputs, pressure + NOISE_SD * draw_autoregressive_noise(rng, frame_count)
    ripple = _draw_ripple(rng, frame_count) if kind == "a ripple" else 0
    return inputs, pressure + ripple + rng.normal(0, NOISE_SD, frame_count)


def calibrate_waveform(pressure: np.ndarray, **options: Any) -> bc.Calibration:
    simulator = bc.Simulator(lambda x: simulate_pressure(x, len(pressure)), vectorised=True)
    return bc.calibrate(simulator, pressure, inputs=PRIORS, **options)


def compute_exact_log_sds(inputs: pd.Series, frame_count: int = 200) -> np.ndarray:
    """Return the posterior SDs of the log inputs under known white noise, by linearisation."""
    step = 1e-5
    rows = pd.DataFrame(inputs.to_numpy() * np.exp(step * np.eye(4, 3, -1)), columns=inputs.index)
    pressures = simulate_pressure(rows, frame_count).to_numpy()
    slopes = (pressures[1:] - pressures[0]) / step / NOISE_SD
    return np.sqrt(np.linalg.inv(slopes @ slopes.T + np.eye(3) / PRIOR_SIGMA**2).diagonal())


def load_recording(number: int) -> tuple[Callable[[dict[str, float]], pd.Series], pd.Series]:
    """Return a Windkessel that is driven by a pig's measured aortic flow, and its pressure."""
    table = pd.read_csv(SHARED_DATA / "pig-aorta" / f"segment-{number}.csv", index_col=0)
    table = table.iloc[:RECORDING_FRAME_COUNT].rename_axis("time")
    flow = table["flow (L/min)"].to_numpy() * 1000 / 60
    time = table.index

    def simulate_recording(row: dict[str, float]) -> pd.Series:
        decay = np.exp(-(time[1] - time[0]) / (row["Rd"] * row["C"]))
        inflow = row["Rd"] * (1 - decay) * (flow[1:] + flow[:-1]) / 2
        distal = signal.lfilter([1], [1, -decay], np.r_[row["initial_pressure"], inflow])
        return pd.Series(distal + row["Rp"] * flow, time)

    return simulate_recording, table["pressure (mmHg)"].rename(None)
