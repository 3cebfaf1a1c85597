"""The geometry of the weights themselves. The lanes run along the d coordinates."""

import functools
import math
from typing import Any

from sgdlimit.engines.geometry import Geometry, Mixture, Sample, Variant
from sgdlimit.kernels.control import Index, loop
from sgdlimit.kernels.memory import Buffer, Variable, add_multiple, dots, local, scale
from sgdlimit.kernels.random import Generator, uniform
from sgdlimit.kernels.values import Operand, Value, copysign, fma, lane, real, splat, sum_of_lanes
from sgdlimit.problem.formulas.in_kernels import Repeated, Vector


def draw_coordinates(generator: Generator, x: Buffer, d: Index, law: str) -> Value:
    """Fill `x` with d coordinates of variance 1 and then zeros. Returns a normal for the noise."""
    wide, flat = x.in_lanes(), x.flat()
    if law == "gaussian":
        generator.fill_with_normals(wide, wide.length)
        noise: Value = flat[d]
    else:
        for i in loop(wide.length):
            centred = uniform(generator.bits()) - (0.5 + 2.0**-53)
            wide[i] = copysign(1, centred) if law == "rademacher" else centred * math.sqrt(12)
        noise = lane(generator.normal_pair()[0], 0)
    for i in loop(d, flat.length):
        flat[i] = 0
    return noise


def _product(w: Buffer, x: Buffer, update: "_Update | None" = None) -> Value:
    """w·x, in two sums so that neither waits for the other. It first makes any update to w."""
    sums = Variable("even", splat(0)), Variable("odd", splat(0))
    for pair in loop(0, w.length, 2):
        for offset, total in enumerate(sums):
            i = pair + offset
            entry = w[i] if update is None else update.apply(w, i)
            total.value = fma(entry, x[i], total.value)
    return sum_of_lanes(sums[0].value + sums[1].value)


class _Update:
    """row ← retained·row + coefficient·x."""

    def __init__(self, retained: Operand, coefficient: Operand, x: Buffer) -> None:
        self._retained, self._coefficient, self._x = retained, coefficient, x

    def apply(self, row: Buffer, i: Index) -> Value:
        row[i] = entry = fma(self._coefficient, self._x[i], row[i] * self._retained)
        return entry

    def apply_to_all(self, row: Buffer) -> None:
        for i in loop(row.length):
            self.apply(row, i)


