"""A fit as a tree of ArviZ groups: its draws, and the records that rebuild it exactly."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.random_streams import Stream, create_rng
from bayes_cardio.core.labels import (
    CHAIN_COUNT,
    SAMPLE_DIMS,
    assign_labels,
    check_array_size,
    create_draws_dataset,
)
from bayes_cardio.distributions.marginals import decode_marginal, encode_marginal, get_one_hot_names
from bayes_cardio.errors import BayesCardioError, require
from bayes_cardio.findings import Finding
from bayes_cardio.io.serialization import decode_record, encode_record, get_keys
from bayes_cardio.surrogates.basis import Basis, Columns
from bayes_cardio.surrogates.basis.families import Contrasts, Family, Polynomials, create_family
from bayes_cardio.surrogates.basis.legendre import Legendre, Truncation
from bayes_cardio.surrogates.gp.kernel import INPUT_PRIORS
from bayes_cardio.surrogates.linear.posterior import (
    LOG_PRIOR_PREFIX,
    ClosedFormPosterior,
    Posterior,
    SampledPosterior,
)
from bayes_cardio.surrogates.methods import (
    get_variable_dimensions,
    resolve_method,
    resolve_noise_model,
)

if TYPE_CHECKING:
    from bayes_cardio.surrogates.result import Fit

CLOSED_FORM_DRAWS = 1000  # in each chain
MIN_CHAIN_DRAWS = 4  # required by ArviZ's diagnostics
MIN_LOO_DRAWS = 32  # required by Pareto smoothing, over all chains

# The size of a default save. These are heuristics that were not fitted.
MAX_PREDICTIVE_DRAWS = 400  # over all chains, if there is no log likelihood
MAX_SAVED_VALUES = 1e6  # in a group that `load` can regenerate
MAX_SAVED_COEFFICIENTS = 2e7  # including pruned terms, which use memory but compress in the file
MAX_COVARIANCE_VALUES = 1e6  # a larger fit stores only the factors of its covariances
MIN_COMPRESSED_SIZE = 10_000  # of a variable; smaller ones are not compressed

# A custom basis is recognised by its values at some training rows.
PROBE_ROW_COUNT = 64
PROBE_TOLERANCE = 1e-6  # relative to each term's mean magnitude
MAX_MEDIAN_RESIDUAL = 3  # in noise SDs, for a file that stores no probe

# Independent draws pass every check of ``az.diagnose``, however wrong their distribution is, and
# ArviZ has no flag for them. This variable of the posterior numbers the draws, so it fails the
# checks of R-hat and ESS, and its name in their message gives the reason.
INDEPENDENCE_MARKER = "independent_draws_not_mcmc"

type Groups = dict[str, xr.Dataset]


def get_dimension_labels(fit: Fit) -> dict[str, list[str]]:
    """Return the labels of each dimension of the groups of `fit`."""
    terms = list(fit.terms)
    return {
        **fit.axes,
        "input": list(fit.inputs),
        "covariate": get_one_hot_names(fit.inputs, fit.domain.categories),
        "term": terms,
        "shrunk_term": terms[int(fit.basis.constant) :],
    }


def get_noise_parameters(fit: Fit) -> dict[str, Array]:
    """Return the parameters of the noise model, and for every model an `autocorrelation`."""
    return {"autocorrelation": np.zeros(len(fit.outputs))} | encode_record(fit.noise)


def sample_outputs(fit: Fit, draw_count: int = CLOSED_FORM_DRAWS) -> list[SampledPosterior]:
    """Return each output's posterior draws. A closed form has `draw_count` in each chain."""
    first_draws = fit.sampled(0, draw_count)
    check_array_size(first_draws.coefficient.size * len(fit.outputs))
    other_draws = [fit.sampled(output, draw_count) for output in range(1, len(fit.outputs))]
    return [first_draws, *other_draws]


def create_posterior_group(fit: Fit, output_draws: list[SampledPosterior]) -> xr.Dataset:
    """Return ArviZ's `posterior` group, from the draws of each output."""
    parameters = [
        {"coefficient": draws.coefficient, "noise_sd": draws.noise} for draws in output_draws
    ]
    scales = [draws.scales for draws in output_draws]
    return _stack_outputs(fit, parameters).assign(_stack_outputs(fit, scales, "shrunk_term"))


