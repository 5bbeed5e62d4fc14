"""svZeroDSolver's input format, as version 3.2 reads it (`src/solve/SimulationParameters.cpp`).

The solver checks little: a block with a missing connection makes it read past an array, and a
waveform that does not start at time 0 is extrapolated. So every model is parsed here first.
"""

import copy
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache, cached_property
from importlib.metadata import PackageNotFoundError, version
from math import isfinite
from operator import methodcaller
from os import PathLike
from typing import Any, NamedTuple, Self

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio.errors import BayesCardioError, format_list, require
from bayes_cardio.io.files import FilePath, expand_path

SOLVER_VERSION = "3.2"
SETTINGS = "simulation_parameters"
CONDITIONS = "boundary_conditions"
COUPLINGS = "external_solver_coupling_blocks"  # without a 3D solver, they act as conditions
CYCLE_COUNT = "number_of_cardiac_cycles"
POINT_COUNT = "number_of_time_pts_per_cardiac_cycle"
HEART = "CLH"  # the solver's name for the closed loop's block, which has none in the file
# The junctions that the solver adds to a closed loop.
HEART_INLET = "J_heart_inlet"
HEART_OUTLET = "J_heart_outlet"

PERIOD_TOLERANCE = 1e-4  # relative; the solver itself requires periods to be equal to the last bit
RELATIVE_EPSILON = 1e-9  # a phase or a mean below this fraction of its range counts as 0
MIN_SUGGESTION_SIMILARITY = 0.8  # of a misspelt block type to a known one; a heuristic

type Content = dict[str, Any]


class Section(NamedTuple):
    """The keys of a block's name, type and parameters, in one list of blocks."""

    name: str
    type: str
    values: str


SECTIONS = {
    CONDITIONS: Section("bc_name", "bc_type", "bc_values"),
    "vessels": Section("vessel_name", "zero_d_element_type", "zero_d_element_values"),
    "junctions": Section("junction_name", "junction_type", "junction_values"),
    "valves": Section("name", "type", "params"),
    "chambers": Section("name", "type", "values"),
    "closed_loop_blocks": Section("name", "closed_loop_type", "parameters"),
    COUPLINGS: Section("name", "type", "values"),
}


class BlockType(NamedTuple):
    """Parameter names are separated by spaces. A `waveform` is a list over the times ``t``."""

    section: str
    required: str = ""
    optional: str = ""
    waveform: str = ""
    is_terminal: bool = False  # whether it has one connection, and not one on each side

    @property
    def keys(self) -> list[str]:
        times = "t" if self.waveform else ""
        return f"{self.required} {self.waveform} {times} {self.optional}".split()


