"""Find the posterior's modes, and test that a density misses none."""

from itertools import compress

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from bayes_cardio._utils.arrays import Array
from bayes_cardio.calibration.adaptive_design import MAX_LOG_MASS_GAP, AdaptiveDesign
from bayes_cardio.calibration.density import Density, Mode
from bayes_cardio.calibration.forward_models import Outputs

# These constants are heuristics that were not fitted.
SEARCH_POINT_COUNT = 512
SEARCH_SCALE = 1.3  # of the prior, for those points
START_COUNT = 14  # among them, and again among the runs
NEIGHBOUR_COUNT = 5
MAX_MODES = 12  # each starts a chain
MAX_PROBED_MODES = 5
MAX_PROBE_STEPS = 4
MAX_PROBE_ERROR = 1.0  # in noise SDs; a minor mode with a larger one is probed again
MAX_PROBE_LOG_GAP = 1000.0  # below the best run; a mode whose run is lower is spurious
MAX_LOG_WEIGHT_EXCESS = 3.0  # of a point over the draws; more shows mass that they lack
WEIGHT_TAIL_FACTOR = 2.0  # extrapolates the draws' log weights from their median and 90% quantile


def select_run_starts(design: AdaptiveDesign) -> Array:
    """Return the points of runs that are better than their neighbours, the best first."""
    rows = _select_local_maxima(design.scores, design.compute_run_densities())
    return design.append_noise_scores(design.scores[rows])


def probe_modes(design: AdaptiveDesign, max_run_count: int) -> tuple[Density, list[Mode]]:
    """Run the model at the density's maxima, until the local GP is accurate at the minor ones.

    Returns:
        The last density, and those of its modes that have appreciable mass.
    """
    density = design.build_density()
    modes = _search_modes(design, density)
    for _ in range(MAX_PROBE_STEPS):
        probe_count = min(MAX_PROBED_MODES, max_run_count, len(modes))
        max_run_count -= probe_count
        modes, errors = _discard_spurious_modes(design, modes, probe_count)
        whitened = design.likelihood.whiten_changes(errors[1:], design.noise_scores, design.error)
        if not (np.linalg.norm(whitened, axis=1) > MAX_PROBE_ERROR).any():
            break
        design.fit_local_gp()
        density = design.build_density()
        modes = density.find_modes(_get_points(modes))
        if max_run_count < 2:
            break
    return density, _select_major_modes(modes)


def has_missing_mass(
    design: AdaptiveDesign,
    density: Density,
    draws: Array,
    log_weights: Array,
    probes: Array,
    outputs: Outputs,
) -> bool:
    """Return whether `density` is far too low at a plausible one of `probes`.

    Args:
        design: The runs so far.
        density: The proposal.
        draws: Its draws, (draw, score).
        log_weights: The exact importance weights of some of them.
        probes: The points to test.
        outputs: The model's at the `probes`.
    """
    if np.isinf(log_weights).all():
        return True
    median, upper = np.quantile(log_weights[np.isfinite(log_weights)], [0.5, 0.9])
    # Uneven weights have extremes of their own, which show no missing mode.
    max_weight = median + WEIGHT_TAIL_FACTOR * (upper - median) + MAX_LOG_WEIGHT_EXCESS
    exact = design.compute_log_posterior(probes, outputs)
    is_plausible = exact > np.median(density.evaluate_rows(draws)) + median - design.plausible_gap
    return bool((is_plausible & (exact > density.evaluate_rows(probes) + max_weight)).any())


def has_new_mode(
    design: AdaptiveDesign, density: Density, modes: list[Mode], draws: Array, max_run_count: int
) -> bool:
    """Return whether the refitted GP has a mode that the `draws` of `density` cannot represent.

    If it has several modes, up to `max_run_count` runs first test whether they are spurious.
    """
    design.mode_scores = _get_points(modes)[:, : design.input_count]
    latest = design.build_density()
    new_modes = _search_modes(design, latest)
    major_count = len(_select_major_modes(new_modes))
    is_unchanged = major_count == 1 and not latest.has_barrier(modes[0].point, new_modes[0].point)
    if not is_unchanged and (probe_count := min(major_count + 1, len(new_modes), max_run_count)):
        new_modes, _ = _discard_spurious_modes(design, new_modes, probe_count)
    points = _get_points(_select_major_modes(new_modes))
    design.mode_scores = points[:, : design.input_count]
    excess = latest.evaluate_rows(points) - density.evaluate_rows(points)
    typical_excess = np.median(latest.evaluate_rows(draws) - density.evaluate_rows(draws))
    if (excess > typical_excess + MAX_LOG_WEIGHT_EXCESS).any():
        return True
    # The first search may have missed a mode that `density` does have.
    all_modes = density.find_modes(np.vstack([_get_points(modes), points]))
    return len(_select_major_modes(all_modes)) > len(modes)


def _discard_spurious_modes(
    design: AdaptiveDesign, modes: list[Mode], probe_count: int
) -> tuple[list[Mode], Array]:
    """Run the model at the first modes, and drop those that it refutes, unless that is all.

    Far from its runs, the GP can have a mode that a run with a huge misfit cannot remove.

    Returns:
        The remaining modes, and the GP's errors at those that were run, (mode, frame).
    """
    probes = _get_points(modes[:probe_count])
    outputs = design.get_outputs(design.add_runs(probes))
    gaps = design.compute_run_densities().max() - design.compute_log_posterior(probes, outputs)
    is_kept = (gaps < MAX_PROBE_LOG_GAP) | outputs.has_failed
    is_kept |= not is_kept.any()
    errors = (outputs.frames - design.local_gp.predict(probes))[is_kept]
    return [*compress(modes, is_kept), *modes[probe_count:]], errors


def _search_modes(design: AdaptiveDesign, density: Density) -> list[Mode]:
    """Start from the known modes, the best runs, and the best of many points across the prior."""
    scores = SEARCH_SCALE * design.priors.draw_scores(SEARCH_POINT_COUNT, design.rng)
    points = design.append_noise_scores(scores)
    rows = _select_local_maxima(scores, density.evaluate_rows(points))
    known = design.append_noise_scores(design.mode_scores)
    return density.find_modes(np.vstack([known, select_run_starts(design), points[rows]]))


def _select_local_maxima(scores: Array, densities: Array) -> list[int]:
    """Return up to `START_COUNT` rows that are better than their neighbours, the best first."""
    neighbours = KDTree(scores).query(scores, NEIGHBOUR_COUNT + 1)[1]
    rows = np.flatnonzero((densities >= densities[neighbours].max(axis=1)) & (densities > -np.inf))
    # Many of the best lie around one mode, so they are thinned by farthest-point sampling.
    rows = rows[np.argsort(-densities[rows])][: START_COUNT + len(rows) // 2]
    selected = list(rows[:1])
    while len(selected) < min(START_COUNT, len(rows)):
        selected.append(rows[cdist(scores[rows], scores[selected]).min(axis=1).argmax()])
    return sorted(selected, key=lambda row: -densities[row])


def _select_major_modes(modes: list[Mode]) -> list[Mode]:
    min_log_mass = modes[0].log_mass - MAX_LOG_MASS_GAP
    return [mode for mode in modes[:MAX_MODES] if mode.log_mass >= min_log_mass]


def _get_points(modes: list[Mode]) -> Array:
    return np.array([mode.point for mode in modes])
