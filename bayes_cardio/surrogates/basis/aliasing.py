"""The terms that a design cannot determine, and the error of leaving them out.

An input with k levels determines no power above k - 1. A one-at-a-time sweep or a fractional
factorial also confounds interactions. On the training rows, such a term is a linear combination of
simpler terms, and so is every multiple of it. These aliased terms are excluded from the basis.

A polynomial with as many terms in an input as the input has levels interpolates all of them, so no
residual shows its error between the levels. The leading error there is the next polynomial, less
its interpolant at the levels. Its coefficient is extrapolated from the decay of the fitted ones.

The outputs of a fit share a basis. If one output has no value in some category, or at some level
of a grid, then on its own rows some terms are linear combinations of simpler ones. The output is
fitted without them. Each such term, less that combination, is zero on the output's rows, so the
posterior of its coefficient equals its prior. These priors are independent and normal, with mean
zero and variances that sum to the output's variance.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.random_streams import create_rng
from bayes_cardio.distributions.designs import Levels
from bayes_cardio.distributions.marginals import MAX_DEGREE
from bayes_cardio.surrogates.basis import Basis
from bayes_cardio.surrogates.basis.families import Polynomials
from bayes_cardio.surrogates.basis.legendre import MAX_TERMS, Legendre, Term, Truncation

# Least squares on k evenly spaced points is well conditioned up to a degree of about this times √k.
STABLE_DEGREE_FACTOR = 2.5

# The search for aliased terms. These are heuristics that were not fitted.
MAX_DESIGN_POINTS = 2000  # larger designs are not searched: those that confound terms are small
MAX_CHECKED_RANK = 300  # the number of independent terms that are orthogonalised
MAX_CHECKED_DEGREE = 6
DEPENDENCE_TOLERANCE = 1e-8  # the fraction of a column's norm outside the earlier columns' span
SIGNATURE_DECIMALS = 9  # the precision at which two columns count as copies

# The maximum ratio of one degree's coefficients to the previous degree's, in the extrapolation.
# A heuristic that was not fitted.
MAX_DECAY_RATIO = 1 / 3


@dataclass(frozen=True)
class UnresolvedTerm:
    """The lowest-degree polynomial of one input that the training rows cannot determine.

    Attributes:
        input_index: The input's column.
        name: The input's name.
        family: The input's polynomials.
        levels: The input's distinct training values, (level,).
        coefficient_sd: The extrapolated SD of the polynomial's coefficient, (output,).
    """

    input_index: int
    name: str
    family: Polynomials
    levels: Array
    coefficient_sd: Array

    def compute_error(self, x: Array) -> Array:
        """Compute the signed error at `x` for a coefficient of one SD, over (row, output)."""
        values = self.family.evaluate_nodal_polynomial(
            self.levels, x[:, self.input_index], self.name
        )
        return np.outer(values, self.coefficient_sd)


def remove_undetermined_terms(
    basis: Legendre, levels: Levels, require_stability: bool = False
) -> Legendre:
    """Remove from `basis` the terms that a design cannot determine.

    Args:
        basis: The basis to restrict.
        levels: The levels of the training rows.
        require_stability: Whether to also remove the powers of a gridded input that would
            oscillate between its levels.

    Returns:
        The basis with its `highest` and `aliased` set.
    """
    max_orders = np.minimum(levels.counts - 1, basis.highest or MAX_DEGREE)
    is_gridded = levels.is_gridded
    if require_stability:
        stable_degrees = (STABLE_DEGREE_FACTOR * np.sqrt(levels.counts)).astype(int)
        is_interpolated = is_gridded & ~basis.is_discrete
        max_orders = np.where(is_interpolated, np.minimum(max_orders, stable_degrees), max_orders)
    categorical = list(basis.factors.categorical)
    max_orders[categorical] = MAX_DEGREE
    is_gridded[categorical] = True

    basis = replace(basis, highest=tuple(max_orders.tolist()), aliased=frozenset())
    if not is_gridded.any():
        return basis
    return replace(basis, aliased=_find_aliased_terms(basis, levels, is_gridded))


def find_unresolved_terms(basis: Legendre, x: Array, coefficients: Array) -> list[UnresolvedTerm]:
    """Find the leading error term of each input whose levels `basis` interpolates.

    Args:
        basis: The basis of a fit.
        x: The training rows, (row, input).
        coefficients: The fitted coefficients, (output, term).

    Returns:
        One term for each such input, in the order of the inputs.
    """
    error_terms = []
    for input_index, max_degree in enumerate(basis.highest or ()):
        family = basis.families[input_index]
        if not (isinstance(family, Polynomials) and 0 < max_degree <= basis.truncation.degree):
            continue
        levels = Levels(x).get_values(input_index)
        if not len(levels) == max_degree + 1 <= family.size:
            continue
        has_degree = basis.indices[:, input_index, None] == np.arange(1, max_degree + 1)
        coefficient_sd = _extrapolate_coefficient_norm(np.sqrt(coefficients**2 @ has_degree))
        name = basis.names[input_index]
        error_terms.append(UnresolvedTerm(input_index, name, family, levels, coefficient_sd))
    return error_terms


def _find_aliased_terms(basis: Legendre, levels: Levels, is_gridded: Array) -> frozenset[Term]:
    """Find the aliased terms of the gridded inputs that are not multiples of other such terms."""
    point_indices = levels.index_design_points(np.flatnonzero(is_gridded))
    _, point_rows = np.unique(point_indices, return_index=True)
    point_count = len(point_rows)
    max_orders = np.where(is_gridded, basis.factors.max_orders, 0)
    tensor_term_count = prod((max_orders + 1).tolist())
    is_full_factorial = point_count == prod(levels.counts[is_gridded].tolist()) >= tensor_term_count
    if is_full_factorial or point_count > MAX_DESIGN_POINTS:
        return frozenset()

    trial_basis = _create_trial_basis(basis, max_orders, point_count)
    design = trial_basis.design(levels.merged_x[point_rows])
    columns = find_dependent_columns(design, is_exhaustive=tensor_term_count <= 2 * point_count)
    aliased = frozenset(trial_basis.products[column] for column in columns)
    iterate_divisors = trial_basis.factors.iterate_divisors
    return frozenset(
        term for term in aliased if aliased.intersection(iterate_divisors(term)) == {term}
    )


def _create_trial_basis(basis: Legendre, max_orders: Array, point_count: int) -> Legendre:
    """Raise the total degree until there are twice as many terms as can be independent."""
    trial_basis = replace(
        basis, highest=tuple(max_orders.tolist()), constant=True, truncation=Truncation(1)
    )
    for degree in range(2, MAX_CHECKED_DEGREE + 1):
        if len(trial_basis.products) > 2 * min(point_count, MAX_CHECKED_RANK):
            break
        if Truncation(degree).count_terms(trial_basis.factors) > MAX_TERMS:
            break
        trial_basis = trial_basis.with_degree(degree)
    return trial_basis


def find_dependent_columns(design: Array, is_exhaustive: bool) -> list[int]:
    """Find the columns that are linear combinations of earlier ones, by Gram-Schmidt.

    Once the earlier columns span all the rows, every column is such a combination. A sparse fit
    can still distinguish those, so only copies of a column then count, unless `is_exhaustive`.
    """
    row_count = len(design)
    norms = np.linalg.norm(design, axis=0)
    design = design / np.where(norms > DEPENDENCE_TOLERANCE, norms, np.inf)
    if row_count > MAX_CHECKED_RANK:
        pivots = np.diag(np.linalg.qr(design[:, :MAX_CHECKED_RANK], mode="r"))
        if (abs(pivots) > DEPENDENCE_TOLERANCE).all():
            return []

    signatures = _compute_column_signatures(design)
    earlier_signatures = {0.0}  # that of a constant column
    orthonormal = np.empty((min(row_count, MAX_CHECKED_RANK), row_count))
    rank = 0
    dependent_columns = []
    for index, (column, signature) in enumerate(zip(design.T, signatures, strict=True)):
        if rank < len(orthonormal):
            residual = column
            for _ in range(2):  # the second pass removes the rounding error of the first
                residual = residual - orthonormal[:rank] @ residual @ orthonormal[:rank]
            residual_norm = np.linalg.norm(residual)
            if residual_norm > DEPENDENCE_TOLERANCE:
                orthonormal[rank] = residual / residual_norm
                rank += 1
            else:
                dependent_columns.append(index)
        elif signature in earlier_signatures or (is_exhaustive and rank == row_count):
            dependent_columns.append(index)
        earlier_signatures.add(signature)
    return dependent_columns


def _compute_column_signatures(design: Array) -> Array:
    """Hash each column by a random projection that ignores its offset, scale and sign."""
    centred = design - design.mean(axis=0)
    norms = np.maximum(np.linalg.norm(centred, axis=0), DEPENDENCE_TOLERANCE)
    projections = create_rng(0).normal(size=len(design)) @ centred
    return (abs(projections) / norms).round(SIGNATURE_DECIMALS)


def _extrapolate_coefficient_norm(norms: Array) -> Array:
    """Extrapolate the coefficient `norms` of degrees 1, 2, …, (output, degree), by one degree."""
    max_degree = norms.shape[1]
    max_norm = norms.max(axis=1)
    extrapolations = []
    # An even or odd function lacks every other degree, so the last degree but one counts too.
    for degree in {max_degree, max(max_degree - 1, min(max_degree, 2))}:
        norm = norms[:, degree - 1]
        decay_ratio = (norm / np.where(max_norm > 0, max_norm, 1)) ** (1 / max(degree - 1, 1))
        step_count = max_degree + 1 - degree
        extrapolations.append(norm * np.minimum(decay_ratio, MAX_DECAY_RATIO) ** step_count)
    return np.max(extrapolations, axis=0)


class UndeterminedTerms(NamedTuple):
    """The terms of `basis` that the rows of `levels` do not determine.

    Attributes:
        mask: Selects those terms, (term,).
    """

    basis: Basis
    levels: Levels
    mask: Array

    def compute_prior_factor(self) -> Array:
        """Compute a root of the prior covariance for a standardised output, (term, direction)."""
        design = np.asarray(self.basis.design(self.levels.merged_x), dtype=float)
        scale = np.ones(len(self.mask))
        if not isinstance(self.basis, Legendre):  # its columns may have any units
            scale = np.sqrt(np.square(design).mean(axis=0))
            scale[scale == 0] = 1
        keys = self._group_terms()
        factor = np.diag(1 / scale)[:, self.mask]
        for key in np.unique(keys[self.mask]):
            terms = np.flatnonzero((keys == key) & ~self.mask)
            directions = np.flatnonzero(keys[self.mask] == key)
            targets = design @ factor[:, directions]
            factor[np.ix_(terms, directions)] = -np.linalg.lstsq(design[:, terms], targets)[0]
        return factor / np.sqrt(self.mask.sum())

    def _group_terms(self) -> Array:
        """Label the terms by their factors in continuous inputs, which aliased terms share."""
        if not isinstance(self.basis, Legendre):
            return np.zeros(len(self.mask), dtype=int)
        indices = self.basis.indices
        has_few_levels = self.levels.is_gridded | (self.levels.counts <= indices.max(axis=0))
        is_continuous = ~(has_few_levels | self.basis.is_discrete)
        return np.unique(indices * is_continuous, axis=0, return_inverse=True)[1]


def find_undetermined_terms(basis: Basis, all_x: Array, levels: Levels) -> UndeterminedTerms:
    """Find the terms that the rows `all_x` determine, and their subset `levels.x` does not."""
    if isinstance(basis, Legendre):
        determined = set(remove_undetermined_terms(basis, levels).products)
        mask = np.array([term not in determined for term in basis.products])
    else:
        mask = np.zeros(len(basis.terms), dtype=bool)
        for x, is_undetermined in ((levels.x, True), (all_x, False)):
            design = np.asarray(basis.design(x), dtype=float)
            mask[find_dependent_columns(design, is_exhaustive=False)] = is_undetermined
    return UndeterminedTerms(basis, levels, mask)
