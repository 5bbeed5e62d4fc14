import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import constants

import bayes_cardio as bc
from bayes_cardio.core.units import UNITS, get_conversion_factor, split_unit
from tests.assertions import expect_error

X = bc.design({"R": (1, 2)}, 32)
TIME = np.linspace(0, 1, 5)
SIMULATOR = bc.Simulator(
    lambda row: {"drop": 100 * row["R"], "wave": pd.Series(row["R"] * TIME, TIME)},
    units={"drop": "mmHg", "wave": "mL/s", "time": "s"},
)


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("Torr", "Pa", constants.torr),
        ("kPa", "mm Hg", 1000 / constants.mmHg),
        ("cmH2O", "Pa", 10 * constants.g),
        ("dynes/cm2", "Pa", constants.dyne / constants.centi**2),
        ("dyn/cm²", "Pa", 0.1),
        ("ml/sec", "m^3/s", 1e-6),
        ("cc/s", "L/min", 0.06),
        ("µL / min", "mL/s", 1 / 60_000),
        ("V/s", "mV/ms", 1),
        ("mmHg·min/L", "Pa s/m3", constants.mmHg * 60 / constants.liter),
        ("millivolts/second", "V/millisecond", 1e-6),
        ("Hz", "bpm", 60),
        ("%", "", 0.01),
        ("pA/pF", "pA / pF", 1),
    ],
)
def test_conversion_factor_matches_codata(source, target, expected):
    assert get_conversion_factor(source, target) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("source", ["mL/s", "", "%", "psi", "mmHg/s"])
def test_conversion_between_dimensions_is_undefined(source):
    assert get_conversion_factor(source, "mmHg") is None


@given(st.sampled_from(list(UNITS.values())).flatmap(lambda scales: st.permutations(list(scales))))
def test_conversion_factors_compose(symbols):
    first, second, third = symbols[:3]
    composed_factor = get_conversion_factor(first, second) * get_conversion_factor(second, third)
    assert get_conversion_factor(first, third) == pytest.approx(composed_factor)


@pytest.mark.parametrize(
    ("heading", "expected"),
    [
        ("Time (s)", ("Time", "s")),
        ("SD [mm Hg]", ("SD", "mm Hg")),
        ("t/ms", ("t", "ms")),
        ("flow in L/min", ("flow", "L/min")),
        ("Vm_V", ("Vm", "V")),
        ("cell_1", ("cell_1", None)),
    ],
)
def test_split_unit_finds_unit_in_heading(heading, expected):
    assert split_unit(heading) == expected


def test_stored_surrogate_preserves_simulator_units(tmp_path):
    y = bc.run(SIMULATOR, X)
    bc.fit(X, y[["drop"]], "ols", 1).save(tmp_path / "fit.nc")
    bc.emulate(X, y["wave"], method="ols", degree=1).save(tmp_path / "emulator.nc")
    assert bc.load(tmp_path / "fit.nc").unit("drop") == "mmHg"
    assert list(map(bc.load(tmp_path / "emulator.nc").unit, ("wave", "time"))) == ["mL/s", "s"]


def test_fit_drops_unit_of_rescaled_outputs():
    y = bc.run(bc.Simulator(lambda row: {"drop": 100 * row["R"]}, units={"drop": "mmHg"}), X)
    assert bc.fit(X[:20], y["drop"][:20], "ols", 1).unit("drop") == "mmHg"
    assert bc.fit(X, y * 0.1333, "ols", 1).unit("drop") is None
    assert bc.fit(X, y * 0.1333, "ols", 1, units={"drop": "kPa"}).unit("drop") == "kPa"
    assert bc.fit(X, X.R.rename("P (Pa)"), "ols", 1).unit("P (Pa)") == "Pa"
    with expect_error("units", "'dorp'"):
        bc.fit(X, y, units={"dorp": "kPa"})
