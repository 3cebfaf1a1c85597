"""The risk floor is proportional to γΔ."""

import math
from collections.abc import Iterator

import numpy as np

from sgdlimit.analysis import bootstrap, learning_curves
from sgdlimit.analysis.claims import Claim, judge, judge_against_odes
from sgdlimit.figures.charts import (
    Chart,
    Panel,
    Series,
    estimates,
    power_law,
    risk_panel,
)
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.runs.description import outside_theorem
from sgdlimit.studies.base import Results, Study, gamma_eff, gamma_eff_label, group_by
from sgdlimit.values.types import Count, Positive, Positives, Records, Seeds

_COEFFICIENT = 1 / (math.sqrt(3) * math.pi)  # For erf, p = k and P = I, as γ_eff → 0.


def _coefficients(results: Results) -> list[Array]:
    return [
        learning_curves.floor(r) / (r.case.model.gamma_eff * r.case.model.noise) for r in results
    ]


class Plateau(Study):
    """Fits the floor's exponents in γ and in Δ. For erf, p = k and P = I, it also extrapolates
    floor/(γ_eff Δ) to γ_eff = 0, where it is 1/(√3 π)."""

    has_laws_of_the_ode = True

    p: Count = 2
    """Student units."""
    d: Count = 128
    """The input dimension."""
    gamma_eff: Positives = (1 / 32, 1 / 16, 1 / 8)
    """At least two effective learning rates."""
    noise: Positives = (1e-3, 1e-2, 1e-1)
    """At least two variances of the labels' noise."""
    horizon: Positive = 800
    records: Records = 257
    seeds: Seeds = 16
    keep: Count | None = 1

    def estimated_case_count(self) -> int:
        return len(self.gamma_eff) * len(self.noise)

    def make_cases(self) -> Iterator[Case]:
        if min(len(self.gamma_eff), len(self.noise)) < 2:
            raise ValueError("gamma_eff and noise each need two values, to fit an exponent")
        for noise in self.noise:
            for g in self.gamma_eff:
                yield self.case(self.p, self.gamma_for(g, self.p), noise, self.d)

    @property
    def _known(self) -> bool:
        P = self.cases[0].teacher_overlaps
        plain = self.activation == "erf" and not outside_theorem(self.cases[0])
        return plain and self.p == self.k and np.array_equal(P, np.eye(self.k))

    def claims(self, results: Results) -> Iterator[Claim]:
        stationary = learning_curves.stationarity(results)
        yield stationary
        once = learning_curves.if_stationary(stationary)
        floor = [learning_curves.floor(result) for result in results]
        g = [gamma_eff(result.case) for result in results]
        noise = [result.case.model.noise for result in results]
        for name, symbol, varied, held in ("gamma", "γ", g, noise), ("noise", "Δ", noise, g):
            fit = bootstrap.exponent(floor, varied, groups=held)
            statement = f"The floor is proportional to {symbol}."
            yield judge(f"exponent_{name}", statement, fit, results, 1.0, 0.05, **once)
            if name == "gamma":
                of_odes = learning_curves.ode_floor_exponent(results, varied, held)
                yield judge_against_odes("exponent_gamma", fit, results, of_odes, **once)
        yield judge(
            "control_deviation",
            "The floor is proportional to √Δ, the noise's standard deviation.",
            bootstrap.exponent(floor, noise, groups=g),
            results,
            0.5,
            0.05,
            control=True,
            **once,
        )
        if self._known:
            # The first corrections are of order γ_eff, and γ_eff Δ.
            *_, intercept = bootstrap.regress(_coefficients(results), g, np.multiply(g, noise))
            yield judge(
                "coefficient",
                "As γ_eff → 0, floor/(γ_eff Δ) tends to 1/(√3 π).",
                intercept,
                results,
                _COEFFICIENT,
                0.03 * _COEFFICIENT,
                **once,
            )

    def charts(self, results: Results) -> Iterator[Chart]:
        floor, coefficient, panels = [], [], []
        for colour, (noise, group) in enumerate(group_by(results, lambda c: c.model.noise).items()):
            g = [gamma_eff(result.case) for result in group]
            label = f"Δ = {noise:g}"
            points = estimates(
                label, g, [learning_curves.floor(result) for result in group], group, colour
            )
            floor += [points, power_law("slope 1", points, 1)]
            coefficient.append(estimates(label, g, _coefficients(group), group, colour, "joined"))
            panels.append(risk_panel(group, gamma_eff_label, title=label))
        if self._known:
            ends = [0, max(self.gamma_eff)]
            coefficient.append(Series("1/(√3 π)", ends, [_COEFFICIENT] * 2, "dotted"))
        yield Chart(
            "floor",
            f"The floor, with {self.confidence} intervals. Left: the dotted lines have the slope "
            "1. Right: the floor over γ_eff Δ, with any known limit as γ_eff → 0 dotted.",
            [
                Panel("γ_eff", "risk floor", floor, "xy"),
                Panel("γ_eff", "floor / (γ_eff Δ)", coefficient),
            ],
        )
        yield Chart(
            "risk",
            "The runs behind the floors: SGD's mean with the middle 68% of runs, and the ODE "
            "dashed. A floor is the mean over the last quarter, where the curve must be flat.",
            panels,
        )


STUDY = Plateau
