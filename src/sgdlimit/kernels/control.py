"""A kernel's loops and branches. Each body is traced once."""

import contextlib
from collections.abc import Iterator
from typing import TypeAlias

from sgdlimit.kernels.program import BEING_TRACED
from sgdlimit.kernels.values import Value, instruction_for, minimum

Index: TypeAlias = Value | int


def unrolled(first: Index, stop: Index, step: int = 1, most: int = 8) -> Iterator[Index]:
    """A loop that is written out if it is known to have at `most` so many turns. The lengths of the
    loops inside it may then be known too."""
    if not isinstance(first, Value) and not isinstance(stop, Value):
        indices = range(first, stop, step)
        if len(indices) <= most:
            yield from indices
            return
    program = BEING_TRACED.get()
    ends = instruction_for(first, "index"), instruction_for(stop, "index")
    counter = program.add("loop", ends, "index", detail=step)
    with program.inside(counter):
        yield Value(counter)


def loop(first: Index, stop: Index | None = None, step: int = 1) -> Iterator[Index]:
    """Like `range`."""
    return unrolled(0, first, most=1) if stop is None else unrolled(first, stop, step, most=1)


def each_group(count: Index) -> Iterator[Value]:
    """The kernel's outermost loop, over independent groups of lanes. A GPU runs them at once."""
    program = BEING_TRACED.get()
    ends = instruction_for(0, "index"), instruction_for(count, "index")
    counter = program.add("each_group", ends, "index", detail=1)
    with program.inside(counter):
        yield Value(counter)


def forever() -> Iterator[Index]:
    """A loop that only `break_if` ends."""
    return loop(2**62)


def break_if(condition: Value) -> None:
    """Leave the innermost loop, which must not be one that is unrolled."""
    BEING_TRACED.get().add("break_if", (instruction_for(condition, "flag"),), "flag")


@contextlib.contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    """Like `if`."""
    program = BEING_TRACED.get()
    with program.inside(program.add("when", (instruction_for(condition, "flag"),), "flag")):
        yield


def several_at_a_time(first: Index, stop: Index, count: int = 4) -> Iterator[list[Index]]:
    """A loop whose turns each take `count` indices, so that their sums can share their loads and
    need not wait for one another. If it is not written out, the last index is repeated to fill the
    last turn."""
    for i in unrolled(first, stop, count, most=2):
        if isinstance(i, int) and isinstance(stop, int):
            yield list(range(i, min(i + count, stop)))
        else:
            yield [minimum(i + offset, stop - 1) for offset in range(count)]
