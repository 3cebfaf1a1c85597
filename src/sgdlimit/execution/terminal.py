"""Running Snakemake in this process, with its output in a file and a `Board` in its place."""

import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, TextIO

from sgdlimit.execution.board import Board
from sgdlimit.studies import Study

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
