"""NumPy's arrays in the layout that kernels read with the processor's vectors.

A vector has `WIDTH` *lanes*, each of which holds one number. The lanes are an array's last axis.
To work on several independent rows at once, such as runs of SGD, a kernel takes them in *groups*,
with one row in each lane.
"""

import ctypes
import math
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

# Eight numbers fill one AVX-512 register, two AVX2 ones, or four SSE2 or NEON ones.
WIDTH = 8
FLOAT_BYTES = 8  # A kernel's integers have this size too.
_ALIGNMENT = 64  # Bytes. A load that spans two cache lines is slower.
_NO_BYTES = ctypes.c_char * 0  # It can be laid over any writeable array, even an empty one.


def address(array: NDArray[Any]) -> int:
    """Return the address of a contiguous array. NumPy's `ctypes.data` takes several times as long,
    which matters for a small kernel."""
    flags = array.flags
    if not flags.c_contiguous:
        raise TypeError("a kernel takes only contiguous arrays")
    if not flags.writeable:
        return array.ctypes.data
    return ctypes.addressof(_NO_BYTES.from_buffer(cast(Any, array)))


def aligned_zeros(*shape: int, dtype: DTypeLike = np.float64, width: int = WIDTH) -> NDArray[Any]:
    """Return zeros of 8 bytes each, in the shape ``(*shape, width)``, that begin a cache line."""
    size = math.prod(shape) * width
    raw = np.zeros(size + _ALIGNMENT // FLOAT_BYTES, dtype)
    skip = (-address(raw) % _ALIGNMENT) // FLOAT_BYTES
    return raw[skip : skip + size].reshape(*shape, width)


def to_lanes(rows: NDArray[Any], width: int = WIDTH) -> NDArray[Any]:
    """Regroup an array over (row, entry) as (group, entry, lane). Copies of the last row fill the
    last group."""
    groups = math.ceil(len(rows) / width)
    entries = rows.shape[1]
    if missing := groups * width - len(rows):
        rows = np.concatenate([rows, rows[-1:].repeat(missing, axis=0)])
    grouped = aligned_zeros(groups, entries, dtype=rows.dtype, width=width)
    grouped[:] = rows.reshape(groups, width, entries).swapaxes(1, 2)
    return grouped


def from_lanes(grouped: NDArray[Any], rows: int) -> NDArray[Any]:
    """Regroup an array over (group, ..., lane) as (row, ...), and keep the first so many rows."""
    lanes_second = grouped.transpose(0, -1, *range(1, grouped.ndim - 1))
    return lanes_second.reshape(len(grouped) * grouped.shape[-1], *grouped.shape[1:-1])[:rows]
