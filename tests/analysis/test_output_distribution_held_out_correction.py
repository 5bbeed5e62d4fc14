import numpy as np
from scipy import special

from bayes_cardio.analysis.output_distribution import GRID, compare_contributions, draw_mass_errors
from bayes_cardio.core.predictive import compute_midpoint_probabilities
from tests.problems import MAX_Z_SCORE

MEDIAN_INDEX = len(GRID) // 2


def test_mass_errors_of_useless_fit_are_those_of_runs_alone():
    run_count = 50
    draw_count = 4000
    rng = np.random.default_rng(0)
    sd = draw_mass_errors(np.full(run_count, 3.0), draw_count, rng)[:, MEDIAN_INDEX].std()
    expected = np.sqrt(0.25 / (run_count + 1))  # that of Beta(n / 2, n / 2)
    assert abs(sd / expected - 1) < MAX_Z_SCORE / np.sqrt(2 * draw_count)
    assert not draw_mass_errors(np.zeros(run_count), 10, rng).any()


def test_contributions_separate_expected_errors_from_unexpected_ones():
    means, errors = np.random.default_rng(0).normal(size=(2, 2000))
    nodes = special.ndtri(compute_midpoint_probabilities(32))[:, None]
    run_ranks = special.ndtr(means + errors)
    _, calibrated = compare_contributions(run_ranks, special.ndtr(means + nodes))
    _, overconfident = compare_contributions(run_ranks, special.ndtr(means + nodes / 100))
    assert calibrated[MEDIAN_INDEX] < 0.2
    assert overconfident[MEDIAN_INDEX] > 0.9
