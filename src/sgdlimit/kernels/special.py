"""Special functions for use inside kernels, as a rule with errors of a few times 1e-15 or less.

They need only arithmetic, square roots and bits, so they act on a whole SIMD vector at once and
are the same on the CPU and the GPU. Most reduce x to a short interval, and then apply a fitted
polynomial. `exp`, `log` and `sincos` take only the range that each states, and their forms that
begin with `any_` take every x. A *normal* float is one that is finite, and not 0 or subnormal. A
float's 64 bits are its sign, 11 for its exponent plus 1023, and 52 for its mantissa. Several
functions have a cut-off of 20, 100 or 200, past which an exponential below e⁻²⁰⁰ is taken to be 0.
"""

import math
from collections.abc import Sequence

from sgdlimit.kernels.primitives import (
    Operand,
    Value,
    Variable,
    any_lane,
    as_bits,
    as_real,
    copysign,
    equal,
    estimate_inverse_root,
    estimate_reciprocal,
    fma,
    is_for_gpu,
    real,
    sqrt,
    when,
    where,
)

ONE_BITS = 0x3FF0000000000000  # The float 1.
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD  # The float √½.
_MANTISSA = 2**52 - 1  # A mask.
_ROUNDER = 1.5 * 2.0**52  # Adding it rounds to an integer, and leaves that in the low bits.
_LN2 = math.log(2)
_LN2_HIGH = 11629080 / 2**24  # Short, so that its integer multiples are exact.
_LN2_LOW = -1.904654299957768e-09  # The rest of ln 2.

_HALF_PI_HIGH = 1686629713 / 2**30  # Also short, for the same reason.
_HALF_PI_LOW = 6.077100506506192e-11
_MIN_NORMAL = 2.0**-1022

# Read a float x's bits as an integer. This, less half of that integer, is about the bits of 1/√x.
_INVERSE_ROOT_BITS = 0x5FE6EB50C7B537A9

