"""What `sgdlimit run` shows: a progress bar for each job at work, and each study's verdicts.

Snakemake runs in this process. A `Terminal` sends its output to a file, and a `Board` takes its
place on the screen. Each job appends *events* (its start, progress, warnings and end) to a file of
its own, which the board reads. A *verdict* says whether a study's runs confirm one of its claims.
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

_LOG = Path("logs/snakemake.log")
_POLL_SECONDS = 0.5
# The rules whose jobs get a bar.
_BAR_TITLES = {"integrate": "solving the ODEs", "simulate": "running SGD", "aggregate": "judging"}


class Board:
    """Follows the events of the jobs in a working folder, in a thread, and shows them."""

    def __init__(self, folder: Path, studies: Mapping[str, Study], screen: TextIO) -> None:
        self._folder, self._studies = folder, studies
        self._versions = {name: canonical.version(study) for name, study in studies.items()}
        self._console = Console(file=screen, markup=False, highlight=False, emoji=False)
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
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
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._follow_jobs, daemon=True)
        self._began = time.monotonic()
        # These three go by a job's file of events. A stamp is a file's size and modification time.
        self._bar_ids: dict[Path, progress.TaskID] = {}
        self._seen_events: dict[Path, set[Event]] = {}
        self._stamps: dict[Path, tuple[int, int]] = {}
        self._started_studies: set[str] = set()
        self._shown_claims: dict[str, list[verdicts.Record]] = {}

    def _print(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def _has_changed(self, file: Path) -> bool:
        """Return whether the file has changed since this was last asked."""
        try:
            status = file.stat()
        except FileNotFoundError:
            return False
        before = self._stamps.get(file)
        self._stamps[file] = status.st_size, status.st_mtime_ns
        return before != self._stamps[file]

    def _new_events(self) -> Iterator[tuple[str, Path, Event]]:
        """Yield the study's name, the job's file and the event, for each since the last call."""
        for name, version in self._versions.items():
            for file in events.study_files(self._folder, name, version):
                if not self._has_changed(file):
                    continue
                written = events.read(file)
                seen = self._seen_events.get(file, set())
                self._seen_events[file] = set(written)
                yield from ((name, file, event) for event in written if event not in seen)

    def _show_event(self, name: str, file: Path, event: Event) -> None:
        bar = self._bar_ids.get(file)
        if event.kind == "notice":
            self._print(f"{name}: {event.text}")
        elif event.kind == "started" and event.rule in _BAR_TITLES:
            if name not in self._started_studies and not self._console.is_terminal:
                self._print(f"{name}: running")
            self._started_studies.add(name)
            if bar is None:
                title = f"{name}: {_BAR_TITLES[event.rule]}"
                self._bar_ids[file] = self._bars.add_task(title, total=None)
        elif event.kind == "progress" and bar is not None:
            if not event.fraction:  # With `seeds: auto`, a job begins again as seeds are added.
                self._bars.reset(bar)
            self._bars.update(bar, total=1, completed=event.fraction)
        elif event.kind == "finished" and bar is not None:
            self._bars.remove_task(self._bar_ids.pop(file))
        elif event.kind == "finished" and event.rule == "publish" and name in self._started_studies:
            elapsed = timedelta(seconds=round(time.monotonic() - self._began))
            self._show_verdicts(name, f"after {elapsed}")

    def _show_verdicts(self, name: str, when: str) -> None:
        """Print a study's verdicts, unless they have been printed or are out of date."""
        folder = self._folder / "results" / name
        study = self._studies[name]
        if name in self._shown_claims or not staleness.part_is_current(folder, "tables", study):
            return
        self._shown_claims[name] = records = json.loads((folder / "claims.json").read_bytes())
        self._print(f"{name}, {when}: {verdicts.tally(records)}")
        if records:
            self._print(f"{verdicts.table({name: records})}\n")

    def _follow_jobs(self) -> None:
        with self._bars:
            is_over = False  # The events are read once more after the last job.
            while not is_over:
                is_over = self._stopping.wait(_POLL_SECONDS)
                for name, file, event in sorted(self._new_events(), key=lambda new: new[2].time):
                    self._show_event(name, file, event)
                self._bars.refresh()

    def start(self) -> None:
        list(self._new_events())  # Pass over the events of earlier runs.
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def sum_up(self) -> None:
        """End a successful run with the verdicts not yet shown, their total, and the report."""
        for name in self._studies:
            self._show_verdicts(name, "done" if name in self._started_studies else "already done")
        if len(self._shown_claims) > 1:
            records = (record for claims in self._shown_claims.values() for record in claims)
            self._print(f"In all: {verdicts.tally(records)}.")
        if staleness.report_is_current(self._folder / "results", self._studies):
            self._print("The report is results/report.html.")


