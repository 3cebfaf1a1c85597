"""`plot`, `overlay`, `branches` and `heatmaps`: figures of results, on the user's own axes.

All but `heatmaps` describe what to draw as a `Panel` of `Series`, and leave the drawing to
`figures/drawing.py`, as a study's report does. A *band* is the shaded range of the runs about their
mean or median. Q and M are the overlaps of the students with each other and with the teachers.
"""

import contextlib
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import is_color_like, to_hex
from matplotlib.ticker import AutoLocator
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.api import studies
from sgdlimit.figures import bifurcations, drawing
from sgdlimit.figures.charts import (
    Panel,
    Series,
    Style,
    band,
    has_negatives,
    with_runs_and_quantiles,
)
from sgdlimit.figures.typesetting import Mathtext, Verbatim
from sgdlimit.problem.state import OVERLAPS, Array
from sgdlimit.storage import provenance, variables

_MAX_AXES = 1000
_MAX_CURVES = 1000  # Of single runs, or of quantiles, in one panel.
_MAX_ENTRIES = 64  # Of a vector or a matrix in one overlay.
_COLOUR_COUNT = 7  # More entries take their colours from a scale, and the legend has only some.
_TIME_LABELS = {"time": "time t", "step": "steps ν", "alpha": "samples per dimension α"}


def _as_axes_list(axes: Axes | Sequence[Axes], count: int) -> list[Axes]:
    """Return the user's axes, which may be one, a list or a grid, as a list of exactly `count`."""
    rows = checks.as_list("axes", axes, maximum=_MAX_AXES)
    flat = [ax for row in rows for ax in checks.as_list("axes", row, maximum=_MAX_AXES)]
    if len(flat) != count:
        raise ValueError(
            f"this figure has {count} panels, so it needs {count} axes, not {len(flat)}"
        )
    return [checks.instance("each of axes", ax, Axes, "Matplotlib's Axes") for ax in flat]


def _with_options(panel: Panel, runs: object, quantiles: ArrayLike | None) -> Panel:
    """Check the arguments `runs` and `quantiles`, and return the panel as they ask for it."""
    levels = None
    if quantiles is not None:
        numbers = checks.finite_array("quantiles", quantiles, ndim=1, maximum=_MAX_CURVES)
        levels = [checks.real("each quantile", number, minimum=0, maximum=1) for number in numbers]
    run_count = checks.integer("runs", runs, minimum=0, maximum=_MAX_CURVES)
    return with_runs_and_quantiles(panel, run_count, levels)


def _draw(panel: Panel, ax: Axes | None) -> Axes:
    """Draw a panel on the user's axes, or else on those of a new figure, and return the axes."""
    target = plt.figure(layout="constrained").add_subplot() if ax is None else ax
    checks.instance("ax", target, Axes, "Matplotlib's Axes")
    drawing.draw_panel(target, panel, legend_inside=ax is not None)
    return target


