"""An svZeroDSolver model as a simulator, run to its periodic state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_cardio._utils.arrays import Array, check_memory_limit
from bayes_cardio.errors import BayesCardioError, require, warn
from bayes_cardio.findings import FindingType, Severity
from bayes_cardio.flow import schema
from bayes_cardio.flow.cycles import DEFAULT_OUTPUTS, Outputs, Units, check_unit_system
from bayes_cardio.flow.schema import SolverModel
from bayes_cardio.io.files import FilePath
from bayes_cardio.simulators.job import BuiltInFunction
from bayes_cardio.simulators.simulator import Parametric

# Indices along the quantity axis.
PRESSURE = 0
FLOW = 1

# The solver holds each variable and its derivative, in addition to the copy that is made here.
BYTES_PER_NODE_STEP = 64

# The other constants are heuristics that were not fitted.
CYCLE_COUNTS = 5, 10, 20, 40, 80, 160  # tried in turn
LIMIT_TOLERANCE = 1e-4  # between two extrapolations, relative to the largest pressure or flow
MAX_DECAY = 0.995  # of the transient, from one cycle to the next
MAX_IMBALANCE = 5e-4  # of a block's mean flow: about the relative error of its mean pressure
IMBALANCE_FLOOR = 1e-12  # absolute; without any flow, only the solver's rounding error remains
MIN_FLOW_SCALE = 1e-3  # of the largest flow, for a block with almost none
MIN_CYCLES_FOR_MODES = 40  # from which oscillations and several decay rates are considered
MODE_COUNT = 6  # that reduced rank extrapolation removes
MODE_RCOND = 1e-9  # the cut-off for its singular values
MAX_OSCILLATION_PERIOD = 10  # in cycles
MAX_DRIFT_RATIO = 0.25  # of an oscillation's drift to its variation; a linear trend has 3.5
MAX_FILE_ERROR = 5e-4  # of each waveform's peak, in the last cycle of a model that is written
MAX_FILE_STEPS = 2 * 10**6  # of such a model's whole run

BEATS_VARY = FindingType(
    "beats_vary",
    Severity.WARNING,
    "Beats alternate, so the outputs are means over {beat_count} beats. {output} varies most, with "
    "an amplitude of ±{amplitude:.2g}{unit}. A shorter time step may remove this.",
)


class Network(Parametric):
    """An svZeroDSolver model as a simulator. It requires the extra ``svzerod``.

    Its parameters are named like ``"RCR_0.Rd"`` or ``"aorta.R_poiseuille"``, in the model's units.
    The value of a waveform parameter, like ``"INFLOW.Q"``, is its mean, and scales the whole
    waveform. Every run continues to its periodic state, whatever number of cycles the model sets.

    Args:
        model: The JSON file, or its dict. It is validated before the solver receives it.
        outputs: The numbers "systolic", "diastolic", "mean_pressure", "pulse_pressure",
            "mean_flow", "peak_flow" and "flow_share", and the curves "pressure" and "flow". Without
            a prefix, each is measured at the inlet, or in a closed loop at the aorta.
            ``"RCR_0.flow"`` is at the inlet of a boundary condition, or at the outlet of any other
            block, and ``"*.flow"`` selects the flow of every outlet.
        units: The model's unit system: "cgs", "SI" or "mmHg". Outputs are then in mmHg and mL/s. By
            default they stay in the model's units.
    """

    function: NetworkFunction

    def __init__(
        self,
        model: FilePath | Mapping[str, Any],
        outputs: Sequence[str] = DEFAULT_OUTPUTS,
        units: Units | None = None,
    ) -> None:
        solver_model = SolverModel.parse(model)
        self.model = solver_model.content
        (cycle,) = run_cycles(solver_model, 1)[1]
        require(
            np.isfinite(cycle).all(),
            "svZeroDSolver cannot run the model: its first cycle is not finite. Check that a "
            "resistance or a pressure determines the level of every pressure.",
        )
        inlets = solver_model.inlets or _find_aorta(solver_model, cycle)
        if outputs is DEFAULT_OUTPUTS and not solver_model.outlets:
            outputs = [name for name in DEFAULT_OUTPUTS if "*" not in name]
        other_locations = list(solver_model.blocks)
        self.measures = Outputs.from_patterns(
            outputs, inlets, solver_model.outlets, other_locations, units
        )
        self.outputs = list(self.measures.locations)
        check_unit_system(units, cycle[PRESSURE], cycle[FLOW])
        super().__init__(NetworkFunction(solver_model, self.measures))

    @cached_property
    def parameters(self) -> dict[str, float]:
        return {
            name: parameter.get_mean() for name, parameter in self.function.model.parameters.items()
        }

    def unit(self, name: str) -> str | None:
        return self.measures.get_unit(name)

    def with_parameters(self, changed: Mapping[str, float]) -> dict[str, Any]:
        """Create svZeroDSolver's input with new values for some `parameters`.

        Args:
            changed: The new values by parameter name, in the model's units.

        Returns:
            A copy of the model's JSON content.
        """
        self.check(list(changed))
        return self.function.model.replace_parameters(changed).content


@dataclass(frozen=True)
class NetworkFunction(BuiltInFunction):
    """The callable of a `Network`: maps one row of parameter values to the outputs."""

    model: SolverModel
    outputs: Outputs

    @cached_property
    def _inlets(self) -> list[str]:
        """The inlets that the results depend on. A closed loop's affects only flow shares."""
        has_share = "share" in map(self.outputs.get_quantity, self.outputs.locations)
        return list(self.outputs.inlets) if self.model.inlets or has_share else []

    @cached_property
    def _nodes(self) -> dict[str, dict[str, list[str]]]:
        """The nodes that are measured, by block and quantity."""
        measured_blocks = []
        flow_blocks = set()
        for output, (block_name, _) in self.outputs.locations.items():
            measured_blocks.append(block_name)
            if self.outputs.get_quantity(output) != "pressure":
                flow_blocks.add(block_name)
        nodes = {}
        for name in [*self._inlets, *measured_blocks]:
            block = self.model.blocks[name]
            flow_nodes = block.flow_nodes if name in flow_blocks else []
            nodes[name] = {"pressure": [block.pressure_node], "flow": flow_nodes}
        return nodes

    @property
    def description(self) -> dict[str, Any]:
        return {
            "kind": "svzerod",
            "model": self.model.content,
            "outputs": dict(self.outputs.locations),
            "inlets": self._inlets,
            "nodes": self._nodes,
            "units": self.outputs.units,
        }

    def __call__(self, row: Mapping[str, float]) -> dict[str, Any]:
        monitored_nodes = [
            node
            for nodes in self._nodes.values()
            for node in dict.fromkeys(nodes["flow"] + nodes["pressure"])
        ]
        time, beats = solve_periodic(self.model.replace_parameters(row), monitored_nodes)
        beat_outputs = self.measure_beats(beats)
        if len(beats) > 1:
            self._report_variation(beat_outputs)
        means = {name: values.mean(axis=-1) for name, values in beat_outputs.items()}
        return {name: pd.Series(mean, time) if mean.ndim else mean for name, mean in means.items()}

    def measure_beats(self, beats: Array) -> dict[str, Array]:
        """Compute each output over (beat,) or (step, beat), from (beat, quantity, node, step)."""
        get_index = self.model.nodes.index
        pressure = {}
        flow = {}
        for name in self.outputs.required_locations:
            block = self.model.blocks[name]
            pressure[name] = beats[:, PRESSURE, get_index(block.pressure_node)].T
            flow[name] = beats[:, FLOW, list(map(get_index, block.flow_nodes))].sum(axis=1).T
        with np.errstate(divide="ignore", invalid="ignore"):  # a share of no inflow is NaN
            return self.outputs.compute_values(pressure, flow)

    def _report_variation(self, beat_outputs: Mapping[str, Array]) -> None:
        amplitudes = {
            name: np.ptp(values, axis=-1).max() / 2 for name, values in beat_outputs.items()
        }
        name = max(
            beat_outputs, key=lambda name: amplitudes[name] / (abs(beat_outputs[name]).max() or 1)
        )
        unit = self.outputs.get_unit(name)
        warn(
            BEATS_VARY.create(
                beat_count=beat_outputs[name].shape[-1],
                output=name,
                amplitude=float(amplitudes[name]),
                unit=f" {unit}" if unit else "",
            )
        )


