"""A formula's values in NumPy, and its coefficients if it is a polynomial."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial, hermite_e

from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Variable, variables
from sgdlimit.problem.state import Array


def hermite_coefficients(order: int) -> tuple[float, ...]:
    """Of the probabilists' Hermite polynomial, from the constant up: x² − 1, x³ − 3x, and so on."""
    return tuple(hermite_e.herme2poly(np.eye(order + 1)[order]).tolist())


def _hermite(order: float, x: Any) -> Any:
    return Polynomial(hermite_coefficients(int(order)))(x)


def _erf(x: Any) -> Any:
    if np.size(x) < 1000:  # As when a config is checked, which is not worth importing SciPy for.
        return np.vectorize(math.erf, otypes=[float])(x)
    from scipy.special import erf

    return erf(x)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "sign": np.sign,
    "step": lambda x: np.heaviside(x, 0),
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sin": np.sin,
    "cos": np.cos,
    "arctan": np.arctan,
    "min": np.minimum,
    "max": np.maximum,
    "hermite": _hermite,
}
OPERATIONS: dict[str, Callable[..., Any]] = FUNCTIONS | {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": operator.pow,
    "negative": operator.neg,
}


def _computed(formula: Formula, values: Mapping[str, Any]) -> Any:
    if isinstance(formula, Constant):
        return np.float64(formula.value)
    if isinstance(formula, Variable):
        return values[formula.name]
    return OPERATIONS[formula.name](*(_computed(each, values) for each in formula.operands))


def evaluate(formula: Formula, values: Mapping[str, Array]) -> Array:
    """Where it overflows or has no value, it is infinite or NaN."""
    with np.errstate(all="ignore"):
        return np.asarray(_computed(formula, values))


def constant(formula: Formula) -> float:
    return float(evaluate(formula, {}))


def degree(formula: Formula) -> float:
    """As it is written. It is infinite if the formula is not a polynomial."""
    if not variables(formula):
        return 0
    match formula:
        case Variable():
            return 1
        case Call("+" | "-" | "negative", operands):
            return max(map(degree, operands))
        case Call("*", operands):
            return sum(map(degree, operands))
        case Call("/", (above, below)) if not variables(below):
            return degree(above)
        case Call("^", (base, power)) | Call("hermite", (power, base)) if not variables(power):
            if constant(power).is_integer() and constant(power) >= 1:
                return degree(base) * constant(power)
    return math.inf


def coefficients(formula: Formula, highest_degree: int) -> tuple[float, ...]:
    """From the constant up, of a polynomial in one variable. Any other formula has none."""
    if not 0 < degree(formula) <= highest_degree:
        return ()
    with np.errstate(all="ignore"):
        found = _computed(formula, dict.fromkeys(variables(formula), Polynomial([0, 1])))
    return tuple(found.coef.tolist())
