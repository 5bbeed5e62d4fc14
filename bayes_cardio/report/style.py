"""The colours, sizes, layouts and labels that all figures share."""

import io
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import cycle
from typing import Any, cast

import matplotlib as mpl
from cycler import cycler
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from bayes_cardio._utils.arrays import Array
from bayes_cardio.report.formatting import format_fit_name

# Okabe and Ito's colours, which are distinguishable under the common forms of colour blindness.
OTHER_COLOURS = ("#D55E00", "#CC79A7", "#56B4E9", "#332288", "#882255", "#999933")
PALETTE = ("#E69F00", "#0072B2", "#009E73", *OTHER_COLOURS)
METHOD_COLOURS = dict(
    zip(("ols", "rvm", "nuts", "auto", "gp", "laplace", "advi", "gp-nuts"), PALETTE, strict=False)
)
BLUE = METHOD_COLOURS["rvm"]  # the main series of a figure that compares no methods
ORANGE = OTHER_COLOURS[0]  # thresholds and flagged points
INK = "#1F2933"  # data and text
MUTED = "#7B8794"  # reference lines
SHADE = "#E9EDF1"  # marked regions

REFERENCE_LINE: dict[str, Any] = {"color": MUTED, "ls": "--", "lw": 1}
MARKERS = "osD^vP"
DASHES = ("-", (0, (5, 3)), (0, (1.3, 2.7)))

WIDTH = 10.0  # inches: at the report's width, labels then match its text
DPI = 140
NOTEBOOK_DPI = 90
MAX_LABEL_LENGTH = 28  # characters
MAX_TICK_CHARACTERS = 120  # of horizontal tick labels across a figure, beyond which they rotate
MAX_PANEL_COLUMNS = 4
MAX_LEGEND_COLUMNS = 6
MIN_LEGEND_MARKER_SIZE = 6  # points; a crowded panel's markers are too small to show their colour
# Margins of `create_panels`, in inches. A layout engine would measure every tick label, and double
# the drawing time.
LEFT_MARGIN = 0.95
RIGHT_MARGIN = 0.2
TOP_MARGIN = 0.7
BOTTOM_MARGIN = 0.65
COLUMN_GAP = 0.62
ROW_GAP = 0.58

RC: dict[Any, Any] = {
    "axes.edgecolor": MUTED,
    "axes.formatter.limits": (-3, 6),
    "axes.labelcolor": INK,
    "axes.labelsize": 10,
    "axes.linewidth": 0.7,
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "figure.labelsize": 10,
    "legend.fontsize": 9.5,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 4.5,
    "text.color": INK,
    "text.parse_math": True,  # or the "$" that `escape_label` escapes would show its backslash
    "text.usetex": False,
    "xtick.color": MUTED,
    "xtick.labelcolor": INK,
    "xtick.labelsize": 8.5,
    "ytick.color": MUTED,
    "ytick.labelcolor": INK,
    "ytick.labelsize": 8.5,
}


type ArtistStyle = dict[str, Any]  # keyword arguments of `Axes.plot`


class _InlineFigure(Figure):
    """A figure that shows itself in a notebook, without pyplot and its global state."""

    def _repr_png_(self) -> bytes:
        return encode_png(self, dpi=NOTEBOOK_DPI)


def encode_png(figure: Figure, dpi: float = DPI) -> bytes:
    """Render `figure` as PNG in one pass; `savefig` would draw it twice."""
    stream = io.BytesIO()
    original = {"dpi": figure.dpi, "facecolor": figure.get_facecolor(), "canvas": figure.canvas}
    try:
        figure.set(dpi=dpi, facecolor="white")
        FigureCanvasAgg(figure).print_png(stream, pil_kwargs={"compress_level": 3})
    finally:
        figure.set(**original)
    return stream.getvalue()


