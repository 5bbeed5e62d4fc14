import errno
import os
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

import bayes_cardio as bc
from bayes_cardio.workflows import ap
from tests.assertions import expect_error

PARAMETERS = "cell,a,b\nleft,1,2\nright,3,4.5\n"
TRACES = [[-80, 20, -70], [-81, 25, -75]]


def write_and_read(directory, parameters, traces):
    (directory / "x.csv").write_text(parameters)
    (directory / "v.csv").write_text(traces)
    return ap.read_population(directory / "x.csv", directory / "v.csv")


@pytest.mark.parametrize(
    "traces",
    [
        "cell,0.5,1,2\nleft,-80,20,-70\nright,-81,25,-75\n",
        "cell;0,5;1;2\nright;-81;25;-75\nleft;-80;20;-70\n",
        "0.5,1,2\n-80,20,-70\n-81,25,-75\n",
        "Time (ms),right,left\n0.5,-81,-80\n1,25,20\n2,-75,-70\n",
        "time,V1,V2\n0.5,-80,-81\n1,20,25\n2,-70,-75\n",
    ],
    ids=["rows", "another order", "no labels", "columns", "columns of other names"],
)
def test_read_population_accepts_each_layout(tmp_path, traces):
    parameters = PARAMETERS if "V1" not in traces else "a,b\n1,2\n3,4.5\n"
    x, voltage = write_and_read(tmp_path, parameters, traces)
    assert x.to_dict("list") == {"a": [1, 3], "b": [2, 4.5]}
    np.testing.assert_array_equal(voltage, TRACES)
    np.testing.assert_array_equal(voltage["time"], [0.5, 1, 2])


@pytest.mark.parametrize(
    "parameters",
    [",a,b\n0,1,2\n1,3,4\n", "ID,a,b\n7,1,2\n9,3,4\n", "1,2\n3,4\n", "0,1\n1,2\n3,4\n"],
)
def test_read_population_drops_labels_and_infers_no_times(tmp_path, parameters):
    x, voltage = write_and_read(tmp_path, parameters, "-80,20,-70\n-81,25,-75\n")
    np.testing.assert_array_equal(x, [[1, 2], [3, 4]])
    assert "time" not in voltage.coords


@pytest.mark.parametrize("name", ["traces.nc", "traces.csv"])
def test_write_traces_round_trips(tmp_path, name):
    scales = bc.ap.population(3).set_axis(["a", "=b", "c"]).rename_axis("cell")
    traces = bc.ap.simulate(scales, sampling=0.1, duration=20)
    bc.tables.write(scales[::-1], tmp_path / "x.csv")
    ap.write_traces(traces, tmp_path / name)
    _, actual = ap.read_population(tmp_path / "x.csv", tmp_path / name)
    np.testing.assert_allclose(actual, traces[::-1], rtol=1e-6)
    np.testing.assert_allclose(actual["time"], traces["time"])


@pytest.mark.parametrize(
    ("traces", "names"),
    [
        ("cell,0,1\nleft,1,2\n", ["2 rows", "1 trace"]),
        ("cell,0,1\nleft,1,2\nother,3,4\n", ["'right'"]),
        ("cell,0,1\nleft,1,2\nright,3,\n", ["v.csv", "line 3"]),
    ],
)
def test_read_population_rejects_invalid_traces(tmp_path, traces, names):
    with expect_error(*names):
        write_and_read(tmp_path, PARAMETERS, traces)


def test_read_population_drops_mean_row(tmp_path):
    traces = "cell,0.5,1,2\nleft,-80,20,-70\nright,-81,25,-75\nMean,-80.5,22.5,-72.5\n"
    np.testing.assert_array_equal(write_and_read(tmp_path, PARAMETERS, traces)[1], TRACES)


def test_read_population_rejects_corrupted_netcdf(tmp_path):
    (tmp_path / "x.csv").write_text("a\n1\n2\n")
    path = tmp_path / "traces.nc"
    ap.write_traces(xr.DataArray(np.ones((2, 5000)), dims=("cell", "time")), path)
    path.write_bytes(path.read_bytes().replace(np.ones(9).tobytes(), bytes(72), 1))
    with expect_error("traces.nc", "checksum"):
        ap.read_population(tmp_path / "x.csv", path)


def test_write_traces_reports_full_disk(tmp_path):
    program = "from resource import *; setrlimit(RLIMIT_FSIZE, (10**6, 10**6));"
    program += "from bayes_cardio.cli import main; main()"
    bc.ap.simulate(bc.ap.population(2))  # caches the compiled code before the limit applies
    command = [sys.executable, "-c", program, "ap", "simulate", "--cells=400", "--out=."]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1
    assert "traces.nc" in process.stderr
    assert os.strerror(errno.EFBIG) in " ".join(process.stderr.split())
    assert "Traceback" not in process.stderr
    assert not list(tmp_path.iterdir())
