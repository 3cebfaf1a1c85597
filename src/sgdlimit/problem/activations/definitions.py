"""The named activations, and the formula that a name or a text stands for."""

import functools
import re
from typing import TypeAlias

import numpy as np

from sgdlimit import checks
from sgdlimit.problem.activations.user_code import Activation, stored
from sgdlimit.problem.formulas import arrays, overflow, printing, syntax
from sgdlimit.problem.formulas.algebra import call
from sgdlimit.problem.formulas.derivatives import gradient
from sgdlimit.problem.formulas.tree import Formula, Symbol

AnyActivation: TypeAlias = str | Activation

_NAMED = {
    "erf": "normal_erf(x)",  # erf(x/√2).
    "gelu": "0.5*x*(1 + normal_erf(x))",
    "hermite2": "x^2 - 1",
    "hermite3": "x*(x^2 - 3)",
    "hermite4": "hermite(4, x)",
    "linear": "x",
    "relu": "relu(x)",
    "sigmoid": "sigmoid(x)",
    "sign": "sign(x)",
    "softplus": "softplus(x)",
    "square": "x^2",
    "tanh": "tanh(x)",
}
NAMES = tuple(_NAMED)
# The theorem covers these. The others grow too fast, or are not known not to.
LIPSCHITZ = ("erf", "gelu", "linear", "relu", "sigmoid", "softplus", "tanh")
# The named activations, and the parts of a model's lines that the theory treats as activations, may
# have operations that users do not write.
_INTERNAL = syntax.Grammar(
    functions={name: [1, 2] for name in arrays.OPERATIONS.keys() - arrays.FUNCTIONS.keys()}
)
_HIGHEST_DEGREE = 12  # A polynomial has exact averages up to this degree.


@functools.lru_cache(maxsize=256)
def formula(activation: str) -> Formula:
    typed = _NAMED.get(activation, activation)
    return overflow.safe(syntax.parse("activation", typed, ["x"], _INTERNAL))


def derivative(activation: str, order: int) -> Formula:
    """Return σ's derivative of this order, or σ itself for the order 0."""
    if (activation, order) == ("relu", 1):  # This is quicker, and a field is never exactly 0.
        return call("step", Symbol("x"))
    return (
        gradient(derivative(activation, order - 1), Symbol("x")) if order else formula(activation)
    )


@functools.lru_cache(maxsize=256)
def coefficients(activation: AnyActivation) -> tuple[float, ...]:
    """σ's coefficients from the constant up, if it is a polynomial. Any other σ has none."""
    if isinstance(activation, Activation):
        return ()
    return arrays.coefficients(formula(activation), _HIGHEST_DEGREE)


@functools.lru_cache(maxsize=256)
def _spelling(name: str, typed: str) -> str:
    """The formula's one spelling, once it is known to be an activation."""
    parsed = syntax.parse(name, typed, ["x"])
    if not parsed.symbols:
        raise ValueError(f"{name} {checks.short_repr(typed)} does not depend on x")
    x = np.linspace(-4, 4, 161)
    finite = np.isfinite(arrays.evaluate(overflow.safe(parsed), {"x": x + np.pi / 1000}))
    if not finite.all():
        raise ValueError(
            f"{name} {checks.short_repr(typed)} has no finite value near x = {x[~finite][-1]:.2g}, "
            "and a field can be any number"
        )
    return printing.as_text(parsed)


def canonical(name: str, value: object) -> AnyActivation:
    """A built-in's name, a formula or a user's functions, from itself or from its description."""
    if isinstance(value, dict) and set(value) == {"source"}:
        return stored(checks.instance("source", value["source"], str, "text"))
    if isinstance(value, Activation):
        return value
    if isinstance(value, str) and not re.fullmatch(r"\s*[A-Za-z]\w+\s*", value, re.ASCII):
        return _spelling(name, value)
    return checks.choice(name, value, NAMES)


def describe(activation: AnyActivation) -> str | dict[str, str]:
    return activation if isinstance(activation, str) else {"source": activation.source}
