import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import lsq_linear

from bayes_cardio.flow.vessel.equations import Regression
from bayes_cardio.flow.vessel.structure import BranchBasis


def make_problem(seed, unconstrained_count):
    """Return a regression and its drops, and the equivalent dense design matrix and target."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(20, 6)) * rng.lognormal(0, 1, 6)
    regression = Regression(features, rng.normal(size=(6, 3)), rng.random(6), unconstrained_count)
    drop = rng.normal(size=(20, 3))
    basis = BranchBasis(regression, tuple("abcdef"))
    x, y, _ = basis.build_training_data(drop, np.zeros(20, dtype=int))
    return regression, drop, basis.design(x), y


@given(st.integers(0, 2**32), st.integers(0, 3))
def test_solve_passive_matches_bounded_least_squares(seed, unconstrained_count):
    regression, drop, design, y = make_problem(seed, unconstrained_count)
    lower_bounds = np.where(np.arange(6) < unconstrained_count, -np.inf, 0)
    expected = lsq_linear(design, y, (lower_bounds, np.inf), method="bvls", tol=1e-14)
    coefficients, misfit = regression.solve_passive(drop)
    np.testing.assert_allclose(coefficients, expected.x, atol=1e-8)
    np.testing.assert_allclose(misfit, 2 * expected.cost)

    assert regression.solve_passive_below(drop, 0) is None
    assert regression.solve_passive_below(drop, misfit) is None
    bounded_coefficients, _ = regression.solve_passive_below(drop, 1.001 * misfit)
    np.testing.assert_array_equal(bounded_coefficients, coefficients)

    unconstrained = np.linalg.lstsq(design, y)[0]
    np.testing.assert_allclose(regression.make_passive(unconstrained), expected.x, atol=1e-8)


def test_compute_gains_equals_decrease_in_misfit():
    regression, drop, design, y = make_problem(0, 0)

    def compute_misfit(terms):
        return np.linalg.lstsq(design[:, terms], y)[1][0]

    expected = [compute_misfit([0, 1, 2]) - compute_misfit([0, 1, 2, term]) for term in (3, 4, 5)]
    gains = regression[[0, 1, 2]].compute_gains(regression[[3, 4, 5]], drop)
    np.testing.assert_allclose(gains, expected)
