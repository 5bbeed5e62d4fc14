import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import bayes_cardio as bc
from bayes_cardio.simulators.simulator import as_model
from tests.assertions import expect_error

X = pd.DataFrame({"a": [1.0, 2.0, 3.0], "valve": ["tissue", "steel", "tissue"]})


@pytest.mark.parametrize(
    ("function", "vectorised", "axes", "expected"),
    [
        (lambda row: 2 * row["a"], False, {"output": ["y0"]}, [[2], [4], [6]]),
        (lambda x: 2 * x.a.to_numpy(), True, {"output": ["y0"]}, [[2], [4], [6]]),
        (
            lambda row: {"a": row["a"], "steel": row["valve"] == "steel"},
            False,
            {"output": ["a", "steel"]},
            [[1, 0], [2, 1], [3, 0]],
        ),
        (lambda row: row["a"] * np.arange(2), False, {"time": [0, 1]}, [[0, 1], [0, 2], [0, 3]]),
        (
            lambda row: pd.Series([0, row["a"]], [0.5, 0.7]),
            False,
            {"time": [0.5, 0.7]},
            [[0, 1], [0, 2], [0, 3]],
        ),
        (
            lambda row: xr.DataArray([0, row["a"]], {"time": [0.5, 0.7]}),
            False,
            {"time": [0.5, 0.7]},
            [[0, 1], [0, 2], [0, 3]],
        ),
    ],
)
def test_simulator_labels_each_result_type(function, vectorised, axes, expected):
    predicted = bc.Simulator(function, vectorised).predict(X)
    np.testing.assert_array_equal(predicted.estimate, expected)
    np.testing.assert_array_equal(predicted.lower, predicted.upper)
    assert {dim: list(predicted[dim].values) for dim in axes} == axes


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda row: "diverged", ["diverged"]),
        (lambda row: np.nan if row["a"] == 2 else 1.0, ["row 1", "y0"]),
        (lambda row: np.ones(int(row["a"])), ["'y'", "shape"]),
    ],
)
def test_simulator_rejects_invalid_results(function, names):
    with expect_error(*names):
        bc.Simulator(function).predict(X)


@pytest.mark.parametrize("distribution", [stats.randint(2, 6), stats.Binomial(n=7, p=0.5)])
def test_simulator_receives_integer_inputs_as_integers(distribution):
    def count_cycles(row):
        return len(range(row["cycles"]))

    inputs = {"cycles": distribution, "a": (0, 1)}
    x = bc.design(inputs, 16)
    np.testing.assert_array_equal(bc.run(count_cycles, x).y0, x.cycles)
    np.testing.assert_array_equal(bc.Simulator(count_cycles).predict(x).estimate[:, 0], x.cycles)
    assert bc.propagate(count_cycles, inputs).output_mean.item() == pytest.approx(3.5, abs=0.02)


def test_as_model_does_not_format_valid_model():
    class Solver:
        def __call__(self, row):
            return 1.0

        def __repr__(self):
            raise AssertionError("repr is slow for a large model")

    simulator = as_model(Solver())
    assert as_model(simulator) is simulator
    with expect_error("model", "'solver'"):
        as_model("solver")
