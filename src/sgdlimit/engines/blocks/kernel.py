"""What a block leaves to be done step by step. The lanes run along the units.

Within a block, a student's weights are its `scale` times a vector v that only gains multiples of
the inputs. So decay and the sphere change one number. Fields and pushes here are those of v.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from sgdlimit.engines.weights.kernel import (
    FIELDS,
    PUSHES,
    SLOPES,
    TEACHER_FIELDS,
    TEACHER_VALUES,
    VALUES,
    activator,
)
from sgdlimit.problem.algorithm import Algorithm
from sgdlimit.problem.parts import Numbers
from sgdlimit.problem.state import Array
from sgdlimit.problem.step import Units, compose
from sgdlimit.simd import random
from sgdlimit.simd.compiler import kernel
from sgdlimit.simd.lanes import WIDTH, fma, lane, lanes

_LEAST_SCALE = 1e-20  # Below this, or above its inverse, the block ends early.


class Block(NamedTuple):
    """A run's arrays. Each row of the first two has the students, the teachers, and zeros."""

    fields: Array  # For each step. They lack the gains from the steps of its own stretch.
    pushes: Array
    gram: Array  # The products of the inputs, in its lower triangle.
    zeta: Array
    scales: Array
    squares: Array  # |v|²/d.
    layer: Array


@kernel
def draw_squares(words: Array, freedom: float, out: Array) -> None:
    """χ² with `freedom` degrees, then with one fewer, and so on."""
    rng = random.load(lanes(words, 0))
    for i in range(len(out)):
        rng, normal, _ = random.normal_pair(rng)
        rng, square = random.chi_square(rng, normal, freedom - i)
        out[i] = lane(square, 0)
    random.save(lanes(words, 0), rng)


@functools.cache
def compiled(algorithm: Algorithm, layered: bool) -> Callable[..., tuple[int, bool]]:
    activate = activator(algorithm)
    find_pushes, _, _, train_layer = compose(algorithm, layered)
    is_scheduled, on_sphere = algorithm.is_scheduled, algorithm.on_sphere
    is_scaled = algorithm.decays or on_sphere

    def take_steps(
        block: Block,
        work: Array,
        stretch: int,
        first: int,
        stop: int,
        factors: Array,
        p: int,
        k: int,
        table: Array,
        numbers: Numbers,
    ) -> tuple[int, bool]:
        """Steps `first` to `stop`-1 of the stretch that begins at that step of the block.

        Returns the step that is next, and whether the block must end there.
        """
        values, slopes, layer = work[VALUES].flat, work[SLOPES].flat, block.layer.flat
        units = Units(work[TEACHER_VALUES].flat, values, slopes, layer, work[PUSHES].flat)
        scales, squares = block.scales, block.squares
        of_students, of_teachers = work[FIELDS].flat, work[TEACHER_FIELDS].flat
        for step in range(first, stop):
            fields, pushes = block.fields[step], block.pushes[step]
            wide = lanes(fields, 0)
            for earlier in range(stretch, step):
                product, gained = block.gram[step, earlier], lanes(block.pushes[earlier], 0)
                for i in range(len(fields) // WIDTH):
                    wide[i] = fma(product, gained[i], wide[i])
            for j in range(p):
                of_students[j] = fields[j] * scales[j] if is_scaled else fields[j]
            for r in range(k):
                of_teachers[r] = fields[p + r]
            activate(work, p, k)
            scheduled = factors[step - first] if is_scheduled else 1.0
            rate = numbers.learning_rate * scheduled
            residual = find_pushes(units, block.zeta[step], rate, p, k, table, numbers)
            train_layer(units, residual, scheduled, p, numbers)

            must_end, half_square = False, block.gram[step, step] / 2
            for j in range(p):
                pushes[j] = units.pushes[j]
                if is_scaled:
                    scales[j] *= numbers.mix
                    pushes[j] /= scales[j]
                # Ω gains pushes·fieldsᵀ and its transpose, once the fields are halfway on.
                fields[j] += pushes[j] * half_square
                if on_sphere:
                    squares[j] += 2 * pushes[j] * fields[j]
                    scales[j] = 1 / math.sqrt(squares[j])
                if is_scaled and not _LEAST_SCALE < scales[j] < 1 / _LEAST_SCALE:
                    must_end = True
            if must_end:
                return step + 1, True
        return stop, False

    return kernel(take_steps, *algorithm.words, layered)