LOOP_FLAG = "closed_loop_outlet"
_VALVE_ENDS = "upstream_block", "downstream_block"
_VESSEL = BlockType("vessels", "R_poiseuille", "C L stenosis_coefficient")
_LOOP_CORONARY = BlockType(CONDITIONS, "Ra Ram Rv Ca Cim")
BLOCK_TYPES = {
    "FLOW": BlockType(CONDITIONS, waveform="Q", is_terminal=True),
    "PRESSURE": BlockType(CONDITIONS, waveform="P", is_terminal=True),
    "RESISTANCE": BlockType(CONDITIONS, "R Pd", is_terminal=True),
    "RCR": BlockType(CONDITIONS, "Rp C Rd", "Pd", is_terminal=True),
    "CORONARY": BlockType(CONDITIONS, "Ra1 Ra2 Rv1 Ca Cc P_v", LOOP_FLAG, "Pim", True),
    "CORONARY_VAR_RES": BlockType(
        CONDITIONS, "Ra1 Ra2_min Ra2_max Rv1 Ca Cc P_v T_vc T_vr", LOOP_FLAG, "Pim", True
    ),
    "ClosedLoopRCR": BlockType(CONDITIONS, "Rp C Rd", LOOP_FLAG),
    "ClosedLoopCoronaryLeft": _LOOP_CORONARY,
    "ClosedLoopCoronaryRight": _LOOP_CORONARY,
    "BloodVessel": _VESSEL,
    "BloodVesselCRL": _VESSEL,
    "BloodVesselRC": BlockType("vessels", "Rpd Cp"),
    "NORMAL_JUNCTION": BlockType("junctions"),
    "BloodVesselJunction": BlockType("junctions", "R_poiseuille L stenosis_coefficient"),
    "ValveTanh": BlockType("valves", "Rmax Rmin Steepness upstream_block downstream_block"),
    "PiecewiseValve": BlockType("valves", "Rmax Rmin upstream_block downstream_block"),
    "ChamberElastanceInductor": BlockType("chambers", "Impedance Emax Emin Vrd Vrs"),
    "ChamberElastanceInductorExponential": BlockType("chambers", "Impedance Emax Kxp Kxv Vaso"),
    "LinearElastanceChamber": BlockType("chambers", "Emax Epass Vrest"),
    "ChamberSphere": BlockType("chambers", "rho thick0 radius0 eta sigma_max alpha_max alpha_min"),
    "ClosedLoopHeartAndPulmonary": BlockType(
        "closed_loop_blocks",
        "Tsa tpwave Erv_s Elv_s iml imr Lra_v Rra_v Lrv_a Rrv_a Lla_v Rla_v Llv_a Rlv_ao Vrv_u "
        "Vlv_u Rpd Cp Cpa Kxp_ra Kxv_ra Kxp_la Kxv_la Emax_ra Emax_la Vaso_ra Vaso_la",
    ),
}


@dataclass
class Block:
    """One block. `entry` and `values` are parts of the model's content, not copies."""

    name: str
    section: str
    type: str
    entry: Content
    values: Content
    upstream: list[str] = field(default_factory=list)
    downstream: list[str] = field(default_factory=list)

    @property
    def inlet_nodes(self) -> list[str]:
        """The solver's node names: its variables are ``flow:NODE`` and ``pressure:NODE``."""
        return [f"{neighbour}:{self.name}" for neighbour in self.upstream]

    @property
    def outlet_nodes(self) -> list[str]:
        return [f"{self.name}:{neighbour}" for neighbour in self.downstream]

    @property
    def flow_nodes(self) -> list[str]:
        """The nodes whose flows sum to the block's: a condition's inlet, or else the outlets."""
        if self.section == CONDITIONS and self.upstream:
            return self.inlet_nodes
        return self.outlet_nodes

    @property
    def pressure_node(self) -> str:
        """The first flow node, or the inlet of a junction whose outlets differ in pressure."""
        return self.inlet_nodes[0] if self.type == "BloodVesselJunction" else self.flow_nodes[0]

    def get_steady_load(self) -> tuple[float, float] | None:
        """Return R and P₀ in mean pressure = P₀ + R × mean flow, for a compliant outlet."""
        values = self.values
        if self.type == "RCR":
            return values["Rp"] + values["Rd"], values.get("Pd", 0.0)
        if self.type == "CORONARY":
            return values["Ra1"] + values["Ra2"] + values["Rv1"], values["P_v"]
        return None

    def __str__(self) -> str:
        return f"{self.type} block {self.name!r}"


class Parameter(NamedTuple):
    """The value ``container[key]``. With `times`, it is a waveform."""

    container: Any
    key: str | int
    times: Sequence[float] | None = None

    def get_mean(self) -> float:
        value = self.container[self.key]
        if self.times is None or len(value) == 1:
            return float(np.mean(value))
        return float(np.trapezoid(value, self.times) / np.ptp(self.times))


