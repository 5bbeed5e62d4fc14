"""The contract of `fit`, tested over OLS, the RVM and NUTS."""

import re
import subprocess
import sys
import tracemalloc
from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import bayes_cardio as bc
from tests.assertions import expect_error
from tests.problems import assert_same_mean, compute_monte_carlo_error, create_quadratic_data

X, Y = create_quadratic_data()

all_methods = pytest.mark.parametrize("method", ["ols", "rvm", "nuts"])


@cache
def fit_quadratic(method):
    return bc.fit(X, Y, method, 2)


def assert_finite(fit, x):
    for result in (fit.predict(x), fit.coefficients, fit.draws()):
        assert all(np.isfinite(values).all() for values in result.values())


@all_methods
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e9, 1e-9), (1e-9, 1e9), ([1e-9, 1e8], 1)])
def test_fit_is_equivariant_to_units(method, x_unit, y_unit):
    reference = fit_quadratic(method)
    rescaled = bc.fit(X * x_unit, Y * y_unit, method, 2)
    if method == "nuts":
        for name in ("coefficient", "noise_sd"):
            expected = reference.draws()[name].values
            draws = rescaled.draws()[name].values / y_unit
            assert_same_mean(draws, expected.mean(axis=(0, 1)), compute_monte_carlo_error(expected))
    else:
        prediction = rescaled.predict(X * x_unit)
        expected = reference.predict(X)
        for name in ("estimate", "sd", "lower", "upper"):
            np.testing.assert_allclose(prediction[name] / y_unit, expected[name], rtol=1e-9)


@all_methods
def test_fit_is_invariant_to_custom_basis_scale(method):
    columns = bc.Legendre.learn(X, "ab", 2).design(X)[:, 1:] * [1e-9, 1, 1e9, 1e3, 1e-5]
    fit = bc.fit(columns, Y, method, basis=bc.Columns(list("abcde")))
    _, expected = create_quadratic_data(noise_sd=0)
    np.testing.assert_allclose(fit.predict(columns).estimate, expected, atol=0.2)


@all_methods
def test_fit_handles_constant_columns_without_noise(method):
    x, y = create_quadratic_data(noise_sd=0)
    x = np.column_stack([x, np.full(60, 7)])
    y = np.column_stack([y, np.full(60, 0.1), np.zeros(60)])
    fit = bc.fit(x, y, method, 2)
    assert_finite(fit, x)
    np.testing.assert_allclose(fit.predict(x).estimate, y, atol=1e-5)
    assert np.isfinite(bc.compare({method: fit}, x, y).log_score).all()


@all_methods
@pytest.mark.parametrize("noise_sd", [0, 0.1])
def test_fit_handles_duplicate_columns(method, noise_sd):
    x, y = create_quadratic_data(noise_sd=noise_sd)
    y = y[:, 0] + x.prod(axis=1)  # cancels the interaction
    x = x[:, [0, 0, 0, 1, 1]]
    fit = bc.fit(x, y, method, 1)
    assert_finite(fit, x)
    np.testing.assert_allclose(fit.predict(x).estimate[:, 0], 1 + 2 * x[:, 0], atol=1e-4 + noise_sd)


@all_methods
@pytest.mark.parametrize("degree", [0, 2, "auto"])
def test_fit_predicts_mean_for_constant_inputs(method, degree):
    y = Y[:, 0]
    prediction = bc.fit(np.ones((60, 2)), y, method, degree).predict(np.ones((1, 2)))
    assert prediction.estimate.item() == pytest.approx(y.mean(), abs=0.02)
    assert prediction.sd.item() == pytest.approx(y.std(ddof=1) * (1 + 1 / 60) ** 0.5, rel=0.03)


@all_methods
def test_fit_predicts_mean_when_all_terms_are_pruned(method):
    y = fit_quadratic("ols").predict(X).estimate.values - Y + 5  # orthogonal to every term
    fit = bc.fit(X, y, method, 2)
    if method == "rvm":
        assert fit.kept.sum() == 2
    np.testing.assert_allclose(fit.predict(X).estimate, 5, atol=0.01)


@all_methods
def test_predictive_sd_grows_outside_training_range(method):
    prediction = bc.fit(X + 10, Y, method, 2).predict([[10, 10], [0, 0], [10, 12]])
    assert (prediction.sd[0] < prediction.sd[1:]).all()
    assert prediction.extrapolated.values.tolist() == [False, True, True]


@all_methods
def test_fit_accepts_rows_on_support_boundary(method):
    x, y = create_quadratic_data()
    x[:2] = [[-1, -1], [1, 1]]
    y[:2] = [[-2, 4], [2, 2]]
    fit = bc.fit(x, y, method, 2, inputs=[(-1, 1), stats.beta(2, 2, -1, 2)])
    assert_finite(fit, x)
    assert not fit.predict(x).extrapolated.any()