def apply_style[Function: Callable[..., Any]](function: Function) -> Function:
    """Run a plotting function under `RC`, and restore the user's rcParams afterwards."""
    return cast(Function, mpl.rc_context(RC)(function))


def escape_label(text: object) -> str:
    """Escape a user's name against mathtext, and shorten it to `MAX_LABEL_LENGTH`."""
    name = " ".join(str(text).split())
    if len(name) > MAX_LABEL_LENGTH:
        half = MAX_LABEL_LENGTH // 2  # long names tend to differ at their ends
        name = f"{name[: half - 1]}…{name[-half:]}"
    return name.replace("$", r"\$")


def format_panel_title(name: object, prefix: str) -> str:
    """Format `name` as a title. A bare number would look like a tick label, so it gets `prefix`."""
    if str(name).isdecimal():
        return f"{prefix} {name}"
    return escape_label(name)


def format_fit_label(name: object) -> str:
    """Format a fit's name for a legend: "RVM" for "rvm", and any other name as it is."""
    label = escape_label(format_fit_name(name))
    if label.startswith("_"):  # which Matplotlib's `get_legend_handles_labels` would skip
        return f"\N{ZERO WIDTH SPACE}{label}"
    return label


def assign_colours(names: Iterable[object]) -> dict[str, str]:
    """Give each fit its method's colour if it is named after a method, or else an unused one."""
    method_colours = {name: METHOD_COLOURS.get(name) for name in map(str, names)}
    unused = cycle(colour for colour in OTHER_COLOURS if colour not in method_colours.values())
    return {name: colour or next(unused) for name, colour in method_colours.items()}


def get_line_styles(names: Iterable[object]) -> dict[str, ArtistStyle]:
    """Return each fit's line style. Later lines are dashed, since accurate fits overlap."""
    return {
        name: {"color": colour, "label": format_fit_label(name), "ls": dashes, "lw": 1.6}
        for (name, colour), dashes in zip(assign_colours(names).items(), cycle(DASHES))
    }


def get_point_styles(names: Iterable[object]) -> dict[str, ArtistStyle]:
    """Return each fit's marker style, which differs in shape as well as in colour."""
    unconnected = {"mew": 0, "ls": ""}
    return {
        name: {"color": colour, "label": format_fit_label(name), "marker": marker, **unconnected}
        for (name, colour), marker in zip(assign_colours(names).items(), cycle(MARKERS))
    }


def get_observation_style(panel_count: int) -> ArtistStyle:
    """Return the marker style of observations, sized for a figure with `panel_count` panels."""
    size = 4 if panel_count <= 9 else 2
    return {"color": INK, "label": "Observed", "ls": "", "marker": ".", "ms": size, "zorder": 3}


def compute_offsets(names: Collection[str], width: float = 0.5) -> dict[str, float]:
    """Return an offset for each name, which sets their markers side by side around one tick."""
    count = len(names)
    return {name: width * (index - (count - 1) / 2) / count for index, name in enumerate(names)}


@apply_style
def new_figure(
    rows: int = 1,
    columns: int = 1,
    *,
    height: float | None = None,
    width: float = WIDTH,
    caption: str = "",
    **subplots: Any,
) -> tuple[Figure, Any]:
    """Create a figure in the report's style.

    Args:
        rows, columns: The shape of the grid of axes.
        height, width: The size in inches. By default the height follows `rows`.
        caption: The text that a report prints below the figure.
        subplots: Passed to `Figure.subplots`.

    Returns:
        The figure and its axes, as from `pyplot.subplots`.
    """
    figure = _InlineFigure(figsize=(width, height or 0.6 + 2.9 * rows), layout="constrained")
    figure.set_label(caption)
    return figure, figure.subplots(rows, columns, **subplots)


