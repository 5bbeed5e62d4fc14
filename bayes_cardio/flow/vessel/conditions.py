"""The boundary conditions of a whole vessel, in the runs' units.

They come from Python objects, from svZeroDSolver's JSON, or from the waveforms of a run.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from scipy.optimize import minimize_scalar

from bayes_cardio._utils.arrays import Array
from bayes_cardio.core.labels import create_unknown_name_error
from bayes_cardio.errors import BayesCardioError, check_integer, require, warn
from bayes_cardio.findings import FindingType, Severity
from bayes_cardio.flow import schema
from bayes_cardio.flow.network import is_solver_installed, run_cycles
from bayes_cardio.flow.vessel.equations import GeneralisedAlpha, Scheme, compute_rms
from bayes_cardio.flow.vessel.outlets import (
    OUTLET_TYPES,
    RCR,
    Inflow,
    Outlet,
    Resistance,
    Waveform,
)
from bayes_cardio.flow.vessel.runs import Runs
from bayes_cardio.io.files import FilePath, write_bytes

if TYPE_CHECKING:
    from bayes_cardio.flow.vessel.model import Vessel

# The steps in a simulated cycle. These and the constants below are heuristics that were not fitted.
MIN_CYCLE_STEPS = 5
MIN_DEFAULT_CYCLE_STEPS = 100
MAX_CYCLE_STEPS = 20_000
MIN_INFLOW_CORRELATION = 0.999  # with the runs' inflow, for an inflow to count as the same waveform

# Inference of outlets from a run.
MAX_IMPEDANCE_RATIO = 100  # the vessel's impedance over the minimum resistance of an outlet
MAX_TIME_CONSTANT_RATIO = 100  # an RCR outlet's time constant over the run's duration
LOG_TIME_CONSTANT_TOLERANCE = 1e-9
MAX_OUTLET_ERROR_RATIO = 2  # a simpler outlet's RMSE over the best outlet's
OUTLET_ERROR_TOLERANCE = 1e-3  # added to that limit, relative to the pressure's SD

READ_REMEDY = (
    "Pass svZeroDSolver's JSON input, with a list of boundary_conditions, or bc.flow.Conditions."
)
SAVED_MODEL_FAILS = FindingType(
    "saved_model_fails", Severity.WARNING, "{path} was written, but {cause}"
)

type ConditionsLike = Conditions | FilePath | Mapping[str, Any]


@dataclass(frozen=True)
class Conditions:
    """An inflow, and an outlet for each other face, in the runs' units.

    Args:
        inflow: The `Inflow`, or with several inlets a dict of them by face name.
        outlets: An `RCR`, `Resistance`, `Coronary` or `Pressure` by face name.
        inlet: The name of a single inflow in a JSON file.
        aliases: The condition's name for each face that the runs name differently.
        model: The rest of the svZeroDSolver model that the conditions were read from.
    """

    inflow: Inflow | Mapping[str, Inflow]
    outlets: Mapping[str, Outlet]
    inlet: str = "INFLOW"
    aliases: Mapping[str, str] = field(default_factory=dict)
    model: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        require(
            self.inflows and all(isinstance(inflow, Inflow) for inflow in self.inflows.values()),
            "inflow must be a bc.flow.Inflow(time, flow), or a dict of them by inlet.",
        )
        require(
            isinstance(self.outlets, Mapping)
            and all(isinstance(outlet, Outlet) for outlet in self.outlets.values()),
            "outlets must be a dict from each face's name to a bc.flow.RCR, Resistance, "
            "Coronary or Pressure.",
        )
        outlets = {str(name): outlet for name, outlet in self.outlets.items()}
        object.__setattr__(self, "outlets", outlets)
        outlet_waveforms = {name: outlet.waveform for name, outlet in outlets.items()}
        for name, waveform in {**self.inflows, **outlet_waveforms}.items():
            if waveform and abs(waveform.period / self.period - 1) > schema.PERIOD_TOLERANCE:
                raise BayesCardioError(
                    f"The period of {name} is {waveform.period:g}, and that of "
                    f"{next(iter(self.inflows))} is {self.period:g}. Give all waveforms one period."
                )

    @property
    def inflows(self) -> dict[str, Inflow]:
        """The inflow of each inlet, by name."""
        if isinstance(self.inflow, Mapping):
            return {str(name): inflow for name, inflow in self.inflow.items()}
        return {self.inlet: self.inflow}

    @property
    def period(self) -> float:
        """The duration of the cycle."""
        return next(iter(self.inflows.values())).period

    @property
    def parameters(self) -> dict[str, float]:
        """The outlets' parameters, named like ``"left.Rd"``."""
        return {
            f"{name}.{symbol}": value
            for name, outlet in self.outlets.items()
            for symbol, value in outlet.parameters.items()
        }

    @classmethod
    def read(cls, model: FilePath | Mapping[str, Any]) -> Self:
        """Read the ``boundary_conditions`` of an svZeroDSolver model.

        Args:
            model: The model's JSON file, or its dict.

        Returns:
            The conditions, with the rest of the model in `model`.
        """
        source = str(model) if isinstance(model, str | PathLike) else "The model"
        content = schema.read_model(model)
        entries, aliases = _parse_model(content, source)
        require(
            len(dict(entries)) == len(entries),
            f"{source} has a duplicate bc_name. Give each boundary condition a unique name.",
        )
        inflows = {name: entry for name, entry in entries if isinstance(entry, Inflow)}
        outlets = {name: entry for name, entry in entries if not isinstance(entry, Inflow)}
        require(inflows, f"{source} has 0 conditions of type FLOW. Add one for each inlet.")
        prescribed_outflows = [
            name for face, name in aliases.items() if face.endswith("out") and name in inflows
        ]
        require(
            not prescribed_outflows,
            f"{source} prescribes the flow out of {', '.join(prescribed_outflows)}. "
            "Use FLOW at inlets only.",
        )
        other_content = {key: value for key, value in content.items() if key != schema.CONDITIONS}
        inlet = next(iter(inflows))
        inflow = inflows if len(inflows) > 1 else inflows[inlet]
        return cls(inflow, outlets, inlet, aliases, other_content)

    def to_svzerod(self) -> list[dict[str, Any]]:
        """Convert to the list that svZeroDSolver takes as ``boundary_conditions``."""
        blocks = []
        for name, inflow in self.inflows.items():
            blocks.append(schema.create_block(schema.CONDITIONS, name, "FLOW", inflow.to_svzerod()))
        for name, outlet in self.outlets.items():
            values = outlet.to_svzerod(self.period)
            blocks.append(schema.create_block(schema.CONDITIONS, name, outlet.bc_type, values))
        schema.align_periods({schema.CONDITIONS: blocks})
        return blocks

    def to_json(self) -> str:
        """Convert to the JSON text that `save` writes."""
        content = schema.read_model({schema.CONDITIONS: self.to_svzerod(), **self.model})
        schema.set_declared_period(content, self.period)
        return json.dumps(content, indent=2)

    def save(self, path: FilePath) -> None:
        """Write a JSON file that `read` accepts.

        Conditions that came from a whole model are written into it, so svZeroDSolver runs the file.
        This warns if one cycle of that model fails. Otherwise the file holds only
        ``boundary_conditions``.

        Args:
            path: The file to write.
        """
        text = self.to_json()
        write_bytes(text.encode(), path)
        if schema.is_whole_model(self.model) and not schema.list_coupling_blocks(self.model):
            try:
                model = schema.SolverModel.parse(json.loads(text))
                if is_solver_installed():
                    run_cycles(model, 1)
            except BayesCardioError as error:
                warn(SAVED_MODEL_FAILS.create(path=str(path), cause=str(error)))

    def with_parameters(self, changed: Mapping[str, float]) -> Self:
        """Replace some of the `parameters`.

        Args:
            changed: New values, by names like ``"left.Rd"``.

        Returns:
            A copy of these conditions with the new values.
        """
        for name in changed:
            outlet_name, _, symbol = name.rpartition(".")
            outlet = self.outlets.get(outlet_name)
            if outlet is None or symbol not in outlet.field_names:
                raise create_unknown_name_error(name, self.parameters, "parameter")
        outlets = {
            name: outlet.with_parameters(select_outlet_parameters(name, changed))
            for name, outlet in self.outlets.items()
        }
        return replace(self, outlets=outlets)

    def scaled(self, factors: Array) -> Self:
        """Multiply each outlet's Rp, C and Rd by factors.

        Args:
            factors: (outlet, 3), in the order of `outlets`.

        Returns:
            A copy of these conditions with the scaled outlets.
        """
        rows = zip(self.outlets.items(), factors, strict=True)
        outlets = {name: outlet.scale_parameters(*row) for (name, outlet), row in rows}
        return replace(self, outlets=outlets)

    def table(self, faces: Sequence[str]) -> Array:
        """Tabulate the parameters of RCR and resistance outlets.

        Args:
            faces: The names of all outlets' faces.

        Returns:
            Rp, C, Rd and Pd, (4, face).
        """
        _, *outlet_names = self.names_at([self.inlet, *faces])
        rows = []
        for name in outlet_names:
            outlet = self.outlets[name]
            if not isinstance(outlet, RCR | Resistance):
                raise BayesCardioError(
                    f"table requires RCR or RESISTANCE outlets; {name} is {outlet.bc_type}. Use "
                    "`parameters`."
                )
            rows.append(outlet.values)
        return np.array(rows, dtype=float).T

    def names_at(self, faces: Sequence[str]) -> list[str]:
        """Match each face of a vessel to its condition.

        Args:
            faces: The names of all faces. The first is the inlet, which takes a single inflow
                whatever its name.

        Returns:
            The name of each face's condition.
        """
        condition_names = [*self.inflows, *self.outlets]
        names = [
            face if face in condition_names else self.aliases.get(face, face) for face in faces
        ]
        if len(self.inflows) == 1 and condition_names[0] not in names[1:]:
            names[0] = condition_names[0]
        mismatches = []
        if missing := [name for name in names if name not in condition_names]:
            mismatches.append(f"There is no condition for {', '.join(missing)}.")
        if unknown := [name for name in condition_names if name not in names]:
            mismatches.append(f"The vessel has no outlet {', '.join(unknown)}.")
        require(
            not mismatches,
            f"The conditions do not match the vessel's faces. {' '.join(mismatches)} "
            f"Name one condition after each of {', '.join(faces)}.",
        )
        return names


