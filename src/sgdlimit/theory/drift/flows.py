"""The gradient flow of wide students, in far fewer unknowns than Q has.

With no variance term, the rows of the weights follow dW/dt = HW. So they stay in the span that they
start in, and any factor of Ω follows the same equation. In the *mean field*, each student's part
outside the teachers' span also stays orthogonal to all the others': Q = MP⁺Mᵀ + diag(q).
"""

import math
from abc import abstractmethod

import numpy as np

from sgdlimit.problem import starts
from sgdlimit.problem.keys import readout_divisor
from sgdlimit.problem.model import Model
from sgdlimit.problem.starts.gram_matrices import pivoted_factor
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import DIVERGENCE_LIMIT, Array, Arrays
from sgdlimit.theory.drift.psi import Drift, Terms
from sgdlimit.theory.means.averages.protocol import Bounded
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.symmetry import Reduction

_WIDE = 64  # Students that differ, from which a factor is worth having.
# The most that dropped overlaps may be, over the mean q. Random weights have less from about d = 64
# on.
_MOST_DROPPED = 0.125
_USE_THE_FLOW = "the limit 'gradient_flow' needs no such thing"


class _Rows:
    """A state of a row of coordinates for each student, and then any variables.

    It has what the solver asks of `Entries`. With `own_parts`, each row ends in the student's q.
    """

    band_scales = np.ones(1)

    def __init__(
        self, students: Array, teachers: Array, variables: Arrays, own_parts: bool
    ) -> None:
        self.teachers, self._shape, self._own_parts = teachers, students.shape, own_parts
        self._variables, self.overlap_count = tuple(variables), students.size
        self.start = np.concatenate([students.ravel(), *variables.values()])
        self.limits, self.variable_units = DIVERGENCE_LIMIT, dict.fromkeys(variables, 1.0)

    def kept_variables(self, states: Array) -> Arrays:
        return {name: values.T for name, values in self.split(states.T)[1].items()}

    def split(self, states: Array) -> tuple[Array, Arrays]:
        p, columns = self._shape
        rows = states[..., : p * columns].reshape(*states.shape[:-1], p, columns)
        firsts = range(p * columns, states.shape[-1], p)
        return rows, {
            x: states[..., at : at + p] for x, at in zip(self._variables, firsts, strict=True)
        }

    def squared_length_rates(self, rows: Array, of_rows: Array, of_pairs: Array | float) -> Array:
        shared = self.teachers.shape[1]
        inside = np.einsum("jc,jc->j", rows[0, :, :shared], of_rows[0, :, :shared])
        return np.asarray(2 * (inside + of_rows[0, :, shared:].sum(axis=1)))

    def pack_rates(self, of_rows: Array, of_pairs: Array | float, of_variables: Arrays) -> Array:
        of_rows[0, :, self.teachers.shape[1] :] *= 2  # q is a square, so its rate is twice a row's.
        each = (np.broadcast_to(of_variables.get(x, 0.0), self._shape[0]) for x in self._variables)
        return np.concatenate([of_rows.ravel(), *each])

    def unpack(self, states: Array) -> Arrays:
        rows, variables = self.split(states)
        shared, own = rows[..., : self.teachers.shape[1]], np.arange(self._shape[0])
        Q = shared @ shared.swapaxes(-1, -2)
        if self._own_parts:
            Q[..., own, own] += rows[..., -1]
        return {"Q": Q, "M": shared @ self.teachers.T} | variables

    def totals(self, states: Array) -> Array:
        return states

    def compact(self, states: Array) -> Arrays:
        """Each student is a kind of its own."""
        blocks = self.unpack(states)
        Q = blocks.pop("Q")
        own = Q.diagonal(axis1=-2, axis2=-1).copy()
        return {"Q_between": Q, "Q_own": own, "kind": np.arange(self._shape[0])} | blocks


