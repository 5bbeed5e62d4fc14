import numpy as np
import pandas as pd
import pytest

import bayes_cardio as bc
from bayes_cardio.analysis.comparison import assess_comparison, assess_inference
from tests.assertions import expect_error, get_codes, get_finding
from tests.exact_gp import create_rows, fit_rows
from tests.problems import MAX_Z_SCORE, create_quadratic_data


def test_compare_matches_closed_form_scores():
    row_count = 20_000
    x, y = create_quadratic_data(row_count)
    x_test, y_test = create_quadratic_data(row_count, seed=1)
    fits = {method: bc.fit(x, y, method, 2) for method in ("ols", "rvm", "nuts")}
    comparison = bc.compare(fits, x_test, y_test, prob=0.8)
    noise = 0.1 / y_test.std(axis=0)
    tolerance = MAX_Z_SCORE / np.sqrt(row_count)
    for name, factor in {"rmse": 1, "width": 2 * 1.28155, "crps": np.pi**-0.5}.items():
        np.testing.assert_allclose(comparison[name] / noise, factor, rtol=tolerance)
    np.testing.assert_allclose(comparison.coverage, 0.8, atol=0.6 * tolerance)
    entropy = 0.5 * np.log(2 * np.pi * np.e * 0.01)
    np.testing.assert_allclose(comparison.log_score, -entropy, atol=tolerance)
    agreement = assess_inference(comparison)[0]
    assert (agreement.code, agreement.values["fit"]) == ("intervals_agree", "ols")
    assert agreement.values["prediction_ratio"] == pytest.approx(1, abs=0.01)
    assert agreement.values["reference_converged"]
    assert bc.summarise(comparison).terms_kept["ols"] == 6


def test_assess_comparison_quantifies_narrow_intervals():
    x, y = create_quadratic_data(400)
    x_test, y_test = create_quadratic_data(400, seed=1)
    _, noise_free_y = create_quadratic_data(400, noise_sd=0)
    narrow = bc.fit(x, (2 * noise_free_y + y) / 3, "ols", 2)  # a third of the noise
    fits = {"narrow": narrow, "exact": bc.fit(x, y, "ols", 2), "cubic": bc.fit(x, y, "ols", 3)}
    comparison = bc.compare(fits, x_test, y_test, reference="exact")
    findings = assess_comparison(comparison)
    assert [(finding.code, finding.values["fit"]) for finding in findings[:3]] == [
        ("undercoverage", "narrow"),
        ("intervals_too_narrow", "narrow"),
        ("different_models", "cubic"),
    ]
    for name in ("prediction_ratio", "coefficient_ratio"):
        assert findings[1].values[name] == pytest.approx(1 / 3, rel=0.01)
    assert bc.verdict(comparison) == [str(finding) for finding in findings]
    assert comparison.attrs["verdict"] == " ".join(bc.verdict(comparison))
    np.testing.assert_allclose(comparison.covariance_distance.sel(fit="narrow"), 2 / 3)


def test_compare_matches_outputs_by_name():
    x, y = create_quadratic_data()
    y = pd.DataFrame(y, columns=["p", "q"])
    fits = {"first": bc.fit(x, y, "ols", 2), "second": bc.fit(x, y[["q", "p"]], "ols", 2)}
    for held_out in (y[["q", "p"]], y.to_numpy()):
        np.testing.assert_allclose(*bc.compare(fits, x, held_out).rmse.values)
    with expect_error("fits", "outputs"):
        bc.compare(fits | {"third": bc.fit(x, y.p)}, x, y)


def test_compare_counts_pruned_terms_as_zero_width():
    x, y = create_quadratic_data(200)
    x_test, y_test = create_quadratic_data(200, seed=1)
    fits = {method: bc.fit(x, y, method, 6) for method in ("rvm", "ols")}
    comparison = bc.compare(fits, x_test, y_test, reference="ols")
    sd_ratios = fits["rvm"].coefficients.sd / fits["ols"].coefficients.sd
    np.testing.assert_allclose(comparison.coefficient_sd_ratio[0], sd_ratios.mean("term"), 0.01)
    pruned_count = 28 - round(fits["rvm"].kept.sum("term").median().item())
    finding = get_finding(assess_comparison(comparison), "intervals_too_narrow")
    assert (finding.values["pruned_count"], finding.values["term_count"]) == (pruned_count, 28)
    assert finding.values["coefficient_ratio"] < 0.9


@pytest.mark.parametrize("row_count", [10, 14])
def test_compare_equates_ols_and_flat_prior_on_few_rows(row_count):
    x, y = create_quadratic_data(row_count)
    methods = {"ols": "ols", "flat": bc.NUTS(bc.Flat())}
    fits = {name: bc.fit(x, y[:, 0], method, 2) for name, method in methods.items()}
    x_test, y_test = create_quadratic_data(200, seed=1)
    scores = bc.compare(fits, x_test, y_test[:, 0]).sel(fit="ols")
    # A width from 1,000 effective draws has a relative error of 4%.
    ratios = [scores.prediction_sd_ratio, scores.coefficient_sd_ratio]
    np.testing.assert_allclose(ratios, 1, atol=MAX_Z_SCORE * 0.04)


