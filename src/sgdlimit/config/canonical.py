"""A study's settings in canonical form, and the version of its results.

*Canonical* settings have every default filled in and every number parsed. The workflow writes them
to a study's settings.json, from which its jobs make the study again. The *version*, by which
results are known to be current, is a hash of them that ignores the description and how the
equations were typed.
"""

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
    """Return what settings.json holds: the study's settings, and `NUMERICS`, which is raised
    whenever a change to the code changes results."""
    text = json.dumps({"numerics": NUMERICS, "study": study.stored_settings()})
    return dict(json.loads(text))  # Tuples are now lists, as they are when the file is read.


def study_from_settings(settings: Mapping[str, Any], source: Path) -> studies.Study:
    """Return the study that `settings` describes, or else report their file `source` as damaged."""
    try:
        return studies.parse(settings["study"])
    except (ValueError, KeyError, TypeError):
        raise DamagedError(source) from None


def read(file: Path) -> studies.Study:
    try:
        contents = json.loads(file.read_bytes())
    except ValueError:
        raise DamagedError(file) from None
    return study_from_settings(contents, file)


def _with_canonical_equations(section: dict[str, Any]) -> dict[str, Any]:
    """Return a study's settings, or one of its `cases`, with the equations as canonical text, which
    has no comments and no spacing or order of its own."""
    canonical = dict(section)
    if typed := section.get("equations"):
        texts = typed if isinstance(typed, list) else [typed]
        canonical["equations"] = [lines.canonical_text(text or "") for text in texts]
    if section.get("cases"):
        canonical["cases"] = [_with_canonical_equations(case) for case in section["cases"]]
    return canonical


def _decisive_settings(study: studies.Study) -> dict[str, Any]:
    """Return the settings that a study's results depend on."""
    return _with_canonical_equations(settings(study)["study"]) | {"description": ""}


def changed_keys(first: studies.Study, second: studies.Study) -> list[str]:
    """Return the keys in which two studies differ in a way that can change a result."""
    before, after = _decisive_settings(first), _decisive_settings(second)
    return [key for key in after if after[key] != before.get(key)]


def version(study: studies.Study) -> str:
    """Return a hash of all that the study's numbers depend on."""
    return digest([NUMERICS, _decisive_settings(study)])[:12]
