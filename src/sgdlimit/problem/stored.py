"""The model of a stored result, which must open even where the language has changed since.

Version 0.2 read a model's equations (*lines*) differently in three ways. It accepted some that are
now refused as ambiguous. Its default step ignored the loss's *overlap slopes*, which are those in
Q, in M and in `norm2`, a student's squared length. And exactly at a kink, it took the slope of one
side, where the mean of both is now taken.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from sgdlimit.problem import activations
from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.formulas.derivatives import with_one_sided_slopes
from sgdlimit.problem.language import probes
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array


class LegacyModel(Model):
    """A model whose lines are read as in version 0.2: none is refused as ambiguous, and the default
    step ignores the loss's slopes in `norm2`, Q and M."""

    reads_lines_as_v0_2 = True


@functools.lru_cache(maxsize=1024)
def step_has_overlap_slopes(model: Model) -> bool:
    """Return whether the loss has a slope in `norm2`, Q or M, and the lines that change the weights
    are the default ones. The step then differs from that of version 0.2."""
    lines = (model.equations or "").splitlines()
    if not model.gamma or any(line.startswith(("dw =", "dW =", "decay =")) for line in lines):
        return False
    return graph_of(model).loss_has_slope_in("norm2", "Q", "M")


def starts_at_a_kink(model: Model, start: Overlaps) -> bool:
    """Return whether the first step depends on which slope a kink is given. It is tried on samples
    with independent normal fields, which meet a kink only where the start puts them on it: a
    student with no weights has the field 0, for example."""

    def one_sided_activation(activation: activations.AnyActivation, x: Array, order: int) -> Array:
        if not isinstance(activation, str):
            return probes.activation_values(activation, x, order)
        formula = with_one_sided_slopes(activations.derivative(activation, order))
        return arrays.evaluate(formula, {"x": x}) + np.zeros_like(x)

    graph = graph_of(model)
    state = {"Q": start.Q, "M": start.M} | start.variables
    samples = probes.samples(model, state, start.P.diagonal())
    step = [with_one_sided_slopes(formula) for formula in graph.step.formulas]
    one_sided_values = arrays.evaluate_vectors(
        step, samples, graph.activation_functions(one_sided_activation)
    )
    pairs = zip(one_sided_values, probes.evaluate(model, graph.step.formulas, samples), strict=True)
    return not all(np.array_equal(*pair, equal_nan=True) for pair in pairs)


def stored_model(keywords: Mapping[str, Any], had_overlap_slopes: bool = False) -> Model:
    """Return the model that a result was made with. `had_overlap_slopes` says whether its default
    step followed the loss's slopes in `norm2`, Q and M."""
    try:
        model = Model(**keywords)
    except ValueError:  # Its lines may now be ambiguous. Any other fault is raised again.
        return LegacyModel(**keywords)
    has_changed_meaning = step_has_overlap_slopes(model) and not had_overlap_slopes
    return LegacyModel(**keywords) if has_changed_meaning else model
