"""Labels and states that leave SGD with no meaning, and states that rounding decides."""

import functools

import numpy as np

from sgdlimit import checks
from sgdlimit.problem.formulas import text
from sgdlimit.problem.formulas.tree import Call, nodes
from sgdlimit.problem.keys.keys import Keys, teacher_activation
from sgdlimit.problem.language import equations, probes
from sgdlimit.problem.language.expansion import TEACHER_FIELD
from sgdlimit.problem.language.ordering import needed_for
from sgdlimit.problem.state import Arrays

_MOST_TEACHERS = 2**14


@functools.lru_cache(maxsize=256)
def check_label_values(model: Keys) -> None:
    """Try the label at fields of several sizes."""
    graph, own = equations.graph_of(model), equations.own_lines(model)
    has_classes = model.loss == "logistic" and "loss" in graph and "loss" not in own
    if not (model.target is not None or has_classes) or "y0" not in graph:
        return
    checks.whole("k, with a target or a loss for classes,", model.k, most=_MOST_TEACHERS)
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
    results = [*equations.OF_A_STEP, *equations.measure_names(model)]
    results += [form.format(x) for x in graph.first_values for form in ("{}(0)", "d{}")]
    read = needed_for(filter(lost.__contains__, results), graph.lines)
    return next((name for name in read if name in lost), None)


def check_line_values(model: Keys, samples: Arrays) -> None:
    """Refuse a user's lines that have no value at the first step, or a constant probability that is
    outside [0, 1]. One that varies is cut to that range."""
    graph = equations.graph_of(model)
    if name := line_without_a_value(model, samples):
        raise ValueError(
            f"the line {name} = {text.written(graph.lines[name])} has no finite value at the "
            "start, for some fields; they can be any numbers"
        )
    for name in graph.lines:
        coins = (x for x in nodes([graph.line(name)]) if isinstance(x, Call) and x.name == "coin")
        given = [x.operands[0] for x in coins if x.operands[0].symbols <= graph.parameters.keys()]
        for chances in probes.evaluate(model, given, samples):
            if abs((worst := chances.flat[np.abs(chances - 0.5).argmax()]) - 0.5) > 0.5 + 1e-9:
                raise ValueError(
                    f"in the line {name} = {text.written(graph.lines[name])}, bernoulli needs a "
                    f"probability from 0 to 1, not {worst:.3g}"
                )
