"""The kinds of value that a config holds, read as people write them."""

import math
import numbers
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, ClassVar, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, PlainValidator, WithJsonSchema, model_validator

from sgdlimit import activations, checks, starts

_PLAIN = r"[-+]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_NUMBER = re.compile(rf"({_PLAIN})(?:(/|\^|\*\*)\(?({_PLAIN})\)?)?", re.ASCII)
_POWER = re.compile(r"(?:([^d]+?)(\*|/))?d(?:(?:\^|\*\*)\(?([^()]+)\)?)?")
_LONGEST_RANGE = 10_000
_LONGEST_LIST = 100_000
_LONGEST_NUMBER = 400  # Characters.


class UnknownKeyError(ValueError):
    def __init__(self, key: object, known: Collection[str]) -> None:
        super().__init__(f"unknown key; {checks.suggestion(key, known)}")
        self.key = key if isinstance(key, str) else checks.shown(key)


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def by_key(block: object, known: Collection[str]) -> dict[str, Any]:
    """A block's values under the known keys, whatever the letter case that they were given in."""
    if not isinstance(block, Mapping):
        raise ValueError("must be a block of 'key: value' lines")
    found = {}
    for given, value in block.items():
        key = checks.spelling(given, known)
        if key is None:
            raise UnknownKeyError(given, known)
        if key in found:
            raise ValueError(f"the key {key} is repeated")
        found[key] = value
    return found


def _filled(block: object, known: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in by_key(block, known).items() if not is_empty(value)}


def _tight(text: str) -> str:
    if len(text) > _LONGEST_NUMBER:
        raise ValueError(f"a number may have {_LONGEST_NUMBER} characters, not {len(text):,}")
    return re.sub(
        r"\s*([*/^()])\s*", r"\1", text.strip().lower().replace("−", "-").replace("·", "*")
    )


def number(value: object) -> float:
    """A finite number, from itself or from text such as 1e-3, 10_000, 1/16 or 2^-12."""
    found = math.nan
    if isinstance(value, str) and re.search(r"\d,\d", value):
        raise ValueError(
            f"{checks.shown(value)} has a comma: write decimals with a point, and lists in [ ]"
        )
    try:
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            found = float(value)
        elif isinstance(value, str) and (match := _NUMBER.fullmatch(_tight(value))):
            found = float(match[1])
            if match[2] == "/":
                found /= float(match[3])
            elif match[2]:
                found = math.copysign(math.pow(abs(found), float(match[3])), found)
    except (ArithmeticError, ValueError):
        found = math.nan
    if not math.isfinite(found):
        raise ValueError(
            f"must be a finite number, not {'empty' if value is None else checks.shown(value)}"
        )
    return found + 0.0


def _bounded(test: Callable[[float], bool], wording: str) -> Callable[[object], float]:
    def parse(value: object) -> float:
        if not test(found := number(value)):
            raise ValueError(f"must be {wording}, not {value}")
        return found

    return parse


positive = _bounded(lambda x: x > 0, "above 0")
_not_negative = _bounded(lambda x: x >= 0, "0 or more")


def whole(least: int, most: float = 2**53) -> Callable[[object], int]:
    parse = _bounded(lambda x: x == int(x) and x >= least, f"a whole number, {least} or more")
    return lambda value: int(_bounded(lambda x: x <= most, f"at most {most:,}")(parse(value)))


def _or_power(parse: Callable[[object], float]) -> Callable[[object], float | str]:
    """Also accept a power of d, such as 8*d^-1/2, and give it one spelling."""

    def either(value: object) -> float | str:
        if not (isinstance(value, str) and (match := _POWER.fullmatch(_tight(value)))):
            return parse(value)
        power = number(match[3] or 1) * (-1 if match[2] == "/" else 1)
        return f"{positive(match[1] or 1)!r}*d^{power!r}"

    return either


def at(value: float | str, d: int) -> float:
    """A number, or a power of d, in dimension `d`."""
    if not isinstance(value, str):
        return value
    scale, power = map(float, value.split("*d^"))
    digits = power * math.log10(d)
    if abs(digits) > 100 or abs(digits + math.log10(scale)) > 100:
        raise ValueError(f"{value} is out of range at d = {d}")
    return scale * math.pow(d, power)


def _geometric(spec: Mapping[str, Any], rounded: bool) -> list[float]:
    spec = _filled(spec, ("from", "to", "factor", "count"))
    if set(spec) not in ({"from", "to", "factor"}, {"from", "to", "count"}):
        raise ValueError(f"a range takes from, to, and factor or count; not {', '.join(spec)}")
    low, high = sorted([positive(spec["from"]), positive(spec["to"])])
    if low < 1e-100 or high > 1e100:
        raise ValueError("a range must lie between 1e-100 and 1e100")
    if "count" in spec:
        count = whole(2, _LONGEST_RANGE)(spec["count"])
        values = [float(f"{x:.12g}") for x in np.geomspace(low, high, count)]
    else:
        factor = _bounded(lambda x: x > 1, "a factor above 1")(spec["factor"])
        count = int(math.log(high / low, factor) + 1e-9) + 1
        if count > _LONGEST_RANGE:
            raise ValueError(f"the range has {count:,} values; the limit is {_LONGEST_RANGE:,}")
        values = [low * factor**i for i in range(count)]
        # 1e-4 × 10² is 0.01 to the person who wrote it, while 2^-20 must stay as it is.
        values = [x if math.frexp(x)[0] == 0.5 else float(f"{x:.15g}") for x in values]
    return [round(x) for x in values] if rounded else values


