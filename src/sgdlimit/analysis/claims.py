"""A study's claims, and their verdicts.

A *claim* says that a measured number has an expected value, to within a tolerance. It is confirmed
if the measurement's whole interval is allowed, refuted if none of it is, and otherwise
inconclusive. A *control* is a claim that is false on purpose, and so should be refuted. A *case* is
one model, start and dimension, and Q and M are the overlaps that its runs record.

A study makes most of its claims with `judge`, from a *bootstrap array*: a statistic of the actual
seeds, followed by that of each resample of them. docs/verdicts.md explains the rules to users.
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
Results = Sequence[Result]

SHARP_TOLERANCE = 0.02  # The tolerance of an exponent that is predicted at the simulated sizes.
# An estimate within this share of its interval's half-width from an edge may be on either side.
_EDGE_SHARE = 1 / 4
_SEED_SAFETY_FACTOR = 2  # With only just enough seeds, a claim would be decided half of the time.
_RISK_AND_OVERLAPS = ("risk", "Q", "M")


@dataclass(frozen=True, eq=False)
class Sampling:
    """What a claim's interval is made from."""

    resamples: Array  # The bootstrap array of a statistic.
    cases: Sequence[Case]  # The cases whose seeds enter it.
    numerical: float = 0  # The half-width of any numerical error, which no seed narrows.

    @property
    def estimate(self) -> Estimate:
        """The statistic, with an interval in which the two errors add in quadrature."""
        value, low, high = interval(self.resamples, self.cases)
        if not self.numerical:
            return Estimate(value, low, high)
        half_width = math.hypot(value - low, self.numerical)
        return Estimate(value, value - half_width, value + half_width)


