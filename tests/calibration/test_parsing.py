import io
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_cardio as bc
from bayes_cardio.calibration.forward_models import create_output_dataset
from tests.assertions import expect_error

GRID = np.arange(0, 200.0, 2)
INPUTS = {"tau": (10, 200)}
DATA = pd.Series(np.exp(-np.arange(100) / 50))


def simulate_decay(row):
    return pd.Series(np.exp(-GRID / row["tau"]), GRID)


def estimate_tau(observed, noise_sd):
    return bc.calibrate(simulate_decay, observed, noise_sd, INPUTS, draws=200).most_probable["tau"]


def test_calibrate_reads_consecutive_integer_index_as_time():
    observed = pd.read_csv(io.StringIO(DATA.to_csv(index_label="time")), index_col="time")
    assert estimate_tau(observed, 0.01) == pytest.approx(50, rel=0.01)
    assert estimate_tau(DATA.iloc[10::3], 0.01) == pytest.approx(50, rel=0.01)


def test_calibrate_rejects_ambiguous_default_index():
    with expect_error("index", '"time"', "to_numpy"):
        estimate_tau(DATA, 0.01)


@pytest.mark.parametrize("convert", [pd.Series.copy, pd.Series.to_xarray])
def test_calibrate_aligns_noise_sd_by_time(convert):
    observed = pd.Series([np.exp(-20 / 50), np.exp(-80 / 100)], pd.Index([20.0, 80.0], name="time"))
    noise_sd = pd.Series([0.002, 1], observed.index)[::-1]
    assert estimate_tau(observed, convert(noise_sd)) == pytest.approx(50, rel=0.01)
    with expect_error("noise_sd", 80):
        estimate_tau(observed, convert(noise_sd.rename({80.0: 90.0})))


@pytest.mark.parametrize("name", ["chain", "draw"])
def test_calibrate_rejects_name_of_sample_dimension(name):
    with expect_error("input", repr(name)):
        bc.calibrate(pytest.fail, 1, 1, {name: (0, 1)})
    with expect_error("output", repr(name)):
        bc.calibrate(lambda row: {name: row["a"]}, {name: 1}, 1, {"a": (0, 1)})


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (lambda trace: trace / 1000, ["mV"]),
        (lambda trace: (trace / 1000).rename("Vm (V)"), [" V", "mV", "noise_sd"]),
        (lambda trace: trace.shift(80, fill_value=trace.iloc[0]), ["start=", " 50"]),
        (lambda trace: trace.shift(-10).dropna(), ["start=", " 5"]),
    ],
)
def test_calibrate_rejects_trace_that_contradicts_cell(change, names):
    trace = bc.ap.simulate({"gKr": 1.5})[0].to_series()
    with expect_error(*names):
        bc.calibrate(bc.ap.Cell(), change(trace), 0.5, {"gKr": stats.lognorm(0.3)})


def test_create_output_dataset_qualifies_names_by_text_axes():
    axes = {"output": ["pressure", "flow"], "sample": np.arange(4), "probe": ["left", "right"]}
    values = np.arange(48.0).reshape(3, 2, 4, 2)
    outputs = create_output_dataset(SimpleNamespace(axes=axes), values)
    assert list(outputs) == ["left.pressure", "left.flow", "right.pressure", "right.flow"]
    assert outputs["right.pressure"].dims == ("row", "time")
    np.testing.assert_array_equal(outputs["right.pressure"], values[:, 0, :, 1])