def create_full_groups(fit: Fit) -> Groups:
    """Return the posterior, and the training rows' posterior predictive and log likelihood."""
    output_draws = sample_outputs(fit)
    posterior = _create_marked_posterior(fit, output_draws)
    row_groups = _draw_runs(fit, dict(enumerate(output_draws)), fit.x, _get_scored_outputs(fit))
    return {"posterior": posterior, **row_groups}


def create_thinned_groups(fit: Fit) -> Groups:
    """Return the groups of `create_full_groups`, with fewer of the draws that can be regenerated.

    ArviZ pairs the groups draw by draw, so their lengths differ only in a large sampled fit.
    """
    y = _get_scored_outputs(fit)
    active_count = sum(len(posterior.active_terms) + 1 for posterior in fit.posteriors)
    posterior_draw_count = min(
        MAX_SAVED_VALUES / active_count, MAX_SAVED_COEFFICIENTS / len(fit.terms) / len(fit.outputs)
    )
    if y is None:
        predictive_draw_count = min(MAX_PREDICTIVE_DRAWS, MAX_SAVED_VALUES / fit.y.size)
    else:
        predictive_draw_count = max(MIN_LOO_DRAWS, MAX_SAVED_VALUES / fit.y.size)
        posterior_draw_count = max(MIN_LOO_DRAWS, min(posterior_draw_count, predictive_draw_count))
    chain_length = np.clip(posterior_draw_count / CHAIN_COUNT, MIN_CHAIN_DRAWS, CLOSED_FORM_DRAWS)
    output_draws = sample_outputs(fit, int(chain_length))

    chain_count, draw_count = output_draws[0].noise.shape
    predictive_chain_length = max(1, int(predictive_draw_count / chain_count))
    thinning = math.ceil(draw_count / predictive_chain_length)
    row_groups = _draw_runs(fit, dict(enumerate(output_draws)), fit.x, y, thinning=thinning)
    single_precision = {name: group.astype("f4") for name, group in row_groups.items()}
    return {"posterior": _create_marked_posterior(fit, output_draws), **single_precision}


def create_prediction_groups(fit: Fit, x_new: Any, y_new: Any) -> Groups:
    """Return the predictions groups. `y_new`, unless it is None, is stored with the inputs."""
    x = fit.parse_inputs(x_new, "x_new")
    constant_data = fit.create_input_group(x)
    if y_new is not None:
        constant_data["y"] = (("row", "output"), fit.parse_observed(x, y_new, "y_new"))
    output_draws = dict(enumerate(sample_outputs(fit)))
    runs = _draw_runs(fit, output_draws, x.values, stream=Stream.NEW_ROWS)
    labels = get_dimension_labels(fit) | fit.get_coords(x)
    return {
        "predictions": assign_labels(runs["posterior_predictive"], labels),
        "predictions_constant_data": assign_labels(constant_data, labels),
    }


def create_output_tree(fit: Fit, output: int, max_rows: int) -> xr.DataTree:
    """Return the groups that ArviZ's checks need for one output, at up to `max_rows` rows."""
    draws = fit.sampled(output)
    groups = _draw_runs(fit, {output: draws}, fit.x, fit.y)
    # A missing value has no likelihood, nor has a row that the GP omits as a copy of another.
    rows = np.flatnonzero(groups["log_likelihood"]["y"].any(SAMPLE_DIMS))
    rows = rows[:: math.ceil(len(rows) / max_rows)]
    groups = {name: group.isel(row=rows, output=0, drop=True) for name, group in groups.items()}
    observed_data = xr.Dataset({"y": ("row", fit.y[:, output])})
    groups["observed_data"] = assign_labels(observed_data, {}).isel(row=rows)
    variables = {"coefficient": (["term"], draws.coefficient), "noise_sd": ([], draws.noise)}
    groups["posterior"] = create_draws_dataset(variables, get_dimension_labels(fit))
    if draws.log_priors:
        variables = {name: ([], values) for name, values in draws.log_priors.items()}
        groups["log_prior"] = create_draws_dataset(variables, {})
    return xr.DataTree.from_dict(groups)


