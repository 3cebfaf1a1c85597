"""The record of a traced kernel: its arguments, its local arrays and its instructions.

The functions of `primitives` add to the `Program` that is `BEING_TRACED`. `llvm` and `cuda` then
write it out as source. Each instruction gives at most one value, which never changes. A *wide*
value has a number in each lane of the processor's vectors.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

# A float64; 64 unsigned bits; a signed whole number; or the result of a comparison.
Kind: TypeAlias = Literal["real", "bits", "index", "flag"]


@dataclass(eq=False)
class Memory:
    """An array that is an argument, or else a local one. Only a local one has a `size`, which
    counts a wide element as one, and it starts as zeros."""

    name: str
    kind: Kind
    size: int | None = None
    is_wide: bool = False

    @property
    def is_local(self) -> bool:
        return self.size is not None


@dataclass(eq=False)
class Body:
    """The instructions of a kernel, or of a loop or a branch, which is closed at its end."""

    instructions: list["Instruction"] = field(default_factory=list)
    is_open: bool = True


@dataclass(eq=False)
class Instruction:
    """One operation, and the value that it gives."""

    operation: str
    operands: tuple["Instruction", ...]
    kind: Kind
    is_wide: bool
    detail: Any  # A constant's number, an access's memory, a loop's step, a lane or a function.
    name: str
    scope: Body  # The body within which its value may be used.
    body: Body | None = None  # A loop's or a branch's own.
    uses: int = 0  # How many times it is an operand.


class Program:
    """A kernel's instructions, in the making or complete. A wide value has `width` lanes."""

    def __init__(self, width: int, is_for_gpu: bool = False) -> None:
        self.width = width
        self.is_for_gpu = is_for_gpu
        self.arguments: list[Memory | Instruction] = []
        self.locals: list[Memory] = []
        self.body = self._open_body = Body()
        self._count = 0
        self._pure: dict[tuple[object, ...], Instruction] = {}  # What `add_once` may use again.

    def add(
        self,
        operation: str,
        operands: tuple[Instruction, ...],
        kind: Kind,
        is_wide: bool = False,
        detail: Any = None,
    ) -> Instruction:
        """Append an instruction to the body that is being traced, and return it."""
        for operand in operands:
            if not operand.scope.is_open:
                raise TypeError("a value is used after its loop or branch; keep it in a Variable")
            operand.uses += 1
        self._count += 1
        name = f"v{self._count}"
        instruction = Instruction(operation, operands, kind, is_wide, detail, name, self._open_body)
        self._open_body.instructions.append(instruction)
        return instruction

    def add_once(
        self,
        operation: str,
        operands: tuple[Instruction, ...],
        kind: Kind,
        is_wide: bool = False,
        detail: Any = None,
    ) -> Instruction:
        """Add an operation that has no effect but its value, or return an equal one in scope."""
        key = operation, operands, kind, is_wide, repr(detail)  # `repr` tells −0.0 from 0.0.
        if key not in self._pure or not self._pure[key].scope.is_open:
            self._pure[key] = self.add(operation, operands, kind, is_wide, detail)
        return self._pure[key]

    @contextlib.contextmanager
    def inside(self, instruction: Instruction) -> Iterator[None]:
        """Make whatever is traced meanwhile the body of this loop or branch."""
        outer = self._open_body
        # A loop's value is its counter, which exists only inside it.
        instruction.body = instruction.scope = self._open_body = Body()
        yield
        self._open_body.is_open = False
        self._open_body = outer


BEING_TRACED: contextvars.ContextVar[Program] = contextvars.ContextVar("program")
