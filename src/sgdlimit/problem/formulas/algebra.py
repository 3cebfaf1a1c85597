"""Building formulas with no needless zeros and ones, and taking sums and products apart."""

import functools
from collections.abc import Iterable, Set

from sgdlimit.problem.formulas.tree import Call, Constant, Formula, nodes

ZERO, ONE = Constant(0.0), Constant(1.0)


def call(name: str, *operands: Formula | float) -> Call:
    return Call(name, tuple(Constant(x) if isinstance(x, int | float) else x for x in operands))


def negative(x: Formula) -> Formula:
    match x:
        case Constant(value):
            return Constant(0.0 - value)
        case Call("negative", (inner,)):
            return inner
    return call("negative", x)


def add(x: Formula, y: Formula) -> Formula:
    if ZERO in (x, y):
        return y if x == ZERO else x
    return call("+", x, y)


def multiply(x: Formula, y: Formula, name: str = "*") -> Formula:
    """With the name "chain", the product is 0 where either is, even if the other is infinite."""
    if ZERO in (x, y):
        return ZERO
    if ONE in (x, y):
        return y if x == ONE else x
    match x, y:
        case Constant(first), Constant(second):
            return Constant(first * second)
        case Constant(first), Call("*", (Constant(second), rest)):
            return multiply(Constant(first * second), rest)
        case (Constant(), _) | (_, Constant()):
            return call("*", x, y)
    return call(name, x, y)


def product_of(formulas: Iterable[Formula]) -> Formula:
    product: Formula = ONE
    for formula in formulas:
        product = multiply(product, formula)
    return product


def divide(x: Formula, y: Formula) -> Formula:
    if isinstance(y, Constant) and y != ZERO:
        return multiply(Constant(1 / y.value), x)
    return call("/", x, y)


def broadcast(formula: Formula, size: int) -> Formula:
    """A number as a vector of so many equal entries. A vector is left as it is."""
    return formula if formula.size == size else call("*", formula, call("ones", size))


def entries(formula: Formula) -> list[Formula]:
    """A formula of numbers for each entry. Its symbols must be numbers."""
    found: dict[Formula, list[Formula]] = {}
    for node in nodes([formula]):
        operands = [found[each] for each in node.operands] if isinstance(node, Call) else []
        match node:
            case Call("vector"):
                found[node] = [each[0] for each in operands]
            case Call("ones"):
                found[node] = [ONE] * node.size
            case Call("sum"):
                found[node] = [functools.reduce(add, operands[0])]
            case Call("largest"):
                found[node] = [functools.reduce(functools.partial(call, "max"), operands[0])]
            case Call("index", (_, Constant(index))):
                found[node] = [operands[0][int(index)]]
            case Call(name):
                each_entry = ([x[i % len(x)] for x in operands] for i in range(node.size))
                found[node] = [call(name, *each) for each in each_entry]
            case _:
                found[node] = [node]
    return found[formula]


def is_short(formula: Formula) -> bool:
    """Whether `factors` and `summands` can afford to walk it as a tree."""
    return formula.length <= 5000 and len(nodes([formula])) <= 400


def factors(formula: Formula, varying: Set[str]) -> tuple[Formula, list[Formula]]:
    """A coefficient that reads none of these symbols, and the factors that do."""
    if not formula.symbols & varying:
        return formula, []
    match formula:
        case Call("negative", (inner,)):
            coefficient, rest = factors(inner, varying)
            return negative(coefficient), rest
        case Call("*" | "chain", (left, right)):
            (first, of_left), (second, of_right) = factors(left, varying), factors(right, varying)
            return multiply(first, second), of_left + of_right
        case Call("/", (above, below)) if not below.symbols & varying:
            coefficient, rest = factors(above, varying)
            return divide(coefficient, below), rest
    return ONE, [formula]


def summands(formula: Formula, varying: Set[str]) -> dict[tuple[Formula, ...], Formula]:
    """The formula as a sum of products. Each product of factors that read these symbols is given
    with its coefficient, and the empty one stands for the part that reads none."""
    coefficient, product = factors(formula, varying)
    match product:
        case [Call("+" | "-" as sign, (left, right))]:
            found = summands(multiply(coefficient, left), varying)
            signed = coefficient if sign == "+" else negative(coefficient)
            for other, weight in summands(multiply(signed, right), varying).items():
                found[other] = add(found.get(other, ZERO), weight)
            return found
    return {tuple(product): coefficient}
