"""`sgdlimit prune`: finding and deleting the files of the cache that no study needs.

A file is needed if a run of some study would read it: for finished results, for a checkpoint, or
for earlier runs that the study's own could go on from. The cache has a folder for the *key* (the
hash) of each *case*, which is one model, start and dimension. An *entry* is one of its files, which
may lie in a zip file with others. A *recording* says at which steps a key's runs were recorded.
"""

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
    """Yield the study that was last begun in a folder of results, and the one that last finished.

    A study is left out if it was made by a version of sgdlimit that gives other numbers, since
    today's runs cannot use its files.
    """
    stored = []
    if (file := folder / canonical.FILE_NAME).exists():
        canonical.read(file)  # This raises a clear error if the file is damaged.
        stored.append(json.loads(file.read_bytes()))
    if (folder / store.NAME).exists():
        stored.append(store.StoredStudy(folder).settings)
    for settings in stored:
        if settings["numerics"] == NUMERICS:
            yield canonical.study_from_settings(settings, folder)


def _files_read_by(case: Case, cache_index: CacheIndex) -> set[Path]:
    """Return the files that a run of the case would look for, whether or not they exist."""
    cached = CachedCase(cache_index, case)
    # With `seeds: auto`, the case may come to need any of its batches.
    entries = list(cached.entries) if case.analyses > 1 else []
    checkpoints = set()
    for batch in batches(case):
        entries += [holder.entry for _, holder in cached.cover(batch) if holder]
        for span, earlier in cached.missing(batch):
            checkpoints.add(cache.checkpoint_file(cached.folder, span))
            if earlier:
                entries.append(earlier.batch.entry)
    # Whatever runs are kept must keep their recording, through which other cases find them.
    keys = {entry.path.parent.name for entry in entries}
    entries += [entry for key, entry in cached.recordings.items() if key in keys]
    return checkpoints | {entry.on_disk for entry in [cached.odes, *entries]}


def unread_files(cache_folder: Path, cases: Iterable[Case]) -> list[Path]:
    """Return the files that sgdlimit wrote in this cache, and that none of the cases reads."""
    cache_index = CacheIndex(cache_folder)
    needed = {file for case in cases for file in _files_read_by(case, cache_index)}
    return [file for file in cache.own_files(cache_folder) if file not in needed]


def unneeded_files(config_files: Sequence[Path], results: Path) -> list[Path]:
    """Return the files in these configs' caches that no study of theirs, or in `results`, needs.

    A folder of results stops counting only if the very config file that it was run with now defines
    its study. Another config that has a study of the same name does not supersede it.
    """
    configs = {file.resolve(): schema.load([file]) for file in config_files}
    needed = [study for config in configs.values() for study in config.studies.values()]
    for folder in results.glob("*/"):
        origin = Origin.read(folder)
        is_superseded = any(
            origin == Origin([file]) and folder.name in config.studies
            for file, config in configs.items()
        )
        if not is_superseded:
            needed += _studies_in(folder)
    cases = [case for study in needed for case in study.cases]
    caches = {checks.path("cache", config.cache).resolve() for config in configs.values()}
    return [file for folder in caches for file in unread_files(folder, cases)]


def delete(files: Iterable[Path]) -> None:
    """Delete the files, and each one's own folder if that is then empty."""
    for file in files:
        file.unlink()
        if not any(file.parent.iterdir()):
            file.parent.rmdir()
