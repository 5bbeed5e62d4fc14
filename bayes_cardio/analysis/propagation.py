"""`propagate`: the distribution of the outputs under that of the inputs, with its uncertainty.

The statistics come from the model's estimate on a large sample. Each function draw then changes
them by its difference from the estimate on a small subsample, the common rows.

The result is checked against the runs from which the model was fitted.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import ceil, prod
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr
from scipy import special

from bayes_cardio._utils.arrays import Array, check_memory_limit
from bayes_cardio._utils.parallel import limit_blas_threads, map_threads, propagate_interrupts
from bayes_cardio._utils.random_streams import Stream, create_rng
from bayes_cardio.analysis.discrepancy import create_error_sampler
from bayes_cardio.analysis.inputs import (
    DECLARED_INPUTS_DEPENDENT,
    check_declared_independence,
    check_extrapolation,
    compute_pooled_weights,
    compute_stretch,
    describe_marginals,
    encode_marginals,
    find_dependence,
    parse_samples,
    resolve_marginals,
    sample_tails,
)
from bayes_cardio.analysis.output_distribution import (
    PERCENTS,
    DrawEffects,
    KnotEstimator,
    OutputSample,
    Summariser,
    Summary,
    Support,
    compute_moments,
    correct_maps,
)
from bayes_cardio.core.labels import (
    CHAIN_COUNT,
    Table,
    assign_labels,
    check_array_size,
    check_probability,
    convert_to_numbers,
    create_unknown_name_error,
)
from bayes_cardio.core.model import Model
from bayes_cardio.distributions.designs import sample_sobol_rows
from bayes_cardio.distributions.marginals import (
    Categories,
    check_any_input_varies,
    list_integer_inputs,
)
from bayes_cardio.errors import check_integer, format_list, require, warn
from bayes_cardio.findings import Finding, FindingType, Severity, record_findings
from bayes_cardio.simulators.simulator import Simulator, as_model
from bayes_cardio.surrogates.bounds import is_binary
from bayes_cardio.surrogates.result import EnsembleFit, Fit

STATISTIC_NAMES = "output_mean", "output_sd", "output_quantile", "exceedance"  # as in `Statistics`

# Limits on time and memory. These are heuristics that were not fitted.
SEQUENCE_COUNT = 8  # independent Sobol sequences, whose spread gives the sampling error
VECTORISED_SAMPLE_COUNT = 2**15
SERIAL_SAMPLE_COUNT = 2**11  # for a model that is not vectorised; also the smallest default
MAX_SAMPLE_VALUES = 2**24  # rows × outputs, for the default sample
SAMPLE_COPY_COUNT = 4  # of the inputs and outputs, as they are drawn and sorted
MAX_TABLE_ROWS = 2**20  # beyond which a table of samples is subsampled
COMMON_ROW_BOUNDS = (256, 2048)  # of the subsample at which every function draw is evaluated
MAX_GP_COMMON_ROWS = 1024  # since a GP's draws cost far more than an expansion's
PLAIN_ROWS_PER_TAIL_ROW = 4
KNOT_COUNT_BOUNDS = (32, 512)  # of the quantiles that describe each function draw
MAX_KNOT_VALUES = 2**23  # draws × knots × outputs, within those bounds
MAX_FUNCTION_VALUES = 2**26  # draws × rows × outputs, within those bounds
MAX_BATCH_VALUES = 2**22
MAX_THREADS = 4  # each holds a few copies of a batch

# False alarm rates, which the outputs or the inputs share.
CONFLICT_SIGNIFICANCE = 1e-5
DESIGN_SIGNIFICANCE = 0.01  # a design that fails this test is not compared
NORMAL_KURTOSIS = 3  # few runs underestimate the kurtosis, so it is at least this

COMPARISON = (
    "{} has mean {mean:.4g} and SD {sd:.3g}, against {run_mean:.4g} and {run_sd:.3g} in the runs"
)
MOMENTS_CONFLICT = FindingType(
    "moments_conflict",
    Severity.WARNING,
    "The propagated mean or SD differs from that of the runs by more than their sampling error: "
    "{comparison}. The surrogate may extrapolate badly, or the runs may miss a tail. Add runs.",
)
RUN_MOMENTS = FindingType(
    "run_moments",
    Severity.WARNING,
    "The runs, with their dependent inputs, give other moments: {comparison}.",
)


class InputSample(NamedTuple):
    """The rows at which the model is evaluated, and a `description` of their distribution.

    `x` concatenates independent sequences. The other fields are as in `OutputSample`.
    """

    x: Table
    weights: Array
    plain_row_count: int
    description: str

    @classmethod
    def from_table(cls, x: Table, sequence_count: int, description: str) -> Self:
        """Create a sample without importance weights."""
        row_count = len(x) // sequence_count
        return cls(x, np.ones((sequence_count, row_count)), row_count, description)

    @property
    def plain_rows(self) -> Array:
        """The indices in `x` of the rows that follow the inputs' distribution."""
        return self._indices[:, : self.plain_row_count].ravel()

    def select_common_rows(self, plain_count: int) -> tuple[Array, int]:
        """Return the indices of leading plain rows, then tail rows, and the former's count."""
        plain_rows = self.plain_rows[:plain_count]
        tail_rows = self._indices[:, self.plain_row_count :].ravel()
        tail_count = len(tail_rows) * len(plain_rows) // len(self.plain_rows)
        return np.r_[plain_rows, tail_rows[:tail_count]], len(plain_rows)

    @property
    def _indices(self) -> Array:
        return np.arange(len(self.x)).reshape(self.weights.shape)


