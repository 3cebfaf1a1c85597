"""Fields at scrambled Sobol' points. Those are fixed, so a mean is smooth in Ω.

Set 0 is the one to use. Its `REPLICATES` are smaller, independent sets, which estimate its error.
"""

import functools
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.language import inputs
from sgdlimit.problem.state import Array

REPLICATES = (1, 2, 3, 4)
# Times the largest gap to a replicate. That misses the true error less than once in a hundred.
MARGIN = 2
_POINTS = 2**16
_ROUNDING = 1e-15


class Points(NamedTuple):
    """Each has the points along its last axis."""

    fields: Array
    probability: Array


@functools.lru_cache(maxsize=10)
def _standard(dimensions: int, replicate: int, count: int) -> Points:
    """The points are drawn too wide, and weighted. The integrand then dies away at the edges of the
    unit cube, which in few dimensions makes the error far smaller."""
    from scipy.special import ndtri
    from scipy.stats import qmc

    inputs.check_sampled_dimensions(dimensions + 1)
    uniform = qmc.Sobol(dimensions + 1, rng=np.random.default_rng(replicate)).random(count)
    normals = ndtri(uniform + 2.0**-31).T
    variance = 1 + 4 / dimensions**2
    probability = np.exp((1 - variance) / 2 * (normals[:-1] ** 2).sum(axis=0))
    fields = np.ascontiguousarray(np.sqrt(variance) * normals[:-1])
    return Points(fields, probability / probability.sum())


def symmetric_root(covariance: Array) -> Array:
    """Unlike eigenvectors, it has no choices to jump between, or to differ between libraries."""
    values, vectors = np.linalg.eigh(covariance)
    roots = np.sqrt(np.maximum(values, 0))
    return np.asarray((vectors * roots[..., None, :]) @ vectors.swapaxes(-1, -2))


def inverse_root(covariance: Array) -> Array:
    """The symmetric one, within the space that the covariance spans."""
    values, vectors = np.linalg.eigh(covariance)
    spanned = values > len(values) * _ROUNDING * values[-1]
    return np.asarray((vectors[:, spanned] / np.sqrt(values[spanned])) @ vectors[:, spanned].T)


@functools.lru_cache(maxsize=64)
def _teachers_inverse_root(P: bytes, k: int) -> Array:
    """A solver asks for the same teachers at each of its states."""
    return inverse_root(np.frombuffer(P).reshape(k, k))


def teachers_first_root(omega: Array, k: int) -> Array:
    """The teachers' fields take the first k coordinates, and so never cross one of their jumps. Any
    leading axes must share the teachers' block."""
    p, root = omega.shape[-1] - k, np.zeros_like(omega)
    if not np.isfinite(omega).all():
        return root * np.nan
    P = omega[..., p:, p:].reshape(-1, k, k)[0]
    root[..., :k] = omega[..., p:] @ _teachers_inverse_root(P.tobytes(), k)
    inside = root[..., :p, :k]
    root[..., :p, k:] = symmetric_root(omega[..., :p, :p] - inside @ inside.swapaxes(-1, -2))
    return root


def points(omega: Array, k: int, replicate: int) -> Points:
    normals = _standard(len(omega), replicate, _POINTS // 4 if replicate else _POINTS)
    return normals._replace(fields=teachers_first_root(omega, k) @ normals.fields)
