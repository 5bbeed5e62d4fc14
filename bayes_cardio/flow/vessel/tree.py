"""A vessel's binary tree of branches, and the search for it in the vessel's waveforms.

Agglomerative clustering gives a first tree, and nearest-neighbour interchanges refine it.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from bayes_cardio._utils.arrays import Array
from bayes_cardio.flow.vessel.equations import (
    MIN_RIDGE,
    Regression,
    Samples,
    compute_autocorrelation_time,
    downweight_common_mode,
)

ELEMENTS = ("resistance", "loss", "inertance")  # the coefficients of Q, Q|Q| and dQ/dt

MIN_CHI_SQUARE_GAIN = 6.0  # for an interchange to be accepted: Akaike's penalty for three terms

# Limits on the cost of a search, and its second prior. All are heuristics that were not fitted.
MAX_SEARCH_SAMPLES = 600
MAX_SINGLE_INTERCHANGES = 8  # tried individually in one round
BATCH_DIVISORS = (1, 4)  # a round first tries all disjoint interchanges at once, then a quarter
MAX_REFINEMENT_COST = 10**10  # passive fits in one refinement, times the cube of their term count
MAX_SMALL_TREE_ENDS = 50  # above it, passive fits, whose cost is cubic, are too slow to repeat
WEAK_RIDGE = 1e-5  # the prior of the second starting tree

# A pair of subtrees has eight series: for each subtree, three features and then the drop.
_FEATURE_INDICES = np.array([0, 1, 2, 4, 5, 6])
_DROP_INDICES = np.array([3, 7])


class Interchange(NamedTuple):
    """A swap of `branch` with its `uncle`, after which `parent` feeds `sibling` and `uncle`."""

    branch: int
    uncle: int
    sibling: int
    parent: int


@dataclass(frozen=True)
class Tree:
    """With n ends, branch i < n leads to end i, and branch n + j splits into `children[j]`.

    Children precede their parent, so the last branch is the trunk. Where three or more branches
    meet, the short branches that connect them have no impedance.
    """

    children: Array  # (end - 1, 2)

    @property
    def end_count(self) -> int:
        return len(self.children) + 1

    @property
    def branch_count(self) -> int:
        return 2 * self.end_count - 1

    @cached_property
    def incidence(self) -> Array:
        """1 where a branch feeds an end, (end, branch)."""
        incidence = np.eye(self.end_count, self.branch_count)
        for branch, pair in enumerate(self.children, self.end_count):
            incidence[:, branch] = incidence[:, pair].sum(axis=1)
        return incidence

    def is_identical(self, other: Tree) -> bool:
        """Test whether `other` has the same branches in the same order."""
        return np.array_equal(self.children, other.children)

    def label_branches(self, end_names: Sequence[str]) -> list[str]:
        """Name each branch by the ends that it feeds."""
        names = np.array(end_names, dtype=object)
        return ["+".join(names[column > 0]) for column in self.incidence.T]

    def find_shared_branches(self, other: Tree) -> Array:
        """Return a mask, (branch,), of those for which a branch of `other` feeds the same ends."""
        other_columns = {column.tobytes() for column in other.incidence.T}
        return np.array([column.tobytes() in other_columns for column in self.incidence.T])

    def list_interchanges(self) -> list[Interchange]:
        """List every swap of a branch with its uncle. Each changes only the parent branch."""
        interchanges = []
        for pair in self.children.tolist():
            for parent, uncle in permutations(pair):
                if parent < self.end_count:
                    continue
                siblings = self.children[parent - self.end_count].tolist()
                for branch, sibling in permutations(siblings):
                    interchanges.append(Interchange(branch, uncle, sibling, parent))
        return interchanges

    def apply_interchanges(self, interchanges: Sequence[Interchange]) -> Tree:
        """Apply `interchanges` that share no branch. A branch moves with its whole subtree."""
        end_count = self.end_count
        replacements = {}
        for interchange in interchanges:
            replacements[interchange.branch] = interchange.uncle
            replacements[interchange.uncle] = interchange.branch
        children: list[list[int]] = []

        def rebuild_subtree(branch: int) -> int:
            if branch < end_count:
                return branch
            pair = self.children[branch - end_count]
            children.append([rebuild_subtree(replacements.get(child, child)) for child in pair])
            return end_count + len(children) - 1

        rebuild_subtree(self.branch_count - 1)
        return Tree(np.array(children, dtype=np.int64))


def search_tree(samples: Samples, common_weight: float, should_refine: bool = True) -> Tree:
    """Find the best tree from two starts, for runs whose errors are not yet known.

    Exact runs need no prior. Where flows are nearly proportional and rounded, a join can mimic
    its neighbours with very large elements, which a weak prior prevents.

    Args:
        samples: The waveforms at the ends.
        common_weight: See `downweight_common_mode`.
        should_refine: Whether to apply `refine_tree` to each start.
    """
    trees = _deduplicate_trees(
        [cluster_ends(samples), cluster_ends(samples, WEAK_RIDGE, ridge_exponent=1.0)]
    )
    if should_refine:
        trees = _deduplicate_trees(
            [refine_tree(tree, samples, common_weight, MIN_RIDGE) for tree in trees]
        )
    if len(trees) == 1:
        return trees[0]
    return min(trees, key=lambda tree: compute_misfit(tree, samples, common_weight, MIN_RIDGE))


def cluster_ends(
    samples: Samples, ridge: Array | float = MIN_RIDGE, ridge_exponent: float = 0.0
) -> Tree:
    """Build a tree by joining subtrees in pairs, from the ends towards the inlet.

    Two branches meet if their elements explain the difference of their pressures. The pair with
    the least misfit is joined, and its junction then counts as one end, with the summed flow and
    the fitted pressure. So each pair costs a fit of six terms, whatever it feeds. An unconstrained
    fit bounds that misfit from below, which avoids most passive fits.

    `ridge` and `ridge_exponent` are as for `Regression.from_branches`.
    """
    forest = _Forest(samples.thin_to(MAX_SEARCH_SAMPLES), ridge, ridge_exponent)
    end_count = samples.drop.shape[1]
    queue = forest.create_candidates(*np.triu_indices(end_count, 1))
    heapq.heapify(queue)
    roots = set(range(end_count))
    children: list[tuple[int, int]] = []
    while len(roots) > 1:
        misfit, pair, factor, right_side, elements = heapq.heappop(queue)
        if not roots.issuperset(pair):
            continue
        if elements is None:
            elements, residual_norm = nnls(factor, right_side)
            misfit += residual_norm**2
            heapq.heappush(queue, _JoinCandidate(misfit, pair, factor, right_side, elements))
            continue
        parent = end_count + len(children)
        forest.join_pair(parent, pair, elements)
        children.append(pair)
        roots.difference_update(pair)
        other_roots = np.array(sorted(roots), int)
        for candidate in forest.create_candidates(other_roots, np.full(len(roots), parent)):
            heapq.heappush(queue, candidate)
        roots.add(parent)
    return Tree(np.array(children, dtype=np.int64).reshape(-1, 2))


def refine_tree(tree: Tree, samples: Samples, common_weight: float, ridge: float) -> Tree:
    """Undo wrong joins, which are detectable only once all ends are fitted together.

    Each round tries the interchanges with the highest expected gain, first in batches and then
    individually, and accepts the first trial that lowers the misfit significantly.
    """
    samples = samples.thin_to(MAX_SEARCH_SAMPLES)
    drop = downweight_common_mode(samples.drop, common_weight)
    regression = build_branch_regression(tree.incidence, samples, common_weight, ridge)
    coefficients, misfit = regression.solve_passive(drop)
    remaining_fit_count = MAX_REFINEMENT_COST // len(coefficients) ** 3
    while coefficients.any() and remaining_fit_count > 0:
        interchanges = tree.list_interchanges()
        if not interchanges:
            break
        residual = drop - regression.predict(coefficients)
        effective_sample_count = drop.size / compute_autocorrelation_time(residual)
        max_misfit = misfit * np.exp(-MIN_CHI_SQUARE_GAIN / effective_sample_count)

        new_incidence = np.column_stack(
            [tree.incidence[:, [swap.sibling, swap.uncle]].sum(axis=1) for swap in interchanges]
        )
        new_terms = build_branch_regression(new_incidence, samples, common_weight, ridge)
        active_terms = regression[np.flatnonzero(coefficients)]
        term_gains = active_terms.compute_gains(new_terms, drop, is_passive=True)
        gains = term_gains.reshape(-1, 3).sum(axis=1)

        for trial in _list_trials(interchanges, gains, min_gain=misfit - max_misfit):
            remaining_fit_count -= 1
            trial_tree = tree.apply_interchanges(trial)
            regression = build_branch_regression(
                trial_tree.incidence, samples, common_weight, ridge
            )
            solution = regression.solve_passive_below(drop, max_misfit)
            if solution is not None:
                tree = trial_tree
                coefficients, misfit = solution
                break
        else:
            break
    return tree


def fit_elements(
    tree: Tree,
    samples: Samples,
    common_weight: float,
    ridge: Array | float,
    ridge_exponent: float = 0.0,
) -> Array:
    """Fit the passive elements of `tree` to `samples`, and return them over (branch, 3)."""
    regression = build_branch_regression(
        tree.incidence, samples, common_weight, ridge, ridge_exponent
    )
    coefficients, _ = regression.solve_passive(downweight_common_mode(samples.drop, common_weight))
    return coefficients.reshape(-1, 3)


def compute_misfit(
    tree: Tree,
    samples: Samples,
    common_weight: float,
    ridge: Array | float,
    ridge_exponent: float = 0.0,
) -> float:
    """Compute the sum of squares by which trees are compared. A large tree's is unconstrained."""
    samples = samples.thin_to(MAX_SEARCH_SAMPLES)
    regression = build_branch_regression(
        tree.incidence, samples, common_weight, ridge, ridge_exponent
    )
    drop = downweight_common_mode(samples.drop, common_weight)
    if tree.end_count > MAX_SMALL_TREE_ENDS:
        return regression.compute_unconstrained_misfit(drop)
    return regression.solve_passive(drop)[1]


