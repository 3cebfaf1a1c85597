"""Drawing charts in one style, with colours that colour-blind readers can tell apart."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from sgdlimit.analysis.charts import Chart, Panel, Series

# Okabe and Ito's palette. Panels with more colours use viridis, and every colour has its marker.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#777777")
_MARKERS = "os^Dv<>PX"
_LEGEND_LINES = 16
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "legend.fontsize": 7.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
    "text.usetex": False,
}


def _typeset(text: str) -> str:
    return text.replace("γ_eff", r"$\gamma_\mathrm{eff}$")


def _series(ax: Axes, series: Series, colours: int, log: str) -> Any:
    colour: Any = "black"
    if series.colour is not None and colours <= len(_COLOURS):
        colour = _COLOURS[series.colour]
    elif series.colour is not None:
        colour = mpl.colormaps["viridis"](0.9 * series.colour / (colours - 1))
    marker = _MARKERS[(series.colour or 0) % len(_MARKERS)]
    x, y = np.asarray(series.x, float), np.asarray(series.y, float)
    shown = np.isfinite(y) & ((y > 0) | ("y" not in log)) & ((x > 0) | ("x" not in log))
    y = np.where(shown, y, np.nan)
    low, high = (y if v is None else np.where(shown, v, np.nan) for v in (series.low, series.high))
    if "y" in log:
        low = np.maximum(low, y / 10)
    if series.style == "cells":
        return ax.plot(x, y, marker, color=colour, markersize=10)[0]
    if series.style in ("points", "joined"):
        bars = None if series.low is None else np.maximum([y - low, high - y], 0)
        line = marker + "-" * (series.style == "joined")
        return ax.errorbar(x, y, bars, fmt=line, color=colour, markersize=3.5, linewidth=0.9)[0]
    if series.style == "band":
        ax.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
        return ax.plot(x, y, color=colour, linewidth=1.8, alpha=0.7)[0]
    if series.style == "line":
        return ax.plot(x, y, color=colour, linewidth=1.2)[0]
    dashes, darker = "--" if series.style == "dashed" else ":", 0.55 * np.array(to_rgb(colour))
    return ax.plot(x, y, dashes, color=tuple(darker), linewidth=1.1, zorder=3)[0]


def draw_panel(ax: Axes, panel: Panel) -> None:
    colours = 1 + max((s.colour or 0 for s in panel.series), default=0)
    legend: dict[str, Any] = {}
    for series in panel.series:
        artist = _series(ax, series, colours, panel.log)
        if series.listed:
            legend.setdefault(_typeset(series.label), artist)
    if len(legend) > _LEGEND_LINES:
        legend = dict(list(legend.items())[:: -(-len(legend) // _LEGEND_LINES)])
    for style, label in panel.key:
        legend[_typeset(label)] = _series(ax, Series(label, [], [], style), colours, "")
    if np.isfinite(ax.dataLim.get_points()).all():  # Runs that all diverged leave nothing to scale.
        for name in panel.log:
            ax.set(**{f"{name}scale": "log"})
            axis = getattr(ax, f"{name}axis")
            low, high = axis.get_view_interval()
            axis.set_minor_formatter(NullFormatter())
            if high < 100 * low:  # Too few powers of ten to read a scale from.
                axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
                axis.set_major_formatter("{x:g}")
    ax.set(xlabel=_typeset(panel.x), ylabel=_typeset(panel.y), title=_typeset(panel.title))
    ax.grid(linewidth=0.4, alpha=0.4)
    if len(legend) > 1:
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
        ax.legend(legend.values(), legend.keys(), **place)


def draw(chart: Chart, figure: Figure) -> list[Axes]:
    """Fill the figure with the chart's panels, two to a row."""
    columns = min(2, len(chart.panels))
    rows = -(-len(chart.panels) // columns)
    figure.set_size_inches(5.8 if columns == 1 else 10, 3.6 if columns == 1 else 3.1 * rows)
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(len(chart.panels))]
    for ax, panel in zip(axes, chart.panels, strict=True):
        draw_panel(ax, panel)
    return axes


def numbers(chart: Chart) -> pd.DataFrame:
    """Every plotted number, a row for each point."""
    return pd.concat(
        pd.DataFrame(
            {"panel": index, "title": panel.title, "series": series.label}
            | {"x_label": panel.x, "y_label": panel.y}
            | {name: getattr(series, name) for name in ("x", "y", "low", "high")}
        ).astype(dict.fromkeys(("x", "y", "low", "high"), float))
        for index, panel in enumerate(chart.panels)
        for series in panel.series
    )


def save(charts: Iterable[Chart], folder: Path) -> None:
    for chart in charts:
        with mpl.rc_context(_STYLE):
            figure = Figure(layout="constrained")
            draw(chart, figure)
            figure.savefig(folder / f"{chart.name}.pdf", metadata={"CreationDate": None})
            figure.savefig(folder / f"{chart.name}.png", dpi=150)
        numbers(chart).to_csv(folder / f"{chart.name}.csv", index=False)
