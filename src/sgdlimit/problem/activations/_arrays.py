"""An activation's one definition, applied to NumPy arrays."""

import functools
import math
from collections.abc import Callable

from sgdlimit.problem import activations
from sgdlimit.problem.state import Array
from sgdlimit.simd.compiler import kernel
from sgdlimit.simd.lanes import WIDTH, aligned, lanes


@functools.cache
def _compiled(activation: activations.AnyActivation) -> Callable[[Array, Array], None]:
    evaluate = activations.find(activation).evaluate

    def apply(x: Array, slopes: Array) -> None:
        value, slope = lanes(x, 0), lanes(slopes, 0)
        for i in range(len(x)):
            value[i], slope[i] = evaluate(value[i])

    return kernel(apply, activation)


def values_and_slopes(activation: activations.AnyActivation, x: Array) -> tuple[Array, Array]:
    groups = math.ceil(x.size / WIDTH)
    values, slopes = aligned(groups), aligned(groups)
    values.ravel()[: x.size] = x.ravel()
    _compiled(activation)(values, slopes)
    return values.ravel()[: x.size].reshape(x.shape), slopes.ravel()[: x.size].reshape(x.shape)
