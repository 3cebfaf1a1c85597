"""What this process may use of the machine that it runs on."""

import os
import sys

# Work that needs less than the interpreter itself is not worth importing `distributed` to check.
_LITTLE_MEMORY = 1e8


def _number_in(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) or None if text.isdecimal() else None


def cores() -> int:
    """The cores that this process may use: its affinity, its container's quota, its Slurm job's."""
    from dask.system import cpu_count

    present = int(cpu_count())
    granted = _number_in("SLURM_CPUS_PER_TASK") or _number_in("SLURM_CPUS_ON_NODE")
    return min(present, granted or present)


def threads() -> int:
    """Threads for one computation: all the cores, or fewer if OMP_NUM_THREADS says so."""
    most = _number_in("OMP_NUM_THREADS") or sys.maxsize
    return 1 if most == 1 else min(cores(), most)


def memory() -> int:
    """The bytes that this process may use: the machine's, its container's or its Slurm job's.

    Dask reads only the top control group, which is a container's but not a Slurm job's.
    """
    from distributed.system import memory_limit

    megabytes = _number_in("SLURM_MEM_PER_NODE")
    if megabytes is None and (per_core := _number_in("SLURM_MEM_PER_CPU")):
        megabytes = per_core * (_number_in("SLURM_CPUS_ON_NODE") or 1)
    present = int(memory_limit())
    return present if megabytes is None else min(present, megabytes * 2**20)


def require_memory(what: str, needed: float) -> None:
    """Refuse, before it starts, work that cannot fit in memory."""
    if needed > _LITTLE_MEMORY and needed > (total := memory()):
        raise ValueError(
            f"{what} needs about {needed / 1e9:.3g} GB, and this machine has {total / 1e9:.3g} GB"
        )


def raise_open_file_limit(wanted: int) -> int:
    """Raise this process's limit on open files to `wanted` if it may, and return the limit."""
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
