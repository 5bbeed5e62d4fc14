"""Figures of analyses: propagation, Sobol indices and the prior ladder."""

from collections.abc import Mapping

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from bayes_cardio.analysis.ladder import Ladder
from bayes_cardio.errors import check_integer, require
from bayes_cardio.report import style
from bayes_cardio.report.plots import Names, parse_names
from bayes_cardio.report.style import BLUE, ORANGE
from bayes_cardio.surrogates.basis.legendre import Legendre

# Limits that keep a figure legible at the report's width.
MAX_DISTRIBUTION_PANELS = 16
MAX_INDEX_CURVES = 6
MAX_BAR_CHARTS = 4
MAX_BARS = 20
MAX_LEGENDRE_DEGREE = 2 * len(style.OTHER_COLOURS) - 1  # each colour is drawn solid and dashed

DISTRIBUTION_BIN_COUNT = 40
# Each band's label, its lower percentile and its opacity.
QUANTILE_BANDS = {"98% of cases": (1, 0.12), "90%": (5, 0.2), "50%": (25, 0.35)}
INDEX_LABELS = {"first": "First-order Sobol index", "total": "Total Sobol index"}
LADDER_LABELS = {
    "ols": "OLS",
    "flat": "NUTS, flat prior",
    "rvm": "RVM",
    "fixed": "NUTS, the RVM's scales",
    "unwidened": "RVM, noise not widened",
    "textbook": "RVM, no size prior either",
    "gamma": "NUTS, Gamma prior",
    "horseshoe": "NUTS, horseshoe",
}

type Units = Mapping[str, str]  # by output name and for "time"; absent or empty if undeclared


def format_with_unit(name: str, units: Units) -> str:
    """Return ``"name, unit"``, or `name` alone if it has no unit."""
    unit = units.get(name)
    return f"{name}, {unit}" if unit else name


@style.apply_style
def plot_propagation(
    statistics: xr.Dataset, name: str = "Output", units: Units | None = None
) -> Figure:
    """Plot the distribution of each output, or the quantile bands of a curve.

    Args:
        statistics: A result of `propagate`, over (output,) or (time,).
        name: The name of the curve.
        units: The units of any outputs, and of "time".

    Returns:
        The figure, with up to 16 outputs.
    """
    units = units or {}
    dims = statistics["output_mean"].dims
    require(
        dims in (("output",), ("time",)),
        f"statistics must lie over (output,) or (time,); got {dims}. Select one output or curve.",
    )
    if dims == ("time",):
        return _plot_curve_quantiles(statistics, name, units)
    outputs = statistics["output"].values[:MAX_DISTRIBUTION_PANELS].tolist()
    caption = (
        f"Lines are the quantiles, shaded over their {statistics.attrs['prob']:.0%} credible "
        "intervals for the surrogate's error. The outermost 0.1% of each tail is not shown."
    )
    titles = [format_with_unit(output, units) for output in outputs]
    figure, panels = style.create_panels(titles, "Value", "Density", caption, "Output")
    handles_by_label: dict[str, Artist] = {}
    for panel, output in zip(panels, outputs, strict=True):
        _draw_distribution(panel, statistics.sel(output=output))
        handles, labels = panel.get_legend_handles_labels()
        handles_by_label.update(zip(labels, handles, strict=True))
    style.legend(figure, handles_by_label.values())
    return figure


def _draw_distribution(panel: Axes, statistics: xr.Dataset) -> None:
    percentiles = statistics["output_percentile"].values
    edges = np.linspace(percentiles[0], percentiles[-1], DISTRIBUTION_BIN_COUNT + 1)
    bin_masses = np.diff(np.interp(edges, percentiles, statistics["percent"]))
    panel.stairs(bin_masses, edges, fill=True, color=BLUE, alpha=0.35, label="cases")
    for _, quantile in statistics.groupby("probability"):
        lower = quantile["output_quantile_lower"].item()
        upper = quantile["output_quantile_upper"].item()
        panel.axvspan(lower, upper, color=style.INK, alpha=0.25, lw=0)
        panel.axvline(quantile["output_quantile"].item(), color=style.INK, lw=0.8, label="quantile")
    for threshold in np.ravel(statistics.coords.get("threshold", [])):
        if edges[0] <= threshold <= edges[-1]:
            panel.axvline(threshold, color=ORANGE, ls="--", label="threshold")
    panel.set_yticks([])


