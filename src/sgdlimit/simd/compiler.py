"""Compilation of kernels, with a disk cache that cannot serve a stale or a foreign one."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching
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


class _CheckedFiles(caching.IndexDataCacheFile):  # type: ignore[misc]
    """Numba's files for one kernel, with a checksum. It would run damaged machine code as it is.

    These methods are private to numba, and a test damages the files to see that they still work.
    """

    def _dump(self, value: object) -> bytes:
        data: bytes = super()._dump(value)
        return data + hashlib.sha256(data).digest()  # A pickle ignores what follows it.

    def _load_data(self, name: str) -> Any:
        data = Path(self._data_path(name)).read_bytes()
        whole = hashlib.sha256(data[:-32]).digest() == data[-32:]
        return super()._load_data(name) if whole else None

    def _load_index(self) -> Any:
        try:
            return super()._load_index()
        except Exception:  # A damaged pickle can raise anything.
            return {}


def kernel(function: F, *variant: object) -> F:
    """Compile `function` at its first call. It runs without the GIL.

    Numba's own cache misses edits to helpers, and two processes that add different entries to one
    index can swap them. Each (source, processor, variant) therefore gets files of its own. A
    variant that plain words cannot name, such as a user's activation, is not cached.
    """
    if all(isinstance(word, str | bool) for word in variant):
        function.__qualname__ = "_".join([function.__name__, *map(str, variant), _fingerprint()])
        with contextlib.suppress(RuntimeError):  # There may be no folder to cache in.
            cached = numba.njit(cache=True, nogil=True, **_OPTIONS)(function)
            cached._cache._cache_file.__class__ = _CheckedFiles
            return cast(F, cached)
    return cast(F, numba.njit(nogil=True, **_OPTIONS)(function))