@dataclass(frozen=True)
class SolverModel:
    """A valid model. `parse` makes one.

    Attributes:
        content: The solver's input.
        blocks: By name, with the junctions that the solver adds to a closed loop.
        connections: Each (upstream, downstream) pair, in the solver's order.
    """

    content: Content
    blocks: dict[str, Block]
    connections: list[tuple[str, str]]

    @classmethod
    def parse(cls, model: FilePath | Mapping[str, Any]) -> Self:
        """Read and validate a model, and put its times in the form that the solver needs."""
        content = read_model(model)
        try:
            _check_settings(content)
            self = cls._from_content(content)
            for block in self.blocks.values():
                _check_block(block)
                _check_connections(block, self.blocks)
            align_periods(content)
        except BayesCardioError as error:
            source = f" {model}" if isinstance(model, str | PathLike) else ""
            raise BayesCardioError(f"svZeroDSolver cannot run the model{source}: {error}") from None
        return self

    @classmethod
    def _from_content(cls, content: Content) -> Self:
        blocks = _index_blocks(content)
        connections = list(_list_connections(blocks))
        for upstream, downstream in connections:
            for name, neighbour in ((upstream, downstream), (downstream, upstream)):
                require(
                    isinstance(name, str) and name in blocks,
                    f"{neighbour!r} is connected to {name!r}, which is not a block of the model.",
                )
            blocks[upstream].downstream.append(downstream)
            blocks[downstream].upstream.append(upstream)
        return cls(content, blocks, connections)

    @cached_property
    def nodes(self) -> list[str]:
        return [f"{upstream}:{downstream}" for upstream, downstream in self.connections]

    @property
    def step_count(self) -> int:
        """The time steps of one cycle."""
        return self.content[SETTINGS][POINT_COUNT] - 1

    @property
    def inlets(self) -> list[str]:
        """The boundary conditions at which the network starts."""
        return [name for name, _ in self.connections if not self.blocks[name].upstream]

    @property
    def outlets(self) -> list[str]:
        """The boundary conditions that the network feeds, also within a closed loop."""
        conditions = (block for block in self.blocks.values() if block.section == CONDITIONS)
        return [block.name for block in conditions if block.upstream]

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """Named ``block.key``, or ``junction.outlet.key`` for a junction's value at one outlet."""
        parameters = {}
        for name, block in self.blocks.items():
            for key, value in block.values.items():
                if key == "t" or is_comment(key):
                    continue
                if _is_number(value):
                    parameters[f"{name}.{key}"] = Parameter(block.values, key)
                elif isinstance(value, list) and block.section == "junctions":
                    for index, outlet in enumerate(block.downstream):
                        parameters[f"{name}.{outlet}.{key}"] = Parameter(value, index)
                elif isinstance(value, list) and "t" in block.values:
                    parameters[f"{name}.{key}"] = Parameter(block.values, key, block.values["t"])
        return parameters

    def replace_parameters(self, values: Mapping[str, float]) -> Self:
        """Return a copy with these `parameters`. A waveform is scaled to have that mean."""
        model = self._from_content(copy.deepcopy(self.content))
        for name, value in values.items():
            parameter = model.parameters[name]
            current = parameter.container[parameter.key]
            if np.ptp(current) == 0:
                replacement = np.full(np.shape(current), float(value))
            else:
                mean = parameter.get_mean()
                require(
                    abs(mean) > RELATIVE_EPSILON * np.ptp(current),
                    f"{name} has a mean of 0, so it cannot be scaled to {value:g}. Leave it out.",
                )
                replacement = np.multiply(current, value / mean)
            parameter.container[parameter.key] = replacement.tolist()
        return model

    def replace_settings(self, settings: Mapping[str, Any]) -> Content:
        """Return the content with these ``simulation_parameters`` changed."""
        return self.content | {SETTINGS: self.content[SETTINGS] | settings}


def read_model(model: FilePath | Mapping[str, Any]) -> Content:
    """Return a copy of svZeroDSolver's input, from its JSON file or its dict, unchecked."""
    source = str(model) if isinstance(model, str | PathLike) else "The model"
    try:
        if isinstance(model, str | PathLike):
            content = json.loads(expand_path(model).read_bytes())
        else:
            content = json.loads(json.dumps(model, default=methodcaller("tolist")))
        require(isinstance(content, dict), "it holds no object")
    except (AttributeError, OSError, ValueError) as error:
        raise BayesCardioError(
            f"{source} cannot be read: {error}. Give svZeroDSolver's JSON input."
        ) from error
    return content


