"""A method, a prior and a noise model that are defined here alone work as the built-in ones do."""

import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import bayes_cardio as bc
from bayes_cardio.io.serialization import declare_keys
from bayes_cardio.surrogates.ard.model import IntegratedModel
from bayes_cardio.surrogates.ard.priors import PRIORS, SCALE_DIMS, Prior
from bayes_cardio.surrogates.linear import METHODS, Method, format_method_name
from bayes_cardio.surrogates.linear.compression import split_outputs
from bayes_cardio.surrogates.linear.posterior import ClosedFormPosterior
from bayes_cardio.surrogates.methods import (
    get_variable_dimensions,
    resolve_method,
    resolve_noise_model,
)
from bayes_cardio.surrogates.noise import NOISES
from bayes_cardio.surrogates.noise.weighted import WeightedNoise, select_noise_model
from bayes_cardio.surrogates.preparation import prepare_training
from tests.assertions import expect_error
from tests.problems import create_quadratic_data

X, Y = create_quadratic_data()


@pytest.fixture(autouse=True)
def isolated_registries(monkeypatch):
    for registry in (METHODS, NOISES, PRIORS):
        monkeypatch.setattr(registry, "_classes", dict(registry))


def define_method():
    @declare_keys(penalty="penalty")
    @dataclass(frozen=True)
    class Ridge(Method):
        penalty: float = 1.0

        name = "ridge"
        cost_rank = 15
        max_auto_terms = 100

        def solve(self, data):
            terms = np.arange(data.term_count)
            covariance = np.linalg.inv(data.root.T @ data.root + self.penalty * np.eye(len(terms)))
            factor = np.linalg.cholesky(covariance)
            return [
                ClosedFormPosterior.from_compressed(data, output, terms, mean, factor, noise_sd=0.1)
                for output, mean in enumerate(data.target @ data.root @ covariance)
            ]

    return Ridge


def define_prior():
    @declare_keys(rate="rate")
    @dataclass(frozen=True)
    class Lasso(Prior):
        rate: float = 1.0

        stored_kind = "Lasso"
        output_variables = ("variance",)
        top_level_variables = ("variance",)

        def add_scales(self, data):
            return pt.sqrt(pm.Exponential("variance", self.rate, dims=SCALE_DIMS))

    return Lasso


def define_noise_model():
    @declare_keys(log_sd_ratio="log_sd_ratio")
    @dataclass(frozen=True, eq=False)
    class StepNoise(WeightedNoise):
        """The noise SD jumps where the first input is zero."""

        log_sd_ratio: np.ndarray

        name = "step"
        label = "step"
        is_auto_candidate = True
        reported_variables = ("log_sd_ratio",)
        top_level_variables = ("log_sd_ratio",)

        @classmethod
        def estimate_parameters(cls, covariates, squared_errors):
            is_positive = covariates[:, 0] > 0
            upper_variance = squared_errors[:, is_positive].mean(axis=1, keepdims=True)
            lower_variance = squared_errors[:, ~is_positive].mean(axis=1, keepdims=True)
            variance = np.where(is_positive, upper_variance, lower_variance)
            weights = squared_errors.mean(axis=1, keepdims=True) / variance
            noise = cls(np.log(upper_variance / lower_variance)[:, 0] / 2)
            return noise, weights, np.log(weights).sum(axis=1).mean() / 2

        def get_sampler_data(self, covariates, weights, output):
            return np.sign(covariates[:, 0]) / 2

        @classmethod
        def get_likelihood_data(cls, sampler_data):
            return {"half_sign": sampler_data}

        @classmethod
        def add_parameters(cls, data):
            return -pm.Normal("log_sd_ratio") * data["half_sign"], 0.0

        def compute_relative_sd(self, covariates):
            return np.exp(np.multiply.outer(self.log_sd_ratio, np.sign(covariates[:, 0]) / 2))

    return StepNoise


def create_definition(prior, noise=None):
    method = bc.NUTS(prior)
    training, basis = prepare_training(X, Y[:, 0], method, 2, noise=noise)
    outputs = split_outputs(training.compress_rows(basis, method).parts)
    return IntegratedModel(prior, outputs).create_definition()


def save_and_load(fit, directory):
    fit.save(directory / "fit.nc")
    loaded = bc.load(directory / "fit.nc")
    assert loaded.options == fit.options
    xr.testing.assert_allclose(loaded.predict(X), fit.predict(X))
    return loaded


