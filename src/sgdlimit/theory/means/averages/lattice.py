"""E[σ′(λ_j) σ′(λ_l) gap²] for smooth activations, where the gap is Σ_a weight_a σ_a(λ_a).

The plane of λ_j and λ_l is covered by a square lattice. Given a point of it, gap² couples only two
more fields at a time, so its mean is a sum of Mehler's series.
"""

import functools
from typing import NamedTuple

import numpy as np

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import WIDTH, aligned_zeros
from sgdlimit.kernels.primitives import Buffer, Index, Value, Variable, fma, loop, splat
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.activations.evaluation import in_kernel, on_array
from sgdlimit.problem.state import Array
from sgdlimit.theory.means.averages import gauss, series
from sgdlimit.theory.means.averages.series import Factor

_TAIL = 3e-6  # The share of a function's mean square that its series may leave out.
_RADIUS = 5.6
_SPACING = 2.2  # The lattice's spacing is this over the square root of the terms that σ′ needs.
_PARALLEL = 1e-12
# In arithmetic operations. More would take some ten times as long as sampling.
_MOST_WORK = 2e9
_WORK_OF_SIGMA = 25
_WORK_OF_OWN_SIGMA = 200


class Size(NamedTuple):
    terms: int  # The terms in each series, which are a multiple of 4.
    spacing: float
    mirrored: bool  # Whether half of the plane will do, as it does for odd activations.


class Means(NamedTuple):
    """Means over the lattice, for each pair. The last two are known exactly, and so show its
    error."""

    of_both: Array
    of_square_gap: Array
    of_slopes: Array


def _terms_needed(factor: Factor, variances: Array) -> float:
    found = series.expand(factor, variances)
    squares = found.coefficients**2
    tails = np.cumsum(squares[:, ::-1], axis=1)[:, ::-1] + found.tail[:, None] ** 2
    enough = (tails <= _TAIL * tails[:, :1]).all(axis=0)
    return max(8, 4 * np.ceil(enough.argmax() / 4)) if enough.any() else np.inf


@functools.cache
def _is_odd(activation: AnyActivation) -> bool:
    x = np.geomspace(1e-3, 1e3, 2000)
    right, left = on_array(activation, np.array([x, -x]))
    return bool(np.allclose(right, -left, rtol=1e-13, atol=0))


def affordable_size(
    student: AnyActivation, teacher: AnyActivation, omega: Array, k: int, pairs: int
) -> Size | None:
    """One that is fine enough here, or None if that would cost too much."""
    n = len(omega)
    students, teachers = np.split(omega.diagonal(), [n - k])
    terms = max(_terms_needed(Factor(student), students), _terms_needed(Factor(teacher), teachers))
    of_slope = max(terms, _terms_needed(Factor(student, "slope"), students))
    mirrored = _is_odd(student) and _is_odd(teacher)
    points = np.pi * (_RADIUS / _SPACING) ** 2 * of_slope / (2 if mirrored else 1)
    compiled = isinstance(student, str) and isinstance(teacher, str)
    of_sigma = _WORK_OF_SIGMA if compiled else _WORK_OF_OWN_SIGMA
    if pairs * points * n * terms * (of_sigma + terms + n) > _MOST_WORK:
        return None
    return Size(int(terms), _SPACING / np.sqrt(of_slope), mirrored)


