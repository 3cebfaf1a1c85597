"""A moment's closed form in SymPy, in the shape that papers give it.

A *moment* is the mean of a product of powers, signs and erfs of normal variables, each in its own
*slot*. The rules of `closed_forms/rules.py` find it by conditioning on variables that are 0. Here
every conditional mean and covariance is written as a quotient of two *minors*, which are
determinants of parts of the covariance matrix. Most of those cancel, and for erf units that leaves
the I₂, I₃ and I₄ of Saad and Solla.

Some variables may be linearly dependent at every state, as h₀, h₁ and h₀ − h₁ are. A minor is then
0, and the result is the limit in which each variable has a vanishing noise of its own.
"""

import collections
import functools
import itertools
import math
import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import sympy

from sgdlimit.problem.formulas.algebra import ONE, ZERO
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol, nodes
from sgdlimit.theory.derivation.numbers import exact
from sgdlimit.theory.derivation.special import (
    absolute,
    bell,
    bivariate_normal_cdf,
    four_signs,
    normal_erf,
    sign,
)
from sgdlimit.theory.means.closed_forms import rules
from sgdlimit.theory.means.closed_forms.factors import Numbering
from sgdlimit.theory.means.closed_forms.rules import Pattern
from sgdlimit.theory.means.closed_forms.terms import Kind

# A sum, as the number that multiplies each product. Unlike in SymPy's own sums, a product that is
# one minor stays whole, and so can cancel against that minor's root.
Terms: TypeAlias = dict[sympy.Expr, sympy.Expr]
_Slots: TypeAlias = tuple[int, ...]
_Matrix: TypeAlias = tuple[tuple[sympy.Expr, ...], ...]
_MEANS = -1  # In place of a slot, this stands for the column of the means.
_MAX_MULTIPLIED_OUT = 100


def as_terms(product: sympy.Expr) -> Terms:
    number, rest = product.as_coeff_Mul()
    return {rest: number} if number else {}


def added(sums: Iterable[Terms]) -> Terms:
    total: Terms = collections.defaultdict(int)
    for terms in sums:
        for product, number in terms.items():
            total[product] += number
    return {product: number for product, number in total.items() if number}


def multiplied(left: Terms, right: Terms) -> Terms:
    """Return a product, which is multiplied out unless that would make it long."""
    if len(left) * len(right) > _MAX_MULTIPLIED_OUT:
        return as_terms(as_sum(left) * as_sum(right))
    return added(
        {product: x * y * number for product, number in as_terms(first * second).items()}
        for first, x in left.items()
        for second, y in right.items()
    )


def as_sum(terms: Terms) -> sympy.Expr:
    return sympy.Add(*(number * product for product, number in terms.items()))


@functools.lru_cache(maxsize=2**14)
def _determinant(matrix: _Matrix) -> sympy.Expr:
    """Return a determinant as a sum over permutations, whose form no order of the slots changes. It
    is multiplied out if that makes it shorter, as it does (1 + Q)² − Q²."""
    terms = []
    for columns in itertools.permutations(range(len(matrix))):
        swaps = sum(first > second for first, second in itertools.combinations(columns, 2))
        terms.append(sympy.Mul((-1) ** swaps, *map(tuple.__getitem__, matrix, columns)))
    determinant = sympy.Add(*terms)
    diagonal = [sympy.Add.make_args(row[n]) for n, row in enumerate(matrix)]
    off_diagonal = {x for n, row in enumerate(matrix) for x in (*row[:n], *row[n + 1 :])}
    is_small = math.prod(map(len, diagonal)) <= 16
    if is_small and any(part in off_diagonal for parts in diagonal for part in parts):
        return min(determinant.expand(), determinant, key=sympy.count_ops)
    return determinant


@functools.lru_cache(maxsize=2**14)
def _is_always_zero(minor: sympy.Expr) -> bool:
    """Return whether a minor multiplies out to 0. Most are ruled out by a value at one point."""
    point = {x: sympy.Float(random.Random(x.name).uniform(1, 2)) for x in minor.free_symbols}
    value = minor.xreplace(point)
    return not (value.is_Number and abs(value) > 1e-6) and minor.expand() == 0


def _geometric_mean(first: sympy.Expr, second: sympy.Expr) -> sympy.Expr:
    """Return √(first·second) for two variances, which SymPy does not know to be positive."""
    return first if first == second else sympy.sqrt(first * second)


