"""A formula as a tree. Equal parts count as one node, so several formulas together are a graph.

A formula's `size` is its number of entries. One of size 1 is a number, and as in NumPy it can be
combined with a vector of any size. Its `length` is its number of nodes when it is written out, and
its `position` is where it was typed. A small graph can be very long, so only short formulas are
walked as trees.
"""

import hashlib
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias


class FormulaError(ValueError):
    """A fault at this position, which counts the characters of the typed text before it."""

    def __init__(self, cause: str, position: int = 0) -> None:
        super().__init__(cause)
        self.position = position


@dataclass(frozen=True)
class Constant:
    value: float
    position: int = field(default=0, compare=False, kw_only=True)

    size: ClassVar[int] = 1
    length: ClassVar[int] = 1
    symbols: ClassVar[frozenset[str]] = frozenset()

    @property
    def identity(self) -> str:
        return repr(self.value + 0.0)


@dataclass(frozen=True)
class Symbol:
    name: str
    size: int = 1
    position: int = field(default=0, compare=False, kw_only=True)

    length: ClassVar[int] = 1

    @property
    def symbols(self) -> frozenset[str]:
        return frozenset([self.name])

    @property
    def identity(self) -> str:
        return f"{self.name}/{self.size}"


class Call:
    """A function, one of + - * / ^ @, `negative`, `index`, or `vector` for a list of numbers.
    Its `symbols` are the names of all that it reads."""

    __match_args__ = "name", "operands"

    def __init__(self, name: str, operands: tuple["Formula", ...], *, position: int = 0) -> None:
        self.name, self.operands, self.position = name, operands, position
        self.symbols: frozenset[str] = frozenset().union(*(each.symbols for each in operands))
        self.length: int = 1 + sum(each.length for each in operands)
        self.size: int = self._size()
        parts = ";".join([name, *(each.identity for each in operands)])
        self.identity: str = hashlib.sha256(parts.encode()).hexdigest()[:32]

    def _size(self) -> int:
        match self.name, self.operands:
            case "sum" | "mean" | "largest" | "index", _:
                return 1
            case "vector", entries:
                return len(entries)
            case "ones", (Constant(count),):
                return int(count)
        sizes = {operand.size for operand in self.operands} - {1}
        if len(sizes) > 1:
            cause = f"{self.name} cannot join vectors of {min(sizes)} and {max(sizes)} entries"
            raise FormulaError(cause, self.position)
        return max(sizes, default=1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def __repr__(self) -> str:
        return f"Call({self.name!r}, {len(self.operands)} operands)"


Formula: TypeAlias = Constant | Symbol | Call


def nodes(formulas: Iterable[Formula], known: Container[Formula] = ()) -> list[Formula]:
    """Each part once, after its own parts. Those that are `known` are not entered or listed."""
    found: dict[Formula, None] = {}
    waiting = [(formula, False) for formula in formulas][::-1]
    while waiting:
        node, has_its_operands = waiting.pop()
        if node in found or node in known:
            continue
        if has_its_operands or not isinstance(node, Call):
            found[node] = None
        else:
            waiting += [(node, True), *((each, False) for each in reversed(node.operands))]
    return list(found)


def symbols_in(formulas: Iterable[Formula], known: Container[Formula] = ()) -> list[Symbol]:
    return [node for node in nodes(formulas, known) if isinstance(node, Symbol)]


def map_nodes(formula: Formula, rewrite: Callable[[Formula], Formula]) -> Formula:
    """`rewrite` is given each part, after that part's own operands have been rewritten."""
    found: dict[Formula, Formula] = {}
    for node in nodes([formula]):
        if isinstance(node, Call):
            found[node] = rewrite(Call(node.name, tuple(found[each] for each in node.operands)))
        else:
            found[node] = rewrite(node)
    return found[formula]


def substitute(formula: Formula, old: Symbol, new: Formula) -> Formula:
    return map_nodes(formula, lambda node: new if node == old else node)
