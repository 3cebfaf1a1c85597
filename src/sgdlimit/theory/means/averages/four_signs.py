"""F = E[λ₂ λ₃ g₀ g₁ g₂ g₃] for four fields of variance 1, where g_u = b_u + e_u sign(λ_u).

With G = g₀ g₁ g₂ g₃, two integrations by parts give

    F = ρ₂₃ E[G] + (2/π) Σ_{u≠v} e_u e_v ρ₂ᵤ (x₃·t_uv) E[g_w g_z | λ_u = λ_v = 0]

Here x_u is the unit vector of field u, t_uv is the unit vector along the part of x_v that is
across x_u, and w and z are the other two fields. A mean of two signs is an arcsine. The mean of all
four, in E[G], is an integral of arcsines over one variable (Plackett, 1954).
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

_TWO_OVER_PI = 2 / math.pi
# Each pair of the four, and the other two. The first three hold field 0.
_SPLITS = np.array(
    [[0, 1, 2, 3], [0, 2, 1, 3], [0, 3, 1, 2], [1, 2, 0, 3], [1, 3, 0, 2], [2, 3, 0, 1]]
)

# Midpoint quadrature in s, for an even function of t = tanh(4 sinh(s/4)) from t = 0 to 1. Its
# points crowd towards t = 1, where nearly dependent fields make the integrand steep.
ERROR = 1e-11
_STRIDE = 0.36
_S = (np.arange(26) + 0.5) * _STRIDE
_T_SQUARED = np.tanh(4 * np.sinh(_S / 4)) ** 2
_REST = np.cosh(4 * np.sinh(_S / 4)) ** -2.0  # 1 − t².
# Each row is t², 1 − t² and the node's weight.
_NODES = np.column_stack([_T_SQUARED, _REST, _STRIDE * _REST * np.cosh(_S / 4)])


class _Four(NamedTuple):
    """Four fields in each lane."""

    unit: Buffer  # The number of each one's unit.
    b: Buffer
    e: Buffer
    vectors: Buffer  # Over (u, v, coordinate): x_u where u = v, else t_uv. Row 4 is spare.
    splits: Buffer
    nodes: Buffer

    def each_split(self, count: int = 6) -> Iterator[tuple[Value, Value, Value, Value]]:
        for number in loop(count):
            split = self.splits[number]
            yield split[0], split[1], split[2], split[3]


def _dot(x: Buffer, y: Buffer) -> Value:
    return dot(x, y, x.length)


def _across(x: Buffer, unit: Buffer, out: Buffer) -> None:
    """The unit vector along the part of x that is across `unit`."""
    along = _dot(x, unit)
    for i in loop(x.length):
        out[i] = x[i] - along * unit[i]
    scale(out, 1 / sqrt(_dot(out, out) + 1e-200), x.length)


def _join_repeats(four: _Four) -> None:
    """Where two of the fields are one, the first takes both factors, and the second's is 1."""
    b, e = four.b, four.e
    for u, v, _, _ in four.each_split():
        same = abs(four.unit[u] - four.unit[v]) < 0.5
        straight = b[u] * b[v] + e[u] * e[v]
        bent = b[u] * e[v] + e[u] * b[v]
        b[u], e[u] = where(same, straight, b[u]), where(same, bent, e[u])
        b[v], e[v] = where(same, 1, b[v]), where(same, 0, e[v])


