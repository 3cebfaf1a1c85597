"""Running one job of the workflow: the function of the rule that the command line names.

The job stops if it is signalled, or if the Snakemake that started it is gone. Its start, warnings
and success go as *events* to a file, from which `sgdlimit run` draws its progress bars.
"""

import argparse
import contextlib
import gc
import logging
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil

from sgdlimit.execution.events import Sender
from sgdlimit.execution.jobs import SNAKEMAKE_PID, Job, is_alive

_CLEAN_UP_SECONDS = 20  # An interrupted job that has not ended by then is ended by force.
# With Python's default of 700, a short job spends a fifth of its time collecting garbage.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
# Each rule's function is given by name, so that a job imports only what it runs.
_FUNCTIONS = {
    "settings": "sgdlimit.execution.jobs.publish:settings",
    "publish": "sgdlimit.execution.jobs.publish:publish",
    "integrate": "sgdlimit.execution.jobs.compute:integrate",
    "simulate": "sgdlimit.execution.jobs.compute:simulate",
    "aggregate": "sgdlimit.execution.jobs.assemble:aggregate",
    "plot": "sgdlimit.execution.jobs.assemble:plot",
    "report": "sgdlimit.execution.jobs.assemble:report",
}


def _parse_command_line() -> Job:
    parser = argparse.ArgumentParser()
    parser.add_argument("rule", choices=_FUNCTIONS)
    parser.add_argument("inputs", type=Path, nargs="*")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--events", type=Path, required=True)
    parser.add_argument("--site", default=Job.site)
    parser.add_argument("--part", default=Job.part)
    parser.add_argument("--threads", type=int, default=Job.threads)
    arguments = vars(parser.parse_args())
    arguments["events"] = Sender(arguments["rule"], arguments["events"])
    return Job(**arguments)


def _end_with(snakemake_pid: int) -> None:
    """Interrupt this job when Snakemake is gone, as it may be before the job has begun."""
    with contextlib.suppress(psutil.NoSuchProcess):
        snakemake = psutil.Process(snakemake_pid)
        while is_alive(snakemake):
            time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)


def _interrupt(number: int, frame: object) -> None:
    """Handle a signal to stop by raising `KeyboardInterrupt`, so that the job cleans up."""
    for stop_signal in _STOP_SIGNALS:  # A second signal must not cut the clean-up short.
        signal.signal(stop_signal, lambda *_: None)
    forced_exit = threading.Timer(_CLEAN_UP_SECONDS, os._exit, [1])
    forced_exit.daemon = True
    forced_exit.start()
    raise KeyboardInterrupt


def main() -> None:
    job = _parse_command_line()
    job.events.send("started")
    began = time.monotonic() - time.process_time()  # Python's own start counts too.
    log = logging.getLogger("sgdlimit")
    log.handlers = logging.getLogger("py.warnings").handlers = [logging.StreamHandler(), job.events]
    log.setLevel(logging.INFO)
    logging.captureWarnings(True)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # Snakemake sets these to the job's threads. With one thread, sums keep their order, and the
    # cores are left to the workers.
    os.environ.update({f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL")})
    # Figures go to files, whichever backend a notebook has named. And no worker may import a file
    # of the working folder in place of a module.
    os.environ.update(MPLBACKEND="agg", PYTHONSAFEPATH="1")
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, _interrupt)
    try:
        if snakemake_pid := os.environ.get(SNAKEMAKE_PID):
            threading.Thread(target=_end_with, args=(int(snakemake_pid),), daemon=True).start()
        pkgutil.resolve_name(_FUNCTIONS[job.rule])(job)
    except KeyboardInterrupt:
        sys.exit(f"sgdlimit: {job.rule} was interrupted; finished batches are in the cache")
    except Exception as error:
        if not isinstance(error, OSError | ValueError | RuntimeError | MemoryError):
            traceback.print_exc()  # Our own messages come as those four. Any other is a bug.
        cause = "\n".join(line.strip() for line in traceback.format_exception_only(error))
        sys.exit(f"sgdlimit: {job.rule} failed: {cause}")
    job.events.send("finished", seconds=time.monotonic() - began)
    gc.freeze()  # Python then ends without searching all that it has loaded for garbage.


if __name__ == "__main__":
    main()
