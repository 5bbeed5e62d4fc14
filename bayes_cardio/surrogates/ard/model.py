"""The hierarchical model in PyMC, in two forms with the same posterior.

The integrated form, which fits sample, has the coefficients integrated out and standardised
outputs. The explicit form has the coefficients as free variables, in the user's units.
"""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import xarray as xr

from bayes_cardio import _utils
from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.lapack import compile_kernel
from bayes_cardio.core.labels import create_draws_dataset
from bayes_cardio.io.caches import add_cache_key, hash_packages
from bayes_cardio.sampling import ModelDefinition, PyMCModel, Tensor
from bayes_cardio.sampling.compilation import Density
from bayes_cardio.surrogates import ard, gp, linear, noise
from bayes_cardio.surrogates.ard.data import (
    CONSTANT_SCALE,
    LAG_WEIGHT,
    ROW_WEIGHT,
    draw_conditional_coefficients,
    get_model_data,
)
from bayes_cardio.surrogates.ard.priors import FLAT_SCALE, SCALE_DIMS, Prior
from bayes_cardio.surrogates.linear.compression import CompressedRegression
from bayes_cardio.surrogates.linear.evidence import (
    compute_log_evidence,
    compute_whitened_log_evidence,
)
from bayes_cardio.surrogates.linear.posterior import LOG_PRIOR_PREFIX, SampledPosterior
from bayes_cardio.surrogates.noise import Noise

# The packages whose functions and constants are compiled into a density, and their source's hash.
SOURCE_PACKAGES = (_utils, ard, gp, linear, noise)
SOURCE_HASH = hash_packages(*SOURCE_PACKAGES)

EVIDENCE_DATA_NAMES = ("columns", "gram", "target", "unexplained", "rows")


@dataclass(frozen=True)
class IntegratedModel:
    """The joint model of some outputs, with the coefficients integrated out.

    Attributes:
        prior: The prior on the scales.
        outputs: One triangular regression for each output.
    """

    prior: Prior
    outputs: list[CompressedRegression]

    @property
    def noise_model(self) -> type[Noise] | None:
        """The noise model whose parameters are sampled, if any."""
        noise_rows = self.outputs[0].noise_rows
        return noise_rows.model if noise_rows else None

    def create_definition(self) -> ModelDefinition:
        """Describe the model for compilation. This does not import PyMC."""
        classes: list[type] = [type(self.prior)]
        if self.noise_model:
            classes.append(self.noise_model)
        coords = {
            "output": range(len(self.outputs)),
            "shrunk_term": range(self.outputs[0].term_count),
        }
        return ModelDefinition(
            build_model=partial(build_integrated_model, self.prior, self.outputs, coords),
            get_variables=self._get_variables,
            data=get_model_data(self.prior, self.outputs),
            dimensions={dim: ("centred", axis) for axis, dim in enumerate(SCALE_DIMS)},
            cache_key=" ".join([SOURCE_HASH, *map(_get_class_key, classes), str(vars(self.prior))]),
            is_cacheable=all(map(_is_source_hashed, classes)),
        )

    def draw_posteriors(
        self,
        density: Density,
        points: Array,
        statistics: dict[str, Array],
        rng: np.random.Generator,
        core_count: int,
    ) -> list[SampledPosterior]:
        """Draw each output's coefficients at `points`, (chain, draw, coordinate), of `density`."""
        variables = density.compute_variables(points)
        data = density.definition.data
        return draw_conditional_coefficients(
            self.outputs, data, variables, statistics, rng, core_count, self._get_shared_names()
        )

    def _get_noise_names(self) -> list[str]:
        if not self.noise_model:
            return []
        return [ROW_WEIGHT, LAG_WEIGHT, *self.noise_model.reported_variables]

    def _get_shared_names(self) -> list[str]:
        return [*self.prior.shared_variables, *self._get_noise_names()]

    def _get_variables(self, model: PyMCModel) -> dict[str, Tensor]:
        """Return the variables that a fit stores, and each output's top-level log priors."""
        import pytensor.tensor as pt

        names = ["noise_sd", *_get_prior_names(self.prior), *self._get_noise_names()]
        tensors = model.replace_rvs_by_values([model[name] for name in names])
        variables = dict(zip(names, tensors, strict=True))

        top_level_names = {"noise_sd", *self.prior.top_level_variables}
        if self.noise_model:
            top_level_names.update(self.noise_model.top_level_variables)
        top_level = [variable for variable in model.free_RVs if variable.name in top_level_names]
        log_priors = model.logp(top_level, jacobian=False, sum=False)
        for variable, log_prior in zip(top_level, log_priors, strict=True):
            is_per_output = model.named_vars_to_dims.get(variable.name, [""])[0] == "output"
            total = log_prior.sum(axis=range(int(is_per_output), log_prior.ndim))
            per_output = total + pt.zeros_like(variables["noise_sd"])
            variables[LOG_PRIOR_PREFIX + variable.name] = per_output
        return variables