def create_panels(
    titles: Sequence[object],
    xlabel: str,
    ylabel: str,
    caption: str = "",
    title_prefix: str = "Face",
) -> tuple[Figure, list[Axes]]:
    """Create a grid with a panel for each of `titles`, and space for a `legend` above it."""
    column_count = len(titles)
    if column_count >= MAX_PANEL_COLUMNS:
        column_count = min(math.ceil(math.sqrt(len(titles))), MAX_PANEL_COLUMNS)
    row_count = math.ceil(len(titles) / column_count)
    grid_width = WIDTH - LEFT_MARGIN - RIGHT_MARGIN
    panel_width = (grid_width - (column_count - 1) * COLUMN_GAP) / column_count
    panel_height = min(0.68 * panel_width, 2.8 if row_count == 1 else 2.0)
    height = TOP_MARGIN + BOTTOM_MARGIN + row_count * panel_height + (row_count - 1) * ROW_GAP

    figure = _InlineFigure(figsize=(WIDTH, height))
    figure.set_label(caption)
    grid = figure.add_gridspec(
        row_count,
        column_count,
        left=LEFT_MARGIN / WIDTH,
        right=1 - RIGHT_MARGIN / WIDTH,
        top=1 - TOP_MARGIN / height,
        bottom=BOTTOM_MARGIN / height,
        wspace=COLUMN_GAP / panel_width,
        hspace=ROW_GAP / panel_height,
    )
    panels = [figure.add_subplot(grid[index]) for index in range(len(titles))]
    tick_count = 3 if column_count > 2 else 5
    for panel, title in zip(panels, titles, strict=True):
        label = format_panel_title(title, title_prefix)
        font_size = 9 if column_count < MAX_PANEL_COLUMNS or len(label) < 18 else 7
        # On the right, clear of the power of ten that Matplotlib puts above the y axis.
        panel.set_title(label, y=1, pad=4, loc="right", fontsize=font_size)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(tick_count, steps=[1, 2, 3, 5, 10]))
    figure.supxlabel(xlabel, y=0.1 / height)
    figure.supylabel(ylabel, x=0.1 / WIDTH)
    return figure, panels


@apply_style
def legend(figure: Figure, entries: Iterable[Artist]) -> None:
    """Add one legend above the whole of `figure`, from the labelled artists in `entries`."""
    handles = list(entries)
    labels = [str(handle.get_label()) for handle in handles]  # explicit, so that "_x" is shown
    column_count = min(len(handles), MAX_LEGEND_COLUMNS)
    box = figure.legend(handles, labels, loc="outside upper center", ncols=column_count)
    for line in box.get_lines():
        line.set_markersize(max(line.get_markersize(), MIN_LEGEND_MARKER_SIZE))


def add_legend(figure: Figure, *panels: Axes) -> Figure:
    """Add a `legend` of the labelled artists in `panels`, and return `figure`."""
    handles = [handle for panel in panels for handle in panel.get_legend_handles_labels()[0]]
    legend(figure, handles)
    return figure


def set_named_ticks(axis: Any, names: Sequence[object] | Array, max_count: int = 40) -> None:
    """Label positions 0, 1, … of `axis` with `names`, thinned to `max_count` to avoid overlap."""
    positions = range(0, len(names), math.ceil(len(names) / max_count))
    labels = [escape_label(names[index]) for index in positions]
    max_length = max(map(len, labels))
    if axis.axis_name == "x" and len(labels) * (max_length + 1) > MAX_TICK_CHARACTERS:
        axis.set_ticks(positions, labels, rotation=60, ha="right", rotation_mode="anchor")
        axis.figure.set_figheight(axis.figure.get_figheight() + 0.055 * max_length)
    else:
        axis.set_ticks(positions, labels)


def format_log_ticks(axis: Axis) -> None:
    """Label a logarithmic axis 0.1, 0.2, 0.5, … or, over many decades, at powers of ten."""
    low, high = sorted(axis.get_view_interval())
    if high < 5 * low:
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    elif high < 300 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    else:
        axis.set_major_locator(LogLocator(subs=(1,)))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter("{x:g}")
