"""A study's manifest says which files sgdlimit wrote in its folder, and what from."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from sgdlimit.storage import files
from sgdlimit.storage.files import DamagedError, checksum

NAME = ".manifest.json"


@dataclass(frozen=True)
class Part:
    """Files that one job made."""

    settings: dict[str, Any]  # As in settings.json.
    code: str  # Names the source of the sgdlimit that made them.
    checksums: dict[str, str]  # By each file's path in the folder.


@dataclass
class Manifest:
    """Its `parts` are "tables" and "figures". The store has a list of checksums of its own."""

    folder: Path
    parts: dict[str, Part] = field(default_factory=dict)
    origin: Any = None  # Where the study's config is.

    @classmethod
    def read(cls, folder: Path) -> Self:
        """It is empty if the folder has none."""
        try:
            found = json.loads((folder / NAME).read_bytes())
            parts = {name: Part(**part) for name, part in found["parts"].items()}
            return cls(folder, parts, found["origin"])
        except (FileNotFoundError, NotADirectoryError):
            return cls(folder)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise DamagedError(folder / NAME) from None

    @classmethod
    def read_to_replace(cls, folder: Path) -> Self:
        """It is empty if it is damaged, too."""
        try:
            return cls.read(folder)
        except DamagedError:
            return cls(folder)

    def write(self) -> None:
        parts = {name: asdict(part) for name, part in sorted(self.parts.items())}
        text = json.dumps({"parts": parts, "origin": self.origin})
        files.write_text(self.folder / NAME, text + "\n")

    def verified(self, name: str) -> Part | None:
        """The part of this name, once its files are known to be as they were written."""
        part = self.parts.get(name)
        for path, expected in part.checksums.items() if part else ():
            file = self.folder / path
            if not file.is_file() or checksum(file.read_bytes()) != expected:
                raise DamagedError(file)
        return part
