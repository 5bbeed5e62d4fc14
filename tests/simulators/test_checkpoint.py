import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayes_cardio as bc
from bayes_cardio.simulators.checkpoint import RUNS_REUSED, find_checkpoint_directory
from tests.assertions import expect_warnings

X = bc.design({"a": (1, 2)}, 6)
HELPER = """
    GAIN = 2.0
    def get_gain():
        return _get_inner()
    def _get_inner():
        return 2.0 + 0
    def plot():
        print("blue")
"""
# Each simulator returns 2 a. The edit makes it 3 a.
EDITS = {
    "method": (
        """
        class Solver:
            def __call__(self, row): return self.scale(row["a"])
            def scale(self, a): return 2.0 * a
        simulate = Solver()""",
        "main.py",
    ),
    "class attribute": (
        """
        class Base:
            gain = 2.0
        class Solver(Base):
            def solve(self, row): return self.gain * row["a"]
        simulate = Solver().solve""",
        "main.py",
    ),
    "property of a dataclass": (
        """
        from dataclasses import dataclass
        @dataclass(frozen=True, slots=True)
        class Wall:
            radius: float = 1.0
            @property
            def gain(self): return 2.0 * self.radius
        def simulate(row): return Wall().gain * row["a"]""",
        "main.py",
    ),
    "cached helper": (
        """
        import functools
        @functools.cache
        def get_gain(): return 2.0
        def simulate(row): return get_gain() * row["a"]""",
        "main.py",
    ),
    "library's wrapper": (
        """
        import numpy as np
        scale = np.vectorize(lambda a: 2.0 * a)
        def simulate(row): return scale(row["a"])""",
        "main.py",
    ),
    "partial": (
        """
        from functools import partial
        simulate = partial(lambda row, gains: gains["a"][0] * row["a"], gains={"a": [2.0]})""",
        "main.py",
    ),
    "interpolant": (
        """
        from scipy.interpolate import CubicSpline
        curve = CubicSpline([0, 1], [0, 2.0])
        def simulate(row): return curve(row["a"])""",
        "main.py",
    ),
    "state with a lock": (
        """
        import threading, pandas as pd
        settings = {"lock": threading.Lock(), "table": pd.DataFrame({"gain": [2.0]})}
        def simulate(row): return settings["table"].gain[0] * row["a"]""",
        "main.py",
    ),
    "object of a compiled library": (
        """
        import atexit, sqlite3
        database = sqlite3.connect(":memory:")
        atexit.register(database.close)  # or its ResourceWarning fails some later test
        database.execute("create table settings as select 2.0")
        def simulate(row):
            return database.execute("select * from settings").fetchone()[0] * row["a"]""",
        "main.py",
    ),
    "dynamic lookup": (
        """
        def scale_a(a): return 2.0 * a
        def simulate(row): return globals()["scale_" + "a"](row["a"])""",
        "main.py",
    ),
    "module's function": (
        """
        import helper
        def simulate(row): return helper.get_gain() * row["a"]""",
        "helper.py",
    ),
    "module's constant": (
        """
        import helper
        def simulate(row): return getattr(helper, "GAIN") * row["a"]""",
        "helper.py",
    ),
    "import inside the function": (
        """
        def simulate(row):
            from helper import get_gain
            return get_gain() * row["a"]""",
        "helper.py",
    ),
    "import by name": (
        """
        import importlib
        def simulate(row): return importlib.import_module("helper").GAIN * row["a"]""",
        "helper.py",
    ),
    "data file": (
        """
        import numpy as np
        def simulate(row, stem="gain"): return np.loadtxt(f"{stem}.txt") * row["a"]""",
        "gain.txt",
    ),
    "file behind a warm cache": (
        """
        import functools, pathlib
        @functools.cache
        def load(stem): return float(pathlib.Path(stem + ".txt").read_text())
        load("gain")
        def simulate(row): return load("gain") * row["a"]""",
        "gain.txt",
    ),
    "file of another program": (
        """
        import subprocess
        def simulate(row, stem="gain"):
            subprocess.run(f"cat {stem}.txt > result.txt", shell=True, check=True)
            with open("result.txt") as file:
                return float(file.read()) * row["a"]""",
        "gain.txt",
    ),
    "file that is only named": (
        """
        import os, subprocess
        def simulate(row):
            environment = os.environ | {"INPUT": "gain.txt"}
            text = subprocess.check_output("cat $INPUT", shell=True, env=environment)
            return float(text) * row["a"]""",
        "gain.txt",
    ),
}


