"""A `rate` study's claims on how the error grows with γ_eff. Each is made only of the families
that it applies to."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from sgdlimit.analysis import bootstrap, expected_errors
from sgdlimit.analysis.claims import SHARP_TOLERANCE, Claim, judge, pooled_claim, steps_too_long
from sgdlimit.problem.formulas import algebra
from sgdlimit.problem.formulas.tree import Symbol
from sgdlimit.problem.language.equations import graph_of, tables_of
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import OVERLAPS, Array
from sgdlimit.runs.case import Case
from sgdlimit.studies.base import Results, gamma_eff, group_by
from sgdlimit.studies.general.rate.exponent_of_d import (
    NONLINEAR,
    SMALLER_STEPS,
    STRAY_TOO_FAR,
    finest_pair,
    moves,
)


class Family(NamedTuple):
    """Cases that differ only in d share the theorem's constant."""

    gamma_eff: float
    p: int
    noise: float | str
    others: tuple[str, ...]  # The values of any other swept keys, as text.

    @property
    def title(self) -> str:
        """It leaves γ_eff out."""
        noise = self.noise if isinstance(self.noise, str) else f"{self.noise:.12g}"
        return ", ".join([f"p = {self.p}", f"Δ = {noise}", *self.others])

    def __str__(self) -> str:
        return f"γ_eff = {self.gamma_eff:.12g}, {self.title}"


class Side(NamedTuple):
    """The values of γ_eff far from 1 in one direction, and the error's exponent there."""

    name: str
    words: str
    holds: Callable[[float], bool]
    exponent: float
    tolerance: float


def _scales_with_gamma(model: Model) -> bool:
    """Whether all that happens in a unit of the time t stays the same when γ changes."""
    graph = graph_of(model)
    around_dw = (graph.line(name) for name in ("schedule", "shift", "scale") if name in graph)
    read_around = frozenset().union(*(line.symbols for line in around_dw))
    over_alpha = {"alpha", *(name for name, table in tables_of(model).items() if table.t is None)}
    if "decay" in graph or graph.changes or over_alpha & (graph.step_reads | read_around):
        return False
    if "gamma" in read_around or not algebra.is_short(graph.dw):
        return False
    _, with_gamma = algebra.factors(graph.dw, {"gamma"})
    return with_gamma == [Symbol("gamma")]


class ClaimsInGamma:
    def __init__(self, family_of: Callable[[Case], Family], results: Results) -> None:
        self._family_of, self._results = family_of, results

    def _columns(self, results: Results) -> tuple[list[float], list[float], list[str]]:
        """γ_eff, d, and what else each case's constant depends on."""
        cases = [result.case for result in results]
        titles = [self._family_of(case).title for case in cases]
        return list(map(gamma_eff, cases)), [case.d for case in cases], titles

    def _fit_of_gamma(self, results: Results) -> Array:
        g, d, titles = self._columns(results)
        return bootstrap.exponent([bootstrap.mean_error(x) for x in results], g, d, groups=titles)

    def _predicted_of_gamma(self, results: Results) -> expected_errors.Predicted | None:
        sources = {self._family_of(x.case): x for x in self._results if x.case.predictions}
        families = [self._family_of(result.case) for result in results]
        if not sources.keys() >= set(families):
            return None
        g, d, titles = self._columns(results)
        dt = [result.case.dt for result in results]
        return expected_errors.error_exponent(
            [sources[x] for x in families], dt, g, d, groups=titles
        )

    def _excuse_of_gamma(self, claim_of: Callable[[Results], Claim], results: Results) -> str:
        pairs = [finest_pair(each) for each in group_by(results, self._family_of).values()]
        if reason := next(filter(None, (steps_too_long([x[0].case]) for x in pairs)), ""):
            return reason
        if self._predicted_of_gamma(results) is None:
            return "C may still change at these γ_eff; use values further from 1"
        if any(pair[-1].error().std() > NONLINEAR for pair in pairs):
            return STRAY_TOO_FAR
        if claim_of([result for pair in pairs for result in pair]).verdict != "refuted":
            return f"the largest d do not show that it is off; {SMALLER_STEPS}, or more seeds"
        return ""

    def claims(self, side: Side, has_horizon_in_t: bool) -> Iterator[Claim]:
        """The limit's exponent, and then the one that is predicted at these very γ_eff."""

        def limit_claim(results: Results) -> Claim:
            statement, fit = f"At fixed d and for γ_eff {side.words}.", self._fit_of_gamma(results)
            return judge(
                side.name, statement, fit, results, side.exponent, side.tolerance, reads=OVERLAPS
            )

        def sharp(results: Results) -> Claim:
            statement = f"For γ_eff {side.words.partition(',')[0]}, the error's exponent in γ_eff "
            statement += "is the one predicted at these very values."
            value, numerical = self._predicted_of_gamma(results) or (math.nan, 0)
            name, fit = f"{side.name}_predicted", self._fit_of_gamma(results)
            return judge(name, statement, fit, results, value, SHARP_TOLERANCE, numerical, OVERLAPS)

        def limit_applies(results: Results) -> bool:
            """Where C is predicted to change still, these γ_eff are not far from 1."""
            found = self._predicted_of_gamma(results)
            is_far = found is None or abs(found.value - side.exponent) < 0.8 * side.tolerance
            return is_far and has_horizon_in_t and _scales_with_gamma(results[0].case.model)

        on_side = (result for result in self._results if side.holds(gamma_eff(result.case)))
        groups: Mapping[str, Results] = {
            title: group
            for title, group in group_by(on_side, lambda case: self._family_of(case).title).items()
            if len({gamma_eff(result.case) for result in group}) > 1 and moves(group)
        }
        for claim_of, applies in (limit_claim, limit_applies), (sharp, self._predicted_of_gamma):
            if chosen := {title: group for title, group in groups.items() if applies(group)}:
                yield self._pooled_of_gamma(claim_of, chosen)

    def _pooled_of_gamma(
        self, claim_of: Callable[[Results], Claim], groups: Mapping[str, Results]
    ) -> Claim:
        return pooled_claim(
            claim_of, groups, lambda _, group: self._excuse_of_gamma(claim_of, group)
        )
