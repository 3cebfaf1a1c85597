"""Where the bound stops being useful: leaving the symmetric plateau from a random start."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.claims import Claim, judge
from sgdlimit.analysis.learning_curves import interpolated_passage_steps, never_crossed_note
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import Chart, Panel, Series, constant_curves, estimates
from sgdlimit.problem import starts
from sgdlimit.problem.model import Model, changed_options
from sgdlimit.problem.state import Array
from sgdlimit.runs import diagnostics
from sgdlimit.runs.case import MAX_STEPS, Case
from sgdlimit.studies.base import Results, Study, with_role
from sgdlimit.values.types import (
    Count,
    Counts,
    NotNegative,
    Positive,
    Records,
    Seeds,
    StartSpec,
    Whole,
)

_OTHERS = "`kind: passage` times any model"
_TOLERANCE = 0.05  # Of the claims on the diffusion.
_EARLY = 10  # A time by which the runs have settled on the plateau, and not yet left it.


def _log_d(results: Results) -> Array:
    return np.log([float(result.case.d) for result in results])


class _Plateau(NamedTuple):
    risk: float
    mu: float  # The largest eigenvalue of Dψ there.


class Escape(Study):
    """From a random start, with p = k, the time to leave the symmetric plateau grows as
    ln(d)/(2μ). Here μ is the unstable eigenvalue of Dψ at the fixed point that the symmetric
    solution tends to. A run has left once its risk is half of that point's.

    SGD cannot reach the d at which that slope is exact. So for erf, the diffusion is held against
    SGD at each `d`, and then against the law at each `far_d`."""

    d: Counts = (1000, 4000, 16000)
    """At least two input dimensions."""
    far_d: Counts = (10**10, 10**15)
    """At least two for the diffusion alone. Their horizons grow with ln d."""
    gamma_eff: Positive = 1
    """The effective learning rate."""
    noise: NotNegative = 0
    """The variance Δ of the labels' noise."""
    tolerance: Positive = 0.25
    """How far a slope of SGD may be from its prediction, as a fraction of it."""
    error_seeds: Count = 64
    """How many of the runs are also held against their own ODE, which costs more than they do."""
    diffusion_seeds: Whole = 1536
    """The diffusion's runs at each dimension. With 0, there are none."""
    start: StartSpec = {"name": "random"}  # noqa: RUF012
    horizon: Positive = 260
    records: Records = 131
    seeds: Seeds = 1536
    keep: Count | None = 1

    def _diffusions(self, model: Model) -> Iterator[Case]:
        if self.activation != "erf" or not self.diffusion_seeds:
            return
        seeds = max(2, self.diffusion_seeds)
        common: dict[str, Any] = {
            "engine": "diffusion",
            "device": "cpu",
            "seeds": seeds,
            "odes": (),
        }
        for d in self.d:
            if not diagnostics.reason_not_to_run(
                near := self.case_for_model(model, d, labels={"role": "near"}, **common)
            ):
                yield near
        for d in self.far_d:
            horizon = self.horizon_of(model) * max(math.log(d) / math.log(self.d[-1]), 1)
            if horizon / model.dt(d) <= MAX_STEPS:
                yield self.case_for_model(model, d, horizon, labels={"role": "far"}, **common)

    def make_cases(self) -> Iterator[Case]:
        if min(len(self.d), len(self.far_d), self.k) < 2 or self.start != {"name": "random"}:
            raise ValueError(
                "this study needs two values of d and of far_d, k ≥ 2, and the start 'random'; "
                + _OTHERS
            )
        model = self.model(self.k, self.gamma_for(self.gamma_eff, self.k), self.noise)
        if self.activation not in ("erf", "tanh") or set(changed_options(model)) - {"inputs"}:
            raise ValueError(
                "this study knows the plateau of erf and tanh only, with no variant; " + _OTHERS
            )
        for d in self.d:
            case = self.case_for_model(
                model, d, odes=(), diffusion_step=None, labels={"role": "time"}
            )
            yield case
            yield replace(
                case,
                odes=("full",),
                seeds=max(2, self.error_seeds),
                keep=1,
                labels={"role": "error"},
            )
        yield from self._diffusions(model)

    def is_needed(self, case: Case) -> bool:
        return case.backend.is_exact

    @cached_property
    def _plateau(self) -> _Plateau:
        from sgdlimit.theory.means.risk import risk
        from sgdlimit.theory.stability import fixed_points

        model = self.cases[0].model
        found = fixed_points.reached_from(
            model, starts.at_infinite_d(starts.Start("random"), model)
        )
        if found is None:
            raise ValueError("the ODE from a random start comes to no plateau with these settings")
        height = risk(model, np.eye(self.k), found.blocks).value
        return _Plateau(float(height), float(found.eigenvalues[0].real))

    @cached_property
    def _growth(self) -> tuple[Array, Array]:
        """Some times, and ∫μ dt up to each, along the ODE from the random start at d = ∞.

        That solution is symmetric, and nears its plateau so slowly that μ is still rising when
        runs of any feasible d leave.
        """
        from scipy.integrate import cumulative_trapezoid

        from sgdlimit.theory.noise.linearisation import Linearisation
        from sgdlimit.theory.solving.trajectory import states_at

        grid = np.linspace(0, self.horizon_of(self.cases[0].model), 201)
        model = self.cases[0].model
        near = Linearisation(model, starts.at_infinite_d(starts.Start("random"), model))
        mu = [near.largest_eigenvalue(state) for state in states_at(near.drift, grid).values]
        return grid, cumulative_trapezoid(mu, grid, initial=0)

    def _times(self, result: Result) -> Array:
        steps = interpolated_passage_steps(result.risk(), result.case.steps, self._plateau.risk / 2)
        return steps * result.case.dt

    def _medians(self, results: Results) -> list[Array]:
        return [bootstrap.median(result.case, self._times(result)) for result in results]

    def _slope_claim(self, name: str, words: str, results: Results, tolerance: float) -> Claim:
        mu = self._plateau.mu
        return judge(
            name,
            f"{words} median time to leave the plateau grows as ln(d)/(2μ).",
            bootstrap.slope(self._medians(results), _log_d(results)),
            results,
            1 / (2 * mu),
            tolerance / (2 * abs(mu)),
            diagnostic="the plateau is stable, so runs do not leave it" if mu <= 0 else "",
            note=f"μ = {mu:.5f}. {never_crossed_note(results, self._times)}",
        )

    def _time_claims(self, timed: Results) -> Iterator[Claim]:
        slope = self._slope_claim("escape_slope", "SGD's", timed, self.tolerance)
        yield slope
        growths = [np.interp(each, *self._growth, right=np.nan) for each in self._medians(timed)]
        yield judge(
            "escape_growth",
            "With μ taken along the symmetric solution, ∫μ dt up to that time grows as ln(d)/2.",
            bootstrap.slope(growths, _log_d(timed)),
            timed,
            0.5,
            self.tolerance / 2,
        )
        yield replace(
            slope,
            name="control_no_delay",
            statement="That time is the same at every d, as it would be with no saddle.",
            expected=0.0,
            control=True,
            note="",
        )

    def _diffusion_claims(self, results: Results) -> Iterator[Claim]:
        timed = {result.case.d: result for result in with_role(results, "time")}
        for near in with_role(results, "near"):
            both = [timed[near.case.d], near]
            of_sgd, of_diffusion = self._medians(both)
            statement = f"At d = {near.case.d}, SGD's median time over the diffusion's is 1."
            name = f"diffusion_agrees(d = {near.case.d})"
            yield judge(name, statement, of_sgd / of_diffusion, both, 1.0, _TOLERANCE)
        if len(far := with_role(results, "far")) > 1:
            words = f"From d = {far[0].case.d:.3g} to {far[-1].case.d:.3g}, the diffusion's"
            yield self._slope_claim("escape_slope_far", words, far, _TOLERANCE)

    def claims(self, results: Results) -> Iterator[Claim]:
        yield from self._time_claims(with_role(results, "time"))
        yield from self._diffusion_claims(results)
        measured = with_role(results, "error")
        d = [result.case.d for result in measured]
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

    def _time_series(self, results: Results) -> list[Series]:
        series = []
        engines = {"SGD": ("time",), "the diffusion": ("near", "far")}
        for colour, (label, roles) in enumerate(engines.items()):
            if own := with_role(results, *roles):
                d = [float(result.case.d) for result in own]
                series.append(estimates(label, d, self._medians(own), own, colour))
        last = series[-1]
        line = np.log(last.x) / (2 * self._plateau.mu)
        line += np.asarray(last.y)[-1] - line[-1]
        return [*series, Series("slope 1/(2μ)", last.x, line, "dotted")]

    def charts(self, results: Results) -> Iterator[Chart]:
        measured, times = with_role(results, "error"), self._time_series(results)
        results = with_role(results, "time")
        plateau = self._plateau.risk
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
            "The median risk, between its quartiles; the median time to leave the plateau, with "
            "the law's slope dotted; and C(t), each run's distance from its own ODE over √δt. "
            "The diffusion only approximates SGD. Where C(t) swells, the bound says little.",
            [
                Panel("time t", "risk R", risks, "y"),
                Panel("dimension d", "time to escape", times, "x"),
                Panel("time t", "C(t) = mean ‖Ω − Ω̄‖∞ / √δt", constants, "y"),
            ],
        )


STUDY = Escape
