"""The kind `sweep`, which runs any grid of cases and draws SGD over its ODE.

It tests no prediction, so nearly all of this file is its figures. A *case* is one point of the
grid, and the cases of one panel differ along one of its axes. Ω are a run's overlaps Q and M, and Ω̄
the ODE's. A *measure* is one of the model's equations whose mean is recorded, an *observable* is a
formula in the state, and a *variable* is a further part of the state, such as a bias. The kinds
`floors` and `passage` extend this one.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, TypeVar

import numpy as np

from sgdlimit.analysis.claims import Claim
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import (
    SGD_AND_ODE,
    Chart,
    Panel,
    Series,
    band,
    capped_chart,
    log_y_if_positive,
    omission_note,
    risk_curves,
)
from sgdlimit.figures.typesetting import Verbatim
from sgdlimit.problem.language.axes import measure_dims
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.runs.case import Case
from sgdlimit.runs.description import APPROXIMATION
from sgdlimit.studies.base import Results, group_by
from sgdlimit.studies.grid import Grid, Point
from sgdlimit.studies.own_figure import (
    MAX_CURVES,
    Entry,
    FigureSpec,
    check_figure,
    entries_of,
    entry_curves,
    own_chart,
)

_MAX_GROUPS = 12  # The most groups of cases that are drawn.
_SHOWN_ENTRIES = ("Q", 0, 0), ("Q", 1, 1), ("Q", 0, 1), ("M", 0, 0), ("M", 1, 0), ("M", 0, 1)

Item = TypeVar("Item")


def evenly_chosen(items: list[Item], limit: int) -> list[Item]:
    """Return at most `limit` of the items, evenly spread from the first to the last."""
    return [items[i] for i in np.unique(np.linspace(0, len(items) - 1, limit).round().astype(int))]


class Sweep(Grid):
    """Runs every combination of the listed values, and draws SGD over the ODE, with no claim."""

    min_seeds: ClassVar[int] = 1
    takes_diffusion = True

    figure: FigureSpec | None = None
    """Measures, observables, variables, `Q` or `M`, to draw together in one figure. Give their
    names, or `{of: names, against: …, label: …, log: …}`. `against` is `time`, `alpha` or
    `samples`, `label` is the vertical axis's text, and `log` is `x`, `y` or `xy`."""

    def case_at(self, point: Point, **changes: Any) -> Case:
        case = super().case_at(point, **changes)
        if self.figure:
            check_figure(self.figure, case)
        return case

    def claims(self, results: Results) -> Iterator[Claim]:
        return iter(())

    def _varied_axis(self, results: Results) -> str:
        """Return the first axis along which the cases differ, or d if there is none."""
        labels = [self.axis_labels(result.case) for result in results]
        for axis in labels[0]:
            if len({by_axis[axis] for by_axis in labels}) > 1:
                return axis
        return "d"

    def _distinguishing_label(self, result: Result, among: Results) -> str:
        """Return the result's labels on the axes along which it differs from any other."""
        others = [self.axis_labels(other.case) for other in among]
        labels = self.axis_labels(result.case).items()
        return ", ".join(
            text for key, text in labels if any(other[key] != text for other in others)
        )

    def _panels(self, title: str, group: Results, labels: list[str]) -> Iterator[tuple[str, Panel]]:
        """Yield the panels of one group of results, each after the name of its chart."""
        log_time = "x" if self.spacing == "log" else ""
        risks, distances = [], []
        curves_by_name: dict[str, list[Series]] = {}
        for colour, (result, label) in enumerate(zip(group, labels, strict=True)):
            risks += risk_curves(label, result, colour)
            distances += _distance_curves(label, result, colour)
            for name in *_listed_measures(result, are_arrays=False), *result.case.observables:
                curves = entry_curves(result, Entry(name), label, colour)
                curves_by_name.setdefault(name, []).extend(curves)
        over_time = functools.partial(Panel, "time t", log=log_time, key=SGD_AND_ODE)
        log = log_time + log_y_if_positive(risks)
        yield "risk", over_time("risk R", risks, log=log, title=title)
        yield "error", Panel("time t", "‖Ω − Ω̄‖∞", distances, log=f"{log_time}y", title=title)
        for name, curves in curves_by_name.items():
            chart = "observables" if name in (self.observables or ()) else "measures"
            yield chart, over_time(Verbatim(name), curves, title=title)

        last = group[-1]
        title = f"{title}, {labels[-1]}" if title else labels[-1]
        charts_of_arrays = dict.fromkeys(_listed_measures(last, are_arrays=True), "measures")
        if last.case.keep:
            overlaps = _curves(last, _shown_overlaps(last.case))
            yield "overlaps", over_time("overlap", overlaps, title=title)
            charts_of_arrays |= dict.fromkeys(graph_of(last.case.model).step.changes, "variables")
        for name, chart in charts_of_arrays.items():
            first_entries = itertools.islice(entries_of(last, name), len(_SHOWN_ENTRIES))
            yield chart, over_time(Verbatim(name), _curves(last, first_entries), title=title)

    def charts(self, results: Results) -> Iterator[Chart]:
        varied = self._varied_axis(results)
        groups = group_by(results, lambda case: self.label_without(case, varied))
        if len(groups) == len(results) > 1:  # They are not a grid, so they share one panel.
            groups = {"": list(results)}
        panels: dict[str, list[Panel]] = defaultdict(list)
        drawn_count = 0
        for title, whole_group in list(groups.items())[:_MAX_GROUPS]:
            group = evenly_chosen(whole_group, MAX_CURVES)
            drawn_count += len(group)
            if title:
                labels = [self.axis_labels(result.case)[varied] for result in group]
            else:
                labels = [self._distinguishing_label(result, results) for result in group]
            for chart, panel in self._panels(title, group, labels):
                panels[chart].append(panel)

        remarks = ""
        if diverged := sum(result.diverged for result in results):
            remarks += f" {diverged} runs diverged, at the crosses;"
            remarks += " such a case's line is its median."
        if not results[0].case.backend.is_exact:
            remarks += f" The runs are {APPROXIMATION}."
        bands = "A line is SGD's mean over seeds, and its band the middle 68% of the runs."
        legend = f"{bands} The ODE is dashed."
        if self.figure:
            drawn = evenly_chosen(list(results), MAX_CURVES)
            labels = [self._distinguishing_label(result, drawn) for result in drawn]
            omissions = omission_note(len(drawn), len(results), "cases")
            yield own_chart(self.figure, drawn, labels, legend + omissions + remarks)
        remarks = omission_note(drawn_count, len(results), "cases") + remarks
        captions = {
            "risk": f"The risk. {legend}{remarks}",
            "overlaps": f"Q and M, in the kept runs of each panel's last case. {legend}{remarks}",
            "error": f"The largest entry of |SGD − ODE|. {bands}{remarks}",
            "variables": f"Variables in the kept runs of each panel's last case. {legend}{remarks}",
            "measures": f"The measures. {legend}{remarks}",
            "observables": f"The observables. {legend}{remarks}",
        }
        for chart, caption in captions.items():
            if panels[chart]:
                yield capped_chart(chart, caption, panels[chart])


