"""Refusing a model whose lines do not fit together, or have no finite value.

A *line* is one of a model's equations `name = formula`, and a *key* is an argument of `Model`. Keys
stand for default lines, and the user's *own* lines are those of the key `equations`. A line is *in
force* if a step depends on it, or a *measure*, which is a line whose mean is recorded. The *graph*
holds those lines written out. The line y0 is the noiseless label, z holds the teachers' fields, and
ζ (`zeta`) is the standard normal behind the label's noise.

`Model` calls `check_model` when it is made, which runs no code of the user's. Whether a line has a
value can depend on where SGD starts, so `check_label_at_start` and `check_line_values` try the
lines on samples at the start's overlaps. Arrays of samples are over (entry, sample).
"""

import functools
from collections import Counter
from collections.abc import Container, Iterator, Mapping

import numpy as np

from sgdlimit import checks
from sgdlimit.problem.formulas import lines, printing
from sgdlimit.problem.formulas.algebra import ZERO, broadcast
from sgdlimit.problem.formulas.lines import LineError
from sgdlimit.problem.formulas.tree import Formula, symbols_in
from sgdlimit.problem.keys import ModelKeys
from sgdlimit.problem.language import ambiguity, equations, probes
from sgdlimit.problem.language.equations import OwnLines, graph_of
from sgdlimit.problem.language.expansion import RESERVED_NAMES, TEACHER_FIELD
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.language.order import defining_line, names_read, needed_for
from sgdlimit.problem.state import Array, Arrays

# A *draw* is a random number that a line makes, as with normal(). The theory's Sobol' points have
# 21,201 coordinates, which the draws share with the fields.
_MAX_DRAWS = 20_000
_MAX_PROBED_TEACHERS = 2**14  # It bounds the memory that trying a label takes, before any start.
_LABEL_SAMPLES = 900  # The exact number is arbitrary.
_FIELD_SCALES = (0.3, 1, 3)  # A label is tried at normal fields times each of these factors.
_MAX_DEVIATIONS = 8  # Each independent normal is tried up to here, as far as the quadrature looks.
_SMALL_FIELD_SCALE = 1e-3  # A label must have a value at fields of this size, or of size 1.
_MAX_SAFE_LABEL = 1e100  # No default line overflows because of a smaller label.
_PROBABILITY_TOLERANCE = 1e-9  # How far rounding may take a probability outside [0, 1].


def check_model(model: ModelKeys, typed: str) -> None:
    """Refuse lines, parameters, measures and keys that do not make one model at any start.

    `typed` is the user's own text of the equations, which an error quotes.
    """
    # Only these keys bring in the user's formulas or names. Default lines always fit together.
    if model.equations or model.target or model.parameters or model.measures:
        own = lines.read(typed)
        try:
            _check_lines(model, own)
        except LineError as error:
            raise _located_error(error, model, own, typed) from None
    # A literal model is one that version 0.2 stored. It must open, so it skips the newer checks.
    if not model.reads_lines_as_v0_2:
        _check_label_is_defined(graph_of(model))
    if _needs_class_labels(model) and not _label_runs_user_code(graph_of(model)):
        _check_class_labels(model)


def check_label_at_start(model: ModelKeys, state: Arrays, P: Array) -> None:
    """Refuse a label that has no finite value at this start, or that the loss cannot take.

    `state` holds the start's overlaps Q and M, and its *variables*: the values v that are carried
    from step to step, with the lines v(0) and dv. P is the covariance of z.
    """
    _check_label_in_the_tails(model, state, P)
    if _needs_class_labels(model):  # `check_model` had to skip a label that runs the user's code.
        _check_class_labels(model)


def check_line_values(model: ModelKeys, samples: Arrays) -> None:
    """Refuse lines that have no finite value for these samples of the first step, and constant
    chances that are no probabilities."""
    check_constant_chances(model, samples, graph_of(model).lines)
    if name := line_without_a_value(model, samples):
        raise ValueError(
            f"the line {graph_of(model).line_text(name)} has no finite value at the start, for "
            "some fields; they can be any numbers"
        )


# The names and the form of the lines


def _check_lines(model: ModelKeys, own: OwnLines) -> None:
    every_line = equations.every_line(model, own)
    _check_names(model, own, every_line)
    in_force = equations.lines_in_force(model, own)
    # Unread lines are in this graph too, so that a fault inside one is the first to be reported.
    unread_x = ["x"] if "x" not in in_force and equations.is_own_input(model) else []
    graph = equations.graph_with(model, needed_for([*unread_x, *in_force, *own], every_line))
    for name in equations.measure_names(model):
        graph.require_limit(name)
    if unread := [name for name in own if name not in in_force]:
        raise _unread_line_error(unread[0], in_force)
    if unread := sorted((model.parameters or {}).keys() - {*graph.parameters, *graph.tables}):
        raise ValueError(f"no line reads the parameter {unread[0]!r}")
    if idle_keys := list(_keys_with_no_effect(model, in_force)):
        raise _idle_key_error(model, idle_keys[0])
    if not model.gamma and own:
        _check_frozen_layer(graph)
    if not model.reads_lines_as_v0_2:
        _check_draw_count(graph)
        ambiguity.check(model, own)


