"""Whether results are current: whole, and made from a config's studies by this sgdlimit.

It is decided from their content alone.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path

from sgdlimit.config import canonical
from sgdlimit.runs.identity import NUMERICS
from sgdlimit.storage import provenance, store
from sgdlimit.storage.files import DamagedError, checksum
from sgdlimit.storage.manifest import Manifest
from sgdlimit.studies import Study


def is_store_of(opened: store.Opened, study: Study) -> bool:
    if opened.settings["numerics"] != NUMERICS:
        return False
    if canonical.changed_keys(canonical.study_in(opened.settings, opened.path), study):
        return False
    return opened.names == [case.identity.name for case in study.cases]


def store_is_current(folder: Path, study: Study) -> bool:
    """If the store is the study's, all of it is read."""
    try:
        if not is_store_of(opened := store.Opened(folder), study):
            return False
        opened.store.verify()
    except store.NewerFormatError:
        raise  # Making it again would lose what this version cannot write.
    except (ValueError, KeyError):
        return False
    return True


def part_is_current(folder: Path, name: str, study: Study) -> bool:
    """For a part of the folder's manifest."""
    try:
        manifest = Manifest.read(folder)
        part = manifest.verified(name)
        if part is None or name in manifest.incoming or part.code != provenance.CODE:
            return False
        return not canonical.changed_keys(canonical.study_in(part.settings, folder), study)
    except DamagedError:
        return False


def sealed(page: bytes, studies: Mapping[str, Study]) -> bytes:
    """The report is in no study's folder, so a last line stands for its manifest."""
    settings = {name: canonical.settings(study) for name, study in studies.items()}
    made_from = json.dumps([provenance.CODE, settings]).encode()
    return page + f"\n<!-- {checksum(made_from + page)} -->".encode()


def report_is_current(results: Path, studies: Mapping[str, Study]) -> bool:
    file = results / "report.html"
    found = file.read_bytes() if file.is_file() else b""
    return found == sealed(found.rpartition(b"\n")[0], studies)


class Staleness:
    """The same for a config's results as they are before a run, in which each builds on the store.

    Nothing is read twice, or before it is asked about.
    """

    def __init__(self, results: Path, studies: Mapping[str, Study]) -> None:
        self._results, self._studies = results, studies
        self.is_current = functools.cache(self._is_current)

    def _is_current(self, name: str, part: str) -> bool:
        """`part` is "store", "tables", "figures" or "report"."""
        folder, study = self._results / name, self._studies[name]
        if part == "store":
            return store_is_current(folder, study)
        if part == "report":
            return self._report_is_current
        return part_is_current(folder, part, study) and self.is_current(name, "store")

    @functools.cached_property
    def _report_is_current(self) -> bool:
        parts = ((name, part) for name in self._studies for part in ("tables", "figures"))
        return report_is_current(self._results, self._studies) and all(
            self.is_current(name, part) for name, part in parts
        )
