"""A label as a sum of terms, each of which is a function of a few linear forms.

A *form* is a linear combination of the teachers' fields and ζ. So step(z1 + 0.3*zeta) has one, and
sign(z1*z2) has two.
"""

from typing import NamedTuple

import numpy as np

from sgdlimit.problem.formulas import algebra, arrays
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol
from sgdlimit.problem.state import Array

NOISE = "zeta"


class Term(NamedTuple):
    factor: float
    function: Formula  # Its symbols are the forms, by their `name`.
    forms: Array  # A row for each, over the teachers and then ζ.


def name(number: int) -> str:
    return f"x{number}" if number else "x"


def _affine(formula: Formula, k: int) -> tuple[float, Array]:
    """Its constant and its coefficients, from its values at 0 and along each of its axes."""
    axes = {name: int(name[1:]) - 1 for name in sorted(formula.symbols - {NOISE})} | {NOISE: k}
    points = np.eye(len(axes) + 1)
    values = arrays.evaluate(formula, dict(zip(axes, points, strict=False)))
    coefficients = np.zeros(k + 1)
    coefficients[list(axes.values())] = values[:-1] - values[-1]
    return float(values[-1]), coefficients


def _in_forms(formula: Formula, k: int, forms: list[Array]) -> Formula:
    """The formula with a form for each of its affine parts. New forms are added to the list."""
    if not formula.symbols:
        return formula
    if isinstance(formula, Call) and arrays.degree(formula) > 1:
        return Call(formula.name, tuple(_in_forms(each, k, forms) for each in formula.operands))
    constant, coefficients = _affine(formula, k)
    if not coefficients.any():
        return Constant(constant)
    scale = float(coefficients[coefficients != 0][0])
    form = coefficients / scale
    same = [np.allclose(form, known, rtol=1e-14, atol=0) for known in forms]
    if not any(same):
        forms.append(form)
    found: Formula = Symbol(name([*same, True].index(True)))
    if scale != 1:
        found = Call("*", (Constant(scale), found))
    return Call("+", (found, Constant(constant))) if constant else found


def split(formula: Formula, k: int) -> list[Term]:
    terms = []
    for product, factor in algebra.summands(formula, formula.symbols).items():
        forms: list[Array] = []
        function = _in_forms(algebra.product_of(product), k, forms)
        terms.append(Term(arrays.constant_value(factor), function, np.reshape(forms, (-1, k + 1))))
    return terms
