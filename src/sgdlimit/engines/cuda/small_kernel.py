"""The GPU's kernel for a small state, which has each of its numbers in a variable of its own."""

import math
import textwrap
from typing import Any

from sgdlimit.engines.chain import kernel as chain
from sgdlimit.engines.chain.runs import Places
from sgdlimit.engines.cuda.scalars import Port
from sgdlimit.engines.cuda.unrolling import Cells, Code, Symbol, Tracer
from sgdlimit.problem import activations
from sgdlimit.problem.algorithm import Algorithm
from sgdlimit.problem.step import Units
from sgdlimit.simd.random import chi_square, normal_pair

MOST_NUMBERS = 100  # In a state. At p = 8 and k = 4 there are 84, and 92 with a second layer.

_SOURCE = """
def advance(states, words, gaps, factors, out, table, constants):
    run = cuda.grid(1)
    if run >= states.shape[1]:
        return
{load}
    rng = words[0, run], words[1, run], words[2, run], words[3, run]
    done = 0
    for index in range(len(gaps)):
        for _ in range(gaps[index]):
            scheduled = {scheduled}
{step}
            done += 1
{record}
{save}
    words[0, run], words[1, run], words[2, run], words[3, run] = rng
"""


def _block(lines: list[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


def advance_kernel(
    cuda: Any, device: Port, algorithm: Algorithm, layered: bool, p: int, k: int, at: Places
) -> Any:
    code = Code()
    sigmas = (activations.find(each).evaluate for each in (algorithm.student, algorithm.teacher))
    trace = Tracer(code, device, [(normal_pair, 3), (chi_square, 2), *((x, 2) for x in sigmas)])
    names = [f"state{i}" for i in range(at.layer + (p if layered else 0))]

    def factor(state: list[Any]) -> chain.Factor:
        return chain.Factor(Cells(state), Cells(state, at.A), Cells(state, at.B))

    def room(size: int) -> list[Any]:
        return [None] * size

    state: list[Any] = [Symbol(code, name) for name in names]
    fields, slopes, z = room(p + k), Cells(room(p)), room(p + k + 3)
    units = Units(Cells(fields), Cells(fields, k), slopes, Cells(state, at.layer), slopes)
    work = chain.Work(Cells(room(p)), Cells(room(p)), Cells(fields), Cells(z), Cells(z, k))
    rng, scheduled, table, constants = (
        Symbol(code, x) for x in ("rng", "scheduled", "table", "constants")
    )
    step = trace(chain.stepper(algorithm, layered))
    rng = step(rng, factor(state), units, work, scheduled, p, k, table, constants)
    stepping = [*code.take(), f"rng = {rng}"]
    stepping += [
        f"{name} = {new}" for name, new in zip(names, state, strict=True) if f"{new}" != name
    ]

    state, flat = [Symbol(code, name) for name in names], room(at.recorded_layer)
    trace(chain.record)(factor(state), Cells(flat), Cells(flat, at.recorded_M), p, k)
    recording = code.take()
    recording += [f"out[index, {i}, run] = {x}" for i, x in enumerate(flat + state[at.layer :])]

    source = _SOURCE.format(
        load=_block([f"{name} = states[{i}, run]" for i, name in enumerate(names)], 1),
        scheduled="factors[done]" if algorithm.is_scheduled else "1.0",
        step=_block(stepping, 3),
        record=_block(recording, 2),
        save=_block([f"states[{i}, run] = {name}" for i, name in enumerate(names)], 1),
    )
    defined = code.names | {"__name__": __name__, "cuda": cuda, "inf": math.inf, "nan": math.nan}
    exec(source, defined)
    return defined["advance"]
