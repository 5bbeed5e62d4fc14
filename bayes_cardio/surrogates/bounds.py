"""The range of each output: as the user declares it, and as the runs reveal it."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio.core.labels import Table, create_unknown_name_error
from bayes_cardio.errors import require
from bayes_cardio.surrogates.gp.inference import LOG_BAYES_FACTOR
from bayes_cardio.surrogates.gp.predictive import Transformed
from bayes_cardio.surrogates.gp.transforms import Link, fit_link

type Bounds = tuple[float, float]

UNBOUNDED = -np.inf, np.inf
FRACTION = 0.0, 1.0
POSITIVE = 0.0, np.inf
NEGATIVE = -np.inf, 0.0


def parse_output_bounds(output_bounds: Any, y: Table) -> dict[str, Bounds]:
    """Validate the argument `output_bounds` of `fit` against the outputs `y`."""
    if output_bounds is None:
        return {}
    require(
        isinstance(output_bounds, Mapping),
        'output_bounds must map output names to (low, high), such as {"ejection_fraction": '
        f"(0, 1)}}; got {output_bounds!r}.",
    )
    parsed = {}
    for key, pair in output_bounds.items():
        name = str(key)
        if name not in y.names:
            raise create_unknown_name_error(name, y.names, "output")
        low, high = parsed[name] = _parse_pair(name, pair)
        values = y.values[:, y.names.index(name)]
        outside = values[(values < low) | (values > high)]
        require(
            not len(outside),
            f"Output {name!r} must lie within its output_bounds, {low:g} to {high:g}; "
            f"{len(outside):,} of its values do not, such as {outside[:1].sum():g}. Check the "
            "units, widen the bounds, or list values that mark a failure in failed_values.",
        )
    return parsed


def is_binary(y: Array) -> bool:
    """Return whether the values of one output are 0 and 1. NaN is ignored."""
    return set(np.unique(y[~np.isnan(y)])) == {0, 1}


def list_links(y: Array, declared: Bounds | None) -> list[Link]:
    """List the families of transforms to try for one output, starting with the default."""
    candidates = [POSITIVE, NEGATIVE, declared or FRACTION]
    links = [fit_link(y, *bounds) for bounds in dict.fromkeys(candidates) if bounds != UNBOUNDED]
    return [link for link in links if link] or [Link()]


def infer_bounds(y: Array, held_out: Transformed) -> Bounds:
    """Find the bounds 0 and 1 that an output respects more closely than chance would explain.

    The Bayes factor for a bound is the inverse probability that all values lie on its near side.

    Args:
        y: The output's values, (row,).
        held_out: The prediction of each value from the others, without bounds.
    """

    def is_supported(bound: float, is_lower: bool) -> bool:
        mass_below = held_out.cdf(np.full(len(y), bound))
        # A row counts no more than one on the bound, since its prediction may be far off.
        mass_outside = np.minimum(mass_below if is_lower else 1 - mass_below, 0.5)
        return -np.log1p(-mass_outside).sum() > LOG_BAYES_FACTOR

    if is_binary(y):
        return FRACTION
    link = held_out.transform.link
    if link.bound_count == 2:
        return link.low, link.high
    low, high = UNBOUNDED
    if y.min() >= 0 and is_supported(0, is_lower=True):
        low = 0.0
    if y.max() <= 0 and is_supported(0, is_lower=False):
        high = 0.0
    if y.min() >= 0 and y.max() <= 1 and is_supported(1, is_lower=False):
        return FRACTION
    return low, high


def _parse_pair(name: str, pair: Any) -> Bounds:
    message = (
        f"output_bounds of {name!r} must be (low, high) with low < high, and None for no bound; "
        f"got {pair!r}."
    )
    require(isinstance(pair, tuple | list | np.ndarray) and len(pair) == 2, message)
    low, high = (
        default if bound is None else bound for bound, default in zip(pair, UNBOUNDED, strict=True)
    )
    require(isinstance(low, Real) and isinstance(high, Real) and low < high, message)
    return float(low), float(high)
