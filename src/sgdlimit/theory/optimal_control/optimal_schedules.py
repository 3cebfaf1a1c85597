"""The search for the values of some tables, such as a schedule, that make a measure least.

The *values* are an array over (table, stage of time). An `Objective` gives the measure at the end
of the ODE's solution, its gradient and its numerical error, and each value's *size*, which is how
much it may be expected to change. The search goes in rounds:

1. It *surveys* the measure near the present values, for its gradient and its curvatures.
2. If Newton's step promises a gain, it takes some steps of SciPy's L-BFGS-B, and surveys again.
3. Otherwise it checks the gradient against differences of whole solves, and makes wide moves to
   rule out a maximum, a saddle or a plateau. If none gains anything, the values are the answer.

The gradient comes from the ODE's sensitivities at first, and from differences if those fail.

Nothing here depends on the measure's scale. A gain is judged against the numerical error, and
against the measure's *variation*: how much it changes when the values move by their own sizes. The
variation stays the same when a constant is added to the measure, and follows a factor on it.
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
from sgdlimit.theory.optimal_control.sensitivities import SensitivityError
from sgdlimit.theory.progress import Report, ignore_progress

MAX_ROUNDS, STEPS_PER_ROUND = 40, 12
# Gains, as shares of the least table's variation. The search goes on until the first is left, and a
# wide move must gain the third. If it is stuck, it accepts the second of all tables' variation.
_NEGLIGIBLE_GAIN, _ACCEPTABLE_GAIN, _MIN_PROBE_GAIN = 1e-6, 5e-4, 2e-5
# A gain counts if it is so many numerical errors. A wide move must change the measure by so many.
_ERRORS_IN_A_GAIN, _ERRORS_IN_A_WIDE_MOVE = 4, 20
_SMALL_MOVE, _WIDE_MOVE = 0.05, 0.25  # As shares of a value's size.
_MAX_JOINT_PROBES = 16  # The directions in which all tables are moved at once.
_BISECTIONS = 12  # To find a dip at the edge of a plateau.
_MAX_START_HALVINGS = 12  # Of first values at which the ODE diverges.
# A gradient is checked over these shares of the values' sizes, to this share of the variation.
_CHECKED_STEPS, _GRADIENT_TOLERANCE = (0.02, 0.15), 0.03
_GRADIENTS_PER_SEARCH = 25  # A search usually takes about so many.


class _Survey(NamedTuple):
    """The measure near some values."""

    trial: Trial
    measure: float  # By the ODE's own solver. The trial's may come from that of the sensitivities.
    curvatures: Array  # About the size of the second derivative in each value.
    variations: Array  # The variation from each value alone.
    is_free: Array  # False where the gradient presses a value against its bound.
    error: float  # The error of the trial's measure.

    def share_of_variation(self, share: float) -> float:
        """Return this share of the variation of the table that matters least. A median is used, so
        that a steep penalty on some values does not hide what the others can gain."""
        matters = self.is_free & (self.variations > self.error)
        rows = [row[mask] for row, mask in zip(self.variations, matters, strict=True) if mask.any()]
        return share * float(min((len(row) * np.median(row) for row in rows), default=0))

    @property
    def negligible_gain(self) -> float:
        return max(self.share_of_variation(_NEGLIGIBLE_GAIN), self.error)


def _table_masks(table_count: int) -> Array:
    """Return a mask for each table, which picks its row of the values."""
    return np.eye(table_count)[..., None]


def _distances_downhill(objective: Objective, trial: Trial) -> Array:
    """Return how far each value can move downhill before it meets a bound."""
    below, above = trial.values - objective.low, objective.high - trial.values
    return np.asarray(np.where(trial.gradient > 0, below, above))


def _curvatures(objective: Objective, trial: Trial) -> Array:
    """Estimate the size of the second derivative in each value. A table's values are moved up and
    down in turn, so that their effects on each other cancel."""
    if trial.curvatures is not None:
        return trial.curvatures
    steps = _SMALL_MOVE * objective.sizes(trial.values) * (-1) ** np.arange(trial.values.shape[1])
    middle = trial.values.clip(objective.low + np.abs(steps), objective.high - np.abs(steps))
    gaps = []
    for table, mask in enumerate(_table_masks(len(steps))):
        up, down = (objective.trial(middle + sign * mask * steps) for sign in (1, -1))
        gaps.append(up.gradient[table] - down.gradient[table])
    return np.asarray(np.abs(gaps / (2 * steps)))


def _damped_curvatures(objective: Objective, trial: Trial, curvatures: Array) -> Array:
    """Return the curvatures, raised so that Newton's step stays within each value's size."""
    return np.asarray(np.maximum(curvatures, abs(trial.gradient) / objective.sizes(trial.values)))


def _survey(objective: Objective, values: Array) -> _Survey:
    """Survey the measure near these values. The solver's tolerance is tightened first, if its error
    would hide a gain that matters."""
    outcome = objective.calibrate(values)
    if outcome.meets_jumps and not objective.by_differences:
        raise SensitivityError
    trial = objective.trial(values)
    curvatures = _curvatures(objective, trial)
    variations = _damped_curvatures(objective, trial, curvatures) * objective.sizes(values) ** 2
    error = objective.error + abs(trial.measure - outcome.measure)
    if 0 < _NEGLIGIBLE_GAIN * variations.sum() < objective.error and objective.tighten():
        return _survey(objective, values)
    is_free = (_distances_downhill(objective, trial) > 0) | (trial.gradient == 0)
    return _Survey(trial, outcome.measure, curvatures, variations, is_free, error)


def _promised_gain(objective: Objective, trial: Trial, curvatures: Array) -> float:
    """Return about what Newton's step in each value would gain, within the bounds."""
    slopes, curvatures = np.abs(trial.gradient), _damped_curvatures(objective, trial, curvatures)
    moves = np.minimum(np.nan_to_num(slopes / curvatures), _distances_downhill(objective, trial))
    return float((slopes * moves - curvatures * moves**2 / 2).sum())


