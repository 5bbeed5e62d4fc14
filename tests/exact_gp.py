"""One small fit of the exact GP, which several test modules share because it is slow."""

import warnings
from functools import cache

import numpy as np
import pandas as pd

import bayes_cardio as bc

SHORT_EXACT_GP = bc.GP(inference="nuts", draws=20, tune=20)  # too short to converge
MISSING_ROW = 3


def create_rows(row_count=12, seed=0):
    """Return two inputs and two noisy outputs. `u` is positive, and NaN in `MISSING_ROW`."""
    x = bc.design({"a": (0, 1), "b": (0, 1)}, row_count, seed=seed)
    noise = np.random.default_rng(seed).normal(0, 0.1, (2, row_count))
    y = pd.DataFrame({"u": np.exp(2 * x.a + x.b + noise[0]), "v": x.a - x.b + noise[1]})
    y.loc[MISSING_ROW, "u"] = np.nan
    return x, y


@cache
def fit_rows(method=SHORT_EXACT_GP, degree="auto"):
    with warnings.catch_warnings(action="ignore", category=bc.BayesCardioWarning):
        return bc.fit(*create_rows(), method, degree, noise="independent")
