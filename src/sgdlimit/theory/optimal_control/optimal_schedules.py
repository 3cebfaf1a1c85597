"""The values of some tables that make a measure least, by SciPy's L-BFGS-B.

Nothing here depends on the measure's size. Gains are judged against its numerical error, and
against its *variation*: how much it changes when the values move by their own sizes. The variation
stays the same when a constant is added to the measure, and follows a factor on it.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, minimize

from sgdlimit.problem.state import Array
from sgdlimit.theory.optimal_control.objective import Objective, Trial
from sgdlimit.theory.optimal_control.sensitivities import UnfitError
from sgdlimit.theory.progress import Report, ignore_progress

# Gains, as shares of the variation. The search goes on until less than the first is left. If it can
# get no further, it accepts the second. A probe must find the third.
_NEGLIGIBLE, _ACCEPTABLE, _PROBES_GAIN = 1e-6, 5e-4, 2e-5
_ERRORS_IN_A_GAIN, _ERRORS_IN_A_WIDE_MOVE = 4, 20
_ROUNDS, _STEPS_A_ROUND = 40, 12
_WIGGLE, _WIDE_MOVE = 0.05, 0.25  # Shares of a value's size.
_MOST_JOINT_PROBES, _BISECTIONS = 16, 12
_CALMER_STARTS = 12
# A gradient is checked over these shares of the values' sizes, to this share of the variation.
_CHECKED_STEPS, _GRADIENTS_ERROR = (0.02, 0.15), 0.03
_USUAL_GRADIENTS = 25  # In a search.


class _Survey(NamedTuple):
    """The measure near some values."""

    trial: Trial
    solved: float  # The measure by the ODE's own solver.
    curvatures: Array  # About the size of the second derivative in each value.
    variations: Array  # That of each value alone.
    is_free: Array  # False where the gradient presses a value against its bound.
    error: float  # That of the trial's measure.

    def gain_of(self, share: float) -> float:
        """Return this share of the variation of the table that matters least. A median is used, so
        that a steep penalty on some values does not hide what the others can gain."""
        counts = self.is_free & (self.variations > self.error)
        rows = [row[some] for row, some in zip(self.variations, counts, strict=True) if some.any()]
        return share * float(min((len(row) * np.median(row) for row in rows), default=0))

    @property
    def negligible(self) -> float:
        return max(self.gain_of(_NEGLIGIBLE), self.error)


def _tables(values: Array) -> Array:
    """Return a mask for each table, which picks its row of the values."""
    return np.eye(len(values))[..., None]


def _room(objective: Objective, trial: Trial) -> Array:
    """Return how far each value can move downhill before it meets a bound."""
    below, above = trial.values - objective.low, objective.high - trial.values
    return np.asarray(np.where(trial.gradient > 0, below, above))


def _curvatures(objective: Objective, trial: Trial) -> Array:
    """Estimate the size of the second derivative in each value. A table's values are moved up and
    down in turn, so that their effects on each other cancel."""
    if trial.curvatures is not None:
        return trial.curvatures
    steps = _WIGGLE * objective.sizes(trial.values) * (-1) ** np.arange(trial.values.shape[1])
    middle = trial.values.clip(objective.low + np.abs(steps), objective.high - np.abs(steps))
    gaps = [
        np.subtract(*(objective.trial(middle + x * only * steps).gradient[table] for x in (1, -1)))
        for table, only in enumerate(_tables(steps))
    ]
    return np.asarray(np.abs(gaps / (2 * steps)))


def _damped(objective: Objective, trial: Trial, curvatures: Array) -> Array:
    """Raise the curvatures so that Newton's step stays within each value's size."""
    return np.asarray(np.maximum(curvatures, abs(trial.gradient) / objective.sizes(trial.values)))


def _surveyed(objective: Objective, values: Array) -> _Survey:
    outcome = objective.calibrate(values)
    if outcome.meets_jumps and not objective.by_differences:
        raise UnfitError
    solved, trial = outcome.measure, objective.trial(values)
    curvatures, sizes = _curvatures(objective, trial), objective.sizes(values)
    variations = _damped(objective, trial, curvatures) * sizes**2
    error = objective.error + abs(trial.measure - solved)
    if 0 < _NEGLIGIBLE * variations.sum() < objective.error and objective.tighten():
        return _surveyed(objective, values)
    is_free = (_room(objective, trial) > 0) | (trial.gradient == 0)
    return _Survey(trial, solved, curvatures, variations, is_free, error)


def _promise(objective: Objective, trial: Trial, curvatures: Array) -> float:
    """Return about what Newton's step in each value would gain, within the bounds."""
    slopes, curvatures = np.abs(trial.gradient), _damped(objective, trial, curvatures)
    moves = np.minimum(np.nan_to_num(slopes / curvatures), _room(objective, trial))
    return float((slopes * moves - curvatures * moves**2 / 2).sum())


