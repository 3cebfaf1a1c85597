"""The coefficients of SGD's diffusion limit dΩ = ψ dt + √δt Σ^½ dB, for many runs at once.

Ω stands for the overlaps and any variables, ψ for the drift, and Σ for the covariance of one step
of SGD over its time δt. Σ is never formed. The steps of single samples have that covariance, so
they serve as the noise. `engines/diffusion` takes the time steps, which are far longer than SGD's
and cannot follow an abrupt change of ψ. So this file also finds such changes, and refuses them.

States are flat, with every entry, and many are over (entry, run). No run's numbers depend on
another's.
"""

import math

import numpy as np

from sgdlimit.problem import starts
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts.band_overlaps import band_omegas
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift import jacobian, many_states
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.solving import events, integrators, sliding

_PULSE_TOLERANCE = 0.05  # A pulse of ψ that is below this share of ψ's size is let pass.
_PIVOT_TOLERANCE = 1e-15  # A field with less than this share of its variance left is dependent.


def _correlate(covariances: Array, normals: Array) -> Array:
    """Return L·normals, where L is the Cholesky factor of a covariance that may be singular.
    `covariances` is over (unit, unit, …), and `normals` over (unit, …)."""
    rest = np.array(covariances)  # The part that the columns so far do not explain.
    fields = np.zeros(np.broadcast_shapes(normals.shape, covariances.shape[1:]))
    for c in range(len(rest)):
        pivot = rest[c, c]
        is_independent = pivot > _PIVOT_TOLERANCE * covariances[c, c]
        column = np.where(is_independent, rest[c:, c], 0)
        column = column / np.sqrt(np.where(is_independent, pivot, 1))
        # Noise can make the matrix indefinite. No entry may then exceed what is left of its row.
        limits = np.sqrt(np.array([rest[i, i] for i in range(c, len(rest))]).clip(0))
        column = column.clip(-limits, limits)
        fields[c:] += column * normals[c]
        rest[c:, c:] -= column[:, None] * column
    return fields


