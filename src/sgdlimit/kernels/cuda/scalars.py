"""Code written for lanes, made again for one number at a time.

The functions keep their bytecode. Only the names that they look up change: each lane operation
becomes its scalar twin below, and each helper its own copy.
"""

import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from sgdlimit.simd import lanes

_Function = Callable[..., Any]


def _polynomial(x: float, coefficients: tuple[float, ...]) -> float:
    value = 0.0
    for i in range(len(coefficients) - 1, -1, -1):
        value = value * x + coefficients[i]
    return value


_TWINS: dict[str, _Function] = {
    "splat": lambda x: np.float64(x),
    "sqrt": lambda x: math.sqrt(x),
    "fabs": lambda x: math.fabs(x),
    "negate": lambda x: -x,
    "copysign": lambda x, y: math.copysign(x, y),
    "fma": lambda x, y, z: x * y + z,
    "where": lambda mask, x, y: np.float64(x) if mask else np.float64(y),
    "where_bits": lambda mask, x, y: x if mask else y,
    "as_real": lambda x: np.uint64(x).view(np.float64),
    "as_bits": lambda x: np.float64(x).view(np.uint64),
    "anywhere": lambda mask: mask,
    "polynomial": _polynomial,
}


class Port:
    """Makes scalar copies, and compiles each with `jit`."""

    def __init__(self, jit: Callable[[_Function], _Function]) -> None:
        self._jit = jit
        self._made = {getattr(lanes, name): jit(twin) for name, twin in _TWINS.items()}

    def __call__(self, value: Any) -> Any:
        if callable(value) and value in self._made:
            return self._made[value]
        if not isinstance(value, types.FunctionType):
            return value
        code, known = value.__code__, value.__globals__
        names = {name: self(known[name]) for name in code.co_names if name in known}
        cells = tuple(types.CellType(self(cell.cell_contents)) for cell in value.__closure__ or ())
        copy = types.FunctionType(code, names | {"__name__": known["__name__"]}, closure=cells)
        self._made[value] = self._jit(copy)
        return self._made[value]
