"""A study's manifest, which says which files sgdlimit wrote in its folder, and what from.

With it, `execution.staleness` tells whether the results are current, and `publishing` tells our
files from the user's. It lists two *parts*, "tables" and "figures". The Zarr store has a list of
checksums of its own.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from sgdlimit.storage import files
from sgdlimit.storage.files import DamagedError, checksum

NAME = ".manifest.json"


@dataclass(frozen=True)
class Part:
    """The files that one job made, and what it made them from."""

    settings: dict[str, Any]  # The study, as settings.json holds it.
    code: str  # The hash of the source of the sgdlimit that made them.
    checksums: dict[str, str]  # Each file's, by its path in the folder.


@dataclass
class Manifest:
    folder: Path  # The folder of results that it lists.
    parts: dict[str, Part] = field(default_factory=dict)
    origin: Any = None  # Where the study's config is, as `config.origin` records it.
    # While a part's files are being replaced, each may be old or new. This lists the checksums that
    # each may have, by the part's name and then the file's path.
    incoming: dict[str, dict[str, list[str]]] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Return the folder's manifest, or an empty one if it has none. Refuse a damaged one."""
        try:
            stored = json.loads((folder / NAME).read_bytes())
            parts = {name: Part(**part) for name, part in stored["parts"].items()}
            return cls(folder, parts, stored["origin"], stored.get("incoming", {}))
        except (FileNotFoundError, NotADirectoryError):
            return cls(folder)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise DamagedError(folder / NAME) from None

    @classmethod
    def read_or_empty(cls, folder: Path) -> Self:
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
        """Return the named part, if there is one. Refuse it if a file is lost or changed."""
        part = self.parts.get(name)
        if part is None:
            return None
        for path, expected in part.checksums.items():
            file = self.folder / path
            if not file.is_file() or checksum(file.read_bytes()) != expected:
                raise DamagedError(file)
        return part
