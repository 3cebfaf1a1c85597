"""Labels and states that leave SGD with no meaning, and states that rounding decides.

Checking that a user's lines, parameters and measures make a model with its other keys.
"""

import functools
import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping

import numpy as np

from sgdlimit import checks
from sgdlimit.problem.formulas import algebra, lines, printing
from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, nodes, symbols_in
from sgdlimit.problem.keys import Keys, teacher_activation
from sgdlimit.problem.language import ambiguity, equations, probes
from sgdlimit.problem.language.equations import names_read, needed_for
from sgdlimit.problem.language.expansion import INPUTS, TEACHER_FIELD, LineError
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.state import Arrays

_Own = Mapping[str, lines.Line]
# The theory's Sobol' points have 21,201 coordinates, for the draws and the fields.
_MOST_DRAWS = 20_000


def _given_meaning(name: str) -> str:
    """What the name stands for in every model, if anything."""
    if name in INPUTS or TEACHER_FIELD.fullmatch(name):
        return "an input"
    keys = *equations.NUMERIC_KEYS, "teacher_second", equations.SCHEDULE_TABLE
    return "a key of the model" if name in keys else ""


def _check_line_name(line: str, parameters: Container[str], every: Mapping[str, Formula]) -> None:
    name = line.removesuffix("(0)")
    if meaning := "a parameter" if name in parameters else _given_meaning(name):
        raise LineError(line, f"{name} is {meaning}, so it cannot have a line")
    if name in every and f"{name}(0)" in every:
        raise LineError(line, f"{name} cannot be both a line and a variable")
    if line != name and (taken := {name, f"d{name}"} & set(equations.STEP_LINES)):
        raise LineError(
            line, f"{taken.pop()} is the step's own line; give the variable another name"
        )


def _check_names(keys: Keys, own: _Own, every: Mapping[str, Formula]) -> None:
    for line in own:
        _check_line_name(line, keys.parameters or (), every)
    for name in keys.parameters or ():
        has_a_line = name in every or f"{name}(0)" in every
        if meaning := "a line" if has_a_line else _given_meaning(name):
            raise ValueError(f"{name} is {meaning}, so it cannot be among the parameters")
    for name in equations.measure_names(keys):
        if name not in every:
            known = [each for each in every if not each.endswith("(0)")]
            raise ValueError(f"the measure {name!r} has no line; {checks.suggestion(name, known)}")


def _refuse_unread(name: str, in_force: Mapping[str, Formula]) -> None:
    if re.fullmatch(f"d{lines.NAME_PATTERN}", name):
        advice = f"if {name[1:]} is a variable, it has no start: add a line {name[1:]}(0) = …"
    else:
        advice = "list it among the measures to record it"
    results = dict.fromkeys([*equations.STEP_LINES, *in_force])
    if (nearest := checks.suggestion(name, results)).startswith("did"):
        advice = f"{advice}, or {nearest}"
    raise LineError(name, f"nothing reads {name}; {advice}")


def _keys_with_no_effect(keys: Keys, in_force: Mapping[str, Formula]) -> Iterator[str]:
    read, defaults = names_read(in_force), in_force.keys() - equations.own_lines(keys).keys()
    has_effect = {
        "noise": "noise" in read,
        "activation": "sigma" in read or ("teacher_sigma" in read and not keys.teacher_activation),
        "teacher_activation": "teacher_sigma" in read,
        "teacher_second": "teacher_second" in read,
        "gamma_second": "gamma_second" in read,
        "weight_decay": "weight_decay" in read,
        "target": "y0" in defaults,
        "schedule": "schedule" in defaults,
        "loss": "loss" in defaults or keys.loss == "logistic",
    }
    for name, is_used in has_effect.items():
        if not is_used and getattr(keys, name) != Keys.__dataclass_fields__[name].default:
            yield name


def _check_frozen_layer(graph: Graph) -> None:
    for name in "dw", "decay":
        is_short = name in graph and algebra.is_short(graph.line(name))
        factors = algebra.factors(graph.line(name), {"gamma"})[1] if is_short else []
        if name in graph and Symbol("gamma") not in factors:
            raise LineError(
                name, f"gamma = 0 freezes the weights, so {name} needs the factor gamma"
            )


def _check_draws(graph: Graph) -> None:
    counts = Counter[str]()
    for draw in graph.draws:
        counts[draw.name.partition(":")[0]] += draw.size
    if counts.total() > _MOST_DRAWS:
        ((line, count),) = counts.most_common(1)
        raise LineError(
            line,
            f"the equations may draw {_MOST_DRAWS:,} numbers for each sample, and these draw "
            f"{counts.total():,}, of which {count:,} are in this line",
        )


def _check(keys: Keys, own: _Own) -> None:
    every = equations.every_line(keys, own)
    _check_names(keys, own, every)
    in_force = equations.lines_in_force(keys, own)
    graph = equations.graph_with(keys, needed_for([*in_force, *own], every))
    if unread := [name for name in own if name not in in_force]:
        _refuse_unread(unread[0], in_force)
    for name in sorted((keys.parameters or {}).keys() - {*graph.parameters, *graph.tables}):
        raise ValueError(f"no line reads the parameter {name!r}")
    for name in _keys_with_no_effect(keys, in_force):
        raise ValueError(f"the key {name} has no effect with these equations; leave it out")
    if not keys.gamma and own:
        _check_frozen_layer(graph)
    if not keys.is_literal:
        _check_draws(graph)
        ambiguity.check(keys, own)


