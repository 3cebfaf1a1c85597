"""A step along one input, as a Markov chain on a triangular factor of Ω.

The CPU and the GPU share it.

In an orthonormal frame fitted to the weights, the teachers' rows are [T 0] and the students' are
[A B], with T and B lower triangular. An input is (z, r): p+k normal coordinates in the frame, and
the length r of the rest, r² ~ χ²(d-p-k). A step adds push·(z, r) to the students' rows, and
makes B triangular again. That is SGD itself in law, at a cost that does not depend on d. No step
inverts Ω, so it may be singular. docs/mathematics.md derives `_fields` and `_fold`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from sgdlimit.problem import activations
from sgdlimit.problem.algorithm import Algorithm
from sgdlimit.problem.parts import Numbers
from sgdlimit.problem.state import Array
from sgdlimit.problem.step import Units, compose
from sgdlimit.simd.compiler import inline
from sgdlimit.simd.lanes import (
    Pointer,
    Real,
    fma,
    negate,
    splat,
    sqrt,
    where,
)
from sgdlimit.simd.random import Generator, chi_square, normal_pair
from sgdlimit.simd.special import inverse_root

# Floors far below rounding, which keep every rotation defined when Ω is singular or d = p+k.
_LEAST_PIVOT = 1e-100
_LEAST_RADIUS = 1e-60


class Factor(NamedTuple):
    T: Pointer  # k × k, by rows.
    A: Pointer  # p × k, by rows. It follows T in memory.
    B: Pointer  # p × p and lower triangular, by columns.


class Work(NamedTuple):
    """Room for what one step finds."""

    u: Pointer  # Bz, and then the vector that is folded into B.
    shrink: Pointer  # The squared scale of each of B's columns.
    fields: Pointer  # The teachers', and then the students'.
    z: Pointer  # The input's p+k coordinates, the label's noise, and two more normals.
    own_z: Pointer  # The last p of those coordinates, which B acts on.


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
        own = shrink[j] * pivot
        new = weight * vj
        square = fma(new, vj, own * pivot)
        length = sqrt(square)
        inverse = 1 / length
        B[at + j] = length
        own = own * inverse
        new = new * inverse
        cosine = pivot * inverse
        minus_sine = negate(vj) * inverse
        for i in range(j + 1, p):
            b, vi = B[at + i], v[i]
            B[at + i] = fma(own, b, new * vi)
            v[i] = fma(minus_sine, b, cosine * vi)
        weight = weight * shrink[j]


@inline
def record(factor: Factor, Q: Pointer, M: Pointer, p: int, k: int) -> None:
    """Write Q = AAᵀ + BBᵀ and M = ATᵀ, each by rows."""
    T, A, B = factor
    for j in range(p):
        for i in range(j, p):
            entry = splat(0)
            for c in range(k):
                entry = fma(A[j * k + c], A[i * k + c], entry)
            Q[j * p + i] = entry
        for c in range(j + 1):
            at = _column(c, p)
            b = B[at + j]
            for i in range(j, p):
                Q[j * p + i] = fma(b, B[at + i], Q[j * p + i])
        for i in range(j):
            Q[j * p + i] = Q[i * p + j]
        for r in range(k):
            entry = splat(0)
            for c in range(k):
                entry = fma(A[j * k + c], T[r * k + c], entry)
            M[j * k + r] = entry


@inline
def _scale_rows(A: Pointer, work: Work, mix: float, p: int, k: int) -> None:
    """Multiply the students' rows by `mix`, between `_fields` and `_fold`."""
    for j in range(p):
        work.u[j] = work.u[j] * mix
        work.shrink[j] = work.shrink[j] * mix**2
    for i in range(p * k):
        A[i] = A[i] * mix


@inline
def _normalise_rows(A: Pointer, B: Pointer, scales: Pointer, p: int, k: int) -> None:
    for j in range(p):
        square = splat(0)
        for c in range(k):
            square = fma(A[j * k + c], A[j * k + c], square)
        scales[j] = square
    for j in range(p):
        at = _column(j, p)
        for i in range(j, p):
            scales[i] = fma(B[at + i], B[at + i], scales[i])
    for j in range(p):
        scales[j] = inverse_root(scales[j])
        for c in range(k):
            A[j * k + c] = A[j * k + c] * scales[j]
    for j in range(p):
        at = _column(j, p)
        for i in range(j, p):
            B[at + i] = B[at + i] * scales[i]


@functools.cache
def stepper(algorithm: Algorithm, layered: bool) -> Callable[..., Generator]:
    student = activations.find(algorithm.student).evaluate
    teacher = activations.find(algorithm.teacher).evaluate
    find_pushes, _, _, train_layer = compose(algorithm, layered)
    decays, on_sphere = algorithm.decays, algorithm.on_sphere

    @inline
    def step(
        rng: Generator,
        factor: Factor,
        units: Units,
        work: Work,
        scheduled: float,
        p: int,
        k: int,
        table: Array,
        numbers: Numbers,
    ) -> Generator:
        T, A, B = factor
        u, shrink, fields, z, own_z = work
        n = p + k
        rng, radius2 = draw(rng, z, n, numbers.d - n)
        rho2 = _fields(B, own_z, radius2, u, shrink, p)
        for j in range(n):  # The rows of T, and then of A.
            field = u[j - k] if j >= k else splat(0)
            for c in range(k):
                field = fma(T[j * k + c], z[c], field)
            fields[j] = field
        for r in range(k):
            units.teacher_values[r], _ = teacher(fields[r])
        for j in range(p):
            units.values[j], units.slopes[j] = student(fields[k + j])

        residual = find_pushes(units, z[n], numbers.learning_rate * scheduled, p, k, table, numbers)
        train_layer(units, residual, scheduled, p, numbers)

        if decays:
            _scale_rows(A, work, numbers.mix, p, k)
        for j in range(p):
            push = units.pushes[j]
            for c in range(k):
                A[j * k + c] = fma(push, z[c], A[j * k + c])
            u[j] = fma(push, rho2, u[j])
        _fold(B, shrink, u, 1 / rho2, p)
        if on_sphere:
            _normalise_rows(A, B, u, p, k)
        return rng

    return step
