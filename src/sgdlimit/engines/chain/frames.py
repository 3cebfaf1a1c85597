"""The geometry for batches, momentum and spectra: for each band, an orthonormal frame that grows.

The rows are the teachers', the students' and the velocities. An input has normal coordinates in the
frame. What a step adds outside it gives new columns. Once those fill their room, reflections turn
the frame so that it needs only as many columns as rows.

Let the frame have m of its band's d_n directions, and let G hold the p × b coefficients of a step's
samples. The step's part outside the frame has a Gram matrix with Wishart's law, of the scale GGᵀ
and d_n − m degrees of freedom. Bartlett's decomposition draws that exactly, as at most min(p, b)
new columns. A field is the sum of the bands' parts, each times the root of its eigenvalue. An
input's shift lies along the teachers, which every frame holds.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sgdlimit.engines.geometry import Geometry, Mixture, Sample, Variant
from sgdlimit.engines.protocol import Setup, band_sizes
from sgdlimit.kernels.linear_algebra import (
    add_multiple,
    add_products,
    cholesky,
    dot,
    dots,
    scale,
    triangularize,
)
from sgdlimit.kernels.primitives import (
    Buffer,
    Index,
    Operand,
    Value,
    Variable,
    fma,
    lane,
    local,
    loop,
    minimum,
    real,
    splat,
    sqrt,
    when,
)
from sgdlimit.kernels.random import Generator
from sgdlimit.problem.formulas.lowering import Vector
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.state import Array, Arrays


def _lasting_rows(graph: Graph, has_momentum: bool, batch: int) -> int:
    """How many rows there are when a frame is shrunk. That is usually between two steps, and
    without momentum the velocities do not outlast a step."""
    has_velocities = has_momentum or (batch > 1 and "xx" in graph.step_reads)
    return graph.k + graph.p * (2 if has_velocities else 1)


def capacities(model: Model, d: int) -> Array:
    """The columns that each band's frame has room for. They are part of what a run is."""
    rows = _lasting_rows(graph_of(model), model.momentum > 0, model.batch)
    spare = max(min(model.batch, model.p), (rows - model.k) // 2)
    return np.asarray(np.minimum(rows + spare, band_sizes(model, d)))


def _stored_rows(graph: Graph, has_momentum: bool, batch: int) -> int:
    """A step of one sample with no momentum needs no velocities."""
    return graph.k + graph.p * (2 if has_momentum or batch > 1 else 1)


def state_size(model: Model, d: int) -> int:
    rows = _stored_rows(graph_of(model), model.momentum > 0, model.batch)
    return rows * int(capacities(model, d).sum())


def first_state(setup: Setup) -> Arrays:
    """For each run: each frame by columns, in which the velocities are 0; its columns in use; and
    room to work in."""
    model, runs, starts = setup.model, len(setup.streams), len(setup.factors)
    units, each_room = model.p + model.k, capacities(model, setup.d)
    rows = _stored_rows(graph_of(model), model.momentum > 0, model.batch)
    factors, parts = setup.factors.reshape(starts, len(each_room), units, units), []
    for band, room in enumerate(each_room):
        frames = np.zeros((starts, room, rows))
        frames[:, :units, :units] = factors[:, band, :, :room].swapaxes(1, 2)
        parts.append(frames.reshape(starts, -1))
    states, rank = np.hstack(parts), min(model.batch, model.p)
    return {
        "state": np.broadcast_to(states, (runs, states.shape[1])),
        "columns": np.tile(np.minimum(each_room, units), (runs, 1)),
        "coordinates": np.zeros((runs, max(each_room.sum(), rank) + 2)),
        "spread": np.zeros((runs, model.p * rank)),
    }


def shared_arrays(setup: Setup) -> tuple[Array, ...]:
    """The rest of what `Frames` takes."""
    eigenvalues, each_room = bands(setup.model).eigenvalues, capacities(setup.model, setup.d)
    sizes, rooms_before = band_sizes(setup.model, setup.d), np.cumsum(each_room) - each_room
    return eigenvalues, np.sqrt(eigenvalues), sizes, each_room, rooms_before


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
        self._state, self._columns, self._z, spread = (x.in_lanes()[group] for x in arrays[:4])
        self._eigenvalues, self._roots, self._sizes, self._rooms, self._rooms_before = arrays[4:]
        self._band_count = self._sizes.length if variant.has_spectrum else 1
        self._row_count = _stored_rows(variant.graph, variant.has_momentum, variant.batch)
        # A column of coefficients for each sample, or if there are more than p samples, a factor of
        # those columns' Gram matrix. Either gives the same law outside the frame.
        self._rank = min(variant.batch, self.p)
        self._spread = spread.reshape(self.p, self._rank)

    def _frame(self, band: Index) -> _Frame:
        stored = self._state[self._row_count * self._rooms_before[band] :]
        rows = stored.reshape(self._rooms[band], self._row_count).transposed()
        columns = lane(self._columns[band], 0)  # They are the same in every run.
        return _Frame(rows, rows[self.k :], rows[self.k + self.p :], columns)

    def scale_velocities(self, factor: Operand) -> None:
        """With one sample a step, `move` does it, so that each entry is stored once."""
        self._momentum = factor
        for band in loop(self._band_count if self.variant.batch > 1 else 0):
            frame = self._frame(band)
            for c in loop(frame.columns):
                for j in loop(self.p):
                    frame.velocities[j, c] *= factor

    def _all_columns(self) -> Value:
        total = Variable("columns", 0)
        for band in loop(self._band_count):
            total.value += self._frame(band).columns
        columns: Value = total.value
        return columns

    def _each_band(self) -> Iterator[tuple[Index, _Frame, Buffer]]:
        """A loop over the bands, with each one's frame and the input's coordinates in it."""
        first = Variable("first_column", 0)
        for band in loop(self._band_count):
            frame = self._frame(band)
            yield band, frame, self._z[first.value :]
            first.value += frame.columns

    def _each_band_backwards(self) -> Iterator[tuple[Index, _Frame, Buffer]]:
        """It begins with the frames that the last loop has left in the processor's cache."""
        first = Variable("first_column", self._all_columns())
        for band in loop(self._band_count - 1, -1, -1):
            frame = self._frame(band)
            first.value -= frame.columns
            yield band, frame, self._z[first.value :]

    def _draw_coordinates(self) -> Value:
        """Those of an isotropic input, in each frame in turn. Returns the label's noise."""
        columns = self._all_columns()
        self.generator.fill_with_normals(self._z, columns + 1)
        return splat(self._z[columns])

    def draw_input(self, mixture: Mixture) -> Sample:
        p, k, label_noise = self.p, self.k, self._draw_coordinates()
        fields, self._scale = local("fields", k + p), mixture.scale
        squared_length = Variable("squared_length", splat(0))
        for row in loop(k + p):
            fields[row] = 0
        for band, frame, x in self._each_band_backwards():
            of_teachers = minimum(frame.columns, k)
            if self.variant.has_spectrum or self.variant.graph.is_mixture:
                scale(x, self._roots[band] * mixture.scale, frame.columns)
            if mixture.shift is not None:
                for r in loop(k):
                    add_multiple(x, mixture.shift[r], frame.rows[r], of_teachers)
            add_products(fields, frame.rows, k, x, of_teachers)
            add_products(fields[k:], frame.weights, p, x, frame.columns)
            if self.needs_input_length:
                squared_length.value += dot(x, x, frame.columns)
        length = squared_length.value if self.needs_input_length else None
        return Sample(fields[k:], fields, label_noise, length)

    def add_input(self, coefficients: Vector, sample: Index) -> None:
        """With one sample a step, `move` does it."""
        self._coefficients = coefficients
        if self.variant.batch == 1:
            return
        for _, frame, x in self._each_band():
            for c in loop(frame.columns):
                add_multiple(frame.velocities.transposed()[c], x[c], coefficients, self.p)
        self._add_to_spread(coefficients, sample)

    def _add_to_spread(self, coefficients: Vector, sample: Index) -> None:
        spread = self._spread
        for j in loop(self.p):
            coefficient = coefficients[j] * self._scale
            if self.variant.batch <= self.p:
                spread[j, sample] = coefficient
                continue
            for l in loop(j + 1):
                spread[j, l] = fma(coefficient * self._scale, coefficients[l], spread[j, l])

    def move(self, retained: Vector | None, factor: Operand) -> None:
        has_gram_matrix = self.variant.batch > self.p
        if has_gram_matrix:
            cholesky(self._spread)
        for band, frame, x in self._each_band():
            self._move_inside(frame, x, retained, factor)
            self._move_outside(band, factor)
            self._make_room(band, self._rank)
        for i in loop(self.p**2 if has_gram_matrix else 0):
            self._spread.flat()[i] = 0

    def _move_inside(
        self, frame: _Frame, x: Buffer, retained: Vector | None, factor: Operand
    ) -> None:
        w, v = frame.weights, frame.velocities
        for c in loop(frame.columns):
            for j in loop(self.p):
                kept = w[j, c] * (1.0 if retained is None else retained[j])
                if self.variant.batch > 1:
                    w[j, c] = fma(v[j, c], factor, kept)
                elif self.variant.has_momentum:
                    v[j, c] = fma(self._coefficients[j], x[c], v[j, c] * self._momentum)
                    w[j, c] = fma(v[j, c], factor, kept)
                else:
                    w[j, c] = fma(self._coefficients[j] * factor, x[c], kept)

    def _move_outside(self, band: Index, factor: Operand) -> None:
        """The inputs' parts outside the band's frame give it new columns."""
        frame, rank = self._frame(band), self._rank
        outside = self._sizes[band] - frame.columns
        new_columns = minimum(outside, rank)
        for c in loop(new_columns):
            velocities = self._new_column(c, real(outside - c))
            for j in loop(self.p):
                velocity = velocities(j) * self._roots[band]
                frame.weights[j, frame.columns + c] = velocity * factor
                if self._row_count > self.k + self.p:
                    frame.velocities[j, frame.columns + c] = velocity
        self._columns[band] = frame.columns + new_columns

    def _new_column(self, c: Index, freedom: Value) -> Callable[[Index], Value]:
        """Gives each student's entry in the product of the spread and Bartlett's factor. Column c
        of that factor, from its diagonal down, is √χ² and then normals."""
        generator, count = self.generator, self._rank - c
        if self.variant.batch == 1:
            length = sqrt(generator.chi_square(generator.normal_pair()[0], freedom)) * self._scale
            return lambda j: self._coefficients[j] * length
        bartlett = self._z  # The batch's coordinates are no longer needed.
        generator.fill_with_normals(bartlett, count)
        bartlett[0] = sqrt(generator.chi_square(bartlett[0], freedom))
        return lambda j: dot(self._spread[j][c:], bartlett, count)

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
            for c in loop(frame.columns):
                for j in loop(self.p):
                    squares[j] = fma(frame.weights[j, c], frame.weights[j, c], squares[j])
        return squares

    def scale_weights(self, factors: Vector) -> None:
        for band in loop(self._band_count):
            frame = self._frame(band)
            for c in loop(frame.columns):
                for j in loop(self.p):
                    frame.weights[j, c] *= factors[j]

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

    def _add_to_spread(self, coefficients: Vector, sample: Index) -> None:
        """Nothing is left outside the frames."""

    def move(self, retained: Vector | None, factor: Operand) -> None:
        for _, frame, x in self._each_band():
            self._move_inside(frame, x, retained, factor)
