"""Learn a vessel from its runs."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from os import PathLike
from typing import Any

import numpy as np
import xarray as xr

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.parallel import limit_blas_threads, show_progress
from bayes_cardio._utils.random_streams import Stream, create_rng
from bayes_cardio.errors import BayesCardioError, format_list, require, warn
from bayes_cardio.findings import add_finding
from bayes_cardio.flow.reading import parse_notes, read
from bayes_cardio.flow.vessel.equations import (
    MIN_RIDGE,
    GeneralisedAlpha,
    Regression,
    Samples,
    Scheme,
    Smooth,
    compute_autocorrelation_time,
    compute_rms,
    downweight_common_mode,
)
from bayes_cardio.flow.vessel.model import Vessel
from bayes_cardio.flow.vessel.runs import (
    Inlets,
    Runs,
    check_mass_balance,
    estimate_compliance,
    join_runs,
    parse_inlet_names,
)
from bayes_cardio.flow.vessel.structure import (
    REFIT_COUNT,
    BranchBasis,
    Ensemble,
    Structure,
    generate_bootstrap_refits,
    learn_structure,
)
from bayes_cardio.flow.vessel.tree import MAX_SMALL_TREE_ENDS, build_branch_regression, search_tree
from bayes_cardio.flow.vessel.validation import FOLD_COUNT, cross_validate_drops
from bayes_cardio.io.files import FilePath
from bayes_cardio.surrogates import fitting
from bayes_cardio.surrogates.linear import Method
from bayes_cardio.surrogates.methods import resolve_method
from bayes_cardio.surrogates.noise import IndependentNoise
from bayes_cardio.surrogates.noise.autoregressive import AR1Noise
from bayes_cardio.surrogates.result import Fit

NOISE_MODELS = (AR1Noise.name, IndependentNoise.name)  # in order of preference

# Detection of the time scheme. These and the constants below are heuristics that were not fitted.
MIN_SCHEME_MISFIT_RATIO = 25.0  # by which a scheme must improve on a more probable one
SPECTRAL_RADII = (np.arange(19) / 20).tolist()  # up to 0.9; an undamped solver would ring forever
MAX_SCHEME_SAMPLES = 200
MIN_SOLVER_STEPS = 100  # per cycle of a 3D solver

# The ensemble.
MIN_DRAWS = 64
MAX_DRAWS = 1000
MAX_PROJECTION_COST = 2 * 10**9  # draws that are made passive, times the cube of the term count
MAX_RESIDUAL_INFLATION = 3.0
AUTOCORRELATION_TIME_PER_INFLATION = 3  # samples of autocorrelation time per unit of that limit
FLOW_NOISE_FACTOR = 2.0  # some outlets' flows are noisier than the average

type Run = xr.Dataset | FilePath


def condense(
    runs: Run | Iterable[Run],
    method: str | Method = "rvm",
    *,
    inlet: Inlets = None,
    time_step: float | None = None,
    noise: str = "auto",
    seed: int = 0,
    progress: bool | None = None,
) -> Vessel:
    """Learn a vessel, separately from its outlets, so that it can run under new conditions.

    This warns if the vessel fails to predict the pressure drops that were held out.

    Args:
        runs: One run or a list of them, in one set of units: Datasets from `read`, or paths, with
            a pressure file followed by its flow file. Runs under different outlet conditions
            determine the vessel best.
        method: As for `fit`: "rvm", "ols", "nuts", or an options object.
        inlet: The inlet's face, or a list of several. By default those through which flow enters.
        time_step: The time between saved steps, for runs that have no times or only step numbers.
            Where the save interval changes, it is the shortest. Without times or `time_step`, the
            vessel accepts only the inflow waveform of its runs, whose period then gives the step.
        noise: "ar1" correlates the errors within each outlet of each run, and "independent" does
            not. "auto" selects "ar1" for runs in a solver's scheme, unless that raises the
            held-out error by over 10%.
        seed: The seed of the fit and of the bootstrap refits.
        progress: As for `fit`.

    Returns:
        The vessel, in the runs' units.
    """
    datasets = read_runs(runs, inlet=inlet)
    joined_runs = join_runs(datasets, inlet, time_step)
    _report_reader_notes(datasets)
    options = resolve_method(method)
    require(
        noise in ("auto", *NOISE_MODELS),
        f"A vessel's noise must be one of 'auto', {format_list(NOISE_MODELS)}, not {noise!r}.",
    )
    compliance = estimate_compliance(joined_runs)
    check_mass_balance(joined_runs, compliance)

    with (
        limit_blas_threads(),
        show_progress("Finding branches", FOLD_COUNT + 1, progress) as advance_progress,
    ):
        schemes = tuple(
            _detect_scheme(joined_runs, run_index, compliance, dataset.attrs.get("solver"))
            for run_index, dataset in enumerate(datasets)
        )
        samples = joined_runs.build_samples(schemes, compliance)
        structure = learn_structure(samples, joined_runs.has_inlet_pressure)
        advance_progress(1)
        noise_models = _list_noise_models(noise, schemes)
        validation = cross_validate_drops(joined_runs, samples, noise_models, advance_progress)

    basis = BranchBasis.from_structure(structure, samples, joined_runs.ends)
    drop = structure.downweight_drops(samples.drop)
    x, y, groups = basis.build_training_data(drop, samples.run_index)
    noise = validation.attrs["noise"]
    fit = fitting.fit(
        x, y, options, basis=basis, groups=groups, noise=noise, seed=seed, progress=progress
    )

    with (
        limit_blas_threads(),
        show_progress("Bootstrap refits", REFIT_COUNT, progress) as advance_progress,
    ):
        ensemble = _build_ensemble(
            joined_runs, compliance, samples, structure, fit, validation, advance_progress
        )
    vessel = Vessel(joined_runs, schemes, compliance, structure, ensemble, fit, validation)
    vessel._warn_if_unreliable()
    return vessel


def read_runs(
    runs: Run | Iterable[Run], model: FilePath | None = None, inlet: Inlets = None
) -> list[xr.Dataset]:
    """Read the argument `runs` of `condense` as Datasets.

    A file that is not a whole run is read as pressures, with the next file as its flows. `model`
    is as for `read`.
    """
    if isinstance(runs, xr.Dataset | str | PathLike) or not isinstance(runs, Iterable):
        runs = [runs]
    inlet_names = parse_inlet_names(inlet)
    queue: deque[Any] = deque(runs)  # runs, or nested lists of them
    datasets = []
    while queue:
        run = queue.popleft()
        if isinstance(run, tuple | list):
            datasets += read_runs(run, model, inlet)
        elif isinstance(run, str | PathLike):
            datasets.append(_read_run_files(run, queue, model, inlet_names))
        else:
            datasets.append(run)
    return datasets


def _read_run_files(
    path: FilePath, queue: deque[Any], model: FilePath | None, inlet_names: list[str]
) -> xr.Dataset:
    """Read `path` alone, or else with the flow file that it takes from the front of `queue`."""
    try:
        return read(path, model=model, inlets=inlet_names)
    except BayesCardioError as single_error:
        if not (queue and isinstance(queue[0], str | PathLike)):
            raise
        try:
            return read(path, queue.popleft(), model=model, inlets=inlet_names)
        except BayesCardioError as pair_error:
            raise BayesCardioError(
                f"As a whole run: {single_error}\nAs pressures, with the next file: {pair_error}"
            ) from pair_error


def _report_reader_notes(datasets: Sequence[xr.Dataset]) -> None:
    """Report each face that the reader omitted, and each sign that it changed."""
    for dataset in datasets:
        for note in parse_notes(dataset):
            values = {**note.values, "source": dataset.attrs.get("source", "A run")}
            finding = replace(note, values=values, template="{source}: " + note.template)
            if finding.severity:
                warn(finding)
            else:
                add_finding(finding)


def _detect_scheme(runs: Runs, run_index: int, compliance: Array, solver: str | None) -> Scheme:
    """Return a solver's scheme if the run satisfies it almost exactly, and otherwise `Smooth`.

    In a 3D run the vessel's model error hides the scheme's. There the file format decides:
    svSolver's own files hold every step.
    """
    step_scheme = GeneralisedAlpha()
    stage_scheme = GeneralisedAlpha(has_stage_pressure=True)
    is_svsolver = solver == "svSolver" and runs.count_cycle_steps(run_index) >= MIN_SOLVER_STEPS
    common_weight = float(runs.has_inlet_pressure)

    def build_samples(scheme: Scheme) -> Samples:
        return runs.build_run_samples(run_index, scheme, compliance).thin_to(MAX_SCHEME_SAMPLES)

    pilot_samples = build_samples(stage_scheme if is_svsolver else step_scheme)
    tree = search_tree(pilot_samples, common_weight, len(runs.ends) <= MAX_SMALL_TREE_ENDS)

    @cache
    def compute_scheme_misfit(scheme: Scheme) -> float:
        samples = build_samples(scheme)
        regression = build_branch_regression(tree.incidence, samples, common_weight, MIN_RIDGE)
        drop = downweight_common_mode(samples.drop, common_weight)
        # An unconstrained fit costs only one factorisation.
        return regression.compute_unconstrained_misfit(drop) / len(samples)

    default_radius_scheme = min(step_scheme, stage_scheme, key=compute_scheme_misfit)
    best_radius_scheme = min(
        (replace(default_radius_scheme, spectral_radius=radius) for radius in SPECTRAL_RADII),
        key=compute_scheme_misfit,
    )
    selected: Scheme = stage_scheme if is_svsolver else Smooth()
    for candidate in (Smooth(), default_radius_scheme, best_radius_scheme):
        misfit = compute_scheme_misfit(candidate)
        if MIN_SCHEME_MISFIT_RATIO * misfit < compute_scheme_misfit(selected):
            selected = candidate
    return selected


def _list_noise_models(noise: str, schemes: Sequence[Scheme]) -> Sequence[str]:
    """List the noise models to try."""
    if noise != "auto":
        return [noise]
    # Unless the runs satisfy a solver's equations, the residual is mostly model error.
    return [IndependentNoise.name] if Smooth() in schemes else NOISE_MODELS


def _build_ensemble(
    runs: Runs,
    compliance: Array,
    samples: Samples,
    structure: Structure,
    fit: Fit,
    validation: xr.Dataset,
    advance_progress: Callable[[float], None],
) -> Ensemble:
    regression = structure.build_regression(samples)
    weighted_regression = regression.downweight_loadings(structure.common_weight)
    estimate = weighted_regression.make_passive(fit.posteriors[0].mean)
    draws = _draw_passive_coefficients(fit, weighted_regression)

    residual = samples.drop - regression.predict(estimate)
    source_features = structure.source_basis.compute_features(samples)
    correction = structure.fit_correction(source_features, residual)
    residual = residual - source_features @ correction
    residual = downweight_common_mode(residual, runs.has_inlet_pressure)

    # Errors in the flows that do not show in the residual cannot have biased the fit.
    rms_drop = compute_rms(structure.downweight_drops(samples.drop)) or 1.0
    relative_residual = compute_rms(structure.downweight_drops(residual)) / rms_drop
    flow_noise = FLOW_NOISE_FACTOR * min(runs.estimate_flow_noise(compliance), relative_residual)
    residual *= _compute_residual_inflation(residual, validation.attrs["rmse"])

    source_drop = source_features @ (structure.extract_source_weights(estimate) + correction)
    branch_samples = replace(samples, drop=samples.drop - source_drop)
    rng = create_rng(fit.seed, Stream.VESSEL_REFITS)
    refits = generate_bootstrap_refits(branch_samples, residual, flow_noise, structure, rng)
    refit_children = []
    refit_elements = []
    for tree, elements in refits:
        refit_children.append(tree.children)
        refit_elements.append(elements)
        advance_progress(1)
    return Ensemble(
        estimate=estimate,
        correction=correction,
        draws=draws,
        refit_children=np.stack(refit_children),
        refit_elements=np.stack(refit_elements),
        residual=residual,
    )


def _draw_passive_coefficients(fit: Fit, regression: Regression) -> Array:
    """Thin the posterior draws, and make each passive. Returns (chain, draw, term)."""
    draws = fit.draws()["coefficient"].values[:, :, 0]
    chain_count, draws_per_chain, term_count = draws.shape
    target_count = np.clip(MAX_PROJECTION_COST // term_count**3, MIN_DRAWS, MAX_DRAWS)
    stride = max(1, chain_count * draws_per_chain // target_count)
    return np.apply_along_axis(regression.make_passive, -1, draws[:, ::stride])


def _compute_residual_inflation(residual: Array, held_out_rmse: float) -> float:
    """Return the factor that scales `residual` towards the held-out error.

    Residuals understate an autocorrelated error. The factor is limited because a fold may fail
    only for lack of a similar run.
    """
    limit = compute_autocorrelation_time(residual) / AUTOCORRELATION_TIME_PER_INFLATION
    max_inflation = np.clip(limit, 1.0, MAX_RESIDUAL_INFLATION)
    return np.clip(held_out_rmse / (compute_rms(residual) or 1.0), 1.0, max_inflation)
