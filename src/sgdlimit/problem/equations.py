"""A model's keys as lines of equations on the fields of one sample. `graph.py` joins them.

`h` is the vector of the students' fields, `z` that of the teachers', and `zeta` a standard normal.
A step multiplies w_j by 1 − decay_j/d, and adds dw_j·x/√d. Batches, momentum, the schedule's factor
on dw and the sphere act on those results, in `engines/step.py` and `theory/rates.py`.
"""

import functools
from collections.abc import Mapping

import numpy as np

from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.graph import Graph
from sgdlimit.problem.keys import OPTIONS, Keys
from sgdlimit.problem.options import Number
from sgdlimit.problem.state import Array, Arrays

_READOUTS = {"mean": "mean({units})", "sum": "sum({units})", "sqrt": "sum({units})/sqrt({count})"}
_LOSSES = {
    "square": {"loss": "(y - f)^2/2"},
    "correlation": {"loss": "-y*f"},
    "logistic": {
        "loss": "softplus(f) - y*f",
        "risk": "(y0 - sigmoid(f))^2",
        "population_loss": "softplus(f) - y0*f",
        "error_rate": "0.5 + 0.5*sign(f) - y0*sign(f)",
    },
}
# The lines whose means results hold beside the risk, in a model that has them.
MEASURES = {
    "population_loss": "mean of the logistic loss",
    "error_rate": "probability that the sign of the output gives the wrong class",
}
_NUMBERS = ("gamma", "noise", *(name for name, x in OPTIONS.items() if isinstance(x, Number)))


def lines(keys: Keys) -> dict[str, str]:
    readout = _READOUTS[keys.readout]
    teachers = "teacher_sigma(z)" if keys.teacher_activation else "sigma(z)"
    if keys.teacher_second:
        teachers = f"teacher_second*{teachers}"
    found = {
        "schedule": keys.schedule or "1",
        "a(0)": "ones(p)",
        "y0": keys.target or readout.format(units=teachers, count="k"),
        "y": "y0 + sqrt(noise)*zeta",
        "f": readout.format(units="a*sigma(h)", count="p"),
        "dw": "-gamma*grad(loss, h)",
        "risk": "(y0 - f)^2",
        **_LOSSES[keys.loss],
    }
    if keys.weight_decay and keys.gamma:  # Only a layer that is trained decays.
        found["decay"] = "weight_decay"
    if keys.gamma_second:
        found["da"] = "-schedule*gamma_second*grad(loss, a) - weight_decay*a"
    return found


def _parameters(keys: Keys) -> Arrays:
    found = {
        name: np.array([getattr(keys, name)])
        for name in _NUMBERS
        if getattr(keys, name) is not None
    }
    if keys.teacher_second:
        found["teacher_second"] = np.array(keys.teacher_second)
    return found


@functools.lru_cache(maxsize=1024)
def _shared_graph(
    lines: tuple[tuple[str, str], ...],
    p: int,
    k: int,
    sizes: tuple[tuple[str, int], ...],
    activations: tuple[tuple[str, AnyActivation], ...],
) -> Graph:
    return Graph(dict(lines), p, k, dict(sizes), dict(activations))


@functools.lru_cache(maxsize=1024)
def graph_of(keys: Keys) -> Graph:
    """Models that differ only in their parameters' values have one graph, and so one kernel."""
    sizes = tuple((name, len(value)) for name, value in _parameters(keys).items())
    activations = {"sigma": keys.activation}
    if keys.teacher_activation:
        activations["teacher_sigma"] = keys.teacher_activation
    every_line = tuple(lines(keys).items())
    return _shared_graph(every_line, keys.p, keys.k, sizes, tuple(activations.items()))


def parameters(keys: Keys) -> Arrays:
    """The entries of each one that the graph reads."""
    return {name: x for name, x in _parameters(keys).items() if name in graph_of(keys).parameters}


def measure_names(keys: Keys) -> list[str]:
    return ["risk", *(name for name in MEASURES if name in graph_of(keys))]


@functools.lru_cache(maxsize=1024)
def _constant_inputs(keys: Keys) -> Arrays:
    graph = graph_of(keys)
    inputs = {name: value[:, None] for name, value in parameters(keys).items()}
    first_values = graph.evaluate(list(graph.first_values.values()), inputs)
    return inputs | dict(zip(graph.first_values, first_values, strict=True))


def inputs(keys: Keys, state: Mapping[str, Array], schedule: float = 1) -> Arrays:
    """All that `Graph.evaluate` needs but a sample. Each variable that the state has is over its
    entries and any samples, and each other one is at its first value."""
    found = _constant_inputs(keys) | {"schedule": np.array([[schedule]], float)}
    for name in graph_of(keys).first_values.keys() & state.keys():
        found[name] = state[name].reshape(len(state[name]), -1)
    return found
