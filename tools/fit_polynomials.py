"""Print the fitted coefficients in ``sgdlimit/kernels/special.py``."""

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from numpy.polynomial.polynomial import polyval, polyvander
from scipy.special import erfcx

NODES = (1 - np.cos(np.pi * (np.arange(4000, dtype=np.longdouble) + 0.5) / 4000)) / 2


def fit(x: np.ndarray, y: np.ndarray, weight: np.ndarray, degree: int) -> list[float]:
    """Weighted least squares, refined on its own residual in extended precision."""
    found = np.zeros(degree + 1, dtype=np.longdouble)
    for _ in range(3):
        x_, residual, weight_ = (each.astype(float) for each in (x, y - polyval(x, found), weight))
        series = Chebyshev.fit(x_, residual, degree, w=weight_, rcond=1e-18)
        found += series.convert(kind=Polynomial).coef
    return [float(each) for each in found]


def fit_ratio(x: np.ndarray, y: np.ndarray, weight: np.ndarray, degree: int) -> list[list[float]]:
    """A numerator of this degree and a denominator of one more, both 1 at 0. Each round is a
    linear fit, which is weighted by the last denominator (Sanathanan and Koerner)."""
    powers = polyvander(x, degree + 1)[:, 1:]
    design = np.hstack([powers[:, :-1], -y[:, None] * powers])
    found = np.zeros(2 * degree + 1, dtype=np.longdouble)
    for _ in range(30):
        rows = weight / (1 + powers @ found[degree:])
        weighted = (design * rows[:, None]).astype(float)
        lengths = np.linalg.norm(weighted, axis=0)
        residual = ((y - 1 - design @ found) * rows).astype(float)
        found += np.linalg.lstsq(weighted / lengths, residual, rcond=1e-17)[0] / lengths
    return [[1.0, *map(float, each)] for each in (found[:degree], found[degree:])]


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
