"""Steps on a `Frame` for each band. They may take several samples and keep a velocity, and a band
may be of any size."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from sgdlimit.engines.chain.frame import (
    Frame,
    cholesky,
    dot,
    draw_column,
    overlap,
    scale_row,
    shrink,
)
from sgdlimit.problem import activations
from sgdlimit.problem.algorithm import Algorithm
from sgdlimit.problem.parts import Numbers
from sgdlimit.problem.state import Array
from sgdlimit.problem.step import Units, compose
from sgdlimit.simd import random
from sgdlimit.simd.compiler import inline, kernel
from sgdlimit.simd.lanes import Pointer, fma, lanes, splat
from sgdlimit.simd.random import Generator, normal_pair
from sgdlimit.simd.special import inverse_root


class Sizes(NamedTuple):
    p: int
    k: int
    samples: int
    rows: int
    layer: int  # Where the second layer begins in a state, after the frames.
    recorded_M: int  # Where M begins in a record.
    recorded_layer: int
    recorded_Q_band: int  # It is the same as the next, if the bands are not recorded.
    recorded_M_band: int


class Bands(NamedTuple):
    """Each array is over the bands."""

    eigenvalues: Array
    roots: Array  # Of the eigenvalues.
    sizes: Array
    rooms: Array
    rooms_before: Array
    columns: Array  # Those in use, which steps change.


class Scratch(NamedTuple):
    """Room for what one step finds."""

    z: Array  # An input's coordinates in each frame in turn, and the label's noise.
    teacher_values: Array
    values: Array
    pushes: Array
    layer_gains: Array
    gains: Array  # p × room for each band: what the step's samples add to the students.
    # p × p. A column of pushes for each sample, or if there are more than p samples, a factor of
    # those columns' Gram matrix. Either gives the same law outside the frame.
    spread: Array


class _Run(NamedTuple):
    """Of one group of lanes."""

    state: Array
    bands: Bands
    sizes: Sizes
    work: Scratch


@inline
def _frame(run: _Run, band: int) -> Frame:
    bands, sizes = run.bands, run.sizes
    entries = lanes(run.state, sizes.rows * bands.rooms_before[band])
    return Frame(entries, sizes.k, sizes.rows, bands.rooms[band], bands.columns[band])


@inline
def _gains(run: _Run, band: int, student: int) -> Pointer:
    before = run.sizes.p * run.bands.rooms_before[band]
    return lanes(run.work.gains, before + student * run.bands.rooms[band])


@inline
def draw_sample(rng: Generator, z: Pointer, columns: int) -> Generator:
    """The input in z[:columns], and the label's noise after it."""
    for i in range(0, columns + 1, 2):
        rng, z[i], z[i + 1] = normal_pair(rng)
    return rng


@inline
def _find_fields(run: _Run, teachers: Pointer, students: Pointer) -> None:
    p, k, z = run.sizes.p, run.sizes.k, lanes(run.work.z, 0)
    first = 0
    for band in range(len(run.bands.sizes)):
        frame, root = _frame(run, band), run.bands.roots[band]
        for r in range(k):
            field = dot(frame, r, z, first, min(k, frame.columns)) * root
            teachers[r] = teachers[r] + field if band else field
        for j in range(p):
            field = dot(frame, k + j, z, first, frame.columns) * root
            students[j] = students[j] + field if band else field
        first += frame.columns


@inline
def _gather(run: _Run, sample: int) -> None:
    """Add one sample's pushes to the step's."""
    p, pushes, spread = run.sizes.p, lanes(run.work.pushes, 0), lanes(run.work.spread, 0)
    first = 0
    for band in range(len(run.bands.sizes)):
        z, columns = lanes(run.work.z, first), run.bands.columns[band]
        for j in range(p):
            push, gains = pushes[j], _gains(run, band, j)
            for c in range(columns):
                gains[c] = fma(push, z[c], gains[c])
        first += columns
    for j in range(p):
        push = pushes[j]
        if run.sizes.samples <= p:
            spread[j * p + sample] = push
        elif sample == 0:
            for i in range(j + 1):
                spread[j * p + i] = push * pushes[i]
        else:
            for i in range(j + 1):
                spread[j * p + i] = fma(push, pushes[i], spread[j * p + i])


@inline
def _go_outside(rng: Generator, run: _Run, band: int) -> Generator:
    """Add the gains outside the band's frame, as new columns."""
    p, z, spread = run.sizes.p, lanes(run.work.z, 0), lanes(run.work.spread, 0)
    rank, columns = min(run.sizes.samples, p), run.bands.columns[band]
    outside = run.bands.sizes[band] - columns
    new = min(rank, outside)
    for c in range(new):
        rng = draw_column(rng, z, rank - c, float(outside - c))
        for j in range(p):
            gain = splat(0)
            for i in range(c, rank):
                gain = fma(spread[j * p + i], z[i - c], gain)
            _gains(run, band, j)[columns + c] = gain
    run.bands.columns[band] = columns + new
    return rng


