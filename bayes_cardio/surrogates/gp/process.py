"""The GP over all terms at fixed hyperparameters: its predictions, held-out errors and draws."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import special
from scipy.linalg import cho_solve, lapack, solve_triangular

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio._utils.lapack import compile_kernel
from bayes_cardio.surrogates.gp.features import UNBOUNDED, EncodedRows, FeatureSpace
from bayes_cardio.surrogates.gp.kernel import (
    CONSTANT_VARIANCE,
    COORDINATE,
    JITTER,
    MATERN_ORDERS,
    Kernel,
    add_input_kernel,
    compute_coordinates,
    compute_noise_variance,
    create_kernel,
    fill_polynomials,
    warp_positions,
)

# These constants are heuristics that were not fitted.
MIN_BLOCK_ROWS = 64  # in one block of predictions
CACHED_VALUES_DIVISOR = 8  # shrinks a block of predictions, so that it stays in the CPU's cache
NOISE_INFLATION = 10  # the factor on the noise variance after a failed Cholesky factorisation

# Outside the training rows, polynomials are clipped so that a high degree cannot dominate.
MAX_TERM_SD = 0.5  # the prior SD that one polynomial's term may reach at any point
# It may reach more if the rows determine it well: this over the held-out SD at those rows.
TERM_TOLERANCE = 0.005
FEATURE_MARGIN = 1.5  # it may also reach this multiple of its maximum at the training rows
LOW_DEGREE_COUNT = 3  # these degrees may also grow as they would without a warp

# Beyond an end of an input's range, the posterior SD may grow faster than a line that spans ±3 SD
# of the output over that range. The mean and the draws are then held constant from where it has
# grown by `MAX_SD_GROWTH`. These values separate a cell's peak voltage, which diverges, from an
# exponential that extrapolates well.
MAX_SD_SLOPE = 6.0
MAX_SD_GROWTH = 0.01
PROBE_DISTANCES = np.r_[0, 2.0 ** np.arange(-8, -3)]  # from the end, relative to the range

# From inputs of shape (row, input) to function values of shape (row, draw).
type FunctionDraws = Callable[[Array], Array]

# The number of terms. These are heuristics that were not fitted.
BASE_TERM_COUNT = 200
TERMS_PER_ROW = 4
MAX_TERM_COUNT = 2000
NEGLIGIBLE_VARIANCE_RATIO = 1e-3  # of a factor that is omitted, to the noise variance

# The rough part of a draw is a sum of waves. Their frequencies double from a random lowest one.
MIN_FREQUENCY = 2**-4  # in radians for each length scale
OCTAVE_COUNT = 16
LOWEST_OCTAVE_FRACTIONS = np.array([0, 0.5])  # two interleaved series of frequencies

CHUNK_ROWS = 64  # whose factors and terms stay in the CPU's cache


class Features(NamedTuple):
    """Rows as the kernel takes them."""

    polynomials: Array  # (input, polynomial, row)
    coordinates: Array  # (input, 4, row)


class HeldOut(NamedTuple):
    """The prediction of each row from the rows outside its group."""

    errors: Array  # (row, output)
    variance: Array  # (row,), of the latent function


@dataclass(frozen=True, eq=False)
class GaussianProcess:
    """The posterior at fixed hyperparameters, for any standardised output at the rows `x`.

    Attributes:
        space: The features of the inputs.
        vector: The hyperparameters, as in `kernel`.
        x: The inputs, (row, input).
        weights: The relative noise precision of each row.
        groups: Each row's group index. The rows of a group share part of their error.
        term_tolerance: See `TERM_TOLERANCE`.
        max_sd_slope: See `MAX_SD_SLOPE`.
    """

    space: FeatureSpace
    vector: Array
    x: Array
    weights: Array
    groups: Array
    term_tolerance: float = TERM_TOLERANCE
    max_sd_slope: float = MAX_SD_SLOPE

    @cached_property
    def kernel(self) -> Kernel:
        vector = np.array(self.vector)  # Numba compiles read-only and strided arrays separately
        return create_kernel(vector, self.space.decay_powers, self.space.degree_counts)

    @property
    def noise_variance(self) -> float:
        """The noise variance of a typical row in a new group."""
        return float(compute_noise_variance(self.vector))

    def predict(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Predict the latent function at `x`, given training outputs `y` of shape (row, output).

        Returns:
            The mean, of shape (row, output), and the variance, of shape (row,).
        """
        dual_weights = self._solve_covariance(y)
        mean = np.empty((len(x), y.shape[1]))
        variance = np.empty(len(x))
        for rows in self._split_blocks(x):
            features = self._compute_clipped_features(x[rows], UNBOUNDED)
            covariance = self._compute_cross_covariance(features)
            mean[rows] = covariance.T @ dual_weights
            variance[rows] = self._compute_posterior_variance(features, covariance)
        positions = self.space.scale_inputs(x)
        is_beyond = (np.clip(positions, *self._position_bounds) != positions).any(axis=0)
        if is_beyond.any():
            mean[is_beyond] = self.predict_mean(x[is_beyond], y)
        return mean, variance

    def predict_mean(self, x: Array, y: Array) -> Array:
        """Return the mean of `predict`, without the cost of the variance."""
        dual_weights = self._solve_covariance(y)
        bounds = self._position_bounds
        blocks = (self._compute_clipped_features(x[rows], bounds) for rows in self._split_blocks(x))
        covariances = map(self._compute_cross_covariance, blocks)
        return np.concatenate([covariance.T @ dual_weights for covariance in covariances])

    def predict_held_out(self, y: Array) -> HeldOut:
        """Cross-validate the outputs `y`, (row, output), in closed form (Dubrule 1983)."""
        _, noise_variances = self._cholesky
        dual_weights = self._solve_covariance(y)
        variance = 1 / self._precision_diagonal
        errors = dual_weights * variance[:, None]
        for rows, covariance in self._group_covariances:
            errors[rows] = covariance @ dual_weights[rows]
            variance[rows] = np.diag(covariance)
        function_variance = variance - noise_variances - self.kernel.group_variance
        return HeldOut(errors, np.maximum(function_variance, JITTER))

    def predict_conditional(self, y: Array) -> tuple[Array, Array]:
        """Return the mean and variance of each value of `y`, (row,), given all the others."""
        variance = 1 / self._precision_diagonal
        return y - self._solve_covariance(y) * variance, variance

    def compute_squared_errors(self, y: Array) -> Array:
        """Return the squared residuals of one output, corrected for each row's leverage."""
        _, noise_variances = self._cholesky
        return noise_variances * self._solve_covariance(y) ** 2 / self._precision_diagonal

    def compute_prior_covariance(self) -> Array:
        """Compute the prior covariance of the latent function at the rows, (row, row)."""
        polynomials, coordinates = self._features
        blocks = (
            Features(polynomials[..., rows].copy(), coordinates[..., rows].copy())
            for rows in self._split_blocks(self.x)
        )
        return np.hstack([self._compute_cross_covariance(block) for block in blocks])

    def draw_functions(
        self, y: Array, count: int, sd_factor: float, rng: np.random.Generator
    ) -> FunctionDraws:
        """Draw posterior functions by Matheron's rule (Wilson et al. 2020).

        Args:
            y: One standardised training output, of shape (row,).
            count: The number of functions.
            sd_factor: The ratio of their SD to the posterior's.
            rng: The source of the draws.
        """
        terms = PriorTerms.from_kernel(self.kernel, len(y), rng)
        _, noise_variances = self._cholesky
        coefficients = rng.standard_normal((len(terms.variances), count))
        coefficients *= sd_factor * np.sqrt(terms.variances)[:, None]
        noise = np.sqrt(noise_variances)[:, None] * rng.standard_normal((len(y), count))
        group_errors = rng.standard_normal((self.groups.max() + 1, count))
        noise += np.sqrt(self.kernel.group_variance) * group_errors[self.groups]
        prior_y = terms.evaluate(*self._features, coefficients) + sd_factor * noise
        update = self._solve_covariance(y[:, None] - prior_y)

        def evaluate_draws(x: Array) -> Array:
            values = np.empty((len(x), count))
            for rows in self._split_blocks(x):
                features = self._compute_clipped_features(x[rows], self._position_bounds)
                values[rows] = terms.evaluate(*features, coefficients)
                values[rows] += self._compute_cross_covariance(features).T @ update
            return values

        return evaluate_draws

    @cached_property
    def _features(self) -> Features:
        return self._compute_features(self.space.encode_rows(self.x))

    @cached_property
    def _scaled_polynomials(self) -> Array:
        """The rows' polynomials times their variances, (input, row, polynomial)."""
        return (self._features.polynomials * self.kernel.variances[..., None]).mT.copy()

    @cached_property
    def _polynomial_limits(self) -> Array:
        """The bound on each polynomial. Without it, a high degree or steep warp would dominate."""
        max_term_sd = MAX_TERM_SD
        if self.noise_variance < (self.term_tolerance / MAX_TERM_SD) ** 2:  # else it cannot matter
            held_out_sd = np.sqrt(np.mean(1 / self._precision_diagonal))
            max_term_sd = max(max_term_sd, self.term_tolerance / held_out_sd)
        with np.errstate(divide="ignore"):
            prior_limits = max_term_sd / np.sqrt(self.kernel.variances)
        training_limits = FEATURE_MARGIN * abs(self._features.polynomials).max(axis=2)
        return np.maximum(prior_limits, training_limits)[..., None]

    @cached_property
    def _position_bounds(self) -> Array:
        """How far the mean and the draws follow each scaled input, (2, input, 1)."""
        bounds = np.tile(UNBOUNDED[:, None, None], (self.space.input_count, 1))
        if np.isinf(self.max_sd_slope):
            return bounds
        for end, direction in enumerate((-1, 1)):
            growth = self._measure_sd_growth(direction)
            for i in np.flatnonzero(growth[:, -1] > self.max_sd_slope * PROBE_DISTANCES[-1]):
                distance = np.interp(MAX_SD_GROWTH, growth[i], PROBE_DISTANCES)
                bounds[end, i] = end + direction * distance
        return bounds

    @cached_property
    def _cholesky(self) -> tuple[Array, Array]:
        """The lower Cholesky factor of the covariance, and the noise variances that it includes."""
        covariance = self.compute_prior_covariance()
        covariance += self.kernel.group_variance * (self.groups[:, None] == self.groups)
        diagonal = np.diag(covariance) * (1 + JITTER)
        noise_variances = self.kernel.noise_variance / self.weights
        while True:
            np.fill_diagonal(covariance, diagonal + noise_variances)
            factor, status = lapack.dpotrf(covariance.T, lower=True)
            if not status or np.isinf(noise_variances).any():
                return factor, noise_variances
            # Hyperparameters that were inferred from fewer rows may have too little noise for all.
            noise_variances = NOISE_INFLATION * noise_variances

    @cached_property
    def _precision_diagonal(self) -> Array:
        inverse_factor = self._invert_factor()
        return np.einsum("ij,ij->j", inverse_factor, inverse_factor)

    @cached_property
    def _group_covariances(self) -> list[tuple[Array, Array]]:
        """The rows of each group with several, and their covariance given all other rows."""
        (shared_groups,) = np.nonzero(np.bincount(self.groups) > 1)
        if not len(shared_groups):
            return []
        inverse_factor = self._invert_factor()
        covariances = []
        for group in shared_groups:
            (rows,) = np.nonzero(self.groups == group)
            root = np.linalg.inv(np.linalg.qr(inverse_factor[:, rows], mode="r"))
            covariances.append((rows, root @ root.T))
        return covariances

    def _measure_sd_growth(self, direction: int) -> Array:
        """Measure the SD's growth, (input, distance), as each input passes its outermost row."""
        positions = self.space.scale_inputs(self.x)
        outermost_rows = (direction * positions).argmax(axis=1)
        x = self.x[outermost_rows]
        sds = np.empty((len(PROBE_DISTANCES), len(x)))
        for sd, distance in zip(sds, PROBE_DISTANCES, strict=True):
            probes = positions[:, outermost_rows] + direction * distance * np.eye(len(x))
            for rows in self._split_blocks(x):
                # Equal bounds replace the positions, and leave the categories as they are.
                features = self._compute_clipped_features(x[rows], np.array([probes[:, rows]] * 2))
                covariance = self._compute_cross_covariance(features)
                sd[rows] = np.sqrt(self._compute_posterior_variance(features, covariance))
        return np.maximum.accumulate(sds - sds[0]).T

    def _invert_factor(self) -> Array:
        return lapack.dtrtri(self._cholesky[0], lower=True)[0]

    def _compute_features(self, rows: EncodedRows) -> Features:
        """Compute the features of `rows`, whose contrasts are overwritten."""
        space = self.space
        warped, derivatives = warp_positions(rows.positions, self.kernel.curvature)
        fill_polynomials(warped, space.recurrence, space.degree_counts, rows.contrasts)
        return Features(rows.contrasts, compute_coordinates(warped, derivatives, self.kernel.rates))

    def _compute_clipped_features(self, x: Array, bounds: Array) -> Features:
        """Return the features at `x`, clipped. Low degrees may grow as they would unwarped."""
        rows = self.space.encode_rows(x, bounds)
        unwarped = rows.contrasts[:, :LOW_DEGREE_COUNT].copy()
        low_counts = np.minimum(self.space.degree_counts, LOW_DEGREE_COUNT)
        fill_polynomials(rows.positions, self.space.recurrence, low_counts, unwarped)
        # A warp that leaves little variance to the higher degrees gets a wider margin.
        margin = FEATURE_MARGIN / np.sqrt(self.kernel.decay)[:, None, None]
        low_limits, high_limits = np.split(self._polynomial_limits, [LOW_DEGREE_COUNT], axis=1)
        low_limits = np.maximum(low_limits, margin * abs(unwarped))

        features = self._compute_features(rows)
        low, high = np.split(features.polynomials, [LOW_DEGREE_COUNT], axis=1)
        np.clip(low, -low_limits, low_limits, out=low)
        np.clip(high, -high_limits, high_limits, out=high)
        return features

    def _compute_cross_covariance(self, features: Features) -> Array:
        """Return the prior covariance between the training rows and those of `features`."""
        total = np.zeros((len(self.x), features.polynomials.shape[2]))
        part = np.empty_like(total)
        coordinates = self._features.coordinates
        for i, scaled in enumerate(self._scaled_polynomials):
            np.matmul(scaled, features.polynomials[i], out=part)
            add_input_kernel(total, part, self.kernel, i, coordinates, 0, features.coordinates)
        total += CONSTANT_VARIANCE
        return total

    def _compute_posterior_variance(self, features: Features, covariance: Array) -> Array:
        """Compute the variance at `features`, given their `covariance` with the training rows."""
        prior_variance = self._compute_prior_variance(features)
        whitened = solve_triangular(self._cholesky[0], covariance, lower=True, check_finite=False)
        variance = prior_variance - np.einsum("ij,ij->j", whitened, whitened)
        return np.maximum(variance, JITTER * prior_variance)

    def _compute_prior_variance(self, features: Features) -> Array:
        kernel = self.kernel
        polynomials = features.polynomials
        input_kernels = np.einsum("ij,ijr,ijr->ir", kernel.variances, polynomials, polynomials)
        input_kernels += kernel.rough_variances[:, None]
        log_product = np.log1p(kernel.interaction * input_kernels).sum(axis=0)
        return CONSTANT_VARIANCE + np.expm1(log_product) / kernel.interaction

    def _solve_covariance(self, values: Array) -> Array:
        factor, _ = self._cholesky
        return cho_solve((factor, True), values, check_finite=False)

    def _split_blocks(self, x: Array) -> list[slice]:
        column_count = CACHED_VALUES_DIVISOR * (len(self.x) + self.space.decay_powers.size)
        return list(iterate_row_blocks(len(x), column_count, min_rows=MIN_BLOCK_ROWS))


