"""Sampling efficiency against direct PyMC models: ``python -m benchmarks.nuts``."""

import time
from itertools import product
from typing import NamedTuple

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import xarray as xr
from nutpie.sample import CompiledModel

import bayes_cardio as bc
from benchmarks.markdown import MISSING, print_table
from benchmarks.problems import Problem, load_aorta

SEEDS = range(3)
TIMEOUT = 100  # seconds for one run of a direct model
MAX_SECONDS_TO_REPEAT = 60  # a direct model gets no further seeds after a run of more CPU seconds
MAX_R_HAT = 1.01
VARIABLES = ["coefficient", "noise_sd", "global_scale"]
HEADINGS = ["Model", "ESS per CPU s", "Minimum ESS", "CPU, s", "R-hat", "Divergences"]


class Efficiency(NamedTuple):
    """A sampler run's statistics, with the worst bulk ESS and R-hat over `VARIABLES`."""

    ess_per_second: float
    ess: float
    cpu_seconds: float
    r_hat: float
    divergence_count: float

    @property
    def has_converged(self) -> bool:
        return self.divergence_count == 0 and self.r_hat <= MAX_R_HAT


def compute_efficiency(posterior: xr.Dataset, divergence_count: int, seconds: float) -> Efficiency:
    draws = posterior[VARIABLES]
    ess = min(float(values.min()) for values in az.ess(draws).values())
    r_hat = max(float(values.max()) for values in az.rhat(draws).values())
    return Efficiency(ess / seconds, ess, seconds, r_hat, divergence_count)


def compute_medians(runs: list[Efficiency]) -> Efficiency:
    return Efficiency(*np.median(runs, axis=0).tolist())


def sample_with_bayes_cardio(problem: Problem, seed: int) -> Efficiency:
    start = time.process_time()
    fit = bc.fit(problem.x, problem.y[:, 0], "nuts", problem.degree, seed=seed)
    seconds = time.process_time() - start
    assert fit.diagnostics is not None
    return compute_efficiency(fit.draws(), int(fit.diagnostics.divergences.sum()), seconds)


def build_direct_model(problem: Problem, is_centred: bool) -> pm.Model:
    """Build the horseshoe model of the first output, with the coefficients as free variables."""
    design = problem.create_basis().design(problem.x)[:, 1:]
    design = design - design.mean(axis=0)
    term_count = design.shape[1]
    y = problem.y[:, 0]
    with pm.Model() as model:
        global_scale = pm.HalfCauchy("global_scale", 1)
        if is_centred:
            scale = pm.HalfCauchy("scale", global_scale, shape=term_count)
            coefficients = pm.Normal("coefficient", 0, scale)
        else:
            scale = global_scale * pm.HalfCauchy("local_scale", 1, shape=term_count)
            unit_normal = pm.Normal("unit", shape=term_count)
            coefficients = pm.Deterministic("coefficient", scale * unit_normal)
        mean = pm.Flat("level") + design @ coefficients
        pm.Normal("y", mean, pm.HalfNormal("noise_sd", 1), observed=(y - y.mean()) / y.std())
    return model


def sample_direct_model(model: CompiledModel, adaptation: str, seed: int) -> Efficiency | None:
    """Sample `model` with nutpie's mass matrix `adaptation`. Return None after `TIMEOUT`."""
    start = time.process_time()
    sampler = nutpie.sample(
        model, chains=4, seed=seed, adaptation=adaptation, progress_bar=False, blocking=False
    )
    try:
        trace = sampler.wait(timeout=TIMEOUT)
    except TimeoutError:
        sampler.cancel()
        return None
    seconds = time.process_time() - start
    divergence_count = int(trace.sample_stats.diverging.sum())
    return compute_efficiency(trace.posterior.to_dataset(), divergence_count, seconds)


def measure_direct_model(model: CompiledModel, adaptation: str) -> Efficiency | None:
    """Return the medians over the seeds that finished, or None if the first one timed out."""
    runs = []
    for seed in SEEDS:
        run = sample_direct_model(model, adaptation, seed)
        if run is None:
            break
        runs.append(run)
        if run.cpu_seconds > MAX_SECONDS_TO_REPEAT:
            break
    return compute_medians(runs) if runs else None


def report_degree(degree: int) -> None:
    problem = load_aorta(degree, seed=0)
    bc.fit(problem.x, problem.y[:, 0], "nuts", degree)  # compile before timing
    our_efficiency = compute_medians([sample_with_bayes_cardio(problem, seed) for seed in SEEDS])
    models = {
        "centred": nutpie.compile_pymc_model(build_direct_model(problem, is_centred=True)),
        "non-centred": nutpie.compile_pymc_model(build_direct_model(problem, is_centred=False)),
    }

    rows = [["bayes_cardio", *our_efficiency]]
    converged_rates = []
    for form, adaptation in product(models, ("diag", "low_rank")):
        label = f"{form}, {adaptation}"
        efficiency = measure_direct_model(models[form], adaptation)
        if efficiency is None:
            rows.append([label, f"over {TIMEOUT} s", *[MISSING] * 4])
            continue
        rows.append([label, *efficiency])
        if efficiency.has_converged:
            converged_rates.append(efficiency.ess_per_second)
    print_table(f"Aorta, outlet 1, degree {degree}", HEADINGS, rows)

    if converged_rates:
        speed_up = our_efficiency.ess_per_second / max(converged_rates)
        print(f"\nSpeed-up over the best direct model that converged: {speed_up:,.0f}×")
    else:
        print("\nNo direct model converged.")


def main() -> None:
    for degree in (1, 2):
        report_degree(degree)


if __name__ == "__main__":
    main()
