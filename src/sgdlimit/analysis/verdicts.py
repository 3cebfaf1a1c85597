"""A study's claims in words, for the terminal and the report.

These functions read *records*, the entries of claims.json that `Claim.record` writes, so they need
none of the runs. A record from an earlier version may lack some fields. A *control* is a claim that
is false on purpose, and so should be refuted.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from sgdlimit.analysis.bootstrap import Estimate

Record = Mapping[str, Any]


def numbers(record: Record, *keys: str) -> list[float]:
    """Return these fields of a record, with NaN for each that is null."""
    return [math.nan if record[key] is None else record[key] for key in keys]


def expectation(record: Record) -> str:
    """Return what the claim allows, such as "-0.5 ± 0.02" or "≤ -0.45"."""
    expected, tolerance = numbers(record, "expected", "tolerance")
    if record["bound"] == "upper":
        return f"≤ {expected + tolerance:.4g}"
    if record["bound"] == "lower":
        return f"≥ {expected - tolerance:.4g}"
    return f"{expected:.4g} ± {tolerance:.2g}"


def measurement(record: Record) -> str:
    """Return the estimate and its interval, such as "-0.498 [-0.503, -0.493]"."""
    return str(Estimate(*numbers(record, "estimate", "low", "high")))


def confidence_level(record: Record) -> str:
    """Return the level of the interval, such as "95%", or "" for an older record with none."""
    return f"{record['confidence']:.0%}" if "confidence" in record else ""


def outcome(record: Record) -> str:
    """Return "good" for a confirmed claim or a refuted control, "bad" if reversed, or "open"."""
    if record["verdict"] == "inconclusive":
        return "open"
    return "good" if (record["verdict"] == "refuted") == record["control"] else "bad"


def _count_verdicts(records: Sequence[Record], noun: str, good_verdict: str) -> str:
    """Return a text such as "4 of 5 claims confirmed, 1 inconclusive"."""
    counts = Counter(record["verdict"] for record in records)
    plural = "" if len(records) == 1 else "s"
    good = f"{counts.pop(good_verdict, 0)} of {len(records)} {noun}{plural} {good_verdict}"
    return ", ".join([good, *(f"{count} {verdict}" for verdict, count in sorted(counts.items()))])


def tally(records: Iterable[Record]) -> str:
    """Return a text such as "4 of 5 claims confirmed, 1 inconclusive; 2 of 2 controls refuted"."""
    records = list(records)
    claims = [record for record in records if not record["control"]]
    controls = [record for record in records if record["control"]]
    texts = [_count_verdicts(claims, "claim", "confirmed") if claims else "no claim"]
    if controls:
        texts.append(_count_verdicts(controls, "control", "refuted"))
    return "; ".join(texts)


def _verdict_with_caveats(record: Record) -> str:
    text: str = record["verdict"]
    if record["control"]:
        text += " (a control: false on purpose)"
    if record["reason"]:
        text += f": {record['reason']}"
    if "diffusion" in record.get("engines", ""):
        text += f" (from {record['engines'].replace(', ', ' and ')})"
    if record.get("outside_theorem"):
        text += " (outside the theorem)"
    return text


def table(records: Mapping[str, Sequence[Record]], stale: Collection[str] = ()) -> str:
    """Return a table of each study's claims, for a terminal. Those of `stale` ones are marked.

    The column "fit" is left out if no claim has one.
    """
    rows = [("study", "claim", "expected", "measured [interval]", "level", "fit", "verdict")]
    for study, claims in records.items():
        for claim in claims:
            verdict = _verdict_with_caveats(claim)
            if study in stale:
                verdict = f"OUT OF DATE, was {verdict}"
            measured = measurement(claim), confidence_level(claim), claim.get("fit", "")
            rows.append((study, claim["name"], expectation(claim), *measured, verdict))
        if not claims:
            rows.append((study, "(makes no claim)", "", "", "", "", ""))
    has_fits = any(claim.get("fit") for claims in records.values() for claim in claims)
    shown = [row if has_fits else (*row[:-2], row[-1]) for row in rows]
    return tabulate(shown, tablefmt="plain", disable_numparse=True)
