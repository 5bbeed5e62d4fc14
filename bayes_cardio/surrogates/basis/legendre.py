"""The polynomial chaos basis: products of each input's orthonormal polynomials, by multi-index."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import islice, product
from math import comb
from numbers import Integral, Real
from typing import NamedTuple, Self

import numpy as np
from numba import njit
from scipy import sparse

from bayes_cardio._utils.arrays import Array
from bayes_cardio.distributions.marginals import (
    MAX_DEGREE,
    Categories,
    Discrete,
    Inputs,
    Interval,
    Marginal,
    Quadrature,
    learn_marginals,
)
from bayes_cardio.errors import BayesCardioError, check_integer, require
from bayes_cardio.io.serialization import declare_keys
from bayes_cardio.surrogates.basis.families import Family, create_family

MAX_TERMS = 20_000  # bounds the time and memory of a fit; a heuristic
Q_NORM_TOLERANCE = 1e-9  # keeps a term whose q-norm equals the degree up to rounding

# A sparse multi-index: (input index, order) for each factor, where the order is a polynomial's
# degree or a contrast's number. The empty tuple is the constant.
type Term = tuple[tuple[int, int], ...]

# Each input's name, and its levels if it is categorical.
type _InputLabels = tuple[tuple[str, tuple[str, ...]], ...]


@dataclass(frozen=True)
class Factors:
    """The univariate factors from which terms may be formed.

    Attributes:
        max_orders: The maximum order of each input; 0 for an input that is in no term.
        categorical: The indices of the inputs whose factors are contrasts, all of degree 1.
        aliased: Terms that are excluded, along with their multiples.
    """

    max_orders: tuple[int, ...]
    categorical: frozenset[int] = frozenset()
    aliased: frozenset[Term] = frozenset()

    def get_degrees(self, term: Term) -> list[int]:
        """Return the degree of each factor of `term`."""
        return [1 if input_index in self.categorical else order for input_index, order in term]

    def is_aliased(self, term: Term) -> bool:
        """Return whether `term` is in `aliased`, or is a multiple of a term that is."""
        return any(divisor in self.aliased for divisor in self.iterate_divisors(term))

    def iterate_divisors(self, term: Term) -> Iterator[Term]:
        """Yield every term that lowers or drops factors of `term`, including `term` itself."""
        input_indices = [input_index for input_index, _ in term]
        order_choices = (
            (0, order) if input_index in self.categorical else range(order + 1)
            for input_index, order in term
        )
        for orders in product(*order_choices):
            pairs = zip(input_indices, orders, strict=True)
            yield tuple((input_index, order) for input_index, order in pairs if order)


@declare_keys(degree="degree", q_norm="q_norm", interaction="interaction")
@dataclass(frozen=True)
class Truncation:
    """A hyperbolic truncation of a polynomial chaos expansion.

    Attributes:
        degree: The maximum q-norm of the degrees of a term's factors.
        q_norm: The exponent q, in (0, 1]. At 1, the q-norm is the total degree.
        interaction: The maximum number of inputs in a term, or None for no limit.
    """

    degree: int
    q_norm: float = 1.0
    interaction: int | None = None

    def __post_init__(self) -> None:
        require(
            isinstance(self.degree, Integral) and 0 <= self.degree <= MAX_DEGREE,
            f'degree must be "auto" or an integer from 0 to {MAX_DEGREE}; got {self.degree!r}.',
        )
        require(
            isinstance(self.q_norm, Real) and 0 < self.q_norm <= 1,
            f"q_norm must be above 0 and at most 1; got {self.q_norm!r}.",
        )
        if self.interaction is not None:
            check_integer("interaction", self.interaction, 1)

    def count_terms(self, factors: Factors) -> int:
        """Count the terms. If they must be enumerated, the count stops at ``MAX_TERMS + 1``."""
        term_count = self._count_in_closed_form(factors)
        return len(self._enumerate_terms(factors)) if term_count is None else term_count

    def list_terms(self, factors: Factors) -> tuple[Term, ...]:
        """List the terms by increasing total degree, starting with the constant."""
        return _list_sorted_terms(self, factors)

    def _count_in_closed_form(self, factors: Factors) -> int | None:
        """Count the terms of a plain total-degree basis, or return None for any other."""
        has_order_limit = any(0 < max_order < self.degree for max_order in factors.max_orders)
        if self.q_norm < 1 or has_order_limit or factors.categorical or factors.aliased:
            return None
        input_count = sum(map(bool, factors.max_orders))
        max_factor_count = min(self.degree, self.interaction or input_count)
        return sum(comb(input_count, n) * comb(self.degree, n) for n in range(max_factor_count + 1))

    def _enumerate_terms(self, factors: Factors) -> list[Term]:
        return list(islice(self._iterate_extensions((), factors), MAX_TERMS + 1))

    def _iterate_extensions(self, term: Term, factors: Factors) -> Iterator[Term]:
        """Yield `term` and, depth first, every term that extends it by factors of later inputs."""
        if factors.aliased and factors.is_aliased(term):
            return
        yield term
        used_norm = sum(degree**self.q_norm for degree in factors.get_degrees(term))
        remaining_norm = self.degree**self.q_norm - used_norm
        max_degree = int((remaining_norm + Q_NORM_TOLERANCE) ** (1 / self.q_norm))
        if len(term) == self.interaction or max_degree == 0:
            return
        first_input = term[-1][0] + 1 if term else 0
        for input_index in range(first_input, len(factors.max_orders)):
            max_order = factors.max_orders[input_index]
            if input_index not in factors.categorical:
                max_order = min(max_order, max_degree)
            for order in range(1, max_order + 1):
                yield from self._iterate_extensions((*term, (input_index, order)), factors)


@lru_cache(maxsize=128)
def _list_sorted_terms(truncation: Truncation, factors: Factors) -> tuple[Term, ...]:
    term_count = truncation._count_in_closed_form(factors)
    if term_count is not None and term_count > MAX_TERMS:
        raise _create_size_error(truncation, factors, f"{term_count:,}")
    terms = truncation._enumerate_terms(factors)
    if not 0 < len(terms) <= MAX_TERMS:
        raise _create_size_error(truncation, factors, f"over {MAX_TERMS:,}")

    def get_sort_key(term: Term) -> tuple[int, list[tuple[int, int]], Term]:
        # Graded lexicographic order: P2(a) precedes P1(a)*P1(b), which precedes P2(b).
        degrees = factors.get_degrees(term)
        pairs = zip(term, degrees, strict=True)
        return sum(degrees), [(input_index, -degree) for (input_index, _), degree in pairs], term

    return tuple(sorted(terms, key=get_sort_key))


def _create_size_error(truncation: Truncation, factors: Factors, size: str) -> BayesCardioError:
    input_count = sum(map(bool, factors.max_orders))
    return BayesCardioError(
        f"Degree {truncation.degree} in {input_count} inputs gives {size} terms, and the limit is "
        f'{MAX_TERMS:,}. Try a lower degree, degree="auto", q_norm=0.5 or interaction=2.'
    )


@dataclass(frozen=True)
class Legendre:
    """The default basis: a polynomial chaos expansion, orthonormal for independent inputs.

    A uniform input has Legendre polynomials, any other numeric input its own orthonormal
    polynomials, and a categorical input has contrasts. A term is labelled like
    ``P2(a)*P1(b)*C(valve=tissue)``. `learn` creates one from training rows.

    Args:
        names: The inputs' names.
        maps: Each input's marginal distribution.
        truncation: The degree, q-norm and interaction order that select the terms.
        constant: Whether the first term is the constant.
        families: Each input's orthonormal functions. By default they are computed from `maps`.
        highest: The maximum order of each input that the training rows determine.
        aliased: The terms that the training rows confound with simpler ones. They are excluded.
    """

    names: tuple[str, ...]
    maps: tuple[Marginal, ...]
    truncation: Truncation
    constant: bool = True
    families: tuple[Family, ...] = field(default=(), kw_only=True, repr=False, compare=False)
    highest: tuple[int, ...] | None = field(default=None, kw_only=True, repr=False)
    aliased: frozenset[Term] = field(default=frozenset(), kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if tuple(family.marginal for family in self.families) != tuple(self.maps):
            object.__setattr__(self, "families", tuple(map(create_family, self.maps)))

    @classmethod
    def learn(
        cls,
        x: Array,
        names: Sequence[str],
        degree: int,
        q_norm: float = 1.0,
        interaction: int | None = None,
        inputs: Inputs = None,
        constant: bool = True,
    ) -> Self:
        """Create the basis for some training rows.

        Args:
            x: The training rows, (row, input), in the user's units.
            names: The names of the columns of `x`.
            degree: The maximum q-norm of the degrees of a term's factors.
            q_norm: The exponent of the hyperbolic truncation, in (0, 1].
            interaction: The maximum number of inputs in a term, or None for no limit.
            inputs: Bounds or distributions, as for `fit`. An undeclared input is uniform over its
                range in `x`.
            constant: Whether to include the constant term.

        Returns:
            A basis that is orthonormal under the inputs' distributions.
        """
        truncation = Truncation(degree, q_norm, interaction)
        marginals = learn_marginals(np.asarray(x, dtype=float), names, inputs)
        return cls(tuple(names), marginals, truncation, constant)

    def relearned(self, x: Array) -> Self:
        """Return this basis with the ranges of undeclared inputs taken from `x`, (row, input)."""
        families = list(self.families)
        for input_index, interval in enumerate(learn_marginals(x, self.names)):
            marginal = self.maps[input_index]
            if isinstance(marginal, Interval) and not marginal.is_declared:
                families[input_index] = create_family(interval)
        marginals = tuple(family.marginal for family in families)
        return replace(self, maps=marginals, families=tuple(families))

    def with_degree(self, degree: int) -> Self:
        """Return this basis truncated at another degree."""
        return replace(self, truncation=replace(self.truncation, degree=degree))

    @property
    def categories(self) -> dict[str, Categories]:
        """The distributions of the categorical inputs, by name."""
        pairs = zip(self.names, self.maps, strict=True)
        return {name: marginal for name, marginal in pairs if isinstance(marginal, Categories)}

    @property
    def is_discrete(self) -> Array:
        """Whether each input is discrete or categorical, (input,)."""
        return np.array([isinstance(marginal, Discrete | Categories) for marginal in self.maps])

    @cached_property
    def factors(self) -> Factors:
        """The univariate factors from which the terms are formed."""
        max_orders = [
            0 if _is_constant(marginal) else family.size
            for marginal, family in zip(self.maps, self.families, strict=True)
        ]
        if self.highest:
            max_orders = list(map(min, max_orders, self.highest, strict=True))
        categorical = frozenset(
            index for index, marginal in enumerate(self.maps) if isinstance(marginal, Categories)
        )
        return Factors(tuple(max_orders), categorical, self.aliased)

    @property
    def products(self) -> tuple[Term, ...]:
        """Each term as (input index, order) pairs. An order is a degree or a contrast's number."""
        return self.truncation.list_terms(self.factors)[self._first_term :]

    @property
    def products_by_degree(self) -> tuple[Term, ...]:
        """Each term as (input index, degree) pairs, where every contrast has degree 1."""
        categorical = self.factors.categorical
        if not categorical:
            return self.products

        def convert_to_degrees(term: Term) -> Term:
            return tuple((index, 1 if index in categorical else order) for index, order in term)

        return tuple(map(convert_to_degrees, self.products))

    @cached_property
    def terms(self) -> tuple[str, ...]:
        """The label of each term."""
        return _format_terms(self.truncation, self.factors, self._input_labels)[self._first_term :]

    @cached_property
    def indices(self) -> Array:
        """The multi-indices: the order of each input in each term, (term, input)."""
        indices = np.zeros((len(self.products), len(self.names)), dtype=np.int8)
        for row, term in zip(indices, self.products, strict=True):
            for input_index, order in term:
                row[input_index] = order
        return indices

    @property
    def degrees(self) -> Array:
        """The total degree of each term, (term,)."""
        return _plan_products(self.truncation, self.factors).steps[self._first_term :, 2]

    def format_term(self, term: Term) -> str:
        """Format the label of any `term` in these inputs."""
        return _format_term(term, self._input_labels)

    def design(self, x: Array, out: Array | None = None) -> Array:
        """Evaluate the design matrix.

        Args:
            x: The inputs, (row, input), in the user's units.
            out: An array to fill, (row, term), in Fortran order.

        Returns:
            The value of each term, (row, term), in Fortran order.
        """
        x = np.asarray(x, dtype=float)
        steps, offsets = _plan_products(self.truncation, self.factors)
        factor_values = np.empty((offsets[-1], len(x)))
        factor_values[0] = 1
        for input_index, family in enumerate(self.families):
            input_factors = factor_values[offsets[input_index] : offsets[input_index + 1]]
            if len(input_factors):
                family.evaluate(x[:, input_index], self.names[input_index], input_factors)
        if out is None:
            out = np.empty((len(x), len(steps) - self._first_term), order="F")
        _multiply_factors(factor_values, steps, self._first_term, out.T)
        return out

    @property
    def _first_term(self) -> int:
        """The index of this basis's first term in the truncation's list, where 0 is constant."""
        return 0 if self.constant else 1

    @property
    def _input_labels(self) -> _InputLabels:
        levels_by_name = {
            name: tuple(map(str, marginal.levels)) for name, marginal in self.categories.items()
        }
        return tuple((name, levels_by_name.get(name, ())) for name in self.names)


