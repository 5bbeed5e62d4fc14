"""`sobol` recovers the exact indices of polynomials, over random distributions and designs."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import bayes_cardio as bc
from bayes_cardio.distributions.marginals import Discrete, Interval
from tests.assertions import expect_error, expect_warnings

DISTRIBUTIONS = [
    stats.uniform(2, 3),
    stats.norm(1, 2),
    stats.gamma(2),
    stats.beta(2, 5),
    stats.lognorm(0.25),
    stats.gumbel_r(),
    stats.laplace(),
    stats.bernoulli(0.3),
    stats.binom(5, 0.4),
    stats.poisson(4),
]


def create_design(kind, distributions, rng):
    if kind in ("sobol", "lhs"):
        return bc.design(distributions, 128, kind, int(rng.integers(1000))).to_numpy()
    if kind == "grid":
        levels = (
            np.unique(distribution.ppf(np.linspace(0.01, 0.99, 6)))
            for distribution in distributions
        )
        return np.array([*product(*levels)])
    columns = [distribution.rvs(100, random_state=rng) for distribution in distributions]
    x = np.column_stack(columns).astype(float)
    return np.tile(x, (3, 1)) if kind == "replicated" else x


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(DISTRIBUTIONS), min_size=3, max_size=3),
    st.sampled_from(["sobol", "lhs", "random", "grid", "replicated"]),
    st.sampled_from(["ols", "rvm"]),
    st.integers(0, 1000),
)
def test_sobol_recovers_variance_and_indices_of_polynomial(distributions, kind, method, seed):
    rng = np.random.default_rng(seed)
    x = create_design(kind, distributions, rng)
    means = [distribution.mean() for distribution in distributions]
    sds = [distribution.std() for distribution in distributions]
    a, b, c = ((x - means) / sds).T
    slopes = rng.uniform(0.5, 2, 5) * rng.choice([-1, 1], 5)
    y = slopes[0] * a + slopes[1] * b + slopes[2] * a * b + slopes[3] * c + slopes[4] * c**2

    skew, excess_kurtosis = distributions[2].stats("sk")
    c_variance = (
        slopes[3] ** 2 + 2 * slopes[3] * slopes[4] * skew + slopes[4] ** 2 * (excess_kurtosis + 2)
    )
    first = np.array([slopes[0] ** 2, slopes[1] ** 2, c_variance])
    interaction = slopes[2] ** 2 * np.array([1, 1, 0])
    variance = first.sum() + slopes[2] ** 2

    indices = bc.sobol(bc.fit(x, y, method, inputs=distributions)).squeeze("output")
    # A lognormal input has polynomials of its logarithm, of which no finite number is exact.
    # Known to exceed this tolerance, with a variance 5.6% too low: lognormal, Bernoulli and
    # binomial inputs with kind="random", method="ols" and seed=52.
    tolerance = 0.03 if DISTRIBUTIONS[4] in distributions else 1e-3
    assert indices.output_variance.item() == pytest.approx(variance, rel=tolerance)
    np.testing.assert_allclose(indices["first"], first / variance, atol=tolerance)
    np.testing.assert_allclose(indices.total, (first + interaction) / variance, atol=tolerance)


@pytest.mark.parametrize("method", ["ols", "rvm"])
def test_sobol_treats_undeclared_binary_input_as_discrete(method):
    x = pd.DataFrame({"on": np.arange(128) // 64, "u": np.tile((np.arange(64) + 0.5) / 64, 2)})
    indices = bc.sobol(bc.fit(x, 2 * x.on + 12**0.5 * x.u, method))
    np.testing.assert_allclose(indices["first"], 0.5, atol=1e-3)
    assert f"on: {Discrete.from_samples(x.on.to_numpy(float))}" in indices.attrs["distribution"]


@pytest.mark.parametrize("distribution", [stats.norm(), stats.expon()])
def test_sobol_uses_training_rows_for_undeclared_input(distribution):
    x = bc.design({"a": distribution, "b": (0, 12**0.5)}, 1024)
    np.testing.assert_allclose(bc.sobol(bc.fit(x, x.a + x.b))["first"], 0.5, atol=0.01)


@pytest.mark.parametrize("codes", [[1, 2, 3, 4], [3, 1, 4, 2], [10, 35, 20, 70], list("wxyz")])
def test_sobol_is_invariant_to_category_codes(codes):
    valve = np.arange(128) // 32
    u = np.tile(np.linspace(0, 1, 32), 4)
    effect = np.array([0, 3, 1, 2.5])
    y = effect[valve] * (1 + u) + 2 * u
    indices = bc.sobol(bc.fit(pd.DataFrame({"valve": np.array(codes)[valve], "u": u}), y))
    main_effect_variances = np.array([effect.var() * 1.5**2, (effect.mean() + 2) ** 2 * u.var()])
    np.testing.assert_allclose(indices["first"][0], main_effect_variances / y.var(), atol=1e-4)


def test_sobol_accepts_other_distributions():
    inputs = {"a": (-4, 4), "b": (-4, 4), "valve": bc.Categories(["old", "new"])}
    x = bc.design(inputs, 64)
    fit = bc.fit(x, x.a + x.a * x.b + 2 * (x.valve == "new"), inputs=inputs)
    other_inputs = {
        "a": stats.norm(1, 0.5),
        "b": (0, 3),
        "valve": bc.Categories(["new", "old"], [1, 9]),
    }
    indices = bc.sobol(fit, inputs=other_inputs).squeeze("output")
    first = np.array([0.25 * 2.5**2, 0.75, 4 * 0.09])
    assert indices.output_mean.item() == pytest.approx(2.5 + 0.2, rel=1e-4)
    np.testing.assert_allclose(indices["first"], first / (first.sum() + 0.25 * 0.75), atol=1e-4)
    assert f"a: norm(1, 0.5); b: {Interval(0, 3)}" in indices.attrs["distribution"]
    with expect_warnings("distribution_not_covered") as findings:
        bc.sobol(fit, inputs={"a": (0, 40)})
    assert [finding.values["input"] for finding in findings] == ["a"]
    with expect_error("valve", "old", "new", Interval(0, 1)):
        bc.sobol(fit, inputs={"valve": (0, 1)})
