"""The mean of σ′(λ_j) σ′(λ_l) gap² for smooth activations, where gap = Σ_a weight_a σ_a(λ_a).

The fields λ of the p students and then the k teachers are normal with the covariance Ω. The plane
of λ_j and λ_l is covered by a square lattice, whose sum converges very fast for a smooth integrand.
Given a point of it, each term σ_a σ_b of gap² has only two more fields. So its mean is Mehler's
series Σ_m c_am c_bm ρ_ab^m, in the Hermite coefficients c and the correlations ρ of the fields'
parts outside the plane.

`general.py` uses this for the ODE's variance term, since it is both faster and far more accurate
than sampling. docs/performance.md has the figures. The error is estimated from the gap to a second,
*perturbed* result, whose lattice is shifted and whose series are longer.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import WIDTH, aligned_zeros
from sgdlimit.kernels.primitives import Buffer, Index, Value, Variable, fma, loop, splat
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.activations.evaluation import in_kernel, on_array
from sgdlimit.problem.state import Array
from sgdlimit.theory.means.averages import series
from sgdlimit.theory.means.averages.series import FieldFunction

_TAIL_TOLERANCE = 3e-6  # The share of a function's mean square that its series may leave out.
# A perturbed series has four more terms for every so many. The gap between the two series shows the
# error only if the longer one has lost much of it, and a slow series needs more terms for that.
_TERMS_PER_EXTRA_FOUR = 24
_RADIUS = 5.6  # Of the disc that the lattice covers, in standard deviations.
_SPACING = 2.2  # The lattice's spacing is this over the square root of the terms that σ′ needs.
_PARALLEL_TOLERANCE = 1e-12  # The share of λ_l's variance across λ_j that still counts as none.
_MAX_OPERATIONS = 2e9  # More would take some ten times as long as sampling.
# The operations in one value of σ, if it is a name or a formula, and if it is a user's function.
_FORMULA_OPERATIONS, _FUNCTION_OPERATIONS = 25, 200


class Size(NamedTuple):
    """How fine a lattice and its series are."""

    terms: int  # In each series. It is a multiple of 4, as `_write_coefficients` needs.
    spacing: float
    is_mirrored: bool  # Half of the plane is enough if the activations are odd.


class LatticeMeans(NamedTuple):
    """Means over the lattice, with an entry for each pair (j, l)."""

    product: Array  # Of σ′_j σ′_l gap².
    square_gap: Array  # Of gap².
    slopes: Array  # Of σ′_j σ′_l.


def _terms_needed(function: FieldFunction, variances: Array) -> float:
    """Return the terms that the function's series needs at all these variances, or infinity."""
    expansion = series.expand(function, variances)
    squares = expansion.coefficients**2
    tails = np.cumsum(squares[:, ::-1], axis=1)[:, ::-1] + expansion.tail[:, None] ** 2
    is_enough = (tails <= _TAIL_TOLERANCE * tails[:, :1]).all(axis=0)
    return max(8, 4 * np.ceil(is_enough.argmax() / 4)) if is_enough.any() else np.inf


@functools.cache
def _is_odd(activation: AnyActivation) -> bool:
    x = np.geomspace(1e-3, 1e3, 2000)
    right, left = on_array(activation, np.array([x, -x]))
    return bool(np.allclose(right, -left, rtol=1e-13, atol=0))


def affordable_size(
    student: AnyActivation, teacher: AnyActivation, omega: Array, k: int, pair_count: int
) -> Size | None:
    """Return a size that is fine enough at this Ω, or None if that would cost too much."""
    n = len(omega)
    students, teachers = np.split(omega.diagonal(), [n - k])
    terms = max(
        _terms_needed(FieldFunction(student), students),
        _terms_needed(FieldFunction(teacher), teachers),
    )
    slope_terms = max(terms, _terms_needed(FieldFunction(student, "slope"), students))
    is_mirrored = _is_odd(student) and _is_odd(teacher)
    point_count = np.pi * (_RADIUS / _SPACING) ** 2 * slope_terms / (2 if is_mirrored else 1)
    are_formulas = isinstance(student, str) and isinstance(teacher, str)
    sigma_operations = _FORMULA_OPERATIONS if are_formulas else _FUNCTION_OPERATIONS
    if pair_count * point_count * n * terms * (sigma_operations + terms + n) > _MAX_OPERATIONS:
        return None
    return Size(int(terms), _SPACING / np.sqrt(slope_terms), is_mirrored)


@functools.lru_cache(maxsize=64)
def _points(size: Size, is_perturbed: bool, on_a_line: bool) -> tuple[Array, Array]:
    """Return the lattice's points over (coordinate, group, lane), and their weights along one axis.

    A *group* has a point in each lane of a kernel's vector, and the points that fill up the last
    have the weight 0. If j = l, the plane is only a line.
    """
    offset = 0.5 if is_perturbed else 0.0
    radius = _RADIUS + offset
    half = np.ceil(radius / size.spacing)
    line = (np.arange(-half, half + 1) + offset) * size.spacing
    square = np.reshape(np.meshgrid(line, 0 if on_a_line else line), (2, -1))
    is_kept = (np.hypot(*square) < radius) & (square[0] >= 0 if size.is_mirrored else True)
    inside = square[:, is_kept]
    count = inside.shape[1]
    z = aligned_zeros(2, math.ceil(count / WIDTH))
    z.reshape(2, -1)[:, :count] = inside
    weights = np.zeros(z[0].size)
    weights[:count] = series.normal_density(inside).prod(axis=0)
    if size.is_mirrored:
        weights[:count] *= np.where(inside[0] > 0, 2, 1)
    return z, weights / weights.sum()


