import re
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayes_cardio as bc
from bayes_cardio.surrogates.basis.legendre import Factors, Truncation
from tests.assertions import expect_error


@given(
    st.lists(st.integers(0, 7), min_size=1, max_size=4),
    st.integers(0, 6),
    st.sampled_from([0.4, 0.75, 1.0]),
    st.integers(1, 4),
)
def test_truncation_matches_brute_force(max_orders, degree, q_norm, interaction):
    expected = {
        tuple((i, d) for i, d in enumerate(index) if d)
        for index in product(*(range(max_order + 1) for max_order in max_orders))
        if sum(d**q_norm for d in index) <= degree**q_norm + 1e-9
        and np.count_nonzero(index) <= interaction
    }
    truncation = Truncation(degree, q_norm, interaction)
    factors = Factors(tuple(max_orders))
    assert sorted(truncation.list_terms(factors)) == sorted(expected)
    assert truncation.count_terms(factors) == len(expected)


@pytest.mark.parametrize(("q_norm", "count"), [(1.0, "30,045,015"), (0.9, "20,000")])
def test_truncation_rejects_excess_terms_with_count(q_norm, count):
    x = np.random.default_rng(0).normal(size=(50, 20))
    with expect_error("q_norm") as raised:
        bc.fit(x, x[:, 0], degree=10, q_norm=q_norm)
    # The count and the limit. If counting stops at the limit, that is the only number.
    assert set(re.findall(r"\d+(?:,\d{3})+", str(raised.value))) == {count, "20,000"}
