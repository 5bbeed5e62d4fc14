"""Experimental designs: sample new ones, and find the levels and replicates of existing ones.

A rounded copy of a row is a replicate too. It is close to its original relative to each input's
range, and relative to the spacing of the rows. Call a row's isolation ratio the distance to its
k-th neighbour over that to the next one, at the k where it is smallest. Among random points in one
dimension, P(ratio < r) is at most r / (1 - r), whatever their density. It is lower in more
dimensions and in regular designs. Rows are merged only if small ratios are significantly more
frequent than that, and if the digits of each value show that rounding can explain their difference.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal, Protocol, runtime_checkable

import numpy as np
import pandas as pd
from scipy import special

from bayes_cardio._utils.arrays import Array, check_memory_limit
from bayes_cardio._utils.random_streams import create_rng
from bayes_cardio.distributions.marginals import (
    Categories,
    Inputs,
    Marginal,
    check_any_input_varies,
    check_input_list,
    decode_categories,
    is_fixed,
    list_integer_inputs,
    parse_marginal,
)
from bayes_cardio.errors import check_integer, require

MAX_RUNS = 10**7  # a guard against mistyped counts
DESIGN_COPY_COUNT = 4  # copies of the rows at peak memory, in the unit cube and the inputs' units

# Values closer than this, relative to an input's largest magnitude, differ by rounding alone.
LEVEL_TOLERANCE = 1e-13
# The number of levels up to which an interpolating polynomial stays close to the function.
MAX_DISCRETE_LEVELS = 8
# An input is gridded if it has at most this many levels per design point. A heuristic.
MAX_GRID_LEVEL_RATIO = 0.75

# The largest rounding error over an input's range: twice that of 4 digits from 1,000 to 1,100.
MAX_ROUNDING_ERROR = 1e-2
# The same over the value itself, if the input has one sign. It separates log-spaced values.
MAX_RELATIVE_ERROR = 5e-2
MAX_ROUNDED_DIGITS = 7  # a value with more is taken to have the precision of a float32
MAX_UNIT_FRACTION = 0.6  # of the last digit: a half, and a margin for a second rounding
MAX_ISOLATION_RATIO = 0.25  # half of that of evenly spaced points
COPY_SIGNIFICANCE = 1e-3  # the probability that a random 1-D design has any rows merged
# These bound the time of the search.
MAX_COPY_COUNT = 4  # of one row, each rounded differently
MAX_SCREENED_ROWS = 2048
SEARCH_RADIUS = 0.2  # over the range; a more distant neighbour counts as being at this distance


@runtime_checkable
class DesignSource(Protocol):
    """An object that knows the distributions of its inputs, as every `Model` does."""

    def get_design_marginals(self) -> Mapping[str, Marginal]:
        """Return the distribution of each input, by name."""


def design(
    inputs: Inputs | DesignSource,
    runs: int,
    kind: Literal["sobol", "lhs"] = "sobol",
    seed: int = 0,
) -> pd.DataFrame:
    """Sample a space-filling design: the inputs at which to run a simulator.

    Args:
        inputs: Bounds or distributions as for `fit`, or a `Model` whose input distributions are
            to be used. A number gives a constant column, and does not affect the other columns.
        runs: The number of rows.
        kind: "sobol" for a scrambled Sobol sequence, or "lhs" for a Latin hypercube. A Sobol
            design is best balanced at a power of two, and a longer one with the same seed extends
            a shorter one.
        seed: The random seed.

    Returns:
        A table over (run, input), in the inputs' units.
    """
    require(kind in ("sobol", "lhs"), f'kind must be "sobol" or "lhs"; got {kind!r}.')
    check_integer("runs", runs, 1, MAX_RUNS)
    marginals = _resolve_marginals(inputs)
    require(marginals, "inputs must give bounds or a distribution for at least one input.")
    check_any_input_varies(marginals)
    sample_rows = _sample_latin_hypercube if kind == "lhs" else sample_sobol_rows
    rows = sample_rows(marginals.values(), runs, create_rng(seed))

    integer_dtypes = dict.fromkeys(list_integer_inputs(marginals), int)
    table = pd.DataFrame(rows, columns=list(marginals)).astype(integer_dtypes)
    categories = {
        name: marginal for name, marginal in marginals.items() if isinstance(marginal, Categories)
    }
    return decode_categories(table, categories)


def sample_sobol_rows(
    marginals: Iterable[Marginal], row_count: int, rng: np.random.Generator
) -> Array:
    """Sample the first `row_count` points of a scrambled Sobol sequence, over (row, input)."""
    from scipy.stats import qmc

    marginals = list(marginals)
    require(
        len(marginals) <= qmc.Sobol.MAXDIM,
        f"A Sobol sequence takes up to {qmc.Sobol.MAXDIM:,} inputs; got {len(marginals):,}. Use "
        'fewer, or a design of kind="lhs".',
    )
    exponent = int(row_count - 1).bit_length()
    _check_design_memory(2**exponent, len(marginals))
    engine = qmc.Sobol(_count_varying_inputs(marginals), bits=52, rng=rng)
    return _map_varying_inputs(marginals, engine.random_base2(exponent)[:row_count])


def apply_quantile_functions(marginals: Iterable[Marginal], probabilities: Array) -> Array:
    """Map points of the unit cube, (row, input), to samples of the `marginals`."""
    pairs = zip(marginals, probabilities.T, strict=True)
    return np.array([marginal.quantile(column) for marginal, column in pairs]).T


@dataclass(frozen=True, eq=False)
class Levels:
    """The distinct values of each input in a design. A design point is a distinct row.

    A rounded copy of a row counts as that row.

    Attributes:
        x: The design, (row, input).
    """

    x: Array

    @cached_property
    def original_rows(self) -> Array | None:
        """The index of each row's most precise version, (row,), or None without rounded copies."""
        return find_original_rows(self.x)

    @cached_property
    def merged_x(self) -> Array:
        """The design, with each rounded copy replaced by its original."""
        return self.x if self.original_rows is None else self.x[self.original_rows]

    @cached_property
    def counts(self) -> Array:
        """The number of levels of each input, (input,)."""
        columns = self.merged_x.T.copy()
        columns.sort()
        return _find_level_starts(columns).sum(axis=1) + 1

    @cached_property
    def design_point_indices(self) -> Array | None:
        """The index of each row's design point, (row,), or None if no point is replicated."""
        if self.counts.max() == len(self.x):
            return None
        indices = self.index_design_points(np.arange(len(self.counts)))
        has_replicates = indices.max() + 1 < len(indices)
        return indices if has_replicates else None

    @property
    def design_point_count(self) -> int:
        """The number of distinct rows."""
        if self.design_point_indices is None:
            return len(self.x)
        return int(self.design_point_indices.max()) + 1

    @property
    def is_gridded(self) -> Array:
        """Whether each input varies through levels that several design points share, (input,)."""
        return (self.counts > 1) & (self.counts <= MAX_GRID_LEVEL_RATIO * self.design_point_count)

    def get_values(self, input_index: int) -> Array:
        """Return one input's levels, in increasing order."""
        column = np.sort(self.merged_x[:, input_index])
        return column[np.r_[True, _find_level_starts(column)]]

    def get_level_indices(self, input_index: int) -> Array:
        """Return the index of each row's value among one input's levels, (row,)."""
        column = self.merged_x[:, input_index]
        return self.get_values(input_index).searchsorted(column, "right") - 1

    def index_design_points(self, input_indices: Array) -> Array:
        """Index each row's combination of some inputs' levels, in order of first appearance."""
        point_indices = np.zeros(len(self.x), dtype=int)
        for input_index in input_indices:
            keys = point_indices * self.counts[input_index] + self.get_level_indices(input_index)
            _, first_rows, key_indices = np.unique(keys, return_index=True, return_inverse=True)
            appearance_ranks = first_rows.argsort().argsort()
            point_indices = appearance_ranks[key_indices]
        return point_indices

    def has_integer_codes(self, input_index: int) -> bool:
        """Return whether an input's levels are a few consecutive integers from 0 or 1."""
        if not 1 < self.counts[input_index] <= min(MAX_DISCRETE_LEVELS, len(self.x) / 2):
            return False
        values = self.get_values(input_index)
        return bool(values[0] in (0, 1) and (np.diff(values) == 1).all())

    def is_full_factorial(self, is_discrete: Array) -> bool:
        """Return whether every input has few levels, and the rows hold every combination of them.

        Args:
            is_discrete: A mask, (input,), of the inputs that are known to be discrete. These may
                have any number of levels.
        """
        is_enumerable = is_discrete | (self.counts <= MAX_DISCRETE_LEVELS)
        return bool(is_enumerable.all()) and self.design_point_count == prod(self.counts.tolist())


