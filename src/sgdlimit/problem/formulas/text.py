"""The one spelling of a formula. It names runs, so it must never change."""

from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol

BINDING = {"+": 1, "-": 1, "*": 2, "/": 2, "@": 2, "negative": 3, "^": 4}
TIGHTEST = 5


def binding(formula: Formula) -> int:
    if isinstance(formula, Constant) and formula.value < 0:  # Only algebra makes such a constant.
        return BINDING["negative"]
    return BINDING.get(formula.name, TIGHTEST) if isinstance(formula, Call) else TIGHTEST


def _operand(formula: Formula, least_binding: int) -> str:
    return written(formula) if binding(formula) >= least_binding else f"({written(formula)})"


def written(formula: Formula) -> str:
    if isinstance(formula, Constant):
        return repr(float(formula.value)).removesuffix(".0")
    if isinstance(formula, Symbol):
        return formula.name
    name, operands = formula.name, formula.operands
    if name == "index":
        return f"{_operand(operands[0], TIGHTEST)}[{', '.join(map(written, operands[1:]))}]"
    if name == "vector":
        return f"[{', '.join(map(written, operands))}]"
    if name not in BINDING:
        return f"{name}({', '.join(map(written, operands))})"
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
