"""A factor on the learning rates that changes with time. It is read at each step's start."""

from typing import TYPE_CHECKING

from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.options import FormulaOf
from sgdlimit.problem.parts import Rule

if TYPE_CHECKING:
    from sgdlimit.problem.model import Model

FACTOR = FormulaOf(
    name="schedule",
    meaning="A factor on the learning rates: a formula in `alpha` or `t`, such as `1/(1 + alpha)`.",
    variables=("alpha", "t"),
)


def formula(model: "Model") -> Formula:
    return FACTOR.parsed(model.schedule)


PART = Rule(options=[FACTOR], schedule=formula)
