"""`fluctuations` and `required_dimension`: how far SGD will stray from its ODE.

Let δt be the time of one step, which falls as 1/d. As δt → 0, a run's deviation from the ODE
becomes √δt times a Gaussian process, whose law `theory/noise` computes. That is the *Gaussian
limit*. It says that a run's error, its largest distance from the ODE, is about C·√δt.

The limit fails where deviations are large enough to feed on themselves, or where single steps are
rare and large, as for steep polynomials. Nothing in the limit shows that. But it improves as d
grows, so a cheap d at which it holds vouches for all larger ones. `required_dimension` therefore
makes *trials*, which are runs of SGD itself at such a d.
"""

import math
from dataclasses import replace

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.api import notices
from sgdlimit.api.arguments import (
    MIN_POSITIVE,
    GivenStart,
    as_shared_start,
    as_start,
    horizon_time,
    times,
)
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
from sgdlimit.theory.noise.fluctuations import predict, sample_paths

_MIN_STEPS = 128  # With fewer steps up to the horizon, the Gaussian limit is not a fair guide.
# Nor is it unless a unit of time has this many steps for each sample in a batch, or more with
# momentum.
_MIN_STEPS_PER_TIME = 16
_TRIAL_SEEDS = 1024
_TRIAL_BATCH_SEEDS = 64  # A trial that has clearly failed ends after its present batch.
_MAX_STANDARD_ERRORS = 2.5  # A trial's share of runs may be this far from the predicted one.
_MAX_TRIAL_SECONDS = 60  # By the fixed estimates of cost, so every machine gives the same answer.


def _start_and_path_count(model: Model, start: GivenStart, t: Array) -> tuple[Overlaps, int]:
    """Return a prediction's start and its number of random paths, or refuse it if it cannot run."""
    refusals.require_prediction(model, len(t), t[-1])
    schedules.check(model, t[-1] / time_of_alpha(model))
    overlaps = starts.resolve(as_shared_start(model, start), model)
    return overlaps, sizes.prediction_paths(model, len(t), t[-1])


