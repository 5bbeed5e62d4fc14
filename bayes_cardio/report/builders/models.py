"""The reports of calibrations, vessels, cell populations and emulators."""

import pandas as pd
import xarray as xr

from bayes_cardio.calibration.result import Calibration
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.flow.vessel.model import Vessel, VesselModel
from bayes_cardio.flow.vessel.uncertainty import Plan
from bayes_cardio.io.files import OutputDirectory, write_atomically
from bayes_cardio.report import ap as ap_plots
from bayes_cardio.report import style
from bayes_cardio.report import vessel as vessel_plots
from bayes_cardio.report.plots.calibration import (
    list_residual_curves,
    plot_calibration_residuals,
    plot_pairs,
    plot_posterior,
    plot_posterior_predictive,
    summarise_predictive,
)
from bayes_cardio.report.publishing import Report, Section, build_report
from bayes_cardio.surrogates.curves.embeddings import reconstruction_error
from bayes_cardio.surrogates.curves.emulator import Emulator
from bayes_cardio.workflows.ap import EmulationResult
from bayes_cardio.workflows.vessel import WAVEFORM_FILES

# The row label in errors.csv of each variable of `ap.compare`.
EMULATOR_SCORE_LABELS = {
    "rmse": "RMSE, mV",
    "median_rmse": "RMSE of the median cell, mV",
    "r2": "R² of the traces",
    "amplitude_error": "Mean amplitude error, %",
    "area_error": "Mean area error, %",
    "apd60_error": "Mean apd60 error, %",
    "apd90_error": "Mean apd90 error, %",
    **{f"r2_{name}": f"R² of {name}" for name in ("v_peak", "v_rest", "apd20", "apd40", "apd60")},
    "apd60_missed": "Cells wrongly without an apd60",
    "apd60_invented": "Cells wrongly with an apd60",
    "coverage": "Frames within the band, %",
    "width": "Mean width of the band, mV",
    "unsure": "Cells flagged unsure, %",
    "prediction_sd_ratio": "Prediction SD over NUTS's",
    "coefficient_sd_ratio": "Coefficient SD over NUTS's",
    "seconds": "Fit, s",
}
RECONSTRUCTION_FRACTIONS = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)  # of the emulator's components

EMULATOR_UNSCORED = FindingType(
    "emulator_unscored", Severity.INFO, "Its held-out error is unknown: ap emulate measures it."
)
FIRING_COUNTS = FindingType(
    "firing_counts",
    Severity.INFO,
    "Of {count:,} {noun}, {unfired_count:,} did not fire, {unrepolarised_count:,} fired and "
    "stayed above -60 mV, and {refired_count:,} fired again. Undefined durations are left empty.",
)


@build_report.register
def build_calibration_report(
    calibration: Calibration, title: str = "Calibration", prob: float = 0.9
) -> Report:
    """Report the posterior and the posterior predictive, with intervals of probability `prob`."""
    summary = calibration.summary(prob)
    input_figures = {"Prior and posterior": plot_posterior(calibration)}
    if len(calibration.posterior) > 1:
        input_figures["Pairs"] = plot_pairs(calibration)
    data_tables = {"Predictions": build_prediction_table(calibration, prob)}
    data_figures = {"Predictions against the data": plot_posterior_predictive(calibration, prob)}
    if list_residual_curves(calibration):
        data_figures["Residuals"] = plot_calibration_residuals(calibration)
    sections = [
        Section("Inputs", tables={"Posterior": summary}, figures=input_figures),
        Section("Data", tables=data_tables, figures=data_figures),
    ]
    return Report(title, calibration.findings, sections, {}, summary)


def build_prediction_table(calibration: Calibration, prob: float) -> pd.DataFrame:
    """Tabulate each observation beside its posterior predictive interval, over (output, time)."""
    return pd.concat(summarise_predictive(calibration, prob), names=["output"])


@build_report.register
def build_vessel_report(vessel: Vessel, plan: Plan | None = None) -> Report:
    """Report a vessel's branches and held-out error, and any `plan` of the next run."""
    errors = vessel.validation[["rmse", "sd"]].to_dataframe()
    sections = [
        Section(
            "Branches",
            "The pressure drop across a branch is resistance Q + loss Q|Q| + inertance dQ/dt, in "
            "the runs' units. A branch is named by the outlets that it supplies.",
            tables={"Branches": vessel.branches.drop_dims("outlet").to_dataframe()},
            figures={"Tree": vessel_plots.tree(vessel)},
        ),
        Section(
            "Validation",
            tables={"Held-out error": errors},
            figures={"Held-out drops": vessel_plots.validation(vessel)},
        ),
    ]
    verdict = list(vessel.findings)
    if plan is not None:
        text = (
            "Multiply each outlet's elements by these factors. Uncertainty is the posterior SD of "
            "the simulated flow divided by the SD of its waveform, under nearby conditions."
        )
        tables = {"Next run": plan.factors, "Uncertainty": plan.uncertainty.to_frame()}
        sections.append(Section("The next run", text, tables))
        verdict += plan.findings
    return Report("Condensed vessel", verdict, sections, {}, errors)