def parse_conditions(conditions: ConditionsLike) -> Conditions:
    """Convert an argument `conditions`, reading it if it is a model or a path."""
    return conditions if isinstance(conditions, Conditions) else Conditions.read(conditions)


def select_outlet_parameters[Value](
    outlet_name: str, parameters: Mapping[str, Value]
) -> dict[str, Value]:
    """Select one outlet's `parameters`, named like ``"left.Rd"``, and key them by symbol."""
    selected = {}
    for name, value in parameters.items():
        prefix, _, symbol = name.rpartition(".")
        if prefix == outlet_name:
            selected[symbol] = value
    return selected


def resolve_step_count(run_step_count: int, steps: int | None) -> int:
    """Validate the argument `steps`. By default, subdivide each of the runs' steps equally."""
    if steps is None:
        return run_step_count * ceil(MIN_DEFAULT_CYCLE_STEPS / run_step_count)
    check_integer("steps", steps, MIN_CYCLE_STEPS, MAX_CYCLE_STEPS)
    return int(steps)


def count_run_steps(runs: Runs, conditions: Conditions) -> int:
    """Count the runs' shortest time steps in one cycle of `conditions`."""
    if not runs.has_time:
        return _count_untimed_steps(runs, conditions)
    period = conditions.period
    step_count = round(period / runs.time_steps.min())
    require(
        MIN_CYCLE_STEPS <= step_count <= MAX_CYCLE_STEPS,
        f"The inflow's period, {period:g}, is {step_count} of the runs' time steps; expected "
        f"{MIN_CYCLE_STEPS} to {MAX_CYCLE_STEPS}. Pass its times in the runs' unit. If the runs' "
        "times are step numbers, condense them again with `time_step` (--time-step).",
    )
    duration = runs.time_steps[runs.run_index].sum()
    require(
        2 * duration >= period,
        f"The runs' duration, {duration:g}, is under half of the inflow's period, {period:g}. "
        "Add a run that holds a whole cycle.",
    )
    return step_count


