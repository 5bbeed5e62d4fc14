import numpy as np
import pytest

import bayes_cardio as bc
from bayes_cardio.report import style
from benchmarks import vessel_networks as networks
from tests.assertions import expect_error

MATHTEXT_NAME = r"$\left$"


@pytest.fixture(scope="module")
def vessel_and_cycle():
    model = networks.create_random_tree(5, seed=2)
    run = networks.solve_network(model, cycles=2, steps=50)
    run["face"] = [MATHTEXT_NAME if face == "RCR_0" else face for face in run["face"].values]
    model["boundary_conditions"][1]["bc_name"] = MATHTEXT_NAME
    vessel = bc.flow.condense(run)
    return vessel, vessel.simulate(model)


def test_waveforms_draw_each_face_with_interval(vessel_and_cycle):
    _, result = vessel_and_cycle
    figure = bc.report.vessel.waveforms(result, "pressure", reference=result)
    for axes, face in zip(figure.axes, result["face"].values, strict=True):
        np.testing.assert_array_equal(axes.lines[0].get_ydata(), result["pressure"].sel(face=face))
        assert (len(axes.lines), len(axes.collections)) == (2, 1)
    assert style.encode_png(figure, dpi=30)
    with expect_error("speed"):
        bc.report.vessel.waveforms(result, "speed")


def test_validation_draws_held_out_predictions(vessel_and_cycle):
    vessel, _ = vessel_and_cycle
    curves = [axes.lines[1].get_ydata() for axes in bc.report.vessel.validation(vessel).axes]
    np.testing.assert_array_equal(np.transpose(curves), vessel.validation["predicted"])


def test_tree_keeps_outlets_of_branch_adjacent(vessel_and_cycle):
    vessel, _ = vessel_and_cycle
    figure = bc.report.vessel.tree(vessel)
    labels = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    rows = np.array([labels.index(style.escape_label(outlet)) for outlet in vessel.outlets])
    for feeds in vessel.branches["feeds"].values:
        assert np.ptp(rows[feeds]) + 1 == feeds.sum()
    assert style.encode_png(figure, dpi=30)
