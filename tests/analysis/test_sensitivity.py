from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bayes_cardio as bc
from bayes_cardio.analysis.sensitivity import Decomposition, add_held_out_error
from bayes_cardio.distributions.marginals import Interval
from benchmarks.calibration import FIRST_ORDER_INDICES, TOTAL_INDICES
from benchmarks.problems import ISHIGAMI_BOUNDS, evaluate_ishigami, load_aorta
from tests.assertions import expect_error, expect_warnings
from tests.problems import MAX_Z_SCORE, create_quadratic_data

parametrize_methods = pytest.mark.parametrize("method", ["ols", "rvm", "nuts"])


@given(st.integers(0, 1000), st.sampled_from(["sobol", "lhs"]))
def test_sobol_recovers_ishigami_indices_from_150_runs(seed, kind):
    x = bc.design(ISHIGAMI_BOUNDS, 150, kind, seed)
    fit = bc.fit(x, evaluate_ishigami(x.to_numpy()), inputs=ISHIGAMI_BOUNDS)
    indices = bc.sobol(fit, groups={"ends": ["x0", "x2"]}).squeeze()
    np.testing.assert_allclose(
        [indices["first"], indices.total], [FIRST_ORDER_INDICES, TOTAL_INDICES], atol=0.002
    )
    np.testing.assert_allclose(
        [indices.group_first, indices.group_total], TOTAL_INDICES[0], atol=0.002
    )
    np.testing.assert_allclose([indices.output_mean, indices.output_variance], [3.5, 13.8446], 1e-3)
    assert f"x0: {Interval(-np.pi, np.pi)}" in indices.attrs["distribution"]


@parametrize_methods
def test_sobol_intervals_cover_exact_indices(method):
    x, y = create_quadratic_data(200)
    noise = y - bc.fit(x, y, "ols", 2).predict(x).estimate.values
    # With a third of its random effect on the coefficients, no seed's noise reaches the bounds.
    _, noise_free_y = create_quadratic_data(200, noise_sd=0)
    fit = bc.fit(x, (2 * (noise_free_y + noise) + y) / 3, method, 2, inputs=[(-1, 1)] * 2)
    indices = bc.sobol(fit, prob=0.999).sel(output="y0", input="x0")
    # 1 + 2a - ab has the variances 4/3 and 1/9.
    assert indices.first_lower < 12 / 13 < indices.first_upper < indices.first_lower + 0.1


@parametrize_methods
def test_sobol_rejects_output_with_only_rounding_noise(method):
    x, y = create_quadratic_data()
    y[:, 1] = 1 + 1e-13 * np.random.default_rng(0).normal(size=len(x))
    fit = bc.fit(x, y, method, 2)
    with expect_error("'y1'", "variance"):
        bc.sobol(fit)
    assert bc.sobol(fit, outputs=["y0"]).sizes["output"] == 1


@pytest.mark.usefixtures("shared")
def test_sobol_rejects_dependent_aortic_pressures():
    problem = load_aorta(1, 0)
    with expect_error("dependent", "inputs="):
        bc.sobol(bc.fit(problem.x, problem.y, degree=1))


def create_saltelli_design(row_count, input_count, kind):
    a, b = np.hsplit(bc.design([(0, 1)] * 2 * input_count, row_count, kind).to_numpy(), 2)
    hybrids = [np.where(mask, b, a) for mask in np.eye(input_count)]
    return np.vstack([a, b, *hybrids])


@pytest.mark.parametrize(
    "x",
    [
        *(
            bc.design([(0, 1)] * input_count, row_count).to_numpy()
            for input_count, row_count in ((8, 64), (15, 128), (30, 256), (20, 99))
        ),
        *(
            create_saltelli_design(row_count, input_count, kind)
            for row_count, input_count in ((32, 5), (64, 8))
            for kind in ("sobol", "lhs")
        ),
    ],
    ids=lambda x: str(x.shape),
)
def test_sobol_accepts_sobol_and_saltelli_designs(x):
    indices = bc.sobol(bc.fit(x, x[:, 0] + 2 * x[:, 1], degree=1))
    variances = np.array([1, 4]) * x[:, :2].var(axis=0)
    np.testing.assert_allclose(indices["first"][0, :2], variances / variances.sum(), atol=1e-4)


