import json
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import svzerod

import bayes_cardio as bc
from benchmarks import vessel_networks as networks
from tests.assertions import get_codes, get_finding
from tests.cli.support import assert_error

MMHG = 1333.22
TARGETS = "output,value,sd,unit\nsystolic,135,2,mmHg\ncarotid.flow_share,0.1,0.005,\n"


def test_calibrate_writes_network_that_meets_targets(command):
    Path("targets.csv").write_text(TARGETS)
    model = json.loads(files("bayes_cardio.data").joinpath("aorta.json").read_text())
    model["simulation_parameters"] = {
        "number_of_cardiac_cycles": 2,
        "number_of_time_pts_per_cardiac_cycle": 61,
    }
    Path("model.json").write_text(json.dumps(model))
    options = "--units=cgs", "--inputs=*.Rd", "--workers=1", "--out=out"
    result = command("flow", "calibrate", "model.json", "targets.csv", *options)
    assert "converged" in get_codes(result.verdict)
    assert bc.load("out/calibration.nc").runs > 0
    table = svzerod.simulate("out/calibrated.json").groupby("name")
    inlet, carotid = table.get_group("ascending"), table.get_group("carotid_artery")
    assert abs(inlet.pressure_in.max() / MMHG - 135) < 2
    assert abs(carotid.flow_out.mean() / inlet.flow_in.mean() - 0.1) < 0.005


@pytest.mark.filterwarnings("always::bayes_cardio.BayesCardioWarning")
def test_calibrate_fits_outlets_of_3d_aorta(command, shared):
    run = bc.flow.read(shared / "anatomies/0154_0001.csv")
    pressure = run.pressure.sel(face="inflow") / MMHG
    flow = run.flow.mean("step").to_series()
    targets = {"systolic": (pressure.max().item(), 2), "diastolic": (pressure.min().item(), 2)}
    targets |= {
        f"{face}.flow_share": (-mean / flow["inflow"], 0.01) for face, mean in flow[1:5].items()
    }
    table = pd.DataFrame(targets, ["value", "sd"]).T.assign(unit=["mmHg"] * 2 + [""] * 4)
    table.to_csv("targets.csv", index_label="output")
    vessel = bc.flow.condense(run)
    vessel.save("vessel.nc")
    conditions = bc.flow.Conditions.read(shared / "anatomies/0154_0001.json")
    conditions.scaled(np.random.default_rng(0).lognormal(0, 0.4, (5, 3))).save("guess.json")

    arguments = "flow", "calibrate", "vessel.nc", "targets.csv", "--units=cgs", "--model=guess.json"
    result = command(*arguments, "--out=out", draw=True)
    assert {"data_match", "export_error"} <= set(get_codes(result.verdict))
    cycle = vessel.simulate("out/calibrated.json", draws=0)
    pressure = cycle.pressure.sel(face="inflow") / MMHG
    flow = cycle.flow.mean("step")
    actual = [pressure.max(), pressure.min(), *(-flow[1:5] / flow[0])]
    assert (abs(table.value - np.array(actual)) < table.sd).all()

    table.assign(value=[*table.value[:2], 0.6, 0.6, 0.1, 0.1]).to_csv(
        "targets.csv", index_label="output"
    )
    result = command(*arguments, "--inputs=*.Rd", "--out=out", draw=True)
    assert result.verdict[0].code == "data_mismatch"


@pytest.mark.parametrize(
    ("old", "new", "names"),
    [
        ("systolic", "sistolic", ["'sistolic'", "'systolic'", "'systolic'"]),  # suggested, listed
        ("carotid", "renal", ["renal.flow_share"]),
        ("135,2", "135,0", ["line 2", "positive"]),
        ("mmHg", "mL/s", ["line 2", "mL/s"]),
        ("0.1,", "10,", ["line 3", 10]),
        (",unit", ",note", ["targets.csv", "'unit'"]),
        ("carotid.flow_share", "systolic", ["line 3", "''", "mmHg"]),
    ],
)
def test_calibrate_rejects_invalid_target_before_any_run(command, old, new, names):
    Path("targets.csv").write_text(TARGETS.replace(old, new, 1))
    model = files("bayes_cardio.data") / "aorta.json"
    result = command("flow", "calibrate", model, "targets.csv", "--units=cgs", status=1)
    assert_error(result, *names)
    assert not Path("results").exists()


