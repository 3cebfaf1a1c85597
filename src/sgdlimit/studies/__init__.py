"""Kinds of study, one file each. A file's name is the kind's, and its `STUDY` is the class."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from sgdlimit import checks
from sgdlimit.problem.keys.parsing import is_empty
from sgdlimit.studies.base import Study

_MODULE_BY_KIND = {
    module.name: f"{__name__}.{folder}.{module.name}"
    for folder in ("general", "veiga", "other_papers")
    for module in pkgutil.iter_modules([f"{__path__[0]}/{folder}"])
}
KINDS = tuple(sorted(_MODULE_BY_KIND))

__all__ = ["KINDS", "Study", "find", "parse"]


def find(kind: object) -> type[Study]:
    name = checks.choice("kind", kind, KINDS)
    found: type[Study] = importlib.import_module(_MODULE_BY_KIND[name]).STUDY
    return found


def parse(settings: Any) -> Study:
    if not isinstance(settings, Mapping):
        raise ValueError("must be a block of 'key: value' lines")
    kinds = [value for key, value in settings.items() if checks.known_spelling(key, ["kind"])]
    if not kinds or is_empty(kinds[0]):
        raise ValueError(f"needs the key kind, one of {', '.join(KINDS)}")
    return find(kinds[0]).model_validate(settings)
