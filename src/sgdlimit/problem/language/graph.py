"""Lines of equations, joined into one graph. It is the only definition of a model's step.

A line `name = formula` may read any other line, and any *variable*. A variable v has a line `v(0)`
for its first value, and each step adds the line `dv`, over the dimension d, to it. A *measure* is a
line whose mean is recorded, and a *draw* is a random number that a line makes. docs/language.md
defines the language. Three passes make the graph:

1. `expansion` writes each line out on the d-vectors, with its shapes checked and `grad` worked out.
2. `reduction` rewrites it in fields and overlaps, and finds D and A in the step dW = DᵀG + AR. The
   rows of G are a sample's L *fresh inputs*, which are independent and have the mean 0, and those
   of R are the p students and the k teachers.
3. `limits` collects the powers of d. Runs compute the exact result, and the theory its limit.

So no engine or average knows of a d-vector, or of the line x. The graph's symbols `h` and `z` are
the students' and the teachers' fields of a single fresh input. They are the user's h and z unless
the lines shift or scale that input. Its other symbols are the fields of any other fresh inputs, the
draws, the standard normal `zeta`, overlaps, the students' squared lengths `norm2`, the variables,
the parameters and the time. In a limit, `xx` is the inputs' mean eigenvalue.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sgdlimit.problem.activations import AnyActivation, evaluation
from sgdlimit.problem.formulas import (
    arrays,
    derivatives,
    entrywise,
    lowering,
    printing,
    shapes,
    structural,
)
from sgdlimit.problem.formulas.algebra import ONE, ZERO, broadcast
from sgdlimit.problem.formulas.lines import LineError
from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, nodes, symbols_in
from sgdlimit.problem.language import expansion
from sgdlimit.problem.language.expansion import Expansion, Setting
from sgdlimit.problem.language.limits import GrowsWithD, Limits
from sgdlimit.problem.language.reduction import FreshInput, Reduction
from sgdlimit.problem.language.tags import tag, without_tags
from sgdlimit.problem.state import Array

MAX_ENTRIES = 2**14  # Of one array. It may also have p or k entries for each of a sample's inputs.
_MAX_REDUCED_NODES = 6000  # In one line, after its d-vectors have been reduced.
MEAN_EIGENVALUE = Symbol("xx")


@dataclass(frozen=True, eq=False)
class Step:
    """What one sample adds to the weights and to the variables, times d. See `Coefficients`.

    The students' rows gain dwᵀG + A·R, where G has the rows of `inputs` in turn. That part goes
    through the momentum and the schedule, and `decay` does not.
    """

    inputs: tuple[FreshInput, ...]
    dw: Formula  # D, over (input, student).
    along_self: Formula | None  # The diagonal of A, if a student moves along no other student.
    along_students: Formula | None  # Else that part of A, over (student, student).
    along_teachers: Formula | None  # The rest of A, over (student, teacher).
    decay: Formula | None  # For each student, or one number for all.
    changes: dict[str, Formula]  # The line dv of each variable v that has one.

    @property
    def input_count(self) -> int:
        """L, the number of fresh inputs in a sample."""
        return sum(fresh.size for fresh in self.inputs)

    @property
    def along_rows(self) -> dict[str, Formula]:
        """The parts of A that the step has, by the names of their attributes."""
        names = "along_self", "along_students", "along_teachers"
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    @functools.cached_property
    def formulas(self) -> list[Formula]:
        decay = [self.decay] if self.decay else []
        return [self.dw, *self.changes.values(), *decay, *self.along_rows.values()]

    @functools.cached_property
    def reads(self) -> frozenset[str]:
        """The names of all the symbols in the step."""
        return frozenset().union(*(formula.symbols for formula in self.formulas))


def _change_of_variable(name: str, axes: shapes.Axes, change: shapes.Shaped) -> Formula:
    """Return a variable's line dv with an entry for each of its own, or refuse another shape."""
    if (entries := shapes.fitted(change, axes)) is not None:
        return entries
    given, wanted = f"is {shapes.shape_text(change.axes)}", f"is {shapes.shape_text(axes)}"
    if len(change.axes) < 2 and len(axes) < 2 and not change.is_vector:
        given, wanted = f"has {change.entries.size} entries", f"has {shapes.size_of(axes)}"
    raise LineError(f"d{name}", f"d{name} {given}, but {name} {wanted}")


