"""The types with which studies and the config declare their keys for pydantic.

A *section* of a config is a group of `key: value` lines, and is declared as a subclass of
`Settings`. Each key is a field with one of the types below, such as `horizon: Positive = 2`. A type
holds a JSON schema for editors, and a parser, which turns what was typed into data that JSON can
hold. A model's optional arguments (*options*) bring their own from `problem/keys/options.py`.
"""

import os
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, get_args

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
from sgdlimit.problem import starts
from sgdlimit.problem.keys import OPTIONS, parsing
from sgdlimit.problem.keys.options import NUMBER_SCHEMA, NUMBERS_SCHEMA, Option
from sgdlimit.problem.keys.parsing import integer_parser, is_empty, not_negative, number, positive
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.values.size_formulas import or_formula

MAX_RECORDS = 1_000_001  # The times at which a run is stored: a million, and its start.
# For these keys, blank text in quotes is a value, and does not ask for the default.
_FREE_TEXT_KEYS = ("description", "cache")


class Settings(BaseModel):
    """A section of a config. Its keys may be typed in any letter case, or be left empty."""

    # The keys' docstrings are read by `config.reference`, since pydantic would do so in every job.
    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, defer_build=True)

    @classmethod
    def fields_by_key(cls) -> dict[str, FieldInfo]:
        """Return pydantic's fields under the keys that a config uses, which may be aliases."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, section: Any) -> Any:
        """Return the entries under their keys' own spellings. An empty value becomes None where the
        key may be None, and is otherwise dropped, so that the key takes its default."""
        entries: dict[str, Any] = {}
        fields = cls.fields_by_key()
        for key, value in parsing.entries_by_key(section, fields).items():
            if type(None) in get_args(fields[key].annotation) and is_empty(value):
                entries[key] = None
            elif not is_empty(value) or (value is not None and key in _FREE_TEXT_KEYS):
                entries[key] = value
        return cls.with_dependent_defaults(entries)

    @classmethod
    def with_dependent_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Return the `given` entries, with any defaults that depend on which keys were given."""
        return given


def parsed_by(
    parse: Callable[[Any], Any], json_schema: dict[str, Any] = NUMBER_SCHEMA
) -> tuple[PlainValidator, WithJsonSchema]:
    """Return the annotations of a type that has this parser and this JSON schema."""
    return PlainValidator(parse), WithJsonSchema(json_schema)


def one_of(name: str, known: Collection[str]) -> tuple[PlainValidator, WithJsonSchema]:
    """Return the annotations of a key that takes one of the `known` words, in any letter case."""
    return parsed_by(lambda value: checks.choice(name, value, known), {"enum": list(known)})


def _sorted_set_of(
    parse: Callable[[object], Any], to_integers: bool = False
) -> tuple[PlainValidator, WithJsonSchema]:
    """Return the annotations of a key that takes a value, a list or a range. It holds a sorted
    tuple with no repeats, in which formulas follow the numbers."""

    def parse_all(value: Any) -> tuple[Any, ...]:
        if isinstance(value, Mapping):
            value = parsing.geometric_range(value, to_integers)
        if not (values := set(map(parse, parsing.items(value)))):
            raise ValueError("must hold at least one value")
        return tuple(sorted(values, key=lambda item: (isinstance(item, str), item)))

    return parsed_by(parse_all, NUMBERS_SCHEMA)


def _option_annotations(option: Option) -> tuple[PlainValidator, WithJsonSchema]:
    return parsed_by(option.parse, option.json_schema())


