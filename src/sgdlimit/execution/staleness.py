"""Deciding whether results are current, and telling their reader why they are not.

Results are *current* if they are undamaged, and were made from the study as the config now has it.
That is decided from their content alone and never from file times, so a folder may be copied. A
study's results have three parts: the *store* of its runs, its *tables* and its *figures*. The
report joins all studies. A store needs today's version of the *numerics*, which is raised whenever
sgdlimit would give other numbers. The tables, the figures and the report need exactly today's
source code. A folder's *manifest* lists the files of its tables and figures, and their sources.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sgdlimit.config import canonical
from sgdlimit.config.origin import CONFIG_NAME, Origin
from sgdlimit.runs.identity import NUMERICS
from sgdlimit.storage import provenance, store
from sgdlimit.storage.files import DamagedError, checksum
from sgdlimit.storage.manifest import Manifest
from sgdlimit.studies import Study


def is_store_of(stored: store.StoredStudy, study: Study) -> bool:
    """Return whether the store was made from this study by today's numerics. No array is read."""
    if stored.settings["numerics"] != NUMERICS:
        return False
    if canonical.changed_keys(canonical.study_from_settings(stored.settings, stored.path), study):
        return False
    return stored.names == [case.identity.name for case in study.cases]


def store_is_current(folder: Path, study: Study) -> bool:
    """Return whether the folder has the study's store, undamaged, which takes reading every file.

    A store in a newer format than ours raises an error instead.
    """
    try:
        if not is_store_of(stored := store.StoredStudy(folder), study):
            return False
        stored.files.verify()
    except store.NewerFormatError:
        raise  # Making it again would lose what this version cannot write.
    except (ValueError, KeyError):
        return False
    return True


def part_is_current(folder: Path, part_name: str, study: Study) -> bool:
    """Return whether the folder's "tables" or "figures" are current, by its manifest."""
    try:
        manifest = Manifest.read(folder)
        part = manifest.verified_part(part_name)
        is_half_published = part_name in manifest.incoming
        if part is None or is_half_published or part.code != provenance.SOURCE_HASH:
            return False
        made_from = canonical.study_from_settings(part.settings, folder)
        return not canonical.changed_keys(made_from, study)
    except DamagedError:
        return False


def with_report_checksum(page: bytes, studies: Mapping[str, Study]) -> bytes:
    """Return the report's page with a last line that is a checksum of it, the code and the studies.

    The report is in no study's folder, so that line stands in for a manifest.
    """
    settings = {name: canonical.settings(study) for name, study in studies.items()}
    made_from = json.dumps([provenance.SOURCE_HASH, settings]).encode()
    return page + f"\n<!-- {checksum(made_from + page)} -->".encode()


def report_is_current(results: Path, studies: Mapping[str, Study]) -> bool:
    file = results / "report.html"
    report = file.read_bytes() if file.is_file() else b""
    page, _, _ = report.rpartition(b"\n")  # All but the line with the checksum.
    return report == with_report_checksum(page, studies)


class Staleness:
    """Which of a config's results are current at the start of a run.

    A part also counts as stale if anything that it is made from is: tables and figures come from
    the store, and the report from all of them. A part is checked once, when first asked about.
    """

    def __init__(self, results: Path, studies: Mapping[str, Study]) -> None:
        self._results, self._studies = results, studies
        self.is_current = functools.cache(self._is_current)

    def _is_current(self, name: str, part: str) -> bool:
        """Return whether the named study's "store", "tables", "figures" or "report" is current."""
        folder = self._results / name
        study = self._studies[name]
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


def why_out_of_date(
    folder: Path, settings: Mapping[str, Any], config_files: Sequence[Path] = ()
) -> str:
    """Return why a folder's results, which were made from `settings`, are out of date, or "".

    They are compared with the study in `config_files`, by default the files that the folder was
    last run with. If those are gone, they are compared with the settings of the latest run.
    """
    if settings["numerics"] != NUMERICS:
        return "they were made by a version of sgdlimit that gives other numbers"
    try:
        made_from = canonical.study_from_settings(settings, folder)
        origin = Origin(config_files) if config_files else Origin.read(folder)
        if origin is None:  # It was copied without its manifest. Look beside `results`.
            nearby = Origin([folder.absolute().parent.parent / CONFIG_NAME])
            origin = nearby if nearby.exists and nearby.study(folder.name) else None
        if origin is not None and (origin.exists or config_files):
            return _differences(made_from, origin.study(folder.name), origin.files[-1].name)
        if (latest := folder / canonical.FILE_NAME).exists():
            config_name = "the config of a run that has not finished"
            return _differences(made_from, canonical.read(latest), config_name)
    except ValueError as error:
        return f"they cannot be held against the config ({str(error).splitlines()[0]})"
    return ""


def _differences(made_from: Study, present: Study | None, config_name: str) -> str:
    """Return a clause that says how a config's `present` study differs from the stored one."""
    if present is None:
        return f"{config_name} does not have this study"
    changed = canonical.changed_keys(made_from, present)
    return f"{config_name} has another {', '.join(changed)}" if changed else ""


def _read_claims(folder: Path, config_files: Sequence[Path]) -> tuple[list[dict[str, Any]], str]:
    """Return the records in a folder's claims.json, and why they are out of date or else ""."""
    tables = Manifest.read(folder).verified_part("tables")
    try:
        records = json.loads((folder / "claims.json").read_bytes())
    except ValueError:
        raise DamagedError(folder / "claims.json") from None
    if tables is not None:
        reason = why_out_of_date(folder, tables.settings, config_files)
    elif (folder / store.NAME).exists():
        reason = why_out_of_date(folder, store.StoredStudy(folder).settings, config_files)
    else:
        reason = ""
    if not reason and (tables is None or tables.code != provenance.SOURCE_HASH):
        reason = "nothing shows that this version of sgdlimit judged them"
    return records, reason


def verdict_table(
    folders: Sequence[Path], config_files: Sequence[Path] = ()
) -> tuple[str, list[DamagedError]]:
    """Return a table of the claims in these folders, which marks those that are out of date, and
    the errors of the folders that are too damaged to be shown."""
    from sgdlimit.analysis import verdicts  # It would slow the start of jobs that print no table.

    records, reasons, damage = {}, {}, []
    for folder in folders:
        try:
            records[folder.name], reasons[folder.name] = _read_claims(folder, config_files)
        except DamagedError as error:
            damage.append(error)
    stale = {name: reason for name, reason in reasons.items() if reason}
    notes = [f"The results of {name} are out of date: {reason}." for name, reason in stale.items()]
    return "\n".join([verdicts.table(records, stale), *notes]), damage
