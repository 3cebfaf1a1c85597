"""A model's SGD step on single samples at d = ∞, computed from its equations in NumPy.

The ODE needs only the mean of a step. The theory of its fluctuations and the diffusion need the
samples themselves, and the drift turns these results into each sample's change of the state.
A *band* is a set of the input's coordinates that share one variance, and a unit's field is the sum
of the bands' parts. Ω holds the overlaps of the p students and then the k teachers.
"""

from typing import NamedTuple

import numpy as np

from sgdlimit.problem.keys import update_unit
from sgdlimit.problem.language import equations, inputs
from sgdlimit.problem.model import Model, mean_eigenvalue
from sgdlimit.problem.state import Array, Arrays


class SampledSteps(NamedTuple):
    """The parts of a step. The samples are along each array's last axis, whose length may be 1
    in `scale`, `decay` and `changes`."""

    updates: Array  # Each student's step along the input, divided by `update_unit`.
    parts: Array  # The bands' parts of the fields, after the input's shift and scale.
    scale: Array
    decay: Array | None  # The weight decay, or None if the model has none.
    changes: Arrays  # The change of each variable, such as a bias, times d.


def sample_steps(
    model: Model, omegas: Array, parts: Array, normals: Array, known: Arrays
) -> SampledSteps:
    """Return the model's step for each sample.

    `omegas` has each band's Ω, over (band, unit, unit, sample). `parts` has the bands' parts of the
    fields before any shift and scale, over (band, unit, sample). `normals` are the standard normals
    that make `inputs.step_draws`, and `known` has the inputs that the state and the time give.
    """
    graph, p = equations.graph_of(model), model.p
    sample = inputs.ArrayInputs(graph, inputs.constants(model) | known)
    sample = sample.with_draws_from_normals(inputs.step_draws(graph), normals)
    scale, shift = sample.scale_and_shift()
    if graph.is_mixture:
        parts = scale * parts
    if shift is not None:
        parts = parts + (omegas[:, :, p:] * shift).sum(axis=2)
    fields = parts.sum(axis=0)
    sample = sample.with_fields(fields[:p], fields[p:], scale**2 * mean_eigenvalue(model))

    decay_line = [graph.line("decay")] if "decay" in graph else []
    dw, *others = sample.evaluate([graph.dw, *graph.changes.values(), *decay_line])
    updates = np.broadcast_to(dw / update_unit(model), fields[:p].shape)
    changes = dict(zip(graph.changes, others, strict=False))
    return SampledSteps(updates, parts, scale, others[-1] if decay_line else None, changes)
