"""Checkpoints that format 3 wrote resume. `fixtures/checkpoints-v3` has four runs of each kind."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

import bayes_cardio as bc
from bayes_cardio.simulators.job import Script
from bayes_cardio.workflows.study_file import StudyFile
from tests.assertions import expect_warnings

X = bc.design({"a": (1, 2)}, 4)


@pytest.fixture(autouse=True)
def copy_fixtures(project):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/checkpoints-v3", ".", dirs_exist_ok=True)
    Path("aorta.json").write_bytes(files("bayes_cardio.data").joinpath("aorta.json").read_bytes())
    project.write_file("main.py", "from solver import simulate")


def read_outcomes(directory):
    lines = Path(directory, "finished-runs.jsonl").read_text().strip().splitlines()
    return [json.loads(line)["outcome"] for line in lines]


@pytest.mark.parametrize("name", ["aorta", "cells", "script"])
def test_study_checkpoint_resumes(name):
    study = StudyFile.read(Path(f"{name}.toml"))
    directory = study.get_checkpoint_directory(Path())
    stored = read_outcomes(directory)
    simulator = study.simulator
    if name == "script":  # its hash holds its path, which is relative in the fixture
        simulator = Script(Path("solver.py"), "simulate", Path("solver.py").read_bytes(), ["drop"])
    for _ in range(2):
        assert bc.run(simulator, study.create_design(), directory).to_dict("records") == stored
    assert read_outcomes(directory) == stored
    repeated = bc.run(simulator, study.create_design())
    np.testing.assert_allclose(repeated, [list(outcome.values()) for outcome in stored], rtol=1e-4)


def test_checkpoint_repeats_runs_of_edited_network(project):
    study = StudyFile.read(Path("aorta.toml"))
    directory = study.get_checkpoint_directory(Path())
    project.edit_file("aorta.json", "531.0", "1531.0")
    bc.run(StudyFile.read(Path("aorta.toml")).simulator, study.create_design(), directory)
    assert len(read_outcomes(directory)) == 8


def test_function_checkpoint_resumes_and_then_detects_edits(project):
    np.testing.assert_allclose(bc.run(project.load_simulator(), X, "function")["drop"], 2 * X.a)
    assert len(read_outcomes("function")) == 4
    project.edit_file("solver.py", "2.0", "3.0")
    np.testing.assert_allclose(bc.run(project.load_simulator(), X, "function")["drop"], 3 * X.a)


def test_checkpoint_reuses_runs_of_edited_function_only_with_allow_stale(project):
    project.edit_file("solver.py", "2.0", "3.0")
    with expect_warnings("stale_runs_used"):
        stale = bc.run(project.load_simulator(), X, "function", allow_stale=True)
    np.testing.assert_allclose(stale["drop"], 2 * X.a)
    np.testing.assert_allclose(bc.run(project.load_simulator(), X, "function")["drop"], 3 * X.a)
