"""Activations, one file each. A file's name is the activation's name."""

import importlib
import pkgutil
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

NAMES = tuple(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))

_Matrix = NDArray[np.float64]


class Activation(Protocol):
    """What an activation's file defines. Expectations are over λ ~ N(0, omega), students first."""

    def evaluate(self, x: Any) -> tuple[Any, Any]:
        """σ(x) and σ′(x), on lanes, for the kernels."""

    def correlation(self, covariance: _Matrix, first: _Matrix, second: _Matrix) -> _Matrix:
        """E[σ(u) σ(v)], from the covariance of u and v and their variances; it broadcasts."""

    def learning_term(self, omega: _Matrix, weight: _Matrix, p: int) -> _Matrix:
        """Σ_a weight_a E[σ(λ_a) σ′(λ_j) λ_b], over students j and all units b."""

    def variance_term(
        self, omega: _Matrix, weight: _Matrix, noise: float, pairs: NDArray[np.int64]
    ) -> _Matrix:
        """E[σ′(λ_j) σ′(λ_l) (noise + Σ_ab weight_ab σ(λ_a) σ(λ_b))] for each row (j, l)."""


def find(name: str) -> Activation:
    """The activation's module. It is imported late, because it needs numba."""
    return cast(Activation, importlib.import_module(f"{__name__}.{name}"))