def plot(
    study: studies.AnyStudy,
    figure: str | None = None,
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
        The name of the figure's file, such as "risk". By default, it is the study's first figure.
    axes
        Where to draw, with one for each of the figure's panels. By default, it makes a figure.
    runs
        The number of single runs to add, where the figure shows a band of runs.
    quantiles
        With these, such as [0.05, 0.95], the line is the median and the band lies between them.
        By default they are the mean and the middle 68%.

    Returns
    -------
    list of matplotlib.axes.Axes
        The axes of the figure's panels.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> study = sl.sweep(d=[64, 256], gamma=1, seeds=8, progress=False)
    >>> (ax,) = sl.plot(study, "risk", runs=3)
    >>> ax.get_ylabel()
    'risk R'
    """
    definition, results = studies.definition_and_results(study)
    studies.require_needed_cases(definition, results)
    with np.errstate(all="ignore"):
        charts = {chart.name: chart for chart in definition.charts(results)}
        name = next(iter(charts), "") if figure is None else figure
        chart = charts[checks.choice("figure", name, charts)]
        panels = [_with_options(panel, runs, quantiles) for panel in chart.panels]
    has_runs = any(series.runs for panel in chart.panels for series in panel.series)
    if (runs or quantiles is not None) and not has_runs:
        raise ValueError(f"the figure {chart.name} has no band of runs, for runs or quantiles")
    if axes is None:
        return drawing.draw(replace(chart, panels=panels), plt.figure(layout="constrained"))
    axes = _as_axes_list(axes, len(panels))
    return [_draw(panel, ax) for panel, ax in zip(panels, axes, strict=True)]


def _overlay_count(ax: Axes | None) -> int:
    """Count the axes' collections: a band for each earlier overlay, and any of the user's own."""
    if ax is None:
        return 0
    return len(checks.instance("ax", ax, Axes, "Matplotlib's Axes").collections)


def _overlaid_name(both: xr.Dataset, x: str, y: object) -> str:
    """Return the name that `y` spells, among the arrays that the runs and the ODE both have."""
    names = [
        str(name)
        for name, array in both.data_vars.items()
        if f"{name}_ode" in both and {"seed", "time"} <= {*array.dims}
    ]
    if not names or x not in both.variables:
        raise ValueError(
            "overlay takes a result of compare, or what measure makes of one, with its dimensions "
            "seed and time"
        )
    if (name := checks.known_spelling(y, names)) is None:
        raise ValueError(
            f"this result has no {checks.short_repr(y)} to draw, but only {', '.join(names)}; "
            "sl.measure gives a measure that was not recorded"
        )
    return name


def _is_selected_along(both: xr.Dataset, y: str, dim: str) -> bool:
    """Return whether this dimension of `y` is known to have had another length at first."""
    if dim == "band":
        return "band_share" in both.coords and not math.isclose(both["band_share"].sum(), 1)
    length = both.attrs.get({"student": "p", "teacher": "k"}.get(dim.removesuffix("2")))
    if length is None:
        with contextlib.suppress(ValueError):  # Not every result records its model.
            model = provenance.read_case(both.attrs)[0].model
            length = variables.entry_dimensions(model).get(y, {}).get(dim)
    return length not in (None, both.sizes[dim])


def _place_labels(both: xr.Dataset, y: str, dim: str) -> list[str]:
    """Return a label for each place along a dimension of `y`. A selection keeps no record of the
    places that it took, unless the user has given the dimension a coordinate."""
    if dim not in both.coords and _is_selected_along(both, y, dim):
        return [f"selection[{place}]" for place in range(both.sizes[dim])]
    return [str(label) for label in both[dim].to_numpy()]


def _entries(both: xr.Dataset, y: str) -> list[tuple[str, dict[Hashable, int]]]:
    """Return each entry of `y` to draw, as a label such as "M[0, 1]" and an index. Q is symmetric,
    so the entries below its diagonal are left out."""
    array = both[y]
    sizes = {dim: size for dim, size in array.sizes.items() if dim not in ("seed", "time")}
    is_symmetric = False
    if array.name in ("Q", "Q_band") and {"student", "student2"} <= sizes.keys():
        matrices = array.transpose(..., "student", "student2").to_numpy()
        is_symmetric = np.array_equal(
            matrices, matrices.swapaxes(-1, -2)
        )  # A selection may not be.
    labels = {dim: _place_labels(both, y, str(dim)) for dim in sizes}
    entries = []
    for places in np.ndindex(*sizes.values()):
        index = dict(zip(sizes, places, strict=True))
        if not (is_symmetric and index["student"] > index["student2"]):
            place_labels = ", ".join(labels[dim][place] for dim, place in index.items())
            entries.append((f"{y}[{place_labels}]", index))
        if len(entries) > _MAX_ENTRIES:
            break
    if not 0 < len(entries) <= _MAX_ENTRIES or not array.size:
        raise ValueError(
            f"overlay draws from 1 to {_MAX_ENTRIES} entries, and {array.name} is over "
            f"{dict(array.sizes)}; select some, as with .isel({next(iter(sizes), 'time')}=[0, 1])"
        )
    return entries


def _over_seed_and_time(array: xr.DataArray) -> Array:
    """Return a row for each seed, or one row for what the seeds share."""
    return np.atleast_2d(array.transpose("seed", "time", missing_dims="ignore"))


def _has_predicted_spread(both: xr.Dataset, y: str) -> bool:
    """Return whether the result has the theory's standard deviation of `y`. A user's own quantity
    may have such a name too, but then the ODE has one as well."""
    return y in (*OVERLAPS, "risk") and f"{y}_spread" in both and f"{y}_spread_ode" not in both


def _runs_and_ode(
    entry: xr.Dataset, x: str, y: str, label: str, colour: int | str, ode_colour: int | str | None
) -> list[Series]:
    """Return the runs' band, the ODE's line and any predicted spread, for one entry of `y`."""
    times, odes = entry[x].values, _over_seed_and_time(entry[f"{y}_ode"])
    sgd_series = band(label, times, lambda: _over_seed_and_time(entry[y]), colour)
    series = [replace(curve, label=Mathtext(curve.label)) for curve in sgd_series]
    mean = odes.mean(axis=0)
    series.append(Series("ODE", times, mean, "dashed", ode_colour, listed=False))
    if _has_predicted_spread(entry, y):  # Runs with their own starts also differ as their ODEs do.
        variances = _over_seed_and_time(entry[f"{y}_spread"]) ** 2
        spread = np.sqrt(variances.mean(axis=0) + odes.var(axis=0))
        edges = mean - spread, mean + spread
        series.append(Series("", times, mean, "spread", ode_colour, *edges, listed=False))
    return series


def _suits_a_logarithmic_axis(both: xr.Dataset, y: str, ax: Axes | None) -> bool:
    """Return whether a logarithmic axis would show `y`, and any earlier overlay on these axes.

    It may leave out a risk of 0, or a value that has fallen to 0, but nothing that is negative.
    """
    values = np.append(both[y], both[f"{y}_ode"])
    if not len(values := values[np.isfinite(values)]):
        return True
    begins_above_0 = y == "risk" or bool((both[f"{y}_ode"].isel(time=0) > 0).all())
    if ax is not None and _overlay_count(ax) and ax.get_yscale() == "linear" and ax.dataLim.y0 < 0:
        return False
    return begins_above_0 and values.max() > 0 and not has_negatives(values)


def overlay(
    both: xr.Dataset,
    *,
    y: str = "risk",
    x: str = "time",
    log: str = "y",
    ax: Axes | None = None,
    runs: int = 0,
    quantiles: ArrayLike | None = None,
    label: str | None = None,
    color: ColorType | None = None,
) -> Axes:
    """Draw SGD's risk, or any other quantity, over the ODE's.

    If some runs diverge, the line is the median, and crosses along the top show when they do. For
    your own runs, dotted lines are one predicted standard deviation from the ODE.

    Parameters
    ----------
    both
        A result of `compare`, or what `measure` makes of one.
    y
        The name of a measure, a variable or an observable, or "Q" or "M". A vector or a matrix has
        a line for each of up to 64 entries. To draw only some, select them from `both`. Their
        labels keep the original numbers if you first assign those as a coordinate.
    x
        "time" (t), "step" (ν) or "alpha" (samples over d).
    log
        The logarithmic axes: "", "x", "y" or "xy". The y axis stays linear if a value is negative,
        or if anything but the risk begins at 0.
    ax
        Where to draw. By default, it makes a figure.
    runs, quantiles
        As in `plot`.
    label, color
        For several results on one axes. A colour's alpha is ignored, and the default is the next.

    Returns
    -------
    matplotlib.axes.Axes
        The axes on which it drew.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=2, k=1, gamma=1)
    >>> sl.overlay(sl.compare(model, d=100, t=range(10), seeds=8)).get_xlabel()
    'time t'
    >>> sl.overlay(sl.compare(model, d=100, t=range(10), seeds=8), y="M").get_ylabel()
    'M'
    """
    checks.instance("both", both, xr.Dataset, "a result of compare")
    x = checks.choice("x", x, _TIME_LABELS)
    log = checks.choice("log", log, ("", "x", "y", "xy"))
    y = _overlaid_name(both, x, y)
    can_be_a_colour = isinstance(color, str | tuple | list | np.ndarray)
    if color is not None and not (can_be_a_colour and is_color_like(color)):
        raise ValueError(
            f"color must be one of Matplotlib's colours, not {checks.short_repr(color)}"
        )
    name = "SGD" if label is None else checks.instance("label", label, str, "text")
    entries, earlier_count = _entries(both, y), _overlay_count(ax)
    # The ODE takes the runs' colour only if there may be several bands to tell apart.
    is_alone = label is None and color is None and not earlier_count and len(entries) == 1
    labels_entries = len(entries) > 1 and color is None
    legend_stride = math.ceil(len(entries) / _COLOUR_COUNT)
    series: list[Series] = []
    for number, (entry_name, index) in enumerate(entries):
        colour: int | str = number
        if color is not None or len(entries) <= _COLOUR_COUNT:
            colour = drawing.nth_colour(earlier_count + number) if color is None else to_hex(color)
        text = name
        if labels_entries:
            text = entry_name if label is None else f"{name}, {entry_name}"
        curves = _runs_and_ode(both.isel(index), x, y, text, colour, None if is_alone else colour)
        if number % legend_stride:
            curves = [replace(curve, listed=False) for curve in curves]
        # A run diverges in all entries at once, so only the first has the crosses.
        series += [curve for curve in curves if curve.style != "marks" or not number]
    legend_key: list[tuple[Style, str]] = [("dashed", "ODE")]
    if _has_predicted_spread(both, y):
        legend_key.append(("dotted", "predicted spread"))
    if "y" in log and not _suits_a_logarithmic_axis(both, y, ax):
        log = log.removesuffix("y")
        if ax is not None:
            ax.set_yscale("linear")
    y_label = "risk R" if y == "risk" else Verbatim(y)
    panel = Panel(_TIME_LABELS[x], y_label, series, log, key=legend_key)
    ax = _draw(_with_options(panel, runs, quantiles), ax)
    low, high = ax.get_ylim()
    if ax.get_yscale() == "log" and high < 4 * low:  # It has too few of the ticks 1, 2, 5, 10, ….
        ax.yaxis.set_major_locator(AutoLocator())
    return ax


def _junctions(points: xr.Dataset) -> list[bifurcations.Junction]:
    """Return where branches begin or end on each other, among those that `points` still holds."""
    row_of_point = {point: row for row, point in enumerate(points["point"].values.tolist())}
    junctions = []
    for value_name, other_name in ("born_at", "born_from"), ("ends_at", "ends_on"):
        if value_name in points.coords and other_name in points.coords:
            pairs = zip(points[value_name].values, points[other_name].values, strict=True)
            junctions += [
                bifurcations.Junction(value, row, row_of_point[other])
                for row, (value, other) in enumerate(pairs)
                if other in row_of_point
            ]
    return junctions


def branches(points: xr.Dataset, y: str | xr.DataArray = "risk", *, ax: Axes | None = None) -> Axes:
    """Draw fixed points against the key of the model, such as gamma, that `over` varied.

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
        The axes on which it drew.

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
    x_label, y_label = (
        array.attrs.get("long_name", str(array.name or "")) for array in (points[key], y)
    )
    arrays = shown[key], shown["point"], shown.y, shown.unstable, shown.reached
    x, numbers, heights, unstable, reached = (array.to_numpy() for array in arrays)
    junctions = _junctions(points)
    is_risk = y.name == "risk"
    series = bifurcations.branch_series(x, numbers, heights, unstable, reached, junctions, is_risk)
    return _draw(Panel(x_label, y_label, series, key=bifurcations.LEGEND_KEY), ax)


