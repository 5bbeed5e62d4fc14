"""Joint draws: errors that outputs share cancel in their differences and ratios."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayes_cardio as bc
from bayes_cardio.surrogates.result import Coupling

INPUTS = dict.fromkeys("abc", (-1, 1))


def compute_pressures(x):
    shared = 80 + 8 * np.sin(2 * x.a + x.b) + 5 * abs(x.c + x.a / 2)
    return pd.DataFrame({"systolic": shared + 40 + abs(x.b + x.c / 2), "diastolic": shared})


@given(st.integers(0, 1000), st.integers(2, 9))
def test_coupling_reproduces_correlation_matrix(seed, row_count):
    errors = np.random.default_rng(seed).normal(size=(row_count, 5)) * [1, 2, 0, 4, 5]
    coupling = Coupling.from_errors(errors)
    assert coupling.outputs.tolist() == [0, 1, 3, 4]
    normalised = errors[:, coupling.outputs] / np.linalg.norm(errors[:, coupling.outputs], axis=0)
    root = coupling.mix_scores(np.eye(4))
    np.testing.assert_allclose(root.T @ root, normalised.T @ normalised, atol=1e-12)


@pytest.mark.parametrize("combine", [np.subtract, np.divide])
def test_functions_give_right_width_to_combined_outputs(combine):
    x_new = bc.design(INPUTS, 128, seed=99)
    expected = combine(*compute_pressures(x_new).to_numpy().T)
    log_ratios = []
    for seed in range(3):
        x = bc.design(INPUTS, 48, seed=seed)
        fit = bc.fit(x, compute_pressures(x), inputs=INPUTS)
        systolic, diastolic = np.moveaxis(fit.functions(96)(x_new).values, -1, 0)
        draws = combine(systolic, diastolic)
        width = np.sqrt(draws.var(axis=0).mean())
        log_ratios.append(np.log(width / np.sqrt(np.mean((draws.mean(axis=0) - expected) ** 2))))
        independent_draws = combine(systolic, diastolic[::-1])
        assert width < np.sqrt(independent_draws.var(axis=0).mean()) / 1.5
    assert abs(np.mean(log_ratios)) < np.log(2)


def test_functions_of_least_squares_match_multivariate_regression():
    rng = np.random.default_rng(0)
    x = bc.design(INPUTS, 200)
    noise = rng.multivariate_normal([0, 0], [[1, -1.8], [-1.8, 4]], len(x))
    fit = bc.fit(x, x[["a", "b"]].to_numpy() + noise, "ols", degree=1)
    draws = fit.functions(4000)([[0.3, 0.2, 0.1]]).values[:, 0]
    expected = np.corrcoef((fit.y - fit.predict(x).estimate.values).T)[0, 1]
    assert np.corrcoef(draws.T)[0, 1] == pytest.approx(
        expected, abs=5 * (1 - expected**2) / 4000**0.5
    )
    sd = fit.predict([[0.3, 0.2, 0.1]], noise=False).sd.values[0]
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=5 / 8000**0.5)
