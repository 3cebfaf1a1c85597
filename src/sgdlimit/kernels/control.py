"""A kernel's loops and branches. Each body is traced once."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

from sgdlimit.kernels.program import BEING_TRACED
from sgdlimit.kernels.values import Value, instruction_for, minimum

Index: TypeAlias = Value | int


def loop(first: Index, stop: Index | None = None, step: int = 1) -> Iterator[Index]:
    """Like `range`."""
    program = BEING_TRACED.get()
    if stop is None:
        first, stop = 0, first
    if not isinstance(first, Value) and not isinstance(stop, Value):
        indices = range(first, stop, step)
        if len(indices) <= program.longest_unrolled:
            yield from indices
            return
    ends = instruction_for(first, "index"), instruction_for(stop, "index")
    counter = program.add("loop", ends, "index", detail=step)
    with program.inside(counter):
        yield Value(counter)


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


def four_at_a_time(first: Index, stop: Index) -> Iterator[list[Index]]:
    """A loop whose turns each take four indices, so that four sums can share their loads and need
    not wait for one another. The last index is repeated to fill the last turn."""
    for i in loop(first, stop, 4):
        least: Callable[..., Index] = minimum if isinstance(i + stop, Value) else min
        yield [least(i + offset, stop - 1) for offset in range(4)]
