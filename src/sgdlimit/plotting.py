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
    listed = [
        ax for row in checks.listed("axes", axes, 1000) for ax in checks.listed("axes", row, 1000)
    ]
    if len(listed) != count:
        raise ValueError(
            f"this figure has {count} panels, so it needs {count} axes, not {len(listed)}"
        )
    return [checks.instance("each of axes", ax, Axes, "Matplotlib's Axes") for ax in listed]


def plot(
    study: notebook.AnyStudy, figure: str, axes: Axes | Sequence[Axes] | None = None
) -> list[Axes]:
    """Draw one of a study's figures, by its file's name, on as many `axes` as it has panels."""
    kind, results = notebook.opened(notebook.tree(study))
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
    checks.instance("both", both, xr.Dataset, "a result of compare")
    x, log = checks.choice("x", x, _AXES), checks.choice("log", log, ("", "x", "y", "xy"))
    if not {"risk", "risk_ode", x} <= set(both.variables) or both.risk.dims != ("seed", "time"):
        raise ValueError("overlay takes a result of compare, with its dimensions seed and time")
    at, risk = both[x].values, both.risk.values
    mean, spread = risk.mean(axis=0), risk.std(axis=0, ddof=len(risk) > 1)
    series = [
        Series("SGD", at, mean, "band", 0, mean - spread, mean + spread),
        Series("ODE", at, np.atleast_2d(both.risk_ode).mean(axis=0), "dashed"),
    ]
    if ax is None:
        ax = plt.figure(layout="constrained").add_subplot()
    checks.instance("ax", ax, Axes, "Matplotlib's Axes")
    drawing.draw_panel(ax, Panel(_AXES[x], "risk R", series, log))
    return ax


def heatmaps(overlaps: xr.Dataset | xr.DataTree, axes: Sequence[Axes] | None = None) -> list[Axes]:
    """Draw Q and M on one colour scale. By default, at the last time of the first seed."""
    if not isinstance(overlaps, xr.Dataset | xr.DataTree):
        raise ValueError(f"overlaps must be a Dataset with Q and M, not {checks.shown(overlaps)}")
    if not {"Q", "M"} <= set(overlaps.data_vars):
        raise ValueError("this holds no Q and M; for a study's case, give its group 'sgd' or 'ode'")
    matrices = {
        name: overlaps[name].isel(seed=0, time=-1, missing_dims="ignore").to_numpy()
        for name in "QM"
    }
    if any(matrix.ndim != 2 for matrix in matrices.values()):
        raise ValueError("Q and M must keep their dimensions student, student2 and teacher")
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