def _quasi_newton_round(objective: Objective, first: Trial, survey: _Survey) -> Trial:
    """Take one round of L-BFGS-B's steps from the first trial, and return the best trial.

    SciPy sees the values in units in which the curvatures are about 1. A measure far above the
    first counts by its logarithm, so that a step into an unstable range is just a bad step.
    """
    best, sizes = first, objective.sizes(first.values)
    # SciPy's first step has the length 1, which this scale of the measure makes about Newton's.
    scale = 2 * _promised_gain(objective, first, survey.curvatures)
    if not scale > 0:
        return first
    min_curvatures = _NEGLIGIBLE_GAIN * min(scale, survey.share_of_variation(1) or scale) / sizes**2
    curvatures = _damped_curvatures(objective, first, survey.curvatures)
    units = np.sqrt(scale / np.maximum(curvatures, min_curvatures))
    large_rise = 10 * scale

    def scaled_measure_and_gradient(x: Array) -> tuple[float, Array]:
        nonlocal best
        trial = objective.trial(first.values + x.reshape(units.shape) * units) if x.any() else first
        best = trial if trial.measure < best.measure else best
        if math.isinf(trial.measure):
            return 1.0, 0 * x
        rise = (trial.measure - first.measure) / large_rise
        gradient = trial.gradient * units / scale / (1 + max(rise, 0))
        return (math.log1p(rise) if rise > 0 else rise) * large_rise / scale, gradient.ravel()

    def stop_if_done(_: Array) -> None:
        if _promised_gain(objective, best, survey.curvatures) < survey.negligible_gain / 2:
            raise StopIteration

    bounds = (((bound - first.values) / units).ravel() for bound in (objective.low, objective.high))
    # These bound the trials, the steps that are remembered, and the trials in one line search.
    options = {"maxfun": STEPS_PER_ROUND, "maxcor": STEPS_PER_ROUND, "maxls": 8}
    minimize(
        scaled_measure_and_gradient,
        np.zeros(units.size),
        method="L-BFGS-B",
        jac=True,
        bounds=Bounds(*bounds),
        callback=stop_if_done,
        options=options | {"ftol": 0, "gtol": 0},
    )
    return best


def _line_search(
    objective: Objective, values: Array, measure: float, move: Array, growth: float
) -> tuple[float, Array]:
    """Make ever longer moves from the values, which have this measure, until one makes things
    worse. Return the least measure on the way, with its values.

    If the way was flat up to then, its last part is bisected, since a long move may have passed
    over a dip at the plateau's edge.
    """
    error = _ERRORS_IN_A_GAIN * objective.error
    best = measure, values
    last = values
    while not np.array_equal(ahead := objective.clip(values + move), last):
        if (reached := objective.solve(ahead).measure) > best[0] + error:
            break
        best = (reached, ahead) if reached < best[0] else best
        last, move = ahead, growth * move
    else:  # The bounds allow no longer move.
        return best
    was_flat = last is not values and best[0] >= measure - error
    if not was_flat:
        return best
    for _ in range(_BISECTIONS):
        middle = (last + ahead) / 2
        if (reached := objective.solve(middle).measure) < measure - error:
            return reached, middle
        last, ahead = (last, middle) if reached > measure + error else (middle, ahead)
    return best


