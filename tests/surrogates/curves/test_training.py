"""`bc.emulate` on curves that are not action potentials."""

import numpy as np
import pandas as pd
import pytest

import bayes_cardio as bc
from benchmarks import simulators
from tests.assertions import expect_error

TIME = np.linspace(0, 0.6, 30)
INPUTS = {"R": (0.8, 1.6), "C": (0.5, 2), "valve": bc.Categories(["tissue", "steel", "none"])}


def simulate_diastole(x):
    """Compute the diastolic pressure in a two-element Windkessel."""
    initial_pressure = x.valve.map({"tissue": 100, "steel": 90, "none": 120}).to_numpy(float)
    return initial_pressure[:, None] * np.exp(-TIME / (x.R * x.C).to_numpy()[:, None])


def get_endpoints(curves):
    return {"first": curves[:, 0], "last": curves[:, -1]}


@pytest.mark.parametrize(
    "options",
    [{}, {"variant": "learned", "members": 3}, {"variant": "M2", "features": get_endpoints}],
)
def test_emulate_predicts_curves_for_every_category(options, tmp_path):
    x = bc.design(INPUTS, 128)
    x_test = bc.design(INPUTS, 50, "lhs", seed=1)
    curves = pd.DataFrame(simulate_diastole(x), columns=TIME)
    emulator = bc.emulate(x, curves, components=4, **options)
    emulator.save(tmp_path / "emulator.nc")
    prediction = bc.load(tmp_path / "emulator.nc").predict(x_test)
    np.testing.assert_array_equal(prediction.time, TIME)
    expected = simulate_diastole(x_test)
    assert np.std(prediction.estimate - expected) < 0.05 * expected.std(axis=0).mean()


def test_emulate_requires_features_for_m4():
    x = bc.design(INPUTS, 64)
    with expect_error("M4", "features"):
        bc.emulate(x, simulate_diastole(x), variant="M4")


def test_emulator_supports_design_and_comparison_with_simulator():
    x = bc.design(INPUTS, 64)
    emulator = bc.emulate(x, simulate_diastole(x), inputs=INPUTS, variant="M1", components=4)
    x_test = bc.design(emulator, 20, seed=1)
    pd.testing.assert_frame_equal(x_test, bc.design(INPUTS, 20, seed=1))
    models = {"emulator": emulator, "true": bc.Simulator(simulate_diastole, vectorised=True)}
    comparison = bc.compare(
        models, x_test, simulate_diastole(x_test), reference="emulator"
    ).squeeze("output")
    assert comparison.rmse[0] > comparison.rmse[1] == 0
    np.testing.assert_array_equal(comparison.prediction_sd_ratio, [1, 0])
    with expect_error("'true'", "width"):
        bc.compare(models, x_test, simulate_diastole(x_test), reference="true")
    with expect_error("Simulator", "bc.fit"):
        bc.sobol(models["true"])


def test_emulator_sobol_indices_match_closed_form():
    inputs = simulators.PRODUCT_INPUTS
    x = bc.design(inputs, 64)
    emulator = bc.emulate(x, simulators.evaluate_product(x), inputs=inputs)
    indices = bc.sobol(emulator, groups={"ends": ["early", "late"]})
    total, overall = simulators.compute_product_indices()
    assert indices.total.dims == ("time", "input")
    np.testing.assert_allclose(indices.total, total, atol=0.01)
    np.testing.assert_allclose(indices.overall_total, overall, atol=0.01)
    np.testing.assert_allclose(indices.group_first.sel(group="ends"), 1 - total[:, 1], atol=0.01)
    np.testing.assert_allclose(indices.output_mean, 1, atol=0.01)


@pytest.mark.parametrize("options", [{}, {"variant": "M1", "components": 4}])
def test_emulator_sobol_indices_are_nan_at_constant_frame(options):
    x = bc.design(INPUTS, 64)
    emulator = bc.emulate(
        x, simulate_diastole(x) - simulate_diastole(x)[:, :1], inputs=INPUTS, **options
    )
    total = bc.sobol(emulator).total
    assert total[0].isnull().all()
    assert (total[1:].idxmax("input") == "C").all()


def test_emulator_draws_are_as_smooth_as_curves():
    x, x_test = (bc.design(simulators.OUTLETS, run_count, seed=run_count) for run_count in (40, 8))
    emulator = bc.emulate(x, simulators.simulate_windkessel(x), inputs=simulators.OUTLETS)
    assert emulator.settings["variant"] == "direct"
    # The simulator's curves have two harmonics; errors drawn frame by frame would have all.
    spectrum = abs(np.fft.rfft(emulator.functions(50)(x_test).values[..., :-1]))
    assert spectrum[..., 3:].max() < 1e-9 * spectrum.max()
