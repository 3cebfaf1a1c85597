"""A model's keys as lines of equations on one sample.

A *key* is an argument of `Model`, and a *line* is an equation `name = formula`. Each key such as
`target`, `loss` or `weight_decay` stands for *default* lines. The user's *own* lines, from the key
`equations`, replace the default lines of the same names or add new ones. A *measure* is a line
whose mean is recorded. A *variable* v is carried from step to step: it starts at the line v(0), and
each step adds dv/d to it. The lines that a step or a measure depends on are *in force*, and
`graph_of` joins them into the `Graph` that the engines and the theory compute from.

`h` holds the p students' fields, `z` the k teachers' fields, and `zeta` is a standard normal. A
step multiplies student j's row of W by 1 − decay_j/d, and adds dW/d to W. If the line `dw` moves
the weights in place of `dW`, that is outer(dw, x) for the input x. Batches, momentum, the
schedule's factor on the step and the sphere are not lines: the engines and the drift apply them to
the results.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.formulas import array_functions
from sgdlimit.problem.formulas.lines import Line, LineError, read
from sgdlimit.problem.formulas.printing import line_as_text
from sgdlimit.problem.formulas.shapes import D_AXIS, TEACHER, Axes, Axis, as_rows
from sgdlimit.problem.formulas.tree import Call, Formula, nodes
from sgdlimit.problem.keys import OPTIONS, ModelKeys
from sgdlimit.problem.keys.options import Integer, Number
from sgdlimit.problem.keys.tables import Schedule
from sgdlimit.problem.language.expansion import FIELDS, TEACHER_FIELD, Expansion, Setting
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.language.order import names_read, needed_for, reached_from
from sgdlimit.problem.state import Arrays

OwnLines: TypeAlias = Mapping[str, Line]

_READOUTS = {"mean": "mean({units})", "sum": "sum({units})", "sqrt": "sum({units})/sqrt({count})"}
# With several inputs in a sample, the readout is over the units, and its mean over the inputs.
_READOUTS_OF_ROWS = {
    "mean": "mean({units})",
    "sum": "mean(sum({units}, axis=1))",
    "sqrt": "mean(sum({units}, axis=1))/sqrt({count})",
}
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
# The lines that a step reads by their names, beside the line dv of each variable v. Unless there is
# a line x, the input is shift @ W_star + scale*input().
STEP_LINES = ("shift", "scale", "dw", "decay")
GRADIENT_STEP = "-gamma*grad(loss, W)"
SCHEDULE_TABLE = "schedule_table"  # The name by which the line `schedule` reads the key's table.


def own_lines(keys: ModelKeys) -> dict[str, Line]:
    return read(keys.equations or "")


def default_lines(keys: ModelKeys) -> dict[str, str]:
    """Return the text of each line that the keys stand for, by the line's name."""
    x = _own_vectors(keys, "x", _lines_for(keys, _READOUTS))
    has_several_inputs = x is not None and len(x) == 2
    defaults = _lines_for(keys, _READOUTS_OF_ROWS if has_several_inputs else _READOUTS)
    # The default line dW needs the names in it to have their usual meanings.
    taken = _taken_names(keys) - ({"x"} if x else set())
    if "dw" not in own_lines(keys):
        return defaults if taken & {"dW", "W"} else defaults | {"dW": GRADIENT_STEP}
    along_input = "dw.T @ x" if has_several_inputs else "outer(dw, x)"
    return defaults if taken & {"dW", "W", "x"} else defaults | {"dW": along_input}


def _lines_for(keys: ModelKeys, readouts: Mapping[str, str]) -> dict[str, str]:
    """Return all of the default lines but dW."""
    readout = readouts[keys.readout]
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
    if keys.gamma_second:
        defaults["da"] = "-schedule*gamma_second*grad(loss, a) - weight_decay*a"
    return defaults


def _taken_names(keys: ModelKeys) -> set[str]:
    """Return the names of the user's own lines, variables and parameters."""
    return {*(name.removesuffix("(0)") for name in own_lines(keys)), *(keys.parameters or ())}