def _located_error(error: LineError, model: ModelKeys, own: OwnLines, typed: str) -> ValueError:
    """Return an error that points at the user's line which is at fault, if there is one."""
    if error.line in own:
        position = own[error.line].position if error.position is None else error.position
        return lines.located_error(typed, error, position)
    default_line = printing.line_as_text(error.line, equations.default_lines(model)[error.line])
    nearest = _nearest_own_line(error.line, own, equations.every_line(model, own))
    if nearest is None:
        return ValueError(f"in the default line {default_line}, {error}")
    cause = f"in the default line {default_line}, which depends on this one, {error}"
    return lines.located_error(typed, cause, own[nearest].position)


def _nearest_own_line(start: str, own: OwnLines, every_line: Mapping[str, Formula]) -> str | None:
    """Return the first own line that the line `start` reads, by a breadth-first search."""
    queue = [start]
    for name in queue:
        if name in own:
            return name
        symbols = symbols_in([every_line[name]])
        read = (defining_line(symbol.name, every_line) for symbol in symbols)
        queue += [line for line in read if line in every_line and line not in queue]
    return None


def _reserved_meaning(name: str) -> str:
    """Return what the name stands for in every model, or "" if it is free."""
    if name in RESERVED_NAMES or TEACHER_FIELD.fullmatch(name):
        return "an input"
    key_names = (*equations.NUMERIC_KEYS, "teacher_second", equations.SCHEDULE_TABLE)
    return "a key of the model" if name in key_names else ""


def _check_line_name(line: str, parameters: Container[str], every_line: Container[str]) -> None:
    name = line.removesuffix("(0)")
    meaning = "a parameter" if name in parameters else _reserved_meaning(name)
    if meaning:
        raise LineError(line, f"{name} is {meaning}, so it cannot have a line")
    if name in every_line and f"{name}(0)" in every_line:
        raise LineError(line, f"{name} cannot be both a line and a variable")
    if line != name and (taken := {name, f"d{name}"} & set(equations.STEP_LINES)):
        raise LineError(
            line, f"{taken.pop()} is the step's own line; give the variable another name"
        )


def _check_names(model: ModelKeys, own: OwnLines, every_line: Mapping[str, Formula]) -> None:
    """Refuse a name that has two meanings, and a measure that has no line."""
    for line in own:
        _check_line_name(line, model.parameters or (), every_line)
    for name in model.parameters or ():
        has_a_line = name in every_line or f"{name}(0)" in every_line
        meaning = "a line" if has_a_line else _reserved_meaning(name)
        if meaning:
            raise ValueError(f"{name} is {meaning}, so it cannot be among the parameters")
    for name in equations.measure_names(model):
        if name not in every_line:
            known = [line for line in every_line if not line.endswith("(0)")]
            raise ValueError(f"the measure {name!r} has no line; {checks.suggestion(name, known)}")


def _unread_line_error(name: str, in_force: Mapping[str, Formula]) -> LineError:
    """Return the error for a line that nothing reads, with a guess at what was meant."""
    advice = "list it among the measures to record it"
    if name == "dW":
        advice = "it moves the weights only if it is p × d, as outer(h, x) is"
    elif name == "dw":
        advice = "the line dW moves the weights, so read dw there or leave it out"
    elif name in ("shift", "scale") and "x" in in_force:
        advice = "the line x makes the input, so read it there or leave it out"
    elif name.endswith("(0)"):
        variable = name.removesuffix("(0)")
        advice = f"read {variable} in another line, or add the line d{variable} that changes it"
    elif name.startswith("d"):
        advice += ", or add a start v(0) = … if it is the change dv of a variable v"
    useful_names = dict.fromkeys([*equations.STEP_LINES, *in_force])
    if (suggestion := checks.suggestion(name, useful_names)).startswith("did"):
        advice = f"{advice}, or {suggestion}"
    return LineError(name, f"nothing reads {name}; {advice}")


