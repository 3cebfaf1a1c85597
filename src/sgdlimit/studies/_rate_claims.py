"""The claims of a `rate` study. Each is made only of the families that it applies to.

The theorem is about a limit. So an exponent that is off counts against it only if the finest steps
show that too, and nothing about their size explains it.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sgdlimit.analysis import bootstrap, predictions
from sgdlimit.analysis.claims import SHARP, Claim, judge, steps_too_long
from sgdlimit.analysis.pooling import pooled
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import fraction
from sgdlimit.problem import spectrum
from sgdlimit.problem.equations import graph_of, tables_of
from sgdlimit.problem.formulas import algebra
from sgdlimit.problem.formulas.tree import Symbol
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.studies._base import Results, gamma_eff, grouped

_TOLERANCE = 0.02
_STILL = 1e-6  # An error below this share of δt·√steps is only rounding.
_NONLINEAR = 0.01  # A spread of the errors above this is too large for the limit's law.
_ABOVE_PREDICTION = 1.05
_VISIBLE = 2  # A wrong ODE can show if it is this many of SGD's errors from the right one.
_FAR_OFF = -0.4  # An exponent of d that no right ODE has.
_SMALLER_STEPS = "use smaller values of dt"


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


def controls_of(model: Model) -> dict[str, str]:
    """The wrong ODEs that fit this model, each with its words."""
    doubled = "with dw doubled" if model.equations else "with γ doubled"
    found = {"no_variance": "without its variance term", "doubled": doubled}
    if model.equations and graph_of(model).changes:
        found["fixed_variables"] = "with its variables held fixed"
    return found


def mean_errors(results: Results, ode: str = "full", blocks: str = "QM") -> list[Array]:
    return [bootstrap.mean_error(result, ode, blocks) for result in results]


def _moves(results: Results, blocks: str = "QM") -> bool:
    """A block may be held, as Q is for one student on the sphere, or nothing may learn."""
    return any(
        each.error(blocks=blocks).mean() > _STILL * each.case.dt * math.sqrt(each.case.steps[-1])
        for each in results
    )


def _finest(family: Results, count: int) -> list[Result]:
    return sorted(family, key=lambda result: result.case.d)[-count:]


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


def _can_show(family: Results, ode: str) -> bool:
    """Whether a wrong ODE is far enough from the right one for these runs to tell them apart."""
    (finest,) = _finest(family, 1)
    names = ("Q_own", "Q_between", "M") if finest.case.is_compact else ("Q", "M")
    gap = np.max([np.abs(finest.ode(x, ode=ode) - finest.ode(x)).max() for x in names])
    return bool(_VISIBLE * finest.error().mean() <= gap < np.inf)


class Claims:
    def __init__(self, family_of: Callable[[Case], Family], results: Results) -> None:
        self._family_of, self._results = family_of, results
        families = grouped(results, lambda case: str(family_of(case)))
        self._fitted = {words: each for words, each in families.items() if len(each) > 1}
        self._diagnostic = ""
        if any(spectrum.is_power_law(result.case.model.spectrum) for result in results):
            self._diagnostic = (
                "a power law's first bands do not grow with d, so the theorem's limit is never "
                "reached; give the spectrum as values with their shares"
            )

    def _judge(
        self, name: str, statement: str, fit: Array, results: Results, *numbers: float
    ) -> Claim:
        claim = judge(name, statement, fit, results, *numbers)
        return replace(claim, diagnostic=self._diagnostic or claim.diagnostic)

    def _fit_of_d(self, results: Results, ode: str = "full", blocks: str = "QM") -> Array:
        d = [result.case.d for result in results]
        groups = [self._family_of(result.case) for result in results]
        return bootstrap.exponent(mean_errors(results, ode, blocks), d, groups=groups)

    def _excuse_of_d(self, claim: Claim, family: Results, blocks: str) -> str:
        pair = _finest(family, 2)
        if claim.measured.value < claim.expected:
            return (
                "the error falls faster than the theorem says, as it does while its terms of "
                f"order δt still matter; {_SMALLER_STEPS}"
            )
        if reason := steps_too_long([pair[0].case]):
            return reason
        value, low, _ = bootstrap.interval(
            self._fit_of_d(pair, blocks=blocks), [result.case for result in pair]
        )
        # Twice the interval, since this family was picked as the worst.
        if not value - 2 * (value - low) > claim.expected + claim.tolerance:
            return f"the two largest d do not show that it is off; {_SMALLER_STEPS}, or more seeds"
        finest, errors = pair[-1], pair[-1].error()
        if errors.std() > _NONLINEAR:
            return f"runs stray too far for the limit's law; {_SMALLER_STEPS}, or a lower horizon"
        if finest.case.predictions:
            predicted = predictions.constant(finest).value * math.sqrt(finest.case.dt)
            if errors.mean() < _ABOVE_PREDICTION * predicted:
                return f"the error is still rising to its predicted constant; {_SMALLER_STEPS}"
        return ""

    def exponent_claims_in_d(self, name: str, symbol: str, blocks: str) -> Iterator[Claim]:
        statement = f"At fixed p and γ_eff, the error in {symbol} falls as d^(−1/2)."

        def claim_of(results: Results) -> Claim:
            fit = self._fit_of_d(results, blocks=blocks)
            return self._judge(name, statement, fit, results, -0.5, _TOLERANCE)

        if moving := {words: x for words, x in self._fitted.items() if _moves(x, blocks)}:
            yield pooled(claim_of, moving, functools.partial(self._excuse_of_d, blocks=blocks))
        elif not self._fitted:
            yield claim_of(self._results)
        elif blocks == "QM":
            diagnostic = (
                "no run leaves its ODE, so there is no error to fit; does the student learn?"
            )
            yield replace(claim_of(self._results), diagnostic=diagnostic)

    def _columns(self, results: Results) -> tuple[list[float], list[float], list[str]]:
        """γ_eff, d, and what else each case's constant depends on."""
        cases = [result.case for result in results]
        titles = [self._family_of(case).title for case in cases]
        return list(map(gamma_eff, cases)), [case.d for case in cases], titles

    def _fit_of_gamma(self, results: Results) -> Array:
        g, d, titles = self._columns(results)
        return bootstrap.exponent(mean_errors(results), g, d, groups=titles)

    def _predicted_of_gamma(self, results: Results) -> predictions.Predicted | None:
        sources = {self._family_of(x.case): x for x in self._results if x.case.predictions}
        families = [self._family_of(result.case) for result in results]
        if not sources.keys() >= set(families):
            return None
        g, d, titles = self._columns(results)
        dt = [result.case.dt for result in results]
        return predictions.exponent([sources[x] for x in families], dt, g, d, groups=titles)

    def _excuse_of_gamma(self, claim_of: Callable[[Results], Claim], results: Results) -> str:
        pairs = [_finest(each, 2) for each in grouped(results, self._family_of).values()]
        if reason := next(filter(None, (steps_too_long([x[0].case]) for x in pairs)), ""):
            return reason
        if self._predicted_of_gamma(results) is None:
            return "C may still change at these γ_eff; use values further from 1"
        if any(pair[-1].error().std() > _NONLINEAR for pair in pairs):
            return f"runs stray too far for the limit's law; {_SMALLER_STEPS}, or a lower horizon"
        if claim_of([result for pair in pairs for result in pair]).verdict != "refuted":
            return f"the largest d do not show that it is off; {_SMALLER_STEPS}, or more seeds"
        return ""

    def exponent_claims_in_gamma(self, side: Side, has_horizon_in_t: bool) -> Iterator[Claim]:
        """The limit's exponent, and then the one that is predicted at these very γ_eff."""

        def limit_claim(results: Results) -> Claim:
            statement, fit = f"At fixed d and for γ_eff {side.words}.", self._fit_of_gamma(results)
            return self._judge(side.name, statement, fit, results, side.exponent, side.tolerance)

        def sharp(results: Results) -> Claim:
            statement = f"For γ_eff {side.words.partition(',')[0]}, the error's exponent in γ_eff "
            statement += "is the one predicted at these very values."
            value, numerical = self._predicted_of_gamma(results) or (math.nan, 0)
            name, fit = f"{side.name}_predicted", self._fit_of_gamma(results)
            return self._judge(name, statement, fit, results, value, SHARP, numerical)

        def limit_applies(results: Results) -> bool:
            """Where C is predicted to change still, these γ_eff are not far from 1."""
            found = self._predicted_of_gamma(results)
            is_far = found is None or abs(found.value - side.exponent) < 0.8 * side.tolerance
            return is_far and has_horizon_in_t and _scales_with_gamma(results[0].case.model)

        on_side = (result for result in self._results if side.holds(gamma_eff(result.case)))
        groups: Mapping[str, Results] = {
            title: group
            for title, group in grouped(on_side, lambda case: self._family_of(case).title).items()
            if len({gamma_eff(result.case) for result in group}) > 1 and _moves(group)
        }
        for claim_of, applies in (limit_claim, limit_applies), (sharp, self._predicted_of_gamma):
            if chosen := {title: group for title, group in groups.items() if applies(group)}:
                yield self._pooled_of_gamma(claim_of, chosen)

    def _pooled_of_gamma(
        self, claim_of: Callable[[Results], Claim], groups: Mapping[str, Results]
    ) -> Claim:
        return pooled(claim_of, groups, lambda _, group: self._excuse_of_gamma(claim_of, group))

    def controls(self) -> Iterator[Claim]:
        families = [x for x in self._fitted.values() if len(x[0].case.odes) > 1 and _moves(x)]
        fitting = {
            x: y for family in families for x, y in controls_of(family[0].case.model).items()
        }
        for ode, words in fitting.items():
            # A gap that is small beside the error still shows if the range of d is short.
            showing = (
                x
                for x in families
                if ode in x[0].case.odes
                and (_can_show(x, ode) or self._fit_of_d(x, ode)[0] > _FAR_OFF)
            )
            if shown := [result for family in showing for result in family]:
                statement = (
                    f"At γ_eff = {fraction(gamma_eff(shown[0].case))}, the distance from the ODE "
                    f"{words} falls as d^(−1/2)."
                )
                fit = self._fit_of_d(shown, ode)
                claim = self._judge(f"control_{ode}", statement, fit, shown, -0.5, _TOLERANCE)
                yield replace(claim, control=True)
