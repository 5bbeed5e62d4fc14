"""Marginal distributions of inputs, parsed from `inputs` and stored without pickle; category codes.

Every marginal has a `support`, a `cdf`, a `quantile` function and a `quadrature` rule.
`is_declared` is True if the user gave it, and False if it was inferred from the training rows.
"""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Self, get_args

import numpy as np
import pandas as pd
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio.errors import BayesCardioError, format_list, require
from bayes_cardio.io.serialization import declare_keys, decode_record, encode_record

MAX_DEGREE = 100  # the degree up to which a quadrature must keep polynomials orthonormal
MAX_CATEGORIES = MAX_DEGREE + 1

# The quadrature of a continuous input. These are heuristics that were not fitted.
NORMAL_SCORES = np.linspace(-12, 12, 1501)  # the normal scores of the nodes
HEAVY_TAIL_MOMENT = 8  # a distribution without a moment of this order is heavy-tailed
HEAVY_TAIL_MAX_SCORE = 5  # truncating there omits 3e-7 of the probability on each side
TAIL_START_FRACTION = 0.9  # of the extreme normal score; nodes beyond it form the outer tails
MAX_TAIL_CONTRIBUTION = 0.01  # the outer tails' fraction of a moment's integral, if it converges
MAX_CHECKED_TAIL_PROBABILITY = 1e-9  # quantiles further out are verified with the CDF
TAIL_PROBABILITY_TOLERANCE = 0.01  # the relative error that this verification allows

type Quadrature = tuple[Array, Array]  # nodes, and weights that sum to one
type Marginal = Interval | ScipyMarginal | TabulatedMarginal | Discrete | Categories

type Inputs = Sequence[Any] | Mapping[Any, Any] | None
type _QuantileFunction = Callable[[Any], Any]

# Heuristics that were not fitted.
SUPPORT_TOLERANCE = 1e-3  # of the rows' range; a table's rounding can move an edge point outside
DISCRETE_TAIL_PROBABILITY = 1e-15  # omitted from each end of a discrete distribution
MAX_DISCRETE_VALUES = 100_000  # bounds the size of a discrete distribution's quadrature
MAX_FIXED_INTEGER = 2**53  # rows are arrays of floats, which would round a larger integer
TABULATED_SCORES = np.linspace(-7, 7, 4001)  # the normal scores of a `TabulatedMarginal`
MAX_BOUNDED_STEP_RATIO = 0.3  # of successive steps of its quantile, at unit steps in the score
PROBE_PROBABILITIES = (0.1234, 0.3817, 0.8761)  # arbitrary points that test a distribution

FIXED_PREFIX = "fixed at "  # of a fixed input's description; part of the file format

OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}


@declare_keys(low="low", high="high", is_declared="given")
@dataclass(frozen=True)
class Interval:
    """A uniform distribution, over the user's bounds or else the range of the training rows."""

    low: float
    high: float
    is_declared: bool = True
    stored_kind = "Interval"
    is_bounded = True

    @property
    def support(self) -> tuple[float, float]:
        return self.low, self.high

    @property
    def quadrature(self) -> Quadrature:
        nodes, weights = special.roots_legendre(MAX_DEGREE + 1)
        return self.quantile((nodes + 1) / 2), weights / 2

    def cdf(self, values: Array) -> Array:
        return np.clip((values - self.low) / (self.high - self.low), 0, 1)

    def quantile(self, probability: Array) -> Array:
        return self.low + probability * (self.high - self.low)

    def convert_scores(self, scores: Array) -> Array:
        """Return the quantiles at standard normal `scores`."""
        return self.quantile(special.ndtr(scores))

    def __str__(self) -> str:
        return f"uniform on [{self.low:.6g}, {self.high:.6g}]"


