"""Rewriting a formula in the few operations that `expansion.py` knows, before it is expanded.

An activation or a Hermite polynomial becomes its formula, and `uniform() < q` becomes the Bernoulli
draw that it is. `split_squares` finds the squares in an exponent, as in exp(−h²/2), since they
could not be seen once it is multiplied out.
"""

import collections
import functools
from collections.abc import Set

from sgdlimit.problem import activations
from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.formulas.algebra import ONE, ZERO, broadcast, call, multiply, sum_of, summands
from sgdlimit.problem.formulas.entrywise import BERNOULLI
from sgdlimit.problem.formulas.tree import (
    Call,
    Constant,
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
        case Symbol("noise") if graph.is_noiseless:
            return ZERO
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


def _evident_sign(formula: Formula) -> int:
    """Return 1 if a formula's form shows that it is never negative, −1 if it is never positive, and
    otherwise 0."""
    match arrays.folded(formula):
        case Constant(value):
            return 1 if value >= 0 else -1
        case Call("negative", (inner,)):
            return -_evident_sign(inner)
        case Call("*" | "chain" | "/", (left, right)):
            return 1 if left == right else _evident_sign(left) * _evident_sign(right)
        case Call("+", (left, right)) if (sign := _evident_sign(left)) == _evident_sign(right):
            return sign
        case Call("^", (_, Constant(2))) | Call("abs" | "exp" | "sqrt"):
            return 1
    return 0


def split_squares(exponent: Formula, varying: Set[str]) -> tuple[list[Formula], Formula]:
    """Return a list of formulas u and a rest, such that the exponent is rest − Σ u²/2. Each u reads
    one of the `varying` symbols. The exponent must be short, as `algebra.is_short` defines that."""
    roots: list[Formula] = []
    rest = []
    for factors, coefficient in summands(exponent, varying).items():
        match factors:
            case (Call("^", (base, Constant(2))),):
                is_square = True
            case base, other:
                is_square = base == other
            case _:
                is_square = False
        if is_square and _evident_sign(coefficient) < 0:
            roots.append(call("*", call("sqrt", multiply(Constant(-2.0), coefficient)), base))
        else:
            rest.append(functools.reduce(multiply, factors, coefficient))
    return roots, sum_of(rest)
