"""The values that a model's graph reads, as NumPy's arrays over (entry, sample)."""

import functools
from collections.abc import Mapping

import numpy as np

from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.keys import Keys, tables, time_of_alpha
from sgdlimit.problem.language.equations import graph_of, parameter_values, tables_of
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.state import Array, Arrays

_SOBOL_DIMENSIONS = 21_201  # The limit of scipy.stats.qmc.Sobol.


@functools.lru_cache(maxsize=1024)
def parameters(keys: Keys) -> Arrays:
    """Those that the graph reads, in its order."""
    values = parameter_values(keys)
    return {name: np.array(values[name])[:, None] for name in graph_of(keys).parameters}


@functools.lru_cache(maxsize=1024)
def constants(keys: Keys) -> Arrays:
    """The parameters, each variable at its first value, and a schedule of 1."""
    graph = graph_of(keys)
    first_values = graph.evaluate(list(graph.first_values.values()), parameters(keys))
    found = dict(zip(graph.first_values, first_values, strict=True))
    return parameters(keys) | found | {"schedule": np.ones((1, 1))}


def _with_schedule(keys: Keys, known: Arrays) -> Arrays:
    (factor,) = graph_of(keys).evaluate([graph_of(keys).line("schedule")], parameters(keys) | known)
    return known | {"schedule": np.broadcast_to(factor, known["alpha"].shape)}


def _of_clocks(keys: Keys, alpha: Array) -> Arrays:
    return tables.values_at(tables_of(keys), time_of_alpha(keys), np.reshape(alpha, (1, -1)))


def time_values(keys: Keys, alpha: Array) -> Arrays:
    """alpha, t, each table's value and the schedule's factor, at these values of α."""
    return _with_schedule(keys, _of_clocks(keys, alpha))


def _rounded(x: Array) -> Array:
    scale = 10.0 ** (13 - np.floor(np.log10(np.maximum(x, 1e-9)))).clip(0)
    return np.asarray(np.rint(x * scale) / scale)


def record_time_values(keys: Keys, alpha: Array) -> Arrays:
    """The same with alpha and t to 14 digits, so that a record which is meant to be at a formula's
    jump is not just past it."""
    found = _of_clocks(keys, alpha)
    return _with_schedule(keys, found | {name: _rounded(found[name]) for name in ("alpha", "t")})


def state_values(graph: Graph, state: Mapping[str, Array]) -> Arrays:
    """The variables, norm2 and the single overlaps. The blocks' leading axes become the samples.
    With a spectrum, norm2 needs each band's overlaps."""
    found = {
        name: state[name].reshape(-1, first.size).T
        for name, first in graph.first_values.items()
        if name in state
    }
    for symbol, (block, row, column) in graph.overlaps.items():
        found[symbol.name] = state[block][..., row, column].reshape(1, -1)
    lengths = state["Q_band" if "Q_band" in state else "Q"].diagonal(axis1=-2, axis2=-1)
    lengths = lengths.sum(axis=-2) if "Q_band" in state else lengths
    return found | {"norm2": lengths.reshape(-1, graph.p).T}


def check_sampled_dimensions(count: int) -> None:
    """Refuse a mean over more normals than Sobol' points have coordinates."""
    if count > _SOBOL_DIMENSIONS:
        raise ValueError(
            f"the theory samples at most {_SOBOL_DIMENSIONS:,} fields and draws at once, and this "
            f"needs {count:,}; use fewer units, bands or draws"
        )


def normal_count(graph: Graph) -> int:
    """The normals that `of_draws` takes."""
    return 1 + sum(each.size for each in graph.draws_in(graph.step))


def draw_values(graph: Graph, normals: Array) -> Arrays:
    """ζ and a step's other draws, from standard normals over (normal, sample)."""
    found, normals = {"zeta": normals[:1]}, normals[1:]
    for symbol in graph.draws_in(graph.step):
        drawn, normals = normals[: symbol.size], normals[symbol.size :]
        if graph.draws[symbol] == "uniform":
            drawn = (1 + arrays.OPERATIONS["normal_erf"](drawn)) / 2
        found[symbol.name] = drawn
    return found
