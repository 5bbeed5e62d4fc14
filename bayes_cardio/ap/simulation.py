"""Simulate populations of atrial cells under a stimulus protocol.

`Protocol` describes the stimulus, `simulate` runs it on a table of scale factors, and `Cell`
exposes the same solver as a `Simulator`, which checks a recorded trace against its protocol.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, fields
from math import ceil
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.parallel import count_available_cores, show_progress
from bayes_cardio._utils.random_streams import Stream, create_rng
from bayes_cardio.ap.biomarkers import FEATURE_UNITS, FIRING_THRESHOLD, features
from bayes_cardio.ap.courtemanche import BASELINE, PARAMETERS
from bayes_cardio.ap.integrator import MAX_ABSOLUTE_VOLTAGE, TOLERANCE, integrate_cells
from bayes_cardio.ap.simd import LANE_COUNT
from bayes_cardio.core.labels import match_names, parse_table
from bayes_cardio.errors import BayesCardioError, check_integer, collect_warnings, require, warn
from bayes_cardio.findings import FindingType, Severity
from bayes_cardio.simulators.job import BuiltInFunction
from bayes_cardio.simulators.simulator import Parametric
from bayes_cardio.surrogates.curves.traces import drop_label_columns, get_run_labels

TRACE_OUTPUT = "voltage"
SINGLE_BEAT_DURATION = 500.0  # ms; the default length of a trace without pacing
PACED_TOLERANCE = 0.1  # the default under pacing, where errors compound from beat to beat

# Limits on a request, which reject a mistaken argument before it exhausts time or memory.
MIN_SAMPLING_INTERVAL = 1e-6  # ms
MAX_FRAME_COUNT = 10**8
MAX_SIMULATED_TIME = 10**9  # ms
MAX_BEAT_COUNT = 10**6
MAX_CELL_COUNT = 10**7
MAX_VALUE_COUNT = 2**31  # 8.6 GB of traces
MAX_SCALE_FACTOR = 1000

# Scheduling, which does not affect results. These are heuristics that were not fitted.
MAX_CELLS_PER_TASK = 16 * LANE_COUNT
POLL_INTERVAL = 0.1  # seconds between updates of the progress bar

# Checks of a recorded trace. These are heuristics that were not fitted.
MAX_VOLTS = 0.2  # a trace that stays within ±0.2 is in V
MAX_MILLIVOLTS = 300.0
MAX_RESTING_VOLTAGE = -50.0  # mV
MIN_ONSET_RISE = 10.0  # mV above the resting voltage
MIN_ONSET_NOISE_RATIO = 4  # the same, in SDs of the noise
MAX_UPSTROKE_LATENCY = 30.0  # ms from a stimulus that barely reaches threshold
ONSET_TOLERANCE = 0.5  # ms
NORMAL_MEDIAN_DIFFERENCE = 0.954  # the median absolute difference of two standard normal values

_NOT_FIRED_TEMPLATE = (
    "{count:,} of {cell_count:,} cells did not fire: the stimulus of {amplitude:g} pA/pF for "
    "{width:g} ms is below their threshold, or the trace ends before the upstroke. Make "
    "`amplitude` more negative or `width` longer"
)
CELLS_NOT_FIRED = FindingType("cells_not_fired", Severity.WARNING, _NOT_FIRED_TEMPLATE + ".")
PACED_CELLS_NOT_FIRED = FindingType(
    "paced_cells_not_fired", Severity.WARNING, _NOT_FIRED_TEMPLATE + ", or increase `cycle_length`."
)


@dataclass(frozen=True)
class Protocol:
    """A train of square stimuli, and the frames to record. Times are in ms.

    Time zero is the start of the first recorded cycle; earlier beats only pace the cell.

    Attributes:
        amplitude: The stimulus current in pA/pF. A negative current depolarises.
        start: The onset of the stimulus within each cycle.
        width: The duration of each stimulus.
        beats: The number of stimuli.
        cycle_length: The time from one stimulus to the next.
        record: The number of final beats to record.
        duration: The length of the trace. By default 500 for a single beat, and otherwise the
            whole of the recorded cycles.
        sampling: The time between frames, which lie at `sampling`, `2 * sampling`, ….
    """

    amplitude: float = -20.0
    start: float = 10.0
    width: float = 2.0
    beats: int = 1
    cycle_length: float = 1000.0
    record: int = 1
    duration: float | None = None
    sampling: float = 0.5

    def __post_init__(self) -> None:
        self._check_fields()
        self._check_timing()
        self._check_size()

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that are not None."""
        return {name: value for name, value in self.to_dict().items() if value is not None}

    @property
    def end(self) -> float:
        """The time at which the trace ends."""
        if self.duration is not None:
            return self.duration
        return SINGLE_BEAT_DURATION if self.beats == 1 else self.record * self.cycle_length

    def frames(self) -> Array:
        """Return the time of each frame, in ms."""
        frame_count = int(self.end / self.sampling * (1 + 1e-12))  # 0.3 / 0.1 rounds to below 3
        return np.minimum(np.arange(1.0, frame_count + 1) * self.sampling, self.end)

    def segments(self) -> tuple[Array, Array]:
        """Divide the simulation into segments of constant stimulus.

        Returns:
            The n + 1 edges of the segments in ms, and the n stimulus currents in pA/pF.
        """
        cycle_starts = np.arange(self.record - self.beats, self.record) * float(self.cycle_length)
        switch_times = (cycle_starts[:, None] + [self.start, self.start + self.width]).ravel()
        edges = np.concatenate(
            [cycle_starts[:1], switch_times[switch_times < self.end], [self.end]]
        )
        is_stimulated = np.arange(len(edges) - 1) % 2
        return edges, (self.amplitude * is_stimulated).astype(np.float32)

    def to_dict(self) -> dict[str, Any]:
        """Return every field. The keys identify checkpoints, and are the attributes of traces."""
        return {
            "amplitude": self.amplitude,
            "start": self.start,
            "width": self.width,
            "beats": self.beats,
            "cycle_length": self.cycle_length,
            "record": self.record,
            "duration": self.duration,
            "sampling": self.sampling,
        }

    def _check_fields(self) -> None:
        for name, value in self.settings.items():
            require(
                isinstance(value, Real) and np.isfinite(float(value)),
                f"`{name}` must be a finite number; got {value!r}.",
            )
            if name not in ("amplitude", "start"):
                require(value > 0, f"`{name}` must be positive; got {value}.")
        require(self.start >= 0, f"`start` must not be negative; got {self.start}.")
        check_integer("beats", self.beats, 1)
        check_integer("record", self.record, 1)

    def _check_timing(self) -> None:
        require(
            self.record <= self.beats,
            f"`record` must be at most `beats` ({self.beats}); got {self.record}. Increase `beats` "
            "or reduce `record`.",
        )
        require(
            self.beats == 1 or self.start + self.width <= self.cycle_length,
            f"The stimulus ends at {self.start + self.width:g} ms, after its cycle of "
            f"{self.cycle_length:g} ms. Increase `cycle_length`, or reduce `start` or `width`.",
        )
        require(
            self.start < self.end,
            f"The trace ends at {self.end:g} ms, before the stimulus at {self.start:g} ms. "
            "Increase `duration` or reduce `start`.",
        )

    def _check_size(self) -> None:
        require(
            self.sampling >= MIN_SAMPLING_INTERVAL
            and 1 <= self.end / self.sampling <= MAX_FRAME_COUNT,
            f"A trace must have 1 to {MAX_FRAME_COUNT:,} frames, at least {MIN_SAMPLING_INTERVAL} "
            f"ms apart; got {self.end:g} ms sampled every {self.sampling:g} ms. Change `sampling` "
            "or `duration`.",
        )
        require(
            self.beats <= MAX_BEAT_COUNT,
            f"`beats` must be at most {MAX_BEAT_COUNT:,}; got {self.beats:,}.",
        )
        simulated_time = (self.beats - self.record) * self.cycle_length + self.end
        require(
            simulated_time <= MAX_SIMULATED_TIME,
            f"A simulation must last at most {MAX_SIMULATED_TIME:,} ms; got {simulated_time:g} ms. "
            "Reduce `beats`, `cycle_length` or `duration`.",
        )


