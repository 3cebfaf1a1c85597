"""Each entry's rate in α, and each measure, as an integrand whose mean over one sample it is.

A step adds (DᵀG + AR)/d to the students' rows, where G has the sample's fresh inputs, and R the
rows of the students and the teachers. Let λ be the fields of G, and Ω the overlaps among R. In α,
the overlap of student j with unit b then gains the mean of

    c (Dᵀλ + AΩ)_jb − decay_j Ω_jb/batch,        where c = schedule/(batch (1 − momentum)).

If b is a student too, the overlap gains the like from b's own step, and c² (DᵀD)_jb from both. A
variable v gains the mean of dv/batch. On the sphere, each student also shrinks as fast as it would
have grown.

With a spectrum, a *band* is a set of coordinates with the eigenvalue s and the share r. Its own
overlaps follow the same equation, with its part of λ, and with the factor s·r on DᵀD. The overlaps
Q and M add up those of the bands, each times its s.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from sgdlimit.problem.formulas.algebra import ONE, ZERO, broadcast, call
from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, map_nodes
from sgdlimit.problem.language.axes import measure_dims
from sgdlimit.problem.language.equations import graph_of, measure_names, parameter_values
from sgdlimit.problem.language.graph import MEAN_EIGENVALUE
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts import first_values
from sgdlimit.theory.means.closed_forms.expansion import Expansion
from sgdlimit.theory.means.closed_forms.factors import covariance_name, entry_of
from sgdlimit.theory.means.closed_forms.terms import Polynomial, constant, total

_BAND_NAMES = ("Q_band", "M_band", "P_band", "band_eigenvalue", "band_share")


class Key(NamedTuple):
    """An entry of a named array, or a named number. Its text is the name of its symbol."""

    name: str
    indices: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.name}[{', '.join(map(str, self.indices))}]" if self.indices else self.name


def band_count(model: Model) -> int:
    """Return the number of bands whose overlaps the state holds, which is 0 with no spectrum."""
    return 0 if model.spectrum is None else len(bands(model).eigenvalues)


def band_overlaps_name(band: int) -> str:
    """Return the name of the symbol for one band's overlaps. Its entries are over (unit, unit)."""
    return f"the overlaps in band {band}"


def shapes_of(model: Model) -> dict[str, tuple[int, ...]]:
    """Return the shape of each block of the state and of each measure, as results have them."""
    p, k, count, graph = model.p, model.k, band_count(model), graph_of(model)
    by_band = {"Q_band": (count, p, p), "M_band": (count, p, k)} if count else {}
    measures = {name: tuple(measure_dims(graph, name).values()) for name in measure_names(model)}
    return {"Q": (p, p), "M": (p, k), **first_values.shapes({}, model), **by_band, **measures}


def own_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """Return the shape of each numeric key, parameter and variable, which lines read by name."""
    parameters = {name: value.shape for name, value in parameter_values(model).items()}
    return parameters | first_values.shapes({}, model)


def check_names(model: Model) -> None:
    """Refuse a name of the user's whose symbols or keys could be taken for those of an overlap."""
    shapes = own_shapes(model) | dict.fromkeys(graph_of(model).tables, ())
    shapes |= {x: tuple(measure_dims(graph_of(model), x).values()) for x in measure_names(model)}
    for name, shape in shapes.items():
        if (name == "P" and len(shape) == 2) or (
            name in _BAND_NAMES and model.spectrum is not None
        ):
            meaning = "the teachers' overlaps" if name == "P" else "a property of the bands"
            raise ValueError(f"in a derived ODE, {name} is {meaning}; give yours another name")


def _is_overlap(model: Model, name: str) -> bool:
    return name in ("Q", "M") or (name in _BAND_NAMES and model.spectrum is not None)


def key_count(model: Model) -> int:
    """Return the length of `keys_of`, which may be far too long to list."""
    repeats = math.comb(model.p, 2) * (1 + band_count(model))
    return sum(map(math.prod, shapes_of(model).values())) - repeats


