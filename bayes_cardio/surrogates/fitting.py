"""`fit`: fit a surrogate to the user's rows, by any method."""

import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bayes_cardio._utils.parallel import propagate_interrupts
from bayes_cardio._utils.random_streams import MAX_SEED
from bayes_cardio.core.labels import parse_table
from bayes_cardio.core.units import check_units, get_column_units
from bayes_cardio.distributions.marginals import Inputs
from bayes_cardio.errors import check_integer, warn
from bayes_cardio.surrogates import automatic, diagnostics
from bayes_cardio.surrogates.basis import Basis
from bayes_cardio.surrogates.basis.legendre import Legendre
from bayes_cardio.surrogates.bounds import parse_output_bounds
from bayes_cardio.surrogates.gp.method import GP
from bayes_cardio.surrogates.linear import Method
from bayes_cardio.surrogates.methods import Auto, get_finite_basis_method, resolve_method
from bayes_cardio.surrogates.outliers import find_expansion_outliers
from bayes_cardio.surrogates.preparation import Degree, fit_on_basis, prepare_training
from bayes_cardio.surrogates.result import Fit
from bayes_cardio.surrogates.training import FailedValues

# The arguments that select a finite basis, with their defaults, which select none.
BASIS_DEFAULTS = {"degree": "auto", "q_norm": 1, "interaction": None, "basis": None}


def fit(
    x: Any,
    y: Any,
    method: str | Method = "auto",
    degree: Degree = "auto",
    *,
    q_norm: float = 1.0,
    interaction: int | None = None,
    inputs: Inputs = None,
    groups: Any = None,
    noise: str | None = None,
    basis: Basis | None = None,
    output_bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    failed_values: FailedValues = None,
    units: Mapping[str, str] | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Fit:
    """Fit a Bayesian polynomial chaos expansion, plus noise, to each output.

    Args:
        x: Inputs of shape (row, input): an array, a DataFrame or a DataArray. A column of text is
            categorical.
        y: Outputs of shape (row, output), or one output of shape (row,). Labelled rows are aligned
            by label. NaN is a missing value: each output uses the rows in which it has a value.
        method: "auto", "gp", "gp-nuts", "ols", "rvm", "laplace", "advi" or "nuts", or an object
            with options, such as `GP`. "auto" is the `GP`, joined by the RVM where that lowers the
            held-out error, and records its choices in the fit's `notes`. With `degree`, `q_norm`,
            `interaction` or `basis`, it is the RVM.
        degree: The maximum total degree. "auto" selects it by cross-validation.
        q_norm: The q-norm of the hyperbolic truncation. Below 1, it drops high-degree interactions
            before high powers of one input.
        interaction: The maximum number of inputs in one term.
        inputs: For each input `(low, high)`, a continuous or discrete `scipy.stats` distribution,
            or `Categories`, as a list or a dict by name. An input that is omitted is scaled by its
            training range, and `sobol` estimates its distribution from the rows. A number fixes
            an input: its column must hold that number, and gets no terms. `x` may lack that column
            if `inputs` names all of its columns.
        groups: The run that each row belongs to, of shape (row,).
        noise: "independent"; "varying" for heteroscedastic noise, whose SD depends on the inputs;
            "student" for outliers; or "ar1" if the rows of a group are consecutive time steps with
            autocorrelated errors. The default is independent noise, but "auto" and "gp" select the
            model.
        basis: A `Basis` to use instead of the polynomials.
        output_bounds: The `(low, high)` of outputs by name, with None for no bound. Predictions
            and draws keep to them. "auto" and "gp" also recognise fractions and 0/1 outputs.
        failed_values: The numbers that mark a failed value, such as -999: in any output, or in a
            dict by output name. They are treated as NaN.
        units: The unit of each output by name, which is stored with the fit. The default is the
            units of the simulator from which `run` produced `y`.
        seed: The seed of every random draw from this fit.
        progress: Whether NUTS shows a progress bar. By default it does on a terminal.

    Returns:
        The fitted surrogate, in the units of `x` and `y`.
    """
    options = {
        "degree": degree,
        "q_norm": q_norm,
        "interaction": interaction,
        "basis": basis,
        "inputs": inputs,
        "groups": groups,
        "noise": noise,
        "output_bounds": output_bounds,
        "failed_values": failed_values,
    }
    declared_units = check_units(units, parse_table(y, "y", allow_nan=True).names) if units else {}
    result = _run_fit(x, y, resolve_method(method), seed, progress, options, checks_data=True)
    return replace(result, output_units=get_column_units(y) | declared_units)


def fit_without_diagnostics(
    x: Any,
    y: Any,
    method: str | Method,
    seed: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> Fit:
    """Run `fit` without its warnings about the design and outliers, for a fold or derived rows."""
    return _run_fit(x, y, resolve_method(method), seed, progress, options, checks_data=False)


def selects_finite_basis(options: Mapping[str, Any]) -> bool:
    """Return whether any of these `options` of `fit` specifies the terms of the basis."""
    return any(options.get(name, default) != default for name, default in BASIS_DEFAULTS.items())


def _run_fit(
    x: Any,
    y: Any,
    method: Method,
    seed: int,
    progress: bool | None,
    options: dict[str, Any],
    *,
    checks_data: bool,
) -> Fit:
    """Fit with the `options` of `prepare_training`, and record the duration and the findings."""
    check_integer("seed", seed, 0, MAX_SEED)
    seed = int(seed)
    start_time = time.perf_counter()
    has_finite_basis = selects_finite_basis(options)
    if has_finite_basis:
        method = get_finite_basis_method(method)
    is_automatic = not has_finite_basis and isinstance(method, Auto | GP)
    # The automatic methods select their own degree, starting from the linear basis.
    basis_options = options | {"degree": 1} if is_automatic else options.copy()
    output_bounds = basis_options.pop("output_bounds", None)
    training, basis = prepare_training(x, y, method, **basis_options)
    bounds = parse_output_bounds(output_bounds, training.y)
    if checks_data:
        diagnostics.check_design(training, basis, options.get("degree", "auto"))

    with propagate_interrupts(), warnings.catch_warnings():
        # SciPy suppresses this warning itself, but not thread-safely.
        warnings.filterwarnings("ignore", "The line search algorithm")
        if is_automatic and isinstance(basis, Legendre):
            selects_noise = options.get("noise") is None
            trainer = automatic.Trainer(basis, method, bounds, selects_noise, seed, progress)
            result = trainer.fit(training)
            outliers = trainer.find_outliers(training, result) if checks_data else []
        else:
            result = replace(
                fit_on_basis(training, basis, method, seed, progress), output_bounds=bounds
            )
            outliers = []
            if checks_data:
                outliers = find_expansion_outliers(training, basis, result.posteriors)
    for finding in outliers:
        warn(finding)

    seconds = time.perf_counter() - start_time
    findings = (*outliers, *training.findings, *result.findings)
    return replace(result, seconds=seconds, findings=findings, notes=tuple(map(str, findings)))