def _improved(objective: Objective, first: Trial, survey: _Survey) -> Trial:
    """Take one round of steps, in units in which the curvatures are about 1. A measure far above
    the first counts by its logarithm, so that a step into an unstable range is just a bad step."""
    best, sizes = first, objective.sizes(first.values)
    # SciPy's first step has the length 1, which this scale makes about Newton's step.
    scale = 2 * _promise(objective, first, survey.curvatures)
    if not scale > 0:
        return first
    least = _NEGLIGIBLE * min(scale, survey.gain_of(1) or scale) / sizes**2
    units = np.sqrt(scale / np.maximum(_damped(objective, first, survey.curvatures), least))
    bend = 10 * scale

    def function(x: Array) -> tuple[float, Array]:
        nonlocal best
        trial = objective.trial(first.values + x.reshape(units.shape) * units) if x.any() else first
        best = trial if trial.measure < best.measure else best
        if math.isinf(trial.measure):
            return 1.0, 0 * x
        rise = (trial.measure - first.measure) / bend
        value = math.log1p(rise) if rise > 0 else rise
        return value * bend / scale, (trial.gradient * units / scale / (1 + max(rise, 0))).ravel()

    def stop_if_done(_: Array) -> None:
        if _promise(objective, best, survey.curvatures) < survey.negligible / 2:
            raise StopIteration

    limits = (((x - first.values) / units).ravel() for x in (objective.low, objective.high))
    options = {"maxfun": _STEPS_A_ROUND, "maxcor": _STEPS_A_ROUND, "maxls": 8, "ftol": 0, "gtol": 0}
    minimize(
        function,
        np.zeros(units.size),
        method="L-BFGS-B",
        jac=True,
        bounds=Bounds(*limits),
        callback=stop_if_done,
        options=options,
    )
    return best


def _lowest_along(
    objective: Objective, values: Array, measure: float, move: Array, growth: float
) -> tuple[float, Array]:
    """Make ever longer moves from the values, until one makes things worse. Return the least
    measure on the way, with its values. If the way was flat up to then, its last part is bisected,
    since a long move may have passed over a dip at the plateau's edge."""
    best, last, error = (measure, values), values, _ERRORS_IN_A_GAIN * objective.error
    while not np.array_equal(ahead := objective.clipped(values + move), last):
        if (reached := objective.solve(ahead).measure) > best[0] + error:
            break
        best = (reached, ahead) if reached < best[0] else best
        last, move = ahead, growth * move
    else:
        return best
    for _ in range(_BISECTIONS if last is not values and best[0] >= measure - error else 0):
        middle = (last + ahead) / 2
        if (reached := objective.solve(middle).measure) < measure - error:
            return reached, middle
        last, ahead = (last, middle) if reached > measure + error else (middle, ahead)
    return best


def _probes(count: int, generator: np.random.Generator) -> Iterator[Array]:
    """Yield directions over (table, 1): each table alone, up and down, and then all together."""
    yield from (sign * only for only in np.eye(count)[..., None] for sign in (1, -1))
    if 2**count > _MOST_JOINT_PROBES:
        yield from generator.choice([1.0, -1.0], (_MOST_JOINT_PROBES, count, 1))
    elif count > 1:
        yield from np.array(list(itertools.product((1.0, -1.0), repeat=count)))[..., None]


