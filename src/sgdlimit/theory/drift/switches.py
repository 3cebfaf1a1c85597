"""Where a step's lines change abruptly as the state changes.

A *level* is a number that the lines compute from the state, and at whose values something happens:
the argument of `step`, `abs` or `tanh`, say, or a denominator. An argument that also reads the
sample is taken at one fixed sample. Between the zeros and the turns of its levels, ψ has no jump,
no kink and no narrow feature, so a solver that looks at those points can miss none.
"""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sgdlimit.problem import activations
from sgdlimit.problem.activations.pieces import smooth_pieces
from sgdlimit.problem.formulas import arrays, printing
from sgdlimit.problem.formulas.algebra import call
from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, nodes, substitute
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array, Arrays

if TYPE_CHECKING:
    from sgdlimit.theory.drift.psi import Drift

# A jump or a kink is at its level's zero. A pole is too, and ψ grows without bound on the way to
# it. A bend is smooth, and takes place while its level is within about 1 of 0.
JUMP, POLE, BEND = "jump", "pole", "bend"
_POLYNOMIAL = ("+", "-", "*", "chain", "negative", "sum", "index", "vector", "hermite")
_KINKED = ("step", "sign", "abs", "relu")
_ENTRIES_AT_ONCE = 256
_DIFFERENCE = 1e-5  # The step of a level's gradient.


class Level(NamedTuple):
    formula: Formula
    kind: str


def _activation_levels(graph: Graph, part: Call) -> Iterator[Level]:
    sigma, (argument,) = graph.activations[part.name.rstrip("'")], part.operands
    if isinstance(sigma, str):
        formula = activations.derivative(sigma, part.name.count("'"))
        for inner in nodes([substitute(formula, Symbol("x"), argument)], set(nodes([argument]))):
            if isinstance(inner, Call):
                yield from _arguments(graph, inner)
    else:
        yield Level(argument, BEND)
        for kink in {*smooth_pieces(sigma).jumps, *smooth_pieces(sigma).slope_jumps}:
            yield Level(call("-", argument, float(kink)), JUMP)


def _arguments(graph: Graph, part: Call) -> Iterator[Level]:
    """The levels of one operation. A polynomial has none."""
    match part:
        case Call(name) if name in _POLYNOMIAL:
            return
        case Call(name) if name.rstrip("'") in graph.activations:
            yield from _activation_levels(graph, part)
        case Call("min" | "max", operands):
            yield Level(Call("-", operands), JUMP)
        case Call("sqrt" | "log", (argument,)) | Call("/", (_, argument)):
            yield Level(argument, POLE)
        case Call("^", (base, power)):
            if (arrays.whole_number(power) or 0) < 1:
                yield from (Level(base, POLE), Level(power, BEND))
        case Call(name, (argument, *_)):
            yield Level(argument, JUMP if name in _KINKED else BEND)


def levels_of(graph: Graph, formulas: list[Formula]) -> list[Level]:
    """The formulas' levels that read the state, each after those that it is computed from.

    The parts of a jump's or a pole's argument are levels too. That finds the jumps which are not
    written as one, such as that of b/sqrt(b^2), or of sign(b*h), at b = 0.
    """
    state = {*graph.first_values, "norm2", *(symbol.name for symbol in graph.overlaps)}
    schedule, levels = graph.line("schedule"), list[Level]()
    for part in nodes(substitute(each, Symbol("schedule"), schedule) for each in formulas):
        if isinstance(part, Call) and part.symbols & state:
            for argument, kind in _arguments(graph, part):
                parts = [] if kind == BEND else nodes([argument])[:-1]
                levels += [Level(x, JUMP) for x in parts if not x.symbols & graph.random_inputs]
                levels.append(Level(argument, kind))
    return [level for level in dict.fromkeys(levels) if level.formula.symbols & state]


@functools.lru_cache(maxsize=1024)
def step_levels(graph: Graph) -> list[Level]:
    return levels_of(graph, graph.step)


@functools.lru_cache(maxsize=256)
def _one_sample(model: Model) -> Arrays:
    """The constants, and the same typical value for every entry of each random input."""
    graph = graph_of(model)
    values = {"h": 0.37, "z": 0.61, "zeta": 0.23, "xx": 1.0}
    sample = {name: np.full((1, 1), values.get(name, 0.43)) for name in graph.random_inputs}
    return inputs.constants(model) | sample


