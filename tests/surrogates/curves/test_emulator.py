from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import bayes_cardio as bc
from tests.assertions import expect_error

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(scope="module")
def emulator(cells):
    return bc.ap.emulate(cells.scales, cells.traces, members=4, steps=200)


@pytest.fixture(scope="module", params=["learned", "M4"])
def variant_emulator(request, emulator, cells):
    """The default emulator, and one with a chain of fits and a nonlinear embedding."""
    if request.param == "learned":
        return emulator
    return bc.ap.emulate(
        cells.scales, cells.traces, variant="M4", embedding="lle", components=4, degree=2
    )


def test_predict_matches_parameters_by_name(emulator, cells):
    scales = cells.test_scales[:4]
    expected = emulator.predict(scales)
    assert expected["cell"].to_numpy().tolist() == [300, 301, 302, 303]
    assert emulator.predict(scales.iloc[:, ::-1].assign(note="text")).identical(expected)
    for row in (scales.iloc[2], scales.to_numpy()[2]):
        np.testing.assert_allclose(emulator.predict(row)["sd"][0], expected["sd"][2], rtol=1e-6)


def test_predict_is_independent_of_batch_boundaries(variant_emulator):
    scales = bc.ap.population(600, seed=9)
    expected = variant_emulator.predict(scales).sel(cell=slice(505, 520))
    xr.testing.assert_allclose(expected, variant_emulator.predict(scales.loc[505:520]))


def test_predict_flags_extrapolation_and_widens_bands(emulator):
    prediction = emulator.predict(np.vstack([np.ones(12), np.tile([3, 0.3], 6)]))
    assert prediction["unsure"].to_numpy().tolist() == [False, True]
    assert prediction["extrapolated"].to_numpy().tolist() == [False, True]
    assert prediction["sd"][1].mean() > 3 * prediction["sd"][0].mean()


def test_to_datatree_draws_smooth_traces_that_match_bands(variant_emulator, cells):
    scales, traces = cells.test_scales[:3], cells.test_traces[:3]
    tree = variant_emulator.to_datatree(scales, traces, draws=1000)
    prediction = variant_emulator.predict(scales, 0.8)
    voltage = tree["posterior_predictive"]["voltage"]
    assert voltage.dims == ("chain", "draw", "cell", "time")
    np.testing.assert_array_equal(tree["observed_data"]["voltage"], traces)
    is_covered = (prediction["lower"] <= voltage) & (voltage <= prediction["upper"])
    coverage = is_covered.mean(["chain", "draw"])
    np.testing.assert_allclose(coverage, 0.8, atol=6 * np.sqrt(0.16 / 4000))
    assert (xr.corr(voltage.sel(time=200), voltage.sel(time=202), ["chain", "draw"]) > 0.9).all()


def test_to_datatree_is_readable_by_arviz(emulator, cells):
    import arviz as az

    tree = emulator.to_datatree(cells.test_scales[:2], draws=10)
    assert az.extract(tree, "posterior_predictive").sizes == {"cell": 2, "time": 250, "sample": 40}


def test_load_preserves_predictions(variant_emulator, cells, tmp_path):
    variant_emulator.save(tmp_path / "emulator.nc")
    loaded = bc.load(tmp_path / "emulator.nc")
    expected = variant_emulator.predict(cells.test_scales)
    xr.testing.assert_allclose(loaded.predict(cells.test_scales), expected, rtol=1e-10)
    assert repr(loaded) == repr(variant_emulator)


def test_load_preserves_missing_time_coordinate(cells, tmp_path):
    path = tmp_path / "emulator.nc"
    bc.ap.emulate(cells.scales, cells.traces.to_numpy(), variant="M1", degree=1).save(path)
    assert "time" not in bc.load(path).predict(cells.test_scales).coords


def test_load_reads_format_version_1():
    emulator = bc.load(FIXTURE_DIRECTORY / "emulator-v1.nc")
    prediction = emulator.predict({"gKr": [0.8], "gCaL": [1.1]}).sel(cell=0, time=[100, 300])
    np.testing.assert_allclose(prediction["estimate"], [-4.333107, -62.362769], rtol=1e-6)
    np.testing.assert_allclose(prediction["upper"], [-3.524758, -61.459626], rtol=1e-6)
    assert (emulator.unit("voltage"), emulator.unit("time")) == ("mV", "ms")


@pytest.mark.parametrize(
    ("call_method", "names"),
    [
        (lambda model, x, y: model.predict(x.drop(columns="gKr")), ["gKr", "column"]),
        (lambda model, x, y: model.predict(x.assign(gKr=0)), ["gKr", "row 0", "log"]),
        (lambda model, x, y: model.predict(x, prob=90), ["prob", 90]),
        (lambda model, x, y: model.to_datatree(x, draws=10**6), ["draws", "250,000"]),
        (lambda model, x, y: model.to_datatree(x, y[:, 1:]), [249, 250, "grid"]),
        (lambda model, x, y: model.to_datatree(x, y.assign_coords(time=y.time / 2)), [250, "grid"]),
    ],
)
def test_emulator_rejects_invalid_arguments(emulator, cells, call_method, names):
    with expect_error(*names):
        call_method(emulator, cells.test_scales, cells.test_traces)