def _redirect(stream: TextIO, descriptor: int) -> None:
    """Send what this process and its children write to the stream to an open file instead."""
    stream.flush()
    os.dup2(descriptor, stream.fileno())


class Terminal:
    """Keeps Snakemake's output off the screen, and shows it in the end only if it is needed.

    Until the jobs start, only standard error is held back, in the file `early_errors`, since flags
    such as `--dag` print their results. From then on, both streams go to logs/snakemake.log.
    """

    def __init__(self, early_errors: BinaryIO) -> None:
        self._early_errors = early_errors
        self._originals = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
        self._board: Board | None = None
        self._log: BinaryIO | None = None
        self.was_interrupted = False
        _redirect(sys.stderr, early_errors.fileno())

    def _read_held_output(self) -> bytes:
        sys.stderr.flush()
        file = self._log or self._early_errors
        file.seek(0)
        return file.read()

    def watch(self, studies: Mapping[str, Study]) -> None:
        """Prepare a board for these studies. Snakemake must have entered the working folder."""
        descriptor = os.dup(self._originals[sys.stdout])
        screen = os.fdopen(descriptor, "w", encoding=sys.stdout.encoding, errors="replace")
        self._board = Board(Path.cwd(), studies, screen)

    def start(self) -> None:
        """Send all output to the log and start the board, as the first job is about to run."""
        _LOG.parent.mkdir(exist_ok=True)
        _LOG.write_bytes(self._read_held_output())
        self._log = _LOG.open("a+b")  # It stays open, and so can be read even if it is deleted.
        for stream in self._originals:
            _redirect(stream, self._log.fileno())
        if self._board:
            self._board.start()

    def close(self, has_failed: bool) -> None:
        """Give the streams back, and print how to resume, the verdicts, or Snakemake's output."""
        for stream, descriptor in self._originals.items():
            _redirect(stream, descriptor)
        with self._log or self._early_errors:
            output = self._read_held_output()
        if self._board:
            self._board.stop()
        # With neither, Snakemake was asked for something else, such as `--dag`, or refused to run.
        has_results = self._log is not None or b"Nothing to be done" in output
        if self.was_interrupted:
            print("sgdlimit: stopped. 'sgdlimit resume' goes on from here.", file=sys.stderr)
        elif self._board and has_results and not has_failed:
            self._board.sum_up()
        else:
            sys.stderr.buffer.write(output)


# The Snakefile finds the terminal here. It is None if the user called Snakemake directly.
current: Terminal | None = None


def run(arguments: list[str]) -> None:
    """Run Snakemake with these arguments behind a `Terminal`, and end in its `SystemExit`."""
    from snakemake.cli import main

    global current
    sys.argv = ["snakemake", *arguments]
    with tempfile.TemporaryFile() as early_errors:
        current = Terminal(early_errors)
        has_failed = True
        try:
            main(arguments)
        except SystemExit as ending:
            has_failed = bool(ending.code)
            if isinstance(ending.code, str):  # Before any job starts, our own message says it all.
                early_errors.truncate(0)
            raise
        finally:
            current.close(has_failed)
