"""Figures of a fit's posterior: its coefficients, its sampler and its model checks."""

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio.analysis.comparison import (
    compute_interval_sd,
    concatenate_fits,
    match_references,
)
from bayes_cardio.analysis.sbc import QUANTITIES
from bayes_cardio.errors import BayesCardioError, require
from bayes_cardio.report import style
from bayes_cardio.report.plots import (
    Fits,
    find_varying_outputs,
    parse_fits,
    parse_names,
    select_comparable_fits,
)
from bayes_cardio.sampling.diagnostics import MAX_R_HAT
from bayes_cardio.surrogates.inference_data import create_output_tree
from bayes_cardio.surrogates.linear.posterior import SampledPosterior
from bayes_cardio.surrogates.result import EnsembleFit, Fit

# Limits that keep a figure legible and quick to draw.
MAX_TERMS = 24
MAX_POINTS = 2000
MAX_SENSITIVITY_TERMS = 12
MAX_LOO_ROWS = 300
MIN_RELATIVE_SIZE = 1e-8  # of a coefficient to the largest

RANK_BIN_COUNT = 20
SENSITIVITY_THRESHOLD = 0.05  # Kallioinen and others, Stat. Comput. 34, 2024
MIN_BFMI = 0.3  # the customary threshold, which ArviZ uses too
UNIFORM_LINE: style.ArtistStyle = style.REFERENCE_LINE | {"color": style.INK}


@style.apply_style
def plot_coefficient_sizes(fits: Fits) -> Figure:
    """Plot the absolute coefficients in descending order, over each output's SD.

    Args:
        fits: A fit, or a dict of fits by name.

    Returns:
        The figure, which omits the constant term.
    """
    fits_by_name = parse_fits(fits)
    caption = (
        "Lines are medians over outputs, and shading their middle 80%. "
        "An RVM's line ends where its terms are pruned."
    )
    figure, axes = style.new_figure(height=3.6, caption=caption)
    for name, colour in style.assign_colours(fits_by_name).items():
        sizes = _sort_coefficient_sizes(fits_by_name[name])
        low, median, high = np.quantile(sizes, [0.1, 0.5, 0.9], axis=0)
        ranks = np.arange(1, len(median) + 1)
        floor = MIN_RELATIVE_SIZE * sizes.max(initial=0)
        axes.fill_between(ranks, low, high, where=low > floor, color=colour, alpha=0.15, lw=0)
        marker = "o" if len(ranks) <= 60 else ""
        median = np.where(median > floor, median, np.nan)
        axes.plot(ranks, median, color=colour, marker=marker, label=style.format_fit_label(name))
    if any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
        axes.set_yscale("log")
    axes.set(xlabel="Rank of the term", ylabel="Coefficient size / output SD")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return style.add_legend(figure, axes)


def _sort_coefficient_sizes(fit: Fit) -> Array:
    """Return descending relative sizes, (output, rank), of the outputs that have any term."""
    coefficients = fit.coefficients["estimate"].values[:, int(fit.basis.constant) :]
    sizes = np.sort(np.abs(coefficients) / _compute_output_sd(fit)[:, None])[:, ::-1]
    return sizes[sizes.any(axis=1)] if sizes.any() else sizes


@style.apply_style
def plot_coefficients(fits: Fits, output: str | None = None) -> Figure:
    """Plot one output's largest coefficients, each with two SDs to either side.

    Args:
        fits: A fit, or a dict of fits by name.
        output: The output to show; by default the first that varies.

    Returns:
        The figure.
    """
    fits_by_name = select_comparable_fits(fits)
    output, terms = _select_largest_terms(fits_by_name, output)
    caption = f"Output {output}. Bars are ±2 SD. A pruned term is zero and has no bar."
    figure, axes = style.new_figure(height=1.4 + 0.25 * len(terms), caption=caption)
    markers = style.get_point_styles(fits_by_name)
    for name, offset in style.compute_offsets(fits_by_name, 0.75).items():
        coefficients = fits_by_name[name].coefficients.sel(output=output).reindex(term=terms)
        estimate = coefficients["estimate"].values
        half_width = 2 * coefficients["sd"].values
        rows = np.arange(len(terms)) + offset
        colour = markers[name]["color"]
        axes.hlines(rows, estimate - half_width, estimate + half_width, color=colour, lw=1.2)
        axes.plot(estimate, rows, **markers[name])
    axes.axvline(0, color=style.MUTED, lw=0.7, zorder=0)
    style.set_named_ticks(axes.yaxis, terms)
    axes.set(xlabel="Coefficient", ylabel="Term", ylim=(len(terms) - 0.4, -0.6))
    return style.add_legend(figure, axes)


