"""σ(x) = erf(x/√2), whose Gaussian averages have closed forms (Saad and Solla, 1995)."""

import math

import numpy as np

from sgdlimit.problem.activations._definition import ClosedForms, Definition
from sgdlimit.problem.state import Array
from sgdlimit.simd.compiler import inline, kernel
from sgdlimit.simd.lanes import WIDTH, Real, aligned, fma, lanes, negate, splat, sqrt
from sgdlimit.simd.special import asin, erf_and_bell

_PEAK = math.sqrt(2 / math.pi)


@inline
def evaluate(x: Real) -> tuple[Real, Real]:
    value, bell = erf_and_bell(x)
    return value, bell * _PEAK


def correlation(covariance: Array, first: Array, second: Array) -> Array:
    angle: Array = np.arcsin(covariance / np.sqrt((1 + first) * (1 + second)))
    return 2 / math.pi * angle


@inline
def lane_correlation(covariance: Real, first: Real, second: Real) -> Real:
    return asin(covariance / sqrt((1 + first) * (1 + second))) * (2 / math.pi)


def learning_term(omega: Array, weight: Array, p: int) -> Array:
    s, rows = 1 + omega.diagonal(), omega[:p]
    H: Array = 2 / math.pi * weight / np.sqrt(s[:p, None] * s - rows * rows)
    own = np.arange(p)
    H[own, own] -= (H * rows).sum(axis=1) / s[:p]
    return H


def variance_term(omega: Array, weight: Array, noise: float, pairs: Array) -> Array:
    out = aligned(math.ceil(len(pairs) / WIDTH))
    _variance(omega, weight, noise, pairs, aligned(3, len(omega) + 1), out)
    return out.ravel()[: len(pairs)]


@kernel
def _variance(
    omega: Array, weight: Array, noise: float, pairs: Array, work: Array, out: Array
) -> None:
    """One pair (j, l) in each lane. σ′(λ_j) σ′(λ_l) tilts the covariance to Ω - uuᵀ - vvᵀ."""
    n = len(omega)
    u_numbers, v_numbers, norm_numbers = work[0], work[1], work[2]
    u, v, norm = lanes(u_numbers, 0), lanes(v_numbers, 0), lanes(norm_numbers, 0)
    result = lanes(out, 0)
    for group in range(len(out)):
        for lane in range(WIDTH):
            pair = min(group * WIDTH + lane, len(pairs) - 1)
            j, l = pairs[pair, 0], pairs[pair, 1]
            for a in range(n):
                u_numbers[a, lane] = omega[j, a]
                v_numbers[a, lane] = omega[l, a]
            # The spare last row of each brings one more number into lanes.
            u_numbers[n, lane] = 1 + omega[j, j]
            v_numbers[n, lane] = 1 + omega[l, l]
            norm_numbers[n, lane] = omega[j, l]
        s_j, s_l, q = u[n], v[n], norm[n]
        determinant = s_j * s_l - q * q
        u_scale = 1 / sqrt(s_j)
        v_scale = sqrt(s_j / determinant)
        share = q / s_j
        mean = splat(0)
        for a in range(n):
            ua = u[a] * u_scale
            va = (v[a] - share * u[a]) * v_scale
            na = 1 / sqrt(1 + omega[a, a] - ua * ua - va * va)
            u[a], v[a], norm[a] = ua, va, na
            ua, va = negate(ua), negate(va)
            row, angle = splat(0), splat(0)
            for b in range(a + 1):
                angle = asin(fma(ua, u[b], fma(va, v[b], omega[a, b])) * (na * norm[b]))
                row = fma(weight[a, b], angle, row)
            mean = mean + fma(row, 2, angle * -weight[a, a])  # The diagonal counts once.
        result[group] = fma(mean, 2 / math.pi, noise) * (2 / math.pi) / sqrt(determinant)


DEFINITION = Definition(
    evaluate,
    closed_forms=ClosedForms(
        correlation=correlation,
        lane_correlation=lane_correlation,
        learning_term=learning_term,
        variance_term=variance_term,
    ),
)
