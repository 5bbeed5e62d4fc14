"""Figures of predictions against observations: errors, intervals and coverage."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio.analysis.comparison import collect_predictions, concatenate_fits, score_models
from bayes_cardio.core.labels import get_row_labels
from bayes_cardio.errors import require
from bayes_cardio.report import style
from bayes_cardio.report.plots import Fits, Names, parse_fits, select_outputs

# Limits that keep a figure legible at the report's width.
MAX_INPUT_PANELS = 9
MAX_ROWS = 500

DEPENDENCE_BIN_COUNT = 5  # along an input; a heuristic that was not fitted


def predictions(fits: Fits, x: Any, y: Any, prob: float = 0.9) -> xr.Dataset:
    """Collect each fit's predictions in the form that the figures of predictions take.

    Those figures also take a result of `cross_validate`.

    Args:
        fits: A fit, or a dict of fits by name.
        x: The inputs, (row, input).
        y: The true outputs, (row, output).
        prob: The probability of the intervals.

    Returns:
        The predictions over (fit, row, output), with `y` as ``observed``.
    """
    has_steps = getattr(get_row_labels(y), "name", None) == "step"
    fits_by_name = parse_fits(fits)
    scored_rows = score_models(fits_by_name, x, y, prob)
    first_fit = next(iter(fits_by_name.values()))
    return collect_predictions(scored_rows, first_fit.parse_inputs(x), has_steps)


@style.apply_style
def plot_predictions(predicted: xr.Dataset, outputs: Names = None) -> Figure:
    """Plot predictions and their intervals along the rows.

    Args:
        predicted: A result of `predictions` or `cross_validate`.
        outputs: The outputs to show; by default up to 20, those with the largest error.

    Returns:
        The figure, with a panel for each output.
    """
    predicted, names, suffix = _select_rows_and_outputs(predicted, outputs)
    rows = predicted["row"].values
    xlabel, ylabel, title_prefix = _get_axis_labels(predicted)
    caption = (
        f"Lines are estimates, with their {_format_interval_label(predicted)}s. "
        f"Dots are observations.{suffix}"
    )
    figure, panels = style.create_panels(names, xlabel, ylabel, caption, title_prefix)
    for panel, output in zip(panels, names, strict=True):
        selected = predicted.sel(output=output)
        panel.plot(rows, selected["observed"].values, **style.get_observation_style(len(names)))
        for name, line_style in style.get_line_styles(selected["fit"].values).items():
            estimate, lower, upper = _get_interval(selected.sel(fit=name))
            panel.fill_between(rows, lower, upper, color=line_style["color"], alpha=0.16, lw=0)
            panel.plot(rows, estimate, **line_style)
    return style.add_legend(figure, panels[0])


@style.apply_style
def plot_residuals(predicted: xr.Dataset, outputs: Names = None) -> Figure:
    """Plot each fit's residuals within its intervals, which `plot_predictions` may show too thin.

    Args:
        predicted: A result of `predictions` or `cross_validate`.
        outputs: The outputs to show; by default those with the smallest, the median and the
            largest error.

    Returns:
        The figure, with a row for each output and a column for each fit.
    """
    caption = "Observation minus estimate. Crosses lie outside the interval."
    if outputs is None:
        errors = _compute_relative_error(_drop_constant_outputs(_add_fit_dimension(predicted)))
        ranked = errors.to_series().sort_values().index
        outputs = list(dict.fromkeys(ranked[[0, len(ranked) // 2, -1]]))
        if len(ranked) > 3:
            caption += " From the top: the outputs with the smallest, median and largest error."
    predicted, names, _ = _select_rows_and_outputs(predicted, outputs)
    xlabel, _, title_prefix = _get_axis_labels(predicted)
    colours = style.assign_colours(predicted["fit"].values)
    figure, grid = style.new_figure(
        len(names),
        len(colours),
        height=1.0 + 1.5 * len(names),
        caption=caption,
        sharex=True,
        sharey="row",
        squeeze=False,
    )
    markers = style.get_observation_style(len(names))
    for panels, output in zip(grid, names, strict=True):
        for panel, (name, colour) in zip(panels, colours.items(), strict=True):
            fit_label = style.format_fit_label(name)
            _draw_residuals(
                panel, predicted.sel(output=output, fit=name), fit_label, colour, markers
            )
            title = f"{style.format_panel_title(output, title_prefix)}, {fit_label}"
            panel.set_title(title, y=1, loc="right", fontsize=8.5)
    figure.supxlabel(xlabel)
    figure.supylabel("Error")
    style.legend(figure, [grid[0, 0].lines[0], *(panel.collections[0] for panel in grid[0])])
    return figure


def _draw_residuals(
    panel: Axes, predicted: xr.Dataset, fit_label: str, colour: str, markers: style.ArtistStyle
) -> None:
    rows = predicted["row"].values
    observed = predicted["observed"].values
    estimate, lower, upper = _get_interval(predicted)
    label = f"{fit_label} {_format_interval_label(predicted)}"
    panel.fill_between(
        rows, lower - estimate, upper - estimate, color=colour, alpha=0.3, lw=0, label=label
    )
    residuals = observed - estimate
    is_covered = (lower <= observed) & (observed <= upper)
    panel.plot(rows[is_covered], residuals[is_covered], **markers)
    panel.plot(rows[~is_covered], residuals[~is_covered], "x", color=style.INK, ms=3.5, mew=0.9)


@style.apply_style
def plot_residuals_by_input(predicted: xr.Dataset, output: str | None = None) -> Figure:
    """Plot one output's standardised residuals against each input.

    Args:
        predicted: A result of `predictions` or `cross_validate`.
        output: The output to show; by default that with the largest error.

    Returns:
        The figure, with up to 9 inputs: those along which the residuals change most.
    """
    predicted = _add_fit_dimension(predicted)
    if output is None:
        output = str(_compute_relative_error(predicted).to_series().idxmax())
    predicted, (output,), _ = _select_rows_and_outputs(predicted, output)
    selected = predicted.sel(output=output)
    if (has_value := selected["observed"].notnull().values).any():
        selected = selected.isel(row=has_value)
    sd = selected["sd"].where(selected["sd"] > 0)
    residuals = (selected["observed"] - selected["estimate"]) / sd
    x = selected["x"]
    dependence = _measure_dependence(residuals.mean("fit").fillna(0).values, x.values)
    inputs = x["input"].values[np.sort(np.argsort(-dependence)[:MAX_INPUT_PANELS])].tolist()
    caption = (
        f"Output {output}. A trend indicates a missing term, and a funnel heteroscedastic noise."
    )
    if len(inputs) < len(dependence):
        caption += f" Shown: the {len(inputs)} of {len(dependence)} inputs where they are largest."
    figure, panels = style.create_panels(
        inputs, "Input", "Error in predicted SDs", caption, "Input"
    )
    for panel, name in zip(panels, inputs, strict=True):
        panel.axhline(0, **style.REFERENCE_LINE)
        for fit, markers in style.get_point_styles(residuals["fit"].values).items():
            panel.plot(x.sel(input=name).values, residuals.sel(fit=fit).values, ms=2.5, **markers)
    return style.add_legend(figure, panels[0])


def _measure_dependence(residuals: Array, x: Array) -> Array:
    """Return, for each input, the range of the residuals' mean plus that of their SD over bins."""
    bins = np.array_split(residuals[x.argsort(axis=0)], min(DEPENDENCE_BIN_COUNT, len(residuals)))
    moments = [(values.mean(axis=0), values.std(axis=0)) for values in bins]
    return np.ptp(moments, axis=0).sum(axis=0)


