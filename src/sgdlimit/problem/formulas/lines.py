"""Reading a user's equations into lines, and saying where a fault is in them."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sgdlimit import checks
from sgdlimit.problem.formulas import printing, syntax
from sgdlimit.problem.formulas.tree import Formula, FormulaError

MOST_CHARACTERS = 20_000
MAX_LINES = 200
NAME_PATTERN = r"[A-Za-z][A-Za-z0-9_]{0,39}"
FUNCTIONS = {"sum": [1], "mean": [1], "ones": [1], "grad": [2], "sigma": [1], "teacher_sigma": [1]}
FUNCTIONS |= {"normal": [0, 1], "uniform": [0, 1], "bernoulli": [1]}

_GRAMMAR = syntax.Grammar("[]", FUNCTIONS, has_lists=True)
_LINE_END = re.compile("\r\n?|[\v\f\x85\u2028\u2029]")  # Each also ends a comment.
_SHOWN_CHARACTERS = 60  # On each side of a fault.


class Line(NamedTuple):
    formula: Formula
    position: int  # That of its name.


def is_a_file(value: object) -> bool:
    """Every line has an equals sign, so a short text with none is a path."""
    is_a_name = isinstance(value, str) and re.fullmatch(r"[^=#\n]+\.[A-Za-z]\w*", value.strip())
    return bool(is_a_name) or isinstance(value, os.PathLike)


def load_text(value: object) -> str:
    """The equations, from themselves or from their file."""
    if is_a_file(value):
        return _file_text(checks.path("equations", value))
    return _checked_text(
        checks.instance("equations", value, str, "text, or the path of a text file")
    )


def _file_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            typed = _checked_text(file.read(MOST_CHARACTERS + 1))
    except OSError as error:
        raise ValueError(f"the equations' file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"the equations' file {path} is not UTF-8; save it as that") from None
    if not read(typed):  # It would give the default model, in silence.
        raise ValueError(f"the equations' file {path} has no line of equations")
    return typed


def _checked_text(typed: str) -> str:
    if len(typed) > MOST_CHARACTERS:
        raise ValueError(f"equations may have {MOST_CHARACTERS:,} characters")
    return _LINE_END.sub("\n", typed.removeprefix("\ufeff"))


def located(typed: str, cause: object, position: int) -> ValueError:
    """An error that names the line and the column, and quotes them."""
    before, after = typed[:position].rpartition("\n")[2], typed[position:].partition("\n")[0]
    number, shown = typed.count("\n", 0, position) + 1, before.lstrip()[-_SHOWN_CHARACTERS:]
    quoted = "".join(x if x.isprintable() else " " for x in shown + after[:_SHOWN_CHARACTERS])
    return ValueError(
        f"equations, line {number}, column {len(before) + 1}: {cause}\n"
        f"    {quoted.rstrip()}\n    {' ' * len(shown)}^"
    )


def _statements(code: str) -> Iterator[tuple[int, str]]:
    """Each with its position. One goes on past the end of a line while a bracket is open."""
    first, opened = 0, []
    for mark in re.finditer(r"[][();=\n]|\Z", code):
        if mark[0] in ("(", "["):
            opened.append(mark.start())
        elif mark[0] in (")", "]"):
            if not opened:
                raise FormulaError("this bracket was never opened", mark.start())
            opened.pop()
        elif opened and mark[0] != "\n":
            raise FormulaError("this bracket is never closed", opened[-1])
        elif not opened and mark[0] != "=":
            statement = code[first : mark.start()]
            if statement.strip():
                yield mark.start() - len(statement.lstrip()), statement.strip()
            first = mark.end()


def _lines(typed: str) -> dict[str, Line]:
    found: dict[str, Line] = {}
    code = re.sub("#.*", lambda comment: " " * len(comment[0]), typed)
    for position, character in enumerate(code):
        if not (character.isprintable() or character.isspace()):
            raise FormulaError(
                f"a line cannot hold the invisible character {character!a}", position
            )
    for position, statement in _statements(code):
        left, sign, right = statement.partition("=")
        match = re.fullmatch(
            rf"({NAME_PATTERN}) *(\( *0 *\))? *", syntax.normalize_characters(left)
        )
        if not (sign and match):
            raise FormulaError(
                "a line is name = …, or v(0) = … and dv = … for a variable v; a name has up to 40 "
                "letters, digits and _",
                position,
            )
        name = match[1] + "(0)" * bool(match[2])
        if name in found:
            raise FormulaError(f"{name} has a line already", position)
        if len(found) == MAX_LINES:
            raise FormulaError(f"equations may have {MAX_LINES} lines", position)
        if not right.strip():
            raise FormulaError("nothing follows the equals sign", position + len(left))
        reader = syntax.Reader(right, None, _GRAMMAR, position + len(left) + 1)
        found[name] = Line(reader.formula(reader.expression), position)
    return found


@functools.lru_cache(maxsize=256)
def read(typed: str) -> dict[str, Line]:
    """The lines by their names. That of a variable's start ends in "(0)"."""
    try:
        return _lines(typed)
    except FormulaError as error:
        raise located(typed, error, error.position) from None


@functools.lru_cache(maxsize=256)
def canonical_text(typed: str) -> str:
    """The one text for these lines, whatever their order, their spacing and their comments."""
    lines = sorted(read(typed).items())
    written = "\n".join(f"{name} = {printing.as_text(line.formula)}" for name, line in lines)
    read(load_text(written))  # A stored model is read from it, so it must be within the limits.
    return written
