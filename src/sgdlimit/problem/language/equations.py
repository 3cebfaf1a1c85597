"""A model's keys as lines of equations on the fields of one sample.

A *key* is an argument of `Model`, and a *line* is an equation `name = formula`. Each key such as
`target`, `loss` or `weight_decay` stands for *default* lines. The user's *own* lines, from the key
`equations`, replace the default lines of the same names or add new ones. A *measure* is a line
whose mean is recorded. A *variable* v is carried from step to step: it starts at the line v(0), and
each step adds dv/d to it. The lines that a step or a measure depends on are *in force*, and
`graph_of` joins them into the `Graph` that the engines and the theory compute from.

`h` holds the p students' fields, `z` the k teachers' fields, and `zeta` is a standard normal.
A step on the input x multiplies student j's weights w_j by 1 − decay_j/d, and adds dw_j·x/√d.
Batches, momentum, the schedule's factor on dw and the sphere are not lines: the engines and the
drift apply them to those results.
"""

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import TypeAlias

from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.formulas.lines import Line, read
from sgdlimit.problem.formulas.printing import line_as_text
from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, nodes, symbols_in
from sgdlimit.problem.keys import OPTIONS, ModelKeys
from sgdlimit.problem.keys.options import Integer, Number
from sgdlimit.problem.keys.tables import Schedule
from sgdlimit.problem.language.expansion import LineError
from sgdlimit.problem.language.graph import Graph

OwnLines: TypeAlias = Mapping[str, Line]

_READOUTS = {"mean": "mean({units})", "sum": "sum({units})", "sqrt": "sum({units})/sqrt({count})"}
_LOSS_LINES = {
    "square": {"loss": "(y - f)^2/2"},
    "correlation": {"loss": "-y*f"},
    "logistic": {
        "loss": "softplus(f) - y*f",
        "risk": "(y0 - sigmoid(f))^2",
        "population_loss": "softplus(f) - y0*f",
        "error_rate": "0.5 + 0.5*sign(f) - y0*sign(f)",
    },
}
# The lines whose means are recorded beside the risk if the loss has them, and what each means.
LOSS_MEASURES = {
    "population_loss": "mean of the logistic loss",
    "error_rate": "probability that the sign of the output gives the wrong class",
}
# The keys that a line can read by their names.
NUMERIC_KEYS = (
    "gamma",
    "noise",
    *(name for name, option in OPTIONS.items() if isinstance(option, Number | Integer)),
)
# With the line dv of each variable v, these are all the lines that a step reads. The input x is
# `scale` times the usual one, plus shift_r/√d times the weights of each teacher r.
STEP_LINES = ("shift", "scale", "dw", "decay")
# The gradient of norm2[j] = |w_j|²/d is 2w_j/d, so that part of the loss's gradient is a decay.
NORM2_DECAY = "2*schedule*gamma*grad(loss, norm2)"
SCHEDULE_TABLE = "schedule_table"  # The name by which the line `schedule` reads the key's table.


def own_lines(keys: ModelKeys) -> dict[str, Line]:
    return read(keys.equations or "")


def default_lines(keys: ModelKeys) -> dict[str, str]:
    """Return the text of each line that the keys stand for, by the line's name."""
    readout = _READOUTS[keys.readout]
    teachers = "teacher_sigma(z)" if keys.teacher_activation else "sigma(z)"
    if keys.teacher_second:
        teachers = f"teacher_second*{teachers}"
    defaults = {
        "schedule": SCHEDULE_TABLE if isinstance(keys.schedule, Schedule) else keys.schedule or "1",
        "a(0)": "ones(p)",
        "y0": keys.target or readout.format(units=teachers, count="k"),
        "y": "y0 + sqrt(noise)*zeta",
        "f": readout.format(units="a*sigma(h)", count="p"),
        "dw": "-gamma*grad(loss, h)",
        "risk": "(y0 - f)^2",
        **_LOSS_LINES[keys.loss],
    }
    if keys.weight_decay and keys.gamma:  # Only a layer that is trained decays.
        defaults["decay"] = "weight_decay"
    has_default_dw = keys.gamma and "dw" not in own_lines(keys)
    # The default step of a model that version 0.2 stored did not have this term.
    if has_default_dw and not keys.reads_lines_as_v0_2 and _loss_reads_norm2(keys, defaults):
        defaults["decay"] = f"weight_decay + {NORM2_DECAY}" if keys.weight_decay else NORM2_DECAY
    if keys.gamma_second:
        defaults["da"] = "-schedule*gamma_second*grad(loss, a) - weight_decay*a"
    return defaults


