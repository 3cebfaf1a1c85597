"""Runs that draw a block of inputs at once.

A block begins by factoring Ω = LLᵀ. Its inputs are X = [Z R]: Z is normal in L's columns, and R is
Bartlett's factor for the rest of R^d. Step i's fields are L Z_i, plus (XXᵀ)_ie times each earlier
step e's coefficients h_e. With those fields λ, the block adds the sum over its steps of
h_i λ_iᵀ + λ_i h_iᵀ + (XXᵀ)_ii h_i h_iᵀ to Ω. Blocks and their stretches end at steps that the
recorded times play no part in.
"""

import math
from dataclasses import replace

import numpy as np
from scipy.linalg.blas import dsyr2k, dsyrk, dtrmm
from scipy.linalg.lapack import dpotrf

from sgdlimit.engines import compiled
from sgdlimit.engines.blocks.geometry import STRETCH, Block, InBlock, block_length, pairs_read
from sgdlimit.engines.protocol import Runs, Setup
from sgdlimit.engines.stops import CHECK, PASS, RECORD, Stops, raise_peaks_to_omega
from sgdlimit.kernels import random
from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import WIDTH, aligned_zeros
from sgdlimit.kernels.primitives import Buffer, Value, lane, loop
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.starts.gram_matrices import pivoted_factor
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays

_NO_RECORDS = np.empty((1, 0, 0))
# A factor needs no pivoting if each row has this share of its square outside the earlier rows.
_REGULAR = 1e-9


@Kernel
def _draw_squares(state: Buffer, freedom: Value, out: Buffer) -> None:
    """χ² with `freedom` degrees, then with one fewer, and so on."""
    generator = random.Generator(state.in_lanes())
    for i in loop(out.length):
        normal, _ = generator.normal_pair()
        out[i] = lane(generator.chi_square(normal, freedom - i), 0)
    generator.save()


def _normals(generator: Array, rows: int, columns: int) -> Array:
    flat = random.normals(generator[None], math.ceil(rows * columns / WIDTH)).reshape(-1)
    return flat[: rows * columns].reshape(rows, columns)


def draw_inputs(generator: Array, length: int, columns: int, d: int) -> tuple[Array, Array, Array]:
    """Z, R and ζ, each over the block's steps."""
    outside = np.tril(_normals(generator, length, min(length, d - columns)))
    squares = np.zeros(outside.shape[1])
    _draw_squares(generator, float(d - columns), squares)
    np.fill_diagonal(outside, np.sqrt(squares))
    return _normals(generator, length, columns), outside, _normals(generator, 1, length)[0]


def factor(omega: Array, d: int) -> tuple[Array, bool]:
    """L, from Ω's lower triangle, and whether it is triangular."""
    if len(omega) <= d:
        lower, failed = dpotrf(omega, lower=True)
        if not failed and (lower.diagonal() ** 2 > _REGULAR * omega.diagonal()).all():
            return lower, True
    return pivoted_factor(omega, d), False


