from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayes_cardio as bc
from bayes_cardio.cli.options import parse_failed_values, parse_output_bounds
from tests.assertions import expect_error, get_codes, get_finding
from tests.cli.support import assert_error

pytestmark = pytest.mark.filterwarnings("always::bayes_cardio.BayesCardioWarning")

STUDY = """
runs = 64
failed_values = -999
[simulator]
function = "solver.py:simulate"
[inputs]
a = [0, 1]
b = [0, 1]
"""
SOLVER = """
def simulate(row):
    peak = 60 * row["a"] ** 2 - 30 + row["b"]
    return {"peak": peak, "apd": 300 + row["b"] if row["a"] > 0.375 else float("nan"), "code": -999}
"""


@pytest.fixture
def study(tmp_path):
    (tmp_path / "solver.py").write_text(SOLVER)
    (tmp_path / "study.toml").write_text(STUDY)
    return tmp_path / "study.toml"


def write_table(path, seed):
    x = bc.design({"a": (0, 1), "b": (0, 1)}, 64, seed=seed)
    noise = 0.01 * np.random.default_rng(seed).normal(size=64)
    table = x.assign(u=(x.a + noise).mask(x.index % 8 == 0), v=(x.b + noise).mask(x.a < 0.2, -999))
    table.to_csv(path, index=False)


def test_run_uses_values_of_incomplete_runs(command, study):
    result = command("run", study, "--out", "out")
    assert "runs_failed" not in get_codes(result.verdict)
    assert get_finding(result.verdict, "runs_incomplete").values["count"] == 24
    assert get_finding(result.verdict, "outputs_missing").values["outputs"] == "'code'"
    assert pd.read_csv("out/runs.csv").incomplete.count() == 24
    statistics = xr.load_dataset("out/statistics/numbers.nc", engine="h5netcdf")
    assert statistics.output_mean.sel(output="peak") == pytest.approx(-9.5, abs=0.1)


def test_run_passes_output_bounds(command, study):
    study.write_text(STUDY + "[output_bounds]\napd = [300, 301]\n")
    command("run", study, "--out", "out")
    predicted = bc.load("out/models/numbers.nc").predict({"a": [0.5], "b": [5.0]})
    assert predicted.upper.sel(output="apd") <= 301


def test_run_passes_method(command, study):
    study.write_text(f'method = "ols"{STUDY}')
    command("run", study, "--out", "out")
    assert bc.load("out/models/numbers.nc").method == "ols"
    study.write_text(f'method = "gp-exact"{STUDY}')
    assert_error(command("run", study, "--out", "out", status=1), "method", "gp-nuts")


@pytest.mark.parametrize("entry", ["apd = [1, 0]", "apd = 1", "adp = [0, 1]"])
def test_run_rejects_invalid_output_bounds(command, study, entry):
    study.write_text(f"{STUDY}[output_bounds]\n{entry}\n")
    assert_error(command("run", study, "--out", "out", status=1), "output_bounds")


@pytest.mark.parametrize("scoring", [[], ["--test", "test.csv"]])
def test_fit_scores_tables_with_missing_and_failed_values(command, scoring):
    write_table("train.csv", 0)
    write_table("test.csv", 1)
    arguments = ["--inputs=a,b", "--methods=ols,rvm", "--failed-value=v=-999", "--out=out"]
    command("fit", "train.csv", *arguments, *scoring, draw=not scoring)
    scores = xr.load_dataset("out/findings.h5", group="comparison", engine="h5netcdf")
    assert (scores.rmse < 0.1).all()
    assert (scores.coverage > 0.7).all()
    assert "--failed-value=v=-999" in Path("out/report.html").read_text()


def test_fit_passes_output_bounds(command):
    write_table("train.csv", 0)
    arguments = ["--inputs=a,b", "--outputs=u", "--methods=auto", "--output-bounds=u=:2"]
    command("fit", "train.csv", *arguments, "--folds=2", "--out=out")
    assert bc.load("out/auto.nc").predict({"a": [9.0], "b": [0.5]}).upper <= 2


def test_output_options_apply_unnamed_entry_to_all_outputs():
    assert parse_output_bounds(["0:", "v=-1:1"], ["u", "v"]) == {"u": (0, np.inf), "v": (-1, 1)}
    assert parse_failed_values(["-999", "v=0"], ["u", "v"]) == {"u": [-999], "v": [-999, 0]}


@pytest.mark.parametrize("text", ["u=1:0", "u=1", "u=a:b"])
def test_parse_output_bounds_rejects_invalid_range(text):
    with expect_error("--output-bounds", text):
        parse_output_bounds([text], ["u"])
