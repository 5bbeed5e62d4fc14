"""Correct the local GP's draws by importance weights, and validate the result."""

from typing import NamedTuple

import numpy as np
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio.calibration.adaptive_design import AdaptiveDesign
from bayes_cardio.calibration.forward_models import Outputs
from bayes_cardio.calibration.proposals import (
    PROPOSAL_BATCH_SIZE,
    MixingDiagnostics,
    Proposals,
    create_independent_chains,
    sample_proposals,
)
from bayes_cardio.calibration.rounds import Round
from bayes_cardio.core.labels import CHAIN_COUNT
from bayes_cardio.sampling.diagnostics import (
    MIN_ESS,
    ImportanceWeights,
)
from bayes_cardio.sampling.mixture import Mixture
from bayes_cardio.sampling.nuts import Chains

# These constants are heuristics that were not fitted.
MIN_WEIGHTED_ESS = MIN_ESS / 2
MAX_ADAPTATIONS = 5
TOP_WEIGHT_RUN_COUNT = 25  # draws with the largest predicted weights, at which the model is run
EVEN_RELATIVE_ESS = 0.85  # from which no weight is large enough to need such a run
MAX_MOMENT_ERROR = 0.05  # in posterior SDs, beyond the sampling error
MAX_MOMENT_Z_SCORE = 2.5
RUN_BATCH_BOUNDS = (25, 320)
RUN_BATCH_MARGIN = 1.1


class Validation(NamedTuple):
    """The check of a surrogate's posterior at draws where the model itself was evaluated.

    Attributes:
        weights: The exact importance weights of those draws.
        mean_shift: The largest change that they make to a mean, in posterior SDs.
        sd_change: The largest relative change that they make to an SD.
        covers_all_draws: Whether the result holds only draws that have exact weights.
        has_passed: Whether the corrected draws can be trusted, given that the chains mixed.
    """

    weights: ImportanceWeights
    mean_shift: float
    sd_change: float
    covers_all_draws: bool
    has_passed: bool


class PosteriorSample(NamedTuple):
    """The result of either method.

    Attributes:
        points: (chain, draw, score).
        outputs: The model's, or the local GP's, at the concatenated chains.
        statistics: For ArviZ's `sample_stats`, each over (chain, draw).
        mixing: The sampler's diagnostics.
        log_evidence: The log marginal likelihood.
        mode_masses: In descending order, if the modes were weighed.
        validation: None if the model itself was sampled.
    """

    points: Array
    outputs: Outputs
    statistics: dict[str, Array]
    mixing: MixingDiagnostics
    log_evidence: float
    mode_masses: list[float]
    validation: Validation | None

    @property
    def has_converged(self) -> bool:
        return self.mixing.has_passed and (self.validation is None or self.validation.has_passed)


def correct_draws(
    design: AdaptiveDesign, last_round: Round, draw_count: int, max_run_count: int, is_ready: bool
) -> PosteriorSample:
    """Sample the round's density, and resample the draws by their importance weights.

    Args:
        design: The runs so far.
        last_round: The round whose density is the proposal.
        draw_count: The number of draws in each chain.
        max_run_count: The further runs that a simulator may make.
        is_ready: Whether the round passed, or else is good enough to run every draw that is kept.
    """
    count = CHAIN_COUNT * draw_count
    is_exact = design.forward_model.is_surrogate or (is_ready and not last_round.has_passed)
    if design.forward_model.is_surrogate:
        proposals, outputs = _evaluate_fitted_model(design, last_round, count)
    elif is_exact:
        proposals, outputs = _run_until_effective(design, last_round, count, max_run_count)
    else:
        proposals = sample_proposals(last_round, count, is_ready, design.rng)
        is_uneven = is_ready and last_round.weights.relative_ess < EVEN_RELATIVE_ESS
        run_count = min(TOP_WEIGHT_RUN_COUNT, max_run_count) if is_uneven else 0
        outputs = _predict_outputs(design, last_round, proposals, run_count)
    log_weights = _compute_log_weights(design, proposals, outputs)
    weights = ImportanceWeights.from_log_weights(log_weights)
    mixing = proposals.mixing
    ess = weights.relative_ess * min(mixing.ess, len(log_weights))
    is_usable = weights.is_reliable and ess >= MIN_WEIGHTED_ESS
    # Chains that did not mix are reported as such, since more runs would not help them.
    has_passed = is_ready and (is_usable or not mixing.has_passed)
    if is_exact:
        validation = _summarise_validation(proposals.chains.draws, weights, True, has_passed)
    else:
        has_passed = has_passed and _reproduces_exact_moments(design, last_round)
        validation = _summarise_validation(
            last_round.validated_points, last_round.weights, False, has_passed
        )

    # Resampling by degenerate weights would leave many copies of a few draws.
    uniform = ImportanceWeights(np.full(len(log_weights), 1 / len(log_weights)), 0)
    rows = (weights if is_usable else uniform).resample_indices(design.rng, count)
    selected = proposals.select_rows(rows)
    return PosteriorSample(
        selected.chains.draws.reshape(CHAIN_COUNT, draw_count, -1),
        outputs.select_rows(rows),
        collect_statistics(selected.chains, len(log_weights) * weights.values[rows]),
        mixing,
        float(special.logsumexp(log_weights) - np.log(len(log_weights))),
        sorted((np.bincount(selected.mode_indices) / count).tolist(), reverse=True),
        validation,
    )


def collect_statistics(chains: Chains, weights: Array) -> dict[str, Array]:
    """Return the `PosteriorSample.statistics` of concatenated `chains`."""
    statistics = {
        "diverging": chains.diverging,
        "energy": chains.energy,
        "importance_weight": weights,
    }
    return {name: values.reshape(CHAIN_COUNT, -1) for name, values in statistics.items()}


