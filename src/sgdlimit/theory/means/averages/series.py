"""The Hermite series of a function of one normal field, with bounds on its errors.

A field is λ = s·z, where z is a standard normal and s is the field's *norm*. The series is f(s·z) =
Σ_m f_m He_m(z)/√m!, in orthonormal polynomials. Two fields with the correlation ρ then have E[f g]
= Σ_m f_m g_m ρ^m, which is Mehler's formula.

The coefficients depend only on s, and smoothly, even where f jumps. So they are found once at some
norms in each narrow range, and are interpolated. The quadrature that finds them is Gauss and
Legendre's, on panels that stop at the activation's *knots*, between which it is smooth.
"""

import functools
from typing import Literal, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import WIDTH, aligned_zeros
from sgdlimit.kernels.linear_algebra import add_multiple
from sgdlimit.kernels.primitives import (
    Buffer,
    Variable,
    fma,
    local,
    loop,
    real,
    splat,
    sum_of_lanes,
)
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.activations.evaluation import on_array
from sgdlimit.problem.activations.pieces import smooth_pieces
from sgdlimit.problem.state import Array
from sgdlimit.theory.means.averages.protocol import Bounded

TERMS = 128
# The other terms count towards the tail, so that `derivative` can shift a series by one.
TRUSTED_TERMS = TERMS - 2
CORE_RADIUS = 10  # In z. The quadrature of `two_fields` leaves out what is further.
_OUTER_RADIUS = 24  # In z. The last term has died away by then.
_RANGES_PER_OCTAVE = 4  # Range n holds the norms from 2^(n/4) to 2^((n+1)/4).
_ZERO_RANGE = -(10**6)  # The norms in this range underflow to 0.
_RANGE_NODES = chebyshev.chebpts1(18)  # Where the coefficients are found, on a range from −1 to 1.
_TO_CHEBYSHEV = np.linalg.inv(chebyshev.chebvander(_RANGE_NODES, len(_RANGE_NODES) - 1))
_QUADRATURE_ERROR = 1e-13  # As a share of the function's root mean square.
PANEL_NODES, PANEL_WEIGHTS = np.polynomial.legendre.leggauss(16)


def panel_quadrature(low: Array, high: Array) -> tuple[Array, Array]:
    """Return the nodes and weights on each panel from `low` to `high`, along a new last axis."""
    half = (high - low)[..., None] / 2
    return (high + low)[..., None] / 2 + half * PANEL_NODES, half * PANEL_WEIGHTS


def normal_density(z: Array) -> Array:
    return np.asarray(np.exp(-z * z / 2) / np.sqrt(2 * np.pi))


class FieldFunction(NamedTuple):
    """A function of a field λ = s·z, which is σ(λ), σ′(λ) or z·σ′(λ)."""

    activation: AnyActivation
    form: Literal["value", "slope", "z times slope"] = "value"

    def at(self, norm: Array, z: Array) -> Array:
        values = on_array(self.activation, norm * z, order=int(self.form != "value"))
        return values * z if self.form == "z times slope" else values

    @property
    def has_jumps(self) -> bool:
        pieces = smooth_pieces(self.activation)
        return len(pieces.jumps if self.form == "value" else pieces.slope_jumps) > 0


class Series(NamedTuple):
    """A function's coefficients, and bounds on the root mean squares of four things."""

    coefficients: Array  # Along the last axis.
    size: Array  # Of the function.
    tail: Array  # Of all terms after the `TRUSTED_TERMS`.
    error: Array  # Of the error in the terms that are kept.
    outside: Array  # Of the function beyond `CORE_RADIUS`, or where no knots were sought.


