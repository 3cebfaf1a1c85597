"""The model's own step, computed from its graph on many samples at once."""

from typing import NamedTuple

import numpy as np

from sgdlimit.problem import equations
from sgdlimit.problem.keys import readout_divisor
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array, Arrays


class SampledSteps(NamedTuple):
    """Each is over (entry, sample). Either axis of the last two may have the length 1."""

    updates: Array
    decay: Array | None
    changes: Arrays  # Each variable's change, times d.


def update_unit(model: Model) -> float:
    """A student's *update* u_j is dw_j over this, which leaves the learning rate out."""
    return (model.gamma or 1) / readout_divisor(model, model.p)


def sample_steps(
    model: Model, fields: Array, zeta: Array, variables: Arrays, schedule: float
) -> SampledSteps:
    """`fields` are over (unit, sample), students first, and `zeta` is over the samples."""
    graph, p = equations.graph_of(model), model.p
    inputs = equations.inputs(model, variables, schedule)
    inputs |= {"h": fields[:p], "z": fields[p:], "zeta": zeta[None]}
    decay_line = [graph.line("decay")] if "decay" in graph else []
    dw, *rest = graph.evaluate([graph.line("dw"), *graph.changes.values(), *decay_line], inputs)
    updates = np.broadcast_to(dw / update_unit(model), fields[:p].shape)
    changes = dict(zip(graph.changes, rest, strict=False))
    return SampledSteps(updates, rest[-1] if decay_line else None, changes)
