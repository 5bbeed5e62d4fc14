"""Train and test splits: random splits, folds of cross-validation, and design-aware holdouts.

Rows that share an error (a group, a block of time, the replicates of a design point) are held out
together, so that the held-out error estimates the error on new data. scikit-learn's splitters are
not used because they are slow to import.
"""

from typing import NamedTuple

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.random_streams import Stream, create_rng
from bayes_cardio.distributions.designs import MAX_DISCRETE_LEVELS
from bayes_cardio.errors import require, warn
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.surrogates.basis import Basis
from bayes_cardio.surrogates.training import TrainingData

# These constants are heuristics that were not fitted.
FOLD_COUNT = 5  # for model selection within a fit
MAX_SELECTION_ROWS = 500  # held out in total; further folds would add time and little precision
# The folds of each gridded input, at most. Adjacent levels are never held out together.
MAX_LEVEL_FOLDS = 3
# The fraction of the rows that one such fold may hold. The base level of a one-at-a-time sweep
# has more, and so is never held out.
MAX_LEVEL_FRACTION = 0.4
# The fraction of the rows that may have a replicate in another fold.
MAX_LEAKED_FRACTION = 0.05

GROUPS_SHARE_DESIGN_POINTS = FindingType(
    "groups_share_design_points",
    Severity.WARNING,
    "The groups repeat the same design points, so the scores apply to those points only. "
    "Omit groups to measure the error at new design points.",
)
INTEGER_LEVELS_SCORED = FindingType(
    "integer_levels_scored",
    Severity.INFO,
    "{input} takes only the integers {min_level:g} to {max_level:g}: the error is measured at "
    "those levels, and is unknown between them.",
)
REPLICATES_HELD_OUT = FindingType(
    "replicates_held_out",
    Severity.INFO,
    "The {row_count:,} rows replicate {point_count:,} design points. The replicates of a point "
    "are held out together.",
)
TWO_LEVELS_SCORED = FindingType(
    "two_levels_scored",
    Severity.WARNING,
    "With only two levels of {inputs}, the error between them is unknown: the scores apply to "
    "those levels. Add a third level, or declare the input discrete.",
)
GRID_LEVELS_HELD_OUT = FindingType(
    "grid_levels_held_out",
    Severity.INFO,
    "The rows lie on a grid, so entire levels of {inputs} are held out in turn. The scores "
    "measure interpolation between levels, and are pessimistic because each fit lacks a level.",
)


class Holdout(NamedTuple):
    """The folds of a cross-validation.

    Attributes:
        fold_indices: The index of the fold in which each row is scored, of shape (row,).
        is_held_out: For each fold, a mask of the rows that are excluded from its fit.
        findings: How the design affected the folds.
    """

    fold_indices: Array
    is_held_out: list[Array]
    findings: list[Finding]


def draw_test_mask(row_count: int, test_count: float, rng: np.random.Generator) -> Array:
    """Return a mask of shape (row,) that selects `test_count` rows at random, rounded up."""
    return rng.permutation(row_count) < test_count


def split_rows(
    rows: Array, train_count: int, rng: np.random.Generator | None = None
) -> tuple[Array, Array]:
    """Split the row indices `rows` into sorted training and test indices.

    Args:
        rows: The indices to split, of shape (row,).
        train_count: The number of training rows.
        rng: Draws the training rows. If None, they are the first of `rows`.
    """
    if rng is not None:
        rows = rng.permutation(rows)
    return np.sort(rows[:train_count]), np.sort(rows[train_count:])


def assign_cycle_blocks(step_count: int, period: int, block_count: int) -> Array:
    """Return the index of each time step's block within the cycle, of shape (step,).

    Cycles are near copies of each other, so the same phase is in the same block in all of them.
    """
    return np.arange(step_count) % period * min(block_count, period) // period


def assign_group_folds(groups: Array, fold_count: int) -> Array:
    """Return each row's fold index, with all rows of a group in one fold."""
    return groups % fold_count


