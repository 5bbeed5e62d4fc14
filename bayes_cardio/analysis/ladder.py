"""`ladder`: from closed-form fits to the horseshoe posterior, one assumption at a time."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import xarray as xr

from bayes_cardio.analysis.comparison import compare, summarise
from bayes_cardio.core.labels import Table
from bayes_cardio.errors import warn
from bayes_cardio.surrogates.ard.nuts import NUTS
from bayes_cardio.surrogates.ard.priors import FixedScales, Flat, GammaARD
from bayes_cardio.surrogates.diagnostics import check_design
from bayes_cardio.surrogates.fitting import fit_without_diagnostics
from bayes_cardio.surrogates.linear import Method, TooFewRowsError
from bayes_cardio.surrogates.linear.ols import OLS
from bayes_cardio.surrogates.linear.rvm import RVM
from bayes_cardio.surrogates.outliers import find_expansion_outliers
from bayes_cardio.surrogates.preparation import prepare_training
from bayes_cardio.surrogates.result import Fit
from bayes_cardio.surrogates.training import mask_failed_values

DEFAULT_SAMPLER = NUTS()
DEFAULT_RVM = RVM()
SHARED_OPTIONS = {"groups", "noise", "failed_values", "output_bounds"}  # those beside the basis
FITS_BY_CAUSE = {  # the numerator and the denominator of each ratio in `Ladder.gap`
    "widened noise": ("rvm", "unwidened"),
    "size prior": ("unwidened", "textbook"),
    "point estimate": ("textbook", "gamma"),
    "prior": ("gamma", "horseshoe"),
    "total": ("rvm", "horseshoe"),
}


@dataclass(frozen=True, repr=False)
class Ladder:
    """The result of `ladder`.

    Attributes:
        fits: "ols" and "flat" (where rows outnumber terms), "rvm", "fixed", "unwidened" (the RVM
            without its widened noise), "textbook" (also without its prior on the number of
            terms), "gamma" and "horseshoe".
        comparison: The result of `compare` for all of them, with the last as the reference.
        gap: `prediction_sd_ratio` and `coefficient_sd_ratio` over (cause, output). The "total",
            RVM over horseshoe, is the product of "widened noise" (RVM over unwidened), "size
            prior" (over textbook), "point estimate" (over gamma) and "prior" (over horseshoe).
    """

    fits: dict[str, Fit]
    comparison: xr.Dataset
    gap: xr.Dataset

    def __repr__(self) -> str:
        tables = [summarise(self.comparison), self.gap.median("output").to_dataframe()]
        return "\n\n".join(table.to_string(float_format="{:.3g}".format) for table in tables)


def ladder(
    x: Any,
    y: Any,
    x_test: Any,
    y_test: Any,
    *,
    sampler: NUTS = DEFAULT_SAMPLER,
    rvm: RVM = DEFAULT_RVM,
    prob: float = 0.9,
    seed: int = 0,
    progress: bool | None = None,
    **fit_options: Any,
) -> Ladder:
    """Attribute the gap between the RVM's intervals and those of exact inference to its causes.

    NUTS with a flat prior should match OLS, and with fixed scales the RVM. The next fits remove
    what the RVM adds to the textbook algorithm. Tipping's Gamma prior then replaces the point
    estimates of the scales by draws, and the last fit changes their prior to that of `sampler`.

    Args:
        x: The training inputs, over (row, input).
        y: The training outputs, over (row, output).
        x_test: The held-out inputs, over (row, input).
        y_test: The held-out outputs, over (row, output).
        sampler: The options of every NUTS fit, and the prior of the last.
        rvm: The options of the RVM.
        prob: The probability of the intervals.
        seed: The same seed gives the same result.
        progress: Whether to show a bar; by default on a terminal only.
        fit_options: Further arguments of `fit`. All fits share one basis.

    Returns:
        A `Ladder` with the fits, their comparison and the ratio that each cause contributes.
    """
    basis_options = {name: fit_options[name] for name in fit_options.keys() - {"output_bounds"}}
    training, basis = prepare_training(x, y, sampler, **basis_options)
    check_design(training, basis, fit_options.get("degree", "auto"))
    shared_options = {name: fit_options[name] for name in fit_options.keys() & SHARED_OPTIONS}
    shared_options["reports_missing"] = False
    methods: dict[str, Method] = {
        "ols": OLS(),
        "flat": replace(sampler, prior=Flat()),
        "rvm": rvm,
        "fixed": replace(sampler, prior=FixedScales(rvm.term_cost)),
        "unwidened": replace(rvm, widen_noise=False),
        "textbook": replace(rvm, term_cost=0),
        "gamma": replace(sampler, prior=GammaARD()),
        "horseshoe": sampler,
    }
    fits = {}
    for name, method in methods.items():
        with suppress(TooFewRowsError):
            fits[name] = fit_without_diagnostics(
                x, y, method, seed, progress, basis=basis, **shared_options
            )
    for finding in find_expansion_outliers(training, basis, fits["rvm"].posteriors):
        warn(finding)
    if (failed_values := fit_options.get("failed_values")) is not None:
        test_inputs = fits["rvm"].parse_inputs(x_test, "x_test")
        observed = fits["rvm"].parse_observed(test_inputs, y_test, "y_test")
        outputs = Table(observed, training.y.names, True, "y_test")
        y_test = mask_failed_values(outputs, failed_values).values
    comparison = compare(fits, x_test, y_test, prob)
    return Ladder(fits, comparison, _decompose_gap(comparison))


def _decompose_gap(comparison: xr.Dataset) -> xr.Dataset:
    ratios = comparison[["prediction_sd_ratio", "coefficient_sd_ratio"]]
    factors = [
        ratios.sel(fit=numerator, drop=True) / ratios.sel(fit=denominator, drop=True)
        for numerator, denominator in FITS_BY_CAUSE.values()
    ]
    return xr.concat(factors, xr.DataArray(list(FITS_BY_CAUSE), dims="cause")).drop_attrs()
