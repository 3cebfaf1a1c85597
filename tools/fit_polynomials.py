"""Print the fitted coefficients in ``sgdlimit/simd/special.py``. The others are Taylor's."""

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx


def fit(x: np.ndarray, y: np.ndarray, weight: np.ndarray, degree: int) -> list[float]:
    """Weighted least squares, refined on its own residual in extended precision."""
    found = np.zeros(degree + 1, dtype=np.longdouble)
    for _ in range(3):
        residual = (y - np.polyval(found[::-1], x.astype(np.longdouble))).astype(float)
        found += (
            Chebyshev.fit(x, residual, degree, w=weight, rcond=1e-18).convert(kind=Polynomial).coef
        )
    return [float(c) for c in found]


nodes = (1 - np.cos(np.pi * (np.arange(4000) + 0.5) / 4000)) / 2

x = 8.3 * nodes
print("_MILLS =", fit(x, (erfcx(x / np.sqrt(2)) - 1) / x, x * (np.exp(-x * x / 2) + 1e-13), 23))

x = np.sqrt(nodes.astype(np.longdouble)) / 2
print("_ASIN =", fit((x * x).astype(float), (np.arcsin(x) - x) / x**3, (x**3).astype(float), 10))
