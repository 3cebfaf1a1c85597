"""The records of claims.json, in words."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from sgdlimit.analysis.bootstrap import Estimate

Record = Mapping[str, Any]


def numbers(record: Record, *keys: str) -> list[float]:
    return [math.nan if record[key] is None else record[key] for key in keys]


def expectation(record: Record) -> str:
    expected, tolerance = numbers(record, "expected", "tolerance")
    if record["bound"] == "upper":
        return f"≤ {expected + tolerance:.4g}"
    if record["bound"] == "lower":
        return f"≥ {expected - tolerance:.4g}"
    return f"{expected:.4g} ± {tolerance:.2g}"


def measurement(record: Record) -> str:
    return str(Estimate(*numbers(record, "estimate", "low", "high")))


def confidence_level(record: Record) -> str:
    """That of its interval. Older records do not say."""
    return f"{record['confidence']:.0%}" if "confidence" in record else ""


def outcome(record: Record) -> str:
    """`good` for a confirmed claim or a refuted control, `bad` for the reverse, or `open`."""
    if record["verdict"] == "inconclusive":
        return "open"
    return "good" if (record["verdict"] == "refuted") == record["control"] else "bad"


def _counted(records: Sequence[Record], noun: str, hoped: str) -> str:
    counts = Counter(record["verdict"] for record in records)
    words = f"{counts.pop(hoped, 0)} of {len(records)} {noun}{'' if len(records) == 1 else 's'}"
    return ", ".join([f"{words} {hoped}", *(f"{n} {other}" for other, n in sorted(counts.items()))])


def tally(records: Iterable[Record]) -> str:
    """Such as "4 of 5 claims confirmed, 1 inconclusive; 2 of 2 controls refuted"."""
    listed = list(records)
    meant = [record for record in listed if not record["control"]]
    controls = [record for record in listed if record["control"]]
    words = [_counted(meant, "claim", "confirmed") if meant else "no claim"]
    if controls:
        words.append(_counted(controls, "control", "refuted"))
    return "; ".join(words)


def _verdict(record: Record) -> str:
    words: str = record["verdict"]
    if record["control"]:
        words += " (a control: false on purpose)"
    if record["reason"]:
        words += f": {record['reason']}"
    if "diffusion" in record.get("engines", ""):
        words += f" (from {record['engines'].replace(', ', ' and ')})"
    if record.get("outside_theorem"):
        words += " (outside the theorem)"
    return words


def table(records: Mapping[str, Sequence[Record]], stale: Collection[str] = ()) -> str:
    """The claims of each study, for a terminal. Those of the `stale` studies are marked."""
    rows = [("study", "claim", "expected", "measured [interval]", "level", "fit", "verdict")]
    for study, claims in records.items():
        for claim in claims:
            verdict = f"OUT OF DATE, was {_verdict(claim)}" if study in stale else _verdict(claim)
            found = measurement(claim), confidence_level(claim), claim.get("fit", "")
            rows.append((study, claim["name"], expectation(claim), *found, verdict))
        if not claims:
            rows.append((study, "(makes no claim)", "", "", "", "", ""))
    has_fits = any(fit for *_, fit, _ in rows[1:])
    shown = [row if has_fits else (*row[:-2], row[-1]) for row in rows]
    return tabulate(shown, tablefmt="plain", disable_numparse=True)
