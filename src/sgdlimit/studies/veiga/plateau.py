"""The kind `plateau`, which tests that the risk's floor is proportional to γΔ.

With noise of variance Δ on the labels, SGD at the learning rate γ stops improving at a *floor*,
which is measured as the mean risk over the last quarter of a run. For p erf students and k = p
teachers that are orthonormal (P = I), the coefficient is known as the effective learning rate γ_eff
tends to 0. No floor is judged until the risk is shown to have stopped moving.
"""

import math
from collections.abc import Iterator

import numpy as np

from sgdlimit.analysis import bootstrap, learning_curves
from sgdlimit.analysis.claims import Claim, judge, judge_against_odes
from sgdlimit.figures.charts import Chart, Panel, Series, estimates, power_law, risk_panel
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.runs.description import outside_theorem
from sgdlimit.studies.base import Results, Study, gamma_eff, gamma_eff_label, group_by
from sgdlimit.values.types import Count, Positive, Positives, Records, Seeds

_COEFFICIENT = 1 / (math.sqrt(3) * math.pi)  # For erf, p = k and P = I, as γ_eff → 0.


def _coefficients(results: Results) -> list[Array]:
    """Return, for each result, the bootstrap's resamples of floor/(γ_eff Δ)."""
    return [
        learning_curves.floor(result) / (result.case.model.gamma_eff * result.case.model.noise)
        for result in results
    ]


class Plateau(Study):
    """Tests how the *floor*, the risk at which learning ends, depends on γ and on the noise Δ.

    It fits an exponent for each. For erf units with p = k and P = I, it also extrapolates
    floor/(γ_eff Δ) to γ_eff = 0, where that should be 1/(√3 π).
    """

    has_laws_of_the_ode = True  # So a failed claim is inconclusive if the ODE itself fails it too.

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
    keep: Count | None = 1  # The seeds whose Q and M are stored. No claim reads those.

    def estimated_case_count(self) -> int:
        return len(self.gamma_eff) * len(self.noise)

    def make_cases(self) -> Iterator[Case]:
        if min(len(self.gamma_eff), len(self.noise)) < 2:
            raise ValueError("gamma_eff and noise each need two values, to fit an exponent")
        for noise in self.noise:
            for g in self.gamma_eff:
                yield self.case(self.p, self.gamma_for(g, self.p), noise, self.d)

    @property
    def _knows_coefficient(self) -> bool:
        """True if the model is the one for which `_COEFFICIENT` holds."""
        P = self.cases[0].teacher_overlaps
        is_vanilla_erf = self.activation == "erf" and not outside_theorem(self.cases[0])
        return is_vanilla_erf and self.p == self.k and np.array_equal(P, np.eye(self.k))

    def claims(self, results: Results) -> Iterator[Claim]:
        stationary = learning_curves.stationarity(results)
        yield stationary
        if_stationary = learning_curves.if_stationary(stationary)
        floors = [learning_curves.floor(result) for result in results]
        g = [gamma_eff(result.case) for result in results]
        noise = [result.case.model.noise for result in results]
        for name, symbol, varied, held in ("gamma", "γ", g, noise), ("noise", "Δ", noise, g):
            fit = bootstrap.exponent(floors, varied, groups=held)
            yield judge(
                f"exponent_{name}",
                f"The floor is proportional to {symbol}.",
                fit,
                results,
                expected=1.0,
                tolerance=0.05,
                **if_stationary,
            )
            if name == "gamma":
                ode_exponent = learning_curves.ode_floor_exponent(results, varied, held)
                yield judge_against_odes(
                    "exponent_gamma", fit, results, ode_exponent, **if_stationary
                )
        yield judge(
            "control_deviation",
            "The floor is proportional to √Δ, the noise's standard deviation.",
            bootstrap.exponent(floors, noise, groups=g),
            results,
            expected=0.5,
            tolerance=0.05,
            control=True,
            **if_stationary,
        )
        if self._knows_coefficient:
            # The first corrections are of order γ_eff, and γ_eff Δ.
            *_, intercept = bootstrap.regress(_coefficients(results), g, np.multiply(g, noise))
            yield judge(
                "coefficient",
                "As γ_eff → 0, floor/(γ_eff Δ) tends to 1/(√3 π).",
                intercept,
                results,
                _COEFFICIENT,
                0.03 * _COEFFICIENT,
                **if_stationary,
            )

    def charts(self, results: Results) -> Iterator[Chart]:
        floor_series, coefficient_series, risk_panels = [], [], []
        by_noise = group_by(results, lambda case: case.model.noise)
        for colour, (noise, group) in enumerate(by_noise.items()):
            g = [gamma_eff(result.case) for result in group]
            label = f"Δ = {noise:g}"
            floors = [learning_curves.floor(result) for result in group]
            points = estimates(label, g, floors, group, colour)
            floor_series += [points, power_law("slope 1", points, 1)]
            coefficient_series.append(
                estimates(label, g, _coefficients(group), group, colour, "joined")
            )
            risk_panels.append(risk_panel(group, gamma_eff_label, title=label))
        if self._knows_coefficient:
            ends = [0, max(self.gamma_eff)]
            coefficient_series.append(Series("1/(√3 π)", ends, [_COEFFICIENT] * 2, "dotted"))
        yield Chart(
            "floor",
            f"The floor, with {self.confidence} intervals. Left: the dotted lines have the slope "
            "1. Right: the floor over γ_eff Δ, with any known limit as γ_eff → 0 dotted.",
            [
                Panel("γ_eff", "risk floor", floor_series, log="xy"),
                Panel("γ_eff", "floor / (γ_eff Δ)", coefficient_series),
            ],
        )
        yield Chart(
            "risk",
            "The runs behind the floors: SGD's mean with the middle 68% of runs, and the ODE "
            "dashed. A floor is the mean over the last quarter, where the curve must be flat.",
            risk_panels,
        )


STUDY = Plateau
