"""A study in canonical form, as settings.json holds it, and the version of its results."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sgdlimit import studies
from sgdlimit.problem.formulas import lines
from sgdlimit.runs.identity import NUMERICS, digest
from sgdlimit.storage.files import DamagedError

FILE_NAME = "settings.json"


def settings(study: studies.Study) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(
        json.dumps({"numerics": NUMERICS, "study": study.stored_settings()})
    )
    return plain


def study_from_settings(settings: Mapping[str, Any], source: Path) -> studies.Study:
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
    return study_from_settings(found, file)


def _with_spelt_equations(block: dict[str, Any]) -> dict[str, Any]:
    """Return a study's settings, or one of its `cases`, with the equations in their one spelling,
    which has no comments and no spacing or order of its own."""
    spelt = dict(block)
    if typed := block.get("equations"):
        texts = typed if isinstance(typed, list) else [typed]
        spelt["equations"] = [lines.canonical_text(each or "") for each in texts]
    if block.get("cases"):
        spelt["cases"] = [_with_spelt_equations(each) for each in block["cases"]]
    return spelt


def _meaning(study: studies.Study) -> dict[str, Any]:
    """Return the settings that a study's results depend on."""
    return _with_spelt_equations(settings(study)["study"]) | {"description": ""}


def changed_keys(first: studies.Study, second: studies.Study) -> list[str]:
    """Return the keys in which two studies differ in a way that can change a result."""
    before, after = _meaning(first), _meaning(second)
    return [key for key in after if after[key] != before.get(key)]


def version(study: studies.Study) -> str:
    """A hash of all that the study's numbers depend on."""
    return digest([NUMERICS, _meaning(study)])[:12]