def build_branch_regression(
    incidence: Array,
    samples: Samples,
    common_weight: float,
    ridge: Array | float,
    ridge_exponent: float = 0.0,
) -> Regression:
    """Build the downweighted regression on the branches of `incidence` (end, branch)."""
    features = samples.compute_features(incidence)
    regression = Regression.from_branches(features, incidence, ridge, ridge_exponent)
    return regression.downweight_loadings(common_weight)


def _deduplicate_trees(trees: list[Tree]) -> list[Tree]:
    return list({tree.children.tobytes(): tree for tree in trees}.values())


def _list_trials(
    interchanges: list[Interchange], gains: Array, min_gain: float
) -> list[list[Interchange]]:
    """List the sets of interchanges to try: batches of those above `min_gain`, then single ones."""
    ranked = [interchanges[index] for index in np.argsort(-gains)]
    disjoint = _select_disjoint(ranked[: np.count_nonzero(gains > min_gain)])
    batch_sizes = [len(disjoint) // divisor for divisor in BATCH_DIVISORS]
    batches = [disjoint[:size] for size in batch_sizes if size > 1]
    return batches + [[interchange] for interchange in ranked[:MAX_SINGLE_INTERCHANGES]]


def _select_disjoint(interchanges: list[Interchange]) -> list[Interchange]:
    """Select greedily, in order, the interchanges that share no branch."""
    selected = []
    used_branches: set[int] = set()
    for interchange in interchanges:
        if used_branches.isdisjoint(interchange):
            selected.append(interchange)
            used_branches.update(interchange)
    return selected


class _JoinCandidate(NamedTuple):
    """A pair of subtrees. Until it has `elements`, its `misfit` is the unconstrained bound."""

    misfit: float
    pair: tuple[int, int]
    cholesky_factor: Array  # of its normal equations
    right_side: Array
    elements: Array | None = None


class _Forest:
    """The subtrees so far. Each has four series: its root's unit features, and the drop to it."""

    def __init__(self, samples: Samples, ridge: Array | float, ridge_exponent: float) -> None:
        end_count = samples.drop.shape[1]
        branch_count = 2 * end_count - 1
        self.samples = samples
        self.ridge = np.broadcast_to(ridge, (branch_count, 3))
        self.ridge_exponent = ridge_exponent
        self.incidence = np.eye(end_count, branch_count)
        self.end_counts = self.incidence.sum(axis=0)
        self.is_root = self.end_counts > 0

        self.series = np.zeros((branch_count, 4, len(samples)))
        self.series[:end_count, :3] = self._compute_unit_features(slice(end_count))
        # Only differences matter. Removing the mean reduces cancellation in the products.
        self.series[:end_count, 3] = samples.drop.T - samples.drop.mean(axis=1)

        end_series = self.series[:end_count].reshape(4 * end_count, -1)
        end_products = (end_series @ end_series.T).reshape(end_count, 4, end_count, 4)
        self.products = np.zeros((branch_count, 4, branch_count, 4))
        self.products[:end_count, :, :end_count] = end_products

    def join_pair(self, parent: int, pair: tuple[int, int], elements: Array) -> None:
        """Replace the roots `pair`, whose six scaled `elements` are fitted, by `parent`."""
        children = list(pair)
        child_series = self.series[children]
        end_counts = self.end_counts[children]
        branch_drops = np.einsum("pe,pes->ps", elements.reshape(2, 3), child_series[:, :3])
        junction_drops = child_series[:, 3] - branch_drops

        self.incidence[:, parent] = self.incidence[:, pair].sum(axis=1)
        self.end_counts[parent] = end_counts.sum()
        self.series[parent, :3] = self._compute_unit_features(slice(parent, parent + 1))[0]
        self.series[parent, 3] = end_counts @ junction_drops / end_counts.sum()
        self.is_root[children] = False
        self.is_root[parent] = True

        root_series = self.series[self.is_root].reshape(-1, len(self.samples))
        products = root_series @ self.series[parent].T
        self.products[self.is_root, :, parent] = products.reshape(-1, 4, 4)

    def create_candidates(self, first: Array, second: Array) -> list[_JoinCandidate]:
        """Fit each pair of roots, `first[i]` and `second[i]`, without constraints."""
        products = np.empty((len(first), 8, 8))
        products[:, :4, :4] = self.products[first, :, first]
        products[:, 4:, 4:] = self.products[second, :, second]
        products[:, :4, 4:] = -self.products[first, :, second]
        products[:, 4:, :4] = products[:, :4, 4:].mT
        end_counts = self.end_counts[[first, second]]
        products *= (end_counts.prod(axis=0) / end_counts.sum(axis=0))[:, None, None]

        ridge = np.hstack([self._compute_ridge(first), self._compute_ridge(second)])
        penalty = ridge.clip(MIN_RIDGE)[..., None] * np.eye(6)
        gram = products[:, _FEATURE_INDICES[:, None], _FEATURE_INDICES] + penalty
        lower_factors = np.linalg.cholesky(gram)
        moments = products[:, _FEATURE_INDICES[:, None], _DROP_INDICES].sum(axis=-1, keepdims=True)
        right_sides = np.linalg.solve(lower_factors, moments)[..., 0]
        total_squares = products[:, _DROP_INDICES[:, None], _DROP_INDICES].sum(axis=(1, 2))
        misfits = total_squares - (right_sides**2).sum(axis=1)
        pairs = zip(first.tolist(), second.tolist(), strict=True)
        return list(
            map(_JoinCandidate, misfits.tolist(), pairs, lower_factors.mT, right_sides, strict=True)
        )

    def _compute_ridge(self, branches: Array) -> Array:
        return self.ridge[branches] * self.end_counts[branches, None] ** self.ridge_exponent

    def _compute_unit_features(self, branches: slice) -> Array:
        """Return the features of `branches` with unit norm, (branch, 3, sample)."""
        features = self.samples.compute_features(self.incidence[:, branches]).transpose(1, 2, 0)
        norms = np.linalg.norm(features, axis=-1, keepdims=True)
        return features / np.where(norms > 0, norms, 1.0)
