"""A value that is a formula in d, p and k, such as 0.5*p^2. A power of d is the commonest kind."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Mapping

import numpy as np

from sgdlimit.problem.formulas import arrays, printing, syntax
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.keys.parsing import number, positive, tight

SIZES = ("d", "p", "k")
_POWER_OF_D = re.compile(r"(?:([^d]+?)(\*|/))?d(?:(?:\^|\*\*)\(?([^()]+)\)?)?")
_SPELT_POWER = re.compile(r"([0-9.e+-]+)\*d\^([0-9.e+-]+)")
_FRACTION_AFTER_POWER = re.compile(r"(\^|\*\*)[-+]?[0-9.]+/[0-9.]")


def _as_power_of_d(typed: str) -> str | None:
    """In its one spelling. All that follows ^ is the exponent, as in 8*d^-1/2."""
    if not (match := _POWER_OF_D.fullmatch(tight(typed))):
        return None
    scale, operator, exponent = match.groups()
    try:
        power = number(exponent or 1)
        number(scale or 1)
    except ValueError:
        return None
    return f"{positive(scale or 1)!r}*d^{-power if operator == '/' else power!r}"


@functools.lru_cache(maxsize=1024)
def _parsed(typed: str) -> Formula:
    if _FRACTION_AFTER_POWER.search(tight(typed)):
        raise ValueError(
            f"in {typed}, what follows ^ could be read two ways; write p^(1/2) or (p^2)/4"
        )
    return syntax.parse("the formula", typed, SIZES)


def is_formula(value: object) -> bool:
    return isinstance(value, str) and bool(re.search(r"(?<![a-z])[dpk](?![a-z])", value.lower()))


def spelling(typed: str) -> str:
    if power := _as_power_of_d(typed):
        return power
    written = printing.as_text(_parsed(typed))
    with contextlib.suppress(ValueError):
        return _as_power_of_d(written) or written
    return written


def or_formula(parse: Callable[[object], float]) -> Callable[[object], float | str]:
    return lambda value: spelling(str(value)) if is_formula(value) else parse(value)


def sizes_read(value: object) -> set[str]:
    """The sizes in a formula. A number has none."""
    if not isinstance(value, str):
        return set()
    return {"d"} if _SPELT_POWER.fullmatch(value) else set(_parsed(value).symbols)


def label(value: str) -> str:
    if power := _SPELT_POWER.fullmatch(value):
        return f"{float(power[1]):g}·d^{float(power[2]):g}"
    return value


def evaluate(value: str, sizes: Mapping[str, int], least: float = 0) -> float:
    if spelt := _SPELT_POWER.fullmatch(value):
        scale, power, d = float(spelt[1]), float(spelt[2]), sizes["d"]
        digits = power * math.log10(d)
        if abs(digits) > 100 or abs(digits + math.log10(scale)) > 100:
            raise ValueError(f"{value} is out of range at d = {d}")
        return scale * math.pow(d, power)
    known = {name: np.array(float(size)) for name, size in sizes.items()}
    found = float(arrays.evaluate(_parsed(value), known))
    if not least <= found <= 1e100:
        where = ", ".join(f"{name} = {sizes[name]}" for name in sorted(sizes_read(value)))
        raise ValueError(f"{value} is {found:g} at {where}, which is out of range")
    return found
