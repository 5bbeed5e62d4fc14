from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayes_cardio as bc
from tests.assertions import get_codes, get_finding
from tests.cli.support import assert_error
from tests.report.support import filter_findings, read_page

FIGURES = ["histories", "pressure-flow-loops", "predictions", "coefficient-sizes"]


@pytest.fixture
def small_run(tmp_path):
    """Three faces of the synthetic aorta, as one table."""
    run = bc.flow.read(*bc.datasets.synthetic_aorta()).isel(face=[1, 5, 9])
    columns = {
        f"{name}_{face}": run[name].values[:, i]
        for name in ("pressure", "flow")
        for i, face in enumerate(["left", "middle", "right"])
    }
    pd.DataFrame(columns).to_csv(tmp_path / "run.csv", index=False)
    return tmp_path / "run.csv"


def test_demo_prints_report_path_last(command):
    result = command("demo", "--methods", "ols,rvm", draw=True)
    directory = Path("bayes-cardio-demo").resolve()
    assert result.report_path == directory / "report.html"
    page_findings = filter_findings(result.findings, read_page(result.report_path))
    for findings in (result.findings, page_findings):
        assert {"synthetic_data", "fits_describe_single_run"} <= set(get_codes(findings))
        assert get_finding(findings, "period_detected").values["period"] == 80
    assert {*FIGURES, "reconstructed-loops"} <= {path.stem for path in directory.glob("*.png")}
    assert len(bc.load(directory / "rvm.nc").outputs) == 19


def test_fit_passes_options_to_study(command, small_run):
    options = {"degree": 2, "period": 80, "transient": 300, "train_share": 0.67, "seed": 4}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command("flow", "fit", small_run, "--out=out", "--methods=rvm", "--prob=0.8", *flags, draw=True)
    expected = bc.flow.study(bc.flow.read(small_run), methods="rvm", prob=0.8, **options)
    scores = pd.read_csv("out/comparison.csv")
    for name in ("rmse", "width"):
        np.testing.assert_allclose(scores[name], expected.comparison[name].values[0], rtol=1e-9)


def test_fit_rejects_swapped_files_before_creating_directory(command):
    pressure, flow = bc.datasets.synthetic_aorta()
    assert_error(command("flow", "fit", flow, pressure, "--out=out", status=1), flow, "swapped")
    assert not Path("out").exists()


def test_fit_of_single_cycle_has_reproducible_report(command, small_run):
    pd.read_csv(small_run)[-80:].to_csv("cycle.csv", index=False)
    result = command("flow", "fit", "cycle.csv", "--out=out", "--methods=ols")
    study = bc.flow.study(bc.flow.read("cycle.csv"), methods="ols")
    scores = next(finding for finding in result.verdict if "coverage" in finding.values)
    expected_percent = 100 * study.comparison.rmse.mean().item()
    assert scores.values["error_percent"] == pytest.approx(expected_percent, rel=0.05)
    Path("out/report.html").unlink()
    command("report", "out", draw=True)
    assert str(scores) in read_page(Path("out/report.html"))
