"""Kernels as CUDA C++. CuPy compiles that with NVRTC, keeps it on disk and launches it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from sgdlimit.engines.cuda import devices
from sgdlimit.kernels import cuda, tracing
from sgdlimit.kernels.program import Program

THREADS_A_BLOCK = 64


@functools.cache
def _compiled(
    function: Callable[..., None], signature: tracing.Signature, in_registers: bool
) -> Any:
    program = tracing.trace(function, signature, Program(THREADS_A_BLOCK))
    return devices.cupy().RawKernel(cuda.source(program, in_registers), "kernel")


def launch(function: Callable[..., None], groups: int, in_registers: bool, *arguments: Any) -> None:
    """Run a kernel to its end. NumPy's arrays, in C order, are copied to the GPU and not back."""
    cupy = devices.cupy()
    signature, values = tracing.split(arguments, cupy.asarray)
    passed = tuple(np.array(x)[()] if isinstance(x, int | float) else x for x in values)
    _compiled(function, signature, in_registers)((groups,), (THREADS_A_BLOCK,), passed)
    cupy.cuda.get_current_stream().synchronize()
