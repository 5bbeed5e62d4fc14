import numpy as np
import pytest
import xarray as xr

import bayes_cardio as bc
from bayes_cardio.analysis.sbc import QUANTITIES, assess_sbc
from bayes_cardio.surrogates.fitting import fit_without_diagnostics
from bayes_cardio.surrogates.result import EnsembleFit
from tests.assertions import expect_error
from tests.problems import MAX_Z_SCORE

DESIGN = bc.design({"a": (0, 1), "b": (2, 5), "c": (-1, 1)}, 32)


def compute_z_scores(result):
    return (result.coverage - result.prob) / result.standard_error


def test_sbc_passes_least_squares():
    result = bc.sbc(DESIGN, "ols", 2, simulations=400, prob=0.8)
    assert (abs(compute_z_scores(result)) < 4.5).all()
    assert assess_sbc(result).code == "sbc_passed"
    assert result.coefficient.shape == (400, 9)
    assert 0 < result.coefficient.min() < 0.01 < 0.99 < result.coefficient.max() < 1


def test_sbc_fails_rvm_coefficients_and_passes_nuts():
    rvm_result = bc.sbc(DESIGN, method="rvm", degree=2)
    assert compute_z_scores(rvm_result).sel(quantity="coefficient") < -5
    finding = assess_sbc(rvm_result)
    assert finding.code == "sbc_failed"
    assert "coefficient" in finding.values["undercovered"]
    assert rvm_result.verdict == str(finding)
    nuts_result = bc.sbc(DESIGN, bc.NUTS(draws=400, min_ess=100), 2, simulations=30)
    assert (abs(compute_z_scores(nuts_result)) < 4.5).all()


def test_sbc_is_reproducible_on_categorical_design():
    design = DESIGN.assign(valve=np.resize(["tissue", "metal"], 32))
    first, repeated, reseeded = (
        bc.sbc(design, "gp", 1, simulations=10, seed=seed) for seed in (1, 1, 2)
    )
    assert first.identical(repeated)
    assert not first.equals(reseeded)
    assert any("valve" in term for term in first.term.values)


def test_sbc_ranks_default_fits_at_new_rows(monkeypatch):
    fits = []

    def record_fit(*arguments, **options):
        fits.append(fit_without_diagnostics(*arguments, **options))
        return fits[-1]

    monkeypatch.setattr("bayes_cardio.analysis.sbc.fit_without_diagnostics", record_fit)
    design = DESIGN[:12].assign(c=np.resize(["tissue", "metal"], 12))
    result = bc.sbc(design, "auto", simulations=16)
    assert [(type(fit), fit.method, len(fit.outputs)) for fit in fits] == [
        (EnsembleFit, "auto", 1)
    ] * 16
    assert result.method == "auto"
    assert result.quantity.values.tolist() == ["function", "new_run"]
    # A simulation's coverage lies in [0, 1], so its variance is at most prob × (1 - prob).
    assert (abs(result.coverage - 0.9) < MAX_Z_SCORE * np.sqrt(0.9 * 0.1 / 16)).all()
    figure = bc.report.plot_sbc({"auto": result, "ols": bc.sbc(DESIGN, "ols", simulations=10)})
    assert [panel.axison for panel in figure.axes] == [False, *[True] * 5]


def test_sbc_fails_gp_that_fits_wrong_values(monkeypatch):
    def fit_shifted(x, y, *arguments, **options):
        shifted = y + 20 * y.std()
        bounds = {"y0": (shifted.min(), None)}  # a clipped distribution must be ranked too
        return fit_without_diagnostics(x, shifted, "ols", degree=1, output_bounds=bounds)

    monkeypatch.setattr("bayes_cardio.analysis.sbc.fit_without_diagnostics", fit_shifted)
    result = bc.sbc(DESIGN, "gp", simulations=10)
    assert assess_sbc(result).values["undercovered"] == ["function", "new_run"]


@pytest.mark.parametrize("options", [{"degree": 2}, {"interaction": 1}, {"prior": bc.Horseshoe()}])
def test_sbc_selects_finite_basis_for_default_method(options):
    result = bc.sbc(DESIGN, "auto", simulations=10, **options)
    assert result.identical(bc.sbc(DESIGN, "rvm", simulations=10, **options))


@pytest.mark.parametrize("options", [{"degree": "auto"}, {"simulations": 3}, {"prior": bc.Flat()}])
def test_sbc_rejects_invalid_options(options):
    with expect_error(*options, *options.values()):
        bc.sbc(DESIGN, **options)


@pytest.mark.parametrize(
    ("coverage", "standard_error", "code", "undercovered", "overcovered"),
    [
        (0.8, 0.01, "sbc_failed", ["coefficient"], []),
        (0.99, 0.01, "sbc_failed", [], ["coefficient"]),
        (0.8, 0.05, "sbc_passed", [], []),  # within the Monte Carlo error
        (0.89, 0.001, "sbc_passed", [], []),  # significant, but negligible
    ],
)
def test_assess_sbc_flags_coverage(coverage, standard_error, code, undercovered, overcovered):
    variables = {
        "coverage": ("quantity", [coverage, 0.9, 0.9]),
        "standard_error": ("quantity", [standard_error] * 3),
    }
    attrs = {"prob": 0.9, "method": "rvm", "prior": "Horseshoe()"}
    finding = assess_sbc(xr.Dataset(variables, {"quantity": list(QUANTITIES)}, attrs))
    assert finding.code == code
    assert finding.values["undercovered"] == undercovered
    assert finding.values["overcovered"] == overcovered
