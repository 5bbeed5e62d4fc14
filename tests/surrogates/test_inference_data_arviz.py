"""ArviZ's diagnostics on a default save."""

from functools import cache
from pathlib import Path

import arviz as az
import numpy as np
import pytest
import xarray as xr
from scipy import stats

import bayes_cardio as bc
from bayes_cardio.surrogates.gp.process import GaussianProcess
from bayes_cardio.surrogates.inference_data import INDEPENDENCE_MARKER, create_output_tree
from tests.exact_gp import MISSING_ROW, create_rows, fit_rows
from tests.problems import MAX_Z_SCORE

FIXTURES = Path(__file__).parents[1] / "fixtures"
X = np.linspace(-1, 1, 50)
Y = 3 * X + np.random.default_rng(0).normal(0, 0.3, 50)


@cache
def fit_line(method):
    return bc.fit(X, Y, method, 2)


def load_first_output(path):
    return xr.load_datatree(path).sel(output="y0")


@pytest.fixture(scope="module")
def fit_saver(tmp_path_factory):
    """A function that saves the fit of a method once, and returns the path."""

    @cache
    def save_fit(method):
        path = tmp_path_factory.mktemp(method) / "fit.nc"
        fit_line(method).save(path)
        return path

    return save_fit


@pytest.fixture(scope="module")
def refit_elpd():
    return 50 * bc.cross_validate(X, Y, "ols", folds=50, degree=2).log_score.item()


@pytest.mark.parametrize("method", ["ols", "nuts"])
def test_loo_matches_refits(fit_saver, refit_elpd, method):
    assert az.loo(load_first_output(fit_saver(method))).elpd == pytest.approx(refit_elpd, abs=1.5)


@pytest.mark.parametrize("method", ["rvm", "gp"])
def test_log_likelihood_is_absent_for_empirical_bayes(fit_saver, method):
    assert "log_likelihood" not in load_first_output(fit_saver(method)).children
    assert "log_likelihood" not in fit_line(method).to_datatree().children


def test_nuts_save_supports_prior_and_tree_depth_checks(fit_saver):
    tree = load_first_output(fit_saver("nuts"))
    draws = tree["posterior"]
    log_prior = tree["log_prior"]
    np.testing.assert_allclose(
        log_prior["global_scale"], stats.halfcauchy.logpdf(draws["global_scale"])
    )
    np.testing.assert_allclose(
        log_prior["noise_sd"], stats.halfnorm.logpdf(draws["noise_sd"] / Y.std()), atol=1e-3
    )
    sensitivity = az.psense_summary(tree, var_names=["noise_sd", "global_scale"])
    assert sensitivity.prior["global_scale"] > 0.05 > sensitivity.prior["noise_sd"]
    assert not az.diagnose(tree, show_diagnostics=False)
    tree["sample_stats"]["reached_max_treedepth"].values[:, :200] = True
    assert az.diagnose(tree, show_diagnostics=False)
    assert "log_prior" in bc.load(fit_saver("nuts")).to_datatree().children


def test_load_adds_tree_depth_flag_to_format_1():
    tree = bc.load(FIXTURES / "fit-nuts-v1.nc").to_datatree()
    assert not tree["sample_stats"]["reached_max_treedepth"].any()


def test_summary_matches_coefficients_of_stored_ensemble():
    fit = bc.load(FIXTURES / "fit-auto-v2.nc")
    tree = fit.to_datatree().sel(output="drop")
    summary = az.summary(tree, var_names="coefficient", kind="stats", round_to="none")
    expected = fit.coefficients.sel(output="drop")
    tolerance = MAX_Z_SCORE * expected.sd / 4000**0.5
    assert (abs(summary["mean"].to_numpy() - expected.estimate) < tolerance).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # R-hat of a pruned term is 0 / 0
