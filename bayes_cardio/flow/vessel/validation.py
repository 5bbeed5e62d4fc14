"""The cross-validation of a vessel, and the verdict that follows from it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from bayes_cardio._utils.arrays import Array
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.flow.cycles import find_period
from bayes_cardio.flow.vessel.equations import (
    Regression,
    Samples,
    Smooth,
    compute_autocorrelation,
    compute_rms,
    downweight_common_mode,
)
from bayes_cardio.flow.vessel.runs import Runs
from bayes_cardio.flow.vessel.structure import learn_structure
from bayes_cardio.flow.vessel.tree import MAX_SMALL_TREE_ENDS
from bayes_cardio.surrogates.noise.autoregressive import AR1Noise
from bayes_cardio.surrogates.splits import assign_cycle_blocks, assign_group_folds

if TYPE_CHECKING:
    from bayes_cardio.flow.vessel.model import Vessel

# All thresholds here are heuristics that were not fitted.
FOLD_COUNT = 10
MAX_NOISE_ERROR_RATIO = 1.1  # a preferred noise model's held-out RMSE over the best model's
COCHRANE_ORCUTT_ITERATIONS = 2

# Held-out RMSE over the drops' SD, above which a vessel is unreliable.
MAX_ERROR = 0.3
MAX_OUTLET_ERROR = 0.6
# Flow imbalances, relative to the inflow's SD.
MAX_RELIABLE_LEAK = 0.1
MIN_REPORTED_LEAK = 1e-3

_ERROR_SIZE = (
    "With {held_out} held out, the RMSE of the pressure {quantity} is {rmse:g} in the runs' units: "
    "{percent:g}% of their SD."
)
_IMBALANCE = "The flow imbalance is {imbalance:.1%} of the inflow's SD{wall_clause}."
_UNRELIABLE = "Do not rely on this vessel. "
_REMEDY = (
    " Check that its runs are of one vessel, converged, in the same units and saved often enough, "
    "or add a run."
)

LARGE_ERROR = FindingType(
    "large_vessel_error", Severity.WARNING, _UNRELIABLE + _ERROR_SIZE + _REMEDY
)
LARGE_OUTLET_ERROR = FindingType(
    "large_outlet_error",
    Severity.WARNING,
    _UNRELIABLE + "With {held_out} held out, the RMSE of the pressure drop to {outlets} is "
    "{relative_error:.0%} of its SD." + _REMEDY,
)
LARGE_IMBALANCE = FindingType(
    "large_flow_imbalance", Severity.WARNING, _UNRELIABLE + _IMBALANCE + _REMEDY
)
SUMMARY = FindingType(
    "vessel_summary",
    Severity.INFO,
    "From {run_count} run{plural[run]}: inlet{plural[inlet]} {inlets}, {outlet_count} "
    "outlet{plural[outlet]}, {branch_count} branches.",
)
VALIDATED = FindingType("vessel_validated", Severity.INFO, _ERROR_SIZE)
SINGLE_RUN = FindingType(
    "single_run_validation",
    Severity.INFO,
    "Blocks of one run test the fit, but not prediction under new conditions: that requires a "
    "second run.",
)
NO_INLET_PRESSURE = FindingType(
    "no_inlet_pressure", Severity.INFO, "The runs have no inlet pressure, so none is simulated."
)
UNTIMED_RUNS = FindingType(
    "untimed_runs",
    Severity.INFO,
    "The runs have no times, so simulations assume that their period is unchanged.",
)
COMPLIANT_WALLS = FindingType(
    "compliant_walls",
    Severity.INFO,
    "The walls store volume, with a total compliance of {compliance:.3g}.",
)
SMALL_IMBALANCE = FindingType(
    "small_flow_imbalance", Severity.INFO, _IMBALANCE + " That widens the bands."
)
TIME_SCHEME = FindingType("time_scheme", Severity.INFO, "Simulations use {scheme}.")


def cross_validate_drops(
    runs: Runs,
    samples: Samples,
    noise_models: Sequence[str],
    advance_progress: Callable[[float], None],
) -> xr.Dataset:
    """Predict each fold's pressure drops from a vessel that was learned without that fold.

    Each fold gets its own tree, terms and coefficients, by passive least squares. The time scheme
    and the walls are estimated from all folds, and these errors select the noise model.

    Args:
        runs: The vessel's runs.
        samples: Their discretisation.
        noise_models: The names of the noise models to try, in order of preference.
        advance_progress: Called after each fold, with amounts that sum to `FOLD_COUNT`.

    Returns:
        The Dataset that `Vessel.validation` describes.
    """
    folds, held_out = _assign_folds(samples)
    fold_count = folds.max() + 1
    # The drops of the fitted terms, and those of the correction.
    predictions = {noise: np.empty((2, *samples.drop.shape)) for noise in noise_models}
    for fold in range(fold_count):
        is_test = folds == fold
        train = samples[~_include_overlapping_samples(is_test, samples)]
        for noise, parts in _predict_fold(runs, train, samples[is_test], noise_models).items():
            predictions[noise][:, is_test] = parts
        advance_progress(FOLD_COUNT / fold_count)

    # AR(1) noise gives better intervals, but weights high frequencies most. Where the model fits
    # those badly, that biases the branches, and the correction would hide the bias.
    errors = {noise: compute_rms(samples.drop - parts[0]) for noise, parts in predictions.items()}
    max_error = MAX_NOISE_ERROR_RATIO * min(errors.values())
    selected_noise = next(noise for noise in noise_models if errors[noise] <= max_error)
    predicted = predictions[selected_noise].sum(axis=0)
    residual = samples.drop - predicted
    return xr.Dataset(
        {
            "observed": (("sample", "outlet"), samples.drop),
            "predicted": (("sample", "outlet"), predicted),
            "rmse": ("outlet", compute_rms(residual, axis=0)),
            "sd": ("outlet", samples.drop.std(axis=0)),
        },
        coords={
            "outlet": list(runs.ends),
            "run": ("sample", samples.run_index),
            "fold": ("sample", folds),
        },
        attrs={"held_out": held_out, "rmse": float(compute_rms(residual)), "noise": selected_noise},
    )


def check_reliability(vessel: Vessel) -> Finding | None:
    """Return the first reliability check that `vessel` fails, or None."""
    validation = vessel.validation
    rmse = validation["rmse"].values
    sd = validation["sd"].values
    if compute_rms(rmse) > MAX_ERROR * compute_rms(sd):
        return LARGE_ERROR.create(**_summarise_error(vessel))
    # A difference between outlets may be near zero, so only drops are checked per outlet.
    is_inaccurate = (rmse > MAX_OUTLET_ERROR * sd) & vessel.runs.has_inlet_pressure
    if is_inaccurate.any():
        return LARGE_OUTLET_ERROR.create(
            held_out=validation.attrs["held_out"],
            outlets=", ".join(np.compress(is_inaccurate, vessel.runs.ends)),
            relative_error=float(compute_rms(rmse[is_inaccurate]) / compute_rms(sd[is_inaccurate])),
        )
    imbalance_values = _summarise_imbalance(vessel)
    if imbalance_values["imbalance"] > MAX_RELIABLE_LEAK:
        return LARGE_IMBALANCE.create(**imbalance_values)
    return None


def list_findings(vessel: Vessel, branch_count: int) -> list[Finding]:
    """Return all findings on `vessel`. A failed reliability check comes first."""
    runs = vessel.runs
    counts = {"run": runs.run_count, "inlet": len(runs.inlets), "outlet": len(runs.outlets)}
    summary = SUMMARY.create(
        run_count=counts["run"],
        inlets=" and ".join(runs.inlets),
        outlet_count=counts["outlet"],
        branch_count=branch_count,
        plural={noun: "s" if count > 1 else "" for noun, count in counts.items()},
    )
    if failure := check_reliability(vessel):
        findings = [failure, summary]
    else:
        findings = [summary, VALIDATED.create(**_summarise_error(vessel))]
    if counts["run"] == 1:
        findings.append(SINGLE_RUN.create())
    if not runs.has_inlet_pressure:
        findings.append(NO_INLET_PRESSURE.create())
    if not runs.has_time:
        findings.append(UNTIMED_RUNS.create())
    if vessel.compliance.any():
        findings.append(COMPLIANT_WALLS.create(compliance=float(vessel.compliance.sum())))
    imbalance_values = _summarise_imbalance(vessel)
    if MIN_REPORTED_LEAK < imbalance_values["imbalance"] <= MAX_RELIABLE_LEAK:
        findings.append(SMALL_IMBALANCE.create(**imbalance_values))
    if vessel.scheme != Smooth():
        findings.append(TIME_SCHEME.create(scheme=vessel.scheme.label))
    return findings


def _summarise_error(vessel: Vessel) -> dict[str, Any]:
    validation = vessel.validation
    rmse = validation.attrs["rmse"]
    percent = 100 * rmse / compute_rms(validation["sd"].values)
    return {
        "held_out": validation.attrs["held_out"],
        "quantity": "drops" if vessel.runs.has_inlet_pressure else "differences between outlets",
        # Rounded here, as the format ".2g" would print 370 as 3.7e+02.
        "rmse": float(f"{rmse:.2g}"),
        "percent": float(f"{percent:.2g}"),
    }


def _summarise_imbalance(vessel: Vessel) -> dict[str, Any]:
    return {
        "imbalance": float(compute_rms(vessel.leak) / vessel.runs.inflow.std()),
        "wall_clause": ", after wall storage" if vessel.compliance.any() else "",
    }


def _assign_folds(samples: Samples) -> tuple[Array, str]:
    """Return each sample's fold, and a description of the folds."""
    if samples.run_index.any():
        return assign_group_folds(samples.run_index, FOLD_COUNT), "whole runs"
    period = find_period(samples.inflows.sum(axis=1)) or len(samples)
    return assign_cycle_blocks(len(samples), period, FOLD_COUNT), "blocks of time"


