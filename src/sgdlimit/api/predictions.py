"""What the theory says about SGD's deviations from the ODE, before anything is run.

Checking the Gaussian limit's promise against SGD itself.

The limit says that a run stays within C·√δt of its ODE. It fails where deviations are large enough
to feed on themselves, or where single steps are rare and large, as for steep polynomials. Nothing
in the limit shows that. But it improves as d grows, so a cheap d at which it holds vouches for all
larger ones.
"""

import dataclasses
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.api import notices
from sgdlimit.api.arguments import GivenStart, checked_start, horizon_time, shared_start, times
from sgdlimit.costs import durations, refusals
from sgdlimit.problem import schedules, starts
from sgdlimit.problem.keys import spectrum, time_of_alpha
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.runs import description, diagnostics, errors, solutions
from sgdlimit.runs.batch import Batch
from sgdlimit.runs.case import Case, nearest_steps
from sgdlimit.storage import variables
from sgdlimit.theory import sizes, time_scales
from sgdlimit.theory.noise import fluctuations as theory

SEEDS = 1024
_SEEDS_AT_ONCE = 64
_STANDARD_ERRORS = 2.5


class Shares(NamedTuple):
    """The shares of `SEEDS` runs that agree with a probability."""

    least: float
    most: float


def _agreeing(probability: float) -> Shares:
    margin = _STANDARD_ERRORS * math.sqrt(probability * (1 - probability) / SEEDS)
    return Shares(probability - margin, probability + margin)


def share_within(case: Case, error: float, least: float) -> float:
    """The share of runs whose error is at most this. It is 0 once it cannot reach the `least`."""
    case = replace(case, odes=("full",))
    shared, outside = solutions.solve_shared(case), 0
    for first in range(0, SEEDS, _SEEDS_AT_ONCE):
        results = Batch(case, range(first, first + _SEEDS_AT_ONCE), False, shared).run()
        found = errors.run_errors(results)
        outside += int(np.sum(found > error))
        if outside > (1 - least) * SEEDS:
            return 0.0
    return 1 - outside / SEEDS


_FINE = 128  # Steps up to the horizon, at the least, for the Gaussian limit to be a fair guide.
_MOST_TRIAL_SECONDS = 60  # By the fixed estimates, so every machine gives the same answer.


def _overlaps(model: Model, start: GivenStart) -> Overlaps:
    return starts.resolve(shared_start(model, start), model)


def _prepared(model: Model, start: GivenStart, t: Array) -> tuple[Overlaps, int]:
    """The start and the number of paths, once the prediction is known to be affordable."""
    refusals.require_prediction(model, len(t), t[-1])
    schedules.check(model, t[-1] / time_of_alpha(model))
    return _overlaps(model, start), sizes.prediction_paths(model, len(t), t[-1])


def _warn_if_rough(moments: Arrays) -> None:
    if (share := moments["std_relative_error"]) > diagnostics.LARGE_SHARE:
        notices.warn(f"the predicted standard deviations have a numerical error of {share:.0%}")


def fluctuations(
    model: Model,
    start: GivenStart = "fixed",
    *,
    t: ArrayLike | None = None,
    alpha: ArrayLike | None = None,
) -> xr.Dataset:
    """Predict how far SGD strays from the ODE as δt → 0, with no run and no free parameter.

    Parameters
    ----------
    model, start, t, alpha
        As in `simulate`. The start must not be random.

    Returns
    -------
    xarray.Dataset
        All in units of √δt. Over time: `Q_std`, `M_std`, `risk_std`, `running_error_mean`, and
        `distance_mean`, which is C(t). For the error, which is the largest deviation up to the last
        time: `error_mean` and `error_quantile`. Finite steps lower the error by `error_shortfall`
        times √δt. The numerical errors are `std_relative_error`, from the
        quadrature, and `error_se`, from sampling paths.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=2, k=1, gamma=1)
    >>> law = sl.fluctuations(model, t=[1, 2])
    >>> round(law.error_mean.item() * model.dt(10_000) ** 0.5, 3)
    0.004
    """
    checked_start(model, start)
    t = times(model, t, alpha)
    if model.spectrum is not None and model.spectrum.d is not None:
        notices.refuse(diagnostics.long_steps(model, model.spectrum.d, t[-1], "the Gaussian limit"))
    at, paths = _prepared(model, start, t)
    arrays = theory.predict(model, at, t, paths)
    _warn_if_rough(arrays)
    if alpha is not None:
        arrays["alpha"] = checks.times(alpha)
    return variables.dataset(arrays | {"time": t}, description.model_parameters(model), model)


