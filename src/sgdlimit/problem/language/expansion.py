"""Writing each line in terms of the inputs and the variables, with `grad` worked out.

A line that another reads stands there as its value plus a *mark*, which is a symbol that is 0. The
derivative in a line is then that in its mark, and any later derivative still sees through it.
"""

import itertools
import re
from collections.abc import Container, Mapping

from sgdlimit import checks
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.formulas import algebra, arrays, derivatives, overflow, syntax
from sgdlimit.problem.formulas.algebra import call
from sgdlimit.problem.formulas.tree import (
    Call,
    Constant,
    Formula,
    FormulaError,
    Symbol,
    map_nodes,
    nodes,
)

INPUTS = ("h", "z", "zeta", "xx", "norm2", "Q", "M", "alpha", "t", "p", "k")
TEACHER_FIELD = re.compile(r"z([1-9][0-9]{0,8})")
MOST_NODES = 3000  # In all lines together, each common part once.
_LONGEST_VECTOR = 1000  # Unless p or k is more.
_HIGHEST_DERIVATIVE = 4  # Of σ.
_MARK = "="


class LineError(ValueError):
    """A fault in this line, at a position in its text or else at its name."""

    def __init__(self, line: str, cause: str, position: int | None = None) -> None:
        super().__init__(cause)
        self.line, self.position = line, position


def without_marks(formula: Formula, kept: Container[str] = ()) -> Formula:
    """A line that is `kept` becomes a symbol."""

    def rewrite(node: Formula) -> Formula:
        value, name = _marked(node) or (node, "")
        return Symbol(name, node.size) if name in kept else value

    return map_nodes(formula, rewrite)


def _whole_number(formula: Formula, least: int, most: int, what: str) -> int:
    number = arrays.whole_number(without_marks(formula))
    if number is None:
        raise ValueError(f"{what} must be a whole number that reads only p and k")
    if not least <= number <= most:
        raise ValueError(f"{what} must be from {max(least, 0)} to {most}, not {number}")
    return number


def _index(formula: Formula, size: int) -> int:
    """As in NumPy, a negative one counts from the end."""
    return _whole_number(formula, -size, size - 1, "this index, which counts from 0,") % size


def _marked(formula: Formula) -> tuple[Formula, str] | None:
    """Return the value and the name of the line that the formula stands for, if it is one."""
    match formula:
        case Call("+", (value, Symbol(mark))) if mark.startswith(_MARK):
            return value, mark.removeprefix(_MARK)
    return None


def _has_a_field_as_a_term(formula: Formula) -> bool:
    """Return whether it is a sum with a field, so that it is never exactly 0."""
    terms = [formula]
    for term in terms:
        if isinstance(term, Call) and term.name in ("+", "-", "index"):
            terms += [each for each in term.operands if each not in terms]
    return any(isinstance(term, Symbol) and term.name in ("h", "z") for term in terms)


