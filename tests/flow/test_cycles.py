import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayes_cardio.flow.cycles import find_period, find_transient


def create_beats(period, cycle_count, phase=0.0):
    """Create cycles with a systolic peak and a dicrotic wave, at two faces."""
    angle = 2 * np.pi * (np.arange(round(period * cycle_count)) / period + phase)
    wave = np.exp(6 * (np.cos(angle) - 1)) + 0.4 * np.exp(9 * (-np.cos(angle) - 1))
    return wave[:, None] * [-3, 2]


@given(st.integers(12, 400), st.floats(2, 12), st.floats(0, 1), st.sampled_from([1e-9, 1, 1e9]))
def test_find_period_handles_any_length_phase_and_unit(period, cycle_count, phase, unit):
    assert find_period(unit * create_beats(period, cycle_count, phase)) == period


@given(st.integers(0, 1000))
def test_find_period_handles_noise_and_fractional_period(seed):
    flow = create_beats(60.5, 8)
    flow += 0.1 * flow.std() * np.random.default_rng(seed).standard_normal(flow.shape)
    assert find_period(flow) in (60, 61)


@given(st.floats(0, 1))
def test_find_period_returns_none_for_single_cycle(phase):
    assert find_period(create_beats(100, 1, phase)) is None


@pytest.mark.parametrize(
    "flow",
    [np.ones((50, 2)), np.ones((1, 2)), np.arange(50.0), np.random.default_rng(0).random((300, 4))],
    ids=["steady", "one step", "ramp", "noise"],
)
def test_find_period_returns_none_for_aperiodic_flow(flow):
    assert find_period(flow) is None


@pytest.mark.parametrize(
    ("levels", "transient"),
    [([50, 80, 92, 97, 99, 100], 60), ([100] * 5, 0), ([10, 20, 40, 80], 40), ([10, 100], 0)],
)
def test_find_transient_ends_within_five_percent_and_keeps_two_cycles(levels, transient):
    pressure = np.repeat(levels, 20)[:, None] + create_beats(20, len(levels))
    assert find_transient(pressure, 20) == transient
    assert find_transient(pressure, None) == 0