class PeriodicState(NamedTuple):
    """The limit of a run.

    Attributes:
        time: Over (step,), within one cycle.
        beats: Over (beat, quantity, node, step). There are several beats only if they alternate.
    """

    time: Array
    beats: Array


def is_solver_installed() -> bool:
    return find_spec("svzerod") is not None


def solve_periodic(model: SolverModel, monitored_nodes: Sequence[str]) -> PeriodicState:
    """Extrapolate a run's transient to its limit, with more cycles until that has converged.

    Two extrapolations must agree at the `monitored_nodes`. A mode that is too slow to show in their
    difference still fills or drains a capacitance, so every block must also conserve volume.
    """
    node_indices = [model.nodes.index(node) for node in monitored_nodes]
    for cycle_count in CYCLE_COUNTS:
        time, cycles = run_cycles(model, cycle_count)
        require(np.isfinite(cycles).all(), f"The solution diverged within {cycle_count} cycles.")
        scale = abs(cycles[-1][:, node_indices]).max(axis=(1, 2), keepdims=True)
        scale[scale == 0] = 1
        cycles /= scale
        estimators = [_extrapolate_single_mode]
        if cycle_count >= MIN_CYCLES_FOR_MODES:
            estimators += [_select_oscillating_beats, _extrapolate_modes]
        for estimate_beats in estimators:
            beats = estimate_beats(cycles, node_indices)
            if beats is not None and _is_volume_conserved(model, beats.mean(axis=0) * scale):
                return PeriodicState(time, beats * scale)
    raise BayesCardioError(
        f"The solution is not periodic after {CYCLE_COUNTS[-1]} beats. Check for a time constant "
        "R × C of hundreds of cycles."
    )


