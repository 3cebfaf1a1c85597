"""The geometry for batches, momentum and spectra: for each band, an orthonormal frame that grows.

The rows are the teachers', the students' and the velocities. An input has normal coordinates in the
frame. What a step adds outside it gives new columns. Once those fill their room, reflections turn
the frame so that it needs only as many columns as rows. docs/mathematics.md has the law.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sgdlimit.engines.geometry import Geometry, Mixture, Sample, Variant
from sgdlimit.engines.protocol import Setup, band_sizes
from sgdlimit.kernels.control import Index, loop, when
from sgdlimit.kernels.lanes import aligned
from sgdlimit.kernels.linear_algebra import cholesky, triangularize
from sgdlimit.kernels.memory import Buffer, Variable, add_multiple, dot, dots, local, scale
from sgdlimit.kernels.random import Generator
from sgdlimit.kernels.values import Operand, Value, fma, lane, minimum, real, splat, sqrt
from sgdlimit.problem.equations import graph_of
from sgdlimit.problem.formulas.in_kernels import Vector
from sgdlimit.problem.graph import Graph
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.state import Array, Arrays


def _lasting_rows(graph: Graph, has_momentum: bool, batch: int) -> int:
    """How many rows there are when a frame is shrunk. That is usually between two steps, and
    without momentum the velocities do not outlast a step."""
    has_velocities = has_momentum or (batch > 1 and "xx" in graph.step_reads)
    return graph.k + graph.p * (2 if has_velocities else 1)


def rooms(model: Model, d: int) -> Array:
    """The columns that each band's frame has room for. They are part of what a run is."""
    rows = _lasting_rows(graph_of(model), model.momentum > 0, model.batch)
    spare = max(min(model.batch, model.p), (rows - model.k) // 2)
    return np.asarray(np.minimum(rows + spare, band_sizes(model, d)))


def first_state(setup: Setup) -> Arrays:
    """For each run: each frame by rows, in which the velocities are 0; and its columns in use."""
    model, runs, starts = setup.model, len(setup.streams), len(setup.factors)
    units, each_room = model.p + model.k, rooms(model, setup.d)
    factors, parts = setup.factors.reshape(starts, len(each_room), units, units), []
    for band, room in enumerate(each_room):
        frames = np.zeros((starts, units + model.p, room))
        frames[:, :units, :units] = factors[:, band, :, :room]
        parts.append(frames.reshape(starts, -1))
    states = np.hstack(parts)
    columns = np.tile(np.minimum(each_room, units), (runs, 1))
    return {"state": np.broadcast_to(states, (runs, states.shape[1])), "columns": columns}


def shared_arrays(setup: Setup) -> tuple[Array, ...]:
    """The rest of what `Frames` takes."""
    eigenvalues, each_room = bands(setup.model).eigenvalues, rooms(setup.model, setup.d)
    sizes, rooms_before = band_sizes(setup.model, setup.d), np.cumsum(each_room) - each_room
    coordinates = aligned(int(each_room.sum()) + 2)
    return eigenvalues, np.sqrt(eigenvalues), sizes, each_room, rooms_before, coordinates


class _Frame(NamedTuple):
    """One band's. Its entries past the columns in use are 0."""

    rows: Buffer
    weights: Buffer  # The students' rows.
    velocities: Buffer
    columns: Value


class Frames(Geometry):
    lanes_are_runs = True

    def __init__(
        self, variant: Variant, generator: Generator, d: Value, group: Index, *arrays: Any
    ) -> None:
        super().__init__(variant, generator, d, group)
        states, columns, *of_bands, coordinates = arrays
        self._eigenvalues, self._roots, self._sizes, self._rooms, self._rooms_before = of_bands
        self._state, self._columns = states.in_lanes()[group], columns.in_lanes()[group]
        self._band_count = self._sizes.length if variant.has_spectrum else 1
        self._z = coordinates.in_lanes()  # An input's in each frame in turn, and the label's noise.
        # A column of coefficients for each sample, or if there are more than p samples, a factor of
        # those columns' Gram matrix. Either gives the same law outside the frame.
        self._rank = min(variant.batch, self.p)
        self._spread = local("spread", self.p * self._rank).reshape(self.p, self._rank)

    def _frame(self, band: Index) -> _Frame:
        p, k = self.p, self.k
        first = (k + 2 * p) * self._rooms_before[band]
        rows = self._state[first:].reshape(k + 2 * p, self._rooms[band])
        columns = lane(self._columns[band], 0)  # They are the same in every run.
        return _Frame(rows, rows[k:], rows[k + p :], columns)

    def scale_velocities(self, factor: Operand) -> None:
        for band in loop(self._band_count):
            frame = self._frame(band)
            for j in loop(self.p):
                scale(frame.velocities[j], factor, frame.columns)

    def _each_band(self) -> Iterator[tuple[Index, _Frame, Buffer]]:
        """A loop over the bands, with each one's frame and the input's coordinates in it."""
        first = Variable("first_column", 0)
        for band in loop(self._band_count):
            frame = self._frame(band)
            yield band, frame, self._z[first.value :]
            first.value += frame.columns

    def _draw_coordinates(self) -> Value:
        """Those of an isotropic input. Returns the label's noise."""
        columns = Variable("columns", 0)
        for band in loop(self._band_count):
            columns.value += self._frame(band).columns
        self.generator.fill_with_normals(self._z, columns.value + 1)
        return splat(self._z[columns.value])

    def draw_input(self, mixture: Mixture) -> Sample:
        p, k, label_noise = self.p, self.k, self._draw_coordinates()
        fields, self._scale = local("fields", k + p), mixture.scale
        squared_length = Variable("squared_length", splat(0))
        for row in loop(k + p):
            fields[row] = 0
        for band, frame, x in self._each_band():
            of_teachers = minimum(frame.columns, k)
            if self.variant.has_spectrum or self.variant.graph.is_mixture:
                scale(x, self._roots[band] * mixture.scale, frame.columns)
            if mixture.shift is not None:
                for r in loop(k):
                    add_multiple(x, mixture.shift[r], frame.rows[r], of_teachers)
            for r in loop(k):
                fields[r] += dot(frame.rows[r], x, of_teachers)
            for j in loop(p):
                fields[k + j] += dot(frame.weights[j], x, frame.columns)
            if self.needs_input_length:
                squared_length.value += dot(x, x, frame.columns)
        length = squared_length.value if self.needs_input_length else None
        return Sample(fields[k:], fields, label_noise, length)

    def _add_inside(self, coefficients: Vector) -> None:
        for _, frame, x in self._each_band():
            for j in loop(self.p):
                add_multiple(frame.velocities[j], coefficients[j], x, frame.columns)

    def add_input(self, coefficients: Vector, sample: Index) -> None:
        self._add_inside(coefficients)
        spread = self._spread
        for j in loop(self.p):
            coefficient = coefficients[j] * self._scale
            if self.variant.batch <= self.p:
                spread[j, sample] = coefficient
                continue
            for l in loop(j + 1):
                spread[j, l] = fma(coefficient * self._scale, coefficients[l], spread[j, l])

    def _add_outside(self, band: Index) -> None:
        """Add the inputs' parts outside the band's frame to the velocities, as new columns."""
        frame, rank = self._frame(band), self._rank
        outside, bartlett = self._sizes[band] - frame.columns, local("bartlett", rank + 1)
        new_columns = minimum(outside, rank)
        for c in loop(new_columns):
            # A column of Bartlett's factor, from its diagonal down, is √χ² and then normals.
            self.generator.fill_with_normals(bartlett, rank - c)
            bartlett[0] = sqrt(self.generator.chi_square(bartlett[0], real(outside - c)))
            for j in loop(self.p):
                entry = dot(self._spread[j][c:], bartlett, rank - c) * self._roots[band]
                frame.velocities[j, frame.columns + c] = entry
        self._columns[band] = frame.columns + new_columns

    def _move_in(self, frame: _Frame, retained: Vector | None, factor: Operand) -> None:
        for j in loop(self.p):
            w, v = frame.weights[j], frame.velocities[j]
            share = 1.0 if retained is None else retained[j]
            for c in loop(frame.columns):
                w[c] = fma(v[c], factor, w[c] * share)

    def move(self, retained: Vector | None, factor: Operand) -> None:
        has_gram_matrix = self.variant.batch > self.p
        if has_gram_matrix:
            cholesky(self._spread)
        for band in loop(self._band_count):
            self._add_outside(band)
            self._move_in(self._frame(band), retained, factor)
            self._make_room(band, self._rank)
        if has_gram_matrix:
            for i in loop(self.p**2):
                self._spread.flat()[i] = 0

    def _make_room(self, band: Index, new_columns: int) -> None:
        """Shrink the frame if it has no room for so many more."""
        variant, frame = self.variant, self._frame(band)
        rows = _lasting_rows(variant.graph, variant.has_momentum, variant.batch)
        with when(minimum(frame.columns + new_columns, self._sizes[band]) > self._rooms[band]):
            triangularize(frame.rows, self.k, rows, frame.columns)
            self._columns[band] = rows

    def overlap(self, block: str, j: int, other: int) -> Value:
        total, row = Variable("overlap", splat(0)), other + (self.k if block == "Q" else 0)
        for band in loop(self._band_count):
            frame = self._frame(band)
            product = dot(frame.weights[j], frame.rows[row], frame.columns)
            total.value = fma(product, self._eigenvalues[band], total.value)
        return splat(total.value)

    def squared_lengths(self) -> Buffer:
        squares = local("squared_lengths", self.p)
        for j in loop(self.p):
            squares[j] = 0
            for band in loop(self._band_count):
                frame = self._frame(band)
                squares[j] += dot(frame.weights[j], frame.weights[j], frame.columns)
        return squares

    def scale_weights(self, factors: Vector) -> None:
        for band in loop(self._band_count):
            frame = self._frame(band)
            for j in loop(self.p):
                scale(frame.weights[j], factors[j], frame.columns)

    def record(self, out: Buffer) -> None:
        for band in loop(self._band_count):
            frame = self._frame(band)
            products = functools.partial(dots, length=frame.columns)
            self.record_band(out, band, self._eigenvalues[band], frame.rows, products)


class FramesOfWholeInputs(Frames):
    """For a step that reads its input's length. Each input first gets a column of its own in each
    band, so that none of it is outside the frames."""

    def _draw_coordinates(self) -> Value:
        for band in loop(self._band_count):
            self._make_room(band, 1)
            self._columns[band] = minimum(self._frame(band).columns + 1, self._sizes[band])
        label_noise = super()._draw_coordinates()
        for band, frame, x in self._each_band():
            outside, last = self._sizes[band] - frame.columns, frame.columns - 1
            with when(outside > 0):  # The new column stands for those directions too.
                x[last] = sqrt(self.generator.chi_square(x[last], real(outside + 1)))
        return label_noise

    def add_input(self, coefficients: Vector, sample: Index) -> None:
        self._add_inside(coefficients)

    def move(self, retained: Vector | None, factor: Operand) -> None:
        for band in loop(self._band_count):
            self._move_in(self._frame(band), retained, factor)
