"""The closed forms of an SGD step's means, from the rules of `closed_forms`.

Student j steps by dw_j along each of the sample's fresh inputs, and Ω is the covariance of one
input's fields. The ODE needs several means of that step, which are its *parts*. A part has a closed
form either in all of its entries or in none. These are the parts:

- The *learning term* is the matrix H with (HΩ)_jb = E[dw_j λ_b], for unit b's field λ_b. By Stein's
  lemma H is the mean slope of dw in the fields, so Ω is never inverted.
- The *variance term* is E[dw_j dw_l]. Its entries are the lower triangle, row by row. Both terms
  are summed over the inputs.
- Each of the step's other formulas is a part too. They are each variable's change, any decay, and
  the blocks of the matrix A by which the students move along the units' weights.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

import numpy as np

from sgdlimit.problem.formulas import structural
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.means.averages.protocol import Bounded
from sgdlimit.theory.means.closed_forms.evaluation import ClosedMeans, closed_means
from sgdlimit.theory.means.closed_forms.expansion import Expansion
from sgdlimit.theory.means.closed_forms.factors import covariance_name
from sgdlimit.theory.means.closed_forms.moments import Averaging, Mean
from sgdlimit.theory.means.closed_forms.rules import UnreachedError
from sgdlimit.theory.means.closed_forms.terms import Polynomial, TooLargeError, total

# One of a step's means: a term in dw, or the mean of another of its formulas.
Part: TypeAlias = Literal["learning", "variance"] | Formula


def parts_of(graph: Graph, has_variance: bool) -> tuple[Part, ...]:
    """Return the step's parts, each of them once. The variance term comes first, since it is the
    most likely to have no closed form."""
    terms: list[Part] = ["variance", "learning"] if has_variance else ["learning"]
    return *terms, *dict.fromkeys(graph.step.formulas[1:])


def variance_entry(j: Array, l: Array) -> Array:
    """Return the place among the variance term's entries of each pair of students with l ≤ j."""
    return np.asarray(j * (j + 1) // 2 + l)


class _Derivation:
    """The means of a step's parts in one expansion. Each part may have up to `max_terms` terms."""

    def __init__(self, expansion: Expansion, max_terms: int) -> None:
        self._expansion, self._graph, self._max_terms = expansion, expansion.graph, max_terms
        self._averaging = Averaging(expansion.factors)

    def _entries(
        self, formula: Formula, rows: int = 1, is_squared: bool = False
    ) -> list[Polynomial]:
        """Return the expansion of each of a formula's entries, which lie in so many `rows`.

        Raise an `UnreachedError` if the rules cannot reach one, and a `TooLargeError` if they have
        too many terms. If `is_squared` is true, the terms that count are those of the products of
        two entries in a row, which the variance term will need.
        """

        def check(entries: list[Polynomial], copies: int = 1) -> None:
            if not all(entry.is_reached for entry in entries):
                raise UnreachedError
            terms = copies * sum(map(len, entries))
            if (terms**2 / (2 * rows) if is_squared else terms) > self._max_terms:
                raise TooLargeError(f"a mean of the step has over {self._max_terms:,} terms")

        # Checking the first entry alone refuses a wide network before all of it is expanded.
        first = structural.take(formula, structural.Window(0, (), ()))
        check(self._expansion.entries(first), copies=formula.size)
        check(entries := self._expansion.entries(formula))
        return entries

    def _integrands(self, part: Part) -> Iterator[Polynomial]:
        """Yield what is averaged for each entry of a part."""
        if isinstance(part, Formula):
            yield from self._entries(part)
            return
        p, step = self._graph.p, self._graph.step
        dw = self._entries(step.dw, step.input_count, is_squared=part == "variance")
        rows = {self._expansion.input_of(i): dw[i * p :][:p] for i in range(step.input_count)}
        for j in range(p):
            if part == "variance":
                for l in range(j + 1):
                    yield total(row[j] * row[l] for row in rows.values())
            else:
                slopes = [self._averaging.slopes(row[j], fresh) for fresh, row in rows.items()]
                for unit in range(p + self._graph.k):
                    yield total(slope[unit] for slope in slopes if unit in slope)

    def means(self, part: Part) -> list[Mean] | None:
        """Return a part's entries, or None if it is too large or the rules leave any term."""
        means = []
        try:
            for mean in map(self._averaging.mean, self._integrands(part)):
                if mean.left:
                    return None
                means.append(mean)
        except (TooLargeError, UnreachedError):
            return None
        return means


def _entry_count(graph: Graph, part: Part) -> int:
    if isinstance(part, Formula):
        return part.size
    return graph.p * (graph.p + graph.k) if part == "learning" else graph.p * (graph.p + 1) // 2


class ClosedStep:
    """The closed forms of some `parts` of a step. Threads may share one.

    `is_whole` says whether these are all of the step's parts. `operations` is about the number of
    arithmetic operations at one state. `has_signs` says whether a mean has the sign of a field in
    it, and if none has, the means are analytic in the overlaps.
    """

    def __init__(
        self, graph: Graph, parts: Sequence[Part], means: ClosedMeans, is_whole: bool
    ) -> None:
        self.parts, self._means, self.is_whole = parts, means, is_whole
        self.operations, self.has_signs = means.operations, means.has_signs
        ends = itertools.accumulate((_entry_count(graph, part) for part in parts), initial=0)
        self._rows = list(itertools.starmap(slice, itertools.pairwise(ends)))

    def __call__(self, omegas: Array, known: Arrays) -> dict[Part, Bounded]:
        """Return each part and its rounding error over (entry, state). `omegas` is over (unit,
        unit, state). `known` has everything else that the lines read, except for the sample."""
        count = omegas.shape[-1]
        values, errors = self._means(known | {covariance_name(): omegas.reshape(-1, count)}, count)
        assert isinstance(errors, np.ndarray)
        rows = zip(self.parts, self._rows, strict=True)
        return {part: Bounded(values[own], errors[own]) for part, own in rows}


@functools.lru_cache(maxsize=256)
def closed_step(
    graph: Graph, has_variance: bool, max_terms: int, needs_all: bool
) -> ClosedStep | None:
    """Return the closed forms of those of the step's parts that have one of up to `max_terms`
    terms.

    Return None if no part has one, or if `needs_all` is true and some part has none. The variance
    term is a part only if `has_variance` is true.
    """
    expansion, parts = Expansion(graph), parts_of(graph, has_variance)
    derivation = _Derivation(expansion, max_terms)
    closed: dict[Part, list[Mean]] = {}
    for part in parts:
        if entries := derivation.means(part):
            closed[part] = entries
        elif needs_all:
            return None

    def derive(other: Expansion) -> list[Mean] | None:
        """Return the same parts in any expansion, such as one for a field that is always 0."""
        means_of = closed.get if other is expansion else _Derivation(other, max_terms).means
        by_part = [means for means in map(means_of, closed) if means]
        return [*itertools.chain(*by_part)] if len(by_part) == len(closed) else None

    means = closed_means(expansion, derive) if closed else None
    if means is None:
        return None
    return ClosedStep(graph, [*closed], means, is_whole=len(closed) == len(parts))
