"""What a method for Gaussian averages gives."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from sgdlimit.problem.state import Array

# Good to rounding; to a bound of about 1e-9; or to what independent replicates disagree by. A
# sampled mean is "rough" if it jumps a little whenever one of its points crosses a jump.
Accuracy: TypeAlias = Literal["exact", "bounded", "sampled", "rough"]


class Bounded(NamedTuple):
    """Values, and a bound on their error beyond rounding and sampling."""

    value: Array
    error: Array | float = 0.0


def added(parts: Sequence[tuple[float, Bounded]]) -> Bounded:
    """The sum of each factor times its values."""
    value = sum(factor * each.value for factor, each in parts)
    return Bounded(np.asarray(value), sum(abs(factor) * each.error for factor, each in parts))


class Residual(NamedTuple):
    """E = Σ_a weight_a σ_a(λ_a) + √noise ζ, over all units, with the students first.

    In a mean, E² counts as noise + Σ_ab pair_weight_ab σ_a σ_b. The weights of pairs are not always
    products, since a few students may stand for many.
    """

    weight: Array
    pair_weight: Array
    noise: float


def with_own(of_others: Array, of_itself: Array) -> Array:
    """A matrix over the students and all units, with more in each student's own column."""
    own = np.arange(len(of_itself))
    of_others[own, own] += of_itself
    return of_others


class Averages(Protocol):
    """Over λ ~ N(0, omega), which may be singular."""

    learning_accuracy: Accuracy
    variance_accuracy: Accuracy  # That of the least accurate method that it may use.
    has_sampled: bool  # In any call so far.

    def learning_term(self, omega: Array, residual: Residual) -> Bounded:
        """H, over the students and all units, such that (HΩ)_jb = E[E σ′(λ_j) λ_b].

        The error is that of HΩ.
        """

    def variance_term(self, omega: Array, residual: Residual, pairs: Array) -> Bounded:
        """E[E² σ′(λ_j) σ′(λ_l)], for each row (j, l) of `pairs`."""
