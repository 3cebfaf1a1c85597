"""The geometry of a block of steps whose inputs have been drawn. The lanes run along the units.

Within a block, a student's weights are its *scale* times an *unscaled* row, which only gains
multiples of the inputs. So decay and the sphere change one number.
"""

from typing import Any, NamedTuple

from sgdlimit.engines.geometry import Geometry, Sample, Variant
from sgdlimit.kernels.control import Index, break_if, loop, when
from sgdlimit.kernels.lanes import WIDTH
from sgdlimit.kernels.memory import Buffer, add_multiple, copy, local
from sgdlimit.kernels.random import Generator
from sgdlimit.kernels.values import Operand, Value
from sgdlimit.problem.formulas.in_kernels import Repeated, Vector
from sgdlimit.problem.model import Model

STRETCH = 64  # Steps whose updates enter Ω together.
_LEAST_SCALE = 1e-20  # Below this, or above its inverse, the block ends early.


def block_length(model: Model) -> int:
    """Steps between two factorings of Ω. It is part of what a run is."""
    return STRETCH * max(1, round((model.p + model.k) / 2.5 / STRETCH))


class Block(NamedTuple):
    """A run's arrays. Each row of the first two has the students, the teachers, and zeros."""

    # The unscaled rows' fields at each step. They lack the updates from the step's own stretch.
    fields: Any
    coefficients: Any  # The multiple of its input that each step adds to the unscaled rows.
    gram: Any  # The products of the inputs, in its lower triangle.
    label_noise: Any
    scales: Any
    squares: Any  # The unscaled rows' squared lengths.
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

    def draw_input(self) -> Sample:
        block = self._block
        step, groups = block.next_step[0], block.fields.shape[1] // WIDTH
        fields = block.fields[step]
        wide_fields = fields.reshape(groups, WIDTH).in_lanes()
        for earlier in loop(step // STRETCH * STRETCH, step):
            coefficients = block.coefficients[earlier].reshape(groups, WIDTH).in_lanes()
            add_multiple(wide_fields, block.gram[step, earlier], coefficients, groups)
        students = local("student_fields", self.p, is_wide=False)
        teachers = local("teacher_fields", self.k, is_wide=False)
        for j in loop(self.p):
            students[j] = fields[j] * self._scales[j]
        copy(fields[self.p :], teachers, self.k)
        return Sample(students, teachers, block.label_noise[step])

    def add_input(self, coefficients: Vector, sample: Index) -> None:
        self._coefficients = coefficients

    def move(self, retained: Vector | None, factor: Operand) -> None:
        if retained is not None:
            self.scale_weights(retained)
        block = self._block
        step = block.next_step[0]
        fields, half_square = block.fields[step], block.gram[step, step] / 2
        for j in loop(self.p):
            coefficient = self._coefficients[j] * factor / self._scales[j]
            block.coefficients[step, j] = coefficient
            # Ω gains coefficients·fieldsᵀ and its transpose, once the fields are halfway on.
            fields[j] += coefficient * half_square
            if self.variant.is_spherical:
                block.squares[j] += 2 * coefficient * fields[j]

    def squared_lengths(self) -> Buffer:
        squares = local("squared_lengths", self.p, is_wide=False)
        for j in loop(self.p):
            squares[j] = self._block.squares[j] * self._scales[j] * self._scales[j]
        return squares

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
