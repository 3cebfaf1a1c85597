"""The numbers that a kernel computes with. As in NumPy, a single number is copied to every lane.

A kernel's loops and branches. Each body is traced once.

A kernel's arrays and variables.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from sgdlimit.kernels.program import BEING_TRACED, Instruction, Kind, Memory

Operand: TypeAlias = "Value | float"
_COMPARISONS = ("<", "<=", ">", ">=")
_IDENTITIES = {"+": 0, "-": 0, "*": 1, "/": 1}


def _operator(sign: str, is_reflected: bool = False) -> Callable[["Value", Operand], "Value"]:
    def apply(value: "Value", other: Operand) -> "Value":
        is_identity = not isinstance(other, Value) and other == _IDENTITIES.get(sign)
        if is_identity and not (is_reflected and sign in "-/"):
            return value
        operands = (other, value) if is_reflected else (value, other)
        return operation(
            sign, value.kind, *operands, result="flag" if sign in _COMPARISONS else None
        )

    return apply


class Value:
    """A number that will be known when the kernel runs."""

    __array_ufunc__ = None  # A NumPy number on the left then leaves the operator to this class.

    def __init__(self, instruction: Instruction) -> None:
        self.instruction, self.kind, self.is_wide = (
            instruction,
            instruction.kind,
            instruction.is_wide,
        )

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet; choose with `where` or `when`")

    def __neg__(self) -> "Value":
        return operation("negate", "real", self)

    def __abs__(self) -> "Value":
        return operation("fabs", "real", self)

    def __invert__(self) -> "Value":
        """The opposite of a flag."""
        return operation("^", "flag", self, 1)

    __add__, __radd__ = _operator("+"), _operator("+", is_reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", is_reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", is_reflected=True)
    __floordiv__ = _operator("//")  # For indices that are not negative.
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__, __gt__, __ge__ = (
        _operator("<"),
        _operator("<="),
        _operator(">"),
        _operator(">="),
    )


def instruction_for(operand: Operand, kind: Kind, is_wide: bool = False) -> Instruction:
    """The operand as this kind of number. An index may become a real, and one number many."""
    program = BEING_TRACED.get()
    if not isinstance(operand, Value):
        if kind != "real" and operand != int(operand):
            raise TypeError(f"{operand} is not a whole number")
        number = float(operand) if kind == "real" else int(operand)
        return program.add_once("constant", (), kind, is_wide, number)
    found = operand.instruction
    if (found.kind, kind) == ("index", "real"):
        found = program.add_once("to_real", (found,), kind, found.is_wide)
    if found.kind != kind or found.is_wide > is_wide:
        raise TypeError(f"{kind} is needed, with as many lanes or fewer, not {found.kind}")
    return found if found.is_wide == is_wide else program.add_once("splat", (found,), kind, True)


def _any_is_wide(*operands: Operand) -> bool:
    return any(isinstance(each, Value) and each.is_wide for each in operands)


def operation(
    name: str, kind: Kind, *operands: Operand, result: Kind | None = None, detail: Any = None
) -> Value:
    """On operands of one kind, lane by lane."""
    is_wide = _any_is_wide(*operands)
    alike = tuple(instruction_for(each, kind, is_wide) for each in operands)
    return Value(BEING_TRACED.get().add_once(name, alike, result or kind, is_wide, detail))


def real(x: Operand) -> Value:
    return Value(instruction_for(x, "real", _any_is_wide(x)))


def splat(x: Operand) -> Value:
    """A real number in every lane."""
    return Value(instruction_for(x, "real", is_wide=True))


def sqrt(x: Operand) -> Value:
    return operation("sqrt", "real", x)


def copysign(size: Operand, sign: Operand) -> Value:
    return operation("copysign", "real", size, sign)


def fma(x: Operand, y: Operand, z: Operand) -> Value:
    """x·y + z, in one rounding where the processor can."""
    return operation("fma", "real", x, y, z)


def where(condition: Value | bool, if_true: Operand, if_false: Operand) -> Value:
    kinds: list[Kind] = [x.kind for x in (if_true, if_false) if isinstance(x, Value)]
    kind, is_wide = kinds[0] if kinds else "real", _any_is_wide(condition, if_true, if_false)
    choices = (instruction_for(each, kind, is_wide) for each in (if_true, if_false))
    operands = instruction_for(condition, "flag", is_wide), *choices
    return Value(BEING_TRACED.get().add_once("where", operands, kind, is_wide))


def equal(x: Value, y: Operand) -> Value:
    return (x >= y) & (x <= y)


def minimum(x: Operand, y: Operand) -> Value:
    """It is x if either is NaN."""
    return where(x >= y, y, x)


def maximum(x: Operand, y: Operand) -> Value:
    """It is x if either is NaN."""
    return where(x <= y, y, x)


def as_bits(x: Operand) -> Value:
    """The 64 bits that a real number is stored as."""
    return operation("as_bits", "real", x, result="bits")


def as_real(bits: Value) -> Value:
    return operation("as_real", "bits", bits, result="real")


def any_lane(condition: Value) -> Value:
    """Whether it holds in any lane. It may only decide whether to skip work, since on a GPU each
    thread answers for itself."""
    if not condition.is_wide:
        return condition
    return Value(BEING_TRACED.get().add_once("anywhere", (condition.instruction,), "flag", False))


def lane(x: Value, number: int) -> Value:
    """One lane's number. On a GPU each thread takes its own, so there all lanes must be equal."""
    return Value(BEING_TRACED.get().add_once("lane", (x.instruction,), x.kind, False, number))


def sum_of_lanes(x: Value) -> Value:
    """This and `call` are for the CPU alone."""
    terms = [lane(x, number) for number in range(BEING_TRACED.get().width)]
    while len(terms) > 1:
        terms = [terms[i] + terms[i + 1] for i in range(0, len(terms), 2)]
    return terms[0]


def call(function: str, x: Value) -> Value:
    """Apply a compiled function of one float, which `cpu.register` has named, to each lane."""
    return operation("call", "real", x, detail=function)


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
