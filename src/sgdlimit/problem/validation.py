"""Labels and states that leave SGD with no meaning, and states that rounding decides."""

import functools

import numpy as np

from sgdlimit import checks
from sgdlimit.problem import equations, probes
from sgdlimit.problem.activations import NAMES, AnyActivation
from sgdlimit.problem.activations.evaluation import values_and_slopes
from sgdlimit.problem.expansion import TEACHER_FIELD
from sgdlimit.problem.formulas import text
from sgdlimit.problem.formulas.tree import Call, nodes
from sgdlimit.problem.keys import Keys, teacher_activation
from sgdlimit.problem.ordering import needed_for
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays

_FURTHEST = 15  # Standard deviations of a field, up to which the theory needs σ.
# Two students are apart once their squared distance is this share of their squared length.
_SPLIT = 1e-9
_SAME = 1e-14
_HAIR = 1e-100
_MOST_TEACHERS = 2**14


@functools.lru_cache(maxsize=256)
def _check_label_values(model: Keys) -> None:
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
        (labels,) = probes.values(model, [graph.line("y0")], samples)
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
        _check_label_values(model)


def line_without_a_value(model: Keys, samples: Arrays) -> str | None:
    """If the step or a measure is not finite for one of these samples, return the name of the
    first line that it reads which is not."""
    graph = equations.graph_of(model)
    lines = [graph.line(name) for name in graph.lines]
    values = dict(zip(graph.lines, probes.values(model, lines, samples), strict=True))
    lost = {name for name, each in values.items() if not np.isfinite(each).all()}
    results = [*equations.OF_A_STEP, *equations.measure_names(model)]
    results += [form.format(x) for x in graph.first_values for form in ("{}(0)", "d{}")]
    read = needed_for(filter(lost.__contains__, results), graph.lines)
    return next((name for name in read if name in lost), None)


def _check_line_values(model: Keys, samples: Arrays) -> None:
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
        for chances in probes.values(model, given, samples):
            if abs((worst := chances.flat[np.abs(chances - 0.5).argmax()]) - 0.5) > 0.5 + 1e-9:
                raise ValueError(
                    f"in the line {name} = {text.written(graph.lines[name])}, bernoulli needs a "
                    f"probability from 0 to 1, not {worst:.3g}"
                )


def _check_finite(activation: AnyActivation, variance: float) -> None:
    x = np.sqrt(abs(variance)) * np.linspace(-_FURTHEST, _FURTHEST, 200)
    finite = np.isfinite(values_and_slopes(activation, x)).all(axis=0)
    if not finite.all():
        raise ValueError(
            f"the activation {activation} or its slope is not finite at x = "
            f"{min(x[~finite], key=abs):.4g}, which the theory needs at an overlap of "
            f"{variance:.4g}; write it in a form that cannot overflow"
        )


def check_norms(model: Keys, omega: Array) -> None:
    """Refuse overlaps at which σ overflows. No named one does."""
    students, teachers = np.split(omega.diagonal(), [len(omega) - model.k])
    for activation, variances in (
        (model.activation, students),
        (teacher_activation(model), teachers),
    ):
        if activation not in NAMES:
            _check_finite(activation, variances.max())


def _is_at_a_jump(model: Keys, samples: Arrays) -> bool:
    """Return whether the step jumps when the fields that are 0 move by a hair."""
    graph, fields = equations.graph_of(model), samples["h"]
    nudges = _HAIR * np.random.default_rng(0).choice([-1, 1], fields.shape)
    nudged = samples | {"h": np.where(fields == 0, nudges, fields)}
    before, after = (graph.evaluate(graph.step, each) for each in (samples, nudged))
    is_same = functools.partial(np.allclose, rtol=1e-9, atol=1e-12, equal_nan=True)
    return not all(map(is_same, before, after))


def check_start(model: Keys, start: Overlaps) -> None:
    _check_label_values(model)
    check_norms(model, start.omega)
    has_no_weights = start.Q.diagonal().min() <= 0
    if not (has_no_weights or model.equations):
        return
    samples = probes.samples(
        model, {"Q": start.Q, "M": start.M} | start.variables, start.P.diagonal()
    )
    if model.equations:
        _check_line_values(model, samples)
    if has_no_weights and _is_at_a_jump(model, samples):
        what = "a line" if model.equations else model.activation
        raise ValueError(
            f"a student starts with no weights, where {what} has no slope, so rounding would "
            "decide whether it learns; start it at a small Q above 0"
        )


def _relative_distances(Q: Array) -> Array:
    own = np.diagonal(Q, axis1=-2, axis2=-1)
    lengths = own[..., :, None] + own[..., None, :]
    return np.asarray((lengths - 2 * Q) / np.where(lengths > 0, lengths, 1))


def identical_students(Q: Array, variables: Arrays) -> Array:
    """Which pairs of different students are identical. SGD keeps them so, but rounding may not."""
    same = (_relative_distances(Q) <= _SAME) & ~np.eye(len(Q), dtype=bool)
    for values in variables.values():
        if values.shape == (len(Q),):
            same &= values[:, None] == values
    return np.asarray(same)


def are_apart(Q: Array, pairs: Array) -> bool:
    """Whether any of these pairs is apart, in any of the matrices along the leading axes."""
    with np.errstate(invalid="ignore"):  # A run that has diverged is infinite.
        return bool((_relative_distances(Q)[..., pairs] > _SPLIT).any())
