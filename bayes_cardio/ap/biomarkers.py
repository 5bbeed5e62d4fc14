"""Biomarkers of action potentials, measured after noise and stimulus artefacts are removed.

Voltages are in mV, and times in ms.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr
from numba import njit
from scipy.ndimage import maximum_filter1d, uniform_filter1d

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio.errors import BayesCardioError, require
from bayes_cardio.surrogates.curves.traces import get_time_axis, get_times, parse_traces

PUBLISHED_FEATURES = ("v_peak", "v_rest", "apd20", "apd40", "apd60")
DURATION_NAMES = ("apd20", "apd40", "apd60", "apd50", "apd90")
FEATURE_UNITS = {
    "v_peak": "mV",
    "v_rest": "mV",
    "amplitude": "mV",
    "upstroke_rate": "mV/ms",
    "area": "mV ms",
} | dict.fromkeys(DURATION_NAMES, "ms")
FLAG_NAMES = ("fired", "repolarised", "fired_again")

FIRING_THRESHOLD = -30.0  # mV; a cell that rises through it has fired
REPOLARISATION_THRESHOLD = -60.0  # mV; a cell that ends below it has repolarised

# Artefact removal. These are heuristics that were not fitted.
MAX_FALL_RATE = 100.0  # mV/ms; a faster fall is an artefact
STEEP_RATE = 10.0  # mV/ms; the same limit just before an upstroke, and an upstroke's minimum rate
MIN_ARTEFACT_AMPLITUDE = 10.0  # mV
MAX_ARTEFACT_DURATION = 6.0  # ms
MAX_ARTEFACT_LATENCY = 20.0  # ms from a stimulus artefact to its upstroke
RATE_INTERVAL = 0.2  # ms over which a rate of change is measured
EXTREMUM_WINDOW = 1.0  # ms on each side of a fall in which its extrema are sought

# Denoising. These are heuristics that were not fitted.
MIN_NOISE_AMPLITUDE = 0.05  # mV
# A trace is noisy if it has more turning points than this count, and than the lower of these rates.
MAX_TURNING_POINTS = 20
FRAMES_PER_TURNING_POINT = 5
MS_PER_TURNING_POINT = 20
NOISE_INTERVAL = 1.0  # ms between the frames whose second differences estimate the noise
MAX_TAP_SPACING = 13.0  # ms between the filter's taps, enough to remove mains hum
MIN_FRAMES_PER_TAP_SPACING = 32  # the same limit, relative to the length of a short trace
DETECTION_THRESHOLD = 6.5  # SDs of the noise, above which a change is signal
UPSTROKE_DETECTION_THRESHOLD = 3.5  # the same within UPSTROKE_WINDOW
UPSTROKE_WINDOW = (0.5, 2)  # ms before and after an upstroke
BASELINE_WINDOW = 2.0  # ms of the moving average that locates the baseline
BASELINE_TOLERANCE = 3  # SDs of the noise above that average's minimum

# A low-pass filter that is exact for cubics: the weight at each offset.
FILTER_TAPS = {-3: -1 / 32, -1: 9 / 32, 0: 16 / 32, 1: 9 / 32, 3: -1 / 32}
NORMAL_MEDIAN_DEVIATION = 0.6745  # the median absolute deviation of a standard normal


def features(traces: Any, time: Any = None, cycle_length: float | None = None) -> xr.Dataset:
    """Measure the biomarkers of action potentials.

    A recording's noise and stimulus artefacts are removed first. Smooth traces are not modified.

    - `v_peak` is the maximum frame and `v_rest` the last.
    - `apd20`, `apd40` and `apd60` run from the steepest rise to the last fall through −20, −40
      and −60 **mV**. They are not the usual percentages of repolarisation; `apd50` and `apd90` are.
    - `amplitude` and `area` are above the take-off potential, the minimum voltage before the
      steepest rise. That rise's slope between frames is `upstroke_rate`.
    - `fired` (rose through −30 mV), `repolarised` (ends below −60 mV) and `fired_again` (did both
      and rose once more) explain why a duration is NaN.

    Args:
        traces: Voltages in mV over (cell, time): a DataArray, a DataFrame with the times as column
            names, or an array.
        time: The time of each frame in ms, for traces that do not carry it.
        cycle_length: If set, each cycle of this many ms from time zero is measured separately.
            Traces of several beats from `simulate` carry their own.

    Returns:
        Each biomarker and flag over `cell`, or over (cell, beat) if cycles are measured separately.
    """
    traces = parse_voltage_traces(traces, time)
    time = get_times(traces)
    if time is None:
        raise BayesCardioError(
            "Durations require the time of each frame, but `traces` has none. Pass `time=`, in ms."
        )
    if cycle_length is None and traces.attrs.get("record", 1) > 1:
        cycle_length = traces.attrs["cycle_length"]
    if cycle_length is None:
        return _measure_beat(traces)
    return _measure_each_beat(traces, time, cycle_length)


def compute_paired_features(
    estimate: xr.DataArray, observed: xr.DataArray
) -> tuple[xr.Dataset, xr.Dataset]:
    """Measure predicted and observed traces on one time axis, or in frames if neither has one.

    Args:
        estimate: Predicted voltages in mV, over (cell, time).
        observed: The observed voltages, with the same shape and row order.

    Returns:
        The `features` of `estimate` and of `observed`.
    """
    time = get_time_axis(observed, estimate)
    return features(observed.copy(data=estimate.to_numpy()), time), features(observed, time)


def parse_voltage_traces(traces: Any, time: Any = None) -> xr.DataArray:
    """Validate `traces` as `parse_traces` does, and return them over (cell, time)."""
    return parse_traces(traces, time, row_dim="cell")


def clean_traces(traces: Array, time: Array) -> Array:
    """Remove noise and stimulus artefacts in place. Smooth traces are not modified.

    Args:
        traces: Voltages in mV, over (cell, time).
        time: The time of each frame in ms.

    Returns:
        `traces` itself.
    """
    is_noisy, has_steep_fall = _detect_corruption(traces, time)
    for cell in np.flatnonzero(is_noisy | has_steep_fall):
        voltage = traces[cell]
        noise_sd = _estimate_noise_sd(voltage, time) if is_noisy[cell] else 0.0
        if time[-1] - time[0] > MAX_ARTEFACT_LATENCY:  # excludes times in seconds
            voltage = _remove_artefacts(voltage, time, noise_sd)
        if is_noisy[cell]:
            voltage = _remove_noise(voltage, time)
        traces[cell] = voltage
    return traces


def _measure_each_beat(traces: xr.DataArray, time: Array, cycle_length: float) -> xr.Dataset:
    require(
        np.diff(time).max() * 3 <= cycle_length < np.inf,
        f"`cycle_length` must be a time in ms that spans at least 3 frames; got {cycle_length}.",
    )
    cycle_numbers = np.ceil(time / cycle_length - 1e-9).astype(int)
    boundaries = [0, *np.flatnonzero(np.diff(cycle_numbers)) + 1, len(time)]
    windows = [slice(start, stop) for start, stop in pairwise(boundaries) if stop - start > 1]
    require(
        windows,
        f"No cycle of {cycle_length} ms contains 2 frames. Pass longer traces, or omit "
        "`cycle_length`.",
    )
    unrecorded_count = traces.attrs.get("beats", 1) - traces.attrs.get("record", 1)
    beat_numbers = [unrecorded_count + cycle_numbers[window.start] for window in windows]
    beats = xr.concat([_measure_beat(traces[:, window]) for window in windows], "beat")
    return beats.assign_coords(beat=beat_numbers).transpose("cell", "beat")


def _measure_beat(traces: xr.DataArray) -> xr.Dataset:
    voltages = traces.to_numpy()
    time = np.array(traces["time"])
    results = []
    for rows in iterate_row_blocks(*voltages.shape):
        # A copy with a fixed dtype and memory layout, so that Numba compiles only once.
        block = np.array(voltages[rows], float, order="C")
        results.append(_compute_biomarkers(clean_traces(block, time), time))
    biomarkers, flags = map(np.hstack, zip(*results, strict=True))

    variables: dict[str, Any] = {}
    for (name, unit), values in zip(FEATURE_UNITS.items(), biomarkers, strict=True):
        variables[name] = ("cell", values, {"units": unit})
    for name, values in zip(FLAG_NAMES, flags, strict=True):
        variables[name] = ("cell", values)
    return xr.Dataset(variables, coords={"cell": traces["cell"]})


@njit(cache=True, nogil=True)
def _compute_biomarkers(traces: Array, time: Array) -> tuple[Array, Array]:
    """Compute a row for each of `FEATURE_UNITS` and of `FLAG_NAMES`, with a column per cell."""
    biomarkers = np.full((10, len(traces)), np.nan)
    flags = np.zeros((3, len(traces)), np.bool_)
    intervals = time[1:] - time[:-1]
    for cell in range(len(traces)):
        voltage = traces[cell]
        rates = (voltage[1:] - voltage[:-1]) / intervals
        upstroke = rates.argmax()
        peak = voltage.max()
        take_off = voltage[: upstroke + 1].min()
        area = (((voltage[1:] + voltage[:-1]) / 2 - take_off) * intervals).sum()
        biomarkers[:5, cell] = peak, voltage[-1], peak - take_off, rates[upstroke], area

        has_fired = take_off < FIRING_THRESHOLD < voltage[upstroke:].max()
        has_fired_again = _count_upstrokes(voltage) > 1
        flags[:, cell] = has_fired, voltage[-1] < REPOLARISATION_THRESHOLD, has_fired_again
        if has_fired and not has_fired_again:
            upstroke_time = time[upstroke] + intervals[upstroke] / 2
            # The voltage at which each of DURATION_NAMES ends.
            levels = -20.0, -40.0, -60.0, (peak + take_off) / 2, peak - 0.9 * (peak - take_off)
            for row, level in enumerate(levels, 5):
                crossing_time = _find_last_crossing(voltage[upstroke:], time[upstroke:], level)
                biomarkers[row, cell] = crossing_time - upstroke_time
    return biomarkers, flags


@njit(cache=True)
def _count_upstrokes(voltage: Array) -> int:
    """Count the rises through the firing threshold that are separated by a repolarisation."""
    count = 0
    is_excitable = voltage[0] < FIRING_THRESHOLD
    for value in voltage:
        if is_excitable and value > FIRING_THRESHOLD:
            count += 1
            is_excitable = False
        elif value < REPOLARISATION_THRESHOLD:
            is_excitable = True
    return count


@njit(cache=True)
def _find_last_crossing(voltage: Array, time: Array, level: float) -> float:
    """Find when `voltage` last falls through `level`: NaN if it ends above, or never reaches it."""
    if voltage[-1] < level:
        for i in range(len(voltage) - 2, -1, -1):
            if voltage[i] >= level:
                interval = time[i + 1] - time[i]
                return time[i] + interval * (voltage[i] - level) / (voltage[i] - voltage[i + 1])
    return np.nan


@njit(cache=True, nogil=True)
def _detect_corruption(traces: Array, time: Array) -> tuple[Array, Array]:
    """Flag traces with too many turning points (noise), and with too steep a fall (artefacts)."""
    is_noisy = np.zeros(len(traces), np.bool_)
    has_steep_fall = np.zeros(len(traces), np.bool_)
    limit_by_frames = len(time) / FRAMES_PER_TURNING_POINT
    limit_by_duration = (time[-1] - time[0]) / MS_PER_TURNING_POINT
    max_turn_count = max(MAX_TURNING_POINTS, min(limit_by_frames, limit_by_duration))
    for cell in range(len(traces)):
        voltage = traces[cell]
        turn_count = 0
        direction = 1.0
        extremum = voltage[0]
        is_steep = False
        for i in range(1, len(voltage)):
            excursion = direction * (voltage[i] - extremum)
            if excursion > 0:
                extremum = voltage[i]
            elif excursion < -MIN_NOISE_AMPLITUDE:
                turn_count += 1
                direction = -direction
                extremum = voltage[i]
            max_rate = STEEP_RATE if voltage[i] < FIRING_THRESHOLD else MAX_FALL_RATE
            is_steep |= voltage[i - 1] - voltage[i] > max_rate * (time[i] - time[i - 1])
        is_noisy[cell] = turn_count > max_turn_count
        has_steep_fall[cell] = is_steep
    return is_noisy, has_steep_fall


def _remove_artefacts(voltage: Array, time: Array, noise_sd: float) -> Array:
    """Interpolate over each brief spike that falls too fast for a membrane, sparing upstrokes."""
    lag = _count_frames(RATE_INTERVAL, time)
    margin = _count_frames(EXTREMUM_WINDOW, time)
    max_width = _count_frames(MAX_ARTEFACT_DURATION, time)
    change = voltage[lag:] - voltage[:-lag]
    # The part of the absolute rate of change that noise cannot explain.
    rate = (np.abs(change) - DETECTION_THRESHOLD * 2**0.5 * noise_sd) / (time[lag:] - time[:-lag])
    is_steep_rise = (change > 0) & (rate > STEEP_RATE)
    # A slow second rise is the dome after a deep notch, not an upstroke.
    upstrokes = [
        frame
        for frame in _find_upstrokes(voltage, time)
        if is_steep_rise[max(frame - lag, 0) : frame + 1].any()
    ]
    precedes_upstroke = _mask_windows(upstrokes, time, MAX_ARTEFACT_LATENCY, 0)
    precedes_upstroke &= voltage < FIRING_THRESHOLD
    max_rate = np.where(precedes_upstroke[lag:], STEEP_RATE, MAX_FALL_RATE)

    is_artefact = np.zeros(len(voltage), bool)
    for fall in np.flatnonzero((change < 0) & (rate > max_rate)).tolist():
        search_start = max(fall - max_width, 0)
        following = voltage[fall + 1 : fall + lag + max_width]
        maximum = voltage[max(fall - margin, 0) : fall + 1].max()
        minimum = following[: lag + margin].min()
        has_steep_rise = is_steep_rise[search_start : fall + max_width].any()
        is_transient = has_steep_rise or following[-1] > (maximum + minimum) / 2
        if maximum - minimum < MIN_ARTEFACT_AMPLITUDE or not is_transient:
            continue
        start = search_start + np.argmax(rate[search_start : fall + 1] > STEEP_RATE)
        stop = fall + lag
        if minimum < FIRING_THRESHOLD:
            stop += max_width
        upstroke = next((frame for frame in upstrokes if fall < frame <= stop), None)
        if upstroke is not None:
            stop = upstroke - 1 if voltage[upstroke - 1] >= voltage[start] else upstroke
        is_artefact[start + 1 : stop] = True
    return np.interp(time, time[~is_artefact], voltage[~is_artefact])


def _remove_noise(voltage: Array, time: Array) -> Array:
    """Denoise by the à trous wavelet transform, and flatten the baseline.

    Each frame is smoothed at ever coarser scales, until the detail removed exceeds the noise. The
    noise level is estimated at each scale, so that filtered (coloured) noise is removed too.
    """
    upstrokes = _find_upstrokes(voltage, time)
    is_near_upstroke = _mask_windows(upstrokes, time, *UPSTROKE_WINDOW)
    threshold = np.where(is_near_upstroke, UPSTROKE_DETECTION_THRESHOLD, DETECTION_THRESHOLD)
    max_spacing = min(
        _count_frames(MAX_TAP_SPACING, time), len(voltage) // MIN_FRAMES_PER_TAP_SPACING
    )

    denoised = voltage.copy()
    approximation = voltage
    is_smooth = np.ones(len(voltage), bool)
    spacing = 1
    while spacing <= max_spacing:
        coarser = _apply_low_pass(approximation, spacing)
        detail = approximation - coarser
        max_detail = maximum_filter1d(np.abs(detail), 2 * spacing + 1)
        noise_limit = np.maximum(threshold * _estimate_robust_sd(detail), MIN_NOISE_AMPLITUDE)
        is_smooth &= max_detail <= noise_limit
        denoised[is_smooth] = coarser[is_smooth]
        approximation = coarser
        spacing *= 2

    # The take-off potential is read as the minimum before the upstroke, which noise biases low.
    if upstrokes:
        baseline = slice(upstrokes[0])
        average = uniform_filter1d(voltage[baseline], max(_count_frames(BASELINE_WINDOW, time), 3))
        noise_sd = _estimate_robust_sd(voltage - denoised)
        is_resting = average <= average.min() + BASELINE_TOLERANCE * noise_sd
        take_off = np.median(voltage[baseline][is_resting])
        denoised[baseline] = np.where(is_resting, take_off, denoised[baseline].clip(take_off))
    return denoised


def _apply_low_pass(signal: Array, spacing: int) -> Array:
    """Convolve `signal` with `FILTER_TAPS`, dilated to `spacing` frames."""
    radius = max(FILTER_TAPS)
    padded = np.pad(signal, radius * spacing, mode="symmetric")
    terms = [
        weight * padded[(radius + offset) * spacing :][: len(signal)]
        for offset, weight in FILTER_TAPS.items()
    ]
    return np.sum(terms, axis=0)


def _find_upstrokes(voltage: Array, time: Array) -> list[int]:
    """Find where `voltage` rises through the firing threshold for longer than an artefact."""
    crossings = np.flatnonzero(np.diff(voltage > FIRING_THRESHOLD, prepend=False, append=False))
    starts, stops = crossings[::2], crossings[1::2]
    is_sustained = time[stops - 1] - time[starts] > MAX_ARTEFACT_DURATION
    width = _count_frames(MAX_ARTEFACT_DURATION, time)
    upstrokes = []
    for frame in starts[(starts > 0) & is_sustained]:
        # Noise also crosses the threshold during repolarisation, so the median must rise too.
        rise = np.median(voltage[frame : frame + width]) - np.median(voltage[:frame][-3 * width :])
        if rise > MIN_ARTEFACT_AMPLITUDE:
            upstrokes.append(frame)
    return upstrokes


def _mask_windows(frames: list[int], time: Array, before: float, after: float) -> Array:
    """Return whether each time lies from `before` ms before to `after` ms after any of `frames`."""
    mask = np.zeros(len(time), bool)
    for frame in frames:
        mask |= (time[frame] - before <= time) & (time <= time[frame] + after)
    return mask


def _count_frames(duration: float, time: Array) -> int:
    """Count the frames in `duration` ms: at least one, and at most an eighth of the trace."""
    frame_count = round(duration * (len(time) - 1) / (time[-1] - time[0]))
    return max(min(frame_count, len(time) // 8), 1)


def _estimate_noise_sd(voltage: Array, time: Array) -> float:
    """Estimate the noise's SD from second differences, which have 6 times its variance."""
    stride = _count_frames(NOISE_INTERVAL, time)
    return _estimate_robust_sd(np.diff(voltage[::stride], 2)) / 6**0.5


def _estimate_robust_sd(values: Array) -> float:
    """Estimate the SD of zero-mean Gaussian noise from the median absolute deviation."""
    return float(np.median(np.abs(values))) / NORMAL_MEDIAN_DEVIATION