@style.apply_style
def plot_parity(predicted: xr.Dataset, outputs: Names = None) -> Figure:
    """Plot predictions and their intervals against observations, for unordered rows.

    Args:
        predicted: A result of `predictions` or `cross_validate`.
        outputs: The outputs to show; by default up to 20, those with the largest error.

    Returns:
        The figure, with a panel for each output.
    """
    predicted, names, suffix = _select_rows_and_outputs(predicted, outputs)
    caption = (
        f"Bars are the {_format_interval_label(predicted)}s. "
        f"A perfect prediction lies on the diagonal.{suffix}"
    )
    figure, panels = style.create_panels(names, "Observed", "Predicted", caption, "Output")
    marker_size = 3 if len(names) < 7 else 2
    for panel, output in zip(panels, names, strict=True):
        selected = predicted.sel(output=output)
        observed = selected["observed"].values
        for name, markers in style.get_point_styles(selected["fit"].values).items():
            estimate, lower, upper = _get_interval(selected.sel(fit=name))
            panel.vlines(observed, lower, upper, color=markers["color"], lw=0.6, alpha=0.35)
            panel.plot(observed, estimate, ms=marker_size, **markers)
        limits = np.fmin.reduce(observed), np.fmax.reduce(observed)
        panel.plot(limits, limits, color=style.INK, lw=0.6)
    return style.add_legend(figure, panels[0])


