"""The drift and the noise of dΩ = ψ dt + √δt Σ^½ dB, for many states at once.

States are over (entry, run), with every student kept. No run's numbers depend on another's.
"""

import numpy as np

from sgdlimit.problem import activations, algorithm, starts
from sgdlimit.problem.model import Model, bands, update
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.spreading import band_omegas
from sgdlimit.problem.state import DIVERGED, Array
from sgdlimit.simd.dealing import by_row, in_lanes
from sgdlimit.simd.lanes import aligned
from sgdlimit.theory import jacobian, stepping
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
        self.model, self._first = model, band_omegas(start)
        self.drift = Drift(model, start, term_weights(model, "full"), symmetric=False)
        self.entries = self.drift.entries
        of = algorithm.of(model)
        forms = activations.find(of.student).closed_forms
        is_simple = of.is_plain and of.student == of.teacher and of.loss.output_weight == 1
        has_one_omega = not (self.entries.layered or self.entries.has_bands)
        self._terms = forms.terms_of_many if forms and is_simple and has_one_omega else None
        # Normals for one sample: each band's part of each field, and then ζ.
        self.normal_count = len(self._first) * (model.p + model.k) + 1

    def state(self, start: Overlaps) -> Array:
        omegas, p = band_omegas(start), self.model.p
        layer = starts.second_layer(start, self.model)
        return self.entries.of_whole(omegas[:, :p, :p], omegas[:, :p, p:], layer)

    def fastest_rate(self, state: Array, t: float) -> float:
        """The size of Dψ's largest eigenvalue there."""
        rate, state = stepping.FastestRate(self.drift), self._usable(state, 1e-4)
        return max(rate(state, t) for _ in range(4))

    def _omegas(self, states: Array) -> Array:
        """Over (band, unit, unit, run)."""
        blocks, p = self.entries.of_kept_students(states), self.model.p
        omegas = np.repeat(self._first[..., None], states.shape[1], axis=-1)
        omegas[:, :p, :p] = blocks["Q"]
        omegas[:, :p, p:] = blocks["M"]
        omegas[:, p:, :p] = blocks["M"].swapaxes(1, 2)
        return omegas

    def _usable(self, state: Array, margin: float = 0) -> Array:
        """Noise can take a state just outside the semidefinite cone, where some ψ have no value."""
        return (
            state if self.drift.accuracy == "exact" else jacobian.inside(self.drift, state, margin)
        )

    def rates(self, states: Array, t: float) -> Array:
        """ψ. It is NaN for a run that has diverged."""
        if self._terms is None:
            found = np.full_like(states, np.nan)
            for run in np.flatnonzero(np.abs(states).max(axis=0) < DIVERGED):
                found[:, run] = self.drift(self._usable(states[:, run]), t)
            return found
        (p, k), runs = (self.model.p, self.model.k), states.shape[1]
        omegas = in_lanes(self._omegas(states).reshape(-1, runs).T)
        pulls = aligned(len(omegas), p, p + k)
        variances = aligned(len(omegas), len(self.entries.pairs))
        weight = self.entries.reduction.weight
        self._terms(omegas, weight, self.model.noise, aligned(3 * (p + k)), pulls, variances)
        weights, (j, l) = self.drift.weights_at(t), self.entries.pairs.T
        of_rows = weights.learning * np.moveaxis(by_row(pulls, runs), 0, -1)
        of_Q = of_rows[j, l] + of_rows[l, j] + weights.variance * by_row(variances, runs).T
        free = self.entries.pack(of_Q[None], of_rows[None, :, p:], None)
        return self.drift.constrained(free - self.drift.decay_rates()[:, None] * states, states)

    def noises(self, states: Array, normals: Array, t: float) -> Array:
        """Independent noises of mean 0 and covariance Σ, over (noise, entry, run).

        `normals` are over (normal, sample, run). Each noise is the gap between two samples' steps.
        """
        _, samples, runs = normals.shape
        eigenvalues = bands(self.model).eigenvalues
        omegas = self._omegas(states) * eigenvalues[:, None, None, None]
        by_band = normals[:-1].reshape(len(eigenvalues), -1, samples, runs)
        parts = _fields(np.moveaxis(omegas, 0, 2)[..., None, :], by_band.swapaxes(0, 1))
        parts = parts.swapaxes(0, 1).reshape(len(eigenvalues), -1, samples * runs)
        steps = self.drift.of_samples(np.tile(states, samples), parts, normals[-1].ravel(), t)
        steps = steps.reshape(len(states), samples, runs).swapaxes(0, 1)
        return np.asarray((steps[::2] - steps[1::2]) / np.sqrt(2 * update(self.model).samples))
