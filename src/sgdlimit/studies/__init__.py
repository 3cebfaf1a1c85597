"""The kinds of study. A *study* is one entry of a config, and its `kind` is the question that it
asks.

Each kind is one module, named after it, whose `STUDY` is a subclass of `Study`. The modules are in
three folders: `general/` for any model, `veiga/` for the theorem of Veiga et al., and
`other_papers/` for other papers' laws. A new file in one of them is found by its name, and is
imported only when a config uses it.

The files beside this one are what the kinds share: `settings.py` has their common keys, `cases.py`
makes cases, `base.py` judges claims, and `grid.py` runs every combination of listed values.
"""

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
    """Import and return the class of this kind, or refuse a name that is no kind."""
    name = checks.choice("kind", kind, KINDS)
    study_class: type[Study] = importlib.import_module(_MODULE_BY_KIND[name]).STUDY
    return study_class


def parse(settings: Any) -> Study:
    """Return the checked study that one section of a config describes."""
    if not isinstance(settings, Mapping):
        raise ValueError("must be a block of 'key: value' lines")
    kinds = [value for key, value in settings.items() if checks.known_spelling(key, ["kind"])]
    if not kinds or is_empty(kinds[0]):
        raise ValueError(f"needs the key kind, one of {', '.join(KINDS)}")
    return find(kinds[0]).model_validate(settings)