def population(cells: int, sd: float = 0.3, seed: int = 0) -> pd.DataFrame:
    """Sample independent log-normal scale factors with mean 1.

    Args:
        cells: The number of cells.
        sd: The standard deviation of each factor.
        seed: The same seed gives the same population.

    Returns:
        A row for each cell, and a column for each of `PARAMETERS`.
    """
    check_integer("cells", cells, 1, MAX_CELL_COUNT)
    require(0 <= sd < np.inf, f"`sd` must be finite and not negative; got {sd}.")
    log_variance = np.log1p(sd**2)
    # A separate stream, so that no seed repeats a population drawn with `default_rng(seed)`.
    rng = create_rng(seed, Stream.POPULATION)
    scales = rng.lognormal(-log_variance / 2, log_variance**0.5, (cells, len(PARAMETERS)))
    return pd.DataFrame(scales, columns=list(PARAMETERS))


def simulate(
    scales: Any,
    *,
    tolerance: float | None = None,
    workers: int | None = None,
    progress: bool | None = None,
    **protocol: Any,
) -> xr.DataArray:
    """Simulate the action potentials of Courtemanche-Ramirez-Nattel cells.

    Every cell starts from the published state. A warning counts those that do not fire.

    Args:
        scales: Factors on the conductances, (cell, 12), in the order of `PARAMETERS`. A table or
            dict with named columns may omit some, and those stay at 1.
        tolerance: A factor from 0.01 to 10 on the error allowed in each step. By default 1, and
            0.1 under pacing, where errors compound from beat to beat.
        workers: The number of threads; by default one for each core.
        progress: Whether to show a progress bar; by default on a terminal only.
        **protocol: Stimulus, pacing and sampling: any field of `Protocol`.

    Returns:
        The voltage in mV, as float32 over (cell, time), with the protocol in its `attrs`.
    """
    pacing = _parse_protocol(protocol)
    if tolerance is None:
        tolerance = 1.0 if pacing.beats == 1 else PACED_TOLERANCE
    require(0.01 <= tolerance <= 10, f"`tolerance` must be from 0.01 to 10; got {tolerance}.")
    require(workers is None or workers >= 1, f"`workers` must be at least 1; got {workers}.")
    parameters = np.multiply(_parse_scale_factors(scales), list(BASELINE.values()), order="C")
    frame_times = pacing.frames()
    require(
        len(parameters) * len(frame_times) <= MAX_VALUE_COUNT,
        f"{len(parameters):,} traces of {len(frame_times):,} frames exceed the limit of "
        f"{MAX_VALUE_COUNT:,} values. Simulate in batches, or increase `sampling`.",
    )

    thread_count = workers or count_available_cores()
    traces, peaks = _integrate_in_threads(
        parameters, pacing, frame_times, tolerance, thread_count, progress
    )
    _check_peaks(peaks, pacing)
    labels = get_run_labels(scales)
    return xr.DataArray(
        traces,
        dims=("cell", "time"),
        coords={
            "cell": np.arange(len(traces)) if labels is None else labels,
            "time": ("time", frame_times, {"units": "ms"}),
        },
        name=TRACE_OUTPUT,
        attrs={"units": "mV", **pacing.settings},
    )