class PriorTerms(NamedTuple):
    """A random, finite expansion whose covariance is the kernel in expectation.

    Each term has at most one factor for each input: a polynomial, or a wave of the rough part.

    Attributes:
        frequencies: Of the waves, (input, series, octave).
        multi_indices: Each term's factor for each input, (term, input): 0 for none, and then the
            polynomials, a constant, and the cosine and sine of each series at each octave.
        variances: The prior variance of each term's coefficient.
    """

    frequencies: Array
    multi_indices: Array
    variances: Array

    @classmethod
    def from_kernel(cls, kernel: Kernel, row_count: int, rng: np.random.Generator) -> Self:
        """Sample more terms than `row_count` rows can determine.

        Priority sampling (Duffield, Lund and Thorup 2007), one input at a time, keeps every large
        term, and a sample of the small ones that carries their total variance.
        """
        count = min(BASE_TERM_COUNT + TERMS_PER_ROW * row_count, MAX_TERM_COUNT)
        frequencies, wave_variances = _sample_spectrum(kernel, rng)
        multi_indices = np.zeros((1, 0), dtype=np.int32)
        variances = np.array([1 / kernel.interaction])
        for input_variances in np.hstack([kernel.variances, wave_variances]):
            factors = np.r_[1, kernel.interaction * input_variances]
            min_variance = NEGLIGIBLE_VARIANCE_RATIO * kernel.noise_variance
            (indices,) = np.nonzero(np.r_[True, input_variances > min_variance])
            products = np.outer(variances, factors[indices]).ravel()
            priority = products / (1 - rng.random(len(products)))
            priority[0] = np.inf  # the constant term, which stays first
            threshold = (
                np.partition(priority, -count - 1)[-count - 1] if len(priority) > count else 0
            )
            (selected,) = np.nonzero(priority > threshold)
            parent_terms, factor_indices = np.divmod(selected, len(indices))
            multi_indices = np.column_stack([multi_indices[parent_terms], indices[factor_indices]])
            variances = np.r_[products[0], np.maximum(products[selected[1:]], threshold)]
        return cls(frequencies, multi_indices, np.r_[CONSTANT_VARIANCE, variances[1:]])

    def evaluate(self, polynomials: Array, coordinates: Array, coefficients: Array) -> Array:
        """Sum the terms with `coefficients`, (term, draw), at some rows' features: (row, draw)."""
        lowest = self.frequencies[..., 0].copy()
        return _sum_terms(polynomials, coordinates, lowest, self.multi_indices, coefficients)