def infer_conditions(vessel: Vessel) -> Conditions:
    """Estimate the conditions of the vessel's first run, with RCR and resistance outlets."""
    runs = vessel.runs
    scheme = vessel.schemes[0]
    pressure = runs.pressure[runs.run_index == 0]
    flow = runs.flow[runs.run_index == 0]
    inflows = _extract_inflows(runs, scheme)
    # The midpoint rule stands in for smooth waveforms.
    spectral_radius = scheme.spectral_radius if isinstance(scheme, GeneralisedAlpha) else 1.0
    vessel_impedance = compute_rms(runs.compute_drops(pressure)) / compute_rms(flow[:, 0])
    outlets = {}
    for column, name in enumerate(runs.columns):
        if name not in inflows:
            outlets[name] = _infer_outlet(
                pressure[:, column],
                flow[:, column],
                spectral_radius,
                runs.time_steps[0],
                min_resistance=vessel_impedance / MAX_IMPEDANCE_RATIO,
            )
    return Conditions(inflows if len(inflows) > 1 else inflows[runs.inlet], outlets, runs.inlet)


def _parse_model(
    content: Mapping[str, Any], source: str
) -> tuple[list[tuple[str, Inflow | Outlet]], dict[str, str]]:
    """Return each condition with its name, and the `aliases`."""
    try:
        require(isinstance(content.get(schema.CONDITIONS), list), "it has no conditions")
        blocks = schema.list_blocks(content, schema.CONDITIONS)
    except BayesCardioError as error:
        raise BayesCardioError(f"{source} cannot be read: {error}. {READ_REMEDY}") from error
    try:
        entries = [(block.name, _parse_block(block, content)) for block in blocks]
        # Results by vessel, read without their model, name a face after the vessel that it ends.
        ends = schema.list_vessel_ends(content)
        return entries, {f"{vessel}_{end}": name for name, (vessel, end) in ends.items()}
    except BayesCardioError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise BayesCardioError(f"{source} cannot be read: {cause}. {READ_REMEDY}") from error


