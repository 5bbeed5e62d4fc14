import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bayes_cardio as bc
from bayes_cardio.distributions.designs import Levels
from bayes_cardio.surrogates.training import TrainingData

BOUNDS = {"resistance": (1000, 1400), "compliance": (1e-3, 3e-3), "offset": (-1, 1)}
X = bc.design(BOUNDS, 40).to_numpy()
ROUNDINGS = {
    "decimals": lambda values: values.round(6),
    "digits": np.vectorize(lambda value: float(f"{value:.4g}")),
    "float32": lambda values: values.astype(np.float32).astype(float),
}
roundings = pytest.mark.parametrize("round_values", ROUNDINGS.values(), ids=ROUNDINGS)


def evaluate_model(x):
    return np.exp(-1 / (x[:, 0] * x[:, 1])) + np.sin(4 * x[:, 2])


@roundings
@pytest.mark.parametrize("is_recomputed", [False, True])
def test_cross_validate_is_unchanged_by_rounded_copy(round_values, is_recomputed):
    y = evaluate_model(X)
    copy_y = evaluate_model(round_values(X)) if is_recomputed else round_values(y)
    doubled = np.vstack([X, round_values(X)]), np.r_[y, copy_y]
    assert TrainingData.from_rows(*doubled).has_identical_replicates
    actual = bc.cross_validate(*doubled, "ols", degree=2)
    expected = bc.cross_validate(X, y, "ols", degree=2)
    np.testing.assert_array_equal(actual.fold, np.tile(expected.fold, 2))
    for name in ("estimate", "sd"):
        np.testing.assert_allclose(actual[name][:40], expected[name], rtol=1e-8)


def test_replicates_with_rounded_inputs_retain_noise():
    x = np.vstack([X, X.round(6)])
    y = evaluate_model(x) + 0.05 * np.random.default_rng(0).normal(size=80)
    assert not TrainingData.from_rows(x, y).has_identical_replicates


@settings(max_examples=20, deadline=None)
@given(st.permutations(range(160)))
def test_levels_select_original_among_several_copies(order):
    x = np.vstack([X, *(round_values(X) for round_values in ROUNDINGS.values())])
    np.testing.assert_array_equal(Levels(x[order]).merged_x, np.tile(X, (4, 1))[order])


@roundings
def test_levels_of_grid_are_unchanged_by_rounded_copy(round_values):
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 4)] * 2), axis=-1).reshape(-1, 2)
    levels = Levels(np.vstack([round_values(grid), grid]))
    assert levels.counts.tolist() == [4, 4]
    assert levels.design_point_count == 16


@pytest.mark.parametrize(("row_count", "copy_count"), [(5000, 5000), (128, 3)])
def test_levels_merge_large_and_partial_copies(row_count, copy_count):
    x = bc.design([(1, 2)] * 3, row_count).to_numpy()
    assert Levels(np.vstack([x, x[:copy_count].round(6)])).design_point_count == row_count


@pytest.mark.parametrize(
    "column",
    [
        np.linspace(1000, 1001, 5000),
        np.geomspace(1e-12, 1, 7),
        np.geomspace(1e-9, 1, 300),
        np.cos(np.linspace(0, np.pi, 500)),
        bc.design([(0, 1)], 1000).to_numpy()[:, 0],
        np.random.default_rng(0).lognormal(sigma=3, size=2000),
    ],
)
def test_levels_retain_dense_and_log_spaced_rows(column):
    assert Levels(column[:, None]).design_point_count == len(column)


def test_levels_retain_close_rows_that_rounding_cannot_explain():
    steps = 1e-4 * np.ptp(X, axis=0)  # as for finite differences
    assert Levels(np.vstack([X, X + steps])).design_point_count == 2 * len(X)
    assert Levels(np.sin(np.arange(40))[:, None]).design_point_count == 40
