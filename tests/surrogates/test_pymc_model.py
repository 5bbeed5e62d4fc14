"""The PyMC model that users sample themselves, and its prior predictive distribution."""

import numpy as np
import pymc as pm
import pytest

import bayes_cardio as bc
from tests.assertions import expect_error
from tests.surrogates.support import create_dense_quadratic_data

pytestmark = pytest.mark.slow_file

X, Y = create_dense_quadratic_data()


@pytest.fixture(scope="module")
def nuts_fit():
    return bc.fit(X[:100], Y[:100], "nuts", 2)


@pytest.mark.parametrize("integrated", [False, True])
def test_pymc_model_draws_match_nuts_in_comparison(nuts_fit, integrated):
    with bc.pymc_model(X[:100], Y[:100], 2, integrated=integrated):
        draws = pm.sample(500, tune=500, random_seed=0, progressbar=False)
    comparison = bc.compare({"pymc_draws": draws, "nuts": nuts_fit}, X[100:], Y[100:])
    scores = comparison.sel(fit="pymc_draws")
    np.testing.assert_allclose(scores.prediction_sd_ratio, 1, atol=0.05)
    assert (scores.mean_shift < 0.25).all()
    assert bc.compare({"pymc_draws": draws}, X[100:], Y[100:]).attrs["reference"] == "pymc_draws"
    with expect_error("constant_data"):
        bc.compare({"pymc_draws": draws.drop_nodes("constant_data")}, X, Y)


@pytest.mark.parametrize(
    "options", [{"prior": bc.Flat()}, {"prior": bc.FixedScales()}, {"prior": "flat"}, {"draws": 3}]
)
def test_prior_predictive_rejects_invalid_options(options):
    with expect_error(*options, *options.values()):
        bc.prior_predictive(X, Y, 2, **options)
