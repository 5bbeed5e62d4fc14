"""The hierarchical PyMC model for users to sample or extend, and the `Fit` of their draws.

PyMC and ArviZ are imported only where they are needed, because `compare` imports this module.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.parallel import limit_blas_threads
from bayes_cardio._utils.random_streams import create_rng
from bayes_cardio.core.labels import Table
from bayes_cardio.errors import require
from bayes_cardio.sampling import PyMCModel
from bayes_cardio.surrogates.ard.data import draw_conditional_coefficients, get_evidence_data
from bayes_cardio.surrogates.ard.nuts import NUTS
from bayes_cardio.surrogates.ard.priors import Horseshoe, Prior
from bayes_cardio.surrogates.basis import Basis
from bayes_cardio.surrogates.diagnostics import check_design
from bayes_cardio.surrogates.inference_data import decode_basis, encode_basis, encode_json
from bayes_cardio.surrogates.linear import Method
from bayes_cardio.surrogates.linear.compression import split_outputs
from bayes_cardio.surrogates.linear.posterior import SampledPosterior
from bayes_cardio.surrogates.linear.rvm import RVMFallback
from bayes_cardio.surrogates.noise import IndependentNoise
from bayes_cardio.surrogates.preparation import Degree, prepare_training
from bayes_cardio.surrogates.result import Fit
from bayes_cardio.surrogates.training import TrainingData

if TYPE_CHECKING:
    from bayes_cardio.surrogates.ard.model import ModelSpecification

DEFAULT_PRIOR = Horseshoe()
BASIS_OPTIONS = "q_norm", "interaction", "inputs", "basis", "failed_values"


@dataclass(frozen=True)
class ExternalApproximation(RVMFallback):
    """The method of a user's draws that come from no Markov chain, such as those of ``pm.fit``."""

    name = "pymc"
    is_sampled = True


def pymc_model(
    x: Any,
    y: Any,
    degree: Degree = "auto",
    *,
    prior: Prior = DEFAULT_PRIOR,
    integrated: bool = False,
    observed: bool = True,
    **basis_options: Any,
) -> PyMCModel:
    """Build the `pm.Model` that ``fit(x, y, NUTS(prior))`` samples.

    The explicit form has `coefficient` and `noise_sd` as free variables, with the names and units
    of a stored posterior, `design` as data, and `y` as observed. If replicates share their error,
    the rows are the means of the design points. `compare` accepts the result of ``pm.sample`` for
    either form.

    Args:
        x: Inputs of shape (row, input), as for `fit`.
        y: Outputs of shape (row, output) or (row,), as for `fit`. Each must vary. With
            missing values, the observed `y` lies over `observation`: the others, row by row.
        degree: The maximum total degree, or "auto".
        prior: The prior of the coefficients.
        integrated: Whether to marginalise the coefficients, as `fit` does. This form mixes far
            better. Its `noise_sd` is for standardised outputs.
        observed: If False, the explicit form omits `y`, so that you can add a custom likelihood.
        basis_options: `q_norm`, `interaction`, `inputs`, `basis` or `failed_values`, as for `fit`.

    Returns:
        The PyMC model.
    """
    from bayes_cardio.surrogates.ard.model import (
        add_data,
        build_explicit_model,
        build_integrated_model,
    )

    specification = _build_specification(x, y, degree, prior, basis_options)
    if integrated:
        model = build_integrated_model(prior, specification.outputs, specification.coords)
    else:
        model = build_explicit_model(specification, observed)
    add_data(model, specification.training_arrays)
    return model


