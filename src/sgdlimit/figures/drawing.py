"""Draw the charts of `charts.py` with Matplotlib, all in one style.

The colours are ones that colour-blind readers can tell apart. The workflow calls `save`, which
writes each chart as a PDF, a PNG and a CSV of its numbers. The plotting functions of the Python API
call `draw` and `draw_panel` on a figure or on axes that may be the user's.
"""

import math
import textwrap
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import LogLocator, NullFormatter

from sgdlimit.figures import fonttools_internals
from sgdlimit.figures.charts import Chart, Panel, Series
from sgdlimit.figures.typesetting import mathtext
from sgdlimit.storage import files

# Okabe and Ito's palette. Panels with more colours use viridis. The markers go round in turn.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#777777")
_MARKERS = "os^Dv<>PX"
_DPI = 150
_MAX_LEGEND_LINES = 16
_MAX_LEGEND_SHARE = 0.6  # The share of the axes' width and height that a legend inside may take.
_SMALL_FONT_SIZE = 5  # In points. A legend that is too tall at this size loses lines.
_TITLE_WIDTH = 56  # The characters in a line of a title.
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "legend.fontsize": 7.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # TrueType, in place of Matplotlib's Type 3 fonts.
    "text.usetex": False,
}


def nth_colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _colour_number(series: Series) -> int:
    return series.colour if isinstance(series.colour, int) else 0


def _colour(series: Series, colour_count: int) -> Any:
    """Return the series' colour for Matplotlib, in a panel with so many numbered colours."""
    if not isinstance(series.colour, int):
        return series.colour or "black"
    if colour_count <= len(_COLOURS):
        return _COLOURS[series.colour]
    # The last tenth of viridis is a yellow that is too pale on white.
    return mpl.colormaps["viridis"](0.9 * series.colour / (colour_count - 1))


def _draw_series(ax: Axes, series: Series, colour_count: int, log: str) -> Any:
    """Draw the series in its style, and return the artist that stands for it in a legend. Points
    that are not finite, or have no place on a logarithmic axis, are left out."""
    colour = _colour(series, colour_count)
    marker = _MARKERS[_colour_number(series) % len(_MARKERS)]
    x = np.asarray(series.x, float)
    y = np.asarray(series.y, float)
    if series.style == "marks":
        along_the_top: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
        return ax.plot(x, np.ones(len(x)), "x", color=colour, markersize=4, **along_the_top)[0]
    shown = np.isfinite(y)
    if "x" in log:
        shown &= x > 0
    if "y" in log:
        shown &= y > 0
    y = np.where(shown, y, np.nan)
    low = y if series.low is None else np.where(shown, series.low, np.nan)
    high = y if series.high is None else np.where(shown, series.high, np.nan)
    if "y" in log:  # Such an axis has no place for 0, so that edge goes a decade below y.
        low = np.where(low <= 0, y / 10, low)

    if series.style in ("points", "joined"):
        bars = None if series.low is None else np.maximum([y - low, high - y], 0)
        form = f"{marker}-" if series.style == "joined" else marker
        line, *_ = ax.errorbar(x, y, bars, fmt=form, color=colour, markersize=3.5, linewidth=0.9)
        if marker == "s":  # Open, so that the first series shows through where the two agree.
            line.set(markerfacecolor="none", markersize=6)
    elif series.style == "cells":
        (line,) = ax.plot(x, y, marker, color=colour, markersize=10)
    elif series.style == "region":
        (line,) = ax.fill(x, y, color=colour, alpha=0.15, linewidth=0, zorder=0)
        # Sticky edges keep Matplotlib from adding a margin around the region.
        line.sticky_edges.x[:], line.sticky_edges.y[:] = (x.min(), x.max()), (y.min(), y.max())
    elif series.style == "band":
        # Where its upper edge has diverged, it reaches as high as anywhere else, and at least 0.
        finite = np.append(high[np.isfinite(high)], y[shown])
        high = np.where(np.isposinf(high), finite.max(initial=0), high)
        ax.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
        (line,) = ax.plot(x, y, color=colour, linewidth=1.8, alpha=0.7)
    elif series.style == "run":
        (line,) = ax.plot(x, y, color=colour, linewidth=0.5, alpha=0.6)
    elif series.style == "line":
        (line,) = ax.plot(x, y, color=colour, linewidth=1.2)
    else:
        dashes = "--" if series.style == "dashed" else ":"
        darker = tuple(0.55 * np.array(to_rgb(colour)))
        curves = np.transpose([low, high]) if series.style == "spread" else y
        line, *_ = ax.plot(x, curves, dashes, color=darker, linewidth=1.1, zorder=3)
        if shown.sum() == 1:  # One point makes no line.
            line.set(marker="_", markersize=20)
    return line


def _label_logarithmic(axis: Axis) -> None:
    """Label a logarithmic axis at powers of ten, and also between those if it is short."""
    low, high = axis.get_view_interval()
    axis.set_minor_formatter(NullFormatter())
    if high < 100 * low:  # Too few powers of ten to read a scale from.
        # Side by side, labels such as 50000 and 100000 would touch on all but the shortest axes.
        has_long_labels = low < 1e-2 or high > 1e4
        is_crowded = isinstance(axis, XAxis) and has_long_labels and high > 10 * low
        axis.set_major_locator(LogLocator(subs=(1, 3) if is_crowded else (1, 2, 5)))
        axis.set_major_formatter("{x:g}")


