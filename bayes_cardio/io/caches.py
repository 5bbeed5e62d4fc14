"""Cache directories and keys for compiled code, also on a read-only installation and home."""

import atexit
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from platformdirs import user_cache_path

from bayes_cardio.errors import BayesCardioError
from bayes_cardio.io.files import expand_path, is_writable_directory


def redirect_unwritable_caches() -> None:
    """Point each library that has no writable cache at `get_private_directory`.

    This sets environment variables, so that worker processes share the directory.
    """
    _redirect_numba_cache()
    _redirect_pytensor_cache()
    _redirect_matplotlib_cache()


@cache
def get_private_directory() -> Path:
    """Return a temporary directory that is removed at exit. It holds code, so it is owner-only."""
    try:
        directory = tempfile.mkdtemp(prefix="bayes_cardio-")
    except OSError as error:
        raise BayesCardioError(
            "Cannot cache compiled code: the home directory and the temporary directory are "
            "read-only. Set TMPDIR to a writable directory."
        ) from error
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def hash_packages(*packages: ModuleType) -> str:
    """Return a hash of every source file in `packages` and their subpackages.

    It keys compiled code. Numba's own key covers only the file that defines a function, and misses
    the functions and constants that it takes from other files.
    """
    directories = {Path(directory) for package in packages for directory in package.__path__}
    source_files = {file for directory in directories for file in directory.rglob("*.py")}
    digest = hashlib.sha256()
    for file in sorted(source_files):
        if file.is_file():  # an editor's lock file may be a dangling link
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def add_cache_key[Function: Callable[..., Any]](key: str) -> Callable[[Function], Function]:
    """Return a decorator, to apply before Numba's, that caches a function separately by `key`."""

    def rename_function(function: Function) -> Function:
        function.__qualname__ += f"_{key}"  # Numba names its cache files after this
        return function

    return rename_function


def _redirect_numba_cache() -> None:
    candidates = [Path(__file__).with_name("__pycache__"), user_cache_path() / "numba"]
    if configured_directory := os.environ.get("NUMBA_CACHE_DIR"):
        candidates.append(Path(configured_directory))
    if any(map(is_writable_directory, candidates)):
        return
    os.environ["NUMBA_CACHE_DIR"] = str(get_private_directory() / "numba")
    if numba := sys.modules.get("numba"):
        numba.config.reload_config()


def _redirect_pytensor_cache() -> None:
    if is_writable_directory(expand_path("~/.pytensor")):
        return
    config_path = get_private_directory() / "pytensorrc"
    config_path.write_text(f"[global]\nbase_compiledir = {get_private_directory() / 'pytensor'}\n")
    # Later files take precedence, so the user's settings override this one.
    user_config_paths = os.environ.get("PYTENSORRC", "~/.pytensorrc")
    os.environ["PYTENSORRC"] = f"{config_path}{os.pathsep}{user_config_paths}"


def _redirect_matplotlib_cache() -> None:
    # Matplotlib has the same fallback, but warns when it uses it.
    if not is_writable_directory(user_cache_path() / "matplotlib"):
        os.environ.setdefault("MPLCONFIGDIR", str(get_private_directory() / "matplotlib"))
