"""The steps of ``method="auto"`` and ``method="gp"``, when no finite basis is specified.

They find the mode of each GP's hyperparameters, select the noise model, weight the RVM, draw the
hyperparameters, and cross-validate the intervals.

The GP's prior expects many small terms. The RVM predicts better where a few large ones make up the
function, and where the rows are too many for the GP. Its weight comes from stacking their held-out
errors (Breiman 1996).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.parallel import limit_blas_threads, map_threads, show_progress
from bayes_cardio._utils.random_streams import Stream, create_rng
from bayes_cardio.core.predictive import Normal
from bayes_cardio.errors import format_list, require, warn
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.surrogates import diagnostics, outliers, tuning
from bayes_cardio.surrogates.basis.aliasing import remove_undetermined_terms
from bayes_cardio.surrogates.basis.legendre import Legendre
from bayes_cardio.surrogates.bounds import FRACTION, UNBOUNDED, Bounds, infer_bounds, is_binary
from bayes_cardio.surrogates.ensemble import (
    Ensemble,
    OutputSurrogate,
    ProjectedPosteriors,
    RVMMember,
    select_leading_terms,
)
from bayes_cardio.surrogates.gp.features import FeatureSpace
from bayes_cardio.surrogates.gp.inference import draw_exactly
from bayes_cardio.surrogates.gp.kernel import MAX_DEGREE
from bayes_cardio.surrogates.gp.method import GP
from bayes_cardio.surrogates.gp.predictive import Limits
from bayes_cardio.surrogates.linear import Method
from bayes_cardio.surrogates.linear.compression import ROUNDING_TOLERANCE
from bayes_cardio.surrogates.linear.rvm import RVM
from bayes_cardio.surrogates.methods import get_finite_basis_method, uses_transforms
from bayes_cardio.surrogates.noise import IndependentNoise
from bayes_cardio.surrogates.noise.weighted import StudentNoise, select_noise_model
from bayes_cardio.surrogates.preparation import (
    choose_basis,
    choose_degree,
    choose_noise,
    fit_on_basis,
)
from bayes_cardio.surrogates.result import EnsembleFit, Fit
from bayes_cardio.surrogates.splits import create_selection_masks
from bayes_cardio.surrogates.training import TrainingData
from bayes_cardio.surrogates.tuning import TunedProcess, get_distinct_rows

# These constants are heuristics. They were set while the method was developed on `TUNED` and
# `ALSO_TUNED` of benchmarks/functions.py. docs/mathematics.md describes their use.

# When the GP applies.
MIN_DESIGN_POINTS = 3
MAX_INPUTS = 1000

# The noise model is selected on the outputs whose noise exceeds both thresholds.
MIN_NOISE_FRACTION = 0.5  # of the held-out predictive variance
MIN_NOISY_ERROR = 1e-3  # the standardised held-out RMSE
MAX_LOG_ERROR_GROWTH = 0.05  # by which another noise model may raise the log held-out RMSE

MIN_CLUSTERING_Z_SCORE = 3  # of the rank correlation between neighbouring rows' squared errors

THRESHOLD_BOUNDS = 0.05, 0.95  # so that each value of a 0/1 output is on its own side

# Why the GP over all terms, or the ensemble, cannot be fitted.
FALLBACK_REASONS = {
    "constant_outputs": "no output varies",
    "autocorrelated_noise": "the errors are autocorrelated",
    "too_few_design_points": f"there are fewer than {MIN_DESIGN_POINTS} distinct design points",
    "grid_design": "every input has few levels, as on a grid",
    "aliased_terms": "the design aliases some terms",
    "too_many_inputs": f"there are more than {MAX_INPUTS:,} inputs",
    "too_many_rows": f"there are more than {tuning.MAX_KERNEL_ROWS:,} rows",
}
RVM_FALLBACK = FindingType(
    "rvm_fallback", Severity.INFO, "Only the RVM was fitted, because {explanation}."
)
FINITE_BASIS_FALLBACK = FindingType(
    "finite_basis_fallback", Severity.INFO, "The GP has a finite basis, because {explanation}."
)
RVM_WEIGHT = FindingType(
    "rvm_weight", Severity.INFO, "By held-out error, the RVM joins the GP for {outputs}."
)
INTERVALS_WIDENED = FindingType(
    "intervals_widened",
    Severity.INFO,
    "Cross-validated errors exceed those that the GP expects, so its intervals are widened for "
    "{outputs}.",
)
NOISE_MODEL = FindingType("noise_model", Severity.INFO, "The noise model is {label}.")
LOG_TRANSFORM = FindingType(
    "log_transform", Severity.INFO, "Outputs fitted on a nearly logarithmic scale: {outputs}."
)
BOUNDS_INFERRED = FindingType(
    "bounds_inferred",
    Severity.INFO,
    "Predictions keep to the bounds that the runs respect: {outputs}. See output_bounds.",
)
BINARY_OUTPUTS = FindingType(
    "binary_outputs",
    Severity.INFO,
    "The estimate is the probability of 1 for these outputs, which are 0 or 1: {outputs}.",
)
GP_SUBSAMPLED = FindingType(
    "gp_subsampled",
    Severity.INFO,
    "The GP uses {row_count:,} of the rows, and the RVM all of them.",
)
SHARED_HYPERPARAMETERS = FindingType(
    "shared_hyperparameters",
    Severity.INFO,
    "Similar outputs share the hyperparameters of {gp_count} GPs.",
)

MAX_SCORED_ROWS = 1000  # of one fold; a heuristic that was not fitted
MIN_STACKING_ROWS = 10  # two in each fold
MIN_WEIGHTING_ROWS = 20  # with fewer, a standard error is too uncertain for a partial weight
MIN_MEMBER_WEIGHT = 0.01  # a member with less is dropped
MIN_Z_SCORE = special.ndtri(0.95)  # of the RVM's weight: a one-sided test at the conventional level


@dataclass(frozen=True)
class Trainer:
    """Fits the GP over all terms, with the RVM for `Auto`, or falls back to a finite basis.

    Attributes:
        linear_basis: The polynomials of degree 1.
        method: `GP` or `Auto`.
        bounds: The declared bounds, by output name.
        selects_noise: Whether to select the noise model, or to keep that of the training data.
        seed: The seed of the fit's draws.
        progress: Whether NUTS shows a progress bar; None decides by the terminal.
    """

    linear_basis: Legendre
    method: Method
    bounds: Mapping[str, Bounds]
    selects_noise: bool
    seed: int
    progress: bool | None

    def fit(self, training: TrainingData) -> Fit:
        """Fit `training`, and record each choice as a finding."""
        if reason := self._get_fallback_reason(training):
            return self._fit_finite_basis(training, reason)
        with limit_blas_threads():
            processes = self._find_modes(training)
            if self.selects_noise:
                training, processes = _select_noise(training, processes)
            stacked: dict[int, Stacked] = {}
            if not isinstance(self.method, GP):
                processes, stacked = self._add_rvm(training, processes)
            fit = self._create_fit(training, self._draw_hyperparameters(processes), stacked)
        if not fit.converged:
            warn(self.method.assess_convergence(fit.diagnostics))
        return replace(
            fit, findings=(*self._describe_ensemble(training, fit), _describe_noise(training))
        )

    def find_outliers(self, training: TrainingData, fit: Fit) -> list[Finding]:
        """Describe the suspicious values of `training`, given the result of `fit`."""
        if not isinstance(fit, EnsembleFit):
            return outliers.find_expansion_outliers(training, fit.basis, fit.posteriors)

        def fit_modes(valid: TrainingData) -> Fit:
            if reason := self._get_fallback_reason(valid):
                return self._fit_finite_basis(valid, reason)
            return self._create_fit(valid, self._find_modes(valid), {}, is_final=False)

        with limit_blas_threads():
            residuals = [_compute_residuals(fit, output) for output in training.varying_outputs]
            return outliers.find_outliers(training, fit.basis, np.transpose(residuals), fit_modes)

    def _get_fallback_reason(self, training: TrainingData) -> str | None:
        """Return a key of `FALLBACK_REASONS` if the kernel over all terms does not apply."""
        levels = training.levels
        if not len(training.varying_outputs):
            return "constant_outputs"
        if training.noise.is_temporal:
            return "autocorrelated_noise"
        if levels.design_point_count < MIN_DESIGN_POINTS:
            return "too_few_design_points"
        if len(self.linear_basis.names) > MAX_INPUTS:
            return "too_many_inputs"
        if isinstance(self.method, GP):
            is_large = len(training.x) > tuning.MAX_KERNEL_ROWS
            return "too_many_rows" if is_large and not self.method.is_exact else None

        # On these designs, held-out rows reveal nothing of the error between the levels.
        is_continuous = ~self.linear_basis.is_discrete & (levels.counts > 1)
        if (levels.is_gridded & (levels.counts <= MAX_DEGREE))[is_continuous].all():
            return "grid_design"
        has_grid = levels.is_gridded[is_continuous].any()
        if has_grid and diagnostics.list_aliased_terms(self.linear_basis, 2):
            return "aliased_terms"
        return None

    def _fit_finite_basis(self, training: TrainingData, reason: str) -> Fit:
        method = get_finite_basis_method(self.method) if self.method.is_exact else self.method
        basis = choose_basis(training, self.linear_basis, method)
        finding_type = FINITE_BASIS_FALLBACK if isinstance(self.method, GP) else RVM_FALLBACK
        findings = [finding_type.create(reason=reason, explanation=FALLBACK_REASONS[reason])]
        if not isinstance(self.method, GP):
            if self.selects_noise and not training.has_identical_replicates:
                training = replace(training, noise=choose_noise(training, basis))
            findings.append(_describe_noise(training))
        fit = fit_on_basis(training, basis, method, self.seed, self.progress)
        columns = zip(training.y.names, training.y.values.T, strict=True)
        bounds = {name: FRACTION for name, y in columns if is_binary(y)} | dict(self.bounds)
        return replace(fit, findings=(*findings, *fit.findings), output_bounds=bounds)

    def _find_modes(self, training: TrainingData) -> list[TunedProcess]:
        if self.method.is_exact:
            row_count = len(tuning.get_distinct_rows(training))
            require(
                row_count <= tuning.MAX_TUNING_ROWS,
                f'GP(inference="nuts") accepts at most {tuning.MAX_TUNING_ROWS} rows; got '
                f"{row_count:,}. Check the default against it on a subset of the rows.",
            )
        create_process = partial(
            TunedProcess.from_assignment,
            training,
            space=FeatureSpace(self.linear_basis, training.x.values),
            bounds=[self.bounds.get(name) for name in training.y.names],
            uses_transforms=uses_transforms(self.method),
        )
        return _map_processes(create_process, tuning.assign_outputs(training, self.method.is_exact))

    def _add_rvm(
        self, training: TrainingData, processes: list[TunedProcess]
    ) -> tuple[list[TunedProcess], dict[int, Stacked]]:
        """Weight the RVM. The processes that it joins keep the power of its scale."""
        fixed_processes = _map_processes(TunedProcess.fix_power, processes)
        stacked = stack_rvm(
            training, self.linear_basis, _list_surrogates(fixed_processes), self.seed
        )
        selected = [
            fixed if stacked.keys() & fixed.surrogates.keys() else free
            for fixed, free in zip(fixed_processes, processes, strict=True)
        ]
        return selected, stacked

    def _draw_hyperparameters(self, processes: list[TunedProcess]) -> list[TunedProcess]:
        # Every process has the same stream, so that no output's fit depends on the other outputs.
        create_stream = partial(create_rng, self.seed, 0, Stream.SAMPLER)
        if not (isinstance(self.method, GP) and self.method.is_exact):
            return _map_processes(
                lambda item: item.add_approximate_draws(create_stream()), processes
            )
        sampled = []
        with show_progress("NUTS", len(processes), self.progress) as advance:
            for process in processes:
                chains = draw_exactly(process.mode, self.method, create_stream(), lambda _: None)
                sampled.append(process.add_exact_draws(chains))
                advance(1)
        return sampled

    def _create_fit(
        self,
        training: TrainingData,
        processes: list[TunedProcess],
        stacked: Mapping[int, Stacked],
        is_final: bool = True,
    ) -> EnsembleFit:
        """Assemble the fit. Only a final one has its intervals cross-validated."""

        def complete_outputs(process: TunedProcess) -> dict[int, OutputSurrogate]:
            factors = process.infer_sd_factors() if is_final else {}
            return {
                output: _complete_surrogate(
                    surrogate, stacked.get(output), factors.get(output, 1.0), training.scale[output]
                )
                for output, surrogate in process.surrogates.items()
            }

        surrogates = _merge_outputs(_map_processes(complete_outputs, processes))
        bounds = {}
        for output in training.varying_outputs:
            surrogate = surrogates[output]
            inferred = infer_bounds(surrogate.y, surrogate.create_held_out_predictive())
            if inferred != UNBOUNDED:
                bounds[training.y.names[output]] = inferred
        ensemble = Ensemble(tuple(surrogates))
        basis = select_leading_terms(self.linear_basis)
        return EnsembleFit(
            options=self.method,
            basis=basis,
            **training.to_fit_fields(),
            noise=training.noise.stack_outputs([surrogate.noise for surrogate in surrogates]),
            posteriors=ProjectedPosteriors(ensemble, basis, self.seed),
            seed=self.seed,
            output_bounds=bounds | dict(self.bounds),
            ensemble=ensemble,
        )

    def _describe_ensemble(self, training: TrainingData, fit: EnsembleFit) -> list[Finding]:
        surrogates = dict(zip(fit.outputs, fit.ensemble.surrogates, strict=True))
        binary_names = [name for name, surrogate in surrogates.items() if surrogate.is_binary]
        descriptions = {
            RVM_WEIGHT: [
                f"{name} ({surrogate.rvm.weight:.0%} of the weight)"
                for name, surrogate in surrogates.items()
                if surrogate.rvm
            ],
            INTERVALS_WIDENED: [
                f"{name} (by {surrogate.sd_factor - 1:.0%})"
                for name, surrogate in surrogates.items()
                if round(surrogate.sd_factor, 2) > 1 and surrogate.gp_weight
            ],
            LOG_TRANSFORM: np.array(fit.outputs)[fit.log_signs != 0].tolist(),
            BINARY_OUTPUTS: binary_names,
            BOUNDS_INFERRED: [
                f"{name} from {low:g} to {high:g}"
                for name, (low, high) in fit.output_bounds.items()
                if name not in self.bounds and name not in binary_names
            ],
        }
        findings = [
            finding_type.create(outputs=format_list(items, format_item=str))
            for finding_type, items in descriptions.items()
            if items
        ]
        row_count = max(len(surrogate.rows) for surrogate in surrogates.values())
        if (
            row_count < training.value_counts.max()
            and row_count < training.levels.design_point_count
        ):
            findings.append(GP_SUBSAMPLED.create(row_count=row_count))
        if tuning.MAX_PROCESSES <= (gp_count := len(fit.ensemble.shared_outputs)) < len(surrogates):
            findings.append(SHARED_HYPERPARAMETERS.create(gp_count=gp_count))
        return findings


def _map_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    return map_threads([partial(function, item) for item in items])


def _merge_outputs(parts: Sequence[Mapping[int, OutputSurrogate]]) -> list[OutputSurrogate]:
    by_output = {output: surrogate for part in parts for output, surrogate in part.items()}
    return [by_output[output] for output in sorted(by_output)]


def _list_surrogates(processes: Sequence[TunedProcess]) -> list[OutputSurrogate]:
    return _merge_outputs([process.surrogates for process in processes])


def _complete_surrogate(
    surrogate: OutputSurrogate, stacked: Stacked | None, sd_factor: float, output_sd: float
) -> OutputSurrogate:
    """Add the RVM, and what follows from the held-out errors."""
    z = surrogate.standardised
    mixed = surrogate.mixed_processes
    # The mode was fitted to the held-out rows too, so its own errors would be too small.
    held_out = surrogate.mixed_held_out
    errors = np.array([item.errors[:, 0] for item in held_out])
    error = _compute_median_rms(errors)
    if stacked:  # an accurate RVM may extrapolate further than the GP could
        error = min(error, stacked.rmse / output_sd)
    limits = Limits.from_values(z, error, surrogate.transform)
    predictions = limits.clip_values(z[mixed] - errors, mixed, np.zeros(1))
    transform = surrogate.transform.select_processes(mixed)
    rmse = sd_factor * _compute_median_rms(surrogate.y - transform.invert(predictions))
    if stacked:
        surrogate = replace(surrogate, rvm=stacked.rvm)
        rmse = stacked.rmse
    if is_binary(surrogate.y):
        noise_variances = [[process.noise_variance] for process in surrogate.processes[mixed]]
        sds = np.sqrt(np.add([item.variance for item in held_out], noise_variances))
        predictive = Normal(transform.invert(predictions), transform.scale * sds)
        surrogate = replace(surrogate, threshold=_find_threshold(predictive, surrogate.y.mean()))
    relative_error = rmse / (output_sd or np.inf)
    return replace(surrogate, limits=limits, sd_factor=sd_factor, relative_error=relative_error)


def _compute_median_rms(errors: Array) -> float:
    """Return the RMS of `errors`, (process, row), over the rows: the median over the processes."""
    return float(np.sqrt(np.median(np.square(errors).mean(axis=1))))


def _find_threshold(held_out: Normal, frequency: float) -> float:
    """Find the value that the `held_out` predictions of a 0/1 output exceed with this frequency."""
    from scipy.optimize import minimize_scalar

    def compute_mismatch(threshold: Any) -> float:
        return abs(1 - held_out.cdf(threshold).mean() - frequency)

    return float(minimize_scalar(compute_mismatch, bounds=THRESHOLD_BOUNDS).x)


def _compute_residuals(fit: EnsembleFit, output: int) -> Array:
    """Return the GP's held-out errors at its rows, and the residuals at the others."""
    surrogate = fit.ensemble.surrogates[output]
    estimates = np.empty(len(fit.x))
    estimates[surrogate.rows] = surrogate.create_held_out_predictive().mean
    if len(others := np.setdiff1d(np.arange(len(fit.x)), surrogate.rows)):
        estimates[others] = fit.estimate(fit.x[others], output)
    return fit.y[:, output] - estimates