class Expansion:
    """It takes the arguments of `Graph`, with the tables among the `parameters`."""

    def __init__(
        self,
        lines: Mapping[str, Formula],
        p: int,
        k: int,
        parameters: Mapping[str, int],
        activations: Mapping[str, AnyActivation],
    ) -> None:
        self._p, self._k, self._activations = p, k, activations
        self._line_names = lines.keys()
        gradients = (x for x in nodes(lines.values()) if isinstance(x, Call) and x.name == "grad")
        self._differentiated_in = {name for x in gradients for name in x.operands[1].symbols}
        self.lines: dict[str, Formula] = {}  # With their marks.
        self.draws: dict[Symbol, str] = {}  # Each is "normal" or "uniform".
        self.overlaps: dict[Symbol, tuple[str, int, int]] = {}  # Each one's block, row and column.

        sizes = {"h": p, "z": k, "norm2": p} | dict.fromkeys(["zeta", "xx", "alpha", "t"], 1)
        self._named: dict[str, Formula] = {"p": Constant(p), "k": Constant(k), **syntax.CONSTANTS}
        self._named |= {x: Symbol(x, size) for x, size in (sizes | dict(parameters)).items()}
        self._named.setdefault("teacher_second", call("ones", k))
        self._nodes: set[Formula] = set()
        for name, formula in lines.items():
            self._line, self._draw_numbers = name, itertools.count()
            try:
                self._add_line(name, self._expanded(formula))
            except FormulaError as error:
                raise LineError(name, str(error), error.position) from None

    def _add_line(self, name: str, value: Formula) -> None:
        self.lines[name] = value
        if name.endswith("(0)") or name == "schedule":
            name = name.removesuffix("(0)")
            self._named[name] = Symbol(name, value.size)
        else:
            self._named[name] = call("+", value, Symbol(_MARK + name, value.size))

    def _expanded(self, formula: Formula) -> Formula:
        try:
            found = self._by_its_form(formula)
            self._nodes.update(nodes([found], self._nodes))
            if len(self._nodes) > MOST_NODES:
                raise ValueError(
                    f"the equations may have {MOST_NODES:,} operations, with grad worked out"
                )
            return found
        except _Placed:
            raise
        except ValueError as error:
            raise _Placed(str(error), formula.position) from None

    def _by_its_form(self, formula: Formula) -> Formula:
        match formula:
            case Constant():
                return formula
            case Symbol(name):
                return self._value_of(name)
            case Call("index", (Symbol("Q" | "M" as block), *indices)):
                return self._overlap(block, [self._expanded(each) for each in indices])
            case Call("grad", (number, along)):
                return self._gradient(self._expanded(number), self._expanded(along))
        return self._call(formula.name, [self._expanded(each) for each in formula.operands])

    def _value_of(self, name: str) -> Formula:
        if name in self._named:
            return self._named[name]
        if field := TEACHER_FIELD.fullmatch(name):
            if int(field[1]) > self._k:
                raise ValueError(f"there is no {name}, since k = {self._k}")
            return call("index", self._named["z"], int(field[1]) - 1)
        if name in ("Q", "M"):
            raise ValueError(f"a line may read only single overlaps, such as {name}[0, 0]")
        if f"d{name}" in self._line_names and name != "w":
            raise ValueError(f"the variable {name} has no start; add a line {name}(0) = …")
        known = dict.fromkeys(x.removesuffix("(0)") for x in [*self._named, *self._line_names])
        raise ValueError(f"unknown name {name!r}; {checks.suggestion(name, known)}")

    def _overlap(self, block: str, indices: list[Formula]) -> Formula:
        if len(indices) != 2:
            raise ValueError(f"{block} takes two indices, as in {block}[0, 0]")
        row = _index(indices[0], self._p)
        column = _index(indices[1], self._p if block == "Q" else self._k)
        if block == "Q" and column > row:
            row, column = column, row
        symbol = Symbol(f"{block}[{row}, {column}]")
        self.overlaps[symbol] = block, row, column
        return symbol

    def _gradient(self, number: Formula, along: Formula) -> Formula:
        if number.size > 1:
            raise ValueError(f"grad needs one number, not a vector of {number.size}; take a sum")
        match along:
            case Call("index", (vector, index)):
                return call("index", self._gradient(number, vector), index)
            case Call("+", (_, Symbol(mark) as symbol)) if mark.startswith(_MARK):
                found = derivatives.gradient(number, symbol)
            case Symbol() if along not in self.draws:
                found = derivatives.gradient(number, along)
            case _:
                raise ValueError("the second part of grad must be a name, as in grad(loss, h)")
        for node in nodes([found], self._nodes):
            if isinstance(node, Call) and node.name.endswith("'"):
                is_formula = isinstance(self._activations[node.name.rstrip("'")], str)
                if node.name.count("'") > (_HIGHEST_DERIVATIVE if is_formula else 1):
                    raise ValueError(
                        f"σ has {_HIGHEST_DERIVATIVE} derivatives as a name or a formula, and one "
                        "as Python functions; this needs more"
                    )
        return found

    def _draw(self, law: str, size: int) -> Symbol:
        symbol = Symbol(f"{self._line}: draw {next(self._draw_numbers)}", size)
        self.draws[symbol] = law
        return symbol

    def _call(self, name: str, operands: list[Formula]) -> Formula:
        match name, operands:
            case "ones" | "normal" | "uniform", _:
                most = max(self._p, self._k, _LONGEST_VECTOR)
                size = _whole_number(operands[0], 1, most, "a length") if operands else 1
                return call(name, size) if name == "ones" else self._draw(name, size)
            case "bernoulli", [chance]:
                return call("coin", chance, self._draw("uniform", chance.size))
            case "mean", [vector]:
                return algebra.divide(call("sum", vector), Constant(vector.size))
            case "index", [vector, index]:
                return call(name, vector, _index(index, vector.size))
            case "index", _:
                raise ValueError("a vector takes one index")
            case "vector", _ if any(each.size > 1 for each in operands):
                raise ValueError("each entry of a list must be one number")
            case "sigma" | "teacher_sigma", [x]:
                return self._activation(name if name in self._activations else "sigma", x)
        return overflow.safe_call(call(name, *operands), self._opened)

    def _activation(self, name: str, x: Formula) -> Formula:
        """The named relu has the slope 0 at 0, so it serves only where that is never met."""
        can_tie = self._activations[name] == "relu" and not _has_a_field_as_a_term(x)
        return call("relu" if can_tie else name, x)

    def _opened(self, formula: Formula) -> Formula:
        """Return the form of a part, looking through any line in which no gradient is taken and
        through a σ that is the sigmoid or tanh."""
        while (line := _marked(formula)) and line[1] not in self._differentiated_in:
            formula = line[0]
        match formula:
            case Call("sum" | "index", (x, *_)) if x.size == 1:
                return self._opened(x)
            case Call("*", (x, y)) if algebra.ONE in (x, y):
                return self._opened(y if x == algebra.ONE else x)
            case Call(name, (x,)) if (sigma := self._activations.get(name)) in ("sigmoid", "tanh"):
                return call(str(sigma), x)
        return formula


class _Placed(FormulaError):
    """One that has the position of the innermost part that was being expanded."""
