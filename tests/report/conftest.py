import numpy as np
import pandas as pd
import pytest

import bayes_cardio as bc


@pytest.fixture(scope="session")
def rows():
    """Inputs and outputs whose names mean something to HTML, Matplotlib or a spreadsheet."""
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.uniform(-1, 1, (160, 3)), columns=[r"$\bad{$", "<i>é/ü</i>", "_c"])
    values = x.values @ [[2, 0], [1, 0], [0, 1e-9]] + rng.normal(size=(160, 2)) * [0.1, 1e-10]
    return x, pd.DataFrame(values, columns=["<script>window.ran = 1</script>", "=1+1"])


@pytest.fixture(scope="session")
def three_fits(rows):
    """The first 60 rows, by each method."""
    x, y = rows
    return {name: bc.fit(x[:60], y[:60], name, degree=1) for name in ("ols", "rvm", "nuts")}


@pytest.fixture(scope="session")
def flow_study():
    run = bc.flow.read(*bc.datasets.synthetic_aorta()).isel(face=[0, 1, 5, 9])
    return bc.flow.study(run, methods=("ols", "rvm"))
