"""`read`: a run's pressures and flows as one Dataset, with flow positive outward.

A table may count flow outward, inward, or downstream at inlets and outlets alike. Conservation of
mass determines the faces' signs relative to one another, and pressure determines the direction. A
face's name alone never changes a sign.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_cardio._utils.arrays import Array
from bayes_cardio.errors import BayesCardioError, require, warn
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.flow.readers import drop_svfsi_areas, read_history, read_recording
from bayes_cardio.flow.recording import History, Recording, select_current_rows_by_value
from bayes_cardio.flow.schema import read_model, select_inflows
from bayes_cardio.io.files import FilePath

PRESCRIBED_TOLERANCE = 2e-4  # relative; solvers write five digits
CLOCK_TOLERANCE = 1e-7  # relative, between the times in two files

# The other thresholds are heuristics that were not fitted.
# Faces with a prescribed flow:
PRESCRIBED_PROBE_STEPS = 10  # the first steps, in which candidates are found
MIN_PRESCRIBED_MATCHES = 5  # non-zero matches among those that are no coincidence
# Walls:
MAX_UNNAMED_WALL_FLOW = 1e-9  # peak, relative to the largest peak
MAX_NAMED_WALL_FLOW = 1e-4  # the same, for a face that is named as a wall
MAX_MOVING_WALL_MEAN = 0.25  # mean flow, relative to its standard deviation
# Signs:
MAX_SIGN_STEPS = 20_000  # the last steps; enough cycles to show the direction of flow
MAX_INLET_COUNT = 6
MAX_STEP_IMBALANCE = 0.02  # RMS, relative to the total flow; rigid walls stay within it
MAX_MEAN_IMBALANCE = 0.1  # the same for mean flows, which balance with moving walls too
MAX_IMBALANCE_RATIO = 4  # of a candidate's imbalance to the smallest, for it to be a tie
NEGLIGIBLE_IMBALANCE = 1e-4  # which is always a tie
MIN_DIRECTED_MEAN = 0.1  # mean flow, relative to its standard deviation, that has a direction

_PRESSURE_FILE = re.compile(r"press|(?<![a-z])p(?:general|hist|(?![a-z]))", re.I)
_FLOW_FILE = re.compile(r"flow|flux|(?<![a-z])q(?:general|hist|(?![a-z]))", re.I)
_INLET = re.compile(r"inlet|inflow|(?<![a-z])in[_\d]*$", re.I)
_OUTLET = re.compile(r"outlet|outflow|(?<![a-z])out(?![a-z])", re.I)
_WALL = re.compile(r"(?<![a-z])walls?(?![a-z])", re.I)

# Do not reword these four templates. `attrs["notes"]` stores only their text, and `parse_notes`
# recovers the codes by matching it. Users have saved such Datasets, and `condense` must still warn
# of their reversed signs.
WALLS_EXCLUDED = FindingType("walls_excluded", Severity.INFO, "Left out as walls: {faces}.")
SIGNS_ASSUMED = FindingType(
    "signs_assumed_outward",
    Severity.INFO,
    "The flows do not balance, so they are taken as positive outward.",
)
SIGNS_REVERSED = FindingType(
    "signs_reversed",
    Severity.INFO,
    "Changed the sign of the flow at {faces}, to be positive outward.",
)
ALL_SIGNS_REVERSED = FindingType(
    "all_signs_reversed",
    Severity.WARNING,
    "Changed the sign of the flow at every face: the flows balance as written, but would then run "
    "from low to high pressure. To keep their signs, name the inlets, or give the model.",
)
NOTE_TYPES = (WALLS_EXCLUDED, SIGNS_ASSUMED, SIGNS_REVERSED, ALL_SIGNS_REVERSED)

_STEP_COUNT_MISMATCH = (
    "{pressure_path} has {pressure_count} steps and {flow_path} has {flow_count}: "
    "{path}, line {line} has no matching line."
)
UNPAIRED_STEP = FindingType(
    "unpaired_last_step",
    Severity.WARNING,
    _STEP_COUNT_MISMATCH + " It was dropped, as the last step of a run that was killed.",
)


class _AmbiguousSignsError(Exception):
    """The data do not determine the signs. The message is the reason."""


def read(
    path: FilePath,
    flow_path: FilePath | None = None,
    *,
    model: FilePath | None = None,
    inlets: Sequence[str] | None = None,
    run: int | None = None,
) -> xr.Dataset:
    """Read the pressure and flow at each face of a run, in the file's units.

    Args:
        path, flow_path: The pressure file and the flow file, or one file that holds both.
        model: The JSON file of a 0D model, which names the faces of its results. It may also be
            passed in place of `flow_path`.
        inlets: The inlets of a table whose sign convention is unknown. By default they are the
            `model`'s FLOW conditions, or are inferred from mass conservation and the pressure drop.
        run: The index, from 0, of one of the runs appended to ``svZeroD_data``. By default the
            last.

    Returns:
        ``pressure`` and ``flow`` over (step, face), with flow positive outward and without walls.
        The coordinates ``time`` and ``solver_step`` are present if the file has them.
        ``prescribed`` marks the faces whose column of the pressure file holds their flow.
        ``attrs["notes"]`` lists the excluded walls and the changed signs, and ``attrs["solver"]``
        is "svSolver" for that solver's own files.
    """
    if flow_path is not None and Path(flow_path).suffix.lower() == ".json":
        model = flow_path
        flow_path = None
    content = None if model is None else read_model(model)
    if flow_path is None:
        recording = read_recording(path, content, run)
    else:
        recording = _read_pair(path, flow_path)
    if not inlets and content is not None:
        inlets = select_inflows(content, list(recording.flow.columns))
    if isinstance(inlets, str):
        inlets = [inlets]
    return _create_run(recording, str(path), [str(face) for face in inlets or ()])


def is_prescribed(run: xr.Dataset) -> Array:
    """Whether each face of `run` has a prescribed flow. A run need not have that coordinate."""
    return np.asarray(run.coords.get("prescribed", np.zeros(run.sizes["face"])), bool)


def parse_notes(run: xr.Dataset) -> list[Finding]:
    """Convert `run.attrs["notes"]`, which is text that users may save and edit, to findings."""
    return [_parse_note(note) for note in run.attrs.get("notes", "").splitlines()]


def _parse_note(note: str) -> Finding:
    for note_type in NOTE_TYPES:
        pattern = re.escape(note_type.template).replace(re.escape("{faces}"), "(?P<faces>.*)")
        if match := re.fullmatch(pattern, note):
            return note_type.create(**match.groupdict())
    return Finding.from_text(note)


def _read_pair(pressure_path: FilePath, flow_path: FilePath) -> Recording:
    """Read a pressure file and a flow file, and align their faces and steps."""
    _check_file_order(pressure_path, flow_path)
    pressure, flow = drop_svfsi_areas(read_history(pressure_path), read_history(flow_path))
    sources = f"{pressure_path} and {flow_path}"
    unmatched_faces = pressure.values.columns.symmetric_difference(flow.values.columns)
    require(
        unmatched_faces.empty,
        f"The headers of {sources} list different faces: only one has "
        f"{', '.join(unmatched_faces)}. Pass two files from the same run.",
    )
    step_count = _count_common_steps(pressure, flow, pressure_path, flow_path)
    clocks = _merge_clocks(pressure, flow, step_count, sources)
    pressures = pressure.values.iloc[:step_count]
    flows = flow.values.iloc[:step_count][pressures.columns]
    if flow.has_unnumbered_restarts:
        is_current = select_current_rows_by_value(
            pressures.to_numpy(), flows.to_numpy(), flows.index.to_numpy(), str(flow_path)
        )
        if not is_current.all():
            return Recording(pressures[is_current], flows[is_current], solver=flow.solver)
    return Recording(pressures, flows, clocks, flow.is_outward, flow.has_walls, flow.solver)


def _check_file_order(pressure_path: FilePath, flow_path: FilePath) -> None:
    quantities = _infer_quantity(pressure_path), _infer_quantity(flow_path)
    require(
        None in quantities or quantities == ("pressure", "flow"),
        f"By their names, {pressure_path} holds {quantities[0]} and {flow_path} holds "
        f"{quantities[1]}: are they swapped? Pass the pressure file first and the flow file "
        "second.",
    )


def _infer_quantity(path: FilePath) -> str | None:
    """Return the quantity in a file's name, or None if it names both or neither."""
    file_name = Path(path).name
    is_pressure = bool(_PRESSURE_FILE.search(file_name))
    is_flow = bool(_FLOW_FILE.search(file_name))
    if is_pressure == is_flow:
        return None
    return "pressure" if is_pressure else "flow"