def _select_noise(
    training: TrainingData, processes: list[TunedProcess]
) -> tuple[TrainingData, list[TunedProcess]]:
    """Refit with the noise model that the held-out errors favour, if it then predicts better."""
    surrogates = [process.representative for process in processes]
    _map_processes(lambda surrogate: surrogate.held_out, surrogates)
    rows = np.unique(np.concatenate([surrogate.rows for surrogate in surrogates]))
    squares = np.ones((len(surrogates), len(rows)))  # a missing value favours no model
    is_noisy = np.zeros(len(surrogates), dtype=bool)
    for index, surrogate in enumerate(surrogates):
        errors = surrogate.held_out.errors
        noise_variance = surrogate.processes[0].noise_variance
        variance = surrogate.held_out_variance
        squares[index, rows.searchsorted(surrogate.rows)] = errors[:, 0] ** 2 / variance
        is_mostly_noise = np.median(noise_variance / variance) > MIN_NOISE_FRACTION
        is_noisy[index] = is_mostly_noise and errors.std() > MIN_NOISY_ERROR
        is_noisy[index] &= not is_binary(surrogate.y)
    noise_class = select_noise_model(training.covariates[rows], squares[is_noisy], is_noisy.mean())
    if noise_class is IndependentNoise:
        return training, processes
    if noise_class is StudentNoise and any(
        map(_has_clustered_errors, compress(surrogates, is_noisy))
    ):
        return training, processes

    candidates = _map_processes(lambda process: process.fit_noise(noise_class), processes)
    log_score_gain, log_error_growth = np.transpose(
        [
            _score_held_out(candidate.representative) - _score_held_out(surrogate)
            for candidate, surrogate in zip(candidates, surrogates, strict=True)
        ]
    )
    if log_score_gain.mean() > 0 and log_error_growth[is_noisy].mean() < MAX_LOG_ERROR_GROWTH:
        return replace(training, noise=noise_class), candidates
    return training, processes