@functools.lru_cache(maxsize=2048)
def _range_series(function: FieldFunction, index: int) -> Series:
    """Return the series for all norms s in the range of this index. Each coefficient is itself a
    Chebyshev series in ln s, whose terms lie along the first axis."""
    norms = 2 ** ((index + (_RANGE_NODES[:, None] + 1) / 2) / _RANGES_PER_OCTAVE)
    pieces = smooth_pieces(function.activation)
    even_edges = np.tile(np.arange(-_OUTER_RADIUS, _OUTER_RADIUS + 0.25, 0.5), (len(norms), 1))
    knots = (pieces.knots / norms.clip(1e-300)).clip(-_OUTER_RADIUS, _OUTER_RADIUS)
    edges = np.sort(np.hstack([even_edges, knots]))
    z, weights = (x.reshape(len(norms), -1) for x in panel_quadrature(edges[:, :-1], edges[:, 1:]))
    values = function.at(norms, z)
    values[~np.isfinite(values) & (np.abs(z) > CORE_RADIUS + 2)] = 0  # No input ever gets there.

    # With √(density × weight) in each function, a mean of a product is a dot product.
    previous, hermite = np.zeros_like(z), np.sqrt(normal_density(z) * weights)
    weighted = values * hermite
    tail = weighted.copy()
    coefficients = np.empty((len(norms), TERMS))
    for m in range(TERMS):
        coefficients[:, m] = (weighted * hermite).sum(axis=1)
        if m < TRUSTED_TERMS:
            tail -= coefficients[:, m, None] * hermite
        previous, hermite = hermite, (z * hermite - np.sqrt(m) * previous) / np.sqrt(m + 1)

    def bound(part: Array) -> Array:
        """Return the part's largest root mean square, with a margin for the norms in between."""
        return np.asarray(1.5 * np.linalg.norm(part, axis=1).max())

    table = aligned_zeros(len(_RANGE_NODES), TERMS // WIDTH)
    table.reshape(coefficients.shape)[:] = _TO_CHEBYSHEV @ coefficients
    is_unresolved = (np.abs(norms * z) > pieces.reach) | (np.abs(z) > _OUTER_RADIUS - 1)
    unresolved = bound(weighted * is_unresolved)
    # The last two Chebyshev terms show the error of the interpolation.
    error = np.linalg.norm(table[-2:]) + _QUADRATURE_ERROR * bound(weighted) + 2 * unresolved
    outside = bound(weighted * (np.abs(z) > CORE_RADIUS)) + 2 * unresolved
    return Series(table, bound(weighted), bound(tail), error, outside)


@Kernel
def _interpolate(table: Buffer, places: Buffer, rows: Buffer, out: Buffer) -> None:
    """Add the table's Chebyshev series to each of these rows of `out`, at that row's place."""
    for i in loop(rows.length):
        row, x = rows[i], places[rows[i]]
        basis, following = Variable("basis", real(1)), Variable("following", x)
        for order in loop(table.length):
            add_multiple(out.in_lanes()[row], basis.value, table.in_lanes()[order], TERMS // WIDTH)
            basis.value, following.value = following.value, 2 * x * following.value - basis.value


def expand(function: FieldFunction, variances: Array) -> Series:
    """Return the function's series at each variance. One that is not finite is taken as 0."""
    flat = variances.ravel()
    is_positive = (flat > 0) & np.isfinite(flat)
    position = np.log2(np.where(is_positive, flat, 1)) / 2 * _RANGES_PER_OCTAVE
    ranges = np.where(is_positive, np.floor(position), _ZERO_RANGE).astype(int)
    places = 2 * (position - np.floor(position)) - 1
    coefficients = aligned_zeros(len(flat), TERMS // WIDTH)
    bounds = np.empty((4, len(flat)))
    for index in np.unique(ranges).tolist():
        with np.errstate(all="ignore"):
            table, *range_bounds = _range_series(function, index)
        rows = np.flatnonzero(ranges == index)
        _interpolate(table, places, rows, coefficients)
        bounds[:, rows] = np.array(range_bounds)[:, None]
    shaped = coefficients.reshape(*variances.shape, TERMS)
    return Series(shaped, *bounds.reshape(4, *variances.shape))


def one_field_mean(activation: AnyActivation, variances: Array) -> Bounded:
    """Return E[σ(λ)] at each of a vector of variances."""
    series = expand(FieldFunction(activation), variances)
    return Bounded(series.coefficients[:, 0], series.error)


def derivative(series: Series) -> Series:
    """Return the series of the derivative in z. Its bounds are still those of the function."""
    shape = series.coefficients.shape
    coefficients = aligned_zeros(series.coefficients.size // WIDTH).reshape(shape)
    coefficients[..., :-1] = series.coefficients[..., 1:] * np.sqrt(np.arange(1, TERMS))
    return series._replace(coefficients=coefficients)


@Kernel
def _mehler(first: Buffer, second: Buffer, correlations: Buffer, out: Buffer) -> None:
    """Write Mehler's sums. Each lane of a vector sums every eighth term, by Horner's rule in ρ⁸."""
    groups = TERMS // WIDTH
    powers = local("powers", WIDTH, is_wide=False)
    for state in loop(out.length):
        for i in loop(out.shape[1]):
            for j in loop(out.shape[2]):
                f, g = (
                    x.reshape(groups, WIDTH).in_lanes() for x in (first[state, i], second[state, j])
                )
                rho, power = correlations[state, i, j], real(1)
                for lane in range(WIDTH):
                    powers[lane], power = power, power * rho
                terms = Variable("terms", splat(0))
                for group in loop(groups - 1, -1, -1):
                    terms.value = fma(terms.value, power, f[group] * g[group])
                first_powers = powers.reshape(1, WIDTH).in_lanes()[0]
                out[state, i, j] = sum_of_lanes(terms.value * first_powers)


def mehler(f: Series, g: Series, correlations: Array) -> Array:
    """Return E[f(u_i) g(v_j)] = Σ_m f_m g_m ρ^m over (state, i, j), from the series of f over
    (state, i) and of g over (state, j)."""
    out = np.empty(correlations.shape)
    _mehler(f.coefficients, g.coefficients, np.ascontiguousarray(correlations), out)
    return out
