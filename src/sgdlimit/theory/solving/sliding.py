"""The ODE at a jump of ψ, which lies where a level is 0.

If ψ points the same way on both sides, the solution crosses. If it points at the jump from both
sides, SGD chatters across it, and spends a *share* of its steps on each side. Its limit then
*slides* along the jump: ψ is the mean of the two sides' own, with the shares that keep the level
at 0 (Filippov, Differential Equations with Discontinuous Righthand Sides, 1988).
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from sgdlimit.problem.language import inputs, probes
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.psi import TOLERANCES, Drift
from sgdlimit.theory.means.averages.protocol import Bounded

_FINEST_MARGIN = 1e-10  # A level's gradient is a difference, which is only about this good.
_NEWTON_STEPS = 8
_SWEEPS = 200
_SIDE = 0.1  # How far from a jump its sides are, as a share of the margin.
_PARALLEL = 1e-4  # The sine of the angle below which two levels have the same zeros.


class NoLimit(ValueError):
    """At some jump, SGD has no deterministic limit that its mean step decides."""


def margin_of(drift: Drift) -> float:
    """How near a state must be to a jump of this drift, to count as on it."""
    return max(TOLERANCES[drift.accuracy], _FINEST_MARGIN)


def _sizes(state: Array) -> Array:
    return np.asarray(np.maximum(np.abs(state), 1))


def _shares(rates: Array, gains: Array, first: Array) -> Array:
    """The shares θ of the upper sides, where the levels change at `rates` + `gains`·θ.

    Each level is held still by a share from 0 to 1, or else leaves with a share of 0 or 1.
    """
    shares = first.astype(float)
    for _ in range(_SWEEPS):
        before = shares.copy()
        for j, row in enumerate(gains):
            rate = rates[j] + row @ shares
            shares[j] = np.clip(shares[j] - rate / row[j], 0, 1) if row[j] < 0 else rate > 0
        if not np.abs(shares - before).max() > 1e-15:
            break
    return shares


class Sides(NamedTuple):
    """ψ beside some jumps. The first of its `states` is below all of them, and each of the others
    is above one."""

    states: Array  # Over (state, entry).
    below: Array  # ψ at the first state.
    jumps: Array  # What crossing each jump upwards adds to ψ, over (entry, jump).
    normals: Array  # The levels' gradients, over (jump, entry).
    clock_rates: Array  # The levels' rates at a fixed state.

    def rates(self, psi: Array) -> Array:
        """How fast the levels change under this ψ."""
        return np.asarray(self.normals @ psi + self.clock_rates)

    def shares(self, first: Array | None = None) -> Array:
        first = np.full(len(self.normals), 0.5) if first is None else first
        return _shares(self.rates(self.below), self.normals @ self.jumps, first)

    def projection(self) -> Array:
        """What is left of a small deviation, once the jumps have pushed it back onto them."""
        back = self.jumps @ np.linalg.pinv(self.normals @ self.jumps) @ self.normals
        return np.asarray(np.eye(len(back)) - back)


class Jumps:
    """The zeros of some `rows` of a drift's levels. A state within the `margin` of one is on it."""

    def __init__(self, drift: Drift, rows: Sequence[int], wider: float = 1) -> None:
        assert drift.switches is not None
        self._levels, self.rows, self.margin = drift.switches, list(rows), wider * margin_of(drift)

    def beside(self, state: Array, t: float, sides: Array) -> Array:
        """The nearest states that are just above (+1), just below (−1) or on (0) each jump. The
        `sides` are over (state, jump), and the result is over (state, entry)."""
        return self._along(self._levels.slopes(state, t)[1][self.rows], state, t, sides)

    def both_sides(self, state: Array, t: float) -> Array:
        """The nearest state below all the jumps, and that above them all."""
        return self.beside(state, t, np.outer([-1, 1], np.ones(len(self.rows))))

    def _along(self, normals: Array, state: Array, t: float, sides: Array) -> Array:
        """What `beside` gives, by Newton's method with the levels' gradients at this state."""
        sizes = _sizes(state)
        lengths = np.linalg.norm(normals * sizes, axis=1)[:, None]
        moves = sizes[:, None] * np.linalg.pinv(normals * sizes / lengths)
        states = np.repeat(state[:, None], len(sides), axis=1)
        for _ in range(_NEWTON_STEPS):
            gaps = _SIDE * self.margin * sides.T - self._levels(states, t)[self.rows] / lengths
            if np.abs(gaps).max() < _SIDE * self.margin / 100:
                break
            states = states + moves @ gaps
        return states.T

    def sides(self, psi: Callable[[Array, float], Array], state: Array, t: float) -> Sides:
        count, (_, normals, clock_rates) = len(self.rows), self._levels.slopes(state, t)
        states = self._along(normals[self.rows], state, t, 2 * np.eye(count + 1, count, -1) - 1)
        if np.abs((states[0] - state) / _sizes(state)).max() > self.margin:
            _, normals, clock_rates = self._levels.slopes(states[0], t)
        below, *above = (psi(each, t) for each in states)
        jumps = np.transpose(above) - below[:, None]
        return Sides(states, below, jumps, normals[self.rows], clock_rates[self.rows])


