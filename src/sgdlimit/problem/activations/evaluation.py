"""σ and its derivatives, in a kernel and on NumPy's arrays."""

import numpy as np

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import WIDTH
from sgdlimit.kernels.primitives import Buffer, Value, call, loop, real
from sgdlimit.problem.activations import own_compiled
from sgdlimit.problem.activations.definitions import AnyActivation, derivative
from sgdlimit.problem.formulas.in_kernels import Repeated, compute
from sgdlimit.problem.formulas.tree import Symbol
from sgdlimit.problem.state import Array

_X = Symbol("x")


def in_kernel(activation: AnyActivation, x: Value, order: int = 0) -> Value:
    """σ's derivative of this order. A user's own functions have only the first."""
    if not isinstance(activation, str):
        return call(own_compiled.function_names(activation.source)[order], x)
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
