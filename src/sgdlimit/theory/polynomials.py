"""Exact Gaussian averages for polynomial activations, by Wick's theorem.

E[Π_i f_i(λ_i)] is a sum over the ways to join the factors by lines. m lines between i and j give
Ω_ij^m/m!, and a factor at the end of n lines gives E[f_i⁽ⁿ⁾(λ_i)].
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from sgdlimit.problem.state import Array

Coefficients = Sequence[float]


def _derivatives(coefficients: Coefficients, variance: Array, count: int) -> Array:
    """E[f⁽ⁿ⁾(λ)] for each n below `count`, along a new first axis."""
    means = np.zeros((count, *np.shape(variance)))
    for power, c in enumerate(coefficients):
        for n in range(power % 2, power + 1, 2):
            pairs = (power - n) // 2
            means[n] += c * math.perm(power, power - pairs) / 2**pairs * variance**pairs
    return means


def _two(f: Array, g: Array, covariance: Array) -> Array:
    lines = range(min(len(f), len(g)))
    return np.asarray(sum(f[m] * g[m] * covariance**m / math.factorial(m) for m in lines))


def correlation(
    f: Coefficients, g: Coefficients, covariance: Array, first: Array, second: Array
) -> Array:
    return _two(_derivatives(f, first, len(f)), _derivatives(g, second, len(g)), covariance)


class Polynomials:
    """`learning_term` and `variance_term`, as a `Definition` would have them."""

    def __init__(self, student: Coefficients, teacher: Coefficients, k: int) -> None:
        self._student, self._teacher, self._k = student, teacher, k
        self._degree = degree = max(len(student), len(teacher)) - 1
        # Lines jl, ja, jb, la, lb and ab, where j and l hold σ′, and a and b hold σ.
        self._graphs = [
            (jl, ja, jb, la, lb, ab)
            for jl, ja, jb, la, lb, ab in itertools.product(range(degree + 1), repeat=6)
            if max(jl + ja + jb + 1, jl + la + lb + 1, ja + la + ab, jb + lb + ab) <= degree
        ]

    def _means(self, omega: Array) -> Array:
        variances = np.split(omega.diagonal(), [len(omega) - self._k])
        layers = zip((self._student, self._teacher), variances, strict=True)
        return np.hstack([_derivatives(f, v, self._degree + 2) for f, v in layers])

    def learning_term(self, omega: Array, weight: Array, p: int) -> Array:
        means, rows = self._means(omega), omega[:p]
        slopes = _two(means[1:, :p, None], means[1:], rows) * weight
        curvatures = _two(means[2:, :p, None], means, rows) @ weight
        return np.asarray(slopes @ omega + curvatures[:, None] * rows)

    def variance_term(self, omega: Array, weight: Array, noise: float, pairs: Array) -> Array:
        means = self._means(omega)
        j, l = pairs.T
        lines = [omega**m / math.factorial(m) for m in range(self._degree + 1)]
        term = noise * _two(means[1:, j], means[1:, l], omega[j, l])
        for jl, ja, jb, la, lb, ab in self._graphs:
            a = lines[ja][j] * lines[la][l] * means[ja + la + ab]
            b = lines[jb][j] * lines[lb][l] * means[jb + lb + ab]
            ends = lines[jl][j, l] * means[jl + ja + jb + 1, j] * means[jl + la + lb + 1, l]
            term += ends * (a @ (weight * lines[ab]) * b).sum(axis=1)
        return term
