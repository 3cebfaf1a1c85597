"""The Hermite series of f(s·z), where z is a standard normal.

Its coefficients depend only on the norm s, and smoothly, even where f jumps. So they are found once
at some norms in each narrow range, and interpolated.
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
from sgdlimit.theory.means.averages import gauss

TERMS = 128
SURE_TERMS = TERMS - 2  # The rest count towards the tail, so that a series can be shifted by one.
NEAR = 10  # Standard deviations. `panels` leaves out what is further.
_FAR = 24  # The last term has died away by then.
_RANGES_AN_OCTAVE = 4
_ZERO = -(10**6)  # The number of the range that holds only the norm 0.
_NORMS = chebyshev.chebpts1(18)  # Where in a range the coefficients are found.
_TO_CHEBYSHEV = np.linalg.inv(chebyshev.chebvander(_NORMS, len(_NORMS) - 1))
_QUADRATURE_ERROR = 1e-13


class Factor(NamedTuple):
    """A function of a field λ = s·z: σ(λ), σ′(λ), or z·σ′(λ)."""

    activation: AnyActivation
    form: Literal["value", "slope", "tilted slope"] = "value"

    def at(self, norm: Array, z: Array) -> Array:
        found = on_array(self.activation, norm * z, order=int(self.form != "value"))
        return found * z if self.form == "tilted slope" else found

    @property
    def jumps(self) -> bool:
        of = smooth_pieces(self.activation)
        return len(of.jumps if self.form == "value" else of.slope_jumps) > 0


class Series(NamedTuple):
    """But for the coefficients, each is a bound on a root mean square."""

    coefficients: Array  # Along the last axis.
    size: Array  # The function's.
    tail: Array  # That of all terms after the `SURE_TERMS`.
    error: Array  # That of the coefficients' errors.
    outside: Array  # The function's, beyond `NEAR` or beyond the reach of its knots.


@functools.lru_cache(maxsize=2048)
def _range(factor: Factor, number: int) -> Series:
    """The series for the norms in one range. Its coefficients are themselves a Chebyshev series in
    ln s."""
    norms = 2 ** ((number + (_NORMS[:, None] + 1) / 2) / _RANGES_AN_OCTAVE)
    of = smooth_pieces(factor.activation)
    even = np.tile(np.arange(-_FAR, _FAR + 0.25, 0.5), (len(norms), 1))
    edges = np.sort(np.hstack([even, (of.knots / norms.clip(1e-300)).clip(-_FAR, _FAR)]))
    z, weights = (x.reshape(len(norms), -1) for x in gauss.on_panels(edges[:, :-1], edges[:, 1:]))
    values = factor.at(norms, z)
    values[~np.isfinite(values) & (np.abs(z) > NEAR + 2)] = 0  # No input ever gets there.

    # With √(density × weight) in each function, a mean of a product is a dot product.
    before, hermite = np.zeros_like(z), np.sqrt(gauss.density(z) * weights)
    whole = values * hermite
    rest = whole.copy()
    coefficients = np.empty((len(norms), TERMS))
    for m in range(TERMS):
        coefficients[:, m] = (whole * hermite).sum(axis=1)
        if m < SURE_TERMS:
            rest -= coefficients[:, m, None] * hermite
        before, hermite = hermite, (z * hermite - np.sqrt(m) * before) / np.sqrt(m + 1)

    def bound(function: Array) -> Array:
        return np.asarray(1.5 * np.linalg.norm(function, axis=1).max())

    table = aligned_zeros(len(_NORMS), TERMS // WIDTH)
    table.reshape(coefficients.shape)[:] = _TO_CHEBYSHEV @ coefficients
    unfollowed = bound(whole * ((np.abs(norms * z) > of.reach) | (np.abs(z) > _FAR - 1)))
    error = np.linalg.norm(table[-2:]) + _QUADRATURE_ERROR * bound(whole) + 2 * unfollowed
    outside = bound(whole * (np.abs(z) > NEAR)) + 2 * unfollowed
    return Series(table, bound(whole), bound(rest), error, outside)


@Kernel
def _interpolate(table: Buffer, places: Buffer, rows: Buffer, out: Buffer) -> None:
    """Sum Chebyshev's series at the place of each of these rows."""
    for number in loop(rows.length):
        row, x = rows[number], places[rows[number]]
        basis, following = Variable("basis", real(1)), Variable("following", x)
        for order in loop(table.length):
            add_multiple(out.in_lanes()[row], basis.value, table.in_lanes()[order], TERMS // WIDTH)
            basis.value, following.value = following.value, 2 * x * following.value - basis.value


def expand(factor: Factor, variances: Array) -> Series:
    """The series at each variance. A variance that is not finite is taken as 0."""
    flat = variances.ravel()
    positive = (flat > 0) & np.isfinite(flat)
    position = np.log2(np.where(positive, flat, 1)) / 2 * _RANGES_AN_OCTAVE
    ranges = np.where(positive, np.floor(position), _ZERO).astype(int)
    places = 2 * (position - np.floor(position)) - 1
    coefficients = aligned_zeros(len(flat), TERMS // WIDTH)
    bounds = np.empty((4, len(flat)))
    for number in np.unique(ranges).tolist():
        with np.errstate(all="ignore"):
            table, *of_range = _range(factor, number)
        rows = np.flatnonzero(ranges == number)
        _interpolate(table, places, rows, coefficients)
        bounds[:, rows] = np.array(of_range)[:, None]
    shaped = coefficients.reshape(*variances.shape, TERMS)
    return Series(shaped, *bounds.reshape(4, *variances.shape))


def differentiated(series: Series) -> Series:
    """The series of the derivative in z. Its bounds are still those of the function itself."""
    coefficients = aligned_zeros(series.coefficients.size // WIDTH).reshape(
        series.coefficients.shape
    )
    coefficients[..., :-1] = series.coefficients[..., 1:] * np.sqrt(np.arange(1, TERMS))
    return series._replace(coefficients=coefficients)


@Kernel
def _mehler(first: Buffer, second: Buffer, correlations: Buffer, out: Buffer) -> None:
    """Each lane sums every eighth term, by Horner's scheme in ρ⁸."""
    groups, powers = TERMS // WIDTH, local("powers", WIDTH, is_wide=False)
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
                out[state, i, j] = sum_of_lanes(
                    terms.value * powers.reshape(1, WIDTH).in_lanes()[0]
                )


def mehler(first: Series, second: Series, correlations: Array) -> Array:
    """E[f(u_i) g(v_j)] = Σ_m f_m g_m ρ^m, over (state, i, j)."""
    out = np.empty(correlations.shape)
    _mehler(first.coefficients, second.coefficients, np.ascontiguousarray(correlations), out)
    return out
