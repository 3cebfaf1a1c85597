"""Simplifying a short closed entry by the steps that one would take by hand.

Squared lengths are positive, and so is a parameter such as a threshold, if that decides a sign and
the model's own value is positive. The terms with the same functions, roots and power of γ are then
gathered, and each group's coefficient is cancelled and factored.
"""

import collections
import math
from collections.abc import Collection, Iterable

import sympy
from sympy import Expr

from sgdlimit.theory.derivation.latex.moments import is_usually_negative
from sgdlimit.theory.derivation.latex.naming import rebuilt
from sgdlimit.theory.derivation.special import bivariate_normal_cdf, normal_erf

# Factoring is slow past these limits. The terms are counted as if all sums were multiplied out.
_MAX_TERMS, _MAX_TERMS_IN_AN_ARGUMENT, _MAX_SYMBOLS = 400, 16, 8
_RATE_SYMBOLS = {"gamma", "alpha", "batch", "momentum"}  # A factor in only these comes first.


def _as_positive(symbols: Iterable[Expr]) -> dict[Expr, Expr]:
    return {x: sympy.Symbol(x.name, positive=True) for x in symbols}


def deciding_signs(entries: Iterable[Expr], positive: Collection[Expr]) -> set[Expr]:
    """Return those of the `positive` symbols that decide a sign or a step in the entries."""
    jumps = (x.args[0] for entry in entries for x in entry.atoms(sympy.sign, sympy.Heaviside))
    known = _as_positive(positive)
    decided = (x for x in jumps if sympy.sign(x.xreplace(known)).is_number)
    return {symbol for x in decided for symbol in x.free_symbols if symbol in known}


def _term_count(x: Expr) -> int:
    """Return a bound on the terms that an expression has when it is multiplied out."""
    if x.is_Add or x.is_Mul:
        return sum(map(_term_count, x.args)) if x.is_Add else math.prod(map(_term_count, x.args))
    if x.is_Pow and x.exp.is_Rational:
        power = abs(x.exp.p) // x.exp.q
        return math.comb(_term_count(x.base) + power - 1, power)
    return 1


def _is_polynomial(x: Expr) -> bool:
    return not x.has(sympy.Function) and all(
        power.exp.is_Integer and power.exp > 0 for power in x.atoms(sympy.Pow)
    )


def _with_positive_factors(product: Expr) -> Expr:
    """Return an equal product whose polynomial factors are positive near Q = P = 1 and M = 0.

    So PQ − M² keeps the form that it has under a root, and 1 − c and c − 1 become the same factor.
    """
    positive = {x for x in product.free_symbols if x.is_positive}
    factors = []
    for factor in sympy.Mul.make_args(product):
        base, exponent = factor.as_base_exp()
        is_a_polynomial_factor = base.is_Add and exponent.is_Integer and _is_polynomial(base)
        if is_a_polynomial_factor and is_usually_negative(base, positive):
            factors += [(-base) ** exponent, (-1) ** exponent]
        else:
            factors.append(factor)
    return sympy.Mul(*factors)


def _products(x: Expr) -> list[Expr]:
    """Return the terms of an expression, with each sum that is a factor multiplied out."""
    if x.is_Add:
        return [product for term in x.args for product in _products(term)]
    products = [sympy.S.One]
    for factor in sympy.Mul.make_args(x):
        terms = _products(factor) if factor.is_Add else [factor]
        products = [product * term for product in products for term in terms]
    return products


def _gathered(total: Expr) -> Expr:
    """Return a sum with one factored coefficient for each product of functions, roots and γ."""
    groups = collections.defaultdict(list)
    for product in _products(total):
        rate = shared = coefficient = sympy.S.One
        for factor in sympy.Mul.make_args(product):
            base, exponent = factor.as_base_exp()
            if base.free_symbols and {x.name for x in base.free_symbols} <= _RATE_SYMBOLS:
                rate *= factor
            elif exponent.is_Rational and _is_polynomial(base):
                shared *= base ** (exponent % 1)
                coefficient *= base ** (exponent // 1)
            else:
                shared *= factor
        groups[rate, shared].append(coefficient)
    by_rate = collections.defaultdict(list)
    for (rate, shared), coefficients in groups.items():
        total = sympy.Add(*coefficients)
        factored = _with_positive_factors(sympy.factor(total))
        by_rate[rate].append(min(shared * factored, shared * total, key=sympy.count_ops))
    return sympy.Add(*(rate * sympy.Add(*terms) for rate, terms in by_rate.items()))


def _with_plain_arguments(x: Expr) -> Expr:
    """Return an expression in which equal arguments of roots and functions also look alike."""
    x = rebuilt(x, [*map(_with_plain_arguments, x.args)])
    if x.is_Add and not x.has(sympy.Function) and _term_count(x) <= _MAX_TERMS_IN_AN_ARGUMENT:
        return min(x, x.expand(), key=sympy.count_ops)
    if x.is_Mul or (x.is_Pow and x.exp.is_Integer):
        return _with_positive_factors(x)
    if x.is_Pow and x.base.is_Add and x.exp.is_Rational and not x.exp.is_Integer:
        number, rest = x.base.primitive()
        return number**x.exp * rest**x.exp
    if isinstance(x, bivariate_normal_cdf) and 0 in x.args[:2]:
        bound, rho = x.args[0] + x.args[1], x.args[2]
        if bound.could_extract_minus_sign():
            return bivariate_normal_cdf(0, -bound, rho) + normal_erf(bound) / 2
        return bivariate_normal_cdf(0, bound, rho)
    return x


def tidied(entry: Expr, positive: Collection[Expr]) -> Expr:
    """Return an entry that is equal to this one wherever the given symbols are positive."""
    if len(entry.free_symbols) > _MAX_SYMBOLS or entry.has(sympy.Piecewise, sympy.Float):
        return entry
    known = _as_positive(positive)
    plain = _with_plain_arguments(entry.xreplace(known))
    if _term_count(plain) <= _MAX_TERMS:
        plain = min(_gathered(plain), plain, key=sympy.count_ops)
    return plain.xreplace({value: symbol for symbol, value in known.items()})