def assign_folds(
    row_count: int, fold_count: int, *, groups: Array | None, is_temporal: bool, seed: int
) -> Array:
    """Return each row's fold index, of shape (row,).

    The folds are entire `groups` if there are several, else contiguous blocks if `is_temporal`,
    else random.
    """
    if groups is not None and groups.any():
        return assign_group_folds(groups, fold_count)
    if is_temporal:
        return _assign_blocks(row_count, fold_count)
    return _assign_random_folds(row_count, fold_count, seed)


def assign_design_point_folds(design_point_indices: Array, fold_count: int, seed: int) -> Array:
    """Return each row's random fold index, with all replicates of a design point in one fold."""
    point_count = int(design_point_indices.max()) + 1
    point_folds = _assign_random_folds(point_count, min(fold_count, point_count), seed)
    return point_folds[design_point_indices]


def has_replicate_leakage(fold_indices: Array, design_point_indices: Array | None) -> bool:
    """Return whether over `MAX_LEAKED_FRACTION` of the rows have a replicate in another fold."""
    if design_point_indices is None:
        return False
    _, first_rows = np.unique(design_point_indices, return_index=True)
    is_leaked = fold_indices != fold_indices[first_rows][design_point_indices]
    return bool(np.mean(is_leaked) > MAX_LEAKED_FRACTION)


def create_selection_masks(training: TrainingData, basis: Basis) -> list[Array]:
    """Return a mask of the held-out rows of each fold that model selection uses.

    The folds stop once they contain `MAX_SELECTION_ROWS` rows. Their seed is fixed, because a
    closed-form fit does not depend on the user's seed.
    """
    groups = training.groups
    uses_blocks = training.noise.is_temporal or groups is not None
    if groups is not None and groups.max() <= 1:
        groups = None  # two groups would halve the rows, and understate the degree they support
    fold_indices = assign_folds(
        len(training.x), FOLD_COUNT, groups=groups, is_temporal=uses_blocks, seed=0
    )
    point_indices = training.levels.design_point_indices
    # If every combination of levels was run, there is no new design point to predict.
    if (
        point_indices is not None
        and not (training.noise.is_temporal or training.is_exhaustive(basis))
        and (groups is None or has_replicate_leakage(fold_indices, point_indices))
    ):
        fold_indices = assign_design_point_folds(point_indices, FOLD_COUNT, seed=0)
    sizes = np.bincount(fold_indices)
    is_used = (sizes > 0) & (sizes.cumsum() - sizes < MAX_SELECTION_ROWS)
    return [fold_indices == fold for fold in np.flatnonzero(is_used)]


def plan_holdout(
    training: TrainingData, is_discrete: Array, fold_count: int, seed: int, degree: int
) -> Holdout:
    """Hold out groups, blocks of time or design points, and on a grid, entire levels.

    Args:
        training: The rows to split.
        is_discrete: A mask of the inputs that have no values between their levels.
        fold_count: The number of folds. A grid may add more.
        seed: The seed of the random folds.
        degree: The polynomial degree. A continuous input with up to ``degree + 1`` levels can be
            interpolated exactly, so its levels are held out.
    """
    if training.groups is not None or training.noise.is_temporal:
        return _plan_grouped_holdout(training, fold_count, seed)

    levels = training.levels
    point_indices = levels.design_point_indices
    names = np.array(training.x.names)
    row_count = len(training.x)
    is_integer_coded = np.array([levels.has_integer_codes(index) for index in range(len(names))])
    is_integer_coded &= ~is_discrete
    is_continuous = ~(is_discrete | is_integer_coded) & (levels.counts > 1)
    findings = _describe_integer_inputs(training, is_integer_coded)

    if point_indices is not None and (
        is_continuous.any() or not levels.is_full_factorial(is_discrete)
    ):
        fold_indices = assign_design_point_folds(point_indices, fold_count, seed)
        point_count = int(levels.design_point_count)
        findings.append(REPLICATES_HELD_OUT.create(row_count=row_count, point_count=point_count))
    else:
        fold_indices = _assign_random_folds(row_count, fold_count, seed)
    require(fold_indices.any(), "All rows of x have the same inputs, so none can be held out.")

    has_two_levels = is_continuous & (levels.counts == 2)
    if has_two_levels.any():
        warn(TWO_LEVELS_SCORED.create(inputs=", ".join(names[has_two_levels])))

    max_level_count = max(MAX_DISCRETE_LEVELS, degree + 1)
    is_gridded = is_continuous & levels.is_gridded & (levels.counts <= max_level_count)
    level_masks: list[Array] = []
    gridded_names = []
    for index in np.flatnonzero(is_gridded).tolist():
        if input_masks := _create_level_masks(levels.get_level_indices(index)):
            level_masks += input_masks
            gridded_names.append(str(names[index]))
    if level_masks:
        fold_indices = _assign_level_folds(level_masks, fold_indices, point_indices, seed)
        findings.append(GRID_LEVELS_HELD_OUT.create(inputs=", ".join(gridded_names)))
    return _create_holdout(fold_indices, level_masks, findings)


