"""What a job tells the terminal and the plan. It writes a line of JSON for each event, to a file
of its own, so a job on another machine can be followed too."""

import contextlib
import json
import logging
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Event:
    """A job has `started`, made `progress`, given a `notice`, run some `tasks`, or `finished`."""

    kind: Literal["started", "progress", "notice", "tasks", "finished"]
    rule: str
    time: float
    fraction: float = 0  # Of the present tasks' work that is done.
    text: str = ""  # The notice.
    seconds: float = 0  # That the whole job took.
    work: float = 0  # The sum of the tasks' own times.
    longest: float = 0  # The time of the longest piece of them that cannot be cut.
    workers: int = 1  # That ran the tasks.
    estimate: float = 0  # What the cost model gives for `work`.


class Sender(logging.Handler):
    """As a handler, it turns the log's warnings into notices."""

    def __init__(self, rule: str, file: Path) -> None:
        super().__init__(logging.WARNING)
        self._rule, self._file = rule, file

    def send(self, kind: Any, **fields: Any) -> None:
        event = Event(kind=kind, rule=self._rule, time=time.time(), **fields)
        # Progress is not worth a failure. On a full disk, the job's own error says more.
        with contextlib.suppress(OSError), self._file.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(asdict(event)) + "\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.send("notice", text=record.getMessage().rstrip())


def read(file: Path) -> list[Event]:
    """Those that are whole so far. Snakemake deletes the file when its job begins again."""
    events = []
    with contextlib.suppress(OSError, ValueError, TypeError):
        for line in file.read_bytes().splitlines():
            events.append(Event(**json.loads(line)))
    return events


def files(top: Path, name: str, version: str) -> list[Path]:
    """Those of a study's jobs, in this working folder."""
    logs = top / "logs" / name
    return sorted([*logs.glob("*.jsonl"), *(logs / version).glob("*.jsonl")])
