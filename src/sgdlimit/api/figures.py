"""Figures on the user's own axes. Without axes, each function makes a pyplot figure."""

from collections.abc import Sequence
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import is_color_like, to_hex
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.api import studies
from sgdlimit.figures import bifurcations, drawing
from sgdlimit.figures.charts import Panel, Series, Style, band, with_runs_and_quantiles
from sgdlimit.figures.typesetting import Mathtext

_MOST_AXES = 1000
_MOST_CURVES = 1000
_AXES = {"time": "time t", "step": "steps ν", "alpha": "samples per dimension α"}


def _listed(axes: Axes | Sequence[Axes], count: int) -> list[Axes]:
    rows = checks.as_list("axes", axes, _MOST_AXES)
    listed = [ax for row in rows for ax in checks.as_list("axes", row, _MOST_AXES)]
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
    return with_runs_and_quantiles(panel, checks.integer("runs", runs, 0, _MOST_CURVES), levels)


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
    label: str | None = None,
    color: ColorType | None = None,
) -> Axes:
    """Draw SGD's risk over the ODE's.

    If some runs diverge, the line is the median, and crosses along the top show when they do. For
    your own runs, dotted lines are one predicted standard deviation from the ODE.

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
    label, color
        As in Matplotlib, for several results on one axes. By default each gets the next colour.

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
    can_be_a_colour = isinstance(color, str | tuple | list | np.ndarray)
    if color is not None and not (can_be_a_colour and is_color_like(color)):
        raise ValueError(
            f"color must be one of Matplotlib's colours, not {checks.short_repr(color)}"
        )
    name = "SGD" if label is None else checks.instance("label", label, str, "text")
    colour = to_hex(color) if color is not None else drawing.nth_colour(_overlays_on(ax))
    at, risk, of_ode = both[x].values, both.risk.values, np.atleast_2d(both.risk_ode)
    series = [
        replace(each, label=Mathtext(each.label)) for each in band(name, at, lambda: risk, colour)
    ]
    key: list[tuple[Style, str]] = [("dashed", "ODE")]
    of_theory = None if label is None and color is None and not _overlays_on(ax) else colour
    mean = of_ode.mean(axis=0)
    series.append(Series("ODE", at, mean, "dashed", of_theory, listed=False))
    if "risk_spread" in both:  # Runs with their own starts also differ as their ODEs do.
        spread = np.sqrt(np.atleast_2d(both.risk_spread**2).mean(axis=0) + of_ode.var(axis=0))
        key.append(("dotted", "predicted spread"))
        edges = mean - spread, mean + spread
        series.append(Series("", at, mean, "spread", of_theory, *edges, listed=False))
    return _drawn(_showing(Panel(_AXES[x], "risk R", series, log, key=key), runs, quantiles), ax)


def _overlays_on(ax: Axes | None) -> int:
    """Each has drawn one band, which Matplotlib keeps as a collection."""
    if ax is None:
        return 0
    return len(checks.instance("ax", ax, Axes, "Matplotlib's Axes").collections)


def _drawn(panel: Panel, ax: Axes | None) -> Axes:
    on = plt.figure(layout="constrained").add_subplot() if ax is None else ax
    checks.instance("ax", on, Axes, "Matplotlib's Axes")
    drawing.draw_panel(on, panel, legend_inside=ax is not None)
    return on


def _junctions(points: xr.Dataset) -> list[bifurcations.Junction]:
    """Return the junctions between those branches that the user has not selected away."""
    rows = {number: row for row, number in enumerate(points["point"].values.tolist())}
    return [
        bifurcations.Junction(value, row, rows[other])
        for at, on in (("born_at", "born_from"), ("ends_at", "ends_on"))
        if at in points.coords and on in points.coords
        for row, (value, other) in enumerate(zip(points[at].values, points[on].values, strict=True))
        if other in rows
    ]


def branches(points: xr.Dataset, y: str | xr.DataArray = "risk", *, ax: Axes | None = None) -> Axes:
    """Draw fixed points along the key that they were followed in.

    A branch is solid where it is stable, and dashed where it is not. It is joined to the branch
    from which it is born, or on which it ends. Dots mark the point that runs from the start reach.

    Parameters
    ----------
    points
        A result of `fixed_points` with `over`.
    y
        What to draw: the name of a measure or a variable, or any array over the points and the key.
    ax
        Where to draw. By default, it makes a figure.

    Returns
    -------
    matplotlib.axes.Axes
        Where it drew.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> points = sl.fixed_points(sl.Model(p=1, k=1, gamma=1), over={"gamma": [3, 4, 5]})
    >>> sl.branches(points, points.M.isel(student=0, teacher=0)).get_xlabel()
    'learning rate γ'
    """
    is_a_result = isinstance(points, xr.Dataset) and {"reached", "unstable"} <= set(points)
    if not is_a_result or points.reached.ndim != 2 or "point" not in points.reached.dims:
        raise ValueError(
            "branches takes a result of fixed_points with over, and all its dimensions"
        )
    (key,) = set(points.reached.dims) - {"point"}
    if not isinstance(y, xr.DataArray):
        y = points[checks.choice("y", y, [str(name) for name in points])]
    if set(y.dims) != {"point", key} or y.dtype.kind == "c":
        raise ValueError(
            f"y must be real, and over point and {key} alone; select one of its entries"
        )
    shown = xr.Dataset({"y": y, "unstable": points.unstable, "reached": points.reached})
    shown = shown.sortby(key).transpose("point", key)
    x_name, y_name = (
        each.attrs.get("long_name", str(each.name or "")) for each in (points[key], y)
    )
    arrays = shown[key], shown["point"], shown.y, shown.unstable, shown.reached
    x, numbers, heights, unstable, reached = (each.to_numpy() for each in arrays)
    junctions, is_risk = _junctions(points), y.name == "risk"
    series = bifurcations.branch_series(x, numbers, heights, unstable, reached, junctions, is_risk)
    return _drawn(Panel(x_name, y_name, series, key=bifurcations.LEGEND_KEY), ax)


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
        raise ValueError(
            f"overlaps must be a Dataset with Q and M, not {checks.short_repr(overlaps)}"
        )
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
