from pathlib import Path

import numpy as np
import pytest

import bayes_cardio as bc
from tests.assertions import get_finding
from tests.cli.support import assert_error
from tests.report.support import read_page


def test_calibrate_agrees_for_study_and_stored_fit(command):
    Path("solver.py").write_text("def run(row):\n    return {'drop': 2 * row['R']}\n")
    Path("study.toml").write_text('[simulator]\nfunction="solver.py:run"\n[inputs]\nR=[0, 2]\n')
    Path("targets.csv").write_text("output,value,sd\ndrop,2.4,0.1\n")
    x = bc.design({"R": (0, 2)}, 32)
    bc.fit(x, (2 * x.R).rename("drop"), "ols", 1).save("fit.nc")
    for model in ("study.toml", "fit.nc"):
        command("calibrate", model, "targets.csv", "--out=out", draw=model == "fit.nc")
        posterior = bc.load("out/calibration.nc").summary().loc["R"]
        np.testing.assert_allclose([posterior.estimate, posterior.sd], [1.2, 0.05], atol=0.01)
    result = command("propagate", "fit.nc", "--samples=out/calibration.nc", "--threshold=3")
    assert get_finding(result.verdict, "exceedance").values["percent"] == 0


def test_calibrate_converts_target_units_for_study_and_stored_fit(command):
    Path("solver.py").write_text("def run(row):\n    return {'drop': 100 * row['R']}\n")
    study = 'runs=16\n[simulator]\nfunction="solver.py:run"\n[inputs]\nR=[0.1, 2]\n'
    Path("study.toml").write_text(study)
    Path("targets.csv").write_text("output,value,sd,unit\ndrop,16,0.3,kPa\n")
    assert_error(command("calibrate", "study.toml", "targets.csv", status=1), "[units]", "kPa")

    Path("study.toml").write_text(f'{study}[units]\ndrop="mmHg"\n')
    command("run", "study.toml", "--out=out")
    study_files = {path: path.read_bytes() for path in Path("out").glob("[!.]*.*")}
    for model in ("study.toml", "out/models/numbers.nc"):
        result = command("calibrate", model, "targets.csv", "--out=out")
        assert bc.load("out/calibration.nc").most_probable["R"] == pytest.approx(1.2, abs=0.01)
        assert result.report_path == Path("out/report-2.html")
    assert all(path.read_bytes() == content for path, content in study_files.items())
    assert command("run", "study.toml", "--out=out").report_path == Path("out/report.html")
    assert "posterior.csv" in read_page(Path("out/report-2.html"))


def test_calibrate_takes_noise_model_and_reports_residuals(command):
    Path("solver.py").write_text("def run(row):\n    return [row['R'] * t for t in range(1, 11)]\n")
    Path("study.toml").write_text('[simulator]\nfunction="solver.py:run"\n[inputs]\nR=[0, 2]\n')
    values = np.arange(1, 11) * np.exp(0.05 * (-1) ** np.arange(10))
    rows = "".join(f"y,{time},{value},{value / 10}\n" for time, value in enumerate(values))
    Path("targets.csv").write_text("output,time,value,sd\n" + rows)
    arguments = ("calibrate", "study.toml", "targets.csv", "--out=out")
    result = command(*arguments, "--noise=Lognormal")
    posterior = bc.load("out/calibration.nc").summary().loc["R"]
    np.testing.assert_allclose([posterior.estimate, posterior.sd], [1, 0.1 / 10**0.5], atol=0.006)
    assert "Residuals" in read_page(result.report_path)
    assert_error(command(*arguments, "--noise=y=pink", status=1), "'pink'", "'student'")
