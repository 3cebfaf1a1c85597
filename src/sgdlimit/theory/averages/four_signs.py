"""F = E[λ₂ λ₃ g₀ g₁ g₂ g₃] for four fields of variance 1, where g_u = b_u + e_u sign(λ_u).

With G = g₀ g₁ g₂ g₃, two integrations by parts give

    F = ρ₂₃ E[G] + (2/π) Σ_{u≠v} e_u e_v ρ₂ᵤ (x₃·t_uv) E[g_w g_z | λ_u = λ_v = 0]

Here x_u is the unit vector of field u, t_uv is the unit vector along the part of x_v that is
across x_u, and w and z are the other two fields. A mean of two signs is an arcsine. The mean of all
four, in E[G], is an integral of arcsines over one variable (Plackett, 1954).
"""

import math
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.simd.compiler import inline, kernel
from sgdlimit.simd.lanes import (
    WIDTH,
    Pointer,
    Real,
    aligned,
    anywhere,
    fabs,
    fma,
    lanes,
    splat,
    sqrt,
    where,
)
from sgdlimit.simd.special import asin

_TWO_OVER_PI = 2 / math.pi
# Each pair of the four, and the other two. The first three hold field 0.
_SPLITS = ((0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 1, 2), (1, 2, 0, 3), (1, 3, 0, 2), (2, 3, 0, 1))

# The midpoint rule in s, for an even function of t = tanh(4 sinh(s/4)) from t = 0 to 1. Its points
# crowd towards t = 1, where nearly dependent fields make the integrand steep.
ERROR = 1e-11
_STRIDE = 0.36
_S = (np.arange(26) + 0.5) * _STRIDE
_T_SQUARED = np.tanh(4 * np.sinh(_S / 4)) ** 2
_REST = np.cosh(4 * np.sinh(_S / 4)) ** -2.0  # 1 − t².
_WEIGHTS = _STRIDE * _REST * np.cosh(_S / 4)


class _Four(NamedTuple):
    """Four fields in each lane."""

    unit: Pointer  # The number of each one's unit.
    b: Pointer
    e: Pointer
    vectors: Array  # Over (u, v, coordinate): x_u where u = v, else t_uv. Row 4 is spare.


@inline
def _vector(four: _Four, u: int, v: int) -> Pointer:
    return lanes(four.vectors[u, v], 0)


@inline
def _dot(four: _Four, x: Pointer, y: Pointer) -> Real:
    total = splat(0)
    for i in range(four.vectors.shape[2]):
        total = fma(x[i], y[i], total)
    return total


@inline
def _across(four: _Four, x: Pointer, unit: Pointer, out: Pointer) -> None:
    """The unit vector along the part of x that is across `unit`."""
    along = _dot(four, x, unit)
    for i in range(four.vectors.shape[2]):
        out[i] = x[i] - along * unit[i]
    inverse = 1 / sqrt(_dot(four, out, out) + 1e-200)
    for i in range(four.vectors.shape[2]):
        out[i] = out[i] * inverse


@inline
def _join_repeats(four: _Four) -> None:
    """Where two of the fields are one, the first takes both factors, and the second's is 1."""
    b, e = four.b, four.e
    for u, v, _, _ in _SPLITS:
        same = fabs(four.unit[u] - four.unit[v]) < 0.5
        straight = b[u] * b[v] + e[u] * e[v]
        bent = b[u] * e[v] + e[u] * b[v]
        b[u] = where(same, straight, b[u])
        e[u] = where(same, bent, e[u])
        b[v] = where(same, 1, b[v])
        e[v] = where(same, 0, e[v])


