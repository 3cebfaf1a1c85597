"""A user's σ, compiled for lanes."""

import functools
import types
from collections.abc import Callable

import numba
from numba.extending import register_jitable

from sgdlimit.problem.activations._definition import Definition
from sgdlimit.problem.activations._source import check, functions
from sgdlimit.simd.compiler import inline
from sgdlimit.simd.lanes import WIDTH, Real, lane, with_lane


def _of_one_float(function: Callable[..., float]) -> Callable[[float], float]:
    """The function compiled, with any further arguments at their defaults."""

    def call(x: float) -> float:
        return function(x)

    return numba.njit("float64(float64)", error_model="numpy")(call)  # type: ignore[no-any-return]


@functools.cache
def compiled(source: str) -> Definition:
    check(source)
    defined = functions(source)
    for value in defined.values():
        if isinstance(value, types.FunctionType) and value.__globals__ is defined:
            register_jitable(error_model="numpy")(value)
    try:
        sigma = _of_one_float(defined["sigma"])
        derivative = _of_one_float(defined["derivative"])
    except (numba.core.errors.NumbaError, numba.core.errors.UnsupportedBytecodeError) as error:
        raise ValueError(f"numba cannot compile the activation: {error}") from None

    @inline
    def evaluate(x: Real) -> tuple[Real, Real]:
        value = slope = x
        for i in range(WIDTH):
            value = with_lane(value, i, sigma(lane(x, i)))
            slope = with_lane(slope, i, derivative(lane(x, i)))
        return value, slope

    return Definition(evaluate)
