"""The kind `mean_field`, which measures how fast a wide student's ODE nears its mean field.

The *gradient flow* is the ODE's limit for a small effective learning rate γ_eff, and the *mean
field* is the gradient flow's limit as the number of students p grows. The claims compare those two
solutions, in the overlaps Q and M and in the risk. No run enters them, so their intervals come from
the solver's errors. SGD is run only to be drawn beside them, with the "full" ODE, which is the one
before either limit.
"""

from collections.abc import Iterator

import numpy as np

from sgdlimit.analysis.bootstrap import Estimate
from sgdlimit.analysis.claims import Claim
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import SGD_AND_ODE, Chart, Panel, Series, Style, power_law, risk_curves
from sgdlimit.problem import starts
from sgdlimit.runs.case import Case
from sgdlimit.studies.base import Results, Study
from sgdlimit.values.types import Count, Counts, NotNegative, Positive, Records, Seeds


def _gap(result: Result, ode: str, names: tuple[str, ...]) -> Estimate:
    """Return the largest gap between this ODE and the mean field, in the named quantities and at
    any record. Its interval is that of the two solves' errors."""
    gap = max(
        np.abs(result.ode(name, ode=ode) - result.ode(name, ode="mean_field")).max()
        for name in names
    )
    error = result.solver_error_of(ode) + result.solver_error_of("mean_field")
    return Estimate(gap, max(gap - error, 0), gap + error)


def _exponent(results: Results, ode: str, names: tuple[str, ...]) -> Estimate:
    """Return the gap's exponent in p, by least squares. Its interval holds every exponent that gaps
    within their own intervals could give."""
    log_p = np.log([result.case.model.p for result in results])
    weights = (log_p - log_p.mean()) / (len(log_p) * log_p.var())
    # The slope is the sum of weights·ln(gap), so each term's two extremes add up to its bounds.
    values, lows, highs = np.log([_gap(result, ode, names) for result in results]).T
    ends = np.sort([weights * lows, weights * highs], axis=0).sum(axis=1)
    return Estimate(float(weights @ values), *ends.tolist())


class MeanField(Study):
    """Tests how fast the ODE of a wide student approaches its limit of infinite width.

    The *gradient flow* is the ODE's limit for a small learning rate, and the *mean field* is the
    gradient flow's limit for large p. The gap between the two should close at least as fast as
    p^(−1/2). The control is an ODE with γ doubled, whose gap stays open at any p.
    """

    p: Counts = (8, 16, 32, 64, 128, 256)
    """At least two widths."""
    gamma_eff: Positive = 1 / 4
    """The effective learning rate of the full ODE, and of the SGD that is drawn with it. It is at
    most 1, since above that the time t has another unit than in the limits."""
    dt: Positive = 2**-11
    """The time of one step, which sets d."""
    noise: NotNegative = 0.01
    """The variance Δ of the labels' noise."""
    horizon: Positive = 10
    records: Records = 21
    seeds: Seeds = 8
    keep: Count | None = 1  # The seeds whose Q and M are stored. No claim reads those.

    def make_cases(self) -> Iterator[Case]:
        if len(self.p) < 2 or self.gamma_eff > 1 or starts.is_random(self.parsed_start):
            raise ValueError("this study needs two widths, gamma_eff ≤ 1, and no random start")
        d = self.dimension(self.gamma_eff, self.dt)
        odes = "full", "gradient_flow", "mean_field", "doubled"
        for p in self.p:
            yield self.case(p, self.gamma_for(self.gamma_eff, p), self.noise, d, odes=odes)

    def claims(self, results: Results) -> Iterator[Claim]:
        for name, subject, ode, names in (
            ("gap_in_overlaps", "gradient flow's gap in Q and M", "gradient_flow", ("Q", "M")),
            ("gap_in_risk", "gradient flow's gap in risk", "gradient_flow", ("risk",)),
            ("control_doubled", "gap in Q and M with γ doubled", "doubled", ("Q", "M")),
        ):
            measured = _exponent(results, ode, names)
            is_resolved = np.isfinite(measured).all()
            yield Claim(
                name,
                f"From the mean field, the {subject} closes at least as fast as p^(−1/2).",
                measured,
                expected=-0.5,
                tolerance=0.0,
                bound="upper",
                control=ode == "doubled",
                diagnostic="" if is_resolved else "a gap is within the solver's error",
                note="This is about the ODEs alone. Its interval is from the solver's errors.",
            )

    def charts(self, results: Results) -> Iterator[Chart]:
        p = [result.case.model.p for result in results]
        curves = (
            ("gradient flow, Q and M", "gradient_flow", ("Q", "M")),
            ("gradient flow, risk", "gradient_flow", ("risk",)),
            ("full ODE, Q and M", "full", ("Q", "M")),
            ("γ doubled, Q and M", "doubled", ("Q", "M")),
        )
        gaps = []
        for colour, (label, ode, names) in enumerate(curves):
            sizes = [_gap(result, ode, names).value for result in results]
            gaps.append(Series(label, p, sizes, "joined", colour))
        gaps.append(power_law("slope −1/2", gaps[0], -0.5))
        widest = results[-1]
        risks = risk_curves(f"p = {p[-1]}", widest, 0)
        for colour, ode in enumerate(["gradient_flow", "mean_field"], 1):
            style: Style = "dotted" if ode == "mean_field" else "line"
            label = ode.replace("_", " ")
            risk = widest.ode("risk", ode=ode)
            risks.append(Series(label, widest.case.time, risk, style, colour))
        yield Chart(
            "mean_field",
            "Left: the largest gap from the mean field, against the width. Right: the risk of the "
            "widest student, with the full ODE and the two flows, which are its limits at small "
            "γ_eff.",
            [
                Panel("width p", "gap from the mean field", gaps, log="xy"),
                Panel("time t", "risk R", risks, log="y", key=SGD_AND_ODE),
            ],
        )


STUDY = MeanField
