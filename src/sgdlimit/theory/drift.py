"""The drift ψ = (g ψ_GF + g² ψ_var) / max(g, g²), and the risk."""

import numpy as np

from sgdlimit.model import Array, Arrays, Model
from sgdlimit.starts import Overlaps, second_layer
from sgdlimit.theory.averages import Averages, correlation
from sgdlimit.theory.symmetry import Reduction


def term_weights(model: Model, ode: str) -> tuple[float, float, float]:
    """The weights in the named ODE, in the model's own time, of ψ_GF, of ψ_var, and of the terms
    that do not scale with γ: the second layer's, and weight decay."""
    g = model.gamma_eff
    learning, variance, rest = min(1, 1 / g), min(g, 1), 1 / max(g, g * g)
    return {
        "full": (learning, variance, rest),
        # The limits as g → 0 and as g → ∞.
        "gradient_flow": (1.0, 0.0, rest),
        "variance": (0.0, 1.0, rest),
        # Wrong on purpose, for controls: a term left out, and the same steps taken with 2γ.
        "no_variance": (learning, 0.0, rest),
        "doubled": (2 * learning, 4 * variance, rest),
        # Ω⁰ for ever: the distance from it is how far a run has moved.
        "frozen": (0.0, 0.0, 0.0),
    }[ode]


class Drift:
    """ψ as a function of a flat state: the entries that the start's symmetry leaves distinct.

    If not `symmetric`, the state is the lower triangle of Q and then M, each row by row. The second
    layer a follows, where there is one. `rule` numbers the quadrature, where that is needed.
    """

    def __init__(
        self,
        model: Model,
        start: Overlaps,
        ode: str = "full",
        *,
        threads: int = 1,
        symmetric: bool = True,
        rule: int = 0,
    ) -> None:
        self._model, self._averages = model, Averages(model, rule, threads)
        self.exact = self._averages.exact
        self._learning, self._variance, self._rest = term_weights(model, ode)
        Q, M, a = start.Q, start.M, second_layer(start, model)
        self._reduction = reduction = Reduction(Q, M, symmetric and self.exact and a is None)
        kept = reduction.students
        size = len(kept)
        row, column = reduction.sources(kept)
        distinct = np.zeros((size, size), bool)
        distinct[row, column] = True
        flat = np.flatnonzero(distinct)
        self._pairs = np.column_stack(np.divmod(flat, size))
        self._rows = np.unique(reduction.rows(kept))
        self.overlaps = len(flat) + len(self._rows) * model.k  # How many entries come before a.
        # Where each of the kept students' overlaps is in the state.
        self._q_at, self._m_at = np.zeros((size, size), int), np.zeros((size, model.k), int)
        self._q_at.flat[flat] = np.arange(len(flat))
        self._m_at[self._rows] = np.arange(len(flat), self.overlaps).reshape(-1, model.k)
        self._kept_at = self._q_at[row, column], self._m_at[reduction.rows(kept)]
        self._omega = np.block([[Q[np.ix_(kept, kept)], M[kept]], [M[kept].T, start.P]])
        parts = self._omega[*self._pairs.T], M[kept][self._rows], () if a is None else a
        self.start = np.concatenate(parts, axis=None)

    def unpack(self, state: Array) -> Arrays:
        """The whole of Q, M and any a, from states along the last axis."""
        reduction, everyone = self._reduction, np.arange(self._model.p)
        q_at, m_at = self._q_at[reduction.sources(everyone)], self._m_at[reduction.rows(everyone)]
        a = state[..., self.overlaps :]
        return {"Q": state[..., q_at], "M": state[..., m_at]} | ({"a": a} if a.size else {})

    def __call__(self, state: Array) -> Array:
        model, omega, (q_at, m_at) = self._model, self._omega, self._kept_at
        size, (j, l), a = len(q_at), self._pairs.T, state[self.overlaps :]
        omega[:size, :size] = state[q_at]
        omega[:size, size:] = state[m_at]
        omega[size:, :size] = omega[:size, size:].T
        weight, pair_weight = self._reduction.weight, self._reduction.pair_weight
        if a.size:
            weight = weight * np.r_[a, model.teacher_layer]
            pair_weight = np.outer(weight, weight)
        pull, variance = self._averages.terms(omega, weight, pair_weight, self._pairs)
        if a.size:
            pull, variance = a[:, None] * pull, a[j] * a[l] * variance
        pull = self._learning * pull - self._rest * model.weight_decay * omega[:size]
        of_Q = pull[j, l] + pull[l, j] + self._variance * variance
        of_a = self._rest * self._second_layer(a, weight) if model.gamma_second else 0 * a
        return np.concatenate([of_Q, pull[self._rows, size:].ravel(), of_a])

    def _second_layer(self, a: Array, weight: Array) -> Array:
        model, p = self._model, self._model.p
        rows, (q, t) = self._omega[:p], np.split(self._omega.diagonal(), [p])
        pull = correlation(model.activation, model.activation, rows[:, :p], q, q) @ weight[:p]
        pull += correlation(model.activation, model.teacher, rows[:, p:], q, t) @ weight[p:]
        return np.asarray(model.gamma_second / p * pull - model.weight_decay * a)


def risk(model: Model, P: Array, state: Arrays) -> Array:
    """E[(f - f̂)²], with no ½ and no noise term, over the leading axes of Q, M and any a."""
    return np.asarray(np.maximum(signed_risk(model, P, state), 0))


def signed_risk(model: Model, P: Array, state: Arrays) -> Array:
    """The risk's formula, which is smooth. Rounding can take it below 0."""
    student = model.activation, np.diagonal(state["Q"], axis1=-2, axis2=-1), state.get("a")
    teacher = model.teacher, P.diagonal(), model.teacher_layer
    means = []
    for covariance, (f, first, a), (g, second, b) in (
        (state["Q"], student, student),
        (state["M"], student, teacher),
        (P, teacher, teacher),
    ):
        terms = correlation(f, g, covariance, first, second)
        if a is not None and b is not None:
            terms = terms * a[..., None] * b[..., None, :]
        # One contiguous axis, so that the order of the sum does not depend on the leading axes.
        means.append(np.ascontiguousarray(terms).reshape(*terms.shape[:-2], -1).mean(axis=-1))
    return np.asarray(means[0] - 2 * means[1] + means[2])