def _evaluate_fitted_model(
    design: AdaptiveDesign, last_round: Round, count: int
) -> tuple[Proposals, Outputs]:
    """Evaluate a fitted model at every draw. If their weights are uneven, adapt a mixture to them.

    The local GP's density assumes one error everywhere, so it is a poor proposal if that varies.
    """
    rng = design.rng
    proposals = sample_proposals(last_round, count, True, rng)
    outputs = design.evaluate_outputs(proposals.chains.draws)
    for _ in range(MAX_ADAPTATIONS):
        log_weights = _compute_log_weights(design, proposals, outputs)
        weights = ImportanceWeights.from_log_weights(log_weights)
        ess = weights.relative_ess * min(proposals.mixing.ess, len(log_weights))
        if weights.is_reliable and ess >= MIN_ESS:
            break
        # Truncated weights leave enough distinct draws for the fit.
        truncated = np.minimum(log_weights, np.sort(log_weights)[-MIN_ESS // 2])
        rows = ImportanceWeights.from_log_weights(truncated).resample_indices(rng)
        mixture = Mixture.from_draws(proposals.chains.draws[rows], rng)
        points = mixture.draw_points(PROPOSAL_BATCH_SIZE, rng)
        outputs = design.evaluate_outputs(points)
        proposals = Proposals(
            create_independent_chains(points, design.compute_log_posterior(points, outputs), rng),
            mixture.compute_log_density(points),
            np.zeros(len(points), int),
            MixingDiagnostics(1.0, len(points)),
        )
    return proposals, outputs


def _run_until_effective(
    design: AdaptiveDesign, last_round: Round, count: int, max_run_count: int
) -> tuple[Proposals, Outputs]:
    """Run batches of draws, each from the latest local GP, until their weights have `MIN_ESS`."""
    errors = last_round.held_out_errors

    def run_batch(size: int) -> tuple[Proposals, Outputs]:
        nonlocal errors
        latest_round = last_round._replace(density=design.build_density(errors))
        batch = sample_proposals(latest_round, count, True, design.rng)
        batch = batch.select_rows(np.linspace(0, count - 1, size).astype(int))
        predicted = design.local_gp.predict(batch.chains.draws)
        batch_outputs = design.get_outputs(design.add_runs(batch.chains.draws))
        design.fit_local_gp()
        errors = batch_outputs.frames - predicted
        return batch, batch_outputs

    proposals, outputs = run_batch(min(RUN_BATCH_BOUNDS[1], max_run_count))
    while True:
        run_count = len(outputs.frames)
        ess = _compute_ess(_compute_log_weights(design, proposals, outputs))
        if ess >= MIN_ESS or run_count == max_run_count:
            return proposals, outputs
        size = int(np.clip(RUN_BATCH_MARGIN * run_count * (MIN_ESS / ess - 1), *RUN_BATCH_BOUNDS))
        batch, batch_outputs = run_batch(min(size, max_run_count - run_count))
        proposals = proposals.append_rows(batch)
        outputs = outputs.append_rows(batch_outputs)


def _predict_outputs(
    design: AdaptiveDesign, last_round: Round, proposals: Proposals, run_count: int
) -> Outputs:
    """Predict with the refitted GP, after runs at the `run_count` largest predicted weights."""
    points = proposals.chains.draws
    if run_count:
        log_weights = _compute_log_weights(
            design, proposals, Outputs(design.local_gp.predict(points))
        )
        design.add_runs(points[np.argsort(-log_weights)[:run_count]])
        design.fit_local_gp()
    return design.predict_outputs(points, last_round.validated_runs)


def _summarise_validation(
    points: Array, weights: ImportanceWeights, covers_all_draws: bool, has_passed: bool
) -> Validation:
    standardised = (points - points.mean(axis=0)) / (points.std(axis=0) + np.finfo(float).tiny)
    mean = weights.values @ standardised
    sd = np.sqrt(weights.values @ (standardised - mean) ** 2)
    shifts = (float(abs(mean).max()), float(abs(sd - 1).max()))
    return Validation(weights, *shifts, covers_all_draws, bool(has_passed))


def _reproduces_exact_moments(design: AdaptiveDesign, last_round: Round) -> bool:
    """Test the refitted GP's weights against the exact ones, by the validated draws' moments."""
    points = last_round.validated_points
    outputs = design.predict_outputs(points, last_round.validated_runs)
    log_weights = design.compute_log_posterior(points, outputs) - last_round.density.evaluate_rows(
        points
    )
    exact = last_round.weights.values
    differences = ImportanceWeights.from_log_weights(log_weights).values - exact
    centred = points - exact @ points
    standardised = centred / np.sqrt(exact @ centred**2)
    statistics = np.hstack([standardised, (standardised**2 - 1) / 2])  # of means, and of SDs
    sampling_errors = np.sqrt(differences**2 @ statistics**2)
    tolerances = MAX_MOMENT_ERROR + MAX_MOMENT_Z_SCORE * sampling_errors
    return bool((abs(differences @ statistics) <= tolerances).all())


def _compute_log_weights(design: AdaptiveDesign, proposals: Proposals, outputs: Outputs) -> Array:
    """Compute the importance weights, whose mean estimates the evidence."""
    return design.compute_log_posterior(proposals.chains.draws, outputs) - proposals.log_densities


def _compute_ess(log_weights: Array) -> float:
    return ImportanceWeights.from_log_weights(log_weights).relative_ess * len(log_weights)
