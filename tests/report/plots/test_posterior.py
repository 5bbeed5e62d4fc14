import numpy as np
import pytest

import bayes_cardio as bc
from bayes_cardio import report
from bayes_cardio.report import style
from tests.assertions import expect_error
from tests.report.plots.lines import find_line


def test_plot_covariance_shows_reference_as_correlation(three_fits):
    panels = report.plot_covariance(three_fits, "=1+1").axes
    ols, _, nuts = (np.diag(panel.images[0].get_array()) for panel in panels[:3])
    sd = {name: fit.coefficients.sd.values[1, 1:] for name, fit in three_fits.items()}
    np.testing.assert_allclose(nuts, 1)
    np.testing.assert_allclose(np.sort(ols), np.sort((sd["ols"] / sd["nuts"]) ** 2), rtol=1e-3)


def test_plot_coefficients_omits_fit_with_other_input_scaling(three_fits, rows):
    wider = bc.fit(rows[0][:60], rows[1][:60], degree=1, inputs=[(-1.2, 1.2)] * 3)
    fits = {"wider": wider, **three_fits}
    (legend,) = report.plot_coefficients(fits).legends
    assert [text.get_text() for text in legend.texts] == ["OLS", "RVM", "NUTS"]
    coefficients, predictions = report.plot_uncertainty(fits).axes
    assert len(find_line(coefficients, "wider").get_xdata()) == 0
    assert len(find_line(predictions, "wider").get_xdata()) == 120


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["plot_coefficient_sizes", "plot_coefficients", "plot_covariance"])
def test_coefficient_plot_accepts_fit_without_active_terms(name, rows):
    fit = bc.fit(rows[0], np.full(160, 2.0), degree=1)
    assert style.encode_png(getattr(report, name)(fit)).startswith(b"\x89PNG")


def test_nuts_plots_reject_closed_form_fit(three_fits):
    with expect_error("RVM", "NUTS"):
        report.plot_diagnostics(three_fits["rvm"])
    with expect_error("NUTS"):
        report.plot_uncertainty(three_fits["rvm"])


def test_plot_loo_pit_shows_heavy_tails():
    x = np.linspace(0, 1, 400)
    rng = np.random.default_rng(0)

    def measure_max_deviation(noise):
        _, cdf_panel = report.plot_loo_pit(bc.fit(x, x + noise, "ols", 1)).axes
        return abs(cdf_panel.lines[0].get_ydata()).max()

    bound = 2.3 / np.sqrt(400)  # Kolmogorov's, at 1 in 20,000
    assert measure_max_deviation(rng.normal(size=400)) < bound
    assert measure_max_deviation(rng.uniform(-1, 1, 400) ** 7) > bound


def test_plot_loo_pit_rejects_method_that_tunes_its_prior():
    x = np.linspace(0, 1, 400)
    with expect_error("cross_validate"):
        report.plot_loo_pit(bc.fit(x, x**2, "rvm", 1))
