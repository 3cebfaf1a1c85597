"""Which of the cache's files no study needs."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from sgdlimit import checks, studies
from sgdlimit.config import canonical, schema
from sgdlimit.config.origin import Origin
from sgdlimit.costs.batches import batches
from sgdlimit.runs.case import Case
from sgdlimit.runs.identity import NUMERICS
from sgdlimit.storage import cache, store
from sgdlimit.storage.cache_index import CachedCase, CacheIndex


def _studies_in(folder: Path) -> Iterator[studies.Study]:
    """Yield the study that was last begun there, and the one that last finished. One that an
    earlier version of the numerics made is left out, since today's runs cannot use its files."""
    stored = []
    if (file := folder / canonical.FILE_NAME).exists():
        canonical.read(file)  # This raises a clear error if the file is damaged.
        stored.append(json.loads(file.read_bytes()))
    if (folder / store.NAME).exists():
        stored.append(store.StoredStudy(folder).settings)
    yield from (
        canonical.study_from_settings(x, folder) for x in stored if x["numerics"] == NUMERICS
    )


def unread_files(folder: Path, cases: Iterable[Case]) -> list[Path]:
    """The files of the cache in this folder that none of the cases reads."""
    needed: set[Path] = set()
    cache_index = CacheIndex(folder)
    for case in cases:
        in_cache = CachedCase(cache_index, case)
        needed.add(in_cache.odes.on_disk)
        # A case whose seeds are added to may come to need any of them.
        entries = list(in_cache.entries) if case.analyses > 1 else []
        for batch in batches(case):
            entries += [held.entry for _, held in in_cache.cover(batch) if held]
            for part, earlier in in_cache.missing(batch):
                needed.add(cache.checkpoint_file(in_cache.folder, part))
                if earlier:
                    entries.append(earlier.held.entry)
        keys = {entry.path.parent.name for entry in entries}
        entries += [entry for key, entry in in_cache.recordings.items() if key in keys]
        needed.update(entry.on_disk for entry in entries)
    return [path for path in cache.own_files(folder) if path not in needed]


def unneeded_files(files: Sequence[Path], results: Path) -> list[Path]:
    """Files in these configs' caches that neither they nor any folder in `results` needs.

    A folder gives way only to the very config file that it was run with, not to another that has a
    study of the same name.
    """
    configs = {file.resolve(): schema.load([file]) for file in files}
    needed = [study for config in configs.values() for study in config.studies.values()]
    for folder in results.glob("*/"):
        origin = Origin.read(folder)
        superseded = any(
            origin == Origin([file]) and folder.name in config.studies
            for file, config in configs.items()
        )
        if not superseded:
            needed += _studies_in(folder)
    cases = [case for study in needed for case in study.cases]
    caches = {checks.path("cache", config.cache).resolve() for config in configs.values()}
    return [file for folder in caches for file in unread_files(folder, cases)]


def delete(files: Iterable[Path]) -> None:
    """The files, and each case's folder that they leave empty."""
    for file in files:
        file.unlink()
        if not any(file.parent.iterdir()):
            file.parent.rmdir()
