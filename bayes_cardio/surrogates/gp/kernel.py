"""The compiled kernel of the GP over all terms, and the normal prior of its hyperparameters.

Input i has a polynomial part and a rough part, both in its warped position:

    k_i = Σ_j variance_ij ψ_ij(x) ψ_ij(x') + rough_variance_i (1 + r + p r² + q r³) exp(-r).

r is the distance in length scales, and p and q mix the Matérn kernels of order 3/2, 5/2 and 7/2.
The sum over all products of inputs is ``R = (Π_i (1 + c k_i) - 1) / c``. It is accumulated as
``R ← R + k_i + c R k_i``, which avoids cancellation when the interaction factor c is small.

The hyperparameters form one vector of unconstrained values: a block for each of `INPUT_PRIORS`,
with one entry for each input, followed by `SCALAR_PRIORS`. Files store that vector, so its order is
part of the file format. Optimisers and samplers work on scores, which are standard normal a priori.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numba import njit

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.lapack import compile_kernel
from bayes_cardio.surrogates.linear.compression import NOISE_FLOOR

MAX_DEGREE = 12  # of each input's polynomials
CONSTANT_VARIANCE = 4.0  # of the constant term, for a standardised output
JITTER = 1e-14  # relative to a diagonal entry; the size of its rounding error
MIN_CURVATURE = 1e-6  # below this magnitude, the warp is replaced by its first-order expansion

# exp(-r) is a product of the two rows' own exponentials. These bounds keep that product finite.
MAX_RATE = 600.0  # the inverse of the length scale, relative to the training range
MAX_COORDINATE = 380.0  # in length scales from the middle of that range

MATERN_ORDERS = (1.5, 2.5, 3.5)
# The indices into the rows of `compute_coordinates`.
COORDINATE, GROWTH, SHRINKAGE, WARP_DERIVATIVE = range(4)


class NormalPrior(NamedTuple):
    """A value is `mean`, plus a term that all inputs share, plus a term of its own."""

    mean: float
    sd: float
    shared_sd: float = 0.0


# For a standardised output. These were chosen by interval score on the development functions of
# benchmarks/few_runs.py, among a few alternatives for each. docs/mathematics.md explains them.
INPUT_PRIORS = {
    "log_relevance": NormalPrior(-4, 3),
    "logit_decay": NormalPrior(-3.5, 1, shared_sd=2),
    "curvature": NormalPrior(0, 0.55),
    "log_roughness": NormalPrior(-7, 1.5, shared_sd=5),
    "log_length": NormalPrior(-1.5, 0.7, shared_sd=1),
}
SCALAR_PRIORS = {
    "log_interaction": NormalPrior(-1, 2),
    "decay_shape": NormalPrior(0, 1.5),
    "log_noise_sd": NormalPrior(-6, 5),
    "log_group_sd": NormalPrior(-6, 5),
    "logit_power": NormalPrior(0, 6),
    "logit_twice_differentiable": NormalPrior(2, 4),
    "logit_thrice_differentiable": NormalPrior(0, 3),
}

# The indices of the blocks and of the scalars, in the order above.
RELEVANCE, DECAY, CURVATURE, ROUGHNESS, LENGTH = range(len(INPUT_PRIORS))
INTERACTION, SHAPE, NOISE, GROUP, POWER, TWICE, THRICE = range(len(SCALAR_PRIORS))
BLOCK_COUNT = len(INPUT_PRIORS)
SCALAR_COUNT = len(SCALAR_PRIORS)

ABSENT = -32.0  # the logarithm or logit of a hyperparameter that is switched off


@compile_kernel
def split_vector(vector: Array) -> tuple[Array, Array]:
    """Return views of the blocks, (block, input), and of the scalars, (scalar,)."""
    stop = len(vector) - SCALAR_COUNT
    return vector[:stop].reshape(BLOCK_COUNT, stop // BLOCK_COUNT), vector[stop:]


@compile_kernel
def correlate_scores(scores: Array, gains: Array) -> Array:
    """Add each block's mean, times its gain. This map is symmetric, so it serves gradients too."""
    correlated = scores.copy()
    blocks, _ = split_vector(correlated)
    input_count = blocks.shape[1]
    for block in range(BLOCK_COUNT):
        total = 0.0
        for i in range(input_count):
            total += blocks[block, i]
        for i in range(input_count):
            blocks[block, i] += gains[block] * total / input_count
    return correlated


def create_vector(input_count: int, blocks: list[float], scalars: list[float]) -> Array:
    """Create a vector in which all inputs have the same value in each block."""
    return np.concatenate([np.repeat(blocks, input_count), scalars], dtype=float)


