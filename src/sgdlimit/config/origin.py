"""Which config files to read, and which ones a study's results came from.

A study's *origin* is the config files, and the overrides on the command line, that last asked for
it. It is noted in the manifest of the study's folder. A later command can then read the study as
those files have it now, and so tell whether the results are stale, without being given the config.
"""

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
# The folder with the Snakefile, the default config and the examples. A wheel carries it inside the
# package, and in a checkout it is the top.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").exists() else _PACKAGE.parents[1]


def config_files(given: Iterable[Path], home: Path = SHIPPED) -> list[Path]:
    """Return the given files, else the working folder's config.yaml, else the one in `home`."""
    return list(given) or [Path(CONFIG_NAME) if Path(CONFIG_NAME).exists() else home / CONFIG_NAME]


def _look_up(section: Any, *keys: str) -> Any:
    """Return the value under these nested keys, in any letter case, or None if there is none."""
    for key in keys:
        if not isinstance(section, Mapping):
            return None
        typed_keys = [typed for typed in section if isinstance(typed, str)]
        section = section.get(checks.known_spelling(key, typed_keys))
    return section


@dataclass(frozen=True)
class Origin:
    """A study's config `files`, with the `changes` that `--config` made to the study, and any
    `replicate` (the number of an independent repeat) that it set at the top level."""

    files: Sequence[Path]
    changes: Any = None
    replicate: Any = None

    @classmethod
    def for_study(cls, name: str, files: Sequence[Path], overrides: Mapping[str, Any]) -> Self:
        """Return the named study's origin, in a run with these files and `--config` overrides."""
        changes = _look_up(overrides, "studies", name)
        replicate = _look_up(overrides, "replicate")
        return cls([file.resolve() for file in files], changes, replicate)

    def text(self, folder: Path) -> str:
        """Return the origin as JSON, for the manifest in the study's folder. Paths within the
        working folder are relative, so that a copy of that folder refers to its own files."""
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
        """Return the origin that is noted in a study's folder, or None if none is."""
        if (note := manifest.Manifest.read(folder).origin) is None:
            return None
        try:
            files = [Path(os.path.normpath(folder.absolute() / file)) for file in note["files"]]
            changes = note["changes"]
            replicate = note.get("replicate")
        except (ValueError, KeyError, TypeError):
            raise DamagedError(folder / manifest.NAME) from None
        # If a config has since appeared beside results/, a run would read it, not the shipped one.
        local_config = folder.absolute().parent.parent / CONFIG_NAME
        if files == [SHIPPED.resolve() / CONFIG_NAME] and local_config.exists():
            files = [local_config]
        return cls([file.resolve() for file in files], changes, replicate)

    @property
    def exists(self) -> bool:
        """True if the study came from config files, all of which are still there."""
        return bool(self.files) and all(file.is_file() for file in self.files)

    def study(self, name: str) -> studies.Study | None:
        """Return the study as the files have it now, or None if they no longer have it. Unlike
        `schema.load`, this estimates no cost and runs no user's code."""
        changes = {} if self.changes is None else {"studies": {name: self.changes}}
        if self.replicate is not None:
            changes["replicate"] = self.replicate
        data, _ = schema.read(self.files, changes)
        if (settings := _look_up(data, "studies", name)) is None:
            return None
        replicate = _look_up(data, "replicate")
        return studies.parse(settings).with_replicate(
            0 if is_empty(replicate) else integer_parser(minimum=0)(replicate)
        )
