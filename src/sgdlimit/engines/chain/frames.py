"""The geometry for any step on Gaussian inputs: for each band, an orthonormal frame that grows.

A *band* is a set of the input's coordinates that share one variance, which is its eigenvalue. The
*rows* are the weights w/√d of the k teachers and the p students, and the students' velocities. They
are stored by their coordinates in each band's frame, with a *column* for each of its axes.

An input has normal coordinates in the frame. What a step adds outside it gives new columns. Once
those fill the frame's *capacity*, reflections turn it so that it needs one column for each row. A
step along the students or the teachers stays in the frame.

Let the frame have m of its band's d_n directions, and let C hold the p × b coefficients of the b
inputs in all of a step's samples. The step's part outside the frame has a Gram matrix with
Wishart's law, of the scale CCᵀ and d_n − m degrees of freedom. Bartlett's decomposition draws that
exactly, as at most min(p, b) new columns. A *field*, which is a row's product with an input, is the
sum of the bands' parts, each times the root of its eigenvalue.

The classes are kernel code with a run in each lane. A step is `begin_step`, then `draw_inputs` and
`add_inputs` for each sample, and then `move`, which sets w ← retained·w + factor·v. `chi_square`
uses up a fresh normal as its random source, which adds nothing to the degrees of freedom.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sgdlimit.engines.geometry import (
    AlongStudents,
    AlongTeachers,
    Geometry,
    Merge,
    Sample,
    Variant,
    reads_input_products,
)
from sgdlimit.engines.protocol import Setup, band_sizes
from sgdlimit.kernels.linear_algebra import (
    add_multiple,
    add_products,
    cholesky,
    copy,
    dot,
    dots,
    scale,
    triangularize,
)
from sgdlimit.kernels.primitives import (
    Buffer,
    Index,
    Operand,
    Repeated,
    Value,
    Variable,
    Vector,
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
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.state import Array, Arrays


def _lasting_rows(graph: Graph, has_momentum: bool, batch: int) -> int:
    """Return how many rows a frame must still hold when it is shrunk.

    That is usually between two steps, and without momentum the velocities do not outlast a step.
    But `FramesOfWholeInputs` may shrink a frame within a batch.
    """
    has_velocities = has_momentum or (batch > 1 and reads_input_products(graph))
    return graph.k + graph.p * (2 if has_velocities else 1)


def _stored_rows(graph: Graph, has_momentum: bool, batch: int) -> int:
    """Return how many rows are stored. One sample a step with no momentum needs no velocities."""
    return graph.k + graph.p * (2 if has_momentum or batch > 1 else 1)


def _rank(graph: Graph, batch: int) -> int:
    """Return how many directions outside a frame one step can add to the students."""
    return min(batch * graph.exact_step.input_count, graph.p)


def capacities(model: Model, d: int) -> Array:
    """Return the most columns that each band's frame holds. To change them changes every run."""
    graph = graph_of(model)
    rows = _lasting_rows(graph, model.momentum > 0, model.batch)
    whole_inputs = graph.exact_step.input_count if reads_input_products(graph) else 0
    # One step's new columns must fit. More spare ones make reflections rarer, and steps slower.
    spare = max(_rank(graph, model.batch), whole_inputs, (rows - model.k) // 2)
    return np.asarray(np.minimum(rows + spare, band_sizes(model, d)))


def state_size(model: Model, d: int) -> int:
    """Return how many numbers one run's frames hold, with the coordinates of a sample's inputs."""
    graph = graph_of(model)
    rows = _stored_rows(graph, model.momentum > 0, model.batch) + graph.exact_step.input_count
    return rows * int(capacities(model, d).sum())


def first_state(setup: Setup) -> Arrays:
    """Return the arrays that steps change, over (run, entry).

    `state` has each frame in turn, column by column, with velocities of 0. `columns` has the number
    that each frame uses. The last two are work space, for the inputs' coordinates and for C.
    """
    model = setup.model
    runs, starts = len(setup.streams), len(setup.factors)
    units = model.p + model.k
    band_capacities = capacities(model, setup.d)
    rows = _stored_rows(graph_of(model), model.momentum > 0, model.batch)
    factors = setup.factors.reshape(starts, len(band_capacities), units, units)
    parts = []
    for band, capacity in enumerate(band_capacities):
        frames = np.zeros((starts, capacity, rows))
        frames[:, :units, :units] = factors[:, band, :, :capacity].swapaxes(1, 2)
        parts.append(frames.reshape(starts, -1))
    states = np.hstack(parts)
    rank, inputs = _rank(graph_of(model), model.batch), graph_of(model).exact_step.input_count
    # Bartlett's normals are drawn into the end of the array `coordinates`. With several inputs they
    # need room of their own, or one band's would overwrite the inputs that later bands still read.
    coordinates = inputs * band_capacities.sum() + (rank if inputs > 1 else 0)
    return {
        "state": np.broadcast_to(states, (runs, states.shape[1])),
        "columns": np.tile(np.minimum(band_capacities, units), (runs, 1)),
        # The 2 are for the label's noise, and a spare, since normals are drawn in pairs.
        "coordinates": np.zeros((runs, max(coordinates, rank) + 2)),
        "spread": np.zeros((runs, model.p * rank)),
    }


def shared_arrays(setup: Setup) -> tuple[Array, ...]:
    """Return the arrays that all runs share. For each band they have its eigenvalue, the root of
    that, its size, its capacity, and the sum of the capacities before it."""
    eigenvalues = bands(setup.model).eigenvalues
    sizes = band_sizes(setup.model, setup.d)
    band_capacities = capacities(setup.model, setup.d)
    offsets = np.cumsum(band_capacities) - band_capacities
    return eigenvalues, np.sqrt(eigenvalues), sizes, band_capacities, offsets


class _Frame(NamedTuple):
    """Views of one band's frame, over (row, column). Past `columns`, the lasting rows are 0."""

    rows: Buffer
    weights: Buffer  # The students' rows.
    velocities: Buffer
    columns: Value


class Frames(Geometry):
    """The frames of a group of runs. `arrays` are those of `first_state` and `shared_arrays`."""

    lanes_are_runs = True

    def __init__(
        self, variant: Variant, generator: Generator, d: Value, group: Index, *arrays: Any
    ) -> None:
        super().__init__(variant, generator, d, group)
        self._state, self._columns, self._z, C = (x.in_lanes()[group] for x in arrays[:4])
        self._eigenvalues, self._roots, self._sizes, self._capacities, self._offsets = arrays[4:]
        self._band_count = self._sizes.length if variant.has_spectrum else 1
        self._row_count = _stored_rows(variant.graph, variant.has_momentum, variant.batch)
        self._step_inputs = variant.batch * self.input_count
        self._rank = _rank(variant.graph, variant.batch)
        # With more than p inputs, this holds CCᵀ and then its triangular factor, in place of C.
        # Either gives the same law outside the frame.
        self._C = C.reshape(self.p, self._rank)

    def _frame(self, band: Index) -> _Frame:
        stored = self._state[self._row_count * self._offsets[band] :]
        rows = stored.reshape(self._capacities[band], self._row_count).transposed()
        columns = lane(self._columns[band], 0)  # They are the same in every run.
        return _Frame(rows, rows[self.k :], rows[self.k + self.p :], columns)

    def begin_step(self, momentum: Operand) -> None:
        self._momentum = momentum
        if self.variant.batch == 1:  # `move` scales them, so that each entry is stored only once.
            return
        for band in loop(self._band_count):
            frame = self._frame(band)
            for c in loop(frame.columns):
                for j in loop(self.p):
                    frame.velocities[j, c] *= momentum

    def _total_columns(self) -> Value:
        total = Variable("columns", 0)
        for band in loop(self._band_count):
            total.value += self._frame(band).columns
        columns: Value = total.value
        return columns

    def _coordinates(self, first: Index, frame: _Frame) -> Buffer:
        """Return the inputs' coordinates in a frame, over (column, input). The earlier frames have
        `first` columns in all."""
        coordinates: Buffer = self._z[first * self.input_count :]
        return coordinates.reshape(frame.columns, self.input_count)

    def _each_band(self) -> Iterator[tuple[Index, _Frame, Buffer]]:
        """Loop over the bands, with each one's frame and the inputs' coordinates in it."""
        first = Variable("first_column", 0)
        for band in loop(self._band_count):
            frame = self._frame(band)
            yield band, frame, self._coordinates(first.value, frame)
            first.value += frame.columns

    def _each_band_backwards(self) -> Iterator[tuple[Index, _Frame, Buffer]]:
        """Loop as `_each_band` does, but from the last band, whose frame the previous loop has left
        in the processor's cache."""
        first = Variable("first_column", self._total_columns())
        for band in loop(self._band_count - 1, -1, -1):
            frame = self._frame(band)
            first.value -= frame.columns
            yield band, frame, self._coordinates(first.value, frame)

    def _teacher_columns(self, frame: _Frame) -> Value:
        """Return the number of columns after which the teachers' rows are 0."""
        return minimum(frame.columns, self.k)

    def _draw_coordinates(self) -> Value:
        """Draw isotropic inputs' coordinates in every frame into `_z`, and return one more normal
        for the label's noise."""
        count = self._total_columns() * self.input_count
        self.generator.fill_with_normals(self._z, count + 1)
        return splat(self._z[count])

    def draw_inputs(self, merge: Merge | None) -> Sample:
        p, k, count = self.p, self.k, self.input_count
        label_noise = self._draw_coordinates()
        students, teachers = local("student_fields", count * p), local("teacher_fields", count * k)
        copy(Repeated(0.0), students, count * p)
        copy(Repeated(0.0), teachers, count * k)
        products = local("input_products", count * count) if self.needs_input_products else None
        if products:
            copy(Repeated(0.0), products, count * count)
        self._input_factor = merge.input_factor if merge else 1
        for band, frame, x in self._each_band_backwards():
            by_input, teacher_columns = x.transposed(), self._teacher_columns(frame)
            if self.variant.has_spectrum:
                scale(x.flat(), self._roots[band], frame.columns * count)
            for i in loop(count):
                add_products(teachers[i * k :], frame.rows, k, by_input[i], teacher_columns)
                if products:
                    add_products(products[i * count :], by_input, i + 1, by_input[i], frame.columns)
            if merge:
                scale(x.flat(), merge.input_factor, frame.columns)
                for c in loop(teacher_columns):
                    x[c, 0] = dot(merge.combination, frame.rows.transposed()[c], k, start=x[c, 0])
            for i in loop(count):
                add_products(students[i * p :], frame.weights, p, by_input[i], frame.columns)
        if products:  # Only the lower triangle has been found.
            matrix = products.reshape(count, count)
            for i in loop(count):
                copy(matrix[i], matrix.transposed()[i], i)
        return Sample(students, teachers, label_noise, products)

    def add_inputs(
        self, coefficients: Buffer, along_teachers: AlongTeachers | None, sample: Index
    ) -> None:
        """Add the sample's step inside the frames, and note its coefficients for the rest."""
        self._coefficients, self._along_teachers = coefficients, along_teachers
        if self._step_inputs > 1:
            self._add_to_C(coefficients, sample)
        if self.variant.batch == 1:  # `move` adds it, in the pass that it makes in any case.
            return
        for _, frame, x in self._each_band():
            for c in loop(frame.columns):
                for i in loop(self.input_count):
                    add_multiple(frame.velocities.transposed()[c], x[c, i], coefficients[i], self.p)
            self._add_teachers(frame, frame.velocities, factor=1)

    def _add_teachers(self, frame: _Frame, rows: Buffer, factor: Operand) -> None:
        """Add `factor` times any step along the teachers to the weights or the velocities."""
        if self._along_teachers is None:
            return
        amounts, combinations = self._along_teachers
        for c in loop(self._teacher_columns(frame)):
            for i in loop(amounts.length):
                coordinate = dot(combinations[i], frame.rows.transposed()[c], self.k) * factor
                add_multiple(rows.transposed()[c], coordinate, amounts[i], self.p)

    def _add_to_C(self, coefficients: Buffer, sample: Index) -> None:
        """Store the sample's columns of C, or add their share to the lower triangle of CCᵀ."""
        C, count, by_student = self._C, self.input_count, coefficients.transposed()
        factor = self._input_factor
        for j in loop(self.p):
            if self._step_inputs <= self.p:
                for i in loop(count):
                    C[j, sample * count + i] = by_student[j, i] * factor
                continue
            scaled = local("scaled_coefficients", count)
            for i in loop(count):
                scaled[i] = by_student[j, i] * (factor * factor)
            for l in loop(j + 1):
                C[j, l] = dot(scaled, by_student[l], count, start=C[j, l])

    def move(
        self, retained: Vector | None, along_students: AlongStudents | None, factor: Operand
    ) -> None:
        has_gram_matrix = self._step_inputs > self.p
        if has_gram_matrix:
            cholesky(self._C)
        # The bands' draws have a loop of their own, so that the processor works on several at once.
        for band in loop(self._band_count):
            self._move_outside(band, factor)
        for band, frame, x in self._each_band():
            self._move_inside(frame, x, retained, along_students, factor)
            self._columns[band] = minimum(frame.columns + self._rank, self._sizes[band])
            self._make_room(band, self._rank)
        if has_gram_matrix:  # The next step's sum starts from 0.
            copy(Repeated(0.0), self._C.flat(), self.p**2)

    def _move_inside(
        self,
        frame: _Frame,
        x: Buffer,
        retained: Vector | None,
        along_students: AlongStudents | None,
        factor: Operand,
    ) -> None:
        """Take the step in the columns that the frame has already."""
        w, v = frame.weights, frame.velocities
        is_one_sample, has_momentum = self.variant.batch == 1, self.variant.has_momentum
        count, by_student = self.input_count, self._coefficients.transposed()
        for c in loop(frame.columns):
            mixed = along_students and along_students.times(w.transposed()[c])
            if is_one_sample and not has_momentum:
                scale(x[c], factor, count)
            for j in loop(self.p):
                kept = w[j, c] * (1.0 if retained is None else retained[j])
                if is_one_sample and not has_momentum:  # No velocities are stored.
                    kept = fma(mixed[j], factor, kept) if mixed else kept
                    w[j, c] = dot(by_student[j], x[c], count, start=kept)
                    continue
                velocity = v[j, c]
                if is_one_sample:
                    velocity = dot(by_student[j], x[c], count, start=velocity * self._momentum)
                v[j, c] = velocity = velocity + (mixed[j] if mixed else 0)
                w[j, c] = fma(velocity, factor, kept)
        if is_one_sample:
            self._add_teachers(frame, w, factor)
            if has_momentum:
                self._add_teachers(frame, v, factor=1)

    def _move_outside(self, band: Index, factor: Operand) -> None:
        """Write the band's new columns, for the parts of the step's inputs outside its frame. They
        are not counted among the frame's columns yet."""
        frame = self._frame(band)
        outside = self._sizes[band] - frame.columns
        for c in loop(minimum(outside, self._rank)):
            velocities = self._new_column(c, real(outside - c))
            for j in loop(self.p):
                velocity = velocities(j) * self._roots[band]
                frame.weights[j, frame.columns + c] = velocity * factor
                if self._row_count > self.k + self.p:  # The velocities are stored.
                    frame.velocities[j, frame.columns + c] = velocity

    def _new_column(self, c: Index, freedom: Value) -> Callable[[Index], Value]:
        """Draw column c of Bartlett's factor, and return a function from a student to its entry in
        C times that column. From its diagonal down, the column is √χ² and then normals."""
        generator = self.generator
        count = self._rank - c
        if self._step_inputs == 1:
            length = sqrt(generator.chi_square(generator.normal_pair()[0], freedom))
            return lambda j: self._coefficients[0, j] * (length * self._input_factor)
        bartlett = self._z[self._z.length - (self._rank + 1) :]  # Normals are drawn in pairs.
        generator.fill_with_normals(bartlett, count)
        bartlett[0] = sqrt(generator.chi_square(bartlett[0], freedom))
        return lambda j: dot(self._C[j][c:], bartlett, count)

    def _make_room(self, band: Index, new_columns: int) -> None:
        """Shrink the frame if it has no room for so many more."""
        variant = self.variant
        frame = self._frame(band)
        rows = _lasting_rows(variant.graph, variant.has_momentum, variant.batch)
        with when(minimum(frame.columns + new_columns, self._sizes[band]) > self._capacities[band]):
            triangularize(frame.rows, first=self.k, rows=rows, columns=frame.columns)
            self._columns[band] = rows

    def overlap(self, block: str, i: Index, j: Index, is_weighted: bool) -> Value:
        total = Variable("overlap", splat(0))
        first, second = i + (0 if block == "P" else self.k), j + (self.k if block == "Q" else 0)
        for band in loop(self._band_count):
            frame = self._frame(band)
            columns = frame.columns if block == "Q" else self._teacher_columns(frame)
            product = dot(frame.rows[first], frame.rows[second], columns)
            total.value += product * (self._eigenvalues[band] if is_weighted else 1)
        return splat(total.value)

    def add_overlaps(self, out: Buffer, block: str, combination: Buffer) -> None:
        for band in loop(self._band_count):
            frame = self._frame(band)
            units = frame.weights if block == "Q" else frame.rows
            columns = frame.columns if block == "Q" else self._teacher_columns(frame)
            for c in loop(columns):
                coordinate = dot(combination, units.transposed()[c], combination.length)
                add_multiple(out, coordinate, frame.weights.transposed()[c], self.p)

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
    """The frames for a step that reads its inputs' inner products. Each input first gets a column
    of its own in each band, so that none of it is outside the frames."""

    def _draw_coordinates(self) -> Value:
        count = self.input_count
        for band in loop(self._band_count):
            self._make_room(band, new_columns=count)
            self._columns[band] = minimum(self._frame(band).columns + count, self._sizes[band])
        label_noise = super()._draw_coordinates()
        for band, frame, x in self._each_band():
            outside = self._sizes[band] - frame.columns
            # Unless the frame spans its band, the new columns stand for the rest of the band too.
            # Each lies along the part of its input that the earlier columns leave out.
            with when(outside > 0):
                new = x[frame.columns - count :]
                for i in loop(count):
                    freedom = real(outside + count - i)
                    new[i, i] = sqrt(self.generator.chi_square(new[i, i], freedom))
                    for later in loop(i + 1, count):
                        new[later, i] = 0
        return label_noise

    def _add_to_C(self, coefficients: Buffer, sample: Index) -> None:
        """Do nothing, since no part of an input is outside the frames."""

    def move(
        self, retained: Vector | None, along_students: AlongStudents | None, factor: Operand
    ) -> None:
        for _, frame, x in self._each_band():
            self._move_inside(frame, x, retained, along_students, factor)