@dataclass(frozen=True, eq=False)
class Hyperprior:
    """The distribution ``mean + sd * correlate_scores(scores, gains)`` of the vector.

    Attributes:
        mean: (hyperparameter,).
        sd: (hyperparameter,). It is zero for one that is fixed.
        gains: (block,). They give the inputs their shared term.
    """

    mean: Array
    sd: Array
    gains: Array

    @classmethod
    def from_curvature(cls, expected_curvature: Array, learns_warp: bool = True) -> Self:
        """Create the prior, given the mean curvature of each input's warp."""
        input_count = len(expected_curvature)
        block_mean, block_sd, shared_sd = np.transpose([*INPUT_PRIORS.values()])
        scalar_mean, scalar_sd, _ = np.transpose([*SCALAR_PRIORS.values()])
        mean = create_vector(input_count, block_mean, scalar_mean)
        sd = create_vector(input_count, block_sd, scalar_sd)
        split_vector(mean)[0][CURVATURE] = expected_curvature * learns_warp
        split_vector(sd)[0][CURVATURE] *= learns_warp
        return cls(mean, sd, np.sqrt(1 + input_count * (shared_sd / block_sd) ** 2) - 1)

    def fix_scalar(self, index: int, value: float) -> Self:
        """Return the prior with the scalar at `index` fixed at `value`."""
        fixed = replace(self, mean=self.mean.copy(), sd=self.sd.copy())
        split_vector(fixed.mean)[1][index] = value
        split_vector(fixed.sd)[1][index] = 0
        return fixed

    def to_vector(self, scores: Array) -> Array:
        """Map `scores`, (hyperparameter,), to the hyperparameters."""
        return self.mean + self.sd * correlate_scores(np.ascontiguousarray(scores), self.gains)

    def to_scores(self, vector: Array) -> Array:
        """Invert `to_vector`. A fixed hyperparameter has the score 0."""
        correlated = (vector - self.mean) / np.where(self.sd > 0, self.sd, np.inf)
        return correlate_scores(correlated, 1 / (1 + self.gains) - 1)


def name_hyperparameters(vectors: Array) -> dict[str, Array]:
    """Split `vectors`, (..., hyperparameter), into arrays over (..., input) or (...), by name."""
    blocks = np.split(vectors[..., :-SCALAR_COUNT], BLOCK_COUNT, axis=-1)
    scalars = np.moveaxis(vectors[..., -SCALAR_COUNT:], -1, 0)
    return dict(zip([*INPUT_PRIORS, *SCALAR_PRIORS], [*blocks, *scalars], strict=True))


def compute_noise_variance(vectors: Array) -> Array:
    """Compute the standardised noise variance of a row in a new group, for each of `vectors`."""
    scalars = vectors[..., -SCALAR_COUNT:]
    return NOISE_FLOOR**2 + np.exp(2 * scalars[..., [NOISE, GROUP]]).sum(axis=-1)


class Kernel(NamedTuple):
    """The hyperparameters on their natural scales."""

    variances: Array  # (input, polynomial)
    decay: Array  # (input,)
    curvature: Array  # (input,)
    rough_variances: Array  # (input,)
    rates: Array  # (input,), the inverse length scales
    order_weights: tuple[float, float, float]  # of `MATERN_ORDERS`
    quadratic: float  # p
    cubic: float  # q
    interaction: float
    noise_variance: float  # of a row with unit weight
    group_variance: float  # of the error that the rows of a group share
    power: float  # of the output's transform


@njit(inline="always")
def compute_expit(value: float) -> float:
    """Compute the logistic function."""
    return 1 / (1 + np.exp(-value))


@compile_kernel
def create_kernel(vector: Array, decay_powers: Array, degree_counts: Array) -> Kernel:
    """Convert a hyperparameter vector.

    Args:
        vector: The hyperparameters.
        decay_powers: Each polynomial's exponent of the decay rate, (input, polynomial). It is
            negative for one that does not exist.
        degree_counts: The number of polynomials of each input. One with none has no rough part.
    """
    blocks, scalars = split_vector(vector)
    input_count, polynomial_count = decay_powers.shape
    variances = np.zeros((input_count, polynomial_count))
    decay = np.zeros(input_count)
    rough_variances = np.zeros(input_count)
    rates = np.zeros(input_count)
    for i in range(input_count):
        log_relevance = blocks[RELEVANCE, i]
        decay[i] = compute_expit(blocks[DECAY, i])
        log_decay = np.log(decay[i])
        for j in range(polynomial_count):
            power = decay_powers[i, j]
            if power >= 0:
                log_shape_factor = scalars[SHAPE] * np.log(1 + power)
                variances[i, j] = np.exp(log_relevance + power * log_decay + log_shape_factor)
        if degree_counts[i] > 0:
            rough_variances[i] = np.exp(log_relevance + blocks[ROUGHNESS, i])
        rates[i] = 1 / (1 / MAX_RATE + np.exp(blocks[LENGTH, i]))

    twice = compute_expit(scalars[TWICE])
    thrice = twice * compute_expit(scalars[THRICE])
    return Kernel(
        variances,
        decay,
        blocks[CURVATURE].copy(),
        rough_variances,
        rates,
        (1 - twice, twice - thrice, thrice),
        twice / 3 + thrice / 15,
        thrice / 15,
        np.exp(scalars[INTERACTION]),
        NOISE_FLOOR**2 + np.exp(2 * scalars[NOISE]),
        np.exp(2 * scalars[GROUP]),
        compute_expit(scalars[POWER]),
    )


