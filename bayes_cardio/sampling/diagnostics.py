"""Diagnostics of draws: MCMC convergence, and Pareto-smoothed importance weights."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.lapack import compile_kernel
from bayes_cardio.findings import Finding, FindingType, Severity

MAX_R_HAT = 1.01  # Vehtari et al. 2021
MIN_ESS = 400  # the same
MAX_PARETO_K = 0.7  # Vehtari et al. 2024

# Importance weights are reliable, whatever their Pareto k, if the largest is below this multiple
# of the mean or this fraction of the total. Both are heuristics that were not fitted.
MAX_WEIGHT_TO_MEAN = 4.0
NEGLIGIBLE_WEIGHT = 0.005
MIN_LOG_WEIGHT = -700  # relative to the largest; its exponential does not underflow
TIE_BREAKING_OFFSET = 1e-9  # in the log weights, since no tail can be fitted to ties

_DIAGNOSTICS = "R-hat up to {r_hat:.3f}, bulk ESS from {ess:.0f}, {divergences} divergences"
CONVERGED = FindingType("nuts_converged", Severity.INFO, f"NUTS converged: {_DIAGNOSTICS}.")
NOT_CONVERGED = FindingType(
    "nuts_not_converged",
    Severity.WARNING,
    f"NUTS did not converge for {{outputs}} ({_DIAGNOSTICS}), so its draws are not exact. "
    "{remedy}",
)

# ArviZ's ESS suppresses all warnings while it runs. Concurrent calls would leave them suppressed.
_ess_lock = threading.Lock()


class Draws(Protocol):
    """MCMC draws, with the sampler's statistics over (chain, draw)."""

    @property
    def statistics(self) -> Mapping[str, Array]: ...

    def stack_variables(self) -> Array:
        """Return every variable that must converge, as (chain, draw, variable)."""


class ImportanceWeights(NamedTuple):
    """Pareto-smoothed importance weights (Vehtari et al. 2024), computed by ArviZ."""

    values: Array  # (draw,); they sum to one
    pareto_k: float

    @classmethod
    def from_log_weights(cls, log_weights: Array) -> Self:
        """Smooth and normalise `log_weights`, (draw,). `pareto_k` is inf if no tail fits."""
        from arviz_stats.base import array_stats

        count = len(log_weights)
        if not np.isfinite(log_weights).any():
            return cls(np.arange(count) == 0, np.inf)
        log_weights = np.maximum(log_weights - log_weights.max(), MIN_LOG_WEIGHT)
        log_weights = log_weights - np.linspace(0, TIE_BREAKING_OFFSET, count)
        with np.errstate(all="ignore"):
            smoothed, pareto_k = array_stats.psislw(-log_weights)  # it negates its argument
        if not np.isfinite(smoothed).all():  # too few draws have any weight to fit a tail
            return cls(special.softmax(log_weights), np.inf)
        return cls(np.exp(smoothed), float(np.nan_to_num(pareto_k, nan=np.inf, posinf=np.inf)))

    @property
    def relative_ess(self) -> float:
        """The effective sample size divided by the draw count."""
        return 1 / (len(self.values) * np.square(self.values).sum())

    @property
    def is_reliable(self) -> bool:
        """Whether the Pareto k is acceptable, or no weight is large enough to matter."""
        weight_limit = max(MAX_WEIGHT_TO_MEAN / len(self.values), NEGLIGIBLE_WEIGHT)
        return bool(self.values.max() < weight_limit or self.pareto_k < MAX_PARETO_K)

    def resample_indices(self, rng: np.random.Generator, count: int | None = None) -> Array:
        """Resample systematically. The indices, (count,), are sorted, so chains stay in order."""
        count = count or len(self.values)
        quantiles = (np.arange(count) + rng.random()) / count
        return np.cumsum(self.values)[:-1].searchsorted(quantiles, "right")