def run_cycles(
    model: SolverModel, cycle_count: int, output_all_cycles: bool = True
) -> tuple[Array, Array]:
    """Run the solver for `cycle_count` cycles.

    Returns:
        The times of one cycle over (step,), and the solution over (cycle, quantity, node, step), in
        the model's units. Without `output_all_cycles`, it has only the last cycle.
    """
    require(is_solver_installed(), "svZeroDSolver is not installed. Run: pip install svzerod")
    import svzerod

    step_count = model.step_count
    node_count = len(model.nodes)
    output_cycle_count = cycle_count if output_all_cycles else 1
    check_memory_limit(
        BYTES_PER_NODE_STEP * output_cycle_count * step_count * node_count,
        f"A run of {cycle_count} cycles of {step_count:,} steps",
        f"Lower {schema.POINT_COUNT}.",
    )
    settings = {
        schema.CYCLE_COUNT: cycle_count,
        "use_cycle_to_cycle_error": False,
        "output_all_cycles": output_all_cycles,
        "output_interval": 1,
    }
    try:
        solver = svzerod.Solver(model.replace_settings(settings))
        solver.run()
    except (IndexError, RuntimeError) as error:
        raise BayesCardioError(f"svZeroDSolver cannot run the model: {error}") from error
    names = [f"{quantity}:{node}" for quantity in ("pressure", "flow") for node in model.nodes]
    values = np.array([solver.get_single_result(name)[:-1] for name in names])
    cycles = np.moveaxis(values.reshape(2, node_count, output_cycle_count, step_count), 2, 0)
    return np.array(solver.get_times()[:step_count]), cycles


def extend_until_periodic(model: SolverModel) -> tuple[dict[str, Any], Array]:
    """Increase a model's number of cycles until a run of the solver ends in the periodic state.

    Returns:
        The content to write, and the last cycle of its run over (quantity, node, step). If
        `MAX_FILE_STEPS` do not suffice, that cycle is not yet periodic.
    """
    beats = solve_periodic(model, model.nodes).beats
    peaks = abs(beats).max(axis=(0, 3), keepdims=True)[0]
    peaks = np.maximum(peaks, MIN_FLOW_SCALE * peaks.max(axis=1, keepdims=True))
    tolerances = MAX_FILE_ERROR * peaks + np.ptp(beats, axis=0).max(axis=-1, keepdims=True)
    cycle_count = model.content[schema.SETTINGS].get(schema.CYCLE_COUNT, 1)
    while True:
        (cycle,) = run_cycles(model, cycle_count, output_all_cycles=False)[1]
        is_periodic = (abs(cycle - beats.mean(axis=0)) <= tolerances).all()
        if is_periodic or 2 * cycle_count * model.step_count > MAX_FILE_STEPS:
            break
        cycle_count *= 2
    settings: dict[str, Any] = {schema.CYCLE_COUNT: cycle_count}
    if "use_cycle_to_cycle_error" in model.content[schema.SETTINGS]:  # it overrides the count
        settings["use_cycle_to_cycle_error"] = False
    return model.replace_settings(settings), cycle


