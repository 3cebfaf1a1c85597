"""Claims and their verdicts.

One claim about several families of cases, which hides none of them.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from sgdlimit.analysis.bootstrap import Estimate, interval
from sgdlimit.analysis.result import Result
from sgdlimit.problem.state import Array
from sgdlimit.runs import diagnostics
from sgdlimit.runs.case import Case
from sgdlimit.runs.description import APPROXIMATION, outside_theorem

Bound = Literal["upper", "lower"] | None

SHARP_TOLERANCE = 0.02  # The tolerance of an exponent that is predicted at the simulated sizes.
_AT_THE_EDGE = 1 / 4  # Of an interval's half: an estimate this near an edge may be on either side.
_TO_SPARE = 2  # With only just enough seeds, a claim would be decided half of the time.
_RISK_AND_OVERLAPS = ("risk", "Q", "M")


@dataclass(frozen=True, eq=False)
class Sampling:
    """What an interval is made from: the `replicates` of a statistic of these cases' seeds, and
    the half-width of any `numerical` error, which no seed narrows."""

    resamples: Array
    cases: Sequence[Case]
    numerical: float = 0

    @property
    def estimate(self) -> Estimate:
        value, low, high = interval(self.resamples, self.cases)
        if not self.numerical:
            return Estimate(value, low, high)
        half = math.hypot(value - low, self.numerical)
        return Estimate(value, value - half, value + half)


@dataclass(frozen=True)
class Claim:
    """That `measured` is `expected` ± `tolerance`, or, as a `bound`, on one side of that.

    A `diagnostic` is a reason not to trust the measurement, and makes the claim inconclusive.
    `engines` made the runs that it rests on. Its `parts` are not reported: they are what else must
    be decided before it can be. For an exponent of d, `fit` says how it was fitted.
    """

    name: str
    statement: str
    measured: Estimate
    expected: float
    tolerance: float
    bound: Bound = None
    control: bool = False
    diagnostic: str = ""
    note: str = ""
    outside_theorem: str = ""
    engines: str = ""
    fit: str = ""
    sampling: Sampling | None = None
    parts: Sequence["Claim"] = ()
    confidence: float = 0.95  # The level of its interval.

    def allows(self, value: float) -> bool:
        least, most = self._allowed
        return least <= value <= most

    @property
    def contradicts_theory(self) -> bool:
        """Whether it is a refuted claim, or a confirmed control."""
        return self.verdict == ("confirmed" if self.control else "refuted")

    @property
    def _allowed(self) -> tuple[float, float]:
        return allowed_range(self.expected, self.tolerance, self.bound)

    @property
    def _verdict_of_interval(self) -> str:
        least, most = self._allowed
        _, low, high = self.measured
        if least <= low and high <= most:
            return "confirmed"
        if high < least or low > most:
            return "refuted"
        return "inconclusive"

    @property
    def verdict(self) -> str:
        return "inconclusive" if self.diagnostic else self._verdict_of_interval

    def with_its_parts(self) -> Iterator["Claim"]:
        yield self
        for part in self.parts:
            yield from part.with_its_parts()

    def short_of_seeds(self) -> list["Claim"]:
        """Itself and those of its parts whose intervals are what keep it inconclusive."""
        if self.verdict != "inconclusive":
            return []
        found = [each for part in self.parts for each in part.short_of_seeds()]
        is_too_wide = self._verdict_of_interval == "inconclusive"
        can_narrow = self.sampling is not None and all(map(math.isfinite, self.measured))
        if is_too_wide and can_narrow and (found or not self.diagnostic):
            found.append(self)
        return found

    @property
    def shortfall(self) -> float:
        """How many times its seeds should decide a claim that is short of them. It is infinite if
        the estimate itself sits at an edge of what is allowed."""
        value, low, _ = self.measured
        half, numerical = value - low, self.sampling.numerical if self.sampling else 0
        margin = min(abs(value - edge) for edge in self._allowed)
        if half > self.tolerance > 0:  # So rough an estimate does not show where it sits.
            margin = max(margin, self.tolerance / 2)
        elif margin <= _AT_THE_EDGE * half:
            return math.inf
        if margin <= numerical:
            return math.inf
        return _TO_SPARE * (half**2 - numerical**2) / (margin**2 - numerical**2)

    def _seeds_needed(self) -> float | None:
        """For the case that has the fewest, with the others raised in proportion."""
        needed = [
            each.shortfall * min(case.seeds for case in each.sampling.cases)
            for each in self.short_of_seeds()
            if each.sampling
        ]
        return float(f"{max(needed):.2g}") if needed else None

    def _reason(self) -> str:
        if self.verdict != "inconclusive":
            return ""
        if not (self.diagnostic or all(map(math.isfinite, self.measured))):
            return "these runs give no interval; add values or seeds, or lengthen the horizon"
        reason = self.diagnostic or "the interval crosses the tolerance's edge"
        if (needed := self._seeds_needed()) is None:
            return reason
        if math.isinf(needed):
            return f"{reason}; the estimate itself sits at the edge, so more seeds may not help"
        return f"{reason}; about {needed:,.0f} seeds a case would decide it"

    def record(self) -> dict[str, Any]:
        """The claim as in claims.json, where a number that is not finite is null."""
        value, low, high = map(_finite, self.measured)
        needed = _finite(self._seeds_needed())
        return {
            "name": self.name,
            "estimate": value,
            "low": low,
            "high": high,
            "confidence": self.confidence,
            "statement": self.statement,
            "expected": _finite(self.expected),
            "tolerance": _finite(self.tolerance),
            "bound": self.bound,
            "control": self.control,
            "note": self.note,
            "outside_theorem": self.outside_theorem,
            "verdict": self.verdict,
            "reason": self._reason(),
            "seeds_needed": None if needed is None else round(needed),
            "engines": self.engines,
            "fit": self.fit,
        }


def _finite(number: float | None) -> float | None:
    return float(number) if number is not None and math.isfinite(number) else None


def allowed_range(expected: float, tolerance: float, bound: Bound) -> tuple[float, float]:
    """The least and the most that a claim allows."""
    least = -math.inf if bound == "upper" else expected - tolerance
    most = math.inf if bound == "lower" else expected + tolerance
    return least, most


def case_diagnostic(result: Result, reads: Collection[str] = _RISK_AND_OVERLAPS) -> str:
    """Why the numbers of this case are not to be trusted, if there is a reason. The numerical error
    of the risk, or of the overlaps, counts only for a claim that `reads` it."""
    case = result.case
    error = result.risk_error if "risk" in reads else 0
    if error and (reason := diagnostics.rough_risk(case.model, error, result.risk_moments.mean)):
        return reason
    if reason := diagnostics.rough_steps(result.step_error):
        return reason
    if case.odes and case.backend.is_exact:
        rough = diagnostics.large_ode_error(result.stated_error("Q"), result.error().mean())
        if reason := diagnostics.rounding(case) or (rough if "Q" in reads or "M" in reads else ""):
            return reason
    return diagnostics.parted_students(case, lambda: result.kept("Q")) if case.keep else ""


def steps_too_long(cases: Sequence[Case]) -> str:
    """Why not even the finest of these cases can speak for a limit of small steps, or ""."""
    reasons = [diagnostics.long_steps(x.model, x.d, x.time[-1], "the limit") for x in cases]
    return reasons[-1] if reasons and all(reasons) else ""


def joined_reasons(of_cases: Iterable[str]) -> str:
    """Each of the cases' reasons once."""
    return ", ".join(dict.fromkeys(x for each in of_cases for x in each.split(", ") if x))


