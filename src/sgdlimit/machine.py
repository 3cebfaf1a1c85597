"""What this process may use of the machine that it runs on."""

import os

import psutil


def cores() -> int:
    """The cores that this process may run on, which under a batch system are not all of them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads() -> int:
    """Threads for one computation: all the cores, or fewer if OMP_NUM_THREADS says so."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores(), max(1, int(asked))) if asked.isdigit() else cores()


def require_memory(what: str, needed: float) -> None:
    """Refuse, before it starts, work that cannot fit in memory."""
    if needed > (total := psutil.virtual_memory().total):
        raise ValueError(
            f"{what} needs about {needed / 1e9:.3g} GB, and this machine has {total / 1e9:.3g} GB"
        )
