"""Studies over every combination of listed values.

From the values that a grid's point is written with, to its model and its dimension.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self

from pydantic import Field, PlainValidator, WithJsonSchema, create_model, model_validator

from sgdlimit.figures.charts import fraction
from sgdlimit.problem import starts
from sgdlimit.problem.formulas import lines
from sgdlimit.problem.keys import OPTIONS, gamma_from_gamma_eff
from sgdlimit.problem.model import Model
from sgdlimit.runs import description
from sgdlimit.runs.case import Case
from sgdlimit.storage.alignment import Place
from sgdlimit.studies.base import Study, gamma_eff
from sgdlimit.studies.cases import dimension
from sgdlimit.values import size_formulas
from sgdlimit.values.sweeps import (
    PARAMETER_PREFIX,
    SweptValues,
    are_sorted,
    is_integer_key,
    is_numeric_key,
    sweepable,
)
from sgdlimit.values.types import Rates, RatesOrZero, Settings, Whole, Widths


class Point(NamedTuple):
    model: Model
    d: int
    start: dict[str, Any]
    labels: dict[str, float | str]  # Each formula, as `<key>_rule`.


def _number(key: str, formula: str, sizes: Mapping[str, int]) -> float:
    value = size_formulas.evaluate(
        formula, sizes, -1e100 if key.startswith(PARAMETER_PREFIX) else 0
    )
    return max(1, round(value)) if is_integer_key(key) else value


def _sizes(written: Mapping[str, Any]) -> dict[str, int]:
    """p, k and any d. One may be a formula in the others."""
    waiting = {key: written[key] for key in size_formulas.SIZES if written[key] is not None}
    sizes: dict[str, Any] = {}
    while waiting:
        ready = [
            key for key, value in waiting.items() if size_formulas.sizes_read(value) <= sizes.keys()
        ]
        if not ready:
            raise ValueError(f"the formulas for {' and '.join(waiting)} go round in a circle")
        for key in ready:
            value = waiting.pop(key)
            sizes[key] = _number(key, value, sizes) if isinstance(value, str) else value
    return sizes


def resolve(written: Mapping[str, Any]) -> Point:
    """`written` has one value for each of a grid's keys, with None for one that is not given."""
    rules = {key: x for key, x in written.items() if isinstance(x, str) and is_numeric_key(key)}
    if written["d"] is None and any(
        "d" in size_formulas.sizes_read(rule) for rule in rules.values()
    ):
        raise ValueError("powers of d need a list of d, not of dt; so does any formula in d")
    sizes = _sizes(written)
    values = {**written, **{key: _number(key, rule, sizes) for key, rule in rules.items()}}
    options: dict[str, Any] = {
        name: values.get(name) for name in ("p", "k", "noise", "activation", *OPTIONS)
    }
    options["parameters"] = {
        x.removeprefix(PARAMETER_PREFIX): y
        for x, y in values.items()
        if x.startswith(PARAMETER_PREFIX)
    }
    gamma = values["gamma"]
    if gamma is None:
        gamma = gamma_from_gamma_eff(SimpleNamespace(**options), values["gamma_eff"], values["p"])
    model = Model(gamma=gamma, **options)
    if values["dt"] == 0:
        raise ValueError(f"dt must be above 0, and {written['dt']} is not")
    d = values["d"] or dimension(model.batch, model.gamma_eff, values["dt"])
    labels = {
        f"{key.removeprefix(PARAMETER_PREFIX)}_rule": size_formulas.label(rule)
        for key, rule in rules.items()
    }
    return Point(model, d, values["start"], {**labels})


_OF_EVERY_STUDY = ("start", "activation", *OPTIONS, "k")
_ALWAYS_LISTS = ("p", "gamma", "gamma_eff", "noise", "d", "dt")
KEYS = _OF_EVERY_STUDY + _ALWAYS_LISTS  # The last changes fastest.
ONE_OF_EACH = ("gamma", "gamma_eff"), ("d", "dt")

if TYPE_CHECKING:
    _Swept = Study
else:
    _fields = {key: sweepable(key, Study.model_fields[key]) for key in _OF_EVERY_STUDY}
    _Swept = create_model("Grid", __base__=Study, **_fields)


def _entry(block: object) -> dict[str, Any]:
    """One of `cases`, with the keys that it gives."""
    checked = _Entry.model_validate(block)
    return {key: getattr(checked, key) for key in KEYS if key in checked.model_fields_set}


_AnEntry = Annotated[dict[str, Any], PlainValidator(_entry), WithJsonSchema({"type": "object"})]


def _values(key: str, value: Any) -> list[Any]:
    if isinstance(value, SweptValues) or (key in _ALWAYS_LISTS and value is not None):
        return list(value)[::-1] if key == "dt" else list(value)
    return [value]


def _ends(key: str, values: list[Any]) -> list[Any]:
    return [values[0], values[-1]] if are_sorted(key, values) and values[2:] else values


