"""Activations, one file each. A file's name is the activation's name.

A file defines ``evaluate(x)``, which gives σ(x) and σ′(x) on lanes. That is enough: the theory
then uses quadrature. It may add any of these, where λ ~ N(0, omega), students first:

- ``COEFFICIENTS`` of a polynomial, from which every average follows exactly.
- ``correlation(covariance, first, second)``: E[σ(u) σ(v)], given the variances of u and v too.
- ``lane_correlation``: the same on lanes, with which a GPU can find the risk itself.
- ``learning_term(omega, weight, p)``: Σ_a weight_a E[σ(λ_a) σ′(λ_j) λ_b], for students j, any b.
- ``variance_term(omega, weight, noise, pairs)``: for each row (j, l) of pairs,
  E[σ′(λ_j) σ′(λ_l) (noise + Σ_ab weight_ab σ(λ_a) σ(λ_b))].
- ``SLOPE_IS_A_STEP``, if σ′ is 1 above 0 and 0 below, so that quadrature can follow the edge.
"""

import importlib
import pkgutil
from typing import Any, TypeAlias

from sgdlimit import checks
from sgdlimit.activations._source import Activation

NAMES = tuple(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))

# Those that the theorem covers. The others grow too fast, or are not known not to.
LIPSCHITZ = ("erf", "linear", "relu", "tanh")

AnyActivation: TypeAlias = str | Activation

__all__ = ["LIPSCHITZ", "NAMES", "Activation", "AnyActivation", "checked", "describe", "find"]


def checked(name: str, value: object) -> AnyActivation:
    """A built-in's name or a user's activation, from itself or from its description."""
    if isinstance(value, dict) and set(value) == {"source"}:
        return Activation.from_source(checks.instance("source", value["source"], str, "text"))
    return value if isinstance(value, Activation) else checks.choice(name, value, NAMES)


def describe(activation: AnyActivation) -> str | dict[str, str]:
    return activation if isinstance(activation, str) else {"source": activation.source}


def find(activation: AnyActivation) -> Any:
    """The activation's module, or its like. It is imported late, because it needs numba."""
    if isinstance(activation, str):
        return importlib.import_module(f"{__name__}.{activation}")
    return importlib.import_module(f"{__name__}._compiled").compiled(activation.source)
