"""The default surrogate's posterior: a mixture of GPs for each output, and any RVM.

The first process of an output has the mode of the hyperparameters, and gives the point estimate.
The others have posterior draws of them, and give the intervals and the function draws. An RVM
joins each process as a weighted mean, on the standardised scale that they then all share.

It is no finite polynomial, so its coefficients are those of its projection on the leading terms.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr
from scipy import special

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio._utils.parallel import limit_blas_threads
from bayes_cardio._utils.random_streams import Stream, create_rng
from bayes_cardio.core.labels import assign_labels, create_draws_dataset
from bayes_cardio.core.model import Block, Domain, draw_random_fields
from bayes_cardio.core.predictive import Bernoulli, Normal, Predictive, compute_normal_log_density
from bayes_cardio.distributions.designs import sample_sobol_rows
from bayes_cardio.distributions.marginals import Interval, encode_one_hot
from bayes_cardio.surrogates.basis.legendre import Legendre, Truncation
from bayes_cardio.surrogates.gp.features import FeatureSpace
from bayes_cardio.surrogates.gp.inference import Chains
from bayes_cardio.surrogates.gp.predictive import Limits, Mixture, Transformed
from bayes_cardio.surrogates.gp.process import FunctionDraws, GaussianProcess, HeldOut
from bayes_cardio.surrogates.gp.transforms import Transform, create_link
from bayes_cardio.surrogates.inference_data import encode_fit
from bayes_cardio.surrogates.linear.posterior import ClosedFormPosterior
from bayes_cardio.surrogates.noise import Noise

if TYPE_CHECKING:
    from bayes_cardio.surrogates.result import Fit

# Evaluating a process costs as much as a dozen of its draws, so draws share processes.
DRAWS_PER_PROCESS = 12
MIN_DRAWN_PROCESSES = 3
MIN_PROBABILITY = 1e-12  # of either class; it keeps the log score finite

# These constants are heuristics that were not fitted.
MAX_LEADING_TERMS = 260
MAX_LEADING_DEGREE = 10
MAX_TAILED_DEGREE = 4  # least squares on a sample is ill-conditioned at high degrees with tails
MIN_PROJECTION_ROWS = 2048
PROJECTION_ROWS_PER_TERM = 8
PROJECTION_DRAW_COUNT = 500
MIN_EIGENVALUE_RATIO = 1e-9  # to the largest eigenvalue of the Gram matrix


class RVMMember(NamedTuple):
    """An output of the RVM's fit to the standardised values, and its weight."""

    fit: Fit
    output: int
    weight: float


