"""Gauss-Legendre quadrature on each of several panels."""

import numpy as np

from sgdlimit.problem.state import Array

NODES, WEIGHTS = np.polynomial.legendre.leggauss(16)


def on_panels(low: Array, high: Array) -> tuple[Array, Array]:
    """Points and weights, along a new last axis."""
    half = (high - low)[..., None] / 2
    return (high + low)[..., None] / 2 + half * NODES, half * WEIGHTS


def density(z: Array) -> Array:
    return np.asarray(np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
