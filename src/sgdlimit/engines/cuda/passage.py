"""The kernel that finds first passages on the GPU, by testing each run's state after every step.

A run has *ended* once the watched quantity has met its level, or once the run has diverged.
`runs/passage.py` has the same test for the host. A *flat* state has the overlaps Q and M and any
other learnt *variables* end to end.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sgdlimit.engines import step
from sgdlimit.engines.cuda import measures
from sgdlimit.engines.geometry import Variant
from sgdlimit.engines.protocol import Watch
from sgdlimit.kernels.primitives import (
    Buffer,
    Repeated,
    Value,
    Variable,
    any_lane,
    break_if,
    each_group,
    loop,
    real,
    when,
    where,
)
from sgdlimit.kernels.random import Generator
from sgdlimit.problem.state import OVERLAPS, Layout
from sgdlimit.theory.means.recognition import SquaredCombination


class Entries(NamedTuple):
    """Some entries of a flat state. The watched quantity is the first of them, or else the largest
    of their absolute values."""

    first: int
    length: int
    is_largest: bool

    @classmethod
    def watched(cls, watch: Watch, layout: Layout) -> "Entries":
        first, shape = layout.offsets[watch.name], layout.shapes[watch.name]
        if watch.entry:
            return cls(first + int(np.ravel_multi_index(watch.entry, shape)), 1, False)
        return cls(first, math.prod(shape), watch.name in OVERLAPS)


def advance_and_watch(
    variant: Variant,
    d: Value,
    momentum: Value,
    parameters: Buffer,
    quantity: Entries | SquaredCombination,
    sign: Value,
    level: Value,
    stops_at_end: bool,
    P: Buffer,
    gaps: Buffer,
    time_inputs: Buffer,
    work: Buffer,
    out: Buffer,
    endings: Buffer,
    end_states: Buffer,
    generators: Buffer,
    variables: Buffer,
    *arrays: Any,
) -> None:
    """Take each gap's steps and write the state to `out`, as `step.advance` does for records.

    A run has crossed once `sign` times the quantity is at least `sign` times the `level`. Its entry
    of `endings` is infinite until it ends, and then becomes the number of steps taken in this call.
    A run that had ended before has 0 there. `end_states` holds each run's last tested state.
    """
    layout = variant.layout
    time_inputs = time_inputs.reshape(time_inputs.length, len(variant.graph.time_inputs))
    for group in each_group(generators.length):
        generator = Generator(generators.in_lanes()[group])
        geometry = variant.geometry(variant, generator, d, group, *arrays)
        learner = step.Learner(geometry, momentum, parameters, variables.in_lanes()[group])
        state = end_states.in_lanes()[group].reshape(layout.size)
        ending, steps = Variable("ending", endings.in_lanes()[group, 0]), Variable("steps", 0)
        for record in loop(gaps.length):
            for _ in loop(gaps[record]):
                is_waiting = any_lane(ending.value >= math.inf)  # A thread answers for itself.
                if stops_at_end:
                    break_if(~is_waiting)
                learner.take_step(time_inputs[steps.value])
                steps.value += 1
                with when(is_waiting):
                    learner.record(state)
                    if not isinstance(quantity, Entries):
                        weights = work.in_lanes()[group]
                        value = measures.risk(variant, quantity, parameters, P, state, weights)
                    elif quantity.is_largest:
                        entries = state[quantity.first :]
                        value = measures.distance(entries, Repeated(0.0), quantity.length)
                    else:
                        value = state[quantity.first]
                    has_diverged = measures.diverged_parts(layout, state) > 0
                    has_ended = has_diverged | (sign * value >= sign * level)
                    ending.value = where(has_ended, real(steps.value), math.inf)
            learner.record(out.in_lanes()[group, record].reshape(layout.size))
        endings.in_lanes()[group, 0] = ending.value
        learner.save()