def _count_common_steps(
    pressure: History, flow: History, pressure_path: FilePath, flow_path: FilePath
) -> int:
    """Count the steps that both files have. A killed run may leave one of them a step longer."""
    pressure_count = len(pressure.values)
    flow_count = len(flow.values)
    step_count = min(pressure_count, flow_count)
    if pressure_count == flow_count:
        return step_count
    longer_path, longer_history = (
        (pressure_path, pressure) if pressure_count > flow_count else (flow_path, flow)
    )
    values = {
        "pressure_path": str(pressure_path),
        "pressure_count": pressure_count,
        "flow_path": str(flow_path),
        "flow_count": flow_count,
        "path": str(longer_path),
        "line": int(longer_history.values.index[step_count]),
    }
    require(
        abs(pressure_count - flow_count) == 1,
        f"{_STEP_COUNT_MISMATCH.format_map(values)} Pass two files from the same run.",
    )
    warn(UNPAIRED_STEP.create(**values))
    return step_count


def _merge_clocks(
    pressure: History, flow: History, step_count: int, sources: str
) -> dict[str, Array]:
    """Return the times and step numbers of either file. Raise if the two files disagree."""
    clocks = {name: clock[:step_count] for name, clock in (flow.clocks | pressure.clocks).items()}
    for name, clock in flow.clocks.items():
        is_equal = np.isclose(clocks[name], clock[:step_count], rtol=CLOCK_TOLERANCE, atol=0)
        require(
            is_equal.all(),
            f"{sources} are at different steps from line {flow.values.index[is_equal.argmin()]} "
            "of the second. Pass two files from the same run.",
        )
    return clocks


