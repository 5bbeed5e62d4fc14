"""Cardiac cycles: a run's period, start-up transient and step spacing, and one cycle's measures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
import xarray as xr

from bayes_cardio._utils.arrays import Array
from bayes_cardio.core.labels import match_names
from bayes_cardio.core.units import require_conversion_factor
from bayes_cardio.errors import require, warn
from bayes_cardio.findings import FindingType, Severity

# These thresholds are heuristics that were not fitted.
MIN_PERIOD = 4  # in steps
MAX_MISMATCH = 0.2  # of a lag that counts as a period; see `_compute_mismatch`
MAX_SPLIT_RATIO = 1.25  # of the lags of two local minima that noise split from one
MAX_CYCLE_DRIFT = 0.05  # relative RMS difference of a periodic cycle's pressures from the last's
TRANSIENT_TIME_CONSTANTS = 10  # the duration of a network's transient
MIN_TRANSIENT_CYCLES = 5
MAX_TRANSIENT_CYCLES = 160

UNEVEN_STEPS = FindingType(
    "uneven_steps",
    Severity.WARNING,
    "The steps of {source} are {min_interval} to {max_interval} solver steps apart. Only "
    "{used_count} of its {row_count} rows are used: steps {first_step} to {last_step}, at "
    "intervals of {interval}. `time_step` refers to the shortest interval, {min_interval}.",
)

type Units = Literal["cgs", "SI", "mmHg"]

# The units of pressure and flow in each system.
UNIT_SYSTEMS = {"cgs": ("dyn/cm2", "cm3/s"), "SI": ("Pa", "m3/s"), "mmHg": ("mmHg", "mL/s")}
OUTPUT_UNITS = {"pressure": "mmHg", "flow": "mL/s", "time": "s"}
# The range of a circulation's peak values, from a mouse's vein to an aorta under exercise.
PLAUSIBLE_PEAK_PRESSURES = (1, 500)  # mmHg
PLAUSIBLE_PEAK_FLOWS = (2e-3, 5000)  # mL/s

DEFAULT_OUTPUTS = ("systolic", "diastolic", "mean_pressure", "*.flow_share")
CURVE_MEASURES = ("pressure", "flow")

IMPLAUSIBLE_UNITS = FindingType(
    "implausible_units",
    Severity.ERROR,
    'With units "{units}", the model reaches {pressure:.3g} mmHg and {flow:.3g} mL/s, which is '
    'implausible. Its values are plausible with units "{suggestion}".',
)


def find_period(flow: Array) -> int | None:
    """Find the shortest lag that maps `flow` onto itself.

    Flows are used because they become periodic long before pressures do. They are not normalised,
    so that the inflow, which repeats most exactly, has the largest weight.

    Args:
        flow: Over (step, face), in any unit.

    Returns:
        The period in steps, or None if the run has fewer than two cycles.
    """
    mismatch = _compute_mismatch(np.asarray(flow, float).reshape(len(flow), -1))
    # Small lags match because flow is smooth, so start where the autocorrelation is negative.
    anticorrelated_lags = np.flatnonzero(mismatch > 1)
    if not anticorrelated_lags.size:
        return None
    lags = np.arange(max(anticorrelated_lags[0], MIN_PERIOD), len(mismatch) - 1)
    is_minimum = (mismatch[lags] <= mismatch[lags - 1]) & (mismatch[lags] <= mismatch[lags + 1])
    minima = lags[is_minimum]
    if not minima.size:
        return None
    min_mismatch = mismatch[minima].min()
    if min_mismatch > MAX_MISMATCH:
        return None
    # A multiple of the period may match slightly better than the period itself.
    threshold = 2 * min_mismatch + MAX_MISMATCH / 4
    first_lag = minima[mismatch[minima] <= threshold][0]
    candidates = minima[(minima >= first_lag) & (minima < MAX_SPLIT_RATIO * first_lag)]
    return int(candidates[mismatch[candidates].argmin()])


def find_transient(pressure: Array, period: int | None) -> int:
    """Find the length of the start-up transient.

    Cycles are counted back from the end, and the last two are never part of the transient.

    Args:
        pressure: Over (step, face), in any unit.
        period: In steps, or None if the run does not repeat.

    Returns:
        The number of steps before the pressures are periodic.
    """
    step_count = len(pressure)
    if period is None or step_count <= 2 * period:
        return 0
    last_cycle = np.asarray(pressure[-period:], float)
    for end in range(step_count - 2 * period, 0, -period):
        cycle = pressure[max(end - period, 0) : end]
        if compute_relative_rms(cycle, last_cycle[-len(cycle) :]) > MAX_CYCLE_DRIFT:
            return end
    return 0


def count_transient_cycles(time_constant: float, period: float) -> int:
    """Return how many cycles a network takes to become periodic, from its slowest time constant."""
    cycle_count = np.ceil(TRANSIENT_TIME_CONSTANTS * time_constant / period)
    return int(np.clip(cycle_count, MIN_TRANSIENT_CYCLES, MAX_TRANSIENT_CYCLES))


def compute_relative_rms(cycle: Array, reference: Array) -> float:
    """Compute the RMS difference of two cycles, relative to the RMS of `reference`."""
    return float(np.linalg.norm(cycle - reference) / (np.linalg.norm(reference) or 1))


def select_evenly_spaced_steps(run: xr.Dataset) -> xr.Dataset:
    """Select the longest part of `run` whose ``solver_step`` is evenly spaced.

    A run without that coordinate is returned unchanged.
    """
    if "solver_step" not in run.coords:
        return run
    steps = run["solver_step"].to_numpy()
    intervals = np.unique(np.diff(steps))
    require(
        (intervals > 0).all(),
        "The run's solver_step is not strictly increasing. Keep one run, in order.",
    )
    if len(intervals) < 2:
        return run
    rows = max((_find_longest_progression(steps, interval) for interval in intervals), key=len)
    first_step, second_step, last_step = steps[rows[[0, 1, -1]]].tolist()
    warn(
        UNEVEN_STEPS.create(
            source=run.attrs.get("source", "the run"),
            min_interval=intervals[0].item(),
            max_interval=intervals[-1].item(),
            used_count=len(rows),
            row_count=len(steps),
            first_step=first_step,
            last_step=last_step,
            interval=second_step - first_step,
        )
    )
    return run.isel(step=rows)


def _compute_mismatch(flow: Array) -> Array:
    """Compute 1 minus the normalised autocorrelation by FFT, for lags up to half the run."""
    step_count = len(flow)
    centred = flow - flow.mean(axis=0)
    lags = np.arange(min(step_count // 2 + 2, step_count))
    power = sum(np.abs(np.fft.rfft(column, 2 * step_count)) ** 2 for column in centred.T)
    autocovariance = np.fft.irfft(power, 2 * step_count)[lags]
    cumulative_energy = np.concatenate([[0], (centred**2).sum(axis=1).cumsum()])
    energy = cumulative_energy[step_count - lags] + cumulative_energy[-1] - cumulative_energy[lags]
    ratio = np.divide(autocovariance, energy, out=np.full(len(lags), 0.5), where=energy > 0)
    return 1 - 2 * ratio


def _find_longest_progression(steps: Array, interval: int) -> Array:
    """Return the rows of the longest arithmetic progression in `steps` with this `interval`."""
    order = np.lexsort([steps, steps % interval])
    progressions = np.split(order, np.flatnonzero(np.diff(steps[order]) != interval) + 1)
    return max(progressions, key=len)


class Measure(NamedTuple):
    """A function of one quantity's cycle."""

    quantity: str  # "pressure", "flow" or "share": the flow divided by the mean inflow
    reduce_cycle: Callable[[Array], Array]  # the steps are along the first axis