def compute_conversion_matrix(
    basis: Legendre, terms: Array, quadratures: Sequence[Quadrature | None]
) -> tuple[sparse.csr_array, Array]:
    """Express terms of `basis` in the basis that is orthonormal under other input distributions.

    Args:
        basis: The source basis.
        terms: The indices of the source terms to convert.
        quadratures: Each input's target distribution, or None where it is unchanged.

    Returns:
        The matrix that converts coefficients, (source term, target term), and the target terms'
        multi-indices, (target term, input).
    """
    indices = basis.indices[terms]
    matrix = sparse.eye_array(len(indices), format="csr")
    for input_index, quadrature in enumerate(quadratures):
        source_orders = indices[:, input_index]
        if quadrature is None or not source_orders.any():
            continue
        connection = _compute_connection_coefficients(
            basis, input_index, int(source_orders.max()), quadrature
        )
        target_orders, source_terms = np.nonzero(connection[:, source_orders])
        expanded_indices = indices[source_terms]
        expanded_indices[:, input_index] = target_orders
        # np.unique sorts far faster if each row is viewed as a single value.
        keys = expanded_indices.view(f"V{expanded_indices.shape[1]}").ravel()
        _, unique_rows, target_terms = np.unique(keys, return_index=True, return_inverse=True)
        entries = connection[target_orders, source_orders[source_terms]]
        shape = (len(indices), len(unique_rows))
        matrix = matrix @ sparse.csr_array((entries, (source_terms, target_terms)), shape=shape)
        indices = expanded_indices[unique_rows]
    return matrix, indices


