"""SGD as a Markov chain on a triangular factor of Ω, one seed in each lane.

In an orthonormal frame fitted to the weights, the teachers' rows are [T 0] and the students' are
[A B], with T and B lower triangular. An input is (z, r): p+k normal coordinates in the frame, and
the length r of the rest, r² ~ χ²(d-p-k). A step adds a·(z, r) to the students' rows and makes B
triangular again. That is SGD itself in law, at a cost that does not depend on d. No step inverts
Ω, so it may be singular. docs/mathematics.md derives `_fields` and `_fold`.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from sgdlimit import activations
from sgdlimit.kernels.random import (
    Generator,
    chi_square,
    generator_states,
    load,
    normal_pair,
    save,
)
from sgdlimit.model import Array, Model
from sgdlimit.simd.compiler import inline, kernel
from sgdlimit.simd.lanes import (
    WIDTH,
    Pointer,
    Real,
    aligned,
    fabs,
    fma,
    lanes,
    negate,
    splat,
    sqrt,
    where,
)

# Floors far below rounding. They keep every rotation defined when Ω is singular or d = p+k, and
# stop a noiseless run from decaying into subnormal numbers, which are a hundred times slower.
_LEAST_PIVOT = 1e-100
_LEAST_RADIUS = 1e-60
LEAST_RESIDUAL = 1e-80


@inline
def draw(rng: Generator, z: Pointer, n: int, freedom: float) -> tuple[Generator, Real]:
    """One step's randomness: the input in z[:n], the label's noise in z[n], and r²."""
    for i in range(0, n + 2, 2):
        rng, z[i], z[i + 1] = normal_pair(rng)
    return chi_square(rng, z[n + 1], freedom)


@inline
def _column(j: int, p: int) -> int:
    """B is packed by columns: its entry (i, j), i ≥ j, is at ``_column(j, p) + i``."""
    return j * p - (j * (j + 1) >> 1)


@inline
def _fields(B: Pointer, z: Pointer, radius2: Real, u: Pointer, shrink: Pointer, p: int) -> Real:
    """Set u = Bz, and take the direction (z, r) out of B. Returns ρ² = |z|² + r².

    On return B·diag(shrink)·Bᵀ is what BBᵀ - uuᵀ/ρ² was.
    """
    tail = radius2 + _LEAST_RADIUS
    inverse = 1 / tail
    for j in range(p - 1, -1, -1):
        at, zj = _column(j, p), z[j]
        tilt = negate(zj * inverse)
        u[j] = B[at + j] * zj
        for i in range(j + 1, p):
            b, ui = B[at + i], u[i]
            B[at + i] = fma(tilt, ui, b)
            u[i] = fma(b, zj, ui)
        longer = fma(zj, zj, tail)
        inverse = 1 / longer
        shrink[j] = tail * inverse
        tail = longer
    return tail


@inline
def _fold(B: Pointer, shrink: Pointer, v: Pointer, weight: Real, p: int) -> None:
    """Make B the triangular factor of B·diag(shrink)·Bᵀ + weight·vvᵀ, by Givens rotations."""
    for j in range(p):
        at, vj = _column(j, p), v[j]
        pivot = where(B[at + j] < _LEAST_PIVOT, _LEAST_PIVOT, B[at + j])
        own, new = shrink[j] * pivot, weight * vj
        square = fma(new, vj, own * pivot)
        length = sqrt(square)
        inverse = 1 / length
        B[at + j] = length
        own, new = own * inverse, new * inverse
        cosine, minus_sine = pivot * inverse, negate(vj) * inverse
        for i in range(j + 1, p):
            b, vi = B[at + i], v[i]
            B[at + i] = fma(own, b, new * vi)
            v[i] = fma(minus_sine, b, cosine * vi)
        weight = weight * shrink[j]


@inline
def _record(T: Pointer, A: Pointer, B: Pointer, out: Pointer, p: int, k: int) -> None:
    """Write the rows of [Q M]."""
    n = p + k
    for j in range(p):
        for i in range(j, p):
            q = splat(0)
            for c in range(k):
                q = fma(A[j * k + c], A[i * k + c], q)
            out[j * n + i] = q
        for c in range(j + 1):
            at = _column(c, p)
            b = B[at + j]
            for i in range(j, p):
                out[j * n + i] = fma(b, B[at + i], out[j * n + i])
        for i in range(j):
            out[j * n + i] = out[i * n + j]
        for r in range(k):
            m = splat(0)
            for c in range(k):
                m = fma(A[j * k + c], T[r * k + c], m)
            out[j * n + p + r] = m


@functools.cache
def _compiled(activation: str) -> Callable[..., None]:
    evaluate = activations.find(activation).evaluate

    def advance(
        state: Array,
        words: Array,
        work: Array,
        gaps: Array,
        out: Array,
        p: int,
        k: int,
        rate: float,
        noise_sd: float,
        freedom: float,
    ) -> None:
        n = p + k
        u, shrink, slope, field = (
            lanes(work, 0),
            lanes(work, p),
            lanes(work, 2 * p),
            lanes(work, 3 * p),
        )
        z, z_own = lanes(work, 3 * p + n), lanes(work, 3 * p + n + k)
        for group in range(len(state)):
            own = state[group]
            T, A, B = lanes(own, 0), lanes(own, k * k), lanes(own, n * k)
            rng = load(lanes(words[group], 0))
            for record in range(len(gaps)):
                for _ in range(gaps[record]):
                    rng, radius2 = draw(rng, z, n, freedom)
                    rho2 = _fields(B, z_own, radius2, u, shrink, p)
                    for j in range(n):  # A follows T in memory, so these are all n rows.
                        x = u[j - k] if j >= k else splat(0)
                        for c in range(k):
                            x = fma(T[j * k + c], z[c], x)
                        field[j] = x
                    label, output = splat(0), splat(0)
                    for r in range(k):
                        label = label + evaluate(field[r])[0]
                    for j in range(p):
                        value, slope[j] = evaluate(field[k + j])
                        output = output + value
                    residual = fma(z[n], noise_sd, label * (1 / k) - output * (1 / p))
                    push = where(fabs(residual) < LEAST_RESIDUAL, 0, residual * rate)
                    for j in range(p):
                        a = push * slope[j]
                        for c in range(k):
                            A[j * k + c] = fma(a, z[c], A[j * k + c])
                        u[j] = fma(a, rho2, u[j])
                    _fold(B, shrink, u, 1 / rho2, p)
                _record(T, A, B, lanes(out[group, record], 0), p, k)
            save(lanes(words[group], 0), rng)

    return kernel(advance, activation)


def _in_lanes(rows: Array) -> Array:
    """Deal one row for each seed into groups of lanes; copies of the last fill the last group."""
    groups = -(-len(rows) // WIDTH)
    dealt = aligned(groups, rows.shape[1], dtype=rows.dtype)
    padded = rows[np.minimum(np.arange(groups * WIDTH), len(rows) - 1)]
    dealt[:] = padded.reshape(groups, WIDTH, -1).swapaxes(1, 2)
    return dealt


class OverlapChain:
    """Runs of the chain, one for each stream, from the factors of their Ω⁰ (teachers first)."""

    def __init__(self, model: Model, d: int, factors: Array, streams: Sequence[str]) -> None:
        self._model, self._d, self._runs = model, d, len(streams)
        p, k = model.p, model.k
        column, row = np.triu_indices(p)
        packed = np.hstack(
            [factors[:, :, :k].reshape(len(factors), -1), factors[:, k + row, k + column]]
        )
        self.state = _in_lanes(np.broadcast_to(packed, (len(streams), packed.shape[1])))
        self.words = _in_lanes(generator_states(streams))

    def advance(self, gaps: Array) -> Array:
        """Take each gap's steps in turn. Returns [Q M] after each, over (run, gap, p, p+k)."""
        model, d = self._model, self._d
        p, k = model.p, model.k
        out = aligned(len(self.state), len(gaps), p * (p + k))
        work = aligned(3 * p + 2 * (p + k) + 3)
        constants = model.gamma_eff / d, math.sqrt(model.noise), float(d - p - k)
        _compiled(model.activation)(self.state, self.words, work, gaps, out, p, k, *constants)
        return np.moveaxis(out, 3, 1).reshape(-1, len(gaps), p, p + k)[: self._runs]
