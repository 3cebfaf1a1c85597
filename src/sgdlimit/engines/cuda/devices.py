"""Finding the GPUs."""

import importlib
import os
from typing import Any


def cupy() -> Any:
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


def visible() -> list[str]:
    """What CUDA_VISIBLE_DEVICES must be for a process to see just one, for each GPU."""
    count = cupy().cuda.runtime.getDeviceCount()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]