def _parse_start(value: Any) -> dict[str, Any]:
    """Return the description of a *start*, which is the state at time 0, from its name, from a
    section or from a Python object. A section has a name, or else the overlaps Q and M."""
    if isinstance(value, starts.Start | Overlaps):
        return starts.describe(value)
    if not isinstance(value, Mapping):
        value = {"name": value}
    if isinstance(value.get("student"), str):  # The stored description of a `Weights`.
        try:
            return starts.describe(starts.from_description(dict(value)))
        except (KeyError, TypeError, ValueError):
            raise ValueError("weights are given from Python, as sl.Weights") from None
    is_named = any(checks.known_spelling(key, ["name"]) for key in value)
    keys = ("name", "draw", "scale") if is_named else ("Q", "M")
    entries = parsing.filled_entries(value, (*keys, "P", "a", "variables"))
    if "name" not in entries and not {"Q", "M"} <= set(entries):
        raise ValueError("needs a name, or both Q and M")
    variables = entries.pop("variables", {})
    keywords = {  # The deepest entry is a matrix for each band of a spectrum.
        key: entry if key == "name" else parsing.nested_numbers(entry, max_depth=3)
        for key, entry in entries.items()
    }
    variables = checks.instance("variables", variables, dict, "a block of 'name: values' lines")
    keywords["variables"] = {
        name: parsing.nested_numbers(x, max_depth=2) for name, x in variables.items()
    }
    return starts.describe(starts.from_description(keywords))


def _parse_pair(value: Any) -> tuple[float, ...]:
    if len(pair := parsing.row(value)) != 2:
        raise ValueError(f"must be two numbers, not {checks.short_repr(value)}")
    return pair


def _parse_pairs(value: Any) -> tuple[tuple[float, ...], ...]:
    """Return one pair, or a list of them, as a tuple of pairs in their order, with no repeats."""
    pairs = [value] if checks.axis_count(value) < 2 else parsing.items(value)
    return tuple(dict.fromkeys(map(_parse_pair, pairs)))


def _parse_path(value: Any) -> str:
    """Return a path as it was typed, with any ~ left in it."""
    checks.path("the path", value)
    return os.fspath(value)  # type: ignore[no-any-return]


def _parse_seeds(value: Any) -> int | str:
    return checks.known_spelling(value, ["auto"]) or integer_parser(minimum=1)(value)


# One value.
RealNumber = Annotated[float, *parsed_by(number)]
Positive = Annotated[float, *parsed_by(positive)]
NotNegative = Annotated[float, *parsed_by(not_negative)]
Count = Annotated[int, *parsed_by(integer_parser(minimum=1))]
Whole = Annotated[int, *parsed_by(integer_parser(minimum=0))]
Records = Annotated[int, *parsed_by(integer_parser(minimum=2, maximum=MAX_RECORDS))]
Seeds = Annotated[int | str, *parsed_by(_parse_seeds)]  # A count, or "auto".
Flag = Annotated[bool, *parsed_by(lambda value: checks.flag("it", value), {"type": "boolean"})]
PathText = Annotated[str, *parsed_by(_parse_path, {"type": "string"})]
Pair = Annotated[tuple[float, float], *parsed_by(_parse_pair, {"type": "array"})]
Pairs = Annotated[tuple[tuple[float, float], ...], *parsed_by(_parse_pairs, {"type": "array"})]
ActivationSpec = Annotated[
    str | dict[str, str], *_option_annotations(OPTIONS["teacher_activation"])
]
StartSpec = Annotated[
    dict[str, Any],
    *parsed_by(_parse_start, {"anyOf": [{"enum": list(starts.NAMES)}, {"type": "object"}]}),
]

# One value, a list or a range.
Numbers = Annotated[tuple[float, ...], *_sorted_set_of(number)]
Positives = Annotated[tuple[float, ...], *_sorted_set_of(positive)]
NotNegatives = Annotated[tuple[float, ...], *_sorted_set_of(not_negative)]
Counts = Annotated[tuple[int, ...], *_sorted_set_of(integer_parser(minimum=1), to_integers=True)]

# As above, where each value may also be a formula in d, p and k.
Rates = Annotated[tuple[Any, ...], *_sorted_set_of(or_formula(positive))]
RatesOrZero = Annotated[tuple[Any, ...], *_sorted_set_of(or_formula(not_negative))]
Widths = Annotated[
    tuple[Any, ...], *_sorted_set_of(or_formula(integer_parser(minimum=1)), to_integers=True)
]


def with_model_options(base: type[Settings]) -> type[Settings]:
    """Return a subclass of the section that also has a key for each of a model's options."""
    fields: dict[str, Any] = {}
    for name, option in OPTIONS.items():
        annotation: Any = Annotated[Any, *_option_annotations(option)]
        if option.default is None:
            annotation = annotation | None
        fields[name] = annotation, Field(option.default, description=option.meaning)
    return create_model(base.__name__, __base__=base, **fields)