def _plot_curve_quantiles(statistics: xr.Dataset, name: str, units: Units) -> Figure:
    caption = (
        "Above: the bands that hold these fractions of cases at each time. Below: the SD, and the "
        f"surrogate's error as the half-width of the widest {statistics.attrs['prob']:.0%} "
        "credible interval on a quantile."
    )
    figure, (band_panel, sd_panel) = style.new_figure(
        2, height=5, caption=caption, sharex=True, height_ratios=[5, 2]
    )
    draw_bands(band_panel, statistics, name, units)
    time = statistics["time"].values
    width = statistics["output_quantile_upper"] - statistics["output_quantile_lower"]
    sd_panel.plot(time, statistics["output_sd"], color=style.INK, label="SD")
    sd_panel.plot(time, width.max("probability") / 2, color=ORANGE, label="surrogate's error")
    sd_panel.set(xlabel=_format_time_label(units), ylabel=units.get(name), ylim=(0, None))
    return style.add_legend(figure, band_panel, sd_panel)


def draw_bands(panel: Axes, statistics: xr.Dataset, name: str, units: Units) -> None:
    """Draw the median, the `QUANTILE_BANDS` and any thresholds of the curve `name`."""
    time = statistics["time"].values
    percentiles = statistics["output_percentile"]
    for label, (percent, opacity) in QUANTILE_BANDS.items():
        lower, upper = percentiles.sel(percent=[percent, 100 - percent]).values
        panel.fill_between(time, lower, upper, color=BLUE, alpha=opacity, lw=0, label=label)
    panel.plot(time, percentiles.sel(percent=50), color=BLUE, label="median")
    for threshold in np.unique(statistics.coords.get("threshold", [])):
        panel.axhline(threshold, color=ORANGE, ls="--", lw=1)
    panel.set(ylabel=style.escape_label(format_with_unit(name, units)), xlim=(time[0], time[-1]))


def _format_time_label(units: Units) -> str:
    return format_with_unit("time", units).capitalize()


@style.apply_style
def plot_sobol(indices: xr.Dataset | Mapping[str, xr.Dataset], outputs: Names = None) -> Figure:
    """Plot first-order and total Sobol indices.

    Up to four outputs are drawn as bars with credible intervals, and more as heat maps of the last
    fit. An emulator's indices are drawn over time.

    Args:
        indices: A result of `sobol`, or several by the name of their fit.
        outputs: The outputs to show; by default all.

    Returns:
        The figure.
    """
    if isinstance(indices, xr.Dataset):
        if "time" in indices.dims:
            return plot_sobol_over_time(indices)
        indices = {"Posterior mean": indices}
    last_name = list(indices)[-1]
    output_names = indices[last_name]["output"].values.tolist()
    if outputs is not None:
        output_names = parse_names(outputs, output_names)
    if len(output_names) > MAX_BAR_CHARTS:
        return _plot_sobol_heat_maps(last_name, indices[last_name].sel(output=output_names))
    return _plot_sobol_bars(indices, output_names)


