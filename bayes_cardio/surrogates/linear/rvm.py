"""The fast relevance vector machine (RVM), with a prior on the number of terms."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio.errors import check_integer, require, warn
from bayes_cardio.findings import FindingType, Severity
from bayes_cardio.io.serialization import declare_keys
from bayes_cardio.surrogates.linear import Method
from bayes_cardio.surrogates.linear.compression import NOISE_FLOOR, CompressedRegression
from bayes_cardio.surrogates.linear.posterior import ClosedFormPosterior
from bayes_cardio.surrogates.linear.rvm_updates import (
    Problem,
    State,
    compile_entry_point,
    compile_inner,
    compute_state,
    maximise_objective,
)

# The noise SD is multiplied by exp(SELECTION_WEIGHT × the fraction of the residual degrees of
# freedom that selection used). It was set by held-out coverage: see docs/mathematics.md.
SELECTION_WEIGHT = 2.5

# The other constants are heuristics that were not fitted.
# The search starts with all linear terms, unless they exceed either of these limits.
MAX_INITIAL_TERMS = 300
MAX_INITIAL_TERMS_PER_ROW = 0.9
INITIAL_RELATIVE_PRECISION = 5e-5  # of a column's squared norm
# To leave a local maximum, the search restarts after a few steps at a reduced term cost.
MIN_RESTART_NOISE_VARIANCE = 1e-6  # of a standardised output
RESTART_COST_FACTOR = 0.5
RESTART_STEP_COUNT = 12
MIN_RESTART_GAIN = 10  # in the objective, for the restart's result to be accepted
THRESHOLD_ITERATION_COUNT = 4  # of the fixed-point iteration for a term's selection threshold

RVM_STEP_LIMIT = FindingType(
    "rvm_step_limit",
    Severity.WARNING,
    "The RVM reached its limit of {max_steps} steps before it converged. "
    "Raise the limit with bc.RVM(max_steps=...).",
)


class EvidenceMaximum(NamedTuple):
    """One output's maximum of the marginal likelihood, in the compressed regression's units."""

    active_terms: Array
    mean: Array
    factor: Array  # the covariance is noise_sd² factor factorᵀ
    precision: Array  # of the active terms, as multiples of the noise precision
    noise_sd: float
    objective: float
    has_converged: bool


@declare_keys(term_cost="term_cost", max_steps="max_steps", widen_noise="widen_noise")
@dataclass(frozen=True)
class RVM(Method):
    """Sparse Bayesian regression by maximum marginal likelihood (Tipping 2001; with Faul 2003).

    Args:
        term_cost: The penalty on the log marginal likelihood for each active term. By default it
            follows from a beta-binomial prior on the number of terms of each degree. Zero gives
            the textbook objective, which overfits and underestimates the noise when terms
            outnumber rows.
        max_steps: The maximum number of passes over the terms in one search. Reaching it warns.
        widen_noise: Whether to inflate the noise SD for selection bias, which is due to terms that
            are active by chance.
    """

    term_cost: float | None = None
    max_steps: int = 20_000
    widen_noise: bool = True

    name = "rvm"
    cost_rank = 20
    max_auto_terms = 6000
    is_empirical_bayes = True

    def __post_init__(self) -> None:
        require(
            self.term_cost is None
            or (isinstance(self.term_cost, Real) and 0 <= self.term_cost < np.inf),
            f"term_cost must be None or a finite number of at least 0; got {self.term_cost!r}.",
        )
        check_integer("max_steps", self.max_steps, 1)

    def solve(self, data: CompressedRegression) -> list[ClosedFormPosterior]:
        """Compute the posterior of each output, given its optimal precisions and noise SD."""
        maxima = self.maximise_evidence(data)
        if not all(maximum.has_converged for maximum in maxima):
            warn(RVM_STEP_LIMIT.create(max_steps=int(self.max_steps)))
        return [
            ClosedFormPosterior.from_compressed(
                data, output, maximum.active_terms, maximum.mean, maximum.factor, maximum.noise_sd
            )
            for output, maximum in enumerate(maxima)
        ]

    def maximise_evidence(self, data: CompressedRegression) -> list[EvidenceMaximum]:
        """Maximise the penalised marginal likelihood of each output of `data`."""
        gram = np.empty((data.term_count, data.term_count))
        gram_index = np.full(data.term_count, -1)
        costs = self.costs(data.family)
        shared_fields = (
            data.root.T,
            data.squared_norms,
            gram,
            gram_index,
            data.row_count,
            data.family,
            costs,
        )
        targets = np.ascontiguousarray(data.target)
        min_rss = data.residual_sum_of_squares + data.row_count * NOISE_FLOOR**2
        selection_weight = SELECTION_WEIGHT if self.widen_noise else 0.0
        maxima = []
        for output_fields in zip(targets, targets @ data.root, min_rss, strict=True):
            problem_fields = shared_fields + output_fields
            result = _find_maximum(problem_fields, int(self.max_steps), selection_weight)
            maxima.append(EvidenceMaximum(*result))
        return maxima

    def costs(self, family: Array) -> Array:
        """Compute the penalty for one more active term.

        Args:
            family: Each term's family, (term,). The terms of one degree form a family.

        Returns:
            The penalty in the log marginal likelihood, (family, count of its active terms).
        """
        family_sizes = np.bincount(family, minlength=1)
        active_counts = np.arange(family_sizes.max() + 1)
        if self.term_cost is not None:
            return np.full((len(family_sizes), len(active_counts)), float(self.term_cost))
        prior_odds = (family_sizes[:, None] - active_counts) / (active_counts + 1)
        return np.log(np.maximum(prior_odds, 1))


@dataclass(frozen=True)
class RVMFallback(Method):
    """The base of methods that delegate their closed form on a given basis to the default RVM."""

    is_selectable = False  # a subclass opts in if `fit` can run it
    max_auto_terms = RVM.max_auto_terms

    def solve(self, data: CompressedRegression) -> list[ClosedFormPosterior]:
        return RVM().solve(data)


@compile_entry_point
def _find_maximum(
    fields: Any, max_steps: int, selection_weight: float
) -> tuple[Array, Array, Array, Array, float, float, bool]:
    """Map the `fields` of a `Problem` to those of an `EvidenceMaximum`."""
    problem = Problem(*fields)  # Numba unboxes a plain tuple much faster than a named one
    precision = _initialise_precision(problem)
    has_converged = maximise_objective(problem, precision, max_steps)
    state, rss, objective, inverse = compute_state(problem, precision)
    if (
        has_converged
        and len(precision) > problem.row_count
        and rss > MIN_RESTART_NOISE_VARIANCE * problem.row_count
    ):
        # Many small terms may raise the objective jointly, although none does alone. So take a
        # few steps at a reduced cost, and then search again at the full cost.
        trial_precision = precision.copy()
        discounted: Any = (*fields[:6], RESTART_COST_FACTOR * problem.cost, *fields[7:])
        discounted_steps = min(max_steps, RESTART_STEP_COUNT)
        maximise_objective(Problem(*discounted), trial_precision, discounted_steps)
        if maximise_objective(problem, trial_precision, max_steps):
            trial = compute_state(problem, trial_precision)
            if trial[2] > objective + MIN_RESTART_GAIN:
                precision = trial_precision
                state, rss, objective, inverse = trial
    active = state.active_terms[: len(inverse)].copy()
    noise_sd = np.sqrt(rss / problem.row_count)
    inflated_sd = noise_sd * np.exp(
        selection_weight * _compute_selection_dof(problem, state, precision, rss)
    )
    noise_sd = max(noise_sd, min(inflated_sd, 1.0))  # 1 is the SD of the standardised output
    mean = state.mean[: len(active)].copy()
    return active, mean, inverse.T.copy(), precision[active], noise_sd, objective, has_converged


@compile_inner
def _initialise_precision(problem: Problem) -> Array:
    """Activate all linear terms, since collinear ones may raise the objective only jointly."""
    precision = np.full(len(problem.squared_norms), np.inf)
    linear_terms = np.flatnonzero((problem.family == 0) & (problem.squared_norms > 0))
    if len(linear_terms) <= min(MAX_INITIAL_TERMS_PER_ROW * problem.row_count, MAX_INITIAL_TERMS):
        for term in linear_terms:
            precision[term] = INITIAL_RELATIVE_PRECISION * problem.squared_norms[term]
    return precision


@compile_inner
def _compute_selection_dof(problem: Problem, state: State, precision: Array, rss: float) -> float:
    """Return the fraction of the residual degrees of freedom that term selection used.

    A term whose z-score passed the threshold t by chance uses t² of them rather than one. The
    further its z-score lies above t, the less likely it is to have passed by chance.
    """
    selection_dof = 0.0
    residual_dof = float(problem.row_count)
    for slot in range(state.active_counts.sum()):
        term = state.active_terms[slot]
        variance = state.covariance[slot, slot]
        term_dof = 1 - precision[term] * variance
        z_squared = state.mean[slot] ** 2 / (variance * term_dof) * problem.row_count / rss
        family = problem.family[term]
        cost = problem.cost[family, state.active_counts[family]]
        t_squared = 1.0
        for _ in range(THRESHOLD_ITERATION_COUNT):  # solves t² - 1 - log t² = 2 cost
            t_squared = 1 + 2 * cost + np.log(t_squared)
        selection_dof += (t_squared - 1) * min(1.0, t_squared / z_squared)
        residual_dof -= term_dof
    return selection_dof / max(residual_dof, 1.0)
