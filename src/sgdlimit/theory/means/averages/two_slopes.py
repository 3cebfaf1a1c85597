"""Gaussian averages for σ(x) = b x + e |x|, such as relu and leaky relu, as sums of angles.

Here σ′ = b + e sign(x), and σ = x σ′. Each field λ is taken as a vector, so that the covariances Ω
are dot products. An average over two fields then needs only the angle between their vectors.

The ODE's variance term, the mean of E² σ′(λ_j) σ′(λ_l) for the residual E = Σ_a weight_a σ(λ_a),
needs four fields. At a variance of 1, and with g_u = b_u + e_u sign(λ_u), each of its terms is
F = E[λ₂ λ₃ G], where G = g₀ g₁ g₂ g₃. Two integrations by parts give

    F = ρ₂₃ E[G] + (2/π) Σ_{u≠v} e_u e_v ρ₂ᵤ (x₃·t_uv) E[g_w g_z | λ_u = λ_v = 0]

Here x_u is the unit vector of field u, ρ_uv = x_u·x_v, t_uv is the unit vector along the part of
x_v that is across x_u, and w and z are the other two fields. A mean of two signs is an arcsine. The
mean of all four, in E[G], is an integral of arcsines over one variable (Plackett, 1954).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import WIDTH, aligned_zeros
from sgdlimit.kernels.linear_algebra import dot, scale
from sgdlimit.kernels.primitives import (
    Buffer,
    Value,
    Variable,
    any_lane,
    fma,
    loop,
    minimum,
    splat,
    sqrt,
    when,
    where,
)
from sgdlimit.kernels.special import asin
from sgdlimit.problem.state import Array
from sgdlimit.theory.means.averages.four_signs import FOUR_SIGNS_ERROR, plackett
from sgdlimit.theory.means.averages.protocol import Accuracy, Bounded, Residual, add_to_diagonal

Slopes = tuple[float, float]  # Left and right of 0.

_TWO_OVER_PI = 2 / math.pi
_RESOLUTION = 1e-8  # Ω is known to rounding, and so its vectors only to the square root of that.
# Each pair (u, v) of the four fields, and then the other two. The first three pairs hold field 0.
_SPLITS = np.array(
    [[0, 1, 2, 3], [0, 2, 1, 3], [0, 3, 1, 2], [1, 2, 0, 3], [1, 3, 0, 2], [2, 3, 0, 1]]
)


def _b_and_e(slopes: Slopes) -> tuple[float, float]:
    left, right = slopes
    return (right + left) / 2, (right - left) / 2


def _area_and_signs(covariance: Array, u_variance: Array, v_variance: Array) -> tuple[Array, Array]:
    """Return 2/π times the area that the vectors of u and v span, and E[sign(u) sign(v)]."""
    area = np.sqrt(np.maximum(u_variance * v_variance - covariance**2, 0))
    return 2 / np.pi * area, 2 / np.pi * np.arctan2(covariance, area)


def correlation(
    f: Slopes, g: Slopes, covariance: Array, u_variance: Array, v_variance: Array
) -> Array:
    """Return E[f(u) g(v)], from the covariance and the variances of u and v."""
    b_product, e_product = np.multiply(_b_and_e(f), _b_and_e(g))
    area, signs = _area_and_signs(covariance, u_variance, v_variance)
    return np.asarray(b_product * covariance + e_product * (area + covariance * signs))


class _FourFields(NamedTuple):
    """The four fields of a term F inside a kernel, with another term in each lane of a vector."""

    unit: Buffer  # The index of each field's unit.
    b: Buffer
    e: Buffer
    vectors: Buffer  # Over (u, v, coordinate): x_u where u = v, else t_uv. Row 4 is work space.
    splits: Buffer  # `_SPLITS`.

    def each_split(self, count: int = 6) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Loop over (u, v, w, z) in the first `count` rows of `_SPLITS`."""
        for row in loop(count):
            split = self.splits[row]
            yield split[0], split[1], split[2], split[3]


def _dot(x: Buffer, y: Buffer) -> Value:
    return dot(x, y, x.length)


