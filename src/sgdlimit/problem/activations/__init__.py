"""Activations, one file each. A file's name is the activation's name.

A file's `DEFINITION` is a `Definition`. Any other text that stands for σ is a formula in x.
"""

import importlib
import pkgutil
import re
from typing import TypeAlias

from sgdlimit import checks
from sgdlimit.problem.activations import _formula, _source
from sgdlimit.problem.activations._definition import Definition
from sgdlimit.problem.activations._formula import from_formula
from sgdlimit.problem.activations._source import Activation, read

NAMES = tuple(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))

# Those that the theorem covers. The others grow too fast, or are not known not to.
LIPSCHITZ = ("erf", "gelu", "linear", "relu", "sigmoid", "softplus", "tanh")
_POLYNOMIALS = ("linear", "square", "hermite2", "hermite3", "hermite4")

AnyActivation: TypeAlias = str | Activation

__all__ = [
    "LIPSCHITZ",
    "NAMES",
    "Activation",
    "AnyActivation",
    "Definition",
    "checked",
    "describe",
    "find",
    "from_formula",
    "is_polynomial",
    "read",
]


def checked(name: str, value: object) -> AnyActivation:
    """A built-in's name, a formula or a user's functions, from itself or from its description."""
    if isinstance(value, dict) and set(value) == {"source"}:
        return _source.stored(checks.instance("source", value["source"], str, "text"))
    if isinstance(value, Activation):
        return value
    if isinstance(value, str) and not re.fullmatch(r"\s*[A-Za-z]\w+\s*", value, re.ASCII):
        return _formula.spelling(name, value)
    return checks.choice(name, value, NAMES)


def is_polynomial(activation: AnyActivation) -> bool:
    """Whether its `Definition` has coefficients. Unlike `find`, this needs no numba."""
    if isinstance(activation, str) and activation not in NAMES:
        return bool(_formula.coefficients(activation))
    return activation in _POLYNOMIALS


def describe(activation: AnyActivation) -> str | dict[str, str]:
    return activation if isinstance(activation, str) else {"source": activation.source}


def find(activation: AnyActivation) -> Definition:
    """The activation's definition. It is imported late, because it needs numba."""
    if activation in NAMES:
        built_in: Definition = importlib.import_module(f"{__name__}.{activation}").DEFINITION
        return built_in
    if isinstance(activation, str):
        return from_formula(activation)
    from sgdlimit.problem.activations._compiled import compiled

    return compiled(activation.source)
