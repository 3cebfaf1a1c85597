"""How a measure at the last time changes with each value of some tables.

In each stretch of time, the ODE is solved together with its *sensitivities* S: the derivatives of
the state in the stretch's first state, and in each table's present value. They obey S′ = Dψ S, plus
ψ's derivative in that value. The measure's gradient is then carried back through the stretches by
the chain rule, which makes it the adjoint. So the cost does not grow with the number of values.

The solver here is explicit, and does not look for jumps of ψ in the state. So a search relies on it
only where the ODE's own solver meets none, and checks its gradient against that solver.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.schedules import Interval
from sgdlimit.problem.state import DIVERGENCE_LIMIT, Array
from sgdlimit.theory.drift import jacobian, many_states
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.solving.integrators import explicit_method

# By ψ's accuracy: the step of a difference, and the tolerances of the state and of S.
STEPS = {"exact": 1e-6, "bounded": 1e-5, "sampled": 1e-5, "rough": jacobian.WIDE_STEP}
_STATE_TOLERANCES = {"exact": 1e-8, "bounded": 1e-8, "sampled": 1e-7, "rough": 1e-5}
_S_TOLERANCES = {"exact": 1e-4, "bounded": 1e-4, "sampled": 1e-3, "rough": 1e-2}
_MOST_STEPS = 5000  # In one stretch.
_WINDOW = 50  # The solver gives up if its pace over so many steps shows that it would need more.


class UnfitError(Exception):
    """The sensitivities are too stiff or too abrupt for the explicit solver that follows them."""


class Moved(NamedTuple):
    """A model in which every value of one table is a little different."""

    drift: Drift
    steps: Array  # What was added to each value, in the unit that its sensitivity is to have.


class Crossing(NamedTuple):
    """What a stretch does. Each of its sensitivities has a row for each free entry."""

    stage: int
    to_state: Array
    to_values: Array


def _rates(drift: Drift, moved: Sequence[Moved], stage: int, t: float, columns: Array) -> Array:
    """Return the rates of the columns, which are the state and then S. Each of S's rates is a
    difference along its column."""
    state, S = columns[:, 0], columns[:, 1:]
    if drift.has_diverged(state) or not np.abs(S).max() < DIVERGENCE_LIMIT:
        return np.full_like(columns, np.nan)
    near, step = jacobian.for_differences(drift, state, STEPS[drift.accuracy])
    to_state = S[:, : -len(moved)]
    steps = step / np.abs(to_state).max(axis=0, initial=1)
    nearby = many_states.rates(drift, np.column_stack([near, near[:, None] + steps * to_state]), t)
    psi = nearby[:, 0]
    rates = [
        psi if np.array_equal(near, state) else drift(state, t),
        (nearby[:, 1:] - psi[:, None]) / steps,
    ]
    for (other, value_steps), column in zip(moved, S.T[-len(moved) :], strict=True):
        rates.append((other(near + value_steps[stage] * column, t) - psi) / value_steps[stage])
    return np.column_stack(rates)


def _across(
    drift: Drift, moved: Sequence[Moved], stage: int, stretch: Interval, length: float, first: Array
) -> Array | None:
    """The columns at the end of so much of the stretch, unless the solution diverges."""
    size = len(first)
    columns = np.column_stack([first, np.eye(size)[:, drift.is_free], np.zeros((size, len(moved)))])
    tolerances = np.full(columns.shape, _S_TOLERANCES[drift.accuracy])
    # The solver takes the mean square of all errors, in which the state's must still count.
    tolerances[:, 0] = _STATE_TOLERANCES[drift.accuracy] / np.sqrt(columns.shape[1])

    def rates(since: float, flat: Array) -> Array:
        t = stretch.inside(stretch.begin + since)
        return _rates(drift, moved, stage, t, flat.reshape(columns.shape)).ravel()

    each = tolerances.ravel()
    solver = explicit_method(drift)(
        rates, 0, columns.ravel(), length, rtol=each, atol=each, first_step=length
    )
    window_began = 0.0
    for steps in range(1, _MOST_STEPS + 1):
        if solver.status != "running" or not np.isfinite(solver.f).all():
            return solver.y.reshape(columns.shape) if solver.status == "finished" else None
        solver.step()
        state = solver.y[:: columns.shape[1]]
        if drift.has_diverged(2 * state) or np.abs(solver.y).max() > DIVERGENCE_LIMIT / 10:
            return None
        if steps % _WINDOW == 0:
            if (solver.t - window_began) * _MOST_STEPS < (length - solver.t) * _WINDOW:
                break
            window_began = solver.t
    raise UnfitError


def solve(
    drift: Drift, moved: Sequence[Moved], beginnings: Array, horizon: float
) -> tuple[Array, list[Crossing]] | None:
    """Return the last state and what each stretch does, or None if the solution diverges. The
    tables' stages have these `beginnings` in t."""
    state, crossings = drift.start, []
    for stretch in drift.stretches(horizon):
        stage = int(np.searchsorted(beginnings, stretch.inside(stretch.begin), "right")) - 1
        length = min(stretch.end, horizon) - stretch.begin
        columns = _across(drift, moved, stage, stretch, length, state)
        if columns is None:
            return None
        state, S = columns[:, 0], columns[drift.is_free, 1:]
        crossings.append(Crossing(stage, S[:, : -len(moved)], S[:, -len(moved) :]))
    return state, crossings


def carried_back(last: Array, crossings: Sequence[Crossing], stages: int) -> Array:
    """The gradient over (table, stage), from that in the free entries of the last state."""
    adjoint, gradient = last, np.zeros((crossings[0].to_values.shape[1], stages))
    for stage, to_state, to_values in reversed(crossings):
        gradient[:, stage] += adjoint @ to_values
        adjoint = adjoint @ to_state
    return gradient
