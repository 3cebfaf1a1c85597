"""Code written for lanes, made again for one number at a time.

The functions keep their bytecode. Only the names that they look up change: each lane operation
becomes its scalar twin below, and each helper its own copy. Numba offers no other way to compile
one source for two kinds of number with different primitives, so this is the one place that does so.
A helper must be called by its own name, not as an attribute of its module.
"""

import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from sgdlimit.simd import elementwise, lanes, special

_Function = Callable[..., Any]


def _polynomial(coefficients: tuple[float, ...]) -> _Function:
    def evaluate(x: float) -> float:
        value = 0.0
        for i in range(len(coefficients) - 1, -1, -1):
            value = value * x + coefficients[i]
        return value

    return evaluate


def _where(condition: bool, x: float, y: float) -> float:
    return np.float64(x) if condition else np.float64(y)


_TWINS: dict[Any, _Function] = {
    lanes.splat: lambda x: np.float64(x),
    lanes.sqrt: lambda x: math.sqrt(x),
    lanes.fabs: lambda x: math.fabs(x),
    lanes.negate: lambda x: -x,
    lanes.copysign: lambda x, y: math.copysign(x, y),
    lanes.fma: lambda x, y, z: x * y + z,
    lanes.where: _where,
    lanes.where_bits: lambda condition, x, y: x if condition else y,
    lanes.as_real: lambda x: np.uint64(x).view(np.float64),
    lanes.as_bits: lambda x: np.float64(x).view(np.uint64),
    lanes.anywhere: lambda condition: condition,
    lanes.like: lambda x, other: x,
    elementwise.fma: lambda x, y, z: x * y + z,
    elementwise.where: _where,
    elementwise.absolute: lambda x: math.fabs(x),
    elementwise.square_root: lambda x: math.sqrt(x),
}


class Port:
    """Makes scalar copies, and compiles each with `jit`."""

    def __init__(self, jit: Callable[[_Function], _Function]) -> None:
        self._jit = jit
        self._made = {original: jit(twin) for original, twin in _TWINS.items()}
        self._made[elementwise.exponential] = self(special.any_exp)

    def _polynomial(self, function: _Function) -> _Function:
        return self._jit(_polynomial(lanes.COEFFICIENTS[function]))

    def __call__(self, value: Any) -> Any:
        if callable(value) and value in self._made:
            return self._made[value]
        if callable(value) and value in lanes.COEFFICIENTS:
            return self._polynomial(value)
        if not isinstance(value, types.FunctionType):
            return value
        code, known = value.__code__, value.__globals__
        names = {name: self(known[name]) for name in code.co_names if name in known}
        cells = tuple(types.CellType(self(cell.cell_contents)) for cell in value.__closure__ or ())
        copy = types.FunctionType(code, names | {"__name__": known["__name__"]}, closure=cells)
        self._made[value] = self._jit(copy)
        return self._made[value]
