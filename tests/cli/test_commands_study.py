import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import bayes_cardio as bc
from tests.assertions import get_codes, get_finding
from tests.cli.support import assert_error, read_arguments
from tests.report.support import parse_integers, read_page

pytestmark = pytest.mark.slow_file

STUDY = """
runs = 48
[simulator]
function = "solver.py:simulate"
[inputs]
left.R = [1, 3]
flow = "norm(10, 1)"
valve = ["open", "stiff"]
[thresholds]
drop = 25
"""
# It fails in a narrow range of one input, and appends a character to "calls" on each call.
SOLVER = """
import numpy as np
def simulate(row):
    print(file=open("calls", "a"))
    if abs(row["left.R"] - 2.02) < 0.016:
        raise RuntimeError("=diverged")
    drop = row["left.R"] * 10 + row["flow"] - 10
    return {"drop": drop, "a/wave": drop * np.arange(5) + (row["valve"] == "stiff"), "one": 1}
"""


@pytest.fixture
def study(tmp_path):
    (tmp_path / "solver.py").write_text(SOLVER)
    (tmp_path / "study.toml").write_text(STUDY)
    return tmp_path / "study.toml"


@pytest.mark.filterwarnings("always::bayes_cardio.BayesCardioWarning")
def test_run_reports_and_resumes_study(command, study):
    result = command("run", study, "--out", "out", draw=True)
    assert get_finding(result.stderr_findings, "outputs_constant").values["outputs"] == "'one'"
    runs = bc.tables.read("out/runs.csv")
    assert set(runs.failure.dropna()) == {"RuntimeError: =diverged"}
    assert get_finding(result.verdict, "runs_failed").values["count"] == runs.failure.count()
    # A uniform on (10, 30) plus a standard normal passes 25 a quarter of the time.
    statistics = xr.load_dataset("out/statistics/numbers.nc", engine="h5netcdf").sel(output="drop")
    np.testing.assert_allclose(
        [statistics.exceedance, statistics.output_mean], [0.25, 20], rtol=0.01
    )
    exceedance = get_finding(result.verdict, "exceedance").values
    assert (exceedance["output"], exceedance["threshold"]) == ("drop", 25)
    assert exceedance["percent"] == pytest.approx(100 * statistics.exceedance.item())
    assert Path("out/output-distributions.png").exists()
    assert "sobol-indices-of-a-wave.csv" in read_page(Path("out/report.html"))
    assert command(*read_arguments(Path("out/report.html"))).out == result.out
    assert len(Path("calls").read_text()) == 48
    assert command("report", "out").report_path.name == "report.html"
    assert "sobol-indices-of-a-wave.csv" in read_page(Path("out/report.html"))

    options = "--bounds", "left.R=1:2", "--threshold", 30
    command("propagate", "out/models/a_wave.nc", *options, draw=True)
    table = bc.tables.read("results/propagate/statistics-of-a_wave.csv")
    np.testing.assert_allclose(table["mean"], 15 * np.arange(5) + 0.5, atol=0.02)
    np.testing.assert_allclose(table["exceedance"][:3], [0, 0, 0.525], atol=0.01)


@pytest.mark.filterwarnings("always::bayes_cardio.BayesCardioWarning")
def test_run_accepts_results_of_exported_design(command, study):
    study.write_text(STUDY.replace('[simulator]\nfunction = "solver.py:simulate"', ""))
    command("design", study, "--out", "design.csv")
    runs = pd.read_csv("design.csv")
    assert [*runs] == ["run", "left.R", "flow", "valve"]
    assert stats.kstest(runs.flow, stats.norm(10, 1).cdf).statistic < 0.05
    runs.assign(drop=(10 * runs["left.R"]).mask(runs.run == 5)).to_csv("done.csv", sep=";")
    assert_error(command("run", study, status=1), "[simulator]", "--results")
    result = command("run", study, "--results", "done.csv", "--out", "out")
    exceedance = get_finding(result.verdict, "exceedance").values
    assert exceedance["percent"] == pytest.approx(25, abs=0.05)
    fit_result = command("fit", "done.csv", "--outputs=drop", "--methods=ols", "--out=fit")
    for command_result in (result, fit_result):
        excluded = get_finding(command_result.stderr_findings, "nan_rows_excluded").values
        assert (excluded["index_name"], excluded["labels"]) == ("line", "6")

    runs[runs["left.R"] < 2].to_csv("low.csv")
    options = "--samples", "low.csv", "--threshold", "drop=25"
    result = command("propagate", "fit/ols.nc", *options, draw=True)
    exceedance = get_finding(result.verdict, "exceedance").values
    assert [exceedance[key] for key in ("percent", "lower", "upper")] == [0, 0, 0]