def _compute_connection_coefficients(
    basis: Legendre, input_index: int, max_order: int, quadrature: Quadrature
) -> Array:
    """Compute R with ``source[n] = Σ target[m] R[m, n]``, for orthonormal target functions."""
    nodes, weights = quadrature
    values = np.ones((max_order + 1, len(nodes)))
    basis.families[input_index].evaluate(nodes, basis.names[input_index], values[1:])
    triangle = np.linalg.qr((values * np.sqrt(weights)).T, mode="r")
    return triangle * np.sign(triangle[0, 0])


def _is_constant(marginal: Marginal) -> bool:
    return isinstance(marginal, Interval) and marginal.low == marginal.high


def _format_term(term: Term, input_labels: _InputLabels) -> str:
    factor_labels = []
    for input_index, order in term:
        name, levels = input_labels[input_index]
        factor_labels.append(f"C({name}={levels[order]})" if levels else f"P{order}({name})")
    return "*".join(factor_labels) or "constant"


@lru_cache(maxsize=64)
def _format_terms(
    truncation: Truncation, factors: Factors, input_labels: _InputLabels
) -> tuple[str, ...]:
    return tuple(_format_term(term, input_labels) for term in truncation.list_terms(factors))


class _ProductPlan(NamedTuple):
    """How to evaluate each term as an earlier term times one univariate factor."""

    steps: Array  # (term, 3): the parent term, the factor and the total degree
    offsets: list[int]  # each input's first factor, then the factor count; factor 0 is constant