def _parts_of_input(keys: ModelKeys, names: Iterable[str]) -> list[str]:
    """Return those of the names that stand for the default x, or for a field of the input."""
    parts = FIELDS if "x" in _taken_names(keys) else (*FIELDS, "x")
    return [name for name in names if name in parts or TEACHER_FIELD.fullmatch(name)]


def _own_vectors(keys: ModelKeys, name: str, defaults: Mapping[str, str]) -> Axes | None:
    """Return the axes of the user's own line x or dW, if it is made of d-vectors. If it is not, it
    is an ordinary name of theirs. A line with a fault counts as d-vectors if it could be those."""
    own = own_lines(keys)
    if name not in own or (name == "dW" and "W(0)" in own):  # That is the change of a variable W.
        return None
    return _axes_of_vectors(keys, name, tuple(defaults.items()))


@functools.lru_cache(maxsize=1024)
def _axes_of_vectors(
    keys: ModelKeys, name: str, defaults: tuple[tuple[str, str], ...]
) -> Axes | None:
    lines = _merge(dict(defaults), own_lines(keys))
    reached = reached_from([name], lines)
    sources = {"W", "W_star", "x"} - _taken_names(keys)
    read = names_read({x: lines[x] for x in reached if x in lines})
    if not read & {"input", "zeros", *sources} or (name == "x" and _parts_of_input(keys, reached)):
        return None
    try:
        roots = [name] if name == "x" else [*_input_lines(keys, lines), name]
        needed = needed_for(roots, lines)
        value = Expansion(needed, _setting(keys, needed)).lines[name]
    except LineError:  # The graph reports it.
        return (D_AXIS,)
    return value.axes if value.is_vector else None


def is_own_input(keys: ModelKeys) -> bool:
    """Return whether the user's own line x is the input, and not an ordinary name of theirs."""
    return _own_vectors(keys, "x", _lines_for(keys, _READOUTS)) is not None


def _input_lines(keys: ModelKeys, lines: Mapping[str, Formula]) -> list[str]:
    """Return the names of the lines that make the input x, from which the fields are computed."""
    if is_own_input(keys):
        return ["x"]
    for name in "shift", "scale":
        if fields := _parts_of_input(keys, reached_from([name], lines)):
            field = "z" if TEACHER_FIELD.fullmatch(fields[0]) else fields[0]
            raise LineError(name, f"{name} depends on {field}, but it is needed to draw the input")
    return ["shift", "scale"]


@functools.lru_cache(maxsize=1024)
def step_line(keys: ModelKeys) -> str:
    """Return the name of the line that moves the weights, which is "dW" or "dw".

    The default is the loss's gradient in W. Where the loss reads W only through the fields h, that
    is the shorter line dw.
    """
    defaults, own = default_lines(keys), own_lines(keys)
    if _own_vectors(keys, "dW", defaults):
        return "dW"
    # The default step of a model that version 0.2 stored was always the gradient in h.
    if "dw" in own or "dW" not in defaults or keys.reads_lines_as_v0_2 or not keys.gamma:
        return "dw"
    return "dW" if weights_in_loss(keys) else "dw"


def weights_in_loss(keys: ModelKeys) -> list[str]:
    """Return the names, other than h, through which the loss reads the students' weights."""
    roots = ["loss", "x"] if is_own_input(keys) else ["loss"]
    reached = reached_from(roots, every_line(keys, own_lines(keys)))
    return [x for x in ("W", "Q", "M", "norm2") if x in reached and x not in _taken_names(keys)]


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