@style.apply_style
def plot_covariance(fits: Fits, output: str | None = None) -> Figure:
    """Plot each fit's covariance of one output's coefficients, in units of the NUTS fit's SDs.

    Args:
        fits: A fit, or a dict of fits by name. Without a NUTS fit, the last one gives the units.
        output: The output to show; by default the first that varies.

    Returns:
        The figure, with a heat map for each fit.
    """
    fits_by_name = select_comparable_fits(fits)
    reference_name = list(fits_by_name)[-1]
    output, terms = _select_largest_terms(fits_by_name, output)
    matrices = {
        name: fit.covariance(output).reindex(term=terms, other_term=terms).values
        for name, fit in fits_by_name.items()
    }
    sd = np.sqrt(np.diag(matrices[reference_name]))
    sd = np.where(sd > 0, sd, np.nan)
    caption = (
        f"Output {output}, largest terms first. Every matrix is divided by the SDs of the last "
        "panel, so a paler cell is a smaller covariance. Pruned terms are blank."
    )
    height = min(1.5 + 7.6 / len(matrices), 5)
    figure, (panels,) = style.new_figure(
        1, len(matrices), height=height, caption=caption, sharey=True, squeeze=False
    )
    for panel, (name, colour) in zip(panels, style.assign_colours(matrices).items(), strict=True):
        scaled = matrices[name] / np.outer(sd, sd)
        scaled[scaled == 0] = np.nan  # pruned terms are blank
        image = panel.imshow(scaled, cmap="RdBu_r", vmin=-2, vmax=2, aspect="auto")
        panel.set_title(style.format_fit_label(name), color=colour)
        panel.set(xticks=[], xlabel="The same terms")
        panel.spines[:].set_visible(True)
        panel.tick_params(length=0, labelsize=7.5)
    style.set_named_ticks(panels[0].yaxis, terms)
    panels[0].set_ylabel("Term")
    label = f"Covariance / {style.format_fit_label(reference_name)} SDs"
    figure.colorbar(image, ax=panels, label=label, extend="both", pad=0.015, ticks=range(-2, 3))
    return figure


def _select_largest_terms(fits: dict[str, Fit], output: str | None) -> tuple[str, list[str]]:
    """Return the output to show, and its largest terms in the last of `fits`."""
    fit = list(fits.values())[-1]
    if output is None:
        output = fit.outputs[find_varying_outputs(fit).argmax()]
    (output,) = parse_names(output, fit.outputs)
    sizes = abs(fit.coefficients["estimate"].sel(output=output)).to_series()
    if fit.basis.constant and len(sizes) > 1:
        sizes = sizes.iloc[1:]
    return output, sizes.nlargest(MAX_TERMS).index.tolist()


@style.apply_style
def plot_uncertainty(fits: Fits, x: Any = None) -> Figure:
    """Plot closed-form SDs against exact ones, for coefficients and for predictions.

    As in `compare`, an SD is measured by the width of an interval.

    Args:
        fits: A dict of fits by name, with at least one by NUTS. Each is plotted against its
            default reference in `compare`.
        x: The inputs of the predictions, (row, input), or the fits' `predictions`; by default a
            NUTS fit's training rows.

    Returns:
        The figure.
    """
    fits_by_name = parse_fits(fits)
    references = {name: key for name, key in match_references(fits_by_name).items() if name != key}
    require(
        references,
        f"fits must hold a NUTS fit and one that approximates it; got {list(fits_by_name)}.",
    )
    exact_fit = fits_by_name[next(iter(references.values()))]
    predicted = x if isinstance(x, xr.Dataset) else _predict_subsample(fits_by_name, exact_fit, x)
    prob = predicted.attrs["prob"]
    prediction_sds = (predicted["upper"] - predicted["lower"]) / 2 / special.ndtri((1 + prob) / 2)
    coefficient_pairs = {}
    prediction_pairs = {}
    for name, reference_name in references.items():
        reference = fits_by_name[reference_name]
        output_sd = _compute_output_sd(reference)
        pair = {key: fits_by_name[key] for key in (name, reference_name)}
        sds = prediction_sds.sel(fit=list(pair), output=list(reference.outputs))
        prediction_pairs[name] = sds.values / output_sd
        if name in select_comparable_fits(pair):
            coefficient_sds = [
                _compute_coefficient_sd(fit, reference, prob) for fit in pair.values()
            ]
            coefficient_pairs[name] = np.array(coefficient_sds) / output_sd
    pairs_by_title = {"Coefficients": coefficient_pairs, "Predictions": prediction_pairs}
    caption = (
        "A point for each active coefficient and each prediction, over its output's SD. Below the "
        "diagonal, an interval is narrower than the exact one. Pruned terms have no interval."
    )
    figure, panels = style.new_figure(1, 2, height=4.3, caption=caption)
    markers = style.get_point_styles(references)
    for panel, (title, pairs) in zip(panels, pairs_by_title.items(), strict=True):
        _draw_sd_parity(panel, pairs, markers)
        panel.set(title=title, xlabel="Exact SD (NUTS)", ylabel="Closed-form SD")
    return style.add_legend(figure, panels[-1])


