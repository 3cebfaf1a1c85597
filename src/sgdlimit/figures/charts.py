"""Figures as data. A study says what to plot; `drawing` decides how it looks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.result import Result
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case

Style = Literal[
    "points",
    "joined",
    "line",
    "dashed",
    "dotted",
    "band",
    "cells",
    "run",
    "region",
    "marks",
    "spread",
]


@dataclass(frozen=True)
class Series:
    """`colour` numbers the panel's colours, or is Matplotlib's name of one, and None is black.
    Equal labels share a legend line, and a series that is not `listed` has none. A band of runs can
    give those `runs`, as rows."""

    label: str
    x: ArrayLike
    y: ArrayLike
    style: Style = "line"
    colour: int | str | None = None
    low: ArrayLike | None = None
    high: ArrayLike | None = None
    listed: bool = True
    runs: Callable[[], Array] | None = None


@dataclass(frozen=True)
class Panel:
    """`log` names the logarithmic axes. `key` explains styles, in black, in the legend."""

    x: str
    y: str
    series: Sequence[Series]
    log: str = ""
    title: str = ""
    key: Sequence[tuple[Style, str]] = ()


@dataclass(frozen=True)
class Chart:
    name: str
    caption: str
    panels: Sequence[Panel]


# The label of each axis of time, by its name in a case.
TIMES = {"time": "time t", "samples": "samples ν", "alpha": "samples per dimension α"}
SGD_AND_ODE: Sequence[tuple[Style, str]] = (("band", "SGD"), ("dashed", "ODE"))


def fraction(value: float) -> str:
    """1/16 where that is exact, else three digits."""
    mantissa, _ = np.frexp(value)
    exact = 0 < value < 1 and mantissa == 0.5
    return f"1/{1 / value:.0f}" if exact else f"{value:.3g}"


def estimates(
    label: str,
    x: ArrayLike,
    replicates: Sequence[Array],
    results: Sequence[Result],
    colour: int | None = 0,
    style: Style = "points",
) -> Series:
    """Points with their intervals."""
    cases = [result.case for result in results]
    y, low, high = np.transpose([bootstrap.interval(each, cases) for each in replicates])
    return Series(label, x, y, style, colour, low, high)


def power_law(label: str, through: Series, exponent: float, listed: bool = True) -> Series:
    """A dotted line with this exponent, through the middle of the points."""
    x = np.asarray(through.x, float)
    y = np.asarray(through.y, float)
    scale = np.exp(np.mean(np.log(y) - exponent * np.log(x)))
    return Series(label, x, scale * x**exponent, "dotted", listed=listed)


def from_theory(label: str, x: ArrayLike, y: ArrayLike, colour: int, source: str = "ODE") -> Series:
    """The dashed line that goes with the measured series of this label."""
    return Series(f"{label}, {source}", x, y, "dashed", colour, listed=False)


def _quantiles(runs: Array, levels: Sequence[float]) -> Array:
    """Of the rows. A run that has diverged counts as infinite."""
    if np.isfinite(runs).all():
        return np.asarray(np.quantile(runs, levels, axis=0))
    ranked = np.where(np.isfinite(runs), runs, np.inf)
    return np.asarray(np.quantile(ranked, levels, axis=0, method="nearest"))


def band(
    label: str,
    x: ArrayLike,
    runs: Callable[[], Array],
    colour: int | str,
    mean: Array | None = None,
) -> list[Series]:
    """The mean of the runs, which are the rows, and the middle 68% of them.

    If some diverge, the mean is infinite. The median then takes its place, and a mark along the top
    shows each time at which a run has diverged.
    """
    rows = runs()
    low, median, high = _quantiles(rows, [0.16, 0.5, 0.84])
    mean = rows.mean(axis=0) if mean is None else mean
    if np.isfinite(mean[-1]):
        return [Series(label, x, mean, "band", colour, low, high, runs=runs)]
    lost = (~np.isfinite(rows)).sum(axis=0)
    rises = np.diff(lost, prepend=0) > 0
    words = f"{label}: {lost[-1]:,} of {len(rows):,} diverged"
    return [
        Series(f"{label}, median", x, median, "band", colour, low, high, runs=runs),
        Series(words, np.asarray(x)[rises], lost[rises], "marks", colour),
    ]


def with_runs_and_quantiles(panel: Panel, runs: int, quantiles: Sequence[float] | None) -> Panel:
    """The panel with so many single runs over each band of runs, and with the median and these
    quantiles in place of the mean and the middle 68%. They make bands from the outside in."""
    series = []
    for each in panel.series:
        if each.runs is None:
            series.append(each)
            continue
        rows = each.runs()
        if quantiles is None:
            series.append(each)
        else:
            median, *levels = _quantiles(rows, [0.5, *sorted(quantiles)])
            for outer in range((len(levels) + 1) // 2):
                series.append(replace(each, y=median, low=levels[outer], high=levels[-1 - outer]))
            if len(levels) % 2:
                series.append(
                    Series(each.label, each.x, levels[len(levels) // 2], "line", each.colour)
                )
        series += [Series("", each.x, row, "run", each.colour, listed=False) for row in rows[:runs]]
    return replace(panel, series=series)


def risk_curves(label: str, result: Result, colour: int, x: Array | None = None) -> list[Series]:
    """SGD's mean risk, with the middle 68% of its runs, and the ODE's."""
    x = result.case.time if x is None else x
    return [
        *band(label, x, result.first_runs, colour, result.risk_moments.mean),
        from_theory(label, x, result.ode("risk"), colour),
    ]


def risk_panel(
    results: Iterable[Result],
    label: Callable[[Case], str],
    x: str = "time",
    log: str = "y",
    title: str = "",
    besides: Iterable[Series] = (),
) -> Panel:
    """The risk of each result, against one of `TIMES`."""
    series = []
    for colour, result in enumerate(results):
        series += risk_curves(label(result.case), result, colour, getattr(result.case, x))
    return Panel(TIMES[x], "risk R", [*series, *besides], log, title, SGD_AND_ODE)


def constant_curves(label: str, result: Result, colour: int) -> list[Series]:
    """The measured C(t) within its interval, and the predicted one if the case has it."""
    case = result.case
    mean, spread = np.array(result.distance_moments) / np.sqrt(case.dt)
    half = bootstrap.critical_value([case]) * spread / np.sqrt(case.seeds)
    shown = slice(1, None)  # At time 0 there is no distance.
    t = case.time[shown]
    low = (mean - half)[shown]
    high = (mean + half)[shown]
    curves = [Series(label, t, mean[shown], "band", colour, low, high)]
    if case.predictions:
        predicted = result.predicted("distance_mean")[shown]
        curves.append(from_theory(label, t, predicted, colour, "predicted"))
    return curves


def constant_key(results: Iterable[Result]) -> Sequence[tuple[Style, str]]:
    """The key to their `constant_curves`. It gives the predictions' own error, if that shows."""
    shares = [each.predicted("std_relative_error") for each in results if each.case.predictions]
    if not shares:
        return ()
    words = f"predicted, ±{max(shares):.0%}" if max(shares) > 0.01 else "predicted"
    return ("band", "SGD"), ("dashed", words)


def crossed_share(label: str, result: Result, colour: int, unit: float = 1) -> Series:
    """The share of runs that have made their first passage, against samples over `unit`."""
    samples = np.sort(result.passage_samples())
    last = result.case.samples[-1]
    x = np.unique(
        [*np.quantile(samples, np.linspace(0, 1, 201), method="lower").clip(1, last), last]
    )
    return Series(
        label, x / unit, np.searchsorted(samples, x, "right") / len(samples), "line", colour
    )
