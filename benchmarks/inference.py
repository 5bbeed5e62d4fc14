"""Every approximation against NUTS, on three problems: ``python -m benchmarks.inference``.

A method on a finite basis is compared with "nuts". The GP over all terms and the default are
compared with "gp-nuts", on the first outputs of each problem, since it samples each for minutes.
"""

import argparse
import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

import bayes_cardio as bc
from benchmarks.markdown import print_table
from benchmarks.problems import (
    ISHIGAMI_BOUNDS,
    Problem,
    evaluate_ishigami,
    load_aorta,
    read_cardiac_table,
    sample_problem,
)

FINITE_BASIS_METHODS = ("ols", "rvm", "gp", "laplace", "advi", "nuts")
GP_METHODS = ("auto", "gp")
GP_OUTPUT_COUNT = 3
SBC_SIMULATION_COUNT = 50
HEADINGS = [
    *("Problem", "Method", "Seconds", "Error, %", "Coverage", "Prediction width"),
    *("Coefficient width", "Pareto k", "SBC: coefficients", "SBC: function"),
]


def load_cardiac_problem() -> Problem:
    """Load Strocchi and colleagues' simulations of the passive inflation of the heart."""
    x, y = read_cardiac_table("passive-mechanics")
    train = slice(130)
    test = slice(130, None)
    return Problem(x[train], y[train], x[test], y[test], degree=2)


def create_noisy_ishigami() -> Problem:
    problem = sample_problem(evaluate_ishigami, ISHIGAMI_BOUNDS, row_count=150, degree=6, seed=0)
    rng = np.random.default_rng(0)
    noise_sd = 0.05 * problem.y_test.std()
    y = rng.normal(problem.y, noise_sd)
    y_test = rng.normal(problem.y_test, noise_sd)
    return replace(problem, y=y, y_test=y_test)


def format_score(value: float) -> str:
    return "" if np.isnan(value) else f"{value:.2f}"


def format_row(name: str, label: str, scores: pd.Series, sbc: xr.Dataset | None) -> list[str]:
    """Format one method's `scores` and any result of `sbc` under `HEADINGS`."""
    coverages = {} if sbc is None else sbc.coverage.to_series().to_dict()
    return [
        name,
        label if scores.converged else f"{label} (not converged)",
        f"{scores.seconds:.2g}",
        f"{100 * scores.rmse:.1f}",
        format_score(scores.coverage),
        format_score(scores.prediction_sd_ratio),
        format_score(scores.coefficient_sd_ratio),
        format_score(scores.get("pareto_k", np.nan)),
        *(format_score(coverages.get(key, np.nan)) for key in ("coefficient", "function")),
    ]


def measure_finite_basis(name: str, problem: Problem, simulation_count: int) -> Iterator[list[str]]:
    """Yield a row for each of `FINITE_BASIS_METHODS`."""

    def fit_problem(method: str) -> bc.Fit:
        return bc.fit(problem.x, problem.y, method, problem.degree, inputs=problem.inputs)

    for method in ("advi", "gp"):  # compile before timing
        fit_problem(method)
    fits = {method: fit_problem(method) for method in FINITE_BASIS_METHODS}
    summary = bc.summarise(bc.compare(fits, problem.x_test, problem.y_test))
    for method in fits:
        sbc = run_sbc(problem, method, problem.degree, simulation_count)
        yield format_row(name, method, summary.loc[method], sbc)


def measure_gp(
    name: str, problem: Problem, exact_method: bc.GP, simulation_count: int
) -> Iterator[list[str]]:
    """Yield a row for each of `GP_METHODS`, and one for `exact_method`, too slow for SBC."""
    bc.fit(problem.x[:10], problem.y[:10], replace(exact_method, draws=10, tune=10))  # compile
    bc.fit(problem.x[:10], problem.y[:10])
    methods = {method: method for method in GP_METHODS} | {"gp-nuts": exact_method}
    fits = {
        label: bc.fit(problem.x, problem.y, method, inputs=problem.inputs)
        for label, method in methods.items()
    }
    summary = bc.summarise(bc.compare(fits, problem.x_test, problem.y_test))
    for label in fits:
        sbc = run_sbc(problem, label, None, simulation_count) if label in GP_METHODS else None
        yield format_row(name, f"{label}, all terms", summary.loc[label], sbc)


def run_sbc(
    problem: Problem, method: str, degree: int | None, simulation_count: int
) -> xr.Dataset | None:
    """Run SBC on the design of `problem`, unless `simulation_count` is 0."""
    if not simulation_count:
        return None
    return bc.sbc(problem.x, method, degree, simulations=simulation_count, inputs=problem.inputs)


def select_subset(problem: Problem, row_count: int | None, output_count: int) -> Problem:
    """Keep the first training rows and the first outputs."""
    y, y_test = (
        values.reshape(len(values), -1)[:, :output_count] for values in (problem.y, problem.y_test)
    )
    return replace(problem, x=problem.x[:row_count], y=y[:row_count], y_test=y_test)


def main() -> None:
    loaders = {
        "Aorta": lambda: load_aorta(degree=1, seed=0),
        "Passive mechanics": load_cardiac_problem,
        "Ishigami": create_noisy_ishigami,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=loaders, default=list(loaders))
    parser.add_argument("--gp-only", action="store_true", help="only the GP over all terms")
    parser.add_argument("--gp-rows", type=int, help="its training rows; by default all")
    parser.add_argument("--gp-outputs", type=int, default=GP_OUTPUT_COUNT, help="its outputs")
    parser.add_argument("--gp-draws", type=int, default=bc.GP.draws, help="of gp-nuts")
    parser.add_argument("--gp-tune", type=int, default=bc.GP.tune, help="of gp-nuts")
    parser.add_argument(
        "--simulations", type=int, default=SBC_SIMULATION_COUNT, help="of SBC; 0 skips it"
    )
    arguments = parser.parse_args()
    exact_method = bc.GP(inference="nuts", draws=arguments.gp_draws, tune=arguments.gp_tune)

    def iterate_rows() -> Iterator[list[str]]:
        for name in arguments.problems:
            problem = loaders[name]()
            if not arguments.gp_only:
                yield from measure_finite_basis(name, problem, arguments.simulations)
            subset = select_subset(problem, arguments.gp_rows, arguments.gp_outputs)
            yield from measure_gp(name, subset, exact_method, arguments.simulations)

    warnings.simplefilter("ignore", bc.BayesCardioWarning)
    print_table("Against NUTS", HEADINGS, iterate_rows())


if __name__ == "__main__":
    main()
