import numpy as np
import pytest

from bayes_cardio.analysis.metrics import compute_covariance_distance


def test_covariance_distance_matches_closed_form_for_commuting_matrices():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    covariance = rotation * [0, 4, 9] @ rotation.T
    reference = rotation * [1, 1, 1] @ rotation.T
    expected = np.sqrt((1 + 1 + 4) / 3)
    assert compute_covariance_distance(covariance, reference) == pytest.approx(expected)
