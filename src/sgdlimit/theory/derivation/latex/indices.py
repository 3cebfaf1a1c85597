"""The SymPy objects with which an equation speaks of many units at once.

A *unit* is here a student, a teacher or a band, and those three are its *kinds*. An array's entry
is an `Indexed`, whose subscripts are particular units, indices that run over a kind, or integers.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import sympy
from sympy import Expr

STUDENT, TEACHER, BAND = KINDS = "student", "teacher", "band"


class Unit(sympy.Symbol):  # type: ignore[misc]
    """One particular unit. Unlike an integer it knows its kind, so that units can be permuted."""

    @property
    def kind(self) -> str:
        return str(self.name.split()[0])

    @property
    def number(self) -> int:
        return int(self.name.split()[1])


class Index(sympy.Dummy):  # type: ignore[misc]
    """An index that runs over the units of the kind that is its name. Each is unlike any other."""

    @property
    def kind(self) -> str:
        return str(self.name)


def unit(kind: str, number: int) -> Unit:
    return Unit(f"{kind} {number}", integer=True)


def new_index(kind: str) -> Index:
    return Index(kind, integer=True)


def in_order(expressions: Iterable[Expr]) -> list[Expr]:
    """Sort expressions in a way that is the same in every process."""
    return sorted(expressions, key=sympy.default_sort_key)


class SymmetricEntry(sympy.Indexed):  # type: ignore[misc]
    """An entry of Q or P, which keeps its last two subscripts in order."""

    def __new__(cls, base: Any, *subscripts: Any) -> Any:
        last_two = in_order(map(sympy.S, subscripts[-2:]))
        return super().__new__(cls, base, *subscripts[:-2], *last_two)


class Mean(sympy.Function):  # type: ignore[misc]
    """The mean of its argument over one sample."""


class Rate(sympy.Function):  # type: ignore[misc]
    """The derivative of its argument in α."""


class DistinctCount(sympy.Function):  # type: ignore[misc]
    """The number of distinct values among its arguments."""

    @classmethod
    def eval(cls, *subscripts: Expr) -> Expr | None:
        distinct = tuple(in_order({*subscripts}))
        if len(distinct) == 1 or all(x.is_Integer or isinstance(x, Unit) for x in distinct):
            return sympy.Integer(len(distinct))
        return None if distinct == subscripts else cls(*distinct)


class Equation(NamedTuple):
    """The statement that `left` equals `right`, for all values of the indices in `left`. A moment's
    definition also has the `mean` that it stands for."""

    left: Expr
    right: Expr
    mean: Expr | None = None


def delta(first: Expr, second: Expr) -> Expr:
    """Return Kronecker's δ of two subscripts."""
    if isinstance(first, Index) or isinstance(second, Index):
        return sympy.KroneckerDelta(first, second)
    return sympy.Integer(first == second)


@functools.lru_cache(maxsize=2**14)
def leaves(expression: Expr) -> frozenset[Expr]:
    """Return the symbols and the arrays' entries in an expression."""
    if isinstance(expression, sympy.Indexed | sympy.Symbol):
        return frozenset([expression])
    return frozenset().union(*map(leaves, expression.args))


@functools.lru_cache(maxsize=2**14)
def subscripts_in(expression: Expr) -> tuple[Expr, ...]:
    """Return each unit in an expression, and each index that it does not sum over itself."""
    if isinstance(expression, Unit | Index):
        return (expression,)
    summed = expression.variables if isinstance(expression, sympy.Sum) else ()
    parts = (x for argument in expression.args for x in subscripts_in(argument))
    return tuple(dict.fromkeys(x for x in parts if x not in summed))


def name_of(leaf: Expr) -> str:
    """Return the name of a symbol, or that of the array which an entry belongs to."""
    return str((leaf.base if isinstance(leaf, sympy.Indexed) else leaf).name)


def entry(name: str, *subscripts: Expr | int) -> Expr:
    """Return the real array's entry with these subscripts, or a symbol if there are none."""
    if not subscripts:
        return sympy.Symbol(name, real=True)
    return sympy.IndexedBase(name, real=True)[subscripts]
