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
    """The claim on all the families together, if each one's own estimate is what it allows.

    Otherwise it is the claim on the worst family. `excuse` says why a family's refutation is no
    evidence against the theory, or gives "". The families are keyed by their words.
    """
    together = claim_of([result for family in families.values() for result in family])
    if together.doubt:
        return together
    each = {words: claim_of(family) for words, family in families.items()}
    outliers = []
    for words, claim in each.items():
        if not claim.allows(claim.measured.value):
            doubt = excuse(claim, families[words]) if claim.verdict == "refuted" else ""
            note = f"This is for {words} alone. All together give {together.measured}."
            outliers.append(replace(claim, doubt=doubt, note=note if len(each) > 1 else ""))
    if not outliers:
        values = [claim.measured.value for claim in each.values()]
        note = f"Its {len(each)} families alone give {min(values):.4g} to {max(values):.4g}."
        return replace(together, note=note) if len(each) > 1 else together

    def badness(claim: Claim) -> tuple[bool, bool, float]:
        gap = abs(claim.measured.value - claim.expected)
        return claim.verdict == "refuted", bool(claim.doubt), gap

    return replace(max(outliers, key=badness), sampling=None, parts=outliers)
