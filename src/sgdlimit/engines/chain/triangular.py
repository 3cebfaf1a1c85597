"""The geometry of a step along one isotropic input: a triangular factor of Ω.

Ω has the inner products of the *rows* w/√d of the k teachers and the p students. In an orthonormal
frame fitted to the weights, the teachers' rows are [T 0] and the students' are [A B], with T and B
lower triangular. An input is (z, r): p+k normal coordinates in the frame, and the length r of the
rest, r² ~ χ²(d-p-k). A step adds a multiple of (z, r) to each student's row, and makes B triangular
again. That is SGD itself in law, at a cost that does not depend on d. No step inverts Ω, so it may
be singular. docs/chain.md derives `_project_out` and `_fold_in`.

The class is kernel code with a run in each lane of the processor's vectors. A step has one input x.
`draw_inputs` finds its *fields*, the rows' products with x, and spoils B until `move`, which sets
row_j ← retained_j·row_j + factor·coefficients_j·x, with the coefficients from `add_inputs`. A step
along the teachers changes only A. No student may move along another, which would fill B's triangle.
With a `Merge`, x is the merged vector, which outside the teachers' span is a multiple of the input.
"""

from collections.abc import Iterator

import numpy as np

from sgdlimit.engines.geometry import (
    AlongStudents,
    AlongTeachers,
    Geometry,
    Merge,
    Sample,
    Variant,
)
from sgdlimit.engines.protocol import Setup
from sgdlimit.engines.stops import Entry
from sgdlimit.kernels.linear_algebra import add_multiple, copy, dot, dots, scale
from sgdlimit.kernels.primitives import (
    Buffer,
    Index,
    Operand,
    Repeated,
    Value,
    Variable,
    Vector,
    fma,
    is_for_gpu,
    local,
    loop,
    splat,
    unrolled,
    where,
)
from sgdlimit.kernels.random import Generator
from sgdlimit.kernels.special import inverse_root, quotient, rough_inverse_root
from sgdlimit.problem.state import Array

# Floors far below rounding, which keep every rotation defined when Ω is singular or d = p+k.
_MIN_PIVOT = 1e-100
_MIN_SQUARED_RADIUS = 1e-60
# A state with up to this many numbers is copied into a local array, for the sake of registers.
_MAX_LOCAL_STATE, _MAX_LOCAL_STATE_ON_GPU = 100, 256
_MAX_UNROLLED_TEACHERS = 16  # Loops over T's triangle are written out up to this k, for speed.
_MAX_STUDENTS_FOR_SMALL_TILES = 10  # Up to this p, Q is found faster in tiles of 2 × 2 than 4 × 4.
_Offset = tuple[int, int]  # A row and a column within a tile.


def state_size(p: int, k: int) -> int:
    """Return how many numbers are stored of T, A and B."""
    return (p + k) * k + p * (p + 1) // 2


def first_states(setup: Setup) -> Array:
    """Return each run's first state: T and A by rows, and then B's lower triangle by columns."""
    factors = setup.factors
    k = setup.model.k
    column, row = np.triu_indices(setup.model.p)
    parts = factors[:, :, :k].reshape(len(factors), -1), factors[:, k + row, k + column]
    return np.broadcast_to(np.hstack(parts), (len(setup.streams), state_size(setup.model.p, k)))


