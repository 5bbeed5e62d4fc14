"""Sample a round's density in full: by NUTS, or by importance sampling if it has several modes."""

from math import ceil
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio.calibration.density import Density
from bayes_cardio.calibration.mode_search import MAX_MODES
from bayes_cardio.calibration.rounds import Round
from bayes_cardio.sampling.diagnostics import (
    MAX_R_HAT,
    MIN_ESS,
    ImportanceWeights,
    compute_worst_mixing,
)
from bayes_cardio.sampling.mixture import Mixture, estimate_log_normaliser
from bayes_cardio.sampling.nuts import Chains

# These constants are heuristics that were not fitted.
TUNE_COUNT = 300
TARGET_ACCEPT = 0.9
RETRY_TARGET_ACCEPT = 0.97
RETRY_THINNING_BOUNDS = (3, 10)
MAX_DIVERGENT_FRACTION = 0.005
MULTIMODAL_R_HAT = 1.3  # beyond which longer chains will not mix
MAX_POOLED_R_HAT = 1.05  # up to this, one mixture is fitted to all chains
LAPLACE_WEIGHT = 0.1  # of the modes' Laplace approximations, in that mixture
PROPOSAL_BATCH_SIZE = 5000
MAX_PROPOSAL_COUNT = 160_000
MIN_PROPOSAL_ESS = 1000
MAX_MODE_MASS_ERROR = 0.03  # of NUTS against importance sampling


class MixingDiagnostics(NamedTuple):
    r_hat: float
    ess: float
    divergent_fraction: float = 0.0

    @classmethod
    def from_draws(cls, draws: Array, divergent_fraction: float = 0.0) -> Self:
        r_hat, ess = compute_worst_mixing(draws)
        return cls(float(r_hat), float(ess), float(divergent_fraction))

    @property
    def has_passed(self) -> bool:
        return (
            self.r_hat <= MAX_R_HAT
            and self.ess >= MIN_ESS
            and self.divergent_fraction <= MAX_DIVERGENT_FRACTION
        )


class Proposals(NamedTuple):
    """Draws, and the log of the normalised density that each was drawn from."""

    chains: Chains  # concatenated
    log_densities: Array
    mode_indices: Array  # 0 unless the modes were weighed
    mixing: MixingDiagnostics

    def select_rows(self, rows: Array) -> Self:
        chains = Chains._make(array[rows] for array in self.chains)
        return type(self)(chains, self.log_densities[rows], self.mode_indices[rows], self.mixing)

    def append_rows(self, other: Self) -> Self:
        """Pool the draws. They keep the diagnostics of `other` only if their own have passed."""
        return type(self)(
            Chains._make(map(np.concatenate, zip(self.chains, other.chains, strict=True))),
            np.r_[self.log_densities, other.log_densities],
            np.r_[self.mode_indices, other.mode_indices],
            other.mixing if self.mixing.has_passed else self.mixing,
        )


