"""The default method: its accuracy, its intervals and its model selection."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import bayes_cardio as bc
from bayes_cardio.errors import collect_warnings
from bayes_cardio.surrogates import tuning
from bayes_cardio.surrogates.ensemble import Ensemble
from bayes_cardio.surrogates.gp.predictive import Limits
from benchmarks.problems import read_cardiac_table
from tests.assertions import expect_error, expect_warnings, get_codes, get_finding
from tests.problems import MAX_Z_SCORE, score_outputs

INPUTS = {"radius": (0.5, 2), "length": (5, 20), "flow": stats.lognorm(0.3, scale=80)}


def compute_drop(x):
    return (x.length * x.flow / x.radius**4 + 0.01 * x.flow**2 / x.radius**2).rename("drop")


def compute_wave(x):
    return (np.sin(3 * x.radius) * np.sqrt(x.length) + x.flow / 80).rename("wave")


def compute_rmse(fit, function, inputs=INPUTS):
    """Return the largest relative RMSE of any output, at new rows."""
    x = bc.design(inputs, 1000, "lhs", seed=9)
    return score_outputs(fit, x, function(x)).rmse.values.max()


@cache
def fit_baseline(function, method="auto"):
    x = bc.design(INPUTS, 128)
    return bc.fit(x, function(x), method, inputs=INPUTS)


@pytest.mark.parametrize("function", [compute_drop, compute_wave])
def test_auto_halves_rvm_error(function):
    fit = fit_baseline(function)
    assert fit.method == "auto"
    assert compute_rmse(fit, function) < compute_rmse(fit_baseline(function, "rvm"), function) / 2


@pytest.mark.parametrize("sign", [1, -1])
def test_log_transform_gives_signed_lognormal_predictive(sign):
    rng = np.random.default_rng(0)
    x = bc.design(INPUTS, 200)
    fit = bc.fit(x, sign * compute_drop(x) * rng.lognormal(0, 0.5, 200), inputs=INPUTS)
    assert get_finding(fit.findings, "log_transform").values["outputs"] == "drop"

    x_new = bc.design(INPUTS, 500, seed=1)
    median = compute_drop(x_new)
    prediction = fit.predict(x_new, prob=0.999).isel(output=0)
    assert (sign * prediction.lower > 0).all()
    assert (sign * prediction.upper > 0).all()
    assert (prediction.lower < prediction.estimate).all()
    # The estimate is the mean of the runs, which is exp(σ² / 2) times their median.
    bias = np.log(sign * prediction.estimate / median).mean() - 0.5**2 / 2
    assert abs(bias) < MAX_Z_SCORE * 0.5 / 200**0.5

    y_new = sign * median * rng.lognormal(0, 0.5, 500)
    expected_score = stats.lognorm(0.5, scale=median).logpdf(abs(y_new)).mean()
    log_score = bc.compare({"fit": fit}, x_new, y_new).log_score.item()
    assert log_score == pytest.approx(expected_score, abs=0.1)
    tree = fit.to_datatree()
    assert (sign * tree["posterior_predictive"]["y"] > 0).all()
    assert "log_likelihood" not in tree


def test_log_transform_keeps_coefficients_in_user_units():
    inputs = [stats.norm(), stats.norm()]
    x = bc.design(inputs, 64)
    fit = bc.fit(x, 5 * np.exp(0.3 * x.x0 + 0.2 * x.x1), "gp", inputs=inputs)
    assert fit.log_signs == 1
    # The Hermite coefficients of exp(a x) are exp(a² / 2) aⁿ / √n!.
    expected = {"constant": 1, "P1(x0)": 0.3, "P2(x1)": 0.04 / 2**0.5, "P1(x0)*P1(x1)": 0.06}
    coefficients = fit.coefficients.isel(output=0).sel(term=[*expected])
    errors = coefficients.estimate - 5 * np.exp(0.13 / 2) * np.array([*expected.values()])
    assert (abs(errors) < MAX_Z_SCORE * coefficients.sd).all()
    assert coefficients.sd.max() < 1e-3

    indices = bc.sobol(fit, groups={"both": ["x0", "x1"]}).isel(output=0)
    total_variance = np.expm1(0.13)
    first_order = np.expm1([0.09, 0.04]) / total_variance
    np.testing.assert_allclose(indices["first"], first_order, atol=2e-3)
    np.testing.assert_allclose(indices.total, 1 - first_order[::-1], atol=2e-3)
    assert indices.group_first.item() == pytest.approx(1, abs=2e-3)
    assert indices.output_variance == pytest.approx(25 * np.exp(0.13) * total_variance, rel=2e-3)


def test_log_transform_extrapolates_finitely_with_wide_intervals():
    x = bc.design(INPUTS, 60)
    fit = bc.fit(x, compute_drop(x) * np.random.default_rng(0).lognormal(0, 0.1, 60))
    prediction = fit.predict(x.iloc[:5] * [0.01, 100, 1000])
    assert prediction.extrapolated.all()
    assert np.isfinite(prediction.to_dataarray()).all()
    assert (prediction.upper > 100 * prediction.lower).all()


def test_auto_is_invariant_to_units():
    unit = 1333.22
    x = bc.design(INPUTS, 60)
    y = compute_drop(x) * np.random.default_rng(0).lognormal(0, 0.02, 60)
    expected = bc.fit(x, y).predict(x * 1.01)
    rescaled = bc.fit(x * unit, y / unit).predict(x * unit * 1.01)
    assert (abs(rescaled.estimate * unit - expected.estimate) < 0.01 * expected.sd).all()


def test_auto_is_invariant_to_row_order_and_other_outputs():
    x = bc.design(INPUTS, 16)
    x_new = bc.design(INPUTS, 20, seed=1)
    expected = bc.fit(x, compute_wave(x), inputs=INPUTS).predict(x_new)
    reversed_x = x.iloc[::-1]
    y = pd.concat([compute_drop(reversed_x), compute_wave(reversed_x)], axis=1)
    actual = bc.fit(reversed_x, y, inputs=INPUTS).predict(x_new).sel(output=["wave"])
    xr.testing.assert_allclose(actual, expected, rtol=1e-6)


def compute_systolic_pressure(x):
    """The two-element Windkessel of docs/calibration.md."""
    return x.stroke / x.C / (1 - np.exp(-0.8 / (x.R * x.C)))


WINDKESSEL_INPUTS = {
    "R": stats.lognorm(0.3),
    "C": stats.lognorm(0.3, scale=1.6),
    "stroke": (60, 90),
}


@pytest.mark.parametrize(
    ("function", "inputs", "row_count"),
    [
        (compute_systolic_pressure, WINDKESSEL_INPUTS, 8),
        (compute_systolic_pressure, WINDKESSEL_INPUTS, 10),
        (compute_wave, INPUTS, 6),
    ],
)
def test_auto_covers_with_few_rows(function, inputs, row_count):
    x_new = bc.design(inputs, 128, "lhs", seed=99)
    coverages = []
    for seed in range(10):
        x = bc.design(inputs, row_count, seed=seed)
        fit = bc.fit(x, function(x), inputs=inputs, seed=seed)
        coverages.append(score_outputs(fit, x_new, function(x_new)).coverage.item())
    assert np.mean(coverages) > 0.9 - 3 * stats.sem(coverages)
    assert min(coverages) > 0.4


@pytest.mark.parametrize(
    ("function", "max_error"),
    [(lambda x: np.sin(10 * np.pi * x), 0.01), (lambda x: abs(np.sin(7 * x)), 0.01)],
    ids=["oscillating", "kinked"],
)
def test_auto_fits_rough_function(function, max_error):
    x = bc.design([(0, 1)], 308)
    fit = bc.fit(x, function(x), inputs=[(0, 1)])
    assert compute_rmse(fit, function, [(0, 1)]) < max_error


@pytest.mark.parametrize(("active_count", "row_count"), [(60, 160), (3, 9)])
def test_auto_fits_power_law_with_inert_input(active_count, row_count):
    inputs = [stats.lognorm(0.2)] * (active_count + 1)
    exponents = np.r_[np.random.default_rng(0).normal(0, 0.4, active_count), 0]

    def compute_power_law(x):
        return np.exp(np.log(x.to_numpy()) @ exponents)

    x = bc.design(inputs, row_count)
    fit = bc.fit(x, compute_power_law(x), inputs=inputs)
    assert compute_rmse(fit, compute_power_law, inputs) < (1e-6 if row_count > 100 else 0.01)


def test_auto_keeps_rare_regime_within_range():
    inputs = dict.fromkeys("abc", (-1, 1))
    x = bc.design(inputs, 64)
    y = 5 + x.a + x.c + 10 * (x.a + x.b / 2 > 1.05)
    with collect_warnings():  # the rare runs may be named as suspicious
        fit = bc.fit(x, y, inputs=inputs)
    assert (fit.predict(x).estimate.values[y > 10] > 10).all()
    estimates = fit.predict(bc.design(inputs, 2048, seed=1)).estimate
    assert estimates.max() < 2 * y.max()


@pytest.mark.parametrize("seed", [1, 5])
def test_auto_keeps_peak_voltage_of_cell_in_range(seed):
    """On these two of eight designs, the unlimited polynomials reach thousands of mV in a tail."""
    inputs = dict.fromkeys(["gNa", "gK1", "gKr", "gCaL"], stats.lognorm(0.3))
    x = bc.design(inputs, 128, seed=seed)
    fit = bc.fit(x, bc.run(bc.ap.Cell(["v_peak"], sampling=1), x), inputs=inputs)
    estimates = fit.estimate(bc.design(inputs, 2**13, seed=9).to_numpy(), 0)
    assert estimates.max() < 3 * fit.y.max()
    assert estimates.std() == pytest.approx(6.2, rel=0.1)


def test_auto_follows_fast_oscillation_just_beyond_rows():
    """Its SD soon grows too fast to extrapolate, but not within a row's spacing of the end."""
    x = np.linspace(0, 1, 320)[:, None]
    fit = bc.fit(x, np.sin(30 * x) / (0.5 + x), "gp")
    x_new = np.array([[-0.003], [1.003]])
    expected = np.sin(30 * x_new) / (0.5 + x_new)
    np.testing.assert_allclose(fit.predict(x_new).estimate, expected, atol=0.005)


