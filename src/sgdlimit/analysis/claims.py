"""Claims and their verdicts."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from tabulate import tabulate

from sgdlimit.analysis.bootstrap import Estimate, interval
from sgdlimit.analysis.result import Result
from sgdlimit.problem.state import Array
from sgdlimit.runs import doubts
from sgdlimit.runs.description import APPROXIMATION, outside_theorem

Bound = Literal["upper", "lower"] | None


@dataclass(frozen=True)
class Claim:
    """That `measured` is `expected` ± `tolerance`, or, as a `bound`, on one side of that.

    A `doubt` is a reason not to trust the measurement, and makes the claim inconclusive.
    """

    name: str
    statement: str
    measured: Estimate
    expected: float
    tolerance: float
    bound: Bound = None
    control: bool = False
    doubt: str = ""
    note: str = ""
    outside_theorem: str = ""

    @property
    def verdict(self) -> str:
        least = -math.inf if self.bound == "upper" else self.expected - self.tolerance
        most = math.inf if self.bound == "lower" else self.expected + self.tolerance
        _, low, high = self.measured
        if not self.doubt and least <= low and high <= most:
            return "confirmed"
        if not self.doubt and (high < least or low > most):
            return "refuted"
        return "inconclusive"

    def record(self) -> dict[str, Any]:
        """The claim as in claims.json, where a number that is not finite is null."""
        fields = asdict(self)
        del fields["measured"], fields["doubt"]
        value, low, high = self.measured
        numbers = {"estimate": value, "low": low, "high": high}
        finite = {key: number if math.isfinite(number) else None for key, number in numbers.items()}
        if self.doubt or self.verdict != "inconclusive":
            reason = self.doubt
        elif None in finite.values():
            reason = "these runs give no interval"
        else:
            reason = "the interval crosses the tolerance's edge; more seeds would narrow it"
        return {"name": self.name} | finite | fields | {"verdict": self.verdict, "reason": reason}


def doubt(result: Result) -> str:
    """Why the numbers of this case are not to be trusted, if there is a reason."""
    case = result.case
    error = result.risk_error
    if error and (reason := doubts.rough_risk(case.model, error, result.risk_moments.mean)):
        return reason
    if reason := doubts.rough_steps(result.step_error):
        return reason
    if case.odes and case.backend.is_exact:
        rough = doubts.rough_ode(result.solver_error, result.error().mean())
        if reason := doubts.rounding(case) or rough:
            return reason
    return doubts.parted_students(case, lambda: result.kept("Q")) if case.keep else ""


def joined_reasons(of_cases: Iterable[str]) -> str:
    """Each of the cases' reasons once."""
    return ", ".join(dict.fromkeys(x for each in of_cases for x in each.split(", ") if x))


def judge(
    name: str,
    statement: str,
    replicates: Array,
    results: Sequence[Result],
    expected: float,
    tolerance: float,
    **options: Any,
) -> Claim:
    """The claim on a statistic of these results, doubted if they are not fit to test it."""
    if diverged := sum(result.diverged for result in results):
        options["doubt"] = f"{diverged} of the runs diverged"
    elif reason := next(filter(None, map(doubt, results)), ""):
        options["doubt"] = reason
    options["outside_theorem"] = joined_reasons(outside_theorem(x.case) for x in results)
    if not all(result.case.backend.is_exact for result in results):
        options["note"] = f"{options.get('note', '')} These runs are {APPROXIMATION}.".strip()
    measured = interval(replicates, [result.case for result in results])
    return Claim(name, statement, measured, expected, tolerance, **options)


def expectation(record: Mapping[str, Any]) -> str:
    expected, tolerance = record["expected"], record["tolerance"]
    if record["bound"] == "upper":
        return f"≤ {expected + tolerance:.4g}"
    if record["bound"] == "lower":
        return f"≥ {expected - tolerance:.4g}"
    return f"{expected:.4g} ± {tolerance:.2g}"


def measurement(record: Mapping[str, Any]) -> str:
    value, low, high = (record[key] for key in ("estimate", "low", "high"))
    return str(Estimate(*(math.nan if x is None else x for x in (value, low, high))))


def _verdict(claim: Mapping[str, Any]) -> str:
    words: str = claim["verdict"]
    if claim["control"]:
        words += " (a control: false on purpose)"
    if claim["reason"]:
        words += f": {claim['reason']}"
    if claim.get("outside_theorem"):
        words += " (outside the theorem)"
    return words


def table(records: Mapping[str, Sequence[Mapping[str, Any]]], stale: Collection[str] = ()) -> str:
    """The claims of each study, for a terminal. Those of the `stale` studies are marked."""
    rows = [("study", "claim", "expected", "measured [95% interval]", "verdict")]
    for study, claims in records.items():
        for claim in claims:
            verdict = f"OUT OF DATE, was {_verdict(claim)}" if study in stale else _verdict(claim)
            rows.append((study, claim["name"], expectation(claim), measurement(claim), verdict))
        if not claims:
            rows.append((study, "(makes no claim)", "", "", ""))
    return tabulate(rows, tablefmt="plain", disable_numparse=True)
