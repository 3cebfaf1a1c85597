"""The three rules that give the mean of a product of powers, signs and deltas of normal variables.

Each factor of the product has a *slot*, which holds a normal variable u. The variables have the
means m and the covariance C. For σ(u) = erf(u/√2), σ(u) is the mean of sign(u + ε), and σ′(u) is
that of 2δ(u + ε), where ε is a standard normal of that factor's own. So the factors σ and σ′ are a
sign and a delta whose variance is larger by 1.

1. A delta goes first. E[δ(u) F] is u's density at 0, times the mean of F given that u = 0.
2. Then a power goes, by Stein's lemma: E[u F] = m_u E[F] + Σ_v C_uv E[∂F/∂v]. The slope of sign(v)
   is 2δ(v).
3. Only signs are left. One gives an erf. Two give an arcsine if their means are 0, and otherwise a
   bivariate normal probability. With means of 0, an odd number give 0, and four give an integral
   over one variable (Plackett, 1954). The rules reach no further.

A factor exp(u) goes before all three. It gives exp(m_u + C_uu/2), and adds C_uv to each mean m_v.
That is used only beside powers. With a sign or an erf, huge terms would have to cancel.

The results are formulas. They may call the operations `angle`, `two_signs` and `plackett`, which
`special.py` computes.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from sgdlimit.problem.formulas.algebra import ONE, ZERO, add, call, multiply, negative, sum_of
from sgdlimit.problem.formulas.tree import Constant, Formula, Symbol
from sgdlimit.theory.means.closed_forms.terms import Kind, TooLargeError

SMOOTH_KINDS, SHARP_KINDS = (Kind.ERF, Kind.ERF_SLOPE), (Kind.SIGN, Kind.SIGN_SLOPE)
_MAX_LOWER_POWERS = 1024  # The products of lower powers that Stein's lemma may pass through.
_MAX_SLOTS_WITH_SIGNS = 10
# Rounding can leave a conditional variance negative. Above this bound, ε still makes it positive.
_MIN_SIGNAL_VARIANCE = -0.9


class UnreachedError(Exception):
    """The rules leave too many signs, or meet one beside an exponential."""


class Pattern(NamedTuple):
    """The shape of a product, such as σ′(u₀)·u₁·σ(u₂), whatever its variables are."""

    kinds: tuple[Kind, ...]  # For each slot.
    exponents: tuple[int, ...]  # For each slot. It is 0 unless the kind is `POWER`.
    has_means: bool  # If false, every mean is 0. A power's variable always has the mean 0.

    def slots(self, *kinds: Kind) -> list[int]:
        return [slot for slot, kind in enumerate(self.kinds) if kind in kinds]

    @property
    def is_odd(self) -> bool:
        """True if the mean is 0 since the product changes its sign with all of its variables."""
        degree = sum(self.exponents) + len(self.slots(Kind.SIGN, Kind.ERF))
        return not self.has_means and Kind.EXP not in self.kinds and degree % 2 == 1

    def mean_symbol(self, slot: int) -> Formula:
        has_mean = self.has_means and self.kinds[slot] != Kind.POWER
        return Symbol(f"m[{slot}]") if has_mean else ZERO

    def covariance_symbol(self, first: int, second: int) -> Formula:
        return Symbol(f"C[{min(first, second)}, {max(first, second)}]")


def quotient(x: Formula, y: Formula) -> Formula:
    return x if x == ZERO or y == ONE else call("/", x, y)


def difference(x: Formula, y: Formula) -> Formula:
    return add(x, negative(y)) if ZERO in (x, y) else call("-", x, y)


class Law:
    """The joint normal law of some slots' variables, from functions that give its two moments."""

    def __init__(
        self, mean: Callable[[int], Formula], covariance: Callable[[int, int], Formula]
    ) -> None:
        self.mean, self._covariance = functools.cache(mean), functools.cache(covariance)
        self._conditional_laws: dict[int, Law] = {}

    def covariance(self, u: int, v: int) -> Formula:
        return self._covariance(min(u, v), max(u, v))

    def deviation(self, u: int) -> Formula:
        return call("sqrt", self.covariance(u, u))

    def correlation(self, u: int, v: int) -> Formula:
        return quotient(self.covariance(u, v), multiply(self.deviation(u), self.deviation(v)))

    def sine(self, u: int, v: int) -> Formula:
        """Return √(1 − ρ²) for the correlation ρ of u and v."""
        return quotient(self.given_zero(u).deviation(v), self.deviation(v))

    def standard_mean(self, u: int) -> Formula:
        return quotient(self.mean(u), self.deviation(u))

    def regression(self, v: int, u: int) -> Formula:
        """Return how much the mean of v gains from each unit of u."""
        return quotient(self.covariance(u, v), self.covariance(u, u))

    def mean_given_zero(self, u: int, v: int) -> Formula:
        return difference(self.mean(v), multiply(self.regression(v, u), self.mean(u)))

    def given_zero(self, u: int) -> "Law":
        """Return the law of the other variables, given that this one is 0."""
        if u not in self._conditional_laws:
            self._conditional_laws[u] = self._condition(u)
        return self._conditional_laws[u]

    def tilted(self, u: int) -> "Law":
        """Return the law whose density is this one's times exp(u), up to a factor."""
        return Law(lambda v: add(self.mean(v), self.covariance(u, v)), self.covariance)

    def _condition(self, u: int) -> "Law":
        def covariance(v: int, w: int) -> Formula:
            explained = multiply(self.regression(v, u), self.covariance(u, w))
            return difference(self.covariance(v, w), explained)

        return Law(functools.partial(self.mean_given_zero, u), covariance)


