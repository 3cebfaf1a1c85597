"""Lines of equations, joined into one graph. It is the only definition of a model's step.

A line `name = formula` may read the inputs, any other line, and any *variable*. A variable v has a
line `v(0)` for its first value, and each step adds the line `dv`, over d, to it. `expansion` writes
each line in terms of the inputs and the variables. docs/equations.md defines the language.

What a vector's entries stand for: the students, the teachers, or neither.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sgdlimit.problem.activations import AnyActivation, evaluation
from sgdlimit.problem.formulas import arrays, derivatives, lowering, printing
from sgdlimit.problem.formulas.algebra import ONE, ZERO, broadcast
from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, nodes, symbols_in
from sgdlimit.problem.language.expansion import Expansion, LineError, without_marks
from sgdlimit.problem.state import Array

TIME = ("schedule", "alpha", "t")


class Graph:
    """`lines` come in an order in which each reads only earlier ones. `parameters` gives the size
    of each named number that stays the same during a run, and `tables` name those that change in
    stages. `activations` has sigma, and teacher_sigma if that is another function."""

    def __init__(
        self,
        lines: Mapping[str, Formula],
        p: int,
        k: int,
        parameters: Mapping[str, int],
        tables: Sequence[str],
        activations: Mapping[str, AnyActivation],
    ) -> None:
        self.lines, self.p, self.k, self.activations = lines, p, k, activations
        self.student_fields, self.teacher_fields = Symbol("h", p), Symbol("z", k)
        self.label_noise, self.input_length = Symbol("zeta"), Symbol("xx")
        named_numbers = {**parameters, **dict.fromkeys(tables, 1)}
        self._expansion = expansion = Expansion(lines, p, k, named_numbers, activations)
        self._written_out: dict[tuple[str, ...], Formula] = {}
        self.draws, self.overlaps = expansion.draws, expansion.overlaps
        self.random_inputs = {"h", "z", "zeta", "xx", *(each.name for each in self.draws)}

        variables = sorted(name.removesuffix("(0)") for name in lines if name.endswith("(0)"))
        self.first_values = {name: self.line(f"{name}(0)") for name in variables}
        # The change of each variable that has one, times d.
        self.changes = {
            name: self._sized(f"d{name}", first.size, f"{name} has")
            for name, first in self.first_values.items()
            if f"d{name}" in self
        }
        self.dw = self._sized("dw", p, "p is")
        self.shift = self.line("shift") if "shift" in self else None
        self.scale = self.line("scale") if "scale" in self else ONE
        self.has_schedule = self.line("schedule") != ONE
        self._check(parameters.keys(), tables)

        of_step = (self.line(name) for name in ("decay", "shift", "scale") if name in self)
        self.step = [self.dw, *self.changes.values(), *of_step]  # All that a step computes.
        self.step_reads = frozenset().union(*(each.symbols for each in self.step))
        # The values of time that an engine is given for each step.
        self.time_inputs = [
            x
            for x in (*TIME, *tables)
            if (self.has_schedule if x == "schedule" else x in self.step_reads)
        ]
        read = frozenset().union(*(self.line(name).symbols for name in lines))
        self.parameters = {name: size for name, size in parameters.items() if name in read}
        self.tables = [name for name in tables if name in read]

    def __contains__(self, line: str) -> bool:
        return line in self.lines

    def line(self, name: str, *kept: str) -> Formula:
        """In terms of the inputs and the variables. The lines that are `kept` stay as symbols. So
        does the schedule, which is worked out before the steps."""
        if (name, *kept) not in self._written_out:
            self._written_out[name, *kept] = without_marks(self._expansion.lines[name], kept)
        return self._written_out[name, *kept]

    def line_text(self, name: str) -> str:
        """Return `name = formula` for this line as it was written, for a message to quote."""
        return printing.line_as_text(name, self.lines[name])

    def has_slope(self, name: str, symbol: Symbol) -> bool:
        """Return whether this line changes with the symbol in any way but by jumps."""
        if name not in self or symbol.name not in self.line(name).symbols:
            return False
        return derivatives.gradient(self.line(name), symbol) != broadcast(ZERO, symbol.size)

    def _sized(self, name: str, size: int, reason: str) -> Formula:
        if self.line(name).size not in (1, size):
            raise LineError(name, f"{name} has {self.line(name).size} entries, but {reason} {size}")
        return broadcast(self.line(name), size)

    def _refuse_reading(self, name: str, symbols: Iterable[str], rule: str) -> None:
        if name in self and (wrong := sorted(self.line(name).symbols & set(symbols))):
            read = "a draw" if wrong[0] in {each.name for each in self.draws} else wrong[0]
            raise LineError(name, f"{name} depends on {read}, but {rule}")

    def _check(self, parameters: Iterable[str], tables: Iterable[str]) -> None:
        """The lines that the engines and the theory read must have their sizes and their inputs."""
        if "decay" in self:
            self._sized("decay", self.p, "p is")
        if self.shift and self.shift.size != self.k:
            raise LineError("shift", f"shift needs k = {self.k} entries, not {self.shift.size}")
        for name in "risk", "scale", "schedule":
            if name in self and self.line(name).size > 1:
                raise LineError(name, f"{name} must be one number; take a sum or a mean")
        for name in "shift", "scale":
            self._refuse_reading(name, ["h", "z", "xx"], "it is needed to draw the input")
        varying = self.line("schedule").symbols - {"alpha", "t", *parameters, *tables}
        self._refuse_reading("schedule", varying, "it may read only alpha, t and parameters")
        for name, first in self.first_values.items():
            rule = "a start may read only p, k and parameters that are one number"
            self._refuse_reading(f"{name}(0)", first.symbols - {*parameters}, rule)

    @property
    def is_mixture(self) -> bool:
        """Whether the input is anything but the plain g."""
        return "shift" in self or "scale" in self

    def draws_in(self, formulas: Sequence[Formula]) -> list[Symbol]:
        """In an order that does not depend on how the lines were typed."""
        return sorted(self.draws.keys() & symbols_in(formulas), key=lambda each: each.name)

    def activation_functions(self, apply: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
        """For each activation and each derivative of one, `apply` with its other arguments."""
        called = {x.name for x in nodes(map(self.line, self.lines)) if isinstance(x, Call)}
        return {
            name: functools.partial(
                apply, self.activations[name.rstrip("'")], order=name.count("'")
            )
            for name in called
            if name.rstrip("'") in self.activations
        }

    @functools.cached_property
    def kernel_functions(self) -> lowering.Functions:
        return self.activation_functions(evaluation.in_kernel)

    @functools.cached_property
    def _array_functions(self) -> dict[str, Callable[..., Array]]:
        return self.activation_functions(evaluation.on_array)

    def evaluate(self, formulas: Sequence[Formula], inputs: Mapping[str, Array]) -> list[Array]:
        """In NumPy. Each array is over (entry, sample), and either axis may have the length 1."""
        return arrays.evaluate_vectors(formulas, inputs, self._array_functions)


def _named(graph: Graph, name: str, size: int, is_of_teachers: bool) -> tuple[str, ...]:
    if size == graph.k and (is_of_teachers or size != graph.p):
        return ("teacher",)
    return ("student",) if size == graph.p else (f"{name}_entry",)


def _is_a_vector(formula: Formula) -> bool:
    """Whether it is written as one, though it may have only one entry."""
    vectors: set[Formula] = {Symbol("teacher_second", formula.size)}
    for node in nodes([formula]):
        match node:
            case Call("sum" | "largest" | "index"):
                pass
            case Call(name, operands) if name in ("vector", "ones") or vectors & set(operands):
                vectors.add(node)
    return formula in vectors


@functools.lru_cache(maxsize=1024)
def variable_dims(graph: Graph, name: str) -> tuple[str, ...]:
    """Its dimension in results. A number has none."""
    first = graph.first_values[name]
    if first.size == 1 and not (_is_a_vector(first) and 1 in (graph.p, graph.k)):
        return ()
    is_of_teachers = bool(graph.lines[f"{name}(0)"].symbols & {"k", "teacher_second"})
    return _named(graph, name, first.size, is_of_teachers)


def measure_dims(graph: Graph, name: str) -> tuple[str, ...]:
    line = graph.line(name)
    is_of_teachers = line.symbols & {"h", "z"} == {"z"}
    return _named(graph, name, line.size, is_of_teachers) if line.size > 1 else ()


@functools.lru_cache(maxsize=1024)
def treats_students_alike(graph: Graph) -> bool:
    """Whether swapping two students, with their variables, only swaps their steps."""
    own = [x for x in graph.first_values if variable_dims(graph, x) == ("student",)]
    of_students: set[Formula] = {Symbol(name, graph.p) for name in ("h", "norm2", *own)}
    labelled: set[Formula] = set()  # Other vectors whose entries differ.
    for node in nodes(graph.step):
        operands = node.operands if isinstance(node, Call) else ()
        name = node.name if isinstance(node, Call) else ""
        reads_students = node in of_students or not of_students.isdisjoint(operands)
        reads_labelled = not labelled.isdisjoint(operands)
        if node in graph.overlaps or (reads_students and (reads_labelled or name == "index")):
            return graph.p == 1
        if node.size > 1 and reads_students:
            of_students.add(node)
        elif node.size > 1 and (reads_labelled or name in ("", "vector")):
            labelled.add(node)
    results = (
        graph.dw,
        *(graph.changes.get(x) for x in own),
        "decay" in graph and graph.line("decay"),
    )
    others = (x for name, x in graph.changes.items() if name not in own)
    return labelled.isdisjoint(results) and of_students.isdisjoint([*others, graph.shift])