@pytest.mark.parametrize(
    ("options", "row_count", "keywords"),
    [
        ({"degree": 4}, 60, ["6", "15", "degree", "2", "4"]),
        ({"degree": 2, "inputs": [(-1.2, 1.2)] * 2}, 60, ["basis", "scal"]),
        ({"degree": 2, "noise": "ar1"}, 60, ["noise"]),
        ({"degree": 2}, 30, ["training"]),
    ],
)
def test_assess_inference_reports_different_models(options, row_count, keywords):
    x, y = create_quadratic_data()
    fits = {
        "first": bc.fit(x, y, "ols", 2),
        "second": bc.fit(x[:row_count], y[:row_count], "ols", **options),
    }
    (finding,) = assess_inference(
        bc.compare(fits, *create_quadratic_data(seed=1), reference="second")
    )
    assert finding.code == "different_models"
    assert (finding.values["fit"], finding.values["reference"]) == ("first", "second")
    for keyword in keywords:
        assert keyword in finding.values["difference"]


def test_assess_comparison_lists_inaccurate_fit_first():
    x, y = create_quadratic_data()
    x_test, y_test = create_quadratic_data(seed=1)
    fits = {"quadratic": bc.fit(x, y, "ols", 2), "linear": bc.fit(x, y, "ols", 1)}
    finding = assess_comparison(bc.compare(fits, x_test, y_test, reference="quadratic"))[0]
    assert (finding.code, finding.values["fit"]) == ("inaccurate_fit", "linear")


def test_assess_comparison_detects_regional_undercoverage():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (4400, 3))
    y = rng.normal(x[:, 0], 0.1 * np.exp(2 * x[:, 1]))
    fits = {
        noise: bc.fit(x[:400], y[:400], "ols", 1, noise=noise)
        for noise in ("varying", "independent")
    }
    x_test = x[400:]
    comparison = bc.compare(fits, x_test, y[400:])
    predicted = fits["independent"].predict(x_test).isel(output=0)
    is_covered = ((predicted.lower <= y[400:]) & (y[400:] <= predicted.upper)).values
    is_noisy = x_test[:, 1] > 0.5
    edge_rows = np.argsort(np.square(x_test).sum(axis=1))[-400:]
    scores = comparison.sel(fit="independent").isel(output=0)
    assert scores.noisy_coverage == pytest.approx(is_covered[is_noisy].mean(), abs=0.03)
    assert scores.edge_coverage == pytest.approx(is_covered[edge_rows].mean(), abs=0.02)
    failed, passed = assess_comparison(comparison)
    assert get_codes([failed, passed]) == ["regional_undercoverage", "held_out_scores"]
    assert failed.values["fit"] == "independent"
    assert failed.values["undercovered_regions"] == ["noisy_coverage"]
    assert passed.values["edge_coverage"] == comparison.edge_coverage.sel(fit="varying").item()


def compute_width_ratio(fit, reference, x):
    widths = [item.upper - item.lower for item in (fit.predict(x), reference.predict(x))]
    return (widths[0] / widths[1]).mean("row")


def test_compare_matches_each_fit_with_exact_counterpart():
    x_test, y_test = create_rows(20, seed=1)
    fits = {
        "auto": fit_rows("auto"),
        "gp-nuts": fit_rows(),
        "ols": fit_rows("ols", 1),
        "flat": fit_rows(bc.NUTS(bc.Flat()), 1),
    }
    comparison = bc.compare(fits, x_test, y_test)
    assert comparison.reference_fit.values.tolist() == ["gp-nuts", "gp-nuts", "flat", "flat"]
    for name, reference in [("auto", "gp-nuts"), ("ols", "flat")]:
        expected = compute_width_ratio(fits[name], fits[reference], x_test)
        np.testing.assert_allclose(comparison.prediction_sd_ratio.sel(fit=name), expected)
    assert comparison.coefficient_sd_ratio.notnull().all()
    findings = assess_inference(comparison)
    assert "different_models" not in get_codes(findings)
    pairs = [(item.values["fit"], item.values.get("reference")) for item in findings]
    assert pairs == [("gp-nuts", None), ("auto", "gp-nuts"), ("ols", "flat")]
    assert bc.summarise(comparison).converged.tolist() == [True, False, True, True]

    explicit = bc.compare(fits, x_test, y_test, reference="flat")
    finding = get_finding(assess_inference(explicit), "different_models")
    assert (finding.values["fit"], finding.values["reference"]) == ("auto", "flat")
    assert "gp-nuts" in finding.values["difference"]


def test_compare_distinguishes_gp_without_transforms():
    fits = {"gp": fit_rows(bc.GP(transforms=False)), "exact": fit_rows()}
    findings = assess_inference(bc.compare(fits, *create_rows(seed=1)))
    assert "transforms" in get_finding(findings, "different_models").values["difference"]
