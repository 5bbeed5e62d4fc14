"""The compiled inner loop of the fast relevance vector machine (Tipping and Faul 2003).

With ``C = I + Φ diag(precision)⁻¹ Φᵀ``, a term with column φ has the sparsity factor ``φᵀC⁻¹φ`` and
the quality factor ``φᵀC⁻¹y``. Precisions are multiples of the noise precision, so neither factor
depends on the noise. The optimal noise variance is ``rss / row_count``, where ``rss = yᵀC⁻¹y`` is
the penalised residual sum of squares, so every step also re-estimates the noise.

A pruned term has infinite precision. A `slot` is an index into the active terms. A `gain` is an
increase of the objective, which is the log marginal likelihood less the cost of the active terms.

The code is compiled with reassociation, so restructuring its arithmetic changes seeded results.
"""

import time
from typing import Any, NamedTuple

import numpy as np
from numba import njit, objmode

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.lapack import NO_WRAPPER_OPTIONS

# These are heuristics that were not fitted.
MIN_GAIN = 1e-3  # for a step to be taken
MIN_RELATIVE_PRECISION = 1e-13  # of a column's squared norm; keeps duplicate columns factorisable
MAX_EXPLAINED_FRACTION = 1 - 1e-14  # of the rss, by one term; keeps its gain finite
# A re-estimation that gains less than this fraction of the last addition waits until additions end.
DEFERRAL_FRACTION = 0.5
# The state is recomputed, to clear rounding error, at this interval of steps or this drop in rss.
REFRESH_INTERVAL = 100
REFRESH_RSS_RATIO = 1e-7
MAX_STALLED_STEPS = 3 * REFRESH_INTERVAL  # without improvement; the best state is then restored
SPARE_SLOT_COUNT = 64  # allocated beyond twice the active count
SIGNAL_CHECK_INTERVAL = 1e9  # multiplications between checks for Ctrl-C

NO_SLOT: Any = np.int64(-1)  # typed, or Numba compiles each function again for the literal

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"reassoc", "contract"}}
compile_entry_point = njit(cache=True, **_OPTIONS)
# Python never calls the inner functions, and they compile faster without the wrappers for that.
compile_inner = njit(**_OPTIONS, **NO_WRAPPER_OPTIONS)


class Problem(NamedTuple):
    """One output's regression, and the prior on its number of terms."""

    columns: Array  # (term, root row)
    squared_norms: Array  # (term,), of the columns
    gram: Array  # a cache of rows of the Gram matrix, which all outputs share
    gram_index: Array  # (term,), the index of its row in `gram`, or -1
    row_count: int
    family: Array  # (term,); the terms of one family share a prior on how many are active
    cost: Array  # (family, active count), the penalty for one more term
    target: Array  # (root row,)
    projection: Array  # (term,), columns @ target
    min_rss: float  # the part of the rss that no term can explain


class State(NamedTuple):
    """The active terms' posterior, in arrays with spare capacity, and every term's two factors."""

    active_terms: Array  # (slot,)
    mean: Array  # (slot,)
    covariance: Array  # (slot, slot)
    active_gram: Array  # (slot, term), rows of the Gram matrix
    sparsity: Array  # (term,)
    quality: Array  # (term,)
    active_counts: Array  # (family,)


