"""`propagate` recovers known statistics of outputs with jumps, bounds, gaps and heavy tails."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayes_cardio as bc
from tests.problems import MAX_Z_SCORE

CUBE = dict.fromkeys("abc", (-1, 1))
CELL_INPUTS = dict.fromkeys(["gNa", "gK1", "gKr", "gCaL"], stats.lognorm(0.3))
CORNER_PROBABILITY = 0.45 * 0.9 / 2 / 4  # of a + b / 2 > 1.05
SMALL_SAMPLE = {"samples": 8192, "draws": 60}


def fit_rare_regime(x, y):
    with warnings.catch_warnings(action="ignore"):  # the regime's runs may be named as outliers
        return bc.fit(x, y, inputs=CUBE)


def count_covering(results, name, expected):
    return sum(
        result[f"{name}_lower"].item() <= expected <= result[f"{name}_upper"].item()
        for result in results
    )


def assert_within_posterior(result, name, expected, reference_error=0.0):
    sd = np.hypot(result[f"{name}_draws"].std().item(), reference_error)
    assert abs(result[name].item() - expected) < MAX_Z_SCORE * sd


def test_propagate_covers_probability_of_rare_regime():
    results = []
    for seed in range(6):
        x = bc.design(CUBE, 64, seed=seed)
        fit = fit_rare_regime(x, 5 + x.a + x.c + 10 * (x.a + x.b / 2 > 1.05))
        results.append(bc.propagate(fit, thresholds=10, prob=0.99, **SMALL_SAMPLE))
    # The function draws alone would cover few of the designs.
    assert count_covering(results, "exceedance", CORNER_PROBABILITY) >= stats.binom.ppf(
        1e-3, 6, 0.95
    )
    mean_estimate = np.mean([result.exceedance.item() for result in results])
    assert mean_estimate == pytest.approx(CORNER_PROBABILITY, rel=0.5)


@pytest.mark.parametrize(
    ("function", "threshold"),
    [
        (lambda x: 300 + 30 * x.c + 200 * (x.a + x.b > 1.65), 450),
        (lambda x: (5 + x.a + x.c) * (x.a + x.b < 1.57), 1),
    ],
    ids=["jump", "zeros"],
)
def test_propagate_exceedances_agree_with_quantiles_at_jump(function, threshold):
    x = bc.design(CUBE, 128, seed=2)
    y = function(x)
    thresholds = np.r_[threshold, np.linspace(y.min(), y.max(), 20)]
    fit = fit_rare_regime(x, y)
    result = bc.propagate(fit, None, [0.02, 0.95], thresholds, **SMALL_SAMPLE).squeeze("output")
    percentiles = result.output_percentile
    np.testing.assert_allclose(result.output_quantile, percentiles.sel(percent=[2, 95]))
    excess = result.exceedance - (1 - result.percent / 100)
    assert (excess * np.sign(percentiles - result.threshold) > -2 / result.samples).all()
    expected = (function(bc.design(CUBE, 2**14)) > threshold).mean()
    assert_within_posterior(result.isel(level=0), "exceedance", expected)


def test_propagate_keeps_fraction_within_bounds():
    x = bc.design(CUBE, 64)
    fit = bc.fit(x, special.expit(6 * x.a + 3 * x.b * x.c + 2 * x.b), inputs=CUBE)
    result = bc.propagate(fit, None, [0.001, 0.999], [1, -1e-9], noise=True, **SMALL_SAMPLE)
    assert (result.exceedance_draws.squeeze() == [0, 1]).all()
    for name in ("output_quantile_draws", "output_percentile", "output_draws"):
        assert 0 <= result[name].min() <= result[name].max() <= 1


@pytest.mark.parametrize("method", ["auto", "rvm"])
def test_propagate_keeps_binary_output_binary(method):
    x = bc.design(CUBE, 128)
    fit = bc.fit(x, 1.0 * (x.a + x.b / 2 < 1.05), method, inputs=CUBE)
    result = bc.propagate(fit, thresholds=[0, 0.9, 1], **SMALL_SAMPLE).squeeze("output")
    for name in ("output_quantile_draws", "output_percentile", "output_draws"):
        assert set(np.unique(result[name])) <= {0, 1}
    mean = result.output_mean.item()
    np.testing.assert_allclose(result.exceedance, [mean, mean, 0], atol=0.01)
    expected_sd = np.sqrt(CORNER_PROBABILITY * (1 - CORNER_PROBABILITY))
    assert_within_posterior(result, "output_sd", expected_sd)


@pytest.mark.parametrize(
    ("inputs", "function"),
    [
        (stats.norm(), lambda x: np.exp(1.5 * x.a) + x.b),
        (stats.lognorm(0.5), lambda x: x.a**-3 + 2 * np.log(x.b)),
    ],
    ids=["upper", "lower"],
)
def test_propagate_finds_variance_in_tail(inputs, function):
    inputs = dict.fromkeys("ab", inputs)
    x = bc.design(inputs, 64)
    result = bc.propagate(bc.fit(x, function(x), inputs=inputs), samples=8192)
    expected = np.sqrt(stats.lognorm(1.5).var() + 1)
    assert_within_posterior(result, "output_sd", expected)
    assert result.output_sd.item() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("method", ["auto", "ols"])
def test_propagate_draws_noise_of_outputs_jointly(method):
    x = bc.design(CUBE, 64)
    shared, separate = np.random.default_rng(0).normal(size=(2, 64))
    y = pd.DataFrame(
        {"systolic": 120 + x.a + shared, "diastolic": 80 + x.a + shared + separate / 5}
    )
    fit = bc.fit(x, y, method, inputs=CUBE)
    draws = bc.propagate(fit, noise=True, samples=2048).output_draws
    # Independent noise would give √2.
    assert draws.diff("output").std().item() == pytest.approx(0.2, rel=0.75)


@pytest.mark.parametrize(
    ("outputs", "amplitude", "name", "expected"),
    [(["v_peak"], -20, "output_sd", 6.2), (["v_peak", "apd90"], -11.45, "output_mean", -8)],
    ids=["all_excited", "third_without_apd"],
)
def test_propagate_recovers_peak_of_cell(outputs, amplitude, name, expected):
    cell = bc.ap.Cell(outputs, sampling=1, amplitude=amplitude)
    x = bc.design(CELL_INPUTS, 128)
    with warnings.catch_warnings(action="ignore"):  # some runs have no apd90
        reference = bc.run(cell, bc.design(CELL_INPUTS, 1024, seed=1)).v_peak
        fit = bc.fit(x, bc.run(cell, x), inputs=CELL_INPUTS)
    result = bc.propagate(fit, **SMALL_SAMPLE).sel(output="v_peak")
    reference_error = reference.std() / np.sqrt(len(reference))
    assert_within_posterior(result, "output_mean", reference.mean(), reference_error)
    assert_within_posterior(result, "output_sd", reference.std(), reference_error)
    assert_within_posterior(result, name, expected, reference_error)
    assert result[f"{name}_draws"].std() < 0.1 * reference.std()
