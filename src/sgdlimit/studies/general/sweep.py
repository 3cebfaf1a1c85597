"""Any grid of cases, with SGD drawn over the ODE."""

import functools
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from sgdlimit.analysis.claims import Claim
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import (
    SGD_AND_ODE,
    Chart,
    Panel,
    Series,
    band,
    from_theory,
    risk_curves,
)
from sgdlimit.figures.typesetting import Verbatim
from sgdlimit.problem import starts
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.runs.description import APPROXIMATION
from sgdlimit.studies.base import Results, group_by
from sgdlimit.studies.grid import Grid

_MOST_PANELS = 12
MOST_CURVES = 16
_ENTRIES = ("Q", 0, 0), ("Q", 1, 1), ("Q", 0, 1), ("M", 0, 0), ("M", 1, 0), ("M", 0, 1)


def spread_out(items: list[Result], most: int) -> list[Result]:
    return [items[i] for i in np.unique(np.linspace(0, len(items) - 1, most).round().astype(int))]


class Sweep(Grid):
    """Runs every combination of the listed values, and draws SGD over the ODE, with no claim."""

    min_seeds: ClassVar[int] = 1
    takes_diffusion = True

    def claims(self, results: Results) -> Iterator[Claim]:
        return iter(())

    def _varied_axis(self, results: Results) -> str:
        """The first on which the cases differ."""
        words = [self.words(result.case) for result in results]
        for axis in words[0]:
            if len({each[axis] for each in words}) > 1:
                return axis
        return "d"

    def _own_words(self, result: Result, among: Results) -> str:
        others = [self.words(each.case) for each in among]
        words = self.words(result.case).items()
        return ", ".join(text for key, text in words if any(x[key] != text for x in others))

    def charts(self, results: Results) -> Iterator[Chart]:
        varied = self._varied_axis(results)
        groups = group_by(results, lambda case: self.words_without(case, varied))
        if len(groups) == len(results) > 1:  # They are not a grid, so they share one panel.
            groups = {"": list(results)}
        log_time = "x" if self.spacing == "log" else ""
        risks, errors, overlaps, variables = [], [], [], []
        observed: dict[str, list[Panel]] = {"measures": [], "observables": []}
        drawn = 0
        for title, whole_group in list(groups.items())[:_MOST_PANELS]:
            group = spread_out(whole_group, MOST_CURVES)
            drawn += len(group)
            risk, error = [], []
            seen: dict[str, list[Series]] = {}
            for colour, result in enumerate(group):
                label = (
                    self.words(result.case)[varied] if title else self._own_words(result, results)
                )
                risk += risk_curves(label, result, colour)
                error += _distance(label, result, colour)
                for name in *_numbers_measured(result), *result.case.observables:
                    seen.setdefault(name, []).extend(_observable(name, label, result, colour))
            for name, series in seen.items():
                observed["observables" if name in (self.observables or ()) else "measures"].append(
                    Panel("time t", Verbatim(name), series, log_time, title, SGD_AND_ODE)
                )
            risks.append(Panel("time t", "risk R", risk, f"{log_time}y", title, SGD_AND_ODE))
            errors.append(Panel("time t", "‖Ω − Ω̄‖∞", error, f"{log_time}y", title))
            last = group[-1]
            of_last = f"{title}, {label}" if title else label
            if last.case.keep:
                entries = list(_entries(last))
                overlaps.append(Panel("time t", "overlap", entries, log_time, of_last, SGD_AND_ODE))
                for name, series in _variables(last).items():
                    variables.append(
                        Panel("time t", Verbatim(name), series, log_time, of_last, SGD_AND_ODE)
                    )

        rest = ""
        if drawn < len(results):
            rest += f" {drawn} of the {len(results)} cases are drawn."
        if diverged := sum(result.diverged for result in results):
            rest += f" {diverged} runs diverged, at the crosses; such a case's line is its median."
        if not results[0].case.backend.is_exact:
            rest += f" The runs are {APPROXIMATION}."
        band_means = "A line is SGD's mean over seeds, and its band the middle 68% of the runs."
        yield Chart("risk", f"The risk. {band_means} The ODE is dashed.{rest}", risks)
        if overlaps:
            caption = "Entries of Q and M for the last case of each panel."
            yield Chart("overlaps", f"{caption} {band_means} The ODE is dashed.", overlaps)
        yield Chart("error", f"The largest entry of |SGD − ODE|. {band_means}{rest}", errors)
        if variables:
            caption = (
                f"The variables, for the last case of each panel. {band_means} The ODE is dashed."
            )
            yield Chart("variables", caption, variables[: 2 * _MOST_PANELS])
        for kind, panels in observed.items():
            if panels:
                caption = f"The {kind}. {band_means} The ODE is dashed.{rest}"
                yield Chart(kind, caption, panels[: 2 * _MOST_PANELS])


def _numbers_measured(result: Result) -> list[str]:
    """The measures that the user listed, but for vectors."""
    model = result.case.model
    listed = (name for name in measure_names(model) if name in (model.measures or ()))
    return [name for name in listed if graph_of(model).line(name).size == 1]


def _variables(result: Result) -> dict[str, list[Series]]:
    """The first entries of each one that a step changes."""
    case, found = result.case, {}
    for name, first in starts.initial_variables(case.start, case.model).items():
        if name in graph_of(case.model).changes:
            entries = list(np.ndindex(first.shape))[: len(_ENTRIES)]
            found[name] = [
                x for n, entry in enumerate(entries) for x in _entry(result, name, entry, n)
            ]
    return found


def _observable(name: str, label: str, result: Result, colour: int) -> list[Series]:
    t = result.case.time
    return [
        *band(label, t, lambda: result.first_runs(name), colour),
        from_theory(label, t, result.ode(name), colour),
    ]


def _distance(label: str, result: Result, colour: int) -> list[Series]:
    """At time 0 there is none."""
    t, mean = result.case.time[1:], result.distance_moments.mean[1:]
    return band(label, t, lambda: result.first_distances()[:, 1:], colour, mean)


def _entry(result: Result, name: str, index: tuple[int, ...], colour: int) -> Iterator[Series]:
    t, label = result.case.time, Verbatim(f"{name}[{','.join(map(str, index))}]" if index else name)
    yield from band(label, t, functools.partial(result.kept, name, *index), colour)
    yield from_theory(label, t, result.ode(name, *index), colour)


def _entries(result: Result) -> Iterator[Series]:
    model = result.case.model
    columns = {"Q": model.p, "M": model.k}
    present = [(name, i, j) for name, i, j in _ENTRIES if i < model.p and j < columns[name]]
    for colour, (name, i, j) in enumerate(present):
        yield from _entry(result, name, (i, j), colour)


STUDY = Sweep
