"""One reader for each file format of pressures and flows.

`read_recording` and `read_history` detect the format. The readers follow in this order:

- Tables with named columns: SimVascular's ``all_results-*.txt``, and users' own tables.
- svSolver: ``QGeneral`` and ``Q_svZeroD``; ``QHistRCR.dat`` and ``FlowHist.dat``.
- svMultiPhysics and svFSI: ``B_NS_*`` and ``svZeroD_data``.
- svZeroDSolver: the long-form CSV, by variable or by vessel.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from bayes_cardio import tables
from bayes_cardio._utils.arrays import Array
from bayes_cardio.errors import BayesCardioError, require, warn
from bayes_cardio.findings import FindingType, Severity
from bayes_cardio.flow.recording import (
    History,
    Recording,
    drop_truncated_line,
    select_current_rows_by_step,
)
from bayes_cardio.flow.schema import Content, list_coupling_blocks, list_vessel_ends
from bayes_cardio.io.files import FilePath
from bayes_cardio.tables.columns import is_number
from bayes_cardio.tables.files import parse_lines
from bayes_cardio.tables.lines import Lines, read_lines

# The columns of svZeroDSolver's two layouts, after "name" and "time".
VARIABLE_COLUMNS = ["y"]
VESSEL_COLUMNS = ["flow_in", "flow_out", "pressure_in", "pressure_out"]

# These limits and tolerances are heuristics that were not fitted.
MAX_HEADER_LINES = 30  # that are searched for the marker of a format
MAX_SNAPSHOT_LINES = 2000  # a longer ``Q_svZeroD`` is taken to be a history
# For inferring a tree of vessels from svZeroDSolver's results:
FLOW_TOLERANCE = 1e-5  # at one junction, relative to the largest flow
TOTAL_FLOW_TOLERANCE = 1e-4  # over all junctions, relative to the largest flow
PRESSURE_TOLERANCE = 1e-7  # between two joined ends, relative to the largest pressure
MIN_ROOT_FLOW = 0.9  # of the root vessel, relative to the largest mean flow
NNLS_ITERATIONS_PER_TERM = 100

_UNIT_SUFFIX = re.compile(r"\s*[\[(][^\[(]*[\])]$")
_KNOWN_UNIT = re.compile(r"mmhg|cmh2o|k?pa|dyncm2|(?:m?l|m?m[3³])(?:s|min)")
_CLOCK_COLUMN = re.compile(
    r"(?i)(?P<time>t|time(?:[_ ](?:s|ms|sec))?)|(?P<solver_step>(?:time[_ ]?)?step)"
)
_QUANTITY_PATTERNS = {"pressure": "pressure|press|p", "flow": "flow[_ ]?rate|flow|q"}
_COLUMN_TEMPLATES = (
    r"(?i:{})(?:[_:.\s-]+(.+))?",  # P_inlet
    r"(?i:{})(\d.*|(?i:in|out)(?i:let|flow)?[_\d]*)",  # P1 or Pin
    r"(.+?)[_:.\s-]+(?i:{})",  # inlet_pressure
)
_COUPLING_HEADER = re.compile(r"\s*\d+\s+\S*(?:flow|pressure):")
_BOUNDARY_CONDITION = re.compile(r"rcr|resist|coronary|inflow|ground|(?<![a-z])bc(?![a-z])", re.I)

MULTIPLE_RUNS = FindingType(
    "multiple_runs_in_file",
    Severity.WARNING,
    "{path} holds {run_count} runs. The last, from line {line}, was read; "
    "`read(path, run=0)` reads the first.",
)

type VesselEnds = dict[str, tuple[str, str]]  # face -> (vessel, "in" or "out")


def read_recording(path: FilePath, model: Content | None, run: int | None) -> Recording:
    """Read a file that holds both pressures and flows. The arguments are those of `flow.read`."""
    lines = read_lines(path)
    if _is_svmultiphysics_coupling(lines):
        return _read_svmultiphysics_coupling(drop_truncated_line(lines, path), path, model, run)
    _reject_svmultiphysics_snapshot(lines, path)
    table = parse_lines(lines, path)
    if _is_svzerod_table(table, VARIABLE_COLUMNS):
        return _read_svzerod_by_variable(table)
    if _is_svzerod_table(table, VESSEL_COLUMNS):
        return _read_svzerod_by_vessel(table, model)
    return _read_table_recording(table)


def read_history(path: FilePath) -> History:
    """Read a file that holds either pressures or flows."""
    lines = read_lines(path)
    _reject_svmultiphysics_snapshot(lines, path)
    if _is_svsolver_hist(lines, path):
        return _read_svsolver_hist(lines, path)
    lines = drop_truncated_line(lines, path)
    if _is_svmultiphysics_integrals(lines):
        return _read_svmultiphysics_integrals(lines, path)
    table = parse_lines(lines, path)
    if table.attrs["header"]:
        history = _read_table_history(table)
    else:
        history = _read_svsolver_general(table, path)
    require(len(history.values), f"{path} has a header but no steps. Check that the run started.")
    return history


def drop_svfsi_areas(pressure: History, flow: History) -> tuple[History, History]:
    """Drop the face areas, which are the first row of both of svFSI's ``B_NS_*`` files."""
    areas = pressure.values.iloc[0]
    has_areas = (areas > 0).all() and areas.to_dict() == flow.values.iloc[0].to_dict()
    if not has_areas:
        return pressure, flow
    return (
        History(pressure.values.iloc[1:], has_walls=True),
        History(flow.values.iloc[1:], has_walls=True),
    )