def _arcsine(x: sympy.Expr) -> sympy.Expr:
    """Return asin(x), without SymPy's slow search for a special value unless x is a number."""
    if x.could_extract_minus_sign() and not x.is_number:
        return -sympy.asin(-x, evaluate=False)
    return sympy.asin(x, evaluate=x.is_number)


def _centred_signs(correlation: Callable[[int, int], sympy.Expr], signs: _Slots) -> sympy.Expr:
    """Return the mean product of the signs of at most five variables whose means are 0."""
    if len(signs) % 2 or not signs:
        return sympy.Integer(not signs)
    correlations = [*itertools.starmap(correlation, itertools.combinations(signs, 2))]
    return four_signs(*correlations) if len(signs) > 2 else 2 * _arcsine(*correlations) / sympy.pi


class _Minors:
    """The minors of the slots' covariance matrix, in which each erf's variance is larger by 1.

    The rules work on the package's own formulas, and not on SymPy's expressions. So `leaf` gives
    them a symbol in place of each expression, and `terms` puts the expressions back into their
    result.
    """

    def __init__(
        self,
        pattern: Pattern,
        entry: Callable[[int, int], sympy.Expr],
        name_minor: Callable[[sympy.Expr], sympy.Expr],
    ) -> None:
        self._entry, self._name_minor = functools.cache(entry), name_minor
        self.sharp_slots = set(pattern.slots(*rules.SHARP_KINDS))
        self._leaves: Numbering[sympy.Expr] = Numbering()

    def _unnamed(self, rows: _Slots, columns: _Slots) -> sympy.Expr:
        return _determinant(tuple(tuple(self._entry(u, v) for v in columns) for u in rows))

    def __call__(self, rows: _Slots, columns: _Slots) -> sympy.Expr:
        minor = self._unnamed(rows, columns)
        return self._name_minor(minor) if len(rows) > 1 and not minor.is_Atom else minor

    def vanishes(self, rows: _Slots, columns: _Slots) -> bool:
        return _is_always_zero(self._unnamed(rows, columns))

    def leaf(self, value: sympy.Expr) -> Formula:
        return (
            ZERO if value == 0 else ONE if value == 1 else Symbol(str(self._leaves.number(value)))
        )

    def terms(self, formula: Formula) -> Terms:
        """Return a result of the rules, with its sums multiplied out."""
        values: dict[Formula, Terms] = {}
        for node in nodes([formula]):
            match node:
                case Constant(number):
                    values[node] = as_terms(exact(float(number)))
                case Symbol(name):
                    values[node] = as_terms(self._leaves[int(name)])
                case Call("+", operands):
                    values[node] = added(values[x] for x in operands)
                case Call("*" | "chain", (left, right)):
                    values[node] = multiplied(values[left], values[right])
                case Call("/", (left, right)):
                    values[node] = multiplied(values[left], as_terms(1 / as_sum(values[right])))
                case Call("exp", (x,)):
                    values[node] = as_terms(sympy.exp(as_sum(values[x])))
                case Call("bell", (x,)):
                    values[node] = as_terms(bell(as_sum(values[x])))
        return values[formula]


