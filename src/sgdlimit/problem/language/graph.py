"""Lines of equations, joined into one graph. It is the only definition of a model's step.

A line `name = formula` may read the inputs, any other line, and any *variable*. A variable v has a
line `v(0)` for its first value, and each step adds the line `dv`, over the dimension d, to it.
`expansion` writes each line in terms of the inputs and the variables, and the engines and the
theory compute from those formulas. docs/equations.md defines the language.

The inputs include the p students' fields `h`, the k teachers' fields `z`, the standard normal
`zeta`, and `xx` = |x|²/d for the sample x. A line may also read the students' squared lengths
`norm2`, and parameters such as `teacher_second`, the vector of the teacher's second layer. A step
multiplies student j's weights by 1 − decay_j/d, and adds dw_j·x/√d. A *measure* is a line whose
mean is recorded, and a *draw* is a random number that a line makes.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sgdlimit.problem.activations import AnyActivation, evaluation
from sgdlimit.problem.formulas import arrays, derivatives, lowering, printing
from sgdlimit.problem.formulas.algebra import ONE, ZERO, broadcast
from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, nodes, symbols_in
from sgdlimit.problem.language.expansion import Expansion, LineError, without_tags
from sgdlimit.problem.state import Array


class Graph:
    """The lines that a model's step and its measures need, and the formulas of that step.

    Each of `lines` may read only earlier ones. `parameters` gives the size of each named constant,
    and `tables` names the numbers that change in stages. `activations` has "sigma", and
    "teacher_sigma" if that is another function. A fault is raised as a `LineError`.

    Attributes
    ----------
    lines
        The lines as they were written. `line` gives one written out.
    draws, overlaps
        The law of each random draw; and the block, row and column of each entry of Q or M that is
        read. Both are keyed by their symbols.
    random_inputs
        The names of the symbols that are new in each sample.
    first_values, changes
        For each variable v, the formula v(0); and dv, if v has that line.
    dw
        The factor on x/√d in each student's step, with p entries.
    shift, scale
        The input is Σ_r shift_r·w*_r/√d + scale·g, for the usual input g and the teachers w*.
    has_schedule
        True unless the line `schedule`, a factor on dw that depends on the time, is just 1.
    step, step_reads
        All the formulas that a step computes, and the names of the symbols in them.
    time_inputs
        The names of the functions of time that an engine is given for each step. Among them may be
        `alpha`, the number of samples seen over d, and the ODE's time `t`, a multiple of alpha.
    parameters, tables
        Those of the arguments that some line reads.
    """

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
        self.student_fields = Symbol("h", p)
        self.teacher_fields = Symbol("z", k)
        self.label_noise = Symbol("zeta")
        self.input_length = Symbol("xx")
        named_numbers = {**parameters, **dict.fromkeys(tables, 1)}
        self._expansion = expansion = Expansion(lines, p, k, named_numbers, activations)
        self._line_cache: dict[tuple[str, ...], Formula] = {}
        self.draws, self.overlaps = expansion.draws, expansion.overlaps
        self.random_inputs = {"h", "z", "zeta", "xx", *(draw.name for draw in self.draws)}

        variables = sorted(name.removesuffix("(0)") for name in lines if name.endswith("(0)"))
        self.first_values = {name: self.line(f"{name}(0)") for name in variables}
        self.changes = {
            name: self._line_of_size(f"d{name}", first_value.size, reason=f"{name} has")
            for name, first_value in self.first_values.items()
            if f"d{name}" in self
        }
        self.dw = self._line_of_size("dw", p, reason="p is")
        self.shift = self.line("shift") if "shift" in self else None
        self.scale = self.line("scale") if "scale" in self else ONE
        self.has_schedule = self.line("schedule") != ONE
        self._check_sizes_and_inputs(parameters.keys(), tables)

        optional = (self.line(name) for name in ("decay", "shift", "scale") if name in self)
        self.step = [self.dw, *self.changes.values(), *optional]
        self.step_reads = frozenset().union(*(formula.symbols for formula in self.step))
        self.time_inputs = ["schedule"] if self.has_schedule else []
        self.time_inputs += [name for name in ("alpha", "t", *tables) if name in self.step_reads]
        read = frozenset().union(*(self.line(name).symbols for name in lines))
        self.parameters = {name: size for name, size in parameters.items() if name in read}
        self.tables = [name for name in tables if name in read]

    def __contains__(self, line: str) -> bool:
        return line in self.lines

    def line(self, name: str, *kept: str) -> Formula:
        """Return a line in terms of the inputs and the variables.

        The lines named in `kept` stay as symbols. So does the schedule, which is worked out before
        the steps.
        """
        if (name, *kept) not in self._line_cache:
            self._line_cache[name, *kept] = without_tags(self._expansion.lines[name], kept)
        return self._line_cache[name, *kept]

    def line_text(self, name: str) -> str:
        """Return `name = formula` for this line as it was written, for a message to quote."""
        return printing.line_as_text(name, self.lines[name])

    def has_slope(self, name: str, symbol: Symbol) -> bool:
        """Return whether this line changes with the symbol in any way but by jumps."""
        if name not in self or symbol.name not in self.line(name).symbols:
            return False
        return derivatives.gradient(self.line(name), symbol) != broadcast(ZERO, symbol.size)

    @property
    def is_mixture(self) -> bool:
        """True if the lines shift or scale the input, which then need not be one Gaussian."""
        return "shift" in self or "scale" in self

    def activation_of(self, node: Formula) -> AnyActivation | None:
        """Return the activation that this node applies, if any. A prime marks a derivative."""
        return self.activations.get(node.name.rstrip("'")) if isinstance(node, Call) else None

    @property
    def teacher_sigma_name(self) -> str:
        """The name by which the default lines call the teachers' activation."""
        return "teacher_sigma" if "teacher_sigma" in self.activations else "sigma"

    @property
    def applies_activation_to_teachers(self) -> bool:
        """True if some line applies an activation, or its derivative, to a formula that reads z."""
        parts = nodes(map(self.line, self.lines))
        return any(self.activation_of(part) and "z" in part.symbols for part in parts)

    def draws_in(self, formulas: Sequence[Formula]) -> list[Symbol]:
        """Return the draws that the formulas read, sorted so that the lines' order has no say."""
        return sorted(self.draws.keys() & symbols_in(formulas), key=lambda draw: draw.name)

    def activation_functions(self, apply: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
        """Return a function of x for each name such as sigma or sigma' that the lines call.

        `apply(activation, x, order)` must compute an activation's derivative of that order.
        """
        parts = nodes(map(self.line, self.lines))
        called = {part.name for part in parts if isinstance(part, Call)}
        return {
            name: functools.partial(
                apply, self.activations[name.rstrip("'")], order=name.count("'")
            )
            for name in called
            if name.rstrip("'") in self.activations
        }

    @functools.cached_property
    def kernel_functions(self) -> lowering.Functions:
        """The activations and their derivatives, as `lowering.compute` takes them."""
        return self.activation_functions(evaluation.in_kernel)

    @functools.cached_property
    def _array_functions(self) -> dict[str, Callable[..., Array]]:
        return self.activation_functions(evaluation.on_array)

    def evaluate(self, formulas: Sequence[Formula], inputs: Mapping[str, Array]) -> list[Array]:
        """Return the formulas' values in NumPy, from the values of the symbols that they read.

        Each array is over (entry, sample), and either axis may have the length 1.
        """
        return arrays.evaluate_vectors(formulas, inputs, self._array_functions)

    def _line_of_size(self, name: str, size: int, reason: str) -> Formula:
        """Return a line as a vector of `size` entries. An error quotes the `reason` for it."""
        if self.line(name).size not in (1, size):
            raise LineError(name, f"{name} has {self.line(name).size} entries, but {reason} {size}")
        return broadcast(self.line(name), size)

    def _refuse_reading(self, name: str, symbols: Iterable[str], rule: str) -> None:
        """Refuse the line if it depends on any of these symbols, and give the `rule` it breaks."""
        if name in self and (wrong := sorted(self.line(name).symbols & set(symbols))):
            read = "a draw" if wrong[0] in {draw.name for draw in self.draws} else wrong[0]
            raise LineError(name, f"{name} depends on {read}, but {rule}")

    def _check_sizes_and_inputs(self, parameters: Iterable[str], tables: Iterable[str]) -> None:
        """Refuse a line with a fixed meaning that has the wrong size, or reads what it may not."""
        if "decay" in self:
            self._line_of_size("decay", self.p, reason="p is")
        if self.shift and self.shift.size != self.k:
            raise LineError("shift", f"shift needs k = {self.k} entries, not {self.shift.size}")
        for name in "risk", "scale", "schedule":
            if name in self and self.line(name).size > 1:
                raise LineError(name, f"{name} must be one number; take a sum or a mean")
        for name in "shift", "scale":
            self._refuse_reading(name, ["h", "z", "xx"], "it is needed to draw the input")
        varying = self.line("schedule").symbols - {"alpha", "t", *parameters, *tables}
        self._refuse_reading("schedule", varying, "it may read only alpha, t and parameters")
        for name, first_value in self.first_values.items():
            rule = "a start may read only p, k and parameters that are one number"
            self._refuse_reading(f"{name}(0)", first_value.symbols - {*parameters}, rule)


# A formula has only a size. The functions below infer what its entries stand for: the students,
# the teachers, or neither.


def _dims_for_size(graph: Graph, name: str, size: int, prefer_teachers: bool) -> tuple[str, ...]:
    """Return the dimension of a vector of this size. `prefer_teachers` decides where p = k."""
    if size == graph.k and (prefer_teachers or size != graph.p):
        return ("teacher",)
    return ("student",) if size == graph.p else (f"{name}_entry",)


def _is_written_as_a_vector(first_value: Formula) -> bool:
    """Return whether a start is written as a vector, as ones(p) is even where p = 1."""
    vectors: set[Formula] = {Symbol("teacher_second", first_value.size)}
    for node in nodes([first_value]):
        match node:
            case Call("sum" | "largest" | "index"):  # These give a number, even from a vector.
                pass
            case Call(name, operands) if name in ("vector", "ones") or vectors & set(operands):
                vectors.add(node)
    return first_value in vectors


@functools.lru_cache(maxsize=1024)
def variable_dims(graph: Graph, name: str) -> tuple[str, ...]:
    """Return the names of a variable's dimensions in results: one for a vector, else none."""
    first_value = graph.first_values[name]
    could_be_over_one_unit = 1 in (graph.p, graph.k)
    if first_value.size == 1 and not (
        could_be_over_one_unit and _is_written_as_a_vector(first_value)
    ):
        return ()
    mentions_teachers = bool(graph.lines[f"{name}(0)"].symbols & {"k", "teacher_second"})
    return _dims_for_size(graph, name, first_value.size, mentions_teachers)


def measure_dims(graph: Graph, name: str) -> tuple[str, ...]:
    """Return the names of a measure's dimensions in results: one for a vector, else none."""
    line = graph.line(name)
    reads_only_teachers = line.symbols & {"h", "z"} == {"z"}
    return _dims_for_size(graph, name, line.size, reads_only_teachers) if line.size > 1 else ()


@functools.lru_cache(maxsize=1024)
def treats_students_alike(graph: Graph) -> bool:
    """Return whether swapping two students, with their variables, only swaps their steps.

    That fails if a line picks out a student by an index, reads a single overlap, or combines the
    students with a vector that does not swap with them, such as the list [1, 2].
    """
    variables = [x for x in graph.first_values if variable_dims(graph, x) == ("student",)]
    # The vectors whose entries swap with the students, and the others whose entries may differ.
    swapping: set[Formula] = {Symbol(name, graph.p) for name in ("h", "norm2", *variables)}
    fixed: set[Formula] = set()
    for node in nodes(graph.step):
        operands = node.operands if isinstance(node, Call) else ()
        operation = node.name if isinstance(node, Call) else ""
        reads_swapping = node in swapping or not swapping.isdisjoint(operands)
        reads_fixed = not fixed.isdisjoint(operands)
        if node in graph.overlaps or (reads_swapping and (reads_fixed or operation == "index")):
            return graph.p == 1
        if node.size > 1 and reads_swapping:
            swapping.add(node)
        elif node.size > 1 and (reads_fixed or isinstance(node, Symbol) or operation == "vector"):
            fixed.add(node)
    student_results = (
        graph.dw,
        *(graph.changes.get(name) for name in variables),
        graph.line("decay") if "decay" in graph else None,
    )
    other_changes = (change for name, change in graph.changes.items() if name not in variables)
    return fixed.isdisjoint(student_results) and swapping.isdisjoint([*other_changes, graph.shift])
