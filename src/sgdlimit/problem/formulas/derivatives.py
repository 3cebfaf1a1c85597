"""A formula's derivative as another formula, by reverse accumulation.

At a jump the slope is 0, and exactly at a kink it is the mean of the two slopes.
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
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol, map_nodes, nodes


def _half_step(x: Formula) -> Formula:
    """Return the formula that is 0 below 0, ½ at 0 and 1 above."""
    return call("+", 0.5, call("*", 0.5, call("sign", x)))


def with_one_sided_slopes(formula: Formula) -> Formula:
    """Return a derivative as version 0.2 had it, with the slope of one side at each kink."""

    def rewrite(node: Formula) -> Formula:
        match node:
            case Call("+", (_, Call("*", (_, Call("sign", (x,)))))) if node == _half_step(x):
                return call("step", x)
        return node

    return map_nodes(formula, rewrite)


def _log_slope(x: Formula) -> Formula:
    """Return 1/x. If an exponential in x has overflowed, it is NaN, since 0 would hide that."""
    can_overflow = any(isinstance(part, Call) and part.name == "exp" for part in nodes([x]))
    return call("/", call("+", 1, call("-", x, x)) if can_overflow else 1, x)


_SLOPES: dict[str, Callable[[Formula], Formula]] = {
    "exp": lambda x: call("exp", x),
    "log": _log_slope,
    "sqrt": lambda x: call("/", 0.5, call("sqrt", x)),
    "abs": lambda x: call("sign", x),
    "sign": lambda x: ZERO,
    "step": lambda x: ZERO,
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
_MINUS_ONE = Constant(-1.0)


def derivative_name(function: str) -> str:
    """The name for the derivative of a function that formulas do not define, such as σ."""
    return f"{function}'"


def _power_slope(base: Formula, power: Formula) -> Formula:
    if power.symbols or not arrays.is_scalar(power):
        return multiply(power, call("^", base, call("-", power, 1)), "chain")
    value = arrays.constant_value(power)
    if value in (0, 1):
        return Constant(value)
    return multiply(Constant(value), base if value == 2 else call("^", base, value - 1))


def _partial(node: Call, place: int) -> Formula:
    """Its derivative in the operand at this place, entry by entry."""
    match node.name, node.operands:
        case ("+", _) | ("-", _):
            return _MINUS_ONE if node.name == "-" and place == 1 else ONE
        case "negative", _:
            return _MINUS_ONE
        case "*" | "chain", operands:
            return operands[1 - place]
        case "/", (_, below):
            return negative(divide(node, below)) if place else divide(ONE, below)
        case "^", (base, power):
            return call("chain", node, call("log", base)) if place else _power_slope(base, power)
        case "coin" | "larger" | "largest", _:
            return ZERO
        case "min" | "max", (x, y):
            takes_x = _half_step(call("-", y, x) if node.name == "min" else call("-", x, y))
            return call("-", 1, takes_x) if place else takes_x
        case "hermite", (degree, x):
            order = arrays.constant_value(degree)
            return multiply(Constant(order), call("hermite", max(order - 1, 0), x))
        case "index", (vector, Constant(index)):
            return call("vector", *(float(i == index) for i in range(vector.size)))
        case name, (x,):
            return _SLOPES[name](x) if name in _SLOPES else call(derivative_name(name), x)
    raise TypeError(node)


def _can_be_infinite(node: Formula, symbol: str) -> bool:
    """Whether it or its slope can be so, at a finite value of the symbol."""
    match node:
        case Call("exp" | "log" | "sqrt", (x,)) | Call("/", (_, x)):
            return symbol in x.symbols
        case Call("^", (_, power)):
            return symbol in node.symbols and (arrays.whole_number(power) or 0) < 1
    return False


def _sum_of(part: Formula, size: int) -> Formula:
    """The sum of so many entries. A number stands for that many equal ones."""
    return call("sum", part) if part.size == size else multiply(Constant(size), part)


def gradient(number: Formula, symbol: Symbol) -> Formula:
    """The derivative of a number in each entry of the symbol."""
    path = [each for each in nodes([number]) if symbol.name in each.symbols]
    # So that a slope of 0 stays 0 beside an infinite one, as in sqrt(relu(x)) below 0.
    product = "chain" if any(_can_be_infinite(each, symbol.name) for each in path) else "*"
    derivative_in: dict[Formula, Formula] = {number: ONE}
    for node in reversed(path):
        if not isinstance(node, Call):
            continue
        outer = derivative_in.get(node, ZERO)
        for place, operand in enumerate(node.operands):
            if symbol.name not in operand.symbols:
                continue
            if node.name == "vector":
                part = outer if outer.size == 1 else call("index", outer, place)
            else:
                part = multiply(outer, _partial(node, place), product)
                if operand.size < node.size:
                    part = _sum_of(part, node.size)
            derivative_in[operand] = add(derivative_in.get(operand, ZERO), part)
    return broadcast(derivative_in.get(symbol, ZERO), symbol.size)
