"""Measures as means over fixed points, with an independent set of Sobol' points in each lane."""

import functools
from typing import NamedTuple

import numpy as np

from sgdlimit.kernels.control import loop
from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import WIDTH, aligned
from sgdlimit.kernels.memory import Buffer, dot, local
from sgdlimit.kernels.values import fma
from sgdlimit.problem import equations, validation
from sgdlimit.problem.formulas.in_kernels import Repeated, Vector, compute
from sgdlimit.problem.formulas.tree import Formula, Symbol, nodes
from sgdlimit.problem.graph import Graph
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.averages import sampling
from sgdlimit.theory.averages.protocol import Bounded
from sgdlimit.theory.tasks import points

_POINTS = 2048  # In each lane.
_FIRST_REPLICATE = 100
# The stated error is so many standard errors. That misses the true error once in two hundred.
_STANDARD_ERRORS = 4
_LABEL = Symbol("y0")


class _Measures(NamedTuple):
    graph: Graph
    formulas: tuple[Formula, ...]  # In the students' fields, the label, and the symbols below.
    others: tuple[Symbol, ...]


@Kernel
def _sum_over_points(
    measures: _Measures, loadings: Buffer, others: Buffer, points: Buffer, out: Buffer
) -> None:
    """A point is its normals, its label and its probability."""
    graph, count = measures.graph, measures.graph.p + measures.graph.k
    fields = local("student_fields", graph.p)
    for state in loop(loadings.length):
        known: dict[Formula, Vector] = {graph.student_fields: fields}
        sums, rest = out.in_lanes()[state], others[state]
        for symbol in measures.others:
            known[symbol], rest = rest, rest[symbol.size :]
        for number in loop(points.length):
            point = points.in_lanes()[number]
            for j in loop(graph.p):
                fields[j] = dot(loadings[state, j], point, count)
            known[_LABEL] = Repeated(point[count])
            for place, value in enumerate(
                compute(measures.formulas, known, graph.kernel_functions)
            ):
                sums[place] = fma(value[0], point[count + 1], sums[place])


@functools.lru_cache(maxsize=8)
def _points(model: Model, P: bytes) -> Array:
    """The teachers take the first normals, so the labels are the same at every state."""
    overlaps = np.frombuffer(P).reshape(model.k, model.k)
    root, found = sampling.symmetric_root(overlaps), aligned(_POINTS, model.p + model.k + 2)
    for lane in range(WIDTH):
        normals, zeta, probability = points.normals(
            model, overlaps, _FIRST_REPLICATE + lane, _POINTS
        )
        labels = validation.labels_at(model, root @ normals[: model.k], zeta)
        found[:, :, lane] = np.vstack([normals, labels, probability]).T
    return found


def means(model: Model, P: Array, state: Arrays) -> list[Bounded]:
    """The risk and then each other measure, over the first axis of the state's blocks."""
    graph, count = equations.graph_of(model), len(state["Q"])
    formulas = tuple(graph.line(name, _LABEL.name) for name in equations.measure_names(model))
    inputs = equations.inputs(model, {name: values.T for name, values in state.items()})
    symbols = tuple(x for x in nodes(formulas) if isinstance(x, Symbol) and x.name in inputs)
    others = np.hstack([np.broadcast_to(inputs[x.name].T, (count, x.size)) for x in symbols])

    with_teachers = state["M"] @ sampling.inverse_root(P)
    own = sampling.symmetric_root(state["Q"] - with_teachers @ with_teachers.swapaxes(1, 2))
    loadings = np.concatenate([with_teachers, own], axis=2)
    sums, arrays = aligned(count, len(formulas)), map(np.ascontiguousarray, [loadings, others])
    _sum_over_points(
        _Measures(graph, formulas, symbols), *arrays, _points(model, P.tobytes()), sums
    )
    errors = _STANDARD_ERRORS * sums.std(axis=2, ddof=1) / np.sqrt(WIDTH)
    return [Bounded(*each) for each in zip(sums.mean(axis=2).T, errors.T, strict=True)]