def test_auto_widens_intervals_of_misspecified_gp(shared):
    """The GP's own intervals cover about 0.7 of this output of a circulation model."""
    x, y = read_cardiac_table("circulation")
    train, test = np.split(np.random.default_rng(0).permutation(len(x)), [210])
    fit = bc.fit(x[train], y[train, 6])
    get_finding(fit.findings, "intervals_widened")
    (surrogate,) = fit.ensemble.surrogates
    unscaled = replace(fit, ensemble=Ensemble((replace(surrogate, sd_factor=1.0),)))
    coverage, unscaled_coverage = (
        score_outputs(model, x[test], y[test, 6]).coverage.item() for model in (fit, unscaled)
    )
    standard_error = np.sqrt(0.09 / len(train) + 0.09 / len(test))
    assert coverage > 0.9 - MAX_Z_SCORE * standard_error > unscaled_coverage


@pytest.mark.parametrize("row_count", [150, 350, 700], ids=["chain", "mode", "subset"])
def test_sd_factor_is_near_one_for_normal_noise(row_count):
    rng = np.random.default_rng(0)
    x = rng.random((row_count, 2))
    fit = bc.fit(x, rng.normal(x[:, 0] - x[:, 1], 0.1), "gp")
    # The standard error of the logarithm of a half-normal sample's 90% quantile.
    standard_error = 0.3 / (2 * 1.645 * stats.norm.pdf(1.645) * np.sqrt(min(row_count, 200)))
    assert 0 <= np.log(fit.ensemble.surrogates[0].sd_factor) < MAX_Z_SCORE * standard_error