def engine_names(results: Iterable[Result]) -> str:
    return ", ".join(dict.fromkeys(result.case.engine for result in results))


def judge(
    name: str,
    statement: str,
    resamples: Array,
    results: Sequence[Result],
    expected: float,
    tolerance: float,
    numerical: float = 0,
    reads: Collection[str] = _RISK_AND_OVERLAPS,
    **options: Any,
) -> Claim:
    """The claim on a statistic of these results, inconclusive if they are not fit to test it.

    `numerical` is the half-width of the error in what is expected. It widens the interval.
    `reads` names what the statistic is made of: the risk, Q, M or variables.
    """
    if diverged := sum(result.diverged for result in results):
        options["diagnostic"] = (
            f"{diverged} of the runs diverged; lower the learning rate or the horizon"
        )
    elif reason := next(filter(None, (case_diagnostic(x, reads) for x in results)), ""):
        options["diagnostic"] = reason
    elif not math.isfinite(expected):
        options["diagnostic"] = "the theory gives no value to expect here"
    options["outside_theorem"] = joined_reasons(outside_theorem(x.case) for x in results)
    if approximate := sum(not result.case.backend.is_exact for result in results):
        which = "These runs" if approximate == len(results) else "Some of these runs"
        options["note"] = f"{options.get('note', '')} {which} are {APPROXIMATION}.".strip()
    sampling = Sampling(resamples, [result.case for result in results], numerical)
    options |= {"sampling": sampling, "engines": engine_names(results)}
    return Claim(name, statement, sampling.estimate, expected, tolerance, **options)


