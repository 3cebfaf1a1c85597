"""Lines of equations, joined into one graph. It is the only definition of a model's step.

A line `name = formula` may read the inputs, any other line, and any *variable*. A variable v has a
line `v(0)` for its first value, and each step adds the line `dv`, over d, to it.

A sample's inputs are the fields `h` and `z`, the noise `zeta`, and `xx`, which is |x|²/d. A line
may also read `norm2`, `Q[j, l]` and `M[j, r]` of the state, and draw `normal()`, `uniform()` or
`bernoulli(q)`. Each of those overlaps and draws becomes an input of its own.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from sgdlimit.problem.activations import AnyActivation, evaluation
from sgdlimit.problem.formulas import algebra, arrays, derivatives, in_kernels, syntax
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol, substituted
from sgdlimit.problem.state import Array

_FUNCTIONS = {"sum": [1], "mean": [1], "ones": [1], "grad": [2]}
_DRAWS = {"normal": [0, 1], "uniform": [0, 1], "bernoulli": [1]}
_TEACHER_FIELD = re.compile(r"\bz([1-9][0-9]{0,8})\b")


def _with_named_draws(formula: Formula, line: str, numbers: Iterator[int]) -> Formula:
    """Each draw gains a name as its first operand, so that no two are equal."""
    if not isinstance(formula, Call):
        return formula
    operands = tuple(_with_named_draws(each, line, numbers) for each in formula.operands)
    name = (Symbol(f"{line}: draw {next(numbers)}"),) if formula.name in _DRAWS else ()
    return Call(formula.name, name + operands)


class Graph:
    """`parameters` gives the size of each named number that stays the same during a run, and
    `activations` the functions that lines may call beside a formula's own."""

    def __init__(
        self,
        lines: Mapping[str, str],
        p: int,
        k: int,
        parameters: Mapping[str, int],
        activations: Mapping[str, AnyActivation],
    ) -> None:
        self.p, self.k, self.activations = p, k, activations
        self.student_fields, self.teacher_fields = Symbol("h", p), Symbol("z", k)
        self.label_noise = Symbol("zeta")
        of_sample = self.student_fields, self.teacher_fields, self.label_noise, Symbol("xx")
        self.random_inputs = {symbol.name for symbol in of_sample}
        self.draws: dict[Symbol, str] = {}  # Each is "normal" or "uniform".
        self._inputs: dict[str, Formula] = {symbol.name: symbol for symbol in of_sample}
        self._inputs["norm2"] = Symbol("norm2", p)
        self._inputs |= {"p": Constant(p), "k": Constant(k)}
        self._inputs |= {name: Symbol(name) for name in ("alpha", "t")}
        self._inputs |= {name: Symbol(name, size) for name, size in parameters.items()}

        numbers = sorted(set(map(int, _TEACHER_FIELD.findall(" ".join(lines.values())))))
        self.named_teachers = {f"z{number}": number - 1 for number in numbers}
        lines = {name: f"z[{index}]" for name, index in self.named_teachers.items()} | dict(lines)
        variables = [name.removesuffix("(0)") for name in lines if name.endswith("(0)")]
        functions = _FUNCTIONS | _DRAWS | {name: [1] for name in activations}
        grammar = syntax.Grammar("[]", functions, has_lists=True, keeps_case=True)
        names = [*self._inputs, "Q", "M", *lines, *variables]
        self._lines = {
            name: _with_named_draws(
                syntax.parse(name, text, names, grammar), name, itertools.count()
            )
            for name, text in lines.items()
        }
        self._expanded: dict[tuple[str, frozenset[str]], Formula] = {}

        self.first_values = {name: self.line(f"{name}(0)") for name in variables}
        self._inputs |= {name: Symbol(name, x.size) for name, x in self.first_values.items()}
        # The change of each variable that has one, times d.
        self.changes = {name: self.line(f"d{name}") for name in variables if f"d{name}" in self}
        read = frozenset().union(*(self.line(name).symbols for name in lines))
        self.parameters = {name: size for name, size in parameters.items() if name in read}

    def __contains__(self, line: str) -> bool:
        return line in self._lines

    def line(self, name: str, *kept: str) -> Formula:
        """In terms of the inputs and the variables. The lines that are `kept` stay as symbols. So
        does the schedule, which is worked out before the steps."""
        return self._line(name, frozenset([*kept, "schedule"]) - {name})

    def _line(self, name: str, kept: frozenset[str]) -> Formula:
        if name not in self._lines:
            return self._inputs[name]
        if name in kept:
            return Symbol(name, self.line(name).size)
        if (name, kept) not in self._expanded:
            self._expanded[name, kept] = self._expand(self._lines[name], kept)
        return self._expanded[name, kept]

    def _expand(self, formula: Formula, kept: frozenset[str]) -> Formula:
        match formula:
            case Symbol(name):
                return self._line(name, kept)
            case Call("grad", (number, Symbol(name))):
                symbol = Symbol(name, self.line(name).size)
                found = derivatives.gradient(self._expand(number, kept | {name}), symbol)
                return substituted(found, symbol, self._line(name, kept))
            case Call("index", (Symbol("Q" | "M" as block), Constant(row), Constant(column))):
                return Symbol(f"{block}[{row:.0f}, {column:.0f}]")
            case Call(kind, (Symbol(name), *operands)) if kind in _DRAWS:
                return self._draw(kind, name, [self._expand(each, kept) for each in operands])
            case Call("mean", (operand,)):
                vector = self._expand(operand, kept)
                return algebra.divide(Call("sum", (vector,)), Constant(vector.size))
            case Call(name, operands):
                return Call(name, tuple(self._expand(each, kept) for each in operands))
        return formula

    def _draw(self, kind: str, name: str, operands: list[Formula]) -> Formula:
        """`bernoulli(q)` is 1 where a uniform draw is below q, so `grad` takes it as a constant."""
        if kind == "bernoulli":
            symbol = Symbol(name, operands[0].size)
        else:
            symbol = Symbol(name, int(arrays.constant(operands[0])) if operands else 1)
        self.draws[symbol] = "normal" if kind == "normal" else "uniform"
        self.random_inputs.add(name)
        return Call("step", (Call("-", (operands[0], symbol)),)) if kind == "bernoulli" else symbol

    def _activation_functions(self, apply: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
        functions: dict[str, Callable[..., Any]] = {}
        for (name, sigma), is_slope in itertools.product(self.activations.items(), (False, True)):
            function = functools.partial(apply, sigma, is_slope=is_slope)
            functions[derivatives.slope_of(name) if is_slope else name] = function
        return functions

    @functools.cached_property
    def kernel_functions(self) -> in_kernels.Functions:
        """The activations and their slopes, for `in_kernels.compute`."""
        return self._activation_functions(evaluation.in_kernel)

    @functools.cached_property
    def _array_functions(self) -> dict[str, Callable[..., Array]]:
        return self._activation_functions(evaluation.on_array)

    def evaluate(self, formulas: Sequence[Formula], inputs: Mapping[str, Array]) -> list[Array]:
        """In NumPy. Each array is over (entry, sample), and either axis may have the length 1."""
        return arrays.evaluate_vectors(formulas, inputs, self._array_functions)