@compile_inner
def maximise_objective(problem: Problem, precision: Array, max_steps: int) -> bool:
    """Add, re-estimate, delete and swap terms until no such step gains `MIN_GAIN`.

    Args:
        problem: The regression.
        precision: The starting precisions, (term,). They are updated in place.
        max_steps: The maximum number of passes over the terms.

    Returns:
        Whether the search converged.
    """
    state, rss, objective, _ = compute_state(problem, precision)
    refreshed_rss = rss
    multiplication_count = 0.0
    is_stationary = False
    best_objective, best_precision, best_step = objective, precision.copy(), 0
    for step in range(1, max_steps + 1):
        size = state.active_counts.sum()
        is_full = size == len(state.active_terms) < len(precision)
        if is_full or rss < REFRESH_RSS_RATIO * refreshed_rss or step % REFRESH_INTERVAL == 0:
            state, rss, objective, _ = compute_state(problem, precision)
            refreshed_rss = rss
            if objective > best_objective + MIN_GAIN:
                best_objective, best_precision, best_step = objective, precision.copy(), step
            elif step > best_step + MAX_STALLED_STEPS:
                for term, value in enumerate(best_precision):
                    precision[term] = value
                return True

        multiplication_count += size * (len(precision) + size * size) + problem.columns.size
        if multiplication_count > SIGNAL_CHECK_INTERVAL:
            multiplication_count = 0.0
            _check_signals()

        gain, term = _find_best_addition(problem, state, precision, rss, NO_SLOT, state.quality)
        if gain <= MIN_GAIN and is_stationary:
            gain, slot, term = _find_best_swap(problem, state, precision, rss)
            if gain <= MIN_GAIN:
                return True
            if slot >= 0:
                rss += _set_precision(problem, state, size, precision, slot, np.inf)
                size -= 1
        addition_gain = 0.0
        if gain > MIN_GAIN:
            rss, addition_gain = _add_term(problem, state, size, precision, rss, term)
        threshold = max(MIN_GAIN, DEFERRAL_FRACTION * addition_gain)
        rss, sweep_gain = _sweep_active_terms(problem, state, precision, rss, threshold)
        is_stationary = not (addition_gain or sweep_gain)
    return False


@compile_inner
def compute_state(problem: Problem, precision: Array) -> tuple[State, float, float, Array]:
    """Compute the state, rss, objective and inverse Cholesky factor from `precision` alone."""
    active_terms = np.flatnonzero(precision < np.inf)
    size = len(active_terms)
    term_count = len(precision)
    capacity = min(term_count, 2 * size + SPARE_SLOT_COUNT)
    state = State(
        np.empty(capacity, np.int64),
        np.empty(capacity),
        np.empty((capacity, capacity)),
        np.empty((capacity, term_count)),
        problem.squared_norms.copy(),
        problem.projection.copy(),
        np.zeros(len(problem.cost), np.int64),
    )
    residual = problem.target.copy()
    rss = problem.min_rss
    objective = 0.0
    inverse = np.empty((0, 0))
    if size:
        system = np.empty((size, size))
        projection = np.empty(size)
        for i, term in enumerate(active_terms):
            state.active_terms[i] = term
            row = _get_gram_row(problem, int(term))
            for k in range(term_count):
                state.active_gram[i, k] = row[k]
            for j in range(size):
                system[i, j] = row[active_terms[j]]
            system[i, i] += precision[term]
            projection[i] = problem.projection[term]
            family = problem.family[term]
            objective += (
                0.5 * np.log(precision[term]) - problem.cost[family, state.active_counts[family]]
            )
            state.active_counts[family] += 1
        inverse = _invert_lower(np.linalg.cholesky(system))
        whitened_projection = np.dot(inverse, projection)
        mean = np.dot(whitened_projection, inverse)
        covariance = np.dot(inverse.T, inverse)
        whitened_gram = np.dot(inverse, state.active_gram[:size])
        for i, term in enumerate(active_terms):
            state.mean[i] = mean[i]
            for j in range(size):
                state.covariance[i, j] = covariance[i, j]
            for k in range(term_count):
                state.sparsity[k] -= whitened_gram[i, k] ** 2
            _add_multiple(state.quality, -whitened_projection[i], whitened_gram[i])
            _add_multiple(residual, -mean[i], problem.columns[term])
            rss += precision[term] * mean[i] ** 2
            objective += np.log(inverse[i, i])
    rss += np.dot(residual, residual)
    return state, rss, objective - 0.5 * problem.row_count * np.log(rss), inverse


