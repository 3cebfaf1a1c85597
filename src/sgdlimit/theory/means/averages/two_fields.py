"""Averages over two fields u and v, for any functions: by a series where that is good enough."""

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.theory.means.averages import panels, series
from sgdlimit.theory.means.averages.protocol import Bounded
from sgdlimit.theory.means.averages.series import Factor

_STATES_AT_ONCE = 512
_ROUNDING = 1e-16


def planes(covariance: Array, first: Array, second: Array) -> panels.Planes:
    """For each u_i and v_j, over the last two axes."""
    own, other = first.clip(0)[..., None], second.clip(0)[..., None, :]
    norm, varies = np.sqrt(own), own > 0
    divisor = np.where(varies, own, 1)
    left_over = np.where(varies, (own * other - covariance**2) / divisor, other)
    along = (covariance / np.sqrt(divisor)).clip(-np.sqrt(other), np.sqrt(other)) * varies
    return panels.Planes(np.broadcast_to(norm, along.shape), along, np.sqrt(left_over.clip(0)))


def _mean(
    f: Factor, g: Factor, covariance: Array, first: Array, second: Array, times_y: bool
) -> Bounded:
    """Over (state, i, j)."""
    plane = planes(covariance, first, second)
    length = np.sqrt(np.where(second > 0, second, 1))[:, None, :]
    cosine, sine = plane.along / length, plane.across / length
    of_f = series.expand(f, first)
    of_g = of_f if f == g and first is second else series.expand(g, second)
    if times_y:  # By parts, y becomes a derivative. That multiplies a term by √(m+1) at the most.
        value = series.mehler(of_f, series.differentiated(of_g), cosine) * sine
        growth = np.sqrt(1 + series.TERMS * sine**2)
    else:
        value = series.mehler(of_f, of_g, cosine)
        growth = np.ones(())

    def product(of_first: Array, of_second: Array) -> Array:
        return np.asarray(of_first[:, :, None] * of_second[:, None, :])

    size = product(of_f.size, of_g.size)
    cut_off = product(of_f.tail, of_g.tail) * growth
    if (cut_off > _ROUNDING * size).any():
        cut_off *= np.abs(cosine) ** series.SURE_TERMS
    error = cut_off + product(of_f.error, of_g.size) + product(of_f.size, of_g.error)
    of_panels = product(of_f.outside, of_g.size) + product(of_f.size, of_g.outside)
    of_panels += panels.ERROR * size
    slow = cut_off > of_panels
    if slow.any():
        value[slow] = panels.means(f, g, panels.Planes(*(x[slow] for x in plane)), times_y)
        error[slow] = of_panels[slow]
    if f.jumps and g.jumps:  # The mean then follows the angle, which rounding blurs near 0.
        is_itself = (covariance == first[:, :, None]) & (covariance == second[:, None, :])
        error += np.where(is_itself, 0, size * _ROUNDING / sine.clip(np.sqrt(_ROUNDING)))
    return Bounded(value, error)


def mean(
    f: Factor, g: Factor, covariance: Array, first: Array, second: Array, times_y: bool = False
) -> Bounded:
    """E[f(u_i) g(v_j)] over the last two axes, from the variances of the u and of the v.

    With `times_y`, the product also has y: the part of v that is independent of u, standardised.
    """
    covariances = covariance.reshape(-1, *covariance.shape[-2:])
    firsts = first.reshape(len(covariances), -1)
    seconds = np.broadcast_to(second, (*first.shape[:-1], second.shape[-1]))
    seconds = seconds.reshape(len(covariances), -1)
    value, error = np.empty(covariances.shape), np.empty(covariances.shape)
    for begin in range(0, len(covariances), _STATES_AT_ONCE):
        some = slice(begin, begin + _STATES_AT_ONCE)
        of_u = firsts[some]
        of_v = of_u if first is second else seconds[some]
        value[some], error[some] = _mean(f, g, covariances[some], of_u, of_v, times_y)
    return Bounded(value.reshape(covariance.shape), error.reshape(covariance.shape))
