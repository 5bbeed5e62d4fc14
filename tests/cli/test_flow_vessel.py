import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import svzerod
import xarray as xr

import bayes_cardio as bc
from benchmarks import vessel_networks as networks
from tests.assertions import get_codes, get_finding
from tests.cli.support import assert_error
from tests.report.support import filter_findings, read_page

VESSEL_PATH = Path(__file__).parents[1] / "fixtures" / "vessel-v1.nc"


def test_simulate_matches_solver_on_proposed_run(command, tmp_path):
    model = networks.create_random_tree(3, seed=0)
    rng = np.random.default_rng(0)
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    out = tmp_path / "out"
    for path in paths:
        config = networks.configure_run(networks.vary_outlets(model, rng), cycles=2, steps=50)
        svzerod.simulate(config).to_csv(path, index=False)
    result = command("flow", "condense", *paths, "--out", out, draw=True)
    assert "vessel_validated" in get_codes(result.verdict)
    assert "single_run_validation" not in get_codes(result.verdict)
    held_out = get_finding(result.verdict, "vessel_validated").values["held_out"]
    assert "runs" in held_out.split()
    assert "next-run.csv" in read_page(out / "report.html")

    command("flow", "simulate", out, out / "next-run.json", "--steps=50", "--out", out, draw=True)
    expected = networks.solve_periodic_cycle(
        model | json.loads((out / "next-run.json").read_text()), 60, 50
    )
    cycle = pd.read_csv(out / "cycle.csv").pivot(index="step", columns="face", values="flow")
    np.testing.assert_allclose(cycle[expected["face"].values], expected["flow"], atol=1e-3)
    assert xr.load_datatree(out / "draws.nc")["predictions"]["flow"].shape == (4, 250, 50, 4)


def test_export_writes_runnable_network_and_keeps_user_file(command, tmp_path):
    result = command("flow", "export", VESSEL_PATH, "--out", tmp_path / "network.json")
    assert "export_error" in get_codes(result.verdict)
    assert np.isfinite(svzerod.simulate(str(tmp_path / "network.json"))["y"]).all()
    (tmp_path / "user.json").write_text("user data")
    command("flow", "export", VESSEL_PATH, "--out", tmp_path / "user.json", status=1)
    assert (tmp_path / "user.json").read_text() == "user data"


def test_condense_pairs_pressure_and_flow_files(command, tmp_path):
    run = networks.solve_network(networks.create_random_tree(2, seed=0), cycles=2, steps=50)
    for name, path in (("pressure", "PGeneral"), ("flow", "QGeneral")):
        np.savetxt(tmp_path / path, run[name], "%13.4E", header="2 3 4", comments="")
    files = tmp_path / "PGeneral", tmp_path / "QGeneral"
    result = command("flow", "condense", *files, "--time-step", 0.018, "--out", tmp_path, draw=True)
    summary = get_finding(result.verdict, "vessel_summary").values
    assert (summary["run_count"], summary["inlets"], summary["outlet_count"]) == (1, "2", 2)
    assert bc.load(tmp_path / "vessel.nc").runs.time_steps == [0.018]


def test_condense_rejects_unregistered_method_as_usage_error(command):
    result = command("flow", "condense", "run.csv", "--out=out", "--method=nut", status=2)
    assert_error(result, "--method", "nut", "laplace")


def test_vessel_commands_print_errors_without_traceback(command, tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(networks.create_random_tree(3, seed=0)))
    result = command("flow", "simulate", VESSEL_PATH, tmp_path / "model.json", status=1)
    assert_error(result, "RCR_2")
    result = command("flow", "condense", tmp_path / "absent.csv", "--out", tmp_path, status=1)
    assert_error(result, "absent.csv")


@pytest.mark.parametrize("by_variable", [True, False])
def test_condense_proposes_model_that_solver_runs(command, tmp_path, by_variable):
    model = networks.configure_run(
        networks.create_random_tree(3, seed=0), 2, 50, output_variable_based=by_variable
    )
    path, run = tmp_path / "model.json", tmp_path / "run.csv"
    path.write_text(json.dumps(model))
    svzerod.simulate(model).to_csv(run, index=False)
    command("flow", "condense", run, "--model", path, "--out", tmp_path / "out")

    proposal = tmp_path / "out" / "next-run.json"
    svzerod.simulate(str(proposal)).to_csv(tmp_path / "next.csv", index=False)
    before, after = (bc.flow.read(file, path)["flow"] for file in (run, tmp_path / "next.csv"))
    np.testing.assert_allclose(after.sel(face="INFLOW"), before.sel(face="INFLOW"), atol=1e-6)
    assert abs(after - before).max() > 10
    assert json.loads(proposal.read_text())["vessels"] == model["vessels"]


@pytest.mark.filterwarnings("default::bayes_cardio.BayesCardioWarning")
def test_vessel_commands_list_failed_validation_first(command, tmp_path):
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    out = tmp_path / "out"
    for seed, path in enumerate(paths, 11):
        config = networks.configure_run(networks.create_random_tree(4, seed), cycles=2, steps=50)
        svzerod.simulate(config).to_csv(path, index=False)
    for arguments in (["condense", *paths, "--out", out], ["simulate", out, out / "next-run.json"]):
        result = command("flow", *arguments, draw=True)
        assert result.verdict[0].code == "large_vessel_error"
        assert result.err.startswith(f"Warning: {result.verdict[0]}")
    page_codes = get_codes(filter_findings(result.findings, read_page(out / "report.html")))
    assert page_codes.index("large_vessel_error") < page_codes.index("vessel_summary")


def test_condense_rejects_reversed_flows_without_inlet(command, tmp_path):
    run = networks.solve_network(networks.create_random_tree(3, seed=0), cycles=2, steps=50)
    for path, values in (("PGeneral", run.pressure), ("QGeneral", -run.flow)):
        np.savetxt(tmp_path / path, values, header="2 3 4 5", comments="")
    result = command(
        "flow",
        "condense",
        tmp_path / "PGeneral",
        tmp_path / "QGeneral",
        "--out",
        tmp_path,
        status=1,
    )
    assert_error(result, "--inlet", 3, 4, 5)


@pytest.mark.filterwarnings("always::bayes_cardio.BayesCardioWarning")
def test_condense_keeps_confirmed_signs_and_reports_reversals(command, shared):
    run, model = (shared / f"anatomies/0164_0001.{suffix}" for suffix in ("csv", "json"))
    result = command("flow", "condense", run, "--model", model, "--out=confirmed", draw=True)
    assert set(bc.load("confirmed/vessel.nc").runs.inlets) == {"om2", "lcx"}
    assert not {"signs_reversed", "all_signs_reversed"} & set(get_codes(result.findings))
    result = command("flow", "condense", run, "--out=reversed")
    assert result.verdict[0].code == "all_signs_reversed"
    result = command("flow", "condense", shared / "faults/two-inlets.csv", "--out=downstream")
    assert "signs_reversed" in get_codes(result.verdict)
