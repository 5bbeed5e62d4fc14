import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayes_cardio as bc
from bayes_cardio.ap.biomarkers import DURATION_NAMES
from tests.assertions import expect_error

TIME = np.arange(501.0)


def create_triangle(time=TIME, peak=20.0, end=-80.0, length=200.0):
    """Create a trace that rises from -80 mV between 10 and 11 ms, then falls linearly."""
    return np.interp(time, [10, 11, 11 + length], [-80, peak, end])


def test_features_match_reference(reference_loader):
    _, traces, expected = reference_loader("reference", "train", "test")
    actual = bc.ap.features(traces)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-2)
    np.testing.assert_array_equal(actual["repolarised"], ~np.isnan(expected["apd60"]))


@given(peak=st.floats(0, 50), length=st.integers(50, 400), seed=st.integers(0, 99))
def test_features_match_closed_form_on_any_grid(peak, length, seed):
    extra_times = np.random.default_rng(seed).uniform(12, 500, 60)
    time = np.unique([0, 10, 11, 11 + length, 500, *extra_times])
    actual = bc.ap.features(create_triangle(time, peak, length=length), time).isel(cell=0)
    height = peak + 80
    expected = {"v_peak": peak, "v_rest": -80, "amplitude": height, "upstroke_rate": height}
    expected |= {"area": height * (1 + length) / 2}
    expected |= {f"apd{level}": 0.5 + length * (peak + level) / height for level in (20, 40, 60)}
    expected |= {f"apd{percent}": 0.5 + length * percent / 100 for percent in (50, 90)}
    assert {name: actual[name].item() for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("trace", "flags", "undefined_names"),
    [
        (create_triangle(), (True, True, False), ()),
        (create_triangle(peak=-50), (False, True, False), DURATION_NAMES),
        (np.full(501, -80), (False, True, False), DURATION_NAMES),
        (create_triangle(TIME + 50), (False, True, False), DURATION_NAMES),
        (create_triangle(end=-50), (True, False, False), ("apd60", "apd90")),
        (create_triangle(TIME % 260), (True, True, True), DURATION_NAMES),
    ],
    ids=["complete", "below threshold", "flat", "no upstroke", "not repolarised", "two beats"],
)
def test_features_leave_undefined_durations_nan(trace, flags, undefined_names):
    actual = bc.ap.features(trace, TIME).isel(cell=0)
    assert (actual["fired"], actual["repolarised"], actual["fired_again"]) == flags
    assert tuple(name for name in DURATION_NAMES if np.isnan(actual[name])) == undefined_names


def test_features_measure_each_beat():
    actual = bc.ap.features(create_triangle(TIME % 250), TIME, cycle_length=250)
    assert actual["beat"].to_numpy().tolist() == [1, 2]
    np.testing.assert_allclose(actual["apd90"], [[180.5, 180.5]])


def test_features_read_labels_and_times_from_table():
    table = pd.DataFrame([create_triangle()], index=["a"], columns=[f"{t:g}" for t in TIME])
    assert bc.ap.features(table)["apd50"].sel(cell="a") == pytest.approx(100.5)


@pytest.mark.parametrize(
    ("traces", "time", "names"),
    [
        (create_triangle(), None, ["time="]),
        (create_triangle(), TIME[:-1], [500, 501]),
        (create_triangle(), TIME[::-1], ["time", "Sort"]),
        (np.where(TIME == 7, np.nan, 0), TIME, ["row 0", "frame 7"]),
        ([[1, 2], [3]], [0, 1], ["length"]),
    ],
)
def test_features_reject_invalid_traces(traces, time, names):
    with expect_error(*names):
        bc.ap.features(traces, time)