@pytest.mark.filterwarnings("always::bayes_cardio.BayesCardioWarning")
@pytest.mark.parametrize(
    ("name", "node", "target"),
    [
        ("coronary-outlet", "INFLOW:branch0_seg0", 450),
        ("right-heart", "PV:MPA", 21),
        ("compliant", "inlet:ascending", 95),
    ],
)
def test_calibrate_writes_periodic_model(command, shared, name, node, target):
    path = files("bayes_cardio.data") / "aorta.json"
    model = json.loads(
        (path if name == "compliant" else shared / f"hearts/{name}.json").read_text()
    )
    settings = model["simulation_parameters"]
    settings |= {"number_of_time_pts_per_cardiac_cycle": 31, "number_of_cardiac_cycles": 2}
    if name == "compliant":
        model["vessels"][0]["zero_d_element_values"]["C"] = 5e-3
        settings["steady_initial"] = False
    Path("model.json").write_text(json.dumps(model))
    output = "PV.mean_pressure" if name == "right-heart" else "mean_pressure"
    Path("targets.csv").write_text(f"output,value,sd,unit\n{output},{target},1,mmHg\n")
    inputs = {"coronary-outlet": "OUT.Ra1", "right-heart": "RCR_RPA.Rd"}.get(name, "descending.Rd")
    arguments = "model.json", "targets.csv", "--units=cgs", f"--inputs={inputs}", "--out=out"
    result = command("flow", "calibrate", *arguments, "--workers=1")
    assert get_finding(result.verdict, "model_reproduces_outputs").values["difference"] < 9e-4
    solver = svzerod.Solver("out/calibrated.json")
    solver.run()
    actual = solver.get_single_result(f"pressure:{node}")[-30:].mean() / MMHG
    most_probable = bc.load("out/calibration.nc").most_probable
    calibrated = bc.flow.Network(model, [output], "cgs").function(most_probable)[output]
    assert actual == pytest.approx(calibrated, rel=1e-3)
    assert calibrated == pytest.approx(target, abs=1)


def test_calibrate_requires_inputs_for_model_without_outlets(command, shared):
    Path("targets.csv").write_text("output,value,sd,unit\nAV.systolic,120,2,mmHg\n")
    arguments = shared / "hearts/four-chambers.json", "targets.csv", "--units=SI"
    assert_error(command("flow", "calibrate", *arguments, status=1), "--inputs", "AR_SYS.C")


def test_calibrate_verifies_vessel_outlets_in_user_network(command):
    model = networks.configure_run(
        networks.create_random_tree(2, seed=0), 1, 50, steady_initial=False
    )
    Path("model.json").write_text(json.dumps(model))
    bc.flow.condense(networks.solve_network(model, steps=100)).save("vessel.nc")
    Path("targets.csv").write_text("output,value,sd,unit\nRCR_0.flow_share,40,1,%\n")
    arguments = "vessel.nc", "targets.csv", "--units=cgs", "--model=model.json", "--inputs=*.Rd"
    result = command("flow", "calibrate", *arguments)
    assert {"model_is_user_network", "model_reproduces_outputs"} <= set(get_codes(result.verdict))
    solver = svzerod.Solver("results/flow-calibrate/calibrated.json")
    solver.run()
    flows = solver.get_full_result().groupby("name").y
    means = flows.apply(lambda flow: flow.iloc[-50:].mean()).filter(regex="^flow:")
    share = means.filter(like=":RCR_0").item() / means.filter(like=":INFLOW").item()
    assert share == pytest.approx(0.4, abs=0.005)
