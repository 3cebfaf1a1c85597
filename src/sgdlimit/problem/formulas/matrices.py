"""The values of a formula whose variables are matrices and vectors, for many states at once.

A value's first axis is over the states. It has one more for a vector, and two for a matrix.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol
from sgdlimit.problem.state import Array


def _entries(x: Array) -> Array:
    """Contiguous, so that the order of a sum does not depend on the other states."""
    return np.ascontiguousarray(x).reshape(len(x), -1)


def _matrix(x: Array) -> Array:
    if x.ndim != 3:
        raise ValueError("trace, diag and transpose take a matrix")
    return x


def _diagonal(x: Array) -> Array:
    return _matrix(x).diagonal(axis1=1, axis2=2)


FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "sum": lambda x: _entries(x).sum(axis=1),
    "mean": lambda x: _entries(x).mean(axis=1),
    "max": lambda x: _entries(x).max(axis=1),
    "min": lambda x: _entries(x).min(axis=1),
    "norm": lambda x: np.sqrt(_entries(x * x).sum(axis=1)),
    "trace": lambda x: _entries(_diagonal(x)).sum(axis=1),
    "diag": _diagonal,
    "transpose": lambda x: _matrix(x).swapaxes(1, 2),
}


def _shape(x: Array) -> str:
    return " × ".join(map(str, x.shape[1:])) or "one number"


def _product(left: Array, right: Array) -> Array:
    if min(left.ndim, right.ndim) < 2 or left.shape[-1] != right.shape[1]:
        raise ValueError(f"@ cannot multiply {_shape(left)} by {_shape(right)}")
    rows = left.reshape(len(left), -1, left.shape[-1])
    product = rows @ right.reshape(*right.shape[:2], -1)
    return np.asarray(product.reshape(len(product), *left.shape[1:-1], *right.shape[2:]))


def _entry(x: Array, indices: tuple[Formula, ...]) -> Array:
    places = [index.value if isinstance(index, Constant) else -1 for index in indices]
    inside = (at in range(size) for at, size in zip(places, x.shape[1:], strict=False))
    if len(places) >= x.ndim or not all(inside):
        raise ValueError(f"an index must be a whole number from 0, inside {_shape(x)}")
    index: tuple[Any, ...] = slice(None), *map(int, places)
    return np.asarray(x[index])


def _entry_by_entry(name: str, operands: list[Array]) -> Array:
    shapes = {x.shape[1:] for x in operands} - {()}
    if len(shapes) > 1:
        raise ValueError(f"{name} cannot join {' and '.join(map(_shape, operands))}")
    axes = max(x.ndim for x in operands)
    alike = (x.reshape(*x.shape, *[1] * (axes - x.ndim)) for x in operands)
    return np.asarray(arrays.OPERATIONS[name](*alike))


def _computed(formula: Formula, values: Mapping[str, Array]) -> Array:
    match formula:
        case Constant(value):
            return np.array([value])
        case Symbol(name):
            return values[name]
        case Call("index", (matrix, *indices)):
            return _entry(_computed(matrix, values), tuple(indices))
        case Call("@", (left, right)):
            return _product(_computed(left, values), _computed(right, values))
        case Call("hermite", (degree, x)):
            order = _computed(degree, values).item()
            return np.asarray(arrays.FUNCTIONS["hermite"](order, _computed(x, values)))
        case Call(name, (x,)) if name in FUNCTIONS:
            return FUNCTIONS[name](_computed(x, values))
    return _entry_by_entry(formula.name, [_computed(x, values) for x in formula.operands])


def evaluate(formula: Formula, values: Mapping[str, Array]) -> Array:
    """Where it overflows or has no value, it is infinite or NaN."""
    with np.errstate(all="ignore"):
        return _computed(formula, values)
