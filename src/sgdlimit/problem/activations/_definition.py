"""What an activation's file defines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sgdlimit.problem.state import Array
from sgdlimit.simd.elementwise import Value


@dataclass(frozen=True, kw_only=True)
class ClosedForms:
    """Gaussian averages. Below, λ ~ N(0, omega), students first."""

    # (covariance, first, second): E[σ(u) σ(v)], given the variances of u and v too.
    correlation: Callable[[Array, Array, Array], Array]
    # The same on lanes, with which a GPU can find the risk itself.
    lane_correlation: Callable[[Value, Value, Value], Value] | None = None
    # (omega, weight, p): the p rows of H, with (HΩ)_jb = Σ_a weight_a E[σ(λ_a) σ′(λ_j) λ_b].
    learning_term: Callable[[Array, Array, int], Array]
    # (omega, weight, noise, pairs): for each row (j, l) of pairs,
    # E[σ′(λ_j) σ′(λ_l) (noise + Σ_ab weight_ab σ(λ_a) σ(λ_b))].
    variance_term: Callable[[Array, Array, float, Array], Array]
    # (omegas, weight, noise, work, pulls, variances): both terms for many Ω, which makes the
    # diffusion quick. Over (group, ..., lane), `omegas` is n × n, `pulls` gets the p rows of HΩ,
    # and `variances` the lower triangle by rows. `work` has room for 3n lanes.
    terms_of_many: Callable[[Array, Array, float, Array, Array, Array], None] | None = None


@dataclass(frozen=True)
class Definition:
    """Only `evaluate` is needed. The rest makes the theory faster and more exact."""

    # (x): σ(x) and σ′(x), on lanes.
    evaluate: Callable[[Value], tuple[Value, Value]]
    # Of a polynomial, from the constant up.
    coefficients: Sequence[float] = ()
    closed_forms: ClosedForms | None = None
