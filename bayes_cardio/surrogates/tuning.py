"""The GPs of a fit: their rows, the outputs that share them, their noise and hyperparameters."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import qr

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.random_streams import Stream, create_rng
from bayes_cardio.surrogates.bounds import Bounds, is_binary, list_links
from bayes_cardio.surrogates.ensemble import OutputSurrogate
from bayes_cardio.surrogates.gp import inference
from bayes_cardio.surrogates.gp.features import FeatureSpace
from bayes_cardio.surrogates.gp.inference import Chains, Density, Mode
from bayes_cardio.surrogates.gp.predictive import Limits
from bayes_cardio.surrogates.gp.process import GaussianProcess
from bayes_cardio.surrogates.gp.transforms import MIN_POWER, Link, Transform
from bayes_cardio.surrogates.missing import group_equal_columns
from bayes_cardio.surrogates.noise import IndependentNoise, Noise
from bayes_cardio.surrogates.splits import FOLD_COUNT
from bayes_cardio.surrogates.training import TrainingData

# These limits bound the cost. They are heuristics that were not fitted.
MAX_PROCESSES = 32  # further outputs share the hyperparameters of the most similar output
MAX_KERNEL_ROWS = 3000  # with one or two processes
MAX_TUNING_ROWS = 500  # that the hyperparameters are inferred from, with one or two processes
MIN_TUNING_ROWS = 250  # the same limit with many processes
MAX_REWEIGHTING_ROWS = 1000  # with more rows, the noise weights get few iterations
MIN_GROUP_COUNT = 3  # for the variance between groups to be inferred
EXACT_PROCESS_COUNT = 128  # of the exact draws, which make the predictive mixture

# The cross-validation of a GP's intervals. These are heuristics that were not fitted.
MIN_VALIDATION_ROWS = 25  # with fewer, the mode's errors say little about the mixture's
MAX_VALIDATION_ROWS = 200  # no further fold is refitted once this many rows are scored
VALIDATED_PROBABILITY = 0.9  # of the intervals that are compared with the held-out errors


class Assignment(NamedTuple):
    """The rows of one GP, and the outputs that it serves."""

    outputs: Array  # the first one determines the hyperparameters
    rows: Array  # in a random order
    tuning_row_count: int  # the hyperparameters are inferred from this many leading rows


@dataclass(frozen=True, eq=False)
class TunedProcess:
    """The state of one GP's inference.

    Attributes:
        training: The rows of the fit.
        assignment: The GP's rows and outputs.
        links: The family of each of those outputs' transforms.
        mode: The mode of the hyperparameters.
        noise: The noise model of one output.
        weights: The relative noise precision of each of the GP's rows.
        draws: Posterior draws of the hyperparameters.
        chains: The exact draws, of which `draws` are a subset.
    """

    training: TrainingData
    assignment: Assignment
    links: Sequence[Link]
    mode: Mode
    noise: Noise
    weights: Array
    draws: Sequence[Array] = field(default_factory=list)
    chains: Chains | None = None

    @classmethod
    def from_assignment(
        cls,
        training: TrainingData,
        assignment: Assignment,
        space: FeatureSpace,
        bounds: Sequence[Bounds | None],
        uses_transforms: bool,
    ) -> Self:
        """Select the link, and find the mode under the noise model of `training`."""
        outputs, rows, tuning_row_count = assignment
        y = training.y.values[np.ix_(rows, outputs)]
        candidates = [
            list_links(values, bounds[output]) if uses_transforms else [Link()]
            for output, values in zip(outputs, y.T, strict=True)
        ]
        data = training.x.values[rows], y[:, 0], _index_groups(training)[rows]
        densities = [
            Density.from_rows(space, *data, link, uses_transforms).truncate_rows(tuning_row_count)
            for link in candidates[0]
        ]
        start = inference.choose_start(densities, tries_cosines=uses_transforms)
        bound_count = start.density.link.bound_count
        links = [
            next((link for link in links if link.bound_count == bound_count), Link())
            for links in candidates
        ]
        links[0] = start.density.link
        mode = inference.find_mode(start.density, start.scores)
        tuned = cls(training, assignment, links, mode, IndependentNoise(), np.ones(len(rows)))
        return tuned.fit_noise(training.noise)

    @property
    def uses_all_rows(self) -> bool:
        """Whether the hyperparameters are inferred from all of the GP's rows."""
        return len(self.mode.density.x) == len(self.assignment.rows)

    @cached_property
    def surrogates(self) -> dict[int, OutputSurrogate]:
        """The surrogate of each output by its index, without an RVM, limits or a threshold."""
        training = self.training
        order = self.assignment.rows.argsort()
        rows = self.assignment.rows[order]
        data = training.x.values[rows], self.weights[order], _index_groups(training)[rows]
        processes = tuple(
            GaussianProcess(self.mode.density.space, vector, *data)
            for vector in (self.mode.vector, *self.draws)
        )
        powers = np.array([process.kernel.power for process in processes])
        surrogates = {}
        for output, link in zip(self.assignment.outputs.tolist(), self.links, strict=True):
            y = training.y.values[rows, output]
            transform = Transform.from_values(y, link, powers)
            if output not in training.varying_outputs or not np.ptp(y):
                y = np.full(len(rows), training.shift[output])
                transform = _create_constant_transform(training, output, len(processes))
            limits = Limits.from_process_count(len(processes))
            surrogates[output] = OutputSurrogate(
                processes, rows, y, transform, self.noise, limits, chains=self.chains
            )
        return surrogates

    @property
    def representative(self) -> OutputSurrogate:
        """The surrogate of the output that determines the hyperparameters."""
        return self.surrogates[self.assignment.outputs[0]]

    def fit_noise(self, noise_class: type[Noise]) -> Self:
        """Alternate between the mode of the hyperparameters and the weights of a noise model."""
        tuned = self

        def compute_squared_errors(output_weights: Array) -> Array:
            nonlocal tuned
            tuned = tuned._reweight_rows(output_weights[0], is_final=False)
            surrogate = tuned.representative
            squares = surrogate.processes[0].compute_squared_errors(surrogate.standardised[0])
            return squares[None, surrogate.rows.searchsorted(rows)]

        rows = self.assignment.rows
        noise, (weights,) = noise_class.estimate_weights(
            self.training.covariates[rows],
            compute_squared_errors,
            output_count=1,
            is_large=len(rows) > MAX_REWEIGHTING_ROWS,
        )
        return replace(tuned._reweight_rows(weights, is_final=True), noise=noise.select_output(0))

    def fix_power(self) -> Self:
        """Fix the power of the transform, so that all processes and an RVM share one scale."""
        if not self.mode.density.link.bound_count:
            return self
        return replace(self, mode=inference.fix_power(self.mode))

    def add_approximate_draws(self, rng: np.random.Generator) -> Self:
        """Draw hyperparameters, unless the rows are so many that their mode suffices."""
        if not (self.uses_all_rows and self.mode.density.allows_chain):
            return self
        return replace(self, draws=[*inference.draw_approximately(self.mode, rng)])

    def add_exact_draws(self, chains: Chains) -> Self:
        """Use an evenly spaced subset of `chains` as the draws."""
        vectors = np.concatenate(chains.vectors)
        step = max(len(vectors) // EXACT_PROCESS_COUNT, 1)
        return replace(self, draws=[*vectors[::step]], chains=chains)

    def infer_sd_factors(self) -> dict[int, float]:
        """Infer each output's factor on its SD, from errors that no hyperparameter has seen.

        If the GP's prior does not describe a function, its many hyperparameters adapt to the rows
        more than their posterior allows for, and leave-one-out errors do not reveal that.
        """
        surrogates = {
            output: surrogate
            for output, surrogate in self.surrogates.items()
            if np.ptp(surrogate.y) and not is_binary(surrogate.y)
        }
        if not surrogates or len(np.unique(self.mode.density.groups)) < MIN_VALIDATION_ROWS:
            return {}
        factors = {}
        all_scores = self._cross_validate([*surrogates.values()])
        for (output, surrogate), scores in zip(surrogates.items(), all_scores.T, strict=True):
            ratios = surrogate.compute_covering_factors(scores, VALIDATED_PROBABILITY)
            # As in conformal prediction, this quantile covers a new row with that probability.
            factor = np.nanquantile(ratios, VALIDATED_PROBABILITY, method="weibull")
            # A fold that lacks every run of a rare regime errs there by any number of SDs. So the
            # typical SD stays below that of the output itself.
            max_factor = np.median(surrogate.held_out_variance) ** -0.5
            factors[output] = float(max(min(factor, max_factor), 1))
        return factors

    def _cross_validate(self, surrogates: Sequence[OutputSurrogate]) -> Array:
        """Return held-out errors over their predicted SDs, (row, output); NaN if not scored."""
        process = surrogates[0].processes[0]
        errors = np.hstack([surrogate.held_out.errors for surrogate in surrogates])
        scores = errors / np.sqrt(surrogates[0].held_out_variance)[:, None]

        # The rows are in a random order, so each group takes the fold of its first row.
        _, first_rows, groups = np.unique(self.mode.density.groups, True, True)
        tuning_folds = first_rows.argsort().argsort()[groups] % FOLD_COUNT
        positions = self.assignment.rows.argsort().argsort()[: len(groups)]
        scores[positions] = np.nan  # the other rows had no part in the mode
        for fold in range(FOLD_COUNT):
            if np.sum(~np.isnan(scores[:, 0])) >= MAX_VALIDATION_ROWS:
                break
            is_training = tuning_folds != fold
            train, test = positions[is_training], positions[~is_training]
            refitted = replace(
                process,
                vector=inference.refit_mode(self.mode, is_training),
                x=process.x[train],
                weights=process.weights[train],
                groups=process.groups[train],
                max_sd_slope=np.inf,  # the rows are within the range
            )
            z = _standardise_outputs(surrogates, refitted)
            mean, variance = refitted.predict(process.x[test], z[train])
            scores[test] = (z[test] - mean) / np.sqrt(variance + refitted.noise_variance)[:, None]
        return scores

    def _reweight_rows(self, weights: Array, is_final: bool) -> Self:
        if np.array_equal(weights, self.weights):
            return self
        density = replace(self.mode.density, weights=weights[: len(self.mode.density.x)])
        mode = inference.find_mode(density, self.mode.scores, is_final)
        return replace(self, mode=mode, weights=weights)


def assign_outputs(training: TrainingData, is_exact: bool) -> list[Assignment]:
    """Divide the outputs among the GPs, and select the rows of each.

    With `is_exact`, each varying output has its own GP, which uses all rows.
    """
    rows = get_distinct_rows(training)
    if len(rows) <= MAX_KERNEL_ROWS:  # so that the order of the user's rows has no effect
        rows = rows[np.lexsort(training.x.values[rows].T)]
    rows = create_rng(0, Stream.GP_ROWS).permutation(rows)

    varying = training.varying_outputs
    process_count = len(varying) if is_exact else min(len(varying), MAX_PROCESSES)
    # A factorisation is cubic in the rows, so these bound the total cost over the processes.
    budget = 1 if is_exact else min(2 / process_count, 1)
    max_rows = int(MAX_KERNEL_ROWS * budget ** (1 / 3))
    tuning_row_count = max(int(MAX_TUNING_ROWS * budget**0.5), MIN_TUNING_ROWS)

    assignments = []
    standardised = training.standardised
    for columns in group_equal_columns(training.has_value[:, varying]):
        used_rows = rows[training.has_value[rows, varying[columns[0]]]][:max_rows]
        y = standardised[np.ix_(used_rows, columns)]
        count = -(-process_count * len(columns) // len(varying))
        for shared in _group_similar_outputs(y, count):
            assignments.append(Assignment(varying[columns[shared]], used_rows, tuning_row_count))
    constant = np.setdiff1d(np.arange(len(training.scale)), varying)
    assignments[0] = assignments[0]._replace(outputs=np.r_[assignments[0].outputs, constant])
    return assignments


def get_distinct_rows(training: TrainingData) -> Array:
    """Return the indices of the rows, without those that only repeat another."""
    if training.replicates and training.replicates.are_identical:
        return np.sort(training.replicates.first_rows)
    return np.arange(len(training.x))


def _standardise_outputs(surrogates: Sequence[OutputSurrogate], process: GaussianProcess) -> Array:
    """Transform each surrogate's values at the power of `process`. Returns (row, output)."""
    power = np.array([process.kernel.power])
    transforms = (Transform.from_values(item.y, item.transform.link, power) for item in surrogates)
    pairs = zip(transforms, surrogates, strict=True)
    return np.vstack([transform.apply(surrogate.y) for transform, surrogate in pairs]).T


def _index_groups(training: TrainingData) -> Array:
    """Index the rows that share an error: those of one of the user's groups, or replicates."""
    if training.groups is not None and training.groups.max() + 1 >= MIN_GROUP_COUNT:
        return training.groups
    if (point_indices := training.levels.design_point_indices) is not None:
        return point_indices
    return np.arange(len(training.x))


def _group_similar_outputs(y: Array, count: int) -> list[Array]:
    """Divide the columns of `y` into `count` groups. Each begins with its representative."""
    columns = np.arange(y.shape[1])
    if len(columns) <= count:
        return [*columns[:, None]]
    _, pivots = qr(y, mode="r", pivoting=True)  # the least similar columns come first
    representatives, others = np.split(pivots, [count])
    nearest = abs(y[:, others].T @ y[:, representatives]).argmax(axis=1)
    return [np.r_[column, others[nearest == index]] for index, column in enumerate(representatives)]


def _create_constant_transform(training: TrainingData, output: int, count: int) -> Transform:
    """Return a transform under which a constant output is 0, and its error that of rounding."""
    values = [MIN_POWER, training.shift[output], training.compute_rounding_error(output)]
    power, shift, scale = np.tile(np.array(values)[:, None, None], (count, 1))
    return Transform(Link(), power, shift, scale)