def required_dimension(
    model: Model,
    start: GivenStart = "fixed",
    *,
    horizon: float | None = None,
    horizon_alpha: float | None = None,
    error: float,
    probability: float = 0.95,
) -> int:
    """The d from which a run stays near the ODE at every step.

    It comes from `fluctuations`, a limit of small steps, so it is never so low that a run has
    fewer than 128 steps or δt is above (1 − β)²/(16 b), for the momentum β and the batch b. That
    limit is then checked against 1024 runs of SGD, at a d where they are cheap. If they stray
    further, d is raised until they do not, and the call is refused if that takes too long.

    Parameters
    ----------
    model, start
        As in `fluctuations`.
    horizon, horizon_alpha
        How long a run is, in t or in samples over d: give one.
    error
        How far any entry of Q or M may stray.
    probability
        The share of runs that must stay so near.

    Returns
    -------
    int
        The least such d.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=2, k=1, gamma=1)
    >>> round(sl.required_dimension(model, horizon=2, error=0.01), -3)
    3000
    """
    checked_start(model, start)
    if spectrum.is_power_law(model.spectrum):
        raise ValueError("a power law's first bands do not grow with d, so no d is enough")
    horizon = horizon_time(model, horizon, horizon_alpha)
    t = np.array([horizon])
    at, paths = _prepared(model, start, t)
    error = checks.real("error", error, 1e-100)
    probability = checks.real("probability", probability, 0.01, 0.99)
    sample = theory.sample_paths(model, at, t, paths)
    _warn_if_rough(sample.moments)
    fewest = max(_FINE / horizon, 16 * model.batch / (1 - model.momentum) ** 2)
    least = max(model.dt(1) * fewest, (model.p + model.k) / bands(model).shares.min())
    constant = float(np.quantile(sample.errors, probability))
    d = max(model.dt(1) * (constant / error) * (constant / error), least)
    if math.isinf(d):
        raise ValueError(f"an error of {error:g} needs a d past 1e308")
    if constant == 0:  # Nothing is random.
        return math.ceil(d)
    constant -= sample.moments["error_shortfall"].item() * math.sqrt(model.dt(1) / d)
    d = max(model.dt(1) * (constant / error) * (constant / error), least)
    first = max(least, model.dt(1) / time_scales.longest_dt(model, horizon))
    return _borne_out(model, start, t, math.ceil(min(first, d)), math.ceil(d), error, probability)


def _borne_out(
    model: Model, start: GivenStart, t: Array, d: int, limit: int, error: float, share: float
) -> int:
    """The Gaussian limit's d, or a larger one if trials from `d` upwards show that it needs one."""
    gaussian = dataclasses.replace(
        model, inputs="gaussian"
    )  # It has the same limit, and cheap runs.
    agreeing, has_failed = _agreeing(share), False
    while True:
        steps = nearest_steps(t, model.dt(d))
        case = Case(model=gaussian, start=checked_start(model, start), d=d, steps=steps)
        if durations.run_seconds(case, SEEDS) > _MOST_TRIAL_SECONDS:
            break
        # Once the limit has failed at its own d, the runs alone must show the share.
        needed = (share + min(agreeing.most, 1)) / 2 if d > limit else agreeing.least
        found = share_within(case, error * math.sqrt(max(limit / d, 1)), needed)
        has_failed = found < needed
        # Below the limit's d, too many runs that stay near would show only that they cannot stray.
        if not has_failed and (d >= limit or found <= agreeing.most):
            return max(d, limit)
        d = 2 * d if d >= limit else min(4 * d, limit)
    if has_failed or time_scales.power_of_growth(model, t[-1]) > 1:
        raise ValueError(
            "the Gaussian limit is no guide for this model at this error: runs stray further than "
            f"it says, or would take too long to check at d = {d:,}. Ask for a smaller error or "
            "horizon, lower gamma, or measure it with sl.compare"
        )
    return limit
