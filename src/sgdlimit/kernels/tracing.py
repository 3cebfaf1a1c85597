"""Running a kernel's function once on stand-ins for its arguments, to record it as a `Program`.

Arrays, Python's ints and floats are *dynamic*: they are passed to the compiled kernel at each call,
with the arrays' shapes. The arrays must be contiguous, and one that is written must not overlap
another. Any other argument is *static*: it must be hashable, and each value of it is traced and
compiled on its own. A call's *signature* has its static arguments and the types of the others.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sgdlimit.kernels.primitives import Buffer, Value
from sgdlimit.kernels.program import BEING_TRACED, Kind, Memory, Program

_KINDS: dict[Any, Kind] = {
    np.dtype(np.float64): "real",
    np.dtype(np.uint64): "bits",
    np.dtype(np.int64): "index",
}


class Dynamic(NamedTuple):
    """The type of a dynamic argument. A number has no axes."""

    kind: Kind
    axes: int


Signature: TypeAlias = tuple[Hashable, ...]
_REAL, _INDEX = Dynamic("real", 0), Dynamic("index", 0)
# By dtype and then by the number of axes, of which no kernel needs 8. They are made once, since
# every call of a kernel looks them up.
_ARRAY_TYPES = {dtype: [Dynamic(kind, axes) for axes in range(8)] for dtype, kind in _KINDS.items()}


def split_arguments(
    arguments: Sequence[Any], pass_array: Callable[[Any], Any]
) -> tuple[Signature, list[Any]]:
    """Return a call's signature, and the values to pass to its compiled kernel. An array is passed
    as `pass_array(array)`, such as its address, and then its shape."""
    signature: list[Hashable] = []
    values = []
    for argument in arguments:
        if type(argument) is int or isinstance(argument, float):  # A bool is static.
            signature.append(_REAL if isinstance(argument, float) else _INDEX)
            values.append(argument)
        elif hasattr(argument, "ndim"):  # An array of NumPy's or of CuPy's.
            signature.append(_ARRAY_TYPES[argument.dtype][argument.ndim])
            values += pass_array(argument), *argument.shape
        else:
            signature.append(argument)
    return tuple(signature), values


def _number_argument(program: Program, name: str, kind: Kind) -> Value:
    argument = program.add("argument", (), kind)
    argument.name = name
    program.arguments.append(argument)
    return Value(argument)


def _stand_in(program: Program, name: str, declared: Hashable) -> Any:
    """Return what the traced function receives for one entry of its signature."""
    if not isinstance(declared, Dynamic):
        return declared
    if declared.axes == 0:
        return _number_argument(program, name, declared.kind)
    memory = Memory(name, declared.kind)
    program.arguments.append(memory)
    shape = (
        _number_argument(program, f"{name}_shape{axis}", "index") for axis in range(declared.axes)
    )
    return Buffer(memory, tuple(shape))


def trace(function: Callable[..., None], signature: Signature, program: Program) -> Program:
    """Record the function's work in an empty program, and return that program."""
    names = inspect.getfullargspec(function).args
    names += [f"argument{number}" for number in range(len(names), len(signature))]  # For *args.
    token = BEING_TRACED.set(program)
    try:
        function(*(_stand_in(program, *pair) for pair in zip(names, signature, strict=True)))
    finally:
        BEING_TRACED.reset(token)
    return program
