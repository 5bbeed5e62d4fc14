"""The learned and two-step variants, through `bc.ap.emulate`."""

import numpy as np
import pandas as pd
import pytest

import bayes_cardio as bc
from tests.assertions import expect_error, expect_warnings

pytestmark = pytest.mark.slow_file

FAST_OPTIONS = {"members": 2, "steps": 40}


def simulate_oscillators(row_count, noise_sd=0.0, seed=0):
    """Simulate on an uneven grid, with one constant input and one that changes sign."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(
        {
            "damping": rng.uniform(0.2, 1, row_count),
            "phase": rng.uniform(-1, 1, row_count),
            "mass": 2.0,
        }
    )
    time = np.geomspace(0.01, 6, 80)
    traces = np.exp(-x[["damping"]].to_numpy() * time) * np.cos(3 * time + x[["phase"]].to_numpy())
    return x, traces + rng.normal(0, noise_sd, traces.shape), time


def test_learned_variant_halves_error_of_published_method(reference_loader):
    training = reference_loader("train")
    emulator = bc.ap.emulate(training.scales, training.traces)
    scales, traces, _ = reference_loader("test")
    prediction = emulator.predict(scales)
    scores = bc.ap.score(prediction, traces)
    assert scores["rmse"] <= 0.90
    assert scores["median_rmse"] <= 0.32
    assert scores["apd60_error"] <= 0.01
    assert (scores.filter(like="r2_") >= 0.98).sum() == 5
    assert 0.85 <= scores["coverage"] <= 0.95

    cell_mse = ((prediction["estimate"] - traces) ** 2).mean("time")
    assert scores["unsure"] < 0.1
    assert cell_mse[prediction["unsure"]].sum() > 0.5 * cell_mse.sum()


def test_m2_is_more_accurate_than_m1(reference_loader):
    scales, traces, _ = reference_loader("test")
    training = reference_loader("train")
    emulators = {
        variant: bc.ap.emulate(training.scales, training.traces, variant=variant)
        for variant in ("M1", "M2")
    }
    rmse = bc.ap.compare(emulators, scales, traces)["rmse"]
    assert rmse.sel(fit="M2") < 0.95 * rmse.sel(fit="M1")


@pytest.mark.parametrize("embedding", ["pca-z", "lle"])
@pytest.mark.parametrize(
    ("variant", "fit_count", "predictor_count"),
    [("M1", 1, 12), ("M2", 6, 17), ("M3", 8, 19), ("M4", 13, 24)],
)
def test_two_step_variant_has_expected_structure_and_accuracy(
    cells, variant, fit_count, predictor_count, embedding
):
    emulator = bc.ap.emulate(
        cells.scales, cells.traces, variant=variant, embedding=embedding, components=8, degree=2
    )
    assert (len(emulator.fits), len(emulator.fits[-1].inputs)) == (fit_count, predictor_count)
    scores = bc.ap.score(emulator.predict(cells.test_scales), cells.test_traces)
    assert scores["r2"] > 0.75
    assert 0.8 < scores["coverage"] < 0.98


def test_two_step_variant_tolerates_collinear_predictors_with_ols(cells):
    emulator = bc.ap.emulate(cells.scales, cells.traces, variant="M4", method="ols", components=5)
    assert bc.ap.score(emulator.predict(cells.test_scales), cells.test_traces)["r2"] > 0.7


@pytest.mark.parametrize("noise_sd", [0, 0.05])
def test_learned_variant_fits_other_simulator_on_uneven_grid(noise_sd):
    x, traces, time = simulate_oscillators(300, noise_sd)
    emulator = bc.ap.emulate(x, traces, time=time, members=3, steps=200)
    x_test, test_traces, _ = simulate_oscillators(300, noise_sd, seed=1)
    prediction = emulator.predict(x_test)
    np.testing.assert_array_equal(prediction["time"], time)
    scores = bc.ap.score(prediction, test_traces)
    assert scores["rmse"] < 0.003 + 1.1 * noise_sd
    assert 0.8 < scores["coverage"] < 0.97


def test_two_step_variant_is_stable_in_input_tails():
    scales = bc.ap.population(900)[["gKr", "gCaL"]]
    traces = bc.ap.simulate(scales, sampling=5)
    emulator = bc.ap.emulate(scales[:300], traces[:300], variant="M1")
    assert bc.ap.score(emulator.predict(scales[300:]), traces[300:])["r2"] > 0.95


def test_emulate_includes_truncation_error_in_bands():
    x, traces, _ = simulate_oscillators(400)
    emulator = bc.ap.emulate(x, traces, variant="M1", components=1, degree=5)
    x_test, test_traces, _ = simulate_oscillators(400, seed=1)
    prediction = emulator.predict(x_test)
    error = (prediction["estimate"] - test_traces).std("cell")
    assert error.mean() > 0.02
    np.testing.assert_allclose(prediction["sd"].mean("cell"), error, rtol=0.35)


def test_emulate_is_invariant_to_units():
    x, traces, _ = simulate_oscillators(100, noise_sd=0.02)
    unscaled = bc.ap.emulate(x, traces, variant="M1", degree=3).predict(x)
    scaled = bc.ap.emulate(x * 1e6, traces * 1e-6, variant="M1", degree=3).predict(x * 1e6)
    for name in ("estimate", "sd"):
        np.testing.assert_allclose(scaled[name] * 1e6, unscaled[name], atol=1e-4)


def test_emulate_is_reproducible_by_seed():
    x, traces, _ = simulate_oscillators(60)
    first, repeated, reseeded = (
        bc.ap.emulate(x, traces, seed=seed, **FAST_OPTIONS).predict(x) for seed in (1, 1, 2)
    )
    assert first.identical(repeated)
    assert not first.identical(reseeded)


def test_emulate_warns_of_undefined_features():
    x, traces, _ = simulate_oscillators(60)
    with expect_warnings("features_missing") as findings:
        emulator = bc.ap.emulate(x, traces, variant="M2", degree=2)
    assert findings[0].values["names"] == "apd20, apd40, apd60"
    assert emulator.fits[-1].inputs[3:] == ("v_peak", "v_rest")


def test_emulate_detects_shuffled_rows(cells):
    scales, traces = cells.scales, cells.traces
    shuffled = scales.sample(frac=1, random_state=0)
    with expect_error("label", "order"):
        bc.ap.emulate(shuffled, traces)
    with expect_warnings("low_explained_variance"):
        bc.ap.emulate(shuffled.to_numpy(), traces, **FAST_OPTIONS)


@pytest.mark.parametrize(
    ("modify_data", "options", "names"),
    [
        (lambda x, y: (x[:-1], y), {}, [59, 60]),
        (lambda x, y: (x, y.T), {}, [60, 80]),
        (lambda x, y: (x[:10], y[:10]), {}, [10, 30, "direct"]),
        (lambda x, y: (x[:7], y[:7]), {"variant": "direct"}, [7, 8]),
        (lambda x, y: (x * 0, y), {}, ["input"]),
        (lambda x, y: (x, y * 0), {}, ["traces"]),
        (lambda x, y: (x * np.nan, y), {}, ["nan", "damping"]),
        (lambda x, y: (x, y), {"variant": "M5"}, ["variant", "M5"]),
        (lambda x, y: (x, y), {"method": "ppr"}, ["method", "ppr"]),
        (lambda x, y: (x, y), {"members": 1}, ["members", 1, 2]),
    ],
)
def test_emulate_rejects_invalid_arguments(modify_data, options, names):
    with expect_error(*names):
        bc.ap.emulate(*modify_data(*simulate_oscillators(60)[:2]), **options)


def test_emulate_ignores_id_columns(cells):
    scales = cells.scales.assign(run_id=np.arange(300) + 1)
    traces = cells.traces
    table = traces.to_pandas().assign(**{"Cell ID": np.arange(300) + 1})
    emulator = bc.ap.emulate(scales, table, variant="M1", degree=1)
    assert emulator.parameters == tuple(cells.scales)
    np.testing.assert_array_equal(emulator.time, traces["time"])
    np.testing.assert_array_equal(bc.ap.simulate(scales.to_dict("list"), sampling=2), traces)
