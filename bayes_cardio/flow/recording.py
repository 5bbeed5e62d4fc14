"""The records that every reader returns, and the repair of files from interrupted runs.

A killed solver leaves a truncated last line. A restarted solver appends to its files, so the rows
that the restart superseded remain in them.
"""

import re
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from bayes_cardio._utils.arrays import Array
from bayes_cardio.errors import BayesCardioError, warn
from bayes_cardio.findings import FindingType, Severity
from bayes_cardio.flow.cycles import find_period
from bayes_cardio.io.files import FilePath
from bayes_cardio.tables.columns import is_number
from bayes_cardio.tables.lines import Lines

# Restart detection works on values that are divided by each face's peak.
ROUNDING_ERROR = 5e-4  # bounds the relative error of a second difference of five-digit values
# The other thresholds are heuristics that were not fitted.
RESTART_FACE_COUNT = 4  # the faces with the largest flow suffice to show a restart
RANKING_ROW_COUNT = 1000  # rows that are sampled to rank the faces
MIN_RELATIVE_PEAK = 0.01  # of the largest peak, so that scaling does not amplify noise
MAX_SHORT_REPEAT = 8  # rows; fewer than any cycle has
MAX_JUMP_COUNT = 200  # only the largest are examined, as each is compared with the whole run
START_UP_STEP_COUNT = 10  # steps in which a solver may jump from its initial state
MIN_CURVATURE_RATIO = 1.5  # of a discontinuity's second difference to the two preceding ones
MIN_MISMATCH_RATIO = 20  # of a restart's discontinuity to its mismatch with the rows it repeats
MIN_RERUN_RATIO = 2  # of a rerun's discontinuity to the largest second difference before it
MIN_JUMP = 0.02  # the change of flow in one step that can be an isolated jump
MIN_JUMP_RATIO = 4  # of that change to those of the two steps on either side
MAX_JUMP_DISTANCE = 0.1  # relative, between two changes that are the same event in two cycles

_EXPONENT = re.compile(r"\d[eE]?[+-]\d\d+$")
_INCOMPLETE_NUMBER = re.compile(r"-?\d*\.?\d*(?:[eE][+-]?\d?)?")

TRUNCATED_LINE = FindingType(
    "truncated_last_line",
    Severity.WARNING,
    "{path}, line {line} is incomplete, as when a run is killed. It was dropped.",
)
RESTART_DETECTED = FindingType(
    "restart_detected",
    Severity.WARNING,
    "{source}, line {restart_line} repeats the step of line {first_line}, as after a restart. "
    "Lines {first_line} to {last_line} were dropped.",
)


@dataclass(frozen=True)
class History:
    """Either the pressures or the flows of a run.

    Attributes:
        values: Over (step, face), indexed by line number.
        clocks: "time" and "solver_step" over (step,), where the file has them.
        is_outward: Whether flow is known to be positive outward.
        has_walls: Whether some faces may be walls.
        has_unnumbered_restarts: Whether a restart appends rows without step numbers.
        solver: "svSolver" for that solver's own files, which hold every step.
    """

    values: pd.DataFrame
    clocks: dict[str, Array] = field(default_factory=dict)
    is_outward: bool = True
    has_walls: bool = False
    has_unnumbered_restarts: bool = False
    solver: str = ""


@dataclass(frozen=True)
class Recording:
    """Pressure and flow, with the same rows and faces. The other fields are as in `History`."""

    pressure: pd.DataFrame
    flow: pd.DataFrame
    clocks: dict[str, Array] = field(default_factory=dict)
    is_outward: bool = True
    has_walls: bool = False
    solver: str = ""


def drop_truncated_line(lines: Lines, path: FilePath) -> Lines:
    """Drop a last line that a killed run did not finish, with a warning."""
    last_row, *previous_rows = (lines[number].split() for number in islice(reversed(lines), 4))
    if not _is_truncated(last_row, previous_rows):
        return lines
    last_number = next(reversed(lines))
    warn(TRUNCATED_LINE.create(path=str(path), line=last_number))
    return {number: line for number, line in lines.items() if number != last_number}


def select_current_rows_by_step(steps: Array) -> Array:
    """Return a mask of the rows that no restart superseded: their step is below all later ones."""
    later_minimum = np.minimum.accumulate(steps[::-1])[::-1]
    return np.append(steps[:-1] < later_minimum[1:], True)


