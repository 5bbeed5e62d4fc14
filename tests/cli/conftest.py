import numpy as np
import pandas as pd
import pytest

from tests.cli.support import run_command


@pytest.fixture
def command(monkeypatch, tmp_path):
    """`run_command`, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    return run_command


@pytest.fixture
def runs(tmp_path):
    """A study saved as runs.csv. By variance, `p` is 80% `a` and 20% `b`; `q` is all `c`."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(-1, 1, (60, 3)), columns=["a", "b", "c"])
    table["p"] = 2 * table.a + table.b + 0.02 * rng.normal(size=60)
    table["q"] = 5 + table.c + 0.02 * rng.normal(size=60)
    table.to_csv(tmp_path / "runs.csv", index=False)
    return table
