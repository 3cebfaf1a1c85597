"""Writing files so that they appear only when they are whole.

A file is written under another name and then renamed, which is one step even if the process is
killed. Only `write_csv` writes in place. All overwrite, so a caller first *sets aside* any user's
file, under a name such as cases.kept-1.csv.
"""

import contextlib
import csv
import hashlib
import itertools
import logging
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

_log = logging.getLogger(__name__)


class DamagedError(ValueError, RuntimeError):
    """A file of a study's results, which is the error's argument, is not as it was written.

    It is a `RuntimeError` too, which is what Zarr raises for a chunk that it cannot decode.
    """

    def __str__(self) -> str:
        return f"{self.args[0]} is damaged or missing; 'sgdlimit run' makes it again"


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def files_under(folder: Path) -> list[Path]:
    """Return the files and the links at any depth in a folder."""
    return [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]


def partial_name(path: Path) -> Path:
    """Return the hidden name under which `replacing` writes this file."""
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a place at which to write a file, which becomes `path` if the `with` block succeeds.

    Until then, what is at `path` stays as it is. Only one process may write to a path.
    """
    partial = partial_name(path)
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def open_shared(path: Path) -> Iterator[IO[bytes]]:
    """Yield an open file, which is flushed to disk and becomes `path` if the `with` block succeeds.

    Unlike `replacing`, it lets several processes write one path at once, as they may in the cache.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:  # The message is to name the real file, not the temporary one.
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def free_name(path: Path) -> Path:
    """Return an unused path beside this one, such as cases.kept-1.csv for cases.csv."""
    names = (path.with_name(f"{path.stem}.kept-{n}{path.suffix}") for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def set_aside(path: Path) -> None:
    """Rename a file that sgdlimit did not write, whose name it needs, and warn the user."""
    kept = path.rename(free_name(path))
    _log.warning("%s is not as sgdlimit wrote it, and is kept as %s", path, kept.name)


def set_aside_unless_it_holds(path: Path, signature: str) -> None:
    """Set aside whatever is at `path`, unless it is a file with this text, which marks ours."""
    if os.path.lexists(path) and not (path.is_file() and signature.encode() in path.read_bytes()):
        set_aside(path)


def _csv_cell(value: object) -> object:
    """Return a value as a table's cell. NaN is empty, and text such as -x is put in brackets, since
    a spreadsheet would take it for a formula."""
    if isinstance(value, str):
        return f"({value})" if value.startswith(tuple("=+-@")) else value
    return None if value != value else value  # Only NaN differs from itself.


def write_csv(rows: Sequence[Mapping[str, object]], path: Path) -> None:
    """Write a table, with a column for each key that any row has."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows([_csv_cell(row.get(key)) for key in columns] for row in rows)
