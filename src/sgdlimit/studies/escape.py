"""Where the bound stops being useful: leaving the symmetric plateau from a random start."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.claims import Claim, judge
from sgdlimit.analysis.passage import first_passage
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import Chart, Panel, Series, constant_curves, estimates
from sgdlimit.problem.model import variants
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.studies._base import Results, Study, with_role
from sgdlimit.values.kinds import Count, Counts, NotNegative, Positive, Records, StartSpec

_OTHERS = "`kind: passage` times any model"
_EARLY = 10  # A time by which the runs have settled on the plateau, and not yet left it.


class _Plateau(NamedTuple):
    risk: float
    mu: float  # The largest eigenvalue of Dψ there.


class Escape(Study):
    """From a random start, with p = k, the time to leave the symmetric plateau grows as
    ln(d)/(2μ), where μ is the unstable eigenvalue of Dψ there. A run has left once its risk is
    half of the plateau's."""

    d: Counts = (1000, 4000, 16000)
    """At least two input dimensions."""
    gamma_eff: Positive = 1
    """The effective learning rate."""
    noise: NotNegative = 0
    """The variance Δ of the labels' noise."""
    tolerance: Positive = 0.25
    """How far a slope may be from its prediction, as a fraction of it."""
    error_seeds: Count = 64
    """How many of the runs are also held against their own ODE, which costs more than they do."""
    start: StartSpec = {"name": "random"}  # noqa: RUF012
    horizon: Positive = 260
    records: Records = 131
    seeds: Count = 1536
    keep: Count | None = 1

    def make_cases(self) -> Iterator[Case]:
        if len(self.d) < 2 or self.k < 2 or self.start != {"name": "random"}:
            raise ValueError(
                "this study needs two values of d, k ≥ 2, and the start 'random'; " + _OTHERS
            )
        for d in self.d:
            case = self.case(
                self.k,
                self.gamma_for(self.gamma_eff, self.k),
                self.noise,
                d,
                odes=(),
                labels={"role": "time"},
            )
            if self.activation not in ("erf", "tanh") or set(variants(case.model)) - {"inputs"}:
                raise ValueError(
                    "this study knows the plateau of erf and tanh only, with no variant; " + _OTHERS
                )
            yield case
            yield replace(
                case,
                odes=("full",),
                seeds=max(2, self.error_seeds),
                keep=1,
                labels={"role": "error"},
            )

    @cached_property
    def _plateau(self) -> _Plateau:
        from sgdlimit.theory import fixed_points
        from sgdlimit.theory.risk import risk

        model = self.cases[0].model
        guess = fixed_points.symmetric_guess(model)
        found = fixed_points.near(model, guess)
        height = risk(model, guess.P, found.blocks).value
        return _Plateau(float(height), float(found.eigenvalues[0].real))

    def _growth(self, t: Array) -> Array:
        """∫μ dt up to each time, along the ODE from the random start at d = ∞.

        That solution is symmetric, and nears its plateau so slowly that μ is still rising when
        runs of any feasible d leave.
        """
        from scipy.integrate import cumulative_trapezoid

        from sgdlimit.theory.linear import Linearisation
        from sgdlimit.theory.solver import states

        grid = np.linspace(0, self.horizon_of(self.cases[0].model), 201)
        start = Overlaps(np.eye(self.k), np.zeros((self.k, self.k)))
        near = Linearisation(self.cases[0].model, start)
        mu = [near.largest_eigenvalue(state) for state in states(near.drift, grid).values]
        integral = cumulative_trapezoid(mu, grid, initial=0)
        return np.asarray(np.interp(t, grid, integral, right=np.nan))

    def _times(self, result: Result) -> Array:
        steps = first_passage(result.risk(), result.case.steps, self._plateau.risk / 2)
        return steps * result.case.dt

    def claims(self, results: Results) -> Iterator[Claim]:
        measured = with_role(results, "error")
        results = with_role(results, "time")
        d = [result.case.d for result in results]
        mu = self._plateau.mu
        medians = [bootstrap.median(result.case, self._times(result)) for result in results]
        stayed = ", ".join(f"{np.isinf(self._times(r)).sum()} at d = {r.case.d}" for r in results)
        yield judge(
            "escape_slope",
            "The median time to leave the plateau grows as ln(d)/(2μ).",
            bootstrap.slope(medians, np.log(d)),
            results,
            1 / (2 * mu),
            self.tolerance / (2 * abs(mu)),
            doubt="the plateau is stable, so runs do not leave it" if mu <= 0 else "",
            note=f"μ = {mu:.5f}. Runs that never left, of {self.seeds}: {stayed}.",
        )
        yield judge(
            "escape_growth",
            "With μ taken along the symmetric solution, ∫μ dt up to that time grows as ln(d)/2.",
            bootstrap.slope(list(self._growth(np.array(medians))), np.log(d)),
            results,
            0.5,
            self.tolerance / 2,
        )
        last = measured[-1]
        early = last.until(max(_EARLY, last.case.time[1]))
        yield judge(
            "error_swells",
            f"At d = {last.case.d}, the escape makes the error over five times what it was up to "
            f"t = {_EARLY}.",
            bootstrap.mean_error(last) / bootstrap.mean_error(early),
            [last],
            5.0,
            0.0,
            bound="lower",
        )
        yield judge(
            "error_stops_falling",
            "Through the escape, the error falls more slowly in d than d^(−1/4).",
            bootstrap.exponent([bootstrap.mean_error(r) for r in measured], d),
            measured,
            -0.25,
            0.0,
            bound="lower",
        )

    def charts(self, results: Results) -> Iterator[Chart]:
        measured = with_role(results, "error")
        results = with_role(results, "time")
        d = [result.case.d for result in results]
        plateau, mu = self._plateau
        points = estimates(
            "SGD", d, [bootstrap.median(r.case, self._times(r)) for r in results], results
        )
        line = np.log(d) / (2 * mu)
        law = Series("slope 1/(2μ)", d, line + np.mean(np.subtract(points.y, line)), "dotted")
        risks, constants = [], []
        for colour, result in enumerate(results):
            label, t = f"d = {result.case.d}", result.case.time
            low, median, high = np.quantile(result.risk(), [0.25, 0.5, 0.75], axis=0)
            shown = median > plateau / 100
            risks.append(
                Series(label, t[shown], median[shown], "band", colour, low[shown], high[shown])
            )
            constants += constant_curves(label, measured[colour], colour)
        horizon = self.horizon_of(results[0].case.model)
        risks.append(Series("the plateau", [0, horizon], [plateau] * 2, "dotted"))
        yield Chart(
            "escape",
            "The median risk, between its quartiles, leaves the plateau later at each larger d, "
            "linearly in ln d. Meanwhile C(t), each run's distance from its own ODE "
            "over √δt, swells: the bound still holds at fixed t, but says little about the escape.",
            [
                Panel("time t", "risk R", risks, "y"),
                Panel("dimension d", "time to escape", [points, law], "x"),
                Panel("time t", "C(t) = mean ‖Ω − Ω̄‖∞ / √δt", constants, "y"),
            ],
        )


STUDY = Escape
