import numpy as np
import pytest
import xarray as xr

import bayes_cardio as bc
from bayes_cardio.analysis.comparison import assess_comparison
from tests.assertions import expect_error, get_finding
from tests.surrogates.support import create_dense_quadratic_data

pytestmark = pytest.mark.slow_file


@pytest.fixture(scope="module")
def problem():
    return create_dense_quadratic_data()


@pytest.fixture(scope="module")
def nuts_fit(problem):
    x, y = problem
    return bc.fit(x[:100], y[:100], "nuts", 2)


@pytest.mark.parametrize("method", ["laplace", "advi"])
def test_approximation_matches_nuts_on_well_determined_terms(tmp_path, problem, nuts_fit, method):
    x, y = problem
    fit = bc.fit(x[:100], y[:100], method, 2)
    scores = bc.compare({method: fit, "nuts": nuts_fit}, x[100:], y[100:]).sel(fit=method)
    assert scores.attrs["reference"] == "nuts"
    np.testing.assert_allclose(scores.coefficient_sd_ratio, 1, atol=0.08)
    assert (scores.mean_shift < 0.1).all()
    assert fit.converged
    assert f"{float(scores.pareto_k.max()):.2f}" in fit.convergence
    xr.testing.assert_identical(bc.fit(x[:100], y[:100], method, 2).draws(), fit.draws())
    fit.save(tmp_path / "fit.nc")
    loaded = bc.load(tmp_path / "fit.nc")
    xr.testing.assert_identical(loaded.predict(x), fit.predict(x))
    assert (loaded.options, loaded.convergence) == (fit.options, fit.convergence)


def test_pareto_k_separates_normal_posterior_from_wide_horseshoe(problem):
    x, y = problem
    flat_fit = bc.fit(x, y[:, 0], bc.Laplace(bc.Flat()), 2)
    assert flat_fit.diagnostics.pareto_k.item() < 0.5
    assert flat_fit.options.assess_convergence(flat_fit.diagnostics).code == "approximation_usable"
    np.testing.assert_allclose(
        flat_fit.coefficients.sd, bc.fit(x, y[:, 0], "ols", 2).coefficients.sd, rtol=0.06
    )
    horseshoe_fit = bc.fit(x[:40], y[:40, 0], "laplace", 12)
    assert horseshoe_fit.diagnostics.pareto_k.item() > 0.7
    finding = horseshoe_fit.options.assess_convergence(horseshoe_fit.diagnostics)
    assert (finding.code, str(finding)) == ("approximation_unreliable", horseshoe_fit.convergence)
    comparison = bc.compare({"laplace": horseshoe_fit}, x[40:], y[40:, 0])
    assert str(get_finding(assess_comparison(comparison), "high_pareto_k")) in comparison.verdict


def test_laplace_preserves_constant_output(problem):
    x, y = problem
    fit = bc.fit(x, np.column_stack([y[:, 0], np.full(400, 7.0)]), "laplace", 2)
    np.testing.assert_allclose(fit.predict(x).estimate[:, 1], 7)


def test_approximations_reject_invalid_options():
    with expect_error("FixedScales"):
        bc.Laplace(bc.FixedScales())
    with expect_error("steps", 3):
        bc.ADVI(steps=3)
