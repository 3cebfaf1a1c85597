"""A user's σ, compiled by numba. To a kernel it is an opaque call."""

import functools
import hashlib
import math
import types
from collections.abc import Callable
from typing import Any

from sgdlimit.kernels import cpu
from sgdlimit.problem.activations.own import check, functions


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
def function_names(source: str) -> list[str]:
    """The names by which kernels call σ and σ′."""
    names, tag = [], hashlib.sha256(source.encode()).hexdigest()[:16]
    for name, function in _compiled(source).items():
        names.append(f"own_{name}_{tag}")
        cpu.register(names[-1], function.address)
    return names
