"""A model's ODEs, by name: the true one, its limits, and some that are wrong on purpose."""

from typing import NamedTuple

from sgdlimit.problem.keys import time_of_alpha
from sgdlimit.problem.model import Model
from sgdlimit.problem.stored import needs_norm2_gradient

# As γ_eff → 0; as γ_eff → ∞; and as p → ∞ as well as γ_eff → 0.
LIMITS = ("gradient_flow", "variance", "mean_field")
CONTROLS = ("no_variance", "doubled", "fixed_variables")
NAMES = ("full", *LIMITS, *CONTROLS, "frozen")


class TermWeights(NamedTuple):
    """The weight of each of ψ's terms, in the ODE's own time."""

    learning: float  # The weight of ψ_GF.
    variance: float  # The weight of ψ_var.
    decay: float  # This and the next do not scale with γ.
    variables: float  # The weight of their changes.
    time_of_alpha: float  # The time that d samples take.

    def scheduled(self, factor: float) -> "TermWeights":
        """With dw times this."""
        return self._replace(learning=self.learning * factor, variance=self.variance * factor**2)

    def only_variance(self) -> "TermWeights":
        return self._replace(learning=0.0, decay=0.0, variables=0.0)


def term_weights(model: Model, ode: str) -> TermWeights:
    g = model.gamma_eff
    # A limit is in its own time, whatever g is.
    time = {"gradient_flow": g, "mean_field": g, "variance": g * g}.get(ode, time_of_alpha(model))
    first_layer = {
        "gradient_flow": (1.0, 0.0),
        "mean_field": (1.0, 0.0),
        "variance": (0.0, 1.0),
        "full": (min(1, 1 / g), min(g, 1)),
        # For controls: a term left out, the same steps taken with 2·dw, and no dv.
        "no_variance": (min(1, 1 / g), 0.0),
        "doubled": (2 * min(1, 1 / g), 4 * min(g, 1)),
        "fixed_variables": (min(1, 1 / g), min(g, 1)),
    }
    if ode == "frozen":  # Ω⁰ for ever: the distance from it is how far a run has moved.
        return TermWeights(0.0, 0.0, 0.0, 0.0, time)
    learning, variance = first_layer[ode] if model.gamma else (0.0, 0.0)
    unscaled = 1 / (model.batch * time)
    decay = unscaled
    if ode == "variance" and needs_norm2_gradient(model):  # That is part of the learning term.
        if model.weight_decay:
            raise ValueError(
                "the ODE 'variance' cannot part weight_decay from the loss's slope in norm2; put "
                "the decay in the loss, or use the ODE 'full'"
            )
        decay = 0.0
    return TermWeights(learning, variance, decay, unscaled * (ode != "fixed_variables"), time)
