"""The closed forms of the Gaussian averages for σ(x) = erf(x/√2) (Saad and Solla, 1995).

The fields λ of the p students and then the k teachers are normal with the covariance Ω, and the
residual is E = Σ_a weight_a σ(λ_a) + √noise ζ. The mean of two σ is an arcsine. Since σ′ is itself
a Gaussian, a factor σ′(λ_j) only *tilts* the fields' law into another normal one. So the ODE's
learning term, the mean of E σ′(λ_j) λ_b, and its variance term, the mean of E² σ′(λ_j) σ′(λ_l), are
exact too. They are compiled as kernels, which work on the several *lanes* of a vector at once.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import WIDTH, aligned_zeros
from sgdlimit.kernels.linear_algebra import dot
from sgdlimit.kernels.primitives import (
    Buffer,
    Index,
    Value,
    Variable,
    fma,
    loop,
    minimum,
    splat,
    sqrt,
)
from sgdlimit.kernels.special import asin
from sgdlimit.problem.state import Array
from sgdlimit.theory.means.averages.protocol import Accuracy, Bounded, Residual

_TWO_OVER_PI = 2 / math.pi
_MIN_TERMS_FOR_THREADS = 10**7  # In the variance term's sums. It is some milliseconds of work.


def correlation(covariance: Array, u_variance: Array, v_variance: Array) -> Array:
    """Return E[σ(u) σ(v)], from the covariance and the variances of u and v."""
    angle: Array = np.arcsin(covariance / np.sqrt((1 + u_variance) * (1 + v_variance)))
    angle *= _TWO_OVER_PI
    return angle


def correlation_in_kernel(covariance: Value, u_variance: Value, v_variance: Value) -> Value:
    """Return E[σ(u) σ(v)] as `correlation` does, inside a kernel."""
    return asin(covariance / sqrt((1 + u_variance) * (1 + v_variance))) * _TWO_OVER_PI


def _pair_variance(
    u: Buffer,
    v: Buffer,
    norms: Buffer,
    pair: tuple[Value, Value, Value],
    omega: Buffer,
    weight: Buffer,
    noise: Value,
) -> Value:
    """Return the mean of E² σ′(λ_j) σ′(λ_l), where E² = noise + Σ_ab weight_ab σ_a σ_b.

    `pair` is Ω_jj, Ω_ll and Ω_jl. u and v come in as Ω's rows j and l, and are overwritten so that
    Ω − uuᵀ − vvᵀ is the covariance that the two slopes tilt Ω to. `norms` is work space.
    """
    s_j, s_l, q = 1 + pair[0], 1 + pair[1], pair[2]
    determinant = s_j * s_l - q * q
    u_scale, v_scale, share = 1 / sqrt(s_j), sqrt(s_j / determinant), q / s_j
    mean = Variable("mean", splat(0))
    for a in loop(weight.length):
        ua, va = u[a] * u_scale, (v[a] - share * u[a]) * v_scale
        norm = 1 / sqrt(1 + omega[a, a] - ua * ua - va * va)
        u[a], v[a], norms[a] = ua, va, norm
        row, angle = Variable("row", splat(0)), Variable("angle", splat(0))
        for b in loop(a + 1):
            angle.value = asin(fma(-ua, u[b], fma(-va, v[b], omega[a, b])) * (norm * norms[b]))
            row.value = fma(weight[a, b], angle.value, row.value)
        mean.value += fma(row.value, 2, angle.value * -weight[a, a])  # The diagonal counts once.
    return fma(mean.value, _TWO_OVER_PI, noise) * _TWO_OVER_PI / sqrt(determinant)


@Kernel
def _variances(
    omega: Buffer, weight: Buffer, noise: Value, pairs: Buffer, work: Buffer, out: Buffer
) -> None:
    """Write the variance term to `out`, with one pair (j, l) in each lane.

    `work` has three rows of p+k+1. Their last entries hold the pair's Ω_jj, Ω_ll and Ω_jl.
    """
    n = omega.length
    u, v, norms = (work.in_lanes()[row] for row in range(3))
    for group in loop(out.length):
        for lane in loop(WIDTH):  # Spare lanes repeat the last pair.
            pair = pairs[minimum(group * WIDTH + lane, pairs.length - 1)]
            j, l = pair[0], pair[1]
            for a in loop(n):
                work[0, a, lane], work[1, a, lane] = omega[j, a], omega[l, a]
            for row, entry in enumerate([omega[j, j], omega[l, l], omega[j, l]]):
                work[row, n, lane] = entry
        pair_overlaps = u[n], v[n], norms[n]
        out.in_lanes()[group] = _pair_variance(u, v, norms, pair_overlaps, omega, weight, noise)


def _learning_row(omega: Buffer, weight: Buffer, j: Index, variances: Buffer, H: Buffer) -> None:
    """Write row j of H, where HΩ is the learning term. `variances` is Ω's diagonal."""
    s_j = 1 + variances[j]
    for a in loop(weight.length):
        q = omega[j, a]
        H[a] = _TWO_OVER_PI * weight[a] / sqrt(s_j * (1 + variances[a]) - q * q)
    H[j] -= dot(H, omega[j], weight.length) / s_j


