"""A model's keys as lines of equations on the fields of one sample. A user's own lines replace or
add to them, and `graph.py` joins them all.

`h` is the vector of the students' fields, `z` that of the teachers', and `zeta` a standard normal.
A step multiplies w_j by 1 − decay_j/d, and adds dw_j·x/√d. Batches, momentum, the schedule's factor
on dw and the sphere act on those results, in `engines/step.py` and `theory/drift/psi.py`.

Which lines are in force, and an order in which each reads only earlier ones.
"""

import functools
from collections.abc import Iterable, Mapping

from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.formulas import lines as user_lines
from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, nodes, symbols_in
from sgdlimit.problem.keys import OPTIONS, Keys
from sgdlimit.problem.keys.options import Integer, Number
from sgdlimit.problem.keys.tables import Schedule
from sgdlimit.problem.language.expansion import LineError
from sgdlimit.problem.language.graph import Graph


def _visit(
    name: str, lines: Mapping[str, Formula], path: list[str], found: dict[str, Formula]
) -> None:
    for symbol in symbols_in([lines[name]]):
        read = symbol.name if symbol.name in lines else f"{symbol.name}(0)"
        if read in (*path, name):
            circle = " → ".join([*path, name, read][[*path, name].index(read) :])
            raise LineError(
                name,
                f"the lines go round in a circle, {circle}; a value that is carried from step to "
                "step is a variable, with the lines v(0) and dv",
                symbol.position,
            )
        if read in lines and read not in found:
            _visit(read, lines, [*path, name], found)
    found[name] = lines[name]


def needed_for(results: Iterable[str], lines: Mapping[str, Formula]) -> dict[str, Formula]:
    """Those of the results that have a line, and all that they read. To read a variable is to read
    its start."""
    found: dict[str, Formula] = {}
    for name in results:
        if name in lines and name not in found:
            _visit(name, lines, [], found)
    return found


_READOUTS = {"mean": "mean({units})", "sum": "sum({units})", "sqrt": "sum({units})/sqrt({count})"}
_LOSSES = {
    "square": {"loss": "(y - f)^2/2"},
    "correlation": {"loss": "-y*f"},
    "logistic": {
        "loss": "softplus(f) - y*f",
        "risk": "(y0 - sigmoid(f))^2",
        "population_loss": "softplus(f) - y0*f",
        "error_rate": "0.5 + 0.5*sign(f) - y0*sign(f)",
    },
}
# The lines whose means results hold beside the risk, with a loss that has them.
LOSS_MEASURES = {
    "population_loss": "mean of the logistic loss",
    "error_rate": "probability that the sign of the output gives the wrong class",
}
NUMERIC_KEYS = ("gamma", "noise", *(x for x in OPTIONS if isinstance(OPTIONS[x], Number | Integer)))
STEP_LINES = ("shift", "scale", "dw", "decay")  # With each dv, these are all that a step reads.
# The gradient of norm2[j] is 2w_j/d, so that part of the loss's gradient is a decay.
NORM2_DECAY = "2*schedule*gamma*grad(loss, norm2)"
SCHEDULE_TABLE = "schedule_table"  # The name by which the line `schedule` reads the key's table.


def _loss_reads_norm2(keys: Keys, defaults: Mapping[str, str]) -> bool:
    own = own_lines(keys)
    if not any("norm2" in line.formula.symbols for line in own.values()):
        return False
    lines, waiting = _parsed(defaults, own), ["loss"]
    for name in waiting:
        waiting += lines[name].symbols.difference(waiting) if name in lines else ()
    return "norm2" in waiting


def _parsed(defaults: Mapping[str, str], own: Mapping[str, user_lines.Line]) -> dict[str, Formula]:
    lines = user_lines.read("\n".join(map(" = ".join, defaults.items()))) | dict(own)
    return {name: line.formula for name, line in lines.items()}


