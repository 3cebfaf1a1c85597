"""A `rate` study's claims on how the error grows with the effective learning rate γ_eff.

A run's error, its largest distance from the ODE, tends to C·√δt with δt = max(γ_eff, γ_eff²)/d. Far
from γ_eff = 1 the constant C stops changing, so at a fixed dimension d the error grows as √γ_eff on
the small side and as γ_eff on the large one.

Each side has two claims. The *limit's* claim expects that exponent, and is made only where nothing
else changes with γ, and the step has the noise that gives that law. The *predicted* claim expects
the exponent that the theory's own C gives at the very values that were run, and has a narrower
tolerance.

A *family* is the cases that differ only in d, and p is the number of students.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from sgdlimit.analysis import bootstrap, expected_errors
from sgdlimit.analysis.claims import SHARP_TOLERANCE, Claim, judge, pooled_claim, steps_too_long
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import OVERLAPS, Array
from sgdlimit.runs.case import Case
from sgdlimit.studies.base import Results, gamma_eff, group_by, mean_errors
from sgdlimit.studies.general.rate.exponent_of_d import (
    MAX_LINEAR_SPREAD,
    SMALLER_STEPS,
    STRAY_TOO_FAR,
    finest_pair,
    leaves_its_ode,
)
from sgdlimit.studies.step_structure import scales_with_gamma

# The limit's claim is left out if a predicted exponent differs from the limit's by more than this
# share of the tolerance. The rest is left for the interval.
_MAX_BIAS_SHARE = 0.8


class Family(NamedTuple):
    """What the cases that differ only in d have in common. They share the constant C."""

    gamma_eff: float
    p: int
    noise: float | str  # The variance Δ of the labels' noise, or its formula.
    others: tuple[str, ...]  # The values of any other swept keys, as text.

    @property
    def title(self) -> str:
        """A label for everything but γ_eff."""
        noise = self.noise if isinstance(self.noise, str) else f"{self.noise:.12g}"
        return ", ".join([f"p = {self.p}", f"Δ = {noise}", *self.others])

    @property
    def title_without_noise(self) -> str:
        """The same label, for a model whose lines never read the noise."""
        return ", ".join([f"p = {self.p}", *self.others])

    def __str__(self) -> str:
        return f"γ_eff = {self.gamma_eff:.12g}, {self.title}"


class Side(NamedTuple):
    """The values of γ_eff far from 1 in one direction, and the error's exponent there."""

    claim_name: str
    condition: str  # As text that follows "γ_eff", such as "≤ 1/16".
    contains: Callable[[float], bool]
    law: str  # What the error grows as, such as "√γ_eff".
    exponent: float
    tolerance: float
    has_its_noise: Callable[[Model], bool]  # Whether a model has the noise that gives this law.


class ClaimsInGamma:
    """The maker of the claims on the exponent of γ_eff. `family_of` gives a case's family."""

    def __init__(self, family_of: Callable[[Case], Family], results: Results) -> None:
        self._family_of = family_of
        self._results = results

    def _regressors(self, results: Results) -> tuple[list[float], list[float], list[str]]:
        """Return three lists with an entry for each result: its γ_eff, its d, and a title for
        whatever else its C depends on."""
        cases = [result.case for result in results]
        titles = [self._family_of(case).title for case in cases]
        return list(map(gamma_eff, cases)), [case.d for case in cases], titles

    def _fit_exponent(self, results: Results) -> Array:
        """Return the bootstrap's resamples of the mean error's exponent in γ_eff, at fixed d."""
        g, d, titles = self._regressors(results)
        return bootstrap.exponent(mean_errors(results), g, d, groups=titles)

    def _predict_exponent(self, results: Results) -> expected_errors.Predicted | None:
        """Return the exponent that the theory predicts for that fit, or None if a family has no
        prediction, or is predicted to have no noise."""
        sources = {
            self._family_of(result.case): result
            for result in self._results
            if result.case.predictions and expected_errors.predicts_noise(result)
        }
        families = [self._family_of(result.case) for result in results]
        if not sources.keys() >= set(families):
            return None
        g, d, titles = self._regressors(results)
        dt = [result.case.dt for result in results]
        return expected_errors.error_exponent(
            [sources[family] for family in families], dt, g, d, groups=titles
        )

    def _why_inconclusive(
        self, claim_of: Callable[[Results], Claim], _claim: Claim, results: Results
    ) -> str:
        """Return why a refutation by these results is no evidence against the theory, or "".

        Each family has a pair of results, at its two largest d. Even the first must have short
        steps, and at the second, which is the larger, the runs must stay near their ODE.
        """
        pairs = [finest_pair(family) for family in group_by(results, self._family_of).values()]
        if reason := next(filter(None, (steps_too_long([pair[0].case]) for pair in pairs)), ""):
            return reason
        if self._predict_exponent(results) is None:
            return "C may still change at these γ_eff; use values further from 1"
        if any(pair[-1].error().std() > MAX_LINEAR_SPREAD for pair in pairs):
            return STRAY_TOO_FAR
        if claim_of([result for pair in pairs for result in pair]).verdict != "refuted":
            return f"the largest d do not show that it is off; {SMALLER_STEPS}, or more seeds"
        return ""

    def claims(self, side: Side, has_horizon_in_t: bool) -> Iterator[Claim]:
        """Yield the limit's claim and the predicted claim for one side.

        A group's cases differ only in d and γ_eff, and it counts if its error is more than
        rounding. A claim is fitted to all of its groups together, and each alone must bear it out.
        """

        def limit_claim(results: Results) -> Claim:
            return judge(
                side.claim_name,
                f"At fixed d and for γ_eff {side.condition}, the error grows as {side.law}.",
                self._fit_exponent(results),
                results,
                side.exponent,
                side.tolerance,
                reads=OVERLAPS,
            )

        def predicted_claim(results: Results) -> Claim:
            expected, numerical = self._predict_exponent(results) or (math.nan, 0)
            return judge(
                f"{side.claim_name}_predicted",
                f"For γ_eff {side.condition}, the error's exponent in γ_eff is the one predicted "
                "at these very values.",
                self._fit_exponent(results),
                results,
                expected,
                SHARP_TOLERANCE,
                numerical,
                OVERLAPS,
            )

        def limit_applies(results: Results) -> bool:
            """Return whether only γ_eff's scale differs here, and C is not predicted to change."""
            predicted = self._predict_exponent(results)
            max_bias = _MAX_BIAS_SHARE * side.tolerance
            is_far = predicted is None or abs(predicted.value - side.exponent) < max_bias
            model = results[0].case.model
            has_the_law = scales_with_gamma(model) and side.has_its_noise(model)
            return is_far and has_horizon_in_t and has_the_law

        on_side = (result for result in self._results if side.contains(gamma_eff(result.case)))
        groups: Mapping[str, Results] = {
            title: group
            for title, group in group_by(on_side, lambda case: self._family_of(case).title).items()
            if len({gamma_eff(result.case) for result in group}) > 1 and leaves_its_ode(group)
        }
        for claim_of, applies in (
            (limit_claim, limit_applies),
            (predicted_claim, self._predict_exponent),
        ):
            if chosen := {title: group for title, group in groups.items() if applies(group)}:
                why_inconclusive = functools.partial(self._why_inconclusive, claim_of)
                yield pooled_claim(claim_of, chosen, why_inconclusive)