class _ContinuousMarginal:
    """A distribution that is integrated by the trapezoidal rule in its normal score."""

    is_declared = True

    @property
    def _quantile_grid(self) -> tuple[Array, Array]:
        """Evenly spaced normal scores, and the quantiles at them."""
        raise NotImplementedError

    @cached_property
    def quadrature(self) -> Quadrature:
        scores, nodes = self._quantile_grid
        # Polynomials have no finite norm under a heavy tail, unless the tail is truncated.
        max_score = np.inf if self.has_moment(HEAVY_TAIL_MOMENT) else HEAVY_TAIL_MAX_SCORE
        is_included = abs(scores) <= max_score
        return nodes[is_included], special.softmax(-(scores[is_included] ** 2) / 2)

    def has_moment(self, order: int) -> bool:
        """Return whether the integral of this moment converges before the outer tails."""
        scores, nodes = self._quantile_grid
        median = np.interp(0, scores, nodes)
        with np.errstate(divide="ignore"):
            log_integrand = order * np.log(abs(nodes - median)) - scores**2 / 2
        is_lower_tail = scores < TAIL_START_FRACTION * scores[0]
        is_upper_tail = scores > TAIL_START_FRACTION * scores[-1]
        tail_contribution = special.softmax(log_integrand)[is_lower_tail | is_upper_tail].sum()
        return bool(tail_contribution < MAX_TAIL_CONTRIBUTION)


@declare_keys(name="name", args="args", keywords="keywords")
@dataclass(frozen=True)
class ScipyMarginal(_ContinuousMarginal):
    """The continuous distribution ``scipy.stats.<name>(*args, **keywords)``."""

    name: str
    args: Sequence[float]
    keywords: dict[str, float]
    stored_kind = "Named"

    @property
    def support(self) -> tuple[float, float]:
        return self._distribution.support()

    def cdf(self, values: Array) -> Array:
        return self._distribution.cdf(values)

    def quantile(self, probability: Array) -> Array:
        return self._distribution.ppf(probability)

    @property
    def is_bounded(self) -> bool:
        return bool(np.isfinite(self.support).all())

    def convert_scores(self, scores: Array) -> Array:
        """Return the quantiles at standard normal `scores`, which may lie far in either tail."""
        tail = np.maximum(special.ndtr(-abs(scores)), np.finfo(float).tiny)
        values = np.empty(len(scores))
        values[scores < 0] = self._distribution.ppf(tail[scores < 0])
        values[scores >= 0] = self._distribution.isf(tail[scores >= 0])
        return values

    def __str__(self) -> str:
        return format_distribution_call(self.name, self.args, self.keywords)

    @cached_property
    def _distribution(self) -> Any:
        from scipy import stats

        family: Any = getattr(stats, self.name, None)
        require(
            isinstance(family, stats.rv_continuous),
            f"scipy.stats has no continuous distribution named {self.name!r}. Check the name.",
        )
        return family(*self.args, **self.keywords)

    @cached_property
    def _quantile_grid(self) -> tuple[Array, Array]:
        # Many of SciPy's quantile functions fail in the far tails, so the CDF verifies each node.
        distribution = self._distribution
        is_lower = NORMAL_SCORES <= 0
        tail_probabilities = special.ndtr(-abs(NORMAL_SCORES))
        with np.errstate(all="ignore"):
            lower_nodes = distribution.ppf(tail_probabilities[is_lower])
            upper_nodes = distribution.isf(tail_probabilities[~is_lower])
            round_trip = np.r_[distribution.cdf(lower_nodes), distribution.sf(upper_nodes)]
        nodes = np.r_[lower_nodes, upper_nodes]
        is_accurate = abs(round_trip / tail_probabilities - 1) < TAIL_PROBABILITY_TOLERANCE
        is_central = tail_probabilities > MAX_CHECKED_TAIL_PROBABILITY
        is_valid = np.isfinite(nodes) & (is_accurate | is_central)
        return NORMAL_SCORES[is_valid], nodes[is_valid]


