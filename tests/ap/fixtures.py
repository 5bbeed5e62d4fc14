"""Populations of cells, for the tests of `ap` and of the curve emulators."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayes_cardio as bc

REFERENCE_FEATURE_NAMES = ("v_peak", "v_rest", "apd60", "apd40", "apd20")


class SplitPopulation(NamedTuple):
    scales: pd.DataFrame
    traces: xr.DataArray
    test_scales: pd.DataFrame
    test_traces: xr.DataArray


class ReferenceCells(NamedTuple):
    scales: np.ndarray
    traces: xr.DataArray
    features: dict[str, np.ndarray]


@pytest.fixture(scope="session")
def cells():
    """300 training cells and 200 test cells."""
    scales = bc.ap.population(500, seed=1)
    traces = bc.ap.simulate(scales, sampling=2)
    return SplitPopulation(scales[:300], traces[:300], scales[300:], traces[300:])


@pytest.fixture(scope="session")
def reference_loader(shared):
    """A function that concatenates the named data sets, which were simulated by CVODES."""

    def load_reference(*names):
        data_sets = [dict(np.load(shared / "crn" / f"crn_{name}.npz")) for name in names]

        def stack_arrays(key):
            return np.vstack([data_set[key] for data_set in data_sets])

        coords = {"time": data_sets[0]["t"]}
        return ReferenceCells(
            stack_arrays("scales"),
            xr.DataArray(stack_arrays("V"), dims=("cell", "time"), coords=coords),
            dict(zip(REFERENCE_FEATURE_NAMES, stack_arrays("features").T, strict=True)),
        )

    return load_reference