def default_lines(keys: Keys) -> dict[str, str]:
    readout = _READOUTS[keys.readout]
    teachers = "teacher_sigma(z)" if keys.teacher_activation else "sigma(z)"
    if keys.teacher_second:
        teachers = f"teacher_second*{teachers}"
    found = {
        "schedule": SCHEDULE_TABLE if isinstance(keys.schedule, Schedule) else keys.schedule or "1",
        "a(0)": "ones(p)",
        "y0": keys.target or readout.format(units=teachers, count="k"),
        "y": "y0 + sqrt(noise)*zeta",
        "f": readout.format(units="a*sigma(h)", count="p"),
        "dw": "-gamma*grad(loss, h)",
        "risk": "(y0 - f)^2",
        **_LOSSES[keys.loss],
    }
    if keys.weight_decay and keys.gamma:  # Only a layer that is trained decays.
        found["decay"] = "weight_decay"
    has_default_dw = keys.gamma and "dw" not in own_lines(keys)
    if has_default_dw and not keys.is_literal and _loss_reads_norm2(keys, found):
        found["decay"] = "weight_decay + " * bool(keys.weight_decay) + NORM2_DECAY
    if keys.gamma_second:
        found["da"] = "-schedule*gamma_second*grad(loss, a) - weight_decay*a"
    return found


def own_lines(keys: Keys) -> dict[str, user_lines.Line]:
    return user_lines.read(keys.equations or "")


def measure_names(keys: Keys) -> list[str]:
    """A variable that is listed among them is recorded in any case."""
    of_loss = (name for name in LOSS_MEASURES if name in _LOSSES[keys.loss])
    listed = (x for x in keys.measures or () if x != "a" and f"{x}(0)" not in own_lines(keys))
    return list(dict.fromkeys(["risk", *of_loss, *listed]))


def every_line(keys: Keys, own: Mapping[str, user_lines.Line]) -> dict[str, Formula]:
    return _parsed(default_lines(keys), own)


def lines_in_force(keys: Keys, own: Mapping[str, user_lines.Line]) -> dict[str, Formula]:
    """Those that a step or a record needs, in an order in which each reads only earlier ones."""
    lines = every_line(keys, own)
    variables = sorted(name.removesuffix("(0)") for name in lines if name.endswith("(0)"))
    changing = [name for name in variables if f"d{name}" in own]

    def needed(changing: Iterable[str]) -> dict[str, Formula]:
        starts, changes = ([form.format(x) for x in changing] for form in ("{}(0)", "d{}"))
        return needed_for(["schedule", *starts, *STEP_LINES, *changes, *measure_names(keys)], lines)

    found = needed(changing)
    return needed(["a", *changing]) if "a(0)" in found and "da" in lines else found


def parameter_values(keys: Keys) -> dict[str, tuple[float, ...]]:
    """Every number that a line could read by its name, and that no step changes."""
    found = {name: (float(getattr(keys, name)),) for name in NUMERIC_KEYS}
    if keys.teacher_second:
        found["teacher_second"] = keys.teacher_second
    own = (keys.parameters or {}).items()
    return found | {name: (value,) for name, value in own if not isinstance(value, Schedule)}


def tables_of(keys: Keys) -> dict[str, Schedule]:
    """The numbers that change in stages, by the names that lines read."""
    given = {**(keys.parameters or {}), SCHEDULE_TABLE: keys.schedule}
    return {name: value for name, value in given.items() if isinstance(value, Schedule)}


@functools.lru_cache(maxsize=1024)
def _shared_graph(
    lines: tuple[tuple[str, Formula], ...],
    p: int,
    k: int,
    sizes: tuple[tuple[str, int], ...],
    tables: tuple[str, ...],
    activations: tuple[tuple[str, AnyActivation], ...],
) -> Graph:
    return Graph(dict(lines), p, k, dict(sizes), tables, dict(activations))


def graph_with(keys: Keys, lines: Mapping[str, Formula]) -> Graph:
    """Models that differ only in their parameters' values have one graph, and so one kernel."""
    sizes = tuple((name, len(value)) for name, value in parameter_values(keys).items())
    activations = {"sigma": keys.activation}
    if keys.teacher_activation:
        activations["teacher_sigma"] = keys.teacher_activation
    return _shared_graph(
        tuple(lines.items()),
        keys.p,
        keys.k,
        sizes,
        tuple(tables_of(keys)),
        tuple(activations.items()),
    )


@functools.lru_cache(maxsize=1024)
def graph_of(keys: Keys) -> Graph:
    return graph_with(keys, lines_in_force(keys, own_lines(keys)))


def names_read(in_force: Mapping[str, Formula]) -> set[str]:
    """The values and the functions that these lines read."""
    return {x.name for x in nodes(in_force.values()) if isinstance(x, Symbol | Call)}


def reads_noise(keys: Keys) -> bool:
    """Lines with a circle are taken to read it, so that the error about them comes later, with its
    position."""
    try:
        return "noise" in names_read(lines_in_force(keys, own_lines(keys)))
    except LineError:
        return True
