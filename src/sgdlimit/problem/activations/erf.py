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
    angle *= 2 / math.pi
    return angle


@inline
def lane_correlation(covariance: Real, first: Real, second: Real) -> Real:
    return asin(covariance / sqrt((1 + first) * (1 + second))) * (2 / math.pi)


def learning_term(omega: Array, weight: Array, p: int) -> Array:
    s, rows = 1 + omega.diagonal(), omega[:p]
    H: Array = np.outer(s[:p], s)  # The rest is in place, since p may be in the thousands.
    H -= rows * rows
    np.divide(2 / math.pi * weight, np.sqrt(H, out=H), out=H)
    own = np.arange(p)
    H[own, own] -= np.einsum("jb,jb->j", H, rows) / s[:p]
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


@kernel
def terms_of_many(
    omegas: Array, weight: Array, noise: float, work: Array, pulls: Array, variances: Array
) -> None:
    """The two terms above for one Ω in each lane. `ClosedForms` gives the shapes."""
    n, p = len(weight), pulls.shape[1]
    u, v, norm = lanes(work, 0), lanes(work, n), lanes(work, 2 * n)
    for group in range(len(omegas)):
        omega, pull = lanes(omegas[group], 0), lanes(pulls[group], 0)
        variance = lanes(variances[group], 0)
        for j in range(p):
            s_j, own = 1 + omega[j * n + j], splat(0)
            for a in range(n):
                q = omega[j * n + a]
                u[a] = 2 / math.pi * weight[a] / sqrt(s_j * (1 + omega[a * n + a]) - q * q)
                own = fma(u[a], q, own)
            u[j] = u[j] - own / s_j
            for b in range(n):
                entry = splat(0)
                for a in range(n):
                    entry = fma(u[a], omega[a * n + b], entry)
                pull[j * n + b] = entry

            for l in range(j + 1):
                q = omega[j * n + l]
                determinant = s_j * (1 + omega[l * n + l]) - q * q
                u_scale, v_scale, share = 1 / sqrt(s_j), sqrt(s_j / determinant), q / s_j
                mean = splat(0)
                for a in range(n):
                    u[a] = omega[j * n + a] * u_scale
                    v[a] = (omega[l * n + a] - share * omega[j * n + a]) * v_scale
                    norm[a] = 1 / sqrt(1 + omega[a * n + a] - u[a] * u[a] - v[a] * v[a])
                    for b in range(a + 1):
                        tilted = omega[a * n + b] - u[a] * u[b] - v[a] * v[b]
                        both = weight[a] * weight[b] * (1 if a == b else 2)
                        mean = fma(both, asin(tilted * norm[a] * norm[b]), mean)
                total = fma(mean, 2 / math.pi, noise) * (2 / math.pi)
                variance[j * (j + 1) // 2 + l] = total / sqrt(determinant)


DEFINITION = Definition(
    evaluate,
    closed_forms=ClosedForms(
        correlation=correlation,
        lane_correlation=lane_correlation,
        learning_term=learning_term,
        variance_term=variance_term,
        terms_of_many=terms_of_many,
    ),
)
