"""The geometry of a block of steps whose inputs have been drawn. The lanes run along the units.

Within a block, a student's weights are its *scale* times the sum of a *base* row and a combination
of the teachers. The base row only gains multiples of the g that were drawn for the inputs. So decay
and the sphere change one number, and an input's shift changes k.
"""

from typing import Any, NamedTuple

from sgdlimit.engines.geometry import Geometry, Mixture, Sample, Variant
from sgdlimit.kernels.lanes import WIDTH
from sgdlimit.kernels.linear_algebra import add_multiple, copy, dot
from sgdlimit.kernels.primitives import (
    Buffer,
    Index,
    Operand,
    Value,
    Variable,
    break_if,
    local,
    loop,
    real,
    when,
)
from sgdlimit.kernels.random import Generator
from sgdlimit.problem.formulas.lowering import Repeated, Vector
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.model import Model

STRETCH = 64  # Steps whose updates enter Ω together.
_LEAST_SCALE = 1e-20  # Below this, or above its inverse, the block ends early.


def block_length(model: Model) -> int:
    """Steps between two factorings of Ω. It is part of what a run is."""
    return STRETCH * max(1, round((model.p + model.k) / 2.5 / STRETCH))


def pairs_read(graph: Graph) -> list[tuple[int, int]]:
    """The entries of Q that the lines read."""
    return [(j, l) for block, j, l in graph.overlaps.values() if block == "Q"]


class Block(NamedTuple):
    """A run's arrays. Each row of the first two has the students, the teachers, and zeros."""

    # The base rows' fields at each step. They lack the updates from the step's own stretch.
    fields: Any
    coefficients: Any  # The multiple of its g that each step adds to the base rows.
    gram: Any  # The products of those g, in its lower triangle.
    label_noise: Any
    scales: Any
    along_teachers: Any  # Each student's combination, over (student, teacher).
    # The base rows' overlaps, each of which is kept up only if the step needs it.
    squares: Any
    with_teachers: Any
    pairs: Any  # For each of `pairs_read`.
    P: Any
    next_step: Any  # One number. At 0 the block has not been drawn yet.
    must_end: Any  # One number, which is 1 once a scale has left its range.


class InBlock(Geometry):
    """It takes steps up to the end of a stretch. `runs.py` does the rest, in matrix products."""

    lanes_are_runs = False

    def __init__(
        self, variant: Variant, generator: Generator, d: Value, group: Index, *arrays: Any
    ) -> None:
        super().__init__(variant, generator, d, group)
        self._block = Block(*arrays)
        self._is_scaled = variant.is_spherical or "decay" in variant.graph
        self._scales: Vector = self._block.scales if self._is_scaled else Repeated(1.0)

    def draw_input(self, mixture: Mixture) -> Sample:
        block = self._block
        step, groups = block.next_step[0], block.fields.shape[1] // WIDTH
        fields = block.fields[step]
        wide_fields = fields.reshape(groups, WIDTH).in_lanes()
        for earlier in loop(step // STRETCH * STRETCH, step):
            coefficients = block.coefficients[earlier].reshape(groups, WIDTH).in_lanes()
            add_multiple(wide_fields, block.gram[step, earlier], coefficients, groups)
        students = local("student_fields", self.p, is_wide=False)
        teachers = local("teacher_fields", self.k, is_wide=False)
        self._mixture, (shift, scale) = mixture, mixture
        for j in loop(self.p):
            students[j] = fields[j] * scale
        for r in loop(self.k):
            teachers[r] = fields[self.p + r] * scale
        squared_length = block.gram[step, step] * scale * scale
        if shift is not None:
            shifts = local("shifts", self.k, is_wide=False)
            copy(shift, shifts, self.k)
            squared_length += dot(shifts, teachers, self.k)
            for r in loop(self.k):
                teachers[r] += dot(block.P[r], shifts, self.k)
            squared_length += dot(shifts, teachers, self.k)
            for j in loop(self.p):
                students[j] += dot(block.with_teachers[j], shifts, self.k)
                students[j] += dot(block.along_teachers[j], teachers, self.k)
        if self._is_scaled:
            for j in loop(self.p):
                students[j] *= self._scales[j]
        length = squared_length if self.needs_input_length else None
        return Sample(students, teachers, block.label_noise[step], length)

    def add_input(self, coefficients: Vector, sample: Index) -> None:
        self._coefficients = coefficients

    def move(self, retained: Vector | None, factor: Operand) -> None:
        if retained is not None:
            self.scale_weights(retained)
        block = self._block
        step = block.next_step[0]
        fields, half_square = block.fields[step], block.gram[step, step] / 2
        graph, (shift, scale) = self.variant.graph, self._mixture
        for j in loop(self.p):
            of_input = self._coefficients[j] * factor / self._scales[j]
            block.coefficients[step, j] = coefficient = of_input * scale
            # Ω gains coefficients·fieldsᵀ and its transpose, once the fields are halfway on.
            fields[j] += coefficient * half_square
            if self.variant.is_spherical or "norm2" in graph.step_reads:
                block.squares[j] += 2 * coefficient * fields[j]
            if shift is not None or graph.overlaps:
                add_multiple(block.with_teachers[j], coefficient, fields[self.p :], self.k)
            if shift is not None:
                for r in loop(self.k):
                    block.along_teachers[j, r] += of_input * shift[r]
        coefficients = block.coefficients[step]
        for number, (j, l) in enumerate(pairs_read(graph)):
            block.pairs[number] += coefficients[j] * fields[l] + coefficients[l] * fields[j]

    def _with_teacher(self, j: Index, r: Index) -> Value:
        """M[j, r] over the student's scale."""
        block = self._block
        return dot(block.along_teachers[j], block.P[r], self.k, start=block.with_teachers[j, r])

    def _between(self, j: Index, l: Index, of_base_rows: Value) -> Value:
        """Q[j, l]."""
        block, total = self._block, Variable("overlap", of_base_rows)
        if "shift" in self.variant.graph:
            for r in loop(self.k):
                total.value += block.along_teachers[j, r] * self._with_teacher(l, r)
                total.value += block.along_teachers[l, r] * block.with_teachers[j, r]
        return real(total.value * self._scales[j] * self._scales[l])

    def squared_lengths(self) -> Buffer:
        squares = local("squared_lengths", self.p, is_wide=False)
        for j in loop(self.p):
            squares[j] = self._between(j, j, self._block.squares[j])
        return squares

    def overlap(self, block: str, j: int, other: int) -> Value:
        if block == "M":
            return real(self._with_teacher(j, other) * self._scales[j])
        number = pairs_read(self.variant.graph).index((j, other))
        return self._between(j, other, self._block.pairs[number])

    def scale_weights(self, factors: Vector) -> None:
        for j in loop(self.p):
            self._block.scales[j] *= factors[j]

    def end_step(self) -> None:
        block = self._block
        block.next_step[0] += 1
        if self._is_scaled:
            for j in loop(self.p):
                with when(
                    ~((block.scales[j] > _LEAST_SCALE) & (block.scales[j] < 1 / _LEAST_SCALE))
                ):
                    block.must_end[0] = 1
            break_if(block.must_end[0] > 0)

    def record(self, out: Buffer) -> None:
        """A kernel is never asked for one, since it needs a matrix product."""