def _sample_spectrum(kernel: Kernel, rng: np.random.Generator) -> tuple[Array, Array]:
    """Sample the rough parts' frequencies systematically, on a log scale.

    Frequencies from the spectral density itself would rarely reach its tail, which holds the
    posterior variance.

    Returns:
        The frequencies, (input, series, octave), and the variances of a constant and of the
        waves, (input, factor).
    """
    input_count = len(kernel.rates)
    series_count = len(LOWEST_OCTAVE_FRACTIONS)
    offsets = rng.random((input_count, 1, 1)) / series_count + LOWEST_OCTAVE_FRACTIONS[:, None]
    frequencies = MIN_FREQUENCY * 2 ** (offsets + np.arange(OCTAVE_COUNT))
    density = sum(
        2 * weight / special.beta(0.5, order) * (1 + frequencies**2) ** -(order + 0.5)
        for weight, order in zip(kernel.order_weights, MATERN_ORDERS, strict=True)
    )
    masses = (density * frequencies * np.log(2) / series_count).mT.reshape(input_count, -1)
    constant_mass = 1 - masses.sum(axis=1, keepdims=True)  # of the frequencies below the lowest
    return frequencies, kernel.rough_variances[:, None] * np.hstack(
        [constant_mass, masses.repeat(2, 1)]
    )


