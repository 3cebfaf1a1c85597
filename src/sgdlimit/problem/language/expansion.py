"""Writing each line in terms of the inputs and the variables, with `grad` worked out.

A *line* is one of a model's equations `name = formula`. The *inputs* are what no line computes,
such as the students' fields h and the teachers' z. A *variable* v is carried from step to step, and
starts at its line v(0).

This is the pass from what a user may write (`mean`, `grad`, `z1`, `normal()` and the names of other
lines) to the few operations that evaluators know. `Graph` runs it once, and keeps the result.

`grad(e, u)` may name a line u, so a line must stay recognisable after it has been written out.
Wherever another line reads u, it therefore gets u's formula plus a *tag*: a symbol named "=u" whose
value is 0. The derivative in u is then the derivative in its tag, and any later derivative still
sees through to u's own formula. `without_tags` removes the tags at the end.
"""

import itertools
import re
from collections.abc import Container, Mapping

from sgdlimit import checks
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.formulas import algebra, arrays, derivatives, overflow, syntax
from sgdlimit.problem.formulas.algebra import call
from sgdlimit.problem.formulas.singularities import BERNOULLI
from sgdlimit.problem.formulas.tree import (
    Call,
    Constant,
    Formula,
    FormulaError,
    Symbol,
    map_nodes,
    nodes,
)

# The names that every model gives a value. zeta is a standard normal, xx is |x|²/d for the sample's
# input x, norm2 is |w_j|²/d for each student j, and alpha is the number of samples so far over d.
INPUTS = ("h", "z", "zeta", "xx", "norm2", "Q", "M", "alpha", "t", "p", "k")
TEACHER_FIELD = re.compile(r"z([1-9][0-9]{0,8})")  # z1 is z[0], and so on.
_MAX_NODES = 3000  # In all lines together, where a part that they share counts once.
_MAX_VECTOR_SIZE = 1000  # A vector may also have p or k entries, if that is more.
_MAX_SIGMA_DERIVATIVES = 4
_TAG_PREFIX = "="


class LineError(ValueError):
    """A fault in the line of this name, at a position in the typed text or else at its name."""

    def __init__(self, line: str, cause: str, position: int | None = None) -> None:
        super().__init__(cause)
        self.line, self.position = line, position


class _LocatedError(FormulaError):
    """A fault that has the position of its innermost part, which outer parts must not replace."""


def _tagged_line(formula: Formula) -> tuple[Formula, str] | None:
    """Return the value and the name of the line, if the formula is a line's value plus its tag."""
    match formula:
        case Call("+", (value, Symbol(tag))) if tag.startswith(_TAG_PREFIX):
            return value, tag.removeprefix(_TAG_PREFIX)
    return None


def without_tags(formula: Formula, kept: Container[str] = ()) -> Formula:
    """Return the formula with no tags, and with each line named in `kept` as a bare symbol."""

    def rewrite(node: Formula) -> Formula:
        value, name = _tagged_line(node) or (node, "")
        return Symbol(name, node.size) if name in kept else value

    return map_nodes(formula, rewrite)


def _whole_number(formula: Formula, minimum: int, maximum: int, what: str) -> int:
    """Return the value of a constant that must be whole and in range. An error calls it `what`."""
    number = arrays.whole_number(without_tags(formula))
    if number is None:
        raise ValueError(f"{what} must be a whole number that reads only p and k")
    if not minimum <= number <= maximum:
        raise ValueError(f"{what} must be from {max(minimum, 0)} to {maximum}, not {number}")
    return number


def _index(formula: Formula, size: int) -> int:
    """Return an index from 0 to size − 1. As in NumPy, a negative one counts from the end."""
    return _whole_number(formula, -size, size - 1, what="this index, which counts from 0,") % size


def _has_a_field_as_a_term(formula: Formula) -> bool:
    """Return whether the formula is a sum with h or z as a term, even one that cancels."""
    terms = [formula]
    for term in terms:  # The list grows as it is walked.
        if isinstance(term, Call) and term.name in ("+", "-", "index"):
            terms += [operand for operand in term.operands if operand not in terms]
    return any(isinstance(term, Symbol) and term.name in ("h", "z") for term in terms)


