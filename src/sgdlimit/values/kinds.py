"""The kinds of value that a key can have, as types for pydantic."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import PlainValidator, WithJsonSchema

from sgdlimit import checks
from sgdlimit.problem import activations
from sgdlimit.problem.formulas import lines
from sgdlimit.problem.keys import spectrum, tables
from sgdlimit.problem.starts import starts
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.values import numbers
from sgdlimit.values.blocks import filled
from sgdlimit.values.formulas import or_formula
from sgdlimit.values.numbers import not_negative, number, positive, whole

LONGEST_LIST = 100_000
MOST_RECORDS = 1_000_001


def _several(parse: Callable[[object], Any], rounded: bool = False) -> PlainValidator:
    """A value, a list or a range, as a sorted tuple with no repeats."""

    def validate(value: Any) -> tuple[Any, ...]:
        if isinstance(value, Mapping):
            value = numbers.geometric(value, rounded)
        if not (found := {parse(item) for item in checks.listed("it", value, LONGEST_LIST)}):
            raise ValueError("must hold at least one value")
        return tuple(sorted(found, key=lambda item: (isinstance(item, str), item)))

    return PlainValidator(validate)


def _numbers(value: Any, axes: int) -> Any:
    """Nested lists of numbers, from the same with text in place of some."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "iuf":
        return value
    if axes and isinstance(value, list | tuple | np.ndarray):
        return [_numbers(item, axes - 1) for item in checks.listed("it", value, LONGEST_LIST)]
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
    named = any(checks.spelling(key, ["name"]) for key in value)
    own_keys = ("name", "draw", "scale") if named else ("Q", "M")
    given = filled(value, (*own_keys, "P", "a", "variables"))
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
        value = {key: _list_or_file(item) for key, item in filled(value, known).items()}
    elif not isinstance(value, spectrum.Spectrum):
        value = _list_or_file(value)
    return spectrum.describe(spectrum.checked(value))


def or_table(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The value may also be a `Schedule`, or a block of its keywords."""

    def validate(value: Any) -> Any:
        if not tables.is_a_table(value):
            return parse(value)
        if isinstance(value, Mapping):
            value = {key: _numbers(x, 1) for key, x in filled(value, tables.KEYS).items()}
        return tables.describe(tables.checked(value))

    return validate


def _equations(value: Any) -> str:
    """The text as it was typed, so that an error can name its line. A file is read now, so that its
    lines are part of the study."""
    typed = lines.load_text(value)
    lines.canonical_text(typed)
    return typed


def _row(value: Any) -> tuple[float, ...]:
    return tuple(map(number, checks.listed("it", value, LONGEST_LIST)))


def _pair(value: Any) -> tuple[float, float]:
    row = _row(value)
    if len(row) != 2:
        raise ValueError(f"must be two numbers, not {checks.shown(value)}")
    return row[0], row[1]


def _pairs(value: Any) -> tuple[tuple[float, float], ...]:
    listed = [value] if checks.axes(value) < 2 else checks.listed("it", value, LONGEST_LIST)
    return tuple(dict.fromkeys(map(_pair, listed)))


def _path(value: Any) -> str:
    checks.path("the path", value)
    return os.fspath(value)  # type: ignore[no-any-return]


def _seeds(value: Any) -> int | str:
    return checks.spelling(value, ["auto"]) or whole(1)(value)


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
Records = Annotated[int, PlainValidator(whole(2, MOST_RECORDS)), ONE]
Numbers = Annotated[tuple[float, ...], _several(number), _MANY]
Positives = Annotated[tuple[float, ...], _several(positive), _MANY]
NotNegatives = Annotated[tuple[float, ...], _several(not_negative), _MANY]
Counts = Annotated[tuple[int, ...], _several(whole(1), rounded=True), _MANY]
Rates = Annotated[tuple[Any, ...], _several(or_formula(positive)), _MANY]
RatesOrZero = Annotated[tuple[Any, ...], _several(or_formula(not_negative)), _MANY]
Widths = Annotated[tuple[Any, ...], _several(or_formula(whole(1)), rounded=True), _MANY]
Signed = Annotated[float, PlainValidator(number), ONE]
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
