"""Figures of a run's pressures and flows, and of the study that was fitted to them."""

from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure

from bayes_cardio._utils.arrays import Array
from bayes_cardio.flow.reading import is_prescribed
from bayes_cardio.flow.studies import Study
from bayes_cardio.report import style
from bayes_cardio.report.plots import Names, select_outputs

TRANSIENT_SPAN: style.ArtistStyle = {"color": style.SHADE, "label": "Start-up transient, excluded"}
HELD_OUT_SPAN: style.ArtistStyle = {"color": "#FBEAEA", "label": "Held out"}
TRANSIENT_COLOUR = "#C3CBD4"
MAX_LEGEND_FACES = len(style.OTHER_COLOURS)  # more faces get a colour bar


@style.apply_style
def plot_histories(source: Study | xr.Dataset) -> Figure:
    """Plot pressure and flow over time at every face.

    Args:
        source: A result of `flow.read` or `flow.study`. For a study, the start-up transient and
            the held-out steps are shaded.

    Returns:
        The figure.
    """
    run = source.run if isinstance(source, Study) else source
    faces = run["face"].values
    has_time = "time" in run.coords
    time = run["time"].values if has_time else np.arange(run.sizes["step"])
    caption = "One line for each face, in the files' units. Flow is positive outward."
    if is_prescribed(run).any():
        caption += " A face with a prescribed flow has no pressure."
    groups = _group_histories(run)
    figure, panels = style.new_figure(
        len(groups), height=1 + 1.7 * len(groups), sharex=True, caption=caption
    )
    has_colour_bar = len(faces) > MAX_LEGEND_FACES
    colours: Any = style.OTHER_COLOURS
    line_width = 1.2
    if has_colour_bar:
        colours = mpl.colormaps["viridis"](np.linspace(0, 0.9, len(faces)))
        line_width = 0.7

    lines = {}
    for panel, (ylabel, (values, is_member)) in zip(panels, groups.items(), strict=True):
        for index in np.flatnonzero(is_member):
            label = style.escape_label(faces[index])
            (lines[index],) = panel.plot(
                time, values[:, index], color=colours[index], lw=line_width, label=label
            )
        panel.set(ylabel=ylabel, xmargin=0)

    handles: list[Artist] = []
    if has_colour_bar:
        scale = ScalarMappable(Normalize(-0.5, len(faces) - 0.5), ListedColormap(colours))
        colour_bar = figure.colorbar(scale, ax=panels, label="Face", aspect=40, pad=0.015)
        style.set_named_ticks(colour_bar.ax.yaxis, faces, max_count=25)
    else:
        handles.extend(lines[index] for index in sorted(lines))
    if isinstance(source, Study):
        _mark_unfitted_steps(panels, source, time)
        handles.extend(panels[0].patches)
    if handles:
        style.legend(figure, handles)
    panels[-1].set_xlabel("Time" if has_time else "Step")
    figure.align_ylabels()
    return figure


def _group_histories(run: xr.Dataset) -> dict[str, tuple[Array, Array]]:
    """Return each panel's values, (step, face), and a mask of its faces, by the panel's label."""
    flow = run["flow"].values
    # Inlets get their own panel: on a shared axis their flow would dwarf the outlets'.
    is_inlet = flow.mean(axis=0) < 0
    groups = {
        "Pressure": (run["pressure"].values, ~is_prescribed(run)),
        "Flow at outlets": (flow, ~is_inlet),
        "Flow at inlets": (flow, is_inlet),
    }
    return {label: (values, mask) for label, (values, mask) in groups.items() if mask.any()}


def _mark_unfitted_steps(panels: Sequence[Axes], study: Study, time: Array) -> None:
    for panel in panels:
        if study.transient:
            panel.axvspan(time[0], time[study.transient], lw=0, **TRANSIENT_SPAN)
        if study.test[0] > study.train[-1]:  # other splits have no single span to shade
            panel.axvspan(time[study.test[0]], time[study.test[-1]], lw=0, **HELD_OUT_SPAN)


@style.apply_style
def plot_loops(source: Study | xr.Dataset, faces: Names = None) -> Figure:
    """Plot flow against pressure at each face.

    Args:
        source: A result of `flow.read` or `flow.study`.
        faces: The faces to show; by default up to 20, those whose flow varies most.

    Returns:
        The figure, with a panel for each face.
    """
    run = source.run if isinstance(source, Study) else source
    transient = source.transient if isinstance(source, Study) else 0
    pressures = _tabulate_by_face(run["pressure"])
    flows = _tabulate_by_face(run["flow"])
    flow_sds = xr.DataArray(flows.std()[~is_prescribed(run)], dims="output")
    names, suffix = select_outputs(flow_sds, faces, "flow")
    caption = "A loop encloses an area where flow depends on more than the face's present pressure."
    figure, panels = style.create_panels(names, "Pressure", "Flow", caption + suffix)
    for panel, face in zip(panels, names, strict=True):
        loop = np.array([pressures[face], flows[face]])
        start_up = loop[:, : transient + 1]
        panel.plot(*start_up, color=TRANSIENT_COLOUR, lw=0.8, label="Start-up transient")
        panel.plot(*loop[:, transient:], color=style.INK, lw=0.9, label="After the transient")
    if transient:
        style.add_legend(figure, panels[0])
    return figure


@style.apply_style
def plot_reconstructed_loops(study: Study, faces: Names = None) -> Figure:
    """Plot each fit's flow against pressure over the last cycle, with the observed steps.

    Args:
        study: A result of `flow.study`.
        faces: The faces to show; by default up to 20, those with the largest error.

    Returns:
        The figure, with a panel for each face.
    """
    names, suffix = select_outputs(study.comparison["rmse"].max("fit"), faces)
    steps = np.arange(study.transient, len(study.x))
    if study.period:
        steps = steps[-study.period :]
    held_out_steps = np.setdiff1d(steps, study.train)
    training_steps = np.intersect1d(steps, study.train)
    pressures = _tabulate_by_face(study.run["pressure"])
    flows = {name: fit.predict(study.x.iloc[steps])["estimate"] for name, fit in study.fits.items()}
    held_out_markers: style.ArtistStyle = style.get_observation_style(len(names)) | {
        "label": "Held out"
    }
    training_markers: style.ArtistStyle = held_out_markers | {
        "label": "Fitted",
        "color": style.MUTED,
    }
    caption = "Lines are the fits over the last cycle, and dots the observed steps."
    figure, panels = style.create_panels(names, "Pressure", "Flow", caption + suffix)
    for panel, face in zip(panels, names, strict=True):
        loop = np.array([pressures[face], study.y[face]])
        if held_out_steps.size:
            panel.plot(*loop[:, held_out_steps], **held_out_markers)
        if training_steps.size:
            panel.plot(*loop[:, training_steps], **training_markers)
        for name, line_style in style.get_line_styles(flows).items():
            panel.plot(loop[0, steps], flows[name].sel(output=face), **line_style)
    return style.add_legend(figure, panels[0])


def _tabulate_by_face(quantity: xr.DataArray) -> pd.DataFrame:
    return pd.DataFrame(quantity.values, columns=quantity["face"].values.astype(str))
