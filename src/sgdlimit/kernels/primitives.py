"""What kernels are written with: values, loops and branches, and arrays.

A kernel is a Python function that is *traced*. It runs once on stand-ins, and each operation here
adds an instruction to the program that is being recorded. So write `loop` for `range`, `when` or
`where` for an `if` on a value, and a `Variable` for a number that a loop changes. The body of a
loop or a branch is traced once.

A value is either one number or *wide*, with a number in each *lane* of the processor's vectors. As
in NumPy, one number is copied to every lane where it meets a wide value. A value's *kind* is real,
bits (64 unsigned ones), index (a signed whole number) or flag (the result of a comparison).
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from sgdlimit.kernels.program import BEING_TRACED, Instruction, Kind, Memory

Operand: TypeAlias = "Value | float"
_COMPARISONS = ("<", "<=", ">", ">=")
_IDENTITIES = {"+": 0, "-": 0, "*": 1, "/": 1}


def _operator(sign: str, is_reflected: bool = False) -> Callable[["Value", Operand], "Value"]:
    """Return the method of `Value` for a binary operator. It skips the likes of x + 0 and x·1."""

    def apply(value: "Value", other: Operand) -> "Value":
        is_identity = not isinstance(other, Value) and other == _IDENTITIES.get(sign)
        if is_identity and not (is_reflected and sign in "-/"):  # 0 − x and 1/x are not x.
            return value
        operands = (other, value) if is_reflected else (value, other)
        result: Kind = "flag" if sign in _COMPARISONS else value.kind
        return operation(sign, value.kind, *operands, result=result)

    return apply


class Value:
    """A number that will be known when the kernel runs. Compare with `equal`, and never `==`."""

    __array_ufunc__ = None  # A NumPy number on the left then leaves the operator to this class.

    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction
        self.kind, self.is_wide = instruction.kind, instruction.is_wide

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet; choose with `where` or `when`")

    def __neg__(self) -> "Value":
        return operation("negate", "real", self)

    def __abs__(self) -> "Value":
        return operation("fabs", "real", self)

    def __invert__(self) -> "Value":
        """Return the opposite of a flag."""
        return operation("^", "flag", self, 1)

    __add__, __radd__ = _operator("+"), _operator("+", is_reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", is_reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", is_reflected=True)
    __floordiv__ = _operator("//")  # For indices that are not negative.
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")


def instruction_for(operand: Operand, kind: Kind, is_wide: bool = False) -> Instruction:
    """Return the instruction that gives the operand as this kind of value. An index may become a
    real, and one number a wide value. Any other conversion is a `TypeError`."""
    program = BEING_TRACED.get()
    if not isinstance(operand, Value):
        if kind != "real" and operand != int(operand):
            raise TypeError(f"{operand} is not a whole number")
        number = float(operand) if kind == "real" else int(operand)
        return program.add_once("constant", (), kind, is_wide, number)
    instruction = operand.instruction
    if (instruction.kind, kind) == ("index", "real"):
        instruction = program.add_once("to_real", (instruction,), kind, instruction.is_wide)
    if instruction.kind != kind or (instruction.is_wide and not is_wide):
        raise TypeError(f"this {instruction.kind} is too wide, or cannot become the kind {kind}")
    if instruction.is_wide == is_wide:
        return instruction
    return program.add_once("splat", (instruction,), kind, is_wide=True)


def _any_is_wide(*operands: Operand) -> bool:
    return any(isinstance(operand, Value) and operand.is_wide for operand in operands)


def operation(
    name: str, kind: Kind, *operands: Operand, result: Kind | None = None, detail: Any = None
) -> Value:
    """Record an operation on operands of one `kind`, lane by lane. Its result has that kind too,
    unless `result` names another."""
    is_wide = _any_is_wide(*operands)
    converted = tuple(instruction_for(operand, kind, is_wide) for operand in operands)
    return Value(BEING_TRACED.get().add_once(name, converted, result or kind, is_wide, detail))


def real(x: Operand) -> Value:
    """Return a Python number, an index or a real as a real value, which is wide if x is."""
    return Value(instruction_for(x, "real", _any_is_wide(x)))


def splat(x: Operand) -> Value:
    """Return x as a wide real value. One number is copied to every lane."""
    return Value(instruction_for(x, "real", is_wide=True))


def sqrt(x: Operand) -> Value:
    return operation("sqrt", "real", x)


def is_for_gpu() -> bool:
    """Return whether the kernel that is being traced will run on a GPU."""
    return BEING_TRACED.get().is_for_gpu


def estimate_reciprocal(x: Operand) -> Value:
    """Return 1/x to about 20 bits. Only a GPU has this instruction."""
    return operation("estimate_reciprocal", "real", x)


def estimate_inverse_root(x: Operand) -> Value:
    """Return 1/√x to about 20 bits. Only a GPU has this instruction."""
    return operation("estimate_inverse_root", "real", x)


def copysign(size: Operand, sign: Operand) -> Value:
    return operation("copysign", "real", size, sign)


def fma(x: Operand, y: Operand, z: Operand) -> Value:
    """Return x·y + z, in one rounding where the processor can."""
    return operation("fma", "real", x, y, z)


def where(condition: Value | bool, if_true: Operand, if_false: Operand) -> Value:
    """Choose between two values in each lane, as NumPy's `where` does."""
    kinds: list[Kind] = [x.kind for x in (if_true, if_false) if isinstance(x, Value)]
    kind = kinds[0] if kinds else "real"
    is_wide = _any_is_wide(condition, if_true, if_false)
    choices = (instruction_for(choice, kind, is_wide) for choice in (if_true, if_false))
    operands = instruction_for(condition, "flag", is_wide), *choices
    return Value(BEING_TRACED.get().add_once("where", operands, kind, is_wide))