@lru_cache(maxsize=128)
def _plan_products(truncation: Truncation, factors: Factors) -> _ProductPlan:
    terms = truncation.list_terms(factors)
    max_orders = np.zeros(len(factors.max_orders), dtype=int)
    for term in terms[1:]:
        input_index, order = term[-1]
        max_orders[input_index] = max(max_orders[input_index], order)
    offsets = np.r_[1, max_orders].cumsum().tolist()

    term_indices = {term: index for index, term in enumerate(terms)}
    steps = [(0, 0, 0)]
    for term in terms[1:]:
        input_index, order = term[-1]
        factor_index = offsets[input_index] + order - 1
        steps.append((term_indices[term[:-1]], factor_index, sum(factors.get_degrees(term))))
    return _ProductPlan(np.array(steps), offsets)


@njit(cache=True, nogil=True)
def _multiply_factors(factor_values: Array, steps: Array, first_term: int, columns: Array) -> None:
    """Fill `columns`, (term, row), with the terms from `first_term` on, by a plan's `steps`."""
    for term in range(first_term, len(steps)):
        parent = steps[term, 0]
        parent_column = columns[parent - first_term] if parent else factor_values[0]
        factor = factor_values[steps[term, 1]]
        column = columns[term - first_term]
        for row in range(len(factor)):
            column[row] = parent_column[row] * factor[row]
