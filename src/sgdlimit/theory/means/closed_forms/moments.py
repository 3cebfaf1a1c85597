"""The mean of an expanded integrand, as a sum of products of moments.

Each discrete draw's outcomes are replaced by their chances, and a product of signs of *parallel*
forms, such as h − 1 and h + 1, by a sum of those signs. Then a term's factors are sorted into
groups that share no input and no draw, and so are independent. The mean of one group is a *moment*.
It has a `Pattern`, for which `rules.py` has one closed form, whatever linear forms stand in it. For
an erf network, the moments are Saad and Solla's I₂, I₃ and I₄.
"""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from sgdlimit.problem.formulas.algebra import call
from sgdlimit.theory.means.closed_forms import rules
from sgdlimit.theory.means.closed_forms.factors import Factors, Normal, Numbering
from sgdlimit.theory.means.closed_forms.rules import Pattern
from sgdlimit.theory.means.closed_forms.terms import (
    Factor,
    Kind,
    Outcome,
    Polynomial,
    Term,
    TooLargeError,
    collected,
    constant,
    single,
    total,
)

_MAX_FACTORS = 64  # In one term.
T = TypeVar("T")


class Moment(NamedTuple):
    pattern: Pattern
    forms: tuple[int, ...]  # The number of the linear form in each slot.


class MeanTerm(NamedTuple):
    """A product of formulas that no sample changes, by their numbers, and of moments."""

    state_factors: tuple[int, ...]
    moments: tuple[Moment, ...]


class Mean(NamedTuple):
    """A mean as the sum of its `closed` terms times their coefficients, plus the mean of the terms
    that are `left` because the rules do not reach them."""

    closed: dict[MeanTerm, float]
    left: Polynomial


def independent_groups(
    factors: Iterable[T], sources_of: Callable[[T], Iterable[Hashable]]
) -> list[list[T]]:
    """Sort factors into as many groups as possible, no two of which share a source of randomness.
    `sources_of` gives the inputs and the draws that a factor reads."""
    groups: list[tuple[set[Hashable], list[T]]] = []
    for factor in factors:
        sources, members = set(sources_of(factor)), [factor]
        for group in [group for group in groups if group[0] & sources]:
            groups.remove(group)
            sources, members = sources | group[0], members + group[1]
        groups.append((sources, members))
    return [members for _, members in groups]


