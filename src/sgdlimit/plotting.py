"""Figures on the user's own axes. Without axes, each function makes a pyplot figure."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from sgdlimit import checks, notebook
from sgdlimit.analysis import drawing
from sgdlimit.analysis.charts import Panel, Series

_AXES = {"time": "time t", "step": "samples ν", "alpha": "samples per dimension ν/d"}


def _listed(axes: Axes | Sequence[Axes], count: int) -> list[Axes]:
    if len(listed := list(np.ravel(np.array(axes, dtype=object)))) != count:
        raise ValueError(
            f"this figure has {count} panels, so it needs {count} axes, not {len(listed)}"
        )
    return listed


def plot(study: xr.DataTree, figure: str, axes: Axes | Sequence[Axes] | None = None) -> list[Axes]:
    """Draw one of a study's figures, by its file's name, on as many `axes` as it has panels."""
    kind, results = notebook.opened(study)
    notebook.require_whole(kind, results)
    with np.errstate(all="ignore"):
        charts = {chart.name: chart for chart in kind.charts(results)}
    chart = charts[checks.choice("figure", figure, charts)]
    if axes is None:
        return drawing.draw(chart, plt.figure(layout="constrained"))
    for ax, panel in zip(listed := _listed(axes, len(chart.panels)), chart.panels, strict=True):
        drawing.draw_panel(ax, panel)
    return listed


def overlay(both: xr.Dataset, *, x: str = "time", log: str = "y", ax: Axes | None = None) -> Axes:
    """Draw the risk in a result of `compare`: SGD's mean and standard deviation, and the ODE.

    `x` is "time" (t), "step" (ν) or "alpha" (ν/d). `log` names the logarithmic axes.
    """
    if "risk_ode" not in both or both.risk.dims != ("seed", "time"):
        raise ValueError("overlay takes a result of compare, with its dimensions seed and time")
    at, risk = both[checks.choice("x", x, _AXES)].values, both.risk.values
    mean, spread = risk.mean(axis=0), risk.std(axis=0, ddof=len(risk) > 1)
    series = [
        Series("SGD", at, mean, "band", 0, mean - spread, mean + spread),
        Series("ODE", at, np.atleast_2d(both.risk_ode).mean(axis=0), "dashed"),
    ]
    ax = ax or plt.figure(layout="constrained").add_subplot()
    drawing.draw_panel(
        ax, Panel(_AXES[x], "risk R", series, checks.choice("log", log, ("", "x", "y", "xy")))
    )
    return ax


def heatmaps(overlaps: xr.Dataset | xr.DataTree, axes: Sequence[Axes] | None = None) -> list[Axes]:
    """Draw Q and M on one colour scale. By default, at the last time of the first seed."""
    if "Q" not in overlaps.data_vars:
        raise ValueError("this holds no Q; for a study's case, give its group 'sgd' or 'ode'")
    matrices = {
        name: overlaps[name].isel(seed=0, time=-1, missing_dims="ignore").to_numpy()
        for name in "QM"
    }
    size = max(np.abs(matrix).max() for matrix in matrices.values())
    listed = _listed(
        plt.figure(figsize=(7, 3), layout="constrained").subplots(1, 2) if axes is None else axes, 2
    )
    for ax, (name, matrix), columns in zip(
        listed, matrices.items(), ("student", "teacher"), strict=True
    ):
        image = ax.imshow(matrix, cmap="RdBu_r", vmin=-size, vmax=size)
        ax.set(title=name, xlabel=columns, ylabel="student")
        ax.locator_params(integer=True)
    listed[1].figure.colorbar(image, ax=listed[1], label="overlap")
    return listed
