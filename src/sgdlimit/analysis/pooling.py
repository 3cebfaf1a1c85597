"""One claim about several families of cases, which hides none of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from sgdlimit.analysis.claims import Claim
from sgdlimit.analysis.result import Result

Results = Sequence[Result]


def pooled(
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
        diagnostic = "no family alone shows that it is off" if together.is_unwelcome else ""
        return replace(together, note=note, diagnostic=diagnostic)

    def badness(words: str) -> tuple[bool, bool, float]:
        claim = outliers[words]
        return (
            claim.is_unwelcome,
            bool(claim.diagnostic),
            abs(claim.measured.value - claim.expected),
        )

    words, parts = max(outliers, key=badness), list(outliers.values())
    worst = outliers[words]
    if worst.is_unwelcome:
        note = f"This is for {words} alone. All together give {together.measured}."
        return replace(worst, note=f"{worst.note} {note}".strip(), parts=parts)
    diagnostic = f"{words} alone gives {worst.measured}" + (
        f": {worst.diagnostic}" if worst.diagnostic else ""
    )
    return replace(together, diagnostic=diagnostic, note=note, parts=parts)
