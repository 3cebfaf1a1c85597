"""A formula as a tree."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Constant:
    value: float


@dataclass(frozen=True)
class Variable:
    name: str


@dataclass(frozen=True)
class Call:
    """A function, one of + - * / ^ @, `negative` or `index`."""

    name: str
    operands: tuple["Formula", ...]


Formula: TypeAlias = Constant | Variable | Call


def variables(formula: Formula) -> set[str]:
    match formula:
        case Variable(name):
            return {name}
        case Call(_, operands):
            return {name for operand in operands for name in variables(operand)}
    return set()
