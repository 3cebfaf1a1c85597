"""Putting a study's new results in the place of its old ones, and keeping its user's files.

The results are a Zarr store, and two *parts*: the tables and the figures. The folder's *manifest*
lists the parts' files, with their checksums. A file that sgdlimit did not write, or a table or
figure that has been edited since, is *foreign*. It is renamed if it is in the way, and not deleted.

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
_OLD_STORE, _FOREIGN_FILES = f".{STORE}.earlier", f".{STORE}.foreign"

_log = logging.getLogger(__name__)


def publish(new_results: Path, folder: Path) -> None:
    """Put any store in `new_results`, and the parts in its manifest, in the study's folder."""
    tidy(folder)
    if (new_results / STORE).exists():
        _replace_store(new_results / STORE, folder)
    for name, part in Manifest.read(new_results).parts.items():
        _replace_part(name, part, new_results, folder)


def tidy(folder: Path) -> None:
    """Clear away what an interrupted `publish` left in the study's folder.

    If the old store had been moved aside and the new one is not in its place, the old one is put
    back. The user's files from inside it get a folder with a visible name.
    """
    if (old_store := folder / _OLD_STORE).exists():
        if os.path.lexists(folder / STORE):
            shutil.rmtree(old_store)
        else:
            old_store.rename(folder / STORE)
    if (foreign := folder / _FOREIGN_FILES).exists():
        if files.files_under(foreign):
            kept = foreign.rename(files.free_name((folder / STORE).with_suffix("")))
            _log.warning("%s held files that are not sgdlimit's; they are in %s", STORE, kept)
        else:
            shutil.rmtree(foreign)
    # Any of the files that were being replaced may have a half-written copy.
    incoming = Manifest.read_or_empty(folder).incoming.values()
    for path in [MANIFEST, *itertools.chain(*incoming)]:
        if (partial := files.partial_name(folder / path)).exists():
            partial.unlink()


def _replace_store(new_store: Path, folder: Path) -> None:
    """Move a new store into the folder. A rename cannot replace a folder, so the old store is first
    moved aside, where `tidy` deletes it or puts it back."""
    store = folder / STORE
    try:
        _rescue_foreign_files(store)
        if store.exists():
            store.rename(folder / _OLD_STORE)
        new_store.rename(store)
    finally:
        tidy(folder)


def _replace_part(name: str, part: Part, new_results: Path, folder: Path) -> None:
    """Copy a part's files into the folder, and delete those of the old part that it lacks.

    The manifest lists the new files as incoming before any is in place, so none is ever mistaken
    for a user's. They are copied and not moved, so that a job that failed can be tried again.
    """
    manifest = Manifest.read_or_empty(folder)
    old_part = manifest.parts.get(name)
    old_checksums = old_part.checksums if old_part else _checksums_of_version_0_1(folder, name)
    our_checksums = manifest.incoming.setdefault(name, {})
    for path, digest in [*old_checksums.items(), *part.checksums.items()]:
        our_checksums[path] = sorted({*our_checksums.get(path, ()), digest})
    manifest.write()
    for path in sorted(our_checksums):
        file = folder / path
        is_ours = file.is_file() and checksum(file.read_bytes()) in our_checksums[path]
        if path in part.checksums:
            _make_way(file, is_ours)
            with files.replacing(file) as partial:
                shutil.copyfile(new_results / path, partial)
        elif is_ours:
            file.unlink()
    manifest.parts[name] = part
    del manifest.incoming[name]
    manifest.write()


def _make_way(file: Path, is_ours: bool) -> None:
    """Make a file's folder, and set aside anything foreign that has the name of either."""
    if os.path.lexists(file.parent) and not file.parent.is_dir():
        files.set_aside(file.parent)
    file.parent.mkdir(exist_ok=True)
    if os.path.lexists(file) and not is_ours:
        files.set_aside(file)


def _checksums_of_version_0_1(folder: Path, part_name: str) -> dict[str, str]:
    """Return a part's checksums from the file in which version 0.1 listed them, if there is one."""
    prefix = "figures/" if part_name == "figures" else ""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        listed = json.loads((folder / f"{prefix}.record.json").read_bytes())["checksums"]
        return {prefix + Path(name).name: listed[name] for name in listed}
    return {}


def _rescue_foreign_files(store: Path) -> None:
    """Move out of a store the files that its list of checksums lacks, or with no sound list, those
    that are not named as ours are. Set all of the store aside if it is not ours."""
    if not os.path.lexists(store):
        return
    if store.is_symlink() or not store.is_dir() or _is_foreign_store(store):
        files.set_aside(store)
    else:
        for file in checksums.foreign_files(store):
            kept = store.with_name(_FOREIGN_FILES) / file.relative_to(store)
            kept.parent.mkdir(parents=True, exist_ok=True)
            file.rename(kept)


def _is_foreign_store(store: Path) -> bool:
    """Return whether another program wrote a store. A damaged one is taken for ours."""
    try:
        attributes = json.loads((store / "zarr.json").read_bytes())["attributes"]
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return "format_version" not in attributes and not (store / checksums.NAME).exists()
