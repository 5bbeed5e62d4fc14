import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from bayes_cardio.surrogates.gp.transforms import MIN_POWER, create_link

BOUNDS = st.sampled_from([(0, np.inf), (-np.inf, 3), (-1, 3)])
POWERS = st.floats(MIN_POWER, 1)
Y = np.linspace(0.2, 2.8, 7)


@given(POWERS)
def test_box_cox_matches_scipy(power):
    expected = special.boxcox(Y, power)
    np.testing.assert_allclose(create_link(0, np.inf).apply(Y, power), expected, atol=1e-12)


def test_aranda_ordaz_runs_from_logit_to_line():
    link = create_link(0, 3)
    np.testing.assert_allclose(link.apply(Y, MIN_POWER), special.logit(Y / 3), atol=1e-12)
    np.testing.assert_allclose(link.apply(Y, 1), 4 * Y / 3 - 2, atol=1e-12)


def test_box_cox_crosses_its_bound_at_power_one():
    np.testing.assert_allclose(create_link(0, np.inf).invert(-Y - 1, 1), -Y)


@given(BOUNDS, POWERS)
def test_link_inverse_and_slope_agree(bounds, power):
    link = create_link(*bounds, unit=2)
    w = link.apply(Y, power)
    np.testing.assert_allclose(link.invert(w, power), Y)
    slope = (link.invert(w + 1e-6, power) - link.invert(w - 1e-6, power)) / 2e-6
    np.testing.assert_allclose(link.direction * link.compute_slope(Y, power), slope, rtol=1e-5)


@given(BOUNDS, POWERS)
def test_mean_offset_matches_quadrature(bounds, power):
    link = create_link(*bounds)
    w = link.apply(np.array([1.7]), power)
    sd = 0.05
    nodes, weights = special.roots_hermitenorm(9)
    mean = weights @ link.invert(w + sd * nodes, power) * stats.norm.pdf(0)
    offset = link.compute_mean_offset(w, np.array([sd]), power)
    assert offset == pytest.approx(link.apply(mean, power) - w, abs=sd**4)