class Expansion:
    """A model's lines written out, with the random draws and the single overlaps that they read.

    Each of `lines` may read only earlier ones. p and k count the students and the teachers.
    `parameters` gives the size of each named constant or table. `activations` has "sigma", and
    "teacher_sigma" if that is another function. A fault is raised as a `LineError`.
    """

    def __init__(
        self,
        lines: Mapping[str, Formula],
        p: int,
        k: int,
        parameters: Mapping[str, int],
        activations: Mapping[str, AnyActivation],
    ) -> None:
        self.lines: dict[str, Formula] = {}  # These still have their tags.
        self.draws: dict[Symbol, str] = {}  # The law of each: "normal" or "uniform".
        self.overlaps: dict[Symbol, tuple[str, int, int]] = {}  # Each one's block, row and column.

        self._p, self._k, self._activations = p, k, activations
        self._line_names = lines.keys()
        gradients = (x for x in nodes(lines.values()) if isinstance(x, Call) and x.name == "grad")
        self._differentiated_in = {name for x in gradients for name in x.operands[1].symbols}
        self._nodes: set[Formula] = set()  # All that have been made, which `_MAX_NODES` limits.

        # The scope holds the formula that each name stands for, and grows with each line.
        sizes = {"h": p, "z": k, "norm2": p} | dict.fromkeys(["zeta", "xx", "alpha", "t"], 1)
        self._scope: dict[str, Formula] = {"p": Constant(p), "k": Constant(k), **syntax.CONSTANTS}
        self._scope |= {x: Symbol(x, size) for x, size in (sizes | dict(parameters)).items()}
        # Unless it is given, the teacher's second layer is all ones.
        self._scope.setdefault("teacher_second", call("ones", k))

        for name, formula in lines.items():
            self._current_line = name
            self._draw_numbers = itertools.count()
            try:
                self._add_line(name, self._expand(formula))
            except FormulaError as error:
                raise LineError(name, str(error), error.position) from None

    def _add_line(self, name: str, value: Formula) -> None:
        """Keep a line, and put its name in scope. A variable and the schedule are read as symbols,
        since a step is given their values."""
        self.lines[name] = value
        if name.endswith("(0)") or name == "schedule":
            name = name.removesuffix("(0)")
            self._scope[name] = Symbol(name, value.size)
        else:
            self._scope[name] = call("+", value, Symbol(_TAG_PREFIX + name, value.size))

    def _expand(self, formula: Formula) -> Formula:
        """Return a part of a line written out. Any fault gets the position of that part."""
        try:
            expanded = self._expand_by_kind(formula)
            self._nodes.update(nodes([expanded], self._nodes))
            if len(self._nodes) > _MAX_NODES:
                raise ValueError(
                    f"the equations may have {_MAX_NODES:,} operations, with grad worked out"
                )
            return expanded
        except _LocatedError:
            raise
        except ValueError as error:
            raise _LocatedError(str(error), formula.position) from None

    def _expand_by_kind(self, formula: Formula) -> Formula:
        match formula:
            case Constant():
                return formula
            case Symbol(name):
                return self._look_up(name)
            case Call("index", (Symbol("Q" | "M" as block), *indices)):
                return self._overlap(block, [self._expand(index) for index in indices])
            case Call("grad", (number, along)):
                return self._gradient(self._expand(number), self._expand(along))
        return self._call(formula.name, [self._expand(operand) for operand in formula.operands])

    def _look_up(self, name: str) -> Formula:
        """Return the formula that a name stands for, or refuse an unknown name with advice."""
        if name in self._scope:
            return self._scope[name]
        if field := TEACHER_FIELD.fullmatch(name):
            if int(field[1]) > self._k:
                raise ValueError(f"the formula has {name}, but k = {self._k}")
            return call("index", self._scope["z"], int(field[1]) - 1)
        if name in ("Q", "M"):
            raise ValueError(f"a line may read only single overlaps, such as {name}[0, 0]")
        if f"d{name}" in self._line_names and name != "w":  # dw is the weights' step.
            raise ValueError(f"the variable {name} has no start; add a line {name}(0) = …")
        known = dict.fromkeys(x.removesuffix("(0)") for x in [*self._scope, *self._line_names])
        raise ValueError(f"unknown name {name!r}; {checks.suggestion(name, known)}")

    def _overlap(self, block: str, indices: list[Formula]) -> Formula:
        """Return the symbol for one entry of Q or M. Q is symmetric, so its lower half is used."""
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
        """Return the derivative of `number` in a line, a symbol or an entry of one of those."""
        if number.size > 1:
            raise ValueError(f"grad needs one number, not a vector of {number.size}; take a sum")
        match along:
            case Call("index", (vector, index)):
                return call("index", self._gradient(number, vector), index)
            case Call("+", (_, Symbol(name) as tag)) if name.startswith(_TAG_PREFIX):
                gradient = derivatives.gradient(number, tag)
            case Symbol() if along not in self.draws:
                gradient = derivatives.gradient(number, along)
            case _:
                raise ValueError("the second part of grad must be a name, as in grad(loss, h)")
        self._check_sigma_derivatives(gradient)
        return gradient

    def _check_sigma_derivatives(self, gradient: Formula) -> None:
        """Refuse a higher derivative of σ than there is. Each prime in a name is one derivative."""
        for node in nodes([gradient], self._nodes):
            if isinstance(node, Call) and node.name.endswith("'"):
                is_formula = isinstance(self._activations[node.name.rstrip("'")], str)
                if node.name.count("'") > (_MAX_SIGMA_DERIVATIVES if is_formula else 1):
                    raise ValueError(
                        f"σ has {_MAX_SIGMA_DERIVATIVES} derivatives as a name or a formula, and "
                        "one as Python functions; this needs more"
                    )

    def _draw(self, law: str, size: int) -> Symbol:
        """Return a new random input. It is named after its line, whatever the lines' order."""
        symbol = Symbol(f"{self._current_line}: draw {next(self._draw_numbers)}", size)
        self.draws[symbol] = law
        return symbol

    def _call(self, name: str, operands: list[Formula]) -> Formula:
        """Return a function of operands that are written out already."""
        match name, operands:
            case "ones" | "normal" | "uniform", _:
                max_size = max(self._p, self._k, _MAX_VECTOR_SIZE)
                size = _whole_number(operands[0], 1, max_size, what="a length") if operands else 1
                return call(name, size) if name == "ones" else self._draw(name, size)
            case "bernoulli", [probability]:
                return call(BERNOULLI, probability, self._draw("uniform", probability.size))
            case "mean", [vector]:
                return algebra.divide(call("sum", vector), Constant(vector.size))
            case "index", [vector, index]:
                return call(name, vector, _index(index, vector.size))
            case "index", _:
                raise ValueError("a vector takes one index")
            case "vector", _ if any(entry.size > 1 for entry in operands):
                raise ValueError("each entry of a list must be one number")
            case "sigma" | "teacher_sigma", [x]:
                return self._activation(name if name in self._activations else "sigma", x)
        return overflow.safe_call(call(name, *operands), self._unwrap)

    def _activation(self, name: str, x: Formula) -> Formula:
        """Return σ(x).

        At a kink a line has the mean of the two slopes, but the quicker activation named "relu"
        has 0. It is kept only for a sum with a field in it, which is almost never exactly 0.
        """
        can_meet_kink = self._activations[name] == "relu" and not _has_a_field_as_a_term(x)
        return call("relu" if can_meet_kink else name, x)

    def _unwrap(self, formula: Formula) -> Formula:
        """Return the operation behind a part, for `overflow` to match forms across lines.

        It rewrites forms such as log(sigmoid(x)), so a σ that is the sigmoid or tanh is named. What
        changes no value is looked through, but for a line's tag that some gradient needs.
        """
        while (line := _tagged_line(formula)) and line[1] not in self._differentiated_in:
            formula = line[0]
        match formula:
            case Call("sum" | "index", (x, *_)) if x.size == 1:
                return self._unwrap(x)
            case Call("*", (x, y)) if algebra.ONE in (x, y):
                return self._unwrap(y if x == algebra.ONE else x)
            case Call(name, (x,)) if (sigma := self._activations.get(name)) in ("sigmoid", "tanh"):
                return call(str(sigma), x)
        return formula