def _orthonormalise(x: Buffer, unit_vector: Buffer, out: Buffer) -> None:
    """Write the unit vector along the part of x that is across `unit_vector`."""
    along = _dot(x, unit_vector)
    for i in loop(x.length):
        out[i] = x[i] - along * unit_vector[i]
    scale(out, 1 / sqrt(_dot(out, out) + 1e-200), x.length)


def _join_repeats(fields: _FourFields) -> None:
    """Where two fields are one unit's, give the first both factors g, and the second g = 1."""
    b, e = fields.b, fields.e
    for u, v, _, _ in fields.each_split():
        is_same = abs(fields.unit[u] - fields.unit[v]) < 0.5
        joint_b = b[u] * b[v] + e[u] * e[v]
        joint_e = b[u] * e[v] + e[u] * b[v]
        b[u], e[u] = where(is_same, joint_b, b[u]), where(is_same, joint_e, e[u])
        b[v], e[v] = where(is_same, 1, b[v]), where(is_same, 0, e[v])


def _mean_of_four_signs(fields: _FourFields) -> Value:
    """Return the mean product of the four signs, by Plackett's integral."""
    x, total = fields.vectors, Variable("total", splat(0))
    for _, v, w, z in fields.each_split(count=3):
        rho, sine = _dot(x[0, 0], x[v, v]), _dot(x[0, 0], x[v, 0])
        with_w, with_z = _dot(x[v, 0], x[v, w]), _dot(x[v, 0], x[v, z])
        total.value += plackett(rho, sine, with_w, with_z, _dot(x[v, w], x[v, z]))
    return splat(total.value)


def _four_field_term(fields: _FourFields) -> Value:
    """Return F, by the formula at the top of this file."""
    b, e, x = fields.b, fields.e, fields.vectors
    for u, v, _, _ in fields.each_split():
        _orthonormalise(x[v, v], x[u, u], x[u, v])
        _orthonormalise(x[u, u], x[v, v], x[v, u])
    G_mean = Variable("G_mean", b[0] * b[1] * b[2] * b[3])
    at_kinks = Variable("at_kinks", splat(0))
    for u, v, w, z in fields.each_split():
        pair_factor = e[u] * e[v] * _TWO_OVER_PI
        G_mean.value += pair_factor * b[w] * b[z] * asin(_dot(x[u, u], x[v, v]))
        _orthonormalise(x[u, w], x[u, v], x[4, 0])
        _orthonormalise(x[u, z], x[u, v], x[4, 1])
        other_signs = asin(_dot(x[4, 0], x[4, 1])) * _TWO_OVER_PI
        u_first = _dot(x[2, 2], x[u, u]) * _dot(x[3, 3], x[u, v])
        v_first = _dot(x[2, 2], x[v, v]) * _dot(x[3, 3], x[v, u])
        others = b[w] * b[z] + e[w] * e[z] * other_signs
        at_kinks.value += pair_factor * (u_first + v_first) * others
    e_product = e[0] * e[1] * e[2] * e[3]
    with when(any_lane(abs(e_product) > 0)):
        G_mean.value += e_product * _mean_of_four_signs(fields)
    return splat(_dot(x[2, 2], x[3, 3]) * G_mean.value + at_kinks.value)


@Kernel
def _sum_four_field_terms(
    rows: Buffer,
    b_and_e: Buffer,
    weight: Buffer,
    pairs: Buffer,
    splits: Buffer,
    scalars: Buffer,
    vectors: Buffer,
    out: Buffer,
) -> None:
    """Add the sum of weight·F over all fields 2 and 3 to `out`, with one pair of fields 0 and 1 in
    each lane. `rows` has the units' vectors, and `scalars` and `vectors` are work space."""
    unit, b, e = (scalars.in_lanes()[row] for row in range(3))
    fields = _FourFields(unit, b, e, vectors.in_lanes(), splits)
    for group in loop(out.length):
        for first in loop(rows.length):
            for second in loop(first + 1):
                for lane in loop(WIDTH):
                    pair = pairs[minimum(group * WIDTH + lane, pairs.length - 1)]
                    for u, index in enumerate((pair[0], pair[1], first, second)):
                        for row, entry in enumerate([index, b_and_e[0, index], b_and_e[1, index]]):
                            scalars[row, u, lane] = entry
                        for i in loop(rows.length):
                            vectors[u, u, i, lane] = rows[index, i]
                _join_repeats(fields)
                both_orders = weight[first, second] * where(second < first, 2, 1)
                term = _four_field_term(fields)
                out.in_lanes()[group] = fma(term, both_orders, out.in_lanes()[group])


