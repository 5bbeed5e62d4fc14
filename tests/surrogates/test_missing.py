import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import bayes_cardio as bc
from bayes_cardio.core.labels import parse_table
from bayes_cardio.surrogates.ard.data import get_evidence_data
from bayes_cardio.surrogates.linear.compression import split_outputs
from bayes_cardio.surrogates.preparation import choose_noise, prepare_training
from bayes_cardio.surrogates.training import TrainingData, mask_failed_values
from tests.assertions import expect_error, expect_warnings, get_finding

INPUTS = {"a": (-1, 1), "b": (-1, 1), "valve": bc.Categories(["tissue", "steel", "none"])}
X = bc.design(INPUTS, 128)
TRUTH = pd.DataFrame(
    {"u": X.a + X.b**2, "v": X.a * X.b + X.b + (X.valve == "steel"), "w": X.b - X.a**2}
)
Y = TRUTH + 0.05 * np.random.default_rng(0).normal(size=TRUTH.shape)
IS_MISSING = np.random.default_rng(1).permutation(128) < 40
GAPPED = Y.assign(v=Y.v.mask(IS_MISSING))

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cardio.BayesCardioWarning")
closed_form_methods = pytest.mark.parametrize("method", ["ols", "rvm"])


@closed_form_methods
@pytest.mark.parametrize("noise", ["independent", "student", "varying"])
@pytest.mark.parametrize("copy_count", [1, 2])
def test_fit_with_missing_values_equals_separate_fits(method, noise, copy_count):
    x = pd.concat([X] * copy_count, ignore_index=True)
    y = pd.concat([GAPPED] * copy_count, ignore_index=True)
    actual = bc.fit(x, y, method, 2, inputs=INPUTS, noise=noise).predict(X)
    for names in (["u", "w"], ["v"]):
        values = y[names].dropna()
        fit = bc.fit(x.loc[values.index], values, method, 2, inputs=INPUTS, noise=noise)
        for name in ("estimate", "sd"):
            xr.testing.assert_allclose(actual[name].sel(output=names), fit.predict(X)[name])


def test_fit_reports_count_and_region_of_missing_values():
    y = Y.assign(v=Y.v.mask(X.a > 0.5))
    with expect_warnings("outputs_partly_missing", "missing_values_clustered") as findings:
        fit = bc.fit(X, y, "ols", 2)
    assert get_finding(findings, "outputs_partly_missing").values["counts"] == {"v": 32}
    (clause,) = get_finding(findings, "missing_values_clustered").values["region"]
    assert clause["input"] == "a"
    assert clause["median"] == pytest.approx(0.75, abs=0.05)
    np.testing.assert_array_equal(fit.y, y)


@closed_form_methods
def test_fit_is_uncertain_in_category_without_values(method):
    is_steel = (X.valve == "steel").to_numpy()
    predicted = bc.fit(X, Y.assign(v=Y.v.mask(is_steel)), method).predict(X)
    errors = abs(predicted.estimate.values - TRUTH.to_numpy())
    assert (errors < 4 * predicted.sd.values).all()
    assert (predicted.sd[is_steel, 1] > Y.v[~is_steel].std() / 2).all()
    assert (predicted.sd[~is_steel] < 0.1).all()
    assert (predicted.sd[:, [0, 2]] < 0.1).all()


@closed_form_methods
def test_fit_is_uncertain_at_grid_level_without_values(method):
    x = np.column_stack([np.tile([-1.0, 0, 1], 20), np.linspace(-1, 1, 60)])
    truth = x[:, 0] ** 2 + x[:, 1]
    y = np.column_stack([truth, np.where(x[:, 0] == 0, np.nan, truth)])
    predicted = bc.fit(x, y, method, 2).predict(x)
    assert (abs(predicted.estimate[:, 1] - truth) < 4 * predicted.sd[:, 1] + 1e-9).all()
    assert (predicted.sd[x[:, 0] != 0, 1] < 1e-3).all()


def test_fit_selects_degree_despite_output_with_two_values():
    y = TRUTH.assign(v=TRUTH.v.where(X.index < 2))
    estimate = bc.fit(X, y, "rvm").predict(X).estimate
    np.testing.assert_allclose(estimate[:, 0], TRUTH.u, atol=1e-4)


@pytest.mark.parametrize(
    ("value_count", "method", "names"),
    [
        (1, "rvm", ["'v'", "1 of 128"]),
        (5, "ols", ["'v'", "got 5"]),
        (100, bc.NUTS(bc.SharedHorseshoe()), ["'v'", "same rows"]),
    ],
)
def test_fit_rejects_output_with_too_few_values(value_count, method, names):
    with expect_error(*names):
        bc.fit(X, Y.assign(v=Y.v.where(X.index < value_count)), method, 2)


def test_patterns_share_one_compression():
    training, basis = prepare_training(X, GAPPED, bc.RVM(), 2)
    assert [pattern.outputs.tolist() for pattern in training.patterns] == [[0, 2], [1]]
    np.testing.assert_array_equal(training.select_outputs([1]).rows, ~IS_MISSING)
    first, _, last = training.compress_rows(basis, bc.RVM()).parts
    assert first.root is last.root


def test_standardise_subset_ignores_missing_values():
    subset = TrainingData.from_rows(X, GAPPED).standardise_subset(np.arange(50), np.array([1]))
    np.testing.assert_allclose(subset.shift, GAPPED.v[:50].mean())
    np.testing.assert_allclose(subset.scale, GAPPED.v[:50].std(ddof=0))


