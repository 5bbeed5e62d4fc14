"""Emulators of action potentials, and their scores on held-out cells.

`emulate` is `bc.emulate` with the biomarkers, dimension names and units of cells.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_cardio._utils.arrays import Array
from bayes_cardio.analysis.comparison import COEFFICIENT_MEASURES
from bayes_cardio.analysis.comparison import compare as compare_fits
from bayes_cardio.ap.biomarkers import (
    PUBLISHED_FEATURES,
    compute_paired_features,
    features,
    parse_voltage_traces,
)
from bayes_cardio.core.labels import pair_rows
from bayes_cardio.errors import require, warn
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.surrogates.curves import training
from bayes_cardio.surrogates.curves.embeddings import embed, reconstruction_error
from bayes_cardio.surrogates.curves.emulator import Emulator
from bayes_cardio.surrogates.curves.traces import (
    check_time_grid,
    get_run_labels,
    get_time_axis,
    get_times,
)

__all__ = ["Emulator", "compare", "embed", "emulate", "reconstruction_error", "score"]

MAX_UNDEFINED_FRACTION = 0.5  # of the cells, above which a feature is not used as a predictor
# `bc.compare` requires test rows, although its coefficient metrics do not depend on them.
COMPARISON_ROW_COUNT = 20

FEATURES_MISSING = FindingType(
    "features_missing",
    Severity.WARNING,
    "The first regression step omits {names}, which most cells lack. "
    "Check that each trace is one complete action potential in mV.",
)
EMULATOR_SCORE = FindingType(
    "emulator_score",
    Severity.INFO,
    "On {cell_count:,} held-out cells, {name} has an RMSE of {rmse:.3g}, and its {prob:.0%} "
    "credible band covers {coverage:.1%} of the frames.",
)
EMULATOR_NOT_CONVERGED = FindingType(
    "emulator_not_converged",
    Severity.WARNING,
    "NUTS did not converge in {name}, so its draws may not represent the posterior.",
)
EMULATOR_SHIFT = FindingType(
    "emulator_shift",
    Severity.INFO,
    "Its estimates lie {shift:.2f} SD from those of {reference}, and its SDs are {sd_ratio:.2f} "
    "times as large.",
)


def emulate(parameters: Any, traces: Any, **options: Any) -> Emulator:
    """Fit an emulator of action potentials, from any cell model.

    Args:
        parameters: The cells' parameters, over (cell, parameter).
        traces: Their voltages in mV, over (cell, time).
        **options: As for `bc.emulate`, except that the default variant is "learned". M2 and M4
            use the five published features, `v_peak` to `apd60`.

    Returns:
        An emulator over (cell, time).
    """
    options.setdefault("variant", "learned")
    emulator = training.emulate(parameters, traces, features=_measure_published_features, **options)
    settings = dict(emulator.settings)
    settings["cells"] = settings.pop("rows")
    return replace(
        emulator,
        settings=settings,
        row_dim="cell",
        input_dim="parameter",
        quantity="voltage",
        default_units={"curve": "mV", "time": "ms"},
    )


def score(predicted: Any, traces: Any, time: Any = None) -> pd.Series:
    """Measure the errors of predicted action potentials.

    - `rmse` is over all frames, and `median_rmse` is that of the median cell. `r2` is against the
      mean true trace.
    - `amplitude_error`, `area_error`, `apd60_error` and `apd90_error` are mean relative errors,
      and `r2_v_peak` to `r2_apd60` are for the five published features. Each is over the cells
      that have the feature in both traces. `apd60_missed` counts those that have it only in the
      true trace, and `apd60_invented` only in the predicted one.
    - With credible bands: `coverage` is the fraction of frames within them, `width` their mean
      width, and `unsure` the fraction of cells that are flagged.

    Args:
        predicted: A result of `Emulator.predict`, or any voltages in mV over (cell, time).
        traces: The true voltages of the same cells.
        time: The time of each frame in ms, for `traces` that do not carry it.

    Returns:
        The metrics above, by name.
    """
    has_bands = isinstance(predicted, xr.Dataset)
    estimate = parse_voltage_traces(predicted["estimate"] if has_bands else predicted)
    observed = parse_voltage_traces(traces, time)
    require(
        len(estimate) == len(observed),
        f"`predicted` has {len(estimate)} traces, but `traces` has {len(observed)}. Pass both for "
        "the same cells.",
    )
    labels = get_run_labels(estimate)
    observed = pair_rows(len(estimate), labels, observed, ("The prediction", "the traces"))
    check_time_grid(observed, estimate.sizes["time"], get_times(estimate))

    metrics = _score_traces(estimate.to_numpy(), observed.to_numpy())
    metrics |= _score_features(*compute_paired_features(estimate, observed))
    if has_bands:
        metrics |= _score_bands(predicted, observed.to_numpy())
    return pd.Series({name: float(value) for name, value in metrics.items()})


def compare(
    emulators: Mapping[str, Emulator], parameters: Any, traces: Any, prob: float = 0.9
) -> xr.Dataset:
    """Score several emulators on the same held-out cells.

    If an emulator was sampled by NUTS, each is also compared with it. `estimate_shift` (in its SDs)
    and `prediction_sd_ratio` are medians over frames. `mean_shift`, `coefficient_sd_ratio` and
    `covariance_distance` are those of `bc.compare`, averaged over the inner fits that both
    emulators made of the same rows and terms.

    Args:
        emulators: The emulators, by name.
        parameters: The held-out cells' parameters, over (cell, parameter).
        traces: Their true voltages in mV, over (cell, time).
        prob: The probability of the credible bands.

    Returns:
        The metrics of `score` and those above, over `fit`. `seconds`, `terms_kept` and `converged`
        describe the inner fits. `attrs` holds the `reference`, `prob`, and a `verdict` as text.
    """
    require(
        isinstance(emulators, Mapping)
        and emulators
        and all(isinstance(emulator, Emulator) for emulator in emulators.values()),
        "`emulators` must be a dict of emulators by name, such as "
        '{"rvm": bc.ap.emulate(parameters, traces)}.',
    )
    predictions = {name: emulator.predict(parameters, prob) for name, emulator in emulators.items()}
    exact_names = [
        name for name, emulator in emulators.items() if emulator.fits[0].options.is_exact
    ]
    reference = exact_names[-1] if exact_names else ""
    rows = {}
    for name, emulator in emulators.items():
        row = dict(score(predictions[name], emulator.matching(parameters, traces)))
        row["seconds"] = emulator.seconds
        row["terms_kept"] = np.concatenate([fit.kept.sum("term") for fit in emulator.fits]).mean()
        row["converged"] = all(fit.converged for fit in emulator.fits)
        if exact_names:
            row |= _compare_predictions(predictions[name], predictions[reference])
            row |= _compare_coefficients(emulator, emulators[reference])
        rows[name] = row

    comparison = pd.DataFrame.from_dict(rows, orient="index").rename_axis("fit").to_xarray()
    comparison = comparison.assign_attrs(prob=prob, reference=reference)
    cell_count = len(next(iter(predictions.values())).estimate)
    findings = list_findings(comparison, cell_count)
    return comparison.assign_attrs(verdict=" ".join(map(str, findings)))


def list_findings(comparison: xr.Dataset, cell_count: int) -> list[Finding]:
    """Return the verdict of a result of `compare` that was scored on `cell_count` cells."""
    reference = comparison.attrs["reference"]
    findings = []
    for name, row in comparison.to_dataframe().iterrows():
        findings.append(
            EMULATOR_SCORE.create(
                cell_count=cell_count,
                name=name,
                rmse=row["rmse"],
                prob=comparison.attrs["prob"],
                coverage=row["coverage"],
            )
        )
        if not row["converged"]:
            findings.append(EMULATOR_NOT_CONVERGED.create(name=name))
        if "estimate_shift" in row and name != reference:
            findings.append(
                EMULATOR_SHIFT.create(
                    shift=row["estimate_shift"],
                    reference=reference,
                    sd_ratio=row["prediction_sd_ratio"],
                )
            )
    return findings


def _measure_published_features(traces: xr.DataArray) -> dict[str, Array]:
    """Measure the published features, and omit any that are undefined for most cells."""
    biomarkers = features(traces.to_numpy(), get_time_axis(traces))
    omitted_names = [
        name
        for name in PUBLISHED_FEATURES
        if biomarkers[name].isnull().mean() > MAX_UNDEFINED_FRACTION
    ]
    if omitted_names:
        warn(FEATURES_MISSING.create(names=", ".join(omitted_names)))
    return {
        name: biomarkers[name].to_numpy()
        for name in PUBLISHED_FEATURES
        if name not in omitted_names
    }


def _score_traces(estimate: Array, observed: Array) -> dict[str, Any]:
    cell_mse = ((estimate - observed) ** 2).mean(axis=1)
    return {
        "rmse": np.sqrt(cell_mse.mean()),
        "median_rmse": np.median(np.sqrt(cell_mse)),
        "r2": _compute_r2(estimate, observed),
    }


def _score_features(estimate: xr.Dataset, observed: xr.Dataset) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    for name in ("amplitude", "area", "apd60", "apd90"):
        pairs = _select_defined_pairs(estimate[name], observed[name])
        metrics[f"{name}_error"] = _compute_relative_error(*pairs)
    for name in PUBLISHED_FEATURES:
        metrics[f"r2_{name}"] = _compute_r2(*_select_defined_pairs(estimate[name], observed[name]))
    is_predicted = estimate["apd60"].notnull()
    is_observed = observed["apd60"].notnull()
    metrics["apd60_missed"] = (is_observed & ~is_predicted).sum()
    metrics["apd60_invented"] = (is_predicted & ~is_observed).sum()
    return metrics


def _score_bands(prediction: xr.Dataset, observed: Array) -> dict[str, Any]:
    lower = parse_voltage_traces(prediction["lower"]).to_numpy()
    upper = parse_voltage_traces(prediction["upper"]).to_numpy()
    return {
        "coverage": ((lower <= observed) & (observed <= upper)).mean(),
        "width": (upper - lower).mean(),
        "unsure": prediction["unsure"].mean(),
    }


def _select_defined_pairs(estimate: xr.DataArray, observed: xr.DataArray) -> tuple[Array, Array]:
    is_defined = (estimate.notnull() & observed.notnull()).to_numpy()
    return estimate.to_numpy()[is_defined], observed.to_numpy()[is_defined]


def _compute_relative_error(estimate: Array, observed: Array) -> float:
    is_nonzero = observed != 0
    if not is_nonzero.any():
        return np.nan
    return np.abs(estimate[is_nonzero] / observed[is_nonzero] - 1).mean()


def _compute_r2(estimate: Array, observed: Array) -> float:
    if not len(observed):
        return np.nan
    variance = observed.var(axis=0, dtype=float).mean()
    return 1 - np.mean((estimate - observed) ** 2) / variance if variance else np.nan


def _compare_predictions(prediction: xr.Dataset, reference: xr.Dataset) -> dict[str, float]:
    shift = abs(prediction.estimate - reference.estimate) / reference.sd
    return {
        "estimate_shift": float(shift.median()),
        "prediction_sd_ratio": float((prediction.sd / reference.sd).median()),
    }


def _compare_coefficients(emulator: Emulator, reference: Emulator) -> dict[str, float]:
    """Average the coefficient metrics of `bc.compare` over the inner fits of the same data."""
    values: dict[str, list[float]] = {name: [] for name in COEFFICIENT_MEASURES}
    for fit, exact_fit in zip(emulator.fits, reference.fits, strict=False):
        has_same_names = (fit.inputs, fit.outputs) == (exact_fit.inputs, exact_fit.outputs)
        if not (has_same_names and np.array_equal(fit.y, exact_fit.y)):
            continue
        x, y = exact_fit.x[:COMPARISON_ROW_COUNT], exact_fit.y[:COMPARISON_ROW_COUNT]
        comparison = compare_fits({"candidate": fit, "nuts": exact_fit}, x, y).sel(fit="candidate")
        for name in values:
            values[name].extend(comparison[name].values)
    return {name: pd.Series(values[name], dtype=float).mean() for name in values}