# Tables with named columns


def _read_table_history(table: pd.DataFrame) -> History:
    """Read one quantity: a column for each face, and optionally a step and a time."""
    source = table.attrs["source"]
    table, clocks = _extract_clocks(table)
    columns = [
        name
        for name in tables.numeric_columns(table)
        if not _CLOCK_COLUMN.fullmatch(_strip_unit(name))
    ]
    require(columns, f"{source} has no numeric column for any face. Add one for each face.")
    _check_common_unit(columns, source)
    faces = [_strip_unit(name) for name in columns]
    labels = [label for label in map(_parse_column_name, columns) if label]
    if len(labels) == len(columns) and len({quantity for quantity, _ in labels}) == 1:
        faces = [face for _, face in labels]
    require(
        len(set(faces)) == len(faces),
        f"{source} has more than one column for a face. Keep one for each.",
    )
    values = _parse_columns(table, dict(zip(faces, columns, strict=True)))
    return History(values, clocks, is_outward=False, has_walls=True)


def _read_table_recording(table: pd.DataFrame) -> Recording:
    """Read a pressure and a flow column for each face, such as ``P_inlet`` and ``Q_inlet``."""
    source = table.attrs["source"]
    table, clocks = _extract_clocks(table)
    faces, columns = _group_columns(table.columns, source)
    require(
        all(columns.values()),
        f"{source} does not hold both pressures and flows. Pass the pressure file and the flow "
        "file, or one table with a header that names columns like P_inlet and Q_inlet.",
    )
    for quantity, column_by_face in columns.items():
        _check_common_unit(column_by_face.values(), source)
        for face in faces:
            require(
                face in column_by_face,
                f"{source} has no {quantity} column for face {face!r}. "
                "Add it, or remove that face's other column.",
            )
    pressure = _parse_columns(table, {face: columns["pressure"][face] for face in faces})
    flow = _parse_columns(table, {face: columns["flow"][face] for face in faces})
    return Recording(pressure, flow, clocks, is_outward=False, has_walls=True)


def _group_columns(
    names: Iterable[str], source: str
) -> tuple[list[str], dict[str, dict[str, str]]]:
    """Return the faces, and the column names by quantity and face. Letter case is ignored."""
    columns: dict[str, dict[str, str]] = {"pressure": {}, "flow": {}}
    first_spellings: dict[str, str] = {}
    for name in names:
        label = _parse_column_name(name)
        if label is None:
            continue
        quantity, face = label
        face = first_spellings.setdefault(face.casefold(), face)
        require(
            face not in columns[quantity],
            f"{source} has two {quantity} columns for face {face!r}. Remove one.",
        )
        columns[quantity][face] = name
    return list(first_spellings.values()), columns