def _has_clustered_errors(surrogate: OutputSurrogate) -> bool:
    """Return whether large errors are neighbours. They then mark a jump or a peak, not outliers."""
    from scipy.spatial import KDTree

    process = surrogate.processes[0]
    kernel = process.kernel
    relevance = np.sqrt(kernel.variances.sum(axis=1) + kernel.rough_variances)
    points = process.space.encode_rows(process.x).positions.T * relevance
    ranks = abs(surrogate.held_out.errors[:, 0]).argsort().argsort()
    first, second = ranks[KDTree(points).query(points, 2)[1].T]
    correlation = np.mean((first - ranks.mean()) * (second - ranks.mean())) / ranks.var()
    return bool(correlation * np.sqrt(len(ranks) / 2) > MIN_CLUSTERING_Z_SCORE)  # pairs recur


def _score_held_out(surrogate: OutputSurrogate) -> Array:
    """Return the mean log predictive density of the held-out values, and the log of their RMSE."""
    predictive = surrogate.create_held_out_predictive()
    log_rmse = np.log(np.square(surrogate.y - predictive.mean).mean()) / 2
    return np.array([predictive.log_density(surrogate.y).mean(), log_rmse])


def _describe_noise(training: TrainingData) -> Finding:
    return NOISE_MODEL.create(noise=training.noise.name, label=training.noise.label)


