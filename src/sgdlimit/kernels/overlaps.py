"""SGD as a Markov chain on a triangular factor of Ω, one seed in each lane.

In an orthonormal frame fitted to the weights, the teachers' rows are [T 0] and the students' are
[A B], with T and B lower triangular. An input is (z, r): p+k normal coordinates in the frame, and
the length r of the rest, r² ~ χ²(d-p-k). A step adds a·(z, r) to the students' rows and makes B
triangular again. That is SGD itself in law, at a cost that does not depend on d. No step inverts
Ω, so it may be singular. docs/mathematics.md derives `_fields` and `_fold`.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from sgdlimit import activations
from sgdlimit.activations import AnyActivation
from sgdlimit.kernels.engine import CpuEngine
from sgdlimit.kernels.random import (
    Generator,
    chi_square,
    generator_states,
    load,
    normal_pair,
    save,
)
from sgdlimit.kernels.rates import LEAST_RESIDUAL, Rates, rates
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

# Floors far below rounding, which keep every rotation defined when Ω is singular or d = p+k.
_LEAST_PIVOT = 1e-100
_LEAST_RADIUS = 1e-60

_Pointers = tuple[Pointer, ...]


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
def record(weights: _Pointers, out: Pointer, p: int, k: int, layered: bool) -> None:
    """Write the rows of [Q M], or if `layered` of [Q M a]."""
    T, A, B, layer = weights
    n = p + k + layered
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
        if layered:
            out[j * n + p + k] = layer[j]


@functools.cache
def stepper(
    student: AnyActivation, teacher: AnyActivation, layered: bool
) -> Callable[..., Generator]:
    """One step. Unless `layered`, the second layer and weight decay are compiled out."""
    evaluate, target = activations.find(student).evaluate, activations.find(teacher).evaluate

    def step(
        rng: Generator,
        weights: _Pointers,
        work: _Pointers,
        p: int,
        k: int,
        labels: Array,
        rate: Rates,
        freedom: float,
    ) -> Generator:
        T, A, B, layer = weights
        u, shrink, slope, field, z, z_own = work
        n = p + k
        rng, radius2 = draw(rng, z, n, freedom)
        rho2 = _fields(B, z_own, radius2, u, shrink, p)
        for j in range(n):  # A follows T in memory, so these are all n rows.
            x = u[j - k] if j >= k else splat(0)
            for c in range(k):
                x = fma(T[j * k + c], z[c], x)
            field[j] = x
        label, output = splat(0), splat(0)
        for r in range(k):
            value = target(field[r])[0]
            label = label + (value * labels[r] if layered else value)
        for j in range(p):
            value, slope[j] = evaluate(field[k + j])
            output = output + (value * layer[j] if layered else value)
            if layered:
                field[k + j] = value
        residual = fma(z[n], rate.noise_sd, label * (1 / k) - output * (1 / p))
        residual = where(fabs(residual) < LEAST_RESIDUAL, 0, residual)
        if layered:
            for j in range(p):
                slope[j] = slope[j] * layer[j]
                layer[j] = fma(residual * rate.second, field[k + j], layer[j] * rate.second_kept)
                u[j], shrink[j] = u[j] * rate.first_kept, shrink[j] * rate.first_kept**2
            for i in range(p * k):
                A[i] = A[i] * rate.first_kept
        push = residual * rate.first
        for j in range(p):
            a = push * slope[j]
            for c in range(k):
                A[j * k + c] = fma(a, z[c], A[j * k + c])
            u[j] = fma(a, rho2, u[j])
        _fold(B, shrink, u, 1 / rho2, p)
        return rng

    # Numba keys its cache on a pickle of the kernel's closure. A module's own function is pickled
    # by name, and so in the same way in every process.
    step.__qualname__ = f"_step_{student}_{teacher}_{layered}"
    globals()[step.__qualname__] = step
    return inline(step)


@functools.cache
def _compiled(student: AnyActivation, teacher: AnyActivation, layered: bool) -> Callable[..., None]:
    step = stepper(student, teacher, layered)

    def advance(
        state: Array,
        words: Array,
        scratch: Array,
        gaps: Array,
        out: Array,
        p: int,
        labels: Array,
        rate: Rates,
        freedom: float,
    ) -> None:
        k = len(labels)
        n = p + k
        u, shrink, slope = lanes(scratch, 0), lanes(scratch, p), lanes(scratch, 2 * p)
        field, z = lanes(scratch, 3 * p), lanes(scratch, 3 * p + n)
        work = u, shrink, slope, field, z, lanes(scratch, 3 * p + n + k)
        for group in range(len(state)):
            own = state[group]
            weights = lanes(own, 0), lanes(own, k * k), lanes(own, n * k), lanes(own, len(own) - p)
            rng = load(lanes(words[group], 0))
            for index in range(len(gaps)):
                for _ in range(gaps[index]):
                    rng = step(rng, weights, work, p, k, labels, rate, freedom)
                if index < out.shape[1]:
                    record(weights, lanes(out[group, index], 0), p, k, layered)
            save(lanes(words[group], 0), rng)

    return kernel(advance, student, teacher, layered)


def packed(model: Model, factors: Array, a: Array | None, runs: int) -> Array:
    """For each run: T, A, B by columns, and any second layer."""
    k, (column, row) = model.k, np.triu_indices(model.p)
    parts = [factors[:, :, :k].reshape(len(factors), -1), factors[:, k + row, k + column]]
    rows = np.hstack(parts + ([] if a is None else [np.tile(a, (len(factors), 1))]))
    return np.broadcast_to(rows, (runs, rows.shape[1]))


def _in_lanes(rows: Array) -> Array:
    """Deal one row for each seed into groups of lanes; copies of the last fill the last group."""
    groups = -(-len(rows) // WIDTH)
    dealt = aligned(groups, rows.shape[1], dtype=rows.dtype)
    padded = rows[np.minimum(np.arange(groups * WIDTH), len(rows) - 1)]
    dealt[:] = padded.reshape(groups, WIDTH, -1).swapaxes(1, 2)
    return dealt


class OverlapChain(CpuEngine):
    def __init__(
        self, model: Model, d: int, factors: Array, a: Array | None, streams: Sequence[str]
    ) -> None:
        self._model, self._d, self._runs, self._layered = model, d, len(streams), a is not None
        self.state = _in_lanes(packed(model, factors, a, len(streams)))
        self.words = _in_lanes(generator_states(streams))

    def _run(self, gaps: Array, records: int) -> Array:
        model, d = self._model, self._d
        p, n = model.p, model.p + model.k
        out = aligned(len(self.state), records, p * (n + self._layered))
        advance, work = (
            _compiled(model.activation, model.teacher, self._layered),
            aligned(3 * p + 2 * n + 3),
        )
        advance(
            self.state,
            self.words,
            work,
            gaps,
            out,
            p,
            model.teacher_layer,
            rates(model, d),
            float(d - n),
        )
        return np.moveaxis(out, 3, 1).reshape(len(out) * WIDTH, records, p, n + self._layered)[
            : self._runs
        ]