class Cell(Parametric):
    """The Courtemanche-Ramirez-Nattel cell as a simulator of its `PARAMETERS`' scale factors.

    Args:
        outputs: "voltage" for the trace, or any of the biomarkers that `features` measures. A run
            fails if one is undefined, as "apd90" is for a cell that does not repolarise.
        **protocol: Stimulus, pacing and sampling: any field of `Protocol`.
    """

    def __init__(self, outputs: Sequence[str] = (TRACE_OUTPUT,), **protocol: Any) -> None:
        self.outputs = match_names(outputs, [TRACE_OUTPUT, *FEATURE_UNITS], "output")
        self.protocol = _parse_protocol(protocol)
        require(
            self.protocol.record == 1 or self.outputs == [TRACE_OUTPUT],
            f"Features are measured on one beat, but `record` is {self.protocol.record}. Omit "
            "`record`, or request only the voltage.",
        )
        super().__init__(CellFunction(self.outputs, self.protocol), vectorised=True)

    @property
    def parameters(self) -> dict[str, float]:
        return dict.fromkeys(PARAMETERS, 1.0)

    def unit(self, name: str) -> str | None:
        return {TRACE_OUTPUT: "mV", "time": "ms", **FEATURE_UNITS}.get(name)

    def check_observed_curve(self, name: str, time: Array, values: Array) -> None:
        check_recording(time, values, self.protocol)


