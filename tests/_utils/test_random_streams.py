import pytest

import bayes_cardio as bc
from bayes_cardio._utils.random_streams import Stream, create_rng

# The first integer below 10⁶ of each stream, for seed 0. Seeded results depend on every one.
FIRST_DRAWS = {
    "TRAINING_ROWS": 802237,
    "NEW_ROWS": 662052,
    "SAMPLER": 656380,
    "HELD_OUT_CURVES": 802237,
    "CURVE_BANDS": 662052,
    "NETWORKS": 656380,
    "GRID_FOLDS": 662052,
    "VESSEL_REFITS": 370258,
    "VESSEL_ERRORS": 854890,
    "VESSEL_PLAN": 399447,
    "FUNCTIONS": 687310,
    "PROJECTION": 75793,
    "GP_ROWS": 359587,
    "PICK_FREEZE": 601464,
    "PROPAGATION": 283341,
    "CALIBRATION": 709473,
    "SBC": 977221,
    "POPULATION": 553120,
}


def test_streams_give_released_draws():
    streams = Stream.__members__
    assert {name: create_rng(0, streams[name]).integers(10**6) for name in streams} == FIRST_DRAWS


def test_create_rng_gives_released_draws():
    assert create_rng(0).integers(10**6) == 850624
    assert create_rng(7, 3, Stream.SAMPLER).integers(10**6) == 248394
    assert bc.ap.population(1).gNa[0] == pytest.approx(1.6242301125294856, rel=1e-12)
