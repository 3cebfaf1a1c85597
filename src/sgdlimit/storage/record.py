"""A record lies beside some files of results, and says what they were made from."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from sgdlimit.storage import provenance
from sgdlimit.storage.files import DamagedError, checksum

NAME = ".record.json"


@dataclass(frozen=True)
class Record:
    settings: dict[str, Any]  # As in settings.json.
    code: str  # Names the source of the sgdlimit that made the files.
    checksums: dict[str, str]  # By the file's name.

    @classmethod
    def of(cls, settings: dict[str, Any], files: Iterable[tuple[str, Path]]) -> Self:
        """For these names, each with the file that is about to take it."""
        checksums = {name: checksum(file.read_bytes()) for name, file in files}
        return cls(settings, provenance.CODE, checksums)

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

    def write(self, file: Path) -> None:
        file.write_text(json.dumps(asdict(self)) + "\n", encoding="utf-8")
