"""One line of progress for each study, and its verdicts as it finishes.

It reads the jobs' logs, so it follows jobs on other machines too.
"""

import contextlib
import json
import re
import threading
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from sgdlimit.analysis import verdicts
from sgdlimit.execution import currency
from sgdlimit.figures.report import is_current
from sgdlimit.studies import Study

_PAUSE_SECONDS = 0.5
# What a job says in the usual course of things. All else is passed on.
_ROUTINE = re.compile(r"(integrate|simulate) \S+: +(?P<news>\d+% \|.*|[\d,]+ (of|s on) .*)")
_STAGES = {"integrate": "solving the ODEs", "simulate": "running SGD", "aggregate": "judging"}


def _modified(file: Path) -> int:
    try:
        return file.stat().st_mtime_ns
    except FileNotFoundError:
        return 0


class Board:
    def __init__(self, folder: Path, studies: Mapping[str, Study], screen: TextIO) -> None:
        self._folder, self._studies = folder, studies
        self._console = Console(file=screen, markup=False, highlight=False, emoji=False)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._began = time.monotonic()
        self._before: dict[Path, int] = {}  # When an earlier run wrote each file.
        self._passed_on: set[tuple[Path, str]] = set()
        self._lines: dict[str, str] = {}
        self._shown: dict[str, list[verdicts.Record]] = {}

    def _logs(self, name: str) -> list[Path]:
        return list((self._folder / "logs" / name).glob("*.log"))

    def _mark(self, name: str) -> Path:
        return self._folder / "results" / name / ".aggregated"

    def _is_new(self, file: Path) -> bool:
        return _modified(file) not in (0, self._before.get(file))

    def _say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def _progress(self, name: str) -> str:
        """In words, or "" if the study's work has not begun."""
        words = ""
        for log in sorted(filter(self._is_new, self._logs(name)), key=_modified):
            news = ""
            with contextlib.suppress(FileNotFoundError):  # Snakemake deletes a log to begin again.
                text = log.read_bytes().decode(errors="replace")
                *whole, unfinished = re.split(r"[\r\n]", text)
                for line in filter(str.strip, whole):
                    if not _ROUTINE.fullmatch(line) and (log, line) not in self._passed_on:
                        self._passed_on.add((log, line))
                        self._say(line)
                routine = filter(None, map(_ROUTINE.fullmatch, [*whole, unfinished]))
                news = ["", *(match["news"] for match in routine)][-1]
            if stage := _STAGES.get(log.stem.partition("-")[0]):
                words = f"{stage}  {news}".strip()
        return words

    def _show_verdicts(self, name: str, when: str) -> None:
        folder = self._folder / "results" / name
        if name in self._shown or not currency.files_are_current(folder, self._studies[name]):
            return
        self._shown[name] = records = json.loads((folder / "claims.json").read_bytes())
        self._say(f"{name}, {when}: {verdicts.tally(records)}")
        if records:
            self._say(f"{verdicts.table({name: records})}\n")

    def _look(self) -> None:
        for name in self._studies:
            words = self._progress(name)
            if self._is_new(self._mark(name)):
                gone = timedelta(seconds=round(time.monotonic() - self._began))
                self._show_verdicts(name, f"after {gone}")
            elif words and name not in self._lines and not self._console.is_terminal:
                self._say(f"{name}: running")
            if words:
                self._lines[name] = words
        waiting = [name for name in self._lines if name not in self._shown]
        lines = [f"{name}: {self._lines[name]}" for name in waiting] or ["working …"]
        texts = [Text(line, no_wrap=True, overflow="ellipsis") for line in lines]
        self._live.update(Group(*texts), refresh=True)

    def _follow(self) -> None:
        with self._live:
            while not self._stopping.wait(_PAUSE_SECONDS):
                self._look()
            self._look()

    def start(self) -> None:
        for name in self._studies:
            self._before |= {x: _modified(x) for x in (*self._logs(name), self._mark(name))}
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def sum_up(self) -> None:
        """After a run that went well."""
        for name in self._studies:
            self._show_verdicts(name, "already done")
        if len(self._shown) > 1:
            records = (record for each in self._shown.values() for record in each)
            self._say(f"In all: {verdicts.tally(records)}.")
        report = self._folder / "results" / "report.html"
        settings = {name: currency.settings_of(study) for name, study in self._studies.items()}
        if is_current(report, settings):
            self._say("The report is results/report.html.")
