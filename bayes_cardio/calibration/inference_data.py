"""A calibration's draws as ArviZ's groups."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from math import ceil
from typing import NamedTuple

import numpy as np
import xarray as xr

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio.analysis.inputs import FIXED_INPUTS_ATTRIBUTE, NOISE_PARAMETER_ATTRIBUTE
from bayes_cardio.calibration.adaptive_design import AdaptiveDesign
from bayes_cardio.calibration.density import compute_log_prior
from bayes_cardio.calibration.importance_sampling import PosteriorSample
from bayes_cardio.core.labels import CHAIN_COUNT, SAMPLE_DIMS, create_draws_dataset

MAX_GROUP_VALUES = 2**21  # beyond it, predictive draws are thinned and log likelihoods summed
DIFFERENCE_STEP = 1e-4  # in normal scores, for a prior's density
MAX_BOUNDED_SCORE = 5.0  # beyond it, rounding spoils that difference for a bounded variable


class Variable(NamedTuple):
    """An input or a noise parameter of the posterior."""

    name: str
    convert_scores: Callable[[Array], Array]
    is_bounded: bool
    attrs: dict[str, str]


def list_variables(design: AdaptiveDesign) -> Iterator[Variable]:
    """Yield the variable of each score. A noise parameter names its output only if it must."""
    priors = design.priors
    for name, marginal in zip(priors.names, priors.continuous_marginals, strict=True):
        yield Variable(name, marginal.convert_scores, marginal.is_bounded, {})
    parameters = design.likelihood.parameters
    counts = Counter([*priors.marginals, *(parameter.kind for parameter in parameters)])
    for parameter in parameters:
        is_ambiguous = counts[parameter.kind] > 1 and parameter.output is not None
        name = f"{parameter.output}.{parameter.kind}" if is_ambiguous else parameter.kind
        attrs = {NOISE_PARAMETER_ATTRIBUTE: parameter.kind}
        yield Variable(name, parameter.convert_scores, parameter.median == 0, attrs)


def build_groups(design: AdaptiveDesign, sample: PosteriorSample) -> dict[str, xr.Dataset]:
    """Build the groups of `Calibration`."""
    observations = design.likelihood.observations
    variables = list(list_variables(design))
    posterior = _create_variable_draws(variables, sample.points, _convert_scores)
    if fixed_values := design.priors.fixed_values:
        posterior.attrs[FIXED_INPUTS_ATTRIBUTE] = json.dumps(fixed_values)
    prior_points = design.rng.standard_normal(sample.points.shape)
    statistics = {name: ((), values) for name, values in sample.statistics.items()}
    groups = {
        "posterior": posterior,
        "prior": _create_variable_draws(variables, prior_points, _convert_scores),
        "posterior_predictive": _draw_predictive(design, sample),
        "observed_data": observations.create_dataset(observations.values),
        "sample_stats": create_draws_dataset(statistics, {}),
        "log_prior": _create_variable_draws(variables, sample.points, _compute_log_density),
        **_evaluate_likelihood(design, sample),
    }
    outputs = observations.outputs
    if names := [name for name, output in outputs.items() if output.noise_sd is not None]:
        sds = np.ones(len(observations.values))
        for name in names:
            sds[observations.value_slices[name]] = outputs[name].noise_sd
        groups["constant_data"] = observations.create_dataset(sds)[names]
    return groups


def _convert_scores(variable: Variable, scores: Array) -> Array:
    return variable.convert_scores(scores)


def _compute_log_density(variable: Variable, scores: Array) -> Array:
    """Compute the prior's log density in the variable's own units, by a change of variables."""
    if variable.is_bounded:
        scores = np.clip(scores, -MAX_BOUNDED_SCORE, MAX_BOUNDED_SCORE)
    lower, upper = (variable.convert_scores(scores + s * DIFFERENCE_STEP / 2) for s in (-1, 1))
    return compute_log_prior(scores[:, None]) - np.log((upper - lower) / DIFFERENCE_STEP)


def _create_variable_draws(
    variables: list[Variable], points: Array, evaluate: Callable[[Variable, Array], Array]
) -> xr.Dataset:
    columns = zip(variables, np.concatenate(points).T, strict=True)
    arrays = {item.name: ((), evaluate(item, z).reshape(CHAIN_COUNT, -1)) for item, z in columns}
    group = create_draws_dataset(arrays, {})
    for variable in variables:
        group[variable.name].attrs = variable.attrs
    return group


def _draw_predictive(design: AdaptiveDesign, sample: PosteriorSample) -> xr.Dataset:
    observations = design.likelihood.observations
    rows = np.arange(len(sample.outputs.frames)).reshape(CHAIN_COUNT, -1)
    draws = np.arange(
        0, rows.shape[1], ceil(rows.size * len(observations.values) / MAX_GROUP_VALUES)
    )
    outputs = sample.outputs.select_rows(rows[:, draws].ravel())
    noise_scores = np.concatenate(sample.points[:, draws, len(design.priors.names) :])
    replicates = design.likelihood.draw_replicates(
        outputs.frames, noise_scores, outputs.get_error(design.error), design.rng
    )
    group = observations.create_dataset(
        replicates.reshape(CHAIN_COUNT, len(draws), -1), SAMPLE_DIMS
    )
    return group.assign_coords(chain=np.arange(CHAIN_COUNT), draw=draws)


def _evaluate_likelihood(design: AdaptiveDesign, sample: PosteriorSample) -> dict[str, xr.Dataset]:
    """Build `log_likelihood`, and `residuals`: the data less the model, as a posterior mean."""
    likelihood = design.likelihood
    observations = likelihood.observations
    noise_scores = np.concatenate(sample.points)[:, len(design.priors.names) :]
    value_count = len(observations.values)
    step = ceil(len(noise_scores) * value_count / MAX_GROUP_VALUES)
    starts = np.arange(0, value_count, step)
    log_densities = []
    means = np.zeros((2, value_count))
    for rows in iterate_row_blocks(len(noise_scores), value_count):
        outputs = sample.outputs.select_rows(rows)
        error = outputs.get_error(design.error)
        residuals = likelihood.compute_residuals(outputs.frames, noise_scores[rows], error)
        log_densities.append(np.add.reduceat(residuals.log_densities, starts, axis=1))
        means -= np.nansum([residuals.raw, residuals.whitened], axis=1) / len(noise_scores)
    values = np.vstack(log_densities).reshape(CHAIN_COUNT, -1, len(starts))
    coords = {"observation": np.array(observations.labels)[starts]}
    residual_group = observations.create_dataset(means, ("residual",))
    return {
        "log_likelihood": create_draws_dataset({"observed": (("observation",), values)}, coords),
        "residuals": residual_group.assign_coords(residual=["raw", "whitened"]),
    }
