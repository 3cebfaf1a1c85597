"""Evaluating formulas in NumPy, and finding the coefficients of one that is a polynomial.

The tables here define what each operation means. `lowering.py` computes the same operations in a
kernel. Where a formula overflows or has no value, the result is infinite or NaN, with no warning.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial, hermite_e

from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol, map_nodes, nodes
from sgdlimit.problem.state import Array

# The operation behind bernoulli(q): coin(q, u) is 1 if the uniform draw u is at most q, else 0.
BERNOULLI = "coin"
_MIN_SIZE_FOR_SCIPY = 1000  # Fewer values, as in the check of a config, are not worth its import.


def hermite_coefficients(order: int) -> tuple[float, ...]:
    """Return the coefficients, from the constant up, of the probabilists' Hermite polynomial of
    this order: x² − 1, x³ − 3x, and so on."""
    return tuple(hermite_e.herme2poly(np.eye(order + 1)[order]).tolist())


def _hermite(order: Any, x: Any) -> Any:
    return Polynomial(hermite_coefficients(int(np.ravel(order)[0])))(x)


def _erf(x: Any) -> Any:
    if np.size(x) < _MIN_SIZE_FOR_SCIPY:
        return np.vectorize(math.erf, otypes=[float])(x)
    from scipy.special import erf

    return erf(x)


# The functions that a user may write in any formula.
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
# Every operation that acts entry by entry.
OPERATIONS: dict[str, Callable[..., Any]] = FUNCTIONS | {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": operator.pow,
    "negative": operator.neg,
    # Users do not write these. Bernoulli draws, derivatives, the named activations and the forms
    # that cannot overflow have them.
    BERNOULLI: lambda probability, uniform: np.heaviside(probability - uniform, 1),
    # A product in which 0 wins over ∞ and NaN, for the chain rule.
    "chain": lambda x, y: np.where((x == 0) | (y == 0), 0, x * y),
    "normal_erf": lambda x: _erf(x / math.sqrt(2)),
    "bell": lambda x: np.exp(-x * x / 2),
    "sech2": lambda x: np.cosh(x) ** -2,
    # Below −40, softplus(x) is e^x to within rounding, and further down it would underflow.
    "log_softplus": lambda x: np.where(x < -40, x, np.log(np.logaddexp(x, 0))),
    "larger": np.maximum,  # Unlike max, it is given the slope 0 (see `overflow.py`).
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {"sum": np.add.reduce, "largest": np.maximum.reduce}

_cached_nodes = functools.lru_cache(maxsize=1024)(nodes)  # A solver asks for the same ones often.


def _apply(node: Call, operands: list[Any], functions: Mapping[str, Callable[..., Any]]) -> Any:
    """Return a node's value from those of its operands.

    A vector is over (entry, sample). If its entries are all the same, one row may stand for them.
    """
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


def _evaluate_all(
    formulas: Sequence[Formula], values: Mapping[str, Any], functions: Mapping[str, Any]
) -> list[Any]:
    """Return the formulas' values, computing each node that they share once."""
    by_node: dict[Formula, Any] = {}
    with np.errstate(all="ignore"):
        for node in _cached_nodes(tuple(formulas)):
            if isinstance(node, Call):
                operands = [by_node[operand] for operand in node.operands]
                by_node[node] = _apply(node, operands, functions)
            elif isinstance(node, Symbol):
                by_node[node] = values[node.name]
            else:
                by_node[node] = np.float64(node.value)
    return [by_node[formula] for formula in formulas]


def evaluate(formula: Formula, values: Mapping[str, Array]) -> Array:
    """Return the value of a formula with no vectors. Each symbol may have an array of values."""
    return np.asarray(_evaluate_all([formula], values, {})[0])


def evaluate_vectors(
    formulas: Sequence[Formula],
    values: Mapping[str, Array],
    functions: Mapping[str, Callable[..., Array]],
) -> list[Array]:
    """Return the formulas' values from those of their symbols, all over (entry, sample).

    An axis along which nothing changes may have the length 1. `functions` has any that the formulas
    call beyond `OPERATIONS`, such as σ.
    """
    return [np.atleast_2d(result) for result in _evaluate_all(formulas, values, functions)]


def is_scalar(formula: Formula) -> bool:
    """Return whether the formula has no vector in it, and calls only `OPERATIONS`."""
    return all(
        node.name in OPERATIONS if isinstance(node, Call) else node.size == 1
        for node in nodes([formula])
    )


def is_constant(formula: Formula) -> bool:
    """Return whether the formula is one fixed number, which `constant_value` can compute."""
    return not formula.symbols and is_scalar(formula)


def constant_value(formula: Formula) -> float:
    return float(evaluate(formula, {}).item())


def whole_number(formula: Formula) -> int | None:
    """Return the formula's value if it is a constant and a whole number, and else None."""
    if not is_constant(formula) or not constant_value(formula).is_integer():
        return None
    return int(constant_value(formula))


def is_positive_whole(formula: Formula) -> bool:
    """Return whether the formula is one of the constants 1, 2, 3 and so on."""
    number = whole_number(formula)
    return number is not None and number >= 1


def degree(formula: Formula) -> float:
    """Return a polynomial's total degree, or infinity if the formula is not written as one.

    Terms that cancel still count.
    """
    if not formula.symbols:
        return 0
    match formula:
        case Symbol():
            return 1
        case Call("+" | "-" | "negative", operands):
            return max(map(degree, operands))
        case Call("*", operands):
            return sum(map(degree, operands))
        case Call("/", (numerator, denominator)) if not denominator.symbols:
            return degree(numerator)
        case Call("^", (base, power)) | Call("hermite", (power, base)):
            if is_positive_whole(power):
                return degree(base) * constant_value(power)
    return math.inf


def coefficients(formula: Formula, max_degree: int) -> tuple[float, ...]:
    """Return the coefficients of a polynomial in one symbol, from the constant up.

    Return () unless the formula is a polynomial with a degree from 1 to `max_degree`.
    """
    if not 0 < degree(formula) <= max_degree:
        return ()
    # NumPy gives some constants, such as erf(1), as arrays, which cannot divide a `Polynomial`.
    folded = map_nodes(formula, lambda x: Constant(constant_value(x)) if is_constant(x) else x)
    (polynomial,) = _evaluate_all([folded], dict.fromkeys(formula.symbols, Polynomial([0, 1])), {})
    return tuple(polynomial.coef.tolist())
