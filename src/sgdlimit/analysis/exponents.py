"""The exponent of d in the runs' mean error, in the limit of small steps where the cases allow it.

A run's error is its largest distance from the ODE, and δt, the time of one step, falls as 1/d.
Finite steps change an error by a share that is proportional to √δt: they lower a maximum, and they
add the error of Euler's method. So the limit's exponent b comes from the fit

    ln(mean error) = a + b·ln d + c·√δt,

with an a for each *family* of cases that differ only in d. The term in √δt widens b's interval two-
to fivefold, so a small study falls back on a power law alone, with c = 0.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case

# The methods, as claims.json spells them: the whole fit, c = 0, and the two largest d alone.
LIMIT, POWER_ONLY, FINEST = "limit", "plain", "finest"
_MIN_DIMENSIONS = 3  # The values of d that one family needs, to fix a, b and c.
MAX_RELATIVE_WIDTH = 1 / 2  # The most that the limit's half-width may be, over a claim's tolerance.
_MAX_CORRECTION = 1 / 4  # The most that c·√δt may be. Beyond it, one term is not enough.
_SAME_STEP_FACTOR = 0.9  # Values of √δt within this factor of the longest are left out with it.


class Fit(NamedTuple):
    """A fitted exponent b of d."""

    resamples: Array  # Its bootstrap array: the estimate, and then that of each resample of seeds.
    # Half of its interval, from the seeds' own variances. Choices between fits use this and not the
    # resamples, so that they stay the same while `allocation` resamples one case at a time.
    half_width: float
    method: str
    note: str = ""  # Why that method was chosen, for the report.
    too_wide: Array | None = None  # The limit's bootstrap array, if its interval was too wide.
    correction: float = 0  # The coefficient c, if that term was fitted and is not clearly large.

    @property
    def value(self) -> float:
        return float(self.resamples[0])


def _least_squares(
    cases: Sequence[Case],
    errors: Sequence[Array],
    families: Sequence[Hashable] | None,
    *further_columns: Array,
) -> tuple[Array, list[float]]:
    """Fit ln(mean error) to ln d and any further columns.

    Return each coefficient's bootstrap array, and half of each one's interval. b is the first.
    """
    columns = np.log([case.d for case in cases]), *further_columns
    log_means = [
        np.log(bootstrap.mean(case, values)) for case, values in zip(cases, errors, strict=True)
    ]
    relative_errors = [
        values.std(ddof=1) / values.mean() / np.sqrt(len(values)) for values in errors
    ]
    # The fit is linear, so fitting one case's standard error alone gives that case's part of the
    # coefficients' standard errors.
    parts = bootstrap.regress(list(np.diag(relative_errors)), *columns, groups=families)
    half_widths = bootstrap.critical_value(cases) * np.linalg.norm(parts, axis=1)
    return bootstrap.regress(log_means, *columns, groups=families), half_widths.tolist()


def fit_power(
    cases: Sequence[Case], errors: Sequence[Array], families: Sequence[Hashable] | None = None
) -> Fit:
    """Fit a power of d alone. For each case, `errors` has its runs' and `families` has a label."""
    coefficients, half_widths = _least_squares(cases, errors, families)
    return Fit(coefficients[0], half_widths[0], POWER_ONLY)


def fit_limit(
    cases: Sequence[Case],
    errors: Sequence[Array],
    tolerance: float,
    families: Sequence[Hashable] | None = None,
) -> Fit:
    """Fit the limit's exponent if that can decide a claim with this tolerance, or else a power.

    The limit's fit leaves out the longest steps for as long as c·√δt is clearly large at them.
    Whether an estimate is near what the claim expects plays no part in these choices.
    """
    power_fit = fit_power(cases, errors, families)

    def fall_back(reason: str) -> Fit:
        return power_fit._replace(note=f"This is a plain fit, with no term in √δt: {reason}.")

    labels = list(families or [0] * len(cases))
    sqrt_dt = np.sqrt([case.dt for case in cases])
    used = list(range(len(cases)))
    reason = "that needs three values of d"
    while True:
        if max(Counter(labels[i] for i in used).values(), default=0) < _MIN_DIMENSIONS:
            return fall_back(reason)
        data = [cases[i] for i in used], [errors[i] for i in used], [labels[i] for i in used]
        (b, c, *_), (b_half_width, c_half_width, *_) = _least_squares(*data, sqrt_dt[used])
        max_c = _MAX_CORRECTION / sqrt_dt[used].max()
        if abs(c[0]) - c_half_width <= max_c:
            break
        reason = "these runs show that term to be more than a small correction"
        used = [i for i in used if sqrt_dt[i] < _SAME_STEP_FACTOR * sqrt_dt[used].max()]
    if not b_half_width <= MAX_RELATIVE_WIDTH * tolerance:  # A NaN falls back too.
        reason = f"with that term, these runs give only {bootstrap.interval(b, cases)}"
        correction = c[0] if abs(c[0]) <= max_c else 0
        return fall_back(reason)._replace(too_wide=b, correction=correction)
    note = "This is the limit of small steps, from a fit with a term in √δt. A plain fit gives "
    note += f"{bootstrap.interval(power_fit.resamples, cases)}."
    if len(used) < len(cases):
        note += f" Steps above δt = {sqrt_dt[used].max() ** 2:.2g} are too long for the first fit."
    return Fit(b, b_half_width, LIMIT, note, correction=c[0])
