"""The properties that all public figures share."""

import itertools

import matplotlib as mpl
import numpy as np
import pytest
import xarray as xr
from matplotlib.colors import to_hex

import bayes_cardio as bc
from bayes_cardio import report
from bayes_cardio.analysis.ladder import Ladder
from bayes_cardio.report import style
from tests.report.support import parse_integers


@pytest.fixture(scope="module")
def arguments(three_fits, rows, flow_study, predicted, comparison):
    x, y = rows
    time = np.linspace(0, 1, 10)
    priors = {"a": (0, 1), "b": (0, 1)}
    calibration = bc.calibrate(lambda row: row["a"] + row["b"] * time, 0.5 + time / 2, 0.2, priors)
    return {
        **dict.fromkeys(("plot_pairs", "plot_posterior", "plot_posterior_predictive"), calibration),
        "plot_calibration_residuals": calibration,
        "plot_propagation": bc.propagate(three_fits["ols"], thresholds=0),
        "plot_calibration": predicted,
        "plot_coefficient_sizes": three_fits,
        "plot_coefficients": three_fits,
        "plot_covariance": three_fits,
        **dict.fromkeys(
            ("plot_chains", "plot_loo_pit", "plot_prior_sensitivity"), three_fits["nuts"]
        ),
        "plot_residuals_by_input": predicted,
        "plot_sbc": bc.sbc(x, degree=1, simulations=10),
        "plot_diagnostics": three_fits["nuts"],
        "plot_histories": flow_study,
        "plot_ladder": Ladder(three_fits, comparison, xr.Dataset()),
        "plot_learning_curve": bc.learning_curve(x[:60], y[:60], x[60:], y[60:], [3, 20], degree=1),
        "plot_legendre": 3,
        "plot_loops": flow_study.run,
        "plot_parity": bc.cross_validate(x, y, degree=1),
        "plot_predictions": predicted,
        "plot_reconstructed_loops": flow_study,
        "plot_residuals": predicted,
        "plot_scores": comparison,
        "plot_sobol": {name: bc.sobol(fit) for name, fit in three_fits.items()},
        "plot_uncertainty": three_fits,
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [name for name in dir(report) if name.startswith("plot_")])
def test_plot_has_labels_and_method_colours(name, arguments):
    original_rc_params = dict(mpl.rcParams)
    figure = getattr(report, name)(arguments[name])
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert dict(mpl.rcParams) == original_rc_params
    assert figure.get_label()
    assert figure.get_supxlabel() or any(axes.get_xlabel() for axes in figure.axes)
    assert figure.get_supylabel() or any(axes.get_ylabel() for axes in figure.axes)
    for line in itertools.chain.from_iterable(axes.lines for axes in figure.axes):
        if expected := style.METHOD_COLOURS.get(line.get_label().lower()):
            assert to_hex(line.get_color()) == expected.lower()


def test_plot_of_100_outputs_has_legible_ticks():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(80, 3))
    noise = np.where(np.arange(100) % 5 == 0, 1, 1e-3)
    y = x @ rng.uniform(1, 2, (3, 100)) + noise * rng.normal(size=(80, 100))
    fit = bc.fit(x[:50], y[:50], "ols", degree=1)
    figure = report.plot_parity(report.predictions(fit, x[50:], y[50:]))
    assert [panel.get_title("right") for panel in figure.axes] == [
        f"y{i}" for i in range(0, 100, 5)
    ]
    assert {20, 100} <= set(parse_integers(figure.get_label()))
    scores = report.plot_scores(bc.compare({"ols": fit}, x[50:], y[50:]))
    for figure in (scores, report.plot_sobol(bc.sobol(fit))):
        figure.draw_without_rendering()
        right_edges = [label.get_window_extent().x1 for label in figure.axes[1].get_xticklabels()]
        assert np.diff(right_edges).min() > 15  # pixels: more than a line of text
        assert figure.get_figheight() < 8