def _include_overlapping_samples(is_test: Array, samples: Samples) -> Array:
    """Extend the mask `is_test` to the neighbours whose stencils overlap a test sample's."""
    overlaps_next = (np.diff(samples.run_index) == 0) & (samples.stage_weight[1:] > 0)
    mask = is_test.copy()
    mask[1:] |= is_test[:-1] & overlaps_next
    mask[:-1] |= is_test[1:] & overlaps_next
    return mask


def _predict_fold(
    runs: Runs, train: Samples, test: Samples, noise_models: Sequence[str]
) -> dict[str, Array]:
    """Return by noise model the test drops of the terms and of the correction, (2, sample, end)."""
    # The folds of a large tree are not refined, which makes their error somewhat larger.
    should_refine = len(runs.ends) <= MAX_SMALL_TREE_ENDS
    structure = learn_structure(train, runs.has_inlet_pressure, should_refine)
    train_regression = structure.build_regression(train)
    test_regression = structure.build_regression(test)
    train_sources = structure.source_basis.compute_features(train)
    test_sources = structure.source_basis.compute_features(test)
    weighted_regression = train_regression.downweight_loadings(structure.common_weight)
    weighted_drop = structure.downweight_drops(train.drop)
    independent_coefficients, _ = weighted_regression.solve_passive(weighted_drop)

    predictions = {}
    for noise in noise_models:
        coefficients = independent_coefficients
        if noise == AR1Noise.name:
            coefficients = _refit_with_ar1_errors(
                weighted_regression, weighted_drop, train.run_index, coefficients
            )
        residual = train.drop - train_regression.predict(coefficients)
        correction = structure.fit_correction(train_sources, residual)
        parts = np.array([test_regression.predict(coefficients), test_sources @ correction])
        predictions[noise] = downweight_common_mode(parts, runs.has_inlet_pressure)
    return predictions


def _refit_with_ar1_errors(
    regression: Regression, drop: Array, run_index: Array, coefficients: Array
) -> Array:
    """Update `coefficients` for AR(1) errors, by the Cochrane-Orcutt iteration."""
    rows = np.flatnonzero(np.diff(run_index) == 0)  # those that have a successor in their run

    def whiten_series(series: Array, autocorrelation: float) -> Array:
        return (series[rows + 1] - autocorrelation * series[rows]) / np.sqrt(1 - autocorrelation**2)

    for _ in range(COCHRANE_ORCUTT_ITERATIONS):
        autocorrelation = compute_autocorrelation(drop - regression.predict(coefficients))
        whitened = replace(regression, features=whiten_series(regression.features, autocorrelation))
        # The ridge is per unit norm of a feature, so it is rescaled to keep the prior.
        ridge = regression.ridge * (regression.feature_norms / whitened.feature_norms) ** 2
        whitened = replace(whitened, ridge=ridge)
        coefficients, _ = whitened.solve_passive(whiten_series(drop, autocorrelation))
    return coefficients
