"""A kernel's arrays and variables."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sgdlimit.kernels.control import Index, loop
from sgdlimit.kernels.program import BEING_TRACED, Kind, Memory
from sgdlimit.kernels.values import Operand, Value, fma, instruction_for, real, splat


def _product(sizes: tuple[Index, ...]) -> Index:
    product: Index = functools.reduce(operator.mul, sizes, 1)
    return product


@dataclass(frozen=True, eq=False)
class Buffer:
    """A view of an array. It takes indices, and `[first:]`, as NumPy's arrays do, but
    checks no bounds. Each element of a wide buffer is a wide value."""

    memory: Memory
    shape: tuple[Index, ...]
    is_wide: bool = False
    offset: Index = 0
    strides: tuple[Index, ...] = ()  # For each axis, unless it is in C order.

    @property
    def length(self) -> Index:
        return self.shape[0]

    def reshape(self, *shape: Index) -> "Buffer":
        """Its first elements, in this shape."""
        return replace(self, shape=shape)

    def flat(self) -> "Buffer":
        return self.reshape(_product(self.shape))

    def transposed(self) -> "Buffer":
        """Of a matrix. The view takes indices and `[first:]`, but cannot be reshaped."""
        strides = self.strides or (self.shape[1], 1)
        return replace(self, shape=self.shape[::-1], strides=strides[::-1])

    def in_lanes(self) -> "Buffer":
        """With its last axis, which must be as long as the kernel is wide, as the lanes."""
        return Buffer(self.memory, self.shape[:-1], True, self.offset // BEING_TRACED.get().width)

    def _part(self, indices: Any) -> "Buffer":
        offset, shape, strides = self.offset, self.shape, self.strides
        for index in indices if isinstance(indices, tuple) else (indices,):
            stride = strides[0] if strides else _product(shape[1:])
            if isinstance(index, slice):
                offset = offset + index.start * stride
                shape = shape[0] - index.start, *shape[1:]
            else:
                offset, shape, strides = offset + index * stride, shape[1:], strides[1:]
        return replace(self, shape=shape, offset=offset, strides=strides)

    def __getitem__(self, indices: Any) -> Any:
        """A `Value` if every axis has an index, and otherwise a `Buffer`."""
        part = self._part(indices)
        if part.shape:
            return part
        offset, memory = instruction_for(part.offset, "index"), self.memory
        return Value(BEING_TRACED.get().add("load", (offset,), memory.kind, self.is_wide, memory))

    def __setitem__(self, indices: Any, value: Operand) -> None:
        part, memory = self._part(indices), self.memory
        if part.shape:
            raise TypeError("a kernel stores one element at a time")
        stored = instruction_for(value, memory.kind, self.is_wide)
        operands = instruction_for(part.offset, "index"), stored
        BEING_TRACED.get().add("store", operands, memory.kind, self.is_wide, memory)


def local(name: str, size: int, is_wide: bool = True, kind: Kind = "real") -> Buffer:
    """A new array, which is all zeros when the kernel starts. One that is not wide has room to be
    read in whole groups of lanes."""
    program = BEING_TRACED.get()
    padded = size if is_wide or size == 1 else -(-size // program.width) * program.width
    memory = Memory(f"{name}_{len(program.locals)}", kind, padded, is_wide)
    program.locals.append(memory)
    return Buffer(memory, (size,), is_wide)


class Variable:
    """A number that a loop or a branch can change. It keeps the kind and lanes of its first
    value."""

    def __init__(self, name: str, first: Value | int) -> None:
        if isinstance(first, Value):
            self._cell = local(name, 1, first.is_wide, first.kind)
        else:
            self._cell = local(name, 1, is_wide=False, kind="index")
        self.value = first

    @property
    def value(self) -> Any:
        return self._cell[0]

    @value.setter
    def value(self, new: Operand) -> None:
        self._cell[0] = new


def dot(x: Buffer, y: Buffer, length: Index, start: Operand = 0) -> Value:
    """`start` plus the products of their first elements, lane by lane and in order."""
    total = Variable("dot", splat(start) if x.is_wide or y.is_wide else real(start))
    for i in loop(length):
        total.value = fma(x[i], y[i], total.value)
    found: Value = total.value
    return found


def dots(x: Buffer, others: Sequence[Buffer], length: Index) -> list[Value]:
    """`dot` of x with each of the others, in one pass."""
    totals = [Variable("dot", splat(0) if x.is_wide else real(0)) for _ in others]
    for i in loop(length):
        entry = x[i]
        for total, other in zip(totals, others, strict=True):
            total.value = fma(entry, other[i], total.value)
    return [total.value for total in totals]


def copy(source: Any, target: Buffer, length: Index) -> None:
    for i in loop(length):
        target[i] = source[i]


def scale(x: Buffer, factor: Operand, length: Index) -> None:
    for i in loop(length):
        x[i] *= factor


def add_multiple(target: Buffer, factor: Operand, x: Any, length: Index) -> None:
    """target += factor·x."""
    for i in loop(length):
        target[i] = fma(factor, x[i], target[i])


def add_multiples(
    targets: Sequence[Buffer], factors: Sequence[Operand], x: Buffer, length: Index
) -> None:
    """`add_multiple` for each target, in one pass. One that is listed twice changes once."""
    for i in loop(length):
        entry = x[i]
        sums = [fma(each, entry, target[i]) for each, target in zip(factors, targets, strict=True)]
        for target, total in zip(targets, sums, strict=True):
            target[i] = total
