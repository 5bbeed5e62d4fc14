"""Figures of a condensed vessel."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from bayes_cardio.errors import require
from bayes_cardio.flow.vessel.model import Vessel
from bayes_cardio.report import style
from bayes_cardio.report.plots import select_outputs
from bayes_cardio.report.style import BLUE

QUANTITY_LABELS = {"flow": "Flow, positive outward", "pressure": "Pressure"}


@style.apply_style
def waveforms(
    result: xr.Dataset, quantity: str = "flow", reference: xr.Dataset | None = None
) -> Figure:
    """Plot one cycle of flow or pressure at each face, with its credible interval.

    Args:
        result: A result of `Vessel.simulate`.
        quantity: "flow" or "pressure".
        reference: Another solver's cycle to draw on top, laid out as `flow.read` returns it.

    Returns:
        The figure, with up to 20 faces: those where the quantity varies most.
    """
    require(
        quantity in QUANTITY_LABELS, f'quantity must be "flow" or "pressure"; got {quantity!r}.'
    )
    sds = result[quantity].dropna("face").rename(face="output").std("step")
    faces, suffix = select_outputs(sds, None, f"variation in {quantity}")
    caption = "One periodic cycle. An interval that is narrower than the line is hidden by it."
    figure, panels = style.create_panels(faces, "Time", QUANTITY_LABELS[quantity], caption + suffix)
    time = result["time"]
    for panel, face in zip(panels, faces, strict=True):
        cycle = result.sel(face=face)
        panel.plot(time, cycle[quantity], c=BLUE, label="vessel")
        if f"{quantity}_lower" in cycle:
            bounds = cycle[f"{quantity}_lower"], cycle[f"{quantity}_upper"]
            label = f"{result.attrs['prob']:.0%} interval"
            panel.fill_between(time, *bounds, color=BLUE, alpha=0.25, lw=0, label=label)
        if reference is not None:
            reference_time = reference.coords.get("time", time)
            values = reference[quantity].sel(face=face)
            panel.plot(reference_time, values, "--", color=style.INK, lw=1, label="reference")
    return style.add_legend(figure, panels[0])


@style.apply_style
def validation(vessel: Vessel) -> Figure:
    """Plot the pressure drop to each outlet against its cross-validated prediction.

    Args:
        vessel: A result of `flow.condense`.

    Returns:
        The figure, with up to 20 outlets: those with the largest error.
    """
    scores = vessel.validation
    outlets, suffix = select_outputs(scores["rmse"].rename(outlet="output"), None)
    origin = "inlet" if vessel.runs.has_inlet_pressure else "outlets' mean"
    caption = f"Each prediction is by a vessel refitted with {scores.held_out} held out.{suffix}"
    figure, panels = style.create_panels(
        outlets, "Step, with the runs concatenated", f"Pressure drop from the {origin}", caption
    )
    for panel, outlet in zip(panels, outlets, strict=True):
        drops = scores.sel(outlet=outlet)
        panel.plot(drops["observed"], color=style.INK, lw=1, label="runs")
        panel.plot(drops["predicted"], "--", color=BLUE, lw=1, label="held out")
    return style.add_legend(figure, panels[0])


@style.apply_style
def tree(vessel: Vessel) -> Figure:
    """Plot the inferred tree of branches, with each junction's bootstrap support.

    Args:
        vessel: A result of `flow.condense`.

    Returns:
        The figure.
    """
    branches = vessel.branches
    feeds = branches["feeds"].values  # (branch, outlet)
    outlet_count = feeds.shape[1]
    sizes = feeds.sum(axis=1)
    is_superset = (feeds[:, None] >= feeds[None]).all(axis=-1)
    is_ancestor = is_superset & (sizes[:, None] > sizes[None])  # (ancestor, descendant)
    depths = is_ancestor.sum(axis=0)
    # Sorting by the branches on the path from the inlet keeps each subtree's outlets together.
    outlet_order = np.lexsort(feeds[np.argsort(sizes, kind="stable")])
    positions = feeds @ np.argsort(outlet_order) / sizes
    caption = (
        "Lengths are not to scale. Percentages are the fraction of bootstrap refits that have the "
        "junction. The credible intervals include this uncertainty in the tree."
    )
    figure, axes = style.new_figure(height=1.2 + 0.28 * outlet_count, caption=caption)
    for branch, (depth, position) in enumerate(zip(depths, positions, strict=True)):
        ancestors = np.flatnonzero(is_ancestor[:, branch])
        parent_position = (outlet_count - 1) / 2
        if ancestors.size:
            parent_position = positions[ancestors[sizes[ancestors].argmin()]]
        end = depths.max() + 1 if sizes[branch] == 1 else depth + 1
        axes.plot([depth, depth, end], [parent_position, position, position], color=BLUE)
        if 1 < sizes[branch] < outlet_count:
            axes.annotate(
                f"{branches['support'].values[branch]:.0%}",
                (depth + 0.5, position),
                xytext=(0, 3),
                textcoords="offset points",
                ha="center",
                fontsize=8,
            )
    axes.yaxis.tick_right()
    style.set_named_ticks(axes.yaxis, branches["outlet"].values[outlet_order], outlet_count)
    axes.set(xticks=[], xlim=(-0.05, depths.max() + 1), ylim=(outlet_count - 0.5, -0.5))
    axes.set_ylabel(style.escape_label(vessel.inlet))
    axes.spines[:].set_visible(False)
    return figure
