import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayes_cardio as bc
from bayes_cardio.report.builders.models import EMULATOR_SCORE_LABELS
from tests.assertions import get_codes, get_finding
from tests.cli.support import assert_error


@pytest.fixture
def ap_command(command):
    """Run ``bayes-cardio ap ...`` from a string of arguments."""
    return lambda line, **options: command("ap", *line.split(), **options)


def test_ap_commands_chain_from_simulation_to_prediction(ap_command, tmp_path):
    ap_command("simulate --cells 150 --sampling 4 --csv --out cells")
    result = ap_command(
        "emulate cells/parameters.csv cells/traces.csv --variant M1 --variant M2 --degree 1"
        " --out fit",
        draw=True,
    )
    scores = [finding.values for finding in result.findings if finding.code == "emulator_score"]
    assert {score["name"]: score["cell_count"] for score in scores} == {"M1-rvm": 30, "M2-rvm": 30}
    for score in ("r2", "amplitude_error", "area_error"):
        assert EMULATOR_SCORE_LABELS[score] in result.out
    assert {"traces.png", "modes.png", "errors.csv"} <= {
        path.name for path in (tmp_path / "fit").iterdir()
    }

    result = ap_command("predict fit/emulator-M2-rvm.nc cells/parameters.csv --out new")
    expected = bc.load("fit/emulator-M2-rvm.nc").predict(bc.ap.population(150))
    np.testing.assert_allclose(
        pd.read_csv("new/upper.csv", index_col=0), expected["upper"], atol=1e-4
    )
    counts = get_finding(result.findings, "unsure_cell_count").values
    assert counts == {"count": expected["unsure"].sum(), "cell_count": 150}


def test_emulate_simulates_population_without_tables(ap_command):
    ap_command("emulate --cells 250 --members 2 --out fit", draw=True)
    assert bc.load("fit/emulator.nc").settings["cells"] == 200
    assert pd.read_csv("fit/errors.csv", index_col=0).loc[EMULATOR_SCORE_LABELS["r2"]].item() > 0.8


def test_simulate_takes_table_and_protocol(ap_command, tmp_path):
    (tmp_path / "drugs.csv").write_text("drug,gKr\ncontrol,1\nblocked,0\n")
    ap_command("simulate drugs.csv --beats 3 --record 2 --cycle-length 800 --out cells", draw=True)
    expected = bc.ap.simulate({"gKr": [1, 0]}, beats=3, record=2, cycle_length=800)
    np.testing.assert_array_equal(xr.load_dataarray("cells/traces.nc"), expected)
    apd90 = pd.read_csv("cells/features.csv", index_col=["cell", "beat"])["apd90"]
    assert apd90["blocked", 3] > apd90["control", 3] + 20


@pytest.mark.filterwarnings("default::bayes_cardio.BayesCardioWarning")
def test_simulate_reports_weak_stimulus(ap_command):
    result = ap_command("simulate --cells 5 --amplitude -3", draw=True)
    assert get_codes(result.stderr_findings) == ["cells_not_fired"]
    assert get_finding(result.verdict, "firing_counts").values["unfired_count"] == 5


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("simulate x.csv", ["gKr", -1, "row 1"]),
        ("simulate --sampling 0", ["sampling", 0]),
        ("emulate x.csv", ["parameters", "traces"]),
        ("emulate x.csv v.csv", [2, 1, "traces"]),
        ("emulate x.csv missing.nc", ["missing.nc"]),
        ("emulate --test 20", ["--test", 20]),
    ],
)
def test_ap_commands_reject_invalid_arguments(ap_command, tmp_path, line, names):
    (tmp_path / "x.csv").write_text("gKr,gNa\n1,1\n-1,1\n")
    (tmp_path / "v.csv").write_text("cell,0,1\na,-80,-80\n")
    assert_error(ap_command(line, status=1), *names)
