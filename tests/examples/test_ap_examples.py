import numpy as np

import bayes_cardio as bc


def test_action_potentials_page_emulates_cells(run_page):
    variables = run_page("action-potentials.md")
    durations = bc.ap.features(variables["paced"])["apd90"]
    assert durations.shape == (3, 2)
    assert (np.diff(durations, axis=0) > 0).all()  # a block of gKr prolongs the action potential
    r2 = variables["comparison"]["r2"]
    assert r2.sel(fit="learned") > 0.95 > r2.sel(fit="M2") > 0.8


def test_action_potentials_notebook_favours_learned_variant(run_notebook):
    comparison = run_notebook("5-action-potentials.ipynb")["comparison"]
    assert comparison["rmse"].idxmin() == "learned"
