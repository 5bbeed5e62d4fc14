import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bayes_cardio as bc
from benchmarks import simulators
from tests.assertions import expect_error, expect_warnings

INPUTS = {"a": stats.norm(1, 0.3), "b": stats.norm(0, 0.4)}
STATISTICS = "output_mean", "output_sd", "output_quantile", "exceedance"


def simulate_outputs(x):
    """Return a normal output with mean 1 and SD 0.5, and its exponential."""
    return pd.DataFrame({"sum": x.a + x.b, "growth": np.exp(x.a + x.b)})


@pytest.fixture(scope="module")
def fit():
    x = bc.design(INPUTS, 64)
    return bc.fit(x, simulate_outputs(x), inputs=INPUTS)


def assert_near(result, name, expected):
    """Assert that a statistic is within six SDs of `expected`, and that its SD is small."""
    sd = result[f"{name}_draws"].std(["chain", "draw"])
    assert (abs(result[name] - expected) <= 6 * sd + 1e-6).all()
    assert (sd < 0.02 * np.abs(expected)).all() or name == "exceedance"


@pytest.mark.parametrize("kind", ["fit", "simulator"])
def test_propagate_matches_closed_form_statistics(kind, fit):
    model = fit if kind == "fit" else bc.Simulator(simulate_outputs, vectorised=True)
    distributions = {"sum": stats.norm(1, 0.5), "growth": stats.lognorm(0.5, scale=np.e)}
    thresholds = {name: distribution.isf(0.01) for name, distribution in distributions.items()}
    result = bc.propagate(model, INPUTS, [0.1, 0.95], thresholds)
    for name, distribution in distributions.items():
        expected_statistics = (
            distribution.mean(),
            distribution.std(),
            distribution.ppf([0.1, 0.95]),
            0.01,
        )
        for statistic, expected in zip(STATISTICS, expected_statistics, strict=True):
            assert_near(result.sel(output=name), statistic, expected)
    assert (result.exceedance_upper - result.exceedance_lower < 0.002).all()
    np.testing.assert_allclose(result.output_percentile.sel(percent=50), [1, np.e], rtol=0.01)


def test_propagate_accepts_other_distributions_and_dependent_samples(fit):
    narrow = bc.propagate(fit, {"a": (0.9, 1.1)}).sel(output="sum")
    assert_near(narrow, "output_sd", np.sqrt(0.2**2 / 12 + 0.4**2))
    table = bc.design(INPUTS, 500, seed=3).assign(b=lambda x: 1 - x.a + x.b / 4, label="x")
    result = bc.propagate(fit, table[["label", "b", "a"]], [0.3], {"growth": 3})
    expected = simulate_outputs(table)
    np.testing.assert_allclose(result.output_quantile[0], expected.quantile(0.3), rtol=1e-3)
    assert abs(result.exceedance.sel(output="growth") - (expected.growth > 3).mean()) < 0.003
    assert result.exceedance.sel(output="sum").isnull()


def test_propagate_warns_of_extrapolation(fit):
    with expect_warnings("inputs_extrapolated") as findings:
        bc.propagate(fit, {"b": stats.norm(1, 0.4)})
    expected_fraction = stats.norm(1, 0.4).sf(fit.x[:, 1].max())
    assert findings[0].values["input_fractions"] == {"b": pytest.approx(expected_fraction, abs=0.1)}
    assert findings[0].values["combination_fraction"] is None
    x = bc.design({"a": (0, 1), "b": (0, 0.05)}, 64).assign(b=lambda x: x.a + x.b)
    collinear_fit = bc.fit(x, x.a + x.b, "ols", 1)
    with expect_error("dependent", "'a'", "'b'", "inputs="):
        bc.propagate(collinear_fit)
    with expect_warnings("inputs_extrapolated") as findings:
        bc.propagate(collinear_fit, {"a": (0.1, 0.9), "b": (0.1, 0.9)})
    assert not findings[0].values["input_fractions"]
    assert findings[0].values["combination_fraction"] > 0.5


def test_propagate_reweights_categories_in_any_order():
    x = bc.design({"a": (0, 1), "valve": bc.Categories(["tissue", "steel", "none"])}, 64)

    def compute_pressure_drop(row):
        return row["a"] + {"tissue": 1, "steel": 2, "none": 7}[row["valve"]]

    inputs = {"a": (0, 1), "valve": bc.Categories(["none", "tissue"], [1, 3])}
    for model in (bc.fit(x, bc.run(compute_pressure_drop, x), "ols", 1), compute_pressure_drop):
        assert_near(bc.propagate(model, inputs), "output_mean", 0.5 + 7 / 4 + 3 / 4)


def test_propagate_includes_noise_on_request():
    x = bc.design({"a": stats.norm()}, 2048)
    rng = np.random.default_rng(0)
    noisy_fit = bc.fit(x, x.a + rng.normal(size=2048), "ols", 1, inputs={"a": stats.norm()})
    for noise, sd in ((False, 1), (True, np.sqrt(2))):
        assert abs(bc.propagate(noisy_fit, noise=noise).output_sd - sd) < 0.2