class Averaging:
    """The means of polynomials whose terms refer to these `factors`."""

    def __init__(self, factors: Factors) -> None:
        self._factors = factors
        self._chance_of_all = functools.cache(self._joint_chance)
        directions = Numbering[Hashable]()  # Parallel forms have the same number here.
        self._direction = functools.cache(lambda x: directions.number(factors.forms[x].loadings))
        self._signs_reduced = functools.cache(self._without_parallel_forms)
        self._moments_of = functools.cache(self._moments)

    def mean(self, integrand: Polynomial) -> Mean:
        closed, left = [], list(integrand.part(lambda term: not term.is_reached))
        for term, coefficient in self.reduced(integrand.part(lambda term: term.is_reached)):
            if (product := self._moments_of(term.factors, term.signs)) is None:
                left.append((term, coefficient))
            else:
                number, moments = product
                closed.append((MeanTerm(term.state_factors, moments), number * coefficient))
        return Mean(collected(closed), Polynomial(left))

    def slopes(self, integrand: Polynomial, fresh: Normal) -> dict[int, Polynomial]:
        """Return, by the unit, the integrand's slope in that unit's field of the `fresh` input.

        By Stein's lemma, the mean of the integrand times the field of unit b is the sum over the
        units c of the mean slope in c times Ω_cb. That holds across jumps, since a slope has the δ
        of each sign. The integrand may have no unreached factor.
        """
        parts = collections.defaultdict(list)
        for term, coefficient in self.reduced(integrand):
            for form, slope in self._slopes_in_forms(term):
                for normal, loading in self._factors.forms[form].loadings:
                    if normal.unit is not None and normal._replace(unit=None) == fresh:
                        parts[normal.unit].append(loading * slope * coefficient)
        return {unit: total(slopes) for unit, slopes in parts.items()}

    def _slopes_in_forms(self, term: Term) -> list[tuple[int, Polynomial]]:
        """Return each factor's form, and the term with that factor replaced by its slope."""
        factors, slopes = self._factors, []
        for form in sorted(term.signs):
            rest = single(term._replace(signs=term.signs - {form}))
            slopes.append((form, rest * factors.function_of_form(Kind.SIGN_SLOPE, form)))
        for place, (kind, form) in enumerate(term.factors):
            rest = single(term._replace(factors=term.factors[:place] + term.factors[place + 1 :]))
            if kind == Kind.POWER:
                slopes.append((form, rest))
            elif kind == Kind.EXP:
                slopes.append((form, single(term)))
            elif kind == Kind.ERF:
                slopes.append((form, rest * factors.function_of_form(Kind.ERF_SLOPE, form)))
            elif kind == Kind.ERF_SLOPE:  # σ″(u) = −u σ′(u).
                slopes.append((form, single(term, -1) * factors.form_polynomial(form)))
        return slopes

    def reduced(self, integrand: Polynomial) -> Polynomial:
        """Return a polynomial that has the same mean given the normals. It has no outcomes, and
        none of its terms has the signs of two parallel forms."""
        terms = []
        for term, coefficient in self.over_outcomes(integrand):
            if (signs := self._signs_reduced(term.signs)) is None:
                terms.append((term, coefficient))
            else:
                terms += single(term._replace(signs=frozenset()), coefficient) * signs
        return Polynomial(terms)

    def _without_parallel_forms(self, signs: frozenset[int]) -> Polynomial | None:
        """Return a product of signs as a sum in which no term has two parallel forms.

        Return None if the product already has no such pair. If no sample changes u − v, then sign u
        · sign v = 1 − sign(u − v)·(sign u − sign v).
        """
        factors, forms = self._factors, self._factors.forms
        first_forms: dict[int, int] = {}
        for v in sorted(signs):
            if (u := first_forms.setdefault(self._direction(v), v)) != v:
                order = call("sign", factors.formula(forms[u].mean - forms[v].mean))
                first, second = (factors.function_of_form(Kind.SIGN, x) for x in (u, v))
                pair = constant(1) - factors.state_factor(order) * (first - second)
                return self.reduced(single(Term(signs=signs - {u, v})) * pair)
        return None

    def over_outcomes(self, integrand: Polynomial) -> Polynomial:
        """Return the integrand's mean over the discrete draws, given the sample's normals."""
        by_outcomes = collections.defaultdict(list)
        for term, coefficient in integrand:
            by_outcomes[term.outcomes].append((term._replace(outcomes=frozenset()), coefficient))
        return total(
            Polynomial(terms) * self._chance_of_all(outcomes) if outcomes else Polynomial(terms)
            for outcomes, terms in by_outcomes.items()
        )

    def _joint_chance(self, outcomes: frozenset[Outcome]) -> Polynomial:
        """Return the chance of all these outcomes. The last draw's may depend on earlier ones."""
        last = max(outcomes)
        chance = self._factors.draws[last.draw].chances[last.number]
        return self.over_outcomes(chance * single(Term(outcomes=outcomes - {last})))

    def _moments(
        self, factors: tuple[Factor, ...], signs: frozenset[int]
    ) -> tuple[float, tuple[Moment, ...]] | None:
        """Return the mean of these factors as a number times some moments, or None if the rules do
        not reach it."""
        uniforms = collections.Counter(x for x in factors if x.kind == Kind.UNIFORM)
        number = 1 / math.prod(power + 1 for power in uniforms.values())
        if len(factors) + len(signs) > _MAX_FACTORS:
            raise TooLargeError(f"a product has over {_MAX_FACTORS} random factors")
        on_forms = [x for x in factors if x.kind != Kind.UNIFORM]
        on_forms += [Factor(Kind.SIGN, form) for form in signs]
        moments = []
        for group in independent_groups(on_forms, self._sources):
            moment = self._moment(group)
            if moment.pattern.is_odd:
                return 0.0, ()
            is_one_power = moment.pattern.kinds == (Kind.POWER,)
            if is_one_power and self._factors.normal_of(moment.forms[0]).unit is None:
                number *= math.prod(range(1, len(group), 2))  # A standard normal's moment.
            else:
                moments.append(moment)
        if any(rules.closed_form(moment.pattern) is None for moment in moments):
            return None
        return number, tuple(sorted(moments))

    def _sources(self, factor: Factor) -> list[tuple[str, int]]:
        """Return the inputs and the draws that a factor's linear form reads."""
        return [(x.source, x.row) for x, _ in self._factors.forms[factor.number].loadings]

    def _moment(self, group: list[Factor]) -> Moment:
        powers = collections.Counter(x.number for x in group if x.kind == Kind.POWER)
        slots = [(Kind.POWER, exponent, form) for form, exponent in powers.items()]
        slots += [(kind, 0, form) for kind, form in group if kind != Kind.POWER]
        kinds, exponents, forms = zip(*sorted(slots), strict=True)
        has_means = any(self._factors.forms[form].mean for form in forms)
        return Moment(Pattern(kinds, exponents, has_means), forms)
