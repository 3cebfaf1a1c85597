"""A function g of a few independent standard normals y, as a series of Hermite polynomials.

Each normal is an *axis*, and a multi-index α has a polynomial's degree for each axis. Let λ be one
more normal field, with the correlations ρ to the axes, and let f(λ) have the Hermite coefficients
f_m. With orthonormal polynomials,

    E[g(y) f(λ)] = Σ_α g_α f_|α| √(|α|!/α!) ρ^α

The coefficients g_α are found once, on a grid. Each further state then costs only that sum. `label`
uses this for the terms of a label that read several fields. Below, `degree` is g's degree as a
polynomial, and is infinite for any other function.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import aligned_zeros, from_lanes, to_lanes
from sgdlimit.kernels.primitives import Buffer, Variable, fma, loop, splat
from sgdlimit.problem.state import Array
from sgdlimit.theory.means.averages.protocol import GAP_MARGIN, Bounded
from sgdlimit.theory.means.averages.series import TRUSTED_TERMS, Series, normal_density

_MAX_GRID_POINTS = 2**20  # It bounds the time and the memory.
_MAX_AXES = 4  # For a function that is not a polynomial.
_MAX_TERMS = 4096  # In a series that does not end.
_RADIUS = 9  # Of the grid, in standard deviations.
_RIM = 8.5  # The part of a mean between here and the radius stands for the part beyond the grid.
_COARSER_GRIDS = (0.93, 0.84)  # Grids with these shares of the nodes on each axis show the error.
_ROUNDING = 1e-14

# It takes the normals, each along an array axis of its own, to g's values.
Function = Callable[[list[Array]], Array]


def is_affordable(axes: int, degree: float) -> bool:
    """Return whether a grid can hold a function of so many normals and of this degree."""
    return axes <= _MAX_AXES or (degree + 1) ** axes <= _MAX_GRID_POINTS


def _quadratures(axes: int, degree: float) -> list[tuple[Array, Array]]:
    """Return the nodes and the weights along one axis, and then those of any coarser grids.

    A polynomial has Gauss and Hermite's exact rule alone, if that fits. Any other function has
    Gauss and Legendre's on each side of 0, since that is where a label most often jumps.
    """
    from scipy.special import roots_hermitenorm, roots_legendre

    if degree <= TRUSTED_TERMS and (degree + 1) ** axes <= _MAX_GRID_POINTS:
        nodes, weights = roots_hermitenorm(int(degree) + 1)
        return [(nodes, weights / weights.sum())]
    quadratures = []
    for share in 1, *_COARSER_GRIDS:
        # The nodes on each side of 0. A single axis has only as many as each of two would.
        count = int(share * _MAX_GRID_POINTS ** (1 / max(axes, 2)) / 2)
        nodes, weights = roots_legendre(count)
        half = (nodes + 1) * _RADIUS / 2
        weights = np.tile(weights * normal_density(half), 2)
        quadratures.append((np.concatenate([-half, half]), weights / weights.sum()))
    return quadratures


def _grid_sums(function: Function, axes: int, nodes: Array, rows: Array) -> Array:
    """Return the function on the grid of these nodes, with `rows` applied along each axis."""
    normals = list(np.meshgrid(*[nodes] * axes, indexing="ij", sparse=True))
    values = np.broadcast_to(function(normals), (len(nodes),) * axes)
    for _ in range(axes):
        values = np.tensordot(values, rows, axes=(0, 1))
    return values


def mean(function: Function, axes: int, degree: float) -> Bounded:
    """Return E[g(y)]. For a polynomial, `degree` need only be half of its degree."""
    grids = _quadratures(axes, degree)
    nodes, weights = grids[0]
    if len(grids) > 1:
        is_inside = np.abs(nodes) < _RIM
        grids.append((nodes[is_inside], weights[is_inside]))
    value, *others = (
        _grid_sums(function, axes, nodes, weights[None]).item() for nodes, weights in grids
    )
    gap = max((abs(other - value) for other in others), default=0.0)
    return Bounded(np.asarray(value), GAP_MARGIN * gap + _ROUNDING * abs(value))


def _hermite(nodes: Array, order: int) -> Array:
    """Return the orthonormal Hermite polynomials up to this order, over (degree, node)."""
    rows = [np.zeros_like(nodes), np.ones_like(nodes)]
    for m in range(order):
        rows.append((nodes * rows[-1] - math.sqrt(m) * rows[-2]) / math.sqrt(m + 1))
    return np.array(rows[1:])


class Expansion(NamedTuple):
    """The terms of g's series that are not negligible."""

    powers: Array  # α, over (term, axis).
    coefficients: Array  # g_α √(|α|!/α!).
    errors: Array  # For each degree |α|, the length of the error of its g_α.
    tail: float  # The root mean square of all higher degrees.