def _probed(objective: Objective, survey: _Survey) -> tuple[float, Array]:
    """Return the least measure that moves of whole tables find, with its values."""
    values = survey.trial.values
    wiggles = _WIGGLE * objective.sizes(values)
    lowest = (
        _lowest_along(objective, values, survey.solved, direction * wiggles, 8)
        for direction in _probes(len(values), np.random.default_rng(0))
    )
    return min(lowest, key=lambda pair: pair[0])


def _escaped(objective: Objective, survey: _Survey) -> Array | None:
    """Return better values than the survey's, or None if it is at a minimum. Raise if the numerical
    error hides which.

    The gradient also vanishes at a maximum, at a saddle, and where a table is too small to have an
    effect. So whole tables are moved, and then a descent is begun from a random point nearby.
    """
    values, generator = survey.trial.values, np.random.default_rng(0)
    wiggles = _WIGGLE * objective.sizes(values)
    enough = survey.solved - max(survey.gain_of(_PROBES_GAIN), _ERRORS_IN_A_GAIN * objective.error)
    measure, best = _probed(objective, survey)
    if measure < enough:
        return best
    _require_resolved(objective, survey)
    move = (
        wiggles * generator.uniform(0.3, 1, values.shape) * generator.choice([1, -1], values.shape)
    )
    move = np.where(objective.clipped(values + move) == values + move, move, -move)
    nearby = objective.trial(values + move)
    if math.isinf(nearby.measure):
        return None
    best = _improved(objective, nearby, survey).values
    return best if objective.solve(best).measure < enough else None


class _Check(NamedTuple):
    """How a gradient from the sensitivities compares with differences of whole solves."""

    agrees: bool
    is_resolved: bool  # Whether the differences stood clear of the errors.


def _checked(objective: Objective, survey: _Survey) -> _Check:
    """Check each table's gradient along one direction in its free values, and one in the others."""
    values, gradient = survey.trial.values, survey.trial.gradient
    weights = np.random.default_rng(0).uniform(0.5, 1, values.shape)
    direction = weights * objective.sizes(values) * objective.inward(values)
    masks = [only * x for only in _tables(values) for x in (survey.is_free, ~survey.is_free)]
    check = _Check(agrees=False, is_resolved=False)
    for step in _CHECKED_STEPS:
        agrees, largest = True, 0.0
        for move in (step * mask * direction for mask in masks if mask.any()):
            first, second = objective.parabola(values, survey.solved, move)
            allowed = _GRADIENTS_ERROR * (abs(first) + abs(second) / step) + 4 * objective.error
            agrees &= bool(abs(first - (gradient * move).sum()) <= allowed)
            largest = max(largest, abs(first) + abs(second))
        if agrees:
            check = _Check(agrees, largest > 5 * _ERRORS_IN_A_GAIN * survey.error)
        if check.is_resolved:
            break
    return check


def _has_converged(objective: Objective, survey: _Survey) -> bool:
    acceptable = _ACCEPTABLE * survey.variations[survey.is_free].sum()
    left = _promise(objective, survey.trial, survey.curvatures)
    return bool(left <= max(acceptable, _ERRORS_IN_A_GAIN * survey.error))


def _not_converged(objective: Objective, survey: _Survey) -> ValueError:
    left = _promise(objective, survey.trial, survey.curvatures)
    return ValueError(
        f"the search has not converged: {objective.name} reached {survey.solved:.6g}, and its "
        f"gradient promises to lower it by another {left:.2g}. Try narrower bounds, fewer pieces, "
        "or a model whose own values are nearer the best"
    )


