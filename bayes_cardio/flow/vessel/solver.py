"""Solve a vessel, coupled to its boundary conditions, for its periodic state.

The method is harmonic balance. In a periodic state, every time scheme multiplies each harmonic by
a constant, so the linear elements are solved exactly and only the losses S Q|Q| need iteration.
A batch is a set of problems that are solved together. Waveforms have a first axis of `QUANTITIES`.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numba import njit
from scipy import fft

from bayes_cardio._utils.arrays import Array
from bayes_cardio.errors import BayesCardioError, require, warn
from bayes_cardio.findings import FindingType, Severity
from bayes_cardio.flow.vessel.conditions import (
    Conditions,
    count_run_steps,
    resolve_step_count,
    select_outlet_parameters,
)
from bayes_cardio.flow.vessel.equations import Forcing, Regression, Samples, compute_rms
from bayes_cardio.flow.vessel.outlets import Cycle, Pressure
from bayes_cardio.flow.vessel.tree import Tree

if TYPE_CHECKING:
    from bayes_cardio.flow.vessel.model import Vessel

QUANTITIES = ("flow", "pressure")
FLOW, PRESSURE = range(len(QUANTITIES))

# The fixed-point iteration. These and the limits below are heuristics that were not fitted.
TOLERANCE = 1e-9  # relative to the peak flow
MAX_ITERATIONS = 2000
UNACCELERATED_ITERATIONS = 10  # enough unless the losses exceed the outlets' impedance
ANDERSON_DEPTH = 12
ANDERSON_JITTER = 1e-12  # relative, on the diagonal of the Gram matrix
MAX_LINEARISATIONS = 40
MAX_STIFFNESS = 0.1  # of an error in a linearised resistance, for it not to slow the iteration

# How far conditions may be from those of the runs.
MIN_INFLOW_RATIO = 0.01  # of the peak inflows
MAX_INFLOW_RATIO = 10.0
MAX_FLOW_RATIO = 2 * MAX_INFLOW_RATIO  # of the peak flows at any face
MAX_RESISTANCE_RATIO = 100.0  # in either direction; no two common units of resistance are closer
MAX_REVERSED_MEAN = 0.1  # mean outflow at the inlets over its RMS, above which a warning is given
MIN_IMPEDANCE = 1e-10  # over the runs' pressure per flow; replaces a prescribed pressure's 0

_NO_REMAINDER = np.empty((0, 1, 1), complex)

REVERSED_FLOW = FindingType(
    "reversed_inlet_flow",
    Severity.WARNING,
    "These conditions drive the flow out through {inlet}, which is an inlet in the runs. Losses "
    "differ in reversed flow, so do not rely on the pressures.",
)


class Coupling:
    """A vessel's point estimate, solved under one set of conditions.

    Attributes:
        condition_names: The name of the condition at each of the runs' columns.
        run_step_count: The number of the runs' time steps in the cycle.
        step_count: The number of simulated steps in the cycle.
        source_drop: The drop to each end that the vessel's sources cause, (step, end).
        waveforms: The solution over (quantity, step, column), with the inlet first.
        estimate: The same over (quantity, step, face), with the faces in the user's order.
    """

    def __init__(self, vessel: Vessel, conditions: Conditions, steps: int | None = None) -> None:
        runs = vessel.runs
        self.vessel = vessel
        self.conditions = conditions
        self.condition_names = conditions.names_at(runs.columns)
        self.run_step_count = count_run_steps(runs, conditions)
        self.step_count = resolve_step_count(self.run_step_count, steps)

        time_step = conditions.period / self.step_count
        self.time = np.arange(self.step_count) * time_step
        self.transfer_functions = vessel.scheme.compute_transfer_functions(self.step_count)
        stage_times = self.time + vessel.scheme.value_weight * time_step
        self.cycle = Cycle(stage_times, self.transfer_functions.derivative / time_step)
        # If the runs have no times, the vessel's unit of time is their step.
        vessel_time_step = time_step if runs.has_time else self.run_step_count / self.step_count

        self.forcing = self._build_forcing(vessel_time_step)
        source_features = vessel.structure.source_basis.compute_features(self.forcing)
        self.source_drop = source_features @ vessel.source_weights
        admittance, current = self._compute_norton_equivalents({})
        self.circuit = Circuit(
            tree=vessel.structure.tree,
            elements=self._regularise_elements(),
            compliance=vessel.compliance,
            step_count=self.step_count,
            derivative=self.transfer_functions.derivative / vessel_time_step,
            admittance=admittance,
            current=current,
        )
        self._check_inflow()
        self._check_outlet_resistance()

        self.solver = PeriodicSolver(self.circuit, self.source_drop.T[:, None])
        self.waveforms = self.synthesise_waveforms(self.solver.solution.face_harmonics)[..., 0]
        self._check_peak_flow()
        self.estimate = self.restore_face_order(self.waveforms)

    @cached_property
    def samples(self) -> Samples:
        """The solution's flows at each stage, on which other vessels' drops can be evaluated."""
        harmonics = self.solver.solution.branch_flow[: self.circuit.tree.end_count, 0]
        rate_harmonics = harmonics * self.circuit.derivative
        flow, flow_rate = fft.irfft([harmonics, rate_harmonics], self.step_count).mT
        return Samples(
            inflows=self.forcing.inflows,
            inflow_rate=self.forcing.inflow_rate,
            inflow_rms=self.forcing.inflow_rms,
            stage_flows=np.stack([flow, flow], axis=1),
            stage_weight=np.zeros(self.step_count),
            flow_rate=flow_rate,
            drop=np.zeros_like(flow),
            run_index=np.zeros(self.step_count, int),
        )

    @cached_property
    def regression(self) -> Regression:
        """The vessel's terms over `samples`."""
        return self.vessel.structure.build_regression(self.samples)

    def solve_batch(self, parameters: Mapping[str, Array]) -> Array:
        """Solve with new outlet `parameters`, each (batch,), for (quantity, step, face, batch)."""
        admittance, current = self._compute_norton_equivalents(parameters)
        circuit = replace(self.circuit, admittance=admittance, current=current)
        solution = PeriodicSolver(circuit, self.solver.source_drop).solution
        return self.restore_face_order(self.synthesise_waveforms(solution.face_harmonics))

    def synthesise_waveforms(self, face_harmonics: Array) -> Array:
        """Convert harmonics at the stages to values at steps, (quantity, step, column, batch)."""
        filters = np.empty((*face_harmonics.shape[:2], 1, face_harmonics.shape[-1]), complex)
        filters[FLOW] = self.transfer_functions.flow
        filters[PRESSURE] = self.transfer_functions.pressure
        filters[PRESSURE, 0] = self.transfer_functions.inlet_pressure
        return np.moveaxis(fft.irfft(face_harmonics * filters, self.step_count), -1, 1)

    def restore_face_order(self, waveforms: Array) -> Array:
        """Order the columns as the user's faces, with NaN for an inlet pressure the runs lack."""
        runs = self.vessel.runs
        inlet_index = runs.faces.index(runs.inlet)
        if inlet_index == 0 and runs.has_inlet_pressure:
            return waveforms
        reordered = waveforms[:, :, np.insert(np.arange(1, len(runs.faces)), inlet_index, 0)]
        if not runs.has_inlet_pressure:
            reordered[PRESSURE, :, inlet_index] = np.nan
        return reordered

    def _build_forcing(self, time_step: float) -> Forcing:
        """Evaluate the flow into each of the runs' inlets, which must be known before solving."""
        runs = self.vessel.runs
        prescribed = self.conditions.inflows
        flows = {
            column: prescribed[name].at(self.cycle.time)
            for column, name in enumerate(self.condition_names)
            if name in prescribed
        }
        other_columns = set(range(len(self.condition_names))) - set(flows)
        if len(other_columns) == 1:  # mass balance determines the last face's flow
            flows[other_columns.pop()] = -np.sum(list(flows.values()), axis=0)
        inlet_columns = np.flatnonzero(runs.is_inlet).tolist()
        missing = [runs.columns[column] for column in inlet_columns if column not in flows]
        require(
            not missing,
            f"Flow enters the runs through {', '.join(missing)}. Give each inlet a FLOW condition.",
        )
        require(
            self.conditions.outlets,
            "Every face has a FLOW condition. Give at least one face an outlet.",
        )
        inflows = np.column_stack([flows[column] for column in inlet_columns])
        total_inflow = inflows.sum(axis=1)
        inflow_rate = (np.roll(total_inflow, -1) - np.roll(total_inflow, 1)) / (2 * time_step)
        return Forcing.from_inflows(inflows, inflow_rate)

    def _regularise_elements(self) -> Array:
        """Give each branch to a prescribed pressure at least the resistance that the runs resolve.

        With a fitted resistance of 0, the vessel's own error could drive any flow through it.
        """
        vessel = self.vessel
        elements = vessel.elements.copy()
        for end, name in enumerate(self.condition_names[1:]):
            if isinstance(self.conditions.outlets.get(name), Pressure):
                rms_flow = compute_rms(vessel.runs.flow[:, end + 1])
                min_resistance = vessel.validation["rmse"].values[end] / rms_flow
                elements[end, 0] = max(elements[end, 0], min_resistance)
        return elements

    def _compute_norton_equivalents(self, parameters: Mapping[str, Array]) -> tuple[Array, Array]:
        """Return the `Circuit`'s admittance and current, for new outlet `parameters` (batch,)."""
        runs = self.vessel.runs
        inflows = self.conditions.inflows
        batch_size = max(map(len, parameters.values()), default=1)
        shape = (len(self.condition_names), batch_size, self.step_count // 2 + 1)
        admittance, current = np.zeros((2, *shape), complex)
        peak_pressure = np.abs(runs.pressure[:, 1:]).max()
        min_impedance = MIN_IMPEDANCE * peak_pressure / np.abs(runs.inflow).max()
        for column, name in enumerate(self.condition_names):
            if name in inflows:
                current[column] = -self.cycle.compute_harmonics(inflows[name])
                continue
            outlet_parameters = select_outlet_parameters(name, parameters)
            outlet = self.conditions.outlets[name]
            impedance, pressure = outlet.compute_thevenin_equivalent(self.cycle, outlet_parameters)
            admittance[column] = 1 / (impedance + min_impedance)
            current[column] = -pressure * admittance[column]
        return admittance, current

    def _check_inflow(self) -> None:
        runs = self.vessel.runs
        total_inflow = self.forcing.inflows.sum(axis=1)
        ratio = np.abs(total_inflow).max() / np.abs(runs.inflow).max()
        require(
            MIN_INFLOW_RATIO <= ratio <= MAX_INFLOW_RATIO,
            f"The peak inflow is {ratio:.3g} times that of the runs; expected {MIN_INFLOW_RATIO:g} "
            f"to {MAX_INFLOW_RATIO:g}. Pass it in the runs' units, or add a run with an inflow of "
            "this magnitude.",
        )
        if total_inflow.mean() < -MAX_REVERSED_MEAN * compute_rms(total_inflow):
            warn(REVERSED_FLOW.create(inlet=runs.inlet))

    def _check_outlet_resistance(self) -> None:
        run_resistance = self.vessel.runs.estimate_outlet_resistance()
        outlets = self.conditions.outlets.values()
        if not run_resistance or any(isinstance(outlet, Pressure) for outlet in outlets):
            return
        ratio = 1 / run_resistance / self.circuit.outlet_conductance
        require(
            1 / MAX_RESISTANCE_RATIO <= ratio <= MAX_RESISTANCE_RATIO,
            f"The outlets' combined resistance is {ratio:.3g} times that in the runs; expected "
            f"{1 / MAX_RESISTANCE_RATIO:g} to {MAX_RESISTANCE_RATIO:g}. Pass it in the runs' units "
            "(1 mmHg is 1333.22 dyn/cm²), or add a run with such outlets.",
        )

    def _check_peak_flow(self) -> None:
        ratio = np.abs(self.waveforms[FLOW]).max() / np.abs(self.vessel.runs.flow).max()
        require(
            ratio <= MAX_FLOW_RATIO,
            f"These outlets drive {ratio:.3g} times the runs' peak flow through the vessel; the "
            f"limit is {MAX_FLOW_RATIO:g}. Check their pressures, or add a run with such outlets.",
        )


@dataclass(frozen=True)
class Circuit:
    """A vessel and its conditions. Face 0 is the inlet, and face i + 1 ends branch i.

    The flow out of a face is ``admittance * pressure + current``.
    """

    tree: Tree
    elements: Array  # (branch, 3)
    compliance: Array  # of the wall, (face,)
    step_count: int
    derivative: Array  # the factor that d/dt applies, (harmonic,)
    admittance: Array  # (face, batch, harmonic)
    current: Array  # (face, batch, harmonic)

    @property
    def outlet_conductance(self) -> float:
        """The outlets' combined admittance to steady flow, in the batch's first problem."""
        return self.admittance[:, 0, 0].real.sum()


class Solution(NamedTuple):
    """A periodic state of a `Circuit`, at the scheme's stages."""

    face_harmonics: Array  # (quantity, face, batch, harmonic)
    branch_flow: Array  # (branch, batch, harmonic)
    lossy_flow: Array  # in the branches that have a loss, (lossy branch, batch, step)


class PeriodicSolver:
    """The periodic `solution` of a circuit, and its response to perturbations.

    Each loss is split into a constant resistance, half its maximum slope, and a remainder.
    Iterating on the remainder is then a contraction, for any vessel with R, S, L, C ≥ 0.
    """

    def __init__(self, circuit: Circuit, source_drop: Array) -> None:
        """Solve `circuit`, with a known `source_drop` (end, 1, step) in series with each end."""
        self.circuit = circuit
        self.source_drop = source_drop
        self._lossy_branches = np.flatnonzero(circuit.elements[:, 1] > 0)
        self._loss = circuit.elements[self._lossy_branches, 1, None, None]
        self._wall_admittance = circuit.compliance[:, None, None] * circuit.derivative
        drop_harmonics = fft.rfft(source_drop)
        initial_flow = self._linearise_losses(drop_harmonics).lossy_flow

        def update_solution(flow: Array) -> Solution:
            remainder = flow * (self._loss * np.abs(flow) - self._loss_resistance)
            return self._solve_linear(drop_harmonics, fft.rfft(remainder))

        self.solution = _find_fixed_point(update_solution, initial_flow, TOLERANCE)

    def compute_response(self, perturbation: Array, tolerance: float) -> Array:
        """Compute the first-order change in the solution that additional drops cause.

        Args:
            perturbation: The additional drops, (end, batch, step).
            tolerance: The relative accuracy of the result.

        Returns:
            The change in `Solution.face_harmonics`, (quantity, face, batch, harmonic).
        """
        drop_harmonics = fft.rfft(perturbation)
        if self._compute_stiffness(self._loss_resistance) < tolerance:  # a negligible remainder
            return self._solve_harmonics(drop_harmonics, _NO_REMAINDER, is_forced=False)[0]
        slope = 2 * self._loss * np.abs(self.solution.lossy_flow) - self._loss_resistance

        def update_solution(flow: Array) -> Solution:
            return self._solve_linear(drop_harmonics, fft.rfft(slope * flow), is_forced=False)

        initial_flow = update_solution(np.zeros_like(slope)).lossy_flow
        return _find_fixed_point(update_solution, initial_flow, tolerance).face_harmonics

    def _compute_stiffness(self, resistance: Array) -> float:
        """Return the maximum over lossy branches of `resistance` times the input admittance."""
        admittance = np.abs(self._input_admittance[self._lossy_branches])
        return float((resistance * admittance.max(axis=-1, keepdims=True)).max(initial=0.0))

    def _linearise_losses(self, drop_harmonics: Array) -> Solution:
        """Estimate each lossy branch's peak flow, and factorise for the resistance at that flow."""
        self._factorise_circuit(np.zeros_like(self._loss))
        solution = self._solve_linear(drop_harmonics, _NO_REMAINDER)
        peak_flow = np.abs(solution.lossy_flow).max(axis=-1, keepdims=True)
        for _ in range(MAX_LINEARISATIONS):
            self._factorise_circuit(self._loss * peak_flow)
            if self._compute_stiffness(self._loss_resistance) < MAX_STIFFNESS:
                break
            solution = self._solve_linear(drop_harmonics, _NO_REMAINDER)
            new_peak_flow = np.abs(solution.lossy_flow).max(axis=-1, keepdims=True)
            resistance_error = self._loss * np.abs(new_peak_flow - peak_flow)
            if self._compute_stiffness(resistance_error) < MAX_STIFFNESS:
                break
            peak_flow = np.sqrt(peak_flow * new_peak_flow)
        return solution

    def _factorise_circuit(self, loss_resistance: Array) -> None:
        """Compute each branch's input admittance, with `loss_resistance` in place of the losses."""
        circuit = self.circuit
        end_count = circuit.tree.end_count
        shape = (len(circuit.elements), *circuit.admittance.shape[1:])
        impedance, load_admittance, gain, admittance = np.empty((4, *shape), complex)
        resistance, _, inertance = circuit.elements.T[..., None, None]
        impedance[:] = resistance + inertance * circuit.derivative
        impedance[self._lossy_branches] += loss_resistance

        ends = slice(end_count)
        load_admittance[ends] = circuit.admittance[1:] + self._wall_admittance[1:]
        gain[ends] = 1 / (1 + impedance[ends] * load_admittance[ends])
        admittance[ends] = gain[ends] * load_admittance[ends]
        for branch, (left, right) in enumerate(circuit.tree.children.tolist(), end_count):
            load_admittance[branch] = admittance[left] + admittance[right]
            gain[branch] = 1 / (1 + impedance[branch] * load_admittance[branch])
            admittance[branch] = gain[branch] * load_admittance[branch]

        self._loss_resistance = loss_resistance
        self._impedance = impedance
        self._gain = gain
        self._input_admittance = admittance

    def _solve_linear(
        self, drop_harmonics: Array, remainder: Array, is_forced: bool = True
    ) -> Solution:
        face_harmonics, branch_flow = self._solve_harmonics(drop_harmonics, remainder, is_forced)
        lossy_flow = fft.irfft(branch_flow[self._lossy_branches], self.circuit.step_count)
        return Solution(face_harmonics, branch_flow, lossy_flow)

    def _solve_harmonics(
        self, drop_harmonics: Array, remainder: Array, is_forced: bool
    ) -> tuple[Array, Array]:
        """Solve the linearised circuit. Unless `is_forced`, its conditions are homogeneous."""
        circuit = self.circuit
        face_harmonics, branch_flow = _sweep_tree(
            circuit.tree.children,
            self._impedance,
            self._gain,
            self._input_admittance,
            circuit.admittance[0] + self._wall_admittance[0],
            circuit.current * float(is_forced),
            np.ascontiguousarray(drop_harmonics),
            self._lossy_branches[: len(remainder)],
            remainder,
        )
        if circuit.compliance.any():
            face_harmonics[FLOW] -= self._wall_admittance * face_harmonics[PRESSURE]
        return face_harmonics, branch_flow


def _find_fixed_point(
    update_solution: Callable[[Array], Solution], flow: Array, tolerance: float
) -> Solution:
    """Iterate the lossy branches' `flow`, to `tolerance` times each problem's peak flow."""
    max_change = tolerance * np.abs(flow).max(axis=(0, 2), initial=0.0)
    changes: deque[Array] = deque(maxlen=ANDERSON_DEPTH)
    iterates: deque[Array] = deque(maxlen=ANDERSON_DEPTH)
    for iteration in range(MAX_ITERATIONS):
        solution = update_solution(flow)
        change = solution.lossy_flow - flow
        change_norm = np.abs(change).max(axis=(0, 2), initial=0.0)
        if (change_norm <= max_change).all():
            return solution
        if not np.isfinite(change_norm).all():
            break
        flow = solution.lossy_flow
        changes.append(change)
        iterates.append(flow)
        if iteration >= UNACCELERATED_ITERATIONS:
            flow = _mix_iterates(np.array(changes), np.array(iterates))
    raise BayesCardioError(
        "The vessel does not converge to a periodic state under these conditions. Check that "
        "their units are those of the runs, or add a run under similar conditions."
    )


def _mix_iterates(changes: Array, iterates: Array) -> Array:
    """Combine each problem's `iterates` with the weights that minimise its combined `changes`.

    This is Anderson acceleration (Walker and Ni 2011). Both are (iterate, branch, batch, step).
    """
    depth, _, batch_size, _ = changes.shape
    flat_changes = np.moveaxis(changes, 2, 0).reshape(batch_size, depth, -1)
    gram = flat_changes @ flat_changes.mT
    gram += (ANDERSON_JITTER * gram + np.finfo(float).tiny ** 0.5) * np.eye(depth)
    weights = np.linalg.solve(gram, np.ones(depth))
    return np.einsum("lk,kbls->bls", weights / weights.sum(axis=1, keepdims=True), iterates)


@njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})
def _sweep_tree(
    children: Array,
    impedance: Array,
    gain: Array,
    admittance: Array,
    inlet_admittance: Array,
    current: Array,
    end_drop: Array,
    lossy_branches: Array,
    remainder: Array,
) -> tuple[Array, Array]:
    """Solve a linear tree in two sweeps: from the ends to the inlet, and back.

    A batch axis of length 1 is broadcast. Returns the first two fields of a `Solution`.
    """
    branch_count, circuit_count, harmonic_count = impedance.shape
    end_count = len(end_drop)
    batch_size = max(circuit_count, end_drop.shape[1])
    faces = np.empty((2, end_count + 1, batch_size, harmonic_count), np.complex128)
    flows = np.empty((batch_size, branch_count, harmonic_count), np.complex128)
    source = np.empty_like(flows[0])
    pressure = np.empty_like(flows[0])
    for problem in range(batch_size):
        circuit = problem % circuit_count
        flow = flows[problem]
        source[:] = 0
        for row, branch in enumerate(lossy_branches):
            for k in range(harmonic_count):
                source[branch, k] = remainder[row, problem % remainder.shape[1], k]

        # Towards the inlet: each branch's flow at zero upstream pressure.
        for branch in range(branch_count):
            if branch < end_count:
                drop = end_drop[branch, problem % end_drop.shape[1]]
                end_current = current[branch + 1, circuit]
                for k in range(harmonic_count):
                    source[branch, k] += drop[k]
                    flow[branch, k] = end_current[k]
            else:
                left, right = children[branch - end_count]
                for k in range(harmonic_count):
                    flow[branch, k] = flow[left, k] + flow[right, k]
            for k in range(harmonic_count):
                flow[branch, k] *= gain[branch, circuit, k]
                flow[branch, k] -= admittance[branch, circuit, k] * source[branch, k]

        for k in range(harmonic_count):
            total_admittance = inlet_admittance[circuit, k] + admittance[-1, circuit, k]
            pressure[-1, k] = -(current[0, circuit, k] + flow[-1, k]) / total_admittance
            faces[PRESSURE, 0, problem, k] = pressure[-1, k]

        # Towards the ends: each branch's flow, and its downstream pressure.
        for branch in range(branch_count - 1, -1, -1):
            for k in range(harmonic_count):
                flow[branch, k] += admittance[branch, circuit, k] * pressure[branch, k]
                pressure[branch, k] -= (
                    impedance[branch, circuit, k] * flow[branch, k] + source[branch, k]
                )
            if branch < end_count:
                for k in range(harmonic_count):
                    faces[FLOW, branch + 1, problem, k] = flow[branch, k]
                    faces[PRESSURE, branch + 1, problem, k] = pressure[branch, k]
            else:
                left, right = children[branch - end_count]
                for k in range(harmonic_count):
                    pressure[left, k] = pressure[right, k] = pressure[branch, k]
        for k in range(harmonic_count):
            faces[FLOW, 0, problem, k] = -flow[-1, k]
    return faces, flows.transpose(1, 0, 2)
