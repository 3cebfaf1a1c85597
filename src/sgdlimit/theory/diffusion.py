"""The drift and the noise of dΩ = ψ dt + √δt Σ^½ dB, for many states at once.

States are over (entry, run), with every student kept. No run's numbers depend on another's.
"""

import numpy as np

from sgdlimit.problem import inputs, starts
from sgdlimit.problem.equations import graph_of
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.spreading import band_omegas
from sgdlimit.problem.state import DIVERGED, Array
from sgdlimit.theory import jacobian, many_states, stepping
from sgdlimit.theory.drift import Drift
from sgdlimit.theory.odes import term_weights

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


class Diffusion:
    def __init__(self, model: Model, start: Overlaps) -> None:
        self.model = model
        self.drift = Drift(model, start, term_weights(model, "full"), symmetric=False)
        self.entries = self.drift.entries
        # Normals for one sample: each band's part of each field, and then the draws.
        self._field_normals = len(bands(model).shares) * (model.p + model.k)
        self.normal_count = self._field_normals + inputs.normal_count(graph_of(model))

    def state(self, start: Overlaps) -> Array:
        omegas, p = band_omegas(start), self.model.p
        variables = starts.variables(start, self.model)
        return self.entries.from_blocks(omegas[:, :p, :p], omegas[:, :p, p:], variables)

    def fastest_rate(self, state: Array, t: float) -> float:
        """The size of Dψ's largest eigenvalue there."""
        rate, state = stepping.FastestRate(self.drift), self._usable(state, 1e-4)
        return max(rate(state, t) for _ in range(4))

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
        for run in np.flatnonzero(np.abs(states).max(axis=0) < DIVERGED):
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
