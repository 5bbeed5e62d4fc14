"""The training rows: NaN outputs and replicates."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
from scipy import stats

import bayes_cardio as bc
from bayes_cardio.errors import collect_warnings
from benchmarks.problems import CIRCUIT_BOUNDS, evaluate_circuit
from tests.assertions import expect_error, expect_warnings, get_codes, get_finding
from tests.problems import compute_mean_scores

X = bc.design({"a": (-1, 1), "b": (-1, 1), "valve": bc.Categories(["tissue", "steel"])}, 128)
Y = (X.a + X.b**2 + (X.valve == "steel")).rename("y")

closed_form_methods = pytest.mark.parametrize("method", ["ols", "rvm"])


def create_circuit_runs(seed):
    x = bc.design(CIRCUIT_BOUNDS, 20, seed=seed).to_numpy()
    return x, evaluate_circuit(x)


def test_fit_excludes_and_reports_nan_rows():
    is_failed = np.isin(X.index, [3, 50, 99])
    groups = np.arange(128) // 2
    with expect_warnings("nan_rows_excluded") as findings:
        fit = bc.fit(X, Y.mask(is_failed), "ols", 2, groups=groups)
    expected = bc.fit(X[~is_failed], Y[~is_failed], "ols", 2, groups=groups[~is_failed])
    xr.testing.assert_allclose(fit.predict(X), expected.predict(X))
    (finding,) = findings
    assert finding.values == {
        "count": 3,
        "row_count": 128,
        "index_name": "row",
        "labels": "3, 50, 99",
    }
    assert str(finding) in repr(fit)
    with expect_warnings("nan_rows_excluded") as findings:
        validation = bc.cross_validate(X, Y.mask(is_failed), "ols", degree=2)
    assert findings == [finding]
    np.testing.assert_array_equal(validation.observed[:, 0], Y[validation.row.values])


def test_emulate_excludes_curve_with_nan():
    curves = np.outer(Y, [1, 2, 3])
    curves[7, 1] = np.nan
    with expect_warnings("nan_rows_excluded") as findings:
        emulator = bc.emulate(X, curves, degree=2)
    assert findings[0].values == {"count": 1, "row_count": 128, "index_name": "row", "labels": "7"}
    np.testing.assert_allclose(emulator.predict(X[7:8]).estimate[0, 1], 2 * Y[7], atol=1e-4)


@pytest.mark.parametrize(
    ("is_failed", "region"),
    [
        (
            X.a > 0.9,
            [{"code": "in_interval", "input": "a", "median": pytest.approx(0.95, abs=0.05)}],
        ),
        (
            X.a + X.b < -1.1,
            [
                {"code": "in_interval", "input": name, "median": pytest.approx(-0.7, abs=0.3)}
                for name in "ab"
            ],
        ),
        (abs(X.b) > 0.9, [{"code": "in_tails", "input": "b"}]),
        (
            (X.valve == "steel") & (X.index % 3 == 0),
            [{"code": "in_category", "input": "valve", "category": "steel"}],
        ),
    ],
)
def test_fit_locates_clustered_failures(is_failed, region):
    with expect_warnings("nan_rows_excluded", "failures_clustered") as findings:
        fit = bc.fit(X, Y.mask(is_failed), "ols", 1)
    clustered = get_finding(findings, "failures_clustered")
    for clause, expected in zip(clustered.values["region"], region, strict=True):
        assert {key: clause[key] for key in expected} == expected
    assert bc.Fit.from_stored(fit.to_stored()).findings == tuple(findings)


def test_fit_rarely_reports_random_failures_as_clustered():
    rng = np.random.default_rng(0)
    with collect_warnings() as findings:
        for _ in range(40):
            bc.fit(X, Y.mask(rng.permutation(128) < 12), "ols", 1)
    assert get_codes(findings).count("nan_rows_excluded") == 40
    assert get_codes(findings).count("failures_clustered") <= stats.binom.isf(1e-6, 40, 2e-3)


@pytest.mark.parametrize(
    ("y", "options", "name"),
    [(Y * np.nan, {}, "row"), (Y.mask(X.a > 0.9), {"noise": "ar1"}, "noise")],
)
def test_fit_rejects_nan_that_cannot_be_excluded(y, options, name):
    with expect_error("NaN", name):
        bc.fit(X, y, **options)


@pytest.mark.parametrize("method", ["ols", "rvm", "nuts"])
def test_fit_uncertainty_is_unchanged_by_duplicate_rows(method):
    x = np.random.default_rng(0).uniform(size=(20, 2))
    y = np.sin(5 * x[:, 0]) + x[:, 1] ** 3
    expected_sd = bc.fit(x, y, method, 2).predict(1 - x).sd
    actual_sd = bc.fit(np.tile(x, (3, 1)), np.tile(y, 3), method, 2).predict(1 - x).sd
    np.testing.assert_allclose(actual_sd, expected_sd, rtol=0.1 if method == "nuts" else 1e-6)


@closed_form_methods
@pytest.mark.parametrize(("replicate_count", "noise_sd"), [(5, 0.005), (3, 0), (5, 0.3)])
def test_replicates_preserve_coverage_and_error_estimate(method, replicate_count, noise_sd):
    coverages = []
    rmse_ratios = []
    for seed in range(9):
        rng = np.random.default_rng(seed)
        points, means = create_circuit_runs(seed)
        x = np.repeat(points, replicate_count, axis=0)
        y = rng.normal(np.repeat(means, replicate_count), noise_sd)
        x_test = bc.design(CIRCUIT_BOUNDS, 256, "lhs", seed).to_numpy()
        y_test = rng.normal(evaluate_circuit(x_test), noise_sd)
        with collect_warnings() as findings:
            test_scores = compute_mean_scores(bc.fit(x, y, method), x_test, y_test)
            validation = bc.cross_validate(x, y, method)
        assert set(get_codes(findings)) <= {"degree_search_truncated"}
        assert (np.ptp(validation.fold.values.reshape(20, -1), axis=1) == 0).all()
        coverages.append(test_scores.coverage)
        rmse_ratios.append(validation.rmse.item() / test_scores.rmse)
    assert 0.8 < np.median(coverages) < 0.98
    assert 0.7 < np.median(rmse_ratios) < 2.5


def test_replicates_without_lack_of_fit_match_ols():
    rng = np.random.default_rng(0)
    x = np.repeat(np.linspace(0, 1, 8), rng.integers(2, 9, 8))
    noise = pd.Series(rng.normal(size=len(x)))
    # The group means of the noise are shrunk, so that the F-test passes for any seed.
    y = 3 * x + noise - 0.9 * noise.groupby(x).transform("mean")
    fit = bc.fit(x, y, "ols", 1)
    reference = sm.OLS(y, fit.basis.design(x[:, None])).fit()
    np.testing.assert_allclose(fit.coefficients.sd[0], reference.bse)


def test_replicates_with_shared_error_match_mixed_model():
    rng = np.random.default_rng(0)
    point_indices = np.repeat(np.arange(200), rng.integers(1, 12, 200))
    x = rng.uniform(size=200)[point_indices]
    shared_errors = rng.normal(0, 0.5, 200)[point_indices]
    y = 3 * x + shared_errors + rng.normal(size=len(x))
    fit = bc.fit(x, y, "ols", 1)
    reference = sm.MixedLM(y, fit.basis.design(x[:, None]), point_indices).fit()
    np.testing.assert_allclose(fit.coefficients.sd[0], reference.bse_fe, rtol=0.1)
    expected_variance = reference.scale + reference.cov_re.item()
    assert fit.noise_sd.item() ** 2 == pytest.approx(expected_variance, rel=0.1)


@closed_form_methods
def test_fit_recovers_means_of_replicated_categories(method):
    x = pd.DataFrame({"valve": ["a", "b", "c"] * 40})
    y = np.tile([0, 5, 2], 40) + np.random.default_rng(0).normal(0, 0.1, 120)
    fit = bc.fit(x, y, method)
    np.testing.assert_allclose(fit.predict(x[:3]).estimate[:, 0], [0, 5, 2], atol=0.08)
    assert bc.cross_validate(x, y, method).rmse < 0.1


def test_cross_validate_reports_groups_that_share_design_points():
    x, y = create_circuit_runs(0)
    with expect_warnings("groups_share_design_points"):
        bc.cross_validate(np.tile(x, (3, 1)), np.tile(y, 3), groups=np.arange(60) // 20, degree=1)