def prior_predictive(
    x: Any,
    y: Any,
    degree: Degree = "auto",
    *,
    prior: Prior = DEFAULT_PRIOR,
    draws: int = 500,
    seed: int = 0,
    **basis_options: Any,
) -> xr.DataTree:
    """Draw from the prior and the prior predictive distribution.

    The constant term has a flat prior, which cannot be sampled. It is set so that the mean of each
    draw equals that of `y`.

    Args:
        x: Inputs of shape (row, input), as for `fit`.
        y: Outputs of shape (row, output) or (row,), which set each output's mean and scale.
        degree: The maximum total degree, or "auto".
        prior: The prior of the coefficients. It must be proper.
        draws: The number of draws.
        seed: The seed of the draws.
        basis_options: `q_norm`, `interaction`, `inputs` or `basis`, as for `fit`.

    Returns:
        A tree with ArviZ's groups `prior`, `prior_predictive` and `observed_data`.
    """
    from bayes_cardio.surrogates.ard.model import draw_prior

    NUTS(prior, draws)  # validates both
    require(
        prior.is_proper,
        f"prior={prior!r} is improper, so it cannot be sampled. Pass another prior.",
    )
    specification = _build_specification(x, y, degree, prior, basis_options)
    rng = create_rng(seed)
    prior_draws = draw_prior(specification, draws, rng)
    mean = (prior_draws.coefficient.values @ specification.design.T).swapaxes(-1, -2)
    sd = prior_draws.noise_sd.values[:, :, None] / specification.weights**0.5
    row_coords = {name: specification.coords[name] for name in ("row", "output")}
    draw_coords = {"chain": prior_draws.chain, "draw": prior_draws.draw}
    predictive = xr.DataArray(rng.normal(mean, sd), draw_coords | row_coords)
    groups = {
        "prior": prior_draws,
        "prior_predictive": predictive.to_dataset(name="y"),
        "observed_data": xr.DataArray(specification.y, row_coords).to_dataset(name="y"),
    }
    return xr.DataTree.from_dict(groups)


def fit_from_draws(tree: xr.DataTree, other_fits: list[Fit]) -> Fit:
    """Convert a user's draws of either form of `pymc_model` to a `Fit`.

    Args:
        tree: The result of ``pm.sample``, or draws of an approximation.
        other_fits: Fits from which a custom basis is taken, because the draws cannot store one.

    Returns:
        A sampled fit. Its method is NUTS if `tree` records divergences, and otherwise
        `ExternalApproximation`.
    """
    require(
        {"posterior", "constant_data"} <= tree.children.keys()
        and "basis_json" in tree["constant_data"],
        "These draws do not identify their model. Pass the result of pm.sample for bc.pymc_model, "
        "including its constant_data group. For a saved fit, pass bc.load(path).",
    )
    training, basis = _decode_training(tree["constant_data"].to_dataset(), other_fits)
    draws = tree["posterior"].to_dataset().transpose("chain", "draw", "output", ...)
    # The integrated form of the flat prior has `log_noise`, and no `scale`.
    has_coefficient_source = any(name in draws for name in ("coefficient", "scale", "log_noise"))
    require(
        "noise_sd" in draws and has_coefficient_source,
        "The draws must contain noise_sd, and coefficient or scale. Keep all variables of the "
        "model.",
    )
    if "coefficient" in draws:
        posteriors = _read_explicit_draws(draws)
    else:
        posteriors = _complete_integrated_draws(draws, training, basis)

    method: Method = ExternalApproximation()
    if "sample_stats" in tree.children and "diverging" in tree["sample_stats"]:
        method = NUTS()
        diverging = tree["sample_stats"].dataset["diverging"].values
        posteriors = [_add_diagnostics(posterior, diverging) for posterior in posteriors]
    return Fit(
        options=method,
        basis=basis,
        **training.to_fit_fields(),
        noise=IndependentNoise(),
        posteriors=tuple(posteriors),
        seed=0,
        seconds=float(tree["posterior"].attrs.get("sampling_time", np.nan)),
    )


