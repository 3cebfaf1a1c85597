"""The kind `regimes`, which tests the ODE's three regimes in the effective learning rate γ_eff.

The ODE has a learning term and a variance term, which comes from the steps' noise. A case's role
names its regime. For `small` γ_eff only learning is left, which is the *gradient flow*. For
`middle` γ_eff both act, and the risk falls to a *floor*. For `large` γ_eff only the variance is
left, so the overlaps M of the students with the teachers stay put, while those among the students,
Q, move. The ODE named "full" has both terms.

An array of *resamples* has a statistic of the runs first, and then its bootstrap resamples.
"""

from collections.abc import Iterator

import numpy as np

from sgdlimit.analysis import bootstrap, learning_curves
from sgdlimit.analysis.claims import Claim, judge, judge_against_odes
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import Chart, Panel, Series, estimates, fraction, power_law, risk_panel
from sgdlimit.problem import starts
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.studies.base import Results, Study, gamma_eff, gamma_eff_label, with_role
from sgdlimit.values.types import Count, Positive, Positives, Seeds

_LIMIT_ODES = {"small": "gradient_flow", "large": "variance"}
_MIDDLE_DT_FACTOR = 32  # The `middle` case runs far longer than the rest, so it has longer steps.


def _departure(result: Result, ode: str, blocks: str) -> Array:
    """Return resamples of the largest entry of |the runs' mean − this ODE|, in these blocks and at
    any time.

    Taking the mean first removes the fluctuations, which would hide a small departure.
    """
    gaps = [
        bootstrap.mean(result.case, result.kept(block)) - result.ode(block, ode=ode)
        for block in blocks
    ]
    largest: Array = np.max([np.abs(gap).max(axis=(1, 2, 3)) for gap in gaps], axis=0)
    return largest


def _departures(runs: Results, role: str) -> list[Array]:
    """Return resamples of each result's departure from the limit that goes with this role."""
    blocks = "QM" if role == "small" else "M"  # M never moves under the variance term.
    return [_departure(result, _LIMIT_ODES[role], blocks) for result in runs]


def _movement_of_ode(result: Result) -> float:
    """Return the furthest that an entry of M moves under the full ODE."""
    return float(np.abs(result.ode("M") - result.ode("M", ode=_LIMIT_ODES["large"])).max())


def _gamma_effs(runs: Results) -> list[float]:
    return [gamma_eff(result.case) for result in runs]


class Regimes(Study):
    """Compares SGD with the ODE and its limits, for γ_eff far below 1, near 1 and far above 1."""

    has_laws_of_the_ode = True  # So a failed claim is inconclusive if the ODE itself fails it too.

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

    def _case(
        self, role: str, g: float, dt: float, limit: str, horizon: float | None = None
    ) -> Case:
        """Return the case at γ_eff = g and the step time nearest `dt`, which solves both the full
        ODE and the one named `limit`."""
        gamma = self.gamma_for(g, self.p)
        d = self.dimension(g, dt)
        return self.case(
            self.p, gamma, self.noise, d, horizon, odes=("full", limit), labels={"role": role}
        )

    def make_cases(self) -> Iterator[Case]:
        if min(len(self.small), len(self.large)) < 2:
            raise ValueError("small and large each need two values, to fit an exponent")
        if self.keep or starts.is_random(self.parsed_start):
            raise ValueError("this study averages Q and M: leave out keep, and use no random start")
        for role, values in ("small", self.small), ("large", self.large):
            for g in values:
                yield self._case(role, g, self.dt, _LIMIT_ODES[role])
        dt = _MIDDLE_DT_FACTOR * self.dt
        yield self._case("middle", self.middle, dt, "gradient_flow", self.long_horizon)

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
            runs = with_role(results, role)
            fit = bootstrap.exponent(_departures(runs, role), _gamma_effs(runs))
            yield judge(name, statement, fit, runs, expected=expected, tolerance=0.1)
            if role == "large":
                ode_movements = [_movement_of_ode(result) for result in runs]
                ode_exponent = bootstrap.deterministic_exponent(ode_movements, _gamma_effs(runs))
                yield judge_against_odes(name, fit, runs, ode_exponent)
        (middle,) = with_role(results, "middle")
        floor = learning_curves.floor(middle)
        stationary = learning_curves.stationarity([middle])
        yield judge(
            "learns",
            f"At γ_eff = {fraction(self.middle)}, the risk falls below half its first value.",
            floor / bootstrap.mean(middle.case, middle.risk()[:, 0]),
            [middle],
            expected=0.5,
            tolerance=0.0,
            bound="upper",
        )
        yield stationary
        yield judge(
            "floor_is_the_odes",
            "It then stays at the full ODE's floor: their ratio is 1.",
            floor / middle.ode("risk")[-1],
            [middle],
            expected=1.0,
            tolerance=0.05,
            **learning_curves.if_stationary(stationary),
        )
        yield judge(
            "control_gradient_flow",
            "There, SGD is no further from the gradient flow than from the full ODE.",
            bootstrap.mean_error(middle, "gradient_flow") / bootstrap.mean_error(middle),
            [middle],
            expected=1.0,
            tolerance=0.1,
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
            runs = with_role(results, role)
            if len(runs) > 2:
                runs = [runs[0], runs[-1]]
            result = runs[0]
            _, limit = result.case.odes
            risk = result.ode("risk", ode=limit)
            name = limit.replace("_", " ")
            # A limit with no floor would stretch the logarithmic axis far below the runs.
            shown = risk > result.risk_moments.mean.min() / 10
            line = Series(f"limit: {name}", result.case.time[shown], risk[shown], "dotted")
            panels.append(risk_panel(runs, gamma_eff_label, title=title, besides=[line]))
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
            runs = with_role(results, role)
            points = estimates("SGD", _gamma_effs(runs), _departures(runs, role), runs)
            law = power_law(f"slope {slope}".replace("-", "−"), points, slope)
            panels.append(Panel("γ_eff", label, [points, law], log="xy"))
        yield Chart(
            "limits",
            "The largest gap between the runs' mean and each limit: in Q and M on the left, and in "
            f"M on the right, with {self.confidence} intervals. The predicted slopes are dotted.",
            panels,
        )


STUDY = Regimes
