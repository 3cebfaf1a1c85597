"""Every use of numba's private parts: a disk cache that cannot serve a stale or damaged kernel.

tests/simd/test_numba_internals.py fails if one of them changes.
"""

import functools
import hashlib
from pathlib import Path
from typing import Any

import numba
from numba.core import caching
from numba.core.registry import cpu_target

# Kernels allocate nothing, so they do without numba's reference counting.
NO_REFERENCE_COUNTS = {"_nrt": False}

_COMPILED_PACKAGES = "simd", "problem", "engines"
_CHECKSUM_BYTES = 32


@functools.cache
def _fingerprint() -> str:
    """Names the compiled source, the compiler and the processor."""
    digest = hashlib.sha256(numba.__version__.encode())
    digest.update(repr(cpu_target.target_context.codegen().magic_tuple()).encode())
    for package in _COMPILED_PACKAGES:
        for file in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(file.name.encode() + file.read_bytes())
    return digest.hexdigest()


class _CheckedFiles(caching.IndexDataCacheFile):  # type: ignore[misc]
    """Numba's files for one kernel, with a checksum. It would run damaged machine code as it is."""

    def _dump(self, value: object) -> bytes:
        data: bytes = super()._dump(value)
        return data + hashlib.sha256(data).digest()  # A pickle ignores what follows it.

    def _load_data(self, name: str) -> Any:
        data = Path(self._data_path(name)).read_bytes()
        if hashlib.sha256(data[:-_CHECKSUM_BYTES]).digest() != data[-_CHECKSUM_BYTES:]:
            return None
        return super()._load_data(name)

    def _load_index(self) -> Any:
        try:
            return super()._load_index()
        except Exception:  # A damaged pickle can raise anything.
            return {}


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file.__class__ = _CheckedFiles

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """Numba's own has a pickle of the closure, which differs from process to process."""
        return signature


def cache_on_disk(compiled: Any, variant: tuple[object, ...]) -> None:
    """Give each (source, processor, variant) files of its own.

    Numba's own cache misses edits to helpers, and two processes that add different entries to one
    index can swap them.
    """
    function = compiled.py_func
    tag = hashlib.sha256(repr((variant, _fingerprint())).encode()).hexdigest()[:24]
    function.__qualname__ = f"{function.__name__}_{tag}"
    compiled._cache = _Cache(function)