def _unit_vectors(omega: Array, lengths: Array) -> tuple[Array, float]:
    """Return a row with each field's unit vector, and how far rounding can then move an angle.

    The rows are independent by at least `_RESOLUTION`, so that every angle exists.
    """
    scales = np.where(lengths > 0, lengths, 1)
    correlations = omega / np.outer(scales, scales)
    np.fill_diagonal(correlations, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(correlations)
    widths = np.sqrt(eigenvalues.clip(_RESOLUTION**2))
    rows = eigenvectors * widths
    angle_error = _RESOLUTION**2 * len(omega) / widths[0]
    return rows / np.linalg.norm(rows, axis=1, keepdims=True), angle_error


class TwoSlopeAverages:
    """The `protocol.Averages` of two activations that are each two straight lines from 0."""

    learning_accuracy: Accuracy = "exact"  # In HΩ, a small area's rounding cancels its angle's.
    variance_accuracy: Accuracy = "bounded"
    has_sampled = False

    def __init__(self, student: Slopes, teacher: Slopes, k: int) -> None:
        self._student, self._teacher, self._k = _b_and_e(student), _b_and_e(teacher), k

    def _b_and_e_by_unit(self, units: int) -> Array:
        return np.repeat([self._student, self._teacher], [units - self._k, self._k], axis=0).T

    def learning_term(self, omega: Array, residual: Residual) -> Bounded:
        """Return H over (student, unit), such that (HΩ)_jb is the mean of E σ′(λ_j) λ_b."""
        p = len(omega) - self._k
        b, e = self._student
        weighted_b, weighted_e = self._b_and_e_by_unit(len(omega)) * residual.weight
        rows, variances = omega[:p], omega.diagonal()[:p, None]
        area, signs = _area_and_signs(rows, variances, omega.diagonal())
        diagonal = e * (area @ weighted_e)[:, None] / np.where(variances > 0, variances, 1)
        return Bounded(add_to_diagonal(b * weighted_b + e * weighted_e * signs, diagonal[:, 0]))

    def variance_term(self, omega: Array, residual: Residual, pairs: Array) -> Bounded:
        if not np.isfinite(omega).all():
            return Bounded(np.full(len(pairs), np.nan))
        lengths = np.sqrt(omega.diagonal().clip(0))
        weight = residual.pair_weight * np.outer(lengths, lengths)
        b_and_e = self._b_and_e_by_unit(len(omega))
        rows, angle_error = _unit_vectors(omega, lengths)
        arrays = map(np.ascontiguousarray, [rows, b_and_e, weight, pairs])
        scalars = aligned_zeros(3, 4)  # The unit, b and e of each of the `_FourFields`.
        vectors = aligned_zeros(5, 4, len(rows))
        from_units = aligned_zeros(math.ceil(len(pairs) / WIDTH))
        _sum_four_field_terms(*arrays, _SPLITS, scalars, vectors, from_units)

        j, l = pairs.T
        b, e = self._student
        _, signs = _area_and_signs(omega[j, l], omega[j, j], omega[l, l])
        from_noise = residual.noise * (b * b + e * e * signs)
        steepest = np.abs(b_and_e).sum(axis=0).max()
        size = steepest**4 * np.abs(weight).sum() + steepest**2 * residual.noise
        error = (angle_error + FOUR_SIGNS_ERROR) * size
        return Bounded(from_units.ravel()[: len(pairs)] + from_noise, error)
