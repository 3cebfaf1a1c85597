"""The means of two and of four signs of normal variables, as kernels compute them.

Each takes a correlation ρ together with its *sine* √(1 − ρ²), which the caller knows to more digits
than ρ would give where the two variables are nearly parallel.
"""

import math
from collections.abc import Callable

import numpy as np

from sgdlimit.kernels import special
from sgdlimit.kernels.primitives import (
    Value,
    copysign,
    minimum,
    where,
)
from sgdlimit.theory.means.averages.four_signs import plackett

# The positive half of 20 Gauss–Legendre nodes. Owen's integrand is even, and its poles at ±i leave
# an error of about (1 + √2)⁻⁴⁰.
_OWEN_NODES = np.column_stack(np.polynomial.legendre.leggauss(20))[10:].tolist()
_TINY = 1e-150


def angle(correlation: Value, sine: Value) -> Value:
    """Return the arcsine of a correlation."""
    is_steep = abs(correlation) > sine
    smaller = special.asin(where(is_steep, sine, abs(correlation)))
    return copysign(where(is_steep, math.pi / 2 - smaller, smaller), correlation)


def _owens_t(h: Value, y: Value) -> Value:
    """Return Owen's T(h, y/h) = ∫₀^(y/h) exp(−h²(1 + x²)/2)/(1 + x²) dx/2π, for an h other than 0.

    If |y| > |h|, it is (1 − erf(|h|/√2) erf(|y|/√2))/4 − T(y, h/y), in size.
    """
    is_swapped = abs(y) > abs(h)
    larger, smaller = where(is_swapped, abs(y), abs(h)), where(is_swapped, abs(h), abs(y))
    end, exponent = smaller / larger, minimum(larger * larger, 600) * -0.5
    heights = ((1 + end * end * node**2, weight) for node, weight in _OWEN_NODES)
    first, *others = (special.exp(exponent * x) * weight / x for x, weight in heights)
    integral = sum(others, first) * end / (2 * math.pi)
    corner = (1 - special.normal_erf(larger) * special.normal_erf(smaller)) / 4
    return copysign(where(is_swapped, corner - integral, integral), y) * copysign(1, h)


def two_signs(h: Value, k: Value, correlation: Value, sine: Value) -> Value:
    """Return the mean of sign(h + X)·sign(k + Y) for standard normals X and Y (Owen, 1956)."""
    h, k = (where(abs(x) < _TINY, _TINY, x) for x in (h, k))  # The mean is continuous at 0.
    side, gap = copysign(1, correlation), sine / (1 + abs(correlation))

    def wedge(x: Value, y: Value) -> Value:
        return _owens_t(x, (y - side * x) / sine + side * x * gap)  # That is (y − ρx)/sine.

    return copysign(1, h) * copysign(1, k) - 4 * (wedge(h, k) + wedge(k, h))


OPERATIONS: dict[str, Callable[..., Value]] = {
    "angle": angle,
    "two_signs": two_signs,
    "plackett": plackett,
}
