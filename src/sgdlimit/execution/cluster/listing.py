"""Asking a batch system which of our jobs it still has."""

import os
import re
import subprocess

_COMMANDS = {
    "slurm": ["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i %T %r"],
    "pbs": ["qstat"],
    "sge": ["qstat"],
    "lsf": ["bjobs", "-w"],
}
# States of jobs that are still listed but will never run: Torque's completed ones, and Grid
# Engine's that are in error. Both have the state in the fifth column.
_OVER = {"pbs": "C", "sge": "Eqw"}
_ANSWER_SECONDS = 30


def listed_jobs(kind: str) -> dict[str, str]:
    """What the queue says of each waiting or running job, by its number.

    Raises `RuntimeError` if the queue does not answer.
    """
    # A user's own defaults for squeue could hide jobs.
    environment = {key: x for key, x in os.environ.items() if not key.startswith("SQUEUE_")}
    command = _COMMANDS[kind]
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=_ANSWER_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RuntimeError(f"{command[0]} fails: {error}") from None
    if done.returncode and "No unfinished job" not in done.stdout + done.stderr:  # LSF's words.
        raise RuntimeError(f"{command[0]} fails: {done.stderr.strip()}")
    jobs = {}
    for columns in map(str.split, done.stdout.splitlines()):
        number = re.match(r"\d+", columns[0]) if columns else None
        if number and columns[4:5] != [_OVER.get(kind)]:
            jobs[number[0]] = " ".join(columns[1:])
    return jobs