def _draw_sd_parity(
    panel: Axes, pairs: dict[str, Array], markers: dict[str, style.ArtistStyle]
) -> None:
    """Plot each fit's SDs against its reference's. `pairs` stacks the two, in that order."""
    for name, marker in markers.items():
        sd, exact_sd = pairs.get(name, np.zeros(2)).reshape(2, -1)  # incomparable terms: no points
        size, opacity = (3.5, 0.55) if len(exact_sd) > 200 else (5.5, 0.8)
        indices = np.flatnonzero((sd > 0) & (exact_sd > 0))
        indices = np.random.default_rng(0).permutation(indices)[:MAX_POINTS]
        panel.loglog(exact_sd[indices], sd[indices], ms=size, alpha=opacity, **marker)
    limits = np.sort([*panel.get_xlim(), *panel.get_ylim()])[[0, -1]]
    panel.plot(limits, limits, "--", color=style.INK, lw=0.8)
    panel.set(xlim=limits, ylim=limits)
    style.format_log_ticks(panel.xaxis)
    style.format_log_ticks(panel.yaxis)


def _compute_coefficient_sd(fit: Fit, reference: Fit, prob: float) -> Array:
    """Return the SDs of `fit`'s coefficients, over the (term, output) of `reference`."""
    sd = fit.kept.copy(data=[compute_interval_sd(posterior, prob) for posterior in fit.posteriors])
    return sd.T.reindex(term=list(reference.terms)).sel(output=list(reference.outputs)).values


def _predict_subsample(fits: dict[str, Fit], reference: Fit, x: Any) -> xr.Dataset:
    if x is None:
        x = reference.training_rows()[list(reference.inputs)]
    step = 1 + len(x) * len(reference.outputs) // (4 * MAX_POINTS)
    return concatenate_fits({name: fit.predict(x[::step]) for name, fit in fits.items()})


def _compute_output_sd(fit: Fit) -> Array:
    """Return each output's SD. A constant one's is infinite, which keeps it off log axes."""
    return np.where(find_varying_outputs(fit), np.nanstd(fit.y, axis=0), np.inf)


@style.apply_style
def plot_diagnostics(fit: Fit) -> Figure:
    """Plot each output's worst R-hat and bulk effective sample size (ESS).

    Args:
        fit: A fit by NUTS.

    Returns:
        The figure.
    """
    diagnostics = fit.diagnostics
    if diagnostics is None or not fit.options.is_exact:
        raise BayesCardioError(_format_missing_chains(fit))
    caption = "The worst over each output's variables. Dashed lines are the convergence thresholds."
    figure, (r_hat_panel, ess_panel) = style.new_figure(2, height=4.2, sharex=True, caption=caption)
    r_hat = diagnostics["r_hat"].values
    ess = diagnostics["ess"].values
    is_converged = diagnostics["converged"].values
    groups: dict[str, tuple[Array, style.ArtistStyle]] = {
        "Converged": (is_converged, {"marker": "o", "color": style.METHOD_COLOURS["nuts"]}),
        "Not converged": (~is_converged, {"marker": "X", "color": style.ORANGE, "ms": 7}),
    }
    for label, (mask, marker) in groups.items():
        if mask.any():
            positions = np.flatnonzero(mask)
            r_hat_panel.plot(positions, r_hat[mask], ls="", label=label, **marker)
            ess_panel.plot(positions, ess[mask], ls="", **marker)
    r_hat_panel.axhline(MAX_R_HAT, **style.REFERENCE_LINE)
    ess_panel.axhline(getattr(fit.options, "min_ess", 0), **style.REFERENCE_LINE)
    max_excess = np.nan_to_num(r_hat - 1, posinf=0).max(initial=MAX_R_HAT - 1)
    r_hat_panel.set(ylabel="R-hat", ylim=(1 - 0.15 * max_excess, 1 + 1.15 * max_excess))
    r_hat_panel.ticklabel_format(axis="y", useOffset=False)
    ess_panel.set(xlabel="Output", ylabel="Bulk ESS", ylim=(0, None), xlim=(-0.6, len(ess) - 0.4))
    style.set_named_ticks(ess_panel.xaxis, fit.outputs)
    figure.align_ylabels()
    return style.add_legend(figure, r_hat_panel)