MEASURES = {
    "systolic": Measure("pressure", lambda cycle: cycle.max(axis=0)),
    "diastolic": Measure("pressure", lambda cycle: cycle.min(axis=0)),
    "mean_pressure": Measure("pressure", lambda cycle: cycle.mean(axis=0)),
    "pulse_pressure": Measure("pressure", lambda cycle: cycle.max(axis=0) - cycle.min(axis=0)),
    "mean_flow": Measure("flow", lambda cycle: cycle.mean(axis=0)),
    "peak_flow": Measure("flow", lambda cycle: cycle.max(axis=0)),
    "flow_share": Measure("share", lambda cycle: cycle.mean(axis=0)),
    "pressure": Measure("pressure", lambda cycle: cycle),
    "flow": Measure("flow", lambda cycle: cycle),
}


@dataclass(frozen=True)
class Outputs:
    """Measures at locations, named like ``"left.systolic"``. A measure alone is at the inlet.

    Attributes:
        locations: The location and the measure of each output, by its name.
        inlets: The locations whose mean flows add up to the denominator of a flow share.
        units: The model's unit system. If it is None, outputs stay in the model's units.
    """

    locations: Mapping[str, tuple[str, str]]
    inlets: Sequence[str]
    units: Units | None

    @classmethod
    def from_patterns(
        cls,
        patterns: Sequence[str],
        inlets: Sequence[str],
        outlets: Sequence[str],
        other_locations: Sequence[str] = (),
        units: Units | None = None,
    ) -> Outputs:
        """Resolve names and patterns. A wildcard matches only the `outlets`."""
        require(
            units in (None, *UNIT_SYSTEMS),
            f"units must be one of {list(UNIT_SYSTEMS)}; got {units!r}.",
        )
        available = {}
        if len(inlets) == 1:
            available = {measure: (inlets[0], measure) for measure in MEASURES}
        available |= _list_outputs([*outlets, *inlets, *other_locations])
        outlet_outputs = _list_outputs(outlets)
        names = match_names(patterns, available, "output", pattern_candidates=outlet_outputs)
        return cls({name: available[name] for name in names}, tuple(inlets), units)

    @property
    def required_locations(self) -> list[str]:
        """The locations whose waveforms `compute_values` needs."""
        measured_locations = [location for location, _ in self.locations.values()]
        return list(dict.fromkeys([*self.inlets, *measured_locations]))

    @property
    def curves(self) -> list[str]:
        """The names of the outputs that are whole waveforms."""
        return [name for name, (_, measure) in self.locations.items() if measure in CURVE_MEASURES]

    def rename_location(self, old_name: str, new_name: str) -> Outputs:
        """Return a copy with one location renamed. The outputs keep their names."""
        renames = {old_name: new_name}
        locations = {
            name: (renames.get(location, location), measure)
            for name, (location, measure) in self.locations.items()
        }
        inlets = [renames.get(inlet, inlet) for inlet in self.inlets]
        return Outputs(locations, inlets, self.units)

    def get_quantity(self, name: str) -> str:
        """Return the `Measure.quantity` of the output `name`."""
        _, measure = self.locations[name]
        return MEASURES[measure].quantity

    def list_pressure_outputs(self, location: str) -> list[str]:
        """List the outputs that measure the pressure at `location`."""
        return [
            name
            for name, (output_location, _) in self.locations.items()
            if output_location == location and self.get_quantity(name) == "pressure"
        ]

    def get_unit(self, name: str) -> str | None:
        """Return the unit of an output or of "time", as `Model.unit` does."""
        quantity = self.get_quantity(name) if name in self.locations else name
        if quantity == "share":
            return ""
        return OUTPUT_UNITS.get(quantity) if self.units else None

    def compute_values(
        self, pressure: Mapping[str, Array], flow: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Compute the outputs from one cycle.

        Args:
            pressure, flow: By location, over (step, ...), in the model's units. Flow is positive
                downstream.

        Returns:
            Each output by name, over (...) or for a curve (step, ...), in the unit of `get_unit`.
        """
        pressure_scale, flow_scale = get_unit_sizes(self.units or "mmHg")
        mean_inflow = sum(flow[inlet].mean(axis=0) for inlet in self.inlets)
        scales = {"pressure": pressure_scale, "flow": flow_scale, "share": mean_inflow}
        values = {}
        for name, (location, measure) in self.locations.items():
            quantity, reduce_cycle = MEASURES[measure]
            cycle = pressure[location] if quantity == "pressure" else flow[location]
            values[name] = reduce_cycle(cycle) / scales[quantity]
        return values


@cache
def get_unit_sizes(units: str) -> tuple[float, float]:
    """Return 1 mmHg and 1 mL/s in the unit system `units`."""
    pressure_unit, flow_unit = UNIT_SYSTEMS[units]
    return (
        require_conversion_factor("mmHg", pressure_unit, "units"),
        require_conversion_factor("mL/s", flow_unit, "units"),
    )


def check_unit_system(units: Units | None, pressure: Array, flow: Array) -> None:
    """Warn if a model's waveforms are implausible in `units`, and plausible in another system."""
    peaks = np.array([np.nanmax(abs(pressure)), np.nanmax(abs(flow))])
    lower, upper = np.transpose([PLAUSIBLE_PEAK_PRESSURES, PLAUSIBLE_PEAK_FLOWS])
    peaks_by_system = {system: peaks / get_unit_sizes(system) for system in UNIT_SYSTEMS}
    plausible_systems = [
        system
        for system, converted_peaks in peaks_by_system.items()
        if ((lower <= converted_peaks) & (converted_peaks <= upper)).all()
    ]
    if units and plausible_systems and units not in plausible_systems:
        peak_pressure, peak_flow = peaks_by_system[units].tolist()
        warn(
            IMPLAUSIBLE_UNITS.create(
                units=units, pressure=peak_pressure, flow=peak_flow, suggestion=plausible_systems[0]
            )
        )


def _list_outputs(locations: Sequence[str]) -> dict[str, tuple[str, str]]:
    """List every measure at each of `locations`, by output name."""
    return {
        f"{location}.{measure}": (location, measure)
        for location in locations
        for measure in MEASURES
    }