class DiffusionLimit:
    """The drift and the noise of one model. `normal_count` is the number of standard normals that
    one sample takes: each band's part of each input's fields, and then the step's other draws."""

    def __init__(self, model: Model, start: Overlaps) -> None:
        self.model = model
        self.drift = Drift(model, start, term_weights(model, "full"), symmetric=False)
        self.entries = self.drift.entries
        # The shape of one sample's parts of the fields, over (band, unit, input).
        self._parts = len(bands(model).shares), model.p + model.k, graph_of(model).step.input_count
        self._field_normals = math.prod(self._parts)
        self.normal_count = self._field_normals + inputs.normal_count(graph_of(model))

    def state(self, start: Overlaps) -> Array:
        omegas, p = band_omegas(start), self.model.p
        variables = starts.initial_variables(start, self.model)
        return self.entries.from_blocks(omegas[:, :p, :p], omegas[:, :p, p:], variables)

    def _with_a_value(self, states: Array, margin: float = 0) -> Array:
        """Return nearby states at which ψ has a value. Noise can take the overlaps just outside
        the positive semidefinite matrices, where only an exact ψ has one."""
        if self.drift.accuracy == "exact":
            return states
        return jacobian.into_cone(self.drift, states, margin)

    def rates(self, states: Array, t: float) -> Array:
        """Return ψ for each run. For a run that has diverged, it may be NaN."""
        if self.drift.accuracy == "exact" and many_states.takes_all_at_once(self.drift):
            return many_states.rates(self.drift, states, t)
        rates, is_sound = np.full_like(states, np.nan), ~self.drift.has_diverged(states.T)
        if is_sound.any():
            inside = self._with_a_value(states[:, is_sound])
            rates[:, is_sound] = many_states.rates(self.drift, inside, t)
        return rates

    def noises(self, states: Array, normals: Array, t: float) -> Array:
        """Return independent noises of mean 0 and covariance Σ, over (noise, entry, run).

        `normals` is over (normal, sample, run). Each noise is the gap between two samples' steps,
        so there are half as many noises as samples.
        """
        _, samples, runs = normals.shape
        field_normals, draws = np.split(normals, [self._field_normals])
        eigenvalues = bands(self.model).eigenvalues
        omegas = self.drift.band_omegas_at_states(states) * eigenvalues[:, None, None, None]
        # A sample's inputs are independent and alike, so one axis can hold all samples' inputs.
        by_band = field_normals.reshape(*self._parts[:2], -1, runs)
        parts = _correlate(np.moveaxis(omegas, 0, 2)[..., None, :], by_band.swapaxes(0, 1))
        parts = parts.swapaxes(0, 1).reshape(*self._parts, samples * runs)
        draws = draws.reshape(-1, samples * runs)
        steps = many_states.sampled_rates(self.drift, np.tile(states, samples), parts, draws, t)
        steps = steps.reshape(len(states), samples, runs).swapaxes(0, 1)
        return np.asarray((steps[::2] - steps[1::2]) / np.sqrt(2 * self.model.batch))

    def fastest_rate(self, state: Array, t: float) -> float:
        """Return the size of the largest eigenvalue of ψ's Jacobian at one state."""
        power_iteration = integrators.FastestRate(self.drift)
        state = self._with_a_value(state, margin=1e-4)  # Its differences need some room.
        return max(power_iteration(state, t) for _ in range(4))

    # Abrupt changes of ψ. They lie at the zeros of *switches*, which are functions of the state
    # such as b in the equation `decay = abs(b)`. See `drift/switches.py`.

    def _points_to_check(self, ends: Array, times: Array) -> list[tuple[Array, float, Array]]:
        """Return the points at which ψ may be unusual, on the way between two states at two times.

        They are the breakpoints of `solving/events.py`, and the points halfway to each from the one
        before. Each has its state, its time, and the switches' rows that pass 0 at that breakpoint.
        """
        switches = self.drift.switches
        if switches is None or self.drift.has_diverged(ends.T).any():
            return []

        def along(shares: Array) -> tuple[Array, Array]:
            return ends[:, :1] + np.diff(ends) * shares, np.interp(shares, [0, 1], times)

        every_row = np.ones(len(switches.is_bend), bool)
        points = events.find_breakpoints(switches, lambda at: switches(*along(at)), every_row, 0, 1)
        shares = np.array([0, *(point.after for point in points)])
        states, t = along(np.append(shares[1:], (shares[1:] + shares[:-1]) / 2))
        return list(zip(states.T, t, [point.zeros for point in points] * 2, strict=True))

    def refusal(self, state: Array, t: float, row: int | None = None) -> ValueError:
        """Return the error for a state near which ψ changes too fast. It names the model's
        equation that has this row of the switches, or by default the row whose zero is nearest."""
        culprit = ""
        if switches := self.drift.switches:
            values, gradients, _ = switches.slopes(state, t)
            nearness = np.linalg.norm(gradients, axis=1) / (np.abs(values) + 1e-300)
            nearest = int(np.nan_to_num(nearness).argmax())
            culprit = f", in the line {switches.line_with(nearest if row is None else row)}"
        return ValueError(
            f"near t = {t:.3g} the step changes abruptly with the state{culprit}. The diffusion "
            "would need far too many steps for that; use an exact engine"
        )

    def refuse_jumps(self, state: Array, times: Array) -> None:
        """Refuse a jump of ψ towards which this state is heading between two times."""
        if self.drift.switches is None or self.drift.has_diverged(state):
            return
        ahead = state + (times[1] - times[0]) * self.drift(state, times[0])
        for there, t, rows in self._points_to_check(np.column_stack([state, ahead]), times):
            distinct_zeros = sliding.zero_rows(self.drift, there, t)  # One row for each surface.
            for row in np.intersect1d(rows, distinct_zeros):
                if sliding.is_a_jump(self.drift, there, t, row):
                    raise self.refusal(there, t, row)

    def refuse_pulses(self, ends: Array, times: Array) -> None:
        """Refuse a feature of ψ that lies between the two states in `ends`, and that neither
        shows: a change from the first that is well over twice the change between the two."""
        if not (points := self._points_to_check(ends, times)):
            return
        first, last = map(self.drift, ends.T, times)
        allowed = 2 * np.abs(last - first).max() + _PULSE_TOLERANCE * np.abs(first).max()
        for state, t, _ in points:
            if np.abs(self.drift(state, t) - first).max() > allowed:
                raise self.refusal(state, t)