@compile_inner
def _find_best_addition(
    problem: Problem, state: State, precision: Array, rss: float, slot: int, overlap: Array
) -> tuple[float, int]:
    """Return the gain and the term of the best addition, after deleting `slot` unless it is -1.

    `overlap` is that slot's row of ``covariance @ active_gram``. Without a slot it has no effect.
    """
    weight = 0.0
    mean = 0.0
    deleted_family = -1
    if slot >= 0:
        weight = 1 / state.covariance[slot, slot]
        mean = state.mean[slot]
        deleted_family = problem.family[state.active_terms[slot]]
    # Within a family the gain rises with quality² / sparsity, so only the highest is a candidate.
    candidates = np.full(len(problem.cost), -1)
    scores = np.zeros(len(problem.cost))
    for term in range(len(precision)):
        sparsity = state.sparsity[term] + weight * overlap[term] ** 2
        squared_quality = (state.quality[term] + weight * mean * overlap[term]) ** 2
        family = problem.family[term]
        if (
            squared_quality > scores[family] * sparsity
            and precision[term] == np.inf
            and sparsity > MIN_RELATIVE_PRECISION * problem.squared_norms[term]
        ):
            candidates[family], scores[family] = term, squared_quality / sparsity
    best = (-np.inf, -1)
    for family, term in enumerate(candidates):
        if term >= 0:
            optimal_precision, gain = _optimise_precision(
                state.sparsity[term] + weight * overlap[term] ** 2,
                state.quality[term] + weight * mean * overlap[term],
                rss + weight * mean**2,
                problem.row_count,
                problem.squared_norms[term],
            )
            gain -= problem.cost[family, state.active_counts[family] - (family == deleted_family)]
            if gain > best[0] and optimal_precision < np.inf:
                best = (gain, term)
    return best


@compile_inner
def _find_best_swap(
    problem: Problem, state: State, precision: Array, rss: float
) -> tuple[float, int, int]:
    """Recompute the sparsity factors, and find the best addition or else the best swap.

    Returns:
        The gain, the slot to delete or -1, and the term to add.
    """
    size = state.active_counts.sum()
    if not size:
        return 0.0, -1, -1
    overlaps = np.dot(state.covariance[:size, :size].copy(), state.active_gram[:size])
    for k in range(len(precision)):
        state.sparsity[k] = problem.squared_norms[k]
    for slot in range(size):
        for k in range(len(precision)):
            state.sparsity[k] -= overlaps[slot, k] * state.active_gram[slot, k]
    gain, term = _find_best_addition(problem, state, precision, rss, NO_SLOT, state.quality)
    best = (gain, -1, term)
    if gain <= MIN_GAIN:
        for slot in range(size):
            deletion_gain = _compute_slot_gains(problem, state, precision, rss, slot)[0]
            addition_gain, term = _find_best_addition(
                problem, state, precision, rss, slot, overlaps[slot]
            )
            if deletion_gain + addition_gain > best[0]:
                best = (deletion_gain + addition_gain, slot, term)
    return best


@compile_inner
def _add_term(
    problem: Problem, state: State, size: int, precision: Array, rss: float, term: int
) -> tuple[float, float]:
    """Activate `term` if its exact factors show a gain. Return the new rss and the gain."""
    vector = _recompute_factors(problem, state, size, term)
    family = problem.family[term]
    sparsity = state.sparsity[term]
    quality = state.quality[term]
    optimal_precision, gain = _optimise_precision(
        sparsity, quality, rss, problem.row_count, problem.squared_norms[term]
    )
    gain -= problem.cost[family, state.active_counts[family]]
    if not gain > 0:
        return rss, 0.0
    row = _get_gram_row(problem, term)
    for k in range(len(row)):
        state.active_gram[size, k] = row[k]
    for i in range(size + 1):
        state.covariance[i, size] = state.covariance[size, i] = 0.0
    state.active_terms[size] = term
    state.mean[size] = 0.0
    precision[term] = optimal_precision
    state.active_counts[family] += 1
    weight = -1 / (optimal_precision + sparsity)
    _update_posterior(state, size + 1, vector, weight, quality)
    _update_factors(state, size + 1, vector, weight, quality)
    return rss + weight * quality**2, gain


