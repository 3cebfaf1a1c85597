"""Which of the cache's files no study needs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from sgdlimit import checks, currency, studies
from sgdlimit.config import schema
from sgdlimit.config.origin import Origin
from sgdlimit.data import cache, store


def _studies_in(folder: Path) -> Iterator[studies.Study]:
    """The study that was last begun there, and the one that last finished."""
    if (folder / currency.SETTINGS).exists():
        yield currency.asked(folder)
    if (folder / store.NAME).exists():
        yield currency.study_in(store.Opened(folder).settings, folder)


def unneeded(files: Sequence[Path], results: Path) -> list[Path]:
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
    return [file for folder in caches for file in cache.unneeded(folder, cases)]