def _resolve_marginals(inputs: Inputs | DesignSource) -> Mapping[str, Marginal]:
    if isinstance(inputs, DesignSource):
        return inputs.get_design_marginals()
    if not isinstance(inputs, Mapping):
        entries = list(inputs or ())
        check_input_list(entries)
        inputs = {f"x{index}": entry for index, entry in enumerate(entries)}
    return {name: parse_marginal(entry, name) for name, entry in inputs.items()}


def _sample_latin_hypercube(
    marginals: Iterable[Marginal], row_count: int, rng: np.random.Generator
) -> Array:
    from scipy.stats import qmc

    marginals = list(marginals)
    _check_design_memory(row_count, len(marginals))
    engine = qmc.LatinHypercube(_count_varying_inputs(marginals), rng=rng)
    return _map_varying_inputs(marginals, engine.random(row_count))


def _count_varying_inputs(marginals: Iterable[Marginal]) -> int:
    return sum(not is_fixed(marginal) for marginal in marginals)


def _map_varying_inputs(marginals: list[Marginal], probabilities: Array) -> Array:
    """Map `probabilities`, (row, input that is not fixed), to rows of all the inputs.

    A fixed input takes no dimension of the unit cube, so it does not change the others' samples.
    """
    columns = iter(probabilities.T)
    zeros = np.zeros(len(probabilities))
    samples = [
        marginal.quantile(zeros if is_fixed(marginal) else next(columns)) for marginal in marginals
    ]
    return np.array(samples).T