@style.apply_style
def plot_calibration(predicted: xr.Dataset) -> Figure:
    """Plot the empirical coverage of the intervals against their nominal probability.

    Args:
        predicted: A result of `predictions` or `cross_validate`.

    Returns:
        The figure, with the coverage curve and a histogram of the standardised residuals.
    """
    predicted = _drop_constant_outputs(_add_fit_dimension(predicted))
    prob = predicted.attrs["prob"]
    lower, upper = predicted["lower"], predicted["upper"]
    # Standardise by the normal distribution with the same interval: coverage at `prob` is exact.
    sd = (upper - lower) / (2 * special.ndtri((1 + prob) / 2))
    residuals = (predicted["observed"] - (lower + upper) / 2) / sd
    caption = (
        "All varying outputs together. Below the diagonal, intervals are too narrow. The marked "
        "points are exact; the rest scales each interval as if its distribution were normal."
    )
    figure, (curve, histogram) = style.new_figure(1, 2, height=3.9, caption=caption)
    nominal = np.linspace(0, 0.995, 200)
    edges = np.linspace(-5, 5, 41)
    curve.plot([0, 1], [0, 1], label="Ideal", **style.REFERENCE_LINE)
    for name, line_style in style.get_line_styles(residuals["fit"].values).items():
        z = residuals.sel(fit=name).values.ravel()
        z = z[~np.isnan(z)]
        levels = np.sort(special.erf(np.abs(z) / np.sqrt(2)))  # of the narrowest covering interval
        curve.plot(nominal, levels.searchsorted(nominal, "right") / len(z), **line_style)
        curve.plot(prob, np.mean(levels <= prob), "o", color=line_style["color"])
        density, _ = np.histogram(z.clip(edges[0], edges[-1]), edges, density=True)
        histogram.stairs(density, edges, color=line_style["color"], lw=1.2)
    grid = np.linspace(edges[0], edges[-1], 200)
    histogram.plot(grid, np.exp(-(grid**2) / 2) / np.sqrt(2 * np.pi), **style.REFERENCE_LINE)
    curve.set(xlabel="Nominal probability", ylabel="Coverage", xlim=(0, 1), ylim=(0, 1.02))
    curve.xaxis.set_major_formatter(PercentFormatter(1))
    curve.yaxis.set_major_formatter(PercentFormatter(1))
    histogram.set(xlabel="Error in predicted SDs (the end bins hold the tails)", ylabel="Density")
    return style.add_legend(figure, curve)


@style.apply_style
def plot_scores(comparison: xr.Dataset) -> Figure:
    """Plot each output's error and coverage.

    Args:
        comparison: A result of `compare`.

    Returns:
        The figure.
    """
    outputs = comparison["output"].values
    prob = comparison.attrs["prob"]
    caption = f"Error is the RMSE over the output's SD. The dashed line is the nominal {prob:.0%}."
    figure, (error, coverage) = style.new_figure(2, height=4.6, sharex=True, caption=caption)
    markers = style.get_point_styles(comparison["fit"].values)
    marker_size = 5.5 if len(outputs) <= 40 else 3.5
    for name, offset in style.compute_offsets(markers).items():
        positions = np.arange(len(outputs)) + offset
        for panel, metric in ((error, "rmse"), (coverage, "coverage")):
            percent = 100 * comparison[metric].sel(fit=name).values
            panel.plot(positions, percent, ms=marker_size, clip_on=False, **markers[name])
    coverage.axhline(100 * prob, zorder=0, **style.REFERENCE_LINE)
    error.set(ylabel="Error, % of SD", ylim=(0, 1.08 * error.get_ylim()[1]))
    coverage.set(xlabel="Output", ylabel="Coverage, %", xlim=(-0.6, len(outputs) - 0.4))
    style.set_named_ticks(coverage.xaxis, outputs)
    figure.align_ylabels()
    return style.add_legend(figure, error)