def _parse_columns(table: pd.DataFrame, columns: dict[str, str]) -> pd.DataFrame:
    """Parse and rename numeric columns. `columns` maps each new name to its name in `table`."""
    return tables.numbers(table, columns.values()).set_axis(list(columns), axis="columns")


def _parse_column_name(name: str) -> tuple[str, str] | None:
    """Return the quantity and the face in a column's name, or None if it has no quantity."""
    for template in _COLUMN_TEMPLATES:
        for quantity, pattern in _QUANTITY_PATTERNS.items():
            if match := re.fullmatch(template.format(pattern), _strip_unit(name)):
                return quantity, match[1] or "1"
    return None


def _strip_unit(name: str) -> str:
    """Remove the unit in brackets from a column's name."""
    return _UNIT_SUFFIX.sub("", name) or name


def _parse_unit(name: str) -> str | None:
    """Return the unit of pressure or flow in a column's name, in a normalised spelling."""
    unit = re.sub(r"[\W_]", "", name.removeprefix(_strip_unit(name)).lower())
    unit = re.sub("cm[3³]|cc", "ml", unit)
    unit = unit.replace("²", "2").replace("sec", "s").replace("dyne", "dyn")
    return unit if _KNOWN_UNIT.fullmatch(unit) else None


def _check_common_unit(names: Iterable[str], source: str) -> None:
    name_by_unit = {_parse_unit(name): name for name in names}
    name_by_unit.pop(None, None)
    require(
        len(name_by_unit) < 2,
        f"{source} mixes units, in {' and '.join(map(repr, name_by_unit.values()))}. "
        "Convert its columns to one unit.",
    )


def _extract_clocks(table: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, Array]]:
    """Return the table in step order, and its times and step numbers, where it has them."""
    columns: dict[str, str] = {}
    for name in table:
        if match := _CLOCK_COLUMN.fullmatch(_strip_unit(name)):
            columns.setdefault(str(match.lastgroup), name)
    if "solver_step" in columns and not is_number(str(table[columns["solver_step"]].iloc[0])):
        del columns["solver_step"]
    clocks = _parse_columns(table, columns)
    if "solver_step" in columns and _is_sorted_as_text(clocks["solver_step"]):
        clocks = clocks.sort_values("solver_step")
        table = table.loc[clocks.index]
    for clock, name in columns.items():
        decreasing_rows = np.flatnonzero(np.diff(clocks[clock]) < 0) + 1
        if decreasing_rows.size:
            raise BayesCardioError(
                f"{table.attrs['source']}, line {table.index[decreasing_rows[0]]}: {name!r} "
                "decreases. Keep one run in the file, in order."
            )
    return table, {clock: clocks[clock].to_numpy() for clock in columns}


def _is_sorted_as_text(steps: pd.Series) -> bool:
    """Whether `steps` are in text order only, as SimVascular puts step 100000 after 10000."""
    return not steps.is_monotonic_increasing and any(
        steps.map(template.format).is_monotonic_increasing for template in ("{:05.0f}", "{:.0f}")
    )


# svSolver


def _read_svsolver_general(table: pd.DataFrame, path: FilePath) -> History:
    """Read a ``*General`` or ``*_svZeroD`` file: a row of surface ids, then a row for each step."""
    ids = tables.numbers(table.iloc[:1], table.columns).to_numpy()[0]
    require(
        (ids % 1 == 0).all() and (ids >= 0).all() and len(set(ids)) == len(ids),
        f"{path}, line {table.index[0]} is not a row of distinct surface ids. "
        "Put the faces' ids or names above the first step.",
    )
    faces = [f"{surface_id:.0f}" for surface_id in ids]
    values = tables.numbers(table.iloc[1:].set_axis(faces, axis="columns"), faces)
    is_header = (values.to_numpy() == ids).all(axis=1)  # concatenated files repeat it
    if len(faces) > 1 and is_header.any():
        values = values[~is_header]
    return History(values, has_unnumbered_restarts=True, solver="svSolver")


