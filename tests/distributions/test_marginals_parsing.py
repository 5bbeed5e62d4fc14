import numpy as np
import pytest
from scipy import stats

import bayes_cardio as bc
from bayes_cardio.distributions.marginals import parse_distribution
from tests.assertions import expect_error


@pytest.mark.parametrize(
    ("inputs", "names"),
    [
        ([(1, 0)], ["'x0'", "(1, 0)"]),
        ([(0, np.inf)], ["'x0'", "(0, inf)"]),
        ([(0, 0.5)], ["'x0'", "[0, 0.5]"]),
        ([stats.zipf(1.5)], ["'x0'", "100,000"]),
        ([stats.norm(0, -1)], ["'x0'", "parameters"]),
        ([stats.gamma], ["'x0'", "parameters"]),
        (["wide"], ["'x0'", "'wide'"]),
        ([(0, 1), (0, 1)], ["inputs", 1]),
        ({"b": (0, 1)}, ["inputs", "'b'", "'x0'"]),
    ],
)
def test_fit_rejects_invalid_input_description(inputs, names):
    x = np.linspace(0, 1, 9)
    with expect_error(*names):
        bc.fit(x, x, inputs=inputs)


@pytest.mark.parametrize("uniform", [stats.uniform(-1, 2), stats.Uniform(a=-1, b=1)])
def test_uniform_distribution_equals_bounds(uniform):
    x = np.linspace(-1, 1, 40)
    predicted = bc.fit(x, 3 * x, inputs=[uniform]).predict([5])
    expected = bc.fit(x, 3 * x, inputs=[(-1, 1)]).predict([5])
    assert predicted.identical(expected)
    assert predicted.estimate.item() == pytest.approx(15)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("truncnorm(0, inf)", stats.halfnorm()),
        ("truncnorm(-np.inf, 0, scale=1/2)", stats.truncnorm(-40, 0, scale=0.5)),
        ("randint(0, 10**4)", stats.randint(0, 10_000)),
    ],
)
def test_design_follows_distribution_from_text(text, expected):
    x = bc.design({"a": parse_distribution(text)}, 256).a
    assert stats.kstest(x, expected.cdf).statistic < 2 / 256
    assert (x.dtype.kind == "i") == text.startswith("randint")


@pytest.mark.parametrize(
    "description",
    [stats.multivariate_normal([0, 0]), stats.ecdf([1, 2, 3]), stats.multivariate_t()],
)
def test_design_rejects_object_without_quantile_function(description):
    with expect_error("'a'", type(description).__name__, "quantile"):
        bc.design({"a": description}, 8)


def test_design_accepts_truncated_and_shifted_distribution():
    distribution = stats.truncate(2 * stats.Normal() + 5, 4, 9)
    x = bc.design({"a": distribution}, 256)
    expected = stats.truncnorm(-0.5, 2, 5, 2)
    assert stats.kstest(x["a"], expected.cdf).statistic < 2 / 256  # one row in each stratum
