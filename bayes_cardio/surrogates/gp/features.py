"""The inputs as the GP sees them: positions in the training range, and their polynomials."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio.distributions.marginals import is_fixed
from bayes_cardio.surrogates.basis.families import Contrasts, Family, Polynomials
from bayes_cardio.surrogates.basis.legendre import Legendre
from bayes_cardio.surrogates.gp.kernel import MAX_DEGREE

# The prior mean of an input's warp. These are heuristics that were not fitted.
MIN_MEDIAN_POSITION = 1e-4  # from either end of the range, which bounds the skew
MAX_LOG_CURVATURE = 3

UNBOUNDED = np.array([-np.inf, np.inf])

# The recurrence coefficients of the orthonormal Chebyshev polynomials on [0, 1].
CHEBYSHEV_RECURRENCE = np.array(
    [np.full(MAX_DEGREE, 0.5), np.r_[0.5**1.5, np.full(MAX_DEGREE - 1, 0.25)]]
)


class EncodedRows(NamedTuple):
    """The part of some rows' features that no hyperparameter affects."""

    positions: Array  # (input, row), from 0 to 1 over the training range
    contrasts: Array  # (input, polynomial, row), of the categorical inputs; zero for the others


@dataclass(frozen=True, eq=False)
class FeatureSpace:
    """The polynomials of each input, as functions of its position in the training range.

    Rows `x` have a column for every input of `basis`. The axis `input` of all other arrays omits
    the fixed inputs, which therefore have no hyperparameters.

    Attributes:
        basis: Defines each input's polynomial family.
        x: The training inputs, of shape (row, input).
        uses_cosines: Whether cosines replace the polynomials. The prior is then nearly stationary,
            which suits localised features. They are evaluated as Chebyshev polynomials of the
            cosine of an angle that extends beyond both ends of the range.
    """

    basis: Legendre
    x: Array
    uses_cosines: bool = False

    @cached_property
    def columns(self) -> list[int]:
        """The column in `x` of each input that is not fixed."""
        return [index for index, marginal in enumerate(self.basis.maps) if not is_fixed(marginal)]

    @cached_property
    def names(self) -> list[str]:
        """The name of each input that is not fixed."""
        return [self.basis.names[column] for column in self.columns]

    @property
    def input_count(self) -> int:
        """The number of inputs that are not fixed."""
        return len(self.columns)

    @cached_property
    def degree_counts(self) -> Array:
        """The number of polynomials of each input. A constant or categorical one has none."""
        counts = np.zeros(len(self._ranges))
        for index, family in self._polynomials.items():
            counts[index] = min(family.size, MAX_DEGREE)
        return counts

    @cached_property
    def decay_powers(self) -> Array:
        """Each feature's exponent of the decay rate, or -1 if it does not exist.

        Every contrast counts as linear.
        """
        contrast_counts = {index: family.size for index, family in self._contrasts.items()}
        indices = np.arange(max([MAX_DEGREE, *contrast_counts.values()]), dtype=float)
        powers = np.where(indices < self.degree_counts[:, None], indices, -1)
        for index, count in contrast_counts.items():
            powers[index, :count] = 0
        return powers

    @cached_property
    def recurrence(self) -> Array:
        """The recurrence coefficients in terms of the positions, of shape (input, 2, degree)."""
        recurrence = np.ones((len(self._ranges), 2, MAX_DEGREE))
        if self.uses_cosines:
            recurrence[:] = CHEBYSHEV_RECURRENCE
            return recurrence
        for index, family in self._polynomials.items():
            start, width = self._ranges[index]
            shifted = family.coefficients[:, :MAX_DEGREE] - [[start], [0]]
            recurrence[index, :, : shifted.shape[1]] = shifted / width
        return recurrence

    @cached_property
    def expected_curvature(self) -> Array:
        """The prior mean of each warp: it centres the median of a skewed, undeclared input."""
        median = np.median(self._compute_positions(self.x), axis=1)
        median = np.clip(median, MIN_MEDIAN_POSITION, 1 - MIN_MEDIAN_POSITION)
        skew = np.log(1 / median - 1)
        two_standard_errors = 4 / np.sqrt(len(self.x))
        significant_skew = np.maximum(abs(skew) - two_standard_errors, 0)
        is_undeclared = np.array([not family.marginal.is_declared for family in self._families])
        has_polynomials = self.degree_counts > 0
        return 2 * np.sign(skew) * significant_skew * is_undeclared * has_polynomials

    @cached_property
    def log_curvature(self) -> Array:
        """The curvature at which the warp of each positive input is its logarithm."""
        curvature = self.expected_curvature.copy()
        for index, family in self._polynomials.items():
            column = self.x[:, self.columns[index]]
            if family.variable == "x" and column.min() > 0:
                curvature[index] = min(np.log(column.max() / column.min()), MAX_LOG_CURVATURE)
        return curvature

    def encode_rows(self, x: Array, bounds: Array = UNBOUNDED) -> EncodedRows:
        """Scale the rows `x`, (row, input), and evaluate their contrasts.

        The scaled inputs are clipped to `bounds`, which broadcast to (2, input, row).
        """
        contrasts = np.zeros((*self.decay_powers.shape, len(x)))
        for index, family in self._contrasts.items():
            codes = x[:, self.columns[index]]
            family.evaluate(codes, self.names[index], contrasts[index, : family.size])
        return EncodedRows(self._compute_positions(x, bounds), contrasts)

    def measure_extrapolation(self, x: Array) -> Array:
        """Sum each row's distances outside the inputs' training ranges, relative to the ranges."""
        return np.maximum(abs(self.scale_inputs(x) - 0.5) - 0.5, 0).sum(axis=0)

    def scale_inputs(self, x: Array) -> Array:
        """Map `x`, (row, input), to (input, row), from 0 to 1 over the training range."""
        positions = np.zeros((self.input_count, len(x)))
        for index, family in self._polynomials.items():
            start, width = self._ranges[index]
            values = family.standardise_values(x[:, self.columns[index]], self.names[index])
            positions[index] = (values - start) / width
        return positions

    def _compute_positions(self, x: Array, bounds: Array = UNBOUNDED) -> Array:
        positions = np.clip(self.scale_inputs(x), *bounds)
        if not self.uses_cosines:
            return positions
        angle = np.pi * (1 + 2 * positions) / 4
        # Far outside the range the features grow, so that the credible intervals widen.
        excess = angle - np.clip(angle, 0, np.pi)
        return (1 - np.cos(angle - excess) + excess * abs(excess) / 2) / 2

    @cached_property
    def _families(self) -> list[Family]:
        return [self.basis.families[column] for column in self.columns]

    @cached_property
    def _polynomials(self) -> dict[int, Polynomials]:
        is_varying = np.ptp(self.x, axis=0)[self.columns] > 0
        return {
            index: family
            for index, family in enumerate(self._families)
            if isinstance(family, Polynomials) and is_varying[index]
        }

    @cached_property
    def _contrasts(self) -> dict[int, Contrasts]:
        families = enumerate(self._families)
        return {index: family for index, family in families if isinstance(family, Contrasts)}

    @cached_property
    def _ranges(self) -> Array:
        """The minimum and the range of each standardised input, of shape (input, 2)."""
        ranges = np.zeros((self.input_count, 2))
        for index, family in self._polynomials.items():
            values = family.standardise_values(self.x[:, self.columns[index]], self.names[index])
            ranges[index] = values.min(), np.ptp(values)
        return ranges
