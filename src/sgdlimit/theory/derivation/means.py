"""The mean of an expanded integrand as one SymPy expression.

Each moment is written out. A term that the rules leave is cut into independent groups of factors,
so that only the groups which they do not reach stay inside an `Expectation`.
"""

import collections
import functools
import operator
from collections.abc import Hashable

import sympy

from sgdlimit.theory.derivation.conversion import Converter
from sgdlimit.theory.derivation.moments import (
    Terms,
    added,
    as_sum,
    as_terms,
    moment_terms,
    multiplied,
)
from sgdlimit.theory.derivation.numbers import exact
from sgdlimit.theory.derivation.special import Expectation, bell, normal_erf
from sgdlimit.theory.means.closed_forms.factors import Factors
from sgdlimit.theory.means.closed_forms.moments import Averaging, Mean, Moment, independent_groups
from sgdlimit.theory.means.closed_forms.terms import Factor, Kind, Term, single

_FUNCTIONS_OF_FORMS = {
    Kind.POWER: lambda u: u,
    Kind.EXP: sympy.exp,
    Kind.SIGN: sympy.sign,
    Kind.ERF: normal_erf,
    Kind.ERF_SLOPE: lambda u: sympy.sqrt(2 / sympy.pi) * bell(u),
}


class SymbolicMeans:
    """The means of terms that refer to these `factors`. Each part is converted only once."""

    def __init__(self, factors: Factors, converter: Converter) -> None:
        self._factors, self._converter, self._averaging = factors, converter, Averaging(factors)
        self._form_parts = functools.cache(converter.form_parts)
        self._covariance = functools.cache(self._covariance_of_forms)
        self._moment = functools.cache(self._moment_terms)
        self._left = functools.cache(self._mean_of_left_term)

    def expression(self, mean: Mean, in_front: set[sympy.Symbol]) -> sympy.Expr:
        """Return a mean, with its terms gathered by their factors in the symbols `in_front`."""
        gathered = collections.defaultdict(list)
        for state_product, terms in self._by_state_product(mean).items():
            factors = sympy.Mul.make_args(state_product)
            front = [x for x in factors if x.free_symbols and x.free_symbols <= in_front]
            rest = sympy.Mul(*(x for x in factors if x not in front))
            gathered[sympy.Mul(*front)].append(multiplied(as_terms(rest), terms))
        return sympy.Add(*(front * as_sum(added(sums)) for front, sums in gathered.items()))

    def _by_state_product(self, mean: Mean) -> dict[sympy.Expr, Terms]:
        """Return what multiplies each product of the factors that no sample changes."""
        sums = collections.defaultdict(list)
        for (state_factors, moments), coefficient in mean.closed.items():
            parts = [as_terms(exact(coefficient)), *map(self._moment, moments)]
            sums[state_factors].append(functools.reduce(multiplied, parts))
        for term, coefficient in mean.left:
            left = self._left(term._replace(state_factors=()))
            sums[term.state_factors].append(multiplied(as_terms(exact(coefficient)), left))
        by_product: dict[sympy.Expr, list[Terms]] = collections.defaultdict(list)
        for state_factors, parts in sums.items():
            by_product[self._converter.state_product(state_factors)] += parts
        return {product: added(parts) for product, parts in by_product.items()}

    def _covariance_of_forms(self, first: int, second: int) -> sympy.Expr:
        (_, left), (_, right) = self._form_parts(first), self._form_parts(second)
        covariance = self._converter.covariance
        return sympy.Add(*(left[x] * right[y] * covariance(x, y) for x in left for y in right))

    def _moment_terms(self, moment: Moment) -> Terms:
        return moment_terms(*moment, lambda form: self._form_parts(form)[0], self._covariance)

    # What the rules leave

    def _factor(self, factor: Factor) -> sympy.Expr:
        if factor.kind in _FUNCTIONS_OF_FORMS:
            return _FUNCTIONS_OF_FORMS[factor.kind](self._converter.form(factor.number))
        return self._converter(self._factors.formulas[factor.number])

    def _single_factors(self, term: Term) -> list[tuple[Term, sympy.Expr]]:
        """Return each factor of a term, both as a term of its own and in SymPy."""
        parts = [(Term(factors=(x,)), self._factor(x)) for x in term.factors]
        for form in term.signs:
            parts.append((Term(signs=frozenset([form])), self._factor(Factor(Kind.SIGN, form))))
        for outcome in term.outcomes:
            indicator = self._factors.draws[outcome.draw].indicators[outcome.number]
            parts.append((Term(outcomes=frozenset([outcome])), self._converter(indicator)))
        return parts

    def _sources(self, factor: sympy.Expr) -> set[Hashable]:
        """Return the fresh inputs and the draws that a factor reads, which are independent."""
        normals, symbols = self._converter.normals, factor.free_symbols
        inputs = {(normals[x].source, normals[x].row) for x in symbols & normals.keys()}
        return {*inputs, *(symbols & self._converter.uniforms)}

    def _mean_of_left_term(self, term: Term) -> Terms:
        """Return the mean of a term that the rules leave, as a product over independent groups."""
        means = []
        for group in independent_groups(self._single_factors(term), lambda x: self._sources(x[1])):
            ((product, _),) = functools.reduce(operator.mul, (single(part) for part, _ in group))
            integrand = functools.reduce(operator.mul, (factor for _, factor in group))
            means.append(self._mean_of_group(product, integrand))
        return functools.reduce(multiplied, means)

    def _mean_of_group(self, term: Term, integrand: sympy.Expr) -> Terms:
        """Return the mean of one independent group, which is given both as a term and in SymPy. It
        is a closed form if the rules reach the group alone, and otherwise an `Expectation`."""
        mean = self._averaging.mean(single(term))
        if mean.left != single(term):
            parts = self._by_state_product(mean).items()
            return added(multiplied(as_terms(product), terms) for product, terms in parts)
        normals, uniforms = (
            sorted(integrand.free_symbols & {*symbols}, key=self._converter.meanings.__getitem__)
            for symbols in (self._converter.normals, self._converter.uniforms)
        )
        if not normals and not uniforms:  # They have cancelled.
            return as_terms(integrand)
        coefficient, random = integrand.as_independent(*normals, *uniforms, as_Add=False)
        covariance = [[self._converter.covariance(x, y) for y in normals] for x in normals]
        return as_terms(coefficient * Expectation(random, normals, covariance, uniforms))
