"""A formula's derivative as another formula, by reverse-mode differentiation.

An operation has the slope 0 at its jump, and the mean of its two slopes exactly at its kink. The
derivatives use a few operations that users do not write, which `arrays.OPERATIONS` defines. Among
them is "chain", a product that is 0 wherever either factor is, even if the other is infinite.
"""

import math
from collections.abc import Callable

from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.formulas.algebra import (
    ONE,
    ZERO,
    add,
    broadcast,
    call,
    divide,
    multiply,
    negative,
)
from sgdlimit.problem.formulas.singularities import CANCELLING_OPERATIONS, JUMPING_OPERATIONS
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol, map_nodes, nodes

_MINUS_ONE = Constant(-1.0)


def _half_step(x: Formula) -> Formula:
    """Return the formula that is 0 below 0, ½ at 0 and 1 above."""
    return call("+", 0.5, call("*", 0.5, call("sign", x)))


def _log_slope(x: Formula) -> Formula:
    """Return 1/x, in a form that is NaN if an exponential in x has overflowed, since 0 would
    hide that. The numerator 1 + (x − x) does so, as ∞ − ∞ is NaN."""
    can_overflow = any(isinstance(part, Call) and part.name == "exp" for part in nodes([x]))
    return call("/", call("+", 1, call("-", x, x)) if can_overflow else 1, x)


# The derivative of each function of one operand that does not jump.
_SLOPES: dict[str, Callable[[Formula], Formula]] = {
    "exp": lambda x: call("exp", x),
    "log": _log_slope,
    "sqrt": lambda x: call("/", 0.5, call("sqrt", x)),
    "abs": lambda x: call("sign", x),
    "relu": _half_step,
    "softplus": lambda x: call("sigmoid", x),
    "log_softplus": lambda x: call(
        "exp", negative(call("+", call("softplus", negative(x)), call("log_softplus", x)))
    ),
    "tanh": lambda x: call("sech2", x),  # 1 − tanh² would be 0 from |x| = 19 on.
    "sech2": lambda x: call("*", call("*", -2, call("tanh", x)), call("sech2", x)),
    "sigmoid": lambda x: call("*", call("sigmoid", x), call("sigmoid", negative(x))),
    "erf": lambda x: call("*", 2 / math.sqrt(math.pi), call("bell", call("*", x, math.sqrt(2)))),
    "normal_erf": lambda x: call("*", math.sqrt(2 / math.pi), call("bell", x)),
    "bell": lambda x: call("*", negative(x), call("bell", x)),
    "sin": lambda x: call("cos", x),
    "cos": lambda x: negative(call("sin", x)),
    "arctan": lambda x: call("/", 1, call("+", 1, call("*", x, x))),
    "sum": lambda x: ONE,
}


def derivative_name(function: str) -> str:
    """Return the name for the derivative of a function that formulas do not define, such as σ."""
    return f"{function}'"


def _power_slope(base: Formula, power: Formula) -> Formula:
    """Return the derivative of base^power in the base. It is 0 wherever the power is."""
    if not arrays.is_constant(power):
        return multiply(power, call("^", base, call("-", power, 1)), name="chain")
    value = arrays.constant_value(power)
    if value in (0, 1):
        return Constant(value)
    return multiply(Constant(value), base if value == 2 else call("^", base, value - 1))


def _partial(node: Call, place: int) -> Formula:
    """Return the node's derivative in its operand number `place`, entry by entry."""
    match node.name, node.operands:
        case "+" | "-", _:
            return _MINUS_ONE if node.name == "-" and place == 1 else ONE
        case "negative", _:
            return _MINUS_ONE
        case "*" | "chain", operands:
            return operands[1 - place]
        case "/", (_, denominator):
            return divide(ONE, denominator) if place == 0 else negative(divide(node, denominator))
        case "^", (base, power):
            if place == 0:
                return _power_slope(base, power)
            return call("chain", node, call("log", base))
        case name, _ if name in JUMPING_OPERATIONS + CANCELLING_OPERATIONS:
            return ZERO  # A cancelling one is the maximum m in m + log(sum(exp(x − m))).
        case "min" | "max", (x, y):
            takes_x = _half_step(call("-", y, x) if node.name == "min" else call("-", x, y))
            return takes_x if place == 0 else call("-", 1, takes_x)
        case "hermite", (degree, x):
            order = arrays.constant_value(degree)
            return multiply(Constant(order), call("hermite", max(order - 1, 0), x))
        case "index", (vector, Constant(index)):
            return call("vector", *(float(i == index) for i in range(vector.size)))
        case name, (x,):
            return _SLOPES[name](x) if name in _SLOPES else call(derivative_name(name), x)
    raise TypeError(node)


def _can_be_infinite(node: Formula, symbol: str) -> bool:
    """Return whether the node or its slope can have a pole in the symbol, or overflow."""
    match node:
        case Call("exp" | "log" | "sqrt", (x,)) | Call("/", (_, x)):
            return symbol in x.symbols
        case Call("^", (_, power)):
            return symbol in node.symbols and not arrays.is_positive_whole(power)
    return False


def _sum_of_entries(formula: Formula, size: int) -> Formula:
    """Return the sum of a vector of `size` entries. A number stands for that many equal ones."""
    return call("sum", formula) if formula.size == size else multiply(Constant(size), formula)


def gradient(number: Formula, symbol: Symbol) -> Formula:
    """Return the derivative of a formula of size 1 in each entry of the symbol."""
    dependents = [node for node in nodes([number]) if symbol.name in node.symbols]
    # With "chain", a slope of 0 stays 0 beside an infinite one, as in sqrt(relu(x)) below 0.
    product = "chain" if any(_can_be_infinite(node, symbol.name) for node in dependents) else "*"
    # A node's adjoint is the derivative of `number` in it. Each node passes it on to its operands.
    adjoints: dict[Formula, Formula] = {number: ONE}
    for node in reversed(dependents):
        if not isinstance(node, Call):
            continue
        adjoint = adjoints.get(node, ZERO)
        for place, operand in enumerate(node.operands):
            if symbol.name not in operand.symbols:
                continue
            if node.name == "vector":
                term = adjoint if adjoint.size == 1 else call("index", adjoint, place)
            else:
                term = multiply(adjoint, _partial(node, place), product)
                if operand.size < node.size:  # The operand was broadcast to every entry.
                    term = _sum_of_entries(term, node.size)
            adjoints[operand] = add(adjoints.get(operand, ZERO), term)
    return broadcast(adjoints.get(symbol, ZERO), symbol.size)


def with_one_sided_slopes(formula: Formula) -> Formula:
    """Return a derivative as version 0.2 had it, with one side's slope at relu, min and max.

    `problem/stored.py` needs it to tell whether a stored run of that version could be made again.
    """

    def rewrite(node: Formula) -> Formula:
        match node:
            case Call("+", (_, Call("*", (_, Call("sign", (x,)))))) if node == _half_step(x):
                return call("step", x)
        return node

    return map_nodes(formula, rewrite)
