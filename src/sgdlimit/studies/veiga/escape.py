"""The kind `escape`, which times SGD's escape from the symmetric plateau.

From a random start, the students' overlaps with the teachers are of order 1/√d in dimension d, so
the students begin nearly alike. The ODE takes them to a saddle point, at which the risk stays on a
*plateau*. Their differences grow there as exp(μt), where μ is the largest eigenvalue of Dψ, the
derivative of the ODE's right side. So they leave after a time of about ln(d)/(2μ). The theorem's
bound on a run's error, its largest distance from the ODE, says little about such long times.

There are as many students p as teachers k. The *diffusion* approximates SGD by the ODE with a
Gaussian noise added, and can take far longer steps. The cases have four roles: `time` times SGD,
`error` compares runs with their ODEs, and `near` and `far` time the diffusion at SGD's own d and
far beyond. An array of *resamples* has a statistic of the runs, and then its bootstrap resamples.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.claims import Claim, judge
from sgdlimit.analysis.expected_seeds import ESCAPE_SPREAD, PlannedEstimate, slope_in_log_d
from sgdlimit.analysis.learning_curves import interpolated_passage_steps, never_crossed_note
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import Chart, Panel, Series, constant_curves, estimates
from sgdlimit.problem import starts
from sgdlimit.problem.model import Model, changed_options
from sgdlimit.problem.state import Array
from sgdlimit.runs import diagnostics
from sgdlimit.runs.case import MAX_STEPS, Case
from sgdlimit.studies.base import Results, Study, mean_errors, with_role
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

_ADVICE = "`kind: passage` times any model"
_DIFFUSION_TOLERANCE = 0.05  # The relative tolerance of the claims on the diffusion.
# Through the escape, errors vary by about this multiple of their mean, and their exponent of d is
# about this far above its bound of −1/4. Only the plan reads these.
_ERROR_SPREAD, _ERROR_EXPONENT_MARGIN = 1.2, 0.2
_EARLY_TIME = 10  # A time by which the runs have settled on the plateau, and not yet left it.


def _log_d(results: Results) -> Array:
    return np.log([float(result.case.d) for result in results])


class Plateau(NamedTuple):
    """The saddle point that the symmetric solution tends to."""

    risk: float
    mu: float  # The largest eigenvalue of Dψ there.


class Escape(Study):
    """Tests how long SGD takes to leave the symmetric plateau, from a random start with p = k.

    The time should grow as ln(d)/(2μ), where μ is the unstable eigenvalue of the ODE's Jacobian at
    the plateau's fixed point. A run has left once its risk is half of that point's. The law is
    exact only at dimensions that SGD cannot reach. So for erf units, the approximate engine
    `diffusion` is compared with SGD at each `d`, and then with the law at each `far_d`.
    """

    d: Counts = (1000, 4000, 16000)
    """At least two input dimensions."""
    far_d: Counts = (10**10, 10**15)
    """At least two dimensions for the diffusion alone. Their horizons grow with ln d."""
    gamma_eff: Positive = 1
    """The effective learning rate."""
    noise: NotNegative = 0
    """The variance Δ of the labels' noise."""
    tolerance: Positive = 0.25
    """How far a slope of SGD may be from its prediction, as a fraction of it."""
    error_seeds: Count = 64
    """How many runs at each `d` are compared with their own ODE, which costs more than the run
    does."""
    diffusion_seeds: Whole = 1536
    """The diffusion's runs at each dimension. With 0, there are none."""
    start: StartSpec = {"name": "random"}  # noqa: RUF012
    horizon: Positive = 260
    records: Records = 131
    seeds: Seeds = 1536
    keep: Count | None = 1  # The seeds whose Q and M are stored. No claim reads those.

    def _diffusion_cases(self, model: Model) -> Iterator[Case]:
        """Yield the `near` and `far` cases that the diffusion can run, which needs erf."""
        if self.activation != "erf" or not self.diffusion_seeds:
            return
        common: dict[str, Any] = {
            "engine": "diffusion",
            "device": "cpu",
            "seeds": max(self.min_seeds, self.diffusion_seeds),
            "odes": (),
        }
        for d in self.d:
            near = self.case_for_model(model, d, labels={"role": "near"}, **common)
            if not diagnostics.reason_not_to_run(near):
                yield near
        for d in self.far_d:
            horizon = self.horizon_of(model) * max(math.log(d) / math.log(self.d[-1]), 1)
            if horizon / model.dt(d) <= MAX_STEPS:
                yield self.case_for_model(model, d, horizon, labels={"role": "far"}, **common)

    def make_cases(self) -> Iterator[Case]:
        if min(len(self.d), len(self.far_d), self.k) < 2 or self.start != {"name": "random"}:
            raise ValueError(
                "this study needs two values of d and of far_d, k ≥ 2, and the start 'random'; "
                + _ADVICE
            )
        model = self.model(self.k, self.gamma_for(self.gamma_eff, self.k), self.noise)
        if self.activation not in ("erf", "tanh") or set(changed_options(model)) - {"inputs"}:
            raise ValueError(
                "this study knows the plateau of erf and tanh only, with no variant; " + _ADVICE
            )
        for d in self.d:
            case = self.case_for_model(
                model, d, odes=(), diffusion_step=None, labels={"role": "time"}
            )
            yield case
            yield replace(
                case,
                odes=("full",),
                seeds=max(self.min_seeds, self.error_seeds),
                keep=1,
                labels={"role": "error"},
            )
        yield from self._diffusion_cases(model)

    def planned_estimates(self) -> Iterator[PlannedEstimate]:
        """Yield the claims on times, in units of 1/μ, in which a time is about ln(d)/2. Yield the
        error's exponent too, since each of its seeds has an ODE to solve."""
        timed, near, far, measured = (
            [case for case in self.cases if case.labels["role"] == role]
            for role in ("time", "near", "far", "error")
        )
        yield slope_in_log_d(measured, [_ERROR_SPREAD] * len(measured), _ERROR_EXPONENT_MARGIN)
        for cases, tolerance in (timed, self.tolerance), (far, _DIFFUSION_TOLERANCE):
            if cases:
                yield slope_in_log_d(cases, [ESCAPE_SPREAD] * len(cases), tolerance / 2)
        for case in near:
            both = [case, *(other for other in timed if other.d == case.d)]
            relative_spread = ESCAPE_SPREAD / (math.log(case.d) / 2)
            yield PlannedEstimate(dict.fromkeys(both, relative_spread), _DIFFUSION_TOLERANCE)

    def is_needed(self, case: Case) -> bool:
        """Return whether a stored result must have this case. It may lack the diffusion's."""
        return case.backend.is_exact

    @cached_property
    def plateau(self) -> Plateau:
        """The fixed point that the ODE reaches from the random start at d = ∞."""
        from sgdlimit.theory.means.risk import risk
        from sgdlimit.theory.stability import fixed_points

        model = self.cases[0].model
        saddle = fixed_points.reached_from(
            model, starts.at_infinite_d(starts.Start("random"), model)
        )
        if saddle is None:
            raise ValueError("the ODE from a random start comes to no plateau with these settings")
        height = risk(model, np.eye(self.k), saddle.blocks).value
        return Plateau(float(height), float(saddle.eigenvalues[0].real))

    @cached_property
    def _growth_integral(self) -> tuple[Array, Array]:
        """A grid of times, and ∫μ dt up to each, along the ODE from the random start at d = ∞.

        That solution is symmetric, and nears its plateau so slowly that μ is still rising when runs
        of any feasible d leave.
        """
        from scipy.integrate import cumulative_trapezoid

        from sgdlimit.theory.noise.linearisation import Linearisation
        from sgdlimit.theory.solving.trajectory import states_at

        model = self.cases[0].model
        grid = np.linspace(0, self.horizon_of(model), 201)
        linearisation = Linearisation(model, starts.at_infinite_d(starts.Start("random"), model))
        mu = [
            linearisation.largest_eigenvalue(state)
            for state in states_at(linearisation.drift, grid).values
        ]
        return grid, cumulative_trapezoid(mu, grid, initial=0)

    def _escape_times(self, result: Result) -> Array:
        """Return the time t at which each run's risk falls to half of the plateau's, or infinity if
        it never does."""
        steps = interpolated_passage_steps(result.risk(), result.case.steps, self.plateau.risk / 2)
        return steps * result.case.dt

    def _median_times(self, results: Results) -> list[Array]:
        """Return, for each result, resamples of the median time to escape."""
        return [bootstrap.median(result.case, self._escape_times(result)) for result in results]

    def _slope_claim(self, name: str, subject: str, results: Results, tolerance: float) -> Claim:
        """Return the claim that the median time's slope in ln d is 1/(2μ), to within the share
        `tolerance`. `subject` opens its statement."""
        mu = self.plateau.mu
        return judge(
            name,
            f"{subject} median time to leave the plateau grows as ln(d)/(2μ).",
            bootstrap.slope(self._median_times(results), _log_d(results)),
            results,
            1 / (2 * mu),
            tolerance / (2 * abs(mu)),
            diagnostic="the plateau is stable, so runs do not leave it" if mu <= 0 else "",
            note=f"μ = {mu:.5f}. {never_crossed_note(results, self._escape_times)}",
        )

    def _time_claims(self, timed: Results) -> Iterator[Claim]:
        """Yield the claims on SGD's time to escape, and their control."""
        slope = self._slope_claim("escape_slope", "SGD's", timed, self.tolerance)
        yield slope
        growths = [
            np.interp(time, *self._growth_integral, right=np.nan)
            for time in self._median_times(timed)
        ]
        yield judge(
            "escape_growth",
            "With μ taken along the symmetric solution, ∫μ dt up to that time grows as ln(d)/2.",
            bootstrap.slope(growths, _log_d(timed)),
            timed,
            expected=0.5,
            tolerance=self.tolerance / 2,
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
        """Yield the claims that the diffusion escapes when SGD does, and obeys the law at far d."""
        timed = {result.case.d: result for result in with_role(results, "time")}
        for near in with_role(results, "near"):
            both = [timed[near.case.d], near]
            sgd_time, diffusion_time = self._median_times(both)
            statement = f"At d = {near.case.d}, SGD's median time over the diffusion's is 1."
            name = f"diffusion_agrees(d = {near.case.d})"
            yield judge(
                name,
                statement,
                sgd_time / diffusion_time,
                both,
                expected=1.0,
                tolerance=_DIFFUSION_TOLERANCE,
            )
        if len(far := with_role(results, "far")) > 1:
            subject = f"From d = {far[0].case.d:.3g} to {far[-1].case.d:.3g}, the diffusion's"
            yield self._slope_claim("escape_slope_far", subject, far, _DIFFUSION_TOLERANCE)

    def claims(self, results: Results) -> Iterator[Claim]:
        yield from self._time_claims(with_role(results, "time"))
        yield from self._diffusion_claims(results)
        measured = with_role(results, "error")
        d = [result.case.d for result in measured]
        last = measured[-1]
        early_time = max(_EARLY_TIME, last.case.time[1])
        early = last.until(early_time)
        yield judge(
            "error_swells",
            f"At d = {last.case.d}, the escape makes the error over five times what it was up to "
            f"t = {early_time:.3g}.",
            bootstrap.mean_error(last) / bootstrap.mean_error(early),
            [last],
            expected=5.0,
            tolerance=0.0,
            bound="lower",
        )
        yield judge(
            "error_stops_falling",
            "Through the escape, the error falls more slowly in d than d^(−1/4).",
            bootstrap.exponent(mean_errors(measured), d),
            measured,
            expected=-0.25,
            tolerance=0.0,
            bound="lower",
        )

    def _time_series(self, results: Results) -> list[Series]:
        """Return the median times of SGD and of the diffusion against d, and a line of the law's
        slope through the last point."""
        series = []
        engines = {"SGD": ("time",), "the diffusion": ("near", "far")}
        for colour, (label, roles) in enumerate(engines.items()):
            if runs := with_role(results, *roles):
                d = [float(result.case.d) for result in runs]
                series.append(estimates(label, d, self._median_times(runs), runs, colour))
        last = series[-1]
        line = np.log(last.x) / (2 * self.plateau.mu)
        line += np.asarray(last.y)[-1] - line[-1]
        return [*series, Series("slope 1/(2μ)", last.x, line, "dotted")]

    def charts(self, results: Results) -> Iterator[Chart]:
        measured = with_role(results, "error")
        times = self._time_series(results)
        timed = with_role(results, "time")
        plateau = self.plateau.risk
        risks, constants = [], []
        for colour, result in enumerate(timed):
            label = f"d = {result.case.d}"
            t = result.case.time
            low, median, high = np.quantile(result.risk(), [0.25, 0.5, 0.75], axis=0)
            shown = median > plateau / 100  # The fall after that would flatten the plateau.
            risks.append(
                Series(label, t[shown], median[shown], "band", colour, low[shown], high[shown])
            )
            constants += constant_curves(label, measured[colour], colour)
        horizon = self.horizon_of(timed[0].case.model)
        risks.append(Series("the plateau", [0, horizon], [plateau] * 2, "dotted"))
        yield Chart(
            "escape",
            "The median risk, between its quartiles; the median time to leave the plateau, with "
            "the law's slope dotted; and C(t), each run's distance from its own ODE over √δt. "
            "The diffusion only approximates SGD. Where C(t) swells, the bound says little.",
            [
                Panel("time t", "risk R", risks, log="y"),
                Panel("dimension d", "time to escape", times, log="x"),
                Panel("time t", "C(t) = mean ‖Ω − Ω̄‖∞ / √δt", constants, log="y"),
            ],
        )


STUDY = Escape
