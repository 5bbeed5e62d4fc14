"""A number in `inputs` fixes that input, from the design to the analyses."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import bayes_cardio as bc
from bayes_cardio.cli.options import parse_marginals
from tests.assertions import expect_error, expect_warnings
from tests.cli.support import assert_error, run_command
from tests.report.support import read_page

VARYING = {"a": (0, 1), "b": (0, 2)}
INPUTS = {"beats": 3, "a": (0, 1), "dose": 0.1, "b": (0, 2)}
FAST = {"samples": 1024, "draws": 20}

STUDY = """
runs = 16
method = "ols"
[simulator]
function = "solver.py:simulate"
[inputs]
dose = 2.0
a = [0, 1]
"heart.beats" = 3
"""
SOLVER = """
def simulate(row):
    assert (type(row["dose"]), type(row["heart.beats"])) == (float, int)
    return {"y": row["dose"] * row["a"] + row["heart.beats"]}
"""


def simulate(x):
    return x["a"] + x["a"] * x["b"]


@pytest.fixture(scope="module")
def x():
    return bc.design(INPUTS, 16)


@pytest.fixture(scope="module")
def fixed_fit(x):
    return bc.fit(x, simulate(x), "ols", 2, inputs=INPUTS)


@pytest.fixture(scope="module")
def varied_fit():
    """A fit of a + a b + c, with a little noise."""
    inputs = VARYING | {"c": (0, 1)}
    x = bc.design(inputs, 32)
    noise = np.random.default_rng(0).normal(0, 1e-3, len(x))
    return bc.fit(x, simulate(x) + x["c"] + noise, "ols", 2, inputs=inputs)


@settings(max_examples=20, deadline=None)
@given(
    number=st.integers(-(2**53), 2**53) | st.floats(allow_nan=False, allow_infinity=False),
    index=st.integers(0, 2),
    kind=st.sampled_from(["sobol", "lhs"]),
)
def test_design_inserts_constant_column_and_keeps_other_columns(number, index, kind):
    entries = list(VARYING.items())
    entries.insert(index, ("dose", number))
    expected = bc.design(VARYING, 6, kind)
    expected.insert(index, "dose", number)
    pd.testing.assert_frame_equal(bc.design(dict(entries), 6, kind), expected, check_exact=True)


@pytest.mark.parametrize("number", [True, np.False_, np.nan, -np.inf, 2**53 + 1])
def test_design_rejects_invalid_number(number):
    with expect_error("'dose'", number):
        bc.design({"a": (0, 1), "dose": number}, 4)


def test_list_of_only_numbers_is_rejected(x):
    with expect_error("[0, 1]", "(low, high)"):
        bc.design([0, 1], 4)
    with expect_error("(0, 1)", "(low, high)"):
        bc.propagate(simulate, (0, 1))
    with expect_error("[0, 1]", "(low, high)"):
        bc.fit(x[["a", "b"]], simulate(x), "ols", inputs=[0, 1])
    assert bc.design([(0, 1), 5], 4)["x1"].tolist() == [5] * 4


def test_fixing_every_input_is_rejected(fixed_fit):
    inputs = {"a": 0.5, "b": 1}
    with expect_error("fixed", "'a'", "'b'"):
        bc.design(inputs, 4)
    with expect_error("fixed", "'a'", "'b'"):
        bc.propagate(fixed_fit, inputs)
    with expect_error("fixed", "'a'", "'b'"):
        bc.sobol(fixed_fit, inputs=inputs)


@pytest.mark.parametrize("method", ["ols", "rvm", "gp"])
def test_saved_fit_equals_fit_without_fixed_inputs(x, method, tmp_path):
    y = np.sin(simulate(x))
    bc.fit(x, y, method, inputs=INPUTS).save(tmp_path / "fit.nc")
    fit = bc.load(tmp_path / "fit.nc")
    x_new = bc.design(INPUTS, 4, seed=1)
    expected = bc.fit(x[list(VARYING)], y, method, inputs=VARYING).predict(x_new)
    xr.testing.assert_allclose(fit.predict(x_new), expected)
    pd.testing.assert_frame_equal(bc.design(fit, 16), x)


def test_emulator_equals_emulator_without_fixed_inputs():
    x = bc.design(INPUTS, 32)
    curves = np.outer(simulate(x), [1, 2, 3]) + np.outer(x["b"], [1, 0, 1])
    options = {"variant": "M1", "components": 2, "degree": 2}
    emulator = bc.emulate(x, curves, inputs=INPUTS, **options)
    expected = bc.emulate(x[list(VARYING)], curves, inputs=VARYING, **options)
    xr.testing.assert_allclose(emulator.predict(x), expected.predict(x))


def test_fit_rejects_column_that_differs_from_number(x):
    with expect_error("'dose'", 0.1, 0.25, "row 5"):
        bc.fit(x.assign(dose=np.where(x.index == 5, 0.25, 0.1)), simulate(x), inputs=INPUTS)


def test_fit_accepts_number_rounded_to_single_precision(x):
    fit = bc.fit(x.astype(np.float32), simulate(x), "ols", 2, inputs=INPUTS)
    assert (fit.training_rows()["dose"] == 0.1).all()


def test_predict_marks_other_value_as_extrapolated(fixed_fit):
    rows = pd.DataFrame({"beats": [3, 3, 4], "a": 0.5, "dose": [0.1, 0.2, 0.1], "b": 1})
    assert fixed_fit.predict(rows)["extrapolated"].values.tolist() == [False, True, True]


def test_tables_may_omit_fixed_columns(x):
    x = x[list(VARYING)]
    fit = bc.fit(x, simulate(x), "ols", 2, inputs=INPUTS)
    assert fit.inputs == ("a", "b", "beats", "dose")
    np.testing.assert_allclose(fit.predict(x)["estimate"][:, 0], simulate(x), atol=1e-8)
    assert bc.propagate(fit, INPUTS, **FAST)["output_mean"].item() == pytest.approx(1, abs=0.01)


def test_fit_rejects_misspelt_fixed_input(x):
    with expect_error("'dsoe'", "'dose'"):
        bc.fit(x, simulate(x), "ols", inputs={"dsoe": 0.1})


@pytest.mark.parametrize("a", [(0, 1), np.linspace(0, 1, 9)], ids=["bounds", "samples"])
def test_propagate_passes_numbers_to_simulator_with_their_types(a):
    received = set()

    def record_row(row):
        received.add(repr((row["beats"], row["dose"])))
        return row["a"] * row["dose"]

    result = bc.propagate(record_row, {"a": a, "beats": 3, "dose": np.array(2.0)}, samples=64)
    assert received == {"(3, 2.0)"}
    assert result["output_mean"].item() == pytest.approx(1, abs=0.05)


def test_propagate_holds_input_that_varied_in_training(varied_fit):
    # At b = 0.5, the output is 1.5 a + c.
    result = bc.propagate(varied_fit, {"b": 0.5}, **FAST)
    assert result["output_mean"].item() == pytest.approx(1.25, rel=0.005)
    assert result["output_sd"].item() == pytest.approx(np.sqrt(3.25 / 12), rel=0.005)


def test_sobol_holds_input_that_varied_in_training(varied_fit):
    indices = bc.sobol(varied_fit, inputs={"b": 0.5}, groups={"held": ["b"], "both": ["a", "b"]})
    np.testing.assert_allclose(indices["total"][0], [2.25 / 3.25, 0, 1 / 3.25], atol=0.002)
    np.testing.assert_allclose(indices["group_total"][0], [0, 2.25 / 3.25], atol=0.002)
    assert indices["total_upper"].sel(input="b").item() == 0


def test_analyses_warn_of_number_outside_training_range(varied_fit, fixed_fit):
    with expect_warnings("inputs_extrapolated"):
        bc.propagate(varied_fit, {"b": 3}, **FAST)
    with expect_warnings("distribution_not_covered"):
        bc.sobol(varied_fit, inputs={"b": 3})
    with expect_warnings("inputs_extrapolated"):
        bc.propagate(fixed_fit, {"dose": stats.norm(0.1, 0.01)}, **FAST)


def test_distribution_option_parses_number_with_its_type():
    marginals = parse_marginals(None, ["beats=3", "1.0"], ["beats", "dose"])
    assert repr(marginals) == "{'beats': 3, 'dose': 1.0}"


@pytest.mark.parametrize("options", [[], ["--results", "results.csv"]], ids=["simulator", "table"])
def test_run_command_fixes_inputs_of_study_file(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "solver.py").write_text(SOLVER)
    (tmp_path / "study.toml").write_text(STUDY)
    a = np.linspace(0, 1, 16)
    pd.DataFrame({"a": a, "y": 2 * a + 3}).to_csv("results.csv", index=False)
    result = run_command("run", "study.toml", "--out", "out", *options)
    statistics = xr.load_dataset("out/statistics/numbers.nc", engine="h5netcdf")
    assert statistics["output_mean"].item() == pytest.approx(4, rel=1e-3)
    assert "dose: fixed at 2.0" in read_page(result.report_path)


@pytest.mark.parametrize(
    ("entry", "key"),
    [
        ("R = true", "inputs.R"),
        ("R = nan", "inputs.R"),
        ("R = { mean = 1, sd = 0.1 }", "inputs.R.mean"),
        ("seed = 1", "inputs.seed"),
    ],
)
def test_design_command_rejects_entry_that_fixes_no_input(entry, key, tmp_path):
    (tmp_path / "study.toml").write_text(f"[inputs]\na = [0, 1]\n{entry}")
    assert_error(run_command("design", tmp_path / "study.toml", status=1), key)
