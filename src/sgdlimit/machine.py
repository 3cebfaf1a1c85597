"""What this process may use of the machine that it runs on."""

import os

import psutil

from sgdlimit import cost
from sgdlimit.case import Case


def cores() -> int:
    """The cores that this process may run on, which under a batch system are not all of them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads() -> int:
    """Threads for one computation: all the cores, or fewer if OMP_NUM_THREADS says so."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores(), max(1, int(asked))) if asked.isdigit() else cores()


def require_memory(case: Case, kept: int) -> None:
    """Refuse, before it starts, a case whose results in memory cannot fit."""
    needed = 2 * kept * cost.result_bytes(case, True) + cost.group(case) * cost.state_bytes(case)
    if needed > (total := psutil.virtual_memory().total):
        raise ValueError(
            f"{case} on the engine {case.engine!r} needs about {needed / 1e9:.3g} GB for "
            f"{kept} seeds and {len(case.steps)} times, and this machine has {total / 1e9:.3g} GB"
        )
