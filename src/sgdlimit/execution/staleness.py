"""Whether results are current: whole, and made from a config's studies by this sgdlimit.

It is decided from their content alone.

Telling a reader that results are not those of the present config, and why.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sgdlimit.analysis.verdicts import table
from sgdlimit.config import canonical, origin
from sgdlimit.config.origin import Origin
from sgdlimit.runs.identity import NUMERICS
from sgdlimit.storage import provenance, store
from sgdlimit.storage.files import DamagedError, checksum
from sgdlimit.storage.manifest import Manifest
from sgdlimit.studies import Study


def is_store_of(opened: store.StoredStudy, study: Study) -> bool:
    if opened.settings["numerics"] != NUMERICS:
        return False
    if canonical.changed_keys(canonical.study_from_settings(opened.settings, opened.path), study):
        return False
    return opened.names == [case.identity.name for case in study.cases]


def store_is_current(folder: Path, study: Study) -> bool:
    """If the store is the study's, all of it is read."""
    try:
        if not is_store_of(opened := store.StoredStudy(folder), study):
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
        part = manifest.verified_part(name)
        if part is None or name in manifest.incoming or part.code != provenance.SOURCE_HASH:
            return False
        return not canonical.changed_keys(
            canonical.study_from_settings(part.settings, folder), study
        )
    except DamagedError:
        return False


def sealed(page: bytes, studies: Mapping[str, Study]) -> bytes:
    """The report is in no study's folder, so a last line stands for its manifest."""
    settings = {name: canonical.settings(study) for name, study in studies.items()}
    made_from = json.dumps([provenance.SOURCE_HASH, settings]).encode()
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


def why_out_of_date(folder: Path, settings: Mapping[str, Any], given: Sequence[Path] = ()) -> str:
    """Why results that were made from `settings` are not those of the present config, or "".

    That is the `given` files, or else those that the folder was last run with.
    """
    if settings["numerics"] != NUMERICS:
        return "they were made by a version of sgdlimit that gives other numbers"
    try:
        made = canonical.study_from_settings(settings, folder)
        source = Origin(given) if given else Origin.read(folder)
        if source is None:  # The folder was copied without its manifest.
            own = Origin([folder.absolute().parent.parent / origin.CONFIG_NAME])
            source = own if own.exists and own.study(folder.name) else None
        if source is not None and (source.exists or given):
            return _differences(made, source.study(folder.name), source.files[-1].name)
        if (asked := folder / canonical.FILE_NAME).exists():
            where = "the config of a run that has not finished"
            return _differences(made, canonical.read(asked), where)
    except ValueError as error:
        return f"they cannot be held against the config ({str(error).splitlines()[0]})"
    return ""


def _differences(made: Study, present: Study | None, where: str) -> str:
    if present is None:
        return f"{where} does not have this study"
    changed = canonical.changed_keys(made, present)
    return f"{where} has another {', '.join(changed)}" if changed else ""


def _judged(folder: Path, given: Sequence[Path]) -> tuple[list[dict[str, Any]], str]:
    """A folder's claims, and its caveat."""
    tables = Manifest.read(folder).verified_part("tables")
    try:
        records = json.loads((folder / "claims.json").read_bytes())
    except ValueError:
        raise DamagedError(folder / "claims.json") from None
    if tables is not None:
        reason = why_out_of_date(folder, tables.settings, given)
    elif (folder / store.NAME).exists():
        reason = why_out_of_date(folder, store.StoredStudy(folder).settings, given)
    else:
        reason = ""
    if not reason and (tables is None or tables.code != provenance.SOURCE_HASH):
        reason = "they were judged by another version of sgdlimit"
    return records, reason


def verdict_table(
    folders: Sequence[Path], given: Sequence[Path] = ()
) -> tuple[str, list[DamagedError]]:
    """The claims in these folders for a terminal, and the damage that kept any from being shown."""
    records, caveats, damage = {}, {}, []
    for folder in folders:
        try:
            records[folder.name], caveats[folder.name] = _judged(folder, given)
        except DamagedError as error:
            damage.append(error)
    stale = {name: reason for name, reason in caveats.items() if reason}
    notes = [f"The results of {name} are out of date: {reason}." for name, reason in stale.items()]
    return "\n".join([table(records, stale), *notes]), damage
