"""The cores, the memory and the open files that this process may use.

They are the machine's, or less where a container or a Slurm job limits them. Dask is imported only
inside the functions, since that is slow and many jobs never ask.
"""

import os
import sys

# Work that needs less than the interpreter itself is not worth importing `distributed` to check.
_MIN_BYTES_TO_CHECK = 1e8


def _number_in(variable: str) -> int | None:
    """Return an environment variable's value if it is a positive whole number, and else None."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() and int(text) > 0 else None


def cores() -> int:
    """Return the cores that this process's affinity, container and Slurm job all allow it."""
    from dask.system import cpu_count

    available = int(cpu_count())
    granted = _number_in("SLURM_CPUS_PER_TASK") or _number_in("SLURM_CPUS_ON_NODE")
    return min(available, granted or available)


def threads() -> int:
    """Return the threads for one computation: all the cores, but at most OMP_NUM_THREADS."""
    limit = _number_in("OMP_NUM_THREADS") or sys.maxsize
    return 1 if limit == 1 else min(cores(), limit)  # A limit of 1 spares the import of Dask.


def memory() -> int:
    """Return the bytes that this process may use.

    Dask finds a container's limit, in Linux's top control group. A Slurm job's is in a lower one,
    so it is read from the environment.
    """
    from distributed.system import memory_limit

    megabytes = _number_in("SLURM_MEM_PER_NODE")
    if megabytes is None and (per_core := _number_in("SLURM_MEM_PER_CPU")):
        megabytes = per_core * (_number_in("SLURM_CPUS_ON_NODE") or 1)
    available = int(memory_limit())
    return available if megabytes is None else min(available, megabytes * 2**20)


def require_memory(what: str, needed: float) -> None:
    """Refuse work that needs more bytes than this process may use. `what` names it to the user."""
    if needed > _MIN_BYTES_TO_CHECK and needed > (total := memory()):
        raise ValueError(
            f"{what} needs about {needed / 1e9:.3g} GB, and this machine has {total / 1e9:.3g} GB "
            "for this process"
        )


def raise_open_file_limit(wanted: int) -> int:
    """Raise this process's limit on open files towards `wanted`, and return how many of those it
    may now open."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return allowed


def refuse_windows() -> None:
    if sys.platform == "win32":
        sys.exit(
            "sgdlimit: the workflow does not run on Windows itself. Use it inside WSL, the Windows "
            "Subsystem for Linux: run 'wsl --install', and install sgdlimit there."
        )
