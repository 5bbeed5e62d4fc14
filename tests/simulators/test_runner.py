import json
import os
import re
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import bayes_cardio as bc
from tests.assertions import expect_error, expect_warnings

INPUTS = {"a": (0, 1), "b": (0, 1)}
X = bc.design(INPUTS, 16).rename(lambda row: f"case {row}")
TIME = np.array([0.0, 0.1, 0.3])


def simulate_sum_and_wave(row):
    return {"sum": row["a"] + row["b"], "wave": pd.Series(row["a"] * TIME, TIME)}


def record_calls(function):
    calls = []

    def simulate(row):
        calls.append(row)
        return function(row)

    return simulate, calls


@pytest.mark.parametrize("workers", [None, 2])
def test_run_preserves_row_labels_and_order(workers):
    def simulate(row):  # local, so that a worker need not import this module
        return {"sum": row["a"] + row["b"], "wave": pd.Series(row["a"] * TIME, TIME)}

    y = bc.run(simulate, X, workers=workers)
    assert list(y.row.values) == list(X.index)
    np.testing.assert_array_equal(y["sum"], X.a + X.b)
    np.testing.assert_array_equal(y["wave"], np.outer(X.a, TIME))
    np.testing.assert_array_equal(y.time, TIME)


def test_run_returns_dataframe_for_numbers_and_dataarray_for_curve():
    table = bc.run(lambda row: {"sum": row["a"] + row["b"]}, X)
    pd.testing.assert_frame_equal(table, (X.a + X.b).to_frame("sum"))
    assert bc.run(lambda row: row["a"] * TIME, X).dims == ("row", "time")


def test_run_passes_integers_and_text_unchanged():
    counts = pd.DataFrame({"cycles": [2, 3], "valve": ["a", "bb"]})
    y = bc.run(lambda row: len(range(row["cycles"])) * len(row["valve"]), counts)
    assert y.y0.tolist() == [2, 6]


def test_run_copies_reused_buffer():
    buffer = np.zeros(2)

    def simulate(row):
        buffer[:] = row["a"]
        return buffer

    np.testing.assert_array_equal(bc.run(simulate, X)[:, 0], X.a)


@given(st.sets(st.integers(0, 39), min_size=1, max_size=12), st.booleans())
def test_run_records_failures_and_completes_other_rows(failing_rows, vectorised):
    x = pd.DataFrame({"n": np.arange(40)})

    def simulate(rows):
        if np.isin(rows["n"], [n for n in failing_rows if n % 2]).any():
            raise FloatingPointError("diverged")
        return np.where(np.isin(rows["n"], [*failing_rows]), np.inf, 2.0 * rows["n"])

    with expect_warnings("runs_failed") as findings:
        y = bc.run(bc.Simulator(simulate, vectorised), x)
    np.testing.assert_array_equal(y.y0, np.where(x.n.isin(failing_rows), np.nan, 2 * x.n))
    assert (findings[0].values["count"], findings[0].values["run_count"]) == (len(failing_rows), 40)
    causes = ["'y0'.*NaN", "FloatingPointError: diverged"]
    for n, failure in zip(sorted(failing_rows), y.attrs["failures"], strict=True):
        assert re.match(rf"row {n}\b.*{causes[n % 2]}", failure)


def test_run_keeps_other_outputs_when_output_is_always_nan(tmp_path):
    simulator, calls = record_calls(lambda row: {"a": row["a"], "absent": np.nan})
    for _ in range(2):
        with expect_warnings("runs_incomplete") as findings:
            np.testing.assert_array_equal(bc.run(simulator, X, tmp_path).a, X.a)
        assert "'absent'" in findings[0].values["causes"]
    assert len(calls) == 16


def test_run_fails_row_with_truncated_curve():
    with expect_warnings("runs_failed") as findings:
        y = bc.run(lambda row: np.ones(2 if row["a"] == X.a.iloc[3] else 5), X)
    assert re.search("case 3.*shape", findings[0].values["causes"])
    assert y.isnull().any("time").values.tolist() == [row == 3 for row in range(16)]