def equal(x: Value, y: Operand) -> Value:
    return (x >= y) & (x <= y)


def minimum(x: Operand, y: Operand) -> Value:
    """Return the smaller of the two, or x if either is NaN."""
    return where(x >= y, y, x)


def maximum(x: Operand, y: Operand) -> Value:
    """Return the larger of the two, or x if either is NaN."""
    return where(x <= y, y, x)


def as_bits(x: Operand) -> Value:
    """Return the 64 bits that a real number is stored as."""
    return operation("as_bits", "real", x, result="bits")


def as_real(bits: Value) -> Value:
    """Return the real number that is stored as these 64 bits."""
    return operation("as_real", "bits", bits, result="real")


def any_lane(condition: Value) -> Value:
    """Return whether the condition holds in any lane. Use it only to skip needless work, since on a
    GPU each thread answers for itself."""
    if not condition.is_wide:
        return condition
    return Value(BEING_TRACED.get().add_once("anywhere", (condition.instruction,), "flag"))


def lane(x: Value, number: int) -> Value:
    """Return the number in one lane of x. On a GPU each thread takes its own, so there all lanes
    must be equal."""
    return Value(BEING_TRACED.get().add_once("lane", (x.instruction,), x.kind, detail=number))


def sum_of_lanes(x: Value) -> Value:
    """Return the sum of x over its lanes, added in pairs. It is for the CPU alone."""
    terms = [lane(x, number) for number in range(BEING_TRACED.get().width)]
    while len(terms) > 1:
        terms = [terms[i] + terms[i + 1] for i in range(0, len(terms), 2)]
    return terms[0]


def call(function: str, x: Value) -> Value:
    """Apply a compiled function of one float, which `cpu.register` has named, to each lane. It is
    for the CPU alone."""
    return operation("call", "real", x, detail=function)


Index: TypeAlias = Value | int


def unrolled(first: Index, stop: Index, step: int = 1, max_turns: int = 8) -> Iterator[Index]:
    """Yield a loop's counter, or each of its indices in turn if it is known to have at most
    `max_turns`. The loop is then written out, and the lengths of loops inside it may be known."""
    if not isinstance(first, Value) and not isinstance(stop, Value):
        indices = range(first, stop, step)
        if len(indices) <= max_turns:
            yield from indices
            return
    program = BEING_TRACED.get()
    ends = instruction_for(first, "index"), instruction_for(stop, "index")
    counter = program.add("loop", ends, "index", detail=step)
    with program.inside(counter):
        yield Value(counter)


def loop(first: Index, stop: Index | None = None, step: int = 1) -> Iterator[Index]:
    """Loop in the kernel as Python would over `range` with these arguments. A loop that is known
    to have one turn or none is written out."""
    if stop is None:
        first, stop = 0, first
    return unrolled(first, stop, step, max_turns=1)


def each_group(count: Index) -> Iterator[Value]:
    """Loop over independent groups of lanes, which a GPU runs at once. It must be the kernel's
    outermost loop."""
    program = BEING_TRACED.get()
    ends = instruction_for(0, "index"), instruction_for(count, "index")
    counter = program.add("each_group", ends, "index", detail=1)
    with program.inside(counter):
        yield Value(counter)


def forever() -> Iterator[Index]:
    """Loop until `break_if` ends it."""
    return loop(2**62)  # No run lasts this long, and the counter has 64 bits.


def break_if(condition: Value) -> None:
    """Leave the innermost loop if the condition holds. That loop must not be an unrolled one."""
    BEING_TRACED.get().add("break_if", (instruction_for(condition, "flag"),), "flag")


