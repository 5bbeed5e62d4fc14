"""PyMC's sequential Monte Carlo (SMC), with moves that evaluate the likelihood in batches.

PyMC's kernel selects the temperatures, resamples, and accumulates the evidence. Its own moves
evaluate one particle at a time, so they are replaced. The prior is standard normal.
"""

import numpy as np
from pymc.smc.kernels import SMC_KERNEL

from bayes_cardio._utils.arrays import Array
from bayes_cardio.sampling.mixture import LogDensity, Mixture

# These constants are heuristics that were not fitted.
RELATIVE_ESS = 0.5  # that each step of the temperature leaves; PyMC's default
MAX_LOG_LIKELIHOOD_SPREAD = 1e3  # in one segment, since PyMC resolves a temperature only to 1e-6
MAX_MOVES = 200  # at one temperature
MAX_CORRELATION = 0.1  # of a coordinate with its value before the moves, beyond sampling error
TARGET_ACCEPT = 0.25  # of the differential-evolution moves


def sample_smc(
    log_likelihood: LogDensity, size: int, particle_count: int, rng: np.random.Generator
) -> tuple[Array, float]:
    """Return one population's particles, (particle, size), and its estimate of the log evidence."""
    kernel = _BatchKernel(log_likelihood, rng.standard_normal((particle_count, size)), rng)
    while kernel.start_segment():
        while kernel.beta < 1:
            kernel.update_beta_and_weights()
            kernel.step()
    return kernel.tempered_posterior, kernel.log_marginal_likelihood


class _BatchKernel(SMC_KERNEL):
    """As PyMC's `beta` goes from 0 to 1, the likelihood's exponent grows from `base` by `span`."""

    def __init__(self, log_likelihood: LogDensity, particles: Array, rng: np.random.Generator):
        # The base class's constructor would compile a PyMC model, which this kernel does not use.
        self.draws = len(particles)
        self.threshold = RELATIVE_ESS
        self.rng = rng
        self._reset_state()
        self.tempered_posterior = particles
        self._log_likelihood = log_likelihood
        self._base = 0.0
        self._span = 1e-100  # an empty first segment, whose scale can still be undone
        self._step_scale = 2.38 / np.sqrt(2 * particles.shape[1])  # ter Braak 2006
        self.prior_logp, self.likelihood_logp = self._evaluate_particles(particles)

    def start_segment(self) -> bool:
        """Rescale the likelihood for the next range of exponents; return False if none is left."""
        self._base += self._span
        if np.isclose(self._base, 1, rtol=1e-12):
            return False
        log_likelihood = self.likelihood_logp / self._span
        is_finite = np.isfinite(log_likelihood)
        spread = log_likelihood.max() - np.median(log_likelihood[is_finite])
        self._span = min(1 - self._base, MAX_LOG_LIKELIHOOD_SPREAD / (spread + 1))
        self.prior_logp = self.prior_logp + self.likelihood_logp
        self.likelihood_logp = self._span * log_likelihood
        self.beta = 0.0
        return True

    def mutate(self) -> None:
        """Alternate independent and differential-evolution moves, until the particles decorrelate.

        Each half of the population proposes for the other, which keeps the moves reversible.
        """
        particles = self.tempered_posterior
        start = particles.copy()
        halves = np.array_split(np.arange(self.draws), 2)
        sources = [start[half] for half in reversed(halves)]
        mixtures = [Mixture.from_draws(source, self.rng) for source in sources]
        for _ in range(MAX_MOVES // 2):
            proposals = np.empty_like(particles)
            log_ratios = np.empty(self.draws)
            for half, mixture in zip(halves, mixtures, strict=True):
                proposals[half] = mixture.draw_points(len(half), self.rng)
                log_ratios[half] = mixture.compute_log_density(particles[half])
                log_ratios[half] -= mixture.compute_log_density(proposals[half])
            self._accept_proposals(proposals, log_ratios)

            for half, source in zip(halves, sources, strict=True):
                first, second = self.rng.choice(source, (2, len(half)))
                proposals[half] = particles[half] + self._step_scale * (first - second)
            self._step_scale *= np.exp(self._accept_proposals(proposals, 0.0) - TARGET_ACCEPT)

            correlations = np.corrcoef(start.T, particles.T).diagonal(start.shape[1])
            if correlations.max() < MAX_CORRELATION + 2 / np.sqrt(self.draws):
                return

    def sample_stats(self) -> dict[str, float]:
        return {}

    def sample_settings(self) -> dict[str, float]:
        return {}

    def _evaluate_particles(self, particles: Array) -> tuple[Array, Array]:
        """Return the log density at the segment's start, and its change over the segment."""
        log_likelihood = self._log_likelihood(particles)
        log_prior = -np.square(particles).sum(axis=1) / 2
        tempered = self._base * log_likelihood if self._base else 0
        return log_prior + tempered, self._span * log_likelihood

    def _accept_proposals(self, proposals: Array, log_proposal_ratios: Array | float) -> float:
        """Take a Metropolis-Hastings step, and return the acceptance rate."""
        prior, likelihood = self._evaluate_particles(proposals)
        tempered = prior + self.beta * likelihood
        log_ratios = tempered - self.tempered_posterior_logp + log_proposal_ratios
        is_accepted = -self.rng.standard_exponential(self.draws) < log_ratios
        self.tempered_posterior[is_accepted] = proposals[is_accepted]
        self.tempered_posterior_logp[is_accepted] = tempered[is_accepted]
        self.prior_logp[is_accepted] = prior[is_accepted]
        self.likelihood_logp[is_accepted] = likelihood[is_accepted]
        return float(is_accepted.mean())
