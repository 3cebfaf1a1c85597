"""Special functions for kernels, each good to a few units of 1e-15 or better."""

import math
from collections.abc import Sequence

from sgdlimit.kernels.control import when
from sgdlimit.kernels.memory import Variable
from sgdlimit.kernels.values import (
    Operand,
    Value,
    anywhere,
    as_bits,
    as_real,
    copysign,
    equal,
    fma,
    real,
    sqrt,
    where,
)

ONE_BITS = 0x3FF0000000000000
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_MANTISSA = 2**52 - 1
_ROUNDER = 1.5 * 2.0**52  # Adding it rounds to an integer, and leaves that in the low bits.
_LN2 = math.log(2)
_LN2_HIGH = 11629080 / 2**24  # Short, so that its integer multiples are exact.
_LN2_LOW = -1.904654299957768e-09

_HALF_PI_HIGH = 1686629713 / 2**30  # Also short, for the same reason.
_HALF_PI_LOW = 6.077100506506192e-11
_LEAST_NORMAL = 2.0**-1022

_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(13))
_ATANH_SERIES = tuple(2 / (2 * n + 1) for n in range(10))
_SIN_SERIES = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(8))
_COS_SERIES = tuple((-1) ** n / math.factorial(2 * n) for n in range(8))

# These two come from tools/fit_polynomials.py.
# erfc(x/√2) = exp(-x²/2) (1 + x·_MILLS(x)) on [0, 8.3], beyond which it is under 1e-16.
_MILLS = (
    -0.7978845608025779,
    0.49999999998412775,
    -0.2659615199579058,
    0.12499999690302745,
    -0.053192285324250785,
    0.020833258002976543,
    -0.007598686285302511,
    0.002603716602469304,
    -0.0008436021357766853,
    0.0002595174822793341,
    -7.586385466507117e-05,
    2.0985830193765858e-05,
    -5.435267176044339e-06,
    1.295672027977853e-06,
    -2.781500199279525e-07,
    5.249316199865655e-08,
    -8.495680997633755e-09,
    1.1495946039654112e-09,
    -1.2654153846815507e-10,
    1.096777453690034e-11,
    -7.167409896239186e-13,
    3.306757701521547e-14,
    -9.570884312472721e-16,
    1.3037839249604975e-17,
)
# asin(x) = x + x³·_ASIN(x²) on [-1/2, 1/2].
_ASIN = (
    0.16666666666718374,
    0.07499999991012425,
    0.04464286304617957,
    0.030381742032573874,
    0.022376301374776978,
    0.017298632497696764,
    0.014431373547921775,
    0.008883735175023695,
    0.019671460814318933,
    -0.014000818167839345,
    0.03313550095460953,
)


def polynomial(coefficients: Sequence[float], x: Value) -> Value:
    """Σ coefficients[i]·x^i, by Estrin's scheme, in which few operations wait for one another."""
    terms: list[Operand] = list(coefficients)
    while len(terms) > 1:
        pairs = [terms[i : i + 2] for i in range(0, len(terms), 2)]
        terms = [fma(high[0], x, low) if high else low for low, *high in pairs]
        x = x * x
    return real(terms[0])


def exp(x: Value) -> Value:
    """e^x for x from -700 to 709."""
    shifted = fma(x, 1 / _LN2, _ROUNDER)
    n = shifted - _ROUNDER
    rest = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return as_real(as_bits(polynomial(_EXP_SERIES, rest)) + (as_bits(shifted) << 52))


def log(x: Value) -> Value:
    """ln x for a positive, normal x = m·2^n, as n ln 2 + 2 atanh((m-1)/(m+1)) with m near 1."""
    shifted = as_bits(x) + (ONE_BITS - _SQRT_HALF_BITS)
    n = as_real((shifted >> 52) | as_bits(_ROUNDER)) - (_ROUNDER + 1023)
    m = as_real((shifted & _MANTISSA) + _SQRT_HALF_BITS)
    s = (m - 1) / (m + 1)
    return fma(n, _LN2, s * polynomial(_ATANH_SERIES, s * s))