@declare_keys(description="description", probabilities="probabilities", quantiles="quantiles")
@dataclass(frozen=True)
class TabulatedMarginal(_ContinuousMarginal):
    """Any other continuous distribution, as its quantiles at evenly spaced normal scores."""

    description: str
    probabilities: Sequence[float]
    quantiles: Sequence[float]
    stored_kind = "Tabulated"

    @property
    def support(self) -> tuple[float, float]:
        return self.quantiles[0], self.quantiles[-1]

    def cdf(self, values: Array) -> Array:
        return np.interp(values, self.quantiles, self.probabilities)

    def quantile(self, probability: Array) -> Array:
        return np.interp(probability, self.probabilities, self.quantiles)

    @property
    def is_bounded(self) -> bool:
        """Whether the quantiles level off at both ends, since `support` is only the table's."""
        return all(ratio < MAX_BOUNDED_STEP_RATIO for _, ratio in self._tail_steps)

    def convert_scores(self, scores: Array) -> Array:
        """Return the quantiles at standard normal `scores`, extrapolated beyond the table.

        The quantile's steps continue geometrically, which is exact for a normal or a lognormal.
        """
        grid, quantiles = self._quantile_grid
        values = np.interp(scores, grid, quantiles)
        for sign, (step, ratio) in zip((-1, 1), self._tail_steps, strict=True):
            excess = np.maximum(sign * scores - grid[-1], 0)
            rate = np.log(ratio)
            values += (
                step * ratio**2 * excess * special.exprel(rate * excess) / special.exprel(rate)
            )
        return values

    @cached_property
    def _tail_steps(self) -> list[tuple[float, float]]:
        """For each end, the quantile's last but one unit step, and its ratio to the one before."""
        grid, quantiles = self._quantile_grid
        steps = []
        for end in (grid[0], grid[-1]):  # the last step is skipped, since rounding affects it
            inner, outer = np.diff(np.interp(end - np.sign(end) * np.r_[3, 2, 1], grid, quantiles))
            steps.append((outer, outer / inner if outer * inner > 0 else np.finfo(float).tiny))
        return steps

    def __str__(self) -> str:
        return self.description

    @property
    def _quantile_grid(self) -> tuple[Array, Array]:
        min_score = special.ndtri(self.probabilities[0])
        return np.linspace(min_score, -min_score, len(self.quantiles)), np.array(self.quantiles)


class _FiniteMarginal:
    """A distribution whose quadrature lists all its values, in increasing order."""

    @property
    def quadrature(self) -> Quadrature:
        raise NotImplementedError

    @property
    def support(self) -> tuple[float, float]:
        nodes, _ = self.quadrature
        return nodes[0], nodes[-1]

    def cdf(self, values: Array) -> Array:
        nodes, weights = self.quadrature
        return np.r_[0, weights.cumsum()][nodes.searchsorted(values, "right")]

    def quantile(self, probability: Array) -> Array:
        nodes, weights = self.quadrature
        return nodes[weights.cumsum()[:-1].searchsorted(probability, "right")]


@declare_keys(
    description="description", values="values", probabilities="probabilities", is_declared="given"
)
@dataclass(frozen=True)
class Discrete(_FiniteMarginal):
    """A numeric input that takes `values`, in increasing order, with `probabilities`."""

    description: str
    values: Sequence[float] | Array
    probabilities: Sequence[float] | Array
    is_declared: bool = True
    stored_kind = "Discrete"

    @classmethod
    def from_samples(cls, column: Array) -> Self:
        """Create the empirical distribution of one input's training values, (row,)."""
        values, counts = np.unique(column, return_counts=True)
        noun = "values" if len(values) > 1 else "value"
        description = (
            f"as in the training rows ({len(values):,} {noun} from {values[0]:.6g} to "
            f"{values[-1]:.6g})"
        )
        return cls(description, values, counts / len(column), is_declared=False)

    @property
    def quadrature(self) -> Quadrature:
        return np.asarray(self.values, dtype=float), np.asarray(self.probabilities)

    def __str__(self) -> str:
        return self.description