class Triangular(Geometry):
    lanes_are_runs = True

    def __init__(
        self, variant: Variant, generator: Generator, d: Value, group: Index, states: Buffer
    ) -> None:
        super().__init__(variant, generator, d, group)
        p, k = self.p, self.k
        self._stored = self._state = states.in_lanes()[group]
        if state_size(p, k) <= (_MAX_LOCAL_STATE_ON_GPU if is_for_gpu() else _MAX_LOCAL_STATE):
            self._state = local("factor", state_size(p, k))
            copy(self._stored, self._state, state_size(p, k))
        self._T, self._A = self._state.reshape(k, k), self._state[k * k :].reshape(p, k)
        # After z come the label's noise, a normal for r², and a spare, since normals come in pairs.
        self._z = local("z", p + k + 3)
        self._u = local("u", p)  # Bz, and then the vector that is folded into B.
        self._shrink = local("shrink", p)  # The squared scale of each of B's columns.

    def _column(self, j: Index) -> Buffer:
        """Return B's column j, indexed by row. Only its entries from j on exist, so the view begins
        j places before the first of them."""
        column: Buffer = self._state[(self.p + self.k) * self.k + j * self.p - j * (j + 1) // 2 :]
        return column

    def draw_inputs(self, merge: Merge | None) -> Sample:
        """Draw (z, r), and return its fields."""
        p, k, z = self.p, self.k, self._z
        self.generator.fill_with_normals(z, p + k + 2)
        squared_radius = self.generator.chi_square(z[p + k + 1], self.d - (p + k))
        self._squared_length = self._project_out(z[k:], squared_radius)
        students, teachers = local("student_fields", p), local("teacher_fields", k)
        for r in unrolled(0, k, max_turns=_MAX_UNROLLED_TEACHERS):
            teachers[r] = dot(self._T[r], z, r + 1)
        squared_length = None
        if self.needs_input_products:
            squared_length = Repeated(dot(z, z, k, start=self._squared_length))
        # A merge changes z within the teachers' span. Outside it, the factor is applied as needed.
        self._input_factor = merge.input_factor if merge else 1
        if merge:
            scale(z, merge.input_factor, k)
            self._add_combination(z, merge.combination)
        for j in loop(p):
            students[j] = dot(self._A[j], z, k, start=self._u[j] * self._input_factor)
        return Sample(students, teachers, z[p + k], squared_length)

    def _project_out(self, z: Buffer, squared_radius: Value) -> Value:
        """Set u = Bz, and take the direction (z, r) out of B. Return ρ² = |z|² + r².

        On return B·diag(shrink)·Bᵀ is what BBᵀ - uuᵀ/ρ² was. `tail` is r² plus the squares of the
        coordinates of z that the loop has passed.
        """
        u = self._u
        tail = Variable("tail", squared_radius + _MIN_SQUARED_RADIUS)
        inverse = Variable("inverse_tail", quotient(1, tail.value))
        for j in unrolled(self.p - 1, -1, -1):
            column, zj = self._column(j), z[j]
            tilt = -(zj * inverse.value)
            u[j] = column[j] * zj
            for i in loop(j + 1, self.p):
                b, ui = column[i], u[i]
                column[i], u[i] = fma(tilt, ui, b), fma(b, zj, ui)
            longer_tail = fma(zj, zj, tail.value)
            inverse.value = quotient(1, longer_tail)
            self._shrink[j] = tail.value * inverse.value
            tail.value = longer_tail
        squared_length: Value = tail.value
        return squared_length

    def add_inputs(
        self, coefficients: Buffer, along_teachers: AlongTeachers | None, sample: Index
    ) -> None:
        self._coefficients, self._along_teachers = coefficients[0], along_teachers

    def _add_combination(self, out: Buffer, combination: Buffer) -> None:
        """Add the coordinates of a combination of the teachers to `out`."""
        for r in unrolled(0, self.k, max_turns=_MAX_UNROLLED_TEACHERS):
            add_multiple(out, combination[r], self._T[r], r + 1)

    def _move_along_teachers(self, along_teachers: AlongTeachers, factor: Operand) -> None:
        amounts, combinations = along_teachers
        coordinates = local("coordinates", self.k)
        for i in loop(amounts.length):
            copy(Repeated(0.0), coordinates, self.k)
            self._add_combination(coordinates, combinations[i])
            for j in loop(self.p):
                add_multiple(self._A[j], amounts[i, j] * factor, coordinates, self.k)

    def move(
        self, retained: Vector | None, along_students: AlongStudents | None, factor: Operand
    ) -> None:
        assert along_students is None
        u = self._u
        if isinstance(retained, Repeated):  # Scaling every column of B is then quicker.
            scale(self._A.flat(), retained.value, self.p * self.k)
            scale(self._shrink, retained.value * retained.value, self.p)
        elif retained is not None:
            self.scale_weights(retained)
        if self._along_teachers:
            self._move_along_teachers(self._along_teachers, factor)
        for j in loop(self.p):
            coefficient = self._coefficients[j] * factor
            kept = u[j] if retained is None else u[j] * retained[j]
            u[j] = fma(coefficient, self._squared_length * self._input_factor, kept)
            add_multiple(self._A[j], coefficient, self._z, self.k)
        # u/ρ is now the students' coordinates along the direction that `_project_out` took out.
        self._fold_in(u, weight=quotient(1, self._squared_length))

    def _fold_in(self, v: Buffer, weight: Value) -> None:
        """Make B the triangular factor of B·diag(shrink)·Bᵀ + weight·vvᵀ, by Givens rotations.

        The next rotation must wait for the new v. So that is scaled only roughly, which is quick,
        and the weight makes up for it. The weight is kept as a fraction, which saves a division.
        """
        numerator, denominator = Variable("numerator", weight), Variable("denominator", splat(1))
        for j in unrolled(0, self.p):
            column, vj, shrink = self._column(j), v[j], self._shrink[j]
            pivot = column[j]  # It is negative if the decay has reversed this student.
            pivot = where(abs(pivot) <= _MIN_PIVOT, _MIN_PIVOT, pivot)
            # The multiples of the column and of v that make the new column, but for one factor.
            column_part = shrink * pivot * denominator.value
            vector_part = numerator.value * vj
            # The square of the new pivot, times the denominator.
            square = fma(vector_part, vj, column_part * pivot)
            inverse = inverse_root(square * denominator.value)
            rough = rough_inverse_root(square)
            column[j] = square * inverse
            column_part, vector_part = column_part * inverse, vector_part * inverse
            cosine, minus_sine = pivot * rough, -vj * rough
            for i in loop(j + 1, self.p):
                b, vi = column[i], v[i]
                column[i] = fma(column_part, b, vector_part * vi)
                v[i] = fma(minus_sine, b, cosine * vi)
            numerator.value *= shrink
            denominator.value = square * rough * rough

    def squared_lengths(self) -> Buffer:
        squares = local("squared_lengths", self.p)
        for j in loop(self.p):
            squares[j] = dot(self._A[j], self._A[j], self.k)
        for j in loop(self.p):
            column = self._column(j)
            for i in loop(j, self.p):
                squares[i] = fma(column[i], column[i], squares[i])
        return squares

    def overlap(self, block: str, i: Index, j: Index, is_weighted: bool) -> Value:
        if block != "Q":
            return dot((self._A if block == "M" else self._T)[i], self._T[j], self.k)
        total = Variable("overlap", dot(self._A[i], self._A[j], self.k))
        for c in loop(j + 1):
            total.value = fma(self._column(c)[i], self._column(c)[j], total.value)
        return splat(total.value)

    def add_overlaps(self, out: Buffer, block: str, combination: Buffer) -> None:
        p, k = self.p, self.k
        coordinates = local("coordinates", k)
        copy(Repeated(0.0), coordinates, k)
        if block == "M":
            self._add_combination(coordinates, combination)
        else:
            for j in loop(p):
                add_multiple(coordinates, combination[j], self._A[j], k)
        for j in loop(p):
            out[j] = dot(self._A[j], coordinates, k, start=out[j])
        if block == "Q":  # What was BBᵀ is now B·diag(shrink)·Bᵀ + uuᵀ/ρ².
            add_multiple(out, dot(combination, self._u, p) / self._squared_length, self._u, p)
            for j in loop(p):
                column = self._column(j)[j:]
                coordinate = dot(combination[j:], column, p - j) * self._shrink[j]
                add_multiple(out[j:], coordinate, column, p - j)

    def scale_weights(self, factors: Vector) -> None:
        for j in loop(self.p):
            scale(self._A[j], factors[j], self.k)
            column = self._column(j)
            for i in loop(j, self.p):
                column[i] *= factors[i]

    def each_overlap(self) -> Iterator[Entry]:
        """Find Q = AAᵀ + BBᵀ and M = ATᵀ in square tiles, whose sums share their loads."""
        p = self.p
        side = 4 if p > _MAX_STUDENTS_FOR_SMALL_TILES else 2
        if short := p % side:  # The first rows are those that do not fill a tile.
            yield from self._overlaps_of_rows(0, short, side)
        for j in unrolled(short, p, side, max_turns=2):
            yield from self._overlaps_of_rows(j, side, side)

    def _overlaps_of_rows(self, j: Index, count: int, side: int) -> Iterator[Entry]:
        """Yield the entries of M, and of Q from its diagonal on, in `count` rows from row j."""
        rows = range(count)
        triangle = [(a, b) for a in rows for b in rows[a:]]
        for (a, b), value in self._tile(j, j, triangle).items():
            yield Entry("Q_own" if a == b else "Q", j + a, j + b, value)
        square = [(a, b) for a in rows for b in range(side)]
        for l in unrolled(j + count, self.p, side, max_turns=2):
            for (a, b), value in self._tile(j, l, square).items():
                yield Entry("Q", j + a, l + b, value)
        for r in unrolled(0, self.k, max_turns=4):
            for a, value in enumerate(dots(self._T[r], [self._A[j + a] for a in rows], r + 1)):
                yield Entry("M", j + a, r, value)

    def _tile(self, j: Index, l: Index, offsets: list[_Offset]) -> dict[_Offset, Value]:
        """Return Q[j + a, l + b] for each of the `offsets` (a, b). None is below Q's diagonal."""
        sums = {offset: Variable("Q", splat(0)) for offset in offsets}

        def add_column(column: Buffer, first_row: int = 0) -> None:
            left, right = column[j:], column[l:]
            for (a, b), total in sums.items():
                if a >= first_row:
                    total.value = fma(left[a], right[b], total.value)

        for r in loop(self.k):
            add_column(self._A.transposed()[r])
        for c in loop(j + 1):
            add_column(self._column(c))
        last_row, _ = max(offsets)
        for a in range(1, last_row + 1):  # These columns of B begin within the tile's rows.
            add_column(self._column(j + a), first_row=a)
        return {offset: total.value for offset, total in sums.items()}

    def record(self, out: Buffer) -> None:
        blocks = self.split_state(out)
        for part, j, l, value in self.each_overlap():
            if part == "M":
                blocks["M"][j, l] = value
            else:
                blocks["Q"][j, l] = blocks["Q"][l, j] = value

    def save(self) -> None:
        if self._state is not self._stored:
            copy(self._state, self._stored, state_size(self.p, self.k))
