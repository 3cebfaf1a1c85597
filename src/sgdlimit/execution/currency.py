"""Whether results are those of a config. It is decided from their content alone."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sgdlimit import studies
from sgdlimit.analysis.verdicts import table
from sgdlimit.config import origin
from sgdlimit.config.origin import Origin
from sgdlimit.runs.identity import NUMERICS
from sgdlimit.storage import provenance, store
from sgdlimit.storage.files import DamagedError
from sgdlimit.storage.record import Record

SETTINGS = "settings.json"


def settings_of(study: studies.Study) -> dict[str, Any]:
    """All that the study's results depend on, as settings.json holds it."""
    plain: dict[str, Any] = json.loads(json.dumps({"numerics": NUMERICS, "study": study.stored()}))
    return plain


def study_in(settings: Mapping[str, Any], source: Path) -> studies.Study:
    """The study in some settings that were read from `source`."""
    try:
        return studies.parse(settings["study"])
    except (ValueError, KeyError, TypeError):
        raise DamagedError(source) from None


def asked(folder: Path) -> studies.Study:
    """The study that the last run in this folder was asked for."""
    file = folder / SETTINGS
    try:
        settings = json.loads(file.read_bytes())
    except ValueError:
        raise DamagedError(file) from None
    return study_in(settings, file)


def store_is_current(folder: Path, study: studies.Study) -> bool:
    """Whether the store is the study's, and whole. If it is the study's, all of it is read."""
    try:
        opened = store.Opened(folder)
        if opened.settings["numerics"] != NUMERICS:
            return False
        if settings_of(study_in(opened.settings, folder)) != settings_of(study):
            return False
        if opened.names != [case.identity.name for case in study.cases]:
            return False
        opened.store.verify()
    except store.NewerFormatError:
        raise  # Making it again would lose what this version cannot write.
    except (ValueError, KeyError):
        return False
    return True


def files_are_current(folder: Path, study: studies.Study) -> bool:
    """Whether the files in the folder's record are whole, and made from the study by this code."""
    try:
        record = Record.read(folder)
    except DamagedError:
        return False
    if record is None:
        return False
    return record.settings == settings_of(study) and record.code == provenance.CODE


def caveat(folder: Path, settings: Mapping[str, Any], given: Sequence[Path] = ()) -> str:
    """Why results that were made from `settings` are not those of the present config, or "".

    That is the `given` files, or else those that the folder was last run with.
    """
    if settings["numerics"] != NUMERICS:
        return "they were made by a version of sgdlimit that gives other numbers"
    try:
        made = settings_of(study_in(settings, folder))
        source = Origin(given) if given else Origin.read(folder)
        if source is None:  # The first release did not note it.
            own = Origin([folder.absolute().parent.parent / origin.OWN])
            source = own if own.exists and own.study(folder.name) else None
        if source is not None and (source.exists or given):
            return _differences(made, source.study(folder.name), source.files[-1].name)
        if (folder / SETTINGS).exists():
            return _differences(made, asked(folder), "the config of a run that has not finished")
    except ValueError as error:
        return f"they cannot be held against the config ({str(error).splitlines()[0]})"
    return ""


def _differences(made: Mapping[str, Any], present: studies.Study | None, where: str) -> str:
    if present is None:
        return f"{where} does not have this study"
    now = settings_of(present)["study"]
    changed = [key for key in now if now[key] != made["study"].get(key)]
    return f"{where} has another {', '.join(changed)}" if changed else ""


def _judged(folder: Path, given: Sequence[Path]) -> tuple[list[dict[str, Any]], str]:
    """A folder's claims, and its caveat."""
    record = Record.read(folder)
    try:
        records = json.loads((folder / "claims.json").read_bytes())
    except ValueError:
        raise DamagedError(folder / "claims.json") from None
    if record is not None:
        reason = caveat(folder, record.settings, given)
    elif (folder / store.NAME).exists():
        reason = caveat(folder, store.Opened(folder).settings, given)
    else:
        reason = ""
    if not reason and (record is None or record.code != provenance.CODE):
        reason = "they were judged by another version of sgdlimit"
    return records, reason


def verdicts(folders: Sequence[Path], given: Sequence[Path] = ()) -> tuple[str, list[DamagedError]]:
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