def _fit_legend_inside(ax: Axes, lines: dict[str, Any]) -> None:
    """Put a legend inside the axes, with smaller type and fewer lines until it fits, or until its
    type is only one point high."""
    size = FontProperties(size=mpl.rcParams["legend.fontsize"]).get_size_in_points()
    axes_box = ax.get_window_extent()
    while True:
        legend = ax.legend(lines.values(), lines.keys(), loc="best", fontsize=size)
        legend.set_in_layout(False)
        box = legend.get_window_extent()
        is_too_tall = box.height > _MAX_LEGEND_SHARE * axes_box.height
        if not is_too_tall and box.width <= _MAX_LEGEND_SHARE * axes_box.width:
            return
        if is_too_tall and size <= _SMALL_FONT_SIZE and len(lines) > 2:
            lines = dict(list(lines.items())[::2])
        elif size > 1:
            size *= 0.85
        else:
            return


def draw_panel(ax: Axes, panel: Panel, legend_inside: bool = False) -> None:
    """Draw the panel on these axes. Its legend joins any that they already have, is thinned if it
    is long, and stands to their right unless `legend_inside`."""
    colour_count = 1 + max(map(_colour_number, panel.series), default=0)
    artists, labels = ax.get_legend_handles_labels()
    legend: dict[str, Any] = dict(zip(labels, artists, strict=True))
    for series in panel.series:
        artist = _draw_series(ax, series, colour_count, panel.log)
        if series.listed and (label := mathtext(series.label)) not in legend:
            legend[label] = artist
            artist.set_label(label)
    if len(legend) > _MAX_LEGEND_LINES:
        stride = math.ceil(len(legend) / _MAX_LEGEND_LINES)
        legend = dict(list(legend.items())[::stride])
    for style, label in panel.key:
        legend[mathtext(label)] = _draw_series(ax, Series(label, [], [], style), colour_count, "")
    if np.isfinite(ax.dataLim.get_points()).all():  # Runs that all diverged leave nothing to scale.
        if "x" in panel.log:
            ax.set_xscale("log")
            _label_logarithmic(ax.xaxis)
        if "y" in panel.log:
            ax.set_yscale("log")
            _label_logarithmic(ax.yaxis)
    title = mathtext(textwrap.fill(panel.title, _TITLE_WIDTH))
    ax.set(xlabel=mathtext(panel.x), ylabel=mathtext(panel.y), title=title)
    ax.grid(linewidth=0.4, alpha=0.4)
    if len(legend) > 1 and legend_inside:
        _fit_legend_inside(ax, legend)
    elif len(legend) > 1:
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
        ax.legend(legend.values(), legend.keys(), **place)


def _without_legend(panel: Panel) -> Panel:
    """Return the panel with nothing in its legend but its counts of runs that diverged."""
    series = [replace(curve, listed=curve.style == "marks") for curve in panel.series]
    return replace(panel, series=series, key=())


def draw(chart: Chart, figure: Figure) -> list[Axes]:
    """Fill the figure with the chart's panels, and return their axes. A row has two panels, or
    three if they are alike and fill it. Alike panels have a legend only at the end of a row."""
    count = len(chart.panels)
    columns = 3 if chart.has_alike_panels and count % 3 == 0 else min(2, count)
    rows = math.ceil(count / columns)
    figure.set_size_inches((5.8, 3.6) if columns == 1 else (10, 3.1 * rows))
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for number, (ax, panel) in enumerate(zip(axes, chart.panels, strict=True), start=1):
        ends_a_row = number % columns == 0 or number == count
        draw_panel(
            ax, _without_legend(panel) if chart.has_alike_panels and not ends_a_row else panel
        )
    if chart.has_alike_panels:
        limits = [ax.get_ylim() for ax in axes]
        for ax in axes:
            ax.set_ylim(np.min(limits), np.max(limits))
    return axes


def _plotted_numbers(chart: Chart) -> list[dict[str, object]]:
    """Return every plotted number, as a row of a table for each point."""
    rows = []
    for index, panel in enumerate(chart.panels):
        for series in panel.series:
            place = {"panel": index, "title": panel.title, "series": series.label}
            labels = {"x_label": panel.x, "y_label": panel.y}
            values = (
                np.asarray(column, float)
                for column in (series.x, series.y, series.low, series.high)
            )
            for x, y, low, high in np.transpose(np.broadcast_arrays(*values)).tolist():
                rows.append(place | labels | {"x": x, "y": y, "low": low, "high": high})
    return rows


def _pixel_box(ax: Axes, figure: Figure) -> list[int]:
    """Return the left, top, right and bottom pixels of a panel in the PNG, with its labels and
    legend."""
    box = (ax.get_tightbbox() or ax.bbox).transformed(figure.dpi_scale_trans.inverted())
    width, height = figure.get_size_inches()
    left, bottom, right, top = np.clip(box.padded(0.02).extents, 0, [width, height] * 2)
    return [round(_DPI * inches) for inches in (left, height - top, right, height - bottom)]


def save(charts: Iterable[Chart], folder: Path) -> dict[str, list[list[int]]]:
    """Write each chart's PDF, PNG and CSV into the folder. Return the pixel boxes of each chart's
    panels, by its name, for the report to cut them out."""
    boxes = {}
    for chart in charts:
        with mpl.rc_context(_STYLE), fonttools_internals.without_layout_tables():
            figure = Figure(layout="constrained", dpi=_DPI)
            FigureCanvasAgg(figure)  # With one canvas for all steps, each text is measured once.
            axes = draw(chart, figure)
            # Laid out once. Each file would otherwise do that again, and draw twice.
            ConstrainedLayoutEngine().execute(figure)
            figure.set_layout_engine(None)
            figure.savefig(folder / f"{chart.name}.pdf", metadata={"CreationDate": None})
            figure.savefig(folder / f"{chart.name}.png", dpi=_DPI)
            boxes[chart.name] = [_pixel_box(ax, figure) for ax in axes]
        files.write_csv(_plotted_numbers(chart), folder / f"{chart.name}.csv")
    return boxes
