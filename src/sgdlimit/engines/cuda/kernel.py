"""One thread for each seed. A small state sits in registers, and any other in local memory.

The run is the last axis of every array, so neighbouring threads read neighbouring words.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import cuda

from sgdlimit.engines.chain import kernel as chain
from sgdlimit.engines.chain.kernel import Factor, Work
from sgdlimit.engines.chain.runs import Places
from sgdlimit.engines.cuda import small_kernel
from sgdlimit.engines.cuda.scalars import Port
from sgdlimit.problem.algorithm import Algorithm
from sgdlimit.problem.parts import Numbers
from sgdlimit.problem.state import Array
from sgdlimit.problem.step import Units


def _port() -> Port:
    inlined = {} if numba.config.ENABLE_CUDASIM else {"forceinline": True}
    return Port(cuda.jit(device=True, **inlined))


def advance_kernel(algorithm: Algorithm, layered: bool, p: int, k: int, at: Places) -> Any:
    port = _port()
    if at.layer + p <= small_kernel.MOST_NUMBERS:
        return small_kernel.advance_kernel(cuda, port, algorithm, layered, p, k, at)
    step = port(chain.stepper(algorithm, layered))
    record = port(chain.record)
    is_scheduled = algorithm.is_scheduled
    # The compiler needs the sizes of a thread's arrays as plain constants.
    at_A, at_B, at_layer, recorded_M, recorded_layer = at
    layer_size = p if layered else 0
    state_size = at_layer + layer_size
    record_size = recorded_layer + layer_size
    unit_count = p + k
    draw_count = p + k + 3

    def advance(
        states: Array,
        words: Array,
        gaps: Array,
        factors: Array,
        out: Array,
        table: Array,
        constants: Numbers,
    ) -> None:
        run = cuda.grid(1)
        if run >= states.shape[1]:
            return
        state = cuda.local.array(state_size, np.float64)
        flat = cuda.local.array(record_size, np.float64)
        u = cuda.local.array(p, np.float64)
        shrink = cuda.local.array(p, np.float64)
        slopes = cuda.local.array(p, np.float64)
        fields = cuda.local.array(unit_count, np.float64)
        z = cuda.local.array(draw_count, np.float64)
        for i in range(state_size):
            state[i] = states[i, run]
        factor = Factor(state, state[at_A:], state[at_B:])
        units = Units(fields, fields[k:], slopes, state[at_layer:], slopes)
        work = Work(u, shrink, fields, z, z[k:])
        rng = words[0, run], words[1, run], words[2, run], words[3, run]
        done = 0
        for index in range(len(gaps)):
            for _ in range(gaps[index]):
                scheduled = factors[done] if is_scheduled else 1.0
                rng = step(rng, factor, units, work, scheduled, p, k, table, constants)
                done += 1
            record(factor, flat, flat[recorded_M:], p, k)
            for j in range(layer_size):
                flat[recorded_layer + j] = state[at_layer + j]
            for i in range(record_size):
                out[index, i, run] = flat[i]
        for i in range(state_size):
            states[i, run] = state[i]
        words[0, run], words[1, run], words[2, run], words[3, run] = rng

    return advance


def _largest_gap(first: Array, second: Array) -> float:
    """It is NaN if any entry is."""
    largest = 0.0
    for i in range(len(first)):
        gap = abs(first[i] - second[i])
        if gap != gap or gap > largest:
            largest = gap
    return largest


def measure_kernel(lane_correlation: Callable[..., float], p: int, k: int, at_M: int) -> Any:
    """For states with no second layer. `odes` is over (ODE, record, entry)."""
    port = _port()
    correlation = port(lane_correlation)
    largest_gap = port(_largest_gap)

    def measure(
        states: Array,
        odes: Array,
        P: Array,
        largest: Array,
        risks: Array,
        distances_Q: Array,
        distances_M: Array,
    ) -> None:
        run = cuda.grid(1)
        if run >= states.shape[2]:
            return
        for index in range(len(states)):
            state = states[index, :, run]
            Q = state[:at_M]
            M = state[at_M:]
            size = 0.0
            for i in range(len(state)):
                if state[i] != state[i] or abs(state[i]) > size:
                    size = abs(state[i])
            risk = 0.0
            for r in range(k):
                for s in range(k):
                    risk += correlation(P[r, s], P[r, r], P[s, s]) / (k * k)
            for j in range(p):
                for l in range(p):
                    risk += correlation(Q[j * p + l], Q[j * p + j], Q[l * p + l]) / (p * p)
                for r in range(k):
                    risk -= 2 * correlation(M[j * k + r], Q[j * p + j], P[r, r]) / (p * k)
            largest[index, run] = size
            risks[index, run] = max(risk, 0.0)
            for ode in range(len(odes)):
                distances_Q[ode, index, run] = largest_gap(Q, odes[ode, index, :at_M])
                distances_M[ode, index, run] = largest_gap(M, odes[ode, index, at_M:])

    return measure