@dataclass(frozen=True, eq=False)
class OutputSurrogate:
    """The posterior over functions of one output. Similar outputs may share their `processes`.

    Attributes:
        processes: The GP at the mode of its hyperparameters, and then at any draws of them.
        rows: The indices of the processes' rows among the fit's.
        y: The output at those rows, in the user's units.
        transform: The output's transform for each process.
        noise: The output's noise model.
        limits: The limits on the standardised predictions.
        rvm: The other member of the ensemble, if it has any weight.
        sd_factor: The factor on the processes' SDs, which cross-validation infers.
        relative_error: The held-out RMSE over the output's SD.
        threshold: For a 0/1 output, the value of its regression above which it is 1. Else NaN.
        chains: Exact draws of the hyperparameters, of which `processes` has a subset.
    """

    processes: tuple[GaussianProcess, ...]
    rows: Array
    y: Array
    transform: Transform
    noise: Noise
    limits: Limits
    rvm: RVMMember | None = None
    sd_factor: float = 1.0
    relative_error: float = np.nan
    threshold: float = np.nan
    chains: Chains | None = None

    @property
    def gp_weight(self) -> float:
        return 1 - self.rvm.weight if self.rvm else 1.0

    @property
    def is_binary(self) -> bool:
        return not np.isnan(self.threshold)

    @property
    def power(self) -> float:
        """The power of the first process's transform, which is 1 without a link."""
        return float(np.ravel(self.transform.power)[0]) if self.transform.link.bound_count else 1.0

    @property
    def mixed_processes(self) -> slice:
        """The processes that represent the posterior: the draws, or else the mode."""
        return slice(min(len(self.processes) - 1, 1), None)

    @cached_property
    def standardised(self) -> Array:
        """The values that each process fits, (process, row)."""
        return self.transform.apply(self.y)

    @cached_property
    def held_out(self) -> HeldOut:
        """The cross-validation of the first process, in standardised units.

        The hyperparameters were fitted to these rows, so the errors too need the `sd_factor`.
        """
        errors, variance = self.processes[0].predict_held_out(self.standardised[0, :, None])
        return HeldOut(self.sd_factor * errors, self.sd_factor**2 * variance)

    @property
    def held_out_variance(self) -> Array:
        """The variance of each row's `held_out` error, with a typical row's noise, (row,)."""
        return self.held_out.variance + self.sd_factor**2 * self.processes[0].noise_variance

    @cached_property
    def mixed_held_out(self) -> list[HeldOut]:
        """The cross-validation of each of the `mixed_processes`, without the `sd_factor`."""
        mixed = self.mixed_processes
        pairs = zip(self.processes[mixed], self.standardised[mixed], strict=True)
        return [process.predict_held_out(z[:, None]) for process, z in pairs]

    @cached_property
    def noise_sd(self) -> float:
        """The RMS noise SD at the rows in the user's units: the median over the processes."""
        noise_sds = self._compute_noise_sds(self.processes[0].x)
        variances = np.square(noise_sds * self.transform.compute_slope(self.y)).mean(axis=1)
        return float(np.sqrt(np.median(variances[self.mixed_processes])))

    def create_held_out_predictive(self) -> Transformed:
        """Create the distribution of each of `y` that the first process predicts from the rest."""
        errors, variance = self.held_out
        function = Normal(self.standardised[0] - errors[:, 0], np.sqrt(variance))
        standardised = self._add_noise(function, self.processes[0].x, 0)
        transform = self.transform.select_processes(0)
        return Transformed(standardised, transform, transform.invert(function.mean))

    def compute_covering_factors(self, scores: Array, probability: float) -> Array:
        """Compute the least `sd_factor` at which each row's held-out interval covers its error.

        Args:
            scores: Each row's error over the SD that the first process predicts for it.
            probability: That of the intervals.
        """
        mixed = self.mixed_processes
        slopes = abs(self.transform.compute_slope(self.y))
        errors = scores * np.sqrt(self.held_out_variance) * slopes[0]
        slopes = slopes[mixed]
        own_errors, variances = map(np.array, zip(*self.mixed_held_out, strict=True))
        function = Normal(np.zeros(variances.shape), np.sqrt(variances))
        level = (1 + probability) / 2
        half_widths = slopes * self._add_noise(function, self.processes[0].x, mixed).quantile(level)
        # The factor does not scale the part of the width that lies between the processes.
        between_variance = (slopes * own_errors[..., 0]).var(axis=0)
        excess = np.maximum(errors**2 - special.ndtri(level) ** 2 * between_variance, 0)
        return np.sqrt(excess / np.square(half_widths).mean(axis=0))

    def create_predictive(
        self, x: Array, means: Array, variances: Array, includes_noise: bool
    ) -> Predictive:
        """Convert standardised `means` and `variances`, (process, row), to the user's units."""
        estimate = self.convert_mean(x, means[0])
        limited = self._limit_values(x, means, slice(None))
        sds = np.sqrt(variances + (means - limited) ** 2)  # what a limit removes is uncertain
        means = limited
        selection = self.mixed_processes if len(self.processes) > 1 else 0
        standardised = Normal(means[selection], sds[selection])
        if includes_noise or self.is_binary:
            standardised = self._add_noise(standardised, x, selection)
        else:
            standardised = Normal(self._add_offset(x, means[selection], selection), sds[selection])
        transformed = Transformed(
            standardised, self.transform.select_processes(selection), estimate
        )
        predictive: Transformed | Mixture = transformed
        if len(self.processes) > 1:
            predictive = Mixture(transformed, *self._compute_interval_limits(x))
        if not self.is_binary:
            return predictive
        probability = 1 - predictive.cdf(np.full(len(x), self.threshold))
        return Bernoulli(np.clip(probability, MIN_PROBABILITY, 1 - MIN_PROBABILITY))

    def convert_mean(self, x: Array, mean: Array) -> Array:
        """Convert the first process's standardised `mean`, (row,), to the mean of new runs."""
        mean = self._add_offset(x, self._limit_values(x, mean, 0), 0)
        return self.transform.select_processes(0).invert(mean)

    def draw_functions(self, count: int, rng: np.random.Generator) -> FunctionDraws:
        """Draw `count` functions in the user's units. Those of a 0/1 output are 0 or 1."""
        selection, evaluate_standardised = self._draw_standardised(count, rng)
        transform = self.transform.select_processes(selection)
        if not self.is_binary:
            return lambda x: (
                transform.invert(self._add_offset(x, evaluate_standardised(x).T, selection)).T
            )

        space = self.processes[0].space
        marginals = dict(zip(space.basis.names, space.basis.maps, strict=True))
        domain = Domain.from_rows(space.basis.names, space.x, marginals)
        evaluate_fields = draw_random_fields(domain, count, 1, rng)

        def evaluate_classes(x: Array) -> Array:
            noise = self._compute_noise_sds(x)[selection] * evaluate_fields(x)[..., 0]
            return 1.0 * (transform.invert(evaluate_standardised(x).T + noise) > self.threshold).T

        return evaluate_classes

    def draw_runs(self, x: Array, count: int, rng: np.random.Generator) -> Array:
        """Draw new runs at `x`, (draw, row), in the user's units."""
        selection, evaluate_standardised = self._draw_standardised(count, rng)
        noise_sds = np.broadcast_to(self._compute_noise_sds(x)[selection], (count, len(x)))
        noise = self.noise.draw_errors(rng, noise_sds, np.arange(len(x)))
        runs = self.transform.select_processes(selection).invert(evaluate_standardised(x).T + noise)
        return 1.0 * (runs > self.threshold) if self.is_binary else runs

    def draw_conditional_runs(
        self, vectors: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Draw each of `y` given the others, under each of `vectors`, (draw, hyperparameter).

        Returns:
            The draws and the conditional log density of `y`, each (draw, row). Importance sampling
            turns the latter into leave-one-out scores (Bürkner, Gabry and Vehtari 2021).
        """
        runs, log_densities = np.empty((2, len(vectors), len(self.y)))
        for index, vector in enumerate(vectors):
            process = replace(self.processes[0], vector=vector)
            power = np.array([process.kernel.power])
            transform = Transform.from_values(self.y, self.transform.link, power).select_processes(
                0
            )
            z = transform.apply(self.y)
            mean, variance = process.predict_conditional(z)
            runs[index] = transform.invert(rng.normal(mean, np.sqrt(variance)))
            sd = np.sqrt(variance) * transform.compute_slope(self.y)
            log_densities[index] = compute_normal_log_density((z - mean) / variance**0.5 * sd, sd)
            if self.is_binary:
                probability = Normal(transform.invert(mean), sd).cdf(np.array(self.threshold))
                classes = Bernoulli(np.clip(1 - probability, MIN_PROBABILITY, 1 - MIN_PROBABILITY))
                runs[index] = runs[index] > self.threshold
                log_densities[index] = classes.log_density(self.y)
        return runs, log_densities

    @cached_property
    def _typical_noise_sds(self) -> Array:
        """The standardised noise SD of each process with the RVM, (process, 1)."""
        variances = np.array([[process.noise_variance] for process in self.processes])
        variances *= self.gp_weight * self.sd_factor**2
        if self.rvm:
            variances += self.rvm.weight * self.rvm.fit.posteriors[self.rvm.output].noise_sd ** 2
        return np.sqrt(variances)

    def _compute_noise_sds(self, x: Array) -> Array:
        """Return the standardised noise SDs, (process, row), or (process, 1) if constant."""
        return self._typical_noise_sds * self.noise.compute_relative_sd(self._encode_covariates(x))

    def _encode_covariates(self, x: Array) -> Array:
        basis = self.processes[0].space.basis
        return encode_one_hot(x, basis.names, basis.categories)

    def _limit_values(self, x: Array, values: Array, selection: Any) -> Array:
        extrapolation = self.processes[0].space.measure_extrapolation(x)
        return self.limits.clip_values(values, selection, extrapolation)

    def _compute_interval_limits(self, x: Array) -> Array:
        """Return the limits of the intervals at `x`, (2, row), in the user's units."""
        extrapolation = self.processes[0].space.measure_extrapolation(x)
        limits = self.transform.invert(self.limits.compute_interval_limits(extrapolation))
        return np.sort(np.median(limits, axis=1), axis=0)

    def _add_noise(self, function: Normal, x: Array, selection: Any) -> Any:
        noise_sds: Any = self._typical_noise_sds[selection]
        return self.noise.add_to_predictive(function, noise_sds, self._encode_covariates(x))

    def _add_offset(self, x: Array, values: Array, selection: Any) -> Array:
        """Shift standardised `values` from the median of new runs to their mean.

        The noise SD is capped at the typical one, because an extrapolated variance would dominate.
        """
        if not self.transform.link.bound_count:
            return values
        noise_sds = np.minimum(self._compute_noise_sds(x), self._typical_noise_sds)[selection]
        transform = self.transform.select_processes(selection)
        return values + transform.compute_mean_offset(values, noise_sds)

    def _draw_standardised(
        self, count: int, rng: np.random.Generator
    ) -> tuple[Array, FunctionDraws]:
        """Return the index of each draw's process, and the standardised functions."""
        candidates = np.arange(len(self.processes))[self.mixed_processes]
        process_count = min(max(count // DRAWS_PER_PROCESS, MIN_DRAWN_PROCESSES), count)
        selection = np.resize(rng.permutation(candidates)[:process_count], count)
        # The members' errors are correlated, so the draws have the mean of their variances.
        members = []
        if self.gp_weight > 0:
            for index in np.unique(selection):
                (draws,) = np.nonzero(selection == index)
                evaluate = self.processes[index].draw_functions(
                    self.standardised[index], len(draws), self.sd_factor / self.gp_weight**0.5, rng
                )
                members.append((draws, self.gp_weight, evaluate))
        if self.rvm:
            fit, output, weight = self.rvm
            evaluate = fit.draw_expansions(output, count, rng, weight**-0.5)
            members.append((np.arange(count), weight, evaluate))

        def evaluate_draws(x: Array) -> Array:
            values = np.zeros((count, len(x)))
            for draws, weight, evaluate in members:
                values[draws] += weight * evaluate(x).T
            return self._limit_values(x, values, selection).T

        return selection, evaluate_draws


@dataclass(frozen=True, eq=False)
class Ensemble:
    """The surrogates of all outputs. Those that share processes are evaluated together."""

    surrogates: tuple[OutputSurrogate, ...]

    @cached_property
    def rvm(self) -> Fit | None:
        """The RVM's fit to all standardised outputs, if any output gives it weight."""
        return next((item.rvm.fit for item in self.surrogates if item.rvm), None)

    @cached_property
    def shared_outputs(self) -> list[list[int]]:
        """The indices of the outputs, grouped by their processes."""
        by_process: dict[GaussianProcess, list[int]] = {}
        for output, surrogate in enumerate(self.surrogates):
            by_process.setdefault(surrogate.processes[0], []).append(output)
        return [*by_process.values()]

    def iterate_predictives(self, x: Array, includes_noise: bool) -> Iterator[Block]:
        """Yield the predictive distribution of each output, for blocks of the rows `x`."""
        max_value_count = max(
            len(outputs) * len(self.surrogates[outputs[0]].processes)
            for outputs in self.shared_outputs
        )
        for rows in iterate_row_blocks(len(x), 2 * len(self.surrogates) + 8 * max_value_count):
            rvm_moments = self._predict_rvm(x[rows])
            for outputs in self.shared_outputs:
                for output, moments in zip(
                    outputs, self._predict_gp(x[rows], outputs), strict=True
                ):
                    surrogate = self.surrogates[output]
                    if surrogate.rvm:
                        moments *= surrogate.gp_weight
                        moments += surrogate.rvm.weight * rvm_moments[output, :, None]
                    means, variances = moments
                    predictive = surrogate.create_predictive(
                        x[rows], means, variances, includes_noise
                    )
                    yield rows, output, predictive

    def compute_estimate(self, x: Array, output: int) -> Array:
        """Compute the point estimate of one output, (row,), without the cost of its variance."""
        return Ensemble((self.surrogates[output],)).compute_estimates(x)[:, 0]

    def compute_estimates(self, x: Array) -> Array:
        """Compute the point estimates of all outputs, (row, output)."""
        estimates = np.zeros((len(x), len(self.surrogates)))
        for outputs in self.shared_outputs:
            surrogates = [self.surrogates[output] for output in outputs]
            if any(surrogate.gp_weight for surrogate in surrogates):
                y = np.column_stack([surrogate.standardised[0] for surrogate in surrogates])
                estimates[:, outputs] = surrogates[0].processes[0].predict_mean(x, y)
        for surrogate, values in zip(self.surrogates, estimates.T, strict=True):
            if surrogate.is_binary:  # a probability depends on the variance
                for rows, _, predictive in Ensemble((surrogate,)).iterate_predictives(x, True):
                    values[rows] = predictive.mean
                continue
            if surrogate.rvm:
                fit, output, weight = surrogate.rvm
                values[:] = (1 - weight) * values + weight * fit.estimate(x, output)
            values[:] = surrogate.convert_mean(x, values)
        return estimates

    def _predict_gp(self, x: Array, outputs: list[int]) -> Array:
        """Return the means and variances of shared `outputs`, (output, 2, process, row)."""
        surrogates = [self.surrogates[output] for output in outputs]
        processes = surrogates[0].processes
        moments = np.zeros((len(outputs), 2, len(processes), len(x)))
        if any(surrogate.gp_weight for surrogate in surrogates):
            for index, process in enumerate(processes):
                y = np.column_stack([surrogate.standardised[index] for surrogate in surrogates])
                mean, moments[:, 1, index] = process.predict(x, y)
                moments[:, 0, index] = mean.T
            moments[:, 1] *= np.square([item.sd_factor for item in surrogates])[:, None, None]
        return moments

    def _predict_rvm(self, x: Array) -> Array:
        """Return the RVM's means and variances, (output, 2, row)."""
        if self.rvm is None:
            return np.empty(0)
        moments = np.empty((len(self.rvm.outputs), 2, len(x)))
        for rows, output, predictive in self.rvm.iterate_predictives(x, noise=False):
            moments[output, :, rows] = predictive.mean, predictive.sd**2
        return moments[[item.rvm.output if item.rvm else 0 for item in self.surrogates]]


def encode_ensemble(ensemble: Ensemble, labels: Mapping[str, Any]) -> dict[str, Any]:
    """Return the groups that `decode_ensemble` needs in addition to those of every fit."""
    groups: dict[str, Any] = {
        "gp": assign_labels(_encode_processes(ensemble), labels),
        "mix": assign_labels(_encode_outputs(ensemble), labels),
    }
    if ensemble.rvm:
        groups["rvm"] = encode_fit(ensemble.rvm, {}, includes_covariance=False)
    chains = [surrogate.chains for surrogate in ensemble.surrogates if surrogate.chains]
    if chains:
        vectors = np.stack([item.vectors for item in chains], axis=2)
        variables = {"parameters": (["output", "parameter"], vectors)}
        groups["gp_draws"] = create_draws_dataset(variables, labels)
        statistics = {
            name: (["output"], np.dstack([item.statistics[name] for item in chains]))
            for name in chains[0].statistics
        }
        groups["sample_stats"] = create_draws_dataset(statistics, labels)
    return groups


def decode_ensemble(
    tree: xr.DataTree, basis: Legendre, x: Array, noise: Noise, rvm: Fit | None
) -> Ensemble:
    """Invert `encode_ensemble`, given the fit's decoded basis, training inputs, noise and RVM."""
    gp = _read_arrays(tree["gp"])
    mix = _read_arrays(tree["mix"])
    masks = gp["weights"] > 0
    shared_processes = []
    for index, is_used in enumerate(masks):
        space = FeatureSpace(basis, x, bool(gp["cosines"][index]))
        rows = gp["x"][is_used], gp["weights"][index, is_used], gp["group"][is_used]
        fields = *rows, float(gp["term_tolerance"][index]), float(gp["max_sd_slope"][index])
        vectors = [vector for vector in gp["parameters"][index] if not np.isnan(vector).any()]
        shared_processes.append(
            tuple(GaussianProcess(space, vector, *fields) for vector in vectors)
        )

    surrogates = []
    for output, index in enumerate(gp["process_index"]):
        processes = shared_processes[index]
        power, shift, scale, *limits = (
            mix[name][output, : len(processes), None]
            for name in ("power", "shift", "scale", "lower", "upper", "ceiling")
        )
        link = create_link(*(mix[name][output] for name in ("link_low", "link_high", "link_unit")))
        rvm_weight = float(mix["rvm_weight"][output])
        surrogate = OutputSurrogate(
            processes=processes,
            rows=gp["row_index"][masks[index]],
            y=gp["y"][masks[index], output],
            transform=Transform(link, power, shift, scale),
            noise=noise.select_output(output),
            limits=Limits(*limits),
            rvm=RVMMember(rvm, output, rvm_weight) if rvm and rvm_weight else None,
            sd_factor=float(mix["sd_factor"][output]),
            relative_error=float(mix["error"][output]),
            threshold=float(mix["threshold"][output]),
            chains=_decode_chains(tree, output) if "gp_draws" in tree.children else None,
        )
        surrogates.append(surrogate)
    return Ensemble(tuple(surrogates))


def _encode_processes(ensemble: Ensemble) -> xr.Dataset:
    """Encode the processes over the union of their rows. A row that one lacks has weight 0."""
    surrogates = ensemble.surrogates
    representatives = [surrogates[outputs[0]] for outputs in ensemble.shared_outputs]
    modes = [surrogate.processes[0] for surrogate in representatives]
    rows = np.unique(np.concatenate([surrogate.rows for surrogate in representatives]))
    x = np.empty((len(rows), modes[0].x.shape[1]))
    groups = np.empty(len(rows), dtype=int)
    y = np.full((len(rows), len(surrogates)), np.nan)
    weights = np.zeros((len(modes), len(rows)))
    process_indices = np.empty(len(surrogates), dtype=int)
    for index, outputs in enumerate(ensemble.shared_outputs):
        positions = rows.searchsorted(representatives[index].rows)
        x[positions] = modes[index].x
        groups[positions] = modes[index].groups
        weights[index, positions] = modes[index].weights
        process_indices[outputs] = index
        for output in outputs:
            y[positions, output] = surrogates[output].y
    vectors = [np.array([process.vector for process in item.processes]) for item in representatives]
    variables = {
        "parameters": (("process", "component", "parameter"), _stack_padded(vectors)),
        "weights": (("process", "gp_row"), weights),
        "cosines": ("process", [mode.space.uses_cosines for mode in modes]),
        "term_tolerance": ("process", [mode.term_tolerance for mode in modes]),
        "max_sd_slope": ("process", [mode.max_sd_slope for mode in modes]),
        "process_index": ("output", process_indices),
        "row_index": ("gp_row", rows),
        "group": ("gp_row", groups),
        "x": (("gp_row", "input"), x),
        "y": (("gp_row", "output"), y),
    }
    return xr.Dataset(variables)


def _encode_outputs(ensemble: Ensemble) -> xr.Dataset:
    records = []
    for surrogate in ensemble.surrogates:
        transform = surrogate.transform
        record = {
            "power": transform.power,
            "shift": transform.shift,
            "scale": transform.scale,
            "lower": surrogate.limits.lower,
            "upper": surrogate.limits.upper,
            "ceiling": surrogate.limits.ceiling,
            "link_low": transform.link.low,
            "link_high": transform.link.high,
            "link_unit": transform.link.unit,
            "rvm_weight": surrogate.rvm.weight if surrogate.rvm else 0.0,
            "sd_factor": surrogate.sd_factor,
            "error": surrogate.relative_error,
            "threshold": surrogate.threshold,
        }
        records.append(record)
    group = xr.Dataset()
    for name, example in records[0].items():
        values = [record[name] for record in records]
        if np.ndim(example):
            group[name] = ("output", "component"), _stack_padded(values)[..., 0]
        else:
            group[name] = "output", values
    return group


def _stack_padded(arrays: list[Any]) -> Array:
    """Stack matrices with different numbers of rows, padded with NaN."""
    stacked = np.full((len(arrays), max(map(len, arrays)), arrays[0].shape[1]), np.nan)
    for padded, array in zip(stacked, arrays, strict=True):
        padded[: len(array)] = array
    return stacked


def _read_arrays(group: Any) -> dict[str, Array]:
    return {str(name): variable.values for name, variable in group.data_vars.items()}


def _decode_chains(tree: xr.DataTree, output: int) -> Chains:
    draws, statistics, diagnostics = (
        _read_arrays(tree[name].dataset.isel(output=output))
        for name in ("gp_draws", "sample_stats", "diagnostics")
    )
    return Chains(draws["parameters"], statistics, diagnostics)


def select_leading_terms(basis: Legendre) -> Legendre:
    """Return the polynomials of `basis`, to the highest degree with few enough terms."""
    basis = replace(basis, truncation=Truncation(1), highest=None, aliased=frozenset())
    is_uniform = all(isinstance(marginal, Interval) for marginal in basis.maps)
    max_degree = MAX_LEADING_DEGREE if is_uniform else MAX_TAILED_DEGREE
    degrees = [
        degree
        for degree in range(2, max_degree + 1)
        if Truncation(degree).count_terms(basis.factors) <= MAX_LEADING_TERMS
    ]
    return basis.with_degree(max(degrees, default=1))


class Projector:
    """Least-squares projection on a `design` matrix whose rows follow the input distribution."""

    def __init__(self, design: Array) -> None:
        eigenvalues, eigenvectors = np.linalg.eigh(design.T @ design)
        # A rare combination of levels may occur in no row, which makes the design singular.
        is_nonzero = eigenvalues > MIN_EIGENVALUE_RATIO * eigenvalues[-1]
        self.design = design
        self._inverse_root = eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])

    def compute_coefficients(self, values: Array) -> Array:
        """Project `values` of shape (row, ...) to coefficients of shape (term, ...)."""
        return self._inverse_root @ (self._inverse_root.T @ (self.design.T @ values))

    def compute_posterior(self, mean: Array, draws: Array, noise_sd: float) -> ClosedFormPosterior:
        """Project a function with `mean` of shape (row,) and `draws` of shape (row, draw).

        The covariance includes the error of the projection itself, due to the omitted terms.
        """
        term_count = self.design.shape[1]
        coefficients = self.compute_coefficients(mean)
        deviations = self.compute_coefficients(draws - mean[:, None]) / np.sqrt(draws.shape[1])
        aliasing = self._inverse_root * np.std(mean - self.design @ coefficients)
        factor = np.linalg.qr(np.hstack([deviations, aliasing]).T, mode="r").T
        terms = np.arange(term_count)
        return ClosedFormPosterior(term_count, terms, coefficients, factor / noise_sd, noise_sd)


@dataclass(frozen=True, eq=False, repr=False)
class ProjectedPosteriors(Sequence[ClosedFormPosterior]):
    """Each output's posterior of the coefficients of `basis`, computed on first access."""

    ensemble: Ensemble
    basis: Legendre
    seed: int

    def __len__(self) -> int:
        return len(self.ensemble.surrogates)

    def __getitem__(self, output: Any) -> Any:
        return self._posteriors[output]

    @cached_property
    def _posteriors(self) -> tuple[ClosedFormPosterior, ...]:
        rng = create_rng(self.seed, Stream.PROJECTION)
        row_count = max(MIN_PROJECTION_ROWS, PROJECTION_ROWS_PER_TERM * len(self.basis.terms))
        x = sample_sobol_rows(self.basis.maps, row_count, rng)
        posteriors = []
        with limit_blas_threads():
            projector = Projector(self.basis.design(x))
            estimates = self.ensemble.compute_estimates(x)
            for surrogate, mean in zip(self.ensemble.surrogates, estimates.T, strict=True):
                draws = surrogate.draw_functions(PROJECTION_DRAW_COUNT, rng)(x)
                posteriors.append(projector.compute_posterior(mean, draws, surrogate.noise_sd))
        return tuple(posteriors)
