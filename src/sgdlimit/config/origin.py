"""Which config files to read, and which of them a study's folder was last asked for by."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sgdlimit import checks, studies
from sgdlimit.config import schema
from sgdlimit.problem.keys.parsing import integer_parser, is_empty
from sgdlimit.storage import manifest
from sgdlimit.storage.files import DamagedError

CONFIG_NAME = "config.yaml"

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the workflow inside the package. In a checkout it is at the top.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").exists() else _PACKAGE.parents[1]


def config_files(given: Iterable[Path], home: Path = SHIPPED) -> list[Path]:
    """The given files, else the working folder's config.yaml, else the shipped one."""
    return list(given) or [Path(CONFIG_NAME) if Path(CONFIG_NAME).exists() else home / CONFIG_NAME]


def _under(block: Any, *keys: str) -> Any:
    """The value under these keys, in any letter case, or None."""
    for key in keys:
        if not isinstance(block, Mapping):
            return None
        block = block.get(checks.known_spelling(key, [x for x in block if isinstance(x, str)]))
    return block


@dataclass(frozen=True)
class Origin:
    """A study's config files, and what `--config` changed of it and of the top `replicate`."""

    files: Sequence[Path]
    changes: Any = None
    replicate: Any = None

    @classmethod
    def for_study(cls, name: str, files: Sequence[Path], overrides: Mapping[str, Any]) -> Self:
        changes, replicate = _under(overrides, "studies", name), _under(overrides, "replicate")
        return cls([file.resolve() for file in files], changes, replicate)

    def text(self, folder: Path) -> str:
        """For the manifest of the study's folder. A copy of the working folder refers to its own
        files."""
        files = [
            os.path.relpath(file, folder.absolute()) if file.is_relative_to(Path.cwd()) else file
            for file in self.files
        ]
        note = {"files": files, "changes": self.changes if files else None}
        if self.replicate is not None:
            note["replicate"] = self.replicate
        return json.dumps(note, default=str)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if (found := manifest.Manifest.read(folder).origin) is None:
            return None
        try:
            files = [Path(os.path.normpath(folder.absolute() / file)) for file in found["files"]]
            changes, replicate = found["changes"], found.get("replicate")
        except (ValueError, KeyError, TypeError):
            raise DamagedError(folder / manifest.NAME) from None
        own = folder.absolute().parent.parent / CONFIG_NAME
        if (
            files == [SHIPPED.resolve() / CONFIG_NAME] and own.exists()
        ):  # A run would now read that one.
            files = [own]
        return cls([file.resolve() for file in files], changes, replicate)

    @property
    def exists(self) -> bool:
        return bool(self.files) and all(file.is_file() for file in self.files)

    def study(self, name: str) -> studies.Study | None:
        """The study as the files have it now. It lists no case, and runs no user's code."""
        changes = {} if self.changes is None else {"studies": {name: self.changes}}
        if self.replicate is not None:
            changes["replicate"] = self.replicate
        data, _ = schema.read(self.files, changes)
        settings, replicate = _under(data, "studies", name), _under(data, "replicate")
        if settings is None:
            return None
        return studies.parse(settings).with_replicate(
            0 if is_empty(replicate) else integer_parser(0)(replicate)
        )
