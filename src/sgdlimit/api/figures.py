"""Figures on the user's own axes. Without axes, each function makes a pyplot figure."""

from collections.abc import Sequence
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.api import studies
from sgdlimit.figures import drawing
from sgdlimit.figures.charts import Panel, Series, band, showing

_MOST_AXES = 1000
_MOST_CURVES = 1000
_AXES = {"time": "time t", "step": "steps ν", "alpha": "samples per dimension α"}


def _listed(axes: Axes | Sequence[Axes], count: int) -> list[Axes]:
    rows = checks.listed("axes", axes, _MOST_AXES)
    listed = [ax for row in rows for ax in checks.listed("axes", row, _MOST_AXES)]
    if len(listed) != count:
        raise ValueError(
            f"this figure has {count} panels, so it needs {count} axes, not {len(listed)}"
        )
    return [checks.instance("each of axes", ax, Axes, "Matplotlib's Axes") for ax in listed]


def _showing(panel: Panel, runs: object, quantiles: ArrayLike | None) -> Panel:
    levels = None
    if quantiles is not None:
        listed = checks.finite_array("quantiles", quantiles, 1, _MOST_CURVES)
        levels = [checks.real("each quantile", each, 0, 1) for each in listed]
    return showing(panel, checks.whole("runs", runs, 0, _MOST_CURVES), levels)


def plot(
    study: studies.AnyStudy,
    figure: str,
    axes: Axes | Sequence[Axes] | None = None,
    *,
    runs: int = 0,
    quantiles: ArrayLike | None = None,
) -> list[Axes]:
    """Draw one of the figures that a study has in the report.

    Parameters
    ----------
    study
        As in `select`.
    figure
        The name of its file, such as "risk".
    axes
        One for each of its panels. By default, it makes a figure.
    runs
        Where it shows a band of runs, how many single ones to add.
    quantiles
        With these, such as [0.05, 0.95], the line is the median and the band lies between them.
        By default they are the mean and the middle 68%.

    Returns
    -------
    list of matplotlib.axes.Axes
        Those of its panels.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> study = sl.sweep(d=[64, 256], gamma=1, seeds=8, progress=False)
    >>> (ax,) = sl.plot(study, "risk", runs=3)
    >>> ax.get_ylabel()
    'risk R'
    """
    kind, results = studies.opened(study)
    studies.require_whole(kind, results)
    with np.errstate(all="ignore"):
        charts = {chart.name: chart for chart in kind.charts(results)}
        chart = charts[checks.choice("figure", figure, charts)]
        panels = [_showing(panel, runs, quantiles) for panel in chart.panels]
    has_runs = any(series.runs for panel in chart.panels for series in panel.series)
    if (runs or quantiles is not None) and not has_runs:
        raise ValueError(f"the figure {chart.name} has no band of runs, for runs or quantiles")
    if axes is None:
        return drawing.draw(replace(chart, panels=panels), plt.figure(layout="constrained"))
    listed = _listed(axes, len(panels))
    for ax, panel in zip(listed, panels, strict=True):
        drawing.draw_panel(ax, panel, legend_inside=True)
    return listed


def overlay(
    both: xr.Dataset,
    *,
    x: str = "time",
    log: str = "y",
    ax: Axes | None = None,
    runs: int = 0,
    quantiles: ArrayLike | None = None,
) -> Axes:
    """Draw SGD's risk over the ODE's.

    If some runs diverge, the line is the median, and crosses along the top show when they do.

    Parameters
    ----------
    both
        A result of `compare`.
    x
        "time" (t), "step" (ν) or "alpha" (samples over d).
    log
        The logarithmic axes: "", "x", "y" or "xy".
    ax
        Where to draw. By default, it makes a figure.
    runs, quantiles
        As in `plot`.

    Returns
    -------
    matplotlib.axes.Axes
        Where it drew.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=2, k=1, gamma=1)
    >>> sl.overlay(sl.compare(model, d=100, t=range(10), seeds=8)).get_xlabel()
    'time t'
    """
    checks.instance("both", both, xr.Dataset, "a result of compare")
    x = checks.choice("x", x, _AXES)
    log = checks.choice("log", log, ("", "x", "y", "xy"))
    if not {"risk", "risk_ode", x} <= set(both.variables) or both.risk.dims != ("seed", "time"):
        raise ValueError("overlay takes a result of compare, with its dimensions seed and time")
    at, risk = both[x].values, both.risk.values
    series = [
        *band("SGD", at, lambda: risk, colour=0),
        Series("ODE", at, np.atleast_2d(both.risk_ode).mean(axis=0), "dashed"),
    ]
    panel = _showing(Panel(_AXES[x], "risk R", series, log), runs, quantiles)
    is_given = ax is not None
    if ax is None:
        ax = plt.figure(layout="constrained").add_subplot()
    checks.instance("ax", ax, Axes, "Matplotlib's Axes")
    drawing.draw_panel(ax, panel, legend_inside=is_given)
    return ax


def heatmaps(overlaps: xr.Dataset | xr.DataTree, axes: Sequence[Axes] | None = None) -> list[Axes]:
    """Draw Q and M on one colour scale.

    Parameters
    ----------
    overlaps
        Any result that has them. By default its last time and its first seed are drawn.
    axes
        Two of them. By default, it makes a figure.

    Returns
    -------
    list of matplotlib.axes.Axes
        Those of Q and of M.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=2, k=1, gamma=1)
    >>> [ax.get_title() for ax in sl.heatmaps(sl.integrate(model, t=[10]))]
    ['Q', 'M']
    """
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
    if not all(np.isfinite(matrix).all() for matrix in matrices.values()):
        raise ValueError("this run has diverged by then; select another seed or an earlier time")
    size = max(np.abs(matrix).max() for matrix in matrices.values())
    if axes is None:
        axes = plt.figure(figsize=(7, 3), layout="constrained").subplots(1, 2)
    listed = _listed(axes, 2)
    for ax, name, columns in zip(listed, "QM", ("student", "teacher"), strict=True):
        image = ax.imshow(matrices[name], cmap="RdBu_r", vmin=-size, vmax=size)
        ax.set(title=name, xlabel=columns, ylabel="student")
        ax.locator_params(integer=True)
    listed[1].figure.colorbar(image, ax=listed[1], label="overlap")
    return listed