@style.apply_style
def plot_learning_curve(curve: xr.Dataset) -> Figure:
    """Plot held-out error and coverage against the number of training rows.

    Args:
        curve: A result of `learning_curve`.

    Returns:
        The figure.
    """
    caption = "Means over outputs. Lines are the medians over repeats, and shading their range."
    figure, (error, coverage) = style.new_figure(1, 2, height=3.7, caption=caption)
    sizes = curve["size"].values
    for name, colour in style.assign_colours(curve["fit"].values).items():
        label = style.format_fit_label(name)
        for panel, metric in ((error, "rmse"), (coverage, "coverage")):
            percent = 100 * curve[metric].sel(fit=name).mean("output")
            panel.plot(sizes, percent.median("repeat"), color=colour, label=label, marker="o")
            limits = percent.min("repeat"), percent.max("repeat")
            panel.fill_between(sizes, *limits, color=colour, alpha=0.18, lw=0)
    coverage.axhline(100 * curve.attrs.get("prob", 0.9), **style.REFERENCE_LINE)
    error.set(ylabel="Held-out error, % of SD", yscale="log")
    coverage.set(ylabel="Coverage, %")
    for panel in (error, coverage):
        panel.set(xlabel="Training rows", xscale="log")
        panel.set_xticks(sizes, sizes)
        panel.set_xticks([], minor=True)
    style.format_log_ticks(error.yaxis)
    return style.add_legend(figure, error)


def _add_fit_dimension(predicted: xr.Dataset) -> xr.Dataset:
    """Return `predicted` with a `fit` dimension, which a result of `cross_validate` lacks."""
    require(
        isinstance(predicted, xr.Dataset) and {"lower", "observed"} <= predicted.keys(),
        "predicted must be a result of bc.report.predictions or bc.cross_validate, which has the "
        "variables `lower` and `observed`.",
    )
    if "fit" in predicted.dims:
        return predicted
    name = np.asarray(predicted.coords.get("fit", predicted.attrs.get("method", "Fit"))).item()
    unlabelled = predicted.drop_vars("fit", errors="ignore")
    shared_variables = unlabelled[unlabelled.keys() & {"observed", "x"}]
    return concatenate_fits({name: unlabelled}).assign(shared_variables)


def _drop_constant_outputs(predicted: xr.Dataset) -> xr.Dataset:
    """Drop the constant outputs, whose errors are only rounding, unless there are no others."""
    observed = predicted["observed"].values
    is_varying = np.fmax.reduce(observed) > np.fmin.reduce(observed)
    return predicted.isel(output=is_varying) if is_varying.any() else predicted


def _compute_relative_error(predicted: xr.Dataset) -> xr.DataArray:
    """Return the worst fit's RMSE over the output's SD, for each output."""
    variance = predicted["observed"].var("row")
    squared_error = ((predicted["estimate"] - predicted["observed"]) ** 2).mean("row").max("fit")
    return (squared_error / variance.where(variance > 0)).fillna(0) ** 0.5


def _select_rows_and_outputs(
    predicted: xr.Dataset, outputs: Names
) -> tuple[xr.Dataset, list[str], str]:
    """Return at most `MAX_ROWS` rows, the outputs to show, and a caption's suffix on omissions."""
    predicted = _add_fit_dimension(predicted)
    names, suffix = select_outputs(_compute_relative_error(predicted), outputs)
    row_count = predicted.sizes["row"]
    positions = np.asarray(predicted.coords.get("step", range(row_count)))
    predicted = predicted.assign_coords(row=positions)
    if row_count > MAX_ROWS:
        predicted = predicted.isel(row=np.linspace(0, row_count - 1, MAX_ROWS).astype(int))
        suffix += f" {MAX_ROWS} of the {row_count:,} rows are drawn."
    return predicted, names, suffix


def _get_axis_labels(predicted: xr.Dataset) -> tuple[str, str, str]:
    """Return the labels of a row, a value and an output. A flow study's rows are time steps."""
    if "step" in predicted.coords:
        return "Step", "Flow", "Face"
    return "Row", "Value", "Output"


def _get_interval(predicted: xr.Dataset) -> tuple[Array, Array, Array]:
    return predicted["estimate"].values, predicted["lower"].values, predicted["upper"].values


def _format_interval_label(predicted: xr.Dataset) -> str:
    return f"{100 * predicted.attrs['prob']:g}% interval"
