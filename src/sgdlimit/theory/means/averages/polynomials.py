"""Exact Gaussian averages for polynomial activations, by Wick's theorem.

For normal fields λ with the covariance Ω, E[Π_i f_i(λ_i)] is a sum over the ways to join different
factors by *edges*. m edges between i and j give Ω_ij^m/m!, and a factor at the end of n edges gives
E[f_i⁽ⁿ⁾(λ_i)], the mean of its n-th derivative. The p students come first in Ω, and the k teachers
last. The residual is E = Σ_a weight_a σ_a(λ_a) + √noise ζ. The ODE's learning term is the mean of
E σ′(λ_j) λ_b, and its variance term is that of E² σ′(λ_j) σ′(λ_l).
"""

import math
from collections.abc import Sequence

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.theory.means.averages.protocol import Accuracy, Bounded, Residual, add_to_diagonal

Coefficients = Sequence[float]  # A polynomial's, from the constant up.

_MAX_NUMBERS_AT_ONCE = 2**20  # Of pairs × units × degree², a rough measure of the memory.


def _derivative_means(coefficients: Coefficients, variance: Array, count: int) -> Array:
    """Return E[f⁽ⁿ⁾(λ)] for each n below `count`, along a new first axis."""
    means = np.zeros((count, *np.shape(variance)))
    for power, c in enumerate(coefficients):
        for n in range(power % 2, power + 1, 2):
            pairs = (power - n) // 2
            # After n derivatives, the remaining factors λ are paired among themselves.
            means[n] += c * math.perm(power, power - pairs) / 2**pairs * variance**pairs
    return means


def _mean_product(f_means: Array, g_means: Array, covariance: Array) -> Array:
    """Return E[f(u) g(v)], from the `_derivative_means` of f and of g."""
    edge_counts = range(min(len(f_means), len(g_means)))
    terms = (f_means[m] * g_means[m] * covariance**m / math.factorial(m) for m in edge_counts)
    return np.asarray(sum(terms))


def correlation(
    f: Coefficients, g: Coefficients, covariance: Array, u_variance: Array, v_variance: Array
) -> Array:
    """Return E[f(u) g(v)], from the covariance and the variances of u and v."""
    f_means = _derivative_means(f, u_variance, len(f))
    return _mean_product(f_means, _derivative_means(g, v_variance, len(g)), covariance)


class PolynomialAverages:
    """The `protocol.Averages` of a student's and a teacher's polynomials."""

    learning_accuracy: Accuracy = "exact"
    variance_accuracy: Accuracy = "exact"
    has_sampled = False

    def __init__(self, student: Coefficients, teacher: Coefficients, k: int) -> None:
        self._student, self._teacher, self._k = student, teacher, k
        self._degree = max(len(student), len(teacher)) - 1

    def _unit_means(self, omega: Array) -> Array:
        """Return E[σ_a⁽ⁿ⁾(λ_a)] over (n, unit a). The last row is past the degree, and so is 0."""
        variances = np.split(omega.diagonal(), [len(omega) - self._k])
        layers = zip((self._student, self._teacher), variances, strict=True)
        return np.hstack([_derivative_means(f, v, self._degree + 2) for f, v in layers])

    def learning_term(self, omega: Array, residual: Residual) -> Bounded:
        """Return H such that HΩ is the learning term, from an integration by parts:
        E[σ_a σ′_j λ_b] = E[σ′_a σ′_j] Ω_ab + E[σ_a σ″_j] Ω_jb."""
        p, weight = len(omega) - self._k, residual.weight
        means, rows = self._unit_means(omega), omega[:p]
        slopes = _mean_product(means[1:, :p, None], means[1:], rows) * weight
        curvatures = _mean_product(means[2:, :p, None], means, rows) @ weight
        return Bounded(add_to_diagonal(slopes, curvatures))

    def variance_term(self, omega: Array, residual: Residual, pairs: Array) -> Bounded:
        means = self._unit_means(omega)
        edges = np.array([omega**m / math.factorial(m) for m in range(self._degree + 1)])
        chunk_count = math.ceil(len(pairs) * len(omega) * self._degree**2 / _MAX_NUMBERS_AT_ONCE)
        chunks = np.array_split(pairs, chunk_count)
        return Bounded(np.concatenate([self._variances(means, edges, residual, x) for x in chunks]))

    def _variances(self, means: Array, edges: Array, residual: Residual, pairs: Array) -> Array:
        """Return the mean of σ′_j σ′_l (noise + Σ_ab pair_weight_ab σ_a σ_b), for each pair (j, l).

        `means` are the `_unit_means`, and `edges` has Ω^m/m! over (m, unit, unit).
        """
        j, l = pairs.T
        degree = self._degree
        counts = np.arange(2 * degree + 1)  # Of the edges from j, or from l, to a and b together.
        # The factors j and l with the edges between them, by how many other edges each of them has.
        ends = np.zeros((len(pairs), len(counts), len(counts)))
        for between in range(degree):
            slope_means = means[np.minimum(counts + between + 1, degree + 1)].T
            joined = edges[between, j, l, None] * slope_means[j]
            ends += joined[:, :, None] * slope_means[l, None]
        term: Array = residual.noise * ends[:, 0, 0]
        for between in range(degree + 1):  # The edges between a and b.
            # Either of a and b may have any numbers of edges to j and to l that its degree allows.
            to_j, to_l = np.nonzero(counts[:, None] + counts <= degree - between)
            sides = edges[:, j][to_j] * edges[:, l][to_l] * means[to_j + to_l + between, None]
            weighted = sides @ (residual.pair_weight * edges[between])
            over_units = weighted.transpose(1, 0, 2) @ sides.transpose(1, 2, 0)
            term += (over_units * ends[:, to_j[:, None] + to_j, to_l[:, None] + to_l]).sum((1, 2))
        return term
