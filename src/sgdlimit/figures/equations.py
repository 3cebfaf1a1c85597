"""A study's models and their ODEs in MathML, for the report.

A study's *cases* each have a model, whose equations are its *lines*. Models with the same lines are
shown together, above one ODE. If they differ in more than that ODE's symbols, as in p, they have
ODEs of several *forms*. The smallest is then shown, and the page says which cases solved it.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from latex2mathml.converter import convert

from sgdlimit.figures import derived_odes
from sgdlimit.figures.model_text import is_written_on_vectors
from sgdlimit.problem import starts
from sgdlimit.problem.language import listing
from sgdlimit.runs.case import Case
from sgdlimit.theory import odes

_MAX_TYPESET_VALUES = 6  # The most values that the report lists for a name.


def _abbreviate(values: list[str]) -> str:
    if len(values) > _MAX_TYPESET_VALUES:
        values = [*values[: _MAX_TYPESET_VALUES - 1], f"… ({len(values):,} values)"]
    return ", ".join(values)


def _settings(cases: Sequence[Case]) -> list[dict[str, str]]:
    """Return the settings of each case's model as text, with the same names for all."""
    by_model = {model: listing.settings(model) for model in dict.fromkeys(x.model for x in cases)}
    names = dict.fromkeys(chain(*by_model.values()))
    for model, given in by_model.items():  # A model leaves out a key that is at its default.
        by_model[model] = {x: given.get(x, str(getattr(model, x, None))) for x in names}
    return [by_model[case.model] for case in cases]


def _distinct_values(settings: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    """Return the distinct values that each name takes in these settings."""
    return {name: list(dict.fromkeys(x[name] for x in settings)) for name in settings[0]}


def _distinguishing_settings(
    some_cases: Sequence[Case], other_cases: Sequence[Case]
) -> dict[str, str]:
    """Return a few settings that tell `some_cases` from all of the `other_cases`, each with the
    values that it takes in `some_cases`."""
    cases = [*some_cases, *other_cases]
    settings = [
        # The ODE can depend on d, for which a spectrum's bands are rounded, and on the start, which
        # may give the second layer.
        values | {"d": str(case.d), "start": starts.label(case.start)}
        for case, values in zip(cases, _settings(cases), strict=True)
    ]
    values, others = _distinct_values(settings[: len(some_cases)]), settings[len(some_cases) :]
    for name in reversed(list(values)):
        rest = {x: texts for x, texts in values.items() if x != name}
        if all(any(other[x] not in rest[x] for x in rest) for other in others):
            values = rest
    return {name: _abbreviate(texts) for name, texts in values.items()}


class Typesetter:
    """Typesets the models of one report, and derives each form of ODE at most once."""

    def __init__(self) -> None:
        self._paragraphs: dict[Hashable, list[derived_odes.Paragraph] | None] = {}

    def _ode(self, cases: Sequence[Case]) -> dict[str, Any] | None:
        """Return the smallest true ODE that these cases solved, or None if they solved none.

        Its "paragraphs" are those of `derived_odes.typeset`. If other cases solved another form,
        "only_for" has the values that set its own cases apart. "has_others" says whether any case
        also solved a limit or a control.
        """
        solved = [case for case in cases if case.is_checked]
        by_form: dict[Hashable, list[Case]] = {}
        for case in solved:
            by_form.setdefault(derived_odes.form_of(case), []).append(case)
        if not by_form:
            return None
        form, shown = min(
            by_form.items(), key=lambda item: derived_odes.field_count(item[1][0].model)
        )
        if form not in self._paragraphs:
            self._paragraphs[form] = derived_odes.typeset(shown[0])
        others = [case for other, group in by_form.items() if other != form for case in group]
        names = {name for case in cases for name in case.odes}
        return {
            "paragraphs": self._paragraphs[form],
            "case_count": len(shown),
            "solved_count": len(solved),
            "only_for": _distinguishing_settings(shown, others) if others else {},
            "has_others": not names.isdisjoint({*odes.LIMITS, *odes.CONTROLS}),
        }

    def models(self, cases: Iterable[Case]) -> list[dict[str, Any]]:
        """Return an entry for each different set of lines among the cases' models.

        Its "lines" are those in MathML, its "values" give as text the values that each name takes,
        "on_vectors" says whether the lines use d-vectors, "given" names the variables whose first
        values a start gives, and "ode" is the result of `_ode`.
        """
        alike: dict[Hashable, list[Case]] = {}
        for case in cases:
            alike.setdefault(tuple(listing.shown_lines(case.model).items()), []).append(case)
        return [
            {
                "lines": [convert(" = ".join(x)) for x in listing.latex_lines(group[0].model)],
                "values": {
                    x: _abbreviate(texts) for x, texts in _distinct_values(_settings(group)).items()
                },
                "on_vectors": is_written_on_vectors(group[0].model),
                "given": sorted({name for case in group for name in case.start.variables}),
                "ode": self._ode(group),
            }
            for group in alike.values()
        ]
