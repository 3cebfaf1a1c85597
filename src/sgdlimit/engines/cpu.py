"""What the CPU's engines share."""

from sgdlimit.problem import algorithm
from sgdlimit.problem.model import Model

_OWN_ACTIVATION_SECONDS = 2e-8


def own_activation_seconds(model: Model) -> float:
    """What a user's σ adds to a step. It is called lane by lane."""
    units = 0
    if not isinstance(model.activation, str):
        units += model.p
    if not isinstance(algorithm.of(model).teacher, str):
        units += model.k
    return _OWN_ACTIVATION_SECONDS * units