class SlidingDrift(Drift):
    """The drift along some jumps of a `free` one."""

    def __init__(self, free: Drift, jumps: Jumps) -> None:
        vars(self).update(vars(free))
        self.free, self.jumps = free, jumps

    def changed(self, **changes: Any) -> Self:
        return type(self)(self.free.changed(**changes), self.jumps)

    def sides(self, state: Array, t: float) -> Sides:
        return self.jumps.sides(self.free, state, t)

    def _mixed(self, psi: Callable[[Array, float], Array], state: Array, t: float) -> Array:
        if not np.isfinite(state).all():
            return state * np.nan
        sides = self.jumps.sides(psi, state, t)
        return np.asarray(sides.below + sides.jumps @ sides.shares())

    def __call__(self, state: Array, t: float = 0) -> Array:
        return self._mixed(self.free, state, t)

    def bounded(self, state: Array, t: float = 0) -> Bounded:
        errors: list[Array | float] = [0.0]

        def psi(side: Array, t: float) -> Array:
            rates, error = self.free.bounded(side, t)
            errors.append(error)
            return rates

        return Bounded(self._mixed(psi, state, t), functools.reduce(np.maximum, errors))

    def decided_rows(self, state: Array, t: float) -> Array:
        assert self.switches is not None
        sides = np.outer([-1, 3], np.ones(len(self.jumps.rows)))
        below, above = self.switches(self.jumps.beside(state, t, sides).T, t).T
        return np.asarray(~(np.abs(above - below) <= 0.1 * np.abs(above + below)))

    def is_over(self, state: Array, t: float) -> bool:
        """Whether the solution is leaving a jump, or has strayed from one."""
        sides = self.sides(state, t)
        has_strayed = np.abs((sides.states[0] - state) / _sizes(state)).max() > self.jumps.margin
        return bool(has_strayed or np.isin(sides.shares(), (0, 1)).any())


def rows_at(drift: Drift, state: Array, t: float) -> list[int]:
    """The rows of the levels that are 0 here, with one for each distinct surface."""
    if drift.switches is None:
        return []
    values, gradients, _ = drift.switches.slopes(state, t)
    gradients = gradients * _sizes(state)
    lengths, rows = np.linalg.norm(gradients, axis=1), list[int]()
    is_zero = np.abs(values) < margin_of(drift) * lengths
    for row in np.flatnonzero(is_zero & ~drift.switches.is_bend).tolist():
        normals = gradients[[*rows, row]] / lengths[[*rows, row], None]
        if np.linalg.matrix_rank(normals, _PARALLEL) > len(rows):
            rows.append(row)
    return rows


def _is_noisy(drift: Drift, state: Array, t: float, normal: Array) -> bool:
    """Whether a sample moves the state along this direction by a random amount."""
    entries, model = drift.entries, drift.model
    if normal[: entries.overlap_count].any():
        return True
    if not drift.weights.variables:  # A control that holds them still.
        return False
    blocks, changes = entries.unpack(state), graph_of(model).changes
    samples = probes.samples(model, blocks, drift.omega(state).diagonal()[-model.k :])
    samples |= inputs.time_values(model, np.array(drift.alpha_at(t)))
    moved = [changes[name] for name, part in entries.kept_variables(normal).items() if part.any()]
    return any(np.ptp(each, axis=1).any() for each in probes.evaluate(model, moved, samples))


def _refusal(drift: Drift, row: int, t: float, reason: str) -> NoLimit:
    assert drift.switches is not None
    line = drift.switches.line_with(row)
    return NoLimit(f"at t = {round(t, 12):.6g} the ODE is at a jump of the line {line}, {reason}")


