"""What the factors of terms stand for, and the means and covariances of their linear forms.

A sample's *normals* are its fresh inputs' fields, the label's noise ζ and any `normal()` draws. A
*linear form* is a sum of normals and a mean, with coefficients that no sample changes. The fields
of one input have the covariance Ω, and all else is independent. With a spectrum, a field is the sum
of independent parts from the *bands* of coordinates that share an eigenvalue.
"""

import copy
import functools
import math
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

from sgdlimit.problem.formulas import arrays, structural
from sgdlimit.problem.formulas.algebra import ONE, ZERO, call, multiply, sum_of
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol
from sgdlimit.theory.means.closed_forms.terms import (
    Factor,
    Kind,
    Outcome,
    Polynomial,
    Term,
    constant,
    single,
    total,
)

# A larger constant stays a factor of its own, outside a term's coefficient. Otherwise a mask such
# as 1e30 would round away the coefficients that are added to it, before it cancels.
_MAX_COEFFICIENT = 1e4
T = TypeVar("T", bound=Hashable)


class Normal(NamedTuple):
    """One normal of a sample. Two are independent unless they share their `source` and `row`."""

    source: str  # The name of a fresh input, or of a draw.
    row: int  # Which of those inputs it belongs to, or which entry of the draw it is.
    unit: int | None = None  # For a field, its index among the students and then the teachers.
    band: int | None = None  # For a part of a field, its band.


class Form(NamedTuple):
    """The linear form mean + Σ loading·normal. No sample changes its mean or its loadings."""

    mean: Polynomial
    loadings: tuple[tuple[Normal, Polynomial], ...]


class Draw(NamedTuple):
    """A discrete draw. Each list has an entry for each of its outcomes."""

    indicators: list[Formula]
    chances: list[Polynomial]  # They may read the fields and earlier draws.


class Numbering(Generic[T]):
    """A list in which each item stands once."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self._numbers: dict[T, int] = {}

    def __getitem__(self, number: int) -> T:
        return self.items[number]

    def number(self, item: T) -> int:
        """Return the item's place, after adding it if it is new."""
        if item not in self._numbers:
            self._numbers[item] = len(self.items)
            self.items.append(item)
        return self._numbers[item]

    def copy(self) -> "Numbering[T]":
        other = copy.copy(self)
        other.items, other._numbers = [*self.items], {**self._numbers}
        return other


def covariance_name(band: int | None = None) -> str:
    """Return the name of the symbol for the covariance of the fields, or of one band's parts of
    them. Its entries are over (unit, unit)."""
    return "Ω" if band is None else f"Ω of band {band}"


def entry_of(symbol: Symbol, place: int) -> Formula:
    return structural.take(symbol, structural.Window(place, (), ()))


def symbol_and_place(leaf: Formula) -> tuple[Symbol, int] | None:
    """Return what `entry_of` was given, or None if the formula is not an entry of a symbol."""
    match leaf:
        case Symbol():
            return leaf, 0
        case Call("index", (Symbol() as symbol, Constant(place))):
            return symbol, int(place)
    return None


