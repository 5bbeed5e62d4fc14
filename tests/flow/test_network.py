import contextlib
import copy
import json
import re
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import svzerod

import bayes_cardio as bc
from benchmarks import vessel_networks as networks
from tests.assertions import expect_error, expect_warnings

ARCH = json.loads(files("bayes_cardio.data").joinpath("aorta.json").read_text())
MMHG = 1333.22


@pytest.mark.parametrize("capacitance_scale", [1, 20])
def test_network_matches_very_long_run(capacitance_scale):
    network = bc.flow.Network(
        ARCH, ["systolic", "diastolic", "*.flow_share", "carotid.flow"], "cgs"
    )
    row = {
        name: capacitance_scale * network.parameters[name] for name in network.matching("[bcds]*.C")
    }
    row |= {"descending.Rd": 2500.0, "inlet.Q": 1.2 * network.parameters["inlet.Q"]}
    y = bc.run(network, pd.DataFrame([row])).squeeze("row")
    model = copy.deepcopy(ARCH)
    for block in model["boundary_conditions"] + model["vessels"]:
        values = block.get("bc_values") or block["zero_d_element_values"]
        name = block.get("bc_name") or block["vessel_name"]
        values |= {key: row[f"{name}.{key}"] for key in values if f"{name}.{key}" in row}
    model["boundary_conditions"][0]["bc_values"]["Q"] = [
        1.2 * flow for flow in ARCH["boundary_conditions"][0]["bc_values"]["Q"]
    ]
    expected = networks.solve_periodic_cycle(model, cycles=25 * capacitance_scale, steps=180)
    pressure = expected.pressure.sel(face="inlet") / MMHG
    flow = expected.flow.sel(face="carotid")
    np.testing.assert_allclose([y.systolic, y.diastolic], [pressure.max(), pressure.min()], 3e-4)
    np.testing.assert_allclose(y["carotid.flow"], flow, atol=3e-4 * 400)
    np.testing.assert_allclose(y.time, expected.time, atol=1e-12)
    np.testing.assert_allclose(sum(y[name] for name in y if "share" in name), 1, atol=1e-3)


def test_network_matches_closed_form_windkessel_pressure():
    model = networks.configure_run(networks.create_random_tree(1, seed=0), 2)
    model["vessels"][0]["zero_d_element_values"] = {"R_poiseuille": 100.0}
    network = bc.flow.Network(model, ["mean_pressure", "mean_flow", "RCR_0.mean_pressure"])
    x = bc.design(network.inputs("RCR_*"), 4)
    assert [*x] == ["RCR_0.Rp", "RCR_0.C", "RCR_0.Rd"]  # Pd is 0, and cannot be lognormal
    y = bc.run(network, x)
    total_resistance = x["RCR_0.Rp"] + x["RCR_0.Rd"]
    np.testing.assert_allclose(y["RCR_0.mean_pressure"], y.mean_flow * total_resistance, rtol=2e-4)
    np.testing.assert_allclose(y.mean_pressure, y.mean_flow * (total_resistance + 100), rtol=2e-4)


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda: bc.flow.Network(ARCH, ["sistolic"]), ["'sistolic'"]),
        (lambda: bc.flow.Network(ARCH, units="mks"), ["units", "'mks'"]),
        (lambda: bc.flow.Network("absent.json"), ["absent.json"]),
        (lambda: bc.flow.Network({"vessels": []}), ["simulation_parameters"]),
        (lambda: bc.flow.Network(ARCH).inputs("carotid.rd"), ["'carotid.rd'"]),
        (lambda: bc.flow.Network(ARCH).inputs("carotid.Pd"), ["carotid.Pd", "lognormal"]),
        (lambda: bc.run(bc.flow.Network(ARCH), pd.DataFrame({"Rd": [1]})), ["parameter", "'Rd'"]),
    ],
)
def test_network_rejects_invalid_input(call, names):
    with expect_error(*names):
        call()


def test_network_suggests_similar_name():
    with expect_error() as output_error:
        bc.flow.Network(ARCH, ["sistolic"])
    with expect_error() as input_error:
        bc.flow.Network(ARCH).inputs("carotid.rd")
    # Once as the suggestion, and once among the valid names.
    assert str(output_error.value).count("'systolic'") == 2
    assert str(input_error.value).count("'carotid.Rd'") == 2


def read_heart(shared, name):
    return json.loads((shared / "hearts" / f"{name}.json").read_text())


