import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayes_cardio as bc
from bayes_cardio.surrogates.linear import METHODS
from tests.assertions import expect_warnings, get_codes, get_finding
from tests.cli.support import assert_error, read_arguments
from tests.exact_gp import create_rows, fit_rows
from tests.problems import TABLES_DIRECTORY
from tests.report.support import filter_findings, read_page

pytestmark = pytest.mark.slow_file

FIT = ("fit", "runs.csv", "--out", "out")


def test_fit_reports_cross_validated_scores_and_sobol_indices(command, runs):
    options = "--outputs", "p,q", "--bounds", "-1:1", "--methods", "ols,rvm"
    result = command(*FIT, *options, draw=True)
    assert result.report_path == Path("out/report.html").resolve()
    assert sorted(path.name for path in Path("out").glob("*.nc")) == ["ols.nc", "rvm.nc"]

    x, y = runs[["a", "b", "c"]], runs[["p", "q"]]
    scores = pd.read_csv("out/comparison.csv", index_col=["fit", "output"])
    for method in ("ols", "rvm"):
        expected = bc.cross_validate(x, y, method, inputs=[(-1, 1)] * 3)
        np.testing.assert_allclose(scores.rmse[method], expected.rmse, rtol=1e-6)
    indices = pd.read_csv("out/sobol-indices.csv", index_col=["fit", "output", "input"])
    np.testing.assert_allclose(indices["first"]["rvm"], [0.8, 0.2, 0, 0, 0, 1], atol=0.02)
    assert re.search(r"\ba: uniform\D*-1, 1\b", result.out)
    row = indices.loc["rvm", "p", "a"]
    assert re.search(
        rf"{row.total:.3f}\D+{row.total_lower:.3f}\D+{row.total_upper:.3f}\D*\n", result.out
    )


def read_rmse():
    return pd.read_csv("out/comparison.csv", index_col=["fit", "output"]).rmse


def test_fit_is_reproduced_by_command_in_report(command, runs):
    runs.rename(columns={"a": "it's $a"}).to_csv("runs.csv", index=False)
    options = ["--inputs", "it's $a,b,c", "--distribution", "it's $a=norm(0, 0.6)"]
    options += ["--degree", 4, "--q-norm", 0.7, "--interaction", 2, "--seed", 3, "--folds", 2]
    result = command(*FIT, *options, draw=True)
    original = bc.load("out/rvm.nc")
    assert original.outputs == ("p", "q")
    truncation = original.basis.truncation
    assert (truncation.degree, truncation.q_norm, original.seed) == (4, 0.7, 3)
    command(*read_arguments(result.report_path), "--out", "again")
    assert bc.load("again/rvm.nc").coefficients.equals(original.coefficients)


