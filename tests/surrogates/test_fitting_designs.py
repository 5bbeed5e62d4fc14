"""Fits and cross-validation on grids, one-at-a-time sweeps and fractional factorial designs."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

import bayes_cardio as bc
from bayes_cardio.errors import collect_warnings
from bayes_cardio.surrogates.splits import GRID_LEVELS_HELD_OUT, INTEGER_LEVELS_SCORED
from tests.assertions import expect_warnings, get_codes
from tests.problems import TABLES_DIRECTORY, compute_mean_scores

TUBE_INPUTS = {"radius": (0.8, 1.2), "flow": (60, 100), "visc": (0.5, 1.5)}

closed_form_methods = pytest.mark.parametrize("method", ["ols", "rvm"])


def create_grid(**levels):
    return pd.DataFrame(product(*levels.values()), columns=list(levels))


def compute_poiseuille_drop(x):
    return x.flow * x.visc / x.radius**4


@closed_form_methods
def test_fit_interpolates_between_grid_levels(method):
    runs = pd.read_csv(TABLES_DIRECTORY / "grid.csv")
    test_rows = pd.read_csv(TABLES_DIRECTORY / "grid-truth.csv")
    expected = test_rows.truth
    prediction = bc.fit(runs[[*TUBE_INPUTS]], runs.dp, method).predict(test_rows).squeeze("output")
    np.testing.assert_allclose(prediction.estimate, expected, rtol=0.002)
    assert ((prediction.lower < expected) & (expected < prediction.upper)).all()
    assert (prediction.upper - prediction.lower).max() < 0.01 * expected.min()


@closed_form_methods
@pytest.mark.parametrize("level_count", [3, 5])
def test_cross_validate_bounds_interpolation_error_on_grid(method, level_count):
    levels = {name: np.linspace(*bounds, level_count) for name, bounds in TUBE_INPUTS.items()}
    x = create_grid(**levels)
    y = compute_poiseuille_drop(x)
    x_test = bc.design(TUBE_INPUTS, 1024)
    test_scores = compute_mean_scores(bc.fit(x, y, method), x_test, compute_poiseuille_drop(x_test))
    validation = bc.cross_validate(x, y, method)
    assert test_scores.rmse < validation.rmse.item() < 10 * test_scores.rmse
    assert test_scores.coverage > 0.8
    assert str(GRID_LEVELS_HELD_OUT.create(inputs="radius, flow, visc")) in validation.notes


def test_cross_validate_reports_two_level_inputs():
    x = create_grid(radius=[0.8, 1.2], flow=np.linspace(60, 100, 12), visc=[0, 1])
    with expect_warnings("two_levels_scored") as findings:
        result = bc.cross_validate(x, compute_poiseuille_drop(x))
    assert findings[0].values["inputs"] == "radius"
    assert str(INTEGER_LEVELS_SCORED.create(input="visc", min_level=0, max_level=1)) in result.notes


@pytest.mark.parametrize(
    "method", ["ols", "rvm", pytest.param(bc.NUTS(retries=0, min_ess=0), id="nuts")]
)
def test_fit_recovers_variance_on_three_point_gauss_grid(method):
    nodes, _ = np.polynomial.legendre.leggauss(3)
    levels = {name: (a + b + nodes * (b - a)) / 2 for name, (a, b) in TUBE_INPUTS.items()}
    x = create_grid(**levels)
    with collect_warnings() as findings:
        fit = bc.fit(x, compute_poiseuille_drop(x), method, inputs=TUBE_INPUTS)
    assert set(get_codes(findings)) <= {"nuts_not_converged"}
    assert fit.basis.indices.max() == 2
    expected = compute_poiseuille_drop(bc.design(TUBE_INPUTS, 2**14)).var()
    assert bc.sobol(fit).output_variance.item() == pytest.approx(expected, rel=0.2)


def test_fit_avoids_runge_oscillation_on_equispaced_grid():
    x = create_grid(a=np.linspace(-1, 1, 15), b=np.linspace(0, 1, 6))
    fit = bc.fit(x, x.b + 1 / (1 + 25 * x.a**2))
    x_test = bc.design([(-1, 1), (0, 1)], 512)
    y_test = x_test.x1 + 1 / (1 + 25 * x_test.x0**2)
    assert compute_mean_scores(fit, x_test.to_numpy(), y_test).rmse < 0.2


@closed_form_methods
def test_fit_drops_interactions_on_one_at_a_time_design(method):
    levels = np.linspace(0, 1, 12)
    base = {"a": 0.3, "b": 0.6, "c": 0.2}
    x = pd.concat([pd.DataFrame(base | {name: levels}) for name in base], ignore_index=True)
    with expect_warnings("aliased_terms") as findings:
        fit = bc.fit(x, x.a**2 + 2 * x.b - x.c**3, method)
    assert findings[0].values["terms"].startswith("P1(a)*P1(b)")
    assert not any("*" in term for term in fit.terms)
    assert fit.predict([1, 0, 1]).estimate.item() == pytest.approx(0, abs=1e-4)


def test_fit_keeps_one_term_per_alias_on_fractional_factorial():
    x = create_grid(**dict.fromkeys("abcd", (-1, 1))).eval("e = a * b").eval("f = a * c * d")
    with expect_warnings("aliased_terms") as findings:
        fit = bc.fit(x, x.a + 2 * x.e + x.b * x.c, "rvm", 2)
    assert "P1(a)*P1(b)" in findings[0].values["terms"]
    assert np.linalg.matrix_rank(fit.basis.design(x)) == len(fit.terms)
