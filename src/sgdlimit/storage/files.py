"""Files that appear only when they are whole, and whose damage is noticed.

Tables as CSV files, in which text stays text.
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
    """A file of a study's results is not as it was written.

    It is a `RuntimeError` too, which is what Zarr raises for a chunk that it cannot decode.
    """

    def __str__(self) -> str:
        return f"{self.args[0]} is damaged or missing; 'sgdlimit run' makes it again"


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def partial_name(path: Path) -> Path:
    """Return the hidden name under which `replacing` writes this file."""
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a place at which to write a file, which becomes `path` if the block succeeds.

    Until then, what is at `path` stays as it is. Only one process may write to a path.
    """
    partial = partial_name(path)
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def shared(path: Path) -> Iterator[IO[bytes]]:
    """The same for a file of the cache, which several processes may write at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)


def discard(path: Path) -> None:
    """Delete a damaged file of the cache."""
    _log.warning("%s is damaged, and will be computed again", path)
    path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def free_name(path: Path) -> Path:
    """A name beside this one that nothing has, such as cases.kept-1.csv."""
    names = (path.with_name(f"{path.stem}.kept-{n}{path.suffix}") for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def set_aside(path: Path) -> None:
    """Make room where a file that sgdlimit did not write has a name that it needs."""
    kept = path.rename(free_name(path))
    _log.warning("%s is not as sgdlimit wrote it, and is kept as %s", path, kept.name)


def set_aside_unless_it_holds(path: Path, signature: str) -> None:
    """For a kind of file in which sgdlimit always writes this text."""
    if os.path.lexists(path) and not (path.is_file() and signature.encode() in path.read_bytes()):
        set_aside(path)


def _cell(value: object) -> object:
    """A spreadsheet would compute a cell such as -x. In brackets, it means the same and is left."""
    if isinstance(value, str):
        return f"({value})" if value.startswith(tuple("=+-@")) else value
    return None if value != value else value  # NaN is an empty cell.


def write_csv(rows: Sequence[Mapping[str, object]], path: Path) -> None:
    """A row may lack some of the columns."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows([_cell(row.get(key)) for key in columns] for row in rows)