def test_fit_holds_out_groups_and_excludes_their_column(command, runs):
    runs = runs.loc[runs.index[:15].repeat(4)].assign(run=np.arange(60) // 4)
    runs.to_csv("runs.csv", index=False)
    result = command(*FIT, "--outputs", "p,q", "--groups", "run", "--degree", 1)
    assert get_finding(result.findings, "table_rows_read").values["inputs"] == "a, b, c"
    x, y = runs[["a", "b", "c"]], runs[["p", "q"]]
    expected = bc.cross_validate(x, y, groups=runs.run, degree=1).rmse
    np.testing.assert_allclose(read_rmse()["rvm"], expected, rtol=1e-6)


def test_fit_scores_on_test_table(command, runs):
    runs[:40].to_csv("runs.csv", index=False)
    runs[40:].iloc[:, ::-1].to_csv("test.csv", index=False)
    result = command(*FIT, "--outputs", "p,q", "--test", "test.csv", draw=True)
    assert re.search(r"\b20\b.*\brows\b", result.out)
    for name in ("rvm", "auto"):
        error = bc.load(f"out/{name}.nc").predict(runs[40:]).estimate.values - runs[40:][["p", "q"]]
        expected = np.sqrt((error**2).mean()) / runs[40:][["p", "q"]].std(ddof=0)
        np.testing.assert_allclose(read_rmse()[name], expected, rtol=1e-6)
    page_findings = filter_findings(result.findings, read_page(result.report_path))
    notes = get_finding(page_findings, "fit_notes").values
    assert notes["method"] == "auto"
    note_codes = get_codes(filter_findings(page_findings, notes["notes"]))
    assert "noise_model" in note_codes
    advice = [item.values for item in page_findings if item.code == "no_exact_reference"]
    assert [(item["fits"], item["method"]) for item in advice] == [
        ("RVM", "nuts"),
        ("auto", "gp-nuts"),
    ]


def test_fit_reports_default_against_exact_gp(command, monkeypatch):
    def reuse_fit(x, y, method, **options):
        return fit_rows() if method == METHODS["gp-nuts"]() else fit_rows(method.name)

    monkeypatch.setattr("bayes_cardio.surrogates.fitting.fit", reuse_fit)  # NUTS takes minutes
    for name, seed in [("runs.csv", 0), ("test.csv", 1)]:
        pd.concat(create_rows(seed=seed), axis=1).to_csv(name, index=False)
    options = "--outputs=u,v", "--methods=auto,gp-nuts", "--test=test.csv"
    result = command(*FIT, *options, draw=True)
    assert bc.load("out/gp-nuts.nc").options.is_exact
    assert pd.read_csv("out/medians-against-exact.csv").fit.tolist() == ["auto"]
    page = read_page(result.report_path)
    codes = get_codes(filter_findings(result.findings, page))
    assert not {"different_models", "no_exact_reference"} & set(codes)
    for heading in ("LOO-PIT", "Convergence", "Ranks and energy"):
        assert f"{heading} of GP-NUTS" in page
    assert "Prior sensitivity" not in page


def test_fit_omits_sobol_indices_of_dependent_inputs(command, runs):
    result = command(*FIT, "--inputs", "a,b,c,p", "--degree", 1)
    assert "'p'" in get_finding(result.findings, "sobol_not_applicable").values["cause"]
    assert not Path("out/sobol-indices.csv").exists()


def test_fit_rejects_second_output_among_inputs(command, runs):
    table = TABLES_DIRECTORY / "second-output.csv"
    result = command("fit", table, "--outputs", "dp", "--out", "out", status=1)
    assert_error(result, "systolic", "systolic", "--inputs")  # as the cause, then in the list
    runs.assign(p=np.exp(runs.a) * runs.b)[["p", "a", "b", "c", "q"]].to_csv(
        "runs.csv", index=False
    )
    assert_error(command(*FIT, "--outputs", "q", status=1), "--inputs", "p, a, b, c")


def test_fit_reports_error_between_grid_levels(command):
    result = command(
        "fit", TABLES_DIRECTORY / "grid.csv", "--outputs", "dp", "--out", "out", draw=True
    )
    assert "grid_levels_held_out" in get_codes(result.findings)
    assert read_rmse().between(0.003, 0.05).all()
    table = pd.read_csv(
        io.StringIO(command("predict", "out/rvm.nc", TABLES_DIRECTORY / "grid-truth.csv").out)
    )
    assert table.dp_estimate[0] == pytest.approx(120.5, abs=0.3)


@pytest.mark.filterwarnings("always::bayes_cardio.BayesCardioWarning")
@pytest.mark.parametrize(
    ("levels", "options"),
    [(["=pig", "steel", "own"], []), ([30, 10, 20], ["--categories", "valve"])],
)
def test_commands_accept_categorical_inputs(command, runs, levels, options):
    runs = runs.assign(valve=levels * 20, p=runs.a + [0, 3, 1] * 20).drop(columns="q")
    runs[:45].to_csv("runs.csv", index=False)
    runs[45:].to_csv("new.csv", index=False)
    has_text_levels = not options  # one case draws each kind of report
    result = command(*FIT, "--outputs", "p", *options, draw=not has_text_levels)
    assert "valve: categor" in result.out
    command("report", "out", "--test", "new.csv", draw=has_text_levels)
    assert read_rmse().max() < 1e-4
    result = command("predict", "out/rvm.nc", "new.csv")
    assert get_codes(result.stderr_findings) == ["predicted_rows_extrapolated"]
    table = pd.read_csv(io.StringIO(result.out))
    np.testing.assert_allclose(table.p_estimate, table.p, atol=1e-4)


def test_fit_handles_discrete_input_and_outlier(command, runs):
    runs = runs.assign(c=[0, 1, 1] * 20).eval("p = 9 + a + c").drop(columns="q")
    runs.loc[7, "p"] = 0
    runs.to_csv("runs.csv", index=False)
    with expect_warnings("outliers_retained") as findings:
        bc.fit(*(bc.tables.read("runs.csv")[names] for names in (["a", "c"], "p")))
    outliers = findings[0].values
    assert (outliers["output"], outliers["row_indices"]) == ("p", [7])
    assert "line 9" in outliers["outliers"]
    runs.drop(7).to_csv("runs.csv", index=False)
    result = command(*FIT, "--outputs=p", "--distribution=c=bernoulli(0.7)", draw=True)
    assert "c: bernoulli(0.7)" in result.out


def test_fit_omits_sobol_indices_of_unexplained_outputs(command, runs):
    runs.assign(flat=3.0, q=np.random.default_rng(1).normal(size=60)).to_csv(
        "runs.csv", index=False
    )
    result = command(*FIT, "--outputs", "p,q,flat", "--methods", "ols", "--degree", 2, draw=True)
    assert get_finding(result.findings, "outputs_unexplained").values["outputs"] == "q, flat"
    assert set(pd.read_csv("out/sobol-indices.csv").output) == {"p"}


@pytest.mark.usefixtures("runs")
@pytest.mark.parametrize(
    ("options", "names"),
    [
        ("", ["--outputs", "a, b, c, p, q"]),
        ("--outputs z", ["runs.csv", "'z'"]),
        ("--outputs p --inputs a,p", ["--inputs", "--outputs", "p"]),
        ("--outputs a,b,c,p,q", ["columns"]),
        ("--outputs p --methods rvm,nust", ["method", "'nust'"]),
        ("--outputs p,q --degree two", ["--degree", "'two'"]),
        ("--outputs p --groups run", ["runs.csv", "'run'"]),
        ("--outputs p,q --bounds a=1:-1", ["'a'", "(1, -1)"]),
        ("--outputs p,q --categories z", ["--categories", "a, b, c"]),
        ("--outputs p --prob 90", ["prob", 90]),
        ("--outputs p --test runs.csv", ["test", 60, 60]),
        ("--outputs p,q --out runs.csv", ["runs.csv"]),
    ],
)
def test_fit_rejects_invalid_options_before_saving(command, options, names):
    assert_error(command(*FIT, *options.split(), status=1), *names)
    assert not list(Path().rglob("*.nc"))


def test_fit_is_saved_if_cross_validation_fails(command, runs):
    runs[:5].to_csv("runs.csv", index=False)
    result = command(*FIT, "--outputs=p,q", "--method=ols", "--degree=1", "--folds=9", status=1)
    assert_error(result, "--folds", "--test")
    assert len(bc.load("out/ols.nc").x) == 5


@pytest.fixture
def saved_fit(runs, tmp_path):
    fit = bc.fit(runs[["a", "b", "c"]], runs[["p", "q"]], degree=1)
    fit.save(tmp_path / "fit.nc")
    return fit


@pytest.mark.filterwarnings("always::bayes_cardio.BayesCardioWarning")
def test_predict_matches_columns_by_name_and_keeps_others(command, saved_fit):
    Path("new.csv").write_text("case;c;b;a\n=1+1;0,1;0,2;0,3\nfar;0;0;5\n")
    result = command("predict", "fit.nc", "new.csv", "--prob", 0.5)
    table = pd.read_csv(io.StringIO(result.out))
    expected = saved_fit.predict([[0.3, 0.2, 0.1], [5, 0, 0]], prob=0.5)
    for name in ("estimate", "sd", "lower", "upper"):
        np.testing.assert_allclose(table[[f"p_{name}", f"q_{name}"]], expected[name])
    assert table.case.tolist() == ["'=1+1", "far"]
    assert table.extrapolated.tolist() == [False, True]
    counts = get_finding(result.stderr_findings, "predicted_rows_extrapolated").values
    assert counts == {"count": 1, "row_count": 2}

    command("predict", "fit.nc", "new.csv", "--prob", 0.5, "--out", "new/predicted.csv")
    assert Path("new/predicted.csv").read_text() == result.out
    assert command("predict", "fit.nc", "new/predicted.csv", "--prob", 0.5).out == result.out


def test_predict_matches_columns_by_position_without_header(command, saved_fit):
    np.savetxt("new.txt", [[0.3, 0.2, 0.1], [0.1, 0.2, 0.3]])
    table = pd.read_csv(io.StringIO(command("predict", "fit.nc", "new.txt").out))
    assert table.p_estimate[0] == pytest.approx(saved_fit.predict([[0.3, 0.2, 0.1]]).estimate[0, 0])


@pytest.mark.usefixtures("saved_fit")
@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("fit.nc short.csv", ["short.csv", "'c'"]),
        ("fit.nc gap.csv", ["gap.csv", "line 3", "'b'"]),
        (". runs.csv", ["fit.nc"]),
        ("runs.csv fit.nc", ["runs.csv", "bayes_cardio"]),
        ("fit.nc runs.csv --out runs.csv", ["runs.csv", "overwrite", "input"]),
    ],
)
def test_predict_rejects_invalid_arguments(command, arguments, names):
    Path("short.csv").write_text("a,b\n1,2\n")
    Path("gap.csv").write_text("a,b,c\n1,2,3\n1,,3\n1,2,3\n")
    assert_error(command("predict", *arguments.split(), status=1), *names)


