import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

import bayes_cardio as bc
from tests.assertions import expect_error

INPUTS = {"R": (1e3, 2e3), "C": (1e-4, 3e-4)}
TIME = np.linspace(0, 0.3, 8)
X = bc.design(INPUTS, 64)


def simulate_decay(x):
    return np.exp(-TIME / (x.R * x.C).to_numpy()[:, None])


MODELS = {
    "fit": lambda: bc.fit(X, simulate_decay(X), inputs=INPUTS),
    "emulator": lambda: bc.emulate(X, simulate_decay(X), inputs=INPUTS),
    "simulator": lambda: bc.Simulator(simulate_decay, vectorised=True),
}


@pytest.mark.parametrize("kind", MODELS)
def test_pymc_node_matches_closed_form_value_and_gradient(kind):
    resistance = pt.dvector()
    capacitance = pt.dscalar()
    node = bc.pymc_node(MODELS[kind](), {"C": capacitance, "R": resistance})
    evaluate_node = pytensor.function(
        [resistance, capacitance],
        [node, pt.grad(node[:, -1].sum(), resistance)],
        mode="FAST_COMPILE",
    )
    resistances = np.array([1200.0, 1700.0])
    values, gradient = evaluate_node(resistances, 2e-4)
    expected = np.exp(-TIME / (resistances[:, None] * 2e-4))
    np.testing.assert_allclose(values, expected, atol=1e-3)
    np.testing.assert_allclose(gradient, expected[:, -1] * 0.3 / (resistances**2 * 2e-4), rtol=0.01)


def test_pymc_node_supports_sampling():
    x = bc.design({"a": (-4, 4)}, 16)
    with pm.Model():
        node = bc.pymc_node(bc.fit(x, 2 * x.a, "ols", 1), [pm.Normal("a")])
        pm.Normal("y", node, 1, observed=[1.0])
        draws = pm.sample(300, tune=100, chains=2, random_seed=0, progressbar=False).posterior.a
    # At least a tenth of the draws are effective.
    assert abs(draws.mean() - 0.4) < stats.norm.isf(1e-6) * np.sqrt(0.2 / 60)
    assert 0.3 < draws.std() < 0.6


@pytest.mark.parametrize(
    ("x", "names"),
    [({"R": 1.0}, ["'C'"]), ({"r": 1.0}, ["'r'"]), (np.ones(3), [3, "'R'", "'C'"])],
)
def test_pymc_node_rejects_invalid_inputs(x, names):
    with expect_error(*names):
        bc.pymc_node(bc.fit(X, X.R, "ols", 1), x)