def _require_resolved(objective: Objective, survey: _Survey) -> None:
    """Refuse values from which a wide move, up or down, changes the measure by little more than its
    numerical error. A true plateau, on which the solution does not read the values, is let pass."""
    values = survey.trial.values
    weights = np.random.default_rng(0).uniform(0.5, 1, values.shape)
    for sign in 1, -1:
        move = sign * _WIDE_MOVE * weights * objective.sizes(values)
        if np.abs((objective.clipped(values + move) - values) / move).max() < 0.5:
            continue  # The bounds leave no room.
        beside = objective.solve(values + move)
        if abs(beside.measure - survey.solved) > _ERRORS_IN_A_WIDE_MOVE * objective.error:
            continue
        other = objective.solve((values + objective.clipped(values + move)) / 2)
        if not (np.array_equal(other.states, beside.states) and other.measure == beside.measure):
            raise ValueError(
                f"the best values cannot be found: {objective.name} reached {survey.solved:.3g}, "
                "where the values change it by little more than its numerical error of "
                f"{objective.error:.1g}. If it has all but reached its limit, take an earlier time"
            )


def _descended(objective: Objective, values: Array, report: Report) -> tuple[Array, bool]:
    """Search from these values. Return the best, and whether they are known to be a minimum. If
    they are not, the sensitivities failed, and differences must take over."""
    with contextlib.suppress(UnfitError):
        for _ in range(_ROUNDS):
            survey = _surveyed(objective, values)
            if math.isinf(survey.trial.measure):  # The solution is about to diverge.
                measure, values = _probed(objective, survey)
                if measure < survey.solved:
                    continue
                break
            if 0 < _ACCEPTABLE * survey.variations.sum() < survey.error - objective.error:
                break  # The sensitivities' solver is too far from the ODE's own.
            left = _promise(objective, survey.trial, survey.curvatures)
            if left > survey.negligible:
                share = left / survey.variations.sum()
                report(min(max(math.log(share) / math.log(_NEGLIGIBLE), 0), 1))
                move = _improved(objective, survey.trial, survey).values - values
                measure, best = _lowest_along(objective, values, survey.solved, move, 2)
                if survey.solved - measure > survey.negligible:
                    values = best
                    continue
            check = None if objective.by_differences else _checked(objective, survey)
            if check and not check.agrees:
                break
            if (better := _escaped(objective, survey)) is not None:
                values = better
                continue
            if check and not (check.is_resolved and _has_converged(objective, survey)):
                break
            if not _has_converged(objective, survey):
                raise _not_converged(objective, survey)
            return values, True
        else:
            raise _not_converged(objective, survey)
    return values, False


def _first_values(objective: Objective) -> Array:
    """Return the model's own values. If they diverge, they are halved until they do not."""
    for halvings in range(_CALMER_STARTS):
        values = objective.clipped(objective.first_values() / 2**halvings)
        if math.isfinite(objective.solve(values).measure):
            return values
        if objective.failure:
            raise objective.failure
    raise ValueError(
        "the ODE diverges, or the measure has no value, with the model's own values and with "
        "smaller ones; give the model values within the bounds from which the search can begin"
    )


def _require_few_values(objective: Objective, values: Array) -> None:
    """Refuse at once a search by differences that is likely to use over half of its budget."""
    steps = _USUAL_GRADIENTS * 2 * values.size * objective.steps_of_a_solve
    excess = steps / (objective.most_steps / 2)
    if excess > 1:
        pieces = max(int(values.shape[1] / excess**0.5 / 1.5), 1)
        raise ValueError(
            "this model's gradient needs two solves of its ODE for each value, which is too slow "
            f"for {values.shape[1]} pieces; try {pieces}, or an earlier time"
        )


def best_values(objective: Objective, report: Report = ignore_progress) -> Array:
    """Return the values at a local minimum, over (table, stage), or raise `ValueError`."""
    with np.errstate(all="ignore"):
        values, is_best = _first_values(objective), False
        if not objective.by_differences:
            values, is_best = _descended(objective, values, report)
        if not is_best:
            _require_few_values(objective, values)
            objective.by_differences = True
            values, is_best = _descended(objective, values, report)
    if not is_best:
        raise ValueError(
            f"{objective.name} has no gradient at the best values so far, since the ODE diverges "
            "or fails beside them; narrow the bounds"
        )
    return np.where(objective.unread_by_steps(values), values[:, -1:], values)