@dataclass(frozen=True)
class ModelSpecification:
    """The data and prior of the explicit model. ``y = shift + output_sd * standardised``."""

    prior: Prior
    training_arrays: dict[str, Array]  # the data from which a fit is rebuilt, given draws
    design: Array  # (row, term)
    y: Array  # (row, output), NaN for a missing value
    weights: Array  # (row, output); above 1 for the mean of several replicates
    shift: Array  # (output,)
    output_sd: Array  # (output,)
    outputs: list[CompressedRegression]
    coords: dict[str, Any]

    @property
    def has_constant(self) -> bool:
        return self.design.shape[1] > self.outputs[0].term_count


def build_integrated_model(
    prior: Prior, outputs: list[CompressedRegression], coords: dict[str, Any]
) -> PyMCModel:
    """Build the PyMC model of the scales and the noise, for standardised outputs.

    Args:
        prior: The prior on the scales.
        outputs: One triangular regression for each output.
        coords: The labels of `output` and `shrunk_term`.
    """
    import pymc as pm
    import pytensor.tensor as pt

    with pm.Model(coords={dim: coords[dim] for dim in SCALE_DIMS}) as model:
        arrays = get_model_data(prior, outputs)
        data = {name: pm.Data(name, values) for name, values in arrays.items()}
        log_scale = pt.log(_add_scales(prior, data))
        log_noise = pt.log(prior.add_noise_sd())
        if noise_rows := outputs[0].noise_rows:
            _add_whitened_evidence(log_scale, log_noise, noise_rows.model, data)
        else:
            _add_evidence(log_scale, log_noise, data)
    return model


def build_explicit_model(specification: ModelSpecification, is_observed: bool) -> PyMCModel:
    """Build the PyMC model with free coefficients. It has a likelihood if `is_observed`."""
    import pymc as pm
    import pytensor.tensor as pt

    prior = specification.prior
    regression = specification.outputs[0]
    output_sd = specification.output_sd[:, None]
    with pm.Model(coords=specification.coords) as model:
        column_scale = np.array([output.column_scale for output in specification.outputs])
        sd = output_sd * _add_scales(prior, prior.get_data(regression)) / column_scale
        mean = np.zeros((len(output_sd), specification.design.shape[1]))
        if specification.has_constant:
            mean[:, 0] = specification.shift
            sd = pt.concatenate([FLAT_SCALE * output_sd, sd], axis=1)
        coefficient = pm.Normal("coefficient", mean, sd, dims=("output", "term"))
        noise_sd = prior.add_noise_sd(specification.output_sd)
        design = pm.Data("design", specification.design, dims=("row", "term"))
        if is_observed:
            _add_observations(specification, design @ coefficient.T, noise_sd)
    return model


def _add_observations(specification: ModelSpecification, expected: Tensor, sd: Tensor) -> None:
    """Add `y` over (row, output), or over `observation` if some values are missing."""
    import pymc as pm
    import pytensor.tensor as pt

    y = specification.y
    if (specification.weights != 1).any():
        sd = sd / np.sqrt(specification.weights)
    if not np.isnan(y).any():
        pm.Normal("y", expected, sd, observed=y, shape=expected.shape, dims=("row", "output"))
        return
    indices = np.nonzero(~np.isnan(y))
    sd = pt.broadcast_to(sd, expected.shape)
    pm.modelcontext(None).add_coord("observation", range(len(indices[0])))
    pm.Normal("y", expected[indices], sd[indices], observed=y[indices], dims="observation")


def add_data(model: PyMCModel, data: dict[str, Array]) -> None:
    """Add `data` to `model`, so that PyMC copies it to the ``constant_data`` of its draws."""
    import pymc as pm

    with model:
        for name, values in data.items():
            pm.Data(name, values)


def draw_prior(
    specification: ModelSpecification, draw_count: int, rng: np.random.Generator
) -> xr.Dataset:
    """Draw one chain from the explicit model's prior.

    The constant's prior is flat, so it is set to give each draw the data's mean over the rows.
    """
    import pymc as pm

    model = build_explicit_model(specification, is_observed=False)
    names = ["coefficient", "noise_sd", *_get_prior_names(specification.prior)]
    # Numba has no truncated normal, and compilation would take longer than so few draws.
    arrays = pm.draw([model[name] for name in names], draw_count, rng, mode="FAST_COMPILE")
    variables = {
        name: (model.named_vars_to_dims.get(name, ()), values[None])
        for name, values in zip(names, arrays, strict=True)
    }
    draws = create_draws_dataset(variables, specification.coords)
    if specification.has_constant:
        coefficient = draws.coefficient.values
        column_mean = specification.design[:, 1:].mean(axis=0)
        coefficient[..., 0] = specification.shift - coefficient[..., 1:] @ column_mean
    return draws