def _check_design_memory(row_count: int, input_count: int) -> None:
    check_memory_limit(
        DESIGN_COPY_COUNT * 8 * row_count * input_count,
        f"A design of {row_count:,} rows and {input_count:,} inputs",
        "Request fewer rows.",
    )


def _find_level_starts(columns: Array) -> Array:
    """Return whether each sorted value, from the second on, differs from its predecessor."""
    max_magnitude = np.maximum(-columns[..., :1], columns[..., -1:])
    return columns[..., 1:] - columns[..., :-1] > LEVEL_TOLERANCE * max_magnitude


def find_original_rows(x: Array) -> Array | None:
    """Find the most precise version of each row of the design `x`, (row, input).

    Returns:
        The index of that version, (row,), or None if no row is a rounded copy of another.
    """
    if len(x) < 3 or not x.size:
        return None
    columns = np.ascontiguousarray(x.T)  # several times faster to reduce
    low = columns.min(axis=1)
    high = columns.max(axis=1)
    span = np.where(high > low, high - low, 1)
    has_one_sign = (low >= 0) | (high <= 0)
    if len(x) > MAX_SCREENED_ROWS:
        # Unlike a random sample, a slab holds the copies of its rows.
        heights = (np.sqrt(np.arange(2, 2 + len(columns))) / span) @ columns
        distances = abs(heights - heights.mean())
        slab = x[distances.argpartition(MAX_SCREENED_ROWS)[:MAX_SCREENED_ROWS]]
        if not _find_copy_pairs(slab[_index_distinct_rows(slab)[0]], span, has_one_sign).size:
            return None
    elif not _has_close_rows(columns, span):
        return None
    first_rows, distinct_indices = _index_distinct_rows(x)
    pairs = _find_copy_pairs(x[first_rows], span, has_one_sign)
    if not pairs.size:
        return None
    return first_rows[_select_originals(x[first_rows], pairs)][distinct_indices]


def _has_close_rows(columns: Array, span: Array) -> bool:
    """Return whether any two rows are within `MAX_ROUNDING_ERROR`. It is faster than a tree."""
    tolerances = MAX_ROUNDING_ERROR * span
    order = columns[0].argsort()
    keys = columns[0, order]
    counts = keys.searchsorted(keys + tolerances[0], "right") - np.arange(1, len(keys) + 1)
    first = np.repeat(np.arange(len(keys)), counts)
    second = first + 1 + np.arange(len(first)) - np.repeat(counts.cumsum() - counts, counts)
    for column, tolerance in zip(columns[1:], tolerances[1:], strict=True):
        values = column[order]
        is_close = abs(values[first] - values[second]) <= tolerance
        first = first[is_close]
        second = second[is_close]
        if not len(first):
            break
    return bool(len(first))


def _index_distinct_rows(x: Array) -> tuple[Array, Array]:
    """Return the first row of each distinct row, and each row's index among those."""
    values = np.ascontiguousarray(x + 0.0)  # the sum converts -0.0 to 0.0
    keys = values.view(f"V{values[0].nbytes}").ravel()
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


