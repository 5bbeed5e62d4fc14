"""A vessel's runs: their validation, their concatenation, and their mass balance."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.optimize import nnls

from bayes_cardio._utils.arrays import Array
from bayes_cardio.errors import require
from bayes_cardio.flow.cycles import find_period, select_evenly_spaced_steps
from bayes_cardio.flow.reading import is_prescribed
from bayes_cardio.flow.vessel.equations import (
    GeneralisedAlpha,
    Samples,
    Scheme,
    Smooth,
    compute_rms,
    compute_spline_derivative,
    has_repeated_first_row,
)
from bayes_cardio.io.serialization import declare_keys

# The thresholds below are heuristics that were not fitted. A comment gives any reason for a value.
MAX_SAMPLES = 6000  # longer runs are thinned
MAX_OUTLETS = 200
MIN_STEPS = 20  # in one run
MAX_TIME_JITTER = 0.3  # of a saved time, in steps; times may be rounded
TIME_STEP_TOLERANCE = 0.01  # relative difference of `time_step` from a run's times
MAX_PERIOD_DIFFERENCE = 1.01  # between runs that share a time step, in steps: one, and rounding
REPEATED_INFLOW_TOLERANCE = 0.01  # see `has_repeated_first_row`
START_UP_DIVISOR = 10  # a run's rows over those in which a start-up jump is searched for
MIN_JUMP_CURVATURE_RATIO = 3  # the inflow's second difference at a start-up jump, over any later

# Classifying faces and flows.
MAX_INLET_MEAN = 0.1  # an inlet's mean outward flow over its RMS; an inflow may oscillate about 0
MAX_BACKFLOW = 0.02  # fraction of the mean inflow that may enter through an outlet
MIN_MAIN_INLET_FRACTION = 0.9  # of the largest RMS flow
MAX_WALL_FLOW = 1e-9  # RMS flow of a face that is a wall, over the inlet's
NEGLIGIBLE_FLOW_FRACTION = 0.01  # of an RMS flow

# Differences between runs that indicate different units.
MAX_DROP_RATIO = 4.0  # below the 7.5 between mmHg and kPa
MAX_SCALE_RATIO = 100.0  # more than outlet resistances or heart rates plausibly differ

# Mass balance. Imbalances and leaks are relative to the inflow's SD.
MIN_COMPLIANT_IMBALANCE = 2e-3  # rounding and a solver's tolerance give less
MAX_UNEXPLAINED_FRACTION = 0.6  # of the imbalance's SD, for wall storage to count as its cause
INITIAL_UNEXPLAINED_FRACTION = 0.01
COMPLIANCE_PRIOR_WEIGHT = 0.5  # per unexplained fraction
COMPLIANCE_ITERATIONS = 3
MAX_MEAN_LEAK = 0.1
MAX_RMS_LEAK = 0.5

type Inlets = str | Sequence[str] | None


@declare_keys(
    faces="faces",
    inlet="inlet",
    pressure="pressure",
    flow="flow",
    run_index="run",
    time_steps="time_steps",
    has_time="timed",
    is_inlet="is_inlet",
)
@dataclass(frozen=True)
class Runs:
    """Runs of one vessel, concatenated. Flow is positive outward.

    The first column is the `inlet`, or the largest of several. The tree is rooted there, and has
    an end at every other face.
    """

    faces: tuple[str, ...]  # in the user's order
    inlet: str
    pressure: Array  # (row, column); NaN at an inlet whose pressure is unknown
    flow: Array  # (row, column)
    run_index: Array  # (row,)
    time_steps: Array  # (run,); all 1 unless `has_time`
    has_time: bool
    is_inlet: Array  # (column,)

    @property
    def run_count(self) -> int:
        return len(self.time_steps)

    @property
    def ends(self) -> tuple[str, ...]:
        return tuple(face for face in self.faces if face != self.inlet)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.inlet, *self.ends

    @property
    def inlets(self) -> tuple[str, ...]:
        return tuple(np.compress(self.is_inlet, self.columns).tolist())

    @property
    def outlets(self) -> tuple[str, ...]:
        return tuple(np.compress(~self.is_inlet, self.columns).tolist())

    @property
    def has_inlet_pressure(self) -> bool:
        return not np.isnan(self.pressure[0, 0])

    @cached_property
    def inflow(self) -> Array:
        """The flow through all inlets, positive inward, (row,)."""
        return -self.flow[:, self.is_inlet].sum(axis=1)

    @cached_property
    def pressure_rate(self) -> Array:
        """dP/dt over (row, column), and 0 where the pressure is unknown."""
        pressure = np.nan_to_num(self.pressure)
        rates = [
            compute_spline_derivative(pressure[self.run_index == run_index]) / time_step
            for run_index, time_step in enumerate(self.time_steps)
        ]
        return np.vstack(rates)

    def compute_drops(self, pressure: Array) -> Array:
        """Convert `pressure` (row, column) to drops (row, end): from the inlet, or the mean."""
        end_pressure = pressure[:, 1:]
        reference = pressure[:, 0] if self.has_inlet_pressure else end_pressure.mean(axis=1)
        return reference[:, None] - end_pressure

    def compute_leak(self, compliance: Array) -> Array:
        """Compute the net flow that the walls do not store, at each settled row."""
        return np.concatenate(self._list_settled_flows(compliance)).sum(axis=1)

    def estimate_flow_noise(self, compliance: Array) -> float:
        """Estimate the relative error of the flows' time derivatives from their imbalance."""
        flows = self._list_settled_flows(compliance)
        increments = np.concatenate([np.diff(flow, axis=0) for flow in flows])
        return float(compute_rms(increments.sum(axis=1)) / compute_rms(increments[:, 0]))

    def estimate_outlet_resistance(self, rows: Array | slice = slice(None)) -> float | None:
        """Estimate the outlets' combined resistance. None at zero pressure or zero mean flow."""
        pressure = self.pressure[rows]
        inflow = self.inflow[rows]
        outlet_pressure = compute_rms(pressure[:, 1:])
        mean_inflow = abs(inflow.mean())
        has_load = outlet_pressure > compute_rms(self.compute_drops(pressure))
        has_mean_flow = mean_inflow > NEGLIGIBLE_FLOW_FRACTION * compute_rms(inflow)
        return outlet_pressure / mean_inflow if has_load and has_mean_flow else None

    def count_cycle_steps(self, run_index: int) -> int:
        """Count the steps per cycle of one run. A run that does not repeat is one cycle."""
        flow = self.flow[self.run_index == run_index]
        if period := find_period(flow[:, 0]):
            return period
        # A solver repeats the inflow exactly, even if the other flows have not settled.
        is_inflow_closed = has_repeated_first_row(flow[:, :1], REPEATED_INFLOW_TOLERANCE)
        if is_inflow_closed or has_repeated_first_row(flow):
            return len(flow) - 1
        return len(flow)

    def find_settled_rows(self, run_index: int, is_compliant: bool = False) -> Array:
        """Return one run's row indices after the jump in inflow with which a solver may start.

        Compliant walls oscillate after the jump, so they lose the first of several cycles.
        """
        rows = np.flatnonzero(self.run_index == run_index)
        if is_compliant:
            cycle_steps = self.count_cycle_steps(run_index)
            if len(rows) >= 2 * cycle_steps:
                return rows[cycle_steps:]
        curvature = np.abs(np.diff(self.flow[rows, 0], 2))
        early_curvature, later_curvature = np.split(curvature, [len(rows) // START_UP_DIVISOR])
        jumps = np.flatnonzero(early_curvature > MIN_JUMP_CURVATURE_RATIO * later_curvature.max())
        return rows[jumps[-1] + 3 :] if jumps.size else rows  # a second difference spans 3 rows

    def build_samples(self, schemes: Sequence[Scheme], compliance: Array) -> Samples:
        """Discretise each run in its scheme, and thin the result to `MAX_SAMPLES`."""
        parts = [
            self.build_run_samples(run_index, scheme, compliance)
            for run_index, scheme in enumerate(schemes)
        ]
        return Samples.from_parts(parts).thin_to(MAX_SAMPLES)

    def build_run_samples(self, run_index: int, scheme: Scheme, compliance: Array) -> Samples:
        """Discretise the settled rows of one run, for walls of `compliance` (column,)."""
        is_compliant = bool(compliance.any())
        rows = self.find_settled_rows(run_index, is_compliant)
        flow = self._compute_tree_flow(compliance)[rows]
        # The inflow of a rigid tree equals its outflow.
        flow[:, 0] = self.flow[rows, 0] if is_compliant else -flow[:, 1:].sum(axis=1)
        stencils = scheme.build_stencils(flow, self.compute_drops(self.pressure[rows]))
        return Samples.from_stencils(
            stencils, scheme.value_weight, self.is_inlet, self.time_steps[run_index], run_index
        )

    def _compute_tree_flow(self, compliance: Array) -> Array:
        """Return each face's flow plus the flow that its wall stores, (row, column)."""
        return self.flow + compliance * self.pressure_rate if compliance.any() else self.flow

    def _list_settled_flows(self, compliance: Array) -> list[Array]:
        flow = self._compute_tree_flow(compliance)
        is_compliant = bool(compliance.any())
        return [flow[self.find_settled_rows(i, is_compliant)] for i in range(self.run_count)]


def join_runs(datasets: Sequence[xr.Dataset], inlet: Inlets, time_step: float | None) -> Runs:
    """Concatenate runs, and check that a vessel can be learned from them.

    Args:
        datasets: The runs, as `bc.flow.read` returns them.
        inlet: The inlets' faces, or None to infer them from the flows.
        time_step: The time between saved steps, for runs without times.
    """
    require(datasets, "runs is empty. Pass at least one run, as `bc.flow.read` returns it.")
    full_runs = [_parse_run(dataset, number) for number, dataset in enumerate(datasets, 1)]
    even_runs = _align_faces([select_evenly_spaced_steps(run) for run in full_runs])
    faces = even_runs[0]["face"].values.tolist()
    flow = np.concatenate([run["flow"].values for run in even_runs], dtype=float)
    pressure = np.concatenate([run["pressure"].values for run in even_runs], dtype=float)
    lacks_pressure = np.any([_find_missing_pressures(run) for run in even_runs], axis=0)

    inlet_names = parse_inlet_names(inlet)
    inlet_columns = _find_inlet_columns(faces, flow, inlet_names)
    # The tree is rooted at the one inlet that may lack a pressure.
    root = min(inlet_columns, key=lambda column: not lacks_pressure[column])
    # Some solvers list walls among the faces.
    has_flow = compute_rms(flow, axis=0) > MAX_WALL_FLOW * compute_rms(flow[:, root])
    ends = [column for column in np.flatnonzero(has_flow).tolist() if column != root]
    outlet_count = len(ends) - (len(inlet_columns) - 1)
    require(
        1 <= outlet_count <= MAX_OUTLETS,
        f"The runs have {outlet_count} outlets with nonzero flow; expected 1 to {MAX_OUTLETS}. "
        "Include the inlet and every outlet, or split the model into parts.",
    )
    _check_pressures(faces, pressure, lacks_pressure, root, ends)
    if lacks_pressure[root]:
        pressure[:, root] = np.nan

    time_steps = _resolve_time_steps(full_runs, even_runs, time_step)
    columns = [root, *ends]
    runs = Runs(
        faces=tuple(faces[column] for column in sorted(columns)),
        inlet=faces[root],
        pressure=pressure[:, columns],
        flow=flow[:, columns],
        run_index=np.repeat(np.arange(len(even_runs)), [run.sizes["step"] for run in even_runs]),
        time_steps=np.array([step or 1.0 for step in time_steps]),
        has_time=all(time_steps),
        is_inlet=np.isin(columns, inlet_columns),
    )
    _check_identifiable(runs)
    if len(inlet_columns) > 1 and not inlet_names:
        _check_dissipative(runs)
    _check_shared_time_step(runs, full_runs, time_step)
    _check_same_units(runs)
    return runs


def parse_inlet_names(inlet: Inlets) -> list[str]:
    """Convert the argument `inlet` to a list of face names."""
    return [] if inlet is None else [str(name) for name in np.atleast_1d(inlet)]


def estimate_compliance(runs: Runs) -> Array:
    """Estimate the wall compliances whose stored volume explains the flow imbalance.

    Returns:
        A non-negative compliance for each column. All are 0 if the flows balance, or if their
        imbalance does not follow the pressures.
    """
    rigid_compliance = np.zeros(len(runs.faces))
    if compute_rms(runs.flow.sum(axis=1)) / runs.inflow.std() < MIN_COMPLIANT_IMBALANCE:
        return rigid_compliance
    fits = [_fit_compliance(runs, scheme) for scheme in (Smooth(), GeneralisedAlpha())]
    compliance, unexplained_fraction = min(fits, key=itemgetter(1))
    return compliance if unexplained_fraction < MAX_UNEXPLAINED_FRACTION else rigid_compliance


def check_mass_balance(runs: Runs, compliance: Array) -> None:
    """Reject runs that lose flow. Walls return what they store, so they explain no mean loss."""
    leak = runs.compute_leak(compliance)
    inflow_sd = runs.inflow.std()
    require(
        abs(leak.mean()) <= MAX_MEAN_LEAK * inflow_sd
        and compute_rms(leak) <= MAX_RMS_LEAK * inflow_sd,
        f"The flows do not balance: the inflow at face {', '.join(runs.inlets)} differs from the "
        f"outflow plus wall storage by {compute_rms(leak) / inflow_sd:.0%} of its SD in RMS and "
        f"{abs(leak.mean()) / inflow_sd:.0%} on average; the limits are {MAX_RMS_LEAK:.0%} and "
        f"{MAX_MEAN_LEAK:.0%}. A face may be missing, the inlet may be another face, or the "
        "solver may not have converged. Add a converged run with every face.",
    )


def _fit_compliance(runs: Runs, scheme: Scheme) -> tuple[Array, float]:
    """Return the compliances, and the fraction of the imbalance's SD that they leave."""
    pressure_rates = []
    storage_rates = []
    for run_index, time_step in enumerate(runs.time_steps):
        rows = runs.find_settled_rows(run_index, is_compliant=True)
        imbalance = runs.flow[rows].sum(axis=1)
        # Storage, C dP/dt = Q, has the form of an inertance with pressure and flow exchanged.
        stencils = scheme.build_stencils(np.nan_to_num(runs.pressure[rows]), -imbalance)
        pressure_rates.append(stencils.flow_rate / time_step)
        storage_rates.append(stencils.drop)
    pressure_rate = np.concatenate(pressure_rates)
    storage_rate = np.concatenate(storage_rates)
    qr_factor = np.linalg.qr(np.column_stack([pressure_rate, storage_rate]), mode="r")

    # The faces' pressures are nearly collinear, so a weak prior divides the compliance by flow.
    flow_fraction = compute_rms(runs.flow, axis=0) / compute_rms(runs.flow[:, 0])
    prior_scale = np.linalg.norm(pressure_rate, axis=0).max() or 1.0
    prior_rows = np.diag(1 / np.sqrt(flow_fraction * flow_fraction.sum())) * prior_scale
    right_side = np.append(qr_factor[:, -1], np.zeros_like(flow_fraction))
    unexplained_fraction = INITIAL_UNEXPLAINED_FRACTION
    for _ in range(COMPLIANCE_ITERATIONS):  # the worse the fit, the stronger the prior
        prior_weight = COMPLIANCE_PRIOR_WEIGHT * unexplained_fraction
        design = np.vstack([qr_factor[:, :-1], prior_weight * prior_rows])
        compliance = nnls(design, right_side)[0]
        residual = storage_rate - pressure_rate @ compliance
        unexplained_fraction = np.std(residual) / (storage_rate.std() or 1.0)
    return compliance, unexplained_fraction


def _parse_run(run: xr.Dataset, run_number: int) -> xr.Dataset:
    """Validate one run, and return it over (step, face) with string face names."""
    require(
        isinstance(run, xr.Dataset)
        and all(
            name in run and set(run[name].dims) == {"step", "face"} for name in ("pressure", "flow")
        ),
        f"Run {run_number} is not a Dataset of pressure and flow over (step, face). "
        "Read it with `bc.flow.read`.",
    )
    run = run.transpose("step", "face", ...).assign_coords(face=run["face"].values.astype(str))
    require(
        run.indexes["face"].is_unique,
        f"Run {run_number} has duplicate face names. Give each face a unique name.",
    )
    require(
        np.isfinite(run["flow"].values).all(),
        f"Run {run_number} has flows that are not finite, as after a solver diverges. "
        "Remove those steps, or the run.",
    )
    return run


def _align_faces(datasets: list[xr.Dataset]) -> list[xr.Dataset]:
    """Check each run's step count and faces, and order its faces as in the first run."""
    faces = datasets[0]["face"].values.tolist()
    for run_number, run in enumerate(datasets, 1):
        require(
            run.sizes["step"] >= MIN_STEPS,
            f"Run {run_number} has {run.sizes['step']} evenly spaced steps; expected at least "
            f"{MIN_STEPS}. Save a whole cycle, or save more often.",
        )
        unmatched_faces = sorted(set(faces) ^ set(run["face"].values.tolist()))
        require(
            not unmatched_faces,
            f"Runs 1 and {run_number} have different faces: only one has "
            f"{', '.join(unmatched_faces)}. Pass runs of one vessel, with the same face names.",
        )
    return [run.sel(face=faces) for run in datasets]


def _find_missing_pressures(run: xr.Dataset) -> Array:
    return is_prescribed(run) | np.isnan(run["pressure"].values).all(axis=0)


def _find_inlet_columns(faces: list[str], flow: Array, inlet_names: list[str]) -> list[int]:
    """Return the inlets' columns, with the largest flow first."""
    mean_flow = flow.mean(axis=0)
    rms_flow = compute_rms(flow, axis=0)
    is_not_outflow = mean_flow < MAX_INLET_MEAN * rms_flow
    is_candidate = is_not_outflow & (rms_flow > NEGLIGIBLE_FLOW_FRACTION * rms_flow.max())
    require(
        is_candidate.any(),
        "Flow leaves through every face, so the runs lack their inlet. svSolver's QHistRCR.dat "
        "holds only outlets: use files that have the inlet too, such as all_results-flows.txt. If "
        "the inlet is present, make its flow negative, as flows are positive outward.",
    )
    for name in inlet_names:
        require(name in faces, f"inlet {name} is not a face. Choose one of {', '.join(faces)}.")
        require(
            is_not_outflow[faces.index(name)],
            f"inlet {name} has a mean outward flow of {mean_flow[faces.index(name)]:.3g}; expected "
            "an inward flow. Name the inlet, or change the flows' signs to be positive outward.",
        )
    if inlet_names:
        is_inlet = np.isin(faces, inlet_names)
    else:
        is_inflow = mean_flow < -MAX_INLET_MEAN * rms_flow
        is_inlet = is_inflow & (mean_flow < MAX_BACKFLOW * mean_flow.min())
    if inlet_names or is_inlet.sum() > 1:
        columns = np.flatnonzero(is_inlet)
        return columns[np.argsort(-rms_flow[columns], kind="stable")].tolist()
    # The inlet has the largest flow. In a single pipe both faces do, and the sign decides.
    is_largest = is_candidate & (rms_flow >= MIN_MAIN_INLET_FRACTION * rms_flow[is_candidate].max())
    return [int(np.argmin(np.where(is_largest, mean_flow, np.inf)))]


def _check_pressures(
    faces: list[str], pressure: Array, lacks_pressure: Array, root: int, ends: list[int]
) -> None:
    for column in ends:
        require(
            not lacks_pressure[column] and np.isfinite(pressure[:, column]).all(),
            f"Face {faces[column]} lacks a pressure at some or all steps. Pass runs with the "
            "pressure at every face, or at all but one inlet.",
        )
    if lacks_pressure[root]:
        require(
            len(ends) > 1,
            "The runs have one outlet and no inlet pressure, so they have no pressure drop to "
            "fit. Pass runs that include the inlet's pressure.",
        )
    else:
        require(
            np.isfinite(pressure[:, root]).all(),
            f"The pressure at inlet {faces[root]} is not finite at some steps. Remove them.",
        )


def _resolve_time_steps(
    full_runs: list[xr.Dataset], even_runs: list[xr.Dataset], time_step: float | None
) -> list[float | None]:
    """Return the time step of each of `even_runs`, the evenly spaced parts of `full_runs`."""
    require(
        time_step is None or 0 < time_step < np.inf,
        f"time_step is {time_step}; expected the positive time between two saved steps.",
    )
    time_steps = [_measure_time_step(run, number) for number, run in enumerate(even_runs, 1)]
    if time_step is None:
        require(
            all(time_steps) or not any(time_steps),
            "Some runs have a time coordinate and some do not. Pass the others' `time_step`.",
        )
        return time_steps
    if all(map(_has_physical_times, even_runs)):
        for run_number, measured_step in enumerate(time_steps, 1):
            require(
                np.isclose(measured_step or 0.0, time_step, rtol=TIME_STEP_TOLERANCE, atol=0),
                f"time_step is {time_step:g}, but the times of run {run_number} are "
                f"{measured_step:g} apart. Omit `time_step`, or correct the times.",
            )
    for index, (full_run, even_run) in enumerate(zip(full_runs, even_runs, strict=True)):
        if not _has_physical_times(even_run):
            even_interval = _find_save_interval(even_run) or 1
            time_steps[index] = time_step * even_interval / (_find_save_interval(full_run) or 1)
    return time_steps


def _measure_time_step(run: xr.Dataset, run_number: int) -> float | None:
    if "time" not in run.variables:
        return None
    time = run["time"].values.astype(float)
    even_time, time_step = np.linspace(time[0], time[-1], len(time), retstep=True)
    require(
        time_step > 0 and np.abs(time - even_time).max() < MAX_TIME_JITTER * time_step,
        f"The times of run {run_number} do not increase in even steps. Remove repeated steps, "
        "split the run where steps are missing, or resample it.",
    )
    return float(time_step)


def _has_physical_times(run: xr.Dataset) -> bool:
    """Test whether `run` has times that cannot be step numbers."""
    return "time" in run.variables and bool((run["time"].values.astype(float) % 1).any())


def _find_save_interval(run: xr.Dataset) -> float | None:
    """Return the minimum number of solver steps between saved steps, if `run` numbers them."""
    for name in ("solver_step", "time"):
        if name in run.variables:
            return float(np.diff(run[name].values.astype(float)).min())
    return None


def _check_shared_time_step(
    runs: Runs, full_runs: list[xr.Dataset], time_step: float | None
) -> None:
    """Check that runs without times, which share one time step, have equal periods."""
    untimed = [index for index, run in enumerate(full_runs) if not _has_physical_times(run)]
    if runs.has_time:
        save_intervals = {_find_save_interval(full_runs[index]) for index in untimed}
        if time_step is None or len(save_intervals) < 2:
            return
        remedy = "as they were saved at different intervals"
    else:
        remedy = "or pass `time_step` if they share one"
    periods = [runs.count_cycle_steps(index) * runs.time_steps[index] for index in untimed]
    require(
        np.ptp(periods) <= MAX_PERIOD_DIFFERENCE * runs.time_steps[untimed].max(),
        "The runs have no times, and differ in their steps per cycle. Give each run a `time` "
        f"coordinate or column, {remedy}.",
    )


def _check_identifiable(runs: Runs) -> None:
    inflow_sd = max(runs.inflow[runs.run_index == index].std() for index in range(runs.run_count))
    require(
        inflow_sd > NEGLIGIBLE_FLOW_FRACTION * compute_rms(runs.inflow),
        "The inflow is steady, so the runs do not determine the vessel's inertance. "
        "Add a run with a pulsatile inflow.",
    )
    known_pressure = runs.pressure[:, np.isfinite(runs.pressure[0])]
    require(
        np.nanmax(np.ptp(known_pressure, axis=1)) > 0,
        "All faces have the same pressure, so there is no pressure drop to fit. "
        "Check that each face has its own column of pressures.",
    )


def _check_dissipative(runs: Runs) -> None:
    """Reject flows that gain energy in the vessel, which indicates reversed signs."""
    energy_gain = np.vdot(runs.flow, runs.pressure - runs.pressure.mean(axis=1)[:, None])
    require(
        not energy_gain > 0,  # it is NaN without an inlet pressure
        f"Flow enters through {', '.join(runs.inlets)} and runs towards higher pressure. Make "
        "the flows positive outward or, if they are, name each `inlet` (--inlet).",
    )


class _RunScales(NamedTuple):
    """The characteristic magnitudes of one run."""

    period: float
    outlet_resistance: float | None
    rms_drop: float
    rms_features: Array  # of Q, Q|Q| and dQ/dt, (3, column)


def _measure_scales(runs: Runs, run_index: int) -> _RunScales:
    rows = runs.find_settled_rows(run_index)
    time_step = runs.time_steps[run_index]
    flow = runs.flow[rows]
    features = (flow, flow**2, np.diff(flow, axis=0) / time_step)
    return _RunScales(
        period=runs.count_cycle_steps(run_index) * time_step,
        outlet_resistance=runs.estimate_outlet_resistance(rows),
        rms_drop=compute_rms(runs.compute_drops(runs.pressure[rows])),
        rms_features=np.array([compute_rms(feature, axis=0) for feature in features]),
    )


def _check_same_units(runs: Runs) -> None:
    """Compare the runs' periods, resistances and pressure drops, as files do not record units."""
    scales = [_measure_scales(runs, run_index) for run_index in range(runs.run_count)]
    remedy = "Convert all runs to one set of units (1 mmHg is 1333.22 dyn/cm²)."
    for (first_number, first), (second_number, second) in combinations(enumerate(scales, 1), 2):
        prefix = f"Runs {first_number} and {second_number} seem to be in different units"
        period_ratio = second.period / first.period
        require(
            1 / MAX_SCALE_RATIO <= period_ratio <= MAX_SCALE_RATIO,
            f"{prefix}: the second's period is {period_ratio:.4g} times the first's. "
            "Use one unit of time.",
        )
        if first.outlet_resistance and second.outlet_resistance:
            resistance_ratio = second.outlet_resistance / first.outlet_resistance
            require(
                1 / MAX_SCALE_RATIO <= resistance_ratio <= MAX_SCALE_RATIO,
                f"{prefix}: the second has {resistance_ratio:.4g} times the pressure per flow. "
                f"{remedy}",
            )
        if runs.has_inlet_pressure and first.rms_drop and second.rms_drop:
            # A drop is a weighted sum of the features, so their ratios bound its ratio.
            with np.errstate(divide="ignore", invalid="ignore"):
                feature_ratios = second.rms_features / first.rms_features
            min_ratio = np.nanmin(feature_ratios) / MAX_DROP_RATIO
            max_ratio = np.nanmax(feature_ratios) * MAX_DROP_RATIO
            drop_ratio = second.rms_drop / first.rms_drop
            require(
                min_ratio <= drop_ratio <= max_ratio,
                f"{prefix}, or of different vessels: the second has {drop_ratio:.4g} times the "
                f"pressure drop, at {feature_ratios[0, 0]:.3g} times the inflow. {remedy}",
            )