def test_sd_factor_stays_moderate_if_one_fold_holds_all_rare_runs():
    """The other folds' rows are exactly linear, so its errors are thousands of SDs."""
    inputs = dict.fromkeys("abc", (-1, 1))
    x = bc.design(inputs, 26, seed=7)
    y = 5 + x.a + x.c + 10 * ((x.a + x.b / 2).rank(ascending=False) <= 2)
    with collect_warnings():
        prediction = bc.fit(x, y, inputs=inputs).predict(bc.design(inputs, 64, seed=50))
    assert (prediction.upper - prediction.lower).median() < np.ptp(y)


def test_sd_factor_scales_intervals_and_draws_and_is_stored(tmp_path):
    x = bc.design(INPUTS, 20)  # too few rows for a factor of its own
    fit = bc.fit(x, compute_wave(x), bc.GP(transforms=False), inputs=INPUTS)
    (surrogate,) = fit.ensemble.surrogates
    x_new = bc.design(INPUTS, 5, seed=1)
    widths = []
    for factor in (1.0, 2.0):
        scaled = replace(surrogate, processes=surrogate.processes[:1], sd_factor=factor)
        scaled = replace(
            scaled,
            transform=surrogate.transform.select_processes(slice(1)),
            limits=Limits.from_process_count(1),
        )
        replace(fit, ensemble=Ensemble((scaled,))).save(tmp_path / f"{factor}.nc")
        loaded = bc.load(tmp_path / f"{factor}.nc")
        draws = loaded.functions(20)(x_new).std("draw")
        widths.append([loaded.predict(x_new).sd, loaded.predict(x_new, noise=False).sd, draws])
    np.testing.assert_allclose(widths[1], 2 * np.array(widths[0]), rtol=1e-5)


