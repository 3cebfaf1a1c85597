"""The mean of a product of atoms, written out if it is short, and otherwise named.

An *atom* is a factor that `folding.py` keeps whole, such as σ(h₀ + b₀). The atoms fall into
independent groups. If each atom of a group is a function of one normal variable, the group's mean
is a *moment*, such as I₃(u₁, u₂, u₃) = E[σ′(u₁) u₂ σ(u₃)]. Its `Slot`s say which functions those
are, and it depends only on its variables' means μ and covariances C. So one definition serves for
all of its uses. The mean of any other group is left as it is.
"""

import collections
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import ClassVar, NamedTuple

import sympy
from sympy import Expr
from sympy.core.function import AppliedUndef

from sgdlimit.theory.derivation.latex.indices import (
    DistinctCount,
    Equation,
    Mean,
    entry,
    in_order,
    name_of,
)
from sgdlimit.theory.derivation.latex.integrands import WholeUnits
from sgdlimit.theory.derivation.latex.notation import (
    BERNOULLI,
    FIELD,
    NORMAL,
    UNIFORM,
    Notation,
    function,
)
from sgdlimit.theory.derivation.moments import added, as_sum, as_terms, moment_terms, multiplied
from sgdlimit.theory.derivation.numbers import exact
from sgdlimit.theory.means.closed_forms import rules
from sgdlimit.theory.means.closed_forms.moments import independent_groups
from sgdlimit.theory.means.closed_forms.terms import Factor, Kind

_MAX_INLINE_OPERATIONS = 10  # A longer closed form is named.
_MAX_SLOTS = 8  # The mean of a product with more is left as it is.
_ZERO_UNLESS_POSITIVE = "step", "relu"
_LETTERS = "JKLN"  # For moments other than Saad and Solla's I₂, I₃ and I₄.
_SAAD_AND_SOLLA = ["sigma"] * 2, ["sigma'", "", "sigma"], ["sigma'", "sigma'", "sigma", "sigma"]


class Slot(NamedTuple):
    """A function of one normal variable. It is the operation of this `name`, or the power with this
    `exponent` if the name is empty."""

    name: str
    exponent: int = 1

    @property
    def rank(self) -> tuple[int, str, int]:
        """A key that sorts derivatives first, then powers, and then the other functions."""
        return 0 if "'" in self.name else 2 if self.name else 1, self.name, self.exponent

    def at(self, variable: Expr) -> Expr:
        return function(self.name)(variable) if self.name else variable**self.exponent


class Moment(sympy.Function):  # type: ignore[misc]
    """A named moment. Each has a subclass, which sorts the arguments of slots that are alike."""

    slots: ClassVar[tuple[Slot, ...]]
    has_means: ClassVar[bool]

    @classmethod
    def eval(cls, *variables: Expr) -> Expr | None:
        alike = itertools.groupby(zip(cls.slots, variables, strict=True), lambda pair: pair[0])
        ordered = tuple(x for _, pairs in alike for x in in_order(x for _, x in pairs))
        return None if ordered == variables else cls(*ordered)


class _Variable(NamedTuple):
    """The normal variable scale·u + shift, where u is that of a slot."""

    slot: int
    scale: Expr = sympy.S.One
    shift: Expr = sympy.S.Zero


class _Part(NamedTuple):
    """A term of a slot's function: a number times a power of u − μ, times some signs and erfs."""

    coefficient: Expr
    exponent: int
    others: list[tuple[Kind, int, _Variable]]


