"""Writing a function out as straight-line code, with no loop and no array.

A GPU keeps an array in its slow local memory unless every index is a constant, and its compiler
will not unroll loops as long as a step's. So the step is run once in Python on *symbols*, each of
which writes a line of code when it is computed with. No text of a user's enters that code.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from sgdlimit.engines.cuda.scalars import Port

_Function = Callable[..., Any]


class Code:
    """Lines of Python, and the functions that they call."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[str, Any] = {}
        self._numbers = itertools.count()

    def value(self, expression: str) -> "Symbol":
        name = f"v{next(self._numbers)}"
        self.lines.append(f"{name} = {expression}")
        return Symbol(self, name)

    def caller(self, function: _Function) -> _Function:
        """What writes a call of this function."""
        name = f"f{len(self.names)}"
        self.names[name] = function
        return lambda *arguments: self.value(f"{name}({', '.join(map(repr, arguments))})")

    def take(self) -> list[str]:
        """The lines since the last time."""
        lines, self.lines = self.lines, []
        return lines


def _operator(sign: str, reflected: bool = False) -> Callable[["Symbol", Any], "Symbol"]:
    def apply(symbol: "Symbol", other: Any) -> "Symbol":
        left, right = (other, symbol) if reflected else (symbol, other)
        return symbol.code.value(f"({left!r}) {sign} ({right!r})")

    return apply


class Symbol:
    """A variable of the code."""

    def __init__(self, code: Code, name: str) -> None:
        self.code, self._name = code, name

    def __repr__(self) -> str:
        return self._name

    def __bool__(self) -> bool:
        raise TypeError("a step on a GPU may choose between values only with `where`")

    def __getattr__(self, field: str) -> "Symbol":
        return self.code.value(f"{self}.{field}")

    def __getitem__(self, index: int) -> "Symbol":
        return self.code.value(f"{self}[{index}]")

    def __neg__(self) -> "Symbol":
        return self.code.value(f"-{self}")

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ["<", "<=", ">", ">="])
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_operator, ["&", "|", "^", "<<", ">>"])
    __pow__ = _operator("**")


class Cells:
    """Stands for a pointer into an array of symbols."""

    def __init__(self, values: list[Any], first: int = 0) -> None:
        self._values, self._first = values, first

    def __getitem__(self, index: int) -> Any:
        return self._values[self._first + index]

    def __setitem__(self, index: int, value: Any) -> None:
        self._values[self._first + index] = value


class Tracer(Port):
    """Makes copies that run on symbols. They write calls of `device`'s primitives, and of the
    `whole` functions, each of which is given with the number of its results."""

    def __init__(self, code: Code, device: Port, whole: Iterable[tuple[_Function, int]]) -> None:
        self._code, self._device = code, device
        super().__init__(lambda function: function)
        self._made = {each: code.caller(device(each)) for each in self._made}
        for function, results in whole:
            self._made[function] = _unpacked(code.caller(device(function)), results)

    def _polynomial(self, function: _Function) -> _Function:
        return self._code.caller(self._device(function))


def _unpacked(call: _Function, count: int) -> _Function:
    def results(*arguments: Any) -> tuple[Symbol, ...]:
        found = call(*arguments)
        return tuple(found[number] for number in range(count))

    return results
