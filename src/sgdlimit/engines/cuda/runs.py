"""The chain's runs on a GPU, with a thread for each. They have the CPU's streams and steps."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sgdlimit.engines import step
from sgdlimit.engines.chain import geometry_and_arrays, triangular
from sgdlimit.engines.checking import Stops
from sgdlimit.engines.compiled import CompiledRuns
from sgdlimit.engines.cuda import devices, measuring
from sgdlimit.engines.cuda.launching import THREADS_A_BLOCK, launch
from sgdlimit.engines.protocol import Meter, Setup, Summary
from sgdlimit.problem.state import OVERLAPS, Array, Arrays


class CudaRuns(CompiledRuns):
    def __init__(self, setup: Setup) -> None:
        self._cupy, self._model = devices.cupy(), setup.model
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
        square = measuring.closed_risk(self._model)
        states, peaks = self._take(stops, step_times)
        records = states.shape[1]
        flat_odes = np.empty((len(odes), records, variant.layout.p * (len(P) + variant.layout.p)))
        for flat, blocks in zip(flat_odes, odes.values(), strict=True):
            flat[:] = np.hstack([blocks[name].reshape(records, -1) for name in OVERLAPS])
        work = self._zeros(self._model.p + self._model.k)
        out = self._zeros(records, 2 + 2 * len(odes))
        arrays = parameters, np.array(P, order="C"), flat_odes, states, work, out
        launch(measuring.measure, self._groups, self._in_registers, variant, square, *arrays)
        diverged_parts, risks, *distances = np.moveaxis(self._by_run(out), -1, 0)
        pairs = zip(odes, distances[::2], distances[1::2], strict=True)
        by_ode = {ode: {"Q": in_Q, "M": in_M} for ode, in_Q, in_M in pairs}
        summary = Summary(diverged_parts > 0, by_ode, risks if square else None)
        return summary, self._by_run(states) if whole or not square else None, self._by_run(peaks)
