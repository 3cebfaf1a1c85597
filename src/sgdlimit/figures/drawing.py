"""Drawing charts in one style, with colours that colour-blind readers can tell apart."""

import math
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import LogLocator, NullFormatter

from sgdlimit.figures.charts import Chart, Panel, Series
from sgdlimit.figures.typesetting import mathtext
from sgdlimit.storage import files

# Okabe and Ito's palette. Panels with more colours use viridis, and every colour has its marker.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#777777")
_MARKERS = "os^Dv<>PX"
_DPI = 150
_LEGEND_LINES = 16
_LEGEND_SHARE = 0.6  # Of the axes' width and height, if it is inside them.
_SMALL_TYPE = 5  # Points.
_TITLE_CHARACTERS = 56
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "legend.fontsize": 7.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
    "text.usetex": False,
}


def nth_colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _number(series: Series) -> int:
    return series.colour if isinstance(series.colour, int) else 0


def _colour(series: Series, colours: int) -> Any:
    if not isinstance(series.colour, int):
        return series.colour or "black"
    if colours <= len(_COLOURS):
        return _COLOURS[series.colour]
    return mpl.colormaps["viridis"](0.9 * series.colour / (colours - 1))


def _series(ax: Axes, series: Series, colours: int, log: str) -> Any:
    """Draw it, and return its line."""
    colour = _colour(series, colours)
    marker = _MARKERS[_number(series) % len(_MARKERS)]
    x = np.asarray(series.x, float)
    y = np.asarray(series.y, float)
    if series.style == "marks":
        top: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
        return ax.plot(x, np.ones(len(x)), "x", color=colour, markersize=4, **top)[0]
    shown = np.isfinite(y)
    if "x" in log:
        shown &= x > 0
    if "y" in log:
        shown &= y > 0
    y = np.where(shown, y, np.nan)
    low = y if series.low is None else np.where(shown, series.low, np.nan)
    high = y if series.high is None else np.where(shown, series.high, np.nan)
    if "y" in log:  # Such an axis has no place for 0.
        low = np.where(low > 0, low, y / 10)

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
        line.sticky_edges.x[:], line.sticky_edges.y[:] = (x.min(), x.max()), (y.min(), y.max())
    elif series.style == "band":
        # Where its upper edge has diverged, it reaches as high as it has anywhere else.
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
    low, high = axis.get_view_interval()
    axis.set_minor_formatter(NullFormatter())
    if high < 100 * low:  # Too few powers of ten to read a scale from.
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")


def _legend_inside(ax: Axes, lines: dict[str, Any]) -> None:
    """Smaller type, and then fewer lines, until it fits with room to spare."""
    size = FontProperties(size=mpl.rcParams["legend.fontsize"]).get_size_in_points()
    room = ax.get_window_extent()
    while True:
        legend = ax.legend(lines.values(), lines.keys(), loc="best", fontsize=size)
        legend.set_in_layout(False)
        box = legend.get_window_extent()
        is_too_tall = box.height > _LEGEND_SHARE * room.height
        if not is_too_tall and box.width <= _LEGEND_SHARE * room.width:
            return
        if is_too_tall and size <= _SMALL_TYPE and len(lines) > 2:
            lines = dict(list(lines.items())[::2])
        elif size > 1:
            size *= 0.85
        else:
            return


def draw_panel(ax: Axes, panel: Panel, legend_inside: bool = False) -> None:
    """The legend is to the right of the axes, unless those are the user's. It goes on from any that
    they have."""
    colours = 1 + max(map(_number, panel.series), default=0)
    legend: dict[str, Any] = dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True))
    for series in panel.series:
        artist = _series(ax, series, colours, panel.log)
        if series.listed and (label := mathtext(series.label)) not in legend:
            legend[label] = artist
            artist.set_label(label)
    if len(legend) > _LEGEND_LINES:
        every = math.ceil(len(legend) / _LEGEND_LINES)
        legend = dict(list(legend.items())[::every])
    for style, label in panel.key:
        legend[mathtext(label)] = _series(ax, Series(label, [], [], style), colours, "")
    if np.isfinite(ax.dataLim.get_points()).all():  # Runs that all diverged leave nothing to scale.
        if "x" in panel.log:
            ax.set_xscale("log")
            _label_logarithmic(ax.xaxis)
        if "y" in panel.log:
            ax.set_yscale("log")
            _label_logarithmic(ax.yaxis)
    title = mathtext(textwrap.fill(panel.title, _TITLE_CHARACTERS))
    ax.set(xlabel=mathtext(panel.x), ylabel=mathtext(panel.y), title=title)
    ax.grid(linewidth=0.4, alpha=0.4)
    if len(legend) > 1 and legend_inside:
        _legend_inside(ax, legend)
    elif len(legend) > 1:
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
        ax.legend(legend.values(), legend.keys(), **place)


def draw(chart: Chart, figure: Figure) -> list[Axes]:
    """Fill the figure with the chart's panels, two to a row."""
    columns = min(2, len(chart.panels))
    rows = math.ceil(len(chart.panels) / columns)
    figure.set_size_inches((5.8, 3.6) if columns == 1 else (10, 3.1 * rows))
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(len(chart.panels))]
    for ax, panel in zip(axes, chart.panels, strict=True):
        draw_panel(ax, panel)
    return axes


def numbers(chart: Chart) -> list[dict[str, object]]:
    """Every plotted number, a row for each point."""
    rows = []
    for index, panel in enumerate(chart.panels):
        for series in panel.series:
            place = {"panel": index, "title": panel.title, "series": series.label}
            labels = {"x_label": panel.x, "y_label": panel.y}
            values = (np.asarray(x, float) for x in (series.x, series.y, series.low, series.high))
            for x, y, low, high in np.transpose(np.broadcast_arrays(*values)).tolist():
                rows.append(place | labels | {"x": x, "y": y, "low": low, "high": high})
    return rows


def _pixels(ax: Axes, figure: Figure) -> list[int]:
    """The left, top, right and bottom of a panel with its labels and legend, in the PNG."""
    box = (ax.get_tightbbox() or ax.bbox).transformed(figure.dpi_scale_trans.inverted())
    width, height = figure.get_size_inches()
    left, bottom, right, top = np.clip(box.padded(0.02).extents, 0, [width, height] * 2)
    return [round(_DPI * inches) for inches in (left, height - top, right, height - bottom)]


def save(charts: Iterable[Chart], folder: Path) -> dict[str, list[list[int]]]:
    """Returns where each chart's panels lie in its PNG."""
    panels = {}
    for chart in charts:
        with mpl.rc_context(_STYLE):
            figure = Figure(layout="constrained", dpi=_DPI)
            axes = draw(chart, figure)
            # Laid out once. Each file would otherwise do that again, and draw twice.
            ConstrainedLayoutEngine().execute(figure)
            figure.set_layout_engine(None)
            figure.savefig(folder / f"{chart.name}.pdf", metadata={"CreationDate": None})
            figure.savefig(folder / f"{chart.name}.png", dpi=_DPI)
            panels[chart.name] = [_pixels(ax, figure) for ax in axes]
        files.write_csv(numbers(chart), folder / f"{chart.name}.csv")
    return panels
