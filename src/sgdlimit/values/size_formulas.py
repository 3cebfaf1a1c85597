"""A config's value that is a formula in the sizes d, p and k, such as `gamma: 0.5*p^2`.

Here d is the inputs' dimension, and p and k are the numbers of students and teachers. A study keeps
the formula as *canonical* text, which is the same however it was spaced or bracketed, and evaluates
it at each combination of sizes that it runs.

A power of d has a syntax of its own, in which all that follows ^ is the exponent: 8*d^-1/2 is 8/√d.
Its canonical text is `scale*d^exponent`, with both numbers written as floats.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Mapping

import numpy as np

from sgdlimit import checks
from sgdlimit.problem.formulas import arrays, printing, syntax
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.keys.parsing import normalize, number, positive

SIZES = ("d", "p", "k")
# The groups are the scale, the * or / before d, and the exponent. Any of them may be missing.
_TYPED_POWER_OF_D = re.compile(r"(?:([^d]+?)(\*|/))?d(?:(?:\^|\*\*)\(?([^()]+)\)?)?")
_CANONICAL_POWER_OF_D = re.compile(r"([0-9.e+-]+)\*d\^([0-9.e+-]+)")
_FRACTION_AFTER_POWER = re.compile(r"(\^|\*\*)[-+]?[0-9.]+/[0-9.]")


def _as_power_of_d(typed: str) -> str | None:
    """Return the canonical text of a number times a power of d, or None for any other formula.
    Spaces and letter case are ignored. A number is a decimal, a fraction or a power, like 2^-3."""
    if not (match := _TYPED_POWER_OF_D.fullmatch(normalize(typed))):
        return None
    scale, operator, exponent = match.groups()
    try:
        power = number(exponent or 1)
        number(scale or 1)  # A scale such as 2*p makes it another formula.
    except ValueError:
        return None
    return f"{positive(scale or 1)!r}*d^{-power if operator == '/' else power!r}"


@functools.lru_cache(maxsize=1024)
def _parse(typed: str) -> Formula:
    if _FRACTION_AFTER_POWER.search(normalize(typed)):
        raise ValueError(
            f"in {typed}, what follows ^ could be read two ways; write p^(1/2) or (p^2)/4"
        )
    return syntax.parse("the formula", typed, SIZES)


def _is_formula(value: object) -> bool:
    """Return whether the value is text that has d, p or k as a word of its own."""
    return isinstance(value, str) and bool(re.search(r"(?<![a-z])[dpk](?![a-z])", value.lower()))


def spelling(typed: str) -> str:
    """Return a formula's canonical text."""
    if power := _as_power_of_d(typed):
        return power
    text = printing.as_text(_parse(typed))
    # Printing drops needless brackets, so a power may show only now. A negative multiple of one is
    # refused as a power, and stays a formula.
    with contextlib.suppress(ValueError):
        return _as_power_of_d(text) or text
    return text


def or_formula(parse: Callable[[object], float]) -> Callable[[object], float | str]:
    """Return a parser that gives a formula's canonical text, and leaves all else to `parse`."""
    return lambda value: spelling(str(value)) if _is_formula(value) else parse(value)


def sizes_read(value: object) -> set[str]:
    """Return which of d, p and k a parsed value reads. A number reads none."""
    if not isinstance(value, str):
        return set()
    return {"d"} if _CANONICAL_POWER_OF_D.fullmatch(value) else set(_parse(value).symbols)


def label(formula: str) -> str:
    """Return a canonical formula as a figure or a table shows it."""
    if power := _CANONICAL_POWER_OF_D.fullmatch(formula):
        return f"{float(power[1]):g}·d^{float(power[2]):g}"
    return formula


def evaluate(formula: str, sizes: Mapping[str, int], least: float = 0) -> float:
    """Return a canonical formula's value at these sizes. It is refused unless it is from `least` to
    1e100 or, for a power of d, from 1e-100 to 1e100."""
    if power := _CANONICAL_POWER_OF_D.fullmatch(formula):
        scale, exponent = map(float, power.groups())
        d = sizes["d"]
        decades = exponent * math.log10(d)  # The power itself might overflow.
        if abs(decades) > 100 or abs(decades + math.log10(scale)) > 100:
            raise ValueError(f"{formula} is out of range at d = {d}")
        return scale * math.pow(d, exponent)
    symbol_values = {name: np.array(float(size)) for name, size in sizes.items()}
    value = float(arrays.evaluate(_parse(formula), symbol_values))
    if not least <= value <= checks.MAX_MAGNITUDE:
        where = ", ".join(f"{name} = {sizes[name]}" for name in sorted(sizes_read(formula)))
        raise ValueError(f"{formula} is {value:g} at {where}, which is out of range")
    return value
