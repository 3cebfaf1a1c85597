"""How a measure of the ODE's last state changes with each value of some tables.

A *table* sets the learning rate's schedule, or a parameter, to one value in each *stage* of time.
In each interval in which the drift ψ is smooth, the ODE is solved together with its *sensitivities*
S. Those are the derivatives of the state in the interval's first state, and in each table's present
value. They obey S′ = Dψ S, plus ψ's derivative in that value. The measure's gradient is then
carried back through the intervals by the chain rule, as in the adjoint method. So one pass through
time gives the whole gradient, where differences would take two solves for each value.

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
from sgdlimit.theory.solving.budget import StepBudget
from sgdlimit.theory.solving.integrators import explicit_method

# The step of a difference, and the solver's tolerances for the state and for S. They go by whether
# ψ is a closed form, a quadrature with a bound, a smooth sampled mean, or one that jitters.
DIFFERENCE_STEPS = {"exact": 1e-6, "bounded": 1e-5, "sampled": 1e-5, "rough": jacobian.WIDE_STEP}
_STATE_TOLERANCES = {"exact": 1e-8, "bounded": 1e-8, "sampled": 1e-7, "rough": 1e-5}
_S_TOLERANCES = {"exact": 1e-4, "bounded": 1e-4, "sampled": 1e-3, "rough": 1e-2}
MAX_STEPS = 5000  # Of the solver, in one interval.


class SensitivityError(Exception):
    """The sensitivities are too stiff or too abrupt for the explicit solver that follows them."""


class NudgedTable(NamedTuple):
    """The drift of a model in which every value of one table is a little different."""

    drift: Drift
    nudges: Array  # What was added to each stage's value, in the unit that the gradient is to have.


class IntervalDerivatives(NamedTuple):
    """The derivatives of the state at an interval's end, with a row for each entry that is free to
    change."""

    stage: int  # The stage that the interval lies in.
    in_state: Array  # There is a column for each free entry of the interval's first state.
    in_values: Array  # There is a column for each table's value in that stage.


def _split(S: Array, table_count: int) -> tuple[Array, Array]:
    """Return the derivatives in the interval's first state, and those in the tables' values."""
    return S[:, :-table_count], S[:, -table_count:]


def _column_rates(
    drift: Drift, tables: Sequence[NudgedTable], stage: int, t: float, columns: Array
) -> Array:
    """Return the rates of the columns, which are the state, its derivatives in the first state, and
    its derivatives in the tables' values. Dψ times a column is a difference of ψ along it."""
    state, S = columns[:, 0], columns[:, 1:]
    if drift.has_diverged(state) or not np.abs(S).max() < DIVERGENCE_LIMIT:
        return np.full_like(columns, np.nan)
    in_state, in_values = _split(S, len(tables))
    # The differences start from a centre near the state, around which ψ has values. Overlaps on the
    # edge of the positive semidefinite matrices could otherwise be moved outside them.
    centre, step = jacobian.centre_and_step(drift, state, DIFFERENCE_STEPS[drift.accuracy])
    steps = step / np.abs(in_state).max(axis=0, initial=1)
    states = np.column_stack([centre, centre[:, None] + steps * in_state])
    nearby = many_states.rates(drift, states, t)
    psi = nearby[:, 0]
    rates = [
        psi if np.array_equal(centre, state) else drift(state, t),
        (nearby[:, 1:] - psi[:, None]) / steps,
    ]
    for (nudged_drift, nudges), column in zip(tables, in_values.T, strict=True):
        rates.append((nudged_drift(centre + nudges[stage] * column, t) - psi) / nudges[stage])
    return np.column_stack(rates)


def _solve_interval(
    drift: Drift,
    tables: Sequence[NudgedTable],
    stage: int,
    interval: Interval,
    length: float,
    state: Array,
) -> Array | None:
    """Return the columns of `_column_rates` after this length of the interval, from its first
    state. Return None if they grow too large or lose their values, or if the solver fails."""
    identity = np.eye(len(state))[:, drift.entries.is_free]
    first_columns = np.column_stack([state, identity, np.zeros((len(state), len(tables)))])
    shape = first_columns.shape
    tolerances = np.full(shape, _S_TOLERANCES[drift.accuracy])
    # The solver takes the mean square of all errors, in which the state's must still count.
    tolerances[:, 0] = _STATE_TOLERANCES[drift.accuracy] / np.sqrt(shape[1])

    def rates(elapsed: float, flat: Array) -> Array:
        t = interval.inside(interval.begin + elapsed)
        return _column_rates(drift, tables, stage, t, flat.reshape(shape)).ravel()

    # A stage is often short enough for one step, so the solver first tries the whole length.
    options = {"rtol": tolerances.ravel(), "atol": tolerances.ravel(), "first_step": length}
    solver = explicit_method(drift)(rates, 0, first_columns.ravel(), length, **options)
    budget = StepBudget(length, MAX_STEPS)
    while solver.status == "running" and np.isfinite(solver.f).all():
        solver.step()
        # Stop short of the limits, at which the rates have no value and the steps would stall.
        state = solver.y[:: shape[1]]
        if drift.has_diverged(2 * state) or np.abs(solver.y).max() > DIVERGENCE_LIMIT / 10:
            return None
        if not budget.spend(solver.t):
            raise SensitivityError
    return solver.y.reshape(shape) if solver.status == "finished" else None


def solve(
    drift: Drift, tables: Sequence[NudgedTable], stage_starts: Array, horizon: float
) -> tuple[Array, list[IntervalDerivatives]] | None:
    """Return the state at the horizon and each interval's derivatives. The tables' stages begin at
    the times `stage_starts`.

    Return None if the solution diverges or the solver fails. The search treats both as a bad trial,
    and turns to differences of whole solves if it cannot get on. Raise a `SensitivityError` if the
    solver's steps are too many.
    """
    state, derivatives = drift.start, []
    for interval in drift.smooth_intervals(horizon):
        stage = int(np.searchsorted(stage_starts, interval.inside(interval.begin), "right")) - 1
        length = min(interval.end, horizon) - interval.begin
        columns = _solve_interval(drift, tables, stage, interval, length, state)
        if columns is None:
            return None
        state, S = columns[:, 0], columns[drift.entries.is_free, 1:]
        derivatives.append(IntervalDerivatives(stage, *_split(S, len(tables))))
    return state, derivatives


def carry_back(
    last_gradient: Array, derivatives: Sequence[IntervalDerivatives], stages: int
) -> Array:
    """Return the measure's gradient over (table, stage), from its gradient in the free entries of
    the last state."""
    adjoint, gradient = last_gradient, np.zeros((derivatives[0].in_values.shape[1], stages))
    for stage, in_state, in_values in reversed(derivatives):
        gradient[:, stage] += adjoint @ in_values
        adjoint = adjoint @ in_state
    return gradient
