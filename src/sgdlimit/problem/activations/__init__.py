"""σ: a name, a formula in x, or a user's own Python functions."""

from sgdlimit.problem.activations.definitions import (
    LIPSCHITZ,
    NAMES,
    AnyActivation,
    canonical,
    coefficients,
    derivative,
    describe,
    formula,
)
from sgdlimit.problem.activations.user_code import Activation, read_source

__all__ = [
    "LIPSCHITZ",
    "NAMES",
    "Activation",
    "AnyActivation",
    "canonical",
    "coefficients",
    "derivative",
    "describe",
    "formula",
    "read_source",
]
