"""Simulation-based calibration of NUTS, and the coverage of the Sobol indices' intervals.

    python -m benchmarks.calibration

The method is that of Talts et al. (2018). For `bc.calibrate`, see `benchmarks.inverse`.
"""

import numpy as np
from scipy import stats

import bayes_cardio as bc
from bayes_cardio.surrogates.ard.method import sample_outputs
from bayes_cardio.surrogates.linear.compression import NOISE_FLOOR, compress_regression
from benchmarks.markdown import print_table
from benchmarks.measurement import is_within
from benchmarks.problems import ISHIGAMI_BOUNDS, evaluate_ishigami

TERM_COUNT = 6  # of two inputs, up to degree 2
RANK_DRAW_COUNT = 99
DATASET_COUNT = 1000

SOBOL_REPEAT_COUNT = 16
SOBOL_RUN_COUNT = 150
SOBOL_NOISE_SD = 0.3
# The analytic indices of the Ishigami function.
FIRST_ORDER_INDICES = np.array([0.313905, 0.442411, 0])
TOTAL_INDICES = np.array([0.557589, 0.442411, 0.243684])
NONZERO_INDEX_NAMES = ["first, x0", "first, x1", "total, x0", "total, x1", "total, x2"]


def compute_ranks(dataset_count: int, row_count: int, options: bc.NUTS, seed: int) -> np.ndarray:
    """Draw parameters from the horseshoe prior, and rank each among its posterior draws.

    The outputs are sampled without standardisation, which would make the prior depend on the data.

    Returns:
        The ranks over (data set, parameter). The parameters are the coefficients and the noise SD.
    """
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (row_count, 2))
    basis = bc.Legendre.learn(x, ["a", "b"], 2)
    design = basis.design(x)

    global_scales = rng.standard_cauchy((dataset_count, 1))
    local_scales = rng.standard_cauchy((dataset_count, TERM_COUNT - 1))
    intercepts = rng.normal(size=dataset_count)
    coefficients = np.column_stack([intercepts, rng.normal(0, abs(global_scales * local_scales))])
    noise_sd = stats.truncnorm(NOISE_FLOOR, np.inf).rvs(dataset_count, rng)
    y = design @ coefficients.T + rng.normal(0, noise_sd, (row_count, dataset_count))

    regression = compress_regression(
        np.hstack([design, y]), row_count, dataset_count, has_constant=True, degrees=basis.degrees
    )
    thinned = np.linspace(0, options.chains * options.draws - 1, RANK_DRAW_COUNT).astype(int)
    draws = [
        np.dstack([posterior.coefficient, posterior.noise]).reshape(-1, TERM_COUNT + 1)[thinned]
        for posterior in sample_outputs([regression], options, seed, progress=None)
    ]
    true_parameters = np.column_stack([coefficients, noise_sd])
    return (np.array(draws) < true_parameters[:, None]).sum(axis=1)


def compute_uniformity_p_values(ranks: np.ndarray, bins: int) -> np.ndarray:
    """Return the p-value of a chi-squared test of uniformity for each column of `ranks`."""
    limits = (-0.5, RANK_DRAW_COUNT + 0.5)
    counts = [np.histogram(column, bins, limits)[0] for column in ranks.T]
    return stats.chisquare(counts, axis=1).pvalue


def select_nonzero_indices(first: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Return the values for `NONZERO_INDEX_NAMES`, from those of each input."""
    return np.concatenate([first[:2], total])


def check_sobol_intervals(method: str, seed: int) -> np.ndarray:
    """Fit noisy runs of Ishigami, and return whether each non-zero index is in its interval."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-np.pi, np.pi, (SOBOL_RUN_COUNT, 3))
    y = evaluate_ishigami(x) + rng.normal(0, SOBOL_NOISE_SD, len(x))
    indices = bc.sobol(bc.fit(x, y, method, inputs=ISHIGAMI_BOUNDS, seed=seed)).isel(output=0)
    return is_within(
        select_nonzero_indices(FIRST_ORDER_INDICES, TOTAL_INDICES),
        select_nonzero_indices(indices.first_lower.values, indices.total_lower.values),
        select_nonzero_indices(indices.first_upper.values, indices.total_upper.values),
    )


def report_ranks() -> None:
    ranks = compute_ranks(DATASET_COUNT, row_count=30, options=bc.NUTS(), seed=0)
    p_values = compute_uniformity_p_values(ranks, bins=20)
    headings = [*(f"Coefficient {index}" for index in range(TERM_COUNT)), "Noise SD"]
    print_table(f"p-values of uniform ranks, {DATASET_COUNT:,} data sets", headings, [p_values])


def report_sobol_coverage() -> None:
    rows = []
    for method in ("nuts", "rvm"):
        checks = [check_sobol_intervals(method, seed) for seed in range(SOBOL_REPEAT_COUNT)]
        rows.append([method, *np.mean(checks, axis=0), np.mean(checks)])
    title = f"Coverage of 90% Sobol intervals, {SOBOL_REPEAT_COUNT} repetitions"
    print_table(title, ["Method", *NONZERO_INDEX_NAMES, "All"], rows)


def main() -> None:
    report_ranks()
    report_sobol_coverage()


if __name__ == "__main__":
    main()
