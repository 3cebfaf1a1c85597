"""Running one job: ending with Snakemake, and saying plainly why it failed."""

import argparse
import importlib
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil

_GRACE_SECONDS = 20
_MODULES = {
    "settings": "request",
    "integrate": "compute",
    "simulate": "compute",
    "aggregate": "assemble",
    "plot": "assemble",
    "report": "assemble",
}


def _follow(snakemake: psutil.Process) -> None:
    """Interrupt this job when Snakemake is gone."""
    try:
        while snakemake.is_running() and snakemake.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    except psutil.NoSuchProcess:
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _end_after_grace() -> None:
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


def _interrupt(number: int, frame: object) -> None:
    for each in signal.SIGINT, signal.SIGTERM:  # A second signal must not cut the clean-up short.
        signal.signal(each, lambda *_: None)
    threading.Thread(target=_end_after_grace, daemon=True).start()
    raise KeyboardInterrupt


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("rule", choices=_MODULES)
    parser.add_argument("paths", type=Path, nargs="+", help="files in the folders of its studies")
    parser.add_argument("--site", default="{}", help="the config's cache and cluster, as JSON")
    parser.add_argument("--part", default="1of1")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    # Snakemake sets these to the job's threads. One each keeps sums in one order, and cores free.
    os.environ.update({f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL")})
    for each in signal.SIGINT, signal.SIGTERM:
        signal.signal(each, _interrupt)
    for parent in psutil.Process().parents():
        if str(parent.pid) == os.environ.get("SGDLIMIT_SNAKEMAKE_PID"):
            threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    module = _MODULES[arguments.rule]
    try:
        getattr(importlib.import_module(f"sgdlimit.jobs.{module}"), arguments.rule)(arguments)
    except KeyboardInterrupt:
        sys.exit(f"sgdlimit: {arguments.rule} was interrupted; finished batches are in the cache")
    except Exception as error:
        if not isinstance(error, OSError | ValueError | RuntimeError | MemoryError):
            traceback.print_exc()
        cause = "\n".join(line.strip() for line in traceback.format_exception_only(error))
        sys.exit(f"sgdlimit: {arguments.rule} failed: {cause}")


if __name__ == "__main__":
    main()
