import numpy as np

from bayes_cardio import report
from tests.report.plots.lines import find_line


def test_plot_histories_shades_transient_and_held_out_cycle(flow_study):
    spans = report.plot_histories(flow_study).axes[0].patches
    ends = [(span.get_x(), span.get_x() + span.get_width()) for span in spans]
    assert ends == [(0, flow_study.transient), (480, 559)]


def test_plot_reconstructed_loops_pairs_predicted_flow_with_pressure(flow_study):
    (panel,) = report.plot_reconstructed_loops(flow_study, "6").axes
    pressure, flow = find_line(panel, "RVM").get_data()
    np.testing.assert_array_equal(pressure, flow_study.run.pressure.sel(face="6")[-80:])
    expected = flow_study.fits["rvm"].predict(flow_study.x[-80:]).estimate.sel(output="6")
    np.testing.assert_allclose(flow, expected)
