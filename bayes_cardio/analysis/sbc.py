"""Simulation-based calibration, or SBC (Talts and others 2018; Modrák and others 2025)."""

from functools import partial
from typing import Any, TypeGuard

import numpy as np
import xarray as xr

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.parallel import limit_blas_threads, map_workers, show_progress
from bayes_cardio._utils.random_streams import MAX_SEED, Stream, create_rng
from bayes_cardio.core.labels import Table, check_probability
from bayes_cardio.distributions.designs import sample_sobol_rows
from bayes_cardio.errors import check_integer, require
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.surrogates.ard.priors import Horseshoe, Prior
from bayes_cardio.surrogates.basis.legendre import Legendre
from bayes_cardio.surrogates.fitting import fit_without_diagnostics, selects_finite_basis
from bayes_cardio.surrogates.gp.features import FeatureSpace
from bayes_cardio.surrogates.gp.kernel import ABSENT, GROUP, Hyperprior
from bayes_cardio.surrogates.gp.method import GP
from bayes_cardio.surrogates.gp.process import GaussianProcess
from bayes_cardio.surrogates.linear import Method, format_method_name
from bayes_cardio.surrogates.linear.posterior import Posterior
from bayes_cardio.surrogates.methods import (
    Auto,
    get_finite_basis_method,
    resolve_method,
    uses_transforms,
)
from bayes_cardio.surrogates.preparation import parse_fit_inputs, prepare_training
from bayes_cardio.surrogates.pymc_model import prior_predictive
from bayes_cardio.surrogates.tuning import MAX_KERNEL_ROWS

QUANTITIES = {  # the variables that are ranked, with their descriptions
    "coefficient": "coefficients",
    "function": "the function's values",
    "new_run": "new runs",
}

# These constants are heuristics that were not fitted.
DRAW_COUNT = 400  # of the posterior, among which each true value is ranked
QUANTILE_COUNT = 39  # the same for the GP; it makes 95%, 90% and 80% intervals exact
MAX_RANKED_ROWS = 50
DEFAULT_DEGREE = 2
# A coverage fails if it differs from the nominal probability by more than both of these.
MAX_COVERAGE_Z_SCORE = 3.5
COVERAGE_TOLERANCE = 0.02

_COVERAGE_TEMPLATE = (
    "With true values drawn from {prior}, the {prob:.0%} intervals of {label} cover {summary}."
)
SBC_PASSED = FindingType("sbc_passed", Severity.INFO, _COVERAGE_TEMPLATE)
SBC_FAILED = FindingType("sbc_failed", Severity.WARNING, _COVERAGE_TEMPLATE)


def sbc(
    x: Any,
    method: str | Method = "rvm",
    degree: int | None = None,
    *,
    prior: Prior | None = None,
    simulations: int = 100,
    prob: float = 0.9,
    seed: int = 0,
    progress: bool | None = None,
    **basis_options: Any,
) -> xr.Dataset:
    """Check a method's credible intervals on your design by simulation-based calibration (SBC).

    Each simulation draws a function and a noise SD from a prior, simulates outputs at the rows of
    `x`, and fits them as `fit` would. If the inference is correct, the rank of each true value
    among the posterior draws is uniform. `report.plot_sbc` plots the ranks.

    For "auto", "gp" and "gp-nuts", the function is a draw of the GP over all terms, with
    hyperparameters from its own prior. Each simulation then costs one fit, and they run on joblib's
    workers if any are configured. Otherwise, the function is a polynomial chaos expansion.

    Args:
        x: The design, over (row, input).
        method: As for `fit`.
        degree: The degree of the polynomial chaos expansion that is simulated and fitted; by
            default 2. As in `fit`, it selects a finite basis for "auto", "gp" and "gp-nuts". So do
            `prior`, `q_norm` and `interaction`.
        prior: The prior of the true coefficients. By default the method's own, or else
            `Horseshoe`.
        simulations: The number of simulated data sets, from 10 to 10,000.
        prob: The probability of the intervals.
        seed: The same seed gives the same result.
        progress: Whether to show a bar; by default on a terminal only.
        basis_options: `q_norm`, `interaction` or `inputs`, as for `fit`.

    Returns:
        Ranks from 0 to 1: `coefficient` over (simulation, term), and `function` and `new_run` over
        (simulation, row) at up to 50 of the rows. The GP over all terms has no `coefficient`, and
        is ranked at 50 new rows from the inputs' distribution. `coverage` and its `standard_error`,
        over (quantity,), are those of the `prob` intervals. `attrs["verdict"]` assesses them.
    """
    check_integer("simulations", simulations, 10, 10_000)
    check_probability(prob)
    method = resolve_method(method)
    has_finite_basis = prior is not None or selects_finite_basis(basis_options)
    if degree is None and not has_finite_basis and isinstance(method, Auto | GP):
        result = _rank_gp_simulations(x, method, simulations, seed, progress, basis_options)
    else:
        degree = DEFAULT_DEGREE if degree is None else degree
        check_integer("degree", degree, 1)
        prior = _resolve_prior(prior, get_finite_basis_method(method))
        result = _rank_expansion_simulations(
            x, method, degree, prior, simulations, seed, progress, basis_options
        )
    result.attrs["prob"] = prob

    # Ranks within a simulation are dependent, so the standard error is that between simulations.
    is_covered = abs(result - 0.5) <= prob / 2
    coverages = is_covered.mean(set(result.dims) - {"simulation"}).to_dataarray("quantity")
    result["coverage"] = coverages.mean("simulation")
    result["standard_error"] = coverages.std("simulation", ddof=1) / np.sqrt(simulations)
    return result.assign_attrs(verdict=str(assess_sbc(result)))


