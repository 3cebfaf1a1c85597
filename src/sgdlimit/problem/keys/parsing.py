"""Numbers and ranges, from text."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any

import numpy as np

from sgdlimit import checks

MAX_LIST_LENGTH = 100_000


class UnknownKeyError(ValueError):
    def __init__(self, key: object, known: Collection[str]) -> None:
        super().__init__(f"unknown key; {checks.suggestion(key, known)}")
        self.key = key if isinstance(key, str) else checks.short_repr(key)


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def entries_by_key(block: object, known: Collection[str]) -> dict[str, Any]:
    """A block's values under the known keys, whatever the letter case that they were given in."""
    if not isinstance(block, Mapping):
        raise ValueError("must be a block of 'key: value' lines")
    found = {}
    for given, value in block.items():
        key = checks.known_spelling(given, known)
        if key is None:
            raise UnknownKeyError(given, known)
        if key in found:
            raise ValueError(f"the key {key} is repeated")
        found[key] = value
    return found


def filled_entries(block: object, known: Collection[str]) -> dict[str, Any]:
    return {
        key: value for key, value in entries_by_key(block, known).items() if not is_empty(value)
    }


_PLAIN = r"[-+]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_NUMBER = re.compile(rf"({_PLAIN})(?:(/|\^|\*\*)\(?({_PLAIN})\)?)?", re.ASCII)
_LONGEST_RANGE = 10_000
_LONGEST_NUMBER = 400  # Characters.


def tight(text: str) -> str:
    if len(text) > _LONGEST_NUMBER:
        raise ValueError(f"a number may have {_LONGEST_NUMBER} characters, not {len(text):,}")
    plain = text.strip().lower().replace("−", "-").replace("·", "*")
    return re.sub(r"\s*([*/^()])\s*", r"\1", plain)


def _evaluated(first: str, operator: str | None, second: str) -> float:
    if operator is None:
        return float(first)
    if operator == "/":
        return float(first) / float(second)
    return math.copysign(math.pow(abs(float(first)), float(second)), float(first))


def number(value: object) -> float:
    """A finite number, from itself or from text such as 1e-3, 10_000, 1/16 or 2^-12."""
    found = math.nan
    if isinstance(value, str) and re.search(r"\d,\d", value):
        raise ValueError(
            f"{checks.short_repr(value)} has a comma: write decimals with a point, and lists in [ ]"
        )
    match = _NUMBER.fullmatch(tight(value)) if isinstance(value, str) else None
    try:
        if isinstance(value, Real) and not isinstance(value, bool):
            found = float(value)
        elif match:
            found = _evaluated(*match.groups())
    except (ArithmeticError, ValueError):
        found = math.nan
    if not math.isfinite(found):
        raise ValueError(
            f"must be a finite number, not {'empty' if value is None else checks.short_repr(value)}"
        )
    return found + 0.0


def _bounded(test: Callable[[float], bool], wording: str) -> Callable[[object], float]:
    def parse(value: object) -> float:
        if not test(found := number(value)):
            raise ValueError(f"must be {wording}, not {value}")
        return found

    return parse


def at_least(least: float) -> Callable[[object], float]:
    return _bounded(lambda x: x >= least, f"{least:g} or more")


positive = _bounded(lambda x: x > 0, "above 0")
not_negative = at_least(0)


def whole(least: int, most: float = 2**53) -> Callable[[object], int]:
    is_whole = _bounded(lambda x: x == int(x) and x >= least, f"a whole number, {least} or more")
    is_small_enough = _bounded(lambda x: x <= most, f"at most {most:,}")
    return lambda value: int(is_small_enough(is_whole(value)))


def geometric(spec: Mapping[str, Any], rounded: bool) -> list[float]:
    spec = filled_entries(spec, ("from", "to", "factor", "count"))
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
