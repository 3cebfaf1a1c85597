"""Exact Gaussian averages for polynomial activations, by Wick's theorem.

E[Π_i f_i(λ_i)] is a sum over the ways to join the factors by lines. m lines between i and j give
Ω_ij^m/m!, and a factor at the end of n lines gives E[f_i⁽ⁿ⁾(λ_i)].
"""

import math
from collections.abc import Sequence

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.theory.means.averages.protocol import Accuracy, Bounded, Residual, with_own

Coefficients = Sequence[float]

_NUMBERS_AT_ONCE = 2**20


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
    learning_accuracy: Accuracy = "exact"
    variance_accuracy: Accuracy = "exact"
    has_sampled = False

    def __init__(self, student: Coefficients, teacher: Coefficients, k: int) -> None:
        self._student, self._teacher, self._k = student, teacher, k
        self._degree = max(len(student), len(teacher)) - 1

    def _means(self, omega: Array) -> Array:
        variances = np.split(omega.diagonal(), [len(omega) - self._k])
        layers = zip((self._student, self._teacher), variances, strict=True)
        return np.hstack([_derivatives(f, v, self._degree + 2) for f, v in layers])

    def learning_term(self, omega: Array, residual: Residual) -> Bounded:
        p, weight = len(omega) - self._k, residual.weight
        means, rows = self._means(omega), omega[:p]
        slopes = _two(means[1:, :p, None], means[1:], rows) * weight
        curvatures = _two(means[2:, :p, None], means, rows) @ weight
        return Bounded(with_own(slopes, curvatures))

    def variance_term(self, omega: Array, residual: Residual, pairs: Array) -> Bounded:
        means = self._means(omega)
        lines = np.array([omega**m / math.factorial(m) for m in range(self._degree + 1)])
        parts = math.ceil(len(pairs) * len(omega) * self._degree**2 / _NUMBERS_AT_ONCE)
        terms = [self._terms(means, lines, residual, x) for x in np.array_split(pairs, parts)]
        return Bounded(np.concatenate(terms))

    def _terms(self, means: Array, lines: Array, residual: Residual, pairs: Array) -> Array:
        """j and l hold σ′, and a and b hold σ."""
        j, l = pairs.T
        degree, counts = self._degree, np.arange(2 * self._degree + 1)
        # The factors of j and l and the lines between them, by how many more lines each has.
        ends = np.zeros((len(pairs), len(counts), len(counts)))
        for between in range(degree):
            of_slopes = means[np.minimum(counts + between + 1, degree + 1)].T
            joined = lines[between, j, l, None] * of_slopes[j]
            ends += joined[:, :, None] * of_slopes[l, None]
        term: Array = residual.noise * ends[:, 0, 0]
        for between in range(degree + 1):  # The lines between a and b.
            to_j, to_l = np.nonzero(counts[:, None] + counts <= degree - between)
            sides = lines[:, j][to_j] * lines[:, l][to_l] * means[to_j + to_l + between, None]
            weighted = sides @ (residual.pair_weight * lines[between])
            over_units = weighted.transpose(1, 0, 2) @ sides.transpose(1, 2, 0)
            term += (over_units * ends[:, to_j[:, None] + to_j, to_l[:, None] + to_l]).sum((1, 2))
        return term
