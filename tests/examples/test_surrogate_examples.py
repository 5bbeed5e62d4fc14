from pathlib import Path

import numpy as np

import bayes_cardio as bc


def test_readme_saves_accurate_fit(run_page):
    run_page("README.md")
    predicted = bc.load("fit.nc").predict({"radius": [0.9, 1.1], "flow": [70, 90]})
    np.testing.assert_allclose(predicted.estimate[:, 0], [70 / 0.9**4, 90 / 1.1**4], rtol=0.01)


def test_getting_started_page_predicts_within_noise(run_page):
    variables = run_page("getting-started.md")
    errors = variables["predicted"].estimate.values[:, 0] - variables["y_test"]
    assert np.sqrt(np.mean(errors**2)) < 1.5  # the noise has SD 1
    assert all(Path(name).stat().st_size for name in ("sobol.png", "results/report.html"))


def test_studies_page_predicts_pulse(run_page):
    variables = run_page("studies.md")
    assert np.std(variables["mean"] - variables["y"]) < 0.1 * variables["y"].std()
    assert variables["indices"]["total"].idxmax("input").item() == "C"


def test_models_page_draws_functions_around_simulator(run_page):
    variables = run_page("models.md")
    assert variables["pressure"].shape == (200, 20, 50)
    np.testing.assert_allclose(variables["pressure"].mean("draw"), variables["y_test"], rtol=0.02)


def test_stored_results_page_opens_fit_in_arviz(run_page):
    tree = run_page("stored-results.md")["tree"]
    assert {"posterior", "log_likelihood", "observed_data"} <= set(tree.children)