def list_blocks(content: Mapping[str, Any], section: str) -> list[Block]:
    """Return the blocks of one section, without their connections."""
    keys = SECTIONS[section]
    entries = content.get(section, [])
    require(
        isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries),
        f"{section} must be a list of objects; got {entries!r:.60}.",
    )
    blocks = []
    for index, entry in enumerate(entries):
        name = HEART if section == "closed_loop_blocks" else entry.get(keys.name)
        require(isinstance(name, str), f"{section}[{index}] has no text as its {keys.name}.")
        block_type = entry.get(keys.type)
        require(isinstance(block_type, str), f"block {name!r} has no text as its {keys.type}.")
        values = entry.get(keys.values, {} if section == "junctions" else None)
        require(isinstance(values, dict), f"block {name!r} has no object {keys.values}.")
        role = CONDITIONS if section == COUPLINGS else section
        blocks.append(Block(str(name), role, str(block_type), entry, values))
    return blocks


def list_vessel_ends(content: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """Return the vessel that each boundary condition is attached to, and its end: in or out."""
    return {
        condition: (vessel.get("vessel_name"), side.removesuffix("let"))
        for vessel in content.get("vessels", [])
        for side, condition in vessel.get(CONDITIONS, {}).items()
        if not is_comment(side)
    }


def select_inflows(content: Mapping[str, Any], faces: Sequence[str]) -> list[str]:
    """Return the names of the prescribed inflows, if all of them are among `faces`."""
    ends = list_vessel_ends(content)
    inflows = [
        block.name
        for block in list_blocks(content, CONDITIONS)
        if block.type == "FLOW" and ends.get(block.name, ("", "in"))[1] == "in"
    ]
    return inflows if set(inflows) <= set(faces) else []


def list_coupling_blocks(content: Mapping[str, Any]) -> list[str]:
    """Return the names of the blocks that a 3D solver drives."""
    return [block["name"] for block in content.get(COUPLINGS, [])]


def is_comment(key: str) -> bool:
    """Whether `key` starts with an underscore, which marks a comment in the JSON."""
    return key.startswith("_")


def is_whole_model(content: Mapping[str, Any]) -> bool:
    """Whether `content` has a network, and not only boundary conditions."""
    return "vessels" in content


def get_period(content: Mapping[str, Any]) -> float:
    """Return the period that the solver takes: 1 unless the model defines one."""
    return next(iter(_list_periods(content).values()), 1.0)


def align_periods(content: Content) -> None:
    """Start every waveform at time 0, and make periods that differ by rounding equal, in place."""
    periods = _list_periods(content)
    period = get_period(content)
    for source, source_period in periods.items():
        require(
            abs(source_period / period - 1) <= PERIOD_TOLERANCE,
            f"the period of {source} is {source_period:g}, and that of {next(iter(periods))} is "
            f"{period:g}. Give them one period.",
        )
    for block, key in _list_waveforms(content):
        time, values = wrap_waveform(np.array(block.values["t"]), np.array(block.values[key]))
        if block.values["t"][0] != 0 or time[-1] != period:
            time = np.append(time[:-1] * (period / time[-1]), period)
            block.values |= {"t": time.tolist(), key: values.tolist()}
    set_declared_period(content, period)


def set_declared_period(content: Content, period: float) -> None:
    """Replace the period in the settings, if they declare one."""
    if content.get(SETTINGS, {}).get("cardiac_period", -1) > 0:
        content[SETTINGS]["cardiac_period"] = period


def wrap_waveform(time: Array, values: Array) -> tuple[Array, Array]:
    """Return the same periodic function over times from 0, as the solver reads them."""
    period = time[-1] - time[0]
    if abs(time[0] / period - round(time[0] / period)) < RELATIVE_EPSILON:
        return time - time[0], values
    # The last point stays just before the first, as their values may differ.
    phase = np.append(time[:-1], time[-1] - RELATIVE_EPSILON * period) % period
    wrapped = np.unique([0.0, *phase, period])
    return wrapped, np.interp(wrapped, phase, values, period=period)


def create_block(section: str, name: str, block_type: str, values: Mapping[str, Any]) -> Content:
    """Create an entry of `section`, with that section's keys."""
    return dict(zip(SECTIONS[section], (name, block_type, values), strict=True))


def create_vessel(index: int, values: Mapping[str, float]) -> Content:
    """Create a BloodVessel entry whose ``vessel_id`` is `index`."""
    block = create_block("vessels", f"branch{index}_seg0", "BloodVessel", values)
    return {"vessel_id": index, "vessel_length": 1.0, **block}


def create_junction(index: int, upstream: Sequence[int], downstream: Sequence[int]) -> Content:
    """Create a NORMAL_JUNCTION entry. `upstream` and `downstream` list ``vessel_id`` values."""
    return {
        "junction_name": f"J{index}",
        "junction_type": "NORMAL_JUNCTION",
        "inlet_vessels": upstream,
        "outlet_vessels": downstream,
    }


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and isfinite(value)


def _is_number_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_number, value))


