"""The integrated model's data, and exact coefficient draws given its draws. Neither needs PyMC.

The keys of the data are the names of the model's `pm.Data` variables, which users can see.
"""

from collections.abc import Collection
from functools import partial

import numpy as np

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio._utils.parallel import map_threads
from bayes_cardio.surrogates.ard.priors import FLAT_SCALE, Prior
from bayes_cardio.surrogates.linear.compression import CompressedRegression, NoiseRows
from bayes_cardio.surrogates.linear.evidence import draw_coefficients, draw_whitened_coefficients
from bayes_cardio.surrogates.linear.posterior import LOG_PRIOR_PREFIX, SampledPosterior
from bayes_cardio.surrogates.linear.rvm import RVM

# The prior SD, in output SDs, of the constant of centred columns. It is effectively flat.
CONSTANT_SCALE = 10.0
# The PyMC variables that hold the `row_weight` and `lag_weight` of `linear.evidence`.
ROW_WEIGHT = "own"
LAG_WEIGHT = "lagged"


def get_model_data(prior: Prior, outputs: list[CompressedRegression]) -> dict[str, Array]:
    """Return the integrated model's data by name, from one triangular regression per output."""
    if noise_rows := outputs[0].noise_rows:
        likelihood_data = _get_row_data(outputs[0], noise_rows)
    else:
        likelihood_data = get_evidence_data(outputs)
    return prior.get_data(outputs[0]) | {"centred": _compute_centring(outputs)} | likelihood_data


def get_evidence_data(outputs: list[CompressedRegression]) -> dict[str, Array]:
    """Return the data arguments of `compute_log_evidence`, stacked over `outputs`."""
    # Outputs with missing values may have fewer root rows. Rows of zeros change no likelihood.
    root_row_count = max(len(output.root) for output in outputs)
    columns = np.zeros((len(outputs), outputs[0].term_count, root_row_count))
    target = np.zeros((len(outputs), root_row_count))
    for index, output in enumerate(outputs):
        columns[index, :, : len(output.root)] = output.root.T
        target[index, : len(output.root)] = output.target[0]
    return {
        "columns": columns,
        "gram": columns @ columns.transpose(0, 2, 1),
        "target": target,
        "unexplained": np.array([output.residual_sum_of_squares[0] for output in outputs]),
        "rows": np.array([output.row_count for output in outputs], dtype=float),
    }


def draw_conditional_coefficients(
    outputs: list[CompressedRegression],
    data: dict[str, Array],
    variables: dict[str, Array],
    statistics: dict[str, Array],
    rng: np.random.Generator,
    core_count: int,
    shared_names: Collection[str] = (),
) -> list[SampledPosterior]:
    """Draw the coefficients exactly, given each draw of the integrated model.

    Args:
        outputs: One triangular regression for each output.
        data: The model's data.
        variables: The model's draws by name, (chain, draw, output, ...), with `noise_sd`. Without
            `scale`, the coefficients have a flat prior.
        statistics: The sampler's statistics, (chain, draw).
        rng: The source of the coefficients' draws.
        core_count: The maximum thread count.
        shared_names: The `variables` that have no output dimension.

    Returns:
        Each standardised output's posterior.
    """
    posteriors = []
    for index, output in enumerate(outputs):
        draws = {
            name: values if name in shared_names else values[:, :, index]
            for name, values in variables.items()
        }
        noise_sd = draws.pop("noise_sd")
        log_prior_names = [name for name in draws if name.startswith(LOG_PRIOR_PREFIX)]
        log_priors = {name: draws.pop(name) for name in log_prior_names}
        scale = draws.get("scale", np.full((*noise_sd.shape, output.term_count), FLAT_SCALE))
        # The data do not constrain a constant column, so its prior would only add variance.
        scale = np.ascontiguousarray(scale * (output.squared_norms > 0)).reshape(noise_sd.size, -1)
        if output.noise_rows:
            whitening = draws.pop(ROW_WEIGHT), draws.pop(LAG_WEIGHT)
            weights, intercept = _draw_from_rows(output, data, scale, noise_sd, whitening, rng)
        else:
            regression = [data[name][index] for name in ("columns", "gram", "target")]
            weights = _draw_weights(regression, scale, noise_sd, rng, core_count)
            intercept = rng.normal(output.output_mean[0], noise_sd * output.mean_variance**0.5)
        posterior = SampledPosterior.from_compressed(
            output, weights, intercept, noise_sd, draws, statistics | log_priors
        )
        posteriors.append(posterior)
    return posteriors


def _get_row_data(output: CompressedRegression, noise_rows: NoiseRows) -> dict[str, Array]:
    """Return the data of a sampled noise model. The constant is first, and zero if it is absent."""
    has_constant = bool(output.mean_variance)
    design = noise_rows.columns[:, int(has_constant) : -1]
    design = (design / output.column_scale - output.column_mean) * (output.squared_norms > 0)
    y = noise_rows.columns[:, -1] - output.output_mean[0]
    data = {
        "row_data": np.vstack([np.full(len(y), has_constant), design.T, y]),
        "previous": np.full(len(y), -1),
    }
    data |= noise_rows.model.get_likelihood_data(noise_rows.sampler_data)
    return {name: np.ascontiguousarray(values) for name, values in data.items()}


def _compute_centring(outputs: list[CompressedRegression]) -> Array:
    """Return how centred each scale is: most for the RVM's active terms, if those are few."""
    is_active = np.zeros((len(outputs), outputs[0].term_count))
    for index, output in enumerate(outputs):
        (maximum,) = RVM().maximise_evidence(output)
        is_active[index, maximum.active_terms] = 1
    active_fraction = is_active.mean(axis=1, keepdims=True)
    return is_active * (1 - active_fraction) + active_fraction / 2


def _draw_weights(
    regression: list[Array],
    scale: Array,
    noise_sd: Array,
    rng: np.random.Generator,
    core_count: int,
) -> Array:
    """Draw (chain, draw, term), from the `columns`, `gram` and `target` of one `regression`."""
    term_count, root_row_count = regression[0].shape
    shape = (*noise_sd.shape, term_count)
    normal = rng.standard_normal((noise_sd.size, term_count + root_row_count))
    if not term_count:
        return np.empty(shape)
    flat_noise_sd = noise_sd.ravel()
    draw_cost = term_count**2 // 8  # sizes the threads' blocks by run time, not by memory
    tasks = [
        partial(draw_coefficients, scale[block], flat_noise_sd[block], normal[block], *regression)
        for block in iterate_row_blocks(noise_sd.size, draw_cost)
    ]
    return np.vstack(map_threads(tasks, core_count)).reshape(shape)


def _draw_from_rows(
    output: CompressedRegression,
    data: dict[str, Array],
    scale: Array,
    noise_sd: Array,
    whitening: tuple[Array, Array],
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Draw the weights, (chain, draw, term), and the intercept, with a whitening for each draw."""
    scale = np.column_stack([np.full(len(scale), CONSTANT_SCALE), scale])
    row_weight, lag_weight = (
        np.ascontiguousarray(values).reshape(len(scale), -1) for values in whitening
    )
    normal = rng.standard_normal(scale.shape)
    coefficients = draw_whitened_coefficients(
        scale, noise_sd.ravel(), normal, row_weight, lag_weight, data["row_data"], data["previous"]
    )
    coefficients = coefficients.reshape(*noise_sd.shape, -1)
    return coefficients[..., 1:], output.output_mean[0] + coefficients[..., 0]
