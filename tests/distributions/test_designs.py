import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_cardio as bc
from tests.assertions import expect_error


def test_design_samples_categories_and_discrete_values():
    inputs = {"valve": bc.Categories(["tissue", "mechanical", "native"], [2, 1, 1]), "u": (0, 1)}
    valve_counts = bc.design(inputs, 64).valve.value_counts()
    assert valve_counts.to_dict() == {"tissue": 32, "mechanical": 16, "native": 16}
    binomial_counts = bc.design([stats.binom(2, 0.5)], 64).x0.value_counts()
    assert binomial_counts.to_dict() == {0: 16, 1: 32, 2: 16}


def test_design_from_fit_keeps_undeclared_switch_discrete():
    x = pd.DataFrame({"on": np.arange(40) % 2, "u": np.linspace(0, 1, 40)})
    assert set(bc.design(bc.fit(x, x.on + x.u), 16).on) == {0, 1}


def test_design_rejects_model_without_input_distributions():
    x = pd.DataFrame({"u": np.linspace(0, 1, 10)})
    fit = bc.fit(x, x.u, "ols", basis=bc.Columns(["u"]))
    with expect_error("undeclared", "'u'"):
        bc.design(fit, 16)


@pytest.mark.parametrize("row_count", [10_000, 30_000])
def test_long_sobol_design_matches_declared_distribution(row_count):
    x = bc.design([(0, 1)] * 7, row_count)
    assert bc.fit(x, x.x0, "ols", 1, inputs=[(0, 1)] * 7).noise_sd < 1e-10  # a warning would raise


@pytest.mark.parametrize("kind", ["sobol", "lhs"])
def test_design_samples_each_stratum_once(kind):
    distribution = stats.lognorm(0.3)
    runs = bc.design({"R": distribution, "C": (2, 4)}, 32, kind)
    for unit in (distribution.cdf(runs.R), runs.C / 2 - 1):
        np.testing.assert_array_equal(np.sort(32 * unit).astype(int), np.arange(32))
    fit = bc.fit(runs, runs.R * runs.C, inputs={"R": distribution, "C": (2, 4)})
    assert bc.design(fit, 32, kind).equals(runs)
