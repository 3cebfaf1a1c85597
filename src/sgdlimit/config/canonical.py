"""A study in canonical form, as settings.json holds it, and the version of its results."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sgdlimit import studies
from sgdlimit.runs.identity import NUMERICS, digest
from sgdlimit.storage.files import DamagedError

NAME = "settings.json"


def settings(study: studies.Study) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(json.dumps({"numerics": NUMERICS, "study": study.stored()}))
    return plain


def study_in(settings: Mapping[str, Any], source: Path) -> studies.Study:
    """The study in some settings that were read from `source`."""
    try:
        return studies.parse(settings["study"])
    except (ValueError, KeyError, TypeError):
        raise DamagedError(source) from None


def read(file: Path) -> studies.Study:
    try:
        found = json.loads(file.read_bytes())
    except ValueError:
        raise DamagedError(file) from None
    return study_in(found, file)


def changed_keys(first: studies.Study, second: studies.Study) -> list[str]:
    """Those in which two studies differ, but for the description, which changes no result."""
    before, after = settings(first)["study"], settings(second)["study"]
    return [key for key in after if key != "description" and after[key] != before.get(key)]


def version(study: studies.Study) -> str:
    """A hash of all that the study's numbers depend on."""
    return digest([NUMERICS, settings(study)["study"] | {"description": ""}])[:12]