def test_network_measures_closed_loop_outlets_upstream(shared):
    outputs = ["RCR_aorta.systolic", "LCA.mean_pressure", "systolic", "branch0_seg0.systolic"]
    outputs += ["*.flow_share", "J_heart_outlet.mean_flow", "mean_flow"]
    y = bc.flow.Network(read_heart(shared, "closed-loop-coronaries"), outputs, "mmHg").function({})
    assert y["RCR_aorta.systolic"] == y["branch0_seg0.systolic"] == pytest.approx(83.2, abs=0.05)
    assert y["LCA.mean_pressure"] == pytest.approx(59.4, abs=0.05)
    assert y["systolic"] == pytest.approx(83.2, rel=0.05)
    shares = [value for name, value in y.items() if name.endswith("flow_share")]
    assert (len(shares), sum(shares)) == (4, pytest.approx(1))
    assert y["J_heart_outlet.mean_flow"] == pytest.approx(y["mean_flow"])


def test_network_measures_aorta_and_cardiac_output_of_chamber_loop(shared):
    model = read_heart(shared, "four-chambers")
    model["simulation_parameters"]["number_of_time_pts_per_cardiac_cycle"] = 139
    y = bc.flow.Network(model, ["systolic", "AV.systolic", "AR_PUL.flow_share"], "SI").function({})
    assert y["systolic"] == y["AV.systolic"]
    assert y["AR_PUL.flow_share"] == pytest.approx(1, abs=2e-3)
    assert bc.flow.Network(model).outputs == ["systolic", "diastolic", "mean_pressure"]


def test_network_sums_junction_flow_over_outlets():
    outputs = ["after_arch.mean_flow", "arch.mean_flow", "after_ascending.flow_share"]
    y = bc.flow.Network(ARCH, outputs).function({})
    assert y["after_arch.mean_flow"] == pytest.approx(y["arch.mean_flow"])
    assert y["after_ascending.flow_share"] == pytest.approx(1, abs=1e-3)


def test_network_averages_and_reports_alternating_beats(shared):
    network = bc.flow.Network(read_heart(shared, "closed-loop"), ["systolic"], "mmHg")
    inputs = network.inputs(["RCR_aorta.*", "CLH.Elv_s", "CLH.Erv_s"], 0.2)
    x = bc.design(inputs, 64).loc[[5, 9, 27, 33]]  # irregular, and of periods 2, 2 and 3
    with expect_warnings("runs_warned") as findings:
        y = bc.run(network, x)
    assert (findings[0].values["count"], findings[0].values["run_count"]) == (4, 4)
    assert "mmHg" in str(findings[0])
    for (label, row), warning in zip(x.iterrows(), y.attrs["warnings"], strict=True):
        model = network.with_parameters(row.to_dict())
        model["simulation_parameters"] |= {
            "number_of_cardiac_cycles": 160,
            "output_all_cycles": True,
        }
        pressure = svzerod.simulate(model).pressure_in.to_numpy()[:-1].reshape(160, -1)
        peaks = pressure[100:].max(axis=1)
        assert y.systolic[label] == pytest.approx(peaks.mean(), rel=1e-3)
        amplitude = float(re.search(r"([\d.]+) mmHg", warning)[1])
        assert amplitude == pytest.approx(np.ptp(peaks) / 2, rel=0.3)


@pytest.mark.parametrize("time_constant_cycles", [30, 1000, 10_000])
@pytest.mark.parametrize("steady_initial", [False, True])
def test_network_returns_correct_share_or_fails_for_slow_outlet(
    time_constant_cycles, steady_initial
):
    model = networks.configure_run(networks.create_random_tree(2, seed=0), 2, 40)
    model["simulation_parameters"]["steady_initial"] = steady_initial
    period = model["boundary_conditions"][0]["bc_values"]["t"][-1]
    for vessel in model["vessels"]:
        vessel["zero_d_element_values"] = {"R_poiseuille": 10.0}
    for outlet, cycles in zip(
        model["boundary_conditions"][1:], (1, time_constant_cycles), strict=True
    ):
        outlet["bc_values"] = {"Rp": 100.0, "Rd": 1000.0, "C": cycles * period / 1000}
    function = bc.flow.Network(model, ["RCR_0.flow_share"]).function
    tolerated_errors = [bc.BayesCardioError] if time_constant_cycles > 1000 else []
    with contextlib.suppress(*tolerated_errors):
        assert function({})["RCR_0.flow_share"] == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("units", ["SI", "mmHg"])
def test_network_warns_of_implausible_units(units):
    with expect_warnings("implausible_units") as findings:
        bc.flow.Network(ARCH, units=units)
    assert (findings[0].values["units"], findings[0].values["suggestion"]) == (units, "cgs")
