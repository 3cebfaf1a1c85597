"""Breaking an expression into rows that fit a page. All widths are estimates, in em."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import sympy
from sympy import Expr

from sgdlimit.theory.derivation.latex.indices import Mean
from sgdlimit.theory.derivation.latex.printer import (
    Printer,
    factors_in_order,
    signed,
    terms_in_order,
)

_SCRIPT_SIZE = 0.78  # The width of a subscript, as a share of that of the same text in full size.
_MAX_BRACED_CASES = 6
_MIN_ROOM = 8.0  # However deep the brackets are, a part that is this narrow is left whole.
# Computer Modern's widths, rounded up, with the space that TeX puts around each.
_WIDTHS = {
    **dict.fromkeys("+-=", 1.25),
    **dict.fromkeys("ijlt,|'.[]", 0.42),
    **dict.fromkeys("MWmw", 1.0),
    **dict.fromkeys([r"\left", r"\right", r"\Bigl", r"\Bigr"], 0.4),
    **dict.fromkeys([r"\times", r"\cdot", r"\sqrt", r"\quad"], 1.0),
    **dict.fromkeys([r"\mathrm", r"\tilde", r"\text", r"\limits", " "], 0.0),
    **dict.fromkeys([r"\,", r"\operatorname"], 0.17),
    **dict.fromkeys([r"\sum", r"\int"], 1.4),
    **dict.fromkeys([r"\arcsin", r"\arccos", r"\arctan"], 3.0),
    **dict.fromkeys([r"\tanh", r"\cosh", r"\sin", r"\cos", r"\max", r"\min", r"\ln"], 2.1),
}


def _next_width(tokens: Iterator[str], token: str) -> float:
    """Return the width of what begins with this token, and read up to its end."""
    if token == "{":
        total = 0.0
        while (token := next(tokens)) != "}":
            total += _next_width(tokens, token)
        return total
    if token == r"\frac":
        return 0.25 + max(_next_width(tokens, next(tokens)), _next_width(tokens, next(tokens)))
    if token in "^_":
        return _SCRIPT_SIZE * _next_width(tokens, next(tokens))
    return _WIDTHS.get(token, 0.8 if token.isupper() else 0.54 if len(token) == 1 else 0.65)


@functools.lru_cache(maxsize=4096)
def width(latex: str) -> float:
    """Return about how wide some displayed mathematics is. The estimate is seldom too low."""
    return _next_width(iter(re.findall(r"\\[A-Za-z]+|\\.|.", latex + "}")), "{")


def has_many_cases(expression: Expr) -> bool:
    """Return whether each case needs a row of its own, since no page can end inside a brace."""
    return isinstance(expression, sympy.Piecewise) and len(expression.args) > _MAX_BRACED_CASES


class _Piece(NamedTuple):
    """Some text that is not broken."""

    text: str
    is_factor: bool = False  # If true, it multiplies the piece before it.
    begins_row: bool = False


def _wrapped(before: str, pieces: list[_Piece], after: str = "") -> list[_Piece]:
    pieces = [pieces[0]._replace(text=before + pieces[0].text), *pieces[1:]]
    return [*pieces[:-1], pieces[-1]._replace(text=pieces[-1].text + after)]


class LineBreaker:
    """Breaks between terms, and within a term only if it is too wide for a row of its own."""

    def __init__(self, printer: Printer) -> None:
        self._print = printer

    def rows(self, expression: Expr, room: float) -> list[str]:
        """Return the rows of an equation's right side. The first begins with the equals sign."""
        if has_many_cases(expression):
            return [*self._cases(expression)]
        pieces = _wrapped("= ", self._pieces(expression, room - width(r"\quad +")))
        rows = [pieces[0].text]
        for text, is_factor, begins_row in pieces[1:]:
            longer = rows[-1] + (r" \, " if is_factor else " ") + text
            if begins_row or width(longer) > room - width(r"\quad") * (len(rows) > 1):
                rows.append(r"\times " * is_factor + text)
            else:
                rows[-1] = longer
        return rows

    def _cases(self, cases: Expr) -> Iterator[str]:
        for place, (value, condition) in enumerate(cases.args):
            test = rf"\text{{{'else ' * bool(place)}if }} {self._print(condition)}"
            last = r"\text{otherwise}"
            yield rf"= {self._print(value)} \quad {last if condition is sympy.true else test}"

    def _pieces(self, expression: Expr, room: float) -> list[_Piece]:
        text = self._print(expression)
        if width(text) <= max(room, _MIN_ROOM):
            return [_Piece(text)]
        if expression.is_Add:
            return self._terms(expression, room)
        if expression.is_Mul:
            is_negative, term = signed(expression)
            return _wrapped("- " * is_negative, self._factors(term, room))
        if expression.is_Pow:
            return self._bracketed("", expression.base, room, self._print.exponent(expression.exp))
        if isinstance(expression, sympy.Sum):
            sign, summand = self._print.sum_sign(expression), expression.function
            if summand.is_Add:
                return self._bracketed(sign, summand, room)
            return _wrapped(f"{sign} ", self._pieces(summand, room - width(sign)))
        if isinstance(expression, Mean):
            name = self._print.function_name(expression)
            return self._bracketed(name, expression.args[0], room, brackets="[]")
        return [_Piece(text)]  # `naming` has kept the arguments of any other function short.

    def _bracketed(
        self, before: str, inner: Expr, room: float, after: str = "", brackets: str = "()"
    ) -> list[_Piece]:
        before, after = rf"{before}\Bigl{brackets[0]}", rf"\Bigr{brackets[1]}{after}"
        return _wrapped(before, self._pieces(inner, room - width(before + after)), after)

    def _terms(self, total: Expr, room: float) -> list[_Piece]:
        pieces: list[_Piece] = []
        last_was_broken = False
        for is_negative, term in map(signed, terms_in_order(total)):
            sign = "- " if is_negative else "+ " if pieces else ""
            first, *others = _wrapped(sign, self._pieces(term, room - width(sign) * (not pieces)))
            begins_row = bool(pieces) and (last_was_broken or bool(others))
            pieces += [first._replace(begins_row=begins_row), *others]
            last_was_broken = bool(others)
        return pieces

    def _factors(self, term: Expr, room: float) -> list[_Piece]:
        fraction, larger = factors_in_order(term)
        is_whole = width(self._print(fraction)) <= room
        small = [fraction] if is_whole else fraction.as_ordered_factors()
        factors = [*(x for x in small if x != 1), *larger]
        lead = min(width(self._print(factors[0])), _MIN_ROOM)  # It should not stand alone in a row.
        pieces: list[_Piece] = []
        for place, factor in enumerate(factors):
            if not self._print.needs_brackets(factor, place == len(factors) - 1):
                first, *others = self._pieces(factor, room)
            elif width(text := self._print.bracketed(factor)) <= room - (place == 1) * lead:
                first, others = _Piece(text), []
            else:
                first, *others = self._bracketed("", factor, room - (place == 1) * lead / 2)
            pieces += [first._replace(is_factor=place > 0), *others]
        return pieces
