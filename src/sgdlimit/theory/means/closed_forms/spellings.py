"""Other spellings of what `expansion` can write out, rewritten before it begins.

An activation or a Hermite polynomial becomes its formula, and `uniform() < q` becomes the Bernoulli
draw that it is.
"""

import collections
import functools

from sgdlimit.problem import activations
from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.formulas.algebra import ONE, ZERO, broadcast, call
from sgdlimit.problem.formulas.entrywise import BERNOULLI
from sgdlimit.problem.formulas.tree import (
    Call,
    Formula,
    Symbol,
    map_nodes,
    nodes,
    substitute,
)
from sgdlimit.problem.language.graph import Graph


@functools.lru_cache(maxsize=64)
def _reader_counts(graph: Graph) -> collections.Counter[Formula]:
    """Return how often each node of the graph is an operand, or a formula of the step."""
    calls = (node for node in nodes(graph.all_formulas) if isinstance(node, Call))
    return collections.Counter(
        [*graph.step.formulas, *(x for node in calls for x in node.operands)]
    )


def _is_only_compared(graph: Graph, uniform: Formula, gap: Formula) -> bool:
    """Return whether this is a uniform draw of which only step(gap) is ever read."""
    if not isinstance(uniform, Symbol) or graph.draws.get(uniform) != "uniform":
        return False
    return _reader_counts(graph)[uniform] == _reader_counts(graph)[gap] == 1


def _respelt(graph: Graph, node: Formula) -> Formula:
    match node:
        case Call(name, (x,)) if isinstance(sigma := graph.activation_of(node), str):
            function = in_basic_operations(graph, activations.derivative(sigma, name.count("'")))
            return broadcast(substitute(function, Symbol("x"), x), node.size)
        case Call("hermite", (order, x)):
            previous: Formula = ZERO
            current: Formula = ONE
            for n in range(int(arrays.constant_value(order))):
                following = call("-", call("*", x, current), call("*", n, previous))
                previous, current = current, following
            return broadcast(current, node.size)
        case Call("stop_gradient", (x,)):
            return x
        case Call("step", (Call("-", (left, right)) as gap,)):
            if _is_only_compared(graph, right, gap):
                return call(BERNOULLI, left, right)
            if _is_only_compared(graph, left, gap):
                return call("-", 1, call(BERNOULLI, right, left))
    return node


def in_basic_operations(graph: Graph, formula: Formula) -> Formula:
    """Return an equal formula with no named activation, Hermite polynomial or `stop_gradient`."""
    return map_nodes(formula, functools.partial(_respelt, graph))
