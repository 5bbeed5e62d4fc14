import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayes_cardio as bc
from bayes_cardio.cli import commands, main
from tests.assertions import get_codes, get_finding
from tests.cli.support import assert_error

COMMAND = [sys.executable, "-m", "bayes_cardio.cli"]


def list_imported_modules(arguments, directory):
    script = "import sys, atexit; atexit.register(lambda: print(*sys.modules, file=sys.stderr));"
    script += "from bayes_cardio.cli import main; main()"
    process = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=directory, capture_output=True, check=True
    )
    return set(process.stderr.decode().split())


def test_help_imports_no_heavy_module(tmp_path):
    imported = list_imported_modules(["--help"], tmp_path)
    assert "typer" in imported
    assert not imported & {"numpy", "pandas", "xarray", "matplotlib", "rich"}


@pytest.mark.usefixtures("runs")
def test_fit_by_rvm_imports_neither_pymc_nor_arviz(tmp_path):
    arguments = ["fit", "runs.csv", "--outputs=p,q", "--folds=2", "--out=out"]
    imported = list_imported_modules(arguments, tmp_path)
    assert "matplotlib" in imported
    assert not imported & {"pymc", "pytensor", "nutpie", "arviz", "arviz_base", "arviz_stats"}


def test_main_prints_error_as_one_line(command):
    result = command("predict", "absent.nc", "absent.csv", status=1)
    (line,) = result.err.splitlines()
    assert line.startswith("Error: ")
    assert_error(result, "absent.nc")
    assert not result.out


@pytest.mark.filterwarnings("default::bayes_cardio.BayesCardioWarning")
def test_main_prints_warning_as_one_line(command, runs):
    with pd.ExcelWriter("runs.xlsx") as workbook:
        for sheet in ("first", "second"):
            runs.to_excel(workbook, sheet_name=sheet, index=False)
    bc.fit(runs[["a", "b"]], runs.p, degree=1).save("fit.nc")
    result = command("predict", "fit.nc", "runs.xlsx")
    finding = get_finding(result.stderr_findings, "multiple_sheets")
    assert finding.values["path"] == "runs.xlsx"
    assert result.err == f"Warning: {finding}\n"


@pytest.mark.parametrize(("encoding", "name"), [("cp1252", "Δp"), ("ascii", "流量")])
def test_main_writes_utf8_to_pipe_in_any_locale(runs, tmp_path, encoding, name):
    runs.rename(columns={"p": name}).to_csv(tmp_path / "runs.csv", index=False)

    def read_stdout(*arguments):
        environment = os.environ | {"PYTHONIOENCODING": encoding}
        return subprocess.check_output([*COMMAND, *arguments], cwd=tmp_path, env=environment)

    options = "--inputs=a,b,c", "--degree=1", "--methods=rvm", "--folds=2"
    stdout = read_stdout("fit", "runs.csv", *options, f"--out={name}")
    assert stdout.decode().splitlines()[-1].endswith(f" {tmp_path / name / 'report.html'}")
    (tmp_path / "predicted.csv").write_bytes(read_stdout("predict", f"{name}/rvm.nc", "runs.csv"))
    assert f"{name}_estimate" in bc.tables.read(tmp_path / "predicted.csv")


def test_main_exits_quietly_if_clean_up_fails_after_interrupt(monkeypatch):
    def fail_after(cause):
        try:
            raise cause
        finally:
            raise ValueError("open writing handle")

    monkeypatch.setattr(commands, "app", lambda *_, **__: fail_after(KeyboardInterrupt))
    with pytest.raises(SystemExit, match="130"):
        main([])
    monkeypatch.setattr(commands, "app", lambda *_, **__: fail_after(LookupError))
    with pytest.raises(ValueError, match="handle"):
        main([])


@pytest.mark.usefixtures("runs")
def test_main_keeps_results_and_resumes_after_interrupt(command, monkeypatch):
    from bayes_cardio.surrogates.ard.method import Job

    arguments = ["fit", "runs.csv", "--outputs=p,q", "--degree=1", "--folds=2", "--out=out"]
    arguments += ["--methods=nuts,rvm"]
    earlier_page = bc.report.publish("out", "Earlier", [], [], {}).read_bytes()
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(Path("out/.checkpoints").glob("[!.]*")):
            time.sleep(0.005)
        process.send_signal(signal.SIGINT)
        stderr = process.communicate()[1]
    assert process.returncode == 130
    assert "interrupted" in stderr.lower()
    assert "Traceback" not in stderr
    assert Path("out/report.html").read_bytes() == earlier_page
    assert bc.load("out/rvm.nc").outputs == ("p", "q")

    checkpoint_count = len(list(Path("out/.checkpoints").glob("[!.]*")))
    sampled = []
    sample = Job.run
    monkeypatch.setattr(Job, "run", lambda job, *rest: sampled.append(job) or sample(job, *rest))
    result = command(*arguments, draw=True)
    assert len(sampled) == 2 * 3 - checkpoint_count  # two outputs, in the fit and in two folds
    assert not Path("out/.checkpoints").exists()
    assert "run_resumed" in get_codes(result.stderr_findings)
    widths = [finding for finding in result.verdict if finding.code.startswith("intervals_")]
    assert [finding.values["fit"] for finding in widths] == ["rvm"]
    table = bc.tables.read("runs.csv")
    x, y = (bc.tables.numbers(table, names) for names in ("abc", "pq"))
    uninterrupted = bc.fit(x, y, "nuts", degree=1)
    np.testing.assert_allclose(
        bc.load("out/nuts.nc").coefficients.estimate, uninterrupted.coefficients.estimate, rtol=1e-6
    )