class _Run:
    def __init__(self, setup: Setup, start: Overlaps, generator: Array, variables: Array) -> None:
        self._setup, self._generator, self._variables = setup, generator, variables
        self._constants = compiled.constants(replace(setup, is_checked=False), InBlock)
        self._n, self._length = setup.model.p + setup.model.k, block_length(setup.model)
        # The base rows' Ω before the present stretch. Only its lower triangle is kept up.
        self._omega = np.asfortranarray(start.omega)
        self._pairs = pairs_read(graph_of(setup.model))
        groups = math.ceil(self._n / WIDTH)
        self._block = Block(
            fields=aligned_zeros(self._length, groups).reshape(self._length, -1),
            coefficients=aligned_zeros(self._length, groups).reshape(self._length, -1),
            gram=np.zeros((self._length, self._length)),
            label_noise=np.zeros(self._length),
            scales=np.ones(self._n),
            along_teachers=np.zeros(start.M.shape),
            squares=np.ones(self._n),
            with_teachers=np.zeros(start.M.shape),
            pairs=np.zeros(len(self._pairs)),
            P=np.array(start.P, order="C"),
            next_step=np.zeros(1, np.int64),
            must_end=np.zeros(1, np.int64),
        )

    def arrays(self) -> Arrays:
        """All of its state."""
        own = {"omega": self._omega, "generator": self._generator, "variables": self._variables}
        return self._block._asdict() | own

    def _draw_block(self) -> None:
        block, n = self._block, self._n
        lower, is_triangular = factor(self._omega, self._setup.d)
        inside, outside, block.label_noise[:] = draw_inputs(
            self._generator, self._length, lower.shape[1], self._setup.d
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
        block.with_teachers[:] = self._omega[self._setup.model.p :, : self._setup.model.p].T
        block.pairs[:] = [self._omega[pair] for pair in self._pairs]

    def _add_updates(self, omega: Array, first: int, stop: int) -> None:
        """Add to Ω what the block's steps from `first` up to `stop` have changed."""
        coefficients = self._block.coefficients[first:stop, : self._n].T
        fields = self._block.fields[first:stop, : self._n].T
        if stop > first:
            dsyr2k(1.0, coefficients, fields, 1.0, omega, lower=True, overwrite_c=True)

    def _rescale(self, omega: Array) -> None:
        """Turn the overlaps of the base rows into those of the weights."""
        scales, along, p = self._block.scales, self._block.along_teachers, self._setup.model.p
        if along.any():
            before = omega[p:, :p].copy()
            omega[p:, :p] += self._block.P @ along.T
            omega[:p, :p] += along @ omega[p:, :p] + before.T @ along.T
        if (scales != 1).any():
            omega *= scales
            omega *= scales[:, None]

    def take(self, steps: int, step_times: Array) -> None:
        block, done = self._block, 0
        while done < steps:
            first = block.next_step.item()
            stretch, end = first - first % STRETCH, first - first % STRETCH + STRETCH
            if first == 0:
                if not np.isfinite(self._omega.diagonal()).all():  # It has diverged.
                    return
                self._draw_block()
            elif first == stretch:
                block.fields[first:end] += (
                    block.gram[first:end, :first] @ block.coefficients[:first]
                )
            stops = Stops(np.array([min(end - first, steps - done)]), np.array([PASS]))
            arguments = *self._constants, *compiled.stop_arrays(stops), step_times[done:].ravel()
            state = self._generator[None], self._variables[None], *block
            compiled.cpu_kernel(WIDTH)(*arguments, _NO_RECORDS, _NO_RECORDS, *state)
            reached, must_end = block.next_step.item(), block.must_end.item()
            done += reached - first
            if reached == end or must_end:
                self._add_updates(self._omega, stretch, reached)
            if reached == self._length or must_end:
                self._rescale(self._omega)
                block.scales[:], block.along_teachers[:] = 1, 0
                block.next_step[:], block.must_end[:] = 0, 0

    def present_omega(self, scratch: Array) -> Array:
        """Only its upper triangle is right. It is made in `scratch`, which has Fortran's order."""
        step = self._block.next_step.item()
        np.copyto(scratch, self._omega)
        self._add_updates(scratch, step - step % STRETCH, step)
        self._rescale(scratch)
        return scratch.T

    def record(self, flat: Array, scratch: Array) -> None:
        p, blocks = self._setup.model.p, self._setup.layout.unpack(flat)
        omega = self.present_omega(scratch)
        blocks["Q"][:], blocks["M"][:] = omega[:p, :p], omega[:p, p:]
        np.copyto(blocks["Q"], omega[:p, :p].T, where=np.tri(p, k=-1, dtype=bool))
        flat[p * self._n :] = self._variables


class BlockRuns(Runs):
    def __init__(self, setup: Setup) -> None:
        self._layout = setup.layout
        self._scratch = np.empty((setup.model.p + setup.model.k,) * 2, order="F")
        generators, variables = (
            random.generators_in_lanes(setup.streams),
            compiled.first_variables(setup),
        )
        starts = setup.starts if len(setup.starts) > 1 else [setup.starts[0]] * len(generators)
        self._runs = [
            _Run(setup, *each) for each in zip(starts, generators, variables, strict=True)
        ]

    def visit(self, stops: Stops, step_times: Array) -> tuple[Array, Array]:
        count = stops.count_of(RECORD)
        states = np.empty((len(self._runs), count, self._layout.size))
        peaks = np.zeros((len(self._runs), count + 1, 2))
        with np.errstate(all="ignore"):
            for number, run in enumerate(self._runs):
                references = iter(stops.references[min(number, len(stops.references) - 1)])
                done, records = 0, 0
                for gap, action in zip(stops.gaps.tolist(), stops.actions, strict=True):
                    run.take(gap, step_times[done:])
                    done += gap
                    if action == CHECK:
                        omega, own_peaks = run.present_omega(self._scratch), peaks[number, records]
                        raise_peaks_to_omega(own_peaks, omega, next(references), *stops.places)
                    elif action == RECORD:
                        run.record(states[number, records], self._scratch)
                        records += 1
        return states, peaks

    def advance(self, gaps: Array, step_times: Array) -> Array:
        return self.visit(Stops(gaps, np.full(len(gaps), RECORD)), step_times)[0]

    def skip(self, steps: int, step_times: Array) -> None:
        self.visit(Stops(np.array([steps]), np.array([PASS])), step_times)

    def save(self) -> Arrays:
        each = [run.arrays() for run in self._runs]
        return {name: np.array([arrays[name] for arrays in each]) for name in each[0]}

    def load(self, saved: Arrays) -> None:
        for number, run in enumerate(self._runs):
            for name, values in run.arrays().items():
                values[...] = saved[name][number]
