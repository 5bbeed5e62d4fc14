import numpy as np
from scipy import special

import bayes_cardio as bc


def test_legendre_terms_match_products_of_scipy_polynomials():
    x = np.random.default_rng(0).uniform([0, 10], [2, 30], (20, 2))
    basis = bc.Legendre.learn(x, ["a", "b"], 9, inputs=[(0, 2), (10, 30)])
    standardised = (x - [1, 20]) / [1, 10]
    degrees = basis.indices.astype(int)
    factors = special.eval_legendre(degrees, standardised[:, None]) * np.sqrt(2 * degrees + 1)
    np.testing.assert_allclose(basis.design(x), factors.prod(axis=-1), atol=1e-12)
    assert basis.terms[:6] == ("constant", "P1(a)", "P1(b)", "P2(a)", "P1(a)*P1(b)", "P2(b)")


def test_legendre_omits_constant_on_request():
    x = np.random.default_rng(0).normal(size=(9, 2))
    with_constant = bc.Legendre.learn(x, "ab", 3)
    without_constant = bc.Legendre.learn(x, "ab", 3, constant=False)
    np.testing.assert_array_equal(without_constant.design(x), with_constant.design(x)[:, 1:])
    assert without_constant.terms == with_constant.terms[1:]
