from math import factorial

import numpy as np
import pytest
from scipy import integrate, special, stats

import bayes_cardio as bc

DEGREES = np.arange(9)


def evaluate_basis(distribution, values, degree=8):
    x = np.reshape(values, (-1, 1))
    return bc.Legendre.learn(x, ["a"], degree, inputs=[distribution]).design(x)


def evaluate_hermite(z):
    return special.eval_hermitenorm(DEGREES, z[:, None]) / np.sqrt([*map(factorial, DEGREES)])


def test_polynomials_match_classical_families():
    z = np.linspace(-4, 4, 9)
    np.testing.assert_allclose(
        evaluate_basis(stats.norm(3, 2), 3 + 2 * z), evaluate_hermite(z), atol=1e-9
    )
    lognormal = evaluate_basis(stats.lognorm(0.5, 1, 3), 1 + 3 * np.exp(0.5 * z))
    np.testing.assert_allclose(lognormal, evaluate_hermite(z), atol=1e-9)
    laguerre = special.eval_laguerre(DEGREES, z[:, None] + 4) * (-1) ** DEGREES
    np.testing.assert_allclose(evaluate_basis(stats.expon(), z + 4), laguerre, atol=1e-6)


@pytest.mark.parametrize(
    ("distribution", "degree"),
    [
        (stats.beta(2, 5, 1, 3), 8),
        (stats.gamma(3, scale=1e-9), 6),
        (stats.weibull_min(1.5), 6),
        (stats.truncnorm(-1, 3), 8),
        (stats.loguniform(1, 100), 8),
        (stats.triang(0.3), 4),
        (stats.gumbel_r(), 4),
        (stats.cauchy(), 4),
        (stats.Normal(mu=1, sigma=2), 4),
    ],
)
def test_polynomials_are_orthonormal_under_continuous_distribution(distribution, degree):
    quantile = getattr(distribution, "ppf", None) or distribution.icdf
    basis = bc.Legendre.learn(np.full((1, 1), quantile(0.5)), ["a"], degree, inputs=[distribution])
    scores = np.linspace(-7.9, 7.9, 20_001)
    values = basis.design(quantile(special.ndtr(scores))[:, None])
    products = values[:, :, None] * values[:, None] * stats.norm.pdf(scores)[:, None, None]
    np.testing.assert_allclose(
        integrate.simpson(products, x=scores, axis=0), np.eye(degree + 1), atol=2e-3
    )


@pytest.mark.parametrize(
    ("distribution", "values", "term_count"),
    [
        (stats.bernoulli(0.2), [0, 1], 2),
        (stats.binom(4, 0.3, loc=2), range(2, 7), 5),
        (stats.poisson(3), range(26), 7),
        (stats.rv_discrete(values=([0.5, 2, 7], [0.2, 0.5, 0.3])), [0.5, 2, 7], 3),
    ],
)
def test_polynomials_are_orthonormal_under_discrete_distribution(distribution, values, term_count):
    columns = evaluate_basis(distribution, [*values], 6)
    gram = columns.T * distribution.pmf([*values]) @ columns
    np.testing.assert_allclose(gram, np.eye(term_count), atol=1e-4)


def test_contrasts_are_orthonormal_with_degree_one():
    codes = np.array([[7.0], [2], [5]])
    weights = np.array([0.5, 0.2, 0.3])
    basis = bc.Legendre.learn(codes, ["v"], 1, inputs=[bc.Categories([7, 2, 5], 10 * weights)])
    assert basis.terms == ("constant", "C(v=2)", "C(v=5)")
    columns = basis.design(codes)
    np.testing.assert_allclose(columns.T * weights @ columns, np.eye(3), atol=1e-12)


def test_family_cache_is_keyed_by_distribution_parameters():
    distributions = [stats.gamma(2), stats.gamma(2), stats.gamma(3), stats.gamma(2, scale=2)]
    basis = bc.Legendre.learn(np.ones((1, 4)), "abcd", 1, inputs=distributions)
    first, repeated, *_ = basis.families
    assert repeated.recurrence is first.recurrence
    assert [family.centre for family in basis.families] == pytest.approx([2, 2, 3, 4])