class _LawByMinors(rules.Law):
    """The slots' law, given that the variables of the slots `zeros` are 0."""

    def __init__(self, minors: _Minors, zeros: _Slots = ()) -> None:
        super().__init__(self._conditional_mean, self._conditional_covariance)
        self._minors, self._zeros = minors, zeros
        self._sharp_zeros = tuple(u for u in zeros if u in minors.sharp_slots)
        self._divisor = minors(zeros, zeros)

    def _bordered(self, u: int, v: int) -> sympy.Expr:
        """Return the minor of the zeros with one more row and column."""
        return self._minors((*self._zeros, u), (*self._zeros, v))

    def _are_dependent(self, *slots: int) -> bool:
        """Return whether the zeros fix some combination of these variables, at every state."""
        together = (*self._sharp_zeros, *slots)
        is_sharp = self._minors.sharp_slots.issuperset(slots)
        return is_sharp and self._minors.vanishes(together, together)

    def _conditional_mean(self, u: int) -> Formula:
        return self._minors.leaf(self._bordered(u, _MEANS) / self._divisor)

    def _conditional_covariance(self, u: int, v: int) -> Formula:
        if self._are_dependent(u) or self._are_dependent(v):
            return ZERO
        return self._minors.leaf(self._bordered(u, v) / self._divisor)

    def deviation(self, u: int) -> Formula:
        return self._minors.leaf(sympy.sqrt(self._bordered(u, u)) / sympy.sqrt(self._divisor))

    def _standard_mean(self, u: int) -> sympy.Expr:
        return self._bordered(u, _MEANS) / _geometric_mean(self._bordered(u, u), self._divisor)

    def standard_mean(self, u: int) -> Formula:
        return self._minors.leaf(self._standard_mean(u))

    def _condition(self, u: int) -> rules.Law:
        # The δ of a variable that is already fixed has a covariance of 0 as its factor.
        return self if self._are_dependent(u) else _LawByMinors(self._minors, (*self._zeros, u))

    def _correlation(self, u: int, v: int) -> sympy.Expr:
        covariance = self._bordered(u, v)
        correlation = covariance / _geometric_mean(self._bordered(u, u), self._bordered(v, v))
        if correlation.is_number or not self._are_dependent(u, v):
            return correlation
        return sign(covariance)

    def _correlation_of_noises(self, u: int, v: int) -> sympy.Expr:
        """Return the correlation of two variables that the zeros fix, if each variable and each
        zero had the same small noise. Cramer's rule gives their coefficients on the zeros."""
        zeros, minors = self._sharp_zeros, self._minors

        def covariance(x: int, y: int) -> sympy.Expr:
            shared = (
                minors(zeros, (*zeros[:n], x, *zeros[n + 1 :]))
                * minors(zeros, (*zeros[:n], y, *zeros[n + 1 :]))
                for n in range(len(zeros))
            )
            return sympy.cancel(sympy.Add(*shared) / minors(zeros, zeros) ** 2) + int(x == y)

        return covariance(u, v) / _geometric_mean(covariance(u, u), covariance(v, v))

    def _mean_of_random_signs(self, signs: _Slots) -> sympy.Expr:
        if all(self.mean(u) == ZERO for u in signs):
            return _centred_signs(self._correlation, signs)
        means = [*map(self._standard_mean, signs)]
        first, *others = map(normal_erf, means)
        if not others:
            return first
        (second,), rho = others, self._correlation(*signs)
        if self._are_dependent(*signs):
            return rho * (1 - absolute(first - rho * second))
        return 4 * bivariate_normal_cdf(*means, rho) - 1 - first - second

    def mean_of_signs(self, signs: _Slots) -> Formula:
        """Return the mean product of these slots' signs, which is the third rule."""
        fixed, zeros = [u for u in signs if self._are_dependent(u)], self._sharp_zeros
        at_zero = tuple(u for u in fixed if self._minors.vanishes((*zeros, u), (*zeros, _MEANS)))
        mean = _centred_signs(self._correlation_of_noises, at_zero)
        for u in sorted({*fixed} - {*at_zero}):
            value = self._minors((*zeros, u), (*zeros, _MEANS)) / self._minors(zeros, zeros)
            mean *= sign(sympy.cancel(value))
        mean *= self._mean_of_random_signs(tuple(u for u in signs if u not in fixed))
        return self._minors.leaf(mean)


def moment_terms(
    pattern: Pattern,
    variables: Sequence[Hashable],
    mean: Callable[[Any], sympy.Expr],
    covariance: Callable[[Any, Any], sympy.Expr],
    name_minor: Callable[[sympy.Expr], sympy.Expr] = lambda minor: minor,
) -> Terms:
    """Return the mean of a product that the rules reach, with these variables in its slots.

    `name_minor` may give a symbol in place of each determinant of two or more rows.
    """

    def entry(u: int, v: int) -> sympy.Expr:
        if v == _MEANS:
            has_mean = pattern.has_means and pattern.kinds[u] != Kind.POWER
            return mean(variables[u]) if has_mean else sympy.S.Zero
        has_noise = u == v and pattern.kinds[u] in rules.SMOOTH_KINDS
        return covariance(variables[min(u, v)], variables[max(u, v)]) + int(has_noise)

    def mean_of_signs(law: rules.Law, signs: _Slots) -> Formula:
        assert isinstance(law, _LawByMinors)
        return law.mean_of_signs(signs)

    minors = _Minors(pattern, entry, name_minor)
    return minors.terms(rules.mean_of_product(pattern, _LawByMinors(minors), mean_of_signs))