def expand(function: Function, axes: int, degree: float) -> Expansion:
    """Return the whole series if the grid is exact, or else as much as `_MAX_TERMS` allows."""
    from scipy.special import gammaln

    quadratures = _quadratures(axes, degree)
    is_exact = len(quadratures) == 1
    affordable = (m for m in range(TRUSTED_TERMS) if math.comb(m + axes, axes) <= _MAX_TERMS)
    order = int(degree) if is_exact else max(affordable)
    g, *coarser = (
        _grid_sums(function, axes, nodes, _hermite(nodes, order) * weights)
        for nodes, weights in quadratures
    )
    degrees = np.asarray(sum(np.indices(g.shape, sparse=True)))
    square = mean(lambda y: function(y) ** 2, axes, degree)
    is_kept = (degrees <= order) & (np.abs(g) > _ROUNDING * np.sqrt(square.value))

    def lengths_by_degree(terms: Array) -> Array:
        return np.sqrt(np.bincount(degrees.ravel(), (terms**2).ravel()))[: order + 1]

    errors = lengths_by_degree(g * ~is_kept) + _ROUNDING * np.sqrt(square.value)
    gaps = [lengths_by_degree(other - g) for other in coarser]
    if gaps:
        errors += GAP_MARGIN * np.max(gaps, axis=0)
    left_over = square.value + square.error - (g[is_kept] ** 2).sum()
    powers = np.argwhere(is_kept)
    log_multinomials = gammaln(powers.sum(axis=1) + 1) - gammaln(powers + 1).sum(axis=1)
    tail = 0.0 if is_exact else math.sqrt(abs(left_over))
    return Expansion(powers, g[is_kept] * np.exp(log_multinomials / 2), errors, tail)


@Kernel
def _sums_by_degree(
    correlations: Buffer, powers: Buffer, coefficients: Buffer, work: Buffer, out: Buffer
) -> None:
    """Add coefficient·ρ^α to the entry |α| of `out` for each term, with one field in each lane.

    `work` is for the powers of ρ, over (axis, power).
    """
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


def mean_product(g: Expansion, f: Series, correlations: Array) -> Bounded:
    """Return E[g(y) f(λ)] for each of some fields λ, whose ρ are over (field, axis)."""
    count, axes = correlations.shape
    degrees = len(g.errors)
    grouped = to_lanes(correlations)
    sums, work = aligned_zeros(len(grouped), degrees), aligned_zeros(axes, degrees)
    _sums_by_degree(grouped, np.ascontiguousarray(g.powers), g.coefficients, work, sums)
    g_terms, f_terms = from_lanes(sums, count), f.coefficients[:, :degrees]

    # The error has three parts: from g's coefficients, from f's, and from the degrees left out.
    error = (np.abs(f_terms) * g.errors).sum(axis=1)
    error += f.error * np.sqrt((g_terms**2).sum(axis=1))
    if g.tail:
        f_tail = np.sqrt((f.coefficients[:, degrees:] ** 2).sum(axis=1)) + f.tail
        rho_length = np.sqrt((correlations**2).sum(axis=1)).clip(0, 1)
        error += g.tail * f_tail * rho_length**degrees
    return Bounded((f_terms * g_terms).sum(axis=1), error)
