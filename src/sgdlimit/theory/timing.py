"""How long one ψ takes on the reference machine of `costs`. No key or result depends on it."""

from sgdlimit.problem import algorithm
from sgdlimit.problem.model import Model
from sgdlimit.theory import effort
from sgdlimit.theory.odes import term_weights


def drift_seconds(model: Model, p: int, ode: str) -> float:
    """For `p` of the model's students."""
    if ode == "mean_field":  # It takes no symmetry, and no product of two large matrices.
        return 2e-4 + 1e-8 * model.p**2 * (1 if effort.has_closed_risk(model) else 10)
    n, pairs = p + model.k, p * (p + 1) / 2
    if not algorithm.of(model).is_plain:
        return 5e-4 * n
    closed = effort.has_closed_risk(model)
    learning = (1e-4 if closed else 1e-3) + n * n * (5e-8 + 1e-10 * n)
    if not term_weights(model, ode).variance:
        return learning
    if not effort.is_sampled(model):
        return effort.of_drift(model, p)
    if closed:
        return learning + 2e-4 + pairs * n * n * (1.5e-7 + 3e-9 * n)
    on_a_lattice = 3e-5 * pairs * n
    return learning + 2e-3 + (on_a_lattice if on_a_lattice < 0.1 else 5e-4 * n)
