"""Families of univariate functions that are orthonormal under an input's distribution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np
from numba import njit

from bayes_cardio._utils.arrays import Array
from bayes_cardio.distributions.marginals import (
    MAX_DEGREE,
    Categories,
    Discrete,
    Interval,
    Marginal,
    ScipyMarginal,
    TabulatedMarginal,
)
from bayes_cardio.errors import BayesCardioError
from bayes_cardio.io.serialization import declare_keys

# Heuristics that were not fitted.
SYMMETRY_PROBABILITIES = (0.01, 0.2, 0.5, 0.8, 0.99)  # the quantiles that test for symmetry
MAX_ASYMMETRY = 1e-4  # relative to the range of those quantiles
MIN_RESIDUAL_NORM = 1e-10  # below this, a quadrature supports no polynomial of a higher degree
FAMILY_CACHE_SIZE = 256  # distributions, at about 7 kB each

_DEGREES = np.arange(1, MAX_DEGREE + 1)
LEGENDRE_RECURRENCE = np.array([np.zeros(MAX_DEGREE), _DEGREES / np.sqrt(4 * _DEGREES**2 - 1)])

type Family = Polynomials | Contrasts


@declare_keys(
    marginal=None,
    variable="variable",
    centre="centre",
    scale="scale",
    origin="origin",
    recurrence="recurrence",
)
@dataclass(frozen=True, eq=False)
class Polynomials:
    """Orthonormal polynomials in ``t = (variable - centre) / scale``.

    Attributes:
        marginal: The distribution under which they are orthonormal.
        variable: "x" for the input itself, "log" for ``log(x - origin)``, or "cdf" for its CDF.
        recurrence: The rows a and b of the three-term recurrence
            ``b[n] P[n+1] = (t - a[n]) P[n] - b[n-1] P[n-1]``, or None for Legendre polynomials.
    """

    marginal: Marginal
    variable: Literal["x", "log", "cdf"]
    centre: float
    scale: float
    origin: float = 0.0
    recurrence: Sequence[Sequence[float]] | None = None

    @classmethod
    def from_cdf(cls, marginal: Marginal) -> Polynomials:
        """Create Legendre polynomials of the CDF, which are bounded however heavy the tails are."""
        return cls(marginal, "cdf", centre=0.5, scale=0.5)

    @cached_property
    def coefficients(self) -> Array:
        """The recurrence coefficients, (2, size)."""
        return LEGENDRE_RECURRENCE if self.recurrence is None else np.array(self.recurrence)

    @property
    def size(self) -> int:
        """The number of polynomials besides the constant."""
        return self.coefficients.shape[1]

    def standardise_values(self, values: Array, name: str) -> Array:
        """Map `values` of the input `name`, (row,), to the polynomials' argument t."""
        if self.variable == "cdf":
            values = self.marginal.cdf(values)
        elif self.variable == "log":
            if (values <= self.origin).any():
                raise BayesCardioError(
                    f"Input {name!r} is {values.min():g}, but its distribution, {self.marginal}, "
                    f"has values above {self.origin:g} only. Check the value and its units."
                )
            values = np.log(values - self.origin)
        return (values - self.centre) / self.scale

    def evaluate(self, values: Array, name: str, out: Array) -> None:
        """Fill `out`, (degree, row), with the polynomials of degree 1 and above at `values`."""
        _evaluate_recurrence(self.standardise_values(values, name), self.coefficients, out)

    def evaluate_nodal_polynomial(self, levels: Array, values: Array, name: str) -> Array:
        """Evaluate the polynomial of degree ``len(levels)``, less its interpolant at `levels`."""
        t = self.standardise_values(values, name)
        distances = t[:, None] - self.standardise_values(levels, name)
        return np.prod(distances / self.coefficients[1, : len(levels)], axis=1)


@dataclass(frozen=True, eq=False)
class Contrasts:
    """Probability-weighted Helmert contrasts: each compares a level with all the earlier ones."""

    marginal: Categories

    @property
    def size(self) -> int:
        """The number of contrasts."""
        return len(self.marginal.levels) - 1

    def evaluate(self, values: Array, name: str, out: Array) -> None:
        """Fill `out`, (contrast, row), with the first contrasts at the category codes `values`."""
        level_indices = self.marginal.positions(values)
        if (level_indices < 0).any():
            raise BayesCardioError(
                f"Input {name!r} is {values[level_indices.argmin()]:g}; expected one of its "
                f"categories {list(self.marginal.levels)}."
            )
        out[:] = self._contrast_matrix[: len(out), level_indices]

    @cached_property
    def _contrast_matrix(self) -> Array:
        """The value of each contrast at each level, (contrast, level)."""
        probabilities = np.array(self.marginal.probabilities)
        level_mass = probabilities[1:, None]
        earlier_mass = (probabilities.cumsum() - probabilities)[1:, None]
        is_level = np.eye(self.size, self.size + 1, 1)
        is_earlier = np.tri(self.size, self.size + 1)
        contrasts = earlier_mass * is_level - level_mass * is_earlier
        return contrasts / np.sqrt(earlier_mass * level_mass * (earlier_mass + level_mass))