@compile_kernel
def _sum_terms(
    polynomials: Array,
    coordinates: Array,
    lowest_frequencies: Array,
    multi_indices: Array,
    coefficients: Array,
) -> Array:
    input_count, polynomial_count, row_count = polynomials.shape
    first_wave = polynomial_count + 2
    factor_counts = np.zeros(input_count, dtype=np.int64)
    for term in range(len(multi_indices)):
        for i in range(input_count):
            factor_counts[i] = max(factor_counts[i], multi_indices[term, i] + 1)

    wave_count = 2 * lowest_frequencies.shape[1] * OCTAVE_COUNT
    factors = np.ones((input_count, first_wave + wave_count, CHUNK_ROWS))
    terms = np.empty((len(multi_indices), CHUNK_ROWS))
    sums = np.empty((row_count, coefficients.shape[1]))
    for start in range(0, row_count, CHUNK_ROWS):
        size = min(CHUNK_ROWS, row_count - start)
        for i in range(input_count):
            for j in range(polynomial_count):
                for row in range(size):
                    factors[i, 1 + j, row] = polynomials[i, j, start + row]
            waves = factors[i, first_wave:]
            chunk = coordinates[i, COORDINATE, start : start + size]
            _fill_waves(chunk, lowest_frequencies[i], factor_counts[i] - first_wave, waves)
        for term in range(len(multi_indices)):
            for row in range(CHUNK_ROWS):
                terms[term, row] = 1.0
            for i in range(input_count):
                if multi_indices[term, i]:
                    factor = factors[i, multi_indices[term, i]]
                    for row in range(CHUNK_ROWS):
                        terms[term, row] *= factor[row]
        chunk_sums = np.dot(terms.T, coefficients)
        for row in range(size):
            for draw in range(sums.shape[1]):
                sums[start + row, draw] = chunk_sums[row, draw]
    return sums


@compile_kernel
def _fill_waves(coordinates: Array, lowest_frequencies: Array, count: int, out: Array) -> None:
    """Fill the first `count` waves of `out`, (wave, row), by the double-angle formulas."""
    octave_size = 2 * len(lowest_frequencies)
    for wave in range(0, count, 2):
        cosines = out[wave]
        sines = out[wave + 1]
        if wave < octave_size:
            for row in range(len(coordinates)):
                cosines[row] = np.cos(lowest_frequencies[wave // 2] * coordinates[row])
                sines[row] = np.sin(lowest_frequencies[wave // 2] * coordinates[row])
        else:
            half_cosines = out[wave - octave_size]
            half_sines = out[wave - octave_size + 1]
            for row in range(len(coordinates)):
                cosines[row] = half_cosines[row] ** 2 - half_sines[row] ** 2
                sines[row] = 2 * half_cosines[row] * half_sines[row]
