import _thread
import json
import threading
import tracemalloc
import warnings
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayes_cardio as bc
from tests.assertions import expect_error, expect_warnings

BASELINE = np.ones(12)
# Myokit's CVODES at tolerance 1e-10, from `python -m benchmarks.ap_solver MODEL --cells 4 --save`.
CVODES = dict(np.load(Path(__file__).with_name("protocols.npz")))
PROTOCOLS = json.loads(CVODES["protocols"].item())


def simulate_without_warnings(*arguments, **settings):
    with warnings.catch_warnings(action="ignore", category=bc.BayesCardioWarning):
        return bc.ap.simulate(*arguments, **settings)


def test_simulate_matches_cvodes_on_reference_cells(reference_loader):
    scales, expected, expected_features = reference_loader("reference", "train", "test")
    traces = bc.ap.simulate(scales)
    assert traces.shape == (1525, 1000)
    assert np.abs(traces - expected).max() < 0.5
    actual = bc.ap.features(traces)
    for name in ("apd20", "apd40", "apd60"):
        np.testing.assert_allclose(actual[name], expected_features[name], atol=0.5)


def test_simulate_matches_cvodes_under_pacing(shared):
    expected = pd.read_csv(shared / "crn" / "crn_paced_1hz.csv")
    actual = bc.ap.features(bc.ap.simulate(BASELINE, beats=20, record=20))
    np.testing.assert_array_equal(actual["beat"], expected["beat"])
    np.testing.assert_allclose(actual["apd90"][0], expected["APD90_ms"], atol=1)


@pytest.mark.parametrize("name", PROTOCOLS)
def test_simulate_matches_cvodes_under_other_protocols(name):
    expected = CVODES[name]
    error = np.abs(simulate_without_warnings(CVODES["scales"], **PROTOCOLS[name]) - expected)
    # On an upstroke of 200 mV/ms, allow for a few microseconds.
    assert (error < 0.5 + 0.03 * np.abs(np.gradient(expected, axis=1))).all()


@given(
    amplitude=st.floats(-150, 20),
    start=st.floats(0, 50),
    width=st.floats(0.05, 3),
    stride=st.integers(2, 400),
)
def test_simulate_is_independent_of_sampling(amplitude, start, width, stride):
    protocol = {"amplitude": amplitude, "start": start, "width": width, "duration": 200}
    fine = simulate_without_warnings(BASELINE, sampling=0.125, **protocol)
    coarse = simulate_without_warnings(BASELINE, sampling=0.125 * stride, **protocol)
    assert np.isfinite(fine).all()
    np.testing.assert_array_equal(coarse, fine.sel(time=coarse.time))


def test_simulate_is_independent_of_other_cells_and_threads():
    scales = bc.ap.population(70).to_numpy()
    traces = bc.ap.simulate(scales, workers=3)
    np.testing.assert_array_equal(traces[::-1], bc.ap.simulate(scales[::-1], workers=1))
    np.testing.assert_array_equal(traces[41], bc.ap.simulate(scales[41])[0])


def test_simulate_records_last_beat_by_default():
    all_beats = bc.ap.simulate(BASELINE, beats=3, cycle_length=500, record=3)
    last_beat = bc.ap.simulate(BASELINE, beats=3, cycle_length=500)
    np.testing.assert_allclose(last_beat, all_beats[:, 2000:], atol=1e-3)


def test_simulate_accepts_stimulus_that_fills_cycle():
    paced = bc.ap.simulate(
        BASELINE, amplitude=-1.5, start=0, width=50, beats=4, cycle_length=50, record=4
    )
    continuous = bc.ap.simulate(
        BASELINE, amplitude=-1.5, start=0, width=200, duration=200, tolerance=0.1
    )
    np.testing.assert_allclose(paced, continuous, atol=0.1)


@pytest.mark.parametrize("factor", [0, 30])
def test_simulate_converges_for_extreme_scale_factors(factor):
    scales = np.where(np.eye(12), factor, 1)
    error = np.abs(
        simulate_without_warnings(scales) - simulate_without_warnings(scales, tolerance=0.01)
    )
    assert error.sel(time=slice(20, None)).max() < 0.5


def test_simulate_accepts_subset_of_columns_in_any_order():
    all_factors = np.ones((2, 12))
    all_factors[:, 3] = [0.5, 0]
    all_factors[:, 0] = [1.2, 1]
    table = pd.DataFrame({"gKr": [0.5, 0], "gNa": [1.2, 1]}, index=["half", "blocked"])
    traces = bc.ap.simulate(table)
    np.testing.assert_array_equal(traces, bc.ap.simulate(all_factors))
    np.testing.assert_array_equal(traces.sel(cell="half"), bc.ap.simulate(table.loc["half"])[0])
    np.testing.assert_array_equal(traces[1], bc.ap.simulate({"gKr": 0})[0])


def test_simulate_warns_of_subthreshold_stimulus():
    with expect_warnings("cells_not_fired") as findings:
        traces = bc.ap.simulate(BASELINE, width=1)
    assert findings[0].values == {"count": 1, "cell_count": 1, "amplitude": -20, "width": 1}
    assert not bc.ap.features(traces)["fired"].item()


