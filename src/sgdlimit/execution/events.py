"""The events by which a job of the workflow tells others how it is getting on.

Each job appends a line of JSON for each event to a file of its own under `logs/`, so a job on
another machine can be followed too. `terminal` turns the events into progress bars, and `plan`
learns from them how long each job took.
"""

import contextlib
import json
import logging
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

Kind = Literal["started", "progress", "notice", "tasks", "finished"]


@dataclass(frozen=True, kw_only=True)
class Event:
    """A job has `started`, made `progress`, given a `notice`, run some `tasks`, or `finished`."""

    kind: Kind
    rule: str  # The job's rule in the Snakefile, such as "simulate".
    time: float  # As `time.time` gives it.
    # For "progress": the fraction of the present tasks' work that is done.
    fraction: float = 0
    # For "notice": the message.
    text: str = ""
    # For "finished": how long the whole job took.
    seconds: float = 0
    # The rest are for "tasks", the pieces of work that a job has just run side by side.
    work: float = 0  # The sum of their times, in seconds.
    longest: float = 0  # The time of the longest piece that more workers could not have shared.
    workers: int = 1
    estimate: float = 0  # What the cost model predicted for `work`.


class Sender(logging.Handler):
    """Appends one job's events to its file. As a log handler, it sends each warning as a notice."""

    def __init__(self, rule: str, file: Path) -> None:
        super().__init__(logging.WARNING)
        self._rule, self._file = rule, file

    def send(self, kind: Kind, **fields: Any) -> None:
        event = Event(kind=kind, rule=self._rule, time=time.time(), **fields)
        # Progress is not worth a failure. On a full disk, the job's own error says more.
        with contextlib.suppress(OSError), self._file.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(asdict(event)) + "\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.send("notice", text=record.getMessage().rstrip())


def read(file: Path) -> list[Event]:
    """Return the events in a job's file, up to any line that is only half written.

    A missing file has no events: Snakemake deletes it when its job begins again.
    """
    events = []
    with contextlib.suppress(OSError, ValueError, TypeError):
        for line in file.read_bytes().splitlines():
            events.append(Event(**json.loads(line)))
    return events


def study_files(working_folder: Path, name: str, version: str) -> list[Path]:
    """Return the event files of the named study's jobs. `version` is the hash of its settings."""
    logs = working_folder / "logs" / name
    return sorted([*logs.glob("*.jsonl"), *(logs / version).glob("*.jsonl")])