@pytest.mark.parametrize("method", ["rvm", pytest.param(bc.NUTS(target_accept=0.95), id="nuts")])
def test_fit_keeps_noise_with_as_many_terms_as_rows(method):
    x, y = create_quadratic_data(6)
    fit = bc.fit(x, y, method, 2)
    assert_finite(fit, x)
    assert (fit.noise_sd > 0.01).all()


@all_methods
def test_predict_matches_columns_by_name(method, tmp_path):
    x = pd.DataFrame(X, columns=["débit (mL/s)", "R / C"])
    y = xr.DataArray(Y, {"quantity": ["P systolic", "Δp/q"]}, dims=("case", "quantity"))
    bc.fit(x, y, method, 2).save(tmp_path / "fit.nc")
    fit = bc.load(tmp_path / "fit.nc")
    reordered = x.iloc[:7, ::-1].assign(note="text")
    xr.testing.assert_equal(fit.predict(reordered), fit.predict(x.to_numpy()[:7]))
    assert fit.predict(x.iloc[3]).output.values.tolist() == ["P systolic", "Δp/q"]
    xr.testing.assert_equal(fit.predict(x.to_numpy()[3]), fit.predict(x.iloc[3]))
    assert "P1(débit (mL/s))" in fit.coefficients.term
    with expect_error("'R / C'"):
        fit.predict(x.iloc[:, :1])


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ({"x": np.where(X[3, 1] == X, np.nan, X)}, ["nan", "row 3", "'x1'"]),
        ({"y": np.where(Y > 2, np.inf, Y)}, ["inf", f"row {(Y > 2).any(axis=1).argmax()}", "'y"]),
        ({"y": Y[:-1]}, [60, 59]),
        ({"x": X[:0]}, ["shape", (0, 2)]),
        ({"x": X[:1], "y": Y[:1]}, ["sample"]),
        ({"x": X + 1j}, ["complex128"]),
        ({"x": pd.DataFrame({"a": X[:, 0], "id": [f"r{i}" for i in range(60)]})}, ["'id'", 60]),
        ({"x": pd.DataFrame(X, columns=["a", "a"])}, ["'a'", "column"]),
        ({"x": pd.DataFrame(X), "y": pd.DataFrame(Y)[::-1]}, ["order", ".loc"]),
        ({"y": 1e-170 * Y}, ["units"]),
        ({"method": "lasso"}, ["method", "'lasso'"]),
        ({"degree": 1.5}, ["degree", 1.5]),
        ({"q_norm": 0}, ["q_norm"]),
        ({"seed": -1}, ["seed", -1]),
        ({"noise": "ar2"}, ["noise", "'ar2'", "'ar1'"]),
        ({"groups": [1, 2]}, ["groups", 60]),
        ({"basis": bc.Columns(["a"])}, ["basis", "'a'", "'x1'"]),
        ({"basis": bc.Columns("ab"), "degree": 2}, ["basis", "degree"]),
    ],
)
def test_fit_error_names_invalid_argument(arguments, names):
    with expect_error(*names):
        bc.fit(**{"x": X, "y": Y} | arguments)


def test_fit_copies_training_data():
    x, y = create_quadratic_data()
    fit = bc.fit(x, y)
    x[:] = y[:] = 0
    np.testing.assert_array_equal(np.hstack([fit.x, fit.y]), np.hstack([X, Y]))


def test_fit_evaluates_design_matrix_in_blocks():
    x = np.random.default_rng(0).uniform(size=(200_000, 8))
    bc.fit(x[:500], x[:500, 0], degree=3)  # compiles the kernels
    tracemalloc.start()
    bc.fit(x, np.sin(9 * x[:, 0]), degree=3).predict(x)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    design_bytes = len(x) * 165 * 8
    assert peak_bytes < design_bytes / 3


def test_fit_and_compare_avoid_slow_imports():
    program = (
        "import sys, bayes_cardio as bc; bc.fit([1, 2, 3, 4], [1, 4, 9, 17]).predict([2]); "
        "print(*{'pymc', 'pytensor', 'arviz', 'arviz_stats', 'matplotlib'} & set(sys.modules)); "
        "bc.compare; print(*{'pymc', 'pytensor'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""


def test_repr_summarises_fit_and_escapes_html():
    fit = bc.fit(X, pd.DataFrame(Y, columns=["<b>", "q"]), degree=2)
    title = repr(fit).splitlines()[0]
    assert "RVM" in title
    assert re.findall(r"\d+", title)[:4] == ["60", "2", "6", "2"]  # rows, inputs, terms, degree
    assert "&lt;b&gt;" in fit._repr_html_()


def test_nuts_draws_are_independent_of_container():
    from_frames = bc.fit(pd.DataFrame(np.asfortranarray(X)), pd.DataFrame(Y), "nuts", 2)
    xr.testing.assert_equal(from_frames.draws(), fit_quadratic("nuts").draws())