# The coefficients below come from tools/fit_polynomials.py.
# e^x on [-ln(2)/2, ln(2)/2].
_EXP = (
    1.0,
    1.0000000000000064,
    0.49999999999998296,
    0.16666666666558091,
    0.04166666666798849,
    0.008333333384560203,
    0.0013888888577747692,
    0.00019841171501762967,
    2.480185529567843e-05,
    2.7639724669273397e-06,
    2.750658502359018e-07,
)
# 2 atanh(x) = x·_ATANH(x²) for |x| up to 3 - √8.
_ATANH = (
    2.0,
    0.6666666666658508,
    0.40000000053068924,
    0.2857141702489586,
    0.2222337800232112,
    0.18123464742778445,
    0.16821720091905995,
)
# sin(x) = x·_SIN(x²) and cos(x) = _COS(x²) on [-π/4, π/4].
_SIN = (
    1.0,
    -0.1666666666666663,
    0.008333333333322217,
    -0.0001984126982968204,
    2.7557313655289914e-06,
    -2.5050753156855736e-08,
    1.5896542036720544e-10,
)
_COS = (
    1.0,
    -0.49999999999999467,
    0.04166666666650012,
    -0.0013888888871525272,
    2.4801578956639176e-05,
    -2.7555288126521266e-07,
    2.063316088919235e-09,
)
# erfc(x/√2) is exp(-x²/2) times the ratio of these two polynomials, for x ≥ 0.
_MILLS_NUMERATOR = (
    1.0,
    1.003200319787945,
    0.5077517146727902,
    0.15345938106346352,
    0.028806935132852818,
    0.0031607582864996643,
    0.00015885717539955798,
)
_MILLS_DENOMINATOR = (
    1.0,
    1.8010848805908204,
    1.444809533591277,
    0.6716696811949057,
    0.1963363098480913,
    0.03630006229801611,
    0.0039615798828751886,
    0.0001990941320067911,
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
    """Return Σ coefficients[i]·x^i, by Estrin's scheme, in which few operations wait for others."""
    terms: list[Operand] = list(coefficients)
    while len(terms) > 1:
        pairs = [terms[i : i + 2] for i in range(0, len(terms), 2)]
        terms = [fma(pair[1], x, pair[0]) if len(pair) == 2 else pair[0] for pair in pairs]
        x = x * x
    return real(terms[0])


def _horner(coefficients: Sequence[float], x: Value) -> Value:
    """Return Σ coefficients[i]·x^i, by Horner's scheme, which takes the fewest operations."""
    total: Operand = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return real(total)


def quotient(numerator: Operand, denominator: Value) -> Value:
    """Return the quotient, for a denominator whose size is from 10⁻³⁰⁰ to 10³⁰⁰.

    A GPU has no divider, and its `/` is a routine that branches on the other sizes. For an estimate
    y of 1/x and e = 1 - xy, the reciprocal is y/(1 - e), and three terms of that series suffice.
    """
    if not is_for_gpu():
        return numerator / denominator
    y = estimate_reciprocal(denominator)
    e = fma(-denominator, y, 1)
    return fma(y, fma(e, e, e), y) * numerator


def root(x: Value) -> Value:
    """Return √x for an x that is 0, or finite and above 10⁻²⁹⁰. A GPU's `sqrt` takes longer."""
    return x * inverse_root(x) if is_for_gpu() else sqrt(x)


def rough_inverse_root(x: Value) -> Value:
    """Return 1/√x to within 4%, from halving and negating the exponent of a positive, normal x."""
    return as_real(_INVERSE_ROOT_BITS - (as_bits(x) >> 1))


def inverse_root(x: Value) -> Value:
    """Return 1/√x for a finite x above 10⁻²⁹⁰, and some finite number for 0. A square root and a
    division would each hold up the processor's one divider for longer than all of this takes.

    For a guess y and e = 1 - xy², the answer is y/√(1 - e). Each round takes a few terms of that
    series. A GPU's own guess is so close that one short round suffices.
    """
    rounds: Sequence[Sequence[float]]
    if is_for_gpu():
        y, rounds = estimate_inverse_root(x + _MIN_NORMAL), [(1 / 2, 3 / 8)]
    else:
        y, rounds = rough_inverse_root(x), [(1 / 2, 3 / 8, 5 / 16)] * 2
    for series in rounds:
        e = fma(-(x * y), y, 1)
        y = fma(y * e, _horner(series, e), y)
    return y


def _exp_of_multiple(factor: float, x: Value) -> Value:
    """Return e^(factor·x), where the factor is ± a power of two and so can join the constants.

    It is 2^n·e^(factor·rest) for a whole n, which is added to the bits of the result's exponent.
    """
    shifted = fma(x, factor / _LN2, _ROUNDER)
    n = shifted - _ROUNDER
    rest = fma(n, -_LN2_LOW / factor, fma(n, -_LN2_HIGH / factor, x))
    series = [coefficient * factor**power for power, coefficient in enumerate(_EXP)]
    return as_real(as_bits(_horner(series, rest)) + (as_bits(shifted) << 52))


def exp(x: Value) -> Value:
    """Return e^x for x from -700 to 709."""
    return _exp_of_multiple(1, x)


def log(x: Value) -> Value:
    """Return ln x for a positive, normal x = m·2^n, as n ln 2 + 2 atanh((m-1)/(m+1))."""
    # This sum carries into the exponent where the mantissa is past √2, so m is in [√½, √2).
    shifted = as_bits(x) + (ONE_BITS - _SQRT_HALF_BITS)
    n = as_real((shifted >> 52) | as_bits(_ROUNDER)) - (_ROUNDER + 1023)
    m = as_real((shifted & _MANTISSA) + _SQRT_HALF_BITS)
    s = quotient(m - 1, m + 1)
    return fma(n, _LN2, s * _horner(_ATANH, s * s))


def sincos(x: Value) -> tuple[Value, Value]:
    """Return sin x and cos x for |x| ≤ π/4."""
    square = x * x
    return x * _horner(_SIN, square), _horner(_COS, square)


def any_exp(x: Value) -> Value:
    """Return e^x for any x. It is 0 below -700, and infinite above 709."""
    is_in_range = abs(x - 4.5) <= 704.5  # One comparison tests both ends.
    return where(is_in_range, exp(x), where(x < 0, 0, x * math.inf))  # A NaN stays NaN.


def any_log(x: Value) -> Value:
    """Return ln x for any x. It is -∞ at 0 and at a subnormal x, and NaN below 0."""
    outside = where(x > 1, x, where(x >= 0, -math.inf, math.nan))
    return where((x >= _MIN_NORMAL) & (x < math.inf), log(x), outside)


def _is_whole(x: Value) -> Value:
    return equal((x + _ROUNDER) - _ROUNDER, x)


def any_power(base: Value, power: Value) -> Value:
    """Return base^power for a finite power. A negative base needs a whole power, and x^0 is 1."""
    size = where(equal(power, 0), 1, any_exp(power * any_log(abs(base))))
    negative_base_sign = where(_is_whole(power / 2), 1, where(_is_whole(power), -1, math.nan))
    return size * where(base < 0, negative_base_sign, 1)


def any_sincos(x: Value) -> tuple[Value, Value]:
    """Return sin x and cos x. Past |x| = 10⁶, their error grows as x's own rounding does."""
    shifted = fma(x, 2 / math.pi, _ROUNDER)
    quarter_turns = shifted - _ROUNDER
    sine, cosine = sincos(fma(quarter_turns, -_HALF_PI_LOW, fma(quarter_turns, -_HALF_PI_HIGH, x)))
    odd = (as_bits(shifted) & 1) > 0  # The two lowest bits count the quarter turns.
    turned_sine = where(odd, cosine, sine)
    turned_cosine = where(odd, -sine, cosine)
    half_turn = where((as_bits(shifted) & 2) > 0, -1, 1)
    return turned_sine * half_turn, turned_cosine * half_turn


def bell(x: Value) -> Value:
    """Return exp(-x²/2). It is 0 past |x| = 20, before products of it can underflow."""
    return where(abs(x) > 20, 0, _exp_of_multiple(-0.5, x * x))


def normal_erf(x: Value) -> Value:
    """Return erf(x/√2)."""
    size = where(abs(x) > 20, 20, abs(x))
    mills = quotient(_horner(_MILLS_NUMERATOR, size), _horner(_MILLS_DENOMINATOR, size))
    return copysign(fma(-bell(x), mills, 1), x)


def _exp_of_minus_twice_size(x: Value) -> Value:
    return where(abs(x) > 100, 0, exp(abs(x) * -2))


def tanh(x: Value) -> Value:
    small = _exp_of_minus_twice_size(x)
    return copysign(quotient(1 - small, 1 + small), x)


def sech2(x: Value) -> Value:
    """Return tanh's slope, in a form that shares tanh's work and keeps its digits at a large x."""
    factor = 1 + abs(tanh(x))
    return _exp_of_minus_twice_size(x) * factor * factor


def _exp_of_minus_size(x: Value) -> Value:
    return where(abs(x) > 200, 0, exp(-abs(x)))


def sigmoid(x: Value) -> Value:
    small = _exp_of_minus_size(x)
    return where(x < 0, small, 1) * quotient(1, 1 + small)


def softplus(x: Value) -> Value:
    """Return ln(1 + e^x), in a form that cannot overflow."""
    small = _exp_of_minus_size(x)
    rounded = 1 + small
    lost = small - (rounded - 1)  # At a large −x, this is all of the result.
    return where(x < 0, 0, x) + (log(rounded) + lost)


def log_softplus(x: Value) -> Value:
    """Return ln ln(1 + e^x), which is x itself below −40."""
    return where(x < -40, x, any_log(softplus(x)))


def asin(x: Value) -> Value:
    """Return asin x. An |x| that rounding has pushed past 1 counts as 1.

    Past 1/2, asin x = π/2 − 2 asin √((1 − x)/2). That root is skipped if no lane needs it.
    """

    def up_to_half(y: Value, square: Value) -> Value:
        return fma(y * square, polynomial(_ASIN, square), y)

    size = abs(x)
    result = Variable("asin", x)
    is_large = size > 0.5
    any_is_large = any_lane(is_large)
    with when(~any_is_large):
        result.value = up_to_half(x, x * x)
    with when(any_is_large):
        half = where(size > 1, 0, fma(size, -0.5, 0.5))
        angle = up_to_half(where(is_large, sqrt(half), size), where(is_large, half, x * x))
        result.value = copysign(where(is_large, fma(angle, -2, math.pi / 2), angle), x)
    arcsine: Value = result.value
    return arcsine


def arctan(x: Value) -> Value:
    """Return arctan x from asin. That is accurate only well below 1, so a large x is inverted."""
    is_large = abs(x) > 1
    small = where(is_large, 1 / abs(x), abs(x))
    angle = asin(small / sqrt(1 + small * small))
    return copysign(where(is_large, math.pi / 2 - angle, angle), x)
