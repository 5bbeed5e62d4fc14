import numpy as np
import pytest


def test_checkpoints_page_reuses_runs(run_page, tmp_path):
    variables = run_page("checkpoints.md")
    x = variables["x"]
    np.testing.assert_allclose(variables["y"]["drop"], x.flow / x.radius**4)
    assert len((tmp_path / "runs/finished-runs.jsonl").read_text().strip().splitlines()) == 32


def test_propagation_page_fits_simulator(run_page):
    variables = run_page("propagation.md")
    x = variables["patients"]
    errors = variables["fit"].predict(x).estimate.values[:, 0] - x.start * np.exp(-0.6 / x.R / x.C)
    assert np.sqrt(np.mean(errors**2)) < 0.5  # mmHg


def test_calibration_page_recovers_pulse_pressure(run_page):
    variables = run_page("calibration.md")
    assert variables["result"].converged
    # The measured pulse pressure is 120 - 80, with an SD of 2.8.
    assert variables["pulse_pressure"].output_mean.item() == pytest.approx(40, abs=2.8)


def test_uncertainty_notebook_emulates_pressure(run_notebook):
    variables = run_notebook("4-uncertainty-study.ipynb")
    predicted = variables["emulator"].predict(variables["x_test"]).estimate
    np.testing.assert_allclose(predicted, variables["y_test"], rtol=0.05)


def test_calibration_notebook_converges(run_notebook):
    assert run_notebook("7-calibration.ipynb")["calibration"].converged
