"""Putting a study's new results in the place of its old ones, and keeping its user's files.

A process may be killed between any two steps here. Each file is then whole, either old or new, and
the manifest knows it as sgdlimit's. Publishing again, the same results or others, puts all right.
"""

import contextlib
import itertools
import json
import logging
import os
import shutil
from pathlib import Path

from sgdlimit.storage import checksums, files
from sgdlimit.storage.files import checksum
from sgdlimit.storage.manifest import NAME as MANIFEST
from sgdlimit.storage.manifest import Manifest, Part

STORE = "trajectories.zarr"

# Folders that exist only while a store is replaced: the old store, and the user's files from it.
_EARLIER_STORE, _FOREIGN_FILES = f".{STORE}.earlier", f".{STORE}.foreign"

_log = logging.getLogger(__name__)


def publish(new: Path, folder: Path) -> None:
    """Put any store in `new`, and the files in its manifest, in the study's folder."""
    tidy(folder)
    if (new / STORE).exists():
        _replace_store(new / STORE, folder)
    for name, part in Manifest.read(new).parts.items():
        _replace_part(name, part, new, folder)


def tidy(folder: Path) -> None:
    """Clear away what an interrupted `publish` left in the study's folder. If the old store had
    been moved aside and the new one is not in its place, the old one is put back."""
    if (earlier := folder / _EARLIER_STORE).exists():
        if os.path.lexists(folder / STORE):
            shutil.rmtree(earlier)
        else:
            earlier.rename(folder / STORE)
    if (foreign := folder / _FOREIGN_FILES).exists():
        if any(file.is_symlink() or not file.is_dir() for file in foreign.rglob("*")):
            kept = foreign.rename(files.free_name((folder / STORE).with_suffix("")))
            _log.warning("%s held files that are not sgdlimit's; they are in %s", STORE, kept)
        else:
            shutil.rmtree(foreign)
    incoming = Manifest.read_to_replace(folder).incoming.values()
    for path in [MANIFEST, *itertools.chain(*incoming)]:
        if (partial := files.partial_name(folder / path)).exists():
            partial.unlink()


def _replace_store(new: Path, folder: Path) -> None:
    """A rename cannot replace a folder, so the old store is first moved aside."""
    store = folder / STORE
    try:
        _set_aside_foreign(store)
        if store.exists():
            store.rename(folder / _EARLIER_STORE)
        new.rename(store)
    finally:
        tidy(folder)


def _replace_part(name: str, part: Part, new: Path, folder: Path) -> None:
    """The manifest lists the new files before any is in place. So none is ever mistaken for a
    user's. They are copied, so that a job that failed halfway can be tried again."""
    manifest = Manifest.read_to_replace(folder)
    earlier = manifest.parts.get(name)
    old = earlier.checksums if earlier else _checksums_of_version_0_1(folder, name)
    own = manifest.incoming.setdefault(name, {})
    for path, digest in [*old.items(), *part.checksums.items()]:
        own[path] = sorted({*own.get(path, ()), digest})
    manifest.write()
    for path in sorted(own):
        file = folder / path
        is_ours = _checksum_of(file) in own[path]
        if path in part.checksums:
            _make_room(file, is_ours)
            with files.replacing(file) as partial:
                shutil.copyfile(new / path, partial)
        elif is_ours:
            file.unlink()
    manifest.parts[name] = part
    del manifest.incoming[name]
    manifest.write()


def _checksum_of(file: Path) -> str:
    return checksum(file.read_bytes()) if file.is_file() else ""


def _make_room(file: Path, is_ours: bool) -> None:
    if os.path.lexists(file.parent) and not file.parent.is_dir():
        files.set_aside(file.parent)
    file.parent.mkdir(exist_ok=True)
    if os.path.lexists(file) and not is_ours:
        files.set_aside(file)


def _checksums_of_version_0_1(folder: Path, part: str) -> dict[str, str]:
    """Return a part's checksums from the file in which version 0.1 listed them, if any."""
    inside = "figures/" if part == "figures" else ""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        listed = json.loads((folder / f"{inside}.record.json").read_bytes())["checksums"]
        return {inside + Path(name).name: listed[name] for name in listed}
    return {}


def _set_aside_foreign(store: Path) -> None:
    """Move what sgdlimit did not write in a store to a folder beside it."""
    if not os.path.lexists(store):
        return
    if store.is_symlink() or not store.is_dir() or _is_of_another_program(store):
        files.set_aside(store)
    else:
        for file in checksums.foreign_files(store):
            kept = store.with_name(_FOREIGN_FILES) / file.relative_to(store)
            kept.parent.mkdir(parents=True, exist_ok=True)
            file.rename(kept)


def _is_of_another_program(store: Path) -> bool:
    try:
        attributes = json.loads((store / "zarr.json").read_bytes())["attributes"]
    except (OSError, ValueError, KeyError, TypeError):
        return False  # It is damaged.
    return "format_version" not in attributes and not (store / checksums.NAME).exists()