def is_a_jump(drift: Drift, state: Array, t: float, row: int) -> bool:
    """Whether ψ differs between the two sides of a level's zero, and a run can be on either."""
    assert drift.switches is not None
    sides = Jumps(drift, [row]).sides(drift, state, t)
    jump = np.abs(sides.jumps).max()
    if not jump > 10 * margin_of(drift) * max(np.abs(sides.below).max(), 1) * np.isfinite(jump):
        return False
    is_noisy, normal = _is_noisy(drift, state, t, sides.normals[0]), sides.normals[0]
    if not (is_noisy or sides.rates(drift(state, t)).any() or drift.switches.at(state, t)[row]):
        return False  # SGD itself stays exactly there, where the line has a value of its own.
    (below,), (above,) = sides.rates(sides.below), sides.rates(sides.below + sides.jumps[:, 0])
    if below > 0 > above:
        further = Jumps(drift, [row], wider=100).sides(drift, state, t)
        if jump > 2 * np.abs(further.jumps).max():
            raise _refusal(drift, row, t, "which grows without bound there; add a small number")
    nothing = np.abs(normal).sum() * (drift.error(sides.states[0], t) + margin_of(drift))
    if below > nothing or above < -nothing:
        return True
    # Nothing leads to the jump, so the solution can only have started on it.
    if not is_noisy:
        return False
    if min(-below, above) > nothing or max(-below, above) < nothing:
        raise _refusal(
            drift, row, t, "and noise decides on which side a run goes on; start it to one side"
        )
    return True


def _require_independent(drift: Drift, jumps: Jumps, state: Array, t: float) -> None:
    """Refuse jumps whose effects do not add up. The shares of their four or more combinations of
    sides would depend on how the noises of their levels are related."""
    sides = jumps.sides(drift, state, t)
    excess = drift(jumps.both_sides(state, t)[1], t) - sides.below - sides.jumps.sum(axis=1)
    if np.abs(excess).max() > 1e-3 * np.abs(sides.jumps).max():
        raise _refusal(
            drift, jumps.rows[-1], t, "and slides along it and another that it depends on"
        )


def drift_onward(drift: Drift, state: Array, t: float) -> tuple[Drift, Array]:
    """The drift that the solution follows from this state, and the state moved onto each jump that
    it slides along, or to the right side of each that it crosses or leaves."""
    rows = [x for x in rows_at(drift, state, t) if is_a_jump(drift, state, t, x)]
    if not rows:
        return drift, state
    assert drift.switches is not None
    jumps, signs = Jumps(drift, rows), np.sign(drift.switches.at(state, t)[rows])
    shares = jumps.sides(drift, state, t).shares((signs + 1) / 2)
    sides = np.where(np.isin(shares, (0, 1)), 2 * shares - 1, 0)
    if (sides != signs).any():
        (state,) = jumps.beside(state, t, sides[None])
    if sides.all():
        return drift, state
    held = Jumps(drift, np.array(rows)[sides == 0].tolist())
    if len(held.rows) > 1:
        _require_independent(drift, held, state, t)
    if not np.isfinite(drift(state, t)).all():  # A jump such as b/abs(b) has no value of its own.
        state = held.both_sides(state, t)[1]
    return SlidingDrift(drift, held), state


def saltation(before: Drift, after: Drift, earlier: Array, state: Array, t: float) -> Array:
    """The matrix that takes a small deviation across the jumps at a state, which the solution has
    reached from an `earlier` one. The drifts are those `before` and `after` it.

    A run that is ahead meets a jump sooner, and so has the new ψ for longer.
    """
    free = after.free if isinstance(after, SlidingDrift) else after
    matrix, is_held = np.eye(len(state)), before.decided_rows(earlier, t)
    for row in rows_at(free, state, t):
        assert free.switches is not None
        jump, side = Jumps(free, [row]), np.sign(free.switches.at(earlier, t)[row])
        if side and not is_held[row] and is_a_jump(free, state, t, row):
            sides = jump.sides(free, state, t)
            speed = sides.rates(before(sides.states[int(side > 0)], t))
            matrix += sides.jumps @ sides.normals / np.abs(speed)
    if isinstance(after, SlidingDrift):
        matrix = after.sides(state, t).projection() @ matrix
    return matrix