class Grid(_Swept):
    """Keys of the kinds that run every combination of the listed values. In these kinds, `start`
    and every key of the model take a list too, and a number may be a formula in d, p and k."""

    accepts_subsets = True
    takes_equations = True

    d: Widths | None = None
    """Input dimensions. Give this or `dt`."""
    dt: Rates | None = None
    """Times δt of one step, from which d is chosen."""
    p: Widths = (4,)
    """Student units. A formula, such as `2*d^1/4`, is rounded."""
    gamma: RatesOrZero | None = None
    """Learning rates γ, such as `0.5`, `8*d^-1/2` or `0.5*p^2`. Give this or `gamma_eff`."""
    gamma_eff: Rates | None = None
    """Effective learning rates γ_eff."""
    noise: RatesOrZero = (0,)
    """Variances Δ of the labels' noise."""
    keep: Whole | None = None
    """Keep Q and M for only this many seeds. With 0, nothing of their size is stored, even for the
    ODE."""
    entries: Annotated[list[_AnEntry], Field(min_length=1)] | None = Field(None, alias="cases")
    """Points that are not a grid, such as `[{p: 2, k: 1}, {p: 8, k: 4}]`. Each is a block of the
    keys that can be swept, and has the study's values of the others."""

    @cached_property
    def _grids(self) -> list[dict[str, list[Any]]]:
        """Each key's values, for the study or for each of its `cases`."""
        grids = []
        for entry in self.entries or [{}]:
            given = {key: getattr(self, key) for key in KEYS}
            for pair in ONE_OF_EACH:
                if any(entry.get(key) for key in pair):
                    given |= dict.fromkeys(pair)
            numbers = (given["parameters"] or {}) | (entry.get("parameters") or {})
            keys = (
                {PARAMETER_PREFIX + name: value for name, value in numbers.items()} | given | entry
            )
            grids.append({x: _values(x, value) for x, value in keys.items() if x != "parameters"})
        return grids

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        for grid, (first, second) in itertools.product(self._grids, ONE_OF_EACH):
            given = [key for key in (first, second) if grid[key] != [None]]
            if not given:
                raise ValueError(f"give one of {first} and {second}")
            if len(given) > 1:
                raise ValueError(f"give one of {first} and {second}, not both")
        return self

    def values_of(self, key: str) -> list[Any]:
        return list({repr(x): x for grid in self._grids for x in grid.get(key, [None])}.values())

    @cached_property
    def swept(self) -> list[str]:
        keys = dict.fromkeys(key for grid in self._grids for key in grid)
        return [x.removeprefix(PARAMETER_PREFIX) for x in keys if len(self.values_of(x)) > 1]

    def estimated_case_count(self) -> int:
        return sum(math.prod(map(len, grid.values())) for grid in self._grids)

    def points(self, ends_only: bool = False) -> Iterator[Point]:
        """With `ends_only`, each number that is swept takes only its least and largest values."""
        for grid in self._grids:
            lists = [_ends(key, values) if ends_only else values for key, values in grid.items()]
            for values in itertools.product(*lists):
                yield resolve(dict(zip(grid, values, strict=True)))

    @cached_property
    def _starts(self) -> list[tuple[dict[str, Any], starts.AnyStart]]:
        return [(each, starts.from_description(each)) for each in self.values_of("start")]

    def case_at(self, point: Point, **changes: Any) -> Case:
        start = next(made for described, made in self._starts if described == point.start)
        labels = point.labels
        if "start" in self.swept:
            labels = labels | {"start": starts.label(start)}
        return self.case_for_model(point.model, point.d, start=start, labels=labels, **changes)

    @model_validator(mode="after")
    def _one_meaning_of_loss(self) -> Self:
        if "loss" in self.swept and any("loss" in (x or ()) for x in self.values_of("measures")):
            raise ValueError(
                "loss cannot be both swept and a measure; measure a line such as l = loss"
            )
        return self

    def make_cases(self) -> Iterator[Case]:
        return map(self.case_at, self.points())

    def _written(self, case: Case, keys: list[str]) -> Place:
        """The case's values of these keys, as they were written: a formula is its text."""
        listed = description.with_defaults(description.parameters(case)) if keys else {}
        found = {key: listed.get(f"{key}_rule", listed.get(key)) for key in keys}
        for key in {"gamma_eff", "dt"} & set(keys):  # These come back from the model rounded.
            if not isinstance(exact := found[key], str):
                numbers = [x for x in getattr(self, key) or [exact] if not isinstance(x, str)]
                found[key] = min(numbers, key=lambda number: abs(math.log(number / exact)))
        return {key: "none" if value is None else value for key, value in found.items()}

    def place(self, case: Case) -> Place | None:
        return None if self.entries else self._written(case, self.swept)

    def other_words(self, case: Case) -> dict[str, str]:
        """The case's place on each swept axis but those of d, p, γ and Δ, as text."""
        place = self._written(case, [key for key in self.swept if key not in _ALWAYS_LISTS])
        if "equations" in place:  # Their text is too long for a legend.
            each = [
                lines.canonical_text(typed or "") or "none" for typed in self.values_of("equations")
            ]
            place["equations"] = f"no. {each.index(place['equations']) + 1}"
        return {
            key: f"{key} = {value:.12g}" if isinstance(value, float) else f"{key} = {value}"
            for key, value in place.items()
        }

    @cached_property
    def _is_by_gamma_eff(self) -> bool:
        return None not in self.values_of("gamma_eff")

    def words(self, case: Case) -> dict[str, str]:
        """The same for every axis."""
        labels, model = case.labels, case.model
        rate = f"γ = {labels.get('gamma_rule') or fraction(model.gamma)}"
        if self._is_by_gamma_eff:
            rate = f"γ_eff = {labels.get('gamma_eff_rule') or fraction(gamma_eff(case))}"
        return {
            "d": f"d = {labels.get('d_rule', case.d)}",
            "noise": f"Δ = {labels.get('noise_rule') or format(model.noise, 'g')}",
            "rate": rate,
            "p": f"p = {labels.get('p_rule', model.p)}",
        } | self.other_words(case)

    def words_without(self, case: Case, axis: str) -> str:
        return ", ".join(text for key, text in self.words(case).items() if key != axis)


_entry_fields: dict[str, Any] = {
    key: (Grid.model_fields[key].rebuild_annotation(), Grid.model_fields[key].default)
    for key in KEYS
}
_Entry = create_model("Case", __base__=Settings, **_entry_fields)