@functools.lru_cache(maxsize=64)
def _points(size: Size, is_replicate: bool, on_a_line: bool) -> tuple[Array, Array]:
    """Both coordinates, in lanes, and the weights."""
    radius = _RADIUS + is_replicate / 2
    half = np.ceil(radius / size.spacing)
    line = (np.arange(-half, half + 1) + is_replicate / 2) * size.spacing
    square = np.reshape(np.meshgrid(line, 0 if on_a_line else line), (2, -1))
    inside = square[:, (np.hypot(*square) < radius) & (square[0] >= 0 if size.mirrored else True)]
    count = inside.shape[1]
    z = aligned_zeros(2, -(-count // WIDTH))
    z.reshape(2, -1)[:, :count] = inside
    weights = np.zeros(z[0].size)
    weights[:count] = gauss.density(inside).prod(axis=0)
    if size.mirrored:
        weights[:count] *= np.where(inside[0] > 0, 2, 1)
    return z, weights / weights.sum()


@functools.cache
def _hermite_transform(terms: int) -> tuple[Array, Array]:
    """Gauss and Hermite's nodes, and the matrix that takes values there to coefficients."""
    beside = np.diag(np.sqrt(np.arange(1, terms)), 1)
    nodes, vectors = np.linalg.eigh(beside + beside.T)
    return nodes, np.ascontiguousarray(vectors * vectors[0])


def _coefficients(transform: Buffer, values: Buffer, out: Buffer, unit: Index) -> None:
    """Four at a time, so that no sum has to wait for its last term."""
    for m in loop(0, transform.length, 4):
        sums = [Variable("coefficient", splat(0)) for _ in range(4)]
        for i in loop(transform.length):
            for offset, total in enumerate(sums):
                total.value = fma(transform[m + offset, i], values[i], total.value)
        for offset, total in enumerate(sums):
            out[m + offset, unit] = total.value


def _quadratic_forms(forms: Buffer, coefficients: Buffer) -> Value:
    """Their sum over the terms, two at a time. Each is given by its lower triangle."""
    total = Variable("total", splat(0))
    for m in loop(0, forms.length, 2):
        even, odd = coefficients[m], coefficients[m + 1]
        for a in loop(forms.shape[1]):
            of_even, of_odd = Variable("even", splat(0)), Variable("odd", splat(0))
            for b in loop(a + 1):
                of_even.value = fma(forms[m, a, b], even[b], of_even.value)
                of_odd.value = fma(forms[m + 1, a, b], odd[b], of_odd.value)
            total.value += fma(of_even.value, even[a], of_odd.value * odd[a])
    return splat(total.value)


@Kernel
def _square_gaps(
    student: AnyActivation,
    teacher: AnyActivation,
    z: Buffer,
    parts: Buffer,
    forms: Buffer,
    nodes: Buffer,
    transform: Buffer,
    p: Value,
    work: Buffer,
    out: Buffer,
) -> None:
    """The mean of gap² at each point of one pair's lattice, with a point in each lane."""
    coefficients, values = work.in_lanes(), work.in_lanes()[nodes.length]
    for group in loop(out.length):
        first, second = z.in_lanes()[0, group], z.in_lanes()[1, group]
        for activation, units in (student, (0, p)), (teacher, (p, parts.shape[1])):
            for a in loop(*units):
                centre = first * parts[0, a] + second * parts[1, a]
                for i in loop(nodes.length):
                    values[i] = in_kernel(activation, centre + parts[2, a] * nodes[i])
                _coefficients(transform, values, coefficients, a)
        out.in_lanes()[group] = _quadratic_forms(forms, coefficients)


def _given_the_pair(omega: Array, j: int, l: int) -> tuple[Array, Array]:
    """Each field's parts along the plane's axes and outside it, and the correlations there."""
    rest, parts = omega, []
    for unit in j, l:
        has_own_axis = rest[unit, unit] > _PARALLEL * omega[unit, unit] > 0
        parts.append(rest[unit] / np.sqrt(rest[unit, unit]) if has_own_axis else 0 * rest[unit])
        rest = rest - np.outer(parts[-1], parts[-1])
    outside = np.sqrt(rest.diagonal().clip(0))
    correlations = rest / np.outer(outside, outside).clip(1e-150)
    return np.array([*parts, outside]), correlations.clip(-1, 1)


def means(
    student: AnyActivation,
    teacher: AnyActivation,
    omega: Array,
    k: int,
    pair_weight: Array,
    pairs: Array,
    size: Size,
    is_replicate: bool,
) -> Means:
    """A replicate is shifted by half a cell, which turns the lattice's error around. It also has
    more terms and reaches further, so it shares none of the errors."""
    if is_replicate:
        size = size._replace(terms=size.terms + 4)
    n = len(omega)
    nodes, transform = _hermite_transform(size.terms)
    work = aligned_zeros(size.terms + 1, max(n, size.terms))
    forms = np.empty((size.terms, n, n))
    found = []
    for j, l in pairs:
        z, weights = _points(size, is_replicate, on_a_line=j == l)
        squares = aligned_zeros(z.shape[1])
        parts, correlations = _given_the_pair(omega, j, l)
        forms[0] = pair_weight * (2 - np.eye(n))
        forms[1:] = correlations
        np.cumprod(forms, axis=0, out=forms)
        _square_gaps(student, teacher, z, parts, forms, nodes, transform, n - k, work, squares)
        slopes = on_array(student, parts[:2, [j, l]].T @ z.reshape(2, -1), order=1)
        products = slopes.prod(axis=0)
        gaps = squares.ravel()
        found.append([weights @ (products * gaps), weights @ gaps, weights @ products])
    return Means(*np.transpose(found))
