"""Compilation of kernels, with a disk cache that cannot serve a stale or a foreign one."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.registry import cpu_target
from numba.extending import register_jitable

F = TypeVar("F", bound=Callable[..., Any])

# Kernels allocate nothing, so they do without numba's reference counting.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}


def inline(function: F) -> F:
    """Mark a helper that kernels may call."""
    return cast(F, register_jitable(forceinline=True, **_OPTIONS)(function))


@functools.cache
def _fingerprint() -> str:
    """Names the compiled source, the compiler and the processor."""
    digest = hashlib.sha256(numba.__version__.encode())
    digest.update(repr(cpu_target.target_context.codegen().magic_tuple()).encode())
    for package in "simd", "activations", "kernels":
        for file in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:20]


def kernel(function: F, *variant: object) -> F:
    """Compile `function` at its first call. It runs without the GIL.

    Numba's own cache misses edits to helpers, and two processes that add different entries to one
    index can swap them. Each (source, processor, variant) therefore gets files of its own. A
    variant that plain words cannot name, such as a user's activation, is not cached.
    """
    if all(isinstance(word, str | bool) for word in variant):
        function.__qualname__ = "_".join([function.__name__, *map(str, variant), _fingerprint()])
        with contextlib.suppress(RuntimeError):  # There may be no folder to cache in.
            return cast(F, numba.njit(cache=True, nogil=True, **_OPTIONS)(function))
    return cast(F, numba.njit(nogil=True, **_OPTIONS)(function))
