"""The drift ψ = (g ψ_GF + g² ψ_var) / max(g, g²), and the risk."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sgdlimit import activations
from sgdlimit.model import Array, Model
from sgdlimit.theory.symmetry import Reduction

_WORTH_THREADS = 10**7  # Terms in ψ_var: some milliseconds of work.


def term_weights(model: Model, ode: str) -> tuple[float, float]:
    """The weights of ψ_GF and ψ_var in the named ODE, in the model's own time."""
    g = model.gamma_eff
    learning, variance = min(1, 1 / g), min(g, 1)
    return {
        "full": (learning, variance),
        # The limits as g → 0 and as g → ∞.
        "gradient_flow": (1.0, 0.0),
        "variance": (0.0, 1.0),
        # Wrong on purpose, for controls: a term left out, and the same steps taken with 2γ.
        "no_variance": (learning, 0.0),
        "doubled": (2 * learning, 4 * variance),
        # Ω⁰ for ever: the distance from it is how far a run has moved.
        "frozen": (0.0, 0.0),
    }[ode]


class Drift:
    """ψ as a function of a flat state: the entries of Q and M that the start's symmetry leaves.

    If not `symmetric`, the state is the lower triangle of Q and then M, each row by row.
    """

    def __init__(
        self,
        model: Model,
        Q: Array,
        M: Array,
        P: Array,
        ode: str = "full",
        threads: int = 1,
        symmetric: bool = True,
    ) -> None:
        self._model, self._threads = model, threads
        self._activation = activations.find(model.activation)
        self._learning, self._variance = term_weights(model, ode)
        self._reduction = reduction = Reduction(Q, M, symmetric)
        kept = reduction.students
        size = len(kept)
        row, column = reduction.sources(kept)
        flat = np.unique(row * size + column)
        self._pairs = np.column_stack(np.divmod(flat, size))
        self._rows = np.unique(reduction.rows(kept))
        # Where each of the kept students' overlaps is in the state.
        self._q_at = np.zeros((size, size), int)
        self._q_at.flat[flat] = np.arange(len(flat))
        self._m_at = np.zeros((size, model.k), int)
        self._m_at[self._rows] = len(flat) + np.arange(len(self._rows) * model.k).reshape(
            -1, model.k
        )
        self._kept_at = self._places(kept)
        self._omega = np.block([[Q[np.ix_(kept, kept)], M[kept]], [M[kept].T, P]])
        self.start = np.r_[self._omega[tuple(self._pairs.T)], M[kept][self._rows].ravel()]

    def _places(self, students: Array) -> tuple[Array, Array]:
        reduction = self._reduction
        return self._q_at[reduction.sources(students)], self._m_at[reduction.rows(students)]

    def unpack(self, state: Array) -> tuple[Array, Array]:
        """The whole of Q and M, from states along the last axis."""
        q_at, m_at = self._places(np.arange(self._model.p))
        return state[..., q_at], state[..., m_at]

    def __call__(self, state: Array) -> Array:
        omega, (q_at, m_at) = self._omega, self._kept_at
        size, (j, l) = len(q_at), self._pairs.T
        omega[:size, :size] = state[q_at]
        omega[:size, size:] = state[m_at]
        omega[size:, :size] = omega[:size, size:].T
        pull = self._learning * self._activation.learning_term(omega, self._reduction.weight, size)
        change = pull[j, l] + pull[l, j]
        if self._variance:
            change += self._variance * self._variance_term()
        return np.concatenate([change, pull[self._rows, size:].ravel()])

    def _variance_term(self) -> Array:
        def part(pairs: Array) -> Array:
            weight, noise = self._reduction.pair_weight, self._model.noise
            return self._activation.variance_term(self._omega, weight, noise, pairs)

        if self._threads == 1 or len(self._pairs) * self._omega.size < _WORTH_THREADS:
            return part(self._pairs)
        with ThreadPoolExecutor(self._threads) as pool:
            return np.concatenate(list(pool.map(part, np.array_split(self._pairs, self._threads))))


def risk(model: Model, Q: Array, M: Array, P: Array) -> Array:
    """E[(f - f̂)²], with no ½ and no noise term, over the leading axes of Q and M."""
    return np.asarray(np.maximum(signed_risk(model, Q, M, P), 0))


def signed_risk(model: Model, Q: Array, M: Array, P: Array) -> Array:
    """The risk's formula, which is smooth. Rounding can take it below 0."""
    correlation = activations.find(model.activation).correlation
    q, t = np.diagonal(Q, axis1=-2, axis2=-1), P.diagonal()

    def mean(covariance: Array, first: Array, second: Array) -> Array:
        terms = correlation(covariance, first[..., None], second[..., None, :])
        # One contiguous axis, so that the order of the sum does not depend on the leading axes.
        found: Array = np.ascontiguousarray(terms).reshape(*terms.shape[:-2], -1).mean(axis=-1)
        return found

    value: Array = mean(Q, q, q) - 2 * mean(M, q, t) + mean(P, t, t)
    return value