def test_propagate_intervals_cover_truth_and_narrow_with_more_runs():
    inputs = simulators.OUTLETS
    repeat_count = 16
    expected = simulators.simulate_systolic(bc.design(inputs, 2**16, seed=99))
    expected_statistics = np.array([expected.mean(), expected.std(), expected.quantile(0.95), 0.01])
    covered = []
    widths = []
    for seed, run_count in enumerate([48] * repeat_count + [256]):
        x = bc.design(inputs, run_count, seed=seed)
        fit = bc.fit(x, simulators.simulate_systolic(x), inputs=inputs)
        result = bc.propagate(fit, None, [0.95], expected.quantile(0.99), draws=60, samples=8192)
        lower = np.array([result[f"{name}_lower"].item() for name in STATISTICS])
        upper = np.array([result[f"{name}_upper"].item() for name in STATISTICS])
        covered.append((lower <= expected_statistics) & (expected_statistics <= upper))
        widths.append(upper[1] - lower[1])
    min_covered_count = stats.binom.ppf(1e-5, repeat_count, 0.85)
    assert (np.sum(covered[:repeat_count], axis=0) >= min_covered_count).all()
    assert widths[-1] < np.median(widths) / 2


def test_propagate_returns_statistics_by_frame_and_draws_for_arviz():
    inputs = simulators.PRODUCT_INPUTS
    x = bc.design(inputs, 64)
    emulator = bc.emulate(x, simulators.evaluate_product(x), inputs=inputs)
    result = bc.propagate(emulator, thresholds=[1, 2])
    assert result.exceedance.dims == ("level", "time")
    assert result.output_quantile.dims == ("probability", "time")
    variance = (1 + (simulators.GAINS**2).T * [1 / 2, 1 / 4, 1 / 5]).prod(axis=1) - 1
    assert_near(result, "output_sd", np.sqrt(variance))
    expected = simulators.evaluate_product(bc.design(inputs, 2**16, seed=1))
    np.testing.assert_allclose(result.exceedance[1], (expected > 2).mean(), atol=0.005)
    assert len(az.summary(result, var_names=["output_mean_draws", "output_draws"])) == 2 * 41
    xr.testing.assert_equal(result, bc.propagate(emulator, thresholds=[1, 2]))


@pytest.fixture(scope="module")
def growth_fit():
    x = bc.design(INPUTS, 32)
    return bc.fit(x, simulate_outputs(x).growth, "ols", 2, inputs=INPUTS)


@given(st.integers(-30, 30), st.integers(0, 100))
def test_propagate_scales_with_output_units_and_orders_bounds(growth_fit, exponent, seed):
    unit = 2.0**exponent
    x = pd.DataFrame(growth_fit.x, columns=growth_fit.inputs)
    scaled_fit = bc.fit(x, unit * simulate_outputs(x).growth, "ols", basis=growth_fit.basis)
    original, scaled = (
        bc.propagate(model, thresholds=4 * scale, samples=256, draws=20, seed=seed)
        for model, scale in ((growth_fit, 1.0), (scaled_fit, unit))
    )
    for name in STATISTICS:
        scale = 1 if name == "exceedance" else unit
        np.testing.assert_allclose(
            scaled[name + "_upper"], scale * original[name + "_upper"], rtol=1e-5
        )
        assert (original[name + "_lower"] <= original[name]).all()
        assert (original[name] <= original[name + "_upper"]).all()


def test_propagate_keeps_sd_of_rough_output_bounded():
    inputs = dict.fromkeys("abc", stats.norm())

    def simulate_rough(x):
        return np.sin(2 * x.a) + np.tanh(2 * x.b) * x.c

    sd = simulate_rough(bc.design(inputs, 2**14)).std()
    for seed in range(3):
        x = bc.design(inputs, 64, seed=seed)
        result = bc.propagate(bc.fit(x, simulate_rough(x)), inputs, samples=8192, draws=20)
        assert result.output_sd < 3 * sd


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"thresholds": {"Sum": 1}}, ["'Sum'", "'sum'"]),
        ({"thresholds": {"sum": "high"}}, ["thresholds", "'high'"]),
        ({"thresholds": np.nan}, ["threshold", "nan"]),
        ({"probabilities": [5, 95]}, ["probabilities", [5, 95]]),
        ({"inputs": {"c": (0, 1)}}, ["inputs", "'c'"]),
        ({"inputs": pd.DataFrame({"a": [1.0, 2.0]})}, ["column", "'b'"]),
        ({"samples": 10**10}, ["samples", "GB"]),
        ({"model": simulate_outputs}, ["simulator", "inputs"]),
        ({"model": "fit.nc"}, ["'fit.nc'"]),
    ],
)
def test_propagate_rejects_invalid_arguments(fit, options, names):
    with expect_error(*names):
        bc.propagate(**{"model": fit} | options)
