import numpy as np
import pytest
from sklearn.metrics import r2_score

import bayes_cardio as bc
from bayes_cardio.ap.emulation import list_findings
from tests.assertions import expect_error, get_codes, get_finding


@pytest.fixture(scope="module")
def linear_emulator(cells):
    """An emulator of a bare array, which carries no units."""
    return bc.ap.emulate(
        cells.scales, cells.traces.to_numpy(), variant="M1", components=2, degree=1
    )


def test_emulate_defaults_to_millivolts_and_milliseconds(linear_emulator, tmp_path):
    linear_emulator.save(tmp_path / "emulator.nc")
    for emulator in (linear_emulator, bc.load(tmp_path / "emulator.nc")):
        assert (emulator.unit("voltage"), emulator.unit("time")) == ("mV", "ms")
        assert emulator.output_units == {}


def test_generic_emulate_assumes_nothing_of_cells(cells):
    traces = cells.traces.drop_attrs()
    emulator = bc.emulate(cells.scales, traces, variant="M1", components=2, degree=1)
    assert emulator.predict(cells.test_scales)["estimate"].dims == ("row", "time")
    assert (emulator.unit("voltage"), emulator.unit("time")) == (None, None)


def test_score_measures_constant_offset(cells):
    traces = cells.test_traces
    scores = bc.ap.score(traces + 0.5, traces)
    assert scores[["rmse", "median_rmse"]].tolist() == pytest.approx([0.5, 0.5], rel=1e-4)
    expected_r2 = r2_score(traces, traces + 0.5, multioutput="variance_weighted")
    assert scores["r2"] == pytest.approx(expected_r2)
    assert scores[["amplitude_error", "area_error", "apd90_error"]].max() < 1e-5  # offsets cancel
    assert scores["apd60_error"] > 1e-3


def test_score_counts_durations_defined_on_one_side(cells):
    traces = cells.test_traces
    repolarised_count = int(bc.ap.features(traces)["repolarised"].sum())
    clipped = np.maximum(traces, -55)
    assert bc.ap.score(clipped, traces)["apd60_missed"] == repolarised_count
    assert bc.ap.score(traces, clipped)["apd60_invented"] == repolarised_count


def test_score_rejects_different_cells(linear_emulator, cells):
    with expect_error("label", 300):
        bc.ap.score(linear_emulator.predict(cells.test_scales[:5]), cells.test_traces[5:10])


def test_compare_uses_nuts_as_reference():
    scales = bc.ap.population(260, sd=0.15)[["gKr", "gCaL"]]
    traces = bc.ap.simulate(scales, sampling=5)
    emulators = {
        method: bc.ap.emulate(
            scales[:160], traces[:160], method=method, components=2, degree=1, members=2, steps=20
        )
        for method in ("ols", "rvm", "nuts")
    }
    comparison = bc.ap.compare(emulators, scales[160:], traces[160:])
    assert comparison.attrs["reference"] == "nuts"
    assert comparison["converged"].all()
    assert (comparison["r2"] > 0.9).all()
    assert 0 < comparison["estimate_shift"].sel(fit="rvm") < 0.5
    np.testing.assert_allclose(comparison["prediction_sd_ratio"], 1, atol=0.3)
    assert 0 < comparison["covariance_distance"].sel(fit="rvm") < 1
    assert comparison["coefficient_sd_ratio"].sel(fit="nuts") == pytest.approx(1)

    findings = list_findings(comparison, cell_count=100)
    assert comparison.attrs["verdict"] == " ".join(map(str, findings))
    assert get_codes(findings) == ["emulator_score", "emulator_shift"] * 2 + ["emulator_score"]
    assert findings[3].values["reference"] == "nuts"
    assert findings[3].values["shift"] == comparison["estimate_shift"].sel(fit="rvm")
    comparison["converged"] = comparison["fit"] != "nuts"
    finding = get_finding(list_findings(comparison, cell_count=100), "emulator_not_converged")
    assert finding.values == {"name": "nuts"}
