"""Kinds of study, one file each. A file's name is the kind's, and its `STUDY` is the class."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from sgdlimit import checks
from sgdlimit.studies._base import Study
from sgdlimit.values.blocks import is_empty

KINDS = tuple(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))

__all__ = ["KINDS", "Study", "find", "parse"]


def find(kind: object) -> type[Study]:
    name = checks.choice("kind", kind, KINDS)
    found: type[Study] = importlib.import_module(f"{__name__}.{name}").STUDY
    return found


def parse(settings: Any) -> Study:
    if not isinstance(settings, Mapping):
        raise ValueError("must be a block of 'key: value' lines")
    kinds = [value for key, value in settings.items() if checks.spelling(key, ["kind"])]
    if not kinds or is_empty(kinds[0]):
        raise ValueError(f"needs the key kind, one of {', '.join(KINDS)}")
    return find(kinds[0]).model_validate(settings)
