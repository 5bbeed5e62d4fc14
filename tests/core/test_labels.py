"""Every function that takes two labelled tables aligns their rows by one rule."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayes_cardio as bc
from tests.assertions import expect_error
from tests.problems import create_quadratic_data

LABELS = pd.Index([f"r{i}" for i in range(60)], name="run")
X_VALUES, Y_VALUES = create_quadratic_data()
X = pd.DataFrame(X_VALUES, LABELS, ["a", "b"])
Y = pd.DataFrame(Y_VALUES, LABELS, ["p", "q"])
FIT = bc.fit(X, Y, "ols", 2)
CALLS = {
    "fit": lambda x, y: bc.fit(x, y, "ols", 2).coefficients.estimate,
    "cross_validate": lambda x, y: bc.cross_validate(x, y, "ols", degree=2).rmse,
    "compare": lambda x, y: bc.compare({"ols": FIT}, x, y).rmse,
    "learning_curve": lambda x, y: bc.learning_curve(X, Y, x, y, [60], ["ols"], 1, degree=2).rmse,
    "to_datatree": lambda x, y: FIT.to_datatree(x, y).predictions_constant_data.y,
    "predictions": lambda x, y: bc.report.predictions(FIT, x, y).observed,
}
all_calls = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@cache
def get_aligned_result(call):
    return call(X, Y)


@all_calls
@pytest.mark.parametrize("container", [pd.DataFrame, xr.DataArray])
def test_pair_rows_aligns_rows_by_label(call, container):
    np.testing.assert_allclose(call(container(X), container(Y[::-1])), get_aligned_result(call))


@all_calls
@pytest.mark.parametrize("labels", [LABELS, pd.RangeIndex(60)])
@pytest.mark.parametrize("dropped_rows", [(3, 7), (59, 7), (0, 59)])
def test_pair_rows_rejects_different_dropped_rows(call, labels, dropped_rows):
    x = X.set_axis(labels).drop(labels[dropped_rows[0]])
    y = Y.set_axis(labels).drop(labels[dropped_rows[1]])
    with expect_error(repr(labels[dropped_rows[1]]), ".loc"):
        call(x, y)


@all_calls
def test_pair_rows_rejects_shuffled_default_index(call):
    with expect_error("order", ".loc"):
        call(X.reset_index(drop=True), Y.reset_index(drop=True)[::-1])


@all_calls
@pytest.mark.parametrize("labels", [LABELS, pd.RangeIndex(0, 120, 2)[::-1]])
def test_pair_rows_is_positional_for_array_and_default_index(call, labels):
    for y in (Y.to_numpy(), Y.reset_index(drop=True)):
        np.testing.assert_allclose(call(X.set_axis(labels), y), get_aligned_result(call))


def test_pair_rows_is_positional_for_line_numbers(tmp_path):
    X.to_csv(tmp_path / "x.csv", index=False)
    (tmp_path / "y.csv").write_text("Results\n\n" + Y.to_csv(index=False))
    x, y = (bc.tables.read(tmp_path / name) for name in ("x.csv", "y.csv"))
    np.testing.assert_allclose(CALLS["fit"](x, y), CALLS["fit"](X, Y))


def test_pair_rows_aligns_groups_by_label():
    groups = pd.Series(np.minimum(np.arange(60) // 7, 4), LABELS)
    folds = bc.cross_validate(X, Y, "ols", groups=groups[::-1], degree=1).fold
    np.testing.assert_array_equal(folds, groups)


def test_compare_rejects_array_for_fits_with_swapped_inputs():
    fits = {"ab": FIT, "ba": bc.fit(X[["b", "a"]], Y, "ols", 2)}
    np.testing.assert_allclose(*bc.compare(fits, X, Y).rmse.values)
    for call in (bc.compare, bc.report.predictions):
        with expect_error("order", "DataFrame"):
            call(fits, X.to_numpy(), Y)
