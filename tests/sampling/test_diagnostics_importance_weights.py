import numpy as np
import pytest
from scipy import stats

from bayes_cardio.sampling.diagnostics import ImportanceWeights


def test_importance_weights_resample_to_target_and_flag_heavy_tail():
    draws = stats.norm.ppf((np.arange(4000) + 0.5) / 4000)

    def compute_weights(target):
        return ImportanceWeights.from_log_weights(target.logpdf(draws) - stats.norm.logpdf(draws))

    weights = compute_weights(stats.norm(0.3, 0.9))
    resampled = draws[weights.resample_indices(np.random.default_rng(0))]
    np.testing.assert_allclose([resampled.mean(), resampled.std()], [0.3, 0.9], atol=0.01)
    assert weights.is_reliable
    assert not compute_weights(stats.norm(0, 4)).is_reliable
    assert ImportanceWeights.from_log_weights(np.zeros(100)).relative_ess > 0.999


@pytest.mark.parametrize("finite_count", [1, 2, 5])
def test_importance_weights_stay_finite_with_few_nonzero_weights(finite_count):
    log_weights = np.r_[np.zeros(finite_count), np.full(150 - finite_count, -np.inf)]
    weights = ImportanceWeights.from_log_weights(log_weights)
    assert weights.relative_ess == pytest.approx(finite_count / 150, rel=0.5)
    assert not weights.is_reliable
