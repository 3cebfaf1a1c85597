"""Trying a model's lines in NumPy on some typical samples, to see how they behave.

A *line* is one of a model's equations, and its *inputs* are the values that no line computes, such
as the students' fields h and the teachers' z. The checks of a model use this file to find lines
that have no value, and the theory to find rough scales. Nothing is compiled and no user's code is
run, so that reading a config is quick and safe. Every array is over (entry, sample), and either
axis may have the length 1.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from sgdlimit.problem import activations
from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.formulas.interpreter import MAX_LENGTH
from sgdlimit.problem.formulas.tree import Formula, nodes
from sgdlimit.problem.keys import ModelKeys
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.state import Array, Arrays

_MIN_SAMPLES, _MAX_SAMPLES = 32, 900  # The exact numbers are arbitrary.
_MAX_MATRIX_VALUES = 2**24  # Of all large matrices, in all samples. It bounds the memory.
_MAX_STUDENT_FIELDS = 4096  # In a wider network, all students share one field, to save memory.


def activation_values(activation: activations.AnyActivation, x: Array, order: int) -> Array:
    """Return the activation's derivative of this order at x. The sigmoid stands in for an
    activation that is a user's own code."""
    name = activation if isinstance(activation, str) else "sigmoid"
    values = arrays.evaluate(activations.derivative(name, order), {"x": x})
    return values + np.zeros_like(x)  # A constant derivative needs the shape of x too.


class _ProbeInputs(inputs.ArrayInputs):
    def evaluate(self, formulas: Sequence[Formula]) -> list[Array]:
        functions = self.graph.activation_functions(activation_values)
        return arrays.evaluate_vectors(formulas, self.values, functions)


def evaluate(keys: ModelKeys, formulas: Sequence[Formula], known: Arrays) -> list[Array]:
    """Return each formula's values at the `known` inputs, with `activation_values` for σ."""
    return _ProbeInputs(graph_of(keys), known).evaluate(formulas)


@functools.lru_cache(maxsize=1024)
def _sample_count(graph: Graph) -> int:
    """Return the number of samples, which is smaller if the lines have large matrices."""
    sizes = (node.size for node in nodes(graph.all_formulas))
    entries = sum(size for size in sizes if size > max(graph.p, graph.k, MAX_LENGTH))
    return int(np.clip(_MAX_MATRIX_VALUES // max(entries, 1), _MIN_SAMPLES, _MAX_SAMPLES))


def samples(keys: ModelKeys, state: Mapping[str, Array], teacher_variances: Array) -> Arrays:
    """Return every input by name, for a fixed set of samples at time 0 in this state.

    The fields are independent normals, with their variances from Q's diagonal and from
    `teacher_variances`. But in half of the samples all the teachers' fields have one sign. A label
    that sums k teachers is then near its extremes, which would otherwise be rare for a large k.
    The teachers are taken to be orthogonal, unless the state has P.
    """
    graph = graph_of(keys)
    generator, count = np.random.RandomState(0), _sample_count(graph)
    fields: Arrays = {}
    for fresh in graph.inputs:
        student_variances = np.tile(state["Q"].diagonal(), fresh.size)
        if keys.p > _MAX_STUDENT_FIELDS:
            # With the smallest variance, a student that has no weights is still seen to have h = 0.
            student_variances = student_variances.min(keepdims=True)
        teachers = generator.standard_normal((fresh.size * keys.k, count))
        students = generator.standard_normal((len(student_variances), count))
        teachers[:, ::2] = np.copysign(teachers[:, ::2], teachers[0, ::2])
        # Rounding can leave a variance just below 0.
        students *= np.sqrt(np.abs(student_variances))[:, None]
        teachers *= np.sqrt(np.abs(np.tile(teacher_variances, fresh.size)))[:, None]
        fields |= {fresh.student_fields.name: students, fresh.teacher_fields.name: teachers}
    if any(overlap.block == "P" for overlap in graph.overlaps.values()):
        state = {"P": np.diag(teacher_variances), **state}

    def draw(law: str, size: int) -> Array:
        return np.asarray(getattr(generator, law)(size=(size, count)))

    return (
        _ProbeInputs(graph, inputs.constants(keys) | fields)
        .with_clock(inputs.time_values(keys, np.zeros(1)))
        .with_values(inputs.state_values(graph, state))
        .with_draws([graph.label_noise, *graph.draws], draw)
        .with_mean_eigenvalue(np.ones((1, 1)))
        .values
    )


def typical_samples(keys: ModelKeys) -> Arrays:
    """Return `samples` in a made-up state of ordinary size, for a model that has no start yet.

    The values of its overlaps are arbitrary.
    """
    p, k = keys.p, keys.k
    state = {"Q": np.broadcast_to(0.75, (p, p)), "M": np.broadcast_to(0.25, (p, k))}
    if any(x.block == "Q" and not x.entry for x in graph_of(keys).overlaps.values()):
        state["Q"] = 0.25 + 0.5 * np.eye(p)  # A line may invert it.
    return samples(keys, state, np.ones(k))
