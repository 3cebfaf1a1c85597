"""Steps on the weights. The lanes run along d."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from sgdlimit.problem import activations
from sgdlimit.problem.algorithm import Algorithm
from sgdlimit.problem.catalogue import INPUTS
from sgdlimit.problem.parts import Numbers
from sgdlimit.problem.state import Array
from sgdlimit.problem.step import Units, compose
from sgdlimit.simd.compiler import inline, kernel
from sgdlimit.simd.lanes import WIDTH, Pointer, copysign, fma, lane, lanes, splat, total
from sgdlimit.simd.random import Generator, load, next_bits, normal_pair, save, uniform

_GAUSSIAN = INPUTS.known.index("gaussian")
_RADEMACHER = INPUTS.known.index("rademacher")

# The rows of the array `work`, each with a number for each unit.
WORK_ROWS = 7
TEACHER_FIELDS, TEACHER_VALUES, FIELDS, VALUES, SLOPES, PUSHES, GAINS = range(WORK_ROWS)


class Sizes(NamedTuple):
    p: int
    k: int
    d: int
    samples: int
    rows: int  # The teachers', the students' and any velocities'. The second layer follows them.
    recorded_M: int  # Where M begins in a record.
    recorded_layer: int
    recorded_Q_band: int  # It is the same as the next, if the bands are not recorded.
    recorded_M_band: int


class Inputs(NamedTuple):
    """The arrays are empty unless there is a spectrum."""

    law: int
    roots: Array  # Of each coordinate's eigenvalue, in lanes.
    eigenvalues: Array  # Of the bands.
    edges: Array  # The first coordinate of each band, and then d.


@inline
def draw(rng: Generator, x: Array, d: int, law: int) -> tuple[Generator, float]:
    """Fill `x` with d coordinates of variance 1 and then zeros. Returns a normal for the noise."""
    wide, flat = lanes(x, 0), x.flat
    if law == _GAUSSIAN:
        for i in range(0, len(x), 2):
            rng, wide[i], wide[i + 1] = normal_pair(rng)
        noise = flat[d]
    else:
        for i in range(len(x)):
            rng, bits = next_bits(rng)
            centred = uniform(bits) - (0.5 + 2.0**-53)
            wide[i] = copysign(1, centred) if law == _RADEMACHER else centred * math.sqrt(12)
        rng, normals, _ = normal_pair(rng)
        noise = lane(normals, 0)
    for i in range(d, x.size):
        flat[i] = 0.0
    return rng, noise


@inline
def _draw_input(rng: Generator, x: Array, d: int, of: Inputs) -> tuple[Generator, float]:
    rng, noise = draw(rng, x, d, of.law)
    wide, roots = lanes(x, 0), lanes(of.roots, 0)
    for i in range(len(of.roots)):
        wide[i] = wide[i] * roots[i]
    return rng, noise


@inline
def _dot(w: Pointer, x: Pointer, size: int) -> float:
    even, odd = splat(0), splat(0)
    for i in range(0, size, 2):
        even = fma(w[i], x[i], even)
        odd = fma(w[i + 1], x[i + 1], odd)
    product: float = total(even + odd)
    return product


@inline
def _update_and_dot(w: Pointer, a: float, last: Pointer, x: Pointer, size: int) -> float:
    """Finish the last step, w += a·last, in the same pass over w that finds w·x."""
    even, odd = splat(0), splat(0)
    for i in range(0, size, 2):
        first = fma(a, last[i], w[i])
        second = fma(a, last[i + 1], w[i + 1])
        w[i], w[i + 1] = first, second
        even = fma(first, x[i], even)
        odd = fma(second, x[i + 1], odd)
    product: float = total(even + odd)
    return product


@inline
def _scale(w: Pointer, factor: float, size: int) -> None:
    for i in range(size):
        w[i] = w[i] * factor


@inline
def _record(W: Array, flat: Array, sizes: Sizes) -> None:
    """Write Q and M, each by rows."""
    p, k, size = sizes.p, sizes.k, W.shape[1]
    for j in range(p):
        w = lanes(W, (k + j) * size)
        for i in range(j + 1):
            flat[j * p + i] = flat[i * p + j] = _dot(w, lanes(W, (k + i) * size), size)
        for r in range(k):
            flat[sizes.recorded_M + j * k + r] = _dot(w, lanes(W, r * size), size)


@inline
def _record_by_bands(W: Array, flat: Array, sizes: Sizes, of: Inputs) -> None:
    """The same with a spectrum. Q and M start at 0."""
    p, k = sizes.p, sizes.k
    for band in range(len(of.eigenvalues)):
        for j in range(p):
            for row in range(k + p):
                w, other, entry = W[k + j].flat, W[row].flat, 0.0
                for i in range(of.edges[band], of.edges[band + 1]):
                    entry += w[i] * other[i]
                if row < k:
                    at = sizes.recorded_M + j * k + row
                    own = sizes.recorded_M_band + (band * p + j) * k + row
                else:
                    at = j * p + row - k
                    own = sizes.recorded_Q_band + band * p * p + at
                flat[at] += of.eigenvalues[band] * entry
                if sizes.recorded_M_band > sizes.recorded_Q_band:
                    flat[own] = entry


@inline
def _add(w: Pointer, mix: float, a: float, x: Pointer, size: int) -> None:
    """w ← mix·w + a·x."""
    for i in range(size):
        w[i] = fma(a, x[i], w[i] * mix)


class _Run(NamedTuple):
    W: Array  # The rows w/√d.
    units: Units
    inputs: Array  # Room for two.
    work: Array
    sizes: Sizes
    law: Inputs
    table: Array


# (generator, run, the steps' factors, their count, numbers): the generator after those steps.
_Steps: TypeAlias = Callable[[Generator, _Run, Array, int, Numbers], Generator]


def activator(algorithm: Algorithm) -> Callable[[Array, int, int], None]:
    student = activations.find(algorithm.student).evaluate
    teacher = activations.find(algorithm.teacher).evaluate

    @inline
    def activate(work: Array, p: int, k: int) -> None:
        """From the units' fields to their values and slopes, eight units at a time."""
        fields = lanes(work[TEACHER_FIELDS], 0)
        values = lanes(work[TEACHER_VALUES], 0)
        for i in range((k + WIDTH - 1) // WIDTH):
            values[i], _ = teacher(fields[i])
        fields = lanes(work[FIELDS], 0)
        values = lanes(work[VALUES], 0)
        slopes = lanes(work[SLOPES], 0)
        for i in range((p + WIDTH - 1) // WIDTH):
            values[i], slopes[i] = student(fields[i])

    return activate


def _fused_steps(algorithm: Algorithm, layered: bool) -> _Steps:
    """For steps along one input. Each is applied in the pass that finds the next one's fields."""
    activate = activator(algorithm)
    find_pushes, _, _, train_layer = compose(algorithm, layered)
    decays, is_scheduled = algorithm.decays, algorithm.is_scheduled

    @inline
    def steps(rng: Generator, run: _Run, factors: Array, count: int, numbers: Numbers) -> Generator:
        W, units, inputs, work, sizes, law, table = run
        p, k, size = sizes.p, sizes.k, W.shape[1]
        teacher_fields, fields = work[TEACHER_FIELDS].flat, work[FIELDS].flat
        side = 0  # w_j is yet to gain pushes[j]·inputs[side].
        for step in range(count):
            last = lanes(inputs[side], 0)
            side = 1 - side
            x = lanes(inputs[side], 0)
            rng, zeta = _draw_input(rng, inputs[side], sizes.d, law)
            for r in range(k):
                teacher_fields[r] = _dot(lanes(W, r * size), x, size)
            for j in range(p):
                w = lanes(W, (k + j) * size)
                fields[j] = _update_and_dot(w, units.pushes[j], last, x, size)
                if decays:
                    _scale(w, numbers.mix, size)
            activate(work, p, k)
            scheduled = factors[step] if is_scheduled else 1.0
            rate = numbers.learning_rate * scheduled
            residual = find_pushes(units, zeta, rate, p, k, table, numbers)
            train_layer(units, residual, scheduled, p, numbers)
        last = lanes(inputs[side], 0)
        for j in range(p):
            _update_and_dot(lanes(W, (k + j) * size), units.pushes[j], last, last, size)
            units.pushes[j] = 0.0
        return rng

    return steps


def _steps_with_velocities(algorithm: Algorithm, layered: bool) -> _Steps:
    """For any step, as `problem/update.py` writes it."""
    activate = activator(algorithm)
    find_pushes, add_gains, apply_gains, _ = compose(algorithm, layered)
    on_sphere, is_scheduled = algorithm.on_sphere, algorithm.is_scheduled

    @inline
    def steps(rng: Generator, run: _Run, factors: Array, count: int, numbers: Numbers) -> Generator:
        W, units, inputs, work, sizes, law, table = run
        p, k, size = sizes.p, sizes.k, W.shape[1]
        teacher_fields, fields = work[TEACHER_FIELDS].flat, work[FIELDS].flat
        x, layer_gains = lanes(inputs[0], 0), work[GAINS].flat
        for step in range(count):
            for j in range(p):
                layer_gains[j] = 0.0
            for sample in range(sizes.samples):
                rng, zeta = _draw_input(rng, inputs[0], sizes.d, law)
                for r in range(k):
                    teacher_fields[r] = _dot(lanes(W, r * size), x, size)
                for j in range(p):
                    fields[j] = _dot(lanes(W, (k + j) * size), x, size)
                activate(work, p, k)
                residual = find_pushes(units, zeta, numbers.learning_rate, p, k, table, numbers)
                add_gains(layer_gains, units, residual, p, numbers)
                kept = numbers.memory if sample == 0 else 1.0
                for j in range(p):
                    _add(lanes(W, (k + p + j) * size), kept, units.pushes[j], x, size)
            scheduled = factors[step] if is_scheduled else 1.0
            apply_gains(layer_gains, units, scheduled, p, numbers)
            for j in range(p):
                w = lanes(W, (k + j) * size)
                _add(w, numbers.mix, scheduled, lanes(W, (k + p + j) * size), size)
                if on_sphere:
                    _scale(w, 1 / math.sqrt(_dot(w, w, size)), size)
        return rng

    return steps


@functools.cache
def compiled(algorithm: Algorithm, layered: bool, with_velocities: bool) -> Callable[..., None]:
    steps = (_steps_with_velocities if with_velocities else _fused_steps)(algorithm, layered)

    def advance(
        states: Array,
        words: Array,
        inputs: Array,
        work: Array,
        gaps: Array,
        factors: Array,
        out: Array,
        sizes: Sizes,
        law: Inputs,
        table: Array,
        numbers: Numbers,
    ) -> None:
        """Take each gap's steps in turn, and record after as many of them as `out` has room for."""
        for number in range(len(states)):
            layer = states[number, sizes.rows :].flat
            values, slopes = work[VALUES].flat, work[SLOPES].flat
            units = Units(work[TEACHER_VALUES].flat, values, slopes, layer, work[PUSHES].flat)
            run = _Run(states[number], units, inputs, work, sizes, law, table)
            rng = load(lanes(words[number], 0))
            done = 0
            for index in range(len(gaps)):
                rng = steps(rng, run, factors[done:], gaps[index], numbers)
                done += gaps[index]
                if index < out.shape[1]:
                    if len(law.eigenvalues):
                        _record_by_bands(run.W, out[number, index], sizes, law)
                    else:
                        _record(run.W, out[number, index], sizes)
                    if layered:
                        for j in range(sizes.p):
                            out[number, index, sizes.recorded_layer + j] = layer[j]
            save(lanes(words[number], 0), rng)

    return kernel(advance, *algorithm.words, layered, with_velocities)