def propagate(
    model: Model | Callable[[dict[str, Any]], Any],
    inputs: Any = None,
    probabilities: Sequence[float] = (0.05, 0.5, 0.95),
    thresholds: Any = None,
    *,
    prob: float = 0.9,
    noise: bool = False,
    samples: int | None = None,
    draws: int = 200,
    seed: int = 0,
) -> xr.Dataset:
    """Propagate the distribution of the inputs through a model, to statistics of its outputs.

    Args:
        model: A fit, an emulator, a vessel under conditions, or a simulator.
        inputs: As for `fit`: distributions to use in place of the model's, for some or all inputs.
            Or a table over (sample, input), whose columns may be dependent, or a calibration.
            A number holds an input at that value. A warning is issued if the inputs extend beyond
            the training range.
        probabilities: The probabilities of the quantiles, which lie along `probability`.
        thresholds: Adds `exceedance`, the probability of an output above its `threshold`, which is
            in the output's units. Pass one for all outputs or frames, or a dict by output name.
            Lists add a dimension `level`.
        prob: The probability of the credible intervals.
        noise: Whether a fit's outputs include its noise, as those of a stochastic simulator do.
        samples: The number of input samples. By default 32,768, or fewer for long curves, and
            2,048 for a vessel or for a simulator that is not vectorised. A table is used whole,
            up to about a million rows.
        draws: The number of function draws from which the intervals are computed.
        seed: The same seed gives the same result.

    Returns:
        `output_mean`, `output_sd`, `output_quantile` and any `exceedance`, over the model's outputs
        or frames. Each has `_lower` and `_upper` bounds for the model's own error and the sampling
        error: if they are too far apart, more runs are needed. Each also has `_draws` over
        (chain, draw, ...) for ArviZ, as the outputs themselves have in `output_draws`.
        `output_percentile`, over (percent, ...), gives the outputs' whole distribution. The
        estimates are posterior medians. `attrs["warnings"]` repeats any warnings, such as a
        conflict with the runs' own moments or with a dependence among their inputs.
    """
    model = as_model(model)
    rng = create_rng(seed, Stream.PROPAGATION)
    check_probability(prob)
    check_integer("draws", draws, 5 * CHAIN_COUNT, 10**5)
    quantile_probs = check_probabilities(probabilities)
    with record_findings() as findings:
        sample = _sample_inputs(model, inputs, samples, rng)
        x = sample.x.select_rows(sample.plain_rows)
        check_extrapolation(model.domain, x, "the inputs' distribution")
    if model.axes and not isinstance(model, Simulator):
        _parse_thresholds(thresholds, model)  # reject an unknown name before the evaluation

    with propagate_interrupts():
        values = model.estimates(sample.x)
        thresholds = _parse_thresholds(thresholds, model)  # a simulator now knows its outputs
        output_count = prod(values.shape[1:])
        by_sequence = values.reshape(*sample.weights.shape, output_count)
        summariser = Summariser(
            OutputSample(by_sequence, sample.weights, sample.plain_row_count),
            _get_support(model, output_count),
            quantile_probs,
            thresholds.values.reshape(-1, output_count),
        )
        draw_count = draws // CHAIN_COUNT * CHAIN_COUNT
        summary, output_draws = _summarise_model(model, sample, summariser, draw_count, noise, rng)
    estimates, percentiles, statistic_draws = summary

    if isinstance(model, Fit) and parse_samples(inputs, model.domain) is None:
        is_dependent = any(item.code == DECLARED_INPUTS_DEPENDENT.code for item in findings)
        if conflict := compare_run_moments(
            model, x.values, estimates.mean, estimates.sd, noise, is_dependent
        ):
            warn(conflict)
            findings.insert(int(is_dependent), conflict)

    sizes = dict(zip(model.axes, values.shape[1:], strict=True))
    layouts = [sizes, sizes, {"probability": len(quantile_probs), **sizes}, thresholds.sizes]
    variables: dict[str, Any] = {}
    for index, name in enumerate(STATISTIC_NAMES):
        if statistic_draws[index].size:  # without thresholds, the exceedance is empty
            variables |= _create_variables(
                name, estimates[index], statistic_draws[index], layouts[index], prob
            )
    output_draws = output_draws.reshape(CHAIN_COUNT, -1, *sizes.values())
    variables["output_draws"] = ["chain", "draw", *sizes], output_draws
    percentiles = percentiles.reshape(-1, *sizes.values())
    variables["output_percentile"] = ["percent", *sizes], percentiles
    labels = {**model.axes, "probability": quantile_probs, "percent": PERCENTS}
    result = assign_labels(xr.Dataset(variables), labels)
    if thresholds.size:
        result = result.assign_coords(threshold=thresholds.variable)
    if findings:
        result = result.assign_attrs(warnings=" ".join(map(str, findings)))
    return result.assign_attrs(prob=prob, samples=len(x), distribution=sample.description)


