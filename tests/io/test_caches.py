import json
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

import bayes_cardio as bc
from bayes_cardio.ap import courtemanche, simd
from bayes_cardio.io import caches

PROGRAM = """
import json, os
import bayes_cardio.io.caches, pytensor
directory = bayes_cardio.io.caches.get_private_directory()
settings = directory, directory.stat().st_mode & 0o777, pytensor.config.base_compiledir
print(json.dumps([*map(str, settings), os.environ.get("MPLCONFIGDIR")]))
"""


def query_cache_settings(home, **environment):
    environment |= {"HOME": home, "PATH": os.environ["PATH"]}
    root = Path(bc.__file__).parents[1]
    command = [sys.executable, "-c", PROGRAM]
    return json.loads(subprocess.check_output(command, cwd=root, env=environment))


@pytest.fixture
def unwritable_home(tmp_path):
    """A home directory that even root cannot create, since its parent is a file."""
    (tmp_path / "file").touch()
    return tmp_path / "file" / "home"


def test_redirected_caches_are_private_and_removed_at_exit(unwritable_home):
    directory, mode, pytensor_directory, matplotlib_directory = query_cache_settings(
        unwritable_home
    )
    assert int(mode) == 0o700
    assert Path(pytensor_directory).parent == Path(matplotlib_directory).parent == Path(directory)
    assert not Path(directory).exists()


def test_redirect_preserves_user_settings(unwritable_home, tmp_path):
    (tmp_path / "rc").write_text(f"[global]\nbase_compiledir = {tmp_path / 'custom'}\n")
    settings = query_cache_settings(
        unwritable_home, PYTENSORRC=tmp_path / "rc", MPLCONFIGDIR=tmp_path / "plots"
    )
    assert settings[2:] == [str(tmp_path / "custom"), str(tmp_path / "plots")]


def test_redirect_skips_writable_home(tmp_path):
    assert query_cache_settings(tmp_path)[2:] == [str(tmp_path / ".pytensor"), None]


def create_package(directory):
    (directory / "nested").mkdir(parents=True)
    (directory / "nested" / "constants.py").write_text("FLOOR = 1")
    package = ModuleType(directory.name)
    package.__path__ = [str(directory)]
    return package


def test_hash_packages_covers_nested_source_of_every_package(tmp_path):
    packages = [create_package(tmp_path / name) for name in ("first", "second")]
    hashes = {caches.hash_packages(*packages)}
    for name in ("first/nested/constants.py", "second/nested/constants.py", "first/added.py"):
        (tmp_path / name).write_text("FLOOR = 2")
        hashes.add(caches.hash_packages(*packages))
    assert len(hashes) == 4


def test_hash_packages_ignores_location_and_other_files(tmp_path):
    original, moved = (create_package(tmp_path / name) for name in ("original", "moved"))
    (tmp_path / "moved" / "constants.nbi").write_text("compiled")
    (tmp_path / "moved" / ".#constants.py").symlink_to("missing")  # an editor's lock file
    assert caches.hash_packages(moved) == caches.hash_packages(original)


def test_kernel_is_cached_by_package_of_inlined_function():
    kernel = simd.compile_kernel(courtemanche.compute_derivatives)(lambda: None)
    assert kernel.py_func.__qualname__.endswith(caches.hash_packages(bc.ap))
