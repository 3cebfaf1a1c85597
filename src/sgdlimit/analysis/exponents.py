"""The exponent of d in the runs' mean error, in the limit of small steps where the cases allow it.

Finite steps change an error by a share that is proportional to √δt: they lower a maximum, and they
add the error of Euler's method. So the limit's exponent b comes from the fit

    ln(mean error) = a + b·ln d + c·√δt,

with an a for each family of cases. The term in √δt widens b's interval two- to fivefold.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case

LIMIT, POWER_ONLY, FINEST = "limit", "plain", "finest"
MAX_RELATIVE_WIDTH = (
    1 / 2
)  # The most that half of the limit's interval may be, over a claim's tolerance.
_LARGEST_CORRECTION = 1 / 4  # The most that c·√δt may be. Beyond it, one term is not enough.
_SAME_STEP = 0.9  # Values of √δt within this factor of the longest are left out with it.


class Fit(NamedTuple):
    """A fitted exponent. `half_width` is that of its interval, from the seeds' own variances.

    Choices between fits use that in place of the resamples, so that they stay the same while
    `allocation` resamples one case at a time. `too_wide` has the replicates of the limit's
    exponent, if only a lack of seeds kept that from being used. `correction` is c, if the term in
    √δt was fitted and is small.
    """

    resamples: Array
    half_width: float
    method: str
    note: str = ""
    too_wide: Array | None = None
    correction: float = 0

    @property
    def value(self) -> float:
        return float(self.resamples[0])


def _least_squares(
    cases: Sequence[Case],
    errors: Sequence[Array],
    families: Sequence[Hashable] | None,
    *further_columns: Array,
) -> tuple[Array, list[float]]:
    """Return the replicates of each coefficient, and half of the interval of each. b is first."""
    columns = np.log([case.d for case in cases]), *further_columns
    means = [np.log(bootstrap.mean(*each)) for each in zip(cases, errors, strict=True)]
    standard_errors = [x.std(ddof=1) / x.mean() / np.sqrt(len(x)) for x in errors]
    # The fit is linear, so fitting each case's standard error alone gives its part of theirs.
    parts = bootstrap.regress(list(np.diag(standard_errors)), *columns, groups=families)
    half_widths = bootstrap.critical_value(cases) * np.linalg.norm(parts, axis=1)
    return bootstrap.regress(means, *columns, groups=families), half_widths.tolist()


def fit_power(
    cases: Sequence[Case], errors: Sequence[Array], families: Sequence[Hashable] | None = None
) -> Fit:
    """Fit a power of d alone. `errors` has each case's values for its seeds."""
    coefficients, half_widths = _least_squares(cases, errors, families)
    return Fit(coefficients[0], half_widths[0], POWER_ONLY)


def fit_limit(
    cases: Sequence[Case],
    errors: Sequence[Array],
    tolerance: float,
    families: Sequence[Hashable] | None = None,
) -> Fit:
    """Fit the limit's exponent if that can decide a claim with this tolerance, and otherwise the
    plain one. The limit's fit leaves out the longest steps for as long as its term is clearly large
    at them. Whether an estimate is near what the claim expects plays no part in these choices."""
    without_term = fit_power(cases, errors, families)

    def fall_back(reason: str) -> Fit:
        return without_term._replace(note=f"This is a plain fit, with no term in √δt: {reason}.")

    groups = list(families or [0] * len(cases))
    roots, used = np.sqrt([case.dt for case in cases]), list(range(len(cases)))
    reason = "that needs three values of d"
    while True:
        if max(Counter(groups[i] for i in used).values(), default=0) < 3:
            return fall_back(reason)
        some = [cases[i] for i in used], [errors[i] for i in used], [groups[i] for i in used]
        (exponent, correction, *_), half_widths = _least_squares(*some, roots[used])
        largest_small = _LARGEST_CORRECTION / roots[used].max()
        if abs(correction[0]) - half_widths[1] <= largest_small:
            break
        reason = "these runs show that term to be more than a small correction"
        used = [i for i in used if roots[i] < _SAME_STEP * roots[used].max()]
    if not half_widths[0] <= MAX_RELATIVE_WIDTH * tolerance:
        reason = f"with that term, these runs give only {bootstrap.interval(exponent, cases)}"
        small_correction = correction[0] * (abs(correction[0]) <= largest_small)
        return fall_back(reason)._replace(too_wide=exponent, correction=small_correction)
    note = "This is the limit of small steps, from a fit with a term in √δt. A plain fit gives "
    note += f"{bootstrap.interval(without_term.resamples, cases)}."
    if len(used) < len(cases):
        note += f" Steps above δt = {roots[used].max() ** 2:.2g} are too long for the first fit."
    return Fit(exponent, half_widths[0], LIMIT, note, correction=correction[0])
