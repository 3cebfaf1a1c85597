"""Writing all entries of an array as one formula in its indices, with sums over units.

Each entry is a sum of products of *atoms*. An atom is an entry of an array, such as Q₀₁, or any
expression that belongs to at most one unit of each kind, such as σ(h₀ + b₀) or sign(z₀ + z₁). Atoms
that differ only in their units have one *shape*. `orbits` finds the sums from the shapes alone, and
the arguments inside an atom are then folded in the same way.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import sympy
from sympy import Expr

from sgdlimit.theory.derivation.latex import orbits
from sgdlimit.theory.derivation.latex.indices import (
    Index,
    SymmetricEntry,
    Unit,
    delta,
    in_order,
    new_index,
    subscripts_in,
    unit,
)
from sgdlimit.theory.derivation.numbers import exact
from sgdlimit.theory.means.closed_forms.terms import collected

_MAX_RENAMINGS = 24  # Of a summand's indices, in the search for others that are equal to it.
_THE_ENTRY = 0  # The shape of a factor that says which entry of the array a term belongs to.

Terms: TypeAlias = list[tuple[tuple[Expr, ...], float]]  # Products of atoms, with coefficients.
# A function that takes a summand's atoms, and returns the products whose sum stands in their place.
Finish: TypeAlias = Callable[[Sequence[Expr]], Iterable[Expr]]


class NotAlikeError(Exception):
    """Permuting the units changes the formula in more than its subscripts."""


class _Shape(NamedTuple):
    indices: tuple[Index, ...]
    expression: Expr

    def at(self, subscripts: Iterable[Expr]) -> Expr:
        return self.expression.xreplace(dict(zip(self.indices, subscripts, strict=True)))


def product(atoms: Sequence[Expr]) -> list[Expr]:
    """Finish a summand by multiplying its atoms."""
    return [sympy.Mul(*atoms)]


def terms_of(expression: Expr, is_kept_whole: Callable[[Expr], bool]) -> Terms:
    """Return the terms of a sum. A factor that is itself a sum is multiplied out, unless it is to
    be kept whole."""
    terms: Terms = []
    for term in sympy.Add.make_args(expression):
        products: Terms = [((), 1.0)]
        for factor in sympy.Mul.make_args(term):
            base, exponent = factor.as_base_exp()
            repeats = int(exponent) if exponent.is_Integer and exponent > 0 else 0
            for atom in [base] * repeats or [factor]:
                if atom.is_Number:
                    parts: Terms = [((), float(atom))]
                elif atom.is_Add and not is_kept_whole(atom):
                    parts = terms_of(atom, is_kept_whole)
                else:
                    parts = [((atom,), 1.0)]
                products = [(x + y, a * b) for x, a in products for y, b in parts]
        terms += products
    return terms


def _swapped(expression: Expr, pairs: Iterable[tuple[Unit, Unit]]) -> Expr:
    return expression.xreplace({x: y for pair in pairs for x, y in (pair, pair[::-1])})


def _count_of(subscript: Unit, expression: Expr) -> int:
    return sum(part == subscript for part in sympy.preorder_traversal(expression))


class Folding:
    """Writes sums over the kinds of units in `counts`, which has the number of units of each kind.

    Units of any other kind stay as they are. A method raises a `NotAlikeError` if the formula does
    not treat the units of one kind alike.
    """

    def __init__(self, counts: Mapping[str, int]) -> None:
        self._counts = counts
        self._shapes: list[_Shape] = [_Shape((), sympy.S.One)]
        self._shape_numbers: dict[Expr, int] = {}
        self._symmetric: set[int] = set()
        self._factor = functools.cache(self._as_factor)
        self._argument = functools.cache(self._fold_argument)

    def _all(self, kind: str) -> list[Unit]:
        return [unit(kind, number) for number in range(self._counts[kind])]

    def _units(self, parts: Iterable[Expr]) -> list[Unit]:
        return [x for x in parts if isinstance(x, Unit) and x.kind in self._counts]

    # Atoms

    def _own_unit(self, atom: Expr, kind: str) -> list[Unit]:
        """Return the unit of this kind that an atom belongs to, or none if it treats all alike."""
        read = [x for x in self._units(subscripts_in(atom)) if x.kind == kind]
        if len(read) < 2:
            return read

        def are_alike(units: list[Unit]) -> bool:
            return all(_swapped(atom, [(units[0], other)]) == atom for other in units[1:])

        if are_alike(self._all(kind)):
            return []

        def preference(own: Unit) -> tuple[int, object]:  # It decides between just two units.
            first = _swapped(atom, [(own, unit(kind, 0))])
            return -_count_of(own, atom), sympy.default_sort_key(first)

        owners = [own for own in read if are_alike([x for x in self._all(kind) if x != own])]
        if not owners:
            raise NotAlikeError
        return [min(owners, key=preference)]

    def _as_factor(self, atom: Expr) -> orbits.Factor:
        if isinstance(atom, sympy.Indexed):
            own = self._units(atom.indices)
            first = atom.xreplace({x: unit(x.kind, 0) for x in own})
        else:
            own = [x for kind in self._counts for x in self._own_unit(atom, kind)]
            first = _swapped(atom, [(x, unit(x.kind, 0)) for x in own])
        if first not in self._shape_numbers:
            shape = self._shape(first, tuple(new_index(x.kind) for x in own))
            self._shape_numbers[first] = len(self._shapes)
            if isinstance(atom, SymmetricEntry) and atom.indices[-1] in own:
                self._symmetric.add(len(self._shapes))
            self._shapes.append(shape)
        units = [(x.kind, x.number) for x in own]
        if self._shape_numbers[first] in self._symmetric:
            units[-2:] = sorted(units[-2:])
        return self._shape_numbers[first], tuple(units)

    def _shape(self, first: Expr, indices: tuple[Index, ...]) -> _Shape:
        """Return the shape of an atom that belongs to the unit 0 of each index's kind."""
        if isinstance(first, sympy.Indexed):
            unused = iter(indices)
            subscripts = (next(unused) if self._units([x]) else x for x in first.indices)
            return _Shape(indices, first.func(first.base, *subscripts))
        own = [unit(index.kind, 0) for index in indices]
        if {*self._units(subscripts_in(first))} <= {*own}:
            return _Shape(indices, first.xreplace(dict(zip(own, indices, strict=True))))
        kinds = tuple(index.kind for index in indices)
        if first.is_Add:
            return _Shape(indices, self._argument(first, kinds).at(indices))
        if not all(isinstance(argument, Expr) for argument in first.args):
            raise NotAlikeError
        arguments = (self._argument(argument, kinds).at(indices) for argument in first.args)
        return _Shape(indices, first.func(*arguments))

    def _fold_argument(self, first: Expr, kinds: tuple[str, ...]) -> _Shape:
        """Fold an expression that belongs to the unit 0 of each of these kinds."""
        entries = {}
        for units in itertools.product(*map(self._all, kinds)):
            moved = _swapped(first, [(x, unit(x.kind, 0)) for x in units])
            entries[units] = terms_of(moved, is_kept_whole=lambda _: True)
        indices = tuple(map(new_index, kinds))
        return _Shape(indices, self.fold(entries, indices, product))

    # Sums

    def fold(
        self, entries: Mapping[tuple[Unit, ...], Terms], indices: Sequence[Index], finish: Finish
    ) -> Expr:
        """Return the formula in these indices that gives each of an array's entries."""
        polynomial = collected(
            (tuple(sorted([(_THE_ENTRY, place), *map(self._factor, atoms)])), coefficient)
            for units, terms in entries.items()
            for place in [tuple((x.kind, x.number) for x in units)]
            for atoms, coefficient in terms
        )
        search = orbits.Orbits(self._counts, self._symmetric)
        if not search.is_invariant(polynomial):
            raise NotAlikeError
        summed_indices: dict[str, list[Index]] = collections.defaultdict(list)
        summands = []
        for ((_, own_labels), *factors), coefficient in search.templates(polynomial).items():
            named: dict[orbits.Unit, Index] = {}
            deltas = [
                delta(named.setdefault(label, index), index)
                for label, index in zip(own_labels, indices, strict=True)
            ]
            others = [*dict.fromkeys(x for _, labels in factors for x in labels if x not in named)]
            named |= zip(
                others, _distinct_indices([kind for kind, _ in others], summed_indices), strict=True
            )
            atoms = [self._shapes[shape].at(map(named.get, labels)) for shape, labels in factors]
            for summand in finish(atoms):
                total = self._sum(summand, [named[label] for label in others], summed_indices)
                summands.append(sympy.Mul(exact(coefficient), *deltas, total))
        return sympy.Add(*summands)

    def _sum(self, summand: Expr, indices: list[Index], pool: dict[str, list[Index]]) -> Expr:
        """Return a product's sum over some indices. These are renamed to the first in the `pool`,
        so that equal sums look the same. Factors that do not read them stand before the sum."""
        for factor in sympy.Mul.make_args(summand):
            base = factor.as_base_exp()[0]
            for index in indices if isinstance(base, sympy.KroneckerDelta) else ():
                if index in base.args:
                    (other,) = {*base.args} - {index}
                    rest = [x for x in indices if x != index]
                    return self._sum(summand.xreplace({index: other}), rest, pool)
        read = sorted((x for x in indices if x in subscripts_in(summand)), key=lambda x: x.kind)
        outside = [math.prod(self._counts[x.kind] for x in indices if x not in read)]
        inside: list[Expr] = []
        for factor in sympy.Mul.make_args(summand):
            (outside if {*read}.isdisjoint(subscripts_in(factor)) else inside).append(factor)
        if not read:
            return sympy.Mul(*outside)
        new = _distinct_indices([index.kind for index in read], pool)
        orders = itertools.product(
            *(itertools.permutations(x) for _, x in itertools.groupby(new, lambda x: x.kind))
        )
        renamed = (
            sympy.Mul(*inside).xreplace(dict(zip(read, itertools.chain(*order), strict=True)))
            for order in itertools.islice(orders, _MAX_RENAMINGS)
        )
        limits = ((index, 0, self._counts[index.kind] - 1) for index in new)
        return sympy.Mul(*outside, sympy.Sum(in_order(renamed)[0], *limits))


def _distinct_indices(kinds: Sequence[str], pool: dict[str, list[Index]]) -> list[Index]:
    """Return distinct indices of these kinds: the first in the pool, which grows as needed."""
    indices = []
    for place, kind in enumerate(kinds):
        earlier = kinds[:place].count(kind)
        if earlier == len(pool[kind]):
            pool[kind].append(new_index(kind))
        indices.append(pool[kind][earlier])
    return indices
