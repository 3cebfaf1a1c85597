"""The kernel that sums an integrand over points, with a point in each lane."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sgdlimit.kernels import special
from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import aligned_zeros
from sgdlimit.kernels.linear_algebra import add_multiple, dot, dots
from sgdlimit.kernels.primitives import (
    Buffer,
    Index,
    Operand,
    Value,
    Variable,
    equal,
    fma,
    local,
    loop,
    maximum,
    minimum,
    real,
    several_at_a_time,
    where,
)
from sgdlimit.problem.formulas.lowering import Repeated, Vector, compute
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.means import sobol
from sgdlimit.theory.means.quadrature.integrand import Integrand

_TOGETHER = 16  # Groups of points times outcomes, whose products are added in one pass.
_Known = dict[Formula, Vector]


def _laid_out(parts: list[Any], numbers: Buffer) -> _Known:
    """Each part's entries, which follow one another among these numbers."""
    firsts = np.cumsum([0, *(part.size for part in parts)]).tolist()
    return {part: numbers[first:] for part, first in zip(parts, firsts, strict=False)}


def _products(x: Buffer, rows: Buffer, count: Index, out: Buffer) -> None:
    """out[i] = x·rows[i], for the first so many rows."""
    for some in several_at_a_time(0, count):
        for i, entry in zip(some, dots(x, [rows[i] for i in some], rows.shape[1]), strict=True):
            out[i] = entry


class Outcome(NamedTuple):
    """One outcome of the summed draws, at one point."""

    number: Index
    weight: Value
    entries: list[Callable[[Index], Operand]]  # For each formula, and then for any scale·dw.
    extras: list[Vector]


class PointEvaluator:
    """Computes an integrand at points, for one state. `loadings` turn normals into fields, and the
    shift into its fields."""

    def __init__(self, of: Integrand, loadings: Buffer, given: Buffer) -> None:
        self._of, self._graph, n = of, of.graph, of.graph.p + of.graph.k
        self._of_normals = loadings.reshape(n, n)
        self._of_shift = loadings[n * n :].reshape(n, of.graph.k)
        self._mean_eigenvalue, self._known = given[0], _laid_out(of.state_symbols, given[1:])
        self.unshifted = local("unshifted", n)  # The fields g of the last point.

    def _compute(self, formulas: list[Formula], known: _Known) -> list[Vector]:
        return compute(formulas, known, self._graph.kernel_functions)

    def _with_fields(self, fields: Buffer, scale: Operand) -> _Known:
        graph, squared_length = self._graph, Repeated(self._mean_eigenvalue * scale * scale)
        of_teachers = {graph.teacher_fields: fields[graph.p :], graph.input_length: squared_length}
        return {graph.student_fields: fields, **of_teachers}  # type: ignore[dict-item]

    def _draws(self, normals: Buffer) -> _Known:
        found = _laid_out(self._of.draws, normals)
        for symbol in self._of.draws:
            if self._graph.draws.get(symbol) == "uniform":
                normal, uniform = found[symbol], local("uniform", symbol.size)
                for i in loop(symbol.size):
                    uniform[i] = fma(special.normal_erf(normal[i]), 0.5, 0.5)
                found[symbol] = uniform
        return found

    def _shifted(self, g: Buffer, scale: Operand, shift: list[Vector]) -> Buffer:
        p, k = self._graph.p, self._graph.k
        fields, shifts = local("fields", p + k), local("shifts", k)
        for r in loop(k if shift else 0):
            shifts[r] = shift[0][r]
        for a in loop(g.length):
            fields[a] = dot(self._of_shift[a], shifts, k if shift else 0, start=g[a] * scale)
        return fields

    def _weight(self, probability: Value, known: _Known, chances: list[Vector]) -> Value:
        """That of this point with this outcome."""
        has_both_noises = self._graph.label_noise in self._of.summed
        weight = Variable("weight", probability * (0.5 if has_both_noises else 1))
        for coin, chance in zip(self._of.bernoullis, chances, strict=True):
            for i in loop(coin.size):
                q = minimum(maximum(real(chance[i]), 0), 1)
                weight.value *= where(known[coin][i] > 0, q, 1 - q)
        return real(weight.value)

    def _entry(self, vector: Vector, factor: Operand, weight: Value, index: Index) -> Operand:
        """Return 0 for an outcome that cannot happen, at which a line need not have a value."""
        value: Operand = vector[index] * factor
        return where(equal(weight, 0), 0, real(value)) if self._of.bernoullis else value

    def each_outcome(
        self, point: Buffer, probability: Value, outcomes: Buffer, extras: Sequence[Formula] = ()
    ) -> Iterator[Outcome]:
        """Loop over the outcomes at a point. `extras` are further formulas to compute in each."""
        of, g, n = self._of, self.unshifted, self._graph.p + self._graph.k
        _products(point, self._of_normals, n, g)
        at_point = self._known | self._draws(point[n:])
        if not self._graph.is_mixture:
            at_point |= self._with_fields(g, 1.0)
        once = of.shared_parts
        at_point |= zip(once, self._compute(once, at_point), strict=True)

        for number in loop(len(of.outcomes)):
            known = at_point | _laid_out(of.summed, outcomes[number])
            scale, *shift = self._compute(of.scale_and_shift, known)
            if self._graph.is_mixture:
                known |= self._with_fields(self._shifted(g, scale[0], shift), scale[0])
            chances = [coin.operands[0] for coin in of.bernoullis]
            values = self._compute([*of.results, *extras, *chances], known)
            others = values[len(of.results) :]
            weight = self._weight(probability, known, others[len(extras) :])
            factors = [1.0] * len(of.formulas) + [scale[0]] * bool(of.dw_moments)
            entries: list[Callable[[Index], Operand]] = [
                functools.partial(self._entry, vector, factor, weight)
                for vector, factor in zip(values, factors, strict=False)
            ]
            yield Outcome(number, weight, entries, others[: len(extras)])