def _loss_reads_norm2(keys: ModelKeys, defaults: Mapping[str, str]) -> bool:
    """Return whether the loss reads norm2, directly or through other lines."""
    own = own_lines(keys)
    if not any("norm2" in line.formula.symbols for line in own.values()):
        return False
    lines = _merge(defaults, own)
    reached = ["loss"]
    for name in reached:  # The list grows as it is walked.
        if name in lines:
            reached += lines[name].symbols.difference(reached)
    return "norm2" in reached


def _merge(defaults: Mapping[str, str], own: OwnLines) -> dict[str, Formula]:
    """Parse the default lines, and lay the own lines over them."""
    default_text = "\n".join(line_as_text(name, text) for name, text in defaults.items())
    return {name: line.formula for name, line in (read(default_text) | dict(own)).items()}


def every_line(keys: ModelKeys, own: OwnLines) -> dict[str, Formula]:
    """Return the own lines and the default lines that they do not replace, in force or not."""
    return _merge(default_lines(keys), own)


def measure_names(keys: ModelKeys) -> list[str]:
    """Return the names of the lines whose means are recorded, with the risk first.

    A variable that is listed in the key `measures`, such as the second layer a, is left out, since
    it is recorded in any case.
    """
    loss_measures = (name for name in LOSS_MEASURES if name in _LOSS_LINES[keys.loss])
    listed = (
        name for name in keys.measures or () if name != "a" and f"{name}(0)" not in own_lines(keys)
    )
    return list(dict.fromkeys(["risk", *loss_measures, *listed]))


def defining_line(name: str, lines: Container[str]) -> str:
    """Return the name of the line that gives `name` its value: v(0), if it is a variable v."""
    return name if name in lines else f"{name}(0)"


def needed_for(results: Iterable[str], lines: Mapping[str, Formula]) -> dict[str, Formula]:
    """Return the lines of these results and all that they read, each after those that it reads.

    A result that has no line is passed over. Lines that read each other in a circle are refused.
    """
    ordered: dict[str, Formula] = {}
    for name in results:
        if name in lines and name not in ordered:
            _add_in_order([name], lines, ordered)
    return ordered


def _add_in_order(
    path: Sequence[str], lines: Mapping[str, Formula], ordered: dict[str, Formula]
) -> None:
    """Add the last line of `path` to `ordered`, after all that it reads, by a depth-first search.

    Each line of `path` reads the next.
    """
    name = path[-1]
    for symbol in symbols_in([lines[name]]):
        source = defining_line(symbol.name, lines)
        if source in path:
            circle = " → ".join([*path[path.index(source) :], source])
            raise LineError(
                name,
                f"the lines go round in a circle, {circle}; a value that is carried from step to "
                "step is a variable, with the lines v(0) and dv",
                symbol.position,
            )
        if source in lines and source not in ordered:
            _add_in_order([*path, source], lines, ordered)
    ordered[name] = lines[name]