def _format_missing_chains(fit: Fit) -> str:
    method = style.format_fit_label(fit.method)
    return f"fit must have chains from NUTS; this {method} fit has none."


@style.apply_style
def plot_chains(fit: Fit, output: str | None = None) -> Figure:
    """Plot the chains' ranks and energies for one output.

    Args:
        fit: A fit by NUTS.
        output: The output to show; by default that with the smallest effective sample size.

    Returns:
        The figure.
    """
    output = _select_worst_output(fit, output)
    posterior = fit.sampled(fit.outputs.index(output))
    require("energy" in posterior.statistics, _format_missing_chains(fit))
    from arviz_stats.base import array_stats

    variables = _get_chain_variables(fit, posterior)
    names = list(variables)
    draws = np.array(list(variables.values()))
    varying_indices = np.flatnonzero(np.ptp(draws, axis=(1, 2)) > 0)
    slowest_index = varying_indices[np.argmin(array_stats.ess(draws[varying_indices]))]
    energy = posterior.statistics["energy"]
    bfmi = (np.diff(energy).var(axis=1) / energy.var(axis=1)).min()
    caption = (
        f"Output {output}. Left: each chain's ranks among all draws, for the variable with the "
        "smallest effective sample size; chains that mix are uniform. Right: the sampler explores "
        "well if the energy's transitions are about as wide as its marginal distribution. The "
        f"smallest BFMI is {bfmi:.2f}, and should be over {MIN_BFMI}."
    )
    figure, (rank_panel, energy_panel) = style.new_figure(1, 2, height=3.4, caption=caption)
    _draw_chain_ranks(rank_panel, draws[slowest_index])
    rank_panel.set_title(style.escape_label(names[slowest_index]))
    _draw_energy(energy_panel, energy)
    return style.add_legend(figure, energy_panel)


def _get_chain_variables(fit: Fit, posterior: SampledPosterior) -> dict[str, Array]:
    """Return the draws of each scalar that the chains explored, (chain, draw), by name."""
    if not isinstance(fit, EnsembleFit):
        coefficients = zip(fit.terms, np.moveaxis(posterior.coefficient, -1, 0), strict=True)
        return {"noise SD": posterior.noise, **dict(coefficients)}
    # The GP's coefficients are independent draws, so only its hyperparameters show the mixing.
    variables = {}
    for name, draws in posterior.scales.items():
        if draws.ndim == 2:
            variables[name] = draws
        else:
            for index, input_name in enumerate(fit.inputs):
                variables[f"{name}[{input_name}]"] = draws[..., index]
    return variables


def _draw_chain_ranks(panel: Axes, draws: Array) -> None:
    """Draw a histogram of ranks for each chain of `draws`, (chain, draw)."""
    ranks = draws.ravel().argsort().argsort().reshape(draws.shape) / draws.size
    colour = style.METHOD_COLOURS["nuts"]
    for chain, chain_ranks in enumerate(ranks):
        density, edges = np.histogram(chain_ranks, RANK_BIN_COUNT, (0, 1), density=True)
        panel.stairs(chain + 0.6 * density, edges, baseline=chain, fill=True, color=colour)
        panel.axhline(chain + 0.6, **UNIFORM_LINE)
    panel.set_yticks(np.arange(len(ranks)) + 0.3, [str(chain) for chain in range(len(ranks))])
    panel.set(xlabel="Rank", ylabel="Chain", xlim=(0, 1))


