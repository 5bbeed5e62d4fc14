import numpy as np
import pytest

from bayes_cardio.surrogates.curves.regressors import (
    NeuralNetwork,
    ProjectedLoss,
    train_with_early_stopping,
)

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3))
SIGNAL = np.sin(2 * X[:, :2])
NETWORK = NeuralNetwork.create_random(3, 4, RNG)
IS_HELD_OUT = np.arange(200) < 50


def test_loss_gradient_matches_finite_differences():
    loss = ProjectedLoss(X, SIGNAL, NETWORK.widths)
    _, gradient = loss(NETWORK.weights)
    for indices in np.array_split(np.arange(len(gradient)), 12):
        direction = np.zeros_like(gradient)
        direction[indices] = gradient[indices] / np.linalg.norm(gradient[indices])
        forward, backward = (loss(NETWORK.weights + step * direction)[0] for step in (5e-3, -5e-3))
        assert (forward - backward) / 1e-2 == pytest.approx(gradient @ direction, rel=0.02)


def test_early_stopping_continues_on_signal_and_stops_on_noise():
    noise = np.random.default_rng(1).normal(size=(200, 2))
    assert train_with_early_stopping(NETWORK, X, SIGNAL, IS_HELD_OUT, 200)[1] >= 160
    assert train_with_early_stopping(NETWORK, X, noise, IS_HELD_OUT, 200)[1] <= 60
