"""Finding NVIDIA GPUs, and running kernels on them.

A kernel is a Python function that `tracing` records and `cuda` writes as CUDA C++. CuPy compiles
that with NVRTC, keeps the result on disk and launches it. A kernel works on independent *groups*,
each of which is a block of threads.
"""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from sgdlimit.kernels import cuda, tracing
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


@functools.cache
def raw_kernel(
    function: Callable[..., None], signature: tracing.Signature, in_registers: bool
) -> Any:
    """Trace the function for this signature, and return CuPy's kernel for it."""
    program = tracing.trace(function, signature, Program(THREADS_A_BLOCK, is_for_gpu=True))
    return load_cupy().RawKernel(cuda.source(program, in_registers), "kernel")


def launch(function: Callable[..., None], groups: int, in_registers: bool, *arguments: Any) -> None:
    """Run a kernel on so many groups, and wait for its end.

    NumPy's arrays, which must be in C order, are copied to the GPU and not back. `in_registers`
    says that the kernel's local arrays are small enough to be kept in a thread's registers.
    """
    cupy = load_cupy()
    signature, values = tracing.split_arguments(arguments, cupy.asarray)
    # Ints and floats become the 64-bit scalars that the kernel declares. No bool is among them.
    passed = tuple(np.array(x)[()] if isinstance(x, int | float) else x for x in values)
    raw_kernel(function, signature, in_registers)((groups,), (THREADS_A_BLOCK,), passed)
    cupy.cuda.get_current_stream().synchronize()
