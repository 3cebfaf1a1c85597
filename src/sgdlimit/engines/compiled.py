"""The runs that `step.advance` takes through their steps, and the arrays that hold them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sgdlimit.engines import step
from sgdlimit.engines.geometry import Geometry, Variant
from sgdlimit.engines.protocol import Runs, Setup
from sgdlimit.engines.stops import CHECK, PASS, RECORD, Stops
from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import WIDTH, aligned_zeros, from_lanes, to_lanes
from sgdlimit.kernels.random import generator_states, generators_in_lanes
from sgdlimit.problem.language import equations, inputs
from sgdlimit.problem.state import Array, Arrays


@functools.cache
def cpu_kernel(width: int) -> Kernel:
    return Kernel(step.advance, width)


def constants(setup: Setup, geometry: type[Geometry]) -> tuple[Variant, float, float, Array]:
    """The first arguments of `step.advance`."""
    model = setup.model
    variant = Variant(
        geometry=geometry,
        graph=equations.graph_of(model),
        layout=setup.layout,
        batch=model.batch,
        inputs=model.inputs,
        has_momentum=model.momentum > 0,
        has_spectrum=model.spectrum is not None,
        is_spherical=model.spherical,
        is_checked=setup.is_checked_alike,
    )
    parameters = np.concatenate([[], *inputs.parameters(model).values()], axis=None)
    return variant, float(setup.d), model.momentum, parameters


def stop_arrays(stops: Stops) -> tuple[Array, ...]:
    """The arguments of `step.advance` that say where it stops."""
    return stops.gaps, stops.actions, stops.references[0], *stops.places


def first_variables(setup: Setup) -> Array:
    """Over (run, entry)."""
    return np.tile(
        np.concatenate([[], *setup.variables.values()], axis=None), (len(setup.streams), 1)
    )


class CompiledRuns(Runs):
    """`state` has the geometry's arrays that steps change, each with the run as its first axis.
    `shared` are its other arguments. A geometry with a run in each lane takes any `width`."""

    def __init__(
        self,
        setup: Setup,
        geometry: type[Geometry],
        state: Arrays,
        shared: Sequence[Any] = (),
        width: int = WIDTH,
    ) -> None:
        self._constants, self._shared = constants(setup, geometry), shared
        self.checks_in_kernel = setup.is_checked_alike
        self._count, self._entries = len(setup.streams), setup.layout.size
        self._width, self._lanes_are_runs = width, geometry.lanes_are_runs
        generators = generator_states if self._lanes_are_runs else generators_in_lanes
        first = {
            "generator": generators(setup.streams),
            "variables": first_variables(setup),
        } | state
        self._state = {name: self._grouped(values) for name, values in first.items()}

    def _grouped(self, by_run: Array) -> Any:
        return to_lanes(by_run, self._width) if self._lanes_are_runs else by_run

    def _by_run(self, grouped: Any) -> Array:
        return from_lanes(grouped, self._count) if self._lanes_are_runs else np.asarray(grouped)

    def _zeros(self, *shape: int) -> Any:
        """For each run."""
        groups = len(self._state["generator"])
        if self._lanes_are_runs:
            return aligned_zeros(groups, *shape, width=self._width)
        return np.zeros((groups, *shape))

    def _kernel(self) -> Callable[..., None]:
        return cpu_kernel(self._width)

    def _take(self, stops: Stops, step_times: Array) -> tuple[Any, Any]:
        """What `visit` gives, but still in groups."""
        records = stops.count_of(RECORD)
        out = self._zeros(records, self._entries), self._zeros(records + 1, 2)
        arrays = *self._state.values(), *self._shared
        self._kernel()(*self._constants, *stop_arrays(stops), step_times.ravel(), *out, *arrays)
        return out

    def visit(self, stops: Stops, step_times: Array) -> tuple[Array, Array]:
        if stops.count_of(CHECK) and not self.checks_in_kernel:
            return super().visit(stops, step_times)
        states, peaks = self._take(stops, step_times)
        return self._by_run(states), self._by_run(peaks)

    def advance(self, gaps: Array, step_times: Array) -> Array:
        return self._by_run(self._take(Stops(gaps, np.full(len(gaps), RECORD)), step_times)[0])

    def skip(self, steps: int, step_times: Array) -> None:
        self._take(Stops(np.array([steps]), np.array([PASS])), step_times)

    def save(self) -> Arrays:
        return {name: self._by_run(values) for name, values in self._state.items()}

    def load(self, saved: Arrays) -> None:
        for name, values in self._state.items():
            values[...] = self._grouped(saved[name])
