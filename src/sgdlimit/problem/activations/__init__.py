"""σ: a name, a formula in x, or a user's own Python functions."""

from sgdlimit.problem.activations.definitions import (
    LIPSCHITZ,
    NAMES,
    AnyActivation,
    checked,
    coefficients,
    derivative,
    describe,
    formula,
)
from sgdlimit.problem.activations.own import Activation, read

__all__ = [
    "LIPSCHITZ",
    "NAMES",
    "Activation",
    "AnyActivation",
    "checked",
    "coefficients",
    "derivative",
    "describe",
    "formula",
    "read",
]