@compile_inner
def _sweep_active_terms(
    problem: Problem, state: State, precision: Array, rss: float, threshold: float
) -> tuple[float, float]:
    """Apply the re-estimations and one deletion that gain over `threshold`. Return rss and gain."""
    size = state.active_counts.sum()
    total_gain = 0.0
    deletion_slot, best_deletion_gain = NO_SLOT, threshold
    for slot in range(size):
        deletion_gain, gain, optimal_precision = _compute_slot_gains(
            problem, state, precision, rss, slot
        )
        if deletion_gain >= gain and deletion_gain > best_deletion_gain:
            deletion_slot, best_deletion_gain = slot, deletion_gain
        elif gain > max(threshold, deletion_gain) and optimal_precision < np.inf:
            rss += _set_precision(problem, state, size, precision, slot, optimal_precision)
            total_gain += gain
    if deletion_slot >= 0:  # only one: either of two collinear terms can be deleted, but not both
        deletion_gain = _compute_slot_gains(problem, state, precision, rss, deletion_slot)[0]
        if deletion_gain > 0:
            rss += _set_precision(problem, state, size, precision, deletion_slot, np.inf)
            size -= 1
            total_gain += deletion_gain
    if total_gain and size:
        fitted_projection = np.dot(state.mean[:size], state.active_gram[:size])
        for k in range(len(precision)):
            state.quality[k] = problem.projection[k] - fitted_projection[k]
    return rss, total_gain


@compile_inner
def _set_precision(
    problem: Problem, state: State, size: int, precision: Array, slot: int, new_precision: float
) -> float:
    """Set an active term's precision, or delete it if that is infinite. Return the change in rss.

    Only a deletion updates the pruned terms' factors: other changes barely affect their sparsity.
    """
    term = state.active_terms[slot]
    mean = state.mean[slot]
    weight = 1 / (state.covariance[slot, slot] + 1 / (new_precision - precision[term]))
    vector = state.covariance[slot, :size].copy()
    _update_posterior(state, size, vector, weight, mean)
    precision[term] = new_precision
    if new_precision == np.inf:
        _update_factors(state, size, vector, weight, mean)
        last_slot = size - 1  # it moves into the free slot
        state.active_terms[slot] = state.active_terms[last_slot]
        state.mean[slot] = state.mean[last_slot]
        for k in range(len(precision)):
            state.active_gram[slot, k] = state.active_gram[last_slot, k]
        for i in range(size):
            state.covariance[slot, i] = state.covariance[last_slot, i]
        for i in range(size):
            state.covariance[i, slot] = state.covariance[i, last_slot]
        state.active_counts[problem.family[term]] -= 1
        _recompute_factors(problem, state, last_slot, term)
    return weight * mean**2


@compile_inner
def _compute_slot_gains(
    problem: Problem, state: State, precision: Array, rss: float, slot: int
) -> tuple[float, float, float]:
    """Return the gains of deleting and of re-estimating an active term, and its best precision."""
    term = state.active_terms[slot]
    variance = state.covariance[slot, slot]
    sparsity = max(1 / variance - precision[term], 0.0)
    quality = state.mean[slot] / variance
    rss_without_term = rss + quality * state.mean[slot]
    current_gain = _compute_gain(
        sparsity, quality, rss_without_term, problem.row_count, precision[term]
    )
    optimal_precision, optimal_gain = _optimise_precision(
        sparsity, quality, rss_without_term, problem.row_count, problem.squared_norms[term]
    )
    family = problem.family[term]
    deletion_gain = problem.cost[family, state.active_counts[family] - 1] - current_gain
    return deletion_gain, optimal_gain - current_gain, optimal_precision


