"""Numbers, ranges and sections of a config, read as people type them.

A config's YAML is read with every value left as text. The functions here turn that text into
numbers, and also accept numbers that come from Python. A *section* is a group of `key: value`
lines. A refusal is a `ValueError` that reads on from the key's name, as in "must be above 0", since
`config/schema.py` puts the file, the line and the key before it. Nothing here imports pydantic.
"""

import contextlib
import math
import re
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any

import numpy as np

from sgdlimit import checks

MAX_LIST_LENGTH = 100_000
_MAX_RANGE_LENGTH = 10_000
_MAX_NUMBER_CHARACTERS = 400
_DECIMAL = r"[-+]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# A decimal, which may be divided by another, or raised to the power of another.
_NUMBER = re.compile(rf"({_DECIMAL})(?:(/|\^|\*\*)\(?({_DECIMAL})\)?)?", re.ASCII)


class UnknownKeyError(ValueError):
    """A key that a section does not have. It is kept as `key`, so that its line can be named."""

    def __init__(self, key: object, known: Collection[str]) -> None:
        super().__init__(f"unknown key; {checks.suggestion(key, known)}")
        self.key = key if isinstance(key, str) else checks.short_repr(key)


def is_empty(value: object) -> bool:
    """Return whether a key was left with no value, or with only blank text."""
    return value is None or (isinstance(value, str) and not value.strip())


def entries_by_key(section: object, known: Collection[str]) -> dict[str, Any]:
    """Return a section's values under the `known` spellings of their keys, which may have been
    typed in any letter case. An unknown or a repeated key is refused."""
    if not isinstance(section, Mapping):
        raise ValueError("must be a block of 'key: value' lines")
    entries = {}
    for typed_key, value in section.items():
        key = checks.known_spelling(typed_key, known)
        if key is None:
            raise UnknownKeyError(typed_key, known)
        if key in entries:
            raise ValueError(f"the key {key} is repeated")
        entries[key] = value
    return entries


def filled_entries(section: object, known: Collection[str]) -> dict[str, Any]:
    """Return the result of `entries_by_key`, without the keys that were left empty."""
    entries = entries_by_key(section, known)
    return {key: value for key, value in entries.items() if not is_empty(value)}


def normalize(text: str) -> str:
    """Return a number or a short formula in lower case, with - and * for − and ·, and with no
    spaces around its brackets or around *, / and ^."""
    if len(text) > _MAX_NUMBER_CHARACTERS:
        raise ValueError(
            f"a number may have {_MAX_NUMBER_CHARACTERS} characters, not {len(text):,}"
        )
    text = text.strip().lower().replace("−", "-").replace("·", "*")
    return re.sub(r"\s*([*/^()])\s*", r"\1", text)


def _evaluate(left: str, operator: str | None, right: str) -> float:
    """Return the value of a match of `_NUMBER`. As in mathematics, -2^2 is −4."""
    if operator is None:
        return float(left)
    if operator == "/":
        return float(left) / float(right)
    return math.copysign(math.pow(abs(float(left)), float(right)), float(left))


def number(value: object) -> float:
    """Return a finite float, from a number or from text such as 1e-3, 10_000, 1/16 or 2^-12."""
    if isinstance(value, str) and re.search(r"\d,\d", value):
        raise ValueError(
            f"{checks.short_repr(value)} has a comma: write decimals with a point, and lists in [ ]"
        )
    match = _NUMBER.fullmatch(normalize(value)) if isinstance(value, str) else None
    parsed = math.nan
    with contextlib.suppress(ArithmeticError, ValueError):
        if isinstance(value, Real) and not isinstance(value, bool):
            parsed = float(value)
        elif match:
            parsed = _evaluate(*match.groups())
    if not math.isfinite(parsed):
        raise ValueError(
            f"must be a finite number, not {'empty' if value is None else checks.short_repr(value)}"
        )
    return parsed + 0.0  # -0.0 would hash differently.


def _number_parser(is_valid: Callable[[float], bool], wording: str) -> Callable[[object], float]:
    """Return a parser that refuses a number which is not valid with "must be `wording`"."""

    def parse(value: object) -> float:
        if not is_valid(parsed := number(value)):
            raise ValueError(f"must be {wording}, not {value}")
        return parsed

    return parse


positive = _number_parser(lambda x: x > 0, "above 0")
not_negative = _number_parser(lambda x: x >= 0, "0 or more")


def integer_parser(minimum: int, maximum: float = checks.MAX_INTEGER) -> Callable[[object], int]:
    """Return a parser of whole numbers within these bounds. It takes 1e4 and 10.0 too."""
    parse_whole = _number_parser(
        lambda x: x == int(x) and x >= minimum, f"a whole number, {minimum} or more"
    )
    check_maximum = _number_parser(lambda x: x <= maximum, f"at most {maximum:,}")
    return lambda value: int(check_maximum(parse_whole(value)))


def items(value: object) -> list[Any]:
    """Return the items of a list, unparsed. A lone value counts as a list of one."""
    return checks.as_list("it", value, maximum=MAX_LIST_LENGTH)


def row(value: object) -> tuple[float, ...]:
    """Return the numbers of a list, in their order and with any repeats."""
    return tuple(map(number, items(value)))


def nested_numbers(value: Any, max_depth: int) -> Any:
    """Return a number, or lists nested up to `max_depth` deep, with all text read as numbers."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "iuf":
        return value
    if max_depth and isinstance(value, list | tuple | np.ndarray):
        return [nested_numbers(item, max_depth=max_depth - 1) for item in items(value)]
    return number(value)


def geometric_range(section: Mapping[str, Any], to_integers: bool) -> list[float]:
    """Return the rising values of a range, which are evenly spaced in their logarithm.

    The section is `{from: …, to: …, count: …}`, which holds both ends, or has a `factor` between
    neighbours in place of the count, and then stops at or before the upper end.
    """
    entries = filled_entries(section, ("from", "to", "factor", "count"))
    if set(entries) not in ({"from", "to", "factor"}, {"from", "to", "count"}):
        raise ValueError(f"a range takes from, to, and factor or count; not {', '.join(entries)}")
    low, high = sorted([positive(entries["from"]), positive(entries["to"])])
    if low < checks.MIN_POSITIVE or high > checks.MAX_MAGNITUDE:
        raise ValueError("a range must lie between 1e-100 and 1e100")
    if "count" in entries:
        count = integer_parser(minimum=2, maximum=_MAX_RANGE_LENGTH)(entries["count"])
        # Round to 12 digits, so that a value which is meant to be round, such as 0.01, is so.
        values = [float(f"{x:.12g}") for x in np.geomspace(low, high, count)]
    else:
        factor = _number_parser(lambda x: x > 1, "a factor above 1")(entries["factor"])
        count = int(math.log(high / low, factor) + 1e-9) + 1  # Rounding must not lose the last.
        if count > _MAX_RANGE_LENGTH:
            raise ValueError(f"the range has {count:,} values; the limit is {_MAX_RANGE_LENGTH:,}")
        values = [low * factor**i for i in range(count)]
        # Round to 15 digits, since 1e-4 × 10² is meant to be 0.01, but keep powers of 2 exact.
        values = [x if math.frexp(x)[0] == 0.5 else float(f"{x:.15g}") for x in values]
    return [round(x) for x in values] if to_integers else values
