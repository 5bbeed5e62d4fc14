"""Files of earlier releases load, and predict as they did when they were written."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayes_cardio as bc
from bayes_cardio.io import migrations, storage

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMAT_2_RESULTS = json.loads((FIXTURES / "predictions-v2.json").read_text())
FORMAT_3_RESULTS = json.loads((FIXTURES / "predictions-v3.json").read_text())


@pytest.mark.parametrize(
    ("kind", "stride"),
    [("fit", 1), ("fit-auto", 1), ("emulator", 1), ("emulator-direct", 1), ("vessel-model", 10)],
)
def test_format_2_model_predicts_as_recorded(kind, stride):
    expected = FORMAT_2_RESULTS[kind]
    predicted = bc.load(FIXTURES / f"{kind}-v2.nc").predict(pd.DataFrame(expected["x"]))
    estimate, lower = (predicted[name].values.ravel()[::stride] for name in ("estimate", "lower"))
    np.testing.assert_allclose(estimate, expected["estimate"], rtol=1e-6, atol=1e-6)
    half_width = np.subtract(expected["estimate"], expected["lower"])
    # A vessel's recorded intervals are quantiles of other random draws.
    tolerance = 0.5 * half_width if kind == "vessel-model" else 0
    assert (abs(lower - expected["lower"]) <= tolerance + 1e-6 * (1 + abs(lower))).all()


def test_format_2_vessel_simulates_as_its_model_predicts():
    vessel = bc.load(FIXTURES / "vessel-v2.nc")
    model = bc.load(FIXTURES / "vessel-model-v2.nc")
    predicted = model.predict(pd.DataFrame(FORMAT_2_RESULTS["vessel-model"]["x"])).isel(row=0)
    cycle = vessel.simulate(model.conditions, steps=model.steps).drop_vars("time")
    xr.testing.assert_allclose(cycle.flow_lower, predicted.lower.sel(output="flow", drop=True))


def test_format_2_calibration_loads_as_recorded():
    calibration = bc.load(FIXTURES / "calibration-v2.nc")
    actual = {"runs": calibration.runs, "estimate": calibration.summary().estimate["R"]}
    assert actual == pytest.approx(FORMAT_2_RESULTS["calibration"])


@pytest.mark.parametrize("kind", FORMAT_3_RESULTS)
def test_format_3_model_predicts_as_recorded(kind):
    expected = FORMAT_3_RESULTS[kind]
    predicted = bc.load(FIXTURES / f"{kind}-v3.nc").predict(expected["x"])
    estimate = predicted.estimate.values.ravel()[:: expected["every"]]
    np.testing.assert_allclose(estimate, expected["estimate"], rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize(("key", "noise"), [("noise", True), ("function", False)])
@pytest.mark.parametrize("name", ["fit-auto-v3", "fit-auto-v4"])
def test_default_fit_predicts_as_recorded(name, key, noise, tmp_path):
    """Format 3 has cosines, a negative logarithm and the RVM; format 4 a fraction and a class."""
    expected = json.loads((FIXTURES / f"{name}-predictions.json").read_text())
    storage.write_result(bc.load(FIXTURES / f"{name}.nc").to_stored(), tmp_path / "fit", "fit")
    predicted = bc.load(tmp_path / "fit").predict(pd.DataFrame(expected["x"]), noise=noise)
    actual = predicted[["estimate", "sd", "lower", "upper"]].to_dataarray()
    np.testing.assert_allclose(actual, expected[key], rtol=1e-4, atol=1e-14)


@pytest.mark.parametrize(
    "name", ["fit-nuts-v1", "fit-auto-v3", "emulator-v1", "vessel-v1", "calibration-v2"]
)
def test_upgrade_tree_is_idempotent(name):
    upgraded = storage.read_result(FIXTURES / f"{name}.nc")
    upgraded_twice = upgraded.copy(deep=True)
    migrations.upgrade_tree(upgraded_twice)
    xr.testing.assert_identical(upgraded_twice, upgraded)
