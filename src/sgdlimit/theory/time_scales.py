"""How short SGD's steps must be for the limit of small steps to describe them.

These are rough scales, found from a model's keys and from probes of its lines. They compile nothing
and run no user's code, so that reading a config is quick and safe.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from sgdlimit.problem import activations, inputs, probes, schedules
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.equations import graph_of
from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.keys import readout_divisor, teacher_activation, time_of_alpha, update_unit
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.state import Array

PLAIN_DT = 2.0**-8  # The longest step of plain SGD on a network like erf's.
_STEPS_A_STAGE = 16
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


def _size(values: Array) -> float:
    """A high mean, so that rare large values count."""
    return float(np.fmin(np.mean(values**4, axis=1).max() ** 0.25, 1e12))


@functools.lru_cache(maxsize=256)
def _own_scales(model: Model, last_alpha: float) -> _OwnScales:
    graph, samples = graph_of(model), probes.typical_samples(model)
    times, count = schedules.sampled_times(model, last_alpha), samples["zeta"].size
    samples |= inputs.of_time(model, np.resize(times[:: math.ceil(len(times) / count)], count))

    def of_dw(factor: float) -> float:
        wider = samples | {"h": factor * samples["h"]}
        return _size(probes.values(model, [graph.dw], wider)[0]) / update_unit(model)

    with np.errstate(all="ignore"):
        rates = (
            [_size(probes.values(model, [graph.line("decay")], samples)[0])]
            if "decay" in graph
            else []
        )
        for name, change in graph.changes.items():
            size = max(np.abs(samples[name]).max(), 0.25)
            before, after = (
                probes.values(model, [change], samples | {name: samples[name] + step})[0]
                for step in (0, size / 2)
            )
            rates += [_size(before) / max(size, 1), _size(after - before) / (size / 2)]
        near, far = of_dw(30), of_dw(300)
        power = 0 if far <= 2 * near else 1 if far < 15 * near else 2
        return _OwnScales(max(of_dw(1), 1) ** 2, power, max(rates, default=0.0))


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
    found = min(PLAIN_DT / fastest, 1 / (4 * model.batch * (fastest * lifetime**2 + decay**3)))
    stages = schedules.stage_count(model, horizon)
    return min(found, horizon / (_STEPS_A_STAGE * stages)) if stages else found


def rounded_down(dt: float) -> float:
    """The largest power of 4 that is at most `dt`."""
    return float(4.0 ** math.floor(math.log2(max(dt, 1e-300)) / 2 + 1e-9))