def test_auto_uses_each_value_of_partly_missing_outputs(tmp_path):
    x = bc.design(INPUTS, 48)
    y = pd.concat([compute_drop(x), compute_wave(x).mask(x.index >= 32)], axis=1)
    with expect_warnings("outputs_partly_missing"):
        bc.fit(x, y, inputs=INPUTS).save(tmp_path / "fit.nc")
    fit = bc.load(tmp_path / "fit.nc")
    assert [len(surrogate.rows) for surrogate in fit.ensemble.surrogates] == [48, 32]
    assert compute_rmse(fit, lambda x: pd.concat([compute_drop(x), compute_wave(x)], axis=1)) < 0.05


@pytest.mark.parametrize("decimals", [6, 4])
def test_auto_ignores_rounded_copy(decimals):
    x = bc.design(INPUTS, 16)
    x_new = bc.design(INPUTS, 200, seed=1)
    expected = bc.fit(x, compute_wave(x), inputs=INPUTS)
    copied = pd.concat([x, x.round(decimals)], ignore_index=True)
    fit = bc.fit(copied, compute_wave(copied), inputs=INPUTS)
    assert len(fit.ensemble.surrogates[0].rows) == 16
    # Two short chains differ by their Monte Carlo error.
    assert 0.5 < fit.relative_error / expected.relative_error < 2
    assert 0.5 < (fit.predict(x_new).sd / expected.predict(x_new).sd).median() < 2


def test_auto_counts_error_that_groups_share():
    rng = np.random.default_rng(0)
    group_count = 30
    x = bc.design(INPUTS, 4 * group_count, "lhs")
    groups = np.arange(len(x)) % group_count
    y = compute_wave(x) + rng.normal(0, 0.3, group_count)[groups] + rng.normal(0, 0.01, len(x))
    fit = bc.fit(x, y, inputs=INPUTS, groups=groups)
    assert abs(np.log(fit.noise_sd / 0.3)) < MAX_Z_SCORE / np.sqrt(2 * group_count)
    # Differences within a group determine the function far better than the noise would allow.
    x_new = bc.design(INPUTS, 200, seed=1)
    assert (fit.estimate(x_new.to_numpy(), 0) - compute_wave(x_new)).std() < 0.03


def test_auto_weights_rvm_for_sparse_function():
    inputs = [(-1, 1)] * 6

    def compute_sparse(x):
        return x.x0 * x.x1**3 + x.x2 * x.x3 * x.x4 - x.x5

    x = bc.design(inputs, 64)
    fit = bc.fit(x, compute_sparse(x), inputs=inputs)
    assert str(get_finding(fit.findings, "rvm_weight")) in repr(fit)
    assert compute_rmse(fit, compute_sparse, inputs) < 1e-6
    assert fit.predict(np.full((1, 6), 5)).estimate.item() == pytest.approx(745, rel=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.maximum(x.radius + x.length / 10 - 1.4, 0),
        lambda x: 1 / (x.radius - 0.49) + x.length,
        lambda x: np.round(2 * compute_wave(x)),
    ],
    ids=["clipped", "singular", "rounded"],
)
def test_auto_retains_real_zeros_and_extremes(function):
    x = bc.design(INPUTS, 128)
    assert len(bc.fit(x, function(x), inputs=INPUTS).x) == 128


@pytest.mark.parametrize("noise", ["independent", "varying", "student"])
def test_auto_selects_and_reports_noise_model(noise):
    rng = np.random.default_rng(0)
    x = bc.design(INPUTS, 400)
    errors = {
        "independent": rng.normal(size=400),
        "varying": rng.normal(0, x.radius**2),
        "student": rng.standard_t(3, 400),
    }
    fit = bc.fit(x, compute_wave(x) + 0.02 * errors[noise], inputs=INPUTS)
    assert fit.noise.name == noise
    assert get_finding(fit.findings, "noise_model").values["noise"] == noise


@pytest.mark.parametrize("options", [{"degree": 2}, {"q_norm": 0.7}, {"interaction": 1}])
def test_auto_is_rvm_on_finite_basis(options):
    x = bc.design(INPUTS, 50)
    fit = bc.fit(x, compute_wave(x), "auto", **options)
    expected = bc.fit(x, compute_wave(x), "rvm", **options)
    assert fit.method == "rvm"
    xr.testing.assert_equal(fit.coefficients, expected.coefficients)