@pytest.mark.parametrize("method", ["laplace", "ols", "rvm", "default"])
def test_diagnose_fails_independent_draws(method, tmp_path):
    fit = bc.fit(X[::4], Y[::4]) if method == "default" else fit_line(method)
    fit.save(tmp_path / "fit.nc")
    tree = load_first_output(tmp_path / "fit.nc")
    has_errors, checks = az.diagnose(tree, show_diagnostics=False, return_diagnostics=True)
    assert has_errors
    assert INDEPENDENCE_MARKER in checks["rhat"]["bad_params"]
    assert INDEPENDENCE_MARKER in fit.to_datatree()["posterior"]
    xr.testing.assert_equal(bc.load(tmp_path / "fit.nc").draws(), fit.draws())
    assert INDEPENDENCE_MARKER not in fit.draws()


@pytest.fixture(scope="module")
def exact_gp_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("exact") / "fit.nc"
    fit_rows().save(path)
    return path


def test_exact_gp_log_likelihood_matches_explicit_leave_one_out(exact_gp_path):
    surrogate = fit_rows().ensemble.surrogates[0]
    x, y = (table.drop(MISSING_ROW).to_numpy() for table in create_rows())
    y = y[:, 0]
    stored = xr.load_datatree(exact_gp_path)["log_likelihood"]["y"].sel(output="u")
    for chain, draw in [(0, 0), (1, 7), (3, 19)]:
        vector = surrogate.chains.vectors[chain, draw]
        space = surrogate.processes[0].space
        process = GaussianProcess(space, vector, x, np.ones(len(x)), np.arange(len(x)))
        covariance = process.compute_prior_covariance() + process.noise_variance * np.eye(len(x))
        power = process.kernel.power
        transformed = stats.boxcox(y, power)
        z = stats.zscore(transformed)
        expected = (power - 1) * np.log(y) - np.log(transformed.std())  # the Jacobian
        for row in range(len(x)):
            others = np.arange(len(x)) != row
            weights = np.linalg.solve(covariance[np.ix_(others, others)], covariance[others, row])
            variance = covariance[row, row] - weights @ covariance[others, row]
            expected[row] += stats.norm.logpdf(z[row], weights @ z[others], np.sqrt(variance))
        actual = np.delete(stored[chain, draw].values, MISSING_ROW)
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_exact_gp_loads_with_its_chains(exact_gp_path):
    fit = fit_rows()
    loaded = bc.load(exact_gp_path)
    assert (loaded.method, loaded.options) == ("gp-nuts", fit.options)
    assert loaded.convergence == fit.convergence
    x_new, _ = create_rows(seed=1)
    xr.testing.assert_allclose(loaded.predict(x_new), fit.predict(x_new))
    loaded_tree = loaded.to_datatree()
    for name, group in fit.to_datatree().children.items():
        xr.testing.assert_allclose(loaded_tree[name].to_dataset(), group.to_dataset())


@pytest.mark.filterwarnings("ignore::UserWarning")  # 80 draws give high Pareto k values
def test_arviz_checks_exact_gp(exact_gp_path):
    fit = fit_rows()
    tree = az.from_netcdf(exact_gp_path).sel(output="u")
    has_errors, checks = az.diagnose(tree, show_diagnostics=False, return_diagnostics=True)
    assert has_errors  # the chains are too short
    assert checks["divergent"]["n_divergent"] == fit.diagnostics.divergences.sel(output="u")
    assert INDEPENDENCE_MARKER not in tree["posterior"]
    assert {"log_relevance[a]", "log_noise_sd", "noise_sd"} <= set(az.summary(tree).index)
    observed = tree.isel(row=np.flatnonzero(tree["observed_data"]["y"].notnull()))
    assert az.loo(tree).elpd == pytest.approx(az.loo(observed).elpd)
    pit = az.loo_pit(observed)["y"]
    assert pit.min() < 0.5 < pit.max()


def test_create_output_tree_omits_missing_values():
    tree = create_output_tree(fit_rows(), 0, max_rows=100)
    assert set(range(12)) - set(tree["log_likelihood"]["row"].values) == {MISSING_ROW}