def _list_waveforms(content: Mapping[str, Any]) -> Iterator[tuple[Block, str]]:
    """Yield each condition that defines a period, with its waveform's key.

    A waveform of one point is a constant, and defines none.
    """
    for block in [*list_blocks(content, CONDITIONS), *list_blocks(content, COUPLINGS)]:
        key = BLOCK_TYPES[block.type].waveform if block.type in BLOCK_TYPES else ""
        if np.size(block.values.get(key, 0)) > 1:
            yield block, key


def _list_periods(content: Mapping[str, Any]) -> dict[str, float]:
    hearts = list_blocks(content, "closed_loop_blocks")
    periods = {block.name: block.entry["cardiac_cycle_period"] for block in hearts}
    for block, _ in _list_waveforms(content):
        periods[block.name] = block.values["t"][-1] - block.values["t"][0]
    if (period := content.get(SETTINGS, {}).get("cardiac_period", -1)) > 0:
        periods["cardiac_period"] = period
    return periods


def _check_settings(content: Content) -> None:
    settings = content.get(SETTINGS)
    if not isinstance(settings, dict):
        raise BayesCardioError(f"it has no object {SETTINGS}.")
    require(
        not settings.get("coupled_simulation"),
        "it is coupled to a 3D solver. Give a model with its own inflow.",
    )
    require(POINT_COUNT in settings, f"{SETTINGS} has no {POINT_COUNT}.")
    minima = {
        POINT_COUNT: 2,
        CYCLE_COUNT: 1,
        "output_interval": 1,
        "maximum_nonlinear_iterations": 1,
    }
    for key in minima.keys() & settings.keys():
        value = settings[key]
        require(
            _is_number(value) and value == int(value) and minima[key] <= value < 2**31,
            f"{key} must be a whole number from {minima[key]} up; got {value!r}.",
        )
        settings[key] = int(value)
    period = settings.get("cardiac_period", -1)  # the solver's value for none
    require(_is_number(period) and period, f"cardiac_period must be positive; got {period!r}.")
    content.setdefault(CONDITIONS, [])


def _index_blocks(content: Content) -> dict[str, Block]:
    blocks = [block for section in SECTIONS for block in list_blocks(content, section)]
    require(blocks, "it has no vessels or other blocks.")
    if any(block.section == "closed_loop_blocks" for block in blocks):
        for name in (HEART_INLET, HEART_OUTLET):
            blocks.append(Block(name, "junctions", "NORMAL_JUNCTION", {}, {}))
    for name, count in Counter(block.name for block in blocks).items():
        require(count == 1, f"{count} blocks are named {name!r}. Give each its own name.")
    return {block.name: block for block in blocks}


