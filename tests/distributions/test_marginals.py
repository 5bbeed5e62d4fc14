"""Fits to inputs that are categorical, or are not uniformly distributed."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_cardio as bc
from bayes_cardio.distributions.marginals import MAX_CATEGORIES
from benchmarks.problems import BOREHOLE_INPUTS, evaluate_borehole
from tests.assertions import expect_error, expect_warnings
from tests.problems import compute_mean_scores

all_methods = pytest.mark.parametrize("method", ["ols", "rvm", "nuts"])
closed_form_methods = pytest.mark.parametrize("method", ["ols", "rvm"])


@all_methods
def test_fit_recovers_sum_of_normal_inputs(method):
    inputs = {"a": stats.norm(), "b": stats.norm()}
    x = bc.design(inputs, 128)
    fit = bc.fit(x, x.a + 2 * x.b, method, 2 if method == "nuts" else "auto", inputs=inputs)
    assert bc.sobol(fit).output_variance.item() == pytest.approx(5, rel=1e-4)
    assert fit.predict([0, 4]).estimate.item() == pytest.approx(8, rel=1e-4)


@closed_form_methods
@pytest.mark.parametrize(
    "distribution", [stats.lognorm(0.3), stats.gamma(2, scale=0.2), stats.t(5, 0, 0.5)]
)
def test_fit_recovers_tail_probability(method, distribution):
    x = bc.design([distribution], 512)
    fit = bc.fit(x, x.x0, method, inputs=[distribution])
    exceeds_threshold = fit.predict(bc.design([distribution], 2**16, seed=1)).estimate > 2.2
    assert float(exceeds_threshold.mean()) == pytest.approx(distribution.sf(2.2), abs=2**-15)


@pytest.mark.parametrize("kind", ["sobol", "lhs"])
def test_fit_is_accurate_on_borehole_distributions(kind):
    x = bc.design(BOREHOLE_INPUTS, 240, kind)
    x_test = bc.design(BOREHOLE_INPUTS, 4096, seed=1)
    fit = bc.fit(x, evaluate_borehole(x.to_numpy()), "rvm", inputs=BOREHOLE_INPUTS)
    assert compute_mean_scores(fit, x_test, evaluate_borehole(x_test.to_numpy())).rmse <= 0.002


def test_fit_of_saturating_function_is_stable_in_tails():
    inputs = [stats.norm()] * 2
    x = bc.design(inputs, 256, "lhs")
    x_test = bc.design(inputs, 2**14, seed=1)
    y, y_test = (np.tanh(2 * rows.x0) + 0.5 * rows.x1 for rows in (x, x_test))
    fit = bc.fit(x, y, inputs=inputs)
    assert compute_mean_scores(fit, x_test, y_test).rmse < 0.05
    assert bc.sobol(fit).output_variance.item() == pytest.approx(y_test.var(), rel=0.02)


def test_predict_rejects_negative_lognormal_input():
    x = bc.design([stats.lognorm(0.3)], 32)
    with expect_error("'x0'", -1, "lognorm"):
        bc.fit(x, x.x0, inputs=[stats.lognorm(0.3)]).predict([-1])


@pytest.mark.parametrize(
    ("declared", "code"),
    [
        (stats.norm(5, 1), "distribution_not_covered"),
        ((-10, 10), "distribution_not_covered"),
        (stats.norm(0, 0.1), "distribution_mismatch"),
    ],
)
def test_fit_warns_of_rows_that_mismatch_distribution(declared, code):
    x = bc.design({"a": (-1, 1), "b": (-1, 1)}, 64)
    with expect_warnings(code) as findings:
        bc.fit(x, x.a + x.b, inputs={"a": (-1, 1), "b": declared})
    assert [finding.values["input"] for finding in findings] == ["b"]


@pytest.fixture
def valves():
    inputs = {"valve": bc.Categories(["tissue", "mechanical", "native"], [2, 1, 1]), "u": (0, 1)}
    x = bc.design(inputs, 64)
    return inputs, x, x.valve.map({"tissue": 1.0, "mechanical": 4, "native": 2}) * (1 + x.u)


@all_methods
def test_fit_treats_text_as_categories(method, valves, tmp_path):
    _, x, y = valves
    bc.fit(x, y, method, 2).save(tmp_path / "fit.nc")
    fit = bc.load(tmp_path / "fit.nc")
    x_new = pd.DataFrame({"u": [0.5, 0.25], "valve": ["native", "mechanical"]})
    for rows in (x_new, [["native", 0.5], ["mechanical", 0.25]], x_new.to_dict("list")):
        np.testing.assert_allclose(fit.predict(rows).estimate[:, 0], [3, 5], rtol=1e-4)
    pd.testing.assert_frame_equal(fit.training_rows()[["valve", "u"]], x)
    with expect_error("'valve'", "'pig'", "'native'"):
        fit.predict(x_new.assign(valve="pig"))


def test_categories_are_accepted_by_every_entry_point(valves):
    inputs, x, y = valves
    for options in ({}, {"inputs": inputs}, {"basis": bc.fit(x, y, inputs=inputs).basis}):
        assert bc.cross_validate(x, y, **options).rmse < 1e-4
        learning_curve = bc.learning_curve(x, y, x[::-1], y[::-1], [64], repeats=1, **options)
        assert learning_curve.rmse.max() < 1e-4
    np.testing.assert_allclose(bc.Regressor().fit(x, y).predict(x), y, rtol=1e-4)
    assert bc.pymc_model(x, y, 1).coords["term"][1].startswith("C(valve=")


def test_predict_flags_unobserved_category(valves):
    inputs, x, y = valves
    is_training_row = x.valve != "native"
    with expect_warnings("aliased_terms") as findings:
        fit = bc.fit(x[is_training_row], y[is_training_row], inputs=inputs)
    assert findings[0].values["terms"].startswith("C(valve=native)")
    assert fit.predict(x.assign(u=0.5)).extrapolated.values.tolist() == (~is_training_row).tolist()


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        ([f"run {i}" for i in range(12)], [12, "categor"]),
        (["Tissue", "tissue", "native"] * 4, ["'Tissue'", "'tissue'"]),
        (["tissue", None, "native"] * 4, ["row 1"]),
        (["1.5", "2.5", "n/a"] * 4, ["'n/a'"]),
    ],
)
def test_fit_rejects_text_that_is_not_categorical(cells, names):
    with expect_error("'b'", *names):
        bc.fit(pd.DataFrame({"a": np.arange(12), "b": cells}), np.arange(12))


@pytest.mark.parametrize(
    ("arguments", "name"),
    [(["ab"], "list"), ([["a", "a"]], MAX_CATEGORIES), ([["a", "b"], [1, 0]], "positive")],
)
def test_categories_reject_invalid_arguments(arguments, name):
    with expect_error(name):
        bc.Categories(*arguments)
