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

from sgdlimit.problem.state import Array
from sgdlimit.simd.compiler import kernel
from sgdlimit.simd.dealing import by_row, in_lanes
from sgdlimit.simd.lanes import aligned, fma, lanes, splat
from sgdlimit.theory.averages import gauss, sampling
from sgdlimit.theory.averages.protocol import Bounded
from sgdlimit.theory.averages.series import SURE_TERMS, Series

_POINTS = 2**20
_MOST_AXES = 4  # Of a function that is not a polynomial.
_MOST_TERMS = 4096
_RADIUS = 9
_RIVALS = (0.93, 0.84)  # Their nodes along an axis, over the grid's own.
_ROUNDING = 1e-14

# From the normals, each along an axis of its own, to the function's values.
Function = Callable[[list[Array]], Array]


def is_affordable(axes: int, degree: float) -> bool:
    """`degree` is a polynomial's, and is infinite for any other function."""
    return axes <= _MOST_AXES or (degree + 1) ** axes <= _POINTS


def _rules(axes: int, degree: float) -> list[tuple[Array, Array]]:
    """Nodes and weights along an axis, and then those of any rivals. No node is at 0, and no panel
    crosses it, since that is where a label most often jumps."""
    if degree <= SURE_TERMS and (degree + 1) ** axes <= _POINTS:
        nodes, weights = roots_hermitenorm(int(degree) + 1)
        return [(nodes, weights / weights.sum())]
    rules = []
    for share in 1, *_RIVALS:
        count = int(share * _POINTS ** (1 / max(axes, 2)) / 2)
        nodes, weights = roots_legendre(count)
        half = (nodes + 1) * _RADIUS / 2
        weights = np.tile(weights * gauss.density(half), 2)
        rules.append((np.concatenate([-half, half]), weights / weights.sum()))
    return rules


def _on_grid(function: Function, nodes: Array, axes: int) -> Array:
    each = list(np.meshgrid(*[nodes] * axes, indexing="ij", sparse=True))
    return np.broadcast_to(function(each), (len(nodes),) * axes)


def _along_each_axis(values: Array, rows: Array) -> Array:
    for _ in range(values.ndim):
        values = np.tensordot(values, rows, axes=(0, 1))
    return values


def mean(function: Function, axes: int, degree: float) -> Bounded:
    own, *rivals = (
        _along_each_axis(_on_grid(function, nodes, axes), weights[None]).item()
        for nodes, weights in _rules(axes, degree)
    )
    gap = max((abs(rival - own) for rival in rivals), default=0.0)
    return Bounded(np.asarray(own), sampling.MARGIN * gap + _ROUNDING * abs(own))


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
    rules = _rules(axes, degree)
    is_whole = len(rules) == 1
    affordable = (m for m in range(SURE_TERMS) if math.comb(m + axes, axes) <= _MOST_TERMS)
    order = int(degree) if is_whole else max(affordable)
    own, *rivals = (
        _along_each_axis(_on_grid(function, nodes, axes), _hermite(nodes, order) * weights)
        for nodes, weights in rules
    )
    degrees = np.asarray(sum(np.indices(own.shape, sparse=True)))
    square = mean(lambda y: function(y) ** 2, axes, degree)
    kept = (degrees <= order) & (np.abs(own) > _ROUNDING * np.sqrt(square.value))

    def lengths(of: Array) -> Array:
        return np.sqrt(np.bincount(degrees.ravel(), (of**2).ravel()))[: order + 1]

    errors = lengths(own * ~kept) + _ROUNDING * np.sqrt(square.value)
    errors += sampling.MARGIN * np.max([0 * errors, *(lengths(x - own) for x in rivals)], axis=0)
    left_over = square.value + square.error - (own[kept] ** 2).sum()
    powers = np.argwhere(kept)
    ways = gammaln(powers.sum(axis=1) + 1) - gammaln(powers + 1).sum(axis=1)
    tail = 0.0 if is_whole else math.sqrt(abs(left_over))
    return Expansion(powers, own[kept] * np.exp(ways / 2), errors, tail)


@kernel
def _sums(correlations: Array, powers: Array, coefficients: Array, work: Array, out: Array) -> None:
    """The terms of each degree, with one field in each lane. `work` is for the powers of ρ."""
    axes, count = work.shape[0], work.shape[1]
    table = lanes(work, 0)
    for group in range(len(out)):
        for axis in range(axes):
            rho, power = lanes(correlations[group], 0)[axis], splat(1)
            for m in range(count):
                table[axis * count + m] = power
                power = power * rho
        sums = lanes(out[group], 0)
        for term in range(len(powers)):
            degree = powers[term, 0]
            product = table[degree]
            for axis in range(1, axes):
                degree += powers[term, axis]
                product = product * table[axis * count + powers[term, axis]]
            sums[degree] = fma(product, coefficients[term], sums[degree])


def times(expansion: Expansion, series: Series, correlations: Array) -> Bounded:
    """E[g(y) f(λ)] for each of some fields, from f's series and the rows of their ρ."""
    (count, axes), degrees = correlations.shape, len(expansion.errors)
    dealt = in_lanes(correlations)
    sums = aligned(len(dealt), degrees)
    powers = np.ascontiguousarray(expansion.powers)
    _sums(dealt, powers, expansion.coefficients, aligned(axes, degrees), sums)
    of_g = by_row(sums, count)
    of_f = series.coefficients[:, :degrees]

    error = (np.abs(of_f) * expansion.errors).sum(axis=1)
    error += series.error * np.sqrt((of_g**2).sum(axis=1))
    if expansion.tail:
        rest_of_f = np.sqrt((series.coefficients[:, degrees:] ** 2).sum(axis=1)) + series.tail
        size = np.sqrt((correlations**2).sum(axis=1)).clip(0, 1)
        error += expansion.tail * rest_of_f * size**degrees
    return Bounded((of_f * of_g).sum(axis=1), error)
