"""Power transforms of an output, which run from linear at the power 1 to logarithmic at 0."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from scipy import special

from bayes_cardio._utils.arrays import Array

MAX_LOG_MAGNITUDE = 350.0  # bounds an exponent, so that the square of its exponential is finite
MIN_FRACTION = 1e-16  # keeps the logit of a fraction finite
MIN_POWER = 1e-14  # stands for 0, where the formulas are 0 / 0
# Of an output's extreme distances from a bound. Below it, every power is nearly linear.
MIN_DISTANCE_RATIO = 1.02

type Power = Array | float


@dataclass(frozen=True)
class Link:
    """A family of transforms, indexed by a power. This base class is the identity at every power.

    Attributes:
        low: The lower bound that the power 0 maps to infinity, if there is one.
        high: The upper bound, likewise.
        unit: The distance from a single bound that is mapped to 0.
    """

    low: float = -np.inf
    high: float = np.inf
    unit: float = 1.0

    bound_count: ClassVar[int] = 0

    @property
    def direction(self) -> float:
        """1 if the transforms increase, and -1 if they decrease."""
        return 1.0

    def apply(self, y: Array, power: Power) -> Array:
        """Transform the output `y`."""
        return y

    def invert(self, w: Array, power: Power) -> Array:
        """Return the output whose transform is `w`."""
        return w

    def compute_slope(self, y: Array, power: Power) -> Array:
        """Compute the magnitude of the derivative of `invert`, at the output `y`."""
        return np.ones(np.shape(y))

    def compute_mean_offset(self, w: Array, sd: Array, power: Power) -> Array:
        """Return the transform of the output's mean, less `w`, for normal noise about `w`.

        It is exact for a logarithm, and otherwise of second order in `sd`.
        """
        return np.zeros(np.shape(w))


class BoxCox(Link):
    """The power of the distance from one bound (Box and Cox 1964).

    It is odd in that distance (Bickel and Doksum 1981), so the power 1 imposes no bound.
    """

    bound_count = 1

    @property
    def direction(self) -> float:
        return 1.0 if np.isfinite(self.low) else -1.0

    @property
    def origin(self) -> float:
        """The finite bound."""
        return self.low if np.isfinite(self.low) else self.high

    def apply(self, y: Array, power: Power) -> Array:
        distance = self._compute_distance(y)
        with np.errstate(divide="ignore"):
            excess = np.expm1(power * np.log(abs(distance)))
        return np.where(distance >= 0, excess, -2 - excess) / power

    def invert(self, w: Array, power: Power) -> Array:
        excess = power * w
        is_inside = excess >= -1
        with np.errstate(divide="ignore"):
            log_distance = np.log1p(np.where(is_inside, excess, -2 - excess)) / power
        distance = np.exp(np.clip(log_distance, -MAX_LOG_MAGNITUDE, MAX_LOG_MAGNITUDE))
        return self.origin + self.direction * self.unit * np.where(is_inside, distance, -distance)

    def compute_slope(self, y: Array, power: Power) -> Array:
        distance = np.maximum(abs(self._compute_distance(y)), np.exp(-MAX_LOG_MAGNITUDE))
        return self.unit * distance ** (1 - power)

    def compute_mean_offset(self, w: Array, sd: Array, power: Power) -> Array:
        # The expansion fails within one SD of the bound, so the offset stops growing there.
        return sd**2 / 2 * (1 - power) / np.maximum(abs(1 + power * w), power * sd)

    def _compute_distance(self, y: Array) -> Array:
        return self.direction * (y - self.origin) / self.unit


class ArandaOrdaz(Link):
    """The symmetric family of Aranda-Ordaz (1981) between two bounds. The power 0 is the logit."""

    bound_count = 2

    def apply(self, y: Array, power: Power) -> Array:
        return 2 * np.tanh(power * special.logit(self._compute_fraction(y)) / 2) / power

    def invert(self, w: Array, power: Power) -> Array:
        with np.errstate(divide="ignore"):
            logit = 2 * np.arctanh(np.clip(power * w / 2, -1, 1)) / power
        return self.low + (self.high - self.low) * special.expit(logit)

    def compute_slope(self, y: Array, power: Power) -> Array:
        fraction = self._compute_fraction(y)
        logit_slope = np.cosh(power * special.logit(fraction) / 2) ** 2
        return (self.high - self.low) * fraction * (1 - fraction) * logit_slope

    def compute_mean_offset(self, w: Array, sd: Array, power: Power) -> Array:
        fraction = self._compute_fraction(self.invert(w, power))
        remainder = np.maximum(1 - (power * w / 2) ** 2, power * sd)  # as for `BoxCox`
        offset = sd**2 / 2 * (1 - 2 * fraction + np.clip(power * w / 2, -1, 1) * power) / remainder
        return np.clip(offset, -sd, sd)

    def _compute_fraction(self, y: Array) -> Array:
        return np.clip((y - self.low) / (self.high - self.low), MIN_FRACTION, 1 - MIN_FRACTION)


def create_link(low: float, high: float, unit: float = 1.0) -> Link:
    """Create the link with these bounds, of which either may be infinite."""
    link_class = (Link, BoxCox, ArandaOrdaz)[np.isfinite([low, high]).sum()]
    return link_class(float(low), float(high), float(unit))


def fit_link(y: Array, low: float, high: float) -> Link | None:
    """Create the link of `y` with these bounds, or None if its logarithm is infinite or linear."""
    distances = np.minimum(y - low, high - y)
    if not 0 < MIN_DISTANCE_RATIO * distances.min() < distances.max():
        return None
    return create_link(low, high, np.exp(np.log(distances).mean()))


@dataclass(frozen=True, eq=False)
class Transform:
    """Maps an output to the standardised values that a GP fits.

    `power`, `shift` and `scale` are numbers, or lie over (process, 1) for several processes.
    """

    link: Link
    power: Power
    shift: Array | float
    scale: Array | float

    @classmethod
    def from_values(cls, y: Array, link: Link, powers: Array) -> Self:
        """Standardise the output `y`, (row,), after its `link` at each of `powers`, (process,)."""
        power = np.maximum(powers, MIN_POWER)[:, None]
        w = np.broadcast_to(link.apply(y, power), (len(power), len(y)))
        return cls(link, power, w.mean(axis=1, keepdims=True), w.std(axis=1, keepdims=True))

    def select_processes(self, index: int | slice | Array) -> Self:
        """Return the transform of one process, or of several."""
        power, shift, scale = np.array([self.power, self.shift, self.scale])[:, index]
        return replace(self, power=power, shift=shift, scale=scale)

    def apply(self, y: Array) -> Array:
        """Transform and standardise the output `y`."""
        return (self.link.apply(y, self.power) - self.shift) / self.scale

    def invert(self, z: Array) -> Array:
        """Return the output whose standardised value is `z`."""
        return self.link.invert(self.shift + self.scale * z, self.power)

    def compute_slope(self, y: Array) -> Array:
        """Compute the magnitude of the derivative of `invert`, at the output `y`."""
        return self.scale * self.link.compute_slope(y, self.power)

    def compute_mean_offset(self, z: Array, sd: Array) -> Array:
        """Return `Link.compute_mean_offset` in standardised units."""
        w = self.shift + self.scale * z
        return self.link.compute_mean_offset(w, self.scale * sd, self.power) / self.scale


IDENTITY = Transform(Link(), 1.0, 0.0, 1.0)