def _plot_sobol_bars(indices_by_fit: Mapping[str, xr.Dataset], outputs: list[str]) -> Figure:
    last_indices = list(indices_by_fit.values())[-1]
    max_totals = last_indices["total"].sel(output=outputs).max("output").to_series()
    inputs = max_totals.nlargest(MAX_BARS).index.tolist()
    caption = (
        "Fractions of each output's variance. "
        f"Lines are {last_indices.attrs['prob']:.0%} credible intervals."
    )
    if len(max_totals) > MAX_BARS:
        caption += f" Shown: the {MAX_BARS} of {len(max_totals)} inputs with the largest indices."
    fit_count = len(indices_by_fit)
    height = 0.9 + len(outputs) * (0.5 + len(inputs) * (0.16 + 0.09 * fit_count))
    figure, grid = style.new_figure(
        len(outputs), 2, height=height, caption=caption, sharex=True, sharey=True, squeeze=False
    )
    colours = style.assign_colours(indices_by_fit)
    for panels, output in zip(grid, outputs, strict=True):
        for name, offset in style.compute_offsets(indices_by_fit, 0.75).items():
            indices = indices_by_fit[name].reindex(output=[output], input=inputs).isel(output=0)
            rows = np.arange(len(inputs)) + offset
            label = style.format_fit_label(name)
            for panel, kind in zip(panels, INDEX_LABELS, strict=True):
                panel.barh(rows, indices[kind], 0.7 / fit_count, color=colours[name], label=label)
                lower = indices[f"{kind}_lower"].values
                upper = indices[f"{kind}_upper"].values
                panel.hlines(rows, lower, upper, color=style.INK, lw=1.2)
        panels[0].set(title=style.format_panel_title(output, "Output"), ylabel="Input")
    for panel, label in zip(grid[-1], INDEX_LABELS.values(), strict=True):
        panel.set(xlabel=label, xlim=(0, None), ylim=(len(inputs) - 0.5, -0.5))
    style.set_named_ticks(grid[0, 0].yaxis, inputs)
    return style.add_legend(figure, grid[0, 0])


def _plot_sobol_heat_maps(fit_name: str, indices: xr.Dataset) -> Figure:
    colours = ["white", style.assign_colours([fit_name])[fit_name], style.INK]
    colour_map = LinearSegmentedColormap.from_list("sobol_index", colours)
    height = 2.0 + 2 * min(0.5 + 0.2 * indices.sizes["input"], 4.5)
    caption = "Fractions of each output's variance, as posterior means."
    figure, panels = style.new_figure(2, height=height, caption=caption, sharex=True)
    for panel, (kind, title) in zip(panels, INDEX_LABELS.items(), strict=True):
        image = panel.imshow(indices[kind].T.values, cmap=colour_map, vmin=0, vmax=1, aspect="auto")
        panel.set(title=title, ylabel="Input")
        style.set_named_ticks(panel.yaxis, indices["input"].values, max_count=25)
    style.set_named_ticks(panels[-1].xaxis, indices["output"].values)
    panels[-1].set_xlabel("Output")
    label = f"Fraction of the variance ({style.format_fit_label(fit_name)})"
    figure.colorbar(image, ax=panels, label=label, aspect=35, pad=0.015)
    return figure


@style.apply_style
def plot_sobol_over_time(indices: xr.Dataset, units: Units | None = None) -> Figure:
    """Plot the largest total Sobol indices of a curve, beside their variance-weighted means."""
    caption = f"Total Sobol indices, with {indices.attrs['prob']:.0%} credible intervals."
    input_count = indices.sizes["input"]
    if input_count > MAX_INDEX_CURVES:
        caption += f" Shown: the {MAX_INDEX_CURVES} of {input_count} with the highest peaks."
    figure, (time_panel, overall_panel) = style.new_figure(
        1, 2, height=3.8, caption=caption, width_ratios=[3, 1]
    )
    inputs = draw_indices(time_panel, indices, units or {}, MAX_INDEX_CURVES)
    selected = indices.sel(input=inputs)
    rows = range(len(inputs))
    overall_panel.barh(rows, selected["overall_total"], color=style.PALETTE)
    overall_panel.hlines(
        rows, selected["overall_total_lower"], selected["overall_total_upper"], color=style.INK
    )
    overall_panel.set(xlabel="Weighted by variance", ylim=(len(inputs) - 0.5, -0.5))
    style.set_named_ticks(overall_panel.yaxis, inputs)
    return style.add_legend(figure, time_panel)


