"""Which config files to read, and which of them a study's folder was last asked for by."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sgdlimit import checks, studies
from sgdlimit.config import schema
from sgdlimit.storage.files import DamagedError

NAME = ".origin.json"
OWN = "config.yaml"

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the workflow inside the package. In a checkout it is at the top.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").exists() else _PACKAGE.parents[1]


def config_files(given: Iterable[Path], home: Path = SHIPPED) -> list[Path]:
    """The given files, else the working folder's config.yaml, else the shipped one."""
    return list(given) or [Path(OWN) if Path(OWN).exists() else home / OWN]


def _under(block: Any, *keys: str) -> Any:
    """The value under these keys, in any letter case, or None."""
    for key in keys:
        if not isinstance(block, Mapping):
            return None
        block = block.get(checks.spelling(key, [x for x in block if isinstance(x, str)]))
    return block


@dataclass(frozen=True)
class Origin:
    """A study's config files, and the changes that `--config` made to it."""

    files: Sequence[Path]
    changes: Any = None

    @classmethod
    def of(cls, name: str, files: Sequence[Path], overrides: Mapping[str, Any]) -> Self:
        return cls([file.resolve() for file in files], _under(overrides, "studies", name))

    def text(self, folder: Path) -> str:
        """For the study's folder. A copy of the working folder refers to its own files."""
        files = [
            os.path.relpath(file, folder.absolute()) if file.is_relative_to(Path.cwd()) else file
            for file in self.files
        ]
        return json.dumps({"files": files, "changes": self.changes if files else None}, default=str)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            found = json.loads((folder / NAME).read_bytes())
            files = [Path(os.path.normpath(folder.absolute() / file)) for file in found["files"]]
            changes = found["changes"]
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise DamagedError(folder / NAME) from None
        own = folder.absolute().parent.parent / OWN
        if files == [SHIPPED.resolve() / OWN] and own.exists():  # A run would now read that one.
            files = [own]
        return cls([file.resolve() for file in files], changes)

    @property
    def exists(self) -> bool:
        return bool(self.files) and all(file.is_file() for file in self.files)

    def study(self, name: str) -> studies.Study | None:
        """The study as the files have it now. It lists no case, and runs no user's code."""
        changes = {} if self.changes is None else {"studies": {name: self.changes}}
        settings = _under(schema.read(self.files, changes)[0], "studies", name)
        return None if settings is None else studies.parse(settings)
