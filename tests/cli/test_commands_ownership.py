"""No command changes or deletes a file that it did not write."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import svzerod

import bayes_cardio as bc
from bayes_cardio.io import files
from benchmarks import vessel_networks as networks
from tests.assertions import get_codes
from tests.cli.support import assert_error, run_command

# Each command, and the files that it cannot write under another name.
COMMANDS = {
    "fit": ("fit runs.csv --outputs p --degree 1 --out out", ["rvm.nc", "auto.nc", "findings.h5"]),
    "predict": ("predict fit/rvm.nc runs.csv --out out/new.csv", ["new.csv"]),
    "demo": ("demo --methods ols --out out", ["ols.nc", "findings.h5"]),
    "flow-fit": ("flow fit run.csv --methods ols --out out", ["ols.nc", "findings.h5"]),
    "condense": ("flow condense run.csv --out out", ["vessel.nc"]),
    "flow-simulate": (
        "flow simulate condense model.json --out out",
        ["cycle.csv", "draws.nc", "cycle-flow.png", "cycle-pressure.png"],
    ),
    "cells": ("ap simulate --cells 60 --sampling 4 --out out", ["traces.nc", "parameters.csv"]),
    "emulate": (
        "ap emulate cells/parameters.csv cells/traces.nc --variant M1 --degree 1 --out out",
        ["emulator.nc"],
    ),
    "ap-predict": (
        "ap predict emulate/emulator.nc cells/parameters.csv --out out",
        ["estimate.csv", "lower.csv", "upper.csv", "flags.csv"],
    ),
}
COMPUTATIONS = [
    "surrogates.fitting.fit",
    "flow.study",
    "workflows.vessel.condense",
    "flow.Vessel.simulate",
    "ap.simulate",
    "ap.emulate",
    "ap.Emulator.predict",
]
# `demo` differs from `flow fit` only in its data.
RERUN_COMMANDS = [name for name in COMMANDS if name != "demo"]


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    """Inputs, and for each command a directory of its results."""
    directory = tmp_path_factory.mktemp("results_directory")
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(-1, 1, (40, 2)), columns=["a", "b"])
    table["p"] = 2 * table.a + table.b + 0.02 * rng.normal(size=40)
    table.to_csv(directory / "runs.csv", index=False)
    model = networks.configure_run(networks.create_random_tree(2, seed=0), cycles=4, steps=50)
    (directory / "model.json").write_text(json.dumps(model))
    svzerod.simulate(model).to_csv(directory / "run.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        for name in RERUN_COMMANDS:
            run_command(*COMMANDS[name][0].split())
            Path("out").rename(name)
    return directory


@pytest.fixture
def rerun(command, results_directory, tmp_path):
    """Run one of COMMANDS in a copy of `results_directory`."""
    shutil.copytree(results_directory, tmp_path, dirs_exist_ok=True)
    return lambda name, status=0: command(*COMMANDS[name][0].split(), status=status)


def read_files(directory="out"):
    return {
        path.name: path.read_bytes() for path in Path(directory).glob("[!.]*") if path.is_file()
    }


@pytest.mark.parametrize("name", COMMANDS)
def test_command_rejects_user_file_before_any_work(rerun, monkeypatch, name):
    for function in COMPUTATIONS:
        monkeypatch.setattr(f"bayes_cardio.{function}", None)
    Path("out").mkdir()
    for file in COMMANDS[name][1]:
        Path("out", file).write_text("user data")
        assert_error(rerun(name, status=1), "overwrite", Path("out", file), "delete")
        assert {path.name: path.read_text() for path in Path("out").iterdir()} == {
            file: "user data"
        }
        Path("out", file).unlink()


@pytest.mark.parametrize("name", RERUN_COMMANDS)
def test_rerun_replaces_owned_files_and_keeps_edited_ones(rerun, name):
    shutil.copytree(name, "out")
    edited = {file: b"user data" for file in read_files() if file not in COMMANDS[name][1]}
    for file, content in edited.items():
        Path("out", file).write_bytes(content)
    for file in COMMANDS[name][1]:
        os.utime(Path("out", file), (0, 0))
    rerun(name)
    assert read_files().items() >= edited.items()
    assert len(read_files()) == len(read_files(name)) + len(edited)
    assert all(Path("out", file).stat().st_mtime for file in COMMANDS[name][1])

    Path("out", COMMANDS[name][1][0]).write_text("user data")
    assert_error(rerun(name, status=1), "overwrite", Path("out", COMMANDS[name][1][0]))


def test_ap_simulate_keeps_user_files_beside_its_input(command):
    Path("parameters.csv").write_text("drug;gKr\ncontrol;1\nblocked;0,5\n")
    for name in ("traces.csv", "features.csv", "report.html", "population.png"):
        Path(name).write_text("user data")
    before = read_files(".")
    for _ in range(2):
        stdout = command("ap", "simulate", "parameters.csv", "--out", ".").out
        assert read_files(".").items() >= before.items()
        added = read_files(".").keys() - before.keys()
        assert added == {"traces.nc", "features-2.csv", "report-2.html", "population-2.png"}
    assert {"features-2.csv", "report-2.html"} <= set(stdout.split())
    assert list(pd.read_csv("features-2.csv").cell) == ["control", "blocked"]


def test_ap_simulate_removes_owned_traces_of_other_format(rerun, command):
    command("ap", "simulate", "--cells=5", "--csv", "--out=cells")
    assert [path.name for path in Path("cells").glob("traces*")] == ["traces.csv"]


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("flow condense run.csv --model condense/next-run.json --out condense", "next-run.json"),
        ("ap simulate cells/parameters.csv --out cells", "parameters.csv"),
    ],
)
def test_command_keeps_owned_file_that_is_an_input(rerun, command, line, file):
    path = Path(line.split()[-1], file)
    os.utime(path, (0, 0))
    command(*line.split())
    assert path.stat().st_mtime == 0


def test_command_keeps_results_of_another_command(rerun, command):
    before = read_files("cells")
    command("predict", "fit/rvm.nc", "runs.csv", "--out", "cells/parameters.csv", status=1)
    assert read_files("cells") == before
    command("flow", "fit", "run.csv", "--methods=rvm", "--out=fit")  # fits do replace fits


def test_report_keeps_user_page(rerun, command):
    Path("fit/report.html").write_text("user data")
    assert command("report", "fit").out.strip().endswith("report-2.html")
    assert Path("fit/report.html").read_text() == "user data"


def test_fit_removes_only_owned_checkpoints(command, runs):
    bc.fit(runs[["a"]], runs.p, bc.NUTS(checkpoint=".checkpoints"), degree=1)
    Path(".checkpoints/notes.txt").write_text("user data")
    before = read_files(".checkpoints")
    line = "fit runs.csv --inputs=c --outputs=q --degree=1 --folds=2 --methods=nuts --out=."
    assert "run_resumed" not in get_codes(command(*line.split()).stderr_findings)
    assert read_files(".checkpoints") == before


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fit", {"fit", "report of fit"}),
        ("predict", {"predict"}),
        ("flow-fit", {"fit", "report of fit"}),
        ("condense", {"flow condense", "report of flow condense"}),
        ("flow-simulate", {"flow simulate"}),
        ("cells", {"ap simulate", "report of ap simulate"}),
        ("emulate", {"ap emulate", "report of ap emulate"}),
        ("ap-predict", {"ap predict"}),
    ],
)
def test_manifest_keeps_released_writer_names(results_directory, name, expected):
    lines = (results_directory / name / files.MANIFEST_NAME).read_text().split("\n")
    assert {json.loads(line)["writer"] for line in lines if line} == expected


def test_command_expands_tilde(rerun, command, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    command("predict", "~/fit/rvm.nc", "~/runs.csv", "--out=~/new.csv")
    assert Path("new.csv").read_bytes() == Path("predict/new.csv").read_bytes()


def test_flow_simulate_keeps_old_draws_on_full_disk(rerun):
    shutil.copytree("flow-simulate", "out")
    before = read_files()
    program = "from resource import *; setrlimit(RLIMIT_FSIZE, (10**6, 10**6));"
    program += "from bayes_cardio.cli import main; main()"
    arguments = COMMANDS["flow-simulate"][0].split()
    process = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    assert process.returncode == 1
    (line,) = process.stderr.decode().splitlines()
    assert line.startswith("Error: ")
    assert str(Path("out/draws.nc")) in line
    assert read_files() == before
    rerun("flow-simulate")