def _find_copy_pairs(x: Array, span: Array, has_one_sign: Array) -> Array:
    """Return pairs of indices, (2, pair), of the distinct rows `x` that are copies."""
    from scipy.spatial import KDTree

    scaled = x / span
    tree = KDTree(scaled, balanced_tree=False)
    nearest = tree.query(scaled, [2], p=np.inf, distance_upper_bound=MAX_ROUNDING_ERROR)[0]
    rows = np.flatnonzero(np.isfinite(nearest))
    if not len(rows):
        return np.empty((2, 0), dtype=int)
    ranks = range(2, MAX_COPY_COUNT + 3)  # the first neighbour is the row itself
    distances, neighbours = tree.query(
        scaled[rows], ranks, p=np.inf, distance_upper_bound=SEARCH_RADIUS
    )
    distances = distances.clip(np.finfo(float).tiny, SEARCH_RADIUS)
    neighbours = neighbours[:, :-1].clip(max=len(x) - 1)  # SciPy marks none by len(x)

    is_close = distances[:, :-1] <= MAX_ROUNDING_ERROR
    values = x[rows][:, has_one_sign]
    units = _compute_rounding_units(x[rows])
    for rank, indices in enumerate(neighbours.T):
        max_differences = MAX_UNIT_FRACTION * np.maximum(units, _compute_rounding_units(x[indices]))
        is_close[:, rank:] &= (abs(x[indices] - x[rows]) <= max_differences).all(1, keepdims=True)
        errors = abs(x[indices][:, has_one_sign] - values)
        is_close[:, rank:] &= (errors <= MAX_RELATIVE_ERROR * abs(values)).all(1, keepdims=True)
    ratios = np.where(is_close, distances[:, :-1] / distances[:, 1:], 1)
    min_ratios = ratios.min(axis=1)
    is_copy = np.arange(MAX_COPY_COUNT) <= ratios.argmin(axis=1)[:, None]
    is_copy[min_ratios > _select_max_ratio(min_ratios, len(x))] = False
    return np.array([rows[is_copy.nonzero()[0]], neighbours[is_copy]])


def _compute_rounding_units(values: Array) -> Array:
    """Return the unit of each value's last nonzero digit. It is infinite for 0."""
    magnitudes = np.where(values, abs(values), 1)
    leading_units = 10 ** np.floor(np.log10(magnitudes))
    units = leading_units / 10 ** (MAX_ROUNDED_DIGITS - 1)
    for digit in reversed(range(MAX_ROUNDED_DIGITS - 1)):
        multiples = magnitudes / leading_units * 10**digit
        is_multiple = abs(multiples - multiples.round()) <= multiples * np.finfo(np.float32).eps
        units = np.where(is_multiple, leading_units / 10**digit, units)
    return np.where(values, units, np.inf)


def _select_max_ratio(ratios: Array, row_count: int) -> float:
    """Return the largest of the isolation `ratios` that is significant, or -1 if none is."""
    # The two rows of a pair have nearly the same ratio, so they count as one trial.
    pair_ratios = np.sort(ratios[ratios <= MAX_ISOLATION_RATIO])[1::2]
    counts = np.arange(1, len(pair_ratios) + 1)
    trial_count = row_count // 2
    chance = pair_ratios / (1 - pair_ratios)
    p_values = special.bdtrc(counts - 1, trial_count, chance)
    # These levels sum to COPY_SIGNIFICANCE over all counts.
    is_significant = p_values < COPY_SIGNIFICANCE / (counts * (counts + 1))
    # Many true copies would otherwise make the chance pairs significant too.
    is_significant &= pair_ratios <= MAX_ISOLATION_RATIO * counts / trial_count
    return pair_ratios[is_significant].max(initial=-1.0)


def _select_originals(x: Array, pairs: Array) -> Array:
    """Return, for each row, the row with the most digits among those that `pairs` connect to it."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(len(x), len(x)))
    _, labels = csgraph.connected_components(graph, directed=False)
    with np.errstate(over="ignore"):
        single = x.astype(np.float32)
    # A value that has passed through single precision has many digits that carry no information.
    digit_counts = np.where(
        single == x,
        np.strings.str_len(single.astype(str)) - 0.5,
        np.strings.str_len(x.astype(str)),
    )
    order = np.argsort(-digit_counts.sum(axis=1), kind="stable")
    return order[np.unique(labels[order], return_index=True)[1]][labels]