def assess_sbc(result: xr.Dataset) -> Finding:
    """Test each quantity's coverage in a `result` of `sbc` against its nominal `prob`."""
    prob = float(result.attrs["prob"])
    coverages = result["coverage"].to_series()
    standard_errors = result["standard_error"].values
    tolerances = np.maximum(MAX_COVERAGE_Z_SCORE * standard_errors, COVERAGE_TOLERANCE)
    undercovered = coverages.index[prob - coverages > tolerances].tolist()
    overcovered = coverages.index[coverages - prob > tolerances].tolist()

    remarks = dict.fromkeys(undercovered, " (too few)") | dict.fromkeys(overcovered, " (too many)")
    clauses = [
        f"{coverage:.0%} of {QUANTITIES[str(name)]}{remarks.get(name, '')}"
        for name, coverage in coverages.items()
    ]
    finding_type = SBC_FAILED if undercovered or overcovered else SBC_PASSED
    return finding_type.create(
        prior=result.attrs["prior"],
        prob=prob,
        label=format_method_name(result.attrs["method"]),
        coverages=coverages.to_dict(),
        undercovered=undercovered,
        overcovered=overcovered,
        summary=f"{', '.join(clauses[:-1])} and {clauses[-1]}",
    )


def _rank_expansion_simulations(
    x: Any,
    method: Method,
    degree: int,
    prior: Prior,
    simulations: int,
    seed: int,
    progress: bool | None,
    basis_options: dict[str, Any],
) -> xr.Dataset:
    """Simulate polynomials from `prior`, and rank their coefficients and values at the rows."""
    rng = create_rng(seed, Stream.SBC)
    placeholder = _create_placeholder(x, basis_options)
    _, basis = prepare_training(x, placeholder, method, degree, **basis_options)
    tree = prior_predictive(x, placeholder, prior=prior, basis=basis, draws=simulations, seed=seed)
    prior_draws = tree["prior"].dataset.isel(chain=0, output=0)
    coefficients = prior_draws["coefficient"].values
    design = basis.design(parse_fit_inputs(x, basis=basis).values)
    functions = design @ coefficients.T
    y, new_runs = rng.normal(functions, prior_draws["noise_sd"].values, (2, *functions.shape))
    fit = fit_without_diagnostics(x, y, method, seed, progress, basis=basis)

    rows = np.sort(rng.permutation(len(design))[:MAX_RANKED_ROWS])
    ranks: dict[str, list[Array]] = {name: [] for name in QUANTITIES}
    for index, posterior in enumerate(fit.posteriors):
        draws = _draw_quantities(posterior, design[rows], rng)
        true_values = {
            "coefficient": coefficients[index, 1:],
            "function": functions[rows, index],
            "new_run": new_runs[rows, index],
        }
        for name in QUANTITIES:
            ranks[name].append(_compute_ranks(draws[name], true_values[name], rng))
    dims = {"coefficient": "term", "function": "row", "new_run": "row"}
    return xr.Dataset(
        {name: (("simulation", dims[name]), np.array(values)) for name, values in ranks.items()},
        {"term": list(fit.terms[1:]), "row": rows},
        {"method": fit.method, "prior": repr(prior)},
    )


