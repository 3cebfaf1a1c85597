"""The three regimes: the gradient flow, learning to a floor, and the variance term alone."""

from collections.abc import Iterator

import numpy as np

from sgdlimit.analysis import bootstrap, learning_curves
from sgdlimit.analysis.claims import Claim, judge, judge_against_odes
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import (
    Chart,
    Panel,
    Series,
    estimates,
    fraction,
    power_law,
    risk_panel,
)
from sgdlimit.problem import starts
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.studies.base import Results, Study, gamma_eff, gamma_eff_label, with_role
from sgdlimit.values.types import Count, Positive, Positives, Seeds

_LIMITS = {"small": "gradient_flow", "large": "variance"}


def _departure(result: Result, ode: str, blocks: str) -> Array:
    """Replicates of the largest entry of |the seeds' mean - the limit|, at any time.

    Taking the mean first removes the fluctuations, which would hide a small departure.
    """
    gaps = [bootstrap.mean(result.case, result.kept(x)) - result.ode(x, ode=ode) for x in blocks]
    found: Array = np.max([np.abs(gap).max(axis=(1, 2, 3)) for gap in gaps], axis=0)
    return found


def _departures(side: Results, role: str) -> list[Array]:
    blocks = "QM" if role == "small" else "M"  # M never moves under the variance term.
    return [_departure(result, _LIMITS[role], blocks) for result in side]


def _movement_of_ode(result: Result) -> float:
    """M's under the full ODE."""
    return float(np.abs(result.ode("M") - result.ode("M", ode=_LIMITS["large"])).max())


def _rates(side: Results) -> list[float]:
    return [gamma_eff(result.case) for result in side]


class Regimes(Study):
    """SGD against the full ODE and its limits, for γ_eff far below 1, near 1 and far above 1."""

    has_laws_of_the_ode = True

    p: Count = 2
    """Student units."""
    noise: Positive = 0.1
    """The variance Δ of the labels' noise."""
    small: Positives = (1 / 64, 1 / 32, 1 / 16, 1 / 8)
    """At least two values of γ_eff far below 1."""
    middle: Positive = 1
    """A γ_eff near 1."""
    large: Positives = (32, 64, 128, 256)
    """At least two values of γ_eff far above 1."""
    dt: Positive = 2**-14
    """The time of one step for `small` and `large`, which sets d."""
    long_horizon: Positive = 400
    """The horizon for `middle`, whose steps are 32 times as long."""
    horizon: Positive = 8
    seeds: Seeds = 128

    def make_cases(self) -> Iterator[Case]:
        if min(len(self.small), len(self.large)) < 2:
            raise ValueError("small and large each need two values, to fit an exponent")
        if self.keep or starts.is_random(self.parsed_start):
            raise ValueError("this study averages Q and M: leave out keep, and use no random start")
        for role, values in ("small", self.small), ("large", self.large):
            for g in values:
                d = self.dimension(g, self.dt)
                odes = ("full", _LIMITS[role])
                yield self.case(
                    self.p,
                    self.gamma_for(g, self.p),
                    self.noise,
                    d,
                    odes=odes,
                    labels={"role": role},
                )
        yield self.case(
            self.p,
            self.gamma_for(self.middle, self.p),
            self.noise,
            self.dimension(self.middle, 32 * self.dt),
            self.long_horizon,
            odes=("full", "gradient_flow"),
            labels={"role": "middle"},
        )

    def claims(self, results: Results) -> Iterator[Claim]:
        for role, name, statement, expected in (
            (
                "small",
                "gradient_flow_limit",
                "As γ_eff → 0, SGD's distance from the gradient flow shrinks as γ_eff.",
                1.0,
            ),
            ("large", "M_freezes", "For γ_eff ≫ 1, M's movement shrinks as 1/γ_eff.", -1.0),
        ):
            side = with_role(results, role)
            fit = bootstrap.exponent(_departures(side, role), _rates(side))
            yield judge(name, statement, fit, side, expected, 0.1)
            if role == "large":
                of_odes = [_movement_of_ode(result) for result in side]
                yield judge_against_odes(
                    name, fit, side, bootstrap.deterministic_exponent(of_odes, _rates(side))
                )
        for middle in with_role(results, "middle"):
            floor = learning_curves.floor(middle)
            stationary = learning_curves.stationarity([middle])
            yield judge(
                "learns",
                f"At γ_eff = {fraction(self.middle)}, the risk falls below half its first value.",
                floor / bootstrap.mean(middle.case, middle.risk()[:, 0]),
                [middle],
                0.5,
                0.0,
                bound="upper",
            )
            yield stationary
            yield judge(
                "floor_is_the_odes",
                "It then stays at the full ODE's floor: their ratio is 1.",
                floor / middle.ode("risk")[-1],
                [middle],
                1.0,
                0.05,
                **learning_curves.if_stationary(stationary),
            )
            yield judge(
                "control_gradient_flow",
                "There, SGD is no further from the gradient flow than from the full ODE.",
                bootstrap.mean_error(middle, "gradient_flow") / bootstrap.mean_error(middle),
                [middle],
                1.0,
                0.1,
                bound="upper",
                control=True,
            )

    def charts(self, results: Results) -> Iterator[Chart]:
        panels = []
        for role, title in (
            ("small", "γ_eff ≪ 1"),
            ("middle", "γ_eff near 1"),
            ("large", "γ_eff ≫ 1"),
        ):
            side = with_role(results, role)
            if len(side) > 2:
                side = [side[0], side[-1]]
            for result in side[:1]:
                _, limit = result.case.odes
                risk = result.ode("risk", ode=limit)
                name = limit.replace("_", " ")
                shown = risk > result.risk_moments.mean.min() / 10
                line = Series(f"limit: {name}", result.case.time[shown], risk[shown], "dotted")
                panels.append(risk_panel(side, gamma_eff_label, title=title, besides=[line]))
        yield Chart(
            "risk",
            "The risk in the three regimes: SGD's mean with the middle 68% of runs, the full ODE "
            "dashed, and its limit dotted.",
            panels,
        )
        panels = []
        for role, label, slope in (
            ("small", "distance from the gradient flow", 1),
            ("large", "movement of M", -1),
        ):
            if side := with_role(results, role):
                points = estimates("SGD", _rates(side), _departures(side, role), side)
                law = power_law(f"slope {slope}".replace("-", "−"), points, slope)
                panels.append(Panel("γ_eff", label, [points, law], "xy"))
        yield Chart(
            "limits",
            "How far the mean of the runs is from each limit, as the largest entry at any time, "
            f"with {self.confidence} intervals. The dotted lines have the predicted slopes.",
            panels,
        )


STUDY = Regimes
