"""The numbers that a step needs, in a form that compiled code can read by name."""

import math
from collections import namedtuple

from sgdlimit.problem.catalogue import OPTIONS
from sgdlimit.problem.model import Model, update
from sgdlimit.problem.options import Number
from sgdlimit.problem.parts import Numbers

_OF_EVERY_MODEL = (
    "d",
    "noise_sd",  # √Δ.
    "divisor",  # The student's output is its sum over this,
    "readout",  # which is times this.
    "teacher_readout",
    "samples",  # In a step.
    "memory",  # The share of the velocity that a step leaves.
    "learning_rate",  # The first layer's, for each sample, over d.
    "mix",  # The share of the first layer that a step leaves,
    "layer_mix",  # and of a trained second layer.
)
_OF_PARTS = tuple(name for name, option in OPTIONS.items() if isinstance(option, Number))

StepNumbers = namedtuple("StepNumbers", _OF_EVERY_MODEL + _OF_PARTS)  # type: ignore[misc]


def for_step(model: Model, d: int) -> Numbers:
    """For a real step in dimension `d`."""
    form = update(model)
    mix = 1 - form.decay / d
    return _numbers(
        model,
        d=float(d),
        samples=float(form.samples),
        memory=form.memory,
        learning_rate=model.gamma / form.divisor(model.p) / form.samples / d,
        mix=mix if model.gamma else 1.0,
        layer_mix=mix,
    )


def for_theory(model: Model) -> Numbers:
    """For one sample's random part of a step, times d, and with no learning rate in the pushes."""
    ones = dict.fromkeys(["d", "samples", "learning_rate", "mix", "layer_mix"], 1.0)
    return _numbers(model, memory=0.0, **ones)


def _numbers(model: Model, **scales: float) -> Numbers:
    divisor = update(model).divisor
    values = {
        "noise_sd": math.sqrt(model.noise),
        "divisor": divisor(model.p),
        "readout": 1 / divisor(model.p),
        "teacher_readout": 1 / divisor(model.k),
        **scales,
    }
    for name in _OF_PARTS:
        value = getattr(model, name)
        values[name] = math.nan if value is None else float(value)
    return StepNumbers(**values)