@declare_keys(levels="levels", probabilities="probabilities", given="given")
@dataclass(frozen=True)
class Categories(_FiniteMarginal):
    """A categorical input, whose levels are unordered: ``Categories(["tissue", "mechanical"])``.

    Args:
        levels: The categories, as text or as numeric codes.
        probabilities: A positive weight for each level. They are normalised to sum to one, and are
            equal by default.
        given: False if the levels were inferred from the training rows.
    """

    levels: Sequence[Any]
    probabilities: Sequence[float] | None = None
    given: bool = field(default=True, kw_only=True, repr=False)
    stored_kind = "Categories"

    def __post_init__(self) -> None:
        levels = _parse_levels(self.levels)
        probabilities = _normalise_weights(self.probabilities, len(levels))
        object.__setattr__(self, "levels", levels)
        object.__setattr__(self, "probabilities", probabilities)

    @property
    def is_declared(self) -> bool:
        return self.given

    @property
    def has_text_levels(self) -> bool:
        return isinstance(self.levels[0], str)

    @property
    def codes(self) -> Array:
        """The number that encodes each level in a fit's `x`: the level, or for text its index."""
        if self.has_text_levels:
            return np.arange(len(self.levels), dtype=float)
        return np.array(self.levels, dtype=float)

    @property
    def quadrature(self) -> Quadrature:
        order = self.codes.argsort()
        return self.codes[order], np.array(self.probabilities)[order]

    def positions(self, codes: Array) -> Array:
        """Return the index in `levels` of each of `codes`, (row,), or -1 for an unknown code."""
        matches = codes[:, None] == self.codes
        return np.where(matches.any(axis=1), matches.argmax(axis=1), -1)

    def __str__(self) -> str:
        pairs = zip(self.levels, self.probabilities or (), strict=True)
        entries = ", ".join(f"{level} {100 * probability:.3g}%" for level, probability in pairs)
        if self.is_declared:
            return f"categories ({entries})"
        return f"categories as in the training rows ({entries})"


def encode_marginal(marginal: Marginal) -> dict[str, Any]:
    """Encode a marginal as a JSON-compatible dict."""
    return {"kind": marginal.stored_kind} | encode_record(marginal)


def decode_marginal(record: dict[str, Any]) -> Marginal:
    """Decode a marginal from the result of `encode_marginal`."""
    classes_by_kind = {member.stored_kind: member for member in get_args(Marginal.__value__)}
    values = dict(record)
    marginal_class = classes_by_kind[values.pop("kind")]
    return decode_record(marginal_class, values)


def format_distribution_call(name: str, args: Sequence[float], keywords: dict[str, float]) -> str:
    """Format a distribution as a Python call, such as ``lognorm(0.3, scale=2)``."""
    arguments = [f"{value:.6g}" for value in args]
    arguments += [f"{key}={value:.6g}" for key, value in keywords.items()]
    return f"{name}({', '.join(arguments)})"


def is_fixed(marginal: Marginal | None) -> bool:
    """Return whether the user fixed the input at one number, which is `marginal.support[0]`."""
    # By the description, since stored fits treat a distribution with one value as any other.
    return isinstance(marginal, Discrete) and marginal.description.startswith(FIXED_PREFIX)


def get_fixed_values(inputs: Mapping[Any, Any]) -> dict[str, float]:
    """Return the number of each fixed input by name, from marginals or the user's `inputs`."""
    return {
        str(name): marginal.support[0]
        for name, entry in inputs.items()
        if (is_number(entry) or isinstance(entry, Discrete))
        and is_fixed(marginal := parse_marginal(entry, str(name)))
    }


def is_number(description: Any) -> bool:
    """Return whether an entry of `inputs` is a scalar of Python, NumPy or xarray."""
    if getattr(description, "ndim", None) == 0:
        description = description.item()
    return isinstance(description, Real)


def check_any_input_varies(marginals: Mapping[str, Marginal]) -> None:
    """Reject `marginals` that fix every input."""
    require(
        not all(map(is_fixed, marginals.values())),
        f"Every input is fixed: {format_list(marginals)}. Give at least one of them bounds or a "
        "distribution, or evaluate the single row with `predict` or `run`.",
    )


