"""A record lies beside some files of results, and says what they were made from."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from sgdlimit.storage import files, provenance
from sgdlimit.storage.files import DamagedError, checksum

NAME = ".record.json"
_STAGING = ".sgdlimit-staging"


@dataclass(frozen=True)
class Record:
    settings: dict[str, Any]  # As in settings.json.
    code: str  # Names the source of the sgdlimit that made the files.
    checksums: dict[str, str]  # By the file's name.

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """The folder's record, once its files are known to match. The first release wrote none."""
        try:
            record = cls(**json.loads((folder / NAME).read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, TypeError):
            raise DamagedError(folder / NAME) from None
        for name, expected in record.checksums.items():
            file = folder / name
            if not file.is_file() or checksum(file.read_bytes()) != expected:
                raise DamagedError(file)
        return record


def _recorded_checksums(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / NAME).read_bytes())["checksums"])
    except (OSError, ValueError, TypeError, KeyError):
        return {}


@contextlib.contextmanager
def publishing(folder: Path, settings: dict[str, Any]) -> Iterator[Path]:
    """An empty folder to write files in. If the block succeeds, they take the place of those in
    the `folder`'s record. Any other file stays, under another name if its own is needed."""
    if os.path.lexists(folder) and not folder.is_dir():
        files.set_aside(folder)
    folder.mkdir(exist_ok=True)
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)  # A killed job may have left it.
    staging.mkdir()
    try:
        yield staging
        new = {file.name: checksum(file.read_bytes()) for file in sorted(staging.iterdir())}
        record = Record(settings, provenance.CODE, new)
        (staging / NAME).write_text(json.dumps(asdict(record)) + "\n", encoding="utf-8")
        _make_room(folder, new)
        for name in *new, NAME:
            (staging / name).replace(folder / name)
    finally:
        shutil.rmtree(staging)


def _make_room(folder: Path, new: dict[str, str]) -> None:
    old = _recorded_checksums(folder)
    for file in [file for file in folder.iterdir() if file.name in old | new]:
        found = checksum(file.read_bytes()) if file.is_file() else ""
        is_ours = found in (old.get(file.name), new.get(file.name))
        if file.name in new and not is_ours:
            files.set_aside(file)
        elif file.name not in new and is_ours:
            file.unlink()
