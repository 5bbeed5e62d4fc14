"""The train and test splits that the package shares."""

import numpy as np
import pytest

from bayes_cardio.surrogates import splits


@pytest.mark.parametrize(("test_count", "expected"), [(0, 0), (3, 3), (3.2, 4), (20, 10)])
def test_draw_test_mask_rounds_count_up(test_count, expected):
    assert splits.draw_test_mask(10, test_count, np.random.default_rng(0)).sum() == expected


def test_split_rows_partitions_in_order_or_at_random():
    rows = np.arange(100, 120)
    train, test = splits.split_rows(rows, 15)
    np.testing.assert_array_equal(train, rows[:15])
    np.testing.assert_array_equal(test, rows[15:])

    train, test = splits.split_rows(rows, 15, np.random.default_rng(0))
    assert len(train) == 15
    assert test.min() < train.max()
    np.testing.assert_array_equal(train, np.setdiff1d(rows, test))
    np.testing.assert_array_equal(test, np.setdiff1d(rows, train))


def test_cycle_blocks_repeat_with_period():
    assert splits.assign_cycle_blocks(10, 4, 2).tolist() == [0, 0, 1, 1, 0, 0, 1, 1, 0, 0]
    assert splits.assign_cycle_blocks(4, 2, 5).tolist() == [0, 1, 0, 1]


def test_design_point_folds_keep_replicates_together():
    point_indices = np.tile(np.arange(20), 3)
    folds = splits.assign_design_point_folds(point_indices, 5, seed=0)
    assert np.bincount(folds).tolist() == [12] * 5
    assert not splits.has_replicate_leakage(folds, point_indices)
    random_folds = splits.assign_folds(60, 5, groups=None, is_temporal=False, seed=0)
    assert splits.has_replicate_leakage(random_folds, point_indices)