def _listed_measures(result: Result, are_arrays: bool) -> list[str]:
    """Return the names of the measures that the user listed, either the arrays or the numbers."""
    model = result.case.model
    listed = (name for name in measure_names(model) if name in (model.measures or ()))
    return [name for name in listed if bool(measure_dims(graph_of(model), name)) == are_arrays]


def _distance_curves(label: str, result: Result, colour: int) -> list[Series]:
    """Return the band of the runs' distances from the ODE, leaving out t = 0, where they are 0."""
    t, mean = result.case.time[1:], result.distance_moments.mean[1:]
    return band(label, t, lambda: result.first_distances()[:, 1:], colour, mean)


def _curves(result: Result, entries: Iterable[Entry]) -> list[Series]:
    """Return the runs' band and the ODE's line for each entry, in a colour of its own."""
    return [
        series
        for colour, entry in enumerate(entries)
        for series in entry_curves(result, entry, Verbatim(entry), colour)
    ]


def _shown_overlaps(case: Case) -> list[Entry]:
    """Return those of `_SHOWN_ENTRIES` that the model has."""
    p, columns = case.model.p, {"Q": case.model.p, "M": case.model.k}
    return [Entry(name, (i, j)) for name, i, j in _SHOWN_ENTRIES if i < p and j < columns[name]]


STUDY = Sweep
