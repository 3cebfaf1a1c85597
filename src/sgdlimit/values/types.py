"""The kinds of value that a key can have, as types for pydantic.

A block of 'key: value' lines, in any letter case.

A block of a config with a key for each option of the model's parts.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, ClassVar, get_args

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    WithJsonSchema,
    create_model,
    model_validator,
)
from pydantic.fields import FieldInfo

from sgdlimit import checks
from sgdlimit.problem import activations, starts
from sgdlimit.problem.formulas import lines
from sgdlimit.problem.keys import OPTIONS, parsing, spectrum, tables
from sgdlimit.problem.keys.options import (
    Boolean,
    Choice,
    Eigenvalues,
    Equations,
    FormulaOf,
    FormulaOrTable,
    Integer,
    LineNames,
    NamedNumbers,
    Number,
    Option,
    OtherActivation,
    PerTeacher,
)
from sgdlimit.problem.keys.parsing import (
    MAX_LIST_LENGTH,
    entries_by_key,
    filled_entries,
    is_empty,
    not_negative,
    number,
    positive,
    whole,
)
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.values import types
from sgdlimit.values.size_formulas import or_formula


class Settings(BaseModel):
    """A block of a config."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        validate_default=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    # The keys for which blank text, in quotes, is a value of its own.
    free_text: ClassVar[tuple[str, ...]] = ("description", "cache")

    @classmethod
    def fields_by_key(cls) -> dict[str, FieldInfo]:
        """By the keys that a config has them under."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        """Keys in any letter case. An empty value is the default, or None where that is a value."""
        given: dict[str, Any] = {}
        fields = cls.fields_by_key()
        for key, value in entries_by_key(data, fields).items():
            annotation = fields[key].annotation
            if type(None) in get_args(annotation) and is_empty(value):
                given[key] = None
            elif not is_empty(value) or (value is not None and key in cls.free_text):
                given[key] = value
        return cls.with_dependent_defaults(given)

    @classmethod
    def with_dependent_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The given keys, with any defaults that depend on which keys were given."""
        return given


MAX_RECORDS = 1_000_001


def _several(parse: Callable[[object], Any], rounded: bool = False) -> PlainValidator:
    """A value, a list or a range, as a sorted tuple with no repeats."""

    def validate(value: Any) -> tuple[Any, ...]:
        if isinstance(value, Mapping):
            value = parsing.geometric(value, rounded)
        if not (found := {parse(item) for item in checks.as_list("it", value, MAX_LIST_LENGTH)}):
            raise ValueError("must hold at least one value")
        return tuple(sorted(found, key=lambda item: (isinstance(item, str), item)))

    return PlainValidator(validate)


def _numbers(value: Any, axes: int) -> Any:
    """Nested lists of numbers, from the same with text in place of some."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "iuf":
        return value
    if axes and isinstance(value, list | tuple | np.ndarray):
        return [_numbers(item, axes - 1) for item in checks.as_list("it", value, MAX_LIST_LENGTH)]
    return number(value)


def _start(value: Any) -> dict[str, Any]:
    if isinstance(value, starts.Start | Overlaps):
        return starts.describe(value)
    if isinstance(value, Mapping) and isinstance(value.get("student"), str):  # From a `Weights`.
        try:
            return starts.describe(starts.from_description(dict(value)))
        except (KeyError, TypeError, ValueError):
            raise ValueError("weights are given from Python, as sl.Weights") from None
    if not isinstance(value, Mapping):
        value = {"name": value}
    named = any(checks.known_spelling(key, ["name"]) for key in value)
    own_keys = ("name", "draw", "scale") if named else ("Q", "M")
    given = filled_entries(value, (*own_keys, "P", "a", "variables"))
    if "name" not in given and not {"Q", "M"} <= set(given):
        raise ValueError("needs a name, or both Q and M")
    variables = given.pop("variables", {})
    parsed = {key: item if key == "name" else _numbers(item, 3) for key, item in given.items()}
    variables = checks.instance("variables", variables, dict, "a block of 'name: values' lines")
    parsed["variables"] = {name: _numbers(item, 1) for name, item in variables.items()}
    return starts.describe(starts.from_description(parsed))


def _activation(value: Any) -> Any:
    """A name, a formula, or the source of the user's file or functions. None of it is run."""
    if isinstance(value, os.PathLike) or (isinstance(value, str) and value.lower().endswith(".py")):
        value = {"source": activations.read_source(value)}
    return activations.describe(activations.canonical("activation", value))


