"""The model's own step, computed from its graph on many samples at once."""

from typing import NamedTuple

import numpy as np

from sgdlimit.problem.formulas.algebra import ZERO
from sgdlimit.problem.keys import update_unit
from sgdlimit.problem.language import equations, inputs
from sgdlimit.problem.model import Model, mean_eigenvalue
from sgdlimit.problem.state import Array, Arrays


class SampledSteps(NamedTuple):
    """Each has the samples as its last axis, which for the last three may have the length 1."""

    updates: Array
    parts: Array  # The bands' parts of the fields, with any shift and scale.
    scale: Array
    decay: Array | None
    changes: Arrays  # Each variable's change, times d.


def sample_steps(
    model: Model, omegas: Array, parts: Array, normals: Array, known: Arrays
) -> SampledSteps:
    """At d = ∞. `omegas` are over (band, unit, unit, sample), and the `parts` of the unshifted
    fields over (band, unit, sample). `normals` give the draws."""
    graph, p = equations.graph_of(model), model.p
    known = inputs.constants(model) | known | inputs.draw_values(graph, normals)
    scale, shift = graph.evaluate([graph.scale, graph.shift or ZERO], known)
    if graph.is_mixture:
        parts = scale * parts + (omegas[:, :, p:] * shift).sum(axis=2)
    fields = parts.sum(axis=0)
    known |= {"h": fields[:p], "z": fields[p:], "xx": scale**2 * mean_eigenvalue(model)}
    decay_line = [graph.line("decay")] if "decay" in graph else []
    dw, *rest = graph.evaluate([graph.dw, *graph.changes.values(), *decay_line], known)
    updates = np.broadcast_to(dw / update_unit(model), fields[:p].shape)
    changes = dict(zip(graph.changes, rest, strict=False))
    return SampledSteps(updates, parts, scale, rest[-1] if decay_line else None, changes)