def test_run_completes_cells_example(command):
    result = command("run", "--example=cells", "--out=out", draw=True)
    exceedance = get_finding(result.verdict, "exceedance").values
    assert (exceedance["output"], exceedance["threshold"]) == ("apd90", 360)
    assert exceedance["unit"].strip() == "ms"
    main_inputs = get_finding(result.verdict, "main_inputs").values
    assert (main_inputs["output"], main_inputs["inputs"].split()[0]) == ("voltage", "gCaL")


@pytest.mark.parametrize(
    ("old", "new", "names"),
    [
        ("runs", "rnus", ["rnus", "'runs'", "'runs'"]),  # suggested, then listed
        ("48", '"48"', ["runs", "'48'"]),
        ("48", "0", ["runs", 1, 0]),
        ("48", "48\nquantiles = [5]", ["quantiles", "[5]"]),
        ("48", '48\noutputs = ["dorp"]', ["thresholds.drop", "'dorp'"]),
        ("[inputs]", "[inputs]\nquantiles = [0.01, 0.99]", ["inputs.quantiles", "top"]),
        ("[inputs]", '[inputs]\noutputs = ["drop"]', ["inputs.outputs", "top"]),
        ("= 25", "= 25\nseed = 3", ["thresholds.seed", "top"]),
        ("48", "48\ntimeout = 0", ["timeout", 0]),
        ("48", '48\noutputs = ["drop", "flow"]', ["outputs", "'flow'"]),
        ("[inputs]", "[input]", ["'input'", "'inputs'", "'inputs'"]),
        ("function", "funtion", ["simulator.funtion", "'function'"]),
        (":simulate", ":solve", ["solver.py", "'solve'"]),
        ("[1, 3]", "[3, 1]", ["inputs.left.R", "(3, 1)"]),
        ("[1, 3]", "{ sigma = 0.3 }", ["inputs.left.R", "sigma", "lognorm"]),
        ("[1, 3]", "{ sigma = 0.3, mean = 2 }", ["inputs.left.R.mean", "'sigma'"]),
        ("[1, 3]", "{ sigam = 0.3 }", ["inputs.left.R.sigam", "sigma"]),
        ("norm(", "normal(", ["inputs.flow", "normal(10, 1)"]),
        ("= 25", '= "high"', ["thresholds.drop", "number"]),
        ("= 25", "25", ["TOML", "line 10"]),
        ('function = "solver.py:simulate"', 'cell = "courtemanche"', ["thresholds.drop"]),
    ],
)
def test_run_rejects_invalid_key_before_any_run(command, study, old, new, names):
    study.write_text(STUDY.replace(old, new, 1))
    assert_error(command("run", study.name, status=1), *names)
    assert not Path("calls").exists()


def write_study(body, settings="", tables=""):
    Path("solver.py").write_text(f"import os, time\ndef simulate(row):\n    {body}\n")
    simulator = '[simulator]\nfunction = "solver.py:simulate"'
    Path("study.toml").write_text(
        f"runs = 32\n{settings}\n{simulator}\n[inputs]\na = [1, 2]\n{tables}"
    )


def read_verdict(result):
    """Return the printed findings, and check that the report has the same."""
    page_messages = re.findall("<li(?: [^>]*)?>(.*)</li>", read_page(result.report_path))
    assert page_messages == [str(finding) for finding in result.verdict]
    return result.verdict


def test_run_rejects_script_that_exits_on_import(command):
    write_study("return 1\nraise SystemExit(0)")
    assert_error(command("run", "study.toml", status=1), "__main__")