def _assign_blocks(row_count: int, fold_count: int) -> Array:
    return np.arange(row_count) * fold_count // row_count


def _assign_random_folds(row_count: int, fold_count: int, seed: int) -> Array:
    return create_rng(seed).permutation(_assign_blocks(row_count, fold_count))


def _plan_grouped_holdout(training: TrainingData, fold_count: int, seed: int) -> Holdout:
    """Hold out entire groups, or else blocks of time."""
    is_temporal = training.noise.is_temporal
    fold_indices = assign_folds(
        len(training.x), fold_count, groups=training.groups, is_temporal=is_temporal, seed=seed
    )
    point_indices = training.levels.design_point_indices
    if not is_temporal and has_replicate_leakage(fold_indices, point_indices):
        warn(GROUPS_SHARE_DESIGN_POINTS.create())
    return _create_holdout(fold_indices, [], [])


def _describe_integer_inputs(training: TrainingData, is_integer_coded: Array) -> list[Finding]:
    findings = []
    for index in np.flatnonzero(is_integer_coded).tolist():
        values = training.levels.get_values(index)
        findings.append(
            INTEGER_LEVELS_SCORED.create(
                input=str(training.x.names[index]),
                min_level=float(values[0]),
                max_level=float(values[-1]),
            )
        )
    return findings


def _create_level_masks(level_indices: Array) -> list[Array]:
    """Return a row mask for each set of one input's interior levels that is held out together."""
    is_interior = (level_indices > 0) & (level_indices < level_indices.max())
    remainders = level_indices % MAX_LEVEL_FOLDS
    masks = (is_interior & (remainders == remainder) for remainder in range(MAX_LEVEL_FOLDS))
    return [mask for mask in masks if 0 < mask.mean() <= MAX_LEVEL_FRACTION]


def _assign_level_folds(
    level_masks: list[Array], fold_indices: Array, design_point_indices: Array | None, seed: int
) -> Array:
    """Assign each row to a random one of the `level_masks` that contain it.

    A row in none of them keeps its fold in `fold_indices`, numbered after the level folds.
    """
    priorities = create_rng(seed, Stream.GRID_FOLDS).random((len(level_masks), len(fold_indices)))
    if design_point_indices is not None:
        priorities = priorities[:, design_point_indices]
    priorities = np.array(level_masks) * priorities
    other_folds = len(level_masks) + fold_indices
    return np.where(priorities.any(axis=0), priorities.argmax(axis=0), other_folds)


def _create_holdout(
    fold_indices: Array, level_masks: list[Array], findings: list[Finding]
) -> Holdout:
    """Renumber the non-empty folds. A level fold excludes its entire mask from the fit."""
    used_folds, renumbered = np.unique(fold_indices, return_inverse=True)
    is_held_out = [
        level_masks[fold] if fold < len(level_masks) else fold_indices == fold
        for fold in used_folds
    ]
    return Holdout(renumbered, is_held_out, findings)
