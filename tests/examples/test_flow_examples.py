from pathlib import Path

import numpy as np
import pandas as pd

import bayes_cardio as bc


def compute_relative_error(study):
    """The median, over fits and faces, of the held-out RMSE divided by the flow's SD."""
    return np.median(study.comparison["rmse"].to_pandas() / study.y.std())


def test_file_formats_page_writes_clean_table(run_page):
    run_page("file-formats.md")
    assert pd.read_csv("clean.csv").to_dict("list") == {"radius": [1.5, 2], "drop": [12.25, 7.5]}


def test_flow_page_fits_aorta(run_page):
    study = run_page("flow.md")["study"]
    assert list(study.fits) == ["ols", "rvm"]
    assert compute_relative_error(study) < 0.1


def test_report_page_publishes_section(run_page):
    run_page("report.md")
    assert Path("predictions.pdf").read_bytes().startswith(b"%PDF")
    assert "Two outlets" in Path("mine/report.html").read_text(encoding="utf-8")


def test_vessel_page_recovers_resistances(run_page):
    run_page("vessel.md")
    resistances = np.sort(bc.load("vessel.nc").branches["resistance"])
    np.testing.assert_allclose(resistances, [5, 40, 90], rtol=0.02)


def test_aorta_notebook_fits_aorta(run_notebook):
    assert compute_relative_error(run_notebook("1-aorta-ols-and-rvm.ipynb")["study"]) < 0.1


def test_vessel_notebook_predicts_new_conditions(run_notebook):
    assert run_notebook("6-condensed-vessel.ipynb")["error"].mean() < 0.02  # after two runs
