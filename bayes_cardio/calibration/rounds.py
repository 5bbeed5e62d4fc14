"""One round of the default method: sample the local GP's posterior, and validate it by runs."""

from math import ceil
from typing import NamedTuple

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio.calibration import mode_search
from bayes_cardio.calibration.adaptive_design import AdaptiveDesign
from bayes_cardio.calibration.density import Density, Mode
from bayes_cardio.calibration.noise_selection import Candidate, select_noise_models
from bayes_cardio.core.labels import CHAIN_COUNT
from bayes_cardio.sampling.diagnostics import ImportanceWeights
from bayes_cardio.sampling.nuts import Chains

# These constants are heuristics that were not fitted. docs/mathematics.md gives the algorithm.
MIN_RELATIVE_ESS = 0.7  # of the importance weights, for a round to pass
MAX_FAILED_FRACTION = 0.01  # of the validation draws; likewise
VALIDATION_DRAW_COUNT = 150
VALIDATION_STAGES = (95, VALIDATION_DRAW_COUNT)  # each is run only if the weights so far pass
ROUND_DRAW_COUNT = 100  # in each chain
ROUND_TUNE_COUNT = 100
ROUND_TARGET_ACCEPT = 0.8
START_JITTER = 0.1  # in the SDs of a mode's Laplace approximation
NOISE_START_COUNT = 4  # of the best runs, from which the noise parameters are optimised
MODE_PROBE_FRACTION = 0.23  # of a round's runs, at most
TAIL_PROBE_FRACTION = 0.15
TAIL_PROBE_SCALE = 1.8  # times a draw's distance from its chain's mean
REPLICATE_COUNT = 12  # beyond a round's runs, if the simulator is random


class Round(NamedTuple):
    """The posterior under one local GP, and its validation by runs of the model."""

    density: Density
    modes: list[Mode]  # those that are sampled
    chains: Chains
    validated_points: Array  # the draws that were run
    validated_runs: Array  # their indices in the design
    held_out_errors: Array  # of the round's GP at them, (run, frame)
    log_weights: Array  # theirs; minus infinity for a failed run
    is_valid: bool  # False if the draws miss a part of the posterior, or misjudge the model's error

    @property
    def failed_fraction(self) -> float:
        return float(np.isinf(self.log_weights).mean())

    @property
    def weights(self) -> ImportanceWeights:
        return ImportanceWeights.from_log_weights(self.log_weights)

    @property
    def has_passed(self) -> bool:
        is_complete = len(self.log_weights) >= VALIDATION_DRAW_COUNT
        return (
            self.is_valid
            and is_complete
            and _are_even(self.log_weights)
            and self.weights.is_reliable
        )


def run_round(design: AdaptiveDesign, run_count: int, max_run_count: int) -> Round:
    """Sample the local GP's posterior, validate it with `run_count` runs, and refit the GP.

    If the round is likely to pass, its validation is completed, with up to `max_run_count` runs in
    all.
    """
    first_run = len(design.scores)
    _update_noise(design)
    density, modes = mode_search.probe_modes(design, int(MODE_PROBE_FRACTION * run_count))
    chain_count = CHAIN_COUNT * ceil(len(modes) / CHAIN_COUNT)
    starts = np.array([_jitter_mode(modes[i % len(modes)], design.rng) for i in range(chain_count)])
    chains = density.sample_chains(
        starts, ROUND_DRAW_COUNT, ROUND_TUNE_COUNT, ROUND_TARGET_ACCEPT, design.rng
    )
    draws, probes = _order_draws(chains, int(TAIL_PROBE_FRACTION * run_count), design.rng)
    design.draw_scores = draws[:, : design.input_count]
    probe_runs = design.add_runs(probes)
    runs = design.add_runs(draws[: first_run + run_count - len(design.scores)])
    if design.has_randomness and run_count + REPLICATE_COUNT <= max_run_count:
        design.add_replicates(runs[:REPLICATE_COUNT])

    def compute_log_weights() -> Array:
        points = draws[: len(runs)]
        exact = design.compute_log_posterior(points, design.get_outputs(runs))
        return exact - density.evaluate_rows(points)

    is_valid = not mode_search.has_missing_mass(
        design, density, draws, compute_log_weights(), probes, design.get_outputs(probe_runs)
    )
    spare_count = first_run + max_run_count - len(design.scores)
    if is_valid and len(runs) + spare_count >= VALIDATION_DRAW_COUNT:
        for count in VALIDATION_STAGES:
            if len(runs) < count and _are_even(compute_log_weights()):
                runs = np.r_[runs, design.add_runs(draws[len(runs) : count])]

    points = draws[: len(runs)]
    errors = design.outputs.frames[runs] - design.local_gp.predict(points)
    design.fit_local_gp()
    log_weights = compute_log_weights()
    run_points = design.append_noise_scores(design.scores)
    is_valid = (
        is_valid
        and not mode_search.has_missing_mass(
            design, density, draws, log_weights, run_points, design.get_outputs()
        )
        and not mode_search.has_new_mode(
            design, density, modes, draws, first_run + max_run_count - len(design.scores)
        )
    )
    is_valid &= design.update_error(runs)
    return Round(density, modes, chains, points, runs, errors, log_weights, is_valid)


def _update_noise(design: AdaptiveDesign) -> None:
    """Estimate the noise parameters at the mode, and select the noise models."""
    previous = design.likelihood
    if not (previous.parameters or previous.observations.selectable_outputs):
        return
    density = design.build_density()
    mode = density.find_modes(mode_search.select_run_starts(design)[:NOISE_START_COUNT])[0]
    selected = select_noise_models(Candidate(density, mode))
    design.likelihood = selected.density.likelihood
    design.noise_scores = selected.mode.point[design.input_count :]
    if design.likelihood.noise_models != previous.noise_models:
        design.fit_local_gp()


def _jitter_mode(mode: Mode, rng: np.random.Generator) -> Array:
    """Return a point near `mode`, since nutpie rejects a start whose gradient is zero."""
    return rng.multivariate_normal(
        mode.point, START_JITTER**2 * mode.covariance, check_valid="ignore"
    )


def _order_draws(chains: Chains, probe_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the draws in the order of their validation, and some with stretched distances."""
    draws = np.concatenate(chains.draws)
    # Even indices come first, since consecutive draws are correlated.
    order = np.concatenate([rng.permutation(len(draws) // 2) * 2 + parity for parity in (0, 1)])
    offsets = np.concatenate(chains.draws - chains.draws.mean(axis=1, keepdims=True))
    stretched = draws + (TAIL_PROBE_SCALE - 1) * offsets
    return draws[order], stretched[order[-probe_count:]]


def _are_even(log_weights: Array) -> bool:
    """Return whether a round's weights so far allow it to pass."""
    has_few_failures = np.isinf(log_weights).sum() <= MAX_FAILED_FRACTION * VALIDATION_DRAW_COUNT
    relative_ess = ImportanceWeights.from_log_weights(log_weights).relative_ess
    return bool(has_few_failures and relative_ess >= MIN_RELATIVE_ESS)
