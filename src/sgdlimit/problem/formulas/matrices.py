"""Evaluating an observable, such as `trace(Q) - norm(M)^2`, in NumPy for many states at once.

Unlike a model's equations, an observable reads whole matrices. The first axis of every value is
over the states. A vector has one more axis, and a matrix has two.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol
from sgdlimit.problem.state import Array


def _flatten(x: Array) -> Array:
    """Return x over (state, entry). It is contiguous, so that the order in which a state's entries
    are summed does not depend on the other states."""
    return np.ascontiguousarray(x).reshape(len(x), -1)


def _require_matrix(x: Array) -> Array:
    if x.ndim != 3:
        raise ValueError("trace, diag and transpose take a matrix")
    return x


def _diagonal(x: Array) -> Array:
    return _require_matrix(x).diagonal(axis1=1, axis2=2)


# The functions of a whole vector or matrix. With two operands, min and max act entry by entry.
FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "sum": lambda x: _flatten(x).sum(axis=1),
    "mean": lambda x: _flatten(x).mean(axis=1),
    "max": lambda x: _flatten(x).max(axis=1),
    "min": lambda x: _flatten(x).min(axis=1),
    "norm": lambda x: np.sqrt(_flatten(x * x).sum(axis=1)),
    "trace": lambda x: _flatten(_diagonal(x)).sum(axis=1),
    "diag": _diagonal,
    "transpose": lambda x: _require_matrix(x).swapaxes(1, 2),
}


def _shape_text(x: Array) -> str:
    return " × ".join(map(str, x.shape[1:])) or "one number"


def _matrix_product(left: Array, right: Array) -> Array:
    """Return left @ right for each state, by summing left's last axis against right's first."""
    if min(left.ndim, right.ndim) < 2 or left.shape[-1] != right.shape[1]:
        raise ValueError(f"@ cannot multiply {_shape_text(left)} by {_shape_text(right)}")
    rows = left.reshape(len(left), -1, left.shape[-1])
    product = rows @ right.reshape(*right.shape[:2], -1)
    return np.asarray(product.reshape(len(product), *left.shape[1:-1], *right.shape[2:]))


def _subscript(x: Array, indices: tuple[Formula, ...]) -> Array:
    """Return x[indices] for each state. The indices must be written as whole numbers from 0."""
    # −1 stands for an index that is not a number, and is refused below.
    places = [index.value if isinstance(index, Constant) else -1 for index in indices]
    are_inside = (place in range(size) for place, size in zip(places, x.shape[1:], strict=False))
    if len(places) >= x.ndim or not all(are_inside):
        raise ValueError(f"an index must be a whole number from 0, inside {_shape_text(x)}")
    index: tuple[Any, ...] = slice(None), *map(int, places)
    return np.asarray(x[index])


def _entry_by_entry(name: str, operands: list[Array]) -> Array:
    """Apply an operation to operands that all have one shape, or are numbers."""
    shapes = {operand.shape[1:] for operand in operands} - {()}
    if len(shapes) > 1:
        raise ValueError(f"{name} cannot join {' and '.join(map(_shape_text, operands))}")
    ndim = max(operand.ndim for operand in operands)
    aligned = (x.reshape(*x.shape, *[1] * (ndim - x.ndim)) for x in operands)
    return np.asarray(arrays.OPERATIONS[name](*aligned))


def _value(formula: Formula, values: Mapping[str, Array]) -> Array:
    match formula:
        case Constant(value):
            return np.array([value])
        case Symbol(name):
            return values[name]
        case Call("index", (matrix, *indices)):
            return _subscript(_value(matrix, values), tuple(indices))
        case Call("@", (left, right)):
            return _matrix_product(_value(left, values), _value(right, values))
        case Call("hermite", (degree, x)):
            order = _value(degree, values).item()
            return np.asarray(arrays.FUNCTIONS["hermite"](order, _value(x, values)))
        case Call(name, (x,)) if name in FUNCTIONS:
            return FUNCTIONS[name](_value(x, values))
    return _entry_by_entry(formula.name, [_value(operand, values) for operand in formula.operands])


def evaluate(formula: Formula, values: Mapping[str, Array]) -> Array:
    """Return the formula's value in each state, which is infinite or NaN where it has none."""
    with np.errstate(all="ignore"):
        return _value(formula, values)