def create_family(marginal: Marginal) -> Family:
    """Create the family that is orthonormal under `marginal`.

    A uniform input has Legendre polynomials, and a categorical one has contrasts. The polynomials
    of any other input are computed numerically.
    """
    match marginal:
        case Interval(low, high):
            half_width = (high - low) / 2
            return Polynomials(marginal, "x", low + half_width, half_width or 1.0)
        case Categories():
            return Contrasts(marginal)
        case Discrete():
            return _orthonormalise_polynomials(marginal)
        case ScipyMarginal(name, args, keywords):
            family = _create_scipy_family(name, tuple(args), tuple(keywords.items()))
            return replace(family, marginal=marginal)
    return _create_continuous_family(marginal)


@lru_cache(maxsize=FAMILY_CACHE_SIZE)
def _create_scipy_family(
    name: str, args: tuple[float, ...], keywords: tuple[tuple[str, float], ...]
) -> Polynomials:
    """Create the family of a `ScipyMarginal`, which is not hashable, once for all its fits."""
    return _create_continuous_family(ScipyMarginal(name, args, dict(keywords)))


def _create_continuous_family(marginal: ScipyMarginal | TabulatedMarginal) -> Polynomials:
    log_origin = _find_log_origin(marginal)
    if log_origin is None and not marginal.has_moment(2):
        return Polynomials.from_cdf(marginal)
    return _orthonormalise_polynomials(marginal, log_origin)


def _orthonormalise_polynomials(marginal: Marginal, log_origin: float | None = None) -> Polynomials:
    """Compute the polynomials of x or, with a `log_origin`, of ``log(x - log_origin)``."""
    nodes, weights = marginal.quadrature
    variable: Literal["x", "log"] = "x"
    if log_origin is not None:
        variable = "log"
        is_above_origin = nodes > log_origin
        nodes = np.log(nodes[is_above_origin] - log_origin)
        weights = weights[is_above_origin]
    centre = float(weights @ nodes)
    scale = float(np.sqrt(weights @ (nodes - centre) ** 2)) or 1.0
    recurrence = _compute_stieltjes_recurrence((nodes - centre) / scale, weights)
    return Polynomials(marginal, variable, centre, scale, log_origin or 0.0, recurrence.tolist())


def _find_log_origin(marginal: Marginal) -> float | None:
    """Find the origin that makes ``log(x - origin)`` symmetric if x is not, as for a lognormal.

    Polynomials of a lognormal input itself do not converge to every function of it.
    """
    quantiles = marginal.quantile(np.array(SYMMETRY_PROBABILITIES))
    lower_bound = marginal.support[0]
    for origin in (0.0, float(lower_bound)):
        if not (-np.inf < origin <= lower_bound and origin < quantiles[0]):
            continue
        log_asymmetry = _measure_asymmetry(np.log(quantiles - origin))
        if log_asymmetry < MAX_ASYMMETRY < _measure_asymmetry(quantiles):
            return origin
    return None


def _measure_asymmetry(quantiles: Array) -> float:
    median = quantiles[len(quantiles) // 2]
    return abs(quantiles + quantiles[::-1] - 2 * median).max() / np.ptp(quantiles)


def _compute_stieltjes_recurrence(nodes: Array, weights: Array) -> Array:
    """Compute the recurrence, (2, degree), of a quadrature's polynomials (Gautschi 2004)."""
    max_degree = min(len(nodes) - 1, MAX_DEGREE)
    recurrence = np.empty((2, max_degree))
    # Each polynomial at the nodes, scaled by the root of the weights so that rows are orthonormal.
    vectors = np.empty((max_degree + 1, len(nodes)))
    vectors[0] = np.sqrt(weights)
    for degree in range(max_degree):
        residual = nodes * vectors[degree]
        recurrence[0, degree] = residual @ vectors[degree]
        earlier_vectors = vectors[: degree + 1]
        for _ in range(2):  # the second pass removes the rounding error of the first
            residual -= earlier_vectors @ residual @ earlier_vectors
        recurrence[1, degree] = np.linalg.norm(residual)
        if not recurrence[1, degree] > MIN_RESIDUAL_NORM:
            return recurrence[:, :degree]
        vectors[degree + 1] = residual / recurrence[1, degree]
    return recurrence


@njit(cache=True, nogil=True)
def _evaluate_recurrence(t: Array, recurrence: Array, out: Array) -> None:
    """Fill ``out[n]`` with the polynomial of degree n + 1 at `t`."""
    constant = np.ones(len(t))
    for n in range(len(out)):
        shift = recurrence[0, n]
        current_weight = 1 / recurrence[1, n]
        previous_weight = current_weight * recurrence[1, n - 1] if n else 0.0
        current = out[n - 1] if n else constant
        previous = out[n - 2] if n > 1 else constant
        for row in range(len(t)):
            out[n, row] = (
                current_weight * (t[row] - shift) * current[row] - previous_weight * previous[row]
            )