def _extrapolate_single_mode(cycles: Array, node_indices: list[int]) -> Array | None:
    """Extrapolate by Aitken's method, which assumes that the transient decays geometrically."""

    def extrapolate_window(window: Array) -> Array:
        differences = np.diff(window, axis=0)
        first, second = differences[:, :, node_indices]
        decay = np.clip(np.vdot(first, second) / (np.vdot(first, first) or 1), 0, MAX_DECAY)
        return window[-1] + differences[-1] * decay / (1 - decay)

    limit = extrapolate_window(cycles[-3:])
    earlier_limit = extrapolate_window(cycles[-4:-1])
    return _accept_converged_limit(limit, earlier_limit, node_indices)


def _extrapolate_modes(cycles: Array, node_indices: list[int]) -> Array | None:
    """Remove several decaying modes at once, by reduced rank extrapolation (Eddy 1979)."""
    stride = len(cycles) // (2 * MODE_COUNT + 4)

    def extrapolate_window(end: int) -> Array:
        window = cycles[end - (MODE_COUNT + 1) * stride : end + 1 : stride]
        differences = np.diff(window, axis=0).reshape(MODE_COUNT + 1, -1)
        second_differences = np.diff(differences, axis=0)
        weights = np.linalg.lstsq(second_differences.T, -differences[-1], rcond=MODE_RCOND)[0]
        return window[-1] + (weights @ differences[1:]).reshape(window[-1].shape)

    last_index = len(cycles) - 1
    limit = extrapolate_window(last_index)
    earlier_limit = extrapolate_window(last_index - 2 * stride)
    return _accept_converged_limit(limit, earlier_limit, node_indices)


def _accept_converged_limit(
    limit: Array, earlier_limit: Array, node_indices: list[int]
) -> Array | None:
    """Return `limit` as a single beat if it agrees with `earlier_limit`, and otherwise None."""
    difference = abs(limit - earlier_limit)[:, node_indices].max()
    return limit[None] if difference <= LIMIT_TOLERANCE else None


def _select_oscillating_beats(cycles: Array, node_indices: list[int]) -> Array | None:
    """Select the last beats if they vary about a fixed mean, as when valve timing alternates."""
    beats = cycles[len(cycles) // 2 :]
    earlier, later = np.split(beats[:, :, node_indices], 2)
    variation = np.sqrt(later.var(axis=0).mean())
    drift = np.sqrt(np.mean((later.mean(axis=0) - earlier.mean(axis=0)) ** 2))
    if drift >= MAX_DRIFT_RATIO * variation:
        return None
    periods = range(2, MAX_OSCILLATION_PERIOD + 1)
    period = min(periods, key=lambda lag: abs(beats[-1] - beats[-1 - lag]).max())
    return beats[len(beats) % period :]


def _is_volume_conserved(model: SolverModel, cycle: Array) -> bool:
    """Whether each vessel's and outlet's mean inflow equals its mean outflow in `cycle`."""
    means: Mapping[str, Array] = dict(zip(model.nodes, cycle.mean(axis=-1).T, strict=True))
    scales = abs(cycle[FLOW]).mean(axis=-1)
    scales = np.maximum(scales, MIN_FLOW_SCALE * scales.max())
    scale_by_node = dict(zip(model.nodes, scales, strict=True))
    for block in model.blocks.values():
        if block.section not in (schema.CONDITIONS, "vessels") or not block.upstream:
            continue
        (inlet,) = block.inlet_nodes
        pressure, inflow = means[inlet]
        if block.downstream:
            outflow = means[block.outlet_nodes[0]][FLOW]
        else:
            resistance, distal_pressure = block.get_steady_load() or (0.0, 0.0)
            if resistance <= 0:
                continue
            outflow = (pressure - distal_pressure) / resistance
        if abs(inflow - outflow) > MAX_IMBALANCE * scale_by_node[inlet] + IMBALANCE_FLOOR:
            return False
    return True


def _find_aorta(model: SolverModel, cycle: Array) -> list[str]:
    """Find the block whose outlet carries a closed loop's cardiac output to the aorta.

    Among separate chambers, it is the valve after the one with the highest pressure in `cycle`.
    """
    if schema.HEART in model.blocks:
        return [schema.HEART]
    chambers = [block for block in model.blocks.values() if block.section == "chambers"]
    if not chambers:
        return []
    peaks = dict(zip(model.nodes, cycle[PRESSURE].max(axis=-1), strict=True))
    ventricle = max(chambers, key=lambda chamber: peaks[chamber.pressure_node])
    next_block = model.blocks[ventricle.downstream[0]]
    return [next_block.name if next_block.section == "valves" else ventricle.name]
