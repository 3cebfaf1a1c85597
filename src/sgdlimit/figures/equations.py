"""A study's equations in MathML, for the report."""

from collections.abc import Iterable
from typing import Any

from latex2mathml.converter import convert

from sgdlimit.figures.model_text import is_written_on_vectors
from sgdlimit.problem.language import listing
from sgdlimit.problem.model import Model
from sgdlimit.runs.case import Case

_MAX_TYPESET_VALUES = 6  # The most values that the report lists for a name.


def _abbreviate(values: list[str]) -> str:
    if len(values) > _MAX_TYPESET_VALUES:
        values = [*values[: _MAX_TYPESET_VALUES - 1], f"… ({len(values):,} values)"]
    return ", ".join(values)


def typeset_models(cases: Iterable[Case]) -> list[dict[str, Any]]:
    """Return an entry for each different set of lines among the cases. Its "lines" are those in
    MathML, its "values" give, as text, the values that each name takes, and "on_vectors" says
    whether the lines use d-vectors."""
    alike: dict[object, list[Model]] = {}
    for model in dict.fromkeys(case.model for case in cases):
        alike.setdefault(tuple(listing.shown_lines(model).items()), []).append(model)
    entries = []
    for group in alike.values():
        values: dict[str, dict[str, None]] = {}  # An inner dict is a set that keeps its order.
        for model in group:
            for name, value in listing.settings(model).items():
                values.setdefault(name, {})[value] = None
        entries.append(
            {
                "lines": [convert(" = ".join(sides)) for sides in listing.latex_lines(group[0])],
                "values": {name: _abbreviate(list(texts)) for name, texts in values.items()},
                "on_vectors": is_written_on_vectors(group[0]),
            }
        )
    return entries