def list_integer_inputs(marginals: Mapping[str, Marginal]) -> tuple[str, ...]:
    """Return the names of the discrete inputs whose values are all integers."""
    return tuple(name for name, marginal in marginals.items() if _is_integer_valued(marginal))


def find_categories(
    column: pd.Series, name: str, require_repeated_text: bool = True
) -> Categories | None:
    """Infer the categories of a column of text, or of pandas' categorical type.

    Args:
        column: The training values of one input.
        name: The input's name, for error messages.
        require_repeated_text: Whether to reject a column with fewer than two rows per level.

    Returns:
        The levels with their observed frequencies, or None if the column is numeric.
    """
    if not _is_categorical(column):
        return None
    _check_no_missing_category(column, name)
    counts = column.astype(object).value_counts(sort=False)
    min_rows_per_level = 2 if require_repeated_text else 1
    max_level_count = min(MAX_CATEGORIES, max(2, len(column) / min_rows_per_level))
    require(
        len(counts) <= max_level_count,
        f"Column {name!r} has {len(counts):,} distinct text values in {len(column):,} rows, so it "
        "holds row labels rather than categories. Drop the column.",
    )
    spellings = counts.index.astype(str).str.strip().str.casefold()
    require(
        spellings.is_unique,
        f"Column {name!r} has {counts.index[spellings.duplicated(False)].tolist()}, which differ "
        "only in case or spaces. Spell each category one way, or list them in bc.Categories.",
    )
    return Categories(counts.index.tolist(), counts.tolist(), given=False)


def encode_categories(column: pd.Series, categories: Categories, name: str) -> Array:
    """Convert the levels in the column `name` to their codes, (row,)."""
    _check_no_missing_category(column, name)
    column = column.astype(object)
    if categories.has_text_levels:
        indices = pd.Index(categories.levels).get_indexer(column.astype(str))
    else:
        values = pd.to_numeric(column, errors="coerce").astype(float)
        indices = pd.Index(categories.codes).get_indexer(values)
    if (indices < 0).any():
        raise BayesCardioError(
            f"Column {name!r} has {column.iloc[indices.argmin()]!r}; expected one of its "
            f"categories {list(categories.levels)}."
        )
    return categories.codes[indices]


def decode_categories(codes: pd.DataFrame, categories: Mapping[str, Categories]) -> pd.DataFrame:
    """Return a copy of the table with levels instead of codes in each categorical column."""
    table = codes.copy()
    for name, marginal in categories.items():
        indices = marginal.positions(codes[name].to_numpy())
        table[name] = np.array(marginal.levels)[indices]
    return table


def encode_one_hot(x: Array, names: Sequence[str], categories: Mapping[str, Categories]) -> Array:
    """Replace each categorical column of `x`, (row, input), by an indicator for each level."""
    if not categories:
        return x
    blocks = [
        column == categories[name].codes if name in categories else column
        for name, column in zip(names, x.T[..., None], strict=True)
    ]
    return np.hstack(blocks).astype(float)


def get_one_hot_names(names: Sequence[str], categories: Mapping[str, Categories]) -> list[str]:
    """Return the names of the columns of `encode_one_hot`."""
    column_names = []
    for name in names:
        if name in categories:
            column_names += [f"{name}={level}" for level in categories[name].levels]
        else:
            column_names.append(name)
    return column_names


def _parse_levels(levels: Sequence[Any]) -> tuple[Any, ...]:
    """Validate the levels of `Categories`, and convert them all to Python numbers or to text."""
    example = 'bc.Categories(["tissue", "mechanical"])'
    require(
        np.iterable(levels) and not isinstance(levels, str),
        f"levels must be a list, as in {example}; got {levels!r:.60}.",
    )
    levels = [level.item() if isinstance(level, np.generic) else level for level in levels]
    if not all(isinstance(level, Real) for level in levels):
        levels = [str(level) for level in levels]
    require(
        0 < len(set(levels)) == len(levels) <= MAX_CATEGORIES,
        f"levels must hold from 1 to {MAX_CATEGORIES} categories without duplicates, as in "
        f"{example}; got {len(levels)}, of which {len(set(levels))} are distinct.",
    )
    return tuple(levels)