def check_probabilities(probabilities: Any) -> Array:
    """Return `probabilities` as a flat array. Raise unless all lie strictly between 0 and 1."""
    values = convert_to_numbers(probabilities, "probabilities").ravel()
    require(
        len(values) and ((values > 0) & (values < 1)).all(),
        f"probabilities must lie between 0 and 1, such as (0.05, 0.95); got {probabilities!r}.",
    )
    return values


def _sample_inputs(
    model: Model, inputs: Any, sample_count: int | None, rng: np.random.Generator
) -> InputSample:
    output_count = prod(map(len, model.axes.values()))
    max_table_rows = sample_count or min(2 * MAX_SAMPLE_VALUES // output_count, MAX_TABLE_ROWS)
    if sample_count is None:
        max_count = 2 ** int(np.log2(max(MAX_SAMPLE_VALUES // output_count, SERIAL_SAMPLE_COUNT)))
        default_count = VECTORISED_SAMPLE_COUNT if model.vectorised else SERIAL_SAMPLE_COUNT
        sample_count = min(default_count, max_count)
    check_integer("samples", sample_count, 4 * SEQUENCE_COUNT)
    check_memory_limit(
        SAMPLE_COPY_COUNT * 8 * sample_count * (len(model.domain.names) + output_count),
        f"Propagation with samples={sample_count:,}",
        "Lower samples.",
    )
    check_array_size(2 * sample_count * output_count)
    sequence_length = sample_count // SEQUENCE_COUNT

    samples = parse_samples(inputs, model.domain)
    if samples is None:
        return _sample_marginals(model, inputs, sequence_length, rng)
    table = model.parse_inputs(samples, "The table of samples")
    require(len(table) > 1, "The table of samples has one row. Use `predict` for a single row.")
    description = f"a table of {len(table):,} samples"
    order = rng.permutation(len(table))
    if len(table) <= max(max_table_rows, sample_count):  # used whole, so without sampling error
        return InputSample.from_table(table.select_rows(order), 1, description)
    subsample = table.select_rows(order[: SEQUENCE_COUNT * sequence_length])
    return InputSample.from_table(subsample, SEQUENCE_COUNT, description)


def _sample_marginals(
    model: Model, inputs: Any, sequence_length: int, rng: np.random.Generator
) -> InputSample:
    marginals = resolve_marginals(model.domain, inputs)
    check_any_input_varies(marginals)
    check_declared_independence(model.domain, inputs)
    encoded = encode_marginals(model.domain, marginals)
    sequences = [sample_sobol_rows(encoded, sequence_length, rng) for _ in range(SEQUENCE_COUNT)]
    # Only the GP limits its extrapolation. Far in a tail, a polynomial or a simulator may diverge.
    has_tails = isinstance(model, EnsembleFit) and (compute_stretch(encoded) > 1).any()
    tail_length = sequence_length // PLAIN_ROWS_PER_TAIL_ROW if has_tails else 0
    if has_tails:
        sequences = [np.vstack([x, sample_tails(encoded, tail_length, rng)[0]]) for x in sequences]
    categories = {
        name: marginal
        for name, marginal in zip(marginals, encoded, strict=True)
        if isinstance(marginal, Categories)
    }
    table = Table(
        np.vstack(sequences),
        tuple(marginals),
        True,
        categories=categories,
        integer_names=list_integer_inputs(marginals),
    )
    description = describe_marginals(marginals)
    if not has_tails:
        return InputSample.from_table(table, SEQUENCE_COUNT, description)
    weights = compute_pooled_weights(encoded, table.values, tail_length / len(sequences[0]))
    return InputSample(table, weights.reshape(SEQUENCE_COUNT, -1), sequence_length, description)


def _parse_thresholds(thresholds: Any, model: Model) -> xr.DataArray:
    """Broadcast `thresholds` over the model's axes, after `level` unless all are scalars.

    An output without a threshold gets NaN.
    """
    names = list(model.axes.get("output", [model.quantity]))
    if isinstance(thresholds, Mapping) and len(thresholds) == 1 and "output" not in model.axes:
        (thresholds,) = thresholds.values()  # a single curve may have any name
    if not isinstance(thresholds, Mapping):
        thresholds = dict.fromkeys(names, [] if thresholds is None else thresholds)
    for name in map(str, thresholds):
        if name not in names:
            raise create_unknown_name_error(name, names, "output")
    by_name = {
        str(name): convert_to_numbers(value, "thresholds") for name, value in thresholds.items()
    }
    level_count = max((values.size for values in by_name.values()), default=0)
    padded = np.full((level_count, len(names)), np.nan)
    for name, values in by_name.items():
        require(
            np.isfinite(values).all(), f"The threshold of {name!r} must be finite; got {values}."
        )
        padded[: values.size, names.index(name)] = values.ravel()

    result = xr.DataArray(padded, dims=["level", "output"])
    if "output" not in model.axes:
        result = result.squeeze("output")
    zeros = xr.DataArray(np.zeros([*map(len, model.axes.values())]), dims=list(model.axes))
    result = (result + zeros).transpose("level", *model.axes)
    if by_name and all(values.ndim == 0 for values in by_name.values()):
        return result.squeeze("level")
    return result


def _get_support(model: Model, output_count: int) -> Support:
    if not isinstance(model, Fit):
        high = np.full(output_count, np.inf)
        return Support(-high, high, np.zeros(output_count, dtype=bool))
    low, high = np.transpose([model.get_bounds(output) for output in range(output_count)])
    are_binary = np.array([is_binary(y) for y in model.y.T])
    return Support(np.where(are_binary, 0, low), np.where(are_binary, 1, high), are_binary)


def _count_common_rows(model: Model, values_per_row: int) -> int:
    if not model.vectorised:
        return COMMON_ROW_BOUNDS[0]
    max_count = 2 ** int(np.log2(MAX_FUNCTION_VALUES / values_per_row))
    if isinstance(model, EnsembleFit):
        max_count = min(max_count, MAX_GP_COMMON_ROWS)
    return int(np.clip(max_count, *COMMON_ROW_BOUNDS))


def _summarise_model(
    model: Model,
    sample: InputSample,
    summariser: Summariser,
    draw_count: int,
    has_noise: bool,
    rng: np.random.Generator,
) -> tuple[Summary, Array]:
    """Return the statistics under the function draws, and each draw's outputs at one row."""
    values = summariser.sample.values.reshape(len(sample.x), -1)
    output_count = values.shape[1]
    values_per_row = draw_count * output_count
    rows, plain_count = sample.select_common_rows(_count_common_rows(model, values_per_row))
    estimates = values[rows]
    knot_count = int(np.clip(MAX_KNOT_VALUES // values_per_row, *KNOT_COUNT_BOUNDS))
    estimator = KnotEstimator(estimates[:plain_count], knot_count)
    if isinstance(model, Simulator):
        zeros = np.zeros((draw_count, output_count))
        mapped = np.broadcast_to(estimator.knots, (draw_count, *estimator.knots.shape))
        summary = summariser.summarise_draws(
            estimator, DrawEffects(zeros, zeros, mapped), None, rng
        )
        return summary, values[np.arange(draw_count) % len(values)]

    draw_outputs = _create_output_sampler(
        model, sample.x.select_rows(rows), estimates, summariser.support, has_noise
    )
    weights = sample.weights.ravel()[rows]
    mean, variance = compute_moments(estimates, weights)
    effects = DrawEffects(
        np.empty((draw_count, output_count)),
        np.empty((draw_count, output_count)),
        np.empty((draw_count, *estimator.knots.shape)),
    )
    output_draws = np.empty((draw_count, output_count))

    def draw_batch(indices: Array, rng: np.random.Generator) -> None:
        draws = draw_outputs(len(indices), rng)
        means, variances = compute_moments(draws, weights)
        effects.mean_shift[indices] = means - mean
        effects.variance_shift[indices] = variances - variance
        effects.mapped[indices] = estimator.map_knots(draws[:, :plain_count])
        output_draws[indices] = draws[np.arange(len(indices)), indices % plain_count]

    batch_size = max(MAX_BATCH_VALUES // estimates.size, 1)
    batches = np.array_split(np.arange(draw_count), ceil(draw_count / batch_size))
    tasks = [
        partial(draw_batch, indices, batch_rng)
        for indices, batch_rng in zip(batches, rng.spawn(len(batches)), strict=True)
    ]
    correction = partial(correct_maps, model, rng=rng) if isinstance(model, EnsembleFit) else None
    with limit_blas_threads():
        map_threads(tasks, MAX_THREADS)
        return summariser.summarise_draws(estimator, effects, correction, rng), output_draws


def _create_output_sampler(
    model: Model, x: Table, estimates: Array, support: Support, has_noise: bool
) -> Callable[[int, np.random.Generator], Array]:
    """Create a sampler of the outputs at `x`, over (draw, row, output)."""
    draw_errors = (
        create_error_sampler(model, x, estimates, has_noise) if isinstance(model, Fit) else None
    )

    def draw_outputs(count: int, rng: np.random.Generator) -> Array:
        draws = model.draw_functions(count, rng)(x).reshape(count, len(x), -1)
        if draw_errors is None:
            return draws
        # A finite basis draws the probability of a 0/1 output, and not its value.
        probabilities = draws[..., support.is_binary]
        draws += draw_errors(count, rng)
        draws[..., support.is_binary] = rng.random(probabilities.shape) < probabilities
        return np.clip(draws, support.low, support.high, out=draws)

    return draw_outputs


def _create_variables(
    name: str, estimate: Array, draws: Array, sizes: Mapping[Any, int], prob: float
) -> dict[str, tuple[list[str], Array]]:
    """Create a statistic's estimate, bounds and draws, over the dimensions in `sizes`."""
    dims = list(sizes)
    shape = list(sizes.values())
    lower, upper = np.quantile(draws, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
    return {
        name: (dims, estimate.reshape(shape)),
        f"{name}_lower": (dims, np.minimum(lower, estimate).reshape(shape)),
        f"{name}_upper": (dims, np.maximum(upper, estimate).reshape(shape)),
        f"{name}_draws": (["chain", "draw", *dims], draws.reshape(CHAIN_COUNT, -1, *shape)),
    }


def compare_run_moments(
    fit: Fit, x: Array, mean: Array, sd: Array, has_noise: bool, is_dependence_reported: bool
) -> Finding | None:
    """Compare propagated moments with the runs' own, if the runs follow the same marginals.

    Args:
        fit: The model.
        x: The sample of independent inputs that was propagated, (row, input).
        mean: Each output's propagated mean.
        sd: Each output's propagated SD.
        has_noise: Whether `sd` includes the noise, as the runs do.
        is_dependence_reported: Whether the user was warned that the runs' inputs are dependent.
            Their moments then show its effect. Otherwise such runs are not compared.
    """
    if _find_conflicts(fit.x, x.mean(axis=0), x.std(axis=0), DESIGN_SIGNIFICANCE).any():
        return None
    run_sd = sd if has_noise else np.hypot(sd, fit.noise_sd.values)
    has_conflict = _find_conflicts(fit.y, mean, run_sd, CONFLICT_SIGNIFICANCE)
    moments = {
        fit.outputs[output]: {
            "mean": float(mean[output]),
            "sd": float(sd[output]),
            "run_mean": float(fit.y[:, output].mean()),
            "run_sd": float(fit.y[:, output].std(ddof=1)),
        }
        for output in np.flatnonzero(has_conflict)
    }
    if not moments or (not is_dependence_reported and find_dependence(fit.x, fit.inputs)):
        return None
    descriptions = [COMPARISON.format(name, **values) for name, values in moments.items()]
    finding_type = RUN_MOMENTS if is_dependence_reported else MOMENTS_CONFLICT
    return finding_type.create(
        comparison=format_list(descriptions, format_item=str), moments=moments
    )


def _find_conflicts(values: Array, mean: Array, sd: Array, significance: float) -> Array:
    """Test whether each column of `values` is a random sample with this `mean` and `sd`.

    A constant column passes. So does one with NaN, whose other values may not be representative.
    """
    row_count, column_count = values.shape
    critical_score = -special.stdtrit(row_count - 1, significance / (4 * column_count))
    deviations = values - values.mean(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        sample_sd = np.sqrt(np.square(deviations).sum(axis=0) / (row_count - 1))
        kurtosis = np.maximum(((deviations / sample_sd) ** 4).mean(axis=0), NORMAL_KURTOSIS)
        mean_score = (values.mean(axis=0) - mean) / np.maximum(sample_sd, sd)
        sd_score = 2 * np.log(sample_sd / sd) / np.sqrt(kurtosis - 1)
    scores = np.sqrt(row_count) * np.maximum(abs(mean_score), abs(sd_score))
    return (scores > critical_score) & (np.ptp(values, axis=0) > 0)