def _probe_directions(table_count: int, generator: np.random.Generator) -> Iterator[Array]:
    """Yield directions over (table, 1): each table alone, up and down, and then all together."""
    yield from (sign * mask for mask in _table_masks(table_count) for sign in (1, -1))
    if 2**table_count > _MAX_JOINT_PROBES:
        yield from generator.choice([1.0, -1.0], (_MAX_JOINT_PROBES, table_count, 1))
    elif table_count > 1:
        yield from np.array(list(itertools.product((1.0, -1.0), repeat=table_count)))[..., None]


def _probe_whole_tables(objective: Objective, survey: _Survey) -> tuple[float, Array]:
    """Return the least measure that moves of whole tables find, with its values."""
    values = survey.trial.values
    first_moves = _SMALL_MOVE * objective.sizes(values)
    lowest = (
        _line_search(objective, values, survey.measure, direction * first_moves, growth=8)
        for direction in _probe_directions(len(values), np.random.default_rng(0))
    )
    return min(lowest, key=lambda pair: pair[0])


def _require_resolved(objective: Objective, survey: _Survey) -> None:
    """Refuse values from which a wide move, up or down, changes the measure by little more than its
    numerical error. A true plateau, on which the solution does not read the values, is let pass."""
    values = survey.trial.values
    weights = np.random.default_rng(0).uniform(0.5, 1, values.shape)
    for sign in 1, -1:
        move = sign * _WIDE_MOVE * weights * objective.sizes(values)
        if np.abs((objective.clip(values + move) - values) / move).max() < 0.5:
            continue  # The bounds are too near.
        moved = objective.solve(values + move)
        if abs(moved.measure - survey.measure) > _ERRORS_IN_A_WIDE_MOVE * objective.error:
            continue
        halfway = objective.solve((values + objective.clip(values + move)) / 2)
        if not (np.array_equal(halfway.states, moved.states) and halfway.measure == moved.measure):
            raise ValueError(
                f"the best values cannot be found: {objective.name} reached {survey.measure:.3g}, "
                "where the values change it by little more than its numerical error of "
                f"{objective.error:.1g}. If it has all but reached its limit, take an earlier time"
            )


def _escape(objective: Objective, survey: _Survey) -> Array | None:
    """Return better values than the survey's, or None if none are found. Raise if the numerical
    error could hide them.

    The gradient also vanishes at a maximum, at a saddle, and where a table is too small to have an
    effect. So whole tables are moved, and then a descent is begun from a random point nearby.
    """
    values, generator = survey.trial.values, np.random.default_rng(0)
    min_gain = max(survey.share_of_variation(_MIN_PROBE_GAIN), _ERRORS_IN_A_GAIN * objective.error)
    measure, best = _probe_whole_tables(objective, survey)
    if measure < survey.measure - min_gain:
        return best
    _require_resolved(objective, survey)
    move = _SMALL_MOVE * objective.sizes(values) * generator.uniform(0.3, 1, values.shape)
    move *= generator.choice([1, -1], values.shape)
    move = np.where(objective.clip(values + move) == values + move, move, -move)
    nearby = objective.trial(values + move)
    if math.isinf(nearby.measure):
        return None
    best = _quasi_newton_round(objective, nearby, survey).values
    return best if objective.solve(best).measure < survey.measure - min_gain else None


class _GradientCheck(NamedTuple):
    """How a gradient from the sensitivities compares with differences of whole solves."""

    agrees: bool
    is_resolved: bool  # True if the differences stood clear of the errors.


def _check_gradient(objective: Objective, survey: _Survey) -> _GradientCheck:
    """Check each table's gradient along one direction in its free values, and one in the others."""
    values, gradient, is_free = survey.trial.values, survey.trial.gradient, survey.is_free
    weights = np.random.default_rng(0).uniform(0.5, 1, values.shape)
    direction = weights * objective.sizes(values) * objective.inward(values)
    masks = [table * part for table in _table_masks(len(values)) for part in (is_free, ~is_free)]
    check = _GradientCheck(agrees=False, is_resolved=False)
    for step in _CHECKED_STEPS:
        agrees, largest_change = True, 0.0
        for move in (step * mask * direction for mask in masks if mask.any()):
            first, second = objective.derivatives_along(values, survey.measure, move)
            allowed = _GRADIENT_TOLERANCE * (abs(first) + abs(second) / step) + 4 * objective.error
            agrees &= bool(abs(first - (gradient * move).sum()) <= allowed)
            largest_change = max(largest_change, abs(first) + abs(second))
        if agrees:
            check = _GradientCheck(agrees, largest_change > 5 * _ERRORS_IN_A_GAIN * survey.error)
        if check.is_resolved:
            break
    return check