@dataclass(frozen=True)
class CellFunction(BuiltInFunction):
    """The function that a `Cell` runs: scale factors over (cell, parameter) to outputs by name."""

    outputs: list[str]
    protocol: Protocol

    @property
    def description(self) -> dict[str, Any]:
        return {"kind": "cell", "outputs": self.outputs, "protocol": self.protocol.to_dict()}

    def __call__(self, x: pd.DataFrame) -> dict[str, Any]:
        with collect_warnings():  # a warning for each batch would only repeat the failures
            traces = simulate(x, progress=False, **self.protocol.settings)
        if self.outputs == [TRACE_OUTPUT]:
            return {TRACE_OUTPUT: traces}
        biomarkers = features(traces)
        return {name: traces if name == TRACE_OUTPUT else biomarkers[name] for name in self.outputs}


def check_recording(time: Array, voltage: Array, protocol: Protocol) -> None:
    """Raise unless a recorded trace is in mV and ms, and depolarises when the stimulus does.

    Args:
        time: The time of each frame in ms, in any order.
        voltage: The voltage of each frame in mV.
        protocol: The stimulus of the simulated cell.
    """
    order = np.argsort(time)
    time, voltage = time[order], voltage[order]
    _check_voltage_unit(voltage)
    if np.ptp(voltage) > 2 * MIN_ONSET_RISE:  # a measured resting voltage may precede the stimulus
        check_duration(time[-1], protocol.start)
    if protocol.amplitude < 0:
        _check_onset_time(time, voltage, protocol)


def check_duration(duration: float, stimulus_start: float) -> None:
    """Raise unless a recorded trace of `duration` ms extends past `stimulus_start`."""
    require(
        duration > stimulus_start,
        f"The trace ends at {duration:g} ms, before the stimulus at {stimulus_start:g} ms. If its "
        'times are in seconds, convert them, or in a file use the heading "Time (s)". Otherwise '
        "correct start= (--start).",
    )


def _parse_protocol(settings: dict[str, Any]) -> Protocol:
    field_names = [field.name for field in fields(Protocol)]
    unknown_names = sorted(settings.keys() - field_names)
    require(not unknown_names, f"Unknown protocol settings {unknown_names}. Use {field_names}.")
    return Protocol(**settings)


def _parse_scale_factors(scales: Any) -> Array:
    """Validate the user's `scales`, and return every factor over (cell, parameter)."""
    if isinstance(scales, pd.Series):
        scales = scales.to_frame().T
    elif isinstance(scales, dict):
        scales = {name: np.atleast_1d(values) for name, values in scales.items()}
    elif isinstance(scales, xr.DataArray) and scales.ndim == 1:
        scales = scales.expand_dims("cell")
    table = parse_table(drop_label_columns(scales), "x", "The table of scale factors")

    if table.has_names:
        unknown_names = [name for name in table.names if name not in PARAMETERS]
        require(
            not unknown_names, f"Unknown cell parameters {unknown_names}. Use {list(PARAMETERS)}."
        )
        factors = np.ones((len(table.values), len(PARAMETERS)))
        factors[:, [PARAMETERS.index(name) for name in table.names]] = table.values
    else:
        factors = table.values.T if np.ndim(scales) == 1 else table.values
        require(
            factors.shape[1] == len(PARAMETERS),
            f"`scales` must have the {len(PARAMETERS)} columns {list(PARAMETERS)}; got "
            f"{factors.shape[1]}. Pass a row for each cell, or name the columns.",
        )

    is_invalid = (factors < 0) | (factors > MAX_SCALE_FACTOR)
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        raise BayesCardioError(
            f"The scale factor on {PARAMETERS[column]} must be from 0 to {MAX_SCALE_FACTOR}; got "
            f"{factors[row, column]:g} in row {row}. Factors multiply the published values, so "
            "do not pass logarithms."
        )
    return factors


