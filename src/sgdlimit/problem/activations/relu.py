"""σ(x) = max(x, 0). Its averages over two fields have closed forms, and ψ_var has none."""

import numpy as np

from sgdlimit.problem.activations import Definition
from sgdlimit.problem.state import Array
from sgdlimit.simd.compiler import inline
from sgdlimit.simd.lanes import Real, where


@inline
def evaluate(x: Real) -> tuple[Real, Real]:
    return where(x < 0, 0, x), where(x > 0, 1, 0)


def _geometry(covariance: Array, first: Array, second: Array) -> tuple[Array, Array]:
    """The area that two weights span, and the probability that both fields are positive."""
    area = np.sqrt(np.maximum(first * second - covariance**2, 0))
    return area, 0.5 - np.arctan2(area, covariance) / (2 * np.pi)


def correlation(covariance: Array, first: Array, second: Array) -> Array:
    area, both = _geometry(covariance, first, second)
    return np.asarray(area / (2 * np.pi) + covariance * both)


def learning_term(omega: Array, weight: Array, p: int) -> Array:
    rows, own = omega[:p], omega.diagonal()[:p, None]
    area, both = _geometry(rows, own, omega.diagonal())
    edge = (area @ weight)[:, None] / (2 * np.pi * np.where(own > 0, own, 1))
    return np.asarray((own > 0) * ((both * weight) @ omega + edge * rows))


DEFINITION = Definition(
    evaluate,
    correlation=correlation,
    learning_term=learning_term,
    slope_jumps=True,
    slope_is_a_step=True,
)
