"""A formula in LaTeX. Its names hold only letters, digits and _, so none can be a command."""

import re

from sgdlimit.problem.formulas.syntax import GREEK
from sgdlimit.problem.formulas.text import BINDING, TIGHTEST, binding, written
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol

_OWN_SIGNS = {"noise": r"\Delta", "teacher_sigma": r"\sigma^{*}"}


def name(typed: str) -> str:
    """A Greek letter, an index and a word each get their usual type."""
    if typed in _OWN_SIGNS:
        return _OWN_SIGNS[typed]
    if typed in GREEK:
        return f"\\{typed} "
    if len(typed) == 1:
        return typed if typed.isalpha() else r"\_"
    indexed = re.fullmatch(r"([A-Za-z]+?)(?:(\d+)|_([A-Za-z0-9]+))", typed)
    if indexed and (len(indexed[1]) == 1 or indexed[1] in GREEK):
        return rf"{{{name(indexed[1])}}}_{{\mathrm{{{indexed[2] or indexed[3]}}}}}"
    return r"\_".join(rf"\text{{{word}}}" if word else "" for word in typed.split("_"))


def _in_brackets(text: str) -> str:
    """Browsers stretch brackets too far, so only those around a fraction may grow."""
    return rf"\left({text}\right)" if r"\frac" in text else f"({text})"


def _operand(formula: Formula, least_binding: int) -> str:
    """A fraction's bar holds it together, unless it is raised to a power."""
    is_fraction = isinstance(formula, Call) and formula.name == "/" and least_binding < TIGHTEST
    is_tight = is_fraction or binding(formula) >= least_binding
    return typeset(formula) if is_tight else _in_brackets(typeset(formula))


def _listed(formulas: tuple[Formula, ...]) -> str:
    return r",\, ".join(map(typeset, formulas))


def typeset(formula: Formula) -> str:
    match formula:
        case Constant():
            return re.sub(r"e\+?(-?)0*(\d+)", r"{\\times}10^{\1\2}", written(formula))
        case Symbol(typed):
            return name(typed)
        case Call("+" | "-" as sign, (left, right)):
            return f"{typeset(left)} {sign} {_operand(right, BINDING['*'])}"
        case Call("*", (left, right)):
            return rf"{_operand(left, BINDING['*'])} \cdot {_operand(right, BINDING['^'])}"
        case Call("/", (above, below)):
            return rf"\frac{{{typeset(above)}}}{{{typeset(below)}}}"
        case Call("^", (base, power)):
            return f"{{{_operand(base, TIGHTEST)}}}^{{{typeset(power)}}}"
        case Call("negative", (inner,)):
            return f"-{_operand(inner, BINDING['^'])}"
        case Call("sqrt", (inner,)):
            return rf"\sqrt{{{typeset(inner)}}}"
        case Call("grad", (number, along)):
            return rf"\nabla_{{{typeset(along)}}}{_operand(number, TIGHTEST)}"
        case Call("index", (vector, *indices)):
            return rf"{_operand(vector, TIGHTEST)}[{_listed(tuple(indices))}]"
        case Call("vector", entries):
            return f"[{_listed(entries)}]"
    return name(formula.name) + _in_brackets(_listed(formula.operands))
