from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from bayes_cardio.surrogates.linear.evidence import (
    compute_log_evidence,
    compute_whitened_log_evidence,
    draw_coefficients,
)
from tests.problems import MAX_Z_SCORE, compress_design, project_out_constant

SHAPES = [(30, 5), (9, 8), (6, 40)]  # the last is solved in the dual form


def create_problem(seed, row_count, term_count):
    rng = np.random.default_rng(seed)
    design = np.column_stack([np.ones(row_count), rng.normal(size=(row_count, term_count))])
    y = rng.normal(size=row_count)
    data = compress_design(design, y).triangularise_root()
    arguments = data.root.T, data.root.T @ data.root, data.target[0].copy()
    return (
        project_out_constant(design[:, 1:]),
        project_out_constant(y),
        data,
        arguments,
        rng.normal(-1, 1, term_count + 1),
    )


@given(st.integers(0, 1000), st.sampled_from(SHAPES))
def test_evidence_and_gradient_match_dense_normal(seed, shape):
    columns, y, data, arguments, point = create_problem(seed, *shape)

    variances = np.exp(2 * point)
    covariance = variances[-1] * np.eye(len(y)) + columns * variances[:-1] @ columns.T
    precision = np.linalg.inv(covariance)
    covariance_gradient = np.outer(precision @ y, precision @ y) - precision  # times 2
    expected = (
        variances
        * np.r_[np.diag(columns.T @ covariance_gradient @ columns), np.trace(covariance_gradient)]
    )

    value, *gradient = compute_log_evidence(
        point[:-1], point[-1], *arguments, data.residual_sum_of_squares[0], float(data.row_count)
    )
    assert value == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(y), rel=1e-9)
    np.testing.assert_allclose(np.hstack(gradient), expected, rtol=1e-5, atol=1e-5)


def test_evidence_matches_exact_arithmetic_with_duplicate_columns():
    column = np.array([3.0, -1.0, 2.0, 5.0])
    columns = np.array([column, column])
    noise = 2.0**-26
    value, gradient, _ = compute_log_evidence(
        np.zeros(2), np.log(noise), columns, columns @ columns.T, column, 0.0, 4.0
    )
    eigenvalue = Fraction(noise) ** 2 + 2 * 39  # along the column; noise² across it
    exact = -0.5 * (4 * np.log(2 * np.pi) + np.log(float(eigenvalue)) + 6 * np.log(noise))
    assert value == pytest.approx(exact - float(39 / eigenvalue) / 2, abs=1e-6)
    np.testing.assert_allclose(gradient, -0.25, atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_coefficient_draws_follow_dense_posterior(shape):
    columns, y, data, arguments, point = create_problem(0, *shape)
    scale = np.exp(point[:-1])
    noise = np.exp(point[-1])
    draw_count = 20_000
    normal = np.random.default_rng(1).normal(size=(draw_count, sum(data.root.shape)))
    coefficients = draw_coefficients(
        np.tile(scale, (draw_count, 1)), np.full(draw_count, noise), normal, *arguments
    )
    precision = np.diag(scale**-2) + columns.T @ columns / noise**2
    mean = np.linalg.solve(precision, columns.T @ y / noise**2)
    standardised = (coefficients - mean) @ np.linalg.cholesky(precision)
    assert np.abs(standardised.mean(axis=0)).max() < MAX_Z_SCORE / np.sqrt(draw_count)
    covariance_errors = np.cov(standardised.T) - np.eye(shape[1])
    assert np.abs(covariance_errors).max() < MAX_Z_SCORE * np.sqrt(2 / draw_count)


def test_whitened_evidence_matches_dense_normal_and_numeric_gradient():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(4, 9))
    previous = np.array([-1, 0, 1, 2, -1, 4, 5, 6, 7])
    point = np.r_[rng.normal(size=4), rng.uniform(1, 2, 9), rng.normal(size=9) * (previous >= 0)]

    def evaluate_evidence(point):
        parameters = point[:3], point[3], point[4:13], point[13:]
        return compute_whitened_log_evidence(*parameters, data, previous)

    whitened = point[4:13] * data - point[13:] * data[:, previous]
    covariance = whitened[:3].T * np.exp(2 * point[:3]) @ whitened[:3]
    covariance += np.exp(2 * point[3]) * np.eye(9)
    value, *gradients = evaluate_evidence(point)
    assert value == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(whitened[3]))
    numeric_gradient = optimize.approx_fprime(point, lambda point: evaluate_evidence(point)[0])
    np.testing.assert_allclose(np.hstack(gradients), numeric_gradient, rtol=1e-4, atol=1e-4)