def test_choose_noise_detects_outliers_despite_missing_values():
    y = GAPPED.add(1.0 * (X.index % 25 == 0), axis=0)
    assert choose_noise(*prepare_training(X, y, bc.RVM(), 2)).name == "student"


@pytest.mark.parametrize(
    ("failed_values", "expected"),
    [
        (-999, [[np.nan, 0], [0, np.nan]]),
        ({0, -999}, np.full((2, 2), np.nan)),
        ({"v": [0]}, [[-999, np.nan], [0, -999]]),
    ],
)
def test_mask_failed_values_sets_nan(failed_values, expected):
    y = parse_table({"u": [-999, 0], "v": [0, -999]}, "y")
    np.testing.assert_array_equal(mask_failed_values(y, failed_values).values, expected)


@pytest.mark.parametrize("failed_values", ["-999", [True], {"z": 0}, {"u": None}])
def test_mask_failed_values_rejects_invalid_argument(failed_values):
    with expect_error("failed_values"):
        mask_failed_values(parse_table(Y, "y"), failed_values)


def test_compare_scores_each_output_where_it_has_values():
    fits = {"ols": bc.fit(X, Y, "ols", 1)}
    actual = bc.compare(fits, X, GAPPED)
    names = ["rmse", "coverage", "width", "crps", "log_score", "edge_coverage", "noisy_coverage"]
    for output, rows in {"u": X.index, "v": X.index[~IS_MISSING]}.items():
        expected = bc.compare(fits, X.loc[rows], Y.loc[rows])
        xr.testing.assert_allclose(*(item[names].sel(output=output) for item in (actual, expected)))


def test_cross_validate_skips_failed_values():
    with expect_warnings("outputs_partly_missing") as findings:
        result = bc.cross_validate(X, GAPPED.fillna(-999), "ols", degree=2, failed_values=[-999])
    assert len(findings) == 1
    np.testing.assert_array_equal(result.observed, GAPPED)
    errors = result.estimate.values - GAPPED
    np.testing.assert_allclose(result.rmse, (errors**2).mean() ** 0.5 / GAPPED.std(ddof=0))


def test_cross_validate_scores_other_outputs_if_fold_lacks_values():
    y = Y.assign(v=Y.v.where(X.index < 2))
    actual = bc.cross_validate(X, y, "rvm", degree=2)
    expected = bc.cross_validate(X, Y, "rvm", degree=2)
    xr.testing.assert_allclose(actual.rmse.sel(output="u"), expected.rmse.sel(output="u"))


def test_regressor_fits_and_scores_missing_values():
    regressor = bc.Regressor("ols", 2).fit(X[["a", "b"]], GAPPED)
    estimate = bc.fit(X[["a", "b"]], GAPPED, "ols", 2).predict(X).estimate.values
    expected = 1 - ((GAPPED - estimate) ** 2).mean() / GAPPED.var(ddof=0)
    assert regressor.score(X[["a", "b"]], GAPPED) == pytest.approx(expected.mean())


def test_pymc_model_observes_only_existing_values():
    model = bc.pymc_model(X, GAPPED, 1)
    coefficient = np.random.default_rng(0).normal(size=(3, 5))
    noise_sd = np.array([1.0, 2.0, 3.0])
    log_density = pm.logp(model["y"], model.rvs_to_values[model["y"]]).sum()
    point = {model["coefficient"]: coefficient, model["noise_sd"]: noise_sd}
    mean = model["design"].get_value() @ coefficient.T
    expected = np.nansum(stats.norm.logpdf(GAPPED, mean, noise_sd))
    assert log_density.eval(point, mode="FAST_COMPILE") == pytest.approx(expected)


def test_evidence_data_pads_output_with_fewer_values_than_terms():
    training, basis = prepare_training(X, Y.assign(v=Y.v.where(X.index < 8)), bc.RVM(), 2)
    outputs = split_outputs(training.compress_rows(basis, bc.RVM()).parts)
    data = get_evidence_data(outputs)
    np.testing.assert_allclose(data["gram"][1], outputs[1].root.T @ outputs[1].root, atol=1e-12)
    assert data["rows"].tolist() == [127, 7, 127]


@closed_form_methods
def test_propagate_mean_is_unbiased_by_missing_values_of_other_output(method):
    def simulate(row):
        return {
            "peak": 30 * np.tanh(4 * row["a"]) - 8,
            "apd": row["b"] if row["a"] > -0.25 else None,
        }

    inputs = {"a": (-1, 1), "b": (-1, 1)}
    x = bc.design(inputs, 128)
    statistics = bc.propagate(bc.fit(x, bc.run(simulate, x), method, inputs=inputs))
    assert statistics.output_mean.sel(output="peak") == pytest.approx(-8, abs=0.2)
    assert statistics.output_mean_lower.notnull().all()


def test_regressor_passes_output_bounds_and_failed_values():
    options = {"output_bounds": {"w": (None, 1.5)}, "failed_values": {"v": -999}}
    regressor = bc.Regressor(**options).fit(X, GAPPED.fillna(-999))
    np.testing.assert_array_equal(regressor.fit_.y, GAPPED)
    assert (regressor.predict(X.assign(b=9.0))[:, 2] <= 1.5).all()