def _list_connections(blocks: Mapping[str, Block]) -> Iterator[tuple[Any, Any]]:
    def select_blocks(section: str) -> list[Block]:
        return [block for block in blocks.values() if block.section == section and block.entry]

    names_by_id: dict[int, str] = {}
    for vessel in select_blocks("vessels"):
        vessel_id = vessel.entry.get("vessel_id")
        ends = vessel.entry.get(CONDITIONS, {})
        require(_is_number(vessel_id), f"{vessel} has no number as its vessel_id.")
        first_name = names_by_id.setdefault(int(vessel_id), vessel.name)  # type: ignore[arg-type]
        require(
            first_name == vessel.name, f"{vessel} has the vessel_id of {first_name!r}, {vessel_id}."
        )
        require(isinstance(ends, dict), f"the {CONDITIONS} of {vessel} must be an object.")
        if "inlet" in ends:
            yield ends["inlet"], vessel.name
        if "outlet" in ends:
            yield vessel.name, ends["outlet"]
    for coupling in select_blocks(CONDITIONS):
        if "connected_block" in coupling.entry:
            yield from _connect_coupling(coupling)
    for junction in select_blocks("junctions"):
        upstream = _get_neighbours(junction, "inlet", names_by_id)
        downstream = _get_neighbours(junction, "outlet", names_by_id)
        yield from ((name, junction.name) for name in upstream)
        yield from ((junction.name, name) for name in downstream)
    for heart in select_blocks("closed_loop_blocks"):
        yield HEART_INLET, HEART
        for block in select_blocks(CONDITIONS):
            is_loop_rcr = block.type == "ClosedLoopRCR" and block.values.get(LOOP_FLAG) is True
            if is_loop_rcr or BLOCK_TYPES.get(block.type) is _LOOP_CORONARY:
                yield block.name, HEART_INLET
        yield HEART, HEART_OUTLET
        outlets = heart.entry.get("outlet_blocks")
        require(isinstance(outlets, list), f"{heart} has no list outlet_blocks.")
        yield from ((HEART_OUTLET, name) for name in outlets or ())
    for valve in select_blocks("valves"):
        upstream_block, downstream_block = map(valve.values.get, _VALVE_ENDS)
        yield upstream_block, valve.name
        yield valve.name, downstream_block


def _connect_coupling(coupling: Block) -> Iterator[tuple[Any, Any]]:
    location = coupling.entry.get("location")
    neighbour = coupling.entry["connected_block"]
    require(coupling.entry.get("periodic", True), f"{coupling} is not periodic.")
    require(location in ("inlet", "outlet"), f"the location of {coupling} must be inlet or outlet.")
    if location == "inlet":
        yield coupling.name, neighbour
    elif neighbour != "ClosedLoopHeartAndPulmonary":  # whose outlet_blocks list the coupling
        yield neighbour, coupling.name


def _get_neighbours(junction: Block, side: str, names_by_id: Mapping[int, str]) -> list[Any]:
    has_ids = {"inlet_vessels", "outlet_vessels"} <= junction.entry.keys()
    items = junction.entry.get(f"{side}_vessels" if has_ids else f"{side}_blocks")
    if not isinstance(items, list):
        raise BayesCardioError(
            f"{junction} needs the lists inlet_vessels and outlet_vessels, or inlet_blocks and "
            "outlet_blocks."
        )
    if not has_ids:
        return items
    for vessel_id in items:
        require(
            _is_number(vessel_id) and vessel_id in names_by_id,
            f"{junction} lists the vessel_id {vessel_id!r}, which no vessel has.",
        )
    return [names_by_id[vessel_id] for vessel_id in items]


@cache
def _get_installed_version() -> str:
    try:
        return version("svzerod")
    except PackageNotFoundError:
        return SOLVER_VERSION