def _is_svsolver_hist(lines: Lines, path: FilePath) -> bool:
    """Whether the first line is the number of steps, and not the id of a single face."""
    if len(lines) < 2:
        return False
    header, first_row = islice(lines.values(), 2)
    file_name = Path(path).name.lower()
    if not header.strip().isdecimal() or "general" in file_name or "svzerod" in file_name:
        return False
    return "hist" in file_name or len(first_row.split()) > 1 or int(header) == len(lines) - 1


def _read_svsolver_hist(lines: Lines, path: FilePath) -> History:
    """Read a ``*Hist*`` file: the number of steps, then rows that may wrap. Faces count from 1."""
    (header_number, header), *body = lines.items()
    step_count = int(header)
    line_ends = np.cumsum([len(line.split()) for _, line in body])
    value_count = line_ends[-1]
    face_count = value_count // max(step_count, 1)
    require(
        face_count
        and face_count * step_count == value_count
        and np.isin(face_count * np.arange(1, step_count), line_ends).all(),
        f"{path}, line {header_number} declares {step_count} steps, but its {value_count} values "
        "do not form that many rows. Use the file of an earlier step, which the run finished "
        "writing.",
    )
    lines_per_row = len(body) // step_count
    rows = {}
    for start in range(0, len(body), lines_per_row):
        row_lines = body[start : start + lines_per_row]
        first_number = row_lines[0][0]
        rows[first_number] = " ".join(line.strip() for _, line in row_lines)
    table = parse_lines(rows, path)
    faces = [str(face) for face in range(1, table.shape[1] + 1)]
    return History(tables.numbers(table.set_axis(faces, axis="columns"), faces), solver="svSolver")


# svMultiPhysics


