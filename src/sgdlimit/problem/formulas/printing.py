"""The one spelling of a formula. It names runs, so it must never change.

A formula in LaTeX. Its names hold only letters, digits and _, so none can be a command.
"""

import re

from sgdlimit.problem.formulas.syntax import GREEK
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol

BINDING = {"+": 1, "-": 1, "*": 2, "/": 2, "@": 2, "negative": 3, "^": 4}
TIGHTEST = 5


def binding(formula: Formula) -> int:
    if isinstance(formula, Constant) and formula.value < 0:  # Only algebra makes such a constant.
        return BINDING["negative"]
    return BINDING.get(formula.name, TIGHTEST) if isinstance(formula, Call) else TIGHTEST


def _operand(formula: Formula, least_binding: int) -> str:
    return as_text(formula) if binding(formula) >= least_binding else f"({as_text(formula)})"


def as_text(formula: Formula) -> str:
    if isinstance(formula, Constant):
        return repr(float(formula.value)).removesuffix(".0")
    if isinstance(formula, Symbol):
        return formula.name
    name, operands = formula.name, formula.operands
    if name == "index":
        return f"{_operand(operands[0], TIGHTEST)}[{', '.join(map(as_text, operands[1:]))}]"
    if name == "vector":
        return f"[{', '.join(map(as_text, operands))}]"
    if name not in BINDING:
        return f"{name}({', '.join(map(as_text, operands))})"
    if name == "negative":
        return f"-{_operand(operands[0], BINDING['^'])}"
    if name == "^":
        return f"{_operand(operands[0], TIGHTEST)}^{_operand(operands[1], TIGHTEST)}"
    left = _operand(operands[0], BINDING[name])
    right = _operand(operands[1], BINDING[name] + 1)
    if name in "+-":
        return f"{left} {name} {right}"
    if name == "/" and "^" in left and binding(operands[0]) < TIGHTEST and left[-1] != ")":
        left = f"({left})"  # x^3/2 could be read two ways.
    return f"{left}{name}{right}"


_OWN_SIGNS = {"noise": r"\Delta", "teacher_sigma": r"\sigma^{*}"}


def latex_name(typed: str) -> str:
    """A Greek letter, an index and a word each get their usual type."""
    if typed in _OWN_SIGNS:
        return _OWN_SIGNS[typed]
    if typed in GREEK:
        return f"\\{typed} "
    if len(typed) == 1:
        return typed if typed.isalpha() else r"\_"
    indexed = re.fullmatch(r"([A-Za-z]+?)(?:(\d+)|_([A-Za-z0-9]+))", typed)
    if indexed and (len(indexed[1]) == 1 or indexed[1] in GREEK):
        return rf"{{{latex_name(indexed[1])}}}_{{\mathrm{{{indexed[2] or indexed[3]}}}}}"
    return r"\_".join(rf"\text{{{word}}}" if word else "" for word in typed.split("_"))


def _in_brackets(text: str) -> str:
    """Browsers stretch brackets too far, so only those around a fraction may grow."""
    return rf"\left({text}\right)" if r"\frac" in text else f"({text})"


def _latex_operand(formula: Formula, least_binding: int) -> str:
    """A fraction's bar holds it together, unless it is raised to a power."""
    is_fraction = isinstance(formula, Call) and formula.name == "/" and least_binding < TIGHTEST
    is_tight = is_fraction or binding(formula) >= least_binding
    return as_latex(formula) if is_tight else _in_brackets(as_latex(formula))


def _listed(formulas: tuple[Formula, ...]) -> str:
    return r",\, ".join(map(as_latex, formulas))


def as_latex(formula: Formula) -> str:
    match formula:
        case Constant():
            return re.sub(r"e\+?(-?)0*(\d+)", r"{\\times}10^{\1\2}", as_text(formula))
        case Symbol(typed):
            return latex_name(typed)
        case Call("+" | "-" as sign, (left, right)):
            return f"{as_latex(left)} {sign} {_latex_operand(right, BINDING['*'])}"
        case Call("*", (left, right)):
            return (
                rf"{_latex_operand(left, BINDING['*'])} \cdot {_latex_operand(right, BINDING['^'])}"
            )
        case Call("/", (above, below)):
            return rf"\frac{{{as_latex(above)}}}{{{as_latex(below)}}}"
        case Call("^", (base, power)):
            return f"{{{_latex_operand(base, TIGHTEST)}}}^{{{as_latex(power)}}}"
        case Call("negative", (inner,)):
            return f"-{_latex_operand(inner, BINDING['^'])}"
        case Call("sqrt", (inner,)):
            return rf"\sqrt{{{as_latex(inner)}}}"
        case Call("grad", (number, along)):
            return rf"\nabla_{{{as_latex(along)}}}{_latex_operand(number, TIGHTEST)}"
        case Call("index", (vector, *indices)):
            return rf"{_latex_operand(vector, TIGHTEST)}[{_listed(tuple(indices))}]"
        case Call("vector", entries):
            return f"[{_listed(entries)}]"
    return latex_name(formula.name) + _in_brackets(_listed(formula.operands))