def select_current_rows_by_value(
    pressure: Array, flow: Array, line_numbers: Array, source: str
) -> Array:
    """Find the rows that no restart superseded, in files without step numbers.

    There, a restart shows only as a jump back to earlier values.

    Args:
        pressure, flow: Over (step, face).
        line_numbers: Over (step,), for messages.
        source: The file's name, for messages.

    Returns:
        A mask over (step,).
    """
    is_current = np.ones(len(flow), bool)
    if len(flow) < START_UP_STEP_COUNT + 3:
        return is_current
    sampled_flow = flow[:: len(flow) // RANKING_ROW_COUNT + 1]
    faces = np.argsort(-np.abs(sampled_flow).sum(axis=0))[:RESTART_FACE_COUNT]
    pressure = _scale_by_peak(pressure[:, faces])
    flow = _scale_by_peak(flow[:, faces])
    state = np.ascontiguousarray(np.hstack([pressure, flow]))

    short_repeats = _find_short_repeats(state)
    for row in sorted({*short_repeats, *_find_discontinuities(state)}):
        start = short_repeats.get(row)
        if start is None:
            start = _find_repeated_row(state, is_current, row)
        if start is None:
            continue
        is_current[start:row] = False
        warn(
            RESTART_DETECTED.create(
                source=source,
                restart_line=int(line_numbers[row]),
                first_line=int(line_numbers[start]),
                last_line=int(line_numbers[row - 1]),
            )
        )

    jump_row = _find_isolated_jump(flow[is_current])
    if jump_row is not None:
        raise BayesCardioError(
            f"{source}, line {line_numbers[is_current][jump_row]}: the flows jump, as after a "
            "restart, but repeat no earlier line. In both files, delete the steps that the restart "
            "computed again, or keep only the steps on one side of this line."
        )
    return is_current


def _is_truncated(last_row: list[str], previous_rows: list[list[str]]) -> bool:
    """Whether `last_row` lacks values or part of an exponent. `previous_rows` run backward."""
    if len(previous_rows) < 2 or not all(map(is_number, previous_rows[0] + previous_rows[1])):
        return False
    is_short = len(last_row) < len(previous_rows[0]) == len(previous_rows[1])
    if is_short and last_row[0][0] in "-0123456789":
        return True
    has_exponents = all(_EXPONENT.search(row[-1]) for row in previous_rows)
    return has_exponents and _INCOMPLETE_NUMBER.fullmatch(last_row[-1]) is not None


def _scale_by_peak(values: Array) -> Array:
    peaks = np.abs(values).max(axis=0)
    min_scale = MIN_RELATIVE_PEAK * peaks.max() or 1.0
    return values / np.maximum(peaks, min_scale)


def _compute_max_norm(rows: Array) -> Array:
    return np.abs(rows).max(axis=-1)


def _find_short_repeats(state: Array) -> dict[int, int]:
    """Map the first row of each exact repeat of the preceding few rows to the row it repeats."""
    repeats = {}
    for length in range(1, MAX_SHORT_REPEAT + 1):
        is_equal = (state[length:] == state[:-length]).all(axis=1)
        intervals = np.flatnonzero(np.diff(is_equal, prepend=False, append=False)).reshape(-1, 2)
        for start in intervals[np.diff(intervals)[:, 0] == length, 0].tolist():
            end = start + 2 * length
            if start == 0 or end >= len(state):
                continue
            change_before = state[start] - state[start - 1]
            change_after = state[end] - state[end - 1]
            # Rounding also makes equal rows, but only at a peak or where little changes.
            min_change = min(_compute_max_norm(change_before), _compute_max_norm(change_after))
            is_peak = length == 1 and change_before @ change_after <= 0
            if min_change > ROUNDING_ERROR / 2 and not is_peak:
                repeats[start + length] = start
    return repeats


def _find_discontinuities(state: Array) -> list[int]:
    """Find the rows whose second difference is well above those of the two preceding rows."""
    curvature = _compute_max_norm(np.diff(state, 2, axis=0))
    preceding_curvature = np.maximum(curvature[:-2], curvature[1:-1])
    thresholds = np.maximum(MIN_CURVATURE_RATIO * preceding_curvature, ROUNDING_ERROR)
    return [index + 4 for index in _find_largest_exceedances(curvature[2:], thresholds)]


def _find_largest_exceedances(values: Array, thresholds: Array) -> list[int]:
    indices = np.flatnonzero(values > thresholds)
    return indices[np.argsort(-values[indices])[:MAX_JUMP_COUNT]].tolist()


def _find_repeated_row(state: Array, is_current: Array, row: int) -> int | None:
    """Find the earlier row that the solver computed again as `row`, if there is one."""
    earlier_rows = np.flatnonzero(is_current[:row])
    distances = cdist(state[[row]], state[:row], "chebyshev")[0, earlier_rows]
    # A periodic run has a matching row in every cycle. The latest drops the fewest steps.
    match_index = len(earlier_rows) - 1 - int(distances[::-1].argmin())
    matched_rows = earlier_rows[match_index : match_index + 3][: len(state) - row]
    mismatch = np.abs(state[matched_rows] - state[row : row + len(matched_rows)]).max()
    curvature = _compute_max_norm(state[row] - 2 * state[row - 1] + state[row - 2])
    if len(matched_rows) < 2 or curvature <= MIN_MISMATCH_RATIO * mismatch:
        return None
    if match_index == 0:
        # A rerun from the start, unless this is the second cycle.
        earlier_curvature = _compute_max_norm(np.diff(state[earlier_rows[2:]], 2, axis=0))
        is_discontinuous = curvature > MIN_RERUN_RATIO * earlier_curvature.max(initial=0)
        flow = state[:, state.shape[1] // 2 :]
        is_restart = is_discontinuous or find_period(flow) != row
    else:
        # If the preceding rows match too, this is the same phase of an earlier cycle.
        distance = _compute_max_norm(state[earlier_rows[match_index - 1]] - state[row - 1])
        is_restart = distance > max(MIN_MISMATCH_RATIO * mismatch, ROUNDING_ERROR)
    return int(matched_rows[0]) if is_restart else None


def _find_isolated_jump(flow: Array) -> int | None:
    """Find a row where flow changes far more than in nearby steps, and as in no other cycle."""
    changes = np.diff(flow, axis=0)
    sizes = _compute_max_norm(changes)
    nearby_sizes = np.max([sizes[:-4], sizes[1:-3], sizes[3:-1], sizes[4:]], axis=0, initial=0)
    thresholds = np.maximum(MIN_JUMP_RATIO * nearby_sizes, MIN_JUMP)
    for index in _find_largest_exceedances(sizes[2:-2], thresholds):
        step = index + 2
        is_similar = cdist(changes[[step]], changes, "chebyshev") < MAX_JUMP_DISTANCE * sizes[step]
        if step >= START_UP_STEP_COUNT and is_similar.sum() == 1:
            return step + 1
    return None
