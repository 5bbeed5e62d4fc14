import numpy as np

import bayes_cardio as bc
from bayes_cardio import report
from tests.assertions import expect_error


def test_plot_calibration_marks_coverage_of_compare(predicted, comparison):
    marks = [
        line
        for line in report.plot_calibration(predicted).axes[0].lines
        if line.get_marker() == "o"
    ]
    np.testing.assert_allclose(
        [mark.get_ydata()[0] for mark in marks], comparison.coverage.mean("output")
    )


def test_plot_residuals_marks_uncovered_observations(predicted, comparison):
    panels = report.plot_residuals(predicted, "=1+1").axes
    crosses = [len(panel.lines[1].get_xdata()) for panel in panels]
    np.testing.assert_allclose(crosses, 100 * (1 - comparison.coverage.sel(output="=1+1")))


def test_plot_predictions_rejects_unknown_output(predicted):
    with expect_error("absent", "=1+1"):
        report.plot_predictions(predicted, "absent")


def test_plot_parity_rejects_predictions_without_observations(three_fits, rows):
    with expect_error("bc.report.predictions"):
        report.plot_parity(three_fits["rvm"].predict(rows[0]))


def test_plot_residuals_by_input_shows_missed_input():
    x = bc.design({f"p{i}": (-1, 1) for i in range(20)}, 256)
    y = x.p0 + x.p17**2
    figure = report.plot_residuals_by_input(bc.cross_validate(x, y, "ols", degree=1))
    (panel,) = (axes for axes in figure.axes if axes.get_title("right") == "p17")
    input_values, error = panel.lines[-1].get_data()
    assert np.corrcoef(input_values**2, error)[0, 1] > 0.9