def test_fit_rerun_excludes_stale_results_from_report(command, runs):
    command(*FIT, "--degree=1", "--outputs=p,q", "--methods=ols,rvm")
    assert Path("out/sobol-indices.png").exists()
    earlier_content = Path("out/ols.nc").read_bytes()

    result = command(*FIT, "--degree=1", "--inputs=a,b,c,p")
    assert get_finding(result.findings, "fits_not_reported").values["files"] == "ols.nc"
    command("report", "out")
    scores = pd.read_csv("out/comparison.csv")
    assert list(zip(scores.fit, scores.output, strict=True)) == [("rvm", "q"), ("auto", "q")]
    assert "OLS" not in Path("out/report.html").read_text().partition("<img")[0]
    assert not list(Path("out").glob("sobol*"))
    assert Path("out/ols.nc").read_bytes() == earlier_content


def test_report_scores_saved_fits_on_test_table(command, runs):
    fit = bc.fit(runs[["a", "b"]][:40], runs.p[:40], degree=1)
    fit.save("out/saved.nc")
    runs[40:].to_csv("test.csv", index=False)
    result = command("report", "out", "--test", "test.csv")
    assert result.out.count("\n") == 1
    assert result.report_path == Path("out/report.html").resolve()
    expected = bc.compare({"saved": fit}, runs[["a", "b"]][40:], runs.p[40:])
    assert pd.read_csv("out/comparison.csv").rmse.item() == pytest.approx(expected.rmse.item())