def keys_of(model: Model) -> list[Key]:
    """Return each entry of the state and of the measures, but for those below Q's diagonal."""
    return [
        Key(name, indices)
        for name, shape in shapes_of(model).items()
        for indices in itertools.product(*map(range, shape))
        if not (_is_overlap(model, name) and name.startswith("Q") and indices[-2] > indices[-1])
    ]


class _Weighting(NamedTuple):
    """A weighted sum over the bands. Each inner list has an entry for each unit."""

    fields: list[list[Polynomial]]  # There is a list for each fresh input.
    overlaps: list[list[Polynomial]]  # There is a list for each unit.
    trace: Polynomial  # The factor on DᵀD.


class Integrands:
    """The integrands of a model's keys, in the terms of one expansion of its graph.

    `dw` has D over (input, student), and `rate_factor` is the factor c on D and A.
    """

    def __init__(self, model: Model, expansion: Expansion) -> None:
        self._model, self._expansion, self._graph = model, expansion, graph_of(model)
        self._shapes, self._units = shapes_of(model), range(model.p + model.k)
        self._state_factor = expansion.factors.state_factor
        self._entries = functools.cache(self._expand)
        self._weighting = functools.cache(self._sum_over_bands)
        self._variance = functools.cache(self._product_of_updates)
        self.growth = functools.cache(self._growth)

        p, step = model.p, self._graph.step
        has_batch = model.batch > 1 or "batch" in self._graph.parameters
        self._per_step = self._state_factor(call("/", 1, Symbol("batch")) if has_batch else ONE)
        self.rate_factor = self._per_step
        if model.momentum or "momentum" in self._graph.parameters:
            self.rate_factor *= self._state_factor(call("/", 1, call("-", 1, Symbol("momentum"))))
        if self._graph.has_schedule:
            self.rate_factor *= self._state_factor(Symbol("schedule"))
        dw = self._entries(step.dw, step.input_count * p)
        self.dw = [dw[first : first + p] for first in range(0, len(dw), p)]

    def _simplified(self, node: Formula) -> Formula:
        """Return a node's value if it is fixed, or 0 for a maximum that only prevents overflow."""
        graph = self._graph
        match node:
            case Symbol(name) if name in graph.first_values and name not in self._shapes:
                return graph.first_values[name]  # It is a second layer that is not trained.
            case Symbol("schedule") if not graph.has_schedule:
                return ONE
            case Symbol(MEAN_EIGENVALUE.name) if self._model.spectrum is None:
                return ONE
            case Call("larger" | "largest"):
                return broadcast(ZERO, node.size)
        return node

    def _expand(self, formula: Formula | None, size: int) -> Sequence[Polynomial]:
        """Return so many entries of a formula. One may stand for all, and None for zeros."""
        entries = self._expansion.entries(map_nodes(formula or ZERO, self._simplified))
        return entries * (size // len(entries))

    def _matrix_rows(self, name: str) -> list[list[Polynomial]]:
        """Return the rows of the symmetric matrix over the units that has this name."""
        count = len(self._units)
        matrix = Symbol(name, count**2)
        return [
            [
                self._state_factor(entry_of(matrix, min(j, b) * count + max(j, b)))
                for b in self._units
            ]
            for j in self._units
        ]

    def _sum_over_bands(self, chosen: int | None, is_weighted: bool) -> _Weighting:
        """Return one chosen band alone, or the sum of all, times their eigenvalues if weighted."""
        inputs, field, count = range(len(self.dw)), self._expansion.field, band_count(self._model)
        whole_fields = [[field(row, b) for b in self._units] for row in inputs]
        if not count:
            return _Weighting(whole_fields, self._matrix_rows(covariance_name()), constant(1))
        s, r = (
            [self._state_factor(entry_of(Symbol(name, count), n)) for n in range(count)]
            for name in ("band_eigenvalue", "band_share")
        )
        numbers = range(count) if chosen is None else [chosen]
        weights = {n: s[n] if is_weighted else constant(1) for n in numbers}
        trace = total(weight * s[n] * r[n] for n, weight in weights.items())
        fields = [
            [total(x * field(row, b, n) for n, x in weights.items()) for b in self._units]
            for row in inputs
        ]
        if is_weighted:
            return _Weighting(fields, self._matrix_rows(covariance_name()), trace)
        by_band = [self._matrix_rows(band_overlaps_name(n)) for n in numbers]
        overlaps = [[*map(total, zip(*rows, strict=True))] for rows in zip(*by_band, strict=True)]
        return _Weighting(whole_fields if chosen is None else fields, overlaps, trace)

    def _own_motion(self, weighting: _Weighting, j: int, b: int) -> Polynomial:
        """Return what the step of student j alone adds to its overlap with unit b."""
        p, k, step = self._model.p, self._model.k, self._graph.step
        fields, overlaps, _ = weighting
        parts = [
            row[j] * input_fields[b] for row, input_fields in zip(self.dw, fields, strict=True)
        ]
        parts.append(self._entries(step.along_self, p)[j] * overlaps[j][b])
        along_students = self._entries(step.along_students, p * p)[j * p : (j + 1) * p]
        along_teachers = self._entries(step.along_teachers, p * k)[j * k : (j + 1) * k]
        for unit, coefficient in enumerate([*along_students, *along_teachers]):
            parts.append(coefficient * overlaps[unit][b])
        decay = self._entries(step.decay, p)[j] * overlaps[j][b]
        return self.rate_factor * total(parts) - self._per_step * decay

    def _product_of_updates(self, j: int, l: int) -> Polynomial:
        return total(row[j] * row[l] for row in self.dw) * (self.rate_factor * self.rate_factor)

    def _overlap_rate(self, weighting: _Weighting, j: int, b: int) -> Polynomial:
        rate = self._own_motion(weighting, j, b)
        if b >= self._model.p:
            return rate
        return total(
            [rate, self._own_motion(weighting, b, j), weighting.trace * self._variance(j, b)]
        )

    def _growth(self, j: int) -> Polynomial:
        """Return the rate of a student's squared length, before it is rescaled to the sphere. It is
        called as `growth`, which has a cache."""
        return self._overlap_rate(self._weighting(None, False), j, j)

    def _overlap(self, key: Key) -> tuple[_Weighting, int, int]:
        """Return an overlap's sum over the bands, and its two units."""
        *band, j, b = key.indices
        weighting = self._weighting(band[0], False) if band else self._weighting(None, True)
        return weighting, j, b + self._model.p if key.name.startswith("M") else b

    def unprojected(self, key: Key) -> Polynomial:
        """Return a key's integrand as it would be if the students were not kept on the sphere."""
        if _is_overlap(self._model, key.name):
            return self._overlap_rate(*self._overlap(key))
        shape, place = self._shapes[key.name], 0
        for index, length in zip(key.indices, shape, strict=True):
            place = place * length + index
        if key.name in self._graph.first_values:
            changes = self._entries(self._graph.step.changes.get(key.name), math.prod(shape))
            return self._per_step * changes[place]
        return self._entries(self._graph.line(key.name), math.prod(shape))[place]

    def integrand(self, key: Key) -> Polynomial:
        """Return the integrand of an entry's rate in α, or of a measure."""
        if not (self._model.spherical and _is_overlap(self._model, key.name)):
            return self.unprojected(key)
        weighting, j, b = self._overlap(key)
        if j == b and not band_count(self._model):
            return Polynomial()
        growth = total(self.growth(unit) for unit in (j, b) if unit < self._model.p)
        return self.unprojected(key) - growth * weighting.overlaps[j][b] * 0.5

    def products_of_dw(self) -> int:
        """Return about how many products of terms DᵀD and Dᵀλ take, without multiplying them
        out."""
        lengths = [[*map(len, row)] for row in self.dw]
        squares = sum(sum(row) ** 2 + sum(n * n for n in row) for row in lengths) // 2
        with_fields = sum(map(sum, lengths)) * len(self._units)
        return (squares + with_fields) * max(2 * band_count(self._model), 1)
