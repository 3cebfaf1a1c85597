"""Running Snakemake in this process, with its output in a file and a `Board` in its place.

A bar for each study that is under way, and its verdicts as it finishes.
"""

import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO, TextIO

from rich import progress
from rich.console import Console

from sgdlimit.analysis import verdicts
from sgdlimit.config import canonical
from sgdlimit.execution import events, staleness
from sgdlimit.execution.events import Event
from sgdlimit.studies import Study

_PAUSE_SECONDS = 0.5
_STAGES = {"integrate": "solving the ODEs", "simulate": "running SGD", "aggregate": "judging"}


class Board:
    """It follows the jobs' events in a working folder."""

    def __init__(self, folder: Path, studies: Mapping[str, Study], screen: TextIO) -> None:
        self._folder, self._studies = folder, studies
        self._versions = {name: canonical.version(study) for name, study in studies.items()}
        self._console = Console(file=screen, markup=False, highlight=False, emoji=False)
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(20),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=self._console,
            disable=not self._console.is_terminal,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._bar_of_file: dict[Path, progress.TaskID] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._began = time.monotonic()
        self._heard: dict[Path, set[Event]] = {}
        self._sizes: dict[Path, tuple[int, int]] = {}  # With the time of the last change.
        self._running: set[str] = set()
        self._shown: dict[str, list[verdicts.Record]] = {}

    def _say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def _has_changed(self, file: Path) -> bool:
        try:
            status = file.stat()
        except FileNotFoundError:
            return False
        before, self._sizes[file] = self._sizes.get(file), (status.st_size, status.st_mtime_ns)
        return before != self._sizes[file]

    def _news(self) -> Iterator[tuple[str, Path, Event]]:
        """The events since the last call, each with its study and its job's file."""
        for name, version in self._versions.items():
            for file in events.files(self._folder, name, version):
                if not self._has_changed(file):
                    continue
                found, heard = events.read(file), self._heard.get(file, set())
                self._heard[file] = set(found)
                yield from ((name, file, event) for event in found if event not in heard)

    def _show(self, name: str, file: Path, event: Event) -> None:
        bar = self._bar_of_file.get(file)
        if event.kind == "notice":
            self._say(f"{name}: {event.text}")
        elif event.kind == "started" and event.rule in _STAGES:
            if name not in self._running and not self._console.is_terminal:
                self._say(f"{name}: running")
            self._running.add(name)
            if bar is None:
                words = f"{name}: {_STAGES[event.rule]}"
                self._bar_of_file[file] = self._bars.add_task(words, total=None)
        elif event.kind == "progress" and bar is not None:
            if not event.fraction:  # An interim analysis has asked for more runs.
                self._bars.reset(bar)
            self._bars.update(bar, total=1, completed=event.fraction)
        elif event.kind == "finished" and bar is not None:
            self._bars.remove_task(self._bar_of_file.pop(file))
        elif event.kind == "finished" and event.rule == "publish" and name in self._running:
            gone = timedelta(seconds=round(time.monotonic() - self._began))
            self._show_verdicts(name, f"after {gone}")

    def _show_verdicts(self, name: str, when: str) -> None:
        folder = self._folder / "results" / name
        if name in self._shown or not staleness.part_is_current(
            folder, "tables", self._studies[name]
        ):
            return
        self._shown[name] = records = json.loads((folder / "claims.json").read_bytes())
        self._say(f"{name}, {when}: {verdicts.tally(records)}")
        if records:
            self._say(f"{verdicts.table({name: records})}\n")

    def _follow(self) -> None:
        with self._bars:
            is_over = False
            while not is_over:
                is_over = self._stopping.wait(_PAUSE_SECONDS)
                for name, file, event in sorted(self._news(), key=lambda news: news[2].time):
                    self._show(name, file, event)
                self._bars.refresh()

    def start(self) -> None:
        list(self._news())  # Those of earlier runs.
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def sum_up(self) -> None:
        """After a run that went well."""
        for name in self._studies:
            self._show_verdicts(name, "done" if name in self._running else "already done")
        if len(self._shown) > 1:
            records = (record for each in self._shown.values() for record in each)
            self._say(f"In all: {verdicts.tally(records)}.")
        if staleness.report_is_current(self._folder / "results", self._studies):
            self._say("The report is results/report.html.")


LOG = Path("logs/snakemake.log")


def _point(stream: TextIO, at: int) -> None:
    """From now on, what this process and its children write to the stream goes to that file."""
    stream.flush()
    os.dup2(at, stream.fileno())


class Terminal:
    """Until the jobs start, only standard error is held back, since `--dag` and the like print."""

    def __init__(self, early: BinaryIO) -> None:
        self._early = early
        self._own = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
        self._board: Board | None = None
        self._log: Path | None = None
        self.was_interrupted = False
        _point(sys.stderr, early.fileno())

    def _said_early(self) -> bytes:
        sys.stderr.flush()
        self._early.seek(0)
        return self._early.read()

    def watch(self, studies: Mapping[str, Study]) -> None:
        """Call it in the working folder."""
        encoding = sys.stdout.encoding
        screen = os.fdopen(os.dup(self._own[sys.stdout]), "w", encoding=encoding, errors="replace")
        self._board = Board(Path.cwd(), studies, screen)

    def start(self) -> None:
        self._log = LOG.absolute()
        self._log.parent.mkdir(exist_ok=True)
        self._log.write_bytes(self._said_early())
        with self._log.open("ab") as log:
            for stream in self._own:
                _point(stream, log.fileno())
        if self._board:
            self._board.start()

    def close(self, has_failed: bool) -> None:
        said = self._log.read_bytes() if self._log else self._said_early()
        for stream, own in self._own.items():
            _point(stream, own)
        if self._board:
            self._board.stop()
        has_results = self._log is not None or b"Nothing to be done" in said
        if self.was_interrupted:
            print("sgdlimit: stopped. 'sgdlimit resume' goes on from here.", file=sys.stderr)
        elif self._board and has_results and not has_failed:
            self._board.sum_up()
        else:
            sys.stderr.buffer.write(said)


current: Terminal | None = None  # The Snakefile finds it here.


def run(arguments: list[str]) -> None:
    """It ends as Snakemake does, with `SystemExit`."""
    from snakemake.cli import main

    global current
    sys.argv = ["snakemake", *arguments]
    with tempfile.TemporaryFile() as early:
        current, has_failed = Terminal(early), True
        try:
            main(arguments)
        except SystemExit as ending:
            has_failed = bool(ending.code)
            if isinstance(ending.code, str):  # One of our own messages says it all.
                early.truncate(0)
            raise
        finally:
            current.close(has_failed)