def _draw_energy(panel: Axes, energy: Array) -> None:
    centred = (energy - energy.mean(axis=1, keepdims=True)).ravel()
    edges = (np.linspace(-4, 4, 41) * centred.std()).tolist()
    panel.hist(centred, edges, density=True, color=style.MUTED, alpha=0.5, label="Marginal")
    outline: style.ArtistStyle = {"histtype": "step", "color": style.METHOD_COLOURS["nuts"]}
    panel.hist(np.diff(energy).ravel(), edges, density=True, lw=1.6, label="Transition", **outline)
    panel.set(xlabel="Energy, about its mean", ylabel="Density")


@style.apply_style
def plot_sbc(results: xr.Dataset | Mapping[str, xr.Dataset]) -> Figure:
    """Plot the rank histograms of simulation-based calibration (SBC).

    Args:
        results: A result of `sbc`, or a dict of them by name.

    Returns:
        The figure, with a row for each result.
    """
    if isinstance(results, xr.Dataset):
        results = {results.attrs.get("method", ""): results}
    are_valid = [isinstance(item, xr.Dataset) and "new_run" in item for item in results.values()]
    require(are_valid and all(are_valid), "results must be a result of bc.sbc, or a dict of them.")
    caption = (
        "Correct inference gives uniform ranks. High ends mean intervals that are too narrow, and "
        "a central peak, too wide. Shading is two standard errors about uniform. Each title gives "
        "the intervals' coverage."
    )
    height = 0.8 + 1.9 * len(results)
    quantities = [key for key in QUANTITIES if any(key in item for item in results.values())]
    figure, grid = style.new_figure(
        len(results), len(quantities), height=height, caption=caption, sharex=True, squeeze=False
    )
    for panels, (name, colour) in zip(grid, style.assign_colours(results).items(), strict=True):
        for panel, quantity in zip(panels, quantities, strict=True):
            if quantity not in results[name]:  # the GP over all terms has no true coefficients
                panel.set_axis_off()
                continue
            label = QUANTITIES[quantity]
            bin_indices = (results[name][quantity].values * RANK_BIN_COUNT).astype(int)
            is_in_bin = bin_indices[..., None] == np.arange(RANK_BIN_COUNT)
            densities = RANK_BIN_COUNT * is_in_bin.mean(axis=1)  # (simulation, bin)
            standard_error = np.median(densities.std(axis=0)) / np.sqrt(len(densities))
            _draw_uniformity(panel, densities.mean(axis=0), standard_error, colour)
            coverage = results[name]["coverage"].sel(quantity=quantity).item()
            panel.set_title(f"{style.format_fit_label(name)}, {label}: {coverage:.0%}")
    figure.supxlabel("Rank of the true value among the draws")
    figure.supylabel("Density")
    return figure


@style.apply_style
def plot_loo_pit(fit: Fit, output: str | None = None) -> Figure:
    """Plot the leave-one-out probability integral transform (LOO-PIT) of the training rows.

    Args:
        fit: A fit of independent rows, by a method that does not tune its prior to them.
        output: The output to show; by default that with the smallest effective sample size, or
            else the largest error.

    Returns:
        The figure, with a histogram and the empirical CDF's difference from uniform.
    """
    from arviz_stats import loo_pit

    output = _select_worst_output(fit, output)
    require(
        not fit.options.is_empirical_bayes and not fit.noise.is_temporal,
        "LOO-PIT requires independent rows, and a method that does not tune its prior to them; "
        f"got method={fit.method!r} and noise={fit.noise.name!r}. Use plot_calibration of "
        "bc.cross_validate.",
    )
    tree = create_output_tree(fit, fit.outputs.index(output), MAX_LOO_ROWS)
    with _suppress_deprecations():
        pit = np.sort(loo_pit(tree)["y"].values)
    row_count = len(pit)
    caption = (
        f"Output {output}, by Pareto-smoothed leave-one-out. Correct predictive distributions are "
        "uniform on the left. On the right they stay in the shading, a pointwise 95% interval."
    )
    figure, (histogram, curve) = style.new_figure(1, 2, height=3.2, caption=caption)
    colour = style.assign_colours([fit.method])[fit.method]
    bin_count = int(np.clip(row_count / 15, 4, RANK_BIN_COUNT))
    density, _ = np.histogram(pit, bin_count, (0, 1), density=True)
    _draw_uniformity(histogram, density, np.sqrt((bin_count - 1) / row_count), colour)
    histogram.set(xlabel="LOO-PIT", ylabel="Density")

    grid = np.linspace(0, 1, 201)
    half_width = special.ndtri(0.975) * np.sqrt(grid * (1 - grid) / row_count)
    curve.fill_between(grid, -half_width, half_width, color=style.SHADE, lw=0)
    curve.plot(grid, pit.searchsorted(grid, "right") / row_count - grid, color=colour)
    curve.set(xlabel="LOO-PIT", ylabel="Empirical CDF minus uniform", xlim=(0, 1))
    curve.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def _draw_uniformity(panel: Axes, density: Array, standard_error: float, colour: str) -> None:
    """Draw a histogram on [0, 1] against the uniform density and two standard errors about it."""
    panel.stairs(density, np.linspace(0, 1, len(density) + 1), fill=True, color=colour, alpha=0.8)
    panel.axhspan(1 - 2 * standard_error, 1 + 2 * standard_error, color=style.INK, alpha=0.12, lw=0)
    panel.axhline(1, **UNIFORM_LINE)
    panel.set(xlim=(0, 1), ylim=(0, max(2, 1.05 * density.max())))


