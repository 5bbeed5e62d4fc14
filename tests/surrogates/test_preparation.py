"""The selection of the degree by cross-validation."""

import numpy as np
import pytest

import bayes_cardio as bc
from benchmarks.problems import evaluate_corner_peak
from tests.assertions import expect_warnings
from tests.problems import compute_mean_scores


@pytest.mark.parametrize("method", ["ols", "rvm"])
@pytest.mark.parametrize("degree", [1, 4])
def test_degree_search_recovers_true_degree(method, degree):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (300, 2))
    y = x[:, 0] ** degree + x[:, 1] + rng.normal(0, 0.01, 300)
    assert degree <= bc.fit(x, y, method).basis.truncation.degree <= degree + 1


@pytest.mark.parametrize("method", ["ols", "rvm"])
def test_degree_search_does_not_overfit_skewed_inputs(method):
    errors = {"auto": [], 1: []}
    for seed in range(9):
        x = np.random.default_rng(seed).lognormal(0, 0.3, (1300, 2))
        y = np.tanh(4 * np.log(x[:, 0] / x[:, 1]))
        for degree, degree_errors in errors.items():
            fit = bc.fit(x[:300], y[:300], method, degree)
            degree_errors.append(compute_mean_scores(fit, x[300:], y[300:]).rmse)
    assert np.median(errors["auto"]) < 0.8 * np.median(errors[1])
    assert max(errors["auto"]) < 0.7  # a constant has a relative RMSE of 1


@pytest.mark.parametrize("function", [evaluate_corner_peak, lambda x: 1 / (1 + (x**2).sum(axis=1))])
def test_degree_search_cost_grows_linearly_with_rows(function, monkeypatch):
    """The RVM's time is cubic in its active terms, so operations are counted instead of timed."""
    maximise_evidence = bc.RVM.maximise_evidence
    operation_counts = []
    errors = []

    def count_operations(self, data):
        maxima = maximise_evidence(self, data)
        operation_counts[-1] += len(maxima[0].active_terms) ** 2 * data.term_count
        return maxima

    monkeypatch.setattr(bc.RVM, "maximise_evidence", count_operations)
    x = np.random.default_rng(0).uniform(size=(3560, 5))
    y = function(x)
    for row_count in (256, 2560):
        operation_counts.append(0)
        fit = bc.fit(x[:row_count], y[:row_count], "rvm")
        errors.append(compute_mean_scores(fit, x[2560:], y[2560:]).rmse)
    assert operation_counts[1] < 20 * operation_counts[0]
    assert errors[1] < errors[0] / 10


def test_degree_search_finds_interaction_among_many_inputs():
    x = np.random.default_rng(0).uniform(-1, 1, (400, 120))
    fit = bc.fit(x, x[:, 0] * x[:, 1], "rvm")
    assert abs(fit.coefficients.estimate[0]).idxmax() == "P1(x0)*P1(x1)"
    assert fit.noise_sd < 1e-4


@pytest.mark.parametrize(("method", "input_count", "degree"), [("ols", 120, 2), ("rvm", 40, 3)])
def test_degree_search_reports_skipped_degree(method, input_count, degree):
    x = np.random.default_rng(0).uniform(-1, 1, (300, input_count))
    with expect_warnings("degree_search_truncated") as findings:
        bc.fit(x, x[:, :degree].prod(axis=1), method)
    assert findings[0].values["degree"] == degree