def _keys_with_no_effect(model: ModelKeys, in_force: Mapping[str, Formula]) -> Iterator[str]:
    """Yield each key that is not at its default, though no line in force depends on it."""
    read = names_read(in_force)
    defaults = in_force.keys() - equations.own_lines(model).keys()
    has_effect = {
        "noise": "noise" in read,
        "activation": "sigma" in read or ("teacher_sigma" in read and not model.teacher_activation),
        "teacher_activation": "teacher_sigma" in read,
        "teacher_second": "teacher_second" in read,
        "gamma_second": "gamma_second" in read,
        "weight_decay": "weight_decay" in read,
        "target": "y0" in defaults,
        "schedule": "schedule" in defaults,
        "loss": "loss" in defaults or model.loss == "logistic",  # That also sets the measures.
    }
    for name, is_used in has_effect.items():
        if not is_used and getattr(model, name) != ModelKeys.__dataclass_fields__[name].default:
            yield name


def _idle_key_error(model: ModelKeys, key: str) -> ValueError:
    if model.target and key in ("teacher_activation", "teacher_second"):
        return ValueError(f"target and {key} belong to two targets, and a model has one")
    return ValueError(f"the key {key} has no effect with these equations; leave it out")


def _check_frozen_layer(graph: Graph) -> None:
    """Refuse a dw or a decay that could move the weights although γ is 0."""
    step = graph.exact_step
    parts = [(graph.step_line, part) for part in (step.dw, *step.along_rows.values())]
    for name, part in [*parts, ("decay", step.decay)]:
        is_zero = part is None or part == broadcast(ZERO, part.size)
        if part and not is_zero and not ambiguity.has_factor(part, "gamma", lines={}):
            raise LineError(
                name, f"gamma = 0 freezes the weights, so {name} needs the factor gamma"
            )


def _check_draw_count(graph: Graph) -> None:
    draws_by_line = Counter[str]()
    for draw in graph.draws:  # A draw's name is like "mask: draw 0", where mask is its line.
        draws_by_line[draw.name.partition(":")[0]] += draw.size
    if draws_by_line.total() > _MAX_DRAWS:
        ((line, count),) = draws_by_line.most_common(1)
        raise LineError(
            line,
            f"the equations may draw {_MAX_DRAWS:,} numbers for each sample, and these draw "
            f"{draws_by_line.total():,}, of which {count:,} are in this line",
        )


# The values of the label


def _activations_in_label(graph: Graph) -> set[str]:
    return names_read({"y0": graph.line("y0")}) & graph.activations.keys()


def _label_runs_user_code(graph: Graph) -> bool:
    return any(not isinstance(graph.activations[x], str) for x in _activations_in_label(graph))


@functools.lru_cache(maxsize=1024)
def _label_is_a_target(graph: Graph) -> bool:
    """Return whether y0 is a formula in z and ζ alone, with no σ, as the key `target` is."""
    if "y0" not in graph:
        return False
    return graph.line("y0").symbols <= {"z", "zeta"} and not _activations_in_label(graph)


def _scaled_fields(samples: Arrays) -> Arrays:
    """Return the samples with the factors `_FIELD_SCALES` on one after another."""
    return {name: x * np.resize(_FIELD_SCALES, x.shape[1]) for name, x in samples.items()}


@functools.lru_cache(maxsize=1)
def _wide_normals(k: int) -> Arrays:
    """Return values of z and ζ over (entry, sample), which reach far into a normal's tails."""
    normals = np.random.default_rng(0).standard_normal((k + 1, _LABEL_SAMPLES))
    fields = _scaled_fields({"z": normals[:k], "zeta": normals[k:]})
    return {name: x.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS) for name, x in fields.items()}


def _labels(graph: Graph, samples: Arrays) -> Array:
    return graph.evaluate([graph.line("y0")], samples)[0]


@functools.lru_cache(maxsize=1024)
def _check_label_is_defined(graph: Graph) -> None:
    """Refuse a label such as log(z1), which is NaN whether the teachers' fields are large or small.

    The start sets their size. So a label that is NaN only at large fields, as log(6 + z1) is, or
    that is infinite, perhaps by overflow, is left to the checks at the start.
    """
    if not _label_is_a_target(graph) or graph.k > _MAX_PROBED_TEACHERS:
        return
    fields = _wide_normals(graph.k)
    small_fields = fields | {"z": _SMALL_FIELD_SCALE * fields["z"]}
    if all(np.isnan(_labels(graph, x)).any() for x in (fields, small_fields)):
        raise ValueError(
            f"the label {graph.line_text('y0')} has no finite value at some fields, which can be "
            "any numbers"
        )