def _create_run(recording: Recording, source: str, inlets: list[str]) -> xr.Dataset:
    """Drop the walls, make flow positive outward, and label the arrays."""
    require(len(recording.flow), f"{source} has no steps. Check that the run started.")
    faces = np.array(recording.flow.columns, dtype=str)
    pressure = recording.pressure.to_numpy()
    flow = recording.flow.to_numpy()
    notes = []
    if recording.has_walls and (is_wall := _find_walls(faces, flow)).any():
        require(not is_wall.all(), f"{source} has no face with flow. Check the flow columns.")
        notes.append(WALLS_EXCLUDED.create(faces=", ".join(faces[is_wall])))
        faces = faces[~is_wall]
        pressure = pressure[:, ~is_wall]
        flow = flow[:, ~is_wall]

    has_prescribed_flow = _find_prescribed_faces(pressure, flow, recording.pressure.index, source)
    require(
        not has_prescribed_flow.all(),
        f"The pressures in {source} equal the flows. Pass one file of each quantity.",
    )
    if not recording.is_outward:
        signs = _find_outward_signs(faces, pressure, flow, inlets, has_prescribed_flow, source)
        if signs is None:
            notes.append(SIGNS_ASSUMED.create())
        elif (signs < 0).all() and not inlets:
            flow = -flow
            notes.append(ALL_SIGNS_REVERSED.create())
        elif (signs < 0).any():
            flow = flow * signs
            notes.append(SIGNS_REVERSED.create(faces=", ".join(faces[signs < 0])))

    # pandas returns read-only views.
    pressure.flags.writeable = True
    flow.flags.writeable = True
    coords: dict[str, Any] = {"step": np.arange(len(flow)), "face": faces}
    coords["prescribed"] = ("face", has_prescribed_flow)
    return xr.Dataset(
        {"pressure": (("step", "face"), pressure), "flow": (("step", "face"), flow)},
        coords | _create_clock_coords(recording.clocks),
        attrs={"source": source, "notes": "\n".join(map(str, notes)), "solver": recording.solver},
    )


def _create_clock_coords(clocks: dict[str, Array]) -> dict[str, tuple[str, Array]]:
    coords = {}
    if "time" in clocks:
        coords["time"] = ("step", clocks["time"])
    # A "step" column with repeats or fractions is not the solver's step counter.
    steps = clocks.get("solver_step")
    if steps is not None and (steps % 1 == 0).all() and (np.diff(steps) > 0).all():
        coords["solver_step"] = ("step", steps.astype(int))
    return coords


def _find_walls(faces: Array, flow: Array) -> Array:
    """Mark the faces without flow, and those named as walls whose mean flow is negligible."""
    peaks = np.maximum(flow.max(axis=0), -flow.min(axis=0))
    is_wall = peaks <= MAX_UNNAMED_WALL_FLOW * peaks.max()
    for index, face in enumerate(faces):
        if _WALL.search(face):
            face_flow = flow[:, index]
            is_oscillating = abs(face_flow.mean()) <= MAX_MOVING_WALL_MEAN * face_flow.std()
            is_wall[index] = is_oscillating or peaks[index] <= MAX_NAMED_WALL_FLOW * peaks.max()
    return is_wall