@dataclass(frozen=True)
class Claim:
    """The claim that `measured` is `expected` ± `tolerance`."""

    name: str
    statement: str  # The claim in words.
    measured: Estimate
    expected: float
    tolerance: float
    bound: Bound = None  # With "upper" any lower value is allowed too, and with "lower" any higher.
    control: bool = False
    diagnostic: str = ""  # A reason not to trust the measurement, which makes it inconclusive.
    note: str = ""
    outside_theorem: str = ""  # Why the theorem does not cover its cases, if it does not.
    engines: str = ""  # The engines that made its runs.
    fit: str = ""  # For an exponent of d, the method by which that was fitted.
    sampling: Sampling | None = None  # Only a claim that has this can ask for more seeds.
    parts: Sequence["Claim"] = ()  # Unreported claims that must be decided before this one can be.
    confidence: float = 0.95  # The level of its interval.

    @property
    def _allowed_range(self) -> tuple[float, float]:
        return allowed_range(self.expected, self.tolerance, self.bound)

    def allows(self, value: float) -> bool:
        lowest, highest = self._allowed_range
        return lowest <= value <= highest

    @property
    def _verdict_of_interval(self) -> str:
        lowest, highest = self._allowed_range
        _, low, high = self.measured
        if lowest <= low and high <= highest:
            return "confirmed"
        if high < lowest or low > highest:
            return "refuted"
        return "inconclusive"

    @property
    def verdict(self) -> str:
        return "inconclusive" if self.diagnostic else self._verdict_of_interval

    @property
    def contradicts_theory(self) -> bool:
        """True for a refuted claim, and for a confirmed control."""
        return self.verdict == ("confirmed" if self.control else "refuted")

    def with_its_parts(self) -> Iterator["Claim"]:
        """Yield this claim, and then its parts at every depth."""
        yield self
        for part in self.parts:
            yield from part.with_its_parts()

    def short_of_seeds(self) -> list["Claim"]:
        """Return the claims, of this one and its parts, whose wide intervals keep it inconclusive.

        A claim with a diagnostic counts only if a part does, whose seeds may lift that diagnostic.
        """
        if self.verdict != "inconclusive":
            return []
        short = [claim for part in self.parts for claim in part.short_of_seeds()]
        is_too_wide = self._verdict_of_interval == "inconclusive"
        can_narrow = self.sampling is not None and all(map(math.isfinite, self.measured))
        if is_too_wide and can_narrow and (short or not self.diagnostic):
            short.append(self)
        return short

    @property
    def shortfall(self) -> float:
        """The factor by which its seeds should grow to decide it, if it is short of them.

        The interval must shrink to the estimate's distance from the nearest edge of the allowed
        range. The factor is infinite if the estimate sits at an edge, or if the numerical error
        alone reaches one.
        """
        value, low, _ = self.measured
        half_width = value - low
        numerical = self.sampling.numerical if self.sampling else 0
        margin = min(abs(value - edge) for edge in self._allowed_range)
        if half_width > self.tolerance > 0:  # So rough an estimate does not show where it sits.
            margin = max(margin, self.tolerance / 2)
        elif margin <= _EDGE_SHARE * half_width:
            return math.inf
        if margin <= numerical:
            return math.inf
        # Only the seeds' part of the squared half-width falls, as one over their number.
        return _SEED_SAFETY_FACTOR * (half_width**2 - numerical**2) / (margin**2 - numerical**2)

    def _seeds_needed(self) -> float | None:
        """Return the seeds that should decide it, to two digits, or None if it is short of none.

        The number is for the case that has the fewest, with the others raised in proportion.
        """
        needed = [
            claim.shortfall * min(case.seeds for case in claim.sampling.cases)
            for claim in self.short_of_seeds()
            if claim.sampling
        ]
        return float(f"{max(needed):.2g}") if needed else None

    def _reason(self) -> str:
        """Return why the claim is inconclusive and what would decide it, or "" if it is decided."""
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
        """Return the claim's entry in claims.json, where a number that is not finite is null."""
        value, low, high = map(_finite_or_none, self.measured)
        needed = _finite_or_none(self._seeds_needed())
        return {
            "name": self.name,
            "estimate": value,
            "low": low,
            "high": high,
            "confidence": self.confidence,
            "statement": self.statement,
            "expected": _finite_or_none(self.expected),
            "tolerance": _finite_or_none(self.tolerance),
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


def _finite_or_none(number: float | None) -> float | None:
    return float(number) if number is not None and math.isfinite(number) else None


def allowed_range(expected: float, tolerance: float, bound: Bound) -> tuple[float, float]:
    """Return the lowest and the highest value that a claim allows."""
    lowest = -math.inf if bound == "upper" else expected - tolerance
    highest = math.inf if bound == "lower" else expected + tolerance
    return lowest, highest


def case_diagnostic(result: Result, reads: Collection[str] = _RISK_AND_OVERLAPS) -> str:
    """Return a reason not to trust the numbers of this case, or "" if there is none.

    The numerical error of the risk, or of the overlaps, counts only for a claim that `reads` it.
    """
    case = result.case
    if "risk" in reads and result.risk_error:
        mean_risk = result.risk_moments.mean
        if reason := diagnostics.large_risk_error(case.model, result.risk_error, mean_risk):
            return reason
    if reason := diagnostics.large_step_error(result.step_error):
        return reason
    if case.odes and case.backend.is_exact:
        if reason := diagnostics.large_rounding_error(case):
            return reason
        reason = diagnostics.large_ode_error(result.stated_error("Q"), result.error().mean())
        if reason and ("Q" in reads or "M" in reads):
            return reason
    # True SGD keeps identical students identical, so runs in which they differ show only rounding.
    return diagnostics.parted_students(case, lambda: result.kept("Q")) if case.keep else ""


def steps_too_long(cases: Sequence[Case]) -> str:
    """Return why none of these cases can speak for the limit of small steps, or "" if one can."""
    reasons = [
        diagnostics.long_steps(case.model, case.d, case.time[-1], "the limit") for case in cases
    ]
    return reasons[-1] if reasons and all(reasons) else ""


def joined_reasons(texts: Iterable[str]) -> str:
    """Join texts that each list some reasons, with commas between them, giving each reason once."""
    reasons = (reason for text in texts for reason in text.split(", ") if reason)
    return ", ".join(dict.fromkeys(reasons))


def engine_names(results: Iterable[Result]) -> str:
    """Return the engines that made these results, each once, with commas between them."""
    return ", ".join(dict.fromkeys(result.case.engine for result in results))


def judge(
    name: str,
    statement: str,
    resamples: Array,
    results: Results,
    expected: float,
    tolerance: float,
    numerical: float = 0,
    reads: Collection[str] = _RISK_AND_OVERLAPS,
    **options: Any,
) -> Claim:
    """Return the claim on a statistic of these results, inconclusive if they are not fit for it.

    `resamples` is the statistic's bootstrap array, and `reads` names what it is made of: the risk,
    Q, M or variables. `numerical` is the half-width of the error in `expected`, and widens the
    interval. `options` are further fields of the `Claim`.
    """
    diagnostics_of_cases = (case_diagnostic(result, reads) for result in results)
    if diverged := sum(result.diverged for result in results):
        options["diagnostic"] = (
            f"{diverged} of the runs diverged; lower the learning rate or the horizon"
        )
    elif reason := next(filter(None, diagnostics_of_cases), ""):
        options["diagnostic"] = reason
    elif not math.isfinite(expected):
        options["diagnostic"] = "the theory gives no value to expect here"
    options["outside_theorem"] = joined_reasons(outside_theorem(result.case) for result in results)
    if approximate := sum(not result.case.backend.is_exact for result in results):
        which = "These runs" if approximate == len(results) else "Some of these runs"
        options["note"] = f"{options.get('note', '')} {which} are {APPROXIMATION}.".strip()
    sampling = Sampling(resamples, [result.case for result in results], numerical)
    options |= {"sampling": sampling, "engines": engine_names(results)}
    return Claim(name, statement, sampling.estimate, expected, tolerance, **options)


def judge_against_odes(
    name: str, resamples: Array, results: Results, ode_exponent: float, **options: Any
) -> Claim:
    """Return the sharp partner of the claim `name`, which is on an exponent of the learning rate.

    That claim expects the exponent in a limit of γ_eff, the effective rate. This one expects
    `ode_exponent`, from the same fit on the cases' ODEs, so it need not allow for a finite rate.
    """
    statement = "That exponent is the ODE's at these γ_eff."
    return judge(
        f"{name}_predicted", statement, resamples, results, ode_exponent, SHARP_TOLERANCE, **options
    )


def pooled_claim(
    claim_of: Callable[[Results], Claim],
    families: Mapping[str, Results],
    why_inconclusive: Callable[[Claim, Results], str],
) -> Claim:
    """Return one claim on several families of cases together, which hides none of them.

    `families` holds each family's results under its description, and `claim_of` judges any results.
    The joint claim is confirmed only if it also allows each family's own estimate. If one family
    refutes it, that family's claim takes its place, unless `why_inconclusive` gives a reason that
    this is no evidence against the theory.
    """
    together = claim_of([result for family in families.values() for result in family])
    if together.diagnostic:
        return together
    by_family = {title: claim_of(family) for title, family in families.items()}
    outliers = {}
    for title, claim in by_family.items():
        if not claim.allows(claim.measured.value):
            is_refuted = claim.verdict == "refuted"
            diagnostic = why_inconclusive(claim, families[title]) if is_refuted else ""
            outliers[title] = replace(claim, diagnostic=diagnostic)
    if len(by_family) == 1:
        return next(iter(outliers.values()), together)
    values = [claim.measured.value for claim in by_family.values()]
    note = f"Its {len(by_family)} families alone give {min(values):.4g} to {max(values):.4g}."
    note = f"{together.note} {note}".strip()
    if not outliers:
        diagnostic = "no family alone shows that it is off" if together.contradicts_theory else ""
        return replace(together, note=note, diagnostic=diagnostic)

    def severity(title: str) -> tuple[bool, bool, float]:
        claim = outliers[title]
        gap = abs(claim.measured.value - claim.expected)
        return claim.contradicts_theory, bool(claim.diagnostic), gap

    title = max(outliers, key=severity)
    worst = outliers[title]
    parts = list(outliers.values())
    if worst.contradicts_theory:
        note = f"This is for {title} alone. All together give {together.measured}."
        return replace(worst, note=f"{worst.note} {note}".strip(), parts=parts)
    diagnostic = f"{title} alone gives {worst.measured}"
    if worst.diagnostic:
        diagnostic += f": {worst.diagnostic}"
    return replace(together, diagnostic=diagnostic, note=note, parts=parts)
