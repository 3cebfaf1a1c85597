"""The equations that a study's cases were run with, for its report."""

from collections.abc import Iterable
from typing import Any

from latex2mathml.converter import convert

from sgdlimit.problem.language import listing
from sgdlimit.problem.model import Model

_MOST_VALUES = 6


def _some(values: list[str]) -> str:
    if len(values) > _MOST_VALUES:
        values = [*values[: _MOST_VALUES - 1], f"… ({len(values):,} values)"]
    return ", ".join(values)


def described(models: Iterable[Model]) -> list[dict[str, Any]]:
    """For each different set of lines: those in MathML, and the values that its names take."""
    alike: dict[object, list[Model]] = {}
    for model in dict.fromkeys(models):
        alike.setdefault(tuple(listing.shown_lines(model).items()), []).append(model)
    found = []
    for group in alike.values():
        values: dict[str, dict[str, None]] = {}
        for model in group:
            for name, value in listing.settings(model).items():
                values.setdefault(name, {})[value] = None
        found.append(
            {
                "lines": [convert(" = ".join(sides)) for sides in listing.typeset_lines(group[0])],
                "values": {name: _some(list(each)) for name, each in values.items()},
            }
        )
    return found
