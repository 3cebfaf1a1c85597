"""How the mean of some formulas is taken.

A *coin* is one `bernoulli`. The first few are summed exactly over their *outcomes*. So is ζ, at ±1,
where that is exact. Every other draw is a coordinate of the points.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from sgdlimit.problem import activations
from sgdlimit.problem.activations.pieces import smooth_pieces
from sgdlimit.problem.formulas import arrays, lowering
from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, nodes
from sgdlimit.problem.language.graph import Graph

_MOST_COINS = 6  # Each entry of a vector counts.
_LINEAR = ("+", "-", "negative", "sum", "index", "vector")
_JUMPING = ("step", "sign", "coin")


def _degrees(parts: Sequence[Formula], symbol: Symbol) -> dict[Formula, float]:
    """Each part's degree as a polynomial in the symbol, or infinity."""
    found: dict[Formula, float] = {}
    for part in parts:
        each = [found[x] for x in part.operands] if isinstance(part, Call) else [part == symbol]
        match part:
            case Call("*" | "chain"):
                found[part] = sum(each)
            case Call("/") if not each[1]:
                found[part] = each[0]
            case Call("^", (_, power)) if (whole := arrays.whole_number(power) or 0) > 0:
                found[part] = each[0] * whole
            case Call(name) if name not in _LINEAR and any(each):
                found[part] = math.inf
            case _:
                found[part] = max(each)
    return found


class Integrand:
    """`formulas` are averaged entry by entry. `of_dw` is 1 to also find E[scale·dw·gᵀ], where g has
    the fields of the unshifted input, and 2 to find E[scale²·dw·dwᵀ] too."""

    def __init__(self, graph: Graph, formulas: tuple[Formula, ...], dw_moments: int) -> None:
        self.graph, self.formulas, self.dw_moments = graph, formulas, dw_moments
        self.scale_and_shift = [graph.scale, graph.shift] if graph.shift else [graph.scale]
        self.results = [*formulas, graph.dw] if dw_moments else [*formulas]
        self._parts = parts = nodes([*self.scale_and_shift, *self.results])

        self.bernoullis: list[Call] = []
        for part in parts:
            room = _MOST_COINS - sum(each.size for each in self.bernoullis)
            if isinstance(part, Call) and part.name == "coin" and part.size <= room:
                self.bernoullis.append(part)
        self.summed: list[Formula] = [*self.bernoullis]
        # A summed coin needs no draw of its own, but its chance may read other draws.
        self.draws = graph.draws_in(parts)
        for coin in self.bernoullis:
            self.draws = [draw for draw in self.draws if draw != coin.operands[1]]
        if graph.label_noise in parts:
            degrees = _degrees(parts, graph.label_noise)
            most = [(self.scale_and_shift, 0), (formulas, 3), (self.results[len(formulas) :], 1)]
            if all(degrees[each] <= degree for some, degree in most for each in some):
                self.summed.append(graph.label_noise)
            else:
                self.draws.insert(0, graph.label_noise)
        values = [(0, 1)] * sum(coin.size for coin in self.bernoullis)
        values += [(-1, 1)] * (graph.label_noise in self.summed)
        self.outcomes = np.array(list(itertools.product(*values)), float)

        # What a state gives, and what differs from one outcome to the next.
        symbols = (each for each in parts if isinstance(each, Symbol))
        self.state_symbols = [each for each in symbols if each.name not in graph.random_inputs]
        self.varying = set(self.summed)
        if graph.is_mixture:
            self.varying |= {graph.student_fields, graph.teacher_fields, graph.input_length}
        for part in parts:
            if isinstance(part, Call) and not self.varying.isdisjoint(part.operands):
                self.varying.add(part)

    @property
    def dimensions(self) -> int:
        return self.graph.k + self.graph.p + sum(each.size for each in self.draws)

    @functools.cached_property
    def shared_parts(self) -> list[Formula]:
        """The largest parts that no outcome changes. They are computed once for each point."""
        calls = (x for x in self._parts if isinstance(x, Call) and x in self.varying)
        wanted = [*self.results, *(operand for each in calls for operand in each.operands)]
        return [x for x in dict.fromkeys(wanted) if isinstance(x, Call) and x not in self.varying]

    @functools.cached_property
    def operations(self) -> int:
        """About how many a point takes."""
        p, n = self.graph.p, self.graph.p + self.graph.k
        once = lowering.cost_in_additions(x for x in self._parts if x not in self.varying)
        each = lowering.cost_in_additions(self.varying) + 4 * n + (self.dw_moments == 2) * p * p
        return once + 3 * n * n + len(self.outcomes) * each

    def _can_jump(self, part: Formula) -> bool:
        if not isinstance(part, Call) or part in self.bernoullis:
            return False
        sigma, order = self.graph.activations.get(part.name.rstrip("'")), part.name.count("'")
        if sigma is None:
            return part.name in _JUMPING
        if order > 1 and isinstance(sigma, str):
            return any(map(self._can_jump, nodes([activations.derivative(sigma, order)])))
        return bool(len(smooth_pieces(sigma).jumps) + order * len(smooth_pieces(sigma).slope_jumps))

    @functools.cached_property
    def _at_jumps(self) -> list[frozenset[str]]:
        """For each jump among the points, the symbols that decide where it is."""
        jumping = (part.symbols for part in self._parts if self._can_jump(part))
        return [symbols for symbols in jumping if symbols & self.graph.random_inputs]

    @property
    def has_jumps(self) -> bool:
        return bool(self._at_jumps)

    @property
    def is_rough(self) -> bool:
        """Whether points cross a written jump as the state or the time changes, so that the mean
        jumps a little too. `roughness.is_rough` also finds the jumps that are not written."""
        graph = self.graph
        fixed = graph.random_inputs - {"h"} | graph.parameters.keys()
        moves_teachers = any(each.symbols - fixed for each in self.scale_and_shift)
        return any(symbols - fixed or moves_teachers for symbols in self._at_jumps)


@functools.lru_cache(maxsize=1024)
def integrand_for(graph: Graph, formulas: tuple[Formula, ...], dw_moments: int = 0) -> Integrand:
    """Equal ones are one object, and so share a kernel."""
    return Integrand(graph, formulas, dw_moments)
