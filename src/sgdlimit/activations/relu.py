"""σ(x) = max(x, 0). Its averages over two fields have closed forms, and ψ_var has none."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sgdlimit.simd.compiler import inline
from sgdlimit.simd.lanes import Real, where

_Array = NDArray[Any]

SLOPE_IS_A_STEP = True


@inline
def evaluate(x: Real) -> tuple[Real, Real]:
    return where(x < 0, 0, x), where(x > 0, 1, 0)


def _geometry(covariance: _Array, first: _Array, second: _Array) -> tuple[_Array, _Array]:
    """The area that two weights span, and the probability that both fields are positive."""
    area = np.sqrt(np.maximum(first * second - covariance**2, 0))
    return area, 0.5 - np.arctan2(area, covariance) / (2 * np.pi)


def correlation(covariance: _Array, first: _Array, second: _Array) -> _Array:
    area, both = _geometry(covariance, first, second)
    return np.asarray(area / (2 * np.pi) + covariance * both)


def learning_term(omega: _Array, weight: _Array, p: int) -> _Array:
    rows, own = omega[:p], omega.diagonal()[:p, None]
    area, both = _geometry(rows, own, omega.diagonal())
    edge = (area @ weight)[:, None] / (2 * np.pi * np.where(own > 0, own, 1))
    return np.asarray((own > 0) * ((both * weight) @ omega + edge * rows))
