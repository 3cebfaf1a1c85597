"""The numbers that a step needs, in a form that compiled code can read by name."""

import math
from collections import namedtuple

from sgdlimit.problem import algorithm
from sgdlimit.problem.catalogue import OPTIONS
from sgdlimit.problem.model import Model
from sgdlimit.problem.options import Number
from sgdlimit.problem.parts import Numbers

_OF_EVERY_MODEL = (
    "p",
    "d",
    "noise_sd",  # √Δ.
    "learning_rate",  # The first layer's, over d.
    "mix",  # The share of each trained weight that a step leaves.
)
_OF_PARTS = tuple(name for name, option in OPTIONS.items() if isinstance(option, Number))

StepNumbers = namedtuple("StepNumbers", _OF_EVERY_MODEL + _OF_PARTS)  # type: ignore[misc]


def for_step(model: Model, d: int) -> Numbers:
    """For a real step in dimension `d`."""
    mix = 1 - algorithm.decay_rate(model) / d
    return _numbers(model, d=float(d), learning_rate=model.gamma_eff / d, mix=mix)


def for_theory(model: Model) -> Numbers:
    """For the random part of a step, times d, and with no learning rate in the pushes."""
    return _numbers(model, d=1.0, learning_rate=1.0, mix=1.0)


def _numbers(model: Model, **scales: float) -> Numbers:
    values = {"p": float(model.p), "noise_sd": math.sqrt(model.noise), **scales}
    for name in _OF_PARTS:
        value = getattr(model, name)
        values[name] = math.nan if value is None else float(value)
    return StepNumbers(**values)
