"""A formula as a tree. Equal parts count as one node, so several formulas together are a graph.

A formula's `size` is its number of entries. One of size 1 is a number, and as in NumPy it can be
combined with a vector of any size.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeAlias


@dataclass(frozen=True)
class Constant:
    value: float
    size: ClassVar[int] = 1
    symbols: ClassVar[frozenset[str]] = frozenset()


@dataclass(frozen=True)
class Symbol:
    name: str
    size: int = 1

    @property
    def symbols(self) -> frozenset[str]:
        return frozenset([self.name])


@dataclass(frozen=True)
class Call:
    """A function, one of + - * / ^ @, `negative`, `index`, or `vector` for a list of numbers."""

    name: str
    operands: tuple["Formula", ...]

    @cached_property
    def symbols(self) -> frozenset[str]:
        """The names of all that it reads."""
        return frozenset().union(*(operand.symbols for operand in self.operands))

    @cached_property
    def size(self) -> int:
        match self.name, self.operands:
            case "sum" | "index", _:
                return 1
            case "vector", entries:
                return len(entries)
            case "ones", (Constant(count),):
                return int(count)
        sizes = {operand.size for operand in self.operands} - {1}
        if len(sizes) > 1:
            raise ValueError(f"{self.name} cannot join vectors of {min(sizes)} and {max(sizes)}")
        return max(sizes, default=1)

    @cached_property
    def _hash(self) -> int:
        return hash((self.name, self.operands))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process hashes text differently, so the hash is not sent."""
        return Call, (self.name, self.operands)


Formula: TypeAlias = Constant | Symbol | Call


def nodes(formulas: Iterable[Formula], known: Container[Formula] = ()) -> list[Formula]:
    """Each part once, after its own parts. Those that are `known` are not entered or listed."""
    found: dict[Formula, None] = {}

    def visit(node: Formula) -> None:
        if node not in found and node not in known:
            for operand in node.operands if isinstance(node, Call) else ():
                visit(operand)
            found[node] = None

    for formula in formulas:
        visit(formula)
    return list(found)


def substituted(formula: Formula, old: Formula, new: Formula) -> Formula:
    found = {old: new}
    for node in nodes([formula], known=found):
        if isinstance(node, Call):
            found[node] = Call(node.name, tuple(found[each] for each in node.operands))
        else:
            found[node] = node
    return found[formula]