@pytest.mark.filterwarnings("always::bayes_cardio.BayesCardioWarning")
def test_run_verdict_opens_with_failed_runs(command):
    faults = "time.sleep(600 * (row['a'] < 1.03125)); row['a'] > 1.96875 and os.abort()"
    write_study(f"{faults}; return row['a']", "timeout = 2")
    verdict = read_verdict(command("run", "study.toml", "--out=out"))
    assert (verdict[0].code, verdict[0].values["count"]) == ("runs_failed", 2)
    assert "runs_suffice" not in get_codes(verdict)
    timeout, crash = bc.tables.read("out/runs.csv").sort_values("a").failure.dropna()
    assert "SIGABRT" in crash
    assert timeout.startswith("TimeoutError")
    assert parse_integers(timeout) == [2]


@pytest.mark.filterwarnings("always::bayes_cardio.BayesCardioWarning")
def test_run_verdict_lists_warnings_first(command):
    write_study("return 1")
    runs = bc.design({"a": (1, 1.1)}, 32)
    runs.assign(y=runs.a.mask(runs.index == 3)).to_csv("done.csv", index=False)
    result = command("run", "study.toml", "--results=done.csv", "--out=out")
    warnings = re.findall("^Warning: (.*)", result.err, re.M)
    assert {"inputs_extrapolated", "nan_rows_excluded"} <= set(get_codes(result.stderr_findings))
    assert [str(finding) for finding in read_verdict(result)[: len(warnings)]] == warnings


@pytest.mark.filterwarnings("always::bayes_cardio.BayesCardioWarning")
@pytest.mark.parametrize(
    ("units", "code"), [('units = "SI"', "implausible_units"), ("", "threshold_out_of_scale")]
)
def test_run_verdict_opens_with_implausible_unit(command, units, code):
    model = Path(bc.datasets.synthetic_aorta()[0]).with_name("aorta.json").as_posix()
    Path("study.toml").write_text(
        f'runs = 16\noutputs = ["systolic"]\n[simulator]\nsvzerod = "{model}"\n{units}\n'
        '[inputs]\n"descending.Rd" = { sigma = 0.1 }\n[thresholds]\nsystolic = 150'
    )
    result = command("run", "study.toml", "--workers=1", draw=not units)
    assert read_verdict(result)[0].code == code


@pytest.mark.filterwarnings("always::bayes_cardio.BayesCardioWarning")
def test_run_keeps_scalars_with_reserved_names_or_ragged_curves(command):
    write_study(
        "return dict.fromkeys(['run', 'failure'], row['a']) | {'wave': [1] * int(9 * row['a'])}"
    )
    finding = read_verdict(command("run", "study.toml", "--out=out"))[0]
    assert (finding.code, finding.values["names"]) == ("ragged_curves", "'wave'")
    assert list(pd.read_csv("out/runs.csv")) == ["run_", "a", "run", "failure"]
    write_study("return {'time': 2 * row['a']}", tables="[thresholds]\ntime = 3")
    exceedance = get_finding(command("run", "study.toml", draw=True).verdict, "exceedance").values
    assert (exceedance["output"], exceedance["threshold"]) == ("time", 3)
    assert exceedance["percent"] == pytest.approx(50, abs=0.05)
    write_study("return {'a': 2 * row['a']}")
    assert_error(command("run", "study.toml", status=1), "outputs", "'a'")


@pytest.mark.filterwarnings("always::bayes_cardio.BayesCardioWarning")
def test_run_repeats_edited_script_unless_stale_runs_are_allowed(command):
    def run_study(*options):
        result = command("run", "study.toml", "--out=out", *options)
        runs = pd.read_csv("out/runs.csv")
        return (runs.y0 / runs.a).mean(), result

    write_study("return 2 * row['a']")
    run_study()
    write_study("return 2 * row['a']\ndef plot(): pass")
    assert get_finding(run_study()[1].stderr_findings, "runs_reused").values["count"] == 32
    write_study("return 3 * row['a']")
    gain, result = run_study("--allow-stale")
    assert gain == pytest.approx(2)
    assert read_verdict(result)[0].code == "stale_runs_used"
    assert run_study()[0] == pytest.approx(3)
