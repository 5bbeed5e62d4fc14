"""Fit an emulator to a table of inputs and their curves."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import comb
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.parallel import (
    limit_blas_threads,
    map_workers,
    show_progress,
    use_default_workers,
)
from bayes_cardio._utils.random_streams import Stream, create_rng
from bayes_cardio.core.labels import Table, parse_input_table
from bayes_cardio.core.model import Domain
from bayes_cardio.core.units import check_units, get_unit
from bayes_cardio.distributions.marginals import Inputs, get_declared_marginals
from bayes_cardio.errors import check_integer, require, warn
from bayes_cardio.findings import FindingType, Severity
from bayes_cardio.surrogates.curves.embeddings import (
    compute_principal_axes,
    compute_span,
    cross_validate_truncation,
    fit_embedding,
)
from bayes_cardio.surrogates.curves.emulator import CurveMoments, Emulator, ErrorModel
from bayes_cardio.surrogates.curves.regressors import (
    MAX_DIRECT_RANK,
    DirectRegressor,
    Fitter,
    InputScaling,
    LatentRegressor,
    NeuralNetwork,
    Regressor,
    TwoStepRegressor,
    is_direct_suitable,
    train_trial_and_final,
)
from bayes_cardio.surrogates.curves.traces import (
    align_traces,
    drop_label_columns,
    get_run_labels,
    get_times,
    parse_traces,
)
from bayes_cardio.surrogates.fitting import fit, fit_without_diagnostics
from bayes_cardio.surrogates.linear import Method
from bayes_cardio.surrogates.methods import resolve_method
from bayes_cardio.surrogates.missing import drop_failed_rows
from bayes_cardio.surrogates.preparation import Degree
from bayes_cardio.surrogates.splits import draw_test_mask

TWO_STEP_VARIANTS = ("M1", "M2", "M3", "M4")
VARIANTS = ("auto", "direct", "learned", *TWO_STEP_VARIANTS)
FEATURE_VARIANTS = ("M2", "M4")  # predict features of the curve first
CHAINED_VARIANTS = ("M3", "M4")  # predict each coordinate from the earlier ones too
DEFAULT_EMBEDDINGS = {
    "direct": "pca-balanced",
    "learned": "pca-weighted",
    **dict.fromkeys(TWO_STEP_VARIANTS, "pca-z"),
}

MAX_LATENTS = 12  # chosen with the sizes in `regressors`
# The other constants are heuristics that were not fitted.
MIN_DIRECT_ROWS = 8
MIN_ROWS = 30  # of the other variants, which hold out some rows
MAX_DEFAULT_COMPONENTS = 24
MAX_TWO_STEP_COMPONENTS = 15  # the same for M1 to M4
MIN_ROWS_PER_COMPONENT = 3
MAX_LATENTS_PER_INPUT = 3  # more latents of few inputs are redundant
HELD_OUT_FRACTION = 0.15  # of the rows, for early stopping and the error model
HELD_OUT_ROW_BOUNDS = (8, 1000)
MAX_CORRELATION_ROWS = 500  # whose errors give the components' correlations
TRUNCATION_MODE_COUNT = 40  # principal modes that represent the embedding's truncation error
MIN_PROCESS_WORKLOAD = 3e6  # rows × steps × networks, above which worker processes are faster
UNSURE_SD_RATIO = 3  # of a row's SD to the typical row's, above which it is `unsure`
MIN_HELD_OUT_R2 = 0.2

LOW_EXPLAINED_VARIANCE = FindingType(
    "low_explained_variance",
    Severity.WARNING,
    "The inputs leave {unexplained_fraction:.0%} of the curves' held-out variance unexplained. "
    "Check that the rows of the inputs and the curves are aligned, and that no influential input "
    "is missing.",
)

type FeatureFunction = Callable[[xr.DataArray], Mapping[str, Array]]


class _TrainingData(NamedTuple):
    """The aligned inputs and curves of the runs that did not fail."""

    table: Table
    traces: xr.DataArray
    domain: Domain


@dataclass(frozen=True, kw_only=True)
class _Options:
    """The arguments of `emulate`, with the variant, method and embedding resolved."""

    variant: str
    method: Method
    embedding: str
    component_count: int | None
    degree: Degree | None
    features: FeatureFunction | None
    member_count: int
    max_steps: int
    seed: int
    progress: bool | None

    def create_fitter(self, method: Method, degree: Degree) -> Fitter:
        return partial(
            fit_without_diagnostics,
            method=method,
            degree=degree,
            seed=self.seed,
            progress=self.progress,
        )


class _RegressionPlan(NamedTuple):
    """How a variant fits its regressor to a mask of rows, and the settings that it records."""

    fit_regressor: Callable[[Array, Method], Regressor]
    settings: dict[str, Any]


def emulate(
    x: Any,
    curves: Any,
    *,
    inputs: Inputs = None,
    time: Any = None,
    units: Mapping[str, str] | None = None,
    variant: str = "auto",
    features: FeatureFunction | None = None,
    method: str | Method | None = None,
    embedding: str | None = None,
    components: int | None = None,
    degree: Degree | None = None,
    members: int = 8,
    steps: int = 800,
    seed: int = 0,
    progress: bool | None = None,
) -> Emulator:
    """Fit a surrogate for curves as a function of inputs.

    Args:
        x: The inputs over (row, input), as for `fit`. A column of run numbers or ids, such as
            `run_id`, is not an input.
        curves: The curves over (row, time): a DataArray, a DataFrame with the times as column
            names, or an array. A curve with NaN is a failed run: it is dropped, with a warning.
        inputs: As for `fit`. The emulator keeps them in its `domain`.
        time: The time of each frame, for curves that do not carry it, on any increasing grid.
        units: The units of "curve" and "time", which are stored with the emulator. By default,
            those of the simulator from which `run` made the curves.
        variant: "direct" is `fit` of each principal component. "learned" is a Legendre expansion
            in latent inputs that small neural networks learn. "auto" is the first for up to six
            inputs, under 30 runs, or if six components span the curves, and otherwise the second.
            "M1" to "M4" are the published two-step method: a Legendre expansion in the inputs (M1),
            and also in predicted features (M2), earlier coordinates (M3), or both (M4). "direct"
            requires 8 runs, and the others 30.
        features: For M2 and M4, a function of the curves that returns a value for each row, by
            name.
        method: The regressor, as for `bc.fit`: by default "auto" for "direct", and otherwise "rvm".
        embedding: A `kind` of `embed`. By default "pca-balanced" for "direct", "pca-weighted" for
            "learned", and "pca-z" for M1 to M4.
        components: The number of coordinates. By default 24, and 15 for M1 to M4; "direct" stops
            when the rest are small relative to its regression error.
        degree: As for `bc.fit`. By default "auto" for "direct" and 2 for "learned"; for M1 to M4 it
            is 3, or less if that exceeds the method's limit on terms.
        members: For "learned", the number of networks whose predictions are averaged.
        steps: For "learned", the maximum number of L-BFGS steps for each network.
        seed: The same seed gives the same emulator.
        progress: Whether to show a progress bar; by default on a terminal only.

    Returns:
        The fitted emulator.
    """
    start_time = perf_counter()
    require(variant in VARIANTS, f"`variant` must be one of {list(VARIANTS)}; got {variant!r}.")
    check_integer("members", members, 2)
    check_integer("steps", steps, 2)
    require(
        features or variant not in FEATURE_VARIANTS,
        f"Variant {variant} requires `features`. Pass a function of the curves.",
    )
    output_units = _get_curve_units(curves, time) | check_units(units or {}, ["curve", "time"])
    data = _parse_training_data(x, curves, time, inputs)

    variant = _resolve_variant(variant, data)
    default_method = "auto" if variant == "direct" else "rvm"
    options = _Options(
        variant=variant,
        method=resolve_method(method or default_method),
        embedding=embedding or DEFAULT_EMBEDDINGS[variant],
        component_count=components,
        degree=degree,
        features=features,
        member_count=members,
        max_steps=steps,
        seed=seed,
        progress=progress,
    )
    if variant == "direct":
        emulator = _fit_direct(data, inputs, options)
    else:
        emulator = _fit_with_holdout(data, options)

    settings = {
        "variant": variant,
        "method": options.method.name,
        "embedding": options.embedding,
        **emulator.settings,
        "seed": int(seed),
        "rows": len(data.table),
    }
    seconds = perf_counter() - start_time
    return replace(emulator, settings=settings, seconds=seconds, output_units=output_units)


def _get_curve_units(curves: Any, time: Any) -> dict[str, str]:
    if not isinstance(curves, xr.DataArray):
        return {}
    if time is None:
        time = curves.coords.get("time")
    units = {"curve": get_unit(curves), "time": get_unit(time)}
    return {name: unit for name, unit in units.items() if unit is not None}


def _parse_training_data(x: Any, curves: Any, time: Any, inputs: Inputs) -> _TrainingData:
    table = replace(parse_input_table(drop_label_columns(x), inputs), labels=get_run_labels(x))
    traces = align_traces(table, parse_traces(curves, time, "row", allow_nan=True))
    is_failed = np.isnan(traces.to_numpy()).any(axis=1)
    table, findings = drop_failed_rows(table, is_failed)
    for finding in findings:
        warn(finding)
    if findings:
        traces = traces[~is_failed]

    declared = dict(zip(table.names, get_declared_marginals(inputs, table.names), strict=True))
    marginals = {
        name: marginal for name, marginal in {**declared, **table.categories}.items() if marginal
    }
    domain = Domain.from_rows(table.names, table.values, marginals)
    require(
        len(table) >= MIN_DIRECT_ROWS,
        f"An emulator requires at least {MIN_DIRECT_ROWS} rows; got {len(table)}. Add runs.",
    )
    require(
        np.ptp(table.values, axis=0).any(),
        "Every input is constant. Pass the inputs in which the runs differ.",
    )
    return _TrainingData(table, traces, domain)


def _resolve_variant(variant: str, data: _TrainingData) -> str:
    row_count = len(data.table)
    if variant == "auto":
        input_count = len(data.domain.unfixed_names)
        is_direct = row_count < MIN_ROWS or is_direct_suitable(input_count, data.traces.to_numpy())
        return "direct" if is_direct else "learned"
    require(
        variant == "direct" or row_count >= MIN_ROWS,
        f"Variant {variant!r} requires at least {MIN_ROWS} rows; got {row_count}. Pass "
        'variant="direct", or add runs.',
    )
    return variant


def _fit_direct(data: _TrainingData, inputs: Inputs, options: _Options) -> Emulator:
    """Fit each component with `fit`, whose own predictive variance sets the size of the bands."""
    curves = data.traces.to_numpy().astype(float)
    component_count = _choose_component_count(curves, options)
    embedded = fit_embedding(curves, options.embedding, component_count).remove_centring()
    fitter = partial(
        fit,
        replace(data.table, labels=None),
        method=options.method,
        degree=options.degree or "auto",
        inputs=inputs,
        seed=options.seed,
        progress=options.progress,
    )
    can_truncate = options.component_count is None and options.embedding != "lle"
    regressor = DirectRegressor.fit(embedded.coordinates, fitter, can_truncate)
    rmse = regressor.rmse
    embedding, coordinates = embedded.truncate_components(len(rmse))
    _warn_if_unexplained(np.sum(rmse**2) / coordinates.var(axis=0).sum())

    rows, held_out = regressor.predict_held_out()
    truncation_errors = cross_validate_truncation(embedding, curves)
    emulator = Emulator(
        trained_on=data.domain,
        time=get_times(data.traces),
        scaling=None,
        embedding=embedding,
        regressor=regressor,
        left_out=_compute_truncation_modes(truncation_errors),
        mean_curve=curves.mean(axis=0),
        span=compute_span(curves, len(rmse)),
        error_mixing=held_out.compute_error_mixing(coordinates[rows]),
        settings={"components": len(rmse)},
    )
    moments = emulator.decode_moments(held_out)
    errors = _compute_errors(emulator, coordinates[rows], truncation_errors[rows], moments)
    return _fit_bands(emulator, curves, errors, moments, options)


def _fit_with_holdout(data: _TrainingData, options: _Options) -> Emulator:
    """Fit the error model on rows that are held out from a trial fit, then refit on all rows."""
    x = data.table.values
    curves = data.traces.to_numpy().astype(float)
    scaling = InputScaling.fit(x, data.domain)
    standardised = scaling.standardise_inputs(x, data.domain)
    component_count = _choose_component_count(curves, options)
    embedding, coordinates = fit_embedding(curves, options.embedding, component_count)

    held_out_count = np.clip(HELD_OUT_FRACTION * len(x), *HELD_OUT_ROW_BOUNDS)
    split_rng = create_rng(options.seed, Stream.HELD_OUT_CURVES)
    is_held_out = draw_test_mask(len(x), held_out_count, split_rng)
    if options.variant == "learned":
        plan = _plan_latent_regression(standardised, coordinates, is_held_out, options)
    else:
        plan = _plan_two_step_regression(standardised, coordinates, data.traces, options)

    regressor = plan.fit_regressor(~is_held_out, options.method.closed_form)
    rows = split_rng.permutation(len(x))[:MAX_CORRELATION_ROWS]
    prediction = regressor.predict(standardised[rows])
    truncation_errors = cross_validate_truncation(embedding, curves)
    trial = Emulator(
        trained_on=data.domain,
        time=get_times(data.traces),
        scaling=scaling,
        embedding=embedding,
        regressor=regressor,
        left_out=_compute_truncation_modes(truncation_errors),
        mean_curve=curves.mean(axis=0),
        span=compute_span(curves, component_count),
        error_mixing=prediction.compute_error_mixing(coordinates[rows]),
        settings={"components": int(component_count), **plan.settings},
    )
    moments = trial.predict_moments(x[is_held_out])
    baseline_errors = curves[is_held_out] - curves[~is_held_out].mean(axis=0)
    mse = np.mean((curves[is_held_out] - moments.estimate) ** 2)
    _warn_if_unexplained(mse / np.mean(baseline_errors**2))

    errors = _compute_errors(
        trial, coordinates[is_held_out], truncation_errors[is_held_out], moments
    )
    final = replace(trial, regressor=plan.fit_regressor(np.ones(len(x), bool), options.method))
    return _fit_bands(final, curves, errors, moments, options)


def _compute_errors(
    emulator: Emulator, coordinates: Array, truncation_errors: Array, moments: CurveMoments
) -> Array:
    """Compute the errors of held-out curves, as if the embedding had not been fitted to them."""
    return emulator.embedding.decode(coordinates) - moments.estimate + truncation_errors


def _fit_bands(
    emulator: Emulator, curves: Array, errors: Array, moments: CurveMoments, options: _Options
) -> Emulator:
    """Fit the error model to the `errors` and `moments` of the held-out ones among `curves`."""
    # The other variants' fits condition on learned or predicted inputs, so their variances omit
    # part of the error.
    fits_weights = options.variant != "direct"
    rng = create_rng(options.seed, Stream.CURVE_BANDS)
    gain_sd = np.sqrt(np.mean(errors**2) / curves.var(axis=0).mean() / len(curves))
    bands = replace(ErrorModel.fit(errors, moments, rng, fits_weights), gain_sd=float(gain_sd))
    typical_sd = np.median(np.sqrt(bands.compute_variance(moments).mean(axis=1)))
    return replace(emulator, bands=bands, unsure_above=float(UNSURE_SD_RATIO * typical_sd))


def _plan_latent_regression(
    x: Array, coordinates: Array, is_held_out: Array, options: _Options
) -> _RegressionPlan:
    trial_networks, final_networks = _train_networks(x, coordinates, is_held_out, options)
    degree = 2 if options.degree is None else options.degree

    def fit_regressor(is_training: Array, method: Method) -> LatentRegressor:
        networks = final_networks if is_training.all() else trial_networks
        fitter = options.create_fitter(method, degree)
        return LatentRegressor.fit(networks, x[is_training], coordinates[is_training], fitter)

    settings = {
        "degree": _encode_degree(degree),
        "members": int(options.member_count),
        "steps": int(options.max_steps),
    }
    return _RegressionPlan(fit_regressor, settings)


def _plan_two_step_regression(
    x: Array, coordinates: Array, traces: xr.DataArray, options: _Options
) -> _RegressionPlan:
    features: Mapping[str, Array] = {}
    if options.features and options.variant in FEATURE_VARIANTS:
        features = options.features(traces)
    is_chained = options.variant in CHAINED_VARIANTS
    predictor_count = x.shape[1] + len(features)
    if is_chained:
        predictor_count += coordinates.shape[1] - 1
    degree = options.degree
    if degree is None:
        degree = _choose_two_step_degree(predictor_count, len(x), options.method)

    def fit_regressor(is_training: Array, method: Method) -> TwoStepRegressor:
        training_features = {
            name: np.asarray(values, float)[is_training] for name, values in features.items()
        }
        fitter = options.create_fitter(method, degree)
        return TwoStepRegressor.fit(
            x[is_training], coordinates[is_training], training_features, is_chained, fitter
        )

    return _RegressionPlan(fit_regressor, {"degree": _encode_degree(degree)})


def _train_networks(
    x: Array, coordinates: Array, is_held_out: Array, options: _Options
) -> tuple[Sequence[NeuralNetwork], Sequence[NeuralNetwork]]:
    """Return each member's trial network, without the held-out rows, and its final network."""
    y = (coordinates - coordinates.mean(axis=0)) / np.sqrt(coordinates.var(axis=0).sum())
    latent_count = _choose_latent_count(x)
    member_count = options.member_count
    tasks = []
    for member in range(member_count):
        rng = create_rng(options.seed, Stream.NETWORKS, member)
        initial = NeuralNetwork.create_random(x.shape[1], latent_count, rng)
        tasks.append(partial(train_trial_and_final, initial, x, y, is_held_out, options.max_steps))

    # Processes, because a step is many small operations and threads would contend for the GIL.
    workload = len(x) * options.max_steps * member_count
    worker_count = member_count if workload > MIN_PROCESS_WORKLOAD else 1
    results = {}
    with (
        show_progress("Learning inputs", member_count, options.progress) as advance_progress,
        limit_blas_threads(),
        use_default_workers(worker_count),
    ):
        for member, networks in map_workers(tasks):
            results[member] = networks
            advance_progress(1)
    ordered_results = [results[member] for member in sorted(results)]
    trial_networks, final_networks = zip(*ordered_results, strict=True)
    return trial_networks, final_networks


