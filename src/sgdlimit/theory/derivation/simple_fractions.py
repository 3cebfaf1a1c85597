"""Recognising a float as a simple fraction. This needs no SymPy, so that the report can expand a
model, and decline a large one, without importing that."""

import math
from fractions import Fraction

_TOLERANCE = 2e-14  # The relative error that rounding may have left in a coefficient.
# The largest product of a fraction's numerator and denominator, beyond its powers of 2. About one
# arbitrary float in a thousand is within the tolerance of such a number, and is then moved by that.
_MAX_HEIGHT = 10**8


def height(fraction: Fraction) -> int:
    """Return the product of the numerator and the denominator, beyond its powers of 2."""
    product = abs(fraction.numerator) * fraction.denominator
    return product // math.gcd(product, 2**16)


def simple_fraction(x: float) -> Fraction | None:
    """Return the simple fraction that x is up to rounding, if there is one."""
    if not math.isfinite(x):
        return None
    for digits in range(1, 13):
        fraction = Fraction(x).limit_denominator(10**digits)
        if abs(fraction - x) <= _TOLERANCE * abs(x):
            return fraction if height(fraction) <= _MAX_HEIGHT else None
    return None
