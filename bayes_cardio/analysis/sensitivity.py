"""`sobol`: Sobol indices of a fit or an emulator, with credible intervals.

The variance is decomposed for each posterior draw: exactly for a polynomial chaos expansion, and
otherwise by pick-freeze sampling. An array `membership`, over (set, input), marks the inputs in
each set for which indices are computed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy import special

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio._utils.parallel import limit_blas_threads, map_threads, propagate_interrupts
from bayes_cardio._utils.random_streams import Stream, create_rng
from bayes_cardio.analysis.discrepancy import estimate_unresolved_variance
from bayes_cardio.analysis.inputs import (
    check_declared_independence,
    describe_marginals,
    encode_marginals,
    resolve_marginals,
    sample_tails,
)
from bayes_cardio.core.labels import check_probability
from bayes_cardio.core.predictive import compute_midpoint_probabilities
from bayes_cardio.distributions.designs import sample_sobol_rows
from bayes_cardio.distributions.marginals import (
    Inputs,
    Marginal,
    check_any_input_varies,
    get_declared_marginals,
    is_fixed,
)
from bayes_cardio.errors import BayesCardioError, require
from bayes_cardio.surrogates.basis.legendre import Legendre, compute_conversion_matrix
from bayes_cardio.surrogates.curves.embeddings import PrincipalComponents
from bayes_cardio.surrogates.curves.emulator import Emulator
from bayes_cardio.surrogates.diagnostics import check_input_coverage
from bayes_cardio.surrogates.ensemble import OutputSurrogate, Projector, select_leading_terms
from bayes_cardio.surrogates.result import EnsembleFit, Fit

SUFFIXES = "", "_lower", "_upper"  # of the variables for an estimate and its bounds

# The cost and precision of pick-freeze sampling. Unless stated, heuristics that were not fitted.
REPLICATE_COUNT = 8  # independent samples of the inputs
FIT_DRAW_COUNT = 32  # function draws on each replicate
EMULATOR_DRAW_COUNT = 12
EVALUATION_BUDGET = 10_000  # rows × components of one replicate, within the next three limits
MAX_BASE_ROWS = 2048
MIN_BASE_VALUES = 256  # rows × components
MIN_BASE_ROWS = 64
REFINEMENT_FACTOR = 8  # by which the rows grow if an index's sampling error exceeds its limit
MAX_SAMPLING_ERROR = 0.004  # in one replicate, for a scalar output
MAX_FRAME_SAMPLING_ERROR = 0.015  # in one replicate, and a third of that in their mean
POOLED_ERROR_RATIO = 0.6  # to one replicate's: 1 / √8, with a margin for few and skewed replicates
VARIANCE_FLOOR_DIVISOR = 100  # a variance is at least its reference value over this
CONTROL_BASIS_ROW_COUNT = 4096
MAX_VARIANCE_ERROR = 0.3  # relative; a larger lognormal error would bias the mean of the draws

CONSTANT_FRAME_TOLERANCE = 1e-8  # of a frame's SD, relative to the largest


class Decomposition(NamedTuple):
    """An output's moments over (draw, ...), and its partial variances over (draw, ..., set)."""

    mean: Array
    variance: Array
    first: Array
    total: Array


class FunctionPosterior(NamedTuple):
    """A posterior over functions whose outputs are ``coordinates @ components``."""

    # From a count and a generator, a function from rows to coordinates, (draw, row, component).
    draw_functions: Callable[[int, np.random.Generator], Callable[[Array], Array]]
    components: Array  # (component, output)
    draw_count: int  # on each replicate


class _Estimates(NamedTuple):
    """The pick-freeze estimates of a `Decomposition`."""

    mean: Array
    variance: Array  # from the importance sample
    first: Array
    total: Array
    base_variance: Array  # from the same rows as `first` and `total`, so it normalises them


class _Replicate(NamedTuple):
    x: Array  # the matrices A and B, each hybrid of them, and the importance sample
    weights: Array  # of the importance sample
    mean_coordinates: Array  # over the draws, at A and B
    estimates: _Estimates