def heatmaps(overlaps: xr.Dataset | xr.DataTree, axes: Sequence[Axes] | None = None) -> list[Axes]:
    """Draw Q and M on one colour scale.

    Parameters
    ----------
    overlaps
        Any result that has Q and M. If it has several, its last time and first seed are drawn.
    axes
        The two axes to draw on. By default, it makes a figure.

    Returns
    -------
    list of matplotlib.axes.Axes
        The axes of Q and of M.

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
    matrices = {}
    for name in "QM":
        matrix = overlaps[name].isel(seed=0, time=-1, missing_dims="ignore")
        matrices[name] = matrix.transpose("student", ..., missing_dims="ignore").to_numpy()
    if any(matrix.ndim != 2 for matrix in matrices.values()):
        raise ValueError("Q and M must keep their dimensions student, student2 and teacher")
    if not all(np.isfinite(matrix).all() for matrix in matrices.values()):
        raise ValueError("this run has diverged by then; select another seed or an earlier time")
    largest = max(np.abs(matrix).max() for matrix in matrices.values()) or 1
    if axes is None:
        axes = plt.figure(figsize=(7, 3), layout="constrained").subplots(1, 2)
    axes = _as_axes_list(axes, 2)
    for ax, name, columns in zip(axes, "QM", ("student", "teacher"), strict=True):
        image = ax.imshow(matrices[name], cmap="RdBu_r", vmin=-largest, vmax=largest)
        ax.set(title=name, xlabel=columns, ylabel="student")
        ax.locator_params(integer=True)
    axes[1].figure.colorbar(image, ax=axes[1], label="overlap")
    return axes
