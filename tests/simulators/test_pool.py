import ctypes
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import dask
import joblib
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster

import bayes_cardio as bc
from bayes_cardio.simulators.checkpoint import ROWS_INTERRUPTED, RUNS_REUSED
from tests.assertions import expect_error, expect_warnings

pytestmark = pytest.mark.slow_file

X = pd.DataFrame({"n": range(6)})
EXPECTED = [0, 1, 2, np.nan, 4, 5]


def create_simulator(fault):
    """Create a closure, so that a worker need not import this module."""

    def simulate(rows):
        if np.any(rows["n"] == 3):
            fault()
        return np.asarray(rows["n"], float)

    return simulate


def run_with_failure(simulator, cause, **options):
    with expect_warnings("runs_failed") as findings:
        np.testing.assert_array_equal(bc.run(simulator, X, **options).y0, EXPECTED)
    values = findings[0].values
    assert (values["count"], values["run_count"]) == (1, 6)
    assert re.search(f"row 3.*{cause}", values["causes"])


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("fault", "cause", "options"),
    [
        (lambda: ctypes.string_at(0), "SIGSEGV", {"workers": 2}),
        (lambda: os._exit(7), r"exit.*\b7\b", {"timeout": 60}),
    ],
)
def test_pool_fails_only_crashed_row(fault, cause, options):
    run_with_failure(create_simulator(fault), cause, **options)


def test_pool_fails_only_crashed_row_of_batch():
    run_with_failure(bc.Simulator(create_simulator(os.abort), True), "SIGABRT", workers=2)


def test_timeout_stops_run_and_its_child_processes(project):
    command = "(sleep 600 & echo $! > orphan); sleep 600 & echo $! > child; wait"
    simulate = create_simulator(lambda: subprocess.run(command, shell=True))
    run_with_failure(simulate, r"timeout.*\b2\b", timeout=2, checkpoint="runs")
    pids = [int(Path(name).read_text()) for name in ("orphan", "child")]
    wait_until(lambda: not any(map(is_running, pids)))
    run_with_failure(simulate, r"timeout.*\b2\b", checkpoint="runs")  # and does not hang again


def test_timeout_discards_reply_sent_while_worker_is_killed(monkeypatch):
    kill_process = psutil.Process.kill

    def kill_and_pause(process):
        kill_process(process)
        time.sleep(1)  # the worker outlives its child process, as it may on a busy machine

    monkeypatch.setattr(psutil.Process, "kill", kill_and_pause)
    simulate = create_simulator(lambda: subprocess.run(["sleep", "600"]))
    run_with_failure(simulate, "timeout", timeout=2)


def test_longer_timeout_repeats_row(project):
    simulate = create_simulator(lambda: time.sleep(2.5))
    run_with_failure(simulate, "timeout", timeout=2, checkpoint="runs")
    np.testing.assert_array_equal(bc.run(simulate, X, "runs", timeout=60).y0, X.n)


def test_worker_isolates_simulators_standard_streams():
    def simulate(row):
        os.write(1, b"progress\n")
        return len(sys.stdin.read()) + row["n"]

    np.testing.assert_array_equal(bc.run(simulate, X, workers=2).y0, X.n)


def test_worker_imports_no_unused_library(project):
    def simulate(row):
        return {name: name in sys.modules for name in ("pandas", "xarray", "joblib", "scipy")}

    assert not bc.run(simulate, X, "runs", timeout=60).any(axis=None)


def test_worker_tracks_file_opened_by_first_run(project):
    project.write_file("main.py", "def simulate(row): return float(open('gain.txt').read())")
    for gain in (2, 3):
        project.write_file("gain.txt", str(gain))
        assert set(bc.run(project.load_simulator(), X, "runs", timeout=60).y0) == {gain}


def test_timeout_excludes_import_of_pandas(project):
    # Delays the import in the worker, which has this directory on its path.
    project.write_file(
        "sitecustomize.py",
        """
        import sys, time
        def delay_import(event, arguments):
            if event == "exec" and arguments[0].co_filename.endswith("/pandas/__init__.py"):
                time.sleep(2.5)
        sys.addaudithook(delay_import)""",
    )
    simulator = bc.Simulator(lambda rows: rows["n"], vectorised=True)
    np.testing.assert_array_equal(bc.run(simulator, X, timeout=2).n, X.n)


def test_pool_rejects_unpicklable_simulator_with_remedy():
    lock = threading.Lock()
    with expect_error("pickle", "_thread.lock", "workers=1"):
        bc.run(lambda row: lock.locked() + 1.0, X, workers=2)


CRASHING_STUDY = """
    import os, pathlib, threading, time, pandas as pd, bayes_cardio as bc
    lock = {lock}
    def simulate(row):
        if row["n"] in {rows}:
            pathlib.Path("started").touch()
            {fault}
        return row["n"] + (lock is ...)
    y = bc.run(simulate, pd.DataFrame({{"n": range(6)}}), "runs")
    print(y.y0.fillna(-1).astype(int).tolist())
"""
COMMAND = [sys.executable, "main.py"]


@pytest.mark.parametrize(
    ("lock", "rows", "expected"),
    [("None", [3, 5], "[0, 1, 2, -1, 4, -1]"), ("threading.Lock()", [3], "[0, 1, 2, -1, 4, 5]")],
    ids=["isolated", "cannot be pickled"],
)
def test_resume_skips_row_that_crashed_process(project, lock, rows, expected):
    project.write_file("main.py", CRASHING_STUDY.format(lock=lock, rows=rows, fault="os.abort()"))
    assert subprocess.run(COMMAND).returncode != 0
    resumed = subprocess.run(COMMAND, capture_output=True, text=True, check=True)
    assert str(ROWS_INTERRUPTED.create(labels=3)) in resumed.stderr
    assert resumed.stdout.strip() == expected


def test_resume_skips_row_that_hangs_twice(project):
    project.write_file(
        "main.py", CRASHING_STUDY.format(lock=None, rows=[3], fault="time.sleep(600)")
    )
    for _ in range(2):
        with subprocess.Popen(COMMAND) as study:
            wait_until(Path("started").exists)
            workers = psutil.Process(study.pid).children()
            study.kill()
        Path("started").unlink()
    assert len(workers) == 1
    wait_until(lambda: not is_running(workers[0].pid))
    resumed = subprocess.run(COMMAND, capture_output=True, text=True, check=True)
    assert str(RUNS_REUSED.create(count=5, directory="runs")) in resumed.stderr
    assert resumed.stdout.strip() == "[0, 1, 2, -1, 4, 5]"


def test_dask_runs_on_its_only_worker_thread_and_survives_faults(tmp_path):
    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(n_workers=1, threads_per_worker=1, **settings) as cluster,
        Client(cluster) as client,
        joblib.parallel_config(backend="dask"),
    ):
        assert set(bc.run(lambda row: os.getpid(), X).y0) == set(client.run(os.getpid).values())
        run_with_failure(create_simulator(lambda: time.sleep(600)), "timeout", timeout=2)
        run_with_failure(create_simulator(os.abort), "SIGABRT")


def test_calibrate_counts_timeouts_as_failed_runs():
    inputs = []
    bc.calibrate(lambda row: inputs.append(row["a"]) or row["a"], 0.5, 0.1, {"a": (0, 1)})
    hanging_input = inputs[0]

    def simulate(row):
        if row["a"] == hanging_input:
            time.sleep(600)
        return row["a"]

    result = bc.calibrate(simulate, 0.5, 0.1, {"a": (0, 1)}, timeout=2)
    assert result.converged
    assert (result.findings[0].code, result.findings[0].values["count"]) == ("runs_failed", 1)
