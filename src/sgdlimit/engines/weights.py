"""The engine `weights`: SGD on the weights in R^d, as the algorithm is written.

Runs on the weights.

The geometry of the weights themselves. The lanes run along the d coordinates.
"""

import functools
import math
from typing import Any

import numpy as np

from sgdlimit.engines.compiled import CompiledRuns
from sgdlimit.engines.geometry import Geometry, Mixture, Sample, Variant
from sgdlimit.engines.protocol import BatchLimits, Engine, Runs, Setup, band_sizes, own_step_seconds
from sgdlimit.kernels.lanes import WIDTH, aligned_zeros
from sgdlimit.kernels.linear_algebra import add_multiple, dots, scale
from sgdlimit.kernels.primitives import (
    Buffer,
    Index,
    Operand,
    Value,
    Variable,
    copysign,
    fma,
    lane,
    local,
    loop,
    real,
    splat,
    sum_of_lanes,
)
from sgdlimit.kernels.random import Generator, uniform
from sgdlimit.problem import starts
from sgdlimit.problem.formulas.lowering import Repeated, Vector
from sgdlimit.problem.keys import steps_along_one_input
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.state import Array, Arrays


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


def row_count(model: Model) -> int:
    """The teachers', the students' and any velocities'."""
    return model.k + model.p * (1 if steps_along_one_input(model) else 2)


def _random_frame(count: int, d: int, stream: str) -> Array:
    """Orthonormal rows, uniform among all such."""
    q, r = np.linalg.qr(starts.named_generator(f"{stream}/frame").standard_normal((d, count)))
    return np.asarray(q * np.sign(r.diagonal())).T


def _embed(setup: Setup, out: Array) -> None:
    """Write rows with the start's overlaps, over (run, unit, coordinate)."""
    (runs, n, _), sizes = out.shape, band_sizes(setup.model, setup.d)
    firsts = np.cumsum(sizes) - sizes
    factors = np.broadcast_to(setup.factors.reshape(-1, len(sizes), n, n), (runs, len(sizes), n, n))
    for of_run, of_bands, stream in zip(out, factors, setup.streams, strict=True):
        for first, size, factor in zip(firsts, sizes, of_bands, strict=True):
            rows = factor[:, factor.any(axis=0)]
            # Gaussian inputs have no preferred direction in a band, so its first axes do as well
            # as any. Other inputs would give fields that are far from Gaussian there.
            if setup.model.inputs != "gaussian":
                name = f"{stream}/{first}" if first else stream
                rows = rows @ _random_frame(rows.shape[1], size, name)
            of_run[:, first : first + rows.shape[1]] = rows


def start_runs(setup: Setup) -> Runs:
    model, runs, d = setup.model, len(setup.streams), setup.d
    # A row's groups of lanes are an even number, with room for the label's noise after an input.
    groups, units = 2 * (d // (2 * WIDTH) + 1), model.p + model.k
    states = aligned_zeros(runs, row_count(model), groups)
    rows = states[:, :units].reshape(runs, units, -1)
    if setup.weights is None:
        _embed(setup, rows)
    else:
        rows[:, :, :d] = setup.weights

    eigenvalues, sizes, roots = (
        bands(model).eigenvalues,
        band_sizes(model, d),
        aligned_zeros(groups),
    )
    roots.flat[:d] = np.repeat(np.sqrt(eigenvalues), sizes)
    shared = aligned_zeros(2, groups), roots, eigenvalues, np.cumsum([0, *sizes])
    geometry = RowsWithoutVelocities if steps_along_one_input(model) else Rows
    return CompiledRuns(setup, geometry, {"state": states}, shared)


def weight_matrices(saved: Arrays, model: Model, d: int) -> Arrays:
    """The students' and the teachers' weights over (run, coordinate, unit), from saved runs."""
    units = saved["state"][:, : model.k + model.p]
    columns = math.sqrt(d) * units.reshape(*units.shape[:2], -1)[:, :, :d].swapaxes(1, 2)
    return {"W": columns[:, :, model.k :], "W_teacher": columns[:, :, : model.k]}


class OnWeights(Engine):
    name = "weights"
    device = "cpu"
    group = 1
    batch_limits = BatchLimits()

    def refusal(self, model: Model, d: int) -> str | None:
        return None

    def start(self, setup: Setup) -> Runs:
        return start_runs(setup)

    def busy_runs(self, seeds: int) -> int:
        return seeds

    def step_seconds(self, model: Model, d: int) -> float:
        units = row_count(model)
        for_each_weight = 0.2 if units * d < 2e5 else 0.6  # Past that, they leave the cache.
        nanoseconds = 90 + 4 * units + 1.2 * d + units * d * for_each_weight
        return model.batch * (own_step_seconds(model) + 1e-9 * nanoseconds)

    def record_seconds(self, model: Model, d: int) -> float:
        return 1e-9 * model.p * (model.p + model.k) * d / (8 if model.spectrum is None else 1)

    def state_bytes(self, model: Model, d: int) -> int:
        return 8 * (row_count(model) + 2) * (d + 16)
