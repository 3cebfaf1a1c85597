"""How short SGD's steps must be for the limit of small steps to describe them.

These are rough scales, found from a model's keys and from probes of its lines. They compile nothing
and run no user's code, so that reading a config is quick and safe.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from sgdlimit.problem import activations, schedules
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.keys import readout_divisor, teacher_activation, time_of_alpha, update_unit
from sgdlimit.problem.language import inputs, probes
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.state import Array, Arrays

VANILLA_DT = 2.0**-8  # The longest step of plain SGD on a network like erf's.
_STEPS_A_STAGE = 16
_PROBED_TIMES = 4.0 ** -np.arange(13)  # In α.
_BOUNDED = ("erf", "sigmoid", "sign", "tanh")


class Growth(NamedTuple):
    """How an activation grows."""

    steepness: float  # A high mean of σ′², so that rare large steps count. It is at least 1.
    power: int  # 0 if σ is bounded, 1 if its slope is, and otherwise 2.


@functools.cache
def growth(activation: AnyActivation) -> Growth:
    """A user's own functions are taken to be like relu."""
    if activation in _BOUNDED:
        return Growth(1.0, 0)
    if not isinstance(activation, str) or activation in activations.LIPSCHITZ:
        return Growth(1.0, 1)
    formula = activations.formula(activation)
    x, weights = hermegauss(40)
    with np.errstate(all="ignore"):
        above, below = (arrays.evaluate(formula, {"x": x + shift}) for shift in (1e-6, -1e-6))
        steepness = (((above - below) / 2e-6) ** 8 @ weights / weights.sum()) ** 0.25
        near, far = (
            np.abs(arrays.evaluate(formula, {"x": np.linspace(-end, end, 200)})).max()
            for end in (30, 300)
        )
    power = 0 if far < 2 * near else 1 if far < 15 * near else 2
    return Growth(round(float(np.fmin(np.fmax(steepness, 1), 1e12)), 3), power)


class _OwnScales(NamedTuple):
    """What probes of a user's lines show."""

    steepness: float  # That of dw over its learning rate, as in `Growth`.
    power: int  # 0 if dw is bounded, 1 if it grows as the fields do, and otherwise 2.
    rate: float  # How fast the decay and the variables act, in a unit of α.
    changes: dict[str, float]  # The size of dv, for each variable v.


def _size(values: Array) -> float:
    """A high mean, so that rare large values count."""
    return float(np.fmin(np.mean(values**4, axis=1).max() ** 0.25, 1e12))


def _variable_rate(model: Model, samples: Arrays, name: str, update_size: float) -> float:
    """How fast a variable's motion alters dw and its own change, in a unit of α.

    The variable is moved at its own speed for ever shorter times, so its units do not matter. A
    rate counts only if two neighbouring times show it, which a jump does not.
    """
    graph = graph_of(model)
    lines = [graph.changes[name], graph.dw]
    change = probes.evaluate(model, lines, samples)[0]
    speed = _size(change)
    direction = np.where(change.mean(axis=1, keepdims=True) < 0, -1, 1) * (speed or 1)
    moved = [
        probes.evaluate(model, lines, samples | {name: samples[name] + time * direction})
        for time in _PROBED_TIMES
    ]
    rates = [0.0]
    for line, size in enumerate([speed or 1, update_size if speed else math.inf]):
        gaps = np.array([abs(x[line] - y[line]).mean(axis=1) for x, y in itertools.pairwise(moved)])
        secants = np.nan_to_num(gaps / size / -np.diff(_PROBED_TIMES)[:, None], nan=0)
        lasting = np.minimum(secants[:-1], secants[1:]).max(axis=1)
        rates.append(np.minimum(lasting, 1 / _PROBED_TIMES[2:]).max())
    return float(max(rates))


@functools.lru_cache(maxsize=256)
def _own_scales(model: Model, last_alpha: float) -> _OwnScales:
    graph, samples = graph_of(model), probes.typical_samples(model)
    times, count = schedules.sampled_times(model, last_alpha), samples["zeta"].size
    samples |= inputs.time_values(model, np.resize(times[:: math.ceil(len(times) / count)], count))

    def size_of(line: Formula, field_factor: float = 1) -> float:
        wider = samples | {"h": field_factor * samples["h"]}
        return _size(probes.evaluate(model, [line], wider)[0])

    with np.errstate(all="ignore"):
        usual, near, far = (size_of(graph.dw, x) / update_unit(model) for x in (1, 30, 300))
        power = 0 if far <= 2 * near else 1 if far < 15 * near else 2
        update_size = max(usual, 1) * update_unit(model)
        rates = [_variable_rate(model, samples, name, update_size) for name in graph.changes]
        if "decay" in graph:
            rates.append(size_of(graph.line("decay")))
        changes = {name: size_of(change) for name, change in graph.changes.items()}
        return _OwnScales(max(usual, 1) ** 2, power, max(rates, default=0.0), changes)


def change_size(model: Model, horizon: float, variable: str) -> float:
    """Roughly how large the line dv of a variable v is, at the start."""
    return _own_scales(model, horizon / time_of_alpha(model)).changes[variable]


def power_of_growth(model: Model, horizon: float) -> int:
    """That of `Growth`, for the whole step."""
    if model.equations is None:
        return growth(model.activation).power
    return _own_scales(model, horizon / time_of_alpha(model)).power


def gain(model: Model, horizon: float) -> float:
    """How many times as strongly as with the default keys a step acts on the residual."""
    found = max(growth(x).steepness for x in (model.activation, teacher_activation(model)))
    found *= model.p / readout_divisor(model, model.p)
    if model.equations:
        found = max(found, _own_scales(model, horizon / time_of_alpha(model)).steepness)
    found *= max(float(bands(model).eigenvalues.max()), 1)
    if model.gamma_second:  # It grows to about the teacher's.
        found *= max(float(np.square(model.teacher_second or 1).max()), 1)
    return found * max(schedules.peak(model, horizon / time_of_alpha(model)), 1)


def speed(model: Model, horizon: float) -> float:
    """How many times as fast as with the default keys the ODE may move, up to this time t."""
    time = time_of_alpha(model)
    rate = model.gamma_eff * gain(model, horizon)
    of_second_layer = model.gamma_second * model.p / readout_divisor(model, model.p) / model.batch
    unscaled = _own_scales(model, horizon / time).rate if model.equations else model.weight_decay
    return max(rate, rate**2, of_second_layer, unscaled / model.batch, time) / time


def longest_dt(model: Model, horizon: float) -> float:
    """The δt up to which SGD's distance from the ODE is within about 1% of its limiting law.

    That law has the size √(δt/b). It leaves out terms of order δt, which are large where a step is
    not short beside the velocity's lifetime, a decay that has no noise of its own, or the stages of
    a table.
    """
    fastest = speed(model, horizon)
    lifetime = 1 / (1 - model.momentum)
    decay = min(2 * model.weight_decay / model.batch / time_of_alpha(model), 1e50)
    found = min(VANILLA_DT / fastest, 1 / (4 * model.batch * (fastest * lifetime**2 + decay**3)))
    stages = schedules.stage_count(model, horizon)
    return min(found, horizon / (_STEPS_A_STAGE * stages)) if stages else found


def floor_to_power_of_4(dt: float) -> float:
    """The largest power of 4 that is at most `dt`."""
    return float(4.0 ** math.floor(math.log2(max(dt, 1e-300)) / 2 + 1e-9))
