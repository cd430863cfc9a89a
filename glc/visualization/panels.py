"""A labeled grid of video frames, sized for the full width of a two-column paper."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from glc.fileio import atomic_write

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PAGE_WIDTH_INCHES = 7.0
MIN_PANEL_WIDTH_INCHES = 0.8
MAX_PANEL_WIDTH_INCHES = 1.7
FONT_POINTS = 7
SMALL_FONT_POINTS = 6
CHARACTER_WIDTH_INCHES = 0.052  # at SMALL_FONT_POINTS
ROW_LABEL_CHARACTERS = 16
RASTER_DPI = 300
GAZE_STYLE: dict[str, Any] = {
    "marker": "o",
    "markersize": 6,
    "markerfacecolor": "none",
    "markeredgecolor": "#00e600",
    "markeredgewidth": 1.1,
}
PREDICTION_STYLE: dict[str, Any] = {
    "marker": "o",
    "markersize": 3,
    "markerfacecolor": "white",
    "markeredgecolor": "black",
    "markeredgewidth": 0.4,
}
STYLE: dict[Any, Any] = {
    "font.size": FONT_POINTS,
    "text.parse_math": False,  # labels are the user's text
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "lines.linestyle": "none",
}


class Panel(NamedTuple):
    """A frame (H, W, 3), a text in its corner, and positions (2,) as x and y in [0, 1]."""

    image: np.ndarray
    text: str
    gaze: np.ndarray
    predicted: np.ndarray | None = None


class PanelGrid(NamedTuple):
    """The contents of a figure.

    Attributes:
        rows: The panels of each row, by its label.
        column_titles: The lines above each column.
        text_description: What the panels' texts are, for the legend.
    """

    rows: dict[str, list[Panel]]
    column_titles: list[tuple[str, str]]
    text_description: str


def save_panel_grid(path: Path, grid: PanelGrid) -> None:
    """Write the figure atomically, in the format given by the suffix of `path`."""
    import matplotlib

    with matplotlib.rc_context(STYLE), atomic_write(path) as temporary_path:
        _draw_figure(grid).savefig(
            temporary_path,
            format=path.suffix[1:].lower(),
            dpi=RASTER_DPI,
            bbox_inches="tight",
            pad_inches=0.02,
        )


def _draw_figure(grid: PanelGrid) -> "Figure":
    """Return a figure that the panels fill. Labels and legend lie outside of its bounds."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    aspects = [panel.image.shape[1] / len(panel.image) for panel in next(iter(grid.rows.values()))]
    label_width = min(max(map(len, grid.rows)), ROW_LABEL_CHARACTERS) * CHARACTER_WIDTH_INCHES
    panel_width = (PAGE_WIDTH_INCHES - 1.2 * label_width) / len(aspects)
    panel_width = min(max(panel_width, MIN_PANEL_WIDTH_INCHES), MAX_PANEL_WIDTH_INCHES)
    panel_height = panel_width / float(np.mean(aspects))
    figure = Figure(figsize=(panel_width * len(aspects), panel_height * len(grid.rows)))
    spacing = {"left": 0, "right": 1, "bottom": 0, "top": 1, "wspace": 0.03, "hspace": 0.03}
    all_axes = figure.subplots(
        len(grid.rows), len(aspects), squeeze=False, width_ratios=aspects, gridspec_kw=spacing
    )
    for row_axes, (label, panels) in zip(all_axes, grid.rows.items(), strict=True):
        for axes, panel in zip(row_axes, panels, strict=True):
            _draw_panel(axes, panel)
        text = textwrap.fill(_replace_invalid(label), ROW_LABEL_CHARACTERS)
        row_axes[0].set_ylabel(text, rotation=0, ha="right", va="center", labelpad=3)
    for axes, aspect, lines in zip(all_axes[0], aspects, grid.column_titles, strict=True):
        length = int(panel_height * aspect / CHARACTER_WIDTH_INCHES) - 2
        title = "\n".join(_shorten(_replace_invalid(line), length) for line in lines)
        axes.set_title(title, fontsize=SMALL_FONT_POINTS, pad=2)
    handles = [
        Line2D([], [], label="Ground-truth gaze", **GAZE_STYLE),
        Line2D([], [], label="Predicted peak", **PREDICTION_STYLE),
        Line2D([], [], label=grid.text_description),
    ]
    figure.legend(
        handles=handles,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=len(handles),
        frameon=False,
        handlelength=1,
        handletextpad=0.4,
        borderaxespad=0.1,
    )
    return figure


def _draw_panel(axes: "Axes", panel: Panel) -> None:
    height, width, _ = panel.image.shape
    axes.imshow(panel.image, extent=(0, 1, 1, 0), aspect=height / width, interpolation="none")
    axes.set(xticks=[], yticks=[], frame_on=False, autoscale_on=False)
    points = [panel.gaze]
    axes.plot(*panel.gaze, clip_on=False, zorder=4, **GAZE_STYLE)
    if panel.predicted is not None:
        points.append(panel.predicted)
        axes.plot(*panel.predicted, clip_on=False, zorder=4, **PREDICTION_STYLE)
    is_corner_free = all(x > 0.4 or y > 0.35 for x, y in points)
    axes.text(
        0.03 if is_corner_free else 0.97,
        0.05,
        panel.text,
        color="white",
        fontsize=SMALL_FONT_POINTS,
        ha="left" if is_corner_free else "right",
        va="top",
        bbox={"facecolor": "black", "alpha": 0.6, "linewidth": 0, "pad": 1},
    )


def _replace_invalid(text: str) -> str:
    return text.encode(errors="replace").decode()  # file names need not be UTF-8


def _shorten(text: str, length: int) -> str:
    """Remove the middle of a text that is longer than `length`."""
    half = (length - 1) // 2
    return text if len(text) <= length else f"{text[:half]}…{text[-half:]}"