def _nearest_own_line(name: str, own: _Own, every: Mapping[str, Formula]) -> str | None:
    """The first that this default line reads, directly or through other default lines."""
    waiting = [name]
    for each in waiting:
        if each in own:
            return each
        read = (x.name if x.name in every else f"{x.name}(0)" for x in symbols_in([every[each]]))
        waiting += [x for x in read if x in every and x not in waiting]
    return None


def check_equations(keys: Keys, typed: str) -> None:
    """`typed` is the user's own text of the equations, which an error quotes."""
    own = lines.read(typed)
    try:
        _check(keys, own)
    except LineError as error:
        if error.line in own:
            position = own[error.line].position if error.position is None else error.position
            raise lines.located(typed, error, position) from None
        cause = f"in the default line {error.line} = {equations.default_lines(keys)[error.line]}"
        nearest = _nearest_own_line(error.line, own, equations.every_line(keys, own))
        if nearest is None:
            raise ValueError(f"{cause}, {error}") from None
        cause += f", which depends on this one, {error}"
        raise lines.located(typed, cause, own[nearest].position) from None


_MOST_TEACHERS = 2**14


@functools.lru_cache(maxsize=256)
def check_label_values(model: Keys) -> None:
    """Try the label at fields of several sizes."""
    graph, own = equations.graph_of(model), equations.own_lines(model)
    has_classes = model.loss == "logistic" and "loss" in graph and "loss" not in own
    if not (model.target is not None or has_classes) or "y0" not in graph:
        return
    checks.integer("k, with a target or a loss for classes,", model.k, maximum=_MOST_TEACHERS)
    samples = probes.typical_samples(model)
    sizes = np.resize([0.3, 1, 3], samples["z"].shape[1])
    samples |= {name: samples[name] * sizes for name in ("z", "zeta")}
    if isinstance(teacher_activation(model), str):
        (labels,) = probes.evaluate(model, [graph.line("y0")], samples)
    else:
        (labels,) = graph.evaluate([graph.line("y0")], samples)
    if not np.isfinite(labels).all():
        raise ValueError("the target has no finite value at some fields, which can be any numbers")
    if not has_classes:
        return
    needs = f"the loss {model.loss!r} needs labels in [0, 1]"
    if model.noise and "y" not in own:
        raise ValueError(
            f"{needs}, and noise takes them outside; set noise to 0, and put zeta in the target, "
            "as in step(z1 + 0.3*zeta)"
        )
    worst = labels.flat[np.abs(labels - 0.5).argmax()]
    if not -1e-9 <= worst <= 1 + 1e-9 and "y" not in own:
        raise ValueError(f"{needs}, but one is {worst:.3g}; give a target such as step(z1)")


def check_target(model: Keys) -> None:
    if model.target is None:
        return
    others = [x for x in ("teacher_activation", "teacher_second") if getattr(model, x)]
    if others and model.equations is None:
        given = " and ".join(["target", *others])
        raise ValueError(f"{given} belong to two targets, and a model has one")
    needed = max(map(int, TEACHER_FIELD.findall(model.target)), default=1)
    if needed > model.k:
        raise ValueError(f"the target {model.target} has z{needed}, but k = {model.k}")


def check_label(model: Keys) -> None:
    """A user's own teacher is left to `check_start`, since making a model runs no user's code."""
    if isinstance(teacher_activation(model), str):
        check_label_values(model)


def line_without_a_value(model: Keys, samples: Arrays) -> str | None:
    """If the step or a measure is not finite for one of these samples, return the name of the
    first line that it reads which is not."""
    graph = equations.graph_of(model)
    lines = [graph.line(name) for name in graph.lines]
    values = dict(zip(graph.lines, probes.evaluate(model, lines, samples), strict=True))
    lost = {name for name, each in values.items() if not np.isfinite(each).all()}
    results = [*equations.STEP_LINES, *equations.measure_names(model)]
    results += [form.format(x) for x in graph.first_values for form in ("{}(0)", "d{}")]
    read = needed_for(filter(lost.__contains__, results), graph.lines)
    return next((name for name in read if name in lost), None)


def check_line_values(model: Keys, samples: Arrays) -> None:
    """Refuse a user's lines that have no value at the first step, or a constant probability that is
    outside [0, 1]. One that varies is cut to that range."""
    graph = equations.graph_of(model)
    if name := line_without_a_value(model, samples):
        raise ValueError(
            f"the line {name} = {printing.as_text(graph.lines[name])} has no finite value at the "
            "start, for some fields; they can be any numbers"
        )
    for name in graph.lines:
        coins = (x for x in nodes([graph.line(name)]) if isinstance(x, Call) and x.name == "coin")
        given = [x.operands[0] for x in coins if x.operands[0].symbols <= graph.parameters.keys()]
        for chances in probes.evaluate(model, given, samples):
            if abs((worst := chances.flat[np.abs(chances - 0.5).argmax()]) - 0.5) > 0.5 + 1e-9:
                raise ValueError(
                    f"in the line {name} = {printing.as_text(graph.lines[name])}, bernoulli needs a "
                    f"probability from 0 to 1, not {worst:.3g}"
                )