def encode_fit(fit: Fit, groups: Groups, includes_covariance: bool) -> xr.DataTree:
    """Return a tree of `groups`, the training rows, the options and the exact posterior.

    Args:
        fit: The fit to encode.
        groups: Its draws. A sampled fit can be decoded only if they include the `posterior`.
        includes_covariance: Whether a small closed-form fit also stores its covariance matrices,
            which decoding does not need.
    """
    observed_data = xr.Dataset({"y": (("row", "output"), fit.y)})
    groups = groups | {
        "observed_data": assign_labels(observed_data, fit.axes),
        "constant_data": _create_constant_data(fit),
    }
    closed_forms = [item for item in fit.posteriors if isinstance(item, ClosedFormPosterior)]
    if closed_forms:
        closed_form = _encode_closed_forms(closed_forms, includes_covariance)
        groups["closed_form"] = closed_form.assign_coords(fit.axes)
        for name in {"closed_form", "posterior"} & groups.keys():
            _compress_sparse_variables(groups[name])
    else:
        groups |= _create_sampler_groups(fit)
    tree = xr.DataTree.from_dict(groups)
    tree.attrs = {
        "method": fit.options.name,
        "options": encode_json(fit.options.to_settings()),
        "noise": fit.noise.name,
        "seed": fit.seed,
        "seconds": fit.seconds,
        "notes": encode_json(fit.notes),
        "output_units": encode_json(fit.output_units),
        "output_bounds": encode_json(fit.output_bounds),
    }
    return tree


def decode_fit_fields(tree: xr.DataTree, basis: Basis | None) -> dict[str, Any]:
    """Return the fields of the `Fit` that `tree` records. `basis` is its custom basis, if any."""
    method = resolve_method(tree.attrs["method"]).from_settings(json.loads(tree.attrs["options"]))
    constant_data = tree["constant_data"].dataset
    outputs = tuple(map(str, constant_data["output"].values))
    x = constant_data["x"].values
    y = tree["observed_data"].dataset["y"].values
    terms = json.loads(constant_data.attrs["terms"])
    posteriors: tuple[Posterior, ...]
    if method.is_sampled:
        posteriors = tuple(_decode_draws(tree, output) for output in range(len(outputs)))
    else:
        posteriors = _decode_closed_forms(tree["closed_form"].to_dataset(), len(terms))
    basis_record = json.loads(constant_data.attrs["basis"])
    noise_class = resolve_noise_model(tree.attrs["noise"])
    noise_record = {key: constant_data[key].values for key in get_keys(noise_class).values()}
    notes = tuple(json.loads(tree.attrs["notes"]))
    return {
        "options": method,
        "basis": decode_basis(basis_record, basis, terms, x, y, posteriors),
        "inputs": tuple(map(str, constant_data["input"].values)),
        "outputs": outputs,
        "x": x,
        "y": y,
        "groups": constant_data["group"].values if "group" in constant_data else None,
        "noise": decode_record(noise_class, noise_record),
        "posteriors": posteriors,
        "seed": int(tree.attrs["seed"]),
        "seconds": float(tree.attrs["seconds"]),
        "notes": notes,
        "output_units": json.loads(tree.attrs["output_units"]),
        "output_bounds": {
            name: tuple(pair) for name, pair in json.loads(tree.attrs["output_bounds"]).items()
        },
        "findings": _decode_findings(tree.attrs.get("findings"), notes),
    }


def encode_findings(findings: Iterable[Finding]) -> str:
    """Return the value of the optional `findings` attribute."""
    return encode_json([finding.to_dict() for finding in findings])


def encode_json(value: Any) -> str:
    """Serialise `value`, which may contain NumPy scalars."""
    return json.dumps(value, default=lambda scalar: scalar.item())


def encode_basis(basis: Basis, x: Array) -> dict[str, Any]:
    """Return a record that rebuilds `basis`, or identifies a custom basis at the rows `x`."""
    if type(basis) is Columns:
        names = list(map(str, basis.names))
        return {"kind": "Columns", "names": names, "constant": basis.constant}
    if type(basis) is not Legendre:
        # The name only tells the user which basis to pass to `load`.
        name = getattr(basis, "stored_kind", type(basis).__name__)
        return {"kind": "custom", "name": name, "probe": _compute_probe(basis, x).tolist()}
    return {
        "kind": "Legendre",
        "names": basis.names,
        "maps": [encode_marginal(marginal) for marginal in basis.maps],
        "families": [
            None if isinstance(family, Contrasts) else encode_record(family)
            for family in basis.families
        ],
        "truncation": encode_record(basis.truncation),
        "constant": basis.constant,
        "highest": basis.highest,
        "aliased": sorted(basis.aliased),
    }