def sincos(x: Value) -> tuple[Value, Value]:
    """sin x and cos x for |x| ≤ π/4."""
    square = x * x
    return x * polynomial(_SIN_SERIES, square), polynomial(_COS_SERIES, square)


def any_exp(x: Value) -> Value:
    """e^x for any x. It is 0 below -700, and infinite above 709."""
    return where(abs(x - 4.5) <= 704.5, exp(x), where(x < 0, 0, x * math.inf))


def any_log(x: Value) -> Value:
    """ln x for any x. It is -∞ at 0, and NaN below."""
    outside = where(x > 1, x, where(x >= 0, -math.inf, math.nan))
    return where((x >= _LEAST_NORMAL) & (x < math.inf), log(x), outside)


def _is_whole(x: Value) -> Value:
    return equal((x + _ROUNDER) - _ROUNDER, x)


def any_power(base: Value, power: Value) -> Value:
    """As in NumPy, a negative base needs a whole power, and the power 0 gives 1."""
    size = where(equal(power, 0), 1, any_exp(power * any_log(abs(base))))
    of_negative = where(_is_whole(power / 2), 1, where(_is_whole(power), -1, math.nan))
    return size * where(base < 0, of_negative, 1)


def any_sincos(x: Value) -> tuple[Value, Value]:
    """sin x and cos x. Past |x| = 10⁶, their error grows as x's own rounding does."""
    shifted = fma(x, 2 / math.pi, _ROUNDER)
    quarter_turns = shifted - _ROUNDER
    sine, cosine = sincos(fma(quarter_turns, -_HALF_PI_LOW, fma(quarter_turns, -_HALF_PI_HIGH, x)))
    odd = (as_bits(shifted) & 1) > 0
    turned_sine = where(odd, cosine, sine)
    turned_cosine = where(odd, -sine, cosine)
    half_turn = where((as_bits(shifted) & 2) > 0, -1, 1)
    return turned_sine * half_turn, turned_cosine * half_turn


def bell(x: Value) -> Value:
    """exp(-x²/2). It is 0 past |x| = 20, before products of it can underflow."""
    return where(abs(x) > 20, 0, exp(x * x * -0.5))


def normal_erf(x: Value) -> Value:
    """erf(x/√2)."""
    size = where(abs(x) > 8.3, 8.3, abs(x))
    mills = fma(size, polynomial(_MILLS, size), 1)
    return copysign(fma(-bell(x), mills, 1), x)


def tanh(x: Value) -> Value:
    small = where(abs(x) > 100, 0, exp(abs(x) * -2))
    return copysign((1 - small) / (1 + small), x)


def _exp_of_minus_size(x: Value) -> Value:
    return where(abs(x) > 200, 0, exp(-abs(x)))


def sigmoid(x: Value) -> Value:
    small = _exp_of_minus_size(x)
    return where(x < 0, small, 1) * (1 / (1 + small))


def softplus(x: Value) -> Value:
    """ln(1 + e^x), in a form that cannot overflow."""
    return where(x < 0, 0, x) + log(1 + _exp_of_minus_size(x))


def asin(x: Value) -> Value:
    """asin x. An |x| that rounding has pushed past 1 counts as 1."""

    def up_to_half(y: Value, square: Value) -> Value:
        return fma(y * square, polynomial(_ASIN, square), y)

    size, result = abs(x), Variable("asin", x)
    is_large = size > 0.5
    any_is_large = anywhere(is_large)
    with when(~any_is_large):
        result.value = up_to_half(x, x * x)
    with when(any_is_large):
        half = where(size > 1, 0, fma(size, -0.5, 0.5))
        angle = up_to_half(where(is_large, sqrt(half), size), where(is_large, half, x * x))
        result.value = copysign(where(is_large, fma(angle, -2, math.pi / 2), angle), x)
    found: Value = result.value
    return found


def arctan(x: Value) -> Value:
    """The arcsine is accurate only well below 1, so a large x is reflected."""
    is_large = abs(x) > 1
    small = where(is_large, 1 / abs(x), abs(x))
    angle = asin(small / sqrt(1 + small * small))
    return copysign(where(is_large, math.pi / 2 - angle, angle), x)