def count_stored_runs():
    return len(Path("runs/finished-runs.jsonl").read_text().strip().splitlines())


@pytest.mark.parametrize(("script", "edited_file"), EDITS.values(), ids=EDITS)
def test_checkpoint_detects_edit(project, capsys, script, edited_file):
    project.write_file("main.py", script)
    project.write_file("helper.py", HELPER)
    project.write_file("gain.txt", "2.0")
    for _ in range(2):
        np.testing.assert_allclose(bc.run(project.load_simulator(), X, "runs").y0, 2 * X.a)
    assert count_stored_runs() == 6
    assert capsys.readouterr().err == f"{RUNS_REUSED.create(count=6, directory='runs')}\n"

    project.edit_file(edited_file, "2.0", "3.0")
    np.testing.assert_allclose(bc.run(project.load_simulator(), X, "runs").y0, 3 * X.a)
    assert "allow_stale" in capsys.readouterr().err

    project.edit_file(edited_file, "3.0", "2.0")
    np.testing.assert_allclose(bc.run(project.load_simulator(), X, "runs").y0, 2 * X.a)
    assert count_stored_runs() == 12


def test_checkpoint_detects_edit_that_leaves_first_row_unchanged(project):
    project.write_file(
        "main.py", f"def simulate(row): return row['a'] * (1 if row['a'] == {X.a[0]} else 2)"
    )
    bc.run(project.load_simulator(), X[:4], "runs")
    project.edit_file("main.py", "else 2", "else 3")
    for _ in range(2):
        y = bc.run(project.load_simulator(), X, "runs").y0
        np.testing.assert_allclose(y / X.a, [1, 3, 3, 3, 3, 3])


def test_checkpoint_detects_file_that_appears(project):
    project.write_file(
        "main.py",
        """
        def simulate(row):
            try:
                with open("override.txt") as file:
                    return float(file.read())
            except FileNotFoundError:
                return 1.0""",
    )
    bc.run(project.load_simulator(), X, "runs")
    project.write_file("override.txt", "5")
    assert set(bc.run(project.load_simulator(), X, "runs").y0) == {5}


def test_checkpoint_detects_edit_of_file_that_runs_rewrite(project):
    project.write_file("input.json", '{"gain": 2}')
    project.write_file(
        "main.py",
        """
        import json, pathlib
        def simulate(row):
            path = pathlib.Path("input.json")
            settings = json.loads(path.read_text()) | row
            path.write_text(json.dumps(settings))
            return settings["gain"] * settings["a"]""",
    )
    for x in (X[:3], X, X):
        bc.run(project.load_simulator(), x, "runs")
    assert count_stored_runs() == 6
    project.edit_file("input.json", '"gain": 2', '"gain": 3')
    np.testing.assert_allclose(bc.run(project.load_simulator(), X, "runs").y0, 3 * X.a)


def test_checkpoint_reports_file_edited_during_runs(project):
    project.write_file("gain.txt", "2")
    project.write_file(
        "main.py",
        f"""
        import os, pathlib
        def simulate(row):
            gain = float(pathlib.Path("gain.txt").read_text())
            if row["a"] == {X.a[2]} and gain == 2:
                os.system("echo 3 > gain.txt")  # simulates an edit by the user
            return gain""",
    )
    with expect_warnings("file_changed_during_runs") as findings:
        bc.run(project.load_simulator(), X, "runs")
    assert findings[0].values == {"path": "gain.txt"}
    assert set(bc.run(project.load_simulator(), X, "runs").y0) == {3}


def test_checkpoint_ignores_edits_that_simulator_cannot_reach(project):
    project.write_file("helper.py", HELPER)
    project.write_file(
        "main.py",
        """
        import tempfile, helper, numpy as np
        from scipy import stats
        inputs, rng, calls = {"a": stats.norm()}, np.random.default_rng(), []
        def plot(): return "blue"
        def simulate(row):
            calls.append(row)
            with open("log.txt", "a") as log, tempfile.TemporaryFile() as scratch:
                print(row, rng.random(), inputs["a"].mean(), file=log)
            return helper.get_gain() * row["a"]""",
    )
    simulate = project.load_simulator()
    for _ in range(2):  # the second time, with the state that the runs have left
        bc.run(simulate, X, "runs")
    project.edit_file("main.py", '"blue"', '"red"  # moves the lines below\n\n')
    project.edit_file("main.py", "(row):\n", '(row):\n    """A new docstring."""\n')
    project.edit_file("helper.py", "blue", "red")
    project.write_file("log.txt", "")
    bc.run(project.load_simulator(), X, "runs")
    assert count_stored_runs() == 6