def at_one_sample(
    drift: "Drift", formulas: list[Formula], states: Array, t: Array | float
) -> list[Array]:
    """Each formula at the fixed sample, over (entry, state). The states are along a second axis,
    and there is one time, or one for each state."""
    known = _one_sample(drift.model) | drift.inputs_at(states)
    if drift.reads_time or any(each.symbols - known.keys() for each in formulas):
        known |= inputs.time_values(drift.model, np.asarray(drift.alpha_at(t)))
    values = graph_of(drift.model).evaluate(formulas, known)
    count = states.shape[1]
    return [each if each.shape[1] == count else each.repeat(count, axis=1) for each in values]


class Levels:
    """The values of the levels of a drift's step, with a *row* for each entry of each."""

    def __init__(self, drift: "Drift") -> None:
        self._drift, self._graph = drift, graph_of(drift.model)
        levels = step_levels(self._graph)
        self._formulas = [level.formula for level in levels]
        values = at_one_sample(drift, self._formulas, drift.start[:, None], 0.0)
        self._rows = [level for level, rows in zip(levels, values, strict=True) for _ in rows]
        kinds = np.array([level.kind for level in self._rows])
        self.is_pole, self.is_bend = kinds == POLE, kinds == BEND
        self.reads_sample = np.array(
            [bool(level.formula.symbols & self._graph.random_inputs) for level in self._rows]
        )

    def __call__(self, states: Array, t: Array | float) -> Array:
        """The levels over (row, state), with the arguments of `at_one_sample`."""
        return np.concatenate(at_one_sample(self._drift, self._formulas, states, t))

    def line_with(self, row: int) -> str:
        """Return the first line that has this row among its levels, as it is written. A line in
        which the row is a whole argument comes before one in which it is only a part."""
        graph, level = self._graph, self._rows[row]

        def is_whole_argument(name: str) -> bool:
            calls = (part for part in nodes([graph.line(name)]) if isinstance(part, Call))
            return any(level in _arguments(graph, part) for part in calls)

        names = [name for name in graph.lines if level in levels_of(graph, [graph.line(name)])]
        name = max(names, key=is_whole_argument)
        return f"{name} = {printing.as_text(graph.lines[name])}"

    def at(self, state: Array, t: float) -> Array:
        return self(state[:, None], t)[:, 0]

    @functools.cached_property
    def _entries(self) -> Array:
        """The entries of the state that can change, and from which some level is computed."""
        names = frozenset().union(*(formula.symbols for formula in self._formulas))
        every, entries = np.arange(len(self._drift.start)), list[int]()
        for some in np.array_split(every, len(every) // _ENTRIES_AT_ONCE + 1):
            read = self._drift.inputs_at(1.0 * (every[:, None] == some))
            is_read = np.any([read[name].any(axis=0) for name in names & read.keys()], axis=0)
            entries += some[is_read & self._drift.is_free[some]].tolist()
        return np.array(entries, int)

    def slopes(self, state: Array, t: float) -> tuple[Array, Array, Array]:
        """The levels, their gradients over (row, entry), and their rates at a fixed state.

        A level may itself jump next to this state. Where its differences to the two sides
        disagree, the smaller one is therefore taken.
        """
        count = len(self._entries)
        steps = _DIFFERENCE * np.maximum(np.abs(np.append(state[self._entries], t)), 1)
        moves = np.zeros((len(state) + 1, count + 1))
        moves[np.append(self._entries, -1), np.arange(count + 1)] = steps
        points = np.append(state, t)[:, None] + np.hstack([moves, -moves, 0 * moves[:, :1]])
        up, down, here = np.split(self(points[:-1], points[-1]), [count + 1, -1], axis=1)
        with np.errstate(all="ignore"):
            forward, backward = (up - here) / steps, (here - down) / steps
            is_smooth = np.abs(forward - backward) < 0.1 * np.abs(forward + backward)
            takes_forward = np.isnan(backward) | (np.abs(forward) < np.abs(backward))
            smaller = np.where(takes_forward, forward, backward)
            slopes = np.where(is_smooth, (forward + backward) / 2, smaller)
        slopes[~np.isfinite(slopes)] = 0
        gradients = np.zeros((len(here), len(state)))
        gradients[:, self._entries] = slopes[:, :-1]
        return here[:, 0], gradients, slopes[:, -1]