def judge_against_odes(
    name: str, resamples: Array, results: Sequence[Result], of_odes: float, **options: Any
) -> Claim:
    """The sharp claim that goes with one on an exponent in γ_eff."""
    statement = "That exponent is the ODE's at these γ_eff."
    return judge(
        f"{name}_predicted", statement, resamples, results, of_odes, SHARP_TOLERANCE, **options
    )


Results = Sequence[Result]


def pooled_claim(
    claim_of: Callable[[Results], Claim],
    families: Mapping[str, Results],
    excuse: Callable[[Claim, Results], str],
) -> Claim:
    """The claim on all the families together, which holds only if each one's own estimate is what
    it allows. If one family refutes it, that family's claim takes its place.

    `excuse` says why a family's refutation is no evidence against the theory, or gives "". The
    families are keyed by their words.
    """
    together = claim_of([result for family in families.values() for result in family])
    if together.diagnostic:
        return together
    each = {words: claim_of(family) for words, family in families.items()}
    outliers = {}
    for words, claim in each.items():
        if not claim.allows(claim.measured.value):
            diagnostic = excuse(claim, families[words]) if claim.verdict == "refuted" else ""
            outliers[words] = replace(claim, diagnostic=diagnostic)
    if len(each) == 1:
        return next(iter(outliers.values()), together)
    values = [claim.measured.value for claim in each.values()]
    note = f"Its {len(each)} families alone give {min(values):.4g} to {max(values):.4g}."
    note = f"{together.note} {note}".strip()
    if not outliers:
        diagnostic = "no family alone shows that it is off" if together.contradicts_theory else ""
        return replace(together, note=note, diagnostic=diagnostic)

    def badness(words: str) -> tuple[bool, bool, float]:
        claim = outliers[words]
        return (
            claim.contradicts_theory,
            bool(claim.diagnostic),
            abs(claim.measured.value - claim.expected),
        )

    words, parts = max(outliers, key=badness), list(outliers.values())
    worst = outliers[words]
    if worst.contradicts_theory:
        note = f"This is for {words} alone. All together give {together.measured}."
        return replace(worst, note=f"{worst.note} {note}".strip(), parts=parts)
    diagnostic = f"{words} alone gives {worst.measured}" + (
        f": {worst.diagnostic}" if worst.diagnostic else ""
    )
    return replace(together, diagnostic=diagnostic, note=note, parts=parts)
