"""Independent random streams that derive from one seed."""

from enum import IntEnum

import numpy as np

from bayes_cardio.errors import check_integer

MAX_SEED = 2**63 - 1  # the largest integer that netCDF stores as an attribute


class Stream(IntEnum):
    """Spawn keys for `create_rng`. Renumbering one would change its results for every seed."""

    # A fit's streams, each of which follows the index of an output in the spawn key.
    TRAINING_ROWS = 0
    NEW_ROWS = 1
    SAMPLER = 2

    # A curve emulator's streams.
    HELD_OUT_CURVES = 0
    CURVE_BANDS = 1
    NETWORKS = 2

    GRID_FOLDS = 1
    VESSEL_REFITS = 6
    VESSEL_ERRORS = 7
    VESSEL_PLAN = 8
    FUNCTIONS = 9
    PROJECTION = 10
    GP_ROWS = 11
    PICK_FREEZE = 12
    PROPAGATION = 13
    CALIBRATION = 14
    SBC = 15
    POPULATION = 1998


def create_rng(seed: int, *spawn_key: int) -> np.random.Generator:
    """Create a generator that is independent of those with the same seed and another spawn key.

    Args:
        seed: The user's seed, from 0 to `MAX_SEED`.
        spawn_key: Members of `Stream` and indices that identify the purpose of the draws.
    """
    check_integer("seed", seed, 0, MAX_SEED)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))
