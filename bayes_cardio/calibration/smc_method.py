"""`method="smc"`: sequential Monte Carlo on the model itself, with no local GP."""

from collections.abc import Callable

import numpy as np
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio.calibration.adaptive_design import AdaptiveDesign
from bayes_cardio.calibration.density import compute_log_prior
from bayes_cardio.calibration.forward_models import ModelError
from bayes_cardio.calibration.importance_sampling import (
    PosteriorSample,
    collect_statistics,
)
from bayes_cardio.calibration.proposals import MixingDiagnostics, create_independent_chains
from bayes_cardio.core.labels import CHAIN_COUNT
from bayes_cardio.errors import require


def sample_by_smc(
    design: AdaptiveDesign,
    draw_count: int,
    max_run_count: int,
    advance_progress: Callable[[float], None],
) -> PosteriorSample:
    """Sample the `design`'s likelihood with an independent population for each chain."""
    from bayes_cardio.sampling.smc import sample_smc

    if (
        not design.forward_model.is_surrogate
    ):  # each particle keeps its own run, which accounts for the randomness
        design.error = ModelError.create_zero(len(design.error.sd))
    count = CHAIN_COUNT * draw_count

    def compute_log_likelihood(points: Array) -> Array:
        require(
            design.forward_model.run_count + len(points) + count <= max_run_count,
            f'method="smc" needs more than runs={max_run_count:,}. Raise runs= (--runs), with a '
            "checkpoint to resume from, lower draws=, or use the default method.",
        )
        advance_progress(len(points))
        log_posterior = design.compute_log_posterior(points, design.evaluate_outputs(points))
        return log_posterior - compute_log_prior(points)

    size = len(design.priors.names) + len(design.likelihood.parameters)
    populations, log_evidences = zip(
        *(
            sample_smc(compute_log_likelihood, size, draw_count, design.rng)
            for _ in range(CHAIN_COUNT)
        ),
        strict=True,
    )
    # A particle's position says nothing of time, so the chains get a random order.
    points = np.array([design.rng.permutation(population) for population in populations])
    outputs = design.evaluate_outputs(np.concatenate(points))
    log_posterior = design.compute_log_posterior(np.concatenate(points), outputs)
    chains = create_independent_chains(np.concatenate(points), log_posterior, design.rng)
    return PosteriorSample(
        points,
        outputs,
        collect_statistics(chains, np.ones(count)),
        MixingDiagnostics.from_draws(points),
        float(special.logsumexp(log_evidences) - np.log(CHAIN_COUNT)),
        mode_masses=[],
        validation=None,
    )