def test_registries_discover_builtin_classes_without_heavy_imports():
    code = """
import sys
from bayes_cardio.surrogates.linear import METHODS
from bayes_cardio.surrogates.noise import NOISES
assert list(NOISES) == ["independent", "ar1", "varying", "student"]
assert list(METHODS) == ["ols", "rvm", "gp", "auto", "laplace", "advi", "nuts", "gp-nuts"]
assert not {"pymc", "pytensor", "nutpie", "arviz_stats"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_new_method_fits_saves_and_loads(tmp_path):
    method_class = define_method()
    assert resolve_method("Ridge") == method_class()
    assert list(METHODS)[:3] == ["ols", "ridge", "rvm"]
    assert format_method_name("ridge") == "Ridge"
    fit = save_and_load(bc.fit(X, Y, method_class(penalty=1e-9), 2), tmp_path)
    expected = bc.fit(X, Y, "ols", 2).coefficients.estimate
    np.testing.assert_allclose(fit.coefficients.estimate, expected, atol=1e-8)
    assert fit.options.assess_convergence(fit.diagnostics).code == "closed_form"


def test_new_noise_model_fits_saves_and_loads(tmp_path):
    noise_model = define_noise_model()
    assert resolve_noise_model("step") is noise_model
    errors = np.random.default_rng(0).normal(0, np.where(X[:, 0] > 0, 1, 0.01))
    fit = save_and_load(bc.fit(X, X[:, 1] + errors, "ols", 1, noise="step"), tmp_path)
    assert isinstance(fit.noise, noise_model)
    assert fit.noise.log_sd_ratio.item() > 2
    assert select_noise_model(X, errors[None] ** 2) is noise_model


def test_new_prior_fits_saves_and_loads(tmp_path):
    prior = define_prior()(rate=2.0)
    # Without a term besides the constant there are no scales, so nothing is compiled.
    fit = save_and_load(bc.fit(X, Y, bc.NUTS(prior), 0), tmp_path)
    assert fit.options.prior == prior
    draws = bc.prior_predictive(X, Y, 2, prior=prior).prior
    np.testing.assert_allclose(draws["scale"] ** 2, draws["variance"])


def test_new_prior_is_not_sampled_if_improper():
    prior_class = define_prior()
    prior_class.is_proper = False
    with expect_error("Lasso", "improper"):
        bc.prior_predictive(X, Y, 2, prior=prior_class())


def test_new_prior_and_noise_model_build_pymc_model():
    define_noise_model()
    definition = create_definition(define_prior()(), "step")
    model = definition.build_model()
    assert np.isfinite(model.compile_logp(mode="FAST_COMPILE")(model.initial_point()))
    expected_names = {"variance", "log_sd_ratio", "log_prior.variance", "log_prior.log_sd_ratio"}
    assert expected_names <= definition.get_variables(model).keys()


@pytest.mark.parametrize("noise", [None, "ar1", "varying", "student"])
def test_cache_key_is_stable_for_builtin_classes(noise):
    definition = create_definition(bc.Horseshoe(), noise)
    assert definition.is_cacheable
    assert definition.cache_key == create_definition(bc.Horseshoe(), noise).cache_key
    assert definition.cache_key != create_definition(bc.Horseshoe(2.0), noise).cache_key


def test_cache_key_separates_external_priors_with_one_name():
    definitions = [create_definition(define_prior()()) for _ in range(2)]
    assert definitions[0].cache_key != definitions[1].cache_key
    assert not definitions[0].is_cacheable


def test_cache_key_separates_external_noise_models_with_one_name():
    definitions = []
    for _ in range(2):
        define_noise_model()
        definitions.append(create_definition(bc.Horseshoe(), "step"))
    assert definitions[0].cache_key != definitions[1].cache_key
    assert not definitions[0].is_cacheable


def test_prior_without_pymc_scales_raises():
    class Incomplete(Prior):
        stored_kind = "Incomplete"

    with expect_error("add_scales", error_type=TypeError):
        Incomplete()


def test_prior_without_stored_kind_is_rejected():
    """A file would load it as its parent."""

    class Unregistered(bc.Horseshoe):
        pass

    with expect_error("prior", "stored_kind", "Unregistered"):
        bc.NUTS(Unregistered())


def test_noise_model_without_pymc_likelihood_raises():
    del define_noise_model().add_parameters
    with expect_error("'step'", "add_parameters", error_type=NotImplementedError):
        bc.fit(X, Y[:, 0], "nuts", 2, noise="step")


def test_registry_rejects_duplicate_name():
    with expect_error("'rvm'", "Duplicate", error_type=TypeError):

        class Duplicate(bc.OLS):
            name = "rvm"


def test_resolve_method_names_gp_after_its_inference():
    exact = resolve_method(bc.GP(inference="nuts"))
    assert exact == resolve_method("GP-NUTS")
    assert (exact.name, exact.is_exact) == ("gp-nuts", True)
    assert resolve_method(replace(exact, inference="approximate")) == bc.GP()


def test_resolve_method_rejects_unknown_name():
    with expect_error("method", "'pymc'", "'rvm'"):
        resolve_method("pymc")


def test_variable_dimensions_come_from_classes():
    expected = {"input_relevance": "input", "input_decay": "input", "variance_slope": "covariate"}
    assert get_variable_dimensions() == expected