class _Sums:
    """The running sums of one state."""

    def __init__(self, of: Integrand, loadings: Buffer, given: Buffer, out: Buffer) -> None:
        self._of, self._graph, self._out = of, of.graph, out
        self._sampler = PointEvaluator(of, loadings, given)
        p, n, outcomes = of.graph.p, of.graph.p + of.graph.k, len(of.outcomes)
        self.groups = groups = max(_TOGETHER // outcomes, 1)
        # For the groups that are added together: g, Σ weight·scale·dw, scale·dw and that weighted.
        self._g = local("g", n * groups).reshape(n, groups)
        self._learning = local("learning", p * groups).reshape(p, groups)
        self._updates = local("updates", p * groups * outcomes).reshape(p, groups * outcomes)
        self._weighted = local("weighted", p * groups * outcomes).reshape(p, groups * outcomes)

    def add_point(self, point: Buffer, group: Index, outcomes: Buffer) -> None:
        of, p, n = self._of, self._graph.p, self._graph.p + self._graph.k
        for j in loop(p if of.dw_moments else 0):
            self._learning[j, group] = 0
        for number, weight, entries, _ in self._sampler.each_outcome(
            point, point[of.dimensions], outcomes
        ):
            sums = self._out
            for formula, entry in zip(of.formulas, entries, strict=False):
                for i in loop(formula.size):
                    sums[i] = fma(weight, entry(i), sums[i])
                sums = sums[formula.size :]
            for j in loop(p if of.dw_moments else 0):
                update, column = entries[-1](j), group * len(of.outcomes) + number
                self._updates[j, column], self._weighted[j, column] = update, weight * update
                self._learning[j, group] += weight * update
        for a in loop(n if of.dw_moments else 0):
            self._g[a, group] = self._sampler.unshifted[a]

    def add_products(self, learning: Buffer, variance: Buffer) -> None:
        """Of the groups that have been added since the last call. Only the lower triangle of the
        variance is found."""
        p, n = self._graph.p, self._graph.p + self._graph.k
        found = local("products", n)
        for j in loop(p):
            _products(self._learning[j], self._g, n, found)
            add_multiple(learning[j], 1.0, found, n)
            if self._of.dw_moments == 2:
                _products(self._weighted[j], self._updates, j + 1, found)
                add_multiple(variance[j], 1.0, found, j + 1)


@Kernel
def _sum_over_points(
    of: Integrand,
    loadings: Buffer,
    given: Buffer,
    outcomes: Buffer,
    points: Buffer,
    out: Buffer,
    learning: Buffer,
    variance: Buffer,
) -> None:
    for state in loop(loadings.length):
        sums = _Sums(of, loadings[state], given[state], out.in_lanes()[state])
        for first in loop(0, points.length, sums.groups):
            for group in loop(sums.groups):
                sums.add_point(points.in_lanes()[first + group], group, outcomes)
            if of.dw_moments:
                sums.add_products(learning.in_lanes(), variance.in_lanes())


class States(NamedTuple):
    """Each array but `inputs` has the states as its first axis."""

    omega: Array  # The covariance of the unshifted fields. Its teachers' block is that of all.
    with_teachers: Array  # The products of all rows with the teachers', which no spectrum weights.
    inputs: Arrays
    mean_eigenvalue: float


class PointMeans(NamedTuple):
    """Means over some points. The last two are those of a single state."""

    formula_means: list[Array]  # Each over (state, entry).
    learning: Array
    variance: Array


def state_arrays(of: Integrand, states: States) -> tuple[Array, Array]:
    """Return the two arrays that a `Sampler` reads, with a row for each state."""
    count, roots = len(states.omega), sobol.teachers_first_root(states.omega, of.graph.k)
    loadings = np.concatenate([x.reshape(count, -1) for x in (roots, states.with_teachers)], axis=1)
    given = np.empty((count, 1 + sum(each.size for each in of.state_symbols)))
    given[:, 0], first = states.mean_eigenvalue, 1
    for symbol in of.state_symbols:
        given[:, first : first + symbol.size] = states.inputs[symbol.name].T
        first += symbol.size
    return np.ascontiguousarray(loadings), given


def means_over_points(
    of: Integrand, loadings: Array, given: Array, sets: Sequence[Array]
) -> PointMeans:
    """Return the means over all of these sets of points, at the states of `loadings_and_given`."""
    ends = [0, *itertools.accumulate(each.size for each in of.formulas)]
    rows = of.graph.p if of.dw_moments else 0
    shapes = (len(given), ends[-1]), (rows, of.graph.p + of.graph.k), (rows, of.graph.p)
    sums = [aligned_zeros(*shape) for shape in shapes]
    for points in sets:
        _sum_over_points(of, loadings, given, of.outcomes, points, *sums)
    out, learning, variance = (each.sum(axis=-1) / len(sets) for each in sums)
    formula_means = [out[:, first:stop] for first, stop in itertools.pairwise(ends)]
    return PointMeans(formula_means, learning, variance)