class _LawWithOwnNoise(Law):
    """A law in which the variable of each of the `noisy` slots has its own standard normal ε added.

    A variable without its ε is a *signal*. The ε's variance of 1 is kept apart from the signals'
    covariance, since rounding would lose it beside a large one. A conditional moment is written
    with a 2 × 2 determinant of the signals' moments, which is exactly 0 where two slots hold the
    same field.
    """

    def __init__(
        self,
        noisy: list[int],
        mean: Callable[[int], Formula],
        signal: Callable[[int, int], Formula],
    ) -> None:
        @functools.cache
        def bounded(u: int, v: int) -> Formula:
            if u == v and u in noisy:
                return call("max", signal(u, u), _MIN_SIGNAL_VARIANCE)
            return signal(min(u, v), max(u, v))

        self._noisy, self._signal = noisy, bounded
        super().__init__(mean, lambda u, v: add(self._noise(u) if u == v else ZERO, bounded(u, v)))

    def _noise(self, u: int) -> Formula:
        return ONE if u in self._noisy else ZERO

    def _condition(self, u: int) -> Law:
        signal = self._signal

        def conditional(moment: Formula, explained: Formula) -> Formula:
            """Return moment − explained/Var(u), as one fraction."""
            determinant = difference(multiply(signal(u, u), moment), explained)
            numerator = add(determinant, multiply(self._noise(u), moment))
            return quotient(numerator, self.covariance(u, u))

        return _LawWithOwnNoise(
            self._noisy,
            lambda v: conditional(self.mean(v), multiply(signal(u, v), self.mean(u))),
            lambda v, w: conditional(signal(v, w), multiply(signal(u, v), signal(u, w))),
        )


def _twice_density_at_zero(law: Law, u: int) -> Formula:
    height = ONE if law.mean(u) == ZERO else call("bell", law.standard_mean(u))
    return multiply(Constant(math.sqrt(2 / math.pi)), quotient(height, law.deviation(u)))


def third_rule(law: Law, signs: tuple[int, ...]) -> Formula:
    """Return the mean product of these slots' signs, of which there is at least one."""
    is_centred = all(law.mean(u) == ZERO for u in signs)
    match signs:
        case _ if is_centred and len(signs) % 2:
            return ZERO
        case (u,):
            return call("normal_erf", law.standard_mean(u))
        case u, v if is_centred:
            angle = call("angle", law.correlation(u, v), law.sine(u, v))
            return multiply(Constant(2 / math.pi), angle)
        case u, v:
            means = map(law.standard_mean, signs)
            return call("two_signs", *means, law.correlation(u, v), law.sine(u, v))
        case u, *others if is_centred and len(others) == 3:
            integrals = []
            for v in others:
                w, z = (other for other in others if other != v)
                partial = itertools.starmap(law.given_zero(v).correlation, [(u, w), (u, z), (w, z)])
                integrals.append(call("plackett", law.correlation(u, v), law.sine(v, u), *partial))
            return sum_of(integrals)
    raise UnreachedError