def _several(parse: Callable[[object], Any], rounded: bool = False) -> PlainValidator:
    """A value, a list or a range, as a sorted tuple with no repeats."""

    def validate(value: Any) -> tuple[Any, ...]:
        if isinstance(value, Mapping):
            value = _geometric(value, rounded)
        if not (found := {parse(item) for item in checks.listed("it", value, _LONGEST_LIST)}):
            raise ValueError("must hold at least one value")
        return tuple(sorted(found, key=lambda item: (isinstance(item, str), item)))

    return PlainValidator(validate)


def _numbers(value: Any, axes: int) -> Any:
    """Nested lists of numbers, from the same with text in place of some."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "iuf":
        return value
    if axes and isinstance(value, list | tuple | np.ndarray):
        return [_numbers(item, axes - 1) for item in checks.listed("it", value, _LONGEST_LIST)]
    return number(value)


def _start(value: Any) -> dict[str, Any]:
    if isinstance(value, starts.Start | starts.Overlaps):
        return starts.describe(value)
    if not isinstance(value, Mapping):
        value = {"name": value}
    named = any(checks.spelling(key, ["name"]) for key in value)
    given = _filled(value, ("name", "P", "draw") if named else ("Q", "M", "P", "a"))
    if "name" not in given and not {"Q", "M"} <= set(given):
        raise ValueError("needs a name, or both Q and M")
    parsed = {key: item if key == "name" else _numbers(item, 2) for key, item in given.items()}
    return starts.describe(starts.from_description(parsed))


def _activation(value: Any) -> Any:
    """A built-in's name, or the source of the user's file or functions. None of it is run."""
    if isinstance(value, os.PathLike) or (isinstance(value, str) and value.lower().endswith(".py")):
        try:
            source = checks.path("the file", value).read_text(encoding="utf-8-sig")
        except OSError as error:
            raise ValueError(f"{value}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ValueError(f"{value}: the file is not UTF-8 text; save it as UTF-8") from None
        value = activations.Activation.from_source(source)
    return activations.describe(activations.checked("activation", value))


def _row(value: Any) -> tuple[float, ...]:
    return tuple(map(number, checks.listed("it", value, _LONGEST_LIST)))


def _path(value: Any) -> str:
    checks.path("the path", value)
    return os.fspath(value)  # type: ignore[no-any-return]


def one_of(name: str, known: Collection[str]) -> tuple[PlainValidator, WithJsonSchema]:
    check = PlainValidator(lambda value: checks.choice(name, value, known))
    return check, WithJsonSchema({"enum": list(known)})


_ONE: dict[str, Any] = {"type": ["number", "string"]}
_RANGE = {
    "type": "object",
    "properties": dict.fromkeys(["from", "to", "factor", "count"], _ONE),
    "required": ["from", "to"],
    "additionalProperties": False,
}
ONE = WithJsonSchema(_ONE)
_MANY = WithJsonSchema({"anyOf": [_ONE, {"type": "array", "items": _ONE, "minItems": 1}, _RANGE]})

Positive = Annotated[float, PlainValidator(positive), ONE]
NotNegative = Annotated[float, PlainValidator(_not_negative), ONE]
Count = Annotated[int, PlainValidator(whole(1)), ONE]
Whole = Annotated[int, PlainValidator(whole(0)), ONE]
Records = Annotated[int, PlainValidator(whole(2, 1_000_001)), ONE]
Numbers = Annotated[tuple[float, ...], _several(number), _MANY]
Positives = Annotated[tuple[float, ...], _several(positive), _MANY]
NotNegatives = Annotated[tuple[float, ...], _several(_not_negative), _MANY]
Counts = Annotated[tuple[int, ...], _several(whole(1), rounded=True), _MANY]
Rates = Annotated[tuple[Any, ...], _several(_or_power(positive)), _MANY]
Widths = Annotated[tuple[Any, ...], _several(_or_power(whole(1)), rounded=True), _MANY]
Row = Annotated[tuple[float, ...], PlainValidator(_row), _MANY]
PathText = Annotated[str, PlainValidator(_path), WithJsonSchema({"type": "string"})]
ActivationSpec = Annotated[
    str | dict[str, str],
    PlainValidator(_activation),
    WithJsonSchema(
        {"anyOf": [{"enum": list(activations.NAMES)}, {"type": "string", "pattern": r"\.py$"}]}
    ),
]
StartSpec = Annotated[
    dict[str, Any],
    PlainValidator(_start),
    WithJsonSchema({"anyOf": [{"enum": list(starts.NAMES)}, {"type": "object"}]}),
]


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

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        """Keys in any letter case. An empty value is the default, or None where that is a value."""
        given: dict[str, Any] = {}
        for key, value in by_key(data, cls.model_fields).items():
            annotation = cls.model_fields[key].annotation
            if type(None) in get_args(annotation) and is_empty(value):
                given[key] = None
            elif not is_empty(value) or (value is not None and key in cls.free_text):
                given[key] = value
        return cls.completed(given)

    @classmethod
    def completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The given keys, with any defaults that depend on which keys were given."""
        return given