def _normalise_weights(probabilities: Sequence[float] | None, count: int) -> tuple[float, ...]:
    weights = np.ones(count) if probabilities is None else probabilities
    require(
        np.shape(weights) == (count,)
        and all(isinstance(weight, Real) and 0 < float(weight) < np.inf for weight in weights),
        f"probabilities must hold one positive number for each of the {count} categories; got "
        f"{probabilities!r:.60}.",
    )
    # Rounding the total makes this idempotent, so loading a fit leaves the probabilities unchanged.
    total = float(f"{sum(weights):.13g}")
    return tuple(np.divide(weights, total).tolist())


def _is_integer_valued(marginal: Marginal) -> bool:
    if not isinstance(marginal, Discrete):
        return False
    if is_fixed(marginal):
        return isinstance(marginal.values[0], int)
    return all(float(value).is_integer() for value in marginal.values)


def _is_categorical(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return True
    if pd.api.types.is_numeric_dtype(column) or not pd.api.types.is_string_dtype(column.dtype):
        return False
    # A column that is mostly numbers is numeric, and any stray text in it is rejected later.
    is_mostly_numeric = pd.to_numeric(column, errors="coerce").notna().mean() >= 0.5
    return not is_mostly_numeric


def _check_no_missing_category(column: pd.Series, name: str) -> None:
    is_missing = column.isna()
    if is_missing.any():
        location = f"{column.index.name or 'row'} {is_missing.idxmax()}"
        raise BayesCardioError(
            f"Column {name!r} has no category in {location}. Give every row a category."
        )


def get_declared_marginals(inputs: Inputs, names: Sequence[str]) -> list[Marginal | None]:
    """Return the marginal that `inputs` declares for each of `names`, or None if it has none."""
    if inputs is None:
        return [None] * len(names)
    if isinstance(inputs, Mapping):
        by_name = {str(name): description for name, description in inputs.items()}
        unknown_names = sorted(by_name.keys() - set(names))
        require(
            not unknown_names,
            f"inputs= names {unknown_names}, but the columns of x are {list(names)}.",
        )
        inputs = [by_name.get(name) for name in names]
    else:
        require(
            hasattr(inputs, "__len__") and len(inputs) == len(names),
            f"inputs= must list one (low, high) or distribution for each of the {len(names)} "
            "inputs, or be a dict by name.",
        )
        check_input_list(inputs)
    return [
        None if description is None else parse_marginal(description, name)
        for description, name in zip(inputs, names, strict=True)
    ]


def check_input_list(inputs: Sequence[Any]) -> None:
    """Reject a list that holds only numbers, which may be meant as bounds or as samples."""
    if len(inputs) and all(isinstance(entry, Real) for entry in inputs):
        raise BayesCardioError(
            f"inputs={inputs!r:.60} holds only numbers. Pass (low, high) or a distribution for "
            "each input, as in [(0, 1)]. To fix every input, pass a dict by name."
        )


def learn_marginals(x: Array, names: Sequence[str], inputs: Inputs = None) -> tuple[Marginal, ...]:
    """Return each input's declared marginal, or else the uniform one over its training range.

    Args:
        x: The training rows, (row, input). They must lie in the support of declared marginals.
        names: The names of the columns of `x`.
        inputs: The user's declarations.
    """
    minima = x.min(axis=0).tolist()
    maxima = x.max(axis=0).tolist()
    declared_marginals = get_declared_marginals(inputs, names)
    marginals: list[Marginal] = []
    for name, declared, low, high in zip(names, declared_marginals, minima, maxima, strict=True):
        marginal = declared or Interval(low, high, is_declared=False)
        support_low, support_high = marginal.support
        tolerance = SUPPORT_TOLERANCE * (high - low)
        if low < support_low - tolerance or high > support_high + tolerance:
            raise BayesCardioError(
                f"Input {name!r} ranges from {low:g} to {high:g}, outside its declared support "
                f"[{support_low:g}, {support_high:g}]. Widen the bounds, or check the units."
            )
        marginals.append(marginal)
    return tuple(marginals)


def parse_marginal(description: Any, name: str) -> Marginal:
    """Convert the entry of `inputs` for the input `name` to a marginal."""
    if isinstance(
        description, Interval | ScipyMarginal | TabulatedMarginal | Discrete | Categories
    ):
        return description
    if hasattr(description, "cdf"):
        return _convert_scipy_distribution(description, name)
    if is_number(description):
        value = parse_number(description, name)
        return Discrete(f"{FIXED_PREFIX}{value}", [value], [1.0])
    try:
        low, high = (float(bound) for bound in description)
    except (TypeError, ValueError) as error:
        raise BayesCardioError(
            f"Input {name!r} is described by {description!r}. Pass (low, high), a continuous or "
            "discrete scipy.stats distribution, bc.Categories([...]), or a number to fix it."
        ) from error
    if not -np.inf < low < high < np.inf:
        raise BayesCardioError(
            f"The bounds of input {name!r} are ({low:g}, {high:g}). Pass finite (low, high), "
            "with low below high."
        )
    return Interval(low, high)


def parse_distribution(text: str) -> Any:
    """Parse a call of a `scipy.stats` distribution on literal numbers, without executing code.

    Args:
        text: A call such as ``"lognorm(s=0.3, scale=2)"``.

    Returns:
        The frozen distribution.
    """
    try:
        return _evaluate_call(ast.parse(text, mode="eval").body)
    except (ArithmeticError, SyntaxError, TypeError, ValueError) as error:
        raise BayesCardioError(
            f"Cannot parse the distribution {text!r}. Name one of scipy.stats with "
            'its parameters, such as "norm(1, 0.1)" or "lognorm(s=0.3, scale=2)".'
        ) from error


def _evaluate_call(node: ast.expr) -> Any:
    from scipy import stats

    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        raise ValueError("expected a call of a name")
    family = getattr(stats, node.func.id, None)
    if not isinstance(family, stats.rv_continuous | stats.rv_discrete):
        raise ValueError(f"{node.func.id} is not a distribution of scipy.stats")
    args = [_evaluate_number(argument) for argument in node.args]
    keywords = {str(keyword.arg): _evaluate_number(keyword.value) for keyword in node.keywords}
    return family(*args, **keywords)


def _evaluate_number(node: ast.expr) -> float:
    """Evaluate a number, ``inf``, or arithmetic on those, such as ``10**4``."""
    match node:
        case ast.Name("inf") | ast.Attribute(ast.Name("np" | "numpy" | "math"), "inf"):
            return np.inf
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate_number(operand)
        case ast.BinOp(left, operation, right) if type(operation) in OPERATORS:
            apply_operator = OPERATORS[type(operation)]
            return float(apply_operator(_evaluate_number(left), _evaluate_number(right)))
    return float(ast.literal_eval(node))


def parse_number(number: Any, name: str) -> int | float:
    """Validate the number that fixes the input `name`, and return it as a Python int or float."""
    if not isinstance(number, Real):
        number = number.item()
    require(
        not isinstance(number, bool),
        f"Input {name!r} is fixed at the boolean {number}. Pass a number, such as 0 or 1.",
    )
    value = int(number) if isinstance(number, Integral) else float(number)
    if isinstance(value, int):
        require(
            abs(value) <= MAX_FIXED_INTEGER,
            f"Input {name!r} is fixed at {value}; expected an integer of magnitude at most 2**53. "
            "Pass a float, or set the value in the simulator.",
        )
    require(np.isfinite(value), f"Input {name!r} is fixed at {value}. Pass a finite number.")
    return value


def _convert_scipy_distribution(distribution: Any, name: str) -> Marginal:
    """Convert a frozen distribution, or one of SciPy's newer distribution objects."""
    from scipy import stats

    quantile = _get_quantile_function(distribution, name)
    if _has_point_mass(distribution, quantile(0.5)):
        return _convert_discrete_distribution(distribution, quantile, name)
    family = _get_family(distribution)
    if getattr(family, "name", "") == "uniform" or isinstance(distribution, stats.Uniform):
        low, high = distribution.support()
        return Interval(float(low), float(high))
    if call := _find_scipy_call(distribution):
        return ScipyMarginal(*call)
    probabilities = special.ndtr(TABULATED_SCORES)
    description = f"tabulated {type(family).__name__}"
    return TabulatedMarginal(description, probabilities.tolist(), quantile(probabilities).tolist())


def _has_point_mass(distribution: Any, value: Array) -> bool:
    # The density is tested first, because `pmf` of SciPy's transformed distributions never returns.
    if hasattr(distribution, "pdf") and np.isfinite(distribution.pdf(value)):
        return False
    return hasattr(distribution, "pmf") and distribution.pmf(value) > 0


def _get_family(distribution: Any) -> Any:
    return getattr(distribution, "dist", distribution)


def _get_quantile_function(distribution: Any, name: str) -> _QuantileFunction:
    """Return the quantile function of a univariate distribution with valid parameters."""
    quantile = getattr(distribution, "ppf", None) or getattr(distribution, "icdf", None)
    if quantile is None:
        raise BayesCardioError(
            f"Input {name!r} is described by a {type(distribution).__name__}, which has no "
            "quantile function. Pass a univariate distribution, such as scipy.stats.norm(0, 1), or "
            "for data scipy.stats.rv_histogram. bc.propagate also takes a table of samples."
        )
    probabilities = np.array(PROBE_PROBABILITIES)
    try:
        round_trip = distribution.cdf(quantile(probabilities))
    except TypeError, ValueError:
        round_trip = np.nan
    require(
        np.shape(round_trip) == probabilities.shape and np.isfinite(round_trip).all(),
        f"The parameters of the distribution of input {name!r} are missing or invalid. "
        "Pass a frozen distribution, such as scipy.stats.norm(0, 1).",
    )
    return quantile


def _find_scipy_call(distribution: Any) -> tuple[str, list[float], dict[str, float]] | None:
    """Return the name and arguments from which `scipy.stats` rebuilds `distribution`, if any."""
    from scipy import stats

    family = _get_family(distribution)
    family_name = getattr(family, "name", "")
    if type(getattr(stats, family_name, None)) is not type(family):
        return None
    args = [float(value) for value in getattr(distribution, "args", ())]
    keywords = {key: float(value) for key, value in getattr(distribution, "kwds", {}).items()}
    return family_name, args, keywords


def _convert_discrete_distribution(
    distribution: Any, quantile: _QuantileFunction, name: str
) -> Discrete:
    values = _list_discrete_values(distribution, quantile, name)
    weights = distribution.pmf(values)
    call = _find_scipy_call(distribution)
    description = format_distribution_call(*call) if call else f"discrete on {len(values)} values"
    is_possible = weights > 0
    probabilities = weights[is_possible] / weights.sum()
    return Discrete(description, values[is_possible].tolist(), probabilities.tolist())


def _list_discrete_values(distribution: Any, quantile: _QuantileFunction, name: str) -> Array:
    listed_values = getattr(_get_family(distribution), "xk", None)
    if listed_values is not None:  # rv_discrete(values=...), perhaps shifted by `loc`
        return listed_values + (distribution.support()[0] - listed_values[0])
    min_value = float(quantile(DISCRETE_TAIL_PROBABILITY))
    require(
        distribution.cdf(min_value + MAX_DISCRETE_VALUES) >= 1 - DISCRETE_TAIL_PROBABILITY,
        f"The distribution of input {name!r} has over {MAX_DISCRETE_VALUES:,} likely values. "
        "Pass a continuous distribution instead.",
    )
    return np.arange(min_value, quantile(1 - DISCRETE_TAIL_PROBABILITY) + 1)
