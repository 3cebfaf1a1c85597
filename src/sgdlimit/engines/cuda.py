"""The engine `overlaps` on an NVIDIA GPU, with the same step as on the CPU.

The chain's runs on a GPU, with a thread for each. They have the CPU's streams and steps.

The kernel that measures recorded states on the GPU, so that only numbers need leave it.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sgdlimit.engines import step
from sgdlimit.engines.chain import Chain, geometry_and_arrays, triangular
from sgdlimit.engines.compiled import CompiledRuns
from sgdlimit.engines.geometry import Variant
from sgdlimit.engines.protocol import (
    BatchLimits,
    Meter,
    Runs,
    Setup,
    Summary,
    own_activation_seconds,
)
from sgdlimit.engines.stops import Stops
from sgdlimit.kernels import gpu
from sgdlimit.kernels.gpu import THREADS_A_BLOCK, launch
from sgdlimit.kernels.linear_algebra import copy
from sgdlimit.kernels.primitives import (
    Buffer,
    Value,
    Variable,
    each_group,
    loop,
    maximum,
    splat,
    where,
)
from sgdlimit.problem.formulas.lowering import Repeated, Vector, compute
from sgdlimit.problem.formulas.tree import Formula, Symbol
from sgdlimit.problem.keys import teacher_activation
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import OVERLAPS, Array, Arrays
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages import erf
from sgdlimit.theory.means.recognition import SquaredCombination


def closed_risk(model: Model) -> SquaredCombination | None:
    """The risk's form, if `measure` can find it and the model has no other measure. It must be the
    square of a sum of erf units, whose weights are parameters or variables."""
    graph = graph_of(model)
    square = recognition.squared_combination(graph, "risk")
    is_erf = model.activation == teacher_activation(model) == "erf"
    if not (square and is_erf and len(measure_names(model)) == 1):
        return None
    known = graph.parameters.keys() | graph.first_values.keys()
    return square if all(x.symbols <= known for x in (square.factor, *square.combination)) else None


def _distance(x: Buffer, y: Vector, count: int) -> Value:
    """The largest entry of |x − y|. It is NaN if any entry is."""
    largest = Variable("largest", splat(0))
    for i in loop(count):
        size = abs(x[i] - y[i])
        largest.value = where(size >= 0, maximum(largest.value, size), size)
    return splat(largest.value)


def _known(variant: Variant, parameters: Buffer, state: Buffer) -> dict[Formula, Vector]:
    graph, layout = variant.graph, variant.layout
    known: dict[Formula, Vector] = {}
    for name, size in graph.parameters.items():
        known[Symbol(name, size)], parameters = parameters, parameters[size:]
    for name, first in graph.first_values.items():
        if name in layout.offsets:
            known[Symbol(name, first.size)] = state[layout.offsets[name] :]
        else:
            (known[Symbol(name, first.size)],) = compute([first], known, graph.kernel_functions)
    return known


def _risk(
    variant: Variant,
    square: SquaredCombination,
    parameters: Buffer,
    P: Buffer,
    state: Buffer,
    work: Buffer,
) -> Value:
    """The weights are copied to `work`, so that the loops over pairs need not be unrolled."""
    p, k = variant.layout.p, variant.layout.k
    formulas, known = [square.factor, *square.combination], _known(variant, parameters, state)
    factor, *layers, noise = compute(formulas, known, variant.graph.kernel_functions)
    students, teachers = work.reshape(p), work[p:].reshape(k)
    for formula, weights, out in zip(formulas[1:3], layers, (students, teachers), strict=True):
        copy(weights if formula.size > 1 else Repeated(weights[0]), out, out.length)
    Q, M = state.reshape(p, p), state[p * p :].reshape(p, k)
    total = Variable("risk", splat(noise[0] * noise[0]))
    for count, between, (first, of_first), (second, of_second) in (
        (1, Q, (Q, students), (Q, students)),
        (2, M, (Q, students), (P, teachers)),
        (1, P, (P, teachers), (P, teachers)),
    ):
        for i in loop(first.length):
            for j in loop(second.length):
                mean = erf.correlation_in_kernel(between[i, j], first[i, i], second[j, j])
                total.value += mean * (count * of_first[i] * of_second[j])
    return maximum(total.value, 0) * splat(factor[0])


def measure(
    variant: Variant,
    square: SquaredCombination | None,
    parameters: Buffer,
    P: Buffer,
    odes: Buffer,
    states: Buffer,
    work: Buffer,
    out: Buffer,
) -> None:
    """For each state, write how many of its parts have diverged, its risk if that is a `square`,
    and its distance from each ODE in Q and in M."""
    layout, p, k = variant.layout, variant.layout.p, variant.layout.k
    for group in each_group(states.length):
        for record in loop(states.shape[1]):
            state, found = states.in_lanes()[group, record], out.in_lanes()[group, record]
            found[0] = sum(
                where(_distance(state[first:], Repeated(0.0), size) < limit, 0, 1)
                for first, size, limit in layout.limited_parts
            )
            if square:
                found[1] = _risk(variant, square, parameters, P, state, work.in_lanes()[group])
            for ode in loop(odes.length):
                of_ode = odes[ode, record]
                found[2 + 2 * ode] = _distance(state, of_ode, p * p)
                found[3 + 2 * ode] = _distance(state[p * p :], of_ode[p * p :], p * k)


class CudaRuns(CompiledRuns):
    def __init__(self, setup: Setup) -> None:
        self._cupy, self._model = gpu.load_cupy(), setup.model
        super().__init__(setup, *geometry_and_arrays(setup), width=THREADS_A_BLOCK)
        self._groups = len(self._state["generator"])
        size = triangular.state_size(setup.model.p, setup.model.k)
        self._in_registers = size <= triangular.MOST_IN_REGISTERS

    def _grouped(self, by_run: Array) -> Any:
        return self._cupy.asarray(super()._grouped(by_run))

    def _by_run(self, grouped: Any) -> Array:
        return super()._by_run(self._cupy.asnumpy(grouped))

    def _zeros(self, *shape: int) -> Any:
        return self._cupy.zeros((self._groups, *shape, THREADS_A_BLOCK))

    def _kernel(self) -> Callable[..., None]:
        return functools.partial(launch, step.advance, self._groups, self._in_registers)

    def meter(self) -> Meter:
        return self._visit_and_measure

    def _visit_and_measure(
        self, stops: Stops, step_times: Array, odes: Mapping[str, Arrays], P: Array, whole: bool
    ) -> tuple[Summary, Array | None, Array]:
        variant, *_, parameters = self._constants
        square = closed_risk(self._model)
        states, peaks = self._take(stops, step_times)
        records = states.shape[1]
        flat_odes = np.empty((len(odes), records, variant.layout.p * (len(P) + variant.layout.p)))
        for flat, blocks in zip(flat_odes, odes.values(), strict=True):
            flat[:] = np.hstack([blocks[name].reshape(records, -1) for name in OVERLAPS])
        work = self._zeros(self._model.p + self._model.k)
        out = self._zeros(records, 2 + 2 * len(odes))
        arrays = parameters, np.array(P, order="C"), flat_odes, states, work, out
        launch(measure, self._groups, self._in_registers, variant, square, *arrays)
        diverged_parts, risks, *distances = np.moveaxis(self._by_run(out), -1, 0)
        pairs = zip(odes, distances[::2], distances[1::2], strict=True)
        by_ode = {ode: {"Q": in_Q, "M": in_M} for ode, in_Q, in_M in pairs}
        summary = Summary(diverged_parts > 0, by_ode, risks if square else None)
        return summary, self._by_run(states) if whole or not square else None, self._by_run(peaks)


_MOST_UNITS = 80  # Each thread holds a whole run.
# Assumed, not measured: a GPU is worth this many cores once it has this many runs at once.
_CORES = 100
_RUNS_THAT_FILL_IT = 2**14


class CudaChain(Chain):
    device = "cuda"
    batch_limits = BatchLimits(seconds=math.inf, memory=2**30, seeds=8 * _RUNS_THAT_FILL_IT)

    def refusal(self, model: Model, d: int) -> str | None:
        if super().refusal(model, d):
            return "device 'cuda' runs only the engine 'overlaps': Gaussian inputs, and d ≥ p+k"
        if own_activation_seconds(model):
            return "device 'cuda' runs only the built-in activations and formulas"
        if model.p + model.k > _MOST_UNITS:
            return f"device 'cuda' takes p+k up to {_MOST_UNITS}"
        return None

    def start(self, setup: Setup) -> Runs:
        return CudaRuns(setup)

    def busy_runs(self, seeds: int) -> int:
        return max(seeds, _RUNS_THAT_FILL_IT)

    def step_seconds(self, model: Model, d: int) -> float:
        return super().step_seconds(model, d) / _CORES

    def record_seconds(self, model: Model, d: int) -> float:
        return 0.0  # Only the host's share of a record counts.