class Stacked(NamedTuple):
    """One output's RVM, and the ensemble's held-out RMSE in the user's units."""

    rvm: RVMMember
    rmse: float


def stack_rvm(
    training: TrainingData, linear_basis: Legendre, surrogates: Sequence[OutputSurrogate], seed: int
) -> dict[int, Stacked]:
    """Fit the RVM on the scale of each of `surrogates`, and weight it.

    Returns:
        The outputs that give it weight, by index.
    """
    if training.levels.design_point_count < MIN_STACKING_ROWS:
        return {}
    transforms = [surrogate.transform.select_processes(0) for surrogate in surrogates]
    y = training.y.values
    z = np.column_stack([item.apply(values) for item, values in zip(transforms, y.T, strict=True)])
    z[:, np.setdiff1d(np.arange(y.shape[1]), training.varying_outputs)] = 0
    data = TrainingData.from_rows(
        training.x, replace(training.y, values=z), training.groups, training.noise.name
    )
    basis = choose_degree(data, linear_basis, RVM()).basis
    rows, rvm_errors = _cross_validate_rvm(data, basis)

    weighted = {}
    for output in training.varying_outputs.tolist():
        if is_binary(y[:, output]):  # its probability is calibrated on the GP alone
            continue
        is_scored = ~np.isnan(rvm_errors[:, output])
        scored = rows[is_scored]
        gp_errors = _cross_validate_gp(surrogates[output], training.x.values, z[:, output], scored)
        slope = transforms[output].compute_slope(y[scored, output])
        errors = slope * np.array([gp_errors, rvm_errors[is_scored, output]])
        if weight := compute_rvm_weight(*errors / training.scale[output]):
            weighted[output] = weight, np.sqrt(np.mean(([1 - weight, weight] @ errors) ** 2))
    if not weighted:
        return {}
    fit = fit_on_basis(data, basis, RVM(), seed)
    return {
        output: Stacked(RVMMember(fit, output, weight), rmse)
        for output, (weight, rmse) in weighted.items()
    }


