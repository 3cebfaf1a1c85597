"""Kernels as CUDA C++. CuPy compiles that with NVRTC, keeps it on disk and launches it.

Finding the GPUs.
"""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from sgdlimit.kernels import cuda, tracing
from sgdlimit.kernels.program import Program


def load_cupy() -> Any:
    """The module, once it is known to have a GPU. There is no fall-back to the CPU."""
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
    """What CUDA_VISIBLE_DEVICES must be for a process to see just one, for each GPU."""
    count = load_cupy().cuda.runtime.getDeviceCount()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


THREADS_A_BLOCK = 64


@functools.cache
def _compiled(
    function: Callable[..., None], signature: tracing.Signature, in_registers: bool
) -> Any:
    program = tracing.trace(function, signature, Program(THREADS_A_BLOCK))
    return load_cupy().RawKernel(cuda.source(program, in_registers), "kernel")


def launch(function: Callable[..., None], groups: int, in_registers: bool, *arguments: Any) -> None:
    """Run a kernel to its end. NumPy's arrays, in C order, are copied to the GPU and not back."""
    cupy = load_cupy()
    signature, values = tracing.split_arguments(arguments, cupy.asarray)
    passed = tuple(np.array(x)[()] if isinstance(x, int | float) else x for x in values)
    _compiled(function, signature, in_registers)((groups,), (THREADS_A_BLOCK,), passed)
    cupy.cuda.get_current_stream().synchronize()
