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
    Variable,
    copysign,
    local,
    loop,
    minimum,
    splat,
    sqrt,
    where,
)

# The positive half of 20 Gauss–Legendre nodes. Owen's integrand is even, and its poles at ±i leave
# an error of about (1 + √2)⁻⁴⁰.
_OWEN_NODES = np.column_stack(np.polynomial.legendre.leggauss(20))[10:].tolist()
_TINY = 1e-150

# Plackett's integral is of an even function of t, from 0 to 1. It is taken by the midpoint rule in
# s, where t = tanh(4 sinh(s/4)). The nodes then crowd towards t = 1, where nearly dependent
# variables make the integrand steep. The step and the 26 nodes keep within `FOUR_SIGNS_ERROR`.
FOUR_SIGNS_ERROR = 1e-11
_S_STEP = 0.36
_S = (np.arange(26) + 0.5) * _S_STEP
_COMPLEMENTS = np.cosh(4 * np.sinh(_S / 4)) ** -2.0  # 1 − t².
_PLACKETT_NODES = np.column_stack([_COMPLEMENTS, _S_STEP * _COMPLEMENTS * np.cosh(_S / 4)])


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


def plackett(
    correlation: Value, sine: Value, with_w: Value, with_z: Value, between: Value
) -> Value:
    """Return v's part of the mean of the signs of u, v, w and z, which all have the mean 0.

    If u's covariances with the others are multiplied by t, the mean is 0 at t = 0. Its derivative
    in t has a part from each of the others, and this is the integral of v's. The first two operands
    are for u and v. The others are the correlations of u with w and with z, and of w with z, all
    given that v is 0.
    """
    total = Variable("total", splat(0))
    nodes = local("nodes", _PLACKETT_NODES.size, is_wide=False)
    for place, number in enumerate(_PLACKETT_NODES.ravel().tolist()):
        nodes[place] = number
    for row in loop(len(_PLACKETT_NODES)):
        complement, weight = nodes[2 * row], nodes[2 * row + 1]
        # Up to a factor, these are the second moments of w and z, given the other two variables.
        shared = sine * sine * (1 - complement)
        covariance = (shared + complement) * between - shared * with_w * with_z
        w_variance = shared * abs(1 - with_w * with_w) + complement
        z_variance = shared * abs(1 - with_z * with_z) + complement
        arcsine = special.asin(covariance / sqrt(w_variance * z_variance))
        total.value += arcsine * weight / sqrt(shared + complement)
    return splat(total.value * correlation * (2 / math.pi) ** 2)


OPERATIONS: dict[str, Callable[..., Value]] = {
    "angle": angle,
    "two_signs": two_signs,
    "plackett": plackett,
}
