import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arviz_stats.base import array_stats

from bayes_cardio.sampling.diagnostics import compute_diagnostics, compute_worst_mixing
from bayes_cardio.surrogates.linear.posterior import SampledPosterior


@pytest.mark.parametrize("draw_count", [200, 201])
def test_diagnostics_match_arviz_with_ties(draw_count):
    rng = np.random.default_rng(0)
    shape = (4, draw_count, 6)
    random_walk = rng.normal(size=shape).cumsum(axis=1) / 9
    values = (random_walk + rng.normal(size=shape)).round(1)
    posterior = SampledPosterior(values[..., 1:], values[..., 0], {}, {"diverging": np.zeros(1)})
    diagnostics = compute_diagnostics(posterior)
    assert diagnostics["r_hat"] == pytest.approx(array_stats.rhat(values, 0, 1).max())
    assert diagnostics["ess"] == pytest.approx(array_stats.ess(values, 0, 1).min())


def test_worst_mixing_on_threads_leaves_warning_filters_unchanged():
    draws = np.random.default_rng(0).normal(size=(4, 4000, 3))
    compute_worst_mixing(draws)  # its first import adds filters
    expected = list(warnings.filters)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(compute_worst_mixing, [draws] * 40))
    assert warnings.filters == expected