def _find_prescribed_faces(
    pressure: Array, flow: Array, line_numbers: pd.Index, source: str
) -> Array:
    """Mark the faces whose column of the pressure file holds their flow."""
    probe = slice(PRESCRIBED_PROBE_STEPS)
    has_prescribed_flow = _has_equal_magnitude(pressure[probe], flow[probe]).all(axis=0)
    for index in np.flatnonzero(has_prescribed_flow).tolist():
        is_equal = _has_equal_magnitude(pressure[:, index], flow[:, index])
        has_prescribed_flow[index] = is_equal.all() and flow[:, index].any()
        require(
            is_equal.all() or np.count_nonzero(flow[probe, index]) < MIN_PRESCRIBED_MATCHES,
            f"{source} repeats a prescribed flow only up to line "
            f"{line_numbers[is_equal.argmin()]}, so the two files are misaligned from there. "
            "Restore the row that is missing from one of them.",
        )
    return has_prescribed_flow


def _has_equal_magnitude(pressure: Array, flow: Array) -> Array:
    return np.isclose(np.abs(pressure), np.abs(flow), rtol=PRESCRIBED_TOLERANCE, atol=0)


def _find_outward_signs(
    faces: Array,
    pressure: Array,
    flow: Array,
    inlets: list[str],
    has_prescribed_flow: Array,
    source: str,
) -> Array | None:
    """Find the factor, 1 or -1, that makes each face's flow positive outward.

    Args:
        faces: The names, over (face,).
        pressure, flow: Over (step, face).
        inlets: The faces that the user or the model declared as inlets.
        has_prescribed_flow: Over (face,): whether the face has no pressure.
        source: The file's name, for messages.

    Returns:
        The factors over (face,), or None if the flows do not balance and nothing contradicts their
        signs.
    """
    require(
        set(inlets) <= set(faces),
        f"{source} lacks some of the inlets {inlets}. Its faces are {', '.join(faces)}.",
    )
    pressure = pressure[-MAX_SIGN_STEPS:]
    flow = flow[-MAX_SIGN_STEPS:]
    name_signs = np.array([_infer_sign_from_name(face) for face in faces])
    if not inlets and (name_signs > 0).all() and (flow.mean(axis=0) > 0).all():
        return None
    is_known_inlet = np.isin(faces, inlets) if inlets else has_prescribed_flow
    is_expected_inlet = is_known_inlet if is_known_inlet.any() else name_signs < 0
    try:
        signs = _find_balancing_signs(pressure, flow, is_expected_inlet)
        if signs is None:
            return _find_unbalanced_signs(flow, is_known_inlet, name_signs)
        if inlets:
            return signs * _find_direction_from_inlets(flow * signs, is_known_inlet)
        return signs * _infer_direction(pressure, flow, signs, has_prescribed_flow, name_signs)
    except _AmbiguousSignsError as reason:
        raise BayesCardioError(
            f"The sign of the flows in {source} is ambiguous: {reason}. Specify which of "
            f"{', '.join(faces)} are inlets, with `inlets` (--inlets; --inlet to condense). If "
            "none is, put the word outlet in each face's name."
        ) from None


def _infer_sign_from_name(face: str) -> int:
    """Return the sign of the outward flow that a face's name suggests, or 0."""
    return bool(_OUTLET.search(face)) - bool(_INLET.search(face))


def _find_balancing_signs(pressure: Array, flow: Array, is_expected_inlet: Array) -> Array | None:
    """Find signs under which the flows add up to zero, up to a common factor, or return None."""
    face_count = flow.shape[1]
    mean_flow = flow.mean(axis=0)
    inlet_masks = _list_candidate_inlets(pressure, flow, is_expected_inlet)
    inlet_signs = np.where(inlet_masks, -1.0, 1.0)
    # For a table in which each face's sign follows its own normal.
    normal_signs = inlet_signs * np.where(mean_flow < 0, -1, 1)
    candidates = np.vstack([np.ones(face_count), inlet_signs, normal_signs])

    total_flow = np.linalg.norm(np.abs(flow).sum(axis=1)) / 2
    imbalance = np.linalg.norm(flow @ candidates.T, axis=0) / (total_flow or 1.0)
    if imbalance.min() <= MAX_STEP_IMBALANCE:
        # Take the first of the ties: reversing a tiny outlet may only offset solver error.
        threshold = max(MAX_IMBALANCE_RATIO * imbalance.min(), NEGLIGIBLE_IMBALANCE)
        return candidates[np.argmax(imbalance <= threshold)]

    mean_imbalance = np.abs(candidates @ mean_flow) / (np.abs(mean_flow).sum() / 2 or 1.0)
    if mean_imbalance[:2].min() <= MAX_MEAN_IMBALANCE:  # as written, or with the expected inlets
        return candidates[mean_imbalance[:2].argmin()]
    # Outlets alone may balance on average by chance, so later candidates get a tighter limit.
    is_balanced_on_average = (
        mean_imbalance[2] <= MAX_MEAN_IMBALANCE
        or mean_imbalance[: len(inlet_masks) + 1].min() <= MAX_MEAN_IMBALANCE / 3
    )
    has_common_sign = abs(np.sign(mean_flow).sum()) == face_count
    if is_balanced_on_average and has_common_sign and not is_expected_inlet.any():
        raise _AmbiguousSignsError("some faces carry as much flow as the rest, but only on average")
    return None


