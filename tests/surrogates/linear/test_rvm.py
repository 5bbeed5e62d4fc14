from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayes_cardio as bc
from bayes_cardio.surrogates.linear import rvm
from bayes_cardio.surrogates.linear.compression import NOISE_FLOOR
from bayes_cardio.surrogates.linear.rvm_updates import MIN_GAIN
from benchmarks.problems import PROBLEMS, load_aorta
from tests.assertions import expect_warnings
from tests.problems import (
    compress_design,
    compute_mean_scores,
    create_quadratic_data,
    project_out_constant,
)
from tests.surrogates.support import expect_interruption


def create_collinear_problem(seed, row_count, term_count):
    rng = np.random.default_rng(seed)
    columns = rng.normal(size=(row_count, term_count)) + 2 * rng.normal(size=(row_count, 1))
    y = columns[:, :3] @ [1, -0.5, 0.2] + rng.normal(0, 0.3, row_count)
    return np.column_stack([np.ones(row_count), columns]), y


@given(st.integers(0, 1000), st.sampled_from([(40, 8), (25, 40)]), st.sampled_from([None, 2.0]))
def test_rvm_reaches_coordinatewise_maximum(seed, shape, term_cost):
    design, y = create_collinear_problem(seed, *shape)
    method = bc.RVM(term_cost)
    (maximum,) = method.maximise_evidence(compress_design(design, y))
    columns = project_out_constant(design[:, 1:])
    target = project_out_constant(y)
    costs = np.r_[0, method.costs(np.zeros(shape[1], dtype=int))[0].cumsum()]

    def compute_objective(variances):
        """Return the dense log evidence, at the optimal noise, less the active terms' cost.

        `variances` has the shape (..., term).
        """
        covariance = np.eye(len(target)) + columns * variances[..., None, :] @ columns.T
        rss = np.linalg.solve(covariance, target) @ target + len(target) * NOISE_FLOOR**2
        evidence = -0.5 * (len(target) * np.log(rss) + np.linalg.slogdet(covariance)[1])
        return evidence - costs[np.count_nonzero(variances, axis=-1)]

    variances = np.zeros(shape[1])
    variances[maximum.active_terms] = 1 / maximum.precision
    assert compute_objective(variances) == pytest.approx(maximum.objective)
    candidates = np.r_[0, np.geomspace(1e-4, 1e3, 29)][:, None]
    for term in range(shape[1]):
        trial_variances = np.where(np.arange(shape[1]) == term, candidates, variances)
        assert compute_objective(trial_variances).max() <= maximum.objective + 1.01 * MIN_GAIN


@pytest.mark.parametrize("term_cost", [None, 0])
def test_rvm_posterior_matches_dense_formulas(term_cost):
    design, y = create_collinear_problem(0, 50, 12)
    data = compress_design(design, y)
    method = bc.RVM(term_cost)
    (maximum,) = method.maximise_evidence(data)
    (posterior,) = method.solve(data)
    active_columns = design[:, posterior.active_terms]
    covariance = np.linalg.inv(
        active_columns.T @ active_columns + np.diag(np.r_[0, maximum.precision])
    )
    np.testing.assert_allclose(posterior.active_mean, covariance @ active_columns.T @ y)
    np.testing.assert_allclose(
        posterior.compute_active_covariance(), maximum.noise_sd**2 * covariance
    )


def test_textbook_rvm_noise_satisfies_tipping_update():
    design, y = create_collinear_problem(1, 80, 12)
    (maximum,) = bc.RVM(term_cost=0).maximise_evidence(compress_design(design, y))
    residual = (
        project_out_constant(y)
        - project_out_constant(design[:, 1:])[:, maximum.active_terms] @ maximum.mean
    )
    term_dof = 1 - maximum.precision * np.square(maximum.factor).sum(axis=1)
    expected = residual @ residual / (len(y) - 1 - term_dof.sum())
    assert maximum.noise_sd**2 == pytest.approx(expected, rel=0.01)


def test_rvm_recovers_noise_when_terms_outnumber_rows():
    problem = PROBLEMS["sparse 1,000 × 1,820"](0)
    fit = bc.fit(problem.x, problem.y, degree=4)
    predicted = fit.predict(problem.x_test)
    assert fit.kept.sum() < 60
    assert fit.noise_sd.item() / problem.y.std() == pytest.approx(0.05, rel=0.25)
    assert 0.85 < problem.compute_coverage(predicted.lower.values, predicted.upper.values) < 0.95


def test_widen_noise_corrects_selection_bias():
    coverage = {True: [], False: []}
    for seed, widen_noise in product(range(12), coverage):
        problem = PROBLEMS["borehole 100 × 495"](seed)
        method = bc.RVM(widen_noise=widen_noise)
        fit = bc.fit(problem.x, problem.y, method, 4, inputs=problem.inputs)
        coverage[widen_noise].append(
            compute_mean_scores(fit, problem.x_test, problem.y_test).coverage
        )
    assert np.mean(coverage[False]) < 0.75 < 0.8 < np.mean(coverage[True]) < 0.95


@pytest.mark.usefixtures("shared")
def test_rvm_search_handles_collinear_pressures():
    problem = load_aorta(1, 0)
    fits = {method: bc.fit(problem.x, problem.y, method, 1) for method in ("ols", "rvm")}
    error = bc.compare(fits, problem.x_test, problem.y_test).rmse
    assert (error.sel(fit="rvm") < 1.15 * error.sel(fit="ols")).all()


def test_rvm_warns_at_step_limit():
    design, y = create_collinear_problem(0, 50, 12)
    with expect_warnings("rvm_step_limit") as findings:
        bc.fit(design[:, 1:], y, bc.RVM(max_steps=1), 2)
    assert findings[0].values["max_steps"] == 1


def test_rvm_stops_on_keyboard_interrupt_inside_compiled_search(monkeypatch):
    bc.fit(*create_quadratic_data(), "rvm", 2)  # compiles
    x, y = np.hsplit(np.random.default_rng(0).normal(size=(2000, 81)), [80])
    with expect_interruption(rvm, "_find_maximum", monkeypatch):
        bc.fit(x, y, bc.RVM(term_cost=0), 2)