def lines_in_force(keys: ModelKeys, own: OwnLines) -> dict[str, Formula]:
    """Return the lines that a step or a measure needs, each after those that it reads."""
    lines = every_line(keys, own)
    variables = sorted(name.removesuffix("(0)") for name in lines if name.endswith("(0)"))
    changing = [name for name in variables if f"d{name}" in own]

    def needed_with(changing: Sequence[str]) -> dict[str, Formula]:
        starts = [f"{name}(0)" for name in changing]
        changes = [f"d{name}" for name in changing]
        return needed_for(["schedule", *starts, *STEP_LINES, *changes, *measure_names(keys)], lines)

    # The default line da trains the second layer a, but only if some line in force reads a.
    in_force = needed_with(changing)
    return needed_with(["a", *changing]) if "a(0)" in in_force and "da" in lines else in_force


def names_read(lines: Mapping[str, Formula]) -> set[str]:
    """Return the names of the values that these lines read, and of the functions that they call."""
    return {node.name for node in nodes(lines.values()) if isinstance(node, Symbol | Call)}


def reads_noise(keys: ModelKeys) -> bool:
    """Return whether a line in force reads the key `noise`.

    Lines with a circle are taken to read it, so that they are refused later, by an error that
    points at the circle.
    """
    try:
        return "noise" in names_read(lines_in_force(keys, own_lines(keys)))
    except LineError:
        return True


def parameter_values(keys: ModelKeys) -> dict[str, tuple[float, ...]]:
    """Return the entries of each constant that a line could read by its name, keys included."""
    values = {name: (float(getattr(keys, name)),) for name in NUMERIC_KEYS}
    if keys.teacher_second:
        values["teacher_second"] = keys.teacher_second
    parameters = (keys.parameters or {}).items()
    return values | {name: (x,) for name, x in parameters if not isinstance(x, Schedule)}


def tables_of(keys: ModelKeys) -> dict[str, Schedule]:
    """Return the tables of the numbers that change in stages, by the names that lines read."""
    candidates = {**(keys.parameters or {}), SCHEDULE_TABLE: keys.schedule}
    return {name: value for name, value in candidates.items() if isinstance(value, Schedule)}


@functools.lru_cache(maxsize=1024)
def _shared_graph(
    lines: tuple[tuple[str, Formula], ...],
    p: int,
    k: int,
    parameter_sizes: tuple[tuple[str, int], ...],
    tables: tuple[str, ...],
    activations: tuple[tuple[str, AnyActivation], ...],
) -> Graph:
    """Return one `Graph` for equal arguments. Each mapping is a tuple of items, to be hashed."""
    return Graph(dict(lines), p, k, dict(parameter_sizes), tables, dict(activations))


def graph_with(keys: ModelKeys, lines: Mapping[str, Formula]) -> Graph:
    """Return the graph of these lines, with the keys' sizes, parameters and activations.

    Models that differ only in their parameters' values get the same graph, and so share kernels.
    """
    parameter_sizes = tuple((name, len(value)) for name, value in parameter_values(keys).items())
    activations = {"sigma": keys.activation}
    if keys.teacher_activation:
        activations["teacher_sigma"] = keys.teacher_activation
    return _shared_graph(
        tuple(lines.items()),
        keys.p,
        keys.k,
        parameter_sizes,
        tuple(tables_of(keys)),
        tuple(activations.items()),
    )


@functools.lru_cache(maxsize=1024)
def graph_of(keys: ModelKeys) -> Graph:
    """Return the graph of a model's lines in force."""
    return graph_with(keys, lines_in_force(keys, own_lines(keys)))


@functools.lru_cache(maxsize=1024)
def teacher_activation(keys: ModelKeys) -> AnyActivation:
    """Return the activation that the lines apply to the teachers' fields. It is "linear" where the
    label reads those fields as they are, and nothing else but zeta, as a `target` does."""
    graph = graph_of(keys)
    reads_only_teachers = "y0" in graph and graph.line("y0").symbols <= {"z", "zeta"}
    if reads_only_teachers and not graph.applies_activation_to_teachers:
        return "linear"
    return keys.teacher_activation or keys.activation