def test_run_resumes_after_kill_without_repeating_rows(tmp_path):
    (tmp_path / "study.py").write_text(
        "import os, time, pandas as pd, bayes_cardio as bc\n"
        "def solver(row):\n"
        "    if os.path.exists('slow') and len(open('calls').readlines()) == 8:\n"
        "        open('waiting', 'w').close()\n"
        "        time.sleep(600)\n"
        "    print(row, file=open('calls', 'a'), flush=True)\n"
        "    return row['a'] / 3 + row['b']\n"
        f"x = pd.DataFrame({X.to_dict('list')})\n"  # `design` would import SciPy's statistics
        "print(bc.run(solver, x, checkpoint='runs').y0.tolist())\n"
    )
    for name in ("slow", "calls"):
        (tmp_path / name).touch()
    command = [sys.executable, "-W", "error::UserWarning", "study.py"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        while process.poll() is None and not (tmp_path / "waiting").exists():
            time.sleep(0.05)
        process.kill()
    (tmp_path / "slow").unlink()
    stdout = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    assert json.loads(stdout) == (X.a / 3 + X.b).tolist()
    calls = (tmp_path / "calls").read_text().splitlines()
    assert len(calls) == len(set(calls)) == 16


def test_run_evaluates_only_rows_missing_from_checkpoint(tmp_path):
    simulator, calls = record_calls(simulate_sum_and_wave)
    first = bc.run(simulator, X[:10], tmp_path)
    xr.testing.assert_identical(bc.run(simulator, X[:10], tmp_path), first)
    runs_file = tmp_path / "finished-runs.jsonl"
    runs_file.write_bytes(runs_file.read_bytes()[:-20])  # as after a kill during a write
    longer = pd.concat([X, X[:1]]).iloc[::-1, ::-1]  # with one replicate
    xr.testing.assert_identical(
        bc.run(simulator, longer, tmp_path), bc.run(simulate_sum_and_wave, longer)
    )
    assert len(calls) == 10 + 1 + 6 + 1


def test_run_retries_failed_rows_on_request_or_if_all_failed(tmp_path, monkeypatch):
    def simulate(row):
        return row["a"] if row["a"] < float(os.environ["LICENCES"]) else np.nan

    with expect_error("KeyError: 'LICENCES'"):
        bc.run(simulate, X, tmp_path)
    for limit in ("0.5", "1"):
        monkeypatch.setenv("LICENCES", limit)
        with expect_warnings("runs_failed") as findings:
            bc.run(simulate, X, tmp_path)
        assert findings[0].values["count"] == 8
    np.testing.assert_array_equal(bc.run(simulate, X, tmp_path, retry=True).y0, X.a)


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (("solver", X), ["simulator", "'solver'"]),
        ((simulate_sum_and_wave, X[:0]), ["design", "empty"]),
        ((simulate_sum_and_wave, X.mask(X > 0.9)), ["design", "NaN"]),
        ((lambda row: None, X), ["None"]),
        ((lambda row: np.nan, X), ["'y0'", "NaN"]),
        ((lambda row: np.ones((2, 2)), X), [(2, 2)]),
        ((bc.Simulator(lambda x: [1.0], vectorised=True), X), [(1,), 16]),
    ],
)
def test_run_rejects_invalid_input(arguments, names):
    with expect_error(*names):
        bc.run(*arguments)


@pytest.mark.parametrize(
    "reorder",
    [
        lambda y, x: y[::-1],
        lambda y, x: y.to_frame("y0").sort_values("y0"),
        lambda y, x: {"y0": y.sort_values()},
        lambda y, x: y.reset_index(drop=True).sort_values(),
        lambda y, x: y.set_axis(pd.Index(x.a)).sort_index(),
        lambda y, x: y.sort_values().rename_axis("row").to_xarray(),
        lambda y, x: pd.Series(y.to_numpy()),
    ],
    ids=["reversed", "table", "dict", "positions", "by input", "xarray", "new index"],
)
@given(st.permutations(range(16)), st.booleans())
def test_run_aligns_vectorised_rows_by_label(reorder, order, has_text_labels):
    x = X if has_text_labels else X.set_axis(order)
    simulator = bc.Simulator(lambda x: reorder(x.a + 2 * x.b, x), vectorised=True)
    np.testing.assert_array_equal(bc.run(simulator, x).y0, x.a + 2 * x.b)


