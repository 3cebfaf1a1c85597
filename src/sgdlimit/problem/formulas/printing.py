"""Printing a formula as text or as LaTeX.

The text is a formula's *canonical* spelling: formulas that differ only in spacing or in needless
brackets have the same text. It is hashed into the identity of runs, so it must never change by a
character. The LaTeX is only for display, in notebooks and in reports.
"""

import re

from sgdlimit.problem.formulas.syntax import GREEK_LETTERS, NEW_AXIS, OMITTED
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol

# An operand needs brackets if its precedence is lower than its place asks for.
_LATEX_COMPARISONS = {"<": "<", ">": ">", "<=": r"\le", ">=": r"\ge"}
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "@": 2, "negative": 3, "^": 4}
_PRECEDENCE |= dict.fromkeys(_LATEX_COMPARISONS, 0)
_ATOM = 5  # The precedence of a number, a name or a function's call, which never need brackets.
_LATEX_SYMBOLS = {"noise": r"\Delta", "teacher_sigma": r"\sigma^{*}", "W_star": "{W^{*}}"}


def _precedence(formula: Formula) -> int:
    if isinstance(formula, Constant) and formula.value < 0:  # Only algebra makes such a constant.
        return _PRECEDENCE["negative"]
    return _PRECEDENCE.get(formula.name, _ATOM) if isinstance(formula, Call) else _ATOM


def _is_matrix_product(formula: Formula) -> bool:
    return isinstance(formula, Call) and formula.name == "@"


def _text_operand(formula: Formula, min_precedence: int) -> str:
    """Return the formula's text, in brackets if its precedence is below `min_precedence`."""
    return as_text(formula) if _precedence(formula) >= min_precedence else f"({as_text(formula)})"


def as_text(formula: Formula) -> str:
    """Return the formula's canonical spelling."""
    if isinstance(formula, Constant):
        return repr(float(formula.value)).removesuffix(".0")
    if isinstance(formula, Symbol):
        return formula.name
    name, operands = formula.name, formula.operands
    if name == "index":
        return f"{_text_operand(operands[0], _ATOM)}[{', '.join(map(as_text, operands[1:]))}]"
    if name == "vector":
        return f"[{', '.join(map(as_text, operands))}]"
    if name == "slice":
        first, stop, step = map(as_text, operands)
        return f"{first}:{stop}:{step}" if step else f"{first}:{stop}"
    if formula in (OMITTED, NEW_AXIS):
        return "None" if formula == NEW_AXIS else ""
    if name == "axis":
        return f"axis={as_text(operands[0])}"
    if name == ".T":
        (matrix,) = operands  # 2.T would not be read as a transpose.
        return f"{_text_operand(matrix, _ATOM + isinstance(matrix, Constant))}.T"
    if name not in _PRECEDENCE:
        return f"{name}({', '.join(map(as_text, operands))})"
    if name == "negative":
        return f"-{_text_operand(operands[0], _PRECEDENCE['^'])}"
    if name == "^":
        return f"{_text_operand(operands[0], _ATOM)}^{_text_operand(operands[1], _ATOM)}"
    left = _text_operand(operands[0], max(_PRECEDENCE[name], 1))  # Comparisons do not chain.
    right = _text_operand(operands[1], _PRECEDENCE[name] + 1)
    if name not in ("*", "/"):
        return f"{left} {name} {right}"
    if name == "*" and _is_matrix_product(operands[0]):  # u @ v*w could be read as u @ (v*w).
        left = f"({left})"
    # The parser refuses x^3/2. So a numerator with any ^ gets brackets, unless it ends in one.
    if name == "/" and "^" in left and _precedence(operands[0]) < _ATOM and left[-1] != ")":
        left = f"({left})"
    return f"{left}{name}{right}"


def line_as_text(name: str, formula: Formula | str) -> str:
    """Return the line of equations `name = formula`. A formula that is text is kept as it is."""
    return f"{name} = {formula if isinstance(formula, str) else as_text(formula)}"


def latex_name(name: str) -> str:
    """Return a name in LaTeX, as a Greek letter, a letter with a subscript, or upright words.

    A name holds only letters, digits and _, so none can be a command of LaTeX.
    """
    if name in _LATEX_SYMBOLS:
        return _LATEX_SYMBOLS[name]
    if name in GREEK_LETTERS:
        return f"\\{name} "
    if len(name) == 1:
        return name if name.isalpha() else r"\_"
    # This matches a stem and a subscript, as in z1 or gamma_second.
    indexed = re.fullmatch(r"([A-Za-z]+?)(?:(\d+)|_([A-Za-z0-9]+))", name)
    if indexed and (len(indexed[1]) == 1 or indexed[1] in GREEK_LETTERS):
        return rf"{{{latex_name(indexed[1])}}}_{{\mathrm{{{indexed[2] or indexed[3]}}}}}"
    return r"\_".join(rf"\text{{{word}}}" if word else "" for word in name.split("_"))


