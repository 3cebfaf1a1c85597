"""σ and σ′, in a kernel and on NumPy's arrays."""

import numpy as np

from sgdlimit.kernels.control import loop
from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import WIDTH
from sgdlimit.kernels.memory import Buffer
from sgdlimit.kernels.values import Value, call, real
from sgdlimit.problem.activations import own_compiled
from sgdlimit.problem.activations.definitions import AnyActivation, formula
from sgdlimit.problem.formulas.derivatives import gradient
from sgdlimit.problem.formulas.in_kernels import Repeated, compute
from sgdlimit.problem.formulas.tree import Symbol
from sgdlimit.problem.state import Array

_X = Symbol("x")


def in_kernel(activation: AnyActivation, x: Value, is_slope: bool = False) -> Value:
    if not isinstance(activation, str):
        return call(own_compiled.function_names(activation.source)[is_slope], x)
    sigma = formula(activation)
    (found,) = compute([gradient(sigma, _X) if is_slope else sigma], {_X: Repeated(x)})
    return real(found[0])


@Kernel
def _apply(activation: AnyActivation, are_slopes: tuple[bool, ...], x: Buffer, out: Buffer) -> None:
    groups = x.length // WIDTH
    for group in loop(groups):
        fields = x.reshape(groups, WIDTH).in_lanes()[group]
        for row, is_slope in enumerate(are_slopes):
            out[row].in_lanes()[group] = in_kernel(activation, fields, is_slope)
    for i in loop(groups * WIDTH, x.length):
        for row, is_slope in enumerate(are_slopes):
            out[row].flat()[i] = in_kernel(activation, x[i], is_slope)


def _on_array(activation: AnyActivation, x: Array, *are_slopes: bool) -> list[Array]:
    out = np.empty((len(are_slopes), x.size // WIDTH + 1, WIDTH))
    _apply(activation, are_slopes, np.ascontiguousarray(x, float).ravel(), out)
    return [row.ravel()[: x.size].reshape(x.shape) for row in out]


def on_array(activation: AnyActivation, x: Array, is_slope: bool = False) -> Array:
    return _on_array(activation, x, is_slope)[0]


def values_and_slopes(activation: AnyActivation, x: Array) -> tuple[Array, Array]:
    values, slopes = _on_array(activation, x, False, True)
    return values, slopes
