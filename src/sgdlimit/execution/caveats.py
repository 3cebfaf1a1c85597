"""Telling a reader that results are not those of the present config, and why."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sgdlimit.analysis.verdicts import table
from sgdlimit.config import canonical, origin
from sgdlimit.config.origin import Origin
from sgdlimit.runs.identity import NUMERICS
from sgdlimit.storage import provenance, store
from sgdlimit.storage.files import DamagedError
from sgdlimit.storage.manifest import Manifest
from sgdlimit.studies import Study


def caveat(folder: Path, settings: Mapping[str, Any], given: Sequence[Path] = ()) -> str:
    """Why results that were made from `settings` are not those of the present config, or "".

    That is the `given` files, or else those that the folder was last run with.
    """
    if settings["numerics"] != NUMERICS:
        return "they were made by a version of sgdlimit that gives other numbers"
    try:
        made = canonical.study_in(settings, folder)
        source = Origin(given) if given else Origin.read(folder)
        if source is None:  # The folder was copied without its manifest.
            own = Origin([folder.absolute().parent.parent / origin.OWN])
            source = own if own.exists and own.study(folder.name) else None
        if source is not None and (source.exists or given):
            return _differences(made, source.study(folder.name), source.files[-1].name)
        if (asked := folder / canonical.NAME).exists():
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
    tables = Manifest.read(folder).verified("tables")
    try:
        records = json.loads((folder / "claims.json").read_bytes())
    except ValueError:
        raise DamagedError(folder / "claims.json") from None
    if tables is not None:
        reason = caveat(folder, tables.settings, given)
    elif (folder / store.NAME).exists():
        reason = caveat(folder, store.Opened(folder).settings, given)
    else:
        reason = ""
    if not reason and (tables is None or tables.code != provenance.CODE):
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
