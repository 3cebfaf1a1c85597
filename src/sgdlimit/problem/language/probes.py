"""Trying a model's lines on some typical samples. It compiles nothing and runs no user's code, so
that reading a config is quick and safe."""

from collections.abc import Mapping, Sequence

import numpy as np

from sgdlimit.problem import activations
from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.keys import Keys
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.state import Array, Arrays

_SAMPLES = 900
_MOST_STUDENTS = 4096  # With more, they share one field.


def activation_values(activation: activations.AnyActivation, x: Array, order: int) -> Array:
    """A user's own functions are taken to be like the sigmoid."""
    formula = activations.derivative(
        activation if isinstance(activation, str) else "sigmoid", order
    )
    return arrays.evaluate(formula, {"x": x}) + np.zeros_like(x)


def samples(keys: Keys, state: Mapping[str, Array], teacher_variances: Array) -> Arrays:
    """Inputs at time 0 in this state. The fields are independent, but in half of the samples every
    teacher's sign is the same."""
    graph, generator = graph_of(keys), np.random.RandomState(0)
    teachers = generator.standard_normal((keys.k, _SAMPLES))
    students = generator.standard_normal((1 if keys.p > _MOST_STUDENTS else keys.p, _SAMPLES))
    variances = (
        state["Q"].diagonal() if len(students) > 1 else state["Q"].diagonal().min(keepdims=True)
    )
    teachers[:, ::2] = np.copysign(teachers[:, ::2], teachers[0, ::2])
    found = inputs.parameters(keys) | inputs.time_values(keys, np.zeros(1))
    found |= zip(
        graph.first_values, evaluate(keys, [*graph.first_values.values()], found), strict=True
    )
    found |= inputs.state_values(graph, state)
    found["h"] = students * np.sqrt(np.abs(variances))[:, None]
    found["z"] = teachers * np.sqrt(np.abs(teacher_variances))[:, None]
    found["zeta"], found["xx"] = generator.standard_normal((1, _SAMPLES)), np.ones((1, 1))
    for symbol, law in graph.draws.items():
        found[symbol.name] = getattr(generator, law)(size=(symbol.size, _SAMPLES))
    return found


def typical_samples(keys: Keys) -> Arrays:
    """For a model that has no start yet."""
    p, k = keys.p, keys.k
    state = {"Q": np.broadcast_to(0.75, (p, p)), "M": np.broadcast_to(0.25, (p, k))}
    return samples(keys, state, np.ones(k))


def evaluate(keys: Keys, formulas: Sequence[Formula], known: Arrays) -> list[Array]:
    return arrays.evaluate_vectors(
        formulas, known, graph_of(keys).activation_functions(activation_values)
    )