@build_report.register
def build_vessel_model_report(model: VesselModel) -> Report:
    """Report the vessel that underlies `model`."""
    return build_report(model.vessel)


@build_report.register
def build_emulator_report(emulator: Emulator) -> Report:
    """Report a stored emulator, which holds no test cells to be scored on."""
    verdict = [Finding.from_text(repr(emulator)), EMULATOR_UNSCORED.create()]
    return Report("Emulator", verdict, [], dict(emulator.settings))


def build_population_report(traces: xr.DataArray, features: xr.Dataset) -> Report:
    """Report simulated `traces`, over (cell, time), and their result of `ap.features`."""
    table = features.to_dataframe()
    summary = table.describe(percentiles=[0.05, 0.5, 0.95]).T[["count", "5%", "50%", "95%"]]
    summary = summary.astype({"count": int}).rename_axis("feature")
    has_fired = table["fired"]
    firing_counts = FIRING_COUNTS.create(
        count=len(table),
        noun="beats" if "beat" in features.dims else "cells",
        unfired_count=int((~has_fired).sum()),
        unrepolarised_count=int((has_fired & ~table["repolarised"]).sum()),
        refired_count=int(table["fired_again"].sum()),
    )
    section = Section(
        "Action potentials",
        "apd20, apd40 and apd60 end at -20, -40 and -60 mV. apd50 and apd90 end at 50% and 90% "
        "repolarisation. Voltages are in mV and times in ms.",
        figures={"Population": ap_plots.population(traces)},
    )
    return Report("Atrial cells", [firing_counts], [section], {}, summary)


def build_emulation_report(result: EmulationResult, prob: float) -> Report:
    """Report each emulator's held-out scores, and the predictions and embedding of the best."""
    scores = _build_score_table(result.comparison)
    best_name = str(result.comparison["rmse"].to_series().idxmin())
    best = result.emulators[best_name]
    predicted = best.predict(result.test_parameters, prob)
    prediction_figures = {
        "Traces": ap_plots.predictions(predicted, result.test_traces),
        "Features": ap_plots.features(predicted, result.test_traces),
    }

    max_count = best.settings["components"]
    component_counts = {max(int(max_count * fraction), 1) for fraction in RECONSTRUCTION_FRACTIONS}
    reconstruction_errors = reconstruction_error(
        result.training_traces,
        result.test_traces,
        [best.settings["embedding"]],
        sorted(component_counts),
    )
    embedding_figures = {
        "Modes": ap_plots.modes(best.embedding, result.training_traces),
        "Reconstruction": ap_plots.reconstruction(reconstruction_errors),
    }
    sections = [
        Section("Errors", tables={"Errors": scores}),
        Section(f"Predictions of {best_name}", figures=prediction_figures),
        Section("Embedding", figures=embedding_figures),
    ]
    verdict = [result.comparison.attrs["verdict"]]
    return Report("Action-potential emulator", verdict, sections, dict(best.settings), scores)


def build_cycle_summary(cycle: xr.Dataset) -> pd.DataFrame:
    """Tabulate a result of `Vessel.simulate` by face: mean, extremes and mean band width."""
    columns = {}
    for quantity in WAVEFORM_FILES:
        band_width = cycle[f"{quantity}_upper"] - cycle[f"{quantity}_lower"]
        columns[f"{quantity} mean"] = cycle[quantity].mean("step")
        columns[f"{quantity} min"] = cycle[quantity].min("step")
        columns[f"{quantity} max"] = cycle[quantity].max("step")
        columns[f"{quantity} band"] = band_width.mean("step")
    return pd.DataFrame({name: values.to_series() for name, values in columns.items()})


def write_waveform_figures(cycle: xr.Dataset, directory: OutputDirectory) -> None:
    """Write a result of `Vessel.simulate` as PNG files.

    It gets no page, as the report of ``flow condense`` may be in the same directory.
    """
    for quantity, file_name in WAVEFORM_FILES.items():
        with write_atomically(directory / file_name) as temporary_path:
            vessel_plots.waveforms(cycle, quantity).savefig(temporary_path, dpi=style.DPI)


def _build_score_table(comparison: xr.Dataset) -> pd.DataFrame:
    """Tabulate a result of `ap.compare` over (score, emulator), with fractions as percentages."""
    labels = {name: label for name, label in EMULATOR_SCORE_LABELS.items() if name in comparison}
    scores = comparison[list(labels)].to_pandas().T.rename(index=labels)
    scores.loc[scores.index.str.endswith("%")] *= 100
    return scores.rename_axis("score")
