"""A formula's values in NumPy, and its coefficients if it is a polynomial."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial, hermite_e

from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, nodes
from sgdlimit.problem.state import Array


def hermite_coefficients(order: int) -> tuple[float, ...]:
    """The probabilists' Hermite polynomial, from the constant up: x² − 1, x³ − 3x, and so on."""
    return tuple(hermite_e.herme2poly(np.eye(order + 1)[order]).tolist())


def _hermite(order: Any, x: Any) -> Any:
    return Polynomial(hermite_coefficients(int(np.ravel(order)[0])))(x)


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
    "softplus": lambda x: np.logaddexp(x, 0),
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
    # Users do not write these. Derivatives, draws and the named activations have them.
    "coin": lambda chance, uniform: np.heaviside(chance - uniform, 1),
    "chain": lambda x, y: np.where((x == 0) | (y == 0), 0, x * y),
    "normal_erf": lambda x: _erf(x / math.sqrt(2)),
    "bell": lambda x: np.exp(-x * x / 2),
    "sech2": lambda x: np.cosh(x) ** -2,
    "log_softplus": lambda x: np.where(x < -40, x, np.log(np.logaddexp(x, 0))),
    "larger": np.maximum,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {"sum": np.add.reduce, "largest": np.maximum.reduce}


def _call(node: Call, operands: list[Any], functions: Mapping[str, Callable[..., Any]]) -> Any:
    """A vector is over (entry, sample). If its entries are all the same, one row may stand for
    them."""
    if node.name == "ones":
        return np.ones((1, 1))
    if node.name == "vector":
        return np.vstack(np.broadcast_arrays(*map(np.atleast_2d, operands)))
    if node.name in (*_REDUCTIONS, "index"):
        rows = np.atleast_2d(operands[0])
        if len(rows) < node.operands[0].size:
            rows = np.broadcast_to(rows, (node.operands[0].size, rows.shape[1]))
        if node.name == "index":
            return rows[int(operands[1]), None]
        return _REDUCTIONS[node.name](rows, axis=0, keepdims=True)
    return (functions.get(node.name) or OPERATIONS[node.name])(*operands)


_in_order = functools.lru_cache(maxsize=1024)(nodes)  # A solver evaluates the same ones many times.


def _computed(
    formulas: Sequence[Formula], values: Mapping[str, Any], functions: Mapping[str, Any]
) -> list[Any]:
    """Where one overflows or has no value, it is infinite or NaN."""
    found: dict[Formula, Any] = {}
    with np.errstate(all="ignore"):
        for node in _in_order(tuple(formulas)):
            if isinstance(node, Call):
                found[node] = _call(node, [found[each] for each in node.operands], functions)
            else:
                found[node] = (
                    values[node.name] if isinstance(node, Symbol) else np.float64(node.value)
                )
    return [found[formula] for formula in formulas]


def evaluate(formula: Formula, values: Mapping[str, Array]) -> Array:
    """The value of a formula whose symbols are numbers. Each may be given as an array of values."""
    return np.asarray(_computed([formula], values, {})[0])


def evaluate_vectors(
    formulas: Sequence[Formula],
    values: Mapping[str, Array],
    functions: Mapping[str, Callable[..., Array]],
) -> list[Array]:
    """Each value and each result is over (entry, sample)."""
    return [np.atleast_2d(each) for each in _computed(formulas, values, functions)]


def is_scalar(formula: Formula) -> bool:
    """Whether it has no vectors, and only the functions that any formula may have."""
    return all(
        x.name in OPERATIONS if isinstance(x, Call) else x.size == 1 for x in nodes([formula])
    )


def constant_value(formula: Formula) -> float:
    return float(evaluate(formula, {}).item())


def whole_number(formula: Formula) -> int | None:
    """Its value, if it is a constant and that is whole."""
    if formula.symbols or not is_scalar(formula) or not constant_value(formula).is_integer():
        return None
    return int(constant_value(formula))


def degree(formula: Formula) -> float:
    """As it is written. It is infinite if the formula is not a polynomial."""
    if not formula.symbols:
        return 0
    match formula:
        case Symbol():
            return 1
        case Call("+" | "-" | "negative", operands):
            return max(map(degree, operands))
        case Call("*", operands):
            return sum(map(degree, operands))
        case Call("/", (above, below)) if not below.symbols:
            return degree(above)
        case Call("^", (base, power)) | Call("hermite", (power, base)) if not power.symbols:
            if (whole_number(power) or 0) >= 1:
                return degree(base) * constant_value(power)
    return math.inf


def coefficients(formula: Formula, highest_degree: int) -> tuple[float, ...]:
    """The coefficients of a polynomial in one symbol, from the constant up. Any other formula has
    none."""
    if not 0 < degree(formula) <= highest_degree:
        return ()
    (found,) = _computed([formula], dict.fromkeys(formula.symbols, Polynomial([0, 1])), {})
    return tuple(found.coef.tolist())
