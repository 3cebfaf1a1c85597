"""Finding the GPUs."""

import os
from typing import Any


def runtime() -> Any:
    """numba's `cuda`, once it is known to have a GPU. There is no fall-back to the CPU."""
    try:
        from numba import cuda
    except ImportError:
        cuda = None
    if cuda is None or not cuda.is_available():
        raise ValueError(
            "device 'cuda' needs an NVIDIA GPU, its driver, and the extra sgdlimit[cuda]; "
            "this machine has no GPU that numba can use"
        )
    return cuda


def visible() -> list[str]:
    """What CUDA_VISIBLE_DEVICES must be for a process to see just one, for each GPU."""
    count = len(runtime().gpus)
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]
