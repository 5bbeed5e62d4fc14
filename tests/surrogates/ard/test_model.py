import numpy as np
import nutpie
import pymc as pm
import pytest
import xarray as xr

import bayes_cardio as bc
from benchmarks.calibration import compute_ranks, compute_uniformity_p_values
from tests.problems import assert_same_mean, compute_monte_carlo_error, create_quadratic_data

pytestmark = pytest.mark.slow_file


def test_integrated_posterior_matches_explicit_model():
    x, _ = create_quadratic_data(25)
    rng = np.random.default_rng(0)
    # Every coefficient is large, so the explicit model has no funnel and converges too.
    y = bc.Legendre.learn(x, "ab", 2).design(x) @ [1, 2, -1, 3, 1.5, -2] + rng.normal(0, 0.5, 25)
    model = nutpie.compile_pymc_model(bc.pymc_model(x, y, degree=2))
    explicit = nutpie.sample(model, chains=4, seed=0, target_accept=0.95, progress_bar=False)
    integrated = bc.fit(x, y, "nuts", 2).draws()
    for name in ("coefficient", "noise_sd", "scale", "global_scale"):
        reference = np.arcsinh(explicit.posterior[name].values)
        actual = np.arcsinh(integrated[name].values)
        centre = reference.mean(axis=(0, 1))
        for power in (1, 2):
            expected = (reference - centre) ** power
            assert_same_mean(
                (actual - centre) ** power,
                expected.mean(axis=(0, 1)),
                compute_monte_carlo_error(expected),
            )


def test_integrated_model_has_correct_gradient():
    model = bc.pymc_model(*create_quadratic_data(), degree=2, integrated=True)
    point = model.initial_point()
    logp = model.compile_logp(mode="FAST_COMPILE")
    gradient = model.compile_dlogp([model["global_scale"]], mode="FAST_COMPILE")(point)
    shifted_point = point | {"global_scale_log__": point["global_scale_log__"] + [1e-6, 0]}
    assert (logp(shifted_point) - logp(point)) / 1e-6 == pytest.approx(gradient[0], abs=1e-4)


@pytest.mark.parametrize("method", ["ols", "rvm", "nuts"])
def test_explicit_model_predicts_from_stored_posterior(method, tmp_path):
    x, y = create_quadratic_data()
    fit = bc.fit(x, 1000 * y, method, 2)
    fit.save(tmp_path / "fit.nc")
    posterior = xr.load_datatree(tmp_path / "fit.nc")["posterior"].to_dataset()
    model = bc.pymc_model(x, 1000 * y, degree=2)
    draws = pm.sample_posterior_predictive(
        posterior, model, random_seed=0, progressbar=False, compile_kwargs={"mode": "FAST_COMPILE"}
    )
    draws = draws.posterior_predictive.y.values[:, :, :8]
    predicted = fit.predict(x[:8])
    assert_same_mean(draws, predicted.estimate.values)
    assert_same_mean(1.0 * (draws < predicted.upper.values), 0.95)


def test_integrated_model_passes_simulation_based_calibration():
    options = bc.NUTS(draws=250, tune=200, chains=2, min_ess=0, retries=0)
    assert compute_uniformity_p_values(compute_ranks(150, 20, options, seed=0), bins=5).min() > 1e-6
