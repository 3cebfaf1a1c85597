"""Activations, one file each. A file's name is the activation's name.

A file's `DEFINITION` is a `Definition`.
"""

import importlib
import pkgutil
from typing import TypeAlias

from sgdlimit import checks
from sgdlimit.problem.activations._definition import Definition
from sgdlimit.problem.activations._source import Activation

NAMES = tuple(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))

# Those that the theorem covers. The others grow too fast, or are not known not to.
LIPSCHITZ = ("erf", "linear", "relu", "tanh")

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
]


def checked(name: str, value: object) -> AnyActivation:
    """A built-in's name or a user's activation, from itself or from its description."""
    if isinstance(value, dict) and set(value) == {"source"}:
        return Activation.from_source(checks.instance("source", value["source"], str, "text"))
    return value if isinstance(value, Activation) else checks.choice(name, value, NAMES)


def describe(activation: AnyActivation) -> str | dict[str, str]:
    return activation if isinstance(activation, str) else {"source": activation.source}


def find(activation: AnyActivation) -> Definition:
    """The activation's definition. It is imported late, because it needs numba."""
    if isinstance(activation, str):
        built_in: Definition = importlib.import_module(f"{__name__}.{activation}").DEFINITION
        return built_in
    from sgdlimit.problem.activations._compiled import compiled

    return compiled(activation.source)
