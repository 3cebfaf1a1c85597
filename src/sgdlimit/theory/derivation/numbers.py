"""Exact numbers from floats. A graph's constants and an expansion's coefficients are floats, and a
printed equation should have 1/3 and √2/π in their place."""

import functools
import itertools
import math
from fractions import Fraction

import sympy

from sgdlimit.theory.derivation.simple_fractions import height, simple_fraction

_HALF_POWERS_OF_PI = (0, -1, 1, -2, 2, -3, 3, -4, 4)
_LONG_DENOMINATOR = 10**6  # A decimal with such a denominator, like 1e-8, reads best as it is.
_NAMED = {math.e: sympy.E, math.log(2): sympy.log(2)}


@functools.lru_cache(maxsize=4096)
def exact(x: float) -> sympy.Expr:
    """Return x as a fraction or the root of one, times a power of √π, or else as a `Float`."""
    if x < 0:
        return -exact(-x)
    if x < 2**53 and x == int(x):
        return sympy.Integer(int(x))
    if x in _NAMED:
        return _NAMED[x]
    if not 1e-100 < x < 1e100 or (
        float(f"{x:.12g}") == x and Fraction(f"{x:.12g}").denominator % _LONG_DENOMINATOR == 0
    ):
        return sympy.Float(x)
    # Erf units bring factors of √2 and √π. Any other root is a constant of the user's.
    candidates = []
    for twos, power in itertools.product((1, 2), _HALF_POWERS_OF_PI):
        if fraction := simple_fraction(x / math.sqrt(twos * math.pi**power)):
            unit = sympy.sqrt(twos) * sympy.pi ** sympy.Rational(power, 2)
            candidates.append((height(fraction), sympy.Rational(fraction) * unit))
    if square := simple_fraction(x * x):
        candidates.append((height(square), sympy.sqrt(sympy.Rational(square))))
    return min(candidates, key=lambda pair: pair[0])[1] if candidates else sympy.Float(x)
