from typing import NamedTuple

import numpy as np
import pytest
import xarray as xr

import bayes_cardio as bc
from bayes_cardio.report import style
from tests.report.support import parse_integers


class Emulation(NamedTuple):
    traces: xr.DataArray
    predicted: xr.Dataset
    test_traces: xr.DataArray


@pytest.fixture(scope="module")
def emulation():
    scales = bc.ap.population(250)
    traces = bc.ap.simulate(scales, sampling=4)
    emulator = bc.ap.emulate(scales[:200], traces[:200], variant="M1", degree=1)
    return Emulation(traces, emulator.predict(scales[200:]), traces[200:])


def test_population_truncates_traces_and_reports_counts(emulation):
    figure = bc.report.ap.population(emulation.traces)
    assert len(figure.axes[0].collections[0].get_segments()) == 200
    assert parse_integers(figure.get_label()) == [200, 250]


def test_predictions_end_with_worst_cell(emulation):
    _, predicted, test_traces = emulation
    worst = ((predicted["estimate"] - test_traces) ** 2).mean("time").idxmax()
    figure = bc.report.ap.predictions(predicted, test_traces)
    np.testing.assert_array_equal(figure.axes[3].lines[1].get_ydata(), test_traces.sel(cell=worst))
    assert style.encode_png(figure).startswith(b"\x89PNG")


def test_features_plot_true_values_on_x_axis(emulation):
    _, predicted, test_traces = emulation
    unflagged, flagged, _ = bc.report.ap.features(predicted, test_traces).axes[0].lines
    assert sorted([*unflagged.get_xdata(), *flagged.get_xdata()]) == sorted(
        test_traces.max("time").to_numpy()
    )
    assert len(flagged.get_xdata()) == predicted["unsure"].sum()


@pytest.mark.parametrize("kind", ["pca", "lle"])
def test_modes_vary_trace(emulation, kind):
    figure = bc.report.ap.modes(bc.ap.embed(emulation.traces, kind, 4), emulation.traces)
    assert len(figure.axes) == 4
    low, _, high = (line.get_ydata() for line in figure.axes[0].lines)
    assert np.abs(high - low).max() > 5


def test_reconstruction_has_line_for_each_embedding(emulation):
    errors = bc.ap.reconstruction_error(
        emulation.traces[:200], emulation.test_traces, ["pca", "pca-z"], [1, 4]
    )
    lines = bc.report.ap.reconstruction(errors).axes[0].lines
    np.testing.assert_array_equal([line.get_ydata() for line in lines], errors["rmse"])
