"""Print the fitted coefficients in ``sgdlimit/kernels/special.py``."""

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from numpy.polynomial.polynomial import polyval, polyvander
from scipy.special import erfcx

# Chebyshev's nodes on [0, 1].
NODES = (1 - np.cos(np.pi * (np.arange(4000, dtype=np.longdouble) + 0.5) / 4000)) / 2


def fit(x: np.ndarray, y: np.ndarray, weight: np.ndarray, degree: int) -> list[float]:
    """Return a polynomial's coefficients by weighted least squares, refined on their own residual
    in extended precision."""
    coefficients = np.zeros(degree + 1, dtype=np.longdouble)
    for _ in range(3):
        residual = (y - polyval(x, coefficients)).astype(float)
        series = Chebyshev.fit(
            x.astype(float), residual, degree, w=weight.astype(float), rcond=1e-18
        )
        coefficients += series.convert(kind=Polynomial).coef
    return list(map(float, coefficients))


def fit_ratio(x: np.ndarray, y: np.ndarray, weight: np.ndarray, degree: int) -> list[list[float]]:
    """Return a numerator of this degree and a denominator of one more, both 1 at 0. Each round is a
    linear fit, which is weighted by the last denominator (Sanathanan and Koerner)."""
    powers = polyvander(x, degree + 1)[:, 1:]
    design = np.hstack([powers[:, :-1], -y[:, None] * powers])
    coefficients = np.zeros(2 * degree + 1, dtype=np.longdouble)
    for _ in range(30):
        rows = weight / (1 + powers @ coefficients[degree:])
        weighted = (design * rows[:, None]).astype(float)
        lengths = np.linalg.norm(weighted, axis=0)
        residual = ((y - 1 - design @ coefficients) * rows).astype(float)
        coefficients += np.linalg.lstsq(weighted / lengths, residual, rcond=1e-17)[0] / lengths
    return [[1.0, *map(float, part)] for part in np.split(coefficients, [degree])]


x = np.log(2) * (NODES - 0.5)
print("_EXP =", [1.0, *fit(x, np.expm1(x) / x, np.abs(x) * np.exp(-x), 9)])

x = (3 - np.sqrt(8)) * np.sqrt(NODES)
print("_ATANH =", [2.0, *fit(x * x, (2 * np.arctanh(x) / x - 2) / x**2, x * x, 5)])

x = np.pi / 4 * np.sqrt(NODES)
print("_SIN =", [1.0, *fit(x * x, (np.sin(x) / x - 1) / x**2, x * x, 5)])
print("_COS =", [1.0, *fit(x * x, (np.cos(x) - 1) / x**2, x * x, 5)])

x = 8.3 * NODES
mills = erfcx(x.astype(float) / np.sqrt(2))
print("_MILLS =", fit_ratio(x, mills, np.exp(-x * x / 2) + 1e-13, 6))

x = np.sqrt(NODES) / 2
print("_ASIN =", fit(x * x, (np.arcsin(x) - x) / x**3, x**3, 10))