def decode_basis(
    record: Mapping[str, Any],
    user_basis: Basis | None,
    terms: list[str],
    x: Array,
    y: Array,
    posteriors: Sequence[Posterior],
) -> Basis:
    """Rebuild a stored basis, or check that `user_basis` is the one that was fitted.

    Args:
        record: The result of `encode_basis`.
        user_basis: The basis that the user passed. A custom basis requires it.
        terms: The stored labels of the terms.
        x: The training inputs.
        y: The training outputs.
        posteriors: The posterior of each output. With `y`, they check a record without a probe.

    Returns:
        The stored basis, or `user_basis` if the fit has a custom one.
    """
    stored_basis = None if record["kind"] == "custom" else _decode_builtin_basis(record)
    if user_basis is None:
        if stored_basis is None:
            raise BayesCardioError(
                f"This fit has a custom basis ({record['name']}), and code is never stored. "
                "Pass it again: bc.load(path, basis=...)."
            )
        return stored_basis

    remedy = "Omit basis=." if stored_basis else "Pass the basis that was fitted."
    require(
        list(map(str, user_basis.terms)) == terms,
        f"The terms of basis differ from those of the stored fit. {remedy}",
    )
    if stored_basis:
        is_match = _matches_probe(user_basis, x, _compute_probe(stored_basis, x))
    elif record["probe"] is not None:
        is_match = _matches_probe(user_basis, x, np.array(record["probe"]))
    else:
        is_match = _has_small_residuals(user_basis, x, y, posteriors)
    require(
        is_match,
        "basis has the terms of the stored fit, but different values, as when it is scaled "
        f"differently. {remedy}",
    )
    return stored_basis or user_basis


def _create_marked_posterior(fit: Fit, output_draws: list[SampledPosterior]) -> xr.Dataset:
    """Return the `posterior` group, with `INDEPENDENCE_MARKER` unless a sampler made the draws."""
    posterior = create_posterior_group(fit, output_draws)
    if "diverging" in output_draws[0].statistics:
        return posterior
    noise = output_draws[0].noise
    indices = np.arange(noise.size, dtype=float).reshape(noise.shape)
    return posterior.assign({INDEPENDENCE_MARKER: (SAMPLE_DIMS, indices)})


def _stack_outputs(
    fit: Fit, output_variables: list[dict[str, Array]], term_dimension: str = "term"
) -> xr.Dataset:
    """Stack each output's variables, of shape (chain, draw) or (chain, draw, `term_dimension`)."""
    last_dimensions = get_variable_dimensions() | dict.fromkeys(INPUT_PRIORS, "input")
    variables = {}
    for name in output_variables[0]:
        stacked = np.stack([arrays[name] for arrays in output_variables], axis=2)
        dimensions = "output", last_dimensions.get(name, term_dimension)
        variables[name] = dimensions[: stacked.ndim - 2], stacked
    labels = get_dimension_labels(fit)
    if variables.keys() & INPUT_PRIORS.keys():  # the GP has no hyperparameters for a fixed input
        labels["input"] = fit.domain.unfixed_names
    return create_draws_dataset(variables, labels)


def _get_scored_outputs(fit: Fit) -> Array | None:
    """Return the training outputs, or None if the fit must not have a log likelihood.

    A method that selected its terms or its prior on these rows has none. Importance-sampling
    leave-one-out cannot undo that selection, and would rank it above methods that predict better.
    """
    return None if fit.options.is_empirical_bayes else fit.y


