import importlib
import sys
import textwrap
from pathlib import Path

import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A directory of user files. `load_simulator` runs its script as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # it cannot see edits within a second
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    class Project:
        def write_file(self, name, text):
            Path(name).write_text(textwrap.dedent(text))

        def edit_file(self, name, old, new):
            text = Path(name).read_text()
            assert old in text
            Path(name).write_text(text.replace(old, new))

        def unload_modules(self):
            for name, module in list(sys.modules.items()):
                if str(vars(module).get("__file__")).startswith(str(tmp_path)):
                    del sys.modules[name]
            importlib.invalidate_caches()

        def load_simulator(self, name="main.py"):
            self.unload_modules()
            namespace = {"__name__": "__main__", "__file__": name}
            exec(compile(Path(name).read_text(), name, "exec"), namespace)
            return namespace["simulate"]

    yield Project()
    Project().unload_modules()
