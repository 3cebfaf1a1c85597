"""An activation's one definition, applied to NumPy arrays."""

import functools
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from sgdlimit import activations
from sgdlimit.simd.compiler import kernel
from sgdlimit.simd.lanes import WIDTH, aligned, lanes

_Array = NDArray[Any]


@functools.cache
def _compiled(activation: activations.AnyActivation) -> Callable[[_Array, _Array], None]:
    evaluate = activations.find(activation).evaluate

    def apply(x: _Array, slopes: _Array) -> None:
        value, slope = lanes(x, 0), lanes(slopes, 0)
        for i in range(len(x)):
            value[i], slope[i] = evaluate(value[i])

    return kernel(apply, activation)


def values_and_slopes(activation: activations.AnyActivation, x: _Array) -> tuple[_Array, _Array]:
    values, slopes = (aligned(-(-x.size // WIDTH)) for _ in range(2))
    values.ravel()[: x.size] = x.ravel()
    _compiled(activation)(values, slopes)
    return values.ravel()[: x.size].reshape(x.shape), slopes.ravel()[: x.size].reshape(x.shape)
