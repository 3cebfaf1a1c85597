"""The kind `width`, which tests what the number of students p does to the error and to learning.

A run's *error* is its largest distance from the ODE, and is about C·√δt for steps of the time δt.
The theorem lets C grow as ln p at a fixed effective learning rate γ_eff = γ/p. It also implies that
width acts as a learning rate: risk curves with equal γ/p come together as p grows, while those with
equal γ do not.

A case's role is `equal_gamma_eff` or `equal_gamma`, and the narrowest student's is `both`. An array
of *resamples* has a statistic of the runs first, and then its bootstrap resamples.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.claims import Claim, judge
from sgdlimit.figures.charts import Chart, Panel, Series, estimates, fraction, risk_panel
from sgdlimit.problem.keys import OPTIONS
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.studies.base import Results, Study, with_role
from sgdlimit.values.types import Count, Counts, NotNegative, Positive, Records, Seeds, Whole

_POWERS_OF_LOG_P = {"constant": 0.0, "√ln p": 0.5, "ln p": 1.0}


def _constants(results: Results) -> list[Array]:
    """Return, for each result, resamples of C, the mean error over √δt."""
    return [bootstrap.mean_error(result) / math.sqrt(result.case.dt) for result in results]


class _Fit(NamedTuple):
    """One law of growth in p, fitted to the constants C."""

    values: Array  # The fitted C at each p.
    misfit: Array  # Resamples of the root mean square of its relative gaps from C.


def _growth_fits(results: Results, offset: bool) -> dict[str, _Fit]:
    """Fit C = b·(ln p)^power for each power, with a constant a added if `offset`, by least squares
    in the relative gaps. Return the fits by their labels."""
    constants = np.array(_constants(results))  # Over (p, resample).
    weight = 1 / constants[:, :1]
    log_p = np.log([result.case.model.p for result in results])
    fits = {}
    for name, power in _POWERS_OF_LOG_P.items():
        columns = [log_p**power]
        if offset:
            columns.append(np.ones(len(log_p)))
        design = np.column_stack(columns)
        fitted = design @ np.linalg.pinv(design * weight) @ (constants * weight)
        misfit = np.sqrt((((constants - fitted) * weight) ** 2).mean(axis=0))
        label = f"a + b {name}" if offset else f"b {name}"
        fits[label if power else name] = _Fit(fitted[:, 0], misfit)
    return fits


def _describe_best_growth(results: Results, offset: bool) -> str:
    """Return text that names the law that fits best, and how often it does so in the resamples."""
    fits = _growth_fits(results, offset)
    best, *best_by_resample = np.argmin([fit.misfit for fit in fits.values()], axis=0)
    share = np.mean(np.equal(best_by_resample, best))
    misfits = ", ".join(f"{name}: {fit.misfit[0]:.1%}" for name, fit in fits.items())
    return f"{list(fits)[best]}, as in {share:.0%} of the resamples (misfits {misfits})"


def _gaps(family: Results) -> list[Array]:
    """Return, for each width but the last, resamples of the mean gap between its risk and the next
    width's, after equal numbers of samples."""
    gaps = []
    for narrow, wide in itertools.pairwise(family):
        narrow_risks = bootstrap.mean(narrow.case, narrow.risk())
        wide_risks = bootstrap.mean(wide.case, wide.risk())
        aligned = [np.interp(narrow.case.steps, wide.case.steps, curve) for curve in wide_risks]
        gaps.append(np.abs(narrow_risks - aligned).mean(axis=1))
    return gaps