def test_checkpoint_resumes_in_new_process_with_any_workers(project):
    project.write_file("helper.py", HELPER)
    project.write_file(
        "main.py",
        """
        import enum, functools, sys, helper, numba, bayes_cardio as bc
        class Valve(enum.Enum):
            OPEN = 1
        @numba.njit
        def square(a): return a * a
        @functools.cache
        def get_names(): return {"left", "right", Valve.OPEN}
        def simulate(row):
            return helper.GAIN * square.py_func(row["a"]) * len(get_names())
        x = bc.design({"a": (1, 2)}, int(sys.argv[1]))
        y = bc.run(simulate, x, "runs", workers=int(sys.argv[2]))
        assert abs(y.y0 - 6 * x.a**2).max() < 1e-12""",
    )
    for arguments in (["4", "1"], ["6", "2"]):
        result = subprocess.run([sys.executable, "main.py", *arguments], capture_output=True)
        assert result.returncode == 0, result.stderr
    assert result.stderr.decode() == f"{RUNS_REUSED.create(count=4, directory='runs')}\n"


def test_checkpoint_follows_modules_as_workers_import_them(project):
    project.write_file("helper.py", "def simulate(row): return 2.0 * row['a']")
    project.write_file("main.py", "from helper import simulate")
    simulate = project.load_simulator()
    bc.run(simulate, X[:3], "runs")
    project.edit_file("helper.py", "2.0", "3.0")  # and not imported again here
    np.testing.assert_allclose(bc.run(simulate, X, "runs", timeout=60).y0, 3 * X.a)


def test_allow_stale_keeps_old_rows_for_one_call(project):
    project.write_file("main.py", "def simulate(row): return 2.0")
    bc.run(project.load_simulator(), X[:4], "runs")
    project.edit_file("main.py", "2.0", "3.0")
    with expect_warnings("stale_runs_used") as findings:
        y = bc.run(project.load_simulator(), X, "runs", allow_stale=True)
    assert "simulate" in findings[0].values["changes"]
    assert y.y0.tolist() == [2, 2, 2, 2, 3, 3]
    assert set(bc.run(project.load_simulator(), X, "runs").y0) == {3}
    assert count_stored_runs() == 10


def test_checkpoint_accepts_simulator_with_corrected_time_grid(project):
    project.write_file("main.py", "def simulate(row): return [1.0] * int(30 * row['a'])")
    with expect_warnings("ragged_curves"):
        bc.run(project.load_simulator(), X, "runs")
    project.edit_file("main.py", "30 * row['a']", "30")
    assert bc.run(project.load_simulator(), X, "runs").shape == (6, 30)


def test_checkpoint_finds_integer_row_stored_as_float(project):
    for values in ([1.0, 2.0], [1, 2]):
        bc.run(len, pd.DataFrame({"cycles": values}), "runs")
    assert count_stored_runs() == 2


def test_checkpoint_distinguishes_built_in_simulators(project):
    x = pd.DataFrame({"gKr": [1.0]})
    peaks = [bc.run(bc.ap.Cell(["v_peak"], amplitude=a), x, "runs").v_peak[0] for a in (-20, -30)]
    assert peaks[0] != peaks[1]
    bc.run(bc.ap.Cell(["v_peak"], amplitude=-20), x, "runs")
    assert count_stored_runs() == 2


def test_checkpoint_directory_matches_stored_studies(tmp_path):
    description = bc.ap.Cell(["apd90"], beats=2).function.description
    assert find_checkpoint_directory(tmp_path, description) == tmp_path / "runs" / "817fe9774bb0"


def test_checkpoint_stores_runs_under_fixed_keys(project):
    project.write_file("gain.txt", "2")
    project.write_file(
        "main.py",
        """
        import numpy as np
        def simulate(row): return {"wave": np.loadtxt("gain.txt") * np.array([3, 4])}""",
    )
    bc.run(project.load_simulator(), pd.DataFrame({"a": [1.5]}), "runs")
    run = json.loads(Path("runs/finished-runs.jsonl").read_text())
    version_id = run.pop("version")
    assert run == {"inputs": {"a": 1.5}, "repeat": 0, "outcome": {"wave": [[0, 1], [6, 8]]}}
    lines = Path("runs/simulator-versions.jsonl").read_text().strip().splitlines()
    first, second = map(json.loads, lines[:2])
    assert first["version"] == second["version"] == version_id
    assert "__main__.simulate" in first["components"]
    assert list(second["read"]) == ["gain.txt"]