def _parse_block(block: schema.Block, content: Mapping[str, Any]) -> Inflow | Outlet:
    try:
        _check_block_symbols(block)
        if block.type == "FLOW":
            return _parse_inflow(block.values, content)
        return _parse_outlet(OUTLET_TYPES[block.type], block.values)
    except BayesCardioError as error:
        raise BayesCardioError(f"Boundary condition {block.name}: {error}") from error


def _check_block_symbols(block: schema.Block) -> None:
    require(
        block.type in ("FLOW", *OUTLET_TYPES),
        f"Type {block.type} is not supported. Use FLOW, {', '.join(OUTLET_TYPES)}.",
    )
    # Any outlet may have times, since a constant can be written as a waveform.
    symbols = list(dict.fromkeys([*schema.BLOCK_TYPES[block.type].keys, "t"]))
    unknown = [name for name in block.values if name not in symbols and not schema.is_comment(name)]
    require(
        not unknown,
        f"{block.type} has no parameter {', '.join(map(repr, unknown))}. "
        f"Use {', '.join(symbols)}, which are case-sensitive.",
    )


def _parse_inflow(values: Mapping[str, Any], content: Mapping[str, Any]) -> Inflow:
    if np.size(values["Q"]) == 1:  # a constant, over the model's period
        return Inflow(np.array([0, schema.get_period(content)]), np.repeat(values["Q"], 2))
    return Inflow(values["t"], values["Q"])


def _parse_outlet(outlet_type: type[Outlet], values: Mapping[str, Any]) -> Outlet:
    values = {"Pd": 0.0, **values}
    arguments = {}
    for symbol, field_name in outlet_type.field_names.items():
        value = values[symbol]
        # The solver accepts a waveform wherever it accepts a number.
        if isinstance(value, list) and len(set(value)) == 1:
            value = value[0]
        elif isinstance(value, list) and symbol == outlet_type.waveform_symbol:
            value = Waveform(values["t"], values[symbol])
        arguments[field_name] = value
    return outlet_type(**arguments)


def _count_untimed_steps(runs: Runs, conditions: Conditions) -> int:
    """Match the inflow to the runs'. Only their own waveform's period gives their time step."""
    run_inflow = runs.inflow[runs.run_index == 0]
    estimate = runs.count_cycle_steps(0)

    def correlate_inflows(step_count: int) -> float:
        time = np.arange(step_count) * conditions.period / step_count
        total_inflow = np.sum([inflow.at(time) for inflow in conditions.inflows.values()], axis=0)
        return _compute_max_circular_correlation(run_inflow[-step_count:], total_inflow)

    candidates = range(estimate - 1, min(estimate + 1, len(run_inflow)) + 1)
    step_count = max(candidates, key=correlate_inflows)
    require(
        correlate_inflows(step_count) >= MIN_INFLOW_CORRELATION,
        "The runs have no time coordinate, and this inflow is not theirs, so their time step is "
        "unknown. Condense them again with `time_step` (--time-step).",
    )
    return step_count


def _compute_max_circular_correlation(first: Array, second: Array) -> float:
    first = first - first.mean()
    second = second - second.mean()
    products = np.fft.irfft(np.fft.rfft(first) * np.fft.rfft(second).conj(), len(first))
    return products.max() / (np.linalg.norm(first) * np.linalg.norm(second) or 1.0)


