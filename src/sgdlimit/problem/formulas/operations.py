"""Each of a formula's operations on lanes, with its derivative.

A `Dual` is a value and its slope. Each operation gives both, by the chain rule, so a formula's
derivative is exact. At a jump the slope is 0, as it is for automatic differentiation.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from sgdlimit.simd.compiler import inline
from sgdlimit.simd.lanes import Real, copysign, fabs, splat, sqrt, where
from sgdlimit.simd.special import any_exp, any_log, any_sincos, asin, erf_and_bell
from sgdlimit.simd.special import exp as bounded_exp

Dual: TypeAlias = tuple[Real, Real]


@inline
def chained(outer: Real, inner: Real) -> Real:
    """Their product. It is 0 where `inner` is, even if `outer` is infinite, as in √relu(x)."""
    return where(fabs(inner) > 0, outer * inner, 0)


@inline
def add(a: Dual, b: Dual) -> Dual:
    return a[0] + b[0], a[1] + b[1]


@inline
def subtract(a: Dual, b: Dual) -> Dual:
    return a[0] - b[0], a[1] - b[1]


@inline
def multiply(a: Dual, b: Dual) -> Dual:
    return a[0] * b[0], chained(a[0], b[1]) + chained(b[0], a[1])


@inline
def divide(a: Dual, b: Dual) -> Dual:
    quotient = a[0] / b[0]
    return quotient, (a[1] - chained(b[1], quotient)) / b[0]


@inline
def power(a: Dual, b: Dual) -> Dual:
    """For a base that is not negative."""
    logarithm = any_log(a[0])
    value = any_exp(b[0] * logarithm)
    of_base = b[0] * any_exp((b[0] - 1) * logarithm)
    return value, chained(of_base, a[1]) + chained(chained(logarithm, value), b[1])


@inline
def minimum(a: Dual, b: Dual) -> Dual:
    return where(b[0] <= a[0], b[0], a[0]), where(b[0] <= a[0], b[1], a[1])


@inline
def maximum(a: Dual, b: Dual) -> Dual:
    return where(b[0] >= a[0], b[0], a[0]), where(b[0] >= a[0], b[1], a[1])


OF_TWO: dict[str, Callable[[Dual, Dual], Dual]] = {
    "+": add,
    "-": subtract,
    "*": multiply,
    "/": divide,
    "^": power,
    "min": minimum,
    "max": maximum,
}


@inline
def negative(x: Real) -> Dual:
    return x * -1, splat(-1)


@inline
def exp(x: Real) -> Dual:
    value = any_exp(x)
    return value, value


@inline
def log(x: Real) -> Dual:
    return any_log(x), 1 / x


@inline
def square_root(x: Real) -> Dual:
    value = sqrt(x)
    return value, 0.5 / value


@inline
def sign(x: Real) -> Dual:
    return where(x > 0, 1, where(x < 0, -1, 0)), splat(0)


@inline
def absolute(x: Real) -> Dual:
    return fabs(x), sign(x)[0]


@inline
def step(x: Real) -> Dual:
    return where(x > 0, 1, 0), splat(0)


@inline
def relu(x: Real) -> Dual:
    return where(x < 0, 0, x), where(x > 0, 1, 0)


@inline
def tanh(x: Real) -> Dual:
    e = where(fabs(x) > 100, 0, bounded_exp(fabs(x) * -2))
    inverse = 1 / (1 + e)
    return copysign((1 - e) * inverse, x), e * inverse * inverse * 4


@inline
def sigmoid(x: Real) -> Dual:
    e = where(fabs(x) > 200, 0, bounded_exp(fabs(x) * -1))
    inverse = 1 / (1 + e)
    return where(x < 0, e * inverse, inverse), e * inverse * inverse


@inline
def erf(x: Real) -> Dual:
    value, bell = erf_and_bell(x * math.sqrt(2))
    return value, bell * (2 / math.sqrt(math.pi))


@inline
def sin(x: Real) -> Dual:
    return any_sincos(x)


@inline
def cos(x: Real) -> Dual:
    sine, cosine = any_sincos(x)
    return cosine, sine * -1


@inline
def arctan(x: Real) -> Dual:
    """The arcsine is accurate only well below 1, so a large x is reflected."""
    is_large = fabs(x) > 1
    small = where(is_large, 1 / fabs(x), fabs(x))
    angle = asin(small / sqrt(1 + small * small))
    return copysign(where(is_large, math.pi / 2 - angle, angle), x), 1 / (1 + x * x)


# Each gives its value and its own slope.
OF_ONE: dict[str, Callable[[Real], Dual]] = {
    "negative": negative,
    "exp": exp,
    "log": log,
    "sqrt": square_root,
    "abs": absolute,
    "sign": sign,
    "step": step,
    "relu": relu,
    "tanh": tanh,
    "erf": erf,
    "sigmoid": sigmoid,
    "sin": sin,
    "cos": cos,
    "arctan": arctan,
}
