"""Any grid of cases, with SGD drawn over the ODE."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from sgdlimit.analysis.claims import Claim
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import SGD_AND_ODE, Chart, Panel, Series, band, fraction, risk_curves
from sgdlimit.runs.case import Case
from sgdlimit.studies._base import Results, gamma_eff, grouped
from sgdlimit.studies._grid import Grid

_MOST_PANELS = 12
MOST_CURVES = 16
_ENTRIES = ("Q", 0, 0), ("Q", 1, 1), ("Q", 0, 1), ("M", 0, 0), ("M", 1, 0), ("M", 0, 1)


def spread_out(items: list[Result], most: int) -> list[Result]:
    return [items[i] for i in np.unique(np.linspace(0, len(items) - 1, most).round().astype(int))]


class Sweep(Grid):
    """Runs every combination of the listed values, and draws SGD over the ODE, with no claim."""

    least_seeds: ClassVar[int] = 1

    def claims(self, results: Results) -> Iterator[Claim]:
        return iter(())

    def words(self, case: Case) -> dict[str, str]:
        """The case's place on each axis of the grid, as text."""
        labels, model = case.labels, case.model
        rate = f"γ = {labels.get('gamma_rule') or fraction(model.gamma)}"
        if self.gamma_eff:
            rate = f"γ_eff = {labels.get('gamma_eff_rule') or fraction(gamma_eff(case))}"
        return {
            "d": f"d = {case.d}",
            "noise": f"Δ = {model.noise:g}",
            "rate": rate,
            "p": f"p = {labels.get('p_rule', model.p)}",
        }

    def words_without(self, case: Case, axis: str) -> str:
        return ", ".join(text for key, text in self.words(case).items() if key != axis)

    def _varied_axis(self, results: Results) -> str:
        """The first on which the cases differ."""
        words = [self.words(result.case) for result in results]
        for axis in words[0]:
            if len({each[axis] for each in words}) > 1:
                return axis
        return "d"

    def charts(self, results: Results) -> Iterator[Chart]:
        varied = self._varied_axis(results)
        groups = grouped(results, lambda case: self.words_without(case, varied))
        log_time = "x" if self.spacing == "log" else ""
        risks, errors, overlaps = [], [], []
        drawn = 0
        for title, whole_group in list(groups.items())[:_MOST_PANELS]:
            group = spread_out(whole_group, MOST_CURVES)
            drawn += len(group)
            risk, error = [], []
            for colour, result in enumerate(group):
                label = self.words(result.case)[varied]
                risk += risk_curves(label, result, colour)
                error.append(_distance(label, result, colour))
            risks.append(Panel("time t", "risk R", risk, f"{log_time}y", title, SGD_AND_ODE))
            errors.append(Panel("time t", "‖Ω − Ω̄‖∞", error, f"{log_time}y", title))
            last = group[-1]
            of_last = f"{title}, {self.words(last.case)[varied]}"
            entries = list(_entries(last))
            overlaps.append(Panel("time t", "overlap", entries, log_time, of_last, SGD_AND_ODE))

        rest = ""
        if drawn < len(results):
            rest += f" {drawn} of the {len(results)} cases are drawn."
        if diverged := sum(result.diverged for result in results):
            rest += f" {diverged} runs diverged; a mean stops where the first of its runs does."
        band_means = "A line is SGD's mean over seeds, and its band the middle 68% of the runs."
        yield Chart("risk", f"The risk. {band_means} The ODE is dashed.{rest}", risks)
        yield Chart(
            "overlaps",
            f"Entries of Q and M for the last case of each panel. {band_means} The ODE is dashed.",
            overlaps,
        )
        yield Chart("error", f"The largest entry of |SGD − ODE|. {band_means}{rest}", errors)


def _distance(label: str, result: Result, colour: int) -> Series:
    after_start = slice(1, None)
    mean = result.distance_moments.mean[after_start]
    low, high = result.distance_band()[:, after_start]
    t = result.case.time[after_start]
    return Series(label, t, mean, "band", colour, low, high)


def _entries(result: Result) -> Iterator[Series]:
    model, t = result.case.model, result.case.time
    columns = {"Q": model.p, "M": model.k}
    present = [(name, i, j) for name, i, j in _ENTRIES if i < model.p and j < columns[name]]
    for colour, (name, i, j) in enumerate(present):
        label = f"{name}[{i},{j}]"
        yield band(label, t, result.kept(name, i, j), colour)
        yield Series(f"{label}, ODE", t, result.ode(name, i, j), "dashed", colour, listed=False)


STUDY = Sweep