def _reject_svmultiphysics_snapshot(lines: Lines, path: FilePath) -> None:
    """Reject svMultiPhysics's ``Q_svZeroD``: unlike svSolver's, it is n indices and n values."""
    if "svzerod" not in Path(path).name.lower() or len(lines) > MAX_SNAPSHOT_LINES:
        return
    cells = " ".join(lines.values()).split()
    indices = cells[: len(cells) // 2]
    if len(cells) % 2 == 0 and all(map(str.isdecimal, indices)):
        raise BayesCardioError(
            f"{path} holds one step only, as svMultiPhysics overwrites it at each step. Read "
            "B_NS_Pressure_average.txt with B_NS_Velocity_flux.txt, or svZeroD_data."
        )


def _is_svmultiphysics_integrals(lines: Lines) -> bool:
    return any(line.startswith("face areas") for line in islice(lines.values(), MAX_HEADER_LINES))


def _read_svmultiphysics_integrals(lines: Lines, path: FilePath) -> History:
    """Read a ``B_NS_*`` file: comments, face areas, and a table that a restart appends to."""
    areas_number = next(number for number, line in lines.items() if line.startswith("face areas"))
    rows = lines.copy()
    del rows[areas_number]
    table = parse_lines(rows, path)
    is_current = select_current_rows_by_step(tables.numbers(table, ["step"])["step"].to_numpy())
    if not is_current.all():
        table = table[is_current]
    return replace(_read_table_history(table), is_outward=True)


def _is_svmultiphysics_coupling(lines: Lines) -> bool:
    return any(map(_COUPLING_HEADER.match, islice(lines.values(), MAX_HEADER_LINES)))


def _read_svmultiphysics_coupling(
    lines: Lines, path: FilePath, model: Content | None, run: int | None
) -> Recording:
    """Read ``svZeroD_data``: a count and the variables' names, then a row for each time.

    Each rerun appends another such table.
    """
    starts = [number for number, line in lines.items() if _COUPLING_HEADER.match(line)]
    require(
        run is None or -len(starts) <= run < len(starts),
        f"{path} holds {len(starts)} runs, so there is no run={run}. Count from 0.",
    )
    start = starts[-1 if run is None else run]
    if run is None and len(starts) > 1:
        warn(MULTIPLE_RUNS.create(path=str(path), run_count=len(starts), line=start))
    stop = min((number for number in starts if number > start), default=max(lines) + 1)
    rows = {number: line for number, line in lines.items() if start <= number < stop}
    rows[start] = re.sub(r"\d+", "time", rows[start], count=1)  # the count heads the time column
    table = parse_lines(rows, path)
    return _read_block_faces(table, _find_coupling_blocks(table, model), is_coupled=True)


def _find_coupling_blocks(table: pd.DataFrame, model: Content | None) -> list[str]:
    """Find the blocks of the 3D model's faces: terminal blocks other than boundary conditions."""
    terminals = _list_terminal_blocks(table.columns)
    if model is not None:
        declared_blocks = set(list_coupling_blocks(model))
        return [block for block in terminals if block in declared_blocks]
    blocks = [block for block in terminals if "coupl" in block.lower()]
    if not blocks:
        blocks = [block for block in terminals if not _BOUNDARY_CONDITION.search(block)]
    # Of two blocks joined only to each other, one is a face and one its boundary condition.
    pairs = [pair for pair in _list_connections(table.columns) if set(pair) <= set(terminals)]
    require(
        blocks and all((first in blocks) != (second in blocks) for first, second in pairs),
        f"{table.attrs['source']} does not show which of {', '.join(terminals)} are faces of the "
        "3D model. Pass the 0D model's JSON file as the second path.",
    )
    return blocks


# svZeroDSolver


def _is_svzerod_table(table: pd.DataFrame, value_columns: list[str]) -> bool:
    return {"name", "time", *value_columns} <= set(table.columns)


def _read_svzerod_by_variable(table: pd.DataFrame) -> Recording:
    """Read variables named ``flow:A:B``. The faces are the network's terminal blocks."""
    wide_table = _pivot_svzerod_table(table, VARIABLE_COLUMNS)["y"].reset_index()
    wide_table.attrs = table.attrs
    blocks = _list_terminal_blocks(wide_table.columns)
    return _read_block_faces(wide_table, blocks, is_coupled=False)


def _read_svzerod_by_vessel(table: pd.DataFrame, model: Content | None) -> Recording:
    """Read both ends of every vessel. The faces come from `model`, or else from the flows."""
    source = table.attrs["source"]
    wide_table = _pivot_svzerod_table(table, VESSEL_COLUMNS)
    ends = _infer_vessel_ends(wide_table, source) if model is None else list_vessel_ends(model)
    require(
        ends and all(vessel in wide_table["flow_in"] for vessel, _ in ends.values()),
        f"{source} lacks the model's boundary vessels. Pass the JSON file that it was run from.",
    )
    pressure = {face: wide_table[f"pressure_{end}", vessel] for face, (vessel, end) in ends.items()}
    flow = {face: wide_table[f"flow_{end}", vessel] for face, (vessel, end) in ends.items()}
    signs = [-1 if end == "in" else 1 for _, end in ends.values()]
    clocks = {"time": wide_table.index.to_numpy()}
    return Recording(pd.DataFrame(pressure), pd.DataFrame(flow) * signs, clocks)


def _pivot_svzerod_table(table: pd.DataFrame, value_columns: list[str]) -> pd.DataFrame:
    """Pivot to a row for each time, and a column for each of `value_columns` and each name."""
    source = table.attrs["source"]
    long_table = tables.numbers(table, ["time", *value_columns])
    long_table = long_table.assign(name=table["name"].astype(str))
    is_duplicate = long_table.duplicated(["name", "time"])
    require(
        not is_duplicate.any(),
        f"{source}, line {is_duplicate.idxmax()} repeats a name and time. "
        "Keep one run in the file.",
    )
    wide_table = long_table.pivot(index="time", columns="name", values=value_columns)
    has_missing_times = wide_table[value_columns[0]].isna().any()
    require(
        not has_missing_times.any(),
        f"{source} lacks some times for {has_missing_times.idxmax()!r}. "
        "Check that it was written to the end.",
    )
    columns = pd.MultiIndex.from_product([value_columns, long_table["name"].unique()])
    return wide_table.reindex(columns=columns)


def _infer_vessel_ends(wide_table: pd.DataFrame, source: str) -> VesselEnds:
    """Infer the inlet and outlets of a tree of vessels, and check that its junctions balance."""
    vessels = wide_table["flow_in"].columns
    flow_in, flow_out, pressure_in, pressure_out = (
        wide_table[column].to_numpy() for column in VESSEL_COLUMNS
    )
    peak_flow = np.abs(flow_in).max()
    pressure_tolerance = PRESSURE_TOLERANCE * np.abs(pressure_in).max()
    mean_flow = flow_in.mean(axis=0)
    is_root_candidate = mean_flow >= MIN_ROOT_FLOW * mean_flow.max()
    root = int(np.where(is_root_candidate, pressure_in.mean(axis=0), -np.inf).argmax())

    def has_children(vessel: int) -> bool:
        pressure_drop = pressure_out[:, [vessel]] - pressure_in
        is_downstream = pressure_drop.mean(axis=0) >= -pressure_tolerance
        is_downstream[[vessel, root]] = False
        is_joined = is_downstream & (np.abs(pressure_drop).max(axis=0) <= pressure_tolerance)
        return bool(is_joined.any()) or _is_subset_sum(
            flow_out[:, vessel], flow_in[:, is_downstream], FLOW_TOLERANCE * peak_flow
        )

    is_parent = np.array([has_children(vessel) for vessel in range(len(vessels))])
    imbalance = flow_out[:, is_parent].sum(axis=1) - np.delete(flow_in, root, axis=1).sum(axis=1)
    require(
        np.abs(imbalance).max() <= TOTAL_FLOW_TOLERANCE * peak_flow,
        f"{source} does not show which vessel ends are inlets and outlets. "
        "Pass the model's JSON file as the second path.",
    )
    ends = [(vessels[root], "in"), *((vessel, "out") for vessel in vessels[~is_parent])]
    return {f"{vessel}_{end}": (vessel, end) for vessel, end in ends}


def _is_subset_sum(total: Array, terms: Array, tolerance: float) -> bool:
    """Whether some of the columns of `terms` add up to `total`."""
    from scipy.optimize import nnls

    if not terms.size:
        return False
    weights, _ = nnls(terms, total, maxiter=NNLS_ITERATIONS_PER_TERM * terms.shape[1])
    return bool(np.abs(terms @ weights.round() - total).max() <= tolerance)


# Variables named ``flow:A:B``, in svZeroDSolver's CSV and in ``svZeroD_data``


def _list_connections(variables: Iterable[str]) -> list[tuple[str, str]]:
    """List the blocks (A, B) of each variable ``flow:A:B``."""
    split_names = (variable.split(":") for variable in variables)
    return [(parts[1], parts[2]) for parts in split_names if len(parts) == 3 and parts[0] == "flow"]


def _list_terminal_blocks(variables: Iterable[str]) -> list[str]:
    """List the blocks that have exactly one connection."""
    counts = Counter(block for pair in _list_connections(variables) for block in pair)
    return [block for block, count in counts.items() if count == 1]


def _read_block_faces(table: pd.DataFrame, blocks: list[str], *, is_coupled: bool) -> Recording:
    """Read a face for each of `blocks`.

    Outward flow enters a boundary condition. If `is_coupled`, the blocks represent the 3D model
    itself, so outward flow leaves them.
    """
    require(
        blocks,
        f"{table.attrs['source']} has no variables flow:A:B at an inlet or outlet. "
        "Save the required faces as a table with columns P_name and Q_name.",
    )
    connections = {block: pair for pair in _list_connections(table.columns) for block in pair}
    nodes = {block: ":".join(connections[block]) for block in blocks}
    pressure = _parse_columns(table, {block: f"pressure:{node}" for block, node in nodes.items()})
    flow = _parse_columns(table, {block: f"flow:{node}" for block, node in nodes.items()})
    is_upstream = np.array([connections[block][0] == block for block in blocks])
    signs = np.where(is_upstream == is_coupled, 1, -1)
    time = tables.numbers(table, ["time"])["time"].to_numpy()
    return Recording(pressure, flow * signs, {"time": time})