def test_run_aligns_vectorised_curves_by_label():
    def simulate(x):
        return pd.DataFrame(np.outer(x.a, TIME), x.index, TIME).sort_values(TIME[1])

    x = bc.design(INPUTS, 200)
    np.testing.assert_array_equal(bc.run(bc.Simulator(simulate, True), x), np.outer(x.a, TIME))


@pytest.mark.parametrize("vectorised", [False, True])
def test_run_takes_output_named_time_as_grid(vectorised):
    def simulate(row):
        return {"time": TIME, "wave": np.multiply.outer(np.asarray(row["a"]), TIME)}

    y = bc.run(bc.Simulator(simulate, vectorised), X)
    np.testing.assert_array_equal(y.time, TIME)
    np.testing.assert_array_equal(y, np.outer(X.a, TIME))


def test_run_keeps_numbers_named_time_or_like_an_input():
    y = bc.run(lambda row: {"time": row["b"], "a": 2 * row["a"]}, X)
    np.testing.assert_array_equal(y[["time", "a"]], np.c_[X.b, 2 * X.a])


@pytest.mark.parametrize("name", ["row", "time"])
def test_run_rejects_output_named_like_dimension_after_one_run(name):
    simulator, calls = record_calls(lambda row: {name: row["a"], "wave": TIME})
    with expect_error(repr(name)):
        bc.run(simulator, X)
    assert len(calls) == 1


def test_run_returns_curves_whose_times_differ():
    def simulate(row):
        time = np.linspace(0, 1, 2 + int(20 * row["a"]))
        return {"peak": row["b"], "wave": pd.Series(row["b"] * time, time)}

    with expect_warnings("ragged_curves") as findings:
        y = bc.run(simulate, X)
    assert findings[0].values["names"] == "'wave'"
    np.testing.assert_array_equal(y["peak"], X.b)
    np.testing.assert_array_equal(y["wave"], y["wave_time"] * y["peak"])
    np.testing.assert_array_equal(y["wave"].count("frame"), 2 + (20 * X.a).astype(int))
    assert y.attrs["failures"] == []
    with expect_error("time", "grid"):
        bc.emulate(X, y["wave"])


def test_run_returns_outputs_on_two_grids():
    def simulate(row):
        return {"slow": pd.Series([0, row["a"]], [0.0, 1.0]), "fast": pd.Series(TIME, TIME)}

    with expect_warnings("ragged_curves") as findings:
        y = bc.run(simulate, X)
    assert findings[0].values["names"] == "'slow', 'fast'"
    np.testing.assert_array_equal(y["slow"][:, 1], X.a)
    np.testing.assert_array_equal(y["fast_time"][0], TIME)


@pytest.mark.parametrize("timeout", [0, -1, np.nan, "5", True])
def test_run_rejects_invalid_timeout(timeout):
    with expect_error("timeout", repr(timeout)):
        bc.run(simulate_sum_and_wave, X, timeout=timeout)


@pytest.mark.parametrize("incomplete_count", [2, 6])
@pytest.mark.parametrize("remainder", [{}, {"apd": None}, {"apd": np.nan}])
def test_run_keeps_values_of_incomplete_runs(incomplete_count, remainder):
    def simulate(row):
        if row["n"] == 9:
            raise RuntimeError("diverged")
        return {"peak": row["n"]} | (remainder if row["n"] < incomplete_count else {"apd": 1})

    with expect_warnings("runs_failed", "runs_incomplete") as findings:
        y = bc.run(simulate, pd.DataFrame({"n": range(10)}))
    np.testing.assert_array_equal(y.peak, [*range(9), np.nan])
    assert y.apd.count() == 9 - incomplete_count
    assert [finding.values["count"] for finding in findings] == [1, incomplete_count]
    assert (len(y.attrs["failures"]), len(y.attrs["incomplete"])) == (1, incomplete_count)
