import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bayes_cardio.analysis.inputs import find_dependence


@given(st.integers(0, 1000))
def test_find_dependence_separates_dependent_from_independent_designs(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (200, 12))
    names = list("abcdefghijkl")
    for independent in (x, x[:15], np.repeat(x[:20], 5, axis=0), x.round()):
        dependence = find_dependence(independent, names)
        assert dependence is None or not dependence.is_conclusive
    assert find_dependence(np.column_stack([x[:, 0], x[:, 0] ** 2]), names).is_conclusive
    assert find_dependence(x - x.mean(axis=1, keepdims=True), names).is_conclusive


def test_find_dependence_keeps_false_positive_rate():
    designs = np.random.default_rng(0).normal(size=(400, 100, 3))
    detection_count = sum(find_dependence(x, "abc") is not None for x in designs)
    assert detection_count <= stats.binom(400, 0.01).isf(1e-6)