class Factors:
    """The tables that the numbers in a `Term` refer to, for a model with so many units.

    A *state factor* is a formula that no sample changes. `formulas` has those, and also the uniform
    and the unreached factors. `sample_symbols` has the formula by which the model's lines read each
    normal, such as h[0].
    """

    def __init__(self, unit_count: int) -> None:
        self.unit_count = unit_count
        self.formulas: Numbering[Formula] = Numbering()
        self.forms: Numbering[Form] = Numbering()
        self.draws: list[Draw] = []
        self.sample_symbols: dict[Normal, Formula] = {}
        self.covariance = functools.cache(self._covariance)
        self._state_product = functools.cache(self._multiply_state_factors)

    def with_same_forms(self) -> "Factors":
        """Return new tables, in which the forms so far keep their numbers."""
        other = Factors(self.unit_count)
        other.formulas, other.forms = self.formulas.copy(), self.forms.copy()
        return other

    # From formulas, normals and forms to polynomials

    def state_factor(self, formula: Formula) -> Polynomial:
        """Return a formula that no sample changes as one term, with its products taken apart."""
        match arrays.folded(formula):
            case Constant(value) if abs(value) <= _MAX_COEFFICIENT:
                return constant(value)
            case Call("negative", (inner,)):
                return self.state_factor(inner) * -1
            case Call("*" | "chain", (left, right)) if formula.length < 100:
                return self.state_factor(left) * self.state_factor(right)
            case Call("/", (left, right)) if left != ONE and formula.length < 100:
                return self.state_factor(left) * self.state_factor(call("/", 1, right))
            case folded:
                return single(Term(state_factors=(self.formulas.number(folded),)))

    def normal(self, normal: Normal) -> Polynomial:
        number = self.forms.number(Form(Polynomial(), ((normal, constant(1)),)))
        return single(Term(factors=(Factor(Kind.POWER, number),)))

    def formula_factor(self, kind: Kind, formula: Formula) -> Polynomial:
        return single(Term(factors=(Factor(kind, self.formulas.number(formula)),)))

    def function_of_form(self, kind: Kind, number: int) -> Polynomial:
        if kind == Kind.SIGN:
            return single(Term(signs=frozenset([number])))
        return single(Term(factors=(Factor(kind, number),)))

    def linear_form(self, polynomial: Polynomial) -> Form | None:
        """Return a polynomial that has no signs or outcomes as a form, or None unless it is one."""
        loadings: dict[int, list[tuple[Term, float]]] = {}
        for term, coefficient in polynomial:
            match term.factors:
                case ():
                    pass
                case (Factor(Kind.POWER, number),):
                    loadings.setdefault(number, []).append((Term(term.state_factors), coefficient))
                case _:
                    return None
        return Form(
            polynomial.part(lambda term: not term.factors),
            tuple((self.normal_of(x), Polynomial(loadings[x])) for x in sorted(loadings)),
        )

    def normal_of(self, number: int) -> Normal:
        """Return the normal that the factor of the kind `POWER` with this number stands for."""
        return self.forms[number].loadings[0][0]

    def form_polynomial(self, number: int) -> Polynomial:
        mean, loadings = self.forms[number]
        return total([mean, *(loading * self.normal(normal) for normal, loading in loadings)])

    # From polynomials back to formulas

    def _multiply_state_factors(self, numbers: tuple[int, ...]) -> Formula:
        if not numbers:
            return ONE
        return multiply(self._state_product(numbers[:-1]), self.formulas[numbers[-1]], "chain")

    def state_product(self, numbers: tuple[int, ...]) -> Formula:
        """Return the product of some state factors. It is 0 if one is, even if another is NaN."""
        return self._state_product(numbers)

    def _factor_formula(self, factor: Factor) -> Formula:
        if factor.kind in (Kind.UNIFORM, Kind.UNREACHED):
            return self.formulas[factor.number]
        if factor.kind == Kind.POWER:
            return self.sample_symbols[self.normal_of(factor.number)]
        form = self.formula(self.form_polynomial(factor.number))
        if factor.kind == Kind.ERF_SLOPE:
            return multiply(Constant(math.sqrt(2 / math.pi)), call("bell", form))
        return call({Kind.EXP: "exp", Kind.ERF: "normal_erf", Kind.SIGN: "sign"}[factor.kind], form)

    def _indicator(self, outcome: Outcome) -> Formula:
        return self.draws[outcome.draw].indicators[outcome.number]

    def formula(self, polynomial: Polynomial) -> Formula:
        """Return a polynomial with no factor δ as a formula in the graph's symbols."""
        summands = []
        for term, coefficient in polynomial:
            factors = [*term.factors, *(Factor(Kind.SIGN, x) for x in sorted(term.signs))]
            parts = (
                *map(self._indicator, sorted(term.outcomes)),
                *map(self._factor_formula, factors),
            )
            product = self.state_product(term.state_factors)
            for part in parts:
                product = multiply(product, part, "chain")
            summands.append(multiply(Constant(coefficient), product))
        return sum_of(summands)

    # The law of the forms

    def mean(self, form: int) -> Formula:
        return self.formula(self.forms[form].mean)

    def _normals_covariance(self, first: Normal, second: Normal) -> Formula:
        bands = {first.band, second.band} - {None}
        if (first.source, first.row) != (second.source, second.row) or len(bands) > 1:
            return ZERO
        if first.unit is None or second.unit is None:
            return ONE
        row, column = sorted([first.unit, second.unit])
        matrix = Symbol(covariance_name(*bands), self.unit_count**2)
        return entry_of(matrix, row * self.unit_count + column)

    def _covariance(self, first: int, second: int) -> Formula:
        """Return the covariance of two forms. It is called as `covariance`, which has a cache."""
        if first > second:
            return self.covariance(second, first)
        return sum_of(
            multiply(self.formula(left * right), covariance)
            for x, left in self.forms[first].loadings
            for y, right in self.forms[second].loadings
            if (covariance := self._normals_covariance(x, y)) != ZERO
        )

    def gross_variance(self, form: int) -> Formula:
        """Return the variance that a form would have if its normals were independent. Rounding
        leaves its true variance known only to about 1e-16 of this."""
        return sum_of(
            multiply(self.formula(loading * loading), self._normals_covariance(normal, normal))
            for normal, loading in self.forms[form].loadings
        )
