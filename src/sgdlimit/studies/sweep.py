"""Any grid of cases, with SGD drawn over the ODE."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from sgdlimit.analysis.charts import SGD_AND_ODE, Chart, Panel, Series, fraction, risk_curves
from sgdlimit.analysis.claims import Claim
from sgdlimit.analysis.result import Result
from sgdlimit.case import Case
from sgdlimit.studies._base import Results, gamma_eff, grouped
from sgdlimit.studies._grid import Grid

_MOST_PANELS = 12
_MOST_CURVES = 16
_ENTRIES = ("Q", 0, 0), ("Q", 1, 1), ("Q", 0, 1), ("M", 0, 0), ("M", 1, 0), ("M", 0, 1)


def _spread_out(items: list[Result], most: int) -> list[Result]:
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

    def charts(self, results: Results) -> Iterator[Chart]:
        words = [self.words(result.case) for result in results]
        varied = next((key for key in words[0] if len({w[key] for w in words}) > 1), "d")
        groups = grouped(
            results, lambda c: ", ".join(w for key, w in self.words(c).items() if key != varied)
        )
        shown = {
            title: _spread_out(group, _MOST_CURVES)
            for title, group in list(groups.items())[:_MOST_PANELS]
        }
        count = sum(map(len, shown.values()))
        rest = f" {count} of the {len(results)} cases are drawn." * (count < len(results))
        if diverged := sum(result.diverged for result in results):
            rest += f" {diverged} runs diverged; a mean stops where the first of its runs does."
        log = self.spacing == "log"
        risks, errors, overlaps = [], [], []
        for title, group in shown.items():
            risk: list[Series] = []
            error = []
            for colour, result in enumerate(group):
                label, (mean, spread) = self.words(result.case)[varied], result.distance_moments
                risk += risk_curves(label, result, colour)
                low, high, t = mean - spread, mean + spread, result.case.time
                error.append(Series(label, t[1:], mean[1:], "band", colour, low[1:], high[1:]))
            risks.append(Panel("time t", "risk R", risk, "xy" if log else "y", title, SGD_AND_ODE))
            errors.append(Panel("time t", "‖Ω − Ω̄‖∞", error, "xy" if log else "y", title))
            title = f"{title}, {self.words(group[-1].case)[varied]}"
            entries = list(_entries(group[-1]))
            overlaps.append(
                Panel("time t", "overlap", entries, "x" if log else "", title, SGD_AND_ODE)
            )
        band_means = "A line is SGD's mean over seeds, and its band one standard deviation."
        yield Chart("risk", f"The risk. {band_means} The ODE is dashed.{rest}", risks)
        yield Chart(
            "overlaps",
            f"Entries of Q and M for the last case of each panel. {band_means} The ODE is dashed.",
            overlaps,
        )
        yield Chart("error", f"The largest entry of |SGD − ODE|. {band_means}{rest}", errors)


def _entries(result: Result) -> Iterator[Series]:
    model, t = result.case.model, result.case.time
    columns = {"Q": model.p, "M": model.k}
    present = [(name, i, j) for name, i, j in _ENTRIES if i < model.p and j < columns[name]]
    for colour, (name, i, j) in enumerate(present):
        label, runs = f"{name}[{i},{j}]", result.kept(name, i, j)
        mean, spread = runs.mean(axis=0), runs.std(axis=0, ddof=len(runs) > 1)
        yield Series(label, t, mean, "band", colour, mean - spread, mean + spread)
        yield Series(f"{label}, ODE", t, result.ode(name, i, j), "dashed", colour, listed=False)


STUDY = Sweep