def _integrate_in_threads(
    parameters: Array,
    protocol: Protocol,
    frame_times: Array,
    tolerance: float,
    thread_count: int,
    progress: bool | None,
) -> tuple[Array, Array]:
    """Return the traces over (cell, time), and each cell's peak voltage.

    The calling thread only waits, so that it handles Ctrl-C immediately.
    """
    cell_count = len(parameters)
    traces = np.empty((cell_count, len(frame_times)), np.float32)
    peaks = np.zeros(cell_count)
    task_size = min(MAX_CELLS_PER_TASK, LANE_COUNT * ceil(cell_count / (LANE_COUNT * thread_count)))
    task_rows = [slice(start, start + task_size) for start in range(0, cell_count, task_size)]
    completed_counts = np.zeros((len(task_rows), 1))
    stop_flag = np.zeros(1, bool)
    segment_edges, stimuli = protocol.segments()
    state_tolerance = TOLERANCE * np.float32(tolerance)

    def integrate_rows(rows: slice, completed_count: Array) -> None:
        integrate_cells(
            parameters[rows],
            segment_edges,
            stimuli,
            frame_times,
            state_tolerance,
            traces[rows],
            peaks[rows],
            completed_count,
            stop_flag,
        )

    with (
        show_progress("Simulating", cell_count, progress) as advance,
        ThreadPoolExecutor(thread_count) as pool,
    ):
        try:
            futures = [
                pool.submit(integrate_rows, rows, completed_count)
                for rows, completed_count in zip(task_rows, completed_counts, strict=True)
            ]
            reported_count = 0.0
            while wait(futures, timeout=POLL_INTERVAL).not_done:
                total_count = completed_counts.sum()
                advance(total_count - reported_count)
                reported_count = total_count
        finally:
            stop_flag[0] = True
    for future in futures:
        future.result()
    return traces, peaks


def _check_peaks(peaks: Array, protocol: Protocol) -> None:
    """Raise if a cell could not be integrated, and warn if any did not fire."""
    has_failed = np.isnan(peaks)
    require(
        not has_failed.any(),
        f"The cell in row {has_failed.argmax()} left the range in which the model can be "
        f"integrated, ±{MAX_ABSOLUTE_VOLTAGE:g} mV. Weaken the stimulus, or use scale factors "
        "closer to 1.",
    )
    unfired_count = int(np.count_nonzero(peaks <= FIRING_THRESHOLD))
    if unfired_count:
        finding_type = PACED_CELLS_NOT_FIRED if protocol.beats > 1 else CELLS_NOT_FIRED
        finding = finding_type.create(
            count=unfired_count,
            cell_count=len(peaks),
            amplitude=float(protocol.amplitude),
            width=float(protocol.width),
        )
        warn(finding)


def _check_voltage_unit(voltage: Array) -> None:
    peak = float(np.nanmax(np.abs(voltage)))
    require(
        MAX_VOLTS < peak < MAX_MILLIVOLTS,
        f"The voltage must be in mV, but its largest magnitude is {peak:g}. Convert it, or in a "
        'file give the unit in the heading, as in "Vm (V)".',
    )


def _check_onset_time(time: Array, voltage: Array, protocol: Protocol) -> None:
    onset = _find_onset(voltage)
    if onset is None:
        return
    frame, rise = onset
    # The stimulus alone raises the voltage by its amplitude in mV each ms; half of that is certain.
    delay = 2 * rise / -protocol.amplitude
    if delay > protocol.width:
        delay = protocol.width + MAX_UPSTROKE_LATENCY
    is_late = time[frame - 1] > protocol.start + delay + ONSET_TOLERANCE
    is_early = time[frame] < protocol.start - ONSET_TOLERANCE
    require(
        not (is_late or is_early),
        f"The trace starts to depolarise at about {time[frame - 1]:g} ms, but the simulated "
        f"stimulus starts at {protocol.start:g} ms. Pass the recording's stimulus as start= and "
        "amplitude= (--start, --amplitude).",
    )


def _find_onset(voltage: Array) -> tuple[int, float] | None:
    """Find the first frame of the first depolarisation from rest, and the rise that defines it."""
    if len(voltage) < 3 or voltage[0] > MAX_RESTING_VOLTAGE:
        return None
    is_depolarised = voltage > MAX_RESTING_VOLTAGE + 2 * MIN_ONSET_RISE
    if not is_depolarised.any():
        return None
    baseline = voltage[: is_depolarised.argmax()]
    noise_sd = np.median(abs(np.diff(voltage))) / NORMAL_MEDIAN_DIFFERENCE
    rise = max(MIN_ONSET_RISE, MIN_ONSET_NOISE_RATIO * noise_sd)
    resting_frames = np.flatnonzero(baseline <= np.median(baseline) + rise)
    return int(resting_frames[-1]) + 1, float(rise)