def _rank_gp_simulations(
    x: Any,
    method: Method,
    simulations: int,
    seed: int,
    progress: bool | None,
    options: dict[str, Any],
) -> xr.Dataset:
    """Simulate functions from the GP's own prior, and rank their values at new rows.

    Each simulation is fitted alone, because the outputs of one fit share their noise model and
    may share hyperparameters. New rows are required, because the GP may interpolate its own.
    """
    rng = create_rng(seed, Stream.SBC)
    training, basis = prepare_training(x, _create_placeholder(x, options), method, 1, **options)
    assert isinstance(basis, Legendre)
    design = training.x.values
    require(
        len(design) <= MAX_KERNEL_ROWS,
        f"x must have at most {MAX_KERNEL_ROWS:,} rows to simulate the GP over all terms; got "
        f"{len(design):,}. Pass a subset of the rows, or a degree.",
    )
    space = FeatureSpace(basis, design)
    prior = Hyperprior.from_curvature(space.expected_curvature, uses_transforms(method))
    prior = prior.fix_scalar(GROUP, ABSENT)  # the simulated errors are independent
    x_new = sample_sobol_rows(basis.maps, MAX_RANKED_ROWS, rng)

    simulate = partial(_rank_gp_simulation, training.x, x_new, space, prior, method, options)
    tasks = [partial(simulate, int(key)) for key in rng.integers(MAX_SEED, size=simulations)]
    ranks = np.empty((2, simulations, len(x_new)))
    with show_progress("SBC", simulations, progress) as advance:
        for index, simulation_ranks in map_workers(tasks):
            ranks[:, index] = simulation_ranks
            advance(1)
    dims = "simulation", "row"
    return xr.Dataset(
        {"function": (dims, ranks[0]), "new_run": (dims, ranks[1])},
        {"row": np.arange(len(x_new))},
        {"method": method.name, "prior": "the GP's prior"},
    )


def _rank_gp_simulation(
    x: Table,
    x_new: Array,
    space: FeatureSpace,
    prior: Hyperprior,
    method: Method,
    options: dict[str, Any],
    seed: int,
) -> Array:
    """Simulate and fit one output. Returns the ranks of its function and new runs, (2, row)."""
    rng = create_rng(seed, Stream.SBC)
    rows = np.vstack([x.values, x_new])
    vector = prior.to_vector(rng.standard_normal(len(prior.mean)))
    process = GaussianProcess(space, vector, rows, np.ones(len(rows)), np.arange(len(rows)))
    with limit_blas_threads():
        # The covariance of a smooth function is singular, so it has no Cholesky factor.
        variances, vectors = np.linalg.eigh(process.compute_prior_covariance())
    function = vectors @ rng.normal(0, np.sqrt(np.maximum(variances, 0)))
    runs = rng.normal(function, np.sqrt(process.noise_variance))
    fit = fit_without_diagnostics(x, runs[: len(x)], method, seed, False, **options)

    # Evenly spaced quantiles stand for draws, so that the intervals of `predict` are tested.
    probabilities = np.linspace(0, 1, QUANTILE_COUNT + 2)[1:-1]
    ranks = np.empty((2, len(x_new)))
    for index, (values, has_noise) in enumerate([(function, False), (runs, True)]):
        for block, _, predictive in fit.iterate_predictives(x_new, has_noise):
            quantiles = np.array([*map(predictive.quantile, probabilities)])
            ranks[index, block] = _compute_ranks(quantiles, values[len(x) :][block], rng)
    return ranks


def _create_placeholder(x: Any, basis_options: dict[str, Any]) -> Array:
    """Create an output for the rows `x` that only sets the units."""
    return np.arange(len(parse_fit_inputs(x, basis_options.get("inputs")))) % 2.0


def _resolve_prior(prior: Prior | None, method: Method) -> Prior:
    if not prior:
        method_prior = getattr(method, "prior", None)
        return method_prior if _is_generative(method_prior) else Horseshoe()
    require(
        _is_generative(prior),
        f"prior must be one that can be sampled, such as bc.Horseshoe(); got {prior!r}.",
    )
    return prior


def _is_generative(prior: object) -> TypeGuard[Prior]:
    """Return whether `prior` is a proper prior that does not depend on the data."""
    return isinstance(prior, Prior) and prior.is_proper and prior.has_random_scales


def _draw_quantities(
    posterior: Posterior, design: Array, rng: np.random.Generator
) -> dict[str, Array]:
    """Draw each of the `QUANTITIES`, over (draw, term) or (draw, row of `design`)."""
    draws = posterior.sample(rng, (1, DRAW_COUNT))
    indices = rng.permutation(draws.noise.size)[:DRAW_COUNT]
    coefficients = draws.coefficient.reshape(draws.noise.size, -1)[indices]
    functions = coefficients @ design.T
    return {
        "coefficient": coefficients[:, 1:],  # the constant term's prior is flat
        "function": functions,
        "new_run": rng.normal(functions, draws.noise.ravel()[indices, None]),
    }


def _compute_ranks(draws: Array, true_values: Array, rng: np.random.Generator) -> Array:
    """Rank `true_values` among `draws`, with jitter that makes the ranks continuous on (0, 1)."""
    return ((draws < true_values).sum(axis=0) + rng.random(len(true_values))) / (len(draws) + 1)
