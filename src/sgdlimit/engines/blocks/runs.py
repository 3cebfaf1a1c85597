"""Runs that draw a block of inputs at once. docs/mathematics.md has the law.

A block begins by factoring Ω = LLᵀ. Its inputs are X = [Z R]: Z is normal in L's columns, and R is
Bartlett's factor for the rest of R^d. Step i's fields are L Z_i, plus (XXᵀ)_ie times each earlier
step e's pushes. Blocks and their stretches end at steps that the recorded times play no part in.
"""

import math

import numpy as np
from scipy.linalg.blas import dsyr2k, dsyrk, dtrmm
from scipy.linalg.lapack import dpotrf

from sgdlimit.engines.blocks import STRETCH, block_length
from sgdlimit.engines.blocks.kernel import Block, compiled, draw_squares
from sgdlimit.engines.protocol import Runs, Setup
from sgdlimit.engines.weights.kernel import WORK_ROWS
from sgdlimit.problem import algorithm, numbers
from sgdlimit.problem.overlaps import Overlaps, pivoted_factor
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.simd import random
from sgdlimit.simd.lanes import WIDTH, aligned

_REGULAR = 1e-9  # Of a row's square outside the earlier rows, for a factor with no pivoting.


def _normals(words: Array, rows: int, columns: int) -> Array:
    flat = random.normals(words[None], math.ceil(rows * columns / WIDTH)).reshape(-1)
    return flat[: rows * columns].reshape(rows, columns)


def draw_inputs(words: Array, length: int, columns: int, d: int) -> tuple[Array, Array, Array]:
    """Z, R and ζ, each over the block's steps."""
    outside = np.tril(_normals(words, length, min(length, d - columns)))
    squares = np.zeros(outside.shape[1])
    draw_squares(words, float(d - columns), squares)
    np.fill_diagonal(outside, np.sqrt(squares))
    return _normals(words, length, columns), outside, _normals(words, 1, length)[0]


def factor(omega: Array, d: int) -> tuple[Array, bool]:
    """L, from Ω's lower triangle, and whether it is triangular."""
    if len(omega) <= d:
        lower, failed = dpotrf(omega, lower=True)
        if not failed and (lower.diagonal() ** 2 > _REGULAR * omega.diagonal()).all():
            return lower, True
    return pivoted_factor(omega, d), False