def _has_converged(objective: Objective, survey: _Survey) -> bool:
    acceptable = _ACCEPTABLE_GAIN * survey.variations[survey.is_free].sum()
    gain_left = _promised_gain(objective, survey.trial, survey.curvatures)
    return bool(gain_left <= max(acceptable, _ERRORS_IN_A_GAIN * survey.error))


def _convergence_error(objective: Objective, survey: _Survey) -> ValueError:
    gain_left = _promised_gain(objective, survey.trial, survey.curvatures)
    return ValueError(
        f"the search has not converged: {objective.name} reached {survey.measure:.6g}, and its "
        f"gradient promises to lower it by another {gain_left:.2g}. Try narrower bounds, fewer "
        "pieces, or a model whose own values are nearer the best"
    )


def _descend(objective: Objective, values: Array, report: Report) -> tuple[Array, bool]:
    """Search in rounds from these values. Return the best values, and whether they are known to be
    a minimum. If they are not, the objective's present way to a gradient has failed."""
    with contextlib.suppress(SensitivityError):
        for _ in range(MAX_ROUNDS):
            survey = _survey(objective, values)
            if math.isinf(survey.trial.measure):  # The solution is about to diverge.
                measure, values = _probe_whole_tables(objective, survey)
                if measure < survey.measure:
                    continue
                break
            if 0 < _ACCEPTABLE_GAIN * survey.variations.sum() < survey.error - objective.error:
                break  # The sensitivities' solver is too far from the ODE's own.
            gain_left = _promised_gain(objective, survey.trial, survey.curvatures)
            if gain_left > survey.negligible_gain:
                share_left = gain_left / survey.variations.sum()
                report(min(max(math.log(share_left) / math.log(_NEGLIGIBLE_GAIN), 0), 1))
                move = _quasi_newton_round(objective, survey.trial, survey).values - values
                measure, best = _line_search(objective, values, survey.measure, move, growth=2)
                if survey.measure - measure > survey.negligible_gain:
                    values = best
                    continue
            check = None if objective.by_differences else _check_gradient(objective, survey)
            if check and not check.agrees:
                break
            if (better := _escape(objective, survey)) is not None:
                values = better
                continue
            if check and not (check.is_resolved and _has_converged(objective, survey)):
                break
            if not _has_converged(objective, survey):
                raise _convergence_error(objective, survey)
            return values, True
        else:
            raise _convergence_error(objective, survey)
    return values, False


def _first_values(objective: Objective) -> Array:
    """Return the model's own values. If the ODE diverges, they are halved until it does not."""
    for halvings in range(_MAX_START_HALVINGS):
        values = objective.clip(objective.first_values() / 2**halvings)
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
    steps = _GRADIENTS_PER_SEARCH * 2 * values.size * objective.steps_per_solve
    excess = steps / (objective.max_steps / 2)
    if excess > 1:
        # Both the solves and the steps in each grow with the stages, which users call pieces.
        pieces = max(int(values.shape[1] / excess**0.5 / 1.5), 1)
        raise ValueError(
            "this model's gradient needs two solves of its ODE for each value, which is too slow "
            f"for {values.shape[1]} pieces; try {pieces}, or an earlier time"
        )


def best_values(objective: Objective, report: Report = ignore_progress) -> Array:
    """Return the values at a local minimum, over (table, stage), or raise a ValueError."""
    with np.errstate(all="ignore"):
        values, is_minimum = _first_values(objective), False
        if not objective.by_differences:
            values, is_minimum = _descend(objective, values, report)
        if not is_minimum:
            _require_few_values(objective, values)
            objective.by_differences = True
            values, is_minimum = _descend(objective, values, report)
    if not is_minimum:
        raise ValueError(
            f"{objective.name} has no gradient at the best values so far, since the ODE diverges "
            "or fails beside them; narrow the bounds"
        )
    # Where only a table's last value has an effect, the table is made constant.
    return np.where(objective.unread_by_steps(values), values[:, -1:], values)