def _all_four_signs(four: _Four) -> Value:
    """The mean product of the four signs. It grows from 0 as field 0's covariances with the rest
    do, by the factor t."""
    x, total = four.vectors, Variable("total", splat(0))
    for _, v, w, z in four.each_split(3):
        rho, sine = _dot(x[0, 0], x[v, v]), _dot(x[0, 0], x[v, 0])
        with_w, with_z = _dot(x[v, 0], x[v, w]), _dot(x[v, 0], x[v, z])
        between = _dot(x[v, w], x[v, z])
        for node in loop(four.nodes.length):
            t_squared, rest, weight = (four.nodes[node, column] for column in range(3))
            # These are the covariance and variances of w and z, given the other two.
            known = sine * sine * t_squared
            covariance = (known + rest) * between - known * with_w * with_z
            of_w = known * abs(1 - with_w * with_w) + rest
            of_z = known * abs(1 - with_z * with_z) + rest
            total.value += rho * asin(covariance / sqrt(of_w * of_z)) * weight / sqrt(known + rest)
    return splat(total.value * _TWO_OVER_PI**2)


def _term(four: _Four) -> Value:
    b, e, x = four.b, four.e, four.vectors
    for u, v, _, _ in four.each_split():
        _across(x[v, v], x[u, u], x[u, v])
        _across(x[u, u], x[v, v], x[v, u])
    mean_of_G = Variable("mean_of_G", b[0] * b[1] * b[2] * b[3])
    at_edges = Variable("at_edges", splat(0))
    for u, v, w, z in four.each_split():
        bends = e[u] * e[v] * _TWO_OVER_PI
        mean_of_G.value += bends * b[w] * b[z] * asin(_dot(x[u, u], x[v, v]))
        _across(x[u, w], x[u, v], x[4, 0])
        _across(x[u, z], x[u, v], x[4, 1])
        other_signs = asin(_dot(x[4, 0], x[4, 1])) * _TWO_OVER_PI
        one_way = _dot(x[2, 2], x[u, u]) * _dot(x[3, 3], x[u, v])
        other_way = _dot(x[2, 2], x[v, v]) * _dot(x[3, 3], x[v, u])
        others = b[w] * b[z] + e[w] * e[z] * other_signs
        at_edges.value += bends * (one_way + other_way) * others
    all_bends = e[0] * e[1] * e[2] * e[3]
    with when(any_lane(abs(all_bends) > 0)):
        mean_of_G.value += all_bends * _all_four_signs(four)
    return splat(_dot(x[2, 2], x[3, 3]) * mean_of_G.value + at_edges.value)


@Kernel
def _sums(
    rows: Buffer,
    parts: Buffer,
    weight: Buffer,
    pairs: Buffer,
    splits: Buffer,
    nodes: Buffer,
    small: Buffer,
    vectors: Buffer,
    out: Buffer,
) -> None:
    """One pair (j, l) in each lane. `small` has room for the fields' units, their b and their e."""
    unit, b, e = (small.in_lanes()[row] for row in range(3))
    four = _Four(unit, b, e, vectors.in_lanes(), splits, nodes)
    for group in loop(out.length):
        for first in loop(rows.length):
            for second in loop(first + 1):
                for lane in loop(WIDTH):
                    pair = pairs[minimum(group * WIDTH + lane, pairs.length - 1)]
                    for u, index in enumerate((pair[0], pair[1], first, second)):
                        for row, entry in enumerate([index, parts[0, index], parts[1, index]]):
                            small[row, u, lane] = entry
                        for i in loop(rows.length):
                            vectors[u, u, i, lane] = rows[index, i]
                _join_repeats(four)
                both_orders = weight[first, second] * where(second < first, 2, 1)
                out.in_lanes()[group] = fma(_term(four), both_orders, out.in_lanes()[group])


def sums(rows: Array, parts: Array, weight: Array, pairs: Array) -> Array:
    """For each pair of fields 0 and 1, the sum of weight·F over all fields 2 and 3.

    `rows` are the units' vectors, and `parts` their b and their e.
    """
    out = aligned_zeros(math.ceil(len(pairs) / WIDTH))
    arrays = map(np.ascontiguousarray, [rows, parts, weight, pairs])
    _sums(*arrays, _SPLITS, _NODES, aligned_zeros(3, 4), aligned_zeros(5, 4, len(rows)), out)
    return out.ravel()[: len(pairs)]
