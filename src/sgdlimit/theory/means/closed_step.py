"""Those means of an SGD step that the rules of `closed_forms` reach.

A step has several means, and each is closed as a whole or not at all. Student j steps by dw_j along
each of the sample's fresh inputs, and Ω is the covariance of one input's fields.

- The *learning term* is the matrix H with (HΩ)_jb = E[dw_j λ_b], for unit b's field λ_b. By Stein's
  lemma H is the mean slope of dw in the fields, so Ω is never inverted.
- The *variance term* is E[dw_j dw_l]. Its entries are the lower triangle, row by row. Both terms
  are summed over the inputs.
- Each of the step's other formulas has its own mean. They are each variable's change, any decay,
  and the parts of the matrix A by which the students move along the units' weights.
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
    """Return the step's means, each of them once. The one that is most often left comes first."""
    terms: list[Part] = ["variance", "learning"] if has_variance else ["learning"]
    return *terms, *dict.fromkeys(graph.step.formulas[1:])


def variance_entry(j: Array, l: Array) -> Array:
    """Return the place among the variance term's entries of each pair of students with l ≤ j."""
    return np.asarray(j * (j + 1) // 2 + l)


class _Derivation:
    """The means of a step's parts in one expansion. Each may have up to so many terms."""

    def __init__(self, expansion: Expansion, max_terms: int) -> None:
        self._expansion, self._graph, self._max_terms = expansion, expansion.graph, max_terms
        self._averaging = Averaging(expansion.factors)

    def _entries(
        self, formula: Formula, rows: int = 1, is_squared: bool = False
    ) -> list[Polynomial]:
        """Return a formula's expansion in so many rows, or raise unless it is reached and small.
        If it `is_squared`, the products of each row's entries count."""

        def check(entries: list[Polynomial], copies: int = 1) -> None:
            if not all(entry.is_reached for entry in entries):
                raise UnreachedError
            terms = copies * sum(map(len, entries))
            if (terms**2 / (2 * rows) if is_squared else terms) > self._max_terms:
                raise TooLargeError(f"a mean of the step has over {self._max_terms:,} terms")

        # The first entry refuses a wide network before all of it is written out.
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


def _size(graph: Graph, part: Part) -> int:
    if isinstance(part, Formula):
        return part.size
    return graph.p * (graph.p + graph.k) if part == "learning" else graph.p * (graph.p + 1) // 2


class ClosedStep:
    """The closed forms of some `parts` of a step, which threads may share.

    `is_whole` says whether they are all of its parts, and `operations` is about how many one state
    takes. Unless `has_signs` is true, the means are analytic in the overlaps.
    """

    def __init__(
        self, graph: Graph, parts: Sequence[Part], means: ClosedMeans, is_whole: bool
    ) -> None:
        self.parts, self._means, self.is_whole = parts, means, is_whole
        self.operations, self.has_signs = means.operations, means.has_signs
        ends = itertools.accumulate((_size(graph, part) for part in parts), initial=0)
        self._rows = list(itertools.starmap(slice, itertools.pairwise(ends)))

    def __call__(self, omegas: Array, known: Arrays) -> dict[Part, Bounded]:
        """Return each part and its rounding error over (entry, state). `omegas` is over (unit,
        unit, state), and `known` has all else that the lines read but the sample."""
        count = omegas.shape[-1]
        values, errors = self._means(known | {covariance_name(): omegas.reshape(-1, count)}, count)
        assert isinstance(errors, np.ndarray)
        rows = zip(self.parts, self._rows, strict=True)
        return {part: Bounded(values[own], errors[own]) for part, own in rows}


@functools.lru_cache(maxsize=256)
def closed_step(
    graph: Graph, has_variance: bool, max_terms: int, needs_all: bool
) -> ClosedStep | None:
    """Return the closed forms of those of the step's means that have one of up to so many terms.
    Return None if none has, or if one has not and the caller `needs_all`. The variance term counts
    only if the ODE has it."""
    expansion, parts = Expansion(graph), parts_of(graph, has_variance)
    derivation = _Derivation(expansion, max_terms)
    closed: dict[Part, list[Mean]] = {}
    for part in parts:
        if entries := derivation.means(part):
            closed[part] = entries
        elif needs_all:
            return None

    def derive(other: Expansion) -> list[Mean] | None:
        """Return the same parts in any expansion, such as one in which a field vanishes."""
        again = closed.get if other is expansion else _Derivation(other, max_terms).means
        by_part = [means for means in map(again, closed) if means]
        return [*itertools.chain(*by_part)] if len(by_part) == len(closed) else None

    means = closed_means(expansion, derive) if closed else None
    if means is None:
        return None
    return ClosedStep(graph, [*closed], means, is_whole=len(closed) == len(parts))