def _warn_of_large_error(moments: Arrays) -> None:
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
        The law of a run's deviation from the ODE, in units of √δt. Over `time`, `Q_std`, `M_std`
        and `risk_std` are standard deviations, `distance_mean` is the mean distance C(t), and
        `running_error_mean` is the mean of the largest distance so far.

        A run's error is its largest distance up to the last time, and has `error_mean` and
        `error_quantile`. Finite steps lower it by `error_shortfall` times √δt. The numerical errors
        are `std_relative_error`, from the quadrature, and `error_se`, from sampling paths.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=2, k=1, gamma=1)
    >>> law = sl.fluctuations(model, t=[1, 2])
    >>> round(law.error_mean.item() * model.dt(10_000) ** 0.5, 3)
    0.004
    """
    as_start(model, start)  # Refuse a bad model or start before anything reads them.
    t = times(model, t, alpha)
    if model.spectrum is not None and model.spectrum.d is not None:
        notices.refuse(diagnostics.long_steps(model, model.spectrum.d, t[-1], "the Gaussian limit"))
    overlaps, path_count = _start_and_path_count(model, start, t)
    arrays = predict(model, overlaps, t, path_count)
    _warn_of_large_error(arrays)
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
    """Find the dimension d from which a run stays near the ODE at every step.

    The answer comes from `fluctuations`, a limit of small steps. So d is never so low that a run
    has fewer than 128 steps, or that δt is above (1 − β)²/(16 b), for the momentum β and the batch
    b. That limit is then checked against 1024 runs of SGD with Gaussian inputs. If they stray
    further, d is doubled until they do not, and the call is refused if that takes too long. If no d
    is cheap enough to check, the limit is trusted unless steps grow faster than linearly in w·x.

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
        Such a d. It is the least that the limit allows, unless the runs raised it.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=2, k=1, gamma=1)
    >>> round(sl.required_dimension(model, horizon=2, error=0.01), -3)
    3000
    """
    as_start(model, start)
    if spectrum.is_power_law(model.spectrum):
        raise ValueError("a power law's first bands do not grow with d, so no d is enough")
    horizon = horizon_time(model, horizon, horizon_alpha)
    t = np.array([horizon])
    overlaps, path_count = _start_and_path_count(model, start, t)
    error = checks.real("error", error, minimum=MIN_POSITIVE)
    probability = checks.real("probability", probability, minimum=0.01, maximum=0.99)
    sample = sample_paths(model, overlaps, t, path_count)
    _warn_of_large_error(sample.moments)

    dt_times_d = model.dt(1)
    min_steps_per_time = max(
        _MIN_STEPS / horizon, _MIN_STEPS_PER_TIME * model.batch / (1 - model.momentum) ** 2
    )
    # Each band of the inputs, which is the coordinates that share one variance, must also have room
    # for independent weight vectors of the p students and the k teachers.
    min_d = max(dt_times_d * min_steps_per_time, (model.p + model.k) / bands(model).shares.min())

    def solve_for_d(constant: float) -> float:
        """Return the d at which constant·√δt is `error`. `**` would raise, and not give inf."""
        return float(max(dt_times_d * (constant / error) * (constant / error), min_d))

    constant = float(np.quantile(sample.errors, probability))
    d = solve_for_d(constant)
    if math.isinf(d):
        raise ValueError(f"an error of {error:g} needs a d past 1e308")
    if constant == 0:  # Nothing is random.
        return math.ceil(d)
    # Finite steps lower the largest deviation a little, so correct d once for that.
    d = solve_for_d(constant - sample.moments["error_shortfall"].item() * math.sqrt(dt_times_d / d))
    small_step_d = max(min_d, dt_times_d / time_scales.longest_dt(model, horizon))
    first_d = math.ceil(min(small_step_d, d))
    return _confirm_by_trials(model, start, t, first_d, math.ceil(d), error, probability)


def _share_within(case: Case, error: float, needed_share: float) -> float:
    """Run a trial, and return the share of its runs whose error is at most `error`.

    Return 0 as soon as `needed_share` is out of reach.
    """
    odes = solutions.solve_shared(case)
    strays = 0
    for first in range(0, _TRIAL_SEEDS, _TRIAL_BATCH_SEEDS):
        seeds = range(first, first + _TRIAL_BATCH_SEEDS)
        results = Batch(case, seeds, kept=False, shared=odes).run()
        strays += int(np.sum(errors.run_errors(results) > error))
        if strays > (1 - needed_share) * _TRIAL_SEEDS:
            return 0.0
    return 1 - strays / _TRIAL_SEEDS


def _confirm_by_trials(
    model: Model,
    start: GivenStart,
    t: Array,
    first_d: int,
    predicted_d: int,
    error: float,
    probability: float,
) -> int:
    """Return the Gaussian limit's `predicted_d`, or a larger d if trials show that it needs one.

    The trials go up from `first_d`. Below `predicted_d`, a run may stray by as much more than
    `error` as the limit predicts. If trials become too slow, the limit is trusted only if the last
    did not fail and a step grows no faster than linearly with the students' pre-activations.
    """
    gaussian = replace(model, inputs="gaussian")  # It has the same limit, and cheap runs.
    margin = _MAX_STANDARD_ERRORS * math.sqrt(probability * (1 - probability) / _TRIAL_SEEDS)
    min_share, max_share = probability - margin, probability + margin
    d = first_d
    has_failed = False
    while True:
        steps = nearest_steps(t, model.dt(d))
        case = Case(model=gaussian, start=as_start(model, start), d=d, steps=steps)
        if durations.run_seconds(case, _TRIAL_SEEDS) > _MAX_TRIAL_SECONDS:
            break
        # Once the limit has failed at its own d, the runs alone must show the probability.
        needed_share = (probability + min(max_share, 1)) / 2 if d > predicted_d else min_share
        share = _share_within(case, error * math.sqrt(max(predicted_d / d, 1)), needed_share)
        has_failed = share < needed_share
        # Below the limit's d, too many runs that stay near would show only that they cannot stray.
        if not has_failed and (d >= predicted_d or share <= max_share):
            return max(d, predicted_d)
        d = 2 * d if d >= predicted_d else min(4 * d, predicted_d)
    if has_failed or time_scales.power_of_growth(model, t[-1]) > 1:
        raise ValueError(
            "the Gaussian limit is no guide for this model at this error: runs stray further than "
            f"it says, or would take too long to check at d = {d:,}. Ask for a smaller error or "
            "horizon, lower gamma, or measure it with sl.compare"
        )
    return predicted_d
