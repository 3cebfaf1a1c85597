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
    # For each part that is being published, the checksums that each of its files may have by now.
    incoming: dict[str, dict[str, list[str]]] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Return the folder's manifest, or an empty one if it has none."""
        try:
            stored = json.loads((folder / NAME).read_bytes())
            parts = {name: Part(**part) for name, part in stored["parts"].items()}
            return cls(folder, parts, stored["origin"], stored.get("incoming", {}))
        except (FileNotFoundError, NotADirectoryError):
            return cls(folder)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise DamagedError(folder / NAME) from None

    @classmethod
    def read_to_replace(cls, folder: Path) -> Self:
        """Return the folder's manifest, or an empty one if it is missing or damaged."""
        try:
            return cls.read(folder)
        except DamagedError:
            return cls(folder)

    def write(self) -> None:
        parts = {name: asdict(part) for name, part in sorted(self.parts.items())}
        incoming = {"incoming": self.incoming} if self.incoming else {}
        text = json.dumps({"parts": parts, "origin": self.origin} | incoming)
        files.write_text(self.folder / NAME, text + "\n")

    def verified_part(self, name: str) -> Part | None:
        """The part of this name, once its files are known to be as they were written."""
        part = self.parts.get(name)
        for path, expected in part.checksums.items() if part else ():
            file = self.folder / path
            if not file.is_file() or checksum(file.read_bytes()) != expected:
                raise DamagedError(file)
        return part