def _draw_runs(
    fit: Fit,
    output_draws: Mapping[int, SampledPosterior],
    x: Array,
    y: Array | None = None,
    *,
    thinning: int = 1,
    stream: Stream = Stream.TRAINING_ROWS,
) -> Groups:
    """Return the posterior predictive at `x` and, if `y` is passed, its log likelihood.

    `output_draws` holds the posterior draws by output index. One in `thinning` of them is used.
    """
    chain_count, draw_count = next(iter(output_draws.values())).noise.shape
    check_array_size(chain_count * draw_count / thinning * len(x) * len(output_draws))
    predictive_draws = []
    log_likelihoods = []
    for output, draws in output_draws.items():
        rng = create_rng(fit.seed, output, stream)
        is_new = stream == Stream.NEW_ROWS
        runs, log_likelihood = fit.draw_runs(output, draws, thinning, x if is_new else None, rng)
        predictive_draws.append(np.clip(runs, *fit.get_bounds(output)))
        if y is not None and log_likelihood is not None:
            # A missing value adds nothing to the likelihood.
            log_likelihoods.append(np.where(np.isnan(y[:, output]), 0, log_likelihood))

    labels = {
        "output": [fit.outputs[output] for output in output_draws],
        "draw": np.arange(0, draw_count, thinning),
    }
    arrays = {"posterior_predictive": predictive_draws, "log_likelihood": log_likelihoods}
    return {
        name: create_draws_dataset({"y": (("row", "output"), np.stack(values, axis=-1))}, labels)
        for name, values in arrays.items()
        if values
    }


def _create_constant_data(fit: Fit) -> xr.Dataset:
    attributes = {
        "basis": encode_json(encode_basis(fit.basis, fit.x)),
        "terms": encode_json(fit.terms),
    }
    variables: dict[str, tuple[tuple[str, ...], Array]] = {
        name: (("output", "covariate")[: values.ndim], values)
        for name, values in get_noise_parameters(fit).items()
    }
    variables["x"] = ("row", "input"), fit.x
    if fit.groups is not None:
        variables["group"] = ("row",), fit.groups
    return assign_labels(xr.Dataset(variables, attrs=attributes), get_dimension_labels(fit))


def _compress_sparse_variables(group: xr.Dataset) -> None:
    """Compress the variables that are mostly pruned terms or padding. No others would shrink."""
    for variable in group.values():
        if variable.size > MIN_COMPRESSED_SIZE and np.count_nonzero(variable) < variable.size / 2:
            variable.encoding = {"zlib": True, "complevel": 1}


def _create_sampler_groups(fit: Fit) -> Groups:
    """Return the groups `sample_stats` and `log_prior`, if the sampler recorded them."""
    statistics = []
    log_priors = []
    for posterior in fit.posteriors:
        assert isinstance(posterior, SampledPosterior)
        names = [name for name in posterior.statistics if not name.startswith(LOG_PRIOR_PREFIX)]
        statistics.append({name: posterior.statistics[name] for name in names})
        log_priors.append(posterior.log_priors)
    groups = {"sample_stats": statistics, "log_prior": log_priors}
    return {name: _stack_outputs(fit, values) for name, values in groups.items() if values[0]}


def _decode_draws(tree: xr.DataTree, output: int) -> SampledPosterior:
    def read_group(name: str) -> dict[str, Array]:
        variables = tree[name].dataset.isel(output=output).data_vars
        return {str(key): variable.values.copy() for key, variable in variables.items()}

    statistics = read_group("sample_stats") if "sample_stats" in tree.children else {}
    if "log_prior" in tree.children:
        for name, values in read_group("log_prior").items():
            statistics[LOG_PRIOR_PREFIX + name] = values
    scales = read_group("posterior")
    scales.pop(INDEPENDENCE_MARKER, None)
    coefficient = scales.pop("coefficient")
    noise_sd = scales.pop("noise_sd")
    return SampledPosterior(coefficient, noise_sd, scales, statistics, read_group("diagnostics"))


