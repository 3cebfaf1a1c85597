"""What the student's width p does to the error, and to learning."""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.claims import Claim, judge
from sgdlimit.figures.charts import (
    Chart,
    Panel,
    Series,
    estimates,
    fraction,
    risk_panel,
)
from sgdlimit.problem.keys import OPTIONS
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.studies.base import Results, Study, with_role
from sgdlimit.values.types import Count, Counts, NotNegative, Positive, Records, Seeds, Whole

_GROWTHS = {"constant": 0.0, "√ln p": 0.5, "ln p": 1.0}


def _constants(results: Results) -> list[Array]:
    return [bootstrap.mean_error(r) / math.sqrt(r.case.dt) for r in results]


class _Fit(NamedTuple):
    values: Array  # At each p.
    misfit: Array  # Replicates of the root mean square of its relative gaps.


def _growth_fits(results: Results, offset: bool) -> dict[str, _Fit]:
    """For each growth law, by its label."""
    constants = np.array(_constants(results))
    weight = 1 / constants[:, :1]
    log_p = np.log([result.case.model.p for result in results])
    fits = {}
    for name, power in _GROWTHS.items():
        columns = [log_p**power]
        if offset:
            columns.append(np.ones(len(log_p)))
        design = np.column_stack(columns)
        fitted = design @ np.linalg.pinv(design * weight) @ (constants * weight)
        misfit = np.sqrt((((constants - fitted) * weight) ** 2).mean(axis=0))
        label = f"a + b {name}" if offset else f"b {name}"
        fits[label if power else name] = _Fit(fitted[:, 0], misfit)
    return fits


def _best_growth(results: Results, offset: bool) -> str:
    fits = _growth_fits(results, offset)
    best, *of_resamples = np.argmin([fit.misfit for fit in fits.values()], axis=0)
    share = np.mean(np.equal(of_resamples, best))
    each = ", ".join(f"{name}: {fit.misfit[0]:.1%}" for name, fit in fits.items())
    return f"{list(fits)[best]}, as in {share:.0%} of the resamples (misfits {each})"


def _gaps(family: Results) -> list[Array]:
    """Between each width and the next: the mean gap in risk after equal numbers of samples."""
    gaps = []
    for narrow, wide in itertools.pairwise(family):
        of_narrow = bootstrap.mean(narrow.case, narrow.risk())
        of_wide = bootstrap.mean(wide.case, wide.risk())
        aligned = [np.interp(narrow.case.steps, wide.case.steps, curve) for curve in of_wide]
        gaps.append(np.abs(of_narrow - aligned).mean(axis=1))
    return gaps


class Width(Study):
    """The error's growth with p at fixed γ_eff, and width as a learning rate: risk curves at equal
    γ/p are set against curves at equal γ, the γ of the narrowest student."""

    options_of_its_laws = frozenset(OPTIONS) - {"readout"}
    has_laws_of_the_ode = True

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
    keep: Whole | None = 1
    records: Records = 33

    def fitted_defaults(self, given: Collection[str]) -> dict[str, Any]:
        p = self.p[0]
        return self.shorter_default_dt(given, [self.model(p, self.gamma_for(self.gamma_eff, p), 0)])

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
        """Equal γ/p at every width; and equal γ/p and equal γ at the widths that both have."""
        scaled = with_role(results, "both", "equal_gamma_eff")
        compared = [r for r in scaled if r.case.model.p <= self.equal_gamma_up_to]
        return scaled, compared, with_role(results, "both", "equal_gamma")

    def claims(self, results: Results) -> Iterator[Claim]:
        scaled, compared, unscaled = self._families(results)
        yield judge(
            "growth_in_p",
            "Error/√δt grows no faster than ln p: in (ln p)^b, b is at most 1.",
            bootstrap.exponent(_constants(scaled), [math.log(r.case.model.p) for r in scaled]),
            scaled,
            1.0,
            0.0,
            bound="upper",
            note=f"The best fit is {_best_growth(scaled, offset=False)}. "
            f"With an offset it is {_best_growth(scaled, offset=True)}.",
        )
        # Corrections in width are of order 1/p, so a gap that closes has the exponent -1.
        for name, family, words, expected, bound in (
            ("equal_gamma_eff_converge", compared, "γ/p come together", -1.0, "upper"),
            ("equal_gamma_stay_apart", unscaled, "γ stay apart", 0.0, "lower"),
            ("control_equal_gamma", unscaled, "γ come together", -1.0, "upper"),
        ):
            yield judge(
                name,
                f"Risk curves with equal {words} as p grows: the exponent in p of the gap "
                f"between neighbouring widths is near {expected:g}.",
                bootstrap.exponent(_gaps(family), [r.case.model.p for r in family[:-1]]),
                family,
                expected,
                0.25,
                bound=bound,
                control=name.startswith("control"),
            )

    def charts(self, results: Results) -> Iterator[Chart]:
        scaled, compared, unscaled = self._families(results)
        p = [result.case.model.p for result in scaled]
        fits = _growth_fits(scaled, offset=False) | _growth_fits(scaled, offset=True)
        laws = [
            Series(name, p, fit.values, "dashed" if "+" in name else "line", colour + 1)
            for colour, (name, fit) in enumerate(fits.items())
        ]
        points = estimates("SGD", p, _constants(scaled), scaled)
        yield Chart(
            "growth",
            f"The error over √δt against the width, with {self.confidence} intervals, and the "
            "best fit of each growth law, dashed where it has an offset. The theorem allows "
            "growth as fast as ln p.",
            [
                Panel(
                    "width p",
                    "error / √δt",
                    [points, *laws],
                    "x",
                    f"γ_eff = {fraction(self.gamma_eff)}",
                )
            ],
        )
        panels, gaps = [], []
        families = {"equal γ/p": compared, "equal γ": unscaled}
        for colour, (title, family) in enumerate(families.items()):
            panels.append(risk_panel(family, lambda x: f"p = {x.model.p}", "alpha", "x", title))
            p = [result.case.model.p for result in family[:-1]]
            gaps.append(estimates(title, p, _gaps(family), family, colour, "joined"))
        yield Chart(
            "learning_rate",
            "The risk against samples, at equal γ/p and at equal γ. If width acts as a learning "
            "rate, only the first curves pile up as p grows. The last panel has the mean gap "
            "between each curve and the next, over the narrower one's run.",
            [*panels, Panel("width p", "gap to the next width", gaps, "xy")],
        )


STUDY = Width