class _Run:
    def __init__(self, setup: Setup, start: Overlaps, words: Array) -> None:
        model = setup.model
        self._setup, self._words = setup, words
        self._n, self._length = model.p + model.k, block_length(model)
        self._kernel = compiled(algorithm.of(model), setup.layered)
        self._constants = (
            model.p,
            model.k,
            algorithm.target_table(model),
            numbers.for_step(model, setup.d),
        )
        self._work = aligned(WORK_ROWS, math.ceil(max(model.p, model.k) / WIDTH))
        # That of the v, up to the present stretch. Only its lower triangle is kept up.
        self._omega = np.asfortranarray(start.omega)
        groups = math.ceil(self._n / WIDTH)
        self._block = Block(
            fields=aligned(self._length, groups).reshape(self._length, -1),
            pushes=aligned(self._length, groups).reshape(self._length, -1),
            gram=np.zeros((self._length, self._length)),
            zeta=np.zeros(self._length),
            scales=np.ones(self._n),
            squares=np.ones(self._n),
            layer=np.ones(model.p) if setup.second_layer is None else np.array(setup.second_layer),
        )
        self._step = np.zeros((), np.int64)  # Within the block. At 0 it has not been drawn yet.

    def arrays(self) -> Arrays:
        """All of its state."""
        return self._block._asdict() | {
            "omega": self._omega,
            "step": self._step,
            "words": self._words,
        }

    def _draw_block(self) -> None:
        block, n = self._block, self._n
        lower, is_triangular = factor(self._omega, self._setup.d)
        inside, outside, block.zeta[:] = draw_inputs(
            self._words, self._length, lower.shape[1], self._setup.d
        )
        block.gram[:] = 0
        for part in inside, outside:
            if part.size:  # BLAS sees these arrays as their transposes.
                dsyrk(1.0, part.T, 1.0, block.gram.T, trans=True, overwrite_c=True)
        if is_triangular:
            block.fields[:, :n] = dtrmm(1.0, lower, inside.T, lower=True, overwrite_b=True).T
        else:
            block.fields[:, :n] = inside @ lower.T
        block.squares[:] = self._omega.diagonal()

    def _with_gains(self, omega: Array, first: int, stop: int) -> None:
        """Add those of these steps of the block."""
        pushes, fields = (
            x[first:stop, : self._n].T for x in (self._block.pushes, self._block.fields)
        )
        if stop > first:
            dsyr2k(1.0, pushes, fields, 1.0, omega, lower=True, overwrite_c=True)

    def _rescale(self, omega: Array) -> None:
        """From the overlaps of the v to those of the weights."""
        scales = self._block.scales
        if (scales != 1).any():
            omega *= scales
            omega *= scales[:, None]

    def take(self, steps: int, factors: Array) -> None:
        block, done = self._block, 0
        while done < steps:
            first = int(self._step)
            stretch, end = first - first % STRETCH, first - first % STRETCH + STRETCH
            if first == 0:
                if not np.isfinite(self._omega.diagonal()).all():  # It has diverged.
                    return
                self._draw_block()
            elif first == stretch:
                block.fields[first:end] += block.gram[first:end, :first] @ block.pushes[:first]
            wanted = min(end, first + steps - done)
            reached, must_end = self._kernel(
                block, self._work, stretch, first, wanted, factors[done:], *self._constants
            )
            done += reached - first
            self._step[()] = reached
            if reached == end or must_end:
                self._with_gains(self._omega, stretch, reached)
            if reached == self._length or must_end:
                self._rescale(self._omega)
                block.scales[:], self._step[()] = 1, 0

    def record(self, blocks: Arrays) -> None:
        """Write its present state."""
        step, p = int(self._step), self._setup.model.p
        omega = self._omega.copy(order="F")
        self._with_gains(omega, step - step % STRETCH, step)
        self._rescale(omega)
        blocks["Q"][:] = omega[:p, :p].T
        np.copyto(blocks["Q"], omega[:p, :p], where=np.tri(p, k=-1, dtype=bool))
        blocks["M"][:] = omega[p:, :p].T
        if "a" in blocks:
            blocks["a"][:] = self._block.layer


class BlockRuns(Runs):
    def __init__(self, setup: Setup) -> None:
        self._layout = setup.layout
        words = random.generators_in_lanes(setup.streams)
        starts = setup.starts if len(setup.starts) > 1 else [setup.starts[0]] * len(words)
        self._runs = [_Run(setup, *pair) for pair in zip(starts, words, strict=True)]

    def advance(self, gaps: Array, factors: Array) -> Array:
        out = np.empty((len(self._runs), len(gaps), self._layout.size))
        firsts = np.cumsum(gaps) - gaps
        with np.errstate(all="ignore"):
            for run, records in zip(self._runs, out, strict=True):
                for first, gap, record in zip(firsts, gaps.tolist(), records, strict=True):
                    run.take(gap, factors[first:])
                    run.record(self._layout.unpack(record))
        return out

    def skip(self, steps: int, factors: Array) -> None:
        with np.errstate(all="ignore"):
            for run in self._runs:
                run.take(steps, factors)

    def save(self) -> Arrays:
        each = [run.arrays() for run in self._runs]
        return {name: np.array([arrays[name] for arrays in each]) for name in each[0]}

    def load(self, saved: Arrays) -> None:
        for number, run in enumerate(self._runs):
            for name, values in run.arrays().items():
                values[...] = saved[name][number]