def compute_diagnostics(draws: Draws) -> dict[str, Any]:
    """Return the worst `r_hat` and `ess` over all variables, and the count of `divergences`."""
    r_hat, ess = compute_worst_mixing(draws.stack_variables())
    return {"r_hat": r_hat, "ess": ess, "divergences": draws.statistics["diverging"].sum()}


def create_independent_diagnostics(draw_count: int) -> dict[str, Any]:
    """Return the equivalent of `compute_diagnostics` for `draw_count` independent draws."""
    return {"r_hat": 1.0, "ess": float(draw_count), "divergences": 0}


def has_converged(diagnostics: Mapping[str, Any], min_ess: float) -> Any:
    """Return whether `diagnostics`, numbers or arrays, pass on R-hat, ESS and divergences."""
    has_mixed = (diagnostics["r_hat"] <= MAX_R_HAT) & (diagnostics["ess"] >= min_ess)
    return has_mixed & (diagnostics["divergences"] == 0)


def assess_chains(diagnostics: Any, remedy: str) -> Finding:
    """Summarise a fit's `diagnostics`, a Dataset over `output`, with a `remedy` if they fail."""
    values = {
        "r_hat": float(diagnostics.r_hat.max()),
        "ess": float(diagnostics.ess.min()),
        "divergences": int(diagnostics.divergences.sum()),
    }
    if diagnostics.converged.all():
        return CONVERGED.create(**values)
    outputs = format_unconverged_outputs(diagnostics)
    return NOT_CONVERGED.create(outputs=outputs, remedy=remedy, **values)


def format_unconverged_outputs(diagnostics: Any) -> str:
    """List the outputs that have not `converged` in `diagnostics`, which lie over `output`."""
    return ", ".join(diagnostics.output.values[~diagnostics.converged.values])


def compute_worst_mixing(values: Array) -> tuple[float, float]:
    """Compute the rank-normalised split R-hat and the bulk ESS (Vehtari et al. 2021).

    Args:
        values: (chain, draw, variable). Constant variables are ignored.

    Returns:
        The largest R-hat and the smallest ESS over the variables.
    """
    from arviz_stats.base import array_stats

    values = np.moveaxis(values, -1, 0)[np.ptp(values, axis=(0, 1)) > 0]
    if values.shape[1] == 1:  # R-hat requires two chains, so use the two halves
        values = values[..., : values.shape[2] // 2 * 2].reshape(len(values), 2, -1)
    # ArviZ computes R-hat and ESS, but the splitting and rank normalisation are done here. Its own
    # are slower: they rank each variable three times, one variable at a time.
    half = values.shape[-1] // 2
    values = np.concatenate([values[..., :half], values[..., -half:]], axis=1)
    bulk = _compute_normal_scores(values)
    folded = _compute_normal_scores(np.abs(values - np.median(values, axis=(1, 2), keepdims=True)))
    r_hat = max(np.max(array_stats.rhat(scores, method="identity")) for scores in (bulk, folded))
    with _ess_lock:
        return r_hat, np.min(array_stats.ess(bulk, method="identity"))


def _compute_normal_scores(values: Array) -> Array:
    """Rank-normalise (variable, chain, draw) over all chains, by Blom's formula."""
    pooled = np.ascontiguousarray(values).reshape(len(values), -1)
    count = pooled.shape[1]
    score_table = special.ndtri((np.arange(2 * count) / 2 + 5 / 8) / (count + 1 / 4))
    return score_table[_compute_doubled_ranks(pooled, pooled.argsort(axis=1))].reshape(values.shape)


@compile_kernel
def _compute_doubled_ranks(values: Array, order: Array) -> Array:
    """Return twice the zero-based ranks in each row. That makes the mean rank of ties integral."""
    ranks = np.empty_like(order)
    count = order.shape[1]
    for row in range(len(order)):
        start = 0
        for stop in range(1, count + 1):
            if stop == count or values[row, order[row, stop]] != values[row, order[row, start]]:
                for index in range(start, stop):
                    ranks[row, order[row, index]] = start + stop - 1
                start = stop
    return ranks