@functools.cache
def _hermite_transform(terms: int) -> tuple[Array, Array]:
    """Return Gauss and Hermite's nodes, and the matrix that takes values there to coefficients.

    Both come from the eigenvectors of the polynomials' recurrence (Golub and Welsch's method).
    """
    upper = np.diag(np.sqrt(np.arange(1, terms)), 1)
    nodes, eigenvectors = np.linalg.eigh(upper + upper.T)
    return nodes, np.ascontiguousarray(eigenvectors * eigenvectors[0])


def _write_coefficients(transform: Buffer, values: Buffer, out: Buffer, unit: Index) -> None:
    """Write transform·values to this unit's column of `out`. Four sums go side by side, so that
    none has to wait for its last term."""
    for m in loop(0, transform.length, 4):
        sums = [Variable("coefficient", splat(0)) for _ in range(4)]
        for i in loop(transform.length):
            for offset, total in enumerate(sums):
                total.value = fma(transform[m + offset, i], values[i], total.value)
        for offset, total in enumerate(sums):
            out[m + offset, unit] = total.value


def _sum_quadratic_forms(forms: Buffer, coefficients: Buffer) -> Value:
    """Return the sum of forms[m, a, b]·c_am·c_bm over m, a and b ≤ a, with two m side by side."""
    total = Variable("total", splat(0))
    for m in loop(0, forms.length, 2):
        even, odd = coefficients[m], coefficients[m + 1]
        for a in loop(forms.shape[1]):
            even_row, odd_row = Variable("even", splat(0)), Variable("odd", splat(0))
            for b in loop(a + 1):
                even_row.value = fma(forms[m, a, b], even[b], even_row.value)
                odd_row.value = fma(forms[m + 1, a, b], odd[b], odd_row.value)
            total.value += fma(even_row.value, even[a], odd_row.value * odd[a])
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
    """Write the mean of gap² given each point z of one pair's lattice, with a point in each lane.

    `parts` are the pair's from `_split_by_planes`. `forms` has pair_weight_ab·ρ_ab^m over
    (m, a, b), doubled off the diagonal.
    """
    coefficients = work.in_lanes()  # Over (m, unit). The row after those is for one unit's values.
    values = coefficients[nodes.length]
    for group in loop(out.length):
        first, second = z.in_lanes()[0, group], z.in_lanes()[1, group]
        for activation, units in (student, (0, p)), (teacher, (p, parts.shape[1])):
            for a in loop(*units):
                centre = first * parts[0, a] + second * parts[1, a]
                for i in loop(nodes.length):
                    values[i] = in_kernel(activation, centre + parts[2, a] * nodes[i])
                _write_coefficients(transform, values, coefficients, a)
        out.in_lanes()[group] = _sum_quadratic_forms(forms, coefficients)


def _split_by_planes(omega: Array, pairs: Array) -> tuple[Array, Array]:
    """Return three rows for each pair (j, l), with each field's parts along the two axes of the
    plane of λ_j and λ_l and the length of its part outside it. Also return the correlations of
    those outside parts, over (pair, a, b)."""
    each_pair = np.arange(len(pairs))
    rest = np.broadcast_to(omega, (len(pairs), *omega.shape))
    parts = []
    for units in pairs.T:
        variances = rest[each_pair, units, units]
        negligible = _PARALLEL_TOLERANCE * omega[units, units]
        has_axis = (variances > negligible) & (negligible > 0)
        along = rest[each_pair, units] / np.sqrt(np.where(has_axis, variances, np.inf))[:, None]
        rest = rest - along[:, :, None] * along[:, None, :]
        parts.append(along)
    outside = np.sqrt(rest.diagonal(axis1=1, axis2=2).clip(0))
    lengths = (outside[:, :, None] * outside[:, None, :]).clip(1e-150)  # So that 0/0 gives 0.
    return np.stack([*parts, outside], axis=1), (rest / lengths).clip(-1, 1)


def means(
    student: AnyActivation,
    teacher: AnyActivation,
    omega: Array,
    k: int,
    pair_weight: Array,
    pairs: Array,
    size: Size,
    is_perturbed: bool,
) -> LatticeMeans:
    """Return the means for each row (j, l) of `pairs`, where gap² = Σ_ab pair_weight_ab σ_a σ_b.

    A perturbed lattice is shifted by half a cell, which changes the sign of the lattice's error. It
    also has more terms and reaches further, so the errors of cutting off the series and the
    plane differ as well.
    """
    if is_perturbed:
        size = size._replace(terms=size.terms + 4 * math.ceil(size.terms / _TERMS_PER_EXTRA_FOUR))
    n = len(omega)
    nodes, transform = _hermite_transform(size.terms)
    work = aligned_zeros(size.terms + 1, max(n, size.terms))
    forms = np.empty((size.terms, n, n))
    lower_weight = pair_weight * (2 - np.eye(n))  # Only the lower triangle is summed.
    rows = []
    for (j, l), parts, correlations in zip(pairs, *_split_by_planes(omega, pairs), strict=True):
        z, weights = _points(size, is_perturbed, on_a_line=j == l)
        out = aligned_zeros(z.shape[1])
        forms[0] = lower_weight
        forms[1:] = correlations
        np.cumprod(forms, axis=0, out=forms)
        _square_gaps(student, teacher, z, parts, forms, nodes, transform, n - k, work, out)
        slopes = on_array(student, parts[:2, [j, l]].T @ z.reshape(2, -1), order=1).prod(axis=0)
        square_gaps = out.ravel()
        rows.append([weights @ (slopes * square_gaps), weights @ square_gaps, weights @ slopes])
    return LatticeMeans(*np.transpose(rows))
