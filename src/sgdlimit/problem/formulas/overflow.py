"""Rewriting logarithms and quotients of exponentials so that they cannot overflow or underflow.

As it is typed, log(sigmoid(x)) is −∞ at x = −1000, and its slope is 0·∞. As −softplus(−x) it has
the right value and the right slope everywhere. A sum of exponentials is divided by its `larger` or
`largest` term. That term cancels, so those two operations have the slope 0.
"""

import math
from collections.abc import Callable

from sgdlimit.problem.formulas.algebra import ZERO, add, call, multiply, negative
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, map_nodes

_DEEPEST = 12  # Operations below a logarithm, down to which exponentials are looked for.


def _log_of_sum(first: Formula, second: Formula) -> Formula:
    """Return log(e^first + e^second)."""
    for constant, other in (first, second), (second, first):
        if not constant.symbols:
            return add(constant, call("softplus", add(other, negative(constant))))
    larger = call("larger", first, second)
    terms = (call("exp", call("-", each, larger)) for each in (first, second))
    return add(larger, call("log", call("+", *terms)))


def _log_of_total(logs: Formula) -> Formula:
    """Return log(sum(e^logs))."""
    largest = call("largest", logs)
    return add(largest, call("log", call("sum", call("exp", call("-", logs, largest)))))


class _Logarithms:
    """Logarithms of the formulas that are positive by their form. `opened` gives what a part stands
    for, so that a form can span several lines."""

    def __init__(self, opened: Callable[[Formula], Formula]) -> None:
        self._opened = opened

    def of_positive(self, formula: Formula, depth: int = _DEEPEST) -> Formula | None:
        """Return its logarithm, or None if it is not known to be positive."""
        match self._opened(formula):
            case Constant(value):
                return Constant(math.log(value)) if value > 0 else None
            case Call("exp", (x,)):
                return x
            case Call("sigmoid", (x,)):
                return negative(call("softplus", negative(x)))
            case Call("softplus", (x,)):
                return call("log_softplus", x)
            case Call("index", (vector, index)) if depth:
                log = self.of_positive(vector, depth - 1)
                return call("index", log, index) if log and log.size == vector.size else None
            case Call() as node if depth:
                return self._of_complement(node, depth) or self._of_operands(node, depth)
        return None

    def _of_complement(self, node: Call, depth: int) -> Formula | None:
        """The forms 1 − sigmoid(x) and 1 ± tanh(x) lose all their digits at a large x."""
        match node.name, [self._opened(each) for each in node.operands]:
            case "-", [Constant(1), Call("sigmoid", (x,))]:
                return negative(call("softplus", x))
            case "-", [Constant(1), Call("^", (base, Constant(2)))]:
                factors = (call(sign, 1, base) for sign in "+-")
                return self._of_operands(call("*", *factors), depth)
            case "-", [Constant(1), Call("/", (Constant(1), below))]:
                match self._opened(below):
                    case Call("+", (Constant(1), rest) | (rest, Constant(1))):
                        log = self.of_positive(rest, depth - 1)
                        return log and negative(call("softplus", negative(log)))
            case ("+" | "-", [Constant(1), Call("tanh", (x,))]) | (
                "+",
                [Call("tanh", (x,)), Constant(1)],
            ):
                twice = multiply(Constant(2 if node.name == "-" else -2), x)
                return call("-", math.log(2), call("softplus", twice))
        return None

    def _of_operands(self, node: Call, depth: int) -> Formula | None:
        if node.name not in ("*", "/", "+", "^", "sqrt", "sum"):
            return None
        match node.name, [self.of_positive(each, depth - 1) for each in node.operands]:
            case "^", [base, _] if base:
                return multiply(node.operands[1], base)
            case _, logs if None in logs:
                return None
            case "*", [first, second] if first and second:
                return add(first, second)
            case "/", [above, below] if above and below:
                return add(above, negative(below))
            case "+", [first, second] if first and second:
                return _log_of_sum(first, second)
            case "sqrt", [log] if log:
                return multiply(Constant(0.5), log)
            case "sum", [log] if log and log.size == node.operands[0].size:
                return _log_of_total(log) if log.size > 1 else log
        return None

    def _of_exponential(self, formula: Formula) -> Formula | None:
        """The same, if the formula is not a constant."""
        log = self.of_positive(formula)
        return log if log and log.symbols and log.size == formula.size else None

    def of_any(self, formula: Formula, depth: int = _DEEPEST) -> Formula | None:
        """Return its logarithm, or None if it has no part that needs care."""
        if log := self._of_exponential(formula):
            return log
        match self._opened(formula):
            case Call("*" | "/" | "+" as name, (first, second)) if depth:
                pass
            case Call("-", (first, second)) if depth:
                return self.of_any(call("+", first, negative(second)), depth - 1)
            case _:
                return None
        if name == "+":
            return self._of_any_sum(first, second)
        for other, positive in (first, second), (second, first):
            if not (log := self._of_exponential(positive)):
                continue
            of_other = self.of_any(other, depth - 1) or call("log", other)
            logs = (log, of_other) if positive is first else (of_other, log)
            return call("+" if name == "*" else "-", *logs)
        return None

    def _of_any_sum(self, first: Formula, second: Formula) -> Formula | None:
        """For terms of any sign. If one has the factor e^x, both are divided by 1 + e^x."""
        for term in first, second:
            parts = [term]
            match self._opened(term):
                case Call("*" | "negative", operands):
                    parts += operands
            for log in filter(None, map(self._of_exponential, parts)):
                shift = call("softplus", log)
                if rest := self._over_exponential(call("+", first, second), shift, _DEEPEST):
                    return add(shift, call("log", rest))
        return None

    def quotient(self, above: Formula, below: Formula) -> Formula | None:
        """Return above/below with no ∞/∞ or 0/0, or None if it can have neither."""
        log = self._of_exponential(below)
        return log and self._over_exponential(above, log, _DEEPEST)

    def _over_exponential(self, above: Formula, log: Formula, depth: int) -> Formula | None:
        if own := self._of_exponential(above):
            return _exp_of_difference(own, log)
        match self._opened(above):
            case Call("+" | "-" | "*" | "negative" as name, operands) if depth:
                parts = [self._over_exponential(each, log, depth - 1) for each in operands]
            case _:
                return None
        if not any(parts):
            return None
        if name == "*":  # Only one factor is divided.
            place = 0 if parts[0] else 1
            return call(name, operands[1 - place], parts[place] or ZERO)
        inverse = call("exp", negative(log))
        return call(
            name, *(x or multiply(y, inverse) for x, y in zip(parts, operands, strict=True))
        )


def _exp_of_difference(first: Formula, second: Formula) -> Formula:
    """Return e^(first − second). A sigmoid and a softmax get their usual, cheaper forms."""
    match second:
        case Call("softplus", (x,)) if x == first:
            return call("sigmoid", x)
        case Call("+", (Call("larger" | "largest") as shift, Call("log", (total,)))):
            return call("/", call("exp", call("-", first, shift)), total)
    return call("exp", call("-", first, second))


def safe_call(node: Formula, opened: Callable[[Formula], Formula] = lambda part: part) -> Formula:
    """Return the node, or an equal formula if it is a logarithm or a quotient that can overflow."""
    match node:
        case Call("log", (x,)):
            return _Logarithms(opened).of_any(x) or node
        case Call("/", (above, below)):
            return _Logarithms(opened).quotient(above, below) or node
    return node


def safe(formula: Formula) -> Formula:
    """Return an equal formula in which every such part has been rewritten."""
    return map_nodes(formula, safe_call)
