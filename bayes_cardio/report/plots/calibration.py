"""Figures of a calibration: its posterior, its predictions and its residuals."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import signal

from bayes_cardio._utils.arrays import Array
from bayes_cardio.analysis.inputs import is_noise_parameter
from bayes_cardio.calibration.result import Calibration
from bayes_cardio.core.labels import match_names
from bayes_cardio.errors import require
from bayes_cardio.report import style
from bayes_cardio.report.style import BLUE, ORANGE

# Limits that keep a figure legible at the report's width.
MAX_POSTERIOR_PANELS = 24
MAX_PAIRS = 6
MAX_PAIR_POINTS = 1000
MAX_PAIR_COLUMNS = 3
MAX_RESIDUAL_CURVES = 6
MAX_LAG = 50
MIN_RESIDUAL_COUNT = 8

POSTERIOR_BIN_COUNT = 30
PRIOR_COLOUR = "#C9D0D8"
NORMAL_QUANTILE_95 = 1.96


@style.apply_style
def plot_posterior(found: Calibration, inputs: Sequence[str] | None = None) -> Figure:
    """Plot each input's marginal posterior over its prior.

    Args:
        found: A result of `calibrate`.
        inputs: Names or patterns; by default the 24 inputs whose SD the data reduce most.

    Returns:
        The figure.
    """
    prior, posterior = _get_draws(found)
    if not inputs:
        sd_ratios = (posterior.std() / prior.std()).nsmallest(MAX_POSTERIOR_PANELS)
        inputs = [name for name in posterior if name in sd_ratios.index]
    names = match_names(inputs, list(posterior), "input")
    caption = "An input that the data do not inform keeps its prior."
    figure, panels = style.create_panels(names, "Value", "Density", caption, "Input")
    for panel, name in zip(panels, names, strict=True):
        posterior_range = list(posterior[name].quantile([0.001, 0.999]))
        prior_range = list(posterior_range)
        if not is_noise_parameter(found.posterior[name]):  # whose prior spans decades
            prior_range.extend(prior[name].quantile([0.01, 0.99]))
        _draw_marginal(panel, prior[name], prior_range, "prior", style.MUTED)
        _draw_marginal(panel, posterior[name], posterior_range, "posterior", BLUE)
        panel.set_yticks([])
    return style.add_legend(figure, panels[0])


def _draw_marginal(
    panel: Axes, draws: pd.Series, limits: list[float], label: str, colour: str
) -> None:
    counts, edges = np.histogram(draws, POSTERIOR_BIN_COUNT, (min(limits), max(limits)))
    panel.stairs(counts / np.diff(edges), edges, fill=True, fc=colour, alpha=0.5, label=label)


@style.apply_style
def plot_pairs(found: Calibration) -> Figure:
    """Plot the six pairs of inputs with the strongest posterior rank correlation.

    Args:
        found: A result of `calibrate`, with at least two inputs.

    Returns:
        The figure.
    """
    prior, posterior = _get_draws(found)
    correlations = posterior.corr("spearman")
    pairs = sorted(combinations(posterior, 2), key=lambda pair: -abs(correlations.at[pair]))
    pairs = pairs[:MAX_PAIRS]
    require(pairs, "plot_pairs requires at least 2 inputs; got 1. Use plot_posterior.")
    figure, grid = style.new_figure(
        math.ceil(len(pairs) / MAX_PAIR_COLUMNS),
        min(len(pairs), MAX_PAIR_COLUMNS),
        caption="The most correlated pairs.",
        squeeze=False,
    )
    step = math.ceil(len(posterior) / MAX_PAIR_POINTS)
    prior = prior[::step]
    posterior = posterior[::step]
    for panel, (x, y) in zip(grid.flat, pairs, strict=True):
        if not any(is_noise_parameter(found.posterior[name]) for name in (x, y)):
            panel.plot(prior[x], prior[y], ".", c=PRIOR_COLOUR, ms=3, label="prior")
        panel.plot(posterior[x], posterior[y], ".", c=BLUE, ms=3, label="posterior")
        panel.set_title(f"Rank correlation {correlations.at[x, y]:.2f}")
        panel.set(xlabel=style.escape_label(x), ylabel=style.escape_label(y))
        panel.locator_params(nbins=4)
    return style.add_legend(figure, grid[0, 0])


def _get_draws(calibration: Calibration) -> tuple[pd.DataFrame, pd.DataFrame]:
    groups = calibration.groups
    return groups["prior"].to_dataframe(), groups["posterior"].to_dataframe()


@style.apply_style
def plot_posterior_predictive(found: Calibration, prob: float = 0.9) -> Figure:
    """Plot the measurements against the posterior predictive distribution, noise included.

    Args:
        found: A result of `calibrate`.
        prob: The probability of the intervals.

    Returns:
        The figure, with up to 24 outputs.
    """
    tables = summarise_predictive(found, prob)
    outputs = list(tables)[:MAX_POSTERIOR_PANELS]
    has_curves = any(tables[output].index.notna().any() for output in outputs)
    xlabel = "Time" if has_curves else "Measurement"
    caption = f"Posterior predictive {prob:.0%} intervals, which include the noise."
    figure, panels = style.create_panels(outputs, xlabel, "Value", caption, "Output")
    for panel, output in zip(panels, outputs, strict=True):
        _draw_predictive(panel, tables[output])
    return style.add_legend(figure, panels[0])


def _draw_predictive(panel: Axes, table: pd.DataFrame) -> None:
    is_curve = table.index.nunique() > 1
    if is_curve:
        interval_positions = observed_positions = table.index.to_numpy(float)
    else:  # a scalar's interval is drawn as a short band about its readings
        interval_positions = np.array([-0.2, 0.2])
        observed_positions = np.zeros(len(table))
    lower, estimate, upper = (
        table[column] if is_curve else np.full(2, table[column].mean())
        for column in ("lower", "estimate", "upper")
    )
    panel.fill_between(
        interval_positions, lower, upper, color=BLUE, alpha=0.25, lw=0, label="Interval"
    )
    panel.plot(interval_positions, estimate, color=BLUE, label="Predicted")
    markers = style.get_observation_style(1)
    markers["ms"] = 10 if len(table) < 50 else 2
    panel.plot(observed_positions, table["observed"], **markers)
    if not is_curve:
        panel.set(xticks=[], xlim=(-1, 1), ymargin=0.3)


def summarise_predictive(calibration: Calibration, prob: float) -> dict[str, pd.DataFrame]:
    """Return each output's `observed`, `estimate`, `lower` and `upper`, indexed by time."""
    tables = {}
    for name, observed in calibration.groups["observed_data"].items():
        draws = calibration.groups["posterior_predictive"][name].to_numpy()
        draws = draws.reshape(-1, observed.size)
        lower, upper = np.nanquantile(draws, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
        columns = {
            "observed": observed.values.ravel(),
            "estimate": np.nanmean(draws, axis=0),
            "lower": lower,
            "upper": upper,
        }
        tables[str(name)] = pd.DataFrame(columns, pd.Index(_get_times(observed), name="time"))
    return tables


@style.apply_style
def plot_calibration_residuals(found: Calibration) -> Figure:
    """Plot each curve's residuals over time, and their autocorrelation before and after whitening.

    Args:
        found: A result of `calibrate`, with a curve of at least 8 observed times.

    Returns:
        The figure, with up to six curves.
    """
    names = list_residual_curves(found)[:MAX_RESIDUAL_CURVES]
    require(
        names,
        "plot_calibration_residuals requires the residuals of a curve with at least "
        f"{MIN_RESIDUAL_COUNT} observed times; got none. Use plot_posterior_predictive.",
    )
    caption = (
        "The data less the model's posterior mean. If the noise model is right, the whitened "
        "residuals' autocorrelation lies within the band at about 95% of the lags."
    )
    figure, grid = style.new_figure(
        len(names), 2, height=0.8 + 2.4 * len(names), caption=caption, squeeze=False
    )
    for (time_panel, lag_panel), name in zip(grid, names, strict=True):
        residuals = found.groups["residuals"][name]
        raw = residuals.sel(residual="raw").to_numpy()
        time_panel.axhline(0, color=style.MUTED, lw=0.7)
        time_panel.plot(_get_times(residuals), raw, color=ORANGE, lw=1)
        time_panel.set(title=style.escape_label(name), xlabel="Time", ylabel="Residual")
        half_width = NORMAL_QUANTILE_95 / math.sqrt(len(raw))
        lag_panel.axhspan(-half_width, half_width, color=PRIOR_COLOUR, alpha=0.5, lw=0)
        for kind, colour in (("raw", ORANGE), ("whitened", BLUE)):
            values = _compute_autocorrelation(residuals.sel(residual=kind).to_numpy())
            lag_panel.plot(
                np.arange(len(values)) + 1, values, ".-", c=colour, lw=1, ms=3, label=kind
            )
        lag_panel.set(xlabel="Lag, in observed values", ylabel="Autocorrelation", ylim=(-1, 1))
    return style.add_legend(figure, grid[0, 1])


def list_residual_curves(calibration: Calibration) -> list[str]:
    """List the outputs that `plot_calibration_residuals` can show."""
    return [
        str(name)
        for name, residuals in calibration.groups.get("residuals", xr.Dataset()).items()
        if len(np.unique(_get_times(residuals))) >= MIN_RESIDUAL_COUNT
    ]


def _get_times(values: xr.DataArray) -> Array:
    """Return the times along the last dimension, or NaN for each reading of a scalar."""
    if values.ndim and str(values.dims[-1]).endswith("time"):
        return values[values.dims[-1]].to_numpy()
    return np.full(values.shape[-1:] or 1, np.nan)


def _compute_autocorrelation(values: Array) -> Array:
    """Compute it about zero, from lag 1."""
    products = signal.correlate(values, values)[len(values) - 1 :]
    return products[1 : min(MAX_LAG, len(values) // 2) + 1] / (products[0] or 1)