@style.apply_style
def plot_prior_sensitivity(fit: Fit, output: str | None = None) -> Figure:
    """Plot how sensitive one output's posterior is to its prior and to its likelihood.

    This is ArviZ's power-scaling diagnostic, ``psense``, of the noise SD and the largest
    coefficients.

    Args:
        fit: A fit by NUTS, Laplace or ADVI.
        output: The output to show; by default that with the smallest effective sample size, or
            else the largest error.

    Returns:
        The figure.
    """
    output = _select_worst_output(fit, output)
    table = compute_prior_sensitivity(fit, output)
    sensitive_names = table.index[table["prior"] > SENSITIVITY_THRESHOLD]
    caption = (
        f"Output {output}: how far each posterior moves when the top-level priors, or the "
        "likelihood, are raised to a power near one. Sensitive to the prior, by the dashed "
        f"threshold: {', '.join(sensitive_names) or 'none'}."
    )
    figure, axes = style.new_figure(height=1.3 + 0.22 * len(table), caption=caption)
    rows = np.arange(len(table))
    axes.plot(table["prior"], rows, "o", color=style.ORANGE, label="Prior")
    axes.plot(table["likelihood"], rows, "s", color=style.MUTED, label="Likelihood")
    axes.axvline(SENSITIVITY_THRESHOLD, **style.REFERENCE_LINE)
    style.set_named_ticks(axes.yaxis, table.index)
    axes.set(xlabel="Sensitivity", ylabel="Variable", xlim=(0, None), ylim=(len(rows) - 0.4, -0.6))
    return style.add_legend(figure, axes)


def compute_prior_sensitivity(fit: Fit, output: str | None = None) -> pd.DataFrame:
    """Return the values that `plot_prior_sensitivity` shows, with a row for each variable."""
    from arviz_stats import psense

    index = fit.outputs.index(_select_worst_output(fit, output))
    require(
        fit.sampled(index).log_priors,
        "fit must have a sampled prior on a finite basis, from NUTS, Laplace or ADVI; this "
        f"{style.format_fit_label(fit.method)} fit has no `log_prior`.",
    )
    tree = create_output_tree(fit, index, len(fit.x))
    first_term = int(fit.basis.constant)
    sizes = abs(fit.posteriors[index].mean)[first_term:]
    terms = [fit.terms[first_term + term] for term in np.argsort(-sizes)[:MAX_SENSITIVITY_TERMS]]
    columns = {}
    for group in ("prior", "likelihood"):
        with _suppress_deprecations():
            result = psense(tree, ["noise_sd", "coefficient"], coords={"term": terms}, group=group)
        columns[group] = [result["noise_sd"].item(), *result["coefficient"].values]
    return pd.DataFrame(columns, pd.Index(["noise SD", *terms], name="variable"))


def _suppress_deprecations() -> AbstractContextManager[None]:
    """Hide the warnings about ArviZ's use of xarray, on which a user cannot act."""
    return warnings.catch_warnings(action="ignore", category=FutureWarning)


def _select_worst_output(fit: Fit, output: str | None) -> str:
    """Return `output`, or the varying one with the smallest ESS, or else the largest error."""
    if output is not None:
        return parse_names(output, fit.outputs)[0]
    scores = fit.relative_error
    if fit.options.is_exact and fit.diagnostics is not None:
        scores = -fit.diagnostics["ess"]
    return fit.outputs[np.argmax(np.where(find_varying_outputs(fit), scores, -np.inf))]