def _build_specification(
    x: Any, y: Any, degree: Degree, prior: Prior, basis_options: Mapping[str, Any]
) -> ModelSpecification:
    from bayes_cardio.surrogates.ard.model import ModelSpecification

    method = NUTS(prior)
    require(
        not prior.is_fixed,
        f"prior={prior!r} has no hyperparameters to sample. Use it with bc.fit, or pass another "
        "prior.",
    )
    unknown_options = sorted(basis_options.keys() - BASIS_OPTIONS)
    require(
        not unknown_options,
        f"The PyMC model does not accept {', '.join(unknown_options)}. Its basis options are "
        f"{', '.join(BASIS_OPTIONS)}.",
    )
    training, basis = prepare_training(x, y, method, degree, **basis_options)
    method.closed_form.check_size(len(training.x), len(basis.terms), 0)
    constant_outputs = [
        name
        for output, name in enumerate(training.y.names)
        if output not in training.varying_outputs
    ]
    require(
        not constant_outputs,
        f"The outputs {constant_outputs} do not vary. Omit them from y for the PyMC model.",
    )
    check_design(training, basis, degree)

    regressions = training.compress_rows(basis, method)
    x_values = training.x.values
    y_values = training.y.values
    if regressions.weights is not None and training.replicates:
        x_values = x_values[training.replicates.first_rows]
        y_values = training.shift + training.scale * training.replicates.means
    weights = np.ones(y_values.shape)
    if regressions.weights is not None:
        weights = np.where(np.isnan(y_values), 1, regressions.weights)
    terms = list(basis.terms)
    return ModelSpecification(
        prior=prior,
        training_arrays=_encode_training(training, basis),
        design=basis.design(x_values),
        y=y_values,
        weights=weights,
        shift=training.shift,
        output_sd=training.scale,
        outputs=split_outputs(regressions.parts),
        coords={
            "row": np.arange(len(x_values)),
            "output": list(training.y.names),
            "term": terms,
            "shrunk_term": terms[int(basis.constant) :],
        },
    )


def _encode_training(training: TrainingData, basis: Basis) -> dict[str, Array]:
    """Encode the rows and the basis as numeric arrays, which PyMC copies to `constant_data`."""
    description = {
        "inputs": training.x.names,
        "outputs": training.y.names,
        "terms": basis.terms,
        "basis": encode_basis(basis, training.x.values),
    }
    return {
        "training_x": training.x.values,
        "training_y": np.nan_to_num(training.y.values),  # pm.Data rejects NaN
        "training_has_value": training.has_value.astype(np.int32),
        "basis_json": np.frombuffer(encode_json(description).encode(), np.uint8).astype(np.int32),
    }


def _decode_training(
    constant_data: xr.Dataset, other_fits: list[Fit]
) -> tuple[TrainingData, Basis]:
    """Invert `_encode_training`."""
    description = json.loads(constant_data["basis_json"].values.astype(np.uint8).tobytes())
    x = constant_data["training_x"].values
    y = constant_data["training_y"].values
    y = np.where(constant_data.get("training_has_value", True), y, np.nan)
    terms = description["terms"]
    custom_basis = None
    if description["basis"]["kind"] == "custom":
        custom_basis = next((fit.basis for fit in other_fits if list(fit.terms) == terms), None)
    basis = decode_basis(description["basis"], custom_basis, terms, x, y, ())
    training = TrainingData.from_rows(
        Table(x, tuple(description["inputs"]), True),
        Table(y, tuple(description["outputs"]), True, "y"),
        has_constant=bool(basis.constant),
        reports_missing=False,
    )
    return training, basis


def _read_explicit_draws(draws: xr.Dataset) -> list[SampledPosterior]:
    coefficients = np.moveaxis(draws["coefficient"].values, 2, 0)
    noise_sds = np.moveaxis(draws["noise_sd"].values, 2, 0)
    return list(map(SampledPosterior, coefficients, noise_sds, strict=True))


def _complete_integrated_draws(
    draws: xr.Dataset, training: TrainingData, basis: Basis
) -> list[SampledPosterior]:
    """Draw the coefficients conditional on each draw of the scales, in the user's units."""
    variables = {name: draws[name].values for name in ("noise_sd", "scale") if name in draws}
    with limit_blas_threads():
        regressions = split_outputs(training.compress_rows(basis, NUTS()).parts)
        posteriors = draw_conditional_coefficients(
            regressions, get_evidence_data(regressions), variables, {}, create_rng(0), 1
        )
    posteriors = training.add_undetermined_variance(posteriors, basis)
    return [
        posterior.rescale_output(shift, scale)
        for posterior, shift, scale in zip(posteriors, training.shift, training.scale, strict=True)
    ]


def _add_diagnostics(posterior: SampledPosterior, diverging: Array) -> SampledPosterior:
    from bayes_cardio.sampling.diagnostics import compute_diagnostics

    posterior = replace(posterior, statistics={"diverging": diverging})
    return replace(posterior, diagnostics=compute_diagnostics(posterior))
