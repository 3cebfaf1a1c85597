"""A model's ODEs, by name: the true one, its limits, and some that are wrong on purpose."""

from typing import NamedTuple

from sgdlimit.problem.model import Model

LIMITS = ("gradient_flow", "variance")  # As γ_eff → 0, and as γ_eff → ∞.
NAMES = ("full", *LIMITS, "no_variance", "doubled", "frozen")


class TermWeights(NamedTuple):
    """The weight of each of ψ's terms, in the model's own time."""

    learning: float  # Of ψ_GF.
    variance: float  # Of ψ_var.
    unscaled: float  # Of the terms that do not scale with γ: decay, and the second layer's.


def term_weights(model: Model, ode: str) -> TermWeights:
    g = model.gamma_eff
    full = TermWeights(learning=min(1, 1 / g), variance=min(g, 1), unscaled=1 / max(g, g * g))
    return {
        "full": full,
        # A limit is in its own time, in which a step takes g/d or g²/d, whatever g is.
        "gradient_flow": TermWeights(learning=1.0, variance=0.0, unscaled=1 / g),
        "variance": TermWeights(learning=0.0, variance=1.0, unscaled=1 / (g * g)),
        # For controls: a term left out, and the same steps taken with 2γ.
        "no_variance": full._replace(variance=0.0),
        "doubled": full._replace(learning=2 * full.learning, variance=4 * full.variance),
        # Ω⁰ for ever: the distance from it is how far a run has moved.
        "frozen": TermWeights(0.0, 0.0, 0.0),
    }[ode]
