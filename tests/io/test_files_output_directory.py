import hashlib
import json
import pickle
from pathlib import Path

import pandas as pd
import pytest

import bayes_cardio as bc
from bayes_cardio.io.files import MANIFEST_NAME, OutputDirectory, write_bytes
from tests.assertions import expect_error


def write_file(content, path, writer="fit", input_paths=()):
    write_bytes(content, OutputDirectory(path.parent, writer, input_paths) / path.name)


def assert_protected(path, **options):
    content = path.read_bytes()
    with expect_error(path, "overwrite"):
        write_file(b"new", path, **options)
    assert path.read_bytes() == content


def append_to_manifest(directory, text):
    with (directory / MANIFEST_NAME).open("a") as manifest:
        manifest.write(text)


@pytest.fixture
def path(tmp_path):
    """A file that the writer "fit" owns."""
    write_file(b"first", tmp_path / "a.csv")
    return tmp_path / "a.csv"


def test_writer_replaces_only_owned_file(path):
    assert_protected(path, writer="predict")
    write_file(b"second", path)
    assert path.read_bytes() == b"second"


def test_writer_keeps_earlier_version_that_user_restored(path):
    write_file(b"second", path)
    path.write_bytes(b"first")
    assert_protected(path)


def test_writer_keeps_input_under_any_name(path):
    path.with_name("link.csv").symlink_to(path)
    assert_protected(path, input_paths=[path.with_name("link.csv")])


def test_writer_keeps_symbolic_link_to_same_content(path):
    path.symlink_to(path.rename(path.with_name("moved.csv")))
    assert_protected(path)


@pytest.mark.parametrize("is_renamed", [False, True])
def test_writer_owns_file_after_interrupted_rename(path, monkeypatch, is_renamed):
    def raise_interrupt(source, target):
        if is_renamed:
            source.rename(target)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            write_file(b"second", path)
    write_file(b"third", path)
    assert path.read_bytes() == b"third"


def test_path_protects_user_file_from_any_save(tmp_path):
    (tmp_path / "user.csv").write_text("user data")
    with expect_error("overwrite", "user.csv"):
        bc.tables.write(pd.DataFrame({"a": [1]}), OutputDirectory(tmp_path, "export") / "user.csv")


def test_path_records_writes_below_it(tmp_path):
    directory = OutputDirectory(tmp_path, "fit")
    write_bytes(b"first", directory / "nested" / "a.npz")
    assert directory.get_subdirectory("nested").list_owned_files() == [tmp_path / "nested/a.npz"]


def test_path_pickles_as_plain_path(tmp_path):
    restored = pickle.loads(pickle.dumps(OutputDirectory(tmp_path, "fit") / "a.csv"))
    assert restored == tmp_path / "a.csv"
    assert type(restored) is type(tmp_path)


def test_manifest_ignores_truncated_line(path):
    append_to_manifest(path.parent, '\n{"file": "a.cs')
    write_file(b"second", path)
    write_file(b"third", path)
    assert path.read_bytes() == b"third"


def test_manifest_ignores_file_outside_its_directory(path):
    subdirectory = path.with_name("nested")
    subdirectory.mkdir()
    entries = path.with_name(MANIFEST_NAME).read_text().replace("a.csv", "../a.csv")
    append_to_manifest(subdirectory, entries)
    assert OutputDirectory(path.parent, "fit").list_owned_files() == [path]
    assert OutputDirectory(subdirectory, "fit").list_owned_files() == []


@pytest.mark.parametrize("writer", ["ap simulate", "report"])
def test_directory_without_manifest_holds_only_user_files(tmp_path, writer):
    paths = [tmp_path / name for name in ("traces.nc", "population.png", "report.html")]
    for path in paths:
        path.write_bytes(b"first")
    (tmp_path / ".report-files").write_text("population.png\nreport.html")  # as 0.1.0 left it
    directory = OutputDirectory(tmp_path, writer)
    assert directory.list_owned_files() == []
    with expect_error(paths[0], "overwrite"):
        directory.check_writable(["traces.nc"])
    assert directory.find_available_name("report.html") == "report-2.html"
    directory.remove_owned_files()
    write_file(b"new", tmp_path / "other.csv", writer)  # which creates the manifest
    for path in paths:
        assert_protected(path, writer=writer)


def test_manifest_stores_entries_under_fixed_keys(path):
    last_line = path.with_name(".bayes-cardio-files").read_text().splitlines()[-1]
    digest = hashlib.sha256(b"first").hexdigest()
    assert json.loads(last_line) == {"file": "a.csv", "writer": "fit", "hashes": [digest]}


def test_manifest_ignores_entry_without_hashes(path):
    append_to_manifest(path.parent, '\n{"file": "a.csv"}')
    write_file(b"second", path)
    assert path.read_bytes() == b"second"


def test_save_to_plain_path_replaces_file_and_ends_ownership(path):
    write_bytes(b"user data", path)
    assert path.read_bytes() == b"user data"
    assert_protected(path)
