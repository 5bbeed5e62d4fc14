"""Figures of action potentials and their emulators."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from bayes_cardio._utils.arrays import Array
from bayes_cardio.ap.biomarkers import (
    PUBLISHED_FEATURES,
    compute_paired_features,
    parse_voltage_traces,
)
from bayes_cardio.report import style
from bayes_cardio.report.style import BLUE, ORANGE
from bayes_cardio.surrogates.curves.embeddings import Embedding
from bayes_cardio.surrogates.curves.traces import get_time_axis

MAX_TRACES = 200
MAX_MODES = 6
ERROR_QUANTILES = {"Best": 0, "Median": 0.5, "95th percentile": 0.95, "Worst": 1}
VOLTAGE_LABEL = "Voltage, mV"


@style.apply_style
def population(traces: Any) -> Figure:
    """Plot the first 200 traces, with the median of all.

    Args:
        traces: Voltages in mV, (cell, time).

    Returns:
        The figure.
    """
    traces = parse_voltage_traces(traces)
    time = get_time_axis(traces)
    voltages = traces.to_numpy()[:MAX_TRACES]
    caption = f"{len(voltages):,} of {len(traces):,} cells."
    figure, axes = style.new_figure(caption=caption, height=3.8)
    lines = np.stack(np.broadcast_arrays(time, voltages), axis=-1)
    opacity = max(0.15, len(voltages) ** -0.5)
    axes.add_collection(LineCollection(list(lines), colors=BLUE, linewidths=0.6, alpha=opacity))
    (median,) = axes.plot(time, np.median(traces, axis=0), color=style.INK, label="median")
    axes.set(xlabel=_get_time_label(traces), ylabel=VOLTAGE_LABEL)
    style.legend(figure, [Line2D([], [], color=BLUE, linewidth=0.6, label="cells"), median])
    return figure


@style.apply_style
def predictions(predicted: xr.Dataset, traces: Any) -> Figure:
    """Plot true traces over their predictive intervals, from the best cell to the worst.

    Args:
        predicted: A result of `Emulator.predict`.
        traces: The true voltages of the same cells in mV, (cell, time).

    Returns:
        The figure, with the traces above and their errors below.
    """
    true_traces = parse_voltage_traces(traces)
    time = get_time_axis(true_traces, predicted)
    observed = true_traces.to_numpy()
    rmse = np.sqrt(((predicted["estimate"].to_numpy() - observed) ** 2).mean(axis=1))
    ranks = [round(quantile * (len(rmse) - 1)) for quantile in ERROR_QUANTILES.values()]
    cells = np.argsort(rmse)[ranks]
    interval = f"{predicted.attrs['prob']:.0%} interval"
    caption = f"Cells ranked by RMSE. Below: the true trace minus the estimate, in its {interval}."
    figure, grid = style.new_figure(2, len(cells), height=5.2, caption=caption, sharex=True)
    for (trace_panel, error_panel), title, cell in zip(grid.T, ERROR_QUANTILES, cells, strict=True):
        prediction = predicted.isel(cell=cell)
        _draw_trace(trace_panel, time, prediction, observed[cell], baseline=0)
        _draw_trace(error_panel, time, prediction, observed[cell], prediction["estimate"].values)
        flag = "\nflagged unsure" if prediction["unsure"] else ""
        trace_panel.set_title(f"{title}: {rmse[cell]:.2g} mV{flag}")
    grid[0, 0].set_ylabel(VOLTAGE_LABEL)
    grid[1, 0].set_ylabel("Error, mV")
    figure.supxlabel(_get_time_label(true_traces, predicted))
    handles = [
        Line2D([], [], color=style.INK, linestyle="--", label="true"),
        Line2D([], [], color=BLUE, label="estimate"),
        Patch(color=BLUE, alpha=0.25, label=interval),
    ]
    style.legend(figure, handles)
    return figure


def _draw_trace(
    panel: Axes, time: Array, prediction: xr.Dataset, observed: Array, baseline: Array | float
) -> None:
    lower = prediction["lower"] - baseline
    upper = prediction["upper"] - baseline
    panel.fill_between(time, lower, upper, color=BLUE, alpha=0.25, linewidth=0)
    panel.plot(time, prediction["estimate"] - baseline, color=BLUE, linewidth=1)
    panel.plot(time, observed - baseline, color=style.INK, linewidth=1, linestyle="--")


@style.apply_style
def features(predicted: xr.Dataset, traces: Any) -> Figure:
    """Plot the five published biomarkers and APD90 of predicted traces against the true ones'.

    Args:
        predicted: A result of `Emulator.predict`.
        traces: The true voltages of the same cells in mV, (cell, time).

    Returns:
        The figure, with a panel for each biomarker.
    """
    true_traces = parse_voltage_traces(traces)
    estimated, actual = compute_paired_features(
        parse_voltage_traces(predicted["estimate"]), true_traces
    )
    names = (*PUBLISHED_FEATURES, "apd90")
    caption = "A point for each cell that has the biomarker in both traces."
    figure, panels = style.create_panels(names, "True", "Predicted", caption)
    is_unsure = predicted["unsure"].to_numpy()
    groups = {"cells": (~is_unsure, BLUE), "flagged unsure": (is_unsure, ORANGE)}
    for panel, name in zip(panels, names, strict=True):
        for label, (mask, colour) in groups.items():
            x = actual[name].to_numpy()[mask].ravel()
            y = estimated[name].to_numpy()[mask].ravel()
            panel.plot(x, y, ".", color=colour, alpha=0.7, label=label)
        corner = panel.get_xlim()[0]
        panel.axline((corner, corner), slope=1, color=style.MUTED, linewidth=0.7, zorder=0)
    return style.add_legend(figure, panels[0])


@style.apply_style
def modes(embedding: Embedding, traces: Any) -> Figure:
    """Plot how the trace changes along each of an embedding's first six components.

    Args:
        embedding: A result of `ap.embed`, or an emulator's `embedding`.
        traces: Voltages in mV, (cell, time), whose coordinates set each component's range.

    Returns:
        The figure, with a panel for each component.
    """
    traces = parse_voltage_traces(traces)
    low, median, high = np.quantile(embedding.encode(traces), [0.025, 0.5, 0.975], axis=0)
    titles = [f"Component {index + 1}" for index in range(min(len(median), MAX_MODES))]
    caption = "Each component is varied over its central 95%, with the others at their medians."
    figure, panels = style.create_panels(titles, _get_time_label(traces), VOLTAGE_LABEL, caption)
    levels = {"low": (low, BLUE), "median": (median, style.INK), "high": (high, ORANGE)}
    for component, panel in enumerate(panels):
        for label, (level, colour) in levels.items():
            coordinates = median.copy()
            coordinates[component] = level[component]
            trace = embedding.decode(coordinates[None])[0]
            panel.plot(get_time_axis(traces), trace, color=colour, linewidth=1.1, label=label)
    return style.add_legend(figure, panels[0])


@style.apply_style
def reconstruction(errors: xr.Dataset) -> Figure:
    """Plot each embedding's reconstruction error against its number of components.

    Args:
        errors: A result of `ap.reconstruction_error`.

    Returns:
        The figure.
    """
    figure, axes = style.new_figure(width=7, caption="Reconstruction error of held-out traces.")
    for kind, rmse in errors["rmse"].to_pandas().iterrows():
        axes.semilogy(rmse, marker="o", label=kind)
    axes.set(xlabel="Components", ylabel="RMSE, mV")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return style.add_legend(figure, axes)


def _get_time_label(*traces: xr.DataArray | xr.Dataset) -> str:
    return "Time, ms" if any("time" in data.coords for data in traces) else "Frame"