@Kernel
def _learning(omega: Buffer, weight: Buffer, variances: Buffer, H: Buffer) -> None:
    for j in loop(H.length):
        _learning_row(omega, weight, j, variances, H[j])


@Kernel
def terms_at_states(
    omegas: Buffer,
    weight: Buffer,
    pair_weight: Buffer,
    noise: Value,
    work: Buffer,
    learning: Buffer,
    variance: Buffer,
) -> None:
    """Write both terms at many states, with one flattened Ω in each lane.

    `learning` gets the p rows of HΩ, and `variance` the variance term's lower triangle by rows.
    `weight`, `pair_weight` and `noise` are a `Residual`, and `work` has three rows of p+k.
    """
    n = weight.length
    u, v, norms = (work.in_lanes()[row] for row in range(3))
    for group in loop(omegas.length):
        omega = omegas.in_lanes()[group].reshape(n, n)
        for j in loop(learning.shape[1]):
            for a in loop(n):  # Here v holds the variances, and u gets row j of H.
                v[a] = omega[a, a]
            _learning_row(omega, weight, j, v, u)
            for b in loop(n):
                learning.in_lanes()[group, j, b] = dot(u, omega[b], n)
            for l in loop(j + 1):
                for a in loop(n):
                    u[a], v[a] = omega[j, a], omega[l, a]
                pair = omega[j, j], omega[l, l], omega[j, l]
                variance.in_lanes()[group, j * (j + 1) // 2 + l] = _pair_variance(
                    u, v, norms, pair, omega, pair_weight, noise
                )


class ErfAverages:
    """The `protocol.Averages` of erf. A large variance term is shared among `threads`."""

    learning_accuracy: Accuracy = "exact"
    variance_accuracy: Accuracy = "exact"
    has_sampled = False

    def __init__(self, k: int, threads: int) -> None:
        self._k, self._threads = k, threads

    def learning_term(self, omega: Array, residual: Residual) -> Bounded:
        H = np.empty((len(omega) - self._k, len(omega)))
        _learning(np.ascontiguousarray(omega), residual.weight, omega.diagonal().copy(), H)
        return Bounded(H)

    def variance_term(self, omega: Array, residual: Residual, pairs: Array) -> Bounded:
        def term(chunk: Array) -> Array:
            out = np.empty((math.ceil(len(chunk) / WIDTH), WIDTH))
            work = aligned_zeros(3, len(omega) + 1)
            _variances(omega, residual.pair_weight, residual.noise, chunk, work, out)
            return out.ravel()[: len(chunk)]

        omega, pairs = np.ascontiguousarray(omega), np.ascontiguousarray(pairs)
        if self._threads == 1 or len(pairs) * omega.size < _MIN_TERMS_FOR_THREADS:
            return Bounded(term(pairs))
        with ThreadPoolExecutor(self._threads) as pool:
            terms = list(pool.map(term, np.array_split(pairs, self._threads)))
        return Bounded(np.concatenate(terms))
