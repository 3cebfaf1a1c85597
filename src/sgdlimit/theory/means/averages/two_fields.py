"""E[f(u) g(v)] for two normal fields u and v, and activations or their slopes f and g.

With independent standard normals z and y, the fields are u = norm·z and v = along·z + across·y. The
mean is a Hermite series wherever that converges fast enough. It is slow for nearly parallel fields
if the functions are sharp. There the mean is a quadrature in the plane, over y inside z, on
*panels* that stop at the functions' *knots*, between which they are smooth. That works at any norm
and correlation, at some hundred times the cost of a series.
"""

import math
from typing import NamedTuple

import numpy as np

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import WIDTH, aligned_zeros
from sgdlimit.kernels.primitives import (
    Buffer,
    Value,
    Variable,
    any_lane,
    fma,
    loop,
    splat,
    when,
    where,
)
from sgdlimit.kernels.special import exp
from sgdlimit.problem.activations.evaluation import in_kernel
from sgdlimit.problem.activations.pieces import smooth_pieces
from sgdlimit.problem.state import Array
from sgdlimit.theory.means.averages import series
from sgdlimit.theory.means.averages.protocol import Bounded
from sgdlimit.theory.means.averages.series import CORE_RADIUS, FieldFunction

_ROUNDING = 1e-16
_PANEL_ERROR = 1e-10  # As a share of the product of the two functions' root mean squares.
# Panels also stop at these places, so that their nodes resolve the normal density itself.
_DENSITY_EDGES = np.array([-CORE_RADIUS, -4.0, 0.0, 4.0, CORE_RADIUS])
_BLURRED_PANEL_WIDTH = 4  # Near one of g's knots, as a multiple of `across`.
_MAX_STATES_AT_ONCE, _MAX_PAIRS_AT_ONCE = 512, 256  # They bound the memory of series and of panels.


class Planes(NamedTuple):
    """The norm of u, and v's parts along and across u, for some pairs of fields."""

    norm: Array
    along: Array
    across: Array


def planes(covariance: Array, u_variances: Array, v_variances: Array) -> Planes:
    """Return the plane of each u_i and v_j, over (..., i, j)."""
    uu, vv = u_variances.clip(0)[..., None], v_variances.clip(0)[..., None, :]
    u_varies = uu > 0
    divisor = np.where(u_varies, uu, 1)
    across_squared = np.where(u_varies, (uu * vv - covariance**2) / divisor, vv)
    along = (covariance / np.sqrt(divisor)).clip(-np.sqrt(vv), np.sqrt(vv)) * u_varies
    return Planes(np.broadcast_to(np.sqrt(uu), along.shape), along, np.sqrt(across_squared.clip(0)))


def mean(
    f: FieldFunction,
    g: FieldFunction,
    covariance: Array,
    u_variances: Array,
    v_variances: Array,
    times_y: bool = False,
) -> Bounded:
    """Return E[f(u_i) g(v_j)] over (..., i, j), or E[f(u_i) g(v_j) y] if `times_y`.

    `covariance` is over (..., i, j), and the variances are over (..., i) and (..., j). g must be an
    activation or its slope.
    """
    covariances = covariance.reshape(-1, *covariance.shape[-2:])
    all_uu = u_variances.reshape(len(covariances), -1)
    all_vv = np.broadcast_to(v_variances, (*u_variances.shape[:-1], v_variances.shape[-1]))
    all_vv = all_vv.reshape(len(covariances), -1)
    value, error = np.empty(covariances.shape), np.empty(covariances.shape)
    for first in range(0, len(covariances), _MAX_STATES_AT_ONCE):
        chunk = slice(first, first + _MAX_STATES_AT_ONCE)
        uu = all_uu[chunk]
        vv = uu if u_variances is v_variances else all_vv[chunk]  # One series may then serve both.
        value[chunk], error[chunk] = _chunk_mean(f, g, covariances[chunk], uu, vv, times_y)
    return Bounded(value.reshape(covariance.shape), error.reshape(covariance.shape))


def _chunk_mean(
    f: FieldFunction, g: FieldFunction, covariance: Array, uu: Array, vv: Array, times_y: bool
) -> Bounded:
    """Return `mean` over (state, i, j), for the variances uu and vv. Each pair has the series,
    unless its truncation error is more than the error of the panels."""
    plane = planes(covariance, uu, vv)
    v_norm = np.sqrt(np.where(vv > 0, vv, 1))[:, None, :]
    cosine, sine = plane.along / v_norm, plane.across / v_norm
    f_series = series.expand(f, uu)
    g_series = f_series if f == g and uu is vv else series.expand(g, vv)
    if times_y:  # By parts, y becomes a derivative. That multiplies term m by √(m+1) at the most.
        value = series.mehler(f_series, series.derivative(g_series), cosine) * sine
        growth = np.sqrt(1 + series.TERMS * sine**2)
    else:
        value = series.mehler(f_series, g_series, cosine)
        growth = np.ones(())

    def outer(f_bound: Array, g_bound: Array) -> Array:
        return np.asarray(f_bound[:, :, None] * g_bound[:, None, :])

    # A series bounds four root mean squares: the function's `size`, the `tail` after its trusted
    # terms, the `error` in those, and the part `outside` the panels. Cauchy–Schwarz pairs them.
    size = outer(f_series.size, g_series.size)
    truncation = outer(f_series.tail, g_series.tail) * growth
    if (truncation > _ROUNDING * size).any():  # Otherwise this costly power is not needed.
        truncation *= np.abs(cosine) ** series.TRUSTED_TERMS
    error = truncation + outer(f_series.error, g_series.size) + outer(f_series.size, g_series.error)
    panel_error = outer(f_series.outside, g_series.size) + outer(f_series.size, g_series.outside)
    panel_error += _PANEL_ERROR * size
    if (is_slow := truncation > panel_error).any():
        value[is_slow] = _panel_means(f, g, Planes(*(part[is_slow] for part in plane)), times_y)
        error[is_slow] = panel_error[is_slow]
    if f.has_jumps and g.has_jumps:  # The mean then follows the angle, which rounding blurs near 0.
        is_same_field = (covariance == uu[:, :, None]) & (covariance == vv[:, None, :])
        error += np.where(is_same_field, 0, size * _ROUNDING / sine.clip(np.sqrt(_ROUNDING)))
    return Bounded(value, error)