def _check_block(block: Block) -> None:
    """Check a block's type and parameters."""
    require(
        block.type != "resistive_junction",
        f"version {SOLVER_VERSION} reads past the parameters of the {block}. Use a "
        "BloodVesselJunction.",
    )
    # Another version of the solver may have more types and parameters.
    is_other_version = _get_installed_version() != SOLVER_VERSION
    block_type = BLOCK_TYPES.get(block.type)
    if block_type is None and is_other_version:
        return
    if block_type is None or block_type.section != block.section:
        raise BayesCardioError(_format_unknown_type(block))
    values = block.values
    unknown_keys = [key for key in values if key not in block_type.keys and not is_comment(key)]
    require(
        is_other_version or not unknown_keys,
        f"{block} has no parameter {format_list(unknown_keys)} in version {SOLVER_VERSION}. It "
        f"takes {format_list(block_type.keys)}.",
    )
    for key in block_type.keys:
        require(key in values or key in block_type.optional.split(), f"{block} lacks {key!r}.")
        if key in values and key not in (LOOP_FLAG, *_VALVE_ENDS):
            _check_parameter(block, key, is_waveform=key in (block_type.waveform, "t"))
    if block_type.waveform:
        _check_waveform_times(block, block_type.waveform)
    if block.type == "ClosedLoopRCR":  # the solver reads it without checking that it is there
        values.setdefault(LOOP_FLAG, False)
    if block.section == "closed_loop_blocks":
        period = block.entry.get("cardiac_cycle_period")
        require(
            _is_number(period) and period > 0,  # type: ignore[operator]
            f"cardiac_cycle_period of {block} must be positive; got {period!r}.",
        )


def _format_unknown_type(block: Block) -> str:
    known_types = [name for name, item in BLOCK_TYPES.items() if item.section == block.section]
    by_upper_case = {name.upper(): name for name in known_types}
    matches = get_close_matches(block.type.upper(), by_upper_case, 1, MIN_SUGGESTION_SIMILARITY)
    suggestion = f" Did you mean {by_upper_case[matches[0]]!r}?" if matches else ""
    return (
        f"the installed solver, version {_get_installed_version()}, has no type "
        f"{block.type!r} for block {block.name!r}.{suggestion} A model from a newer version "
        f"needs that version. The types of {block.section} are {format_list(known_types)}."
    )


def _check_parameter(block: Block, key: str, *, is_waveform: bool) -> None:
    value = block.values[key]
    if is_waveform:
        is_valid = _is_number_list(value)
        expected = "a list of finite numbers"
    elif block.section == "junctions":
        is_valid = _is_number_list(value) and len(value) == len(block.downstream)
        expected = f"a list with a number for each of its {len(block.downstream)} outlets"
    else:
        is_valid = _is_number(value)
        expected = "one finite number"
    require(is_valid, f"{key} of {block} must be {expected}; got {value!r:.60}.")


def _check_waveform_times(block: Block, key: str) -> None:
    samples = block.values[key]
    if len(samples) == 1:  # a constant
        return
    times = block.values["t"]
    require(
        len(times) == len(samples),
        f"{block} has {len(times)} times in t and {len(samples)} values in {key}. "
        "Give one time for each value.",
    )
    intervals = np.diff(times)
    require(intervals.min() >= 0 and intervals.any(), f"the times t of {block} must increase.")


def _check_connections(block: Block, blocks: Mapping[str, Block]) -> None:
    counts = len(block.upstream), len(block.downstream)
    block_type = BLOCK_TYPES.get(block.type)
    require(
        any(counts),
        f"{block} is not connected to any other block. Connect it, or remove it.",
    )
    if block.section == "junctions":
        is_single = block.type == "BloodVesselJunction"
        is_valid = min(counts) >= 1 and (counts[0] == 1 or not is_single)
        expected = f"{'one' if is_single else 'at least one'} upstream and at least one downstream"
    elif block_type is None and block.section == CONDITIONS:
        is_valid = max(counts) == 1
        expected = "at most one on each side"
    elif block_type and block_type.is_terminal:
        is_valid = sum(counts) == 1
        expected = "exactly one connection"
    else:
        is_valid = counts == (1, 1)
        expected = "one on each side"
    neighbours = [*block.upstream, *block.downstream]
    require(
        is_valid and len(set(block.downstream)) == counts[1] and block.name not in neighbours,
        f"{block} has {format_list(block.upstream) or 'nothing'} upstream and "
        f"{format_list(block.downstream) or 'nothing'} downstream, and needs {expected}.",
    )
    require(
        block_type is not _LOOP_CORONARY or HEART in blocks,
        f"{block} needs a ClosedLoopHeartAndPulmonary block.",
    )
