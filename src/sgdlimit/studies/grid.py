"""Studies that run every combination of listed values: `sweep`, `rate`, `floors` and `passage`.

In these kinds a key of the model may have a list of values, and is then *swept*. A number may also
be a formula in the dimension d and the widths p and k, such as `8*d^-1/2`. A *point* is one
combination of values, with its formulas worked out, and becomes one case. The key `cases` lists
*entries*, each of which overrides some keys and so is a grid of its own.

A grid gives the learning rate as γ or as the effective one γ_eff, and the dimension as d or through
δt, the time of one step. Δ is the variance of the labels' noise. A *parameter* is a number that the
user's equations name, and is swept like a key.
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

_INHERITED_KEYS = ("start", "activation", *OPTIONS, "k")  # In other kinds these take one value.
_LIST_KEYS = ("p", "gamma", "gamma_eff", "noise", "d", "dt")  # Even one value is held as a list.
_GRID_KEYS = _INHERITED_KEYS + _LIST_KEYS  # From one case to the next, the last changes fastest.
RIVAL_KEYS = ("gamma", "gamma_eff"), ("d", "dt")  # A grid needs exactly one key of each pair.


class Point(NamedTuple):
    """One combination of a grid's values. `start` is the value of that key."""

    model: Model
    d: int
    start: dict[str, Any]
    labels: dict[str, float | str]  # The text of each formula, under the name `<key>_rule`.


def _evaluate_formula(key: str, formula: str, sizes: Mapping[str, int]) -> float:
    """Return a key's formula at these sizes. A key that counts is rounded to at least 1, and only a
    parameter may be negative."""
    minimum = -1e100 if key.startswith(PARAMETER_PREFIX) else 0  # -1e100 stands for no bound.
    value = size_formulas.evaluate(formula, sizes, minimum)
    return max(1, round(value)) if is_integer_key(key) else value


def _resolve_sizes(written: Mapping[str, Any]) -> dict[str, int]:
    """Return p, k and, if it is given, d. Each may be a formula in the others."""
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
            sizes[key] = _evaluate_formula(key, value, sizes) if isinstance(value, str) else value
    return sizes


def _resolve_point(written: Mapping[str, Any]) -> Point:
    """Return the point for one value of each of a grid's keys. In `written`, a formula is text, and
    a key that is not given is None."""
    rules = {
        key: value
        for key, value in written.items()
        if isinstance(value, str) and is_numeric_key(key)
    }
    reads_d = any("d" in size_formulas.sizes_read(rule) for rule in rules.values())
    if reads_d and written["d"] is None:
        raise ValueError("formulas in d, such as its powers, need a list of d, not of dt")
    sizes = _resolve_sizes(written)
    numbers = {key: _evaluate_formula(key, rule, sizes) for key, rule in rules.items()}
    values = {**written, **numbers}
    options: dict[str, Any] = {
        name: values.get(name) for name in ("p", "k", "noise", "activation", *OPTIONS)
    }
    options["parameters"] = {
        key.removeprefix(PARAMETER_PREFIX): value
        for key, value in values.items()
        if key.startswith(PARAMETER_PREFIX)
    }
    gamma = values["gamma"]
    if gamma is None:
        gamma = gamma_from_gamma_eff(SimpleNamespace(**options), values["gamma_eff"], values["p"])
    model = Model(gamma=gamma, **options)
    if values["dt"] == 0:
        raise ValueError(f"dt must be above 0, and {written['dt']} is not")
    d = values["d"] or dimension(model.batch, model.gamma_eff, values["dt"])
    labels: dict[str, float | str] = {
        f"{key.removeprefix(PARAMETER_PREFIX)}_rule": size_formulas.label(rule)
        for key, rule in rules.items()
    }
    return Point(model, d, values["start"], labels)


if TYPE_CHECKING:
    _SweepableStudy = Study
else:  # The inherited fields are declared again, so that they take lists too.
    _fields = {key: sweepable(key, Study.model_fields[key]) for key in _INHERITED_KEYS}
    _SweepableStudy = create_model("Grid", __base__=Study, **_fields)


def _parse_entry(section: object) -> dict[str, Any]:
    """Check one entry of `cases`, and return only the keys that it gives."""
    entry = _Entry.model_validate(section)
    return {key: getattr(entry, key) for key in _GRID_KEYS if key in entry.model_fields_set}


