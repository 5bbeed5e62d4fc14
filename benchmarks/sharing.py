"""A prior shared across outputs against separate ones: ``python -m benchmarks.sharing``."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

import bayes_cardio as bc
from bayes_cardio.surrogates.ard.priors import Prior
from benchmarks.markdown import Record, print_records
from benchmarks.problems import Problem, load_aorta

SEEDS = range(2)
ROW_COUNTS = (15, 30)

# The synthetic problems, which have the aorta's numbers of inputs and outputs.
INPUT_COUNT = 20
OUTPUT_COUNT = 19
ACTIVE_TERM_COUNT = 4
NOISE_SD = 0.2
TEST_ROW_COUNT = 1000


def create_linear_problem(row_count: int, seed: int, has_shared_terms: bool) -> Problem:
    """Sample sparse linear outputs, whose active terms are the same or are drawn for each."""
    rng = np.random.default_rng(seed)
    coefficients = np.zeros((INPUT_COUNT, OUTPUT_COUNT))
    coefficients[:ACTIVE_TERM_COUNT] = rng.normal(size=(ACTIVE_TERM_COUNT, OUTPUT_COUNT))
    if not has_shared_terms:
        coefficients = rng.permuted(coefficients, axis=0)
    x = rng.uniform(-1, 1, (row_count + TEST_ROW_COUNT, INPUT_COUNT))
    y = x @ coefficients + rng.normal(0, NOISE_SD, (len(x), OUTPUT_COUNT))
    train = slice(row_count)
    test = slice(row_count, None)
    return Problem(x[train], y[train], x[test], y[test], degree=1, inputs=[(-1, 1)] * INPUT_COUNT)


def load_aorta_subset(row_count: int, seed: int) -> Problem:
    problem = load_aorta(degree=1, seed=seed)
    return replace(problem, x=problem.x[:row_count], y=problem.y[:row_count])


def score_prior(label: str, prior: Prior, problems: list[Problem]) -> Record:
    """Return the mean scores over `problems`, under headings that start with `label`."""
    errors = []
    coverages = []
    converged_count = 0
    for problem in problems:
        fit = bc.fit(problem.x, problem.y, bc.NUTS(prior), problem.degree, inputs=problem.inputs)
        predicted = fit.predict(problem.x_test)
        errors.append(problem.compute_error(predicted.estimate.values))
        coverages.append(problem.compute_coverage(predicted.lower.values, predicted.upper.values))
        converged_count += fit.converged
    return {
        f"{label}: error": np.mean(errors),
        f"{label}: coverage": np.mean(coverages),
        f"{label}: converged": f"{converged_count} of {len(problems)}",
    }


def main() -> None:
    cases: dict[str, Callable[[int, int], Problem]] = {
        "same terms": partial(create_linear_problem, has_shared_terms=True),
        "different terms": partial(create_linear_problem, has_shared_terms=False),
        "aorta": load_aorta_subset,
    }
    records = []
    for name, row_count in product(cases, ROW_COUNTS):
        problems = [cases[name](row_count, seed) for seed in SEEDS]
        record: Record = {"Outputs": name, "Rows": row_count}
        record |= score_prior("Separate", bc.Horseshoe(), problems)
        record |= score_prior("Shared", bc.SharedHorseshoe(), problems)
        records.append(record)
    print_records("Held-out RMSE relative to the SD, and 90% coverage: means over seeds", records)


if __name__ == "__main__":
    main()
