"""Saving and loading fits."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from scipy import stats

import bayes_cardio as bc
from bayes_cardio.io import storage
from bayes_cardio.surrogates.inference_data import INDEPENDENCE_MARKER
from tests.assertions import expect_error, expect_warnings, get_codes
from tests.problems import create_quadratic_data, score_outputs

FIXTURES = Path(__file__).parents[1] / "fixtures"
METHODS = ["ols", "rvm", "nuts"]
X, Y = create_quadratic_data()
Y = np.column_stack([Y, np.ones(len(Y))])
HISTOGRAM = stats.rv_histogram(([1, 2, 1], [-1, -0.5, 0.5, 1]), density=False)


class ScaledBasis:
    terms = "a", "b"
    constant = False

    def __init__(self, scale):
        self.scale = scale

    def design(self, x):
        return x * self.scale


class FourierBasis:
    terms = "sin", "cos"
    constant = False

    def design(self, x):
        return np.column_stack([np.sin(x[:, 0]), np.cos(x[:, 0])])


@pytest.fixture(scope="module")
def fits():
    inputs = [stats.norm(0, scale=0.6), HISTOGRAM]
    return {method: bc.fit(X, Y, method, 2, inputs=inputs) for method in METHODS}


@pytest.fixture(scope="module")
def fit_directory(fits, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fits")
    for method, fit in fits.items():
        fit.save(directory / f"{method}.nc")
    return directory


def test_load_in_new_process_predicts_identically(fits, fit_directory):
    program = (
        f"import bayes_cardio as bc\nfor m in {METHODS}:\n"
        "    fit = bc.load(f'{m}.nc'); fit.predict(1.1 * fit.x).to_netcdf(f'{m}-predicted.nc')"
    )
    subprocess.run([sys.executable, "-c", program], cwd=fit_directory, check=True)
    for method, fit in fits.items():
        prediction = xr.load_dataset(fit_directory / f"{method}-predicted.nc")
        xr.testing.assert_equal(prediction, fit.predict(1.1 * X))


@pytest.mark.parametrize("method", METHODS)
def test_load_rebuilds_every_group(fits, fit_directory, method):
    loaded = bc.load(fit_directory / f"{method}.nc")
    assert loaded.options == fits[method].options
    tree = loaded.to_datatree(X[:5], Y[:5])
    xr.testing.assert_equal(tree, fits[method].to_datatree(X[:5], Y[:5]))
    assert tree.predictions.y.shape == (4, 1000, 5, 3)
    assert ("closed_form" in tree) == ("sample_stats" not in tree) == (method != "nuts")


def test_load_restores_findings(tmp_path):
    y = Y[:, 0].copy()
    y[3] = np.nan
    with expect_warnings("nan_rows_excluded"):
        fit = bc.fit(X, y)
    fit.save(tmp_path / "fit.nc")
    loaded = bc.load(tmp_path / "fit.nc")
    assert {"noise_model", "nan_rows_excluded"} <= set(get_codes(loaded.findings))
    assert loaded.findings == fit.findings
    assert tuple(map(str, loaded.findings)) == loaded.notes == fit.notes


def test_load_wraps_notes_of_file_without_findings():
    fit = bc.load(FIXTURES / "fit-auto-v2.nc")
    assert set(get_codes(fit.findings)) == {"message"}
    assert tuple(map(str, fit.findings)) == fit.notes


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # R-hat of a pruned term is 0 / 0
@pytest.mark.parametrize("method", METHODS)
def test_save_writes_file_that_arviz_reads(fits, fit_directory, method):
    tree = az.from_netcdf(fit_directory / f"{method}.nc")
    assert tree.posterior_predictive.y.shape == (4, 100 if method == "rvm" else 1000, 60, 3)
    assert tree.posterior_predictive.y.dtype == np.float32
    assert ("log_likelihood" in tree) == (method != "rvm")
    output_tree = tree.sel(output="y0")
    summary = az.summary(output_tree, var_names="coefficient", round_to="none")
    np.testing.assert_allclose(summary["mean"], fits[method].coefficients.estimate[0], atol=0.01)
    assert az.plot_ppc_dist(output_tree).viz["figure"].item().axes
    plt.close("all")


def test_loo_matches_refits_and_ranks_models(fits, fit_directory):
    compared = {method: bc.load(fit_directory / f"{method}.nc") for method in ("ols", "nuts")}
    compared["linear"] = bc.fit(X, Y, "ols", 1)
    trees = {name: fit.to_datatree().sel(output="y0") for name, fit in compared.items()}
    expected_elpd = 0.0
    for row in range(len(X)):
        is_training = np.arange(len(X)) != row
        refit = bc.fit(X[is_training], Y[is_training], "ols", basis=fits["ols"].basis)
        expected_elpd += score_outputs(refit, X[[row]], Y[[row]]).log_score[0].item()
    assert az.loo(trees["ols"]).elpd == pytest.approx(expected_elpd, abs=1)
    assert az.compare(trees).index[-1] == "linear"


def test_save_stores_every_draw_if_full(tmp_path):
    fit = bc.fit(X, Y, degree=2)
    fit.save(tmp_path / "fit.nc", full=True)
    xr.testing.assert_equal(xr.load_datatree(tmp_path / "fit.nc"), fit.to_datatree())


def test_save_preserves_existing_file_if_interrupted(fits, fit_directory, tmp_path, monkeypatch):
    def raise_interrupt(descriptor):
        raise KeyboardInterrupt

    shutil.copyfile(fit_directory / "ols.nc", tmp_path / "fit.nc")
    monkeypatch.setattr(os, "fsync", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fits["rvm"].save(tmp_path / "fit.nc")
    assert [bc.load(path).method for path in tmp_path.iterdir()] == ["ols"]


def test_load_requires_custom_basis(tmp_path):
    bc.fit(X, 2 * np.sin(X[:, 0]), basis=FourierBasis()).save(tmp_path / "fit.nc")
    with expect_error("FourierBasis", "basis"):
        bc.load(tmp_path / "fit.nc")
    loaded = bc.load(tmp_path / "fit.nc", FourierBasis())
    np.testing.assert_allclose(loaded.coefficients.estimate, [[2, 0]], atol=1e-6)


@pytest.mark.parametrize(
    ("basis", "rescaled_basis"),
    [
        (ScaledBasis(1), ScaledBasis(1.001)),
        (ScaledBasis([1e-9, 1]), ScaledBasis([-1e-9, 1])),
        (bc.Legendre.learn(X, ["x0", "x1"], 2), bc.Legendre.learn(2 * X, ["x0", "x1"], 2)),
    ],
)
def test_load_rejects_rescaled_basis(basis, rescaled_basis, tmp_path):
    fit = bc.fit(X, Y, basis=basis)
    fit.save(tmp_path / "fit.nc")
    xr.testing.assert_equal(bc.load(tmp_path / "fit.nc", basis).predict(X), fit.predict(X))
    assert list(rescaled_basis.terms) == list(basis.terms)  # so that only the values differ
    with expect_error("basis"):
        bc.load(tmp_path / "fit.nc", rescaled_basis)


def test_load_rejects_foreign_and_newer_files(tmp_path):
    (tmp_path / "text.nc").write_text("not netCDF")
    xr.Dataset().to_netcdf(tmp_path / "other.nc")
    xr.Dataset(attrs={"kind": "fit", "format_version": 99}).to_netcdf(tmp_path / "newer.nc")
    for name in ("text.nc", "other.nc", "missing.nc"):
        with expect_error(name) as raised:
            bc.load(tmp_path / name)
        # Only the text file makes the netCDF reader fail.
        assert (raised.value.__cause__ is not None) == (name == "text.nc")
    with expect_error("newer.nc") as raised:
        bc.load(tmp_path / "newer.nc")
    message = str(raised.value).replace(str(tmp_path), "")
    assert {"99", str(storage.FORMAT_VERSION)} <= set(re.findall(r"\d+", message))


@pytest.mark.parametrize("method", METHODS)
def test_load_reproduces_predictions_of_format_1(method):
    expected = xr.load_dataset(FIXTURES / "fit-v1-predictions.nc").sel(fit=method, drop=True)
    fit = bc.load(FIXTURES / f"fit-{method}-v1.nc")
    xr.testing.assert_allclose(fit.predict(fit.x), expected)


def test_load_keeps_cdf_maps_and_grid_terms_of_format_1():
    expected = xr.load_dataset(FIXTURES / "fit-cdf-v1-predictions.nc")
    loaded = bc.load(FIXTURES / "fit-cdf-v1.nc")
    for fit in (loaded, bc.Fit.from_stored(loaded.to_stored())):
        xr.testing.assert_allclose(fit.predict(expected.x.values), expected.drop_vars("x"))


@pytest.mark.parametrize(("method", "output_count"), [("rvm", 200), ("ols", 200), ("rvm", 2000)])
def test_save_bounds_file_size_per_output(method, output_count, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (200, 5))
    y = np.tanh(x @ rng.normal(0, 0.3, (5, output_count)))
    fit = bc.fit(x, y, method, 4)
    fit.save(tmp_path / "fit.nc")
    assert (tmp_path / "fit.nc").stat().st_size < 25e6 * output_count / 200
    xr.testing.assert_equal(bc.load(tmp_path / "fit.nc").predict(x[:5]), fit.predict(x[:5]))
    summary = az.summary(az.from_netcdf(tmp_path / "fit.nc").sel(output="y7"), kind="stats")
    assert len(summary) == len([*fit.terms, "noise_sd", INDEPENDENCE_MARKER])
