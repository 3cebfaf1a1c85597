"""Where a GPU's thread keeps each of a traced kernel's local arrays.

An array can stay in *registers*, which are by far the quickest, only if every loop whose counter
indexes it is unrolled. The compiler's time grows faster than the unrolled code does, so only the
smallest arrays get that. The next are on the thread's *stack*. The driver reserves a stack for
every thread that the GPU could hold, however few run. So the largest arrays are in a *workspace*,
which is an argument of the kernel and has room for only the threads that are launched.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sgdlimit.kernels.program import Body, Instruction, Memory, Program

_MAX_ARRAY_IN_REGISTERS = 256  # In entries. A thread has registers for half as many.
# NVRTC takes a few seconds at either of these limits. An *update* loads and stores one element of
# the GPU's main memory, and the compiler pairs it with every load from there in the same body.
_MAX_INSTRUCTIONS = 30_000
_MAX_PAIRS = 70_000
_MAX_STACK_ENTRIES = 1024  # An H100 then reserves about 2 GB.
_ON_INDICES: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "<=": operator.le,
    ">=": operator.ge,
    "where": lambda condition, if_true, if_false: if_true if condition else if_false,
}


def _instructions(body: Body) -> Iterator[Instruction]:
    """Yield every instruction of the body, with those inside its loops and branches."""
    for instruction in body.instructions:
        yield instruction
        if instruction.body is not None:
            yield from _instructions(instruction.body)


def _loops_that_index(program: Program, arrays: set[Memory]) -> set[Instruction]:
    """Return the loops on whose counters any index into these arrays depends."""
    waiting = [
        instruction.operands[0]
        for instruction in _instructions(program.body)
        if instruction.operation in ("load", "store") and instruction.detail in arrays
    ]
    needed = set()
    while waiting:
        if (value := waiting.pop()) not in needed:
            needed.add(value)
            waiting += value.operands
    return {instruction for instruction in needed if instruction.operation == "loop"}


def _known_index(value: Instruction, counters: dict[Instruction, int]) -> int | None:
    """Return an index's number at these values of the loops' counters, if they decide it."""
    if value.operation == "constant":
        return int(value.detail)
    if value.operation not in _ON_INDICES:
        return counters.get(value)
    operands = [_known_index(operand, counters) for operand in value.operands]
    return None if None in operands else int(_ON_INDICES[value.operation](*operands))


def _unrolled(
    body: Body, loops: set[Instruction], counters: dict[Instruction, int], outer: Body
) -> Iterator[tuple[Instruction, Body]]:
    """Yield the instructions that the body has once these loops are unrolled, apart from constants
    and the arithmetic of indices, which the compiler does itself. Each comes with the body of the
    innermost loop or branch that is left around it, which is `outer` for the body's own."""
    for instruction in body.instructions:
        if instruction.body is None:
            if instruction.kind != "index" and instruction.operation != "constant":
                yield instruction, outer
            continue
        turns: Iterable[dict[Instruction, int]] = [counters]
        around = instruction.body
        if instruction in loops:
            first, stop = (_known_index(end, counters) for end in instruction.operands)
            if first is not None and stop is not None:
                indices = range(first, stop, instruction.detail)
                turns = (counters | {instruction: index} for index in indices)
                around = outer
        for turn in turns:
            yield from _unrolled(instruction.body, loops, turn, around)


def _is_affordable(program: Program, loops: set[Instruction], on_stack: set[Memory]) -> bool:
    """Return whether the program would compile quickly with these loops unrolled."""
    instructions = _unrolled(program.body, loops, {}, program.body)
    unrolled = list(itertools.islice(instructions, _MAX_INSTRUCTIONS))
    accesses = [(x, body) for x, body in unrolled if x.operation in ("load", "store")]
    in_main_memory = [(x, body) for x, body in accesses if x.detail not in on_stack]
    loaded = {(x.detail, x.operands[0]) for x, _ in in_main_memory if x.operation == "load"}
    loads, updates = Counter[Body](), Counter[Body]()
    for access, body in in_main_memory:
        loads[body] += access.operation == "load"
        updates[body] += (
            access.operation == "store" and (access.detail, access.operands[0]) in loaded
        )
    has_few_pairs = all(loads[body] * updates[body] <= _MAX_PAIRS for body in updates)
    return len(unrolled) < _MAX_INSTRUCTIONS and has_few_pairs


def loops_to_unroll(program: Program) -> set[Instruction]:
    """Return the loops that index every local array up to the largest size that is affordable."""
    in_workspace = workspace(program)
    sizes = {array: array.size or 0 for array in program.locals if array not in in_workspace}
    for limit in sorted({x for x in sizes.values() if x <= _MAX_ARRAY_IN_REGISTERS}, reverse=True):
        loops = _loops_that_index(program, {x for x, size in sizes.items() if size <= limit})
        if _is_affordable(program, loops, on_stack=set(sizes)):
            return loops
    return set()


def workspace(program: Program) -> dict[Memory, range]:
    """Return the entries of a thread's workspace that each array in it takes."""
    places = {}
    on_stack = in_workspace = 0
    for array in sorted(program.locals, key=lambda array: array.size or 0):
        size = array.size or 0
        if array.kind != "real" or size == 1:  # These few are in registers in any case.
            continue
        on_stack += size
        if on_stack > _MAX_STACK_ENTRIES:
            places[array] = range(in_workspace, in_workspace + size)
            in_workspace += size
    return places


def workspace_size(program: Program) -> int:
    return sum(map(len, workspace(program).values()))