def mean_of_product(
    pattern: Pattern,
    law: Law,
    mean_of_signs: Callable[[Law, tuple[int, ...]], Formula] = third_rule,
) -> Formula:
    """Return the mean of a product by the three rules, or raise an `UnreachedError`. A caller may
    give its own way to write rule 3."""
    all_signs = tuple(pattern.slots(Kind.SIGN, Kind.ERF))
    exponent: Formula = ZERO
    for u in pattern.slots(Kind.EXP):
        if pattern.slots(*SMOOTH_KINDS, *SHARP_KINDS):
            raise UnreachedError
        exponent = sum_of([exponent, law.mean(u), multiply(Constant(0.5), law.covariance(u, u))])
        law = law.tilted(u)

    @functools.cache
    def law_given(zeros: tuple[int, ...]) -> Law:
        return law_given(zeros[:-1]).given_zero(zeros[-1]) if zeros else law

    def with_deltas(
        zeros: tuple[int, ...], deltas: list[int], exponents: tuple[int, ...]
    ) -> Formula:
        """Apply rule 1 to the factor 2δ(u) of each of these slots."""
        if not deltas:
            return mean(zeros, exponents)
        density = _twice_density_at_zero(law_given(zeros), deltas[0])
        rest = with_deltas(tuple(sorted([*zeros, deltas[0]])), deltas[1:], exponents)
        return multiply(density, rest, "chain")  # Where the density is 0, the rest may overflow.

    @functools.cache
    def mean(zeros: tuple[int, ...], exponents: tuple[int, ...]) -> Formula:
        """Apply rules 2 and 3, given that the variables of the slots `zeros` are 0."""
        given, signs = law_given(zeros), tuple(u for u in all_signs if u not in zeros)
        if not any(exponents):
            return mean_of_signs(given, signs) if signs else ONE
        u = next(slot for slot, exponent in enumerate(exponents) if exponent)
        rest = _lowered(exponents, u)
        parts = [ZERO if given.mean(u) == ZERO else multiply(given.mean(u), mean(zeros, rest))]
        for v in (slot for slot, exponent in enumerate(rest) if exponent):
            slope = multiply(Constant(rest[v]), mean(zeros, _lowered(rest, v)))
            parts.append(multiply(given.covariance(u, v), slope))
        parts += [multiply(given.covariance(u, v), with_deltas(zeros, [v], rest)) for v in signs]
        return sum_of(parts)

    product = with_deltas((), pattern.slots(Kind.ERF_SLOPE, Kind.SIGN_SLOPE), pattern.exponents)
    return product if exponent == ZERO else multiply(call("exp", exponent), product)


def _lowered(exponents: tuple[int, ...], slot: int) -> tuple[int, ...]:
    return (*exponents[:slot], exponents[slot] - 1, *exponents[slot + 1 :])


@functools.lru_cache(maxsize=4096)
def closed_form(pattern: Pattern) -> Formula | None:
    """Return a pattern's mean in its own symbols m and C, or None if the rules do not reach it."""
    signs, degree = len(pattern.slots(Kind.SIGN, Kind.ERF)), sum(pattern.exponents)
    if signs - degree > 4:  # Each power removes at most one sign.
        return None
    is_long = signs and len(pattern.kinds) > _MAX_SLOTS_WITH_SIGNS
    if is_long or math.prod(n + 1 for n in pattern.exponents) > _MAX_LOWER_POWERS:
        raise TooLargeError(f"a product has {len(pattern.kinds)} factors, of the degree {degree}")
    law = _LawWithOwnNoise(
        pattern.slots(*SMOOTH_KINDS), pattern.mean_symbol, pattern.covariance_symbol
    )
    try:
        return mean_of_product(pattern, law)
    except UnreachedError:
        return None
