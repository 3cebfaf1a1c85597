"""The chain's runs on a GPU, with a thread for each. They have the CPU's streams and steps."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sgdlimit.engines import step
from sgdlimit.engines.chain import triangular
from sgdlimit.engines.checking import Stops
from sgdlimit.engines.compiled import CompiledRuns
from sgdlimit.engines.cuda import devices
from sgdlimit.engines.cuda.launching import THREADS_A_BLOCK, launch
from sgdlimit.engines.protocol import Meter, Setup, Summary
from sgdlimit.kernels.control import each_group, loop
from sgdlimit.kernels.memory import Buffer, Variable
from sgdlimit.kernels.values import Value, maximum, splat, where
from sgdlimit.problem.formulas.in_kernels import Repeated, Vector
from sgdlimit.problem.state import Array, Arrays, Layout
from sgdlimit.theory import recognition, risk
from sgdlimit.theory.averages import erf


def _distance(x: Buffer, y: Vector, count: int) -> Value:
    """The largest entry of |x − y|. It is NaN if any entry is."""
    largest = Variable("largest", splat(0))
    for i in loop(count):
        size = abs(x[i] - y[i])
        largest.value = where(size >= 0, maximum(largest.value, size), size)
    return splat(largest.value)


def _erf_risk(Q: Buffer, M: Buffer, P: Buffer, student: Value, teacher: Value) -> Value:
    """The mean square of a sum in which each student and each teacher has these weights."""
    total = Variable("risk", splat(0))
    terms = (
        (Q, Q, Q, student * student),
        (M, Q, P, 2 * student * teacher),
        (P, P, P, teacher * teacher),
    )
    for between, first, second, weight in terms:
        for i in loop(first.length):
            for j in loop(second.length):
                total.value += weight * erf.correlation_in_kernel(
                    between[i, j], first[i, i], second[j, j]
                )
    return maximum(total.value, 0)


def _measure(
    layout: Layout, weights: Buffer, P: Buffer, odes: Buffer, states: Buffer, out: Buffer
) -> None:
    """Write each state's largest entry, its risk, and its distance from each ODE in Q and in M."""
    p, k = layout.p, layout.k
    for group in each_group(states.length):
        for record in loop(states.shape[1]):
            state, found = states.in_lanes()[group, record], out.in_lanes()[group, record]
            found[0] = _distance(state, Repeated(0.0), layout.size)
            Q, M = state.reshape(p, p), state[p * p :].reshape(p, k)
            found[1] = _erf_risk(Q, M, P, weights[0], weights[1])
            for ode in loop(odes.length):
                of_ode = odes[ode, record]
                found[2 + 2 * ode] = _distance(state, of_ode, p * p)
                found[3 + 2 * ode] = _distance(state[p * p :], of_ode[p * p :], p * k)


class CudaRuns(CompiledRuns):
    def __init__(self, setup: Setup) -> None:
        self._cupy, self._setup = devices.cupy(), setup
        state = {"state": triangular.first_states(setup)}
        super().__init__(setup, triangular.Triangular, state, width=THREADS_A_BLOCK)
        self._groups = len(self._state["generator"])

    def _grouped(self, by_run: Array) -> Any:
        return self._cupy.asarray(super()._grouped(by_run))

    def _by_run(self, grouped: Any) -> Array:
        return super()._by_run(self._cupy.asnumpy(grouped))

    def _zeros(self, *shape: int) -> Any:
        return self._cupy.zeros((self._groups, *shape, THREADS_A_BLOCK))

    def _kernel(self) -> Callable[..., None]:
        # A GPU keeps an array in registers only if every index is a constant.
        size = triangular.state_size(self._setup.model.p, self._setup.model.k)
        longest_unrolled = size if size <= triangular.MOST_IN_REGISTERS else 1
        return functools.partial(launch, step.advance, self._groups, longest_unrolled)

    def meter(self) -> Meter | None:
        """The GPU can find the risk between two erf networks that have no second layer."""
        model = self._setup.model
        is_plain = recognition.is_plain_erf(model) and recognition.has_network_risk(model)
        if self._setup.variables or model.equations or model.measures or not is_plain:
            return None
        weights = np.concatenate([each.ravel() for each in risk.gap_weights(model)])
        return functools.partial(self._advance_and_measure, weights)

    def _advance_and_measure(
        self, weights: Array, stops: Stops, step_times: Array, odes: Mapping[str, Arrays], P: Array
    ) -> tuple[Summary, Array]:
        layout = self._setup.layout
        flat_odes = np.array([layout.pack(blocks) for blocks in odes.values()])
        states, peaks = self._take(stops, step_times)
        out = self._zeros(states.shape[1], 2 + 2 * len(odes))
        launch(
            _measure,
            self._groups,
            1,
            layout,
            weights,
            np.array(P, order="C"),
            flat_odes,
            states,
            out,
        )
        largest, risks, *distances = np.moveaxis(self._by_run(out), -1, 0)
        pairs = zip(odes, distances[::2], distances[1::2], strict=True)
        by_ode = {ode: {"Q": in_Q, "M": in_M} for ode, in_Q, in_M in pairs}
        return Summary(largest, risks, by_ode), self._by_run(peaks)