class Graph:
    """The lines that a model's step and its measures need, and the formulas of that step.

    Each of `lines` may read only earlier ones. `step_line` is "dw" or "dW", whichever moves the
    weights. A fault is raised as a `LineError`.

    Attributes
    ----------
    lines
        The lines as they were written. `line` gives one's limit on the fields, and `name in graph`
        says whether it has one. A line that is a d-vector, or that grows with d, has none.
    step, exact_step
        The step as d → ∞; and at any d, where it may read `limits.INVERSE_D` and the
        `input_products`.
    inputs, input_products
        The fresh inputs, with those of the step first; and for each symbol that stands for a block
        of GGᵀ/d, the two that give its rows and its columns.
    draws, overlaps
        The law of each random draw, and the `Overlap` that a symbol stands for, by the symbols.
    chances
        The `Chances` of each discrete draw.
    random_inputs
        The names of the symbols that are new in each sample.
    first_values
        For each variable v, the formula v(0). It may read parameters and draws of its own.
    has_schedule
        True unless the line `schedule`, a factor on dW that depends on the time, is just 1.
    time_inputs
        The names of the functions of time that an engine is given for each step. Among them may be
        `alpha`, the number of samples seen over d, and the ODE's time `t`, a multiple of alpha.
    parameters, tables
        The size of each named constant that some line reads, and the names of the tables that do.
    size_parameters
        The names of the constants that a size or an index reads. The graph depends on their values.
    is_noiseless
        True if the theory may take `noise` to be 0. See `without_noise`.
    """

    is_noiseless = False

    def __init__(self, lines: Mapping[str, Formula], step_line: str, setting: Setting) -> None:
        self.lines, self.step_line = lines, step_line
        self.p, self.k, self.activations = setting.p, setting.k, dict(setting.activations)
        self.student_fields, self.teacher_fields = Symbol("h", self.p), Symbol("z", self.k)
        self.label_noise = Symbol("zeta")

        self._expansion = Expansion(lines, setting)
        variables = sorted(name.removesuffix("(0)") for name in lines if name.endswith("(0)"))
        dW = without_tags(self._expansion.weights_step(step_line))
        other_results = self._other_results(variables)
        self.draws, self.chances = self._expansion.draws.laws, self._expansion.draws.chances
        self.inputs, step_inputs = self._fresh_inputs([dW, *other_results.values()])
        self._reduction = Reduction(self.p, self.k, self.inputs, setting.has_spectrum)
        self.input_products = self._reduction.input_products
        self._limits = Limits(self._is_symmetric)
        self._line_cache: dict[tuple[str, ...], Formula] = {}
        self._exact_lines: dict[str, Formula] = {}
        self._faults: dict[str, ValueError] = {}
        for name in lines:
            try:
                self.line(name)
            except ValueError as fault:  # It matters only if a result needs this line's limit.
                self._faults[name] = fault
        self.exact_step, self.step = self._steps(dW, other_results, step_inputs)

        self._check_fixed_lines(dict(setting.parameters).keys(), setting.tables)
        self.first_values = {name: self.line(f"{name}(0)") for name in variables}
        self.has_schedule = self.line("schedule") != ONE
        times = ("alpha", "t", *setting.tables)
        self.time_inputs = ["schedule"] * self.has_schedule
        self.time_inputs += [name for name in times if name in self.exact_step.reads]
        exact_lines = (self.exact_line(name) for name in lines if name in self)
        symbols = symbols_in([*exact_lines, *self.exact_step.formulas])
        self.overlaps = {x: y for x, y in self._reduction.overlaps.items() if x in symbols}
        fields = (x for fresh in self.inputs for x in fresh.fields)
        self.random_inputs = {"zeta", "xx", *(x.name for x in (*self.draws, *fields))}
        read = frozenset().union(*(line.symbols for line in lines.values()))
        self.parameters = {x: shapes.size_of(axes) for x, axes in setting.parameters if x in read}
        self.size_parameters = {name for name, _ in setting.sizes}
        self.tables = [name for name in setting.tables if name in read]

    @functools.cached_property
    def without_noise(self) -> "Graph":
        """The graph for a model whose `noise` is 0.

        It is this graph, unless the label's noise stands inside a function. Then it is a copy in
        which `is_noiseless` is true. That matters since the mean of relu(1 − y·h) has a closed form
        for a label y = ±1, but none for a noisy label.
        """
        functions = (x for x in nodes(self.all_formulas) if isinstance(x, Call))
        if not any(
            x.name in entrywise.FUNCTIONS and {"noise", "zeta"} <= x.symbols for x in functions
        ):
            return self
        other = copy.copy(self)
        other.is_noiseless = True
        return other

    # Building the step

    def _other_results(self, variables: Sequence[str]) -> dict[str, Formula]:
        """Return the decay and each variable's change on the vectors, by their lines' names."""
        lines, results = self._expansion.lines, {}
        if decay := lines.get("decay"):
            if decay.is_vector or decay.entries.size not in (1, self.p):
                given = "is a d-vector" if decay.is_vector else f"has {decay.entries.size} entries"
                raise LineError("decay", f"decay {given}, but p is {self.p}")
            results["decay"] = without_tags(decay.entries)
        for name in variables:
            if change := lines.get(f"d{name}"):
                entries = _change_of_variable(name, lines[f"{name}(0)"].axes, change)
                results[f"d{name}"] = without_tags(entries)
        return results

    def _fresh_inputs(self, step: Sequence[Formula]) -> tuple[list[FreshInput], list[FreshInput]]:
        """Return all fresh inputs, and those that the step reads, of which there is at least one.

        They are sorted so that the lines' order has no say. The first that is a single input gets
        the symbols h and z, in which the theory looks for closed forms.
        """
        default = Symbol(expansion.DEFAULT_INPUT, is_vector=True)
        sources = sorted(self._expansion.draws.inputs, key=lambda x: (x != default, x.name))
        in_step = [source for source in sources if source in symbols_in(step)]
        in_step = in_step or sources[:1] or [default]
        sources = list(dict.fromkeys([*in_step, *sources]))
        main = next((source for source in sources if source.size == 1), None)
        inputs = [
            FreshInput(source, self.student_fields, self.teacher_fields)
            if source == main
            else FreshInput(
                source,
                Symbol(f"h of {source.name}", source.size * self.p),
                Symbol(f"z of {source.name}", source.size * self.k),
            )
            for source in sources
        ]
        return inputs, inputs[: len(in_step)]

    def _steps(
        self, dW: Formula, others: Mapping[str, Formula], inputs: Sequence[FreshInput]
    ) -> tuple[Step, Step]:
        """Return the exact step and its limit, from dW and the `others` of `_other_results`."""

        def step(version: Callable[[Formula], Formula]) -> Step:
            with self._blaming(self.step_line):
                dw, *along_rows = self._reduction.step(dW, inputs)
                dw = version(dw)
                along_self, along_students, along_teachers = (x and version(x) for x in along_rows)
            results = {}
            for name, formula in others.items():
                with self._blaming(name):
                    results[name] = version(self._reduction.numbers(formula))
            decay = results.pop("decay", None)
            changes = {name.removeprefix("d"): change for name, change in results.items()}
            return Step(
                tuple(inputs), dw, along_self, along_students, along_teachers, decay, changes
            )

        return step(self._exact), step(self._limit)

    def _is_symmetric(self, node: Formula) -> bool:
        """Return whether a node is the symbol for one fresh input's products with itself."""
        return isinstance(node, Symbol) and len({*self.input_products.get(node, ())}) == 1

    def _exact(self, formula: Formula) -> Formula:
        """Return a formula on fields in terms of 1/d, unless it has no limit or is too large."""
        parts = nodes([formula])
        if len(parts) > _MAX_REDUCED_NODES:
            raise ValueError(f"it takes over {_MAX_REDUCED_NODES:,} operations on the fields")
        # The fields of a wide network may be larger, and so may their shifts along the teachers.
        input_count = sum(fresh.size for fresh in self.inputs)
        allowed = max(MAX_ENTRIES, max(self.p, self.k) * max(input_count, self.k))
        if (largest := max(part.size for part in parts)) > allowed:
            raise ValueError(f"an array may have {allowed:,} entries, and it needs {largest:,}")
        return self._limits.exact(formula)

    def _limit(self, formula: Formula) -> Formula:
        """Return the limit of a formula on fields, in which GGᵀ/d is a multiple of the identity."""
        limits_of_xx: dict[Formula, Formula] = {
            symbol: structural.diagonal_matrix(MEAN_EIGENVALUE, first.size)
            if first == second
            else broadcast(ZERO, symbol.size)
            for symbol, (first, second) in self.input_products.items()
        }
        return self._limits.limit(self._exact(formula), limits_of_xx)

    @contextlib.contextmanager
    def _blaming(self, result: str) -> Iterator[None]:
        """Turn a fault in the line `result` into a `LineError`. That names the first line with the
        same fault, unless the fault is only to grow with d, as a loss may."""
        try:
            yield
        except ValueError as fault:
            same = [name for name, other in self._faults.items() if other.args == fault.args]
            name = same[0] if same and not isinstance(fault, GrowsWithD) else result
            raise LineError(name, f"in {name}, {fault}") from None

    def require_limit(self, name: str) -> None:
        """Refuse a line, such as a measure, unless it is numbers that have a limit as d grows."""
        with self._blaming(name):
            self.line(name)

    def _refuse_reading(self, name: str, allowed: Iterable[str], rule: str) -> None:
        """Refuse the line if it depends on any other symbol, and give the `rule` that it breaks."""
        symbols = self._expansion.lines[name].entries.symbols
        typed_names = {x.removeprefix("=") for x in symbols} & {*expansion.RESERVED_NAMES} - {
            *allowed
        }
        wrong = self._on_vectors(name).symbols - {*allowed}
        if wrong:
            is_a_draw = min(wrong) in {draw.name for draw in self.draws}
            read = min(typed_names) if typed_names else "a draw" if is_a_draw else min(wrong)
            raise LineError(name, f"{name} depends on {read}, but {rule}")

    def _check_fixed_lines(self, parameters: Iterable[str], tables: Iterable[str]) -> None:
        """Refuse a line with a fixed meaning that has the wrong size, or reads what it may not."""
        for name in "risk", "schedule":
            if name in self.lines and not self._expansion.lines[name].is_number:
                raise LineError(name, f"{name} must be one number; take a sum or a mean")
        rule = "it may read only alpha, t and parameters"
        self._refuse_reading("schedule", ["alpha", "t", *parameters, *tables], rule)
        for name in self.lines:
            if name.endswith("(0)"):
                own_draws = (x.name for x in self.draws if x.name.startswith(f"{name}:"))
                rule = "a start may read only p, k, parameters that never change, and its own draws"
                self._refuse_reading(name, [*parameters, *own_draws], rule)
                self.require_limit(name)

    # Lines

    def __contains__(self, line: str) -> bool:
        return line in self.lines and line not in self._faults

    def _on_vectors(self, name: str, *kept: str) -> Formula:
        """Return any line written out, before its d-vectors are reduced."""
        return without_tags(self._expansion.lines[name].entries, kept)

    def _on_fields(self, name: str, *kept: str) -> Formula:
        if self._expansion.lines[name].is_vector:
            raise ValueError("a d-vector cannot be recorded; take a product, such as W @ x")
        return self._reduction.numbers(self._on_vectors(name, *kept))

    def line(self, name: str, *kept: str) -> Formula:
        """Return a line's limit as d → ∞, in terms of the graph's symbols.

        The lines named in `kept` stay as symbols. So does the schedule, which is worked out before
        the steps.
        """
        if (name, *kept) not in self._line_cache:
            self._line_cache[name, *kept] = self._limit(self._on_fields(name, *kept))
        return self._line_cache[name, *kept]

    def exact_line(self, name: str) -> Formula:
        """Return a line that has a limit, as it is at any d."""
        if name not in self._exact_lines:
            self._exact_lines[name] = self._exact(self._on_fields(name))
        return self._exact_lines[name]

    @functools.cached_property
    def all_formulas(self) -> list[Formula]:
        """The limits of the step and of every line that has one."""
        return [*(self.line(name) for name in self.lines if name in self), *self.step.formulas]

    def line_text(self, name: str) -> str:
        """Return `name = formula` for this line as it was written, for a message to quote."""
        return printing.line_as_text(name, self.lines[name])

    def axes(self, line: str) -> shapes.Axes:
        return self._expansion.lines[line].axes

    def loss_has_slope_in(self, *names: str) -> bool:
        """Return whether the loss changes, in any way but by jumps, with any of these names among
        norm2, Q and M."""
        loss = self._expansion.lines.get("loss")
        if loss is None or not loss.is_number:
            return False
        tags = (tag(name, self._expansion.scope[name].entries) for name in names)
        return any(derivatives.has_slope(loss.entries, symbol) for symbol in tags)

    def draws_in(self, formulas: Sequence[Formula]) -> list[Symbol]:
        """Return the draws that the formulas read, sorted so that the lines' order has no say."""
        return sorted(self.draws.keys() & symbols_in(formulas), key=lambda draw: draw.name)

    def inputs_in(self, formulas: Sequence[Formula]) -> list[FreshInput]:
        """Return the fresh inputs whose fields the formulas read, in the graph's order."""
        symbols = set(symbols_in(formulas))
        return [fresh for fresh in self.inputs if not symbols.isdisjoint(fresh.fields)]

    # Activations

    def activation_of(self, node: Formula) -> AnyActivation | None:
        """Return the activation that this node applies, if any. A prime marks a derivative."""
        return self.activations.get(node.name.rstrip("'")) if isinstance(node, Call) else None

    @property
    def teacher_sigma_name(self) -> str:
        """The name by which the default lines call the teachers' activation."""
        return "teacher_sigma" if "teacher_sigma" in self.activations else "sigma"

    @property
    def applies_activation_to_teachers(self) -> bool:
        """True if some line applies an activation, or its derivative, to the teachers' fields."""
        fields = {fresh.teacher_fields.name for fresh in self.inputs}
        return any(self.activation_of(x) and fields & x.symbols for x in nodes(self.all_formulas))

    @functools.cached_property
    def _called_names(self) -> set[str]:
        parts = nodes(value.entries for value in self._expansion.lines.values())
        return {part.name for part in parts if isinstance(part, Call)}

    def activation_functions(self, apply: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
        """Return a function of x for each name such as sigma or sigma' that the lines call.

        `apply(activation, x, order)` must compute an activation's derivative of that order.
        """
        return {
            name: functools.partial(
                apply, self.activations[name.rstrip("'")], order=name.count("'")
            )
            for name in self._called_names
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