def _list_or_file(value: Any) -> Any:
    is_file = isinstance(value, str) and re.search(spectrum.FILE_ENDING, value)
    return value if is_file or isinstance(value, os.PathLike) else _numbers(value, 1)


def _spectrum(value: Any) -> dict[str, Any]:
    """A file's numbers are read now, so that they are part of the study."""
    if isinstance(value, Mapping):
        known = "values", "shares", "exponent", "teacher_exponent", "ratio", "eigenvalues"
        value = {key: _list_or_file(item) for key, item in filled_entries(value, known).items()}
    elif not isinstance(value, spectrum.Spectrum):
        value = _list_or_file(value)
    return spectrum.describe(spectrum.as_spectrum(value))


def or_table(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The value may also be a `Schedule`, or a block of its keywords."""

    def validate(value: Any) -> Any:
        if not tables.is_a_table(value):
            return parse(value)
        if isinstance(value, Mapping):
            value = {key: _numbers(x, 1) for key, x in filled_entries(value, tables.KEYS).items()}
        return tables.describe(tables.as_schedule(value))

    return validate


def _equations(value: Any) -> str:
    """The text as it was typed, so that an error can name its line. A file is read now, so that its
    lines are part of the study."""
    typed = lines.load_text(value)
    lines.canonical_text(typed)
    return typed


def _row(value: Any) -> tuple[float, ...]:
    return tuple(map(number, checks.as_list("it", value, MAX_LIST_LENGTH)))


def _pair(value: Any) -> tuple[float, float]:
    row = _row(value)
    if len(row) != 2:
        raise ValueError(f"must be two numbers, not {checks.short_repr(value)}")
    return row[0], row[1]


def _pairs(value: Any) -> tuple[tuple[float, float], ...]:
    listed = (
        [value] if checks.axis_count(value) < 2 else checks.as_list("it", value, MAX_LIST_LENGTH)
    )
    return tuple(dict.fromkeys(map(_pair, listed)))


def _path(value: Any) -> str:
    checks.path("the path", value)
    return os.fspath(value)  # type: ignore[no-any-return]


def _seeds(value: Any) -> int | str:
    return checks.known_spelling(value, ["auto"]) or whole(1)(value)


def one_of(name: str, known: Collection[str]) -> tuple[PlainValidator, WithJsonSchema]:
    check = PlainValidator(lambda value: checks.choice(name, value, known))
    return check, WithJsonSchema({"enum": list(known)})


_ONE: dict[str, Any] = {"type": ["number", "string"]}
RANGE = {
    "type": "object",
    "properties": dict.fromkeys(["from", "to", "factor", "count"], _ONE),
    "required": ["from", "to"],
    "additionalProperties": False,
}
ONE = WithJsonSchema(_ONE)
_MANY = WithJsonSchema({"anyOf": [_ONE, {"type": "array", "items": _ONE, "minItems": 1}, RANGE]})

Positive = Annotated[float, PlainValidator(positive), ONE]
NotNegative = Annotated[float, PlainValidator(not_negative), ONE]
Count = Annotated[int, PlainValidator(whole(1)), ONE]
Whole = Annotated[int, PlainValidator(whole(0)), ONE]
Seeds = Annotated[int | str, PlainValidator(_seeds), ONE]
Records = Annotated[int, PlainValidator(whole(2, MAX_RECORDS)), ONE]
Numbers = Annotated[tuple[float, ...], _several(number), _MANY]
Positives = Annotated[tuple[float, ...], _several(positive), _MANY]
NotNegatives = Annotated[tuple[float, ...], _several(not_negative), _MANY]
Counts = Annotated[tuple[int, ...], _several(whole(1), rounded=True), _MANY]
Rates = Annotated[tuple[Any, ...], _several(or_formula(positive)), _MANY]
RatesOrZero = Annotated[tuple[Any, ...], _several(or_formula(not_negative)), _MANY]
Widths = Annotated[tuple[Any, ...], _several(or_formula(whole(1)), rounded=True), _MANY]
RealNumber = Annotated[float, PlainValidator(number), ONE]
Flag = Annotated[
    bool,
    PlainValidator(lambda value: checks.flag("it", value)),
    WithJsonSchema({"type": "boolean"}),
]
Row = Annotated[tuple[float, ...], PlainValidator(_row), _MANY]
Pair = Annotated[tuple[float, float], PlainValidator(_pair), WithJsonSchema({"type": "array"})]
Pairs = Annotated[
    tuple[tuple[float, float], ...], PlainValidator(_pairs), WithJsonSchema({"type": "array"})
]
EquationsText = Annotated[str, PlainValidator(_equations), WithJsonSchema({"type": "string"})]
PathText = Annotated[str, PlainValidator(_path), WithJsonSchema({"type": "string"})]
ActivationSpec = Annotated[
    str | dict[str, str],
    PlainValidator(_activation),
    WithJsonSchema({"anyOf": [{"enum": list(activations.NAMES)}, {"type": "string"}]}),
]
SpectrumSpec = Annotated[
    dict[str, Any],
    PlainValidator(_spectrum),
    WithJsonSchema({"type": ["array", "number", "object", "string"]}),
]
StartSpec = Annotated[
    dict[str, Any],
    PlainValidator(_start),
    WithJsonSchema({"anyOf": [{"enum": list(starts.NAMES)}, {"type": "object"}]}),
]


def named(option: NamedNumbers, parse: Callable[[Any], Any]) -> Any:
    """A block of values by their names."""

    def validate(block: object) -> dict[str, Any]:
        found = {}
        for name, value in option.names(block).items():
            try:
                found[name] = parse(value)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        return found

    return Annotated[dict[str, Any], PlainValidator(validate), WithJsonSchema({"type": "object"})]


def _kind(option: Option) -> Any:
    match option:
        case Number():
            return Annotated[float, PlainValidator(parsing.at_least(option.least)), types.ONE]
        case Integer():
            return types.Count
        case Boolean():
            return types.Flag
        case Eigenvalues():
            return types.SpectrumSpec
        case FormulaOrTable():
            table = PlainValidator(types.or_table(lambda value: option.canonical(value)))
            return Annotated[
                str | dict[str, Any],
                table,
                WithJsonSchema({"type": ["number", "object", "string"]}),
            ]
        case FormulaOf():
            formula = PlainValidator(lambda value: option.canonical(value))
            return Annotated[str, formula, types.ONE]
        case Choice():
            return Annotated[str, *types.one_of(option.name, option.known)]
        case Equations():
            return types.EquationsText
        case NamedNumbers():
            return named(option, types.or_table(parsing.number))
        case LineNames():
            names = PlainValidator(lambda value: option.canonical(value))
            return Annotated[tuple[str, ...], names, WithJsonSchema({"type": ["array", "string"]})]
        case PerTeacher():
            return types.Row
        case OtherActivation():
            return types.ActivationSpec
    raise TypeError(f"a config cannot hold the option {option.name}")


def _field(option: Option) -> Any:
    kind = _kind(option)
    if option.default is None:
        kind = kind | None
    return kind, Field(option.default, description=option.meaning)


def with_model_options(base: type[Settings]) -> type[Settings]:
    """The block, followed by the options."""
    fields = {name: _field(option) for name, option in OPTIONS.items()}
    return create_model(base.__name__, __base__=base, **fields)