class Moments:
    """The means of one model's products, and the definitions of the moments that were named."""

    def __init__(self, expansion: WholeUnits, notation: Notation) -> None:
        self._expansion, self._notation = expansion, notation
        self._named: dict[tuple[tuple[Slot, ...], bool], type[Moment]] = {}
        self._minors: dict[Expr, Expr] = {}
        self._closed_form = functools.cache(self._by_the_rules)
        self._group_mean = functools.cache(self._mean_of_group)
        self._by_pairs = functools.cache(self._mean_of_normals)

    def variable(self, slot: int) -> Expr:
        return entry(f"{self._notation.letter('u')}_{{{slot + 1}}}")

    def mean_symbol(self, slot: int) -> Expr:
        return entry(f"{self._notation.letter('mu')}_{{{slot + 1}}}")

    def covariance_symbol(self, *slots: int) -> Expr:
        subscript = "".join(str(slot + 1) for slot in sorted(slots))
        return entry(f"{self._notation.letter('C')}_{{{subscript}}}")

    # Products of atoms

    def __call__(self, atoms: Sequence[Expr]) -> list[Expr]:
        """Return the products whose sum is the mean of the atoms' product."""
        notation = self._notation
        groups = independent_groups(
            filter(notation.is_random, atoms),
            lambda atom: map(notation.source_of, notation.random_leaves(atom)),
        )
        fixed = sympy.Mul(*(atom for atom in atoms if not notation.is_random(atom)))
        means = []
        # Products of normals go first. If the mean of one is 0, no other moment takes up a name.
        for members in sorted(groups, key=lambda group: not all(map(self._family, group))):
            means.append(self._group_mean(self._on_first_inputs(members)))
            if means[-1] == 0:
                return []
        return [fixed * sympy.Mul(*x) for x in itertools.product(*map(sympy.Add.make_args, means))]

    def _on_first_inputs(self, atoms: list[Expr]) -> tuple[Expr, ...]:
        """Return a group with its inputs numbered from 0, since all inputs have one law."""
        normals = (x for atom in atoms for x in self._notation.random_leaves(atom))
        rows = {x: row for x in normals if (row := self._notation.input_of(x)) is not None}
        new_rows = {row: n for n, row in enumerate(sorted({*rows.values()}))}
        moved = {x: x.base[*x.indices[:-2], new_rows[rows[x]], x.indices[-1]] for x in rows}
        return tuple(in_order(atom.xreplace(moved) for atom in atoms))

    def _family(self, atom: Expr) -> str | None:
        """Return the family of a random symbol's law, or None for anything else."""
        is_leaf = isinstance(atom, sympy.Indexed | sympy.Symbol)
        law = self._notation.laws.get(name_of(atom)) if is_leaf else None
        return law.family if law else None

    def _is_linear(self, form: Expr) -> bool:
        parts = [x for x in form.args if self._notation.is_random(x)]
        if form.is_Add or isinstance(form, sympy.Sum) or (form.is_Mul and len(parts) == 1):
            return all(map(self._is_linear, parts))
        return self._family(form) in (FIELD, NORMAL)

    def _mean_of_group(self, atoms: tuple[Expr, ...]) -> Expr:
        families, repeats = {*map(self._family, atoms)}, collections.Counter(atoms)
        if families <= {FIELD, NORMAL}:
            return self._by_pairs(atoms)
        if families == {BERNOULLI}:
            subscripts = [x for atom in atoms for x in getattr(atom, "indices", [sympy.S.Zero])]
            return self._notation.laws[name_of(atoms[0])].chance ** DistinctCount(*subscripts)
        if families == {UNIFORM} and len(repeats) == 1:
            return sympy.Rational(1, len(atoms) + 1)
        slots = []
        for atom, count in repeats.items():
            if self._family(atom) in (FIELD, NORMAL):
                slots.append((Slot("", count), atom))
            elif isinstance(atom, AppliedUndef) and self._is_linear(sympy.Add(*atom.args)):
                if len(atom.args) > 1:
                    return Mean(sympy.Mul(*atoms))
                count = {"sign": count % 2, "step": 1}.get(atom.name, count)
                slots += [(Slot(atom.name), atom.args[0])] * count
            else:
                return Mean(sympy.Mul(*atoms))
        if _has_exclusive_factors(slots):
            return sympy.S.Zero
        if len(slots) > _MAX_SLOTS:
            return Mean(sympy.Mul(*atoms))
        slots.sort(key=lambda pair: pair[0].rank)
        return self._moment(tuple(slot for slot, _ in slots), [form for _, form in slots])

    def _mean_of_normals(self, normals: tuple[Expr, ...]) -> Expr:
        """Return the mean of a product of centred normals, by Isserlis's sum over pairings."""
        if len(normals) % 2 or not normals:
            return sympy.Integer(not normals)
        first, *others = normals
        return sympy.Add(
            *(
                self._notation.covariance(first, other) * term
                for n, other in enumerate(others)
                for term in sympy.Add.make_args(self._by_pairs((*others[:n], *others[n + 1 :])))
            )
        )

    def _moment(self, slots: tuple[Slot, ...], forms: list[Expr]) -> Expr:
        if not any(slot.name for slot in slots):
            pairs = zip(slots, forms, strict=True)
            return self._by_pairs(tuple(x for slot, x in pairs for _ in range(slot.exponent)))
        zeros = {x: sympy.S.Zero for form in forms for x in self._notation.random_leaves(form)}
        means = [_without_empty_sums(form.xreplace(zeros)) for form in forms]
        has_means = any(mean != 0 for mean in means)
        value = self._closed_form(slots, has_means)
        if value is not None:
            value = value.xreplace({name: minor for minor, name in self._minors.items()})
            # With two functions, the closed form may be 0/0 where their variables are one.
            is_plain = sum(bool(slot.name) for slot in slots) == 1 and not any(
                form.has(sympy.Sum) for form in forms
            )
            if value == 0 or (is_plain and sympy.count_ops(value) <= _MAX_INLINE_OPERATIONS):
                numbers = {self.mean_symbol(a): mean for a, mean in enumerate(means)}
                for a, b in itertools.combinations_with_replacement(range(len(forms)), 2):
                    if value.has(symbol := self.covariance_symbol(a, b)):
                        numbers[symbol] = self._covariance(forms[a], forms[b])
                return value.xreplace(numbers)
        return self._name(slots, has_means)(*forms)

    def _covariance(self, first: Expr, second: Expr) -> Expr:
        def loadings(form: Expr) -> Iterator[tuple[Expr, Expr]]:
            for term in sympy.Add.make_args(sympy.expand_mul(form)):
                for normal in self._notation.random_leaves(term):
                    yield normal, term / normal

        pairs = itertools.product(loadings(first), loadings(second))
        return sympy.Add(*(a * b * self._notation.covariance(x, y) for (x, a), (y, b) in pairs))

    def _name(self, slots: tuple[Slot, ...], has_means: bool) -> type[Moment]:
        if (slots, has_means) not in self._named:
            is_saad_and_sollas = any(slots == tuple(map(Slot, names)) for names in _SAAD_AND_SOLLA)
            numbered = (f"J^{{({n})}}" for n in itertools.count(1))
            stems = itertools.chain("I" * is_saad_and_sollas, _LETTERS, numbered)
            taken = {moment.__name__ for moment in self._named.values()}
            name = next(x for stem in stems if (x := f"{stem}_{{{len(slots)}}}") not in taken)
            attributes = {"slots": slots, "has_means": has_means}
            self._named[slots, has_means] = type(name, (Moment,), attributes)
        return self._named[slots, has_means]

    # Closed forms in μ and C

    def _parts(self, number: int, slot: Slot, mean: Expr) -> list[_Part] | None:
        """Return a slot's function as the rules write it, or None if they do not reach it."""
        if not slot.name:
            return [_Part(sympy.S.One, slot.exponent, [])]
        polynomial = self._expansion.of_one_normal(slot.name)
        if not polynomial.is_reached:
            return None
        parts = []
        for term, size in polynomial:
            coefficient = exact(size) * self._notation.state_product(term.state_factors)
            factors = [*term.factors, *(Factor(Kind.SIGN, form) for form in sorted(term.signs))]
            others = []
            for kind, form in (factor for factor in factors if factor.kind != Kind.POWER):
                shift, loadings = self._notation.form_parts(form)
                (scale,) = loadings.values()
                others.append((kind, 0, _Variable(number, scale, shift)))
            power = len(factors) - len(others)
            for n in range(power + 1) if mean != 0 else [power]:
                binomial = math.comb(power, n) * mean ** (power - n)
                parts.append(_Part(coefficient * binomial, n, others))
        return parts

    def _by_the_rules(self, slots: tuple[Slot, ...], has_means: bool) -> Expr | None:
        """Return a moment's closed form, or None if the rules do not reach it."""
        means = [self.mean_symbol(n) * int(has_means and x.name != "") for n, x in enumerate(slots)]
        by_slot = [*map(self._parts, itertools.count(), slots, means)]
        if any(parts is None for parts in by_slot):
            return None

        def mean(x: _Variable) -> Expr:
            return x.scale * means[x.slot] + x.shift

        def covariance(x: _Variable, y: _Variable) -> Expr:
            return x.scale * y.scale * self.covariance_symbol(x.slot, y.slot)

        sums = []
        for parts in itertools.product(*(parts or [] for parts in by_slot)):
            factors = [(Kind.POWER, x.exponent, _Variable(n)) for n, x in enumerate(parts)]
            factors = [x for x in factors if x[1]] + [x for part in parts for x in part.others]
            terms = as_terms(sympy.Mul(*(part.coefficient for part in parts)))
            if factors:
                kinds, exponents, variables = zip(*sorted(factors, key=lambda x: x[0]), strict=True)
                is_shifted = any(mean(x) != 0 for kind, _, x in factors if kind != Kind.POWER)
                pattern = rules.Pattern(kinds, exponents, is_shifted)
                if pattern.is_odd:
                    continue
                if rules.closed_form(pattern) is None:
                    return None
                value = moment_terms(pattern, variables, mean, covariance, self._name_minor)
                terms = multiplied(terms, value)
            sums.append(terms)
        return as_sum(added(sums))

    def _name_minor(self, minor: Expr) -> Expr:
        """Return a stand-in for a minor. Two that differ only in their signs share one."""
        variances = {self.covariance_symbol(slot, slot) for slot in range(_MAX_SLOTS)}
        if is_usually_negative(minor, variances):
            return -self._name_minor(-minor)
        return self._minors.setdefault(minor, sympy.Dummy(real=True))

    def definitions(self, used: set[type[Moment]]) -> list[Equation]:
        """Return the definitions of these moments, and then those of the minors Λ in them."""
        moments = sorted(used, key=lambda moment: (len(moment.slots), moment.__name__))
        values = [self._closed_form(moment.slots, moment.has_means) for moment in moments]
        uses = collections.Counter(
            x for value in values if value is not None for x in sympy.preorder_traversal(value)
        )
        names, minors = {}, list[Equation]()
        for minor, stand_in in self._minors.items():
            names[stand_in] = minor
            if uses[stand_in] * sympy.count_ops(minor) > 5:
                names[stand_in] = entry(f"{self._notation.letter('Lambda')}_{{{len(minors) + 1}}}")
                minors.append(Equation(names[stand_in], minor))
        equations = []
        for moment, value in zip(moments, values, strict=True):
            variables = [*map(self.variable, range(len(moment.slots)))]
            left = moment(*variables, evaluate=False)
            mean = Mean(sympy.Mul(*map(Slot.at, moment.slots, variables)))
            equations.append(Equation(left, mean if value is None else value.xreplace(names), mean))
        return equations + minors


def is_usually_negative(polynomial: Expr, variances: Collection[Expr]) -> bool:
    """Return whether a polynomial is negative where the variances are 1 and its other symbols are
    small. Exactly one of a polynomial and its opposite is so, since a tie goes by their form."""
    values = {x: 1 if x in variances else sympy.Rational(1, 64) for x in polynomial.free_symbols}
    size = sympy.S(polynomial.xreplace(values))
    return bool(size.is_negative or (size == 0 and polynomial.could_extract_minus_sign()))


def _has_exclusive_factors(slots: Sequence[tuple[Slot, Expr]]) -> bool:
    """Return whether a product is always 0, as step(u)·step(−u) is. Each slot has its variable."""
    variables = [variable for slot, variable in slots if slot.name in _ZERO_UNLESS_POSITIVE]
    return any((u + v).expand() == 0 for u, v in itertools.combinations(variables, 2))


def _without_empty_sums(expression: Expr) -> Expr:
    return expression.replace(lambda x: isinstance(x, sympy.Sum) and x.function == 0, lambda _: 0)