def test_auto_reports_rvm_fallback_on_grid():
    x = pd.MultiIndex.from_product([np.linspace(0, 1, 5)] * 2).to_frame(index=False)
    fit = bc.fit(x, np.exp(x[0] * x[1]))
    assert fit.method == "auto"
    assert get_codes(fit.findings) == ["rvm_fallback", "noise_model"]
    assert fit.findings[0].values["reason"] == "grid_design"
    assert fit.notes == tuple(map(str, fit.findings))


def test_auto_combines_categories_replicates_and_constant_outputs(tmp_path):
    inputs = INPUTS | {"valve": bc.Categories([*"abcdefghijklmn"]), "beats": stats.randint(1, 4)}

    def compute_outputs(x):
        # "fixed" is first, so that `sobol` rejects it before sampling the indices of "y".
        return pd.DataFrame({"fixed": 7.0, "y": compute_wave(x) + x.valve.map(ord) % 3 + x.beats})

    x = bc.design(inputs, 128)
    unreplicated = bc.fit(x, compute_outputs(x), inputs=inputs)
    x_replicated = pd.concat([x, x], ignore_index=True)
    bc.fit(x_replicated, compute_outputs(x_replicated), inputs=inputs).save(tmp_path / "fit.nc")
    fit = bc.load(tmp_path / "fit.nc")
    assert compute_rmse(fit, compute_outputs, inputs) < 0.01

    x_new = bc.design(inputs, 50, seed=1)
    prediction = fit.predict(x_new)
    assert 0.5 < (prediction.sd / unreplicated.predict(x_new).sd).median() < 2
    np.testing.assert_allclose(prediction.upper.sel(output="fixed"), 7, rtol=1e-12)
    indices = bc.sobol(fit, outputs=["y"], inputs={"valve": bc.Categories([*"da"])})
    assert indices.total.sel(input="valve") < 1e-3  # a and d have the same effect
    with expect_error("'fixed'", "variance"):
        bc.sobol(fit)


def test_auto_subsamples_rows_and_shares_processes(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_PROCESSES", 2)
    monkeypatch.setattr(tuning, "MAX_KERNEL_ROWS", 120)

    def compute_outputs(x):
        columns = {
            f"{output.name}{power}": output * x.length**power
            for output in (compute_drop(x), compute_wave(x))
            for power in (0, 0.1)
        }
        return pd.DataFrame(columns)

    x = bc.design(INPUTS, 200)
    fit = bc.fit(x, compute_outputs(x), inputs=INPUTS)
    assert fit.log_signs.tolist() == [1, 1, 0, 0]
    assert get_finding(fit.findings, "gp_subsampled").values["row_count"] == 120
    assert get_finding(fit.findings, "shared_hyperparameters").values["gp_count"] == 2
    assert all(str(finding) in repr(fit) for finding in fit.findings)
    assert compute_rmse(fit, compute_outputs) < 0.005
    gp_findings = bc.fit(x, compute_wave(x), "gp", inputs=INPUTS).findings
    assert get_finding(gp_findings, "finite_basis_fallback").values["reason"] == "too_many_rows"


def test_auto_with_subsampled_gp_is_as_accurate_as_rvm_on_noisy_rows(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_KERNEL_ROWS", 100)
    x = bc.design(INPUTS, 5000)
    y = pd.Series(np.random.default_rng(0).normal(compute_wave(x), 0.5), name="wave")
    auto_rmse = compute_rmse(bc.fit(x, y, "auto", inputs=INPUTS), compute_wave)
    rvm_rmse = compute_rmse(bc.fit(x, y, "rvm", inputs=INPUTS), compute_wave)
    assert auto_rmse < 1.1 * rvm_rmse


def test_gp_rejects_custom_basis():
    x = bc.design(INPUTS, 20)
    with expect_error("basis", "polynomial"):
        bc.fit(x, compute_wave(x), "gp", basis=bc.Columns([*x]))


def test_gp_fits_local_peak_with_cosines(tmp_path):
    def compute_peak(x):
        return np.exp(-20 * ((x.x0 - 0.4) ** 2 + (x.x1 - 0.6) ** 2)) - 0.5

    inputs = [(0, 1), (0, 1)]
    x = bc.design(inputs, 40)
    bc.fit(x, compute_peak(x), "gp", inputs=inputs).save(tmp_path / "fit.nc")
    fit = bc.load(tmp_path / "fit.nc")
    untransformed = bc.fit(x, compute_peak(x), bc.GP(transforms=False), inputs=inputs)
    untransformed_rmse = compute_rmse(untransformed, compute_peak, inputs)
    assert compute_rmse(fit, compute_peak, inputs) < 0.7 * untransformed_rmse
    assert fit.predict([[3, 0.5]]).sd > 1  # far outside the training range
