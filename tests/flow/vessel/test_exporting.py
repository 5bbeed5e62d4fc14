import json

import numpy as np
import pytest
import svzerod

import bayes_cardio as bc
from benchmarks import anatomies
from tests.assertions import get_finding


def solve_saved_network(export, directory):
    """Return svZeroDSolver's last cycle of the file as it is written."""
    export.save(directory / "network.json")
    svzerod.simulate(str(directory / "network.json")).to_csv(directory / "run.csv", index=False)
    return bc.flow.read(directory / "run.csv").isel(step=slice(-1))


@pytest.mark.parametrize("has_time", [True, False])
def test_export_recovers_rigid_network(
    tmp_path, run, vessel, held_out_model, held_out_cycle, has_time
):
    if not has_time:
        vessel = bc.flow.condense(run.drop_vars("time"))
    export = vessel.export(held_out_model)
    assert export.errors.max(axis=None) < 1e-5
    cycle = solve_saved_network(export, tmp_path).sel(face=held_out_cycle.face)
    for quantity in ("flow", "pressure"):
        expected = held_out_cycle[quantity]
        np.testing.assert_allclose(cycle[quantity], expected, atol=1e-3 * expected.std().item())


@pytest.mark.parametrize("name", ["0154_0001", "0107_0001", "0173_1001"])
def test_export_errors_match_solver_for_3d_vessel(shared, tmp_path, name):
    vessel, _ = anatomies.condense_runs(name)
    model_path = anatomies.DATA / f"{name}.json"
    export = vessel.export(model_path)
    outlet_entry = json.loads(model_path.read_text())["boundary_conditions"][1]
    assert outlet_entry in export.model["boundary_conditions"]

    network_cycle = solve_saved_network(export, tmp_path).sel(face=list(export.errors.index))
    vessel_cycle = vessel.simulate(model_path, steps=network_cycle.sizes["step"], draws=0)
    for quantity, reported_errors in export.errors.items():
        rmse = np.sqrt(((network_cycle[quantity] - vessel_cycle[quantity]) ** 2).mean("step"))
        errors = rmse / vessel_cycle[quantity].std("step")
        np.testing.assert_allclose(errors, reported_errors, rtol=0.2, atol=5e-3)

    finding = get_finding(export.findings, "export_error")
    assert finding.values["flow"]["max_percent"] == 100 * export.errors.flow.max()
    assert str(finding) in export.describe()