class Width(Study):
    """Tests how the error grows with the width p, and whether width acts as a learning rate.

    The error is measured at a fixed γ_eff. Risk curves with equal γ/p should come together as p
    grows. They are compared with curves that all have the γ of the narrowest student.
    """

    # If a model has any optional key that is not among these, a failed claim is inconclusive.
    options_of_its_laws = frozenset(OPTIONS) - {"readout"}
    has_laws_of_the_ode = True  # So a failed claim is inconclusive if the ODE itself fails it too.

    p: Counts = (2, 4, 8, 16, 32, 64)
    """At least three widths, from 2 up."""
    gamma_eff: Positive = 1
    """The effective learning rate that is held fixed."""
    dt: Positive = 2**-12
    """The time of one step, which sets d."""
    noise: NotNegative = 0.01
    """The variance Δ of the labels' noise."""
    equal_gamma_up_to: Count = 64
    """The widest student that is run at equal γ. Those runs lengthen with p."""
    seeds: Seeds = 64
    keep: Whole | None = 1  # The seeds whose Q and M are stored. No claim reads those.
    records: Records = 33

    def fitted_defaults(self, given: Collection[str]) -> dict[str, Any]:
        p = self.p[0]
        model = self.model(p, self.gamma_for(self.gamma_eff, p), noise=0)
        return self.shorter_default_dt(given, [model])

    def make_cases(self) -> Iterator[Case]:
        compared = [p for p in self.p if p <= self.equal_gamma_up_to]
        if self.p[0] < 2 or len(compared) < 3:
            raise ValueError("p needs three widths between 2 and equal_gamma_up_to, and none below")
        d = self.dimension(self.gamma_eff, self.dt)
        gamma = self.gamma_for(self.gamma_eff, self.p[0])
        for p in self.p:
            role = "both" if p == self.p[0] else "equal_gamma_eff"
            yield self.case(
                p, self.gamma_for(self.gamma_eff, p), self.noise, d, labels={"role": role}
            )
        for p in compared[1:]:
            yield self.case(p, gamma, self.noise, d, labels={"role": "equal_gamma"})

    def _families(self, results: Results) -> tuple[Results, Results, Results]:
        """Return three lists of results: those with equal γ/p at every width, those with equal γ/p
        up to `equal_gamma_up_to`, and those with equal γ."""
        equal_gamma_eff = with_role(results, "both", "equal_gamma_eff")
        compared = [
            result for result in equal_gamma_eff if result.case.model.p <= self.equal_gamma_up_to
        ]
        return equal_gamma_eff, compared, with_role(results, "both", "equal_gamma")

    def claims(self, results: Results) -> Iterator[Claim]:
        equal_gamma_eff, compared, equal_gamma = self._families(results)
        yield judge(
            "growth_in_p",
            "Error/√δt grows no faster than ln p: in (ln p)^b, b is at most 1.",
            bootstrap.exponent(
                _constants(equal_gamma_eff),
                [math.log(result.case.model.p) for result in equal_gamma_eff],
            ),
            equal_gamma_eff,
            expected=1.0,
            tolerance=0.0,
            bound="upper",
            note=f"The best fit is {_describe_best_growth(equal_gamma_eff, offset=False)}. "
            f"With an offset it is {_describe_best_growth(equal_gamma_eff, offset=True)}.",
        )
        # Corrections in width are of order 1/p, so a gap that closes has the exponent -1.
        for name, family, behaviour, expected, bound in (
            ("equal_gamma_eff_converge", compared, "γ/p come together", -1.0, "upper"),
            ("equal_gamma_stay_apart", equal_gamma, "γ stay apart", 0.0, "lower"),
            ("control_equal_gamma", equal_gamma, "γ come together", -1.0, "upper"),
        ):
            side = "above" if bound == "upper" else "below"
            yield judge(
                name,
                f"Risk curves with equal {behaviour} as p grows: the exponent in p of the gap "
                f"between neighbouring widths is not far {side} {expected:g}.",
                bootstrap.exponent(_gaps(family), [result.case.model.p for result in family[:-1]]),
                family,
                expected=expected,
                tolerance=0.25,
                bound=bound,
                control=name.startswith("control"),
            )

    def charts(self, results: Results) -> Iterator[Chart]:
        equal_gamma_eff, compared, equal_gamma = self._families(results)
        p = [result.case.model.p for result in equal_gamma_eff]
        fits = _growth_fits(equal_gamma_eff, offset=False)
        fits |= _growth_fits(equal_gamma_eff, offset=True)
        laws = [
            Series(name, p, fit.values, "dashed" if "+" in name else "line", colour + 1)
            for colour, (name, fit) in enumerate(fits.items())
        ]
        rate = f"γ_eff = {fraction(self.gamma_eff)}"
        points = estimates("SGD", p, _constants(equal_gamma_eff), equal_gamma_eff)
        yield Chart(
            "growth",
            f"The error over √δt against the width, with {self.confidence} intervals, and the "
            "best fit of each growth law, dashed where it has an offset. The theorem allows "
            "growth as fast as ln p.",
            [Panel("width p", "error / √δt", [points, *laws], log="x", title=rate)],
        )
        panels, gaps = [], []
        families = {"equal γ/p": compared, "equal γ": equal_gamma}
        for colour, (title, family) in enumerate(families.items()):
            panels.append(
                risk_panel(
                    family, lambda case: f"p = {case.model.p}", x="alpha", log="x", title=title
                )
            )
            p = [result.case.model.p for result in family[:-1]]
            gaps.append(estimates(title, p, _gaps(family), family, colour, "joined"))
        yield Chart(
            "learning_rate",
            "The risk against samples, at equal γ/p and at equal γ. If width acts as a learning "
            "rate, only the first curves pile up as p grows. The last panel has the mean gap "
            "between each curve and the next, over the narrower one's run.",
            [*panels, Panel("width p", "gap to the next width", gaps, log="xy")],
        )


STUDY = Width
