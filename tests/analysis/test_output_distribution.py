import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bayes_cardio.analysis.output_distribution import KnotEstimator, QuantileMap

PROBABILITIES = np.linspace(0.001, 0.999, 200)
ROW_COUNT = 4096
COMMON_ROW_COUNT = 512
SHAPES = {
    "smooth": np.exp,
    "jump": lambda z: z + 10 * (z > 2),
    "atom": lambda z: np.maximum(z, 0),
    "integer": np.round,
}


def create_maps(estimates, draws):
    """Return the `QuantileMap` of `estimates`, and the map of `draws` at their first rows."""
    estimator = KnotEstimator(estimates[: len(draws), None], 128)
    nominal_probabilities = estimator.ranks / (len(draws) - 1)
    quantile_map = QuantileMap.from_knots(
        np.sort(estimates), estimator.knots[0], nominal_probabilities
    )
    return quantile_map, quantile_map.extend_maps(estimator.map_knots(draws[None, :, None])[:, 0])


@given(st.sampled_from(list(SHAPES)), st.floats(-5, 5), st.integers(0, 1000))
def test_quantile_map_reproduces_shifted_sample(shape, shift, seed):
    values = SHAPES[shape](np.random.default_rng(seed).normal(size=ROW_COUNT))
    quantile_map, mapped = create_maps(values, values[:COMMON_ROW_COUNT] + shift)
    quantiles = quantile_map.compute_quantiles(mapped, PROBABILITIES)[0]
    np.testing.assert_allclose(quantiles, np.quantile(values, PROBABILITIES) + shift, atol=1e-9)
    thresholds = np.array([-99, -0.3, 0.7, 5.1, 999])
    exceedance = quantile_map.compute_exceedance(mapped, thresholds + shift)[0]
    np.testing.assert_allclose(exceedance, (values[:, None] > thresholds).mean(axis=0), atol=1e-9)


@given(st.sampled_from(list(SHAPES)), st.sampled_from(list(SHAPES)), st.integers(0, 1000))
def test_quantile_map_exceedance_inverts_quantiles(estimate_shape, draw_shape, seed):
    scores, errors = np.random.default_rng(seed).normal(size=(2, ROW_COUNT))
    draws = SHAPES[draw_shape](scores + 0.2 * errors)[:COMMON_ROW_COUNT]
    quantile_map, mapped = create_maps(SHAPES[estimate_shape](scores), draws)
    quantiles = quantile_map.compute_quantiles(mapped, PROBABILITIES)[0]
    assert (np.diff(quantiles) >= -1e-9).all()
    above, below = (
        quantile_map.compute_exceedance(mapped, quantiles + offset)[0] for offset in (1e-9, -1e-9)
    )
    assert (above <= 1 - PROBABILITIES + 2 / ROW_COUNT).all()
    assert (below >= 1 - PROBABILITIES - 2 / ROW_COUNT).all()