def lines_in_force(keys: ModelKeys, own: OwnLines) -> dict[str, Formula]:
    """Return the lines that a step or a measure needs, each after those that it reads."""
    lines = every_line(keys, own)
    variables = sorted(name.removesuffix("(0)") for name in lines if name.endswith("(0)"))
    changing = [name for name in variables if f"d{name}" in own]
    moving_line, input_lines = step_line(keys), _input_lines(keys, lines)

    def needed_with(changing: Sequence[str]) -> dict[str, Formula]:
        starts = [f"{name}(0)" for name in changing]
        results = [moving_line, "decay", *(f"d{name}" for name in changing), *measure_names(keys)]
        needs_input = moving_line == "dw" or _parts_of_input(keys, reached_from(results, lines))
        return needed_for(
            ["schedule", *starts, *(input_lines if needs_input else []), *results], lines
        )

    # The default line da trains the second layer a, but only if some line in force reads a.
    in_force = needed_with(changing)
    return needed_with(["a", *changing]) if "a(0)" in in_force and "da" in lines else in_force


def reads_noise(keys: ModelKeys) -> bool:
    """Return whether a line in force reads the key `noise`.

    Lines with a circle are taken to read it, so that they are refused later, by an error that
    points at the circle.
    """
    try:
        return "noise" in names_read(lines_in_force(keys, own_lines(keys)))
    except LineError:
        return True


def parameter_values(keys: ModelKeys) -> Arrays:
    """Return the value of each constant that a line could read by its name, keys included."""
    values = {name: getattr(keys, name) for name in NUMERIC_KEYS}
    if keys.teacher_second:
        values["teacher_second"] = keys.teacher_second
    values |= {
        name: x for name, x in (keys.parameters or {}).items() if not isinstance(x, Schedule)
    }
    return {name: np.array(value, float) for name, value in values.items()}


def tables_of(keys: ModelKeys) -> dict[str, Schedule]:
    """Return the tables of the numbers that change in stages, by the names that lines read."""
    candidates = {**(keys.parameters or {}), SCHEDULE_TABLE: keys.schedule}
    return {name: value for name, value in candidates.items() if isinstance(value, Schedule)}


def _whole_number_parts(node: Formula) -> Sequence[Formula]:
    """Return those operands of a typed node that must be fixed whole numbers."""
    match node:
        case Call("index", (_, *indices)):
            return indices
        case Call("normal" | "uniform" | "input" | "axis", sizes):
            return sizes
        case Call(name, operands) if function := array_functions.FUNCTIONS.get(name):
            return [x for x, kind in zip(operands, function.kinds, strict=False) if kind != "a"]
    return ()


def _setting(keys: ModelKeys, lines: Mapping[str, Formula]) -> Setting:
    """Return what the graph of these lines depends on. Of the parameters' values, that is only
    those which a size or an index reads, so models that differ in any others share a graph."""
    values = parameter_values(keys)
    axes = {name: as_rows(map(Axis, value.shape)) for name, value in values.items()}
    if "teacher_second" in axes:
        axes["teacher_second"] = (Axis(keys.k, TEACHER),)
    parts = (part for node in nodes(lines.values()) for part in _whole_number_parts(node))
    in_sizes = reached_from(sorted({name for part in parts for name in part.symbols}), lines)
    sizes = {name: x.item() for name, x in values.items() if name in in_sizes and x.size == 1}
    activations = {"sigma": keys.activation}
    if keys.teacher_activation:
        activations["teacher_sigma"] = keys.teacher_activation
    return Setting(
        keys.p,
        keys.k,
        tuple(axes.items()),
        tuple(sizes.items()),
        tuple(tables_of(keys)),
        tuple(activations.items()),
        has_spectrum=keys.spectrum is not None,
    )


@functools.lru_cache(maxsize=1024)
def _shared_graph(lines: tuple[tuple[str, Formula], ...], step: str, setting: Setting) -> Graph:
    return Graph(dict(lines), step, setting)


def graph_with(keys: ModelKeys, lines: Mapping[str, Formula]) -> Graph:
    """Return the graph of these lines, with the keys' sizes, parameters and activations. Equal
    graphs are one object, and so share their kernels."""
    graph = _shared_graph(tuple(lines.items()), step_line(keys), _setting(keys, lines))
    return graph if keys.noise else graph.without_noise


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