def test_simulate_names_cycle_length_when_paced_cells_do_not_fire():
    with expect_warnings("paced_cells_not_fired") as findings:
        bc.ap.simulate(BASELINE, width=1, beats=2)
    assert "cycle_length" in str(findings[0])


def test_simulate_detects_firing_between_frames():
    assert bc.ap.simulate(BASELINE, sampling=500).item() < -70  # and no warning


@pytest.mark.parametrize(
    ("scales", "settings", "names"),
    [
        (-BASELINE, {}, ["gNa", -1, "row 0"]),
        (BASELINE * np.nan, {}, ["nan", "row 0"]),
        (BASELINE * np.inf, {}, ["inf", "row 0"]),
        (np.ones((3, 11)), {}, [11, 12]),
        ({"gna": [1]}, {}, ["gna", "gNa"]),
        (BASELINE, {"stimulus": 3}, ["stimulus", "amplitude"]),
        (BASELINE, {"sampling": 0}, ["sampling", 0]),
        (BASELINE, {"sampling": 1e-9}, ["sampling", 1e-9]),
        (BASELINE, {"amplitude": np.nan}, ["amplitude", "nan"]),
        (BASELINE, {"beats": 2.5}, ["beats", 2.5]),
        (BASELINE, {"beats": 10**9}, ["beats", "1,000,000"]),
        (BASELINE, {"beats": 2, "record": 3}, ["record", "beats", 3, 2]),
        (BASELINE, {"beats": 2, "cycle_length": 1}, ["cycle_length", "width", 12]),
        (BASELINE, {"start": 600}, ["start", "duration", 600, 500]),
        (BASELINE, {"amplitude": -2000}, ["row 0", "500 mV"]),
        (np.ones((3000, 12)), {"sampling": 5e-4}, ["sampling", "3,000"]),
    ],
)
def test_simulate_rejects_invalid_arguments(scales, settings, names):
    with expect_error(*names):
        bc.ap.simulate(scales, **settings)


def test_simulate_stops_threads_on_interrupt():
    bc.ap.simulate(BASELINE)
    thread_count = threading.active_count()
    interrupt = threading.Timer(0.5, _thread.interrupt_main)
    interrupt.start()
    with pytest.raises(KeyboardInterrupt):
        bc.ap.simulate(np.ones((2000, 12)), duration=1e9, sampling=1e8)
    interrupt.join()
    assert threading.active_count() <= thread_count


def test_simulate_allocates_little_beyond_traces():
    scales = bc.ap.population(5000)
    bc.ap.simulate(scales[:1])
    tracemalloc.start()
    traces = bc.ap.simulate(scales)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.2 * traces.nbytes


def test_population_has_requested_mean_and_sd():
    scales = bc.ap.population(10_000, sd=0.3, seed=3)
    assert tuple(scales) == bc.ap.PARAMETERS
    tolerance = 6 * 0.3 / np.sqrt(scales.size)
    assert scales.to_numpy().mean() == pytest.approx(1, abs=tolerance)
    assert scales.to_numpy().std() == pytest.approx(0.3, abs=tolerance)
    assert scales.equals(bc.ap.population(10_000, seed=3))


def test_cell_matches_simulate_and_features():
    cell = bc.ap.Cell(["voltage", "apd?0"], sampling=1)
    x = bc.design(cell.inputs(["gK1", "gCaL"], sigma=0.1), 40)
    y = bc.run(cell, x)
    traces = bc.ap.simulate(x, sampling=1)
    np.testing.assert_array_equal(y.voltage, traces)
    np.testing.assert_array_equal(y.apd90, bc.ap.features(traces).apd90)
    np.testing.assert_array_equal(y.time, traces.time)


def test_cell_fails_only_invalid_or_unmeasurable_runs():
    with expect_warnings("runs_failed") as findings:
        y = bc.run(bc.ap.Cell(["apd90"]), pd.DataFrame({"gNa": [1, -1, 0]}))
    assert y.apd90.notna().tolist() == [True, False, False]
    assert (findings[0].values["count"], findings[0].values["run_count"]) == (2, 3)
    assert "gNa" in y.attrs["failures"][0]
    assert "apd90" in y.attrs["failures"][1]


@pytest.mark.parametrize("protocol", [{}, {"amplitude": -15}, {"beats": 2, "cycle_length": 500}])
@pytest.mark.parametrize(("stride", "noise_sd"), [(1, 0), (1, 3), (7, 1), (60, 0)])
def test_cell_accepts_simulated_traces(protocol, stride, noise_sd):
    traces = bc.ap.simulate(bc.ap.population(20), **protocol)[:, ::stride]
    noise = np.random.default_rng(0).normal(0, noise_sd, traces.shape)
    cell = bc.ap.Cell(**protocol)
    for trace in traces + noise:
        cell.check_observed_curve("voltage", trace.time.values, trace.values)  # must not raise


def test_protocol_to_dict_has_every_field():
    protocol = bc.ap.Protocol(-30, 5, 3, 4, 600, 2, 900, 1)
    assert protocol.to_dict() == asdict(protocol)