_ParsedEntry = Annotated[
    dict[str, Any], PlainValidator(_parse_entry), WithJsonSchema({"type": "object"})
]


def _axis_values(key: str, value: Any) -> list[Any]:
    """Return a key's values as a list. Those of `dt` are reversed, so that d rises along it."""
    if isinstance(value, SweptValues) or (key in _LIST_KEYS and value is not None):
        return list(value)[::-1] if key == "dt" else list(value)
    return [value]


def _extreme_values(key: str, values: list[Any]) -> list[Any]:
    """Return the first and last values if the key keeps them sorted, and otherwise all."""
    return [values[0], values[-1]] if are_sorted(key, values) and len(values) > 2 else values


class Grid(_SweepableStudy):
    """Keys of the *grids*, which are the kinds that run every combination of the listed values.

    In these kinds, `start` and every key of the model take a list too. A number may be a formula in
    d, p and k.
    """

    accepts_subsets = True  # Its claims and charts can be made from any selection of its cases.
    takes_equations = True

    d: Widths | None = None
    """Input dimensions. Give this or `dt`."""
    dt: Rates | None = None
    """Values of δt, the time that one step takes. Each sets a d."""
    p: Widths = (4,)
    """Student units. A formula, such as `2*d^1/4`, is rounded."""
    gamma: RatesOrZero | None = None
    """Learning rates γ, such as `0.5`, `8*d^-1/2` or `0.5*p^2`. Give this or `gamma_eff`."""
    gamma_eff: Rates | None = None
    """Effective learning rates γ_eff."""
    noise: RatesOrZero = (0,)
    """Variances Δ of the labels' noise."""
    keep: Whole | None = None
    """The number of seeds whose Q and M are stored. With 0, not even the ODE's full Q is stored.
    With `seeds: auto`, it is at most `first_seeds`."""
    entries: Annotated[list[_ParsedEntry], Field(min_length=1)] | None = Field(None, alias="cases")
    """Cases that do not form a grid, such as `[{p: 2, k: 1}, {p: 8, k: 4}]`. Each sets some of the
    keys that can be swept, and takes the others from the study."""

    @cached_property
    def _grids(self) -> list[dict[str, list[Any]]]:
        """The list of values of each key, for each entry of `cases` or else for the whole study.
        Each of the `parameters` is a key of its own, with a prefix."""
        grids = []
        for entry in self.entries or [{}]:
            given = {key: getattr(self, key) for key in _GRID_KEYS}
            for pair in RIVAL_KEYS:
                if any(entry.get(key) for key in pair):  # It replaces the study's rival too.
                    given |= dict.fromkeys(pair)
            parameters = (given["parameters"] or {}) | (entry.get("parameters") or {})
            prefixed = {PARAMETER_PREFIX + name: value for name, value in parameters.items()}
            keys = prefixed | given | entry
            del keys["parameters"]
            grids.append({key: _axis_values(key, value) for key, value in keys.items()})
        return grids

    @model_validator(mode="after")
    def _require_one_of_each_rival_pair(self) -> Self:
        for grid, (first, second) in itertools.product(self._grids, RIVAL_KEYS):
            given = [key for key in (first, second) if grid[key] != [None]]
            if not given:
                raise ValueError(f"give one of {first} and {second}")
            if len(given) > 1:
                raise ValueError(f"give one of {first} and {second}, not both")
        return self

    def values_of(self, key: str) -> list[Any]:
        values = (value for grid in self._grids for value in grid.get(key, [None]))
        return list({repr(value): value for value in values}.values())  # Some are not hashable.

    @cached_property
    def swept_keys(self) -> list[str]:
        """The keys and parameters that take more than one value."""
        keys = dict.fromkeys(key for grid in self._grids for key in grid)
        return [key.removeprefix(PARAMETER_PREFIX) for key in keys if len(self.values_of(key)) > 1]

    def estimated_case_count(self) -> int:
        return sum(math.prod(map(len, grid.values())) for grid in self._grids)

    def points(self, ends_only: bool = False) -> Iterator[Point]:
        """Yield every point, or with `ends_only` those at the ends of each swept number's range."""
        for grid in self._grids:
            axes = [
                _extreme_values(key, values) if ends_only else values
                for key, values in grid.items()
            ]
            for values in itertools.product(*axes):
                yield _resolve_point(dict(zip(grid, values, strict=True)))

    @cached_property
    def _parsed_starts(self) -> list[tuple[dict[str, Any], starts.AnyStart]]:
        """Each value of the key `start`, paired with the start that it describes."""
        return [(value, starts.from_description(value)) for value in self.values_of("start")]

    def case_at(self, point: Point, **changes: Any) -> Case:
        """Return the case of a point. `changes` override fields of `Case`."""
        start = next(parsed for value, parsed in self._parsed_starts if value == point.start)
        labels = point.labels
        if "start" in self.swept_keys:
            labels = labels | {"start": starts.label(start)}
        return self.case_for_model(point.model, point.d, start=start, labels=labels, **changes)

    @model_validator(mode="after")
    def _refuse_loss_as_axis_and_measure(self) -> Self:
        """Refuse what would give the name `loss` to two things in one Dataset."""
        is_measured = any("loss" in (names or ()) for names in self.values_of("measures"))
        if "loss" in self.swept_keys and is_measured:
            raise ValueError(
                "loss cannot be both swept and a measure; measure a line such as l = loss"
            )
        return self

    def make_cases(self) -> Iterator[Case]:
        return map(self.case_at, self.points())

    def _values_as_written(self, case: Case, keys: list[str]) -> Place:
        """Return the case's values of these keys as in the config, where a formula is text."""
        parameters = description.with_defaults(description.parameters(case)) if keys else {}
        values = {key: parameters.get(f"{key}_rule", parameters.get(key)) for key in keys}
        # The model computes these two again, with rounding, so take the nearest that was listed.
        for key in {"gamma_eff", "dt"} & set(keys):
            if not isinstance(exact := values[key], str):
                numbers = [
                    value for value in getattr(self, key) or [exact] if not isinstance(value, str)
                ]
                values[key] = min(numbers, key=lambda number: abs(math.log(number / exact)))
        return {key: "none" if value is None else value for key, value in values.items()}

    def place(self, case: Case) -> Place | None:
        """Return the case's value of each swept key, by which it is placed along the axes of one
        Dataset. Entries need not share any axes, so with those it is None."""
        return None if self.entries else self._values_as_written(case, self.swept_keys)

    def option_labels(self, case: Case) -> dict[str, str]:
        """Return a label such as "momentum = 0.9" for each swept key, other than those that give d,
        p, the learning rate and Δ."""
        options = [key for key in self.swept_keys if key not in _LIST_KEYS]
        place = self._values_as_written(case, options)
        if "equations" in place:  # Their text is too long for a legend.
            texts = [
                lines.canonical_text(text or "") or "none" for text in self.values_of("equations")
            ]
            place["equations"] = f"no. {texts.index(place['equations']) + 1}"
        return {
            key: f"{key} = {value:.12g}" if isinstance(value, float) else f"{key} = {value}"
            for key, value in place.items()
        }

    @cached_property
    def _is_given_by_gamma_eff(self) -> bool:
        return None not in self.values_of("gamma_eff")

    def axis_labels(self, case: Case) -> dict[str, str]:
        """Return a label such as "d = 256" for d, Δ, the learning rate, p and each swept key."""
        labels, model = case.labels, case.model
        rate = f"γ = {labels.get('gamma_rule') or fraction(model.gamma)}"
        if self._is_given_by_gamma_eff:
            rate = f"γ_eff = {labels.get('gamma_eff_rule') or fraction(gamma_eff(case))}"
        return {
            "d": f"d = {labels.get('d_rule', case.d)}",
            "noise": f"Δ = {labels.get('noise_rule') or format(model.noise, 'g')}",
            "gamma": rate,
            "p": f"p = {labels.get('p_rule', model.p)}",
        } | self.option_labels(case)

    def label_without(self, case: Case, axis: str) -> str:
        """Return the case's labels on every axis but one, as a title for the cases along it."""
        return ", ".join(text for key, text in self.axis_labels(case).items() if key != axis)


# The schema of an entry of `cases` is made of the grid's own fields.
_entry_fields: dict[str, Any] = {
    key: (Grid.model_fields[key].rebuild_annotation(), Grid.model_fields[key].default)
    for key in _GRID_KEYS
}
_Entry = create_model("Case", __base__=Settings, **_entry_fields)
