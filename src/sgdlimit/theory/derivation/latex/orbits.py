"""Writing a polynomial that permuting the units leaves unchanged as a few sums over the units.

A *factor* is a shape, such as "an entry of Q", with the units that it reads. Each shape is known
here only by its number. A *template* is a product of factors that have *labels* in place of units.
It stands for the sum over all values of its labels, whether they are distinct or not.

Templates are subtracted from the polynomial until nothing is left, so their sum is the polynomial
whichever are chosen. The choice decides only how short the result is.
"""

import collections
import itertools
import math
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from sgdlimit.theory.means.closed_forms.terms import TooLargeError

_ROUNDING = 1e-12  # Two coefficients are equal if they differ by less than this share.
_MAX_CANDIDATES = 60  # The templates that are tried for one term.
_MAX_SPLIT_PLACES = 12  # A label that stands in more places than this is never split.
# The search may write out so many of its templates' products, and so many more for each term.
_MAX_INSTANCES, _MAX_INSTANCES_A_TERM = 500_000, 20

Unit: TypeAlias = tuple[str, int]  # A kind such as "student", and a number. A label is the same.
Factor: TypeAlias = tuple[int, tuple[Unit, ...]]  # A shape's number, and its units.
Product: TypeAlias = tuple[Factor, ...]  # Sorted, and with repeats.
Terms: TypeAlias = dict[Product, float]


def _units_in(product: Product) -> list[Unit]:
    return list(dict.fromkeys(unit for _, units in product for unit in units))


def _rounded(x: float) -> float:
    return float(f"{x:.9e}")


def _are_equal(x: float, y: float) -> bool:
    return math.isclose(x, y, rel_tol=_ROUNDING)


class _Choice(NamedTuple):
    """A multiple of a template. The best has the largest `gain`, which is how much subtracting it
    takes from the sizes of the coefficients. If two gain as much, the smaller multiple is safer."""

    gain: float
    smallness: float
    template: Product
    coefficient: float


class Orbits:
    """The permutations of units, of which there are `counts` of each kind. A shape that is among
    the `symmetric` ones does not depend on the order of its last two units."""

    def __init__(self, counts: Mapping[str, int], symmetric: Container[int]) -> None:
        self._counts, self._symmetric = counts, symmetric
        self._instances_left = _MAX_INSTANCES

    def _renamed(self, product: Product, new: Mapping[Unit, Unit]) -> Product:
        factors = []
        for shape, old_units in product:
            units = [new.get(unit, unit) for unit in old_units]
            if shape in self._symmetric:
                units[-2:] = sorted(units[-2:])
            factors.append((shape, tuple(units)))
        return tuple(sorted(factors))

    def is_invariant(self, terms: Terms) -> bool:
        """Return whether no permutation changes the terms. A swap and a cycle generate them all."""
        for kind, count in self._counts.items():
            swap = {(kind, 0): (kind, 1), (kind, 1): (kind, 0)}
            cycle = {(kind, n): (kind, (n + 1) % count) for n in range(count)}
            for permutation, (term, value) in itertools.product([swap, cycle], terms.items()):
                if not _are_equal(terms.get(self._renamed(term, permutation), 0), value):
                    return False
        return True

    def _instances(self, template: Product) -> Iterator[Product]:
        labels = _units_in(template)
        values = ([(kind, n) for n in range(self._counts[kind])] for kind, _ in labels)
        for units in itertools.product(*values):
            self._instances_left -= 1
            if self._instances_left < 0:
                raise TooLargeError("the sums over units would take too long to find")
            yield self._renamed(template, dict(zip(labels, units, strict=True)))

    def _splits(self, template: Product, kinds: Container[str]) -> Iterator[Product]:
        """Yield each template in which a new label has taken some of the places of an old one."""
        labels = _units_in(template)
        for label in (label for label in labels if label[0] in kinds):
            new = label[0], 1 + max(n for _, n in labels)
            places = [
                (i, j) for i, (_, units) in enumerate(template)
                for j, unit in enumerate(units) if unit == label
            ]  # fmt: skip
            for size in range(1, len(places) if len(places) <= _MAX_SPLIT_PLACES else 0):
                for moved in itertools.combinations(places[1:], size):
                    yield tuple(
                        (shape, tuple(new if (i, j) in moved else x for j, x in enumerate(units)))
                        for i, (shape, units) in enumerate(template)
                    )

    def _with_labels_in_order(self, template: Product) -> Product:
        labels = _units_in(template)
        return self._renamed(template, {x: (x[0], n) for n, x in enumerate(labels)})

    def _candidates(self, term: Product, terms: Terms) -> list[Product]:
        """Return templates that have this term among their products, and none but the `terms`.

        With two students, Σ a_m a_n I(j, l, m, n) has no product with four distinct ones. So where
        a term reads every unit of a kind, one unit may be standing for several labels.
        """
        used = collections.Counter(kind for kind, _ in _units_in(term))
        kinds = [kind for kind in used if used[kind] == self._counts[kind]]
        candidates, seen, waiting = list[Product](), set(), [term]
        while waiting and len(candidates) < _MAX_CANDIDATES:
            template = self._with_labels_in_order(waiting.pop())
            if template not in seen:
                seen.add(template)
                if all(product in terms for product in self._instances(template)):
                    candidates.append(template)
                    waiting += self._splits(template, kinds)
        return candidates

    def _multiples(self, template: Product, terms: Terms) -> Iterator[_Choice]:
        """Yield each multiple of a template that cancels at least one of the terms."""
        repeats = collections.Counter(self._instances(template))
        pairs = [(terms[product], count) for product, count in repeats.items()]
        for ratio in {_rounded(x / count): x / count for x, count in pairs}.values():
            gain = sum(abs(x) - abs(x - ratio * count) for x, count in pairs)
            yield _Choice(_rounded(gain), -_rounded(abs(ratio)), template, ratio)

    def templates(self, invariant: Terms) -> Terms:
        """Return templates with their coefficients, whose sum is this invariant polynomial.

        The terms with the most distinct units go first, and among those, the ones whose first
        factor has the most. If no candidate fits a term, its own template cancels all terms like
        it, and adds only terms with fewer distinct units. So the search ends.
        """
        left, templates = dict(invariant), collections.defaultdict[Product, float](float)
        self._instances_left = _MAX_INSTANCES + _MAX_INSTANCES_A_TERM * len(left)
        while left:
            most = max(len(_units_in(term)) for term in left)
            in_turn = (term for term in left if len(_units_in(term)) == most)
            for term in sorted(in_turn, key=lambda term: -len({*term[0][1]})):
                if term in left:
                    *_, template, coefficient = self._choose(term, left)
                    templates[template] += coefficient
                    self._subtract(template, coefficient, left)
        return templates

    def _choose(self, term: Product, terms: Terms) -> _Choice:
        choices = [x for y in self._candidates(term, terms) for x in self._multiples(y, terms)]
        if choices:
            return max(choices)
        return _Choice(0, 0, term, terms[term] / [*self._instances(term)].count(term))

    def _subtract(self, template: Product, coefficient: float, terms: Terms) -> None:
        for product, count in collections.Counter(self._instances(template)).items():
            if _are_equal(terms.get(product, 0), coefficient * count):
                del terms[product]
            else:
                terms[product] = terms.get(product, 0) - coefficient * count