@contextlib.contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    """Run the body of the `with` statement only if the condition, which is not wide, holds."""
    program = BEING_TRACED.get()
    with program.inside(program.add("when", (instruction_for(condition, "flag"),), "flag")):
        yield


def several_at_a_time(first: Index, stop: Index, count: int = 4) -> Iterator[list[Index]]:
    """Loop over the indices `count` at a time, so that their sums can share their loads and need
    not wait for one another. Unless the loop is written out, the last index is repeated to fill the
    last turn."""
    for i in unrolled(first, stop, count, max_turns=2):
        if isinstance(i, int) and isinstance(stop, int):
            yield list(range(i, min(i + count, stop)))
        else:
            yield [minimum(i + offset, stop - 1) for offset in range(count)]


@dataclass(frozen=True, eq=False)
class Buffer:
    """A view of an array. It takes indices from 0, and `[first:]` only after the last of them. It
    checks no bounds. Each element of a wide buffer is a wide value."""

    memory: Memory
    shape: tuple[Index, ...]
    is_wide: bool = False
    offset: Index = 0
    strides: tuple[Index, ...] = ()  # One for each axis, or none if the view is in C order.

    @property
    def length(self) -> Index:
        return self.shape[0]

    def reshape(self, *shape: Index) -> "Buffer":
        """Return a view in this shape, which begins at the same element. Unlike NumPy's, it may
        have another size."""
        return replace(self, shape=shape)

    def flat(self) -> "Buffer":
        return self.reshape(math.prod(self.shape))

    def transposed(self) -> "Buffer":
        """Return a matrix's transpose. The view can be indexed, but not reshaped."""
        strides = self.strides or (self.shape[1], 1)
        return replace(self, shape=self.shape[::-1], strides=strides[::-1])

    def in_lanes(self) -> "Buffer":
        """Return a wide view whose lanes are this one's last axis, of the kernel's width."""
        offset = self.offset // BEING_TRACED.get().width
        return Buffer(self.memory, self.shape[:-1], is_wide=True, offset=offset)

    def _view(self, indices: Any) -> "Buffer":
        offset, shape, strides = self.offset, self.shape, self.strides
        for index in indices if isinstance(indices, tuple) else (indices,):
            stride = strides[0] if strides else math.prod(shape[1:])
            if isinstance(index, slice):
                offset = offset + index.start * stride
                shape = shape[0] - index.start, *shape[1:]
            else:
                offset = offset + index * stride
                shape, strides = shape[1:], strides[1:]
        return replace(self, shape=shape, offset=offset, strides=strides)

    def __getitem__(self, indices: Any) -> Any:
        """Load a `Value` if every axis has an index, and otherwise return a `Buffer`."""
        view = self._view(indices)
        if view.shape:
            return view
        memory = self.memory
        offset = instruction_for(view.offset, "index")
        return Value(BEING_TRACED.get().add("load", (offset,), memory.kind, self.is_wide, memory))

    def __setitem__(self, indices: Any, value: Operand) -> None:
        memory = self.memory
        view = self._view(indices)
        if view.shape:
            raise TypeError("a kernel stores one element at a time")
        stored = instruction_for(value, memory.kind, self.is_wide)
        operands = instruction_for(view.offset, "index"), stored
        BEING_TRACED.get().add("store", operands, memory.kind, self.is_wide, memory)


@dataclass(frozen=True, eq=False)
class Repeated:
    """A number, or an array whose entries are all that number. Any index gives it."""

    value: Any

    def __getitem__(self, index: object) -> Any:
        return self.value


Vector: TypeAlias = Buffer | Repeated


def local(name: str, size: int, is_wide: bool = True, kind: Kind = "real") -> Buffer:
    """Return a new local array, which is all zeros when the kernel starts, and not again in each
    turn of a loop. Unless it is wide or one number, it is padded to a whole number of vectors."""
    program = BEING_TRACED.get()
    padded = size if is_wide or size == 1 else math.ceil(size / program.width) * program.width
    memory = Memory(f"{name}_{len(program.locals)}", kind, padded, is_wide)
    program.locals.append(memory)
    return Buffer(memory, (size,), is_wide)


class Variable:
    """A number that a loop or a branch can change. It keeps the kind and the lanes of its first
    value, and a Python int makes it an index."""

    def __init__(self, name: str, first: Value | int) -> None:
        if isinstance(first, Value):
            self._cell = local(name, size=1, is_wide=first.is_wide, kind=first.kind)
        else:
            self._cell = local(name, size=1, is_wide=False, kind="index")
        self.value = first

    @property
    def value(self) -> Any:
        return self._cell[0]

    @value.setter
    def value(self, new: Operand) -> None:
        self._cell[0] = new
