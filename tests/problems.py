"""Small problems that the tests share. They have one size, so NUTS compiles once for each prior."""

from pathlib import Path

import numpy as np

from bayes_cardio.analysis.metrics import average_scores, score_rows
from bayes_cardio.surrogates.linear.compression import compress_regression

TABLES_DIRECTORY = Path(__file__).parent / "fixtures" / "tables"
# In standard errors. A Monte Carlo comparison fails by chance less than once in a million.
MAX_Z_SCORE = 5


def create_quadratic_data(row_count=60, noise_sd=0.1, seed=0):
    """Return two inputs and two outputs, which degree 2 (six terms) describes exactly."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (row_count, 2))
    a, b = x.T
    y = np.column_stack([1 + 2 * a - a * b, 3 * b**2 - a])
    return x, y + rng.normal(0, noise_sd, y.shape)


def compute_mean_scores(fit, x, y):
    """Return the `rmse`, `coverage` and other scores of a fit, as means over its outputs."""
    return score_outputs(fit, x, y).to_pandas().mean()


def score_outputs(fit, x, y):
    """Return the scores of `bc.compare` for each output, without its slow diagnostics."""
    return average_scores(score_rows(fit, x, y, prob=0.9))


def compress_design(design, y):
    """Return the centred, unscaled regression on a design whose first column is the constant."""
    degrees = np.ones(design.shape[1], dtype=int)
    return compress_regression(np.column_stack([design, y]), len(y), 1, True, degrees)


def project_out_constant(matrix):
    """Return coordinates in the subspace orthogonal to the constant, with one row fewer."""
    return np.linalg.svd(np.ones((len(matrix), 1)))[0][:, 1:].T @ matrix


def assert_same_mean(draws, expected, expected_error=0.0):
    """Assert that `draws`, (chain, draw, ...), have the mean `expected` to Monte Carlo error."""
    error = np.hypot(compute_monte_carlo_error(draws), expected_error)
    assert np.all(np.abs(draws.mean(axis=(0, 1)) - expected) <= MAX_Z_SCORE * error + 1e-12)


def compute_monte_carlo_error(draws):
    """Return the Monte Carlo standard error of the mean of `draws`, (chain, draw, ...)."""
    from arviz_stats.base import array_stats

    return np.nan_to_num(array_stats.mcse(np.asarray(draws), chain_axis=0, draw_axis=1))
