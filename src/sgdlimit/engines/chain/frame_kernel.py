"""Steps on a `Frame`. They may take several samples and keep a velocity, and d may be any size."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from sgdlimit.engines.chain.frame import (
    Frame,
    cholesky,
    dot,
    draw_column,
    normalise,
    overlap,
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


class Sizes(NamedTuple):
    p: int
    k: int
    d: int
    samples: int
    rows: int
    room: int
    recorded_M: int  # Where M begins in a record.
    recorded_layer: int


class Scratch(NamedTuple):
    """Room for what one step finds."""

    z: Array  # An input's coordinates, and the label's noise.
    teacher_values: Array
    values: Array
    pushes: Array
    layer_gains: Array
    gains: Array  # p × room: what the step's samples add to the students.
    # p × p. A column of pushes for each sample, or if there are more than p samples, a factor of
    # those columns' Gram matrix. Either gives the same law outside the frame.
    spread: Array


@inline
def draw_sample(rng: Generator, z: Pointer, columns: int) -> Generator:
    """The input in z[:columns], and the label's noise after it."""
    for i in range(0, columns + 1, 2):
        rng, z[i], z[i + 1] = normal_pair(rng)
    return rng


@inline
def _gather(work: Scratch, sample: int, columns: int, sizes: Sizes) -> None:
    """Add one sample's pushes to the step's."""
    p, z, pushes = sizes.p, lanes(work.z, 0), lanes(work.pushes, 0)
    spread = lanes(work.spread, 0)
    for j in range(p):
        push, gains = pushes[j], lanes(work.gains, j * sizes.room)
        for c in range(columns):
            gains[c] = fma(push, z[c], gains[c])
        if sizes.samples <= p:
            spread[j * p + sample] = push
        elif sample == 0:
            for i in range(j + 1):
                spread[j * p + i] = push * pushes[i]
        else:
            for i in range(j + 1):
                spread[j * p + i] = fma(push, pushes[i], spread[j * p + i])


@inline
def _go_outside(rng: Generator, work: Scratch, columns: int, sizes: Sizes) -> tuple[Generator, int]:
    """Add the gains outside the frame, as new columns. Returns how many columns there then are."""
    p, z, spread = sizes.p, lanes(work.z, 0), lanes(work.spread, 0)
    rank = min(sizes.samples, p)
    if sizes.samples > p:
        cholesky(spread, p)
    new = min(rank, sizes.d - columns)
    for c in range(new):
        rng = draw_column(rng, z, rank - c, float(sizes.d - columns - c))
        for j in range(p):
            gain = splat(0)
            for i in range(c, rank):
                gain = fma(spread[j * p + i], z[i - c], gain)
            lanes(work.gains, j * sizes.room)[columns + c] = gain
    return rng, columns + new


@inline
def _move(
    frame: Frame, work: Scratch, columns: int, scheduled: float, sizes: Sizes, numbers: Numbers
) -> None:
    """Apply the gains, and clear them."""
    x, p, k = frame.entries, sizes.p, sizes.k
    for j in range(p):
        gains, w, v = lanes(work.gains, j * sizes.room), (k + j) * sizes.room, p * sizes.room
        for c in range(columns):
            velocity = gains[c]
            gains[c] = splat(0)
            if numbers.memory:
                velocity = fma(x[w + v + c], numbers.memory, velocity)
                x[w + v + c] = velocity
            x[w + c] = fma(velocity, scheduled, x[w + c] * numbers.mix)


@inline
def _record(frame: Frame, columns: int, flat: Array, sizes: Sizes) -> None:
    """Write Q and M, each by rows."""
    p, k = sizes.p, sizes.k
    Q, M = lanes(flat, 0), lanes(flat, sizes.recorded_M)
    for j in range(p):
        for i in range(j + 1):
            Q[j * p + i] = Q[i * p + j] = overlap(frame, k + j, k + i, columns)
        for r in range(k):
            M[j * k + r] = overlap(frame, k + j, r, min(k, columns))


@functools.cache
def _stepper(algorithm: Algorithm, layered: bool) -> Callable[..., tuple[Generator, int]]:
    student = activations.find(algorithm.student).evaluate
    teacher = activations.find(algorithm.teacher).evaluate
    find_pushes, add_gains, apply_gains, _ = compose(algorithm, layered)
    on_sphere = algorithm.on_sphere

    @inline
    def step(
        rng: Generator,
        frame: Frame,
        columns: int,
        units: Units,
        work: Scratch,
        scheduled: float,
        sizes: Sizes,
        table: Array,
        numbers: Numbers,
    ) -> tuple[Generator, int]:
        p, k = sizes.p, sizes.k
        z, layer_gains = lanes(work.z, 0), lanes(work.layer_gains, 0)
        for j in range(p):
            layer_gains[j] = splat(0)
        for sample in range(sizes.samples):
            rng = draw_sample(rng, z, columns)
            for r in range(k):
                units.teacher_values[r] = dot(frame, r, z, 0, min(k, columns))
            for j in range(p):
                units.values[j] = dot(frame, k + j, z, 0, columns)
            for r in range(k):
                units.teacher_values[r], _ = teacher(units.teacher_values[r])
            for j in range(p):
                units.values[j], units.slopes[j] = student(units.values[j])
            residual = find_pushes(units, z[columns], numbers.learning_rate, p, k, table, numbers)
            add_gains(layer_gains, units, residual, p, numbers)
            _gather(work, sample, columns, sizes)

        rng, columns = _go_outside(rng, work, columns, sizes)
        _move(frame, work, columns, scheduled, sizes, numbers)
        apply_gains(layer_gains, units, scheduled, p, numbers)
        if min(columns + min(sizes.samples, p), sizes.d) > sizes.room:
            shrink(frame, columns)
            columns = frame.rows
        if on_sphere:
            for j in range(p):
                normalise(frame, k + j, columns)
        return rng, columns

    return step


@functools.cache
def compiled(algorithm: Algorithm, layered: bool) -> Callable[..., int]:
    step = _stepper(algorithm, layered)
    is_scheduled = algorithm.is_scheduled

    def advance_frames(
        states: Array,
        words: Array,
        first_columns: int,
        work: Scratch,
        gaps: Array,
        factors: Array,
        out: Array,
        sizes: Sizes,
        table: Array,
        numbers: Numbers,
    ) -> int:
        """Take each gap's steps in turn, and record after as many of them as `out` has room for.

        Returns the columns that are then in use, which are the same in every run.
        """
        pushes = lanes(work.pushes, 0)
        columns = first_columns
        for group in range(len(states)):
            frame = Frame(lanes(states[group], 0), sizes.k, sizes.rows, sizes.room)
            layer = lanes(states[group], sizes.rows * sizes.room)
            # Pushes take the places of the slopes.
            units = Units(
                lanes(work.teacher_values, 0), lanes(work.values, 0), pushes, layer, pushes
            )
            rng = random.load(lanes(words[group], 0))
            columns, done = first_columns, 0
            for index in range(len(gaps)):
                for _ in range(gaps[index]):
                    scheduled = factors[done] if is_scheduled else 1.0
                    rng, columns = step(
                        rng, frame, columns, units, work, scheduled, sizes, table, numbers
                    )
                    done += 1
                if index < out.shape[1]:
                    _record(frame, columns, out[group, index], sizes)
                    if layered:
                        for j in range(sizes.p):
                            lanes(out[group, index], sizes.recorded_layer)[j] = layer[j]
            random.save(lanes(words[group], 0), rng)
        return columns

    return kernel(advance_frames, *algorithm.words, layered)