def _extract_inflows(runs: Runs, scheme: Scheme) -> dict[str, Inflow]:
    """Return each inlet's last cycle in the first run, in phase with the run's first row."""
    from scipy.interpolate import CubicSpline

    flow = runs.flow[runs.run_index == 0]
    step_count = runs.count_cycle_steps(0)
    cycle = np.roll(-flow[-step_count:], len(flow) - step_count, axis=0)
    if not isinstance(scheme, GeneralisedAlpha):
        # An `Inflow` is piecewise linear, so a smooth waveform is sampled more finely.
        closed_cycle = np.vstack([cycle, cycle[0]])
        spline = CubicSpline(np.arange(step_count + 1), closed_cycle, bc_type="periodic")
        point_count = 2 * resolve_step_count(step_count, None)
        cycle = spline(np.linspace(0, step_count, point_count, endpoint=False))
    closed_cycle = np.vstack([cycle, cycle[0]])
    time = np.linspace(0, runs.time_steps[0] * step_count, len(closed_cycle))
    return {name: Inflow(time, closed_cycle[:, runs.columns.index(name)]) for name in runs.inlets}


class _OutletFit(NamedTuple):
    outlet: Outlet | None  # None if the best parameters are not physical
    rmse: float


def _infer_outlet(
    pressure: Array, flow: Array, spectral_radius: float, time_step: float, min_resistance: float
) -> Outlet:
    """Return the simplest outlet that fits about as well as the best. Runs seldom determine Pd."""
    intercepts = (np.zeros_like(flow), np.ones_like(flow))  # without and with Pd
    fits = [_fit_resistance(pressure, flow, intercept, min_resistance) for intercept in intercepts]
    for intercept in intercepts:
        fits.append(_fit_rcr(pressure, flow, intercept, spectral_radius, time_step))
    min_rmse = min(fit.rmse for fit in fits)
    max_rmse = MAX_OUTLET_ERROR_RATIO * min_rmse + OUTLET_ERROR_TOLERANCE * pressure.std()
    return next(outlet for outlet, rmse in fits if outlet and rmse <= max_rmse)


def _fit_resistance(
    pressure: Array, flow: Array, intercept: Array, min_resistance: float
) -> _OutletFit:
    (distal_pressure, resistance), rmse = _fit_least_squares([intercept, flow], pressure)
    outlet = Resistance(float(max(resistance, min_resistance)), float(distal_pressure))
    return _OutletFit(outlet, rmse)


def _fit_rcr(
    pressure: Array, flow: Array, intercept: Array, spectral_radius: float, time_step: float
) -> _OutletFit:
    from scipy.signal import lfilter

    # The scheme's stencils of unit impulses are its filter coefficients.
    stencils = GeneralisedAlpha(spectral_radius).build_stencils(np.eye(3), np.eye(3))
    value_taps = stencils.drop[0, ::-1]
    rate_taps = stencils.flow_rate[0, ::-1] / time_step

    def fit_linear_parameters(log_time_constant: float) -> tuple[Array, float]:
        # Given the time constant, pressure is linear in Pd, Rp, Rd and the initial state.
        denominator = value_taps + np.exp(log_time_constant) * rate_taps
        transients = lfilter([1.0], denominator, np.eye(2, len(flow)))
        filtered_flow = lfilter(value_taps, denominator, flow)
        return _fit_least_squares([intercept, flow, filtered_flow, *transients], pressure)

    log_time_constant = minimize_scalar(
        lambda value: fit_linear_parameters(value)[1],
        bounds=(np.log(time_step), np.log(MAX_TIME_CONSTANT_RATIO * len(flow) * time_step)),
        options={"xatol": LOG_TIME_CONSTANT_TOLERANCE},
    ).x
    (distal_pressure, proximal, distal, *_), rmse = fit_linear_parameters(log_time_constant)
    if distal <= 0:
        return _OutletFit(None, np.inf)
    outlet = RCR(
        proximal=float(max(proximal, 0)),
        capacitance=float(np.exp(log_time_constant) / distal),
        distal=float(distal),
        distal_pressure=float(distal_pressure),
    )
    return _OutletFit(outlet, rmse)


def _fit_least_squares(columns: Sequence[Array], target: Array) -> tuple[Array, float]:
    """Return the coefficients of `columns`, and the RMSE."""
    design = np.column_stack(columns)
    coefficients = np.linalg.lstsq(design, target)[0]
    return coefficients, compute_rms(target - design @ coefficients)
