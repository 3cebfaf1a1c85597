"""A function g of a few standard normals y, as a series of products of Hermite polynomials.

Let λ be one more field, with the correlations ρ to those normals. With orthonormal polynomials,

    E[g(y) f(λ)] = Σ_α g_α f_|α| √(|α|!/α!) ρ^α

The coefficients g_α are found once, on a grid. Each further state then costs only that sum.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, roots_hermitenorm, roots_legendre

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import aligned_zeros, from_lanes, to_lanes
from sgdlimit.kernels.primitives import Buffer, Variable, fma, loop, splat
from sgdlimit.problem.state import Array
from sgdlimit.theory.means import sobol
from sgdlimit.theory.means.averages import gauss
from sgdlimit.theory.means.averages.protocol import Bounded
from sgdlimit.theory.means.averages.series import SURE_TERMS, Series

_POINTS = 2**20
_MOST_AXES = 4  # The most normals in a function that is not a polynomial.
_MOST_TERMS = 4096
_RADIUS = 9
_REPLICATES = (0.93, 0.84)  # The replicate grids have these shares of the nodes.
_ROUNDING = 1e-14

# From the normals, each along an axis of its own, to the function's values.
Function = Callable[[list[Array]], Array]


def is_affordable(axes: int, degree: float) -> bool:
    """`degree` is a polynomial's, and is infinite for any other function."""
    return axes <= _MOST_AXES or (degree + 1) ** axes <= _POINTS


def _quadratures(axes: int, degree: float) -> list[tuple[Array, Array]]:
    """Nodes and weights along an axis, and then those of any replicates. No node is at 0, and no
    panel crosses it, since that is where a label most often jumps."""
    if degree <= SURE_TERMS and (degree + 1) ** axes <= _POINTS:
        nodes, weights = roots_hermitenorm(int(degree) + 1)
        return [(nodes, weights / weights.sum())]
    quadratures = []
    for share in 1, *_REPLICATES:
        count = int(share * _POINTS ** (1 / max(axes, 2)) / 2)
        nodes, weights = roots_legendre(count)
        half = (nodes + 1) * _RADIUS / 2
        weights = np.tile(weights * gauss.density(half), 2)
        quadratures.append((np.concatenate([-half, half]), weights / weights.sum()))
    return quadratures


def _on_grid(function: Function, nodes: Array, axes: int) -> Array:
    each = list(np.meshgrid(*[nodes] * axes, indexing="ij", sparse=True))
    return np.broadcast_to(function(each), (len(nodes),) * axes)


def _along_each_axis(values: Array, rows: Array) -> Array:
    for _ in range(values.ndim):
        values = np.tensordot(values, rows, axes=(0, 1))
    return values


def mean(function: Function, axes: int, degree: float) -> Bounded:
    own, *replicates = (
        _along_each_axis(_on_grid(function, nodes, axes), weights[None]).item()
        for nodes, weights in _quadratures(axes, degree)
    )
    gap = max((abs(replicate - own) for replicate in replicates), default=0.0)
    return Bounded(np.asarray(own), sobol.MARGIN * gap + _ROUNDING * abs(own))


def _hermite(nodes: Array, order: int) -> Array:
    """Over (degree, node)."""
    rows = [np.zeros_like(nodes), np.ones_like(nodes)]
    for m in range(order):
        rows.append((nodes * rows[-1] - math.sqrt(m) * rows[-2]) / math.sqrt(m + 1))
    return np.array(rows[1:])


class Expansion(NamedTuple):
    powers: Array  # α, over (term, axis).
    coefficients: Array  # g_α √(|α|!/α!).
    errors: Array  # For each degree |α|, the length of the error of its g_α.
    tail: float  # The root mean square of all higher degrees.


def expand(function: Function, axes: int, degree: float) -> Expansion:
    quadratures = _quadratures(axes, degree)
    is_whole = len(quadratures) == 1
    affordable = (m for m in range(SURE_TERMS) if math.comb(m + axes, axes) <= _MOST_TERMS)
    order = int(degree) if is_whole else max(affordable)
    own, *replicates = (
        _along_each_axis(_on_grid(function, nodes, axes), _hermite(nodes, order) * weights)
        for nodes, weights in quadratures
    )
    degrees = np.asarray(sum(np.indices(own.shape, sparse=True)))
    square = mean(lambda y: function(y) ** 2, axes, degree)
    kept = (degrees <= order) & (np.abs(own) > _ROUNDING * np.sqrt(square.value))

    def lengths(of: Array) -> Array:
        return np.sqrt(np.bincount(degrees.ravel(), (of**2).ravel()))[: order + 1]

    errors = lengths(own * ~kept) + _ROUNDING * np.sqrt(square.value)
    errors += sobol.MARGIN * np.max([0 * errors, *(lengths(x - own) for x in replicates)], axis=0)
    left_over = square.value + square.error - (own[kept] ** 2).sum()
    powers = np.argwhere(kept)
    ways = gammaln(powers.sum(axis=1) + 1) - gammaln(powers + 1).sum(axis=1)
    tail = 0.0 if is_whole else math.sqrt(abs(left_over))
    return Expansion(powers, own[kept] * np.exp(ways / 2), errors, tail)


@Kernel
def _sums(
    correlations: Buffer, powers: Buffer, coefficients: Buffer, work: Buffer, out: Buffer
) -> None:
    """The terms of each degree, with one field in each lane. `work` is for the powers of ρ."""
    table = work.in_lanes()
    for group in loop(out.length):
        for axis in loop(table.length):
            rho, power = correlations.in_lanes()[group, axis], Variable("power", splat(1))
            for m in loop(table.shape[1]):
                table[axis, m] = power.value
                power.value *= rho
        sums = out.in_lanes()[group]
        for term in loop(powers.length):
            degree = Variable("degree", powers[term, 0])
            product = Variable("product", table[0, degree.value])
            for axis in loop(1, table.length):
                degree.value += powers[term, axis]
                product.value *= table[axis, powers[term, axis]]
            sums[degree.value] = fma(product.value, coefficients[term], sums[degree.value])


def times(expansion: Expansion, series: Series, correlations: Array) -> Bounded:
    """E[g(y) f(λ)] for each of some fields, from f's series and the rows of their ρ."""
    (count, axes), degrees = correlations.shape, len(expansion.errors)
    grouped = to_lanes(correlations)
    sums = aligned_zeros(len(grouped), degrees)
    powers = np.ascontiguousarray(expansion.powers)
    _sums(grouped, powers, expansion.coefficients, aligned_zeros(axes, degrees), sums)
    of_g = from_lanes(sums, count)
    of_f = series.coefficients[:, :degrees]

    error = (np.abs(of_f) * expansion.errors).sum(axis=1)
    error += series.error * np.sqrt((of_g**2).sum(axis=1))
    if expansion.tail:
        rest_of_f = np.sqrt((series.coefficients[:, degrees:] ** 2).sum(axis=1)) + series.tail
        size = np.sqrt((correlations**2).sum(axis=1)).clip(0, 1)
        error += expansion.tail * rest_of_f * size**degrees
    return Bounded((of_f * of_g).sum(axis=1), error)
