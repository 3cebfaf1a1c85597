"""The drift and the noise of dΩ = ψ dt + √δt Σ^½ dB, for many states at once.

States are over (entry, run), with every student kept. No run's numbers depend on another's.
"""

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

_PULSE = 0.05  # The share of ψ by which it may differ between two states at which it is the same.
_FLAT = 1e-15  # A field with less than this share of its variance left adds no direction.


def _fields(omegas: Array, normals: Array) -> Array:
    """L·normals for Cholesky's L. `omegas` are over (unit, unit, …), and `normals` (unit, …)."""
    rest, fields = np.array(omegas), np.zeros(np.broadcast_shapes(normals.shape, omegas.shape[1:]))
    for c in range(len(rest)):
        pivot = rest[c, c]
        is_new = pivot > _FLAT * omegas[c, c]
        column = np.where(is_new, rest[c:, c], 0) / np.sqrt(np.where(is_new, pivot, 1))
        # Outside the semidefinite cone, no entry may be longer than what is left of its row.
        most = np.sqrt(np.array([rest[i, i] for i in range(c, len(rest))]).clip(0))
        column = column.clip(-most, most)
        fields[c:] += column * normals[c]
        rest[c:, c:] -= column[:, None] * column
    return fields


class DiffusionLimit:
    def __init__(self, model: Model, start: Overlaps) -> None:
        self.model = model
        self.drift = Drift(model, start, term_weights(model, "full"), symmetric=False)
        self.entries = self.drift.entries
        # Normals for one sample: each band's part of each field, and then the draws.
        self._field_normals = len(bands(model).shares) * (model.p + model.k)
        self.normal_count = self._field_normals + inputs.normal_count(graph_of(model))

    def state(self, start: Overlaps) -> Array:
        omegas, p = band_omegas(start), self.model.p
        variables = starts.initial_variables(start, self.model)
        return self.entries.from_blocks(omegas[:, :p, :p], omegas[:, :p, p:], variables)

    def fastest_rate(self, state: Array, t: float) -> float:
        """The size of Dψ's largest eigenvalue there."""
        rate, state = integrators.FastestRate(self.drift), self._usable(state, 1e-4)
        return max(rate(state, t) for _ in range(4))

    def _landmarks(self, ends: Array, times: Array) -> list[tuple[Array, float, Array]]:
        """Along the line between two states at two times: the state and the time at each landmark,
        and halfway to it from the one before, with the levels that are 0 there."""
        levels = self.drift.switches
        if levels is None or not np.isfinite(ends).all():
            return []

        def along(shares: Array) -> tuple[Array, Array]:
            t = np.interp(shares, [0, 1], times)
            return ends[:, :1] + np.diff(ends) * shares, t

        rows = np.ones(len(levels.is_bend), bool)
        marks = events.landmarks(levels, lambda shares: levels(*along(shares)), rows, 0, 1)
        shares = np.array([0, *(mark.after for mark in marks)])
        states, t = along(np.append(shares[1:], (shares[1:] + shares[:-1]) / 2))
        return list(zip(states.T, t, [mark.zeros for mark in marks] * 2, strict=True))

    def refusal(self, state: Array, t: float, row: int | None = None) -> ValueError:
        """Return the error for a state near which ψ changes too fast. It names the line that has
        this row of the levels, or by default the row that is nearest to 0."""
        place = ""
        if levels := self.drift.switches:
            values, gradients, _ = levels.slopes(state, t)
            nearness = np.linalg.norm(gradients, axis=1) / (np.abs(values) + 1e-300)
            nearest = int(np.nan_to_num(nearness).argmax())
            place = f", in the line {levels.line_with(nearest if row is None else row)}"
        return ValueError(
            f"near t = {t:.3g} the step changes abruptly with the state{place}. The diffusion "
            "would need far too many steps for that; use an exact engine"
        )

    def refuse_jumps(self, state: Array, times: Array) -> None:
        """Refuse a jump of ψ towards which this state is heading between two times."""
        if self.drift.switches is None or not np.isfinite(state).all():
            return
        ahead = state + (times[1] - times[0]) * self.drift(state, times[0])
        for there, t, rows in self._landmarks(np.column_stack([state, ahead]), times):
            for row in np.intersect1d(rows, sliding.rows_at(self.drift, there, t)):
                if sliding.is_a_jump(self.drift, there, t, row):
                    raise self.refusal(there, t, row)

    def refuse_pulses(self, ends: Array, times: Array) -> None:
        """Refuse a feature of ψ that lies between two states, and that neither of them shows."""
        if not (landmarks := self._landmarks(ends, times)):
            return
        first, last = map(self.drift, ends.T, times)
        allowed = 2 * np.abs(last - first).max() + _PULSE * np.abs(first).max()
        for state, t, _ in landmarks:
            if np.abs(self.drift(state, t) - first).max() > allowed:
                raise self.refusal(state, t)

    def _usable(self, state: Array, margin: float = 0) -> Array:
        """Noise can take a state just outside the semidefinite cone, where some ψ have no value."""
        return (
            state if self.drift.accuracy == "exact" else jacobian.inside(self.drift, state, margin)
        )

    def rates(self, states: Array, t: float) -> Array:
        """ψ. It is NaN for a run that has diverged."""
        if many_states.fits_lanes(self.drift):
            return many_states.rates(self.drift, states, t)
        found = np.full_like(states, np.nan)
        for run in np.flatnonzero(~self.drift.has_diverged(states.T)):
            found[:, run] = self.drift(self._usable(states[:, run]), t)
        return found

    def noises(self, states: Array, normals: Array, t: float) -> Array:
        """Independent noises of mean 0 and covariance Σ, over (noise, entry, run).

        `normals` are over (normal, sample, run). Each noise is the gap between two samples' steps.
        """
        _, samples, runs = normals.shape
        eigenvalues = bands(self.model).eigenvalues
        omegas = self.drift.omegas_of_many(states) * eigenvalues[:, None, None, None]
        by_band = normals[: self._field_normals].reshape(len(eigenvalues), -1, samples, runs)
        parts = _fields(np.moveaxis(omegas, 0, 2)[..., None, :], by_band.swapaxes(0, 1))
        parts = parts.swapaxes(0, 1).reshape(len(eigenvalues), -1, samples * runs)
        of_draws = normals[self._field_normals :].reshape(-1, samples * runs)
        steps = self.drift.sampled_rates(np.tile(states, samples), parts, of_draws, t)
        steps = steps.reshape(len(states), samples, runs).swapaxes(0, 1)
        return np.asarray((steps[::2] - steps[1::2]) / np.sqrt(2 * self.model.batch))
