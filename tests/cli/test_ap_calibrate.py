from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayes_cardio as bc
from tests.cli.support import assert_error


@pytest.mark.parametrize("data", ["trace", "features"])
def test_calibrate_recovers_conductances(command, data):
    expected = {"gK1": 1.3, "gCaL": 0.8}
    trace = bc.ap.simulate(expected)
    if data == "trace":
        trace[0, 39::40].to_series().to_csv("data.csv")
    else:
        features = bc.ap.features(trace).squeeze()
        Path("data.csv").write_text(
            f"Feature,Value,SD,Unit\nAPD50,{features.apd50.item() / 1000},0.002,s\n"
            f"v_rest,{features.v_rest.item()},0.2,mV\n"
        )
    noise = ["--noise-sd=0.5"] if data == "trace" else []
    command("ap", "calibrate", "data.csv", "--inputs=gK1,gCaL", "--out=out", *noise, draw=True)
    summary = bc.load("out/calibration.nc").summary()
    assert (abs(summary.estimate - pd.Series(expected)) < summary.sd).all()
    assert (summary.sd < 0.1).all()


@pytest.mark.parametrize(
    ("header", "time_scale", "voltage_scale", "options", "cause"),
    [
        ("time,Vm (V)", 1, 1e-3, ["--start=50"], None),
        ("Time (s),Vm", 1e-3, 1, ["--start=50"], None),
        ("t,v\ns,V", 1e-3, 1e-3, ["--start=50"], None),
        ("time,Vm", 1, 1, [], "--start"),
        ("time,Vm", 1, 1e-3, ["--start=50"], "Vm (V)"),
        ("time,Vm", 1e-3, 1, ["--start=50"], "Time (s)"),
        ("time,Vm (mmHg)", 1, 1, ["--start=50"], "mmHg"),
    ],
)
def test_calibrate_converts_or_rejects_trace_units(
    command, header, time_scale, voltage_scale, options, cause
):
    trace = bc.ap.simulate({"gKr": 1.5}, start=50)[0, 9::10]
    values = np.c_[trace.time * time_scale, trace * voltage_scale]
    np.savetxt("trace.csv", values, delimiter=",", header=header, comments="")
    arguments = "ap", "calibrate", "trace.csv", "--inputs=gKr", "--noise-sd=0.5", *options
    if cause:
        assert_error(command(*arguments, status=1), cause)
    else:
        command(*arguments, "--out=out")
        assert bc.load("out/calibration.nc").most_probable["gKr"] == pytest.approx(1.5, abs=0.02)