@inline
def _all_four_signs(four: _Four) -> Real:
    """Their mean grows from 0 as field 0's covariances with the rest do, by the factor t."""
    total = splat(0)
    for _, v, w, z in _SPLITS[:3]:
        first, to_w, to_z = _vector(four, v, 0), _vector(four, v, w), _vector(four, v, z)
        rho = _dot(four, _vector(four, 0, 0), _vector(four, v, v))
        sine = _dot(four, _vector(four, 0, 0), first)
        with_w = _dot(four, first, to_w)
        with_z = _dot(four, first, to_z)
        between = _dot(four, to_w, to_z)
        for node in range(len(_WEIGHTS)):
            # These are the covariance and variances of w and z, given the other two.
            known = sine * sine * _T_SQUARED[node]
            whole = known + _REST[node]
            covariance = whole * between - known * with_w * with_z
            of_w = known * fabs(1 - with_w * with_w) + _REST[node]
            of_z = known * fabs(1 - with_z * with_z) + _REST[node]
            angle = asin(covariance / sqrt(of_w * of_z))
            total = total + rho * angle * _WEIGHTS[node] / sqrt(whole)
    return total * _TWO_OVER_PI**2


@inline
def _term(four: _Four) -> Real:
    b, e = four.b, four.e
    for u, v, _, _ in _SPLITS:
        _across(four, _vector(four, v, v), _vector(four, u, u), _vector(four, u, v))
        _across(four, _vector(four, u, u), _vector(four, v, v), _vector(four, v, u))
    x2, x3 = _vector(four, 2, 2), _vector(four, 3, 3)
    first_spare, second_spare = _vector(four, 4, 0), _vector(four, 4, 1)

    mean_of_G = b[0] * b[1] * b[2] * b[3]
    at_edges = splat(0)
    for u, v, w, z in _SPLITS:
        x_u, x_v = _vector(four, u, u), _vector(four, v, v)
        bends = e[u] * e[v] * _TWO_OVER_PI
        mean_of_G = mean_of_G + bends * b[w] * b[z] * asin(_dot(four, x_u, x_v))
        _across(four, _vector(four, u, w), _vector(four, u, v), first_spare)
        _across(four, _vector(four, u, z), _vector(four, u, v), second_spare)
        other_signs = asin(_dot(four, first_spare, second_spare)) * _TWO_OVER_PI
        one_way = _dot(four, x2, x_u) * _dot(four, x3, _vector(four, u, v))
        other_way = _dot(four, x2, x_v) * _dot(four, x3, _vector(four, v, u))
        others = b[w] * b[z] + e[w] * e[z] * other_signs
        at_edges = at_edges + bends * (one_way + other_way) * others
    all_bends = e[0] * e[1] * e[2] * e[3]
    if anywhere(fabs(all_bends) > 0):
        mean_of_G = mean_of_G + all_bends * _all_four_signs(four)
    return _dot(four, x2, x3) * mean_of_G + at_edges


@kernel
def _sums(
    rows: Array, parts: Array, weight: Array, pairs: Array, small: Array, vectors: Array, out: Array
) -> None:
    """One pair (j, l) in each lane."""
    unit, b, e = small[0], small[1], small[2]
    four = _Four(lanes(unit, 0), lanes(b, 0), lanes(e, 0), vectors)
    result = lanes(out, 0)
    for group in range(len(out)):
        for first in range(len(rows)):
            for second in range(first + 1):
                for lane in range(WIDTH):
                    pair = min(group * WIDTH + lane, len(pairs) - 1)
                    for u, index in enumerate((pairs[pair, 0], pairs[pair, 1], first, second)):
                        unit[u, lane] = index
                        b[u, lane] = parts[0, index]
                        e[u, lane] = parts[1, index]
                        for i in range(len(rows)):
                            vectors[u, u, i, lane] = rows[index, i]
                _join_repeats(four)
                both_orders = weight[first, second] * (1 if first == second else 2)
                result[group] = fma(_term(four), both_orders, result[group])


def sums(rows: Array, parts: Array, weight: Array, pairs: Array) -> Array:
    """For each pair of fields 0 and 1, the sum of weight·F over all fields 2 and 3.

    `rows` are the units' vectors, and `parts` their b and their e.
    """
    out = aligned(math.ceil(len(pairs) / WIDTH))
    rows, parts = np.ascontiguousarray(rows), np.ascontiguousarray(parts)
    _sums(rows, parts, weight, pairs, aligned(3, 4), aligned(5, 4, len(rows)), out)
    return out.ravel()[: len(pairs)]