def _encode_closed_forms(
    posteriors: list[ClosedFormPosterior], includes_covariance: bool
) -> xr.Dataset:
    """Stack the posteriors, padded to the largest number of active terms."""
    size = max(1, *(len(posterior.active_terms) for posterior in posteriors))

    def stack_padded(
        arrays: list[Array], dimension: str = "output", fill_value: int = 0
    ) -> tuple[tuple[str, ...], Array]:
        shape = (len(arrays),) + (size,) * arrays[0].ndim
        stacked = np.full(shape, fill_value, arrays[0].dtype)
        for padded, array in zip(stacked, arrays, strict=True):
            padded[tuple(map(slice, array.shape))] = array
        return (dimension, "kept", "other_kept")[: stacked.ndim], stacked

    # The outputs of a least-squares fit share one factor, which is stored once.
    factors = {id(posterior.factor): posterior.factor for posterior in posteriors}
    index_by_id = {factor_id: index for index, factor_id in enumerate(factors)}
    variables = {
        "index": stack_padded([posterior.active_terms for posterior in posteriors], fill_value=-1),
        "mean": stack_padded([posterior.active_mean for posterior in posteriors]),
        "factor": stack_padded(list(factors.values()), "distinct_factor"),
        "factor_index": ("output", [index_by_id[id(posterior.factor)] for posterior in posteriors]),
        "rank": ("output", [posterior.factor.shape[1] for posterior in posteriors]),
        "noise_sd": ("output", [posterior.noise_sd for posterior in posteriors]),
        "freedom": ("output", [float(posterior.dof) for posterior in posteriors]),
    }
    if includes_covariance and len(posteriors) * size**2 <= MAX_COVARIANCE_VALUES:
        covariances = [posterior.compute_active_covariance() for posterior in posteriors]
        variables["covariance"] = stack_padded(covariances)
    return xr.Dataset(variables)


def _decode_closed_forms(group: xr.Dataset, term_count: int) -> tuple[ClosedFormPosterior, ...]:
    arrays = {name: variable.values for name, variable in group.items()}
    active_counts = (arrays["index"] >= 0).sum(axis=1)
    factors = {}
    posteriors = []
    for output, active_count in enumerate(active_counts):
        factor_index = arrays["factor_index"][output]
        if factor_index not in factors:
            rank = arrays["rank"][output]
            factors[factor_index] = arrays["factor"][factor_index, :active_count, :rank].copy()
        posterior = ClosedFormPosterior(
            term_count,
            arrays["index"][output, :active_count],
            arrays["mean"][output, :active_count],
            factors[factor_index],
            float(arrays["noise_sd"][output]),
            float(arrays["freedom"][output]),
        )
        posteriors.append(posterior)
    return tuple(posteriors)


def _decode_findings(encoded: str | None, notes: Sequence[str]) -> tuple[Finding, ...]:
    """Invert `encode_findings`. Without the attribute, each note is a finding without a code."""
    if encoded is None:
        return tuple(map(Finding.from_text, notes))
    return tuple(map(Finding.from_dict, json.loads(encoded)))


def _decode_builtin_basis(record: Mapping[str, Any]) -> Basis:
    names = tuple(record["names"])
    if record["kind"] == "Columns":
        return Columns(names, record["constant"])
    marginals = tuple(map(decode_marginal, record["maps"]))
    families: list[Family] = [
        decode_record(Polynomials, values, marginal=marginal) if values else create_family(marginal)
        for marginal, values in zip(marginals, record["families"], strict=True)
    ]
    return Legendre(
        names,
        marginals,
        decode_record(Truncation, record["truncation"]),
        record["constant"],
        families=tuple(families),
        highest=tuple(record["highest"]) if record["highest"] else None,
        aliased=frozenset(tuple(map(tuple, term)) for term in record["aliased"]),
    )


def _select_probe_rows(x: Array) -> Array:
    return np.linspace(0, len(x) - 1, min(len(x), PROBE_ROW_COUNT)).astype(int)


def _compute_probe(basis: Basis, x: Array) -> Array:
    """Return each term's mean magnitude at the probe rows, and a weighted mean with its sign."""
    design = np.asarray(basis.design(x[_select_probe_rows(x)]), dtype=float)
    weights = np.linspace(0, 2, len(design)) / len(design)
    return np.array([abs(design).mean(axis=0), weights @ design])


def _matches_probe(basis: Basis, x: Array, expected: Array) -> bool:
    tolerance = PROBE_TOLERANCE * expected[0]
    return np.allclose(_compute_probe(basis, x), expected, rtol=0, atol=tolerance)


def _has_small_residuals(basis: Basis, x: Array, y: Array, posteriors: Sequence[Posterior]) -> bool:
    """Return whether `basis`, with the stored coefficients, fits `y` to about the noise SD."""
    rows = _select_probe_rows(x)
    coefficients = np.array([posterior.mean for posterior in posteriors]).T
    residuals = y[rows] - basis.design(x[rows]) @ coefficients
    noise_sds = np.array([posterior.noise_sd for posterior in posteriors])
    return bool((np.nanmedian(abs(residuals), axis=0) <= MAX_MEDIAN_RESIDUAL * noise_sds).all())