def compute_rvm_weight(gp_errors: Array, rvm_errors: Array) -> float:
    """Return the weight that minimises the squared error, if the held-out errors support one."""
    differences = gp_errors - rvm_errors
    norm = differences @ differences + ROUNDING_TOLERANCE**2
    weight = gp_errors @ differences / norm
    residuals = gp_errors - weight * differences
    standard_error = np.linalg.norm(residuals * differences) / norm
    if weight < MIN_Z_SCORE * standard_error or weight < MIN_MEMBER_WEIGHT:
        return 0.0
    if len(differences) < MIN_WEIGHTING_ROWS:
        return float(rvm_errors @ rvm_errors < MIN_MEMBER_WEIGHT * (gp_errors @ gp_errors))
    return 1.0 if weight > 1 - MIN_MEMBER_WEIGHT else float(weight)


def _cross_validate_rvm(training: TrainingData, basis: Legendre) -> tuple[Array, Array]:
    """Return the held-out rows' indices, and the errors there, (row, output); NaN if unknown."""
    distinct_rows = get_distinct_rows(training)
    fold_rows = []
    fold_errors = []
    for is_held_out in create_selection_masks(training, basis):
        rows = distinct_rows[is_held_out[distinct_rows]][:MAX_SCORED_ROWS]
        fold = training.select_rows(~is_held_out)
        fold_basis = remove_undetermined_terms(basis, fold.levels, require_stability=True)
        design = fold_basis.design(training.x.values[rows])
        errors = training.y.values[rows] - training.shift
        posteriors = fold.compute_posteriors(fold_basis, RVM())
        for output, posterior in zip(fold.varying_outputs, posteriors, strict=True):
            errors[:, output] -= training.scale[output] * (design @ posterior.mean)
        fold_rows.append(rows)
        fold_errors.append(errors)
    return np.concatenate(fold_rows), np.vstack(fold_errors)


def _cross_validate_gp(surrogate: OutputSurrogate, x: Array, z: Array, rows: Array) -> Array:
    """Return the GP's held-out errors of `z` at the indices `rows`, of which it may lack some."""
    is_fitted = np.isin(rows, surrogate.rows)
    errors = np.empty(len(rows))
    errors[is_fitted] = surrogate.held_out.errors[surrogate.rows.searchsorted(rows[is_fitted]), 0]
    if len(other_rows := rows[~is_fitted]):
        mean = surrogate.processes[0].predict_mean(x[other_rows], surrogate.standardised[:1].T)
        errors[~is_fitted] = z[other_rows] - mean[:, 0]
    return errors