@compile_inner
def _optimise_precision(
    sparsity: float, quality: float, rss: float, row_count: int, squared_norm: float
) -> tuple[float, float]:
    """Return a term's best precision, jointly with the noise, and its gain before the cost."""
    explained_fraction = quality**2 / (sparsity * rss)
    if not (
        sparsity > MIN_RELATIVE_PRECISION * squared_norm and row_count * explained_fraction > 1
    ):
        return np.inf, 0.0
    precision = max(
        sparsity * (1 - explained_fraction) / (row_count * explained_fraction - 1),
        MIN_RELATIVE_PRECISION * squared_norm,
    )
    return precision, _compute_gain(sparsity, quality, rss, row_count, precision)


@compile_inner
def _compute_gain(
    sparsity: float, quality: float, rss: float, row_count: int, precision: float
) -> float:
    """Return the gain before the cost of adding a term at `precision` to the model without it."""
    explained_fraction = min(quality**2 / ((precision + sparsity) * rss), MAX_EXPLAINED_FRACTION)
    return -0.5 * (row_count * np.log1p(-explained_fraction) + np.log1p(sparsity / precision))


@compile_inner
def _update_posterior(
    state: State, size: int, vector: Array, weight: float, projection: float
) -> None:
    """Subtract ``weight * vector vectorᵀ`` from the covariance. `projection` is ``vectorᵀ Φᵀy``."""
    for i in range(size):
        _add_multiple(state.covariance[i, :size], -weight * vector[i], vector)
        state.mean[i] -= weight * projection * vector[i]


@compile_inner
def _update_factors(
    state: State, size: int, vector: Array, weight: float, projection: float
) -> None:
    """Apply the rank-one update of `_update_posterior` to all sparsity and quality factors."""
    overlap = np.dot(vector, state.active_gram[:size])
    for k in range(len(overlap)):
        state.sparsity[k] += weight * overlap[k] ** 2
        state.quality[k] += weight * projection * overlap[k]


@compile_inner
def _recompute_factors(problem: Problem, state: State, size: int, term: int) -> Array:
    """Recompute a pruned term's factors. Return the vector of the rank-one update that adds it."""
    gram_column = np.empty(size)
    vector = np.empty(size + 1)
    for i in range(size):
        gram_column[i] = state.active_gram[i, term]
    sparsity = problem.squared_norms[term]
    quality = problem.projection[term]
    for i in range(size):
        total = 0.0
        for j in range(size):
            total += state.covariance[i, j] * gram_column[j]
        vector[i] = -total
        sparsity -= total * gram_column[i]
        quality -= state.mean[i] * gram_column[i]
    vector[size] = 1.0
    state.sparsity[term] = sparsity
    state.quality[term] = quality
    return vector


@compile_inner
def _get_gram_row(problem: Problem, term: int) -> Array:
    """Return a row of the Gram matrix, and compute it on first use."""
    if problem.gram_index[term] < 0:
        index = problem.gram_index[term] = problem.gram_index.max() + 1
        np.dot(problem.columns, problem.columns[term], problem.gram[index])
    return problem.gram[problem.gram_index[term]]


@compile_inner
def _add_multiple(total: Array, weight: float, values: Array) -> None:
    for i in range(len(total)):
        total[i] += weight * values[i]


@compile_inner
def _invert_lower(factor: Array) -> Array:
    inverse = np.zeros(factor.shape)
    for i in range(len(factor)):
        for j in range(i):
            _add_multiple(inverse[i, : j + 1], -factor[i, j] / factor[i, i], inverse[j])
        inverse[i, i] = 1 / factor[i, i]
    return inverse


@compile_inner
def _check_signals() -> None:
    """Enter the interpreter, which raises a pending KeyboardInterrupt."""
    with objmode():
        time.sleep(0)
