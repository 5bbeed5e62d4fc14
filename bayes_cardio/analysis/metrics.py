"""Scores on held-out rows: of one model, by cross-validation, and along a learning curve."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.parallel import map_workers
from bayes_cardio._utils.random_streams import create_rng
from bayes_cardio.core.labels import (
    Table,
    check_probability,
    parse_observed_outputs,
    select_named_columns,
)
from bayes_cardio.core.model import Model
from bayes_cardio.distributions.marginals import encode_one_hot
from bayes_cardio.errors import check_integer, format_list, require, warn
from bayes_cardio.surrogates.basis import Basis
from bayes_cardio.surrogates.basis.legendre import Legendre
from bayes_cardio.surrogates.diagnostics import check_design
from bayes_cardio.surrogates.fitting import fit_without_diagnostics
from bayes_cardio.surrogates.linear import Method, TooFewRowsError
from bayes_cardio.surrogates.linear.compression import ROUNDING_TOLERANCE
from bayes_cardio.surrogates.linear.rvm import RVM
from bayes_cardio.surrogates.methods import resolve_method, resolve_noise_model
from bayes_cardio.surrogates.missing import group_equal_columns
from bayes_cardio.surrogates.noise.weighted import compute_principal_components
from bayes_cardio.surrogates.outliers import find_outliers
from bayes_cardio.surrogates.preparation import parse_fit_inputs, prepare_training
from bayes_cardio.surrogates.splits import Holdout, plan_holdout
from bayes_cardio.surrogates.training import MIN_VALUE_COUNT, TrainingData, mask_failed_values

METRICS = ["rmse", "coverage", "width", "crps", "log_score"]
REGION_METRICS = ["edge_coverage", "noisy_coverage"]
ROW_SCORES = ["row_crps", "row_log_score"]  # of `score_rows`; results hold only their means

# The regions in which coverage is also measured. These are heuristics that were not fitted.
EDGE_FRACTION = 0.1  # of the rows: those farthest from the mean of the inputs
NOISY_FRACTION = 0.25  # of the rows: those with the largest predicted errors
MIN_ROWS_FOR_REGIONS = 30

# A learning curve's default sizes are geometrically spaced. These are heuristics, not fitted.
DEFAULT_SIZE_COUNT = 6
DEFAULT_SIZE_RATIO = 10  # of the largest to the smallest


def score_rows(model: Model, x: Any, y: Any, prob: float) -> xr.Dataset:
    """Predict and score each row.

    Args:
        model: The model to score.
        x: The inputs, over (row, input).
        y: The true outputs, over (row, *model.axes). A scalar output may have NaN.
        prob: The probability of the prediction intervals.

    Returns:
        The variables of `Model.predict`, with `observed`, `row_crps` and `row_log_score`.
    """
    x = model.parse_inputs(x, "x_test")

    @cache  # parsed on first use, since a simulator does not know its outputs before it runs
    def get_observed() -> Array:
        observed = model.parse_observed(x, y, "y_test")
        require(not np.isnan(observed).all(), "y_test holds only NaN. Pass rows that have values.")
        return observed

    def mask_missing(scores: Array, block: Any) -> Array:
        return np.where(np.isnan(get_observed()[block]), np.nan, scores)

    return model.evaluate_predictives(
        x,
        prob,
        observed=lambda _, block: get_observed()[block],
        row_crps=lambda predictive, block: predictive.crps(get_observed()[block]),
        row_log_score=lambda predictive, block: mask_missing(
            predictive.log_density(get_observed()[block]), block
        ),
    )


def average_scores(rows: xr.Dataset) -> xr.Dataset:
    """Average a result of `score_rows` over the rows and any other dimension but `output`.

    Returns:
        The `METRICS`, over (output,). `rmse`, `width` and `crps` are relative to the SD of the
        observed values between rows. Missing values are skipped.
    """
    rows = _ensure_output_dim(rows)
    pooled_dims = [dim for dim in rows.observed.dims if dim != "output"]
    magnitude = abs(rows.observed).max(pooled_dims)
    sd = rows.observed.var(pooled_dims[0]).mean(pooled_dims[1:]) ** 0.5
    # A constant output has no SD, so it is scaled by its magnitude.
    scale = sd.where(sd > ROUNDING_TOLERANCE * magnitude, magnitude.where(magnitude > 0, 1))
    return xr.Dataset(
        {
            "rmse": ((rows.estimate - rows.observed) ** 2).mean(pooled_dims) ** 0.5 / scale,
            "coverage": _is_covered(rows).mean(pooled_dims),
            "width": (rows.upper - rows.lower).where(rows.observed.notnull()).mean(pooled_dims)
            / scale,
            "crps": rows.row_crps.mean(pooled_dims) / scale,
            "log_score": rows.row_log_score.mean(pooled_dims),
        }
    )


def compute_regional_coverage(rows: xr.Dataset, x: Table) -> xr.Dataset:
    """Compute the coverage at the edges of the inputs, and where the noise is largest.

    Args:
        rows: A result of `score_rows`.
        x: The inputs of those rows.

    Returns:
        The `REGION_METRICS`, over (output,). They are NaN below `MIN_ROWS_FOR_REGIONS` values.
    """
    rows = _ensure_output_dim(rows)
    coverages = np.full((len(REGION_METRICS), rows.sizes["output"]), np.nan)
    covariates = encode_one_hot(x.values, x.names, x.categories)
    covered = _average_frames(_is_covered(rows))
    errors = _average_frames(abs(rows.estimate - rows.observed))
    for outputs in group_equal_columns(np.isnan(covered)):
        is_scored = ~np.isnan(covered[:, outputs[0]])
        if is_scored.sum() >= MIN_ROWS_FOR_REGIONS:
            block = np.ix_(is_scored, outputs)
            coverages[:, outputs] = _average_regions(
                covariates[is_scored], covered[block], errors[block]
            )
    variables = {
        name: ("output", values) for name, values in zip(REGION_METRICS, coverages, strict=True)
    }
    return xr.Dataset(variables, {"output": rows["output"]})


def create_input_array(x: Table) -> xr.DataArray:
    """Label `x` over (row, input). A category is represented by its index."""
    return xr.DataArray(x.values, {"input": list(x.names)}, ("row", "input"))


def compute_covariance_distance(covariance: Array, reference: Array) -> float:
    """Compute the Bures-Wasserstein distance over √trace(reference). Either may be singular."""
    eigenvalues, eigenvectors = np.linalg.eigh(reference)
    root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
    overlap = np.sqrt(np.maximum(np.linalg.eigvalsh(root.T @ covariance @ root), 0)).sum()
    return float(np.sqrt(max(1 + (np.trace(covariance) - 2 * overlap) / np.trace(reference), 0)))


def _ensure_output_dim(rows: xr.Dataset) -> xr.Dataset:
    return rows if "output" in rows.dims else rows.expand_dims(output=["curve"])


def _is_covered(rows: xr.Dataset) -> xr.DataArray:
    """Return 1 where the interval contains the value, 0 where not, and NaN if either is missing."""
    is_covered = (rows.lower <= rows.observed) & (rows.observed <= rows.upper)
    return is_covered.where(rows.observed.notnull() & rows.estimate.notnull())


def _average_regions(covariates: Array, covered: Array, errors: Array) -> Array | float:
    """Return the `REGION_METRICS` over (metric, output), or NaN if no input varies."""
    centred = (covariates - covariates.mean(axis=0))[:, np.ptp(covariates, axis=0) > 0]
    if not centred.size:
        return np.nan
    at_edge = covered[_select_edge_rows(centred)]
    at_noisy_rows = np.take_along_axis(covered, _select_noisy_rows(centred, errors), axis=0)
    return np.array([at_edge.mean(axis=0), at_noisy_rows.mean(axis=0)])


def _average_frames(array: xr.DataArray) -> Array:
    """Reduce `array` to (row, output), by the mean over its other dimensions."""
    row_dim = next(dim for dim in array.dims if dim != "output")
    values = array.transpose(row_dim, "output", ...).values
    return values.reshape(*values.shape[:2], -1).mean(-1)


def _select_edge_rows(centred: Array) -> Array:
    """Select the rows that lie farthest from the mean, in SDs."""
    order = np.square(centred / centred.std(axis=0)).sum(axis=1).argsort()
    return order[-round(EDGE_FRACTION * len(centred)) :]


def _select_noisy_rows(centred: Array, errors: Array) -> Array:
    """Select, for each output, the rows whose absolute errors are predicted to be largest.

    The prediction is linear in the inputs, and leaves out the row's own error.
    """
    row_count = len(centred)
    orthonormal = centred @ compute_principal_components(centred) / np.sqrt(row_count)
    errors = errors - errors.mean(axis=0)
    leverage = np.square(orthonormal).sum(axis=1)[:, None]
    predicted = orthonormal @ (orthonormal.T @ errors) - leverage * errors
    return predicted.argsort(axis=0)[-round(NOISY_FRACTION * row_count) :]


def cross_validate(
    x: Any,
    y: Any,
    method: str | Method = "auto",
    folds: int = 5,
    groups: Any = None,
    seed: int = 0,
    prob: float = 0.9,
    **fit_options: Any,
) -> xr.Dataset:
    """Predict each row from a fit that excludes it, with its own scaling, degree and terms.

    Folds are random design points, each with all its replicates; or whole `groups`; or blocks of
    time for one run with `noise="ar1"`. On a grid, further folds hold out whole levels, so that
    the error is that between levels. Folds run on joblib's workers if any are configured.

    Args:
        x: The inputs, over (row, input).
        y: The outputs, over (row, output). Each is scored in the rows where it has a value.
        method: As for `fit`.
        folds: The number of folds, from 2 to the number of rows.
        groups: A label for each row. Rows with the same label are held out together.
        seed: The same seed gives the same folds and fits.
        prob: The probability of the prediction intervals.
        fit_options: Further arguments of `fit`. Its `failed_values` are not scored either.

    Returns:
        The scores of `compare` over (output,), the held-out predictions and `observed` over
        (row, output), and each row's `x` and `fold`. `attrs["notes"]` says how the design
        affected the folds.
    """
    check_probability(prob)
    progress = fit_options.pop("progress", None)
    degree = fit_options.get("degree", "auto")
    failed_values = fit_options.pop("failed_values", None)
    planning_options = {name: fit_options[name] for name in fit_options.keys() - {"output_bounds"}}
    if degree == "auto" and not fit_options.get("basis"):  # each fold selects its own degree
        planning_options["degree"] = 1
    training, basis = prepare_training(
        x, y, RVM(), groups=groups, failed_values=failed_values, **planning_options
    )
    x = training.x
    check_integer("folds", folds, 2, len(x))
    require(
        training.groups is None or training.groups.any(),
        "groups must hold at least two labels; all rows are in one group. Or omit groups.",
    )
    check_design(training, basis, degree)

    holdout = _plan_folds(training, basis, folds, seed)
    options = fit_options | {"method": method, "seed": seed, "progress": progress}
    rows = _score_folds(training, holdout, prob, options)
    errors = (rows.observed - rows.estimate).values
    for finding in find_outliers(training, basis, errors[:, training.varying_outputs]):
        warn(finding)

    scores = average_scores(rows).assign(compute_regional_coverage(rows, x))
    result = scores.merge(rows.drop_vars(ROW_SCORES))
    result = result.assign(x=create_input_array(x), fold=("row", holdout.fold_indices))
    return result.assign_coords(x.get_coords("row")).assign_attrs(
        prob=prob, method=resolve_method(method).name, notes=" ".join(map(str, holdout.findings))
    )


def learning_curve(
    x: Any,
    y: Any,
    x_test: Any,
    y_test: Any,
    sizes: Sequence[int] | None = None,
    methods: Sequence[str | Method] | Mapping[str, str | Method] = ("ols", "rvm"),
    repeats: int = 5,
    seed: int = 0,
    prob: float = 0.9,
    **fit_options: Any,
) -> xr.Dataset:
    """Score methods on held-out rows as a function of the size of the training set.

    Args:
        x: The training inputs, over (row, input).
        y: The training outputs, over (row, output).
        x_test: The held-out inputs, over (row, input).
        y_test: The held-out outputs, over (row, output).
        sizes: The numbers of training rows. By default six, from a tenth of the rows to all.
        methods: Methods as for `fit`, in a list or by name.
        repeats: The number of random orders of the rows. Each gives nested subsets, which are the
            same for every method.
        seed: The same seed gives the same subsets and fits.
        prob: The probability of the prediction intervals.
        fit_options: Further arguments of `fit`, except `groups` and a temporal `noise`.

    Returns:
        The scores of `compare`, over (fit, size, repeat, output). They are NaN where least
        squares has too few rows.
    """
    x = parse_fit_inputs(x, fit_options.get("inputs"), fit_options.get("basis"))
    failed_values = fit_options.pop("failed_values", None)
    training = TrainingData.from_rows(x, y, failed_values=failed_values)
    x = training.x
    y = training.y
    x_test = select_named_columns(x_test, x.names, "x", "x_test", x.categories)
    y_test = parse_observed_outputs(x_test, y_test, y.names, "y_test", allow_nan=True)
    y_test = mask_failed_values(y_test, failed_values).values
    check_probability(prob)
    sizes = _resolve_sizes(sizes, len(x))
    check_integer("repeats", repeats, 1)
    require(
        not resolve_noise_model(fit_options.get("noise", "independent")).is_temporal
        and "groups" not in fit_options,
        "A learning curve draws rows at random, so it accepts neither groups nor temporal noise.",
    )
    methods = _name_methods(methods)

    orders = [create_rng(seed, repeat).permutation(len(x)) for repeat in range(repeats)]
    tasks = []
    for method, size, order in product(methods.values(), sizes, orders):
        options = fit_options | {"method": method, "seed": seed}
        tasks.append(partial(_score_subset, x, y, order[:size], x_test, y_test, prob, options))
    scores = np.full((len(METRICS), len(tasks), len(y.names)), np.nan)
    for index, task_scores in map_workers(tasks):
        scores[:, index] = task_scores

    coords: dict[str, Sequence[Any]] = {
        "fit": [*methods],
        "size": [*sizes],
        "repeat": range(repeats),
        "output": [*y.names],
    }
    shape = [len(labels) for labels in coords.values()]
    variables = {
        name: (list(coords), values.reshape(shape))
        for name, values in zip(METRICS, scores, strict=True)
    }
    return xr.Dataset(variables, coords, {"prob": prob})


def _plan_folds(training: TrainingData, basis: Basis, fold_count: int, seed: int) -> Holdout:
    if isinstance(basis, Legendre):
        return plan_holdout(training, basis.is_discrete, fold_count, seed, basis.truncation.degree)
    # It is unknown whether a custom basis interpolates between levels.
    is_discrete = np.ones(len(training.x.names), dtype=bool)
    return plan_holdout(training, is_discrete, fold_count, seed, 0)


def _score_folds(
    training: TrainingData, holdout: Holdout, prob: float, options: dict[str, Any]
) -> xr.Dataset:
    """Refit on each fold, and return the `score_rows` of all rows in their original order."""
    x = training.x
    y = training.y
    test_rows = [
        np.flatnonzero(holdout.fold_indices == fold) for fold in range(len(holdout.is_held_out))
    ]
    tasks = []
    for test, is_held_out in zip(test_rows, holdout.is_held_out, strict=True):
        train = np.flatnonzero(~is_held_out)
        groups = None
        if training.groups is not None:
            groups = training.groups[train]
        elif training.noise.is_temporal:  # the held-out block splits the series in two
            groups = train > test[0]
        x_test = replace(x.select_rows(test), labels=None)
        fold_options = options | {"groups": groups}
        tasks.append(partial(_score_refit, x, y, train, x_test, y.values[test], prob, fold_options))
    scored = [rows.assign_coords(row=test_rows[fold]) for fold, rows in map_workers(tasks)]
    return xr.concat(scored, "row").sortby("row").drop_vars("row")


def _resolve_sizes(sizes: Sequence[int] | None, row_count: int) -> Sequence[int]:
    if sizes is None:
        min_size = max(2, row_count // DEFAULT_SIZE_RATIO)
        spaced = np.geomspace(min_size, row_count, DEFAULT_SIZE_COUNT)
        sizes = np.unique(spaced.round().astype(int)).tolist()
    require(
        len(sizes)
        and all(isinstance(size, Integral) and 2 <= int(size) <= row_count for size in sizes),
        f"sizes must be integers from 2 to the {row_count} training rows; got {sizes!r}.",
    )
    return sizes


def _name_methods(
    methods: Sequence[str | Method] | Mapping[str, str | Method],
) -> Mapping[str, str | Method]:
    if isinstance(methods, Mapping):
        return methods
    names = [resolve_method(method).name for method in methods]
    require(
        len(set(names)) == len(names),
        f"methods must have distinct names; got {format_list(names)}. Pass a dict by name.",
    )
    return dict(zip(names, methods, strict=True))


def _score_refit(
    x: Table,
    y: Table,
    train: Array,
    x_test: Table,
    y_test: Array,
    prob: float,
    options: dict[str, Any],
) -> xr.Dataset:
    """Fit the rows `train`, and score the test rows. An output with too few values gets NaN."""
    y_train = y.select_rows(train)
    outputs = np.flatnonzero((~np.isnan(y_train.values)).sum(axis=0) >= MIN_VALUE_COUNT)
    if 0 < len(outputs) < len(y.names):
        omitted_names = set(y.names) - {y.names[output] for output in outputs}
        y_train = y_train.select_columns(outputs)
        if bounds := options.get("output_bounds"):
            bounds = {name: bounds[name] for name in bounds.keys() - omitted_names}
            options = options | {"output_bounds": bounds}
    fit = fit_without_diagnostics(x.select_rows(train), y_train, reports_missing=False, **options)
    rows = score_rows(fit, x_test, y_test[:, outputs], prob).reindex(output=list(y.names))
    return rows.assign(observed=rows.observed.copy(data=y_test))


def _score_subset(*arguments: Any) -> Array | float:
    """Average `_score_refit` to (metric, output), or return NaN if there are too few rows."""
    try:
        return average_scores(_score_refit(*arguments))[METRICS].to_dataarray().values
    except TooFewRowsError:
        return np.nan