@compile_kernel
def warp_positions(positions: Array, curvature: Array) -> tuple[Array, Array]:
    """Return ``log(1 + (e^curvature - 1) position) / curvature``, and its curvature derivative.

    0 and 1 are fixed points. Beyond halfway to its singularity, the warp continues linearly.
    `positions` and both results are (input, row).
    """
    warped = np.empty(positions.shape)
    derivatives = np.empty(positions.shape)
    for i in range(len(positions)):
        kappa = curvature[i]
        excess = np.expm1(kappa)
        breakpoint_argument = min(1.0, 1 + excess) / 2
        for row in range(positions.shape[1]):
            position = positions[i, row]
            if abs(kappa) < MIN_CURVATURE:
                derivatives[i, row] = position * (1 - position) / 2
                warped[i, row] = position + kappa * derivatives[i, row]
                continue
            argument = 1 + excess * position
            tangent_point = max(argument, breakpoint_argument)
            overshoot = argument / tangent_point - 1
            derivative = (1 + excess) * position / tangent_point
            if kappa < 0:  # only then does the breakpoint depend on the curvature
                derivative -= overshoot
            warped[i, row] = (np.log(tangent_point) + overshoot) / kappa
            derivatives[i, row] = (derivative - warped[i, row]) / kappa
    return warped, derivatives


@compile_kernel
def fill_polynomials(warped: Array, recurrence: Array, degree_counts: Array, out: Array) -> None:
    """Evaluate each input's polynomials by the three-term recurrence.

    Args:
        warped: The warped positions, (input, row).
        recurrence: The coefficients, (input, 2, degree), as in `Polynomials`.
        degree_counts: The number of polynomials of each input.
        out: Receives the polynomials, (input, polynomial, row).
    """
    row_count = warped.shape[1]
    ones = np.ones(row_count)
    for i in range(len(warped)):
        current = previous = ones
        for n in range(int(degree_counts[i])):
            shift = recurrence[i, 0, n]
            scale = 1 / recurrence[i, 1, n]
            previous_factor = scale * recurrence[i, 1, n - 1] if n else 0.0
            value = out[i, n]
            for row in range(row_count):
                t = scale * (warped[i, row] - shift)
                value[row] = t * current[row] - previous_factor * previous[row]
            previous = current
            current = value


@compile_kernel
def compute_coordinates(warped: Array, warp_derivatives: Array, rates: Array) -> Array:
    """Return what the rough part needs of each row, (input, 4, row). `COORDINATE` etc. index it."""
    input_count, row_count = warped.shape
    coordinates = np.empty((input_count, 4, row_count))
    for i in range(input_count):
        for row in range(row_count):
            coordinate = rates[i] * (warped[i, row] - 0.5)
            coordinate = min(max(coordinate, -MAX_COORDINATE), MAX_COORDINATE)
            growth = np.exp(coordinate)
            coordinates[i, COORDINATE, row] = coordinate
            coordinates[i, GROWTH, row] = growth
            coordinates[i, SHRINKAGE, row] = 1 / growth
            coordinates[i, WARP_DERIVATIVE, row] = rates[i] * warp_derivatives[i, row]
    return coordinates


@compile_kernel
def add_input_kernel(
    total: Array,
    polynomial_part: Array,
    kernel: Kernel,
    i: int,
    left: Array,
    first_row: int,
    right: Array,
) -> None:
    """Accumulate the kernel of input `i` into a block of R.

    Args:
        total: The block of R, (row, column). Columns beyond `polynomial_part` are left alone.
        polynomial_part: That part of the input's kernel, (row, column).
        kernel: The hyperparameters.
        i: The index of the input.
        left: The coordinates of the rows, from `first_row` on.
        first_row: The index in `left` of the block's first row.
        right: The coordinates of the columns.
    """
    for row in range(len(polynomial_part)):
        coordinate = left[i, COORDINATE, first_row + row]
        growth = kernel.rough_variances[i] * left[i, GROWTH, first_row + row]
        shrinkage = kernel.rough_variances[i] * left[i, SHRINKAGE, first_row + row]
        for column in range(polynomial_part.shape[1]):
            r = abs(coordinate - right[i, COORDINATE, column])
            envelope = min(
                shrinkage * right[i, GROWTH, column], growth * right[i, SHRINKAGE, column]
            )
            value = polynomial_part[row, column] + envelope * compute_matern_factor(r, kernel)
            total[row, column] += value * (1 + kernel.interaction * total[row, column])


@njit(inline="always")
def compute_matern_factor(r: float, kernel: Kernel) -> float:
    """Compute the polynomial in the distance `r` that multiplies ``exp(-r)``."""
    return 1 + r * (1 + r * (kernel.quadratic + r * kernel.cubic))