@pytest.mark.parametrize("correlation", [0.4, -0.4, 0.9])
def test_sobol_flags_correlated_rows_unless_inputs_are_passed(correlation):
    x = bc.design([stats.norm()] * 3, 100).to_numpy(copy=True)
    x[:, 1] = correlation * x[:, 0] + (1 - correlation**2) ** 0.5 * x[:, 1]
    undeclared_fit = bc.fit(x, x.sum(axis=1))
    if correlation == 0.9:
        expectation = expect_error("dependent", "'x0'", "'x1'")
    else:
        expectation = expect_warnings("pairwise_dependence")
    with expectation:
        bc.sobol(undeclared_fit)
    declared = [stats.norm()] * 3
    declared_fit = bc.fit(x, x.sum(axis=1), inputs=declared)
    with expect_warnings("declared_inputs_dependent") if correlation == 0.9 else nullcontext():
        declared_indices = bc.sobol(declared_fit)
    for indices in (declared_indices, bc.sobol(undeclared_fit, inputs=declared)):
        np.testing.assert_allclose(indices["first"], 1 / 3, atol=1e-4)


@pytest.mark.parametrize(("method", "degree"), [("ols", 2), ("rvm", 2), ("auto", "auto")])
def test_sobol_intervals_allow_for_unresolved_variance(method, degree):
    x = bc.design(ISHIGAMI_BOUNDS, 300 if degree == 2 else 25)
    fit = bc.fit(x, evaluate_ishigami(x.to_numpy()), method, degree, inputs=ISHIGAMI_BOUNDS)
    indices = bc.sobol(fit, prob=0.99).squeeze()
    assert abs(indices.total - TOTAL_INDICES).max() > 0.1
    assert ((indices.total_lower <= TOTAL_INDICES) & (indices.total_upper >= TOTAL_INDICES)).all()
    assert indices.output_variance_lower < 13.8446 < indices.output_variance_upper


def test_sobol_intervals_stay_narrow_under_white_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (20_000, 2))
    indices = bc.sobol(bc.fit(x, rng.normal(x @ [1, 2], 0.5), "ols", 1)).squeeze()
    # The noise is a seventh of the variance; residuals covary by sampling error.
    max_width = 0.02 + MAX_Z_SCORE * 2 * 0.15 / 1500**0.5
    assert (indices.total_upper - indices.total_lower < max_width).all()


@pytest.mark.parametrize("simulator", [len, bc.Simulator(len)])
def test_sobol_rejects_simulator_with_remedy(simulator):
    with expect_error(type(simulator).__name__, "bc.emulate"):
        bc.sobol(simulator, inputs={"a": (0, 1)})


def test_sobol_intervals_of_default_cover_truth_despite_poor_fit():
    """From 30 runs the error is over half the SD. The GP's draws alone cover half of these."""
    coverages = []
    for seed in range(8):
        x = bc.design(ISHIGAMI_BOUNDS, 30, seed=seed)
        fit = bc.fit(x, evaluate_ishigami(x.to_numpy()), inputs=ISHIGAMI_BOUNDS)
        indices = bc.sobol(fit).squeeze()
        is_covered = (indices.total_lower <= TOTAL_INDICES) & (indices.total_upper >= TOTAL_INDICES)
        coverages.append(is_covered.mean().item())
    assert np.mean(coverages) >= 0.9 - 3 * np.sqrt(0.09 / (3 * len(coverages)))


@pytest.mark.parametrize("own_sd", [0.0, 0.06, 0.2])
def test_add_held_out_error_raises_spread_to_larger_of_both(own_sd):
    rng = np.random.default_rng(0)
    draw_count = 4000
    variance = rng.normal(1, own_sd, draw_count)
    partial_variance = variance[:, None] * [0, 0.5, 1]
    decomposition = Decomposition(np.zeros(draw_count), variance, *[partial_variance] * 2)
    widened = add_held_out_error(decomposition, 0.1, rng)
    tolerance = MAX_Z_SCORE / np.sqrt(2 * draw_count)
    assert widened.variance.std() == pytest.approx(max(own_sd, 0.1), rel=tolerance)
    shares = widened.total / widened.variance[:, None]
    np.testing.assert_allclose(shares.std(axis=0), [0, 0.05, 0], rtol=tolerance, atol=1e-12)