def _clip(x: Value, low: Value, high: Value) -> Value:
    return where(x > low, where(x < high, x, high), low)


@Kernel
def _means_over_y(
    g: FieldFunction,
    times_y: bool,
    centres: Buffer,
    widths: Buffer,
    knots: Buffer,
    edges: Buffer,
    nodes: Buffer,
    weights: Buffer,
    out: Buffer,
) -> None:
    """Write the mean over y of g(centre + width·y), or of y times that, for each centre and width.

    A panel is the overlap of a piece between two of g's `knots` with a piece between two `edges`.
    """
    for group in loop(out.length):
        centre, width = centres.in_lanes()[group], widths.in_lanes()[group]
        mean = Variable("mean", splat(0))
        for piece in loop(knots.length - 1):
            begin, end = ((knots[piece + side] - centre) / width for side in (0, 1))
            for panel in loop(edges.length - 1):
                low, high = (_clip(x, edges[panel], edges[panel + 1]) for x in (begin, end))
                half = (high - low) * 0.5
                with when(any_lane(half > 0)):
                    for node in loop(nodes.length):
                        y = fma(half, nodes[node] + 1, low)
                        value = in_kernel(g.activation, fma(width, y, centre), g.form == "slope")
                        term = value * (exp(y * y * -0.5) * half * weights[node])
                        mean.value += where(half > 0, term * y if times_y else term, 0)
        out.in_lanes()[group] = mean.value * (1 / math.sqrt(2 * math.pi))


def _edges_in_z(f: FieldFunction, g: FieldFunction, plane: Planes) -> Array:
    """Return the edges of the outer panels, over (pair, edge). They lie at f's knots, and around
    g's knots, which the mean over y blurs to the width `across`."""
    norm, along, across = (part[:, None] for part in plane)
    width = np.maximum(_BLURRED_PANEL_WIDTH * across, 1e-14)
    # Each knot gets the five nearest multiples of the width, so close knots share their edges.
    nearest = np.rint(smooth_pieces(g.activation).knots / width)
    blurred_knots = np.hstack([(nearest + offset) * width for offset in range(-2, 3)])
    with np.errstate(all="ignore"):
        edges = np.hstack([smooth_pieces(f.activation).knots / norm, blurred_knots / along])
    edges = np.nan_to_num(edges).clip(-CORE_RADIUS, CORE_RADIUS)
    return np.sort(np.hstack([edges, np.tile(_DENSITY_EDGES, (len(edges), 1))]))


def _aligned_copy(values: Array) -> Array:
    copy = aligned_zeros(values.size // WIDTH)
    copy.reshape(values.shape)[:] = values
    return copy


def _panel_means(f: FieldFunction, g: FieldFunction, plane: Planes, times_y: bool) -> Array:
    """Return E[f(u) g(v)], or E[f(u) g(v) y], by quadrature in each of a list of planes."""
    means = np.empty(len(plane.norm))
    knots = np.concatenate([[-np.inf], smooth_pieces(g.activation).knots, [np.inf]])
    rule = _DENSITY_EDGES, series.PANEL_NODES, series.PANEL_WEIGHTS
    for first in range(0, len(means), _MAX_PAIRS_AT_ONCE):
        chunk = slice(first, first + _MAX_PAIRS_AT_ONCE)
        edges = _edges_in_z(f, g, Planes(*(part[chunk] for part in plane)))
        pair, panel = np.nonzero(edges[:, 1:] > edges[:, :-1])
        z, weights = series.panel_quadrature(edges[pair, panel], edges[pair, panel + 1])
        norm, along, across = (part[chunk][pair, None] for part in plane)
        centres = _aligned_copy(along * z)
        widths = _aligned_copy(np.broadcast_to(across.clip(1e-150), z.shape))
        inner = aligned_zeros(len(centres))
        _means_over_y(g, times_y, centres, widths, knots, *rule, inner)
        terms = f.at(norm, z) * inner.reshape(z.shape) * series.normal_density(z) * weights
        means[chunk] = np.bincount(pair, terms.sum(axis=1), len(edges))
    return means
