"""Compilation of kernels and of their helpers."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

from sgdlimit.simd import lanes, numba_internals  # noqa: F401  `lanes` teaches numba its types.

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"error_model": "numpy", **numba_internals.NO_REFERENCE_COUNTS}


@functools.cache
def _register(function: Callable[..., Any]) -> None:
    register_jitable(forceinline=True, **_OPTIONS)(function)


def inline(function: F) -> F:
    """Mark a helper that kernels may call. Python can still call it too."""
    _register(function)
    return function


def kernel(function: F, *variant: object) -> F:
    """Compile `function` at its first call. It runs without the GIL.

    `variant` must name all that its closure holds. It is then cached on disk, unless words cannot
    name it, as with a user's activation.
    """
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    if all(isinstance(word, str | bool) for word in variant):
        with contextlib.suppress(RuntimeError):  # There may be no folder to cache in.
            numba_internals.cache_on_disk(compiled, variant)
    return cast(F, compiled)