def _get_prior_names(prior: Prior) -> list[str]:
    """Return the names of the variables of `prior` that a fit stores."""
    names = [*prior.output_variables, *prior.shared_variables]
    return ["scale", *names] if prior.has_random_scales else names


def _is_source_hashed(model_class: type) -> bool:
    """Return whether `SOURCE_HASH` covers the definition of a prior or noise model."""
    module = f"{model_class.__module__}."
    return any(module.startswith(f"{package.__name__}.") for package in SOURCE_PACKAGES)


@cache
def _get_class_key(model_class: type) -> str:
    """Identify the code of a prior or noise model.

    The name of a class from outside the package says nothing of its code, or of the code that it
    calls. So each such class object has a random key, and is compiled once in each process.
    """
    if _is_source_hashed(model_class):
        return f"{model_class.__module__}.{model_class.__qualname__}"
    return uuid.uuid4().hex


def _add_scales(prior: Prior, data: Mapping[str, Tensor]) -> Tensor:
    import pymc as pm

    scale = prior.add_scales(data)
    return pm.Deterministic("scale", scale, dims=SCALE_DIMS) if prior.has_random_scales else scale


def _add_evidence(log_scale: Tensor, log_noise: Tensor, data: Mapping[str, Tensor]) -> None:
    """Add the marginal likelihood of compressed regressions to the current model."""
    import pymc as pm

    from bayes_cardio.sampling.graphs import LogDensityOp

    compute_evidence = LogDensityOp(
        _compute_evidence,
        parameter_count=2,
        batch_index=1,
        is_batched=True,
        source_hash=SOURCE_HASH,
    )
    arguments = [log_scale, log_noise, *(data[name] for name in EVIDENCE_DATA_NAMES)]
    log_evidence = compute_evidence(*(tensor.astype("float64") for tensor in arguments))[0]
    pm.Potential("evidence", log_evidence.sum())


def _add_whitened_evidence(
    log_scale: Tensor, log_noise: Tensor, noise_model: type[Noise], data: Mapping[str, Tensor]
) -> None:
    """Add one output's noise parameters and marginal likelihood to the current model."""
    import pymc as pm
    import pytensor.tensor as pt

    from bayes_cardio.sampling.graphs import LogDensityOp

    log_row_weight, correlation = noise_model.add_parameters(data)
    row_weight = pm.Deterministic(ROW_WEIGHT, pt.exp(log_row_weight))
    lag_weight = pm.Deterministic(LAG_WEIGHT, correlation * row_weight)
    log_scale = pt.concatenate([[np.log(CONSTANT_SCALE)], log_scale[0]])
    compute_evidence = LogDensityOp(
        _compute_whitened_evidence,
        parameter_count=4,
        batch_index=1,
        is_batched=False,
        source_hash=SOURCE_HASH,
    )
    tensors = [log_scale, log_noise, row_weight, lag_weight, data["row_data"]]
    arguments = [tensor.astype("float64") for tensor in tensors]
    log_evidence = compute_evidence(*arguments, data["previous"].astype("int64"))[0]
    log_jacobian = log_row_weight.sum()
    pm.Potential("evidence", log_evidence.sum() + log_jacobian)


@compile_kernel
@add_cache_key(SOURCE_HASH)
def _compute_evidence(
    log_scale: Array,
    log_noise: Array,
    columns: Array,
    gram: Array,
    target: Array,
    residual_sum_of_squares: Array,
    row_count: Array,
) -> tuple[Array, Array, Array]:
    """Apply `compute_log_evidence` along the first axis, which is over outputs."""
    output_count = len(row_count)
    values = np.empty(output_count)
    scale_gradient = np.empty(log_scale.shape)
    noise_gradient = np.empty(output_count)
    for i in range(output_count):
        values[i], gradient, noise_gradient[i] = compute_log_evidence(
            log_scale[i].copy(),
            log_noise[i],
            np.ascontiguousarray(columns[i]),
            np.ascontiguousarray(gram[i]),
            target[i].copy(),
            residual_sum_of_squares[i],
            row_count[i],
        )
        for term in range(len(gradient)):
            scale_gradient[i, term] = gradient[term]
    return values, scale_gradient, noise_gradient


@compile_kernel
@add_cache_key(SOURCE_HASH)
def _compute_whitened_evidence(
    log_scale: Array,
    log_noise: Array,
    row_weight: Array,
    lag_weight: Array,
    data: Array,
    previous: Array,
) -> tuple[Array, Array, Array, Array, Array]:
    """Call `compute_whitened_log_evidence`, with vectors of length one in place of scalars."""
    value, scale_gradient, noise_gradient, row_gradient, lag_gradient = (
        compute_whitened_log_evidence(
            log_scale.copy(),
            log_noise[0],
            row_weight.copy(),
            lag_weight.copy(),
            np.ascontiguousarray(data),
            previous.copy(),
        )
    )
    return np.full(1, value), scale_gradient, np.full(1, noise_gradient), row_gradient, lag_gradient