def _choose_component_count(curves: Array, options: _Options) -> int:
    if options.component_count is not None:
        return options.component_count
    is_two_step = options.variant in TWO_STEP_VARIANTS
    max_count = MAX_TWO_STEP_COMPONENTS if is_two_step else MAX_DEFAULT_COMPONENTS
    row_count, frame_count = curves.shape
    # Few runs still determine the leading components of low-rank curves.
    max_count_for_rows = max(
        row_count // MIN_ROWS_PER_COMPONENT, min(row_count // 2, MAX_DIRECT_RANK)
    )
    return min(max_count, max_count_for_rows, frame_count)


def _choose_latent_count(x: Array) -> int:
    # At least two rows for each of the (latents + 1)(latents + 2) / 2 quadratic terms.
    max_count_for_rows = int(np.sqrt(len(x) + 0.25) - 1.5)
    varying_input_count = int(x.any(axis=0).sum())
    return min(MAX_LATENTS, max_count_for_rows, MAX_LATENTS_PER_INPUT * varying_input_count + 1)


def _choose_two_step_degree(predictor_count: int, row_count: int, method: Method) -> int:
    """Choose at most a cubic, since higher powers extrapolate badly to the inputs' tails."""
    max_term_count = method.max_auto_terms
    if method.has_flat_prior:
        max_term_count = min(max_term_count, row_count // 2)
    for degree in (3, 2):
        if comb(predictor_count + degree, degree) <= max_term_count:
            return degree
    return 1


def _encode_degree(degree: Degree) -> str | int:
    """Convert a NumPy integer, which JSON cannot store."""
    return degree if isinstance(degree, str) else int(degree)


def _compute_truncation_modes(errors: Array) -> Array:
    """Compute principal modes of `errors` (row, time), scaled to their variance at each frame."""
    axes = compute_principal_axes(errors, min(TRUNCATION_MODE_COUNT, *errors.shape))
    modes = np.linalg.norm(errors @ axes.T, axis=0)[:, None] * axes
    frame_norms = np.linalg.norm(modes, axis=0)
    return modes * np.sqrt((errors**2).mean(axis=0)) / np.where(frame_norms > 0, frame_norms, 1)


def _warn_if_unexplained(unexplained_fraction: float) -> None:
    if unexplained_fraction > 1 - MIN_HELD_OUT_R2:
        warn(LOW_EXPLAINED_VARIANCE.create(unexplained_fraction=float(unexplained_fraction)))