def _check_label_in_the_tails(model: ModelKeys, state: Arrays, P: Array) -> None:
    """Refuse a label such as log(6 + z1), which leaves the step or a measure with no value only
    far out in the law of z.

    Here z is the fields of one fresh input, which are N(0, P) even if the lines shift or scale it.
    """
    graph = graph_of(model)
    if not _label_is_a_target(graph):
        return
    fields = _wide_normals(graph.k)
    # The clipped normals lie along P's principal axes, so one field can pass `_MAX_DEVIATIONS`.
    variances, directions = np.linalg.eigh(P)
    fields = fields | {"z": (directions * np.sqrt(variances.clip(0))) @ fields["z"]}
    sizes = np.abs(_labels(graph, fields)).max(axis=0)
    if not (sizes < _MAX_SAFE_LABEL).all():  # This holds for NaN too, which argmax then picks.
        worst_fields = {name: x[:, [sizes.argmax()]] for name, x in fields.items()}
        check_line_values(
            model, probes.samples(model, state | {"P": P}, P.diagonal()) | worst_fields
        )


def _needs_class_labels(model: ModelKeys) -> bool:
    """Return whether the key `loss` declares that the label is the probability of a class.

    An own line `loss` or `y` declares no such thing, and is taken as it is written.
    """
    graph = graph_of(model)
    own = equations.own_lines(model)
    has_default_loss = "loss" in graph and "y0" in graph and not own.keys() & {"loss", "y"}
    return model.loss == "logistic" and has_default_loss


def _worst_probability(values: Array) -> float | None:
    """Return the value that is furthest outside [0, 1], or None if all are inside."""
    worst = float(values.flat[np.abs(values - 0.5).argmax()])
    return None if abs(worst - 0.5) <= 0.5 + _PROBABILITY_TOLERANCE else worst


@functools.lru_cache(maxsize=256)
def _check_class_labels(model: ModelKeys) -> None:
    """Refuse labels outside [0, 1], at fields of several sizes."""
    graph = graph_of(model)
    checks.integer("k, with a loss for classes,", model.k, maximum=_MAX_PROBED_TEACHERS)
    needs = f"the loss {model.loss!r} needs labels in [0, 1]"
    if model.noise:
        raise ValueError(
            f"{needs}, and noise takes them outside; set noise to 0, and put zeta in the target, "
            "as in step(z1 + 0.3*zeta)"
        )
    samples = probes.typical_samples(model)
    in_label = "zeta", *(fresh.teacher_fields.name for fresh in graph.inputs)
    samples |= _scaled_fields({name: samples[name] for name in in_label})
    # `probes` compiles nothing and so is quicker, but it has only a stand-in for the user's σ.
    if _label_runs_user_code(graph):
        labels = _labels(graph, samples)
    else:
        (labels,) = probes.evaluate(model, [graph.line("y0")], samples)
    if (worst := _worst_probability(labels)) is not None:
        raise ValueError(f"{needs}, but one is {worst:.3g}; give a target such as step(z1)")


# The values of any line


def line_without_a_value(model: ModelKeys, samples: Arrays) -> str | None:
    """Return the name of the line to blame if the step or a measure is not finite for some sample.

    That is the first line which is not finite, among those that such a result depends on. Return
    None if every result is finite.
    """
    graph = graph_of(model)
    lines = {name: [graph.line(name)] for name in graph.lines if name in graph}
    lines[graph.step_line] = [graph.step.dw, *graph.step.along_rows.values()]
    formulas = [formula for parts in lines.values() for formula in parts]
    values = dict(zip(formulas, probes.evaluate(model, formulas, samples), strict=True))
    not_finite = {
        name
        for name, parts in lines.items()
        if not all(np.isfinite(values[x]).all() for x in parts)
    }
    results = ["shift", "scale", graph.step_line, "decay", *equations.measure_names(model)]
    results += [line for name in graph.first_values for line in (f"{name}(0)", f"d{name}")]
    failed = [name for name in results if name in not_finite]
    suspects = needed_for(["x", *failed] if failed else [], graph.lines)
    return next((name for name in suspects if name in not_finite), None)


def check_constant_chances(model: ModelKeys, samples: Arrays, names: Container[str]) -> None:
    """Refuse, in the lines with these names, a constant probability outside [0, 1], and constant
    chances of categories that are negative or all 0. Those that vary are cut to their range."""
    graph = graph_of(model)
    for line, function, formula in graph.chances:
        if line not in names or not formula.symbols <= graph.parameters.keys():
            continue
        (values,) = probes.evaluate(model, [formula], samples)
        place = f"in the line {graph.line_text(line)}, {function} needs"
        if function == "bernoulli" and (worst := _worst_probability(values)) is not None:
            raise ValueError(f"{place} a probability from 0 to 1, not {worst:.3g}")
        if function == "categorical" and not (values.min() >= 0 and values.max() > 0):
            raise ValueError(
                f"{place} chances of at least 0, and not all 0; for logits, use softmax"
            )