@inline
def _move(run: _Run, band: int, scheduled: float, numbers: Numbers) -> None:
    """Apply the band's gains and clear them. Then make room for the next step's."""
    frame, root, p, k = _frame(run, band), run.bands.roots[band], run.sizes.p, run.sizes.k
    x, to_velocity = frame.entries, p * frame.room
    for j in range(p):
        gains, w = _gains(run, band, j), (k + j) * frame.room
        for c in range(frame.columns):
            velocity = gains[c] * root
            gains[c] = splat(0)
            if numbers.memory:
                velocity = fma(x[w + to_velocity + c], numbers.memory, velocity)
                x[w + to_velocity + c] = velocity
            x[w + c] = fma(velocity, scheduled, x[w + c] * numbers.mix)
    if min(frame.columns + min(run.sizes.samples, p), run.bands.sizes[band]) > frame.room:
        shrink(frame)
        run.bands.columns[band] = frame.rows


@inline
def _normalise(run: _Run, row: int) -> None:
    square = splat(0)
    for band in range(len(run.bands.sizes)):
        square = square + overlap(_frame(run, band), row, row)
    scale = inverse_root(square)
    for band in range(len(run.bands.sizes)):
        scale_row(_frame(run, band), row, scale)


@inline
def _record(run: _Run, flat: Array) -> None:
    """Add each band to Q and M, which are by rows and start at 0."""
    sizes = run.sizes
    p, k, keeps_bands = sizes.p, sizes.k, sizes.recorded_M_band > sizes.recorded_Q_band
    Q, M = lanes(flat, 0), lanes(flat, sizes.recorded_M)
    for band in range(len(run.bands.sizes)):
        frame, eigenvalue = _frame(run, band), run.bands.eigenvalues[band]
        Q_band = lanes(flat, sizes.recorded_Q_band + band * p * p)
        M_band = lanes(flat, sizes.recorded_M_band + band * p * k)
        for j in range(p):
            for i in range(j + 1):
                entry = overlap(frame, k + j, k + i)
                Q[j * p + i] = Q[i * p + j] = fma(entry, eigenvalue, Q[j * p + i])
                if keeps_bands:
                    Q_band[j * p + i] = Q_band[i * p + j] = entry
            for r in range(k):
                entry = overlap(frame, k + j, r)
                M[j * k + r] = fma(entry, eigenvalue, M[j * k + r])
                if keeps_bands:
                    M_band[j * k + r] = entry


@functools.cache
def _stepper(algorithm: Algorithm, layered: bool) -> Callable[..., Generator]:
    student = activations.find(algorithm.student).evaluate
    teacher = activations.find(algorithm.teacher).evaluate
    find_pushes, add_gains, apply_gains, _ = compose(algorithm, layered)
    on_sphere = algorithm.on_sphere

    @inline
    def step(
        rng: Generator, run: _Run, units: Units, scheduled: float, table: Array, numbers: Numbers
    ) -> Generator:
        p, k, band_count = run.sizes.p, run.sizes.k, len(run.bands.sizes)
        z, layer_gains = lanes(run.work.z, 0), lanes(run.work.layer_gains, 0)
        for j in range(p):
            layer_gains[j] = splat(0)
        columns = 0
        for band in range(band_count):
            columns += run.bands.columns[band]
        for sample in range(run.sizes.samples):
            rng = draw_sample(rng, z, columns)
            _find_fields(run, units.teacher_values, units.values)
            for r in range(k):
                units.teacher_values[r], _ = teacher(units.teacher_values[r])
            for j in range(p):
                units.values[j], units.slopes[j] = student(units.values[j])
            residual = find_pushes(units, z[columns], numbers.learning_rate, p, k, table, numbers)
            add_gains(layer_gains, units, residual, p, numbers)
            _gather(run, sample)

        if run.sizes.samples > p:
            cholesky(lanes(run.work.spread, 0), p)
        for band in range(band_count):
            rng = _go_outside(rng, run, band)
            _move(run, band, scheduled, numbers)
        apply_gains(layer_gains, units, scheduled, p, numbers)
        if on_sphere:
            for j in range(p):
                _normalise(run, k + j)
        return rng

    return step


@functools.cache
def compiled(algorithm: Algorithm, layered: bool) -> Callable[..., None]:
    step = _stepper(algorithm, layered)
    is_scheduled = algorithm.is_scheduled

    def advance_frames(
        states: Array,
        words: Array,
        first_columns: Array,
        bands: Bands,
        work: Scratch,
        gaps: Array,
        factors: Array,
        out: Array,
        sizes: Sizes,
        table: Array,
        numbers: Numbers,
    ) -> None:
        """Take each gap's steps in turn, and record after as many of them as `out` has room for.

        The columns that are then in use are the same in every run.
        """
        pushes = lanes(work.pushes, 0)
        for group in range(len(states)):
            run = _Run(states[group], bands, sizes, work)
            for band in range(len(first_columns)):
                bands.columns[band] = first_columns[band]
            layer = lanes(run.state, sizes.layer)
            # Pushes take the places of the slopes.
            units = Units(
                lanes(work.teacher_values, 0), lanes(work.values, 0), pushes, layer, pushes
            )
            rng = random.load(lanes(words[group], 0))
            done = 0
            for index in range(len(gaps)):
                for _ in range(gaps[index]):
                    scheduled = factors[done] if is_scheduled else 1.0
                    rng = step(rng, run, units, scheduled, table, numbers)
                    done += 1
                if index < out.shape[1]:
                    _record(run, out[group, index])
                    if layered:
                        for j in range(sizes.p):
                            lanes(out[group, index], sizes.recorded_layer)[j] = layer[j]
            random.save(lanes(words[group], 0), rng)

    return kernel(advance_frames, *algorithm.words, layered)