def sobol(
    fit: Fit | Emulator,
    prob: float = 0.9,
    groups: Mapping[str, Sequence[str]] | None = None,
    outputs: Sequence[str] | None = None,
    *,
    inputs: Inputs = None,
) -> xr.Dataset:
    """Compute first-order and total Sobol indices, with credible intervals.

    The indices are for independent inputs. Each follows its declared distribution, whatever design
    was run, or else that of its training rows. Undeclared inputs that are dependent in those rows
    are rejected, as are outputs without variance.

    Args:
        fit: A fit with the default basis, or an emulator with a linear embedding.
        prob: The probability of the credible intervals.
        groups: Sets of inputs by name. Adds `group_first`, the fraction of the variance due to a
            set's inputs and their mutual interactions, and `group_total`, over (output, group).
        outputs: The outputs to analyse; by default all.
        inputs: As for `fit`: distributions to use in place of the fit's, for some or all inputs.
            A number holds an input at that value, and its indices are 0.

    Returns:
        The posterior means of `first` and `total` over (output, input), and of `output_mean` and
        `output_variance`, which excludes the noise, over (output,). Each has `_lower` and `_upper`
        bounds, which allow for the part of the function that the fit may have missed.
        `attrs["distribution"]` describes the inputs.

        For an emulator, `time` replaces `output`, and a frame that does not vary has NaN.
        `overall_first` and `overall_total`, over (input,), weight frames by variance and duration.
    """
    check_probability(prob)
    require(
        isinstance(fit, Fit | Emulator),
        f"Sobol indices need a fit or an emulator; got a {type(fit).__name__}. Use bc.fit or "
        "bc.emulate on its runs from bc.run.",
    )
    require(
        isinstance(fit, Emulator) or isinstance(fit.basis, Legendre),
        "Sobol indices need an emulator or the default basis. Use bc.fit, without basis=.",
    )
    domain = fit.domain
    if domain.rows is not None:
        declared = get_declared_marginals(inputs, domain.names)
        check_input_coverage(domain.rows, domain.names, declared, checks_coverage_only=True)
    marginals = resolve_marginals(domain, inputs)
    check_any_input_varies(marginals)
    check_declared_independence(domain, inputs)
    encoded = encode_marginals(domain, marginals)
    set_coords = {"input": list(domain.names)}
    membership = np.eye(len(domain.names), dtype=bool)
    if groups:
        set_coords["group"] = list(groups)
        membership = np.vstack([membership, _parse_groups(groups, domain.names)])

    output_coords: dict[str, Any]
    with limit_blas_threads(), propagate_interrupts():
        if isinstance(fit, Emulator):
            require(outputs is None, f"An emulator has one curve, so omit outputs={outputs!r}.")
            output_coords = fit.axes
            summaries = _analyse_emulator(fit, encoded, membership, prob)
        else:
            output_coords = {"output": _parse_outputs(outputs, fit)}
            summaries = _analyse_fit(fit, output_coords["output"], encoded, membership, prob)
    # The upper bounds would otherwise attribute the unresolved variance to fixed inputs too.
    has_varying_input = membership @ [not is_fixed(marginal) for marginal in encoded]
    for name in summaries.keys() - {"mean", "variance"}:
        summaries[name] *= has_varying_input
    variables = _create_variables(summaries, list(output_coords), len(domain.names))
    attrs = {"prob": prob, "distribution": describe_marginals(marginals)}
    return xr.Dataset(variables, output_coords | set_coords, attrs)


def decompose_polynomial(
    coefficients: Array, multi_indices: Array, membership: Array
) -> Decomposition:
    """Decompose the variance of an orthonormal expansion by its squared coefficients (Sudret 2008).

    Args:
        coefficients: Over (draw, term).
        multi_indices: Each term's degree in each input, over (term, input).
        membership: Over (set, input).
    """
    has_input = multi_indices > 0
    has_member = has_input @ membership.T
    has_nonmember = has_input @ ~membership.T
    is_varying = has_input.any(axis=1)
    squares = coefficients**2
    return Decomposition(
        mean=coefficients @ ~is_varying,
        variance=squares @ is_varying,
        first=squares @ (has_member & ~has_nonmember),
        total=squares @ has_member,
    )