def _list_candidate_inlets(pressure: Array, flow: Array, is_expected_inlet: Array) -> list[Array]:
    """List masks of the expected inlets, the face with most flow, and those of highest pressure.

    Trying every subset of the faces would find one that balances by chance.
    """
    face_count = flow.shape[1]
    has_largest_flow = np.arange(face_count) == np.square(flow).sum(axis=0).argmax()
    pressure_ranks = np.argsort(np.argsort(-pressure.mean(axis=0)))
    inlet_counts = range(2, min(face_count, MAX_INLET_COUNT + 1))
    pressure_masks = [pressure_ranks < inlet_count for inlet_count in inlet_counts]
    return [is_expected_inlet, has_largest_flow, *pressure_masks]


def _find_direction_from_inlets(balanced_flow: Array, is_inlet: Array) -> int:
    """Return 1 if `balanced_flow` is positive outward, and -1 if inward."""
    inlet_signs = _compute_net_sign(balanced_flow[:, is_inlet])
    if inlet_signs.min() < 0 < inlet_signs.max():
        raise _AmbiguousSignsError(
            "the flows balance only if one of the specified inlets is an outlet"
        )
    return -1 if inlet_signs.max() > 0 else 1


def _infer_direction(
    pressure: Array, flow: Array, signs: Array, has_prescribed_flow: Array, name_signs: Array
) -> int:
    """Return 1 if `flow * signs` is positive outward, and -1 if inward.

    Each piece of evidence below is 1, -1, or 0 if it is inconclusive. Pressure can rise along a
    vessel that widens, so it does not override the faces' names.
    """
    balanced_flow = flow * signs
    net_signs = _compute_net_sign(balanced_flow)
    if has_prescribed_flow.any():
        by_pressure = -_compute_net_sign(balanced_flow[:, has_prescribed_flow].sum(axis=1))
    else:
        relative_pressure = pressure - pressure.mean(axis=1, keepdims=True)
        by_pressure = -np.sign(np.vdot(balanced_flow, relative_pressure))
    by_name = np.sign(name_signs @ net_signs)
    by_branching = np.sign(net_signs.sum())
    as_written = signs[0] if (signs == signs[0]).all() else 0

    if as_written:
        is_supported = as_written in (by_pressure, by_name)
        is_contradicted = -as_written in (by_pressure, by_name)
        if is_supported or not is_contradicted:
            return int(as_written)
        if by_pressure == -as_written and (by_name or by_branching != as_written):
            return int(by_pressure)
    elif len(signs) == 2 and not (by_name or has_prescribed_flow.any()):
        raise _AmbiguousSignsError("two equal flows may be the ends of a pipe, or two outlets")
    elif by_pressure and by_name != -by_pressure:
        return int(by_pressure)
    raise _AmbiguousSignsError("pressures, signs and names disagree on the direction of flow")


def _find_unbalanced_signs(flow: Array, is_inlet: Array, name_signs: Array) -> Array | None:
    """Find signs for flows that cannot balance, from the inlets that are known."""
    if not is_inlet.any():
        if (name_signs * _compute_net_sign(flow) < 0).any():
            raise _AmbiguousSignsError(
                "they do not balance, and their signs contradict their names"
            )
        return None
    inlet_flow = flow[:, is_inlet].sum(axis=1)
    outlet_flow = flow[:, ~is_inlet].sum(axis=1)
    if inlet_flow @ outlet_flow > 0:  # both are counted in the same direction along the vessel
        signs = np.where(is_inlet, -1.0, 1.0)
        through_flow = outlet_flow + inlet_flow
    else:
        signs = np.ones(len(is_inlet))
        through_flow = outlet_flow - inlet_flow
    return -signs if _compute_net_sign(through_flow) < 0 else signs


def _compute_net_sign(flow: Array) -> Array:
    """Return the sign of the mean over steps, or 0 for flow that only oscillates."""
    mean_flow = flow.mean(axis=0)
    has_direction = np.abs(mean_flow) > MIN_DIRECTED_MEAN * flow.std(axis=0)
    return np.where(has_direction, np.sign(mean_flow), 0.0)