def _in_latex_brackets(latex: str) -> str:
    """Add brackets. Browsers draw growing brackets too tall, so only a fraction's may grow."""
    return rf"\left({latex}\right)" if r"\frac" in latex else f"({latex})"


def _latex_operand(formula: Formula, min_precedence: int) -> str:
    """Return the formula's LaTeX, in brackets if its precedence is below `min_precedence`.

    A fraction's bar holds it together, so it needs brackets only in the place of an atom.
    """
    is_fraction = isinstance(formula, Call) and formula.name == "/" and min_precedence < _ATOM
    holds_together = is_fraction or _precedence(formula) >= min_precedence
    return as_latex(formula) if holds_together else _in_latex_brackets(as_latex(formula))


def _latex_list(formulas: tuple[Formula, ...]) -> str:
    """Return formulas parted by commas. The braces keep a leading minus from being spaced out."""
    return r",\, ".join(f"{{{as_latex(formula)}}}" for formula in formulas)


def _latex_product(left: Formula, right: Formula) -> str:
    """Return left*right with its factors side by side, since a dot stands for @, as in a paper.

    A cross comes before a number or a list, which would otherwise read as more digits or an index.
    """
    first = _latex_operand(left, _ATOM if _is_matrix_product(left) else _PRECEDENCE["*"])
    second = _latex_operand(right, _PRECEDENCE["^"])
    sign = r"\times" if re.match(r"(\\frac|\{)*[-\d\[]", second) else r"\,"
    return f"{first} {sign} {second}"


def as_latex(formula: Formula) -> str:
    """Return a line's formula in LaTeX's mathematics, with no dollar signs around it."""
    match formula:
        case Constant():  # 1e-05 becomes 1×10^-5.
            return re.sub(r"e\+?(-?)0*(\d+)", r"{\\times}10^{\1\2}", as_text(formula))
        case Symbol(name):
            return latex_name(name)
        case Call("+" | "-" as sign, (left, right)):
            first_term = _latex_operand(left, _PRECEDENCE["+"])
            return f"{first_term} {sign} {_latex_operand(right, _PRECEDENCE['*'])}"
        case Call("*", (left, right)):
            return _latex_product(left, right)
        case Call("@", (left, right)):
            first_factor = _latex_operand(left, _PRECEDENCE["@"])
            return rf"{first_factor} \cdot {_latex_operand(right, _PRECEDENCE['^'])}"
        case Call(".T", (matrix,)):
            return rf"{{{_latex_operand(matrix, _ATOM)}}}^{{\top}}"
        case Call(sign, operands) if sign in _LATEX_COMPARISONS:
            sides = (_latex_operand(side, _PRECEDENCE["+"]) for side in operands)
            return f" {_LATEX_COMPARISONS[sign]} ".join(sides)
        case Call("slice", ends):
            return "{:}".join(map(as_latex, ends)).removesuffix("{:}")
        case Call("omitted" | "None"):
            return rf"\text{{{as_text(formula)}}}" if formula == NEW_AXIS else ""
        case Call("axis", (axis,)):
            return rf"\text{{axis}}={as_latex(axis)}"
        case Call("/", (numerator, denominator)):
            return rf"\frac{{{as_latex(numerator)}}}{{{as_latex(denominator)}}}"
        case Call("^", (Call("grad") as base, power)):  # Else it would read as a power's gradient.
            return f"{{{_in_latex_brackets(as_latex(base))}}}^{{{as_latex(power)}}}"
        case Call("^", (base, power)):
            return f"{{{_latex_operand(base, _ATOM)}}}^{{{as_latex(power)}}}"
        case Call("negative", (operand,)):
            return f"-{_latex_operand(operand, _PRECEDENCE['^'])}"
        case Call("sqrt", (operand,)):
            return rf"\sqrt{{{as_latex(operand)}}}"
        case Call("grad", (number, along)):
            return rf"\nabla_{{{as_latex(along)}}}{_latex_operand(number, _ATOM)}"
        case Call("index", (vector, *indices)):
            return rf"{_latex_operand(vector, _ATOM)}[{_latex_list(tuple(indices))}]"
        case Call("vector", entries):
            return f"[{_latex_list(entries)}]"
    return latex_name(formula.name) + _in_latex_brackets(_latex_list(formula.operands))
