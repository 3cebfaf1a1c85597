"""Those means of an SGD step that the rules of `closed_forms` reach.

A step has several means, and each is closed as a whole or not at all. Student j steps by dw_j along
each of the sample's fresh inputs, and Ω is the covariance of one input's fields.

- The *learning term* is the matrix H with (HΩ)_jb = E[dw_j λ_b], for unit b's field λ_b. By Stein's
  lemma H is the mean slope of dw in the fields, so Ω is never inverted.
- The *variance term* is E[dw_j dw_l]. Both terms are summed over the inputs.
- Each of the step's other formulas has its own mean. They are each variable's change, any decay,
  and the parts of the matrix A by which the students move along the units' weights.
"""

import functools
import itertools
from collections.abc import Sequence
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
from sgdlimit.theory.means.closed_forms.terms import Polynomial, TooLargeError, total

# One of a step's means: a term in dw, or the mean of another of its formulas.
Part: TypeAlias = Literal["learning", "variance"] | Formula
# In the integrands of one mean. Past this, deriving and computing it would take longer than
# sampling does.
_MAX_TERMS = 12_000


def parts_of(graph: Graph, has_variance: bool) -> tuple[Part, ...]:
    """Return the step's means, each of them once."""
    terms: list[Part] = ["learning", "variance"] if has_variance else ["learning"]
    return *terms, *dict.fromkeys(graph.step.formulas[1:])


def _require_few(terms: int) -> None:
    if terms > _MAX_TERMS:
        raise TooLargeError(f"a mean of the step has over {_MAX_TERMS:,} terms")


def _updates(expansion: Expansion) -> list[list[Polynomial]]:
    """Return the expansion of dw over (input, student)."""
    entries, p = expansion.entries(expansion.graph.step.dw), expansion.graph.p
    return [entries[first : first + p] for first in range(0, len(entries), p)]


def _integrands(expansion: Expansion, averaging: Averaging, part: Part) -> list[Polynomial] | None:
    """Return what is averaged for each entry of a mean, or None if a factor is unreached. The
    variance term has the lower triangle, row by row."""
    graph = expansion.graph
    if isinstance(part, Formula):
        entries = expansion.entries(part)
        _require_few(sum(map(len, entries)))
        return entries
    rows = _updates(expansion)
    if not all(update.is_reached for row in rows for update in row):
        return None
    if part == "variance":
        _require_few(sum(sum(map(len, row)) ** 2 for row in rows) // 2)
        pairs = zip(*np.tril_indices(graph.p), strict=True)
        return [total(row[j] * row[l] for row in rows) for j, l in pairs]
    _require_few(sum(len(update) for row in rows for update in row))
    integrands = []
    for j in range(graph.p):
        slopes = [averaging.slopes(row[j], expansion.input_of(i)) for i, row in enumerate(rows)]
        for unit in range(graph.p + graph.k):
            integrands.append(total(slope[unit] for slope in slopes if unit in slope))
    return integrands


def _part_means(expansion: Expansion, averaging: Averaging, part: Part) -> list[Mean] | None:
    """Return a mean's entries, or None as soon as the rules leave a term of one."""
    if (integrands := _integrands(expansion, averaging, part)) is None:
        return None
    means = list(itertools.takewhile(lambda mean: not mean.left, map(averaging.mean, integrands)))
    return means if len(means) == len(integrands) else None


def _derive(parts: Sequence[Part], expansion: Expansion) -> list[Mean] | None:
    averaging, means = Averaging(expansion.factors), []
    for part in parts:
        if (entries := _part_means(expansion, averaging, part)) is None:
            return None
        means += entries
    return means


def _size(graph: Graph, part: Part) -> int:
    if isinstance(part, Formula):
        return part.size
    return graph.p * (graph.p + graph.k) if part == "learning" else graph.p * (graph.p + 1) // 2


class ClosedStep:
    """The closed forms of some `parts` of a step, which threads may share.

    `operations` is about how many one state takes. Unless it `has_signs`, the means are analytic.
    """

    def __init__(self, graph: Graph, parts: Sequence[Part], means: ClosedMeans) -> None:
        self.parts, self._means = parts, means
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


def _may_pay(expansion: Expansion, has_variance: bool) -> bool:
    """Return whether dw may have a closed form that is small enough, to judge by its first entry.
    So a wide network is refused before it is written out."""
    graph = expansion.graph
    (first,) = expansion.entries(structural.take(graph.step.dw, structural.Window(0, (), ())))
    terms = graph.p * len(first)
    return first.is_reached and (terms * terms // 2 if has_variance else terms) <= _MAX_TERMS


@functools.lru_cache(maxsize=256)
def closed_step(graph: Graph, has_variance: bool) -> ClosedStep | None:
    """Return the closed forms of all of the step's means, or None if any is unreached or too large.
    The variance term counts only if the ODE has it."""
    expansion, parts = Expansion(graph), parts_of(graph, has_variance)
    try:
        if not _may_pay(expansion, has_variance):
            return None
    except TooLargeError:
        return None
    means = closed_means(expansion, functools.partial(_derive, parts))
    return means and ClosedStep(graph, parts, means)
