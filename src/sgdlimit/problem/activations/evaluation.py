"""σ and its derivatives, in a kernel and on NumPy's arrays.

A user's σ, compiled by numba. To a kernel it is an opaque call.
"""

import functools
import hashlib
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from sgdlimit.kernels import cpu
from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import WIDTH
from sgdlimit.kernels.primitives import Buffer, Value, call, loop, real
from sgdlimit.problem.activations.definitions import AnyActivation, derivative
from sgdlimit.problem.activations.user_code import check, functions
from sgdlimit.problem.formulas.lowering import Repeated, compute
from sgdlimit.problem.formulas.tree import Symbol
from sgdlimit.problem.state import Array


def _without_exceptions(function: Callable[..., float]) -> Callable[[float], float]:
    """With any further arguments at their defaults. An exception cannot pass through a kernel."""

    def call(x: float) -> float:
        try:
            return function(x)
        except Exception:
            return math.nan

    return call


@functools.cache
def _compiled(source: str) -> dict[str, Any]:
    """The cache keeps their machine code alive."""
    import numba  # It takes a second to load, and nothing else needs it.

    check(source)
    defined = functions(source)
    for value in defined.values():
        if isinstance(value, types.FunctionType) and value.__globals__ is defined:
            numba.extending.register_jitable(error_model="numpy")(value)
    compile_function = numba.cfunc("float64(float64)", error_model="numpy")
    try:
        return {
            x: compile_function(_without_exceptions(defined[x])) for x in ("sigma", "derivative")
        }
    except (numba.core.errors.NumbaError, numba.core.errors.UnsupportedBytecodeError) as error:
        raise ValueError(f"numba cannot compile the activation: {error}") from None


@functools.cache
def compile_user_code(source: str) -> list[str]:
    """The names by which kernels call σ and σ′."""
    names, tag = [], hashlib.sha256(source.encode()).hexdigest()[:16]
    for name, function in _compiled(source).items():
        names.append(f"own_{name}_{tag}")
        cpu.register(names[-1], function.address)
    return names


_X = Symbol("x")


def in_kernel(activation: AnyActivation, x: Value, order: int = 0) -> Value:
    """σ's derivative of this order. A user's own functions have only the first."""
    if not isinstance(activation, str):
        return call(compile_user_code(activation.source)[order], x)
    (found,) = compute([derivative(activation, order)], {_X: Repeated(x)})
    return real(found[0])


@Kernel
def _apply(activation: AnyActivation, orders: tuple[int, ...], x: Buffer, out: Buffer) -> None:
    groups = x.length // WIDTH
    for group in loop(groups):
        fields = x.reshape(groups, WIDTH).in_lanes()[group]
        for row, order in enumerate(orders):
            out[row].in_lanes()[group] = in_kernel(activation, fields, order)
    for i in loop(groups * WIDTH, x.length):
        for row, order in enumerate(orders):
            out[row].flat()[i] = in_kernel(activation, x[i], order)


def _on_array(activation: AnyActivation, x: Array, *orders: int) -> list[Array]:
    out = np.empty((len(orders), x.size // WIDTH + 1, WIDTH))
    _apply(activation, orders, np.ascontiguousarray(x, float).ravel(), out)
    return [row.ravel()[: x.size].reshape(x.shape) for row in out]


def on_array(activation: AnyActivation, x: Array, order: int = 0) -> Array:
    return _on_array(activation, x, order)[0]


def values_and_slopes(activation: AnyActivation, x: Array) -> tuple[Array, Array]:
    values, slopes = _on_array(activation, x, 0, 1)
    return values, slopes
