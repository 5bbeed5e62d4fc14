import numpy as np
import pytest
from scipy import stats

import bayes_cardio as bc
from benchmarks import vessel_networks as networks
from tests.assertions import expect_error

OUTPUTS = ["systolic", "diastolic", "mean_flow", "*.flow_share", "RCR_1.peak_flow"]


@pytest.fixture(scope="module")
def network():
    return networks.configure_run(networks.create_random_tree(3, seed=2, stenosis=10), 4, steps=100)


@pytest.fixture(scope="module")
def stenosed_vessel(network):
    return bc.flow.condense(networks.solve_network(network, steps=100))


def draw_inputs(model, row_count, sigma):
    medians = model.conditions.parameters
    marginals = {name: stats.lognorm(sigma, scale=medians[name]) for name in model.inputs}
    return bc.design(marginals, row_count)


def test_estimates_match_row_by_row_simulation(stenosed_vessel, network):
    model = stenosed_vessel.under(network)
    x = draw_inputs(model, 70, sigma=1.0)
    estimates = model.estimates(model.domain.table(x))
    for row, waveforms in zip(x.to_dict("records"), estimates, strict=True):
        cycle = stenosed_vessel.simulate(model.conditions.with_parameters(row), draws=0)
        for actual, expected in zip(waveforms, (cycle.flow, cycle.pressure), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-6 * abs(expected).max().item())


def test_clinical_outputs_match_solver_after_loading(stenosed_vessel, network, tmp_path):
    stenosed_vessel.under(network, outputs=OUTPUTS, units="cgs").save(tmp_path / "model.nc")
    model = bc.load(tmp_path / "model.nc")
    x = draw_inputs(model, 4, sigma=0.3)
    expected = bc.run(bc.flow.Network(network, OUTPUTS, "cgs"), x)
    assert model.axes["output"] == list(expected)
    np.testing.assert_allclose(model.estimates(model.domain.table(x)), expected, rtol=2e-3)
    np.testing.assert_allclose(model.predict(x).estimate, expected, rtol=2e-3)
    with expect_error("proximal", -x["RCR_0.Rp"].max()):
        model.estimates(model.domain.table(-x))