class Rows(Geometry):
    """The teachers' rows, the students' and then their velocities, in groups of lanes."""

    lanes_are_runs = False

    def __init__(
        self, variant: Variant, generator: Generator, d: Value, group: Index, *arrays: Any
    ) -> None:
        super().__init__(variant, generator, d, group)
        # `_roots` has that of each coordinate's eigenvalue, and `_edges` each band's first
        # coordinate and then d. `_inputs` has room for two.
        states, self._inputs, self._roots, self._eigenvalues, self._edges = arrays
        self._coordinates, self._rows = states[group], states.in_lanes()[group]
        self._weights, self._velocities = self._rows[self.k :], self._rows[self.k + self.p :]

    def scale_velocities(self, factor: Operand) -> None:
        """It is left for the next pass over them."""
        self._velocity_factor = Variable("velocity_factor", real(factor))

    def _draw_into(self, x: Buffer) -> Value:
        d = self._edges[self._eigenvalues.length]
        noise = draw_coordinates(self.generator, x, d, self.variant.inputs)
        if self.variant.has_spectrum:
            for i in loop(x.length):
                x.in_lanes()[i] *= self._roots.in_lanes()[i]
        return noise

    def _student_field(self, j: Index, x: Buffer) -> Value:
        return _product(self._weights[j], x)

    def _sample(self, x: Buffer, mixture: Mixture) -> Sample:
        noise, wide = self._draw_into(x), x.in_lanes()
        if self.variant.graph.is_mixture:
            scale(wide, mixture.scale, wide.length)
        if mixture.shift is not None:
            for r in loop(self.k):
                add_multiple(wide, mixture.shift[r], self._rows[r], wide.length)
        students = local("student_fields", self.p, is_wide=False)
        teachers = local("teacher_fields", self.k, is_wide=False)
        for r in loop(self.k):
            teachers[r] = _product(self._rows[r], wide)
        for j in loop(self.p):
            students[j] = self._student_field(j, wide)
        squared_length = _product(wide, wide) if self.needs_input_length else None
        return Sample(students, teachers, noise, squared_length)

    def draw_input(self, mixture: Mixture) -> Sample:
        return self._sample(self._inputs[0], mixture)

    def add_input(self, coefficients: Vector, sample: Index) -> None:
        for j in loop(self.p):
            update = _Update(
                self._velocity_factor.value, coefficients[j], self._inputs.in_lanes()[0]
            )
            update.apply_to_all(self._velocities[j])
        self._velocity_factor.value = 1

    def move(self, retained: Vector | None, factor: Operand) -> None:
        for j in loop(self.p):
            update = _Update(1.0 if retained is None else retained[j], factor, self._velocities[j])
            update.apply_to_all(self._weights[j])

    def squared_lengths(self) -> Buffer:
        squares = local("squared_lengths", self.p, is_wide=False)
        for j in loop(self.p):
            squares[j] = _product(self._weights[j], self._weights[j])
        return squares

    def overlap(self, block: str, j: int, other: int) -> Value:
        w, row = self._weights[j], (self._weights if block == "Q" else self._rows)[other]
        total, roots = Variable("overlap", splat(0)), self._roots.in_lanes()
        for i in loop(w.length):
            total.value = fma(w[i] * roots[i], row[i] * roots[i], total.value)
        return sum_of_lanes(total.value)

    def scale_weights(self, factors: Vector) -> None:
        for j in loop(self.p):
            scale(self._weights[j], factors[j], self._weights.shape[1])

    def record(self, out: Buffer) -> None:
        def whole_products(row: Buffer, others: list[Buffer]) -> list[Value]:
            return [sum_of_lanes(each) for each in dots(row, others, row.length)]

        if not self.variant.has_spectrum:
            self.record_band(out, 0, 1.0, self._rows, whole_products)
            return
        rows = self._coordinates.reshape(self._rows.length, self._coordinates[0].flat().length)
        for band in loop(self._eigenvalues.length):
            first, stop = self._edges[band], self._edges[band + 1]
            in_band = rows.flat()[first:].reshape(*rows.shape)  # Each row begins at the band.
            products = functools.partial(dots, length=stop - first)
            self.record_band(out, band, self._eigenvalues[band], in_band, products)


class RowsWithoutVelocities(Rows):
    """For steps along one input. Each is applied in the pass over w that finds the next one's
    fields, since the time goes in reading w."""

    def __init__(
        self, variant: Variant, generator: Generator, d: Value, group: Index, *arrays: Any
    ) -> None:
        super().__init__(variant, generator, d, group, *arrays)
        # The step that is pending. Its input is in one of the two places, and the next in the
        # other.
        self._coefficients = local("pending_coefficients", self.p, is_wide=False)
        self._retained: Vector = Repeated(1.0)
        if "decay" in variant.graph:
            self._retained = local("pending_retained", self.p, is_wide=False)
        self._place = Variable("place", 0)
        self._set_pending(Repeated(0.0), Repeated(1.0), 1.0)

    def _set_pending(self, coefficients: Vector, retained: Vector, factor: Operand) -> None:
        for j in loop(self.p):
            self._coefficients[j] = coefficients[j] * factor
            if isinstance(self._retained, Buffer):
                self._retained[j] = retained[j]

    def _pending(self, j: Index) -> _Update:
        x = self._inputs.in_lanes()[self._place.value]
        return _Update(self._retained[j], self._coefficients[j], x)

    def _student_field(self, j: Index, x: Buffer) -> Value:
        return _product(self._weights[j], x, self._pending(j))

    def draw_input(self, mixture: Mixture) -> Sample:
        sample = self._sample(self._inputs[1 - self._place.value], mixture)
        self._place.value = 1 - self._place.value
        return sample

    def add_input(self, coefficients: Vector, sample: Index) -> None:
        self._new_coefficients = coefficients

    def move(self, retained: Vector | None, factor: Operand) -> None:
        self._set_pending(self._new_coefficients, retained or Repeated(1.0), factor)

    def save(self) -> None:
        for j in loop(self.p):
            self._pending(j).apply_to_all(self._weights[j])
        self._set_pending(Repeated(0.0), Repeated(1.0), 1.0)

    def squared_lengths(self) -> Buffer:
        self.save()
        return super().squared_lengths()

    def overlap(self, block: str, j: int, other: int) -> Value:
        self.save()
        return super().overlap(block, j, other)

    def record(self, out: Buffer) -> None:
        self.save()
        super().record(out)