def sample_proposals(
    last_round: Round, count: int, may_retry: bool, rng: np.random.Generator
) -> Proposals:
    """Draw `count` points from the round's density. `may_retry` allows costly further attempts."""
    density = last_round.density
    chains = _extend_chains(last_round, count, TARGET_ACCEPT, 1, rng)
    mixing = MixingDiagnostics.from_draws(chains.draws, chains.diverging.mean())

    # The first halves fit the mixture, so that the second can estimate the normaliser unbiased.
    fitted, held_out = np.array_split(chains.draws, 2, axis=1)
    groups = [np.concatenate(fitted)] if mixing.r_hat < MAX_POOLED_R_HAT else list(fitted)
    parts = [Mixture.from_moments(mode.point, mode.covariance) for mode in last_round.modes]
    laplace = Mixture.from_parts(parts, [1] * len(parts))
    mixture = Mixture.from_parts(
        [laplace, *(Mixture.from_draws(group, rng) for group in groups)],
        [LAPLACE_WEIGHT, *[(1 - LAPLACE_WEIGHT) / len(groups)] * len(groups)],
    )

    # A search that reached its limit may have left modes that the mixture lacks too.
    should_weigh = (len(parts) > 1 or not mixing.has_passed) and len(parts) < MAX_MODES
    target_ess = count if should_weigh and may_retry else 0
    points, log_ratios = _sample_mixture(density, mixture, target_ess, rng)
    if should_weigh:
        weights = ImportanceWeights.from_log_weights(log_ratios)
        ess = weights.relative_ess * len(points)
        modes, chain_modes = (
            laplace.compute_log_terms(rows).argmax(axis=0)
            for rows in (points, np.concatenate(chains.draws))
        )
        mass_errors = np.bincount(modes, weights.values, len(parts))
        mass_errors -= np.bincount(chain_modes, minlength=len(parts)) / len(chain_modes)
        # NUTS reaches further into curved tails, so it is kept if its chains nearly mix.
        is_nuts_adequate = len(groups) == 1 and abs(mass_errors).max() < MAX_MODE_MASS_ERROR
        if weights.is_reliable and ess >= max(MIN_PROPOSAL_ESS, count if is_nuts_adequate else 0):
            rows = weights.resample_indices(rng, count)
            log_densities = density.evaluate_rows(points[rows])
            return Proposals(
                create_independent_chains(points[rows], log_densities, rng),
                log_densities - special.logsumexp(log_ratios) + np.log(len(points)),
                np.zeros(count, int) if is_nuts_adequate else modes[rows],
                MixingDiagnostics(1.0, min(ess, count)),
            )

    held_out_ratios = _compute_log_ratios(density, mixture, np.concatenate(held_out))
    log_normaliser = estimate_log_normaliser(held_out_ratios, log_ratios)
    if may_retry and not mixing.has_passed and mixing.r_hat < MULTIMODAL_R_HAT:
        thinning = int(np.clip(2 * MIN_ESS / mixing.ess, *RETRY_THINNING_BOUNDS))
        chains = _extend_chains(last_round, count, RETRY_TARGET_ACCEPT, thinning, rng)
        mixing = MixingDiagnostics.from_draws(chains.draws, chains.diverging.mean())
    concatenated = Chains._make(np.concatenate(array)[:count] for array in chains)
    log_densities = density.evaluate_rows(concatenated.draws) - log_normaliser
    return Proposals(concatenated, log_densities, np.zeros(count, int), mixing)


def create_independent_chains(
    points: Array, log_densities: Array, rng: np.random.Generator
) -> Chains:
    """Give draws that NUTS did not make its statistics. Their momenta are standard normal."""
    energy = rng.chisquare(points.shape[1], len(points)) / 2 - log_densities
    return Chains(points, np.zeros(len(points), bool), energy)


def _sample_mixture(
    density: Density, mixture: Mixture, target_ess: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return points and their log weights, doubled until they have `target_ess`, if they can."""
    points = mixture.draw_points(PROPOSAL_BATCH_SIZE, rng)
    log_ratios = _compute_log_ratios(density, mixture, points)
    while target_ess and 2 * len(points) <= MAX_PROPOSAL_COUNT:
        weights = ImportanceWeights.from_log_weights(log_ratios)
        is_enough = weights.is_reliable and weights.relative_ess * len(points) >= target_ess
        if is_enough or weights.relative_ess * MAX_PROPOSAL_COUNT <= MIN_PROPOSAL_ESS:
            break
        further = mixture.draw_points(len(points), rng)
        points = np.vstack([points, further])
        log_ratios = np.r_[log_ratios, _compute_log_ratios(density, mixture, further)]
    return points, log_ratios


def _compute_log_ratios(density: Density, mixture: Mixture, points: Array) -> Array:
    return density.evaluate_rows(points) - mixture.compute_log_density(points)


def _extend_chains(
    last_round: Round, count: int, target_accept: float, thinning: int, rng: np.random.Generator
) -> Chains:
    """Continue the round's chains, until they have at least `count` new draws in all."""
    starts = last_round.chains.draws[:, -1]
    step_count = thinning * ceil(count / len(starts))
    chains = last_round.density.sample_chains(starts, step_count, TUNE_COUNT, target_accept, rng)
    diverging = chains.diverging.reshape(len(starts), -1, thinning).any(axis=-1)
    return Chains(chains.draws[:, ::thinning], diverging, chains.energy[:, ::thinning])
