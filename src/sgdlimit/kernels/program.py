"""What a trace records: a kernel's arguments, its local memory and its instructions."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

# A float64; 64 unsigned bits; a signed whole number; or the result of a comparison.
Kind: TypeAlias = Literal["real", "bits", "index", "flag"]


@dataclass(eq=False)
class Memory:
    """An array. A local one has a `size`, counted in its own elements, and starts as zeros."""

    name: str
    kind: Kind
    size: int | None = None
    is_wide: bool = False


@dataclass(eq=False)
class Block:
    """The body of a kernel, a loop or a branch. It is open while it is being traced."""

    instructions: list["Instruction"] = field(default_factory=list)
    is_open: bool = True


@dataclass(eq=False)
class Instruction:
    """`detail` is a constant's number, the memory of a load or a store, or a name."""

    operation: str
    operands: tuple["Instruction", ...]
    kind: Kind
    is_wide: bool
    detail: Any
    name: str
    block: Block
    body: Block | None = None
    uses: int = 0


class Program:
    """`width` is the number of lanes in a wide value."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.arguments: list[Memory | Instruction] = []
        self.locals: list[Memory] = []
        self.body = self._block = Block()
        self._count = 0
        self._known: dict[tuple[object, ...], Instruction] = {}

    def add(
        self,
        operation: str,
        operands: tuple[Instruction, ...],
        kind: Kind,
        is_wide: bool = False,
        detail: Any = None,
    ) -> Instruction:
        for operand in operands:
            if not operand.block.is_open:
                raise TypeError("a value is used after its loop or branch; keep it in a Variable")
            operand.uses += 1
        self._count += 1
        name = f"v{self._count}"
        instruction = Instruction(operation, operands, kind, is_wide, detail, name, self._block)
        self._block.instructions.append(instruction)
        return instruction

    def add_once(
        self,
        operation: str,
        operands: tuple[Instruction, ...],
        kind: Kind,
        is_wide: bool,
        detail: Any = None,
    ) -> Instruction:
        """For an operation with no effect but its result, which is reused while it is in scope."""
        key = operation, operands, kind, is_wide, repr(detail)
        if key not in self._known or not self._known[key].block.is_open:
            self._known[key] = self.add(operation, operands, kind, is_wide, detail)
        return self._known[key]

    @contextlib.contextmanager
    def inside(self, instruction: Instruction) -> Iterator[None]:
        """What is traced meanwhile is the body of this loop or branch."""
        outer = self._block
        instruction.body = instruction.block = self._block = Block()
        yield
        self._block.is_open = False
        self._block = outer


BEING_TRACED: contextvars.ContextVar[Program] = contextvars.ContextVar("program")