def decompose_functions(
    posterior: FunctionPosterior, basis: Legendre, membership: Array, rng: np.random.Generator
) -> Decomposition:
    """Decompose the variance of function draws by pick-freeze sampling.

    Args:
        posterior: The source of the function draws.
        basis: A result of `create_control_basis`. The inputs follow its marginals, and the
            projection of the function on it is a control variate.
        membership: Over (set, input).
        rng: The source of the samples and the draws.

    Returns:
        Arrays over (draw, output, ...). The spread of the draws includes the sampling error.
    """
    component_count = len(posterior.components)
    budgeted_rows = EVALUATION_BUDGET / (len(membership) + 2) / component_count
    min_rows = max(MIN_BASE_VALUES // component_count, MIN_BASE_ROWS)
    row_count = 2 ** int(np.log2(np.clip(budgeted_rows, min_rows, MAX_BASE_ROWS)))
    estimates = _run_replicates(posterior, basis, membership, row_count, rng)
    max_error = MAX_SAMPLING_ERROR if posterior.components.size == 1 else MAX_FRAME_SAMPLING_ERROR
    if _is_imprecise(estimates, max_error) and row_count * len(membership) < EVALUATION_BUDGET:
        row_count *= REFINEMENT_FACTOR
        estimates = _run_replicates(posterior, basis, membership, row_count, rng)
    pooled = _Estimates._make(map(_pool_replicates, estimates))

    # The control variate may overshoot, and leave a variance near or below zero.
    min_variance = np.median(pooled.variance, axis=0) / VARIANCE_FLOOR_DIVISOR
    variance = np.maximum(pooled.variance, min_variance)
    base_variance = np.where(pooled.base_variance > 0, pooled.base_variance, np.inf)[..., None]

    def rescale_variance(partial_variance: Array) -> Array:
        return np.clip(partial_variance / base_variance, 0, 1) * variance[..., None]

    return Decomposition(
        pooled.mean, variance, rescale_variance(pooled.first), rescale_variance(pooled.total)
    )


def create_control_basis(marginals: Sequence[Marginal]) -> Legendre:
    """Create the leading polynomials that are orthonormal under `marginals`."""
    names = [str(index) for index in range(len(marginals))]
    x = sample_sobol_rows(marginals, CONTROL_BASIS_ROW_COUNT, create_rng(0))
    return select_leading_terms(Legendre.learn(x, names, 1, inputs=marginals))


def estimate_variance_error(surrogate: OutputSurrogate) -> float:
    """Estimate the relative error of the output's variance from the held-out errors.

    It is the standard error of twice their covariance with the output.
    """
    y = surrogate.y
    errors = y - surrogate.create_held_out_predictive().mean
    if not errors.any():
        return 0.0
    # The mode's own errors are too small, and exclude the RVM.
    errors *= surrogate.relative_error / np.sqrt(np.square(errors).mean())
    products = errors * (y - y.mean()) / y.std()
    return min(2 * np.linalg.norm(products) / len(y), MAX_VARIANCE_ERROR)


def add_held_out_error(
    decomposition: Decomposition, variance_error: float, rng: np.random.Generator
) -> Decomposition:
    """Widen the draws of one output to at least the spread that `variance_error` implies.

    A GP that misses part of a function is too sure of its variance and of that variance's shares.
    """
    mean, variance, *partial_variances = decomposition
    scores = rng.permutation(special.ndtri(compute_midpoint_probabilities(len(mean))))
    relative_sd = variance.std() / (variance.mean() or np.inf)
    widened = variance * np.exp(np.sqrt(max(variance_error**2 - relative_sd**2, 0)) * scores)

    def widen_shares(partial_variance: Array) -> Array:
        shares = partial_variance / np.where(variance > 0, variance, np.inf)[:, None]
        mean_shares = shares.mean(axis=0)
        excess = variance_error**2 * mean_shares * (1 - mean_shares) - shares.var(axis=0)
        shares += np.outer(scores, np.sqrt(np.maximum(excess, 0)))
        return np.clip(shares, 0, 1) * widened[:, None]

    return Decomposition(mean, widened, *map(widen_shares, partial_variances))


def _parse_groups(groups: Mapping[str, Sequence[str]], input_names: Sequence[str]) -> Array:
    """Return the membership of `groups`, over (group, input)."""
    membership = []
    for group, members in groups.items():
        require(
            not isinstance(members, str) and set(members) <= set(input_names),
            f"Group {group!r} must be a list of inputs from {list(input_names)}; got {members!r}.",
        )
        membership.append([name in members for name in input_names])
    return np.array(membership)


def _parse_outputs(outputs: Sequence[str] | None, fit: Fit) -> list[str]:
    names = list(fit.outputs) if outputs is None else [str(name) for name in outputs]
    require(
        names and set(names) <= set(fit.outputs),
        f"outputs must be among {fit.outputs}; got {outputs!r}.",
    )
    return names


def _create_variables(
    summaries: Mapping[str, Array], output_dims: list[str], input_count: int
) -> dict[str, tuple[list[str], Array]]:
    """Name the `summaries`, whose sets are the single inputs followed by any groups."""
    variables = {}
    for name, summary in summaries.items():
        dims = [] if name.startswith("overall") else output_dims
        for suffix, values in zip(SUFFIXES, summary, strict=True):
            if name in ("mean", "variance"):
                variables[f"output_{name}{suffix}"] = dims, values
                continue
            variables[f"{name}{suffix}"] = [*dims, "input"], values[..., :input_count]
            if values.shape[-1] > input_count:
                variables[f"group_{name}{suffix}"] = [*dims, "group"], values[..., input_count:]
    return variables


def _analyse_fit(
    fit: Fit, output_names: list[str], marginals: list[Marginal], membership: Array, prob: float
) -> dict[str, Array]:
    """Summarise each field of the `Decomposition`, over (suffix, output, ...)."""
    outputs = [fit.outputs.index(name) for name in output_names]
    unresolved_variance = estimate_unresolved_variance(fit)
    decompositions: Iterator[Decomposition]
    if isinstance(fit, EnsembleFit):
        basis = create_control_basis(marginals)
        decompositions = (_decompose_ensemble(fit, output, basis, membership) for output in outputs)
    else:
        decompositions = _decompose_expansion(fit, outputs, marginals, membership)
    summaries = []
    for output, decomposition in zip(outputs, decompositions, strict=True):
        require(
            np.nanmax(fit.y[:, output]) > np.nanmin(fit.y[:, output])
            and decomposition.variance.all(),
            f"Output {fit.outputs[output]!r} has no variance that the inputs explain, so it has no "
            "Sobol indices. Exclude it with outputs=[...].",
        )
        summaries.append(_summarise_decomposition(decomposition, unresolved_variance[output], prob))
    return {
        name: np.stack([summary[name] for summary in summaries], axis=1)
        for name in Decomposition._fields
    }


def _decompose_expansion(
    fit: Fit, outputs: list[int], marginals: list[Marginal], membership: Array
) -> Iterator[Decomposition]:
    """Yield each output's exact decomposition, for every posterior draw of its coefficients."""
    assert isinstance(fit.basis, Legendre)
    active_terms = np.flatnonzero(fit.kept.any("output"))
    # The basis is already orthonormal under its own marginals, so those need no quadrature.
    quadratures = [
        None if marginal is fitted else marginal.quadrature
        for marginal, fitted in zip(marginals, fit.basis.maps, strict=True)
    ]
    conversion, multi_indices = compute_conversion_matrix(fit.basis, active_terms, quadratures)
    for output in outputs:
        draws = fit.sampled(output).coefficient
        coefficients = draws[..., active_terms].reshape(draws[..., 0].size, len(active_terms))
        yield decompose_polynomial(coefficients @ conversion, multi_indices, membership)


def _decompose_ensemble(
    fit: EnsembleFit, output: int, basis: Legendre, membership: Array
) -> Decomposition:
    def draw_functions(count: int, rng: np.random.Generator) -> Callable[[Array], Array]:
        evaluate = fit.draw_output(output, count, rng)
        return lambda x: evaluate(x).T[..., None]

    posterior = FunctionPosterior(draw_functions, np.ones((1, 1)), FIT_DRAW_COUNT)
    rng = create_rng(fit.seed, output, Stream.PICK_FREEZE)
    decomposition = decompose_functions(posterior, basis, membership, rng)
    decomposition = Decomposition._make(values[:, 0] for values in decomposition)
    variance_error = estimate_variance_error(fit.ensemble.surrogates[output])
    return add_held_out_error(decomposition, variance_error, rng)


def _analyse_emulator(
    emulator: Emulator, marginals: list[Marginal], membership: Array, prob: float
) -> dict[str, Array]:
    """Summarise the `Decomposition` over (suffix, time, ...), and its integral over time."""
    embedding = emulator.embedding
    if not isinstance(embedding, PrincipalComponents):
        raise BayesCardioError("Sobol indices need a linear embedding. Emulate with a kind of PCA.")
    posterior = FunctionPosterior(emulator.draw_coordinates, embedding.modes, EMULATOR_DRAW_COUNT)
    rng = create_rng(0, Stream.PICK_FREEZE)
    decomposition = decompose_functions(posterior, create_control_basis(marginals), membership, rng)
    decomposition = decomposition._replace(mean=decomposition.mean + embedding.mean)
    truncated_variance = (emulator.left_out**2).sum(0)

    durations = np.gradient(emulator.axes["time"].astype(float))
    integral = Decomposition._make(
        np.tensordot(values, durations, (1, 0)) for values in decomposition
    )
    overall = _summarise_decomposition(integral, truncated_variance @ durations, prob)
    with np.errstate(divide="ignore", invalid="ignore"):
        summaries = _summarise_decomposition(decomposition, truncated_variance, prob)
    variance = summaries["variance"][0]
    is_constant = variance <= CONSTANT_FRAME_TOLERANCE**2 * variance.max()
    for name in ("first", "total"):
        summaries[name][:, is_constant] = np.nan
        summaries[f"overall_{name}"] = overall[name]
    return summaries


def _summarise_decomposition(
    decomposition: Decomposition, unresolved_variance: Array | float, prob: float
) -> dict[str, Array]:
    """Compute each field's estimate and bounds, with the partial variances as Sobol indices.

    An upper bound attributes all the unresolved variance to the set in question, and a lower bound
    none of it.
    """

    def summarise_draws(draws: Array, lower_draws: Array, upper_draws: Array) -> Array:
        mean = draws.mean(axis=0)
        lower = np.quantile(lower_draws, (1 - prob) / 2, 0)
        upper = np.quantile(upper_draws, (1 + prob) / 2, 0)
        return np.array([mean, np.minimum(lower, mean), np.maximum(upper, mean)])

    def summarise_index(partial_variance: Array) -> Array:
        resolved = variance[..., None]
        unresolved = np.asarray(unresolved_variance)[..., None]
        summary = summarise_draws(
            partial_variance / resolved,
            partial_variance / (resolved + unresolved),
            (partial_variance + unresolved) / (resolved + unresolved),
        )
        return np.clip(summary, 0, 1)

    mean, variance, first, total = decomposition
    return {
        "mean": summarise_draws(mean, mean, mean),
        "variance": summarise_draws(variance, variance, variance + unresolved_variance),
        "first": summarise_index(first),
        "total": summarise_index(total),
    }


def _run_replicates(
    posterior: FunctionPosterior,
    basis: Legendre,
    membership: Array,
    row_count: int,
    rng: np.random.Generator,
) -> _Estimates:
    """Estimate with a control variate on each replicate, over (replicate, draw, output, ...)."""
    run_replicate = partial(_run_replicate, posterior, basis.maps, membership, row_count)
    replicates = map_threads(
        [partial(run_replicate, child) for child in rng.spawn(REPLICATE_COUNT)]
    )

    # The control variate is the posterior mean's projection, whose decomposition is exact.
    design = basis.design(np.vstack([replicate.x[: 2 * row_count] for replicate in replicates]))
    means = np.vstack([replicate.mean_coordinates for replicate in replicates])
    coefficients = Projector(design).compute_coefficients(means)
    term_count = len(coefficients)
    conversion, multi_indices = compute_conversion_matrix(
        basis, np.arange(term_count), [None] * len(basis.maps)
    )
    orthonormal_coefficients = (coefficients @ posterior.components).T @ conversion
    exact = decompose_polynomial(orthonormal_coefficients, multi_indices, membership)
    expected = _Estimates(*exact, base_variance=exact.variance)

    corrected = []
    for x, weights, _, estimates in replicates:
        blocks = iterate_row_blocks(len(x), term_count)
        values = np.vstack([basis.design(x[rows]) @ coefficients for rows in blocks])
        controls = _estimate_moments(values[None], weights, row_count, posterior.components)
        terms = zip(estimates, controls, expected, strict=True)
        corrected.append([estimate - control + mean for estimate, control, mean in terms])
    return _Estimates._make(map(np.array, zip(*corrected, strict=True)))


def _run_replicate(
    posterior: FunctionPosterior,
    marginals: Sequence[Marginal],
    membership: Array,
    row_count: int,
    rng: np.random.Generator,
) -> _Replicate:
    a, b = np.hsplit(sample_sobol_rows([*marginals, *marginals], row_count, rng), 2)
    tail_sample, weights = sample_tails(marginals, 2 * row_count, rng)
    hybrids = np.where(membership[:, None], b, a)
    x = np.vstack([a, b, *hybrids, tail_sample])
    values = posterior.draw_functions(posterior.draw_count, rng)(x)
    estimates = _estimate_moments(values, weights, row_count, posterior.components)
    return _Replicate(x, weights, values[:, : 2 * row_count].mean(axis=0), estimates)


def _estimate_moments(
    values: Array, weights: Array, row_count: int, components: Array
) -> _Estimates:
    """Apply the estimators of Saltelli et al. (2010) to `values` at the rows of a `_Replicate`.

    `values` lie over (draw, row, component). The moments are computed for the few components, and
    only then mapped to the outputs.
    """
    products = (components[:, None] * components).reshape(-1, components.shape[1])

    def compute_moment(left: Array, right: Array) -> Array:
        cross_products = left.mT @ right
        return cross_products.reshape(*cross_products.shape[:-2], -1) @ products

    mean = weights @ values[:, -len(weights) :]
    values, tail_values = np.split(values - mean[:, None], [-len(weights)], axis=1)
    matrices = values.reshape(len(values), -1, row_count, len(components)) / np.sqrt(row_count)
    changes = matrices[:, 2:] - matrices[:, :1]  # from A to each hybrid
    return _Estimates(
        mean=mean @ components,
        variance=compute_moment(tail_values, weights[:, None] * tail_values),
        first=compute_moment(matrices[:, 1:2], changes).mT,
        total=(compute_moment(changes, changes) / 2).mT,
        base_variance=compute_moment(matrices[:, :2], matrices[:, :2]).mean(axis=1),
    )


def _is_imprecise(estimates: _Estimates, max_error: float) -> bool:
    """Return whether a total index's sampling error exceeds `max_error` and the posterior SD."""
    min_variance = estimates.base_variance.max() / VARIANCE_FLOOR_DIVISOR
    indices = estimates.total / np.maximum(estimates.base_variance, min_variance)[..., None]
    sampling_error = indices.mean(axis=1).std(axis=0).max()
    posterior_sd = indices.std(axis=1).max()
    return sampling_error > max(max_error, posterior_sd)


def _pool_replicates(estimates: Array) -> Array:
    """Concatenate the replicates, with their means' spread shrunk to the pooled mean's error."""
    offsets = estimates.mean(axis=1, keepdims=True) - estimates.mean(axis=(0, 1))
    return np.concatenate(estimates - (1 - POOLED_ERROR_RATIO) * offsets)