class _Flow(Drift):
    def __init__(
        self, model: Model, start: Overlaps, ode: str, threads: int, replicate: int
    ) -> None:
        weights, no_pairs = term_weights(model, ode), np.zeros((0, 2), int)
        self._prepare(
            model, start, weights, Reduction.keeping_all(model), no_pairs, threads, replicate
        )
        self._rows = self._first_rows(start)
        self.entries = self._rows  # type: ignore[assignment]
        self.start = self._rows.start
        self._omega = np.array(start.omega)

    def _choose_means(self) -> None:
        super()._choose_means()
        if (
            self.accuracy == "exact"
        ):  # A ψ is so dear that the solver is not asked for its last digits.
            self.accuracy = "bounded"

    @abstractmethod
    def _first_rows(self, start: Overlaps) -> _Rows: ...

    @abstractmethod
    def _times_rows(self, H: Array, rows: Array) -> Array:
        """The rows of HW."""

    def omega(self, state: Array) -> Array:
        p, blocks = self.model.p, self._rows.unpack(state)
        self._omega[:p, :p] = blocks["Q"]
        self._omega[:p, p:] = blocks["M"]
        self._omega[p:, :p] = blocks["M"].T
        return self._omega

    def _uncorrected(self, state: Array, t: float) -> Bounded:
        (rows, variables), (known, schedule) = self._rows.split(state), self.of_time(t)
        omega, known = self.omega(state), known | {x: y[:, None] for x, y in variables.items()}
        means = self.means(omega, omega[None], known)
        learning = (
            self._times_rows(means.learning.value, rows) if self.weights.learning else 0 * rows
        )
        terms = Terms(learning[None], 0.0, means.decay, means.mean_changes)
        return Bounded(
            self.assemble(terms, rows[None], schedule), sum(self._term_bounds(means, schedule))
        )

    @property
    def is_free(self) -> Array:
        return np.ones(len(self.start), bool)

    def decay_rates(self) -> Array:
        return np.full(len(self.start), self.weights.decay * self.model.weight_decay)


class _OnFactor(_Flow):
    def _first_rows(self, start: Overlaps) -> _Rows:
        rows, p = pivoted_factor(start.omega, self.model.p), self.model.p
        return _Rows(
            rows[:p], rows[p:], starts.initial_variables(start, self.model), own_parts=False
        )

    def _times_rows(self, H: Array, rows: Array) -> Array:
        return np.asarray(H @ np.vstack([rows, self._rows.teachers]))


class _MeanField(_Flow):
    """The start's small overlaps between students outside the teachers' span are dropped."""

    def _first_rows(self, start: Overlaps) -> _Rows:
        teachers = pivoted_factor(start.P, self.model.k)
        inside = start.M @ np.linalg.pinv(teachers).T
        q = (start.Q.diagonal() - (inside**2).sum(axis=1)).clip(0)
        dropped = start.Q - inside @ inside.T
        np.fill_diagonal(dropped, 0)
        size = np.sqrt(np.mean(np.square(dropped)))
        if size > _MOST_DROPPED * q.mean() + 1e-6 * start.Q.diagonal().max():
            raise ValueError(
                "the mean field needs the students' parts outside the teachers' span to be nearly "
                f"orthogonal, and here their overlaps are about {size:.2g}; {_USE_THE_FLOW}"
            )
        return _Rows(
            np.column_stack([inside, q]),
            teachers,
            starts.initial_variables(start, self.model),
            own_parts=True,
        )

    def _times_rows(self, H: Array, rows: Array) -> Array:
        inside = H @ np.vstack([rows[:, :-1], self._rows.teachers])
        return np.column_stack([inside, H.diagonal() * rows[:, -1]])


def _has_a_narrow_factor(model: Model, start: Overlaps) -> bool:
    """Whether its rank is low, and symmetry does not leave only a few kinds of student."""
    if model.spectrum is not None or model.equations or len(np.unique(start.M, axis=0)) < _WIDE:
        return False
    return bool(pivoted_factor(start.omega, model.p).shape[1] < model.p)


def _check_closure(model: Model, start: Overlaps) -> None:
    """The students' own parts stay orthogonal only if each feels another with a weight near 1/p."""
    if model.spectrum is not None:
        raise ValueError("the mean field needs isotropic inputs, with no spectrum")
    if model.equations:
        raise ValueError(f"the mean field is not known to hold with equations; {_USE_THE_FLOW}")
    if model.p == 1 or model.loss == "correlation":  # No student feels another.
        return
    if readout_divisor(model, model.p) != model.p:
        raise ValueError(f"the mean field holds only for the readout 'mean'; {_USE_THE_FLOW}")
    if start.a is not None and np.mean(start.a**2) > max(math.sqrt(model.p), 4):
        raise ValueError(f"the mean field needs a second layer of order 1; {_USE_THE_FLOW}")


def drift_for_ode(model: Model, start: Overlaps, ode: str, threads: int = 1) -> Drift:
    """The right-hand side that the solver takes for this ODE."""
    if ode == "mean_field":
        _check_closure(model, start)
        return _MeanField(model, start, ode, threads, replicate=0)
    if ode == "gradient_flow" and _has_a_narrow_factor(model, start):
        return _OnFactor(model, start, ode, threads, replicate=0)
    return Drift(model, start, term_weights(model, ode), threads=threads)
