"""The commands on tables with summaries, ids, no header, or numbers that are mistyped."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayes_cardio as bc
from tests.cli.support import assert_error
from tests.problems import TABLES_DIRECTORY

FIT_OPTIONS = ("--outputs", "dp", "--out", "out")


def test_fit_and_predict_skip_summary_rows(command):
    command("fit", TABLES_DIRECTORY / "summary-rows.csv", *FIT_OPTIONS)
    assert pd.read_csv("out/comparison.csv")["rmse"].max() < 0.06
    command("predict", "out/rvm.nc", TABLES_DIRECTORY / "summary-rows.csv", "--out", "new.csv")
    assert pd.read_csv("new.csv")["run"].tolist() == [f"r{i}" for i in range(64)]


def test_fit_uses_run_number_only_on_request(command):
    command("fit", TABLES_DIRECTORY / "run-number.csv", *FIT_OPTIONS, "--degree", 1)
    assert bc.load("out/rvm.nc").inputs == ("radius", "flow", "visc")
    command("fit", TABLES_DIRECTORY / "run-number.csv", *FIT_OPTIONS, "--inputs", "run,flow,radius")
    assert bc.load("out/rvm.nc").inputs == ("run", "flow", "radius")


@pytest.mark.parametrize(("name", "position"), [("run_id", 0), ("Cell ID", 0), ("Sim No", 12)])
def test_ap_commands_label_cells_by_id_column(command, name, position):
    scales = bc.ap.population(60)
    scales.insert(position, name, np.arange(101, 161))
    scales.to_csv("x.csv", index=False)
    command("ap", "simulate", "x.csv", "--sampling", 5, "--out", "cells")
    scales[::-1].to_csv("x.csv", index=False)
    options = ("--variant", "M1", "--degree", 1, "--out", "fit")
    command("ap", "emulate", "x.csv", "cells/traces.nc", *options)
    assert bc.load("fit/emulator.nc").parameters == tuple(bc.ap.population(1))
    command("ap", "predict", "fit/emulator.nc", "x.csv", "--out", "new")
    assert pd.read_csv("new/flags.csv")["cell"].tolist() == list(range(160, 100, -1))


def test_predict_keeps_first_row_without_header(command):
    x = np.random.default_rng(0).uniform(0, 50, (30, 3))
    bc.fit(x, x.sum(axis=1), "ols", degree=1).save("sum.nc")
    command("predict", "sum.nc", TABLES_DIRECTORY / "no-header.csv", "--out", "new.csv")
    estimate = pd.read_csv("new.csv").filter(like="estimate").squeeze()
    np.testing.assert_allclose(estimate, [15.25, 27.25, 39.25, 51.25])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("formulas.xlsx", "formula"), ("factors-as-text.csv", "'1x'")],
)
@pytest.mark.parametrize("arguments", [("ap", "simulate"), ("fit", "--outputs", "gCaL")])
def test_commands_reject_column_of_unusable_numbers(command, name, cause, arguments):
    result = command(*arguments, TABLES_DIRECTORY / name, "--out", "out", status=1)
    assert_error(result, "line 2", "'gKr'", cause)


@pytest.mark.parametrize("text", ["gKr,gNa\nlow,1\nhigh,1\n", "gNa,gKr\n1,\n2,\n"])
def test_ap_simulate_rejects_text_or_empty_factor(command, text):
    Path("x.csv").write_text(text)
    assert_error(command("ap", "simulate", "x.csv", status=1), "x.csv", "'gKr'")