def draw_indices(panel: Axes, indices: xr.Dataset, units: Units, max_count: int) -> list[str]:
    """Draw the `max_count` total indices with the highest peaks, and return their inputs."""
    time = indices["time"].values
    inputs = indices["total"].max("time").to_series().nlargest(max_count).index.tolist()
    for name, colour in zip(inputs, style.PALETTE, strict=False):
        curves = indices.sel(input=name)
        panel.plot(time, curves["total"], color=colour, label=style.escape_label(name))
        panel.fill_between(time, curves.total_lower, curves.total_upper, fc=colour, alpha=0.25)
    panel.set(xlabel=_format_time_label(units), ylabel=INDEX_LABELS["total"])
    panel.set(xlim=(time[0], time[-1]), ylim=(0, None))
    return inputs


@style.apply_style
def plot_legendre(degree: int = 4) -> Figure:
    """Plot the orthonormal Legendre polynomials of one input.

    Args:
        degree: The highest degree, from 1 to 11.

    Returns:
        The figure.
    """
    check_integer("degree", degree, 1, MAX_LEGENDRE_DEGREE)
    x = np.linspace(-1, 1, 201)[:, None]
    basis = Legendre.learn(x, ["x"], degree)
    caption = "The polynomials are orthonormal for a uniform input on the interval."
    figure, axes = style.new_figure(height=3.6, width=7.5, caption=caption)
    line_styles = np.repeat(["-", "--"], len(style.OTHER_COLOURS))
    axes.set_prop_cycle(color=2 * style.OTHER_COLOURS, linestyle=line_styles)
    axes.plot(x, basis.design(x), label=basis.terms)
    axes.set(xlabel="Input x, scaled to [-1, 1]", ylabel="Value", xlim=(-1, 1))
    return style.add_legend(figure, axes)


@style.apply_style
def plot_ladder(ladder: Ladder) -> Figure:
    """Plot each fit's interval widths relative to those under the horseshoe prior.

    Args:
        ladder: A result of `ladder`.

    Returns:
        The figure, with a panel for predictions and one for coefficients.
    """
    caption = (
        "Large points are medians over outputs. The last RVM is Tipping's. Its gap to the Gamma "
        "prior is due to point estimates of the scales, and the remaining gap to the prior."
    )
    figure, panels = style.new_figure(1, 2, height=3.6, caption=caption, sharey=True)
    titles = {"prediction_sd_ratio": "Prediction", "coefficient_sd_ratio": "Coefficient"}
    for panel, (variable, title) in zip(panels, titles.items(), strict=True):
        for row, (name, fit) in enumerate(ladder.fits.items()):
            ratios = ladder.comparison[variable].sel(fit=name).to_series()
            colour = style.METHOD_COLOURS[fit.method]
            panel.plot(ratios, np.full(len(ratios), row), "|", color=colour, ms=11, alpha=0.6)
            panel.plot(ratios.median(), row, "o", color=colour, ms=8)
        panel.axvline(1, zorder=0, **style.REFERENCE_LINE)
        panel.set(xscale="log", xlabel=f"{title} SD / the horseshoe's")
        style.format_log_ticks(panel.xaxis)
    style.set_named_ticks(panels[0].yaxis, [LADDER_LABELS.get(name, name) for name in ladder.fits])
    panels[0].set(ylabel="Model", ylim=(len(ladder.fits) - 0.5, -0.5))
    methods = [fit.method for fit in ladder.fits.values()]
    for method, colour in style.assign_colours(methods).items():
        panels[0].plot([], [], "o", color=colour, label=method.upper())  # for the legend
    return style.add_legend(figure, panels[0])
