"""What every method for Gaussian averages takes and returns.

The fields λ of the p students and then the k teachers are normal, with mean 0 and the covariance Ω.
Student j's step is proportional to E·σ′(λ_j), where the *residual* E is a weighted sum of all
units' activations and of the label's noise. The ODE needs two averages of that step, which are its
*learning term* and its *variance term*.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from sgdlimit.problem.state import Array

# An "exact" mean is good to rounding, a "bounded" one to a bound of about 1e-9, and a "sampled" one
# to what independent points disagree by. A "rough" one is sampled, and also jumps a little whenever
# the state moves one of its points across a jump.
Accuracy: TypeAlias = Literal["exact", "bounded", "sampled", "rough"]

# A stated error is this times the largest gap to the same result on other grids or points. With
# four smaller samples to compare, that misses the true error less than once in a hundred.
GAP_MARGIN = 2


class Bounded(NamedTuple):
    """Values, and a bound on their error beyond that of rounding and of sampling."""

    value: Array
    error: Array | float = 0.0


def weighted_sum(parts: Sequence[tuple[float, Bounded]]) -> Bounded:
    """Return the sum of weight·values over these pairs, with the sum of their errors."""
    value = sum(weight * part.value for weight, part in parts)
    return Bounded(np.asarray(value), sum(abs(weight) * part.error for weight, part in parts))


class Residual(NamedTuple):
    """E = Σ_a weight_a σ_a(λ_a) + √noise ζ, over all units, where ζ is a standard normal.

    In a mean, E² counts as noise + Σ_ab pair_weight_ab σ_a σ_b. The weights of pairs are not always
    products of two weights, since a few students may stand for many.
    """

    weight: Array
    pair_weight: Array
    noise: float


def add_to_diagonal(matrix: Array, diagonal: Array) -> Array:
    """Add to each student's own column of a matrix over (student, unit) in place, and return it."""
    students = np.arange(len(diagonal))
    matrix[students, students] += diagonal
    return matrix


class Averages(Protocol):
    """A method for the ODE's two terms, with one pair of activations. Ω may be singular."""

    learning_accuracy: Accuracy
    variance_accuracy: Accuracy  # That of the least accurate way that the method may take.
    has_sampled: bool  # In any call so far.

    def learning_term(self, omega: Array, residual: Residual) -> Bounded:
        """Return H over (student, unit), such that (HΩ)_jb is the mean of E σ′(λ_j) λ_b. The bound
        that comes with it is on the error of HΩ, and not of H."""

    def variance_term(self, omega: Array, residual: Residual, pairs: Array) -> Bounded:
        """Return the mean of E² σ′(λ_j) σ′(λ_l), for each row (j, l) of `pairs`."""
