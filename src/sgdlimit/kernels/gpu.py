"""Finding NVIDIA GPUs, and running kernels on them.

A kernel is a Python function that `tracing` records and `cuda` writes as CUDA C++. CuPy compiles
that with NVRTC, keeps the result on disk and launches it. A kernel works on independent *groups*,
each of which is a block of threads.
"""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sgdlimit.kernels import cuda, placement, tracing
from sgdlimit.kernels.lanes import from_lanes
from sgdlimit.kernels.program import Program

THREADS_A_BLOCK = 64


def load_cupy() -> Any:
    """Return the module `cupy`, or refuse a machine with no GPU. Nothing falls back to the CPU."""
    try:
        module = importlib.import_module("cupy")
        module.cuda.runtime.getDeviceCount()  # It raises if there is none.
    except (ImportError, RuntimeError) as error:
        raise ValueError(
            "device 'cuda' needs an NVIDIA GPU, its driver, and the extra sgdlimit[cuda12] or "
            f"sgdlimit[cuda13]; this machine has no GPU that CuPy can use ({error})"
        ) from None
    return module


def visible_devices() -> list[str]:
    """Return, for each GPU, the value of CUDA_VISIBLE_DEVICES with which a process sees only it."""
    count = load_cupy().cuda.runtime.getDeviceCount()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


@contextlib.contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    """Turn CuPy's errors, for an array or for a kernel's stacks, into one that says what to do."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if "out of memory" not in str(error).lower():  # Both of CuPy's errors have these words.
            raise
        free, total = load_cupy().cuda.runtime.memGetInfo()
        raise MemoryError(
            f"the GPU has run out of memory, with {free / 1e9:.1f} of its {total / 1e9:.1f} GB "
            "free. These runs may need up to 5 GB: end other programs that use the GPU, choose "
            f"another with CUDA_VISIBLE_DEVICES, or use fewer seeds ({error})"
        ) from None


@_explaining_lack_of_memory()
def to_device(array: Any) -> Any:
    return load_cupy().asarray(array)


@_explaining_lack_of_memory()
def to_host(grouped: Any, rows: int) -> NDArray[Any]:
    """Copy an array over (group, ..., thread) to the host as (row, ...). The GPU regroups it."""
    return np.asarray(load_cupy().asnumpy(from_lanes(grouped, rows)))


@_explaining_lack_of_memory()
def zeros(groups: int, *shape: int) -> Any:
    """Return zeros in the GPU's memory, of this shape for each thread of so many groups."""
    return load_cupy().zeros((groups, *shape, THREADS_A_BLOCK))


@functools.cache
def raw_kernel(function: Callable[..., None], signature: tracing.Signature) -> tuple[Any, int]:
    """Trace the function for this signature. Return CuPy's kernel for it, and the number of entries
    in each thread's workspace."""
    program = tracing.trace(function, signature, Program(THREADS_A_BLOCK, is_for_gpu=True))
    return load_cupy().RawKernel(cuda.source(program), "kernel"), placement.workspace_size(program)


def launch(function: Callable[..., None], groups: int, *arguments: Any) -> None:
    """Run a kernel on so many groups, and wait for its end. NumPy's arrays, which must be in C
    order, are copied to the GPU and not back."""
    signature, values = tracing.split_arguments(arguments, to_device)
    # Ints and floats become the 64-bit scalars that the kernel declares. No bool is among them.
    passed = [np.array(x)[()] if isinstance(x, int | float) else x for x in values]
    kernel, workspace_size = raw_kernel(function, signature)
    workspace = zeros(groups, workspace_size)
    with _explaining_lack_of_memory():
        kernel((groups,), (THREADS_A_BLOCK,), (*passed, workspace))
    load_cupy().cuda.get_current_stream().synchronize()
