"""The kinds of value that a config holds, read as people write them."""

import math
import numbers
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, PlainValidator, WithJsonSchema, model_validator

from sgdlimit import activations, checks, starts

_PLAIN = r"[-+]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_NUMBER = re.compile(rf"({_PLAIN})(?:(/|\^|\*\*)\(?({_PLAIN})\)?)?", re.ASCII)
_POWER = re.compile(r"(?:([^d]+?)(\*|/))?d(?:(?:\^|\*\*)\(?([^()]+)\)?)?")
_LONGEST_RANGE = 10_000


def _tight(text: str) -> str:
    return re.sub(r"\s*([*/^()])\s*", r"\1", text.strip().replace("−", "-").replace("·", "*"))


def number(value: object) -> float:
    """A finite number, from itself or from text such as 1e-3, 10_000, 1/16 or 2^-12."""
    found = math.nan
    if isinstance(value, str) and re.search(r"\d,\d", value):
        raise ValueError(f"{value!r} has a comma: write decimals with a point, and lists in [ ]")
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
            f"must be a finite number, not {'empty' if value is None else repr(value)}"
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
    if abs(power) * math.log10(d) > 100:
        raise ValueError(f"{value} is out of range at d = {d}")
    return scale * math.pow(d, power)


def _geometric(spec: Mapping[str, Any], rounded: bool) -> list[float]:
    if set(spec) not in ({"from", "to", "factor"}, {"from", "to", "count"}):
        raise ValueError(f"a range takes from, to, and factor or count; not {', '.join(spec)}")
    low, high = sorted([positive(spec["from"]), positive(spec["to"])])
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
        listed = np.iterable(value) and not isinstance(value, str)
        if not (found := {parse(item) for item in (value if listed else [value])}):
            raise ValueError("must hold at least one value")
        return tuple(sorted(found, key=lambda item: (isinstance(item, str), item)))

    return PlainValidator(validate)


def _start(value: Any) -> dict[str, Any]:
    if isinstance(value, starts.Start | starts.Overlaps):
        return starts.describe(value)
    if not isinstance(value, Mapping):
        value = {"name": value}
    for key in value:
        checks.choice(
            "key", key, ("name", "P", "draw") if "name" in value else ("Q", "M", "P", "a")
        )
    if "name" not in value and not {"Q", "M"} <= set(value):
        raise ValueError("needs a name, or both Q and M")

    def parse(item: Any) -> Any:
        return (
            [parse(x) for x in item]
            if isinstance(item, list | tuple | np.ndarray)
            else number(item)
        )

    parsed = {key: item if key == "name" else parse(item) for key, item in value.items()}
    return starts.describe(starts.from_description(parsed))


def _activation(value: Any) -> Any:
    """A built-in's name, or the source of the user's file or functions."""
    if isinstance(value, str) and value.endswith(".py"):
        try:
            source = Path(value).read_text(encoding="utf-8-sig")
        except OSError as error:
            raise ValueError(f"{value}: {error.strerror}") from None
        activations.find(value := activations.Activation.from_source(source))
    return activations.describe(activations.checked("activation", value))


def _row(value: Any) -> tuple[float, ...]:
    return tuple(
        map(number, value if np.iterable(value) and not isinstance(value, str) else [value])
    )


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


class UnknownKeyError(ValueError):
    def __init__(self, key: str, known: Collection[str]) -> None:
        super().__init__(f"unknown key; {checks.suggestion(key, known)}")
        self.key = key


class Settings(BaseModel):
    """A block of a config."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        validate_default=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            raise ValueError("must be a block of 'key: value' lines")
        for key in data:
            if key not in cls.model_fields:
                raise UnknownKeyError(str(key), cls.model_fields)
        return data
