"""Running one job: ending with Snakemake, and saying plainly why it failed."""

import gc
import logging
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback

import psutil

from sgdlimit.execution.jobs.job import parse

_GRACE_SECONDS = 20
# With Python's own 700, a short job spends a fifth of its time looking for garbage in libraries.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
# Each is imported only when it is run.
_JOBS = {
    "settings": "sgdlimit.execution.jobs.publish:settings",
    "publish": "sgdlimit.execution.jobs.publish:publish",
    "integrate": "sgdlimit.execution.jobs.compute:integrate",
    "simulate": "sgdlimit.execution.jobs.compute:simulate",
    "aggregate": "sgdlimit.execution.jobs.assemble:aggregate",
    "plot": "sgdlimit.execution.jobs.assemble:plot",
    "report": "sgdlimit.execution.jobs.assemble:report",
}


def _follow(snakemake_pid: int) -> None:
    """Interrupt this job when Snakemake is gone, as it may be before the job has begun."""
    try:
        snakemake = psutil.Process(snakemake_pid)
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
    job = parse(_JOBS)
    job.events.send("started")
    began = time.monotonic() - time.process_time()  # Python's own start counts too.
    logging.getLogger("sgdlimit").handlers = [logging.StreamHandler(), job.events]
    logging.getLogger("sgdlimit").setLevel(logging.INFO)
    logging.getLogger("py.warnings").handlers = logging.getLogger("sgdlimit").handlers
    logging.captureWarnings(True)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # Snakemake sets these to the job's threads. One each keeps sums in one order, and cores free.
    os.environ.update({f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL")})
    # Figures go to files, whichever backend a notebook has named. And no worker may import a file
    # of the working folder in place of a module.
    os.environ.update(MPLBACKEND="agg", PYTHONSAFEPATH="1")
    for each in signal.SIGINT, signal.SIGTERM:
        signal.signal(each, _interrupt)
    try:
        if snakemake_pid := os.environ.get("SGDLIMIT_SNAKEMAKE_PID"):
            threading.Thread(target=_follow, args=(int(snakemake_pid),), daemon=True).start()
        pkgutil.resolve_name(_JOBS[job.rule])(job)
    except KeyboardInterrupt:
        sys.exit(f"sgdlimit: {job.rule} was interrupted; finished batches are in the cache")
    except Exception as error:
        if not isinstance(error, OSError | ValueError | RuntimeError | MemoryError):
            traceback.print_exc()
        cause = "\n".join(line.strip() for line in traceback.format_exception_only(error))
        sys.exit(f"sgdlimit: {job.rule} failed: {cause}")
    job.events.send("finished", seconds=time.monotonic() - began)
    gc.freeze()  # Python then ends without searching all that it has loaded.


if __name__ == "__main__":
    main()
