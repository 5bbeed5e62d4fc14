import errno
import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import svzerod

import bayes_cardio as bc
from bayes_cardio.io.files import write_atomically, write_bytes
from benchmarks import vessel_networks as networks
from tests.assertions import expect_error

FIXTURES = Path(__file__).parents[1] / "fixtures"
KINDS = ["fit-rvm", "fit-nuts", "emulator", "vessel"]
FULL_DISK_PROGRAM = """
import gc, resource, sys
from pathlib import Path
import bayes_cardio as bc
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
for source in map(Path, sys.argv[1:]):
    model = bc.load(source)
    old_path = Path(source.stem, "old.nc")
    model.save(old_path)
    old = old_path.read_bytes()
    for size_limit in (100, len(old) // 2, len(old) - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
        try:
            model.save(old_path)
        except bc.BayesCardioError as error:
            print(error)
        gc.collect()
        assert old_path.read_bytes() == old
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    model.save(old_path.with_name("new.nc"))
"""
KILLED_WRITE_PROGRAM = """
import os, signal, sys
from bayes_cardio.io.files import write_atomically
with write_atomically(sys.argv[1]) as temporary:
    temporary.write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def get_fixture_path(kind):
    return FIXTURES / f"{kind}-v1.nc"


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture(scope="module", params=KINDS)
def model(request):
    return bc.load(get_fixture_path(request.param))


def test_save_and_load_expand_tilde(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    model.save("~/results/model.nc")
    assert type(bc.load(Path("~/results/model.nc"))) is type(model)
    assert list_file_names(tmp_path) == ["home"]


def test_tables_and_reports_expand_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    bc.tables.write(pd.DataFrame({"a": [1]}), "~/a.csv")
    bc.tables.write(pd.DataFrame({"a": [1]}), "~copy of a.csv")
    bc.load(get_fixture_path("fit-ols")).save("~/fit.nc")
    assert bc.report.build("~") == tmp_path / "home" / "report.html"
    assert bc.report.publish("~/custom", "", [], [], {}) == tmp_path / "home/custom/report.html"
    assert list_file_names(tmp_path) == ["home", "~copy of a.csv"]


def test_table_reader_expands_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    table = pd.DataFrame({"a": [1.5, 2], "b": [3.5, 4]})
    table.to_csv(tmp_path / "runs.csv", index=False)
    table.to_excel(tmp_path / "runs.xlsx", index=False)
    for path in ("~/runs.csv", "~/runs.xlsx"):
        assert bc.tables.read(path).to_dict("list") == table.to_dict("list")


def test_flow_readers_expand_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model = networks.configure_run(networks.create_random_tree(2, seed=0), cycles=2, steps=50)
    (tmp_path / "model.json").write_text(json.dumps(model))
    svzerod.simulate(model).to_csv(tmp_path / "run.csv", index=False)
    assert bc.flow.read("~/run.csv", model="~/model.json").sizes["face"] == 3
    bc.flow.Conditions.read("~/model.json").save("~/copy.json")
    assert "boundary_conditions" in json.loads((tmp_path / "copy.json").read_text())


@pytest.mark.parametrize("path", [".", "", "..", "results", "new/"])
def test_check_output_file_rejects_directory(path, tmp_path, monkeypatch):
    (tmp_path / "work" / "results").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    fit = bc.load(get_fixture_path("fit-ols"))
    for use_path in (fit.save, partial(bc.tables.write, pd.DataFrame({"a": [1]})), bc.load):
        with expect_error(path) as raised:
            use_path(path)
        assert raised.value.__cause__ is None  # rejected before any I/O error
    assert [entry.name for entry in tmp_path.rglob("*")] == ["work", "results"]


def test_check_output_file_rejects_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with expect_error(tmp_path / "pipe"):
        write_bytes(b"", tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_save_keeps_result_and_old_file_on_full_disk(tmp_path):
    command = [sys.executable, "-c", FULL_DISK_PROGRAM, *map(get_fixture_path, KINDS)]
    messages = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert all(os.strerror(errno.EFBIG) in message for message in messages)
    for kind in KINDS:
        directory = tmp_path / get_fixture_path(kind).stem
        assert sum(f"{directory.name}/old.nc" in message for message in messages) == 3
        assert list_file_names(directory) == ["new.nc", "old.nc"]
        assert (directory / "new.nc").read_bytes() == (directory / "old.nc").read_bytes()


def test_write_atomically_removes_files_of_killed_write(tmp_path):
    for name in ("fit.nc", "fit.nc", "other.nc"):
        process = subprocess.run([sys.executable, "-c", KILLED_WRITE_PROGRAM, tmp_path / name])
        assert process.returncode == -signal.SIGKILL
    assert len(list_file_names(tmp_path)) == 3
    fit = bc.load(get_fixture_path("fit-ols"))
    fit.save(tmp_path / "fit.nc")
    assert len(list_file_names(tmp_path)) == 2  # the save of another file might still be running
    fit.save(tmp_path / "other.nc")
    assert list_file_names(tmp_path) == ["fit.nc", "other.nc"]


def test_write_atomically_leaves_one_file_after_concurrent_writes(tmp_path):
    with write_atomically(tmp_path / "a.txt") as slow:
        slow.write_text("slow")
        write_bytes(b"quick", tmp_path / "a.txt")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["quick"]
