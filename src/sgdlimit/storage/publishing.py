"""Putting a study's new results in the place of its old ones, and keeping its user's files."""

import contextlib
import json
import logging
import os
import shutil
from pathlib import Path

from sgdlimit.storage import checksums, files
from sgdlimit.storage.files import checksum
from sgdlimit.storage.manifest import Manifest

STORE = "trajectories.zarr"

_log = logging.getLogger(__name__)


def publish(new: Path, folder: Path) -> None:
    """Move any store in `new`, and the files in its manifest, to the study's folder."""
    if (new / STORE).exists():
        _set_aside_foreign(folder / STORE)
        with files.replacing(folder / STORE) as place:
            (new / STORE).rename(place)
    manifest = Manifest.read_to_replace(folder)
    for name, part in Manifest.read(new).parts.items():
        earlier = manifest.parts.get(name)
        old = earlier.checksums if earlier else _checksums_of_version_0_1(folder, name)
        for path in sorted(old | part.checksums):
            file = folder / path
            is_ours = _checksum_of(file) in (old.get(path), part.checksums.get(path))
            if path not in part.checksums and is_ours:
                file.unlink()
            elif (new / path).exists():
                _make_room(file, is_ours)
                shutil.move(new / path, file)  # The figures may be a link to another disk.
        manifest.parts[name] = part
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
    """It listed them in a file beside each part."""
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
    elif foreign := checksums.foreign_files(store):
        kept = files.free_name(store.with_suffix(""))
        for file in foreign:
            (kept / file.relative_to(store)).parent.mkdir(parents=True, exist_ok=True)
            file.rename(kept / file.relative_to(store))
        _log.warning("%s held files that are not sgdlimit's; they are in %s", store, kept)


def _is_of_another_program(store: Path) -> bool:
    try:
        attributes = json.loads((store / "zarr.json").read_bytes())["attributes"]
    except (OSError, ValueError, KeyError, TypeError):
        return False  # It is damaged.
    return "format_version" not in attributes and not (store / checksums.NAME).exists()
